"""A matrix of counts, read as one weighted row for each cell that is not 0."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.spec import Array
from emdsl.runtime.dataset.cells import CodedCells, cells_as_labels, cells_as_numbers, show_cell
from emdsl.runtime.dataset.dataframes import array_cells, offers
from emdsl.runtime.dataset.opening import as_table, open_data_file
from emdsl.runtime.dataset.spellings import loose_key
from emdsl.runtime.dataset.tables import CellTable, FileHints, FrameTable, Table, fold_name


def _row_names(table: Table, first: Array | CodedCells, name: str) -> list[Any] | None:
    """The first column's values, where it names the rows: it is headed by nothing or by `name`, or it holds text."""
    coded = cells_as_labels(first, frozenset(), ())
    is_text = {isinstance(loose_key(value), str) for value in coded.values if value is not None}
    if fold_name(table.names[0]) not in ("", "unnamed: 0", fold_name(name)) and is_text != {True}:
        return None
    return [coded.values[code] for code in coded.codes.tolist()]


def _table_of_counts(table: Table, names: Sequence[str]) -> tuple[Array, list[Any], list[Any]]:
    index, width = (table.index, table.width) if isinstance(table, FrameTable) else (None, len(table.names))
    if not width:
        raise InputError("the table of counts has no columns.")
    cells = table.read({position: position == 0 for position in range(width)}, frozenset())
    rows = _row_names(table, cells[0], names[0])
    positions = range(rows is not None, width)
    lines = []
    for position in positions:
        numbers, text = cells_as_numbers(cells[position], frozenset())
        if text is not None:
            row = int(text[0].argmax())
            value = show_cell(text[1].values[text[1].codes[row]])
            raise InputError(f"{table.describe_row(row)}, column {table.names[position]!r}: {value} is not a count.")
        lines.append(numbers if table.blank is None else np.where(table.blank, 0.0, numbers))
    if len({line.shape for line in lines}) != 1 or lines[0].ndim != 1:
        raise InputError("a table of counts needs one or more columns of counts, all of one length.")
    if rows is None:
        rows = list(range(len(lines[0]))) if index is None else list(index)
    return np.array(lines).T, rows, [table.names[position] for position in positions]


def cell_table(data: Any, cells: str | Sequence[str], hints: FileHints) -> CellTable:
    """A sparse matrix, an array or a table of counts, whose rows and columns become the columns named in `cells`."""
    names = [str(name).strip() for name in (cells.split(",") if isinstance(cells, str) else cells)]
    if len(names) != 2 or names[0] == names[1]:
        raise InputError(
            f"name a matrix's rows and its columns, as in {option('cells', ('doc', 'word'))}; not {cells!r}."
        )
    if isinstance(data, str | os.PathLike):
        data = open_data_file(data, replace(hints, names=()))
    if isinstance(data, dict) and len(data) == 1 and np.ndim(only := next(iter(data.values()))) == 2:
        data = only
    row_labels = column_labels = None
    if not offers(data, "tocoo"):
        if (table := as_table(data, hints)) is not None:
            data, row_labels, column_labels = _table_of_counts(table, names)
        else:
            data, text = cells_as_numbers(array_cells(data, "the matrix"), frozenset())
            if text is not None:
                raise InputError(f"with {option('cells')} the matrix must hold numbers only.")
            data = data.T
    if data.ndim != 2:
        raise InputError(f"with {option('cells')} the data must be a matrix, not an array of shape {data.shape}.")
    if offers(data, "tocoo"):
        entries = data.tocoo(copy=True)
        entries.data = entries.data.astype(float)  # before repeated cells are added, which a narrow type could not hold
        sparse = entries.tocsr()
        sparse.sum_duplicates()
        stored = sparse.data != 0
        row = np.repeat(np.arange(data.shape[0]), np.diff(sparse.indptr))[stored]
        column, value = sparse.indices[stored].astype(np.intp), sparse.data[stored]
    else:
        row, column = np.nonzero(data)
        value = data[row, column]
    return CellTable(
        names,
        CodedCells(row, row_labels or list(range(data.shape[0]))),
        CodedCells(column, column_labels or list(range(data.shape[1]))),
        value,
    )
