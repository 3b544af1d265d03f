"""The imports by which generated code reaches the runtime."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from textwrap import fill
from types import CodeType

from emdsl.codegen.text.program import LINE
from emdsl.version import runtime_sources, runtime_version

# Where generated code may take names from. Public names are unique across these modules.
LIBRARIES = (
    "emdsl.runtime.base.spec",
    "emdsl.runtime.kernels.",
    "emdsl.runtime.analysis.stepping",
    "emdsl.runtime.analysis.variates",
    "emdsl.runtime.api.fitter",
)
ROOM_FOR_A_HASH = 11  # which the runtime's name gains in a standalone fitter
PUBLIC_NAME = re.compile(r"^(?:def |class |(?=\w+(?::[^=\n]+)? = ))([A-Za-z]\w*)", re.MULTILINE)


@cache
def runtime_names() -> dict[str, str]:
    """Each name that generated code may import, with its module."""
    sources = {module: text for module, text in runtime_sources().items() if module.startswith(LIBRARIES)}
    return {name: module for module, text in sources.items() for name in PUBLIC_NAME.findall(text)}


def _global_names(code: CodeType) -> Iterator[str]:
    from dis import get_instructions

    yield from (each.argval for each in get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _import(module: str, names: list[str]) -> str:
    line = f"from {module} import {', '.join(names)}"
    listed = fill(", ".join(names) + ",", LINE, initial_indent="    ", subsequent_indent="    ")
    return line if len(line) + ROOM_FOR_A_HASH <= LINE else f"from {module} import (\n{listed}\n)"


def runtime_imports(python: str) -> str:
    """The lines that check emdsl's version, and import what `python` uses of the runtime."""
    modules: dict[str, list[str]] = {}
    for name in sorted(runtime_names().keys() & _global_names(compile(python, "<fitter>", "exec"))):
        modules.setdefault(runtime_names()[name], []).append(name)
    imports = [_import(module, names) for module, names in sorted(modules.items())]
    return "\n".join(["import emdsl", "", f'emdsl.require_runtime("{runtime_version()}")', *imports])
