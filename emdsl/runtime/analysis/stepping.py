"""Draw variables that depend on their own past: all sequences advance together, a step at a time.

A long sequence is cut into lanes that advance together too (multiple shooting). Each lane starts from a guess, and
sweeps are repeated on the same random numbers until every lane starts where the one before it ends. The result is the
path that those numbers give step by step.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array

Steps = Callable[[Array], Any]  # draws the variables at these positions
State = tuple[Array, int, int]  # an array that the next step reads, its axis of time, and its number of labels or 0

_SHORTEST_CUT = 2000  # steps
_MOST_SEQUENCES = 200  # with more, each step has enough work already
_MOST_PROBES = 64  # sweeps, to learn how each lane's end depends on its start
_CORRECTIONS = 6
_PROBE_STEP, _MATCH = 1e-4, 1e-13  # as shares of a value's greatest size


def _by_value(keys: Array) -> list[Array]:
    """The positions of the 0s, then those of the 1s, and so on."""
    order, ends = np.argsort(keys, kind="stable"), np.cumsum(np.bincount(keys)).tolist()
    return [order[low:high] for low, high in zip([0, *ends], ends)]


class _Lanes:
    """Values at the cuts are held as [cut, element of the state]."""

    def __init__(self, age: Array, begin: Steps, advance: Steps, rng: np.random.Generator, states: Sequence[State]):
        self.begin, self.advance, self.rng, self.numbers = begin, advance, rng, rng.bit_generator.state
        length = math.isqrt(age.max())
        starts, *self.later = _by_value(age % length)
        self.firsts, self.cuts = starts[age[starts] == 0], starts[age[starts] > 0]
        self.linked = age[self.cuts] > length  # the lane that ends at this cut starts at the cut before
        self.arrays = [np.moveaxis(array, axis, 0) for array, axis, _ in states]
        self.widths = [array[0].size for array in self.arrays]
        self.labels = np.repeat([labels for _, _, labels in states], self.widths)

    def _values(self, positions: Array) -> Array:
        return np.concatenate([array[positions].reshape(len(positions), -1) for array in self.arrays], 1, dtype=float)

    def _sweep(self, starts: Array) -> Array:
        """Draw every lane from its start, and return what arrives at each cut."""
        for array, values in zip(self.arrays, np.split(starts, np.cumsum(self.widths), axis=1)):
            array[self.cuts - 1] = values.reshape(-1, *array.shape[1:])
        self.rng.bit_generator.state = self.numbers
        self.begin(self.firsts)
        for now in (self.cuts, *self.later):
            self.advance(now)
        return self._values(self.cuts - 1)

    def _by_table(self, ends: Array) -> Array:
        """Follow a finite state through the table of where each lane leads from each start."""
        states = itertools.product(*map(range, self.labels))
        table = {state: self._sweep(np.broadcast_to(state, ends.shape)) for state in states}
        for cut in np.flatnonzero(self.linked):
            ends[cut] = table[tuple(ends[cut - 1])][cut]
        return ends

    def _by_newton(self, starts: Array, ends: Array) -> Array:
        """Carry each mismatch on through the lanes' Jacobians, which is exact for a linear chain."""
        jacobians = np.zeros((*ends.shape, len(self.labels)))
        for element in np.flatnonzero(self.labels == 0):
            step = _PROBE_STEP * (abs(starts[:, element]).max() or 1.0)
            moved = self._sweep(starts + step * (np.arange(len(self.labels)) == element))
            jacobians[..., element] = (moved - ends) / step * (self.labels == 0)
        for cut in np.flatnonzero(self.linked):
            ends[cut] += jacobians[cut] @ (ends[cut - 1] - starts[cut - 1])
        return ends

    def joined(self) -> bool:
        """Whether the lanes could be made to meet, as those of a chaotic chain cannot."""
        self.begin(self.firsts)
        starts = self._sweep(self._values(self.firsts[:1]).repeat(len(self.cuts), 0))
        for _ in range(_CORRECTIONS):
            ends = self._sweep(starts)
            if (abs(ends - starts) <= _MATCH * abs(ends).max(0)).all():
                return bool(np.isfinite(ends).all())
            if self.labels.all() and math.prod(self.labels.tolist()) <= _MOST_PROBES:
                starts = self._by_table(ends)
            else:
                starts = self._by_newton(starts, ends) if len(self.labels) <= _MOST_PROBES else ends
        return False


def run_steps(first: Array, begin: Steps, advance: Steps, rng: np.random.Generator, *states: State) -> None:
    """`states` are given only if the random numbers that a step takes do not depend on them."""
    position = np.arange(len(first))
    age = position - np.maximum.accumulate(position * (first != 0))
    if states and age.max(initial=0) >= max(_SHORTEST_CUT, len(age) / _MOST_SEQUENCES):
        with contextlib.suppress(InputError):  # a guess may be no valid value; a true fault recurs below
            if _Lanes(age, begin, advance, rng, states).joined():
                return
    for number, now in enumerate(_by_value(age)):
        (advance if number else begin)(now)
