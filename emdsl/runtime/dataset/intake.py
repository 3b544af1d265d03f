"""The rows that a fit uses: their weights, the ones left out, and each variable's cells in the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.formulas import formula_columns, predictors_of
from emdsl.runtime.base.spec import Array, Column, LabelText
from emdsl.runtime.dataset.cells import CodedCells, cells_as_labels, take_cells
from emdsl.runtime.dataset.dataframes import array_cells
from emdsl.runtime.dataset.design.predictors import Predictors
from emdsl.runtime.dataset.dimensions import DimensionBook, coding_key, label_positions
from emdsl.runtime.dataset.nesting import reached_from_rows
from emdsl.runtime.dataset.readings import Reading, check_support, read_labels, read_numbers
from emdsl.runtime.dataset.sources import VariableSource
from emdsl.runtime.dataset.tables import Table


def _cells_shape(cells: Array | CodedCells) -> tuple[int, ...]:
    return cells.codes.shape if isinstance(cells, CodedCells) else cells.shape


def count_rows(count: int) -> str:
    return f"{count} row{'' if count == 1 else 's'}"


class NoRowsLeft(InputError):
    """Every row was left out, which is no fault in a mere part of the data."""


class Omission(NamedTuple):
    """Rows that were left out."""

    reason: str
    rows: int
    first: int


def omission_notes(omissions: Iterable[Omission], describe_row: Callable[[int], str]) -> list[str]:
    return [f"left out {count_rows(each.rows)} {each.reason}, from {describe_row(each.first)}" for each in omissions]


def wanted_columns(
    sources: Sequence[VariableSource], book: DimensionBook, table: Table, weight_position: int | None
) -> dict[int, bool]:
    """The positions of the columns to read, and whether the spelling of each one's cells matters."""
    wanted = {} if weight_position is None else {weight_position: False}
    for source in sources:
        dim = book.dims.get(source.column.labels or "")
        spelled = bool(dim and not dim.numeric and {type(label) for label in dim.labels or ()} != {int})
        needs = formula_columns(source.column.formula)
        for label, (kind, name, *_) in predictors_of(source.column.formula).items():
            if kind == "column":
                known = book.codings.get(coding_key(source.column.name, label))
                needs[name] |= bool(known or table.levels(source.positions[list(needs).index(name)]))
        for position, labels in zip(source.positions, needs.values() or repeat(spelled)):
            wanted[position] = wanted.get(position, False) or labels
    return wanted


