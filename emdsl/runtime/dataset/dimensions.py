"""The labels and sizes of a model's dimensions: from its text, the settings, a saved fit and the data."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.spec import Column, Dim, Givens, LabelText, Spec
from emdsl.runtime.dataset.cells import Levels, show_cell, show_some, suggest_close
from emdsl.runtime.dataset.spellings import TRUTH_SPELLINGS, label_key, loose_key, spelled_days, tidy_cell

ANY_SPELLING = "labels: any spelling"  # a coding: every spelling of a number was read as that number
_LARGEST_SET_SIZE = 100_000_000


def describe_dim(name: str) -> str:
    return (
        f"dimension {name}" if not name.startswith("#") else f"a list of {name[1:]}" if name[1:].isdigit() else name[1:]
    )


def coding_key(variable: str, part: str) -> str:
    """Where a fit keeps how a variable was made from its columns. No dimension can have such a name."""
    return f"{variable}: {part}"


class LabelKind(IntEnum):
    """That of some data is the greatest among their parts."""

    NUMBERS = 0
    NUMERALS = 1  # text such as 007 or 1.10, in the order of the numbers that it spells
    TEXT = 2  # in the order of code points

    @classmethod
    def of(cls, values: Sequence[LabelText]) -> LabelKind:
        others = [value for value in values if type(value) is not int]
        if any(isinstance(key, str) or abs(key) == math.inf for key in map(loose_key, others)):
            return cls.TEXT
        return cls.NUMERALS if any(isinstance(label_key(value), str) for value in others) else cls.NUMBERS

    def place(self, label: LabelText) -> Any:
        """The key by which labels are sorted."""
        return (loose_key(label), label) if self is LabelKind.NUMERALS else label


def sorted_labels(values: Sequence[LabelText], kind: LabelKind | None = None) -> list[LabelText]:
    """The distinct labels among some values, in order."""
    kind = LabelKind.of(values) if kind is None else kind
    if kind is LabelKind.NUMBERS:
        return sorted(set(values) if set(map(type, values)) <= {int} else set(map(loose_key, values)))
    keyed = {label_key(text): text for text in sorted(set(map(str, values)), reverse=True)}
    return sorted((key if isinstance(key, str) else text for key, text in keyed.items()), key=kind.place)


def label_positions(
    values: Sequence[LabelText | None], labels: Sequence[LabelText], as_numbers: bool = True
) -> list[int]:
    """Where each value is among the labels; -1 where it is not.

    Two texts match only if they are one label. A number matches any spelling of it, unless several labels are such.
    Without `as_numbers` a label that is a number only stands for its plain spelling, so the text 007 is not 7.
    """
    exact: dict[Any, int] = dict(zip(labels, range(len(labels))))
    found = [exact.get(value, -1) for value in values]
    if unmatched := [(at, value) for at, value in enumerate(values) if found[at] < 0 and value is not None]:
        tidy = [tidy_cell(label) or label for label in labels]
        keyed, loose = {label_key(label): position for position, label in enumerate(tidy)}, dict[LabelText, int]()
        for position, key in enumerate(map(loose_key, tidy)):
            loose[key] = -1 if key in loose else position
        truths = TRUTH_SPELLINGS if exact.keys() == {0, 1} else {}
        for at, value in unmatched:
            if isinstance(value, str):
                number = truths.get(value.lower(), loose_key(value) if as_numbers else None)
                found[at] = keyed.get(label_key(value), exact.get(number, -1))
            else:
                found[at] = exact.get(str(value), keyed.get(value, loose.get(value, -1)))
    return found


def in_declared_order(labels: Sequence[LabelText], declared: Levels | None) -> list[LabelText] | None:
    """None unless a column's type declares all of these labels."""
    listed = [label for label in map(tidy_cell, declared.values if declared else ()) if label is not None]
    positions = label_positions(labels, listed)
    return None if -1 in positions else [labels[at] for at in np.argsort(positions, kind="stable")]


