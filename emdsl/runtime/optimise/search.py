"""From the best starts on a sample to one converged climb on all the data."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.curvature import Curvature, vanishing_scales
from emdsl.runtime.optimise.climb import MOST_NEWTON_VALUES, Climb
from emdsl.runtime.optimise.diagnosis import collapsed_elements, runaway_direction, runs_away
from emdsl.runtime.optimise.edges import higher_along, release_edges, shrink_scales, snap_to_edges
from emdsl.runtime.optimise.scouting import SAME_OPTIMUM, SCOUT_ITERATIONS, SCOUT_TOL, Scouting, Settings
from emdsl.runtime.optimise.stages import Stages

_INSPECTION_BUDGET = 1000  # in the units of `Objective.cost`
_MOST_ALWAYS_INSPECTED = 40  # free values
_MOST_FINALISTS = 3
_ROWS_PER_MEASURED_VALUE = 20  # with fewer, the curvature of a sample says little of the whole
_RUNAWAY_ITERATIONS = 8
_HIGHEST_LEVEL = 4


class Search(Scouting):
    def __init__(self, stages: Stages, settings: Settings) -> None:
        super().__init__(stages, settings)
        self.curvature: Curvature | None = None  # at the winner, where it was measured
        self.converged = False
        self.runaway: Array | None = None
        self.level_settled = True
        self._sample_runaway: Array | None = None

    def _finalists(self, climbs: list[Climb], stage: int) -> list[Climb]:
        """The best distinct optima that could still prove the best, given the noise of a sample."""
        climbs = sorted(climbs, key=lambda climb: -climb.value)
        margin = 5 + climbs[0].chart.size ** 0.5 * 2 if stage < self.stages.last else 0.5
        chosen = climbs[:1]
        for climb in climbs[1:]:
            if climbs[0].value - margin < climb.value < chosen[-1].value - SAME_OPTIMUM:
                chosen.append(climb)
        return chosen[:_MOST_FINALISTS]

    def promote(self, climb: Climb, stage: int) -> Climb:
        """On more data. A probability of 0 in the sample need not be 0 there."""
        stages, x = self.stages, climb.point.x
        shares, least = stages.space.mask("simplex", "unit"), 0.1 / max(climb.objective.n, stages.space.size)
        x = stages.space.settle(np.where(shares, np.clip(x, least, 1 - least), x))
        return climb.moved(stages.in_same_form(climb.objective, stage), x)

    def conclude(self) -> Climb | None:
        """Carry the best scouts through the larger samples to convergence. If they fail, the next best get a turn."""
        while self.scouts:
            if self.stages.last:  # runs that were cut short would pass for optima of their own
                for climb in self._finalists(self.scouts, 0):
                    if climb.iterations < SCOUT_ITERATIONS and not climb.predicted_gain < SCOUT_TOL:
                        climb.advance(SCOUT_TOL, min(SCOUT_ITERATIONS, self.settings.max_iter))
                self.scouts.sort(key=lambda scout: -scout.value)
            self.at_best = min(self._hits(), self.started)
            climbs = self._finalists(self.scouts, 0)
            floor = climbs[-1].value - SAME_OPTIMUM
            self.scouts = [scout for scout in self.scouts if scout.value < floor]
            suspect = self.stages.last > 0 and self._may_be_unidentified(climbs[0])
            for stage in range(1, self.stages.last + 1):
                for climb in climbs if stage == self.stages.last else ():
                    self._prepare_for_all_data(climb)
                climbs = [climb for climb in (self.promote(c, stage) for c in climbs) if climb.point.valid]
                for climb in climbs if stage < self.stages.last or len(climbs) > 1 else ():
                    self.current = climb
                    self._scout(climb, np.inf)  # a few iterations rank them
                climbs = self._finalists(climbs, stage) if climbs else []
                if stage == 1 and climbs:
                    climbs[0] = self._relocated_if_crawling(climbs[0])
            ends = [(end, self.converged, self.curvature) for climb in climbs if (end := self.finish(climb, suspect))]
            if ends:
                self.current, self.converged, self.curvature = max(ends, key=lambda end: end[0].value)
                return self.current
        return None

    def _prepare_for_all_data(self, climb: Climb) -> None:
        """Where EM is slow, measure the curvature on the last sample, if that costs less than the passes it saves."""
        size, objective = climb.chart.size, climb.objective
        if climb.accelerate and size <= min(MOST_NEWTON_VALUES, objective.n / _ROWS_PER_MEASURED_VALUE):
            saved = (climb.iterations - 3) * self.stages.objective().cost
            if size * objective.cost < saved:
                climb.use(Curvature(objective, climb.chart, climb.point))

    def _may_creep(self, climb: Climb) -> bool:
        """EM's steps may be so short as to pass for convergence. Only the curvature can tell."""
        return climb.objective.has_continuous_latents and climb.chart.size <= _MOST_ALWAYS_INSPECTED

    def _may_be_unidentified(self, climb: Climb) -> bool:
        """Judged on the first sample, where it is cheap."""
        costly = climb.chart.size * climb.objective.cost > _INSPECTION_BUDGET / 10
        if not climb.accelerate or costly and not self._may_creep(climb):
            return False
        climb.advance(1e-6, min(climb.iterations + 30, self.settings.max_iter))
        self._sample_runaway = runaway_direction(climb)
        if self._sample_runaway is not None:
            return True
        curvature = Curvature(climb.objective, climb.chart, climb.point)
        if self._may_creep(climb):
            climb.reserve = curvature.newton_factor()
        return bool(curvature.directions[1].size or len(curvature.dead) or curvature.on_edge[~climb.chart.share].any())

    def runaway_elements(self, climb: Climb) -> Array | None:
        """The elements of the winner that have no finite best value. On large data, only given a reason to look."""
        change = self._sample_runaway
        if change is None or not runs_away(climb, change):
            looks = climb.iterations > _RUNAWAY_ITERATIONS or not self.stages.last or abs(climb.point.loglik) < 1
            change = runaway_direction(climb) if looks and not climb.objective.hard else None
        if change is None and self.curvature:  # one long stride may have gone to where all is level
            u, chart = self.curvature.u, climb.chart
            level = np.where(np.isnan(chart.edges(u)) & (u**2 * abs(self.curvature.diagonal) < 0.1), u / 5, 0.0)
            level[chart.unitless] = 0.0
            change = level if level.any() and runs_away(climb, level) else None
        return None if change is None else climb.chart.elements(change != 0)

    def vanished_elements(self, climb: Climb) -> Array:
        """The winner's scales that could as well be 0. All the data are asked only if a sample says so."""
        chart, found = climb.chart, np.zeros(climb.chart.size, bool)
        if climb.objective.has_continuous_latents and not climb.objective.hard:
            sample = self.stages.in_same_form(climb.objective, 0)
            if vanishing_scales(sample, chart, sample.at(climb.point.x)).any():
                found = vanishing_scales(climb.objective, chart, climb.point)
        return chart.elements(found)

    def from_given(self, x: Array) -> Climb | None:
        self.stages.space.admit(x)
        self.started, climb = 1, self._begin(x, self.stages.last)
        if climb is None:
            self.unusable = x
        elif climb.accelerate and self.stages.last and self.settings.tol and self.settings.max_iter:
            self._measure_reserve(climb)
        return climb and self.finish(climb)

    def _measure_reserve(self, climb: Climb) -> None:
        """A start near the maximum has taken no steps that would show the directions in which EM is slow."""
        sample = self.stages.in_same_form(climb.objective, 0)
        if 0 < climb.chart.size <= _MOST_ALWAYS_INSPECTED and (point := sample.at(climb.point.x)).valid:
            climb.reserve = (
                Curvature(sample, climb.chart, point).newton_factor() * (sample.n / climb.objective.n) ** 0.5
            )

    def _needs_more_nodes(self, climb: Climb) -> bool:
        """Raise the level of quadrature until a further rise leaves the log-likelihood as it is."""
        stages, objective, height = self.stages, climb.objective, climb.value
        stages.level = objective.level
        if stages.spec.has_quadrature and stages.last:
            sample = stages.in_same_form(objective, 0)
            if sample.value(climb.point.x) == replace(sample, level=stages.level + 1).value(climb.point.x):
                return False  # this form has no nodes
        while stages.spec.has_quadrature and stages.level < _HIGHEST_LEVEL:
            finer = replace(objective, level=stages.level + 1).value(climb.point.x)
            objective.passes += 1
            self.level_settled = abs(finer - height) < 1e-3 + 1e-8 * objective.n
            if abs(finer - height) < 1e-6 + 1e-9 * objective.n or finer == -np.inf:
                break
            stages.level, height = stages.level + 1, finer
        return stages.level > objective.level

    def finish(self, climb: Climb, inspect: bool = False) -> Climb | None:
        def go_on(climb: Climb) -> None:
            self._converge(climb, inspect)

        self.current = climb
        if self.stages.spec.has_quadrature and self.settings.tol:
            climb.advance(SCOUT_TOL, min(SCOUT_ITERATIONS, self.settings.max_iter))
        for attempt in range(_HIGHEST_LEVEL + 1):
            if self._needs_more_nodes(climb):
                earlier, climb = climb.trace[:-1], climb.moved(replace(climb.objective, level=self.stages.level))
                climb.trace[:0] = np.minimum(earlier, climb.value).tolist()
            elif attempt:
                break
            checked_at = climb.value
            go_on(climb)
            if climb.value < checked_at + SAME_OPTIMUM:  # the nodes were checked all but here
                break
        return self._sound(climb, self.stages.last, go_on)

    def _converge(self, climb: Climb, inspect: bool) -> None:
        """Climb until no direction rises: not by the slope, not off an edge, and not by the curvature."""
        settings, objective = self.settings, climb.objective
        self.current, self.converged, self.curvature = climb, False, None
        size = climb.chart.size
        cheap = (size * objective.cost < _INSPECTION_BUDGET or self._may_creep(climb)) and not self.stages.last
        inspect = size <= MOST_NEWTON_VALUES and (inspect or cheap)
        tol = settings.tol and max(settings.tol, 10 * climb.point.rounding)

        def advance() -> None:
            climb.advance(tol, settings.max_iter, True, lambda climb: self._report("converging", climb))

        while climb.iterations < settings.max_iter:
            advance()
            if climb.stalled and (self.stages.is_fast(objective) or collapsed_elements(climb) is not None):
                return
            if not (climb.predicted_gain < tol or climb.stalled):
                return
            if objective.hard:
                self.converged = not climb.stalled
                return
            if inspect or (climb.stalled or climb.misled) and self._may_creep(climb):
                self.curvature, before = Curvature(objective, climb.chart, climb.point), climb.value
                if climb.accelerate:
                    climb.use(self.curvature)
                    advance()
                    if climb.value > before + 100 * tol:
                        continue
            higher = release_edges(climb, self.curvature)
            if higher is None and self.curvature and climb.accelerate:
                higher = shrink_scales(climb, self.curvature)
            if higher is None and self.curvature and climb.accelerate and self.curvature.directions[2].size:
                higher = higher_along(
                    climb, self.curvature.u, self.curvature.directions[2][:, 0], (0.03, 0.3, 1, 3, 10)
                )
            if higher is None and climb.stalled and self.curvature:  # the slope misleads, so ask the objective itself
                here = climb.chart.coordinates(climb.point.x)
                found = (higher_along(climb, here, way, (1e-3, 1e-2, 0.1, 1)) for way in self.curvature.compass())
                higher = next(filter(None, found), None)
                climb.predicted_gain = 0.0 if higher is None and climb.rejected is None else climb.predicted_gain
            if higher is None or not climb.accelerate or climb.iterations >= settings.max_iter:
                self.converged = higher is None and climb.predicted_gain < tol
                break
            climb.jump(higher)
        may_snap = self.converged and climb.accelerate and climb.iterations < settings.max_iter
        if may_snap and (snapped := snap_to_edges(climb)):
            climb.accept(snapped)
