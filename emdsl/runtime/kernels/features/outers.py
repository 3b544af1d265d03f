"""Products of two vectors of the data, which are quicker to compute in each pass than to read from memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.base.threads import cached_ranges
from emdsl.runtime.kernels.arrays import weighted
from emdsl.runtime.kernels.contraction import aligned_empty, few_dots, in_pieces

_OUTER_PANEL = 8  # rows of the product that are made together
_TILE_COLUMNS = 256
_LEAST_SHARE_LEFT = 0.01


@dataclass(frozen=True)
class Outer:
    """scale[n] a[i, n] b[j, n], with axes (i, j). It is symmetric where `a is b`."""

    a: Array
    b: Array
    scale: Any = None


@dataclass(frozen=True)
class Scaled:
    """scale[n] values[i, n], for a design that may be too large to copy."""

    values: Array
    scale: Any


def _tiles(rows: Array, n: int) -> Array:
    """[tile, row, column], with zeros after the last of the n columns."""
    rows, (whole, rest) = np.broadcast_to(rows, (len(rows), n)), divmod(n, _TILE_COLUMNS)
    tiles = aligned_empty(whole + (rest > 0), len(rows), _TILE_COLUMNS)
    tiles[:whole], tiles[whole:] = in_pieces(rows, _TILE_COLUMNS), 0.0
    tiles[whole:, :, :rest] = rows[:, n - rest :]
    return tiles


class WideOuter:
    """An outer product that is never formed. Panels of rows cover the matrix, or one triangle if it is symmetric."""

    def __init__(self, outer: Outer, n: int) -> None:
        self.n, self.scale, self.symmetric = n, outer.scale, outer.a is outer.b
        self.a = _tiles(outer.a, n)
        self.b = self.a if self.symmetric else _tiles(outer.b, n)
        self.axes = (len(outer.a), len(outer.b))
        self.nbytes = self.a.nbytes + (0 if self.symmetric else self.b.nbytes) + np.asarray(self.scale).nbytes
        stops = {start: min(start + _OUTER_PANEL, self.axes[0]) for start in range(0, self.axes[0], _OUTER_PANEL)}
        self.panels = [(slice(start, stop), stop if self.symmetric else self.axes[1]) for start, stop in stops.items()]

    def _visits(self, lead: int) -> Iterator[tuple[slice, int, Array, Array, Array]]:
        """Each run of tiles with each panel: the panel's rows of `a` and `b`, and room for `lead` times the former."""
        runs = cached_ranges(len(self.a), lead * _OUTER_PANEL * _TILE_COLUMNS * 2 // 5)
        room = aligned_empty(runs[0].stop * lead * _OUTER_PANEL * _TILE_COLUMNS)
        for run in runs:
            for number, (rows, columns) in enumerate(self.panels):
                a = self.a[run, rows]
                yield run, number, a, self.b[run, :columns], room[: lead * a.size].reshape(len(a), -1, _TILE_COLUMNS)

    def combine(self, coefficient: Array) -> Array:
        lead = len(coefficient)
        if self.symmetric:
            coefficient = np.tril(coefficient) + np.triu(coefficient, 1).swapaxes(1, 2)
        factors = [coefficient[:, rows, :columns].reshape(-1, columns) for rows, columns in self.panels]
        sums = np.empty((len(factors), lead, len(self.a) * _TILE_COLUMNS))
        pieces, ones = [in_pieces(each, _TILE_COLUMNS) for each in sums], np.ones(_OUTER_PANEL)
        for run, number, a, b, room in self._visits(lead):
            halfway = np.matmul(factors[number], b, out=room).reshape(len(a), lead, -1, _TILE_COLUMNS)
            halfway *= a[:, None]
            np.matmul(ones[: a.shape[1]], halfway, out=pieces[number][run])
        result = sums[..., : self.n].sum(0)
        return result if self.scale is None else result * self.scale

    @cached_property
    def _plain_total(self) -> Array:
        return self._weighted_totals(np.ones((1, self.n)))[0]

    def totals(self, weights: Array) -> Array:
        """Where the weights are shares of each row, the largest total is what the others leave, unless it is small."""
        if len(weights) < 2 or not self.symmetric or self.scale is not None or abs(weights.sum(0) - 1).max() > 1e-15:
            return self._weighted_totals(weights)
        largest = int(weights.sum(1).argmax())
        others = self._weighted_totals(np.delete(weights, largest, 0))
        left = self._plain_total - others.sum(0)
        if (np.diagonal(left) < _LEAST_SHARE_LEFT * np.diagonal(self._plain_total)).any():
            left = self._weighted_totals(weights[largest, None])[0]
        return np.insert(others, largest, left, 0)

    def _weighted_totals(self, weights: Array) -> Array:
        lead, tiles = len(weights), _tiles(weights if self.scale is None else weights * self.scale, self.n)
        sums = [np.empty((len(tiles), lead * (rows.stop - rows.start), columns)) for rows, columns in self.panels]
        groups = [few_dots(*each.shape[1:]) for each in sums]
        for run, number, a, b, room in self._visits(lead):
            np.multiply(tiles[run, :, None], a[:, None], out=room.reshape(len(a), lead, -1, _TILE_COLUMNS))
            for group in groups[number]:
                np.matmul(room, b[:, group].swapaxes(1, 2), out=sums[number][run, :, group])
        result = np.zeros((lead, *self.axes))
        for (rows, columns), each in zip(self.panels, sums):
            result[:, rows, :columns] = each.sum(0).reshape(lead, -1, columns)
        return np.where(np.tri(self.axes[0], dtype=bool), result, result.swapaxes(1, 2)) if self.symmetric else result


class BlasOuter:
    """An outer product so wide that BLAS needs no help. It reads the block's own arrays."""

    def __init__(self, outer: Outer, n: int) -> None:
        self.a, self.b = (np.broadcast_to(side, (len(side), n)) for side in (outer.a, outer.b))
        self.scale, self.symmetric = 1.0 if outer.scale is None else outer.scale, outer.a is outer.b
        self.axes, self.nbytes = (len(outer.a), len(outer.b)), outer.a.nbytes + outer.b.nbytes * (not self.symmetric)

    def combine(self, coefficient: Array) -> Array:
        return np.array([np.einsum("in,in->n", each @ self.b, self.a) for each in coefficient]) * self.scale

    def totals(self, weights: Array) -> Array:
        return np.array([self._total(each) for each in weights * self.scale])

    def _total(self, weights: Array) -> Array:
        if not (self.symmetric and weights.min() >= 0):
            return (self.a * weights) @ self.b.T
        scaled = self.a * np.sqrt(weights)
        return scaled @ scaled.T  # NumPy makes one triangle of this


class BlasSide:
    """A vector that is read from the block's own array, as the first of a `BlasOuter` is."""

    def __init__(self, values: Array, scale: Array | None = None) -> None:
        self.values, self.scale, self.axes = values, scale, values.shape[:1]

    def combine(self, coefficient: Array) -> Array:
        return weighted(coefficient @ self.values, self.scale)

    def totals(self, weights: Array) -> Array:
        return np.dot(weighted(weights, self.scale), self.values.T)


class OuterSide:
    """The first vector of a `WideOuter`, as a feature of its own that is read from the same memory."""

    def __init__(self, outer: WideOuter) -> None:
        self.tiles, self.n, self.axes = outer.a, outer.n, outer.axes[:1]

    def combine(self, coefficient: Array) -> Array:
        result = np.empty((len(coefficient), len(self.tiles) * _TILE_COLUMNS))
        np.matmul(np.ascontiguousarray(coefficient), self.tiles, out=in_pieces(result, _TILE_COLUMNS))
        return result[:, : self.n]

    def totals(self, weights: Array) -> Array:
        whole, rest = divmod(self.n, _TILE_COLUMNS)
        sums = np.matmul(in_pieces(weights, _TILE_COLUMNS), self.tiles[:whole].swapaxes(1, 2)).sum(0)
        return sums + weights[:, self.n - rest :] @ self.tiles[-1, :, :rest].T
