"""Probes far from the maximum, where placing accurate nodes would cost many passes and tell no more than a few do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.node_memory import GLANCE_LEVEL
from emdsl.runtime.objective.function import Objective

_LEAST_FALL = 3.0  # beyond the error of the fewest nodes


def glancing(objective: Objective) -> Objective:
    """On the fewest nodes; or the objective itself, if it has none to save."""
    spec = objective.engine.spec
    saves = objective.engine.form.integrals and not (spec.approximation or objective.hard)
    return replace(objective, level=GLANCE_LEVEL) if saves else objective


def far_below(objective: Objective, x: Array, value: float) -> Callable[[Array], bool]:
    """A test that only points pass whose objective is well under `value`, which it has at `x`. Some such fail it."""
    if (cheap := glancing(objective)) is objective:
        return lambda other: False

    @cache
    def floor() -> float:
        here = cheap.value(x)
        return min(here, value) - _LEAST_FALL - abs(here - value)

    return lambda other: floor() > cheap.value(other)
