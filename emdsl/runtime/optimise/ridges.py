"""Ridges that bend on their way to infinity, as where `a * sigmoid(b * x)` tends to a straight line.

No straight step stays on one, and its far end looks like parameters that are not identified. The profile of one element
tells them apart: it falls inward by degrees, and levels off outward. It is traced by a predictor and a corrector.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.curvature import Curvature
from emdsl.runtime.objective.function import Point
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.edges import grown_beyond
from emdsl.runtime.optimise.settings import TUNING

_FIRST_STRIDE, _STRIDE = 1.01, 10.0  # factors on the leading element; the first only finds the tangent
_MOST_STRIDES, _MOST_LEADS = 10, 3
_STEEPEST_FALL = 1e3  # from one stride to the next; a steeper one is a wall at the end of level ground
_WEAK_LENGTH = 20.0  # a standard error along a ridge, in conditional ones; at an inflection it measures 50 or more
_LIFTS = 2.0 ** np.arange(-16, 17)  # of a scale off its edge, in units of its start
_LARGEST = 1e100  # its square, and its slope's, are still floats


@dataclass(frozen=True)
class Ridge:
    infinite: Array  # a mask of the elements
    end: Point


def _profile(climb: Climb, x: Array, lead: Array, enough: float) -> Point | None:
    """The maximum near `x` with one element held, or any such point as high as `enough`."""
    objective = climb.objective.holding(lead, x)
    if not (point := objective.at(x)).valid or point.value >= enough:
        return point if point.valid else None
    detour = Climb(objective, point, True)
    most = TUNING.scout_iterations[0] + 2 * detour.chart.size
    detour.advance(TUNING.level / 1000, most, watch=lambda detour: detour.value >= enough)
    if detour.chart.size and detour.value < enough:
        detour.use(detour.curvature())
        detour.advance(TUNING.level / 1000, 2 * most)
    return detour.point


def _predicted(earlier: Array, x: Array, lead: Array, stride: float) -> Array:
    """An element that changes manyfold is a power of the leading one, and any other is linear in its logarithm."""
    times = math.log(stride) / math.log((x / earlier)[lead][0])
    is_power = (earlier * x > 0) & (abs(np.log(x / earlier) * times) > abs(math.log(stride)) / 4)
    return np.where(is_power, x * abs(x / earlier) ** times, x + (x - earlier) * times)


def _traced(climb: Climb, earlier: Array, x: Array, lead: Array, stride: float) -> Iterator[Point]:
    """The profile, stride after stride. Inward, it is enough to know that it has not fallen."""
    space = climb.objective.space
    enough = climb.value - TUNING.level / 10 if stride < 1 else np.inf
    while True:
        guess = np.where(space.free & space.mask("real", "positive"), _predicted(earlier, x, lead, stride), x)
        if not np.isfinite(guess).all() or not (point := _profile(climb, space.settle(guess), lead, enough)):
            return
        yield point
        earlier, x = x, point.x


def _growing(points: list[Point], lead: Array) -> Array:
    """Along three points a stride apart. An element that only settles covers ever less ground."""
    inner, x, outer = (point.x for point in points)
    steady = (abs(outer - x) > 0.7 * abs(x - inner)) & (abs(outer - x) > 1e-3 * abs(x))
    return lead | steady & (abs(outer) > abs(x)) & (abs(x) > abs(inner))


def _ridge_of(climb: Climb, lead: Array) -> Ridge | None:
    x, points = climb.point.x, [climb.point]  # from the inside out
    if not (near := _profile(climb, np.where(lead, x / _FIRST_STRIDE, x), lead, np.inf)):
        return None

    def least_change(point: Point) -> float:
        return max(TUNING.level, 10 * climb.objective.noise(point.x, point.value))

    for point in islice(_traced(climb, near.x, x, lead, 1 / _STRIDE), _MOST_STRIDES):
        points.insert(0, point)
        if len(points) > 2 and point.value < climb.value - TUNING.harmless:
            break
    falls = [climb.value - point.value for point in points]
    if len(points) < 2 or not falls[0] > 100 * least_change(climb.point):
        return None
    if falls[-2] < least_change(climb.point):  # it is level for a stride or more already
        return Ridge(_growing(points[:3], lead), climb.point) if falls[0] < _STEEPEST_FALL * falls[1] else None
    outward = _traced(climb, near.x, x, lead, _STRIDE)
    while abs(points[-1].x[lead][0]) < _LARGEST:
        if not (ahead := next(outward, None)):
            return None
        earlier_gain, gain = points[-1].value - points[-2].value, ahead.value - points[-1].value
        if gain < -least_change(ahead) or earlier_gain > _STEEPEST_FALL * max(gain, TUNING.level):
            return None
        points.append(ahead)
        if earlier_gain < TUNING.harmless and gain < TUNING.level:
            break
    return Ridge(_growing(points[-3:], lead), climb.objective.at(points[-1].x)) if len(points) > 2 else None


def beyond_inflection(climb: Climb, curvature: Curvature) -> Point | None:
    """A ridge can level off where an element reaches 0, as a skew normal's shape does, and rise again beyond."""
    if climb.objective.engine.spec.unimodal:
        return None
    x, enough, (root, *level) = climb.point.x, climb.value + TUNING.level, curvature.directions
    weak = np.hstack([root[:, curvature.lengths(root) > _WEAK_LENGTH], *level[not _is_cheap(climb) :]])
    weak = weak * (_WEAK_LENGTH / curvature.lengths(weak))
    reach = np.bincount(climb.chart.element, np.linalg.norm(weak, axis=1), len(x)) / 3
    near_zero = climb.objective.space.mask("real") & (x != 0) & (_STRIDE * abs(x) < reach)
    for at in np.flatnonzero(near_zero)[:_MOST_LEADS]:
        lead = np.arange(len(x)) == at
        for share in (-1, 1, -1 / _STRIDE, 1 / _STRIDE):  # so near 0, its sign says nothing
            point = _profile(climb, np.where(lead, share * reach, x), lead, enough)
            if point and point.value >= enough:
                return climb.objective.at(point.x)
    return None


