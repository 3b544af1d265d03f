"""Constructors that keep expressions in a normal form: constants folded, like terms merged, deltas summed away."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import TypeVar

from emdsl.algebra.expr import (
    Add,
    Apply,
    Const,
    Expr,
    Index,
    Mul,
    Number,
    Output,
    Pow,
    Ref,
    Sum,
    Symbol,
    factors_of,
    is_apply,
    terms_of,
)
from emdsl.algebra.signs import CONDITIONS, is_nonnegative

Operand = Expr | int | Fraction
Replaced = TypeVar("Replaced", bound=Expr)
LARGEST_FOLDED_BITS = 4000
_UNIT = Fraction(1)  # compared by identity to skip arithmetic on fractions, which is slow


def const(value: float | Fraction) -> Const:
    if isinstance(value, float):
        return Const(value if math.isinf(value) else Fraction(repr(value)))
    return Const(Fraction(value))


ZERO: Expr = const(0)
ONE: Expr = const(1)
MINUS_ONE: Expr = const(-1)
HALF: Expr = const(0.5)
INFINITY: Expr = const(math.inf)
MINUS_INFINITY: Expr = const(-math.inf)
PI = Apply("pi", ())


def _expr(value: Operand) -> Expr:
    return value if isinstance(value, Expr) else const(value)


def ref(array: Symbol | Output, *subscripts: Expr) -> Expr:
    if isinstance(array, Symbol) and array.values is not None and isinstance(subscripts[0], Const):
        return const(array.values[int(subscripts[0].value)])
    return Ref(array, subscripts)


def split_number(expr: Expr) -> tuple[Number, Expr]:
    """The numeric factor of an expression, and the rest."""
    if isinstance(expr, Const):
        return expr.value, ONE
    if isinstance(expr, Mul) and isinstance(expr.args[0], Const):
        return expr.args[0].value, expr.rest
    return _UNIT, expr


def magnitude(number: Number) -> Number:
    return -number if number < 0 else number


def _scaled(number: Number, rest: Expr) -> Expr:
    if rest == ONE:
        return Const(number)
    return rest if number == 1 else Mul((Const(number), *factors_of(rest)))


def add(*operands: Operand) -> Expr:
    amounts: dict[Expr, Number] = {}
    intact: dict[Expr, Expr] = {}  # terms that meet no like term need not be made again
    pending: list[tuple[Number, Expr]] = [(_UNIT, _expr(operand)) for operand in operands if operand is not ZERO]
    for scale, term in pending:
        number, rest = split_number(term)
        number = number if scale is _UNIT else scale * number
        if isinstance(rest, Add):
            pending.extend((number, inner) for inner in rest.args)
        elif rest in amounts:
            amounts[rest] += number
            intact.pop(rest, None)
        else:
            amounts[rest] = number
            if scale is _UNIT:
                intact[rest] = term
    amounts = {rest: number for rest, number in amounts.items() if number}
    if isinstance(constant := amounts.get(ONE), float):
        return Const(constant)
    if len(amounts) == 2 and constant == 1:  # 1 - F(x) is F(-x) for a symmetric F, and keeps its digits
        for rest, number in amounts.items():
            if number == -1 and isinstance(rest, Apply) and rest.name in ("sigmoid", "normal_cdf"):
                return apply(rest.name, neg(rest.args[0]))
    terms = [intact.get(rest) or _scaled(amounts[rest], rest) for rest in sorted(amounts, key=lambda rest: rest.key)]
    return ZERO if not terms else terms[0] if len(terms) == 1 else Add(tuple(terms))


def base_and_exponent(expr: Expr) -> tuple[Expr, Expr]:
    return (expr.args[0], expr.args[1]) if isinstance(expr, Pow) else (expr, ONE)


def _with_content(factor: Expr) -> tuple[Expr, ...]:
    """2a - 2b as 2 and a - b, so that the bracket is recognised wherever it recurs."""
    if isinstance(factor, Add) and all(isinstance(term, Const | Mul) for term in factor.args):
        size = magnitude(split_number(factor.args[0])[0])
        if size != 1 and all(abs(split_number(term)[0]) == size for term in factor.args):
            return Const(size), add(*[_scaled(number / size, rest) for number, rest in map(split_number, factor.args)])
    return (factor,)


def mul(*operands: Operand) -> Expr:
    if any(operand is ZERO for operand in operands):
        return ZERO
    number: Number = _UNIT
    alike: dict[Expr, list[Expr]] = {}
    for operand in operands:
        for factor in (part for whole in factors_of(_expr(operand)) for part in _with_content(whole)):
            if isinstance(factor, Const):
                if factor.value == 0:
                    return ZERO
                number = factor.value if number is _UNIT else number * factor.value
            else:
                alike.setdefault(base_and_exponent(factor)[0], []).append(factor)
    factors = [
        group[0] if len(group) == 1 else power(base, add(*[base_and_exponent(factor)[1] for factor in group]))
        for base, group in alike.items()
    ]
    if any(isinstance(factor, Const | Mul) for factor in factors):
        return mul(Const(number), *factors)
    if any(is_apply(factor, "not") and factor.args[0] in alike for factor in factors):
        return ZERO
    factors.sort(key=lambda factor: factor.key)
    if number != 1 or not factors:
        factors.insert(0, Const(number))
    return factors[0] if len(factors) == 1 else Mul(tuple(factors))


def neg(operand: Operand) -> Expr:
    return mul(MINUS_ONE, operand)


def sub(left: Operand, right: Operand) -> Expr:
    return add(left, neg(right))


def div(top: Operand, bottom: Operand) -> Expr:
    return mul(top, power(bottom, MINUS_ONE))


def whole_number(expr: Expr) -> int | None:
    if isinstance(expr, Const) and isinstance(expr.value, Fraction) and expr.value.denominator == 1:
        return int(expr.value)
    return None


def power(base: Operand, exponent: Operand) -> Expr:
    base, exponent = _expr(base), _expr(exponent)
    whole = whole_number(exponent)
    if whole == 0 or base == ONE:
        return ONE
    if whole == 1 or (whole is not None and whole > 0 and is_apply(base, *CONDITIONS)):
        return base
    if isinstance(base, Const) and isinstance(exponent, Const):
        if base.value == 0 and exponent.value > 0:
            return ZERO
        if isinstance(base.value, Fraction) and whole is not None and base.value != 0:
            bits = base.value.numerator.bit_length() + base.value.denominator.bit_length()
            if bits * abs(whole) <= LARGEST_FOLDED_BITS:
                return Const(base.value**whole)
    if isinstance(base, Pow):
        inner, inner_exponent = base.args
        if whole is not None or is_nonnegative(inner) or whole_number(inner_exponent) is None:
            return power(inner, mul(inner_exponent, exponent))
    if whole is not None and len(factors := base.args if isinstance(base, Mul) else _with_content(base)) > 1:
        return mul(*[power(factor, exponent) for factor in factors])
    if is_apply(base, "exp"):
        return exp(mul(base.args[0], exponent))
    return Pow(base, exponent)


def square(operand: Operand) -> Expr:
    return power(operand, 2)


def sqrt(operand: Operand) -> Expr:
    return power(operand, HALF)


def exp(operand: Operand) -> Expr:
    number, rest = split_number(_expr(operand))
    powers, others = [], []
    for term in terms_of(rest):
        scale, inner = split_number(term)
        if is_apply(inner, "log"):
            powers.append(power(inner.args[0], Const(scale * number)))
        else:
            others.append(mul(Const(number), term))
    remainder = add(*others)
    return mul(*powers, ONE if remainder == ZERO else Apply("exp", (remainder,)))


def log(operand: Operand) -> Expr:
    """The logarithm of something that the model takes to be positive, split as far as the signs allow."""
    x = _expr(operand)
    if x == ONE:
        return ZERO
    if isinstance(x, Mul):
        known = [factor for factor in x.args if is_nonnegative(factor)]
        if known:
            return add(*map(log, known), log(mul(*[factor for factor in x.args if factor not in known])))
    if isinstance(x, Pow):
        even = (whole := whole_number(x.args[1])) is not None and whole % 2 == 0
        return mul(x.args[1], log(apply("abs", x.args[0]) if even else x.args[0]))
    if isinstance(x, Apply):
        if x.name == "exp":
            return x.args[0]
        if x.name == "sigmoid":
            return neg(apply("softplus", neg(x.args[0])))
        if x.name == "normal_cdf":
            return Apply("log_normal_cdf", x.args)
        if x.name in ("where", "select"):
            return apply(x.name, x.args[0], *map(log, x.args[1:]))
    if isinstance(x, Add) and len(x.args) == 2 and ONE in x.args:  # the exponential and its slope would overflow
        other = x.args[x.args[0] == ONE]
        if isinstance(other, Apply) and other.name == "exp":
            return apply("softplus", other.args[0])
    return Apply("log", (x,))


_FOLDED: dict[str, Callable[..., Number | int]] = {
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "close": operator.eq,
    "isnan": lambda x: False,
    "delta": operator.eq,
    "not": operator.not_,
    "abs": abs,
    "min": min,
    "max": max,
    "floor": lambda x: x if math.isinf(x) else math.floor(x),
    "round": lambda x: x if math.isinf(x) else round(x),
}


def apply(name: str, *operands: Operand) -> Expr:
    args = tuple(map(_expr, operands))
    if name in ("exp", "log"):
        return exp(args[0]) if name == "exp" else log(args[0])
    if name in _FOLDED and all(isinstance(arg, Const) for arg in args):
        folded = _FOLDED[name](*[arg.value for arg in args if isinstance(arg, Const)])
        return Const(folded if isinstance(folded, float) else Fraction(folded))
    if name in ("where", "select"):
        if isinstance(args[0], Const):
            return args[1 + int(args[0].value)] if name == "select" else args[1 if args[0].value else 2]
        if len(set(args[1:])) == 1:
            return args[1]
        if name == "where" and args[1:] == (ONE, ZERO) and is_apply(args[0], *CONDITIONS):
            return args[0]
    if name in ("delta", "eq"):
        return ONE if args[0] == args[1] else Apply(name, tuple(sorted(args, key=lambda arg: arg.key)))
    if name in ("min", "max"):
        neutral = INFINITY if name == "min" else MINUS_INFINITY
        if neutral in args or args[0] == args[1]:
            return args[1] if args[0] == neutral else args[0]
        if name == "max" and ZERO in args and all(map(is_nonnegative, args)):
            return args[1] if args[0] == ZERO else args[0]
    if name in ("lt", "le") and (args[0] == MINUS_INFINITY or args[1] == INFINITY):
        return ONE
    if name == "not" and is_apply(args[0], "not") and is_apply(args[0].args[0], *CONDITIONS):
        return args[0].args[0]
    if name == "abs" and is_nonnegative(args[0]):
        return args[0]
    if name == "softplus" and split_number(args[0])[0] < 0:
        return add(apply("softplus", neg(args[0])), args[0])
    if name == "lgamma" and args[0] in (ONE, const(2)):
        return ZERO
    return Apply(name, args)


def delta(left: Operand, right: Operand) -> Expr:
    return apply("delta", left, right)


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    return apply("where", condition, then, otherwise)


def extent(dim: str) -> Expr:
    return ref(Symbol(dim, "extent", sign="nonnegative"))


def delta_sides(factor: Expr, indices: Iterable[Index]) -> tuple[Index, Expr] | None:
    """For a delta that equates one of `indices` with something else: that index, and the other side."""
    if is_apply(factor, "delta"):
        for index in indices:
            for here, there in (factor.args, factor.args[::-1]):
                if here is index and index not in there.free:
                    return index, there
    return None


def holds_delta(expr: Expr, indices: tuple[Index, ...]) -> bool:
    """Whether multiplying out would bare a delta on one of `indices`."""
    if not any(index in expr.free for index in indices):
        return False
    if isinstance(expr, Add | Mul):
        return any(holds_delta(arg, indices) for arg in expr.args)
    return delta_sides(expr, indices) is not None


def total(indices: Iterable[Index], body: Expr) -> Expr:
    """The sum of `body` over `indices`."""
    bound = tuple(dict.fromkeys(indices))
    if not bound or body == ZERO:
        return body
    if isinstance(body, Add):
        return add(*[total(bound, term) for term in body.args])
    outside = [factor for factor in factors_of(body) if not any(index in bound for index in factor.free)]
    inside = [factor for factor in factors_of(body) if factor not in outside]
    for place, factor in enumerate(inside):
        if sides := delta_sides(factor, bound):
            rest = replace(mul(*inside[:place], *inside[place + 1 :]), {sides[0]: sides[1]})
            return mul(*outside, total([index for index in bound if index is not sides[0]], rest))
    for place, factor in enumerate(inside):
        if isinstance(factor, Add) and (len(inside) == 1 or holds_delta(factor, bound)):
            others = inside[:place] + inside[place + 1 :]
            return add(*[total(bound, mul(*outside, *others, term)) for term in factor.args])
    inner = mul(*[_summed_axis_first(factor, bound, inside) for factor in inside])
    used = tuple(index for index in inner.free if index in bound)
    counts = [extent(index.dim) for index in bound if index not in used]
    if isinstance(inner, Sum) and used:
        inner_bound, inner_body = opened(inner)
        return mul(*outside, *counts, total(used + inner_bound, inner_body))
    return mul(*outside, *counts, Sum(used, inner) if used else inner)


def _is_symmetric(factor: Expr) -> bool:
    return isinstance(factor, Ref) and isinstance(factor.array, Output) and factor.array.is_symmetric


def _summed_axis_first(factor: Expr, bound: tuple[Index, ...], product: list[Expr]) -> Expr:
    """One spelling for a symmetric matrix times vectors, so that its two halves add up."""
    if not _is_symmetric(factor) or factor.args[1] not in bound:
        return factor
    first, second, *rest = factor.args
    met: list[Expr] = [index for other in product if not _is_symmetric(other) for index in other.free]
    if first not in bound or (first in met and second in met[: met.index(first)]):
        return rebuild(factor, (second, first, *rest))
    return factor


def opened(expr: Sum) -> tuple[tuple[Index, ...], Expr]:
    """The indices and body of a sum, with indices that occur nowhere else."""
    fresh = tuple(Index(index.dim) for index in expr.bound)
    return fresh, replace(expr.args[0], dict(zip(expr.bound, fresh)))


def rebuild(expr: Expr, args: Iterable[Expr]) -> Expr:
    """A node like `expr` with other operands."""
    args = tuple(args)
    if args == expr.args:
        return expr
    if isinstance(expr, Ref):
        return ref(expr.array, *args)
    if isinstance(expr, Apply):
        return apply(expr.name, *args)
    if isinstance(expr, Sum):
        return total(expr.bound, args[0])
    return add(*args) if isinstance(expr, Add) else mul(*args) if isinstance(expr, Mul) else power(*args)


def replace(expr: Expr, changes: Mapping[Replaced, Expr]) -> Expr:
    """Replace indices, or whole subexpressions, all at once. Calls are closed, and are left alone."""
    done: dict[Expr, Expr] = {old: new for old, new in changes.items() if old != new}
    if not done:
        return expr
    involved = {index for pair in done.items() for side in pair for index in side.free}
    leaving = {index for old in done for index in old.free}
    only_indexed = all(old.free for old in done)

    def visit(node: Expr) -> Expr:
        if node not in done:
            if only_indexed and leaving.isdisjoint(node.free):
                return node
            if isinstance(node, Sum) and not involved.isdisjoint(node.bound):
                bound, body = opened(node)
                done[node] = total(bound, visit(body))
            else:
                done[node] = rebuild(node, map(visit, node.args))
        return done[node]

    return visit(expr)
