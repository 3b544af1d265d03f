"""The last rule, for latents that fall into no small units: the E-step maximises Jensen's bound over a family.

Exact rules still take each latent that only the terms of its own row or group hold.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy

from emdsl.algebra.build import ONE, ZERO, add, apply, log, mul, replace, sub, total
from emdsl.algebra.calculus import degree
from emdsl.algebra.calls import rewriting
from emdsl.algebra.collect import TooLarge
from emdsl.algebra.expr import Apply, Expr, Mul, Symbol, factors_of, is_apply, symbol_of, terms_of, walk
from emdsl.derive.density.distributions import masked
from emdsl.derive.density.joint import Joint
from emdsl.derive.density.terms import Hidden, Inapplicable, Step, Term
from emdsl.derive.e_step.eliminate import EXACT_RULES, Elimination, EStep, old_parameters
from emdsl.derive.e_step.factors.mean_field import STATE, Factor, Natural, fixed_point
from emdsl.derive.e_step.fields.joint_normal import JointNormal, can_join
from emdsl.derive.e_step.quadrature import require_real_elements
from emdsl.language.errors import ModelError
from emdsl.runtime.base.spec import MAX_CONFIGURATIONS


def _by_cases(node: Expr) -> Expr:
    """log(1 - (p if z else q)) as a choice of logarithms, in which a Beta latent shows its conjugacy."""
    parts = terms_of(node.args[0]) if is_apply(node, "log") and node.has("latent") else ()
    choices = [each for part in parts for each in factors_of(part) if is_apply(each, "where", "select")]
    if len(parts) != 2 or ONE not in parts or len(choices) != 1 or not isinstance(choice := choices[0], Apply):
        return node
    sides = [_by_cases(log(replace(node.args[0], {choice: side}))) for side in choice.args[1:]]
    return apply(choice.name, choice.args[0], *sides)


class CoupledElimination(Elimination):
    def __init__(self, joint: Joint, with_posteriors: bool, kept: Sequence[str] = ()) -> None:
        """The latents that are `kept` count even where nothing seen depends on them."""
        super().__init__(joint, with_posteriors)
        self.with_posteriors, self.kept = with_posteriors, list(kept)
        by_cases = rewriting(_by_cases)
        # A finite latent that nothing seen depends on sums to 1, but under a factorised q it would lower the bound.
        needed = {x.name: joint.is_needed(x) for x in self.left.values() if x.finite and not x.time}
        self.needed = needed = {name: mask for name, mask in needed.items() if mask != ONE and name not in kept}
        for name, mask in needed.items():
            self.left[name] = dataclasses.replace(self.left[name], counts=mul(self.left[name].counts, mask))
        self.pool = [
            dataclasses.replace(term, expr=by_cases(term.expr), counts=needed.get(term.about, ONE))
            for term in self.pool
        ]
        for key, term in self.wanted.items():
            self.wanted[key] = dataclasses.replace(term, expr=masked(needed.get(term.about, ONE), by_cases(term.expr)))
        self.naturals: list[tuple[Natural, int]] = []  # each with the key of its first message among the `wanted`

    def _apply(self, latents: Sequence[Hidden], rule: Callable[[Expr, Expr], Step]) -> None:
        """A neighbour's integral will hold this one, so it cannot be left out anywhere that this one counts."""
        neighbours = self._neighbours(latents)
        super()._apply(latents, rule)
        self.kept += [x.name for x in neighbours if x.name in self.needed and x.counts != latents[0].counts]

    def _is_local(self, latent: Hidden) -> bool:
        """Whether its terms all lie in its own unit, so that integrating it out ties nothing else together."""
        if latent.time or self.plates.joined.get(latent.name.partition("#")[0]) and can_join(latent):
            return False
        sizes = [self.joint.translate.fixed_size(str(dim)) or math.inf for dim in (latent.symbol.labels, *latent.event)]
        if latent.finite and latent.event and (sizes[2:] or sizes[0] ** min(sizes[1], 99) > MAX_CONFIGURATIONS):
            return False
        loops = [set(term.loops) for term in self._holding([latent])]
        others = {index.dim for each in loops for index in each - set(latent.unit)}
        if not all(set(latent.unit) <= each for each in loops) or not others.isdisjoint(self.plates.order):
            return False
        return not can_join(latent) or all(others.isdisjoint(x.symbol.dims) for x in self._neighbours([latent]))

    def eliminate_next(self) -> None:
        """Take blocks out under a q of their own, outermost first, until the rest can be taken together."""
        rest, candidates = None, sorted(self.left.values(), key=self._reluctance)
        with suppress(ModelError):
            rest = None if self._has_products() else self._finished()
        if rest:  # once q is factorised, a latent's own family is better than a normal that only approximates it
            exact = all(conditional.exact for conditional in rest.conditionals)
            candidates = [] if exact or not self.naturals else list(filter(can_join, candidates))
        if not any(map(self._factorises, candidates)):
            vars(self).update(vars(rest or self._finished()))

    def _has_products(self) -> bool:
        """Where two arrays of latents multiply each other, or two parts of one, their posterior is far from normal."""
        shared = [x.symbol for x in self.left.values() if can_join(x) and not self._is_local(x)]
        for term in self.pool:
            for node in walk(term.expr, into_calls=True):
                held = [each for each in map(symbol_of, node.args) if each in shared] if isinstance(node, Mul) else []
                if len({*held}) > 1 or (held[1:] and degree(term.expr, shared) > 2):
                    return True
        return False

    def _reluctance(self, latent: Hidden) -> tuple[bool, ...]:
        """To be factorised. The joint normal q would keep more of its correlations, and one in the rows is large."""
        return can_join(latent), latent.time is not None, not set(latent.symbol.dims).isdisjoint(self.plates.order[:1])

    def _finished(self) -> CoupledElimination:
        trial = copy(self)
        vars(trial).update({name: copy(part) for name, part in vars(self).items() if isinstance(part, list | dict)})
        while trial.left:
            trial._eliminate_unfactorised()
        return trial

    def _eliminate_unfactorised(self) -> None:
        local = [latent for latent in self.left.values() if self._is_local(latent)]
        in_rows = [x for x in reversed(local) if can_join(x) and any(i.dim in self.plates.order[:1] for i in x.unit)]
        if any(self._tries(rule, latent) for rule in EXACT_RULES for latent in in_rows):
            return
        if apart := [latent for latent in local if not can_join(latent)]:
            self._eliminate_one_of(apart)
            return
        latents = list(self.left.values())
        if any(self._factorises(x, exactly=True) for x in latents if x.finite or (self.naturals and not x.time)):
            return
        blamed = next((latent for latent in latents if not can_join(latent)), latents[0])
        try:
            if not can_join(blamed):
                if not blamed.finite:
                    require_real_elements(blamed)
                raise Inapplicable("it is neither confined to a unit of its own nor a free continuous value")
            self._join(latents)
        except Inapplicable as reason:
            name = blamed.name.partition("#")[0]
            raise ModelError(blamed.span, f"no rule can integrate out '{name}': {reason}") from None

    def _factorises(self, latent: Hidden, exactly: bool = False) -> bool:
        """`exactly` only if its units are independent already, and no other latent is left in their terms."""
        others = [symbol for other in self.left.values() if other is not latent for symbol in other.symbols]
        terms, bounds = self._holding([latent]), [end for x in self.left.values() for end in (x.low, x.high)]
        if (exactly and self._neighbours([latent])) or any(latent.symbol in end.sources for end in bounds):
            return False
        if latent.finite and self.plates.reach.get(latent.name.partition("#")[0], 0) > 1:
            return False  # its copies at earlier steps must equal it, which no product of distributions allows
        try:
            q = self._factor(latent, terms, others)
            if exactly and q.naturals:
                return False
            shown = {key: key < 0 for key in self.wanted}
            self.wanted = {k: dataclasses.replace(t, expr=q.expect(t, shown[k])) for k, t in self.wanted.items()}
        except (Inapplicable, TooLarge):
            return False
        for natural in q.naturals:
            start = max(self.wanted) + 1
            self.wanted |= {key: message.term for key, message in enumerate(natural.messages, start)}
            self.naturals.append((natural, start))
        self.pool = [term for term in self.pool if term not in terms]
        new = [*q.left, *q.averaged, q.entropy]
        self.pool += [dataclasses.replace(t, expr=part) for t in new for part in terms_of(t.expr) if part != ZERO]
        self.conditionals.append(q.conditional)
        del self.left[latent.name]
        for other in self.left.values():
            if other.prior_mean and q.units.holds(other.prior_mean(*other.event_indices()[-1:])):
                other.prior_mean = None
        return True

    def _factor(self, latent: Hidden, terms: list[Term], others: list[Symbol]) -> Factor:
        """A product of two units of a normal latent is linear in each, as long as they are not the same unit."""
        try:
            return Factor(latent, terms, others, self.plates, len(self.naturals))
        except Inapplicable:
            if latent.support != "real" or latent.time:
                raise
            return Factor(latent, terms, others, self.plates, len(self.naturals), distinct=True)

    def run(self) -> EStep:
        while self.left:
            self.eliminate_next()
        if not self.needed.keys().isdisjoint(self.kept):
            return CoupledElimination(self.joint, self.with_posteriors, self.kept).run()
        updates = self._solve() if self.naturals else ()
        return dataclasses.replace(super().run(), updates=updates)

    def _solve(self) -> tuple[tuple[Expr, Expr], ...]:
        updates = [
            add(
                *[
                    total(message.loops, mul(message.spread, part))
                    for key, message in enumerate(natural.messages, start)
                    for part in terms_of(self.wanted.pop(key).expr)
                ]
            )
            for natural, start in self.naturals
        ]
        varying = [term for term in self.pool if STATE in term.expr.sources]
        bound = add(*[total(term.loops, mul(self.plates.weight(term.loops), term.expr)) for term in varying])
        solved = fixed_point([natural for natural, _ in self.naturals], updates, bound)
        self.pool = [dataclasses.replace(term, expr=solved(term.expr)) for term in self.pool]
        self.wanted = {key: dataclasses.replace(term, expr=solved(term.expr)) for key, term in self.wanted.items()}
        self.conditionals = [each.with_expressions(solved) for each in self.conditionals]
        return tuple((solved(each.value), solved(update)) for (each, _), update in zip(self.naturals, updates))

    def _join(self, latents: list[Hidden]) -> None:
        symbols, terms = [latent.symbol for latent in latents], self._holding(latents)
        held = {
            key: Term(part, term.loops)
            for key, term in self.wanted.items()
            if (part := add(*[each for each in terms_of(term.expr) if not each.sources.isdisjoint(symbols)])) != ZERO
        }
        q = JointNormal(self.plates, latents, terms, list(held.values()), old_parameters(self.joint))
        for key, inside in held.items():
            term = self.wanted[key]
            self.wanted[key] = dataclasses.replace(term, expr=add(sub(term.expr, inside.expr), q.expect(inside)))
        self.pool = [term for term in self.pool if term not in terms]
        self.pool += [Term(part, term.loops) for term in q.left for part in terms_of(term.expr) if part != ZERO]
        self.conditionals.append(q.conditional([latent.name for latent in latents]))
        for latent in latents:
            del self.left[latent.name]
