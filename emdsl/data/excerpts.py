"""Cut a delimited file into runs of whole records, without parsing its cells."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from emdsl.data.layout import Layout, is_compressed, opened
from emdsl.runtime.base.faults import InputError

_HEAD_BYTES = 1 << 18
_LONGEST_RECORD_BYTES = 1 << 21  # DuckDB's limit too


@dataclass(frozen=True)
class Excerpt:
    file: Path
    first_line: int
    last: bool
    place: range | bytes  # text that had to be unpacked or recoded is carried along

    def content(self) -> bytes:
        if isinstance(self.place, bytes):
            return self.place
        with open(self.file, "rb") as stream:
            stream.seek(self.place.start)
            return stream.read(len(self.place))


def _count_lines(text: bytes) -> int:
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def _head(file: Path) -> tuple[bytes, int]:
    """The first lines, and the bytes of the file that they take."""
    with opened(file, "rb") as stream:
        head = stream.read(_HEAD_BYTES)
    return head, len(zlib.compress(head)) if is_compressed(file) else len(head)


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


def _end_of_records(text: bytes, record: bytes) -> int:
    """Where the last whole record ends."""
    if b'"' not in text:
        return max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
    records = re.match(record + b"*+", text)
    return records.end() if records else 0


def excerpts(layout: Layout, size: int) -> Iterator[Excerpt]:
    """The rows, in runs of about `size` bytes."""
    file, record, runs = layout.file, _record_pattern(layout.separator[0]), layout.body(size)
    start, line = layout.body_offset() if layout.is_verbatim else 0, layout.lines_above + 1
    text = next(runs, b"")
    for following in chain(runs, [b""]):
        end = _end_of_records(text, record) if following else len(text)
        if end or not following:
            yield Excerpt(file, line, not following, range(start, start + end) if layout.is_verbatim else text[:end])
        elif len(text) > _LONGEST_RECORD_BYTES + size:
            raise InputError(f"{file}, line {line}: the row is over 2 MB long. Is a quotation mark left open?")
        start, line, text = start + end, line + _count_lines(text[:end]), text[end:] + following
