"""Observations that say where the latents lie: `observed y = EXPR` and `observed x between LO and HI`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import reduce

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
from emdsl.derive.density.factors import Factors
from emdsl.derive.density.plates import Loops
from emdsl.derive.density.points import PointMass, mass_wins, none_applies, value_with
from emdsl.derive.density.preimage import Box, Interval, Preimage, exclusive_sets, same_value
from emdsl.derive.density.terms import Hidden, Inapplicable, SeenSum
from emdsl.language import model as tree
from emdsl.language.errors import ModelError
from emdsl.language.trees import named_parts, uses_in


def add_between(joint: Factors, statement: tree.Between) -> None:
    loops, scope = joint.scope(statement.loops)
    latent = joint.hidden[statement.name]
    low = joint.densities.bound(statement.low, scope, MINUS_INFINITY)
    high = joint.densities.bound(statement.high, scope, INFINITY)
    if latent.symbol.labels:
        value = ref(joint.translate.numbers(latent.symbol.labels), joint.translate.readers[latent.name](loops, None))
        joint.add_constraint(log(Interval(low, high).holds(value)), loops, latent.name)
        return
    _require_own_unit(latent, loops, statement.span)
    if latent.support == "count":
        low, high = neg(apply("floor", neg(low))), apply("floor", high)
    exact_or_unbounded = isinstance(statement.low, tree.Use) and _options(high) <= {INFINITY, *_options(low)}
    if points := joint.points.get(statement.name):
        inside = [PointMass(applies, Interval(low, high).holds(value)) for applies, value in points]
        beside = ONE if latent.support == "count" else mass_wins(points, low, apply("eq", low, high))
        joint.add_constraint(log(value_with(inside, beside)), loops, latent.name)
        low, high = where(none_applies(points), low, MINUS_INFINITY), where(none_applies(points), high, INFINITY)
    restrict(latent, low, high, exact_or_unbounded)


def _options(bound: Expr) -> set[Expr]:
    return set().union(*map(_options, bound.args[1:])) if is_apply(bound, "where") else {bound}


def restrict(latent: Hidden, low: Expr, high: Expr, exact_or_unbounded: bool = False) -> None:
    latent.exact_or_unbounded_above &= high == INFINITY or (exact_or_unbounded and latent.high == INFINITY)
    latent.exact_or_free = False
    latent.low, latent.high = apply("max", latent.low, low), apply("min", latent.high, high)


def _require_own_unit(latent: Hidden, loops: Loops, span: tree.Span) -> None:
    if latent.event or set(latent.unit) != set(loops):
        raise ModelError(
            span,
            f"this bounds '{latent.name}', which must then be a single number with the same loops as this statement",
            "Draw a scalar latent inside this loop, and observe that.",
        )


def add_equals(joint: Factors, statement: tree.Equals) -> None:
    loops, scope = joint.scope(statement.loops)
    own = [Index(dim) for dim in statement.value.shape]
    value = joint.translate(statement.value, scope, *own)
    observed = joint.translate.readers[statement.name]((*loops, *own), None)
    seen = joint.seen(statement.name, *loops, *own)
    continuous = {latent.symbol: latent for latent in joint.hidden.values() if not latent.finite}
    if any(latent.before in value.sources for latent in continuous.values()):
        raise ModelError(statement.span, "an observed function of a continuous latent cannot use its previous step")
    continuous = {symbol: latent for symbol, latent in continuous.items() if symbol in value.sources}
    if not continuous:
        same = delta(value, observed) if statement.value.labels else same_value(value, observed)
        joint.add_constraint(total(own, mul(seen, log(same))), loops, statement.name)
    elif (offset := _offset_of_poisson_sum(joint, value, continuous, loops)) is not None:
        joint.sums.append(SeenSum(tuple(continuous.values()), sub(observed, offset), seen, statement.span))
    elif not (len(continuous) > 1 and _solve_for_one(joint, statement, loops, value, observed, continuous)):
        for latent in continuous.values():
            _require_own_unit(latent, loops, statement.span)
        try:
            boxes = Preimage(continuous).boxes(value, observed)
        except Inapplicable as reason:
            names = ", ".join(latent.name for latent in continuous.values())
            raise ModelError(
                statement.span,
                f"cannot tell which values of {names} give '{statement.name}': {reason}",
                "Name the inner expression as a latent of its own, or bound each latent with 'between'.",
            ) from None
        _add_boxes(joint, statement, loops, boxes, seen, continuous)


def _offset_of_poisson_sum(joint: Factors, value: Expr, latents: dict[Symbol, Hidden], loops: Loops) -> Expr | None:
    """If `value` adds up several Poisson latents that nothing else uses: whatever else it adds."""
    members = list(latents.values())
    if (len(members) == 1 and not members[0].event) or degree(value, latents) != 1:
        return None
    for member in members:
        draw = joint.draw_of(member.name)
        if not draw or any(part.name != "Poisson" for part in named_parts(draw.distribution)) or member.restricted:
            return None
        if joint.uses_of(member.name) > 1 or set(member.unit) != set(loops):
            return None
        if derivative(value, member.symbol, member.event_indices()) != ONE:
            return None
    return substitute(value, dict.fromkeys(latents, lambda *at: ZERO))


def _solve_for_one(
    joint: Factors, statement: tree.Equals, loops: Loops, value: Expr, observed: Expr, latents: dict[Symbol, Hidden]
) -> bool:
    """Where `value` is linear in a latent, the other latents and the observation determine that one."""
    others = [s for s in joint.model.statements if s is not statement and not isinstance(s, tree.Draw)]
    taken = {use.name for use in uses_in(tuple(others))} | {s.name for s in others}
    for latent in sorted(reversed(latents.values()), key=lambda x: (x.low, x.high) != (MINUS_INFINITY, INFINITY)):
        if latent.name in taken or latent.event or latent.before or set(latent.unit) != set(loops):
            continue
        slope = derivative(value, latent.symbol, [])
        counts = [x.support == "count" for x in latents.values()]
        if degree(value, [latent.symbol]) != 1 or slope.has("latent"):
            continue
        if latent.support == "count" and not (all(counts) and apply("abs", slope) == ONE):
            continue
        solved = div(sub(observed, substitute(value, {latent.symbol: lambda *at: ZERO})), slope)
        rest = {symbol: other for symbol, other in latents.items() if other is not latent}
        if _keep_within(joint, solved, Interval(latent.low, latent.high), rest, loops, statement.name):
            if latent.support == "count":
                joint.add_constraint(log(apply("eq", observed, apply("floor", observed))), loops, statement.name)
            joint.determined.append((latent, solved))
            joint.add_constraint(neg(log(apply("abs", slope))), loops, statement.name)
            joint.refuse_gaps(statement.name, "it ties several latents together")
            return True
    return False


def _keep_within(
    joint: Factors, value: Expr, limits: Interval, latents: dict[Symbol, Hidden], loops: Loops, about: str
) -> bool:
    """Bound `latents` so that `value` stays within `limits`, if one box does that."""
    if (limits.low, limits.high) == (MINUS_INFINITY, INFINITY):
        return True
    try:
        boxes = Preimage(latents).solve(value, limits)
    except Inapplicable:
        return False
    if len(boxes) != 1 or any(x.event or set(x.unit) != set(loops) for x in latents.values()):
        return False
    for symbol, side in boxes[0].sides.items():
        restrict(latents[symbol], side.low, side.high)
    joint.add_constraint(log(boxes[0].valid), loops, about)
    return True


def _add_boxes(
    joint: Factors, statement: tree.Equals, loops: Loops, boxes: list[Box], seen: Expr, latents: dict[Symbol, Hidden]
) -> None:
    if not boxes:
        raise ModelError(statement.span, f"no value of the latents gives '{statement.name}'")
    if any(box.density for box in boxes):
        has_mass = _for_some_finite_value(joint, add(*[box.valid for box in boxes if not box.density]), loops)
        boxes = [dataclasses.replace(b, valid=mul(b.valid, apply("not", has_mass))) if b.density else b for b in boxes]
    sets = exclusive_sets(boxes)
    piece = joint.add_choice(f"{statement.name}#piece", loops, len(sets), statement.span)

    def chosen(name: str, read: Callable[[Box], Expr], otherwise: Expr, unseen: Expr) -> Expr:
        options = [reduce(lambda rest, box: where(box.valid, read(box), rest), members, otherwise) for members in sets]
        return named(name, where(seen, apply("select", piece, *options), unseen))

    def confine(latent: Hidden) -> None:
        whole = Interval(latent.low, latent.high)

        def side(box: Box) -> Interval:
            return box.sides.get(latent.symbol, whole)

        latent.exact_or_unbounded_above &= all(each.point or each.high == INFINITY for each in map(side, boxes))
        latent.exact_or_free = not latent.restricted and all(each.point or each == whole for each in map(side, boxes))
        latent.low = chosen(f"{latent.name}_low", lambda box: side(box).low, whole.low, whole.low)
        latent.high = chosen(f"{latent.name}_high", lambda box: side(box).high, whole.high, whole.high)

    for latent in latents.values():
        confine(latent)
    log_weight = chosen(f"{statement.name}_log_jacobian", lambda box: box.log_jacobian, log(ZERO), log(delta(piece, 0)))
    joint.add_constraint(log_weight, loops, statement.name)


def _for_some_finite_value(joint: Factors, condition: Expr, loops: Loops) -> Expr:
    values = {
        symbol: Index(symbol.labels)
        for latent in joint.hidden.values()
        for symbol in latent.symbols
        if symbol.labels and symbol in condition.sources
    }
    each = substitute(condition, {s: lambda *at, k=k: k for s, k in values.items()}, list(values.values()))
    return apply("lt", 0, total(values.values(), each))
