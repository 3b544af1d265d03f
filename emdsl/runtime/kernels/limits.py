"""Sizes that come from the data or a setting: an exact rule up to its limit, and an approximate q beyond."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from emdsl.runtime.base.spec import Form, Givens, Spec


def _size(dim: str, size: Mapping[str, int]) -> int:
    base, joint, power = dim[1:].partition("^")
    return _size(base, size) ** min(_size(power, size), 99) if joint else int(size[dim] if dim in size else dim[1:])


def beyond_limits(
    spec: Spec, limits: tuple[tuple[tuple[str, ...], int], ...], form: Form, **queries: Callable[..., Any]
) -> Spec:
    """`form` and its `queries` take over wherever the product of some dimensions' sizes is above its limit."""

    def either(short: Callable[..., Any], long: Callable[..., Any]) -> Callable[..., Any]:
        def chosen(*arguments: Any) -> Any:
            size = next(each for each in arguments if isinstance(each, Givens)).size
            beyond = any(math.prod(_size(dim, size) for dim in dims) > most for dims, most in limits)
            return (long if beyond else short)(*arguments)

        return chosen

    def switching(short: Form) -> Form:
        functions: dict[str, Any] = {
            name: either(f, getattr(form, name)) for name, f in vars(short).items() if callable(f)
        }
        return replace(short, **functions)

    asked: dict[str, Any] = {name: either(getattr(spec, name), function) for name, function in queries.items()}
    return replace(spec, fast=switching(spec.fast), general=switching(spec.general), **asked)
