"""Features that work alone and must work together. The random models found each of these."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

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


def test_a_prior_beside_a_probability_for_each_row():
    y = np.array([1, 0, 1])
    fit = emdsl.loads("""
dim N
dim K = 2
param w[N, K] : simplex
prior w ~ Dirichlet(2)
for i in N:
    observed y[i] ~ Categorical(w[i])
""").fit({"y": y})
    assert_allclose(fit.params["w"][:, 1], (1 + y) / 3)


def test_a_truncated_observation_can_follow_its_previous_step():
    y = np.array([0.5, 1.2, 0.3, 2.0, 1.1])
    fit = emdsl.loads("""
dim T
param a : real
for t in T:
    observed y[t] ~ Truncated(Normal(a * y[t-1], 1), 0, inf) initially Exponential(1)
""").fit({"y": y})
    mean = fit.params["a"] * y[:-1]
    assert_allclose(fit.loglik, stats.truncnorm.logpdf(y[1:], -mean, np.inf, mean).sum() - y[0])


def test_a_threshold_on_the_latent_of_a_group():
    g, y = np.array([0, 1, 0, 1, 2, 2]), np.array([4, 0, 6, 1, 2, 3])
    fit = emdsl.loads("""
dim N, G
input g[N] : G
param m : real
for h in G:
    latent u[h] ~ Normal(m, 1)
for i in N:
    observed y[i] ~ Poisson(4 if u[g[i]] > 0.5 else 1)
""").fit({"g": g, "y": y})
    above = stats.norm.sf(0.5, fit.params["m"])
    high, low = (np.exp(np.bincount(g, stats.poisson.logpmf(y, rate))) for rate in (4, 1))
    assert_allclose(fit.loglik, np.log(above * high + (1 - above) * low).sum())


@pytest.mark.parametrize("centre", [-900, -2, 0.2, 3])
@pytest.mark.parametrize("high", ["1.5", "inf"])
def test_a_truncated_laplace_is_normalised(centre, high):
    model = emdsl.loads(
        f"dim N\nparam m : real\nfor i in N:\n    observed y[i] ~ Truncated(Laplace(m, 0.7), -1, {high})\n"
    )
    fit = model.fit({"y": [0.4]}, init={"m": centre}, max_iter=0)
    law = stats.laplace(max(centre, -1), 0.7)  # beyond the bound, the centre makes no difference
    assert_allclose(fit.loglik, law.logpdf(0.4) - np.log(law.sf(-1) - law.sf(float(high))))


def test_observed_covariances():
    y = stats.invwishart.rvs(7, np.eye(2), size=6, random_state=0)
    fit = emdsl.loads("""
dim N
dim D = 2
param S[D, D] : covariance
for i in N:
    observed y[i] ~ InverseWishart(7, S)
""").fit({"y": y})
    assert_allclose(fit.params["S"], 7 * np.linalg.inv(np.linalg.inv(y).mean(0)), rtol=1e-4)


@pytest.mark.parametrize(
    ("hidden", "use"), [("Multinomial(w)", "u[i, 0] + S[0, 0]"), ("InverseWishart(5, S)", "u[i, 0, 0] + w[0]")]
)
def test_hidden_arrays_that_no_rule_covers_are_refused_at_their_line(hidden, use):
    with pytest.raises(ValueError, match=r"^<model>:6:\d+: "):
        emdsl.loads(f"""dim N
dim D = 2
param w[D] : simplex
param S[D, D] : covariance
for i in N:
    latent u[i] ~ {hidden}
    observed y[i] ~ Normal({use}, 1)
""")


def test_a_uniform_latent_is_integrated_with_its_child():
    y = np.array([0, 3, 1, 7])
    fit = emdsl.loads("""
dim N
param r : positive
for i in N:
    latent u[i] ~ Uniform(1, 3)
    observed y[i] ~ Poisson(r * u[i])
