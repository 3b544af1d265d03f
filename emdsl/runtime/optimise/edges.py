"""Edges of the domains, at 0 and at infinity: which elements lie on one, and the steps to and from them.

Near an edge the score is mostly rounding, so the objective's values are asked instead.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.curvature import Curvature
from emdsl.runtime.objective.function import Objective, Point
from emdsl.runtime.objective.glancing import far_below
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.poles import rising_towards_edges
from emdsl.runtime.optimise.settings import TUNING

_JUST_INSIDE = 1e-7
_SHARE_STEPS = (1e-4, 1e-3, 1e-2, 1e-1)
_SCALE_STEPS = (1e-2, 0.1, 1.0, 3.0, 6.0, 9.0, 12.0, 15.0, 18.0, 22.0)
_MOST_PARTNERS = 8
_ROUNDING_PROBES = 5
_PARABOLA_WIDTHS = 10.0 ** np.arange(-6, 4)
_FAR_LENGTHS = 10.0 ** np.arange(2, 17)
_FACTORS = (1e2, 1e4, 1e8, 1e16, 1e32)


@dataclass(frozen=True)
class Edges:
    """Masks over a chart's coordinates."""

    zero: Array  # scales that could as well be 0, though not anything at all
    infinite: Array  # those along which the objective nears a bound that it never attains
    distant: Array | None = None  # no mask, but a change along which the ground is level, up to a maximum far ahead


def _scaled(climb: Climb, chosen: Array, factor: float, x: Array | None = None) -> Array:
    chart = climb.chart
    return chart.point(chart.scaled(chart.coordinates(climb.point.x if x is None else x), chosen, factor))


def _edge_side(climb: Climb, chosen: Array) -> int:
    """-1 if the objective is level as some scales shrink but falls as they grow, 1 for the reverse, and else 0."""

    def is_level(factor: float) -> bool:
        value = climb.objective.value(x := _scaled(climb, chosen, factor))
        loss = climb.value - value - TUNING.level
        return loss < 0 or loss < np.inf and loss < 3 * climb.objective.noise(x, value) < np.inf

    for factor in _FACTORS:
        below, above = is_level(1 / factor), is_level(factor)
        if not (below and above):
            return int(above and climb.chart.half_line[chosen].all()) - int(below and is_level(1e-2 / factor))
    return 0


def _levels_off(climb: Climb, change: Array) -> bool:
    """Whether the objective stays level far ahead along a change of coordinates, though it falls behind."""
    chart = climb.chart
    u = chart.coordinates(climb.point.x)

    def loss(at: Array) -> float:
        return climb.value - climb.objective.value(chart.point(at))

    behind = loss(np.where(chart.half_line, np.maximum(u - 5 * change, np.minimum(u, 1.0)), u - 5 * change))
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


def outward_direction(climb: Climb, directions: Iterable[Array]) -> Array | None:
    found = next((change for change in directions if change.any() and _levels_off(climb, change)), None)
    return None if found is None else _without_bystanders(climb, found)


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


def _end_of_level_ground(climb: Climb, change: Array) -> float | None:
    """The multiple of a change of real elements at which the objective has turned down after all.

    One row with a huge input sets the scale of a step, at which all the others seem to have no say.
    """
    chart = climb.chart
    if chart.unitless[change != 0].any():
        return None
    u, losses = chart.coordinates(climb.point.x), [0.0]
    for length in _FAR_LENGTHS:
        losses.append(climb.value - climb.objective.value(chart.point(u + length * change)))
        if not losses[-1] < 10 * TUNING.level:
            break
    else:
        return None
    # A direction that is slightly off loses as the square of the distance, and rounding in no proportion at all.
    ratio = losses[-1] / (climb.value - climb.objective.value(chart.point(u + length / 10 * change)))
    has_risen = min(losses) < -10 * TUNING.level
    return length if has_risen or 5 < ratio < (200 if np.count_nonzero(change) == 1 else 30) else None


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


