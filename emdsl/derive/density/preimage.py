"""Which values of the latents give an observed value: a union of boxes, each made of points and intervals."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from emdsl.algebra.build import (
    HALF,
    INFINITY,
    MINUS_INFINITY,
    ONE,
    ZERO,
    add,
    apply,
    const,
    delta,
    div,
    exp,
    log,
    mul,
    neg,
    power,
    replace,
    split_number,
    sub,
    where,
    whole_number,
)
from emdsl.algebra.expr import Add, Apply, Const, Expr, Mul, Pow, Symbol, is_apply, symbol_of, walk
from emdsl.algebra.signs import is_nonnegative
from emdsl.derive.density.densities import in_support
from emdsl.derive.density.terms import Hidden, Inapplicable

MOST_BOXES = 200


def same_value(a: Expr, b: Expr) -> Expr:
    """Computed numbers are compared to rounding, so that 0.1 * 3 is the 0.3 of a file."""
    exact = [
        whole_number(side) is not None or bool((s := symbol_of(side)) and s.role in ("data", "numbers"))
        for side in (a, b)
    ]
    return apply("eq" if all(exact) else "close", a, b)


@dataclass(frozen=True)
class Interval:
    low: Expr
    high: Expr
    open_low: bool = False
    open_high: bool = False

    @property
    def point(self) -> bool:
        return self.low == self.high

    def holds(self, x: Expr) -> Expr:
        if self.point:
            return same_value(x, self.low)
        return mul(
            apply("lt" if self.open_low else "le", self.low, x), apply("lt" if self.open_high else "le", x, self.high)
        )

    def rising(self, function: Callable[[Expr], Expr]) -> Interval:
        return Interval(function(self.low), function(self.high), self.open_low, self.open_high)

    def negated(self) -> Interval:
        return Interval(neg(self.high), neg(self.low), self.open_high, self.open_low)


@dataclass(frozen=True)
class Box:
    valid: Expr = ONE  # 1 where it gives the observed value
    sides: dict[Symbol, Interval] = field(default_factory=dict)
    log_jacobian: Expr = ZERO
    density: bool = False  # it has a point side, so it contributes a density rather than a probability
    facts: dict[Expr, Expr] = field(default_factory=dict)  # what it takes for granted, to tell boxes apart

    def excludes(self, other: Box) -> bool:
        differ = any(other.facts.get(fact, value) != value for fact, value in self.facts.items())
        return differ or self.density != other.density


def _both(first: Box, second: Box) -> Box:
    valid, sides = mul(first.valid, second.valid), dict(first.sides)
    for symbol, side in second.sides.items():
        other = sides.setdefault(symbol, side)
        if other is not side and (side.point or other.point):
            point, rest = (side, other) if side.point else (other, side)
            sides[symbol], valid = point, mul(valid, rest.holds(point.low))
        elif other is not side:
            sides[symbol] = Interval(apply("max", side.low, other.low), apply("min", side.high, other.high))
            valid = ZERO if sides[symbol].point and symbol.sign == "any" else valid
    jacobian = add(first.log_jacobian, second.log_jacobian)
    return Box(valid, sides, jacobian, first.density or second.density, first.facts | second.facts)


def _crossed(first: list[Box], second: list[Box]) -> list[Box]:
    if len(first) * len(second) > MOST_BOXES:
        raise Inapplicable(f"it has more than {MOST_BOXES} pieces")
    return [box for box in (_both(a, b) for a in first for b in second) if box.valid != ZERO]


def branches_of(fork: Apply) -> tuple[Expr, tuple[Expr, Expr]]:
    """What decides a comparison or a kink by its sign, and the fork's values where that is negative and positive."""
    a, b = fork.args if fork.name != "abs" else (fork.args[0], ZERO)
    return sub(a, b), {"abs": (neg(a), a), "min": (a, b), "max": (b, a), "eq": (ZERO, ZERO)}.get(fork.name, (ONE, ZERO))


def _whole_ends(target: Interval) -> tuple[Expr, Expr]:
    """The least and greatest whole number in an interval."""
    low = add(apply("floor", target.low), 1) if target.open_low else _ceiling(target.low)
    return low, sub(_ceiling(target.high), 1) if target.open_high else apply("floor", target.high)


def _ceiling(x: Expr) -> Expr:
    return neg(apply("floor", neg(x)))


