"""The layout of a delimited file: its separator, its header, and the line on which a row stands."""

from __future__ import annotations

import csv
import gzip
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from emdsl.data.header import HEAD_ROWS, find_header, header_notes
from emdsl.runtime.base.faults import InputError

_SEPARATORS = ";,\t| "


def open_bytes(file: Path) -> Any:
    return gzip.open(file) if file.suffix.lower() == ".gz" else open(file, "rb")


def _records(
    file: Path, separator: str, strict: bool = False, excerpt: Path | None = None, first_line: int = 1
) -> Iterator[tuple[int, list[str]]]:
    """Each record of the file, or of an excerpt from it, with the line on which it starts."""
    with io.TextIOWrapper(open_bytes(excerpt or file), encoding="utf-8-sig", newline="") as text:
        reader = csv.reader(text, delimiter=separator, skipinitialspace=separator != " ", strict=strict)
        line = first_line
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + first_line
        except UnicodeDecodeError:
            raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
        except (csv.Error, EOFError) as error:
            if strict:
                raise InputError(
                    f"{file}, line {line}: {error}. Is a quotation mark left open, or the file cut?"
                ) from None


def _has_text(cells: Sequence[str]) -> bool:
    return any(cell.strip() for cell in cells)


class Layout:
    """The separator and the header are those that give the most of the names that the model asks for."""

    excerpt: Path | None = None  # a copy of some lines, from `first_line` on, that is read in place of the file
    first_line = 1

    def __init__(self, file: Path, names: Sequence[str]) -> None:
        self.file = file
        heads = {mark: [cells for _, cells in islice(_records(file, mark), HEAD_ROWS)] for mark in _SEPARATORS}
        if not any(map(_has_text, heads[";"])):
            raise InputError(f"{file} is empty.")
        found = {mark: find_header(head, names) for mark, head in heads.items() if head}
        self.separator = max(found, key=lambda mark: (found[mark][1], mark != " ", len(heads[mark][found[mark][0]])))
        self.skip = found[self.separator][0] + 1
        head = heads[self.separator]
        self.notes = header_notes(head, self.skip - 1)
        self.names, body = head[self.skip - 1], list(filter(_has_text, head[self.skip :]))
        one_longer = all(len(cells) == len(self.names) + 1 for cells in body) and _has_text([row[-1] for row in body])
        if one_longer and len({cells[0] for cells in body}) == len(body):
            self.names = ["", *self.names]  # R writes row names without a heading

    def _body(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        return islice(_records(self.file, self.separator, strict, self.excerpt, self.first_line), self.skip, None)

    def _is_row(self, cells: Sequence[str]) -> bool:
        """A line with nothing on it is a row only where there is one column, and then its cell is empty."""
        return len(self.names) == 1 or len(cells) > 1 or _has_text(cells)

    def record(self, row: int) -> tuple[int, list[str]]:
        """The line and the cells of a row."""
        rows = (r for r in self._body() if self._is_row(r[1]))
        return next(islice(rows, row, None), (0, []))

    def audit(self) -> list[int]:
        """Refuse a row that is too long or too short. Gives the lines of spaces, counted as DuckDB counts rows."""
        width, spaces = len(self.names), []
        needed = max((position + 1 for position, name in enumerate(self.names) if name.strip()), default=1)
        records = (r for r in self._body(strict=True) if r[1])
        for index, (line, cells) in enumerate(records):
            if not self._is_row(cells):
                spaces.append(index)
            elif _has_text(cells[width:]) or (len(cells) < needed and _has_text(cells)):
                cause = f"A cell that holds {self.separator!r} must be in quotes." if len(cells) > width else ""
                raise InputError(
                    f"{self.file}, line {line}: the header has {width} fields, but this row has {len(cells)}: "
                    f"{self.separator.join(cells)[:80]!r}. {cause}".rstrip()
                )
        return spaces
