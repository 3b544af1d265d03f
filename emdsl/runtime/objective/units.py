"""The log-likelihood, unit by unit."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array, Values
from emdsl.runtime.dataset.blocks import Block, count_units
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.engine import Engine


def sums_by_unit(dataset: Dataset, block: Block, terms: list[tuple[str | None, Array]]) -> Array:
    """Of the terms that `Spec.unit_loglik` gives for a block."""
    total = np.zeros(count_units(dataset.spec, block))
    for plate, term in terms:
        if plate is not None:
            total += dataset.unit_totals(block, plate, np.sum(term, axis=tuple(range(np.ndim(term) - 1))))
    return total


def logliks_by_unit(engine: Engine, p: Values, level: int) -> Array:
    """Weighted, and in the order of the engine's blocks. The engine has the general form."""
    found = engine.posteriors(p, engine.spec.unit_loglik, level=level)
    return np.concatenate([sums_by_unit(engine.dataset, *each) for each in zip(engine.raw, found)])
