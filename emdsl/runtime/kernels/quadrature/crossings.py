"""Where lines through a latent vector's range cross its walls. Lines are in flat lists, as units need few or many."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.quadrature.peaks import LogDensity, pick_along_first
from emdsl.runtime.kernels.quadrature.row_parts import Wall

WALL_MARGIN = 1e-8  # in standard deviations; nearer walls count as one
_STRETCH = 3.0  # standard deviations, beyond which `stretched` grows exponentially
_SCAN_POINTS = (21, 29, 41, 57, 81)  # by level, so that a root which one level misses shows as a change at the next
_ZOOMS, _ZOOM_POINTS = 3, 9
_ROOT_WIDTH, _ROOT_ROUNDS = WALL_MARGIN / 50, 120
_DIFFERENCE = 1e-4
_POINTS_AT_ONCE = 1 << 15  # for all units together

OnLines = Callable[[Array, Array], Array]  # from the numbers of lines [n] and positions on them [k, n] to values


def stretched(t: Array) -> tuple[Array, Array]:
    """Positions in standard deviations, from a coordinate in which long tails are short; and the log of the slope."""
    return _STRETCH * np.sinh(t / _STRETCH), np.log(np.cosh(t / _STRETCH))


def unstretched(z: Array) -> Array:
    return _STRETCH * np.arcsinh(z / _STRETCH)


def places_by_owner(owner: Array, size: int) -> tuple[Array, Array]:
    """A table [slot, size] of the entries that each owner has, filled out with -1; and each entry's slot."""
    counts, order, slot = np.bincount(owner, minlength=size), np.argsort(owner, kind="stable"), np.empty_like(owner)
    slot[order] = np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts, counts)
    table = np.full((max(counts.max(), 1), size), -1)
    table[slot, owner] = np.arange(len(owner))
    return table, slot


