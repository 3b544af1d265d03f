"""Whole fits shared among the cores. Small ones hold the interpreter's lock, so they need processes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from emdsl.runtime.base.threads import available_cores, map_on_threads

_Outcome = TypeVar("_Outcome")

_inherited: list[Callable[[int], Any]] = []  # in a worker: its task, which is a closure and cannot be pickled


def _run_inherited(number: int) -> Any:
    return _inherited[-1](number)


def map_on_cores(task: Callable[[int], _Outcome], count: int, workers: int | None) -> Iterator[_Outcome]:
    """`task(0)`, `task(1)` and so on, in order. Forked workers share the data; where forking is unsafe, threads do."""
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    workers = min(workers or available_cores(), count)
    if workers <= 1 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield from map_on_threads(task, range(count), max(workers, 1))
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), lambda: _inherited.append(task))
    try:
        yield from pool.map(_run_inherited, range(count))
    finally:
        pool.shutdown(cancel_futures=True)
