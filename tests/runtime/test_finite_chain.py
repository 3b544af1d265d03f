import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO
from emdsl.runtime.kernels.chains import chain_cuts
from emdsl.runtime.kernels.chains.finite_chain import finite_chain
from emdsl.runtime.kernels.chains.sequences import Sequences, interleaving

SOFT = SimpleNamespace(filtered=False, hard=False, invented=None)
HARD = SimpleNamespace(filtered=False, hard=True, invented=None)


def first_rows(lengths):
    return np.concatenate([np.arange(length) == 0 for length in lengths]).astype(float)


def spans(lengths):
    return [slice(end - length, end) for length, end in zip(lengths, np.cumsum(lengths), strict=True)]


def run(infer, lengths, local, move, states=1, lane_length=0):
    order = interleaving(local.shape[-1], lane_length)

    def reordered(array, order):
        return array[..., order] if array.shape[-1] > 1 else array.copy()

    sequences = None if lengths is None else Sequences(first_rows(lengths)[order], lane_length)
    with np.errstate(all="ignore"):
        result = finite_chain(infer, "z", sequences, reordered(local, order), reordered(move, order), states)
    assert all(np.isfinite(part).all() for part in result)
    return type(result)(*[reordered(part, np.argsort(order)) for part in result])


def pairs(result):
    return result.before[:, None] * result.link * result.after[None]


def recursion(local, move):
    """Marginals, pairs, log-likelihood and best score of one sequence, a step at a time in extended precision."""
    add = np.logaddexp.reduce
    local, move = local.astype(np.longdouble), move.astype(np.longdouble)
    forward, backward, best = local.copy(), np.zeros_like(local), local[:, 0]
    for t in range(1, local.shape[1]):
        forward[:, t] += add(forward[:, t - 1, None] + move[..., t], axis=0)
        best = (best[:, None] + move[..., t]).max(axis=0) + local[:, t]
        backward[:, -t - 1] = add(move[..., -t] + local[:, -t] + backward[:, -t], axis=1)
    loglik = add(forward[:, -1])
    pair = np.zeros(move.shape)
    pair[..., 1:] = np.exp(forward[:, None, :-1] + move[..., 1:] + (local + backward)[None, :, 1:] - loglik)
    return np.exp(forward + backward - loglik).astype(float), pair, float(loglik), float(best.max())


def check(lengths, local, move, skip=()):
    for lane_length in (0, min(7, sum(lengths)), max(sum(lengths) // 10, 1)):
        check_in_order(lengths, local, move, skip, lane_length)


def check_in_order(lengths, local, move, skip, lane_length):
    soft, hard = (run(infer, lengths, local, move, 1, lane_length) for infer in (SOFT, HARD))
    move = np.broadcast_to(move, (len(local), *local.shape))
    soft_pairs, hard_pairs = pairs(soft), pairs(hard)
    for batch in np.ndindex(local.shape[1:-1]):
        for number, span in enumerate(spans(lengths)):
            at = (..., *batch, span)
            if number in skip:
                assert soft.log_norm[at].sum() < IMPOSSIBLE and hard.log_norm[at].sum() < IMPOSSIBLE
                continue
            marginal, pair, loglik, best = recursion(local[at], move[at])
            np.testing.assert_allclose(soft.marginal[at], marginal, atol=2e-9)
            np.testing.assert_allclose(soft_pairs[at], pair, atol=2e-9)
            assert soft.log_norm[at].sum() == pytest.approx(loglik, rel=1e-12, abs=1e-10)
            assert hard.log_norm[at].sum() == pytest.approx(best, rel=1e-12, abs=1e-10)
            score = (hard.marginal[at] * local[at]).sum() + (hard_pairs[at] * move[at]).sum()
            assert score == pytest.approx(best, rel=1e-12, abs=1e-10)


def left_to_right(size):
    move = 0.99 * np.eye(size) + 0.01 * np.eye(size, k=1)
    return np.where(move > 0, np.log(move + 1e-300), LOG_ZERO)[..., None]


def test_sequences_know_their_previous_steps_and_survive_pickling():
    first = first_rows([2, 1, 3])
    assert Sequences(first).previous.tolist() == [0, 0, 2, 3, 3, 4]
    sequences = Sequences(first)
    rows = np.arange(12.0).reshape(2, 1, 6)
    split = sequences.lanes(4).split(rows)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(sequences)).lanes(4).join(split), rows)


