"""The model's columns as the user wrote them, from which tables for predictions are made."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from emdsl.runtime.api.keywords import DATA_KEYWORDS
from emdsl.runtime.base.spec import Array, Column
from emdsl.runtime.dataset.binding import Binding
from emdsl.runtime.dataset.cells import CodedCells, as_written, take_cells


@dataclass
class Written:
    """An entry of the table, with the plate last. `variable` reads it, and may be a design."""

    heading: str
    variable: Column
    cells: Array | CodedCells
    holds_labels: bool

    def at(self, rows: Array | slice | None) -> Array:
        """In the user's layout."""
        return np.moveaxis(np.atleast_1d(as_written(take_cells(self.cells, rows))), -1, 0)


class WrittenTable:
    def __init__(self, fit: Any, data: Any, **data_options: Any) -> None:
        options = {name: value for name, value in fit.data_options(data_options).items() if name in DATA_KEYWORDS}
        binding = Binding(fit.spec, data, settings=fit.params.settings, labels=fit.params.labels, **options)
        cells, names = binding.table.read(binding.wanted, binding.missing), binding.table.names
        variables = {at: source.column for source in binding.sources for at in source.positions}
        entries = [Written(names[at], column, cells[at], binding.wanted[at]) for at, column in variables.items()]
        self.on_plates = [each for each in entries if set(each.variable.dims[:1]) & set(fit.spec.plates)]
        self.constant = {
            each.heading: each.at(None).reshape(()) if not each.variable.dims else each.at(None)
            for each in entries
            if not set(each.variable.dims[:1]) & set(fit.spec.plates)
        }
        self.missing = binding.missing
        self.options = {name: options[name] for name in ("bind", "missing") if name in options}
