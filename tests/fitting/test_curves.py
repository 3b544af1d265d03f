"""Nonlinear curves, written as their fields write them, against least squares from the truth."""

import numpy as np
import pytest
from scipy import optimize

import emdsl

DRAW = np.random.default_rng(0)
YEARS, UNIT = DRAW.uniform(1990, 2020, 200), DRAW.random(200)
ENTRY = DRAW.uniform(0, 900, 200)


def peak(u, a, b, w):
    return a + b * np.exp(-((u / w) ** 2))


CURVES = {
    "a knot in years since an origin": (
        "a + b * max(x[i] - 1990 - k, 0) + w * x[i]",
        lambda x, a, b, k, w: a + b * np.maximum(x - 1990 - k, 0) + w * x,
        (YEARS, [1, 1, 24, 0.01]),
    ),
    "a knot in the time since entry": (
        "a + b * max(x[i] - entry[i] - k, 0) + w * x[i]",
        lambda x, a, b, k, w: a + b * np.maximum(x - ENTRY - k, 0) + w * x,
        (ENTRY + 10 * UNIT, [1, 2, 7, 0.01]),
    ),
    "a peak in kelvin": (
        "a + b * exp(-((x[i] + zero - k) / w)^2)",
        lambda x, a, b, k, w: peak(x + 273.15 - k, a, b, w),
        (20 + 70 * UNIT, [1, 2, 330, 2]),
    ),
    "a peak in a logarithm of a ratio": (
        "a + b * exp(-(log(x[i] / k) / w)^2)",
        lambda x, a, b, k, w: peak(np.log(x / k), a, b, w),
        (10 ** (5 * UNIT - 9), [1, 2, 1e-7, 0.3]),
    ),
    "a Doppler shift": (
        "a + b * exp(-((x[i] - 656.28 * (1 + k / 299792)) / w)^2)",
        lambda x, a, b, k, w: peak(x - 656.28 * (1 + k / 299792), a, b, w),
        (640 + 40 * UNIT, [1, 2, 4000, 0.6]),
    ),
    "a temperature beside Boltzmann's constant": (
        "a + b / (1 + exp((x[i] - k) / (1.38e-23 * w)))",
        lambda x, a, b, k, w: a + b / (1 + np.exp((x - k) / 1.38e-23 / w)),
        (1e-19 * (7.5 + UNIT), [1, 3, 8e-19, 300]),
    ),
    "a power of a base that is 0 in some rows": (
        "a + b * (1 - exp(-k * x[i]))^w",
        lambda x, a, b, k, w: a + b * (1 - np.exp(-k * x)) ** w,
        (np.floor(12 * UNIT), [1, 30, 0.3, 0.7]),
    ),
}


@pytest.mark.parametrize("name", CURVES)
def test_a_curve_reaches_least_squares(name):
    mean, curve, (x, truth) = CURVES[name]
    y = curve(x, *truth) + np.random.default_rng(1).normal(0, 0.2, len(x))
    best = optimize.least_squares(lambda factors: curve(x, *factors * truth) - y, np.ones(4))
    model = emdsl.loads(
        "dim N\nconst zero = 273.15\ninput x[N], entry[N] : real\nparam a, b : real\nparam k, w, s : positive\n"
        f"for i in N:\n    observed y[i] ~ Normal({mean}, s)\n"
    )
    fit = model.fit({"x": x, "entry": ENTRY, "y": y})
    assert fit.converged and not fit.warnings
    assert fit.loglik > -len(x) / 2 * (np.log(4 * np.pi * best.cost / len(x)) + 1) - 1e-3
    assert all(np.isfinite(error) for error in fit.stderr().values())


@pytest.mark.parametrize("seed", range(8))
def test_a_knot_among_a_few_doses(seed):
    draw = np.random.default_rng(seed)
    x = np.repeat([0, 1, 2, 4, 8, 16.0], 6)
    y = np.maximum(x - draw.uniform(1, 9), 0) / 4 + draw.normal(0, 1, len(x))
    squares = min(np.linalg.lstsq(np.c_[x**0, np.maximum(x - k, 0)], y)[1][0] for k in np.linspace(0, 15, 601))
    model = emdsl.loads(
        "dim N\ninput x[N] : real\nparam a, b, k : real\nparam s : positive\n"
        "for i in N:\n    observed y[i] ~ Normal(a + b * max(x[i] - k, 0), s)\n"
    )
    assert model.fit({"x": x, "y": y}).loglik > -len(x) / 2 * (np.log(2 * np.pi * squares / len(x)) + 1) - 1e-3
