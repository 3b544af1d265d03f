"""Coordinates in which the free parameters have no constraint.

Near an edge of its domain a parameter is the square of its coordinate. A maximum on the edge is then an ordinary
maximum at a finite place, which Newton's method reaches at its usual speed.
"""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.constraints import Slot, Space, correlation_floor
from emdsl.runtime.objective.newton import wrap_angle
from emdsl.runtime.objective.orthogonal import independent_elements, nearest_orthogonal, through_polar_factor

_LOGARITHMIC_ABOVE = 0.01  # of its first value, a positive parameter's coordinate is in effect its logarithm


class _Patch:
    """Coordinates for some elements of `x`. This one is the identity, for real elements."""

    unitless = False

    def __init__(self, elements: Array) -> None:
        self.elements = elements

    def coordinates(self, x: Array) -> Array:
        return x[self.elements]

    def place(self, u: Array, x: Array) -> None:
        x[self.elements] = u

    def pull(self, u: Array, gradient: Array) -> Array:
        return gradient[self.elements]

    def edges(self, u: Array) -> Array:
        """The nearest value of each coordinate that lies on an edge, or NaN."""
        return np.full(len(u), 0.0 if self.unitless else np.nan)

    def spare(self, u: Array) -> Array:
        """The positions of coordinates that the others make needless."""
        return np.zeros(0, np.intp)


class _HalfLinePatch(_Patch):
    """x = edge + scale sinh(u)^2."""

    unitless = True

    def __init__(self, elements: Array, edge: Array, first: Array) -> None:
        self.elements, self.edge, self.scale = elements, edge, _LOGARITHMIC_ABOVE * first

    def coordinates(self, x: Array) -> Array:
        return np.arcsinh(np.sqrt((x[self.elements] - self.edge) / self.scale))

    def place(self, u: Array, x: Array) -> None:
        x[self.elements] = self.edge + self.scale * np.sinh(u) ** 2

    def pull(self, u: Array, gradient: Array) -> Array:
        return gradient[self.elements] * self.scale * np.sinh(2 * u)


class _IntervalPatch(_Patch):
    """x = low + width sin(u)^2."""

    unitless = True

    def __init__(self, elements: Array, low: Array, high: Array) -> None:
        self.elements, self.low, self.high = elements, low, high

    def coordinates(self, x: Array) -> Array:
        return np.arctan2(np.sqrt(x[self.elements] - self.low), np.sqrt(self.high - x[self.elements]))

    def place(self, u: Array, x: Array) -> None:
        x[self.elements] = np.minimum(self.low + (self.high - self.low) * np.sin(u) ** 2, self.high)

    def pull(self, u: Array, gradient: Array) -> Array:
        return np.where(u == np.pi / 2, 0.0, gradient[self.elements] * (self.high - self.low) * np.sin(2 * u))

    def edges(self, u: Array) -> Array:
        return np.where(u > np.pi / 4, np.pi / 2, 0.0)


class _SimplexPatch(_Patch):
    """x = mass u^2 / sum(u^2) in each row. One coordinate of a row is spare."""

    unitless = True

    def __init__(self, elements: Array, row: Array, mass: Array) -> None:
        self.elements, self.row, self.mass = elements, row, mass
        _, self._starts, self._lengths = np.unique(row, return_index=True, return_counts=True)

    def _totals(self, values: Array) -> Array:
        return np.add.reduceat(values, self._starts)

    def coordinates(self, x: Array) -> Array:
        return np.sqrt(x.take(self.elements) / self.mass)

    def place(self, u: Array, x: Array) -> None:
        x[self.elements] = self.mass * (squares := u * u) / self._totals(squares).repeat(self._lengths)

    def pull(self, u: Array, gradient: Array) -> Array:
        total, weighted = self._totals(u * u), np.where(abs(u) > 1e-100, gradient.take(self.elements) * u, 0.0)
        weighted -= u * (self._totals(weighted * u) / total).repeat(self._lengths)
        return self.mass * (2 / total).repeat(self._lengths) * weighted

    def spare(self, u: Array) -> Array:
        """The largest of each row."""
        order = np.lexsort((u, self.row))
        return order[np.append(np.diff(self.row[order]) > 0, True)]