def test_agrees_with_a_sum_over_all_paths():
    rng = np.random.default_rng(0)
    local, move = rng.normal(size=(3, 6)), rng.normal(size=(3, 3, 6))
    paths = np.array(list(itertools.product(range(3), repeat=6)))
    steps = np.arange(6)
    scores = local[paths, steps].sum(axis=1) + move[paths[:, :-1], paths[:, 1:], steps[1:]].sum(axis=1)
    weight, visits = np.exp(scores) / np.exp(scores).sum(), np.eye(3)[paths]
    result = run(SOFT, [6], local, move)
    np.testing.assert_allclose(result.marginal, np.einsum("p,ptk->kt", weight, visits))
    np.testing.assert_allclose(
        pairs(result)[..., 1:], np.einsum("p,ptj,ptk->jkt", weight, visits[:, :-1], visits[:, 1:])
    )
    assert result.log_norm.sum() == pytest.approx(np.log(np.exp(scores).sum()))
    np.testing.assert_array_equal(run(HARD, [6], local, move).marginal.T, visits[scores.argmax()])


@pytest.mark.parametrize("seed", range(80))
def test_random_chains_agree_with_the_recursion(seed):
    rng = np.random.default_rng(seed)
    size = rng.choice([1, 2, 3, 5, 9])
    lengths = [[1], [1, 1, 1], [300], [7] * 20, rng.integers(1, 30, 15), [1, 150, 2, 1, 90]][rng.integers(6)]
    batch = [(), (), (2,), (2, 1, 2)][rng.integers(4)]
    local = rng.normal(size=(size, *batch, sum(lengths))) * rng.choice([0.1, 3, 100, 3000])
    varying = [length if rng.random() < 0.4 else 1 for length in local.shape[1:]]
    move = rng.normal(size=(size, size, *varying)) * rng.choice([1, 30, 500])
    if rng.random() < 0.5:  # staying in state 0 remains possible
        move[(rng.random((size, size)) < 0.6) & ~np.eye(size, dtype=bool)] = LOG_ZERO
        local[1:][rng.random(local[1:].shape) < 0.05] = 2 * LOG_ZERO
    check(lengths, local, move)


@pytest.mark.parametrize("kind", ["forgetful", "sticky", "frozen", "left to right"])
@pytest.mark.parametrize("lengths", [[1500], [700, 1, 40, 500]])
def test_lanes_that_rely_on_forgetting_are_exact(kind, lengths, monkeypatch):
    costs = chain_cuts.ChainCosts(calls=1, message=1e-3, transfer=1, product=1)  # as for a much larger chain
    monkeypatch.setattr("emdsl.runtime.kernels.chains.finite_chain.ChainCosts", lambda *_: costs)
    monkeypatch.setattr("emdsl.runtime.kernels.chains.scaled_chain.ChainCosts", lambda *_: costs)
    rng = np.random.default_rng(1)
    leak = {"forgetful": 0.1, "sticky": 0.01}.get(kind, 1e-12)
    move = left_to_right(4) if kind == "left to right" else np.log(np.eye(4) + leak)[..., None]
    check(lengths, rng.normal(size=(4, sum(lengths))) * (30 if kind == "left to right" else 0.2), move)


def test_a_path_that_underflows_in_both_directions_still_wins():
    local = np.zeros((2, 400))
    local[1, [0, -1]] = -2000
    local[1, 1:-1] = 4000.5 / 398
    check([400], local, np.where(np.eye(2), 0, LOG_ZERO)[..., None])


def test_an_impossible_sequence_leaves_the_others_alone():
    local = np.random.default_rng(2).normal(size=(3, 600))
    local[:2, 250] = local[1:, 300] = LOG_ZERO
    local[:, 550] = LOG_ZERO
    check([200, 150, 170, 40, 40], local, left_to_right(3), skip=(1, 3))


def test_a_state_never_entered_has_probability_zero():
    local = np.random.default_rng(3).normal(size=(3, 500))
    local[2, 0] = LOG_ZERO
    move = np.zeros((3, 3, 1))
    move[:2, 2] = LOG_ZERO
    result = run(SOFT, [500], local, move)
    assert not result.marginal[2].any() and not pairs(result)[2].any() and not pairs(result)[:, 2].any()


def test_moves_at_first_steps_are_ignored():
    rng = np.random.default_rng(4)
    local, move = rng.normal(size=(2, 9)), rng.normal(size=(2, 2, 9))
    spoiled = np.where(first_rows([1, 4, 4]) > 0, np.nan, move)
    np.testing.assert_allclose(pairs(run(SOFT, [1, 4, 4], local, spoiled)), pairs(run(SOFT, [1, 4, 4], local, move)))


