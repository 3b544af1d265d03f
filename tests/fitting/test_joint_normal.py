"""The joint normal q against dense algebra and numerical integration."""

import itertools
from functools import cache

import numpy as np
import pytest
from scipy import signal, special, stats

import emdsl
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.kernels.fields import cholesky
from emdsl.runtime.kernels.fields.pattern import PrecisionPattern

compiled = cache(emdsl.loads)

CROSSED = """dim N, A, B
input a[N] : A
input b[N] : B
input x[N] : real
param mu, slope : real
param sd_a, sd_b{} : positive
for k in A:
    latent u[k] ~ Normal(0, sd_a)
for k in B:
    latent v[k] ~ Normal(0, sd_b)
for i in N:
    let eta = mu + slope * x[i] + u[a[i]] + v[b[i]]
    observed y[i] ~ {}
"""
NORMAL, BINARY = CROSSED.format(", sigma", "Normal(eta, sigma)"), CROSSED.format("", "Bernoulli(sigmoid(eta))")
SECOND_ORDER = """dim T
param p, q : real
param step, sigma : positive
for t in T:
    latent h[t] ~ Normal(p * h[t-1] + q * h[t-2], step) initially Normal(0, 2)
    observed y[t] ~ Normal(h[t], sigma)
"""
COUNTS = """dim T
param mu : real
param phi : between -1 and 1
param step : positive
for t in T:
    latent h[t] ~ Normal(phi * h[t-1], step) initially Normal(0, 1)
    observed y[t] ~ Poisson(exp(mu + h[t]))
"""
VECTORS = """dim N
dim J = 4
param mu[J] : real
param cov[J, J] : covariance
for i in N:
    latent h[i] ~ MvNormal(mu, cov)
    for j in J:
        observed y[i, j] ~ Poisson(exp(h[i, j]))
"""
TRUTH = {"mu": 0.5, "slope": 0.4, "sd_a": 0.8, "sd_b": 0.5}


def crossed_data(rows, first, second, binary=False, seed=0):
    rng = np.random.default_rng(seed)
    a, b = (rng.permutation(np.arange(rows) % levels) for levels in (first, second))
    x = rng.normal(size=rows)
    eta = 0.5 + 0.4 * x + rng.normal(0, 0.8, first)[a] + rng.normal(0, 0.5, second)[b]
    return {"a": a, "b": b, "x": x, "y": 1.0 * (eta > rng.logistic(size=rows)) if binary else rng.normal(eta)}


def design(data, params):
    """Of the effects, scaled to be standard normal."""
    return np.hstack([np.eye(data[name].max() + 1)[data[name]] * params[f"sd_{name}"] for name in "ab"])


def dense_loglik(data, params):
    seen, effects = ~np.isnan(data["y"]), design(data, params)
    covariance = effects[seen] @ effects[seen].T + params["sigma"] ** 2 * np.eye(seen.sum())
    return stats.multivariate_normal.logpdf(
        data["y"][seen], params["mu"] + params["slope"] * data["x"][seen], covariance
    )


def standard_grid(dimensions, nodes):
    axis, weight = np.polynomial.hermite_e.hermegauss(nodes)
    places = np.indices((nodes,) * dimensions).reshape(dimensions, -1)
    return axis[places], np.log(weight / weight.sum())[places].sum(0)


def chain(size):
    return np.arange(size - 1), np.arange(1, size)


