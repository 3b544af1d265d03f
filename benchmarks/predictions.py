"""How often 95% prediction intervals cover hidden cells, and whether residuals are normal, over data made by NumPy."""

import warnings

import numpy as np
import workloads
from scipy import stats
from timing import chosen, heading, row

import emdsl

ROWS = 20_000
HIDDEN = 0.3  # the share of cells that are held out
FRAILTY = """
dim N, G
input group[N] : G
param likeness, rate : positive
for g in G:
    latent pace[g] ~ Gamma(likeness, likeness)
for i in N:
    observed y[i] ~ Exponential(rate * pace[group[i]])
"""
NODES = """
dim N, G
input group[N] : G
param a : real
param tau, shape : positive
for g in G:
    latent u[g] ~ Normal(a, tau)
for i in N:
    observed y[i] ~ Weibull(shape, exp(u[group[i]]))
"""
CROSSED = """
dim N, G, H
input group[N] : G
input other[N] : H
param a : real
param tau, phi, sigma : positive
for g in G:
    latent u[g] ~ Normal(a, tau)
for h in H:
    latent v[h] ~ Normal(0, phi)
for i in N:
    observed y[i] ~ Normal(u[group[i]] + v[other[i]], sigma)
"""
GROUP = np.arange(ROWS) // 10


# Each takes `noise(shape)`, which gives standard normals under the true model.
def mixture(rng, noise):
    return {"y": 5.0 * (rng.random(ROWS) < 0.4) + noise(ROWS)}


def mixed(rng, noise):
    x = rng.normal(size=(ROWS, 2))
    return {"group": GROUP, "x": x, "y": rng.normal(2, 1.5, ROWS)[GROUP] + x @ [1, -1] + noise(ROWS)}


def crossed(rng, noise):
    group, other = rng.integers(500, size=ROWS), rng.integers(40, size=ROWS)
    return {"group": group, "other": other, "y": rng.normal(size=500)[group] + rng.normal(size=40)[other] + noise(ROWS)}


def chain(rng, noise):
    return {"id": np.arange(ROWS) // 100, "y": 4.0 * (np.cumsum(rng.random(ROWS) < 0.1) % 2) + noise(ROWS)}


def level(rng, noise):
    return {"y": np.cumsum(rng.normal(0, 0.3, ROWS)) + noise(ROWS)}


def factors(rng, noise):
    return {"y": rng.normal(size=(ROWS // 4, 2)) @ rng.normal(size=(2, 8)) + noise((ROWS // 4, 8))}


def exponential(noise):
    return -stats.norm.logsf(noise(ROWS))


def frailty(rng, noise):
    return {"group": GROUP, "y": exponential(noise) / rng.gamma(2, 1, ROWS)[GROUP]}


def nodes(rng, noise):
    return {"group": GROUP, "y": exponential(noise) ** 0.5 * rng.lognormal(1, 0.7, ROWS)[GROUP]}


def censored(rng, noise):
    x = rng.normal(size=(ROWS, 2))
    life, limit = np.exp(1 + x @ [0.5, -0.3] + 0.8 * noise(ROWS)), rng.exponential(8, ROWS)
    return {"x": x, "time": np.minimum(life, limit), "event": life <= limit, "t": life}


JOBS = {
    "mixture": (workloads.SCALAR, mixture),
    "random intercepts": (workloads.INTERCEPTS, mixed),
    "crossed effects": (CROSSED, crossed),
    "hidden Markov chain": (workloads.CHAIN, chain),
    "local level": (workloads.LEVEL, level),
    "factor analysis": (workloads.FACTORS, factors),
    "gamma frailty": (FRAILTY, frailty),
    "Weibull over a normal, by quadrature": (NODES, nodes),
    "censored regression": (workloads.LOG_NORMAL, censored),
}


def coverage(model, data, rng):
    """The fit never sees the hidden cells. A censored latent is hidden by emptying its bounds."""
    name, seen = ("t", "time") if "t" in data else ("y", "y")
    hidden = rng.random(data[name].shape) < HIDDEN
    shown = data | {seen: np.where(hidden, np.nan, data[seen])}
    found = model.fit(shown, restarts=2).predict(shown, name)
    return hidden.sum(), np.mean(((found.lower <= data[name]) & (data[name] <= found.upper))[hidden])


def normality(model, data):
    """The p-value of the Kolmogorov-Smirnov test."""
    return stats.kstest(np.ravel(model.fit(data, restarts=2).residuals(data)), "norm").pvalue


def main():
    warnings.simplefilter("ignore")
    heading("model", "hidden cells", "covered", "p, true model", "p, wrong model")
    for name, (text, simulate) in chosen(JOBS, __doc__).items():
        model, rng = emdsl.loads(text), np.random.default_rng(0)
        true = simulate(rng, rng.standard_normal)
        wrong = simulate(rng, lambda shape, rng=rng: rng.laplace(0, 0.5**0.5, shape))
        cells, share = coverage(model, true, rng)
        row(name, f"{cells:,}", f"{share:.1%}", *[f"{normality(model, data):.2g}" for data in (true, wrong)])


if __name__ == "__main__":
    main()
