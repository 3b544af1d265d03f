"""A chain's products with the features of its rows, made lane by lane so that neither side is stored row by row."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.base.threads import for_each_piece
from emdsl.runtime.kernels.chains.sequences import Lanes
from emdsl.runtime.kernels.contraction import FREEING_RESULT, times_long

_NARROWEST_TILE = 48  # lanes


@dataclass
class LinearLocal:
    """The array [state, rows] of `coefficients @ matrix`, plus `extra` in a few `columns`."""

    coefficients: Array
    matrix: Array
    columns: Array
    extra: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.coefficients), self.matrix.shape[1]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        result = times_long(self.coefficients, self.matrix)
        result[:, self.columns] += self.extra
        return result

    def exponentials(self, lanes: Lanes, peak: Array | None) -> tuple[Array, float]:
        """`Lanes.split` with a `peak`, or else the plain exponentials; and the greatest exponent."""
        result, tops = lanes.empty(1, len(self.coefficients)), [0.0]
        steps, owners = lanes.place(self.columns)
        places = steps + lanes.length * (owners >= lanes.whole)  # the last lane is a piece of its own

        def exponentiate(piece: tuple[Any, ...]) -> None:
            run, among, features, *largest = piece
            target = np.matmul(self.coefficients, features, out=result[run, ..., among])
            first = run.start + lanes.length * (among.start == lanes.whole)
            if len(own := ((places >= first) & (places < first + len(target))).nonzero()[0]):
                result[steps[own], 0, :, owners[own]] += self.extra[:, own].T
            if largest:
                target -= np.maximum.reduce(target, 2, keepdims=True, out=largest[0])
            else:
                tops.append(target.max())
            np.exp(target, out=target)

        in_rows = [self.matrix[:, None]] if peak is None else [self.matrix[:, None], peak[None]]
        for_each_piece(exponentiate, lanes.pieces(result[0].size, *in_rows))
        return result, float(np.max(tops))


@dataclass
class LaneScales:
    """The logs of what was taken out of the forward messages, as an array [rows] that is 0 at most steps."""

    lanes: Lanes
    by_step: dict[int, Array]  # [batch, 1, lane]
    at_ends: Array  # [batch, end], at `Lanes.inner_ends`

    def added_to(self, totals: Array) -> Array:
        for step, logs in self.by_step.items():
            self.lanes.add(totals, step, logs)
        if self.at_ends.size:
            totals[:, self.lanes.row(*self.lanes.inner_ends)] += self.at_ends
        return totals

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self.added_to(np.zeros((1, self.lanes.rows)))[0]

    @cached_property
    def values(self) -> Array:
        """Those of the real steps, in no order."""
        whole, rest = self.lanes.whole, self.lanes.rest
        real = [logs[..., : whole + (step < rest)] for step, logs in self.by_step.items()]
        return np.concatenate([*real, self.at_ends], axis=None)


@dataclass
class LaneValues:
    """An array [state, rows], as it lies in lanes [step, 1, state, lane]."""

    lanes: Lanes
    values: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[2], self.lanes.rows

    def __len__(self) -> int:
        return self.values.shape[2]

    @cached_property
    def _joined(self) -> Array:
        return self.lanes.join(self.values)[:, 0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self._joined, copy=copy)

    def take(self, columns: Array, axis: int) -> Array:
        steps, owners = self.lanes.place(columns)
        return self.values[steps, 0, :, owners].T

    def over(self, matrix: Array) -> Array:
        """`self @ matrix.T`."""
        sums = np.zeros((2, self.lanes.length, len(self), len(matrix)))  # of the whole lanes, and of the last

        def multiply(piece: tuple[slice, slice, Array]) -> None:
            run, among, features = piece
            left, right = self.values[run, 0, :, among], features[:, 0]
            # Tiles of lanes give a result that is large enough for matmul to let other threads run.
            tiles = max(
                min(FREEING_RESULT // (len(left) * sums[0, 0].size or 1) + 1, left.shape[2] // _NARROWEST_TILE), 1
            )
            cut = left.shape[2] // tiles * tiles
            a, b = (
                each[..., :cut].reshape(*each.shape[:2], tiles, cut // tiles).swapaxes(1, 2) for each in (left, right)
            )
            sums[int(among.start > 0), run] = (a @ b.mT).sum(1) + left[..., cut:] @ right[..., cut:].mT

        for_each_piece(multiply, self.lanes.pieces(self.values[0].size // 4, matrix[:, None]))
        return sums.sum((0, 1))
