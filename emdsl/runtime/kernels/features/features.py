"""The data-only features of a block, so that a log joint is one matrix product and its statistics are another.

Each way of storing a feature has its own `axes`. Coefficients and totals reach it as [lead, *axes], with one lead axis.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.features.feature_matrix import FeatureMatrix
from emdsl.runtime.kernels.features.indicators import FEWEST_SPARSE, Indicator, TwoWayProduct, WideIndicator
from emdsl.runtime.kernels.features.outers import BlasOuter, BlasSide, Outer, OuterSide, WideOuter

_SMALL_FEATURE = 32768  # elements; anything this small is stored in full
_WIDEST_OUTER = 150  # rows of the matrix; a wider product is quicker to compute than to read from memory
_LONGEST_TILED_SIDE = 96
_SPARSEST_INDICATOR = 12  # stored elements for each one that is set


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


def _represent_outer(outer: Outer, n: int) -> tuple[Any, list[Array]]:
    symmetric, axes = outer.a is outer.b, (len(outer.a), len(outer.b))
    width = axes[0] * (axes[0] + 1) // 2 if symmetric else math.prod(axes)
    if not outer.a.flags.c_contiguous and min(axes) > 2 and width * n > _SMALL_FEATURE:  # it is read in place
        return BlasOuter(outer, n), []
    if width > _WIDEST_OUTER and min(axes) > 2 and width * n > _SMALL_FEATURE:
        return (BlasOuter if min(axes) > _LONGEST_TILED_SIDE else WideOuter)(outer, n), []
    scaled = outer.a if outer.scale is None else outer.a * outer.scale
    if symmetric:
        return _TriangleFeature(axes), [row * outer.b[: i + 1] for i, row in enumerate(scaled)]
    return _StoredFeature(axes), [row * outer.b for row in scaled]


def _represent_feature(feature: Any, n: int) -> tuple[Any, list[Array]]:
    """How to store a feature, and the rows that it adds to the shared matrix."""
    if isinstance(feature, Outer):
        return _represent_outer(feature, n)
    if isinstance(feature, Indicator):
        wide = WideIndicator(feature, n)
        if math.prod(wide.axes) * n > max(_SPARSEST_INDICATOR * wide.positions.size, _SMALL_FEATURE):
            return wide, []
        return _StoredFeature(wide.axes), [wide.dense()]
    values = np.atleast_1d(np.asarray(feature, dtype=float))
    if values.shape[-1] == 1:
        return _ConstantFeature(values[..., 0]), []
    return _StoredFeature(values.shape[:-1]), [values.reshape(math.prod(values.shape[:-1]), n)]


def _represent_features(features: dict[str, Any], n: int) -> dict[str, tuple[Any, list[Array]]]:
    found = {name: _represent_feature(feature, n) for name, feature in features.items()}
    sides: dict[type, Any] = {WideOuter: OuterSide, BlasOuter: BlasSide}
    wide = {id(features[name].a): sides[type(part)](part) for name, (part, _) in found.items() if type(part) in sides}
    return found | {name: (wide[id(each)], []) for name, each in features.items() if id(each) in wide}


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
        for name, (part, rows) in _represent_features(features, n).items():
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
        matrix = np.empty((height, n))
        if pieces:
            np.concatenate([np.broadcast_to(piece, (len(piece), n)) for piece in pieces], out=matrix)
        self._matrix = FeatureMatrix(matrix)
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
        if span.stop > span.start:
            result = self._matrix.combine(packed[:, span], span).reshape(shape)
        else:
            result = np.ascontiguousarray(sums.pop()) if sums and sums[-1].shape == shape else np.zeros(shape)
        for term in sums:
            result += term
        return result

    def product(self, /, **tables: Array) -> Array | TwoWayProduct:
        """Like `combine`, with the terms multiplied, for a constant and indicators of one label each."""
        parts = {name: self._parts[name] for name in tables}
        picked = [name for name, part in parts.items() if part.axes]
        wide = [parts[name] for name in picked if isinstance(parts[name], WideIndicator)]
        leads = {tables[name].shape[: -len(parts[name].axes)] for name in picked}
        if len(picked) == len(wide) == 2 and self.n >= FEWEST_SPARSE and [len(lead) for lead in leads] == [1]:
            (lead,) = leads
            a, b = (_conform_coefficient(tables[name], lead, parts[name].axes).reshape(*lead, -1).T for name in picked)
            for name in tables.keys() - picked:
                a = a * tables[name]
            return TwoWayProduct((wide[0], wide[1]), (np.ascontiguousarray(a), np.ascontiguousarray(b)))
        factors = [
            self.combine(**{name: table}) if name in picked else table[..., None] for name, table in tables.items()
        ]
        return functools.reduce(np.multiply, factors)

    def totals(self, weights: Any, copies: Array | None, /, *names: str) -> tuple[Array, ...]:
        """Sum weights [*lead, n] times the rows' `copies` times each named feature, into [*lead, *axes]."""
        parts = [self._parts[name] for name in names]
        if isinstance(weights, TwoWayProduct):
            constants = [part for part in parts if isinstance(part, _ConstantFeature)]
            if all(part in (*weights.indicators, *constants) for part in parts):
                found: dict[Any, Array] = weights.totals(copies)
                found |= {part: part.unpack(found[weights.indicators[0]].sum(1, keepdims=True)) for part in constants}
                return tuple(found[part].reshape(-1, *part.axes) for part in parts)
        weights = np.atleast_1d(np.asarray(weights, dtype=float))
        weights = weights if copies is None else weights * copies
        lead = weights.shape[:-1]
        weights = weights.reshape(math.prod(lead), weights.shape[-1])
        span = self._span(names)
        sums = self._matrix.totals(weights, span) if span.stop > span.start else weights[:, :0]
        if weights.shape[1] != self.n:
            weights = np.broadcast_to(weights, (len(weights), self.n))
        results = []
        for part in parts:
            if isinstance(part, _StoredFeature):
                total = part.unpack(sums[:, part.rows.start - span.start : part.rows.stop - span.start])
            else:
                total = part.totals(weights)
            results.append(total.reshape(lead + part.axes))
        return tuple(results)
