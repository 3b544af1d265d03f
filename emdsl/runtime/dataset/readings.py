"""The cells of one variable, checked against its support and its labels."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn
from unicodedata import normalize

import numpy as np

from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.spec import Array, Column, LabelText
from emdsl.runtime.dataset.cells import (
    CodedCells,
    Levels,
    cells_as_labels,
    cells_as_numbers,
    show_cell,
    show_some,
    suggest_close,
)
from emdsl.runtime.dataset.dimensions import (
    DimensionBook,
    coding_key,
    describe_dim,
    in_declared_order,
    label_positions,
    sorted_labels,
    unordered_text,
)
from emdsl.runtime.dataset.spellings import label_key, loose_key, tidy_cell

_TINIEST = 5e-324
# For each support: the least and greatest values, whether they are whole, a harmless value, and its description.
_SUPPORT_RULES: dict[str, tuple[float, float, bool, float, str]] = {
    "real": (-np.inf, np.inf, False, 0.0, "a number"),
    "positive": (_TINIEST, np.inf, False, 1.0, "above 0"),
    "nonnegative": (0.0, np.inf, False, 1.0, "0 or more"),
    "unit": (0.0, 1.0, False, 0.5, "from 0 to 1"),
    "open_unit": (_TINIEST, 1 - 2.0**-53, False, 0.5, "strictly between 0 and 1"),
    "count": (0.0, np.inf, True, 0.0, "a whole number, 0 or more"),
    "binary": (0.0, 1.0, True, 0.0, "0 or 1"),
    "simplex": (_TINIEST, 1.0, False, 1.0, "a share above 0"),
}
LARGEST_MAGNITUDE = 1e150  # its square is still finite
_SIMPLEX_TOLERANCE = 0.011  # shares rounded to two or three places
_MOST_LABELS_COMPARED = 5000


@dataclass
class Reading:
    """A variable with its first dimension last. Labels are codes into `found` until `place_labels` has run."""

    column: Column
    names: list[str]  # the column of each line, or one name for a whole array
    describe_row: Callable[[int], str]
    by_rows: bool  # its last axis runs over the data's rows, whatever the variable's first dimension
    values: Array = field(default_factory=lambda: np.empty(0))
    empty: Array | None = None
    found: list[LabelText | None] = field(default_factory=list)
    moderate: bool = False  # every number is known to lie within `LARGEST_MAGNITUDE`

    def line_names(self) -> list[str]:
        shape = self.values.shape[:-1]
        if len(self.names) == np.prod(shape):
            return self.names
        return [f"{self.names[0]}[{', '.join(map(str, index))}]" for index in np.ndindex(shape)]

    def first_of(self, faulty: Array) -> tuple[str, tuple[int, ...]]:
        """The place of the first marked cell, in words and as an index."""
        lines = np.broadcast_to(faulty, self.values.shape).reshape(-1, self.values.shape[-1])
        row = int(lines.any(0).argmax())
        line = int(lines[:, row].argmax())
        index = (*map(int, np.unravel_index(line, self.values.shape[:-1])), row)
        return f"{self.describe_row(row)}, column {self.line_names()[line]!r}", index

    def refuse(self, faulty: Array, complaint: Callable[[tuple[int, ...]], str]) -> NoReturn:
        place, index = self.first_of(faulty)
        others = np.count_nonzero(faulty) - 1
        more = f" ({others} more cell{'s are' if others > 1 else ' is'} at fault.)" if others else ""
        raise InputError(f"{place}: {complaint(index)}{more}")


def _stack_lines(lines: Sequence[Array], shape: tuple[int, ...] | None) -> Array:
    if shape is None:
        return lines[0]
    return (lines[0] if len(lines) == 1 else np.stack(lines)).reshape(*shape, lines[0].shape[-1])


def _advice_on_text(text: str) -> str:
    if re.match(r"\d+[-/.]\d+[-/.]\d+|\d+[ -][^\W\d]{3,9}[ -]\d+", text):
        return "Dates count days if all of their column is written as 2021-03-31."
    return f"If it marks an empty cell, use {option('missing')}."


def read_numbers(
    reading: Reading, parts: Sequence[Array | CodedCells], shape: tuple[int, ...] | None, missing: frozenset[LabelText]
) -> None:
    parsed = [cells_as_numbers(part, missing) for part in parts]
    reading.values = _stack_lines([numbers for numbers, _ in parsed], shape)
    if any(text is not None for _, text in parsed):
        faulty = _stack_lines([np.zeros(n.shape, bool) if text is None else text[0] for n, text in parsed], shape)
        spelled = [n if text is None else np.array(text[1].values, object)[text[1].codes] for n, text in parsed]
        cells = _stack_lines(spelled, shape)
        reading.refuse(
            faulty,
            lambda at: f"{show_cell(cells[at])} is not a number. {_advice_on_text(str(cells[at]))}",
        )
    if reading.values.flags.forc:  # one pass clears a large table of empty and of huge cells alike
        flat = reading.values.ravel("K")
        reading.moderate = bool(np.vdot(flat, flat) <= LARGEST_MAGNITUDE**2)
    if not reading.moderate and reading.values.size and np.isnan(reading.values.min()):
        reading.empty = np.isnan(reading.values)


def read_labels(
    reading: Reading,
    parts: Sequence[Array | CodedCells],
    shape: tuple[int, ...] | None,
    missing: frozenset[LabelText],
    declared: Sequence[LabelText],
) -> None:
    coded = [cells_as_labels(part, missing, declared) for part in parts]
    if all(part.values == coded[0].values for part in coded[1:]):
        reading.found, lines = coded[0].values, [part.codes for part in coded]
    else:
        reading.found = list(dict.fromkeys(value for part in coded for value in part.values))
        code_of = {value: code for code, value in enumerate(reading.found)}
        lines = [np.array([code_of[value] for value in part.values], np.intp)[part.codes] for part in coded]
    reading.values = _stack_lines(lines, shape)
    if None in reading.found:
        reading.empty = np.array([value is None for value in reading.found])[reading.values]


def check_support(reading: Reading) -> None:
    column, values = reading.column, reading.values
    low, high, whole, _, wanted = _SUPPORT_RULES[column.support]
    if not values.size or reading.moderate and column.support == "real":
        return
    least, most = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    if not column.only_bound and max(-least, most) > LARGEST_MAGNITUDE:
        reading.refuse(
            np.abs(values) > LARGEST_MAGNITUDE,
            lambda at: f"{values[at]} is {'infinite' if np.isinf(values[at]) else 'too large: the limit is 1e150'}.",
        )
    if least < low or most > high or (whole and (np.floor(values) < values).any()):
        faulty = (values < low) | (values > high) | (whole & (np.floor(values) < values))
        reading.refuse(faulty, lambda at: f"{show_cell(values[at])} is not possible: {column.name} must be {wanted}.")
    if column.support == "simplex":
        axis = -2 if values.ndim > 1 else -1
        totals = values.sum(axis, keepdims=True)
        if (faulty := np.abs(totals - 1) > _SIMPLEX_TOLERANCE).any():
            sums = np.broadcast_to(totals, values.shape)
            reading.refuse(faulty, lambda at: f"the shares of {column.name} sum to {sums[at]:.6g}, not to 1.")
        reading.values = values / np.where(np.isnan(totals), 1.0, totals)


def learn_outcomes(
    book: DimensionBook, column: Column, values: Sequence[LabelText], source: str, declared: Levels | None
) -> None:
    """A Bernoulli reads 0 and 1, or yes and no. Other text needs an ordered categorical of two levels."""
    key, labels = coding_key(column.name, "order"), sorted_labels(values)
    if key in book.codings or -1 not in label_positions(labels, [0, 1]):
        return
    if declared and declared.ordered and len(declared.values) == 2 and in_declared_order(labels, declared):
        book.codings[key] = [label_key(tidy_cell(value) or 0) for value in declared.values]
    elif len(labels) == 2 and all(isinstance(loose_key(label), str) for label in labels):
        raise unordered_text(source, labels, column)


def place_labels(reading: Reading, book: DimensionBook) -> None:
    """Turn codes into positions among the labels of the variable's dimension."""
    dim = reading.column.labels or ""
    labels, found, codes = book.labels[dim], reading.found, reading.values
    outcomes = book.codings.get(coding_key(reading.column.name, "order"))
    if outcomes and (set(outcomes) & {0, 1} or set(found) - {0, 1, None}):  # simulated data hold 0 and 1
        labels = outcomes
    if found == labels[: len(found)]:
        return
    positions = np.array(label_positions(found, labels, book.holds_numbers(dim)), np.intp)
    unknown = (positions < 0) & np.array([value is not None for value in found], bool)

    def complaint(at: tuple[int, ...]) -> str:
        value = found[codes[at]]
        if dim in book.saved:
            known = f"is a new category of {describe_dim(dim)}: the fit knows only"
        elif dim.startswith("#"):
            known = f"is not possible: {reading.column.name} must be one of"
        else:
            known = f"is not a label of {describe_dim(dim)}, whose labels, from {book.source[dim]}, are"
        close = suggest_close(value, labels) if isinstance(value, str) else ""
        return f"{show_cell(value)} {known} {show_some(labels)}.{close}"

    if unknown.any():
        reading.refuse(unknown[codes], complaint)
    reading.values = np.maximum(positions, 0)[codes]


