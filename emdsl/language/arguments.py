"""Plain slips in the arguments of a distribution, and parameters that would set the edge of a support."""

from __future__ import annotations

import math

from emdsl.language.catalog import Need
from emdsl.language.constants import constant
from emdsl.language.errors import ModelError
from emdsl.language.model import Choice, ListOf, Node, Operation, Pick, Use, UserDistribution, Variable
from emdsl.language.scope import Namespace
from emdsl.language.shapes import shape_words
from emdsl.language.trees import nodes_in, uses_in

_RANKS = {"mean": (0, 1), "alpha": (0, 1), "simplex": (1,), "ordered": (1,), "covariance": (2,), "generator": (2,)}
_RANK_WORDS = ("a single number", "a vector", "a matrix")
_RANGES = {
    "positive": (math.inf, "be above 0"),
    "alpha": (math.inf, "be above 0"),
    "rate": (math.inf, "be 0 or more"),
    "trials": (math.inf, "be a whole number, 0 or more"),
    "unit": (1, "lie between 0 and 1"),
    "simplex": (1, "lie between 0 and 1"),
}
_ELEMENTS: dict[Need, Need] = {"simplex": "unit", "ordered": "real"}
_DOMAIN_RANGES = {
    **dict.fromkeys(("positive", "generator"), (0.0, math.inf)),
    **dict.fromkeys(("unit", "simplex"), (0.0, 1.0)),
    **dict.fromkeys(("correlation", "orthogonal"), (-1.0, 1.0)),
}
_AXES = {"simplex": 1, "ordered": 1, "covariance": 2, "generator": 2}  # of the needs that are also domains
SUM_TOLERANCE = 1e-8


def domain_range(variable: Variable) -> tuple[float, float]:
    """The closed range of each element of a parameter; for a generator, of those off the diagonal."""
    return _DOMAIN_RANGES.get(variable.domain, variable.bounds)


def refuse_parameters(scope: Namespace, node: Node, place: str, hint: str = "") -> None:
    if parameter := scope.first_use(("param",), node):
        message = f"the parameter '{parameter.name}' cannot be in {place}: EM cannot move the edge of a support"
        known = f"If it is known, declare it as a const:  const {parameter.name} = ..."
        raise ModelError(parameter.span, message, f"{hint}\n{known}".strip())


def compared_with_value(node: Node, value: str) -> set[str]:
    """The names in the inequalities that hold the value of a user's density."""
    tests = [each for each in nodes_in(node) if isinstance(each, Operation) and each.operator in ("<", "<=", ">", ">=")]
    return set().union(*(names for test in tests if value in (names := {use.name for use in uses_in(test)})))


def edge_arguments(distribution: UserDistribution) -> set[str]:
    """The arguments that decide, with the value, whether a user's density is 0."""
    found: set[str] = set()
    for node in nodes_in(distribution.log_density):
        if isinstance(node, Choice) and -math.inf in (constant(node.then), constant(node.otherwise)):
            found |= compared_with_value(node.condition, distribution.variable)
    return found


def check_argument(scope: Namespace, node: Node, need: Need, what: str) -> None:
    """`what` names the argument, as in "the sd of Normal"."""
    ranks = _RANKS.get(need, (0,))
    if len(node.shape) not in ranks:
        hint = "Pick one element with an index; a 'for' loop gives each element its own." if ranks == (0,) else ""
        if need == "covariance" and len(node.shape) < 2:
            hint = "Use diag(v) for a vector of variances, or v * eye(D) for one variance."
        wanted = " or ".join(_RANK_WORDS[rank] for rank in ranks)
        raise ModelError(node.span, f"{what} must be {wanted}, but this is {shape_words(node.shape)}", hint)
    if need in ("limit", "trials"):
        refuse_parameters(scope, node, what)
    check_values(scope, node, need, what)


def check_values(scope: Namespace, node: Node, need: Need, what: str) -> None:
    if isinstance(node, Choice):
        check_values(scope, node.then, need, what)
        check_values(scope, node.otherwise, need, what)
    elif isinstance(node, Pick) and (not node.shape or node.indices[-1] is None) and _AXES.get(need) != 2:
        check_values(scope, node.of, need, what)
    elif isinstance(node, ListOf) and need != "generator":
        _check_list(scope, node, need, what)
    elif isinstance(node, Operation) and node.operator == "diag" and need == "covariance":
        check_values(scope, node.operands[0], "rate", f"each variance in {what}")
    elif isinstance(node, Use) and scope.variable(node.name).role == "param":
        _check_domain(node, scope.variable(node.name), need, what)
    else:
        is_const = isinstance(node, Use) and scope.variable(node.name).role == "const"
        value = scope.variable(node.name).value if isinstance(node, Use) and is_const else constant(node)
        if value is not None:
            _check_number(node, value, need, what)


def _check_number(node: Node, value: float, need: Need, what: str) -> None:
    if math.isinf(value) and need != "ordered":
        raise ModelError(node.span, f"{what} must be finite")
    if need in _RANGES:
        high, words = _RANGES[need]
        zero_is_bad = value == 0 and need in ("positive", "alpha")
        if not 0 <= value <= high or zero_is_bad or (need == "trials" and value % 1):
            raise ModelError(node.span, f"{what} must {words}, but this is {value:g}")


def _check_list(scope: Namespace, node: ListOf, need: Need, what: str) -> None:
    if need == "covariance":
        rows = [row.items for row in node.items if isinstance(row, ListOf)]
        for line, column in zip(rows, zip(*rows)) if len(rows) == len(node.items) else ():
            for one, other in zip(line, column):
                if None not in (constant(one), constant(other)) and constant(one) != constant(other):
                    raise ModelError(one.span, f"{what} must be symmetric")
        return
    element = need if len(node.shape) > 1 else _ELEMENTS.get(need, need)
    for item in node.items:
        check_values(scope, item, element, what)
    values = [value for item in node.items if (value := constant(item)) is not None]
    if need == "simplex" and len(values) == len(node.items) and abs(sum(values) - 1) > SUM_TOLERANCE:
        raise ModelError(
            node.span, f"{what} must sum to 1, but this sums to {sum(values):.10g}", "Fractions such as 1/3 are exact."
        )
    if need == "ordered" and values != sorted(set(values)):
        raise ModelError(node.span, f"{what} must rise")


def _check_domain(node: Use, variable: Variable, need: Need, what: str) -> None:
    name, domain = variable.name, variable.domain
    wanted: str
    if axes := _AXES.get(need):
        wanted, fits = need, domain == need or (need, domain) == ("covariance", "correlation")
        if fits and any(node.indices[-axes:]):
            last = "last two axes" if axes == 2 else "last axis"
            raise ModelError(node.span, f"{what} must run along the {last} of '{name}', where it is {need}")
    elif need in _RANGES:
        low, high = domain_range(variable)
        wanted = "unit" if need == "unit" else "positive"
        fits = (low >= 0 and high <= _RANGES[need][0]) or (domain == "covariance" and need != "unit")
    else:
        return
    if not fits:
        link = {"unit": "sigmoid", "positive": "exp", "simplex": "softmax"}.get(wanted) if domain == "real" else None
        link = "generator" if need == "generator" and domain_range(variable)[0] >= 0 else link
        hint = f"Declare it '{wanted}' on line {variable.span.line}" + (
            f", or wrap it in {link}(...)." if link else "."
        )
        raise ModelError(node.span, f"'{name}' is declared '{domain}', but {what} must be '{wanted}'", hint)
