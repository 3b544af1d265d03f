"""Latents that meet their own kind: square tables, coupled chains, latent spaces and mixed memberships."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import emdsl

TABLE = """
dim K = 2
dim N
param w[K] : simplex
param B[K, K] : unit
for i in N:
    latent z[i] ~ Categorical(w)
for i in N, j in N:
    observed y[i, j] ~ Bernoulli(B[z[i], z[j]])
"""
PAIRS_OF_COLUMNS = """
dim N, J
param p : unit
param effect : real
for i in N:
    for j in J:
        latent z[i, j] ~ Bernoulli(p)
    for j in J, k in J:
        observed y[i, j, k] ~ Normal(effect * z[i, j] - z[i, k], 1)
"""
COUPLED = """
dim K = 2
dim M = 12
dim T
param move[K, K, K] : simplex
param mu[K] : real
for t in T, m in M:
    latent z[t, m] ~ Categorical(move[z[t-1, m], z[t-1, (m + 1) % 12]]) initially Categorical([0.5, 0.5])
    observed y[t, m] ~ Normal(mu[z[t, m]], 1)
"""
SPACE = """
dim R = 2
dim N
param tau, sigma : positive
for i in N, r in R:
    latent u[i, r] ~ Normal(0, tau)
for i in N, j in N:
    observed y[i, j] ~ Normal(u[i] @ u[j], sigma)
"""
BINARY_SPACE = """
dim R = 2
dim E, Node
input a[E], b[E] : Node
param c : real
param tau : positive
for n in Node, r in R:
    latent u[n, r] ~ Normal(0, tau)
for e in E:
    observed y[e] ~ Bernoulli(sigmoid(c + u[a[e]] @ u[b[e]]))
"""
MEMBERSHIPS = """
dim K = 2
dim E, Node
input a[E], b[E] : Node
param alpha[K] : positive
param B[K, K] : unit
for n in Node:
    latent p[n] ~ Dirichlet(alpha)
for e in E:
    latent s[e] ~ Categorical(p[a[e]])
    latent r[e] ~ Categorical(p[b[e]])
    observed y[e] ~ Bernoulli(B[s[e], r[e]])
"""
TENSOR = """
dim R = 2
dim N, A, B, C
input a[N] : A
input b[N] : B
input c[N] : C
param tau, sigma : positive
for j in A, r in R:
    latent u[j, r] ~ Normal(0, 1)
for j in B, r in R:
    latent v[j, r] ~ Normal(0, 1)
for j in C, r in R:
    latent w[j, r] ~ Normal(0, tau)
for i in N:
    observed y[i] ~ Normal(sum(u[a[i], r] * v[b[i], r] * w[c[i], r] for r in R), sigma)
