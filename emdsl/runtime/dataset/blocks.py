"""A block of data, and how to cut one out of another."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from emdsl.runtime.base.spec import Array, Givens, Spec
from emdsl.runtime.base.threads import cached_ranges
from emdsl.runtime.kernels.chains.sequences import Sequences, interleaving, lane_length_for

_WIDEST_TRANSPOSED = 96  # columns; rows this long suit BLAS too, and a copy would take as long as many passes
_NARROWEST_READ_IN_PLACE = 6  # columns of a regression's design, whose passes are too few to repay any copy


@dataclass
class Block:
    """A run of whole units, laid out as spec.py describes. Its arrays may be read-only views."""

    data: dict[str, Array]
    seen: dict[str, Array]
    size: dict[str, int]
    weight: Array
    first: Array | None = None
    origin: dict[str, slice | Array] = field(default_factory=dict)  # its elements' places in the data set, by plate
    lane_length: int = 0  # if the rows are not in order of time, but in that of `interleaving`

    def in_frames(self, givens: Givens) -> Block:
        return replace(self, data={name: givens.moved(name, values) for name, values in self.data.items()})


def gather_last(values: Array, index: slice | Array) -> Array:
    """Elements of the last axis, contiguous along it; but a wide table stays as it lies, row by row."""
    if values.ndim == 2 and len(values) > _WIDEST_TRANSPOSED and values.strides[0] == values.itemsize:
        return np.ascontiguousarray(values.T[index]).T
    if values.ndim == 2 and values.T.flags.c_contiguous and not isinstance(index, slice):
        result = np.empty((len(values), len(index)), values.dtype)
        for run in cached_ranges(len(index), max(len(values), 1)):  # whole rows are fetched, and turned in the cache
            result[:, run] = values.T.take(index[run], 0).T
        return result
    if isinstance(index, slice) or not values.flags.c_contiguous:
        return np.ascontiguousarray(values[..., index])
    return values.take(index, axis=-1)


def _cut_column(spec: Spec, name: str, values: Array, index: slice | Array) -> Array:
    design = spec.unimodal and name in spec.designs and len(values) >= _NARROWEST_READ_IN_PLACE
    in_place = design and isinstance(index, slice) and values.itemsize in values.strides
    return values[:, index] if in_place else gather_last(values, index)


def _cut_seen(seen: Array, index: slice | Array) -> Array:
    if seen.shape[-1] > 1:
        seen = gather_last(seen, index)
        if (seen == seen[..., :1]).all():
            seen = seen[..., :1]
    return np.array(seen, dtype=float, order="C")


def _renumber(positions: Array, index: slice | Array, size: int) -> Array:
    if isinstance(index, slice):
        return positions - index.start if index.start else positions
    place = np.zeros(size, np.intp)
    place[index] = np.arange(len(index))
    return place[positions]


def cut_block(spec: Spec, whole: Block, origin: dict[str, slice | Array]) -> Block:
    """The given elements of each plate. The parent of each must be among them."""
    data, seen = {}, {}
    for column in spec.columns:
        if column.name not in whole.data:
            continue
        index = origin[column.dims[0]]
        data[column.name] = _cut_column(spec, column.name, whole.data[column.name], index)
        if column.labels in origin:
            data[column.name] = _renumber(data[column.name], origin[column.labels], whole.size[column.labels])
        if column.observed:
            seen[column.name] = _cut_seen(whole.seen[column.name], index)
    size = {
        plate: index.stop - index.start if isinstance(index, slice) else len(index) for plate, index in origin.items()
    }
    rows = origin[spec.plates[0]] if spec.plates else slice(None)
    first = None if whole.first is None else whole.first[rows]
    return Block(data, seen, size, gather_last(whole.weight, rows), first, origin)


def cut_for_passes(spec: Spec, whole: Block, origin: dict[str, slice | Array]) -> Block:
    """`cut_block`, with the rows of a long finite chain in the order in which its recursion visits them."""
    chains = [latent for latent in spec.latents if latent.chain]
    if whole.first is None or not spec.divisible or not chains or not all(latent.labels for latent in chains):
        return cut_block(spec, whole, origin)
    rows = origin[spec.plates[0]]
    assert isinstance(rows, slice)
    if length := lane_length_for(whole.first[rows]):
        origin = origin | {spec.plates[0]: rows.start + interleaving(rows.stop - rows.start, length)}
    return replace(cut_block(spec, whole, origin), lane_length=length)


def rows_are_units(spec: Spec) -> bool:
    return len(spec.plates) == 1 and not spec.sequence


def count_units(spec: Spec, block: Block) -> int:
    if len(spec.plates) == 1 and block.first is not None:
        return int(np.count_nonzero(block.first))
    return block.size[spec.plates[-1]] if spec.plates else 1


def ancestor_of(spec: Spec, block: Block, plate: str, ancestor: str) -> Array:
    """For each element of `plate`, the element of `ancestor` that it lies under."""
    steps = spec.plates[spec.plates.index(plate) : spec.plates.index(ancestor)]
    if not steps:
        return np.arange(block.size[plate])
    owner = block.data[spec.parents[plate]]
    for inner in steps[1:]:
        owner = block.data[spec.parents[inner]][owner]
    return owner


def unit_of(spec: Spec, block: Block, plate: str) -> Array:
    """The unit of each element of a plate."""
    if len(spec.plates) == 1 and block.first is not None:
        return Sequences(block.first, block.lane_length).numbers
    return ancestor_of(spec, block, plate, spec.plates[-1])


def totals_by_owner(values: Array, owner: Array, size: int) -> Array:
    """Sums over the last axis, one for each owner."""
    lines = values.reshape(int(np.prod(values.shape[:-1])), len(owner))
    return np.array([np.bincount(owner, line, size) for line in lines]).reshape(*values.shape[:-1], size)


def _run_moments(values: Array, weight: Array) -> tuple[Array, Array, Array]:
    """Total weight, mean and variance."""
    known = np.isfinite(values)
    if not known.all():
        values, weight = np.where(known, values, 0.0), weight * known
    weight = np.broadcast_to(weight, values.shape)
    total = weight.sum(-1)
    divisor = np.where(total > 0, total, 1.0)
    # Measuring from a real cell leaves a constant column with a spread of exactly 0.
    anchor = np.take_along_axis(values, weight.argmax(-1)[..., None], -1)
    offset = values - anchor
    mean = np.vecdot(offset, weight) / divisor
    offset -= mean[..., None]
    return total, anchor[..., 0] + mean, np.vecdot(offset * offset, weight) / divisor


def weighted_moments(values: Array, weight: Array) -> tuple[Array, Array]:
    """Mean and standard deviation along the last axis, over the cells that have weight and hold a number."""
    weight = np.broadcast_to(weight, (*weight.shape[:-1], values.shape[-1]))
    ranges = cached_ranges(values.shape[-1], max(4, values[..., :1].size // 4))
    runs = [_run_moments(gather_last(values, run), gather_last(weight, run)) for run in ranges]
    totals, means, variances = (np.stack(parts, -1) for parts in zip(*runs))
    _, mean, between = _run_moments(means, totals)
    return mean, np.sqrt(between + _run_moments(variances, totals)[1])
