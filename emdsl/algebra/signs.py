"""What can be told of an expression's range from its form."""

from __future__ import annotations

from emdsl.algebra.expr import Add, Apply, Const, Expr, Mul, Pow, Ref, Sum, is_apply

CONDITIONS = ("delta", "eq", "close", "lt", "le", "not", "isnan")


def is_condition(expr: Expr) -> bool:
    """Whether it is surely 0 or 1."""
    return expr.array.sign == "binary" if isinstance(expr, Ref) else is_apply(expr, *CONDITIONS)


def is_unit(expr: Expr) -> bool:
    """Whether it surely lies between 0 and 1."""
    if isinstance(expr, Const):
        return 0 <= expr.value <= 1
    if isinstance(expr, Ref):
        return expr.array.sign in ("unit", "binary")
    if isinstance(expr, Mul):
        return all(map(is_unit, expr.args))
    if isinstance(expr, Pow):
        return is_unit(expr.args[0]) and is_nonnegative(expr.args[1])
    if isinstance(expr, Apply):
        if expr.name in ("where", "select"):
            return all(map(is_unit, expr.args[1:]))
        return expr.name in (*CONDITIONS, "sigmoid", "normal_cdf")
    return isinstance(expr, Add) and _is_complement(expr)


def _is_complement(expr: Add) -> bool:
    if len(expr.args) != 2:
        return False
    one, rest = expr.args if isinstance(expr.args[0], Const) else expr.args[::-1]
    return (
        isinstance(one, Const)
        and one.value == 1
        and isinstance(rest, Mul)
        and isinstance(rest.args[0], Const)
        and -1 <= rest.args[0].value < 0
        and all(map(is_unit, rest.args[1:]))
    )


def is_nonnegative(expr: Expr) -> bool:
    if isinstance(expr, Const):
        return expr.value >= 0
    if isinstance(expr, Ref):
        return expr.array.sign != "any"
    if isinstance(expr, Pow):
        exponent = expr.args[1]
        return is_nonnegative(expr.args[0]) or (isinstance(exponent, Const) and exponent.value % 2 != 1)
    if isinstance(expr, Apply):
        if expr.name in ("where", "select"):
            return all(map(is_nonnegative, expr.args[1:]))
        if expr.name in ("min", "max"):
            return (any if expr.name == "max" else all)(map(is_nonnegative, expr.args))
        return expr.name in ("exp", "abs", "softplus", "pi") or is_unit(expr)
    return isinstance(expr, Add | Mul | Sum) and (all(map(is_nonnegative, expr.args)) or is_unit(expr))
