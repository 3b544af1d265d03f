"""Find where the mass of a log density on the real line lies, for many units at once.

A `height` maps points [m, *shape] to logs [m, *shape], with no NaN. Each call pays for every unit, so calls are few.
A unit that has finished no longer moves, so its answer does not depend on the units beside it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from emdsl.runtime.spec import IMPOSSIBLE, Array

LogDensity = Callable[[Array], Array]

_SEARCH_ROUNDS = 120
_FARTHEST = 1e100  # squares and cubes of anything nearer are finite


@dataclass
class Peak:
    position: Array
    height: Array  # at most IMPOSSIBLE where the unit has no mass, or was not searched
    spread: Array  # the standard deviation that the curvature suggests


def down_first_axis(values: Any, ndim: int) -> Array:
    """A vector, shaped to broadcast against arrays [m, *shape] whose `shape` has `ndim` axes."""
    return np.asarray(values, dtype=float).reshape(-1, *(1,) * ndim)


def pick_along_first(values: Array, index: Array) -> Array:
    return np.take_along_axis(values, index[None], 0)[0]


class _Bracket:
    """The highest point seen, and the nearest points on either side that are clearly lower."""

    def __init__(self, start: Array) -> None:
        self.best, self.top = start, np.full(start.shape, -np.inf)
        self.low, self.high = np.full(start.shape, -_FARTHEST), np.full(start.shape, _FARTHEST)

    def add(self, points: Array, heights: Array) -> None:
        points, heights = np.concatenate([self.best[None], points]), np.concatenate([self.top[None], heights])
        self.top = heights.max(0)
        self.best = np.where(heights == self.top, points, -np.inf).max(0)
        lower = heights < self.top - _rounding_noise(self.top)
        self.low = np.maximum(self.low, np.where(lower & (points < self.best), points, -np.inf).max(0))
        self.high = np.minimum(self.high, np.where(lower & (points > self.best), points, np.inf).min(0))
        # A higher point beyond an end belongs to another hill, which that end does not bound.
        self.low = np.where(self.low < self.best, self.low, -_FARTHEST)
        self.high = np.where(self.high > self.best, self.high, _FARTHEST)


def _rounding_noise(height: Array) -> Array:
    return 1e-13 * (np.abs(height) + 1.0)


def _first_foothold(height: LogDensity, start: Array) -> tuple[Array, Array]:
    """For units that are impossible at the start: the best of points at every scale, and its height."""
    distances = np.concatenate([1.5 ** np.arange(-3, 14), 10.0 ** np.arange(3, 16), 10.0 ** -np.arange(1, 16, 2)])
    points = start + down_first_axis(np.concatenate([distances, -distances]), start.ndim)
    heights = height(points)
    return pick_along_first(points, heights.argmax(0)), heights.max(0)


def find_peak(height: LogDensity, start: Array, active: Any = True, sharpness: float = 1.0) -> Peak:
    """Climb to within a fraction of a nat of a local maximum; or within that over `sharpness`.

    Newton's method, with differences taken at the density's own scale so that kinks do no harm, inside a bracket.
    """
    stencil = down_first_axis([-1, 0, 1], start.ndim)
    centre, reach = start, np.ones(start.shape)
    points = centre + stencil
    heights = height(points)
    active = np.broadcast_to(active, start.shape)
    lost = active & (heights.max(0) < IMPOSSIBLE)
    if lost.any():
        foothold, top = _first_foothold(height, start)
        active = active & (~lost | (top > IMPOSSIBLE))
        centre = np.where(lost & active, foothold, start)
        reach = np.where(lost & active, 0.25 * np.abs(foothold - start), 1.0)
        points = centre + stencil * reach
        heights = height(points)
    peak = Peak(centre.copy(), np.full(start.shape, -np.inf), np.ones(start.shape))
    bracket = _Bracket(centre)
    last_move, last_step = np.zeros(start.shape), np.full(start.shape, np.inf)
    for remaining in range(_SEARCH_ROUNDS, -1, -1):
        bracket.add(points, heights)
        best, width = bracket.best, bracket.high - bracket.low
        noise = _rounding_noise(heights[1])
        bend, rise = 2 * heights[1] - heights[0] - heights[2], 0.5 * (heights[2] - heights[0])
        # Where the curve is convex, as in a power-law tail, the same step uphill leads to the centre of that law.
        curvature = np.maximum(np.abs(bend), noise)
        step, spread = reach * rise / curvature, reach / np.sqrt(curvature * sharpness)
        gentle = bend <= np.maximum(4 / sharpness, 100 * noise)
        summit = (bend > noise) & gentle & (np.abs(step) <= 0.75 * reach) & (heights.max(0) >= bracket.top - 1)
        flat = (np.abs(bend) <= noise) & (np.abs(rise) <= noise) & (heights[1] >= bracket.top - noise)
        resolution = 4e-16 * np.abs(best) + 1e-100
        stuck = (flat & (reach >= 0.2 * width)) | (width <= 8 * resolution) | (remaining == 0)
        done = active & (summit | stuck)
        np.copyto(peak.position, np.where(summit, centre + step, best), where=done)
        np.copyto(peak.height, bracket.top, where=done)
        np.copyto(peak.spread, np.where(summit, spread, reach), where=done)
        active = active & ~done
        if not active.any():
            break
        # Steps that fail to shrink are creeping down an exponential wall: lengthen them until the peak is passed.
        creeping = (step * last_move > 0) & (np.abs(step) > 0.5 * np.abs(last_step)) & (np.abs(step) > 0.3 * reach)
        length = np.where(creeping, np.maximum(np.abs(step), 2 * np.abs(last_move)), np.abs(step))
        trust = 10 * np.maximum(reach, np.abs(last_move))
        target = centre + np.copysign(np.minimum(length, trust), step)
        room = np.where(bracket.high - best >= best - bracket.low, bracket.high, bracket.low) - best
        inside = (target > bracket.low) & (target < bracket.high) & ((bend > 0) | (length > 0.1 * reach) | flat)
        target = np.where(inside, target, best + np.clip(0.5 * room, -trust, trust))
        last_move, last_step = target - centre, step
        wanted = np.maximum(np.clip(spread, 1e-3 * reach, 10 * reach), 0.05 * np.abs(last_move))
        wanted = np.where(flat, 10 * reach, wanted)
        reach = np.where(active, np.maximum(np.minimum(wanted, 0.25 * width), resolution), reach)
        centre = np.where(active, target, centre)
        points = centre + stencil * reach
        heights = height(points)
    return peak


def find_tails(height: LogDensity, peak: Peak, depth: float) -> Array:
    """How far to the left and to the right of the peak the mass has fallen by `depth` nats: [2, *shape].

    The secant method on the logarithms of the distance and of the fall, which is exact for a normal.
    """
    sides = down_first_axis([-1, 1], peak.position.ndim)
    shape = (2, *peak.position.shape)
    goal = np.log(depth)
    active = np.broadcast_to(peak.height > IMPOSSIBLE, shape)
    # Distances are in logs of the spread. The aim is a little too far, so that the answer lies between points seen.
    distance, result = np.full(shape, 0.5 * np.log(2.9 * depth)), np.zeros(shape)
    previous, previous_fall = np.zeros(shape), np.full(shape, np.log(0.5))
    near, far = np.full(shape, -np.inf), np.full(shape, np.inf)
    farthest = np.log(_FARTHEST / np.maximum(peak.spread, 1.0))
    for remaining in range(_SEARCH_ROUNDS, -1, -1):
        heights = height(peak.position + sides * peak.spread * np.exp(distance))
        fall = np.log(np.maximum(peak.height - heights - np.maximum(distance, 0.0), 0.1))
        power = np.fmin(np.fmax((fall - previous_fall) / (distance - previous), 0.05), 50.0)
        beyond = fall >= goal
        near, far = np.where(beyond, near, distance), np.where(beyond, distance, far)
        close = beyond & (fall <= goal + 1.0)
        done = active & (close | (far - near < 0.01) | (distance >= farthest) | (remaining == 0))
        interpolated = np.maximum(distance - (fall - goal) / np.maximum(power, 1.0), near)
        np.copyto(result, np.where(close, interpolated, np.minimum(far, farthest)), where=done)
        active = active & ~done
        if not active.any():
            break
        growth = np.maximum(np.abs(distance), 1.0)
        target = distance + np.clip((goal + 0.4 - fall) / power, -growth, growth)
        margin = np.where(np.isfinite(far - near), 0.1 * (far - near), 0.0)
        target = np.where((target > near + margin) & (target < far - margin), target, 0.5 * (near + far))
        previous, previous_fall = distance, fall
        distance = np.where(active, np.minimum(target, farthest), distance)
    return peak.spread * np.exp(result)
