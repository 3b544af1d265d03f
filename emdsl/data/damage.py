"""A message for a file that its library cannot parse."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from emdsl.runtime.base.extras import needing_extras
from emdsl.runtime.base.faults import InputError


@contextmanager
def naming_damage(file: Path, kind: str) -> Iterator[None]:
    """Parsers of archives and binary formats fail in any number of ways on a damaged file."""
    with needing_extras(f"reading {file.name}"):
        try:
            yield
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            raise InputError(f"cannot read {file} as {kind}: {str(error) or type(error).__name__}") from None
