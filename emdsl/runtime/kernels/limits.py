"""Sizes that come from the data or a setting: an exact rule up to its limit, and an approximate q beyond."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from emdsl.runtime.base.spec import Form, Givens, Spec, joint_parts


def states_along(dim: str, size: Mapping[str, int]) -> int:
    """The size of a dimension. Joint values are counted only as far as is needed to pass every limit."""
    if parts := joint_parts(dim):
        values, elements = (states_along(part, size) for part in parts)
        return values ** min(elements, 99)
    return int(size[dim] if dim in size else dim[1:])


def beyond_limits(
    spec: Spec, limits: tuple[tuple[tuple[str, ...], int], ...], form: Form, **queries: Callable[..., Any]
) -> Spec:
    """`form` and its `queries` take over wherever the product of some dimensions' sizes is above its limit."""

    def either(exact: Callable[..., Any], approximate: Callable[..., Any]) -> Callable[..., Any]:
        def chosen(*arguments: Any) -> Any:
            size = next(each for each in arguments if isinstance(each, Givens)).size
            beyond = any(math.prod(states_along(dim, size) for dim in dims) > most for dims, most in limits)
            return (approximate if beyond else exact)(*arguments)

        return chosen

    def switching(exact: Form) -> Form:
        functions: dict[str, Any] = {
            name: either(f, getattr(form, name)) for name, f in vars(exact).items() if callable(f)
        }
        return replace(exact, **functions)

    asked: dict[str, Any] = {name: either(getattr(spec, name), function) for name, function in queries.items()}
    return replace(spec, fast=switching(spec.fast), general=switching(spec.general), **asked)
