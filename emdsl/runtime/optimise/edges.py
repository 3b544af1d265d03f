"""Edges of the domains. One absorbs EM whatever the slope there, so each is tested from just inside."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.curvature import Curvature
from emdsl.runtime.objective.function import Point
from emdsl.runtime.optimise.climb import Climb

_JUST_INSIDE = 1e-7
_NEGLIGIBLE_COUNT = 1e-3
_SHARE_STEPS = (1e-4, 1e-3, 1e-2, 1e-1)
_SCALE_STEPS = (1e-2, 0.1, 1.0, 3.0, 6.0, 9.0, 12.0, 15.0, 18.0, 22.0)
_MOST_SINGLE_TRIALS = 4
_WORTH_SHRINKING = 1e-5


def higher_along(climb: Climb, u: Array, direction: Array, lengths: Iterable[float]) -> Point | None:
    """The best point on a ray, if it is clearly above the climb's. The search ends at the first clear fall."""
    margin = 1e-7 + 100 * climb.point.rounding
    best, top = None, climb.value + margin
    for length in lengths:
        x = climb.chart.point(u + length * direction)
        height = climb.objective.value(x)
        if height > top:
            best, top = x, height
        elif height < top - 100 * margin:
            break
    if best is None:
        return None
    nearby = climb.objective.value(np.where(climb.objective.space.positive, best * (1 + 1e-11), best))
    rounding = not abs(nearby - top) < min(0.1 * (top - climb.value), 1e-3)
    return None if rounding else climb.objective.at(best)


def release_edges(climb: Climb, curvature: Curvature | None = None) -> Point | None:
    """A higher point, found by moving off the edges where the objective rises inwards."""
    chart, objective = climb.chart, climb.objective
    u = chart.coordinates(climb.point.x)
    edge = chart.edges(u)
    away, inward = abs(u - edge), np.where(edge > 0, -1.0, 1.0)
    shares = chart.share & (objective.n * away**2 < _NEGLIGIBLE_COUNT)
    scales = ~chart.share & (away < np.where(chart.half_line, 0.3, 1e-3))
    if curvature is not None:
        grown = (climb.point.x > 10 * chart.origin)[chart.element]  # these are level as they near infinity, not 0
        scales |= chart.half_line & ~grown & (u**2 * abs(curvature.diagonal) < 1e-3)
    if not (shares | scales).any():
        return None
    touching = (shares | scales) & (away < _JUST_INSIDE)
    u = np.where(touching, edge + inward * _JUST_INSIDE, u)
    inside = objective.at(chart.point(u)) if touching.any() else climb.point
    slope = chart.pull(u, objective.score(inside)) * inward if inside.valid else np.ones(chart.size)
    rising = slope > 1e-4 * abs(u - edge)
    trials = [(shares & rising, _SHARE_STEPS), (scales & rising, _SCALE_STEPS)]
    if scales.sum() <= _MOST_SINGLE_TRIALS:  # the score of a tiny scale is mostly rounding
        trials[1:] = [(np.arange(chart.size) == at, _SCALE_STEPS) for at in np.flatnonzero(scales)]
    for chosen, lengths in trials:
        if chosen.any() and (found := higher_along(climb, u, chosen * inward, lengths)):
            return found
    return None


def shrink_scales(climb: Climb, curvature: Curvature) -> Point | None:
    """A higher point, nearer to 0 in the scales that are on their way there. Their score is too rough to lead."""
    chosen = climb.chart.elements(curvature.on_edge) & climb.objective.space.positive
    if not chosen.any():
        return None
    shrunk = climb.objective.at(np.where(chosen, climb.point.x / 10, climb.point.x))
    return shrunk if shrunk.value > climb.value + _WORTH_SHRINKING + 100 * climb.point.rounding else None


def snap_to_edges(climb: Climb) -> Point | None:
    """The point with its vanishing probabilities at exactly 0, unless that is lower."""
    chart, objective = climb.chart, climb.objective
    u = chart.coordinates(climb.point.x)
    away = u - chart.edges(u)
    near = chart.share & (away != 0) & (objective.n * away**2 < _NEGLIGIBLE_COUNT)
    if near.any():
        near &= (chart.pull(u, objective.score(climb.point)) * away < 0) | (abs(away) < 1e-50)
    if not near.any():
        return None
    snapped = objective.at(chart.point(np.where(near, chart.edges(u), u)))
    return snapped if snapped.value >= climb.value else None
