"""Parquet files."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from emdsl.data.database import FileQueries, FileTable
from emdsl.runtime.base.grouping import even_slices
from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.dataset.cells import CodedCells, masked_cells
from emdsl.runtime.dataset.tables import FileHints, Table

_SOURCE = "FROM read_parquet($path, hive_partitioning = false)"


def open_parquet(file: Path, hints: FileHints) -> ParquetTable:
    return ParquetTable(file)


class ParquetTable(FileTable):
    def __init__(self, file: Path, rows: range | None = None) -> None:
        self.file, self.title, self._rows, self._queries = file, file.name, rows, FileQueries(file)
        self._types = self._queries.fetch(f"DESCRIBE {_SOURCE}")[1]
        super().__init__(self._names())

    def _names(self) -> list[str]:
        """From the schema, which lists its tree depth first. A query would rename those that differ only in case."""
        nodes = zip(*self._queries.fetch("SELECT name, coalesce(num_children, 0) FROM parquet_schema($path)"))
        next(nodes)
        names, nested = [], 0
        for name, children in nodes:
            names += [] if nested else [name]
            nested = max(nested - 1, 0) + children
        return names

    def _selection(self, position: int, labels: bool) -> str:
        kind = self._types[position]
        if re.fullmatch(r"U?(TINY|SMALL|BIG)INT|U?INTEGER|BOOLEAN|FLOAT|DOUBLE", kind):
            return f"c{position}"
        as_number = kind.startswith("DECIMAL") and not (labels and kind.endswith(",0)"))
        return f"CAST(c{position} AS {'DOUBLE' if as_number else 'VARCHAR'})"

    def read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Array | CodedCells]:
        selected = ", ".join(f"{self._selection(at, labels)} AS r{at}" for at, labels in wanted.items())
        aliases = ", ".join(f"c{at}" for at in range(len(self.names)))  # so that no column hides the row's number
        query, bounds = f"SELECT {selected} {_SOURCE} AS file({aliases})", dict[str, Any]()
        if self._rows is not None:
            query += " WHERE file_row_number >= $start AND file_row_number < $stop"
            bounds = {"start": self._rows.start, "stop": self._rows.stop}
        fetched = zip(wanted, self._queries.fetch(query, **bounds))
        return {
            at: cells if type(cells) is np.ndarray else masked_cells(cells.data, cells.mask) for at, cells in fetched
        }

    def estimated_rows(self) -> int:
        return int(self._queries.fetch(f"SELECT count(*) {_SOURCE}")[0][0])

    def pieces(self, rows: int, most_bytes: int) -> Iterator[Callable[[], Table]]:
        """Cut between groups of rows where that is possible, since reading part of a group may cost all of it."""
        query = "SELECT any_value(row_group_num_rows) FROM parquet_metadata($path) GROUP BY row_group_id"
        start = stop = 0
        for length in [*self._queries.fetch(f"{query} ORDER BY row_group_id")[0].tolist(), None]:
            if length is None or stop + length - start > rows:
                for run in even_slices(stop - start, rows):
                    yield partial(ParquetTable, self.file.absolute(), range(start + run.start, start + run.stop))
                start = stop
            stop += length or 0

    def describe_row(self, row: int) -> str:
        return f"row {row + 1} of {self.title}"