@pytest.mark.parametrize(
    "edges",
    [
        np.delete(chain(300), [40, 41, 200], 1),
        np.hstack([chain(300), [np.arange(298), np.arange(2, 300)]]),
        np.random.default_rng(0).integers([[0], [220]], [[220], [300]], (2, 900)),
        np.array([pair for k in range(0, 300, 5) for pair in itertools.combinations(range(k, k + 5), 2)]).T,
    ],
    ids=["chains", "second order", "crossed", "blocks"],
)
def test_a_factor_agrees_with_dense_algebra(edges):
    pattern, rng = PrecisionPattern(300, *edges, own=0), np.random.default_rng(1)
    dense = np.zeros((300, 300))
    dense[pattern.first, pattern.second] = dense[pattern.second, pattern.first] = rng.normal(size=len(pattern.first))
    dense += np.diag(abs(dense).sum(1) + 0.1)
    entries = tuple(np.concatenate([np.arange(300), ends]) for ends in (pattern.first, pattern.second))
    factor, inverse, right = pattern.plan(False)[0].factor(dense[entries]), np.linalg.inv(dense), rng.normal(size=300)
    assert factor.log_pivots.sum() == pytest.approx(np.linalg.slogdet(dense)[1])
    assert factor.solve(right) == pytest.approx(inverse @ right)
    assert factor.selected_inverse()[: pattern.entries] == pytest.approx(inverse[entries])
    root = factor.correlated(np.eye(300))
    assert np.allclose(root @ root.T, inverse)


def test_normal_observations_are_exact_with_weights_and_empty_cells():
    data, weights = crossed_data(120, 20, 7), np.arange(120) % 3 + 1
    data["y"][::11] = np.nan
    fit = compiled(NORMAL).fit(data, weights=weights)
    repeated = {name: np.repeat(values, weights) for name, values in data.items()}
    assert fit.exact and fit.loglik_error == 0
    assert fit.loglik == pytest.approx(dense_loglik(repeated, fit.params), abs=1e-7)
    for name, change in itertools.product(fit.params, (-1e-3, 1e-3)):
        assert dense_loglik(repeated, {**fit.params, name: fit.params[name] + change}) < fit.loglik

    seen = ~np.isnan(repeated["y"])
    effects, sigma = design(repeated, fit.params)[seen], fit.params["sigma"]
    covariance = np.linalg.inv(np.eye(27) + effects.T @ effects / sigma**2)
    residual = (repeated["y"] - fit.params["mu"] - fit.params["slope"] * repeated["x"])[seen]
    mean = covariance @ effects.T @ residual / sigma**2
    assert fit.posterior(data, weights=weights)["u"] == pytest.approx(mean[:20] * fit.params["sd_a"])
    assert fit.posterior_sd(data, weights=weights)["v"] == pytest.approx(
        covariance.diagonal()[20:] ** 0.5 * fit.params["sd_b"]
    )


def test_a_second_order_chain_with_gaps_is_exact():
    rng = np.random.default_rng(0)
    y = signal.lfilter([1], [1, -0.9, 0.5], rng.normal(size=150)) + rng.normal(0, 0.7, 150)
    y[[0, 20, 21, 22, 90]] = np.nan
    fit, seen = compiled(SECOND_ORDER).fit({"y": y}), ~np.isnan(y)
    recursion = np.eye(150) - fit.params["p"] * np.eye(150, k=-1) - fit.params["q"] * np.eye(150, k=-2)
    recursion[:2] = np.eye(150)[:2]
    root = (np.linalg.inv(recursion) * np.r_[2, 2, np.full(148, fit.params["step"])])[seen]
    covariance = root @ root.T + fit.params["sigma"] ** 2 * np.eye(seen.sum())
    assert fit.exact and fit.converged
    assert fit.loglik == pytest.approx(stats.multivariate_normal.logpdf(y[seen], cov=covariance), abs=1e-6)


def test_a_factor_that_is_too_large_gives_a_bound_and_says_so(monkeypatch):
    data = crossed_data(600, 40, 30)
    exact = compiled(NORMAL).fit(data)
    monkeypatch.setattr(cholesky, "MOST_DENSE_UNKNOWNS", 10)
    monkeypatch.setattr(cholesky, "_SMALL_DENSE_WORK", 0)
    fit = compiled(NORMAL).fit(data)
    assert not fit.exact and fit.loglik_error is None and "≥" in fit.summary()
    precision = np.eye(70) + (effects := design(data, fit.params)).T @ effects / fit.params["sigma"] ** 2
    divergence = (np.log(precision.diagonal()).sum() - np.linalg.slogdet(precision)[1]) / 2
    assert fit.loglik == pytest.approx(dense_loglik(data, fit.params) - divergence, abs=1e-6)
    for name, error in exact.stderr().items():
        assert fit.params[name] == pytest.approx(exact.params[name], abs=0.5 * error)


