"""Standard errors from the observed information."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from emdsl.runtime.analysis.moving_walls import root_across_walls
from emdsl.runtime.base.faults import FitError, InputError
from emdsl.runtime.base.spec import Array
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import LEAST_POSITIVE, Space
from emdsl.runtime.objective.coordinates import Chart
from emdsl.runtime.objective.curvature import LEAK, Curvature
from emdsl.runtime.objective.function import Objective
from emdsl.runtime.objective.restricted import integrated_elements
from emdsl.runtime.optimise.correction import is_worth_correcting, report_at, sampled
from emdsl.runtime.optimise.diagnosis import curvature_warnings, shrunk_together
from emdsl.runtime.optimise.poles import at_poles
from emdsl.runtime.optimise.stages import Stages, fitting_environment

_FAR_ENOUGH = 30  # beyond it, the exponential is below rounding
MOST_VALUES_WITH_ERRORS = 12_000  # several dense matrices of this order take 10 GB
_AT_A_WALL = 1e-4  # of the objective
_MOST_PARTNERS = 8  # that are tried one by one
_STEP = 1e-4  # of the delta method's differences, in standard errors


@dataclass(frozen=True)
class Uncertainty:
    """All that the delta method needs. Directions are columns, over the elements of `x`."""

    x: Array
    root: Array  # the covariance is `root @ root.T`
    lengths: Array  # of those columns, in conditional standard errors
    flat: Array  # directions of length 1 that the data do not determine
    unknown: Array  # directions on which they have no bearing at all, or in which the best value is infinite
    inside: Array  # `x`, stepped off the edges that it lies on
    without: Array  # the elements that are on an edge or infinite, as a mask
    identified: bool
    warnings: list[str]
    sandwich: Array | None = None  # if given, the covariance has the root `root @ sandwich` instead
    leak: float = LEAK

    def root_of(self, function: Callable[[Array], Array] | None = None) -> Array:
        """A square root of the covariance of a vector function of `x`, or of `x` itself.

        A value that is held, on an edge or not identified has a row of NaN.
        """
        root, flat, unknown = (self.slopes(function, each) for each in (self.root, self.flat, self.unknown))
        along = np.linalg.norm(flat, axis=1)
        loose = along > self.leak * np.hypot(along, np.linalg.norm(root / self.lengths, axis=1))
        loose |= unknown.any(1) | ~root.any(1) | ~np.isfinite(root).all(1)
        if function is None:
            loose |= self.without
        elif (self.inside != self.x).any():
            loose |= abs(function(self.inside) - function(self.x)) > np.linalg.norm(root, axis=1)
        root = root if self.sandwich is None else root @ self.sandwich
        return np.where(loose[:, None], np.nan, root if root.shape[1] else 0.0)

    def slopes(self, function: Callable[[Array], Array] | None, directions: Array, step: float = _STEP) -> Array:
        """By central differences, whose step is longer where `x` lies very many standard errors from 0."""
        if function is None:
            return directions
        here = function(self.x)
        slopes = np.zeros((len(here), directions.shape[1]))
        spread = np.linalg.norm(directions, axis=1)
        step = np.clip(1e-10 * np.max(abs(self.x[spread > 0]) / spread[spread > 0], initial=0.0), step, 0.1)
        for at, direction in enumerate(directions.T):
            change = function(self.x + step * direction) - function(self.x - step * direction)
            slopes[:, at] = np.where(abs(change) <= 4e-16 * abs(here), 0.0, change) / (2 * step)
        return slopes


def _held_at_infinity(objective: Objective, x: Array, infinite: Array) -> Array:
    """Each element that can go on alone. Of those that can only go on together one is held, so that their sums vary."""
    held, top = np.zeros(len(x), bool), objective.value(x) if infinite.any() else 0.0
    for at in np.flatnonzero(infinite):
        held[at] = objective.value(np.where(np.arange(len(x)) == at, 1.5 * x, x)) > top - 1e-3
    held[np.flatnonzero(infinite & ~held)[:1]] = True
    return held


def _nearer_infinity(objective: Objective, x: Array, held: Array) -> Array:
    """Where its rows still count a little, a held element would seem to pin down a direction that is flat."""
    far = np.where(held & objective.space.mask("real") & (abs(x) < _FAR_ENOUGH), 3 * x, x)
    return far if (far != x).any() and objective.value(far) >= objective.value(x) else x


def _vanishing(objective: Objective, x: Array, infinite: Array) -> Array:
    """The elements that go to 0 as another goes to infinity, as `p` does where only `l * p` counts."""
    space, vanishing = objective.space, np.zeros(len(x), bool)
    others = space.mask("positive", "unit") & space.free & ~infinite
    if not (infinite.any() and others.any()):
        return vanishing
    enough, further = objective.value(x) - 1e-3, np.where(infinite, 1.5 * x, x)
    if objective.value(further) > enough:
        return vanishing
    wholes = [others & (space.join({name: 1.0}) > 0) for name in space.slots]
    singles = [np.arange(len(x)) == at for at in np.flatnonzero(others)[:_MOST_PARTNERS]]
    trials = (chosen for chosen in (*singles, *wholes) if chosen.any())
    return next((each for each in trials if objective.value(np.where(each, x / 1.5, further)) > enough), vanishing)


def _held_by_walls(objective: Objective, x: Array) -> Array:
    """The elements that take an argument out of its domain before they have changed the objective noticeably."""
    held, top = np.zeros(len(x), bool), objective.value(x)
    chart = Chart(objective.space, x)
    u = chart.coordinates(x)

    def changes_by(step: Array) -> list[float]:
        return [abs(objective.value(chart.point(u + side * step)) - top) for side in (1, -1)]

    for at, way in enumerate(np.diag(abs(u) + 1e-3)):
        shortest = -4 if max(changes_by(1e-5 * way)) <= _AT_A_WALL else -14  # most are spared the passes between
        for length in 10.0 ** np.arange(shortest, 4):
            changes = changes_by(length * way)
            if max(changes) > _AT_A_WALL:
                beside = min(changes) < 10 * _AT_A_WALL or min(changes) == np.inf  # or between two walls
                held[chart.element[at]] = max(changes) == np.inf and beside
                break
    return held


def _held_at_poles(objective: Objective, x: Array) -> Array:
    """At a maximum, only a pole leaves a scale with a slope."""
    if not (objective.space.spec.has_prior and (point := objective.at(x, for_m_step=False)).valid):
        return np.zeros(len(x), bool)
    return at_poles(objective, x, (x <= LEAST_POSITIVE) | ~(abs(objective.score(point) * x) < _AT_A_WALL))


def uncertainty(
    dataset: Dataset,
    space: Space,
    x: Array,
    infinite: Array,
    level: int = 0,
    threads: int | None = None,
    reml: bool = False,
    restated: Callable[[Array], Array] = np.asarray,
) -> Uncertainty:
    """Invert the objective's curvature at `x`.

    `infinite` marks the elements whose best value is at infinity. `restated` turns `x` into the values that are wanted.
    """
    if space.size > MOST_VALUES_WITH_ERRORS:
        raise InputError(f"standard errors are limited to {MOST_VALUES_WITH_ERRORS} values; this fit has {space.size}")
    space.admit(x)
    with fitting_environment(dataset, space):
        stages = Stages(dataset.spec, dataset, space, threads)
        stages.level, stages.integrated = level, integrated_elements(space) if reml else None
        objective = stages.objective(general=not stages.fast_is_accurate(x, 1e-2))
        walled = _held_by_walls(objective, x) if space.spec.interior else np.zeros(len(x), bool)
        if (poles := _held_at_poles(objective, x)).any():
            objective, walled = stages.objective(general=True), walled | poles
        held = _held_at_infinity(objective, x, infinite)
        limit = _nearer_infinity(objective, x, held)
        if (held := held | walled).any():
            space = space.holding(held, limit)
        if not (point := objective.at(limit)).valid:
            raise FitError("there are no standard errors, as the likelihood is 0 or infinite at these parameters")
        sampling = sampled(objective, rough=True) if space.spec.approximation and space.spec.has_quadrature else None
        noisy = sampling and is_worth_correcting(report_at(sampling.at(x, for_m_step=False)))
        curvature = Curvature(objective, Chart(space, limit), point, central=not noisy)
        if sampling and noisy:
            curvature.refine(sampling, sampling.at(curvature.point.x, for_m_step=False))
        jacobian = curvature.jacobian(lambda at: space.join(space.named(restated(at))))
        root, flat, rising = curvature.directions
        if space.spec.interior and space.spec.has_quadrature and not space.spec.approximation:
            root = root_across_walls(curvature, root)
        elif not curvature.smooth:
            root = root[:, :0]
        dead = curvature.dead[~curvature.on_edge[curvature.dead]]
        limits = np.flatnonzero(infinite) == np.arange(len(x))[:, None]
        loose = curvature.undetermined
        vanishing = _vanishing(objective, x, infinite) | (together := shrunk_together(curvature))
        return Uncertainty(
            x=x,
            root=jacobian @ root,
            lengths=curvature.lengths(root),
            flat=jacobian @ np.hstack([flat, rising]),
            leak=curvature.leak,
            unknown=np.hstack([jacobian[:, dead] * curvature.probes[dead], limits * x[:, None]]),
            inside=space.join(space.named(restated(curvature.point.x))),
            without=infinite | vanishing | walled | curvature.chart.elements(curvature.on_edge),
            identified=not (loose & ~infinite & ~together).any(),
            warnings=[] if loose.any() and infinite[loose].all() else list(map(str, curvature_warnings(curvature))),
        )
