"""The distributions: each is a support and a log density, and some also know the probability of an interval."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from emdsl.algebra.build import (
    HALF,
    INFINITY,
    MINUS_INFINITY,
    ONE,
    PI,
    ZERO,
    add,
    apply,
    const,
    delta,
    div,
    extent,
    log,
    mul,
    neg,
    power,
    square,
    sub,
    total,
    where,
)
from emdsl.algebra.calls import Element
from emdsl.algebra.expr import Apply, Const, Expr, Index
from emdsl.algebra.matrices import diagonal_of, inverse_and_logdet

LOG_TWO_PI = Apply("log", (mul(2, PI),))
FAR = const(10**50)  # stands for an infinite argument of a distribution function, whose slope there is then 0, not NaN


def lgamma(x: Expr) -> Expr:
    return apply("lgamma", x)


def _normal(x: Expr, mean: Expr, sd: Expr) -> Expr:
    return add(
        mul(Fraction(-1, 2), square(sub(x, mean)), power(sd, -2)), neg(log(sd)), mul(Fraction(-1, 2), LOG_TWO_PI)
    )


def _trials(successes: Expr, failures: Expr, p: Expr) -> Expr:
    return add(mul(successes, log(p)), mul(failures, log(sub(1, p))))


def _log_beta(a: Expr, b: Expr) -> Expr:
    if ONE in (a, b):
        return neg(log(mul(a, b)))
    return sub(add(lgamma(a), lgamma(b)), lgamma(add(a, b)))


def _gamma(x: Expr, shape: Expr, rate: Expr) -> Expr:
    return add(mul(shape, log(rate)), neg(lgamma(shape)), mul(sub(shape, 1), log(x)), neg(mul(rate, x)))


def _negative_binomial(x: Expr, size: Expr, mean: Expr) -> Expr:
    """No term grows in proportion to the size, so the digits last on its way to infinity. Likewise in Student's t."""
    ways = sub(apply("log_rising", size, x), lgamma(add(x, 1)))
    return add(ways, mul(x, sub(log(mean), log(size))), neg(mul(add(size, x), log(add(1, div(mean, size))))))


def _student(x: Expr, df: Expr, loc: Expr, scale: Expr) -> Expr:
    half = mul(HALF, add(df, 1))
    tail = mul(half, log(add(1, div(square(sub(x, loc)), mul(df, square(scale))))))
    return sub(apply("log_rising", mul(HALF, df), HALF), add(mul(HALF, log(mul(df, PI))), log(scale), tail))


def _weibull(x: Expr, shape: Expr, scale: Expr) -> Expr:
    return add(log(shape), neg(log(x)), mul(shape, log(div(x, scale))), neg(power(div(x, scale), shape)))


def _at_bound(function: Callable[[Expr], Expr], bound: Expr, beyond: Expr, sign: int) -> Expr:
    """`function(bound)`, or far out on one side where the bound is at `beyond`, the end of the support."""
    if isinstance(bound, Const):
        inside = apply("lt", mul(sign, bound), mul(sign, beyond)) if bound != beyond else ZERO
        return function(bound) if inside == ONE else mul(sign, FAR)
    inside = (
        apply("lt", bound, FAR) if sign > 0 else apply("lt", neg(FAR) if beyond == MINUS_INFINITY else beyond, bound)
    )
    return add(function(where(inside, bound, 1)), mul(sign, FAR, apply("not", inside)))


def _normal_mass(standard: Callable[[Expr], Expr], low: Expr, high: Expr, start: Expr) -> Expr:
    lower, upper = _at_bound(standard, low, start, -1), _at_bound(standard, high, INFINITY, 1)
    if upper == FAR or lower == neg(FAR):
        return apply("log_normal_cdf", neg(lower) if upper == FAR else upper)
    return apply("log_normal_interval", lower, upper)


def _hazard_mass(hazard: Callable[[Expr], Expr], low: Expr, high: Expr) -> Expr:
    """From the cumulative hazard."""
    before = hazard(apply("max", low, 0))
    if high == INFINITY:
        return neg(before)
    return sub(apply("log1mexp", sub(_at_bound(hazard, high, INFINITY, 1), before)), before)


