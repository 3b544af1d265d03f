"""The ways of storing one feature, and the choice among them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.features.indicators import Indicator, WideIndicator
from emdsl.runtime.kernels.features.lean import Squared, filler, height_of, triangle_order
from emdsl.runtime.kernels.features.outers import BlasOuter, BlasSide, Outer, OuterSide, Scaled, WideOuter

_SMALL_FEATURE = 32768  # elements; anything this small is stored in full
_LONGEST_TILED_SIDE = 96
_SPARSEST_INDICATOR = 12  # stored elements for each one that is set


class StoredFeature:
    """A feature that is held in `rows` of the shared matrix, one for each of its elements."""

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes
        self.rows = slice(0, 0)

    def pack(self, coefficient: Array) -> Array:
        return coefficient.reshape(len(coefficient), -1)

    def unpack(self, totals: Array) -> Array:
        return totals


class ConstantFeature(StoredFeature):
    """The same for all of the plate, so a multiple of one row of ones."""

    def __init__(self, values: Array) -> None:
        super().__init__(values.shape)
        self.values = values.reshape(1, -1)
        self._is_one = self.values.tolist() == [[1.0]]

    def pack(self, coefficient: Array) -> Array:
        flat = coefficient.reshape(len(coefficient), -1)
        return flat if self._is_one else np.dot(flat, self.values.T)

    def unpack(self, totals: Array) -> Array:
        return totals.copy() if self._is_one else totals * self.values


@functools.lru_cache(maxsize=64)
def _triangle_layout(size: int) -> tuple[Array, Array, Array, Array]:
    """For a packed triangle: each element's flat position, its mirror's, their weight, and the way back."""
    i, j = triangle_order(size)
    packed = np.empty((size, size), np.intp)
    packed[i, j] = packed[j, i] = np.arange(len(i))
    return i * size + j, j * size + i, np.where(i == j, 0.5, 1.0), packed.ravel()


class _TriangleFeature(StoredFeature):
    """A symmetric matrix, of which one triangle is held."""

    def pack(self, coefficient: Array) -> Array:
        lower, upper, weight, _ = _triangle_layout(self.axes[0])
        flat = super().pack(coefficient)
        return (flat.take(lower, 1) + flat.take(upper, 1)) * weight

    def unpack(self, totals: Array) -> Array:
        return totals.take(_triangle_layout(self.axes[0])[3], 1)


def _represent_outer(outer: Outer, n: int, widest: int) -> tuple[Any, Any]:
    symmetric, axes, width = outer.a is outer.b, (len(outer.a), len(outer.b)), height_of(outer)
    if not outer.a.flags.c_contiguous and min(axes) > 2 and width * n > _SMALL_FEATURE:  # it is read in place
        return BlasOuter(outer, n), None
    if width > widest and min(axes) > 2 and width * n > _SMALL_FEATURE:
        return (BlasOuter if min(axes) > _LONGEST_TILED_SIDE else WideOuter)(outer, n), None
    a = _as_rows(outer.a, n)
    source = Outer(a, a if symmetric else _as_rows(outer.b, n), outer.scale)
    return (_TriangleFeature if symmetric else StoredFeature)(axes), source


def _as_rows(values: Array, n: int) -> Array:
    return np.broadcast_to(values.reshape(-1, values.shape[-1]), (math.prod(values.shape[:-1]), n))


def _represent_feature(feature: Any, n: int, widest: int) -> tuple[Any, Any]:
    """How to store a feature, and the source of the rows that it adds to the shared matrix, if any."""
    if isinstance(feature, Outer):
        return _represent_outer(feature, n, widest)
    if isinstance(feature, Scaled):
        values = feature.values
        if values.size > _SMALL_FEATURE and (len(values) > _LONGEST_TILED_SIDE or not values.flags.c_contiguous):
            return BlasSide(values, feature.scale), None
        feature = values * feature.scale
    if isinstance(feature, Indicator):
        wide = WideIndicator(feature, n)
        if math.prod(wide.axes) * n > max(_SPARSEST_INDICATOR * wide.positions.size, _SMALL_FEATURE):
            return wide, None
        return StoredFeature(wide.axes), wide.dense()
    squared = isinstance(feature, Squared)
    values = np.atleast_1d(np.asarray(feature.values if squared else feature, dtype=float))
    if values.shape[-1] == 1:
        return ConstantFeature(values[..., 0] ** (1 + squared)), None
    return StoredFeature(values.shape[:-1]), Squared(_as_rows(values, n)) if squared else _as_rows(values, n)


def represent_features(features: dict[str, Any], n: int, widest: int) -> dict[str, tuple[Any, Any]]:
    found = {name: _represent_feature(feature, n, widest) for name, feature in features.items()}
    sides: dict[type, Any] = {WideOuter: OuterSide, BlasOuter: lambda outer: BlasSide(outer.a)}
    wide = {id(features[name].a): sides[type(part)](part) for name, (part, _) in found.items() if type(part) in sides}
    return found | {name: (wide[id(each)], None) for name, each in features.items() if id(each) in wide}


def products_and_factors(features: dict[str, Any]) -> list[str]:
    products = [each for each in features.values() if isinstance(each, Outer | Squared)]
    known = {id(each) for product in products for each in (product, *vars(product).values())}
    return [name for name, each in features.items() if id(each) in known]


def stacked_rows(sources: list[Any], n: int) -> Array:
    ends = np.cumsum([0, *map(height_of, sources)]).tolist()
    matrix = np.empty((ends[-1], n))
    for source, start, stop in zip(sources, ends, ends[1:]):
        filler(source, matrix[start:stop])(slice(None))
    return matrix
