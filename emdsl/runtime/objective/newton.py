"""Linear solves and Newton steps on Q, for several parameters at once and within their domains."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.sparse_table import SparseTable
from emdsl.runtime.objective.constraints import Slot, correlation_floor
from emdsl.runtime.objective.orthogonal import symmetric_part, tangent_curvature
from emdsl.runtime.objective.systems import Pattern, Solver

Side = str | tuple[str, ...]  # a parameter, or several of one shape along a new first axis
Piece = tuple[Side, Side, str, Array]  # two sides, the subscripts of their axes, and a part of minus the Hessian

_MOST_WALLED_UNKNOWNS = 1500
_FEWEST_HELD = 64  # linked unknowns; fewer are factored anew in less time than a pass takes
_LONGEST_LOG_STEP = 2.0
_STIFFNESS = 1e5
_TIED_AXES = {"simplex": 1, "orthogonal": 2}  # the last axes, whose elements must satisfy equations together


def sparse_places(subscripts: str, array: Array | SparseTable) -> tuple[Array, ...]:
    """Of a piece that is a sparse table with all of its axes; otherwise nothing."""
    whole = isinstance(array, SparseTable) and array.ndim == len(set(subscripts) - {","}) and 1 not in array.shape
    return array.places if whole else ()  # type: ignore[union-attr]


def piece_places(left: Array, right: Array, subscripts: str, array: Array) -> list[Array]:
    """The unknowns on the two sides of each entry of a piece."""
    sides = subscripts.split(",")
    sizes = dict(zip("".join(sides), left.shape + right.shape))
    grid = dict(zip(sizes, sparse_places(subscripts, array) or np.indices(tuple(sizes.values()), sparse=True)))
    return list(np.broadcast_arrays(*(at[tuple(map(grid.get, side))] for at, side in zip((left, right), sides))))


def piece_entries(subscripts: str, array: Any, shape: tuple[int, ...]) -> Array:
    return array.values if sparse_places(subscripts, array) else filled(array, shape)


def _number_unknowns(slot: Slot, first: int) -> Array:
    """Each free element's unknown, or -1. The mirror elements of a covariance are one unknown."""
    own = np.tril(slot.free) if slot.domain == "covariance" else slot.free
    numbers = np.where(own, first - 1 + np.cumsum(own).reshape(slot.shape), -1)
    return np.maximum(numbers, numbers.swapaxes(-1, -2)) if slot.domain == "covariance" else numbers


