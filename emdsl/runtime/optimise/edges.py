"""Edges of the domains, at 0 and at infinity: which elements lie on one, and the steps to and from them.

Near an edge the score is mostly rounding, so the objective's values are asked instead.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.function import Objective, Point
from emdsl.runtime.objective.glancing import far_below
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.divergence import end_of_level_ground, outward_direction
from emdsl.runtime.optimise.poles import rising_towards_edges
from emdsl.runtime.optimise.settings import TUNING

_JUST_INSIDE = 1e-7
_SHARE_STEPS = (1e-4, 1e-3, 1e-2, 1e-1)
_SCALE_STEPS = (1e-2, 0.1, 1.0, 3.0, 6.0, 9.0, 12.0, 15.0, 18.0, 22.0)
_PLATEAU_STEPS = (0.01, 0.03, 0.1, 0.3, 0.9)
_MOST_PARTNERS = 8
_ROUNDING_PROBES = 5
_PARABOLA_WIDTHS = 10.0 ** np.arange(-6, 4)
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
            # Far above one that has grown, a fall may be only rounding.
            below &= not (climb.point.x > 100 * climb.start)[climb.chart.element][chosen].any()
            return int(above and climb.chart.half_line[chosen].all()) - int(below and is_level(1e-2 / factor))
    return 0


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
    if change is not None and (reach := end_of_level_ground(climb, change)):
        # One of its elements may still go to infinity alone.
        for at in np.flatnonzero(change)[:_MOST_PARTNERS] if np.count_nonzero(change) > 1 else ():
            alone = outward_direction(climb, [change * (np.arange(chart.size) == at)])
            side[at] = alone is not None and not end_of_level_ground(climb, alone)
        return Edges(side < 0, side > 0, reach * change * (side == 0))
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


def off_plateau(climb: Climb, dead: Array) -> Point | None:
    """A higher point along one of some coordinates that have no slope or curvature, as `a` of `min(a, 1)` beyond 1."""
    chart, u = climb.chart, climb.chart.coordinates(climb.point.x)
    affordable = int(TUNING.inspection_work / 10 / len(_PLATEAU_STEPS) / climb.objective.cost)
    for at in dead[:affordable]:
        way = (np.arange(chart.size) == at) * (1.0 if chart.unitless[at] else abs(u[at]))
        for side in (-1, 1):
            points = (chart.point(u + side * step * way) for step in _PLATEAU_STEPS)
            if higher := highest_of(climb, points, TUNING.level):
                return higher
    return None


def nearer_to_zero(climb: Climb, chosen: Array) -> Point | None:
    points = (_scaled(climb, chosen, factor) for factor in (0.1, 1e-2, 1e-3) if chosen.any())
    return highest_of(climb, points, TUNING.level / 10)


def grown_beyond(climb: Climb, earlier: Array, factor: float) -> Array:
    """The elements that exceed the largest of their parameter at an `earlier` point, by a factor."""
    space = climb.objective.space
    sizes = space.join({name: abs(slot.of(earlier)).max(initial=0.0) for name, slot in space.slots.items()})
    return abs(climb.point.x) > factor * np.where(sizes > 0, sizes, np.inf if factor > 1 else 0.0)


def far_out(climb: Climb, earlier: Array) -> Array:
    """Under quadrature, the real elements that have grown manyfold since an `earlier` point."""
    space = climb.objective.space
    if not (climb.accelerate and space.spec.has_quadrature):
        return np.zeros(space.size, bool)
    return space.mask("real") & grown_beyond(climb, earlier, TUNING.outgrown)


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
