"""Sorting, hashing and numbering of rows, in a few passes over whole arrays."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.base.threads import cached_ranges

_EXACT_WHOLE_BITS = 52


def even_slices(count: int, length: int) -> list[slice]:
    """As few runs as possible of at most `length` elements."""
    edges = np.linspace(0, count, -(-count // length) + 1).astype(int).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


def stable_order(codes: Array) -> Array:
    """A stable argsort of codes below 2^32. NumPy sorts values several times faster than it sorts indices."""
    shift = max(1, len(codes).bit_length())
    packed = codes.astype(np.int64) << shift
    packed |= np.arange(len(codes))
    packed.sort()
    packed &= (1 << shift) - 1
    return packed


def sorting_order(codes: Array) -> Array | None:
    """`stable_order`, or None where the codes are in order already."""
    return None if (codes[1:] >= codes[:-1]).all() else stable_order(codes)


def _scramble(keys: Array) -> None:
    """A bijection of 64-bit words in which every bit depends on every other, in place."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        keys ^= keys >> np.uint64(31)
        keys *= np.uint64(multiplier)
    keys ^= keys >> np.uint64(31)


def _hash_words(values: Array) -> Iterable[Array]:
    """64-bit words that determine each element of the last axis."""
    lines = values.reshape(-1, values.shape[-1])
    if lines.dtype.kind == "f":
        yield from ((line + 0.0).view(np.uint64) for line in lines)  # adding 0 turns -0 into 0
    else:
        yield from (line.astype(np.uint64) for line in lines)


def pack_digits(values: Array) -> Array:
    """Lines of whole numbers that are not negative, as fewer lines that determine them."""
    lines = values.reshape(-1, values.shape[-1])
    bits = max(1, int(lines.max()).bit_length())
    count = _EXACT_WHOLE_BITS // bits
    if count < 2 or len(lines) == 1:
        return lines
    powers = (1 << (bits * np.arange(count))).astype(np.float64 if lines.dtype.kind == "f" else np.int64)
    parts = [lines[start : start + count] for start in range(0, len(lines), count)]
    return np.array([np.einsum("j,ji->i", powers[: len(part)], part) for part in parts])


def hash_rows(arrays: Iterable[Array], rows: int) -> Array:
    """A 64-bit key for each element of the arrays' last axis. Two unequal rows share one with probability 2^-64."""
    keys = np.full(rows, 0x9E3779B97F4A7C15, np.uint64)
    for values in arrays:
        for run in cached_ranges(rows, 4):
            for words in _hash_words(values[..., run]):
                keys[run] ^= words
                _scramble(keys[run])
    return keys


def number_keys(keys: Array) -> tuple[Array, Array]:
    """Number the distinct values of an array in rising order: each element's number, and an element for each number."""
    ordered = np.sort(keys)
    distinct = ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])] if len(keys) else ordered
    codes = look_up_keys(distinct, keys)
    example = np.empty(len(distinct), np.intp)
    example[codes] = np.arange(len(keys))
    return codes, example


def look_up_keys(distinct: Array, keys: Array) -> Array:
    """Positions of 64-bit keys in a sorted array: from a hash table, and by bisection for the few that collide."""
    bits = min(24, len(distinct).bit_length() + 4)

    def slots(values: Array) -> Array:
        words = values.view(np.uint64)
        return (((words ^ (words >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits)).view(
            np.intp
        )

    table = np.zeros(1 << bits, np.intp)
    table[slots(distinct)] = np.arange(len(distinct))
    codes = table[slots(keys)]
    missed = np.flatnonzero(distinct[codes] != keys)
    codes[missed] = np.searchsorted(distinct, keys[missed])
    return codes


def concatenated_ranges(starts: Array, lengths: Array) -> Array:
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