@pytest.mark.parametrize("spread", [1, 2000])
def test_a_million_independent_steps(spread):
    local = np.random.default_rng(5).normal(size=(2, 1_000_000)) * spread
    result = run(SOFT, [1_000_000], local, np.zeros((2, 2, 1)))
    total = np.logaddexp(*local)
    assert np.abs(result.marginal - np.exp(local - total)).max() < 1e-11
    assert result.log_norm.sum() == pytest.approx(total.sum(), rel=1e-13)


def test_a_long_chain_with_one_change_point():
    local = np.random.default_rng(6).normal(size=(2, 200_000)) * 5
    local[1, 0] = LOG_ZERO
    move = np.array([[0, 0], [LOG_ZERO, 0]])[..., None]
    scores = local[0].cumsum() + np.append(local[1, :0:-1].cumsum()[::-1], 0)  # by the last step in state 0
    loglik = np.logaddexp.reduce(scores)
    result = run(SOFT, [200_000], local, move)
    assert result.log_norm.sum() == pytest.approx(loglik, rel=1e-11)
    assert np.abs(result.marginal[0] - np.exp(scores - loglik)[::-1].cumsum()[::-1]).max() < 1e-8
    assert run(HARD, [200_000], local, move).marginal[0].sum() == scores.argmax() + 1


@pytest.mark.parametrize("infer", [SOFT, HARD])
@pytest.mark.parametrize("move_axes", [(1, 1, 1), (5, 1, 1), (1, 2, 1), (1, 1, 4), (5, 2, 4)])
def test_the_wide_layout_is_one_sequence_for_each_batch_element(infer, move_axes):
    rng = np.random.default_rng(7)
    local, move = rng.normal(size=(3, 5, 2, 4)), rng.normal(size=(3, 3, *move_axes))
    wide = run(infer, None, local, move)
    long = run(infer, [5], np.moveaxis(local, 1, -1), np.moveaxis(move, 2, -1))
    np.testing.assert_allclose(np.moveaxis(wide.marginal, 1, -1), long.marginal)
    np.testing.assert_allclose(np.moveaxis(pairs(wide), 2, -1), pairs(long))
    np.testing.assert_allclose(wide.log_norm.sum(axis=0), long.log_norm.sum(axis=-1))


def test_coupled_chains_that_are_independent_factorise():
    rng = np.random.default_rng(8)
    a, b, move_a, move_b = (rng.normal(size=shape) for shape in [(2, 20), (3, 20), (2, 2, 1), (3, 3, 1)])
    joint = run(SOFT, [20], a[:, None] + b, move_a[:, None, :, None] + move_b[None, :, None], states=2)
    np.testing.assert_allclose(
        joint.marginal, run(SOFT, [20], a, move_a).marginal[:, None] * run(SOFT, [20], b, move_b).marginal
    )
    assert joint.link.shape == (2, 3, 2, 3, 1)


def test_too_many_joint_states_are_refused():
    with pytest.raises(InputError, match="z has 1089 joint states"):
        run(SOFT, [2], np.zeros((33, 33, 2)), np.zeros((1, 1, 1, 1, 1)), states=2)


def test_an_invented_posterior_respects_what_is_impossible():
    infer = SimpleNamespace(filtered=False, hard=False, invented=lambda name, shape: np.ones(shape))
    local = np.array([[-1.0, -2, -3], [LOG_ZERO, -4, -5]])
    result = run(infer, [3], local, np.array([[-1, -2], [LOG_ZERO, -3]])[..., None])
    np.testing.assert_allclose(result.marginal, [[1, 0.5, 0.5], [0, 0.5, 0.5]])
    np.testing.assert_allclose(pairs(result).sum(axis=-1), [[0.75, 0.75], [0, 0.25]])
    np.testing.assert_allclose(result.log_norm, [-1, -4.5, -5.5])


def test_threads_do_not_change_the_answer():
    rng = np.random.default_rng(9)
    local, move = rng.normal(size=(3, 300_000)), rng.normal(size=(3, 3, 1))
    shared = run(SimpleNamespace(filtered=False, hard=False, invented=None, threads=2), [300_000], local, move)
    for found, expected in zip(shared, run(SOFT, [300_000], local, move), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("infer", [SOFT, HARD])
def test_a_nan_reaches_the_likelihood(infer):
    local = np.zeros((2, 50))
    local[1, 7] = np.nan
    with np.errstate(all="ignore"):
        assert np.isnan(finite_chain(infer, "z", None, local, np.zeros((2, 2, 1))).log_norm.sum())
