"""A proof that the objective has no local maximum but the best, by the rules of disciplined convex programming."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from emdsl.algebra.build import mul, split_number, whole_number
from emdsl.algebra.calculus import degree
from emdsl.algebra.expr import Add, Apply, Expr, Mul, Pow, Ref, Sum, Symbol, call_of, factors_of
from emdsl.algebra.signs import is_nonnegative

CONVEX, CONCAVE = 1, -1
# Of affine operands. Only smooth functions are listed, since a climb can end at a kink that is no maximum.
BENDS = {"exp": CONVEX, "softplus": CONVEX, "log_normal_cdf": CONCAVE, "log_softmax": CONCAVE}


def _bends(expr: Expr, symbols: Collection[Symbol], way: int) -> bool:
    """Whether it is surely convex, or surely concave, in all the symbols jointly."""
    if degree(expr, symbols) <= 1:
        return True
    if isinstance(expr, Add | Sum):
        return all(_bends(arg, symbols, way) for arg in expr.args)
    if isinstance(expr, Mul):
        number, rest = split_number(expr)
        first, *others = sorted(factors_of(rest), key=lambda factor: factor.sources.isdisjoint(symbols))
        fixed = all(is_nonnegative(factor) and factor.sources.isdisjoint(symbols) for factor in others)
        return fixed and _bends(first, symbols, way if number > 0 else -way)
    if isinstance(expr, Pow):
        return way == CONVEX and whole_number(expr.args[1]) == 2 and degree(expr.args[0], symbols) == 1
    if isinstance(expr, Ref) and (call := call_of(expr)):
        name, operands = call.function, [operand.body for operand in call.operands]
    else:
        name, operands = expr.name if isinstance(expr, Apply) else "", list(expr.args)
    return BENDS.get(name) == way and all(degree(operand, symbols) <= 1 for operand in operands)


def has_one_maximum(q: Sequence[Expr], solved: Collection[str]) -> bool:
    """Q is concave; or it is h(s) F(b) + G(s), with F concave, h >= 0, and s one number that a formula solves for."""
    symbols = {symbol for term in q for symbol in term.sources if symbol.role == "new"}
    if all(_bends(term, symbols, CONCAVE) for term in q):
        return True
    for scale in (symbol for symbol in symbols if symbol.name in solved and not symbol.dims):
        terms = [term for term in q if term.sources & symbols - {scale}]
        weights = {mul(*[f for f in factors_of(term) if f.sources == {scale}]) for term in terms}
        rests = [mul(*[f for f in factors_of(term) if f.sources != {scale}]) for term in terms]
        if len(weights) == 1 and is_nonnegative(*weights) and not any(scale in rest.sources for rest in rests):
            return all(_bends(rest, symbols, CONCAVE) for rest in rests)
    return False
