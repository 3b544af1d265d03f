"""The algorithm for complete data, in SymPy."""

from __future__ import annotations

from dataclasses import dataclass

import sympy

from emdsl.algebra import build
from emdsl.algebra.expr import Expr, Index
from emdsl.derive.density.terms import Conditional, Term
from emdsl.derive.derivation import Algorithm, weighted_total
from emdsl.symbolic.conditions import where
from emdsl.symbolic.converter import Converter, Definitions
from emdsl.symbolic.symbols import SymbolTable
from emdsl.symbolic.updates import exact_updates


@dataclass(frozen=True)
class SymbolicDerivation:
    """Arrays are `IndexedBase`s, subscripts count from 0, and a label is its position."""

    symbols: dict[str, sympy.Expr]  # each variable, and each dimension's size
    joint: sympy.Expr  # log p(x, y | θ)
    loglik: sympy.Expr  # log p(y | θ)
    log_prior: sympy.Expr
    q: sympy.Expr  # without the prior; the current parameters enter only through `definitions`
    conditionals: dict[str, sympy.Expr]  # p(x | y, θ), given also the latents that come after it
    definitions: dict[sympy.Expr, sympy.Expr]  # each after those that it uses
    updates: dict[str, sympy.Eq]  # in the order in which they run

    def written_out(self, expr: sympy.Basic) -> sympy.Basic:
        """With each of `definitions` replaced by its expression."""
        for quantity, value in reversed(self.definitions.items()):
            if isinstance(quantity, sympy.Indexed):
                uses = [each for each in expr.atoms(sympy.Indexed) if each.base == quantity.base]
                expr = expr.xreplace({use: value.xreplace(dict(zip(quantity.indices, use.indices))) for use in uses})
            else:
                expr = expr.xreplace({quantity: value})
        return expr


def export(algorithm: Algorithm) -> SymbolicDerivation:
    joint = algorithm.joint
    definitions = Definitions(SymbolTable(joint))
    convert, in_q = Converter(definitions), Converter(definitions, in_q=True)

    def is_shown(term: Term) -> bool:
        """A constraint on the user's latents is part of the joint; one on how the compiler splits them is not."""
        latents = {symbol.name.removesuffix("#before") for symbol in term.expr.sources if symbol.role == "latent"}
        return term.complete or (bool(latents) and latents <= joint.model.variables.keys())

    return SymbolicDerivation(
        symbols=definitions.table.by_name,
        q=in_q(algorithm.expected),
        updates=exact_updates(algorithm, in_q),
        joint=convert(weighted_total(joint.plates, list(filter(is_shown, joint.terms)))),
        loglik=convert(algorithm.loglik),
        log_prior=convert(algorithm.log_prior),
        conditionals={
            name: _density(each, algorithm, convert) for each in algorithm.e_step.conditionals for name in each.names
        },
        definitions=definitions.formulas,
    )


def _density(conditional: Conditional, algorithm: Algorithm, convert: Converter) -> sympy.Expr:
    """By Bayes' rule, for one unit; for a chain, of the whole path."""
    latents = [algorithm.joint.hidden[name] for name in conditional.names]
    first = latents[0]
    steps: list[Index] = [first.time] if first.time else []
    log_density: Expr = build.total(steps, build.sub(conditional.log_joint, conditional.log_normaliser))
    inner = convert.over(dict.fromkeys([*[index for index in first.unit if index not in steps], *log_density.free]))
    limits = []
    if first.restricted and not first.finite and not first.event and not steps:
        limits += [build.apply("le", first.low, first.at()), build.apply("le", first.at(), first.high)]
    for seen in (each for each in algorithm.joint.sums if first in each.members):
        parts = [build.total(at := each.event_indices(), each.at(*at)) for each in latents]
        limits.append(build.apply("eq", build.add(*parts), seen.value))
    return where(sympy.And(*map(inner.truth, limits)), inner(build.exp(log_density)), sympy.S.Zero)