class Intake:
    """Reads the table once. `kept` lists the rows in use, and is None while that is all of them."""

    def __init__(
        self,
        table: Table,
        sources: Sequence[VariableSource],
        book: DimensionBook,
        missing: frozenset[LabelText],
        weight_position: int | None,
    ) -> None:
        self.spec, self.table, self.sources, self.book, self.missing = book.spec, table, sources, book, missing
        self.cells = table.read(wanted_columns(sources, book, table, weight_position), missing)
        self.omissions: list[Omission] = []  # those that the user should hear of
        self.notes = list(table.notes)
        self.kept: Array | None = None
        self.designs: dict[str, Predictors] = {}  # in the rows in use, once they have been read
        self.parts = {source.column.name: self._shaped_parts(source) for source in sources}
        self.length = self._row_count()
        self._grouping = reached_from_rows(self.spec)
        rows = self.spec.plates[0] if self.spec.plates else None
        # Where anything else is indexed by the rows, they keep their places.
        self.pinned = (
            rows in book.indexed
            or rows in book.labels
            or any(rows in (*column.dims[1:], column.labels) for column in self.spec.columns if rows)
        )

    def _shaped_parts(self, source: VariableSource) -> list[Array | CodedCells]:
        column, parts = source.column, [self.cells[position] for position in source.positions]
        rank = max(1, len(column.dims)) if source.shape is None else 1
        for index, (position, part) in enumerate(zip(source.positions, parts)):
            shape = _cells_shape(part)
            if isinstance(part, np.ndarray) and rank == 1 and (not shape or shape[:-1] == (1,)):
                parts[index] = part.reshape(-1)
            elif isinstance(part, np.ndarray) and rank == 2 and len(shape) == 1:
                parts[index] = part[None]
            elif len(shape) != rank:
                raise InputError(
                    f"{column.name} has the dimensions [{', '.join(column.dims)}], "
                    f"but {self.table.names[position]!r} is an array of shape {(*shape[-1:], *shape[:-1])}."
                )
        lengths = {_cells_shape(part)[-1]: self.table.names[at] for part, at in zip(parts, source.positions)}
        if len(lengths) > 1:
            listed = ", ".join(f"{name!r} has {length}" for length, name in lengths.items())
            raise InputError(f"the columns of {column.name} differ in length: {listed}.")
        return parts

    def _length_of(self, column: Column) -> int:
        return _cells_shape(self.parts[column.name][0])[-1]

    def _row_count(self) -> int:
        if not self.spec.plates:
            return 0
        rows = self.spec.plates[0]
        lengths = {self._length_of(c): c.name for c in reversed(self.spec.columns) if c.dims[:1] == (rows,)}
        if len(lengths) > 1:
            listed = ", ".join(f"{name} has {length}" for length, name in lengths.items())
            raise InputError(f"the variables over {rows} differ in their number of rows: {listed}.")
        length = next(iter(lengths), self.book.size_of(rows) or 0)
        if not length:
            raise InputError("the data have no rows.")
        return length

    @property
    def rows(self) -> int:
        return self.length if self.kept is None else len(self.kept)

    def describe_row(self, row: int) -> str:
        return self.table.describe_row(row if self.kept is None else int(self.kept[row]))

    def leave_out(self, unwanted: Array, reason: str, noted: bool = True) -> None:
        """Stop using some of the rows in use."""
        if not (count := int(np.count_nonzero(unwanted))):
            return
        if noted:
            first = int(unwanted.argmax())
            self.omissions.append(Omission(reason, count, first if self.kept is None else int(self.kept[first])))
        if count == self.rows:
            raise NoRowsLeft(f"no rows are left after leaving out {count_rows(count)} {reason}.")
        self.kept = np.flatnonzero(~unwanted) if self.kept is None else self.kept[~unwanted]

    def leave_out_blank_rows(self) -> None:
        """A row with nothing in it is a spacer, unless the file holds only observations, which may all be empty."""
        if self.table.blank is None or not self.spec.plates:
            return
        observed = {at for source in self.sources if source.column.observed for at in source.positions}
        if any(name and position not in observed for position, name in enumerate(self.table.names)):
            self.leave_out(self.table.blank, "with nothing in any column")

    def read_weights(self, weights: Any, position: int | None) -> Array | None:
        """The weight of every row of the table. Rows of weight 0 are left out."""
        if weights is None and position is None:
            return None
        if not self.spec.plates:
            raise InputError("weights count rows, and this model has no single dimension of rows.")
        rows = self.spec.plates[0]
        linked = any(c.labels == rows or c.observed and c.dims.count(rows) > 1 for c in self.spec.columns)
        if linked and any(rows in latent.loops for latent in self.spec.latents):
            raise InputError(f"weights count copies of a row, but the rows ({rows}) refer to each other's latents.")
        name = "weights" if position is None else self.table.names[position]
        cells = array_cells(weights, name) if position is None else self.cells[position]
        if _cells_shape(cells) != (self.length,):
            raise InputError(f"there are {count_rows(self.length)}, but the weights have shape {_cells_shape(cells)}.")
        reading = Reading(Column("a weight", (), False, "nonnegative"), [name], self.describe_row, True)
        read_numbers(reading, [take_cells(cells, self.kept)], None, frozenset())
        if reading.empty is not None:
            reading.refuse(reading.empty, lambda _: "the weight is empty. Use 0 to leave a row out.")
        check_support(reading)
        weight = reading.values
        if self.kept is not None:
            weight = np.zeros(self.length)
            weight[self.kept] = reading.values
        # A 0 inside a sequence is a weight that is not constant, which is refused later.
        zero = reading.values == 0
        if zero.all() or not (self.pinned or self.spec.sequence):
            self.leave_out(zero, "of weight 0", noted=False)
        elif not self.pinned and self.spec.sequence_by is not None and zero.any():
            by = cells_as_labels(take_cells(self.parts[self.spec.sequence_by][0], self.kept), self.missing, ())
            self.leave_out((np.bincount(by.codes, reading.values) == 0)[by.codes], "of weight 0", noted=False)
        return weight

    def _reads_rows(self, source: VariableSource) -> bool:
        column = source.column
        return bool(column.dims) and column.dims[0] in self._grouping and self._length_of(column) == self.length

    def read(self, source: VariableSource) -> Reading:
        column, by_rows = source.column, self._reads_rows(source)
        names = [self.table.names[position] for position in source.positions]
        reading = Reading(column, names, self.describe_row if by_rows else self.table.describe_row, by_rows)
        parts = [take_cells(part, self.kept if by_rows else None) for part in self.parts[column.name]]
        if column.formula:  # until the design is built, its reading only says which of its columns' cells are empty
            own = formula_columns(column.formula)
            design = Predictors(dict(zip(own, parts)), dict(zip(own, names)), reading.describe_row, self.missing)
            self.designs[column.name] = design
            return replace(reading, values=np.broadcast_to(0.0, (len(names), design.rows)), empty=design.empty)
        if column.labels is None:
            read_numbers(reading, parts, source.shape, self.missing)
        else:
            declared = self.book.labels.get(column.labels, ())
            read_labels(reading, parts, source.shape, self.missing, declared)
        if not by_rows and reading.empty is not None and not self.table.is_array(source.positions[0]):
            # In a table, a variable over a dimension of its own may end before the others do.
            filled = np.flatnonzero(~reading.empty.reshape(-1, reading.empty.shape[-1]).all(0))
            end = filled[-1] + 1 if len(filled) else 1
            reading.values, empty = reading.values[..., :end], reading.empty[..., :end]
            reading.empty = empty if empty.any() else None
        return reading

    def leave_out_unknown_labels(self) -> None:
        """The rows with labels that the fit, whose labels these data must share, does not have."""
        for source in self.sources:
            if (dim := source.column.labels) in self.book.saved and (reading := self.read(source)).by_rows:
                new = np.less(label_positions(reading.found, self.book.labels[dim]), 0)
                new &= np.array([value is not None for value in reading.found], bool)
                rows = new[reading.values].reshape(-1, self.rows).any(0)
                self.leave_out(rows, f"with a label of {source.column.name} that the fit never saw")

    def read_all(self, drop_incomplete: bool) -> dict[str, Reading]:
        """Every variable, in the rows that have the inputs they need."""
        readings = {source.column.name: self.read(source) for source in self.sources}
        incomplete, homeless = np.zeros(self.rows, bool), np.zeros(self.rows, bool)
        culprits = []
        for name, reading in readings.items():
            column = reading.column
            if column.observed or column.only_bound or reading.empty is None or not reading.by_rows:
                continue
            needed = reading.empty if name == self.spec.sequence_by else needed_empty_cells(reading, readings)
            if needed.any() and not drop_incomplete:
                reading.refuse(needed, _empty_input)
            if needed.any():
                incomplete |= needed.reshape(-1, self.rows).any(0)
                culprits.append(name)
            if name in self.spec.parents.values():
                homeless |= reading.empty
        if not (incomplete.any() or homeless.any()):
            return readings
        self.leave_out(incomplete, f"with an empty input ({', '.join(culprits)})")
        self.leave_out(homeless[~incomplete], "with no group and nothing observed")
        return {source.column.name: self.read(source) for source in self.sources}


def needed_empty_cells(reading: Reading, readings: dict[str, Reading]) -> Array:
    """The empty cells of an input that something seen may use."""
    assert reading.empty is not None
    used = np.full(1, not reading.column.used_by)
    for name in reading.column.used_by:
        user = readings[name]
        aligned = user.by_rows == reading.by_rows and (user.by_rows or user.column.dims[:1] == reading.column.dims[:1])
        if user.empty is None or not aligned:
            return reading.empty
        cell_by_cell = user.column.dims == reading.column.dims and not reading.column.formula
        used = used | (~user.empty if cell_by_cell else ~user.empty.reshape(-1, user.empty.shape[-1]).all(0))
    return reading.empty & used


def _empty_input(_: object) -> str:
    advice = f"Fill it in, or use {option('drop_incomplete', True)} to leave such rows out."
    return f"the cell is empty, and an input cannot be. {advice}"
