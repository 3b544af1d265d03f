"""Prove that an expression is concave, by the rules of composition of disciplined convex programming."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import Flag, auto

from emdsl.algebra.build import ONE, neg, split_number, sub
from emdsl.algebra.expr import (
    Add,
    Apply,
    Const,
    Expr,
    Mul,
    Output,
    Pow,
    Ref,
    Sum,
    Symbol,
    call_of,
    factors_of,
    is_apply,
    walk,
)
from emdsl.algebra.signs import is_nonnegative


class Bend(Flag):
    UNKNOWN = 0
    CONVEX = auto()
    CONCAVE = auto()
    AFFINE = CONVEX | CONCAVE

    def negated(self) -> Bend:
        return {Bend.CONVEX: Bend.CONCAVE, Bend.CONCAVE: Bend.CONVEX}.get(self, self)


# Functions that keep this bend of their operands, since they have it themselves and never fall.
_RISING = {
    "exp": Bend.CONVEX,
    "softplus": Bend.CONVEX,
    "max": Bend.CONVEX,
    "log_sum_exp": Bend.CONVEX,
    "log": Bend.CONCAVE,
    "log1mexp": Bend.CONCAVE,
    "log_normal_cdf": Bend.CONCAVE,
    "min": Bend.CONCAVE,
}
_OF_AFFINE = {"abs": Bend.CONVEX, "log_normal_interval": Bend.CONCAVE, "log_softmax": Bend.CONCAVE}


def _common(bends: Iterable[Bend]) -> Bend:
    found = Bend.AFFINE
    for bend in bends:
        found &= bend
    return found


@dataclass(frozen=True)
class Convexity:
    """Jointly in `symbols`. `nonnegative` holds the forms of further expressions that are known to be at least 0."""

    symbols: frozenset[Symbol]
    nonnegative: Collection[int] = ()

    def is_concave(self, expr: Expr) -> bool:
        return Bend.CONCAVE in self.bend(expr)

    def bend(self, expr: Expr) -> Bend:
        if not self._varies(expr):
            return Bend.AFFINE
        if isinstance(expr, Add | Sum):
            return self._quadratic_form(expr) or _common(map(self.bend, expr.args))
        if isinstance(expr, Mul):
            varying = list(filter(self._varies, expr.args))
            inner = self.bend(varying[0]) if len(varying) == 1 else _common(map(self._log_bend, varying)) & Bend.CONVEX
            return self._scaled(inner, [factor for factor in expr.args if factor not in varying])
        if isinstance(expr, Pow):
            base, exponent = expr.args
            even = isinstance(exponent, Const) and exponent.value > 0 and exponent.value % 2 == 0
            return Bend.CONVEX if even and self.bend(base) is Bend.AFFINE else self._log_bend(expr) & Bend.CONVEX
        if isinstance(expr, Apply):
            if expr.name in ("where", "select") and not self._varies(expr.args[0]):
                return _common(map(self.bend, expr.args[1:]))
            if expr.name == "log" and (bend := self._log_bend(expr.args[0])):
                return bend
            if expr.name == "log1mexp" and self._log_bend(expr.args[0]) is Bend.AFFINE:  # of a Gumbel's distribution
                return Bend.CONCAVE
            return self._composed(expr.name, expr.args)
        assert isinstance(expr, Ref)
        if any(map(self._varies, expr.args)):
            return Bend.UNKNOWN
        if not isinstance(expr.array, Output):
            return Bend.AFFINE
        call = expr.array.call
        bodies = [operand.body for operand in call.operands]
        if call.function == "finite_posterior":
            return self._log_integral(bodies[0], call.operands[0].core[0]) if expr.array.place else Bend.UNKNOWN
        return self._composed(call.function, bodies) if call.function else self.bend(bodies[0])

    def _varies(self, expr: Expr) -> bool:
        return not expr.sources.isdisjoint(self.symbols)

    def _is_nonnegative(self, expr: Expr) -> bool:
        if is_nonnegative(expr) or expr.form in self.nonnegative:
            return True
        return isinstance(expr, Add | Mul | Sum) and all(map(self._is_nonnegative, expr.args))

    def _scaled(self, bend: Bend, factors: Iterable[Expr]) -> Bend:
        for factor in factors:
            if bend is not Bend.AFFINE and not self._is_nonnegative(factor):
                bend = bend.negated() if self._is_nonnegative(neg(factor)) else Bend.UNKNOWN
        return bend

    def _composed(self, function: str, operands: Iterable[Expr]) -> Bend:
        inner = _common(map(self.bend, operands))
        if function in _OF_AFFINE and inner is Bend.AFFINE:
            return _OF_AFFINE[function]
        return inner & _RISING.get(function, Bend.UNKNOWN)

    def _log_bend(self, expr: Expr) -> Bend:
        """Of its logarithm. Unknown unless it is surely at least 0."""
        if not self._varies(expr):
            return Bend.AFFINE if self._is_nonnegative(expr) else Bend.UNKNOWN
        if is_apply(expr, "exp"):
            return self.bend(expr.args[0])
        if isinstance(expr, Pow) and not self._varies(expr.args[1]):
            return self._scaled(self._log_bend(expr.args[0]), factors_of(expr.args[1]))
        if isinstance(expr, Mul):
            return _common(map(self._log_bend, expr.args))
        if is_apply(rest := sub(ONE, expr), "exp") and self._log_bend(neg(rest.args[0])) is Bend.AFFINE:
            return Bend.CONCAVE  # a Gumbel's distribution function
        return _common(map(self._log_bend, expr.args)) & Bend.CONVEX if isinstance(expr, Add | Sum) else Bend.UNKNOWN

    def _quadratic_form(self, expr: Expr) -> Bend:
        """Convex if it is x' P x, where x is affine and P is the inverse of a covariance."""
        if not isinstance(expr, Sum) or len(expr.bound) != 2 or split_number(expr.args[0])[0] != 1:
            return Bend.UNKNOWN
        sides = [factor for factor in factors_of(expr.args[0]) if self._varies(factor)]
        rest = [factor for factor in factors_of(expr.args[0]) if factor not in sides]
        if len(sides) != 2 or len(rest) != 1 or self.bend(sides[0]) is not Bend.AFFINE:
            return Bend.UNKNOWN
        (matrix,), (left, right) = rest, sides
        output = matrix.array if isinstance(matrix, Ref) else None
        is_precision = isinstance(output, Output) and output.is_symmetric and {*matrix.args[:2]} == {*expr.bound}
        differing = [{*pair} for pair in zip(left.free, right.free) if pair[0] is not pair[1]]
        return (
            Bend.CONVEX if is_precision and left.form == right.form and differing == [{*expr.bound}] else Bend.UNKNOWN
        )

    def _log_integral(self, log_joint: Expr, node: Expr) -> Bend:
        """Prékopa's theorem: a log-concave density stays so when some of its variables are integrated out."""
        for part in walk(log_joint):
            if (call := call_of(part)) and call.integrand and node in part.args:
                integrand, *limits = (operand.body for operand in call.operands)
                if dict(call.options).get("concave") and not any(map(self._varies, limits)):
                    return replace(self, symbols=self.symbols | {call.integrand}).bend(integrand) & Bend.CONCAVE
        return Bend.UNKNOWN
