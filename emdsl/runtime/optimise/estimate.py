"""The one driver that fits every model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Spec
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.engine import engine_for
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.counting import count_parameters
from emdsl.runtime.optimise.diagnosis import (
    certainty_elements,
    certainty_error,
    collapse_error,
    curvature_warnings,
    edge_warnings,
    empty_state_warnings,
    impossible_data_error,
    unidentified_elements,
)
from emdsl.runtime.optimise.presentation import canonical_form
from emdsl.runtime.optimise.scouting import Settings
from emdsl.runtime.optimise.search import Search
from emdsl.runtime.optimise.stages import Stages, fitting_environment

_DEFAULT_MAX_ITER = 10_000
_LARGE_DATA_CELLS = 200_000


@dataclass(frozen=True)
class Options:
    """How to fit. `None` asks for the default."""

    init: Mapping[str, Any] | None = None
    fixed: Mapping[str, Any] | None = None  # None or NaN leaves an element free
    restarts: int | None = None
    seed: int | None = None
    max_iter: int | None = None
    tol: float | None = None
    accelerate: bool = True
    hard: bool = False
    threads: int | None = None
    progress: Callable[[str, int, float], None] | None = None  # (stage, iteration, objective)
    _restated: Callable[[Array], Array] = np.asarray  # where inputs were moved: the point as the user will see it


@dataclass(frozen=True)
class Estimate:
    """The winning start. Parameters are under the user's names, in their declared shapes."""

    params: dict[str, Array]
    free: dict[str, Array]  # False where an element is fixed, by the model or by `Options.fixed`
    infinite: dict[str, Array]  # True where an element's best value is at infinity, so that it has no standard error
    loglik: float
    objective: float
    trace: list[float]
    iterations: int
    passes: int
    n_params: int
    converged: bool
    warnings: list[str]
    starts: int
    starts_at_best: int
    level: int  # of quadrature; later work on this fit should use the same
    interrupted: bool
    identified: bool  # false only where the curvature was measured, and found level in some direction


def _check_options(options: Options) -> None:
    for name, least in (("restarts", 1), ("seed", 0), ("max_iter", 0), ("threads", 1)):
        value = getattr(options, name)
        if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least):
            raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if options.tol is not None and not (isinstance(options.tol, Real) and 0 <= options.tol < np.inf):
        raise InputError(f"tol must be a number of at least 0, not {options.tol!r}")


def _search_settings(options: Options, stages: Stages) -> Settings:
    # Passes over large data are worth saving; on small data further digits cost nothing.
    large = stages.last > 0 or stages.merged.rows * max(stages.merged.width, 1) > _LARGE_DATA_CELLS
    tol = (1e-4 if large else 1e-8) if options.tol is None else float(options.tol)
    max_iter = _DEFAULT_MAX_ITER if options.max_iter is None else int(options.max_iter)
    return Settings(options.restarts, max_iter, tol, options.accelerate, options.progress)


def _held_at_start(space: Space, init: Mapping[str, Any] | None) -> dict[str, Array]:
    """The elements that every start shares, with NaN for the others. A held value overrides a given one."""
    held = {name: slot.held for name, slot in space.slots.items()}
    for name, values in space.checked(init, "init").items():
        slot = space.slots[name]
        merged = slot.hold(values)
        exact = not slot.fault(merged) and (slot.domain != "simplex" or not (abs(merged.sum(-1) - 1) > 1e-12).any())
        held[name] = merged if exact or np.isnan(merged).any() else slot.settle(values)
    return held


def _run_search(search: Search, options: Options) -> Climb:
    stages, space = search.stages, search.stages.space
    held = _held_at_start(space, options.init)
    complete = not any(np.isnan(values).any() for values in held.values())
    if complete:
        climb = search.from_given(space.join(held))
    else:
        start_space = Space(stages.spec, stages.dataset.givens, held)
        search.explore(start_space, bool(options.init))
        climb = search.conclude()
        if climb is None and stages.last and not stages.merged.in_parts:  # the sample may lack what the whole has
            stages.forget_samples()
            search.started = 0
            search.explore(start_space, bool(options.init))
            climb = search.conclude()
    if climb is not None:
        return climb
    if search.collapse is not None or search.unusable is None:
        blamed = space.free & False if search.collapse is None else search.collapse
        raise collapse_error(space, stages.dataset, blamed, stages.hard)
    engine: Any = engine_for(stages.spec, stages.dataset, stages.spec.general, stages.threads)
    at = space.values(search.unusable, 0.0), bool(options.init)
    raise engine.impossible_data_error(*at) if stages.dataset.in_parts else impossible_data_error(engine, *at)


