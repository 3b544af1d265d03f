"""The terms and latents of a joint density while it is built, and the ways to add to them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from emdsl.algebra.build import (
    ONE,
    ZERO,
    delta,
    log,
    ref,
    total,
)
from emdsl.algebra.calls import invoke
from emdsl.algebra.expr import Expr, Index, Symbol
from emdsl.derive.density.densities import support_limits
from emdsl.derive.density.distributions import Densities, either
from emdsl.derive.density.plates import Loops, Plates
from emdsl.derive.density.points import PointMass
from emdsl.derive.density.terms import Hidden, SeenSum, Term
from emdsl.derive.density.translate import Lag, Reader, Scope, Translator, first_step, stepped_back, variable_symbol
from emdsl.language import model as tree
from emdsl.language.errors import ModelError
from emdsl.language.trees import named_parts, uses_in


class Factors:
    """With `refused` None, no observation has an empty cell. Otherwise all may, but those that it names."""

    def __init__(self, model: tree.Model, plates: Plates, refused: Mapping[str, str] | None) -> None:
        self.model, self.plates = model, plates
        self.gaps, self.refused = refused is not None, dict(refused or {})
        self.translate = Translator(model)
        self.densities = Densities(self.translate)
        self.terms: list[Term] = []
        self.hidden: dict[str, Hidden] = {}
        self.points: dict[str, list[PointMass]] = {}  # of the latents that are not finite
        self.sums: list[SeenSum] = []
        self.determined: list[tuple[Hidden, Expr]] = []
        self.values: dict[str, tuple[Term, tuple[Index, ...]]] = {}  # of all that has a posterior, with its own axes
        self.parents = {use.name for statement in model.statements for use in uses_in(statement)}

    def scope(self, loops: Sequence[tree.Loop]) -> tuple[Loops, Scope]:
        indices = self.plates.loops(loops)
        return indices, {loop.index.name: index for loop, index in zip(loops, indices)}

    def seen(self, name: str, *at: Expr) -> Expr:
        return ref(self.seen_symbol(name), *at) if self.gaps and self.may_be_empty(name) else ONE

    def may_be_empty(self, name: str) -> bool:
        return self.model.variables[name].role == "observed" and name not in self.refused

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

    def require(self, failure: Expr, loops: Loops, message: str) -> None:
        """Refuse the data if `failure`, which depends on nothing else, is anywhere above 0."""
        if failure != ZERO:
            self.add_constraint(invoke("refuse_where", [failure], {"refusal": ()}, message=message)[0](), loops, "")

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
        axis = self.plates.lagged.get(draw.name)
        if axis is not None and self.plates.coupled and not latent.finite:
            latent.time = loops[axis]  # the joint normal rule reads earlier steps as it reads any other element
        elif axis is not None:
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

        if latent.before and not latent.finite and self.plates.reach[draw.name] > 1:
            raise ModelError(draw.span, f"'{draw.name}' looks more than one step back, so it is no simple chain")
        memory = [latent]
        for steps in range(1, self.plates.reach.get(draw.name, 0) if latent.finite else 0):
            memory.append(self._remembering(memory[-1], f"{name}#lag{steps}"))

        def read(at: tuple[Expr, ...], lag: Lag | None) -> Expr:
            earlier = memory[lag.steps - 1].before if lag and lag.steps <= len(memory) else None
            at = at if earlier else stepped_back(at, variable.dims, lag)
            return ref(earlier or symbol, *[at[axis] for axis in order])

        return latent, read

    def _remembering(self, chain: Hidden, name: str) -> Hidden:
        """A chain that is always one step behind another. Together they are a chain of the first order."""
        assert chain.before and chain.time
        now, before = (dataclasses.replace(chain.symbol, name=name + suffix) for suffix in ("", "#before"))
        self.hidden[name] = behind = dataclasses.replace(chain, name=name, symbol=now, before=before)
        event, first = chain.event_indices(), ref(first_step(chain.time.dim), chain.time)
        starts, follows = (log(delta(behind.at(*event), x)) for x in (ZERO, ref(chain.before, *chain.unit, *event)))
        self.add_constraint(total(event, either(first, starts, follows)), chain.unit, name)
        return behind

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
