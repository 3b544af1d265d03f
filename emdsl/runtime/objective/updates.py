"""The `step` that a generated M-step calls. It honours held elements, and keeps a value with no information."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array, Values
from emdsl.runtime.objective.constraints import Slot, Space, correlation_floor
from emdsl.runtime.objective.newton import Coupled, Piece, filled, sparse_places, wrap_angle
from emdsl.runtime.objective.orthogonal import matched_eigenvectors, nearest_orthogonal

_SEARCH_STEPS = 60


def _searched_maximum(slot: Slot, x: Array, wanted: Array, q: Callable[[Array], Array]) -> Array:
    """By a compass search, for elements whose roots divide by a coefficient that the data make 0."""
    top, step = q(x), wanted * np.where(x == 0, 1.0, abs(x)) / 2
    for _ in range(_SEARCH_STEPS):
        before, is_level = x, True
        for trial in (np.clip(x + side * step, slot.low, slot.high) for side in (1, -1)):
            value = q(trial)
            is_level &= not (abs(value - top) > 0).any()
            x, top = np.where(value > top, trial, x), np.fmax(top, value)
        if is_level:
            break
        step = step * np.where(x == before, 0.25, 1.5)
    return x


class Updater:
    """One M-step on `p`, which the generated code rebinds as it goes.

    `plans` outlives the step, and keeps the plan of each linear system. Numeric updates go `damping` of their way.
    `dense` gives the pieces of `Form.curvature`.
    """

    def __init__(
        self,
        space: Space,
        p: Values,
        sweep: Callable[..., Values],
        plans: dict[Any, Coupled],
        damping: float = 1.0,
        reach: float = np.inf,
        dense: Callable[[], Sequence[Piece]] = tuple,
    ) -> None:
        self.space, self.p, self._sweep, self.plans, self.damping, self.reach = space, p, sweep, plans, damping, reach
        self._dense, self.sweeps = dense, 0
        self.numeric = False
        self.has_undefined_slope = False  # the Newton step leaves such an element where it is

    def _old(self, slot: Slot) -> Array:
        return np.asarray(getattr(self.p, slot.attribute))

    def simplex(self, name: str, counts: Array) -> Array:
        """Counts, normalised along the last axis.

        A negative count (a prior below 1) puts the maximum at 0. Were all such to go there at once, a row could be left
        with no way to arise, so the most negative goes there and the others part of the way.
        """
        slot = self.space.slots[name]
        counts = filled(counts, slot.shape)
        if (least := counts.min(initial=0.0)) < 0:
            total = np.maximum(counts * slot.free, 0.0).sum(-1, keepdims=True)
            counts = np.where(counts < 0, self._old(slot) * (1 - counts / least) * (total + (total == 0)), counts)
        shares = slot.share(counts)
        known = np.isfinite(shares)
        return shares if known.all() else np.where(known.all(-1, keepdims=True), shares, self._old(slot))

    def covariance(self, name: str, scatter: Array, count: Array) -> Array:
        """The maximum of `-count/2 logdet C - tr(C^-1 scatter)/2`."""
        slot = self.space.slots[name]
        old, ratio = self._old(slot), filled(scatter, slot.shape) / np.asarray(count)[..., None, None]
        ratio = (ratio + ratio.swapaxes(-1, -2)) / 2
        new = np.where(np.isfinite(ratio).all((-1, -2), keepdims=True), ratio, old)
        if not slot.all_free:
            for index in np.ndindex(slot.shape[:-2]):
                new[index] = _partly_held_covariance(old[index], new[index], slot.free[index])
        return new

    def procrustes(self, name: str, target: Array) -> Array:
        """The orthogonal O that maximises tr(O' target)."""
        slot = self.space.slots[name]
        old, target = self._old(slot), filled(target, slot.shape)
        return slot.hold(np.where(_is_informative(target), nearest_orthogonal(target), old))

    def eigenvectors(self, name: str, matrix: Array, weights: Array, of_rows: bool = False) -> Array:
        """The orthogonal matrix whose columns, or rows, o_m maximise the sum of weights[m] o_m' matrix o_m."""
        slot = self.space.slots[name]
        old, matrix = self._old(slot), filled(matrix, slot.shape)
        known, weights = _is_informative(matrix), filled(weights, slot.shape[:-1])
        axes = matched_eigenvectors(np.where(known, matrix, 0.0), weights, old.mT if of_rows else old)
        return slot.hold(np.where(known, axes.mT if of_rows else axes, old))

    def closed(self, name: str, root: Array) -> Array:
        slot = self.space.slots[name]
        old, root = self._old(slot), filled(root, slot.shape)
        if slot.domain != "real":
            root = np.minimum(np.maximum(root, slot.low), slot.high)
        new = slot.hold(np.where(np.isfinite(root), wrap_angle(root) if slot.parameter.angle else root, old))
        return _towards_order(old, new) if slot.domain == "ordered" else new

    def best(self, name: str, roots: Sequence[Array], q: Callable[[Array], Array]) -> Array:
        """For each element, whichever has the highest `q` of the roots, the domain's edges and the old value."""
        slot = self.space.slots[name]
        edges = [np.asarray(edge) for edge in (slot.low, slot.high) if np.isfinite(edge)]
        old = self._old(slot)
        choices = np.stack([filled(choice, slot.shape) for choice in (*map(np.real, roots), old, *edges)])
        if (lost := slot.free & ~np.isfinite(choices[: len(roots)]).any(0)).any():
            choices[0] = np.where(lost, _searched_maximum(slot, old, lost, q), choices[0])
        values = np.stack([filled(q(choice), slot.shape) for choice in choices])
        values = np.where((choices >= slot.low) & (choices <= slot.high) & (values < np.inf), values, -np.inf)
        # Near the maximum only rounding tells a root from the old value, and the root is the more exact.
        top = values.max(0)
        chosen = np.take_along_axis(choices, (values >= top - 1e-14 * abs(top)).argmax(0)[None], 0)[0]
        return self.closed(name, np.where(top > values.min(0), chosen, old))

    def _coupled(self, names: Sequence[str], curvature: Sequence[Piece]) -> tuple[Coupled, list[Array]]:
        places = [at for piece in curvature for at in sparse_places(*piece[2:])]
        key = (tuple(names), tuple(piece[:3] for piece in curvature), *map(len, places))
        if key not in self.plans or not all(map(np.array_equal, places, self.plans[key].sparse_places)):
            self.plans[key] = Coupled([self.space.slots[name] for name in names], curvature)
        return self.plans[key], [self._old(slot) for slot in self.plans[key].slots]

    def curvature(self, names: Sequence[str]) -> list[Piece]:
        """The pieces of the dense curvature, or of what stands in for it, that belong to these parameters."""
        return [piece for piece in self._dense() if np.ravel(piece[0])[0] in names]

    def solve(self, names: Sequence[str], gradients: Sequence[Array], curvature: Sequence[Piece]) -> tuple[Array, ...]:
        """The maximum of a Q that is quadratic in these parameters."""
        coupled, old = self._coupled(names, curvature)
        return tuple(map(np.asarray, coupled.solve(old, gradients, curvature) if coupled.size else old))

    def newton(self, names: Sequence[str], gradients: Sequence[Array], curvature: Sequence[Piece]) -> tuple[Array, ...]:
        """One damped Newton step on Q. The driver lowers the damping until the objective does not fall."""
        coupled, old = self._coupled(names, curvature)
        if not coupled.size or not self.damping:
            return tuple(old)
        self.numeric = True
        self.has_undefined_slope |= any(np.isnan(gradient).any() for gradient in gradients)
        return tuple(map(np.asarray, coupled.newton(old, gradients, curvature, self.damping, self.reach)))

    def sweep(self, function: Callable[..., dict[str, Array]], p: Values) -> Values:
        """Statistics that hold parameters already updated, summed under the old posterior."""
        self.sweeps += 1
        return self._sweep(function, p)


def _is_informative(matrices: Array) -> Array:
    return np.asarray(np.isfinite(matrices).all((-1, -2), keepdims=True) & matrices.any((-1, -2), keepdims=True))


def _towards_order(old: Array, new: Array) -> Array:
    """As far from `old` towards `new` as each row stays in order. Elements that would cross at once stay."""
    tied = (np.diff(old) <= 0) & (np.diff(new) < 0)
    none = np.zeros((*old.shape[:-1], 1), bool)
    new = np.where(np.concatenate([tied, none], -1) | np.concatenate([none, tied], -1), old, new)
    closing = np.diff(old - new)
    share = np.min(np.diff(old) / closing, axis=-1, where=closing > 0, initial=1.0, keepdims=True)
    return np.maximum.accumulate(np.where(share < 1, old + share * (new - old), new), axis=-1)


def _partly_held_covariance(old: Array, target: Array, free: Array) -> Array:
    """Fisher scoring on the free elements, for `-logdet C - tr(C^-1 target)`."""
    if free.all() or not free.any():
        return target if free.all() else old
    rows, columns = np.nonzero(np.tril(free))

    def q(matrix: Array) -> float:
        if not correlation_floor(matrix) > 0:
            return -np.inf
        return float(-np.linalg.slogdet(matrix)[1] - np.trace(np.linalg.solve(matrix, target)))

    present, reached = old, q(old)
    for _ in range(50 if reached > -np.inf else 0):
        inverse = np.linalg.inv(present)
        slope = (inverse @ (target - present) @ inverse)[rows, columns]
        information = inverse[rows][:, rows] * inverse[columns][:, columns]
        information += inverse[rows][:, columns] * inverse[columns][:, rows]
        scale = np.diagonal(information) ** -0.5
        solution = np.linalg.lstsq(information * scale * scale[:, None], slope * scale)[0] * scale
        change = np.zeros_like(present)
        change[rows, columns] = solution
        change += change.T
        trials = (present + change * 0.5**halvings for halvings in range(30))
        present = next((trial for trial in trials if q(trial) >= reached - 1e-14), present)
        if not solution @ slope > 1e-20 or reached >= (reached := q(present)):
            break
    return present
