"""Directions in which a climb goes to infinity, told from those in which the ground is level only for a while."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.curvature import Curvature
from emdsl.runtime.objective.function import Point
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.settings import TUNING

_FAR_LENGTHS = 10.0 ** np.arange(2, 17)
_NO_LOSS = 3e-9


def _levels_off(climb: Climb, change: Array) -> bool:
    """Whether the objective stays level far ahead along a change of coordinates, though it falls behind."""
    chart = climb.chart
    u = chart.coordinates(climb.point.x)

    def loss(at: Array) -> float:
        return climb.value - climb.objective.value(chart.point(at))

    back = np.where(abs(u - 5 * change) < 0.05 * abs(u), 1e-9 * u, u - 5 * change)  # a ratio is level up to 0 / 0
    behind = loss(np.where(chart.half_line, np.maximum(u - 5 * change, np.minimum(u, 1.0)), back))
    if not behind > TUNING.harmless or not (near := loss(u + change)) < TUNING.harmless / 10:
        return False
    far = loss(u + np.where(chart.half_line, change, 10 * change))  # a point of inflection is level only near by
    # A direction that is slightly off loses as the square of the distance, and a slope against it in proportion.
    return not abs(far) > 0.1 and (near < TUNING.level / 10 or 50 * near < far < behind / 100)


def onward_step(climb: Climb) -> Iterator[Array]:
    """Where nothing is hidden: Newton's step, which keeps its length on the way to infinity and never zigzags."""
    if climb.objective.engine.form.complete and climb.accelerate and len(climb.milestones) > 1:
        chart, here = climb.chart, climb.slopes()
        last = here.u - chart.coordinates(climb.milestones[-2][1])
        steady = abs(here.em) > np.maximum(1e-4 * abs(here.u), 0.02 * abs(last))
        yield np.where(~chart.unitless & np.isnan(chart.edges(here.u)) & steady, 3 * here.em, 0.0)


def level_ground(climb: Climb) -> Array:
    """Outward, for the elements that have leapt to where they hardly matter: only their slope falls further out."""
    chart, here = climb.chart, climb.slopes()
    change = np.where(~chart.unitless & np.isnan(chart.edges(here.u)), here.u / 5, 0.0)
    idle = (change != 0) & (abs(here.gradient * change) < TUNING.level)
    if not idle.any() or not (far := climb.objective.at(chart.point(here.u + change), for_m_step=False)).valid:
        return 0 * change
    rise = abs(chart.pull(here.u + change, climb.objective.score(far))) - abs(here.gradient)
    return change * (idle & (rise * abs(change) < climb.point.rounding))


def outward_directions(climb: Climb, curvature: Curvature | None = None) -> Iterator[Array]:
    """Where a climb may be going to infinity: along its last strides, or where one stride took it to level ground."""
    chart = climb.chart
    u = chart.coordinates(climb.point.x)
    real = ~chart.unitless & np.isnan(chart.edges(u))
    for gap in (TUNING.level / 10, TUNING.harmless):
        for earlier in [x for value, x in climb.milestones if value < climb.value - gap][-1:]:
            change = chart.between(chart.coordinates(earlier), u)
            change = np.where(real & (abs(change) > 0.02 * abs(u)) | chart.half_line & (change > 0.2), change, 0.0)
            # Thrice as far again, but with no huge factor on a positive parameter.
            yield change * 3 / max(1.0, 3 * change[chart.half_line].max(initial=0.0))
    yield from onward_step(climb)
    if curvature:
        yield np.where(real & (u**2 * abs(curvature.diagonal) < 0.1), u / 5, 0.0)
        # Several may have gone together, as an intercept and the effects that offset it.
        if (flat := curvature.directions[1]).size:
            change = flat @ np.linalg.lstsq(flat, real * u / 5)[0]
            yield np.where(real & (abs(change) > 0.02 * abs(u)), change, 0.0)
    if climb.accelerate and (curvature or not climb.objective.engine.form.complete):
        yield level_ground(climb)


