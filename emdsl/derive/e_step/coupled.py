"""The last rule, for latents that fall into no small units: the E-step maximises Jensen's bound over a family.

Exact rules still take each latent that only the terms of its own row or group hold.
"""

from __future__ import annotations

import dataclasses

from emdsl.algebra.build import ZERO, add, sub
from emdsl.algebra.expr import terms_of
from emdsl.derive.density.terms import Hidden, Inapplicable, Term
from emdsl.derive.e_step.eliminate import EXACT_RULES, Elimination, old_parameters
from emdsl.derive.e_step.fields.joint_normal import JointNormal, can_join
from emdsl.language.errors import ModelError


class CoupledElimination(Elimination):
    def _is_local(self, latent: Hidden) -> bool:
        """Whether its terms all lie in its own unit, so that integrating it out ties nothing else together."""
        if latent.time or self.plates.joined.get(latent.name.partition("#")[0]) and not latent.finite:
            return False
        loops = [set(term.loops) for term in self._holding([latent])]
        others = {index.dim for each in loops for index in each - set(latent.unit)}
        if not all(set(latent.unit) <= each for each in loops) or not others.isdisjoint(self.plates.order):
            return False
        return not can_join(latent) or all(others.isdisjoint(x.symbol.dims) for x in self._neighbours([latent]))

    def eliminate_next(self) -> None:
        local = [latent for latent in self.left.values() if self._is_local(latent)]
        in_rows = [x for x in reversed(local) if can_join(x) and any(i.dim in self.plates.order[:1] for i in x.unit)]
        if any(self._tries(rule, latent) for rule in EXACT_RULES for latent in in_rows):
            return
        if apart := [latent for latent in local if not can_join(latent)]:
            self._eliminate_one_of(apart)
            return
        latents = list(self.left.values())
        blamed = next((latent for latent in latents if not can_join(latent)), latents[0])
        try:
            if not can_join(blamed):
                raise Inapplicable("it is neither confined to a unit of its own nor a free continuous value")
            self._join(latents)
        except Inapplicable as reason:
            name = blamed.name.partition("#")[0]
            raise ModelError(blamed.span, f"no rule can integrate out '{name}': {reason}") from None

    def _join(self, latents: list[Hidden]) -> None:
        symbols, terms = [latent.symbol for latent in latents], self._holding(latents)
        held = {
            key: Term(part, term.loops)
            for key, term in self.wanted.items()
            if (part := add(*[each for each in terms_of(term.expr) if not each.sources.isdisjoint(symbols)])) != ZERO
        }
        q = JointNormal(self.plates, latents, terms, list(held.values()), old_parameters(self.joint))
        for key, part in held.items():
            term = self.wanted[key]
            self.wanted[key] = dataclasses.replace(term, expr=add(sub(term.expr, part.expr), q.expect(part)))
        self.pool = [term for term in self.pool if term not in terms]
        self.pool += [Term(part, term.loops) for term in q.left for part in terms_of(term.expr) if part != ZERO]
        self.conditionals.append(q.conditional([latent.name for latent in latents]))
        for latent in latents:
            del self.left[latent.name]
