"""Mean field: take a block of latents out under a q of its own, so that exact rules can take the rest.

Terms that tie the block to latents still left enter its q through natural parameters, which are unknown. The best
values of those are the coefficients in the same terms, averaged over all else. The runtime solves for that fixed point.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from emdsl.algebra.build import ONE, ZERO, add, delta, extent, mul, ref, replace, sub, total
from emdsl.algebra.calls import Element, invoke, rewriting, substitution
from emdsl.algebra.expr import Expr, Index, Operand, Symbol, call_of, terms_of, walk
from emdsl.derive.density.distributions import masked
from emdsl.derive.density.plates import Loops, Plates
from emdsl.derive.density.terms import Conditional, Hidden, Inapplicable, Step, Term
from emdsl.derive.e_step.factors.natural import NaturalForm, Statistic, natural_forms
from emdsl.derive.e_step.factors.units import Place, UnitReads, UnitTerm, in_units

STATE = Symbol("natural_parameters", "nodes")  # all of them, as the argument of a sweep


@dataclass(frozen=True)
class Message:
    """What one term adds to a natural parameter: the sum over `loops` of `spread` times the expectation of `term`."""

    term: Term
    loops: Loops
    spread: Expr


@dataclass(frozen=True)
class Natural:
    latent: str
    kind: str
    axes: Loops
    value: Expr
    messages: tuple[Message, ...]


class Factor:
    """The q of one latent. `terms` hold it, and `others` are the symbols of the latents that will then be left."""

    def __init__(
        self,
        latent: Hidden,
        terms: Sequence[Term],
        others: Collection[Symbol],
        plates: Plates,
        number: int,
        distinct: bool = False,
    ) -> None:
        self.plates, self.number = plates, number  # of the natural parameters before its own
        self.latent = in_units(latent, terms, plates)
        self.units = UnitReads(self.latent, distinct)
        self.copy = tuple(Index(index.dim) for index in self.latent.unit)
        parts = [(term.loops, part) for term in terms for part in self.units.parts(term)]
        self.left = [Term(total(p.bound, p.expr), loops, counts=p.counts) for loops, p in parts if not p.places]
        message = f"a row multiplies an element of '{latent.name}' by itself; leave out such rows, or empty their cells"
        for term in self.units.coincidences:
            (refusal,) = invoke("refuse_where", [term.expr], {"refusal": ()}, message=message)
            self.left.append(Term(refusal(), term.loops))
        self.alone = [(loops, p) for loops, p in parts if len(p.places) == 1 and p.expr.sources.isdisjoint(others)]
        self.tied = [(loops, p) for loops, p in parts if p.places and (loops, p) not in self.alone]
        reason = Inapplicable("it is of no family that a factorised q can have")
        for form in natural_forms(self.latent, plates):
            try:
                self._derive(form)
                return
            except Inapplicable as fault:
                reason = fault
        raise reason

    def _weight(self, loops: Loops) -> Expr:
        return self.plates.weight(loops) if self.plates.weight(self.latent.unit) == ONE else ONE

    def _lifted(self, loops: Loops, part: UnitTerm) -> Expr:
        """Its sum over all the rows that read one unit."""
        expr = self.units.moved(part.expr, part.places[0], self.copy)
        summed = total(loops + part.bound, mul(expr, self._weight(loops), *map(delta, part.places[0], self.copy)))
        return replace(summed, dict(zip(self.copy, self.latent.unit)))

    def _natural(self, statistic: Statistic, place: int) -> Element:
        unit = sorted(self.latent.unit[::-1], key=lambda index: index.dim in self.plates.order)
        results = {f"{self.latent.name}_{statistic.kind}": [index.dim for index in (*statistic.axes, *unit)]}
        (value,) = invoke("natural_parameter", [ref(STATE)], results, place=self.number + place)
        return lambda *at: value(*at, *unit)

    def _derive(self, form: NaturalForm) -> None:
        shapes = [form.coefficients(self._shape(part, place)) for _, part in self.tied for place in part.places]
        needed = [each for n, each in enumerate(form.statistics) if any(shape[n] != ZERO for shape in shapes)]
        values = [self._natural(statistic, place) for place, statistic in enumerate(needed)]
        standing_in = add(*[statistic.term(value) for statistic, value in zip(needed, values)])
        self.joint = add(standing_in, *[self._lifted(*each) for each in self.alone])
        self.step: Step = form.rule(self.joint)
        here: dict[Index, Expr] = {index: index for index in self.latent.unit}
        own = sub(self.step.log_normaliser, self.step.expect(standing_in, here) if needed else ZERO)
        self.entropy = Term(masked(self.latent.counts, own), self.latent.unit)
        self.averaged = [self._averaged(loops, part) for loops, part in self.tied]
        sent = [self._messages(form, loops, part, place) for loops, part in self.tied for place in part.places]
        self.naturals = []
        for statistic, value in zip(needed, values):
            element = value(*statistic.axes)
            messages = [each[form.statistics.index(statistic)] for each in sent]
            axes = [dict(zip(self.latent.unit, self.copy)).get(i, i) for i in element.free]
            element = replace(element, dict(zip(self.latent.unit, self.copy)))
            kept = tuple(message for message in messages if message.term.expr != ZERO)
            self.naturals.append(Natural(self.latent.name, statistic.kind, tuple(axes), element, kept))

    def _averaged(self, loops: Loops, part: UnitTerm) -> Term:
        """Where a latent is not needed, its terms go with its entropy."""
        mean = self._mean(part, self.step)
        if part.counts == self.latent.counts:
            return Term(masked(part.counts, mean), loops)
        return Term(mean, loops, counts=part.counts)

    def _shape(self, part: UnitTerm, place: Place) -> Expr:
        """The part as a function of the unit at `place`, with unknown numbers for the others that it reads."""
        return self.units.averaged(part.expr, [each for each in part.places if each != place], self._unknown)

    def _unknown(self, expr: Expr, places: dict[Index, Expr]) -> Expr:
        return substitution({s: partial(ref, dataclasses.replace(s, role="data")) for s in self.latent.symbols})(expr)

    def _messages(self, form: NaturalForm, loops: Loops, part: UnitTerm, place: Place) -> list[Message]:
        expr = self.units.averaged(part.expr, [each for each in part.places if each != place], self.step.expect)
        # A subscript that holds another latent must be averaged too.
        inner = [index for index, subscript in zip(self.copy, place) if subscript.has("latent")]
        deltas = dict(zip(self.copy, map(delta, place, self.copy)))
        spread = mul(self._weight(loops), part.counts, *[each for index, each in deltas.items() if index not in inner])
        return [
            Message(
                Term(masked(mul(*map(deltas.__getitem__, inner)), value), (*loops, *part.bound, *inner, *each.axes)),
                loops + part.bound,
                spread,
            )
            for each, value in zip(form.statistics, form.coefficients(expr))
        ]

    def _mean(self, part: UnitTerm, step: Step, shown: bool = False) -> Expr:
        expect = (step.moment or step.expect) if shown else step.expect
        return add(*[total(part.bound, each) for each in terms_of(self.units.averaged(part.expr, part.places, expect))])

    def expect(self, term: Term, shown: bool) -> Expr:
        held = add(*filter(self.units.holds, terms_of(term.expr)))
        parts = self.units.parts(Term(held, term.loops)) if held != ZERO else ()
        return add(sub(term.expr, held), *[self._mean(part, self.step, shown) for part in parts])

    @property
    def conditional(self) -> Conditional:
        found = self.step.conditional
        return dataclasses.replace(
            found, log_joint=self.joint, log_normaliser=self.step.log_normaliser, block=self.latent
        )


def fixed_point(naturals: Sequence[Natural], updates: Sequence[Expr], bound: Expr) -> Callable[[Expr], Expr]:
    """What puts the solution for the natural parameters in an expression."""
    starts = [
        invoke("NaturalShape", [extent(i.dim) for i in each.axes], {"shape": ()}, latent=each.latent, kind=each.kind)
        for each in naturals
    ]
    targets = [Operand(each.axes, update) for each, update in zip(naturals, updates)]
    (sweep,) = invoke("Sweep", [bound, *targets], {"sweep": ()})
    operands = [sweep(), *[start() for (start,) in starts]]
    (state,) = invoke("mean_field", operands, {STATE.name: ()}, integrand=STATE, infer=True)
    return substitution({STATE: state})


def unsolved(expr: Expr) -> Expr:
    """With nothing behind the natural parameters."""
    solutions = {node for node in walk(expr, into_calls=True) if (call := call_of(node)) and call.integrand == STATE}
    return rewriting(lambda node: ref(STATE) if node in solutions else node)(expr) if solutions else expr
