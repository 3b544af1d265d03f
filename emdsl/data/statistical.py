"""The files of Stata, SPSS and SAS, through ReadStat."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from emdsl.data.damage import naming_damage
from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.dataset.cells import CodedCells, Levels, code_cells
from emdsl.runtime.dataset.spellings import tidy_cell
from emdsl.runtime.dataset.tables import FileHints, Table

_READERS = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".por": "por", ".sas7bdat": "sas7bdat", ".xpt": "xport"}


class StatisticalTable(Table):
    """Where every value of a column has a label of its own, those are its labels, in the order of the values."""

    def __init__(self, file: Path, hints: FileHints) -> None:
        kind = _READERS[file.suffix.lower()]
        with naming_damage(file, f"a {file.suffix} file"):
            import pyreadstat

            options = {"encoding": hints.encoding} if hints.encoding and kind != "por" else {}
            self._columns, about = getattr(pyreadstat, f"read_{kind}")(str(file), output_format="dict", **options)
        self._title, self._value_labels = file.name, about.variable_value_labels
        super().__init__(list(self._columns))

    def column(self, position: int) -> Array:
        cells = np.array(self._columns[self.names[position]], object)
        return cells.astype(float) if set(map(type, cells)) <= {int, float, type(None)} else cells

    def _labels(self, position: int) -> dict[Any, str] | None:
        labels = self._value_labels.get(self.names[position])
        if not labels or len(set(labels.values())) < len(labels):
            return None
        values: set[Any] = set(map(tidy_cell, code_cells(self.column(position)).values)) - {None, ""}
        return {value: labels[value] for value in sorted(values)} if values <= labels.keys() else None

    def levels(self, position: int) -> Levels | None:
        labels = self._labels(position)
        return Levels(list(labels.values()), ordered=True) if labels else None

    def read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Array | CodedCells]:
        cells = super().read(wanted, missing)
        for position in filter(wanted.get, wanted):
            if labels := self._labels(position):
                coded = code_cells(cells[position])
                named = [None if value in missing else labels.get(value) for value in coded.values]
                cells[position] = CodedCells(coded.codes, named)
        return cells

    def describe_row(self, row: int) -> str:
        return f"row {row + 1} of {self._title}"
