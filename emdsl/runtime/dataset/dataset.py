"""A user's data, bound to a model: checked, sorted by unit, and ready to be cut into blocks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Protocol

import numpy as np

from emdsl.runtime.base.grouping import even_slices, hash_rows, number_keys, pack_digits, stable_order
from emdsl.runtime.base.spec import GAPS, Array, Column, Givens, Spec
from emdsl.runtime.dataset.blocks import (
    Block,
    ancestor_of,
    count_units,
    cut_for_passes,
    rows_are_units,
    totals_by_owner,
    unit_of,
    weighted_moments,
)
from emdsl.runtime.dataset.cells import CodedCells
from emdsl.runtime.dataset.design.collinearity import are_well_conditioned
from emdsl.runtime.dataset.merging import equal_rows, merge_rows
from emdsl.runtime.dataset.sampling import content_order, sample_block
from emdsl.runtime.kernels.lineage import Lineage

_MOST_ONE_HOT_LABELS = 32
_MOST_PROFILE_BUCKETS = 256
_FEWEST_ROWS_OF_A_PATTERN = 128


class FitData(Protocol):
    """What may be asked of a fit's data, whether they are a `Dataset` or lie in parts on disk or on a cluster."""

    spec: Spec
    givens: Givens
    n: float
    unseen: float

    def in_memory(self) -> Dataset:
        """All of the data, or else the largest sample that memory allows."""

    def sample(self, units: int, rng: np.random.Generator, cut: bool = True) -> Dataset: ...

    def affordable(self, sizes: list[int]) -> list[int]: ...

    def merged(self) -> FitData: ...

    def distinct(self) -> tuple[FitData, Array | None]: ...

    def omits_rows(self) -> bool:
        """Whether some of the user's rows may be absent, as those of weight 0 are."""

    def scales(self) -> dict[str, tuple[Array, Array]]: ...

    def close(self) -> None: ...


