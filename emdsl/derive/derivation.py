"""The whole derivation of a model: once for complete data, and once for data with empty cells."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

from emdsl.algebra.build import add, mul, sub, total
from emdsl.algebra.collect import TooLarge
from emdsl.algebra.expr import Expr, Output, Ref, terms_of, walk
from emdsl.derive.density.joint import Joint
from emdsl.derive.density.plates import Plates, find_plates
from emdsl.derive.density.terms import CrossedColumns, Term
from emdsl.derive.density.unseen import with_unseen_units
from emdsl.derive.designs import Slopes, find_designs
from emdsl.derive.e_step.eliminate import EStep, new_parameters, old_parameters
from emdsl.derive.e_step.fields.joint_normal import JOINT_NORMAL
from emdsl.derive.e_step.strategy import e_step_of
from emdsl.derive.m_step.maximise import MStep, maximise
from emdsl.derive.m_step.objective import normal_form
from emdsl.derive.m_step.paths import has_jumps, with_hidden_paths
from emdsl.derive.shifts import Shift, find_shifts
from emdsl.language.errors import ModelError
from emdsl.language.model import Model, Span
from emdsl.runtime.base.spec import LONGEST_INTEGRATED_VECTOR, MAX_CHAIN_STATES, MAX_CONFIGURATIONS, joint_parts

Limits = tuple[tuple[tuple[str, ...], int], ...]  # dimensions, with the most that the product of their sizes may be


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

    @property
    def has_moving_walls(self) -> bool:
        outputs = (node.array for node in walk(*self.q) if isinstance(node, Ref) and isinstance(node.array, Output))
        return any(output.call.integrand and output.result == "before" for output in outputs)

    @property
    def exact(self) -> bool:
        return not self.e_step.updates and all(conditional.exact for conditional in self.e_step.conditionals)


@dataclass(frozen=True)
class Derivation:
    model: Model
    plates: Plates
    complete: Algorithm
    general: Algorithm
    shifts: dict[str, Shift]  # by column
    pinned: tuple[str, ...]  # columns that have a slope and an intercept, but no shift
    designs: dict[str, Slopes]  # by input
    interior: Algorithm | None = None  # the general one with barriers, where an argument can leave its domain
    limits: Limits = ()  # of the exact rules, which the data or a setting may pass
    beyond_limits: Algorithm | None = None  # the general one, for when they do

    @property
    def factorised(self) -> bool:
        return any(each and each.e_step.updates for each in (self.complete, self.general, self.beyond_limits))

    @property
    def approximation(self) -> str:
        """The families over which Jensen's bound may be maximised, in words."""
        algorithms = list(filter(None, (self.complete, self.general, self.beyond_limits)))
        if self.factorised:
            return f"a factorised q over {', '.join(n for n, v in self.model.variables.items() if v.role == 'latent')}"
        bounded = [c for each in algorithms for c in each.e_step.conditionals if not c.exact or c.rule == JOINT_NORMAL]
        return f"a {bounded[-1].rule} q over {', '.join(bounded[-1].names)}" if bounded else ""

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of the model would not expect."""
        ways = {
            "formula": "which SymPy found",
            "number": "whose constant factor was found numerically",
            "quadrature": "which the fitter takes by quadrature",
        }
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
        objective = with_hidden_paths(q, old_parameters(joint))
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


def _by_exact_rules(model: Model, plates: Plates) -> Algorithm:
    """A normal latent whose columns turn out to be coupled, as a factor couples them, is taken as one vector."""
    joined: dict[str, Span] = {}
    while True:
        try:
            algorithm = _complete(model, plates)
            break
        except CrossedColumns as crossed:
            statement = next(each for each in model.statements if each.name == crossed.name.partition("#")[0])
            joined[statement.name], axes = statement.span, set(map(plates.loops(statement.loops).index, crossed.loops))
            if axes <= plates.joined[statement.name]:
                raise ModelError(statement.span, f"'{statement.name}' is crossed with another latent") from None
            plates.joined[statement.name] |= axes
    for conditional in algorithm.e_step.conditionals:
        if conditional.names[0] in joined and conditional.rule != "conjugate":
            raise ModelError(joined[conditional.names[0]], f"'{conditional.names[0]}' is crossed with another latent")
    return algorithm


def _by_any_rule(model: Model) -> Algorithm:
    """An exact rule is always preferred."""
    try:
        return _by_exact_rules(model, find_plates(model))
    except ModelError:
        try:
            plates = dataclasses.replace(find_plates(model), coupled=True)
        except ModelError:
            plates = find_plates(model, nested=False)
    return _complete(model, plates)


def _with_gaps(complete: Algorithm) -> Algorithm:
    """Allow empty cells wherever the rules can integrate them out; elsewhere they are refused when data have them."""
    model, plates = complete.joint.model, complete.joint.plates
    refused: dict[str, str] = {}
    reason = "together with the model's latents, no rule covers them"
    while True:
        hidden: list[str] = []
        for arranged in (plates, dataclasses.replace(plates, coupled=True))[: 2 - plates.coupled]:
            joint = None
            try:
                joint = Joint(model, arranged, refused)
                algorithm = _algorithm(joint)
                if algorithm.exact or not complete.exact:
                    return algorithm
            except (ModelError, TooLarge, CrossedColumns) as caught:
                fault = caught
            if joint is None:  # the complete form had no fault, so it lies in the gaps of that statement
                hidden = [each.name for each in model.statements if each.span == getattr(fault, "span", None)]
            else:
                hidden = [name for name in joint.values if model.variables[name].role == "observed"]
                hidden = [name for name in hidden if not model.variables[name].labels] or hidden
                hidden = [name for name in hidden if name in joint.parents] or hidden
        if set(hidden) <= set(refused):
            raise fault
        refused |= dict.fromkeys(hidden, reason)


def _limits(general: Algorithm) -> Iterator[tuple[tuple[str, ...], int]]:
    """Quadrature takes short vectors only, and finite latents only so many joint values."""
    model, plates, fixed = general.joint.model, general.joint.plates, general.joint.translate.fixed_size
    for each in general.e_step.conditionals:
        result = each.results.get("node") or each.results.get("probability")
        core = result.array.core if isinstance(result, Ref) and isinstance(result.array, Output) else ()
        states = tuple(dim for dim in core if dim not in plates.times)
        if each.rule == "quadrature":
            yield from (
                ((dim,), LONGEST_INTEGRATED_VECTOR) for dim in core if dim in model.dimensions and not fixed(dim)
            )
        elif states[1:] or any(map(joint_parts, states)):
            yield states, MAX_CHAIN_STATES if each.rule == "chain" else MAX_CONFIGURATIONS


def _beyond_limits(general: Algorithm) -> tuple[Limits, Algorithm | None]:
    joint, limits = general.joint, tuple(dict.fromkeys(_limits(general)))
    with suppress(ModelError, TooLarge):
        if limits and not joint.plates.coupled:
            plates = dataclasses.replace(joint.plates, coupled=True)
            return limits, _algorithm(Joint(joint.model, plates, joint.refused))
    return (), None


def derive(model: Model) -> Derivation:
    complete = _by_any_rule(with_unseen_units(model))
    general, joint = _with_gaps(complete), Joint(complete.joint.model, complete.joint.plates)
    walled = Joint(joint.model, general.joint.plates, general.joint.refused, interior=True) if joint.has_walls else None
    interior = _algorithm(walled) if walled else None
    freedoms = *find_shifts(joint), find_designs(joint)
    return Derivation(model, joint.plates, complete, general, *freedoms, interior, *_beyond_limits(general))