def _laplace_mass(low: Expr, high: Expr, loc: Expr, scale: Expr) -> Expr:
    """Each side of `loc` is half an exponential. The distance to the interval stays outside the logarithm."""
    lower = _at_bound(lambda x: div(sub(x, loc), scale), low, MINUS_INFINITY, -1)
    upper = _at_bound(lambda x: div(sub(x, loc), scale), high, INFINITY, 1)
    (a, b), (c, d) = ([apply(side, end, 0) for end in (lower, upper)] for side in ("min", "max"))
    return add(b, neg(c), log(sub(1, mul(HALF, add(apply("exp", sub(a, b)), apply("exp", sub(c, d)))))))


@dataclass(frozen=True)
class Scalar:
    support: str
    log_density: Callable[..., Expr]  # of the value, then the arguments
    log_mass: Callable[..., Expr] | None = None  # of the two bounds, then the arguments
    limits: Callable[..., tuple[Expr, Expr]] | None = None  # where the arguments narrow the support


SCALARS = {
    "Bernoulli": Scalar("binary", lambda x, p: _trials(x, sub(1, x), p)),
    "Binomial": Scalar(
        "count", lambda x, n, p: add(apply("log_choose", n, x), _trials(x, sub(n, x), p)), limits=lambda n, p: (ZERO, n)
    ),
    "Poisson": Scalar("count", lambda x, rate: sub(mul(x, log(rate)), add(rate, lgamma(add(x, 1))))),
    "Geometric": Scalar(
        "count",
        lambda x, p: _trials(ONE, x, p),
        lambda low, high, p: _hazard_mass(lambda x: neg(mul(x, log(sub(1, p)))), low, add(high, 1)),
    ),
    "NegativeBinomial": Scalar("count", _negative_binomial),
    "Normal": Scalar(
        "real", _normal, lambda low, high, m, sd: _normal_mass(lambda x: div(sub(x, m), sd), low, high, MINUS_INFINITY)
    ),
    "LogNormal": Scalar(
        "positive",
        lambda x, m, sd: sub(_normal(log(x), m, sd), log(x)),
        lambda low, high, m, sd: _normal_mass(lambda x: div(sub(log(x), m), sd), low, high, ZERO),
    ),
    "Exponential": Scalar(
        "nonnegative",
        lambda x, rate: sub(log(rate), mul(rate, x)),
        lambda low, high, rate: _hazard_mass(lambda x: mul(rate, x), low, high),
    ),
    "Gamma": Scalar("positive", _gamma),
    "InverseGamma": Scalar("positive", lambda x, shape, scale: sub(_gamma(div(1, x), shape, scale), mul(2, log(x)))),
    "Weibull": Scalar(
        "positive",
        _weibull,
        lambda low, high, k, s: _hazard_mass(lambda x: x if x == ZERO else power(div(x, s), k), low, high),
    ),
    "Beta": Scalar(
        "open_unit",
        lambda x, a, b: add(_trials(sub(a, 1), sub(b, 1), x), neg(_log_beta(a, b))),
    ),
    "Uniform": Scalar(
        "real",
        lambda x, a, b: neg(log(sub(b, a))),
        lambda low, high, a, b: log(div(sub(apply("min", high, b), apply("max", low, a)), sub(b, a))),
        lambda a, b: (a, b),
    ),
    "StudentT": Scalar("real", _student),
    "Laplace": Scalar(
        "real", lambda x, loc, b: neg(add(log(mul(2, b)), div(apply("abs", sub(x, loc)), b))), _laplace_mass
    ),
    "VonMises": Scalar(
        "angle", lambda x, m, kappa: sub(mul(kappa, apply("cos", sub(x, m))), add(apply("log_i0", kappa), LOG_TWO_PI))
    ),
}


def categorical(x: Element, dims: tuple[str, ...], p: Element) -> Expr:
    return log(p(x()))


def multinomial(x: Element, dims: tuple[str, ...], p: Element) -> Expr:
    k = Index(dims[0])
    return add(lgamma(add(total([k], x(k)), 1)), total([k], sub(mul(x(k), log(p(k))), lgamma(add(x(k), 1)))))


def dirichlet(x: Element, dims: tuple[str, ...], alpha: Element) -> Expr:
    k = Index(dims[0])
    return add(lgamma(total([k], alpha(k))), total([k], sub(mul(sub(alpha(k), 1), log(x(k))), lgamma(alpha(k)))))