@dataclass
class Lines:
    """`origin[:, n] + z * axes[:, -1, n]`, each of which belongs to a place in the flattened `shape`."""

    shape: tuple[int, ...]
    owner: Array
    origin: Array
    axes: Array

    def values(self, function: LogDensity, chosen: Array, z: Array) -> Array:
        """[k, n], of a function of points [length, m, *shape], at positions [k, n] on the `chosen` lines."""
        if not len(chosen):
            return np.zeros(z.shape)
        owner, size = self.owner[chosen], math.prod(self.shape)
        (table, slot), parts = places_by_owner(owner, size), []
        step = max(_POINTS_AT_ONCE // (len(z) * size), 1)
        for start in range(0, len(table), step):
            at = table[start : start + step]
            x = self.origin[:, None, chosen[at]] + self.axes[:, -1:, chosen[at]] * z.take(at, 1)
            x = x.reshape(len(x), -1, *self.shape)
            parts.append(np.broadcast_to(function(x), x.shape[1:]).reshape(len(z), -1))
        return np.concatenate(parts, 1).take(slot * size + owner, 1)


def _roots(slack: OnLines, line: Array, z: Array, values: Array) -> Array:
    """Within brackets [2, n], by the Illinois method. Bisection takes over at a NaN, or where that is slow."""
    roots, active = np.empty(len(line)), np.arange(len(line))
    (old, new), (old_value, new_value) = z, values
    for number in range(_ROOT_ROUNDS):
        if not len(active):
            break
        least, share = _ROOT_WIDTH / 2 / abs(old - new), new_value / (new_value - old_value)
        share = np.where(np.isfinite(new_value - old_value) & (number < 12 or number % 2 > 0), share, 0.5)
        trial = new + np.clip(share, least, 1 - least) * (old - new)
        value = slack(line[active], trial[None])[0]
        crossed = (value >= 0) != (new_value >= 0)
        old, old_value = np.where(crossed, new, old), np.where(crossed, new_value, old_value / 2)
        roots[active], going = trial, abs(trial - old) > _ROOT_WIDTH
        active, old, old_value, new, new_value = (each[going] for each in (active, old, old_value, trial, value))
    return roots


def _grazed(slack: OnLines, z: Array, values: Array) -> tuple[Array, Array, Array]:
    """Lines, brackets and slacks of the pairs of roots that lie between two points of a scan."""
    signs = np.where(values[1:-1] >= 0, 1.0, -1.0)
    before, middle, after = signs * values[:-2], signs * values[1:-1], signs * values[2:]
    at, line = np.nonzero((middle < before) & (middle <= after) & (2 * middle < np.maximum(before, after)))
    sign, sides = signs[at, line], at + np.array([[0], [2]])
    low, high = z[sides, line]
    for _ in range(_ZOOMS):
        points = np.linspace(low, high, _ZOOM_POINTS)
        seen = slack(line, points)
        best = (sign * seen)[1:-1].argmin(0) + 1
        low, high = pick_along_first(points, best - 1), pick_along_first(points, best + 1)
    turn, value = pick_along_first(points, best), pick_along_first(seen, best)
    found = (value >= 0) != (sign > 0)
    sides, line, turn, value = sides[:, found].ravel(), *(np.tile(each[found], 2) for each in (line, turn, value))
    return line, np.array([z[sides, line], turn]), np.array([values[sides, line], value])


def _squareness(wall: Wall, lines: Lines, chosen: Array, roots: Array) -> Array:
    """The squared cosine between each line and the wall's normal. Over the axes of a frame, these sum to 1."""
    length, axes = len(lines.origin), lines.axes[..., chosen]
    points = np.tile(lines.origin[:, chosen] + axes[:, -1] * roots, length)
    steps = Lines(lines.shape, np.tile(lines.owner[chosen], length), points, axes.reshape(length, 1, -1))
    slacks = steps.values(wall.function, np.arange(points.shape[1]), np.full((1, points.shape[1]), _DIFFERENCE))
    squares = np.nan_to_num(slacks.reshape(length, -1) ** 2) + 1e-300
    return squares[-1] / squares.sum(0)


def _crossings_of(wall: Wall, lines: Lines, reach: Array, level: int, curved: bool) -> tuple[Array, Array]:
    """Rows of lines, positions, `_squareness` and changes in the number of broken walls; and that number at first."""
    units = wall.units(lines.shape, (len(lines.origin),))
    table = places_by_owner(lines.owner, math.prod(lines.shape))[0][:, units.ravel()]
    line, item = table[table >= 0], np.nonzero(table >= 0)[1]
    own = Lines(units.shape, item, lines.origin[:, line], lines.axes[..., line])
    slack = partial(own.values, wall.function)
    z = stretched(np.linspace(-reach, reach, 2 if wall.linear else _SCAN_POINTS[level]))[0][:, line]
    values = slack(np.arange(len(line)), z)
    inside = values >= 0
    at, pair = np.nonzero(inside[1:] != inside[:-1])
    ends = at + np.array([[0], [1]])
    brackets = [pair, z[ends, pair], values[ends, pair]]
    if not wall.linear:
        brackets = [np.concatenate(parts, -1) for parts in zip(brackets, _grazed(slack, z, values))]
    pair, z, values = brackets
    change = np.where((values[0] >= 0) == (z[0] < z[1]), 1, -1)
    broken = np.bincount(line[~inside[0]], minlength=len(reach))
    if wall.linear and np.isfinite(values).all():
        roots = z[0] + (z[1] - z[0]) * values[0] / (values[0] - values[1])
    else:
        roots = _roots(slack, *brackets)
    squareness = _squareness(wall, own, pair, roots) if curved else np.ones(len(pair))
    return np.array([line[pair], roots, squareness, change * wall.ends_support]), broken * wall.ends_support


def crossings(walls: Sequence[Wall], lines: Lines, reach: Array, level: int) -> tuple[Array, Array, Array, Array]:
    """In order, the crossings within `reach`: lines, positions, `_squareness`, and whether the support goes on.

    Each line's two ends are among them. `reach` and the positions are `unstretched`.
    """
    curved = not all(wall.linear for wall in walls)
    none = np.zeros((4, 0)), np.zeros(len(reach), int)
    found, broken = zip(none, *(_crossings_of(wall, lines, reach, level, curved) for wall in walls))
    line, z, squareness, change = np.concatenate(found, 1)
    line, every, at_start = line.astype(np.intp), np.arange(len(reach)), sum(broken)
    # Each line begins and ends with one wall broken, so that one running sum serves them all.
    at_end = at_start + np.bincount(line, change, len(reach))
    line, t = np.concatenate([every, line, every]), np.concatenate([-reach, unstretched(z), reach])
    order = np.lexsort((t, line))
    is_open = np.cumsum(np.concatenate([at_start - 1, change, 1 - at_end])[order]) == -1
    bounding = is_open | np.roll(is_open, 1)
    order = order[bounding]
    return line[order], t[order], np.pad(squareness, len(reach))[order], is_open[bounding]
