"""Fits with hundreds or thousands of parameters, against Newton's method and least squares written out in full."""

import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special, stats
from scipy.sparse.linalg import lsqr

import emdsl
from emdsl.runtime.dataset.design.collinearity import are_well_conditioned
from emdsl.runtime.kernels.contraction import contract, cross_table
from emdsl.runtime.kernels.sparse_table import SparseTable
from emdsl.runtime.objective.systems import Pattern, conjugate_axes

REGRESSION = """dim N, P
input x[N, P] : real
param a, b[P] : real
for i in N:
    observed y[i] ~ {}
"""
LOGISTIC = REGRESSION.format("Bernoulli(sigmoid(a + x[i] @ b))")
POISSON = REGRESSION.format("Poisson(exp(a + x[i] @ b))")
SOFTMAX = """dim N, P, K
input x[N, P] : real
param a[K], b[K, P] : real
for i in N:
    observed y[i] ~ Categorical(softmax(a + b @ x[i]))
"""
TWO_WAY = """dim N, Worker, Firm
input worker[N] : Worker
input firm[N] : Firm
param a[Worker], f[Firm] : real
{}
for i in N:
    observed y[i] ~ {}
"""


def newton_logistic(x, y):
    """The greatest log-likelihood, the coefficients and their covariance."""
    q, r = np.linalg.qr(np.column_stack([np.ones(len(x)), x]))
    b = np.zeros(len(r))
    for _ in range(30):
        p = special.expit(q @ b)
        information = q.T * (p * (1 - p)) @ q
        b += np.linalg.lstsq(information, q.T @ (y - p))[0]
    back = np.linalg.inv(r)
    return np.sum(y * (q @ b) - np.logaddexp(0, q @ b)), back @ b, back @ np.linalg.inv(information) @ back.T


def design(kind, rng, rows=3000, width=200):
    x = rng.normal(size=(rows, width))
    y = 1 * (rng.logistic(size=rows) < x @ rng.normal(size=width) / width**0.5)
    if kind == "correlated":
        x = (x + 5 * rng.normal(size=(rows, 1)) + rng.normal(size=width)) * np.exp(2 * rng.normal(size=width))
    elif kind != "independent":
        x[:, 1] = x[:, 0] + kind * (y + 5 * rng.normal(size=rows))  # what sets the two apart matters
    return x, y


@pytest.mark.parametrize("kind", ["independent", "correlated", 1e-2, 1e-3, 1e-6])
def test_a_wide_logistic_regression_reaches_the_maximum(kind):
    x, y = design(kind, np.random.default_rng(0))
    loglik, best, covariance = newton_logistic(x, y)
    fit = emdsl.loads(LOGISTIC).fit({"x": x, "y": y})
    assert fit.converged and fit.loglik == pytest.approx(loglik, abs=2e-4)
    errors = np.sqrt(np.diagonal(covariance))
    assert (abs(np.append(fit.params["a"], fit.params["b"]) - best) < 0.02 * errors).all()
    assert_allclose(np.append(fit.stderr()["a"], fit.stderr()["b"]), errors, rtol=1e-3)


def test_a_repeated_column_of_a_wide_regression_loses_nothing():
    x, y = design("correlated", np.random.default_rng(1))
    fit = emdsl.loads(LOGISTIC).fit({"x": np.column_stack([x, x[:, 0]]), "y": y})
    assert fit.loglik == pytest.approx(newton_logistic(x, y)[0], abs=2e-4)
    assert fit.n_params == 201


def test_a_column_that_separates_is_named_among_many():
    x, y = design("independent", np.random.default_rng(2))
    x[:, 7] = y * (np.arange(len(y)) < 20)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit = emdsl.loads(LOGISTIC).fit({"x": x, "y": y})
    rest = x[:, 7] == 0
    assert fit.loglik == pytest.approx(newton_logistic(np.delete(x, 7, 1)[rest], y[rest])[0], abs=1e-3)
    assert np.flatnonzero(fit.infinite["b"]).tolist() == [7]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(6))
def test_a_combination_that_separates_is_found_on_large_data(seed):
    rng = np.random.default_rng(seed)
    x, y = design("independent", rng, *[(6000, 120), (20_000, 30)][seed % 2])
    marked = rng.random(len(y)) < 0.02
    x[:, 0] = marked + x[:, 1] / 10
    fit = emdsl.loads(LOGISTIC).fit({"x": x, "y": y * ~marked})
    assert not fit.converged and fit.infinite["b"][0]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("text", [LOGISTIC, POISSON, SOFTMAX], ids=["logistic", "Poisson", "softmax"])
