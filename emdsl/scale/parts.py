"""Bind each part with the labels of the whole, and add up what the parts say of the data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from emdsl.data.sets import Rows, join_rows
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Givens, LabelText, Spec
from emdsl.runtime.dataset.binding import Binding, design_notes
from emdsl.runtime.dataset.blocks import Block
from emdsl.runtime.dataset.cells import CodedCells, show_cell
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.dataset.design.codings import Question, answers, learn_codings
from emdsl.runtime.dataset.dimensions import LabelKind, sorted_labels
from emdsl.runtime.dataset.intake import NoRowsLeft, Omission, omission_notes
from emdsl.scale.arranging import Arrangement, RowNames, label_words
from emdsl.scale.budget import Budget
from emdsl.scale.recipe import Recipe
from emdsl.scale.sources import Source
from emdsl.scale.stores import Handle, Store


@dataclass
class Part:
    """A data set without its model and givens, which are stored once."""

    whole: Block
    n: float
    places: dict[str, tuple[Array, int]]
    labels: dict[str, list[LabelText]]  # of its own groups
    origin: Array  # of the rows as they were read
    kept: Sequence[Array | CodedCells] = ()  # the cells of `Recipe.kept` in those rows
    unknown_inputs: dict[str, tuple[tuple[str, ...], Array]] = field(default_factory=dict)

    def dataset(self, spec: Spec, givens: Givens) -> Dataset:
        givens = replace(givens, labels=givens.labels | self.labels)
        return Dataset(spec, givens, self.whole, self.n, places=self.places, unknown_inputs=self.unknown_inputs)

    def __sizeof__(self) -> int:
        """By which a cluster decides what to move and what to spill."""
        return sum(array.nbytes for array in (*self.whole.data.values(), self.whole.weight, self.origin))


@dataclass
class Stored:
    """A part in its store."""

    handle: Handle
    size: dict[str, int]  # of each plate
    rows: int
    n: float


@dataclass
class Parts:
    """All of the data, in a store. `recipe` and `shared_givens` are handles."""

    store: Store
    recipe: Handle
    shared_givens: Handle
    stored: list[Stored]
    in_order: list[Handle]  # also of the parts that have no rows left, and so no plates
    names: RowNames
    outline: Dataset  # the givens, totals and notes of the whole, with no rows
    has_gaps: bool
    width: int
    kinds: dict[str, LabelKind]  # of each group's labels, which gives their order

    def jobs(self, *more: Any) -> list[list[Any]]:
        return [[self.recipe, self.shared_givens, each.handle, *more] for each in self.stored]


@dataclass
class _Outline:
    """What a part tells of itself, as a Dataset would."""

    size: dict[str, int]
    n: float
    gaps: dict[str, int]
    notes: list[str]
    bind: dict[str, list[str]]
    has_gaps: bool
    width: int
    givens: Givens  # without its groups' labels
    words: dict[str, Array]  # of the labels of each inner group
    kinds: dict[str, LabelKind]  # of each group's labels
    unseen: float
    row_spaces: dict[str, Array]  # of the designs


def _read_part(recipe: Recipe, fragments: list[Rows], names: RowNames) -> tuple[Binding, Rows, bool]:
    """The last result says whether any rows are left."""
    rows = join_rows(fragments)
    binding = recipe.binding(rows, names)
    try:
        binding.read()
    except NoRowsLeft:
        return binding, rows, False
    return binding, rows, True


def _find_labels(recipe: Recipe, fragments: list[Rows], names: RowNames, variables: Sequence[str]) -> dict[str, Any]:
    binding, _, has_rows = _read_part(recipe, fragments, names)
    return {name: found for name, found in binding.labels_found().items() if name in variables} if has_rows else {}


def _answer(recipe: Recipe, fragments: list[Rows], names: RowNames, questions: Sequence[Question]) -> list[Any]:
    binding, _, has_rows = _read_part(recipe, fragments, names)
    return answers(binding.intake.designs, questions) if has_rows else [None] * len(questions)


@dataclass
class _Learned:
    """What only all of the data can tell."""

    labels: dict[str, tuple[list[LabelText], str]]  # by dimension, with their source
    codings: dict[str, list[LabelText]]


def _bind_part(
    recipe: Recipe, fragments: list[Rows], names: RowNames, learned: _Learned, kinds: Mapping[str, LabelKind]
) -> tuple[list[Part], tuple[list[Omission], _Outline | None]]:
    binding, rows, has_rows = _read_part(recipe, fragments, names)
    omissions = [each._replace(first=int(rows.origin[each.first])) for each in binding.intake.omissions]
    kept = [rows.cells[~at] for at in range(len(recipe.kept))]
    if not has_rows:
        return [Part(Block({}, {}, {}, np.zeros(0)), 0, {}, {}, rows.origin, kept)], (omissions, None)
    binding.book.codings |= learned.codings
    for dim, (labels, source) in learned.labels.items():
        binding.book.give(dim, list(labels), source)
    for plate, kind in kinds.items():
        held = [reading for reading in binding.readings.values() if reading.column.labels == plate]
        values = [value for reading in held for value in reading.found if value is not None]
        binding.book.give(plate, sorted_labels(values, kind), f"the values in column {held[0].names[0]!r}")
    data, plates = binding.assemble(), recipe.spec.plates
    own = {plate: data.givens.labels.pop(plate) for plate in plates[1:]}
    words = {plate: label_words(own[plate]) for plate in plates[1:-1]}
    kinds = {plate: kinds.get(plate) or LabelKind.of(labels) for plate, labels in own.items()}
    outline = _Outline(
        data.whole.size,
        data.n,
        data.gaps,
        data.notes,
        data.bind,
        data.has_gaps,
        data.width,
        data.givens,
        words,
        kinds,
        data.unseen,
        binding.row_spaces,
    )
    return [Part(data.whole, data.n, data.places, own, rows.origin, kept, data.unknown_inputs)], (omissions, outline)


def _label_with_word(part: Part, plate: str, word: int) -> list[LabelText]:
    return [part.labels[plate][at] for at in np.flatnonzero(label_words(part.labels[plate]) == word)]


def _check_nesting(spec: Spec, store: Store, stored: Sequence[Stored], outlines: Sequence[_Outline]) -> None:
    """An inner group that turns up in two parts lies under two units."""
    for plate, parent in zip(spec.plates[1:-1], spec.plates[2:]):
        words = np.sort(np.concatenate([outline.words[plate] for outline in outlines]))
        for word in words[1:][words[1:] == words[:-1]][:1].tolist():
            found = store.ask(_label_with_word, [[each.handle, plate, word] for each in stored])
            label = next(labels[0] for labels in found if labels)
            raise InputError(
                f"{spec.parents[plate]} must be constant within each {plate}, "
                f"but the rows of {show_cell(label)} do not all have one {parent}."
            )


def _learn(binding: Binding, store: Store, jobs: list[list[Any]]) -> tuple[_Learned, list[str]]:
    """`binding` has no rows. Also gives warnings."""
    book = binding.book
    dims = {column.labels for column in book.spec.columns if column.labels} - {*book.labels, *book.spec.plates}
    variables = tuple(
        source.column.name
        for source in binding.sources
        if source.column.labels in dims or source.column.labels == "#2" and binding.table.levels(source.positions[0])
    )
    values: dict[str, dict[LabelText, None]] = {}
    for found in store.ask(_find_labels, [[*job, variables] for job in jobs]) if variables else ():
        for name, labels in found.items():
            values.setdefault(name, {}).update(dict.fromkeys(labels))
    notes = binding.learn_labels({name: list(labels) for name, labels in values.items()})
    learn_codings(
        book,
        binding.formula_levels(),
        lambda questions: list(store.ask(_answer, [[*job, tuple(questions)] for job in jobs])),
    )
    return _Learned(
        {dim: (book.labels[dim], book.source[dim]) for dim in dims & book.labels.keys()}, book.codings
    ), notes


def _total_omissions(omissions: Sequence[Omission]) -> list[Omission]:
    totals: dict[str, Omission] = {}
    for each in sorted(omissions, key=lambda each: each.first):
        earlier = totals.get(each.reason, each._replace(rows=0))
        totals[each.reason] = earlier._replace(rows=earlier.rows + each.rows)
    return list(totals.values())


def _whole_outline(spec: Spec, outlines: Sequence[_Outline], notes: list[str]) -> Dataset:
    first, gaps = outlines[0], Counter[str]()
    for outline in outlines:
        gaps.update(outline.gaps)
        for name, value in outline.givens.data.items():
            if value != (other := first.givens.data[name]):
                raise InputError(f"{name} is a single value, but its column holds {other} and {value}.")
    size = {plate: sum(outline.size[plate] for outline in outlines) for plate in spec.plates}
    givens = replace(first.givens, size=first.givens.size | size)
    notes = notes + next((outline.notes for outline in outlines if outline.notes), [])
    n = sum(outline.n for outline in outlines)
    whole = Dataset(spec, givens, Block({}, {}, size, np.zeros(0)), n, dict(gaps), notes, first.bind)
    whole.unseen = sum(outline.unseen for outline in outlines)
    whole.notes += design_notes(whole, [outline.row_spaces for outline in outlines])
    return whole


def _bind_parts(
    spec: Spec, store: Store, jobs: list[list[Any]]
) -> tuple[list[Handle], list[Stored], list[_Outline], list[Omission]]:
    in_order, stored, outlines, omissions = [], [], list[_Outline](), []
    for handles, (left_out, own) in store.make(_bind_part, jobs):
        in_order += handles
        omissions += left_out
        if own is not None:
            stored.append(Stored(handles[0], own.size, own.size[spec.plates[0]], own.n))
            outlines.append(replace(own, givens=replace(own.givens, labels={})) if outlines else own)
    return in_order, stored, outlines, omissions


def load_parts(recipe: Recipe, source: Source, store: Store, budget: Budget) -> Parts:
    shared = store.share(recipe)
    arrangement = Arrangement(recipe, shared, source, store, budget)
    runs = arrangement.parts()
    if not runs:
        raise InputError("the data have no rows.")
    names = store.share(arrangement.names)
    jobs = [[shared, run.fragments, names] for run in runs]
    nothing = Rows({}, None, np.zeros(0))
    learned, notes = _learn(recipe.binding(nothing, arrangement.names), store, jobs)
    known = store.share(learned)
    in_order, stored, outlines, omissions = _bind_parts(recipe.spec, store, [[*job, known, {}] for job in jobs])
    kinds = {plate: max(each.kinds[plate] for each in outlines) for plate in recipe.spec.plates[1:] if outlines}
    if any(outline.kinds != kinds for outline in outlines):  # 7 is text where another part's label is a word
        jobs = [[*job, known, kinds] for job in jobs]
        in_order, stored, outlines, omissions = _bind_parts(recipe.spec, store, jobs)
    omissions = _total_omissions(omissions)
    if not outlines:
        reasons = [each.reason for each in omissions] or ["of weight 0"]
        raise InputError(f"no rows are left after leaving out those {' and those '.join(reasons)}.")
    _check_nesting(recipe.spec, store, stored, outlines)
    notes = [*arrangement.notes, *omission_notes(omissions, arrangement.names), *notes]
    outline = _whole_outline(recipe.spec, outlines, notes)
    has_gaps, width = any(each.has_gaps for each in outlines), outlines[0].width
    givens = store.share(outline.givens)
    return Parts(store, shared, givens, stored, in_order, arrangement.names, outline, has_gaps, width, kinds)
