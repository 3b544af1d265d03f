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
from emdsl.runtime.dataset.cells import CodedCells, code_cells, drop_unused_values
from emdsl.runtime.dataset.tables import Table

_SOURCE = "FROM read_parquet($path, hive_partitioning = false)"


def _unmasked(values: Any) -> Array | CodedCells:
    if type(values) is np.ndarray:
        return values
    if values.dtype.kind == "f":
        return values.filled(np.nan)
    present = ~values.mask
    coded = code_cells(values.data[present])
    codes = np.full(len(values), len(coded.values))
    codes[present] = coded.codes
    return drop_unused_values(codes, [*coded.values, None])


class ParquetTable(FileTable):
    def __init__(self, file: Path, rows: range | None = None) -> None:
        self.file, self.title, self._rows, self._queries = file, file.name, rows, FileQueries(file)
        names, self._types = self._queries.fetch(f"DESCRIBE {_SOURCE}")[:2]
        super().__init__(names.tolist())

    def _selection(self, position: int) -> str:
        kind = self._types[position]
        if re.fullmatch(r"U?(TINY|SMALL|BIG)INT|U?INTEGER|BOOLEAN|FLOAT|DOUBLE", kind):
            return f"#{position + 1}"
        return f"CAST(#{position + 1} AS {'DOUBLE' if kind.startswith('DECIMAL') else 'VARCHAR'})"

    def read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Array | CodedCells]:
        selected = ", ".join(f"{self._selection(position)} AS c{position}" for position in wanted)
        query, bounds = f"SELECT {selected} {_SOURCE}", {}
        if self._rows is not None:
            query += " WHERE file_row_number >= $start AND file_row_number < $stop"
            bounds = {"start": self._rows.start, "stop": self._rows.stop}
        return dict(zip(wanted, map(_unmasked, self._queries.fetch(query, **bounds))))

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
