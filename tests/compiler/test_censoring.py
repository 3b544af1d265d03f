"""Censored models whose likelihood is a formula, at values far from any optimum."""

import numpy as np
import pytest
from scipy import special, stats

import emdsl

LOW, HIGH = np.array([3.0, 8.0, 20.0, 20.0]), np.array([3.0, 15.0, np.nan, 20.0])


@pytest.mark.parametrize("s", [0.4, 10])
def test_a_tail_too_heavy_for_floats_adds_no_mass(s):
    model = emdsl.loads(
        "distribution LogLogistic(t | s) on positive = log(t) / s - log(s * t) - 2 * log(1 + t^(1 / s))\n"
        "dim N\ninput low[N], high[N] : positive\nparam s : positive\nfor i in N:\n"
        "    latent t[i] ~ LogLogistic(s)\n    observed t[i] between low[i] and high[i]\n"
    )
    law = stats.fisk(1 / s)
    expected = np.where(LOW == HIGH, law.pdf(LOW), law.sf(LOW) - np.nan_to_num(law.sf(HIGH)))
    fit = model.fit({"low": LOW, "high": HIGH}, init={"s": s}, max_iter=0)
    assert fit.loglik == pytest.approx(np.log(expected).sum(), abs=1e-5)


def test_delayed_entry():
    model = emdsl.loads(
        "dim N\ninput low[N], high[N], x[N] : positive\nparam k : positive\nparam b : real\nfor i in N:\n"
        "    latent t[i] ~ Truncated(Weibull(k, exp(b * x[i])), 2, inf)\n    observed t[i] between low[i] and high[i]\n"
    )
    x = np.array([1, 2, 1.5, 3])
    law = stats.weibull_min(0.7, scale=np.exp(1.1 * x))
    expected = np.where(LOW == HIGH, law.pdf(LOW), law.sf(LOW) - np.nan_to_num(law.sf(HIGH))) / law.sf(2)
    fit = model.fit({"low": LOW, "high": HIGH, "x": x}, init={"k": 0.7, "b": 1.1}, max_iter=0)
    assert fit.loglik == pytest.approx(np.log(expected).sum())


def test_a_censored_count_under_a_beta():
    model = emdsl.loads(
        "dim N\nparam a, b : positive\nfor i in N:\n    latent p[i] ~ Beta(a, b)\n"
        "    latent life[i] ~ Geometric(p[i])\n    observed y[i] = min(life[i], 8)\n"
    )
    y = np.array([0, 3, 8, 8, 7])
    expected = special.betaln(1.5 + (y < 8), 4 + y) - special.betaln(1.5, 4)
    assert model.fit({"y": y}, init={"a": 1.5, "b": 4}, max_iter=0).loglik == pytest.approx(expected.sum())


def test_a_count_that_is_seen_or_wholly_hidden_needs_no_sum():
    model = emdsl.loads("""
dim N
param on : unit
param size, mean : positive
for i in N:
    latent z[i] ~ Bernoulli(on)
    latent u[i] ~ NegativeBinomial(size, mean)
    observed y[i] = z[i] * u[i]
""")
    y = np.array([0, 0, 3, 1, 0, 12])
    fit = model.fit({"y": y}, init={"on": 0.6, "size": 2, "mean": 3}, max_iter=0)
    assert fit.loglik == pytest.approx(np.log(0.6 * stats.nbinom.pmf(y, 2, 0.4) + 0.4 * (y == 0)).sum())
    assert not model.SPEC.fast.integrals


@pytest.mark.parametrize(("law", "mean", "sd"), [("Exponential(2)", 0.5, 0.5), ("Uniform(1, 4)", 2.5, 0.75**0.5)])
def test_a_bounded_latent_of_an_empty_cell_keeps_its_own_law(law, mean, sd):
    model = emdsl.loads(f"""
dim N
param a : real
for i in N:
    latent u[i] ~ {law}
    observed y[i] ~ Normal(a - u[i], 1)
""")
    data, start = {"y": [0.3, np.nan, -1]}, {"init": {"a": 1.0}, "max_iter": 0}
    fit = model.fit(data, **start)
    assert fit.loglik == pytest.approx(model.fit({"y": [0.3, -1]}, **start).loglik, abs=1e-9)
    assert (fit.posterior(data)["u"][1], fit.posterior_sd(data)["u"][1]) == pytest.approx((mean, sd), rel=1e-6)


def test_a_truncated_distribution_whose_mass_needs_quadrature():
    model = emdsl.loads(
        "dim N\nparam df : positive\nfor i in N:\n    observed y[i] ~ Truncated(StudentT(df, 0, 1), -1, 3)"
    )
    y = np.array([0.2, -0.7, 2.5])
    expected = stats.t.logpdf(y, 4) - np.log(stats.t.cdf(3, 4) - stats.t.cdf(-1, 4))
    assert model.fit({"y": y}, init={"df": 4}, max_iter=0).loglik == pytest.approx(expected.sum())


@pytest.mark.parametrize(
    ("text", "law"), [("Gamma(a, 1)", stats.gamma(0.5)), ("InverseGamma(6 * a, 1)", stats.invgamma(3))]
)
def test_a_threshold_at_or_below_the_support(text, law):
    model = emdsl.loads(
        f"dim N\ninput x[N] : real\nparam a : positive\nfor i in N:\n    latent u[i] ~ {text}\n"
        "    observed y[i] ~ Poisson(2 if u[i] > x[i] else 1)\n"
    )
    x, y = np.array([-0.5, 0, 0.3, 1]), np.array([1, 0, 2, 3])
    expected = law.sf(x) * stats.poisson.pmf(y, 2) + law.cdf(x) * stats.poisson.pmf(y, 1)
    fit = model.fit({"x": x, "y": y}, init={"a": 0.5}, max_iter=0)
    assert fit.loglik == pytest.approx(np.log(expected).sum(), abs=1e-5)
    assert np.isfinite(fit.sample({"x": x, "y": y}, 5)["u"]).all()