def spelling_notes(dim: str, labels: Sequence[LabelText]) -> list[str]:
    """A warning of two labels that may have been meant as one."""
    first: dict[LabelText, str] = {}
    for text in labels if len(labels) <= _MOST_LABELS_COMPARED else ():
        if isinstance(text, str) and len(text) > 2:
            other = first.setdefault(normalize("NFKC", text).casefold().rstrip("."), text)
            if other != text:
                return [f"{other!r} and {text!r} were read as different labels, in {describe_dim(dim)}"]
    return []


def filled_values(column: Column, values: Array, empty: Array | None) -> Array:
    """The values with something harmless in the empty cells."""
    if empty is None or column.only_bound and column.labels is None:
        return values
    if column.labels is not None:
        return np.where(empty, 0, values)
    _, _, whole, harmless, _ = _SUPPORT_RULES[column.support]
    if column.support == "simplex":
        return np.where(empty, 1 / values.shape[-2], values)
    if whole:
        return np.where(empty, harmless if column.observed else 1.0, values)
    count = np.count_nonzero(~empty, axis=-1, keepdims=True)
    mean = np.where(empty, 0.0, values).sum(-1, keepdims=True) / np.maximum(count, 1)
    return np.where(empty, np.where(count > 0, mean, harmless), values)
