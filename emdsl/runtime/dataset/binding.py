"""From a user's data to a data set: find each variable's columns, check them, and learn their labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.formulas import formula_columns
from emdsl.runtime.base.spec import Array, LabelText, Spec
from emdsl.runtime.dataset.assembly import assemble_dataset
from emdsl.runtime.dataset.cells import Levels, show_some
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.dataset.design.codings import answers, learn_codings
from emdsl.runtime.dataset.design.collinearity import collinearity_notes, row_space
from emdsl.runtime.dataset.design.matrix import design_labels, design_lines
from emdsl.runtime.dataset.dimensions import DimensionBook
from emdsl.runtime.dataset.intake import Intake, omission_notes, wanted_columns
from emdsl.runtime.dataset.matrices import cell_table
from emdsl.runtime.dataset.opening import as_table
from emdsl.runtime.dataset.readings import (
    Reading,
    check_support,
    learn_outcomes,
    place_labels,
    spelling_notes,
)
from emdsl.runtime.dataset.sources import VariableSource, checked_bind, find_sources, header_names, table_variables
from emdsl.runtime.dataset.spellings import missing_codes, tidy_cell
from emdsl.runtime.dataset.tables import ArrayTable, CellTable, FileHints, Table


class Binding:
    """A file, a frame, a mapping, an array or (with `cells`) a matrix, matched to a model. Faults raise InputError.

    `settings` are sizes and consts. `labels` are a fit's labels by dimension and its codings, which later data keep to.
    No row is read before `read`.
    """

    intake: Intake
    readings: dict[str, Reading]
    weight: Array | None

    def __init__(
        self,
        spec: Spec,
        data: Any,
        *,
        settings: Mapping[str, Any] | None = None,
        bind: Mapping[str, Any] | None = None,
        weights: Any = None,
        cells: str | Sequence[str] | None = None,
        missing: Any = None,
        drop_incomplete: bool = False,
        drop_unknown: bool = False,
        encoding: str | None = None,
        columns: str | Sequence[str] | None = None,
        labels: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        self._drop_unknown = drop_unknown
        self.book = book = DimensionBook(spec, settings or {}, labels)
        self._weights, self._drop_incomplete, self.missing = weights, drop_incomplete, missing_codes(missing)
        bound = checked_bind(spec, bind)
        weight_name = [weights] if isinstance(weights, str) else []
        self.hints = FileHints.of(header_names(spec, book, bound) + weight_name, encoding, columns)
        if cells is not None:
            if weights is not None:
                raise InputError(f"{option('cells')} makes the values the weights, so leave out {option('weights')}.")
            self.table: Table = cell_table(data, cells, self.hints)
            self._weight_position: int | None = 2
        else:
            self.table = as_table(data, self.hints) or bare_table(spec, data, bound)
            self._weight_position = (
                self.table.locate(weights, f"which {option('weights')} names") if weight_name else None
            )
        taken = set() if self._weight_position is None else {self._weight_position}
        self.sources = find_sources(spec, self.table, book, bound, taken)
        self.wanted = wanted_columns(self.sources, book, self.table, self._weight_position)
        self.row_spaces: dict[str, Array] = {}  # of each design that is new, after `assemble`

    def formula_positions(self) -> dict[str, int]:
        """Where the columns that formulas name are in the table."""
        pairs = (zip(formula_columns(source.column.formula), source.positions) for source in self.sources)
        return {name: position for each in pairs for name, position in each}

    def formula_levels(self) -> dict[str, Levels | None]:
        return {name: self.table.levels(position) for name, position in self.formula_positions().items()}

    def read(self) -> None:
        """Read the cells, and leave out the rows that have no part in a fit."""
        self.intake = Intake(self.table, self.sources, self.book, self.missing, self._weight_position)
        self.intake.leave_out_blank_rows()
        self.weight = self.intake.read_weights(self._weights, self._weight_position)
        if self._drop_unknown:
            self.intake.leave_out_unknown_labels()
        self.readings = self.intake.read_all(self._drop_incomplete)
        for name, design in self.intake.designs.items():
            if self.weight is not None and self.readings[name].by_rows:
                design.weight = self.weight if self.intake.kept is None else self.weight[self.intake.kept]

    def learn_labels(self, found: Mapping[str, Sequence[LabelText]]) -> list[str]:
        """Learn from `labels_found` in all of the data. Gives warnings."""
        book, notes = self.book, []
        for dim, sources in _by_labels(self.sources).items():
            for source in sources:
                if source.column.support == "binary" and (name := source.column.name) in found:
                    declared = self.table.levels(source.positions[0])
                    learn_outcomes(book, source.column, found[name], self._columns_at(source.positions), declared)
            if dim in book.labels or not any(source.column.name in found for source in sources):
                continue
            positions = [at for source in sources for at in source.positions]
            values = [value for source in sources for value in found[source.column.name]]
            if isinstance(self.table, CellTable):  # a row or a column of zeros keeps its place
                axes = [axis for at, axis in enumerate(self.table.axes) if at in positions]
                values += [label for axis in axes for label in map(tidy_cell, axis.values) if label not in (None, "")]
            listed = list(filter(None, map(self.table.levels, positions))) if book.dims[dim].ordered else []
            fullest = max(listed, key=lambda levels: len(levels.values), default=None)
            book.learn(dim, values, self._columns_at(positions), fullest)
            notes += spelling_notes(dim, book.labels[dim])
        return notes

    def _columns_at(self, positions: Sequence[int]) -> str:
        return f"column {show_some([self.table.names[at] for at in positions])}"

    def labels_found(self) -> dict[str, list[LabelText]]:
        """By variable that holds labels: the values in its cells."""
        held = {name: reading for name, reading in self.readings.items() if reading.column.labels is not None}
        return {name: [value for value in reading.found if value is not None] for name, reading in held.items()}

    def _build_designs(self) -> None:
        book, designs = self.book, self.intake.designs
        learn_codings(book, self.formula_levels(), lambda questions: [answers(designs, questions)])
        for name, design in designs.items():
            reading = self.readings[name]
            dim, labels = reading.column.dims[1], design_labels(reading.column, book.codings)
            if dim not in book.labels:
                book.give(dim, labels, f"the formula of {name}")
            elif book.labels[dim] != labels:
                raise InputError(
                    f"the formula of {name} gives the columns {show_some(labels)}, but {dim} has the labels "
                    f"{show_some(book.labels[dim])}, from {book.source[dim]}. Give {name} a dimension of its own."
                )
            lines = design_lines(reading.column, design, book.codings)
            empty = None if design.empty is None else np.broadcast_to(~design.complete, lines.shape)
            self.readings[name] = replace(reading, names=list(map(str, labels)), values=lines, empty=empty)
            if not book.later:
                self.row_spaces[name] = row_space(lines)

    def assemble(self) -> Dataset:
        """After `read`. The notes do not yet tell of what takes all of the data to know."""
        self._build_designs()
        _measure_dimensions(self.intake, self.readings)
        self.intake.notes += self.learn_labels(self.labels_found())
        for reading in self.readings.values():
            if reading.column.labels is not None:
                place_labels(reading, self.book)
        dataset = assemble_dataset(self.intake, self.readings, self.weight)
        headings = {name: self.table.names[position] for name, position in self.formula_positions().items()}
        dataset.bind = {name: [heading] for name, heading in headings.items() if heading != name}
        for source in self.sources:
            name, names = source.column.name, self.readings[source.column.name].names
            if not source.column.formula and (source.shape is not None or names != [name]):
                dataset.bind[name] = names
        if not any(column.observed for column in dataset.spec.columns):
            cells = self.intake.cells
            dataset.formula_cells = {name: cells[position] for name, position in self.formula_positions().items()}
        return dataset

    def dataset(self) -> Dataset:
        self.read()
        self.intake.notes += omission_notes(self.intake.omissions, self.table.describe_row)
        dataset = self.assemble()
        dataset.notes += design_notes(dataset, [self.row_spaces])
        return dataset


def design_notes(dataset: Dataset, row_spaces: Sequence[Mapping[str, Array]]) -> list[str]:
    """`row_spaces` has those of each part of the data."""
    designs = [column for column in dataset.spec.columns if column.name in row_spaces[0]]
    return [
        note
        for column in designs
        for note in collinearity_notes(
            column.name, dataset.givens.labels[column.dims[1]], [part[column.name] for part in row_spaces]
        )
    ]


def bind_data(spec: Spec, data: Any, **options: Any) -> Dataset:
    """All of the data, in memory. The options are those of `Binding`."""
    return Binding(spec, data, **options).dataset()


def bare_table(spec: Spec, data: Any, bind: dict[str, list[str]]) -> Table:
    names = [column.name for column in table_variables(spec)]
    if len(names) != 1:
        raise InputError(f"the model reads {', '.join(names)}, so it needs a data frame or a mapping, not one array.")
    bind.clear()  # a bare array has no columns to choose from
    return ArrayTable({names[0]: data})


def _by_labels(sources: Sequence[VariableSource]) -> dict[str, list[VariableSource]]:
    """By dimension: the variables that hold its labels."""
    holders: dict[str, list[VariableSource]] = {}
    for source in sources:
        if source.column.labels is not None:
            holders.setdefault(source.column.labels, []).append(source)
    return holders


def _measure_dimensions(intake: Intake, readings: Mapping[str, Reading]) -> None:
    book, spec = intake.book, intake.spec
    if spec.plates:
        book.measure(spec.plates[0], intake.rows, "the number of rows")
    for reading in readings.values():
        column, shape = reading.column, reading.values.shape
        for dim, size in zip(column.dims[1:], shape):
            book.measure(dim, size, f"the shape of {column.name}")
        if column.dims and not reading.by_rows:
            book.measure(column.dims[0], shape[-1], f"the length of {column.name}")
        if column.labels is None and not column.formula:
            check_support(reading)
