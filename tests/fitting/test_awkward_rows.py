"""Rows and states in which a formula is undefined, infinite or on a wall, against SciPy from the truth."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import emdsl

ROWS = 120
REGRESSION = """dim N
input x[N], d[N] : real
param a, b : real
param s : positive
for i in N:
    observed y[i] ~ %s
"""


def maximum(loglik, start):
    options = {"xatol": 1e-8, "fatol": 1e-9, "maxfev": 3000}
    with np.errstate(all="ignore"):
        return -optimize.minimize(lambda p: -loglik(*p).sum(), start, method="Nelder-Mead", options=options).fun


def assert_reaches(fit, loglik, start):
    assert fit.converged and not any("not identified" in warning for warning in fit.warnings)
    assert fit.loglik == pytest.approx(maximum(loglik, start), abs=1e-4)


@pytest.mark.parametrize(
    "law", ["Normal(a + (%s if d[i] > 0 else 0), s)", "Normal(a + %s, s) if d[i] > 0 else Normal(a, s)"]
)
@pytest.mark.parametrize(
    ("text", "effect"),
    [
        ("b * x[i] / d[i]", lambda b, x, d: b * x / d),
        ("b * sqrt(d[i])", lambda b, x, d: b * np.sqrt(d)),
        ("d[i]^b", lambda b, x, d: d**b),
    ],
)
def test_the_side_that_a_row_does_not_take_may_be_undefined(law, text, effect):
    rng = np.random.default_rng(1)
    x, d = rng.uniform(1, 10, ROWS), rng.integers(-1, 4, ROWS)

    def mean(a, b):
        return a + (d > 0) * effect(b, x, np.maximum(d, 1))

    y = rng.normal(mean(1, 1.5), 0.5)
    fit = emdsl.loads(REGRESSION % (law % text)).fit({"x": x, "d": d, "y": y})
    assert_reaches(fit, lambda a, b, s: stats.norm.logpdf(y, mean(a, b), s), [1, 1.5, 0.5])


def test_a_total_of_no_claims_has_a_shape_of_0():
    rng = np.random.default_rng(2)
    x, d = rng.uniform(0, 1, ROWS), rng.integers(0, 4, ROWS)
    y, some = rng.gamma(3 * d, 0.5), d > 0
    model = emdsl.loads(REGRESSION % "Gamma(s * d[i], exp(a + b * x[i])) if d[i] > 0 else Exactly(0)")
    assert_reaches(
        model.fit({"x": x, "d": d, "y": y}),
        lambda a, b, s: stats.gamma.logpdf(y[some], s * d[some], scale=np.exp(-a - b * x[some])),
        [0.7, 0, 3],
    )


@pytest.mark.parametrize(
    ("text", "curve"),
    [
        ("a * exp(-b / d[i])", lambda a, b, d: a * np.exp(-b / d)),
        ("a / (1 + b / d[i])", lambda a, b, d: a * d / (d + b)),
        ("a / (1 + d[i]^-b)", lambda a, b, d: a * d**b / (1 + d**b)),
    ],
)
def test_a_dose_of_0_passes_through_infinity(text, curve):
    d = np.repeat([0, 0.1, 0.3, 1, 3, 10], 20)
    with np.errstate(divide="ignore"):
        y = np.random.default_rng(3).normal(curve(4, 1.5, d), 0.3)
    fit = emdsl.loads(REGRESSION % f"Normal({text}, s)").fit({"x": d, "d": d, "y": y})
    assert_reaches(fit, lambda a, b, s: stats.norm.logpdf(y, curve(a, b, d), s), [4, 1.5, 0.3])
    assert np.isfinite(fit.stderr()["b"])


@pytest.mark.parametrize("rate", ["z[i] * (a + b * x[i])", "a + b * x[i] if z[i] else 0"])
def test_a_state_may_stay_on_the_wall(rate):
    rng = np.random.default_rng(3)
    x = rng.uniform(0, 5, 150)
    y = (rng.random(150) < 0.5) * rng.poisson(np.maximum(2 * x - 1, 0))
    model = emdsl.loads(f"""dim N
input x[N] : real
param w : unit
param a, b : real
for i in N:
    latent z[i] ~ Bernoulli(w)
    observed y[i] ~ Poisson({rate})
""")

    def loglik(w, root, b):
        return np.log(w * stats.poisson.pmf(y, root**2 + b * (x - x.min())) + (1 - w) * (y == 0))

    assert_reaches(model.fit({"x": x, "y": y}), loglik, [0.5, 0.1, 2])


def test_a_far_outlier_leaves_a_mixture_its_finite_maximum():
    rng = np.random.default_rng(2)
    y = np.r_[rng.normal(0, 1, 90), rng.normal(5, 1, 60), 100]
    model = emdsl.loads("""dim K = 2
dim N
param w[K] : simplex
param mu[K] : real
param sd[K] : positive
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ Normal(mu[z[i]], sd[z[i]])
""")

    def loglik(w, *p):
        return special.logsumexp(stats.norm.logpdf(y[:, None], p[:2], p[2:]), 1, [w, 1 - w])

    assert_reaches(model.fit({"y": y}), loglik, [0.5, 0, 5, 1, 11])


@pytest.mark.parametrize("origin", ["entry[g[i]]", "t[i-1]"])
def test_a_knot_is_measured_from_a_group_or_an_earlier_step(origin):
    rng = np.random.default_rng(4)
    x, g, entry = rng.uniform(0, 10, ROWS), np.arange(ROWS) // 20, rng.uniform(1000, 1100, 6)
    y, lagged = rng.normal(1 + 2 * np.maximum(x - 4, 0), 0.5), origin == "t[i-1]"
    model = emdsl.loads(f"""dim N, G
