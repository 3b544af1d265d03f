"""Small tables, as text for a terminal and as HTML for a notebook."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

MOST_LISTED_ROWS = 200


def printable(text: object) -> str:
    """Text that cannot move a terminal's cursor, whatever a label holds."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def cell_text(value: Any, digits: int = 6) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, tuple):
        return ", ".join(map(printable, value))
    return f"{value + 0.0:.{digits}g}" if isinstance(value, float) else printable(value)


def text_grid(rows: Sequence[Sequence[str]], labelled: int = 1) -> str:
    """Aligned columns: the first `labelled` to the left, and the others, which hold numbers, to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    aligned = (
        [(cell.ljust if at < labelled else cell.rjust)(width) for at, (cell, width) in enumerate(zip(row, widths))]
        for row in rows
    )
    return "\n".join("  ".join(cells).rstrip() for cells in aligned)


def html_text(text: str) -> str:
    from html import escape

    return escape(text).replace("$", "<span>$</span>")  # a notebook would read `$...$` as mathematics


def html_grid(rows: Sequence[Sequence[str]], labelled: int = 1) -> str:
    """A table whose first row is its heading."""

    def line(row: Sequence[str], tag: str) -> str:
        sides = ["left"] * labelled + ["right"] * len(row)
        cells = (f'<{tag} style="text-align:{side}">{html_text(cell)}</{tag}>' for cell, side in zip(row, sides))
        return f"<tr>{''.join(cells)}</tr>"

    inner = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{inner}</tbody></table>"


def element_title(name: str, labels: Sequence[Any]) -> str:
    return f"{name}[{', '.join(map(str, labels))}]" if labels else name


def data_frame(content: Any) -> Any:
    return import_module("pandas").DataFrame(content)


class Tabular:
    """A result that shows itself as its `table()`."""

    def table(self) -> Listing:
        raise NotImplementedError

    def to_frame(self) -> Any:
        """The table as a pandas frame."""
        return self.table().to_frame()

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


class Listing(list[dict[str, Any]]):
    """Rows as dictionaries, which print as a table."""

    def __init__(self, rows: Iterable[dict[str, Any]] = (), labelled: int = 1, digits: int = 6) -> None:
        super().__init__(rows)
        self.labelled, self.digits = labelled, digits

    def to_frame(self) -> Any:
        """As a pandas frame. A row's labels are joined into one text."""
        return data_frame(
            [{key: cell_text(x) if isinstance(x, tuple) else x for key, x in row.items()} for row in self]
        )

    def columns(self) -> list[tuple[str, Any]]:
        """Each heading with its array. Labels are joined into one text."""
        cells = {name: [row[name] for row in self] for name in (self[0] if self else ())}
        return [
            (name, np.array([cell_text(x) if isinstance(x, tuple) else x for x in own])) for name, own in cells.items()
        ]

    def cells(self, most: int = MOST_LISTED_ROWS) -> list[list[str]]:
        heading = list(map(printable, self[0])) if self else []
        shown = [[cell_text(value, self.digits) for value in row.values()] for row in self[:most]]
        if len(self) > len(shown):
            shown.append([f"({len(self) - len(shown)} more)", *[""] * (len(heading) - 1)])
        return [heading, *shown]

    def text(self, most: int = MOST_LISTED_ROWS) -> str:
        return text_grid(self.cells(most), self.labelled)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return html_grid(self.cells(), self.labelled)
