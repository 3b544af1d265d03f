"""The parts of emdsl that a fitter can do without."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

_EXTRA_OF_PACKAGE = {
    "matplotlib": "plot",
    "sklearn": "sklearn",
    "openpyxl": "excel",
    "dask": "dask",
    "distributed": "dask",
}


class MissingExtra(ImportError):
    """An optional package is not installed. The command line exits with status 2."""


@contextmanager
def needing_extras(purpose: str) -> Iterator[None]:
    """Turn a failed import of emdsl, or of a package in one of its extras, into advice."""
    try:
        yield
    except ModuleNotFoundError as fault:
        package = (fault.name or "").partition(".")[0]
        if package == "emdsl" and not sys.modules.get("emdsl"):
            raise MissingExtra(f"{purpose} needs emdsl, which is not installed") from fault
        if package in _EXTRA_OF_PACKAGE:
            extra = _EXTRA_OF_PACKAGE[package]
            raise MissingExtra(f"{purpose} needs the extra '{extra}': pip install 'emdsl[{extra}]'") from fault
        raise