"""
BLOCKS = {"w": np.array([0.4, 0.6]), "B": np.array([[0.7, 0.1], [0.2, 0.6]])}


def at(source, data, params, **keywords):
    return emdsl.loads(source).fit(data, init=params, max_iter=0, **keywords)


def configurations(count):
    return np.array(list(itertools.product(range(2), repeat=count)))


def test_a_small_square_table_is_summed_exactly():
    y = np.where(np.eye(6), np.nan, np.random.default_rng(0).random((6, 6)) < 0.4)
    terms = [
        np.log(BLOCKS["w"][z]).sum() + np.nansum(stats.bernoulli.logpmf(y, BLOCKS["B"][z][:, z]))
        for z in configurations(6)
    ]
    fit = at(TABLE, {"y": y}, BLOCKS)
    assert fit.exact and fit.loglik == pytest.approx(special.logsumexp(terms))
    with pytest.raises(ValueError, match="refer to each other"):
        at(TABLE, {"y": y}, BLOCKS, weights=np.arange(1, 7))


def test_a_large_square_table_is_factorised():
    model = emdsl.loads(TABLE)
    drawn = model.simulate(BLOCKS, N=40, seed=1)
    fit = model.fit({"y": drawn["y"]}, restarts=1)
    z = fit.decode({"y": drawn["y"]})["z"]
    assert not fit.exact and abs(np.corrcoef(z, drawn["z"])[0, 1]) > 0.999
    means = [[drawn["y"][z == k][:, z == m].mean() for m in range(2)] for k in range(2)]
    assert np.allclose(fit.params["B"], means, atol=1e-3)
    assert fit.stderr()["w"][0] == pytest.approx(np.sqrt(z.var() / 40), rel=0.02)


def test_two_loops_over_the_columns_read_different_latents():
    y, z = np.random.default_rng(0).normal(size=(4, 3, 3)), configurations(3)
    cells = stats.norm.logpdf(y[:, None], 1.5 * z[:, :, None] - z[:, None, :]).sum((2, 3))
    expected = special.logsumexp(cells + stats.bernoulli.logpmf(z, 0.3).sum(1), 1).sum()
    assert at(PAIRS_OF_COLUMNS, {"y": y}, {"p": 0.3, "effect": 1.5}).loglik == pytest.approx(expected)


def test_coupled_chains_agree_with_updates_over_whole_paths():
    rng, paths, mu = np.random.default_rng(0), configurations(3), np.array([0.0, 2.0])
    y, move = rng.normal(1, 1.4, (3, 12)), rng.dirichlet([4, 4], (2, 2))
    own = np.log(0.5) + stats.norm.logpdf(y.T[:, None], mu[paths]).sum(2)
    link = np.log(move[paths[:, None, :-1], paths[None, :, :-1], paths[:, None, 1:]]).sum(2)  # [own, neighbour's]
    q = np.full((12, 8), 1 / 8)
    for m in list(range(12)) * 50:
        q[m] = special.softmax(own[m] + link @ q[(m + 1) % 12] + q[m - 1] @ link)
    bound = (q * own + special.entr(q) + q * (np.roll(q, -1, 0) @ link.T)).sum()
    assert at(COUPLED, {"y": y}, {"move": move, "mu": mu}).bound == pytest.approx(bound, abs=1e-5)


def test_a_latent_space_agrees_with_updates_by_hand():
    rng, off = np.random.default_rng(0), 1 - np.eye(8)
    mean, cov = rng.normal(size=(8, 2)) * 1.5, np.zeros((8, 2, 2))
    y = mean @ mean.T + rng.normal(0, 0.5, (8, 8))
    for i in list(range(8)) * 500:
        second = cov + mean[:, :, None] * mean[:, None]
        cov[i] = np.linalg.inv(np.eye(2) + 8 * np.tensordot(off[i], second, 1))
        mean[i] = cov[i] @ (4 * (off * (y + y.T))[i] @ mean)
    squares = y**2 - 2 * y * (mean @ mean.T) + np.einsum("iab,jab->ij", second, second)
    divergence = (np.einsum("iaa->", second) - 16 - np.linalg.slogdet(cov)[1].sum()) / 2
    bound = (off * (stats.norm.logpdf(0, 0, 0.5) - 2 * squares)).sum() - divergence
    params = {"tau": 1, "sigma": 0.5}
    assert at(SPACE, {"y": np.where(off, y, np.nan)}, params).bound == pytest.approx(bound, abs=1e-3)
    with pytest.raises(ValueError, match="by itself"):
        at(SPACE, {"y": y}, params)


def test_a_binary_latent_space_lies_below_its_likelihood():
    data, u = {"a": [0, 0, 1], "b": [1, 2, 2], "y": [1, 0, 1]}, np.random.default_rng(0).normal(0, 0.7, (3, 200_000, 2))
    chances = special.expit(0.3 + (u[data["a"]] * u[data["b"]]).sum(2))
    loglik = np.log((chances[0] * (1 - chances[1]) * chances[2]).mean())
    assert 0 < loglik - at(BINARY_SPACE, data, {"c": 0.3, "tau": 0.7}).bound < 0.3


def test_mixed_memberships_are_found():
    model, (a, b) = emdsl.loads(MEMBERSHIPS), np.nonzero(1 - np.eye(30))
    truth = {"alpha": [0.3, 0.3], "B": [[0.9, 0.05], [0.05, 0.9]]}
    drawn = model.simulate(truth, inputs={"a": a, "b": b}, seed=1)
    fit = model.fit({name: drawn[name] for name in "aby"}, restarts=1)
    assert np.allclose(fit.params["B"], truth["B"], atol=0.15)


def test_a_link_that_is_empty_is_as_good_as_left_out():
    rng, (a, b) = np.random.default_rng(0), np.nonzero(1 - np.eye(6))
    y, kept, params = rng.integers(2, size=30), rng.random(30) < 0.7, {"alpha": [1, 2], "B": BLOCKS["B"]}
    without = at(MEMBERSHIPS, {"a": a[kept], "b": b[kept], "y": y[kept]}, params).bound
    assert at(MEMBERSHIPS, {"a": a, "b": b, "y": np.where(kept, y, np.nan)}, params).bound == pytest.approx(without)


@pytest.mark.parametrize("ends", ["sr", "rs"])
def test_an_empty_link_keeps_what_else_is_seen_in_its_row(ends):
    source = MEMBERSHIPS + f"    observed x[e] ~ Normal({ends[0]}[e], 0.001)\n"
    data = {"a": [0, 1, 2], "b": [1, 2, 0], "y": [1, np.nan, 0], "x": [0, 1, 1]}
    fit = at(source, data, {"alpha": [1e6, 1e6], "B": np.full((2, 2), 0.5)})
    assert fit.bound == pytest.approx(5 * np.log(0.5) + 3 * stats.norm.logpdf(0, 0, 0.001), abs=1e-4)


def test_a_product_of_three_does_not_vanish():
    model, inputs = emdsl.loads(TENSOR), dict(zip("abc", np.indices((10, 9, 8)).reshape(3, -1)))
    drawn = model.simulate({"tau": 1.5, "sigma": 0.5}, inputs=inputs, seed=1)
    assert model.fit(inputs | {"y": drawn["y"]}).params["sigma"] == pytest.approx(0.5, rel=0.08)


def test_raters_with_beta_accuracies_agree_with_updates_by_hand():
    source = """
