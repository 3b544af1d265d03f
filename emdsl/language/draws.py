"""The statements that make up the joint density: `latent` and the three forms of `observed`."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from emdsl.language.arguments import refuse_parameters
from emdsl.language.distributions import (
    UNSIZED,
    Outcome,
    check_distribution,
    conform,
    require_orderable,
    require_rising,
    unite,
)
from emdsl.language.errors import ModelError
from emdsl.language.expressions import expression, scalar
from emdsl.language.labels import LOOSE, is_condition, loose_strings, settle
from emdsl.language.model import Between, Draw, Equals, Node, Previous, Span, Use, Variable
from emdsl.language.parser import Syntax
from emdsl.language.scope import Scope
from emdsl.language.trees import children, expressions_of, walk


def _subject(scope: Scope, head: Syntax) -> Syntax:
    """The name in `y[i, j]`, whose indices must be those of the loops around it."""
    name, *indices = head.parts
    wanted = [loop.index.name for loop in scope.loops]
    if [index.text for index in indices] == wanted:
        return name
    if not wanted:
        hint = f"Put it, indented, under a line such as  for {indices[0].text} in N:"
        raise ModelError(head.span, f"'{name.text}' has an index, but is not inside a loop", hint)
    hint = f"Write {name.text}[{', '.join(wanted)}]. Any further axis comes from its distribution."
    raise ModelError(head.span, f"'{name.text}' must be indexed by exactly the loops around it", hint)


def _new_subject(scope: Scope, syntax: Syntax) -> Syntax:
    name = _subject(scope, syntax.parts[0])
    if syntax.kind != "latent" and not scope.loops:
        hint = f"Write  for i in N:  and under it  observed {name.text}[i] ..."
        raise ModelError(name.span, "an observation must be inside a loop over the rows of the data", hint)
    scope.require_unused(name)
    return name


def _declare(scope: Scope, name: Syntax, role: Literal["latent", "observed"], outcome: Outcome) -> None:
    dims = (*(loop.index.labels or "" for loop in scope.loops), *outcome.shape)
    scope.variables[name.text] = Variable(
        scope.declare(name), role, dims, name.span, support=outcome.support, labels=outcome.labels
    )


def draw(scope: Scope, syntax: Syntax, first_step_only: bool = False) -> Draw:
    """With `first_step_only`, a chain is typed by its `initially` alone, which needs no previous step."""
    name = _new_subject(scope, syntax)
    written = syntax.parts[-1:] if first_step_only else syntax.parts[1:]
    checked = [check_distribution(scope, part, name.text) for part in written]
    outcome = checked[0][1] if len(checked) == 1 else unite(scope, checked[0][1], checked[1][1], written[1].span)
    if UNSIZED in outcome.shape:
        outcome = replace(outcome, shape=(scope.implicit(f"#{name.text}", None, name.span),))
    distribution, *first = (conform(scope, found, outcome) for found, _ in checked)
    initially = first[0] if first else None
    _declare(scope, name, "latent" if syntax.kind == "latent" else "observed", outcome)
    if initially is None:
        refuse_steps(expressions_of(distribution), "this refers to the previous step, which the first step lacks", _ADD)
    else:
        refuse_steps(expressions_of(initially), "'initially' is for the first step, which has no previous step")
        _check_steps(scope, expressions_of(distribution), initially.span)
    return Draw(name.text, scope.loops, distribution, initially, syntax.span)


_ADD = "End the statement with the distribution of the first step:  initially DIST"
_NO_FIRST_STEP = "only a statement with '~' and 'initially' can refer to the previous step"


def refuse_steps(nodes: tuple[Node, ...], message: str = _NO_FIRST_STEP, hint: str = "") -> None:
    for node in walk(*nodes):
        if isinstance(node, Previous):
            raise ModelError(node.span, message, hint)


def _check_steps(scope: Scope, nodes: tuple[Node, ...], initially: Span) -> None:
    steps = [(node, child) for node in walk(*nodes) for child in children(node) if isinstance(child, Previous)]
    if not steps:
        raise ModelError(
            initially, "'initially' is only for a statement that refers to the previous step, as in z[t-1]"
        )
    for parent, step in steps:
        if not isinstance(parent, Use) or scope.variable(parent.name).role == "param":
            raise ModelError(step.span, "the previous step can index only a latent, an observation or an input")
        if step.of not in (loop.index for loop in scope.loops):
            raise ModelError(step.span, f"'{step.of.name}' belongs to a sum, so it has no previous step")
        if step.of != steps[0][1].of:
            message = f"a statement can step back along one loop only, not both '{steps[0][1].of.name}' and"
            raise ModelError(step.span, f"{message} '{step.of.name}'")


def equals(scope: Scope, syntax: Syntax) -> Equals:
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
    outcome = Outcome("label" if value.labels else "binary" if is_condition(scope, value) else "real")
    _declare(scope, name, "observed", replace(outcome, shape=value.shape, labels=value.labels))
    return Equals(name.text, scope.loops, value, syntax.span)


def between(scope: Scope, syntax: Syntax) -> Between:
    head, interval = syntax.parts
    name = _subject(scope, head)
    latents = {known: variable for known, variable in scope.variables.items() if variable.role == "latent"}
    if name.text not in latents:
        raise scope.unknown(name, "latent", latents, "'between' bounds a latent that is declared above it.")
    variable, loops = latents[name.text], tuple(loop.index.labels for loop in scope.loops)
    if variable.dims[: len(loops)] != loops:
        raise ModelError(head.span, f"'{name.text}' is {shape_of(variable)}, so its bounds go in loops over the same")
    require_orderable(
        scope, Outcome(variable.support, variable.dims[len(loops) :], variable.labels), head.span, "bounded"
    )
    low, high = (scalar(scope, part, "a bound") for part in interval.parts)
    hint = "Move it into the latent's distribution, or use OrderedProbit(eta, cuts) for unknown thresholds."
    for bound in (low, high):
        refuse_parameters(scope, bound, "a bound", hint)
    refuse_steps((low, high))
    require_rising(low, high, strictly=False)
    return Between(name.text, scope.loops, low, high, syntax.span)


def shape_of(variable: Variable) -> str:
    return f"declared over [{', '.join(variable.dims)}]" if variable.dims else "declared outside any loop"
