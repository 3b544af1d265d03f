"""The fan of a forecast, for the longest sequence."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
from matplotlib.axes import Axes

from emdsl.report.figures import canvas
from emdsl.report.figures.canvas import CLASS_COLOURS, DATA, MODEL, Panel, describe, left_out_on_failure
from emdsl.report.figures.columns import WrittenTable
from emdsl.report.figures.replicas import Replicas
from emdsl.runtime.base.spec import Array
from emdsl.runtime.dataset.cells import CodedCells, code_cells

MOST_HISTORY = 1000  # steps that a forecast is given
MOST_STEPS, SHOWN_STEPS = 12, 60
MOST_FANS = 6
LEVELS = (0.95, 0.8, 0.5)


def _fan(title: str, seen: Array, ahead: Array, quantiles: Array, axes: Axes) -> None:
    """`seen` has steps and values; `quantiles` is [step, lower ends, then the median, then upper ends]."""
    for at, level in enumerate(LEVELS):
        axes.fill_between(ahead, quantiles[:, at], quantiles[:, -1 - at], color=MODEL, alpha=0.2, linewidth=0)
        axes.fill_between([], [], color=MODEL, alpha=1 - 0.8 ** (at + 1), linewidth=0, label=f"{level:.0%}")
    axes.plot(ahead, quantiles[:, len(LEVELS)], color=MODEL, linewidth=1.5, marker="_")
    axes.plot(*seen, color=DATA, linewidth=0.8, marker="o", markersize=2)
    canvas.log_if_skewed(axes, y=np.append(seen[1], quantiles))
    canvas.whole_ticks(axes)
    describe(axes, f"Forecast of {title}", "step", title)


def _chances(title: str, labels: list[object], ahead: Array, chances: Array, axes: Axes) -> None:
    for colour, label, own in zip(CLASS_COLOURS, labels, chances.T):
        axes.plot(ahead, own, "o-", color=colour, markersize=3, label=f" {canvas.plain(label, 26)}")
    axes.set_ylim(-0.02, 1.02)
    canvas.whole_ticks(axes)
    describe(axes, f"Forecast of {title}", "step", "probability")


def _longest(replicas: Replicas, table: WrittenTable) -> Array:
    """Its rows in the table."""
    spec = replicas.spec
    for each in (each for each in table.on_plates if each.variable.name == spec.sequence_by):
        codes = code_cells(each.cells).codes
        return np.flatnonzero(codes == np.bincount(codes).argmax())
    first = next(each.cells for each in table.on_plates if each.variable.dims[0] == spec.plates[0])
    return np.arange((first.codes if isinstance(first, CodedCells) else first).shape[-1])


def _panels_of(name: str, replicas: Replicas, table: WrittenTable) -> Iterator[Panel]:
    """Inputs are known only for the steps in the data, so a model that needs them forecasts the last of those."""
    fit, spec, rows = replicas.fit, replicas.spec, _longest(replicas, table)
    inputs = [each for each in spec.columns if not each.observed and each.name != spec.sequence_by]
    steps = int(np.clip(len(rows) // 4, 1, MOST_STEPS))
    known = len(rows) - steps * any(each.dims[:1] == spec.plates[:1] for each in inputs)

    def cut(chosen: Array) -> dict[str, Array]:
        return table.constant | {each.heading: each.at(chosen) for each in table.on_plates}

    past, held = cut(rows[:known][-MOST_HISTORY:]), cut(rows[known:]) if known < len(rows) else None
    forecast, ahead = fit.forecast(past, name, steps, held, **table.options), known + 1 + np.arange(steps)
    titles = replicas.element_titles(name, forecast.dims[1:])
    if forecast.labels is not None:
        chances = forecast.probabilities.reshape(steps, -1, len(forecast.labels))
        for at, title in enumerate(titles if len(forecast.labels) <= len(CLASS_COLOURS) else ()):
            yield partial(_chances, title, forecast.labels, ahead, chances[:, at])
        return
    levels = [*((1 - level) / 2 for level in LEVELS), 0.5, *((1 + level) / 2 for level in LEVELS[::-1])]
    quantiles, shown = forecast.quantile(levels).reshape(steps, -1, len(levels)), rows[-SHOWN_STEPS:]
    recent, places = fit.dataset(cut(shown), **table.options).whole, np.arange(len(rows))[-SHOWN_STEPS:] + 1
    seen = np.where(recent.seen.get(name, 0), recent.data.get(name, np.zeros(len(shown))), np.nan)
    for at, (title, values) in enumerate(zip(titles, seen.reshape(-1, len(shown)))):
        yield partial(_fan, title, np.array([places, values]), ahead, quantiles[:, at])


def forecast_panels(replicas: Replicas) -> list[Panel]:
    found: list[Panel] = []
    if not (replicas.spec.sequence and replicas.written):
        return found
    for name in replicas.outcomes[:MOST_FANS]:
        with left_out_on_failure():
            found += islice(_panels_of(name, replicas, replicas.written), MOST_FANS - len(found))
    return found
