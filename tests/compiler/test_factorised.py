"""The factorised q, against sums over all configurations and mean-field updates written out by hand."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import emdsl

BLOCKS = """
dim K = 2
dim E, Node
input a[E], b[E] : Node
param w[K] : simplex
param rate[K, K] : positive
for n in Node:
    latent z[n] ~ Categorical(w)
for e in E:
    observed y[e] ~ Poisson(rate[z[a[e]], z[b[e]]])
"""
TWO_MODES = """
dim K = 2
dim L = 2
dim N, Row, Column
input row[N] : Row
input column[N] : Column
param w[K], v[L] : simplex
param mu[K, L] : real
param sigma : positive
for r in Row:
    latent z[r] ~ Categorical(w)
for c in Column:
    latent x[c] ~ Categorical(v)
for i in N:
    observed y[i] ~ Normal(mu[z[row[i]], x[column[i]]], sigma)
"""
TOPICS = """
dim K = 2
dim N, Doc, Word
input doc[N] : Doc
param phi[K, Word] : simplex
param alpha[K] : positive
for d in Doc:
    latent theta[d] ~ Dirichlet(alpha)
for i in N:
    latent topic[i] ~ Categorical(theta[doc[i]])
    observed word[i] ~ Categorical(phi[topic[i]])
"""
SMOOTHED_TOPICS = """
dim K = 2
dim N, Doc, Word
input doc[N] : Doc
param alpha[K], eta[Word] : positive
for k in K:
    latent phi[k] ~ Dirichlet(eta)
for d in Doc:
    latent theta[d] ~ Dirichlet(alpha)
for i in N:
    latent topic[i] ~ Categorical(theta[doc[i]])
    observed word[i] ~ Categorical(phi[topic[i]])
"""
FACTORIAL = """
dim M = 2
dim K = 2
dim T
param start[M, K], move[M, K, K] : simplex
param effect[M, K] : real
param sigma : positive
for t in T:
    for m in M:
        latent z[t, m] ~ Categorical(move[m, z[t-1, m]]) initially Categorical(start[m])
    observed y[t] ~ Normal(sum(effect[m, z[t, m]] for m in M), sigma)
"""
SWITCHING = """
dim K = 2
dim T
param start[K], move[K, K] : simplex
param step[K] : positive
param noise : positive
for t in T:
    latent z[t] ~ Categorical(move[z[t-1]]) initially Categorical(start)
    latent x[t] ~ Normal(x[t-1], step[z[t]]) initially Normal(0, 2)
    observed y[t] ~ Normal(x[t], noise)
"""
PRODUCT = """
dim R = 2
dim N, A, B
input a[N] : A
input b[N] : B
param tau, sigma : positive
for j in A:
    for r in R:
        latent u[j, r] ~ Normal(0, 1)
for k in B:
    for r in R:
        latent v[k, r] ~ Normal(0, tau)
for i in N:
    observed y[i] ~ Normal(u[a[i]] @ v[b[i]], sigma)
"""
GAMMA_FACTORS = """
dim R = 2
dim N, A, B
input a[N] : A
input b[N] : B
param shape, rate : positive
for j in A:
    for r in R:
        latent u[j, r] ~ Gamma(shape, 1)
for k in B:
    for r in R:
        latent v[k, r] ~ Gamma(1, rate)
for i in N:
    for r in R:
        latent c[i, r] ~ Poisson(u[a[i], r] * v[b[i], r])
    observed y[i] = sum(c[i, r] for r in R)
"""


def at(source, data, params, **keywords):
    return emdsl.loads(source).fit(data, init=params, max_iter=0, **keywords)


def grid(rows, columns):
    return [each.ravel() for each in np.indices((rows, columns))]


def bound_of_product(log_joint, marginals):
    """Jensen's bound for a table of log p(x, y), with an axis for each latent."""
    q = np.prod(np.meshgrid(*marginals, indexing="ij"), 0)
    return (q * log_joint).sum() + special.entr(q).sum()


def is_best_product(log_joint, marginals):
    for axis, own in enumerate(marginals):
        others = [np.ones(len(each)) if n == axis else each for n, each in enumerate(marginals)]
        weighted = np.moveaxis(np.prod(np.meshgrid(*others, indexing="ij"), 0) * log_joint, axis, 0)
        assert np.allclose(special.softmax(weighted.reshape(len(own), -1).sum(1)), own, atol=1e-4)
    return True


