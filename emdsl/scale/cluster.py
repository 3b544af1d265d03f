"""A Dask cluster as a store. Every value is a task's result, so what a dead worker held is made again elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any
from uuid import uuid4

import numpy as np

from emdsl.runtime.base.extras import needing_extras
from emdsl.runtime.base.faults import InputError
from emdsl.scale.stores import Handle, Job

_CONNECT_SECONDS = 10
_FIRST_WORKER_SECONDS = 60
_EXPECTED_FAULTS = (InputError, np.linalg.LinAlgError)


def _caught(function: Callable[..., Any], *job: Any) -> Any:
    """An expected fault is a result, which keeps it out of the workers' logs."""
    try:
        return function(*job)
    except _EXPECTED_FAULTS as fault:
        return fault.with_traceback(None)


def _raised(result: Any) -> Any:
    if isinstance(result, _EXPECTED_FAULTS):
        raise result
    return result


def _report_of(made: Any) -> Any:
    return made if isinstance(made, _EXPECTED_FAULTS) else (len(made[0]), made[1])


def _value_of(made: Any, index: int) -> Any:
    return made[0][index]


def _itself(value: Any) -> Any:
    return value


def _new_key(function: Callable[..., Any]) -> str:
    return f"emdsl{function.__name__}-{uuid4().hex}"


def current_client() -> Any:
    """The client that Dask itself would use, if there is one."""
    if not find_spec("distributed"):
        return None
    from distributed import default_client

    try:
        return default_client()
    except ValueError:
        return None


class ClusterStore:
    def __init__(self, scheduler: Any) -> None:
        """`scheduler` is an address or a client."""
        with needing_extras("a cluster"):
            from distributed import Client
        self._own = not isinstance(scheduler, Client)
        try:
            self.client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False) if self._own else scheduler
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
        try:
            self.client.wait_for_workers(1, _FIRST_WORKER_SECONDS)
        except TimeoutError:
            self.close()
            raise InputError("the Dask cluster has no workers") from None
        self.slots = sum(self.client.nthreads().values())

    def worker_memory(self) -> int | None:
        """The limit of the smallest worker, among those that the scheduler lists."""
        limits = (worker.get("memory_limit") for worker in self.client.scheduler_info()["workers"].values())
        return min(filter(None, limits), default=None)

    def _submit(self, function: Callable[..., Any], *job: Any) -> Handle:
        return self.client.submit(function, *job, key=_new_key(function))

    def share(self, value: Any) -> Handle:
        return self._submit(_itself, value)

    def make(self, function: Callable[..., Any], jobs: Iterable[Job]) -> Iterator[tuple[list[Handle], Any]]:
        results = [self._submit(_caught, function, *job) for job in jobs]
        waiting = [(made, self._submit(_report_of, made)) for made in reversed(results)]
        del results
        while waiting:
            made, report = waiting.pop()
            count, report = _raised(report.result())
            yield [self._submit(_value_of, made, index) for index in range(count)], report

    def hold(self, function: Callable[..., Any], job: Job) -> Handle:
        return self._submit(function, *job)

    def ask(self, function: Callable[..., Any], jobs: Sequence[Job], threads: int = 1) -> Iterator[Any]:
        futures = self.client.map(_caught, [function] * len(jobs), *zip(*jobs), key=[_new_key(function) for _ in jobs])
        return map(_raised, self.client.gather(futures))

    def close(self) -> None:
        if self._own:
            self.client.close()
