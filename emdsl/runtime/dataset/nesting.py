"""From rows to groups: columns that are constant within a group, and plates sorted by their parents."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.grouping import sorting_order, stable_order
from emdsl.runtime.base.spec import Array, Column, Spec
from emdsl.runtime.dataset.blocks import Block, gather_last
from emdsl.runtime.dataset.cells import show_cell
from emdsl.runtime.dataset.dimensions import DimensionBook
from emdsl.runtime.dataset.readings import Reading


def label_holders(spec: Spec, dim: str) -> list[Column]:
    """The variables that may say which element of `dim` a row belongs to."""
    holders = [c for c in spec.columns if c.labels == dim and len(c.dims) == 1 and c.dims[0] != dim]
    parents = [column for column in holders if column.name in spec.parents.values()]
    return parents or [column for column in holders if not column.observed] or holders


def reached_from_rows(spec: Spec) -> set[str]:
    """The rows, and the dimensions that group them."""
    reached = set(spec.plates)
    for _ in spec.columns:
        reached |= {dim.name for dim in spec.dims if any(c.dims[0] in reached for c in label_holders(spec, dim.name))}
    return reached


def _group_of_rows(spec: Spec, readings: Mapping[str, Reading], dim: str, variable: str) -> Array:
    """Each row's element of `dim`, or -1 where its label is empty."""
    holders = label_holders(spec, dim)
    if len(holders) > 1:
        names = " and ".join(column.name for column in holders)
        raise InputError(
            f"{variable} has a value for each {dim}, but a row has several: {names}. "
            f"Pass a mapping in which {variable} is an array with one entry for each {dim}."
        )
    holder = readings[holders[0].name]
    groups = holder.values if holder.empty is None else np.where(holder.empty, -1, holder.values)
    if holder.by_rows:
        return groups
    return np.append(groups, -1)[_group_of_rows(spec, readings, holder.column.dims[0], variable)]


def collapse_to_groups(
    reading: Reading, readings: Mapping[str, Reading], book: DimensionBook
) -> tuple[Array, Array | None, Array]:
    """From a column that repeats them: each group's value, the empty ones, and the groups with no rows."""
    column = reading.column
    dim = column.dims[0]
    groups, size = _group_of_rows(book.spec, readings, dim, column.name), len(book.labels[dim])
    rows = np.arange(len(groups))
    lines = reading.values.reshape(-1, len(groups))
    example = np.full((len(lines), size + 1), -1)
    for line, chosen in enumerate(example):
        usable = slice(None) if reading.empty is None else ~reading.empty.reshape(lines.shape)[line]
        chosen[groups[usable][::-1]] = rows[usable][::-1]
    values = np.take_along_axis(lines, example, -1)
    differs = ((values.take(groups, axis=-1) != lines) & (groups >= 0)).reshape(reading.values.shape)
    if reading.empty is not None:
        differs &= ~reading.empty
    shape = (*reading.values.shape[:-1], size + 1)

    def complaint(at: tuple[int, ...]) -> str:
        other = int(example.reshape(shape)[(*at[:-1], groups[at[-1]])])
        pair = reading.values[at], reading.values[(*at[:-1], other)]
        here, there = (show_cell(book.labels[column.labels][value] if column.labels else value) for value in pair)
        return (
            f"{column.name} must be constant within each {dim}, but {show_cell(book.labels[dim][groups[at[-1]]])} "
            f"has {here} here and {there} in {reading.describe_row(other)}."
        )

    if differs.any():
        reading.refuse(differs, complaint)
    empty = (example < 0).reshape(shape)[..., :size]
    values = np.where(empty, 0 if column.labels else np.nan, values.reshape(shape)[..., :size])
    return values, empty if empty.any() else None, np.bincount(groups + 1, minlength=size + 1)[1:] == 0


def sort_plates(spec: Spec, whole: Block, pinned_rows: bool) -> dict[str, Array]:
    """Sort each plate by its parent, from the outside in, and mark the sequences. Gives the orders that changed."""
    orders = {}
    for plate in reversed(spec.plates[:-1] if spec.divisible else spec.plates[:-1][:1]):
        is_rows = plate == spec.plates[0]
        order = sorting_order(whole.data[spec.parents[plate]])
        if order is None or (is_rows and pinned_rows and not spec.sequence):
            continue
        if is_rows and pinned_rows:
            raise InputError(f"the model indexes by {plate}, so the rows must be sorted by {spec.parents[plate]}.")
        orders[plate] = order
        for column in spec.columns:
            if column.dims[:1] == (plate,):
                whole.data[column.name] = gather_last(whole.data[column.name], order)
                if column.observed and whole.seen[column.name].shape[-1] > 1:
                    whole.seen[column.name] = gather_last(whole.seen[column.name], order)
            if column.labels == plate and column.name in whole.data:
                whole.data[column.name] = stable_order(order)[whole.data[column.name]]
        if is_rows:
            whole.weight = whole.weight[order]
    if spec.sequence:
        whole.first = np.zeros(len(whole.weight))
        whole.first[0] = 1.0
        if spec.sequence_by is not None:
            sequence = whole.data[spec.sequence_by]
            whole.first[1:] = sequence[1:] != sequence[:-1]
    return orders
