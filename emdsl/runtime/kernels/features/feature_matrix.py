"""The matrix of a block's stored features. A pass is bound by reading it, so what can be left out of it is."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.chains.lane_products import LaneValues, LinearLocal
from emdsl.runtime.kernels.contraction import over_long, times_long
from emdsl.runtime.kernels.features.lean import LeanRows, height_of

_SMALLEST_SHRUNK = 150_000  # elements
_MARKS_WORTH_RELATING = range(6, 400)
_GLIMPSE = 256  # columns
_COLUMNS_FOR_A_RARE_ONE = 24
_STEEPEST = 1e3  # a larger coefficient of an implied row would drown the others, by cancelling itself
_LEAST_REMAINDER = 1e-5  # likewise, a smaller difference of totals has lost too many digits


def _implied_rows(matrix: Array) -> tuple[Array, Array]:
    """The rows of 0s and 1s that are sums and differences of earlier ones, as 1 - y is, and how [implied, row]."""
    glimpse = matrix[:, :_GLIMPSE]
    marks = np.flatnonzero(((glimpse == 0) | (glimpse == 1)).all(1))
    values = matrix if len(marks) == len(matrix) else matrix[marks if len(marks) in _MARKS_WORTH_RELATING else []]
    if len(marks) not in _MARKS_WORTH_RELATING or not ((values == 0) | (values == 1)).all():
        return marks[:0], np.zeros((0, len(matrix)))
    gram = values @ values.T
    own = np.diagonal(np.linalg.cholesky(gram + 1e-6 * np.eye(len(gram)))) > 0.05
    relations = np.zeros((np.count_nonzero(~own), len(marks)))
    relations[:, own] = np.linalg.solve(gram[own][:, own], gram[own][:, ~own]).T.round()
    error = relations - np.eye(len(marks))[~own]
    exact = np.vecdot(error @ gram, error) == 0  # in whole numbers, so without rounding
    recipes = np.zeros((np.count_nonzero(exact), len(matrix)))
    recipes[:, marks] = relations[exact]
    return marks[~own][exact], recipes


def _rare_rows(matrix: Array, among: Array) -> tuple[Array, Array]:
    """The rows that are nearly all 0, and the columns in which any of them is not."""
    rare = among[np.count_nonzero(matrix[among, :_GLIMPSE], axis=1) * _COLUMNS_FOR_A_RARE_ONE <= _GLIMPSE]
    columns = np.flatnonzero(matrix[rare].any(0)) if len(rare) else rare
    return (rare, columns) if len(columns) * _COLUMNS_FOR_A_RARE_ONE <= matrix.shape[1] else (rare[:0], columns[:0])


def _narrow_runs(matrix: Array) -> list[Array]:
    """Runs of rows, with those of 0s and 1s in a byte an element."""
    is_mark = ((matrix == 0) | (matrix == 1)).all(1)
    cuts = [0, *(np.flatnonzero(np.diff(is_mark)) + 1).tolist()] if len(matrix) else []
    runs = [run.astype(bool if is_mark[at] else float) for at, run in zip(cuts, np.split(matrix, cuts[1:]))]
    return [np.broadcast_to(1.0, run.shape) if run.dtype == bool and run.all() else run for run in runs]


class _WholeRows:
    """Like `LeanRows`, of a matrix that is stored."""

    def __init__(self, matrix: Array) -> None:
        self.matrix, self.nbytes, self.n = matrix, matrix.nbytes, matrix.shape[1]

    def __len__(self) -> int:
        return len(self.matrix)

    def times(self, coefficients: Array, rows: slice) -> Array:
        return times_long(coefficients, self.matrix[rows])

    def over(self, weights: Array | LaneValues, rows: slice) -> Array:
        return (
            weights.over(self.matrix[rows])
            if isinstance(weights, LaneValues)
            else over_long(weights, self.matrix[rows])
        )


class FeatureMatrix:
    """[row, n], held as `recipes` times two sets of rows: the dense ones, and then the rare ones.

    If `sources` are given, even none, the dense rows are `LeanRows`, and those of the sources follow `matrix`.
    """

    def __init__(self, matrix: Array, sources: Sequence[Any] | None = None) -> None:
        self._recipes: Array | None = None
        self._had_lost_digits = False
        height, n = len(matrix) + sum(map(height_of, sources or ())), matrix.shape[1]
        if matrix.size >= _SMALLEST_SHRUNK and 8 * len(matrix) <= n:  # recipes are a square matrix
            implied, relations = _implied_rows(matrix)
            own = np.delete(np.arange(len(matrix)), implied)
            rare, self._columns = _rare_rows(matrix, own if sources is None else own[:0])
            if len(implied) + len(rare):
                dense = np.delete(np.arange(height), np.append(implied, rare))
                recipes = np.eye(height)
                recipes[implied] = np.pad(relations, ((0, 0), (0, height - len(matrix))))
                matrix, self._rare = matrix[dense[dense < len(matrix)]], matrix[rare[:, None], self._columns]
                self._recipes = recipes[:, np.append(dense, rare)]
                self._is_difference = self._recipes.min(1, initial=0) < 0
        self._dense = _WholeRows(matrix) if sources is None else LeanRows([*_narrow_runs(matrix), *sources], n)
        self.height = height

    @property
    def nbytes(self) -> int:
        return self._dense.nbytes

    @cached_property
    def _row_sums(self) -> Array:
        return self._totals(np.ones((1, self._dense.n)), slice(None))

    def _needed(self, recipes: Array) -> slice:
        used = np.flatnonzero(recipes[:, : len(self._dense)].any(0))
        return slice(used[0], used[-1] + 1) if len(used) else slice(0, 0)

    def _made(self, recipes: Array, needed: slice) -> Array:
        """`recipes` times the rows that are held."""
        result = self._dense.times(recipes[:, needed], needed)
        if (of_rare := recipes[:, len(self._dense) :]).any():
            result[:, self._columns] += of_rare @ self._rare
        return result

    def _steep(self, coefficients: Array, rows: slice) -> Array:
        return self._is_difference[rows] & (abs(coefficients) > _STEEPEST).any(0)

    def _implied_totals(self, held: Array, recipes: Array) -> tuple[Array, Array]:
        """From those of the rows that are held; and the rows for which that has lost too many digits."""
        sums = held @ recipes.T
        lost = (abs(sums) < _LEAST_REMAINDER * abs(held) @ abs(recipes.T)).any(0)
        self._had_lost_digits = bool(lost.any())
        return sums, lost

    def combine(self, coefficients: Array, rows: slice) -> Array:
        """`coefficients @ matrix[rows]`."""
        if self._recipes is None:
            return self._dense.times(coefficients, rows)
        recipes = self._recipes[rows]
        needed, steep = self._needed(recipes), self._steep(coefficients, rows)
        result = self._made(np.where(steep, 0.0, coefficients) @ recipes, needed)
        if steep.any():
            result += times_long(coefficients[:, steep], self._made(recipes[steep], needed))
        return result

    def linear_terms(self, coefficients: Array, rows: slice) -> LinearLocal | Array:
        """`combine`, unformed where that is one product of stored rows."""
        none = np.zeros(0, np.intp)
        if (
            not isinstance(self._dense, _WholeRows)
            or self._recipes is not None
            and self._steep(coefficients, rows).any()
        ):
            return self.combine(coefficients, rows)
        if self._recipes is None:
            return LinearLocal(coefficients, self._dense.matrix[rows], none, coefficients[:, none])
        needed, held = self._needed(self._recipes[rows]), coefficients @ self._recipes[rows]
        extra = held[:, len(self._dense) :] @ self._rare
        return LinearLocal(held[:, needed], self._dense.matrix[needed], self._columns, extra)

    def totals(self, weights: Array, rows: slice) -> Array:
        """`weights @ matrix[rows].T`, where one column of weights stands for all."""
        return weights * self._row_sums[:, rows] if weights.shape[1] == 1 else self._totals(weights, rows)

    def _totals(self, weights: Array, rows: slice) -> Array:
        if self._recipes is None:
            return self._dense.over(weights, rows)
        recipes = self._recipes[rows]
        needed, held = self._needed(recipes), np.zeros((len(weights), recipes.shape[1]))
        held[:, needed] = self._dense.over(weights, needed)
        held[:, len(self._dense) :] = weights.take(self._columns, 1) @ self._rare.T
        sums, lost = self._implied_totals(held, recipes)
        if self._had_lost_digits:
            sums[:, lost] = over_long(np.asarray(weights), self._made(recipes[lost], needed))
        return sums

    def posterior_totals(self, coefficients: Array, copies: Array | None) -> tuple[Array, float] | None:
        """See `LeanRows`. None where the rows are stored, or implied rows are at an edge."""
        if not isinstance(self._dense, LeanRows):
            return None
        if self._recipes is None:
            return self._dense.posterior_totals(coefficients, copies)
        if self._had_lost_digits or self._steep(coefficients, slice(None)).any():
            return None
        held, loglik = self._dense.posterior_totals(coefficients @ self._recipes, copies)
        sums, lost = self._implied_totals(held, self._recipes)
        return None if lost.any() else (sums, loglik)