def find_edges(climb: Climb, sample: Objective, directions: Iterable[Array] = ()) -> Edges:
    """Each scale is probed, and so are some `directions`. All the data are asked only where a sample leaves a doubt."""
    chart, x = climb.chart, climb.point.x
    side = -1 * (chart.scale & (chart.coordinates(x) == 0))
    polar = rising_towards_edges(climb.objective, x, climb.objective.space.mask("positive"))[chart.element]
    probed = chart.scale & (side == 0) & ~polar
    ranked = [at for at in np.argsort((x / chart.origin)[chart.element]) if probed[at]]
    top = sample.value(x) if ranked and sample.n != climb.objective.n else climb.value
    is_far_below = far_below(sample, x, top)

    def is_loose(chosen: Array, factor: float) -> bool:
        return not (is_far_below(scaled := _scaled(climb, chosen, factor)) or sample.value(scaled) < top - 1)

    for _ in ("the most shrunken", "the most grown"):
        misses = 0
        while ranked and misses < max(3, TUNING.inspection_work / 20 / sample.cost):
            chosen = np.arange(chart.size) == ranked.pop(0)
            if is_loose(chosen, 1 / 3):
                side[chosen] = _edge_side(climb, chosen)
            misses += not side[chosen].any()
        ranked.reverse()
    # Two shapes may go to infinity together, in a fixed ratio.
    large = chart.half_line & (side == 0) & (x > np.minimum(100 * chart.origin, 1e5))[chart.element]
    others = np.flatnonzero(chart.half_line & (side == 0) & ~large)[:_MOST_PARTNERS]
    for together in [large, *(large | (np.arange(chart.size) == at) for at in others)] if large.any() else ():
        if together.sum() > 1 and is_loose(together, 3) and _edge_side(climb, together) > 0:
            side[together] = 1
            break
    change = outward_direction(climb, (np.where(side == 0, change, 0.0) for change in directions))
    if change is not None and (reach := _end_of_level_ground(climb, change)):
        return Edges(side < 0, side > 0, reach * change)
    return Edges(side < 0, (side > 0) | (change is not None and change != 0))


def limit_point(climb: Climb, chosen: Array, tol: float) -> Array:
    """With some positive elements as near to infinity as the objective rises by over `tol` and its rounding error."""

    def beside(x: Array) -> list[tuple[float, Array]]:
        """Points that differ only by rounding."""
        points = (_scaled(climb, chosen, 1 + 1e-7 * number**1.5, x) for number in range(_ROUNDING_PROBES))
        return sorted(((climb.objective.value(point), point) for point in points), key=lambda pair: pair[0])

    def trusted(x: Array) -> tuple[float, float]:
        (lowest, _), *_, (highest, _) = beside(x)
        noise = float(np.nan_to_num(highest - lowest, nan=np.inf))
        return highest - 3 * noise, noise

    x = climb.point.x
    best, noise = trusted(x)
    for factor in (0.1, 10.0):
        for _ in range(20):
            value, further_noise = trusted(further := _scaled(climb, chosen, factor, x))
            if not (value > best + max(tol, 1e-7) or factor < 1 and noise > TUNING.harmless):
                break
            x, best, noise = further, value, further_noise
    return beside(x)[0][1]  # rounding must not carry the objective past its bound


def lifted_point(climb: Climb, chosen: Array) -> Array:
    """With some scales as far from 0 as is harmless. What they hold in place can move again from there."""
    x = climb.point.x
    for at in np.flatnonzero(chosen):
        top = climb.objective.value(x)
        for _ in range(30):
            further = _scaled(climb, np.arange(len(chosen)) == at, 10.0, x)
            if not climb.objective.value(further) > top - TUNING.harmless:
                break
            x = further
    return x


def highest_of(climb: Climb, points: Iterable[Array], margin: float = 1e-7) -> Point | None:
    """The best of some points, if it is clearly above the climb's. The search ends at the first clear fall."""
    margin += 100 * climb.point.rounding
    best, top = None, climb.value + margin
    for x in points:
        value = climb.objective.value(x)
        if value > top:
            best, top = x, value + margin
        elif value < top - 100 * margin:
            break
    if best is None or not climb.objective.noise(best, top - margin) < min(0.1 * (top - climb.value), 1e-3):
        return None
    return climb.objective.at(best)


def higher_along(climb: Climb, u: Array, direction: Array, lengths: Iterable[float]) -> Point | None:
    return highest_of(climb, (climb.chart.point(u + length * direction) for length in lengths))


def higher_by_values(climb: Climb, chosen: Array) -> Point | None:
    """A higher point by a parabola along each of some coordinates, for where rounding has spoilt their score."""
    chart, top = climb.chart, climb.value
    u = chart.coordinates(climb.point.x)
    for at in np.flatnonzero(chosen):
        way = (np.arange(chart.size) == at) * (1.0 if chart.unitless[at] else abs(u[at]) or 1.0)
        for length in _PARABOLA_WIDTHS:
            ahead, behind = (climb.objective.value(chart.point(u + side * length * way)) for side in (1, -1))
            if not (bend := 2 * top - ahead - behind) < TUNING.harmless:
                vertex = u + way * length * (ahead - behind) / (2 * bend)
                u, top = (vertex, value) if (value := climb.objective.value(chart.point(vertex))) > top else (u, top)
                break
    return highest_of(climb, [chart.point(u)], TUNING.level) if top > climb.value else None


