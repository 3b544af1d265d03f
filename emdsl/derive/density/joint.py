"""The joint density log p(x, y, θ) as a list of terms, and the latents that must be integrated out of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from functools import partial

import numpy as np

from emdsl.algebra.build import (
    INFINITY,
    MINUS_INFINITY,
    ONE,
    ZERO,
    add,
    apply,
    const,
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
from emdsl.algebra.sides import defined_where_empty
from emdsl.derive.density.distributions import Value, either, masked
from emdsl.derive.density.factors import Factors
from emdsl.derive.density.gaps import Gaps, gaps_of
from emdsl.derive.density.observations import add_between, add_equals, restrict
from emdsl.derive.density.plates import Loops, Plates
from emdsl.derive.density.points import has_points, mass_wins, none_applies, point_masses, value_with, without_points
from emdsl.derive.density.sides import split_at_kinks
from emdsl.derive.density.terms import Hidden, Term
from emdsl.derive.density.translate import Lag, Reader, Translator, previous_step, stepped_back
from emdsl.derive.density.unseen import counts_in_condition
from emdsl.language import model as tree
from emdsl.language.catalog import DISCRETE_SUPPORTS
from emdsl.language.errors import ModelError
from emdsl.language.trees import named_parts, uses_in

DOMAIN_SUPPORTS = {"positive": "positive", "unit": "open_unit", "simplex": "open_unit"}
# In a latent's moments these stand for the infinities, so that a probability of 0 cancels them.
_FINITE_ENDS = {INFINITY: const(10**150), MINUS_INFINITY: const(-(10**150))}


def _deciding_points(law: tree.Distribution) -> list[tree.Node]:
    """The conditions and values of the point masses."""
    if isinstance(law, tree.Either):
        return [law.condition, *_deciding_points(law.then), *_deciding_points(law.otherwise)]
    return list(law.arguments) if isinstance(law, tree.Named) and law.name == tree.EXACTLY else []


class Joint(Factors):
    def __init__(
        self, model: tree.Model, plates: Plates, refused: Mapping[str, str] | None = None, interior: bool = False
    ) -> None:
        super().__init__(model, plates, refused)
        self.interior = interior  # with barriers that keep the arguments of distributions inside their domains
        self.has_walls = False  # whether the parameters can take an argument out of its domain, or leave their prior
        self.filled: dict[str, Gaps] = {}
        self._bare: dict[str, Reader] = {}  # of the latents that have point masses: their own symbols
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
        self.recorded = self._add_condition(model.given) if model.given else ONE
        self.priors = [term for prior in model.priors for term in self._prior(prior)]

    def _decide_gaps(self, statement: tree.Draw | tree.Equals | tree.Between) -> None:
        variable = self.model.variables[statement.name]
        if variable.role != "observed":
            return
        if not variable.dims or variable.dims[0] not in self.plates.order:
            self.refuse_gaps(variable.name, "it is not a column of the rows")
        elif isinstance(statement, tree.Equals) and variable.name in self.parents:
            self.refuse_gaps(variable.name, "other statements use its value")
        elif (
            isinstance(statement, tree.Draw)
            and has_points(statement)
            and not variable.labels
            and variable.name in self.parents
        ):
            self.refuse_gaps(variable.name, "it has a point mass, and other statements use its value")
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
            latent, read = self.new_hidden(draw.name, draw)
            self.translate.readers[draw.name] = read
            if has_points(draw) and not latent.finite:
                self._bare[draw.name] = read
                self.translate.readers[draw.name] = partial(self._read_with_points, draw)
                self.points[draw.name] = point_masses(self.translate, draw, self.scope(draw.loops)[1], own)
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
        if variable.name not in self.model.unseen:
            value = replace(self.translate.readers[draw.name]((*loops, *own), None), _FINITE_ENDS)
            self.values[draw.name] = Term(value, loops, draw.name), own

    def _read_with_points(self, draw: tree.Draw, at: tuple[Expr, ...], lag: Lag | None) -> Expr:
        here = stepped_back(at, self.model.variables[draw.name].dims, lag)
        scope = {loop.index.name: subscript for loop, subscript in zip(draw.loops, here)}
        laws = [each for each in (draw.distribution, draw.initially) if each and without_points(each) != each]
        deciding = [node for law in laws for node in _deciding_points(law)]
        if lag and any(self.model.variables[use.name].role == "latent" for use in uses_in(tuple(deciding))):
            message = f"later steps use '{draw.name}', so no latent can set its point mass"
            raise ModelError(draw.span, message, "Draw a latent of its own, and choose between the two with 'let'.")
        return value_with(point_masses(self.translate, draw, scope, here[len(scope) :]), self._bare[draw.name](at, lag))

    def _laws(self, draw: tree.Draw) -> list[tree.Distribution]:
        """The distribution of the variable's own symbol; and that of its first steps, if it has one."""
        laws = [each for each in (draw.distribution, draw.initially) if each]
        return [without_points(law) or law for law in laws] if draw.name in self._bare else laws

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

    def is_needed(self, latent: Hidden) -> Expr:
        """0 for a unit that only empty cells depend on."""
        draw = self.draw_of(latent.name) if latent.name in self.model.variables else None
        if not draw or self.model.variables[latent.name].role != "latent" or self.model.given:
            return ONE
        children = [s for s in self.model.statements if any(use.name == latent.name for use in uses_in(s))]
        reasons = [self._matters(child, latent.unit) for child in children]
        if ONE in reasons or not reasons or self.plates.joined[latent.name]:
            return ONE
        return apply("lt", 0, add(*reasons)) if reasons[1:] else reasons[0]

    def _leads_to_seen(self, name: str, loops: Loops) -> Expr:
        """Above 0 unless a step of a chain, and all that it leads to, are hidden or empty."""
        family = [name]
        for member in family:
            users = (s.name for s in self.model.statements if any(use.name == member for use in uses_in(s)))
            family += [user for user in users if user not in family]
        draws = [self.draw_of(member) for member in family]
        observed = [member for member in family if self.model.variables[member].role == "observed"]
        if not (all(d and self.plates.loops(d.loops) == loops for d in draws) and {*family[1:]} <= {*observed}):
            return ONE
        seen = [self._any_seen(member, loops) for member in observed]
        return ONE if ONE in seen or not seen else add(*seen)

    def _matters_later(self, name: str, loops: Loops) -> Expr:
        """For a variable that later steps use: 1 unless it, and all that it leads to, are unseen from here on."""
        if (seen := self._leads_to_seen(name, loops)) == ONE:
            return ONE
        time = loops[self.plates.lagged[name]]
        operands = [Operand((time,), seen), Operand((time,), previous_step(time, time.dim))]
        return invoke("any_from_here_on", operands, {f"{name}_matters": (time.dim,)})[0](time)

    def _value(self, draw: tree.Draw, element: Index | None) -> Value:
        variable, loops = self.model.variables[draw.name], self.plates.loops(draw.loops)
        read = self._bare.get(draw.name) or self.translate.readers[draw.name]
        latent = self.hidden.get(draw.name)
        hidden = latent is not None and not latent.finite and not latent.event
        steps = draw.name in self.plates.lagged
        return Value(
            lambda *own: read((*loops, *own), None),
            variable.dims[len(loops) :],
            variable.support,
            variable.labels,
            hidden,
            element,
            draw.name in self._bare,
            self._leads_to_seen(draw.name, loops) if steps else ONE,
            self._matters_later(draw.name, loops) if steps else ONE,
        )

    def _add_draw(self, draw: tree.Draw) -> None:
        loops, scope = self.scope(draw.loops)
        cells, counts = self.cells(draw) if draw.name in self.filled else loops, ONE
        value = self._value(draw, cells[-1] if cells != loops else None)
        if draw.name not in self.filled and draw.name not in self.hidden:
            counts = self._any_seen(draw.name, loops)
        law, *initial = self._laws(draw)
        density = self.densities.log_density(law, scope, value)
        first = self.translate.initial_steps(draw, scope) if initial else ONE
        if initial:
            density = either(first, self.densities.log_density(initial[0], scope, value), density)
        matters = self._matters(draw, loops) if draw.name in self.values else ONE
        density = defined_where_empty(draw.name, counts, density)
        term = Term(
            masked(counts, density), cells, draw.name, mul(matters, none_applies(self.points.get(draw.name, ())))
        )
        self._add_side_conditions(draw, value, counts, first)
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
            limits, at_first = (self.densities.limits(each, scope) for each in (law, (*initial, law)[0]))
            low, high = (where(first, *pair) for pair in zip(at_first, limits))
            restrict(self.hidden[draw.name], low, high)
        normal, latent = law, self.hidden.get(draw.name)
        is_normal = isinstance(normal, tree.Named) and normal.name in ("Normal", "MvNormal") and not draw.initially
        if latent and is_normal and isinstance(normal, tree.Named) and latent.unit == loops:
            latent.prior_mean = self.densities.arguments(normal, scope)[0]

    def _add_side_conditions(self, draw: tree.Draw, value: Value, counts: Expr, first: Expr) -> None:
        loops, scope = self.scope(draw.loops)
        if isinstance(draw.initially, tree.Named) and draw.initially.name == tree.GIVEN:
            own = [Index(dim) for dim in value.dims]
            empty = total(own, apply("not", self.seen(draw.name, *loops, *own)))
            message = f"{draw.name} is empty at the start of a sequence, where it is 'initially given'. Drop those rows"
            self.require(mul(first, empty), loops, message)
        laws = [self.densities.scalar(part.name) for part in named_parts(draw.distribution)]
        if (
            has_points(draw)
            and draw.name not in self.hidden
            and any(x and x.support not in DISCRETE_SUPPORTS for x in laws)
        ):
            wins = mass_wins(point_masses(self.translate, draw, scope), value.at())
            self.add_constraint(mul(counts, log(wins)), loops, draw.name)

    def _add_condition(self, given: tree.Given) -> Expr:
        """A unit for which the condition fails is impossible. Gives 1 for each unit of which something is seen."""
        (loops, scope), variables = self.scope(given.loops), self.model.variables
        statements = [each for each in self.model.statements if self.plates.loops(each.loops)[: len(loops)] == loops]
        observed = [each.name for each in statements if variables[each.name].role == "observed"]
        seen = [self._any_seen(name, loops) for name in observed]
        has_bounds = any(isinstance(each, tree.Between) for each in statements)
        recorded = ONE if has_bounds or ONE in seen else apply("lt", 0, add(*seen))
        used = list(dict.fromkeys(use.name for use in uses_in(given.condition)))
        if any(variables[name].role == "latent" for name in used):
            return recorded
        counts, as_seen, empty = counts_in_condition(self.model), Translator(self.model), []
        for name in (name for name in used if name in observed):
            own = [Index(dim) for dim in variables[name].dims[len(loops) :]]
            empty.append(total(own, apply("not", self.seen(name, *loops, *own))))
            if name in counts and self.seen(name, *loops, *own) != ONE:
                as_seen.readers[name] = partial(self._zero_where_empty, name)
        holds, complete = as_seen(given.condition, scope), apply("not", add(*empty))
        self.add_constraint(mul(complete, log(apply("not", apply("not", holds)))), loops, "")
        undecided = mul(recorded, apply("not", complete), apply("not", holds) if counts else ONE)
        self.require(
            undecided, loops, f"empty cells leave it open whether a unit meets the 'given' on line {given.span.line}"
        )
        return recorded

    def _zero_where_empty(self, name: str, at: tuple[Expr, ...], lag: Lag | None) -> Expr:
        return where(self.seen(name, *at), ref(self.translate.symbols[name], *at), 0)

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
        mass = ZERO if latent.exact_or_free else self.densities.closed_log_mass(self._laws(draw)[0], scope, low, upper)
        if mass is None:
            return False
        point = where(exact, low, ZERO) if latent.support == "real" else low  # at minus infinity it is no number
        density = substitute(holding[0].expr, {latent.symbol: lambda *at: point})
        shared = add(*[term for term in terms_of(density) if term in terms_of(mass)])
        marginal = add(
            shared,
            either(exact, sub(density, shared), sub(mass, shared)),
            named(f"{name}_log_possible", log(apply("le", low, high))),
        )
        self.terms = [Term(marginal, loops, name) if term is holding[0] else term for term in self.terms]
        del self.hidden[name]
        self.values.pop(name, None)
        return True

    def _substitute(self, latent: Hidden, value: Expr) -> None:
        put = substitution({latent.symbol: lambda *at: replace(value, dict(zip(latent.unit, at)))})
        del self.hidden[latent.name]
        self.terms = [dataclasses.replace(term, expr=put(term.expr)) for term in self.terms]
        self.values = {name: (Term(put(t.expr), t.loops, name), own) for name, (t, own) in self.values.items()}
        for other in self.hidden.values():
            other.low, other.high, other.prior_mean = put(other.low), put(other.high), None

    def _is_rate(self, name: str, at: tuple[Expr, ...]) -> Expr:
        """1 for an element of a generator that is off the diagonal, and that the model does not fix at 0."""

        def is_zero(values: object, axes: list[Expr]) -> Expr:
            if isinstance(values, tuple):
                return apply("select", axes[0], *[is_zero(each, axes[1:]) for each in values])
            return const(values == 0)

        absent, dims = [delta(*at[-2:])], self.model.variables[name].dims
        for fix in (fix for fix in self.model.fixes if fix.name == name):
            places = list(zip(at, dims, fix.indices))
            matches = [delta(i, self.translate.label(dim, label)) for i, dim, label in places if label is not None]
            whole = [i for i, _, label in places if label is None]
            absent.append(mul(*matches, is_zero(fix.values, whole[len(whole) - np.ndim(fix.values) :])))  # type: ignore[arg-type]
        return apply("not", add(*absent))

    def _prior(self, prior: tree.Prior) -> Iterator[Term]:
        loops, scope = self.scope(prior.loops)
        shape, rank = prior.target.shape, self.densities.rank(prior.distribution)
        lead = tuple(Index(dim) for dim in shape[: len(shape) - rank])
        support = DOMAIN_SUPPORTS.get(self.model.variables[prior.target.name].domain, "real")
        value = Value(lambda *own: self.translate(prior.target, scope, *lead, *own), shape[len(lead) :], support)
        applies = ONE
        if self.model.variables[prior.target.name].domain == "generator":
            at = self.translate.subscripts(prior.target.indices, scope, lead)
            rate, applies = ref(self.translate.symbols[prior.target.name], *at), self._is_rate(prior.target.name, at)
            value = Value(lambda: rate, (), "positive")
        density = masked(applies, self.densities.log_density(prior.distribution, scope, value))
        yield Term(density, loops + lead, prior.target.name)
        domains = self.densities.domains
        margins, ends = [*self.densities.margins(prior.distribution, scope)], [*domains.of_support(density)]
        self.has_walls |= any(margin.slack.has("old") for margin in margins + ends)
        for margin in margins:
            yield from domains.terms(margin, loops, prior.target.name, self.interior)
        for margin in ends if self.interior else ():  # elsewhere the density is guard enough
            yield from domains.terms(margin, loops + lead, prior.target.name, True)
