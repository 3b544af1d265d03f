"""Open a data file, by its extension, or all those that match a pattern."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from emdsl.runtime.base.faults import InputError

_OTHER_FORMATS = (".xls", ".ods", ".json", ".jsonl", ".sav", ".dta", ".rds", ".rdata", ".feather", ".arrow", ".zip")


def open_file(path: str, names: Sequence[str]) -> Any:
    """A table, a mapping, an array or a sparse matrix. `names` are the columns that the model asks for."""
    file = Path(path).expanduser()
    if not file.exists() and re.search(r"[*?[]", path):
        from emdsl.data.sets import FileSet

        return FileSet(path, names)
    suffix = file.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{path}: a {suffix} file cannot be read. Save it as CSV, .xlsx or Parquet.")
    try:
        file.stat()
        if suffix in (".npz", ".npy", ".mtx"):
            return _open_arrays(file)
        if suffix in (".xlsx", ".xlsm"):
            from emdsl.data.workbook import open_workbook

            return open_workbook(file, names)
        if suffix in (".parquet", ".pq"):
            from emdsl.data.parquet import ParquetTable

            return ParquetTable(file)
        from emdsl.data.delimited import DelimitedTable
        from emdsl.data.layout import Layout

        if not file.is_file():
            raise InputError(f"{file} is not a regular file.")
        return DelimitedTable(Layout(file, names))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None


def _open_arrays(file: Path) -> Any:
    try:
        if file.suffix.lower() == ".mtx":
            from scipy.io import mmread

            matrix = mmread(file)
            return {file.stem: matrix} if isinstance(matrix, np.ndarray) else matrix
        loaded = np.load(file)
        if isinstance(loaded, np.ndarray):
            return {file.stem: loaded}
        with loaded:
            if not {"format", "shape", "data"} <= set(loaded):
                return dict(loaded)
        from scipy.sparse import load_npz

        return load_npz(file)
    except (ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"cannot read {file}: {error}") from None