def test_a_design_is_neither_copied_nor_changed(text, order):
    x, y = design("independent", np.random.default_rng(9), 40_000, 150)
    model, x = emdsl.loads(text), np.asarray(x, order=order)
    before = x.copy()
    tracemalloc.start()
    fit = model.fit({"x": x, "y": y}, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.converged and peak < x.nbytes and (x == before).all()


def test_inputs_are_distinct_unless_a_combination_is_all_but_constant():
    rng = np.random.default_rng(10)
    x, ones = rng.normal(size=(600, 3000)), np.ones(3000)
    assert are_well_conditioned([x], ones) and are_well_conditioned([x[:9] * 1e6, ones[None]], ones)
    for line in (1 - x[:9].sum(0) + x[9] / 20, 1e9 + x[9], 1 + 1e-9 * x[9], 0 * ones, 1e100 * x[9]):
        assert not any(are_well_conditioned([each, line[None]], ones) for each in (x[:9], np.delete(x, 9, 0)))


@pytest.mark.parametrize("weak", [[], [0], [0, 1e-12, -1e-7, 1e-3], [0] * 20, [0] * 200, [0, -1]])
def test_conjugate_axes_have_the_weak_eigenvalues_and_diagonalise(weak):
    rng = np.random.default_rng(11)
    turn, spectrum = np.linalg.qr(rng.normal(size=(400, 400))).Q, np.r_[weak, rng.uniform(0.02, 3, 400 - len(weak))]
    matrix = turn * spectrum @ turn.T
    roots, axes = conjugate_axes(matrix, 2e-3)
    assert_allclose(axes.T @ matrix @ axes, np.diag(roots), atol=1e-9)
    assert_allclose(np.sort(roots)[: len(weak)], np.sort(weak), atol=1e-12)
    assert np.linalg.matrix_rank(axes) == 400


@pytest.mark.filterwarnings("ignore")
def test_a_slope_beside_unidentified_effects_has_its_standard_error():
    rng = np.random.default_rng(12)
    labels, dummies, mean = two_way(rng, 3000, 200, 40)
    x, y = rng.normal(size=3000), mean + rng.normal(size=3000)
    text = TWO_WAY.format("input x[N] : real\nparam b : real", "Normal(a[worker[i]] + f[firm[i]] + b * x[i], 1)")
    errors = emdsl.loads(text).fit(labels | {"x": x, "y": y}).stderr()
    left = x - dummies @ lsqr(dummies, x, atol=1e-13, btol=1e-13)[0]
    assert errors["b"] == pytest.approx(1 / np.linalg.norm(left), rel=1e-6) and np.isnan(errors["a"]).all()


def test_large_counts_on_many_predictors_leave_no_score():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(3000, 150)) + 1
    y = rng.poisson(np.exp(6 + x @ rng.normal(size=150) / 8))
    fit = emdsl.loads(POISSON).fit({"x": x, "y": y})
    mean, x = np.exp(fit.params["a"] + x @ fit.params["b"]), np.column_stack([np.ones(len(x)), x])
    score = x.T @ (y - mean)
    assert fit.converged and score @ np.linalg.solve(x.T * mean @ x, score) < 1e-3


def test_a_softmax_of_many_outcomes_ends_where_textbook_steps_do():
    rng = np.random.default_rng(4)
    x = rng.normal(size=(2500, 12)) + rng.normal(size=(2500, 1))
    data = {"x": x, "y": (x @ rng.normal(size=(12, 20)) / 4 + rng.gumbel(size=(2500, 20))).argmax(1)}
    fit, plain = (emdsl.loads(SOFTMAX).fit(data, accelerate=each) for each in (True, False))
    assert fit.converged and fit.loglik == pytest.approx(plain.loglik, abs=1e-4)
    assert fit.n_params == 19 * 13


def two_way(rng, rows, workers, firms):
    worker, firm = np.arange(rows) % workers, rng.permutation(rows) % firms
    dummies = sparse.hstack([sparse.csr_array((np.ones(rows), (np.arange(rows), at))) for at in (worker, firm)])
    return {"worker": worker, "firm": firm}, dummies, dummies @ rng.normal(size=workers + firms)


def test_two_way_fixed_effects_are_least_squares():
    rng = np.random.default_rng(5)
    labels, dummies, mean = two_way(rng, 9000, 1500, 300)
    y = mean + rng.normal(size=len(mean))
    text = TWO_WAY.format("param sd : positive", "Normal(a[worker[i]] + f[firm[i]], sd)")
    found = emdsl.loads(text).fit(labels | {"y": y}).params
    best = dummies @ lsqr(dummies, y, atol=1e-13, btol=1e-13)[0]
    assert_allclose(dummies @ np.append(found["a"], found["f"]), best, atol=1e-7)


