"""What has been declared so far, and the loops around the statement being checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from emdsl.language.errors import ModelError, did_you_mean
from emdsl.language.limits import MAX_AXES, MAX_DEPTH, MAX_MODEL_NODES, MAX_NODES
from emdsl.language.model import (
    Dimension,
    LabelText,
    Loop,
    LoopIndex,
    Node,
    SizeRule,
    Span,
    Use,
    UserDistribution,
    Variable,
)
from emdsl.language.parser import Syntax
from emdsl.language.trees import children, uses_in

ROLE_WORDS = {
    "const": "a const",
    "param": "a parameter",
    "input": "an input",
    "latent": "a latent",
    "observed": "an observation",
}


@dataclass(frozen=True)
class Let:
    indices: tuple[LoopIndex, ...]
    value: Node
    captured: tuple[LoopIndex, ...]  # loop variables that it uses without listing them


@dataclass
class Namespace:
    dimensions: dict[str, Dimension] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    lets: dict[str, Let] = field(default_factory=dict)
    distributions: dict[str, UserDistribution] = field(default_factory=dict)
    size_rules: dict[tuple[str, str, int], SizeRule] = field(default_factory=dict)
    declared: dict[str, Span] = field(default_factory=dict)
    loops: tuple[Loop, ...] = ()
    indices: dict[str, LoopIndex] = field(default_factory=dict)  # by the user's name
    arguments: tuple[str, ...] = ()  # of the `distribution` being defined
    later: dict[str, Span] = field(default_factory=dict)  # every name in the file, for messages
    # Latents and observations as an earlier pass typed them (or failed to), for `[t-1]` ahead of a declaration.
    foreseen: dict[str, Variable | ModelError] = field(default_factory=dict)
    failed: dict[str, ModelError] = field(default_factory=dict)  # declarations that the first pass passed over
    blocks: dict[str, set[str]] = field(default_factory=dict)  # for each open loop, the random variables of its block
    _label_sets: dict[str, frozenset[LabelText]] = field(default_factory=dict)
    _measures: dict[int, tuple[Node, int, int]] = field(default_factory=dict)
    _spent: int = 0

    def require_unused(self, name: Syntax) -> None:
        span = self.declared.get(name.text) or (self.indices[name.text].span if name.text in self.indices else None)
        if span:
            raise ModelError(name.span, f"'{name.text}' is already declared, on line {span.line}")

    def declare(self, name: Syntax) -> str:
        self.require_unused(name)
        self.declared[name.text] = name.span
        return name.text

    def knows(self, name: str) -> bool:
        return name in self.declared or name in self.indices or name in self.arguments

    def describe(self, name: str) -> str:
        if name in self.indices:
            return "a loop variable"
        if name in self.variables:
            return ROLE_WORDS[self.variables[name].role]
        if name in self.dimensions:
            return "a dimension"
        return "a let" if name in self.lets else "a distribution" if name in self.distributions else "an argument"

    def unknown(self, name: Syntax, what: str, candidates: Iterable[str], otherwise: str = "") -> ModelError:
        """The error for a name that is not the `what` that its place needs."""
        if self.knows(name.text):
            article = "an" if what[0] in "aeiou" else "a"
            return ModelError(
                name.span, f"'{name.text}' is {self.describe(name.text)}, not {article} {what}", otherwise
            )
        if name.text in self.failed:
            return self.failed[name.text]
        if name.text in self.later:
            line = self.later[name.text].line
            if line == name.span.line:
                return ModelError(name.span, f"'{name.text}' is used in its own declaration")
            return ModelError(name.span, f"'{name.text}' is used before it is declared, on line {line}")
        return ModelError(name.span, f"unknown {what} '{name.text}'", did_you_mean(name.text, candidates, otherwise))

    def dimension(self, name: Syntax) -> str:
        if name.text not in self.dimensions:
            hint = "" if self.knows(name.text) else f"Declare it first:  dim {name.text}"
            raise self.unknown(name, "dimension", self.dimensions, hint)
        return name.text

    def labels(self, dim: str) -> tuple[LabelText, ...] | None:
        return self.dimensions[dim].labels

    def label_set(self, dim: str) -> frozenset[LabelText]:
        if dim not in self._label_sets:
            self._label_sets[dim] = frozenset(self.labels(dim) or ())
        return self._label_sets[dim]

    def positions(self, size: int, span: Span) -> str:
        """The dimension of a list, or of a Bernoulli's values."""
        return self.implicit(f"#{size}", tuple(range(size)), span)

    def implicit(self, name: str, labels: tuple[LabelText, ...] | None, span: Span) -> str:
        self.dimensions.setdefault(name, Dimension(name, labels, False, span))
        return name

    def first_use(self, roles: tuple[str, ...], *nodes: Node) -> Use | None:
        """The first mention of a variable that has one of the roles."""
        return next((use for use in uses_in(*nodes) if self.variable(use.name).role in roles), None)

    def variable(self, name: str) -> Variable:
        """What a checked `Use` refers to."""
        if name in self.arguments:
            return Variable(name, "input", (), Span(1, 1, 1, 1))
        found = self.variables.get(name) or self.foreseen[name]
        if isinstance(found, ModelError):
            raise found
        return found

    def measure(self, node: Node) -> tuple[int, int]:
        """The size and depth of an expression, which must be within the limits."""
        if id(node) not in self._measures:
            parts = [self.measure(child) for child in children(node)]
            size, depth = 1 + sum(size for size, _ in parts), 1 + max((depth for _, depth in parts), default=0)
            self._measures[id(node)] = (node, size, depth)  # holding the node keeps its id from being reused
        return self._measures[id(node)][1:]

    def require_within_limits(self, node: Node, span: Span) -> None:
        size, depth = self.measure(node)
        if depth > MAX_DEPTH:
            raise ModelError(span, f"with each 'let' written out, this is deeper than the limit of {MAX_DEPTH} levels")
        if size > MAX_NODES:
            raise ModelError(span, f"with each 'let' written out, this is larger than the limit of {MAX_NODES:,} terms")
        if len(node.shape) > MAX_AXES:
            raise ModelError(span, f"this has more axes than the limit of {MAX_AXES}")

    def spend(self, node: Node, span: Span) -> None:
        """Count one more copy of an expression against the limit for the whole model."""
        self._spent += self.measure(node)[0]
        if self._spent > MAX_MODEL_NODES:
            limit = f"{MAX_MODEL_NODES:,}"
            raise ModelError(span, f"with each 'let' written out, the model is larger than the limit of {limit} terms")
