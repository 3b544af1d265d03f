"""Cells as numbers or as labels, whatever their type in the user's data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from emdsl.runtime.base.grouping import hash_rows, number_keys
from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.dataset.spellings import (
    EMPTY_SPELLINGS,
    TRUTH_SPELLINGS,
    loose_key,
    spelled_days,
    spelled_number,
    tidy_cell,
)


@dataclass
class CodedCells:
    """Cells as positions in a list of values, each of which occurs. None is an empty cell."""

    codes: Array
    values: list[Any]


@dataclass(frozen=True)
class Levels:
    """The categories that a column's type declares. Only if they are `ordered` are they ranks."""

    values: Sequence[Any]
    ordered: bool


def drop_unused_values(codes: Array, values: Sequence[Any] | Array) -> CodedCells:
    used = np.bincount(codes.ravel("K"), minlength=len(values)) > 0
    kept = values[used].tolist() if isinstance(values, np.ndarray) else [v for v, use in zip(values, used) if use]
    return CodedCells(codes if used.all() else (np.cumsum(used) - 1)[codes], kept)


def _code_numbers(cells: Array) -> CodedCells:
    low, high = cells.min().item(), cells.max().item()
    if cells.dtype.kind == "f" and low != low:
        empty = np.isnan(cells)
        if empty.all():
            return CodedCells(np.zeros(cells.shape, np.intp), [None])
        coded = _code_numbers(np.where(empty, np.nanmin(cells), cells))
        return CodedCells(np.where(empty, len(coded.values), coded.codes), [*coded.values, None])
    if high - low <= max(1000, 4 * cells.size) and max(-low, high) < 2**53:
        whole = cells.astype(np.intp, copy=False)
        if cells.dtype.kind != "f" or (whole == cells).all():
            codes, span = whole - int(low) if low else whole, np.arange(int(low), int(high) + 1)
            return CodedCells(codes, span.tolist()) if len(span) <= 2 else drop_unused_values(codes, span)
    flat = cells.ravel()
    codes, example = number_keys(flat.astype(float) + 0.0 if flat.dtype.kind == "f" else flat.astype(np.int64))
    return CodedCells(codes.reshape(cells.shape), list(flat[example]) if flat.dtype == "f4" else flat[example].tolist())


def code_cells(cells: Array | CodedCells) -> CodedCells:
    """Factorise an array of any type and shape."""
    if isinstance(cells, CodedCells):
        return cells
    if not cells.size:
        return CodedCells(np.zeros(cells.shape, np.intp), [])
    if cells.dtype.kind in "biuf":
        return _code_numbers(cells)
    flat = cells.ravel()
    if flat.dtype.kind == "U":
        width = -(-flat.dtype.itemsize // 8)
        words = flat.astype(f"U{2 * width}", copy=False).view(np.uint64).reshape(len(flat), width)
        codes, example = number_keys(hash_rows([words.T], len(flat)))
        return CodedCells(codes.reshape(cells.shape), flat[example].tolist())
    if flat.dtype.kind in "mM":
        codes, example = number_keys(flat.view(np.int64))
        return CodedCells(codes.reshape(cells.shape), [tidy_cell(value) for value in flat[example]])
    items = flat.tolist()
    try:
        position = {value: code for code, value in enumerate(dict.fromkeys(items))}
    except TypeError:  # a cell holds a list or the like, and is reported as text where a number is needed
        return code_cells(np.array([str(item) for item in items]).reshape(cells.shape))
    codes = np.fromiter(map(position.__getitem__, items), np.intp, len(items))
    return CodedCells(codes.reshape(cells.shape), list(position))


def masked_cells(values: Array, empty: Array) -> Array | CodedCells:
    """Floats with NaN where those can hold the values exactly, and coded cells otherwise."""
    if not empty.any():
        return values
    if values.dtype.kind == "f" or values.dtype.kind in "iu" and (abs(values[~empty].astype(float)) < 2**53).all():
        return np.where(empty, np.nan, values)
    coded = code_cells(values[~empty])
    codes = np.full(values.shape, len(coded.values))
    codes[~empty] = coded.codes
    return CodedCells(codes, [*(map(bool, coded.values) if values.dtype.kind == "b" else coded.values), None])


def take_cells(cells: Array | CodedCells, rows: Array | slice | None) -> Array | CodedCells:
    """Some elements of the last axis; all for None."""
    if rows is None:
        return cells
    return (
        drop_unused_values(cells.codes[..., rows], cells.values) if isinstance(cells, CodedCells) else cells[..., rows]
    )


def as_written(cells: Array | CodedCells) -> Array:
    coded = code_cells(cells)
    return np.array(coded.values, dtype=object)[coded.codes]


def cells_as_labels(cells: Array | CodedCells, missing: frozenset[LabelText], declared: Sequence[Any]) -> CodedCells:
    """Tidy values, which may repeat, with None for every form of an empty cell."""
    coded = code_cells(cells)
    if not missing and set(map(type, coded.values)) <= {int}:
        return coded
    empty = {"", *(text for text in EMPTY_SPELLINGS if text not in declared)}
    values = [
        None if value is None or value in empty or (missing and loose_key(value) in missing) else value
        for value in map(tidy_cell, coded.values)
    ]
    return CodedCells(coded.codes, values)


def cells_as_numbers(
    cells: Array | CodedCells, missing: frozenset[LabelText]
) -> tuple[Array, tuple[Array, CodedCells] | None]:
    """Floats with NaN for empty cells, which may be the user's own array; and where and what any text is."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        numbers = cells.astype(float, copy=False)
        for code in missing:
            if (
                not isinstance(code, str)
                and (coded := cells == (code if cells.dtype.kind == "f" else float(code))).any()
            ):
                numbers = np.where(coded, np.nan, numbers)
        return numbers, None
    if isinstance(cells, np.ndarray) and cells.dtype.kind == "M" and not missing:
        return (cells - np.datetime64("1970-01-01")) / np.timedelta64(1, "D"), None
    labels = cells_as_labels(cells, missing, ())
    values = _as_numbers(labels.values)
    is_text = np.array([value is None for value in values], bool)
    return np.array(values, float)[labels.codes], (is_text[labels.codes], labels) if is_text.any() else None


def _as_numbers(labels: Sequence[LabelText | None]) -> list[float | None]:
    """NaN for an empty cell and None for text. A date is days among no other numbers; yes is 1 among only 0 and 1."""
    numbers = [np.nan if label is None else spelled_number(label) for label in labels]
    texts = {at: str(labels[at]) for at, number in enumerate(numbers) if number is None}
    others = {number for number in numbers if number is not None and number == number} if texts else set()
    for at, text in texts.items() if others <= {0, 1} else ():
        numbers[at] = TRUTH_SPELLINGS.get(text.lower(), None if others else spelled_days(text))
    return numbers


def show_cell(value: Any) -> str:
    """A value as a message quotes it."""
    text = repr(tidy_cell(value))
    return text if len(text) <= 60 else text[:57] + "..."


def show_some(values: Sequence[Any], most: int = 12) -> str:
    shown = ", ".join(map(show_cell, values[:most]))
    return shown if len(values) <= most else f"{shown} and {len(values) - most} more"


def suggest_close(word: object, choices: Iterable[object]) -> str:
    """A question that names the nearest choice, or nothing."""
    from difflib import get_close_matches

    by_fold = {str(choice).casefold(): choice for choice in choices}
    close = get_close_matches(str(word).casefold(), by_fold, 1, 0.7) if len(by_fold) < 20_000 else []
    return f" Did you mean {by_fold[close[0]]!r}?" if close else ""