def level_inside(climb: Climb, zero: Array) -> Array | None:
    """A point as high, off the edge: a scale of 0 may be only the end of a level ridge, as in `sqrt(s^2 + t^2)`."""
    x, enough = climb.point.x, climb.value - TUNING.level / 100
    for at in np.flatnonzero(zero & climb.objective.space.positive)[:_MOST_LEADS]:
        lead = np.arange(len(x)) == at
        # So far in that the others have much to make up for.
        trials = (np.where(lead, size * climb.start, x) for size in _LIFTS)
        lifted = next((trial for trial in trials if climb.objective.value(trial) < climb.value - 0.1), None)
        if lifted is not None and (point := _profile(climb, lifted, lead, enough)) and point.value >= enough:
            return point.x
    return None


def _is_cheap(climb: Climb) -> bool:
    """Whether profiles, each with a curvature of its own, can be afforded on a mere suspicion."""
    return climb.chart.size * climb.objective.cost < TUNING.inspection_work / 50


def outgrown(climb: Climb, ended: bool) -> Array:
    """The elements that have grown manyfold in a slow climb, or a hundredfold for next to no gain in one that ended."""
    since = climb.value - TUNING.harmless if ended else -np.inf
    earlier = next(x for value, x in climb.milestones if value >= since)
    return grown_beyond(climb, earlier, _STRIDE**2 if ended else TUNING.outgrown)


def rising_ridge(climb: Climb, suspects: Array) -> Ridge | None:
    """The ridge to infinity that the climb is on, if one of the largest of some elements leads along it."""
    space = climb.objective.space
    # Further in, one that has shrunk would fall only by rounding. A start may itself lie far out.
    suspects = suspects & grown_beyond(climb, climb.start, TUNING.outgrown ** (-1 if _is_cheap(climb) else 1))
    sizes = abs(climb.point.x) * (suspects & space.free & space.mask("real", "positive"))
    leads = (np.arange(space.size) == at for at in np.argsort(-sizes)[:_MOST_LEADS] if sizes[at])
    return next(filter(None, (_ridge_of(climb, lead) for lead in leads)), None)
