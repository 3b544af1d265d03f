"""The one driver that fits every model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Spec
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.engine import engine_for
from emdsl.runtime.objective.function import Objective
from emdsl.runtime.objective.restricted import integrated_elements
from emdsl.runtime.optimise.convergence import Convergence, Outcome, Stop
from emdsl.runtime.optimise.correction import corrected
from emdsl.runtime.optimise.counting import count_parameters
from emdsl.runtime.optimise.diagnosis import (
    Finding,
    certainty_elements,
    certainty_error,
    collapse_error,
    curvature_findings,
    edge_findings,
    empty_state_findings,
    impossible_data_error,
    infinite_term_findings,
    refuse_if_rounded,
    shrunk_together,
)
from emdsl.runtime.optimise.edges import lifted_point
from emdsl.runtime.optimise.poles import rising_towards_edges
from emdsl.runtime.optimise.presentation import canonical_form
from emdsl.runtime.optimise.proposals.magnitudes import neutral_point
from emdsl.runtime.optimise.search import Search, promote
from emdsl.runtime.optimise.settings import TUNING, Options
from emdsl.runtime.optimise.stages import Stages, fitting_environment
from emdsl.runtime.optimise.state import FitState
from emdsl.runtime.optimise.walls import is_blocked, without_barrier


@dataclass(frozen=True)
class Estimate:
    """The winning start. Parameters are under the user's names, in their declared shapes."""

    params: dict[str, Array]
    free: dict[str, Array]  # False where an element is fixed, by the model or by `Options.fixed`
    infinite: dict[str, Array]  # True where an element's best value is at infinity, so that it has no standard error
    loglik: float
    objective: float
    exact: bool  # false where the posterior was approximated
    bound: float  # Jensen's, on the log-likelihood
    loglik_error: float | None  # None where `loglik` is only the bound
    trace: list[float]
    passes: int
    n_params: int
    stop: Stop
    findings: list[Finding]
    starts: int
    starts_at_best: int
    factors: list[Array] | None  # by block, the natural parameters of a factorised q
    level: int  # of quadrature; later work on this fit should use the same

    @property
    def iterations(self) -> int:
        return len(self.trace) - 1

    @property
    def converged(self) -> bool:
        return self.stop is Stop.CONVERGED

    @property
    def interrupted(self) -> bool:
        return self.stop is Stop.INTERRUPTED

    @property
    def identified(self) -> bool:
        """False only where the curvature was measured, and found level in some direction."""
        return not any(finding.kind in ("not identified", "saddle") for finding in self.findings)

    @property
    def warnings(self) -> list[str]:
        return [finding.text for finding in self.findings]


def _held_at_start(space: Space, init: Mapping[str, Any] | None) -> dict[str, Array]:
    """The elements that every start shares, with NaN for the others. A held value overrides a given one."""
    held = {name: slot.held for name, slot in space.slots.items()}
    for name, values in space.checked(init, "init").items():
        slot = space.slots[name]
        merged = slot.hold(values)
        exact = not slot.fault(merged) and (slot.domain != "simplex" or not (abs(merged.sum(-1) - 1) > 1e-12).any())
        held[name] = merged if exact or np.isnan(merged).any() else slot.settle(values)
    return held


def _best_outcome(search: Search) -> Outcome | None:
    stages, init = search.stages, search.state.options.init
    held = _held_at_start(stages.space, init)
    integrated = integrated_elements(stages.space) if search.state.options.reml else None
    if not any(np.isnan(values).any() for values in held.values()):
        stages.integrated = integrated
        return search.from_given(stages.space.join(held))
    outcome = search.run(Space(stages.spec, stages.dataset.givens, held), bool(init))
    if outcome is None or integrated is None:
        return outcome
    # The restricted maximum lies near the ordinary one, which is far cheaper to search for.
    climb, stages.integrated = outcome.climb, integrated
    start = search.state.begin(lifted_point(climb, outcome.zero[climb.chart.element] & climb.chart.scale), stages.last)
    return Convergence(search.state).finish(start) if start else None


def _past_the_barrier(state: FitState, outcome: Outcome) -> Outcome:
    if outcome.stop is Stop.MAX_ITER:
        state.stages.lower_barrier()
        plain, ends = state.stages.objective(), (outcome.climb.point.x, outcome.climb.milestones[0][1])
        # What the climb has gained may be all the barrier's, and the objective itself then fell.
        return replace(outcome, climb=outcome.climb.restarted(plain, max(ends, key=plain.value)))
    if not (state.stages.barrier or is_blocked(outcome.climb)):
        return outcome
    if is_blocked(climb := without_barrier(state.stages, outcome.climb)):
        stop = Stop.CONVERGED if outcome.stop is Stop.STALLED else outcome.stop
        return replace(outcome, climb=climb, stop=stop, curvature=None, at_wall=True)
    freed = climb.restarted(state.stages.objective(), climb.point.x)
    return Convergence(state).finish(freed) or replace(outcome, climb=climb)


