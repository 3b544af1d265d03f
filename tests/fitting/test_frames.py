"""Predictors that are almost collinear, as calendar years and their powers are, give the fit of well-behaved ones."""

import numpy as np
import pandas as pd
import pytest

import emdsl

YEAR = 2010
NORMAL = "param s : positive\nfor i in N:\n    observed y[i] ~ Normal({}, s)\n"
DESIGN = "dim N, P\ninput x[N, P] : real\n"
SCALARS = "dim N\ndim F = 0..3\ninput t[N], v[N] : real\ninput d[N] : binary\n"
MIXTURE = """dim K = 2
param w[K] : simplex
param b[K, P] : real
param s : positive
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ Normal(x[i] @ b[z[i]], s)
"""


def columns(rows, offset):
    rng = np.random.default_rng(0)
    t, v, d = rng.integers(-10, 11, rows).astype(float), rng.normal(size=rows), rng.integers(2, size=rows)
    y = 0.3 + 0.1 * t - 0.01 * t**2 + 5 * d + rng.normal(size=rows)
    return {"t": t + offset, "v": v + offset, "d": d, "y": y, "x": np.vander(t + offset, 4)}


@pytest.mark.parametrize("rows", [300, 20_000])
def test_a_cubic_in_years_agrees_with_least_squares(rows):
    near, fit = columns(rows, 0), emdsl.loads(DESIGN + "param b[P] : real\n" + NORMAL.format("x[i] @ b"))
    slopes, squares, *_ = np.linalg.lstsq(near["x"], near["y"])
    variance = squares[0] / rows
    found = fit.fit(columns(rows, YEAR))
    assert found.converged and not found.warnings
    assert found.loglik == pytest.approx(-rows / 2 * np.log(2 * np.pi * np.e * variance), abs=1e-4)
    np.testing.assert_allclose(columns(rows, YEAR)["x"] @ found.params["b"], near["x"] @ slopes, atol=1e-4)
    error = np.sqrt(variance * np.linalg.inv(near["x"].T @ near["x"])[0, 0])
    assert found.stderr()["b"][0] == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        SCALARS + "param a, b, c, e : real\n" + NORMAL.format("a - b * t[i] + c * t[i]^2 / 2 + e * t[i]^3"),
        SCALARS + "param b[F] : real\n" + NORMAL.format("b[0] + b[1] * t[i] + b[2] * t[i]^2 + b[3] * t[i] ^ 3"),
        SCALARS + "param a, b, c, e : real\n" + NORMAL.format("a + b * t[i] + c * d[i] + e * t[i] * d[i]"),
        SCALARS + "param a, b, c, e : real\n" + NORMAL.format("a + b * t[i] + c * v[i] + e * t[i] * v[i]"),
        DESIGN + MIXTURE,
    ],
)
def test_the_origin_of_a_predictor_changes_nothing(text):
    model, far = emdsl.loads(text), columns(400, YEAR)
    expected, found = model.fit(columns(400, 0)), model.fit(far)
    assert found.converged and not found.warnings
    assert found.loglik == pytest.approx(expected.loglik, abs=1e-6)
    assert found.score(far) == pytest.approx(expected.loglik, abs=1e-4)
    assert all(np.isfinite(errors).all() for errors in found.stderr().values())
    assert model.fit(far, init=found.params).iterations <= 3


@pytest.mark.parametrize(("mean", "slopes"), [("b", "u[g[i]]"), ("0", "(b + u[g[i]])")])
def test_random_slopes_on_a_design_in_years(mean, slopes):
    law = "dim G\ninput g[N] : G\nparam b[P] : real\nparam C[P, P] : covariance\nfor k in G:\n"
    model = emdsl.loads(f"{DESIGN}{law}    latent u[k] ~ MvNormal({mean}, C)\n{NORMAL.format('x[i] @ ' + slopes)}")
    rng, g = np.random.default_rng(0), np.arange(2000) // 10
    t = rng.uniform(-10, 10, 2000)
    y = rng.normal(size=200)[g] + rng.normal(0.1, 0.1, 200)[g] * t + rng.normal(size=2000)
    near, far = ({"x": np.vander(t + offset, 2), "g": g, "y": y} for offset in (0, YEAR))
    expected, found = model.fit(near), model.fit(far)
    assert not found.warnings and found.score(far) == pytest.approx(expected.loglik, abs=1e-4)
    assert found.params["C"][0, 0] == pytest.approx(expected.params["C"][0, 0], rel=1e-3)
    assert found.stderr()["b"][0] == pytest.approx(expected.stderr()["b"][0], rel=1e-3)


