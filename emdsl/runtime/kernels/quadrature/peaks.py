"""Find where the mass of a log density on the real line lies, for many units at once.

A `height` maps points [m, *shape] to logs [m, *shape], with no NaN. Each call pays for every unit, so calls are few.
A unit that has finished no longer moves, so its answer does not depend on the units beside it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO, Array
from emdsl.runtime.kernels.inference import Inference

LogDensity = Callable[[Array], Array]
SpikeFinder = Callable[[Array], Array]  # from rising points to the narrow peaks among them; see `spike_table`

AXIS_NODES = {1: (20, 32, 56, 112, 256), 2: (9, 15, 22, 48, 84), 3: (7, 11, 16, 26, 34)}  # by length, then level
COVERED_DEPTH = (19.0, 23.0, 27.0, 31.0, 35.0)  # by level: the fall from the peak, in nats, that nodes cover
MOMENT_DEPTH = 110.0  # covered for a posterior's moments, whose integrands have longer tails
MODE_SHARPNESS = 1e9  # for `find_peak`, where the peak itself is the answer
UNUSABLE_HEIGHT = -1e200

_INNER_STRETCH = 1.3  # c in `sinh_rule`; a compromise between normal, skewed and heavy tails
SEARCH_ROUNDS = 120
_FARTHEST = 1e100  # squares and cubes of anything nearer are finite


def covered_depth(infer: Inference) -> float:
    return MOMENT_DEPTH if infer.moments else COVERED_DEPTH[infer.level]


class Integrand:
    """A log density that never gives NaN or an infinity, and remembers whether it had to replace one."""

    def __init__(
        self, log_density: LogDensity, shape: tuple[int, ...], concave: bool = False, spikes: SpikeFinder | None = None
    ) -> None:
        self.log_density, self.shape, self.concave, self.spikes = log_density, shape, concave, spikes
        self.faulty = False

    def __call__(self, x: Array) -> Array:
        heights = self.log_density(x)
        shape = (x.shape[-len(self.shape) - 1], *self.shape)
        if np.shape(heights) != shape:
            heights = np.broadcast_to(heights, shape)
        usable = (heights > UNUSABLE_HEIGHT) & (heights < -IMPOSSIBLE)  # beyond that, it has been divided by 0
        if usable.all():
            return heights
        self.faulty = True
        return np.where(usable, heights, UNUSABLE_HEIGHT)

    def without_faults(self, x: Array, log_weight: Array, safe: Array) -> tuple[Array, Array]:
        """Move nodes with no finite density to `safe`. The search went beyond every node, so it would have met one."""
        if not self.faulty:
            return x, log_weight
        usable = self(x) > UNUSABLE_HEIGHT
        return np.where(usable, x, safe), np.where(usable, log_weight, LOG_ZERO)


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


def first_where(wanted: Array, priority: Array) -> tuple[Array, Array]:
    """Positions on the first axis, by falling priority, of as many as any unit wants; and which of them are wanted."""
    count = max(int(wanted.sum(0).max()), 1)
    order = np.argsort(np.where(wanted, -np.maximum(priority, -1e300), np.inf), axis=0, kind="stable")[:count]
    return order, np.take_along_axis(wanted, order, 0)


class _Bracket:
    """The highest point seen, and the nearest points on either side that are clearly lower."""

    def __init__(self, shape: tuple[int, ...], margin: float) -> None:
        self.margin = margin
        self.best, self.top = np.full(shape, np.nan), np.full(shape, -np.inf)
        self.low, self.high = np.full(shape, -_FARTHEST), np.full(shape, _FARTHEST)

    def add(self, points: Array, heights: Array) -> None:
        points, heights = np.concatenate([self.best[None], points]), np.concatenate([self.top[None], heights])
        self.top = heights.max(0)
        self.best = np.where(heights == self.top, points, -np.inf).max(0)
        lower = heights < self.top - (self.margin + _rounding_noise(self.top))
        self.low = np.maximum(self.low, np.where(lower & (points < self.best), points, -np.inf).max(0))
        self.high = np.minimum(self.high, np.where(lower & (points > self.best), points, np.inf).min(0))
        # A higher point beyond an end belongs to another hill, which that end does not bound.
        self.low = np.where(self.low < self.best, self.low, -_FARTHEST)
        self.high = np.where(self.high > self.best, self.high, _FARTHEST)


def _rounding_noise(height: Array) -> Array:
    return 1e-13 * (np.abs(height) + 1.0)


def _first_stencil(height: LogDensity, start: Array, active: Array) -> tuple[Array, Array, Array, Array]:
    """Where to begin, the distance to the points on either side, the three heights, and the units that have mass."""
    stencil = down_first_axis([-1, 0, 1], start.ndim)
    heights = height(start + stencil)
    lost = active & (heights.max(0) < IMPOSSIBLE)
    if not lost.any():
        return start, np.ones(start.shape), heights, active
    distances = np.concatenate([1.5 ** np.arange(-3, 14), 10.0 ** np.arange(3, 16), 10.0 ** -np.arange(1, 16, 2)])
    points = start + down_first_axis(np.concatenate([distances, -distances]), start.ndim)
    scanned = height(points)
    found = lost & (scanned.max(0) > IMPOSSIBLE)
    centre = np.where(found, pick_along_first(points, scanned.argmax(0)), start)
    reach = np.where(found, 0.25 * np.abs(centre - start), 1.0)
    return centre, reach, height(centre + stencil * reach), (active & ~lost) | found


def _next_move(step: Array, growth: Array, last_move: Array, last_step: Array) -> Array:
    """Newton's step, corrected for a curvature whose log grows at this rate, as it does under an exponential."""
    bent = growth * step
    corrected = np.where(np.abs(bent) > 1e-6, np.log1p(bent) / bent, 1.0) * step
    # Far up an exponential wall the correction is undetermined, and steps fail to shrink. Lengthen them instead.
    creeping = (step * last_move > 0) & (np.abs(step) > 0.7 * np.abs(last_step))
    plain = np.where(creeping, np.copysign(np.maximum(np.abs(step), 2 * np.abs(last_move)), step), step)
    return np.where((bent > -0.9) & ~(creeping & (np.abs(step) < 1.3 * np.abs(last_step))), corrected, plain)


