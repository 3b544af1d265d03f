"""Take a latent vector apart where no term holds two of its elements, which are then independent given the rest.

So a bifactor model needs quadrature in two dimensions, however many specific factors it has.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial

from emdsl.algebra.build import ZERO, add, apply, delta, mul, opened, total
from emdsl.algebra.calls import operand_at
from emdsl.algebra.expr import Add, Const, Expr, Index, Mul, Output, Ref, Sum, factors_of, is_apply
from emdsl.derive.density.distributions import masked
from emdsl.derive.density.plates import Plates
from emdsl.derive.density.terms import Averaging, Hidden, Inapplicable, Step
from emdsl.derive.e_step.finite import Places

Rule = Callable[[Hidden, Expr, Expr], Step]


def _subscripts(expr: Expr, latent: Hidden) -> set[Expr]:
    """Where `expr` reads the first axis of the latent's event, inside calls too."""
    if latent.symbol not in expr.sources:
        return set()
    if isinstance(expr, Ref) and expr.array == latent.symbol:
        return {expr.args[len(latent.unit)]}
    if isinstance(expr, Sum):
        body = opened(expr)[1]
        # Under a factor that says that two subscripts are equal, either stands for both.
        equal = [factor.args for factor in factors_of(body) if is_apply(factor, "delta") or is_apply(factor, "eq")]
        outer = {a: b for pair in equal for a, b in (pair, pair[::-1]) if isinstance(b, Index) and b in expr.free}
        return {outer.get(each, each) for each in _subscripts(body, latent)}
    parts = list(expr.args)
    if isinstance(expr, Ref) and isinstance(expr.array, Output):
        operands = enumerate(expr.array.call.operands)
        parts += [operand_at(expr, place, [Index(i.dim) for i in operand.core]) for place, operand in operands]
    return set().union(*[_subscripts(part, latent) for part in parts])


def _by_element(
    expr: Expr, latent: Hidden, change: Callable[[Expr, Expr], Expr], other: Callable[[Expr], Expr]
) -> Expr:
    """Apply `change(part, subscript)` to the largest parts that hold one element each, in which `expr` is linear,
    and `other` to the summands that hold none.
    """
    found = list(_subscripts(expr, latent))
    if not found:
        return other(expr)
    if len(found) == 1 and set(found[0].free) <= set(expr.free) and not found[0].has("latent"):
        return change(expr, found[0])
    if isinstance(expr, Add):
        return add(*[_by_element(term, latent, change, other) for term in expr.args])
    if isinstance(expr, Sum):
        bound, body = opened(expr)
        return total(bound, _by_element(body, latent, change, other))
    if isinstance(expr, Mul) and sum(latent.symbol in factor.sources for factor in expr.args) == 1:
        return mul(*[_by_element(f, latent, change, other) if latent.symbol in f.sources else f for f in expr.args])
    raise Inapplicable("a term holds several of its elements")


def is_separable(latent: Hidden, joint: Expr) -> bool:
    if not latent.event or latent.finite or latent.restricted or latent.length or latent.support == "simplex":
        return False
    try:
        _by_element(joint, latent, lambda part, subscript: part, add)
    except Inapplicable:
        return False
    return True


def elementwise(rule: Rule, plates: Plates, latent: Hidden, joint: Expr, own: Expr) -> Step:
    """`rule`, with each axis along which the latent is separable made an axis of its unit."""
    if not is_separable(latent, joint):
        return rule(latent, joint, own)
    element = Index(latent.event[0])

    def is_shared(subscript: Expr) -> bool:
        """A label that all rows share is applied as a matrix of 0s and 1s, which `eq` keeps from being a look-up."""
        return not isinstance(subscript, Index | Const) and all(i.dim not in plates.order for i in subscript.free)

    def share(part: Expr, subscript: Expr) -> Expr:
        return masked(apply("eq", subscript, element) if is_shared(subscript) else delta(subscript, element), part)

    one = dataclasses.replace(latent, unit=(*latent.unit, element), event=latent.event[1:], prior_mean=None)
    step = elementwise(rule, plates, one, *[_by_element(each, latent, share, lambda _: ZERO) for each in (joint, own)])
    rest = _by_element(joint, latent, lambda part, subscript: ZERO, add)

    def lifted(expect: Averaging) -> Averaging:
        def of_part(places: Places, part: Expr, subscript: Expr) -> Expr:
            if not is_shared(subscript):
                return expect(part, {**places, element: subscript})
            each = Index(element.dim)
            return total([each], masked(apply("eq", subscript, each), expect(part, {**places, element: each})))

        return lambda expr, places: _by_element(expr, latent, partial(of_part, places), add)

    moment = step.moment and lifted(step.moment)
    log_normaliser, boundary = add(total([element], step.log_normaliser), rest), total([element], step.boundary)
    return Step(log_normaliser, lifted(step.expect), step.conditional, moment, boundary)
