"""The values of expressions made of literal numbers. They are floats, so no power can grow without bound."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from emdsl.language.errors import ModelError
from emdsl.language.limits import MAX_EXPONENT, MAX_NUMBER_LENGTH
from emdsl.language.model import Node, Number, Operation
from emdsl.language.parser import Syntax

_ARITHMETIC: dict[str, Callable[..., float]] = {
    "+": lambda *values: sum(values),
    "*": lambda *values: functools.reduce(operator.mul, values),
    "/": operator.truediv,
    "%": operator.mod,
    "^": math.pow,
    "neg": operator.neg,
    "exp": math.exp,
    "log": lambda value: math.log(value) if value else -math.inf,
    "sqrt": math.sqrt,
    "abs": abs,
    "floor": math.floor,
    "round": round,
    "sin": math.sin,
    "cos": math.cos,
    "sigmoid": lambda value: (1 + math.tanh(value / 2)) / 2,
    "normal_cdf": lambda value: math.erfc(-value / math.sqrt(2)) / 2,
    "lgamma": math.lgamma,
    "min": min,
    "max": max,
}


def read_number(syntax: Syntax) -> Number:
    text = syntax.text
    if len(text) > MAX_NUMBER_LENGTH:
        raise ModelError(syntax.span, f"this number is longer than the limit of {MAX_NUMBER_LENGTH} characters")
    if math.isinf(float(text)):
        raise ModelError(
            syntax.span, "this number is too large", "The largest is about 1e308; write 'inf' for no limit."
        )
    return Number(int(text) if text.isdigit() else float(text), span=syntax.span)


def constant(node: Node) -> float | None:
    """The value of literal arithmetic, or None for anything else. Arithmetic that has no value is an error."""
    if isinstance(node, Number):
        return float(node.value)
    if not isinstance(node, Operation) or node.operator not in _ARITHMETIC:
        return None
    known = [constant(operand) for operand in node.operands]
    if node.operator in ("/", "%") and known[1] == 0:
        raise ModelError(node.span, "this divides by zero")
    if node.operator == "^" and abs(known[1] or 0) > MAX_EXPONENT:
        raise ModelError(node.operands[1].span, f"this exponent is larger than the limit of {MAX_EXPONENT}")
    values = [value for value in known if value is not None]
    if len(values) < len(known):
        return None
    try:
        result = float(_ARITHMETIC[node.operator](*values))
    except OverflowError:
        result = math.inf
    except ValueError:
        result = math.nan
    if math.isnan(result):
        raise ModelError(node.span, "this has no value as a real number")
    if math.isinf(result) and node.operator != "log" and all(map(math.isfinite, values)):
        raise ModelError(node.span, "this number is too large", "The largest is about 1e308.")
    if node.operator == "^" and result == 0 and values[0] != 0:
        raise ModelError(node.span, "this number is too small to tell from 0")
    return result


def whole_number(node: Node) -> int | None:
    value = constant(node)
    if value is None or not value.is_integer():
        return None
    return int(node.value if isinstance(node, Number) else value)
