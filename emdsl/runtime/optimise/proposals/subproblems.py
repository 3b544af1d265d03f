"""A model in which each column, or each group, has parameters of its own is many small problems."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from emdsl.runtime.base.spec import Array, Spec
from emdsl.runtime.dataset.blocks import Block, cut_block, unit_of
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import Space


def _slice(values: Array, dims: tuple[str, ...], dim: str, at: int) -> Array:
    """An axis of length 1 is one that broadcasts."""
    return values.take([at], dims.index(dim)) if dim in dims and values.shape[dims.index(dim)] > 1 else values


def _block_of_label(spec: Spec, whole: Block, dim: str, at: int) -> Block | None:
    """The units that have the label, or else the column. None if a unit has several labels."""
    for column in spec.columns:
        if column.labels == dim:
            if len(column.dims) != 1 or column.name not in whole.data:
                return None
            unit, chosen = unit_of(spec, whole, column.dims[0]), whole.data[column.name] == at
            if np.isin(unit[~chosen], unit[chosen]).any():
                return None
            inside = {plate: np.isin(unit_of(spec, whole, plate), unit[chosen]) for plate in spec.plates}
            whole = cut_block(spec, whole, {plate: np.flatnonzero(mask) for plate, mask in inside.items()})
            whole.data[column.name] = np.zeros_like(whole.data[column.name])
    axes = {column.name: (*column.dims[1:], *column.dims[:1]) for column in spec.columns}
    data, seen = ({name: _slice(each[name], axes[name], dim, at) for name in each} for each in (whole.data, whole.seen))
    return replace(whole, data=data, seen=seen)


def subproblems(dataset: Dataset, space: Space, x: Array) -> Iterator[tuple[Dataset, Space, Array]]:
    """For each label of a separable dimension: its data, its parameters, and their places in `x`.

    Parameters that the labels share are held at their values in `x`.
    """
    spec, givens = dataset.spec, dataset.givens
    framed = {dim for column in spec.columns if column.name in givens.frames for dim in column.dims[1:]}
    dims = [dim.name for dim in spec.dims if dim.separable and dim.name not in framed | {*spec.plates[:-1]}]
    dim = next((name for name in dims if givens.size.get(name, 0) > 1 and name in givens.labels), None)
    if dim is None or not spec.plates or dim == spec.plates[0]:
        return
    dataset = dataset.in_memory()
    spec = replace(spec, parameters=tuple(replace(parameter, fixes=()) for parameter in spec.parameters))
    own = space.join({name: dim in slot.parameter.dims for name, slot in space.slots.items()}) > 0
    held, axes = np.where(own & space.free, np.nan, x), {column.name: column.dims for column in spec.columns}
    for at, label in enumerate(givens.labels[dim]):
        if (block := _block_of_label(spec, dataset.whole, dim, at)) is None:
            return
        if not len(block.weight):
            continue
        tables = {name: _slice(values, axes[name], dim, at) for name, values in givens.data.items()}
        mine = replace(givens, labels=givens.labels | {dim: [label]}, size=givens.size | {dim: 1}, data=tables)
        numbers = np.arange(space.size)
        places = {name: _slice(slot.of(numbers), slot.parameter.dims, dim, at) for name, slot in space.slots.items()}
        part = replace(dataset, spec=spec, givens=mine, whole=block, n=float(block.weight.sum()), places={})
        fixed = {name: held[each] for name, each in places.items()}
        yield part, Space(spec, mine, fixed), np.concatenate([each.ravel() for each in places.values()])