def unordered_text(source: str, labels: Sequence[LabelText], variable: Column, dim: str = "#") -> InputError:
    level, listed = "Level" if dim.startswith("#") else dim, json.dumps(labels[:12], ensure_ascii=False)
    head = f"{variable.name}[{', '.join('ijkl'[: len(variable.dims)])}]"
    return InputError(
        f"{source} holds text, which has no order. List its values from lowest to highest (they are sorted here), "
        f"or pass an ordered categorical:\n    dim {level} = {listed}\n    observed {head} : {level} ~ ..."
    )


def _setting_number(name: str, value: Any) -> int | float:
    cell = tidy_cell(value)
    number = None if cell is None else loose_key(cell)
    if number is None or isinstance(number, str):
        raise InputError(f"{name} must be set to a number, not {value!r}.")
    return number


class DimensionBook:
    """What is known so far of each dimension, and on whose word."""

    def __init__(self, spec: Spec, settings: Mapping[str, Any], saved: Mapping[str, Sequence[Any]] | None) -> None:
        self.spec, self.later = spec, saved is not None
        self.dims = {dim.name: dim for dim in spec.dims}
        self.const = dict(spec.consts)
        self.labels: dict[str, list[LabelText]] = {d.name: list(d.labels) for d in spec.dims if d.labels is not None}
        self.source = dict.fromkeys(self.labels, "the model")
        self.size: dict[str, int] = {}  # of dimensions that have no labels yet
        self.saved: set[str] = set()
        self.codings = {key: list(coding) for key, coding in (saved or {}).items() if key not in self.dims}
        self.indexed = {dim for parameter in spec.parameters for dim in parameter.dims}
        renewable = {*spec.plates, *(column.dims[0] for column in spec.columns if column.dims)} - self.indexed
        for name, labels in (saved or {}).items():
            if name in self.dims and name not in renewable and (name not in self.labels or self.dims[name].settable):
                self.give(
                    name, [label.item() if isinstance(label, np.generic) else label for label in labels], "the fit"
                )
                self.saved.add(name)
        for name, value in settings.items():
            self._set(name, value)

    def _set(self, name: str, value: Any) -> None:
        if name in self.const:
            self.const[name] = float(_setting_number(name, value))
            return
        if name not in self.dims:
            choices = [*(dim.name for dim in self.spec.dims if dim.settable), *self.const]
            listed = f"It can set {', '.join(choices)}." if choices else "It has nothing to set."
            raise InputError(f"the model has no dim or const {name!r}.{suggest_close(name, choices)} {listed}")
        size = _setting_number(name, value)
        if not isinstance(size, int) or not 1 <= size <= _LARGEST_SET_SIZE:
            raise InputError(f"the size of {name} must be a whole number from 1 to {_LARGEST_SET_SIZE}, not {value!r}.")
        if name in self.labels and size == len(self.labels[name]):
            return
        if name in self.saved:
            raise InputError(f"{name} cannot be set to {size}: the fit has {name} = {len(self.labels[name])}.")
        if self.dims[name].labels is not None and not self.dims[name].settable:
            raise InputError(f"{name} cannot be set, as the model lists its labels. Only a `dim {name} = 3` can be.")
        if self.dims[name].settable:
            self.give(name, list(range(size)), option("set"))
        else:
            self.size[name], self.source[name] = size, option("set")

    def holds_numbers(self, dim: str) -> bool:
        """Whether the labels that are numbers stand for every spelling of them."""
        own = self.dims[dim]
        return bool(own.labels or own.numeric or own.ordered or own.mentioned) or ANY_SPELLING in self.codings

    def size_of(self, dim: str) -> int | None:
        return len(self.labels[dim]) if dim in self.labels else self.size.get(dim)

    def give(self, dim: str, labels: list[LabelText], source: str) -> None:
        if dim in self.size:
            self.measure(dim, len(labels), source)
        self.labels[dim], self.source[dim] = labels, source

    def measure(self, dim: str, size: int, source: str) -> None:
        """Record a size, which must agree with any that is known."""
        known = self.size_of(dim)
        if known is None:
            self.size[dim], self.source[dim] = size, source
        elif known != size:
            settable = dim in self.dims and self.dims[dim].settable and dim not in self.saved
            advice = f" Use {option('set', {dim: size})}." if settable else ""
            raise InputError(
                f"{describe_dim(dim)} has size {known} according to {self.source[dim]}, "
                f"but {size} according to {source}.{advice}"
            )

    def learn(self, dim: str, values: Sequence[LabelText], source: str, declared: Levels | None = None) -> None:
        """Take the labels of a dimension that has none from the values that its columns hold."""
        named = self.dims[dim].mentioned if self.later else ()  # later data may lack a label that the model names
        values, ordered = [*values, *named], self.dims[dim].ordered
        kind = LabelKind.of(values)
        as_numbers = kind is LabelKind.NUMERALS and (ordered or self.dims[dim].numeric)
        labels = sorted_labels(values, LabelKind.NUMBERS if as_numbers else kind)
        if ordered and declared and declared.ordered and (ranks := in_declared_order(labels, declared)):
            labels = ranks
        elif ordered and kind is LabelKind.TEXT and None in map(spelled_days, labels):
            raise unordered_text(source, labels, next(c for c in self.spec.columns if c.labels == dim), dim)
        size = self.size.get(dim, 0)
        if len(labels) < size and all(isinstance(label, int) and 0 <= label < size for label in labels):
            labels = list(range(size))
        if not labels:
            raise InputError(f"{describe_dim(dim)} has no labels, as every cell of {source} is empty.")
        self.give(dim, labels, f"the values in {source}")

    def _apply_size_rules(self) -> None:
        for _ in self.spec.size_rules:
            for dim, other, offset, reason in self.spec.size_rules:
                size, other_size = self.size_of(dim), self.size_of(other)
                if size is None and other_size is not None and other_size + offset > 0:
                    self.measure(dim, other_size + offset, reason)
                elif other_size is None and size is not None and size - offset > 0:
                    self.measure(other, size - offset, reason)
                elif (size, other_size) != (None, None) and (size or 0) != (other_size or 0) + offset:
                    sizes = (f"{describe_dim(name)} has size {self.size_of(name) or 0}" for name in (dim, other))
                    raise InputError(f"{' and '.join(sizes)}, which do not fit: {reason}")

    def _check_labels(self, dim: Dim) -> None:
        labels = self.labels[dim.name]
        for label, position in zip(dim.mentioned, label_positions(dim.mentioned, labels) if dim.mentioned else ()):
            if position < 0:
                raise InputError(
                    f"the model names the label {label!r} of {describe_dim(dim.name)}, whose labels, from "
                    f"{self.source[dim.name]}, are {show_some(labels)}.{suggest_close(label, labels)}"
                )
            labels[position] = label  # as the model spells it, so that generated code finds it
        if dim.numeric and (texts := [label for label in labels if isinstance(loose_key(label), str)]):
            raise InputError(
                f"the model does arithmetic on the labels of {describe_dim(dim.name)}, but {show_cell(texts[0])}, from "
                f"{self.source[dim.name]}, is not a number."
            )

    def givens(self, required: set[str]) -> Givens:
        """Close the book. Dimensions in `required` must have a size by now."""
        self._apply_size_rules()
        rows = self.spec.plates[0] if self.spec.plates else None
        for name, size in self.size.items():
            if name not in self.labels and (name != rows or name in self.indexed or self.dims[name].mentioned):
                self.labels[name] = list(range(size))
        for dim in self.spec.dims:
            if dim.name in self.labels:
                self._check_labels(dim)
            elif dim.name in required and dim.name not in self.size:
                raise InputError(
                    f"nothing gives the size of {describe_dim(dim.name)}. Declare it, as in `dim {dim.name} = 3`, "
                    f"or use {option('set', {dim.name: 3})}."
                )
        sizes = self.size | {name: len(labels) for name, labels in self.labels.items()}
        return Givens(self.labels, sizes, self.const, codings=self.codings)


def givens_for(
    spec: Spec, settings: Mapping[str, Any] | None = None, labels: Mapping[str, Sequence[Any]] | None = None
) -> Givens:
    """Givens without data. Settings may size what data would; a dimension that no parameter uses may be absent."""
    book = DimensionBook(spec, settings or {}, labels)
    for name, known in (labels or {}).items():
        if name in book.dims and book.size_of(name) is None and name not in spec.plates[:1]:
            book.give(name, list(known), "the fit")
    return book.givens(book.indexed)
