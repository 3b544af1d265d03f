"""Open one data file, by its extension. Each reader is imported only when it is needed."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from emdsl.data.damage import naming_damage
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.dataset.tables import FileHints

_READERS = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls"], ("workbook", "open_workbook")),
    **dict.fromkeys([".dta", ".sav", ".zsav", ".por", ".sas7bdat", ".xpt"], ("statistical", "StatisticalTable")),
    **dict.fromkeys([".parquet", ".pq"], ("parquet", "open_parquet")),
}
_OTHER_FORMATS = (".ods", ".json", ".jsonl", ".rds", ".rdata", ".feather", ".arrow", ".zip")


def open_one_file(path: str, hints: FileHints) -> Any:
    """A table, a mapping, an array or a sparse matrix."""
    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{path}: a {suffix} file cannot be read. Save it as CSV, .xlsx or Parquet.")
    try:
        file.stat()
        if not file.is_file():
            raise InputError(f"{file} is not a regular file.")
        if suffix in (".npz", ".npy", ".mtx"):
            with naming_damage(file, f"a {suffix} file"):
                return _open_arrays(file)
        module, reader = _READERS.get(suffix, ("delimited", "open_delimited"))
        return getattr(import_module(f"emdsl.data.{module}"), reader)(file, hints)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None


def _open_arrays(file: Path) -> Any:
    if file.suffix.lower() == ".mtx":
        from scipy.io import mmread

        matrix = mmread(file)
        return {file.stem: matrix} if isinstance(matrix, np.ndarray) else matrix
    with file.open("rb") as stream:
        loaded = np.load(stream)
        if isinstance(loaded, np.ndarray):
            return {file.stem: loaded}
        if not {"format", "shape", "data"} <= set(loaded):
            return dict(loaded)
    from scipy.sparse import load_npz

    return load_npz(file)
