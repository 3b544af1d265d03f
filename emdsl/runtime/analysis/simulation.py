"""Drawing new data from a model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from emdsl.runtime.analysis.evaluation import as_one_block, in_user_layout, labels_at
from emdsl.runtime.analysis.variates import EARLIER, FITTED_TOTALS, RECORDED
from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.spec import Array, Column, Givens, Spec
from emdsl.runtime.dataset.blocks import Block
from emdsl.runtime.dataset.cells import as_written
from emdsl.runtime.dataset.dataset import Dataset, FitData
from emdsl.runtime.objective.constraints import checked_params
from emdsl.runtime.objective.engine import named_values

_MOST_ATTEMPTS = 20_000


def sizes_of_values(spec: Spec, params: Mapping[str, Any]) -> dict[str, int]:
    """The sizes that the shapes of parameters imply, of dimensions whose labels the model does not list."""
    open_dims = {dim.name for dim in spec.dims if dim.settable or dim.labels is None}
    sizes: dict[str, int] = {}
    for parameter in spec.parameters:
        if parameter.name not in params:
            raise InputError(f"simulation needs a value for '{parameter.name}'")
        for dim, size in zip(parameter.dims, np.array(params[parameter.name], dtype=object).shape):
            if dim in open_dims:
                sizes.setdefault(dim, size)
    return sizes


def inputs_only(spec: Spec, given: Collection[str] = ()) -> Spec:
    """The model as it reads a table of inputs. Observations whose first steps are `given` may be empty later."""
    inputs = tuple(
        replace(column, used_by=(), observed=False, only_bound=column.only_bound or column.observed)
        for column in spec.columns
        if not column.observed or column.name in given
    )
    if not inputs:
        raise InputError(f"the model has no inputs; give the number of rows instead, as in {option('set', {'N': 100})}")
    return replace(spec, columns=inputs)


def invented_design(spec: Spec, givens: Givens) -> Dataset:
    """Rows with no inputs but their groups, which are of equal size and adjacent. There are no bounds."""
    inputs = [column.name for column in spec.columns if not (column.observed or column.only_bound)]
    if lacking := [name for name in inputs if name not in spec.parents.values()]:
        raise InputError(f"simulation needs the inputs {', '.join(lacking)}: give a table with {option('inputs')}")
    _check_sizes_known(spec, givens)
    size = {plate: givens.size[plate] for plate in spec.plates}
    data = {}
    for plate, outer in zip(spec.plates, spec.plates[1:]):
        if size[outer] > size[plate]:
            raise InputError(f"{outer} ({size[outer]}) cannot be larger than {plate} ({size[plate]})")
        data[spec.parents[plate]] = np.arange(size[plate]) * size[outer] // size[plate]
    rows = size[spec.plates[0]] if spec.plates else 1
    first = None
    if spec.sequence:
        first = (np.diff(data.get(spec.sequence_by or "", np.zeros(rows)), prepend=-1) != 0).astype(float)
    return Dataset(
        spec, replace(givens, size={**givens.size, **size}), Block(data, {}, size, np.ones(rows), first), rows
    )


def _check_sizes_known(spec: Spec, givens: Givens) -> None:
    used = [dim for each in simulated_variables(spec).values() for dim in (*each.dims, each.labels) if dim]
    if unknown := [dim for dim in dict.fromkeys([*spec.plates, *used]) if dim not in givens.size]:
        name = unknown[0]
        raise InputError(f"simulation needs the size of {', '.join(unknown)}: give {option('set', {name: 100})}")


def row_totals(spec: Spec, dataset: FitData) -> dict[str, list[list[float]]]:
    """For each Multinomial, whose total the model does not state: the totals in the data, and the weight of each."""
    tables = {}
    for column in spec.columns:
        if column.observed and column.all_or_nothing and column.support == "count":
            held = dataset.in_memory()
            if column.name in held.givens.data:
                totals = held.givens.data[column.name].sum(-1)
                weight = np.ones(totals.shape)
            else:
                totals = held.whole.data[column.name].sum(-2)
                weight = held.whole.seen[column.name].any(-2) * np.ones(totals.shape)
                weight *= held.whole.weight if column.dims[0] == spec.plates[0] else 1.0
            distinct, kind = np.unique(totals[weight > 0], return_inverse=True)
            if len(distinct):
                tables[column.name] = [distinct.tolist(), np.bincount(kind, weight[weight > 0]).tolist()]
    return tables


def recorded_sample(draw: Callable[..., dict[str, Array]], block: Block, rng: np.random.Generator) -> dict[str, Array]:
    """By rejection, where the model has a `given`."""
    drawn = draw(block, rng)
    for _ in range(_MOST_ATTEMPTS):
        if np.all(drawn.get(RECORDED, True)):
            return drawn
        earlier = {name + EARLIER: values for name, values in drawn.items()} | {RECORDED: drawn[RECORDED]}
        drawn = draw(replace(block, data=block.data | earlier), rng)
    raise InputError(f"some unit does not meet the condition of 'given' in {_MOST_ATTEMPTS:,} draws")


def draw_data(spec: Spec, design: Dataset, params: Mapping[str, Any], seed: Any) -> dict[str, Array]:
    """Inputs, latents and observations by name, in their declared shapes and with their labels."""
    if spec.simulate is None:
        raise InputError("this model cannot be simulated")
    try:
        rng = np.random.default_rng(0 if seed is None else seed)
    except (TypeError, ValueError):
        raise InputError(f"seed must be a whole number, 0 or more; got {seed!r}") from None
    givens, block, variables = design.givens, as_one_block(design), simulated_variables(spec)
    _check_sizes_known(spec, givens)
    inputs = {**givens.data, **block.data}
    for column in spec.columns:
        if column.only_bound:
            shape = [givens.size[dim] for dim in (*column.dims[1:], *column.dims[:1])]
            block.data.setdefault(column.name, np.full(shape, np.nan))
    totals = {name + FITTED_TOTALS: table for name, table in getattr(params, "totals", {}).items()}
    givens = replace(givens, data={**givens.data, **totals})
    with np.errstate(all="ignore"):
        drawn = recorded_sample(
            partial(spec.simulate, named_values(spec, checked_params(spec, givens, params)), givens), block, rng
        )
    found = {}
    for name, values in {**inputs, **drawn}.items():
        if name not in variables:  # a censored latent's bounds, which only plots use
            continue
        column = variables[name]
        if column.labels in design.places:
            values = design.places[column.labels][0][values]
        values = np.array(in_user_layout(design, column.dims, [values], [block]), order="C")
        if column.labels is not None:
            values = labels_at(givens.labels[column.labels], values)
        elif column.support in ("count", "binary") and (abs(values) < 2**53).all():
            values = values.astype(np.int64)
        found[name] = values
    # The columns that a design was made of come too, so that the result can be fitted.
    designs = {column.name for column in spec.columns if column.formula}
    for name, cells in design.formula_cells.items():
        if name not in found or name in designs:
            found[name] = np.array(cells) if isinstance(cells, np.ndarray) else as_written(cells)
    return found


def simulated_variables(spec: Spec) -> dict[str, Column]:
    """Every variable as a column, the latents too."""
    latents = (Column(each.name, (*each.loops, *each.shape), False, "real", each.labels) for each in spec.latents)
    return {column.name: column for column in (*latents, *spec.columns)}
