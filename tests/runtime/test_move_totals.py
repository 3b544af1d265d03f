"""Long chains, whose lanes start from guesses and which count their own moves, against the plain recursion."""

import numpy as np
import pytest

from emdsl.runtime.base.spec import LOG_ZERO
from emdsl.runtime.kernels.chains.finite_chain import chain_with_move_totals
from emdsl.runtime.kernels.chains.sequences import Sequences, interleaving
from emdsl.runtime.kernels.functions import log
from emdsl.runtime.kernels.inference import Inference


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


@pytest.mark.parametrize("lane_length", [0, 16, 64])
@pytest.mark.parametrize("weight", [None, 2.0])
@pytest.mark.parametrize(("stay", "signal"), [(0.5, 2.0), (0.9, 1.0), (0.9999, 0.01)])
def test_marginals_counts_and_loglik(stay, signal, weight, lane_length):
    rng, steps = np.random.default_rng(0), 20_011
    log_local, move = signal * rng.normal(size=(3, steps)), stay * np.eye(3) + (1 - stay) * rng.dirichlet([2] * 3, 3)
    first = np.isin(np.arange(steps), [0, 7, 8, 9000, steps - 1])
    marginal, counts, loglik = plain_recursion(np.exp(log_local.T), move, first)
    copies = weight and np.full(steps, weight)
    order = interleaving(steps, lane_length)
    sequences = Sequences(first[order], lane_length)
    found = chain_with_move_totals(
        Inference(), "z", sequences, log_local[:, order], np.log(move)[..., None], copies, False
    )
    np.testing.assert_allclose(found[0], marginal[:, order], atol=1e-11)
    np.testing.assert_allclose(found[5], counts * (weight or 1), rtol=1e-10)
    assert found[4].sum() == pytest.approx(loglik, abs=1e-8)


def test_forbidden_moves_and_unreachable_states_count_exactly_nothing():
    rng, steps = np.random.default_rng(1), 3000
    log_local, first = rng.normal(size=(3, steps)), np.arange(steps) % 30 == 0
    move = np.array([[0.9, 0.1, 0], [0, 1, 0], [0.2, 0.3, 0.5]])
    log_local[2, first] = LOG_ZERO
    marginal, counts, _ = plain_recursion(np.exp(log_local.T), move, first)
    found = chain_with_move_totals(Inference(), "z", Sequences(first), log_local, log(move)[..., None], None, False)
    np.testing.assert_allclose(found[0], marginal, rtol=1e-10)
    np.testing.assert_allclose(found[5], counts, rtol=1e-10)
