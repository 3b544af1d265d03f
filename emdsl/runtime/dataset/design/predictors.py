"""The predictors of a formula in some rows: as numbers, or as the levels of a factor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from emdsl.runtime.base.formulas import FORMULA_FUNCTIONS, FormulaTree, columns_in
from emdsl.runtime.base.spec import Array, Column, LabelText
from emdsl.runtime.dataset.cells import CodedCells, code_cells, show_cell, show_some, suggest_close
from emdsl.runtime.dataset.dimensions import label_positions
from emdsl.runtime.dataset.readings import LARGEST_MAGNITUDE, Reading, read_labels, read_numbers
from emdsl.runtime.dataset.spellings import spelled_days, spelled_number, tidy_cell

_CONDITIONS: dict[str, Any] = {
    **{"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "==": np.equal, "!=": np.not_equal},
    **{"and": np.logical_and, "or": np.logical_or, "not": np.logical_not},
}
_OPERATIONS: dict[str, Any] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "%": np.mod, "^": np.power, "neg": np.negative},
    "if": lambda then, condition, otherwise: np.where(condition, then, otherwise),
    **_CONDITIONS,
    **FORMULA_FUNCTIONS,
}


def is_condition(tree: FormulaTree) -> bool:
    return (tree[1].split()[0] if tree[0] == "fold" else tree[0]) in ("is", *_CONDITIONS)


def is_word(label: LabelText) -> bool:
    return spelled_number(label) is None and spelled_days(label) is None


class Predictors:
    """`cells` and `headings` are by the formula's name for each column. Rows with an empty cell are not `complete`."""

    def __init__(
        self,
        cells: Mapping[str, Array | CodedCells],
        headings: Mapping[str, str],
        describe_row: Callable[[int], str],
        missing: frozenset[LabelText],
    ) -> None:
        self._cells = {name: each if _is_numeric(each) else code_cells(each) for name, each in cells.items()}
        self._headings, self._describe_row, self._missing = headings, describe_row, missing
        self._readings: dict[tuple[str, bool], Reading] = {}
        readings = [self._reading(name, isinstance(each, CodedCells)) for name, each in self._cells.items()]
        self.rows = len(readings[0].values)
        self.empty: Array | None = None  # [columns, rows]
        if any(each.empty is not None for each in readings):
            self.empty = np.array(
                [np.zeros(self.rows, bool) if each.empty is None else each.empty for each in readings]
            )
        self.complete = np.ones(self.rows, bool) if self.empty is None else ~self.empty.any(0)
        self.weight = np.ones(self.rows)

    def _reading(self, name: str, labels: bool) -> Reading:
        if (name, labels) not in self._readings:
            reading = Reading(Column(name, (), False, "real"), [self._headings[name]], self._describe_row, True)
            if labels:
                read_labels(reading, [self._cells[name]], None, self._missing, ())
            else:
                read_numbers(reading, [self._cells[name]], None, self._missing)
            self._readings[name, labels] = reading
        return self._readings[name, labels]

    def holds_words(self, name: str) -> bool:
        """Whether a column has text or booleans, which make it a factor."""
        cells = self._cells[name]
        if not isinstance(cells, CodedCells):
            return cells.dtype.kind == "b"
        booleans = any(isinstance(value, bool | np.bool_) for value in cells.values)
        return booleans or any(is_word(value) for value in self._reading(name, True).found if value is not None)

    def _evaluated(self, tree: FormulaTree) -> Any:
        kind, *parts = tree
        if kind == "number":
            return parts[0]
        if kind == "column":
            return self._reading(parts[0], False).values
        if kind == "fold":
            values = self._evaluated(parts[1])
            for operator, operand in zip(parts[0].split(), parts[2:]):
                values = np.asarray(_OPERATIONS[operator](values, self._evaluated(operand)), float)
            return values
        if kind == "is":
            reading = self._reading(parts[0][1], True)
            return (np.array(label_positions(reading.found, parts[1:])) == 0)[reading.values].astype(float)
        return np.asarray(_OPERATIONS[kind](*map(self._evaluated, parts)), float)

    def numbers(self, label: str, tree: FormulaTree) -> Array:
        """With 0 in the rows that are not complete."""
        with np.errstate(all="ignore"):
            values = self._evaluated(tree)
        values = values if self.empty is None else np.where(self.complete, values, 0.0)
        if not max(-values.min(), values.max()) <= LARGEST_MAGNITUDE:
            name, labels = next(columns_in(tree))
            reading, faulty = self._reading(name, labels), ~(abs(values) <= LARGEST_MAGNITUDE)
            row = int(faulty.argmax())
            cause = "" if labels or label == name else f", where {name} is {show_cell(reading.values[row])}"
            reading.refuse(faulty, lambda _: f"{label} is {values[row]}{cause}. It must be finite, and below 1e150.")
        return values

    def _labels(self, label: str, tree: FormulaTree) -> tuple[Sequence[LabelText | None], Array]:
        if tree[0] == "column":
            reading = self._reading(tree[1], True)
            return reading.found, reading.values
        coded = code_cells(self.numbers(label, tree))
        return list(map(tidy_cell, coded.values)), coded.codes

    def found_levels(self, label: str, tree: FormulaTree) -> list[Any]:
        found, codes = self._labels(label, tree)
        return list(found) if self.empty is None else [found[code] for code in np.unique(codes[self.complete])]

    def indicators(self, label: str, tree: FormulaTree, levels: Sequence[LabelText]) -> Array:
        """[levels, rows], of booleans."""
        found, codes = self._labels(label, tree)
        positions = np.array(label_positions(found, levels, as_numbers=False), np.min_scalar_type(-len(levels) - 1))[
            codes
        ]
        if (unknown := (positions < 0) & self.complete).any():

            def complaint(at: tuple[int, ...]) -> str:
                value = found[codes[at]]
                close = suggest_close(value, levels) if isinstance(value, str) else ""
                return f"{show_cell(value)} is a new level of {label}: the fit knows only {show_some(levels)}.{close}"

            self._reading(next(columns_in(tree))[0], True).refuse(unknown, complaint)
        return positions == np.arange(len(levels), dtype=positions.dtype)[:, None]


def _is_numeric(cells: Array | CodedCells) -> bool:
    return isinstance(cells, np.ndarray) and cells.dtype.kind in "biufM"
