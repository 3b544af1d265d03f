"""The rules for terms that are quadratic in a latent: `conjugate`, `restrict` and `chain`, for normals.

Each finds the mean m and the covariance C. The expectation of any quadratic f is then f(m) + tr(f'' C) / 2, and the
log normaliser is the terms at m plus a log volume, so no large numbers cancel.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from emdsl.algebra.build import (
    HALF,
    INFINITY,
    MINUS_INFINITY,
    ONE,
    ZERO,
    add,
    apply,
    div,
    exp,
    extent,
    log,
    mul,
    neg,
    power,
    ref,
    replace,
    square,
    sub,
    total,
    where,
)
from emdsl.algebra.calculus import degree, derivative
from emdsl.algebra.calls import Element, define, invoke, named, substitute, substitution
from emdsl.algebra.collect import collect, common_factor, distribute, divided
from emdsl.algebra.expr import SOFT, Const, Expr, Index, Operand, Symbol, is_apply, terms_of, walk
from emdsl.algebra.signs import is_condition, is_nonnegative
from emdsl.derive.density.preimage import extended_log
from emdsl.derive.density.terms import Conditional, Hidden, Inapplicable, Step, is_of_continuous_latents
from emdsl.derive.density.translate import previous_step
from emdsl.derive.e_step.families import power_of
from emdsl.derive.e_step.finite import ChainLayout, Places

_FLATTEST = Fraction(1, 10**13)


def _require_quadratic(expr: Expr, symbols: Sequence[Symbol]) -> None:
    if degree(expr, symbols) > 2:
        raise Inapplicable("the terms are not quadratic in it")


def _curvature(expr: Expr, first: Symbol, a: Sequence[Index], second: Symbol, b: Sequence[Index]) -> Expr:
    return derivative(derivative(expr, first, a), second, b)


def _at_zero(expr: Expr, symbols: Sequence[Symbol]) -> Expr:
    return substitute(expr, dict.fromkeys(symbols, lambda *at: ZERO))


def _expectation(latent: Hidden, mean: Element, covariance: Element) -> Callable[[Expr, Places], Expr]:
    """`mean` takes the subscripts of the unit, then of the event; `covariance` takes two events, then the unit."""
    put = substitution({latent.symbol: mean})

    def expect(expr: Expr, places: Places) -> Expr:
        _require_quadratic(expr, [latent.symbol])
        a, b = latent.event_indices(), latent.event_indices()
        spread = mul(HALF, covariance(*a, *b, *[places[index] for index in latent.unit]))
        second = _curvature(expr, latent.symbol, a, latent.symbol, b)
        return add(put(expr), *[total(a + b, mul(term, spread)) for term in terms_of(second)])

    return expect


def _scale_of(precision: Expr, slope: Expr) -> tuple[Expr, Expr, Expr]:
    """Take out of both a factor made of other latents, such as a gamma weight, which leaves those conjugate."""

    def spread_out(expr: Expr) -> Expr:
        return add(*[total(*part) for part in distribute(expr, lambda factor: factor.has("latent"))])

    if not any(symbol.role == "latent" and not symbol.labels for symbol in precision.sources):
        return ONE, precision, slope
    parts = [spread_out(precision), spread_out(slope)]
    scale = common_factor(parts, is_of_continuous_latents)
    return (ONE, precision, slope) if scale == ONE else (scale, divided(parts[0], scale), divided(parts[1], scale))


def conjugate_normal(latent: Hidden, joint: Expr, own: Expr) -> Step:
    """`own` is the part of `joint` that the latent's statement gave."""
    x, name, unit = latent.symbol, latent.name, latent.unit
    if latent.support != "real" or latent.restricted or len(latent.event) > 1:
        raise Inapplicable("it is not a free number or vector")
    _require_quadratic(joint, [x])
    a, b = latent.event_indices(), latent.event_indices()
    start = latent.prior_mean or (lambda *event: ZERO)

    def shifted(by: Element) -> Element:
        return lambda *at: add(replace(start(*at[len(unit) :]), dict(zip(unit, at))), by(*at))

    # One Newton step from the prior mean, whose own term then stays exact however small the prior variance is.
    slope = substitute(derivative(joint, x, b), {x: shifted(lambda *at: ZERO)})
    full_precision = neg(_curvature(joint, x, a, x, b))
    scale, precision, slope = _scale_of(full_precision, slope)
    core = latent.event * 2
    options: dict[str, Any] = {"soft": True} if latent.always_integrated else {}
    inverse, covariance, log_volume = invoke(
        "normal_posterior" if a else "scalar_normal_posterior",
        [Operand((*a, *b), precision)],
        {f"{name}_inverse_precision": core, f"{name}_cov" if a else f"{name}_var": core, f"{name}_log_volume": ()},
        unit[::-1],
        infer=True,
        **options,
    )
    shift = define(f"{name}_shift", total(b, mul(inverse(*a, *b, *unit[::-1]), slope)), (*unit, *a))
    mean = define(f"{name}_mean", shifted(shift)(*unit, *a), (*unit, *a)) if latent.prior_mean else shift
    if slope == ZERO:  # nothing depends on it, and terms in its distance from the prior mean then cancel
        mean = shifted(shift)
    elif start(*a) == ZERO:
        mean = shift = define(f"{name}_mean", total(b, mul(inverse(*a, *b, *unit[::-1]), slope)), (*unit, *a))

    def spread(*at: Expr) -> Expr:
        return div(
            covariance(*at[: len(core)], *at[len(core) :][::-1]), replace(scale, dict(zip(unit, at[len(core) :])))
        )

    height = add(substitute(own, {x: shifted(shift)}), substitute(sub(joint, own), {x: mean}))
    rescaled = mul(HALF, latent.soft, latent.length or mul(*map(extent, latent.event)), log(scale))
    conditional = Conditional(
        (name,),
        "conjugate",
        "MvNormal" if a else "Normal",
        (latent.at(*a),),
        {"precision": full_precision, "precision × mean": _at_zero(derivative(joint, x, a), [x])},
        {"mean": mean(*unit, *a), "covariance" if a else "variance": spread(*a, *b, *unit)},
    )
    return Step(add(height, log_volume(*unit[::-1]), neg(rescaled)), _expectation(latent, mean, spread), conditional)


