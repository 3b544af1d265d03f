"""Predictions for a typical row in a new group, as one input varies: effects and survival curves, with their bands."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from emdsl.report.figures import canvas
from emdsl.report.figures.canvas import MODEL, Panel, describe, left_out_on_failure
from emdsl.report.figures.columns import Written, WrittenTable
from emdsl.report.figures.replicas import Replicas
from emdsl.runtime.api.data_questions import LaterData
from emdsl.runtime.api.listing import cell_text
from emdsl.runtime.base.spec import Array
from emdsl.runtime.dataset.cells import CodedCells, cells_as_labels, cells_as_numbers

MOST_INPUTS, MOST_OUTCOMES, MOST_SURVIVAL_PANELS = 6, 2, 3
MOST_READ_ROWS = 20_000
MOST_BANDED_VALUES = 100  # each costs two predictions
GRID_POINTS, TIME_POINTS = 20, 40


@dataclass
class VariedInput:
    """The values that an input takes in some `rows` of the grid."""

    title: str
    values: Array
    rows: slice
    discrete: bool

    def names(self, places: Sequence[int]) -> list[str]:
        return [cell_text(self.values.tolist()[at], 4) for at in places]


def _choices(entry: Written, line: Any, missing: Any) -> tuple[Any, Array]:
    """The median or the commonest value, and some others. All occur in the data, and so are valid."""
    numbers, text = cells_as_numbers(line, missing)
    if not entry.holds_labels and text is None:
        shares = [0.5, *np.linspace(0.01, 0.99, GRID_POINTS)]
        typical, *others = np.quantile(numbers[np.isfinite(numbers)], shares, method="inverted_cdf")
        return typical, np.unique(others)
    coded = cells_as_labels(line, missing, ())
    labels = [coded.values[at] for at in np.argsort(-np.bincount(coded.codes), kind="stable")]
    labels = [label for label in dict.fromkeys(labels) if label is not None][: canvas.MOST_TICKS]
    return labels[0], np.array(sorted(labels, key=lambda label: (isinstance(label, str), label)), object)


class ReferenceGrid:
    """The first row is the typical one. Each is a group of its own, so that its latents have their prior."""

    def __init__(self, replicas: Replicas, table: WrittenTable) -> None:
        spec, labels = replicas.spec, LaterData(replicas.fit, {}).labels
        known = {*labels, *(dim.name for dim in spec.dims if dim.labels), None}
        inputs = [each for each in table.on_plates if not (each.variable.observed or each.variable.only_bound)]
        inputs = [each for each in inputs if each.variable.name not in spec.censoring]
        groups = [each for each in inputs if each.variable.labels not in known and each.variable.support == "label"]
        self.sweeps: list[VariedInput] = []
        self.typical: dict[str, Any] = {}
        layouts, count = {}, 1
        for entry in (each for each in inputs if not any(each is group for group in groups)):
            shape = (entry.cells.codes if isinstance(entry.cells, CodedCells) else entry.cells).shape
            lines = entry.at(slice(None, None, -(-shape[-1] // MOST_READ_ROWS))).reshape(
                -1, np.prod(shape[:-1], dtype=int)
            )
            titles = [entry.heading]
            if shape[:-1]:
                titles = [f"{entry.heading}[{', '.join(map(str, at))}]" for at in np.ndindex(shape[:-1])]
            layouts[entry.heading] = titles, shape[:-1]
            for title, line in zip(titles, lines.T):
                self.typical[title], values = _choices(entry, line, table.missing)
                if len(values) > 1 and len(self.sweeps) < MOST_INPUTS:
                    discrete = values.dtype == object or len(values) == 2
                    self.sweeps.append(VariedInput(title, values, slice(count, count + len(values)), discrete))
                    count += len(values)
        filled = {title: np.full(count, value, object) for title, value in self.typical.items()}
        for sweep in self.sweeps:
            filled[sweep.title][sweep.rows] = sweep.values
        self.table = table.constant | {each.heading: np.arange(count) for each in groups}
        for heading, (titles, shape) in layouts.items():
            self.table[heading] = np.transpose([filled[title] for title in titles]).reshape(count, *shape)
        self.table = self.table or {"#row": np.zeros(count)}
        self.options = table.options


def _with_band(replicas: Replicas, question: Callable[[Any], Array]) -> Array:
    """[estimate, lower, upper]. Answers that rest on draws are too slow to differentiate, and have no band."""
    fit = replicas.fit.at(replicas.fit.params)
    fit.exact = True  # an approximate posterior is no obstacle
    value = question(fit)
    ends = np.full((2, *value.shape), np.nan)
    if not fit.has_drawn and sum(map(np.size, fit.params.values())) <= MOST_BANDED_VALUES:
        with left_out_on_failure():
            rows = replicas.measured.estimate(question)
            ends = np.reshape([[row[end] for row in rows] for end in ("lower", "upper")], ends.shape)
    return np.array([value, *ends])


def _effect(name: str, measure: str, sweep: VariedInput, lines: Sequence[str], found: Array, axes: Axes) -> None:
    """`found` is [estimate and its ends, value of the input, line]."""
    for number, line in enumerate(lines):
        colour, label = (canvas.class_colour(number), f" {canvas.plain(line, 26)}") if lines[1:] else (MODEL, None)
        if sweep.discrete:
            x = np.arange(len(sweep.values)) + 0.5 * ((number + 0.5) / len(lines) - 0.5)
            axes.vlines(x, *found[1:, :, number], color=colour, alpha=0.45, linewidth=4)
            axes.plot(x, found[0, :, number], "o", color=colour, markersize=4, label=label)
        else:
            canvas.band(axes, sweep.values, *found[..., number], colour=colour, label=label)
    if sweep.discrete:
        canvas.label_ticks(axes, sweep.names(range(len(sweep.values))))
        axes.set_xlim(-0.5, len(sweep.values) - 0.5)
    canvas.log_if_skewed(axes, None if sweep.discrete else sweep.values, found)
    describe(axes, f"Effect of {sweep.title} on {name}", sweep.title, measure)


def _survival(title: str, name: str, times: Array, labels: Sequence[str], found: Array, axes: Axes) -> None:
    """`found` is [estimate and its ends, curve, time]."""
    for number, label in enumerate(labels):
        colour = canvas.class_colour(number) if label else MODEL
        canvas.band(axes, times, *found[:, number], colour=colour, label=canvas.plain(label, 26) or None)
    axes.set_ylim(-0.02, 1.02)
    canvas.log_if_skewed(axes, x=times)
    describe(axes, title, name, "share above")


def _moving(grid: ReferenceGrid, values: Array) -> list[VariedInput]:
    return [each for each in grid.sweeps if not np.allclose(values[each.rows], values[0], rtol=1e-9, atol=0)]


def _censored_panels(name: str, replicas: Replicas, grid: ReferenceGrid) -> Iterator[Panel]:
    """The effect is on the share above a middling bound, since a mean or a median may be infinite."""
    bounds = np.concatenate([np.ravel(replicas.drawn[0][f"{name}#{end}"]) for end in ("low", "high")])
    times = np.quantile(bounds[np.isfinite(bounds)], np.linspace(0, 1, TIME_POINTS + 1), method="inverted_cdf")
    middle, times = times[TIME_POINTS // 2], np.union1d(times, np.linspace(times[0], times[-1], TIME_POINTS))

    def above(fit: Any) -> Array:
        found = fit.predict(grid.table, name, **grid.options)
        return 1 - found.cdf(times).reshape(len(found.axes[0][1]), -1, len(times))[:, 0]

    found = _with_band(replicas, above)
    sweeps = _moving(grid, found[0])
    if not sweeps:
        yield partial(_survival, f"Survival of {name}", name, times, [""], found[:, :1])
    for sweep in sweeps[:MOST_SURVIVAL_PANELS]:
        count = len(sweep.values)
        places = (
            range(min(count, len(canvas.CLASS_COLOURS)))
            if sweep.discrete
            else sorted({count // 8, count // 2, count * 7 // 8})
        )
        labels, own = [f"= {each}" for each in sweep.names(places)], found[:, sweep.rows][:, places]
        yield partial(_survival, f"Survival of {name} by {sweep.title}", name, times, labels, own)
    for sweep in sweeps:
        yield partial(
            _effect, name, f"share above {middle:.4g}", sweep, [""], found[:, sweep.rows][..., times == middle]
        )


def _observed_panels(name: str, replicas: Replicas, grid: ReferenceGrid) -> Iterator[Panel]:
    """The mean of each element, or the probability of each label of the first."""
    first = replicas.fit.predict(grid.table, name, **grid.options)
    labels, lines, measure = first.labels, replicas.element_titles(name, first.dims[1:]), "mean"
    if labels is not None and len(labels) == 2:
        measure = f"probability of {labels[1]}"
    elif labels is not None:
        lines, measure = labels, f"probability, for {lines[0]}" if lines[1:] else "probability"
    if len(lines) > len(canvas.CLASS_COLOURS) and labels is not None and len(labels) > 2:
        return

    def means(fit: Any) -> Array:
        found = fit.predict(grid.table, name, **grid.options)
        values = found.mean if labels is None else found.probabilities[..., int(len(labels) == 2) :]
        return values.reshape(len(values), -1)[:, : len(lines)]

    lines = lines[: len(canvas.CLASS_COLOURS)]
    found = _with_band(replicas, means)
    for sweep in _moving(grid, found[0]):
        yield partial(_effect, name, measure, sweep, lines, found[:, sweep.rows])


def effect_panels(replicas: Replicas) -> tuple[list[Panel], dict[str, Any]]:
    """And the typical value of each input. The steps of a sequence have no typical row."""
    spec, found = replicas.spec, list[Panel]()
    if not spec.plates or spec.sequence or not (spec.censored or replicas.inputs()) or not replicas.written:
        return found, {}
    typical: dict[str, Any] = {}
    with left_out_on_failure():
        grid = ReferenceGrid(replicas, replicas.written)
        typical, names = grid.typical, replicas.outcomes[:MOST_OUTCOMES]
        for name in (name for name in names if name in spec.censored or grid.sweeps):
            with left_out_on_failure():
                panels = (_censored_panels if name in spec.censored else _observed_panels)(name, replicas, grid)
                found += islice(panels, canvas.MOST_PANELS // len(names))
    return found, typical
