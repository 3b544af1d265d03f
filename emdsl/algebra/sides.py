"""One side of a choice, written as a product with its condition.

The side need not be defined in the rows that do not take it, as `x / d if d > 0` is not, and 0 times NaN is NaN.
"""

from __future__ import annotations

from functools import cache

from emdsl.algebra.build import ONE, apply, mul, rebuild, where, whole_number
from emdsl.algebra.expr import Const, Expr, Pow, Ref, Sum, factors_of, is_apply, terms_of
from emdsl.algebra.signs import is_condition, is_nonnegative

_KNOWN = ("data", "old", "const", "size", "numbers", "position", "previous")


def _is_data(expr: Expr) -> bool:
    """Whether it holds data, and no latent."""
    return expr.has("data") and all(symbol.role in _KNOWN for symbol in expr.sources)


def _may_be_undefined(node: Expr) -> bool:
    """Whether its first operand can leave its domain."""
    if not (isinstance(node, Pow) or is_apply(node, "lgamma")):
        return False
    terms = terms_of(node.args[0])
    if all(map(is_nonnegative, terms)) and any(isinstance(term, Const) for term in terms):
        return False
    if isinstance(node, Pow) and is_nonnegative(node.args[1]):
        return whole_number(node.args[1]) is None and not is_nonnegative(node.args[0])
    return True


def defined_throughout(holds: Expr, expr: Expr) -> Expr:
    """`expr` where the condition holds. Elsewhere its divisors and roots see 1 in place of the data."""
    if not (_is_data(holds) and all(map(is_condition, factors_of(holds)))):
        return expr
    return _guarded(holds, expr)


def defined_where_empty(name: str, seen: Expr, density: Expr) -> Expr:
    """The inputs of a row whose observation is empty need not suit its law, as a count of 0 does not suit a mean."""
    return density if seen == ONE else _guarded(apply("lt", 0, seen), density, name)


def _guarded(holds: Expr, expr: Expr, spared: str = "") -> Expr:
    def harmless(factor: Expr) -> Expr:
        # A condition on parameters, as in `(x - k)^p if x > k`, is there for the operands that hold some too.
        if not _is_data(factor) or factor.has("old") != holds.has("old") or not set(holds.free) <= set(factor.free):
            return factor
        if any(symbol.name == spared for symbol in factor.sources):  # its empty cells hold harmless numbers
            return factor
        base = factor.args[0] if isinstance(factor, Pow) else factor
        done = is_apply(base, "where") and base.args[::2] == (holds, ONE)
        return factor if done else where(holds, factor, ONE)

    @cache
    def visit(node: Expr) -> Expr:
        if isinstance(node, Ref) or not node.has("data"):
            return node
        if isinstance(node, Sum) and not set(node.bound).isdisjoint(holds.free):
            return node
        args = list(map(visit, node.args))
        if _may_be_undefined(node):
            args[0] = mul(*map(harmless, factors_of(args[0])))
        return rebuild(node, args)

    return visit(expr)


def both_sides(condition: Expr, then: Expr, otherwise: Expr) -> tuple[Expr, Expr]:
    return defined_throughout(condition, then), defined_throughout(apply("not", condition), otherwise)
