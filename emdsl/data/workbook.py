"""Excel workbooks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from emdsl.data.header import HEAD_ROWS, find_header, header_notes
from emdsl.data.totals import refuse_totals
from emdsl.runtime.base.extras import needing_extras
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.dataset.cells import CodedCells, cells_as_numbers
from emdsl.runtime.dataset.tables import Table


def _texts(row: Sequence[Any]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in row]


class SheetTable(Table):
    def __init__(self, title: str, rows: list[Sequence[Any]], header: int) -> None:
        super().__init__(_texts(rows[header]))
        self._title, self._header, self._rows = title, header, rows[header + 1 :]
        self.notes += header_notes([_texts(row) for row in rows[: header + 1]], header)
        blank = [not "".join(_texts(row)).strip() for row in self._rows]
        while blank and blank[-1]:
            del blank[-1], self._rows[-1]
        self.blank = np.array(blank) if any(blank) else None

    def column(self, position: int) -> Array:
        return np.array([row[position] if position < len(row) else None for row in self._rows], object)

    def read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Array | CodedCells]:
        cells = super().read(wanted, missing)
        numbers = [cells_as_numbers(cells[position], missing)[0] for position, labels in wanted.items() if not labels]
        refuse_totals(self, numbers, lambda row: _texts(self._rows[row]))
        return cells

    def describe_row(self, row: int) -> str:
        return f"row {self._header + row + 2} of sheet {self._title!r}"


def open_workbook(file: Path, names: Sequence[str]) -> Table:
    """The first sheet whose header holds the most of the names."""
    with needing_extras(f"reading {file.name}"):
        from openpyxl import load_workbook
    with file.open("rb") as stream:
        try:
            sheets = load_workbook(stream, read_only=True, data_only=True).worksheets
        except (BadZipFile, KeyError, ValueError) as error:
            raise InputError(f"cannot read {file} as an Excel workbook: {error}") from None
        found = []
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs record a wrong extent
            head = [_texts(row) for row in islice(sheet.iter_rows(values_only=True), HEAD_ROWS)]
            if any(map(any, head)):
                found.append((sheet, *find_header(head, names)))
        if not found:
            raise InputError(f"{file} is empty.")
        sheet, header, held = max(found, key=lambda candidate: candidate[2])
        table = SheetTable(sheet.title, list(sheet.iter_rows(values_only=True)), header)
    if others := [repr(other.title) for other, _, count in found if count == held and other is not sheet]:
        table.notes.append(f"read the sheet {sheet.title!r} of {file.name}, and not {', '.join(others)}")
    return table
