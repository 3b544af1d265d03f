"""Syntax to distributions, and the kind of value that each gives."""

from __future__ import annotations

from dataclasses import dataclass, replace

from emdsl.language.arguments import check_argument, edge_arguments, refuse_parameters
from emdsl.language.catalog import DISCRETE_SUPPORTS, FAMILIES, TRUNCATED, Family
from emdsl.language.constants import constant
from emdsl.language.errors import ModelError, closest
from emdsl.language.expressions import expression, require_count, require_scalar, scalar
from emdsl.language.labels import as_condition, as_index, as_number, has_text_labels
from emdsl.language.model import (
    EXACTLY,
    GIVEN,
    Distribution,
    Either,
    Label,
    ListOf,
    Named,
    Node,
    Number,
    Operation,
    Span,
    Support,
    Truncated,
)
from emdsl.language.parser import Syntax
from emdsl.language.scope import Namespace
from emdsl.language.shapes import adopt, dim_words, is_implicit, meet, meet_shapes, require_size, shape_words
from emdsl.language.trees import named_parts

# The axis of a Dirichlet whose alpha is a single number, until something else gives its size.
UNSIZED = "#"
_WIDER: tuple[Support, ...] = ("open_unit", "positive", "nonnegative", "real")


@dataclass(frozen=True)
class Variate:
    """One value of a distribution."""

    support: Support
    shape: tuple[str, ...] = ()
    labels: str | None = None
    point: bool = False  # of point masses alone, which take on the kind of any distribution beside them


def check_distribution(
    scope: Namespace, syntax: Syntax, subject: str, levels: str | None = None
) -> tuple[Distribution, Variate]:
    """`subject` is the variable, which may give its name to a dimension. `levels` is the one declared for it."""
    if syntax.kind == "choice":
        first, test, second = syntax.parts
        then, one = check_distribution(scope, first, subject, levels)
        condition = require_scalar(as_condition(scope, expression(scope, test)), "a condition between distributions")
        otherwise, other = check_distribution(scope, second, subject, levels)
        return Either(condition, then, otherwise, syntax.span), unite(scope, one, other, syntax.span)
    if syntax.kind != "call":
        hint = "For data that is a function of other variables, write '=' in place of '~'."
        if syntax.text in FAMILIES:
            hint = f"Give its arguments:  {FAMILIES[syntax.text].signature(syntax.text)}"
        raise ModelError(syntax.span, "expected a distribution, such as Normal(mean, sd)", hint)
    name = syntax.parts[0]
    if name.text == "Truncated" and not scope.knows(name.text):
        return _truncated(scope, syntax, subject, levels)
    if name.text == "Exactly" and not scope.knows(name.text):
        require_count(syntax, "Exactly(value)", 1)
        value = expression(scope, syntax.parts[1])
        labels = levels or (value.labels if value.labels and has_text_labels(scope, value.labels) else None)
        return Named(EXACTLY, (value,), syntax.span), Variate("label" if labels else "real", value.shape, labels, True)
    family = _family(scope, name)
    if "generator" in family.arguments.values():
        return _jump(scope, syntax, family, levels)
    require_count(syntax, family.signature(name.text), len(family.arguments))
    arguments = [as_number(scope, expression(scope, part)) for part in syntax.parts[1:]]
    for argument, (formal, need) in zip(arguments, family.arguments.items()):
        check_argument(scope, argument, need, f"the '{formal}' of {name.text}")
    named = Named(name.text, tuple(arguments), syntax.span)
    if levels is None or "ordered" in family.arguments.values():
        return named, _outcome(scope, named, family, levels or f"#{subject}", subject)
    return _on_levels(scope, named, family, levels), Variate("label", labels=levels)


