"""Syntax to typed expressions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from emdsl.language.arguments import check_values
from emdsl.language.catalog import ELEMENTWISE_FUNCTIONS, FAMILIES, FUNCTIONS, MATRIX_FUNCTIONS
from emdsl.language.constants import constant, read_number
from emdsl.language.errors import ModelError, counted
from emdsl.language.labels import LOOSE, alike, as_condition, as_number, comparable, has_text_labels
from emdsl.language.model import Choice, Label, ListOf, LoopIndex, Node, Number, Operation, Previous, Size, Span, Total
from emdsl.language.parser import Syntax
from emdsl.language.references import earlier_step, fresh_name, inline, no_first_step, pick, step_of, taken_names, use
from emdsl.language.scope import Namespace
from emdsl.language.shapes import adopt, contract, meet, meet_shapes, shape_words

_NUMBERS = {"inf": math.inf, "pi": math.pi}
_SUM_FORM = "The form is:  sum(x[k] for k in K)"


def expression(scope: Namespace, syntax: Syntax) -> Node:
    """A whole expression of a statement."""
    node = _check(scope, syntax)
    scope.spend(node, syntax.span)
    return node


def scalar(scope: Namespace, syntax: Syntax, what: str) -> Node:
    return require_scalar(as_number(scope, expression(scope, syntax)), what)


def require_scalar(node: Node, what: str, hint: str = "") -> Node:
    if node.shape:
        raise ModelError(node.span, f"{what} must be a single number, but this is {shape_words(node.shape)}", hint)
    return node


def literal(scope: Namespace, syntax: Syntax, what: str) -> float:
    """A number that the text alone gives."""
    node = scalar(scope, syntax, what)
    value = constant(node)
    if value is None:
        raise ModelError(syntax.span, f"{what} must be written with numbers alone")
    return node.value if isinstance(node, Number) else value


def _check(scope: Namespace, syntax: Syntax) -> Node:
    node = _RULES[syntax.kind](scope, syntax)
    scope.require_within_limits(node, syntax.span)
    return node


def _number(scope: Namespace, syntax: Syntax) -> Node:
    return as_number(scope, _check(scope, syntax))


def _elementwise(scope: Namespace, operator: str, operands: Sequence[Node], span: Span) -> Node:
    shape = meet_shapes(scope, [operand.shape for operand in operands], span)
    node = Operation(operator, tuple(adopt(operand, shape) for operand in operands), span=span, shape=shape)
    scope.require_within_limits(node, span)
    constant(node)  # refuses literal arithmetic that has no value
    return node


def _reference(scope: Namespace, name: Syntax, indices: Sequence[Node | None], span: Span) -> Node:
    text = name.text
    if text in scope.indices:
        node: Node = replace(scope.indices[text], span=name.span)
    elif text in scope.arguments or text in scope.variables:
        return use(scope, scope.variable(text), indices, span)
    elif text in scope.lets:
        return inline(scope, text, indices, span)
    elif text in scope.dimensions:
        node = Size(text, span=name.span)
    elif text in scope.later and (steps := [i for i in indices if i and (isinstance(i, Previous) or step_of(i))]):
        return _ahead(scope, name, indices, steps[0], span)
    elif text in _NUMBERS and not scope.knows(text):
        node = Number(_NUMBERS[text], span=name.span)
    elif text in FUNCTIONS and not scope.knows(text) and text not in scope.later:
        raise ModelError(name.span, f"'{text}' is a function, so its argument goes in round brackets")
    elif scope.knows(text):
        raise scope.unknown(name, "value", ())
    else:
        raise scope.unknown(name, "name", (*scope.declared, *scope.indices, *scope.arguments, *_NUMBERS))
    return pick(scope, node, indices, f"'{text}'", span)


def _ahead(scope: Namespace, name: Syntax, indices: Sequence[Node | None], step: Node, span: Span) -> Node:
    """The previous step of a variable that this statement, or a later one in the same loop, declares."""
    if not any(name.text in names for names in scope.blocks.values()):
        raise scope.unknown(name, "name", ())
    if name.text not in scope.foreseen:
        raise no_first_step(step.span)
    ahead = use(scope, scope.variable(name.text), indices, span)
    loops = [index.of.name for index in ahead.indices if isinstance(index, Previous)]
    if not any(name.text in scope.blocks.get(loop, ()) for loop in loops):
        raise scope.unknown(name, "name", ())
    return ahead


def _index(scope: Namespace, syntax: Syntax) -> Node:
    base, *parts = syntax.parts
    indices = [None if part.kind == "whole" else _index_value(scope, part) for part in parts]
    if base.kind == "name":
        return _reference(scope, base, indices, syntax.span)
    return pick(scope, _check(scope, base), indices, "this", syntax.span)


def _index_value(scope: Namespace, syntax: Syntax) -> Node:
    """As `_check`, but `t-1` is allowed over labels that are text: it counts steps."""
    if [part.kind for part in syntax.parts] == ["name", "sign", "number"]:
        name, sign, number = syntax.parts
        index = scope.indices.get(name.text)
        if index and has_text_labels(scope, index.labels or "") and sign.text == "-":
            return earlier_step(index, float(number.text), syntax.span)
    return _check(scope, syntax)


def _list(scope: Namespace, syntax: Syntax) -> Node:
    if not syntax.parts:
        raise ModelError(syntax.span, "a list cannot be empty")
    items = alike(scope, [_check(scope, part) for part in syntax.parts])
    for item in items:
        if len(item.shape) != len(items[0].shape):
            first = shape_words(items[0].shape)
            raise ModelError(item.span, f"this item is {shape_words(item.shape)}, but the list's first is {first}")
    inner = meet_shapes(scope, [item.shape for item in items], syntax.span)
    shape = (scope.positions(len(items), syntax.span), *inner)
    return ListOf(tuple(adopt(item, inner) for item in items), span=syntax.span, shape=shape, labels=items[0].labels)


def _choice(scope: Namespace, syntax: Syntax) -> Node:
    first, test, second = (_check(scope, part) for part in syntax.parts)
    parts = (as_condition(scope, test), *alike(scope, (first, second)))
    shape = meet_shapes(scope, [part.shape for part in parts], syntax.span)
    condition, then, otherwise = (adopt(part, shape) for part in parts)
    return Choice(condition, then, otherwise, span=syntax.span, shape=shape, labels=then.labels)


def _logic(scope: Namespace, syntax: Syntax) -> Node:
    operands = [as_condition(scope, _check(scope, part)) for part in syntax.parts]
    if syntax.kind == "negation":
        return _elementwise(scope, "not", operands, syntax.span)
    return _paired(scope, "or" if syntax.kind == "any_of" else "and", operands, syntax.span)


def _paired(scope: Namespace, operator: str, operands: Sequence[Node], span: Span) -> Node:
    """A balanced tree of two-sided operations, so that a long chain stays shallow."""
    if len(operands) == 1:
        return operands[0]
    half = (len(operands) + 1) // 2
    sides = [_paired(scope, operator, side, span) for side in (operands[:half], operands[half:])]
    return _elementwise(scope, operator, sides, span)


def _comparison(scope: Namespace, syntax: Syntax) -> Node:
    values = [_check(scope, part) for part in syntax.parts[::2]]
    tests = []
    for left, comparator, right in zip(values, syntax.parts[1::2], values[1:]):
        if comparator.text in ("==", "!="):
            sides = comparable(scope, left, right)
        else:
            sides = [as_number(scope, left), as_number(scope, right)]
        tests.append(_elementwise(scope, comparator.text, sides, syntax.span))
    return _paired(scope, "and", tests, syntax.span)


def _with_sign(sign: Syntax, node: Node) -> Node:
    if sign.text == "+":
        return node
    span = replace(node.span, line=sign.span.line, column=sign.span.column)
    if isinstance(node, Number):
        return Number(-node.value, span=span)
    return Operation("neg", (node,), span=span, shape=node.shape)


def _terms(scope: Namespace, syntax: Syntax) -> Node:
    first, *others = (_number(scope, part) for part in syntax.parts[::2])
    return _elementwise(scope, "+", [first, *map(_with_sign, syntax.parts[1::2], others)], syntax.span)


def _factors(scope: Namespace, syntax: Syntax) -> Node:
    run = [_number(scope, syntax.parts[0])]
    span = syntax.parts[0].span

    def product() -> Node:
        return run[0] if len(run) == 1 else _elementwise(scope, "*", run, span)

    for multiplier, part in zip(syntax.parts[1::2], syntax.parts[2::2]):
        right = _number(scope, part)
        wider = replace(span, end_line=part.span.end_line, end_column=part.span.end_column)
        if multiplier.text == "*":
            run.append(right)
        elif multiplier.text == "@":
            run = [contract(scope, product(), right, wider)]
            scope.require_within_limits(run[0], wider)
        else:
            run = [_elementwise(scope, multiplier.text, (product(), right), wider)]
        span = wider
    return product()


def _call(scope: Namespace, syntax: Syntax) -> Node:
    name, *parts = syntax.parts
    function, span = name.text, syntax.span
    if function in scope.distributions or (not scope.knows(function) and function in (*FAMILIES, "Truncated")):
        hint = f"Give the random value a name first:  latent x[i] ~ {function}(...)"
        raise ModelError(name.span, f"'{function}' is a distribution, so it cannot be part of an expression", hint)
    if scope.knows(function) or function not in FUNCTIONS:
        hint = "An index goes in square brackets." if scope.knows(function) else f"There are: {', '.join(FUNCTIONS)}."
        if function in FUNCTIONS:
            hint = f"It hides the built-in {function}; give it another name."
        raise scope.unknown(name, "function", FUNCTIONS, hint)
    if function == "sum":
        raise ModelError(span, "'sum' needs a loop", _SUM_FORM)
    if function in ("min", "max") and len(parts) > 1:
        return _elementwise(scope, function, [_number(scope, part) for part in parts], span)
    if len(parts) != 1:
        raise ModelError(span, f"'{function}' takes 1 argument, but has {len(parts)}")
    if function == "eye":
        return Operation("eye", (), span=span, shape=(_identity_dimension(scope, parts[0]),) * 2)
    operand = _number(scope, parts[0])
    if function in ELEMENTWISE_FUNCTIONS:
        return _elementwise(scope, function, (operand,), span)
    return (_matrix_function if function in MATRIX_FUNCTIONS else _array_function)(scope, function, operand, span)


def _matrix_function(scope: Namespace, function: str, operand: Node, span: Span) -> Node:
    """Of the last two axes."""
    if len(operand.shape) < 2:
        raise ModelError(operand.span, f"'{function}' needs a matrix, but this is {shape_words(operand.shape)}")
    *lead, rows, columns = operand.shape
    if function == "transpose":
        return Operation(function, (operand,), span=span, shape=(*lead, columns, rows))
    shape = (*lead, *[meet(scope, rows, columns, operand.span)] * 2)
    return Operation(function, (adopt(operand, shape),), span=span, shape=shape)


def _identity_dimension(scope: Namespace, syntax: Syntax) -> str:
    size = _check(scope, syntax)
    if isinstance(size, Size):
        return size.dim
    if isinstance(size, Number) and isinstance(size.value, int) and 1 <= size.value <= 1000:
        return scope.positions(size.value, syntax.span)
    raise ModelError(syntax.span, "'eye' takes a dimension, as in eye(D), or a whole number from 1 to 1000")


def _array_function(scope: Namespace, function: str, operand: Node, span: Span) -> Node:
    rank = len(operand.shape)
    if not (rank >= 1 if function == "softmax" else rank == (2 if function == "stationary" else 1)):
        needs = {
            "stationary": "a square matrix",
            "min": "a vector, or several values",
            "max": "a vector, or several values",
        }
        message = f"'{function}' needs {needs.get(function, 'a vector')}, but this is {shape_words(operand.shape)}"
        raise ModelError(operand.span, message)
    if function == "stationary":
        check_values(scope, operand, "simplex", "each row of a transition matrix")
        dim = meet(scope, operand.shape[0], operand.shape[1], operand.span)
        return Operation(function, (adopt(operand, (dim, dim)),), span=span, shape=(dim,))
    shape = {"softmax": operand.shape, "diag": operand.shape * 2}.get(function, ())
    return Operation(function, (operand,), span=span, shape=shape)


def _total(scope: Namespace, syntax: Syntax) -> Node:
    name, body, *loops = syntax.parts
    if name.text != "sum" or scope.knows("sum"):
        hint = "Your own 'sum' hides the built-in; give it another name." if name.text == "sum" else _SUM_FORM
        raise ModelError(name.span, "only the built-in 'sum' can hold a 'for'", hint)
    outer, indices = scope.indices, []
    try:
        for loop in loops:
            variable, dim, *extra = loop.parts
            if extra:
                raise ModelError(extra[0].span, f"did not expect '{extra[0].text}' in a sum", _SUM_FORM)
            fresh = fresh_name(variable.text, taken_names(scope) | {index.name for index in outer.values()})
            indices.append(LoopIndex(fresh, span=variable.span, labels=scope.dimension(dim)))
            scope.indices = scope.indices | {variable.text: indices[-1]}
        node = _number(scope, body)
    finally:
        scope.indices = outer
    for index in reversed(indices):
        node = Total(index, node, span=syntax.span, shape=node.shape)
        scope.require_within_limits(node, syntax.span)
    return node


def require_count(syntax: Syntax, signature: str, wanted: int) -> None:
    """A call has as many arguments as its signature."""
    given = len(syntax.parts) - 1
    if given != wanted:
        raise ModelError(syntax.span, f"{signature} takes {counted(wanted, 'argument')}, but has {given}")


_RULES = {
    "name": lambda scope, syntax: _reference(scope, syntax, (), syntax.span),
    "number": lambda scope, syntax: read_number(syntax),
    "string": lambda scope, syntax: Label(syntax.text[1:-1], span=syntax.span, labels=LOOSE),
    "signed": lambda scope, syntax: _with_sign(syntax.parts[0], _number(scope, syntax.parts[1])),
    "power": lambda scope, syntax: _elementwise(scope, "^", [_number(scope, p) for p in syntax.parts], syntax.span),
    "index": _index,
    "list": _list,
    "choice": _choice,
    "any_of": _logic,
    "all_of": _logic,
    "negation": _logic,
    "comparison": _comparison,
    "terms": _terms,
    "factors": _factors,
    "call": _call,
    "total": _total,
}
