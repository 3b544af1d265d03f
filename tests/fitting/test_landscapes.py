"""Maxima that random starts alone would miss, limits at infinity, and the search's account of itself."""

import re

import fitting_models as models
import numpy as np
import pytest
from fitting_models import compiled
from scipy import optimize, stats

CURVE = "dim N\ninput x[N] : real\nparam s : positive\n{}\nfor i in N:\n    observed y[i] ~ Normal({}, s)\n"
COUNTS = "dim N\nparam size, mean : positive\nfor i in N:\n    observed y[i] ~ NegativeBinomial(size, mean)\n"
ITEMS = """
dim N, J
param slope[J], hard[J] : real
for i in N:
    latent t[i] ~ Normal(0, 1)
    for j in J:
        observed y[i, j] ~ Bernoulli(sigmoid(slope[j] * (t[i] - hard[j])))
"""


def normal_loglik(residuals):
    return stats.norm.logpdf(residuals, 0, np.sqrt(np.mean(residuals**2))).sum()


def least_squares_loglik(y, *columns):
    design = np.column_stack([np.ones(len(y)), *columns])
    return normal_loglik(y - design @ np.linalg.lstsq(design, y)[0])


def answers():
    rng = np.random.default_rng(0)
    return {"y": 1 * (rng.logistic(size=(200, 5)) < 1.5 * (rng.normal(size=(200, 1)) - np.linspace(-2, 2, 5)))}


def test_a_spike_that_the_first_sample_cannot_show():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(0, 1, 12_000), rng.normal(6, 1, 8000), rng.normal(-1.5, 0.01, 80)]
    fit = compiled(models.MIXTURE).fit({"y": y}, K=3)
    np.testing.assert_allclose(fit.params["mu"], [-1.5, 0, 6], atol=0.04)
    assert fit.params["sigma"][0] < 0.02


def test_a_short_shift_of_level_in_a_chain():
    rng = np.random.default_rng(0)
    level = 4.0 * (np.cumsum(rng.random(9000) < 0.02) % 2)
    level[5000:5080] = 1.2
    fit = compiled(models.SWITCHING).fit({"y": rng.normal(level)}, K=3)
    np.testing.assert_allclose(fit.params["mu"], [0, 1.2, 4], atol=0.3)


@pytest.mark.parametrize("unit", [1e-3, 1e5])
def test_a_frequency_in_any_unit(unit):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 50, 150)
    y = rng.normal(np.cos(7.3 * x + 1))
    text = CURVE.format("param a, c, phase : real\nparam f : positive", "c + a * cos(2 * pi * f * x[i] + phase)")
    fit = compiled(text).fit({"x": x * unit, "y": y})
    assert fit.loglik >= least_squares_loglik(y, np.cos(7.3 * x), np.sin(7.3 * x))
    assert 2 * np.pi * fit.params["f"] * unit == pytest.approx(7.3, abs=0.03)


def test_a_jump_is_where_brute_force_puts_it():
    rng = np.random.default_rng(0)
    x = rng.uniform(1900, 2000, 400)
    y = rng.normal(0.7 * (x > 1983))
    fit = compiled(CURVE.format("param a, b, cut : real", "a if x[i] < cut else b")).fit({"x": x, "y": y})
    assert fit.loglik == pytest.approx(max(least_squares_loglik(y, x < cut) for cut in np.sort(x)[1:]), abs=1e-6)


def test_more_restarts_are_never_worse():
    rng = np.random.default_rng(1)
    model, data = compiled(models.MIXTURE), {"y": rng.standard_t(3, 60)}
    default = model.fit(data, K=3)
    more = model.fit(data, K=3, restarts=default.starts + 5)
    assert more.starts == default.starts + 5 and more.objective >= default.objective


def test_groups_that_share_nothing_are_each_at_their_best():
    rng, group = np.random.default_rng(0), np.arange(600) % 6
    y = rng.normal(rng.normal(0, 5, 6)[group] + rng.choice([0, 5, 10], 600, p=[0.7, 0.2, 0.1]))
    text = models.MIXTURE.replace("dim N", "dim N, G\ninput g[N] : G").replace("[K]", "[G, K]")
    text = text.replace("(w)", "(w[g[i]])").replace("[z[i]]", "[g[i], z[i]]")
    apart = sum(compiled(models.MIXTURE).fit({"y": y[group == each]}, K=3).loglik for each in range(6))
    assert compiled(text).fit({"g": group, "y": y}, K=3).loglik > apart - 0.01


