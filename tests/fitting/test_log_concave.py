"""Integrals that the compiler proves log-concave take few nodes, and must be as right as any."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import emdsl
from emdsl.compiler import compile_source
from emdsl.runtime.kernels.inference import Inference, finite_posterior
from emdsl.runtime.kernels.node_memory import NodeMemory
from emdsl.runtime.kernels.quadrature.scalar import quadrature_nodes

MIXED = """dim N, G
input g[N] : G
param a : real
param tau : positive
for j in G:
    latent u[j] ~ {}
for i in N:
    let eta = a + u[g[i]]
    observed y[i] ~ {}
"""
NORMAL = "Normal(0, tau)"
NESTED = """dim N, G
dim Cell = 2
input g[N] : G
input c[N] : Cell
param a : real
param tau, omega : positive
for j in G:
    latent u[j] ~ Normal(0, tau)
    for k in Cell:
        latent v[j, k] ~ Normal(0, omega)
for i in N:
    observed y[i] ~ Binomial(6, sigmoid(a + u[g[i]] + v[g[i], c[i]]))
"""


def proved(text):
    """For each integral of the E-step, whether it is known to be log-concave."""
    calls = compile_source(text, "model.em").split("= quadrature_nodes(")[1:]
    return {"concave=True" in call.split("  # ")[0] for call in calls}


@pytest.mark.parametrize(
    ("prior", "outcome", "concave"),
    [
        (NORMAL, "Binomial(5, sigmoid(eta))", True),
        (NORMAL, "Bernoulli(1 - exp(-exp(eta)))", True),
        (NORMAL, "Weibull(2, exp(eta))", True),
        (NORMAL, "Categorical(softmax([0, 1, 2] * eta))", True),
        (NORMAL, "Bernoulli(0.2 + 0.8 * sigmoid(eta))", False),
        (NORMAL, "Poisson(1 + exp(eta))", False),
        (NORMAL, "Poisson(exp(eta^2))", False),
        (NORMAL, "Normal(exp(eta), 1)", False),
        (NORMAL, "StudentT(3, eta, 1)", False),
        ("StudentT(3, 0, tau)", "Poisson(exp(eta))", False),
    ],
)
def test_the_proof(prior, outcome, concave):
    assert proved(MIXED.format(prior, outcome)) == {concave}


def test_an_outer_integral_is_concave_only_if_the_joint_is():
    assert proved(NESTED) == {True}
    assert proved(NESTED.replace("u[g[i]] + v", "u[g[i]] * v")) == {True, False}


def test_nodes_follow_posteriors_that_move_and_change_shape():
    memory, grid = NodeMemory(1 << 20, 0), np.linspace(-40, 40, 16_001)[:, None]
    infer, ones = Inference(memory=memory), np.arange(7.0)

    def log_integral(log_density):
        x, log_weight = quadrature_nodes(infer, log_density, (7,), -np.inf, np.inf, name="u", concave=True)
        return finite_posterior(infer, "u", log_density(x) + log_weight)[1], len(x)

    counts = []
    for centre, sd, steepness in [(0, 0.2, 1), (0.1, 0.3, 1), (5, 1, 1), (-20, 0.05, 1), (0, 3, 40), (0, 0.2, 1)]:

        def log_density(x, centre=centre, sd=sd, steepness=steepness):
            return stats.norm.logpdf(x, centre, sd) + ones * steepness * x - 6 * np.logaddexp(0, steepness * x)

        with np.errstate(all="ignore"):
            found, count = memory.e_step(lambda: log_integral(log_density))
        expected = special.logsumexp(log_density(grid), 0) + np.log(0.005)
        assert_allclose(found, expected, atol=2e-3 if steepness > 1 else 1e-6)  # a wall needs a higher level
        counts.append(count)
    assert max(counts[0], counts[-1]) <= 8


@pytest.mark.parametrize(("tau", "omega"), [(0.5, 0.4), (3.0, 2.5)])
def test_a_nested_fit_is_at_the_exact_maximum(tau, omega):
    rng = np.random.default_rng(0)
    y = rng.binomial(6, special.expit(rng.normal(0.3, tau, (40, 1)) + rng.normal(0, omega, (40, 2))))
    data = {"g": np.repeat(np.arange(40), 2), "c": np.tile([0, 1], 40), "y": y.ravel()}
    z = np.linspace(-7, 7, 141)
    weight = stats.norm.pdf(z) * (z[1] - z[0])

    def masses(a, tau, omega):
        chance = special.expit(a + tau * z[:, None] + omega * z)
        return (stats.binom.pmf(np.arange(7)[:, None, None], 6, chance) @ weight)[y].prod(1) * weight

    fit = emdsl.loads(NESTED).fit(data)
    best = np.array([fit.params[name] for name in ("a", "tau", "omega")])
    assert fit.converged and not fit.warnings
    assert fit.loglik == pytest.approx(np.log(masses(*best).sum(1)).sum(), abs=1e-5)
    steps = np.concatenate([np.eye(3), -np.eye(3)]) * 0.01
    assert max(np.log(masses(*best + step).sum(1)).sum() for step in steps) < fit.loglik
    assert_allclose(fit.posterior(data)["u"], best[1] * masses(*best) @ z / masses(*best).sum(1), atol=1e-4)


@pytest.mark.parametrize("k", [0.05, 2.0])
def test_a_frailty_is_concave_in_its_logarithm(k):
    text = """dim N
param k : positive
for i in N:
    latent w[i] ~ Gamma(k, k)
    observed t[i] ~ Weibull(1.5, w[i])
"""
    t, u = np.array([1e-3, 0.4, 1.0, 30.0]), np.linspace(-25, 12, 20_001)[:, None]
    heights = stats.gamma.logpdf(np.exp(u), k, scale=1 / k) + u + stats.weibull_min.logpdf(t, 1.5, scale=np.exp(u))
    expected = special.logsumexp(heights, 0, b=u[1, 0] - u[0, 0]).sum()
    assert "concave_in_log=True" in compile_source(text, "model.em")
    assert emdsl.loads(text).fit({"t": t}, fixed={"k": k}).loglik == pytest.approx(expected, abs=1e-5)
