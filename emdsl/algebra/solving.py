"""The stationary points of c1 f1(x) + c2 f2(x) + ..., for unknown coefficients.

Most are a balance of two terms, and are read off here. The rest go to SymPy, which is slow to import.
"""

from __future__ import annotations

from collections.abc import Sequence

from emdsl.algebra.build import (
    ONE,
    ZERO,
    add,
    base_and_exponent,
    div,
    magnitude,
    mul,
    neg,
    power,
    replace,
    split_number,
    sub,
)
from emdsl.algebra.calculus import degree, derivative
from emdsl.algebra.expr import Add, Apply, Const, Expr, Mul, Pow, is_apply, symbol_of

MOST_BASIS_FUNCTIONS = 5
_ELEMENTARY = ("exp", "log", "softplus", "sigmoid", "log1mexp")


class Unsolved(Exception):
    """There is no formula, for the reason given."""


def stationary_points(x: Expr, bases: Sequence[Expr], coefficients: Sequence[Expr], positive: bool) -> list[Expr]:
    """The values of `x` at which the sum is level, less those that cannot be positive where `x` must be."""
    if len(bases) > MOST_BASIS_FUNCTIONS:
        raise Unsolved(f"it enters Q through {len(bases)} different functions")
    for basis in bases:
        _check_elementary(x, basis)
    if len(bases) == 2 and (root := _balance(x, bases, coefficients, positive)) is not None:
        return [root]
    from emdsl.algebra.roots import roots_by_sympy

    return roots_by_sympy(x, bases, coefficients, positive)


def _check_elementary(x: Expr, node: Expr) -> None:
    if node == x or not node.sources & x.sources:
        return
    if isinstance(node, Apply) and node.name not in _ELEMENTARY:
        raise Unsolved(f"it enters Q through {node.name}, and the stationary equation has no elementary solution")
    if not isinstance(node, Add | Mul | Pow | Apply):
        raise Unsolved("it enters Q through a function of a whole vector or matrix")
    for operand in node.args:
        _check_elementary(x, operand)


def _balance(x: Expr, bases: Sequence[Expr], coefficients: Sequence[Expr], positive: bool) -> Expr | None:
    """The one root of c1 f1' + c2 f2', where f1' / f2' is a power of x, an exponential, or a ratio of linear terms."""
    symbol = symbol_of(x)
    assert symbol is not None
    slopes = [derivative(basis, symbol, ()) for basis in bases]
    number, ratio = split_number(div(*slopes))
    base, exponent = base_and_exponent(ratio)
    rate = split_number(ratio.args[0]) if is_apply(ratio, "exp") else None
    # f1' / f2' = -c2 / c1, turned over where the power of x is negative
    level = neg(div(coefficients[1], mul(Const(number), coefficients[0])))
    if base == x and isinstance(exponent, Const) and (positive or exponent == ONE and isinstance(slopes[1], Const)):
        rising = exponent.value > 0
        return power(level if rising else div(1, level), div(1 if rising else -1, exponent))
    if rate and rate[1] == x:  # the signs of the factors are not known, so they stay together in the logarithm
        return div(Apply("log", (level if rate[0] > 0 else div(1, level),)), Const(magnitude(rate[0])))
    for lines in (slopes, [div(1, slope) for slope in reversed(slopes)]):
        if max(degree(line, [symbol]) for line in lines) == 1:
            at_zero = [replace(line, {x: ZERO}) for line in lines]
            rises = [sub(replace(line, {x: ONE}), start) for line, start in zip(lines, at_zero)]
            if all(isinstance(each, Const) for each in (*at_zero, *rises)) and at_zero != [ZERO, ZERO]:
                return div(neg(add(*map(mul, coefficients, at_zero))), add(*map(mul, coefficients, rises)))
    return None