def _jump(scope: Namespace, syntax: Syntax, family: Family, levels: str | None) -> tuple[Distribution, Variate]:
    """Its states are labels of the generator's dimension; a list takes that of the state it starts from."""
    if len(syntax.parts) != 1 + len(family.arguments):
        require_count(syntax, "Jump(Q, from, time)", 3)
    matrix, start, time, *dead = (expression(scope, part) for part in syntax.parts[1:])
    matrix, time = as_number(scope, matrix), as_number(scope, time)
    check_argument(scope, matrix, "generator", "the 'Q' of Jump")
    check_argument(scope, time, "rate", "the 'time' of Jump")
    dim = meet(scope, matrix.shape[0], matrix.shape[1], matrix.span)
    if own := levels or (start.labels if is_implicit(dim) and start.labels in scope.dimensions else None):
        dim = meet(scope, own, dim, syntax.span)
    start, *dead = (as_index(scope, state, dim, "Jump") for state in (start, *dead))
    if dead and not isinstance(dead[0], Label):
        raise ModelError(dead[0].span, "the 'dead' of Jump must be a label written out")
    if dead and (unknown := scope.first_use(("param",), time)):
        message = f"with 'dead' the result is a density in time, so the time cannot hold '{unknown.name}'"
        raise ModelError(unknown.span, message, "Multiply the generator by it instead.")
    return Named("Jump", (adopt(matrix, (dim, dim)), start, time, *dead), syntax.span), Variate("label", labels=dim)


def _on_levels(scope: Namespace, named: Named, family: Family, levels: str) -> Named:
    """A Bernoulli over two labels is the categorical distribution that gives the second its probability."""
    span, first = named.span, named.arguments[0]
    if family.support == "label":
        meet(scope, levels, first.shape[0], span)
        return named
    if family.support != "binary":
        hint = "':' serves Bernoulli, Categorical, OrderedLogistic and OrderedProbit."
        raise ModelError(span, f"{named.name} gives numbers, not labels of '{levels}'", hint)
    require_size(scope, _ordered(scope, levels), scope.positions(2, span), span, "a Bernoulli has two values")
    rest = Operation("+", (Number(1, span=span), Operation("neg", (first,), span=span)), span=span)
    return Named("Categorical", (ListOf((rest, first), span=span, shape=(levels,)),), span)


def _ordered(scope: Namespace, dim: str) -> str:
    scope.dimensions[dim] = replace(scope.dimensions[dim], ordered=True)
    return dim


def _families(scope: Namespace) -> dict[str, Family]:
    own = {
        name: Family({formal: "limit" if formal in edge_arguments(d) else "real" for formal in d.parameters}, d.support)
        for name, d in scope.distributions.items()
    }
    return {name: family for name, family in FAMILIES.items() if not scope.knows(name)} | own


def _family(scope: Namespace, name: Syntax) -> Family:
    families = _families(scope)
    if name.text in families:
        return families[name.text]
    signatures = {known: family.signature(known) for known, family in families.items()} | {"Truncated": TRUNCATED}
    match = None if scope.knows(name.text) else closest(name.text, signatures)
    hint = f"Define it by its log density:  distribution {name.text}(x | a) on real = ..."
    hint = f"Did you mean {signatures[match]}?" if match else "" if scope.knows(name.text) else hint
    raise scope.unknown(name, "distribution", (), hint)


def _outcome(scope: Namespace, named: Named, family: Family, categories: str, subject: str) -> Variate:
    needs = tuple(family.arguments.values())
    span = named.span
    axes = [dim for argument in named.arguments for dim in argument.shape]
    if needs == ("limit", "limit") and named.name not in scope.distributions:
        require_rising(named.arguments[0], named.arguments[1], strictly=True)
    if family.support == "binary":
        return Variate("binary", labels=scope.positions(2, span))
    if "ordered" in needs:
        _ordered(scope, scope.implicit(categories, None, span))
        require_size(scope, axes[0], categories, span, f"'{subject}' must have one more category than its cuts", -1)
        return Variate("label", labels=categories)
    if family.support == "label":
        return Variate("label", labels=axes[0])
    dim = axes[0] if axes else UNSIZED
    for other in axes[1:]:
        dim = meet(scope, dim, other, span)
    return Variate(family.support, (dim,) * family.rank)


def require_rising(low: Node, high: Node, strictly: bool) -> None:
    first, second = constant(low), constant(high)
    if first is not None and second is not None and (first > second or (strictly and first == second)):
        raise ModelError(low.span, f"the lower bound, {first:g}, must be below the upper bound, {second:g}")


