"""The whole derivation of a model: once for complete data, and once for data with empty cells."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cache, partial

from emdsl.algebra.build import add, mul, ref, sub, total
from emdsl.algebra.calls import substitution
from emdsl.algebra.collect import TooLarge
from emdsl.algebra.expr import Expr, terms_of
from emdsl.derive.density.joint import Joint
from emdsl.derive.density.plates import Plates, find_plates
from emdsl.derive.density.terms import Term
from emdsl.derive.density.unseen import with_unseen_units
from emdsl.derive.designs import Slopes, find_designs
from emdsl.derive.e_step.eliminate import EStep, new_parameters
from emdsl.derive.e_step.strategy import e_step_of
from emdsl.derive.m_step.maximise import MStep, maximise
from emdsl.derive.m_step.objective import normal_form
from emdsl.derive.m_step.paths import has_jumps, with_hidden_paths
from emdsl.derive.shifts import Shift, find_shifts
from emdsl.language.errors import ModelError
from emdsl.language.model import Model


@dataclass(frozen=True)
class Algorithm:
    joint: Joint
    e_step: EStep
    loglik: Expr  # at the old parameters, like `log_prior`
    log_prior: Expr
    expected: Expr  # Q with every constant, without the prior
    q: tuple[Expr, ...]  # the terms of Q and of the prior that hold a parameter, in normal form
    m_step: MStep
    paths: bool = False  # `q` also takes the expectation over the paths of a chain in continuous time


@dataclass(frozen=True)
class Derivation:
    model: Model
    plates: Plates
    complete: Algorithm
    general: Algorithm
    shifts: dict[str, Shift]  # by input
    designs: dict[str, Slopes]  # likewise
    interior: Algorithm | None = None  # the general one with barriers, where an argument can leave its domain

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of the model would not expect."""
        ways = {"formula": "which SymPy found", "quadrature": "which the fitter takes by quadrature"}
        return tuple(
            f"The density of {name} does not integrate to 1, so it is normalised: divided by its integral, {ways[way]}."
            for name, way in self.complete.joint.densities.divided.items()
        )


def weighted_total(plates: Plates, terms: tuple[Term, ...] | list[Term]) -> Expr:
    return add(*[total(t.loops, mul(plates.weight(t.loops), part)) for t in terms for part in terms_of(t.expr)])


def _summed(plates: Plates, term: Term) -> Expr:
    """The parts that vary are added before they are summed, so that they take one sum between them."""
    constant = add(*[part for part in terms_of(term.expr) if not part.free])
    weight = plates.weight(term.loops)
    return add(*[total(term.loops, mul(weight, part)) for part in (constant, sub(term.expr, constant))])


def _algorithm(joint: Joint) -> Algorithm:
    plates, model = joint.plates, joint.model
    e_step = e_step_of(joint, with_posteriors=joint.gaps and not joint.interior)
    log_prior = add(*[total(term.loops, term.expr) for term in joint.priors])
    expected = weighted_total(plates, e_step.expected)
    smooth_prior = add(*[total(term.loops, term.expr) for term in joint.priors if term.complete])
    objective = [expected, new_parameters(joint)(smooth_prior)]
    q = normal_form(objective, joint.translate.fixed_size)
    if paths := has_jumps(q):
        olds = [symbol for symbol in joint.translate.symbols.values() if symbol.role == "old"]
        as_old = substitution({dataclasses.replace(old, role="new"): partial(ref, old) for old in olds})
        objective = with_hidden_paths(q, as_old)
        q = normal_form(objective, joint.translate.fixed_size)
    uncased = cache(partial(normal_form, objective, joint.translate.fixed_size, most_cases=0))
    domains = {
        dataclasses.replace(symbol, role="new"): str(model.variables[name].domain)
        for name, symbol in joint.translate.symbols.items()
        if symbol.role == "old"
    }
    loglik = add(*[_summed(plates, term) for term in e_step.loglik])
    return Algorithm(
        joint,
        e_step,
        loglik,
        log_prior,
        expected,
        tuple(q),
        maximise(q, uncased, domains, cancel=not joint.gaps),
        paths,
    )


def _complete(model: Model, plates: Plates) -> Algorithm:
    """Where a distribution function can stand in for quadrature, and no closed update is lost by it, it does."""
    algorithm = _algorithm(Joint(model, plates))
    if not _integrals(algorithm):
        return algorithm
    joint = Joint(model, plates)
    if sum(map(joint.collapse, list(joint.hidden))):
        collapsed = _algorithm(joint)
        keeps_closed = set(collapsed.m_step.numeric) <= set(algorithm.m_step.numeric)
        if keeps_closed and _integrals(collapsed) < _integrals(algorithm):
            return collapsed
    return algorithm


def _integrals(algorithm: Algorithm) -> int:
    return sum(conditional.rule == "quadrature" for conditional in algorithm.e_step.conditionals)


def _with_gaps(model: Model, plates: Plates) -> Algorithm:
    """Allow empty cells wherever the rules can integrate them out; elsewhere they are refused when data have them."""
    refused: dict[str, str] = {}
    reason = "together with the model's latents, no rule covers them"
    while True:
        try:
            joint = Joint(model, plates, refused)
        except ModelError as fault:  # the complete form had none, so it lies in the gaps of that statement
            blamed = {each.name for each in model.statements if each.span == fault.span} - set(refused)
            if not blamed:
                raise
            refused |= dict.fromkeys(blamed, reason)
            continue
        try:
            return _algorithm(joint)
        except (ModelError, TooLarge):
            hidden = [name for name in joint.values if model.variables[name].role == "observed"]
            hidden = [name for name in hidden if not model.variables[name].labels] or hidden
            hidden = [name for name in hidden if name in joint.parents] or hidden
            if not hidden:
                raise
            refused |= dict.fromkeys(hidden, reason)


def derive(model: Model) -> Derivation:
    written, model = model, with_unseen_units(model)
    plates = find_plates(model)
    complete, general, joint = _complete(model, plates), _with_gaps(model, plates), Joint(model, plates)
    interior = _algorithm(Joint(model, plates, general.joint.refused, interior=True)) if joint.has_walls else None
    return Derivation(written, plates, complete, general, find_shifts(joint), find_designs(joint), interior)