dim N, Item, Rater
input item[N] : Item
input rater[N] : Rater
param a, b : positive
for r in Rater:
    latent accuracy[r] ~ Beta(a, b)
for i in Item:
    latent t[i] ~ Bernoulli(0.5)
for n in N:
    observed y[n] ~ Bernoulli(accuracy[rater[n]] if t[item[n]] else 1 - accuracy[rater[n]])
"""
    y, right = 1.0 * (np.random.default_rng(0).random((8, 4)) < 0.4), np.full(4, 6.0)
    for _ in range(200):
        odds = special.digamma(6 + right) - special.digamma(10 - right)
        t = special.expit((2 * y - 1) @ odds)
        right = t @ y + (1 - t) @ (1 - y)
    bound = (special.betaln(6 + right, 10 - right) - special.betaln(6, 2)).sum() + 8 * np.log(0.5)
    bound += (special.entr(t) + special.entr(1 - t)).sum()
    data = dict(zip(("item", "rater"), np.indices(y.shape).reshape(2, -1)), y=y.ravel())
    assert at(source, data, {"a": 6, "b": 2}).bound == pytest.approx(bound, abs=1e-5)


def test_normal_effects_of_both_ends_are_exact():
    source = SPACE.replace(", r in R", "").replace("u[i, r]", "u[i]").replace("u[i] @ u[j]", "u[i] + u[j]")
    y, ends = np.random.default_rng(0).normal(size=(5, 5)), (np.eye(5)[:, None] + np.eye(5)).reshape(25, 5)
    fit = at(source, {"y": y}, {"tau": 1, "sigma": 1})
    expected = stats.multivariate_normal(cov=ends @ ends.T + np.eye(25)).logpdf(y.ravel())
    assert fit.exact and fit.loglik == pytest.approx(expected)
