"""What a generated module offers: `fit`, `select`, `load`, `simulate` and a command line."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from typing import Any

import numpy as np

from emdsl.runtime.analysis.frames import estimate_in_frames
from emdsl.runtime.analysis.simulation import draw_data, inputs_only, invented_design, sizes_of_values
from emdsl.runtime.api.command import run_fitter_script
from emdsl.runtime.api.keywords import DATA_KEYWORDS, READING_KEYWORDS, SCALE_KEYWORDS, split_keywords
from emdsl.runtime.api.record import json_ready, read_fit_record
from emdsl.runtime.api.result import Fit, fit_record
from emdsl.runtime.api.selection import Selection, compare_settings, under_settings
from emdsl.runtime.base.extras import IS_EMBEDDED, service
from emdsl.runtime.base.faults import InputError, entry_point
from emdsl.runtime.base.files import FilePath
from emdsl.runtime.base.spec import Array, Spec
from emdsl.runtime.dataset.binding import bind_data
from emdsl.runtime.dataset.dataframes import is_dask_frame
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.dataset.dimensions import givens_for
from emdsl.runtime.dataset.opening import as_table
from emdsl.runtime.dataset.sources import table_variables
from emdsl.runtime.dataset.stacking import Headings
from emdsl.runtime.dataset.tables import FileHints
from emdsl.runtime.objective.constraints import checked_params
from emdsl.runtime.optimise.settings import Options

DRIVER_KEYWORDS = tuple(option.name for option in fields(Options) if option.name[0] != "_")
_FIT_KEYWORDS = DATA_KEYWORDS + DRIVER_KEYWORDS + SCALE_KEYWORDS


class Fitter:
    def __init__(self, spec: Spec, home: str) -> None:
        self.spec = spec
        self.__module__ = home  # where `pickle` finds FITTER
        self.module: Any = None  # set by `emdsl.load`, whose modules cannot be imported by name

    @entry_point
    def fit(self, data: Any, **keywords: Any) -> Fit:
        """Fit the model to a frame, a mapping from names to arrays, or the path of a table.

        K=3, set={"K": 3}    the size of a dim or the value of a const
        bind                 the columns of a variable: {"y": ["a", "b"]}
        weights              a column's name, or an array
        cells                ("doc", "word") reads a matrix as a row for each nonzero cell
        missing              further codes for an empty cell
        drop_incomplete      drop rows with an empty input, instead of refusing them
        encoding, columns    of a file: its encoding where that is not UTF-8, and its names where it has no header
        init                 starting values by name, some or all
        fixed                values held still; NaN leaves an element free
        restarts, seed       how many starts to try, and their seed
        max_iter, tol        max_iter=0 only evaluates; tol=0 runs every iteration
        accelerate           False gives textbook EM
        hard                 use the most probable hidden values instead of the expectation
        reml                 restricted maximum likelihood, for a normal model
        threads              default: the cores available
        memory               files that need more than this, "2GB" say, are streamed; default: half the machine's
        scheduler            the address of a Dask cluster to fit on; a Dask frame uses the current client
        progress             called as progress(stage, iteration, objective)
        """
        return self._fit(data, *split_keywords(self.spec, keywords, _FIT_KEYWORDS))[0]

    def _fit(
        self, data: Any, settings: dict[str, Any], given: Mapping[str, Any], read: Dataset | None = None
    ) -> tuple[Fit, Dataset]:
        options = Options(**{name: given[name] for name in DRIVER_KEYWORDS if given.get(name) is not None})
        with closing(read or self.read(data, settings, given, in_parts=True)) as dataset:
            if dataset.unseen >= dataset.n and options.max_iter != 0 and not self.spec.has_prior:
                raise InputError("every observation in the data is empty, so there is nothing to fit.")
            record = fit_record(self.spec, dataset, estimate_in_frames(self.spec, dataset, options), options)
        # JSON has no infinity, but a setting may be spelled as text.
        record["set"] = {
            name: str(value) if value in (-math.inf, math.inf) else json_ready(value)
            for name, value in settings.items()
        }
        record["reading"] = json_ready({name: given[name] for name in READING_KEYWORDS if given.get(name) is not None})
        return Fit(self, record, dataset, options.threads), dataset

    def refit(
        self, fit: Fit, data: Any, fixed: Mapping[str, Array], labels: Any, unknown: str, keywords: Mapping[str, Any]
    ) -> Fit:
        """See `Fit.refit`."""
        if unknown not in ("error", "drop"):
            raise InputError(f"unknown takes 'error' or 'drop', not {unknown!r}")
        settings, given = split_keywords(self.spec, keywords, DATA_KEYWORDS + DRIVER_KEYWORDS)
        settings, given = {**fit.params.settings, **settings}, fit.data_options(given)
        given |= {"fixed": {**fixed, **given.get("fixed", {})}, "drop_unknown": unknown == "drop" or None}
        return self._fit(data, settings, given, self.read(data, settings, given, labels=labels))[0]

    @entry_point
    def select(self, data: Any, **keywords: Any) -> Selection:
        """Fit under every combination of the settings that have several values, such as `K=range(1, 7)`.

        The other keywords are those of `fit`. The result's `best` is the fit with the lowest BIC.
        """
        settings, given = split_keywords(self.spec, keywords, _FIT_KEYWORDS)
        latest: tuple[Dataset, dict[str, Any]] | None = None

        def fit_one(chosen: dict[str, Any]) -> tuple[Fit, Dataset]:
            nonlocal latest
            fitted, dataset = self._fit(data, chosen, given, under_settings(*latest, chosen) if latest else None)
            latest = dataset, chosen
            return fitted, dataset

        return compare_settings(self, settings, fit_one)

    @entry_point
    def load(self, path: FilePath) -> Fit:
        """A fit of this model that `fit.save` or `emdsl fit -o` wrote."""
        record = read_fit_record(self.spec, path)
        try:
            givens = givens_for(self.spec, record["set"], {**record["labels"], **record["dims"]})
            record["params"] = checked_params(self.spec, givens, record["params"])
        except InputError as fault:
            raise InputError(f"{path}: {fault}") from None
        return self.restore(record)

    @entry_point
    def simulate(self, params: Mapping[str, Any] | Fit, **keywords: Any) -> dict[str, Array]:
        """Draw latents and observations, by name, from parameters or from a fit.

        N=1000, set={...}    sizes and consts. Groups whose number is set are of equal size
        inputs               a table of the model's inputs, which sets the rows; `bind` and the rest apply to it
        seed                 the same seed, or none, gives the same data
        """
        return self.draw(params, keywords)[0]

    def draw(self, params: Mapping[str, Any] | Fit, keywords: Mapping[str, Any]) -> tuple[dict[str, Array], Dataset]:
        """The result of `simulate`, and the rows and groups that it lies on."""
        spec = self.spec
        values: Any = getattr(params, "params", params)
        if not isinstance(values, Mapping):
            raise InputError("simulate takes a fit, or a mapping from the names of parameters to values")
        settings, given = split_keywords(spec, keywords, ("inputs", "seed", *DATA_KEYWORDS))
        labels = getattr(values, "labels", None)
        settings = {**sizes_of_values(spec, values), **getattr(values, "settings", {}), **settings}
        if given.get("inputs") is None:
            design = invented_design(spec, givens_for(spec, settings, labels))
        else:
            bound = getattr(values, "bind", {})
            reading = {name: value for name, value in getattr(values, "reading", {}).items() if name != "cells"}
            given = reading | {name: value for name, value in given.items() if value is not None}
            starting = [each.name for each in spec.predictables if each.starts_given]
            hints = FileHints.of((), given.get("encoding"), given.get("columns"))
            if starting and (table := as_table(given["inputs"], hints)):
                headings = Headings(spec, {**bound, **(given.get("bind") or {})}, {})
                starting = [name for name in starting if headings.is_in(table, name)]
            inputs = inputs_only(spec, starting)
            known = {each.name: bound[each.name] for each in table_variables(inputs) if each.name in bound}
            given["bind"] = {**known, **(given.get("bind") or {})}
            design = replace(self.read(given["inputs"], settings, given, inputs, labels), spec=spec)
            design.whole.seen |= {name: np.ones(1) for name in starting}
        return draw_data(spec, design, values, given.get("seed")), design

    def read(
        self,
        data: Any,
        settings: Mapping[str, Any],
        given: Mapping[str, Any],
        spec: Any = None,
        labels: Any = None,
        in_parts: bool = False,
        keep: Sequence[str] | None = None,
    ) -> Dataset:
        """The one place where data become a data set. Later data must agree with the `labels` of a fit.

        With `in_parts`, large files and Dask frames may stay out of memory. Close such a data set after use.
        `keep` says that its posteriors will be written out, and names the columns that its parts must carry for that.
        """
        reading = {name: given[name] for name in (*DATA_KEYWORDS, "drop_unknown") if given.get(name) is not None}
        binder, is_file = bind_data, isinstance(data, str | os.PathLike)
        scale = {name: given[name] for name in SCALE_KEYWORDS if given.get(name) is not None}
        if in_parts and ((is_file and not IS_EMBEDDED) or scale or is_dask_frame(data)):
            binder = service("open_data", "reading data in parts")
            reading |= scale | {"keep": keep}
        return binder(spec or self.spec, data, settings=settings, labels=labels, **reading)

    def main(self, argv: Sequence[str] | None = None) -> int:
        """`python FITTER.py DATA [options]`; gives the exit status."""
        return run_fitter_script(self.fit, argv)

    # Pickles go through the fitter, since the classes of a module made in memory cannot be found by name.
    def restore(self, record: Mapping[str, Any]) -> Fit:
        return Fit(self, record)

    def restore_selection(self, *state: Any) -> Selection:
        return Selection(self, *state)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "FITTER" if self.module is None else (getattr, (self.module, "FITTER"))
