"""Several files, read as one table."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from emdsl.data.database import Database, FileTable
from emdsl.data.formats import open_one_file
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.dataset.cells import CodedCells, code_cells
from emdsl.runtime.dataset.tables import FileHints, Table


@dataclass
class Rows:
    """The cells of a run of rows, by position in the first header. `origin` numbers the rows for messages."""

    cells: dict[int, Array | CodedCells]
    blank: Array | None
    origin: Array

    def __len__(self) -> int:
        return len(self.origin)


def read_rows(
    table: Table, header: Sequence[str], wanted: Mapping[int, bool], missing: frozenset[LabelText], title: str
) -> Rows:
    """The columns of a table that have the names that `header` gives to the wanted positions."""
    same = table.names == list(header)
    own = {at: at if same else table.locate(header[at], f"which {title} must share with the rest") for at in wanted}
    found = table.read({own[at]: labels for at, labels in wanted.items()}, missing)
    cells = {at: found[own[at]] for at in wanted}
    cells = {at: each if _is_numeric(each) else code_cells(each) for at, each in cells.items()}
    some = next(iter(cells.values()))
    return Rows(cells, table.blank, np.arange(len(some.codes if isinstance(some, CodedCells) else some)))


def _is_numeric(cells: Array | CodedCells) -> bool:
    return isinstance(cells, np.ndarray) and cells.dtype.kind in "biufM"


def _join_cells(runs: Sequence[Array | CodedCells]) -> Array | CodedCells:
    arrays = [run for run in runs if isinstance(run, np.ndarray)]
    if len(arrays) == len(runs) and len({array.dtype for array in arrays}) == 1:  # a wider type may change a label
        return np.concatenate(arrays)
    code_of: dict[object, int] = {}
    codes = [
        np.array([code_of.setdefault(value, len(code_of)) for value in coded.values], np.intp)[coded.codes]
        for coded in map(code_cells, runs)
    ]
    return CodedCells(np.concatenate(codes), list(code_of))


def join_rows(runs: Sequence[Rows]) -> Rows:
    runs = [run for run in runs if len(run)] or runs[:1]
    if len(runs) == 1:
        return runs[0]
    blank = np.concatenate([np.zeros(len(run), bool) if run.blank is None else run.blank for run in runs])
    cells = {at: _join_cells([run.cells[at] for run in runs]) for at in runs[0].cells}
    return Rows(cells, blank if blank.any() else None, np.concatenate([run.origin for run in runs]))


def _natural_order(path: str) -> list[str | int]:
    """So that part.9 comes before part.10."""
    return [int(run) if index % 2 else run for index, run in enumerate(re.split(r"([0-9]+)", path))]


def open_member(path: str, hints: FileHints) -> FileTable:
    table = open_one_file(path, hints)
    if not isinstance(table, FileTable):
        raise InputError(f"{path}: only CSV and Parquet files can be read by a pattern.")
    table.title = path
    return table


class FileSet(Table):
    """The files that match a pattern, in the order of their names. Columns are matched by name with the first's."""

    def __init__(self, pattern: str, hints: FileHints) -> None:
        matches = glob.glob(os.path.expanduser(pattern), recursive=True)
        self.paths = sorted(filter(os.path.isfile, matches), key=_natural_order)
        if not self.paths:
            raise InputError(f"no file matches {pattern}.")
        self._hints, self._starts = hints, np.zeros(1, np.intp)
        self._database = Database.shared()  # stays open from one member to the next
        super().__init__(next(self.members()).names)

    def members(self) -> Iterator[FileTable]:
        return (open_member(path, self._hints) for path in self.paths)

    def read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Array | CodedCells]:
        runs = []
        for member in self.members():
            runs.append(read_rows(member, self.names, wanted, missing, member.title))
            self.notes += [note for note in member.notes if note not in self.notes]
        self._starts = np.cumsum([0, *map(len, runs[:-1])])
        joined = join_rows(runs)
        self.blank = joined.blank
        return joined.cells

    def describe_row(self, row: int) -> str:
        index = int(np.searchsorted(self._starts, row, side="right")) - 1
        return open_member(self.paths[index], self._hints).describe_row(row - int(self._starts[index]))
