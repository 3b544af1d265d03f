"""Which latents share a term. All their elements are numbered as one vector, and a term reads some of them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.grouping import look_up_keys
from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.fields.cholesky import MOST_DENSE_UNKNOWNS, EliminationPlan, SparseFactor, TooMuchFill

MOST_SHARED_PAIRS = 100_000_000
_SOLVED = 1e-22  # of the first squared residual, in conjugate gradients
_MOST_ITERATIONS = 2000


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

    Where the factor would be too large, only the entries within those distributions are factorised. The covariance
    is then that of a q which is independent between them, and the mean is found by conjugate gradients.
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
        self.remembered: Any = None  # the last q, from which the next is sought
        entry = np.arange(size, self.entries)
        try:
            self.plan, self.is_whole = (
                EliminationPlan(self.component, self.first, self.second, entry, self.entries),
                True,
            )
        except TooMuchFill:
            self.plan, self.is_whole = self._within_laws(entry, *np.divmod(_distinct(keys[:own]), size)), False

    def _within_laws(self, entry: Array, *own_edges: Array) -> EliminationPlan:
        block = _components(self.size, *own_edges)
        kept = block[self.first] == block[self.second]
        try:
            return EliminationPlan(block, self.first[kept], self.second[kept], entry[kept], self.entries)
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

    def times(self, matrix: Array, x: Array) -> Array:
        result, between = matrix[: self.size] * x, matrix[self.size :]
        np.add.at(result, self.first, between * x[self.second])
        np.add.at(result, self.second, between * x[self.first])
        return result

    def solve(self, matrix: Array, factor: SparseFactor, right: Array) -> Array:
        x = factor.solve(right)
        if self.is_whole:
            return x
        # Conjugate gradients, with the factor as the preconditioner.
        direction, x, residual = x, np.zeros(self.size), right.copy()
        first = squared = residual @ direction
        for _ in range(_MOST_ITERATIONS):
            if not squared > _SOLVED * first:
                break
            image = self.times(matrix, direction)
            length = squared / (direction @ image)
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
