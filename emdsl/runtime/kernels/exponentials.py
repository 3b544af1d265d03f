"""Matrix exponentials exp(M t) and their derivatives, for many matrices [:, :, ...] and times at once.

Both methods sum the Taylor series of M + c I, where c makes the diagonal nonnegative. For the generator of a Markov
chain that is uniformisation: no term is negative, so a tiny probability keeps its digits and an impossible move gets
exactly 0. No eigenvalue is used, so they may be repeated or complex.

Rows that share a matrix share its powers. Others are scaled and squared, once for each distinct matrix and time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array

_SCALED_NORM = 0.25  # to which a matrix is halved before its series is summed
_SCALED_TERMS = 12  # 0.25^13 / 13! is below rounding
_LONGEST_SERIES = (2.0, 32.0)  # the norm of M t up to which one series serves: where terms may cancel, and where not
_FEWEST_SHARING = 8  # times to a matrix, for its powers to be worth tabling
_CACHED_CELLS = 1 << 15
_LARGEST_FOR_EINSUM = 8  # from this size on, a BLAS call for each product is the quicker


def _product(left: Array, right: Array) -> Array:
    if len(left) <= _LARGEST_FOR_EINSUM:
        return np.einsum("ikn,kjn->ijn", left, right)
    return (left.transpose(2, 0, 1).copy() @ right.transpose(2, 0, 1).copy()).transpose(1, 2, 0)


def _shifted(matrices: Array) -> tuple[Array, Array, Array]:
    """B = M + c I for matrices [:, :, n], with c and the greatest absolute row sum of B."""
    shift = -np.einsum("iin->in", matrices).min(0)
    raised = matrices + shift * np.eye(len(matrices))[..., None]
    return raised, shift, abs(raised).sum(1).max(0)


def _by_squaring(matrices: Array, directions: Array | None = None, *, stochastic: bool) -> Array:
    """exp(M) for each M[:, :, n]; or with `directions`, its Frechet derivative, by differentiating each step."""
    size = len(matrices)
    raised, shift, norm = _shifted(matrices)
    halvings = np.maximum(np.frexp(norm / _SCALED_NORM)[1], 0)
    scale, eye = np.ldexp(1.0, -halvings), np.eye(size)[..., None]
    value, slope = eye + np.zeros(matrices.shape), np.zeros(matrices.shape)
    for order in range(max(_SCALED_TERMS, size + _SCALED_TERMS // 2), 0, -1):  # a path may pass through every state
        if directions is not None:
            slope = _product(raised, slope) + _product(directions, value)
            slope *= scale / order
        value = _product(raised, value)
        value *= scale / order
        value += eye
    decay = np.exp(-shift * scale)
    value, slope = value * decay, slope * decay
    for done in range(halvings.max(initial=0)):
        at = np.flatnonzero(halvings > done)
        part = value.take(at, -1)
        if directions is not None:
            moving = slope.take(at, -1)
            slope[..., at] = _product(part, moving) + _product(moving, part)
        part = _product(part, part)
        value[..., at] = part / part.sum(1, keepdims=True) if stochastic else part  # else a row's error would double
    return value if directions is None else slope


def _once_each(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function` of arrays [:, :, n], on their distinct columns only, in runs that fit the cache."""
    count, copies = arrays[0].shape[-1], None
    if count > _FEWEST_SHARING:
        lines = np.concatenate(arrays).reshape(-1, count)
        hashes = np.zeros(count, np.uint64)
        for bits in np.ascontiguousarray(lines).view(np.uint64):  # Fibonacci hashing
            hashes = (hashes ^ hashes >> np.uint64(29) ^ bits) * np.uint64(0x9E3779B97F4A7C15)
        _, first, same = np.unique(hashes, return_index=True, return_inverse=True)
        if 2 * len(first) <= count and np.array_equal(lines.take(first[same], -1), lines):
            arrays, count, copies = tuple(array.take(first, -1) for array in arrays), len(first), same
    run = max(_CACHED_CELLS // len(arrays[0]) ** 2, 1)
    parts = [function(*[array[..., at : at + run].copy() for array in arrays]) for at in range(0, count or 1, run)]
    return np.concatenate(parts, -1) if copies is None else np.concatenate(parts, -1).take(copies, -1)


def _separately(matrices: Array, times: Array, weights: Array | None, stochastic: bool) -> Array:
    """exp(M t) with no axis shared; or the gradient of sum(weights * exp(M t)) by M, which is t L(M t, W')'."""
    arrays = np.broadcast_arrays(matrices * times, *([] if weights is None else [weights.swapaxes(0, 1)]))
    flat = [np.asarray(array, dtype=float).reshape(len(array), len(array), -1) for array in arrays]
    result = _once_each(lambda *parts: _by_squaring(*parts, stochastic=stochastic), *flat).reshape(arrays[0].shape)
    return result if weights is None else result.swapaxes(0, 1) * times


class _Series:
    """exp(M t) as the sum over n of exp(-c t) (r t)^n / n! times R^n, where M + c I = r R, for one M and many t."""

    def __init__(self, matrix: Array, times: Array, stochastic: bool) -> None:
        self.matrix, self.times, self.stochastic = matrix[..., None], times, stochastic
        raised, shift, norm = (part[..., 0] for part in _shifted(self.matrix))
        self.shift, self.rate = float(shift), float(norm) or 1.0
        reach = abs(times) * self.rate
        near = reach <= _LONGEST_SERIES[bool(raised.min() >= 0 and times.min() >= 0)]
        self.far, self.near_times = np.flatnonzero(~near), np.where(near, times, 0.0)
        longest = float(reach.max(initial=0.0, where=near))
        terms = math.ceil(longest + 7 * math.sqrt(longest)) + max(_SCALED_TERMS, len(matrix) + _SCALED_TERMS // 2)
        self.powers = np.empty((terms, *matrix.shape))
        self.powers[0] = np.eye(len(matrix))
        for order in range(1, terms):
            self.powers[order] = self.powers[order - 1] @ raised / self.rate
        self.factorials = np.cumprod(np.maximum(np.arange(terms + 1.0), 1))[:, None, None]

    def _runs(self) -> Iterator[tuple[slice, Array]]:
        """Runs of rows, each with exp(-c t) (r t)^n for every n."""
        for at in range(0, len(self.times), _CACHED_CELLS // 4):
            run = slice(at, at + _CACHED_CELLS // 4)
            reach = self.near_times[run] * self.rate
            basis = np.empty((len(self.factorials), len(reach)))
            np.exp(-self.shift * self.near_times[run], out=basis[0])
            for order in range(1, len(basis)):
                np.multiply(basis[order - 1], reach, out=basis[order])
            yield run, basis

    def values(self) -> Array:
        terms = (self.powers / self.factorials[:-1]).reshape(len(self.powers), -1).T
        result = np.empty((len(terms), len(self.times)))
        for run, basis in self._runs():
            np.matmul(terms, basis[:-1], out=result[:, run])
        result = result.reshape(*self.powers.shape[1:], -1)
        if len(self.far):
            result[..., self.far] = _separately(self.matrix, self.times[self.far], None, self.stochastic)
        return result

    def gradient(self, weights: Array) -> Array:
        """Of the sum over all rows of weights * exp(M t). The derivative of R^(n+1) is the sum of R^k dR R^(n-k)."""
        total = np.zeros(self.powers.shape[1:])
        if len(self.far):
            total += _separately(self.matrix, self.times[self.far], weights[..., self.far], self.stochastic).sum(-1)
        lines = weights.reshape(-1, len(self.times))
        moments = sum(basis[1:] @ lines[:, run].T for run, basis in self._runs())
        moments = np.reshape(moments, self.powers.shape) / self.factorials[1:] / self.rate
        later = np.zeros(total.shape)
        for power, moment in zip(self.powers[::-1], moments[::-1]):
            later = moment + later @ self.powers[1].T
            total += power.T @ later
        return total


def _full_rank(array: Any, rank: int) -> Array:
    return np.reshape(np.asarray(array, dtype=float), (1,) * (rank - np.ndim(array)) + np.shape(array))


def _exponentials(matrix: Array, time: Any, stochastic: bool) -> Array:
    matrix, time = np.asarray(matrix, dtype=float), _full_rank(time, matrix.ndim - 2)
    batch = np.broadcast_shapes(matrix.shape[2:], time.shape)
    if math.prod(batch) < _FEWEST_SHARING * math.prod(matrix.shape[2:]):
        return _separately(matrix, time, None, stochastic)
    times, parts = np.broadcast_to(time, batch), []
    for place in np.ndindex(matrix.shape[2:]):
        at = tuple(slice(None) if length == 1 else each for each, length in zip(place, matrix.shape[2:]))
        values = _Series(matrix[:, :, *place], times[at].ravel(), stochastic).values()
        parts.append((at, values.reshape(*matrix.shape[:2], *times[at].shape)))
    if len(parts) == 1:
        return parts[0][1]
    result = np.empty((*matrix.shape[:2], *batch))
    for at, values in parts:
        result[:, :, *at] = values
    return result


def _gradients(matrix: Array, time: Any, weights: Array, summed: int, stochastic: bool) -> Array:
    """`time` and `weights` have `summed` more axes than `matrix`, before its batch."""
    square, time = matrix.shape[:2], _full_rank(time, weights.ndim - 2)
    whole = np.broadcast_shapes(matrix.shape[2:], time.shape, weights.shape[2:])
    if math.prod(whole[:summed]) < _FEWEST_SHARING:
        axes = tuple(range(2, 2 + summed))
        return _separately(np.expand_dims(matrix, axes), time, weights, stochastic).sum(axes)
    result, every = np.empty((*square, *whole[summed:])), (slice(None),) * summed
    matrix, times = np.broadcast_to(matrix, result.shape), np.broadcast_to(time, whole)
    weights = np.broadcast_to(weights, (*square, *whole))
    for at in np.ndindex(whole[summed:]):
        series = _Series(matrix[:, :, *at], times[*every, *at].ravel(), stochastic)
        result[:, :, *at] = series.gradient(weights[:, :, *every, *at].reshape(*square, -1))
    return result


def expm(matrix: Array, time: Any) -> Array:
    """exp(matrix * time)."""
    return _exponentials(matrix, time, False)


def expm_gradient(matrix: Array, time: Any, weights: Array, summed: int = 0) -> Array:
    """The gradient by `matrix` of the sum of weights * exp(matrix * time)."""
    return _gradients(matrix, time, weights, summed, False)


def _states(size: int, rank: int) -> Array:
    return np.arange(size).reshape(-1, *[1] * rank)


def _generator(rates: Array, dead: int | None) -> tuple[Array, Array]:
    """The rates off the diagonal, and the generator. What is negative counts as 0; the domain's guard refuses it."""
    states = _states(len(rates), rates.ndim - 2)
    diagonal = states[:, None] == states
    moves = np.where(diagonal | (states[:, None] == dead), 0.0, np.maximum(rates, 0.0))
    return moves, moves - diagonal * moves.sum(1, keepdims=True)


def jump_probabilities(rates: Array, time: Any, dead: Any = None, timed: Any = 1.0) -> Array:
    """P[from, to] after `time`. Where `timed`, the column `dead` is the density of entry at that very time."""
    dead = None if dead is None else int(np.ravel(dead)[0])
    moves, generator = _generator(rates, dead)
    result = _exponentials(generator, np.maximum(time, 0.0), True)
    if dead is None:
        return result
    entry = np.einsum("ak...,k...->a...", result, moves[:, dead])
    entry[dead] = 1.0
    entry = np.where(timed, entry, result[:, dead])
    if entry.shape != result.shape[1:]:
        result = np.broadcast_to(result, (len(result), *entry.shape)).copy()
    result[:, dead] = entry
    return result


def expected_paths(
    rates: Array, time: Any, weights: Array, dead: Any = None, timed: Any = 1.0, summed: int = 0
) -> tuple[Array, Array]:
    """The expected number of each jump [from, to], and the expected time in each state, over all the paths.

    `weights` is the count of each pair of end points over its probability. With G the gradient by the generator, the
    jumps are rates * G and the times are the diagonal of G (Hobolth and Jensen 2011).
    """
    dead = None if dead is None else int(np.ravel(dead)[0])
    (moves, generator), time, axes = _generator(rates, dead), np.maximum(time, 0.0), tuple(range(1, 1 + summed))
    if dead is not None:  # the path runs to some state k, and then jumps from k to `dead`
        dying = weights[:, dead] * timed * (_states(len(rates), weights.ndim - 2) != dead)
        shared = np.expand_dims(generator, tuple(axis + 1 for axis in axes))
        last_jumps = np.einsum("ak...,a...->k...", _exponentials(shared, time, True), dying).sum(axes)
        staying = weights[:, dead] - dying
        weights = weights + dying[:, None] * shared[:, dead]
        weights[:, dead] = staying
    gradient = _gradients(generator, time, weights, summed, True)
    times = np.einsum("ii...->i...", gradient).copy()
    if dead is not None:
        gradient[:, dead] += last_jumps
        times[dead] = 0.0
    return moves * gradient, times
