"""What any process needs in order to bind a part of the data as the whole would be bound."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

from emdsl.data.sets import Rows
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, LabelText, Spec
from emdsl.runtime.dataset.binding import Binding
from emdsl.runtime.dataset.cells import CodedCells, Levels
from emdsl.runtime.dataset.tables import Table


@cache
def _spec_in(python: str) -> Spec:
    """Run a fitter's text, which stays at hand for when the recipe is sent on."""
    fitter = ModuleType("emdsl_fitter")
    place = f"<fitter {hash(python):x}>"
    linecache.cache[place] = (len(python), None, python.splitlines(keepends=True), place)
    exec(compile(python, place, "exec"), vars(fitter))
    return fitter.SPEC


class _RowsTable(Table):
    def __init__(self, recipe: Recipe, rows: Rows, describe: Callable[[int], str]) -> None:
        super().__init__(recipe.header)
        self._rows, self._describe, self.blank, self._levels = rows, describe, rows.blank, recipe.levels

    def levels(self, position: int) -> Levels | None:
        return self._levels[position]

    def column(self, position: int) -> Array | CodedCells:
        return self._rows.cells[position]

    def describe_row(self, row: int) -> str:
        return self._describe(int(self._rows.origin[row]))


@dataclass
class Recipe:
    spec: Spec
    options: Mapping[str, Any]  # of a Binding
    header: list[str]
    wanted: Mapping[int, bool]
    levels: Mapping[int, Levels | None]  # of the wanted columns
    missing: frozenset[LabelText]
    unit_column: int | None  # the position of the units' labels; None where each row is a unit
    kept: Sequence[int] = ()  # columns that parts carry as they were written; in `Rows`, the nth is at ~n

    def binding(self, rows: Rows, describe: Callable[[int], str]) -> Binding:
        return Binding(self.spec, _RowsTable(self, rows, describe), **self.options)

    def generated(self, name: str) -> Callable[..., Any]:
        """A function of the fitter. Those are sent to workers by name."""
        return self.spec.log_prior.__globals__[name]

    def __getstate__(self) -> dict[str, Any]:
        """A worker runs the fitter's own text, and so needs no copy of the model."""
        python = "".join(linecache.getlines(self.spec.log_prior.__code__.co_filename))
        if not python:
            raise InputError("a cluster needs the fitter's text: import it from its file, or use emdsl.load")
        return {**vars(self), "spec": python}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, spec=_spec_in(state["spec"]))
