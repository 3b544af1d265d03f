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

_FARTHEST_WALL = 1e6  # points near 0 lose their digits if measured from a farther one, which is left to the survey


@dataclass
class ItemFunction:
    """It maps values [*event, m, *items] of the latent to [m, *items]. The items have `ndim` axes."""

    function: LogDensity
    ndim: int
    owners: dict[int, Array]

    def units(self, shape: tuple[int, ...], event: tuple[int, ...] = ()) -> Array:
        items = self.function(np.full((*event, 1, *(1,) * self.ndim), 0.5)).shape[1:]
        return _unit_numbers(self.owners, items, shape)


@dataclass
class Component(ItemFunction):
    """A log density, such as that of one state of a mixture, at whose maximum the integrand may have a narrow peak."""

    one_peak: bool


@dataclass
class Wall(ItemFunction):
    """The slack of an argument of a vector's integrand, which is out of its domain where this is negative."""

    linear: bool
    ends_support: bool  # otherwise it rules out only some states of a finite latent, and the integrand jumps


@dataclass
class LinearWall:
    """A scalar's integrand is 0 where `level + slope * x` is negative."""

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


def within_walls(walls: Sequence[LinearWall], low: Array, high: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Each unit's interval of a scalar, less what lies beyond its walls. A point stays as it is."""
    first, last = np.full(shape, -np.inf), np.full(shape, np.inf)
    for wall in walls:
        position = -np.divide(wall.level, wall.slope)
        units = _unit_numbers(wall.owners, position.shape, shape)
        for end, nearer, sign in ((first, np.fmax, 1), (last, np.fmin, -1)):
            bounds = (sign * wall.slope > 0) & (sign * position > -_FARTHEST_WALL)
            ends = np.broadcast_to(np.where(bounds, position, np.nan), units.shape)
            nearer.at(end.reshape(-1), units.ravel(), ends.ravel())
    narrowed = np.maximum(low, first), np.minimum(high, last)
    usable = (low < high) & (narrowed[0] < narrowed[1])
    return np.where(usable, narrowed[0], low), np.where(usable, narrowed[1], high)