def independent_normals(x: Element, d: Index, mean: Element, cov: Element) -> Expr | None:
    """The log density of element `d` of a multivariate normal, if the covariance is diagonal by its form."""
    e = Index(d.dim)
    variance = diagonal_of(cov(d, e), d, e)
    return None if variance is None else _normal(x(d), mean(d), power(variance, HALF))


def multivariate_normal(x: Element, dims: tuple[str, ...], mean: Element, cov: Element) -> Expr:
    d, e = Index(dims[0]), Index(dims[0])
    if (element := independent_normals(x, d, mean, cov)) is not None:
        return total([d], element)
    inverse, logdet = inverse_and_logdet(cov(d, e), d, e)
    distance = total([d, e], mul(sub(x(d), mean(d)), inverse, sub(x(e), mean(e))))
    return mul(Fraction(-1, 2), add(distance, logdet, mul(extent(d.dim), LOG_TWO_PI)))


def inverse_wishart(x: Element, dims: tuple[str, ...], df: Element, scale: Element) -> Expr:
    d, e, size = Index(dims[0]), Index(dims[0]), extent(dims[0])
    inverse, logdet = inverse_and_logdet(x(d, e), d, e)
    spread = scale(d, e)
    spread = spread if d in spread.free else mul(spread, delta(d, e))
    gammas = total([d], lgamma(mul(HALF, sub(df(), apply("place", d)))))
    normaliser = add(mul(HALF, df(), size, log(2)), mul(Fraction(1, 4), size, sub(size, 1), log(PI)), gammas)
    kernel = add(mul(add(df(), size, 1), logdet), total([d, e], mul(spread, inverse)))
    return sub(mul(HALF, sub(mul(df(), inverse_and_logdet(spread, d, e)[1]), kernel)), normaliser)


def _cuts_around(x: Expr, count: Expr, eta: Expr, cuts: Element) -> tuple[Expr, Expr, Expr, Expr]:
    """The cuts below and above the category `x`, less eta, and whether each of them is absent."""
    below, above = (sub(cuts(apply("clamp", x, shift, count)), eta) for shift in (-1, 0))
    return below, above, delta(x, 0), apply("eq", apply("place", x), count)


def ordered_probit(x: Element, dims: tuple[str, ...], eta: Element, cuts: Element) -> Expr:
    below, above, lowest, highest = _cuts_around(x(), extent(dims[0]), eta(), cuts)
    return apply("log_normal_interval", sub(below, mul(FAR, lowest)), add(above, mul(FAR, highest)))


def ordered_logistic(x: Element, dims: tuple[str, ...], eta: Element, cuts: Element) -> Expr:
    below, above, lowest, highest = _cuts_around(x(), extent(dims[0]), eta(), cuts)
    return add(
        mul(apply("not", highest), log(apply("sigmoid", above))),
        mul(apply("not", lowest), log(apply("sigmoid", neg(below)))),
        apply("log1mexp", add(sub(above, below), mul(FAR, add(lowest, highest)))),
    )


# Those with an array for a value or an argument. `dims` are the value's own axes, or those of the last argument.
ARRAYS: dict[str, Callable[..., Expr]] = {
    "Categorical": categorical,
    "Multinomial": multinomial,
    "Dirichlet": dirichlet,
    "MvNormal": multivariate_normal,
    "InverseWishart": inverse_wishart,
    "OrderedProbit": ordered_probit,
    "OrderedLogistic": ordered_logistic,
}
RANKS = {"Multinomial": 1, "Dirichlet": 1, "MvNormal": 1, "InverseWishart": 2}


def support_limits(support: str) -> tuple[Expr, Expr]:
    if support in ("real", "angle"):
        return MINUS_INFINITY, INFINITY
    return ZERO, ONE if support in ("unit", "open_unit", "binary", "simplex") else INFINITY


def in_support(x: Expr, support: str) -> Expr:
    low, high = support_limits(support)
    compare = "lt" if support in ("positive", "open_unit") else "le"
    whole = apply("eq", x, apply("floor", x)) if support in ("count", "binary") else ONE
    return mul(apply(compare, low, x), apply(compare, x, high), whole)
