"""Nested standard deviations that lie far apart, against the analysis of variance of a balanced design."""

import numpy as np
import pytest

import emdsl

SCHOOLS, CLASSES, PUPILS = 20, 5, 4
MODEL = """
dim N, Class, School
input room[N] : Class
input school[{}] : School
param mean : real
param s, t, q : positive
for k in School:
    latent v[k] ~ Normal(0, q)
for j in Class:
    latent u[j] ~ Normal(0, t)
for i in N:
    observed y[i] ~ Normal(mean + u[room[i]] + v[school[{}]], s)
"""


def balanced(between_schools, between_classes):
    """The data, and the greatest log-likelihood."""
    rng, room = np.random.default_rng(1), np.arange(SCHOOLS * CLASSES * PUPILS) // PUPILS
    y = rng.normal(0, between_schools, (SCHOOLS, 1, 1)) + rng.normal(0, between_classes, (SCHOOLS, CLASSES, 1))
    y = y + rng.normal(size=(SCHOOLS, CLASSES, PUPILS))
    squares = y.size * np.array([y.var(2).mean(), y.mean(2).var(1).mean(), y.mean((1, 2)).var()])
    counts = SCHOOLS * np.array([CLASSES * (PUPILS - 1), CLASSES - 1, 1])
    best = -counts @ np.log(2 * np.pi * np.e * squares / counts) / 2
    return {"y": y.ravel(), "room": room, "school": room // CLASSES}, best


@pytest.mark.parametrize("spreads", [(1e6, 1), (1e6, 1e6), (1e8, 1e4)])
def test_nested_levels_reach_the_maximum(spreads):
    data, best = balanced(*spreads)
    assert emdsl.loads(MODEL.format("Class", "room[i]")).fit(data).loglik == pytest.approx(best, abs=1e-3)


def test_a_joint_precision_is_right_or_refuses():
    model = emdsl.loads(MODEL.format("N", "i"))
    data, best = balanced(1e6, 1e3)
    assert model.fit(data).loglik == pytest.approx(best, abs=1e-3)
    with pytest.raises(RuntimeError, match="If the groups are nested, say so"):
        model.fit(balanced(1e6, 1e6)[0])


@pytest.mark.parametrize("spread", [3e5, 1e7, 1e9])
def test_coefficients_of_groups_keep_their_errors_beside_a_vast_random_intercept(spread):
    model = emdsl.loads(
        "dim N, G\ninput g[N] : G\ninput x[N] : real\nparam a, b : real\nparam s, t : positive\n"
        "for j in G:\n    latent u[j] ~ Normal(0, t)\n"
        "for i in N:\n    observed y[i] ~ Normal(a + b * x[i] + u[g[i]], s)\n"
    )
    rng, g = np.random.default_rng(0), np.repeat(np.arange(20), 10)
    for _ in range(4):
        design = np.c_[np.ones(20), rng.normal(size=20)]
        y = spread * rng.normal(size=20)[g] + rng.normal(size=200)
        best, squares, *_ = np.linalg.lstsq(design, y.reshape(20, 10).mean(1))
        errors = np.sqrt(squares / 20 * np.diag(np.linalg.inv(design.T @ design)))
        fit = model.fit({"y": y, "g": g, "x": design[g, 1]})
        assert not fit.warnings
        assert ([fit.params["a"], fit.params["b"]] - best) / errors == pytest.approx([0, 0], abs=0.02)
        assert [fit.stderr()["a"], fit.stderr()["b"]] == pytest.approx(errors, rel=0.01)
