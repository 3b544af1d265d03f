"""Data in which a few rows, which a sample lacks, or one column that never varies, decide the fit."""

import numpy as np
import pytest
from scipy import optimize, stats

import emdsl

ROWS = 12_000
REGRESSION = """
dim N
input x[N] : real
param a, b : real
for i in N:
    observed y[i] ~ {}
"""
# The distribution, and its peer in SciPy as a function of the mean.
FAMILIES = {
    "Poisson(exp(a + b * x[i]))": (stats.poisson, "logpmf"),
    "Gamma(2, 2 / exp(a + b * x[i]))": (lambda mean: stats.gamma(2, scale=mean / 2), "logpdf"),
}


@pytest.mark.parametrize("code", [-999, 999])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_input_that_overflows_at_the_maximum_of_a_sample(family, code):
    rng, (law, density) = np.random.default_rng(0), FAMILIES[family]
    x = rng.normal(size=ROWS)
    y = law(np.exp(0.3 * x)).rvs(random_state=rng)
    x[7], y[7] = code, 1
    fit = emdsl.loads(REGRESSION.format(family)).fit({"x": x, "y": y})

    def misfit(at):
        return -getattr(law(np.exp(at[0] + at[1] / 100 * x)), density)(y).sum()

    best = optimize.minimize(misfit, [0.1, 0.1], method="Nelder-Mead")
    assert fit.converged and not fit.warnings
    assert fit.loglik == pytest.approx(-best.fun, abs=1e-3)


SITES = """
dim N, P, Site
input x[N, P] : real
input site[N] : Site
param a[Site], b[P] : real
for i in N:
    observed y[i] ~ Poisson(exp(a[site[i]] + x[i] @ b))
"""


def test_only_the_levels_with_no_events_are_infinite():
    model = emdsl.loads(SITES)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x, site = rng.normal(size=(ROWS, 3)), rng.integers(0, 30, ROWS)
        y = rng.poisson(np.exp(0.2 * x[:, 0]))
        site[[5, 77, 9000]], y[[5, 77, 9000]] = (30, 31, 30), (0, 0, 1)
        errors = model.fit({"x": x, "site": site, "y": y}).stderr()
        assert np.flatnonzero(np.isnan(errors["a"])).tolist() == [31]
        assert np.isfinite(errors["b"]).all()


ITEMS = """
dim N, Item
param a[Item], d[Item] : real
for i in N:
    latent t[i] ~ Normal(0, 1)
    for j in Item:
        observed y[i, j] ~ Bernoulli(sigmoid(a[j] * t[i] + d[j]))
"""


def answers(rows, items):
    rng = np.random.default_rng(0)
    y = 1 * (rng.normal(size=(rows, 1)) + rng.logistic(size=(rows, items)) > 0)
    y[:, 0] = 1
    return y


def test_an_item_that_nobody_fails_leaves_the_others_as_they_are():
    model, y = emdsl.loads(ITEMS), answers(10_000, 24)
    fit, rest = model.fit({"y": y}), model.fit({"y": y[:, 1:]})
    assert fit.loglik == pytest.approx(rest.loglik, abs=1e-3)
    assert "d[0] goes to plus or minus infinity" in fit.warnings[0]
    np.testing.assert_allclose(fit.stderr()["a"][1:], rest.stderr()["a"], rtol=1e-2)


def test_an_item_model_starts_off_the_saddle_at_slopes_of_0():
    fit = emdsl.loads(ITEMS).fit({"y": answers(500, 8)}, max_iter=4, restarts=1)
    assert fit.params["a"][1:].min() > 0.5


@pytest.fixture(scope="module")
def mixed():
    return emdsl.loads("""
dim N, P, Group
input group[N] : Group
input x[N, P] : real
param b[P] : real
param tau : positive
for j in Group:
    latent u[j] ~ Normal(0, tau)
for i in N:
    observed y[i] ~ Bernoulli(sigmoid(x[i] @ b + u[group[i]]))
""")


