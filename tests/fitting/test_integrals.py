"""Models that need quadrature, against dense sums and exact moments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import emdsl

normal = stats.norm.logpdf
GRID, STEP = np.linspace(-8, 8, 321, retstep=True)
LOG_PRIOR = normal(GRID) + np.log(STEP)


def at(text, data, **params):
    return emdsl.loads(text).fit(data, init=params, max_iter=0)


def assert_at_maximum(fit, loglik):
    assert_allclose(fit.loglik, loglik(**fit.params), atol=1e-4)
    draw = np.random.default_rng(0)
    move = {name: 1e-4 * draw.normal(size=np.shape(value)) for name, value in fit.params.items()}
    ahead, behind = (loglik(**{name: fit.params[name] + by * move[name] for name in move}) for by in (1, -1))
    assert abs(ahead - behind) / 2e-4 < 0.02


BIFACTOR = """
dim N, J
dim S = 5
input part[J] : S
param a, b, d[J] : real
for i in N:
    for s in S:
        latent u[i, s] ~ Normal(0, 1)
    latent theta[i] ~ Normal(0, 1)
    for j in J:
        observed y[i, j] ~ Bernoulli(sigmoid(d[j] + a * theta[i] + b * u[i, part[j]]))
"""


@pytest.mark.parametrize("rows", [20, 300])
def test_a_bifactor_model_with_five_specific_factors(rows):
    draw, part = np.random.default_rng(0), np.arange(15) % 5
    y = draw.random((rows, 15)) < special.expit(draw.normal(size=(rows, 1)) + draw.normal(size=(rows, 5))[:, part])
    grid, log_prior = GRID[::8], LOG_PRIOR[::8] + np.log(8)

    def joint(a, b, d):
        eta = d + a * grid[:, None, None] + b * grid[:, None]
        parts = [(eta * (part == s)) @ y.T - np.logaddexp(0, eta[..., part == s]).sum(-1)[..., None] for s in range(5)]
        return np.array(parts) + log_prior[:, None]  # [part, theta, u, row]

    def general(**params):
        return special.logsumexp(joint(**params), 2).sum(0) + log_prior[:, None]

    data, params = {"y": y, "part": part}, dict(a=1.0, b=0.8, d=np.zeros(15))
    if rows > 100:
        fit = emdsl.loads(BIFACTOR).fit(data, init=params)
        assert_at_maximum(fit, lambda **params: special.logsumexp(general(**params), 0).sum())
    else:
        given, theta = special.softmax(joint(**params), 2), special.softmax(general(**params), 0)
        means = np.einsum("stun,tn,u->ns", given, theta, grid)
        assert_allclose(at(BIFACTOR, data, **params).posterior(data)["u"], means, atol=1e-6)


CELLS = """
dim N, G, C
input g[N] : G
input c[N] : C
param tau, omega : positive
for h in G:
    latent u[h] ~ Normal(0, tau)
    for k in C:
        latent v[h, k] ~ %s
for i in N:
    observed y[i] ~ %s
"""


def nested_sum(log_density, g, c, log_prior_v=LOG_PRIOR):
    """`log_density(row)` is on the grids of u and of v."""
    total = 0.0
    for h in np.unique(g):
        cells = [sum(map(log_density, np.flatnonzero((g == h) & (c == k)))) for k in np.unique(c[g == h])]
        total += special.logsumexp(sum(special.logsumexp(cell + log_prior_v, 1) for cell in cells) + LOG_PRIOR)
    return total


def test_cells_within_groups():
    draw = np.random.default_rng(1)
    g, c = draw.integers(8, size=60), draw.integers(5, size=60)
    y = draw.poisson(np.exp(draw.normal(size=8)[g] + 0.7 * draw.normal(size=(8, 5))[g, c]))
    fit = emdsl.loads(CELLS % ("Normal(0, omega)", "Poisson(exp(u[g[i]] + v[g[i], c[i]]))")).fit(dict(g=g, c=c, y=y))

    def loglik(tau, omega):
        eta = tau * GRID[:, None] + omega * GRID
        rate = np.exp(eta)
        return nested_sum(lambda i: y[i] * eta - rate, g, c) - special.gammaln(y + 1).sum()

    assert_at_maximum(fit, loglik)


def test_cells_that_an_exact_rule_takes_one_by_one():
    g, c, y = np.repeat([0, 1], 5), np.tile(np.arange(5), 2), np.array([0, 1, 4, 2, 0, 7, 3, 9, 5, 1])
    text = CELLS % ("Gamma(omega, omega)", "Poisson(exp(u[g[i]]) * v[g[i], c[i]])")
    rows = stats.nbinom.logpmf(y[:, None], 2, 2 / (2 + np.exp(GRID)))
    truth = special.logsumexp(rows.reshape(2, 5, -1).sum(1) + LOG_PRIOR, 1).sum()
    assert_allclose(at(text, dict(g=g, c=c, y=y), tau=1, omega=2).loglik, truth, atol=1e-5)


@pytest.mark.parametrize(
    ("mean", "function"),
    [
        ("u[g[i]]^2 + exp(v[g[i], c[i]])", lambda u, v: u**2 + np.exp(v)),
        ("u[g[i]] + v[g[i], c[i]]^2", lambda u, v: u + v**2),
    ],
)
def test_several_peaks_at_nested_levels(mean, function):
    g, c, y = np.repeat([0, 1], 4), np.tile([0, 0, 1, 1], 2), np.array([3.1, 2.9, 4.2, 4.0, 1.0, 1.3, 5.1, 4.9])
    fit = at(CELLS % ("Normal(0, omega)", f"Normal({mean}, 0.3)"), dict(g=g, c=c, y=y), tau=0.8, omega=0.5)
    means = function(0.8 * GRID[:, None], 0.5 * GRID)
    assert_allclose(fit.loglik, nested_sum(lambda i: normal(y[i], means, 0.3), g, c), atol=1e-4)


UNSEEN = """
dim N
param k : positive
for i in N:
    %s
    observed t[i] between 0 and inf
    observed y[i] ~ Normal(k, 1)
