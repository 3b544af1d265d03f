"""Integrals and series in closed form, by SymPy.

No clock decides a result. SymPy is given only short products of simple factors, and only its table-driven methods
(Meijer G-functions, hypergeometric series), which end quickly. An answer is kept if it agrees with a numerical one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import sympy
from sympy.concrete.summations import eval_sum_hyper
from sympy.integrals.meijerint import meijerint_definite

from emdsl.algebra.build import INFINITY, ZERO
from emdsl.algebra.expr import Expr
from emdsl.algebra.sympy_bridge import Bridge, NoCounterpart

DIVERGENT = INFINITY
MOST_OPERATIONS = 30  # in the part of an integrand that holds the variable
MOST_SYMBOLS = 5
HIGHEST_RATIO_DEGREE = 2  # of successive terms of a series
HIGHEST_POWER = 12
CHECKED_TERMS = 200


def definite_integral(expr: Expr, variable: Expr, low: Expr, high: Expr) -> Expr | None:
    """The integral of a nonnegative `expr`: a formula that holds for all values of its other symbols, or DIVERGENT.

    None where SymPy has no quick answer, or one that holds only under further conditions.
    """
    return _evaluated(integral, expr, variable, low, high, "positive" if low == ZERO else "real")


def infinite_sum(expr: Expr, variable: Expr) -> Expr | None:
    """As `definite_integral`, for the sum over 0, 1, 2, ..."""
    return _evaluated(_series, expr, variable, ZERO, INFINITY, "nonnegative", "integer")


def _evaluated(
    method: Callable[..., sympy.Expr | None], expr: Expr, variable: Expr, low: Expr, high: Expr, *facts: str
) -> Expr | None:
    bridge = Bridge()
    x = bridge.symbol(variable, **dict.fromkeys(facts, True))
    try:
        body, *ends = (bridge.to_sympy(each, variable) for each in (expr, low, high))
        scale, kernel = _as_product(body, x).as_independent(x, as_Add=False)
        value = method(kernel, x, *ends, bridge.proportions())
        if value is None:
            return None
        return DIVERGENT if value is sympy.oo else bridge.from_sympy(sympy.powsimp(scale * value))
    except (NoCounterpart, NotImplementedError, sympy.PolynomialError):
        return None


def _as_product(body: sympy.Expr, x: sympy.Symbol) -> sympy.Expr:
    """Densities come as exp(a log x + b x + c); SymPy's tables want x^a exp(b x) exp(c)."""

    def factor(term: sympy.Expr) -> sympy.Expr:
        logs = [each for each in sympy.Mul.make_args(term) if isinstance(each, sympy.log)]
        return logs[0].args[0] ** (term / logs[0]) if len(logs) == 1 else sympy.exp(term)

    body = body.replace(
        sympy.loggamma, lambda z: sympy.log(sympy.gamma(z), evaluate=False) if z.has(x) else sympy.loggamma(z)
    )
    body = body.replace(sympy.exp, lambda z: sympy.Mul(*map(factor, sympy.Add.make_args(z))))
    return sympy.powsimp(body, combine="exp").replace(
        sympy.exp, lambda z: sympy.Mul(*map(sympy.exp, z.as_independent(x, as_Add=True)))
    )


def _is_short(kernel: sympy.Expr) -> bool:
    exponents = [each.exp for each in kernel.atoms(sympy.Pow) if each.exp.is_Rational]
    small = all(max(abs(each.p), each.q) <= HIGHEST_POWER for each in exponents)
    return small and sympy.count_ops(kernel) <= MOST_OPERATIONS and len(kernel.free_symbols) <= MOST_SYMBOLS


def _is_tabulated(kernel: sympy.Expr, x: sympy.Symbol) -> bool:
    """Whether it is a power of x times a G-function of low order or two: exp(a x^k) or (b + a x^k)^p."""
    degrees = []
    for base, exponent in (each.as_base_exp() for each in sympy.Mul.make_args(kernel) if each.has(x)):
        inner = exponent if base is sympy.E else base.as_independent(x, as_Add=True)[1]
        scale, degree = inner.as_coeff_exponent(x)
        if scale.has(x) or degree.has(x) or (base is not sympy.E and exponent.has(x)):
            return False
        degrees += [degree] * (base != x)
    return len(degrees) < 2 or (len(degrees) == 2 and abs(degrees[0] / degrees[1]) in (1, 2, sympy.S.Half))


def _centred(kernel: sympy.Expr, x: sympy.Symbol) -> sympy.Expr:
    """Move the origin to m, where x enters through x - m or through a normal kernel that peaks at m."""
    base, exponent = kernel.as_base_exp()
    if base is sympy.E and (quadratic := exponent.as_poly(x)) is not None and quadratic.degree() == 2:
        a, b, c = quadratic.all_coeffs()
        return sympy.exp(sympy.factor(a) * x**2) * sympy.exp(sympy.factor(c - b**2 / (4 * a)), evaluate=False)
    lines = [each for each in sympy.ordered(kernel.atoms(sympy.Add)) if each.diff(x) in (1, -1)]
    return kernel.subs(x, x - lines[0].subs(x, 0) * lines[0].diff(x)) if lines else kernel