@pytest.mark.parametrize("seed", range(3))
def test_blocks_with_loops_weights_and_empty_cells(seed):
    rng = np.random.default_rng(seed)
    (a, b), w, rate = grid(5, 5), rng.dirichlet([3, 3]), rng.uniform(1, 2.5, (2, 2))
    y, copies = np.where(rng.random(25) < 0.2, np.nan, rng.poisson(2, 25)), rng.integers(1, 3, 25)
    table = [
        np.log(w[z]).sum() + np.nansum(copies * stats.poisson.logpmf(y, rate[z[a], z[b]]))
        for z in map(np.array, itertools.product(range(2), repeat=5))
    ]
    data, table = {"a": a, "b": b, "y": y, "n": copies}, np.reshape(table, [2] * 5)
    fit = at(BLOCKS, data, {"w": w, "rate": rate}, weights="n")
    q = fit.posterior(data, weights="n")["z"]
    assert (fit.exact, fit.loglik_error, fit.loglik) == (False, None, fit.bound)
    assert fit.bound == pytest.approx(bound_of_product(table, q), abs=1e-5)
    assert fit.bound < special.logsumexp(table) and is_best_product(table, q)


def test_rows_and_columns_in_classes():
    rng = np.random.default_rng(1)
    (row, column), y = grid(3, 3), rng.normal(size=9)
    params = {"w": np.array([0.3, 0.7]), "v": np.array([0.6, 0.4]), "mu": rng.normal(size=(2, 2)), "sigma": 1.5}
    table = [
        np.log(params["w"][z[:3]] * params["v"][z[3:]]).sum()
        + stats.norm.logpdf(y, params["mu"][z[row], z[3 + column]], 1.5).sum()
        for z in map(np.array, itertools.product(range(2), repeat=6))
    ]
    data, table = {"row": row, "column": column, "y": y}, np.reshape(table, [2] * 6)
    fit = at(TWO_MODES, data, params)
    q = [*fit.posterior(data)["z"], *fit.posterior(data)["x"]]
    assert fit.bound == pytest.approx(bound_of_product(table, q), abs=1e-5) and is_best_product(table, q)


def log_polya(counts, alpha):
    def log_beta(a):
        return special.gammaln(a).sum(-1) - special.gammaln(a.sum(-1))

    return (log_beta(counts + alpha) - log_beta(alpha)).sum()


def test_topics_lie_below_the_sum_over_assignments():
    data = {"doc": np.array([0, 0, 0, 1, 1, 1, 1]), "word": np.array([0, 1, 0, 2, 2, 1, 2])}
    alpha, eta, phi = np.array([1.5, 2.0]), np.array([2.0, 1.0, 3.0]), np.array([[0.6, 0.3, 0.1], [0.2, 0.2, 0.6]])
    plain, smoothed = [], []
    for z in map(np.array, itertools.product(range(2), repeat=7)):
        by_doc, by_word = np.zeros((2, 2)), np.zeros((2, 3))
        np.add.at(by_doc, (data["doc"], z), 1), np.add.at(by_word, (z, data["word"]), 1)
        plain.append(log_polya(by_doc, alpha) + np.log(phi[z, data["word"]]).sum())
        smoothed.append(log_polya(by_doc, alpha) + log_polya(by_word, eta))
    assert 0 < special.logsumexp(plain) - at(TOPICS, data, {"alpha": alpha, "phi": phi}).bound < 0.6
    assert 0 < special.logsumexp(smoothed) - at(SMOOTHED_TOPICS, data, {"alpha": alpha, "eta": eta}).bound < 1.5


def test_the_bound_is_the_likelihood_where_the_family_holds_the_posterior():
    """Each word names its topic."""
    data, alpha = {"doc": [0, 0, 0, 1, 1], "word": [0, 1, 0, 1, 1]}, np.array([0.7, 2.0])
    fit = at(TOPICS, data, {"alpha": alpha, "phi": np.eye(2)})
    assert fit.bound == pytest.approx(log_polya(np.array([[2, 1], [0, 2]]), alpha))


def test_a_switching_level():
    y, step, move = np.array([0.1, 0.4, 2.5, 2.2, -1.0]), np.array([0.4, 1.5]), np.array([[0.8, 0.2], [0.3, 0.7]])

    def exact(step):
        paths = []
        for z in map(np.array, itertools.product(range(2), repeat=5)):
            spread = np.cumsum([4, *step[z[1:]] ** 2])
            law = stats.multivariate_normal(cov=np.minimum.outer(spread, spread) + 0.25 * np.eye(5))
            paths.append(np.log(0.5) + np.log(move[z[:-1], z[1:]]).sum() + law.logpdf(y))
        return special.logsumexp(paths)

    params = {"start": [0.5, 0.5], "move": move, "noise": 0.5}
    assert 0 < exact(step) - at(SWITCHING, {"y": y}, params | {"step": step}).bound < 1
    assert at(SWITCHING, {"y": y}, params | {"step": np.ones(2)}).bound == pytest.approx(exact(np.ones(2)))


