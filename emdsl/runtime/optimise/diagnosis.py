"""What is wrong with the place where a climb ended, in the user's names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from typing import Literal

import numpy as np

from emdsl.runtime.base.faults import FitError, InputError
from emdsl.runtime.base.spec import IMPOSSIBLE, Array, Spec, Values
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.curvature import Curvature
from emdsl.runtime.objective.engine import Engine
from emdsl.runtime.objective.function import Objective
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.degeneracy import state_counts
from emdsl.runtime.optimise.settings import TUNING

Kind = Literal[
    "not converged",
    "unconfirmed",  # the search ended before it saw its best value again
    "infinite",
    "finite maximum",  # beside a higher value at infinity
    "edge",
    "kink",
    "saddle",
    "not identified",
    "empty state",
    "approximate",
]

_NEST_THEM = "If the groups are nested, say so with an input of each group's own group, such as school[Class]."


@dataclass(frozen=True)
class Finding:
    """A warning. Programs go by its kind, and users read its text."""

    kind: Kind
    text: str

    def __str__(self) -> str:
        return self.text


def certainty_elements(climb: Climb, infinite: Array) -> Array | None:
    """Where a regression gives the data a probability of 1, which no finite parameters do: the elements to blame."""
    objective, x = climb.objective, climb.point.x
    if abs(climb.point.loglik) > 1e-4 or not objective.space.mask("real", "ordered").any():
        return None
    wild = np.where(objective.space.mask("real", "positive"), 1e3 * (1 + abs(x)), x)
    others = (np.where(objective.space.mask("real"), side * wild, wild) for side in (1, -1))
    if all(abs(objective.at(other).loglik) < 1e-4 for other in others):
        return None  # the data are certain whatever the parameters
    if infinite.any():
        return infinite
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


def _has_joint_precision(spec: Spec) -> bool:
    return bool(spec.approximation) and not (spec.has_quadrature or spec.factorised)


def collapse_error(space: Space, dataset: Dataset, blamed: Array, hard: bool, in_prior: bool) -> FitError:
    suspects = blamed if blamed.any() else space.mask("positive", "covariance")
    is_known = blamed.any() or sum(slot.of(suspects).any() for slot in space.slots.values()) == 1
    what = space.describe(suspects) if is_known else "a spread"
    if hard and not (blamed & space.mask("positive", "covariance")).any() and blamed.any():
        return FitError(f"no maximum exists: the joint density rises as {what} grows. Fit without the option hard.")
    if in_prior:
        return FitError(
            f"no maximum exists: from every start the prior's density grows without bound as {what} collapses, with "
            "the values that it spreads. Make those latent, so that they are integrated out."
        )
    if constant := _constant_columns(dataset):
        cause = f"Column {', '.join(map(repr, constant[:5]))} is constant: leave it out"
    elif hard and any(latent.labels is None for latent in dataset.spec.latents):
        cause = "The joint density of a continuous latent has no bound: fit without the option hard"
    else:
        cause = "The model fits some rows exactly, or columns depend on each other: try fewer components or columns"
    text = f"no maximum exists: from every start the likelihood grows without bound as {what} collapses. "
    text += f"{cause}, or give the parameter a prior."
    if _has_joint_precision(dataset.spec):
        text += f" Standard deviations that lie 100,000 times apart can look like this too. {_NEST_THEM}"
    return FitError(text)


def refuse_if_rounded(objective: Objective, x: Array, zero: Array) -> None:
    """A joint precision loses digits as the square of the ratio of its scales, and a climb then ends anywhere.

    Rounding may have driven a scale down, so each is also tried at the size of the largest.
    """
    spec, space = objective.engine.spec, objective.space
    sizes = x[space.positive & ~zero]
    if not (_has_joint_precision(spec) and (sizes > TUNING.widest_scales * sizes.min(initial=np.inf)).any()):
        return
    top = objective.value(x)
    for at in np.flatnonzero(space.positive)[: TUNING.most_always_inspected]:
        value = objective.value(trial := np.where(np.arange(space.size) == at, sizes.max(), x))
        if objective.noise(trial, value) > max(3 * TUNING.level + 1e-8 * objective.n, np.nan_to_num(top - value) / 1e3):
            names = space.describe(space.positive)
            raise FitError(f"rounding hides the maximum, since the sizes of {names} lie too far apart. {_NEST_THEM}")


def certainty_error(space: Space, blamed: Array) -> FitError:
    return FitError(
        f"no maximum exists: the probability of the data tends to 1 as {space.describe(blamed)} runs to a limit. "
        "The inputs separate the outcomes, or all the intervals overlap. A prior would give a finite estimate."
    )


@singledispatch
def impossible_data_error(
    engine: Engine, p: Values, given: bool, name_row: Callable[[int], str] = "row {} (counting from 0)".format
) -> InputError | FitError:
    """Names the first row whose density is 0 or infinite at `p`. The engine has the user's rows and general form."""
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
        values = values.reshape(len(values), -1)
        if len(bad := np.flatnonzero((abs(values) > -IMPOSSIBLE).any(1))):
            what = f"probability 0 {where}"
            if values[bad[0]].max() > -IMPOSSIBLE:
                what = "an infinite density at some values of the parameters, so no maximum exists"
            labels = dataset.givens.labels.get(plate)
            unit = name_row(bad[0]) if plate == spec.plates[0] or not labels else f"{plate} {labels[bad[0]]!r}"
            others = f" (and so have {len(bad) - 1} more)" if len(bad) > 1 else ""
            return InputError(f"{unit} of the data has {what}{others}")
    return (InputError if given else FitError)(f"the objective is not finite {where}")


