"""Leibniz's rule, where the edge of an argument's domain cuts through a latent's range and moves with the parameters.

The density of `u` jumps at such a wall, as it does at `u = -a` in `Poisson(a + u[i])`. Q gains the height of the jump
times the distance that the wall moves, so that its gradient is that of the log-likelihood.
"""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction

from emdsl.algebra.build import (
    ONE,
    ZERO,
    add,
    apply,
    const,
    div,
    exp,
    mul,
    neg,
    opened,
    power,
    replace,
    split_number,
    sub,
    total,
    where,
)
from emdsl.algebra.calculus import derivative
from emdsl.algebra.calls import named
from emdsl.algebra.expr import Add, Expr, Sum, Symbol, factors_of, symbol_of, walk
from emdsl.algebra.spikes import guarded_slack, summed_out
from emdsl.derive.density.terms import Hidden
from emdsl.runtime.base.spec import IMPOSSIBLE

Change = Callable[[Expr], Expr]
_LARGEST_LOG_DENSITY = 200


def outside(slack: Expr) -> Expr:
    return apply("not", apply("le", 0, slack))


def over_walls(expr: Expr, latent: Symbol, of_slack: Change) -> Expr:
    """The sum of a function of the slack, over the guards in `expr` that hold both the latent and a parameter."""
    if latent not in expr.sources or not expr.has("old"):
        return ZERO
    number, rest = split_number(expr)
    varying = [factor for factor in factors_of(rest) if latent in factor.sources]
    if len(varying) > 1:
        return ZERO
    (part,), others = varying, [factor for factor in factors_of(rest) if factor not in varying]
    if number <= IMPOSSIBLE and (slack := guarded_slack(part)) and slack.has("old"):
        return mul(*others, of_slack(slack))
    if isinstance(part, Sum):
        bound, body = opened(part)
        return mul(*others, total(bound, over_walls(mul(const(number), body), latent, of_slack)))
    if isinstance(part, Add):
        return mul(*others, add(*[over_walls(mul(const(number), term), latent, of_slack) for term in part.args]))
    if states := summed_out(part):
        return mul(*others, total(states[0], over_walls(states[1], latent, of_slack)))
    return ZERO


def boundary_term(joint: Expr, log_norm: Expr, hidden: Hidden, before: Change, after: Change, as_new: Change) -> Expr:
    """For one point of a wall. `before` and `after` put the latent just on either side of it.

    For a vector, the shift is in multiples of the gap between those two.
    """
    latent, event = hidden.symbol, hidden.event_indices()
    gap = sub(after(hidden.at(*event)), before(hidden.at(*event))) if event else ONE

    def crossed(slack: Expr) -> Expr:
        return apply("abs", sub(before(outside(slack)), after(outside(slack))))

    def rate(slack: Expr) -> Expr:
        own = {
            index: at for node in walk(slack) if symbol_of(node) == latent for index, at in zip(hidden.unit, node.args)
        }
        slope = total(event, mul(before(derivative(slack, latent, event)), replace(gap, own)))
        return where(crossed(slack), neg(power(slope, -1)), 0)

    def density(put: Change, side: str) -> Expr:
        height = named(f"{latent.name}_log_density_{side}", sub(put(joint), log_norm))
        # Outside a domain it may be NaN, and on a piece of the range that has no mass it may be anything.
        return where(apply("lt", apply("abs", height), _LARGEST_LOG_DENSITY), exp(height), 0)

    rows = apply("max", over_walls(joint, latent, crossed), Fraction(1, 10**9))  # that share the wall
    jump = named(f"{latent.name}_jump", div(sub(density(before, "before"), density(after, "after")), rows))
    shift = over_walls(
        joint, latent, lambda slack: mul(named(f"{latent.name}_rate", rate(slack)), before(as_new(slack)))
    )
    return mul(jump, shift)
