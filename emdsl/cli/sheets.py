"""The CSV that `predict` and `simulate` write."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, product
from typing import Any

import numpy as np

from emdsl.runtime.cells import code_cells
from emdsl.runtime.dataset import Dataset
from emdsl.runtime.evaluation import Evaluation, owners_in_user_order, plate_among, spread_over
from emdsl.runtime.faults import InputError
from emdsl.runtime.keywords import refuse_unknown_name
from emdsl.runtime.matrices import cell_table
from emdsl.runtime.simulation import simulated_variables
from emdsl.runtime.spec import Array, Latent
from emdsl.runtime.tables import as_table

NamedColumn = tuple[str, Array]

# A spreadsheet runs a cell that begins like a formula, unless it is a plain number.
FORMULA = re.compile(r"(?![+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)(\s*[=+\-@＝＋－＠]|[\t\r\n])")
NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # some spreadsheets also split at semicolons and tabs
ROWS_AT_ONCE = 20_000


def csv_text(columns: Iterable[NamedColumn]) -> str:
    names, arrays = zip(*columns)
    parts = [",".join(map(_text_cell, _distinct(names)))]
    for start in range(0, len(arrays[0]), ROWS_AT_ONCE):
        cells = (_cells(values[start : start + ROWS_AT_ONCE]) for values in arrays)
        parts.append("\n".join(map(",".join, zip(*cells, strict=True))))
    return "\n".join([*parts, ""])


def _text_cell(cell: Any) -> str:
    text = "" if cell is None or cell != cell else str(cell)
    text = f"'{text}" if FORMULA.match(text) else text
    return '"{}"'.format(text.replace('"', '""')) if NEEDS_QUOTES.search(text) else text


def _distinct(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)


def _cells(values: Array) -> list[str]:
    if values.dtype.kind == "f":
        return ["" if text == "nan" else text.removesuffix(".0") for text in map(repr, values.tolist())]
    cells = values.tolist()
    written = {cell: _text_cell(cell) for cell in set(cells)}
    return [written[cell] for cell in cells]


def _by_element(dataset: Dataset, name: str, dims: Sequence[str], values: Array) -> Iterator[NamedColumn]:
    """`name[a]`, `name[b]`, ... from values with the rows first, then the other `dims`. The rows come out last."""
    others = [dim for dim in dims if dim != plate_among(dataset.spec, dims)]
    for index in product(*(range(dataset.givens.size[dim]) for dim in others)):
        labels = ",".join(str(dataset.givens.labels[dim][at]) for dim, at in zip(others, index))
        yield f"{name}[{labels}]" if others else name, np.moveaxis(values, 0, -1)[index]


def _on_rows_of(dataset: Dataset, plate: str | None, dims: Sequence[str], values: Array) -> Array:
    return values[None] if plate is None else spread_over(dataset, plate, plate_among(dataset.spec, dims), dims, values)


def _chosen_latents(evaluation: Evaluation, names: Sequence[str], available: Mapping[str, Array]) -> list[Latent]:
    """By default the declared latents; failing those, observations with hidden cells, the finite ones if any."""
    if not available:
        raise InputError("the model has no latent to predict")
    for name in names:
        if name not in available:
            raise refuse_unknown_name("latent", name, available)
    observed = {column.name for column in evaluation.spec.columns}
    finite = [name for name in available if evaluation.latents[name].labels is not None]
    chosen = names or [name for name in available if name not in observed] or finite or list(available)
    return [evaluation.latents[name] for name in dict.fromkeys(chosen)]


def posterior_columns(evaluation: Evaluation, names: Sequence[str], kept: Mapping[str, Array]) -> Iterator[NamedColumn]:
    """A row for each element of the innermost plate that has one of the latents; outer latents are repeated."""
    dataset, means = evaluation.dataset, evaluation.posterior()
    latents = _chosen_latents(evaluation, names, means)
    spreads = evaluation.posterior_sd() if any(latent.labels is None for latent in latents) else {}
    plate = plate_among(dataset.spec, [dim for latent in latents for dim in latent.loops])
    yield from _identifying_columns(dataset, plate, kept)
    for latent in latents:
        dims = (*latent.loops, *latent.shape)

        def elements(values: Array, latent: Latent = latent, dims: Sequence[str] = dims) -> Iterator[NamedColumn]:
            return _by_element(dataset, latent.name, dims, _on_rows_of(dataset, plate, dims, values))

        yield from elements(evaluation.most_probable(latent.name, means[latent.name]))
        if latent.name in spreads:
            yield from ((f"sd({name})", values) for name, values in elements(spreads[latent.name]))
        if latent.labels is not None:
            for name, chances in elements(means[latent.name]):
                for at, label in enumerate(evaluation.labels[latent.labels]):
                    yield f"P({name}={label})", chances[at]


def _identifying_columns(dataset: Dataset, plate: str | None, kept: Mapping[str, Array]) -> Iterator[NamedColumn]:
    """A group's label, and the columns to keep, which must be constant within it."""
    plates, group_column = dataset.spec.plates, None
    if plate is not None and plate != plates[0]:
        holder = dataset.spec.parents[plates[plates.index(plate) - 1]]
        group_column = dataset.bind.get(holder, [holder])[0]
        yield group_column, np.array(dataset.givens.labels[plate], dtype=object)
    for name, cells in kept.items():
        if name == group_column:
            continue
        if plate is None:
            raise InputError("--keep needs a latent that belongs to the rows, or to groups of them")
        if group_column is not None:
            owner = owners_in_user_order(dataset, plates[0], plate)
            owner, row_cells = owner[owner >= 0], cells[owner >= 0]
            cells = np.full(len(dataset.givens.labels[plate]), None)
            cells[owner] = row_cells
            if (cells[owner] != row_cells).any():
                raise InputError(
                    f"--keep {name}: there is a row for each {group_column}, and '{name}' varies within one"
                )
        yield name, cells


def kept_columns(
    path: str, cells: Sequence[str] | None, names: Sequence[str], bind: Mapping[str, Sequence[str]]
) -> dict[str, Array]:
    """Columns of the data, as they were written."""
    if not names:
        return {}
    table = cell_table(path, cells) if cells else as_table(path, [*names, *chain(*bind.values())])
    assert table is not None  # only a bare array gives None
    positions = {name: table.locate(name, "which --keep names") for name in names}
    read = table.read(dict.fromkeys(positions.values(), True), frozenset())
    coded = {name: code_cells(read[position]) for name, position in positions.items()}
    return {name: np.array(each.values, dtype=object)[each.codes] for name, each in coded.items()}


def simulated_columns(
    dataset: Dataset, drawn: Mapping[str, Array], bind: Mapping[str, Sequence[str]]
) -> Iterator[NamedColumn]:
    """A row for each row of the model, under the names of the columns that the fit read. Latents come last."""
    spec, variables = dataset.spec, simulated_variables(dataset.spec)
    read = [column.name for column in spec.columns]
    for name in sorted(drawn, key=lambda name: name not in read):
        dims = variables[name].dims
        if spec.plates and dims and plate_among(spec, dims) is None:
            continue
        values = _on_rows_of(dataset, spec.plates[0] if spec.plates else None, dims, drawn[name])
        columns = list(_by_element(dataset, name, dims, values))
        names = dataset.bind.get(name) or bind.get(name, ())
        yield from zip(names, (cells for _, cells in columns)) if len(names) == len(columns) else columns