class Coupled:
    """Parameters that one call of the M-step updates together, with the plan of their linear system."""

    def __init__(self, slots: Sequence[Slot], curvature: Sequence[Piece]) -> None:
        self.slots, self.size = slots, 0
        self.sparse_places = [at for piece in curvature for at in sparse_places(*piece[2:])]
        self.unknown: dict[str, Array] = {}
        self._held: tuple[list[Array], Array, Solver] | None = None  # the last pieces, as entries and factored
        for slot in slots:
            self.unknown[slot.name] = _number_unknowns(slot, self.size)
            self.size = max(self.size, int(self.unknown[slot.name].max(initial=-1)) + 1)
        self.by_element = np.concatenate([numbers.ravel() for numbers in self.unknown.values()])
        if not self.size:
            return
        places, self.shapes = [(np.arange(self.size), np.arange(self.size))], []
        for left, right, subscripts, array in curvature:
            rows, columns = piece_places(self._unknowns(left), self._unknowns(right), subscripts, array)
            self.shapes.append(rows.shape)
            places += [(rows, columns)] if left == right else [(rows, columns), (columns, rows)]
        self.tied_entries = 0
        for slot in (slot for slot in slots if slot.domain in _TIED_AXES):
            numbers = self.unknown[slot.name].reshape(*slot.shape[: -_TIED_AXES[slot.domain]], -1)
            self.tied_entries += numbers.size * numbers.shape[-1]
            places.append(tuple(np.broadcast_arrays(numbers[..., None], numbers[..., None, :])))  # type: ignore[arg-type]
        rows, columns = (np.concatenate([side.ravel() for side in sides]) for sides in zip(*places))
        self.used = slice(None) if self.by_element.min() >= 0 else np.flatnonzero((rows >= 0) & (columns >= 0))
        self.pattern = Pattern(rows[self.used], columns[self.used], self.size)

    def _unknowns(self, side: Side) -> Array:
        return self.unknown[side] if isinstance(side, str) else np.stack([self.unknown[name] for name in side])

    def _gather(self, arrays: Sequence[Array]) -> Array:
        flat = np.concatenate([np.ravel(filled(array, slot.shape)) for slot, array in zip(self.slots, arrays)])
        return np.bincount(self.by_element + 1, np.where(np.isfinite(flat), flat, 0.0), self.size + 1)[1:]

    def _scatter(self, change: Array) -> list[Array]:
        padded = np.append(np.where(np.isfinite(change), change, 0.0), 0.0)
        return [padded[numbers] for numbers in self.unknown.values()]

    def _entries(self, curvature: Sequence[Piece], diagonal: Array, ties: Sequence[Array] = ()) -> Array:
        parts = [diagonal]
        for (left, right, subscripts, array), shape in zip(curvature, self.shapes):
            parts += [np.ravel(piece_entries(subscripts, array, shape))] * (1 if left == right else 2)
        return np.concatenate([*parts, *map(np.ravel, ties or [np.zeros(self.tied_entries)])])[self.used]

    def solve(self, old: list[Array], gradients: Sequence[Array], curvature: Sequence[Piece]) -> list[Array]:
        """The maximum of a quadratic Q within the domains."""
        entries, right = self._entries(curvature, np.zeros(self.size)), self._gather(gradients)
        changes = self._scatter(self.pattern.solver(entries)(right))
        if any(_room(slot, value, change) < 1 for slot, value, change in zip(self.slots, old, changes)):
            changes = self._confined(old, changes, entries, right, self.slots, 1.0)
        return [_inside(slot, value + change) for slot, value, change in zip(self.slots, old, changes)]

    def _confined(
        self, old: list[Array], changes: list[Array], entries: Array, right: Array, walled: Sequence[Slot], share: float
    ) -> list[Array]:
        """The best step that covers at most `share` of the way to each wall."""
        values = dict(zip(self.unknown, old))
        if self.size <= _MOST_WALLED_UNKNOWNS:
            parts = [_walls(slot, values[slot.name], self.unknown[slot.name], self.size) for slot in walled]
            walls, gaps = (np.concatenate(part) for part in zip(*parts))
            return self._scatter(self.pattern.solve_within(entries, right, walls, -share * gaps))
        # Too many for the exact answer: unknowns that press on a bound stay, and the others go as far as Q rises.
        bent = [_inside(slot, value + change) - value for slot, value, change in zip(self.slots, old, changes)]
        moving = self._gather([(after != 0) | (before == 0) for before, after in zip(changes, bent)]) > 0
        pattern = self.pattern
        changes = self._scatter(pattern.solver(entries * (moving[pattern.rows] & moving[pattern.columns]))(right))
        for length in share * 0.25 ** np.arange(20):
            bent = [_inside(slot, at + length * change) - at for slot, at, change in zip(self.slots, old, changes)]
            taken = self._gather(bent)
            if right @ taken > entries @ (taken[pattern.rows] * taken[pattern.columns]) / 2:
                return bent
        return self._scatter(np.zeros(self.size))

    def _holds(self, curvature: Sequence[Piece]) -> bool:
        """Whether this is a wide curvature that was factored before, and no domain's geometry has moved since."""
        if not self._held or self.pattern.width < _FEWEST_HELD or any(s.domain == "orthogonal" for s in self.slots):
            return False
        return all(piece[3] is array for piece, array in zip(curvature, self._held[0]))

    def newton(
        self, old: list[Array], gradients: Sequence[Array], curvature: Sequence[Piece], damping: float, reach: float
    ) -> list[Array]:
        """One ascent step, whose predicted gain, to first order, is no more than `reach`.

        A slope towards a bound adds slope / distance to the curvature, so the step never crosses it. That is Newton's
        step in the logarithm of the distance, and it vanishes at an interior maximum.
        """
        slopes = [_along_domain(slot, value, gradient) for slot, value, gradient in zip(self.slots, old, gradients)]
        right = self._gather(slopes)
        if not self._holds(curvature):
            barrier = self._gather([_barrier(*each) for each in zip(self.slots, old, slopes)])
            diagonal = abs(self.pattern.diagonal(self._entries(curvature, barrier)))
            barrier += np.where(diagonal > 0, 0.0, right**2 / reach * 100)  # where Q is linear, the reach is the guide
            parts = zip(self.slots, old, gradients, self._scatter(diagonal))
            ties = [_ties(*part) for part in parts if part[0].domain in _TIED_AXES]
            entries = self._entries(curvature, barrier, ties)
            self._held = [piece[3] for piece in curvature], entries, self.pattern.solver(entries)
        assert self._held
        _, entries, solver = self._held
        changes = self._scatter(solver(right))
        if any(s.domain == "ordered" and _room(s, at, change) < 1 for s, at, change in zip(self.slots, old, changes)):
            changes = self._confined(
                old, changes, entries, right, [s for s in self.slots if s.domain == "ordered"], 0.9
            )
        predicted_gain = sum(float(np.nansum(slope * change)) for slope, change in zip(slopes, changes))
        length = reach / predicted_gain if predicted_gain > reach else 1.0
        length *= min(_stride(slot, value, length * change) for slot, value, change in zip(self.slots, old, changes))
        return [
            _curved(slot, value, damping * length * change) for slot, value, change in zip(self.slots, old, changes)
        ]


