"""Latent Dirichlet allocation beside scikit-learn's, to the same perplexity on held-out words.

emdsl has its defaults, but for one start, since the peer makes one. The peer runs in batches, and its clock stops at
the first iteration whose topics are as good as emdsl's, to 0.2%, or else where it stops gaining. Both sets of topics
are judged alike: half of each new document's words give its proportions, and the other half are predicted.
"""

import time
from contextlib import suppress

import numpy as np
from scipy import sparse
from sklearn.decomposition import LatentDirichletAllocation
from timing import chosen, heading, row, summarise

import emdsl

ALPHA = 0.2
MODEL = """dim K = {topics}
dim N, Doc, Word
input doc[N] : Doc
param phi[K, Word] : simplex
param alpha[K] : positive
fix alpha = {alpha}
for d in Doc:
    latent theta[d] ~ Dirichlet(alpha)
for i in N:
    latent   topic[i] ~ Categorical(theta[doc[i]])
    observed word[i] ~ Categorical(phi[topic[i]])
"""
JOBS = {"500 documents, 5 topics": (500, 1000, 5), "3,000 documents, 10 topics": (3000, 3000, 10)}
JOBS["10,000 documents, 20 topics"] = (10_000, 5000, 20)
WORDS_IN_A_DOCUMENT, NEW_DOCUMENTS = 120, 300


def corpus(documents, words, topics):
    """Counts to fit, and two halves of some new documents."""
    rng = np.random.default_rng(0)
    phi = rng.gamma(0.15, size=(topics, words)) / np.arange(10, words + 10) ** 0.8
    shares = rng.dirichlet([ALPHA] * topics, documents + NEW_DOCUMENTS) @ (phi / phi.sum(1, keepdims=True))
    counts = rng.multinomial(WORDS_IN_A_DOCUMENT, shares)
    counts = counts[:, counts[:documents].any(0)]
    first = rng.binomial(counts[documents:], 0.5)
    return sparse.csr_array(counts[:documents]), first, counts[documents:] - first


def perplexity(phi, first, second):
    phi = 0.999 * phi / phi.sum(1, keepdims=True) + 0.001 / phi.shape[1]
    theta = np.full((len(first), len(phi)), 1 / len(phi))
    for _ in range(30):
        theta = ALPHA + theta * ((first / (theta @ phi)) @ phi.T)
        theta /= theta.sum(1, keepdims=True)
    return np.exp(-(second * np.log(theta @ phi)).sum() / second.sum())


def peer(counts, topics, target, halves):
    """Its own loop, with a look at the topics after each iteration, which is off the clock."""

    class Watched(LatentDirichletAllocation):
        def _em_step(self, *args, **keywords):
            began = time.perf_counter()
            super()._em_step(*args, **keywords)
            took.append(time.perf_counter() - began)
            reached.append(perplexity(self.components_, *halves))
            if reached[-1] < 1.002 * target or (len(reached) > 10 and reached[-1] > 0.9995 * reached[-6]):
                raise StopIteration

    took, reached = [], []
    with suppress(StopIteration):
        Watched(topics, doc_topic_prior=ALPHA, topic_word_prior=0.01, max_iter=300, random_state=0).fit(counts)
    return sum(took), reached[-1]


def main():
    heading("job", "emdsl", "scikit-learn", "ratio", "perplexity", "the peer's")
    ratios = []
    for name in chosen(JOBS, __doc__, quick=list(JOBS)[:2]):
        (counts, *halves), topics = corpus(*JOBS[name]), JOBS[name][2]
        model, cells = emdsl.loads(MODEL.format(topics=topics, alpha=[ALPHA] * topics)), counts.tocoo()
        began = time.perf_counter()
        fit = model.fit({"doc": cells.row, "word": cells.col, "n": cells.data}, weights="n", restarts=1)
        ours, reached = time.perf_counter() - began, perplexity(fit.params["phi"], *halves)
        theirs, their_reached = peer(counts, topics, reached, halves)
        ratios.append(theirs / ours)
        row(name, f"{ours:.2f} s", f"{theirs:.2f} s", f"{ratios[-1]:.1f}", f"{reached:.1f}", f"{their_reached:.1f}")
    summarise(ratios)


if __name__ == "__main__":
    main()
