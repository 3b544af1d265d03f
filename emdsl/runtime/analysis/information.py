"""Standard errors from the observed information."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from emdsl.runtime.base.faults import FitError, InputError
from emdsl.runtime.base.spec import Array, Spec, Values
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.coordinates import Chart
from emdsl.runtime.objective.curvature import Curvature
from emdsl.runtime.optimise.diagnosis import curvature_warnings
from emdsl.runtime.optimise.stages import Stages, fitting_environment

MOST_VALUES_WITH_ERRORS = 4000


@dataclass(frozen=True)
class Uncertainty:
    """NaN stands where there is no standard error: for a value that is held, on an edge, or not identified."""

    stderr: dict[str, Array]  # the parameters, then the derived quantities
    covariance: Array  # of all elements of the parameters, in order of declaration and C order
    warnings: list[str]


def uncertainty(
    spec: Spec,
    dataset: Dataset,
    params: Mapping[str, Array],
    free: Mapping[str, Array],
    level: int = 0,
    threads: int | None = None,
    restated: Callable[[Values], dict[str, Array]] | None = None,
) -> Uncertainty:
    """Invert the objective's curvature at `params`. It takes one or two passes for each free value.

    `restated` turns the parameters into those whose errors are wanted.
    """
    space = Space(spec, dataset.givens, {name: np.where(free[name], np.nan, params[name]) for name in free})
    if space.size > MOST_VALUES_WITH_ERRORS:
        raise InputError(f"standard errors are limited to {MOST_VALUES_WITH_ERRORS} values; this fit has {space.size}")
    x = space.join(params)
    space.admit(x)
    with fitting_environment(dataset, space):
        stages = Stages(spec, dataset, space, threads)
        stages.level = level
        objective = stages.objective(general=not stages.fast_is_accurate(x, 1e-2))
        point = objective.at(x)
        if not point.valid:
            raise FitError("there are no standard errors, as the likelihood is 0 or infinite at these parameters")
        shapes = {name: slot.shape for name, slot in space.slots.items()}
        shapes |= {
            name: np.shape(value) for name, value in spec.derived(space.values(x), objective.engine.givens).items()
        }

        def reported(at: Array) -> Array:
            at = space.join(restated(space.values(at))) if restated else at
            try:
                derived = spec.derived(space.values(at), objective.engine.givens)
            except np.linalg.LinAlgError:
                derived = {name: np.full(shape, np.nan) for name, shape in shapes.items() if name not in space.slots}
            return np.concatenate([at, *map(np.ravel, derived.values())])

        curvature = Curvature(objective, Chart(space, x), point, central=True)
        jacobian = curvature.jacobian(reported)
        root = jacobian @ curvature.directions[0]
        root[curvature.undetermined(jacobian) | ~root.any(1)] = np.nan
        root *= 1.0 if curvature.smooth else np.nan
        root[: space.size][curvature.chart.elements(curvature.on_edge)] = np.nan
        errors = np.where(root.shape[1] > 0, np.linalg.norm(root, axis=1), np.nan)
        covariance = root[: space.size] @ root[: space.size].T + 0 * errors[: space.size]
        parts = np.split(errors, np.cumsum([int(np.prod(shape)) for shape in shapes.values()])[:-1])
        stderr = {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts)}
        return Uncertainty(stderr, covariance, curvature_warnings(curvature))
