"""The one driver that fits every model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from emdsl.runtime.dataset import Dataset
from emdsl.runtime.spec import Array, Spec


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


@dataclass(frozen=True)
class Estimate:
    """The winning start. Parameters are under the user's names, in their declared shapes."""

    params: dict[str, Array]
    free: dict[str, Array]  # False where an element is fixed, by the model or by `Options.fixed`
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


def estimate(spec: Spec, dataset: Dataset, options: Options) -> Estimate:
    """Maximise the objective. Raises `InputError` for bad options or data, and `FitError` where no maximum exists."""
    raise NotImplementedError
