"""Curves whose best fit is a simpler curve at infinity, told from curves that are not identified."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import emdsl

X = np.random.default_rng(0).uniform(0, 10, 100)
NOISE = np.random.default_rng(1).normal(0, 0.3, 100)
BENDING_UP = 1 + X + 0.02 * X**2


def fitted(mean, params, y):
    text = (
        f"dim N\ninput x[N] : real\n{params}\nparam s : positive\nfor i in N:\n    observed y[i] ~ Normal({mean}, s)\n"
    )
    return emdsl.loads(text).fit({"x": X, "y": y})


def least_squares_loglik(y, *columns):
    return -len(y) / 2 * (np.log(2 * np.pi * np.linalg.lstsq(np.c_[columns], y)[1][0] / len(y)) + 1)


def double_root_loglik(y):
    def loss(rate):
        return -least_squares_loglik(y, np.exp(-rate * X), X * np.exp(-rate * X))

    return -optimize.minimize_scalar(loss, bounds=(0.1, 2)).fun


LIMITS = {
    "a * (1 - exp(-b * x[i]))": ("param a, b : positive", BENDING_UP - 1, lambda y: least_squares_loglik(y, X), "a"),
    "a + b * sigmoid(c * x[i])": ("param a, b, c : real", BENDING_UP, lambda y: least_squares_loglik(y, X**0, X), "ab"),
    "a + b * x[i]^c": (
        "param a, b : real\nparam c : positive",
        -5 / np.sqrt(X + 0.3),
        lambda y: least_squares_loglik(y, X**0, np.log(X)),
        "ab",
    ),
    "a * exp(-c * x[i]) + b * exp(-d * x[i])": (
        "param a, b : real\nparam c, d : positive",
        5 * np.exp(-0.4 * X) * np.sin(0.5 * X),
        double_root_loglik,
        "ab",
    ),
}


@pytest.mark.parametrize("mean", LIMITS)
def test_a_curve_ends_at_its_limit(mean):
    params, truth, limit, infinite = LIMITS[mean]
    fit = fitted(mean, params, truth + NOISE)
    assert fit.loglik == pytest.approx(limit(truth + NOISE), abs=1e-3)
    assert f"as {', '.join(infinite)} goes to" in fit.warnings[0] and "not identified" not in " ".join(fit.warnings)
    assert fit.n_params == len(fit.params)
    assert all(np.isnan(fit.stderr()[name]) for name in infinite)


@pytest.mark.parametrize(
    ("mean", "params"),
    [
        ("a * x[i] / b + c", "param a, b, c : real"),
        ("a * exp(b + c * x[i])", "param a, b, c : real"),
        ("a * x[i] / (b + c * x[i])", "param a, b, c : positive"),
        ("a * b * x[i] + c", "param a, c : positive\nparam b : unit"),
    ],
)
def test_a_level_ridge_is_not_infinite(mean, params):
    fit = fitted(mean, params, 30 * X / (20 + X) + 1 + NOISE)
    assert [warning.split(":")[0] for warning in fit.warnings] == ["not identified"] and fit.n_params == 3


def test_a_distant_maximum_on_a_ridge_is_finite():
    fit = fitted(
        "a / (1 + exp((b - x[i]) / c))", "param a, b, c : real", 300 * special.expit((X - 15) / 2) + NOISE / 10
    )
    assert fit.converged and not fit.warnings and fit.params["b"] == pytest.approx(15, abs=1)


def test_a_knot_past_the_last_input_is_not_infinite():
    fit = fitted("a + b * min(x[i], k)", "param a, b, k : real", X**2 / 5 + NOISE)
    assert fit.converged and fit.params["k"] >= X.max()
    assert fit.warnings == ["not identified: other values of k fit the data equally well"]


@pytest.mark.parametrize(("shape", "rows"), [(4, 100), (-4, 100), (5, 9000), (-5, 9000)])
def test_a_skew_normal_passes_the_inflection_at_a_shape_of_0(shape, rows):
    model = emdsl.loads("""
distribution Skew(x | m, s, a) on real = -((x - m) / s)^2 / 2 + log(normal_cdf(a * (x - m) / s))
dim N
param m, a : real
param s : positive
for i in N:
    observed y[i] ~ Skew(m, s, a)
""")
    for seed, scale in enumerate((0.01, 1, 100)):
        y = stats.skewnorm.rvs(shape, scale=scale, size=rows, random_state=seed)
        best = stats.skewnorm.logpdf(y, *stats.skewnorm.fit(y, shape, loc=0, scale=scale)).sum()
        assert model.fit({"y": y}).loglik == pytest.approx(best, abs=1e-2)


def test_the_end_of_a_level_ridge_is_no_edge():
    model = emdsl.loads("""dim N
input x[N] : real
param a, b : real
param s, t : positive
for i in N:
    observed y[i] ~ Normal(a + b * x[i], sqrt(s^2 + t^2))
""")
    for seed in range(5, 10):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 5, 120)
        y = rng.normal(1 + 2 * x)
        fit, residuals = model.fit({"x": x, "y": y}), y - np.polyval(np.polyfit(x, y, 1), x)
        assert fit.loglik == pytest.approx(stats.norm.logpdf(residuals, 0, residuals.std()).sum(), abs=1e-6)
        assert fit.warnings == ["not identified: other values of s, t fit the data equally well"] and fit.n_params == 3


def test_two_parameters_that_tend_to_0_together_are_on_an_edge():
    y = np.minimum(np.random.default_rng(0).zipf(2.2, 120), 60)
    fit = emdsl.loads("""dim N
param k, m : positive
for i in N:
    observed y[i] ~ Truncated(NegativeBinomial(k, m), 1, inf)
""").fit({"y": y})
    limit = optimize.minimize_scalar(lambda p: -stats.logser.logpmf(y, p).sum(), bounds=(0.01, 0.999))
    assert fit.loglik == pytest.approx(-limit.fun, abs=1e-4) and np.isnan([*fit.stderr().values()]).all()
    assert fit.warnings == ["the maximum lies on the edge of the domain of k, m"]
    assert fit.n_params == 2 and fit.identified


def test_a_probability_that_vanishes_as_a_rate_goes_to_infinity_has_no_standard_error():
    y = np.array([[0, 6, 3], [5, 1, 2], [2, 2, 7], [4, 4, 0], [1, 3, 5]])
    fit = emdsl.loads("""dim N, J
param l : positive
param p : unit
for i in N:
    latent m[i] ~ Poisson(l)
    for j in J:
        observed y[i, j] ~ Binomial(m[i], p)
""").fit({"y": y})
    assert fit.loglik == pytest.approx(stats.poisson.logpmf(y, y.mean()).sum(), abs=1e-3)
    assert np.isnan([*fit.stderr().values()]).all()
