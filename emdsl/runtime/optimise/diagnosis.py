"""What is wrong with the place where a climb ended, in the user's names."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from emdsl.runtime.base.faults import FitError, InputError
from emdsl.runtime.base.spec import IMPOSSIBLE, Array, Latent, Values
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import Space, correlation_floor
from emdsl.runtime.objective.curvature import Curvature
from emdsl.runtime.objective.engine import Engine
from emdsl.runtime.objective.function import Objective
from emdsl.runtime.optimise.climb import Climb

_VANISHED_SCALE = 1e-7  # of its earlier value
_RUNAWAY_GAPS = (1e-5, 1e-2)  # below the final objective, from where the last strides are measured
_NARROW_SCALE = 0.01  # of the widest state's
_FEWEST_ROWS_IF_NARROW = 4.5
_EMPTY_STATE_COUNT = 1e-3


def vanished_scales(space: Space, earlier: Array, later: Array) -> Array:
    """The positive elements that have all but vanished, and the covariances that have become singular."""
    mask = space.mask("positive") & ~(later > _VANISHED_SCALE * earlier)
    for slot in space.slots.values():
        if slot.domain == "covariance":
            gone = np.eye(slot.shape[-1], dtype=bool) & ~(slot.of(later) > _VANISHED_SCALE**2 * slot.of(earlier))
            singular = (correlation_floor(slot.of(later)) < 1e-11) & ~gone.any((-1, -2))
            slot.of(mask)[...] = (gone | singular[..., None, None]) & slot.free
    return mask


def _is_fragile(climb: Climb, shrunk: bool) -> bool:
    """Whether the objective hangs on the parameters' last digits, as it does when a density has become a spike."""
    space, x = climb.objective.space, climb.point.x
    nudged = x.copy()
    for slot in space.slots.values():
        values = slot.of(x)
        if slot.domain in ("real", "ordered", "positive"):
            slot.of(nudged)[...] += 2e-15 * (abs(values).max() if shrunk and slot.domain != "positive" else values)
        elif slot.domain == "covariance":
            slot.of(nudged)[...] *= 1 + 1e-13 * np.eye(slot.shape[-1])
    return not abs(climb.objective.value(nudged) - climb.value) < 0.05 + 1e-6 * climb.objective.n


def collapsed_elements(climb: Climb, thorough: bool = True) -> Array | None:
    """The elements to blame if the objective is growing without bound; None if it is not."""
    space, chart, x = climb.objective.space, climb.chart, climb.point.x
    blamed = vanished_scales(space, chart.origin, x if climb.rejected is None else climb.rejected)
    if climb.stalled:
        here = climb.bearing()
        pressed = ~chart.share & (chart.edges(here.u) == 0) & (here.gradient * np.tanh(here.u) < -0.2)
        if (blamed.any() or climb.rejected is not None) and pressed.any():
            return blamed if blamed.any() else chart.elements(pressed)
    exploded = space.mask("positive") & (x > chart.origin / _VANISHED_SCALE)
    if climb.stalled and (exploded & chart.elements(climb.bearing().gradient > 0.2)).any():
        return exploded
    suspect = (blamed | exploded).any() or thorough and space.mask("positive", "covariance").any()
    return blamed | exploded if suspect and _is_fragile(climb, bool(blamed.any())) else None


def runs_away(climb: Climb, change: Array) -> bool:
    """Whether the objective stays level far ahead along a change of coordinates, though it falls behind."""
    chart, top = climb.chart, climb.value
    u = chart.coordinates(climb.point.x)
    if not climb.objective.value(chart.point(u + change)) > top - 1e-3 * _RUNAWAY_GAPS[-1]:
        return False
    further = np.where(chart.half_line, change, 10 * change)  # a point of inflection is level only near by
    if abs(climb.objective.value(chart.point(u + further)) - top) > 0.1:
        return False
    back = np.where(chart.half_line, np.maximum(u - 5 * change, np.minimum(u, 1.0)), u - 5 * change)
    return climb.objective.value(chart.point(back)) < top - _RUNAWAY_GAPS[-1]