def restricted_normal(latent: Hidden, joint: Expr, own: Expr) -> Step:
    x, name, unit = latent.symbol, latent.name, latent.unit[::-1]
    if latent.support == "count" or latent.event:
        raise Inapplicable("it is not a continuous number")
    _require_quadratic(joint, [x])
    precision = neg(_curvature(joint, x, [], x, []))
    if precision == ZERO:
        raise Inapplicable("the terms are linear in it")
    start = latent.prior_mean() if latent.prior_mean else ZERO
    slope = substitute(derivative(joint, x, []), {x: lambda *at: replace(start, dict(zip(latent.unit, at)))})
    centre = used_centre = add(start, *[div(term, precision) for term in terms_of(slope)])
    used = precision
    own_precision = add(neg(_curvature(own, x, [], x, [])))
    # A choice may have a branch that is no normal, and a density on a bounded range may curve either way.
    chosen = any(is_condition(node) or is_apply(node, "where", "select") for node in walk(own_precision))
    if (chosen or latent.support in ("unit", "open_unit")) and not is_nonnegative(own_precision):
        raise Inapplicable("the terms may be convex in it")
    if chosen or own_precision == ZERO:
        # Where nothing is seen the terms are linear, as they are in the far tail of a very wide normal.
        endless = latent.high == INFINITY or latent.low == MINUS_INFINITY
        narrow = ZERO if endless else power(sub(latent.high, latent.low), -2)
        floor = mul(_FLATTEST, add(square(slope), narrow))
        floor = where(apply("lt", 0, floor), floor, _FLATTEST)  # level without end, on a side that cannot hold
        used = named(f"{name}_precision", where(apply("lt", 0, precision), precision, floor))
        used_centre = add(start, div(slope, used))
    mean, variance, log_volume = invoke(
        "truncated_normal_posterior",
        [used_centre, used, latent.low, latent.high],
        {f"{name}_mean": (), f"{name}_var": (), f"{name}_log_volume": ()},
        unit,
        infer=True,
    )

    def mean_at(*at: Expr) -> Expr:
        return mean(*at[::-1])

    conditional = Conditional(
        (name,),
        "restrict",
        "Truncated Normal",
        (latent.at(),),
        {"centre": centre, "precision": precision, "low": latent.low, "high": latent.high},
        {"mean": mean(*unit), "variance": variance(*unit)},
    )
    expect = _expectation(latent, mean_at, lambda *at: variance(*at[::-1]))
    return Step(add(substitute(joint, {x: mean_at}), log_volume(*unit)), expect, conditional)


