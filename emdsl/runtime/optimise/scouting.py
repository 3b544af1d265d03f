"""Short runs on the data of one stage, ranked by where they end."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.degeneracy import handicap, running_off
from emdsl.runtime.optimise.edges import through_infinity
from emdsl.runtime.optimise.settings import TUNING
from emdsl.runtime.optimise.state import FitState


class Scouts:
    def __init__(self, state: FitState, stage: int) -> None:
        self.state, self.stage, self.label = state, stage, "start 1"
        self.ranked: list[Climb] = []  # best first: those from fresh starts, and those from moves that took the lead
        space = state.stages.space
        part = space.join({name: slot.parameter.part for name, slot in space.slots.items()})
        self._parts = [part == number for number in np.unique(part[space.free])]

    @property
    def best(self) -> float:
        return self.ranked[0].merit if self.ranked else -np.inf

    @property
    def at_best(self) -> int:
        return sum(scout.merit > self.best - TUNING.same_optimum for scout in self.ranked)

    @property
    def optima(self) -> int:
        values = [scout.merit for scout in self.ranked if scout.predicted_gain < TUNING.scout_tol]
        return 1 + int((-np.diff(values) > TUNING.same_optimum).sum())

    def rank(self, *climbs: Climb) -> None:
        self.ranked = sorted([*self.ranked, *climbs], key=lambda scout: -scout.merit)

    def run(self, climb: Climb, rival: float | None = None) -> None:
        """Given up once it has no prospect of catching its rival, which is the leader unless another is given."""
        state = self.state
        if rival is None:
            rival = self.best if len(self._parts) < 2 else -np.inf  # one that lags may yet be the best in some part
        factor = TUNING.catching_up[state.stages.last > 0]

        def hopeless(climb: Climb) -> bool:
            state.report(self.label, climb)
            recent = climb.value - climb.trace[-4] if climb.iterations > 5 else np.inf
            lost = running_off(climb) | climb.poles & (climb.point.x > 0) & state.stages.space.positive
            return climb.value + factor * max(recent, climb.predicted_gain) < rival or bool(lost.any())

        most = climb.iterations + int(np.clip(TUNING.scout_work / climb.objective.cost, *TUNING.scout_iterations))
        rough = state.stages.spec.unimodal and self.stage < state.stages.last
        tol = TUNING.rough_tol * climb.chart.size if rough else TUNING.scout_tol
        climb.advance(tol, min(most, state.max_iter), climb.may_creep, hopeless)

    def complete(self, climbs: list[Climb]) -> None:
        """Runs that were cut short would pass for optima of their own."""
        for climb in climbs:
            self.run(climb)
        self.rank()

    def enter(self, climb: Climb, fresh: bool) -> Climb | None:
        """Run a scout and rank it. Returns it, unless it collapses."""
        state, stages = self.state, self.state.stages
        state.current = self.ranked[0] if self.ranked else climb
        self.run(climb)
        for _ in range(3):
            if (higher := through_infinity(climb)) is None:
                break
            climb.jump(higher)
            self.run(climb)
        leads = climb.merit > self.best + TUNING.same_optimum
        sound = state.sound(climb, self.stage, self.run) if leads or climb.stalled and fresh else climb
        if sound is None:
            return None
        if leads and self.stage == stages.last:
            sound.handicap = handicap(stages.probe(self.stage), sound.point.x)
            leads = sound.merit > self.best + TUNING.same_optimum
        rival = self.ranked[:1]
        if fresh or leads:
            self.rank(sound)
        if fresh and rival and len(self._parts) > 1:
            self.try_from(self._best_of_both(*sorted([sound, *rival], key=lambda scout: -scout.merit)))
        return sound

    def try_from(self, x: Array | None) -> Climb | None:
        climb = None if x is None else self.state.begin(x, self.stage)
        if climb is None:
            return None
        climb.start = self.ranked[0].start
        return self.enter(climb, fresh=False)

    def _best_of_both(self, better: Climb, other: Climb) -> Array | None:
        """Parameters that share no term are separate problems, so each part can come from either."""
        x, top = better.point.x, better.value
        for part in self._parts:
            if (value := better.objective.value(mixed := np.where(part, other.point.x, x))) > top + TUNING.same_optimum:
                x, top = mixed, value
        return x if top > better.value else None

    def finalists(self) -> list[Climb]:
        """The best distinct optima that could still prove the best, given the noise of a sample."""
        chosen = self.ranked[:1]
        for climb in self.ranked[1:]:
            margin = 5 + 2 * climb.chart.size**0.5 if self.stage < self.state.stages.last else 0.5
            if self.best - margin < climb.merit < chosen[-1].merit - TUNING.same_optimum:
                chosen.append(climb)
        return chosen[: TUNING.most_finalists]
