"""The last climb, on all the data: until nothing rises by the slope, by the curvature, or to or from an edge."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.curvature import Curvature
from emdsl.runtime.objective.function import Point
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.degeneracy import collapsed_elements, running_off
from emdsl.runtime.optimise.divergence import (
    distant_maximum,
    level_ground,
    onward_step,
    outward_direction,
    outward_directions,
)
from emdsl.runtime.optimise.edges import (
    Edges,
    back_from_afar,
    far_out,
    find_edges,
    higher_along,
    higher_by_values,
    lifted_point,
    limit_point,
    nearer_to_zero,
    off_edges,
    off_plateau,
    snap_to_edges,
    through_infinity,
)
from emdsl.runtime.optimise.poles import resting_place
from emdsl.runtime.optimise.ridges import beyond_inflection, level_inside, outgrown, rising_ridge
from emdsl.runtime.optimise.settings import TUNING
from emdsl.runtime.optimise.state import FitState


class Stop(Enum):
    """Why the winning climb ended."""

    CONVERGED = "converged"
    DIVERGING = "diverging"  # real parameters are on their way to infinity
    STALLED = "stalled"
    MAX_ITER = "max_iter"
    INTERRUPTED = "interrupted"


@dataclass
class Outcome:
    climb: Climb
    stop: Stop
    zero: Array  # of the parameters' elements, as is the next: see `Edges`
    infinite: Array
    curvature: Curvature | None = None  # where it was measured
    nodes_settled: bool = True
    at_wall: bool = False
    at_pole: bool = False  # some of `zero` are held at one


def _at_level(climb: Climb, level: int) -> Climb:
    """With at least this level of quadrature."""
    if climb.objective.level >= level or climb.objective.engine.spec.approximation and not level:
        return climb
    finer = climb.moved(replace(climb.objective, level=level))
    finer.trace[:0] = np.minimum(climb.trace[:-1], finer.value).tolist()
    return finer


def _lingers(climb: Climb) -> bool:
    """Whether Newton's steps ended slowly. The curvature then shows any level ground, and costs only one more."""
    objective = climb.objective
    newtons = objective.engine.spec.unimodal and objective.numeric and not objective.renewal.is_diagonal
    return newtons and climb.iterations > 2 and climb.chart.size <= TUNING.most_newton_values and not climb.is_swift


