"""The parts of emdsl that a fitter can do without."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from emdsl.runtime.base.faults import Fault, InputError

IS_EMBEDDED = not __name__.startswith("emdsl.")  # in a standalone fitter, with no matching emdsl installed

_EXTRA_OF_PACKAGE = {
    "matplotlib": "plot",
    "sklearn": "sklearn",
    "openpyxl": "excel",
    "xlrd": "excel",
    "pyreadstat": "stats",
    "dask": "dask",
    "distributed": "dask",
}


class MissingExtra(Fault, ImportError):
    """An optional package is not installed."""


@contextmanager
def needing_extras(purpose: str) -> Iterator[None]:
    """Turn a failed import of a package in one of emdsl's extras into advice."""
    try:
        yield
    except ModuleNotFoundError as fault:
        package = (fault.name or "").partition(".")[0]
        if package in _EXTRA_OF_PACKAGE:
            extra = _EXTRA_OF_PACKAGE[package]
            raise MissingExtra(f"{purpose} needs the extra '{extra}'. In a clone: pip install '.[{extra}]'") from fault
        raise


def service(name: str, purpose: str) -> Callable[..., Any]:
    """A function of emdsl that lies outside the runtime. This is the only way there."""
    if IS_EMBEDDED:
        raise MissingExtra(
            f"{purpose} needs emdsl, in the version that wrote this fitter. Install emdsl and compile the model again"
        )
    with needing_extras(purpose):
        return getattr(import_module(import_module("emdsl.services").SERVICES[name]), name)


def require_own_runtime(given: object) -> None:
    """A fitter of another version may call a service directly, with objects of its own classes."""
    if not type(given).__module__.startswith("emdsl."):
        raise InputError("this fitter is from another version of emdsl; compile it again, or load it with emdsl.load")
