"""The columns that `predict`, `impute` and `simulate` write."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, product
from typing import Any

import numpy as np

from emdsl.data.writing import NamedColumn
from emdsl.runtime.analysis.evaluation import Evaluation, labels_at, owners_in_user_order, plate_among, spread_over
from emdsl.runtime.analysis.simulation import simulated_variables
from emdsl.runtime.api.data_questions import predictor_for, target_named
from emdsl.runtime.api.keywords import refuse_unknown_name
from emdsl.runtime.api.predictions import Prediction, labels_of
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Latent
from emdsl.runtime.dataset.cells import as_written
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.dataset.matrices import cell_table
from emdsl.runtime.dataset.opening import as_table
from emdsl.runtime.dataset.tables import FileHints, match_columns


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


def posterior_columns(
    names: Sequence[str], evaluation: Evaluation, kept: Mapping[str, Array], stream: int
) -> tuple[str | None, list[NamedColumn]]:
    """The innermost plate that has one of the latents, and a row for each of its elements. Outer latents repeat."""
    means, spreads = evaluation.posterior_and_sd()
    latents = _chosen_latents(evaluation, names, means)
    plate = plate_among(evaluation.spec, [dim for latent in latents for dim in latent.loops])
    columns = list(_identifying_columns(evaluation.dataset, plate, kept))
    for latent in latents:
        columns += _latent_columns(evaluation, latent, plate, means[latent.name], spreads.get(latent.name))
    return plate, columns


def _latent_columns(
    evaluation: Evaluation, latent: Latent, plate: str | None, mean: Array, spread: Array | None
) -> Iterator[NamedColumn]:
    dataset, dims = evaluation.dataset, (*latent.loops, *latent.shape)

    def elements(values: Array) -> Iterator[NamedColumn]:
        return _by_element(dataset, latent.name, dims, _on_rows_of(dataset, plate, dims, values))

    yield from elements(evaluation.most_probable(latent.name, mean))
    if spread is not None:
        yield from ((f"sd({name})", values) for name, values in elements(spread))
    if latent.labels is not None:
        for name, chances in elements(mean):
            for at, label in enumerate(evaluation.labels[latent.labels]):
                yield f"P({name}={label})", chances[at]


def prediction_columns(dataset: Dataset, prediction: Prediction, plate: str | None) -> Iterator[NamedColumn]:
    dims = prediction.dims
    for title, values in prediction.summaries():
        for name, cells in _by_element(dataset, prediction.name, dims, _on_rows_of(dataset, plate, dims, values)):
            yield name if title == "mean({})" else title.replace("{}", name, 1), cells


def target_columns(
    fitted: Any,
    names: Sequence[str],
    level: float,
    seed: int,
    evaluation: Evaluation,
    kept: Mapping[str, Array],
    stream: int,
) -> tuple[str | None, list[NamedColumn]]:
    """As `posterior_columns`, for the distributions that `fit.predict` gives."""
    predictor, targets = (
        predictor_for(fitted, evaluation, seed, stream),
        [target_named(fitted.spec, name) for name in names],
    )
    plate = plate_among(fitted.spec, [dim for target in targets for dim in target.dims])
    columns = list(_identifying_columns(evaluation.dataset, plate, kept))
    for target in targets:
        columns += prediction_columns(evaluation.dataset, Prediction(predictor, target, level), plate)
    return plate, columns


def imputed_columns(
    fitted: Any, seed: int | None, evaluation: Evaluation, kept: Mapping[str, Array], stream: int
) -> tuple[str | None, list[NamedColumn]]:
    """The kept columns, with a mean or the likeliest label in each empty cell; or with a seed, one joint draw."""
    dataset, predictor = evaluation.dataset, predictor_for(fitted, evaluation, seed or 0, stream)
    rows, columns = dataset.spec.plates[0], dict(kept)
    targets = [target_named(fitted.spec, name) for name, seen in dataset.whole.seen.items() if not seen.all()]
    draws = predictor.sample(targets, 1) if seed is not None and targets else ()
    for number, target in enumerate(targets):
        if seed is None:
            filling = next(Prediction(predictor, target, 0.5).summaries())[1]
        else:
            labels = labels_of(predictor, target)
            filling = draws[number][0] if labels is None else labels_at(labels, draws[number][0])
        lines = [
            [cells for _, cells in _by_element(dataset, "", target.dims, _on_rows_of(dataset, rows, target.dims, each))]
            for each in (predictor.observed(target), filling)
        ]
        for heading, seen, filled in zip(dataset.bind.get(target.name, [target.name]), *lines):
            heading = next((list(kept)[at] for at in match_columns(heading, list(kept))), heading)
            written = columns.get(heading, np.array(None))
            columns[heading] = np.where(np.isnan(seen) & (filled == filled), filled.astype(object), written)
    return rows, list(columns.items())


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
    path: str, options: Mapping[str, Any], names: Sequence[str], bind: Mapping[str, Sequence[str]]
) -> dict[str, Array]:
    """Columns of the data, as they were written."""
    if not names:
        return {}
    hints = FileHints.of([*names, *chain(*bind.values())], options.get("encoding"), options.get("columns"))
    table = cell_table(path, options["cells"], hints) if options.get("cells") else as_table(path, hints)
    assert table is not None  # only a bare array gives None
    positions = {name: table.locate(name, "which --keep names") for name in names}
    read = table.read(dict.fromkeys(positions.values(), True), frozenset())
    return {name: as_written(read[position]) for name, position in positions.items()}


def simulated_columns(
    dataset: Dataset, drawn: Mapping[str, Array], bind: Mapping[str, Sequence[str]]
) -> Iterator[NamedColumn]:
    """A row for each row of the model, under the names of the columns that the fit read. Latents come last."""
    spec, variables = dataset.spec, simulated_variables(dataset.spec)
    read = [column.name for column in spec.columns if not column.formula]
    plain = variables.keys() - {column.name for column in spec.columns if column.formula}
    yield from ((dataset.bind.get(name, [name])[0], drawn[name]) for name in dataset.formula_cells if name not in plain)
    for name in sorted((name for name in drawn if name in plain), key=lambda name: name not in read):
        dims = variables[name].dims
        if spec.plates and dims and plate_among(spec, dims) is None:
            continue
        values = _on_rows_of(dataset, spec.plates[0] if spec.plates else None, dims, drawn[name])
        columns = list(_by_element(dataset, name, dims, values))
        names = dataset.bind.get(name) or bind.get(name, ())
        yield from zip(names, (cells for _, cells in columns)) if len(names) == len(columns) else columns
