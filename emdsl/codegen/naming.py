"""Names for the arrays of generated code, made from the user's own."""

from __future__ import annotations

from emdsl.algebra.build import whole_number
from emdsl.algebra.expr import Add, Apply, Expr, Index, Pow, Ref, Sum, Symbol

LONGEST = 32
PATTERNS = {
    "seen": "{}_seen",
    "numbers": "{}",
    "weight": "",
    "first": "first",
    "previous": "previous",
    "extent": "n",
    "size": "{}",
}


def describe(expr: Expr) -> str:
    name = _words(expr)
    return name[:LONGEST].rpartition("_")[0] if len(name) > LONGEST else name or "one"


def _words(expr: Expr) -> str:
    if isinstance(expr, Ref):
        if not isinstance(expr.array, Symbol):
            return expr.array.name.removesuffix("_centred")
        if expr.array.role == "numbers" and expr.args[0].sources:
            return _words(expr.args[0])
        return PATTERNS.get(expr.array.role, "{}").format(expr.array.name.partition("#")[0])
    if isinstance(expr, Index) or not expr.sources:
        return ""
    if isinstance(expr, Pow):
        pattern = {2: "{}_squared", -1: "inverse_{}", -2: "inverse_{}_squared"}.get(
            whole_number(expr.args[1]) or 0, "power_of_{}"
        )
        return pattern.format(_words(expr.args[0]))
    parts = [part for part in map(_words, sorted(expr.args, key=_reading_order)) if part]
    if isinstance(expr, Apply):
        return "_".join([{"delta": "is", "eq": "is", "close": "is"}.get(expr.name, expr.name), *parts[:1]])
    if isinstance(expr, Sum):
        return "_".join(["sum", *parts])
    if isinstance(expr, Add):
        fitted = expr.has("old", "new", "soft")
        return (
            "residual"
            if fitted and any(isinstance(t, Ref) and t.has("data", "soft") for t in expr.args)
            else "_".join(dict.fromkeys(parts[:2]))
        )
    return "_".join(parts)


def _reading_order(expr: Expr) -> tuple[bool, bool]:
    return not expr.has("soft"), not expr.has("data")


def shape_note(indices: tuple[Index, ...]) -> str:
    return f"[{', '.join(index.dim.lstrip('#') for index in indices)}]" if indices else ""
