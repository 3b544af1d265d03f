"""Fits with thousands of free probabilities end in bounded work, and lose no digits where they converge quickly."""

import numpy as np
import pytest
from scipy import sparse

import emdsl

TOPICS = """dim K = 8
dim N, Doc, Word
input doc[N] : Doc
param theta[Doc, K], phi[K, Word] : simplex
for i in N:
    latent topic[i] ~ Categorical(theta[doc[i]])
    observed word[i] ~ Categorical(phi[topic[i]])
"""
CLASSES = """dim K = 2
dim N, Doc, Word
input doc[N] : Doc
param w[K], phi[K, Word] : simplex
for d in Doc:
    latent kind[d] ~ Categorical(w)
for i in N:
    observed word[i] ~ Categorical(phi[kind[doc[i]]])
"""


def textbook_topics(counts, theta, phi, steps):
    for _ in range(steps):
        ratio = counts / np.maximum(theta @ phi, 1e-300)
        theta, phi = theta * (ratio @ phi.T), phi * (theta.T @ ratio)
        theta, phi = theta / theta.sum(1, keepdims=True), phi / phi.sum(1, keepdims=True)
    return counts[counts > 0] @ np.log((theta @ phi)[counts > 0])


def test_topics_converge_in_bounded_work_to_where_em_from_the_truth_goes():
    rng = np.random.default_rng(0)
    theta, phi = rng.dirichlet(np.full(8, 0.3), 150), rng.dirichlet(np.full(200, 0.3), 8)
    counts, steps = rng.multinomial(150, theta @ phi), []
    phi, counts = phi[:, counts.any(0)], counts[:, counts.any(0)]
    fit = emdsl.loads(TOPICS).fit(
        sparse.csr_array(counts), cells=("doc", "word"), progress=lambda *at: steps.append(at)
    )
    assert fit.converged and len(steps) < 5000
    assert fit.loglik > textbook_topics(counts, theta, phi, 1000) - 10


def test_a_quick_climb_keeps_the_usual_tolerance():
    rng = np.random.default_rng(1)
    phi = rng.dirichlet(np.full(1500, 0.7), 2)
    counts = rng.multinomial(10, phi[rng.integers(2, size=2500)])
    model, data = emdsl.loads(CLASSES), sparse.csr_array(counts[:, counts.any(0)]).tocoo()
    table = {"doc": data.row.repeat(data.data), "word": data.col.repeat(data.data)}
    fit = model.fit(table, restarts=1)
    assert fit.params["phi"].size > 2000
    assert fit.loglik == pytest.approx(model.fit(table, restarts=1, tol=1e-8).loglik, abs=1e-3)
