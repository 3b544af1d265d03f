"""The matrix of a block's stored features. A pass is bound by reading it, so what can be left out of it is."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.contraction import over_long, times_long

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


class FeatureMatrix:
    """[row, n], held as `recipes` times two sets of rows: the dense ones, and then the rare ones."""

    def __init__(self, matrix: Array) -> None:
        self._dense, self._row_sums = matrix, matrix.sum(1)
        self._recipes: Array | None = None
        if matrix.size < _SMALLEST_SHRUNK or 8 * len(matrix) > matrix.shape[1]:  # recipes are a square matrix
            return
        implied, relations = _implied_rows(matrix)
        own = np.delete(np.arange(len(matrix)), implied)
        rare, self._columns = _rare_rows(matrix, own)
        if len(implied) + len(rare):
            dense = np.delete(np.arange(len(matrix)), np.append(implied, rare))
            self._dense, self._rare = matrix[dense], matrix[rare[:, None], self._columns]
            recipes = np.eye(len(matrix))
            recipes[implied] = relations
            self._recipes = recipes[:, np.append(dense, rare)]
            self._is_difference = self._recipes.min(1, initial=0) < 0

    @property
    def nbytes(self) -> int:
        return self._dense.nbytes

    def _needed(self, recipes: Array) -> slice:
        used = np.flatnonzero(recipes[:, : len(self._dense)].any(0))
        return slice(used[0], used[-1] + 1) if len(used) else slice(0, 0)

    def _made(self, recipes: Array, needed: slice) -> Array:
        """`recipes` times the rows that are held."""
        result = times_long(recipes[:, needed], self._dense[needed])
        if (of_rare := recipes[:, len(self._dense) :]).any():
            result[:, self._columns] += of_rare @ self._rare
        return result

    def combine(self, coefficients: Array, rows: slice) -> Array:
        """`coefficients @ matrix[rows]`."""
        if self._recipes is None:
            return times_long(coefficients, self._dense[rows])
        recipes = self._recipes[rows]
        needed, steep = self._needed(recipes), self._is_difference[rows] & (abs(coefficients) > _STEEPEST).any(0)
        result = self._made(np.where(steep, 0.0, coefficients) @ recipes, needed)
        if steep.any():
            result += times_long(coefficients[:, steep], self._made(recipes[steep], needed))
        return result

    def totals(self, weights: Array, rows: slice) -> Array:
        """`weights @ matrix[rows].T`, where one column of weights stands for all."""
        if weights.shape[1] == 1:
            return weights * self._row_sums[rows]
        if self._recipes is None:
            return over_long(weights, self._dense[rows])
        recipes = self._recipes[rows]
        needed, held = self._needed(recipes), np.zeros((len(weights), recipes.shape[1]))
        held[:, needed] = over_long(weights, self._dense[needed])
        held[:, len(self._dense) :] = weights.take(self._columns, 1) @ self._rare.T
        sums = held @ recipes.T
        lost = (abs(sums) < _LEAST_REMAINDER * abs(held) @ abs(recipes.T)).any(0)
        if lost.any():
            sums[:, lost] = over_long(weights, self._made(recipes[lost], needed))
        return sums
