"""A latent as many units that are independent under q, and the terms that hold it, by the units that they read."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from emdsl.algebra.build import ONE, ZERO, add, apply, delta, mul, rebuild, ref, total
from emdsl.algebra.calls import substitute
from emdsl.algebra.collect import collect
from emdsl.algebra.expr import Add, Const, Expr, Mul, Ref, Symbol, free_in, is_apply
from emdsl.algebra.signs import CONDITIONS
from emdsl.derive.density.distributions import masked
from emdsl.derive.density.plates import Loops, Plates
from emdsl.derive.density.terms import Averaging, Hidden, Inapplicable, Term
from emdsl.derive.density.translate import first_step
from emdsl.derive.e_step.fields.reads import Reads, summands

Place = tuple[Expr, ...]  # the subscripts of one unit


@dataclass(frozen=True)
class UnitTerm:
    """A summand of a term, for each of `bound`. Wherever it is not 0, the units that it reads are distinct."""

    expr: Expr
    bound: Loops
    places: tuple[Place, ...]
    counts: Expr = ONE  # 0 where it belongs to a latent that nothing seen depends on


def _subscripts(expr: Expr, latent: Hidden) -> list[Place]:
    found: list[Place] = []

    def record(symbol: Symbol, *at: Expr) -> Expr:
        found.append(at)
        return ref(symbol, *at)

    substitute(expr, {symbol: partial(record, symbol) for symbol in latent.symbols})
    return found


def _support(expr: Expr) -> Expr:
    """0 where a condition on the data makes the expression 0, and otherwise above 0."""
    if isinstance(expr, Add | Mul):
        return rebuild(expr, map(_support, expr.args))
    if is_apply(expr, "where") and not expr.args[0].has("latent", "old", "new"):
        return apply("where", expr.args[0], *map(_support, expr.args[1:]))
    is_mask = is_apply(expr, *CONDITIONS) or isinstance(expr, Ref) and expr.has("seen")
    return expr if expr == ZERO or is_mask and not expr.has("latent", "old", "new") else ONE


def in_units(latent: Hidden, terms: Sequence[Term], plates: Plates) -> Hidden:
    """Each element becomes a unit. A simplex stays whole, as does a normal vector that terms take as a whole."""
    reads = Reads(latent.symbols)
    lasts = [(at[-1], term.loops) for term in terms for at in _subscripts(reads.opened_out(term.expr), latent) if at]
    whole = any(isinstance(last, Const) or not (last.sources or last in loops) for last, loops in lasts)
    kept = bool(latent.event) and (latent.support == "simplex" or (latent.support == "real" and whole))
    dims = latent.symbol.dims[: len(latent.symbol.dims) - kept]
    more = [plates.index(dim, dims[:axis].count(dim)) for axis, dim in enumerate(dims)][len(latent.unit) :]
    event = latent.symbol.dims[len(dims) :]
    return dataclasses.replace(latent, unit=(*latent.unit, *more), event=event, prior_mean=None)


class UnitReads:
    def __init__(self, latent: Hidden, distinct: bool = False) -> None:
        """With `distinct`, no term may read a unit in two ways. `coincidences` are above 0 where the data make one."""
        self.latent, self.depth, self.distinct = latent, len(latent.unit), distinct
        self.coincidences: list[Term] = []
        self._aside = {symbol: dataclasses.replace(symbol, name=f"{symbol.name}#aside") for symbol in latent.symbols}

    def holds(self, expr: Expr) -> bool:
        return not expr.sources.isdisjoint(self.latent.symbols)

    def _places(self, expr: Expr) -> list[Place]:
        return list(dict.fromkeys(at[: self.depth] for at in _subscripts(expr, self.latent)))

    def moved(self, expr: Expr, place: Place, to: Place) -> Expr:
        def element(symbol: Symbol, *at: Expr) -> Expr:
            return ref(symbol, *to, *at[self.depth :]) if at[: self.depth] == place else ref(symbol, *at)

        return substitute(expr, {symbol: partial(element, symbol) for symbol in self.latent.symbols}, free_in(to))

    def parts(self, term: Term) -> Iterator[UnitTerm]:
        symbols = self.latent.symbols

        def is_open(expr: Expr, bound: Loops) -> bool:
            return all(set(free_in(place)) <= {*expr.free, *bound} for place in self._places(expr))

        for bound, expr in summands(Reads(symbols).opened_out(term.expr), symbols):
            products = [(bound, expr)]
            if not is_open(expr, bound):  # a power of a sum over units
                monomials = collect(expr, lambda node: not self.holds(node))
                products = [(bound + each.bound, mul(each.coefficient, each.basis)) for each in monomials]
            for inner, product in products:
                if not is_open(product, inner):
                    raise Inapplicable("a term is a function of a sum over many of its elements, and no polynomial")
                places = self._places(product)
                for part in self._told_apart(product, inner, (), places):
                    if self.distinct and len(part.places) < len(places):
                        self.coincidences.append(Term(total(inner, _support(part.expr)), term.loops))
                    else:
                        yield dataclasses.replace(part, counts=term.counts)

    def _told_apart(self, expr: Expr, bound: Loops, known: tuple[Place, ...], rest: list[Place]) -> Iterator[UnitTerm]:
        if expr == ZERO:
            return
        if not rest:
            yield UnitTerm(expr, bound, known)
            return
        same = [mul(*map(delta, rest[0], other)) for other in known]
        for other, condition in zip(known, same):
            if condition != ZERO:
                yield from self._told_apart(mul(condition, self.moved(expr, rest[0], other)), bound, known, rest[1:])
        distinct = apply("not", add(*same)) if same else ONE
        yield from self._told_apart(mul(distinct, expr), bound, (*known, rest[0]), rest[1:])

    def averaged(self, expr: Expr, places: Sequence[Place], expect: Averaging) -> Expr:
        """The expectation over the units at `places`, one after another."""

        def element(place: Place, symbol: Symbol, *at: Expr) -> Expr:
            return ref(symbol if at[: self.depth] == place else self._aside[symbol], *at)

        for place in places:
            alone = substitute(expr, {symbol: partial(element, place, symbol) for symbol in self._aside})
            mean = expect(alone, dict(zip(self.latent.unit, place)))
            if mean.has("latent"):
                mean = masked(self._later_only(alone, place), mean)
            expr = substitute(mean, {aside: partial(ref, symbol) for symbol, aside in self._aside.items()})
        return expr

    def _later_only(self, expr: Expr, place: Place) -> Expr:
        """The mask of a chain's move. Its own average needs none, but another chain that the move reads does."""
        time = self.latent.time
        if not (time and self.latent.before and self.latent.before in expr.sources):
            return ONE
        first = first_step(time.dim)
        vanishes = substitute(expr, {first: lambda *at: ONE}) == ZERO
        return apply("not", ref(first, place[self.latent.unit.index(time)])) if vanishes else ONE
