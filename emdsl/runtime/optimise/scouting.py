"""Short runs from many starts, and from moves of the best of them, to find the optima worth climbing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.diagnosis import collapsed_elements, rests_on_too_few, vanished_scales
from emdsl.runtime.optimise.stages import Stages, suits_fast_form
from emdsl.runtime.optimise.starts import Starts

SCOUT_TOL = 1e-3
SCOUT_ITERATIONS = 100
_FEWEST_SCOUT_ITERATIONS = 15
SAME_OPTIMUM = 0.02  # between the objectives of two scouts
_SOFT_START_TOL = 0.1
_MOST_STARTS = 120
_SEARCH_BUDGET = 6000  # in the units of `Objective.cost`, as are the next two
_SCOUT_BUDGET = 800
_SAMPLED_SEARCH_BUDGET = 1500
_CRAWLING_ITERATIONS, _CRAWLING_PROMISE = 15, 0.02
_PATIENCE = 3  # moves in vain
_WORTHWHILE_MOVE = 1.0  # a smaller gain may only be the leader, climbed a little further


@dataclass(frozen=True)
class Settings:
    restarts: int | None
    max_iter: int
    tol: float
    accelerate: bool
    progress: Callable[[str, int, float], None] | None


class Scouting:
    def __init__(self, stages: Stages, settings: Settings) -> None:
        self.stages, self.settings = stages, settings
        self.scouts: list[Climb] = []  # the starts that did not fail, best first
        self.started = 0
        self.at_best = 1
        self.current: Climb | None = None  # the climb to report if the user interrupts
        self.collapse: Array | None = None  # the elements to blame for the failed starts
        self.unusable: Array | None = None  # a start at which the objective is not finite
        self._doubtful: list[Climb] = []  # scouts that win only if there is no other
        self._vain_moves = 0  # tried since the lead last changed
        self._moves: tuple[Climb, Iterator[Array]] | None = None  # a leader, and the starts that are one move from it
        self._starts: Starts | None = None

    def _report(self, stage: str, climb: Climb) -> None:
        if self.settings.progress:
            self.settings.progress(stage, climb.iterations, climb.value)

    def _blame(self, elements: Array) -> None:
        self.collapse = elements if self.collapse is None else self.collapse | elements

    def _begin(self, x: Array, stage: int) -> Climb | None:
        for general in (False, True)[: 1 + self.stages.has_fast]:
            objective = self.stages.objective(stage, general)
            if (point := objective.at(x)).valid:
                return Climb(objective, point, self.settings.accelerate)
        return None

    def _sound(self, climb: Climb, stage: int, go_on: Callable[[Climb], None]) -> Climb | None:
        """The climb, carried on in the general form if the fast one has lost its digits; None if it has collapsed."""
        stages = self.stages
        if stages.is_fast(climb.objective) and (climb.stalled or not stages.fast_is_accurate(climb.point.x)):
            objective = stages.objective(stage, general=True)
            objective.passes = climb.objective.passes
            careful = Climb(objective, objective.at(climb.point.x), self.settings.accelerate, climb.chart)
            if not careful.point.valid:
                self._blame(vanished_scales(stages.space, climb.chart.origin, climb.point.x))
                return None
            # The iterations so far still count, but not heights that rounding had raised.
            careful.trace[:0] = np.minimum(climb.trace[:-1], careful.value).tolist()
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
            leader = self.scouts[0].value if self.scouts else -np.inf
        stage = f"start {self.started}"

        def hopeless(climb: Climb) -> bool:
            self._report(stage, climb)
            recent = climb.value - climb.trace[-4] if climb.iterations > 5 else np.inf
            return climb.value + (6 if self.stages.last else 20) * max(recent, climb.predicted_gain) < leader

        affordable = int(np.clip(_SCOUT_BUDGET / climb.objective.cost, _FEWEST_SCOUT_ITERATIONS, SCOUT_ITERATIONS))
        climb.advance(SCOUT_TOL, min(affordable, self.settings.max_iter), watch=hopeless)

    def _hits(self) -> int:
        return sum(scout.value > self.scouts[0].value - SAME_OPTIMUM for scout in self.scouts)

    def _has_looked_enough(self, work: float, finite: bool) -> bool:
        if self.settings.restarts is not None:
            return self.started >= self.settings.restarts
        if not self.scouts:
            return self.started >= 30 or work > _SEARCH_BUDGET and self.started >= 4
        hits, sampled = self._hits(), self.stages.last > 0
        # A best that was found once, among starts that disagree, is a sign of better ones.
        unsure = finite and (hits == 1 or self.stages.left_to_right and hits < 4)
        budget = _SAMPLED_SEARCH_BUDGET if sampled and not unsure else _SEARCH_BUDGET
        if self.started >= _MOST_STARTS or work > budget:
            return self.started >= (3 if finite else 1)
        if hits == self.started:
            return hits >= ((3 if sampled else 8) if finite else 2 if sampled or not self.stages.spec.latents else 4)
        # Each further optimum is a sign of more, which may be better and harder to find.
        heights = np.array([scout.value for scout in self.scouts if scout.predicted_gain < SCOUT_TOL])
        optima = 1 + int((-np.diff(heights) > SAME_OPTIMUM).sum())
        if sampled or not finite:
            return hits >= 3 and self.started >= 5 or not finite and self.started >= 12
        return hits >= 5 and self.started >= 16 + 4 * optima

    def _next_start(self, starts: Starts) -> Climb | None:
        x = starts.make(self.started)
        if self.stages.hard and self.started % 2 == 0 and not starts.objective.has_continuous_latents:
            x = self._after_soft_steps(starts, x)
        if climb := self._begin(x, 0):
            return climb
        self.unusable = x
        if (gone := vanished_scales(self.stages.space, starts.rough.x, x)).any():
            self._blame(gone)
        if starts.direct:
            starts.look_around()
            return self._next_start(starts)
        return None if self.scouts or self.started % 8 != 3 else self._begin(starts.rough.x, 0)

    def _after_soft_steps(self, starts: Starts, x: Array) -> Array:
        """Hard assignments hardly leave their start, so half of the starts climb the likelihood itself first."""
        if starts.given or not (point := starts.objective.at(x)).valid:
            return x
        climb = Climb(starts.objective, point, True)
        climb.advance(_SOFT_START_TOL, _FEWEST_SCOUT_ITERATIONS)
        return climb.point.x

    def explore(self, start_space: Space, given: bool) -> None:
        """Short runs from many starts. `start_space` also holds the values that the user gave."""
        stages = self.stages
        objective = stages.objective(0, general=not suits_fast_form(start_space))
        starts = Starts(replace(objective, space=start_space, plans={}), stages.seed, given)
        self._starts, work, failures = starts, 0.0, 0
        while not self._has_looked_enough(work, bool(starts.finite)):
            if self._may_relocate(starts):
                work += self._relocate(starts)
            climb = self._next_start(starts)
            self.started += 1
            if climb is None:
                failures += 1
                if failures == 2 and not self.scouts and stages.has_fast:  # perhaps its M-step lacks the digits
                    starts.objective = replace(starts.objective, engine=stages.objective(0, general=True).engine)
                continue
            self.current = self.scouts[0] if self.scouts else climb
            work += self._enter(climb, fresh=True)
        if not self._vain_moves and self._may_relocate(starts):
            self._relocate(starts)
        for x in starts.among_inputs() if self.settings.restarts is None else ():
            if climb := self._begin(x, 0):
                self._enter(climb, fresh=False)
        self.scouts = self.scouts or sorted(self._doubtful, key=lambda scout: -scout.value)

    def _enter(self, climb: Climb, fresh: bool) -> float:
        """Run a scout and rank it; returns the work done. One bred from the leader counts only if it is better."""
        self._scout(climb)
        leads = not self.scouts or climb.value > self.scouts[0].value + SAME_OPTIMUM
        sound = self._sound(climb, 0, self._scout) if leads or climb.stalled and fresh else climb
        if sound and leads and not self.stages.last and rests_on_too_few(self.stages.probe(), sound.point.x):
            self._doubtful.append(sound)
        elif sound and (fresh or leads):
            self.scouts.append(sound)
            self.scouts.sort(key=lambda scout: -scout.value)
            self._vain_moves *= not leads
        return ((sound or climb).objective.passes + 4) * climb.objective.cost * (3 if climb.objective.numeric else 1)

    def _may_relocate(self, starts: Starts) -> bool:
        """Where fresh starts disagree, the leader may be one move from a better optimum."""
        latent = starts.movable_latent()
        if not latent or not self.scouts or self.started < 2 or self.settings.restarts is not None:
            return False
        return self._hits() < 3 and self._vain_moves < 2 * self.stages.space.givens.size[str(latent.labels)]

    def _relocate(self, starts: Starts) -> float:
        """Moves from the leader, until a few in a row fail. Returns the work that the failures took."""
        tries = _PATIENCE + starts.swaps
        wasted, patience = 0.0, self._vain_moves + tries
        while self._vain_moves < patience:
            leader = self.scouts[0]
            if self._moves is None or self._moves[0] is not leader:
                self._moves = leader, starts.relocations(leader.point.x, self.stages.probe().engine)
            self._vain_moves += 1
            climb = self._begin(next(self._moves[1]), 0)
            work = self._enter(climb, fresh=False) if climb else 0.0
            if self.scouts[0] is not leader and self.scouts[0].value > leader.value + _WORTHWHILE_MOVE:
                patience = tries
            else:
                wasted += work
                if wasted > _SAMPLED_SEARCH_BUDGET and self._vain_moves >= starts.swaps:
                    break
        return wasted

    def _relocated_if_crawling(self, climb: Climb) -> Climb:
        """A state that fitted only the noise of the first sample shows itself on more data, by a slow climb."""
        stages, starts, settings = self.stages, self._starts, self.settings
        settled = self.at_best >= 3 or settings.restarts is not None
        if settled or starts is None or not starts.movable_latent() or stages.data(1).in_parts:
            return climb
        self.current = climb
        climb.advance(_CRAWLING_PROMISE, min(_CRAWLING_ITERATIONS, settings.max_iter))
        if climb.predicted_gain < _CRAWLING_PROMISE or climb.iterations < _CRAWLING_ITERATIONS:
            return climb
        if stages.data(1, general=True) is not climb.objective.engine.dataset:
            return climb
        starts, general = starts.on(climb.objective.engine), stages.objective(1, general=True).engine
        while True:
            for x in islice(starts.relocations(climb.point.x, general), _PATIENCE):
                if rival := self._begin(x, 1):
                    self._scout(rival, climb.value)
                    far_ahead = rival.value > climb.value + _WORTHWHILE_MOVE
                    if far_ahead and collapsed_elements(rival) is None:
                        self.current = climb = rival
                        break
            else:
                return climb
            if climb.predicted_gain < _CRAWLING_PROMISE:
                return climb
