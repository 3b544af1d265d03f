"""Features that mark a label among many, for which a product is a look-up and a total is a sum by label."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.contraction import flat_labels, run_starts, scatter, take_runs

FEWEST_SPARSE = 8192  # set elements; fewer do not repay importing SciPy


@dataclass(frozen=True)
class Indicator:
    """values[*own, m] where every label matches, with axes (*own, *sizes). `group` sums the m rows into the plate."""

    labels: tuple[Array, ...]
    sizes: tuple[int, ...]
    values: Any = 1.0
    group: Array | None = None


def label_major(table: Array, lead: int) -> Array:
    """The same table [*lead, *labels], with each label's values side by side in memory."""
    if table.ndim == 2 and lead == 1:
        return np.asfortranarray(table)
    first, last = range(lead), range(-lead, 0)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(table, first, last)), last, first)


class WideIndicator:
    """An indicator held as the flat position of each element that is set: [own, m]."""

    def __init__(self, indicator: Indicator, n: int) -> None:
        self.n, self.group = n, indicator.group
        labels, values = flat_labels(indicator.labels, indicator.sizes), np.asarray(indicator.values, dtype=float)
        shape = np.broadcast_shapes(labels.shape, values.shape, (n if self.group is None else len(self.group),))
        self.axes = (*shape[:-1], *indicator.sizes)
        flat = (math.prod(shape[:-1]), shape[-1])
        offsets = np.arange(flat[0])[:, None] * math.prod(indicator.sizes)
        self.positions = np.broadcast_to(labels, shape).reshape(flat) + offsets
        self.values = None if (values == 1).all() else np.broadcast_to(values, shape).reshape(flat).copy()
        self.nbytes = sum(array.nbytes for array in (self.positions, self.values, self.group) if array is not None)

    def dense(self) -> Array:
        width = math.prod(self.axes)
        cells = self.positions * self.n + (np.arange(self.n) if self.group is None else self.group)
        values = None if self.values is None else self.values.ravel()
        return np.bincount(cells.ravel(), values, width * self.n).reshape(width, self.n)

    @functools.cached_property
    def _run_starts(self) -> Array | None:
        return run_starts(self.positions[0]) if len(self.positions) == 1 else None

    def combine(self, coefficient: Array) -> Array:
        table = np.ascontiguousarray(coefficient.reshape(len(coefficient), -1))
        if self._run_starts is not None and self.values is None:
            result = take_runs(table, self.positions[0], 1, self._run_starts)
            return result if self.group is None else scatter(result, self.group, self.n)
        result = np.empty((len(table), self.positions.shape[1]))
        for row, out in zip(table, result):
            # The positions are known to be in range, and "clip" is the mode that needs no buffer.
            picked = row.take(self.positions, mode="clip", out=out[None] if len(self.positions) == 1 else None)
            if self.values is not None:
                picked *= self.values
            if len(picked) != 1:
                picked.sum(0, out=out)
        return result if self.group is None else scatter(result, self.group, self.n)

    @functools.cached_property
    def _sparse(self) -> Any:
        """As a matrix [element, plate]. Its product frees other threads."""
        from scipy import sparse

        rows = self.positions.shape[1]
        plate = np.broadcast_to(np.arange(rows) if self.group is None else self.group, self.positions.shape)
        values = np.ones(self.positions.size) if self.values is None else self.values.ravel()
        return sparse.csc_array((values, (self.positions.ravel(), plate.ravel())), (math.prod(self.axes), self.n))

    def totals(self, weights: Array) -> Array:
        if len(weights) > 2 and self.positions.size >= FEWEST_SPARSE and self._run_starts is None:
            return (self._sparse @ weights.T).T
        spread = (weights if self.group is None else weights.take(self.group, 1))[:, None]
        return scatter(spread if self.values is None else spread * self.values, self.positions, math.prod(self.axes))
