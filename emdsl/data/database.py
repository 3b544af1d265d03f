"""Queries to DuckDB. They name columns by position, and take paths and all other text as parameters."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import duckdb

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.dataset.tables import Table

_SMALL_FILE = 4_000_000  # bytes


class UnreadableFile(InputError):
    """DuckDB refused the file."""


class FileTable(Table):
    """A file that can also be read a piece at a time."""

    file: Path
    title: str  # what messages call it

    def estimated_rows(self) -> int:
        raise NotImplementedError

    def pieces(self, rows: int, most_bytes: int) -> Iterator[Callable[[], Table]]:
        """Runs of about that many rows, in order. Each is opened by a function that can be sent to another process."""
        raise NotImplementedError


class Database:
    """Opening one takes longer than reading a small file, so the small tables that are open in a process share one.

    It keeps nothing of a file, and closes with the last of them: its threads must not linger into a fork.
    """

    _open: ClassVar[WeakValueDictionary[int, Database]] = WeakValueDictionary()

    def __init__(self) -> None:
        settings = ("autoinstall_known_extensions", "enable_external_file_cache")
        self._connection = duckdb.connect(config={**dict.fromkeys(settings, False), "temp_directory": ""})

    @classmethod
    def shared(cls) -> Database:
        return cls._open.get(os.getpid()) or cls._open.setdefault(os.getpid(), cls())

    def cursor(self) -> Any:
        cursor = self._connection.cursor()
        cursor.execute("SET enable_progress_bar = false")
        return cursor


class FileQueries:
    def __init__(self, file: Path) -> None:
        self._file = file
        # A database holds on to the memory that a query freed, until it is closed.
        self._database = Database.shared() if file.stat().st_size < _SMALL_FILE else Database()
        self._connection = self._database.cursor()

    def fetch(self, query: str, copy: Path | None = None, **parameters: Any) -> list[Any]:
        """The columns of a query's result, in which `$path` is the file, or a copy that is read in its place."""
        path = glob.escape(str((copy or self._file).absolute()))  # neither a pattern nor an address
        try:
            return list(self._connection.execute(query, {"path": path, **parameters}).fetchnumpy().values())
        except duckdb.Error as error:
            lines = [line.strip() for line in str(error).split("Possible")[0].splitlines() if line.strip()]
            raise UnreadableFile(f"cannot read {self._file}: {' '.join(lines[:3])[:400]}") from None