def test_a_slope_of_the_wrong_sign_does_not_send_its_partner_to_infinity():
    model, data = compiled(ITEMS), answers()
    best = model.fit(data, init={"slope": [1.5] * 5, "hard": np.linspace(-2, 2, 5)})
    for seed in range(2):
        assert model.fit(data, restarts=1, seed=seed).loglik == pytest.approx(best.loglik, abs=1e-3)


def test_a_higher_peak_at_a_variance_of_zero():
    error = np.array([0.01, 0.01, 0.01, 0.01, 0.5, 0.5, 0.5, 0.5])
    y = np.array([5.01, 4.99, 5.0, 5.005, 7, 3.1, 6.4, 3.9])
    text = "dim N\ninput error[N] : positive\nparam m : real\nparam tau : positive\nfor i in N:\n"
    text += "    latent u[i] ~ Normal(m, tau)\n    observed y[i] ~ Normal(u[i], error[i])\n"
    fit = compiled(text).fit({"error": error, "y": y})
    taus = np.r_[0, np.geomspace(1e-3, 10, 200)]
    spreads = (np.hypot(error, tau) for tau in taus)
    best = max(stats.norm.logpdf(y, np.average(y, weights=sd**-2), sd).sum() for sd in spreads)
    assert fit.loglik > best - 1e-5 and fit.warnings == ["the maximum lies on the edge of the domain of tau"]


def test_a_start_whose_tiny_variance_pins_the_mean():
    data = models.grouped(tau=0)
    data["y"] = 1e6 * (data["y"] - (np.bincount(data["group"], data["y"]) / 6)[data["group"]] + 0.2)
    text = models.INTERCEPT.replace("Normal(0, tau)", "Normal(mu, tau)").replace("mu + u", "u")
    fit = compiled(text).fit(data, init={"mu": 0, "tau": 1, "sigma": 1e6})
    assert fit.converged and fit.loglik == pytest.approx(normal_loglik(data["y"] - data["y"].mean()), abs=1e-3)


@pytest.mark.parametrize(("mean", "rows"), [(3, 200), (1e6, 200), (100, 50_000)])
def test_a_size_that_tends_to_infinity_ends_at_the_poisson(mean, rows):
    y = np.random.default_rng(0).binomial(int(2 * mean), 0.5, rows)
    fit, bound = compiled(COUNTS).fit({"y": y}), stats.poisson.logpmf(y, y.mean()).sum()
    assert fit.converged and bound - 1e-3 < fit.loglik < bound + 1e-6
    assert len(fit.warnings) == 1 and "size goes to infinity" in fit.warnings[0]
    assert np.isnan(fit.stderr()["size"]) and fit.stderr()["mean"] == pytest.approx((y.mean() / rows) ** 0.5, rel=1e-3)


def test_two_shapes_that_tend_to_infinity_together():
    y = np.random.default_rng(0).choice([4, 5, 6], 100)
    text = "dim N\nparam a, b : positive\nfor i in N:\n"
    text += "    latent p[i] ~ Beta(a, b)\n    observed y[i] ~ Binomial(9, p[i])\n"
    fit, bound = compiled(text).fit({"y": y}), stats.binom.logpmf(y, 9, y.mean() / 9).sum()
    assert bound - 1e-3 < fit.loglik < bound + 1e-6 and "a, b goes to infinity" in fit.warnings[0]


def test_a_finite_maximum_beside_a_higher_value_at_infinity():
    def mean(k):
        return 3 * k / (k + 1000) + 2 * k / (1 + k**2)

    y = np.random.default_rng(0).normal(4, 1, 50)
    text = "dim N\nparam k : positive\nfor i in N:\n"
    text += "    observed y[i] ~ Normal(3 * k / (k + 1000) + 2 * k / (1 + k^2), 1)\n"
    fit = compiled(text).fit({"y": y})
    assert fit.loglik == pytest.approx(stats.norm.logpdf(y, 3).sum(), abs=1e-3) and "infinity" in fit.warnings[0]
    peak = optimize.minimize_scalar(lambda k: -mean(k), bounds=(0.1, 3)).x
    assert float(re.search(r"finite local maximum.*k = ([\d.]+)", fit.warnings[1])[1]) == pytest.approx(peak, rel=1e-2)


