"""Where parts are kept and worked on. A job is a function's arguments, some of which are handles or lists of them."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any, Protocol

from emdsl.runtime.base.threads import map_on_threads

Handle = Any  # stands for a value in a store, which keeps the value as long as the handle lives
Job = Sequence[Any]


class Store(Protocol):
    slots: int  # parts should be at least this many

    def share(self, value: Any) -> Handle:
        """For a value that many jobs need."""

    def make(self, function: Callable[..., Any], jobs: Iterable[Job]) -> Iterator[tuple[list[Handle], Any]]:
        """The function gives a list of values, which the store keeps, and a small report."""

    def hold(self, function: Callable[..., Any], job: Job) -> Handle:
        """For the function's result, which is kept in memory."""

    def ask(self, function: Callable[..., Any], jobs: Sequence[Job], threads: int = 1) -> Iterator[Any]:
        """The function's results, in the order of the jobs. `threads` are those of this process."""

    def close(self) -> None: ...


class _SpillFile:
    """A temporary file with no name, so that nothing is left behind however the process ends."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(prefix="emdsl-"), Lock()  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)

    def write(self, value: Any) -> Deferred:
        with self._lock:
            start = self._file.seek(0, 2)
            try:
                pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()
            except OSError as error:
                reason = f"{error.strerror}. Set TMPDIR to a folder with room for the data"
                raise OSError(error.errno, reason, tempfile.gettempdir()) from None
        return Deferred(self._read, [start])

    def _read(self, start: int) -> Any:
        with self._lock:
            self._file.seek(start)
            return pickle.load(self._file)


@dataclass
class Deferred:
    """A handle of a `DiskStore`: a value that is made anew for each use."""

    function: Callable[..., Any]
    job: Job


def _resolved(item: Any) -> Any:
    if isinstance(item, list):
        return [_resolved(each) for each in item]
    return _run(item.function, item.job) if isinstance(item, Deferred) else item


def _run(function: Callable[..., Any], job: Job) -> Any:
    return function(*map(_resolved, job))


class DiskStore:
    """Works in this process, and spills what it makes."""

    slots = 1

    def __init__(self) -> None:
        self._files: weakref.WeakSet[_SpillFile] = weakref.WeakSet()

    def share(self, value: Any) -> Handle:
        return value

    def make(self, function: Callable[..., Any], jobs: Iterable[Job]) -> Iterator[tuple[list[Handle], Any]]:
        self._files.add(file := _SpillFile())
        for job in jobs:
            values, report = _run(function, job)
            values = [file.write(value) for value in values]
            yield values, report

    def hold(self, function: Callable[..., Any], job: Job) -> Handle:
        return _run(function, job)

    def ask(self, function: Callable[..., Any], jobs: Sequence[Job], threads: int = 1) -> Iterator[Any]:
        for start in range(0, len(jobs), 16 * threads):  # or results could pile up behind a slow job
            yield from map_on_threads(lambda job: _run(function, job), jobs[start : start + 16 * threads], threads)

    def close(self) -> None:
        for file in self._files:
            file.close()
