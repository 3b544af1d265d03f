"""The `conjugate` rule beyond normals, and `split`: families recognised by the functions that the terms hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from emdsl.algebra.build import (
    HALF,
    INFINITY,
    ONE,
    ZERO,
    add,
    apply,
    base_and_exponent,
    const,
    delta,
    div,
    exp,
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
from emdsl.algebra.calls import Element, define, invoke, named, rewriting, substitute, substitution
from emdsl.algebra.collect import Monomial, collect
from emdsl.algebra.expr import SOFT, Expr, Index, Operand, Symbol, is_apply, symbol_of, terms_of
from emdsl.algebra.signs import is_nonnegative
from emdsl.derive.density.densities import in_support
from emdsl.derive.density.terms import Conditional, Hidden, Inapplicable, SeenSum, Step
from emdsl.derive.e_step.finite import Places


def power_of(basis: Expr, symbol: Symbol) -> Expr | None:
    """The exponent, if `basis` is a power of an element of `symbol`."""
    base, exponent = base_and_exponent(basis)
    return ZERO if basis == ONE else exponent if symbol_of(base) == symbol and symbol not in exponent.sources else None


def _monomials(expr: Expr, latent: Hidden, value: Element) -> list[Monomial]:
    """Collect by functions of the latent, as `value` writes it without the subscripts of its unit."""
    bare = substitute(expr, {latent.symbol: lambda *at: value(*at[len(latent.unit) :])})
    return collect(bare, lambda node: not any(symbol.name == "#x" for symbol in node.sources))


def _by_moments(
    latent: Hidden, value: Element, moment: Callable[[Expr], Expr | None]
) -> Callable[[Expr, Places], Expr]:
    def expect(expr: Expr, places: Places) -> Expr:
        parts = []
        for monomial in _monomials(expr, latent, value):
            mean = ONE if monomial.basis == ONE else moment(monomial.basis)
            if mean is None:
                raise Inapplicable("a term needs an expectation that its family does not give")
            mean = replace(mean, places)
            parts += [total(monomial.bound, mul(term, mean)) for term in terms_of(monomial.coefficient)]
        return add(*parts)

    return expect


def _natural(monomials: list[Monomial], statistics: Sequence[Expr]) -> list[Expr]:
    """The coefficient of 1, then of each statistic."""
    found = {monomial.basis: monomial.coefficient for monomial in monomials}
    if not set(found) <= {ONE, *statistics}:
        raise Inapplicable("the terms hold other functions of it")
    return [found.get(statistic, ZERO) for statistic in (ONE, *statistics)]


def _over_prior(constant: Expr, log_norm: Expr, log_prior_norm: Expr, log_ratio: Expr) -> tuple[Expr, Expr]:
    """See `Step.over_prior`. A maximum has no normaliser to share its digits with."""
    return add(constant, where(ref(SOFT), log_ratio, sub(log_norm, log_prior_norm))), log_prior_norm


def conjugate_gamma(latent: Hidden, joint: Expr, own: Expr) -> Step:
    return _gamma(latent, joint, own, inverted=False)


def conjugate_inverse_gamma(latent: Hidden, joint: Expr, own: Expr) -> Step:
    if latent.restricted:
        raise Inapplicable("it is censored")
    return _gamma(latent, joint, own, inverted=True)


def _gamma(latent: Hidden, joint: Expr, own: Expr, inverted: bool) -> Step:
    if latent.support not in ("positive", "nonnegative") or latent.event:
        raise Inapplicable("it is not a positive number")
    symbol, name, unit = Symbol("#x", "latent", sign="nonnegative"), latent.name, latent.unit[::-1]
    x = ref(symbol)

    def value() -> Expr:
        return div(1, x) if inverted else x

    constant, linear, logarithmic = _natural(_monomials(joint, latent, value), [x, log(x)])
    if linear == ZERO:
        raise Inapplicable("nothing keeps it from growing")
    shape, rate = add(logarithmic, 1, mul(-2, ref(SOFT)) if inverted else ZERO), neg(linear)
    bounds = [latent.low, latent.high] if latent.restricted else []
    stem = f"inverse_{name}" if inverted else name

    def posterior(shape: Expr, logs: bool) -> list[Expr]:
        results = dict.fromkeys([f"{stem}_mean", f"{stem}_mean_log", f"{stem}_var", f"log_norm_{name}"], ())
        return [
            at(*unit) for at in invoke("gamma_posterior", [shape, rate, *bounds], results, unit, infer=True, logs=logs)
        ]

    mean, mean_log, variance, log_norm = posterior(shape, logarithmic != ZERO)

    def moment(basis: Expr) -> Expr | None:
        exponent = power_of(basis, symbol)
        if exponent is None or exponent in (ONE, const(2)):
            return {x: mean, square(x): add(variance, square(mean)), log(x): mean_log}.get(basis)
        ratio = where(
            apply("lt", 0, add(shape, exponent)),
            exp(sub(posterior(add(shape, exponent), False)[3], log_norm)),
            INFINITY,
        )
        return where(ref(SOFT), ratio, power(mean, exponent))

    quantities = {
        "shape": replace(shape, {ref(SOFT): ONE}),
        "scale" if inverted else "rate": rate,
        **dict(zip(("low", "high"), bounds)),
    }
    family = "InverseGamma" if inverted else "Truncated Gamma" if bounds else "Gamma"
    results = {
        "mean of the reciprocal" if inverted else "mean": mean,
        "mean of minus the logarithm" if inverted else "mean of the logarithm": mean_log,
    }
    conditional = Conditional(
        (name,), "restrict" if bounds else "conjugate", family, (latent.at(),), quantities, results
    )
    over_prior = None
    with suppress(Inapplicable):
        _, own_linear, own_logarithmic = _natural(_monomials(own, latent, value), [x, log(x)])
        a, b = add(own_logarithmic, -1 if inverted else 1), neg(own_linear)
        more, pull = sub(logarithmic, own_logarithmic), sub(own_linear, linear)
        if not bounds and b != ZERO and is_nonnegative(pull):
            shrinkage = mul(a, apply("softplus", sub(log(pull), log(b)))) if pull != ZERO else ZERO
            log_ratio = sub(apply("log_rising", a, more), add(shrinkage, mul(more, log(rate))))
            over_prior = _over_prior(constant, log_norm, sub(apply("lgamma", a), mul(a, log(b))), log_ratio)
    return Step(add(constant, log_norm), _by_moments(latent, value, moment), conditional, over_prior=over_prior)


def conjugate_proportions(latent: Hidden, joint: Expr, own: Expr) -> Step:
    """A Dirichlet, or a beta as the Dirichlet of x and 1 - x."""
    scalar = latent.support in ("unit", "open_unit") and not latent.event
    flat = latent.support == "real" and (latent.low, latent.high) == (ZERO, ONE) and not latent.event
    if not (flat or (not latent.restricted and (scalar or (latent.support == "simplex" and len(latent.event) == 1)))):
        raise Inapplicable("it is not a proportion")
    symbol, name, unit = Symbol("#x", "latent", latent.event, "unit"), latent.name, latent.unit[::-1]
    part = Index(latent.event[0] if latent.event else "#2")

    def value(*at: Expr) -> Expr:
        return ref(symbol, *at)

    def which(element: Expr) -> Expr | None:
        if latent.event:
            return element.args[0] if symbol_of(element) == symbol else None
        return {value(): ZERO, sub(1, value()): ONE}.get(element)

    def natural(terms: Expr) -> tuple[Expr, Expr]:
        """The constant, and the coefficient of each part's logarithm."""
        constant, counts = [], []
        for monomial in _monomials(terms, latent, value):
            position = which(monomial.basis.args[0]) if is_apply(monomial.basis, "log") else None
            if position is not None:
                counts.append(total(monomial.bound, mul(delta(position, part), monomial.coefficient)))
            elif monomial.basis == ONE:
                constant.append(monomial.coefficient)
            else:
                raise Inapplicable("the terms hold other functions of it")
        return add(*constant), add(*counts)

    def over_parts(expr: Expr) -> Expr:
        return total([part], expr) if latent.event else add(*[replace(expr, {part: const(n)}) for n in range(2)])

    constant, counts = natural(joint)
    alpha = add(1, counts)
    results = {
        f"{name}_mean": (part.dim,),
        f"{name}_mean_log": (part.dim,),
        f"{name}_var": (part.dim,),
        f"log_norm_{name}": (),
    }
    mean, mean_log, variance, log_norm = invoke(
        "dirichlet_posterior", [Operand((part,), alpha)], results, unit, infer=True
    )

    def moment(basis: Expr) -> Expr | None:
        base, exponent = base_and_exponent(basis)
        position = which(basis.args[0] if is_apply(basis, "log") else base)
        if position is None:
            return None
        if is_apply(basis, "log"):
            return mean_log(position, *unit)
        first = mean(position, *unit)
        return {ONE: first, const(2): add(variance(position, *unit), square(first))}.get(exponent)

    shown = (
        {"alpha": alpha} if latent.event else {title: replace(alpha, {part: const(n)}) for n, title in enumerate("ab")}
    )
    conditional = Conditional(
        (name,),
        "conjugate",
        "Dirichlet" if latent.event else "Beta",
        (latent.at(*[part] * len(latent.event)),),
        shown,
        {
            "mean of the logarithm" if latent.event else "mean of log x (at 0) and of log(1 - x) (at 1)": mean_log(
                part, *unit
            )
        },
    )
    over_prior = None
    with suppress(Inapplicable):
        (_, own_counts), (_, more) = natural(own), natural(sub(joint, own))
        a = add(1, own_counts)
        own_log_norm = sub(over_parts(apply("lgamma", a)), apply("lgamma", over_parts(a)))
        log_ratio = sub(over_parts(apply("log_rising", a, more)), apply("log_rising", over_parts(a), over_parts(more)))
        over_prior = _over_prior(constant, log_norm(*unit), own_log_norm, log_ratio)
    return Step(add(constant, log_norm(*unit)), _by_moments(latent, value, moment), conditional, over_prior=over_prior)


