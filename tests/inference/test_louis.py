"""The information by Louis's identity, against differences of the score with a pass for each value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import emdsl
from emdsl.runtime.objective import curvature, louis
from emdsl.runtime.objective.function import Objective

ITEMS = """dim N, Q
param ease[Q], sharpness[Q] : real
for i in N:
    latent ability[i] ~ Normal(0, 1)
    for q in Q:
        observed y[i, q] ~ Bernoulli(sigmoid(ease[q] + sharpness[q] * ability[i]))
"""
CLASSES = """dim K = 2
dim N, Q
param w[K] : simplex
param p[K, Q] : unit
for i in N:
    latent z[i] ~ Categorical(w)
    for q in Q:
        observed y[i, q] ~ Bernoulli(p[z[i], q])
"""
NORMALS = """dim K = 2
dim N, D
param w[K] : simplex
param mu[K, D] : real
param cov[K, D, D] : covariance
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ MvNormal(mu[z[i]], cov[z[i]])
"""
GROUPS = """dim N, G, P
input group[N] : G
input x[N, P] : real
param a, b[P] : real
param tau : positive
for j in P:
    prior b[j] ~ Normal(0, 2)
for g in G:
    latent u[g] ~ Normal(a, tau)
for i in N:
    observed y[i] ~ Poisson(exp(u[group[i]] + x[i] @ b))
"""
CENSORED = """dim N, P
input x[N, P], low[N], high[N] : real
param a, b[P] : real
param sd : positive
for i in N:
    latent t[i] ~ {}(a + x[i] @ b, sd)
    observed t[i] between low[i] and high[i]
"""
SLOPES = """dim N, G, P, R
input group[N] : G
input x[N, P], z[N, R] : real
param b[P], m[R] : real
param spread[R, R] : covariance
param sd : positive
for g in G:
    latent u[g] ~ MvNormal(m, spread)
for i in N:
    observed y[i] ~ Normal(z[i] @ u[group[i]] + x[i] @ b, sd)
"""
INTERCEPTS = GROUPS.replace("Poisson(exp(u[group[i]] + x[i] @ b))", "Normal(u[group[i]] + x[i] @ b, 1)")
FRAILTY = """dim N, G, P
input group[N] : G
input x[N, P] : real
param b[P] : real
param shape, rate : positive
for g in G:
    latent u[g] ~ Gamma(shape, rate)
for i in N:
    observed y[i] ~ Poisson(u[group[i]] * exp(x[i] @ b))
"""
HEAVY_TAILS = """dim N, P
input x[N, P] : real
param a, b[P] : real
param sd : positive
for i in N:
    latent w[i] ~ Gamma(2, 2)
    observed y[i] ~ Normal(a + x[i] @ b, sd / sqrt(w[i]))
"""
MEDIANS = """dim N, P
input x[N, P] : real
param b[P] : real
for i in N:
    observed y[i] ~ Laplace(x[i] @ b, 1)
"""


def answers(rng):
    y = 1.0 * (rng.logistic(size=(600, 16)) < rng.normal(size=16) + rng.normal(size=(600, 1)))
    return np.where(rng.random(y.shape) < 0.1, np.nan, y)


def classes(rng):
    chance = rng.uniform(0.2, 0.8, (2, 16))
    chance[0, :6] = 0.0  # on an edge
    return {"y": 1 * (rng.random((600, 16)) < chance[rng.integers(2, size=600)])}


def groups(rng):
    x, group = rng.normal(size=(600, 25)), np.arange(600) % 60
    return {"x": x, "group": group, "y": rng.poisson(np.exp(x[:, 0] / 2 + rng.normal(size=60)[group]))}


def censored(rng, scale=np.asarray):
    x = rng.normal(size=(600, 40))
    t, kind = x[:, 0] + rng.normal(size=600), rng.integers(3, size=600)
    low, high = np.where(kind == 1, np.floor(t), np.minimum(t, 0.5)), np.where(t < 0.5, t, np.inf)
    return {"x": x, "low": scale(low), "high": scale(np.where(kind == 1, np.ceil(t), high))}


def slopes(rng):
    x, z, group = rng.normal(size=(600, 60)), rng.normal(size=(600, 2)) + 1, np.arange(600) % 60
    y = x[:, 0] + np.vecdot(z, rng.normal(size=(60, 2))[group]) + rng.normal(size=600)
    return {"x": x, "z": z, "group": group, "y": np.where(rng.random(600) < 0.05, np.nan, y)}


JOBS = {
    "censored": (CENSORED.format("Normal"), censored),
    "censored logarithms": (CENSORED.format("LogNormal"), lambda rng: censored(rng, np.exp)),
    "heavy tails": (HEAVY_TAILS, lambda rng: {"x": rng.normal(size=(600, 40)), "y": rng.standard_t(4, 600)}),
    "groups with intercepts": (INTERCEPTS, groups),
    "groups with slopes": (SLOPES, slopes),
    "groups with frailties": (FRAILTY, groups),
    "items with gaps": (ITEMS, lambda rng: {"y": answers(rng)}),
    "classes": (CLASSES, classes),
    "normals": (NORMALS, lambda rng: {"y": rng.normal(size=(600, 5)) + 1.5 * rng.integers(2, size=(600, 1))}),
    "groups": (GROUPS, groups),
}


@pytest.fixture(autouse=True)
def for_few_values_too(monkeypatch):
    monkeypatch.setattr(louis, "_FEWEST_VALUES", (1, 1))
    monkeypatch.setattr(louis, "_LEAST_WORK", 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("job", JOBS)
def test_the_covariance_takes_few_passes_and_is_that_of_differences(job, monkeypatch):
    text, make = JOBS[job]
    rng = np.random.default_rng(0)
    data, weights = make(rng), {} if "groups" in job else {"weights": rng.integers(1, 4, 600)}
    fit = emdsl.loads(text).fit(data, restarts=1, **weights)
    passes, at = [], Objective.at
    monkeypatch.setattr(Objective, "at", lambda *given, **more: passes.append(1) or at(*given, **more))
    quick, few = fit.vcov(data, **weights), len(passes)
    monkeypatch.setattr(curvature, "local_score", lambda *_: None)
    slow = fit.vcov(data, **weights)
    assert few < (len(passes) - few) / 2
    units = np.sqrt(np.outer(np.diagonal(slow), np.diagonal(slow)))
    assert np.isfinite(units).mean() > 0.5
    assert_allclose(quick / units, slow / units, atol=1e-4)
    assert (np.isnan(quick) == np.isnan(slow)).all()


@pytest.mark.filterwarnings("ignore")
def test_the_curvature_that_stands_in_at_a_kink_gives_no_errors():
    rng = np.random.default_rng(1)
    fit = emdsl.loads(MEDIANS).fit({"x": rng.normal(size=(101, 3)), "y": rng.laplace(size=101)})
    assert np.isnan(fit.stderr()["b"]).all()