def test_a_search_that_runs_out_says_so():
    data = {"y": np.random.default_rng(0).normal(size=(300, 8))}
    text = models.MIXTURE.replace("dim N", "dim N, D").replace("mu[K]", "mu[K, D]")
    model = compiled(text.replace("Normal(mu[z[i]], sigma[z[i]])", "MvNormal(mu[z[i]], sigma[z[i]] * eye(D))"))
    fit = model.fit(data, K=12, restarts=2, init={"w": [1 / 12] * 12})
    assert any("after 2 starts without reaching its best value again" in warning for warning in fit.warnings)
    assert not compiled(models.MIXTURE).fit(models.two_groups()).warnings


@pytest.mark.parametrize(("text", "make"), [(ITEMS, answers), (models.INTERCEPT, models.grouped)])
def test_a_joint_density_with_no_maximum_ends_with_a_message(text, make):
    steps = []
    with pytest.raises(RuntimeError, match="no maximum exists.*without the option hard"):
        compiled(text).fit(make(), hard=True, restarts=2, progress=lambda *step: steps.append(step))
    assert len(steps) < 500


def test_an_infinite_density_names_its_row():
    text = "dim N\ninput t[N] : real\nparam a, b : positive\nfor i in N:\n    latent u[i] ~ Gamma(a, b)\n"
    with pytest.raises(ValueError, match=r"row 3 \(counting from 0\).*infinite density"):
        compiled(text + "    observed u[i] between t[i] and t[i]\n").fit({"t": [2, 1, 5, 0, 3]})


def test_a_bound_of_zero_leaves_the_slope_of_a_falling_hazard():
    t = 50 * np.random.default_rng(0).weibull(0.6, 100)
    text = "dim N\ninput low[N], high[N] : real\nparam a : real\nparam k : positive\nfor i in N:\n"
    text += "    latent u[i] ~ Weibull(k, exp(a))\n    observed u[i] between low[i] and high[i]\n"
    low = 10 * np.floor(t / 10)

    def loss(v):
        return -np.log(np.diff(stats.weibull_min.cdf([low, low + 10], v[0], 0, np.exp(v[1])), axis=0)).sum()

    best = -optimize.minimize(loss, [0.6, 4], method="Nelder-Mead").fun
    assert compiled(text).fit({"low": low, "high": low + 10}).loglik == pytest.approx(best, abs=1e-4)


def test_the_names_of_dimensions_change_nothing():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(120, 2)) @ rng.normal(size=(2, 6)) + rng.normal(size=(120, 6)) * [0.01, 1, 1, 1, 1, 1]
    first = compiled(models.FACTOR).fit({"y": y}, K=2)
    other = compiled(re.sub(r"\bD\b", "Z", re.sub(r"\bK\b", "A", models.FACTOR))).fit({"y": y}, A=2)
    assert other.loglik == pytest.approx(first.loglik, abs=1e-4) and other.warnings == first.warnings


def test_a_move_does_not_win_by_a_spike_on_tied_values():
    rng = np.random.default_rng(0)
    y = np.round(np.r_[rng.vonmises(0, 20, 60), rng.vonmises(2, 1, 140)] * 6) / 6
    fit = compiled(models.MIXTURE.replace("Normal", "VonMises")).fit({"y": y})
    assert fit.params["sigma"].max() < 100


@pytest.mark.parametrize("seed", range(3))
def test_a_pole_is_found_on_either_side_and_a_ridge_that_bends_is_identified(seed):
    x, truth = np.linspace(50, 125, 16), np.array([np.log(0.0056), 6181, 345])

    def curve(p):
        return np.exp(p[0] - p[1] / (x + p[2])) * 1e9

    y = curve(truth) + np.random.default_rng(seed).normal(0, 0.2, 16)
    best = optimize.least_squares(lambda p: curve(p) - y, truth, x_scale=abs(truth), method="lm", xtol=1e-14)
    text = CURVE.format("param a, e : positive\nparam c : real", "a * exp(-e / (x[i] + c))")
    fit = compiled(text).fit({"x": x, "y": y})
    assert fit.loglik == pytest.approx(normal_loglik(best.fun), abs=1e-4)
    assert not fit.warnings and np.isfinite(fit.stderr()["c"])