def test_a_streamed_fit_uses_the_same_basis(tmp_path):
    data, model = columns(30_000, YEAR), emdsl.loads(DESIGN + MIXTURE)
    pd.DataFrame(data["x"], columns=[*"abcd"]).assign(y=data["y"]).to_csv(tmp_path / "years.csv", index=False)
    streamed = model.fit(tmp_path / "years.csv", bind={"x": [*"abcd"]}, memory="2MB")
    assert streamed.loglik == pytest.approx(model.fit(columns(30_000, 0)).loglik, abs=1e-3)


def test_a_held_coefficient_keeps_its_value():
    model = emdsl.loads(DESIGN + "param b[P] : real\n" + NORMAL.format("x[i] @ b"))
    found = model.fit(columns(300, YEAR), fixed={"b": [0, None, None, None]})
    assert found.params["b"][0] == 0
    assert found.loglik == pytest.approx(model.fit(columns(300, 0), fixed={"b": [0, None, None, None]}).loglik)


@pytest.mark.parametrize(
    "text",
    [
        "param b[P] : real\nprior b ~ Laplace(0, 1)\n" + NORMAL.format("x[i] @ b"),
        "param b[P] : positive\n" + NORMAL.format("x[i] @ b"),
        "param b[P] : real\n" + NORMAL.format("x[i] @ b + sum(b[p] for p in P)"),
        "param b[P] : real\n" + NORMAL.format("x[i] @ b + sum(x[i, p] for p in P)"),
        "param b[P] : real\n" + NORMAL.format("sum(x[i, p]^2 * b[p] for p in P)"),
        "param b[P, P] : real\n" + NORMAL.format("x[i] @ b @ x[i]"),
        "input u[N, P] : real\nparam b[P] : real\n" + NORMAL.format("x[i] @ b + u[i] @ b"),
    ],
)
def test_a_basis_that_matters_is_left_alone(text):
    assert not emdsl.loads(DESIGN + text).SPEC.designs


STEPS = "dim T\nparam c, a : real\nparam s : positive\nfor t in T:\n"
AUTOREGRESSION = STEPS + "    observed y[t] ~ Normal(c + a * y[t-1], s) initially given\n"


def wandering(shape):
    return np.random.default_rng(0).normal(size=np.prod(shape)).cumsum().reshape(shape) % 7


def test_an_autoregression_far_from_0_agrees_with_least_squares():
    y = wandering([300])
    (slope, _), covariance = np.polyfit(y[:-1], y[1:], 1, cov="unscaled")
    found = emdsl.loads(AUTOREGRESSION).fit({"y": y + 1e8})
    assert found.params["a"] == pytest.approx(slope, abs=1e-6)
    assert found.stderr()["a"] == pytest.approx(found.params["s"] * covariance[0, 0] ** 0.5, rel=1e-4)
    assert not found.warnings


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        (STEPS + "    observed y[t] ~ Normal(c + a * (y[t-1] - c), s) initially Normal(c, s)\n", [200]),
        (
            "param m : real\n" + STEPS + "    latent x[t] ~ Normal(c + a * x[t-1], s) initially Normal(m, 1)\n"
            "    observed y[t] ~ Normal(x[t], 0.5)\n",
            [200],
        ),
        ("dim N\n" + AUTOREGRESSION.replace("t in T", "i in N, t in T").replace("y[", "y[i, "), [20, 10]),
    ],
)
@pytest.mark.parametrize("gaps", [False, True])
def test_the_origin_of_an_observation_changes_nothing(text, shape, gaps):
    model, y = emdsl.loads(text), wandering(shape)
    y.flat[15::40] += np.nan if gaps else 0
    near, far = model.fit({"y": y}), model.fit({"y": y + 1e8})
    assert far.loglik == pytest.approx(near.loglik, abs=1e-4)
    assert far.score({"y": y + 1e8}) == pytest.approx(near.loglik, abs=1e-3)
    assert far.stderr()["a"] == pytest.approx(near.stderr()["a"], rel=1e-3)
    assert far.converged and not far.warnings


def test_a_far_observation_that_a_prior_pins_is_refused():
    with pytest.raises(ValueError, match="column y varies too little"):
        emdsl.loads(AUTOREGRESSION + "prior c ~ Normal(0, 1e12)\n").fit({"y": wandering([100]) + 1e8})
