"""Priors whose density has no bound, against the modes that algebra or a scalar search gives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import emdsl

COUNTS = """
dim N
dim K = 4
param w[K] : simplex
prior w ~ Dirichlet(0.5)
for i in N:
    observed y[i] ~ Categorical(w)
"""
MIXTURE = """
dim N
param w : unit
param m : real
param s : positive
prior w ~ Beta(0.7, 2)
for i in N:
    latent z[i] ~ Bernoulli(w)
    observed y[i] ~ Normal(m + 3 * z[i], s)
"""
GROUPS = """
dim N, G
input g[N] : G
param m : real
param s, t : positive
prior t ~ Gamma(0.001, 0.001)
for j in G:
    latent u[j] ~ Normal(m, t)
for i in N:
    observed y[i] ~ Normal(u[g[i]], s)
"""
SHRUNKEN = """
dim N, G
input g[N] : G
param b[G] : real
param s, t : positive
prior b ~ Normal(0, t)
for i in N:
    observed y[i] ~ Normal(b[g[i]], s)
"""
GROUP = np.repeat(np.arange(30), 5)


def grouped(spread, unit=1.0):
    rng = np.random.default_rng(3)
    noise = rng.normal(size=(30, 5))
    return unit * (noise - noise.mean(1, keepdims=True) / 2 + spread * rng.normal(size=(30, 1))).ravel()


@pytest.mark.parametrize("accelerate", [True, False])
def test_a_label_that_is_never_seen_has_probability_0(accelerate):
    fit = emdsl.loads(COUNTS).fit({"y": np.repeat([0, 1, 2], [5, 10, 20])}, accelerate=accelerate)
    shares = np.array([4.5, 9.5, 19.5, 0]) / 33.5
    assert fit.converged and any("infinite on that edge" in text for text in fit.warnings)
    assert_allclose(fit.params["w"], shares, atol=1e-6)
    assert_allclose(fit.stderr()["w"], np.r_[np.sqrt(shares * (1 - shares) / 33.5)[:3], np.nan], rtol=1e-3)


def test_a_component_that_the_data_do_not_need_is_dropped():
    y = np.random.default_rng(0).uniform(-1, 1, 200)
    fit = emdsl.loads(MIXTURE).fit({"y": y})
    assert fit.converged and fit.params["w"] == 0
    assert_allclose([fit.params["m"], fit.stderr()["m"]], [y.mean(), y.std() / 200**0.5], atol=1e-5)


def test_a_scale_at_its_pole_does_not_pin_the_mean():
    fit = emdsl.loads(GROUPS).fit({"y": 3 + (y := grouped(0.0)), "g": GROUP})
    assert fit.converged and "domain of t" in fit.warnings[0] and np.isnan(fit.stderr()["t"])
    assert_allclose([fit.params["m"], fit.stderr()["m"]], [3 + y.mean(), y.std() / 150**0.5], atol=1e-4)


@pytest.mark.parametrize("unit", [0.01, 1, 100])
def test_a_maximum_inside_is_preferred_to_a_scale_of_0(unit):
    y = grouped(0.7, unit)

    def loss(logs):
        s, t = unit * np.exp(logs)
        law = stats.multivariate_normal(np.full(5, y.mean()), s**2 * np.eye(5) + t**2)
        return -law.logpdf(y.reshape(30, 5)).sum() - stats.gamma.logpdf(t, 0.001, scale=1000)

    fit = emdsl.loads(GROUPS).fit({"y": y, "g": GROUP})
    assert not fit.warnings
    assert fit.objective == pytest.approx(-optimize.minimize(loss, [0, 0]).fun, abs=1e-5)


def test_a_prior_that_closes_in_on_its_effects_is_refused():
    with pytest.raises(emdsl.FitError, match="prior's density grows without bound as t collapses"):
        emdsl.loads(SHRUNKEN).fit({"y": grouped(0.0), "g": GROUP})
    assert emdsl.loads(SHRUNKEN).fit({"y": grouped(3.0), "g": GROUP}).params["t"] > 2


def test_a_word_seen_once_keeps_a_topic_under_a_sparse_prior():
    model = emdsl.loads(
        "dim N, D, V\ndim K = 3\ninput d[N] : D\nparam t[D, K], b[K, V] : simplex\nprior b ~ Dirichlet(0.1)\n"
        "for i in N:\n    latent z[i] ~ Categorical(t[d[i]])\n    observed y[i] ~ Categorical(b[z[i]])\n"
    )
    rng, d = np.random.default_rng(0), np.repeat(np.arange(30), 40)
    chances = (rng.dirichlet([0.1] * 3, 30) @ rng.dirichlet([0.1] * 300, 3))[d]
    words = (chances.cumsum(1) < rng.random((len(d), 1))).sum(1)
    fit = model.fit({"d": d, "y": words}, restarts=4)
    assert fit.converged and (np.bincount(words) == 1).any() and (fit.params["b"] == 0).mean() > 0.3
    assert fit.loglik > np.log(chances[np.arange(len(d)), words]).sum()
