"""Rewrites that keep an expression's meaning and make it easier to read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from emdsl.algebra.build import (
    HALF,
    ONE,
    add,
    base_and_exponent,
    mul,
    opened,
    rebuild,
    replace,
    split_number,
    sqrt,
    whole_number,
)
from emdsl.algebra.expr import (
    Add,
    Const,
    Expr,
    Index,
    Mul,
    Number,
    Output,
    Ref,
    Sum,
    factors_of,
    is_apply,
    symbol_of,
    terms_of,
)
from emdsl.algebra.signs import CONDITIONS

MOVE = 2  # the place of a finite chain's link, which lies between its two messages


def result_of(expr: Expr) -> tuple[str, int] | None:
    """The function that computes an array, and which of its results this is."""
    if isinstance(expr, Ref) and isinstance(expr.array, Output):
        return expr.array.call.function, expr.array.place
    return None


def tidy(expr: Expr) -> Expr:
    """Leave out row weights, the switch for hard EM, and a chain's messages, for which its link then stands too."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            symbol = symbol_of(node)
            message = result_of(node) in (("finite_chain", MOVE - 1), ("finite_chain", MOVE + 1))
            left_out = message or (symbol is not None and symbol.role in ("weight", "soft"))
            done[node] = ONE if left_out else _one_root(rebuild(node, map(visit, node.args)))
        return done[node]

    return visit(expr)


def _one_root(expr: Expr) -> Expr:
    roots = [factor for factor in factors_of(expr) if base_and_exponent(factor)[1] == HALF]
    if len(roots) < 2:
        return expr
    return mul(sqrt(mul(*[root.args[0] for root in roots])), *[f for f in factors_of(expr) if f not in roots])


def is_condition(expr: Expr) -> bool:
    symbol = symbol_of(expr)
    return is_apply(expr, *CONDITIONS) or (symbol is not None and symbol.role in ("first", "seen"))


def is_probability(expr: Expr) -> bool:
    return result_of(expr) in (("finite_posterior", 0), ("finite_chain", 0), ("finite_chain", MOVE))


def grouped(terms: Sequence[Expr]) -> list[Expr]:
    """The same terms, with those that share a condition or a probability in one bracket."""
    counts = Counter(f for term in terms for f in factors_of(term) if is_condition(f) or is_probability(f))
    if not counts or counts.most_common(1)[0][1] < 2:
        return list(terms)
    commonest = counts.most_common(1)[0][0]
    group = [factors_of(term) for term in terms if commonest in factors_of(term)]
    shared = [factor for factor in counts if all(factor in factors for factors in group)]
    inside = add(*[mul(*[factor for factor in factors if factor not in shared]) for factors in group])
    return [mul(*shared, inside), *grouped([term for term in terms if commonest not in factors_of(term)])]


def under_common_sums(terms: Sequence[Expr]) -> list[tuple[tuple[Index, ...], Expr]]:
    """The terms, as one body for each set of dimensions that they are summed over."""
    groups: dict[tuple[str, ...], tuple[tuple[Index, ...], list[Expr]]] = {}
    for term in terms:
        sums = [factor for factor in factors_of(term) if isinstance(factor, Sum)]
        bound: tuple[Index, ...] = ()
        if len(sums) == 1:
            bound, body = opened(sums[0])
            term = mul(body, *[factor for factor in factors_of(term) if factor is not sums[0]])
        bound = tuple(sorted(bound, key=lambda index: index.dim))
        shared, bodies = groups.setdefault(tuple(index.dim for index in bound), (bound, []))
        bodies.append(replace(term, dict(zip(bound, shared))))
    return sorted(((bound, add(*bodies)) for bound, bodies in groups.values()), key=lambda group: len(group[0]))


def _content(bracket: Expr) -> Fraction:
    """The number whose removal leaves the terms with whole coefficients that share no factor."""
    numbers = [split_number(term)[0] for term in terms_of(bracket)]
    exact = [each for each in numbers if isinstance(each, Fraction)]
    if len(exact) < len(numbers):
        return Fraction(1)
    return Fraction(math.gcd(*[each.numerator for each in exact]), math.lcm(*[each.denominator for each in exact]))


def balanced(expr: Expr) -> tuple[Number, list[tuple[Expr, Expr]]]:
    """A product as a number and powers, with signs and halves moved through its brackets where they then vanish."""
    scale, rest = split_number(expr)
    powers = [base_and_exponent(factor) for factor in factors_of(rest) if factor != ONE]
    wholes = {n: whole_number(exponent) for n, (base, exponent) in enumerate(powers) if isinstance(base, Add)}
    brackets = {n: whole for n, whole in wholes.items() if whole in (1, -1, 2, -2) and whole is not None}

    def take_out(place: int, amount: Fraction) -> None:
        nonlocal scale
        scale *= amount ** brackets[place]
        powers[place] = add(mul(1 / amount, powers[place][0])), powers[place][1]

    def signs(place: int) -> list[int]:
        return [-1 if split_number(term)[0] < 0 else 1 for term in terms_of(powers[place][0])]

    contents = {place: _content(powers[place][0]) for place in brackets}
    if isinstance(expr, Mul) and abs(scale * math.prod(contents[n] ** brackets[n] for n in brackets)) == 1:
        for place, content in contents.items():
            take_out(place, content)
    for place in brackets:
        if max(signs(place)) < 0 and not any(map(is_condition, factors_of(rest))) and isinstance(expr, Mul):
            take_out(place, Fraction(-1))
    for place in brackets:
        if scale < 0 and brackets[place] % 2 and sum(signs(place)) <= 0:
            take_out(place, Fraction(-1))
    return scale, powers


def is_negative(expr: Expr) -> bool:
    return isinstance(expr, Const | Mul) and balanced(expr)[0] < 0
