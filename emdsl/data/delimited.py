"""CSV and its kin. DuckDB reads every cell as text, so that no column's type rests on its first rows."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from emdsl.data.database import FileQueries, FileTable, UnreadableFile
from emdsl.data.excerpts import Excerpt, bytes_per_line, estimated_lines, excerpts
from emdsl.data.layout import Layout, Record
from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.grouping import look_up_keys
from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.dataset.cells import (
    CodedCells,
    code_cells,
    drop_unused_values,
    show_cell,
    take_cells,
)
from emdsl.runtime.dataset.rows import calls_itself_total, refuse_totals
from emdsl.runtime.dataset.spellings import EMPTY_SPELLINGS, spelled_number
from emdsl.runtime.dataset.tables import FileHints, Table

_TEXT = -1.25e308  # stands for a cell that is neither a number nor empty
_COMMA_NUMBER = r" *[+-]?\d*,\d+([eE][+-]?\d+)? *"
_THOUSANDS = r" *[+-]?[1-9]\d{0,2},\d{3} *"
_POINT_NUMBER = r" *[+-]?\d*\.\d+([eE][+-]?\d+)? *"
_HEAD_ROWS = 10_000
_FEW_LABELS = 16
_COPIED_BYTES = 1 << 22
_WHOLE_LABEL = re.compile(r"0|[1-9][0-9]{0,17}")


def _as_number(text: str) -> str:
    empty = f"list_contains($empty, trim(coalesce({text}, '')))"
    number = f"CASE WHEN NOT contains({text}, '_') THEN TRY_CAST({text} AS DOUBLE) END"  # DuckDB reads 2021_03
    return f"coalesce({number}, CASE WHEN {empty} THEN 'nan'::DOUBLE ELSE {_TEXT} END)"


def _as_hash(position: int) -> str:
    return f"hash(coalesce(c{position}, ''))"


def _as_known_label(position: int) -> str:
    return f"(coalesce(list_position($known{position}, coalesce(c{position}, '')), 0) - 1)::TINYINT"


def _as_whole_label(position: int) -> str:
    """-1 unless the number spells the cell exactly, as it does not 007."""
    number = f"TRY_CAST(c{position} AS BIGINT)"
    return f"CASE WHEN {number}::VARCHAR = c{position} THEN {number} ELSE -1 END"


def open_delimited(file: Path, hints: FileHints) -> DelimitedTable:
    return DelimitedTable(Layout(file, hints))


class DelimitedTable(FileTable):
    ends_file = True

    def __init__(self, layout: Layout) -> None:
        self.file, self.title = layout.file, layout.file.name
        self._layout, self._queries = layout, FileQueries(layout.file)
        self._copy: Path | None = None  # while it is read: the rows alone, unless the file itself will do
        super().__init__(self._layout.names)
        self.notes += self._layout.notes

    def _rows(self) -> Iterator[Record]:
        return self._layout.rows()

    def _record(self, row: int) -> Record:
        return next(islice(self._rows(), row, None), (0, []))

    def _body(self) -> Iterator[bytes] | None:
        return None if self._layout.is_plain else self._layout.body(_COPIED_BYTES)

    def describe_row(self, row: int) -> str:
        return f"row {row + 1} (line {self._record(row)[0]} of {self.title})"

    def locate(self, name: str, purpose: str, advice: str = "") -> int:
        if any(spelled_number(each.strip()) is not None for each in self.names):
            advice += f" If the file has no header, name its columns with {option('columns')}."
        return super().locate(name, purpose, advice)

    def estimated_rows(self) -> int:
        return estimated_lines(self.file)

    def pieces(self, rows: int, most_bytes: int) -> Iterator[Callable[[], Table]]:
        layout = copy(self._layout)
        layout.file = layout.file.absolute()
        size = min(most_bytes, int(rows * bytes_per_line(self.file)))
        for number, excerpt in enumerate(excerpts(layout, size)):
            whole = not number and excerpt.last
            yield partial(DelimitedTable, layout) if whole else partial(DelimitedPiece, layout, excerpt)

    @contextmanager
    def opened(self) -> Iterator[DelimitedTable]:
        """Queries need this. It removes any copy afterwards."""
        with TemporaryDirectory(prefix="emdsl-") as folder:
            self._copy, self._regular = None, Path(folder, "regular.csv")
            if body := self._body():
                self._copy = Path(folder, "rows.csv")
                with self._copy.open("wb") as stream:
                    stream.writelines(body)
            yield self

    def _query(self, select: str, head: bool = False, **parameters: Any) -> list[Any]:
        """DuckDB's lenient mode would lose cells in silence, so a file that it refuses is checked and written anew."""
        source = (
            "read_csv($path, auto_detect = false, header = false, skip = $skip, delim = $separator, quote = '\"', "
            "escape = '\"', columns = $columns, allow_quoted_nulls = false, hive_partitioning = false)"
        )
        source = f"(FROM {source} LIMIT {_HEAD_ROWS})" if head else source
        columns = {f"c{position}": "VARCHAR" for position in range(len(self.names))}
        layout = {"skip": 0 if self._copy else 1, "separator": self._layout.separator[0], "columns": columns}
        try:
            return self._queries.fetch(f"SELECT {select} FROM {source}", self._copy, **layout, **parameters)
        except UnreadableFile:
            if self._copy == self._regular:
                raise
        self._copy = self._regular
        self._layout.rewrite(self._rows(), self._regular)
        return self._query(select, head, **parameters)

    def _by_row(self, items: Sequence[str], **parameters: Any) -> list[Array]:
        select = ", ".join(f"{item} AS r{index}" for index, item in enumerate(items))
        used = set(re.findall(r"\$(\w+)", select))
        return self._query(select, **{name: value for name, value in parameters.items() if name in used})

    def _texts(self, position: int) -> CodedCells:
        return code_cells(self._by_row([f"coalesce(c{position}, '')"])[0])

    def _first_labels(self, positions: Sequence[int]) -> dict[int, list[str]]:
        """The distinct texts in the first rows."""
        select = ", ".join(f"coalesce(list(DISTINCT coalesce(c{at}, '')), []) AS r{at}" for at in positions)
        found = self._query(select, head=True) if positions else []
        return {at: sorted(texts[0]) for at, texts in zip(positions, found)}

    def _read_cells(self, wanted: Mapping[int, bool], empty: list[str]) -> dict[int, Any]:
        """Labels take one scan if they go on as they began: as the same few texts, or as plain whole numbers."""
        first = self._first_labels([at for at, labels in wanted.items() if labels])
        few = {at: texts for at, texts in first.items() if 0 < len(texts) <= _FEW_LABELS}
        whole = {at for at, texts in first.items() if at not in few and all(map(_WHOLE_LABEL.fullmatch, texts))}
        items = {at: _as_hash(at) if labels else _as_number(f"c{at}") for at, labels in wanted.items()}
        items |= {at: _as_whole_label(at) for at in whole} | {at: _as_known_label(at) for at in few}
        known = {f"known{at}": texts for at, texts in few.items()}
        cells: dict[int, Any] = dict(zip(items, self._by_row(list(items.values()), empty=empty, **known)))
        if surprising := [at for at in (*few, *whole) if (cells[at] < 0).any()]:
            cells |= zip(surprising, self._by_row([_as_hash(at) for at in surprising]))
        hashes = {at: cells[at] for at in first if at in surprising or not (at in few or at in whole)}
        for at in first.keys() - hashes.keys():
            cells[at] = drop_unused_values(cells[at].astype(np.intp), few[at]) if at in few else code_cells(cells[at])
        return cells | (self._labels(hashes) if hashes else {})

    def _labels(self, hashes: Mapping[int, Array]) -> dict[int, CodedCells]:
        """Columns of text from their hashes, so that Python meets each distinct text once."""
        cell = f"unnest([{', '.join(f'c{position}' for position in hashes)}])"
        texts, keys = self._query(f"DISTINCT coalesce({cell}, '') AS text, hash(text) AS key")
        order = np.argsort(keys)
        texts, keys = texts[order].tolist(), keys[order]
        if (keys[1:] == keys[:-1]).any():
            return {position: self._texts(position) for position in hashes}
        return {position: drop_unused_values(look_up_keys(keys, found), texts) for position, found in hashes.items()}

    def _has_decimal_commas(self, positions: Sequence[int]) -> bool:
        """Whether the columns of numbers write one half as 0,5. Refuses a file that can be read in two ways."""
        tests = (
            "regexp_full_match({0}, $comma)",
            "regexp_full_match({0}, $comma) AND NOT regexp_full_match({0}, $thousands)",
            "regexp_full_match({0}, $point)",
        )
        select = ", ".join(
            f"coalesce(min(c{position}) FILTER ({test.format(f'c{position}')}), '') AS r{position}_{index}"
            for index, test in enumerate(tests)
            for position in positions
        )
        found = self._query(select, comma=_COMMA_NUMBER, thousands=_THOUSANDS, point=_POINT_NUMBER)
        comma, decimal, point = (
            next(((position, text) for position, text in zip(positions, texts) if text), None)
            for texts in np.reshape(found, (len(tests), -1))
        )
        if comma is None:
            return False
        if point is not None:
            raise InputError(
                f"{self._place(*comma)} has a comma, but {self._place(*point)} has a point. "
                "Use one decimal mark throughout, and no separator of thousands."
            )
        if decimal is None and (self._layout.separator != ";" or len(self.names) == 1):
            raise InputError(
                f"{self._place(*comma)} may have a decimal comma or a separator of thousands. "
                "Write numbers with a decimal point, and no separator of thousands."
            )
        return True

    def _place(self, position: int, text: str) -> str:
        cells = self._texts(position)
        row = int(np.argmax(cells.codes == cells.values.index(text)))
        return f"{show_cell(text)} in {self.describe_row(row)}, column {self.names[position]!r},"

    def _begins_with_words(self, position: int, empty: Sequence[str]) -> bool:
        """Such a column is at once read as text, which saves a scan."""
        cells = {row[position].strip() for row in self._layout.first_rows if position < len(row)} - set(empty)
        return bool(cells) and all(spelled_number(re.sub("[.,]", "", cell)) is None for cell in cells)

    def read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Array | CodedCells]:
        with self.opened():
            return self._read(wanted, missing)

    def _read(self, wanted: Mapping[int, bool], missing: frozenset[LabelText]) -> dict[int, Array | CodedCells]:
        empty = [*EMPTY_SPELLINGS, *sorted(code for code in missing if isinstance(code, str))]
        wanted = {at: labels or self._begins_with_words(at, empty) for at, labels in wanted.items()}
        fetched = self._read_cells(wanted, empty)
        numeric = [position for position, labels in wanted.items() if not labels]
        unread = [position for position in numeric if (fetched[position] == _TEXT).any()]
        commas = bool(unread) and self._has_decimal_commas(numeric)
        if commas:
            items = [_as_number(f"replace(c{position}, ',', '.')") for position in unread]
            fetched |= zip(unread, self._by_row(items, empty=empty))
        cells: dict[int, Array | CodedCells] = dict(fetched)
        cells |= {position: self._texts(position) for position in unread if (fetched[position] == _TEXT).any()}
        for coded in cells.values() if commas else ():
            if isinstance(coded, CodedCells):
                coded.values = [v.replace(",", ".") if re.fullmatch(_COMMA_NUMBER, str(v)) else v for v in coded.values]
        cells = self._without_blank_end(cells)
        self._refuse_totals({at: values for at, values in cells.items() if isinstance(values, np.ndarray)})
        return cells

    def _refuse_totals(self, numbers: Mapping[int, Array]) -> None:
        refuse_totals(self, list(numbers.values()), lambda row: self._record(row)[1])

    def _without_blank_end(self, cells: dict[int, Array | CodedCells]) -> dict[int, Array | CodedCells]:
        suspect = np.ones(1, bool)
        for values in cells.values():
            if isinstance(values, CodedCells):
                suspect = (
                    suspect
                    & np.array([isinstance(v, str) and not v.strip() for v in values.values], bool)[values.codes]
                )
            else:
                suspect = suspect & np.isnan(values)
            if not suspect.any():
                return cells
        everything = ", ".join(f"c{position}" for position in range(len(self.names)))
        # In a file of one column, "" is a cell that was written to be empty.
        blank = self._by_row([f"trim(concat({everything})) = ''" if len(self.names) > 1 else "c0 IS NULL"])[0]
        end = len(blank) if not self.ends_file else 0 if blank.all() else len(blank) - int(blank[::-1].argmin())
        self.blank = blank[:end] if blank[:end].any() else None
        if end == len(blank):
            return cells
        self.notes.append(f"left out {len(blank) - end} empty row(s) at the end of {self._layout.file.name}")
        return {position: take_cells(values, slice(end)) for position, values in cells.items()}


