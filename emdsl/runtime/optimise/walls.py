"""Walls, where an argument of a distribution would leave its domain, or a parameter the support of its prior.

The search runs in the interior form, whose logarithmic barrier keeps it off the walls. The barrier's weight then falls
towards 0, as in an interior-point method.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.objective.coordinates import Chart
from emdsl.runtime.objective.function import Objective
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.settings import TUNING
from emdsl.runtime.optimise.stages import Stages

_DECADES = 10.0 ** np.arange(-6, 7)
_SWEEPS = 4
_WORTH_REPEATING = 0.85  # the share of the distance that a move leaves; the best power of ten leaves 9/11 at most
_REFUSED_STEPS = 30  # beyond one for each iteration; a climb that has more is creeping along the walls


def inside_walls(objective: Objective, x: Array) -> Array:
    """A valid point near `x`, if a search along whole parameters and single values finds one.

    Outside the walls, the interior form's objective falls with the distance from them.
    """
    space, engine = objective.space, objective.engine
    if engine.form is not engine.spec.interior:
        return x
    chart = Chart(space, x)

    def distance(u: Array) -> float:
        p = space.values(chart.point(u))
        return float(np.nan_to_num(-engine.loglik(p, level=objective.level) - objective.log_prior(p), nan=np.inf))

    owners = space.join({name: number for number, name in enumerate(space.slots)})[chart.element]
    ways = [*(owners == np.unique(owners)[:, None]), *np.eye(chart.size, dtype=bool)[: TUNING.most_always_inspected]]
    ways = list({way.tobytes(): way for way in ways}.values())
    least = distance(u := chart.coordinates(x))
    for way in ways * _SWEEPS:
        before = None
        while least >= -IMPOSSIBLE and (before is None or least < _WORTH_REPEATING * before):
            before, steps = least, (u + side * size * way for size in _DECADES for side in (1, -1))
            moves = [u * ~way, u * np.where(way, 0.3, 1), *steps]
            # Of the moves that lead inside, the likeliest is taken: the shortest would end hard against a wall.
            least, u = min([(least, u), *((distance(moved), moved) for moved in moves)], key=lambda pair: pair[0])
    return chart.point(u) if least < -IMPOSSIBLE else x


def _under_barrier(
    objective: Objective, x: Array, weight: float, tol: float, watch: Callable[[Climb], bool] | None = None
) -> Climb:
    objective.space.barrier = weight
    climb = Climb(objective, objective.at(x), True)
    if climb.point.valid:
        climb.advance(tol, TUNING.patience + 2 * climb.chart.size, watch=watch)
    return climb


def _central_path(objective: Objective, x: Array, weight: float, shrinkage: float, tol: float) -> Iterator[Climb]:
    """The maxima under ever lighter barriers. The path is all but straight in the weight, so two predict the next."""
    earlier = None
    while True:
        weight /= shrinkage
        yield (climb := _under_barrier(objective, x, weight, tol * weight))
        x, objective.space.barrier = climb.point.x, weight / shrinkage
        floor = np.where(objective.space.mask("simplex"), x / 10, -np.inf)  # EM would never leave a probability of 0
        ahead = None if earlier is None else objective.space.settle(np.maximum(x + (x - earlier) / shrinkage, floor))
        earlier = x
        if ahead is not None and climb.iterations > 1 and objective.value(ahead) > objective.value(x):
            x = ahead


def _along_central_path(objective: Objective, x: Array, weight: float) -> Array:
    """From a barrier of that weight down to the present one."""
    light, shrinkage = objective.space.barrier, TUNING.barrier_shrinkage**0.5
    steps = max(math.ceil(math.log(weight / light, shrinkage)) - 1, 0)
    try:
        for climb in islice(_central_path(objective, x, weight, shrinkage, 1.0), steps):
            x = climb.point.x
    finally:
        objective.space.barrier = light
    return x


def within_further_walls(sample: Objective, objective: Objective, x: Array) -> Array:
    """From the maximum on a sample to that on more rows, whose walls it crosses.

    Only under a heavy barrier do the two central paths lie close, beside their distance from the walls.
    """
    light, heavy = objective.space.barrier, TUNING.heavy_barrier
    try:
        x = _under_barrier(sample, x, heavy, heavy).point.x
        x = _under_barrier(objective, inside_walls(objective, x), heavy, heavy).point.x
    finally:
        objective.space.barrier = light
    return _along_central_path(objective, x, heavy)


def centred(objective: Objective, x: Array) -> Array:
    """A valid start from which the climb does not creep along the walls, as it does under too light a barrier.

    Where a short climb ends pressed against one, the central path is followed down from a heavier barrier. That can
    leave the objective without a maximum, so its result must beat the short climb.
    """
    light, x = objective.space.barrier, inside_walls(objective, x)
    misfit = -objective.value(x) / objective.n
    weight = misfit if TUNING.gross_misfit < misfit < np.inf else TUNING.heavy_barrier
    passes = objective.passes + _REFUSED_STEPS
    direct = _under_barrier(objective, x, light, light, lambda climb: objective.passes > passes + 2 * climb.iterations)
    if not direct.point.valid or direct.predicted_gain < light:
        return direct.point.x
    objective.space.barrier = 0.0
    is_pressed = is_blocked(direct.restarted(objective, direct.point.x))
    objective.space.barrier = light
    x = _along_central_path(objective, x, weight) if is_pressed else x
    return x if objective.value(x) > direct.value else direct.point.x


def is_blocked(climb: Climb) -> bool:
    """Whether the whole M-step would cross a wall. At the end of a climb, that shows that it stands at one."""
    return not climb.objective.at(climb.objective.m_step(climb.point)).valid


def without_barrier(stages: Stages, climb: Climb) -> Climb:
    """Follow the central path to its end, and give a climb on the objective itself."""
    space, earlier = climb.objective.space, [] if stages.barrier else climb.trace[:-1]
    barred = replace(stages.interior(stages.last), space=space, plans={}, passes=climb.objective.passes)
    accelerate = climb.accelerate
    stages.lower_barrier()
    plain = replace(stages.objective(general=True), space=space, plans={})
    values = [*earlier, plain.value(climb.point.x)]
    # A row's barrier counts as often as the row does.
    least = TUNING.least_barrier * min(1, stages.merged.rows / stages.dataset.n)
    steps = max(1, math.ceil(math.log(space.barrier / least, TUNING.barrier_shrinkage)))
    for reached in islice(_central_path(barred, climb.point.x, space.barrier, TUNING.barrier_shrinkage, 0.01), steps):
        climb = reached
        values.append(plain.value(climb.point.x))
    climb.trace, climb.accelerate = np.minimum.accumulate(values[::-1])[::-1].tolist(), accelerate
    return climb.restarted(plain, climb.point.x)
