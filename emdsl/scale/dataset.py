"""Data in parts, as `FitData`. Starts are tried on a sample that is in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Form, Givens, Spec
from emdsl.runtime.dataset.blocks import Block, rows_are_units
from emdsl.runtime.dataset.dataset import Dataset, FitData
from emdsl.runtime.dataset.merging import merge_rows
from emdsl.runtime.dataset.sampling import content_order, sample_block
from emdsl.scale.budget import Budget
from emdsl.scale.parts import Part, Parts, Stored
from emdsl.scale.passes import PartedEngine
from emdsl.scale.recipe import Recipe

_FEWEST_SAMPLED_STEPS = 200  # of one part


def join_blocks(spec: Spec, blocks: Sequence[Block]) -> Block:
    """One block with the units of several."""
    starts = {plate: np.cumsum([0, *(block.size[plate] for block in blocks)]) for plate in spec.plates}
    data, seen = {}, {}
    for column in spec.columns:
        if column.name not in blocks[0].data:
            continue
        arrays = [block.data[column.name] for block in blocks]
        if column.labels in starts:
            arrays = [array + start for array, start in zip(arrays, starts[column.labels])]
        data[column.name] = np.concatenate(arrays, axis=-1)
        if column.observed:
            masks = [np.broadcast_to(block.seen[column.name] != 0, each.shape) for block, each in zip(blocks, arrays)]
            mask = np.concatenate(masks, axis=-1)
            seen[column.name] = mask[..., :1].copy() if mask.all() else mask
    first = np.concatenate([block.first for block in blocks if block.first is not None]) if spec.sequence else None
    size = {plate: int(ends[-1]) for plate, ends in starts.items()}
    return Block(data, seen, size, np.concatenate([block.weight for block in blocks]), first)


def _sample_part(recipe: Recipe, givens: Givens, part: Part, size: int | None, number: int) -> Block:
    if size is None:
        return part.whole
    ranked = content_order(recipe.spec, part.whole)
    return sample_block(recipe.spec, part.whole, ranked, size, np.random.default_rng(number))


def _merge_part(recipe: Recipe, givens: Givens, part: Part, has_gaps: bool) -> tuple[list[Part], dict[str, int] | None]:
    whole = merge_rows(recipe.spec, part.whole, has_gaps)
    return ([], None) if whole is part.whole else ([Part(whole, part.n, {}, {}, np.zeros(0))], whole.size)


class PartedDataset:
    """`load` reads the data into a store. It is called again if the parts are needed after `close`."""

    in_parts = True
    is_plain_regression = False  # as far as is known

    def __init__(self, load: Callable[[], Parts], budget: Budget) -> None:
        self._load, self.budget = load, budget
        self._parts: Parts | None = load()
        outline, self.has_gaps, self.width = self._parts.outline, self._parts.has_gaps, self._parts.width
        self.spec, self.givens, self.n = outline.spec, outline.givens, outline.n
        self.gaps, self.notes, self.bind = outline.gaps, outline.notes, outline.bind
        self.unseen = outline.unseen
        self.rows, self.units = outline.rows, outline.whole.size[self.spec.plates[-1]]

    @property
    def parts(self) -> Parts:
        if self._parts is None:
            self._parts = parts = self._load()
            if (parts.outline.n, parts.outline.gaps, parts.outline.givens.labels) != (
                self.n,
                self.gaps,
                self.givens.labels,
            ):
                self.close()
                raise InputError("the data have changed since the fit")
        return self._parts

    def close(self) -> None:
        parts, self._parts = self._parts, None
        if parts is not None:
            parts.store.close()
            parts.stored.clear()
            parts.in_order.clear()

    def engine(self, form: Form, threads: int | None) -> PartedEngine:
        return PartedEngine(self, form, threads)

    def _gathered(self, sizes: Sequence[int | None]) -> Dataset:
        """That many units (or steps) of each part, where None is all of them."""
        parts = self.parts
        jobs = [[*job, size, number] for number, (job, size) in enumerate(zip(parts.jobs(), sizes)) if size != 0]
        whole = join_blocks(self.spec, list(parts.store.ask(_sample_part, jobs)))
        return replace(parts.outline, givens=self.givens, whole=whole, n=float(whole.weight.sum()))

    @property
    def _reservoir_size(self) -> int:
        total = self.rows if self.spec.sequence else self.units
        return max(1, total * min(self.budget.sample_rows, self.rows) // self.rows)

    @cached_property
    def reservoir(self) -> Dataset:
        """The largest sample, from which the others are drawn. Each part gives its share."""
        spec, stored = self.spec, self.parts.stored
        if self.rows <= self.budget.sample_rows:
            return self._gathered([None] * len(stored))
        plate, step = (spec.plates[0], _FEWEST_SAMPLED_STEPS) if spec.sequence else (spec.plates[-1], 1)
        reach = np.cumsum([0, *(each.n if rows_are_units(spec) else each.size[plate] for each in stored)])
        return self._gathered(
            (np.diff(np.round(reach / reach[-1] * self._reservoir_size / step)) * step).astype(int).tolist()
        )

    def in_memory(self) -> Dataset:
        return self.reservoir

    def affordable(self, sizes: list[int]) -> list[int]:
        """At least one, since starts need data in memory."""
        return [size for size in sizes if size <= self._reservoir_size] or [self._reservoir_size]

    def sample(self, units: int, rng: np.random.Generator, cut: bool = True) -> Dataset:
        return self.reservoir.sample(units, rng, cut)

    def scales(self) -> dict[str, tuple[Array, Array]]:
        return self.reservoir.scales()

    def distinct(self) -> tuple[FitData, None]:
        return self, None

    def omits_rows(self) -> bool:
        return True

    def merged(self) -> FitData:
        """Each part merged. Where that leaves few enough rows, they are brought into memory."""
        parts = self.parts
        jobs = parts.jobs(self.has_gaps)
        made = list(parts.store.make(_merge_part, jobs[:1]))
        if made[0][1] is None:
            return self
        made += parts.store.make(_merge_part, jobs[1:])
        stored = [
            each if size is None else Stored(handles[0], size, size[self.spec.plates[0]], each.n)
            for each, (handles, size) in zip(parts.stored, made)
        ]
        merged = copy(self)
        vars(merged).pop("reservoir", None)
        merged._parts, merged.rows = replace(parts, stored=stored), sum(each.rows for each in stored)
        if merged.rows > self.budget.sample_rows:
            return merged
        return replace(merged.reservoir, n=self.n).merged()
