"""Parts of an integrand that the compiler has found in its terms: one for each row, state or the like of a unit.

Their arrays have axes of their own, and then the axes of the unit that have no owners. An owner is an axis of the unit,
with the position on it that each item belongs to.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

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
    """The integrand is 0 below `position` where `slope` is positive, and above it where that is negative."""

    position: Array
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


def within_walls(walls: Sequence[LinearWall], low: Array, high: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Each unit's interval, less what lies beyond its walls. A point stays as it is."""
    first, last = np.full(math.prod(shape), -np.inf), np.full(math.prod(shape), np.inf)
    for wall in walls:
        units = _unit_numbers(wall.owners, np.broadcast(wall.position, wall.slope).shape, shape)
        position, slope, units = np.broadcast_arrays(wall.position, wall.slope, units)
        np.fmax.at(first, units[slope > 0], position[slope > 0])
        np.fmin.at(last, units[slope < 0], position[slope < 0])
    narrowed = np.maximum(low, first.reshape(shape)), np.minimum(high, last.reshape(shape))
    usable = (low < high) & (narrowed[0] < narrowed[1])
    return np.where(usable, narrowed[0], low), np.where(usable, narrowed[1], high)