def find_peak(
    height: LogDensity, start: Array, active: Any = True, sharpness: float = 1.0, rounds: int = SEARCH_ROUNDS
) -> Peak:
    """Climb to within a fraction of a nat of a local maximum; or within that over `sharpness`.

    Newton's method, with differences taken at the density's own scale so that kinks do no harm, inside a bracket.
    """
    stencil = down_first_axis([-1, 0, 1], start.ndim)
    centre, reach, heights, active = _first_stencil(height, start, np.broadcast_to(active, start.shape))
    peak = Peak(centre.copy(), np.full(start.shape, -np.inf), np.ones(start.shape))
    bracket = _Bracket(start.shape, 1e-3 / sharpness)
    last_move, last_step, last_spread = np.zeros(start.shape), np.full(start.shape, np.inf), np.array(np.nan)
    for remaining in range(rounds, -1, -1):
        bracket.add(centre + stencil * reach, heights)
        best, width = bracket.best, bracket.high - bracket.low
        noise = _rounding_noise(heights[1])
        bend, rise = 2 * heights[1] - heights[0] - heights[2], 0.5 * (heights[2] - heights[0])
        # Where the curve is convex, as in a power-law tail, the same step uphill leads to the centre of that law.
        curvature = np.maximum(np.abs(bend), noise)
        step, spread = reach * rise / curvature, reach / np.sqrt(curvature * sharpness)
        # A larger bend could come from power-law tails on either side of a far narrower peak.
        concave, gentle = bend > noise, bend <= np.maximum(1.3 / sharpness, 100 * noise)
        near = np.abs(step) <= np.maximum(0.75 * reach, np.minimum(0.6 * spread, 4 * reach))
        summit = concave & gentle & near & (heights.max(0) >= bracket.top - 1)
        flat = (curvature <= noise) & (np.abs(rise) <= noise) & (heights[1] >= bracket.top - noise)
        clearance = np.minimum(centre - bracket.low, bracket.high - centre)
        resolution = 4e-16 * np.abs(best) + 1e-100
        stuck = (flat & (reach >= 0.4 * clearance)) | (width <= 8 * resolution) | (remaining == 0)
        done = active & (summit | stuck)
        np.copyto(peak.position, np.where(summit, centre + step, best), where=done)
        np.copyto(peak.height, bracket.top, where=done)
        np.copyto(peak.spread, np.where(summit, spread, reach), where=done)
        active = active & ~done
        if not active.any():
            break
        spread_seen = np.where(concave, spread, np.nan)
        move = _next_move(step, 2 * np.log(last_spread / spread_seen) / last_move, last_move, last_step)
        trust = np.maximum(4 * reach, 10 * np.abs(last_move))
        target = centre + np.minimum(np.maximum(move, -trust), trust)
        room = np.where(bracket.high - best >= best - bracket.low, bracket.high, bracket.low) - best
        inside = (target > bracket.low) & (target < bracket.high) & (concave | (np.abs(move) > 0.1 * reach) | flat)
        target = np.where(inside, target, best + np.minimum(np.maximum(0.5 * room, -trust), trust))
        last_move, last_step, last_spread = target - centre, step, spread_seen
        wanted = np.where(concave & ~near, np.minimum(spread, np.maximum(reach, 0.2 * np.abs(last_move))), 0.7 * spread)
        wanted = np.maximum(np.minimum(np.maximum(wanted, 1e-3 * reach), 10 * reach), 0.05 * np.abs(last_move))
        wanted = np.where(flat, np.minimum(10 * reach, 0.5 * clearance), np.minimum(wanted, 0.4 * width))
        reach = np.where(active, np.maximum(wanted, resolution), reach)
        centre = np.where(active, target, centre)
        heights = height(centre + stencil * reach)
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
    distance, result = np.full(shape, 0.5 * np.log(2.6 * depth)), np.zeros(shape)
    previous, previous_fall = np.zeros(shape), np.full(shape, np.log(0.5))
    near, far = np.full(shape, -np.inf), np.full(shape, np.inf)
    farthest = np.log(_FARTHEST / np.maximum(peak.spread, 1.0))
    for remaining in range(SEARCH_ROUNDS, -1, -1):
        heights = height(peak.position + sides * peak.spread * np.exp(distance))
        fall = np.log(np.maximum(peak.height - heights - np.maximum(distance, 0.0), 0.1))
        power = np.fmin(np.fmax((fall - previous_fall) / (distance - previous), 0.05), 50.0)
        beyond = fall >= goal
        near, far = np.where(beyond, near, distance), np.where(beyond, distance, far)
        excess = (fall - goal) / power  # in the log of the distance
        close = beyond & (fall <= goal + 1.0) & (excess <= 0.5)
        done = active & (close | (far - near < 0.01) | (distance >= farthest) | (remaining == 0))
        # After the first round, the last two points may lie on different hills, and a secant would cut off mass.
        interpolated = distance - excess if remaining == SEARCH_ROUNDS else distance
        np.copyto(result, np.where(close, interpolated, np.minimum(far, farthest)), where=done)
        active = active & ~done
        if not active.any():
            break
        growth = np.maximum(np.abs(distance), 1.0)
        target = distance + np.clip(np.minimum(0.25, 0.5 / power) - excess, -growth, growth)
        margin = np.where(np.isfinite(far - near), 0.1 * (far - near), 0.0)
        target = np.where((target > near + margin) & (target < far - margin), target, 0.5 * (near + far))
        previous, previous_fall = distance, fall
        distance = np.where(active, np.minimum(target, farthest), distance)
    return peak.spread * np.exp(result)


def sinh_rule(peak: Peak, tails: Array, count: int) -> tuple[Array, Array]:
    """The midpoint rule in t, where the offset from the peak is scale sinh(c sinh t): offsets and log weights.

    The nodes are nearly even within `scale` of the peak, and spread fast enough beyond it to cover power-law tails.
    """
    shorter = tails.min(0)
    # Two long tails mean a pole near the real line, which only closer nodes can resolve.
    scale = np.minimum(peak.spread * np.clip(8 * np.sqrt(peak.spread / shorter), 1.2, 3.0), shorter)
    left, right = np.arcsinh(np.arcsinh(tails / scale) / _INNER_STRETCH)
    spacing = (left + right) / count
    inner = np.exp(down_first_axis(np.arange(count) + 0.5, scale.ndim) * spacing - left)
    inner_inverse = 1.0 / inner
    outer = np.exp((inner - inner_inverse) * (_INNER_STRETCH / 2))
    outer_inverse = 1.0 / outer
    slope = (inner + inner_inverse) * (outer + outer_inverse) * (scale * spacing * (_INNER_STRETCH / 4))
    return (outer - outer_inverse) * (scale / 2), np.log(slope)
