"""Data sets like a given one, for the bootstrap: with the same inputs and empty cells, and new observations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from emdsl.runtime.analysis.evaluation import as_one_block
from emdsl.runtime.analysis.simulation import recorded_sample
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.grouping import concatenated_ranges
from emdsl.runtime.base.spec import Array, Column
from emdsl.runtime.dataset.blocks import Block, cut_block, unit_of
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.engine import named_values


def with_own_frames(dataset: Dataset) -> Dataset:
    """A fit writes to the table of frames, so concurrent ones need a table each."""
    return replace(dataset, givens=replace(dataset.givens, frames={}))


def _places(dataset: Dataset, plate: str) -> Array:
    return dataset.places[plate][0] if plate in dataset.places else np.arange(dataset.whole.size[plate])


def _of_elements(dataset: Dataset, whole: Block, origin: Mapping[str, Array]) -> Dataset:
    places = {plate: (_places(dataset, plate)[index], len(index)) for plate, index in origin.items()}
    return replace(dataset, whole=whole, places=places, n=float(whole.weight.sum()))


def _of_units(dataset: Dataset, chosen: Array) -> Dataset:
    """These units, which may repeat."""
    spec, origin, moves = dataset.spec, {}, {}
    for plate in spec.plates:
        lengths = np.bincount(unit_of(spec, dataset.whole, plate), minlength=dataset.units)
        starts, lengths = (np.cumsum(lengths) - lengths)[chosen], lengths[chosen]
        origin[plate], moves[plate] = (
            concatenated_ranges(starts, lengths),
            (np.cumsum(lengths) - lengths - starts, lengths),
        )
    whole = cut_block(spec, dataset.whole, dict(origin))
    for column in spec.columns:
        if column.labels in origin:  # each copy points to its own groups
            plate, old = column.dims[0], dataset.whole.data[column.name]
            whole.data[column.name] = old[..., origin[plate]] + np.repeat(moves[column.labels][0], moves[plate][1])
    return _of_elements(dataset, whole, origin)


def written_out(dataset: Dataset) -> Dataset:
    """With each weighted row or sequence repeated, so that every copy gets a draw of its own."""
    spec, whole = dataset.spec, dataset.whole
    if (whole.weight == 1).all():
        return dataset
    if (whole.weight % 1).any() or not spec.divisible:
        raise InputError("the bootstrap needs weights that are whole numbers, and count copies of independent rows")
    copies = whole.weight.astype(np.intp)
    if spec.sequence and len(spec.plates) <= 2:
        by_unit = np.ones(dataset.units, np.intp)
        by_unit[unit_of(spec, whole, spec.plates[0])] = copies
        dataset = _of_units(dataset, np.repeat(np.arange(dataset.units), by_unit))
    elif spec.sequence:
        raise InputError("the bootstrap cannot repeat weighted sequences within groups; write out their copies")
    else:
        origin = {plate: np.arange(size) for plate, size in whole.size.items()}
        origin[spec.plates[0]] = np.repeat(origin[spec.plates[0]], copies)
        dataset = _of_elements(dataset, cut_block(spec, whole, dict(origin)), origin)
    return replace(dataset, whole=replace(dataset.whole, weight=np.ones(dataset.rows)), n=float(dataset.rows))


def resampled(dataset: Dataset, rng: np.random.Generator) -> Dataset:
    """As many units, drawn with replacement."""
    if not dataset.spec.divisible or dataset.units < 2:
        raise InputError(
            "the model does not say how its bounds or times arose, and the data have no units to draw instead"
        )
    return _of_units(dataset, np.sort(rng.integers(0, dataset.units, dataset.units)))


def _with_observations(dataset: Dataset, values: Mapping[str, Array]) -> Dataset:
    data = dict(dataset.whole.data)
    for name, drawn in values.items():
        data[name] = np.array(np.broadcast_to(drawn, data[name].shape), data[name].dtype, order="C")
    return replace(dataset, whole=replace(dataset.whole, data=data))


def _observations(dataset: Dataset) -> list[Column]:
    return [column for column in dataset.spec.columns if column.observed]


def simulated(dataset: Dataset, params: Mapping[str, Array], rng: np.random.Generator) -> Dataset:
    spec = dataset.spec
    if spec.simulate is None or any(column.name not in dataset.whole.data for column in _observations(dataset)):
        raise InputError("this model's observations cannot be simulated row by row, so it has no bootstrap")
    with np.errstate(all="ignore"):
        drawn = recorded_sample(
            partial(spec.simulate, named_values(spec, params), dataset.givens), as_one_block(dataset), rng
        )
    return _with_observations(dataset, {column.name: drawn[column.name] for column in _observations(dataset)})


def with_observations_of(dataset: Dataset, source: Dataset) -> Dataset:
    """One model's data with another's observations, which it may have named, sorted and labelled in its own way."""
    theirs = {column.name: column for column in _observations(source)}
    by_columns = {tuple(source.bind.get(name, [name])): column for name, column in theirs.items()}
    values = {}
    for column in _observations(dataset):
        other = by_columns.get(tuple(dataset.bind.get(column.name, [column.name])), theirs.get(column.name))
        if other is None or source.whole.data[other.name].shape != dataset.whole.data[column.name].shape:
            raise InputError(f"the bootstrap needs both models to observe {column.name}, in the same shape")
        drawn = source.whole.data[other.name]
        if other.labels is not None:
            drawn = np.array(source.givens.labels[other.labels], object)[drawn]
        if column.labels is not None:
            position = {label: at for at, label in enumerate(dataset.givens.labels[column.labels])}
            if absent := set(drawn.flat) - position.keys():
                raise InputError(f"one model draws {column.name} = {absent.pop()!r}, which the other has no label for")
            drawn = np.vectorize(position.get)(drawn)
        mine, order = (
            np.argsort(_places(d, c.dims[0]), kind="stable") for d, c in ((dataset, column), (source, other))
        )
        values[column.name] = drawn[..., order[np.argsort(mine)]]
    return _with_observations(dataset, values)


def _seen_lines(dataset: Dataset) -> Iterator[tuple[Column, Array]]:
    """Each observation as numbers [line, element of its plate], with 0 in empty cells."""
    from zlib import crc32

    spec, whole = dataset.spec, dataset.whole
    for column in _observations(dataset) or [column for column in spec.columns if column.only_bound]:
        if column.name in whole.data:
            values = whole.data[column.name]
            if column.labels is not None:
                labels = dataset.givens.labels[column.labels]
                values = np.array([crc32(x.encode()) % 997 if isinstance(x, str) else x for x in labels], float)[values]
            seen = whole.seen[column.name] if column.observed else np.isfinite(values)
            yield column, (values if seen.all() else np.where(seen, values, 0.0)).reshape(-1, values.shape[-1])


def observed_sums(dataset: Dataset) -> list[float] | None:
    """The weighted sum and sum of squares of all that is seen. Any model of the same data gets the same."""
    if dataset.in_parts:
        return None
    sums = np.zeros(2)
    for column, lines in _seen_lines(dataset):
        weight = dataset.whole.weight if column.dims[0] == dataset.spec.plates[0] else np.ones(lines.shape[1])
        sums += (lines @ weight).sum(), np.einsum("ji,ji->i", lines, lines) @ weight
    return sums.tolist()


def input_sums(dataset: Dataset) -> dict[str, list[float]]:
    """By each column x of numbers in the rows' inputs: the weighted sums of x, x^2, and x times all that is seen."""
    if dataset.in_parts or not dataset.spec.plates:
        return {}
    rows, whole, sums = dataset.spec.plates[:1], dataset.whole, {}
    y = sum(lines.sum(0) for column, lines in _seen_lines(dataset) if column.dims[:1] == rows)
    for column in dataset.spec.columns:
        is_number = not column.observed and column.labels is None and column.name in whole.data
        if is_number and column.dims[:1] == rows and (len(column.dims) == 1 or column.formula):
            names = dataset.givens.labels[column.dims[1]] if column.formula else [column.name]
            for name, x in zip(names, np.atleast_2d(whole.data[column.name])):
                x = np.where(np.isfinite(x), x, 0.0)
                sums[str(name)] = [float(each @ whole.weight) for each in (x, x * x, x * y)]
    return sums
