"""From a user's data to a data set: find each variable's columns, check them, and sort the rows by unit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.spec import Array, LabelText, Spec
from emdsl.runtime.dataset.blocks import Block
from emdsl.runtime.dataset.cells import missing_codes, show_cell, show_some, tidy_cell
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.dataset.dimensions import DimensionBook
from emdsl.runtime.dataset.intake import Intake, needed_empty_cells, omission_notes, wanted_columns
from emdsl.runtime.dataset.matrices import cell_table
from emdsl.runtime.dataset.nesting import collapse_to_groups, sort_plates
from emdsl.runtime.dataset.readings import Reading, check_support, filled_values, place_labels, spelling_notes
from emdsl.runtime.dataset.sources import checked_bind, find_sources, header_names
from emdsl.runtime.dataset.tables import ArrayTable, CellTable, Table, as_table


class Binding:
    """A file, a frame, a mapping, an array or (with `cells`) a matrix, matched to a model. Faults raise InputError.

    `settings` are sizes and consts. `labels` are a fit's labels by dimension, which later data must keep to.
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
        labels: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        self.book = book = DimensionBook(spec, settings or {}, labels)
        self._weights, self._drop_incomplete, self.missing = weights, drop_incomplete, missing_codes(missing)
        columns = checked_bind(spec, bind)
        weight_name = [weights] if isinstance(weights, str) else []
        self.header_names = header_names(spec, book, columns) + weight_name
        if cells is not None:
            if weights is not None:
                raise InputError(f"{option('cells')} makes the values the weights, so leave out {option('weights')}.")
            self.table: Table = cell_table(data, cells)
            self._weight_position: int | None = 2
        else:
            self.table = as_table(data, self.header_names) or _bare_table(spec, data, columns)
            self._weight_position = (
                self.table.locate(weights, f"which {option('weights')} names") if weight_name else None
            )
        taken = set() if self._weight_position is None else {self._weight_position}
        self.sources = find_sources(spec, self.table, book, columns, taken)
        self.wanted = wanted_columns(self.sources, self._weight_position)

    def read(self) -> None:
        """Read the cells, and leave out the rows that have no part in a fit."""
        self.intake = Intake(self.table, self.sources, self.book, self.missing, self._weight_position)
        self.intake.leave_out_blank_rows()
        self.weight = self.intake.read_weights(self._weights, self._weight_position)
        self.readings = self.intake.read_all(self._drop_incomplete)

    def assemble(self) -> Dataset:
        """After `read`. The notes do not yet tell of the rows left out."""
        _settle_dimensions(self.intake, self.readings)
        dataset = _assemble_dataset(self.intake, self.readings, self.weight)
        names = {name: reading.names for name, reading in self.readings.items()}
        dataset.bind = {
            source.column.name: names[source.column.name]
            for source in self.sources
            if source.shape is not None or names[source.column.name] != [source.column.name]
        }
        return dataset

    def dataset(self) -> Dataset:
        self.read()
        self.intake.notes += omission_notes(self.intake.omissions, self.table.describe_row)
        return self.assemble()


def bind_data(spec: Spec, data: Any, **options: Any) -> Dataset:
    """All of the data, in memory. The options are those of `Binding`."""
    return Binding(spec, data, **options).dataset()


def _bare_table(spec: Spec, data: Any, bind: dict[str, list[str]]) -> Table:
    names = [column.name for column in spec.columns]
    if len(names) != 1:
        raise InputError(f"the model reads {', '.join(names)}, so it needs a data frame or a mapping, not one array.")
    bind.clear()  # a bare array has no columns to choose from
    return ArrayTable({names[0]: data})


def readings_by_labels(readings: Mapping[str, Reading]) -> dict[str, list[Reading]]:
    """By dimension: the variables that hold its labels."""
    holders: dict[str, list[Reading]] = {}
    for reading in readings.values():
        if reading.column.labels is not None:
            holders.setdefault(reading.column.labels, []).append(reading)
    return holders