def runaway_direction(climb: Climb) -> Array | None:
    """The way in which coordinates are going to infinity, where the objective nears a bound that it never attains."""
    chart = climb.chart
    u = chart.coordinates(climb.point.x)
    real = ~chart.unitless & np.isnan(chart.edges(u))
    huge = chart.half_line & (climb.point.x > np.maximum(1e5, 100 * chart.origin))[chart.element]
    if huge.any() and abs(climb.objective.value(chart.point(u + 0.3 * huge)) - climb.value) < 1e-3:
        return 0.3 * huge  # out here rounding is too large for the finer test below
    for gap in _RUNAWAY_GAPS:
        earlier = next((x for height, x in reversed(climb.milestones) if height < climb.value - gap), None)
        if earlier is None:
            break
        change = chart.between(chart.coordinates(earlier), u)
        change = np.where(real & (abs(change) > 0.02 * abs(u)) | chart.half_line & (change > 0.2), change, 0.0)
        # The strides that gained the last of the objective, thrice over; but no huge factor on a positive parameter.
        change *= 3 / max(1.0, 3 * change[chart.half_line].max(initial=0.0))
        if change.any() and runs_away(climb, change):
            return change
    return None


def certainty_elements(climb: Climb, runaway: Array | None) -> Array | None:
    """Where a regression gives the data a probability of 1, which no finite parameters do: the elements to blame."""
    objective, x = climb.objective, climb.point.x
    if abs(climb.point.loglik) > 1e-4 or not objective.space.mask("real", "ordered").any():
        return None
    if runaway is not None:
        return runaway
    for mask, factor in ((objective.space.mask("positive"), 0.5), (objective.space.mask("real", "ordered"), 2.0)):
        if mask.any() and objective.value(np.where(mask, factor * x, x)) >= climb.value - 1e-9:
            return mask
    return objective.space.mask("real", "ordered") if climb.stalled else None


def _constant_columns(dataset: Dataset) -> list[str]:
    scales, names = dataset.scales(), []
    for column in dataset.spec.columns:
        if column.observed and column.name in scales:
            spread, read = np.ravel(scales[column.name][1]), dataset.bind.get(column.name, [])
            names += [read[at] if len(read) == len(spread) else column.name for at in np.flatnonzero(spread == 0)]
    return list(dict.fromkeys(names))


def collapse_error(space: Space, dataset: Dataset, blamed: Array, hard: bool = False) -> FitError:
    what = space.describe(blamed if blamed.any() else space.mask("positive", "covariance")) or "the fit"
    if constant := _constant_columns(dataset):
        cause = f"Column {', '.join(map(repr, constant[:5]))} is constant: leave it out"
    elif hard and any(latent.labels is None for latent in dataset.spec.latents):
        cause = "The joint density of a continuous latent has no bound: fit without the option hard"
    else:
        cause = "The model fits some rows exactly, or columns depend on each other: try fewer components or columns"
    return FitError(
        f"no maximum exists: from every start the likelihood grows without bound as {what} collapses. "
        f"{cause}, or give the parameter a prior."
    )


def certainty_error(space: Space, blamed: Array) -> FitError:
    return FitError(
        f"no maximum exists: the probability of the data tends to 1 as {space.describe(blamed)} runs to a limit. "
        "The inputs separate the outcomes, or all the intervals overlap. A prior would give a finite estimate."
    )


def impossible_data_error(
    engine: Engine, p: Values, given: bool, name_row: Callable[[int], str] = lambda row: f"row {row + 1}"
) -> InputError | FitError:
    """Names the first row that has probability 0 at `p`. The engine holds the user's rows, in the general form."""
    spec, dataset = engine.spec, engine.dataset
    where = "at the given starting values" if given else "under the model, whatever the start"
    try:
        blocks = engine.posteriors(p, spec.unit_loglik)
    except np.linalg.LinAlgError:
        blocks = [[]]
    for number, (plate, _) in enumerate(blocks[0]):
        if plate is None or plate not in spec.plates:
            continue
        parts = [
            np.broadcast_to(terms[number][1], (*np.shape(terms[number][1])[:-1], raw.size[plate]))
            for terms, raw in zip(blocks, engine.raw)
        ]
        values = dataset.restore(plate, parts, engine.raw, fill=0.0)
        if len(bad := np.flatnonzero((values < IMPOSSIBLE).reshape(len(values), -1).any(1))):
            labels = dataset.givens.labels.get(plate)
            unit = name_row(bad[0]) if plate == spec.plates[0] or not labels else f"{plate} {labels[bad[0]]!r}"
            others = f" (and so have {len(bad) - 1} more)" if len(bad) > 1 else ""
            return InputError(f"{unit} of the data has probability 0 {where}{others}")
    return (InputError if given else FitError)(f"the objective is not finite {where}")


