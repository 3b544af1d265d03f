"""Expressions that are put to a fit. They are compiled as further `let`s of its model, and never run as Python."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from emdsl.language.errors import ModelError
from emdsl.loading import loads
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Spec


def with_expressions(spec: Spec, texts: Sequence[str]) -> tuple[Spec, dict[str, str]]:
    """The model with a `let` for each text, and the names of these."""
    stem = "expression"
    while stem in spec.source:
        stem += "_"
    names = {text: f"{stem}{number}" for number, text in enumerate(dict.fromkeys(texts))}
    lines = [" ".join(text.splitlines()) for text in names]  # so that none can add a statement
    source, start = spec.source.rstrip() + "\n", f"let {stem}{len(names)} = "
    try:
        extended = loads(
            source + "\n".join(f"let {n} =".ljust(len(start)) + line for n, line in zip(names.values(), lines))
        ).SPEC
    except ModelError as fault:
        span, at = fault.span, min(max(fault.span.line - source.count("\n"), 1), len(lines))
        first, last = (max(column - len(start), 1) for column in (span.column, span.end_column))
        span = replace(span, line=1, end_line=1, column=first, end_column=last)
        raise ModelError(span, fault.message, fault.hint).located(lines[at - 1], "<expression>") from None
    for text, name in names.items():
        if name not in extended.derived_dims:
            raise InputError(f"{text!r} must be a number or an array that is made of parameters, and of no data")
    return extended, names
