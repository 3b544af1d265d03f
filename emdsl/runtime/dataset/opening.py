"""Whatever the user gave as data, as a table."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from emdsl.runtime.base.extras import IS_EMBEDDED, service
from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.dataset.dataframes import offers
from emdsl.runtime.dataset.rows import PlainCsv
from emdsl.runtime.dataset.tables import ArrayTable, FileHints, FrameTable, Table


def open_data_file(path: str | os.PathLike[str], hints: FileHints) -> Any:
    """A file as a table, a mapping or a sparse matrix."""
    return (PlainCsv if IS_EMBEDDED else service("open_file", "reading a file"))(os.fspath(path), hints)


def as_table(data: Any, hints: FileHints) -> Table | None:
    """None for a bare array."""
    if isinstance(data, str | os.PathLike):
        data = open_data_file(data, hints)
    if isinstance(data, Table):
        return data
    if isinstance(data, Mapping):
        return ArrayTable(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return ArrayTable({name: data[name] for name in data.dtype.names})
    if offers(data, "collect", "column_names", "columns"):
        return FrameTable(data)
    if offers(data, "tocoo"):
        example = option("cells", ("doc", "word"))
        raise InputError(f"the data are a sparse matrix. Name its rows and columns, as in {example}.")
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        return ArrayTable({key: [record.get(key) for record in data] for key in {k: 0 for r in data for k in r}})
    if isinstance(data, list | tuple | range) or hasattr(data, "__array__"):
        return None
    raise InputError(f"the data must be a file's path, a data frame, a mapping or an array, not {type(data).__name__}.")
