"""Long chains, whose lanes start from guesses and which count their own moves, against the plain recursion."""

import numpy as np
import pytest

from emdsl.runtime.finite_chain import chain_with_move_totals
from emdsl.runtime.inference import Inference
from emdsl.runtime.sequences import Sequences


def plain_recursion(local, move, first):
    forward, backward, scales = np.empty_like(local), np.ones_like(local), np.empty(len(local))
    for t in range(len(local)):
        message = local[t] * (1 if first[t] else forward[t - 1] @ move)
        scales[t] = message.sum()
        forward[t] = message / scales[t]
    counts = np.zeros_like(move)
    for t in range(len(local) - 1, 0, -1):
        if not first[t]:
            after = local[t] * backward[t] / scales[t]
            backward[t - 1] = move @ after
            counts += np.outer(forward[t - 1], after) * move
    return (forward * backward).T, counts, np.log(scales).sum()


@pytest.mark.parametrize("weight", [None, 2.0])
@pytest.mark.parametrize(("stay", "signal"), [(0.5, 2.0), (0.9, 1.0), (0.9999, 0.01)])
def test_marginals_counts_and_loglik(stay, signal, weight):
    rng, steps = np.random.default_rng(0), 20_011
    log_local, move = signal * rng.normal(size=(3, steps)), stay * np.eye(3) + (1 - stay) * rng.dirichlet([2] * 3, 3)
    first = np.isin(np.arange(steps), [0, 7, 8, 9000, steps - 1])
    marginal, counts, loglik = plain_recursion(np.exp(log_local.T), move, first)
    copies = weight and np.full(steps, weight)
    found = chain_with_move_totals(
        Inference(), "z", Sequences(first), log_local, np.log(move)[..., None], copies, False
    )
    np.testing.assert_allclose(found[0], marginal, atol=1e-11)
    np.testing.assert_allclose(found[5], counts * (weight or 1), rtol=1e-10)
    assert found[4].sum() == pytest.approx(loglik, abs=1e-8)
