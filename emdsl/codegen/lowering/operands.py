"""Expressions in the shape that a kernel takes: with their axes filled out, or as functions."""

from __future__ import annotations

from collections.abc import Sequence

from emdsl.algebra.build import ONE
from emdsl.algebra.expr import (
    Expr,
    Index,
    Operand,
    Symbol,
)
from emdsl.codegen.lowering.tables import Workspace
from emdsl.codegen.text.program import Op, Scope
from emdsl.codegen.text.values import tuple_slots


def has_known_size(index: Index) -> bool:
    return index.dim != "#nodes"


def shape_of(lower: Workspace, axes: Sequence[Index]) -> Op:
    sizes = [lower.extent(index.dim) if has_known_size(index) else lower(ONE).op for index in axes]
    return lower.scope.add(tuple_slots(sizes), *sizes, cheap=True, fresh=False)


def in_full(lower: Workspace, expr: Expr, axes: Sequence[Index], always: bool = False) -> Op:
    op = lower.at(expr, axes)
    if always or set(axes) - set(expr.free):
        return lower.scope.add("filled_out({0}, {1})", op, shape_of(lower, axes), cheap=True, fresh=False)
    return op


def in_full_core(lower: Workspace, operand: Operand, batch: tuple[Index, ...], full_rank: bool = True) -> Op:
    """An operand whose own axes are complete; its batch axes, and time, may have length 1."""
    op = lower.at(operand.body, operand.core + batch, full_rank=bool(operand.core) or full_rank)
    missing = [index for index in operand.core if index not in operand.body.free and not _is_time(lower, index)]
    if not missing:
        return op
    sizes = [lower.extent(i.dim) if i in missing else lower(ONE).op for i in operand.core + batch]
    return lower.scope.add(f"filled_out({{0}}, {tuple_slots(sizes, 1)})", op, *sizes)


def _is_time(lower: Workspace, index: Index) -> bool:
    return index.dim in lower.separator.plates.times


def nested_function(lower: Workspace, name: str, hole: Symbol, body: Expr, axes: Sequence[Index]) -> Op:
    """A function of the array `hole`, which `body` refers to."""
    argument = f"value_{len(lower.holes) + 1}" if lower.holes else "value"
    outer, scope = lower.scope, Scope(name, argument, outer=lower.scope)
    lower.holes[hole] = scope.add(argument, cheap=True, fresh=False)
    with lower.inside(scope):
        result = lower.at(body, axes)
    del lower.holes[hole]
    return outer.add("", result, hint=name, body=scope)
