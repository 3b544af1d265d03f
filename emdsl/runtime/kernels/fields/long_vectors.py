"""A vector whose length comes from the data or a setting: by quadrature if it is short, else under a normal q."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from emdsl.runtime.base.spec import LONGEST_INTEGRATED_VECTOR, Form, Givens, Spec


def for_long_vectors(spec: Spec, dims: tuple[str, ...], form: Form, **queries: Callable[..., Any]) -> Spec:
    """`form` and its `queries` take over wherever one of `dims` is too long."""

    def either(short: Callable[..., Any], long: Callable[..., Any]) -> Callable[..., Any]:
        def chosen(*arguments: Any) -> Any:
            size = next(each for each in arguments if isinstance(each, Givens)).size
            return (long if any(size[dim] > LONGEST_INTEGRATED_VECTOR for dim in dims) else short)(*arguments)

        return chosen

    def switching(short: Form) -> Form:
        functions: dict[str, Any] = {
            name: either(f, getattr(form, name)) for name, f in vars(short).items() if callable(f)
        }
        return replace(short, **functions)

    asked: dict[str, Any] = {name: either(getattr(spec, name), function) for name, function in queries.items()}
    return replace(spec, fast=switching(spec.fast), general=switching(spec.general), **asked)
