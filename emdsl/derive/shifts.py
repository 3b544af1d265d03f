"""Inputs whose origin does not matter, because intercepts can absorb any shift of it.

A predictor far from 0, such as a time stamp, makes its slope and its intercept almost collinear. Where the model is
provably the same with the input measured from elsewhere, the runtime fits it about the input's mean and converts back.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from emdsl.algebra.build import ZERO, add, div, mul, ref, replace, split_number, sub, total
from emdsl.algebra.calculus import degree
from emdsl.algebra.calls import Element, substitute
from emdsl.algebra.collect import collect, distribute
from emdsl.algebra.expr import Const, Expr, Index, Symbol, call_of, symbol_of, terms_of, walk
from emdsl.derive.joint import Joint


@dataclass(frozen=True)
class Shift:
    """With `origin` taken off the input, each intercept's element at the indices given gains the amount given."""

    origin: Symbol
    gains: dict[str, tuple[tuple[Index, ...], Expr]]


def _bare_terms(node: Expr) -> Iterator[tuple[Const, Expr, Symbol]]:
    for term in terms_of(node):
        number, rest = split_number(term)
        if (symbol := symbol_of(rest)) and symbol.role in ("old", "latent") and not symbol.labels:
            yield Const(number), rest, symbol


class _Search:
    def __init__(self, joint: Joint, data: Symbol) -> None:
        self.joint, self.origin = joint, Symbol(data.name, "centre", data.dims[1:])
        self.exprs = [term.expr for term in joint.terms + joint.priors]
        self.exprs += [end for latent in joint.hidden.values() for end in (latent.low, latent.high)]
        self.moves: dict[Symbol, Element] = {data: lambda *at: sub(ref(data, *at), ref(self.origin, *at[1:]))}
        self.gains: dict[Symbol, tuple[tuple[Index, ...], Expr]] = {}

    def _may_move(self, symbol: Symbol) -> bool:
        if symbol.role == "old":
            return self.joint.model.variables[symbol.name].domain in ("real", "ordered")
        return any(
            x.symbol == symbol and x.support == "real" and not (x.restricted or x.before)
            for x in self.joint.hidden.values()
        )

    def _changes(self, node: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The outermost linear parts of `node` whose values the moves so far would change, and by how much."""
        if node.sources.isdisjoint(self.moves):
            return
        linear = add(*[term for term in terms_of(node) if degree(term, self.moves) <= 1])
        found = collect(sub(substitute(linear, self.moves), linear), lambda part: part.sources.isdisjoint(self.moves))
        change = add(*[total(m.bound, mul(m.basis, m.coefficient)) for m in found])
        change = add(*[total(*part) for part in distribute(change, lambda factor: True)])
        if change != ZERO:
            yield linear, change
        for term in terms_of(sub(node, linear)):
            call = call_of(term)
            for part in (*term.args, *[operand.body for operand in (call.operands if call else ())]):
                yield from self._changes(part)

    def _absorb(self, node: Expr, change: Expr) -> bool:
        """Find a term of `node` that can make up for its change."""
        for scale, element, symbol in sorted(_bare_terms(node), key=lambda bare: bare[2].role != "old"):
            at = tuple(map(Index, symbol.dims))
            gain = replace(div(change, Const(-scale.value)), {s: i for s, i in zip(element.args, at) if s.free})
            fits = (
                set(gain.free) <= set(at)
                and gain.sources.isdisjoint(self.moves)
                and not gain.has("data", "latent")
                and all(s.free for s in element.args)
            )
            if fits and symbol not in self.moves and symbol not in gain.sources and self._may_move(symbol):
                self.gains[symbol] = at, gain
                self.moves[symbol] = lambda *here, s=symbol, at=at, gain=gain: add(  # type: ignore[misc]
                    ref(s, *here), replace(gain, dict(zip(at, here)))
                )
                return True
        return False

    def run(self) -> Shift | None:
        while changes := [change for expr in self.exprs for change in self._changes(expr)]:
            if not any(self._absorb(*change) for change in changes):
                return None
        gains = {symbol.name: gain for symbol, gain in self.gains.items() if symbol.role == "old"}
        return Shift(self.origin, gains) if gains else None


def find_shifts(joint: Joint) -> dict[str, Shift]:
    used = {symbol_of(node) for node in walk(*[term.expr for term in joint.terms], into_calls=True)}
    found = {}
    for name, symbol in joint.translate.symbols.items():
        variable = joint.model.variables[name]
        is_number = variable.role == "input" and not variable.labels and variable.support != "binary"
        if (
            is_number
            and symbol in used
            and symbol.dims[:1]
            and symbol.dims[0] in joint.plates.order
            and (shift := _Search(joint, symbol).run())
        ):
            found[name] = shift
    slopes = {
        symbol.name
        for shift in found.values()
        for _, gain in shift.gains.values()
        for symbol in gain.sources
        if symbol.role == "old"
    }
    return {name: shift for name, shift in found.items() if slopes.isdisjoint(shift.gains)}
