"""Parquet files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from emdsl.data.database import FileQueries
from emdsl.runtime.cells import CodedCells, code_cells, drop_unused_values
from emdsl.runtime.spec import Array, LabelText
from emdsl.runtime.tables import Table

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


class ParquetTable(Table):
    def __init__(self, file: Path) -> None:
        self._queries = FileQueries(file)
        names, self._types = self._queries.fetch(f"DESCRIBE {_SOURCE}")[:2]
        super().__init__(names.tolist())

    def _selection(self, position: int) -> str:
        kind = self._types[position]
        if re.fullmatch(r"U?(TINY|SMALL|BIG)INT|U?INTEGER|BOOLEAN|FLOAT|DOUBLE", kind):
            return f"#{position + 1}"
        return f"CAST(#{position + 1} AS {'DOUBLE' if kind.startswith('DECIMAL') else 'VARCHAR'})"

    def read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Array | CodedCells]:
        selected = ", ".join(f"{self._selection(position)} AS c{position}" for position in wanted)
        return dict(zip(wanted, map(_unmasked, self._queries.fetch(f"SELECT {selected} {_SOURCE}"))))

    def describe_row(self, row: int) -> str:
        return f"row {row + 1}"