def _is_plateau(climb: Climb, change: Array) -> bool:
    """Whether one element's level ground begins abruptly, as for a knot past the last input. Its maximum is attained.

    Towards an asymptote, each thousandfold fall of the loss takes about as long a way as the one before, or longer.
    """
    chart, objective = climb.chart, climb.objective
    if np.count_nonzero(change) > 1 or objective.engine.spec.unimodal or climb.point.rounding > _NO_LOSS:
        return False
    u = chart.coordinates(climb.point.x)

    def loss(length: float) -> float:
        return climb.value - objective.value(chart.point(u + length * change))

    def where_loss_is(size: float) -> float:
        low, high = -5.0, 0.0
        for _ in range(45):
            low, high = (low, middle) if loss(middle := (low + high) / 2) < size else (middle, high)
        return high

    if chart.unitless[change != 0].any() or abs(loss(1)) > _NO_LOSS:
        return False
    first, second = where_loss_is(10 * TUNING.level), where_loss_is(TUNING.level / 100)
    return 1e-11 < second - first < 1 and loss(second + (second - first) / 5) < _NO_LOSS


def outward_direction(climb: Climb, directions: Iterable[Array]) -> Array | None:
    found = next((change for change in directions if change.any() and _levels_off(climb, change)), None)
    return None if found is None or _is_plateau(climb, found := _without_bystanders(climb, found)) else found


def _without_bystanders(climb: Climb, change: Array) -> Array:
    """Elements that were only settling have moved too. Far ahead their slope has grown, while the others' has died."""
    chart, here = climb.chart, climb.slopes()
    ahead = here.u + np.where(chart.half_line, change, 10 * change)
    if np.count_nonzero(change) < 2 or not (far := climb.objective.at(chart.point(ahead), for_m_step=False)).valid:
        return change
    slope = abs(chart.pull(ahead, climb.objective.score(far)))
    # A steep one is no bystander: it offsets others, as an intercept does the effects that go the other way.
    for steep in (3 * TUNING.harmless, TUNING.harmless, 10 * TUNING.level, TUNING.level):
        settling = change * ((slope > abs(here.gradient)) & (slope * abs(change) < steep))
        if settling.any() and not _levels_off(climb, settling) and _levels_off(climb, change - settling):
            return change - settling
    return change


def _furthest_length(climb: Climb) -> float:
    """Quadrature is slow at a vast slope, so it goes only as far as the largest input lies beyond the usual ones."""
    spec, dataset = climb.objective.engine.spec, climb.objective.engine.dataset
    if not spec.has_quadrature or dataset.in_parts:
        return math.inf
    data = {**dataset.givens.data, **dataset.whole.data}
    inputs = (np.asarray(data[each.name], float) for each in spec.columns if not each.observed and each.name in data)
    sizes = (abs(values[np.isfinite(values) & (values != 0)]) for values in inputs)
    return _FAR_LENGTHS[0] * max((size.max() / np.median(size) for size in sizes if size.size), default=1.0)


def end_of_level_ground(climb: Climb, change: Array) -> float | None:
    """The multiple of a change of real elements at which the objective has turned down after all.

    One row with a huge input sets the scale of a step, at which all the others seem to have no say.
    """
    chart = climb.chart
    if chart.unitless[change != 0].any():
        return None
    u, losses = chart.coordinates(climb.point.x), [0.0]
    for length in _FAR_LENGTHS[_furthest_length(climb) > _FAR_LENGTHS]:
        losses.append(climb.value - climb.objective.value(chart.point(u + length * change)))
        if not losses[-1] < 10 * TUNING.level:
            break
    else:
        return None
    # A direction that is slightly off loses as the square of the distance, and rounding in no proportion at all.
    nearer = climb.value - climb.objective.value(chart.point(u + length / 10 * change))
    in_proportion = 5 * nearer < losses[-1] < (200 if np.count_nonzero(change) == 1 else 30) * nearer
    return length if in_proportion or min(losses) < -10 * TUNING.level else None


def distant_maximum(climb: Climb, change: Array) -> Point | None:
    """By bisection on the slope, in the logarithm of the length, since the values may differ only by rounding."""
    chart, objective = climb.chart, climb.objective
    u, (low, high) = chart.coordinates(climb.point.x), (-2 - math.log10(_FAR_LENGTHS[-1]), 0.0)
    for _ in range(20):
        at = u + 10 ** (middle := (low + high) / 2) * change
        point = objective.at(chart.point(at), for_m_step=False)
        rising = point.valid and chart.pull(at, objective.score(point)) @ change > 0
        low, high = (middle, high) if rising else (low, middle)
    point = objective.at(chart.point(u + 10**low * change))
    return point if point.value > climb.value + climb.point.rounding else None
