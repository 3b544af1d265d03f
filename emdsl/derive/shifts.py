"""Data whose origin does not matter, because intercepts and lower powers can absorb any shift of it.

A predictor far from 0, such as a time stamp, makes its slope and its intercept almost collinear. Where the model is
provably the same with the input measured from elsewhere, the runtime fits it about the input's mean and converts back.
An observation is such a predictor where a later step, another observation or its own latent has a slope on it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from emdsl.algebra.build import ONE, ZERO, add, delta, div, mul, ref, replace, split_number, sub, total
from emdsl.algebra.calculus import degree
from emdsl.algebra.calls import Element, substitute
from emdsl.algebra.collect import HIGHEST_POWER, collect, distribute
from emdsl.algebra.expr import Const, Expr, Index, Symbol, call_of, factors_of, symbol_of, terms_of, walk
from emdsl.derive.density.joint import Joint
from emdsl.derive.density.terms import Hidden
from emdsl.language import model as tree
from emdsl.language.trees import uses_in


@dataclass(frozen=True)
class Shift:
    """With `origin` taken off the input, each intercept's element at the indices given gains the amount given."""

    origin: Symbol
    gains: dict[str, tuple[tuple[Index, ...], Expr]]


def _data_factor(term: Expr) -> Expr:
    return mul(*[factor for factor in factors_of(term) if factor.has("data") and not factor.has("old", "latent")])


def _bare_terms(node: Expr, factor: Expr = ONE) -> Iterator[tuple[Const, Expr, Symbol]]:
    """The terms that are a number times `factor` times an element of a parameter or latent."""
    for term in terms_of(node):
        number, rest = split_number(term)
        rest = mul(*[each for each in factors_of(rest) if each not in factors_of(factor)])
        symbol = symbol_of(rest) if _data_factor(term) == factor else None
        if symbol and symbol.role in ("old", "latent") and not symbol.labels:
            yield Const(number), rest, symbol


def _with_gain(symbol: Symbol, at: tuple[Index, ...], gain: Expr, *here: Expr) -> Expr:
    return add(ref(symbol, *here), replace(gain, dict(zip(at, here))))


def _sheared(to: Expr, source: Expr, rate: Expr, array: Element, axis: int) -> Element:
    """`array`, with `rate` times its element `source` added to its element `to`, along one of its last axes."""

    def element(*at: Expr) -> Expr:
        other = list(at)
        other[axis] = source
        return add(array(*at), mul(delta(at[axis], to), rate, array(*other)))

    return element


def normal_law_of(joint: Joint, latent: Hidden) -> list[Symbol] | None:
    """The parameters of a latent drawn as MvNormal(0 or a parameter, a covariance), if nothing else uses them."""
    model, draw = joint.model, joint.draw_of(latent.name)
    law = draw.distribution if draw and not draw.initially and len(draw.loops) == len(latent.unit) else None
    if not (isinstance(law, tree.Named) and law.name == "MvNormal"):
        return None
    given = [part for part in law.arguments if not (isinstance(part, tree.Number) and part.value == 0)]
    names = [part.name for part in given if isinstance(part, tree.Use) and part.indices[-1:] == (None,)]
    uses = [use.name for use in uses_in((model.statements, model.priors))]
    kinds = [(model.variables[name].role, model.variables[name].domain, uses.count(name)) for name in names]
    fits = len(names) == len(given) and kinds == [("param", "real", 1), ("param", "covariance", 1)][-len(names) :]
    return [joint.translate.symbols[name] for name in names] if fits else None


