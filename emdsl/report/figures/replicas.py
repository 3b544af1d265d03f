"""A sample of the data, beside data sets simulated from the fit on the same inputs, groups and empty cells."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, product
from typing import Any

import numpy as np

from emdsl.report.figures.canvas import left_out_on_failure
from emdsl.report.figures.columns import WrittenTable
from emdsl.runtime.analysis.evaluation import as_one_block
from emdsl.runtime.analysis.prediction import Predictor
from emdsl.runtime.analysis.simulation import recorded_sample
from emdsl.runtime.api.data_questions import predictor_for
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Column
from emdsl.runtime.dataset.blocks import cut_block, rows_are_units

MOST_ROWS = 20_000
MOST_STEPS = 5_000
MOST_PREDICTED_ROWS = 3_000
MOST_CELLS = 1_000_000  # in one data set
MOST_COLUMNS = 60  # of one variable
FEWEST_GROUPS = 50
REPLICAS = (10, 100)  # the fewest and the most
SIMULATED_CELLS = 1_000_000
SIMULATED_STEPS = 20_000  # a chain is drawn in a loop over them


@dataclass
class Series:
    """One column. NaN marks an empty cell; labels are positions."""

    variable: str
    title: str
    plate: str
    values: Array  # [data and then each replica, elements]; an input has the data alone
    weight: Array
    labels: Sequence[Any] | None = None
    whole: bool = False

    @property
    def data(self) -> Array:
        return self.values[0]

    @property
    def has_mean(self) -> bool:
        return self.labels is None or len(self.labels) == 2 or not any(isinstance(x, str) for x in self.labels)

    @property
    def numbers(self) -> Array:
        """Values whose mean says something: of two labels, whether it is the second."""
        if self.labels is None or len(self.labels) == 2:
            return self.values
        return np.interp(self.values, np.arange(len(self.labels)), np.array(self.labels, float))

    @property
    def mean_title(self) -> str:
        return f"share with {self.labels[1]}" if self.labels and len(self.labels) == 2 else "mean"


def means_by(values: Array, weight: Array, bins: Array, count: int) -> Array:
    """[data sets, bins]: weighted means, without the empty cells."""
    known = np.isfinite(values) & (bins >= 0)
    sums = [np.bincount(bins[k], (line * weight)[k], count) for line, k in zip(values, known)]
    return np.array(sums) / np.array([np.bincount(bins[k], weight[k], count) for k in known])


def overall_means(values: Array, weight: Array) -> Array:
    return means_by(values, weight, np.zeros(len(weight), np.intp), 1)[:, 0]


def _sampled(dataset: Any, rows: int) -> Any:
    """Few enough rows to draw quickly. A weighted row is written out, so that each copy gets its own draw."""
    spec, rng, dataset = dataset.spec, np.random.default_rng(0), replace(dataset, unknown_inputs={})
    if not spec.plates or not spec.divisible:
        return replace(dataset, places={})
    width = sum(values.size for values in dataset.whole.data.values()) // dataset.rows
    most = int(np.clip(MOST_CELLS // max(width, 1), 500, min(MOST_STEPS, rows) if spec.sequence else rows))
    if not rows_are_units(spec):
        units = most if spec.sequence else max(FEWEST_GROUPS, most * dataset.units // dataset.rows)
        return replace(dataset.sample(units, rng), places={})
    reach, count = np.cumsum(dataset.whole.weight), min(max(round(dataset.n), dataset.rows), most)
    offsets = rng.random(count) if count < dataset.n else 0.5
    picks = np.searchsorted(reach[:-1], (np.arange(count) + offsets) * reach[-1] / count, side="right")
    whole = replace(cut_block(spec, dataset.whole, {spec.plates[0]: picks}), weight=np.ones(count))
    return replace(dataset, whole=whole, n=float(count), places={})


class Replicas:
    def __init__(self, fit: Any, data: Any, **data_options: Any) -> None:
        self.fit, self.spec, self._data, self._options = fit, fit.spec, data, data_options
        self.everything = fit.evaluate(data, in_parts=True, **data_options)
        with closing(self.everything.dataset) as whole:
            self._fits_in_memory = whole.in_memory() is whole
            self._take(whole.in_memory(), MOST_ROWS)
        self.outcomes = [*self.spec.censored, *(each.name for each in self.spec.columns if each.observed)]

    def _take(self, dataset: Any, rows: int) -> None:
        self.dataset = _sampled(dataset, rows)
        self.givens, self.block = self.dataset.givens, as_one_block(self.dataset)
        self.is_sample = self.dataset.n < self.everything.dataset.n - 1

    @cached_property
    def smaller(self) -> Replicas:
        """With a sample that is small enough for predictions."""
        other = copy(self)
        for name in ("evaluation", "drawn", "ages", "predictor"):
            vars(other).pop(name, None)
        other._take(self.dataset, MOST_PREDICTED_ROWS)
        return other

    @cached_property
    def predictor(self) -> Predictor:
        return predictor_for(self.fit, self.evaluation, 0)

    @cached_property
    def written(self) -> WrittenTable | None:
        with left_out_on_failure():
            return WrittenTable(self.fit, self._data, **self._options) if self._fits_in_memory else None
        return None

    @cached_property
    def measured(self) -> Any:
        """A copy of the fit that has its observed information, which a loaded one lacks."""
        fit = copy(self.fit)
        vars(fit).update(vars(self.fit))
        try:
            fit.uncertainty()
        except InputError:
            fit.uncertainty(self._data, **self._options)
        return fit

    @cached_property
    def evaluation(self) -> Any:
        """Of the sample."""
        return self.everything.of(self.dataset)

    @cached_property
    def drawn(self) -> list[dict[str, Array]]:
        affordable = SIMULATED_CELLS // max(sum(values.size for values in self.block.data.values()), 1)
        if self.block.first is not None:
            affordable = min(affordable, SIMULATED_STEPS // int(self.ages.max() + 1))
        fewest = REPLICAS[0] if self.dataset.rows <= 5 * MOST_ROWS else 5
        rng, values = np.random.default_rng(0), self.everything.values
        with np.errstate(all="ignore"):
            count = int(np.clip(affordable, fewest, REPLICAS[1]))
            return [
                recorded_sample(partial(self.spec.simulate, values, self.givens), self.block, rng) for _ in range(count)
            ]

    @cached_property
    def ages(self) -> Array:
        """Each row's place in its sequence."""
        position = np.arange(self.dataset.rows)
        return position - np.maximum.accumulate(position * (self.block.first != 0))

    @property
    def longest_sequence(self) -> slice:
        end = int(self.ages.argmax()) + 1
        return slice(end - 1 - int(self.ages.max()), end)

    def weight(self, plate: str) -> Array:
        return self.block.weight if plate == self.spec.plates[0] else np.ones(self.block.size[plate])

    def element_titles(self, name: str, dims: Sequence[str]) -> list[str]:
        """For a variable with these dimensions beside its plate."""
        labels = [self.givens.labels.get(dim) or range(self.givens.size[dim]) for dim in dims]
        read = self.dataset.bind.get(name, ())
        if len(read) == np.prod([len(each) for each in labels]):
            return list(read[:MOST_COLUMNS])
        places = islice(product(*labels), MOST_COLUMNS)
        return [f"{name}[{', '.join(map(str, place))}]" if place else name for place in places]

    def _series(self, column: Column, others: Sequence[Array]) -> list[Series]:
        plate, data = column.dims[0], self.block.data[column.name]
        seen = np.broadcast_to(self.block.seen.get(column.name, 1) != 0, data.shape)
        lines = [np.reshape(each, (-1, data.shape[-1]))[:MOST_COLUMNS] for each in (seen, data, *others)]
        values = np.where(lines[0], np.array(lines[1:], dtype=float), np.nan)
        labels = self.givens.labels.get(column.labels) if column.labels else None
        labels = [0, 1] if labels is None and column.support == "binary" else labels
        return [
            Series(column.name, title, plate, values[:, at], self.weight(plate), labels, column.support == "count")
            for at, title in enumerate(self.element_titles(column.name, column.dims[1:]))
        ]

    def observations(self, simulated: bool = True) -> list[Series]:
        columns = [each for each in self.spec.columns if each.observed and each.name in self.block.data]
        found = (self._series(each, [d[each.name] for d in self.drawn] if simulated else []) for each in columns)
        return [series for each in found for series in each if np.isfinite(series.data).any()]

    def inputs(self) -> list[Series]:
        """Those that vary, other than groups and bounds."""
        columns = [each for each in self.spec.columns if not (each.observed or each.only_bound)]
        columns = [each for each in columns if each.name in self.block.data and each.labels not in self.spec.plates]
        return [series for each in columns for series in self._series(each, []) if np.ptp(series.data) > 0]

    def explanatory_inputs(self) -> list[Series]:
        """Without those that only say how a value was censored."""
        return [each for each in self.inputs() if each.variable not in self.spec.censoring]
