"""The CSV of `predict` and `impute`, from data in memory or in parts."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from emdsl.cli.sheets import kept_columns
from emdsl.data.writing import NamedColumn, csv_bytes, encoded_lines, header_line, line_runs
from emdsl.runtime.analysis.evaluation import Evaluation
from emdsl.runtime.api.data_questions import LaterData
from emdsl.runtime.base.spec import Array, Predictable
from emdsl.runtime.dataset.cells import as_written

if TYPE_CHECKING:
    from emdsl.scale.parts import Part, Parts

FEWEST_LINES_IN_A_RUN = 64
LINES_WRITTEN_AT_ONCE = 20_000

KeyedLines = tuple[list[Any], list[str]]  # the keys rise, and give the lines' places in the whole
# From some data, their kept columns and a number for their random stream: the plate of the lines, and the columns.
Sheet = Callable[[Evaluation, Mapping[str, Array], int], tuple[str | None, list[NamedColumn]]]


def predictions(
    fitted: Any,
    path: str,
    sheet: Sheet,
    keep: Sequence[str],
    options: Mapping[str, Any],
    targets: Sequence[Predictable] = (),
) -> Iterator[bytes]:
    """Any fault comes before the first bytes. With `targets`, an absent column of observations is empty."""
    later = LaterData(fitted, {name: value for name, value in options.items() if name != "memory"})
    in_memory = later.new_groups or any(target.spans_units for target in targets)
    table = later.table(path) if in_memory or (targets and not later.cells) else None
    completed = later.headings.completed(table) if table and targets else table
    if completed and (in_memory or completed is not table):
        evaluation = later.evaluation(completed)
    else:
        evaluation = fitted.evaluate(path, every_row=True, in_parts=True, keep=keep, **options)
    dataset: Any = evaluation.dataset
    with closing(dataset):
        if dataset.in_parts:
            yield from _PartedSheet(evaluation, dataset.parts, sheet, keep).content(dataset.budget.part_rows)
        else:
            kept = kept_columns(path, options, keep, dataset.bind)
            yield from csv_bytes(sheet(evaluation, kept, 0)[1])


class _PartedSheet:
    """The same lines as in memory, made a part at a time. The parts are in this process's store."""

    def __init__(self, evaluation: Evaluation, parts: Parts, sheet: Sheet, keep: Sequence[str]) -> None:
        self._evaluation, self._parts, self._sheet, self._keep = evaluation, parts, sheet, keep
        self._rows = evaluation.spec.plates[0]
        self._plate, columns = self._asked(self._columns, parts.stored[0].handle)
        self._names = [name for name, _ in columns]

    def _asked(self, function: Any, handle: Any) -> Any:
        return next(self._parts.store.ask(function, [[handle]]))

    def _kept(self, part: Part) -> dict[str, Any]:
        return dict(zip(self._keep, map(as_written, part.kept)))

    def _columns(self, part: Part) -> tuple[Any, list[Any]]:
        dataset = part.dataset(self._evaluation.spec, self._parts.outline.givens)
        dataset.bind = self._parts.outline.bind
        return self._sheet(self._evaluation.of(dataset), self._kept(part), int(part.origin[0]))

    def _lines(self, part: Part) -> Iterator[list[str]]:
        if part.whole.size:
            return line_runs([values for _, values in self._columns(part)[1]])
        if self._plate != self._rows:
            return iter(())
        kept = list(self._kept(part).values())
        return line_runs(kept + [np.full(len(part.origin), np.nan)] * (len(self._names) - len(kept)))

    def _keyed_runs(self, part: Part, length: int) -> tuple[list[KeyedLines], None]:
        lines = list(chain.from_iterable(self._lines(part)))
        keys = [self._parts.kinds[self._plate].place(label) for label in part.labels.get(self._plate, [])]
        if self._plate == self._rows:
            order = np.argsort(part.origin, kind="stable")
            keys, lines = part.origin[order].tolist(), np.array(lines, object)[order].tolist()
        return [(keys[at : at + length], lines[at : at + length]) for at in range(0, len(lines), length)], None

    def _merged(self, most_lines: int) -> Iterable[list[str]]:
        """A unit's rows may lie anywhere in the source, so each part's lines are spilled, and then merged."""
        handles = self._parts.in_order
        length = max(FEWEST_LINES_IN_A_RUN, most_lines // len(handles))
        spilled = self._parts.store.make(self._keyed_runs, [[handle, length] for handle in handles])
        streams = [
            chain.from_iterable(self._asked(lambda run: zip(*run), each) for each in runs) for runs, _ in spilled
        ]
        lines = (line for _, line in heapq.merge(*streams))
        return iter(lambda: list(islice(lines, LINES_WRITTEN_AT_ONCE)), [])

    def content(self, most_lines: int) -> Iterator[bytes]:
        if len(self._evaluation.spec.plates) > 1:
            runs = self._merged(most_lines)
        else:
            runs = chain.from_iterable(self._asked(self._lines, handle) for handle in self._parts.in_order)
        return map(encoded_lines, chain([[header_line(self._names)]], runs))
