"""What a model says about its parameters beyond their domains: `prior` and `fix`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from emdsl.language.arguments import SUM_TOLERANCE, domain_range
from emdsl.language.catalog import DISCRETE_SUPPORTS
from emdsl.language.distributions import UNSIZED, Variate, check_distribution, conform
from emdsl.language.draws import refuse_steps
from emdsl.language.errors import ModelError
from emdsl.language.expressions import expression, literal
from emdsl.language.model import Between, Draw, Equals, Fix, Label, LoopIndex, Node, Prior, Span, Use, Variable
from emdsl.language.parser import Syntax
from emdsl.language.scope import Namespace
from emdsl.language.shapes import meet, meet_shapes, shape_words
from emdsl.language.trees import expressions_of, free_indices, named_parts, uses_in

_SUPPORT_RANGES = {"positive": (0, math.inf), "nonnegative": (0, math.inf), "open_unit": (0, 1)}


def _target(scope: Namespace, syntax: Syntax, statement: str) -> tuple[Use, Variable]:
    name = syntax
    while name.kind == "index":
        name = name.parts[0]
    if name.kind != "name":
        raise ModelError(syntax.span, f"expected the name of a parameter after '{statement}'")
    parameters = {known: variable for known, variable in scope.variables.items() if variable.role == "param"}
    if name.text not in parameters:
        raise scope.unknown(name, "parameter", parameters)
    target = expression(scope, syntax)
    if not isinstance(target, Use):
        raise scope.unknown(name, "parameter", ())
    return target, parameters[name.text]


def prior(scope: Namespace, syntax: Syntax) -> Prior:
    target, variable = _target(scope, syntax.parts[0], "prior")
    distribution, outcome = check_distribution(scope, syntax.parts[1], variable.name)
    if random := scope.first_use(("latent", "observed"), target, *expressions_of(distribution)):
        raise ModelError(
            random.span, f"a prior cannot depend on '{random.name}', which is {scope.describe(random.name)}"
        )
    refuse_steps((target, *expressions_of(distribution)))
    for used in uses_in(*expressions_of(distribution)):
        if used == target:
            raise ModelError(used.span, f"the prior of '{used.name}' cannot depend on '{used.name}' itself")
    for loop in scope.loops:
        if loop.index.name not in free_indices(target):
            message = f"this prior would be counted once for each '{loop.index.name}'"
            raise ModelError(target.span, message, f"Move it out of the loop, or index it by '{loop.index.name}'.")
    _require_applicable(target, variable, outcome, distribution.span)
    if outcome.shape:
        axes = target.shape[-len(outcome.shape) :]
        if UNSIZED not in outcome.shape:
            meet_shapes(scope, (axes, outcome.shape), distribution.span)
        distribution = conform(scope, distribution, replace(outcome, shape=axes))
    return Prior(target, scope.loops, distribution, syntax.span)


def require_one_each(priors: Sequence[Prior]) -> None:
    """No slice has two priors, and none has its own beside one for the whole parameter."""
    given: dict[str, dict[tuple[Node | None, ...], Prior]] = {}
    for found in priors:
        target = found.target
        earlier = given.setdefault(target.name, {})
        loops = [index for index in target.indices if isinstance(index, LoopIndex)]
        part = tuple(None if index in loops and loops.count(index) == 1 else index for index in target.indices)
        clash = (
            earlier.get(part) or earlier.get((None,) * len(part)) if any(part) else next(iter(earlier.values()), None)
        )
        if clash:
            raise ModelError(target.span, f"'{target.name}' already has a prior, on line {clash.span.line}")
        earlier[part] = found


def _require_applicable(target: Use, variable: Variable, outcome: Variate, span: Span) -> None:
    name, domain, rank = variable.name, variable.domain, len(outcome.shape)
    if outcome.support in DISCRETE_SUPPORTS:
        raise ModelError(span, "a prior must be continuous, but this distribution is discrete")
    if rank > len(target.shape):
        message = f"this distribution gives {('a vector', 'a matrix')[rank - 1]}, but '{name}' is"
        raise ModelError(span, f"{message} {shape_words(target.shape)} here")
    made_for = "simplex" if outcome.support == "simplex" else "covariance" if rank == 2 else None
    if made_for and (domain.replace("correlation", "covariance") != made_for or any(target.indices[-rank:])):
        raise ModelError(span, f"this prior is for a whole '{made_for}', which '{name}' is not here")
    if not made_for and domain in ("simplex", "covariance") and target.shape:
        suited = "Dirichlet(alpha)" if domain == "simplex" else "InverseWishart(df, scale)"
        raise ModelError(span, f"this prior cannot apply to '{name}', which is a '{domain}'", f"Use {suited}.")
    if rank and domain == "generator":
        raise ModelError(span, f"the prior of '{name}' must be one for single rates", "Use Gamma(shape, rate).")
    low, high = domain_range(variable)
    least, most = _SUPPORT_RANGES.get(outcome.support, (-math.inf, math.inf))
    if (low < least or high > most) and domain != "covariance":
        wanted = "unit" if most == 1 else "positive"
        message = f"this prior is for '{wanted}' values, but '{name}' is declared '{domain}'"
        raise ModelError(span, message, f"Declare it '{wanted}' on line {variable.span.line}, or choose another prior.")


def fix(scope: Namespace, syntax: Syntax) -> Fix:
    """Inside a loop, the loop's variable stands for the whole axis."""
    target, variable = _target(scope, syntax.parts[0], "fix")
    whole = [loop.index for loop in scope.loops if target.indices.count(loop.index) == 1]
    for index in target.indices:
        if index is not None and not isinstance(index, Label) and (index not in whole or target.shape):
            raise ModelError(index.span, "an index in 'fix' must be a label written out, or ':' for all")
    values = _values(scope, syntax.parts[1], target.shape, variable)
    if target.shape and target.indices[-1] is None:
        _check_rows(scope, values, variable, syntax.parts[1].span)
    if variable.domain == "generator" and target.indices[-1] and target.indices[-1] == target.indices[-2]:
        message = f"the diagonal of '{variable.name}' follows from its rates, so it cannot be fixed alone"
        raise ModelError(target.span, message, "For an absorbing state, fix its whole row at 0.")
    if variable.domain in ("covariance", "correlation") and not any(target.indices[-2:]):
        _check_symmetry(values, variable, syntax.parts[1].span)
    indices = tuple(index.value if isinstance(index, Label) else None for index in target.indices)
    return Fix(variable.name, indices, values, syntax.span)


