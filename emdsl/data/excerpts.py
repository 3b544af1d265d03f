"""Cut a delimited file into runs of whole records, without parsing its cells."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emdsl.data.layout import open_bytes
from emdsl.runtime.base.faults import InputError

_HEAD_BYTES = 1 << 18
_LONGEST_RECORD_BYTES = 1 << 21  # DuckDB's limit too


@dataclass(frozen=True)
class Excerpt:
    file: Path
    first_line: int
    last: bool
    place: range | bytes  # a compressed file cannot be entered in the middle, so its text is carried along

    def content(self) -> bytes:
        if isinstance(self.place, bytes):
            return self.place
        with open(self.file, "rb") as stream:
            stream.seek(self.place.start)
            return stream.read(len(self.place))


def _count_lines(text: bytes) -> int:
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with open_bytes(file) as stream:
            yield stream
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {file}: {error}") from None


def _head(file: Path) -> tuple[bytes, int]:
    """The first lines, and the bytes of the file that they take."""
    with _opened(file) as stream:
        head = stream.read(_HEAD_BYTES)
    return head, len(zlib.compress(head)) if file.suffix.lower() == ".gz" else len(head)


def bytes_per_line(file: Path) -> float:
    head, _ = _head(file)
    return len(head) / max(_count_lines(head), 1)


def estimated_lines(file: Path) -> int:
    head, stored = _head(file)
    return (_count_lines(head) + 1) * file.stat().st_size // max(stored, 1)


def _record_pattern(separator: str) -> bytes:
    """A quotation mark opens a cell only at its start; elsewhere, as in 5", it is text."""
    starts = re.escape(separator.encode()) + rb"\r\n"
    opening = rb'(?<![^%s]) *+"' % starts
    quoted = opening + rb'[^"]*+"(?:"[^"]*+")*+(?!")'
    cell = rb"(?:%s|(?!%s))[^%s]*+" % (quoted, opening, starts)
    return rb"(?:%s(?:%s%s)*+(?:\r\n|\n|\r(?=[^\n])))" % (cell, re.escape(separator.encode()), cell)


def _end_of_records(text: bytes, record: bytes, least: int) -> int:
    """Where the last whole record ends; 0 if there are fewer than `least`."""
    if not re.match(b"%s{%d}" % (record, least), text):
        return 0
    if b'"' not in text:
        return max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
    records = re.match(record + b"*+", text)
    return records.end() if records else 0


def excerpts(file: Path, separator: str, head_records: int, size: int) -> Iterator[Excerpt]:
    """Runs of about `size` bytes. The first holds all of the records down to the header."""
    record, text, start, line = _record_pattern(separator), b"", 0, 1
    with _opened(file) as stream:
        while True:
            text += stream.read(size)
            last = not stream.peek(1)
            end = len(text) if last else _end_of_records(text, record, 1 if start else head_records + 1)
            if not end and not last:
                if len(text) > _LONGEST_RECORD_BYTES + size:
                    raise InputError(f"{file}, line {line}: the row is over 2 MB long. Is a quotation mark left open?")
                continue
            whole, text = text[:end], text[end:]
            yield Excerpt(file, line, last, whole if file.suffix.lower() == ".gz" else range(start, start + end))
            if last:
                return
            start, line = start + end, line + _count_lines(whole)