def _failure(state: FitState) -> Exception:
    """Why no start gave a fit. A row that has no finite density is the likeliest cause."""
    stages, space = state.stages, state.stages.space
    if points := [space.values(x, 0.0) for x in state.unusable[:8]]:
        engine = engine_for(stages.spec, stages.dataset, stages.spec.general, stages.threads)
        with suppress(np.linalg.LinAlgError):  # where a row's density is 0 or infinite, show the latter
            points = sorted(points, key=lambda p: not engine.loglik(p) > 0)
        error = impossible_data_error(engine, points[0], bool(state.options.init))
        if state.collapse is None or isinstance(error, InputError):
            return error
    blamed = space.free & False if state.collapse is None else state.collapse
    in_prior = rising_towards_edges(stages.probe(), neutral_point(space), blamed & space.positive)
    return collapse_error(space, stages.dataset, blamed, stages.hard, bool(blamed.any() and (in_prior == blamed).all()))


def _infinite_findings(search: Search, outcome: Outcome, infinite: Array) -> list[Finding]:
    space = search.stages.space
    text = f"no maximum: the objective keeps rising, ever more slowly, as {space.describe(infinite)} goes to "
    if outcome.stop is Stop.DIVERGING:
        discrete = any(each.observed and each.support in ("binary", "label", "count") for each in space.spec.columns)
        hint = "do the inputs separate some outcomes?" if discrete else "a simpler model may be its limit"
        found = [Finding("infinite", text + "plus or minus infinity; " + hint)]
    else:
        found = [Finding("infinite", text + "infinity; the other estimates are those of the limit")]
    if finite := search.finite_maximum(outcome):
        x, places = finite.climb.point.x, np.flatnonzero(outcome.infinite)[:6]
        values = ", ".join(f"{space.describe(np.arange(space.size) == at)} = {x[at]:.4g}" for at in places)
        text = f"a finite local maximum exists too, {outcome.climb.value - finite.climb.value:.3g} lower, with {values}"
        found.append(Finding("finite maximum", text + "; start there with init to get it"))
    return found


def _findings(search: Search, outcome: Outcome, x: Array, source: Array) -> list[Finding]:
    """What the user should know of the winner. Element i of `x`, as it is reported, was element `source[i]`."""
    state, stages, climb, space = search.state, search.stages, outcome.climb, search.stages.space
    if outcome.stop is Stop.INTERRUPTED:
        return [Finding("not converged", "interrupted: this is the best fit so far")]
    if not (space.free.any() and state.max_iter and state.tol):
        return []
    if outcome.stop is Stop.MAX_ITER:
        return [Finding("not converged", f"not converged after {climb.iterations} iterations; raise max_iter")]
    if (blamed := certainty_elements(climb, outcome.infinite)) is not None:
        raise certainty_error(space, blamed)
    refuse_if_rounded(replace(climb.objective, space=space, plans={}), climb.point.x, outcome.zero)
    found = _infinite_findings(search, outcome, outcome.infinite[source]) if outcome.infinite.any() else []
    found += infinite_term_findings(replace(climb.objective, space=space, plans={}), climb.point.x)
    if outcome.stop is Stop.STALLED:
        text = "not converged: the iteration is stuck, though the objective still rises in some direction"
        found.append(Finding("not converged", text))
    if outcome.stop is Stop.CONVERGED:
        found += curvature_findings(outcome.curvature, source) if outcome.curvature else []
        found += edge_findings(space, outcome.zero[source])
        text = "a prior's density is infinite on that edge, so the objective is arbitrary"
        found += [Finding("edge", text + "; the other estimates are those of the limit")] * outcome.at_pole
        found += [] if stages.last else empty_state_findings(stages.probe(), x)
    if outcome.at_wall:
        text = "the maximum lies on the edge of an argument's domain, such as a rate of 0 or a probability of 1 in some"
        text += " row, or on that of a prior's support" if stages.spec.has_prior else " row"
        found.append(Finding("edge", text + "; the parameters that hold it there have no standard errors"))
    if not search.confirmed:
        text = f"the search ended after {search.started} starts without reaching its best value again"
        found.append(Finding("unconfirmed", text + ", so a higher maximum may exist; raise restarts"))
    return found


