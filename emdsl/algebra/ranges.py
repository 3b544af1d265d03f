"""Interval arithmetic: the least and greatest value that an expression can take, as far as its form shows."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from emdsl.algebra.build import ONE, add, apply, const, mul, neg, rebuild, ref, replace, total, whole_number
from emdsl.algebra.calculus import degree
from emdsl.algebra.collect import TooLarge, collect, distribute
from emdsl.algebra.expr import (
    Add,
    Apply,
    Const,
    Expr,
    Index,
    Mul,
    Pow,
    Ref,
    Sum,
    Symbol,
    call_of,
    factors_of,
    is_apply,
    symbol_of,
    terms_of,
    walk,
)
from emdsl.algebra.signs import CONDITIONS

Range = tuple[float, float]
ANY: Range = (-math.inf, math.inf)
NONNEGATIVE: Range = (0.0, math.inf)
UNIT: Range = (0.0, 1.0)
BY_SIGN = {"any": ANY, "nonnegative": NONNEGATIVE, "unit": UNIT, "binary": UNIT}
BY_FUNCTION = {
    **dict.fromkeys((*CONDITIONS, "sigmoid", "normal_cdf"), UNIT),
    **dict.fromkeys(("softplus", "place"), NONNEGATIVE),
    **dict.fromkeys(("sin", "cos"), (-1.0, 1.0)),
    "pi": (math.pi, math.pi),
}
MOST_CORNER_ATOMS = 6
_ATOM = Symbol("atom", "nodes")


def _times(one: Range, other: Range) -> Range:
    products = [a * b if a and b else 0.0 for a in one for b in other]
    return min(products), max(products)


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf


def _log(x: float) -> float:
    return math.log(x) if x > 0 else -math.inf


def _magnitude(low: float, high: float) -> Range:
    return max(low, -high, 0.0), max(-low, high)


class Ranges:
    """`known` has the ranges of some arrays, by name. Those in `simplexes` sum to 1 along their last axis."""

    def __init__(self, known: Mapping[str, Range], simplexes: Collection[str]) -> None:
        self.known, self.simplexes = known, simplexes
        self._found: dict[Expr, Range] = {}

    def __call__(self, expr: Expr) -> Range:
        """ANY also where the value may not be a number, as the root of something negative is not."""
        if expr not in self._found:
            self._found[expr] = self._measure(expr)
        return self._found[expr]

    def within(self, expr: Expr, low: float, high: float = math.inf, atoms: int = MOST_CORNER_ATOMS) -> bool:
        """Whether it surely is. What is linear in a bounded quantity, as a mixture is, is tested at its two ends."""
        least, most = self(expr)
        if low <= least and most <= high:
            return True
        for divisor in self._divisors(expr) if atoms else ():  # a / (a + b) is at most 1, since b is not negative
            rooms = [
                add(mul(sign, expr), const(-sign * end)) for sign, end in ((1, low), (-1, high)) if math.isfinite(end)
            ]
            if all(self.within(add(*[mul(term, divisor) for term in terms_of(room)]), 0, atoms=0) for room in rooms):
                return True
        atom = self._linear_atom(expr) if atoms else None
        return atom is not None and all(self.within(_with(expr, atom, end), low, high, atoms - 1) for end in self(atom))

    def _divisors(self, expr: Expr) -> list[Expr]:
        powers = [factor for term in terms_of(expr) for factor in factors_of(term) if isinstance(factor, Pow)]
        bases = [base for base, exponent in (each.args for each in powers) if whole_number(exponent) == -1]
        return [base for base in dict.fromkeys(bases) if self(base)[0] >= 0]

    def _linear_atom(self, expr: Expr) -> Expr | None:
        for node in walk(expr):
            is_atom = isinstance(node, Ref | Apply | Sum) and node.sources and set(node.free) <= set(expr.free)
            if is_atom and all(map(math.isfinite, self(node))) and degree(_with(expr, node, None), [_ATOM]) == 1:
                return node
        return None

    def _measure(self, expr: Expr) -> Range:
        if isinstance(expr, Const):
            return (float(expr.value),) * 2 if -1e300 < expr.value < 1e300 else ANY
        if isinstance(expr, Ref):
            symbol, call = symbol_of(expr), call_of(expr)
            if symbol and symbol.values:
                return min(symbol.values), max(symbol.values)
            if call and call.function == "log_softmax":
                return -math.inf, 0.0
            return (symbol and self.known.get(symbol.name)) or BY_SIGN[expr.array.sign]
        if isinstance(expr, Sum):
            averaged = self._without_weights(expr)
            return _times(self(expr.args[0]), NONNEGATIVE) if averaged is None else self(averaged)
        parts = [self(arg) for arg in expr.args]
        if isinstance(expr, Add):
            return sum(low for low, _ in parts), sum(high for _, high in parts)
        if isinstance(expr, Mul):
            product = (1.0, 1.0)
            for part in parts:
                product = _times(product, part)
            return product
        if isinstance(expr, Pow):
            whole = whole_number(expr.args[1])
            low, high = _magnitude(*parts[0]) if whole is not None and whole % 2 == 0 else parts[0]
            low, high = _times((_log(low), _log(high)), parts[1]) if low >= 0 else (math.nan, math.nan)
            return ANY if math.isnan(low) else (_exp(low), _exp(high))
        return _of_function(expr.name, parts) if isinstance(expr, Apply) else ANY

    def _shares_along(self, factor: Expr) -> Expr | None:
        """The subscript along which `factor` sums to 1."""
        if is_apply(factor, "exp") and (call := call_of(factor.args[0])) and call.function == "log_softmax":
            return factor.args[0].args[0]
        if (symbol := symbol_of(factor)) and symbol.name in self.simplexes:
            return factor.args[-1]
        return None

    def _without_weights(self, average: Sum) -> Expr | None:
        """What a sum is a weighted average of, if it is one."""
        factors = factors_of(average.args[0])
        for factor in factors:
            if (index := self._shares_along(factor)) in average.bound:
                rest = mul(*[other for other in factors if other is not factor])
                return total([other for other in average.bound if other is not index], rest)
        return None

    def simplified(self, expr: Expr) -> Expr:
        """With each sum of shares replaced by 1."""
        expr = rebuild(expr, map(self.simplified, expr.args)) if isinstance(expr, Add | Mul) else expr
        factors = factors_of(expr.args[0]) if isinstance(expr, Sum) else ()
        for factor in factors:
            index, rest = self._shares_along(factor), mul(*[other for other in factors if other is not factor])
            if isinstance(expr, Sum) and index in expr.bound and index not in rest.free:
                return self.simplified(total([other for other in expr.bound if other is not index], rest))
        return expr

    def excess_over_one(self, element: Expr, index: Index, size: int | None) -> Expr:
        """The sum of a vector's elements, less 1."""
        listed = size and any(is_apply(node, "select") and node.args[0] is index for node in walk(element))
        if listed:
            whole = add(*[replace(element, {index: const(place)}) for place in range(size or 0)])
            if add(whole, -1) == const(0) or _expands_to_one(whole):
                return const(0)
        else:
            whole = add(
                *[total((index, *bound), part) for bound, part in distribute(element, lambda f: index in f.free)]
            )
        excess = add(self.simplified(whole), -1)
        return const(0) if self.within(excess, 0, 0) else excess