@lru_cache(maxsize=8)
def _file_has_decimal_commas(file: Path, changed: int, hints: FileHints, positions: tuple[int, ...]) -> bool:
    with open_delimited(file, hints).opened() as whole:
        return whole._has_decimal_commas(positions)


class DelimitedPiece(DelimitedTable):
    """Some lines of a file. What can be judged only of the whole file is asked of that."""

    def __init__(self, whole: Layout, excerpt: Excerpt) -> None:
        self._excerpt, self.ends_file = excerpt, excerpt.last
        super().__init__(whole)

    def _body(self) -> Iterator[bytes]:
        yield self._excerpt.content()

    def _rows(self) -> Iterator[Record]:
        try:
            lines = io.StringIO(self._excerpt.content().decode(), newline="")
        except UnicodeError:
            raise self._layout.hints.undecodable(self.file) from None
        return self._layout.rows(lines, self._excerpt.first_line)

    def describe_row(self, row: int) -> str:
        return f"line {self._record(row)[0]} of {self.title}"

    def _has_decimal_commas(self, positions: Sequence[int]) -> bool:
        return _file_has_decimal_commas(self.file, self.file.stat().st_mtime_ns, self._layout.hints, tuple(positions))

    def _refuse_totals(self, numbers: Mapping[int, Array]) -> None:
        rows = min(map(len, numbers.values()), default=0)
        if self.ends_file and rows and calls_itself_total(last := self._record(rows - 1)[1]):
            cast = (f"TRY_CAST(replace(c{at}, ',', '.') AS DOUBLE)" for at in numbers)
            select = ", ".join(f"coalesce(sum(nullif({number}, 'nan'::DOUBLE)), 0)" for number in cast)
            with DelimitedTable(self._layout).opened() as whole:
                sums = whole._query(select)
            columns = [np.array([0, total[0] - own[-1], own[-1]]) for total, own in zip(sums, numbers.values())]
            refuse_totals(self, columns, lambda _: last, rows - 1)
