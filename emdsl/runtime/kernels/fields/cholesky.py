"""Sparse LDL' factorisation in NumPy, with the entries of the inverse that lie on the matrix's own pattern.

Unknowns of low degree that share no entry are eliminated together, in rounds: one round takes a whole factor of crossed
effects, and a chain is halved as in cyclic reduction. What is left of each connected component is dense, and goes to
LAPACK. The inverse follows by Takahashi's recurrences, with the rounds run backwards.

A symmetric matrix is a vector of entries: first the diagonal, then one for each edge, then the fill.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from emdsl.runtime.base.grouping import concatenated_ranges, number_keys, stable_order
from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.functions import inverse_and_logdet

MOST_DENSE_UNKNOWNS = 5000
_MOST_PAIRS = 60_000_000  # products in one factorisation, outside the dense parts
_HIGHEST_DEGREE = 400
_DENSE_ADVANTAGE = 12  # an unknown of degree d costs as much as one more in a dense matrix of this many times d
_WORK_PER_EDGE = 300  # dense products that a round must save, for each edge that it numbers anew
_SMALL_DENSE_WORK = 96**3
_LARGEST_BATCHED = 48
_SELECTION_SWEEPS = 3
_PROBED_UNKNOWNS = 32


class TooMuchFill(Exception):
    """The factor would pass the limits above."""


@dataclass
class _Round:
    """Its pivots' edges are sorted by pivot. Each pair of edges of one pivot changes the entry `target`."""

    pivots: Array
    owner: Array  # for each edge, its place in `pivots`
    neighbour: Array
    entry: Array
    later: Array  # for each edge, the number of its pairs with later ones, which lie together
    right: Array  # for each pair, that later edge
    target: Array


@dataclass
class _DenseParts:
    """All those of one size. Each of `entry` lies at `place` in their stacked lower triangles."""

    members: Array  # [part, size]
    entry: Array
    place: Array


def _independent_set(candidates: Array, priority: Array, first: Array, second: Array) -> Array:
    """Luby's method: a candidate is taken if none of its neighbours among them has a lower `priority`."""
    chosen = np.zeros(len(candidates), bool)
    for _ in range(_SELECTION_SWEEPS):
        rivals = candidates[first] & candidates[second]
        a, b = first[rivals], second[rivals]
        winners = candidates.copy()
        winners[np.where(priority[a] < priority[b], b, a)] = False
        chosen |= winners
        candidates = candidates & ~winners
        candidates[b[winners[a]]] = candidates[a[winners[b]]] = False
        if not candidates.any():
            break
    return chosen


def _numbered(keys: Array, bound: int) -> tuple[Array, Array]:
    """The place of each key among the distinct ones, and those."""
    if bound > 8 * len(keys):
        codes, example = number_keys(keys)
        return codes, keys[example]
    present = np.zeros(bound, bool)
    present[keys] = True
    distinct, place = np.flatnonzero(present), np.empty(bound, np.intp)
    place[distinct] = np.arange(len(distinct))
    return place.take(keys), distinct


def _degrees_afterwards(probed: Array, pivot: Array, neighbour: Array, size: int) -> Array:
    """How many unknowns share a pivot with each of those probed."""
    from scipy.sparse import csr_array

    edges = csr_array((np.ones(len(pivot), bool), (pivot, neighbour)), (size, size))
    return np.diff((edges[:, probed].T.tocsr() @ edges).indptr)


