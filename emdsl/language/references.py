"""Indexing: of variables, of other arrays, and of a `let`, which is written out in place."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from emdsl.language.constants import constant
from emdsl.language.errors import ModelError, counted
from emdsl.language.labels import LOOSE, as_index, look_up
from emdsl.language.limits import MAX_LAG
from emdsl.language.model import LabelValue, LoopIndex, Node, Operation, Pick, Previous, Span, Total, Use, Variable
from emdsl.language.scope import Namespace
from emdsl.language.shapes import adopt, is_positions, meet, shape_words
from emdsl.language.trees import map_children, nodes_in, uses_in

Indices = Sequence[Node | None]
_DATA_ROLES = ("input", "latent", "observed")


def fresh_name(name: str, taken: Collection[str]) -> str:
    candidates = (name if count == 1 else f"{name}_{count}" for count in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)


def taken_names(scope: Namespace) -> set[str]:
    return {index.name for index in scope.indices.values()} | set(scope.later) | set(scope.arguments)


def step_of(node: Node | None) -> tuple[LoopIndex, float] | None:
    """The loop variable and the offset of an index such as `t-1`."""
    match node:
        case Operation(operator="+", operands=(LabelValue(of=LoopIndex() as index), offset)):
            value = constant(offset)
            return None if value is None else (index, value)
    return None


def no_first_step(span: Span) -> ModelError:
    hint = "End the statement with the distribution of the first step:  initially DIST"
    return ModelError(span, "this refers to the previous step, which the first step lacks", hint)


def _data_index(scope: Namespace, node: Node, dim: str, owner: str) -> Node:
    """An index of data or of a latent, where `t-1` means the step before and not arithmetic on labels."""
    if isinstance(node, Previous) and node.labels == dim:
        return node
    step = step_of(node)
    if step is None or step[0].labels != dim:
        return as_index(scope, node, dim, owner)
    index, offset = step
    return earlier_step(index, -offset, node.span)


def earlier_step(index: LoopIndex, steps: float, span: Span) -> Previous:
    if steps < 1 or steps % 1:
        hint = "Write each step in terms of those before it."
        raise ModelError(span, f"only earlier steps, such as '{index.name}-1', can be referred to", hint)
    if steps > MAX_LAG:
        raise ModelError(span, f"this looks further back than the limit of {MAX_LAG:,} steps")
    return Previous(index, int(steps), span=span, labels=index.labels)


def _padded(indices: Indices, shape: tuple[str, ...], owner: str, span: Span) -> list[Node | None]:
    if len(indices) > len(shape):
        takes = f"at most {counted(len(shape), 'index', 'indices')}" if shape else "no index"
        raise ModelError(span, f"{owner} is {shape_words(shape)}, so it takes {takes}")
    return [*indices, *[None] * (len(shape) - len(indices))]


def _kept(indices: Indices, shape: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dim for index, dim in zip(indices, shape) if index is None)


def use(scope: Namespace, variable: Variable, indices: Indices, span: Span) -> Use:
    owner = f"'{variable.name}'"
    convert = _data_index if variable.role in _DATA_ROLES else as_index
    padded = _padded(indices, variable.dims, owner, span)
    checked = tuple(index and convert(scope, index, dim, owner) for index, dim in zip(padded, variable.dims))
    return Use(variable.name, checked, span=span, shape=_kept(checked, variable.dims), labels=variable.labels)


def pick(scope: Namespace, array: Node, indices: Indices, owner: str, span: Span) -> Node:
    if not indices:
        return array
    padded = _padded(indices, array.shape, owner, span)
    if isinstance(array, Use):
        given = iter(padded)
        return use(scope, scope.variable(array.name), [index or next(given) for index in array.indices], span)
    if isinstance(array, Pick):
        given = iter(padded)
        return pick(scope, array.of, [index or next(given) for index in array.indices], owner, span)
    shape = tuple(
        meet(scope, dim, index.labels, index.span)
        if index and index.labels and index.labels != LOOSE and is_positions(dim)
        else dim
        for index, dim in zip(padded, array.shape)
    )
    checked = tuple(index and as_index(scope, index, dim, owner) for index, dim in zip(padded, shape))
    return Pick(adopt(array, shape), checked, span=span, shape=_kept(checked, shape), labels=array.labels)


def inline(scope: Namespace, name: str, indices: Indices, span: Span) -> Node:
    """The value of a `let` at the given indices. Any beyond its own pick from that value."""
    let, owner = scope.lets[name], f"'{name}'"
    scope.spend(let.value, span)
    for hidden in uses_in(let.value) if scope.arguments else ():
        if hidden.name in scope.arguments:
            raise ModelError(
                span, f"{owner} uses '{hidden.name}', which an argument hides here", "Rename the argument."
            )
    for index in let.captured:
        if scope.indices.get(index.name) != index and index not in (loop.index for loop in scope.loops):
            hint = f"Give it an index where it is declared:  let {name}[{index.name}] = ..."
            raise ModelError(span, f"{owner} depends on the loop variable '{index.name}', which has ended", hint)
    given = [index for index in indices[: len(let.indices)] if index is not None]
    if len(given) < len(let.indices):
        head = f"{name}[{', '.join(index.name for index in let.indices)}]"
        raise ModelError(
            span,
            f"{owner} is declared as {head}, so it needs {counted(len(let.indices), 'index', 'indices')}",
            "A let that is used whole is written without indices, from whole arrays.",
        )
    convert = _data_index if scope.first_use(_DATA_ROLES, let.value) else as_index
    values = {}
    for formal, actual in zip(let.indices, given):
        dim = formal.labels or ""
        value = convert(scope, actual, dim, owner)
        labels = scope.labels(dim)
        # The body may use the label's own number or text, so a position in another dimension is translated.
        differs = labels is not None and labels != scope.labels(value.labels or dim)
        values[formal.name] = look_up(scope, value, labels or (), dim) if differs else value
    taken = taken_names(scope) | {node.name for node in nodes_in(*given) if isinstance(node, LoopIndex)}
    body = _substitute(let.value, values, taken | {index.name for index in let.captured}, span)
    scope.require_within_limits(body, span)
    return pick(scope, replace(body, span=span), indices[len(let.indices) :], owner, span)


def _substitute(node: Node, values: dict[str, Node], taken: set[str], span: Span) -> Node:
    if isinstance(node, LoopIndex):
        return values.get(node.name, node)
    if isinstance(node, Total):
        index = replace(node.index, name=fresh_name(node.index.name, taken))
        body = _substitute(node.body, values | {node.index.name: index}, taken | {index.name}, span)
        return replace(node, index=index, body=body)
    if isinstance(node, Previous):
        step = values.get(node.of.name, node.of)
        if isinstance(step, Previous):
            return earlier_step(step.of, step.steps + node.steps, node.span)
        if not isinstance(step, LoopIndex):
            raise ModelError(span, "this let looks at earlier steps, so its index must be a loop variable")
        return replace(node, of=step)
    return map_children(node, lambda child: _substitute(child, values, taken, span))