def log_normal(latent: Hidden, joint: Expr, own: Expr) -> Step:
    """A positive latent whose logarithm is normal."""
    if latent.support not in ("positive", "nonnegative") or latent.event:
        raise Inapplicable("it is not a positive number")
    symbol = Symbol(f"log_{latent.name}", "latent", latent.symbol.dims)
    low, high = (MINUS_INFINITY if latent.low == ZERO else extended_log(latent.low)), extended_log(latent.high)
    logged = dataclasses.replace(
        latent, name=symbol.name, symbol=symbol, support="real", low=low, high=high, prior_mean=None
    )
    put = substitution({latent.symbol: lambda *at: exp(ref(symbol, *at))})

    def tilted(by: int) -> Step:
        # The Jacobian belongs to an integral, not to a maximum; nor to an exact value, as below.
        terms = add(put(joint), mul(add(ref(SOFT), by), logged.at()))
        return restricted_normal(logged, terms, terms) if latent.restricted else conjugate_normal(logged, terms, ZERO)

    step = tilted(0)

    def expect(expr: Expr, places: Places) -> Expr:
        if degree(put(expr), [symbol]) <= 2:
            return step.expect(put(expr), places)
        at_mode = step.expect(ref(symbol, *[places[index] for index in latent.unit]), places)
        parts = []
        for monomial in collect(expr, lambda node: latent.symbol not in node.sources):
            exponent = power_of(monomial.basis, latent.symbol)
            if not isinstance(exponent, Const) or exponent.value % 1 or monomial.bound:
                raise Inapplicable("a term is neither a power of it nor quadratic in its logarithm")
            ratio = replace(sub(tilted(int(exponent.value)).log_normaliser, step.log_normaliser), places)
            parts.append(mul(monomial.coefficient, exp(where(ref(SOFT), ratio, mul(exponent, at_mode)))))
        return add(*parts)

    exact = mul(ref(SOFT), apply("eq", latent.low, latent.high), log(latent.low)) if latent.high != INFINITY else ZERO
    return Step(sub(step.log_normaliser, exact), expect, dataclasses.replace(step.conditional, names=(latent.name,)))


def _stacked(latents: Sequence[Hidden]) -> tuple[Hidden, Callable[[Expr], Expr]]:
    """Several scalar chains as the elements of one vector."""
    if len(latents) == 1:
        return latents[0], lambda expr: expr
    if any(latent.event for latent in latents):
        raise Inapplicable("it is coupled with another chain, and they are not all scalars; write them as one vector")
    name, event = "_".join(latent.name for latent in latents), (f"#{len(latents)}",)
    now, before = (Symbol(name + suffix, "latent", latents[0].symbol.dims + event) for suffix in ("", "#before"))
    values: dict[Symbol, Element] = {
        old: lambda *at, new=new, place=place: ref(new, *at, add(place))  # type: ignore[misc]
        for place, latent in enumerate(latents)
        for old, new in zip(latent.symbols, (now, before))
    }
    return dataclasses.replace(latents[0], name=name, symbol=now, before=before, event=event), substitution(values)


