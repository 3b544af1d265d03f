"""Which columns or array each variable of a model reads."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.formulas import formula_columns
from emdsl.runtime.base.spec import Column, LabelText, Spec
from emdsl.runtime.dataset.cells import show_some, suggest_close
from emdsl.runtime.dataset.dimensions import DimensionBook, describe_dim
from emdsl.runtime.dataset.spellings import label_key
from emdsl.runtime.dataset.tables import Table, match_pattern


@dataclass(frozen=True)
class VariableSource:
    column: Column
    positions: tuple[int, ...]  # in the table
    shape: tuple[int, ...] | None  # of the other dimensions, which the columns fill; None for one array with them all


def table_variables(spec: Spec) -> list[Column]:
    """What is looked for in a table: the model's variables, with the columns of its formula in place of a design."""
    found: dict[str, Column] = {}
    for column in spec.columns:
        for name in formula_columns(column.formula):
            found.setdefault(name, Column(name, column.dims[:1], False, "real"))
        if not column.formula:
            found[column.name] = column
    return list(found.values())


def checked_bind(spec: Spec, bind: Mapping[str, Any] | None) -> dict[str, list[str]]:
    names = [column.name for column in table_variables(spec)]
    checked = {}
    for name, columns in (bind or {}).items():
        if name not in names:
            raise InputError(
                f"{option('bind')} names {name!r}, which is not an input or an observation."
                f"{suggest_close(name, names)} "
                f"The model reads {', '.join(names)}."
            )
        checked[name] = [str(item) for item in ([columns] if isinstance(columns, str | int) else columns)]
        if not checked[name]:
            raise InputError(f"{option('bind')} gives {name} no columns.")
    return checked


def header_names(spec: Spec, book: DimensionBook, bind: Mapping[str, list[str]]) -> list[str]:
    """Names and patterns that the header of a file is likely to hold."""
    names = []
    for column in table_variables(spec):
        if column.name in bind:
            names += [part for item in bind[column.name] for part in item.split(",")]
        else:
            names += map(str, book.labels.get(column.dims[1], ())) if len(column.dims) == 2 else [column.name]
    return names


def _bound_positions(table: Table, variable: str, items: Sequence[str], taken: set[int]) -> list[int]:
    positions: list[int] = []
    for item in items:
        if not table.matches(item) and "," in item:
            positions += _bound_positions(table, variable, [part for part in item.split(",") if part.strip()], taken)
        elif not table.matches(item) and (covered := match_pattern(item, table.names)):
            kept = [position for position in covered if position not in taken and table.names[position]]
            positions += [table.locate(table.names[position], f"which {variable} reads") for position in kept]
        else:
            positions.append(table.locate(item, f"which {option('bind')} gives to {variable}"))
    return positions


def _has_own_array(table: Table, column: Column) -> bool:
    return len(found := table.matches(column.name)) == 1 and table.is_array(found[0])


def _default_positions(table: Table, column: Column, book: DimensionBook) -> list[int]:
    name = column.name
    if len(column.dims) < 2 or _has_own_array(table, column):
        advice = f" To read another, use {option('bind', {name: 'COLUMN'})}."
        return [table.locate(name, "which the model reads", advice)]
    dim, ways = column.dims[1], [option("bind", {name: columns}) for columns in (["a", "b", "c"], "item*")]
    advice = f" Name them, as in {' or '.join(ways)}."
    alone = sum(dim in other.dims[1:] for other in book.spec.columns) == 1
    if len(column.dims) == 2 and (book.dims[dim].labels is not None or (dim in book.saved and alone)):
        purpose = f"which {name} reads as a label of {describe_dim(dim)}"
        return [table.locate(str(label), purpose, f" {name} can read others.{advice}") for label in book.labels[dim]]
    raise InputError(
        f"{name} reads a column for each element of {' and '.join(column.dims[1:])}.{advice} "
        f"The columns are {show_some(table.names, 20)}."
    )


def _column_labels(names: list[str]) -> list[LabelText]:
    keys = [label_key(name.strip()) for name in names]
    numbered = all(isinstance(key, int) and str(key) == name.strip() for key, name in zip(keys, names))
    return keys if numbered else [name.strip() for name in names]


def _shape_of_columns(table: Table, column: Column, positions: list[int], book: DimensionBook) -> tuple[int, ...]:
    names, inner = [table.names[position] for position in positions], column.dims[1:]
    if len(inner) == 1 and book.size_of(inner[0]) in (None, len(names)) and inner[0] not in book.labels:
        if len(set(names)) < len(names):
            raise InputError(f"{option('bind')} gives {column.name} a column twice: {show_some(names)}.")
        book.give(inner[0], _column_labels(names), f"the columns of {column.name}")
    sizes = [book.size_of(dim) for dim in inner]
    if None in sizes:
        raise InputError(f"to read {column.name} from columns, declare the labels of {' and '.join(inner)}.")
    shape = tuple(size or 0 for size in sizes)
    if len(inner) == 1:
        book.measure(inner[0], len(names), f"the columns of {column.name} ({show_some(names)})")
    elif math.prod(shape) != len(names):
        raise InputError(
            f"{column.name} reads {math.prod(shape)} column(s), but {option('bind')} gives it {show_some(names)}."
        )
    return shape


def _design_source(table: Table, column: Column, bind: Mapping[str, list[str]]) -> VariableSource:
    positions = []
    for name in formula_columns(column.formula):
        heading, *more = bind.get(name, [name])
        if more:
            raise InputError(f"{name} is one column of a formula, but {option('bind')} gives it {len(more) + 1}.")
        advice = f" To read another, use {option('bind', {name: 'COLUMN'})}."
        positions.append(table.locate(heading, f"which the formula of {column.name} names", advice))
    return VariableSource(column, tuple(positions), (len(positions),))


def find_sources(
    spec: Spec, table: Table, book: DimensionBook, bind: Mapping[str, list[str]], taken: set[int]
) -> list[VariableSource]:
    """The source of each variable. Patterns pass over the columns in `taken`."""
    sources = []
    for column in spec.columns:
        if column.formula:
            sources.append(_design_source(table, column, bind))
            continue
        items = bind.get(column.name)
        # A fit remembers its columns, but later data may hold the variable as one array.
        if items and book.later and _has_own_array(table, column) and not table.matches(items[0]):
            items = None
        if items:
            positions = _bound_positions(table, column.name, items, taken)
        else:
            positions = _default_positions(table, column, book)
        whole = len(positions) == 1 and table.is_array(positions[0])
        if whole and len(column.dims) > 1:
            cells = table.column(positions[0])
            whole = getattr(cells, "ndim", 1) > 1 or _has_own_array(table, column) and not items
        shape = None if whole else _shape_of_columns(table, column, positions, book)
        sources.append(VariableSource(column, tuple(positions), shape))
    return sources