def _judge(search: Search, climb: Climb) -> tuple[bool, list[str]]:
    """Whether the winner has converged, and what the user should know of it."""
    space, settings = search.stages.space, search.settings
    if not climb.chart.size:
        return True, []
    if not settings.max_iter or not settings.tol:
        return False, []
    if not search.converged and climb.iterations >= settings.max_iter:
        return False, [f"not converged after {climb.iterations} iterations; raise max_iter"]
    runaway = search.runaway = search.runaway_elements(climb)
    if (blamed := certainty_elements(climb, runaway)) is not None:
        raise certainty_error(space, blamed)
    if runaway is not None:
        warning = f"no maximum: the objective keeps rising, ever more slowly, as {space.describe(runaway)} "
        # A positive parameter's limit is a model too, such as the normal that a Student's t tends to.
        if space.mask("positive")[runaway].all():
            return search.converged, [warning + "goes to infinity; the other estimates are those of the limit"]
        return False, [warning + "goes to plus or minus infinity; do the inputs separate some outcomes?"]
    if not search.converged:
        return False, ["not converged: the iteration is stuck, though the objective still rises in some direction"]
    if search.curvature:
        return True, curvature_warnings(search.curvature)
    return True, edge_warnings(space, search.vanished_elements(climb))


def _estimate_from(search: Search, climb: Climb, options: Options, interrupted: bool) -> Estimate:
    stages, space, objective, point = search.stages, search.stages.space, climb.objective, climb.point
    trace, passes = list(climb.trace), objective.passes
    converged, warnings = (
        (False, ["interrupted: this is the best fit so far"]) if interrupted else _judge(search, climb)
    )
    if not search.settings.tol and not interrupted:  # iterations that could not rise stayed where they were
        trace += trace[-1:] * (search.settings.max_iter + 1 - len(trace))
    if objective.hard:
        objective = replace(objective, hard=False)
        point = objective.at(point.x)
    sample = replace(stages.in_same_form(objective, 0), hard=False, level=objective.level)
    x, source = canonical_form(objective, sample, point.x, bool(options.init), options._restated)
    flat = search.curvature.directions[1].shape[1] if converged and search.curvature else None
    if converged and climb.chart.size and not stages.last:
        warnings += empty_state_warnings(stages.probe(), x)
    if not search.level_settled:
        warnings.append("the log-likelihood is approximate: it still changes at the most quadrature nodes")
    return Estimate(
        params=space.named(x),
        free={name: slot.estimated for name, slot in space.slots.items()},
        infinite=space.named(space.free & (False if search.runaway is None else search.runaway[source])),
        loglik=point.loglik,
        objective=point.value,
        trace=trace,
        iterations=len(trace) - 1,
        passes=passes,
        n_params=count_parameters(objective, sample, point, stages.dataset, flat),
        converged=bool(converged),
        warnings=warnings,
        starts=search.started,
        starts_at_best=search.at_best,
        level=objective.level,
        interrupted=interrupted,
        identified=not (converged and search.curvature and unidentified_elements(search.curvature).any()),
    )


def estimate(spec: Spec, dataset: Dataset, options: Options) -> Estimate:
    """Maximise the objective. Raises `InputError` for bad options or data, and `FitError` where no maximum exists."""
    _check_options(options)
    space = Space(spec, dataset.givens, options.fixed)
    with fitting_environment(dataset, space):
        stages = Stages(spec, dataset, space, options.threads, options.hard, int(options.seed or 0))
        search = Search(stages, _search_settings(options, stages))
        try:
            return _estimate_from(search, _run_search(search, options), options, False)
        except KeyboardInterrupt:
            climb = search.current
            if climb is not None and climb.objective.n != dataset.n:
                climb = search.promote(climb, stages.last)
            if climb is None or not climb.point.valid:
                raise
            return _estimate_from(search, climb, options, True)