def test_chains_are_exact_up_to_a_limit_and_factorised_beyond():
    rng = np.random.default_rng(0)
    params = {
        "start": np.full((12, 2), 0.5),
        "move": np.tile([[0.9, 0.1], [0.2, 0.8]], (12, 1, 1)),
        "effect": np.outer([1.5] + [0] * 11, [0, 1]),
        "sigma": 0.7,
    }
    data = {"y": rng.normal(0.7, 1, 30)}
    few = at(FACTORIAL, data, {name: value[:2] if np.ndim(value) else value for name, value in params.items()})
    many = at(FACTORIAL, data, params, M=12)
    assert few.exact and not many.exact
    assert many.bound == pytest.approx(few.loglik)  # only one chain has an effect
    assert np.allclose(many.posterior(data)["z"][:, 0], few.posterior(data)["z"][:, 0], atol=1e-5)


def test_a_product_of_normal_vectors_recovers_its_parameters():
    model, (a, b), truth = emdsl.loads(PRODUCT), grid(60, 50), {"tau": 1.5, "sigma": 0.5}
    data = model.simulate(truth, inputs={"a": a, "b": b}, seed=1)
    fit = model.fit({name: data[name] for name in "aby"}, restarts=1)
    assert fit.converged and np.all(np.diff(fit.trace) >= 0)
    assert fit.params["sigma"] == pytest.approx(0.5, rel=0.05) and fit.params["tau"] == pytest.approx(1.5, rel=0.25)


def test_gamma_factors_of_split_counts_agree_with_updates_by_hand():
    rng, (a, b) = np.random.default_rng(3), grid(5, 4)
    y = rng.poisson(rng.gamma(2, size=(5, 2)) @ rng.gamma(1, 2, size=(2, 4)))
    u, v = (rng.uniform(1, 2, (5, 2)), 1.0), (rng.uniform(1, 2, (4, 2)), 1.0)  # shapes and rates

    def geometric(shape, rate):
        return np.exp(special.digamma(shape)) / rate

    def divergence(q, shape, rate):
        log_prior = shape * np.log(rate) - special.gammaln(shape) + (shape - 1) * np.log(geometric(*q))
        return -(log_prior - rate * q[0] / q[1] + stats.gamma.entropy(q[0], scale=1 / q[1])).sum()

    for _ in range(1000):
        ratio = y / (geometric(*u) @ geometric(*v).T)
        counts = geometric(*u) * (ratio @ geometric(*v)), geometric(*v) * (ratio.T @ geometric(*u))
        u = 2 + counts[0], 1 + (v[0] / v[1]).sum(0)
        v = 1 + counts[1], 0.5 + (u[0] / u[1]).sum(0)
    cells = y * np.log(geometric(*u) @ geometric(*v).T) - (u[0] / u[1]) @ (v[0] / v[1]).T - special.gammaln(y + 1)
    fit = at(GAMMA_FACTORS, {"a": a, "b": b, "y": y.ravel()}, {"shape": 2, "rate": 0.5})
    assert fit.bound == pytest.approx(cells.sum() - divergence(u, 2, 1) - divergence(v, 1, 0.5), abs=1e-4)


def test_a_saved_fit_keeps_its_blocks(tmp_path):
    model, (a, b) = emdsl.loads(BLOCKS), grid(24, 24)
    data = model.simulate({"w": [0.5, 0.5], "rate": [[3, 0.5], [0.5, 3]]}, inputs={"a": a, "b": b}, seed=2)
    seen = {name: data[name] for name in "aby"}
    model.fit(seen).save(tmp_path / "fit.json")
    fit = model.load(tmp_path / "fit.json")
    assert fit.score(seen) == pytest.approx(fit.bound, abs=1e-4)
    assert abs(np.corrcoef(fit.posterior(seen)["z"][:, 0], data["z"])[0, 1]) > 0.99
    assert "≥" in fit.summary() and "factorised" in str(model.derivation())


def test_later_questions_on_topics_use_the_fitted_q(tmp_path):
    """With a small alpha, a fresh q ends at a lower maximum."""
    model, doc = emdsl.loads(TOPICS), np.repeat(np.arange(30), 25)
    phi = np.random.default_rng(0).dirichlet(np.ones(10), 2)
    data = {"doc": doc, "word": model.simulate({"alpha": [0.1, 0.1], "phi": phi}, inputs={"doc": doc})["word"]}
    fit = model.fit(data, restarts=1)
    fit.save(tmp_path / "fit.json")
    assert fit.factors and model.load(tmp_path / "fit.json").score(data) >= fit.bound - 1e-6
    assert np.isfinite(fit.stderr()["alpha"]).all()