def _factors(objective: Objective, x: Array) -> list[Array] | None:
    """The bound has many maxima in q, so the fit's own cannot be found again from the parameters."""
    engine = objective.engine
    found = objective.at(x).expectation if engine.spec.factorised and not engine.dataset.in_parts else None
    return [np.asarray(each.found) for _, each in sorted(found.q.blocks.items())] if found and found.q else None


def _back_from_limit(outcome: Outcome, x: Array) -> Array:
    """At a limit, some rows have no score at all, and some directions are flat only there."""
    if outcome.stop is Stop.CONVERGED and outcome.curvature:
        return np.where(shrunk_together(outcome.curvature), outcome.climb.start, x)
    if outcome.stop is not Stop.DIVERGING:
        return x
    start, space = outcome.climb.start, outcome.climb.objective.space
    gone = outcome.infinite | (abs(x) < TUNING.resolved_scale * abs(start))
    return np.where(gone & space.mask("real", "positive"), start, x)


def _estimate_from(search: Search, outcome: Outcome) -> Estimate:
    state, stages, space, climb = search.state, search.stages, search.stages.space, outcome.climb
    trace, passes, point = list(climb.trace), climb.objective.passes, climb.point
    if not state.tol and outcome.stop is not Stop.INTERRUPTED:  # iterations that could not rise stayed where they were
        trace += trace[-1:] * (state.max_iter + 1 - len(trace))
    objective = replace(climb.objective, space=space, hard=False, plans={})
    point = objective.at(point.x) if stages.hard else point
    moves = state.options.searches and outcome.stop is Stop.CONVERGED and not (stages.hard or outcome.at_wall)
    final = corrected(objective, point, climb if moves else None)
    point = final.point
    sample = replace(stages.in_same_form(objective, 0), hard=False, level=objective.level)
    x, source = canonical_form(objective, sample, point.x, bool(state.options.init), state.options._restated)
    ended = outcome.stop in (Stop.CONVERGED, Stop.DIVERGING)
    flat = outcome.curvature.directions[1].shape[1] if ended and outcome.curvature else None
    flat = flat if flat is None or outcome.stop is Stop.CONVERGED else flat + int(outcome.infinite.sum())
    flat = 0 if search.regular else flat
    findings = _findings(search, outcome, x, source)
    if not outcome.nodes_settled and final.exact:
        text = "the log-likelihood is approximate: it still changes at the most quadrature nodes"
        findings.append(Finding("approximate", text))
    return Estimate(
        params=space.named(x),
        free={name: slot.estimated for name, slot in space.slots.items()},
        infinite=space.named(outcome.infinite[source]),
        loglik=final.loglik,
        objective=point.value + (final.loglik - point.loglik),
        exact=final.exact,
        bound=point.loglik,
        loglik_error=final.error,
        trace=trace,
        passes=passes,
        n_params=count_parameters(objective, sample, point, stages.dataset, flat, _back_from_limit(outcome, point.x)),
        stop=outcome.stop if space.free.any() else Stop.CONVERGED,
        findings=findings,
        starts=search.started,
        starts_at_best=search.starts_at_best,
        factors=_factors(objective, x),
        # An interrupted search may have been on rough nodes, and a rough q does not follow a small change.
        level=max(objective.level, int(objective.engine.spec.factorised)),
    )


def estimate(spec: Spec, dataset: Dataset, options: Options) -> Estimate:
    """Maximise the objective. Raises `InputError` for bad options or data, and `FitError` where no maximum exists."""
    options.check()
    space = Space(spec, dataset.givens, options.fixed)
    with fitting_environment(dataset, space):
        # From a given start, textbook EM takes its own steps until a wall blocks them.
        barrier = options.searches or options.maximises and not options.init
        stages = Stages(spec, dataset, space, options.threads, options.hard, int(options.seed or 0), barrier)
        state = FitState(stages, options)
        search = Search(state)
        try:
            outcome = _best_outcome(search)
            if outcome is None and search.started > 1 and stages.last and stages.takes_starts(stages.last):
                stages.forget_samples()  # a sample may lack what the whole has
                outcome = _best_outcome(search := Search(state))
            if outcome is None:
                raise _failure(state)
            walled = spec.interior and options.maximises
            return _estimate_from(search, _past_the_barrier(state, outcome) if walled else outcome)
        except KeyboardInterrupt:
            stages.lower_barrier()
            climb = state.current
            if climb is not None and spec.interior:
                climb = climb.restarted(stages.objective(), climb.point.x)
            if climb is not None and climb.objective.n != dataset.n:
                climb = promote(stages, climb, stages.last)
            if climb is None or not climb.point.valid:
                raise
            return _estimate_from(search, Outcome(climb, Stop.INTERRUPTED, *np.zeros((2, space.size), bool)))
