"""A narrow peak on the side of a far wider one, where only the model's text can say that it lies."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import emdsl

normal = stats.norm.logpdf
RNG = np.random.default_rng(0)
GROUPS = RNG.permutation(np.repeat(np.arange(12), np.arange(12) % 4 + 1))
Y = RNG.normal(0, 3, len(GROUPS))
CONTAMINATED = """dim N, G
dim K = 2
input g[N] : G
param tau, s[K] : positive
param w[K] : simplex
for j in G:
    latent u[j] ~ Normal(0, tau)
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ Normal(1 + 2 * u[g[i]], s[z[i]])
"""
SPIKE_AND_SLAB = """dim N
param m : real
param s : positive
distribution Mixed(x | m, s) on real = log(0.3 * exp(-((x - m) / s)^2 / 2) / s + 0.7 * exp(-x^2 / 18) / 3)
for i in N:
    latent x[i] ~ Mixed(m, s)
    observed y[i] ~ Normal(x[i], 2)
"""


def around(centres, width):
    """Nodes and log weights of the trapezoid rule, fine near each centre."""
    near = np.add.outer(centres, width * np.linspace(-12, 12, 241))
    x = np.unique(np.concatenate([np.linspace(-30, 30, 6001), near.ravel()]))
    return x, np.log(np.gradient(x))


@pytest.mark.parametrize("narrow", [1e-2, 1e-4])
def test_a_precise_reading_among_a_group_of_rough_ones(narrow):
    expected = 0.0
    for group in range(12):
        y = Y[group == GROUPS]
        u, log_weight = around((y - 1) / 2, narrow)
        rows = [np.log(w) + normal(y[:, None], 1 + 2 * u, s) for w, s in ((0.2, narrow), (0.8, 8))]
        expected += special.logsumexp(np.logaddexp(*rows).sum(0) + normal(u, 0, 2) + log_weight)
    values = {"tau": 2, "s": [narrow, 8], "w": [0.2, 0.8]}
    fit = emdsl.loads(CONTAMINATED).fit({"g": GROUPS, "y": Y}, init=values, max_iter=0)
    assert fit.loglik == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("rows", [20, 300])
def test_a_spike_in_the_prior(rows):
    y, (x, log_weight) = np.random.default_rng(1).normal(0, 4, rows), around([1.37], 1e-3)
    prior = np.logaddexp(np.log(0.3) + normal(x, 1.37, 1e-3), np.log(0.7) + normal(x, 0, 3))
    expected = special.logsumexp(normal(y[:, None], x, 2) + prior + log_weight, 1).sum()
    fit = emdsl.loads(SPIKE_AND_SLAB).fit({"y": y}, init={"m": 1.37, "s": 1e-3}, max_iter=0)
    assert fit.loglik == pytest.approx(expected, abs=1e-4)


MIXED = """dim N, G
input g[N] : G
param s : positive
for j in G:
    latent u[j] ~ Normal(0, 1.5)
for i in N:
    latent z[i] ~ Bernoulli(0.3)
    observed y[i] ~ {} if z[i] else Gamma(2, 1)
"""
NARROW_LAWS = {
    "Normal(u[g[i]]^2, s)": lambda y, u: normal(y, u * u, 0.003),
    "Gamma(1 / s^2, exp(-u[g[i]]) / s^2)": lambda y, u: stats.gamma.logpdf(y, 0.003**-2, scale=np.exp(u) * 0.003**2),
}


@pytest.mark.parametrize("law", NARROW_LAWS)
def test_a_spike_that_is_no_square_of_a_linear_form(law):
    g, y, u = GROUPS[GROUPS < 4], 0.3 + abs(Y[GROUPS < 4]) / 2, np.linspace(-9, 9, 60_001)
    narrow, wide = NARROW_LAWS[law](y[:, None], u), stats.gamma.logpdf(y[:, None], 2)
    rows = np.logaddexp(np.log(0.3) + narrow, np.log(0.7) + wide)
    expected = sum(special.logsumexp(rows[g == j].sum(0) + normal(u, 0, 1.5), b=u[1] - u[0]) for j in range(4))
    fit = emdsl.loads(MIXED.format(law)).fit({"g": g, "y": y}, init={"s": 0.003}, max_iter=0)
    assert fit.loglik == pytest.approx(expected, abs=1e-5)


def test_narrow_ridges_that_cross_in_a_vector():
    x, y = np.array([[1, -1.0], [1, 0.5], [1, 2]]), np.array([1.5, -0.4, 2.0])
    model = emdsl.loads("""dim N, G
dim P = 2
input g[N] : G
input x[N, P] : real
param s : positive
for j in G:
    latent u[j] ~ MvNormal([0, 0], [[1, 0], [0, 1]])
for i in N:
    latent z[i] ~ Bernoulli(0.3)
    observed y[i] ~ Normal(x[i] @ u[g[i]], s if z[i] else 3)
""")
    expected = special.logsumexp(
        [
            np.log(np.where(z, 0.3, 0.7)).sum()
            + stats.multivariate_normal.logpdf(y, cov=x @ x.T + np.diag(np.where(z, 1e-6, 9)))
            for z in itertools.product((0, 1), repeat=3)
        ]
    )
    fit = model.fit({"g": [0, 0, 0], "x": x, "y": y}, fixed={"s": 1e-3}, max_iter=0)
    assert fit.loglik == pytest.approx(expected, abs=1e-5)


def test_a_narrow_ridge_that_bends_through_a_triple():
    model = emdsl.loads("""dim N
dim P = 3
param a : real
for i in N:
    latent u[i] ~ MvNormal([0, 0, 0], [[1, 0, 0], [0, 0.25, 0], [0, 0, 0.25]])
    observed y[i] ~ Normal(a + u[i, 0] + 0.6 * u[i, 1]^2 + sin(u[i, 2]), 0.03)
""")
    y, (z, weights) = np.array([-0.7, 1.6]), np.polynomial.hermite_e.hermegauss(60)
    means = 0.2 + 0.6 * (z[:, None] / 2) ** 2 + np.sin(z / 2)
    densities = stats.norm.pdf(y[:, None, None], means, np.hypot(1, 0.03)) @ weights @ weights / (2 * np.pi)
    fit = model.fit({"y": y}, init={"a": 0.2}, max_iter=0)
    assert fit.loglik == pytest.approx(np.log(densities).sum(), abs=1e-5)


@pytest.mark.parametrize(
    ("law", "truth"),
    [("Normal(", stats.norm), ("StudentT(4, ", stats.t(4)), ("Logistic(", stats.logistic)],
    ids=["normal", "student", "logistic"],
)
def test_a_scale_that_is_tiny_where_the_residual_is_0(law, truth):
    model = emdsl.loads(f"""dim N
param a : real
distribution Logistic(x | m, s) on real = -(x - m) / s - log(s) - 2 * log(1 + exp(-(x - m) / s))
for i in N:
    latent u[i] ~ StudentT(6, 0, 4)
    observed y[i] ~ {law}u[i], log(1 + exp(u[i] + a)))
""")
    y, gaps = np.array([-11.5, -8, -3, 2]), np.geomspace(1e-9, 25, 20_000)
    u = y[:, None] + np.r_[-gaps[::-1], gaps, np.arange(25.1, 300, 0.1)]
    scale = np.logaddexp(0, u - 0.8)
    density = stats.t.pdf(u, 6, 0, 4) * truth.pdf((y[:, None] - u) / scale) / scale
    fit = model.fit({"y": y}, init={"a": -0.8}, max_iter=0)
    assert fit.loglik == pytest.approx(np.log(np.trapezoid(density, u)).sum(), abs=1e-4)
