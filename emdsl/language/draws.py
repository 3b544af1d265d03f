"""The statements that make up the joint density: `latent` and the three forms of `observed`."""

from __future__ import annotations

import math
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Literal

from emdsl.language.arguments import refuse_parameters
from emdsl.language.catalog import DISCRETE_SUPPORTS
from emdsl.language.constants import constant
from emdsl.language.distributions import (
    UNSIZED,
    Variate,
    check_distribution,
    conform,
    require_orderable,
    require_rising,
    unite,
)
from emdsl.language.errors import ModelError
from emdsl.language.expressions import expression, require_scalar, scalar
from emdsl.language.labels import LOOSE, ONLY_DATA_STEPS, as_condition, is_condition, loose_strings, settle
from emdsl.language.model import (
    EXACTLY,
    GIVEN,
    Between,
    Draw,
    Equals,
    Given,
    Named,
    Node,
    Previous,
    Span,
    Support,
    Use,
    Variable,
)
from emdsl.language.parser import Syntax
from emdsl.language.references import no_first_step
from emdsl.language.scope import Namespace
from emdsl.language.shapes import is_implicit, is_positions
from emdsl.language.trees import children, expressions_of, named_parts, nodes_in, uses_in

_NO_FIRST_STEP = "only a statement with '~' and 'initially' can refer to the previous step"
_CLOSURES: dict[Support, tuple[Support, float]] = {
    "positive": ("nonnegative", math.inf),
    "nonnegative": ("nonnegative", math.inf),
    "open_unit": ("unit", 1),
}


def _subject(scope: Namespace, head: Syntax) -> Syntax:
    """The name in `y[i, j]`, whose indices must be those of the loops around it."""
    name, *indices = head.parts[:-1] if head.kind == "labelled_head" else head.parts
    wanted = [loop.index.name for loop in scope.loops]
    if [index.text for index in indices] == wanted:
        return name
    if not wanted:
        hint = f"Put it, indented, under a line such as  for {indices[0].text} in N:"
        raise ModelError(head.span, f"'{name.text}' has an index, but is not inside a loop", hint)
    hint = f"Write {name.text}[{', '.join(wanted)}]. Any further axis comes from its distribution."
    raise ModelError(head.span, f"'{name.text}' must be indexed by exactly the loops around it", hint)


def _new_subject(scope: Namespace, syntax: Syntax) -> Syntax:
    name = _subject(scope, syntax.parts[0])
    if syntax.kind != "latent" and not scope.loops:
        hint = f"Write  for i in N:  and under it  observed {name.text}[i] ..."
        raise ModelError(name.span, "an observation must be inside a loop over the rows of the data", hint)
    scope.require_unused(name)
    return name


def _levels(scope: Namespace, syntax: Syntax) -> str | None:
    """The dimension in `observed y[i] : Level`."""
    head = syntax.parts[0]
    return scope.dimension(head.parts[-1]) if head.kind == "labelled_head" else None


def _sized(scope: Namespace, name: Syntax, outcome: Variate) -> Variate:
    if UNSIZED in outcome.shape:
        return replace(outcome, shape=(scope.implicit(f"#{name.text}", None, name.span),))
    return outcome


def _starts_as_given(syntax: Syntax) -> bool:
    if [(part.kind, part.text) for part in syntax.parts[2:]] != [("name", "given")]:
        return False
    if syntax.kind == "latent":
        hint = "Give the first step a distribution, or a value:  initially Exactly(0)"
        raise ModelError(syntax.parts[2].span, "only an observation can be 'initially given'", hint)
    return True


def _with_points(scope: Namespace, outcome: Variate, points: list[Node]) -> Variate:
    """The values that the data of an observation may hold, with those of its point masses."""
    for point in points:
        refuse_parameters(scope, point, "the value of Exactly for an observation")
        moving = [scope.variable(use.name) for use in uses_in(point)]
        if outcome.shape or any(each.role == "latent" and each.support not in DISCRETE_SUPPORTS for each in moving):
            hint = "For a function of continuous latents, write:  observed y[i] = EXPR"
            raise ModelError(point.span, "an observed point mass must be at a single number that is not hidden", hint)
    values = [constant(point) for point in points]
    if outcome.labels or not values:
        return outcome
    if outcome.support in DISCRETE_SUPPORTS:
        fits = all(value is None or (value >= 0 and value % 1 == 0) for value in values)
        return outcome if fits else replace(outcome, support="real")
    support, high = _CLOSURES.get(outcome.support, ("real", 0))
    return replace(outcome, support=support if all(v is not None and 0 <= v <= high for v in values) else "real")


