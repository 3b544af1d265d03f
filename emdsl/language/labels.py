"""Conversions between labels, numbers and conditions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from emdsl.language.catalog import COMPARISONS, DISCRETE_SUPPORTS
from emdsl.language.constants import constant, whole_number
from emdsl.language.errors import ModelError, closest
from emdsl.language.model import (
    Choice,
    Label,
    LabelOf,
    LabelText,
    LabelValue,
    ListOf,
    Node,
    Number,
    Operation,
    Pick,
    Previous,
    Span,
    Use,
)
from emdsl.language.scope import Namespace
from emdsl.language.shapes import dim_words, is_implicit, is_positions, require_size, shape_words
from emdsl.language.trees import nodes_in

# The `labels` of strings that have not yet met a dimension. No checked model holds it.
LOOSE = "#?"
ONLY_DATA_STEPS = "the previous step can index only a latent, an observation or an input"


def label_words(value: LabelText) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value)


def has_text_labels(scope: Namespace, dim: str) -> bool:
    return dim == LOOSE or isinstance((scope.labels(dim) or (0,))[0], str)


def literal_label(scope: Namespace, value: LabelText, dim: str, span: Span) -> Label:
    labels = scope.labels(dim)
    if labels is not None and value not in scope.label_set(dim):
        shown = [label_words(label) for label in (labels if len(labels) <= 8 else (*labels[:3], labels[-1]))]
        listed = ", ".join(shown if len(labels) <= 8 else [*shown[:3], "...", shown[3]])
        match = (
            closest(value, (label for label in labels if isinstance(label, str))) if isinstance(value, str) else None
        )
        hint = f'Did you mean "{match}"?' if match else f"Its labels are {listed}."
        raise ModelError(span, f"{label_words(value)} is not a label of {dim_words(dim)}", hint)
    return Label(value, span=span, labels=dim)


def loose_strings(*nodes: Node) -> tuple[LabelText, ...]:
    return tuple(dict.fromkeys(n.value for n in nodes_in(*nodes) if isinstance(n, Label) and n.labels == LOOSE))


def settle(scope: Namespace, node: Node, dim: str) -> Node:
    """Make loose strings, and literal numbers beside them, labels of `dim`."""
    match node:
        case Label() if node.labels == LOOSE:
            return literal_label(scope, node.value, dim, node.span)
        case Number():
            return literal_label(scope, int(node.value), dim, node.span)
        case ListOf():
            return replace(node, labels=dim, items=tuple(settle(scope, item, dim) for item in node.items))
        case Choice() if node.labels == LOOSE:
            then, otherwise = settle(scope, node.then, dim), settle(scope, node.otherwise, dim)
            return replace(node, labels=dim, then=then, otherwise=otherwise)
        case Pick() if node.labels == LOOSE:
            return replace(node, labels=dim, of=settle(scope, node.of, dim))
    return node


def look_up(scope: Namespace, node: Node, values: Sequence[LabelText], dim: str) -> Node:
    """The label of `dim` that stands in `values` at the position of the label `node`."""
    items = tuple(Label(value, span=node.span, labels=dim) for value in values)
    table = ListOf(items, span=node.span, shape=(node.labels or "",), labels=dim)
    scope.spend(table, node.span)
    return Pick(table, (node,), span=node.span, labels=dim)


def as_number(scope: Namespace, node: Node) -> Node:
    if node.labels is None:
        return node
    if has_text_labels(scope, node.labels):
        what = "a string" if node.labels == LOOSE else f"a label of {dim_words(node.labels)}"
        raise ModelError(node.span, f"this is {what}, not a number", "Use it as an index, or compare it with '=='.")
    if isinstance(node, ListOf):
        return replace(node, labels=None, items=tuple(as_number(scope, item) for item in node.items))
    if isinstance(node, Label) and isinstance(node.value, int):
        return Number(node.value, span=node.span)
    return LabelValue(node, span=node.span, shape=node.shape)


def alike(scope: Namespace, nodes: Sequence[Node]) -> list[Node]:
    """The items of a list or the branches of a choice: all numbers, or all labels of one dimension."""
    kinds = list(dict.fromkeys(node.labels for node in nodes))
    if len(kinds) == 1:
        return list(nodes)
    dims = [kind for kind in kinds if kind and kind != LOOSE]
    if None in kinds or not any(has_text_labels(scope, kind) for kind in kinds if kind):
        if len(dims) == 1 and not is_positions(dims[0]) and LOOSE not in kinds:
            known = scope.label_set(dims[0])
            if all(node.labels or (isinstance(node, Number) and node.value in known) for node in nodes):
                return [node if node.labels else settle(scope, node, dims[0]) for node in nodes]
        return [as_number(scope, node) for node in nodes]
    if len(dims) == 1 and (scope.labels(dims[0]) is None or set(loose_strings(*nodes)) <= scope.label_set(dims[0])):
        return [settle(scope, node, dims[0]) if node.labels == LOOSE else node for node in nodes]
    return [_loosened(scope, node) for node in nodes]


def _loosened(scope: Namespace, node: Node) -> Node:
    if node.labels == LOOSE:
        return node
    dim = node.labels or ""
    if node.shape or not has_text_labels(scope, dim):
        raise ModelError(node.span, f"a label of {dim_words(dim)} cannot be mixed with these other labels")
    return look_up(scope, node, scope.labels(dim) or (), LOOSE)


def comparable(scope: Namespace, left: Node, right: Node) -> list[Node]:
    """The two sides of `==` or `!=`."""
    for one, other, order in ((left, right, 1), (right, left, -1)):
        if one.labels is None or one.labels == LOOSE:
            continue
        if other.labels == LOOSE and isinstance(other, Label):
            return [one, settle(scope, other, one.labels)][::order]
        if (value := whole_number(other)) is not None:
            return [one, literal_label(scope, value, one.labels, other.span)][::order]
    if LOOSE in (left.labels, right.labels) and None in (left.labels, right.labels):
        hint = "Data that holds labels is declared with their dimension:  input sex[N] : Sex"
        raise ModelError((right if right.labels else left).span, "a string cannot be compared with a number", hint)
    sides = alike(scope, (left, right))
    if sides[0].labels != LOOSE:
        return sides
    strings = loose_strings(*sides)
    dim = scope.implicit(f"#strings {len(scope.dimensions)}", strings, left.span)
    return [settle(scope, side, dim) for side in sides]


def as_index(scope: Namespace, node: Node, dim: str, owner: str) -> Node:
    """A label that picks along an axis over `dim`. `owner` names the array, for messages."""
    if node.shape:
        raise ModelError(node.span, f"an index must be a single label, but this is {shape_words(node.shape)}")
    if isinstance(node, Previous):
        raise ModelError(node.span, ONLY_DATA_STEPS)
    if node.labels is None:
        return _computed_index(scope, node, dim, owner)
    if node.labels == LOOSE:
        return settle(scope, node, dim)
    if node.labels == dim:
        return node
    own, wanted = scope.labels(node.labels), scope.labels(dim)
    if is_implicit(node.labels) and has_text_labels(scope, node.labels) and wanted and has_text_labels(scope, dim):
        return look_up(scope, node, [literal_label(scope, label, dim, node.span).value for label in own or ()], dim)
    if is_implicit(node.labels) or is_implicit(dim) or (own is not None and own == wanted):
        source = f"an index with {node.labels[1:]} values" if is_positions(node.labels) else dim_words(node.labels)
        require_size(scope, dim, node.labels, node.span, f"{source} must match {dim_words(dim)}")
        return node
    if own is None or wanted is None or not scope.label_set(node.labels) <= scope.label_set(dim):
        raise ModelError(node.span, f"this index is a label of '{node.labels}', but {owner} needs one of '{dim}' here")
    if has_text_labels(scope, dim):
        return look_up(scope, node, own, dim)
    return LabelOf(as_number(scope, node), span=node.span, labels=dim)


def _computed_index(scope: Namespace, node: Node, dim: str, owner: str) -> Node:
    if (value := whole_number(node)) is not None:
        return literal_label(scope, value, dim, node.span)
    if constant(node) is not None:
        raise ModelError(node.span, "an index must be a whole number or a label")
    if parameter := scope.first_use(("param",), node):
        raise ModelError(parameter.span, f"the parameter '{parameter.name}' cannot be part of an index")
    if isinstance(node, Use):
        variable = scope.variable(node.name)
        if variable.role in ("input", "latent") and variable.support not in DISCRETE_SUPPORTS:
            hint = f"Declare it with the dimension of its labels:  input {node.name}[...] : {dim}"
            hint = hint if variable.role == "input" and not is_implicit(dim) else ""
            raise ModelError(node.span, f"'{node.name}' is continuous, so it cannot be an index", hint)
    if has_text_labels(scope, dim):
        raise ModelError(node.span, f"this index is a number, but {owner} needs a label of {dim_words(dim)} here")
    return LabelOf(node, span=node.span, labels=dim)


def is_condition(scope: Namespace, node: Node) -> bool:
    """Whether a number is 0 or 1 whatever the data and settings."""
    match node:
        case Number():
            return node.value in (0, 1)
        case Use():
            return scope.variable(node.name).support == "binary"
        case LabelValue():
            dimension = scope.dimensions[node.of.labels or ""]
            return not dimension.settable and dimension.labels in ((0, 1), (1, 0))
        case Choice():
            return is_condition(scope, node.then) and is_condition(scope, node.otherwise)
        case Operation(operator="+", operands=(Number(value=1), Operation(operator="neg", operands=(inner,)))):
            return is_condition(scope, inner)
        case Operation(operator="*" | "min" | "max"):
            return all(is_condition(scope, operand) for operand in node.operands)
    return isinstance(node, Operation) and node.operator in (*COMPARISONS, "and", "or", "not")


def as_condition(scope: Namespace, node: Node) -> Node:
    """A number that is 0 or 1. What the data or settings could make anything else is compared with 0."""
    number = as_number(scope, node)
    if is_condition(scope, number):
        return number
    if node.labels is not None:
        plainly_not = not scope.label_set(node.labels) <= {0, 1}
    elif isinstance(node, Use):
        variable = scope.variable(node.name)
        plainly_not = variable.role in ("param", "latent") and variable.support not in DISCRETE_SUPPORTS
    else:
        plainly_not = constant(node) not in (None, 0, 1)
    if plainly_not:
        raise ModelError(node.span, "a condition must be worth 0 or 1", "Compare it with something, as in 'x > 0'.")
    return Operation("!=", (number, Number(0, span=node.span)), span=node.span, shape=node.shape)