def absorbing_states(statements: Sequence[Draw | Equals | Between], variables: Mapping[str, Variable]) -> Iterator[Fix]:
    """A generator that serves only Jumps with one `dead` state has no rates out of it."""
    laws = [part for each in statements if isinstance(each, Draw) for part in named_parts(each.distribution)]
    deaths = {
        id(use): law.arguments[-1]
        for law in laws
        if law.name == "Jump" and law.arguments[3:]
        for use in uses_in(law.arguments[0])
        if use.indices[-2:] == (None, None)
    }
    for variable in (each for each in variables.values() if each.domain == "generator"):
        states = {deaths.get(id(use)) for use in uses_in(tuple(statements)) if use.name == variable.name}
        if len(states) == 1 and isinstance(dead := states.pop(), Label):
            yield Fix(variable.name, (*[None] * (len(variable.dims) - 2), dead.value, None), 0, dead.span)


def _list_depth(syntax: Syntax) -> int:
    return 1 + _list_depth(syntax.parts[0]) if syntax.kind == "list" and syntax.parts else 0


def _values(scope: Namespace, syntax: Syntax, shape: tuple[str, ...], variable: Variable) -> Any:
    depth = _list_depth(syntax)
    if syntax.kind == "list" and not 0 < depth <= len(shape):
        raise ModelError(syntax.span, f"this list does not fit: what it fixes is {shape_words(shape)}")
    if depth:
        meet(scope, shape[-depth], scope.positions(len(syntax.parts), syntax.span), syntax.span)
        for part in syntax.parts:
            if _list_depth(part) != depth - 1:
                raise ModelError(part.span, "this item does not have the shape of the list's first")
        return tuple(_values(scope, part, shape[len(shape) - depth + 1 :], variable) for part in syntax.parts)
    if syntax.kind == "name" and syntax.text == "free" and not scope.knows("free"):
        return None
    value = literal(scope, syntax, "a fixed value")
    low, high = domain_range(variable)
    on_diagonal = variable.domain == "generator" and value < 0  # the fitter checks it against its row
    if not (low <= value <= high or on_diagonal) or math.isinf(value):
        domain = f"between {low:g} and {high:g}" if variable.domain == "between" else variable.domain
        raise ModelError(syntax.span, f"{value:g} is outside the domain of '{variable.name}', which is '{domain}'")
    return value


def _innermost(values: Any, depth: int) -> Iterator[Any]:
    """The nested tuples that are `depth` deep."""
    probe, found = values, 0
    while isinstance(probe, tuple):
        probe, found = probe[0], found + 1
    if found == depth:
        yield values
    elif found > depth:
        for part in values:
            yield from _innermost(part, depth)


def _check_rows(scope: Namespace, values: Any, variable: Variable, span: Span) -> None:
    if not isinstance(values, tuple):
        values = (values,) * len(scope.labels(variable.dims[-1]) or ())
    for row in _innermost(values, 1) if values else ():
        held = [value for value in row if value is not None]
        excess = sum(held) - 1
        if variable.domain == "simplex" and (abs(excess) if len(held) == len(row) else excess) > SUM_TOLERANCE:
            raise ModelError(span, f"'{variable.name}' must sum to 1, but these values sum to {sum(held):.10g}")
        if variable.domain == "ordered" and held != sorted(held):
            raise ModelError(span, f"'{variable.name}' is 'ordered', so these values must rise")


def _check_symmetry(values: Any, variable: Variable, span: Span) -> None:
    for matrix in _innermost(values, 2):
        if matrix != tuple(zip(*matrix)) or any((row[k] or 0) < 0 for k, row in enumerate(matrix)):
            raise ModelError(
                span, f"'{variable.name}' is a {variable.domain}: it must be symmetric, with no variance below 0"
            )
