from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import splu

from emdsl.runtime.kernels.chains.normal_chain import normal_chain, scalar_normal_chain
from emdsl.runtime.kernels.chains.sequences import Sequences

SOFT = SimpleNamespace(filtered=False, hard=False)


def sequences_of(lengths):
    return Sequences(np.concatenate([np.arange(length) == 0 for length in lengths]).astype(float))


def random_terms(rng, size, tail):
    root = rng.normal(size=(2 * size, 2 * size + 2, *tail))
    pair = np.einsum("ik...,jk...->ij...", root, root)
    return pair[size:, size:], pair[:size, :size], pair[:size, size:], *rng.normal(size=(2, size, *tail))


def dense_moments(own, back, cross, linear, linear_back):
    size, rows = linear.shape
    precision, shift = np.zeros((rows, size, rows, size)), linear.T.copy()
    for t in range(rows):
        precision[t, :, t] += own[..., t]
        if t:
            precision[t - 1, :, t - 1] += back[..., t]
            precision[t - 1, :, t], precision[t, :, t - 1] = cross[..., t], cross[..., t].T
            shift[t - 1] += linear_back[:, t]
    joint = np.linalg.inv(precision.reshape(rows * size, -1))
    blocks = joint.reshape(precision.shape)
    covariance = np.stack([blocks[t, :, t] for t in range(rows)], axis=-1)
    lag = np.stack([blocks[t - 1, :, t] * (t > 0) for t in range(rows)], axis=-1)
    return (joint @ shift.ravel()).reshape(rows, size).T, covariance, lag, np.linalg.slogdet(2 * np.pi * joint)[1] / 2


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("lengths", [[1], [2], [64], [101], [1, 30, 1, 1, 47, 2], [37] * 30])
@pytest.mark.parametrize(("batch", "constant"), [((), False), ((), True), ((5,), False)])
def test_agrees_with_the_dense_joint_normal(size, lengths, batch, constant):
    rng, tail = np.random.default_rng(size), (*batch, sum(lengths))
    terms = list(random_terms(rng, size, (1,) if constant else tail))
    terms[3] = rng.normal(size=(size, *tail))
    result = normal_chain(SOFT, sequences_of(lengths), *terms)
    terms = [np.broadcast_to(term, term.shape[: -len(tail)] + tail) for term in terms]
    for index in np.ndindex(batch):
        for length, end in zip(lengths, np.cumsum(lengths), strict=True):
            at = (..., *index, slice(end - length, end))
            *moments, log_volume = dense_moments(*(term[at] for term in terms))
            for found, expected in zip(result, moments, strict=False):
                np.testing.assert_allclose(found[at], expected, atol=1e-10)
            assert result.log_volume[at].sum() == pytest.approx(log_volume)


def test_the_wide_layout_is_one_sequence_for_each_batch_element():
    terms = random_terms(np.random.default_rng(0), 2, (6, 3, 4))
    wide = normal_chain(SOFT, None, *terms)
    long = normal_chain(SOFT, sequences_of([6]), *(np.moveaxis(term, -3, -1) for term in terms))
    for found, expected in zip(wide[:3], long, strict=False):
        np.testing.assert_allclose(np.moveaxis(found, -3, -1), expected, atol=1e-12)
    np.testing.assert_allclose(wide.log_volume.sum(axis=0), long.log_volume.sum(axis=-1))


def random_walk(infer, y, state_variance, noise_variance):
    tie = np.array([1 / state_variance])
    own = 1 / noise_variance + tie * (np.arange(len(y)) > 0)
    return scalar_normal_chain(infer, sequences_of([len(y)]), own, tie, -tie, y / noise_variance, np.zeros(1))


def test_a_long_random_walk_reaches_its_steady_state():
    result = random_walk(SOFT, np.full(300_000, 3.0), 0.5, 2.0)
    np.testing.assert_allclose(result.mean, 3.0)
    np.testing.assert_allclose(result.covariance[100:-100], 2 / np.sqrt(1 + 4 * 2 / 0.5))


def test_a_nearly_constant_state_is_the_average():
    y = np.random.default_rng(1).normal(5, 1, 100)
    result = random_walk(SOFT, y, 1e-10, 1.0)
    np.testing.assert_allclose(result.mean, y.mean(), rtol=1e-5)
    np.testing.assert_allclose(result.covariance, 0.01, rtol=1e-4)


def test_nearly_exact_measurements_leave_covariances_positive_definite():
    own, *others = random_terms(np.random.default_rng(2), 3, (500,))
    seen = np.array([1.0, -2.0, 0.5])
    covariance = normal_chain(
        SOFT, sequences_of([500]), own + 1e12 * np.outer(seen, seen)[..., None], *others
    ).covariance
    np.testing.assert_array_equal(covariance, covariance.swapaxes(0, 1))
    assert np.linalg.eigvalsh(covariance.T).min() > 0
    np.testing.assert_allclose(np.einsum("i,ijt,j->t", seen, covariance, seen), 1e-12, rtol=0.01)


