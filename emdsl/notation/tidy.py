"""Rewrites that keep an expression's meaning and make it easier to read."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache, partial

from emdsl.algebra.build import (
    HALF,
    INFINITY,
    MINUS_INFINITY,
    ONE,
    ZERO,
    add,
    apply,
    base_and_exponent,
    const,
    log,
    mul,
    neg,
    opened,
    power,
    rebuild,
    ref,
    replace,
    split_number,
    sqrt,
    where,
    whole_number,
)
from emdsl.algebra.expr import (
    Add,
    Apply,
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
    walk,
)
from emdsl.algebra.signs import CONDITIONS, is_nonnegative

MOST_TRANSPOSED = 3  # symmetric matrices in one term, for which every way round is tried


def result_of(expr: Expr) -> tuple[str, str] | None:
    """The function that computes an array, and which of its results this is."""
    if isinstance(expr, Ref) and isinstance(expr.array, Output):
        return expr.array.call.function, expr.array.result
    return None


def is_symmetric(expr: Expr) -> bool:
    """Whether it is an element of a computed matrix whose first two subscripts may change places."""
    return isinstance(expr, Ref) and isinstance(expr.array, Output) and expr.array.is_symmetric


def _rewritten(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Operands first. Calls are left alone, so that each array stays recognisable."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = change(rebuild(node, map(visit, node.args)))
        return done[node]

    return visit(expr)


@lru_cache(maxsize=512)
def tidy(expr: Expr) -> Expr:
    """Leave out row weights, the switch for hard EM, the tests for empty bounds, and a chain's messages, for which its
    link then stands too; and simplify what is left."""
    return _rewritten(expr, _tidy_node)


def _tidy_node(node: Expr) -> Expr:
    symbol = symbol_of(node)
    if result_of(node) in (("finite_chain", "before"), ("finite_chain", "after")):
        return ONE
    if symbol and symbol.role in ("weight", "soft"):
        return ONE
    if isinstance(node, Add):
        return _transposes_merged(node)
    if isinstance(node, Mul):
        return _one_root(mul(*map(_sign_outside, node.args)))
    return _plain_function(node) if isinstance(node, Apply) else node


def _plain_function(node: Apply) -> Expr:
    match node.name, node.args:
        case "isnan", _:
            return ZERO
        case "log", (Const(value=value),) if value > 0 and (value == math.inf or 1 / value % 1 == 0):
            return INFINITY if value == math.inf else neg(log(const(1 / value)))
        case "max", (a, b) if ZERO in (a, b) and is_nonnegative(add(a, b)):
            return add(a, b)
        case "le", (a, b) if b == ZERO and is_condition(a):
            return apply("not", a)
        case "eq" | "close" | "lt" | "le", (a, b) if ZERO in (a, b) and split_number(add(a, b))[0] < 0:
            return apply(node.name, neg(b), neg(a))
        case "where", (test, then, otherwise):
            guards_log = then == MINUS_INFINITY and is_apply(test, "le") and test.args[1] == ZERO
            if guards_log and is_nonnegative(test.args[0]) and otherwise == tidy(log(test.args[0])):
                return otherwise
            return where(test, then, replace(otherwise, {test: ZERO})) if is_condition(test) else node
    return node


def _sign_outside(factor: Expr) -> Expr:
    """A bracket whose terms are all negative, as minus one whose terms are not."""
    base, exponent = base_and_exponent(factor)
    whole = whole_number(exponent)
    if whole is None or not isinstance(base, Add) or any(split_number(term)[0] > 0 for term in base.args):
        return factor
    return mul(-1 if whole % 2 else 1, power(add(neg(base)), exponent))


def _transposes_merged(expr: Add) -> Expr:
    """Add up terms that differ only in the way round that they read a symmetric matrix."""
    known: set[Expr] = set()
    terms = []
    for scale, term in map(split_number, expr.args):
        elements = [node for node in walk(term) if is_symmetric(node)][:MOST_TRANSPOSED]
        choices = (c for size in range(len(elements)) for c in itertools.combinations(elements, size + 1))
        variants = (_rewritten(term, partial(_transposed, chosen)) for chosen in choices)
        term = next((variant for variant in variants if variant in known), term)
        known.add(term)
        terms.append(mul(Const(scale), term))
    return add(*terms)


def _transposed(chosen: Sequence[Expr], node: Expr) -> Expr:
    return ref(node.array, *node.args[1::-1], *node.args[2:]) if isinstance(node, Ref) and node in chosen else node


def _one_root(expr: Expr) -> Expr:
    roots = [factor for factor in factors_of(expr) if base_and_exponent(factor)[1] == HALF]
    if len(roots) < 2:
        return expr
    return mul(sqrt(mul(*[root.args[0] for root in roots])), *[f for f in factors_of(expr) if f not in roots])


def is_condition(expr: Expr) -> bool:
    symbol = symbol_of(expr)
    return is_apply(expr, *CONDITIONS) or (symbol is not None and symbol.role in ("first", "seen"))


def is_probability(expr: Expr) -> bool:
    return result_of(expr) in (
        ("finite_posterior", "probability"),
        ("finite_chain", "probability"),
        ("finite_chain", "link"),
    )


def grouped(terms: Sequence[Expr]) -> list[Expr]:
    """The same terms, with those that share a condition or a probability in one bracket."""
    counts = Counter(f for term in terms for f in factors_of(term) if is_condition(f) or is_probability(f))
    if not counts or counts.most_common(1)[0][1] < 2:
        return list(terms)
    commonest = counts.most_common(1)[0][0]
    group = [factors_of(term) for term in terms if commonest in factors_of(term)]
    shared = [factor for factor in counts if all(factor in factors for factors in group)]
    inside = add(*[mul(*[factor for factor in factors if factor not in shared]) for factors in group])
    return [
        mul(*shared, _sign_outside(inside)),
        *grouped([term for term in terms if commonest not in factors_of(term)]),
    ]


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
    return sorted(((bound, tidy(add(*bodies))) for bound, bodies in groups.values()), key=lambda group: len(group[0]))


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

    contents = {place: _content(powers[place][0]) for place in brackets}
    cancels = abs(scale * math.prod(contents[place] ** brackets[place] for place in brackets)) == 1
    for place, content in contents.items():
        uniform = all(abs(split_number(term)[0]) == content for term in terms_of(powers[place][0]))
        if isinstance(expr, Mul) and (cancels or (uniform and len(powers) > 1)):
            take_out(place, content)
    odd = [place for place, whole in brackets.items() if whole % 2]
    if scale < 0 and len(odd) == 1 and _reads_better_negated(powers[odd[0]][0], alone=len(powers) == 1):
        take_out(odd[0], Fraction(-1))
    return scale, powers


def _reads_better_negated(bracket: Expr, alone: bool) -> bool:
    """Data come before parameters, as in y - mu; and otherwise most terms are positive."""
    negative = [term for term in terms_of(bracket) if split_number(term)[0] < 0]
    positive = [term for term in terms_of(bracket) if term not in negative]
    observed = any(term.has("data") and not term.has("new") for term in negative)
    fitted = all(term.has("new", "old") for term in positive)
    return bool(negative) and (alone or (observed and fitted) or (len(negative) > len(positive) and fitted))


def signed_body(body: Expr) -> tuple[bool, Expr]:
    """Whether to subtract a sum over `body`, and the body then."""
    negative = all(split_number(term)[0] < 0 for term in terms_of(body))
    return negative, add(neg(body)) if negative else body


def is_negative(expr: Expr) -> bool:
    return isinstance(expr, Const | Mul) and balanced(expr)[0] < 0
