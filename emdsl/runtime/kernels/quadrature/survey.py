"""Checks that a rule built around one peak has resolved all the mass: no other peak, no step, no tail cut short.

Peaks are sought in the log density, where a narrow one still shows as a wide hill.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.kernels.quadrature.peaks import COVERED_DEPTH, MOMENT_DEPTH, LogDensity, down_first_axis

_SCAN_POINTS = (9, 14, 18, 20, 32)  # by level, on each side
_SCAN_REACH = (100.0, 300.0, 1e3, 3e3, 1e4)  # by level, in multiples of the distance that the nodes cover
_SPARE_POINTS = (0, 0, 0, 4096, 4096)  # by level, for all units together
_SECOND_SCAN = 4  # times as many points, where the first scan is not concave
_SAG = 0.2  # nats below the chord of its neighbours, from which a point shows that a scan is not concave
_DOUBLINGS = 12
_NUDGE = 1e-8  # relative; a smooth log density changes by a little, and rounding noise by much or not at all
_JUMP_BISECTIONS = 24
_ALLOWED_RIPPLE = (5e-2, 1e-2, 1e-3, 1e-5, 1e-7)  # by level; the error of a smooth integral is below its cube
_END_MARGIN = 8.0  # nats by which the last node may lie above the depth that it should cover
UNRESOLVED_DROP = 3.0  # nats from a peak to the next point


def scan_points(centre: Array, tails: Array, level: int, density: int = 1) -> tuple[Array, Array]:
    """Rising points to the left and to the right of the tails [2, *shape], at distances in geometric progression."""
    farthest = _SCAN_REACH[level] * tails + 3 * np.abs(centre) + _SCAN_REACH[level] / 10
    shares = down_first_axis(np.linspace(0, 1, density * _SCAN_POINTS[level]), tails.ndim)
    distances = tails * np.exp(shares * np.log(farthest / tails))
    return centre - distances[::-1, 0], centre + distances[:, 1]


def _is_concave(points: Array, heights: Array) -> bool:
    share = (points[1:-1] - points[:-2]) / (points[2:] - points[:-2])
    chord = heights[:-2] + share * (heights[2:] - heights[:-2])
    return not ((chord - heights[1:-1] > _SAG + 1e-6 * np.abs(chord)) & (chord > IMPOSSIBLE)).any()


@dataclass
class Scan:
    """Rising points that run from far left of a rule's nodes to far right, and the log density there."""

    points: Array
    heights: Array
    inner: slice  # the nodes
    dense: bool  # the first scan was not concave

    def with_inner(self, points: Array, heights: Array) -> Scan:
        start, stop = self.inner.start, self.inner.stop
        pairs = (self.points, points), (self.heights, heights)
        points, heights = (np.concatenate([old[:start], new, old[stop:]]) for old, new in pairs)
        return Scan(points, heights, slice(start, len(points) - len(self.points) + stop), self.dense)


def spare_density(units: int, level: int) -> int:
    """How many times more points to scan where the units are so few that this costs little."""
    return _SPARE_POINTS[level] // (units * _SCAN_POINTS[level])


def scan(height: LogDensity, centre: Array, tails: Array, nodes: Array, level: int) -> Scan:
    at_nodes, spare = height(nodes), spare_density(centre.size, level)
    for density in (1, _SECOND_SCAN) if spare <= _SECOND_SCAN else (spare,):
        left, right = scan_points(centre, tails, level, density)
        points, heights = np.concatenate([left, nodes, right]), np.concatenate([height(left), at_nodes, height(right)])
        if density == 1 and _is_concave(points, heights):
            break
    return Scan(points, heights, slice(len(left), len(left) + len(nodes)), density > 1)


def _is_jump(height: LogDensity, points: Array, heights: Array) -> Array:
    """Whether the rise from points[0] to points[1] is a discontinuity, by bisection."""
    (near, far), (low, high) = points, heights
    for _ in range(_JUMP_BISECTIONS):
        middle = (near + far) / 2
        value = height(middle[None])[0]
        above = value > heights.mean(0)
        near, low = np.where(above, near, middle), np.where(above, low, value)
        far, high = np.where(above, middle, far), np.where(above, value, high)
    return high - low > (heights[1] - heights[0]) / 4


