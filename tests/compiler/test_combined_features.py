"""Features that work alone and must work together. The random models found each of these."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import emdsl


@pytest.mark.parametrize(("low", "high"), [(1, 4), (2, 6), (0, 3)])
def test_a_truncated_binomial_matches_its_mean(low, high):
    y, values = np.array([2, 3, 3, 2, 2]), np.arange(low, high + 1)
    model = emdsl.loads(
        f"dim N\nparam p : unit\nfor i in N:\n    observed y[i] ~ Truncated(Binomial(6, p), {low}, {high})\n"
    )
    mass = stats.binom.pmf(values, 6, model.fit({"y": y}).params["p"])
    assert_allclose(values @ mass / mass.sum(), y.mean(), rtol=1e-4)


def test_a_total_of_coins_that_share_a_parameter_is_binomial():
    y = np.array([0, 1, 1, 3, 2, 1, 0, 2])
    fit = emdsl.loads("""
dim Side = 0..1
dim C = 3
dim N
param p[Side] : simplex
for i in N:
    for c in C:
        latent coin[i, c] ~ Categorical(p)
    observed y[i] = sum(coin[i, c] for c in C)
""").fit({"y": y})
    p = y.mean() / 3
    assert_allclose(fit.params["p"], [1 - p, p], rtol=1e-5)
    assert_allclose(fit.stderr()["p"], np.sqrt(p * (1 - p) / 24), rtol=1e-3)


def test_a_prior_on_each_row_shrinks_towards_its_input():
    x, y = np.array([0.5, -1, 2, 0]), np.array([1.0, 2, 3, 5])
    fit = emdsl.loads("""
dim N
input x[N] : real
param a[N] : real
let total = sum(a[i] + 1 for i in N)
for i in N:
    prior a[i] ~ Normal(x[i], 1)
    observed y[i] ~ Normal(a[i], 1)
""").fit({"x": x, "y": y})
    assert_allclose(fit.params["a"], (x + y) / 2, rtol=1e-6)
    assert_allclose(fit.objective, 2 * stats.norm.logpdf((y - x) / 2).sum())
    assert_allclose(fit.stderr()["a"], 0.5**0.5, rtol=1e-4)
    assert_allclose(fit.derived["total"], (x + y).sum() / 2 + 4, rtol=1e-6)


def test_a_prior_on_each_group_of_a_random_effect():
    g, y = np.array([1, 0, 1, 2, 0, 2]), np.array([1.0, 2, 3, 5, 0, 4])
    fit = emdsl.loads("""
dim N, G
input g[N] : G
param m[G] : real
prior m ~ Normal(0, 2)
for h in G:
    latent u[h] ~ Normal(m[h], 1)
for i in N:
    observed y[i] ~ Normal(u[g[i]], 1)
""").fit({"g": g, "y": y})
    assert_allclose(fit.params["m"], np.bincount(g, y) / 2 * 4 / (4 + 1.5), rtol=1e-5)


def test_a_prior_can_use_a_total_over_the_rows():
    x, y = np.array([0.5, 1, 2, 1]), np.array([1, 2, 3, 5])
    fit = emdsl.loads("""
dim N
input x[N] : positive
param r : positive
prior r ~ Gamma(2, sum(x[i] for i in N))
for i in N:
    observed y[i] ~ Poisson(r)
""").fit({"x": x, "y": y})
    best = optimize.minimize_scalar(
        lambda r: -stats.poisson.logpmf(y, r).sum() - stats.gamma.logpdf(r, 2, scale=1 / x.sum()), bounds=(0.1, 9)
    )
    assert_allclose(fit.objective, -best.fun)
