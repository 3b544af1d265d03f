"""Where the sequences of a block begin, and how their steps are laid side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from emdsl.runtime.spec import Array

_CACHED_ELEMENTS = 40_000
_PIECES_FOR_A_THREAD = 8  # fewer do not repay starting it


def previous_step(first: Array) -> Array:
    """The row before each row, or the row itself at the first step of a sequence."""
    return np.arange(len(first), dtype=np.intp) - (first == 0)


def cached_ranges(count: int, width: int) -> list[slice]:
    """Cuts `count` items of `width` elements each into ranges that fit the cache."""
    stride = max(_CACHED_ELEMENTS // width, 1)
    return [slice(low, low + stride) for low in range(0, count, stride)]


def for_each_piece(work: Callable[[Any], None], pieces: Sequence[Any], threads: int) -> None:
    """Does independent pieces of work, on several threads where there are many."""
    threads = min(threads, len(pieces) // _PIECES_FOR_A_THREAD)
    if threads <= 1:
        for piece in pieces:
            work(piece)
        return
    from concurrent.futures import ThreadPoolExecutor

    def share(index: int) -> None:
        with np.errstate(all="ignore"):
            for_each_piece(work, pieces[index * len(pieces) // threads : (index + 1) * len(pieces) // threads], 1)

    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(share, range(1, threads))
        share(0)
        list(others)


class Lanes:
    """All rows, cut into `count` runs of `length` steps that advance together, whatever sequences they hold.

    An array [A, batch, rows] becomes [length, batch, A, count]. A dummy sequence fills up the last lane.
    """

    def __init__(self, starts: Array, rows: int, length: int) -> None:
        self.rows, self.length, self.count = rows, length, -(-rows // length)
        lane, step = np.divmod(np.append(starts, rows) if rows % length else starts, length)
        self.has_cuts = np.count_nonzero(step == 0) < self.count  # some sequence runs on into the next lane
        self.has_start = np.bincount(lane, minlength=self.count) > 0
        self.inner_ends = step[step > 0] - 1, lane[step > 0]  # the last steps of sequences, but not of lanes
        order = np.argsort(step, kind="stable")
        steps, bounds = np.unique(step[order], return_index=True)
        # For each step, the lanes in which a sequence begins there.
        self.starting: dict[int, Array] = dict(zip(steps.tolist(), np.split(lane[order], bounds[1:]), strict=True))

    def _pieces(self, size: int, batch: int, count: int) -> list[tuple[slice, slice]]:
        """Ranges of the first axis and of lanes, each small enough to be transposed within the cache."""
        lanes = max(_CACHED_ELEMENTS // (self.length * batch), 128)
        if count <= lanes:
            return [(part, slice(0, count)) for part in cached_ranges(size, self.length * batch * count)]
        runs = [slice(low, min(low + lanes, count)) for low in range(0, count, lanes)]
        return [(slice(index, index + 1), run) for run in runs for index in range(size)]

    def split(self, values: Array, peak: Array | None = None, threads: int = 1) -> Array:
        """From rows to lanes, with 1 in the dummy steps. Given `peak` [batch, rows], takes `exp(values - peak)`."""
        size, batch, _ = values.shape
        whole, rest = divmod(self.rows, self.length)
        result = np.empty((self.length, batch, size, self.count))

        def read(part: slice, rows: slice) -> Array:
            if peak is None:
                return values[part, :, rows]
            shifted = values[part, :, rows] - peak[:, rows]
            return np.exp(shifted, out=shifted)

        def transpose(piece: tuple[slice, slice]) -> None:
            part, run = piece
            source = read(part, slice(run.start * self.length, run.stop * self.length))
            result[:, :, part, run] = source.reshape(len(source), batch, -1, self.length).transpose(3, 1, 0, 2)

        for_each_piece(transpose, self._pieces(size, batch, whole), threads)
        if rest:
            result[:rest, :, :, -1] = read(slice(None), slice(-rest, None)).T
            result[rest:, :, :, -1] = 1.0
        return result

    def join(self, values: Array, spent: Array | None = None, threads: int = 1) -> Array:
        """From lanes to rows, in the memory of `spent`: an array in lanes like `values` that is no longer needed."""
        _, batch, size, _ = values.shape
        memory = np.empty(values.shape, values.dtype) if spent is None else spent
        target, source = memory.reshape(size, batch, self.count, self.length), values.transpose(2, 1, 3, 0)

        def transpose(piece: tuple[slice, slice]) -> None:
            target[piece[0], :, piece[1]] = source[piece[0], :, piece[1]]

        for_each_piece(transpose, self._pieces(size, batch, self.count), threads)
        return target.reshape(size, batch, -1)[..., : self.rows]


class Sequences:
    """The sequences of one block. `first` is 1.0 at the first row of each."""

    def __init__(self, first: Array) -> None:
        self.rows = len(first)
        self.starts = np.flatnonzero(first)
        lengths = np.diff(self.starts, append=self.rows)
        self.longest = int(lengths.max(initial=0))
        self.equally_long = bool((lengths == self.longest).all())
        self.warm_up = 24  # steps in which the chain is taken to forget; raised whenever it turns out not to
        self._lanes: dict[int, Lanes] = {}

    def lanes(self, length: int) -> Lanes:
        if length not in self._lanes:
            self._lanes[length] = Lanes(self.starts, self.rows, length)
        return self._lanes[length]


@lru_cache(maxsize=8)
def _equal_sequences(count: int, length: int) -> Sequences:
    return Sequences(np.arange(count * length) % length == 0)


class ChainAxes:
    """Brings a chain's operands to the form [*core, batch or 1, rows or 1], and its results back.

    `shape` is what follows the core axes: (*batch, time), or (time, *batch) in the wide layout, where `sequences` is
    None. There the sequences along the last batch axis are put end to end.
    """

    def __init__(self, sequences: Sequences | None, shape: tuple[int, ...]) -> None:
        self._wide = sequences is None and len(shape) > 1
        if self._wide:
            self._batch, self._time = shape[1:-1], (shape[-1], shape[0])
            sequences = _equal_sequences(*self._time)
        else:
            sequences = sequences or _equal_sequences(1, shape[0])
            self._batch, self._time = shape[:-1], (sequences.rows,)  # type: ignore[assignment]
        self.sequences: Sequences = sequences

    def flatten(self, values: Array, core: int) -> Array:
        if self._wide:
            values = np.moveaxis(values, core, -1)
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
        return np.moveaxis(values, -1, len(core)) if self._wide else values
