"""Read the pieces of a source, and arrange their rows in parts that hold whole units.

Where a unit has several rows, they are dealt into buckets by a hash of its label, and a bucket that is too large is
dealt again. Rows keep their order throughout, as the steps of a sequence must.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from emdsl.data.sets import Rows, join_rows, read_rows
from emdsl.runtime.base.grouping import even_slices, hash_rows, stable_order
from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.dataset.cells import CodedCells, cells_as_labels, show_cell, take_cells
from emdsl.runtime.dataset.spellings import label_key, loose_key, tidy_cell
from emdsl.scale.budget import Budget
from emdsl.scale.recipe import Recipe
from emdsl.scale.sources import Piece, Source
from emdsl.scale.stores import Handle, Store

_MOST_BUCKETS = 64  # of one deal, so that fragments stay large however much data there is
_SPARE_BUCKETS = 1.3
_ROW_BITS = 36  # a row's origin is its piece's number, followed by its place in the piece


def _label_word(key: LabelText) -> int:
    if isinstance(key, int) and abs(key) < 2**63:
        return key
    return int.from_bytes(blake2b(ascii(key).encode(), digest_size=8).digest(), "little", signed=True)


def label_words(labels: Sequence[LabelText | None], key: Callable[[LabelText], LabelText] = label_key) -> Array:
    """64 bits for each label, which are the same in any process."""
    return np.fromiter((_label_word("" if label is None else key(label)) for label in labels), np.int64, len(labels))


class Deal(NamedTuple):
    """What became of some rows."""

    sizes: list[int]  # of the fragments
    buckets: list[int]
    only_unit: list[int | None]  # for each fragment that is all of one unit, the word of its label
    largest: tuple[LabelText | None, int] = (None, 0)  # the label with the most rows, and how many


def _fragments(rows: Rows, picks: Iterable[Array | slice]) -> list[Rows]:
    cells: dict[int, Any] = {
        at: CodedCells(each.codes, np.array(each.values, object)) if isinstance(each, CodedCells) else each  # type: ignore[arg-type]
        for at, each in rows.cells.items()
    }
    blank = rows.blank
    return [
        Rows(
            {at: take_cells(cells[at], pick) for at in cells}, None if blank is None else blank[pick], rows.origin[pick]
        )
        for pick in picks
    ]


def _unit_words(cells: Array | CodedCells, origin: Array, missing: frozenset[LabelText]) -> Array:
    if isinstance(cells, np.ndarray) and cells.dtype.kind == "i" and not missing:
        return cells.astype(np.int64, copy=False)
    labels = cells_as_labels(cells, missing, ())
    empty = np.array([label is None for label in labels.values], bool)
    # Rows with no label belong together no more than any others.
    return np.where(empty[labels.codes], ~origin, label_words(labels.values, loose_key)[labels.codes])


def _deal(recipe: Recipe, rows: Rows, count: int, depth: int) -> tuple[list[Rows], Deal]:
    assert recipe.unit_column is not None
    cells = rows.cells[recipe.unit_column]
    words = _unit_words(cells, rows.origin, recipe.missing)
    bucket = (hash_rows([words, np.full(len(rows), depth)], len(rows)) % np.uint64(count)).astype(np.intp)
    runs = np.split(stable_order(bucket), np.cumsum(np.bincount(bucket))[:-1])
    picks = {number: run for number, run in enumerate(runs) if len(run)}
    only = [int(words[run[0]]) if (words[run] == words[run[0]]).all() else None for run in picks.values()]
    distinct, sizes = np.unique(words, return_counts=True)
    row = (words == distinct[sizes.argmax()]).argmax()
    label = cells.values[cells.codes[row]] if isinstance(cells, CodedCells) else cells[row]
    largest = tidy_cell(label), int(sizes.max())
    return _fragments(rows, picks.values()), Deal([len(run) for run in picks.values()], list(picks), only, largest)


def _deal_again(recipe: Recipe, fragments: list[Rows], count: int, depth: int) -> tuple[list[Rows], Deal]:
    return _deal(recipe, join_rows(fragments), count, depth)


def _read_piece(
    recipe: Recipe, piece: Piece, number: int, title: str, buckets: int, part_rows: int
) -> tuple[list[Rows], tuple[Deal, list[str]]]:
    table = piece()
    rows = read_rows(table, recipe.header, recipe.wanted, recipe.missing, title)
    if recipe.kept:  # read apart, since the model may take the same columns as numbers
        kept = read_rows(piece(), recipe.header, dict.fromkeys(recipe.kept, True), frozenset(), title)
        rows.cells |= {~at: kept.cells[position] for at, position in enumerate(recipe.kept)}
    rows.origin += number << _ROW_BITS
    if recipe.unit_column is not None and len(rows):
        fragments, deal = _deal(recipe, rows, buckets, 0)
    else:
        fragments = _fragments(rows, even_slices(len(rows), part_rows) if len(rows) else [])
        deal = Deal([len(each) for each in fragments], [0] * len(fragments), [None] * len(fragments))
    return fragments, (deal, table.notes)


@dataclass
class RowNames:
    """Names a row by its origin."""

    describe: Callable[[int, int], str]
    starts: list[tuple[int, int]] = field(default_factory=list)  # of each piece: its member, and its first row there

    def __call__(self, origin: int) -> str:
        member, start = self.starts[origin >> _ROW_BITS]
        return self.describe(member, start + (origin & ((1 << _ROW_BITS) - 1)))


class Run(NamedTuple):
    """Fragments that are taken together, in order."""

    fragments: list[Handle]
    rows: int
    only_unit: int | None = None


def _packed(runs: Iterable[Run], most: float) -> Iterator[Run]:
    """Neighbours joined, as far as they stay within `most` rows."""
    fragments: list[Handle] = []
    rows = 0
    for run in runs:
        if fragments and rows + run.rows > most:
            yield Run(fragments, rows)
            fragments, rows = [], 0
        fragments, rows = fragments + run.fragments, rows + run.rows
    if fragments:
        yield Run(fragments, rows)


class Arrangement:
    """`shared` is the store's handle to the recipe. `parts()` does the work, and fills in `names` and `notes`."""

    def __init__(self, recipe: Recipe, shared: Handle, source: Source, store: Store, budget: Budget) -> None:
        self._recipe, self._shared, self._source, self._store, self._budget = recipe, shared, source, store, budget
        self.names, self.notes = RowNames(source.describer()), list[str]()

    def parts(self) -> list[Run]:
        buckets = self._buckets(self._read())
        if self._recipe.unit_column is None:
            runs = [run for bucket in buckets for run in bucket]
        else:
            runs = list(self._whole_units(buckets, 1))
        share = math.ceil(sum(run.rows for run in runs) / self._store.slots)
        return list(_packed(runs, min(self._budget.part_rows, share)))

    def _bucket_count(self, parts: float) -> int:
        return min(max(math.ceil(_SPARE_BUCKETS * parts), 2 * self._store.slots), _MOST_BUCKETS)

    def _read(self) -> Iterator[tuple[list[Handle], Deal]]:
        budget, members, rows_read = self._budget, [], Counter[int]()
        buckets = self._bucket_count(self._source.expected_parts(budget))

        def jobs() -> Iterator[list[Any]]:
            for number, (member, title, piece) in enumerate(self._source.pieces(budget, self._store)):
                members.append(member)
                yield [self._shared, piece, number, title, buckets, budget.part_rows]

        for number, (fragments, (deal, notes)) in enumerate(self._store.make(_read_piece, jobs())):
            self.names.starts.append((members[number], rows_read[members[number]]))
            rows_read[members[number]] += sum(deal.sizes)
            self.notes += [note for note in notes if note not in self.notes]
            yield fragments, deal

    def _buckets(self, deals: Iterable[tuple[list[Handle], Deal]]) -> list[list[Run]]:
        """Refuses a unit as soon as it is seen to be too large."""
        buckets: dict[int, list[Run]] = {}
        seen = Counter[LabelText | None]()
        for fragments, deal in deals:
            label, rows = deal.largest
            seen[label] += rows
            self._check_unit(label, seen[label])
            for fragment, size, bucket, only in zip(fragments, deal.sizes, deal.buckets, deal.only_unit):
                buckets.setdefault(bucket, []).append(Run([fragment], size, only))
        return [buckets[number] for number in sorted(buckets)]

    def _check_unit(self, label: LabelText | None, rows: int) -> None:
        if rows > self._budget.unit_rows:
            spec = self._recipe.spec
            kind = "sequence" if spec.sequence and len(spec.plates) == 2 else "group"
            raise self._budget.too_large(f"the {kind} of {spec.plates[-1]} {show_cell(label)}", rows, "at least")

    def _whole_units(self, buckets: list[list[Run]], depth: int) -> Iterator[Run]:
        budget = self._budget
        while buckets:
            bucket = buckets.pop(0)  # so that its fragments are let go once they have been dealt again
            (whole,) = _packed(bucket, math.inf)
            single = len({run.only_unit for run in bucket}) == 1 and bucket[0].only_unit is not None
            if whole.rows <= (budget.unit_rows if single else budget.part_rows):
                yield whole
                continue
            count = self._bucket_count(whole.rows / budget.part_rows)
            jobs = [[self._shared, run.fragments, count, depth] for run in _packed(bucket, budget.piece_rows)]
            yield from self._whole_units(self._buckets(self._store.make(_deal_again, jobs)), depth + 1)
