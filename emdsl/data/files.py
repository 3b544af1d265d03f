"""Open a data file, or all those that match a pattern."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from emdsl.data.formats import open_one_file
from emdsl.runtime.dataset.tables import FileHints


def open_file(path: str, hints: FileHints) -> Any:
    """A table, a mapping, an array or a sparse matrix."""
    if not Path(path).expanduser().exists() and re.search(r"[*?[]", path):
        from emdsl.data.sets import FileSet

        return FileSet(path, hints)
    return open_one_file(path, hints)
