"""Expressions in index notation, laid out as a statistician would write them."""

from __future__ import annotations

import ast
import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Protocol

from emdsl.algebra.build import HALF, ONE, ZERO, add, neg, split_number, whole_number
from emdsl.algebra.expr import (
    Add,
    Apply,
    Const,
    Expr,
    Index,
    Mul,
    Number,
    Pow,
    Ref,
    Sum,
    Symbol,
    factors_of,
    is_apply,
    symbol_of,
    terms_of,
    walk,
)
from emdsl.derive.density.densities import FAR
from emdsl.notation.functions import applied
from emdsl.notation.layout import (
    CLAUSE,
    DOT,
    OPEN,
    Cases,
    Fenced,
    Math,
    Name,
    Ratio,
    Root,
    Sign,
    Word,
    commas,
    indexed,
    indicator,
    is_simple_fraction,
    joined,
    level_of,
    logarithm,
    minus,
    number,
    phrase,
    plus,
    product,
    raised,
    related,
    signed_sum,
    summed,
)
from emdsl.notation.names import Names, label
from emdsl.notation.tidy import balanced, grouped, is_condition, is_negative, is_probability, result_of, tidy

COMPARISONS = {"delta": "=≠", "eq": "=≠", "close": "=≠", "lt": "<≥", "le": "≤>"}  # each with its opposite
MIRRORED = dict(zip("=≠<>≤≥", "=≠><≥≤"))


class Vocabulary(Protocol):
    """The symbols for computed arrays and for statistics."""

    names: Names
    repeated: list[str]  # the dimensions that loops run over, outermost first
    times: set[str]
    stacked: dict[str, tuple[str, ...]]  # latents that were joined into one vector
    statistics: dict[int, tuple[int, Sum]]  # by form, each with its number

    def in_order(self, indices: Iterable[Index]) -> list[Index]: ...
    def statistic(self, expr: Sum, notation: Notation) -> Math: ...
    def element(self, expr: Ref, notation: Notation) -> Math: ...


