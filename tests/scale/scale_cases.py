"""Models of each layout, with data whose groups and sequences are scattered over the rows."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import emdsl

MODELS = {
    "rows": """
dim K = 2
dim N, Colour
param w[K]            : simplex
param mu[K]           : real
param sd[K]           : positive
param shows[K, Colour] : simplex

for i in N:
    latent   z[i]      ~ Categorical(w)
    observed y[i]      ~ Normal(mu[z[i]], sd[z[i]])
    observed colour[i] ~ Categorical(shows[z[i]])
""",
    "groups": """
dim N, G
input group[N] : G
input x[N], size[G] : real
param a, b, c   : real
param tau, sd   : positive

for g in G:
    latent u[g] ~ Normal(c * size[g], tau)
for i in N:
    observed y[i] ~ Normal(a + b * x[i] + u[group[i]], sd)
""",
    "nested": """
dim K = 2
dim N, Class, School
input class[N]      : Class
input school[Class] : School
param w[K]          : simplex
param mu[K]         : real
param tau, sd       : positive

for s in School:
    latent kind[s] ~ Categorical(w)
for c in Class:
    latent u[c] ~ Normal(mu[kind[school[c]]], tau)
for i in N:
    observed y[i] ~ Normal(u[class[i]], sd)
""",
    "sequences": """
dim K = 2
dim T, Subject
input subject[T] : Subject
param start[K], move[K, K] : simplex
param rate[K]              : positive

for t in T by subject:
    latent   z[t] ~ Categorical(move[z[t-1]]) initially Categorical(start)
    observed y[t] ~ Poisson(rate[z[t]])
""",
    "summaries": """
dim N
input x[N] : real
param a, b : real
param sd   : positive

for i in N:
    observed y[i] ~ Normal(a + b * x[i], sd)
""",
}
ROWS = 6000


def model(name):
    return emdsl.loads(MODELS[name])


@cache
def _frame(name):
    rng = np.random.default_rng(len(name))
    noise, x = rng.normal(size=(2, ROWS))
    if name == "rows":
        z = rng.random(ROWS) < 0.3
        colour = np.where(rng.random(ROWS) < 0.2 + 0.5 * z, "red", "blue").astype(object)
        colour[-3:] = "amber"  # which only the last part has, and which sorts first
        return pd.DataFrame({"y": 4 * z + noise, "colour": colour, "note": "-"})
    if name == "groups":
        group, (size, effect) = rng.integers(300, size=ROWS), rng.normal(size=(2, 300))
        y = 1 + 2 * x + (size + effect)[group] + noise
        return pd.DataFrame({"group": [f"g{each}" for each in group], "x": x, "size": size[group], "y": y})
    if name == "nested":
        room = rng.integers(600, size=ROWS)
        level = 3.0 * (rng.random(200) < 0.4).repeat(3) + rng.normal(size=600)
        return pd.DataFrame({"class": room, "school": room // 3, "y": level[room] + noise})
    if name == "sequences":
        states = np.cumsum(rng.random((ROWS // 100, 100)) < 0.1, axis=0) % 2
        return pd.DataFrame({"subject": np.tile(np.arange(100), ROWS // 100), "y": rng.poisson(1 + 6 * states).ravel()})
    return pd.DataFrame({"x": x, "y": 1 + 2 * x + noise})


def frame(name):
    return _frame(name).copy()


@cache
def fit_in_memory(name):
    return model(name).fit(frame(name))


def write_files(data, folder, suffix, count=3):
    """Numbered from 9, so that the order of their names as text is the wrong one."""
    for number, rows in enumerate(np.array_split(np.arange(len(data)), count), 9):
        path, part = folder / f"part{number}{suffix}", data.iloc[rows]
        part.to_parquet(path, row_group_size=700) if suffix == ".parquet" else part.to_csv(path, index=False)
    return str(folder / f"part*{suffix}")


def assert_same_fit(fit, expected):
    assert fit.converged
    assert fit.loglik == pytest.approx(expected.loglik, abs=1e-4)
    assert (fit.n, fit.n_params, fit.dims, fit.gaps) == (expected.n, expected.n_params, expected.dims, expected.gaps)
    for name, value in expected.params.items():
        np.testing.assert_allclose(fit.params[name], value, atol=2e-3)
