"""What each of the runtime's kernels computes, as a formula. One that has no entry here is a named function."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

import sympy

from emdsl.algebra import build
from emdsl.algebra.calls import operand_at
from emdsl.algebra.expr import Expr, Index, Output, Ref
from emdsl.algebra.moments import moments
from emdsl.algebra.sympy_bridge import normal_cdf
from emdsl.symbolic.conditions import where
from emdsl.symbolic.matrices import det, inverse


@dataclass(frozen=True)
class Result:
    """One element of one result of a call, and the ways to write its parts in SymPy."""

    node: Ref
    output: Output
    may_vanish: bool
    convert: Callable[[Expr], sympy.Expr]
    abbreviated: Callable[[str, Expr], sympy.Expr]
    as_matrix: Callable[[Expr, Index, Index], tuple[sympy.Expr, sympy.Lambda]]

    @property
    def at(self) -> tuple[Expr, ...]:
        return self.node.args[: len(self.output.core)]

    def first(self, *core: Expr) -> Expr:
        return operand_at(self.node, 0, core)

    def scalars(self) -> list[Expr]:
        return [operand_at(self.node, place, ()) for place in range(len(self.output.call.operands))]

    def named(self, *roles: str) -> list[sympy.Expr]:
        """The scalar operands, for a formula that repeats them."""
        stem = re.sub(r"^log_norm_|_(mean_log|mean|var|log_volume)$", "", self.output.name)
        return [self.abbreviated(f"{stem}_{role}", operand) for role, operand in zip(roles, self.scalars())]

    def total(self, function: Callable[[Expr], Expr] = build.add) -> Expr:
        core = self.axes()
        return build.total(core, function(self.first(*core)))

    def axes(self) -> list[Index]:
        return [Index(index.dim) for index in self.output.call.operands[0].core]

    def matrix(self) -> tuple[sympy.Expr, sympy.Lambda]:
        row, column = self.axes()
        return self.as_matrix(self.first(row, column), row, column)


def _log_sum_exp(result: Result) -> sympy.Expr:
    return sympy.log(result.convert(result.total(build.exp)))


def _log_softmax(result: Result) -> sympy.Expr:
    return result.convert(result.first(*result.at)) - _log_sum_exp(result)


def _finite_posterior(result: Result) -> sympy.Expr:
    if result.output.result == "log_norm":
        return _log_sum_exp(result)
    weight, whole = result.convert(build.exp(result.first(*result.at))), result.convert(result.total(build.exp))
    if not result.may_vanish:
        return weight / whole
    return where(sympy.Ne(whole, 0), weight / whole, 0)  # the value of an outer latent may be impossible


def _inverse_and_logdet(result: Result) -> sympy.Expr:
    if result.output.core:
        return inverse(*result.matrix(), *map(result.convert, result.at))
    return sympy.log(det(*result.matrix()))


def _normal(result: Result) -> sympy.Expr:
    if result.output.core:
        return _inverse_and_logdet(result)
    return (result.matrix()[0] * sympy.log(2 * sympy.pi) - _inverse_and_logdet(result)) / 2


def _scalar_normal(result: Result) -> sympy.Expr:
    variance = 1 / result.convert(result.first())
    return sympy.log(2 * sympy.pi * variance) / 2 if result.output.result == "log_volume" else variance


def _restricted(
    result: Result, low: sympy.Expr, high: sympy.Expr, **formulas: tuple[sympy.Expr, sympy.Expr]
) -> sympy.Expr:
    """Each formula is for an interval, then for equal bounds. An empty interval has no mass."""
    on_interval, at_point = formulas[result.output.result]
    empty = -sympy.oo if result.output.result.startswith("log_") else 0
    return where(low < high, on_interval, where(sympy.Eq(low, high) & (abs(low) < sympy.oo), at_point, empty))


def _truncated_normal(result: Result) -> sympy.Expr:
    """The moments are derivatives of the interval's probability by the centre."""
    centre, precision, low, high = result.named("centre", "precision", "low", "high")
    z = sympy.Dummy("z", real=True)

    def at_bound(order: int, bound: sympy.Expr) -> sympy.Expr:
        value = normal_cdf(z).diff(z, order).xreplace({z: (bound - centre) * sympy.sqrt(precision)})
        return where(sympy.Eq(abs(bound), sympy.oo), sympy.S.Zero, value) if order else value

    mass, slope, bend = (at_bound(order, high) - at_bound(order, low) for order in range(3))
    shift = -slope / mass
    return _restricted(
        result,
        low,
        high,
        mean=(centre + shift / sympy.sqrt(precision), low),
        variance=((1 + bend / mass - shift**2) / precision, 0),
        log_volume=(sympy.log(mass) + (sympy.log(2 * sympy.pi / precision) + shift**2) / 2, 0),
    )


def _gamma(result: Result) -> sympy.Expr:
    operands = result.scalars()
    if len(operands) == 2:
        return result.convert(moments("gamma", *operands)[result.output.result])
    shape, rate, low, high = result.named("shape", "rate", "low", "high")
    x = sympy.Dummy("x", positive=True)
    kernel = x ** (shape - 1) * sympy.exp(-rate * x)

    def mass(power: int) -> sympy.Expr:
        above = [sympy.uppergamma(shape + power, rate * bound, evaluate=False) for bound in (low, high)]
        return (above[0] - where(sympy.Eq(high, sympy.oo), sympy.S.Zero, above[1])) / rate ** (shape + power)

    return _restricted(
        result,
        low,
        high,
        mean=(mass(1) / mass(0), low),
        mean_log=(sympy.Integral(sympy.log(x) * kernel, (x, low, high)) / mass(0), sympy.log(low)),
        variance=(mass(2) / mass(0) - (mass(1) / mass(0)) ** 2, 0),
        log_norm=(sympy.log(mass(0)), sympy.log(kernel.xreplace({x: low}))),
    )


def _dirichlet(result: Result) -> sympy.Expr:
    """Each share is a beta against the rest."""
    whole = result.total()
    if not result.at:
        return result.convert(build.sub(result.total(lambda a: build.apply("lgamma", a)), build.apply("lgamma", whole)))
    own = result.first(*result.at)
    return result.convert(moments("beta", own, build.sub(whole, own))[result.output.result])


def _configurations(result: Result) -> sympy.Expr:
    """The digits of a joint value, in the base of the number of labels."""
    (values, length), (place, state) = map(result.convert, result.scalars()), map(result.convert, result.at)
    return sympy.Mod(sympy.floor(state / values ** (length - 1 - place)), values, evaluate=False)


FORMULAS: dict[str, Callable[[Result], sympy.Expr]] = {
    "": lambda result: result.convert(result.first()),
    "log_sum_exp": _log_sum_exp,
    "log_softmax": _log_softmax,
    "finite_posterior": _finite_posterior,
    "inverse": _inverse_and_logdet,
    "inverse_and_logdet": _inverse_and_logdet,
    "normal_posterior": _normal,
    "scalar_normal_posterior": _scalar_normal,
    "truncated_normal_posterior": _truncated_normal,
    "gamma_posterior": _gamma,
    "dirichlet_posterior": _dirichlet,
    "configurations": _configurations,
}
