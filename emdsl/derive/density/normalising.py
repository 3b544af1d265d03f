"""A user's density, divided by its integral.

Integrals at trial values of the arguments tell whether that is 1 already; the density then stays as it was written.
Otherwise SymPy gives the integral where it can. Where not, a change of variable takes a location and a scale out of it.
What is left is a number, or the fitter takes it by quadrature.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import permutations
from typing import Literal

import numpy as np

from emdsl.algebra.build import INFINITY, ZERO, add, apply, const, exp, log, mul, sub, where, whole_number
from emdsl.algebra.expr import Const, Expr, Pow, is_apply, terms_of
from emdsl.algebra.ranges import Range
from emdsl.algebra.signs import is_nonnegative, is_unit
from emdsl.derive.density.densities import support_limits
from emdsl.derive.density.pieces import two_pieces, with_kink_as_abs
from emdsl.derive.density.standard_form import standard_form, terms_with
from emdsl.derive.density.trial_integrals import Unevaluable, evaluate, integrals
from emdsl.runtime.base.spec import Array

_TRIALS = 16
_CANDIDATES = 2000
_LEAST_SIZE, _SIZE_RATIO = 0.15, 25.0  # of trial values, whose logarithms are uniform
_TOLERANCE = 1e-7
_SAME_NUMBER = 1e-9


@dataclass(frozen=True)
class Argument:
    """What is known of an argument, or of a const, where the distribution is used."""

    formal: Expr
    range: Range
    whole: bool


@dataclass(frozen=True)
class Normalised:
    method: Literal["as written", "formula", "number", "quadrature", "divergent"]
    log_density: Expr  # for `quadrature`, still to be divided by the integral of exp(standard)
    positives: tuple[Expr, ...]  # the functions of the arguments that must be positive for it to exist
    standard: Expr = ZERO


def _positives(expr: Expr, x: Expr) -> Iterator[Expr]:
    is_root = isinstance(expr, Pow) and whole_number(expr.args[1]) is None
    if (
        (is_root or is_apply(expr, "log", "lgamma"))
        and expr.args[0].sources
        and x.sources.isdisjoint(expr.args[0].sources)
    ):
        yield expr.args[0]
    for arg in expr.args[:1] if is_apply(expr, "where", "select") else expr.args:
        yield from _positives(arg, x)


def _candidates(arguments: tuple[Argument, ...]) -> dict[Expr, Array]:
    draw, values = np.random.default_rng(0), {}
    for argument in arguments:
        (low, high), size = argument.range, _LEAST_SIZE * _SIZE_RATIO ** draw.random(_CANDIDATES)
        if math.isfinite(high - low):
            value = low + (high - low) * draw.uniform(0.1, 0.9, _CANDIDATES)
        elif math.isinf(low) and math.isinf(high):
            value = size * draw.choice([-1, 1], _CANDIDATES)
        else:
            value = low + size if math.isfinite(low) else high - size
        values[argument.formal] = np.ceil(3 * value) if argument.whole and low < high else value
    return values


def _allowed(positives: tuple[Expr, ...], values: Mapping[Expr, Array], count: int) -> Array:
    allowed = np.ones(count, bool)
    for each in positives:
        allowed &= evaluate(each, values) > 0
    return allowed


def _formula(kernel: Expr, x: Expr, support: str) -> Expr | None:
    from emdsl.algebra.integrals import definite_integral, infinite_sum

    if support == "count":
        return infinite_sum(exp(kernel), x)
    low, high = support_limits(support)
    if (pieces := two_pieces(kernel, x)) is None:
        return definite_integral(exp(kernel), x, low, high)
    knot, below, above = pieces
    masses = [definite_integral(exp(below), x, low, knot), definite_integral(exp(above), x, knot, high)]
    if None in masses or INFINITY in masses:
        return None if None in masses else INFINITY
    mass = add(*filter(None, masses))
    # Where the knot has left the support, one piece covers all of it.
    sides = [] if low != ZERO or is_nonnegative(knot) else [(apply("le", knot, low), above)]
    sides += [] if high == INFINITY or is_unit(knot) else [(apply("le", high, knot), below)]
    for beyond, piece in sides:
        if (whole := definite_integral(exp(piece), x, low, high)) is None or whole == INFINITY:
            return None
        mass = where(beyond, whole, mass)
    return mass


def _with_gamma_ratios(log_density: Expr) -> Expr:
    """lgamma(a + d) - lgamma(a) as one function, which keeps its digits where a shape `a` tends to infinity."""
    signed = [(sign, mul(sign, term)) for term in terms_of(log_density) for sign in (1, -1)]
    gammas = [(sign, term.args[0]) for sign, term in signed if is_apply(term, "lgamma")]
    for (sign, larger), (other, smaller) in permutations(gammas, 2):
        gap = sub(larger, smaller)
        is_step = gap.value > 0 if isinstance(gap, Const) else set(terms_of(smaller)) < set(terms_of(larger))
        if sign != other and is_step:
            ratio = sub(apply("log_rising", smaller, gap), sub(apply("lgamma", larger), apply("lgamma", smaller)))
            return _with_gamma_ratios(add(log_density, mul(sign, ratio)))
    return log_density


@lru_cache(maxsize=256)
def normalised(log_density: Expr, x: Expr, support: str, arguments: tuple[Argument, ...]) -> Normalised:
    found = _normalised(log_density, x, support, arguments)
    return replace(found, log_density=_with_gamma_ratios(found.log_density))


def _normalised(log_density: Expr, x: Expr, support: str, arguments: tuple[Argument, ...]) -> Normalised:
    log_density = with_kink_as_abs(log_density, x)
    positives = tuple(dict.fromkeys(_positives(log_density, x)))
    kernel = terms_with(log_density, x)
    standard, log_factor = standard_form(kernel, x, support, [argument.formal for argument in arguments])
    by_quadrature = Normalised("quadrature", sub(kernel, log_factor), positives, standard)
    try:
        with np.errstate(all="ignore"):
            candidates = _candidates(arguments)
            chosen = np.flatnonzero(_allowed(positives, candidates, _CANDIDATES))[:_TRIALS]
            trials = {formal: values[chosen] for formal, values in candidates.items()}

            def is_density(candidate: Normalised) -> bool:
                """Whether it integrates to 1 at each trial that it allows, and allows each at which it can."""
                found = integrals(candidate.log_density, x, support, trials, len(chosen))
                allowed = _allowed(candidate.positives, trials, len(chosen))
                known = allowed & ~np.isnan(found)
                fits = known.any() and (abs(found[known] - 1) < _TOLERANCE).all()
                return bool(fits) and not np.isfinite(masses[~allowed]).any()

            if not len(chosen):
                return by_quadrature
            masses = integrals(kernel, x, support, trials, len(chosen))
            if is_density(written := Normalised("as written", log_density, positives)):
                return written
            mass = _formula(kernel, x, support)
            if mass == INFINITY or (
                mass is None and np.isinf(masses).all() and not _may_converge(kernel, x, arguments, support)
            ):
                return Normalised("divergent", kernel, positives)
            if mass is not None:
                divided = sub(kernel, log(mass))
                more = tuple(dict.fromkeys((*positives, *_positives(divided, x))))
                if is_density(closed := Normalised("formula", divided, more)):
                    return closed
            left = integrals(standard, x, support, trials, len(chosen))
            if np.isfinite(left).all() and np.ptp(left) < _SAME_NUMBER * left.min():
                log_mass = add(log_factor, const(math.log(np.median(left))))
                return Normalised("number", sub(kernel, log_mass), positives)
    except Unevaluable:
        pass
    return by_quadrature


def _may_converge(kernel: Expr, x: Expr, arguments: tuple[Argument, ...], support: str) -> bool:
    """Whether it does for some arguments further out, as a high power of 1 / x does."""
    sizes = np.resize([1.0, 10.0, 0.1], 6 * _TRIALS)
    trials = {}
    for argument, values in zip(arguments, _candidates(arguments).values()):
        trials[argument.formal] = np.clip(values[: len(sizes)] * (1 if argument.whole else sizes), *argument.range)
    return not np.isinf(integrals(kernel, x, support, trials, len(sizes))).all()