class _CholeskyPatch(_Patch):
    """x = S L L' S, where S holds the first standard deviations and u is the lower triangle of L."""

    unitless = True

    def __init__(self, slot: Slot, first: Array) -> None:
        self.slot, self.lower = slot, np.tril(slot.free)
        self.elements = slot.span.start + np.flatnonzero(self.lower)
        self.scale = _outer_spread(first)
        self.diagonal = np.broadcast_to(np.eye(slot.shape[-1], dtype=bool), slot.shape)[self.lower]

    def _factor(self, u: Array) -> Array:
        factor = np.zeros(self.slot.shape)
        factor[self.lower] = u
        return factor

    def coordinates(self, x: Array) -> Array:
        scaled = self.slot.of(x) / self.scale
        try:
            return np.linalg.cholesky(scaled)[self.lower]
        except np.linalg.LinAlgError:  # singular, so on an edge
            roots, axes = np.linalg.eigh(np.nan_to_num(scaled))
            upper = np.linalg.qr((axes * np.sqrt(abs(roots))[..., None, :]).swapaxes(-1, -2)).R
            return (upper.swapaxes(-1, -2) * np.copysign(1, np.diagonal(upper, 0, -2, -1))[..., None, :])[self.lower]

    def place(self, u: Array, x: Array) -> None:
        factor = self._factor(u)
        self.slot.of(x)[...] = factor @ factor.swapaxes(-1, -2) * self.scale

    def pull(self, u: Array, gradient: Array) -> Array:
        slope = self.slot.of(gradient) * self.scale
        return ((slope + slope.swapaxes(-1, -2)) @ self._factor(u))[self.lower]

    def edges(self, u: Array) -> Array:
        return np.where(self.diagonal, 0.0, np.nan)