@dataclass(frozen=True)
class Notation:
    """Lays out the expressions of one formula, in which `letters` are the indices in scope."""

    arrays: Vocabulary
    mark_old: bool = False  # the formula also holds the parameters as the argument of Q
    name_statistics: bool = False
    unknowns: tuple[Symbol, ...] = ()  # of an equation; a sum that holds one is no statistic
    letters: dict[Index, Math] = field(default_factory=dict)

    def over(self, indices: Iterable[Index]) -> Notation:
        letters = dict(self.letters)
        for index in indices:
            if index not in letters:
                letters[index] = self.arrays.names.index(index.dim, list(letters.values()))
        return dataclasses.replace(self, letters=letters)

    def __call__(self, expr: Expr) -> Math:
        return self.over(expr.free).show(tidy(expr))

    def total(self, indices: Sequence[Index], body: Expr) -> Math:
        return self._summed(indices, tidy(body))

    def show(self, expr: Expr) -> Math:
        """Of an expression that is tidy, and whose indices are in scope."""
        if isinstance(expr, Index):
            return self.letters[expr]
        if isinstance(expr, Const):
            return _number(expr.value)
        if isinstance(expr, Add):
            return signed_sum([self._signed(term) for term in sorted(grouped(expr.args), key=self._term_order)])
        if isinstance(expr, Mul | Pow):
            return signed_sum([self._signed(expr)])
        if isinstance(expr, Sum):
            if self._is_statistic(expr):
                return self.arrays.statistic(expr, self)
            return self._summed(expr.bound, expr.args[0])
        if is_condition(expr):
            return indicator(self.condition(expr))
        if isinstance(expr, Apply):
            return self._applied(expr)
        assert isinstance(expr, Ref)
        return self._given(expr, expr.array) if isinstance(expr.array, Symbol) else self.arrays.element(expr, self)

    def position(self, expr: Expr, dim: str | None) -> Math:
        """A position in a dimension, as its label."""
        labels, place = self.arrays.names.labels(dim), whole_number(expr)
        if labels and place is not None and 0 <= place < len(labels):
            return label(labels[place])
        return self._choice(expr, dim) if is_apply(expr, "select", "where") else self.show(expr)

    def condition(self, expr: Expr, negated: bool = False) -> Math:
        symbol = symbol_of(expr)
        if is_apply(expr, "not"):
            return self.condition(expr.args[0], not negated)
        if is_apply(expr, "isnan"):
            return phrase(self.show(expr.args[0]), Word("given" if negated else "empty"))
        if symbol and symbol.role == "first":
            return related(">" if negated else "=", self.show(expr.args[0]), Word("1"))
        if symbol and symbol.role == "seen":
            cell = self.arrays.names.element(symbol.name, map(self.position, expr.args, symbol.dims))
            return phrase(cell, Word("empty" if negated else "seen"))
        if is_apply(expr, "lt") and expr.args[0] == ZERO and isinstance(count := expr.args[1], Sum):
            seen = symbol_of(count.args[0])
            if seen and seen.role == "seen":
                at = [DOT if each in count.bound else self.show(each) for each in count.args[0].args]
                return phrase(
                    self.arrays.names.element(seen.name, at), Word("all empty" if negated else "not all empty")
                )
        if isinstance(expr, Apply) and expr.name in COMPARISONS:
            sign, sides = COMPARISONS[expr.name][negated], sorted(expr.args, key=_side_order)
            dim = next(filter(None, map(_dimension_of, sides)), None) if sign in "=≠" else None
            return related(
                sign if sides[0] is expr.args[0] else MIRRORED[sign], *[self.position(s, dim) for s in sides]
            )
        if isinstance(expr, Mul) and all(map(is_condition, expr.args)):
            parts = [self.condition(factor, negated) for factor in expr.args]
            parts = [Fenced(part) if _is_compound(f) else part for part, f in zip(parts, expr.args)]
            return joined(parts, Sign("or" if negated else "and"), level=CLAUSE)
        return related("=" if negated else "≠", self.show(expr), Word("0"))

    def _is_statistic(self, expr: Expr) -> bool:
        over_rows = isinstance(expr, Sum) and any(index.dim in self.arrays.repeated for index in expr.bound)
        return over_rows and self.name_statistics and expr.sources.isdisjoint(self.unknowns)

    def _summed(self, indices: Sequence[Index], body: Expr) -> Math:
        bound = self.arrays.in_order(indices)
        # An index that is bound again inside its own scope is a new one there.
        inner = dataclasses.replace(self, letters={i: v for i, v in self.letters.items() if i not in bound})
        for index in bound:
            inner.letters[index] = self.arrays.names.index(index.dim, [*self.letters.values(), *inner.letters.values()])
        return summed([inner.letters[index] for index in bound], inner.show(body))

    def _signed(self, term: Expr) -> tuple[bool, Math]:
        scale, powers = balanced(term)
        size = -scale if scale < 0 else scale
        top: list[Math] = []
        bottom: list[Math] = []
        if isinstance(size, Fraction) and (is_simple_fraction(size) or size.numerator == 1):
            top += [_number(Fraction(size.numerator))] * (size.numerator != 1)
            bottom += [_number(Fraction(size.denominator))] * (size.denominator != 1)
        elif size != 1:
            top.append(_number(size))
        front: list[Math] = []
        back: list[Math] = []
        divides = any(split_number(exponent)[0] < 0 for _, exponent in powers)
        divides |= len(powers) == 1 and symbol_of(powers[0][0]) is not None
        for base, exponent in sorted(powers, key=lambda power: self._factor_order(power[0])):
            if isinstance(exponent, Const) and exponent.value < 0:
                bottom.append(self._power(base, neg(exponent)))
                continue
            factor = self._power(base, exponent)
            stays_out = not divides or is_apply(base, "log", "lgamma") or level_of(factor) == OPEN
            leads = is_condition(base) or is_probability(base)
            (front if leads and size == 1 else back if stays_out else top).append(factor)
        if not bottom:
            return scale < 0, product(*front, *top, *back)
        if any(isinstance(node, Sum) for base, exponent in powers if is_negative(exponent) for node in walk(base)):
            top, back = top + back, []
        if front and not top:
            top, front = front, []
        return scale < 0, product(*front, Ratio(product(*top), product(*bottom)), *back)

    def _power(self, base: Expr, exponent: Expr) -> Math:
        if exponent == ONE:
            return self.show(base)
        return Root(self.show(base)) if exponent == HALF else raised(self.show(base), self.show(exponent))

    def _declared(self, expr: Expr) -> list[int]:
        rank = self.arrays.names.rank
        return sorted(rank.get(symbol.name, len(rank)) for symbol in expr.sources)

    def _term_order(self, term: Expr) -> tuple[object, ...]:
        statistics = [
            self.arrays.statistics.get(f.form, (math.inf,))[0] for f in factors_of(term) if self._is_statistic(f)
        ]
        moving = sorted(self.arrays.names.rank.get(symbol.name, -1) for symbol in term.sources if symbol.role == "new")
        return is_negative(term), not term.sources, self._size(term), moving, self._declared(term), statistics

    def _size(self, expr: Expr) -> int:
        return 1 if self._is_statistic(expr) else 1 + sum(map(self._size, expr.args))

    def _factor_order(self, base: Expr) -> tuple[object, ...]:
        kinds = [
            is_condition(base),
            is_probability(base),
            not base.args and not base.has("old", "new", "const", "data", "latent"),
            self._is_statistic(base),
            symbol_of(base) is not None and base.has("old", "new", "const"),
            isinstance(base, Ref) and result_of(base) != ("inverse_and_logdet", "logdet"),
            isinstance(base, Add),
            not isinstance(base, Sum),
            True,
        ]
        letters = [list(self.letters).index(index) for index in base.free]
        return kinds.index(True), len(base.free) * is_probability(base), self._declared(base), letters

    def _given(self, expr: Ref, symbol: Symbol) -> Math:
        names = self.arrays.names
        at = list(map(self.position, expr.args, symbol.dims))
        match symbol.role:
            case "numbers":
                return at[0]
            case "previous":
                return minus(at[0], Word("1"))
            case "size" | "extent":
                return names.size(symbol.name)
            case "position":
                return label(ast.literal_eval(symbol.name))
            case "latent":
                return self.latent(symbol, at)
        return names.element(symbol.name, at, "old" if self.mark_old and symbol.role == "old" else None)

    def latent(self, symbol: Symbol, at: Sequence[Math | None], back: bool = False) -> Math:
        """With `back`, at the step before. A subscript is None where the formula holds for all its values."""
        name, names = symbol.name.removesuffix("#before"), self.arrays.names
        steps = [axis for axis, dim in enumerate(symbol.dims) if dim in self.arrays.times][-1:]
        behind = int(back or name != symbol.name) + int(name.partition("#lag")[2] or 0)
        name, lagged = name.partition("#lag")[0], steps if behind else []
        shown = [minus(each, Word(str(behind))) if axis in lagged else each for axis, each in enumerate(at) if each]
        if name not in names.declared and name.removeprefix("log_") in names.declared:
            return logarithm(names.element(name.removeprefix("log_"), shown))
        if members := self.arrays.stacked.get(name):
            if isinstance(at[-1], Word) and at[-1].text.isdecimal():
                return names.element(members[int(at[-1].text)], shown[:-1])
            return indexed(Fenced(commas(map(names.variable, members))), shown)
        return names.element(name, shown)

    def _choice(self, expr: Expr, dim: str | None = None) -> Math:
        if is_apply(expr, "select"):
            options = commas(self.position(option, dim) for option in expr.args[1:])
            return indexed(Fenced(options), [self.position(expr.args[0], _dimension_of(expr.args[0]))])
        branches = []
        while is_apply(expr, "where"):
            branches.append((self.position(expr.args[1], dim), self.condition(expr.args[0])))
            expr = expr.args[2]
        return Cases(tuple(branches), self.position(expr, dim))

    def _applied(self, expr: Apply) -> Math:
        match expr.name:
            case "select" | "where":
                return self._choice(expr)
            case "pi":
                return Name("π")
            case "label_of":
                return self.show(expr.args[1])
            case "clamp":  # the clamp only keeps a subscript in range where its term counts for nothing
                rank = applied("place", [self.show(expr.args[0])])
                return rank if expr.args[1] == ZERO else minus(rank, Word("1"))
            case "polygamma":
                order = whole_number(expr.args[0]) or 0
                return applied("ψ" + "′" * order, [self.show(expr.args[1])])
            case "log" if expr.args[0] == ZERO:
                return number(float("-inf"))
            case "softplus":
                return logarithm(plus(Word("1"), applied("exp", [self.show(expr.args[0])])))
            case "log1mexp":
                return logarithm(minus(Word("1"), applied("exp", [self.show(add(neg(expr.args[0])))])))
        return applied(expr.name, [self.show(arg) for arg in expr.args])


def _number(value: Number) -> Math:
    return number(value * float("inf") if abs(value) == FAR.value else value)


def _side_order(side: Expr) -> tuple[bool, bool]:
    """In a comparison, what varies comes first."""
    symbol = symbol_of(side)
    return isinstance(side, Const) or (symbol is not None and symbol.role == "position"), isinstance(side, Index)


def _is_compound(condition: Expr) -> bool:
    return is_apply(condition, "not") and len(factors_of(condition.args[0])) * len(terms_of(condition.args[0])) > 1


def _dimension_of(position: Expr) -> str | None:
    if isinstance(position, Index):
        return position.dim
    return position.array.labels if isinstance(position, Ref) else None