class _Search:
    def __init__(self, joint: Joint, data: Symbol, own: tuple[str, ...], rigid: bool) -> None:
        """Each label of the dimensions `own` has an origin. If `rigid`, no gain may depend on a parameter."""
        self.rigid = rigid
        self.data, self.absorbing = data, set[tuple[object, ...]]()
        self.joint, self.origin = joint, Symbol(data.name, "centre", own)
        self.in_part: set[Symbol] = set()  # only some of their elements move, so the others may be slopes
        self.sheared: dict[Symbol, Hidden] = {}  # vector latents of which one element absorbs a multiple of another
        self.moves: dict[Symbol, Element] = {
            data: lambda *at: sub(ref(data, *at), ref(self.origin, *at[1:][: len(own)]))
        }
        self.gains: dict[Symbol, tuple[tuple[Index, ...], Expr]] = {}

    def _moving_with(self, symbol: Symbol, gain: Expr) -> tuple[Symbol, ...]:
        """Itself and, in a chain, its value at the step before; or nothing, if it cannot gain that amount."""
        if symbol.role == "old":
            return (symbol,) * (self.joint.model.variables[symbol.name].domain in ("real", "ordered"))
        for latent in self.joint.hidden.values():
            steady = not latent.time or all(index.dim != latent.time.dim for index in gain.free)
            if latent.symbol == symbol and latent.support == "real" and steady and not latent.restricted:
                return latent.symbols
        return ()

    def _is_linear(self, term: Expr) -> bool:
        """In what moves; or in one parameter, whose factor may be a power of the input."""
        if degree(term, self.moves.keys() - self.in_part) <= 1:
            return True
        bare = any(symbol.role == "old" for _, _, symbol in _bare_terms(term, _data_factor(term)))
        return bare and degree(term, {self.data}) <= HIGHEST_POWER

    def _changes(self, node: Expr, met: set[Expr]) -> Iterator[tuple[Expr, Expr]]:
        """The outermost linear parts of `node` whose values the moves so far would change, and by how much."""
        if node in met or node.sources.isdisjoint(self.moves):
            return
        met.add(node)
        linear = add(*filter(self._is_linear, terms_of(node)))
        found = collect(sub(substitute(linear, self.moves), linear), lambda part: part.sources.isdisjoint(self.moves))
        change = add(*[total(m.bound, mul(m.basis, m.coefficient)) for m in found])
        change = add(*[total(*part) for part in distribute(change, lambda factor: True)])
        if change != ZERO:
            yield linear, change
        for term in terms_of(sub(node, linear)):
            call = call_of(term)
            for part in (*term.args, *[operand.body for operand in (call.operands if call else ())]):
                yield from self._changes(part, met)

    def _absorb(self, node: Expr, change: Expr) -> bool:
        """Find a term of `node` that can make up for the part of its change with the highest power of the input."""
        parts: dict[Expr, Expr] = {}
        for term in terms_of(change):
            if self.rigid and term.has("old"):
                continue
            factor = _data_factor(term)
            rest = mul(*[each for each in factors_of(term) if each not in factors_of(factor)])
            parts[factor] = add(parts.get(factor, ZERO), rest)
        if not parts:
            return False
        factor = max(parts, key=lambda each: (degree(each, {self.data}), each != ONE))
        for scale, element, symbol in sorted(_bare_terms(node, factor), key=lambda bare: bare[2].role != "old"):
            at, before = self.gains.get(symbol, (tuple(map(Index, symbol.dims)), ZERO))
            gain = replace(div(parts[factor], Const(-scale.value)), {s: i for s, i in zip(element.args, at) if s.free})
            picked = [delta(s, i) for s, i in zip(element.args, at) if not s.free]
            place = (symbol, *[s for s in element.args if not s.free])
            has_room = bool(picked) and symbol in self.in_part and symbol not in self.sheared
            unused = place not in self.absorbing and (symbol not in self.moves or has_room)
            fits = set(gain.free) <= set(at) and not gain.has("data", "latent")
            if (
                fits
                and unused
                and (picked or symbol not in gain.sources)
                and (moving := self._moving_with(symbol, gain))
            ):
                gain = add(before, mul(gain, *picked))
                self.absorbing.add(place)
                self.in_part.update(moving * bool(picked))
                self.gains[symbol] = at, gain
                self.moves |= {each: partial(_with_gain, each, at, gain) for each in moving}
                return True
        return False

    def _shear(self, node: Expr, change: Expr) -> bool:
        """A random intercept absorbs the shift of a random slope, and their mean and covariance follow."""
        for scale, element, symbol in _bare_terms(node):
            latent = next((x for x in self.joint.hidden.values() if x.symbol == symbol and x.event), None)
            part = add(*[term for term in terms_of(change) if symbol in term.sources])
            slopes = [factor for factor in factors_of(part) if symbol_of(factor) == symbol]
            if not (
                latent and symbol not in self.moves and len(slopes) == 1 and (law := normal_law_of(self.joint, latent))
            ):
                continue
            to, source, rate = element.args[-1], slopes[0].args[-1], div(part, mul(slopes[0], Const(-scale.value)))
            if to.free or source.free or to == source or rate.free or rate.sources != {self.origin}:
                continue
            shear = partial(_sheared, to, source, rate)
            self.sheared[symbol], self.moves[symbol] = latent, shear(partial(ref, symbol), -1)
            self.in_part.add(symbol)
            for parameter in law:
                at, moved = tuple(map(Index, parameter.dims)), shear(partial(ref, parameter), -1)
                moved = shear(moved, -2) if parameter is law[-1] else moved
                self.gains[parameter] = at, sub(moved(*at), ref(parameter, *at))
            return True
        return False

    def _all_changes(self) -> list[tuple[Expr, Expr]]:
        met: set[Expr] = set()
        settled = {latent.name for latent in self.sheared.values()}
        return [change for expr in self.joint.expressions(settled) for change in self._changes(expr, met)]

    def run(self) -> Shift | None:
        while changes := self._all_changes():
            if not any(self._absorb(*change) or self._shear(*change) for change in changes):
                return None
        gains = {symbol.name: gain for symbol, gain in self.gains.items() if symbol.role == "old"}
        return Shift(self.origin, gains) if gains else None


def _shift_of(joint: Joint, data: Symbol) -> tuple[Shift | None, bool]:
    """Also whether a slope on the column stands beside an intercept."""
    has_slope = False
    for own in dict.fromkeys([data.dims[1:], ()]):
        shift = (search := _Search(joint, data, own, rigid=False)).run()
        has_slope |= any(gain.has("old") for _, gain in search.gains.values())
        if shift is None and has_slope:  # the slope may be on a deviation, as in m + a * (y[t-1] - m)
            shift = _Search(joint, data, own, rigid=True).run()
        if shift:
            return shift, has_slope
    return None, has_slope


def find_shifts(joint: Joint) -> tuple[dict[str, Shift], tuple[str, ...]]:
    """Also the columns whose slope is collinear with an intercept, but that something such as a prior pins down."""
    used = {symbol_of(node) for node in walk(*[term.expr for term in joint.terms], into_calls=True)}
    found, pinned = {}, []
    for name, symbol in joint.translate.symbols.items():
        variable = joint.model.variables[name]
        is_input = variable.role == "input" and not variable.labels and variable.support != "binary"
        is_number = is_input or variable.role == "observed" and variable.support == "real"
        if is_number and symbol in used and symbol.dims[:1] and symbol.dims[0] in joint.plates.order:
            shift, has_slope = _shift_of(joint, symbol)
            if shift:
                found[name] = shift
            elif has_slope:
                pinned.append(name)
    return found, tuple(pinned)