input g[N] : G
input t[N], entry[G] : real
param a, b, k : real
param s : positive
for i in N by g:
    observed y[i] ~ Normal(a + b * max(t[i] - {origin} - k, 0), s) {"initially given" * lagged}
""")
    fit = model.fit({"g": g, "t": 1e4 + x.cumsum() if lagged else x + entry[g], "entry": entry[g], "y": y})
    counts = (np.arange(ROWS) % 20 > 0) | (not lagged)
    assert_reaches(
        fit, lambda a, b, k, s: counts * stats.norm.logpdf(y, a + b * np.maximum(x - k, 0), s), [1, 2, 4, 0.5]
    )


def test_a_coefficient_of_the_logarithm_of_0_is_named():
    d = np.arange(ROWS) % 4
    data = {"x": d, "d": d, "y": np.random.default_rng(5).normal(1 + d, 0.5)}
    fit = emdsl.loads(REGRESSION % "Normal(a + b * log(d[i]), s)").fit(data)
    assert any(warning.startswith("b is held at 0 by a row") for warning in fit.warnings)


def test_an_intercept_between_two_walls_is_identified():
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 5, ROWS)
        y = rng.random(ROWS) < 0.4 * x - 0.5
        model = emdsl.loads(REGRESSION.replace("param s : positive\n", "") % "Bernoulli(a + b * x[i])")
        fit = model.fit({"x": x, "d": x, "y": y})
        assert np.isnan(fit.stderr()["a"])
        assert fit.loglik == pytest.approx(stats.bernoulli.logpmf(y, (x - x.min()) / np.ptp(x)).sum(), abs=1e-4)
        assert not any("not identified" in warning for warning in fit.warnings)


@pytest.mark.parametrize("text", ["b * d[i] * log(d[i])", "d[i] * (1 + b * log(d[i])) - d[i]"])
def test_0_log_0_is_0_in_a_mean(text):
    rng = np.random.default_rng(5)
    d = rng.integers(0, 4, ROWS)
    y = rng.normal(1 + 2 * special.xlogy(d, d), 0.5)
    fit = emdsl.loads(REGRESSION % f"Normal(a + {text}, s)").fit({"x": d, "d": d, "y": y})
    assert_reaches(fit, lambda a, b, s: stats.norm.logpdf(y, a + b * special.xlogy(d, d), s), [1, 2, 0.5])


def test_an_exponent_takes_the_sign_at_which_a_dose_of_0_passes_through_infinity():
    d = np.repeat([0, 0.1, 0.3, 1, 3, 10], 20)
    y = np.random.default_rng(1).normal(1 + 4 * d**1.5 / (1 + d**1.5), 0.3)
    model = emdsl.loads("""dim N
input d[N] : positive
param a, b, h : real
param s, e : positive
for i in N:
    observed y[i] ~ Normal(a + b * exp(-(e / d[i])^h), s)
""")
    assert_reaches(
        model.fit({"d": d, "y": y}),
        lambda a, b, h, e, s: stats.norm.logpdf(y, a + b * np.exp(-((e / d) ** h)), s),
        [1, 4, 1, 1, 0.3],
    )


@pytest.mark.parametrize("domain", ["binary", "count"])
def test_a_knot_is_measured_from_a_value_that_a_number_selects(domain):
    rng = np.random.default_rng(4)
    x, g, entry = rng.uniform(0, 10, ROWS), np.arange(ROWS) % 2, np.array([1000.0, 1100])
    y = rng.normal(1 + 2 * np.maximum(x - 4, 0), 0.5)
    model = emdsl.loads(f"""dim N
dim G = 2
input g[N] : {domain}
input t[N], entry[G] : real
param a, b, k : real
param s : positive
for i in N:
    observed y[i] ~ Normal(a + b * max(t[i] - entry[g[i]] - k, 0), s)
""")
    fit = model.fit({"g": g, "t": x + entry[g], "entry": entry, "y": y})
    assert_reaches(fit, lambda a, b, k, s: stats.norm.logpdf(y, a + b * np.maximum(x - k, 0), s), [1, 2, 4, 0.5])


@pytest.mark.parametrize(
    ("text", "law"),
    [
        ("Gamma(s * d[i], exp(a + b * x[i]))", lambda m, s, d: stats.gamma(s * d, scale=np.exp(-m))),
        ("Normal(a + b * x[i], s / sqrt(d[i]))", lambda m, s, d: stats.norm(m, s / np.sqrt(d))),
        ("Normal(a + b * x[i] / d[i] * sqrt(d[i]^2), s)", lambda m, s, d: stats.norm(m, s)),
    ],
)
def test_the_law_of_an_empty_cell_may_be_undefined(text, law):
    rng = np.random.default_rng(6)
    x, d, y = rng.uniform(0, 1, ROWS), rng.integers(0, 4, ROWS), np.full(ROWS, np.nan)
    y[d > 0] = law(0.5 + x[d > 0], 2, d[d > 0]).rvs(random_state=rng)
    fit = emdsl.loads(REGRESSION % text).fit({"x": x, "d": d, "y": y})
    assert_reaches(fit, lambda a, b, s: law(a + b * x[d > 0], s, d[d > 0]).logpdf(y[d > 0]), [0.5, 1, 2])