def nearer_to_zero(climb: Climb, chosen: Array) -> Point | None:
    points = (_scaled(climb, chosen, factor) for factor in (0.1, 1e-2, 1e-3) if chosen.any())
    return highest_of(climb, points, TUNING.level / 10)


def far_out(climb: Climb, earlier: Array) -> Array:
    """Under quadrature, the real elements that have grown manyfold, beside the largest of their parameter `earlier`."""
    space = climb.objective.space
    if not (climb.accelerate and space.spec.has_quadrature):
        return np.zeros(space.size, bool)
    sizes = space.join({name: abs(slot.of(earlier)).max(initial=0.0) or np.inf for name, slot in space.slots.items()})
    return space.mask("real") & (abs(climb.point.x) > TUNING.outgrown * sizes)


def back_from_afar(climb: Climb) -> Point | None:
    """A higher point nearer in. The ground falls so gently towards a slope's limit that no step would come back."""
    x = climb.point.x
    for at in np.flatnonzero(far_out(climb, climb.start))[:_MOST_PARTNERS]:
        halvings = np.arange(1, min(math.log2(abs(x[at]) / (abs(climb.start[at]) or 1.0)), 40))
        points = (np.where(np.arange(len(x)) == at, x / 2**times, x) for times in halvings)
        if higher := highest_of(climb, [max(points, key=climb.objective.value, default=x)], TUNING.level):
            return higher
    return None


def through_infinity(climb: Climb) -> Point | None:
    """A higher point, with the signs changed of factors that were going to 0 and to infinity with a steady product.

    In `a * (t - d)`, an `a` of the wrong sign cannot pass 0 while `a * d` stays as the data want it.
    """
    x, real = climb.point.x, climb.objective.space.mask("real")
    worthwhile = real.sum() > 1 and climb.accelerate and not climb.objective.space.spec.unimodal
    for gap in (100, 10, 1, 0.1) if worthwhile else ():
        ratio = x / next(earlier for value, earlier in climb.milestones if value >= climb.value - gap)
        growth = np.where(real & (ratio > 0) & (ratio < np.inf), np.log(ratio), 0.0)
        chosen = abs(growth) > 1
        if not chosen.any():
            continue
        chosen[chosen] = (abs(growth[chosen, None] + np.unique(growth[chosen].round(1))) < 0.7).any(1)
        points = (np.where(chosen, -x * np.exp(-back * growth), x) for back in (0, 0.5, 0.75, 1) if chosen.any())
        if higher := highest_of(climb, points):
            return higher
    return None


def off_edges(climb: Climb, zero: Array) -> Point | None:
    """A higher point inside. An edge absorbs EM whatever the slope there, so each is tested from just inside it."""
    chart, objective = climb.chart, climb.objective
    u = chart.coordinates(climb.point.x)
    edge = chart.edges(u)
    away, inward = abs(u - edge), np.where(edge > 0, -1.0, 1.0)
    shares = chart.share & (objective.n * away**2 < TUNING.negligible_count)
    scales = zero | ~chart.share & (away < np.where(chart.half_line, 0.3, 1e-3))
    if not (shares | scales).any():
        return None
    touching = (shares | scales) & (away < _JUST_INSIDE)
    u = np.where(touching, edge + inward * _JUST_INSIDE, u)
    inside = objective.at(chart.point(u)) if touching.any() else climb.point
    slope = chart.pull(u, objective.score(inside)) * inward if inside.valid else np.ones(chart.size)
    rising = slope > 1e-4 * abs(u - edge)
    trials = [(shares & rising, _SHARE_STEPS), (scales & rising, _SCALE_STEPS)]
    if scales.sum() <= 4:  # few enough to do without their score
        trials[1:] = [(np.arange(chart.size) == at, _SCALE_STEPS) for at in np.flatnonzero(scales)]
    found = (higher_along(climb, u, chosen * inward, lengths) for chosen, lengths in trials if chosen.any())
    return next(filter(None, found), None)


def snap_to_edges(climb: Climb) -> Point | None:
    """The point with its vanishing probabilities at exactly 0, unless that is lower."""
    chart, objective = climb.chart, climb.objective
    u = chart.coordinates(climb.point.x)
    away = u - chart.edges(u)
    near = chart.share & (away != 0) & (objective.n * away**2 < TUNING.negligible_count)
    if near.any():
        near &= (chart.pull(u, objective.score(climb.point)) * away < 0) | (abs(away) < 1e-50)
    if not near.any():
        return None
    snapped = objective.at(chart.point(np.where(near, chart.edges(u), u)))
    return snapped if snapped.value >= climb.value else None
