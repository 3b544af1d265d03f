"""Which latents share a term. All their elements are numbered as one vector, and a term reads some of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.grouping import look_up_keys
from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.fields.cholesky import MOST_DENSE_UNKNOWNS, EliminationPlan, SparseFactor, TooMuchFill
from emdsl.runtime.kernels.fields.tridiagonal import TridiagonalFactor, TridiagonalPlan

Plan = EliminationPlan | TridiagonalPlan
Factor = SparseFactor | TridiagonalFactor

MOST_SHARED_PAIRS = 100_000_000
# Of the squared residual in conjugate gradients: the share left of the first, or of that at 0.
_SOLVED, _SOLVED_TO_ROUNDING = 1e-10, 1e-24
_COSTLY_FILL = 8  # of the squares of the degrees, over the number of edges
_MOST_ITERATIONS = 2000
_FEWEST_COMPRESSED_EDGES = 20_000  # that repay making a sparse matrix
_NEGLIGIBLE_GAIN = 1e-9  # twice the bound's shortfall, at most, where the preconditioner is good


def element_numbers(start: Any, *sizes: Any) -> Array:
    shape = tuple(map(int, sizes))
    return int(start) + np.arange(math.prod(shape)).reshape(shape)


def _components(size: int, first: Array, second: Array) -> Array:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(first), np.int8), (first, second)), (size, size))
    return connected_components(graph, directed=False)[1].astype(np.intp)


def _distinct(keys: list[Array]) -> Array:
    ordered = np.sort(np.concatenate([np.zeros(0, np.intp), *keys]))
    return ordered[np.diff(ordered, prepend=-1) > 0]


class PrecisionPattern:
    """`ends` are pairs of arrays of element numbers; the first `own` pairs come from the latents' own distributions.

    Where the factor would be too large, or a rough q will do, only the entries within those distributions are
    factorised. The covariance is then that of a q which is independent between them, and the mean is found by
    conjugate gradients.
    """

    def __init__(self, size: Any, *ends: Array, own: int) -> None:
        self.size = size = int(size)
        pairs = list(zip(ends[::2], ends[1::2]))
        if sum(np.broadcast(*pair).size for pair in pairs) > MOST_SHARED_PAIRS:
            raise InputError(f"the latents share terms in more than the limit of {MOST_SHARED_PAIRS:,} pairs")
        keys = [self._keys(a, b)[a != b] for a, b in pairs]
        self._edges = _distinct(keys)
        self.first, self.second = np.divmod(self._edges, size)
        self.entries = size + len(self._edges)
        self.component = _components(size, self.first, self.second)
        self.components = int(self.component.max(initial=-1)) + 1
        self.leader = np.unique(self.component, return_index=True)[1]
        self.remembered: dict[bool, Any] = {}  # the last q, rough and not, from which the next is sought
        self._own_edges = np.divmod(_distinct(keys[:own]), size)
        self._plans: dict[bool, tuple[Plan, bool]] = {}

    def plan(self, rough: bool) -> tuple[Plan, bool]:
        """And whether it factorises the whole matrix."""
        if rough not in self._plans:
            self._plans[rough] = self._rough_plan() if rough else self._whole_plan()
        return self._plans[rough]

    def _whole_plan(self) -> tuple[Plan, bool]:
        if len(self.first) and (self.second == self.first + 1).all():
            return TridiagonalPlan(self.size, self.first), True
        try:
            entry = np.arange(self.size, self.entries)
            return EliminationPlan(self.component, self.first, self.second, entry, self.entries), True
        except TooMuchFill:
            return self._within_laws, False

    def _rough_plan(self) -> tuple[Plan, bool]:
        """Eliminating the lesser end of an edge costs as much as its degree."""
        degree = np.bincount(np.concatenate([self.first, self.second]), minlength=self.size)
        ends = np.where(degree[self.first] < degree[self.second], self.first, self.second)
        few_left = np.count_nonzero(np.bincount(self.first + self.second - ends)) ** 2 < len(ends)
        cheap = few_left and degree[ends].sum() <= _COSTLY_FILL * len(ends)
        return self.plan(False) if cheap else (self._within_laws, False)

    @cached_property
    def _within_laws(self) -> EliminationPlan:
        block = _components(self.size, *self._own_edges)
        kept = np.flatnonzero(block[self.first] == block[self.second])
        try:
            return EliminationPlan(block, self.first[kept], self.second[kept], self.size + kept, self.entries)
        except TooMuchFill:
            limit = f"the limit of {MOST_DENSE_UNKNOWNS:,} that all depend on each other"
            raise InputError(f"one latent's distribution ties together more elements than {limit}") from None

    def _keys(self, a: Array, b: Array) -> Array:
        return np.minimum(a, b).astype(np.intp) * self.size + np.maximum(a, b)

    def entries_of(self, a: Array, b: Array) -> Array:
        a, b = np.broadcast_arrays(a, b)
        found, apart = a.astype(np.intp, order="C"), a != b
        if apart.any():
            found[apart] = self.size + look_up_keys(self._edges, self._keys(a, b)[apart])
        return found

    def by_component(self, values: Array, elements: Array | slice = slice(None)) -> Array:
        """The totals of values that belong to these elements."""
        if self.components == 1:
            return np.sum(values)[None]
        owner, values = np.broadcast_arrays(self.component[elements], values)
        return np.bincount(owner.ravel(), values.ravel(), self.components)

    def by_draw(self, values: Array, elements: Array) -> Array:
        """`by_component` for each row of values [draw, *loops]."""
        if self.components == 1:
            return values.reshape(len(values), -1).sum(1, keepdims=True)
        values = values.sum(tuple(1 + axis for axis, length in enumerate(elements.shape) if length == 1), keepdims=True)
        places = np.add.outer(self.components * np.arange(len(values)), self.component[elements])
        return np.bincount(places.ravel(), values.ravel(), len(values) * self.components).reshape(len(values), -1)

    @cached_property
    def _row_starts(self) -> tuple[Array, Array]:
        return self.second.astype(np.int32), np.searchsorted(self.first, np.arange(self.size + 1)).astype(np.int32)

    def product_with(self, matrix: Array) -> Callable[[Array], Array]:
        diagonal, between = matrix[: self.size], matrix[self.size :]
        if len(between) < _FEWEST_COMPRESSED_EDGES:
            a, b, size = self.first, self.second, self.size
            return lambda x: diagonal * x + np.bincount(a, between * x[b], size) + np.bincount(b, between * x[a], size)
        from scipy.sparse import csr_array

        upper = csr_array((between, *self._row_starts), (self.size, self.size))
        lower = upper.T
        return lambda x: diagonal * x + upper @ x + lower @ x

    def iterated_solution(self, matrix: Array, factor: Factor, right: Array, guess: Array | None = None) -> Array:
        """By conjugate gradients, with a factor of part of the matrix as the preconditioner."""
        times, direction = self.product_with(matrix), factor.solve(right)
        x, residual, whole = np.zeros(self.size), right.copy(), right @ direction
        if guess is not None and (left := right - times(guess)) @ (towards := factor.solve(left)) < whole:
            x, residual, direction = guess.copy(), left, towards
        squared = residual @ direction
        enough = max(min(_SOLVED * squared, _NEGLIGIBLE_GAIN), _SOLVED_TO_ROUNDING * whole)
        for _ in range(_MOST_ITERATIONS):
            if not squared > enough:
                break
            image = times(direction)
            length = squared / (direction @ image)
            if not length > 0:
                return np.full(self.size, np.nan)
            x += length * direction
            residual -= length * image
            preconditioned, before = factor.solve(residual), squared
            squared = residual @ preconditioned
            direction = preconditioned + squared / before * direction
        return x if np.isfinite(squared) else np.full(self.size, np.nan)


def pattern_entries(pattern: PrecisionPattern, a: Array, b: Array) -> Array:
    return pattern.entries_of(a, b)


def accumulate(totals: Array, places: Array, values: Any) -> None:
    places, values = np.broadcast_arrays(places, values)
    np.add.at(totals, places.ravel(), values.ravel())
