"""What a scan of an integrand could miss, but its terms show: narrow peaks, and the ends of its support.

A mixture or a heavy tail flattens the slopes that lead to a narrow peak. The component inside still has them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from emdsl.algebra.build import (
    ONE,
    ZERO,
    add,
    apply,
    div,
    log,
    mul,
    neg,
    opened,
    power,
    replace,
    split_number,
    sub,
    total,
    where,
    whole_number,
)
from emdsl.algebra.calculus import degree, derivative
from emdsl.algebra.calls import Element, operand_at, substitute
from emdsl.algebra.convexity import Bend, Convexity
from emdsl.algebra.expr import (
    Add,
    Apply,
    Expr,
    Index,
    Mul,
    Pow,
    Ref,
    Sum,
    Symbol,
    call_of,
    factors_of,
    free_in,
    is_apply,
    symbol_of,
    terms_of,
    walk,
)
from emdsl.algebra.signs import is_nonnegative
from emdsl.runtime.base.spec import IMPOSSIBLE

_MIXTURES = ("finite_posterior", "finite_chain", "log_sum_exp")
_MONOTONE = ("exp", "log", "softplus", "sigmoid", "normal_cdf", "log_normal_cdf")
_ARBITRARY = Fraction(37, 101)  # a value within every support
Owners = Mapping[Index, Expr]  # for some indices of the unit, the position that a row belongs to


@dataclass(frozen=True)
class RowPart:
    """One for each value of the free indices of `values`."""

    values: tuple[Expr, ...]
    owners: tuple[tuple[Index, Expr], ...]


def _with_owners(factors: Sequence[Expr], unit: Sequence[Index], owners: Owners) -> tuple[list[Expr], Owners]:
    """The factors other than those that say which unit a row belongs to, and what those say."""
    others: list[Expr] = []
    for factor in factors:
        sides = (factor.args, factor.args[::-1]) if is_apply(factor, "delta", "eq") else ()
        found = {
            a: b for a, b in sides if isinstance(a, Index) and a in unit and set(b.free).isdisjoint(unit) and b.free
        }
        owners, others = {**owners, **found}, others + [factor] * (not found)
    return others, owners


def _part(owners: Owners, *values: Expr) -> RowPart:
    return RowPart(tuple(replace(value, owners) for value in values), tuple(owners.items()))


def _holding(expr: Expr, latent: Symbol) -> Expr:
    return add(*[term for term in terms_of(expr) if latent in term.sources])


def _own_components(node: Expr, latent: Symbol) -> list[Expr]:
    """Functions that peak where this node may, and are on the scale of a log density."""
    if is_apply(node, "exp"):
        return [node.args[0]]
    if not (is_apply(node, "log") or isinstance(node, Pow) and (whole_number(node.args[1]) or -1) < 0):
        return []
    if not isinstance(base := node.args[0], Add):
        return []
    varying = _holding(base, latent)
    if varying != base and Convexity(frozenset([latent])).bend(varying) is not Bend.CONCAVE:
        bounded = any(is_apply(each, "sigmoid", "normal_cdf", "exp") for each in factors_of(varying))
        return [] if bounded else [neg(div(varying, add(base, neg(varying))))]  # as in log(1 + r^2)
    return [log(term) for term in terms_of(varying) if not any(is_apply(each, "exp") for each in factors_of(term))]


def _at_zero_residual(factors: Sequence[Expr], latent: Symbol) -> Iterator[Expr]:
    """In a product such as (y - u)^2 exp(-2 u), the residual's square with the scale that it has at its root.

    The scale may be tiny there, while the slopes elsewhere lead to where it is large.
    """
    inside = [node for factor in factors for node in walk(factor) if latent in node.sources]
    if len({node for node in inside if symbol_of(node) == latent}) != 1 or any(isinstance(n, Sum) for n in inside):
        return
    for factor in factors:
        residual, exponent = factor.args if isinstance(factor, Pow) else (factor, ONE)
        residual = residual.args[0] if is_apply(residual, "abs") else residual
        rest, order = mul(*[other for other in factors if other is not factor]), whole_number(exponent) or 0
        is_residual = isinstance(residual, Add) and any(source.role == "data" for source in residual.sources)
        if is_residual and order > 0 and degree(residual, [latent]) == 1 and degree(rest, [latent]) == math.inf:
            first, second = (substitute(residual, {latent: _everywhere(value)}) for value in (ZERO, ONE))
            root = div(first, sub(first, second))
            scale = apply("abs", substitute(rest, {latent: _everywhere(root)}, root.free))
            yield neg(mul(power(scale, Fraction(2, order)), power(residual, 2)))


def _everywhere(value: Expr) -> Element:
    return lambda *at: value


def _components(expr: Expr, latent: Symbol, unit: Sequence[Index], owners: Owners) -> Iterator[RowPart]:
    if split_number(expr)[0] <= IMPOSSIBLE:
        return
    factors, owners = _with_owners(factors_of(expr), unit, owners)
    yield from (_part(owners, each) for each in _at_zero_residual(factors, latent))
    for factor in (factor for factor in factors if latent in factor.sources):
        parts, own = factor.args, _own_components(factor, latent)
        if isinstance(factor, Sum):
            parts = (opened(factor)[1],)
        elif isinstance(factor, Ref) and (call := call_of(factor)) and call.function in ("", *_MIXTURES):
            core = [Index(index.dim) for index in call.operands[0].core]
            if any(index.dim == "#nodes" for index in core):
                continue
            parts = (operand_at(factor, 0, core),)
            own = list(parts) if call.function else []
        elif isinstance(factor, Apply) and factor.name in ("where", "select"):
            parts = parts[1:]
        yield from (_part(owners, _holding(each, latent)) for each in own)
        for part in parts:
            yield from _components(part, latent, unit, owners)


def _is_monotone(expr: Expr, latent: Symbol) -> bool:
    """In one linear form of the latent, as the exponent of a growth curve is."""
    if degree(expr, [latent]) <= 1:
        return True
    varying = [arg for arg in expr.args if latent in arg.sources]
    power = isinstance(expr, Pow) and (is_nonnegative(base := expr.args[0]) or latent not in base.sources)
    keeps_order = power or isinstance(expr, Add | Mul) or is_apply(expr, *_MONOTONE)
    return keeps_order and len(varying) == 1 and _is_monotone(varying[0], latent)


def _pairs_rows(part: RowPart) -> bool:
    """It was met in a sum over a unit's rows inside another such sum, and would have an item for each two rows."""
    owners = [owner for _, owner in part.owners]
    rows = set(free_in(owners))
    return any(index not in rows and index.dim == row.dim for index in free_in(part.values) for row in rows)


