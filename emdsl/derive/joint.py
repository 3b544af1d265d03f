"""The joint density log p(x, y, θ) as a list of terms, and the latents that must be integrated out of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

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
from emdsl.algebra.expr import Expr, Index, Operand, Symbol, terms_of
from emdsl.derive.densities import support_limits
from emdsl.derive.distributions import Densities, Value, either, masked, named_parts
from emdsl.derive.gaps import Gaps, gaps_of
from emdsl.derive.observations import add_between, add_equals, restrict
from emdsl.derive.plates import Loops, Plates
from emdsl.derive.sides import split_at_kinks
from emdsl.derive.terms import Hidden, SeenSum, Term
from emdsl.derive.translate import Reader, Scope, Translator, first_step, previous_step, variable_symbol
from emdsl.language import model as tree
from emdsl.language.errors import ModelError
from emdsl.language.trees import nodes_in, uses_in

DOMAIN_SUPPORTS = {"positive": "positive", "unit": "open_unit", "simplex": "open_unit"}


class Joint:
    """With `refused` None, no observation has an empty cell. Otherwise all may, but those that it names."""

    def __init__(self, model: tree.Model, plates: Plates, refused: Mapping[str, str] | None = None) -> None:
        self.model, self.plates = model, plates
        self.gaps, self.refused = refused is not None, dict(refused or {})
        self.translate = Translator(model)
        self.densities = Densities(self.translate)
        self.terms: list[Term] = []
        self.hidden: dict[str, Hidden] = {}
        self.filled: dict[str, Gaps] = {}
        self.sums: list[SeenSum] = []
        self.determined: list[tuple[Hidden, Expr]] = []
        self.values: dict[str, tuple[Term, tuple[Index, ...]]] = {}  # of all that has a posterior, with its own axes
        self.parents = {use.name for statement in model.statements for use in uses_in(statement)}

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
        self.priors = [self._prior(prior) for prior in model.priors]

    def scope(self, loops: Sequence[tree.Loop]) -> tuple[Loops, Scope]:
        indices = self.plates.loops(loops)
        return indices, {loop.index.name: index for loop, index in zip(loops, indices)}

    def seen(self, name: str, *at: Expr) -> Expr:
        return ref(self.seen_symbol(name), *at) if self.gaps and name not in self.refused else ONE

    def seen_symbol(self, name: str) -> Symbol:
        return Symbol(name, "seen", self.model.variables[name].dims, "unit")

    def add_choice(self, name: str, unit: Loops, options: int, span: tree.Span) -> Expr:
        """A finite latent of the compiler's own: which of several pieces holds the truth."""
        if options == 1:
            return ZERO
        symbol = Symbol(name, "latent", tuple(index.dim for index in unit), labels=f"#{options}")
        self.hidden[name] = Hidden(name, symbol, unit, (), "label", span)
        return self.hidden[name].at()

    def add_constraint(self, log_weight: Expr, loops: Loops, about: str) -> None:
        """A term that ties the latents to the data, and is no part of the complete-data log-likelihood."""
        self.terms.append(Term(log_weight, loops, about, complete=False))

    def uses_of(self, name: str) -> int:
        """How many statements depend on a variable, or bound it."""
        return sum(
            any(use.name == name for use in uses_in(s)) or (isinstance(s, tree.Between) and s.name == name)
            for s in self.model.statements
        )

    def draw_of(self, name: str) -> tree.Draw | None:
        return next((s for s in self.model.statements if isinstance(s, tree.Draw) and s.name == name), None)

    def refuse_gaps(self, name: str, reason: str) -> None:
        self.refused.setdefault(name, reason)

    def _decide_gaps(self, statement: tree.Draw | tree.Equals | tree.Between) -> None:
        variable = self.model.variables[statement.name]
        if variable.role != "observed":
            return
        if not variable.dims or variable.dims[0] not in self.plates.order:
            self.refuse_gaps(variable.name, "it is not a column of the rows")
        elif isinstance(statement, tree.Equals) and variable.name in self.parents:
            self.refuse_gaps(variable.name, "other statements use its value")
        elif self.is_all_or_nothing(variable.name) and variable.name in self.parents:
            self.refuse_gaps(variable.name, "its elements share a total, and other statements use them")

    def is_all_or_nothing(self, name: str) -> bool:
        """A vector whose elements share a total can be empty as a whole, but not in part."""
        variable, draw = self.model.variables[name], self.draw_of(name)
        return draw is not None and len(variable.dims) > len(draw.loops) and variable.support != "real"

    def new_hidden(self, name: str, draw: tree.Draw) -> tuple[Hidden, Reader]:
        variable, loops = self.model.variables[draw.name], self.cells(draw)
        unit_axes = [axis for axis in range(len(loops)) if axis not in self.plates.joined[draw.name]]
        order = unit_axes + [axis for axis in range(len(variable.dims)) if axis not in unit_axes]
        dims = tuple(variable.dims[axis] for axis in order)
        plain = variable_symbol(variable, "latent")
        symbol = Symbol(name, "latent", dims, plain.sign, labels=plain.labels)
        latent = Hidden(
            name, symbol, tuple(loops[axis] for axis in unit_axes), dims[len(unit_axes) :], variable.support, draw.span
        )
        latent.low, latent.high = support_limits(latent.support)
        if (axis := self.plates.lagged.get(draw.name)) is not None:
            if axis not in unit_axes:
                raise ModelError(
                    draw.span,
                    f"'{draw.name}' is a chain, so other statements can use only its present and previous step",
                )
            latent.before, latent.time = (
                Symbol(f"{name}#before", "latent", dims, plain.sign, labels=plain.labels),
                loops[axis],
            )
        self.hidden[name] = latent

        def read(at: tuple[Expr, ...], lagged: int | None) -> Expr:
            return ref(
                symbol if lagged is None or latent.before is None else latent.before, *[at[axis] for axis in order]
            )

        return latent, read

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

    def cells(self, draw: tree.Draw) -> Loops:
        """The statement's loops; and the axis of an observed vector with independent elements, whose gaps are too."""
        variable, (loops, scope) = self.model.variables[draw.name], self.scope(draw.loops)
        if (
            not self.gaps
            or variable.role != "observed"
            or draw.name in self.parents
            or variable.dims[-1] in variable.dims[:-1]
        ):
            return loops
        parts = [
            part for each in (draw.distribution, draw.initially or draw.distribution) for part in named_parts(each)
        ]
        if all(
            part.name == "MvNormal" and self.densities.is_diagonal(part, scope, variable.dims[-1]) for part in parts
        ):
            return (*loops, self.plates.index(variable.dims[-1]))
        return loops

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
        if not (latent and draw and latent.restricted and len(holding) == 1) or draw.initially:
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

    def _prior(self, prior: tree.Prior) -> Term:
        loops, scope = self.scope(prior.loops)
        shape, rank = prior.target.shape, self.densities.rank(prior.distribution)
        lead = tuple(Index(dim) for dim in shape[: len(shape) - rank])
        support = DOMAIN_SUPPORTS.get(self.model.variables[prior.target.name].domain, "real")
        value = Value(lambda *own: self.translate(prior.target, scope, *lead, *own), shape[len(lead) :], support)
        return Term(self.densities.log_density(prior.distribution, scope, value), loops + lead, prior.target.name)
