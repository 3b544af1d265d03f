"""Walking and rebuilding checked expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any

from emdsl.language.model import Distribution, Either, LoopIndex, Named, Node, Previous, Span, Total, Truncated, Use


def children(node: Node) -> Iterator[Node]:
    for value in vars(node).values():
        yield from (part for part in (value if isinstance(value, tuple) else (value,)) if isinstance(part, Node))


def map_children(node: Node, change: Callable[[Node], Node]) -> Node:
    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(change(part) if isinstance(part, Node) else part for part in value)
        return change(value) if isinstance(value, Node) else value

    return type(node)(**{name: changed(value) for name, value in vars(node).items()})


def nodes_in(*parts: object) -> Iterator[Node]:
    """Every expression node in some parts of a model, parents first and from left to right; a shared one once."""
    met: set[int] = set()
    pending: list[object] = [parts]
    while pending:
        part = pending.pop()
        if isinstance(part, tuple):
            pending.extend(reversed(part))
        elif is_dataclass(part) and not isinstance(part, Span) and id(part) not in met:
            met.add(id(part))
            if isinstance(part, Node):
                yield part
            pending.extend(reversed(vars(part).values()))


def uses_in(*parts: object) -> Iterator[Use]:
    return (node for node in nodes_in(*parts) if isinstance(node, Use))


def free_indices(node: Node) -> dict[str, LoopIndex]:
    """The loop variables that no `sum` inside the node binds."""
    if isinstance(node, LoopIndex):
        return {node.name: node}
    found = {name: index for child in children(node) for name, index in free_indices(child).items()}
    if isinstance(node, Total):
        del found[node.index.name]
    return found


def expressions_of(distribution: Distribution | None) -> tuple[Node, ...]:
    """The arguments, conditions and bounds of a distribution and of those inside it."""
    if distribution is None:
        return ()
    if isinstance(distribution, Named):
        return distribution.arguments
    if isinstance(distribution, Either):
        return (distribution.condition, *expressions_of(distribution.then), *expressions_of(distribution.otherwise))
    return (*expressions_of(distribution.inner), distribution.low, distribution.high)


def named_parts(distribution: Distribution) -> Iterator[Named]:
    if isinstance(distribution, Named):
        yield distribution
    elif isinstance(distribution, Truncated):
        yield from named_parts(distribution.inner)
    else:
        yield from named_parts(distribution.then)
        yield from named_parts(distribution.otherwise)


def longest_lag(*parts: object) -> Previous | None:
    return max(
        (node for node in nodes_in(*parts) if isinstance(node, Previous)), key=lambda lag: lag.steps, default=None
    )