def test_large_data_end_on_the_exact_maximum():
    data = crossed_data(20_000, 1000, 150)
    fit = compiled(NORMAL).fit(data)
    again = compiled(NORMAL).fit(data, init=fit.params, tol=1e-8)
    assert fit.exact and fit.converged and not fit.warnings
    assert fit.loglik == pytest.approx(again.loglik, abs=1e-3)


def test_too_many_pairs_are_refused_at_a_stated_limit():
    with pytest.raises(InputError, match="limit of 100,000,000 pairs"):
        PrecisionPattern(20_000, np.arange(20_000), np.arange(20_000)[:, None], own=1)


def check_against(truth, fit):
    assert not fit.exact and truth - 0.2 < fit.bound < truth
    assert fit.loglik == pytest.approx(truth, abs=4 * fit.loglik_error + 1e-4) and fit.loglik_error < 0.02


@pytest.mark.parametrize("seed", range(3))
def test_crossed_binary_outcomes_against_integration(seed):
    data, (nodes, log_weight) = crossed_data(14, 2, 2, True, seed), standard_grid(4, 16)
    eta = (0.5 + 0.4 * data["x"])[:, None] + design(data, TRUTH) @ nodes
    truth = special.logsumexp(log_weight + (data["y"][:, None] * eta - np.logaddexp(0, eta)).sum(0))
    check_against(truth, compiled(BINARY).fit(data, init=TRUTH, max_iter=0))


def test_counts_over_a_chain_against_a_filter_on_a_grid():
    y, grid = np.array([0, 3, 1, np.nan, 7, 2, 0, 0, 1, 4]), np.linspace(-7, 7, 701)
    density = stats.norm.pdf(grid)
    for count in y:
        density = density * (1 if np.isnan(count) else stats.poisson.pmf(count, np.exp(0.3 + grid))) * 0.02
        density = stats.norm.pdf(grid[:, None], 0.7 * grid, 0.6) @ density
    fit = compiled(COUNTS).fit({"y": y}, init={"mu": 0.3, "phi": 0.7, "step": 0.6}, max_iter=0)
    check_against(np.log(density.sum() * 0.02), fit)


def test_the_weights_of_rows_scale_the_estimate_and_its_error():
    y, (nodes, log_weight) = np.array([[0, 2, 1, 3], [4, 1, 0, 2], [1, 1, 5, 0]]), standard_grid(4, 14)
    init = {"mu": np.full(4, 0.3), "cov": 0.2 * np.eye(4) + 0.1}
    rates = np.exp(0.3 + np.linalg.cholesky(init["cov"]) @ nodes)
    truth = special.logsumexp(log_weight + stats.poisson.logpmf(y[..., None], rates).sum(1), 1).sum()
    once, often = (compiled(VECTORS).fit({"y": y}, weights=np.full(3, w), init=init, max_iter=0) for w in (1, 50))
    check_against(truth, once)
    assert (often.loglik, often.loglik_error) == pytest.approx((50 * once.loglik, 50 * once.loglik_error))


def test_a_start_far_in_an_exponential_tail_leaves_no_trace():
    law = "distribution Extreme(x | m, s) on real = -log(s) - (x - m) / s - exp(-(x - m) / s)\n"
    model, data = compiled(law + NORMAL.replace("Normal(eta", "Extreme(eta")), crossed_data(300, 20, 12)
    searched, near = model.fit(data), model.fit(data, init={**TRUTH, "sigma": 1.0})
    assert searched.bound == pytest.approx(near.bound, abs=1e-2)


@pytest.mark.parametrize("accelerate", [True, False])
def test_the_bound_never_falls(accelerate):
    fit = compiled(BINARY).fit(crossed_data(300, 25, 12, True), accelerate=accelerate, max_iter=25, restarts=1)
    assert len(fit.trace) > 5 and (np.diff(fit.trace) > -1e-9).all()
