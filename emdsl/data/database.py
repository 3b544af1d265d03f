"""Queries to DuckDB. They name columns by position, and take paths and all other text as parameters."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import Any

import duckdb

from emdsl.runtime.faults import InputError


class UnreadableFile(InputError):
    """DuckDB refused the file."""


class FileQueries:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._connection = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""})
        self._connection.execute("SET enable_progress_bar = false")

    def fetch(self, query: str, **parameters: Any) -> list[Any]:
        """The columns of a query's result, in which `$path` is the file."""
        path = glob.escape(str(self._file.absolute()))  # neither a pattern nor an address
        try:
            return list(self._connection.execute(query, {"path": path, **parameters}).fetchnumpy().values())
        except duckdb.Error as error:
            lines = [line.strip() for line in str(error).split("Possible")[0].splitlines() if line.strip()]
            raise UnreadableFile(f"cannot read {self._file}: {' '.join(lines[:3])[:400]}") from None
