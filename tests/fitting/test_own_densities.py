"""A user's density reaches its maximum in any units, and across its knots."""

import numpy as np
import pytest
from scipy import integrate, optimize, stats

import emdsl


def model(density, declarations, arguments):
    lines = [f"distribution Own{density}", "dim N, P" if "[P]" in declarations else "dim N", *declarations.split("; ")]
    return emdsl.loads("\n".join([*lines, "for i in N:", f"    observed y[i] ~ Own({arguments})", ""]))


@pytest.mark.parametrize("loss", ["(x - m) * (0.8 - (x < m))", "max(0.8 * (x - m), 0.2 * (m - x))"])
@pytest.mark.parametrize("rows", [61, 3000])
def test_quantile_regression_agrees_with_linear_programming(loss, rows):
    rng = np.random.default_rng(1)
    x = np.c_[np.ones(rows), rng.normal(1, 1, (rows, 2))]
    y = x.sum(1) + rng.standard_t(3, rows)
    slopes = -optimize.linprog(-y, A_eq=x.T, b_eq=0.2 * x.sum(0), bounds=(0, 1)).eqlin.marginals
    scale = np.mean((y - x @ slopes) * (0.8 - (y < x @ slopes)))
    declarations = "input x[N, P] : real; param b[P] : real; param s : positive"
    fit = model(f"(x | m, s) on real = -({loss}) / s", declarations, "x[i] @ b, s").fit({"x": x, "y": y})
    assert fit.loglik == pytest.approx(rows * (np.log(0.16 / scale) - 1), abs=1e-4)
    assert np.isnan(fit.stderr()["b"]).all()
    assert not any("not identified" in warning for warning in fit.warnings)


def test_a_step_is_found_beside_the_best_value():
    rng, below = np.random.default_rng(0), np.arange(1, 80)
    y = np.sort(np.r_[rng.uniform(0, 0.3, 60), rng.uniform(0.3, 1, 20)])
    knots = np.array([y[:-1], y[1:]])
    best = below * np.log(below / 80 / knots) + (80 - below) * np.log((1 - below / 80) / (1 - knots))
    own = model("(x | a, c) on unit = a if x < c else 0", "param a : real; param c : unit", "a, c")
    assert own.fit({"y": y}).loglik == pytest.approx(best.max(), abs=1e-4)


def test_the_units_of_the_data_do_not_matter():
    rng = np.random.default_rng(1)
    y = rng.choice([-1, 1.2], 300) + rng.normal(0, 0.3, 300)
    own = model("(x | a, b, c) on real = a * x + b * x^2 - c * x^4", "param a, b : real; param c : positive", "a, b, c")
    assert own.fit({"y": 1e5 * y}).loglik == pytest.approx(own.fit({"y": y}).loglik - 300 * np.log(1e5), abs=1e-4)


def test_a_skew_normal_far_from_0_agrees_with_scipy():
    y = stats.skewnorm.rvs(5, 100, 10, 600, random_state=1)
    density = "(x | m, s, a) on real = -((x - m) / s)^2 / 2 + log(normal_cdf(a * (x - m) / s))"
    fit = model(density, "param m, a : real; param s : positive", "m, s, a").fit({"y": 1e5 * y})
    best = stats.skewnorm.logpdf(y, *stats.skewnorm.fit(y)).sum() - 600 * np.log(1e5)
    assert fit.loglik == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize("support, end", [("unit", 1), ("positive", np.inf)])
@pytest.mark.parametrize("m", [-90, 3, 25])
def test_a_knot_may_leave_the_support(support, end, m):
    def log_density(x, knot=0.5 + m / 20):
        return np.where(x < knot, (x - knot) / 0.1, (knot - x) / 0.7)

    density = f"(x | m, a, b) on {support} = (x - 0.5 - m / 20) / a if x < 0.5 + m / 20 else (0.5 + m / 20 - x) / b"
    own, y = model(density, "param m : real; param a, b : positive", "m, a, b"), np.array([0.2, 0.9])
    mass = integrate.quad(lambda x: np.exp(log_density(x)), 0, min(end, 40), points=[0.65, min(end, 1.75)])[0]
    fit = own.fit({"y": y}, init={"m": m, "a": 0.1, "b": 0.7}, max_iter=0)
    assert fit.loglik == pytest.approx((log_density(y) - np.log(mass)).sum(), abs=1e-6)


def test_a_ramp_keeps_its_digits_near_a_level_slope():
    y = np.random.default_rng(0).random(50)
    own = model("(x | r) on unit = -r * x", "param r : positive", "r")
    assert own.fit({"y": y}, init={"r": 1e-17}, max_iter=0).loglik == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize(
    "constant", ["", " + lgamma((a + 1) / 2) - lgamma(a / 2) - log(a * 3.141592653589793) / 2 - log(s)"]
)
def test_a_shape_that_runs_to_infinity_reaches_its_limit_and_no_more(constant):
    y = np.random.default_rng(0).uniform(size=20_000)
    density = f"(x | a, m, s) on real = -(a + 1) / 2 * log(1 + ((x - m) / s)^2 / a){constant}"
    fit = model(density, "param a, s : positive; param m : real", "a, m, s").fit({"y": y})
    assert fit.loglik == pytest.approx(stats.norm.logpdf(y, y.mean(), y.std()).sum(), abs=2e-4)
