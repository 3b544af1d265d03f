"""`n_params` against the known dimensions of models, and one form of a fit for every seed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import emdsl

FACTORS = """
dim Q = 2
dim N, D
param m[D], L[D, Q] : real
param v[D] : positive
for i in N:
    latent f[i] ~ MvNormal(0, eye(Q))
    observed y[i] ~ MvNormal(m + L @ f[i], diag(v))
"""
CLASSES = """
dim K = 3
dim N, J
param w[K] : simplex
param p[K, J] : unit
for i in N:
    latent z[i] ~ Categorical(w)
    for j in J:
        observed y[i, j] ~ Bernoulli(p[z[i], j])
"""
ITEMS = """
dim N, J
param hard[J], slope[J], centre : real
param spread : positive
for i in N:
    latent ability[i] ~ Normal(centre, spread)
    for j in J:
        observed y[i, j] ~ Normal(slope[j] * (ability[i] - hard[j]), 1)
"""
LINEAR = "dim N, P\ninput x[N, P] : real\nparam b[P] : real\nparam s : positive\n"
LINEAR += "for i in N:\n    observed y[i] ~ Normal(x[i] @ b, s)"


def factor_data(rows, columns, factors):
    rng = np.random.default_rng(3)
    return {
        "y": rng.normal(size=(rows, factors)) @ rng.normal(size=(factors, columns)) + rng.normal(size=(rows, columns))
    }


def item_data(rows=400):
    rng = np.random.default_rng(2)
    return {"y": rng.normal(1.5 * rng.normal(size=(rows, 1)) + np.linspace(-0.5, 0.3, 5))}


@pytest.mark.parametrize(("rows", "columns", "factors"), [(200, 9, 2), (20_000, 60, 6)])
def test_rotations_are_not_counted(rows, columns, factors):
    fit = emdsl.loads(FACTORS).fit(factor_data(rows, columns, factors), Q=factors, restarts=1)
    assert fit.n_params == columns * (factors + 2) - factors * (factors - 1) // 2


def test_a_held_loading_uses_up_the_rotation():
    fit = emdsl.loads(FACTORS + "fix L[0, 1] = 0").fit(factor_data(200, 9, 2))
    assert (fit.n_params, fit.identified) == (35, True)


def test_three_classes_of_four_items_have_thirteen_parameters():
    """Goodman (1974). No shift, scaling or rotation gives this redundancy."""
    rng = np.random.default_rng(0)
    p = np.array([[0.1, 0.2, 0.2, 0.15], [0.8, 0.8, 0.2, 0.3], [0.7, 0.9, 0.8, 0.9]])
    fit = emdsl.loads(CLASSES).fit({"y": 1 * (rng.random((3000, 4)) < p[rng.integers(0, 3, 3000)])})
    assert (fit.n_params, fit.identified) == (13, False)


def test_the_origin_and_scale_of_a_latent_are_not_counted():
    assert emdsl.loads(ITEMS).fit(item_data()).n_params == 10


@pytest.mark.parametrize("rows", [100, 30_000])
def test_dependent_columns_count_as_their_rank(rows):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(rows), np.eye(3)[np.arange(rows) % 3], rng.normal(size=rows)]
    assert emdsl.loads(LINEAR).fit({"x": x, "y": rng.normal(x[:, 4])}).n_params == 5


def test_large_offsets_are_no_redundancy():
    text = "dim N\ninput x[N] : real\nparam a, b : real\nfor i in N:\n    observed y[i] ~ Normal(a + b * x[i], 1)"
    x = np.random.default_rng(0).normal(3, 1, 50)
    assert emdsl.loads(text).fit({"x": x, "y": 1e9 + x}, init={"a": 1e9, "b": 1}, max_iter=0).n_params == 2


def test_classes_that_coincide_still_count():
    text = "dim K = 2\ndim N\nparam w[K] : simplex\nparam rate[K] : positive\nfor i in N:\n"
    text += "    latent z[i] ~ Categorical(w)\n    observed y[i] ~ Poisson(rate[z[i]])"
    assert emdsl.loads(text).fit({"y": [2, 3, 4, 3] * 10}).n_params == 3


def test_loadings_are_principal_axes_with_positive_sums():
    first, *others = (emdsl.loads(FACTORS).fit(factor_data(200, 9, 2), seed=seed).params["L"] for seed in range(3))
    assert_allclose(others, [first, first], atol=1e-3)
    assert (first.sum(0) > 0).all() and abs((first.T @ first)[0, 1]) < 1e-8


def test_difficulties_change_sign_with_the_slopes():
    model, held = emdsl.loads(ITEMS), {"centre": 0, "spread": 1}
    for seed in range(4):
        fit = model.fit(item_data(), fixed=held, seed=seed)
        assert (fit.params["slope"] > 0).all() and fit.score(item_data()) == pytest.approx(fit.loglik)


@pytest.mark.parametrize(
    ("declared", "law"),
    [
        ("param a, d[K] : real\nfix d[0] = 0", "Normal(a + d[z[i]], 1)"),
        ("param a, d[K] : real\nfix d[2] = 0", "Poisson(exp(a + d[z[i]]))"),
        ("param a, d[K] : positive\nfix d[0] = 1", "Poisson(a * d[z[i]])"),
        ("param a, d[K] : real\nfix d[1] = 0", "Normal(2 * a + d[z[i]], 1)"),
        ("param d[K] : positive\nfix d[0] = 2", "Poisson(d[z[i]])"),
    ],
)
def test_classes_are_in_order_beside_a_held_one(declared, law):
    text = f"dim K = 3\ndim N\nparam w[K] : simplex\n{declared}\nfor i in N:\n"
    model = emdsl.loads(text + f"    latent z[i] ~ Categorical(w)\n    observed y[i] ~ {law}")
    data = {"y": np.random.default_rng(0).poisson(np.repeat([2, 20, 60], [50, 30, 40]))}
    for seed in range(4):
        fit = model.fit(data, seed=seed)
        assert (np.diff(fit.params["d"]) > 0).all() and fit.score(data) == pytest.approx(fit.loglik)


@pytest.mark.parametrize("rows", [300, 20_000])
@pytest.mark.parametrize("design", ["collinear with the groups", "equal but for three rows"])
def test_a_fit_that_diverges_has_the_rank_of_its_design(design, rows):
    rng = np.random.default_rng(0)
    g, x, y = rng.integers(0, 12, rows), rng.normal(size=(rows, 3)), rng.poisson(2, rows)
    if design == "collinear with the groups":
        x[:, 1], y[g == 3] = rng.normal(size=12)[g], 0
    else:
        x[:, 1], y[:3] = x[:, 0] + (np.arange(rows) < 3), 0
    fit = emdsl.loads(
        "dim N, P, G\ninput x[N, P] : real\ninput g[N] : G\nparam a[G], b[P] : real\n"
        "for i in N:\n    observed y[i] ~ Poisson(exp(a[g[i]] + x[i] @ b))\n"
    ).fit({"x": x, "g": g, "y": y})
    assert not fit.converged
    assert fit.n_params == np.linalg.matrix_rank(np.c_[np.eye(12)[g], x])