def shrunk_together(curvature: Curvature) -> Array:
    """Positive elements that only seem not identified: they tend to 0 in a fixed ratio, and inward the ground falls."""
    objective, x, loose = curvature.objective, curvature.point.x, curvature.undetermined
    none = np.zeros(len(x), bool)
    if loose.sum() < 2 or not objective.space.positive[loose].all() or len(curvature.dead):
        return none

    def loss(factor: float) -> float:
        return curvature.point.value - objective.value(np.where(loose, factor * x, x))

    if curvature.directions[1].shape[1] != 1 or not all(abs(loss(each)) < 10 * TUNING.level for each in (0.1, 1e-3)):
        return none
    for factor in 10.0 ** np.arange(1, 17):
        if not (fall := loss(factor)) < TUNING.harmless:
            less, least = loss(factor / 10), loss(factor / 100)
            by_degrees = 9 * least < 3 * less < fall < 300 * less  # unlike a fall at a wall, or one by rounding
            return loose if by_degrees else none
    return none


def curvature_findings(curvature: Curvature, source: Array | slice = slice(None)) -> list[Finding]:
    """`source` puts the elements in the order in which they are reported."""
    loose = curvature.undetermined[source]
    names = curvature.objective.space.describe(loose)
    if not curvature.smooth and (loose.any() or curvature.central) or loose.any() and curvature.falls_linearly():
        return [
            Finding("kink", "the objective is not smooth at its maximum, so its curvature gives no standard errors")
        ]
    if curvature.directions[2].size:
        return [Finding("saddle", f"this is not a maximum: the objective curves upwards in {names}")]
    if shrunk_together(curvature).any():
        return edge_findings(curvature.objective.space, loose)
    text = f"not identified: other values of {names} fit the data equally well"
    return [Finding("not identified", text)] if loose.any() else []


def edge_findings(space: Space, elements: Array) -> list[Finding]:
    text = f"the maximum lies on the edge of the domain of {space.describe(elements)}"
    return [Finding("edge", text)] if elements.any() else []


def infinite_term_findings(objective: Objective, x: Array) -> list[Finding]:
    """The logarithm of 0 is only huge, so its coefficient ends all but at 0, where the least step ruins the fit."""
    space, step = objective.space, 1e20 / IMPOSSIBLE
    pinned = space.mask("real") & (abs(x) < -1 / IMPOSSIBLE)

    def is_ruined(chosen: Array) -> bool:
        return all(objective.value(x + side * step * chosen) < objective.value(x) - 1 for side in (1, -1))

    if not (pinned.any() and is_ruined(pinned)):
        return []
    if pinned.sum() <= TUNING.most_always_inspected:
        pinned = np.array([pinned[at] and is_ruined(np.arange(len(x)) == at) for at in range(len(x))])
    text = f"{space.describe(pinned)} is held at 0 by a row in which its term is infinite, such as the logarithm of an"
    return [Finding("edge", text + " input of 0 or less; leave such rows out, or change the term")] * bool(pinned.any())


def curvature_warnings(curvature: Curvature) -> list[Finding]:
    on_edge = curvature.chart.elements(curvature.on_edge & ~curvature.chart.share)
    return curvature_findings(curvature) + edge_findings(curvature.objective.space, on_edge)


def empty_state_findings(objective: Objective, x: Array) -> list[Finding]:
    spec, labels = objective.engine.spec, objective.space.givens.labels
    exchangeable = {dim.name for dim in spec.dims if dim.exchangeable}
    held = {dim for slot in objective.space.slots.values() if not slot.free.any() for dim in slot.parameter.dims}
    latents = [one for one in spec.latents if one.labels in exchangeable - held]
    text = "nothing in the data has {0.name} = {1}, so a smaller {0.labels} fits as well"
    counts = dict(zip(latents, state_counts(objective, x, latents).values()))
    unused = [(one, at) for one, own in counts.items() for at in np.flatnonzero(own < TUNING.negligible_count).tolist()]
    return [
        Finding("empty state", text.format(one, labels[str(one.labels)][at]))
        for one, at in unused
        if all((other, at) in unused for other in latents if other.labels == one.labels)
    ]