@lru_cache(maxsize=256)
def integral(
    kernel: sympy.Expr, x: sympy.Symbol, low: sympy.Expr, high: sympy.Expr, proportions: frozenset[sympy.Symbol]
) -> sympy.Expr | None:
    if not _is_short(kernel):
        return None
    # Each range is brought to (0, oo), where the tables apply.
    t = sympy.Symbol("t", positive=True)
    if low.is_infinite and high.is_infinite:
        centred = _centred(kernel, x)
        pieces = [centred.subs(x, t), centred.subs(x, -t)]
    elif low.is_infinite or high.is_infinite:
        moved = kernel.subs(x, high - t if low.is_infinite else low + t)
        pieces = [moved.replace(sympy.exp, lambda z: sympy.exp(z if z.diff(t).has(t) else sympy.expand_mul(z)))]
    elif not kernel.has(x):
        return kernel * (high - low)
    else:
        share = kernel.subs(x, low + (high - low) * t / (1 + t)) * (high - low) / (1 + t) ** 2
        pieces = [share.replace(lambda z: z.is_Add and z.has(t) and z.is_rational_function(t), sympy.factor)]
    value = sympy.S.Zero
    for piece in pieces:
        scale, rest = _as_product(sympy.expand_power_base(piece), t).as_independent(t, as_Add=False)
        if (part := _over_half_line(rest, t, proportions)) is None:
            return None
        value += scale * part if part is not sympy.oo else part
    return value


@lru_cache(maxsize=256)
def _over_half_line(kernel: sympy.Expr, t: sympy.Symbol, proportions: frozenset[sympy.Symbol]) -> sympy.Expr | None:
    if not _is_tabulated(kernel, t):
        return None
    if _diverges(kernel, t):
        return sympy.oo
    found = meijerint_definite(kernel, t, 0, sympy.oo)
    if not found or not _always(found[1], proportions):
        return None
    value = sympy.gammasimp(sympy.unpolarify(found[0]))
    return value if _agrees(value, kernel, t, lambda f: sympy.Integral(f, (t, 0, sympy.oo)).evalf(6)) else None


def _diverges(kernel: sympy.Expr, t: sympy.Symbol) -> bool:
    """By comparison with 1 / t at either end, for a kernel that `_is_tabulated`."""
    for end in (1, -1):  # infinity, then 0
        order, rates = sympy.S.One, []
        for base, exponent in (each.as_base_exp() for each in sympy.Mul.make_args(kernel) if each.has(t)):
            inner = exponent if base is sympy.E else base.as_independent(t, as_Add=True)[1]
            rate, power = inner.as_coeff_exponent(t)
            if base is sympy.E:
                rates += [] if (end * power).is_negative else [rate]
            elif base == inner or (end * power).is_positive:
                order += power * exponent
            elif not (end * power).is_negative:
                order = sympy.nan
        if all(rate.is_positive for rate in rates) and (end * order).is_nonnegative:
            return True
    return False


@lru_cache(maxsize=256)
def _series(
    kernel: sympy.Expr, k: sympy.Symbol, low: sympy.Expr, high: sympy.Expr, proportions: frozenset[sympy.Symbol]
) -> sympy.Expr | None:
    # SymPy sees that q^k is geometric, but not that exp(c k) is.
    rates = [each.exp / k for each in sympy.ordered(kernel.atoms(sympy.exp)) if not (each.exp / k).has(k)]
    bases = {sympy.Symbol(f"q{place}", positive=True): sympy.exp(rate) for place, rate in enumerate(rates)}
    term = kernel.xreplace({base**k: q**k for q, base in bases.items()})
    ratio = sympy.hypersimp(term, k) if _is_short(term) else None
    if ratio is None or any(sympy.degree(side, k) > HIGHEST_RATIO_DEGREE for side in ratio.as_numer_denom()):
        return None
    growth = sympy.limit(ratio, k, sympy.oo).subs(bases)  # d'Alembert's test
    growth = sympy.expand_log(sympy.log(growth)) if growth.has(sympy.exp) else growth - 1
    if ratio == 1 or growth is sympy.oo or _always(growth > 0, proportions):
        return sympy.oo
    found = eval_sum_hyper(term, (k, low, high)) if _always(growth < 0, proportions) else None
    if found is None:
        return None
    value = sympy.gammasimp(found.args[0].expr if found.is_Piecewise else found).subs(bases)

    def partial_sum(term: sympy.Expr) -> sympy.Expr:
        return sum(map(sympy.lambdify(k, term.evalf(20), "mpmath"), range(CHECKED_TERMS)))

    return value if _agrees(value, kernel, k, partial_sum) else None


def _always(condition: sympy.Basic | bool, proportions: frozenset[sympy.Symbol]) -> bool:
    """Whether the signs of the symbols imply it. A proportion is written as 1 / (1 + odds)."""
    condition = sympy.S(condition).subs({p: 1 / (1 + p) for p in proportions}, simultaneous=True)
    return condition.replace(lambda z: z.is_Relational, lambda z: z.func(sympy.factor(z.lhs - z.rhs), 0)) is sympy.true


def _agrees(value: sympy.Expr, kernel: sympy.Expr, x: sympy.Symbol, numerically: Callable[..., sympy.Expr]) -> bool:
    """At one point, with every symbol between 0 and 1."""
    symbols = sympy.ordered(kernel.free_symbols - {x})
    point = {symbol: sympy.Rational(9 - place, 11) for place, symbol in enumerate(symbols)}
    exact, found = value.subs(point).evalf(), sympy.S(numerically(kernel.subs(point)))
    return bool(exact.is_Float and found.is_Float and abs(found - exact) < 1e-4 * abs(found))
