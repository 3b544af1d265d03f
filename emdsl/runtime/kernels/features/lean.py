"""Rows of features that are made anew in each pass, a piece at a time. Making a product in the cache is quicker than
reading it from memory, and a piece then serves both the log joint and the statistics."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.contraction import aligned_empty, few_dots, in_pieces, padded_empty
from emdsl.runtime.kernels.features.outers import Outer
from emdsl.runtime.kernels.inference import Inference, finite_posterior

_PIECE_CELLS = 500_000  # in smaller pieces, threads would wait on each other for the interpreter's lock
_TILE_LENGTHS, _FEW_ROWS = (256, 512), 16
_NEAR_BITS = -600.0, 300.0  # of a joint density beside the reference state's; a probability is then far from underflow

Filler = Callable[[slice], object]


@dataclass(frozen=True)
class Squared:
    """The square of each element of values[*own, n]."""

    values: Array


def triangle_order(size: int) -> tuple[Array, Array]:
    """Each unordered pair once: (i, i), then (i, i + 1) and so on round the circle, so that one product makes many."""
    shift, first = np.divmod(np.arange(size * (size + 1) // 2), size)
    return first, (first + shift) % size


def height_of(source: Any) -> int:
    if isinstance(source, Outer):
        return len(source.a) * (len(source.a) + 1) // 2 if source.a is source.b else len(source.a) * len(source.b)
    return len(source.values if isinstance(source, Squared) else source)


def _triangle_filler(outer: Outer, out: Array) -> Filler:
    size, width = len(outer.a), out.shape[1]
    shifts = (size + 1) // 2
    circle = aligned_empty(size + shifts - 1, width)
    shifted = np.ndarray((shifts, size, width), float, circle, 0, (circle.strides[0], *circle.strides))
    whole, opposite = out[: shifts * size].reshape(shifted.shape), out[shifts * size :]

    def fill(columns: slice) -> None:
        a = circle[:size]
        a[...] = outer.a[:, columns]
        if shifts > 1:
            circle[size:] = a[: shifts - 1]
        first = a if outer.scale is None else a * np.broadcast_to(outer.scale, outer.a.shape[1:])[columns]
        np.multiply(first, shifted, out=whole)
        np.multiply(first[: len(opposite)], a[size - len(opposite) :], out=opposite)

    return fill


def filler(source: Any, out: Array) -> Filler:
    """What writes some columns of an array [row, n], a `Squared` one or an `Outer` into `out`."""
    if isinstance(source, Squared):
        return lambda columns: np.square(source.values[:, columns], out=out)
    if not isinstance(source, Outer):
        return lambda columns: np.copyto(out, source[:, columns])
    if source.a is source.b:
        return _triangle_filler(source, out)
    square = out.reshape(len(source.a), len(source.b), -1)

    def fill(columns: slice) -> None:
        np.multiply(source.a[:, None, columns], source.b[:, columns], out=square)
        if source.scale is not None:
            np.multiply(out, np.broadcast_to(source.scale, source.a.shape[1:])[columns], out=out)

    return fill


def reference_state(coefficients: Array) -> int:
    """The state whose log joint is likely to be least extreme, given coefficients [state, feature]."""
    return int(abs(coefficients).sum(1).argmin())


class LeanRows:
    """The matrix [row, n] of some sources, one below the other. Each source has all n columns."""

    def __init__(self, sources: Sequence[Any], n: int) -> None:
        self._sources, self.n = sources, n
        self._ends = np.cumsum([height_of(source) for source in sources]).tolist()

    def __len__(self) -> int:
        return self._ends[-1]

    @property
    def nbytes(self) -> int:
        parts = [vars(each).values() if isinstance(each, Outer | Squared) else [each] for each in self._sources]
        arrays = [each for part in parts for each in part if isinstance(each, np.ndarray)]
        return sum({each.ctypes.data: each.nbytes for each in arrays}.values())

    def _pieces(self, lead: int) -> tuple[Array, int, Iterator[tuple[slice, int]]]:
        """A piece as tiles [tile, row, column], its width, and its filling in turn.

        Each filling gives its columns, and how many of the first ones the piece before it had too.
        """
        length = min(_TILE_LENGTHS[len(self) < _FEW_ROWS], self.n)
        width = _piece_tiles(self.n, length, _PIECE_CELLS // ((len(self) + lead) * length)) * length
        piece = padded_empty(len(self), width)
        fillers = [filler(each, piece[a:b]) for each, a, b in zip(self._sources, [0, *self._ends], self._ends)]
        varying = [fill for fill, each in zip(fillers, self._sources) if getattr(each, "strides", (1,))[-1]]

        def fillings() -> Iterator[tuple[slice, int]]:
            for fresh in range(0, self.n, width):
                columns = slice(start := min(fresh, self.n - width), start + width)
                for fill in varying if fresh else fillers:
                    fill(columns)
                yield columns, fresh - start

        return in_pieces(piece, length), width, fillings()

    def times(self, coefficients: Array, rows: slice) -> Array:
        """`coefficients @ matrix[rows]`."""
        tiles, _, fillings = self._pieces(len(coefficients))
        result = np.empty((len(coefficients), self.n))
        for columns, _ in fillings:
            np.matmul(coefficients, tiles[:, rows], out=in_pieces(result[:, columns], tiles.shape[2]))
        return result

    def over(self, weights: Array, rows: slice) -> Array:
        """`weights @ matrix[rows].T`."""
        tiles, width, fillings = self._pieces(len(weights))
        own = aligned_empty(len(weights), width)
        sums = _TileSums(in_pieces(own, tiles.shape[2]), tiles[:, rows])
        for columns, repeated in fillings:
            own[...], own[:, :repeated] = weights[:, columns], 0.0
            sums.add()
        return sums.total()

    def posterior_totals(self, coefficients: Array, copies: Array | None) -> tuple[Array, float]:
        """For the log joint `coefficients @ matrix`: the posterior's totals of each row, and the log-likelihood.

        While it is safe, the log joint is taken beside that of one state, which then needs no product and no exp.
        """
        reference = reference_state(coefficients)
        order = [*range(reference), *range(reference + 1, len(coefficients)), reference]
        coefficients = coefficients[order]
        relative = (coefficients[:-1] - coefficients[-1]) / math.log(2)  # exp2 is quicker than exp
        tiles, width, fillings = self._pieces(len(order))
        r = aligned_empty(len(order), width)
        others, last, r_tiles = r[:-1], r[-1], in_pieces(r, tiles.shape[2])
        near, far = _TileSums(r_tiles, tiles), _TileSums(r_tiles, tiles)
        loglik, is_near = 0.0, len(others) > 0
        for columns, repeated in fillings:
            weight = None if copies is None else copies[columns]
            if is_near:
                np.matmul(relative, tiles, out=r_tiles[:, :-1])
                is_near = (top := others.max()) < _NEAR_BITS[1] and others.min() > _NEAR_BITS[0]
            if is_near:
                np.add.reduce(np.exp2(others, out=others), out=last, initial=1.0)
                if weight is None:
                    loglik += _sum_of_logs(last[repeated:], max(top, 0.0) + len(r).bit_length())
                else:
                    loglik += np.dot(np.log(last[repeated:]), weight[repeated:])
                np.multiply(others, np.divide(1.0 if weight is None else weight, last, out=last), out=others)
            else:
                np.matmul(coefficients, tiles, out=r_tiles)
                log_norm = finite_posterior(Inference(), "", r)[1][repeated:]
                loglik += log_norm.sum() if weight is None else np.dot(log_norm, weight[repeated:])
                if weight is not None:
                    r *= weight
            if repeated:
                r[:, :repeated] = 0.0
            (near if is_near else far).add()
        sums = near.total()
        return (sums + far.total())[np.argsort(order)], loglik + coefficients[-1] @ sums.sum(0)


@lru_cache(maxsize=256)
def _piece_tiles(n: int, length: int, most: int) -> int:
    """Pieces are all as wide, so the last overlaps the one before it. This number of tiles repeats least."""
    most = max(min(most, n // length), 1)
    return min(range(most, most * 2 // 5, -1), key=lambda tiles: -(-n // (tiles * length)) * (tiles + most / 20))


def _sum_of_logs(values: Array, bits: float) -> float:
    """Of values from 1 to 2^bits. A product of several takes one logarithm."""
    factors = math.gcd(len(values), 1 << int(math.log2(1000 / bits)), 32)
    return float(np.log(np.multiply.reduce(values.reshape(factors, -1))).sum())


class _TileSums:
    """The sum of `weights @ tiles.T` over the tiles, and over their fillings."""

    def __init__(self, weights: Array, tiles: Array) -> None:
        self._weights, self._columns = weights, tiles.swapaxes(1, 2)
        self._shape = len(tiles), weights.shape[1], tiles.shape[1]
        self._sums: Array = np.empty(0)

    def add(self) -> None:
        sums = np.empty(self._shape)
        for rows in few_dots(*self._shape[1:]):
            np.matmul(self._weights, self._columns[..., rows], out=sums[..., rows])
        self._sums = np.add(sums, self._sums, out=sums) if self._sums.size else sums

    def total(self) -> Array:
        return self._sums.sum(0) if self._sums.size else np.zeros(self._shape[1:])
