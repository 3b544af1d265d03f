"""Statements that only introduce a name: dim, const, param, input, let and distribution."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import cast

from emdsl.language.catalog import DOMAINS, INPUT_KINDS, MATRIX_DOMAINS, USER_SUPPORTS
from emdsl.language.errors import ModelError, did_you_mean
from emdsl.language.expressions import expression, literal, scalar
from emdsl.language.labels import label_words
from emdsl.language.limits import MAX_AXES, MAX_LABELS
from emdsl.language.model import Dimension, Domain, LabelText, LoopIndex, UserDistribution, Variable
from emdsl.language.parser import Syntax
from emdsl.language.scope import ROLE_WORDS, Let, Namespace
from emdsl.language.shapes import is_implicit
from emdsl.language.trees import free_indices, uses_in


def _add_dimension(
    scope: Namespace, name: Syntax, labels: tuple[LabelText, ...] | None, settable: bool = False
) -> None:
    scope.dimensions[name.text] = Dimension(scope.declare(name), labels, settable, name.span)


def data_dims(scope: Namespace, syntax: Syntax) -> None:
    for name in syntax.parts:
        _add_dimension(scope, name, None)


def _integer(scope: Namespace, syntax: Syntax, what: str) -> int:
    value = literal(scope, syntax, what)
    if not float(value).is_integer():
        raise ModelError(syntax.span, f"{what} must be a whole number, but this is {value:g}")
    if abs(value) > 2**53:
        raise ModelError(syntax.span, f"{what} cannot be larger than the limit of 2^53")
    return int(value)


def _consecutive(scope: Namespace, first: int, last: int, syntax: Syntax) -> tuple[int, ...]:
    if last < first:
        raise ModelError(syntax.span, "a dimension needs at least one label")
    if last - first + sum(len(dimension.labels or ()) for dimension in scope.dimensions.values()) >= MAX_LABELS:
        hint = "A dimension declared without a size takes any number of labels from the data."
        raise ModelError(syntax.span, f"the model declares more labels than the limit of {MAX_LABELS:,}", hint)
    return tuple(range(first, last + 1))


def sized_dim(scope: Namespace, syntax: Syntax) -> None:
    name, value = syntax.parts
    if value.kind != "list":
        _add_dimension(scope, name, _consecutive(scope, 0, _integer(scope, value, "a size") - 1, value), settable=True)
        return
    _consecutive(scope, 1, len(value.parts), value)
    labels: dict[LabelText, None] = {}
    for item in value.parts:
        if item.kind == "name":
            raise ModelError(item.span, "a label is a string or a whole number", f'Put it in quotes:  "{item.text}"')
        label = item.text[1:-1] if item.kind == "string" else _integer(scope, item, "a label that is not a string")
        if label in labels:
            raise ModelError(item.span, f"the label {label_words(label)} appears twice")
        if (item.kind == "string") != (value.parts[0].kind == "string"):
            raise ModelError(item.span, "the labels of a dimension are all strings or all whole numbers")
        labels[label] = None
    _add_dimension(scope, name, tuple(labels))


def range_dim(scope: Namespace, syntax: Syntax) -> None:
    name, *ends = syntax.parts
    first, last = (_integer(scope, end, "the end of a range") for end in ends)
    _add_dimension(scope, name, _consecutive(scope, first, last, ends[1]))


def const(scope: Namespace, syntax: Syntax) -> None:
    name, value = syntax.parts
    try:
        number = literal(scope, value, "a const")
    except ModelError as error:
        error.hint = error.hint or f"For a list, or a value made of other names, write:  let {name.text} = ..."
        raise
    scope.variables[name.text] = Variable(scope.declare(name), "const", (), name.span, value=number)


def _heads(scope: Namespace, heads: Syntax) -> Iterator[tuple[Syntax, tuple[str, ...]]]:
    """Declare each name of a list, and give it with its dimensions."""
    for head in heads.parts:
        name, *axes = head.parts
        if len(axes) > MAX_AXES:
            raise ModelError(head.span, f"this has more axes than the limit of {MAX_AXES}")
        dims = tuple(scope.dimension(axis) for axis in axes)
        scope.declare(name)
        yield head, dims


def param(scope: Namespace, syntax: Syntax) -> None:
    heads, kind = syntax.parts
    domain, bounds = kind.text, (-math.inf, math.inf)
    if kind.kind == "interval":
        low, high = (float(literal(scope, part, "the bound of a domain")) for part in kind.parts)
        if low >= high:
            raise ModelError(kind.span, f"the lower bound, {low:g}, must be below the upper bound, {high:g}")
        domain, bounds = "between", (low, high)
    elif domain not in DOMAINS:
        hint = did_you_mean(domain, DOMAINS, f"The domains are: {', '.join(DOMAINS)}, between LO and HI.")
        raise ModelError(kind.span, f"unknown domain '{domain}'", hint)
    for head, dims in _heads(scope, heads):
        name = head.parts[0]
        if domain in ("simplex", "ordered") and not dims:
            hint = f"Write {name.text}[K]." + " One probability is 'unit'." * (domain == "simplex")
            raise ModelError(head.span, f"'{name.text}' needs a dimension to be '{domain}'", hint)
        if domain in MATRIX_DOMAINS and (len(dims) < 2 or dims[-1] != dims[-2]):
            hint = f"Write {name.text}[D, D]." + " One variance is 'positive'." * (domain == "covariance")
            what = "an orthogonal matrix" if domain == "orthogonal" else f"a {domain}"
            raise ModelError(head.span, f"the last two dimensions of {what} must be the same", hint)
        scope.variables[name.text] = Variable(name.text, "param", dims, name.span, cast(Domain, domain), bounds)


def inputs(scope: Namespace, syntax: Syntax) -> None:
    heads, kind = syntax.parts
    labels = kind.text if kind.text in scope.dimensions else None
    if labels is None and kind.text not in INPUT_KINDS:
        hint = f"An input is {', '.join(INPUT_KINDS)}, or the name of a dimension declared above it."
        hint = did_you_mean(kind.text, (*INPUT_KINDS, *scope.dimensions), hint)
        raise ModelError(kind.span, f"unknown kind of input '{kind.text}'", hint)
    for head, dims in _heads(scope, heads):
        name = head.parts[0]
        if not dims:
            hint = f"Write {name.text}[N] for a column, or  const {name.text} = ...  for one number."
            raise ModelError(head.span, f"the input '{name.text}' needs a dimension", hint)
        support = "label" if labels else INPUT_KINDS[kind.text]
        scope.variables[name.text] = Variable(name.text, "input", dims, name.span, support=support, labels=labels)


def let(scope: Namespace, syntax: Syntax) -> None:
    head, body = syntax.parts
    name, *formals = head.parts
    outer, indices = scope.indices, {}
    for formal in formals:
        if formal.text in indices:
            raise ModelError(formal.span, f"the index '{formal.text}' appears twice")
        indices[formal.text] = outer.get(formal.text) or _implied_index(scope, formal, body)
    scope.indices = outer | indices
    try:
        value = expression(scope, body)
    finally:
        scope.indices = outer
    captured = tuple(index for index in free_indices(value).values() if index not in indices.values())
    scope.lets[scope.declare(name)] = Let(tuple(indices.values()), value, captured)


def _implied_index(scope: Namespace, formal: Syntax, body: Syntax) -> LoopIndex:
    """An index of a `let` that no loop binds runs over the first axis that it indexes."""
    pending = [body] if formal.text not in scope.dimensions else []
    while pending:
        syntax = pending.pop()
        pending.extend(reversed(syntax.parts))
        if syntax.kind == "index":
            for part, dim in zip(syntax.parts[1:], _axes(scope, syntax.parts[0].text)):
                if (part.parts[0] if part.kind == "terms" else part).text == formal.text and not is_implicit(dim):
                    return LoopIndex(formal.text, span=formal.span, labels=dim)
    hint = "The indices of a let are loop variables. Put it inside a loop, such as  for k in K:"
    raise ModelError(formal.span, f"cannot tell which dimension the index '{formal.text}' runs over", hint)


def _axes(scope: Namespace, name: str) -> tuple[str, ...]:
    if name in scope.lets:
        return (*(index.labels or "" for index in scope.lets[name].indices), *scope.lets[name].value.shape)
    return scope.variables[name].dims if name in scope.variables else ()


def distribution(scope: Namespace, syntax: Syntax) -> None:
    name, variable, *listed, word, support, body = syntax.parts
    formals = (variable, *(listed[0].parts if listed else ()))
    names = tuple(formal.text for formal in formals)
    if word.text != "on":
        raise ModelError(word.span, f"expected 'on', but found '{word.text}'")
    if support.text not in USER_SUPPORTS:
        hint = did_you_mean(support.text, USER_SUPPORTS, f"The supports are: {', '.join(USER_SUPPORTS)}.")
        raise ModelError(support.span, f"unknown support '{support.text}'", hint)
    for position, formal in enumerate(formals):
        if formal.text in names[:position]:
            raise ModelError(formal.span, f"the argument '{formal.text}' appears twice")
    scope.arguments = names
    try:
        density = scalar(scope, body, "a log density")
    finally:
        scope.arguments = ()
    for used in uses_in(density):
        if used.name not in names and (role := scope.variables[used.name].role) != "const":
            message = f"'{used.name}' is {ROLE_WORDS[role]}; a distribution can use only its arguments and consts"
            raise ModelError(used.span, message, "Pass it as an argument, after the '|'.")
    scope.distributions[name.text] = UserDistribution(
        scope.declare(name), variable.text, names[1:], USER_SUPPORTS[support.text], density, syntax.span
    )
