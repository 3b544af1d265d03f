"""Sums by several labels at once, where most combinations of labels never occur."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from emdsl.runtime.base.spec import Array


class SparseTable(NDArrayOperatorsMixin):
    """An array given by its entries, of which those at one place add up.

    It stays sparse under what is linear in it. Any other operation sees the whole array.
    """

    def __init__(self, values: Array, places: tuple[Array, ...], shape: tuple[int, ...]) -> None:
        self.values, self.places, self.shape, self.ndim = values, places, shape, len(shape)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        cells = np.ravel_multi_index(self.places, self.shape)
        return np.bincount(cells, self.values, math.prod(self.shape)).reshape(self.shape)

    def __getitem__(self, index: Any) -> Array:
        return np.asarray(self)[index]

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def transpose(self, *axes: int) -> SparseTable:
        return SparseTable(self.values, tuple(self.places[at] for at in axes), tuple(self.shape[at] for at in axes))

    @property
    def T(self) -> SparseTable:
        return self.transpose(*reversed(range(self.ndim)))

    def _with(self, values: Array) -> SparseTable:
        return SparseTable(values, self.places, self.shape)

    def _linear(self, ufunc: np.ufunc, *others: Any) -> SparseTable | None:
        if not others:
            return self._with(-self.values) if ufunc is np.negative else None
        other = others[0]
        if not isinstance(other, SparseTable):
            if ufunc in (np.multiply, np.divide) and np.broadcast_shapes(np.shape(other), self.shape) == self.shape:
                factor = np.broadcast_to(other, self.shape)[self.places] if np.ndim(other) else other
                return self._with(ufunc(self.values, factor))
        elif ufunc in (np.add, np.subtract) and other.shape == self.shape:
            places = tuple(map(np.concatenate, zip(self.places, other.places)))
            return SparseTable(np.concatenate([self.values, ufunc(0.0, other.values)]), places, self.shape)
        return None

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **keywords: Any) -> Any:
        ordered = inputs[::-1] if ufunc is np.multiply and inputs[0] is not self else inputs
        plain = method == "__call__" and not keywords and ordered[0] is self
        if plain and (result := self._linear(ufunc, *ordered[1:])) is not None:
            return result
        whole = [np.asarray(each) if isinstance(each, SparseTable) else each for each in inputs]
        return getattr(ufunc, method)(*whole, **keywords)

    def contracted(self, axes: str, others: list[tuple[str, Any]], out: str) -> Array | None:
        """`einsum` with other operands; None unless it sums over some of this table's axes, and they have no more."""
        if len(set(axes)) < len(axes) or not out or not set(out) < set(axes) >= {a for own, _ in others for a in own}:
            return None
        at, size, values = dict(zip(axes, self.places)), dict(zip(axes, self.shape)), self.values
        for own, operand in others:
            values = values * np.broadcast_to(operand, [size[axis] for axis in own])[tuple(at[axis] for axis in own)]
        return np.asarray(SparseTable(values, tuple(at[axis] for axis in out), tuple(size[axis] for axis in out)))