def test_hard_keeps_the_mean_alone():
    y = np.random.default_rng(3).normal(size=50)
    hard = random_walk(SimpleNamespace(filtered=False, hard=True), y, 1.0, 1.0)
    np.testing.assert_array_equal(hard.mean, random_walk(SOFT, y, 1.0, 1.0).mean)
    assert not any(part.any() for part in hard[1:])


@pytest.mark.parametrize("rows", [3, 300])
def test_a_precision_that_is_not_positive_definite_gives_nan(rows):
    with np.errstate(all="ignore"):
        assert np.isnan(random_walk(SOFT, np.ones(rows), 1.0, -5.0).log_volume.sum())


def banded_moments(own, back, cross, linear, linear_back, first, steps):
    """By a sparse LU factorisation: the mean, the log volume, and the two covariances at `steps`."""
    size, rows = linear.shape
    later = 1 - first
    blocks = (own + np.roll(back * later, -1, -1)).transpose(2, 0, 1), (cross * later).transpose(2, 0, 1)
    diagonal, ties = (sparse.bsr_array((part, np.arange(rows), np.arange(rows + 1))) for part in blocks)
    ties = sparse.eye_array(rows * size, k=size) @ ties
    factor = splu(sparse.csc_array(diagonal + ties + ties.T))
    mean = factor.solve((linear + np.roll(linear_back * later, -1, -1)).T.ravel()).reshape(rows, size).T
    columns = [factor.solve(np.eye(rows * size, size, -size * t)).reshape(rows, size, size) for t in steps]
    covariance, lag = (np.stack([c[t - before] for c, t in zip(columns, steps)], -1) for before in (0, 1))
    return mean, (rows * size * np.log(2 * np.pi) - np.log(abs(factor.U.diagonal())).sum()) / 2, covariance, lag


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("lengths", [[40_001], [25_000, 1, 40, 15_000]])
def test_a_long_chain_with_a_few_unusual_steps(size, lengths):
    rng, rows = np.random.default_rng(size), sum(lengths)
    terms = [np.repeat(term, rows, -1) for term in random_terms(rng, size, (2, 1))]
    terms[3] = rng.normal(5, 1, (size, 2, rows))
    changed = [0, 700, 730, *range(9000, 9400), rows - 3]
    for term, other in zip(terms, random_terms(rng, size, (2, len(changed)))):
        term[..., changed] = other
    sequences = sequences_of(lengths)
    result = normal_chain(SOFT, sequences, *terms)
    assert (result.log_volume[:, 12_000:20_000] == result.log_volume[:, [12_000]]).all()  # the steady state was used
    first, steps = (
        np.isin(np.arange(rows), sequences.starts),
        [1, 20, 699, 715, 790, 9200, 9401, 16_000, 25_042, rows - 1],
    )
    for index in range(2):
        mean, log_volume, covariance, lag = banded_moments(*(term[..., index, :] for term in terms), first, steps)
        np.testing.assert_allclose(result.mean[:, index], mean, atol=1e-10, rtol=0)
        np.testing.assert_allclose(result.log_volume[index].sum(), log_volume, rtol=1e-12)
        np.testing.assert_allclose(result.covariance[:, :, index][..., steps], covariance, atol=1e-12)
        np.testing.assert_allclose(result.lag_covariance[:, :, index][..., steps], lag, atol=1e-12)


def test_a_growing_state_leaves_its_steady_state_once_it_is_unseen():
    rows, growth = 20_000, 1.02
    tie = np.array([growth])
    unseen = np.arange(rows) > rows - 300  # and x[t] = growth x[t-1] + noise throughout
    result = scalar_normal_chain(SOFT, sequences_of([rows]), 2.0 - unseen, tie**2, -tie, np.zeros(rows), np.zeros(1))
    np.testing.assert_allclose(result.covariance[-250:], growth**2 * result.covariance[-251:-1] + 1, rtol=1e-8)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("lengths", [[1], [2], [101], [1, 30, 1, 1, 47, 2]])
def test_the_reduction_for_stiff_chains_agrees_with_the_dense_joint_normal(size, lengths, monkeypatch):
    monkeypatch.setattr("emdsl.runtime.kernels.chains.normal_chain._is_stiff", lambda *_: True)
    rng, tail = np.random.default_rng(size), (2, sum(lengths))
    own, seen, _, linear, linear_seen = random_terms(rng, size, tail)
    slope = rng.normal(size=(size, size, *tail)) / size
    cross = -np.einsum("ji...,jk...->ik...", slope, own)
    back = -np.einsum("ij...,jk...->ik...", cross, slope)
    linear_back = -np.einsum("ji...,j...->i...", slope, linear)
    result = normal_chain(SOFT, sequences_of(lengths), own, back, cross, linear, linear_back, seen, linear_seen)
    for length, end in zip(lengths, np.cumsum(lengths), strict=True):
        at = (..., 1, slice(end - length, end))
        terms = own + seen, back, cross, linear + linear_seen, linear_back
        *moments, log_volume = dense_moments(*(term[at] for term in terms))
        for found, expected in zip(result, moments, strict=False):
            np.testing.assert_allclose(found[at], expected, atol=1e-9)
        assert result.log_volume[at].sum() == pytest.approx(log_volume)