def _declare(scope: Namespace, syntax: Syntax, outcome: Variate) -> Variate:
    name = syntax.parts[0].parts[0]
    outcome = _sized(scope, name, outcome)
    role: Literal["latent", "observed"] = "latent" if syntax.kind == "latent" else "observed"
    dims = (*(loop.index.labels or "" for loop in scope.loops), *outcome.shape)
    scope.variables[name.text] = Variable(
        scope.declare(name), role, dims, name.span, support=outcome.support, labels=outcome.labels
    )
    return outcome


def draw(scope: Namespace, syntax: Syntax) -> Draw:
    name = _new_subject(scope, syntax)
    parts = syntax.parts[1:2] if _starts_as_given(syntax) else syntax.parts[1:]
    checked = [check_distribution(scope, part, name.text, _levels(scope, syntax)) for part in parts]
    outcome = checked[0][1] if len(checked) == 1 else unite(scope, checked[0][1], checked[1][1], syntax.parts[2].span)
    if outcome.labels == LOOSE:
        strings = loose_strings(
            *[node for found, _ in checked for node in expressions_of(found) if node.labels == LOOSE]
        )
        outcome = replace(outcome, labels=scope.implicit(f"#{name.text}", strings, name.span))
    distribution, *first = (conform(scope, found, _sized(scope, name, outcome)) for found, _ in checked)
    points = [
        part.arguments[0] for each in (distribution, *first) for part in named_parts(each) if part.name == EXACTLY
    ]
    _declare(scope, syntax, _with_points(scope, outcome, points) if syntax.kind == "observed" else outcome)
    if _starts_as_given(syntax):
        first = [Named(GIVEN, (), syntax.parts[2].span)]
    initially = first[0] if first else None
    if initially is not None:
        refuse_steps(expressions_of(initially), "'initially' is for the first step, which has no previous step")
        _check_steps(scope, expressions_of(distribution), initially.span)
    elif step := _first_step(expressions_of(distribution)):
        raise no_first_step(step.span)
    return Draw(name.text, scope.loops, distribution, initially, syntax.span)


def declare_from_first_step(scope: Namespace, syntax: Syntax) -> None:
    """Type a chain's variable without checking the distribution of its later steps, which may refer to itself."""
    name = _new_subject(scope, syntax)
    if _starts_as_given(syntax) or syntax.parts[2].parts[:1] and syntax.parts[2].parts[0].text == "Exactly":
        _declare(scope, syntax, _self_consistent_outcome(scope, syntax, name))
        return
    outcome = check_distribution(scope, syntax.parts[2], name.text, _levels(scope, syntax))[1]
    dim = _evident_dimension(scope, syntax.parts[1])
    if dim and outcome.labels and is_positions(outcome.labels):
        outcome = Variate("label", labels=dim)
    elif dim and len(outcome.shape) == 1 and is_implicit(outcome.shape[0]):
        outcome = replace(outcome, shape=(dim,))
    _declare(scope, syntax, outcome)


def _self_consistent_outcome(scope: Namespace, syntax: Syntax, name: Syntax) -> Variate:
    """For a first step that does not tell: the first kind of value that, read at earlier steps, gives its own kind."""
    dims = sorted((dim for dim in scope.dimensions if not is_implicit(dim)), key=lambda dim: not scope.labels(dim))
    guesses = [
        Variate("real"),
        *[Variate("label", labels=dim) for dim in dims],
        *[Variate("real", (dim,)) for dim in dims],
    ]
    for guess in guesses:
        trial = copy(scope)
        for part in ("variables", "declared", "dimensions", "size_rules"):
            setattr(trial, part, copy(getattr(scope, part)))
        _declare(trial, syntax, guess)
        with suppress(ModelError):
            outcome = check_distribution(trial, syntax.parts[1], name.text, _levels(scope, syntax))[1]
            scope.dimensions.update(trial.dimensions)
            return outcome
    # It may use a variable that is declared further down. The full check finds any mistake, and mends the guess.
    dim = _levels(scope, syntax) or _evident_dimension(scope, syntax.parts[1])
    is_vector = "MvNormal" in [part.text for part in syntax.parts[1].parts[:1]]
    return Variate("real", (dim,) if dim else ()) if is_vector or not dim else Variate("label", labels=dim)


def _evident_dimension(scope: Namespace, syntax: Syntax) -> str | None:
    """The last axis of a simplex or covariance that is given whole, or by rows, as a distribution's argument."""
    if syntax.kind == "choice":
        return _evident_dimension(scope, syntax.parts[0]) or _evident_dimension(scope, syntax.parts[2])
    for argument in syntax.parts[1:] if syntax.kind == "call" else ():
        name, *indices = argument.parts if argument.kind == "index" else (argument,)
        variable = scope.variables.get(name.text)
        if (
            variable
            and variable.domain in ("simplex", "covariance", "correlation")
            and len(indices) < len(variable.dims)
        ):
            return variable.dims[-1]
    is_jump = syntax.kind == "call" and syntax.parts[0].text == "Jump" and not scope.knows("Jump")
    return _dimension_of_rates(scope, syntax.parts[1]) if is_jump and len(syntax.parts) > 1 else None


