"""The tables that predictions read: with absent observations empty, after a history, or carried on into the future."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.spec import Array, LabelText, Spec
from emdsl.runtime.dataset.cells import CodedCells, Levels, as_written, cells_as_labels, take_cells
from emdsl.runtime.dataset.dimensions import label_positions, sorted_labels
from emdsl.runtime.dataset.sources import table_variables
from emdsl.runtime.dataset.tables import ArrayTable, Table

Cells = Array | CodedCells


def _shape(cells: Cells) -> tuple[int, ...]:
    return (cells.codes if isinstance(cells, CodedCells) else cells).shape


def _read_one(table: Table, name: str, labels: bool = True, missing: frozenset[LabelText] = frozenset()) -> Cells:
    position = table.locate(name, "which the model reads")
    return table.read({position: labels}, missing)[position]


def _covers(table: Table, heading: str) -> bool:
    """A pattern or a list is left for the binding to find."""
    return bool(table.matches(heading)) or any(mark in heading for mark in "*?,")


class Headings:
    """The columns from which each variable is read, and what stands for those that may be absent."""

    def __init__(self, spec: Spec, bind: Mapping[str, Any], labels: Mapping[str, Sequence[LabelText]]) -> None:
        self.spec, self.variables, self.of = spec, table_variables(spec), dict[str, list[str]]()
        labels = {**{dim.name: dim.labels for dim in spec.dims if dim.labels}, **labels}
        self.blank: dict[str, Any] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the variables that are read as one array
        for each in self.variables:
            bound = bind.get(each.name, [each.name])
            self.of[each.name] = [bound] if isinstance(bound, str) else list(map(str, bound))
            if self.of[each.name] == [each.name] and len(each.dims) > 1:
                self.shapes[each.name] = tuple(len(labels.get(dim, ())) for dim in each.dims[1:])
            if each.dims and each.dims[0] in spec.plates:
                if each.observed or each.only_bound:
                    self.blank[each.name] = np.nan
                elif each.name in spec.censoring:
                    self.blank[each.name] = labels[each.labels][0] if each.labels else 0.0

    def is_in(self, table: Table, name: str) -> bool:
        return any(_covers(table, each) for each in (name, *self.of[name]))

    def rows_of(self, table: Table, missing: frozenset[LabelText]) -> int:
        over_rows = [each.name for each in self.variables if each.dims[:1] == self.spec.plates[:1]]
        names = [heading for name in over_rows for heading in (*self.of[name], name) if table.matches(heading)]
        if not (names or table.names):
            raise InputError("the data have no columns, so nothing says how many rows to predict.")
        return _shape(_read_one(table, (names or table.names)[0], False, missing))[-1]

    def completed(self, table: Table) -> Table:
        """A column that says how a value is censored may be absent only along with all the bounds."""
        absent = [name for name in self.blank if not self.is_in(table, name)]
        if any(each.only_bound and each.name not in absent for each in self.variables):
            absent = [name for name in absent if name not in self.spec.censoring]
        blanks = {each: (self.blank[name], self.shapes.get(name, ())) for name in absent for each in self.of[name]}
        for name in (name for name in self.blank if len(self.of[name]) > 1 and not table.matches(name)):
            blanks |= {each: (self.blank[name], ()) for each in self.of[name] if not _covers(table, each)}
        return _WithBlanks(table, blanks, self) if blanks else table


class _WithBlanks(Table):
    def __init__(self, table: Table, blanks: Mapping[str, tuple[Any, tuple[int, ...]]], headings: Headings) -> None:
        super().__init__([*table.names, *blanks])
        self.table, self.headings, self.width = table, headings, len(table.names)
        self.blanks, self.notes = dict(enumerate(blanks.values(), self.width)), table.notes

    def read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Cells]:
        own = {position: labels for position, labels in wanted.items() if position < self.width}
        cells = self.table.read(own, missing) if own else {}
        ragged = not cells or any(map(self.table.is_array, cells))
        rows = self.headings.rows_of(self.table, missing) if ragged else _shape(next(iter(cells.values())))[-1]
        self.blank = self.table.blank
        return cells | {
            at: np.full((*shape, rows), value) for at, (value, shape) in self.blanks.items() if at in wanted
        }

    def column(self, position: int) -> Cells:
        return self.read({position: False}, frozenset())[position]

    def levels(self, position: int) -> Levels | None:
        return self.table.levels(position) if position < self.width else None

    def is_array(self, position: int) -> bool:
        return self.table.is_array(position) if position < self.width else bool(self.blanks[position][1])

    def describe_row(self, row: int) -> str:
        return self.table.describe_row(row)


def _joined(first: Cells, second: Cells, name: str) -> Cells:
    if _shape(first)[:-1] != _shape(second)[:-1]:
        raise InputError(f"{name!r} has another shape in the earlier rows than in the later ones.")
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and first.dtype.kind == second.dtype.kind:
        return np.concatenate([first, second], -1)
    return np.concatenate([as_written(first), as_written(second)], -1)


class StackedTable(Table):
    """The rows of `later` after those of `earlier`. An array that is not as long as the rows is taken once."""

    def __init__(self, earlier: Table, later: Table, headings: Headings, missing: frozenset[LabelText]) -> None:
        super().__init__(earlier.names)
        self.tables, self.notes = (earlier, later), [*earlier.notes, *later.notes]
        self.lengths = [headings.rows_of(table, missing) for table in self.tables]
        self.whole = {name: headings.of[name] for name in headings.of}

    def _later(self, name: str, labels: bool, missing: frozenset[LabelText]) -> Cells:
        """A variable may be one array in one table, and columns in the other."""
        later = self.tables[1]
        for variable, columns in self.whole.items() if not later.matches(name) else ():
            if name == variable and len(columns) > 1:
                return np.array([as_written(_read_one(later, each, labels, missing)) for each in columns])
            if name in columns and later.matches(variable):
                return as_written(_read_one(later, variable, labels, missing))[columns.index(name)]
        return _read_one(later, name, labels, missing)

    def read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Cells]:
        cells = self.tables[0].read(wanted, missing)
        for position, own in cells.items():
            name = self.names[position]
            if _shape(own)[-1:] == (self.lengths[0],):
                cells[position] = _joined(own, self._later(name, wanted[position], missing), name)
        return cells

    def column(self, position: int) -> Cells:
        return self.tables[0].column(position)

    def levels(self, position: int) -> Levels | None:
        return self.tables[0].levels(position)

    def is_array(self, position: int) -> bool:
        return self.tables[0].is_array(position)

    def describe_row(self, row: int) -> str:
        if row < self.lengths[0]:
            return f"{self.tables[0].describe_row(row)} of the earlier rows"
        return self.tables[1].describe_row(row - self.lengths[0])


class _Future(ArrayTable):
    def column(self, position: int) -> Cells:
        return self._arrays[self.names[position]]

    def is_array(self, position: int) -> bool:
        return len(_shape(self.column(position))) > 1


def future_rows(
    headings: Headings,
    past: Table,
    inputs: Table | None,
    steps: int,
    missing: frozenset[LabelText],
    carried: Sequence[str],
) -> tuple[Table, dict[str, Array]]:
    """`steps` rows for each sequence in turn, and the columns that name them. What belongs to a group is carried on."""
    spec, rows = headings.spec, headings.rows_of(past, missing)
    last, labels, by = np.array([rows - 1]), list[LabelText](), spec.sequence_by and headings.of[spec.sequence_by][0]
    if by:
        coded = cells_as_labels(_read_one(past, by, True, missing), missing, ())
        labels = sorted_labels([value for value in coded.values if value is not None])
        sequence, last = (
            np.array(label_positions(coded.values, labels))[coded.codes],
            np.zeros(len(labels) + 1, np.intp),
        )
        last[sequence] = np.arange(rows)
        last = last[:-1]
    order = np.zeros(0, np.intp)
    if inputs is not None:
        order = np.arange(headings.rows_of(inputs, missing))
        if by and inputs.matches(by):
            coded = cells_as_labels(_read_one(inputs, by, True, missing), missing, ())
            sequence = np.array(label_positions(coded.values, labels))[coded.codes]
            if (sequence < 0).any() or (np.bincount(sequence, minlength=len(labels)) != steps).any():
                raise InputError(f"{option('inputs')} must have {steps} rows for each {by} of the data, and no others.")
            order = np.argsort(sequence, kind="stable")
        elif len(order) == steps:
            order = np.tile(order, len(last))
        elif len(order) != steps * len(last):
            raise InputError(f"{option('inputs')} has {len(order)} rows, but {steps} steps need one each.")
    cells = {name: take_cells(_read_one(past, name, False, missing), np.repeat(last, steps)) for name in carried}
    for each in headings.variables:
        of_rows = each.dims[:1] == spec.plates[:1] and each.name != spec.sequence_by
        for name in headings.of[each.name] if past.matches(headings.of[each.name][0]) else [each.name]:
            if of_rows and not each.observed and inputs is not None and inputs.matches(name):
                cells[name] = take_cells(_read_one(inputs, name, each.support != "real", missing), order)
            elif each.name in headings.blank and of_rows:
                shape = (
                    _shape(_read_one(past, name, False, missing))[:-1] if past.is_array(past.matches(name)[0]) else ()
                )
                cells[name] = np.full((*shape, steps * len(last)), headings.blank[each.name])
            elif of_rows:
                raise InputError(f"a forecast needs {name} at each step to come: give a table with {option('inputs')}.")
            elif _shape(own := _read_one(past, name, each.labels is not None, missing))[-1:] == (rows,):
                cells[name] = take_cells(own, np.repeat(last, steps))
    names = {by: np.repeat(np.array(labels, object), steps)} if by else {}
    return _Future(cells), names | {"step": np.tile(np.arange(1, steps + 1), len(last))}
