"""Identifiers for the arrays of generated code, made from the user's own."""

from __future__ import annotations

from emdsl.algebra.build import whole_number
from emdsl.algebra.expr import Add, Apply, Expr, Index, Pow, Ref, Sum, Symbol, factors_of, is_apply

LONGEST = 26
BY_ROLE = {"seen": "{}_seen", "weight": "", "first": "first", "previous": "previous", "extent": "n_{}"}
BY_EXPONENT = {2: "{}_squared", -1: "inverse_{}", -2: "inverse_{}_squared"}
BY_FUNCTION = {"delta": "is", "eq": "is", "close": "is", "lt": "compared", "le": "compared", "where": "chosen"}


def describe(expr: Expr) -> str:
    words = _words(expr) or ["one"]
    return next((name for n in range(len(words), 1, -1) if len(name := "_".join(words[:n])) <= LONGEST), words[0])


def _words(expr: Expr) -> list[str]:
    if isinstance(expr, Ref):
        return _reference_words(expr)
    if isinstance(expr, Index) or not expr.sources:
        return []
    if isinstance(expr, Pow):
        return [BY_EXPONENT.get(whole_number(expr.args[1]) or 0, "power").format("_".join(_words(expr.args[0])[:1]))]
    if isinstance(expr, Add):
        return _sum_words(expr)
    parts = [word for arg in sorted(expr.args, key=_reading_order) for word in _words(arg)]
    if isinstance(expr, Apply):
        return ["_".join([BY_FUNCTION.get(expr.name, expr.name), *parts[:1]])]
    if isinstance(expr, Sum) and not expr.has("statistic"):
        return ["sum", *[word for word in parts if word != "sum"]] if parts else ["count"]
    return parts


def _reference_words(expr: Ref) -> list[str]:
    if not isinstance(expr.array, Symbol):
        return [expr.array.name.removesuffix("_centred")]
    if expr.array.role == "numbers" and expr.args[0].sources:
        return _words(expr.args[0])
    return [word for word in [BY_ROLE.get(expr.array.role, "{}").format(expr.array.name.partition("#")[0])] if word]


def _sum_words(expr: Add) -> list[str]:
    roles = {symbol.role for symbol in expr.sources}
    if "statistic" in roles:
        return ["total"]
    if not roles & {"old", "new", "soft"}:
        return [word for term in expr.args for word in _words(term)][:2]
    factors = [factor for term in expr.args for factor in factors_of(term)]
    if any(is_apply(factor, "log") or isinstance(factor, Pow) for factor in factors):
        return ["terms"]
    bare = [term for term in expr.args if isinstance(term, Ref)]
    if any(term.has("data", "soft") and not _is_parameter(term) for term in bare):
        return ["residual"]
    if "data" in roles:
        return ["predictor"]
    names = sorted({symbol.name for symbol in expr.sources if symbol.role in ("old", "new")})
    return ["_".join([*names[:2], "offset" if "centre" in roles else "change" if {"old", "new"} <= roles else "terms"])]


def _is_parameter(term: Ref) -> bool:
    return isinstance(term.array, Symbol) and term.array.role in ("old", "new")


def _reading_order(expr: Expr) -> tuple[bool, bool]:
    return not expr.has("soft", "statistic"), not expr.has("data")


def shape_note(indices: tuple[Index, ...]) -> str:
    return f"[{', '.join(index.dim.lstrip('#') for index in indices)}]" if indices else ""
