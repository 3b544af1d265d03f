"""Files and Dask frames as pieces. A source has members (its files, or partitions), and a member has pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from emdsl.data.database import FileTable
from emdsl.data.sets import FileSet, open_member
from emdsl.runtime.dataset.tables import FileHints, FrameTable, Table
from emdsl.scale.budget import Budget

Piece = Callable[[], Table]


def _describe_file_row(paths: Sequence[tuple[str, str]], hints: FileHints, member: int, row: int) -> str:
    path, title = paths[member]
    table = open_member(path, hints)
    table.title = title
    return table.describe_row(row)


class FileSource:
    def __init__(self, table: FileTable | FileSet, hints: FileHints) -> None:
        self.members = table.members if isinstance(table, FileSet) else lambda: iter([table])
        self._hints = hints

    @cached_property
    def _survey(self) -> list[tuple[str, str, int]]:
        return [(str(each.file.absolute()), each.title, each.estimated_rows()) for each in self.members()]

    def estimated_rows(self) -> int:
        return sum(rows for _, _, rows in self._survey)

    def expected_parts(self, budget: Budget) -> float:
        return self.estimated_rows() / budget.part_rows

    def head(self, rows: int, budget: Budget) -> Table:
        return next(next(self.members()).pieces(rows, budget.piece_bytes))()

    def describer(self) -> Callable[[int, int], str]:
        """Names a row of a member, in any process."""
        return partial(_describe_file_row, [(path, title) for path, title, _ in self._survey], self._hints)

    def pieces(self, budget: Budget, store: Any) -> Iterator[tuple[int, str, Any]]:
        """For each piece: its member's number and title, and the piece or a handle to it."""
        rows = max(1, min(budget.piece_rows, math.ceil(self.estimated_rows() / store.slots)))
        for number, member in enumerate(self.members()):
            yield from ((number, member.title, piece) for piece in member.pieces(rows, budget.piece_bytes))


def _describe_partition_row(partition: int, row: int) -> str:
    return f"row {row} of partition {partition} (counting from 0)"


def _frame_piece(partition: Any) -> Piece:
    return partial(FrameTable, partition)


def _computed(partition: Any) -> Table:
    return FrameTable(partition.compute())


@dataclass
class FrameSource:
    frame: Any  # with only the columns that are wanted

    def estimated_rows(self) -> int:
        return len(self.frame)

    def expected_parts(self, budget: Budget) -> float:
        return self.frame.npartitions

    def head(self, rows: int, budget: Budget) -> Table:
        return FrameTable(self.frame.partitions[0].compute().head(rows))

    def describer(self) -> Callable[[int, int], str]:
        return _describe_partition_row

    def pieces(self, budget: Budget, store: Any) -> Iterator[tuple[int, str, Any]]:
        partitions = self.frame.to_delayed()
        if hasattr(store, "client"):
            pieces = [store.hold(_frame_piece, [future]) for future in store.client.compute(list(partitions))]
        else:
            pieces = [partial(_computed, partition) for partition in partitions]
        return ((number, f"partition {number}", piece) for number, piece in enumerate(pieces))


Source = FileSource | FrameSource
