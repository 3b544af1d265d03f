"""The columns of a design, in the order and with the contrasts of R's `model.matrix`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.formulas import FormulaTree, predictors_of
from emdsl.runtime.base.spec import Array, Column, LabelText
from emdsl.runtime.dataset.cells import Levels
from emdsl.runtime.dataset.design.bases import polynomial_columns, spline_columns
from emdsl.runtime.dataset.design.predictors import Predictors
from emdsl.runtime.dataset.dimensions import coding_key

_BASES = {"poly": polynomial_columns, "spline": spline_columns}

Codings = Mapping[str, Sequence[Any]]


def _own_columns(label: str, tree: FormulaTree, coding: Sequence[Any]) -> list[str]:
    names = range(1, tree[2] + 1) if tree[0] in _BASES else coding
    return [f"{label}[{name}]" for name in names] or [label]


def _own_lines(predictors: Predictors, label: str, tree: FormulaTree, coding: Sequence[Any]) -> Any:
    if tree[0] in _BASES:
        return _BASES[tree[0]](predictors.numbers(label, tree[1]), coding)
    if coding:
        return predictors.indicators(label, tree[1] if tree[0] == "factor" else tree, coding)
    return [predictors.numbers(label, tree)]


def _products(column: Column, codings: Codings) -> Iterator[tuple[tuple[str, int, str], ...]]:
    """For each column of the design, what it multiplies: a predictor, which of its columns, and that one's name.

    A factor loses its reference where the rest of its term is empty, or lies within an earlier term. With no
    intercept, the first factor that would lose it keeps it.
    """
    earlier: list[set[str]] = [set()]
    owed = () not in column.formula
    for term in column.formula:
        labels, choices = {label for label, _ in term}, []
        for label, tree in term:
            coding = codings[coding_key(column.name, label)]
            contrasted = bool(coding) and tree[0] not in _BASES and any(labels - {label} <= each for each in earlier)
            if contrasted and owed:
                contrasted = owed = False
            choices.append([(label, *each) for each in enumerate(_own_columns(label, tree, coding))][contrasted:])
        earlier.append(labels)
        yield from (factors[::-1] for factors in product(*choices[::-1]))  # the first varies fastest


def design_labels(column: Column, codings: Codings) -> list[LabelText]:
    labels: dict[LabelText, None] = {}
    for factors in _products(column, codings):
        label = ":".join(name for _, _, name in factors) or "Intercept"
        if label in labels:
            raise InputError(f"two columns of {column.name} would be called {label!r}. Rename one in the data.")
        labels[label] = None
    return list(labels)


def likely_width(column: Column, sample: Predictors, declared: Mapping[str, Levels | None]) -> int:
    """The number of columns, near enough to plan memory by."""
    widths = {}
    for label, tree in predictors_of(column.formula).items():
        inner = tree[1] if tree[0] == "factor" else tree
        is_factor = tree[0] == "factor" or tree[0] == "column" and (declared[tree[1]] or sample.holds_words(tree[1]))
        found = sample.found_levels(label, inner) if is_factor and inner[0] == "column" else ()
        widths[label] = tree[2] if tree[0] in _BASES else max(len(found) - 1, 1)
    return sum(math.prod(widths[label] for label, _ in term) for term in column.formula)


def design_lines(column: Column, predictors: Predictors, codings: Codings) -> Array:
    """[columns, rows], with 0 in the rows that are not complete."""
    own = {
        label: _own_lines(predictors, label, tree, codings[coding_key(column.name, label)])
        for label, tree in predictors_of(column.formula).items()
    }
    products = list(_products(column, codings))
    lines = np.empty((len(products), predictors.rows))
    for line, factors in zip(lines, products):
        line[:] = reduce(np.multiply, [own[label][at] for label, at, _ in factors] or [1.0])
    lines[:, ~predictors.complete] = 0.0
    return lines
