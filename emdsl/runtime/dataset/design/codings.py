"""What a design learns from all of the data, and a fit keeps: a factor's levels, a spline's knots, a recurrence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.formulas import FormulaTree, predictors_of
from emdsl.runtime.base.spec import LabelText
from emdsl.runtime.dataset.cells import Levels, show_some, suggest_close
from emdsl.runtime.dataset.design.bases import Learner, learn_knots, learn_polynomial
from emdsl.runtime.dataset.design.predictors import Predictors, is_condition, is_word
from emdsl.runtime.dataset.dimensions import (
    DimensionBook,
    coding_key,
    in_declared_order,
    label_positions,
    sorted_labels,
)

_FEWEST_NUMBERS_OF_A_MEASURE = 10  # with fewer, as in 0, 1, 2 and 3+, a column that also has text is a factor

Question = tuple[str, str, FormulaTree, Callable[..., Any], tuple[Any, ...]]  # design, label, tree, function, arguments
Survey = Callable[[list[Question]], Sequence[Sequence[Any]]]  # gives `answers` for each part of the data


def answers(designs: Mapping[str, Predictors], questions: Sequence[Question]) -> list[Any]:
    """What one part says; None where it has no complete row."""
    found: list[Any] = []
    for name, label, tree, function, arguments in questions:
        own = designs[name]
        if not own.complete.any():
            found.append(None)
        elif tree[0] in ("poly", "spline"):
            found.append(function(own.numbers(label, tree[1])[own.complete], own.weight[own.complete], *arguments))
        else:
            found.append(function(own, *arguments))
    return found


def _learn_levels(label: str, tree: FormulaTree, declared: Levels | None) -> Learner:
    """The reference comes first. A predictor that is a number has no levels."""
    inner, reference = (tree[1], tree[2:]) if tree[0] == "factor" else (tree, ())
    if tree[0] == "column" and declared is None:
        if not any((yield Predictors.holds_words, (tree[1],))):
            return []
    elif tree[0] not in ("column", "factor"):
        return [0, 1] if is_condition(tree) else []
    levels = sorted_labels([level for found in (yield Predictors.found_levels, (label, inner)) for level in found])
    levels = in_declared_order(levels, declared) or levels
    words = list(filter(is_word, levels))
    is_measure = len(levels) - len(words) >= max(_FEWEST_NUMBERS_OF_A_MEASURE, len(words))
    if tree[0] == "column" and declared is None and is_measure:
        raise InputError(
            f"column {label!r} holds numbers, but also {show_some(words)}. If that marks an empty cell, use "
            f"{option('missing')}. If the values are categories, write factor({label})."
        )
    if len(levels) < 2:
        raise InputError(f"the factor {label} needs two levels or more, and the data have only {show_some(levels)}.")
    for first in label_positions(reference, levels):
        if first < 0:
            close = suggest_close(reference[0], levels)
            raise InputError(f"{reference[0]!r} is not a level of {label}, which has {show_some(levels)}.{close}")
        levels.insert(0, levels.pop(first))
    return levels


def learn_codings(book: DimensionBook, declared: Mapping[str, Levels | None], survey: Survey) -> None:
    """Fill in the book's codings. `declared` is by column. All the predictors share each pass over the data."""
    learners: dict[tuple[str, str, FormulaTree], Learner] = {}
    for column in book.spec.columns:
        for label, tree in predictors_of(column.formula).items():
            if coding_key(column.name, label) in book.codings:
                continue
            if tree[0] in ("poly", "spline"):
                learner = (learn_polynomial if tree[0] == "poly" else learn_knots)(label, tree[2])
            else:
                inner = tree[1] if tree[0] == "factor" else tree
                learner = _learn_levels(label, tree, declared[inner[1]] if inner[0] == "column" else None)
            learners[column.name, label, tree] = learner
    replies: dict[tuple[str, str, FormulaTree], Any] = dict.fromkeys(learners)
    while replies:
        questions: list[Question] = []
        for key, reply in replies.items():
            if reply == []:
                raise InputError(f"no row has all of the columns that {key[0]} is made of.")
            try:
                questions.append((*key, *learners[key].send(reply)))
            except StopIteration as finished:
                coding: list[LabelText] = finished.value
                book.codings[coding_key(*key[:2])] = coding
        parts = survey(questions) if questions else []
        replies = {each[:3]: [part[at] for part in parts if part[at] is not None] for at, each in enumerate(questions)}
