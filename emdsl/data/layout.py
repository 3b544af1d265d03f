"""The layout of a text file: its separator, its header, and the line on which a row stands.

Only Python's `csv` counts records. DuckDB is given a file whose header is plainly its first line, or else a copy of
the lines below the header, so that the two cannot disagree about where the rows begin.
"""

from __future__ import annotations

import csv
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from emdsl.data.header import HEAD_ROWS, find_header, header_notes, names_held
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.dataset.rows import has_text
from emdsl.runtime.dataset.tables import FileHints

ALIGNED = "  "  # as a separator: any run of spaces and tabs
_SEPARATORS = (";", ",", "\t", "|", " ", ALIGNED)
_ALIGNED_CELL = re.compile(r'(?:"[^"]*"|[^ \t\r\n])+')

Record = tuple[int, list[str]]  # the line on which it starts, and its cells


def is_compressed(file: Path) -> bool:
    return file.suffix.lower() == ".gz"


@contextmanager
def opened(file: Path, mode: str, **options: Any) -> Iterator[Any]:
    """Python's `gzip` checks the length and the checksum of what it reads."""
    try:
        with (gzip.open if is_compressed(file) else open)(file, mode, **options) as stream:
            yield stream
    except (FileNotFoundError, PermissionError):
        raise
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {file}, which is damaged or cut short: {error}") from None


def _single_spaced(lines: Iterable[str]) -> Iterator[str]:
    return (" ".join(_ALIGNED_CELL.findall(line)) + "\n" for line in lines)


def _parsed(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator[0], skipinitialspace=separator[0] != " ", strict=strict)


def _head_records(lines: Sequence[str], separator: str) -> list[Record]:
    """With the line on which each ends. A separator that is not the file's may give nonsense."""
    reader = _parsed(_single_spaced(lines) if separator == ALIGNED else lines, separator)
    try:
        return [(reader.line_num, cells) for cells in islice(reader, HEAD_ROWS)]
    except csv.Error:
        return [(1, [])]


def _is_single_spaced(rows: Sequence[Sequence[str]]) -> bool:
    """Whether each space parts two cells, some of which may be empty, and none is there to align them."""
    rows = list(filter(has_text, rows))
    return len(set(map(len, rows))) == 1 and all(rows[0][1:]) and any(row[0] for row in rows)