def trusted(height: LogDensity, points: Array, heights: Array, top: Array, discrete: bool = False) -> list[Array]:
    """Points that lead outwards and their heights, with the last sound one repeated in place of all beyond it.

    Far out, the terms of a log density may be huge and cancel. That leaves noise, a plateau or a jump, not a peak.
    """
    points, fall = np.broadcast_to(points, heights.shape), abs(top - heights)
    nudge = np.sign(points[0] - points[-1]) if discrete else _NUDGE * (abs(points) + abs(points - points[0]))
    change = abs(height(points + nudge) - heights)
    noisy = change > (fall / 2 + COVERED_DEPTH[0] if discrete else 1e-2 * fall + 0.1)
    # A logarithm of a number about to underflow is level in places too, but lies far down.
    unsound = (noisy | ((change == 0) & (fall < 2 * MOMENT_DEPTH))) & (heights > IMPOSSIBLE)
    unsound[0] = False
    rises = (heights[1:] > heights[:-1] + UNRESOLVED_DROP) & (heights[:-1] > IMPOSSIBLE)
    rises &= ~np.logical_or.accumulate(unsound[1:])
    index = down_first_axis(np.arange(len(points)), top.ndim).astype(np.intp)
    if rises.any() and not discrete:
        pair = rises.argmax(0) + index[:2]
        jump = _is_jump(height, *(np.take_along_axis(each, pair, 0) for each in (points, heights)))
        unsound |= jump & rises.any(0) & (index == pair[1])
    index = np.minimum(index, (~np.logical_or.accumulate(unsound)).sum(0) - 1)
    return [np.take_along_axis(each, index, 0) for each in (points, heights)]


def completed(height: LogDensity, centre: Array, seen: Scan, discrete: bool = False) -> Scan:
    """The scan, carried on in steps that double where the density still rises, and cut where it is not `trusted`."""
    top, sides = seen.heights[seen.inner].max(0), []
    for side in (slice(seen.inner.start - 1, None, -1), slice(seen.inner.stop, None)):
        points, heights = seen.points[side], seen.heights[side]
        if (heights[-1] > heights[-2]).any():
            farther = centre + down_first_axis(2.0 ** np.arange(1, _DOUBLINGS + 1), centre.ndim) * (points[-1] - centre)
            points, heights = np.concatenate([points, farther]), np.concatenate([heights, height(farther)])
        sides.append(trusted(height, points, heights, top, discrete))
    left, right = sides
    middle = seen.points[seen.inner], seen.heights[seen.inner]
    points, heights = (np.concatenate([a[::-1], b, c]) for a, b, c in zip(left, middle, right))
    return Scan(points, heights, slice(len(left[0]), len(points) - len(right[0])), seen.dense)


def summits(heights: Array) -> tuple[Array, Array]:
    """Which points are local maxima, and the greater drop to a neighbour, which bounds what a concave peak can add."""
    middle, before, after = heights[1:-1], heights[:-2], heights[2:]
    found, drop = np.zeros(heights.shape, bool), np.zeros(heights.shape)
    found[1:-1] = (middle > before + 1e-9 * (1 + np.abs(before))) & (middle >= after) & (middle > IMPOSSIBLE)
    drop[1:-1] = middle - np.minimum(before, after)
    return found, drop


def missed_peaks(heights: Array, nodes: slice, depth: float) -> Array:
    """The points of a scan that may lie beside a peak with mass, which the nodes do not reach or do not resolve."""
    found, drop = summits(heights)
    found[nodes] &= drop[nodes] > UNRESOLVED_DROP
    # A density that still rises where the scan ends has a peak beyond it.
    for end, inner in ((0, 1), (-1, -2)):
        found[end] = (heights[end] > heights[inner] + 1e-9 * (1 + np.abs(heights[inner]))) & (heights[end] > IMPOSSIBLE)
    drop[[0, -1]] = np.inf
    return found & (heights + drop > heights.max(0) - depth)


@functools.cache
def _probes(count: int) -> Array:
    phase = 2 * np.pi / 3 * np.arange(count)
    return np.array([np.cos(phase), np.sin(phase), np.isin(np.arange(count), (0, count - 1))])


def roughness(shares: Array, level: int) -> Array:
    """Above 1 where a trapezoid rule whose nodes hold these shares of the mass is not accurate enough for the level.

    By Poisson's summation formula, its error is the Fourier transform at a period of one node. That at three nodes can
    be measured, and bounds it. The mass at the two ends bounds what lies beyond them.
    """
    cosine, sine, ends = np.tensordot(_probes(len(shares)), shares, 1)
    ripple = np.sqrt(cosine * cosine + sine * sine)
    return np.maximum(ripple / _ALLOWED_RIPPLE[level], ends * np.exp(COVERED_DEPTH[level] - _END_MARGIN))


def shares_of(log_mass: Array) -> tuple[Array, Array]:
    """Along the first axis; and the log of the total."""
    top = log_mass.max(0)
    mass = np.exp(np.maximum(log_mass - top, -200.0))
    total = mass.sum(0)
    return mass / total, top + np.log(total)
