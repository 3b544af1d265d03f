"""Excel workbooks."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emdsl.data.damage import naming_damage
from emdsl.data.header import HEAD_ROWS, find_header, header_notes
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.dataset.cells import CodedCells
from emdsl.runtime.dataset.rows import RowTable, cell_texts
from emdsl.runtime.dataset.tables import FileHints, Table


class _Uncalculated(str):
    """A formula whose value the file does not hold."""


@dataclass
class _Sheet:
    title: str
    rows: list[list[Any]]
    merged: list[tuple[int, int, int, int]]  # the first row, the one after the last, and the same of the columns


class SheetTable(RowTable):
    def __init__(self, sheet: _Sheet, header: int, names: Sequence[str]) -> None:
        rows: list[Any] = sheet.rows
        for top, bottom, left, right in sheet.merged:
            for row in rows[top:bottom] if top > header else ():
                row[left:right] = rows[top][left : left + 1] * (right - left)
        super().__init__(names, rows[header + 1 :])
        self._title, self._header = sheet.title, header

    def read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Array | CodedCells]:
        for position in wanted:
            for row, cell in enumerate(self.column(position)):
                if isinstance(cell, _Uncalculated):
                    raise InputError(
                        f"{self.describe_row(row)}, column {self.names[position]!r}: the formula {cell[:60]} has no "
                        "value in the file. Open the workbook in a spreadsheet, and save it."
                    )
        return super().read(wanted, missing)

    def describe_row(self, row: int) -> str:
        return f"row {self._header + row + 2} of sheet {self._title!r}"


def _xlsx_sheets(content: bytes) -> Iterator[_Sheet]:
    from openpyxl import load_workbook

    calculated = None
    for sheet in load_workbook(io.BytesIO(content)).worksheets:
        rows = list(map(list, sheet.iter_rows(values_only=True)))
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.data_type == "f"):
            calculated = calculated or load_workbook(io.BytesIO(content), data_only=True)
            stored = calculated[sheet.title].cell(cell.row, cell.column)
            lacking = stored.value is None and stored.data_type == "n"  # a formula that gives "" has another type
            rows[cell.row - 1][cell.column - 1] = _Uncalculated(cell.value) if lacking else stored.value
        merged = [(at.min_row - 1, at.max_row, at.min_col - 1, at.max_col) for at in sheet.merged_cells.ranges]
        yield _Sheet(sheet.title, rows, merged)


def _xls_sheets(content: bytes) -> Iterator[_Sheet]:
    import xlrd

    book = xlrd.open_workbook(file_contents=content, formatting_info=True, logfile=io.StringIO())
    by_type: dict[int, Callable[[Any], Any]] = {
        xlrd.XL_CELL_NUMBER: lambda value: int(value) if value % 1 == 0 else value,
        xlrd.XL_CELL_DATE: lambda value: xlrd.xldate_as_datetime(value, book.datemode),
        xlrd.XL_CELL_BOOLEAN: bool,
        xlrd.XL_CELL_ERROR: xlrd.error_text_from_code.get,
    }
    for sheet in book.sheets():
        rows = [[by_type.get(cell.ctype, str)(cell.value) for cell in row] for row in sheet.get_rows()]
        yield _Sheet(sheet.name, rows, sheet.merged_cells)


def open_workbook(file: Path, hints: FileHints) -> Table:
    """The first sheet whose header holds the most of the names."""
    content = file.read_bytes()
    with naming_damage(file, "an Excel workbook"):
        sheets = list((_xls_sheets if file.suffix.lower() == ".xls" else _xlsx_sheets)(content))
    heads = [(sheet, list(map(cell_texts, sheet.rows[:HEAD_ROWS]))) for sheet in sheets]
    found = [(sheet, head, *find_header(head, hints.names)) for sheet, head in heads if any(map(any, head))]
    if not found:
        raise InputError(f"{file} is empty.")
    sheet, head, header, held = max(found, key=lambda candidate: candidate[3])
    if hints.lacks_header(head[header]):
        width = max(at + 1 for row in head for at, cell in enumerate(row) if cell)
        if width != len(hints.columns):
            raise InputError(f"{file} has {width} column(s), but {len(hints.columns)} are named.")
        table = SheetTable(sheet, -1, hints.columns)
    else:
        table = SheetTable(sheet, header, head[header])
        table.notes += header_notes(head, header)
    if others := [repr(other.title) for other, _, _, count in found if count == held and other is not sheet]:
        table.notes.append(f"read the sheet {sheet.title!r} of {file.name}, and not {', '.join(others)}")
    return table
