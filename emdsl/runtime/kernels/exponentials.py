"""Matrix exponentials exp(M t) and their derivatives, for many matrices [:, :, ...] and times at once.

Both methods sum the Taylor series of M + c I, where c makes the diagonal nonnegative. For the generator of a Markov
chain that is uniformisation: no term is negative, so a tiny probability keeps its digits and an impossible move gets
exactly 0. No eigenvalue is used, so they may be repeated or complex.

Rows that share a matrix share its powers. Others are scaled and squared, once for each distinct matrix and time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array

_SCALED_NORM = 0.25  # to which a matrix is halved before its series is summed
_SCALED_TERMS = 12  # 0.25^13 / 13! is below rounding
_LONGEST_SERIES = (2.0, 32.0)  # the norm of M t up to which one series serves: where terms may cancel, and where not
_FEWEST_SHARING = 128  # times to a matrix, for its powers to be worth tabling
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


def _terms(size: int) -> int:
    """Of the series of a scaled matrix. A path may have to pass through every state."""
    return max(_SCALED_TERMS, size + _SCALED_TERMS // 2)


def _dual_product(left: Array, right: Array) -> Array:
    """Of matrices [0, :, :, n], with their derivatives [1, :, :, n] if they have them."""
    value = _product(left[0], right[0])
    return (
        value[None] if len(left) == 1 else np.stack([value, _product(left[0], right[1]) + _product(left[1], right[0])])
    )


def _by_squaring(duals: Array, stochastic: bool) -> Array:
    """exp(M) for each M[0, :, :, n]; or its Frechet derivative in the direction [1, :, :, n], if there is one.

    The series is summed as a polynomial in the fourth power (Paterson and Stockmeyer).
    """
    raised, shift, norm = _shifted(duals[0])
    halvings = np.maximum(np.frexp(norm / _SCALED_NORM)[1], 0)
    scale, powers = np.ldexp(1.0, -halvings), np.empty((4, *duals.shape))
    powers[0, 0], powers[0, 1:] = raised * scale, duals[1:] * scale
    for order in range(1, 4):
        powers[order] = _dual_product(powers[order - 1], powers[0])
    coefficients = 1 / np.cumprod(np.arange(1.0, 4 * math.ceil(_terms(len(raised)) / 4) + 1))
    value, *lower = np.tensordot(coefficients.reshape(-1, 4), powers, 1)[::-1]
    for part in lower:
        value = part + _dual_product(powers[3], value)
    value[0] += np.eye(len(raised))[..., None]
    value *= np.exp(-shift * scale)
    for done in range(halvings.max(initial=0)):
        at = np.flatnonzero(halvings > done)
        part = _dual_product(*[value.take(at, -1)] * 2)
        if stochastic:  # else the error of a row's sum would double each time
            part[0] /= part[0].sum(1, keepdims=True)
        value[..., at] = part
    return value[-1]


def _distinct(array: Array, most: int) -> tuple[Array, Array] | None:
    """The first of each distinct array[..., n], and which of those each one is; None if they are more than `most`."""
    lines, hashes = np.ascontiguousarray(array).reshape(-1, array.shape[-1]), np.zeros(array.shape[-1], np.uint64)
    for bits in lines.view(np.uint64):  # Fibonacci hashing
        hashes = (hashes ^ hashes >> np.uint64(29) ^ bits) * np.uint64(0x9E3779B97F4A7C15)
    if np.count_nonzero(np.diff(np.sort(hashes))) >= most:
        return None
    _, first, same = np.unique(hashes, return_index=True, return_inverse=True)
    return (first, same) if np.array_equal(lines.take(first[same], -1), lines) else None


def _separately(matrices: Array, times: Array, weights: Array | None, stochastic: bool) -> Array:
    """exp(M t) for each of n; or the gradient of sum(weights * exp(M t)) by M, which is t L(M t, W')'."""
    duals = (matrices * times)[None] if weights is None else np.stack([matrices * times, weights.swapaxes(0, 1)])
    copies = _distinct(duals, len(times) // 2) if len(times) >= _FEWEST_SHARING else None
    duals, run = duals.take(copies[0], -1) if copies else duals, max(_CACHED_CELLS // len(matrices) ** 2, 1)
    parts = [_by_squaring(duals[..., at : at + run], stochastic) for at in range(0, duals.shape[-1] or 1, run)]
    result = np.concatenate(parts, -1).take(copies[1], -1) if copies else np.concatenate(parts, -1)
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
        terms = math.ceil(longest + 7 * math.sqrt(longest)) + _terms(len(matrix))
        self.powers = np.empty((terms, *matrix.shape))
        self.powers[0] = np.eye(len(matrix))
        for order in range(1, terms):
            self.powers[order] = self.powers[order - 1] @ raised / self.rate
        self.factorials = np.cumprod(np.maximum(np.arange(terms + 1.0), 1))[:, None, None]

    def _runs(self, length: int = _CACHED_CELLS // 8) -> Iterator[tuple[slice, Array]]:
        """Runs of rows, each with exp(-c t) (r t)^n for every n."""
        for at in range(0, len(self.times), length):
            run = slice(at, at + length)
            reach = self.near_times[run] * self.rate
            basis = np.empty((len(self.factorials), len(reach)))
            np.exp(-self.shift * self.near_times[run], out=basis[0])
            for order in range(1, len(basis)):
                np.multiply(basis[order - 1], reach, out=basis[order])
            yield run, basis

    def values(self) -> Array:
        terms = (self.powers / self.factorials[:-1]).reshape(len(self.powers), -1).T
        result: Array = np.empty((len(terms), len(self.times)))
        for run, basis in self._runs():
            np.matmul(terms, basis[:-1], out=result[:, run])
        result = result.reshape(*self.powers.shape[1:], -1)
        if len(self.far):
            result[..., self.far] = _separately(self.matrix, self.times[self.far], None, self.stochastic)
        return result

    def gradients(self, weights: Array) -> Array:
        """Of each row's sum of weights * exp(M t). The derivative of R^(n+1) is the sum of R^k dR R^(n-k)."""
        slopes = np.einsum("ai,njb->nijab", self.powers[0], self.powers)
        for order in range(1, len(slopes)):
            slopes[order] += self.powers[1] @ slopes[order - 1]
        lines = weights.reshape(-1, len(self.times))
        used = np.flatnonzero(lines.any(1))
        table = (slopes.reshape(len(slopes), len(lines), -1)[..., used] / self.factorials[1:] / self.rate).T
        result, table = np.empty(lines.shape), table.reshape(-1, len(slopes))
        for run, basis in self._runs(max(4 * _CACHED_CELLS // len(lines) ** 2, 64)):
            each = (table @ basis[1:]).reshape(len(used), len(lines), basis.shape[1])
            np.einsum("ain,an->in", each, lines[used, run], out=result[:, run])
        shaped: Array = result.reshape(weights.shape)
        if len(far := self.far):
            shaped[..., far] = _separately(self.matrix, self.times[far], weights[..., far], self.stochastic)
        return shaped

    def total_gradient(self, weights: Array) -> Array:
        """The sum of `gradients`, from the weights' moments in the basis."""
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


def _each(matrix: Array, time: Any, weights: Array | None, stochastic: bool) -> Array:
    """exp(M t) over the whole batch, or with `weights` its gradient by each M."""
    square, time = matrix.shape[:2], _full_rank(time, matrix.ndim - 2)
    batch = np.broadcast_shapes(matrix.shape[2:], time.shape, () if weights is None else weights.shape[2:])
    matrices, times = np.asarray(matrix, dtype=float).reshape(*square, -1), np.broadcast_to(time, batch).ravel()
    which = np.broadcast_to(np.arange(matrices.shape[-1]).reshape(matrix.shape[2:]), batch).ravel()
    weights = None if weights is None else np.broadcast_to(weights, (*square, *batch)).reshape(*square, -1)
    most = len(times) // _FEWEST_SHARING if weights is None or len(matrix) <= _LARGEST_FOR_EINSUM else 0
    if not (groups := _distinct(matrices, most) if most else None):
        matrices = matrices if matrices.shape[-1] == len(times) else matrices.take(which, -1)
        return _separately(matrices, times, weights, stochastic).reshape(*square, *batch)
    parts, order = [], np.argsort(groups[1][which], kind="stable")
    for first, at in zip(groups[0], np.split(order, np.cumsum(np.bincount(groups[1][which]))[:-1])):
        series = _Series(matrices[..., first], times[at], stochastic)
        parts.append(series.values() if weights is None else series.gradients(weights.take(at, -1)))
    result = parts[0] if len(parts) == 1 else np.concatenate(parts, -1).take(np.argsort(order), -1)
    return result.reshape(*square, *batch)


def _gradients(matrix: Array, time: Any, weights: Array, summed: int, stochastic: bool) -> Array:
    """`time` and `weights` have `summed` more axes than `matrix`, before its batch."""
    square, time = matrix.shape[:2], _full_rank(time, weights.ndim - 2)
    whole = np.broadcast_shapes(matrix.shape[2:], time.shape, weights.shape[2:])
    if math.prod(whole[:summed]) < _FEWEST_SHARING:
        axes = tuple(range(2, 2 + summed))
        return _each(np.expand_dims(matrix, axes), time, weights, stochastic).sum(axes)
    result, every = np.empty((*square, *whole[summed:])), (slice(None),) * summed
    matrix, times = np.broadcast_to(matrix, result.shape), np.broadcast_to(time, whole)
    weights = np.broadcast_to(weights, (*square, *whole))
    for at in np.ndindex(whole[summed:]):
        series = _Series(matrix[:, :, *at], times[*every, *at].ravel(), stochastic)
        result[:, :, *at] = series.total_gradient(weights[:, :, *every, *at].reshape(*square, -1))
    return result


def expm(matrix: Array, time: Any) -> Array:
    """exp(matrix * time)."""
    return _each(matrix, time, None, False)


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
    result = _each(generator, np.maximum(time, 0.0), None, True)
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
        last_jumps = np.einsum("ak...,a...->k...", _each(shared, time, None, True), dying).sum(axes)
        staying = weights[:, dead] - dying
        weights = weights + dying[:, None] * shared[:, dead]
        weights[:, dead] = staying
    gradient = _gradients(generator, time, weights, summed, True)
    times = np.einsum("ii...->i...", gradient).copy()
    if dead is not None:
        gradient[:, dead] += last_jumps
        times[dead] = 0.0
    return moves * gradient, times
