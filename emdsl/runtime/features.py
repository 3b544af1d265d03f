"""The data-only features of a block, so that a log joint is one matrix product and its statistics are another.

Each way of storing a feature has its own `axes`. Coefficients and totals reach it as [lead, *axes], with one lead axis.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from emdsl.runtime.contraction import flat_labels, over_long, run_starts, scatter, times_long
from emdsl.runtime.spec import Array

_SMALL_FEATURE = 32768  # elements; anything this small is stored in full
_WIDEST_OUTER = 210  # rows of the matrix; a wider product is quicker to compute than to read from memory
_SPARSEST_INDICATOR = 12  # stored elements for each one that is set
_FEWEST_SPARSE = 8192  # set elements; fewer do not repay importing SciPy
_OUTER_PANEL = 16  # rows of a triangle that share a matrix product
_OUTER_WORKSPACE = 98304  # elements of a temporary that stays in the cache


@dataclass(frozen=True)
class Outer:
    """scale[n] a[i, n] b[j, n], with axes (i, j). It is symmetric where `a is b`."""

    a: Array
    b: Array
    scale: Any = None


@dataclass(frozen=True)
class Indicator:
    """values[*own, m] where every label matches, with axes (*own, *sizes). `group` sums the m rows into the plate."""

    labels: tuple[Array, ...]
    sizes: tuple[int, ...]
    values: Any = 1.0
    group: Array | None = None


class _StoredFeature:
    """A feature that is held in `rows` of the shared matrix, one for each of its elements."""

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes
        self.rows = slice(0, 0)

    def pack(self, coefficient: Array) -> Array:
        return coefficient.reshape(len(coefficient), -1)

    def unpack(self, totals: Array) -> Array:
        return totals


class _ConstantFeature(_StoredFeature):
    """The same for all of the plate, so a multiple of one row of ones."""

    def __init__(self, values: Array) -> None:
        super().__init__(values.shape)
        self.values = values.reshape(1, -1)

    def pack(self, coefficient: Array) -> Array:
        return np.dot(super().pack(coefficient), self.values.T)

    def unpack(self, totals: Array) -> Array:
        return totals * self.values


@functools.lru_cache(maxsize=64)
def _triangle_layout(size: int) -> tuple[Array, Array, Array, Array]:
    """For a packed lower triangle: each element's flat position, its mirror's, their weight, and the way back."""
    i, j = np.tril_indices(size)
    packed = np.empty((size, size), np.intp)
    packed[i, j] = packed[j, i] = np.arange(len(i))
    return i * size + j, j * size + i, np.where(i == j, 0.5, 1.0), packed.ravel()


class _TriangleFeature(_StoredFeature):
    """A symmetric matrix, of which one triangle is held."""

    def pack(self, coefficient: Array) -> Array:
        lower, upper, weight, _ = _triangle_layout(self.axes[0])
        flat = super().pack(coefficient)
        return (flat.take(lower, 1) + flat.take(upper, 1)) * weight

    def unpack(self, totals: Array) -> Array:
        return totals.take(_triangle_layout(self.axes[0])[3], 1)


class _WideOuter:
    """An outer product that is never formed. Panels of rows cover the matrix, or one triangle if it is symmetric."""

    def __init__(self, outer: Outer, n: int) -> None:
        self.symmetric = outer.a is outer.b
        self.a = np.ascontiguousarray(np.broadcast_to(outer.a, (len(outer.a), n)), dtype=float)
        self.b = self.a if self.symmetric else np.broadcast_to(outer.b, (len(outer.b), n)).astype(float, order="C")
        self.scale = outer.scale
        self.axes = (len(self.a), len(self.b))
        self.nbytes = self.a.nbytes + (0 if self.symmetric else self.b.nbytes) + np.asarray(self.scale).nbytes

    def _panels(self) -> Iterator[tuple[slice, slice]]:
        for start in range(0, len(self.a), _OUTER_PANEL):
            stop = start + _OUTER_PANEL
            yield slice(start, stop), slice(stop if self.symmetric else None)

    def _chunks(self, lead: int) -> list[slice]:
        length = max(_OUTER_WORKSPACE // (lead * _OUTER_PANEL), 128)
        return [slice(start, start + length) for start in range(0, self.a.shape[1], length)]

    def combine(self, coefficient: Array) -> Array:
        lead = len(coefficient)
        panels = []
        for rows, columns in self._panels():
            panel = coefficient[:, rows, columns].copy()
            if self.symmetric:
                panel[:, :, : rows.start] += coefficient[:, : rows.start, rows].transpose(0, 2, 1)
            panels.append((rows, columns, panel.reshape(-1, panel.shape[2])))
        result = np.zeros((lead, self.a.shape[1]))
        for chunk in self._chunks(lead):
            for rows, columns, panel in panels:
                a = self.a[rows, chunk]
                result[:, chunk] += np.einsum("kin,in->kn", (panel @ self.b[columns, chunk]).reshape(lead, *a.shape), a)
        return result if self.scale is None else result * self.scale

    def totals(self, weights: Array) -> Array:
        if self.scale is not None:
            weights = weights * self.scale
        lead = len(weights)
        result = np.zeros((lead, *self.axes))
        for chunk in self._chunks(lead):
            for rows, columns in self._panels():
                b = self.b[columns, chunk]
                weighted = (weights[:, None, chunk] * self.a[rows, chunk]).reshape(-1, b.shape[1])
                result[:, rows, columns] += (weighted @ b.T).reshape(lead, -1, len(b))
        if self.symmetric:
            return np.where(np.tri(len(self.a), dtype=bool), result, result.transpose(0, 2, 1))
        return result


class _WideIndicator:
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

    def combine(self, coefficient: Array) -> Array:
        table = coefficient.reshape(len(coefficient), -1)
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
        """As a matrix [element, plate], if the labels are many and in no order. Its product frees other threads."""
        rows = self.positions.shape[1]
        if self.positions.size < _FEWEST_SPARSE or run_starts(self.positions.ravel()) is not None:
            return None
        from scipy import sparse

        plate = np.broadcast_to(np.arange(rows) if self.group is None else self.group, self.positions.shape)
        values = np.ones(self.positions.size) if self.values is None else self.values.ravel()
        return sparse.csc_array((values, (self.positions.ravel(), plate.ravel())), (math.prod(self.axes), self.n))

    def totals(self, weights: Array) -> Array:
        if len(weights) > 2 and self._sparse is not None:
            return (self._sparse @ weights.T).T
        spread = (weights if self.group is None else weights.take(self.group, 1))[:, None]
        return scatter(spread if self.values is None else spread * self.values, self.positions, math.prod(self.axes))


def _represent_outer(outer: Outer, n: int) -> tuple[Any, list[Array]]:
    symmetric, axes = outer.a is outer.b, (len(outer.a), len(outer.b))
    width = axes[0] * (axes[0] + 1) // 2 if symmetric else math.prod(axes)
    if width > _WIDEST_OUTER and min(axes) > 2 and width * n > _SMALL_FEATURE:
        return _WideOuter(outer, n), []
    scaled = outer.a if outer.scale is None else outer.a * outer.scale
    if symmetric:
        return _TriangleFeature(axes), [row * outer.b[: i + 1] for i, row in enumerate(scaled)]
    return _StoredFeature(axes), [row * outer.b for row in scaled]


def _represent_feature(feature: Any, n: int) -> tuple[Any, list[Array]]:
    """How to store a feature, and the rows that it adds to the shared matrix."""
    if isinstance(feature, Outer):
        return _represent_outer(feature, n)
    if isinstance(feature, Indicator):
        wide = _WideIndicator(feature, n)
        if math.prod(wide.axes) * n > max(_SPARSEST_INDICATOR * wide.positions.size, _SMALL_FEATURE):
            return wide, []
        return _StoredFeature(wide.axes), [wide.dense()]
    values = np.atleast_1d(np.asarray(feature, dtype=float))
    if values.shape[-1] == 1:
        return _ConstantFeature(values[..., 0]), []
    return _StoredFeature(values.shape[:-1]), [values.reshape(math.prod(values.shape[:-1]), n)]


def _conform_coefficient(coefficient: Array, lead: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    """Broadcast to [lead, *axes], with the lead axes merged."""
    if coefficient.shape != lead + axes:
        # A feature's axis of length 1 stands for equal elements, so their coefficients add up.
        alike = tuple(k for k in range(-min(len(axes), coefficient.ndim), 0) if axes[k] == 1 != coefficient.shape[k])
        full = np.empty(lead + axes)
        full[...] = coefficient.sum(alike, keepdims=True) if alike else coefficient
        coefficient = full
    return coefficient.reshape(math.prod(lead), *axes)


class Features:
    """Named features of the n elements of a plate: arrays [*own, n], floats, `Outer`s and `Indicator`s."""

    def __init__(self, n: int, /, **features: Any) -> None:
        self.n = n
        self._parts: dict[str, Any] = {}
        pieces: list[Array] = []
        height, ones = 0, None
        for name, feature in features.items():
            part, rows = _represent_feature(feature, n)
            self._parts[name] = part
            if isinstance(part, _ConstantFeature):
                if ones is None:
                    ones, height = slice(height, height + 1), height + 1
                    pieces.append(np.ones((1, 1)))
                part.rows = ones
            elif isinstance(part, _StoredFeature):
                part.rows = slice(height, height + sum(map(len, rows)))
                height = part.rows.stop
                pieces += rows
        self._matrix = np.empty((height, n))
        if pieces:
            np.concatenate([np.broadcast_to(piece, (len(piece), n)) for piece in pieces], out=self._matrix)
        self._row_sums = self._matrix.sum(1)
        self._spans: dict[tuple[str, ...], slice] = {}

    @property
    def nbytes(self) -> int:
        return self._matrix.nbytes + sum(getattr(part, "nbytes", 0) for part in self._parts.values())

    def _span(self, names: tuple[str, ...]) -> slice:
        """The rows of the matrix that cover these features."""
        if names not in self._spans:
            rows = [part.rows for name in names if isinstance(part := self._parts[name], _StoredFeature)]
            self._spans[names] = slice(min((r.start for r in rows), default=0), max((r.stop for r in rows), default=0))
        return self._spans[names]

    def combine(self, /, **coefficients: Any) -> Array:
        """Sum each coefficient [*lead, *axes] times its feature, over features and axes, into a fresh [*lead, n]."""
        terms = [(self._parts[name], np.asarray(value, dtype=float)) for name, value in coefficients.items()]
        leads = {value.shape[: max(value.ndim - len(part.axes), 0)] for part, value in terms}
        lead = leads.pop() if len(leads) == 1 else np.broadcast_shapes(*leads)
        span = self._span(tuple(coefficients))
        packed = np.zeros((math.prod(lead), span.stop))
        sums = []
        for part, value in terms:
            if isinstance(part, _StoredFeature):
                packed[:, part.rows] += part.pack(_conform_coefficient(value, lead, part.axes))
            else:
                own_lead = value.shape[: max(value.ndim - len(part.axes), 0)]
                sums.append(part.combine(_conform_coefficient(value, own_lead, part.axes)).reshape(*own_lead, self.n))
        shape = (*lead, self.n)
        if span.stop - span.start == 1:
            result = (packed[:, span] * self._matrix[span]).reshape(shape)
        elif span.stop > span.start:
            result = times_long(packed[:, span], self._matrix[span]).reshape(shape)
        else:
            result = sums.pop() if sums and sums[-1].shape == shape else np.zeros(shape)
        for term in sums:
            result += term
        return result

    def totals(self, weights: Any, /, *names: str) -> tuple[Array, ...]:
        """Sum weights [*lead, n] times each named feature over the plate, into [*lead, *axes]."""
        weights = np.atleast_1d(np.asarray(weights, dtype=float))
        lead = weights.shape[:-1]
        weights = weights.reshape(math.prod(lead), weights.shape[-1])
        span = self._span(names)
        if weights.shape[1] == 1:
            sums = weights * self._row_sums[span]
            weights = np.broadcast_to(weights, (len(weights), self.n))
        else:
            sums = over_long(weights, self._matrix[span])
        results = []
        for name in names:
            part = self._parts[name]
            if isinstance(part, _StoredFeature):
                total = part.unpack(sums[:, part.rows.start - span.start : part.rows.stop - span.start])
            else:
                total = part.totals(weights)
            results.append(total.reshape(lead + part.axes))
        return tuple(results)