def components_in(log_density: Expr, latent: Symbol, unit: Sequence[Index]) -> list[RowPart]:
    """The log weights of a mixture's states, exponents, residuals and the squares in heavy tails, if they can peak."""

    def can_peak(expr: Expr) -> bool:
        integrates = any(
            (call := call_of(node)) and call.integrand and latent in node.sources
            for node in walk(expr, into_calls=True)
        )
        return not (integrates or _is_monotone(expr, latent)) and Bend.CONVEX not in Convexity(
            frozenset([latent])
        ).bend(expr)

    found = {part.values[0].form: part for part in _components(log_density, latent, unit, {}) if not _pairs_rows(part)}
    return [part for part in found.values() if can_peak(part.values[0])]


def guarded_slack(factor: Expr) -> Expr | None:
    """Of a factor that is 1 where an argument is out of its domain."""
    return factor.args[0].args[1] if is_apply(factor, "not") and is_apply(factor.args[0], "le") else None


def _whatever_the_inner(slack: Expr, inner: Symbol, rank: int) -> Expr:
    """The slack where an inner latent has no bearing on it, as in a row whose slope for that is 0; and elsewhere 1."""
    event = [Index(dim) for dim in inner.dims[rank:]]
    probe = {inner: lambda *at: div(_ARBITRARY, add(1, *at[rank:]))}
    steepness = total(event, apply("abs", substitute(derivative(slack, inner, event), probe)))
    return where(apply("eq", steepness, 0), substitute(slack, probe), 1)


def summed_out(part: Expr) -> tuple[list[Index], Expr] | None:
    """Of a log normaliser: indices over the states, and their log weight, in which the guards can be found.

    An inner integral takes its own walls, so of its guards only that is left on which it has no bearing.
    """
    call = call_of(part)
    if not (isinstance(part, Ref) and call and call.function in ("finite_posterior", "finite_chain")):
        return None
    core = [Index(index.dim) for index in call.operands[0].core]
    terms = operand_at(part, 0, core)
    if all(index.dim != "#nodes" for index in core):
        return core, terms
    for term in terms_of(terms):
        if isinstance(term, Ref) and (rule := call_of(term)) and (inner := rule.integrand):
            return [], _guards_beyond(operand_at(term, 0, ()), inner, rule.pinned)
    return None


def _guards_beyond(expr: Expr, inner: Symbol, rank: int) -> Expr:
    if slack := guarded_slack(expr):
        slack = _whatever_the_inner(slack, inner, rank) if inner in slack.sources else slack
        return apply("not", apply("le", 0, slack))
    if isinstance(expr, Add):
        return add(*[_guards_beyond(term, inner, rank) for term in expr.args])
    if isinstance(expr, Sum):
        bound, body = opened(expr)
        return total(bound, _guards_beyond(body, inner, rank))
    if isinstance(expr, Mul):
        return mul(*[_guards_beyond(f, inner, rank) if inner in f.sources else f for f in expr.args])
    if inner not in expr.sources:
        return expr
    states = summed_out(expr)
    return total(states[0], _guards_beyond(states[1], inner, rank)) if states else ZERO


def walls_in(
    expr: Expr, latent: Symbol, unit: Sequence[Index], owners: Owners | None = None, weight: Sequence[Expr] = ()
) -> Iterator[tuple[RowPart, bool]]:
    """Of each guard that holds the latent: where it applies, and its slack; and whether it ends the support."""
    factors, owners = _with_owners([*weight, *factors_of(expr)], unit, owners or {})
    varying = [factor for factor in factors if latent in factor.sources]
    if len(varying) != 1:
        return
    (part,), others = varying, [factor for factor in factors if factor not in varying]
    if isinstance(part, Add | Sum):
        for term in (opened(part)[1],) if isinstance(part, Sum) else part.args:
            yield from walls_in(term, latent, unit, owners, others)
    elif slack := guarded_slack(part):
        number, applies = split_number(mul(*others))
        if number <= IMPOSSIBLE:
            yield _part(owners, applies, slack), True
    elif states := summed_out(part):
        yield from ((wall, False) for wall, _ in walls_in(states[1], latent, unit, owners, others))