class EliminationPlan:
    """The symbolic factorisation. Edge k joins `first[k]` to a later `second[k]`, and is the entry `entry[k]`."""

    def __init__(self, component: Array, first: Array, second: Array, entry: Array, entries: int) -> None:
        self.size, self.entries = len(component), entries
        self.rounds: list[_Round] = []
        self._pairs = 0
        alive, tie_break = np.ones(self.size, bool), np.random.default_rng(0).random(self.size)
        while True:
            left = np.bincount(component, alive)
            degree = np.bincount(first, minlength=self.size) + np.bincount(second, minlength=self.size)
            worthwhile = degree <= np.clip(left / _DENSE_ADVANTAGE, 2, _HIGHEST_DEGREE)[component]
            if (left**3).sum() < _SMALL_DENSE_WORK and left.max(initial=0) > 1 or not (alive & worthwhile).any():
                break
            chosen = _independent_set(alive & worthwhile, degree + tie_break, first, second)
            saved = (left[component[chosen]] ** 2).sum()
            if _LARGEST_BATCHED < left.max() <= MOST_DENSE_UNKNOWNS and saved < _WORK_PER_EDGE * len(first):
                break
            alive &= ~chosen
            first, second, entry = self._eliminate(chosen, alive, first, second, entry)
        if left.max(initial=0) > MOST_DENSE_UNKNOWNS:
            raise TooMuchFill
        self.dense = self._dense_parts(component, alive, first, second, entry)

    def factor(self, values: Array) -> SparseFactor:
        return SparseFactor(self, values)

    def _eliminate(self, chosen: Array, alive: Array, first: Array, second: Array, entry: Array) -> tuple[Array, ...]:
        """Adds a round, and gives the edges that are left after it."""
        pivots, touched = np.flatnonzero(chosen), chosen[first] | chosen[second]
        a, b = first[touched], second[touched]
        owner, neighbour = (np.cumsum(chosen) - 1)[np.where(chosen[a], a, b)], np.where(chosen[a], b, a)
        order = stable_order(neighbour)
        order = order[stable_order(owner[order])]
        owner, neighbour, edges = owner[order], neighbour[order], np.arange(len(order))
        later = np.cumsum(np.bincount(owner))[owner] - edges - 1
        unknowns, rank = np.flatnonzero(alive), np.cumsum(alive) - 1
        self._pairs += int(later.sum())
        if self._pairs > _MOST_PAIRS:
            raise TooMuchFill
        if later.sum() > _HIGHEST_DEGREE * MOST_DENSE_UNKNOWNS / 2:  # a few unknowns may show that the work is in vain
            degrees = _degrees_afterwards(
                unknowns[:: len(unknowns) // _PROBED_UNKNOWNS + 1], owner, neighbour, self.size
            )
            if np.mean(degrees > _HIGHEST_DEGREE) * len(unknowns) > 1.5 * MOST_DENSE_UNKNOWNS:
                raise TooMuchFill
        right = concatenated_ranges(edges + 1, later)

        ranked, kept, count = rank[neighbour], ~touched, max(len(unknowns), 1)
        joined = np.repeat(ranked * count, later) + ranked.take(right)
        codes, keys = _numbered(np.concatenate([rank[first[kept]] * count + rank[second[kept]], joined]), count**2)
        old, numbers = entry[kept], np.full(len(keys), -1)
        numbers[codes[: len(old)]] = old
        fill = np.flatnonzero(numbers < 0)
        numbers[fill] = self.entries + np.arange(len(fill))
        self.entries += len(fill)
        target = numbers[codes[len(old) :]]
        self.rounds.append(_Round(pivots, owner, neighbour, entry[touched][order], later, right, target))
        return unknowns[keys // count], unknowns[keys % count], numbers

    def _dense_parts(
        self, component: Array, alive: Array, first: Array, second: Array, entry: Array
    ) -> list[_DenseParts]:
        unknowns = np.flatnonzero(alive)
        unknowns = unknowns[stable_order(component[unknowns])]
        sizes, position, parts = np.bincount(component, alive).astype(int)[component], np.zeros(self.size, int), []
        for size in np.unique(sizes[unknowns]).tolist():
            members, inside = unknowns[sizes[unknowns] == size], sizes[first] == size
            position[members] = np.arange(len(members))
            a, b = (position[np.concatenate([members, ends[inside]])] for ends in (first, second))
            place = np.maximum(a, b) * size + np.minimum(a, b) % size
            parts.append(_DenseParts(members.reshape(-1, size), np.concatenate([members, entry[inside]]), place))
        return parts


def _inverted(lower: Array) -> tuple[Array, Array]:
    """The lower triangle of each inverse, and the log determinants; NaN where a matrix is not positive definite."""
    if lower.shape[-1] <= _LARGEST_BATCHED:
        whole = lower + np.tril(lower, -1).swapaxes(1, 2)
        inverse, log_determinant = inverse_and_logdet(np.ascontiguousarray(whole.transpose(1, 2, 0)))
        return np.tril(inverse.transpose(2, 0, 1)), log_determinant
    from scipy.linalg.lapack import dpotrf, dpotri

    log_determinant = np.empty(len(lower))
    for place, matrix in enumerate(lower):  # to LAPACK, the transpose is an upper triangle that it may overwrite
        root, failed = dpotrf(matrix.T, overwrite_a=True, clean=False)
        log_determinant[place] = np.nan if failed else 2 * np.log(root.diagonal()).sum()
        matrix[...] = np.nan if failed else dpotri(root, overwrite_c=True)[0].T
    return lower, log_determinant


class SparseFactor:
    """Of one matrix. In a component where that is not positive definite, all results are NaN."""

    def __init__(self, plan: EliminationPlan, values: Array) -> None:
        self.plan = plan
        values = np.concatenate([values, np.zeros(plan.entries - len(values))])
        self.log_pivots = np.zeros(plan.size)  # over a component, they add up to its log determinant
        self._steps: list[tuple[_Round, Array, Array]] = []
        for step in plan.rounds:
            pivot, column = values[step.pivots], values[step.entry]
            pivot = np.where(pivot > 0, pivot, np.nan)
            ratio = column / pivot[step.owner]
            np.subtract.at(values, step.neighbour, column * ratio)
            np.subtract.at(values, step.target, np.repeat(column, step.later) * ratio.take(step.right))
            self.log_pivots[step.pivots] = np.log(pivot)
            self._steps.append((step, pivot, ratio))
        self._inverses = []
        for parts in plan.dense:
            lower = np.zeros((*parts.members.shape, parts.members.shape[1]))
            lower.ravel()[parts.place] = values[parts.entry]
            inverse, self.log_pivots[parts.members[:, 0]] = _inverted(lower)
            self._inverses.append(np.ascontiguousarray(inverse))

    def solve(self, right: Array) -> Array:
        x = np.array(right, dtype=float)
        for step, _, ratio in self._steps:
            np.subtract.at(x, step.neighbour, ratio * x[step.pivots][step.owner])
        for parts, lower in zip(self.plan.dense, self._inverses):
            own = x[parts.members]
            both = (lower @ own[..., None])[..., 0] + (own[:, None] @ lower)[:, 0]
            x[parts.members] = both - lower.diagonal(0, 1, 2) * own
        for step, pivot, ratio in reversed(self._steps):
            x[step.pivots] = x[step.pivots] / pivot - np.bincount(step.owner, ratio * x[step.neighbour], len(pivot))
        return x

    def selected_inverse(self) -> Array:
        """The inverse, at every entry of the plan; 0 at the others."""
        inverse = np.zeros(self.plan.entries)
        for parts, lower in zip(self.plan.dense, self._inverses):
            inverse[parts.entry] = lower.ravel()[parts.place]
        for step, pivot, ratio in reversed(self._steps):
            between, pulled = inverse.take(step.target), ratio * inverse[step.neighbour]
            paired = np.flatnonzero(step.later)
            starts = (np.cumsum(step.later) - step.later)[paired]
            pulled[paired] += np.add.reduceat(between * ratio.take(step.right), starts)
            between *= np.repeat(ratio, step.later)
            np.add.at(pulled, step.right, between)
            inverse[step.entry] = -pulled
            inverse[step.pivots] = 1 / pivot + np.bincount(step.owner, ratio * pulled, len(pivot))
        return inverse

    def correlated(self, standard: Array) -> Array:
        """Draws whose covariance is the inverse, from independent standard ones [unknown, draw]."""
        from scipy.sparse import csr_array

        x = np.zeros(standard.shape)
        for parts, lower in zip(self.plan.dense, self._inverses):
            x[parts.members] = np.linalg.cholesky(lower) @ standard[parts.members]
        for step, pivot, ratio in reversed(self._steps):
            pull = csr_array((ratio, (step.owner, step.neighbour)), (len(pivot), self.plan.size))
            x[step.pivots] = standard[step.pivots] / np.sqrt(pivot)[:, None] - pull @ x
        return x
