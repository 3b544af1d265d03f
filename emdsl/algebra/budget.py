"""A limit on the work of one compilation, counted in expression nodes so that it is the same on every machine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

MOST_NODES = 300_000

_left: ContextVar[list[int] | None] = ContextVar("nodes left", default=None)


class OverBudget(Exception):
    """More than `MOST_NODES` nodes were made."""


@contextmanager
def limited() -> Iterator[None]:
    token = _left.set([MOST_NODES])
    try:
        yield
    finally:
        _left.reset(token)


def spend(nodes: int) -> None:
    if (left := _left.get()) is not None:
        left[0] -= nodes
        if left[0] < 0:
            raise OverBudget