def test_groups_that_do_not_differ_leave_the_errors_of_a_regression(mixed):
    x, y = np.c_[np.ones(1800), np.random.default_rng(3).normal(size=1800)], np.tile([0, 1], 900)
    fit = mixed.fit({"x": x, "y": y, "group": np.arange(1800) // 6})
    weights = stats.logistic.pdf(x @ fit.params["b"])
    np.testing.assert_allclose(fit.stderr()["b"] ** 2, np.diag(np.linalg.inv(x.T * weights @ x)), rtol=1e-3)


def test_separation_is_named_beside_a_coefficient_near_0(mixed):
    rng, group = np.random.default_rng(3), np.arange(1800) // 6
    x = np.c_[np.ones(1800), rng.normal(size=1800), np.isin(np.arange(1800), [3, 500, 900])]
    y = (x[:, 1] + rng.normal(size=300)[group] + rng.logistic(size=1800) > 0) * (1 - x[:, 2])
    (warning,) = mixed.fit({"x": x, "y": y, "group": group}).warnings
    assert "as b[2] goes to plus or minus infinity" in warning


def test_an_infinite_level_does_not_hide_a_column_that_the_levels_span():
    rng, site = np.random.default_rng(0), np.arange(600) % 6
    x = np.c_[rng.normal(size=600), rng.normal(size=6)[site]]
    y = rng.poisson(np.exp(0.2 * x[:, 0])) * (site > 0)
    errors = emdsl.loads(SITES).fit({"x": x, "site": site, "y": y}).stderr()
    assert np.isfinite(errors["b"]).tolist() == [True, False]


@pytest.mark.parametrize("seed", [17, 41])
def test_a_reference_level_with_no_events_takes_only_the_other_levels_along(seed):
    rng = np.random.default_rng(seed)
    site = rng.integers(1, 12, ROWS)
    site[[3, 77, 200]] = 0
    x = np.c_[np.ones(ROWS), np.eye(12)[site, 1:], rng.normal(size=(ROWS, 4))]
    model = emdsl.loads(
        "dim N, P\ninput x[N, P] : real\nparam b[P] : real\nfor i in N:\n    observed y[i] ~ Poisson(exp(x[i] @ b))\n"
    )
    fit = model.fit({"x": x, "y": rng.poisson(1, ROWS) * (site > 0)})
    assert not fit.converged and np.isnan(fit.stderr()["b"]).tolist() == [True] * 12 + [False] * 4


def test_a_start_that_one_row_makes_hopeless_is_refused():
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    data = {"y": rng.gamma(2, np.exp(0.3 * x) / 2), "x": np.r_[-400, x[1:]]}
    text = "dim N\ninput x[N] : real\nparam a, b : real\nparam k : positive\nfor i in N:\n"
    model = emdsl.loads(text + "    observed y[i] ~ Gamma(k, k / exp(a + b * x[i]))\n")
    with pytest.raises(emdsl.InputError, match="starting values are too far"):
        model.fit(data, init={"a": 0, "b": 0.3, "k": 2})


@pytest.mark.parametrize("outcome", [0, 1])
@pytest.mark.parametrize("code", [1e8, 1e12])
def test_one_huge_input_does_not_pass_for_separation(code, outcome):
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = 1.0 * (rng.logistic(size=300) < x / 2)
    fit = emdsl.loads(REGRESSION.format("Bernoulli(sigmoid(a + b * x[i]))")).fit(
        {"x": np.r_[x, code], "y": np.r_[y, outcome]}
    )
    # The row is certain under any slope of its own sign, so it only forbids the other sign.
    bounds = [(None, None), (0, None) if outcome else (None, 0)]
    best = optimize.minimize(lambda p: np.logaddexp(0, (1 - 2 * y) * (p[0] + p[1] * x)).sum(), [0, 0], bounds=bounds)
    assert fit.converged and not any("infinity" in text for text in fit.warnings)
    assert fit.loglik == pytest.approx(-best.fun, abs=1e-4)
