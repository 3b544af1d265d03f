"""One interface to every kind of data: frames, mappings, arrays, matrices and files."""

from __future__ import annotations

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.dataset.cells import CodedCells, Levels, drop_unused_values, show_cell, show_some, suggest_close
from emdsl.runtime.dataset.dataframes import array_cells, declared_levels, is_dask_frame, offers
from emdsl.runtime.dataset.spellings import tidy_cell


def fold_name(name: str) -> str:
    return str(tidy_cell(name)).casefold()


def match_columns(name: str, names: Sequence[str]) -> list[int]:
    """The columns of that name: exactly or, where none is, without regard to letter case and outer spaces."""
    if name in names:
        return [position for position, other in enumerate(names) if other == name]
    folded = fold_name(name)
    return [position for position, other in enumerate(names) if fold_name(other) == folded]


def match_pattern(pattern: str, names: Sequence[str]) -> list[int]:
    """The columns that a name with * or ? covers, in order."""
    pattern = pattern.replace("[", "[[]")
    exact = [position for position, name in enumerate(names) if fnmatchcase(name, pattern)]
    return exact or [
        position for position, name in enumerate(names) if fnmatchcase(fold_name(name), fold_name(pattern))
    ]


@dataclass(frozen=True)
class FileHints:
    """What the caller knows of a file: the names that the model asks for, and the options `encoding` and `columns`."""

    names: tuple[str, ...] = ()
    encoding: str | None = None
    columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, names: Sequence[str], encoding: Any = None, columns: Any = None) -> FileHints:
        listed = () if columns is None else columns.split(",") if isinstance(columns, str) else columns
        try:
            "".encode("utf-8" if encoding is None else encoding)
        except (LookupError, TypeError):
            raise InputError(f"{encoding!r} is no encoding of text. Try {option('encoding', 'cp1252')}.") from None
        try:
            return cls(tuple(names), encoding, tuple(str(name).strip() for name in listed))
        except TypeError:
            raise InputError(f"name the columns, as in {option('columns', ['a', 'b'])}; not {columns!r}.") from None

    @property
    def codec(self) -> str:
        name = codecs.lookup(self.encoding or "utf-8").name
        return "utf-8-sig" if name == "utf-8" else name

    def undecodable(self, file: object) -> InputError:
        return InputError(
            f"{file} is not {self.encoding or 'UTF-8'} text. Save it as 'CSV UTF-8', or name its encoding: "
            f"{option('encoding', 'cp1252')} for most files from Windows, or {option('encoding', 'utf-16')}."
        )

    def lacks_header(self, first_row: Sequence[str]) -> bool:
        """A fit remembers `columns`, but later data may have those names as their header."""
        return not set(map(fold_name, self.columns)) <= set(map(fold_name, first_row))


class Table:
    """Named columns, read on demand."""

    def __init__(self, names: Sequence[Any]) -> None:
        self.names = [str(name) for name in names]
        self.notes: list[str] = []
        self.blank: Array | None = None  # after `read`: the rows of a file that have nothing in any column
        self._exact: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            self._exact.setdefault(name, []).append(position)

    def read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Array | CodedCells]:
        """Columns by position, with the rows on the last axis. `wanted` says whether each holds labels."""
        return {position: self.column(position) for position in wanted}

    def column(self, position: int) -> Array | CodedCells:
        raise NotImplementedError

    def levels(self, position: int) -> Levels | None:
        return None

    def is_array(self, position: int) -> bool:
        """Whether the entry has its own shape, as in a mapping, and need not be as long as the others."""
        return False

    def describe_row(self, row: int) -> str:
        return f"row {row} (counting from 0)"

    def matches(self, name: str) -> list[int]:
        return self._exact.get(name) or match_columns(name, self.names)

    def locate(self, name: str, purpose: str, advice: str = "") -> int:
        found = self.matches(name)
        if len(found) > 1:
            which = " and ".join(f"{position + 1} ({self.names[position]!r})" for position in found)
            raise InputError(f"column {name!r}, {purpose}, appears more than once: as columns {which}. Rename one.")
        if not found:
            close, columns = suggest_close(name, self.names), show_some(self.names, 20)
            raise InputError(f"the data have no column {name!r}, {purpose}.{close} The columns are {columns}.{advice}")
        return found[0]


class ArrayTable(Table):
    """A mapping from names to arrays."""

    def __init__(self, arrays: Mapping[Any, Any]) -> None:
        super().__init__(list(arrays))
        self._arrays, self._keys = arrays, list(arrays)

    def column(self, position: int) -> Array | CodedCells:
        return array_cells(self._arrays[self._keys[position]], self.names[position])

    def levels(self, position: int) -> Levels | None:
        return declared_levels(self._arrays[self._keys[position]])

    def is_array(self, position: int) -> bool:
        return True


class FrameTable(Table):
    """A pandas, Polars, Arrow or Dask frame. The named levels of a pandas index count as columns."""

    def __init__(self, frame: Any) -> None:
        if is_dask_frame(frame):
            frame = frame.compute()
        self._frame = frame = frame.collect() if offers(frame, "collect") else frame
        self.index = frame.index if hasattr(frame, "iloc") else None
        names = list(frame.column_names if offers(frame, "column_names") else frame.columns)
        levels = [] if self.index is None else [name for name in self.index.names if name and name not in names]
        self.width, self._keys = len(names), [*names, *levels]
        super().__init__(self._keys)

    def series(self, position: int) -> Any:
        if self.index is None:
            return self._frame.column(position) if offers(self._frame, "column_names") else self._frame[:, position]
        if position < self.width:
            return self._frame.iloc[:, position]
        return self.index.get_level_values(self._keys[position])

    def column(self, position: int) -> Array | CodedCells:
        return array_cells(self.series(position), self.names[position])

    def levels(self, position: int) -> Levels | None:
        return declared_levels(self.series(position))

    def describe_row(self, row: int) -> str:
        if self.index is None:
            return super().describe_row(row)
        return f"row {show_cell(self.index[row])} of the index"


class CellTable(Table):
    """A matrix as one row for each cell that is not 0: its row, its column and its value."""

    def __init__(self, names: Sequence[str], row: CodedCells, column: CodedCells, value: Array) -> None:
        super().__init__([*names, "the cells' values"])
        self.axes, self.value = (row, column), value

    def column(self, position: int) -> Array | CodedCells:
        if position == 2:
            return self.value
        return drop_unused_values(self.axes[position].codes, self.axes[position].values)

    def describe_row(self, row: int) -> str:
        first, second = (show_cell(axis.values[axis.codes[row]]) for axis in self.axes)
        return f"the cell in row {first} and column {second}"