@dataclass
class Dataset:
    spec: Spec
    givens: Givens
    whole: Block  # all the data; unlike those of `blocks`, its arrays may be strided, and `seen` boolean
    n: float  # the number of rows, or the sum of their weights
    gaps: dict[str, int] = field(default_factory=dict)  # empty observed cells, by column name; only counts above 0
    notes: list[str] = field(default_factory=list)  # warnings for the user
    bind: dict[str, list[str]] = field(default_factory=dict)  # the columns that each variable read
    # For a plate that was reordered: each element's place in the user's order (-1 for none), and how many places exist.
    places: dict[str, tuple[Array, int]] = field(default_factory=dict)
    unseen: float = 0.0  # the part of `n` that is rows in which nothing is seen
    # Where only inputs were read: the columns that their formulas name, which simulated data repeat.
    formula_cells: dict[str, Array | CodedCells] = field(default_factory=dict)
    # Inputs with empty cells that nothing seen needs: their dimensions, and those cells in the user's order.
    unknown_inputs: dict[str, tuple[tuple[str, ...], Array]] = field(default_factory=dict)
    factors: list[Array] = field(default_factory=list)  # by block, a fit's factorised q, from which E-steps may start
    # All the engines on a data set share one, and `replace` starts a new one.
    lineage: Lineage = field(default_factory=Lineage, init=False, repr=False, compare=False)
    # True of emdsl.scale's data sets, which lie on disk or on a cluster. They have no `whole`, and make their engines.
    in_parts: ClassVar[bool] = False

    def close(self) -> None:
        """Give up what is held outside this process's memory; here, nothing."""

    def in_memory(self) -> Dataset:
        return self

    @property
    def rows(self) -> int:
        """The rows held: those of weight 0 and dropped ones are not."""
        return self.whole.size[self.spec.plates[0]] if self.spec.plates else int(self.n)

    @property
    def width(self) -> int:
        """The cells of data for each row."""
        return sum(values.size for values in self.whole.data.values()) // max(self.rows, 1)

    @cached_property
    def units(self) -> int:
        return count_units(self.spec, self.whole)

    @cached_property
    def has_gaps(self) -> bool:
        """Whether any observation is empty, so that the general form is needed."""
        return not all(seen.all() for seen in self.whole.seen.values())

    @cached_property
    def row_inputs(self) -> list[str]:
        """The inputs that give each row some numbers."""
        inputs = [c for c in self.spec.columns if not (c.observed or c.labels or c.only_bound)]
        return [column.name for column in inputs if column.dims[:1] == self.spec.plates[:1] != ()]

    @cached_property
    def has_distinct_inputs(self) -> bool:
        """Whether a sample shows that no combination of `row_inputs` comes near to being constant."""
        tables = [self.whole.data[name].reshape(-1, self.rows) for name in self.row_inputs]
        return are_well_conditioned(tables, self.whole.weight)

    @property
    def is_plain_regression(self) -> bool:
        """Whether there is one maximum, and all inputs are designs whose columns are far from collinear."""
        spec = self.spec
        plain = spec.unimodal and all(column.observed or column.name in spec.designs for column in spec.columns)
        return bool(plain and spec.designs and not self.has_gaps and self.has_distinct_inputs)

    def blocks(self, rows_per_block: int, axes: Collection[str] = ()) -> list[Block]:
        return [cut_for_passes(self.spec, self.whole, origin) for origin in self.block_origins(rows_per_block, axes)]

    def block_origins(self, rows_per_block: int, axes: Collection[str] = ()) -> list[dict[str, slice | Array]]:
        """Runs of whole units, of about that many rows. One block where the model is not divisible.

        Where rows are units, each frequent pattern of gaps gets blocks of its own, and the rare ones share some.
        `axes` are those of the arrays that a pass will make.
        """
        spec, rows_per_block = self.spec, max(1, rows_per_block)
        if not spec.plates or not spec.divisible:
            return [{plate: slice(0, size) for plate, size in self.whole.size.items()}]
        if rows_are_units(spec):
            return [{spec.plates[0]: rows} for rows in self._row_runs(rows_per_block, axes)]
        return self._unit_runs(rows_per_block)

    def _row_runs(self, length: int, axes: Collection[str]) -> list[slice | Array]:
        masks = [pack_digits(seen != 0) for seen in self.whole.seen.values() if seen.shape[-1] > 1]
        if not masks:
            return list(even_slices(self.rows, length))
        patterns, _ = number_keys(hash_rows(masks, self.rows))
        frequent = np.bincount(patterns) >= max(_FEWEST_ROWS_OF_A_PATTERN, length // 8)
        kinds = (np.cumsum(frequent) * frequent)[patterns]
        parts = np.split(stable_order(kinds), np.cumsum(np.bincount(kinds))[:-1])
        parts[:1] = self._by_number_of_gaps(parts[0], axes)
        return [part[run] for part in parts for run in even_slices(len(part), length)]

    def _by_number_of_gaps(self, rows: Array, axes: Collection[str]) -> list[Array]:
        """Where a block's work grows with the most gaps that a vector has in it, rows with far more go apart."""
        names = [column.name for column in self.spec.columns if column.dims and GAPS + column.dims[-1] in axes]
        packed = [seen for name, seen in self.whole.seen.items() if name in names and seen.shape[-1] > 1]
        if not packed or len(rows) < _FEWEST_ROWS_OF_A_PATTERN:
            return [rows]
        gaps = np.concatenate([(seen[..., rows] == 0).sum(-2).reshape(-1, len(rows)) for seen in packed]).max(0)
        octave = np.ceil(np.log2(np.maximum(gaps, 1)))
        return [rows[octave == each] for each in np.unique(octave)]

    def _unit_runs(self, length: int) -> list[dict[str, slice | Array]]:
        owners = {plate: unit_of(self.spec, self.whole, plate) for plate in self.spec.plates}
        starts = [run.start for run in even_slices(self.rows, length)]
        cuts = np.array([0, *sorted(set(owners[self.spec.plates[0]][starts].tolist()))[1:], self.units])
        edges = {plate: np.searchsorted(owner, cuts).tolist() for plate, owner in owners.items()}
        return [{plate: slice(at[run], at[run + 1]) for plate, at in edges.items()} for run in range(len(cuts) - 1)]

    def restore(
        self, plate: str, arrays_by_block: Sequence[Array], blocks: Sequence[Block], fill: float = np.nan
    ) -> Array:
        """Join arrays that have the plate last into one that has it first, in the user's order of rows or labels.

        Rows that were left out (of weight 0, or dropped) hold `fill`. A last axis of length 1 broadcasts.
        """
        sample = np.asarray(arrays_by_block[0])
        shape = np.broadcast_shapes(*(np.shape(values)[:-1] for values in arrays_by_block))
        joined = np.empty((self.whole.size[plate], *shape), sample.dtype)
        for values, block in zip(arrays_by_block, blocks, strict=True):
            joined[block.origin[plate]] = np.moveaxis(np.atleast_1d(values), -1, 0)
        if plate not in self.places:
            return joined
        place, count = self.places[plate]
        placed = place >= 0
        complete = np.count_nonzero(placed) == count
        restored = np.empty((count + 1, *shape), joined.dtype if complete else np.result_type(joined, fill))
        if not complete:
            restored[...] = fill
        restored[place] = joined  # the spare last line takes the elements that have no place
        return restored[:count]

    def unit_totals(self, block: Block, plate: str, values: Array) -> Array:
        """Sum the last axis of `values`, which runs over a plate of the block, into the block's units."""
        values = np.broadcast_to(values, (*np.shape(values)[:-1], block.size[plate]))
        if rows_are_units(self.spec):
            return values
        return totals_by_owner(values, unit_of(self.spec, block, plate), count_units(self.spec, block))

    def sample(self, units: int, rng: np.random.Generator, cut: bool = True) -> Dataset:
        """About that many random units, with the same givens; itself if it has no more, or is not divisible.

        In a model with `sequence`, `units` counts steps, and with `cut` long ones give stretches as sequences.
        The choice follows the units' contents and not their order. The result is for fitting only.
        """
        if (
            not self.spec.plates
            or not self.spec.divisible
            or units >= (self.rows if self.spec.sequence else self.units)
        ):
            return self
        whole = sample_block(self.spec, self.whole, self._content_order, max(1, units), rng, cut)
        return replace(self, whole=whole, n=float(whole.weight.sum()), places={})

    def affordable(self, sizes: list[int]) -> list[int]:
        """The sizes of samples to use, given those that are wanted."""
        return sizes

    @cached_property
    def _content_order(self) -> Array:
        return content_order(self.spec, self.whole)

    def merged(self) -> Dataset:
        """Fewer, weighted rows with the same likelihood and the same `n`, or itself where that does not pay.

        Equal rows become one. Rows that differ only in `spec.quadratic_in` become a few with their count, mean and
        covariance. The result is for fitting only.
        """
        whole = merge_rows(self.spec, self.whole, self.has_gaps)
        return self if whole is self.whole else replace(self, whole=whole, places={})

    def distinct(self) -> tuple[Dataset, Array | None]:
        """One weighted row of each kind, and the kind of each row; or itself and None, where that does not pay."""
        merged = equal_rows(self.spec, self.whole)
        return (replace(self, whole=merged[0], places={}), merged[1]) if merged else (self, None)

    def omits_rows(self) -> bool:
        return bool(self.places)

    def scales(self, without: Collection[str] = ()) -> dict[str, tuple[Array, Array]]:
        """By variable that holds numbers: its weighted mean and standard deviation over its first dimension.

        Both have the variable's other dimensions. Empty cells are left out; a constant column has a spread of 0.
        """
        scales = {}
        for column in self.spec.columns:
            if column.labels is not None or column.name in without:
                continue
            if column.name in self.whole.data:
                values, weight = self.whole.data[column.name], _cell_weights(self.spec, self.whole, column)
            else:
                values, weight = np.moveaxis(np.atleast_1d(self.givens.data[column.name]), 0, -1), np.ones(1)
            scales[column.name] = weighted_moments(values, weight)
        return scales


def _cell_weights(spec: Spec, block: Block, column: Column) -> Array:
    weight = block.weight if column.dims[0] == spec.plates[0] else np.ones(1)
    seen = block.seen.get(column.name)
    return weight if seen is None or seen.all() else weight * seen


def _profile_columns(spec: Spec, block: Block, plate: str) -> list[Column]:
    """The observations on or under a plate; its inputs where all that is seen are bounds, which inputs hold."""
    inner = spec.plates[: spec.plates.index(plate) + 1]
    usable = [c for c in spec.columns if c.name in block.data and c.dims[0] in inner and c.labels not in spec.plates]
    return [column for column in usable if column.observed] or usable


def _profile_lines(column: Column, values: Array, weight: Array, pooled: bool) -> tuple[Array, Array]:
    """A variable as lines of numbers, with the weight of each cell."""
    count = values.shape[-1]
    weight = np.broadcast_to(weight, values.shape).reshape(-1, count)
    lines = values.reshape(-1, count)
    labels = int(lines.max()) + 1 if column.labels else 0
    if labels <= 2:
        known = np.isfinite(lines)
        return np.where(known, lines, 0.0), weight * known
    # Many labels share buckets: the means over a group still tell groups apart, and memory stays bounded.
    buckets = min(labels, _MOST_PROFILE_BUCKETS if pooled and count < 50_000 else _MOST_ONE_HOT_LABELS)
    one_hot = (lines % buckets)[:, None] == np.arange(buckets)[:, None]
    return one_hot.reshape(-1, count).astype(float), np.repeat(weight, buckets, axis=0)


def block_profile(spec: Spec, block: Block, plate: str) -> Array:
    """[features, elements]: a standardised summary of what is seen of each element of a plate, for seeding partitions.

    Labels are one-hot, a group has the means of its rows, and an empty cell sits at the mean, which is 0.
    """
    size, features = block.size[plate], []
    for column in _profile_columns(spec, block, plate):
        pooled = column.dims[0] != plate
        if not block.size[column.dims[0]]:
            continue
        lines, weight = _profile_lines(column, block.data[column.name], _cell_weights(spec, block, column), pooled)
        if pooled:
            owner = ancestor_of(spec, block, column.dims[0], plate)
            totals = totals_by_owner((lines - weighted_moments(lines, weight)[0][:, None]) * weight, owner, size)
            weight = totals_by_owner(weight, owner, size)
            lines = totals / np.where(weight > 0, weight, 1.0)
        mean, spread = weighted_moments(lines, weight)
        varies = spread > 0
        features.append((lines - mean[:, None])[varies] / spread[varies, None] * (weight[varies] > 0))
    return np.concatenate(features) if sum(map(len, features)) else np.zeros((1, size))
