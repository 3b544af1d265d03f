"""Columns as the lines of a CSV file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np

from emdsl.data.database import Database
from emdsl.runtime.base.grouping import even_slices, hash_rows, number_keys
from emdsl.runtime.base.spec import Array

NamedColumn = tuple[str, Array]

# A spreadsheet runs a cell that begins like a formula, unless it is a plain number.
FORMULA = re.compile(r"(?![+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)(\s*[=+\-@＝＋－＠]|[\t\r\n])")
NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # some spreadsheets also split at semicolons and tabs
CELLS_AT_ONCE = 750_000
# The shortest text that reads back as the same number. DuckDB makes it several times faster than Python.
NUMBER_TEXT = (
    "CASE WHEN {0} = trunc({0}) AND abs({0}) < 1e16 THEN {0}::BIGINT::VARCHAR ELSE coalesce({0}::VARCHAR, '') END"
)


def csv_bytes(columns: Iterable[NamedColumn]) -> Iterator[bytes]:
    names, arrays = zip(*columns)
    return map(encoded_lines, chain([[header_line(names)]], line_runs(arrays)))


def encoded_lines(lines: Sequence[str]) -> bytes:
    return "\n".join([*lines, ""]).encode()


def header_line(names: Sequence[str]) -> str:
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return ",".join(map(_text_cell, taken))


def line_runs(arrays: Sequence[Array]) -> Iterator[list[str]]:
    """A line for each row, some thousands at a time."""
    database = Database.shared()
    for run in even_slices(len(arrays[0]), max(1, CELLS_AT_ONCE // len(arrays))):
        pieces: list[list[str]] = []
        for numeric, group in groupby((values[run] for values in arrays), _holds_numbers):
            adjacent = list(group)
            pieces += [_number_cells(database, adjacent)] if numeric else map(_text_cells, adjacent)
        yield pieces[0] if len(pieces) == 1 else list(map(",".join, zip(*pieces, strict=True)))


def _holds_numbers(values: Array) -> bool:
    """Whole numbers count if a float holds them exactly."""
    return values.dtype.kind == "f" or values.dtype.kind == "i" and -(2**53) < values.min() <= values.max() < 2**53


def _number_cells(database: Database, arrays: Sequence[Array]) -> list[str]:
    """Of several columns, joined. Rows that repeat are spelled once."""
    arrays = [np.ascontiguousarray(values, float) for values in arrays]
    kinds, example = number_keys(hash_rows(arrays, len(arrays[0])))
    repeating = 2 * len(example) < len(kinds)
    columns = {f"c{at}": values[example] if repeating else values for at, values in enumerate(arrays)}
    with database.cursor() as cursor:
        cursor.register("numbers", columns)  # in which NaN is NULL
        query = f"SELECT concat_ws(',', {', '.join(map(NUMBER_TEXT.format, columns))}) AS line FROM numbers"
        lines = cursor.execute(query).fetchnumpy()["line"]
    return (lines[kinds] if repeating else lines).tolist()


def _text_cells(values: Array) -> list[str]:
    cells = values.tolist()
    written = {cell: _text_cell(cell) for cell in set(cells)}
    return list(map(written.__getitem__, cells))


def _text_cell(cell: Any) -> str:
    if type(cell) is int:
        return str(cell)
    text = "" if cell is None or cell != cell else str(cell)
    text = f"'{text}" if FORMULA.match(text) else text
    return '"{}"'.format(text.replace('"', '""')) if NEEDS_QUOTES.search(text) else text