def _truncated(scope: Namespace, syntax: Syntax, subject: str, levels: str | None) -> tuple[Distribution, Variate]:
    require_count(syntax, TRUNCATED, 3)
    inner, outcome = check_distribution(scope, syntax.parts[1], subject, levels)
    require_orderable(scope, outcome, syntax.parts[1].span, "truncated")
    if any(part.name == EXACTLY for part in named_parts(inner)):
        raise ModelError(syntax.parts[1].span, "a point mass cannot be truncated", "Truncate the other branch alone.")
    low, high = (scalar(scope, part, "a bound") for part in syntax.parts[2:])
    for bound in (low, high):
        refuse_parameters(scope, bound, "a bound of Truncated")
    require_rising(low, high, strictly=outcome.support not in DISCRETE_SUPPORTS)
    return Truncated(inner, low, high, syntax.span), outcome


def require_orderable(scope: Namespace, outcome: Variate, span: Span, verb: str) -> None:
    if outcome.shape:
        raise ModelError(span, f"only a single number can be {verb}, but this is {shape_words(outcome.shape)}")
    if outcome.labels and has_text_labels(scope, outcome.labels):
        raise ModelError(span, f"only a number can be {verb}, but this is a label of {dim_words(outcome.labels)}")


def unite(scope: Namespace, one: Variate, other: Variate, span: Span) -> Variate:
    """The values of a variable that has one distribution or the other."""
    if one.point or other.point:
        point, rest = (one, other) if one.point else (other, one)
        if point.shape:
            meet_shapes(scope, [point.shape, rest.shape], span)
        if point.shape and not rest.shape:
            raise ModelError(span, f"one of these distributions gives {shape_words(point.shape)}, and the other not")
        return rest
    if (one.support in DISCRETE_SUPPORTS) != (other.support in DISCRETE_SUPPORTS):
        hint = "For a point mass beside a density, write:  Exactly(0) if dry[i] else Gamma(a, b)"
        raise ModelError(span, "one of these distributions is discrete and the other continuous", hint)
    if len(one.shape) != len(other.shape) or (one.support == "simplex") != (other.support == "simplex"):
        kinds = [f"{shape_words(o.shape)}{' that sums to 1' * (o.support == 'simplex')}" for o in (one, other)]
        raise ModelError(span, f"one of these distributions gives {kinds[0]}, and the other {kinds[1]}")
    shape = meet_shapes(scope, [o.shape for o in (one, other) if UNSIZED not in o.shape], span) or one.shape
    if one.labels and other.labels:
        support = one.support if one.support == other.support else "label"
        return Variate(support, shape, meet(scope, one.labels, other.labels, span))
    if one.support in DISCRETE_SUPPORTS:
        dim = one.labels or other.labels
        if dim and (has_text_labels(scope, dim) or any(int(label) < 0 for label in scope.labels(dim) or ())):
            raise ModelError(span, f"one of these distributions gives counts, and the other labels of {dim_words(dim)}")
        return Variate("count", shape)
    if one.support == other.support:
        return Variate(one.support, shape)
    return Variate(max(one.support, other.support, key=_WIDER.index), shape)


def conform(scope: Namespace, distribution: Distribution, outcome: Variate) -> Distribution:
    """Give the literal lists among the arguments the dimension of the variable."""
    if isinstance(distribution, Either):
        then, otherwise = (conform(scope, branch, outcome) for branch in (distribution.then, distribution.otherwise))
        return replace(distribution, then=then, otherwise=otherwise)
    if isinstance(distribution, Truncated):
        return replace(distribution, inner=conform(scope, distribution.inner, outcome))
    dim = outcome.shape[0] if outcome.shape else outcome.labels
    if distribution.name == EXACTLY:
        (value,) = distribution.arguments
        value = as_index(scope, value, outcome.labels, "Exactly") if outcome.labels else as_number(scope, value)
        return replace(distribution, arguments=(adopt(value, outcome.shape) if value.shape else value,))
    if (
        dim is None
        or distribution.name == GIVEN
        or distribution.name in scope.distributions
        or "cuts" in FAMILIES[distribution.name].arguments
    ):
        return distribution
    arguments = tuple(
        adopt(node, (dim,) * len(node.shape)) if any(map(is_implicit, node.shape)) else node
        for node in distribution.arguments
    )
    return replace(distribution, arguments=arguments)
