"""The joint density log p(x, y, θ) as a list of terms, and the latents that must be integrated out of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from emdsl.algebra.build import (
    INFINITY,
    ONE,
    ZERO,
    add,
    apply,
    delta,
    log,
    mul,
    ref,
    replace,
    sub,
    total,
    where,
)
from emdsl.algebra.calls import invoke, named, substitute, substitution
from emdsl.algebra.expr import Expr, Index, Operand, terms_of
from emdsl.derive.density.distributions import Value, either, masked
from emdsl.derive.density.factors import Factors
from emdsl.derive.density.gaps import Gaps, gaps_of
from emdsl.derive.density.observations import add_between, add_equals, restrict
from emdsl.derive.density.plates import Loops, Plates
from emdsl.derive.density.sides import split_at_kinks
from emdsl.derive.density.terms import Hidden, Term
from emdsl.derive.density.translate import Scope, first_step, previous_step
from emdsl.language import model as tree
from emdsl.language.trees import nodes_in, uses_in

DOMAIN_SUPPORTS = {"positive": "positive", "unit": "open_unit", "simplex": "open_unit"}


class Joint(Factors):
    def __init__(
        self, model: tree.Model, plates: Plates, refused: Mapping[str, str] | None = None, interior: bool = False
    ) -> None:
        super().__init__(model, plates, refused)
        self.interior = interior  # with barriers that keep the arguments of distributions inside their domains
        self.has_walls = False  # whether the parameters can take an argument out of its domain
        self.filled: dict[str, Gaps] = {}
        draws = [statement for statement in model.statements if isinstance(statement, tree.Draw)]
        for statement in model.statements:
            self._decide_gaps(statement)
        for draw in draws:
            self._declare(draw)
        for statement in model.statements:
            if isinstance(statement, tree.Draw):
                self._add_draw(statement)
            elif isinstance(statement, tree.Equals):
                add_equals(self, statement)
            else:
                add_between(self, statement)
        for latent, value in self.determined:
            self._substitute(latent, value)
        split_at_kinks(self)
        self.priors = [term for prior in model.priors for term in self._prior(prior)]

    def _decide_gaps(self, statement: tree.Draw | tree.Equals | tree.Between) -> None:
        variable = self.model.variables[statement.name]
        if variable.role != "observed":
            return
        if not variable.dims or variable.dims[0] not in self.plates.order:
            self.refuse_gaps(variable.name, "it is not a column of the rows")
        elif isinstance(statement, tree.Equals) and variable.name in self.parents:
            self.refuse_gaps(variable.name, "other statements use its value")
        elif isinstance(statement, tree.Draw) and self.densities.rank(statement.distribution) > 1:
            self.refuse_gaps(variable.name, "it is a matrix")
        elif self.is_all_or_nothing(variable.name) and variable.name in self.parents:
            self.refuse_gaps(variable.name, "its elements share a total, and other statements use them")

    def _declare(self, draw: tree.Draw) -> None:
        """Decide what stands for the variable in terms: a latent, the data, or the data with latents in its gaps."""
        variable, loops = self.model.variables[draw.name], self.plates.loops(draw.loops)
        own = self.cells(draw)[len(loops) :] or tuple(Index(dim) for dim in variable.dims[len(loops) :])
        seen = self.seen(draw.name, *loops, *own) if variable.role == "observed" else ONE
        if variable.role == "latent":
            self.translate.readers[draw.name] = self.new_hidden(draw.name, draw)[1]
        elif seen == ONE or self.is_all_or_nothing(draw.name) or not (draw.name in self.parents or own):
            return
        elif variable.support == "real":
            self.filled[draw.name] = gaps_of(self, draw)
            self.translate.readers[draw.name] = self.filled[draw.name].read
        else:
            data = ref(self.translate.symbols[draw.name], *loops)
            latent, read = self.new_hidden(draw.name, draw)
            self.translate.readers[draw.name] = read
            if latent.finite:
                self.add_constraint(mul(seen, log(delta(read(loops, None), data))), loops, draw.name)
            else:
                restrict(latent, where(seen, data, latent.low), where(seen, data, latent.high))
        self.values[draw.name] = Term(self.translate.readers[draw.name]((*loops, *own), None), loops, draw.name), own

    def _any_seen(self, name: str, loops: Loops) -> Expr:
        own = [Index(dim) for dim in self.model.variables[name].dims[len(loops) :]]
        seen = self.seen(name, *loops, *own)
        return apply("lt", 0, total(own, seen)) if own and seen != ONE else seen

    def _matters(self, statement: tree.Draw | tree.Equals | tree.Between, loops: Loops) -> Expr:
        """1 where an observation is seen, or something seen depends on it; elsewhere it is no part of Q."""
        if self.model.variables[statement.name].role != "observed":
            return ONE
        if statement.name in self.plates.lagged:
            return self._matters_later(statement.name, loops)
        if self.plates.loops(statement.loops)[: len(loops)] != loops:
            return ONE
        inner = self.plates.loops(statement.loops)
        children = [s for s in self.model.statements if any(use.name == statement.name for use in uses_in(s))]
        reasons = [self._any_seen(statement.name, inner), *[self._matters(child, inner) for child in children]]
        if ONE in reasons or self.plates.joined[statement.name]:
            return ONE
        return (
            reasons[0]
            if len(reasons) == 1 and inner == loops
            else apply("lt", 0, total(inner[len(loops) :], add(*reasons)))
        )

    def _matters_later(self, name: str, loops: Loops) -> Expr:
        """For an observation that later steps use: 1 unless it, and all that it leads to, are empty from here on."""
        family = [name]
        for member in family:
            users = (s.name for s in self.model.statements if any(use.name == member for use in uses_in(s)))
            family += [user for user in users if user not in family]
        draws = [self.draw_of(member) for member in family]
        if not all(
            d and self.model.variables[d.name].role == "observed" and self.plates.loops(d.loops) == loops for d in draws
        ):
            return ONE
        seen, time = [self._any_seen(member, loops) for member in family], loops[self.plates.lagged[name]]
        if ONE in seen:
            return ONE
        operands = [Operand((time,), add(*seen)), Operand((time,), previous_step(time, time.dim))]
        return invoke("any_from_here_on", operands, {f"{name}_matters": (time.dim,)})[0](time)

    def _value(self, draw: tree.Draw, element: Index | None) -> Value:
        variable, loops = self.model.variables[draw.name], self.plates.loops(draw.loops)
        read = self.translate.readers[draw.name]
        latent = self.hidden.get(draw.name)
        hidden = latent is not None and not latent.finite and not latent.event
        return Value(
            lambda *own: read((*loops, *own), None),
            variable.dims[len(loops) :],
            variable.support,
            variable.labels,
            hidden,
            element,
        )

    def _add_draw(self, draw: tree.Draw) -> None:
        loops, scope = self.scope(draw.loops)
        cells, counts = self.cells(draw) if draw.name in self.filled else loops, ONE
        value = self._value(draw, cells[-1] if cells != loops else None)
        if draw.name not in self.filled and draw.name not in self.hidden:
            counts = self._any_seen(draw.name, loops)
        density = self.densities.log_density(draw.distribution, scope, value)
        first = self._first_step(draw, scope)
        if draw.initially:
            density = either(first, self.densities.log_density(draw.initially, scope, value), density)
        hidden = draw.name in self.values
        term = Term(masked(counts, density), cells, draw.name, self._matters(draw, loops) if hidden else ONE)
        if draw.name in self.filled:
            self.filled[draw.name].add_terms(term)
        else:
            self.terms.append(term)
        margins = [*self.densities.margins(draw.distribution, scope)]
        if draw.initially:
            margins = [margin.only_if(apply("not", first)) for margin in margins]
            margins += [margin.only_if(first) for margin in self.densities.margins(draw.initially, scope)]
        for margin in margins:
            self.has_walls |= margin.slack.has("old")
            self.terms += self.densities.domains.terms(margin.only_if(counts), loops, draw.name, self.interior)
        if value.hidden:
            limits = self.densities.limits(draw.distribution, scope)
            at_first = self.densities.limits(draw.initially or draw.distribution, scope)
            low, high = (where(first, *pair) for pair in zip(at_first, limits))
            restrict(self.hidden[draw.name], low, high)
        normal, latent = draw.distribution, self.hidden.get(draw.name)
        is_normal = isinstance(normal, tree.Named) and normal.name in ("Normal", "MvNormal") and not draw.initially
        if latent and is_normal and isinstance(normal, tree.Named) and latent.unit == loops:
            latent.prior_mean = self.densities.arguments(normal, scope)[0]

    def _first_step(self, draw: tree.Draw, scope: Scope) -> Expr:
        if not draw.initially:
            return ONE
        lags = [node.of for node in nodes_in(draw.distribution) if isinstance(node, tree.Previous)]
        time = lags[0] if lags else draw.loops[-1].index
        return ref(first_step(str(time.labels)), scope[time.name])

    def expressions(self, ignored: Collection[str] = ()) -> list[Expr]:
        """All that the density is made of: its terms but those about `ignored`, its priors, and the latents' bounds."""
        exprs = [term.expr for term in self.terms + self.priors if term.about not in ignored]
        return exprs + [end for latent in self.hidden.values() for end in (latent.low, latent.high)]

    def collapse(self, name: str) -> bool:
        """Replace a censored latent on which nothing depends by the probability of its interval, if that is known."""
        latent = self.hidden.get(name)
        draw = self.draw_of(name)
        holding = [term for term in self.terms if latent and latent.symbol in term.expr.sources]
        # The density of a Uniform does not hold its value, so the one term that does may be a child's.
        if not (latent and draw and latent.restricted and [term.about for term in holding] == [name]) or draw.initially:
            return False
        loops, scope = self.scope(draw.loops)
        low, high = named(f"{name}_low", latent.low), named(f"{name}_high", latent.high)
        exact = named(f"{name}_exact", apply("eq", low, high))
        upper = INFINITY if latent.exact_or_unbounded_above else where(exact, INFINITY, high)
        mass = ZERO if latent.exact_or_free else self.densities.closed_log_mass(draw.distribution, scope, low, upper)
        if mass is None:
            return False
        density = substitute(holding[0].expr, {latent.symbol: lambda *at: low})
        shared = add(*[term for term in terms_of(density) if term in terms_of(mass)])
        marginal = add(
            shared,
            either(exact, sub(density, shared), sub(mass, shared)),
            named(f"{name}_log_possible", log(apply("le", low, high))),
        )
        self.terms = [Term(marginal, loops, name) if term is holding[0] else term for term in self.terms]
        del self.hidden[name], self.values[name]
        return True

    def _substitute(self, latent: Hidden, value: Expr) -> None:
        put = substitution({latent.symbol: lambda *at: replace(value, dict(zip(latent.unit, at)))})
        del self.hidden[latent.name]
        self.terms = [dataclasses.replace(term, expr=put(term.expr)) for term in self.terms]
        self.values = {name: (Term(put(t.expr), t.loops, name), own) for name, (t, own) in self.values.items()}
        for other in self.hidden.values():
            other.low, other.high, other.prior_mean = put(other.low), put(other.high), None

    def _prior(self, prior: tree.Prior) -> Iterator[Term]:
        loops, scope = self.scope(prior.loops)
        shape, rank = prior.target.shape, self.densities.rank(prior.distribution)
        lead = tuple(Index(dim) for dim in shape[: len(shape) - rank])
        support = DOMAIN_SUPPORTS.get(self.model.variables[prior.target.name].domain, "real")
        value = Value(lambda *own: self.translate(prior.target, scope, *lead, *own), shape[len(lead) :], support)
        yield Term(self.densities.log_density(prior.distribution, scope, value), loops + lead, prior.target.name)
        for margin in self.densities.margins(prior.distribution, scope):
            yield from self.densities.domains.terms(margin, loops, prior.target.name, interior=False)
