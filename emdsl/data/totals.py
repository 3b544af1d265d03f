"""A last row of totals, which would otherwise be fitted as data."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array
from emdsl.runtime.dataset.tables import Table


def calls_itself_total(cells: Sequence[str]) -> bool:
    return any(re.search(r"\b(totals?|sum)\b", cell.casefold()) for cell in cells)


def refuse_totals(
    table: Table, columns: Sequence[Array], cells_of: Callable[[int], Sequence[str]], last: int | None = None
) -> None:
    """Refuse a last row that calls itself a total, and is one in some column of numbers.

    `last` is its place in the table, where the columns only stand in for the table's.
    """
    with np.errstate(all="ignore"):
        if not any(len(v) > 2 and abs(np.nansum(v[:-1]) - v[-1]) < 1e-3 * abs(v[-1]) for v in columns):
            return
    last = len(columns[0]) - 1 if last is None else last
    if calls_itself_total(cells_of(last)):
        raise InputError(f"{table.describe_row(last)} holds the totals of the rows above it. Remove it.")
