"""Estimates with their intervals, and the climb that led to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice, product
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from emdsl.report.figures import canvas
from emdsl.report.figures.canvas import DATA, MODEL, Panel, describe
from emdsl.runtime.analysis.intervals import wald_interval
from emdsl.runtime.api.quantities import quantities_of
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array

MOST_MEASURED_VALUES = 500  # standard errors cost two passes over the data for each
LEVEL = 0.95
LEGEND_BESIDE: dict[str, Any] = {"fontsize": 7.5, "title_fontsize": 7.5, "frameon": False, "handletextpad": 0}


@dataclass
class Estimates:
    """A parameter or a derived quantity. Errors and intervals are NaN where there are none."""

    name: str
    axes: list[tuple[str, list[Any]]]
    value: Array
    error: Array
    lower: Array
    upper: Array
    distinct: Array  # false above the diagonal of a covariance

    @property
    def title(self) -> str:
        return f"{self.name}[{', '.join(dim for dim, _ in self.axes)}]" if self.axes else self.name

    def rows(self, most: int) -> list[tuple[str, float, float, float, float]]:
        places = islice(compress(product(*(labels for _, labels in self.axes)), self.distinct.flat), most)
        numbers = (
            np.asarray(each)[self.distinct][:most].tolist() for each in (self.value, self.error, self.lower, self.upper)
        )
        return list(zip((", ".join(map(str, place)) if place else self.name for place in places), *numbers))


def estimates_of(fit: Any, data: Any, **data_options: Any) -> list[Estimates]:
    if fit.errors is None and sum(np.size(value) for value in fit.params.values()) <= MOST_MEASURED_VALUES:
        try:
            fit.stderr()
        except InputError:  # a loaded fit does not hold its data
            if data is not None:
                fit.stderr(data, **data_options)
    parameters, found = {each.name: each for each in fit.spec.parameters}, []
    for name, value in {**fit.params, **fit.derived}.items():
        error = np.asarray((fit.errors or {}).get(name, np.full(np.shape(value), np.nan)), dtype=float)
        low, high = (each.reshape(error.shape) for each in quantities_of(fit, name)[0].bounds())
        ends = wald_interval(np.asarray(value), error, low, high, LEVEL)
        distinct = np.ones(np.shape(value), bool)
        if name in parameters and parameters[name].domain in ("covariance", "correlation"):
            distinct = np.tril(distinct)
        found.append(Estimates(name, fit.axes(name), np.asarray(value), error, *ends, distinct))
    return found


def _intervals(title: str, estimates: Sequence[Estimates], axes: Axes) -> None:
    labels, value, _, lower, upper = zip(*(row for each in estimates for row in each.rows(canvas.MOST_TICKS)))
    places = np.arange(len(labels))
    axes.hlines(places, lower, upper, color=MODEL, linewidth=2)
    axes.plot(value, places, "o", color=DATA, markersize=4)
    canvas.label_ticks(axes, labels, "y")
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=5)
    describe(axes, title)


def _by_label(estimates: Estimates, axes: Axes) -> None:
    """The longest axis runs across, with dots for each element of the others, or rows of colour if they are many."""
    long = int(np.argmax(estimates.value.shape))
    dim, labels = estimates.axes[long]
    value, lower, upper = (
        np.moveaxis(each, long, -1).reshape(-1, len(labels))
        for each in (estimates.value, estimates.lower, estimates.upper)
    )
    others = product(*(each for axis, (_, each) in enumerate(estimates.axes) if axis != long))
    names, places = [", ".join(map(str, place)) for place in others], np.arange(len(labels))
    if len(names) > len(canvas.CLASS_COLOURS) or len(labels) > 100:
        axes.figure.colorbar(axes.imshow(value, aspect="auto"), ax=axes).ax.tick_params(labelsize=8)
        canvas.label_ticks(axes, names, "y")
    else:
        for number, name in enumerate(names):
            x, colour = places + 0.6 * ((number + 0.5) / len(names) - 0.5), canvas.class_colour(number)
            axes.vlines(x, lower[number], upper[number], color=colour, alpha=0.5, linewidth=1.2)
            axes.plot(x, value[number], "o", color=colour, ms=3, label=f" {canvas.plain(name, 20)}" if name else None)
        if any(names):
            title = canvas.plain(", ".join(name for axis, (name, _) in enumerate(estimates.axes) if axis != long), 20)
            axes.legend(title=title, loc="upper left", bbox_to_anchor=(1, 1), **LEGEND_BESIDE)
    canvas.label_ticks(axes, labels)
    describe(axes, estimates.title, dim)


def estimate_panels(estimates: Sequence[Estimates]) -> Iterator[Panel]:
    scalars = [each for each in estimates if not each.axes][: canvas.MOST_TICKS]
    if scalars:
        yield partial(_intervals, "Single values", scalars)
    for each in estimates:
        if each.axes and each.value.size:
            few = each.distinct.sum() <= (canvas.MOST_TICKS if len(each.axes) == 1 else 12)
            yield partial(_intervals, each.title, [each]) if few else partial(_by_label, each)


def trace_panels(fit: Any) -> Iterator[Panel]:
    trace = np.array(fit.trace, dtype=float)
    measure = "objective" if fit.spec.has_prior or fit.hard else "log-likelihood"

    def climb(axes: Axes) -> None:
        axes.plot(trace, color=DATA, marker="o" if len(trace) <= 60 else "", markersize=3, linewidth=1.2)
        canvas.whole_ticks(axes)
        describe(axes, "The best start", "iteration", measure)

    def remainder(axes: Axes) -> None:
        left = np.where(trace < trace[-1], trace[-1] - trace, np.nan)
        axes.plot(np.log10(left), color=DATA, marker="o" if len(trace) <= 60 else "", markersize=3, linewidth=1.2)
        canvas.whole_ticks(axes)
        describe(axes, "Left to climb", "iteration", "log10 of the gap to the end")

    yield climb
    if len(trace) > 2:
        yield remainder
