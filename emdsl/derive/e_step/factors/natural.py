"""The exponential families that a block's q can be of: their statistics, and the coefficients of those in a term."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from emdsl.algebra.build import HALF, ONE, ZERO, add, apply, delta, div, log, mul, neg, ref, sub, total
from emdsl.algebra.calculus import degree, derivative
from emdsl.algebra.calls import Element, substitute
from emdsl.algebra.collect import collect
from emdsl.algebra.expr import Expr, Index, Symbol, is_apply, symbol_of
from emdsl.derive.density.plates import Loops, Plates
from emdsl.derive.density.terms import Hidden, Inapplicable, Step
from emdsl.derive.density.translate import first_step
from emdsl.derive.e_step.families import conjugate_gamma, conjugate_inverse_gamma, conjugate_proportions
from emdsl.derive.e_step.finite import enumerate_values, finite_chain
from emdsl.derive.e_step.normal import conjugate_normal


@dataclass(frozen=True)
class Statistic:
    """The terms that hold a unit are the sum over `axes` of a natural parameter times this."""

    kind: str  # names the natural parameter, and tells the runtime how to start it
    axes: Loops
    term: Callable[[Element], Expr]  # from the natural parameter's elements along `axes`


@dataclass(frozen=True)
class NaturalForm:
    statistics: tuple[Statistic, ...]
    coefficients: Callable[[Expr], list[Expr]]  # of each statistic, in an expression that reads one unit
    rule: Callable[[Expr], Step]


def _finite(latent: Hidden, plates: Plates) -> NaturalForm:
    now, then = Index(str(latent.symbol.labels)), Index(str(latent.symbol.labels))
    state = Statistic("weight", (now,), lambda eta: eta(latent.at()))

    def at_states(expr: Expr) -> Expr:
        values = {symbol: partial(lambda s, *at: s, s) for symbol, s in zip(latent.symbols, (now, then))}
        return substitute(expr, values, (now, then))

    if not (latent.before and latent.time):
        return NaturalForm((state,), lambda expr: [at_states(expr)], partial(enumerate_values, latent))
    before, first = latent.before, first_step(latent.time.dim)
    later = apply("not", ref(first, latent.time))
    move = Statistic("move", (then, now), lambda eta: mul(later, eta(ref(before, *latent.unit), latent.at())))

    def coefficients(expr: Expr) -> list[Expr]:
        return [ZERO, at_states(expr)] if before in expr.sources else [at_states(expr), ZERO]

    rows_are_steps = latent.time.dim in plates.order[:1]
    return NaturalForm((state, move), coefficients, lambda joint: finite_chain([latent], joint, rows_are_steps))


def _normal(latent: Hidden) -> NaturalForm:
    x, a, b = latent.symbol, tuple(latent.event_indices()), tuple(latent.event_indices())
    linear = Statistic("linear", a, lambda eta: total(a, mul(eta(*a), latent.at(*a))))
    square = mul(neg(HALF), latent.at(*a), latent.at(*b))
    precision = Statistic("precision", a + b, lambda eta: total(a + b, mul(eta(*a, *b), square)))

    def coefficients(expr: Expr) -> list[Expr]:
        if degree(expr, [x]) > 2:
            raise Inapplicable("the terms are not quadratic in it")
        slope = derivative(expr, x, a)
        return [substitute(slope, {x: lambda *at: ZERO}), neg(derivative(slope, x, b))]

    return NaturalForm((linear, precision), coefficients, lambda joint: conjugate_normal(latent, joint, ZERO))


def _by_functions(
    latent: Hidden, functions: dict[str, Callable[[Expr], Expr]], rule: Callable[[Hidden, Expr, Expr], Step]
) -> NaturalForm:
    """Each statistic is a function of one element."""
    axes, depth = tuple(latent.event_indices()), len(latent.unit)
    bare = Symbol("#bare", "latent", latent.event, latent.symbol.sign)

    def term(function: Callable[[Expr], Expr], eta: Element) -> Expr:
        return total(axes, mul(eta(*axes), function(latent.at(*axes))))

    def coefficients(expr: Expr) -> list[Expr]:
        found: dict[str, list[Expr]] = {kind: [] for kind in functions}
        expr = substitute(expr, {latent.symbol: lambda *at: ref(bare, *at[depth:])})
        for each in collect(expr, lambda node: bare not in node.sources):
            element = each.basis.args[0] if is_apply(each.basis, "log") else each.basis
            at = element.args if symbol_of(element) == bare else ()
            kinds = [kind for kind, f in functions.items() if len(at) == len(axes) and f(ref(bare, *at)) == each.basis]
            if kinds:
                found[kinds[0]].append(total(each.bound, mul(each.coefficient, *map(delta, at, axes))))
            elif each.basis != ONE:
                raise Inapplicable("the terms hold functions of it that its own family does not")
        return [add(*parts) for parts in found.values()]

    statistics = tuple(Statistic(kind, axes, partial(term, function)) for kind, function in functions.items())
    return NaturalForm(statistics, coefficients, lambda joint: rule(latent, joint, ZERO))


def natural_forms(latent: Hidden, plates: Plates) -> list[NaturalForm]:
    """Those that suit the latent's support."""
    if latent.finite:
        return [_finite(latent, plates)]
    if latent.restricted:
        return []
    if latent.support == "real":
        return [_normal(latent)]
    if latent.support in ("positive", "nonnegative"):
        return [
            _by_functions(latent, {"count": log, "slope": add}, conjugate_gamma),
            _by_functions(latent, {"slope": log, "inverse_slope": partial(div, 1)}, conjugate_inverse_gamma),
        ]
    if latent.support == "simplex":
        return [_by_functions(latent, {"count": log}, conjugate_proportions)]
    sides: dict[str, Callable[[Expr], Expr]] = {"count": log, "other_count": lambda x: log(sub(1, x))}
    return [_by_functions(latent, sides, conjugate_proportions)] * (latent.support in ("unit", "open_unit"))
