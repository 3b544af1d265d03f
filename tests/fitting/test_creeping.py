"""Models whose complete data say vastly more than the data do, so that EM creeps and the score all but cancels."""

import numpy as np
import pytest
from scipy import stats

import emdsl

TREND = """
dim T
param drift, turn, noise : positive
for t in T:
    latent slope[t] ~ Normal(slope[t-1], turn) initially Normal(0, 1)
    latent level[t] ~ Normal(level[t-1] + slope[t-1], drift) initially Normal(1000, 10)
    observed y[t] ~ Normal(level[t], noise)
"""
LEVEL = """
dim T
param drift, noise : positive
for t in T:
    latent level[t] ~ Normal(level[t-1], drift) initially Normal(1000, 10)
    observed y[t] ~ Normal(level[t], noise)
"""
COUNTS = """
dim N, G
input g[N] : G
param a : real
param tau : positive
for k in G:
    latent u[k] ~ Normal(0, tau)
for i in N:
    observed y[i] ~ Poisson(exp(a + u[g[i]]))
"""


def kalman_loglik(y, drift, turn, noise):
    move, mean, spread, total = np.array([[1.0, 1], [0, 1]]), np.array([1000.0, 0]), np.diag([100.0, 1]), 0.0
    for value in y:
        variance, surprise = spread[0, 0] + noise**2, value - mean[0]
        total -= (np.log(2 * np.pi * variance) + surprise**2 / variance) / 2
        gain = spread[0] / variance
        mean = move @ (mean + gain * surprise)
        spread = move @ (spread - np.outer(gain, spread[0])) @ move.T + np.diag([drift**2, turn**2])
    return total


@pytest.mark.parametrize(("drift", "turn"), [(0.5, 1e-9), (1e-8, 1e-3), (1e-7, 1e-9)])
def test_a_trend_with_tiny_variances_has_the_likelihood_of_the_kalman_filter(drift, turn):
    y = 1000 + 0.01 * np.arange(3000) + np.random.default_rng(0).normal(size=3000)
    params = {"drift": drift, "turn": turn, "noise": 1.1}
    found = emdsl.loads(TREND).fit({"y": y}, init=params, max_iter=0)
    assert found.loglik == pytest.approx(kalman_loglik(y, **params), abs=1e-5)


def test_a_straight_line_is_a_trend_on_the_edge():
    y = 1000 + 0.01 * np.arange(3000) + np.random.default_rng(3).normal(size=3000)
    fit = emdsl.loads(TREND).fit({"y": y})
    assert fit.converged and fit.loglik == pytest.approx(kalman_loglik(y, **fit.params), abs=1e-5)
    assert fit.loglik > kalman_loglik(y, 0, 0, fit.params["noise"]) - 1e-3
    assert fit.stderr()["noise"] == pytest.approx(fit.params["noise"] / np.sqrt(2 * len(y)), rel=0.02)


def test_plain_noise_is_a_level_that_does_not_drift():
    noise = np.random.default_rng(2).normal(size=(100, 1000))
    y = 1000 + (noise - noise.mean(1, keepdims=True)).ravel()  # with no trace of a drift, even by chance
    fit = emdsl.loads(LEVEL).fit({"y": y})
    variance = y.var(ddof=1)
    still = stats.norm.logpdf(y, y.mean(), variance**0.5).sum() + np.log(2 * np.pi * variance / len(y)) / 2
    assert fit.converged and fit.loglik == pytest.approx(still + stats.norm.logpdf(y.mean(), 1000, 10), abs=1e-3)
    assert fit.stderr()["noise"] == pytest.approx(np.sqrt(variance / 2 / len(y)), rel=1e-3)
    assert fit.warnings == ["the maximum lies on the edge of the domain of drift"]


def test_huge_counts_in_each_group_give_the_mean_of_the_groups():
    rng, g = np.random.default_rng(1), np.arange(40).repeat(1000)
    u = rng.normal(9, 2, 40)
    fit = emdsl.loads(COUNTS).fit({"g": g, "y": rng.poisson(np.exp(u[g]))})
    assert fit.converged and (fit.params["a"], fit.params["tau"]) == pytest.approx((u.mean(), u.std()), abs=0.01)
    assert fit.stderr()["a"] == pytest.approx(u.std() / np.sqrt(40), rel=0.03)


def test_a_start_near_the_maximum_goes_all_the_way():
    source = """
dim N, G
input g[N] : G
input v[N] : real
param a, b : real
param tau, s : positive
for k in G:
    latent u[k] ~ Normal(0, tau)
for i in N:
    observed y[i] ~ Normal(a + b * v[i] + u[g[i]], s)
"""
    rng, g = np.random.default_rng(0), np.arange(5000).repeat(6)
    v, u = rng.normal(size=(2, 5000)) * [[1], [100]]
    data = {"g": g, "v": v[g], "y": (2 * v + u)[g] + rng.normal(0, 0.01, len(g))}
    fit = emdsl.loads(source).fit(data, init={"a": 0, "b": 2, "tau": 100, "s": 0.01})
    assert (fit.params["b"], fit.params["a"]) == pytest.approx(np.polyfit(v, 2 * v + u, 1), abs=0.05)


def test_random_slopes_with_a_singular_covariance():
    source = """
dim N, G, P
input g[N] : G
input x[N, P] : real
param b[P] : real
param C[P, P] : covariance
param s : positive
for k in G:
    latent u[k] ~ MvNormal(b, C)
for i in N:
    observed y[i] ~ Normal(x[i] @ u[g[i]], s)
"""
    rng, x = np.random.default_rng(1), np.vander(np.arange(6.0), 3, increasing=True)
    y = (10 + rng.normal(size=(8000, 1)) * [3, 1, 0]) @ x.T + rng.normal(size=(8000, 6))
    fit = emdsl.loads(source).fit({"g": np.arange(8000).repeat(6), "x": np.tile(x, (8000, 1)), "y": y.ravel()})
    spread = x @ fit.params["C"] @ x.T + fit.params["s"] ** 2 * np.eye(6)
    assert fit.converged
    assert fit.loglik == pytest.approx(stats.multivariate_normal(x @ fit.params["b"], spread).logpdf(y).sum(), abs=1e-3)
    errors = np.sqrt(np.diag(np.linalg.inv(8000 * x.T @ np.linalg.solve(spread, x))))
    np.testing.assert_allclose(fit.stderr()["b"], errors, rtol=0.02)
