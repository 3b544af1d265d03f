"""A change of variable that takes a location and a scale out of a density's integral.

The integral then holds fewer arguments, so a regression needs one integral rather than one for each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from emdsl.algebra.build import ONE, ZERO, add, apply, log, mul, power, replace, sub
from emdsl.algebra.calls import rewriting
from emdsl.algebra.collect import common_factor, divided
from emdsl.algebra.expr import Apply, Expr, Pow, is_apply, terms_of
from emdsl.algebra.signs import is_nonnegative

_POWERS = (1, -1, Fraction(1, 2), Fraction(-1, 2))  # a scale, a rate, a variance and a precision


def terms_with(expr: Expr, x: Expr) -> Expr:
    return add(*[term for term in terms_of(expr) if not term.sources.isdisjoint(x.sources)])


def _with_factors_outside(expr: Expr, x: Expr) -> Expr:
    """Comparisons as signs of differences; and positive factors taken out of those, of `abs` and of powers."""

    def is_scale(factor: Expr) -> bool:
        return bool(factor.sources) and factor.sources.isdisjoint(x.sources) and is_nonnegative(factor)

    def tidied(node: Expr) -> Expr:
        compares = is_apply(node, "lt", "le")
        if node.sources.isdisjoint(x.sources) or not (compares or is_apply(node, "abs") or isinstance(node, Pow)):
            return node
        inner = sub(*node.args) if compares else node.args[0]
        scale = common_factor([inner], is_scale)
        rest = inner if scale == ONE else divided(inner, scale)
        if not isinstance(node, Apply):
            return mul(power(scale, node.args[1]), power(rest, node.args[1]))
        return apply(node.name, rest, ZERO) if compares else mul(scale, apply("abs", rest))

    return rewriting(tidied)(expr)


def standard_form(kernel: Expr, x: Expr, support: str, arguments: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Another kernel, and the log of the factor by which the integral of exp(`kernel`) exceeds that of it."""
    changes = [(add(x, each), ONE) for each in arguments if support == "real"]
    if support in ("real", "positive"):
        scales = [power(each, exponent) for each in arguments if is_nonnegative(each) for exponent in _POWERS]
        changes += [(mul(scale, x), scale) for scale in scales]
    log_factor = ZERO
    for value, slope in changes:
        changed = _with_factors_outside(replace(kernel, {x: value}), x)
        if (simpler := terms_with(changed, x)).sources < kernel.sources:
            kernel, log_factor = simpler, add(log_factor, log(slope), sub(changed, simpler))
    return kernel, log_factor