class Layout:
    """The separator and the header are those that give the most of the names that the model asks for."""

    def __init__(self, file: Path, hints: FileHints) -> None:
        self.file, self.hints = file, hints
        with self._text() as text:
            lines = list(islice(text, 4 * HEAD_ROWS))  # a record may have several
        if not has_text(lines):
            raise InputError(f"{file} is empty.")
        heads = {mark: _head_records(lines, mark) for mark in _SEPARATORS}
        rows = {mark: [cells for _, cells in records] for mark, records in heads.items()}
        found = {mark: self._header_among(rows[mark]) for mark in _SEPARATORS}
        del found[ALIGNED if _is_single_spaced(rows[" "][max(found[" "][0], 0) :]) else " "]
        self.separator = max(found, key=lambda mark: (found[mark][1], mark[0] != " ", found[mark][2]))
        if len(hints.columns) == 1:  # so that 5,1 is refused as two cells, and not taken for 5.1
            self.separator = ","
        head, header = rows[self.separator], found[self.separator][0]
        self.notes = header_notes(head, header)
        self.names = list(hints.columns) if header < 0 else head[header]
        self.first_rows = body = list(filter(has_text, head[header + 1 :]))
        self.lines_above = 0 if header < 0 else heads[self.separator][header][0]
        one_longer = all(len(cells) == len(self.names) + 1 for cells in body) and has_text([row[-1] for row in body])
        if header >= 0 and one_longer and len({cells[0] for cells in body}) == len(body):
            self.names = ["", *self.names]  # R writes row names without a heading
        self.is_verbatim = hints.codec == "utf-8-sig" and self.separator != ALIGNED and not is_compressed(file)
        line_ends = {line[len(line.rstrip("\r\n")) :] for line in lines[:2]}
        self.is_plain = self.is_verbatim and self.lines_above == 1 and len(line_ends) == 1

    def _header_among(self, rows: Sequence[Sequence[str]]) -> tuple[int, tuple[int, int], int]:
        """Its index, which is -1 where the user names the columns; how well it fits; and its width."""
        hints = self.hints
        if not hints.columns:
            header, held = find_header(rows, hints.names)
            cells = rows[header]
            return header, (held, names_held(cells, hints.names) if held else len(cells) > 1), len(cells)
        if not hints.lacks_header(rows[0]):
            return 0, (1, 0), len(rows[0])
        return -1, (0, sum(len(cells) == len(hints.columns) for cells in rows)), len(rows[0])

    @contextmanager
    def _text(self) -> Iterator[Any]:
        try:
            with opened(self.file, "rt", encoding=self.hints.codec, newline="") as text:
                yield text
        except UnicodeError:
            raise self.hints.undecodable(self.file) from None

    def _lines(self) -> Iterator[str]:
        """Those below the header."""
        with self._text() as text:
            lines = islice(text, self.lines_above, None)
            yield from _single_spaced(lines) if self.separator == ALIGNED else lines

    def body_offset(self) -> int:
        """In a file that `is_verbatim`: the byte at which the rows begin."""
        with open(self.file, encoding="utf-8", errors="surrogateescape", newline="") as text:
            above = "".join(islice(text, self.lines_above)) or "\ufeff" * (text.read(1) == "\ufeff")
        return len(above.encode(errors="surrogateescape"))

    def body(self, size: int) -> Iterator[bytes]:
        """What is below the header, in UTF-8, about `size` bytes at a time."""
        if self.is_verbatim:
            with open(self.file, "rb") as stream:
                stream.seek(self.body_offset())
                yield from iter(lambda: stream.read(size), b"")
            return
        with self._text() as text:
            for _ in range(self.lines_above):
                text.readline()
            aligned = self.separator == ALIGNED
            while run := "".join(_single_spaced(text.readlines(size))) if aligned else text.read(size):
                yield run.encode()

    def rows(self, excerpt: Iterable[str] | None = None, first_line: int = 0) -> Iterator[Record]:
        """Those of the file, or of some of its lines. A blank line is one only where there is a single column."""
        reader = _parsed(self._lines() if excerpt is None else excerpt, self.separator, strict=True)
        line = first_line = first_line or self.lines_above + 1
        try:
            for cells in reader:
                if len(self.names) == 1 or len(cells) > 1 or has_text(cells):
                    yield line, cells
                line = reader.line_num + first_line
        except csv.Error as error:
            raise InputError(f"{self.file}, line {line}: {error}. Is a quotation mark left open?") from None

    def rewrite(self, rows: Iterable[Record], target: Path) -> None:
        """Write rows as a regular file. One that is too long or too short is refused."""
        width = len(self.names)
        needed = max((position + 1 for position, name in enumerate(self.names) if name.strip()), default=1)
        with open(target, "w", encoding="utf-8", newline="") as text:
            writer = csv.writer(text, delimiter=self.separator[0])
            for line, cells in rows:
                if self.separator == " " and len(cells) > width:  # aligned, which the first rows did not show
                    cells = list(filter(None, cells)) if sum(map(bool, cells)) == width else cells
                if has_text(cells[width:]) or (len(cells) < needed and has_text(cells)):
                    mark = self.separator[0]
                    cause = f"A cell that holds {mark!r} must be in quotes." if len(cells) > width else ""
                    raise InputError(
                        f"{self.file}, line {line}: the header has {width} fields, but this row has {len(cells)}: "
                        f"{mark.join(cells)[:80]!r}. {cause}".rstrip()
                    )
                writer.writerow(cells and (cells + [""] * width)[:width])
