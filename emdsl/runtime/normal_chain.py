"""The posterior of a chain of normal latents, whose precision is block-tridiagonal.

Cyclic reduction integrates out every other step at once, which leaves a chain half as long; the moments of those steps
then follow from their neighbours'. This is a Cholesky factorisation in another order, and is as stable.

Below `normal_chain`, matrices are [D, D, batch, rows] and vectors [D, 1, batch, rows]. `coupling[t]` is the precision's
block between steps t - 1 and t, and is 0 at the first step of a sequence.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from emdsl.runtime.functions import whitening
from emdsl.runtime.sequences import ChainAxes, Sequences
from emdsl.runtime.spec import Array

_DENSE_CHAIN = 32  # a chain with no more unknowns than this is solved as one matrix
_CHAIN_PIECE = 49152  # elements of one matrix-valued array that are worked on at a time, to stay in the cache


class ChainMoments(NamedTuple):
    mean: Array
    covariance: Array
    lag_covariance: Array  # of the previous step (first axis) with this one
    log_volume: Array  # its sum over a sequence is log det(2 pi C) / 2, where C is the joint covariance


def normal_chain(
    infer: Any, sequences: Sequences | None, own: Array, back: Array, cross: Array, linear: Array, linear_back: Array
) -> ChainMoments:
    """The moments of the density whose log is the sum over steps, with x this step's value and w the previous, of

        - x' own x / 2 - w' back w / 2 - w' cross x + linear' x + linear_back' w.

    Matrices are [D, D, *batch, T] and vectors [D, *batch, T]; without `sequences`, time comes before the batch axes.
    Terms in w are ignored at first steps. A precision that is not positive definite gives NaN.
    """
    operands = own, back, cross, linear[:, None], linear_back[:, None]
    axes = ChainAxes(sequences, np.broadcast_shapes(*(operand.shape[2:] for operand in operands)))
    own, back, cross, linear, linear_back = flat = [axes.flatten(operand, 2) for operand in operands]
    size, starts = max(len(operand) for operand in flat), axes.sequences.starts
    tail = max(operand.shape[2] for operand in flat), axes.sequences.rows

    precision = _with_next_step(own, back, starts, (size, size, *tail))
    shift = _with_next_step(linear, linear_back, starts, (size, 1, *tail))
    coupling = np.empty(precision.shape)
    coupling[...] = cross
    coupling[..., starts] = 0.0
    log_volume = np.empty(tail)
    _reduce_chain(precision, coupling, shift, log_volume)
    log_volume += size * math.log(2 * math.pi) / 2
    if infer.hard:
        for spread in (precision, coupling, log_volume):
            spread *= 0.0  # keeps a NaN
    moments = shift, precision, coupling, log_volume
    return ChainMoments(*map(axes.restore, moments, ((size,), (size, size), (size, size), ())))


def scalar_normal_chain(
    infer: Any, sequences: Sequences | None, own: Array, back: Array, cross: Array, linear: Array, linear_back: Array
) -> ChainMoments:
    """`normal_chain` without the D axes."""
    matrices = own[None, None], back[None, None], cross[None, None]
    mean, variance, lag_covariance, log_volume = normal_chain(
        infer, sequences, *matrices, linear[None], linear_back[None]
    )
    return ChainMoments(mean[0], variance[0, 0], lag_covariance[0, 0], log_volume)


def _with_next_step(own: Array, back: Array, starts: Array, shape: tuple[int, ...]) -> Array:
    total = np.empty(shape)
    total[..., :-1] = back[..., 1:] if back.shape[-1] > 1 else back
    total[..., starts - 1] = 0.0
    total += own
    return total


def _block_product(left: Array, right: Array) -> Array:
    return left * right if len(right) == 1 else np.einsum("ij...,jk...->ik...", left, right)


def _reduce_chain(precision: Array, coupling: Array, shift: Array, log_volume: Array) -> None:
    """Overwrites the first three with the covariance, the lag covariance and the mean, and fills in `log_volume`."""
    size, _, batch, rows = precision.shape
    if rows == 1 or (rows * size <= _DENSE_CHAIN and batch <= 4):
        _solve_dense_chain(precision, coupling, shift, log_volume)
        return
    # The even steps are kept. One more, which nothing touches, is the right neighbour of a last step that is odd.
    odd_count, even_count = rows // 2, (rows + 1) // 2
    kept = [np.zeros((*values.shape[:-1], odd_count + 1)) for values in (precision, coupling, shift)]
    kept_precision, kept_coupling, kept_shift = kept
    for target, values in zip(kept, (precision, coupling, shift), strict=True):
        target[..., :even_count] = values[..., ::2]
    left, right, both = slice(0, size), slice(size, 2 * size), slice(0, 2 * size)
    stride = max(_CHAIN_PIECE // (size * (size + 1) * batch), 256)

    eliminated = []
    for low in range(0, odd_count, stride):
        high = min(low + stride, odd_count)
        odd, earlier, later = slice(2 * low + 1, 2 * high, 2), slice(low, high), slice(low + 1, high + 1)
        whiten, log_volume[:, odd] = whitening(precision[..., odd])
        ties = np.concatenate([coupling[..., odd].swapaxes(0, 1), kept_coupling[..., later], shift[..., odd]], axis=1)
        ties = _block_product(whiten, ties)
        from_left = _block_product(ties[:, left].swapaxes(0, 1), ties)
        from_right = _block_product(ties[:, right].swapaxes(0, 1), ties[:, size:])
        kept_precision[..., earlier] -= from_left[:, left]
        kept_precision[..., later] -= from_right[:, left]
        kept_shift[..., earlier] -= from_left[:, -1:]
        kept_shift[..., later] -= from_right[:, -1:]
        np.negative(from_left[:, right], out=kept_coupling[..., later])
        eliminated.append((odd, earlier, later, whiten.swapaxes(0, 1), ties))

    kept_precision, kept_coupling, kept_shift = (values[..., :even_count] for values in kept)
    _reduce_chain(kept_precision, kept_coupling, kept_shift, log_volume[:, ::2])
    precision[..., ::2], shift[..., ::2] = kept_precision, kept_shift
    covariance, lag, mean = kept

    for odd, earlier, later, root, ties in eliminated:
        # Given its neighbours n, an odd step has mean `gain[:, -1] - gain[:, both] @ n` and covariance `root @ root'`.
        gain = _block_product(root, ties)
        joint = np.empty((2 * size, 2 * size + 1, *root.shape[2:]))
        joint[left, left], joint[left, right] = covariance[..., earlier], lag[..., later]
        joint[right, left], joint[right, right] = lag[..., later].swapaxes(0, 1), covariance[..., later]
        joint[left, -1:], joint[right, -1:] = mean[..., earlier], mean[..., later]
        pulled = _block_product(gain[:, both], joint)
        spread = _block_product(pulled[:, both], gain[:, both].swapaxes(0, 1))
        spread += _block_product(root, root.swapaxes(0, 1))
        precision[..., odd] = spread if size == 1 else 0.5 * (spread + spread.swapaxes(0, 1))
        np.subtract(gain[:, -1:], pulled[:, -1:], out=shift[..., odd])
        coupling[..., odd] = -pulled[:, left].swapaxes(0, 1)
        following = coupling[..., odd.start + 1 : odd.stop + 1 : 2]
        following[...] = -pulled[:, right, :, : following.shape[-1]]


def _solve_dense_chain(precision: Array, coupling: Array, shift: Array, log_volume: Array) -> None:
    """`_reduce_chain` for a short chain, in few calls."""
    size, _, batch, rows = precision.shape
    step = np.arange(rows)
    dense = np.zeros((batch, rows, size, rows, size))  # only the lower triangle is read
    dense[:, step, :, step] = precision.transpose(3, 2, 0, 1)
    dense[:, step[1:], :, step[:-1]] = coupling[..., 1:].transpose(3, 2, 1, 0)
    try:
        factor = np.linalg.cholesky(dense.reshape(batch, rows * size, -1))
        root = np.linalg.inv(factor.swapaxes(1, 2))  # upper triangular, so that no rows are exchanged
    except np.linalg.LinAlgError:
        root = np.full((batch, rows * size, rows * size), np.nan)
    whiten = root.swapaxes(1, 2)
    log_volume[...] = np.log(root.diagonal(0, 1, 2)).reshape(batch, rows, size).sum(axis=-1)
    mean = root @ (whiten @ shift.transpose(2, 3, 0, 1).reshape(batch, -1, 1))
    shift[...] = mean.reshape(batch, rows, size, 1).transpose(2, 3, 0, 1)
    dense = (root @ whiten).reshape(dense.shape)
    blocks = dense[:, step, :, step].transpose(2, 3, 1, 0)
    precision[...] = 0.5 * (blocks + blocks.swapaxes(0, 1))
    coupling[..., 1:] = dense[:, step[:-1], :, step[1:]].transpose(2, 3, 1, 0)
