"""The global search: fresh starts and moves from the leader on the first sample, then the best on ever more data."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.curvature import Curvature
from emdsl.runtime.objective.function import Objective
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.convergence import Convergence, Outcome, Stop
from emdsl.runtime.optimise.degeneracy import vanished_scales
from emdsl.runtime.optimise.proposals.magnitudes import RoughPoint
from emdsl.runtime.optimise.proposals.moves import Moves
from emdsl.runtime.optimise.proposals.starts import Starts
from emdsl.runtime.optimise.proposals.subproblems import subproblems
from emdsl.runtime.optimise.scouting import Scouts
from emdsl.runtime.optimise.settings import TUNING
from emdsl.runtime.optimise.stages import Stages, suits_fast_form
from emdsl.runtime.optimise.state import FitState
from emdsl.runtime.optimise.walls import within_further_walls


class Search:
    def __init__(self, state: FitState) -> None:
        self.state, self.stages = state, state.stages
        self.scouts = Scouts(state, 0)
        self.started, self.starts_at_best = 0, 1
        self.confirmed = True  # the best value was seen again, or only one start was wanted
        self.regular = False  # one climb reached a maximum that curves down in every direction, and was enough
        self._returns = 0  # random moves that came back to the leader's optimum
        self._moves: Moves | None = None  # from the leader
        self._refund = 0.0  # the work that was not in vain, or was no part of the search
        self._solved: Climb | None = None  # a start put together from subproblems
        self._each_confirmed = False  # of those

    @property
    def hits(self) -> int:
        """How often the best value has been seen."""
        return self.scouts.at_best + self._returns

    def from_given(self, x: Array) -> Outcome | None:
        state, stages = self.state, self.stages
        stages.space.admit(x)
        self.started, climb = 1, state.begin(x, stages.last)
        if climb is None:
            state.unusable.append(x)
            return None
        if climb.accelerate and stages.last and state.tol and state.max_iter:
            # A start near the maximum takes no steps that would show the directions in which EM is slow.
            sample = stages.in_same_form(climb.objective, 0)
            if 0 < climb.chart.size <= TUNING.most_always_inspected and (point := sample.at(x)).valid:
                share = sample.n / climb.objective.n
                climb.reserve = Curvature(sample, climb.chart, point).newton_factor() * share**0.5
        first, rows = climb.value, max(climb.objective.n, 1)
        outcome = Convergence(state).finish(climb)
        misfit = TUNING.lasting_misfit if outcome and outcome.zero.any() else TUNING.hopeless_misfit
        stuck = outcome is None or outcome.climb.value < -misfit * rows
        if state.options.maximises and first < -TUNING.hopeless_misfit * rows and stuck:
            raise InputError(
                f"the starting values are too far from the data to climb from: the objective there is {first:.3g}. "
                "Give nearer ones, or none."
            )
        return outcome

    def run(self, start_space: Space, given: bool) -> Outcome | None:
        """`start_space` also holds the values that the user gave. Further `restarts` follow the default search."""
        stages, restarts = self.stages, self.state.options.restarts
        start_space.barrier = stages.space.barrier
        objective = stages.objective(0, general=not suits_fast_form(start_space))
        alone = stages.rough_first and restarts is None and self.state.options.searches
        if alone and (outcome := self._from_one_start(replace(objective, space=start_space, plans={}))):
            return outcome
        plans = {} if given else objective.plans
        self._starts = Starts(replace(objective, space=start_space, plans=plans), stages.seed, given)
        self._refund = stages.meter.work
        while not (self.started == restarts or self._has_looked_enough()):
            self._next_round()
        self._settle()
        outcome = self._conclude()
        best = self.scouts.best
        if self.started < (restarts or 0):
            while self.started != restarts:
                self._next_round()
            self._settle()
        if self.scouts.best > best + TUNING.same_optimum:
            outcome = _best(outcome, self._conclude())
        # Where EM creeps, scouts of one optimum can lie far apart until they have converged.
        for scout in self.scouts.ranked[1 : TUNING.most_finalists]:
            slow = scout.may_creep or not self._starts.rugged
            if outcome and not self.confirmed and slow and (other := self._carried([scout], [], False)):
                self.confirmed = abs(other.climb.value - outcome.climb.value) < TUNING.same_optimum
                outcome = _best(outcome, other)
        return outcome

    def _from_one_start(self, objective: Objective) -> Outcome | None:
        """On large data with no sample, a search is made only where there is a reason to expect several optima."""
        spec, state = self.stages.spec, self.state
        if any(latent.labels or latent.slopes or latent.chain for latent in spec.latents):
            return None
        if any(parameter.units and parameter.units.nonlinear for parameter in spec.parameters):
            return None
        rough = RoughPoint(objective)
        rough.glance()
        if not (climb := state.begin(rough.x, 0)) or climb.chart.size > TUNING.most_newton_values:
            return None
        state.current = climb
        self.scouts.run(climb)
        curvature = Curvature(climb.objective, climb.chart, climb.point, hasty=True)
        if (
            not climb.predicted_gain < 1
            or curvature.on_edge.any()
            or curvature.directions[0].shape[1] < climb.chart.size
        ):
            return None
        climb.use(curvature)
        outcome = Convergence(state).finish(climb.moved(self.stages.in_same_form(climb.objective, self.stages.last)))
        self.regular = bool(outcome and outcome.stop is Stop.CONVERGED)
        self.started = int(self.regular)
        return outcome if self.regular else None

    def _has_looked_enough(self) -> bool:
        stages, rugged, hits = self.stages, self._starts.rugged, self.hits
        wasted, sampled = stages.meter.work - self._refund, stages.last > 0
        if not self.scouts.ranked:
            return self.started >= TUNING.most_failed_starts or wasted > TUNING.search_work and self.started >= 4
        if stages.spec.unimodal:
            return True
        budget = TUNING.sampled_search_work if sampled and hits > 1 else TUNING.search_work
        if hits < 2 and self._starts.scans.elements:
            budget = TUNING.scanning_work
        if self._is_out_of_reach():
            return self.started >= 2
        if self._solved or self.started >= TUNING.most_starts or wasted > budget:
            return self.started >= 2 + rugged
        if self.scouts.at_best == self.started:
            return self.started >= (2 + rugged if sampled else 8 if rugged else 4 if stages.spec.latents else 2)
        if rugged and not sampled:  # each further optimum is a sign of more, which may be better and harder to find
            return hits >= 5 and self.started >= 16 + 4 * self.scouts.optima
        return hits >= 3 and self.started >= 5 or (hits >= 2 or not rugged) and self.started >= 12

    def _is_out_of_reach(self) -> bool:
        """Among thousands of probabilities, a short run does not find the leader's optimum a second time."""
        return bool(self.state.coarse_tol) and self.stages.meter.work - self._refund > TUNING.search_work

    def _next_round(self) -> None:
        """A fresh start, and the moves that its outcome calls for."""
        scouts, starts = self.scouts, self._starts
        scouts.label, best = f"start {self.started + 1}", scouts.best
        if climb := self._next_start():
            scouts.enter(climb, fresh=True)
        self.started += 1
        self._returns *= scouts.best < best + TUNING.same_optimum
        if self.started == 2 and not scouts.ranked and self.stages.has_fast:  # perhaps its M-step lacks the digits
            starts.use(self.stages.objective(0, general=True).engine)
        if self.started < 2 or not scouts.ranked or starts.given or not self.state.max_iter:
            return
        if self.hits < 2 and self.started % 4 == 0:
            scouts.complete(scouts.ranked[: TUNING.most_finalists])
        if self.started in (2, 8):
            moves = Moves(starts, self.stages.probe().engine, scouts.ranked[0])
            for x in moves.sign_changes(doubtful=scouts.at_best < self.started):
                self._try_move(scouts, x)
        if self.started <= 3 and scouts.at_best < self.started and self._solved is None:
            self._solve_apart()
        for _ in range(3):
            self._moves = self._improved(scouts, self._moves)
            if self.hits >= 3 or scouts.at_best == self.started or self._solved or self._is_out_of_reach():
                break
            self._try_move(scouts, self._moves.random(or_jitter=self.hits < 2 and self.started >= 8), counts=True)
        self._moves = self._improved(scouts, self._moves)

    def _next_start(self) -> Climb | None:
        state, starts = self.state, self._starts
        collapsing = state.collapse is not None and 4 * (len(self.scouts.ranked) + 1) <= self.started
        x = starts.make(self.started, soften=self.stages.hard, background=collapsing and self.started % 2 == 0)
        if climb := state.begin(x, 0):
            return climb
        if (gone := vanished_scales(self.stages.space, starts.rough.x, x)).any():
            state.blame(gone)
        else:
            state.unusable.append(x)
        if starts.direct:
            starts.look_around()
            return self._next_start()
        return None if self.scouts.ranked or self.started % 8 != 3 else state.begin(starts.rough.x, 0)

    def _try_move(self, scouts: Scouts, x: Array | None, counts: bool = False) -> None:
        best, work = scouts.best, self.stages.meter.work
        climb = scouts.try_from(x)
        if scouts.best > best + self.state.worthwhile_move:
            self._refund += self.stages.meter.work - work
        if scouts is self.scouts and scouts.best > best + TUNING.same_optimum:
            self._returns = 0
        elif counts and climb and climb.merit > best - TUNING.same_optimum:
            self._returns += 1

    def _improved(self, scouts: Scouts, moves: Moves | None) -> Moves:
        """Make the moves that the data suggest, until none gains. Returns those from the last leader."""
        while moves is None or scouts.best > moves.merit + self.state.worthwhile_move:
            if self.state.coarse_tol:  # or any move would seem to gain, by the iterations that follow it
                self._complete_leader(scouts)
            work, general = self.stages.meter.work, self.stages.probe(scouts.stage)
            starts = self._starts.on(scouts.ranked[0].objective.engine) if scouts.stage else self._starts
            moves = Moves(starts, general.engine, scouts.ranked[0])
            for x in moves.directed(scouts.stage > 0, bool(self.state.coarse_tol)):
                self._try_move(scouts, x)
                if scouts.best > moves.merit + self.state.worthwhile_move:
                    break
                if self.stages.meter.work - work > max(TUNING.search_work, 100 * general.cost):
                    break
                if self._is_out_of_reach():
                    break
        return moves

    def _complete_leader(self, scouts: Scouts) -> None:
        state, work = self.state, self.stages.meter.work
        state.current = leader = scouts.ranked[0]
        leader.advance(state.coarse_tol, state.max_iter, watch=lambda climb: state.report(scouts.label, climb))
        self._refund += self.stages.meter.work - work

    def _solve_apart(self) -> None:
        """Where each label of a dimension is a problem of its own, search each, and start from the best of all."""
        stages, x, confirmed = self.stages, self.scouts.ranked[0].point.x.copy(), []
        for dataset, space, elements in subproblems(stages.dataset, stages.space, x):
            part = Stages(dataset.spec, dataset, space, stages.threads, stages.hard, stages.seed, stages.barrier)
            search = Search(FitState(part, replace(self.state.options, restarts=None, tol=TUNING.scout_tol)))
            if outcome := search.run(space, False):
                x[elements] = outcome.climb.point.x
            confirmed.append(search.confirmed)
        if confirmed and (climb := self.state.begin(x, stages.last)):
            self._solved, self._each_confirmed = climb, all(confirmed)

    def _settle(self) -> None:
        """Scouts that were cut short on their way to the leader's optimum have yet to show it."""
        scouts = self.scouts
        if self.stages.last:
            scouts.complete(scouts.finalists())
        alone = self.state.options.restarts == 1 or self._each_confirmed or not self.state.max_iter
        alone |= self.stages.spec.unimodal
        if self.hits < 2 and not alone and not self._is_out_of_reach():
            scouts.complete(scouts.ranked[: TUNING.most_finalists])
        self.confirmed, self.starts_at_best = alone or self.hits > 1, min(scouts.at_best, self.started)

    def _conclude(self) -> Outcome | None:
        """Carry the best scouts to convergence. If they collapse, the next best get a turn."""
        scouts, solved = self.scouts, [self._solved] if self._solved else []
        while scouts.ranked:
            finalists = scouts.finalists()
            if outcome := self._carried(finalists, solved):
                return outcome
            floor, solved = finalists[-1].merit - TUNING.same_optimum, []
            scouts.ranked = [scout for scout in scouts.ranked if scout.merit < floor]
        return None

    def _carried(self, climbs: list[Climb], rivals: list[Climb], moves: bool = True) -> Outcome | None:
        """Through the larger samples to all the data, where `rivals` join."""
        stages, convergence = self.stages, Convergence(self.state)
        moving = moves and self._moves is not None and self._moves.wants_more_data
        if stages.last:
            convergence.preview(climbs[0])
        for stage in range(1 if stages.last else 0, stages.last + 1):
            scouts, last = Scouts(self.state, stage), stage == stages.last
            promoted = [promote(stages, climb, stage) if stage else climb for climb in climbs]
            if stage and climbs and self.state.max_iter and _is_refuted(climbs[0], promoted[0]):
                promoted = self._afresh(stage, promoted)
            scouts.rank(*[climb for climb in promoted if climb.point.valid], *(rivals if last else ()))
            moving = moving and stage > 0 and bool(scouts.ranked) and stages.takes_starts(stage)
            for climb in scouts.ranked if stage and (not last or moving or len(scouts.ranked) > 1) else rivals * last:
                self.state.current = climb
                scouts.run(climb, np.inf)  # a few iterations rank them
            scouts.rank()
            moving = moving and self._improved(scouts, None).wants_more_data
            climbs = scouts.finalists()
        return _best(*map(convergence.finish, climbs))

    def _afresh(self, stage: int, refuted: list[Climb]) -> list[Climb]:
        """The climbs without what they learnt of the sample's curvature, and a start that has seen the further rows."""
        starts = self._starts
        if self.stages.takes_starts(stage):
            objective = replace(refuted[0].objective, space=starts.objective.space, plans={})
            starts = Starts(objective, self.stages.seed, starts.given)
        points = [*(climb.point.x for climb in refuted if climb.point.valid), starts.make(0)]
        return [climb for x in points if (climb := self.state.begin(x, stage))]

    def finite_maximum(self, outcome: Outcome) -> Outcome | None:
        """The best maximum with no element at infinity, beside an outcome that has some."""
        scouts, space = self.scouts, self.stages.space
        for size in (0.1, 1.0, 10.0) if scouts.ranked and space.positive[outcome.infinite].all() else ():
            if climb := self.state.begin(np.where(outcome.infinite, size, outcome.climb.point.x), 0):
                scouts.run(climb, -np.inf)
                scouts.rank(climb)
        ends = [scout for scout in self.scouts.ranked if scout.merit < self.scouts.best - TUNING.same_optimum]
        distinct = {round(scout.value, 1): scout for scout in ends if scout.predicted_gain < 1}
        for scout in list(distinct.values())[: TUNING.most_finalists]:
            other = self._carried([scout], [], moves=False)
            finite = other and other.stop is Stop.CONVERGED and not other.infinite.any()
            if other and finite and other.climb.value < outcome.climb.value - TUNING.same_optimum:
                return other
        return None