def test_two_way_counts_match_their_margins():
    rng = np.random.default_rng(6)
    labels, dummies, mean = two_way(rng, 9000, 1000, 200)
    y = rng.poisson(np.exp(3 + mean))
    found = emdsl.loads(TWO_WAY.format("", "Poisson(exp(a[worker[i]] + f[firm[i]]))")).fit(labels | {"y": y}).params
    assert_allclose(dummies.T @ np.exp(dummies @ np.append(found["a"], found["f"])), dummies.T @ y, rtol=1e-3)


@pytest.mark.parametrize("links", [1, 2, 12])
def test_a_sparse_system_is_solved_though_it_is_singular(links):
    rng, size = np.random.default_rng(links), 6000
    ends = np.repeat(np.arange(1, size), links)
    starts = (ends * rng.random(len(ends))).astype(int)
    rows, columns = np.concatenate([starts, ends, starts, ends]), np.concatenate([starts, ends, ends, starts])
    entries = np.repeat([1.0, 1.0, -1.0, -1.0], len(ends))  # the Laplacian of a connected graph
    matrix = sparse.csr_array((entries, (rows, columns)))
    right = matrix @ rng.normal(size=size)
    assert_allclose(matrix @ Pattern(rows, columns, size).solver(entries)(right), right, atol=1e-6)


def test_a_sparse_table_acts_as_its_array():
    rng = np.random.default_rng(7)
    labels, values = (rng.integers(300, size=900), rng.integers(200, size=900)), rng.normal(size=900)
    table, whole, line = cross_table(values, labels, (300, 200)), np.zeros((300, 200)), rng.normal(size=200)
    np.add.at(whole, labels, values)
    for linear in (lambda t: -t.T / 3, lambda t: line * t - 2 * t):
        assert isinstance(linear(table), SparseTable)
        assert_allclose(linear(table), linear(whole), atol=1e-12)
    others = [lambda t: t + line, lambda t: t * t, lambda t: t.sum(0), lambda t: t[:, None], lambda t: 1 / (t + 9)]
    others += [lambda t: contract("b,ab->a", line, t), lambda t: contract("ab,cb->ac", t, t)]
    for other in others:
        assert_allclose(other(table), other(whole), atol=1e-12)


@pytest.mark.parametrize(
    ("law", "unimodal"),
    [
        ("Bernoulli(normal_cdf(a + x[i] @ b))", True),
        ("Poisson(exp(a + x[i] @ b))", True),
        ("Normal(a * (x[i] @ b), 1)", False),
        ("Normal(exp(a + x[i] @ b), 1)", False),
        ("StudentT(3, a + x[i] @ b, 1)", False),
    ],
)
def test_only_a_concave_objective_gets_a_single_start(law, unimodal):
    assert emdsl.loads(REGRESSION.format(law)).SPEC.unimodal is unimodal


def test_a_mixed_model_keeps_no_matrix_for_each_group():
    text = """dim N, G, P
input group[N] : G
input x[N, P] : real
param b[P] : real
param tau, sigma : positive
for g in G:
    latent u[g] ~ Normal(0, tau)
for i in N:
    observed y[i] ~ Normal(u[group[i]] + x[i] @ b, sigma)
"""
    rng, model = np.random.default_rng(8), emdsl.loads(text)
    x, group = rng.normal(size=(1200, 100)), np.arange(1200) % 300
    y = x[:, 0] + rng.normal(size=300)[group] + rng.normal(size=1200)
    tracemalloc.start()
    fit = model.fit({"x": x, "group": group, "y": y})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found = fit.params
    covariance = found["tau"] ** 2 + found["sigma"] ** 2 * np.eye(4)
    residuals = (y - x @ found["b"]).reshape(4, 300).T
    assert fit.loglik == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(residuals).sum())
    assert peak < 50 * x.nbytes


def test_players_who_meet_only_their_neighbours_are_ranked():
    text = """dim N, Player
input home[N] : Player
input away[N] : Player
param skill[Player] : real
for i in N:
    observed wins[i] ~ Binomial(20, sigmoid(skill[home[i]] - skill[away[i]]))
"""
    home, wins = np.arange(9000), np.random.default_rng(9).integers(3, 18, 9000)
    fit = emdsl.loads(text).fit({"home": home, "away": home + 1, "wins": wins})
    assert fit.converged
    assert_allclose(-np.diff(fit.params["skill"]), special.logit(wins / 20), atol=1e-3)
