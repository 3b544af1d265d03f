"""Parts of an integrand that the compiler has found in its terms: one for each row, state or the like of a unit.

Their arrays have axes of their own, and then the axes of the unit that have no owners. An owner is an axis of the unit,
with the position on it that each item belongs to.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.quadrature.peaks import LogDensity


@dataclass
class Component:
    """A log density, such as that of one state of a mixture, at whose maximum the integrand may have a narrow peak."""

    log_density: LogDensity
    ndim: int
    owners: dict[int, Array]
    one_peak: bool

    def units(self, shape: tuple[int, ...], event: tuple[int, ...] = ()) -> Array:
        items = self.log_density(np.full((*event, 1, *(1,) * self.ndim), 0.5)).shape[1:]
        return _unit_numbers(self.owners, items, shape)


@dataclass
class LinearWall:
    """The integrand is 0 where `level + slope * x` is negative. For a vector, its axis is the slope's first."""

    level: Array
    slope: Array
    owners: dict[int, Array]


def _unit_numbers(owners: dict[int, Array], items: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """For each item, its unit's place in the flattened `shape`."""
    own = iter(np.indices([size for axis, size in enumerate(shape) if axis not in owners], sparse=True))
    numbers = np.zeros(items, np.intp)
    for axis, size in enumerate(shape):
        numbers = numbers * size + (np.asarray(owners[axis], np.intp) if axis in owners else next(own))
    return numbers


def for_items(values: Array, units: Array, shape: tuple[int, ...]) -> Array:
    """From [..., *shape] to [..., *items]."""
    lead = values.shape[: values.ndim - len(shape)]
    return np.broadcast_to(values, (*lead, *shape)).reshape(*lead, -1).take(units, -1)


def by_unit(values: Array, wanted: Array, units: Array, shape: tuple[int, ...], most: int) -> Array:
    """From [k, *wanted.shape] to a table [k, count, *shape], filled out with NaN. Of over `most`, an even sample."""
    owner = np.broadcast_to(units, wanted.shape)[wanted]
    counts = np.bincount(owner, minlength=math.prod(shape))
    taken = np.minimum(counts, most)
    index = np.arange(taken.max())[:, None]
    places = np.where(index < taken, np.cumsum(counts) - counts + index * counts // np.maximum(taken, 1), -1)
    listed = np.pad(values[:, wanted][:, np.argsort(owner, kind="stable")], [(0, 0), (0, 1)], constant_values=np.nan)
    return listed[:, places].reshape(len(values), len(index), *shape)


def ends_of_lines(walls: Sequence[LinearWall], starts: Array, direction: Array, shape: tuple[int, ...]) -> Array:
    """The least and greatest t [2, line, *shape] at which `starts[:, line] + t * direction` is within the walls."""
    lines, size = starts.shape[1], math.prod(shape)
    ends = np.multiply.outer([-np.inf, np.inf], np.ones(lines * size))
    for wall in walls:
        units = _unit_numbers(wall.owners, np.broadcast(wall.level, wall.slope[0]).shape, shape)
        rate = (wall.slope * for_items(direction, units, shape)).sum(0)
        position = -(wall.level + (wall.slope[:, None] * for_items(starts, units, shape)).sum(0)) / rate
        places = np.add.outer(np.arange(lines) * size, units)
        np.fmax.at(ends[0], places.ravel(), np.where(rate > 0, position, -np.inf).ravel())
        np.fmin.at(ends[1], places.ravel(), np.where(rate < 0, position, np.inf).ravel())
    return ends.reshape(2, lines, *shape)


def within_walls(walls: Sequence[LinearWall], low: Array, high: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Each unit's interval of a scalar, less what lies beyond its walls. A point stays as it is."""
    of_vectors = [replace(wall, slope=np.asarray(wall.slope)[None]) for wall in walls]
    first, last = ends_of_lines(of_vectors, np.zeros((1, 1, *shape)), np.ones((1, *shape)), shape)[:, 0]
    narrowed = np.maximum(low, first), np.minimum(high, last)
    usable = (low < high) & (narrowed[0] < narrowed[1])
    return np.where(usable, narrowed[0], low), np.where(usable, narrowed[1], high)