def _best(*outcomes: Outcome | None) -> Outcome | None:
    return max(filter(None, outcomes), key=lambda outcome: outcome.climb.merit, default=None)


def _is_refuted(sampled: Climb, promoted: Climb) -> bool:
    """Whether rows that the sample lacked, such as one with a huge input under `exp`, outweigh all the others."""
    before, after = (climb.value / climb.objective.n for climb in (sampled, promoted))
    return not after > before - max(abs(before), 1.0)


def promote(stages: Stages, climb: Climb, stage: int) -> Climb:
    """On more data. A probability of 0 in the sample need not be 0 there."""
    size, sample = climb.chart.size, climb.objective
    # Where EM is slow, measure the curvature on the last sample, if that costs less than the passes it saves.
    affordable = size <= min(TUNING.most_newton_values, sample.n / TUNING.rows_per_value)
    slow = stage == stages.last and size * sample.cost < (climb.iterations - 3) * stages.objective().cost
    if slow and climb.accelerate and affordable:
        climb.use(climb.curvature())
    shares, least = stages.space.mask("simplex", "unit"), 0.1 / max(sample.n, stages.space.size)
    x = stages.space.settle(np.where(shares, np.clip(climb.point.x, least, 1 - least), climb.point.x))
    moved = climb.moved(stages.in_same_form(sample, stage), x)
    if stages.barrier and not moved.point.valid:  # more rows have more walls
        x = within_further_walls(sample, moved.objective, x)
        return Climb(moved.objective, moved.objective.at(x), climb.accelerate)
    return moved
