"""Where axes meet: which dimension wins, and the sizes that must then agree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from emdsl.language.errors import ModelError, counted
from emdsl.language.model import Choice, LabelValue, ListOf, Node, Operation, Pick, SizeRule, Span, Total
from emdsl.language.scope import Namespace


def is_implicit(dim: str) -> bool:
    """Whether the user did not declare the dimension. It then meets any other by position."""
    return dim.startswith("#")


def is_positions(dim: str) -> bool:
    return dim[1:].isdigit() and is_implicit(dim)


def dim_words(dim: str) -> str:
    if is_positions(dim):
        return f"a list of {dim[1:]}"
    return f"the values of '{dim[1:]}'" if is_implicit(dim) else f"'{dim}'"


def shape_words(shape: Sequence[str]) -> str:
    if not shape:
        return "a single number"
    noun = {1: "a vector", 2: "a matrix"}.get(len(shape), "an array")
    return f"{noun} over [{', '.join(dim.removeprefix('#') for dim in shape)}]"


def require_size(scope: Namespace, dim: str, other: str, span: Span, reason: str, offset: int = 0) -> None:
    """size(dim) is size(other) + offset: tested now if the text gives both, and kept if either can change."""
    if dim == other:
        return
    first, second = scope.dimensions[dim], scope.dimensions[other]
    if first.labels is not None and second.labels is not None:
        if len(first.labels) != len(second.labels) + offset:
            sizes = [f"{dim_words(d.name)} has {counted(len(d.labels or ()), 'label')}" for d in (first, second)]
            facts = [size for size, d in zip(sizes, (dim, other)) if not is_positions(d)]
            raise ModelError(span, reason + (f", but {' and '.join(facts)}" if facts else ", but their sizes differ"))
        if not first.settable and not second.settable:
            return
    scope.size_rules.setdefault((dim, other, offset), SizeRule(dim, other, offset, f"on line {span.line}, {reason}"))


def meet(scope: Namespace, first: str, second: str, span: Span) -> str:
    """The one dimension of two axes that run side by side."""
    if first == second:
        return first
    if not is_implicit(first) and not is_implicit(second):
        labels = scope.labels(first)
        if labels is None or labels != scope.labels(second):
            raise ModelError(span, f"an axis over '{first}' meets one over '{second}'; they must be the same dimension")
    if is_positions(first) or (is_implicit(first) and not is_implicit(second)):
        first, second = second, first
    require_size(scope, first, second, span, f"{dim_words(second)} must match {dim_words(first)}")
    return first


def meet_shapes(scope: Namespace, shapes: Sequence[tuple[str, ...]], span: Span) -> tuple[str, ...]:
    """The shape of an element-by-element result. Scalars broadcast."""
    result: tuple[str, ...] = ()
    for shape in filter(None, shapes):
        if result and len(shape) != len(result):
            hint = "Element by element, each side is a single number or has the other's shape."
            raise ModelError(span, f"cannot combine {shape_words(result)} with {shape_words(shape)}", hint)
        result = tuple(meet(scope, a, b, span) for a, b in zip(result or shape, shape))
    return result


def adopt(node: Node, shape: tuple[str, ...]) -> Node:
    """Give the literal lists inside an array the dimensions that it has met. A variable keeps its own."""
    if node.shape == shape or not node.shape:
        return node
    match node:
        case ListOf():
            return replace(node, shape=shape, items=tuple(adopt(item, shape[1:]) for item in node.items))
        case Choice():
            condition, then, otherwise = (adopt(part, shape) for part in (node.condition, node.then, node.otherwise))
            return replace(node, shape=shape, condition=condition, then=then, otherwise=otherwise)
        case Total():
            return replace(node, shape=shape, body=adopt(node.body, shape))
        case LabelValue():
            return replace(node, shape=shape, of=adopt(node.of, shape))
        case Pick():
            kept = iter(shape)
            whole = tuple(next(kept) if index is None else dim for index, dim in zip(node.indices, node.of.shape))
            return replace(node, shape=shape, of=adopt(node.of, whole))
        case Operation(operator="@", operands=(left, right)):
            split = len(left.shape) - 1
            if len(right.shape) <= 2:
                left, right = (
                    adopt(left, shape[:split] + left.shape[-1:]),
                    adopt(right, right.shape[:1] + shape[split:]),
                )
            return replace(node, shape=shape, operands=(left, right))
        case Operation():
            turned = shape[:-2] + shape[:-3:-1]
            inner = {"diag": shape[:1], "stationary": shape * 2, "transpose": turned}.get(node.operator, shape)
            return replace(node, shape=shape, operands=tuple(adopt(operand, inner) for operand in node.operands))
    return node


def contract(scope: Namespace, left: Node, right: Node, span: Span) -> Node:
    """`left @ right`."""
    for side in (left, right):
        if not side.shape:
            raise ModelError(side.span, "'@' needs a vector or a matrix, but this is a single number", "Use '*'.")
    if len(right.shape) > 2:
        raise ModelError(right.span, f"'@' needs a vector or a matrix on its right, not {shape_words(right.shape)}")
    inner = meet(scope, left.shape[-1], right.shape[0], span)
    operands = (adopt(left, (*left.shape[:-1], inner)), adopt(right, (inner, *right.shape[1:])))
    return Operation("@", operands, span=span, shape=left.shape[:-1] + right.shape[1:])
