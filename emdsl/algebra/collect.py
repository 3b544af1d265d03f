"""Collect an expression as a sum of basis functions times coefficients, multiplying out only what that needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from emdsl.algebra.build import (
    ONE,
    ZERO,
    add,
    apply,
    base_and_exponent,
    delta_sides,
    mul,
    opened,
    power,
    replace,
    split_number,
    sub,
    total,
    whole_number,
)
from emdsl.algebra.expr import Add, Apply, Const, Expr, Index, Mul, Pow, Sum, factors_of, is_apply, terms_of
from emdsl.algebra.sides import both_sides
from emdsl.algebra.signs import is_nonnegative

MOST_MONOMIALS = 3000
HIGHEST_POWER = 4


class TooLarge(Exception):
    """Multiplying out would pass `MOST_MONOMIALS`."""


@dataclass(frozen=True)
class Monomial:
    """The sum over `bound` of basis times coefficient. The basis has every index of `bound`."""

    bound: tuple[Index, ...]
    basis: Expr
    coefficient: Expr


Test = Callable[[Expr], bool]
Hook = Callable[[Expr], list[Monomial] | None]


def collect(expr: Expr, is_coefficient: Test, hook: Hook = lambda node: None) -> list[Monomial]:
    """`hook` sees each node that is not a coefficient, and may give its monomials itself."""

    def visit(node: Expr) -> list[Monomial]:
        if is_coefficient(node):
            return [Monomial((), ONE, node)]
        if (given := hook(node)) is not None:
            return given
        if isinstance(node, Add):
            return merged(monomial for term in node.args for monomial in visit(term))
        if isinstance(node, Mul):
            return product([visit(factor) for factor in node.args])  # a hook that gives up does so before the work
        if isinstance(node, Sum):
            bound, body = opened(node)
            return merged(_summed(monomial, bound) for monomial in visit(body))
        if isinstance(node, Pow) and isinstance(node.args[0], Add | Sum):
            whole = whole_number(node.args[1])
            if whole is not None and 0 < whole <= HIGHEST_POWER:
                return product(visit(node.args[0]) for _ in range(whole))
        parted = _parted(node, is_coefficient)
        return [Monomial((), node, ONE)] if parted is None else visit(parted)

    return visit(expr)


def _parted(node: Expr, is_coefficient: Test) -> Expr | None:
    """The same value, with coefficients taken out of a power, a choice or a sine; None if none can be."""
    if isinstance(node, Pow) and isinstance(node.args[0], Mul) and is_coefficient(node.args[1]):
        base, exponent = node.args
        inner = [factor for factor in base.args if not is_coefficient(factor)]
        if all(map(is_nonnegative, inner)) and (len(inner) < len(base.args) or len(inner) > 1):
            outer = mul(*[factor for factor in base.args if factor not in inner])
            return mul(power(outer, exponent), *[power(factor, exponent) for factor in inner])
    if isinstance(node, Apply) and node.name in ("where", "select") and is_coefficient(node.args[0]):
        chooser, *options = node.args
        if node.name == "where":
            then, otherwise = both_sides(chooser, options[0], options[1])
            return add(mul(chooser, then), mul(apply("not", chooser), otherwise))
        return add(*[mul(apply("delta", chooser, place), option) for place, option in enumerate(options)])
    if isinstance(node, Apply) and node.name in ("cos", "sin"):
        known = add(*filter(is_coefficient, terms_of(node.args[0])))
        rest = sub(node.args[0], known)
        sign = -1 if split_number(rest)[0] < 0 else 1
        if known != ZERO or sign < 0:
            cos, sin = apply("cos", mul(sign, rest)), mul(sign, apply("sin", mul(sign, rest)))
            if node.name == "cos":
                return sub(mul(apply("cos", known), cos), mul(apply("sin", known), sin))
            return add(mul(apply("sin", known), cos), mul(apply("cos", known), sin))
    return None


def _summed(monomial: Monomial, indices: Sequence[Index]) -> Monomial:
    kept = tuple(index for index in indices if index in monomial.basis.free)
    coefficient = total([index for index in indices if index not in kept], monomial.coefficient)
    return Monomial(monomial.bound + kept, monomial.basis, coefficient)


def merged(monomials: Iterable[Monomial]) -> list[Monomial]:
    """Add the coefficients of monomials whose bases differ only in their bound indices."""
    groups: dict[object, tuple[Monomial, list[Expr]]] = {}
    for monomial in monomials:
        free = monomial.basis.free
        key = (monomial.basis.form, *[None if index in monomial.bound else index for index in free])
        first, coefficients = groups.setdefault(key, (monomial, []))
        coefficients.append(replace(monomial.coefficient, dict(zip(free, first.basis.free))))
    sums = [Monomial(first.bound, first.basis, add(*coefficients)) for first, coefficients in groups.values()]
    return [monomial for monomial in sums if monomial.coefficient != ZERO]


def product(polynomials: Iterable[list[Monomial]]) -> list[Monomial]:
    result = [Monomial((), ONE, ONE)]
    for polynomial in polynomials:
        if len(result) * len(polynomial) > MOST_MONOMIALS:
            raise TooLarge
        result = merged(_times(left, right) for left in result for right in polynomial)
    return result


def _times(left: Monomial, right: Monomial) -> Monomial:
    bound, basis = left.bound + right.bound, mul(left.basis, right.basis)
    # A bound index that a delta equates with some label is the same as any other index equated with that label.
    same: dict[Index, Expr] = {}
    indices: dict[Expr, Index] = {}
    deltas = [sides for factor in factors_of(basis) if (sides := delta_sides(factor, factor.free))]
    for index, label in sorted(deltas, key=lambda sides: sides[0] in bound):
        if indices.setdefault(label, index) is not index and index in bound:
            same[index] = indices[label]
    number, basis = split_number(replace(basis, same))
    coefficient = replace(mul(Const(number), left.coefficient, right.coefficient), same)
    return _summed(Monomial((), basis, coefficient), [index for index in bound if index not in same])


def distribute(expr: Expr, should_open: Test) -> list[tuple[tuple[Index, ...], Expr]]:
    """Products, each with the indices it is summed over, that add up to `expr`; opens the sums that pass the test."""
    done: list[tuple[tuple[Index, ...], Expr]] = []
    pending: list[tuple[tuple[Index, ...], Expr]] = [((), term) for term in reversed(terms_of(expr))]
    while pending:
        if len(done) + len(pending) > MOST_MONOMIALS:
            raise TooLarge
        bound, term = pending.pop()
        factors = list(factors_of(term))
        chosen = next((factor for factor in factors if isinstance(factor, Add | Sum) and should_open(factor)), None)
        if chosen is None:
            done += [(bound, term)] * (term != ZERO)
            continue
        factors.remove(chosen)
        if isinstance(chosen, Sum):
            inner, body = opened(chosen)
            pending.append((bound + inner, mul(*factors, body)))
        else:
            pending.extend((bound, mul(*factors, part)) for part in reversed(chosen.args))
    return done


def common_factor(exprs: Iterable[Expr], is_wanted: Test) -> Expr:
    """The product of the wanted factors that every term of every expression has."""
    terms = [factors_of(term) for expr in exprs for term in terms_of(expr) if term != ZERO]
    shared = [factor for factor in (terms[0] if terms else ()) if all(factor in others for others in terms)]
    return mul(*[factor for factor in shared if is_wanted(factor) and not is_apply(factor, "delta", "not")])


def divided(expr: Expr, factor: Expr) -> Expr:
    """`expr / factor`, term by term."""
    inverse = mul(*[power(base, mul(-1, exponent)) for base, exponent in map(base_and_exponent, factors_of(factor))])
    return add(*[mul(term, inverse) for term in terms_of(expr)])