def labels_found(held: Sequence[Reading]) -> tuple[list[LabelText], list[str]]:
    """The values in some variables' cells, and the names of their columns."""
    values = [value for reading in held for value in reading.found if value is not None]
    return values, [name for reading in held for name in reading.names]


def learn_labels(book: DimensionBook, dim: str, values: Sequence[LabelText], names: Sequence[str]) -> list[str]:
    """Give a dimension the labels found in some columns. Gives warnings."""
    book.learn(dim, values, f"column {show_some(names)}")
    return spelling_notes(dim, values, book.labels[dim])


def _settle_dimensions(intake: Intake, readings: Mapping[str, Reading]) -> None:
    """Give every dimension its size and labels, and turn each variable's labels into positions."""
    book, spec, table = intake.book, intake.spec, intake.table
    if spec.plates:
        book.measure(spec.plates[0], intake.rows, "the number of rows")
    for reading in readings.values():
        column, shape = reading.column, reading.values.shape
        for dim, size in zip(column.dims[1:], shape):
            book.measure(dim, size, f"the shape of {column.name}")
        if column.dims and not reading.by_rows:
            book.measure(column.dims[0], shape[-1], f"the length of {column.name}")
        if column.labels is None:
            check_support(reading)
    for dim, held in readings_by_labels(readings).items():
        if dim not in book.labels:
            values, names = labels_found(held)
            if isinstance(table, CellTable):  # a row or a column of zeros keeps its place
                axes = [axis for name, axis in zip(table.names, table.axes) if name in names]
                values += [label for axis in axes for label in map(tidy_cell, axis.values) if label not in (None, "")]
            intake.notes += learn_labels(book, dim, values, names)
        for reading in held:
            place_labels(reading, book)


def _read_only(values: Array) -> Array:
    view = values.view()
    view.flags.writeable = False
    return view


def _on_own_dimension(intake: Intake, readings: Mapping[str, Reading]) -> tuple[dict[str, Reading], dict[str, Array]]:
    """Each variable with one element for each label of its first dimension; and the groups whose inputs are unknown."""
    book, spec = intake.book, intake.spec
    own, unknown = dict(readings), {}
    for name, reading in readings.items():
        column = reading.column
        if not reading.by_rows or column.dims[0] == spec.plates[0]:
            continue
        dim = column.dims[0]
        values, empty, rowless = collapse_to_groups(reading, readings, book)

        def describe(group: int, dim: str = dim) -> str:
            return f"{dim} {show_cell(book.labels[dim][group])}"

        own[name] = replace(reading, values=values, empty=empty, by_rows=False, describe_row=describe)
        if rowless.any() and not column.observed:
            if dim not in spec.plates and dim not in book.saved:
                raise InputError(
                    f"{describe(int(rowless.argmax()))} has no rows, so no column can give its {name}. "
                    f"Pass a mapping in which {name} is an array with one entry for each {dim}."
                )
            unknown[dim] = rowless
    for name, reading in own.items():
        column = reading.column
        if column.observed or column.only_bound or reading.by_rows or reading.empty is None:
            continue
        # Rows have answered for their own observations already.
        users = tuple(user for user in column.used_by if not (readings[name].by_rows and own[user].by_rows))
        if users or not column.used_by:
            needed = needed_empty_cells(replace(reading, column=replace(column, used_by=users)), own)
            if readings[name].by_rows and column.dims[0] in unknown:
                needed = needed & ~unknown[column.dims[0]]
            if needed.any():
                reading.refuse(needed, lambda _: "the cell is empty, and an input cannot be.")
    return own, unknown


