"""Fits under several settings, compared by BIC."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice, product
from typing import Any

from emdsl.runtime.analysis.evaluation import Evaluation
from emdsl.runtime.api.listing import Listing, html_text
from emdsl.runtime.api.quantities import check_same_restriction
from emdsl.runtime.api.record import json_ready, json_text
from emdsl.runtime.api.result import Fit
from emdsl.runtime.api.summary import settings_text
from emdsl.runtime.base.extras import service
from emdsl.runtime.base.faults import FitError, InputError
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.dataset.dimensions import DimensionBook

MOST_SELECTION_FITS = 1000


class Selection:
    """`fits` holds those that exist, in the order tried, and `best` the one with the lowest BIC."""

    def __init__(
        self, fitter: Any, over: Sequence[str], fits: list[Fit], classes: list[dict[str, float]], warnings: list[str]
    ) -> None:
        self.fitter, self.over, self.fits, self.classes, self.warnings = fitter, list(over), fits, classes, warnings
        self.best = min(fits, key=lambda each: (each.interrupted, each.bic))

    def _setting(self, fitted: Fit) -> dict[str, Any]:
        return {name: fitted.set[name] for name in self.over}

    def table(self) -> Listing:
        """A row for each fit. `entropy` is 1 for classes that are told apart for certain; `smallest` is a share."""
        rows = Listing(labelled=0, digits=8)
        for fitted, classes in zip(self.fits, self.classes):
            measures = {key: getattr(fitted, key) for key in ("loglik", "n_params", "aic", "bic")}
            rounded = {name: round(value, 4) for name, value in classes.items()}
            rows.append({**self._setting(fitted), **measures, **rounded, "converged": fitted.converged})
        return rows

    def to_frame(self) -> Any:
        """The table as a pandas frame."""
        return self.table().to_frame()

    def _verdict(self) -> str:
        return f"Best by BIC: {settings_text(self._setting(self.best))}"

    def summary(self, warnings: bool = True) -> str:
        notes = [f"warning: {message}" for message in self.warnings if warnings]
        return "\n".join([str(self.table()), "", self._verdict(), *notes])

    def to_json(self) -> str:
        fits = [{**fitted.to_dict(), **classes} for fitted, classes in zip(self.fits, self.classes)]
        return json_text(json_ready({"best": self._setting(self.best), "fits": fits, "warnings": self.warnings}))

    def plot(self) -> Any:
        """A Matplotlib figure of the criteria against the settings."""
        return service("plot_selection", "a plot")(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.fitter.restore_selection, (self.over, self.fits, self.classes, self.warnings)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        lines = "".join(f"<p>{html_text(line)}</p>" for line in [self._verdict(), *self.warnings])
        return f"<div>{self.table()._repr_html_()}{lines}</div>"


def compare_settings(
    fitter: Any, settings: Mapping[str, Any], fit_one: Callable[[dict[str, Any]], tuple[Fit, Dataset]]
) -> Selection:
    """Fit every combination of the settings that have several values. One with no valid fit becomes a warning."""
    over = {
        name: list(islice(values, MOST_SELECTION_FITS + 1))
        for name, values in settings.items()
        if isinstance(values, Iterable) and not isinstance(values, str)
    }
    count = math.prod(map(len, over.values()))
    if not over or not count:
        raise InputError("select needs values to try, such as K=range(1, 7)")
    if count > MOST_SELECTION_FITS:
        raise InputError(f"select tries at most {MOST_SELECTION_FITS} combinations of settings")
    fits: list[Fit] = []
    classes, warnings = [], []
    for values in product(*over.values()):
        chosen = dict(zip(over, values))
        try:
            fitted, dataset = fit_one({**settings, **chosen})
            classes.append(_class_measures(fitted, dataset, list(over)))
        except FitError as fault:
            warnings.append(f"{settings_text(chosen)} has no valid fit: {fault}")
            continue
        except KeyboardInterrupt:
            if not fits:
                raise
            warnings.append(f"interrupted at {settings_text(chosen)}")
            break
        fits.append(fitted)
        warnings += [f"{settings_text(chosen)}: {message}" for message in fitted.warnings]
        if fitted.interrupted:
            break
    if not fits:
        raise FitError("\n".join(warnings))
    check_same_restriction(fits)
    return Selection(fitter, list(over), fits, classes, warnings)


def under_settings(dataset: Dataset, before: Mapping[str, Any], settings: Mapping[str, Any]) -> Dataset | None:
    """Data that were read under other settings; None where a setting that differs bears on how they are read."""
    spec, changed = dataset.spec, {name for name, value in settings.items() if value is not before[name]}
    bearing = {dim for column in spec.columns for dim in (*column.dims, column.labels)}
    bearing |= {*spec.plates, *(dim for rule in spec.size_rules for dim in rule[:2])}
    free = {dim.name for dim in spec.dims if dim.settable and not dim.mentioned} - bearing
    if dataset.in_parts or not changed <= free | set(spec.consts):
        return None
    book, givens = DimensionBook(spec, settings, None), dataset.givens
    labels = {dim: book.labels[dim] for dim in free}
    size = givens.size | {dim: len(own) for dim, own in labels.items()}
    givens = replace(givens, labels=givens.labels | labels, size=size, const=book.const, frames={})
    return replace(dataset, givens=givens)


def _class_measures(fitted: Fit, dataset: Dataset, over: Sequence[str]) -> dict[str, float]:
    """Of the finite latent whose size is varied, or else of the first: ICL, its scaled entropy, and its least share."""
    spec = fitted.spec
    observed = {column.name for column in spec.columns}
    finite = [latent for latent in spec.latents if latent.labels is not None]
    if not any(latent.labels in over or latent.name not in observed for latent in finite):
        return {}
    latent = min(finite, key=lambda each: (each.name in observed, each.labels not in over))
    whole = dataset.n
    with closing(dataset):
        dataset = dataset.in_memory()
    found = Evaluation(spec, dataset, fitted.params, fitted.quadrature_level, fitted.threads).class_totals()
    if latent.name not in found:
        return {}
    sizes, entropy = found[latent.name]
    clarity = 1 - entropy / (sizes.sum() * math.log(len(sizes))) if len(sizes) > 1 else math.nan
    return {
        "icl": fitted.bic + 2 * entropy * whole / dataset.n,
        "entropy": float(clarity),
        "smallest": float(sizes.min() / sizes.sum()),
    }