"""
FRAILTY = "latent w[i] ~ Gamma(k, 1)\n    latent t[i] ~ %s"


@pytest.mark.parametrize(
    ("draws", "k", "mean", "sd"),
    [
        ("latent t[i] ~ StudentT(k, 0, 1)", 1.0, np.inf, np.inf),
        ("latent t[i] ~ StudentT(k, 0, 1)", 2.0, 2**0.5, np.inf),
        ("latent t[i] ~ StudentT(k, 0, 1)", 4.0, 1.0, 1.0),
        ("latent t[i] ~ InverseGamma(k, 1)", 0.9, np.inf, np.inf),
        ("latent t[i] ~ InverseGamma(k, 1)", 1.5, 2.0, np.inf),
        (FRAILTY % "Exponential(w[i])", 0.7, np.inf, np.inf),
        (FRAILTY % "Exponential(w[i])", 1.5, 2.0, np.inf),
        (FRAILTY % "Exponential(w[i])", 3.0, 0.5, 0.75**0.5),
        (FRAILTY % "LogNormal(w[i], 1)", 2.0, np.inf, np.inf),
        ("latent w[i] ~ Beta(k, 2)\n    latent t[i] ~ Geometric(w[i])", 0.8, np.inf, np.inf),
        ("latent w[i] ~ Beta(k, 2)\n    latent t[i] ~ Geometric(w[i])", 1.9, 2 / 0.9, np.inf),
        ("latent t[i] ~ Poisson(k)", 1e-35, 1e-35, 1e-35**0.5),
    ],
)
def test_a_moment_is_a_number_only_if_it_is_finite(draws, k, mean, sd):
    data = {"y": [0.5, 1.5]}
    fit = at(UNSEEN % draws, data, k=k)
    for found, truth in ((fit.posterior(data)["t"], mean), (fit.posterior_sd(data)["t"], sd)):
        assert_allclose(np.where(np.isfinite(found), found, np.inf), truth, rtol=1e-4)


def truncated_counts(size, mean):
    masses = stats.nbinom.pmf(np.arange(5)[:, None], size, size / (size + mean))
    return np.log([masses[0] / masses.sum(0), masses[1] / masses[1:].sum(0)])


@pytest.mark.parametrize(
    ("prior", "law", "arguments", "log_likelihood"),
    [
        ("Normal(a, 2.8)", stats.norm(-0.8, 2.8), "2^u[i], 1", lambda u: truncated_counts(2**u, 1)),
        (
            "Laplace(a, 1)",
            stats.laplace(-0.8),
            "2, log(1 + exp(u[i] + a))",
            lambda u: truncated_counts(2, np.logaddexp(1e-14, u - 0.8)),
        ),
    ],
)
def test_rounding_noise_far_out_is_no_peak(prior, law, arguments, log_likelihood):
    text = (
        f"dim N\ninput x[N] : count\nparam a : real\nfor i in N:\n    latent u[i] ~ {prior}\n"
        f"    observed y[i] ~ Truncated(NegativeBinomial({arguments}), x[i], 4)\n"
    )
    data, (u, step) = {"x": [0, 1], "y": [0, 1]}, np.linspace(-22.8, 21.2, 8801, retstep=True)
    joint, fit = log_likelihood(u) + law.logpdf(u) + np.log(step), at(text, data, a=-0.8)
    assert_allclose(fit.loglik, special.logsumexp(joint, 1).sum(), atol=2e-5)
    assert_allclose(fit.posterior(data)["u"], special.softmax(joint, 1) @ u, atol=2e-4)