def split(observed: SeenSum, joint: Expr) -> Step:
    """Poisson counts, given their sum, are multinomial."""
    members, unit = observed.members, observed.members[0].unit
    symbols = [member.symbol for member in members]
    events = [member.event_indices() for member in members]
    factorials = [total(at, apply("lgamma", add(member.at(*at), 1))) for member, at in zip(members, events)]
    linear = add(joint, *factorials)
    if degree(linear, symbols) > 1:
        raise Inapplicable("only a sum of Poisson latents, on which nothing else depends, can be observed")
    rates = [exp(derivative(linear, member.symbol, at)) for member, at in zip(members, events)]
    name, y, seen = "_".join(member.name for member in members), observed.value, observed.seen
    whole = named(f"{name}_total_rate", add(*map(total, events, rates)))
    ratio = named(f"{name}_ratio", where(seen, div(y, whole), 1))
    results = {f"{name}_log_peak": (), **{f"{member.name}_mode": member.event for member in members}}
    operands: list[Expr | Operand] = [y, seen, *[Operand(tuple(at), rate) for at, rate in zip(events, rates)]]
    vectors = tuple(bool(at) for at in events)
    peak, *modes = invoke("most_probable_split", operands, results, unit[::-1], infer=True, vectors=vectors)
    means = {
        m.symbol: define(f"{m.name}_mean", where(ref(SOFT), mul(rate, ratio), mode(*at, *unit[::-1])), (*unit, *at))
        for m, rate, at, mode in zip(members, rates, events, modes)
    }
    shares = {
        m.symbol: define(f"{m.name}_share", div(rate, whole), (*unit, *at))
        for m, rate, at in zip(members, rates, events)
    }
    put = substitution(means)

    def log_factorial(node: Expr) -> Expr:
        count = sub(node.args[0], 1) if is_apply(node, "lgamma") else ZERO
        if (symbol := symbol_of(count)) not in shares or symbol is None:
            return node
        at = dict(zip(unit, count.args))
        given_sum = apply("binomial_log_factorial", replace(y, at), shares[symbol](*count.args))
        return where(replace(seen, at), given_sum, apply("poisson_log_factorial", means[symbol](*count.args)))

    def expect(expr: Expr, places: Places) -> Expr:
        expr, parts = rewriting(log_factorial)(expr), []
        if degree(expr, symbols) > 2:
            raise Inapplicable("a term needs an expectation that a multinomial does not give")
        for symbol, at in zip(symbols, events):
            here = [places[index] for index in unit] + at
            variance = mul(means[symbol](*here), sub(1, mul(replace(seen, places), shares[symbol](*here))))
            other = [Index(index.dim) for index in at]
            second = replace(derivative(derivative(expr, symbol, at), symbol, other), dict(zip(other, at)))
            parts.append(total(at, mul(HALF, second, variance)))
        return add(put(expr), *parts)

    given = sub(mul(y, log(whole)), apply("lgamma", add(apply("abs", y), 1)))
    log_norm = add(
        substitute(linear, dict.fromkeys(symbols, lambda *at: ZERO)),
        where(ref(SOFT), where(seen, given, whole), peak(*unit[::-1])),
        mul(seen, log(in_support(y, "count"))),
    )
    conditional = Conditional(
        tuple(member.name for member in members),
        "split",
        "Multinomial",
        tuple(member.at(*at) for member, at in zip(members, events)),
        {"total": y, **{f"share of {m.name}": div(rate, whole) for m, rate in zip(members, rates)}},
        {f"mean of {m.name}": means[m.symbol](*unit, *at) for m, at in zip(members, events)},
    )
    return Step(log_norm, expect, conditional)
