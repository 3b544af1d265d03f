"""Faults that are the user's to mend, and how they are put to the user."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")

_FLAGS = {"fixed": "fix"}  # those that differ from their keyword
_naming_flags = False  # for the whole process, since faults are found on threads too


class Fault(Exception):
    """What is reported by its message alone. The command prints it after `heading`, and exits with `status`."""

    heading, status = "error: ", 2


class InputError(Fault, ValueError):
    """A fault in the data or the options."""


class FitError(Fault, RuntimeError):
    """No valid fit exists."""

    status = 1


def entry_point(function: Callable[_Arguments, _Returned]) -> Callable[_Arguments, _Returned]:
    """Marks a function that users call. A fault's traceback ends there; a bug keeps all of its own."""

    @wraps(function)
    def called(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Returned:
        try:
            return function(*arguments, **keywords)
        except Fault as fault:
            raise fault.with_traceback(None) from None

    return called


@contextmanager
def naming_flags() -> Iterator[None]:
    """While a command runs, `option` spells its flags."""
    global _naming_flags
    before, _naming_flags = _naming_flags, True
    try:
        yield
    finally:
        _naming_flags = before


def option(keyword: str, example: Any = None) -> str:
    """An option as its user types it. Call this when the message is made, and not on import.

    option("missing")                    missing=                     --missing
    option("drop_incomplete", True)      drop_incomplete=True         --drop-incomplete
    option("bind", {"y": ["a", "b"]})    bind={'y': ['a', 'b']}       --bind y=a,b
    option("set", {"K": 3})              K=3                          --set K=3
    """
    if _naming_flags:
        flag = "--" + _FLAGS.get(keyword, keyword).replace("_", "-")
        if example is None or example is True:
            return flag
        word = _as_word(example)
        return f"{flag} '{word}'" if {"*", " "} & set(word) else f"{flag} {word}"
    if keyword == "set" and example:
        return _as_word(example)
    return f"{keyword}={'' if example is None else repr(example)}"


def _as_word(example: Any) -> str:
    if isinstance(example, Mapping):
        return ",".join(f"{name}={_as_word(value)}" for name, value in example.items())
    return ",".join(map(str, example)) if isinstance(example, list | tuple) else str(example)