def filled(values: Array, shape: tuple[int, ...]) -> Array:
    values = np.asarray(values, dtype=float)
    return values if values.shape == shape else np.broadcast_to(values, shape)


def wrap_angle(values: Array) -> Array:
    return np.where((values > np.pi) | (values <= -np.pi), np.pi - (np.pi - values) % (2 * np.pi), values)


def _inside(slot: Slot, values: Array) -> Array:
    return values if slot.domain == "real" else slot.settle(values)


def _room(slot: Slot, values: Array, change: Array) -> float:
    """The multiple of a change that reaches a wall."""
    if slot.domain == "real":
        return np.inf
    if slot.domain == "ordered":
        gaps, closing = np.diff(values), -np.diff(change)
    else:
        gaps, closing = np.where(change < 0, values - slot.low, slot.high - values), abs(change)
    return float(np.min(gaps / closing, where=closing > 0, initial=np.inf))


def _walls(slot: Slot, values: Array, unknown: Array, size: int) -> tuple[Array, Array]:
    """Rows `w` and distances `gap` such that the domain is `w @ step >= -gap`."""
    picks = (unknown[..., None] == np.arange(size)).astype(float)
    if slot.domain == "ordered":
        return np.diff(picks, axis=-2).reshape(-1, size), np.diff(values).ravel()
    gaps = np.concatenate([np.ravel(values - slot.low), np.ravel(slot.high - values)])
    return np.concatenate([picks.reshape(-1, size), -picks.reshape(-1, size)])[gaps < np.inf], gaps[gaps < np.inf]


def _ties(slot: Slot, values: Array, gradient: Array, diagonal: Array) -> Array:
    """The curvature of a stiff spring that keeps each row's sum, or keeps each matrix orthogonal."""
    if slot.domain == "orthogonal":
        gradient = filled(gradient, slot.shape)
        typical = (diagonal + abs(gradient)).mean((-1, -2), keepdims=True)
        return tangent_curvature(values, gradient, _STIFFNESS * typical)
    largest = np.where(slot.free, values, -1).argmax(-1)[..., None]
    typical = (diagonal * values**2).sum(-1, keepdims=True) + np.take_along_axis(diagonal, largest, -1)
    return filled(_STIFFNESS * typical[..., None], (*slot.shape, slot.shape[-1]))


def _along_domain(slot: Slot, values: Array, gradient: Array) -> Array:
    gradient = filled(gradient, slot.shape)
    if slot.domain == "simplex":
        gradient = np.where(slot.free & (values > 0), gradient, 0.0)
        return np.where(values > 0, gradient - (gradient * values).sum(-1, keepdims=True) / slot.mass, 0.0)
    return gradient - values @ symmetric_part(values.mT @ gradient) if slot.domain == "orthogonal" else gradient


def _barrier(slot: Slot, values: Array, slope: Array) -> Array:
    if slot.domain in ("real", "ordered", "covariance", "orthogonal"):
        return np.zeros(slot.shape)
    return abs(slope) / np.maximum(np.where(slope < 0, values - slot.low, slot.high - values), 1e-150)


def _stride(slot: Slot, values: Array, change: Array) -> float:
    """The share of a change, up to 1, that is safe to take."""
    if slot.parameter.angle or slot.domain == "orthogonal":
        return 1 / max(1.0, float(abs(change).max()))
    if slot.domain == "covariance":
        shares = (0.5**halvings for halvings in range(40))
        return next((share for share in shares if correlation_floor(0.9 * values + share * change).min() > 0), 0.0)
    return 1.0


def _curved(slot: Slot, values: Array, change: Array) -> Array:
    """A step that starts out as `change`, and bends so as to stay inside the domain."""
    if slot.domain in ("real", "covariance"):
        return values + change
    if slot.domain in ("ordered", "orthogonal"):
        return slot.settle(values + change)
    below, above = values - slot.low, slot.high - values
    if slot.domain in ("positive", "simplex"):
        grown = below * np.exp(np.clip(change / below, -_LONGEST_LOG_STEP, _LONGEST_LOG_STEP))
        grown = np.where(below > 0, grown, np.maximum(change, 0))
        return slot.share(grown) if slot.domain == "simplex" else grown
    ahead = np.where(change < 0, below, above)
    return values + np.sign(change) * np.where(ahead < np.inf, -ahead * np.expm1(-abs(change) / ahead), abs(change))
