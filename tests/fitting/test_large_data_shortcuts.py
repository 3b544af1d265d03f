"""Nodes that units share, and differences to one side, against sums on a fine grid and known formulas."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import emdsl

ROWS, ITEMS = 700, 12
GRID, SPACING = np.linspace(-12, 12, 601, retstep=True)
ANSWERS = """
dim N, Item
dim K = 2
input x[N] : real
param a[Item], d[Item], b : real
{}
for i in N:
    {}
    for j in Item:
        observed y[i, j] ~ Bernoulli(sigmoid(a[j] * t[i] + d[j]))
"""
# More declarations, the latent's statements, the values of the further parameters, and its log density given x.
ABILITIES = {
    "regression": ("", "latent t[i] ~ Normal(b * x[i], 1)", {}, lambda t, x: stats.norm.logpdf(t, 0.4 * x)),
    "mixture": (
        "param w[K] : simplex\nparam m[K] : real",
        "latent z[i] ~ Categorical(w)\n    latent t[i] ~ Normal(m[z[i]] + b * x[i], 1)",
        {"w": [0.3, 0.7], "m": [-1.0, 0.5]},
        lambda t, x: np.log(0.3 * stats.norm.pdf(t, 0.4 * x - 1) + 0.7 * stats.norm.pdf(t, 0.4 * x + 0.5)),
    ),
}


@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize("ability", ABILITIES)
def test_shared_nodes_give_the_likelihood_and_the_posterior(ability, gaps):
    declarations, statements, more, log_prior = ABILITIES[ability]
    rng = np.random.default_rng(0)
    a, d, x = rng.uniform(0.5, 2, ITEMS), rng.normal(size=ITEMS), rng.normal(size=ROWS)
    y = 1.0 * (rng.random((ROWS, ITEMS)) < special.expit(a * rng.normal(0.4 * x)[:, None] + d))
    y[rng.random(y.shape) < gaps] = np.nan
    model, data = emdsl.loads(ANSWERS.format(declarations, statements)), {"x": x, "y": y}
    fit = model.fit(data, init={"a": a, "d": d, "b": 0.4} | more, max_iter=0)

    logit = a[:, None] * GRID + d[:, None]
    answers = (y == 1) @ special.log_expit(logit) + (y == 0) @ special.log_expit(-logit)
    joint = answers + log_prior(GRID, x[:, None])
    each, r = special.logsumexp(joint, 1) + np.log(SPACING), special.softmax(joint, 1)
    assert_allclose(fit.loglik, each.sum(), atol=1e-6, rtol=0)
    assert_allclose(fit.score(data, each=True), each, atol=1e-7, rtol=0)
    assert_allclose(fit.posterior(data)["t"], r @ GRID, atol=1e-6)
    assert_allclose(fit.posterior_sd(data)["t"] ** 2, r @ GRID**2 - (r @ GRID) ** 2, atol=1e-6)


def test_shared_nodes_reach_the_maximum_for_groups():
    rng = np.random.default_rng(1)
    group, period = np.divmod(np.arange(1800), 3)
    y = rng.binomial(6, special.expit(np.array([-1, 0, 0.5])[period] + rng.normal(0, 0.7, 600)[group]))
    fit = emdsl.loads("""
dim N, G, Period
input group[N] : G
input period[N] : Period
param level[Period] : real
param tau : positive
for g in G:
    latent u[g] ~ Normal(0, tau)
for i in N:
    observed y[i] ~ Binomial(6, sigmoid(level[period[i]] + u[group[i]]))
""").fit({"group": group, "period": period, "y": y})

    def loglik(theta):
        table = stats.binom.logpmf(np.arange(7)[:, None, None], 6, special.expit(theta[:3, None] + GRID))
        joint = table[y, period].reshape(600, 3, -1).sum(1) + stats.norm.logpdf(GRID, 0, theta[3])
        return (special.logsumexp(joint, 1) + np.log(SPACING)).sum()

    best = np.append(fit.params["level"], fit.params["tau"])
    assert_allclose(fit.loglik, loglik(best), atol=1e-6, rtol=0)
    assert_allclose([(loglik(best + h) - loglik(best - h)) / 2e-5 for h in 1e-5 * np.eye(4)], 0, atol=0.01)


@pytest.mark.parametrize("correlation", [0.0, 0.995, 0.99999])
def test_errors_on_large_data_with_alike_inputs_and_a_rare_one(correlation):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(80_000, 4))
    x[:, 0], x[:, 3] = 1.0, np.arange(len(x)) < 5
    x[:, 2] = correlation * x[:, 1] + np.sqrt(1 - correlation**2) * x[:, 2]
    fit = emdsl.loads("""
dim N, P
input x[N, P] : real
param b[P] : real
for i in N:
    observed y[i] ~ Poisson(exp(sum(b[p] * x[i, p] for p in P)))
""").fit({"x": x, "y": rng.poisson(np.exp(x @ [0.5, 0.3, -0.2, 0.4]))})
    information = (x.T * np.exp(x @ fit.params["b"])) @ x
    assert_allclose(fit.stderr()["b"], np.sqrt(np.diag(np.linalg.inv(information))), rtol=5e-4)


@pytest.mark.parametrize("rows", [301, 5000, 150_000])
@pytest.mark.parametrize("seed", range(3))
def test_a_kink_at_the_maximum_leaves_no_errors(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    model = emdsl.loads("""
dim N
input x[N] : real
param a, b : real
param s : positive
for i in N:
    observed y[i] ~ Laplace(a + b * x[i], s)
""")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # only a small fit looks at its curvature
        errors = model.fit({"x": x, "y": x + rng.laplace(size=rows)}).stderr()
    assert np.isnan([errors["a"], errors["b"]]).all()
