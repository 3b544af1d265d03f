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