def _dimension_of_rates(scope: Namespace, syntax: Syntax) -> str | None:
    """That of the first square matrix which an expression uses whole."""
    name, *indices = syntax.parts if syntax.kind == "index" else (syntax,)
    variable, named = scope.variables.get(name.text), scope.lets.get(name.text)
    kept = variable.dims[len(indices) :] if variable else named.value.shape if named else ()
    if len(kept) == 2 and not is_implicit(kept[1]):
        return kept[1]
    return next(filter(None, (_dimension_of_rates(scope, part) for part in syntax.parts)), None)


def _first_step(nodes: tuple[Node, ...]) -> Previous | None:
    return next((node for node in nodes_in(*nodes) if isinstance(node, Previous)), None)


def refuse_steps(nodes: tuple[Node, ...], message: str = _NO_FIRST_STEP) -> None:
    if step := _first_step(nodes):
        raise ModelError(step.span, message)


def _check_steps(scope: Namespace, nodes: tuple[Node, ...], initially: Span) -> None:
    steps = [(node, child) for node in nodes_in(*nodes) for child in children(node) if isinstance(child, Previous)]
    if not steps:
        raise ModelError(
            initially, "'initially' is only for a statement that refers to the previous step, as in z[t-1]"
        )
    for parent, step in steps:
        if not isinstance(parent, Use) or scope.variable(parent.name).role == "param":
            raise ModelError(step.span, ONLY_DATA_STEPS)
        if step.of not in (loop.index for loop in scope.loops):
            raise ModelError(step.span, f"'{step.of.name}' belongs to a sum, so it has no previous step")
        if step.of != steps[0][1].of:
            message = f"a statement can step back along one loop only, not both '{steps[0][1].of.name}' and"
            raise ModelError(step.span, f"{message} '{step.of.name}'")


def equals(scope: Namespace, syntax: Syntax) -> Equals:
    name = _new_subject(scope, syntax)
    value = expression(scope, syntax.parts[1])
    hint = "Move it into the latent's distribution: for x[i] > c, give x the mean mu - c and observe x[i] > 0."
    refuse_parameters(scope, value, "'observed ... ='", hint)
    refuse_steps((value,))
    if not scope.first_use(("latent", "observed"), value):
        hint = "Use 'let' to name an expression, or '~' to give the data a distribution."
        raise ModelError(value.span, f"'{name.text}' depends on no latent, so it has no probability", hint)
    if value.labels == LOOSE:
        value = settle(scope, value, scope.implicit(f"#{name.text}", loose_strings(value), name.span))
    outcome = Variate("label" if value.labels else "binary" if is_condition(scope, value) else "real")
    _declare(scope, syntax, replace(outcome, shape=value.shape, labels=value.labels))
    return Equals(name.text, scope.loops, value, syntax.span)


def between(scope: Namespace, syntax: Syntax) -> Between:
    head, interval = syntax.parts
    name = _subject(scope, head)
    latents = {known: variable for known, variable in scope.variables.items() if variable.role == "latent"}
    if name.text not in latents:
        raise scope.unknown(name, "latent", latents, "'between' bounds a latent that is declared above it.")
    variable, loops = latents[name.text], tuple(loop.index.labels for loop in scope.loops)
    if variable.dims[: len(loops)] != loops:
        raise ModelError(
            head.span, f"'{name.text}' is {_declared_over(variable)}, so its bounds go in loops over the same"
        )
    require_orderable(
        scope, Variate(variable.support, variable.dims[len(loops) :], variable.labels), head.span, "bounded"
    )
    low, high = (scalar(scope, part, "a bound") for part in interval.parts)
    hint = "Move it into the latent's distribution, or use OrderedProbit(eta, cuts) for unknown thresholds."
    for bound in (low, high):
        refuse_parameters(scope, bound, "a bound", hint)
    refuse_steps((low, high))
    require_rising(low, high, strictly=False)
    return Between(name.text, scope.loops, low, high, syntax.span)


def given(scope: Namespace, syntax: Syntax) -> Given:
    if not scope.loops:
        raise ModelError(syntax.span, "'given' must be inside the loop over the units that it selects")
    condition = require_scalar(as_condition(scope, expression(scope, syntax.parts[0])), "the condition of 'given'")
    refuse_parameters(scope, condition, "the condition of 'given'")
    refuse_steps((condition,), "the condition of 'given' cannot refer to earlier steps")
    if not scope.first_use(("latent", "observed"), condition):
        hint = "A selection by the inputs alone does not change the likelihood."
        raise ModelError(condition.span, "this condition uses no observation", hint)
    return Given(scope.loops, condition, syntax.span)


def _declared_over(variable: Variable) -> str:
    return f"declared over [{', '.join(variable.dims)}]" if variable.dims else "declared outside any loop"
