"""Which emdsl this is. Generated code runs only on the runtime that it was written for."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path

__version__ = "0.2.0"


@cache
def runtime_sources() -> dict[str, str]:
    """The text of each module and package of the runtime, by its name."""
    root = Path(__file__).parent
    return {
        ".".join(["emdsl", *path.relative_to(root).with_suffix("").parts]).removesuffix(".__init__"): path.read_text(
            encoding="utf-8"
        )
        for path in sorted(root.glob("runtime/**/*.py"))
    }


@cache
def runtime_version() -> str:
    """The version with a hash of the runtime's text, since two checkouts can share a version number."""
    return f"{__version__}+{hashlib.sha256(''.join(runtime_sources().values()).encode()).hexdigest()[:10]}"


def require_runtime(version: str) -> None:
    if version != runtime_version():
        raise ImportError(f"this fitter is for emdsl {version}, and {runtime_version()} is installed; compile it again")
