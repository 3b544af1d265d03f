"""The E-step: integrate the latents out from the leaves up, and take expectations by the tower rule as they go."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from emdsl.algebra.build import ONE, ZERO, add, delta, ref, square, sub
from emdsl.algebra.calculus import degree
from emdsl.algebra.calls import define, substitute, substitution
from emdsl.algebra.expr import Expr, Index, Symbol, terms_of
from emdsl.derive.density.distributions import masked
from emdsl.derive.density.joint import Joint
from emdsl.derive.density.terms import Conditional, CrossedColumns, Hidden, Inapplicable, Step, Term
from emdsl.derive.e_step.elements import elementwise, is_separable
from emdsl.derive.e_step.families import conjugate_gamma, conjugate_inverse_gamma, conjugate_proportions, split
from emdsl.derive.e_step.finite import enumerate_values, finite_chain
from emdsl.derive.e_step.normal import conjugate_normal, log_normal, normal_chain, restricted_normal
from emdsl.derive.e_step.quadrature import quadrature
from emdsl.language.errors import ModelError
from emdsl.runtime.base.spec import LONGEST_INTEGRATED_VECTOR

MOST_QUADRATURE_DIMENSIONS = LONGEST_INTEGRATED_VECTOR
MOST_COUPLED_FINITE = 12  # finite latents of one unit whose values are enumerated together
MOST_JOINT_VALUES = 100_000

# In order of preference. Each takes the latent, the terms that hold it, and those of them that its statement gave.
EXACT_RULES = (
    conjugate_normal,
    conjugate_gamma,
    conjugate_proportions,
    restricted_normal,
    log_normal,
    conjugate_inverse_gamma,
)


@dataclass(frozen=True)
class Posterior:
    """Of one variable: the probability of each value or the mean, and the variance, over `axes`."""

    axes: tuple[Index, ...]
    mean: Expr
    variance: Expr | None


@dataclass(frozen=True)
class EStep:
    conditionals: tuple[Conditional, ...]
    loglik: tuple[Term, ...]
    expected: tuple[Term, ...]  # the terms of Q
    posteriors: dict[str, Posterior]
    updates: tuple[tuple[Expr, Expr], ...] = ()  # of a factorised q: each natural parameter, and its best value


def new_parameters(joint: Joint) -> Callable[[Expr], Expr]:
    olds = [symbol for symbol in joint.translate.symbols.values() if symbol.role == "old"]
    return substitution({old: partial(ref, dataclasses.replace(old, role="new")) for old in olds})


def old_parameters(joint: Joint) -> Callable[[Expr], Expr]:
    olds = [symbol for symbol in joint.translate.symbols.values() if symbol.role == "old"]
    return substitution({dataclasses.replace(old, role="new"): partial(ref, old) for old in olds})


class Elimination:
    def __init__(self, joint: Joint, with_posteriors: bool) -> None:
        self.joint, self.plates = joint, joint.plates
        self.left = dict(joint.hidden)
        self.pool = [dataclasses.replace(term, expr=part) for term in joint.terms for part in terms_of(term.expr)]
        as_new = new_parameters(joint)
        # What must have its expectation taken: the terms of Q, then the moments that users can ask for.
        self.wanted = {
            n: Term(masked(t.counts, as_new(t.expr)), t.loops, t.about) for n, t in enumerate(joint.terms) if t.complete
        }
        self.q_keys = list(self.wanted)
        self.axes: dict[str, tuple[Index, ...]] = {}
        self.moments: dict[tuple[str, int], int] = {}
        for name, (term, own) in joint.values.items() if with_posteriors else ():
            self._want_moments(name, term, own)
        self.conditionals: list[Conditional] = []
        self.dimensions: dict[Symbol, int] = {}  # of the quadrature that lies under each latent still left

    def _want_moments(self, name: str, value: Term, own: tuple[Index, ...]) -> None:
        labels = self.joint.model.variables[name].labels
        state = (Index(labels),) if labels else ()
        self.axes[name] = (*state, *value.loops, *own)
        mean = ref(Symbol(name, "statistic"), *value.loops, *own)
        for order, expr in enumerate(
            [delta(value.expr, *state)] if state else [value.expr, square(sub(value.expr, mean))]
        ):
            self.moments[name, order] = key = -1 - len(self.moments)
            self.wanted[key] = Term(expr, (*value.loops, *own))

    def run(self) -> EStep:
        while self.left:
            self.eliminate_next()
        posteriors = {}
        for name, axes in self.axes.items():
            mean, variance = self.wanted[self.moments[name, 0]].expr, None
            if (name, 1) in self.moments:
                known = {Symbol(name, "statistic"): define(f"{name}_posterior_mean", mean, axes)}
                variance = substitute(self.wanted[self.moments[name, 1]].expr, known)
            posteriors[name] = Posterior(axes, mean, variance)
        by_loops: dict[frozenset[Index], list[Term]] = {}
        for term in self.pool:
            by_loops.setdefault(frozenset(term.loops), []).append(term)
        loglik = tuple(Term(add(*[term.expr for term in terms]), terms[0].loops) for terms in by_loops.values())
        return EStep(tuple(self.conditionals), loglik, tuple(self.wanted[key] for key in self.q_keys), posteriors)

    def _holding(self, latents: Sequence[Hidden]) -> list[Term]:
        symbols = [symbol for latent in latents for symbol in latent.symbols]
        return [term for term in self.pool if not term.expr.sources.isdisjoint(symbols)]

    def _neighbours(self, latents: Sequence[Hidden]) -> list[Hidden]:
        exprs = [term.expr for term in self._holding(latents)] + [end for x in latents for end in (x.low, x.high)]
        sources = frozenset().union(*[expr.sources for expr in exprs])
        return [x for x in self.left.values() if x not in latents and not sources.isdisjoint(x.symbols)]

    def eliminate_next(self) -> None:
        self._eliminate_one_of(list(self.left.values()))

    def _eliminate_one_of(self, candidates: Sequence[Hidden]) -> None:
        """Take the deepest latents; of those, continuous before finite before chains, and the least entangled first."""
        bounding = frozenset().union(*[end.sources for x in self.left.values() for end in (x.low, x.high)])

        def urgency(latent: Hidden) -> tuple[int, ...]:
            tangled = sum(other.finite == latent.finite for other in self._neighbours([latent]))
            return (
                -len(self.plates.places(latent.unit)),
                bool(latent.before),
                latent.finite,
                latent.symbol in bounding,
                tangled,
            )

        ranks = {latent.name: urgency(latent) for latent in candidates}
        tied = [latent for latent in reversed(candidates) if ranks[latent.name] == min(ranks.values())]
        latent = tied[0]
        seen_sum = next((each for each in self.joint.sums if any(x in tied for x in each.members)), None)
        try:
            if seen_sum:
                latent = seen_sum.members[0]
                self._apply(seen_sum.members, lambda joint, own: split(seen_sum, joint))
            elif latent.before:
                chains = self._coupled_chains(latent)
                rows_are_steps = latent.time is not None and latent.time.dim == self.plates.order[0]
                if latent.finite:
                    self._apply(chains, lambda joint, own: finite_chain(chains, joint, rows_are_steps))
                else:
                    self._apply(chains, lambda joint, own: normal_chain(chains, joint, own, rows_are_steps))
            elif latent.finite:
                self._check_joint_values(latent)
                self._apply([latent], lambda joint, own: enumerate_values(latent, joint))
            elif not any(self._tries(rule, each) for rule in EXACT_RULES for each in tied):
                # A vector of independent elements goes first: another latent's integral would couple them.
                peers = [x for x in candidates if ranks[x.name][:-1] == ranks[latent.name][:-1]]
                latent = max([latent, *peers], key=self._separable_axes)
                rules = [partial(elementwise, rule, self.plates) for rule in (*EXACT_RULES, self._quadrature)]
                if not (self._separable_axes(latent) and any(self._tries(rule, latent) for rule in rules[:-1])):
                    self._apply([latent], partial(rules[-1], latent))
        except Inapplicable as reason:
            name = latent.name.partition("#")[0]
            raise ModelError(latent.span, f"no rule can integrate out '{name}': {reason}") from None

    def _tries(self, rule: Callable[[Hidden, Expr, Expr], Step], latent: Hidden) -> bool:
        try:
            self._apply([latent], partial(rule, latent))
        except Inapplicable:
            return False
        return True

    def _coupled_chains(self, latent: Hidden) -> list[Hidden]:
        chains = [latent]
        while more := [x for x in self._neighbours(chains) if x.before and set(x.unit) == set(latent.unit)]:
            chains += more
        for other in chains:
            if other.finite != latent.finite or other.time is not latent.time:
                raise Inapplicable(
                    f"it is coupled with the chain '{other.name}'. A finite and a continuous chain together, or "
                    "chains along two dimensions, have no exact posterior of a manageable size"
                )
        return [x for x in self.left.values() if x in chains]

    def _check_joint_values(self, latent: Hidden) -> None:
        coupled = [x for x in [latent, *self._neighbours([latent])] if x.finite]
        values = math.prod(self.joint.translate.fixed_size(str(x.symbol.labels)) or 2 for x in coupled)
        if len(coupled) > MOST_COUPLED_FINITE or (len(coupled) > 1 and values > MOST_JOINT_VALUES):
            raise Inapplicable(
                f"it is coupled with {len(coupled) - 1} other finite latents; the limit is {MOST_COUPLED_FINITE} "
                f"together, with {MOST_JOINT_VALUES:,} joint values"
            )

    def _separable_axes(self, latent: Hidden) -> int:
        return len(latent.event) * all(is_separable(latent, term.expr) for term in self._holding([latent]))

    def _shows_polynomials(self) -> bool:
        latents = [latent.symbol for latent in self.joint.hidden.values()]
        return bool(self.moments) and all(degree(term.expr, latents) <= 2 for term, _ in self.joint.values.values())

    def _quadrature(self, latent: Hidden, joint: Expr, own: Expr) -> Step:
        length = math.prod(self.joint.translate.usual_size(dim) or 1 for dim in latent.event)
        dimensions = self.dimensions.get(latent.symbol, 0) + length
        if dimensions > MOST_QUADRATURE_DIMENSIONS:
            raise Inapplicable(
                f"it needs quadrature in {dimensions} dimensions a unit; the limit is {MOST_QUADRATURE_DIMENSIONS}"
            )
        self.dimensions[latent.symbol] = dimensions
        terms = [term.expr for term in self.joint.terms]
        return quadrature(latent, joint, terms, self._shows_polynomials(), new_parameters(self.joint))

    def _with_prior_cancelled(self, latent: Hidden, step: Step) -> Expr:
        """The log normaliser, which takes the prior's out of the pool if they can be subtracted term by term."""
        own = [term for term in self.pool if term.about == latent.name]
        plain = latent.counts == ONE and all(term.loops == latent.unit and term.counts == ONE for term in own)
        if not (step.over_prior and plain and step.over_prior[1].has("old")):
            return step.log_normaliser
        if add(step.over_prior[1], *[term.expr for term in own]) != ZERO:
            return step.log_normaliser
        self.pool = [term for term in self.pool if term not in own]
        return step.over_prior[0]

    def _apply(self, latents: Sequence[Hidden], rule: Callable[[Expr, Expr], Step]) -> None:
        unit, terms = latents[0].unit, self._holding(latents)
        if lacking := tuple(i for i in unit if any(i not in self.plates.places(term.loops) for term in terms)):
            if not latents[0].time and all(index.dim not in self.plates.order for index in lacking):
                raise CrossedColumns(latents[0].name, lacking)
            raise Inapplicable(
                "it is crossed with another latent (as row and column effects are), so the hidden variables do not "
                "fall into independent units"
            )
        lifted = [self.plates.lift(term.expr, term.loops, unit) for term in terms]
        own = add(*[expr for expr, term in zip(lifted, terms) if any(term.about == x.name for x in latents)])
        step = rule(add(*lifted), own)
        symbols = [symbol for latent in latents for symbol in latent.symbols]
        expected = {}
        for key, term in self.wanted.items():
            held = add(*[part for part in terms_of(term.expr) if not part.sources.isdisjoint(symbols)])
            if held != ZERO:
                expect = step.moment if step.moment and key not in self.q_keys else step.expect
                mean = expect(held, self.plates.places(term.loops))
                expected[key] = dataclasses.replace(term, expr=add(sub(term.expr, held), mean))

        under = max(self.dimensions.get(latent.symbol, 0) for latent in latents)
        for other in self._neighbours(latents):
            self.dimensions[other.symbol] = max(self.dimensions.get(other.symbol, 0), under)
        self.wanted |= expected
        if step.boundary != ZERO:
            self.q_keys.append(key := max(self.wanted) + 1)
            self.wanted[key] = Term(masked(latents[0].counts, step.boundary), unit)
        self.pool = [term for term in self.pool if term not in terms]
        log_normaliser = self._with_prior_cancelled(latents[0], step) if self.joint.gaps else step.log_normaliser
        self.pool += [Term(part, unit) for part in terms_of(masked(latents[0].counts, log_normaliser))]
        self.conditionals.append(
            dataclasses.replace(step.conditional, log_joint=add(*lifted), log_normaliser=step.log_normaliser)
        )
        for latent in latents:
            del self.left[latent.name]
        for other in self.left.values():
            if other.prior_mean and not other.prior_mean(*other.event_indices()[-1:]).sources.isdisjoint(symbols):
                other.prior_mean = None