def _expands_to_one(expr: Expr) -> bool:
    try:
        return not collect(add(expr, -1), lambda node: isinstance(node, Const))
    except TooLarge:
        return False


def _with(expr: Expr, atom: Expr, value: float | None) -> Expr:
    """`expr` with a value, or else a symbol, for `atom` and for its complement."""
    new = ref(_ATOM) if value is None else const(value)
    changes = {atom: new}
    if is_apply(atom, "sigmoid", "normal_cdf"):
        changes[add(ONE, neg(atom))] = add(ONE, neg(new))
    elif not is_apply(atom, "not") and is_apply(atom, *CONDITIONS):
        changes[apply("not", atom)] = add(ONE, neg(new))
    return replace(expr, changes)


def _of_function(name: str, parts: list[Range]) -> Range:
    if name in ("where", "select"):
        return min(low for low, _ in parts[1:]), max(high for _, high in parts[1:])
    if name in ("min", "max"):
        choose = min if name == "min" else max
        return choose(low for low, _ in parts), choose(high for _, high in parts)
    if name == "exp":
        return _exp(parts[0][0]), _exp(parts[0][1])
    if name == "log" and parts[0][0] >= 0:
        return _log(parts[0][0]), _log(parts[0][1])
    return _magnitude(*parts[0]) if name == "abs" else BY_FUNCTION.get(name, ANY)
