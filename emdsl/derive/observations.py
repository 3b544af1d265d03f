"""Observations that say where the latents lie: `observed y = EXPR` and `observed x between LO and HI`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING

from emdsl.algebra.build import (
    INFINITY,
    MINUS_INFINITY,
    ONE,
    ZERO,
    add,
    apply,
    delta,
    div,
    log,
    mul,
    neg,
    ref,
    sub,
    total,
    where,
)
from emdsl.algebra.calculus import degree, derivative
from emdsl.algebra.calls import named, substitute
from emdsl.algebra.expr import Expr, Index, Symbol, is_apply
from emdsl.derive.plates import Loops
from emdsl.derive.preimage import Box, Interval, Preimage, exclusive_sets
from emdsl.derive.terms import Hidden, Inapplicable, SeenSum, Term
from emdsl.language import model as tree
from emdsl.language.errors import ModelError

if TYPE_CHECKING:
    from emdsl.derive.joint import Joint


def add_between(joint: Joint, statement: tree.Between) -> None:
    loops, scope = joint.scope(statement.loops)
    latent = joint.hidden[statement.name]
    low = joint.densities.bound(statement.low, scope, MINUS_INFINITY)
    high = joint.densities.bound(statement.high, scope, INFINITY)
    if latent.symbol.labels:
        value = ref(joint.translate.numbers(latent.symbol.labels), joint.translate.readers[latent.name](loops, None))
        joint.terms.append(Term(log(Interval(low, high).holds(value)), loops, latent.name, complete=False))
        return
    _require_own_unit(latent, loops, statement.span)
    if latent.support == "count":
        low, high = neg(apply("floor", neg(low))), apply("floor", high)
    restrict(latent, low, high, isinstance(statement.low, tree.Use) and _options(high) <= {INFINITY, *_options(low)})


def _options(bound: Expr) -> set[Expr]:
    return set().union(*map(_options, bound.args[1:])) if is_apply(bound, "where") else {bound}


def restrict(latent: Hidden, low: Expr, high: Expr, exact_or_unbounded: bool = False) -> None:
    latent.exact_or_unbounded_above &= high == INFINITY or (exact_or_unbounded and latent.high == INFINITY)
    latent.low, latent.high = apply("max", latent.low, low), apply("min", latent.high, high)


def _require_own_unit(latent: Hidden, loops: Loops, span: tree.Span) -> None:
    if latent.event or set(latent.unit) != set(loops):
        raise ModelError(
            span,
            f"this bounds '{latent.name}', which must then be a single number with the same loops as this statement",
            "Draw a scalar latent inside this loop, and observe that.",
        )


def add_equals(joint: Joint, statement: tree.Equals) -> None:
    loops, scope = joint.scope(statement.loops)
    own = [Index(dim) for dim in statement.value.shape]
    value = joint.translate(statement.value, scope, *own)
    observed = ref(joint.translate.symbols[statement.name], *loops, *own)
    seen = joint.seen(statement.name, *loops, *own)
    continuous = {latent.symbol: latent for latent in joint.hidden.values() if not latent.finite}
    if any(latent.before in value.sources for latent in continuous.values()):
        raise ModelError(statement.span, "an observed function of a continuous latent cannot use its previous step")
    continuous = {symbol: latent for symbol, latent in continuous.items() if symbol in value.sources}
    if not continuous:
        same = delta(value, observed) if statement.value.labels else apply("close", value, observed)
        joint.terms.append(Term(total(own, mul(seen, log(same))), loops, statement.name, complete=False))
    elif (offset := _offset_of_count_sum(value, continuous, loops)) is not None:
        joint.sums.append(SeenSum(tuple(continuous.values()), sub(observed, offset), seen, statement.span))
    elif not (len(continuous) > 1 and _solve_for_one(joint, statement, loops, value, observed, continuous)):
        for latent in continuous.values():
            _require_own_unit(latent, loops, statement.span)
        try:
            boxes = Preimage(continuous).boxes(value, observed)
        except Inapplicable as reason:
            raise ModelError(
                statement.span,
                f"cannot tell which values of {', '.join(x.name for x in continuous.values())} give '{statement.name}': {reason}",
                "Name the inner expression as a latent of its own, or bound each latent with 'between'.",
            ) from None
        _add_boxes(joint, statement, loops, boxes, seen, continuous)


def _offset_of_count_sum(value: Expr, latents: dict[Symbol, Hidden], loops: Loops) -> Expr | None:
    """If `value` adds up several count latents: whatever else it adds."""
    members = list(latents.values())
    if len(members) == 1 and not members[0].event:
        return None
    if any(x.support != "count" or set(x.unit) != set(loops) or x.restricted for x in members):
        return None
    if degree(value, latents) != 1 or any(derivative(value, x.symbol, x.event_indices()) != ONE for x in members):
        return None
    return substitute(value, dict.fromkeys(latents, lambda *at: ZERO))


def _solve_for_one(
    joint: Joint, statement: tree.Equals, loops: Loops, value: Expr, observed: Expr, latents: dict[Symbol, Hidden]
) -> bool:
    """Where `value` is linear in a latent that may be any number, the others and the observation determine it."""
    for symbol, latent in reversed(latents.items()):
        unbound = latent.support == "real" and not (latent.restricted or latent.event or latent.before)
        if unbound and set(latent.unit) == set(loops) and degree(value, [symbol]) == 1:
            slope = derivative(value, symbol, [])
            if not slope.has("latent"):
                rest = substitute(value, {symbol: lambda *at: ZERO})
                joint.determined.append((latent, div(sub(observed, rest), slope)))
                joint.terms.append(Term(neg(log(apply("abs", slope))), loops, statement.name, complete=False))
                joint.refuse_gaps(statement.name, "it ties several continuous latents together")
                return True
    return False


def _add_boxes(
    joint: Joint, statement: tree.Equals, loops: Loops, boxes: list[Box], seen: Expr, latents: dict[Symbol, Hidden]
) -> None:
    if not boxes:
        raise ModelError(statement.span, f"no value of the latents gives '{statement.name}'")
    if any(box.density for box in boxes):
        has_mass = _for_some_finite_value(joint, add(*[box.valid for box in boxes if not box.density]), loops)
        boxes = [dataclasses.replace(b, valid=mul(b.valid, apply("not", has_mass))) if b.density else b for b in boxes]
    sets = exclusive_sets(boxes)
    piece: Expr = ZERO
    if len(sets) > 1:
        name = f"{statement.name}#piece"
        symbol = Symbol(name, "latent", tuple(index.dim for index in loops), labels=f"#{len(sets)}")
        joint.hidden[name] = Hidden(name, symbol, loops, (), "label", statement.span)
        piece = joint.hidden[name].at()

    def chosen(name: str, read: Callable[[Box], Expr], otherwise: Expr, unseen: Expr) -> Expr:
        options = [reduce(lambda rest, box: where(box.valid, read(box), rest), members, otherwise) for members in sets]
        return named(name, where(seen, apply("select", piece, *options), unseen))

    for symbol, latent in latents.items():
        whole = Interval(latent.low, latent.high)
        sides = [box.sides.get(symbol, whole) for box in boxes]
        latent.exact_or_unbounded_above &= all(side.point or side.high == INFINITY for side in sides)
        latent.low = chosen(
            f"{latent.name}_low", lambda b, s=symbol, w=whole: b.sides.get(s, w).low, whole.low, whole.low
        )  # type: ignore[misc]
        latent.high = chosen(
            f"{latent.name}_high", lambda b, s=symbol, w=whole: b.sides.get(s, w).high, whole.high, whole.high
        )  # type: ignore[misc]
    log_weight = chosen(f"{statement.name}_log_jacobian", lambda box: box.log_jacobian, log(ZERO), log(delta(piece, 0)))
    joint.terms.append(Term(log_weight, loops, statement.name, complete=False))


def _for_some_finite_value(joint: Joint, condition: Expr, loops: Loops) -> Expr:
    values = {
        symbol: Index(symbol.labels)
        for latent in joint.hidden.values()
        for symbol in latent.symbols
        if symbol.labels and symbol in condition.sources
    }
    each = substitute(condition, {s: lambda *at, k=k: k for s, k in values.items()}, list(values.values()))
    return apply("lt", 0, total(values.values(), each))