class Preimage:
    def __init__(self, latents: Mapping[Symbol, Hidden]) -> None:
        self.latents = latents  # those that are not finite

    def varies(self, expr: Expr) -> bool:
        return not expr.sources.isdisjoint(self.latents)

    def boxes(self, expr: Expr, value: Expr) -> list[Box]:
        found = []
        for box in self.solve(expr, Interval(value, value)):
            known = {value: box.facts[value]} if value in box.facts else {}
            valid, sides = mul(replace(box.valid, known), *map(partial(same_value, value), known.values())), {}
            for symbol, side in box.sides.items():
                latent, side = self.latents[symbol], side.rising(partial(replace, changes=known))
                if side.point:
                    inside = mul(
                        in_support(side.low, latent.support), Interval(latent.low, latent.high).holds(side.low)
                    )
                else:
                    side = Interval(apply("max", side.low, latent.low), apply("min", side.high, latent.high))
                    inside = apply("le" if latent.support == "count" else "lt", side.low, side.high)
                valid, sides[symbol] = mul(valid, inside), side
            if valid != ZERO:
                found.append(dataclasses.replace(box, valid=valid, sides=sides))
        return found

    def solve(self, expr: Expr, target: Interval) -> list[Box]:
        if not self.varies(expr):
            scale, seen = split_number(target.low)
            facts = {seen: div(expr, Const(scale))} if target.point and isinstance(expr, Const) and scale else {}
            return _crossed([Box()], [Box(target.holds(expr), facts=facts)])
        if (symbol := symbol_of(expr)) in self.latents and symbol:
            return [self._side(symbol, target)]
        if is_apply(expr, "min", "max"):
            a, b = expr.args
            boxes = (
                self._least(a, b, target) if is_apply(expr, "min") else self._least(neg(a), neg(b), target.negated())
            )
            if boxes is not None:
                return boxes
        return self._by_cases(expr, target) if self._fork(expr) else self._invert(expr, target)

    def _side(self, symbol: Symbol, target: Interval) -> Box:
        if self.latents[symbol].support != "count":
            return Box(sides={symbol: target}, density=target.point)
        if target.point:
            return Box(sides={symbol: target})
        return Box(sides={symbol: Interval(*_whole_ends(target))})

    def _least(self, a: Expr, b: Expr, target: Interval) -> list[Box] | None:
        """min(a, b) is y where one of them is y and the other is no less."""
        if target.point:
            at_least, above = Interval(target.low, INFINITY), Interval(target.low, INFINITY, True)
            first = _crossed(self.solve(a, target), self.solve(b, at_least))
            return first + _crossed(self.solve(b, target), self.solve(a, above))
        return _crossed(self.solve(a, target), self.solve(b, target)) if target.high == INFINITY else None

    def _fork(self, expr: Expr) -> Apply | None:
        """An innermost node at which the expression changes from one formula to another."""
        for node in reversed(list(walk(expr))):
            if isinstance(node, Apply) and self.varies(node):
                chosen = node.name in ("where", "select") and not self.varies(node.args[0])
                if chosen or node.name in ("lt", "le", "eq", "abs", "min", "max"):
                    return node
        return None

    def _by_cases(self, expr: Expr, target: Interval) -> list[Box]:
        fork = self._fork(expr)
        assert fork
        cases: list[tuple[list[Box], Expr]]
        if fork.name in ("where", "select"):
            chooser, options = fork.args[0], fork.args[1:]
            tests = (
                [chooser, apply("not", chooser)]
                if fork.name == "where"
                else [delta(chooser, n) for n in range(len(options))]
            )
            cases = [([Box(test, facts={chooser: const(n)})], options[n]) for n, test in enumerate(tests)]
        else:
            (gap, values), tie_below = branches_of(fork), fork.name == "le"
            below = self.solve(gap, Interval(MINUS_INFINITY, ZERO, open_high=not tie_below))
            above = self.solve(gap, Interval(ZERO, INFINITY, open_low=tie_below or fork.name == "eq"))
            cases = [(below, values[0]), (above, values[1])]
            if fork.name == "eq":
                cases.append(([box for box in self.solve(gap, Interval(ZERO, ZERO)) if not box.density], ONE))
        found: list[Box] = []
        for boxes, value in cases:
            possible = [box for box in boxes if all(apply("lt", s.high, s.low) != ONE for s in box.sides.values())]
            found += _crossed(possible, self.solve(replace(expr, {fork: value}), target)) if possible else []
        return found

    def _invert(self, expr: Expr, target: Interval) -> list[Box]:
        moving = [arg for arg in expr.args if self.varies(arg)]
        if len(moving) != 1:
            raise Inapplicable("it is not a piecewise monotone function of one continuous latent at a time")
        inner, y = moving[0], target.low
        rest = [arg for arg in expr.args if arg is not inner]

        def through(inverse: Interval, log_slope: Expr = ZERO, valid: Expr = ONE) -> list[Box]:
            boxes = _crossed([Box(valid)], self.solve(inner, inverse))
            return [
                dataclasses.replace(b, log_jacobian=add(b.log_jacobian, log_slope)) if b.density else b for b in boxes
            ]

        if isinstance(expr, Add):
            return through(target.rising(lambda end: sub(end, add(*rest))))
        if isinstance(expr, Mul):
            scale = mul(*rest)
            size = where(apply("eq", scale, 0), 1, apply("abs", scale))
            scaled = target.rising(lambda end: end if end in (INFINITY, MINUS_INFINITY) else div(end, size))
            cases = [
                through(scaled, neg(log(size)), apply("lt", 0, scale)),
                [] if is_nonnegative(scale) else through(scaled.negated(), neg(log(size)), apply("lt", scale, 0)),
                _crossed([Box(apply("eq", scale, 0))], self.solve(ZERO, target)),
            ]
            return [_both(box, Box(facts={scale: const(n)})) for n, boxes in enumerate(cases) for box in boxes]
        if is_apply(expr, "floor", "round"):
            start = HALF if is_apply(expr, "round") else ZERO
            least, most = _whole_ends(target)
            return through(Interval(sub(least, start), add(sub(most, start), 1), open_high=True))
        if is_apply(expr, "log"):
            return through(target.rising(lambda end: ZERO if end == MINUS_INFINITY else _unless_infinite(exp, end)), y)
        if is_apply(expr, "exp"):
            return through(target.rising(extended_log), neg(log(y)), apply("lt", 0, target.high))
        if is_apply(expr, "sigmoid"):
            odds = target.rising(lambda end: sub(extended_log(end), extended_log(sub(1, end))))
            return through(odds, neg(log(mul(y, sub(1, y)))), mul(apply("lt", 0, target.high), apply("lt", y, 1)))
        if isinstance(expr, Pow) and inner is expr.args[0] and isinstance(exponent := expr.args[1], Const):
            return self._power(inner, exponent, target, through)
        raise Inapplicable("it uses a function of a continuous latent that cannot be inverted")

    def _power(self, base: Expr, exponent: Const, target: Interval, through: Callable[..., list[Box]]) -> list[Box]:
        whole, root = whole_number(exponent), div(1, exponent)

        def positive_root(end: Expr) -> Expr:
            return (
                _unless_infinite(lambda x: power(apply("max", x, 0), root), end)
                if exponent.value > 0
                else power(apply("max", end, 0), root)
            )

        def on_positive_side(part: Interval, sign: int) -> list[Box]:
            roots = part.rising(positive_root)
            roots = roots if exponent.value > 0 else Interval(roots.high, roots.low, roots.open_high, roots.open_low)
            log_slope = add(mul(sub(root, 1), log(part.low)), log(apply("abs", root)))
            return through(
                roots if sign > 0 else roots.negated(), log_slope, apply("le" if sign > 0 else "lt", 0, part.high)
            )

        boxes = on_positive_side(target, 1)
        if whole is not None and not is_nonnegative(base):
            boxes += on_positive_side(target.negated() if whole % 2 else target, -1)
        return boxes


def _unless_infinite(function: Callable[[Expr], Expr], end: Expr) -> Expr:
    return end if end == INFINITY else function(end)


def extended_log(x: Expr) -> Expr:
    """The logarithm of a bound, which is truly infinite at 0 and below."""
    return x if x == INFINITY else where(apply("le", x, 0), MINUS_INFINITY, log(x))


def exclusive_sets(boxes: list[Box]) -> list[list[Box]]:
    """The boxes in a few sets, such that in each set at most one box applies to any row."""
    sets: list[list[Box]] = []
    for box in boxes:
        home = next((members for members in sets if all(box.excludes(other) for other in members)), None)
        sets.append([box]) if home is None else home.append(box)
    return sets
