"""One face for every kind of data: frames, mappings, arrays, matrices and files."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from emdsl.runtime.base.extras import service
from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.dataset.cells import CodedCells, drop_unused_values, show_cell, show_some, suggest_close, tidy_cell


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


def _series_cells(series: Any) -> Array | CodedCells:
    """A column of pandas, Polars or Arrow, through its library's own factorisation where it is not numeric."""
    if hasattr(series, "factorize"):
        if series.dtype.kind in "biuf" and isinstance(series.dtype, np.dtype):
            return series.to_numpy()
        if series.dtype.kind == "f":
            return series.to_numpy(float, na_value=np.nan)
        codes, values = series.factorize()
        return drop_unused_values(codes + 1, [None, *values.tolist()])
    if hasattr(series, "dictionary_encode"):
        series = series.combine_chunks() if hasattr(series, "combine_chunks") else series
        if str(series.type).startswith(("string", "large_string", "dictionary")):
            coded = series.dictionary_encode()
            values = [*coded.dictionary.to_pylist(), None]
            return drop_unused_values(coded.indices.cast("int64").fill_null(len(values) - 1).to_numpy(), values)
        return series.to_numpy(zero_copy_only=False)
    if hasattr(series, "replace_strict") and str(series.dtype).startswith(("String", "Categorical", "Enum")):
        text = series.cast(str).fill_null("")
        values = text.unique().to_list()
        return CodedCells(text.replace_strict(values, range(len(values))).to_numpy().astype(np.intp), values)
    return series.to_numpy()


def array_cells(values: Any, name: str) -> Array | CodedCells:
    """Any array-like as cells, with its first axis moved last."""
    if hasattr(values, "to_numpy") and len(getattr(values, "shape", (0,))) == 1:
        values = _series_cells(values)
    if isinstance(values, CodedCells):
        return values
    if hasattr(values, "toarray"):
        values = values.toarray()
    if hasattr(values, "mask") and isinstance(values, np.ndarray):
        masked: Any = values
        values = masked.astype(float).filled(np.nan) if values.dtype.kind in "biuf" else masked.tolist()
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"the rows of {name!r} differ in length. Pad the short ones with NaN.") from None
    return np.moveaxis(array, 0, -1) if array.ndim > 1 else array


class ArrayTable(Table):
    """A mapping from names to arrays."""

    def __init__(self, arrays: Mapping[Any, Any]) -> None:
        super().__init__(list(arrays))
        self._arrays, self._keys = arrays, list(arrays)

    def column(self, position: int) -> Array | CodedCells:
        return array_cells(self._arrays[self._keys[position]], self.names[position])

    def is_array(self, position: int) -> bool:
        return True


def is_dask_frame(data: Any) -> bool:
    return hasattr(type(data), "npartitions") and hasattr(type(data), "columns")


class FrameTable(Table):
    """A pandas, Polars, Arrow or Dask frame. The named levels of a pandas index count as columns."""

    def __init__(self, frame: Any) -> None:
        if is_dask_frame(frame):
            frame = frame.compute()
        self._frame = frame = frame.collect() if hasattr(frame, "collect") else frame
        self.index = frame.index if hasattr(frame, "iloc") else None
        names = list(frame.column_names if hasattr(frame, "column_names") else frame.columns)
        levels = [] if self.index is None else [name for name in self.index.names if name and name not in names]
        self.width, self._keys = len(names), [*names, *levels]
        super().__init__(self._keys)

    def column(self, position: int) -> Array | CodedCells:
        if self.index is None:
            series = self._frame.column(position) if hasattr(self._frame, "column_names") else self._frame[:, position]
        elif position < self.width:
            series = self._frame.iloc[:, position]
        else:
            series = self.index.get_level_values(self._keys[position])
        return array_cells(series, self.names[position])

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


def open_data_file(path: str | os.PathLike[str], names: Sequence[str]) -> Any:
    """A file as a table, a mapping or a sparse matrix. `names` are the columns that the model asks for."""
    return service("open_file", "reading a file")(os.fspath(path), names)


def as_table(data: Any, names: Sequence[str] = ()) -> Table | None:
    """The data as a table, or None for a bare array. `names` help to find the header of a file."""
    if isinstance(data, str | os.PathLike):
        data = open_data_file(data, names)
    if isinstance(data, Table):
        return data
    if isinstance(data, Mapping):
        return ArrayTable(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return ArrayTable({name: data[name] for name in data.dtype.names})
    if hasattr(data, "collect") or hasattr(data, "column_names") or hasattr(data, "columns"):
        return FrameTable(data)
    if hasattr(data, "tocoo"):
        raise InputError(
            f"the data are a sparse matrix. Name its rows and columns, as in {option('cells', ('doc', 'word'))}."
        )
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        return ArrayTable({key: [record.get(key) for record in data] for key in {k: 0 for r in data for k in r}})
    if isinstance(data, list | tuple | range) or hasattr(data, "__array__"):
        return None
    raise InputError(f"the data must be a file's path, a data frame, a mapping or an array, not {type(data).__name__}.")