class _PartCovariancePatch(_Patch):
    """The free elements of a partly held covariance, as they are. Outside the domain the point is NaN."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        numbers = np.arange(slot.span.start, slot.span.stop).reshape(slot.shape)
        self.elements, self.mirrors = numbers[np.tril(slot.free)], numbers.swapaxes(-1, -2)[np.tril(slot.free)]

    def place(self, u: Array, x: Array) -> None:
        x[self.elements] = x[self.mirrors] = u
        if correlation_floor(self.slot.of(x)).min() < 0:
            x[self.elements] = np.nan

    def pull(self, u: Array, gradient: Array) -> Array:
        return gradient[self.elements] + gradient[self.mirrors] * (self.elements != self.mirrors)


class _PolarPatch(_Patch):
    """x is the orthogonal matrix nearest to u. Unlike angles, u is nowhere singular; most of it is spare."""

    unitless = True

    def __init__(self, slot: Slot) -> None:
        self.elements, self.shape = slot.span.start + np.flatnonzero(slot.free), (-1, *slot.shape[-2:])

    def place(self, u: Array, x: Array) -> None:
        x[self.elements] = nearest_orthogonal(u.reshape(self.shape)).ravel()

    def pull(self, u: Array, gradient: Array) -> Array:
        return through_polar_factor(u.reshape(self.shape), gradient[self.elements].reshape(self.shape)).ravel()

    def edges(self, u: Array) -> Array:
        return np.full(len(u), np.nan)

    def spare(self, u: Array) -> Array:
        kept = [place * each.size + independent_elements(each) for place, each in enumerate(u.reshape(self.shape))]
        return np.setdiff1d(np.arange(len(u)), kept)


class _OrderedPatch(_Patch):
    """Each free element is a neighbour plus or minus u^2, counting from a held element or else from the first."""

    def __init__(self, slot: Slot, first: Array) -> None:
        self.slot, self.elements = slot, slot.span.start + np.flatnonzero(slot.free)
        held = ~slot.free.reshape(-1, slot.shape[-1])
        self.sign = np.where((held.cumsum(-1) == 0) & held.any(-1, keepdims=True), -1, 1)[~held]
        self.base = (~held.any(-1, keepdims=True) & (np.arange(slot.shape[-1]) == 0))[~held]
        self.neighbour = np.where(self.base, self.elements, self.elements - self.sign)
        self.scale = float(np.ptp(first)) or 1.0
        column = np.nonzero(~held)[1]
        rank = np.where(self.base, np.nan, column * self.sign)
        self.rounds = [np.flatnonzero(rank == value) for value in np.unique(rank[~self.base])]

    def coordinates(self, x: Array) -> Array:
        return np.where(self.base, x[self.elements], np.sqrt(abs(x[self.elements] - x[self.neighbour]) / self.scale))

    def place(self, u: Array, x: Array) -> None:
        x[self.elements] = u
        for at in self.rounds:
            x[self.elements[at]] = x[self.neighbour[at]] + self.sign[at] * self.scale * u[at] ** 2
        if (np.diff(self.slot.of(x)) < 0).any():
            x[self.elements] = np.nan

    def pull(self, u: Array, gradient: Array) -> Array:
        carried = gradient.copy()
        for at in reversed(self.rounds):
            carried[self.neighbour[at]] += carried[self.elements[at]]
        return carried[self.elements] * np.where(self.base, 1.0, 2 * self.sign * self.scale * u)

    def edges(self, u: Array) -> Array:
        return np.where(self.base, np.nan, 0.0)


def _outer_spread(matrices: Array) -> Array:
    variance = np.diagonal(matrices, axis1=-2, axis2=-1)
    spread = np.sqrt(np.where(variance > 0, variance, 1.0))
    return spread[..., None] * spread[..., None, :]


def _make_patches(space: Space, x: Array) -> list[_Patch]:
    slots = space.slots.values()
    low, high = (space.join({slot.name: getattr(slot, side) for slot in slots}) for side in ("low", "high"))
    plain = space.mask("real", "positive", "unit", "between")
    line, half, interval = (np.flatnonzero(plain & (1 * (low > -np.inf) + (high < np.inf) == n)) for n in range(3))
    edge = np.where(low > -np.inf, low, high)[half]
    distance = abs(x[half] - edge)
    first = np.where(distance > 1e-200, distance, distance.max(initial=0.0) or 1.0) * np.where(low[half] == edge, 1, -1)
    shares = np.flatnonzero(space.mask("simplex"))
    row, mass = np.zeros(space.size, np.intp), np.zeros(space.size)
    patches = [_Patch(line), _HalfLinePatch(half, edge, first), _IntervalPatch(interval, low[interval], high[interval])]
    for slot in slots:
        if slot.domain == "simplex":
            row[slot.span] = slot.span.start + np.arange(slot.held.size) // slot.shape[-1]
            slot.of(mass)[...] = slot.mass
        elif slot.domain == "covariance":
            whole = (slot.free.all((-1, -2)) == slot.free.any((-1, -2))).all()
            patches.append(_CholeskyPatch(slot, slot.of(x)) if whole else _PartCovariancePatch(slot))
        elif slot.domain == "ordered":
            patches.append(_OrderedPatch(slot, slot.of(x)))
        elif slot.domain == "orthogonal":
            patches.append(_PolarPatch(slot))
    return [patch for patch in (*patches, _SimplexPatch(shares, row[shares], mass[shares])) if len(patch.elements)]


class Chart:
    """Coordinates `u` for the free elements, scaled to suit the point `x` that it is made at."""

    def __init__(self, space: Space, x: Array) -> None:
        self.origin = x
        patches = _make_patches(space, x)
        ends = np.cumsum([0, *(len(patch.elements) for patch in patches)]).tolist()
        self._patches = [(patch, slice(start, stop)) for patch, start, stop in zip(patches, ends, ends[1:])]
        self.size = ends[-1]
        self.element = np.concatenate([np.zeros(0, np.intp), *(patch.elements for patch in patches)])
        self.unitless = self._of_kind(_HalfLinePatch, _IntervalPatch, _SimplexPatch, _CholeskyPatch, _PolarPatch)
        self.extent = np.where(self.unitless, np.inf, abs(x[self.element]))  # the size of those that have units
        self.share = self._of_kind(_IntervalPatch, _SimplexPatch)
        self.half_line = self._of_kind(_HalfLinePatch)
        self.scale = self.unitless & ~self.share & (self.edges(np.zeros(self.size)) == 0)  # a scale or a pivot
        self.pivot = self.scale & self._of_kind(_CholeskyPatch)
        self._small = np.where(self.half_line, 1.0, 0.03) * self.scale
        angles = space.join({name: slot.parameter.angle for name, slot in space.slots.items()})
        self._angles = np.flatnonzero((angles[self.element] > 0) & ~self.unitless)

    def _of_kind(self, *kinds: type) -> Array:
        chosen = np.zeros(self.size, bool)
        for patch, span in self._patches:
            chosen[span] = isinstance(patch, kinds)
        return chosen

    def coordinates(self, x: Array) -> Array:
        u = np.empty(self.size)
        for patch, span in self._patches:
            u[span] = patch.coordinates(x)
        return u

    def point(self, u: Array) -> Array:
        x = self.origin.copy()
        for patch, span in self._patches:
            patch.place(u[span], x)
        return x

    def pull(self, u: Array, gradient: Array) -> Array:
        """The gradient in `u`, from that in `x`."""
        pulled = np.empty(self.size)
        for patch, span in self._patches:
            pulled[span] = patch.pull(u[span], gradient)
        return np.where(abs(pulled) < 1e50, pulled, 0.0)

    def between(self, start: Array, end: Array) -> Array:
        """`end - start`, with angles going the short way round."""
        change = end - start
        if len(self._angles):
            change[self._angles] = wrap_angle(change[self._angles])
        return change

    def edges(self, u: Array) -> Array:
        nearest = np.empty(self.size)
        for patch, span in self._patches:
            nearest[span] = patch.edges(u[span])
        return nearest

    def scaled(self, u: Array, chosen: Array, factor: float) -> Array:
        """With some scales multiplied: a distance from an edge, or the square of a pivot."""
        root = factor**0.5
        return np.where(chosen, np.where(self.half_line, np.arcsinh(np.sinh(u) * root), u * root), u)

    def shrunken(self, u: Array) -> Array:
        """The scales that are a small fraction of what they were at the origin."""
        return abs(u) < self._small

    def independent(self, u: Array) -> Array:
        """The positions of coordinates that leave none to spare."""
        kept = np.ones(self.size, bool)
        for patch, span in self._patches:
            kept[span.start + patch.spare(u[span])] = False
        return np.flatnonzero(kept)

    def elements(self, chosen: Array) -> Array:
        """The mask over `x` of the elements that these coordinates stand for."""
        mask = np.zeros(len(self.origin), bool)
        mask[self.element[chosen]] = True
        return mask
