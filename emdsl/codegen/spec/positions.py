"""Arithmetic on columns, which says for each row where a knot or a peak would have to lie to be at that row.

In `max(year - 1990 - k, 0)` that is `year - 1990` for `k`. It is found by solving from the outside in.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from emdsl.language import model as tree
from emdsl.language.constants import constant
from emdsl.runtime.base.spec import ColumnTree

_UFUNCS = {
    **{"+": "add", "*": "multiply", "/": "divide", "^": "float_power", "%": "mod", "neg": "negative"},
    **{"min": "minimum", "max": "maximum", **{name: name for name in ("exp", "log", "sqrt", "abs", "floor")}},
}
_NEUTRAL = {"add": 0.0, "multiply": 1.0, "divide": 1.0, "float_power": 1.0}  # as the second operand
_MOST_OPERATIONS = 40


@dataclass(frozen=True)
class Position:
    formula: ColumnTree
    place: object = None  # how its columns are indexed; None for a number
    operations: int = 0

    @property
    def number(self) -> float | None:
        return self.formula if isinstance(self.formula, float) else None

    def then(self, ufunc: str, other: Position | float | None = None) -> Position:
        """Columns that are indexed in different ways do not line up, so the later one is left out."""
        parts = [self, *([] if other is None else [other if isinstance(other, Position) else Position(float(other))])]
        places, operations = [part.place for part in parts if part.place], 1 + sum(part.operations for part in parts)
        if not places:
            with np.errstate(all="ignore"):
                value = float(getattr(np, ufunc)(*(part.formula for part in parts)))
            return Position(value) if np.isfinite(value) else self
        if places[0] != places[-1] or operations > _MOST_OPERATIONS:
            return self
        if len(parts) > 1 and parts[1].number is not None and parts[1].number == _NEUTRAL.get(ufunc):
            return self
        if ufunc in ("add", "multiply") and self.number == _NEUTRAL[ufunc]:
            return parts[1]
        if ufunc == "negative" and isinstance(self.formula, tuple) and self.formula[0] == ufunc:
            return Position(self.formula[1], self.place, self.operations - 1)
        return Position((ufunc, *(part.formula for part in parts)), places[0], operations)

    def root(self, power: float) -> Position:
        """With the sign kept."""
        if abs(power) == 1:
            return self.then("float_power", power)
        return self.then("abs").then("float_power", 1 / power).then("copysign", self)

    def inside(self, function: str) -> Position | None:
        """What the argument must be, for the function to have this value."""
        if function == "exp":
            return self.then("abs").then("log")
        return {"log": self.then("exp"), "sqrt": self.root(0.5), "abs": self}.get(function)


def _column(model: tree.Model, use: tree.Use) -> Position:
    """An earlier step, as in `time[t-1]`, and a group's value, as in `entry[patient[i]]`, line up with the rows."""
    dims = model.variables[use.name].dims
    match use.indices:
        case (tree.Previous() as lag,):
            return Position(("roll", use.name, float(lag.steps)), (dims, (lag.of.name,)), 1)
        case (tree.Use() as group,) if model.variables[group.name].role == "input":
            rows = _column(model, group)
            return Position(("take", use.name, rows.formula), rows.place, rows.operations + 1)
        case (tree.LabelOf(of=tree.Use() as number) as label,) if model.variables[number.name].role == "input":
            rows = _column(model, number)
            group_of_row = ("label_of", str(label.labels), rows.formula)
            return Position(("take", use.name, group_of_row), rows.place, rows.operations + 2)
    indices = tuple(index.name if isinstance(index, tree.LoopIndex) else id(index) for index in use.indices)
    return Position(use.name, (dims, indices))


def written_position(model: tree.Model, node: tree.Node) -> Position | None:
    """An expression that holds no unknown; None if it is more than arithmetic on columns and numbers."""
    if (value := constant(node)) is not None:
        return Position(value) if np.isfinite(value) else None
    if isinstance(node, tree.LabelValue) and node.of.labels:
        return Position(node.of.labels, node.of.labels)
    if isinstance(node, tree.Use) and not node.labels:
        variable = model.variables[node.name]
        if variable.role == "const":
            return Position(float(variable.value))
        return None if variable.support == "binary" else _column(model, node)
    if not isinstance(node, tree.Operation) or node.operator not in _UFUNCS:
        return None
    ufunc, operands = _UFUNCS[node.operator], [written_position(model, operand) for operand in node.operands]
    if len(known := list(filter(None, operands))) < len(operands):
        return None
    if getattr(np, ufunc).nin == 1:
        return known[0].then(ufunc)
    return reduce(lambda left, right: left.then(ufunc, right), known)
