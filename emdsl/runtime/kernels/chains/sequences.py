"""Where the sequences of a block begin, and how their steps are laid side by side."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.base.threads import cached_ranges, for_each_piece

_FEWEST_INTERLEAVED_ROWS = 20_000  # fewer fit the cache in any order, and the best lanes for them depend on the model
_SHORTEST_CUT_LANE = 64


def lane_length_for(first: Array) -> int:
    """The lanes in whose order a finite chain's rows are best stored, given them in order of time; 0 for none."""
    if len(first) < _FEWEST_INTERLEAVED_ROWS:
        return 0
    timed, length = Sequences(first), max(_SHORTEST_CUT_LANE, math.isqrt(len(first)) // 4)
    return timed.longest if timed.equally_long and timed.longest <= 2 * length else length


def interleaving(rows: int, length: int) -> Array:
    """The place in time of each row, when they are stored as each lane's first step, each lane's second, and so on.

    What does not fill a lane comes last. A `length` of 0 leaves the order of time.
    """
    order, whole = np.arange(rows), rows // length * length if length else 0
    if whole:
        order[:whole] = (np.arange(length)[:, None] + np.arange(0, whole, length)).ravel()
    return order


class Lanes:
    """All rows, cut into `count` runs of `length` steps that advance together, whatever sequences they hold.

    An array [A, batch, rows] becomes [length, batch, A, count]. A dummy sequence fills up the last lane.
    `starts` are places in time, whether or not the rows are stored `interleaved`.
    """

    def __init__(self, starts: Array, rows: int, length: int, interleaved: bool) -> None:
        self.rows, self.length, self.count, self._interleaved = rows, length, -(-rows // length), interleaved
        self.whole, self.rest = divmod(rows, length)  # the full lanes, and the real steps of the one after them
        lane, step = np.divmod(np.append(starts, rows) if rows % length else starts, length)
        self.has_cuts = np.count_nonzero(step == 0) < self.count  # some sequence runs on into the next lane
        self.has_start = np.bincount(lane, minlength=self.count) > 0
        self.inner_ends = step[step > 0] - 1, lane[step > 0]  # the last steps of sequences, but not of lanes
        order = np.argsort(step, kind="stable")
        steps, bounds = np.unique(step[order], return_index=True)
        # For each step, the lanes in which a sequence begins there.
        self.starting: dict[int, Array] = dict(zip(steps.tolist(), np.split(lane[order], bounds[1:]), strict=True))

    def row(self, step: Array | int, lane: Array) -> Array:
        """Where these steps are stored."""
        timed = lane * self.length + step
        return np.where(lane < self.whole, step * self.whole + lane, timed) if self._interleaved else timed

    def view(self, values: Array) -> Array:
        """The full lanes of rows [A, batch, rows], in lanes and without a copy."""
        full = values[..., : self.whole * self.length]
        if self._interleaved:
            return full.reshape(*values.shape[:2], self.length, self.whole).transpose(2, 1, 0, 3)
        return full.reshape(*values.shape[:2], self.whole, self.length).transpose(3, 1, 0, 2)

    def place(self, rows: Array) -> tuple[Array, Array]:
        """The steps and the lanes of these rows; the reverse of `row`."""
        lane, step = np.divmod(rows, self.length)
        if self._interleaved and self.whole:
            np.divmod(rows, self.whole, out=(step, lane), where=lane < self.whole)
        return step, lane

    def pieces(self, step_size: int, *in_rows: Array) -> list[Any]:
        """Pieces that fit the cache and cover the real steps: their steps and lanes, and views of the arrays."""
        views, whole = list(map(self.view, in_rows)), slice(0, self.whole)
        runs = cached_ranges(self.length, max(step_size, 1)) if self.whole else []
        pieces = [(steps, whole, *[view[steps] for view in views]) for steps in runs]
        if self.rest:
            rests = [rows[..., -self.rest :].T[..., None] for rows in in_rows]
            pieces.append((slice(0, self.rest), slice(self.whole, self.count), *rests))
        return pieces

    def empty(self, batch: int, size: int) -> Array:
        """With 1 in the dummy steps."""
        result = np.empty((self.length, batch, size, self.count))
        result[self.rest :, ..., self.whole :] = 1.0
        return result

    def split(self, values: Array, peak: Array | None = None) -> Array:
        """From rows to lanes.

        Given `peak` [batch, rows], it puts each row's largest value there, and takes `exp(values - peak)`.
        """
        result = self.empty(values.shape[1], len(values))

        def fill(piece: tuple[Any, ...]) -> None:
            steps, lanes, source, *largest = piece
            target = result[steps, ..., lanes]
            if largest:
                np.subtract(source, np.maximum.reduce(source, 2, keepdims=True, out=largest[0]), out=target)
                np.exp(target, out=target)
            else:
                np.copyto(target, source)

        for_each_piece(fill, self.pieces(result[0].size, values, *([] if peak is None else [peak[None]])))
        return result

    def join(self, values: Array, out: Array | None = None) -> Array:
        """From lanes to rows."""
        out = np.empty((values.shape[2], values.shape[1], self.rows), values.dtype) if out is None else out
        for_each_piece(lambda at: np.copyto(at[2], values[at[0], ..., at[1]]), self.pieces(values[0].size, out))
        return out

    def add(self, totals: Array, step: int, values: Array) -> None:
        """Adds one step's values [batch, 1, lane] to `totals` [batch, rows]."""
        self.view(totals[None])[step] += values[..., : self.whole]
        if step < self.rest:
            totals[:, step - self.rest] += values[:, 0, -1]


class Sequences:
    """The sequences of one block. `first` is 1.0 at the first row of each.

    With a `lane_length`, the rows are stored in the order of `interleaving`, and those are the only lanes there are.
    """

    def __init__(self, first: Array, lane_length: int = 0) -> None:
        self.rows, self.lane_length = len(first), lane_length
        self.starts = np.flatnonzero(first)
        self._start_times = np.sort(interleaving(self.rows, lane_length)[self.starts]) if lane_length else self.starts
        lengths = np.diff(self._start_times, append=self.rows)
        self.longest = int(lengths.max(initial=0))
        self.equally_long = bool((lengths == self.longest).all())
        self.warm_up = 24  # steps in which the chain is taken to forget; raised whenever it turns out not to
        self.needs_peaks = False  # its densities have been seen to lie too far from 1 to be taken as they are
        self.needs_logs = False  # as it did in the last pass
        self._lanes: dict[int, Lanes] = {}

    def lanes(self, length: int) -> Lanes:
        """Of this length, if there is a choice."""
        length = self.lane_length or length
        if length not in self._lanes:
            self._lanes[length] = Lanes(self._start_times, self.rows, length, self.lane_length > 0)
        return self._lanes[length]

    def _stored(self, times: Array) -> Array:
        return self.lanes(0).row(times % self.lane_length, times // self.lane_length) if self.lane_length else times

    @cached_property
    def previous(self) -> Array:
        """The row before each row, or the row itself at the first step of a sequence."""
        previous = self._stored(interleaving(self.rows, self.lane_length) - 1)
        previous[self.starts] = self.starts
        return previous

    @cached_property
    def ends(self) -> Array:
        return self._stored(np.append(self._start_times[1:], self.rows) - 1)

    @cached_property
    def numbers(self) -> Array:
        """The sequence of each row, in order of time."""
        return np.searchsorted(self._start_times, interleaving(self.rows, self.lane_length), "right") - 1


@lru_cache(maxsize=8)
def _equal_sequences(count: int, length: int, interleaved: bool = False) -> Sequences:
    rows = np.arange(count * length)
    return Sequences(rows < count, length) if interleaved else Sequences(rows % length == 0)


class ChainAxes:
    """Brings a chain's operands to the form [*core, batch or 1, rows or 1], and its results back.

    `shape` is what follows the core axes: (*batch, time), or (time, *batch) in the wide layout, where `sequences` is
    None. There the sequences along the last batch axis are put end to end, or with `interleave` perhaps side by side.
    """

    def __init__(self, sequences: Sequences | None, shape: tuple[int, ...], interleave: bool = False) -> None:
        self._wide = sequences is None and len(shape) > 1
        if self._wide:
            interleave = interleave and 4 * shape[-1] >= shape[0]
            self._batch, self._time = shape[1:-1], (shape[0], shape[-1]) if interleave else (shape[-1], shape[0])
            self._time_axis = -2 if interleave else -1
            sequences = _equal_sequences(shape[-1], shape[0], interleave)
        else:
            sequences = sequences or _equal_sequences(1, shape[0])
            self._batch, self._time = shape[:-1], (sequences.rows,)  # type: ignore[assignment]
        self.sequences: Sequences = sequences

    def flatten(self, values: Array, core: int) -> Array:
        if self._wide:
            values = np.moveaxis(values, core, self._time_axis)
        elif not self._batch:
            return values[..., None, :]
        head, middle = values.shape[:core], core + len(self._batch)
        batch, time = values.shape[core:middle], values.shape[middle:]
        batch = self._batch if max(batch, default=1) > 1 else batch
        time = self._time if max(time) > 1 else time
        return np.broadcast_to(values, head + batch + time).reshape(
            *head, -1, self.sequences.rows if max(time) > 1 else 1
        )

    def restore(self, values: Array, core: tuple[int, ...]) -> Array:
        batch = self._batch if values.shape[-2] > 1 else (1,) * len(self._batch)
        time = self._time if values.shape[-1] > 1 else (1,) * len(self._time)
        values = values.reshape(core + batch + time)
        return np.moveaxis(values, self._time_axis, len(core)) if self._wide else values
