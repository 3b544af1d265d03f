"""Tables that people lay out by hand, row by row: a sheet, or the plain CSV file that a fitter reads without emdsl."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from emdsl.runtime.base.extras import MissingExtra
from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.dataset.cells import CodedCells, cells_as_numbers
from emdsl.runtime.dataset.tables import FileHints, Table

_ONLY_PLAIN = (
    "Without emdsl, a fitter reads only a .csv file with commas, one header row and rows of equal length. "
    "Any other file needs emdsl, in the version that wrote the fitter."
)


def cell_texts(row: Sequence[Any]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in row]


def has_text(cells: Sequence[str]) -> bool:
    return any(cell.strip() for cell in cells)


def calls_itself_total(cells: Sequence[str]) -> bool:
    return any(re.search(r"\b(totals?|sum)\b", cell.casefold()) for cell in cells)


def refuse_totals(
    table: Table, columns: Sequence[Array], cells_of: Callable[[int], Sequence[str]], last: int | None = None
) -> None:
    """Refuse a last row that calls itself a total, and is one in some column of numbers.

    `last` is its place in the table, where the columns only stand in for the table's.
    """
    with np.errstate(all="ignore"):
        if not any(len(v) > 2 and abs(np.nansum(v[:-1]) - v[-1]) < 1e-3 * abs(v[-1]) for v in columns):
            return
    last = len(columns[0]) - 1 if last is None else last
    if calls_itself_total(cells_of(last)):
        raise InputError(f"{table.describe_row(last)} holds the totals of the rows above it. Remove it.")


class RowTable(Table):
    """Rows in memory, which may be ragged. Empty ones at the end are left out."""

    def __init__(self, names: Sequence[str], rows: list[Sequence[Any]]) -> None:
        super().__init__(names)
        self.rows = rows
        blank = [not has_text(cell_texts(row)) for row in rows]
        while blank and blank[-1]:
            del blank[-1], rows[-1]
        self.blank = np.array(blank) if any(blank) else None

    def column(self, position: int) -> Array:
        return np.array([row[position] if position < len(row) else None for row in self.rows], object)

    def read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Array | CodedCells]:
        cells = super().read(wanted, missing)
        if self.rows and calls_itself_total(last := cell_texts(self.rows[-1])):
            numbers = [cells_as_numbers(cells[at], missing)[0] for at, labels in wanted.items() if not labels]
            refuse_totals(self, numbers, lambda _: last)
        return cells


class PlainCsv(RowTable):
    def __init__(self, path: str, hints: FileHints) -> None:
        self._path = path
        if Path(path).suffix.lower() != ".csv" or not Path(path).exists() and re.search(r"[*?[]", path):
            self._refuse("it is not one .csv file")
        try:
            with open(Path(path).expanduser(), encoding=hints.codec, newline="") as text:
                reader = csv.reader(text, skipinitialspace=True, strict=True)
                records = [(reader.line_num, cells) for cells in reader]
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from None
        except UnicodeError:
            raise hints.undecodable(path) from None
        except csv.Error as error:
            self._refuse(f"line {reader.line_num}: {error}")
        if not records:
            raise InputError(f"{path} is empty.")
        names = hints.columns if hints.lacks_header(records[0][1]) else records.pop(0)[1]
        records = [(line, cells) for line, cells in records if len(names) == 1 or len(cells) > 1 or has_text(cells)]
        for line, cells in records:
            if len(cells) != len(names) and has_text(cells):
                self._refuse(f"line {line} has {len(cells)} field(s), and the header {len(names)}")
        self._lines = [line for line, _ in records]
        super().__init__(names, [cells for _, cells in records])

    def _refuse(self, cause: str) -> NoReturn:
        raise MissingExtra(f"cannot read {self._path}: {cause}. {_ONLY_PLAIN}")

    def locate(self, name: str, purpose: str, advice: str = "") -> int:
        return super().locate(name, purpose, f"{advice} A file with no header takes {option('columns')}. {_ONLY_PLAIN}")

    def describe_row(self, row: int) -> str:
        return f"row {row + 1} (line {self._lines[row]} of {Path(self._path).name})"