def unidentified_elements(curvature: Curvature) -> Array:
    _, flat, rising = curvature.directions
    level = flat.size or rising.size or len(curvature.dead)
    return curvature.undetermined(curvature.jacobian()) if level else np.zeros(curvature.objective.space.size, bool)


def curvature_warnings(curvature: Curvature) -> list[str]:
    space, warnings = curvature.objective.space, []
    loose = unidentified_elements(curvature)
    if not curvature.smooth and (loose.any() or curvature.central):
        warnings.append("the objective is not smooth at its maximum, so its curvature gives no standard errors")
    elif curvature.directions[2].size:
        warnings.append(f"this is not a maximum: the objective curves upwards in {space.describe(loose)}")
    elif loose.any():
        warnings.append(f"not identified: other values of {space.describe(loose)} fit the data equally well")
    return warnings + edge_warnings(space, curvature.chart.elements(curvature.on_edge & ~curvature.chart.share))


def edge_warnings(space: Space, elements: Array) -> list[str]:
    return [f"the maximum lies on the edge of the domain of {space.describe(elements)}"] if elements.any() else []


def state_counts(objective: Objective, x: Array, latents: list[Latent]) -> dict[str, Array]:
    """For each of some finite latents, the expected number of elements in each state. General form."""
    if not latents:
        return {}
    engine = objective.engine
    blocks = engine.posteriors(objective.space.values(x), engine.spec.marginals, objective.hard, objective.level)
    names = [latent.name for latent in latents]
    return {name: np.hstack([part[name].reshape(len(part[name]), -1) for part in blocks]).sum(1) for name in names}


def _fewest_rows(space: Space, x: Array, dim: str) -> Array:
    """For each state, the count below which its own spread could come from a chance alignment."""
    slots = [slot for slot in space.slots.values() if slot.parameter.dims[:1] == (dim,) and slot.all_free]
    fewest = np.zeros(space.givens.size[dim])
    for slot in slots:
        if slot.domain == "covariance" and len(slot.shape) > 2:
            fewest = np.maximum(fewest, slot.shape[-1] + 1.5)
        elif slot.domain == "positive" and any(other.domain == "real" for other in slots):
            narrow = (slot.of(x) < _NARROW_SCALE * slot.of(x).max(0)).reshape(len(fewest), -1).any(1)
            fewest = np.maximum(fewest, narrow * _FEWEST_ROWS_IF_NARROW)
    return fewest


def rests_on_too_few(objective: Objective, x: Array) -> bool:
    """Whether a state has a spread of its own and hardly more rows than would make that 0. General form.

    Any few points that nearly coincide, or lie nearly in a plane, give such a maximum. It can be high, but is chance.
    """
    spec = objective.engine.spec
    by_row = [one for one in spec.latents if one.labels and not spec.has_prior and spec.plates[0] in one.loops]
    fewest = {one.name: _fewest_rows(objective.space, x, str(one.labels)) for one in by_row}
    counts = state_counts(objective, x, [one for one in by_row if fewest[one.name].any()])
    return any((count < fewest[name]).any() for name, count in counts.items())


def empty_state_warnings(objective: Objective, x: Array) -> list[str]:
    spec, labels = objective.engine.spec, objective.space.givens.labels
    latents = [one for one in spec.latents if any(dim.exchangeable and dim.name == one.labels for dim in spec.dims)]
    return [
        f"nothing in the data has {one.name} = {labels[str(one.labels)][at]}, so a smaller {one.labels} fits as well"
        for one, counts in zip(latents, state_counts(objective, x, latents).values())
        for at in np.flatnonzero(counts < _EMPTY_STATE_COUNT)
    ]