def normal_chain(latents: Sequence[Hidden], joint: Expr, own: Expr, rows_are_steps: bool) -> Step:
    if any(latent.support != "real" or latent.restricted or len(latent.event) > 1 for latent in latents):
        raise Inapplicable("a continuous chain must be normal, and must not itself be censored")
    latent, stack = _stacked(latents)
    assert latent.before
    x, before, name, layout = latent.symbol, latent.before, latent.name, ChainLayout(latent, rows_are_steps)
    joint = stack(joint)
    _require_quadratic(joint, [x, before])
    layout.at_first(joint, [before])
    later, a, b = layout.at_later(joint), latent.event_indices(), latent.event_indices()
    matrix, vector = (*a, *b, *layout.core), (*a, *layout.core)

    def of_one_step(terms: Expr) -> tuple[Operand, Operand]:
        linear = _at_zero(derivative(terms, x, a), [x, before])
        return Operand(matrix, neg(_curvature(terms, x, a, x, b))), Operand(vector, linear)

    back_precision = Operand(matrix, neg(_curvature(later, before, a, before, b)))
    cross = Operand(matrix, neg(_curvature(later, before, a, x, b)))
    back_linear = Operand(vector, _at_zero(derivative(later, before, a), [x, before]))
    precision, linear = of_one_step(joint)
    quantities = {
        "precision of a step": precision,
        "precision added to the step before": back_precision,
        "precision between the two": cross,
        "linear term of a step": linear,
        "linear term added to the step before": back_linear,
    }
    # What is seen of each step stays apart from the chain's own law, whose precision may be far larger.
    evidence = sub(joint, stack(own))
    seen: tuple[Operand, ...] = ()
    if before not in evidence.sources:
        (precision, linear), seen = of_one_step(stack(own)), of_one_step(evidence)
    one, two = latent.event + layout.dims, latent.event * 2 + layout.dims
    mean, covariance, lag, log_volume = invoke(
        "normal_chain" if a else "scalar_normal_chain",
        [precision, back_precision, cross, linear, back_linear, *seen],
        {f"{name}_mean": one, f"{name}_cov": two, f"{name}_lag_cov": two, f"{name}_log_volume": layout.dims},
        layout.unit,
        pinned=True,
        infer=True,
        sequences=rows_are_steps,
    )

    def back(places: Places) -> Places:
        return places | {layout.time: previous_step(places[layout.time], layout.time.dim)}

    def mean_at(at: tuple[Expr, ...], move: Callable[[Places], Places]) -> Expr:
        return mean(*at[len(latent.unit) :], *layout.located(move(dict(zip(latent.unit, at)))))

    put = substitution({x: lambda *at: mean_at(at, dict), before: lambda *at: mean_at(at, back)})

    def expect(expr: Expr, places: Places) -> Expr:
        expr, here = stack(expr), layout.located(places)
        _require_quadratic(expr, [x, before])
        spreads = (
            (x, x, mul(HALF, covariance(*a, *b, *here))),
            (before, before, mul(HALF, covariance(*a, *b, *layout.located(back(places))))),
            (before, x, lag(*a, *b, *here)),
        )
        parts = [
            total(a + b, mul(term, spread))
            for first, second, spread in spreads
            for term in terms_of(_curvature(expr, first, a, second, b))
        ]
        return add(put(expr), *parts)

    results = {
        "mean": mean(*a, *layout.at),
        "covariance": covariance(*a, *b, *layout.at),
        "covariance with the step before": lag(*a, *b, *layout.at),
    }
    shown = {title: operand.body for title, operand in quantities.items()}
    conditional = Conditional(
        tuple(each.name for each in latents), "chain", "Normal chain", (latent.at(*a),), shown, results
    )
    return Step(add(put(joint), log_volume(*layout.at)), expect, conditional)
