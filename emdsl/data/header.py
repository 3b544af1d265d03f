"""Find the header among the first rows of a file, by the names that the model asks for."""

from __future__ import annotations

from collections.abc import Sequence

from emdsl.runtime.dataset.spellings import spelled_number
from emdsl.runtime.dataset.tables import fold_name, match_pattern

HEAD_ROWS = 50


def header_merit(rows: Sequence[Sequence[str]], index: int, names: Sequence[str]) -> tuple[int, int, int]:
    """How well a row would do as the header: the names it holds, whether it spans the table, and its earliness."""
    cells = rows[index]
    folded = set(map(fold_name, cells))
    held = sum(fold_name(name) in folded or ("*" in name and bool(match_pattern(name, cells))) for name in names)
    widest = max(sum(bool(cell.strip()) for cell in row) for row in rows)
    filled = sum(bool(cell.strip()) for cell in cells)
    return held, filled >= max(widest - 1, min(widest, 2)), -index


def names_held(cells: Sequence[str], names: Sequence[str]) -> int:
    """How many of the cells are among the names, or match them."""
    return len({position for name in names for position in match_pattern(name, cells)})


def find_header(rows: Sequence[Sequence[str]], names: Sequence[str]) -> tuple[int, int]:
    """The header's index among the rows, and how many of the names it holds."""
    names = [name for name in names if spelled_number(name) is None]  # any row of data may hold a number
    best = (-1, 0, 0)
    for index in range(len(rows)):
        best = max(best, header_merit(rows, index, names))
        if best[:2] == (len(names), True):
            break
    return -best[2], best[0]


def header_notes(rows: Sequence[Sequence[str]], header: int) -> list[str]:
    """A warning where what stands above the header is as wide as the table, and so may be data."""
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows[: header + 1]]
    if header < 1 or max(widths[:-1]) < max(2, widths[-1]):
        return []
    return [f"left out the {header} row(s) above the header"]
