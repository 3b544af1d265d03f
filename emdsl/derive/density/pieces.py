"""A user's log density that is in two pieces, which meet at a knot."""

from __future__ import annotations

from emdsl.algebra.build import HALF, ONE, ZERO, add, apply, const, div, mul, neg, replace, sub
from emdsl.algebra.collect import collect
from emdsl.algebra.expr import Apply, Expr, walk
from emdsl.algebra.signs import is_nonnegative


def _line(expr: Expr, x: Expr) -> tuple[Expr, Expr] | None:
    """The intercept and the slope, if it is linear in `x`."""
    parts = {each.basis: each.coefficient for each in collect(expr, lambda node: node.sources.isdisjoint(x.sources))}
    return (parts.get(ONE, ZERO), parts.get(x, ZERO)) if set(parts) <= {ONE, x} else None


def _sides(fork: Apply) -> tuple[Expr, Expr, Expr]:
    """A gap, and the fork's values where that is negative and where it is positive."""
    first, last = fork.args[0], fork.args[-1]
    if fork.name == "abs":
        return first, neg(first), first
    values = {"max": (last, first), "min": (first, last)}.get(fork.name, (const(1), const(0)))
    return sub(first, last), *values


def two_pieces(log_density: Expr, x: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The knot, and the pieces below and above it."""
    forks = {node for node in walk(log_density) if isinstance(node, Apply) and not node.sources.isdisjoint(x.sources)}
    forks = {node for node in forks if node.name in ("lt", "le", "abs", "max", "min") and len(node.args) <= 2}
    if len(forks) != 1:
        return None
    gap, *values = _sides(fork := forks.pop())
    intercept, slope = _line(gap, x) or (ZERO, ZERO)
    if slope == ZERO or not (is_nonnegative(slope) or is_nonnegative(neg(slope))):
        return None
    below, above = (replace(log_density, {fork: value}) for value in values[:: 1 if is_nonnegative(slope) else -1])
    return neg(div(intercept, slope)), below, above


def with_kink_as_abs(log_density: Expr, x: Expr) -> Expr:
    """Pieces that meet, and differ by a line, as their mean and a multiple of `abs`, which the M-step can minorise."""
    if any(isinstance(node, Apply) and node.name == "abs" for node in walk(log_density)):
        return log_density
    knot, below, above = two_pieces(log_density, x) or (ZERO, ZERO, ZERO)
    _, bend = _line(sub(above, below), x) or (ZERO, ZERO)
    if bend == ZERO or _line(sub(sub(above, below), mul(bend, sub(x, knot))), x) != (ZERO, ZERO):
        return log_density
    return mul(HALF, add(above, below, mul(bend, apply("abs", sub(x, knot)))))
