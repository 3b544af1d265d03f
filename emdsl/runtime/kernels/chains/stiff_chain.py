"""Cyclic reduction of a normal chain that moves far less than the data can tell, as when a variance tends to 0.

Adding a move's precision to that of what is seen would round the latter away, so here the two stay apart at every
level, and nothing is subtracted. Matrices are [D, D, batch, rows] and vectors [D, 1, batch, rows].
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.functions import whitening


class _Moves(NamedTuple):
    """Each step is normal about `slope` times the step before plus `offset`."""

    slope: Array
    offset: Array
    covariance: Array
    precision: Array
    log_root: Array  # half the log determinant of the covariance


def block_product(left: Array, right: Array) -> Array:
    return left * right if len(right) == 1 else np.einsum("ij...,jk...->ik...", left, right)


def _transposed_times(left: Array, right: Array) -> Array:
    return block_product(left.swapaxes(0, 1), right)


def _carried(slope: Array, covariance: Array) -> Array:
    """`slope @ covariance @ slope'`."""
    return block_product(block_product(slope, covariance), slope.swapaxes(0, 1))


def _inverted(matrix: Array) -> tuple[Array, Array]:
    """The inverse, and half its log determinant."""
    whiten, log_root = whitening(matrix)
    return _transposed_times(whiten, whiten), log_root


def stiff_chain(
    own: Array, cross: Array, linear: Array, seen: Array, linear_seen: Array, starts: Array, shape: tuple[int, ...]
) -> tuple[Array, ...]:
    """The moments of `normal_chain`, whose mean has this `shape`. The log volume lacks its constant."""
    square = (shape[0], shape[0], *shape[2:])
    own, cross, seen = (np.broadcast_to(matrix, square) for matrix in (own, cross, seen))
    covariance, log_root = _inverted(own)
    slope = -block_product(covariance, cross.swapaxes(0, 1))
    slope[..., starts] = 0.0
    moves = _Moves(slope, block_product(covariance, np.broadcast_to(linear, shape)), covariance, own, log_root)
    return _reduce_moves(moves, seen, np.broadcast_to(linear_seen, shape))


def _moves_after_odd_steps(moves: _Moves) -> _Moves:
    """A last step that is odd is followed by one that owes it nothing."""
    later = [part[..., 2::2] for part in moves]
    if moves.slope.shape[-1] % 2 == 0:
        unit, zero = np.eye(len(moves.slope))[..., None, None], np.zeros(())
        extras = [np.broadcast_to(v, part[..., :1].shape) for part, v in zip(moves, (zero, zero, unit, unit, zero))]
        later = [np.concatenate(pair, -1) for pair in zip(later, extras)]
    return _Moves(*later)


def _reduce_moves(moves: _Moves, seen: Array, linear_seen: Array) -> tuple[Array, ...]:
    rows = seen.shape[-1]
    odd = slice(1, None, 2) if rows > 1 else slice(None)
    into, told, linear = _Moves(*[part[..., odd] for part in moves]), seen[..., odd], linear_seen[..., odd]
    # An odd step given the step before and what is seen of it.
    inner, inner_root = _inverted(into.precision + told)
    pull = block_product(inner, into.precision)
    slope, offset = block_product(pull, into.slope), block_product(pull, into.offset) + block_product(inner, linear)
    if rows == 1:
        return offset, inner, np.zeros(inner.shape), inner_root

    odd_count, even_count, out = rows // 2, (rows + 1) // 2, _moves_after_odd_steps(moves)
    kept_seen, kept_linear = seen[..., ::2].copy(), linear_seen[..., ::2].copy()
    kept_seen[..., :odd_count] += _transposed_times(slope, block_product(told, into.slope))
    kept_linear[..., :odd_count] += _transposed_times(slope, linear - block_product(told, into.offset))
    spread = _carried(out.slope, inner) + out.covariance
    precision, log_root = _inverted(spread)
    over = _Moves(
        block_product(out.slope, slope), block_product(out.slope, offset) + out.offset, spread, precision, -log_root
    )
    kept = [np.concatenate([first[..., :1], rest[..., : even_count - 1]], -1) for first, rest in zip(moves, over)]
    even = _reduce_moves(_Moves(*kept), kept_seen, kept_linear)

    # Given its neighbours, an odd step is `left` and `right` times them, plus a constant and noise of its own.
    right = block_product(block_product(inner, out.slope.swapaxes(0, 1)), precision)
    left = slope - block_product(right, over.slope)
    remains = np.eye(len(inner))[..., None, None] - block_product(right, out.slope)
    mean, covariance, lag = (np.concatenate([part, np.zeros_like(part[..., :1])], -1) for part in even[:3])
    earlier, later = (..., slice(0, odd_count)), (..., slice(1, odd_count + 1))
    with_earlier = block_product(left, covariance[earlier]) + block_product(right, lag[later].swapaxes(0, 1))
    with_later = block_product(left, lag[later]) + block_product(right, covariance[later])
    own_spread = _carried(remains, inner) + _carried(right, out.covariance)
    own_spread += block_product(with_earlier, left.swapaxes(0, 1)) + block_product(with_later, right.swapaxes(0, 1))
    of_odd = (
        offset + block_product(left, mean[earlier]) + block_product(right, mean[later] - over.offset),
        0.5 * (own_spread + own_spread.swapaxes(0, 1)),
        with_earlier.swapaxes(0, 1),
        inner_root + out.log_root - over.log_root,
    )
    found = tuple(np.empty((*part.shape[:-1], rows)) for part in even)
    for whole, even_part, odd_part in zip(found, even, of_odd):
        whole[..., ::2], whole[..., 1::2] = even_part, odd_part
    found[2][..., 2::2] = with_later[..., : even_count - 1]
    return found
