"""What one cell means: nothing, a number, a truth, a date or a label."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from numbers import Number
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import LabelText

EMPTY_SPELLINGS = ("", "NA", "NaN", "nan", ".", "N/A", "n/a", "#N/A", "NULL", "#NULL!")
TRUTH_SPELLINGS = {"yes": 1, "true": 1, "no": 0, "false": 0}  # in any case, where 0 or 1 is expected
_BOOLEANS = {"TRUE": 1, "True": 1, "true": 1, "FALSE": 0, "False": 0, "false": 0}  # as programs write them
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?|[+-]?inf(inity)?", re.ASCII | re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))(\.0+)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?)?", re.ASCII)
_LONGEST_NUMBER = 300  # characters, so that a float can hold it


def tidy_cell(value: Any) -> LabelText | None:
    """A number (an int where whole), text without outer spaces, or None for an empty cell."""
    if isinstance(value, str):
        text = str(value).strip().strip("\0")
        return text if text.isascii() else unicodedata.normalize("NFC", text)
    if isinstance(value, int | np.integer | np.bool_) and not isinstance(value, np.timedelta64):
        return int(value)
    if isinstance(value, Number) and not isinstance(value, complex | np.complexfloating | np.timedelta64):
        exact: Any = str(value) if isinstance(value, np.float32) else value
        number = float(exact)
        if not number.is_integer():
            return None if number != number else number
        return int(number if isinstance(exact, str) else exact)  # a Decimal keeps all of its digits
    if isinstance(value, bytes):
        return tidy_cell(value.decode(errors="backslashreplace"))
    if value is None or str(value) in ("<NA>", "NaT", "--"):
        return None
    return label_key(str(value)) if isinstance(value, date | np.datetime64) else str(value)


def _moment(text: str) -> datetime | None:
    """The time that an ISO date spells, in UTC where it has a zone."""
    if not _ISO_DATE.fullmatch(text):
        return None
    try:
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return None


def spelled_days(label: LabelText) -> float | None:
    """The days from 1970 to an ISO date."""
    moment = _moment(label) if isinstance(label, str) else None
    return None if moment is None else (moment - datetime(1970, 1, 1)) / timedelta(days=1)


def spelled_number(label: LabelText) -> int | float | None:
    """The number that a cell spells in any way: 007, 7.00 and 7e0 are all 7."""
    if not isinstance(label, str):
        return label
    if len(label) > _LONGEST_NUMBER or not _NUMBER.fullmatch(label):
        return None
    if label.lstrip("+-").isdigit():
        return int(label)
    number = float(label)
    return int(number) if number.is_integer() else number


def label_key(label: LabelText) -> LabelText:
    """What makes two cells one label.

    Text is a number only if it is that number's plain spelling, so 1, "1", "1.0" and "true" have one key, while "007"
    and "1.10" stay text. A date has one key however it is written.
    """
    if not isinstance(label, str) or len(label) > _LONGEST_NUMBER:
        return label
    if whole := _WHOLE_NUMBER.fullmatch(label):
        return int(whole[1])
    if (number := spelled_number(label)) is not None:
        return number if repr(float(number)) == label and "inf" not in label else label
    if moment := _moment(label):
        return moment.isoformat(" ").removesuffix(" 00:00:00")
    return _BOOLEANS.get(label, label)


def loose_key(label: LabelText) -> LabelText:
    """`label_key`, but with one key for every spelling of a number."""
    number = spelled_number(label)
    return label_key(label) if number is None else number


def missing_codes(missing: Any) -> frozenset[LabelText]:
    """The loose keys of the codes in `missing`, which is None, one code or several."""
    codes = missing if isinstance(missing, Iterable) and not isinstance(missing, str) else [missing]
    return frozenset(loose_key(code) for code in map(tidy_cell, codes) if code is not None)
