"""From each variable's checked cells to a data set, with its rows sorted by unit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Spec
from emdsl.runtime.dataset.blocks import Block
from emdsl.runtime.dataset.cells import show_cell
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.dataset.intake import Intake, needed_empty_cells
from emdsl.runtime.dataset.nesting import collapse_to_groups, sort_plates
from emdsl.runtime.dataset.readings import (
    Reading,
    filled_values,
)


def _read_only(values: Array) -> Array:
    view = values.view()
    view.flags.writeable = False
    return view


def _on_own_dimension(intake: Intake, readings: Mapping[str, Reading]) -> tuple[dict[str, Reading], dict[str, Array]]:
    """Each variable with one element for each label of its first dimension; and the groups whose inputs are unknown."""
    book, spec = intake.book, intake.spec
    own, unknown = dict(readings), {}
    for name, reading in readings.items():
        column = reading.column
        if not reading.by_rows or column.dims[0] == spec.plates[0]:
            continue
        dim = column.dims[0]
        values, empty, rowless = collapse_to_groups(reading, readings, book)

        def describe(group: int, dim: str = dim) -> str:
            return f"{dim} {show_cell(book.labels[dim][group])}"

        own[name] = replace(reading, values=values, empty=empty, by_rows=False, describe_row=describe)
        if rowless.any() and not column.observed:
            if dim not in spec.plates and dim not in book.saved:
                raise InputError(
                    f"{describe(int(rowless.argmax()))} has no rows, so no column can give its {name}. "
                    f"Pass a mapping in which {name} is an array with one entry for each {dim}."
                )
            unknown[dim] = rowless
    for name, reading in own.items():
        column = reading.column
        if column.observed or column.only_bound or reading.by_rows or reading.empty is None:
            continue
        # Rows have answered for their own observations already.
        users = tuple(user for user in column.used_by if not (readings[name].by_rows and own[user].by_rows))
        if users or not column.used_by:
            needed = needed_empty_cells(replace(reading, column=replace(column, used_by=users)), own)
            if readings[name].by_rows and column.dims[0] in unknown:
                needed = needed & ~unknown[column.dims[0]]
            if needed.any():
                reading.refuse(needed, lambda _: "the cell is empty, and an input cannot be.")
    return own, unknown


def _count_gaps(reading: Reading, spec: Spec, gaps: dict[str, int]) -> None:
    column = reading.column
    if not column.observed or reading.empty is None:
        return
    reason = column.gaps_refused
    if not reason and not set(column.dims[:1]) & set(spec.plates):
        reason = "it is not repeated over the model's rows or groups"
    if reason:
        complaint = f"the cell is empty, and {column.name} cannot be: {reason.rstrip('.')}."
        reading.refuse(reading.empty, lambda _: complaint)
    if column.all_or_nothing and (partly := reading.empty & ~reading.empty.all(axis=-2, keepdims=True)).any():
        advice = f"the cell is empty, but the elements of {column.name} share a total: give all of them, or none."
        reading.refuse(partly, lambda _: advice)
    counts = np.count_nonzero(reading.empty, axis=-1).reshape(-1).tolist()
    gaps.update({name: count for name, count in zip(reading.line_names(), counts) if count})


def _unplated_values(reading: Reading, values: Array) -> Array:
    """A variable that is on no plate, in its declared shape."""
    if reading.column.dims:
        return np.array(np.moveaxis(values, -1, 0), order="C")
    if len(values) != 1 and (reading.column.observed or len(set(values.tolist())) != 1):
        raise InputError(f"{reading.column.name} is a single value, but {reading.names[0]!r} holds {len(values)}.")
    return np.array(values[0])


def _check_sequence_weights(intake: Intake, whole: Block, order: Array | None) -> None:
    assert whole.first is not None
    changes = (whole.weight[1:] != whole.weight[:-1]) & (whole.first[1:] == 0)
    if changes.any():
        step = int(changes.argmax())
        before, after = (
            f"{show_cell(whole.weight[at])} in {intake.describe_row(at if order is None else int(order[at]))}"
            for at in (step, step + 1)
        )
        raise InputError(f"a weight counts copies of a whole sequence, so it cannot change from {before} to {after}.")


def _unseen_rows(spec: Spec, readings: Mapping[str, Reading]) -> Array | None:
    """The rows in which every observation is empty, and no interval has a bound."""
    observed = [column.name for column in spec.columns if column.observed and readings[column.name].by_rows]
    bounds = [name for interval in spec.intervals for name in interval]
    if not all(spec.intervals) or not all(readings[name].by_rows for name in bounds):
        return None
    empties = [readings[name].empty for name in observed] + [~np.isfinite(readings[name].values) for name in bounds]
    rows = [empty.reshape(-1, empty.shape[-1]).all(0) for empty in empties if empty is not None]
    return np.all(rows, axis=0) if 0 < len(rows) == len(empties) else None


def assemble_dataset(intake: Intake, readings: Mapping[str, Reading], weight: Array | None) -> Dataset:
    spec, book = intake.spec, intake.book
    used = {dim for latent in spec.latents for dim in (*latent.loops, *latent.shape, latent.labels or "")}
    givens = book.givens(book.indexed | used | set(spec.plates))
    own, unknown = _on_own_dimension(intake, readings)
    if weight is not None and intake.kept is not None:
        weight = weight[intake.kept]
    size = {plate: givens.size[plate] for plate in spec.plates}
    whole = Block({}, {}, size, np.ones(intake.rows or 1) if weight is None else _read_only(weight))
    gaps: dict[str, int] = {}
    unplated = {}
    for name, reading in own.items():
        column = reading.column
        _count_gaps(reading, spec, gaps)
        values = filled_values(column, reading.values, reading.empty)
        if not column.dims or column.dims[0] not in spec.plates:
            givens.data[name] = _unplated_values(reading, values)
            if column.observed:
                unplated[column.dims[0] if column.dims else name] = values.shape[-1]
            continue
        whole.data[name] = _read_only(values)
        if column.observed:
            whole.seen[name] = np.ones((*values.shape[:-1], 1), bool) if reading.empty is None else ~reading.empty
    orders = sort_plates(spec, whole, intake.pinned)
    if spec.sequence and weight is not None:
        _check_sequence_weights(intake, whole, orders.get(spec.plates[0]))
    n = (intake.rows if weight is None else float(weight.sum())) + sum(unplated.values())
    unseen = _unseen_rows(spec, readings)
    return Dataset(
        spec,
        givens,
        whole,
        n,
        gaps,
        intake.notes,
        places=_user_places(intake, size, orders, unknown),
        unknown_inputs=_unknown_inputs(intake, readings),
        unseen=0.0 if unseen is None else float(unseen.sum() if weight is None else weight[unseen].sum()),
    )


def _unknown_inputs(intake: Intake, readings: Mapping[str, Reading]) -> dict[str, tuple[tuple[str, ...], Array]]:
    found = {}
    for name, reading in readings.items():
        if reading.column.used_by and not reading.column.only_bound and reading.by_rows and reading.empty is not None:
            empty = np.zeros((intake.length, *reading.empty.shape[:-1]), bool)
            empty[slice(None) if intake.kept is None else intake.kept] = np.moveaxis(reading.empty, -1, 0)
            found[name] = (intake.spec.plates[0], *reading.column.dims[1:]), empty
    return found


def _user_places(
    intake: Intake, size: Mapping[str, int], orders: Mapping[str, Array], unknown: Mapping[str, Array]
) -> dict[str, tuple[Array, int]]:
    places = {plate: (order, len(order)) for plate, order in orders.items()}
    for plate in size.keys() & unknown.keys():
        order = orders.get(plate, np.arange(size[plate]))
        places[plate] = np.where(unknown[plate][order], -1, order), size[plate]
    if intake.kept is not None:
        rows = intake.spec.plates[0]
        places[rows] = intake.kept[orders.get(rows, slice(None))], intake.length
    return places
