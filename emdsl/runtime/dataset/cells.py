"""Cells as numbers or as labels, whatever their type in the user's data."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from emdsl.runtime.base.grouping import hash_rows, number_keys
from emdsl.runtime.base.spec import Array, LabelText

EMPTY_SPELLINGS = ("", "NA", "NaN", "nan")
_NUMBER_SPELLING = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?|[+-]?inf(inity)?", re.ASCII | re.IGNORECASE)
_TRUTH_SPELLINGS = {"TRUE": 1, "True": 1, "true": 1, "FALSE": 0, "False": 0, "false": 0}
_LONGEST_NUMBER_SPELLING = 400


@dataclass
class CodedCells:
    """Cells as positions in a list of values, each of which occurs. None is an empty cell."""

    codes: Array
    values: list[Any]


def tidy_cell(value: Any) -> LabelText | None:
    """A number (an int where whole), text without outer spaces, or None for an empty cell."""
    if isinstance(value, str):
        text = str(value).strip().strip("\0")
        return text if text.isascii() else unicodedata.normalize("NFC", text)
    if isinstance(value, int | np.integer | np.bool_) and not isinstance(value, np.timedelta64):
        return int(value)
    if isinstance(value, Number) and not isinstance(value, complex | np.complexfloating | np.timedelta64):
        number = float(str(value) if isinstance(value, np.float32) else value)  # type: ignore[arg-type]
        return None if number != number else int(number) if number.is_integer() else number
    if isinstance(value, bytes):
        return tidy_cell(value.decode(errors="backslashreplace"))
    return None if value is None or str(value) in ("<NA>", "NaT", "--") else str(value)


def label_key(label: LabelText) -> LabelText:
    """The number that a label spells, or else its text: 1, 1.0, "1" and "true" have one key."""
    if not isinstance(label, str):
        return label
    if len(label) > _LONGEST_NUMBER_SPELLING or not _NUMBER_SPELLING.fullmatch(label):
        return _TRUTH_SPELLINGS.get(label, label)
    if label.lstrip("+-").isdigit():
        return int(label)
    number = float(label)
    return int(number) if number.is_integer() else number


def missing_codes(missing: Any) -> frozenset[LabelText]:
    """The keys of the codes in `missing`, which is None, one code or several."""
    codes = missing if isinstance(missing, Iterable) and not isinstance(missing, str) else [missing]
    return frozenset(label_key(code) for code in map(tidy_cell, codes) if code is not None)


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
        return CodedCells(codes.reshape(cells.shape), [str(value) for value in flat[example]])
    items = flat.tolist()
    try:
        position = {value: code for code, value in enumerate(dict.fromkeys(items))}
    except TypeError:  # a cell holds a list or the like, and is reported as text where a number is needed
        return code_cells(np.array([str(item) for item in items]).reshape(cells.shape))
    codes = np.fromiter(map(position.__getitem__, items), np.intp, len(items))
    return CodedCells(codes.reshape(cells.shape), list(position))


def take_cells(cells: Array | CodedCells, rows: Array | slice | None) -> Array | CodedCells:
    """Some elements of the last axis; all for None."""
    if rows is None:
        return cells
    return (
        drop_unused_values(cells.codes[..., rows], cells.values) if isinstance(cells, CodedCells) else cells[..., rows]
    )


def cells_as_labels(cells: Array | CodedCells, missing: frozenset[LabelText], declared: Sequence[Any]) -> CodedCells:
    """Tidy values, which may repeat, with None for every form of an empty cell."""
    coded = code_cells(cells)
    if not missing and set(map(type, coded.values)) <= {int}:
        return coded
    empty = {"", *(text for text in EMPTY_SPELLINGS if text not in declared)}
    values = [
        None if value is None or value in empty or (missing and label_key(value) in missing) else value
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
    labels = cells_as_labels(cells, missing, ())
    keys = [np.nan if value is None else label_key(value) for value in labels.values]
    is_text = np.array([isinstance(key, str) for key in keys], bool)
    numbers = np.array([np.nan if isinstance(key, str) else key for key in keys], float)[labels.codes]
    return numbers, (is_text[labels.codes], labels) if is_text.any() else None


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