""").fit({"y": y})
    r = fit.params["r"]
    assert_allclose(fit.loglik, np.log((stats.poisson.cdf(y, r) - stats.poisson.cdf(y, 3 * r)) / (2 * r)).sum())


def test_a_truncated_count_with_a_rate_for_each_row():
    y, rate = np.array([1, 3, 2]), np.array([0.5, 1.0, 2.0])
    model = emdsl.loads(
        "dim N\nparam r[N] : positive\nfor i in N:\n    observed y[i] ~ Truncated(Poisson(r[i]), 1, 4)\n"
    )
    law = stats.poisson(rate)
    expected = law.logpmf(y) - np.log(law.cdf(4) - law.cdf(0))
    assert_allclose(model.fit({"y": y}, init={"r": rate}, max_iter=0).loglik, expected.sum())


def test_a_latent_can_choose_between_supports():
    model = emdsl.loads("""
dim N
input x[N] : binary
param s : positive
for i in N:
    latent u[i] ~ Normal(-1, s) if x[i] else Weibull(1.5, s)
    observed y[i] ~ Bernoulli(sigmoid(u[i]))
""")
    fit = model.fit({"x": [0, 1], "y": [1, 1]}, init={"s": 1}, max_iter=0)
    expected = [law.expect(stats.logistic.cdf) for law in (stats.weibull_min(1.5), stats.norm(-1))]
    assert_allclose(fit.loglik, np.log(expected).sum(), atol=1e-4)


@pytest.mark.parametrize(
    ("law", "cdf"),
    [
        ("Exponential(a)", lambda u: stats.expon.cdf(1.5 * u)),
        ("Uniform(0, 1)", stats.uniform.cdf),
        ("Laplace(0, a)", lambda u: stats.laplace.cdf(u / 1.5)),
        ("Bowl(a)", lambda u: special.erfi(1.5**0.5 * u) / special.erfi(1.5**0.5)),
    ],
)
def test_a_rounded_latent_may_be_normal_in_only_some_rows(law, cdf):
    x, y = np.array([1, 1, 0, 0]), np.array([0, 0.5, -1, 0.5])
    fit = emdsl.loads(f"""
distribution Bowl(x | a) on unit = a * x^2
dim N
input x[N] : binary
param a : positive
for i in N:
    latent u[i] ~ {law} if x[i] else Normal(0, a)
    observed y[i] = floor(2 * u[i]) / 2
""").fit({"x": x, "y": y}, init={"a": 1.5}, max_iter=0)
    low, high = (np.where(x, cdf(end), stats.norm.cdf(end / 1.5)) for end in (y, y + 0.5))
    assert_allclose(fit.loglik, np.log(high - low).sum(), atol=1e-6)


def test_a_count_and_a_real_are_each_truncated_by_quadrature():
    y, top = np.array([1, 3, 2]), np.array([4, 3, 5])
    fit = emdsl.loads("""
distribution Flat(x | m) on real = -(x - m)^4
dim N
input top[N] : count
param m : real
for i in N:
    latent u[i] ~ Truncated(Flat(m), -1, 1.5)
    observed y[i] ~ Truncated(Poisson(exp(u[i])), 1, top[i])
""").fit({"y": y, "top": top}, init={"m": 0.3}, max_iter=0)
    u, weights = np.polynomial.legendre.leggauss(60)
    u = 0.25 + 1.25 * u
    prior, counts = weights * np.exp(-((u - 0.3) ** 4)), stats.poisson(np.exp(u)[:, None])
    likelihoods = prior @ (counts.pmf(y) / (counts.cdf(top) - counts.pmf(0))) / prior.sum()
    assert_allclose(fit.loglik, np.log(likelihoods).sum(), atol=1e-5)


def test_an_empty_uniform_cell_may_be_a_normal_predictor():
    x, y = np.array([0.2, np.nan, 0.7]), np.array([0.5, 1.0, -0.3])
    fit = emdsl.loads("""
dim N
param b : real
for i in N:
    observed x[i] ~ Uniform(0, 1)
    observed y[i] ~ Normal(b * x[i], 1)
""").fit({"x": x, "y": y}, init={"b": 0}, max_iter=0)
    assert_allclose(fit.loglik, stats.norm.logpdf(y).sum(), atol=1e-6)
