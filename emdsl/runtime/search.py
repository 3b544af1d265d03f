"""From many starts on a sample to one converged climb on all the data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from emdsl.runtime.climb import MOST_NEWTON_VALUES, Climb
from emdsl.runtime.constraints import Space
from emdsl.runtime.curvature import Curvature
from emdsl.runtime.diagnosis import collapsed_elements, rests_on_too_few, runaway_direction, runs_away, vanished_scales
from emdsl.runtime.edges import higher_along, release_edges, snap_to_edges
from emdsl.runtime.ground import Ground, suits_fast_form
from emdsl.runtime.spec import Array
from emdsl.runtime.starts import Starts

_SCOUT_TOL = 1e-3
_SCOUT_ITERATIONS = 100
_FEWEST_SCOUT_ITERATIONS = 15
_SAME_OPTIMUM = 0.02  # between the objectives of two scouts
_MOST_STARTS = 120
_SEARCH_BUDGET = 6000  # in the units of `Surface.cost`, as are the next three
_SCOUT_BUDGET = 800
_SAMPLED_SEARCH_BUDGET = 1500
_INSPECTION_BUDGET = 1000
_MOST_FINALISTS = 3
_CRAWLING_ITERATIONS, _CRAWLING_PROMISE = 15, 0.02
_PATIENCE = 3  # moves in vain
_WORTHWHILE_MOVE = 1.0  # a smaller gain may only be the leader, climbed a little further
_RUNAWAY_ITERATIONS = 8
_HIGHEST_LEVEL = 4


@dataclass(frozen=True)
class Settings:
    restarts: int | None
    max_iter: int
    tol: float
    accelerate: bool
    progress: Callable[[str, int, float], None] | None


class Search:
    def __init__(self, ground: Ground, settings: Settings) -> None:
        self.ground, self.settings = ground, settings
        self.scouts: list[Climb] = []  # the starts that did not fail, best first
        self.started = 0
        self.at_best = 1
        self.current: Climb | None = None  # the climb to report if the user interrupts
        self.collapse: Array | None = None  # the elements to blame for the failed starts
        self.unusable: Array | None = None  # a start at which the objective is not finite
        self.curvature: Curvature | None = None  # at the winner, where it was measured
        self.converged = False
        self.level_settled = True
        self._doubtful: list[Climb] = []  # scouts that win only if there is no other
        self._vain_moves = 0  # tried since the lead last changed
        self._moves: tuple[Climb, Iterator[Array]] | None = None  # a leader, and the starts that are one move from it
        self._starts: Starts | None = None
        self._sample_runaway: Array | None = None

    def _report(self, stage: str, climb: Climb) -> None:
        if self.settings.progress:
            self.settings.progress(stage, climb.iterations, climb.objective)

    def _blame(self, elements: Array) -> None:
        self.collapse = elements if self.collapse is None else self.collapse | elements

    def _begin(self, x: Array, stage: int) -> Climb | None:
        for general in (False, True)[: 1 + self.ground.has_fast]:
            surface = self.ground.surface(stage, general)
            if (point := surface.at(x)).valid:
                return Climb(surface, point, self.settings.accelerate)
        return None

    def _sound(self, climb: Climb, stage: int, go_on: Callable[[Climb], None]) -> Climb | None:
        """The climb, carried on in the general form if the fast one has lost its digits; None if it has collapsed."""
        ground = self.ground
        if ground.is_fast(climb.surface) and (climb.stalled or not ground.fast_is_accurate(climb.point.x)):
            surface = ground.surface(stage, general=True)
            surface.passes = climb.surface.passes
            careful = Climb(surface, surface.at(climb.point.x), self.settings.accelerate, climb.chart)
            if not careful.point.valid:
                self._blame(vanished_scales(ground.space, climb.chart.origin, climb.point.x))
                return None
            # The iterations so far still count, but not heights that rounding had raised.
            careful.trace[:0] = np.minimum(climb.trace[:-1], careful.objective).tolist()
            climb = careful
            go_on(climb)
        if self.settings.max_iter:
            blamed = collapsed_elements(climb, thorough=stage == 0 or climb.stalled)
            if blamed is not None:
                self._blame(blamed)
                return None
        return climb

    def _scout(self, climb: Climb, leader: float | None = None) -> None:
        """A short run, given up once it has no prospect of catching the leader."""
        if leader is None:
            leader = self.scouts[0].objective if self.scouts else -np.inf
        stage = f"start {self.started}"

        def hopeless(climb: Climb) -> bool:
            self._report(stage, climb)
            recent = climb.objective - climb.trace[-4] if climb.iterations > 5 else np.inf
            return climb.objective + (6 if self.ground.last else 20) * max(recent, climb.promise) < leader

        affordable = int(np.clip(_SCOUT_BUDGET / climb.surface.cost, _FEWEST_SCOUT_ITERATIONS, _SCOUT_ITERATIONS))
        climb.advance(_SCOUT_TOL, min(affordable, self.settings.max_iter), watch=hopeless)

    def _hits(self) -> int:
        return sum(scout.objective > self.scouts[0].objective - _SAME_OPTIMUM for scout in self.scouts)

    def _has_looked_enough(self, work: float, finite: bool) -> bool:
        if self.settings.restarts is not None:
            return self.started >= self.settings.restarts
        if not self.scouts:
            return self.started >= 30 or work > _SEARCH_BUDGET and self.started >= 4
        hits, sampled = self._hits(), self.ground.last > 0
        if self.started >= _MOST_STARTS or work > (_SAMPLED_SEARCH_BUDGET if sampled else _SEARCH_BUDGET):
            return self.started >= (3 if finite else 1)
        if hits == self.started:
            return hits >= ((3 if sampled else 8) if finite else 2 if sampled or not self.ground.spec.latents else 4)
        # Each further optimum is a sign of more, which may be better and harder to find.
        heights = np.array([scout.objective for scout in self.scouts if scout.promise < _SCOUT_TOL])
        optima = 1 + int((-np.diff(heights) > _SAME_OPTIMUM).sum())
        if sampled or not finite:
            return hits >= 3 and self.started >= 5 or not finite and self.started >= 12
        return hits >= 5 and self.started >= 16 + 4 * optima

    def _next_start(self, starts: Starts) -> Climb | None:
        x = starts.make(self.started)
        if climb := self._begin(x, 0):
            return climb
        self.unusable = x
        if (gone := vanished_scales(self.ground.space, starts.rough.x, x)).any():
            self._blame(gone)
        if starts.direct:
            starts.look_around()
            return self._next_start(starts)
        return None if self.scouts or self.started % 8 != 3 else self._begin(starts.rough.x, 0)

    def explore(self, start_space: Space, given: bool) -> None:
        """Short runs from many starts. `start_space` also holds the values that the user gave."""
        ground = self.ground
        surface = ground.surface(0, general=not suits_fast_form(start_space))
        starts = Starts(replace(surface, space=start_space, plans={}), ground.seed, given)
        self._starts, work, failures = starts, 0.0, 0
        while not self._has_looked_enough(work, bool(starts.finite)):
            if self._may_relocate(starts):
                work += self._relocate(starts)
            climb = self._next_start(starts)
            self.started += 1
            if climb is None:
                failures += 1
                if failures == 2 and not self.scouts and ground.has_fast:  # perhaps its M-step lacks the digits
                    starts.surface = replace(starts.surface, engine=ground.surface(0, general=True).engine)
                continue
            self.current = self.scouts[0] if self.scouts else climb
            work += self._enter(climb, fresh=True)
        if not self._vain_moves and self._may_relocate(starts):
            self._relocate(starts)
        for x in starts.among_inputs() if self.settings.restarts is None else ():
            if climb := self._begin(x, 0):
                self._enter(climb, fresh=False)
        self.scouts = self.scouts or sorted(self._doubtful, key=lambda scout: -scout.objective)

    def _enter(self, climb: Climb, fresh: bool) -> float:
        """Run a scout and rank it; returns the work done. One bred from the leader counts only if it is better."""
        self._scout(climb)
        leads = not self.scouts or climb.objective > self.scouts[0].objective + _SAME_OPTIMUM
        sound = self._sound(climb, 0, self._scout) if leads or climb.stalled and fresh else climb
        if sound and leads and not self.ground.last and rests_on_too_few(self.ground.probe(), sound.point.x):
            self._doubtful.append(sound)
        elif sound and (fresh or leads):
            self.scouts.append(sound)
            self.scouts.sort(key=lambda scout: -scout.objective)
            self._vain_moves *= not leads
        return ((sound or climb).surface.passes + 4) * climb.surface.cost * (3 if climb.surface.numeric else 1)

    def _may_relocate(self, starts: Starts) -> bool:
        """Where fresh starts disagree, the leader may be one move from a better optimum."""
        latent = starts.movable_latent()
        if not latent or not self.scouts or self.started < 2 or self.settings.restarts is not None:
            return False
        return self._hits() < 3 and self._vain_moves < 2 * self.ground.space.givens.size[str(latent.labels)]

    def _relocate(self, starts: Starts) -> float:
        """Moves from the leader, until a few in a row fail. Returns the work that the failures took."""
        wasted, patience = 0.0, self._vain_moves + _PATIENCE
        while self._vain_moves < patience:
            leader = self.scouts[0]
            if self._moves is None or self._moves[0] is not leader:
                self._moves = leader, starts.relocations(leader.point.x, self.ground.probe().engine)
            self._vain_moves += 1
            climb = self._begin(next(self._moves[1]), 0)
            work = self._enter(climb, fresh=False) if climb else 0.0
            if self.scouts[0] is not leader and self.scouts[0].objective > leader.objective + _WORTHWHILE_MOVE:
                patience = _PATIENCE
            else:
                wasted += work
                if wasted > _SAMPLED_SEARCH_BUDGET:
                    break
        return wasted

    def _finalists(self, climbs: list[Climb], stage: int) -> list[Climb]:
        """The best distinct optima that could still prove the best, given the noise of a sample."""
        climbs = sorted(climbs, key=lambda climb: -climb.objective)
        margin = 5 + climbs[0].chart.size ** 0.5 * 2 if stage < self.ground.last else 0.5
        chosen = climbs[:1]
        for climb in climbs[1:]:
            if climbs[0].objective - margin < climb.objective < chosen[-1].objective - _SAME_OPTIMUM:
                chosen.append(climb)
        return chosen[:_MOST_FINALISTS]

    def promote(self, climb: Climb, stage: int) -> Climb:
        """On more data. A probability of 0 in the sample need not be 0 there."""
        ground, x = self.ground, climb.point.x
        shares, least = ground.space.mask("simplex", "unit"), 0.1 / max(climb.surface.n, ground.space.size)
        x = ground.space.settle(np.where(shares, np.clip(x, least, 1 - least), x))
        return climb.moved(ground.surface(stage, general=not ground.is_fast(climb.surface)), x)

    def conclude(self) -> Climb | None:
        """Carry the best scouts through the larger samples to convergence. If they fail, the next best get a turn."""
        while self.scouts:
            if self.ground.last:  # runs that were cut short would pass for optima of their own
                for climb in self._finalists(self.scouts, 0):
                    if climb.iterations < _SCOUT_ITERATIONS and not climb.promise < _SCOUT_TOL:
                        climb.advance(_SCOUT_TOL, min(_SCOUT_ITERATIONS, self.settings.max_iter))
                self.scouts.sort(key=lambda scout: -scout.objective)
            self.at_best = self._hits()
            climbs = self._finalists(self.scouts, 0)
            floor = climbs[-1].objective - _SAME_OPTIMUM
            self.scouts = [scout for scout in self.scouts if scout.objective < floor]
            suspect = self.ground.last > 0 and self._may_be_unidentified(climbs[0])
            for stage in range(1, self.ground.last + 1):
                for climb in climbs if stage == self.ground.last else ():
                    self._prepare_for_all_data(climb)
                climbs = [climb for climb in (self.promote(c, stage) for c in climbs) if climb.point.valid]
                for climb in climbs if stage < self.ground.last or len(climbs) > 1 else ():
                    self.current = climb
                    self._scout(climb, np.inf)  # a few iterations rank them
                climbs = self._finalists(climbs, stage) if climbs else []
                if stage == 1 and climbs:
                    climbs[0] = self._relocated_if_crawling(climbs[0])
            ends = [(end, self.converged, self.curvature) for climb in climbs if (end := self.finish(climb, suspect))]
            if ends:
                self.current, self.converged, self.curvature = max(ends, key=lambda end: end[0].objective)
                return self.current
        return None

    def _relocated_if_crawling(self, climb: Climb) -> Climb:
        """A state that fitted only the noise of the first sample shows itself on more data, by a slow climb."""
        ground, starts, settings = self.ground, self._starts, self.settings
        settled = self.at_best >= 3 or settings.restarts is not None
        if settled or starts is None or not starts.movable_latent() or ground.data(1).in_parts:
            return climb
        self.current = climb
        climb.advance(_CRAWLING_PROMISE, min(_CRAWLING_ITERATIONS, settings.max_iter))
        if climb.promise < _CRAWLING_PROMISE or climb.iterations < _CRAWLING_ITERATIONS:
            return climb
        if ground.data(1, general=True) is not climb.surface.engine.dataset:
            return climb
        starts, general = starts.on(climb.surface.engine), ground.surface(1, general=True).engine
        while True:
            for x in islice(starts.relocations(climb.point.x, general), _PATIENCE):
                if rival := self._begin(x, 1):
                    self._scout(rival, climb.objective)
                    far_ahead = rival.objective > climb.objective + _WORTHWHILE_MOVE
                    if far_ahead and collapsed_elements(rival) is None:
                        self.current = climb = rival
                        break
            else:
                return climb
            if climb.promise < _CRAWLING_PROMISE:
                return climb

    def _prepare_for_all_data(self, climb: Climb) -> None:
        """Where EM is slow, measure the curvature on the last sample, if that costs less than the passes it saves."""
        size, surface = climb.chart.size, climb.surface
        if climb.accelerate and size <= MOST_NEWTON_VALUES:
            saved = (climb.iterations - 3) * self.ground.surface().cost
            if size * surface.cost < saved:
                climb.use(Curvature(surface, climb.chart, climb.point))

    def _may_be_unidentified(self, climb: Climb) -> bool:
        """Judged on the first sample, where it is cheap."""
        if not climb.accelerate or climb.chart.size * climb.surface.cost > _INSPECTION_BUDGET / 10:
            return False
        climb.advance(1e-6, min(climb.iterations + 30, self.settings.max_iter))
        self._sample_runaway = runaway_direction(climb)
        if self._sample_runaway is not None:
            return True
        curvature = Curvature(climb.surface, climb.chart, climb.point)
        return bool(curvature.directions[1].size or len(curvature.dead) or curvature.on_edge[~climb.chart.share].any())

    def runaway_elements(self, climb: Climb) -> Array | None:
        """The elements of the winner that have no finite best value. On large data, only given a reason to look."""
        change = self._sample_runaway
        if change is None or not runs_away(climb, change):
            looks = climb.iterations > _RUNAWAY_ITERATIONS or not self.ground.last or abs(climb.point.loglik) < 1
            change = runaway_direction(climb) if looks and not climb.surface.hard else None
        if change is None and self.curvature:  # one long stride may have gone to where all is level
            u, chart = self.curvature.u, climb.chart
            level = np.where(np.isnan(chart.edges(u)) & (u**2 * abs(self.curvature.diagonal) < 0.1), u / 5, 0.0)
            level[chart.unitless] = 0.0
            change = level if level.any() and runs_away(climb, level) else None
        return None if change is None else climb.chart.elements(change != 0)

    def from_given(self, x: Array) -> Climb | None:
        self.started, climb = 1, self._begin(x, self.ground.last)
        if climb is None:
            self.unusable = x
        return climb and self.finish(climb)

    def _needs_more_nodes(self, climb: Climb) -> bool:
        """Raise the level of quadrature until a further rise leaves the log-likelihood as it is."""
        ground, surface, height = self.ground, climb.surface, climb.objective
        ground.level = surface.level
        if ground.spec.has_quadrature and ground.last:
            sample = ground.surface(0, general=not ground.is_fast(surface))
            if sample.height(climb.point.x) == replace(sample, level=ground.level + 1).height(climb.point.x):
                return False  # this form has no nodes
        while ground.spec.has_quadrature and ground.level < _HIGHEST_LEVEL:
            finer = replace(surface, level=ground.level + 1).height(climb.point.x)
            surface.passes += 1
            self.level_settled = abs(finer - height) < 1e-3 + 1e-8 * surface.n
            if abs(finer - height) < 1e-6 + 1e-9 * surface.n or finer == -np.inf:
                break
            ground.level, height = ground.level + 1, finer
        return ground.level > surface.level

    def finish(self, climb: Climb, inspect: bool = False) -> Climb | None:
        def go_on(climb: Climb) -> None:
            self._converge(climb, inspect)

        self.current = climb
        if self.ground.spec.has_quadrature and self.settings.tol:
            climb.advance(_SCOUT_TOL, min(_SCOUT_ITERATIONS, self.settings.max_iter))
        for attempt in range(_HIGHEST_LEVEL + 1):
            if self._needs_more_nodes(climb):
                earlier, climb = climb.trace[:-1], climb.moved(replace(climb.surface, level=self.ground.level))
                climb.trace[:0] = np.minimum(earlier, climb.objective).tolist()
            elif attempt:
                break
            checked_at = climb.objective
            go_on(climb)
            if climb.objective < checked_at + _SAME_OPTIMUM:  # the nodes were checked all but here
                break
        return self._sound(climb, self.ground.last, go_on)

    def _converge(self, climb: Climb, inspect: bool) -> None:
        """Climb until no direction rises: not by the slope, not off an edge, and not by the curvature."""
        settings, surface = self.settings, climb.surface
        self.current, self.converged, self.curvature = climb, False, None
        size = climb.chart.size
        cheap = size * surface.cost < _INSPECTION_BUDGET and not self.ground.last
        inspect = size <= MOST_NEWTON_VALUES and (inspect or cheap)
        tol = settings.tol and max(settings.tol, 10 * climb.point.rounding)

        def advance() -> None:
            climb.advance(tol, settings.max_iter, True, lambda climb: self._report("converging", climb))

        while climb.iterations < settings.max_iter:
            advance()
            if climb.stalled and (self.ground.is_fast(surface) or collapsed_elements(climb) is not None):
                return
            if not (climb.promise < tol or climb.stalled):
                return
            if surface.hard:
                self.converged = not climb.stalled
                return
            if inspect:
                self.curvature, before = Curvature(surface, climb.chart, climb.point), climb.objective
                if climb.accelerate:
                    climb.use(self.curvature)
                    advance()
                    if climb.objective > before + 100 * tol:
                        continue
            higher = release_edges(climb, self.curvature)
            if higher is None and self.curvature and climb.accelerate and self.curvature.directions[2].size:
                higher = higher_along(
                    climb, self.curvature.u, self.curvature.directions[2][:, 0], (0.03, 0.3, 1, 3, 10)
                )
            if higher is None and climb.stalled and self.curvature:  # the slope misleads, so ask the objective itself
                here = climb.chart.coordinates(climb.point.x)
                found = (higher_along(climb, here, way, (1e-3, 1e-2, 0.1, 1)) for way in self.curvature.compass())
                higher = next(filter(None, found), None)
                climb.promise = 0.0 if higher is None and climb.rejected is None else climb.promise
            if higher is None or not climb.accelerate or climb.iterations >= settings.max_iter:
                self.converged = higher is None and climb.promise < tol
                break
            climb.jump(higher)
        may_snap = self.converged and climb.accelerate and climb.iterations < settings.max_iter
        if may_snap and (snapped := snap_to_edges(climb)):
            climb.accept(snapped)
