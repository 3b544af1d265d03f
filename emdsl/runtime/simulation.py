"""Drawing new data from a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from emdsl.runtime.blocks import Block
from emdsl.runtime.constraints import checked_params
from emdsl.runtime.dataset import Dataset
from emdsl.runtime.engine import named_values
from emdsl.runtime.evaluation import as_one_block, in_user_layout, labels_at
from emdsl.runtime.faults import InputError
from emdsl.runtime.spec import Array, Column, Givens, LabelText, Spec

MOST_SIMULATED_ELEMENTS = 10**9


def labels_for_simulation(
    spec: Spec, params: Mapping[str, Any], settings: dict[str, Any]
) -> tuple[dict[str, list[LabelText]], dict[str, int]]:
    """The labels of the dimensions that data would give, and the sizes of plates.

    They come from `settings`, which loses them and gains the sizes that `params` imply; then from the fit that made
    `params`; then from their shapes.
    """
    labels: dict[str, list[LabelText]] = dict(getattr(params, "labels", {}))
    dims, sizes = {dim.name: dim for dim in spec.dims}, {}
    for name in [name for name in settings if name in dims and dims[name].labels is None]:
        size = settings.pop(name)
        if isinstance(size, bool) or not isinstance(size, Integral) or not 1 <= int(size) <= MOST_SIMULATED_ELEMENTS:
            raise InputError(f"{name} must be a whole number from 1 to {MOST_SIMULATED_ELEMENTS:,}; got {size!r}")
        sizes[name] = int(size)
        if name not in spec.plates[:1] and len(labels.get(name, ())) != size:
            labels[name] = list(range(size))
    for parameter in spec.parameters:
        for name, size in zip(parameter.dims, np.array(params.get(parameter.name), dtype=object).shape):
            if dims[name].settable:
                settings.setdefault(name, size)
            elif dims[name].labels is None:
                labels.setdefault(name, list(range(size)))
    return labels, sizes


def inputs_only(spec: Spec) -> Spec:
    """The model as it reads a table of inputs. Those that are only bounds play no part in drawing."""
    kept = (replace(column, used_by=()) for column in spec.columns if not column.observed and not column.only_bound)
    return replace(spec, columns=tuple(kept))


def invented_design(spec: Spec, givens: Givens, sizes: Mapping[str, int]) -> Dataset:
    """Rows with no inputs but their groups, which are of equal size and adjacent."""
    if lacking := [column.name for column in inputs_only(spec).columns if column.name not in spec.parents.values()]:
        raise InputError(f"simulation needs the inputs {', '.join(lacking)}: give a table with inputs= or --inputs")
    size = {plate: sizes.get(plate, givens.size.get(plate, 0)) for plate in spec.plates}
    check_sizes_known([plate for plate in spec.plates if not size[plate]])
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


def check_sizes_known(unknown: list[str]) -> None:
    if unknown:
        name = unknown[0]
        raise InputError(f"simulation needs the size of {', '.join(unknown)}: give {name}=100, or --set {name}=100")


def draw_data(spec: Spec, design: Dataset, params: Mapping[str, Any], seed: Any) -> dict[str, Array]:
    """Inputs, latents and observations by name, in their declared shapes and with their labels."""
    if spec.simulate is None:
        raise InputError("this model cannot be simulated")
    try:
        rng = np.random.default_rng(0 if seed is None else seed)
    except (TypeError, ValueError):
        raise InputError(f"seed must be a whole number, 0 or more; got {seed!r}") from None
    givens, block, variables = design.givens, as_one_block(design), simulated_variables(spec)
    inputs = {**givens.data, **block.data}
    for column in spec.columns:
        if column.only_bound:
            shape = [block.size.get(dim, givens.size.get(dim, 1)) for dim in (*column.dims[1:], *column.dims[:1])]
            block.data.setdefault(column.name, np.full(shape, np.nan))
    with np.errstate(all="ignore"):
        drawn = spec.simulate(named_values(spec, checked_params(spec, givens, params)), givens, block, rng)
    found = {}
    for name, values in {**inputs, **drawn}.items():
        column = variables[name]
        if column.labels in design.places:
            values = design.places[column.labels][0][values]
        values = np.array(in_user_layout(design, column.dims, [values], [block]), order="C")
        if column.labels is not None:
            values = labels_at(givens.labels[column.labels], values)
        elif column.support in ("count", "binary") and (abs(values) < 2**53).all():
            values = values.astype(np.int64)
        found[name] = values
    return found


def simulated_variables(spec: Spec) -> dict[str, Column]:
    """Every variable as a column, the latents too."""
    latents = (Column(each.name, (*each.loops, *each.shape), False, "real", each.labels) for each in spec.latents)
    return {column.name: column for column in (*latents, *spec.columns)}