def _count_gaps(reading: Reading, spec: Spec, gaps: dict[str, int]) -> None:
    column = reading.column
    if not column.observed or reading.empty is None:
        return
    reason = column.gaps_refused
    if not reason and not set(column.dims[:1]) & set(spec.plates):
        reason = "it is not repeated over the model's rows or groups"
    if reason:
        complaint = f"the cell is empty, and {column.name} cannot be: {reason.rstrip('.')}."
        reading.refuse(reading.empty, lambda _: complaint)
    if column.all_or_nothing and (partly := reading.empty & ~reading.empty.all(axis=-2, keepdims=True)).any():
        advice = f"the cell is empty, but the elements of {column.name} share a total: give all of them, or none."
        reading.refuse(partly, lambda _: advice)
    counts = np.count_nonzero(reading.empty, axis=-1).reshape(-1).tolist()
    gaps.update({name: count for name, count in zip(reading.line_names(), counts) if count})


def _unplated_values(reading: Reading, values: Array) -> Array:
    """A variable that is on no plate, in its declared shape."""
    if reading.column.dims:
        return np.array(np.moveaxis(values, -1, 0), order="C")
    if len(values) != 1 and (reading.column.observed or len(set(values.tolist())) != 1):
        raise InputError(f"{reading.column.name} is a single value, but {reading.names[0]!r} holds {len(values)}.")
    return np.array(values[0])


def _check_sequence_weights(intake: Intake, whole: Block, order: Array | None) -> None:
    assert whole.first is not None
    changes = (whole.weight[1:] != whole.weight[:-1]) & (whole.first[1:] == 0)
    if changes.any():
        step = int(changes.argmax())
        before, after = (
            f"{show_cell(whole.weight[at])} in {intake.describe_row(at if order is None else int(order[at]))}"
            for at in (step, step + 1)
        )
        raise InputError(f"a weight counts copies of a whole sequence, so it cannot change from {before} to {after}.")


def _assemble_dataset(intake: Intake, readings: Mapping[str, Reading], weight: Array | None) -> Dataset:
    spec, book = intake.spec, intake.book
    used = {dim for latent in spec.latents for dim in (*latent.loops, *latent.shape, latent.labels or "")}
    givens = book.givens(book.indexed | used | set(spec.plates))
    own, unknown = _on_own_dimension(intake, readings)
    if weight is not None and intake.kept is not None:
        weight = weight[intake.kept]
    size = {plate: givens.size[plate] for plate in spec.plates}
    whole = Block({}, {}, size, np.ones(intake.rows or 1) if weight is None else _read_only(weight))
    gaps: dict[str, int] = {}
    unplated = {}
    for name, reading in own.items():
        column = reading.column
        _count_gaps(reading, spec, gaps)
        values = filled_values(column, reading.values, reading.empty)
        if not column.dims or column.dims[0] not in spec.plates:
            givens.data[name] = _unplated_values(reading, values)
            if column.observed:
                unplated[column.dims[0] if column.dims else name] = values.shape[-1]
            continue
        whole.data[name] = _read_only(values)
        if column.observed:
            whole.seen[name] = np.ones((*values.shape[:-1], 1), bool) if reading.empty is None else ~reading.empty
    orders = sort_plates(spec, whole, intake.pinned)
    if spec.sequence and weight is not None:
        _check_sequence_weights(intake, whole, orders.get(spec.plates[0]))
    n = (intake.rows if weight is None else float(weight.sum())) + sum(unplated.values())
    return Dataset(spec, givens, whole, n, gaps, intake.notes, places=_user_places(intake, size, orders, unknown))


def _user_places(
    intake: Intake, size: Mapping[str, int], orders: Mapping[str, Array], unknown: Mapping[str, Array]
) -> dict[str, tuple[Array, int]]:
    places = {plate: (order, len(order)) for plate, order in orders.items()}
    for plate in size.keys() & unknown.keys():
        order = orders.get(plate, np.arange(size[plate]))
        places[plate] = np.where(unknown[plate][order], -1, order), size[plate]
    if intake.kept is not None:
        rows = intake.spec.plates[0]
        places[rows] = intake.kept[orders.get(rows, slice(None))], intake.length
    return places
