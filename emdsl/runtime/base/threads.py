"""Work shared among threads. It is cut up in the same way for any number of them, so results never depend on that."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from threading import Lock
from typing import Any, TypeVar

import numpy as np

_Outcome = TypeVar("_Outcome")

_PIECE_ELEMENTS = 65_536  # fits the cache, and takes far longer than handing over the interpreter's lock
_PIECES_FOR_A_THREAD = 2
_BUFFER_ELEMENTS = 256  # NumPy copies lines shorter than its buffer, which pays only for very short ones
_lent_threads = ContextVar("lent_threads", default=1)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _helping_threads(count: int, process: int) -> Any:
    """A pool for each process, since a forked one does not inherit its parent's threads."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(count, thread_name_prefix="emdsl")


@cache
def _blas_controller() -> Any:
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:
        return None
    return ThreadpoolController()


class _BlasLimit:
    """BLAS has one setting for the process, so the first of concurrent fits sets it and the last restores it."""

    def __init__(self) -> None:
        self._lock, self._users = Lock(), 0
        self._limiter: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limiter = _blas_controller().limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limiter.restore_original_limits()


_BLAS_LIMIT = _BlasLimit()


def one_blas_thread(worthwhile: bool) -> AbstractContextManager[None]:
    """BLAS's own threads only slow down products of this size. Finding the library takes as long as a small fit."""
    return _BLAS_LIMIT if worthwhile and _blas_controller() else nullcontext()


@contextmanager
def _lending(threads: int) -> Iterator[None]:
    token = _lent_threads.set(threads)
    try:
        with np.errstate(all="ignore"):  # which also restores the size of the buffer
            np.setbufsize(_BUFFER_ELEMENTS)
            yield
    finally:
        _lent_threads.reset(token)


def map_on_threads(function: Callable[[Any], _Outcome], items: Sequence[Any], threads: int) -> Iterator[_Outcome]:
    """The results in order, with NumPy's warnings off. A lone item has the threads to itself: see `for_each_piece`."""

    def run(item: Any) -> _Outcome:
        with _lending(threads if len(items) == 1 else 1):
            return function(item)

    if threads == 1 or len(items) == 1:
        yield from map(run, items)
        return
    from concurrent.futures import Future

    # The caller works too. If it only waited, it would take the interpreter's lock from the others at each result.
    pool = _helping_threads(threads - 1, os.getpid())
    waiting = {number: pool.submit(run, item) for number, item in enumerate(items)}
    unclaimed = (number for number in range(len(items)) if number in waiting and waiting[number].cancel())
    try:
        for number in range(len(items)):
            while not waiting[number].done() and (claimed := next(unclaimed, None)) is not None:
                waiting[claimed] = Future()
                try:
                    waiting[claimed].set_result(run(items[claimed]))
                except Exception as error:
                    waiting[claimed].set_exception(error)
            yield waiting.pop(number).result()
    finally:
        for future in waiting.values():
            future.cancel()


def cached_ranges(count: int, width: int) -> list[slice]:
    """Cuts `count` items of `width` elements each into ranges that fit the cache."""
    stride = max(_PIECE_ELEMENTS // width, 1)
    return [slice(low, min(low + stride, count)) for low in range(0, count, stride)]


def shares(count: int, width: int) -> list[slice]:
    """Like `cached_ranges`, for work that touches each element once, and is only cut up if threads are at hand."""
    return cached_ranges(count, max(width // 4, 1)) if _lent_threads.get() > 1 else [slice(None)]


def for_each_piece(work: Callable[[Any], object], pieces: Sequence[Any]) -> None:
    """Does independent pieces of one block's work, on the threads that no other block needs."""
    threads = min(_lent_threads.get(), len(pieces) // _PIECES_FOR_A_THREAD)
    remaining = iter(pieces)

    def take_turns(_: object) -> None:
        for piece in remaining:
            work(piece)

    if threads <= 1:
        take_turns(None)
    else:
        list(map_on_threads(take_turns, [None] * _lent_threads.get(), _lent_threads.get()))