class Convergence:
    def __init__(self, state: FitState) -> None:
        self.state, self.stages = state, state.stages
        self.stages.level = max(self.stages.level, 0)
        self._suspect = False  # a sample shows an edge or a level direction, so the curvature of the whole is measured
        self._strayed = False  # on a sample, some elements lie on level ground
        self._outward: list[Array] = []  # how the climb on a sample went to infinity
        self._stop, self._nodes_settled = Stop.MAX_ITER, True
        self._curvature: Curvature | None = None
        self._edges: Edges | None = None

    def preview(self, climb: Climb) -> None:
        """Learn from a climb on the first sample, where it is cheap, what to look for on all the data."""
        costly = climb.chart.size * climb.objective.cost > TUNING.inspection_work / 10
        if not climb.accelerate or costly and not climb.may_creep:
            self._strayed = climb.accelerate and not climb.objective.engine.form.complete and any(level_ground(climb))
            return
        scout, climb = climb, _at_level(climb, 0)
        climb.advance(1e-6, min(climb.iterations + 30, self.state.max_iter))
        if (outward := outward_direction(climb, outward_directions(climb))) is not None:
            self._suspect, self._outward = True, [outward]
            return
        curvature = climb.curvature()
        if climb is scout and (higher := beyond_inflection(climb, curvature)):
            climb.jump(higher)
            climb.advance(1e-6, min(climb.iterations + TUNING.patience, self.state.max_iter))
            curvature = climb.curvature()
        if climb.may_creep:
            scout.reserve = curvature.newton_factor()
        level = curvature.directions[1].size or len(curvature.dead)
        self._suspect = bool(level or curvature.on_edge[~climb.chart.share].any())

    def finish(self, climb: Climb) -> Outcome | None:
        """None if the climb collapses. Elements that tend to a pole, and positive ones to infinity, are held there."""
        state, space = self.state, self.stages.space
        state.current, (infinite, poles) = climb, np.zeros((2, space.size), bool)
        if self.stages.spec.has_quadrature and state.tol:
            most = state.max_iter if state.tol > TUNING.scout_tol else min(TUNING.scout_iterations[1], state.max_iter)
            climb.advance(max(TUNING.scout_tol, state.tol), most)
        climb = self._with_enough_nodes(_at_level(climb, 0))
        if (sound := state.sound(climb, self.stages.last, self._converge)) is None:
            return None
        climb = sound
        while state.options.maximises and climb.iterations < state.max_iter and (reached := climb.poles).any():
            self._converge(climb := self._held_at_poles(climb, reached))
            poles |= reached
            if collapsed_elements(climb) is not None:
                return None
        if not poles.any() and (inside := self._off_a_level_edge(climb)) is not None:
            self._converge(climb := climb.restarted(climb.objective, inside))
        while self._edges and self._is_limit(climb, self._edges):
            x, held = limit_point(climb, self._edges.infinite, state.tol), climb.chart.elements(self._edges.infinite)
            climb, infinite, self._outward = climb.restarted(climb.objective.holding(held, x), x), infinite | held, []
            self._converge(climb)
        edges = self._edges or Edges(*np.zeros((2, climb.chart.size), bool))
        infinite |= climb.chart.elements(edges.infinite)
        stop = Stop.DIVERGING if (edges.infinite & ~climb.chart.half_line).any() else self._stop
        zero = edges.zero | (self._curvature.on_edge & ~climb.chart.share if self._curvature else False)
        zero = climb.chart.elements(zero) | poles
        return Outcome(climb, stop, zero, infinite, self._curvature, self._nodes_settled, at_pole=bool(poles.any()))

    def _off_a_level_edge(self, climb: Climb) -> Array | None:
        """There the curvature shows what is not identified. With latents, a profile costs as much as a fit."""
        edges, curvature, spec = self._edges, self._curvature, self.stages.spec
        if not (edges and curvature and self._stop is Stop.CONVERGED and self.state.options.searches):
            return None
        plain = climb.objective.engine.form.complete and not spec.interior and not edges.infinite.any()
        zero = climb.chart.elements(edges.zero | curvature.on_edge)
        return level_inside(climb, zero) if plain and zero.any() and not curvature.undetermined.any() else None

    def _held_at_poles(self, climb: Climb, reached: Array) -> Climb:
        """In the general form, since the fast one may not suit a simplex that is partly held."""
        general = replace(self.stages.objective(general=True), space=climb.objective.space, level=climb.objective.level)
        x, self._outward = resting_place(general, climb.point.x, reached), []
        return climb.restarted(general.holding(reached, x), x)

    def _is_limit(self, climb: Climb, edges: Edges) -> bool:
        """A positive parameter's limit is a model too, such as the normal that a Student's t tends to."""
        return bool(climb.accelerate and edges.infinite.any() and climb.chart.half_line[edges.infinite].all())

    def _with_enough_nodes(self, climb: Climb) -> Climb:
        for attempt in range(TUNING.highest_level + 1):
            if self._needs_more_nodes(climb):
                climb = _at_level(climb, self.stages.level)
            elif attempt:
                break
            checked_at = climb.value
            self._converge(climb)
            if climb.value < checked_at + TUNING.same_optimum:  # the nodes were checked all but here
                break
        return climb

    def _needs_more_nodes(self, climb: Climb) -> bool:
        """Raise the level of quadrature until a further rise leaves the log-likelihood as it is."""
        stages, objective, value = self.stages, climb.objective, climb.value
        stages.level = objective.level
        if stages.spec.has_quadrature and stages.last:
            sample = stages.in_same_form(objective, 0)
            if sample.value(climb.point.x) == replace(sample, level=stages.level + 1).value(climb.point.x):
                return False  # this form has no nodes
        while stages.spec.has_quadrature and stages.level < TUNING.highest_level:
            finer = replace(objective, level=stages.level + 1).value(climb.point.x)
            objective.passes += 1
            slack = self.state.tol * stages.spec.factorised
            self._nodes_settled = abs(finer - value) < 1e-3 + 1e-8 * objective.n
            if abs(finer - value) < 1e-6 + 1e-9 * objective.n + slack or finer == -np.inf:
                break
            stages.level, value = stages.level + 1, finer
        return stages.level > objective.level

    def _find_edges(self, climb: Climb) -> Edges:
        # On large data, strides are followed only given a reason.
        slow = (not self.stages.last or climb.iterations > 8) and not climb.is_swift
        looks = slow or self._curvature or self._suspect or self._strayed or abs(climb.point.loglik) < 1
        ways = outward_directions(climb, self._curvature) if looks else () if climb.is_swift else onward_step(climb)
        directions = chain(self._outward, ways)
        return find_edges(climb, self.stages.in_same_form(climb.objective, 0), directions)

    def _converge(self, climb: Climb) -> None:
        state, objective, size = self.state, climb.objective, climb.chart.size
        state.current, self._stop, self._curvature, self._edges = climb, Stop.MAX_ITER, None, None
        cheap = (size * objective.cost < TUNING.inspection_work or climb.may_creep) and not self.stages.last
        inspect = size <= TUNING.most_newton_values and (self._suspect or cheap)
        tol = state.tol and max(state.tol, 10 * climb.point.rounding)
        negligible = 0.0
        if state.coarse_tol:  # the usual tolerance holds if it can be afforded
            affordable = max(TUNING.patience, int(TUNING.search_work / objective.cost))
            climb.advance(tol, min(affordable, state.max_iter), watch=lambda climb: state.report("converging", climb))
            if not climb.predicted_gain < tol:
                tol = negligible = state.coarse_tol

        def advance() -> bool:
            """Says whether the climb came to an end. A slow one pauses, ever more seldom."""
            most = min(2 * climb.iterations + size + TUNING.patience, state.max_iter)
            earlier = climb.point.x

            def runs_away(climb: Climb) -> bool:
                state.report("converging", climb)
                return bool(far_out(climb, earlier).any())

            climb.advance(tol, most, True, runs_away)
            return climb.predicted_gain < tol or climb.stalled

        while climb.iterations < state.max_iter:
            ended = advance()
            if climb.stalled and (self.stages.is_fast(objective) or collapsed_elements(climb) is not None):
                self._stop = Stop.STALLED
                return
            if running_off(climb).any() or tol and climb.iterations < state.max_iter and climb.poles.any():
                return
            if not tol or not ended and (not climb.accelerate or climb.iterations >= state.max_iter):
                if ended:
                    return
                continue
            if objective.hard and not climb.accelerate:
                self._stop = Stop.STALLED if climb.stalled else Stop.CONVERGED
                return
            if ended and (inspect or _lingers(climb) or (climb.stalled or climb.misled) and climb.may_creep):
                self._curvature, before = climb.curvature(), climb.value
                if climb.accelerate:
                    climb.use(self._curvature)
                    if (ended := advance()) and climb.value > before + 100 * tol:
                        continue
            self._edges = self._find_edges(climb)
            if self._is_limit(climb, self._edges):
                return
            escapes = filter(None, self._escapes(climb, self._edges, ended))
            higher = next((point for point in escapes if not negligible or point.value > climb.value + tol), None)
            if higher and climb.accelerate and climb.iterations < state.max_iter:
                climb.jump(higher)
                self._edges = None
            elif not self._edges.infinite.any() and (infinite := self._along_ridge(climb, ended)) is not None:
                self._edges, self._curvature = replace(self._edges, infinite=infinite[climb.chart.element]), None
                return
            elif ended:
                # Where the slope misleads and the compass finds nothing higher, the objective has a kink.
                kink = self._curvature and climb.rejected is None
                self._stop = Stop.CONVERGED if not higher and (climb.predicted_gain < tol or kink) else Stop.STALLED
                break
        may_snap = self._stop is Stop.CONVERGED and climb.accelerate and climb.iterations < state.max_iter
        if may_snap and (snapped := snap_to_edges(climb)):
            climb.accept(snapped)

    def _along_ridge(self, climb: Climb, ended: bool) -> Array | None:
        """If the climb is on a ridge that bends to infinity, follow that to its limit. Gives the elements that grow."""
        if not climb.accelerate or self.stages.spec.unimodal or climb.iterations >= self.state.max_iter:
            return None
        if self.stages.spec.has_quadrature and not ended:  # its passes are slow at a vast slope
            return None
        suspects = outgrown(climb, ended) | (self._curvature.undetermined if ended and self._curvature else False)
        if not (ridge := rising_ridge(climb, suspects)):
            return None
        if ridge.end.value > climb.value:
            climb.jump(ridge.end)
        return ridge.infinite

    def _escapes(self, climb: Climb, edges: Edges, ended: bool) -> Iterator[Point | None]:
        """Attempts at a higher point that the slope does not lead to."""
        curvature = self._curvature if ended else None
        yield off_edges(climb, edges.zero)
        if edges.distant is not None:
            yield distant_maximum(climb, edges.distant)
        yield through_infinity(climb)
        yield back_from_afar(climb)
        if climb.accelerate and edges.zero.any():
            if not ended or climb.stalled:
                yield self._from_inside(climb, edges.zero)
            yield nearer_to_zero(climb, edges.zero)
        if curvature and climb.accelerate and curvature.directions[2].size:  # a saddle
            yield higher_along(climb, curvature.u, curvature.directions[2][:, 0], (0.03, 0.3, 1, 3, 10))
        if curvature and climb.accelerate:
            yield beyond_inflection(climb, curvature)
            yield off_plateau(climb, curvature.dead[~(edges.infinite | curvature.on_edge)[curvature.dead]])
        if curvature and climb.accelerate and curvature.by_values:
            factor = curvature.newton_factor()
            yield higher_along(climb, curvature.u, factor @ (curvature.gradient @ factor), (0.5, 1))
        elif curvature and climb.accelerate and climb.may_creep:
            yield higher_by_values(climb, curvature.rounded)
        if curvature and climb.stalled:  # compass search
            u = climb.chart.coordinates(climb.point.x)
            yield from (higher_along(climb, u, way, (1e-3, 1e-2, 0.1, 1)) for way in curvature.compass())

    def _from_inside(self, climb: Climb, zero: Array) -> Point | None:
        """A latent's tiny variance pins its mean, for EM and for the score alike. So climb again with it lifted."""
        point = climb.objective.at(lifted_point(climb, zero))
        if not point.valid:
            return None
        detour = Climb(climb.objective, point, True)
        detour.advance(TUNING.level / 10, TUNING.patience + climb.chart.size, newton=True)
        return detour.point if detour.value > climb.value + TUNING.level else None
