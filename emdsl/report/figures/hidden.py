"""Panels of the posterior of each latent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from emdsl.language.checker import check_source
from emdsl.report.figures import canvas
from emdsl.report.figures.canvas import CLASS_COLOURS, DATA, DATA_FILL, Panel, class_colour, describe
from emdsl.report.figures.checks import MOST_BARS, MOST_SHOWN_STEPS, bin_edges, step_title
from emdsl.report.figures.replicas import Replicas, Series, overall_means
from emdsl.runtime.analysis.intervals import wald_interval
from emdsl.runtime.api.predictions import Prediction
from emdsl.runtime.base.spec import Array, Latent
from emdsl.runtime.dataset.blocks import ancestor_of
from emdsl.runtime.kernels.draws import NoClosedForm

MOST_INTERVALS = 80
MOST_ELEMENTS = 3  # of a vector latent
RANGES = {
    **dict.fromkeys(("positive", "nonnegative", "count"), (0.0, np.inf)),
    **dict.fromkeys(("unit", "open_unit", "simplex"), (0.0, 1.0)),
}


class Classes:
    """A finite latent, with `chance` [elements, states]."""

    def __init__(self, name: str, labels: Sequence[object], chance: Array, weight: Array) -> None:
        self.name, self.labels, self.chance, self.weight = name, labels, np.nan_to_num(chance), weight
        self.names = [canvas.plain(f"{name.lstrip('_')} = {label}", 26) for label in labels]
        self.colours = [class_colour(number) for number in range(len(labels))]

    def sizes(self, axes: Axes) -> None:
        shares = (self.weight @ self.chance / self.weight.sum())[:MOST_BARS]
        axes.bar(np.arange(len(shares)), shares, color=self.colours[:MOST_BARS])
        canvas.label_ticks(axes, self.labels[:MOST_BARS])
        describe(axes, f"{self.name}: expected shares", self.name, "share")

    def certainty(self, axes: Axes) -> None:
        edges = np.linspace(np.floor(20 / len(self.labels)) / 20, 1, 21)
        best = np.minimum(self.chance.max(1), 1)
        shares = np.histogram(best, edges, weights=self.weight)[0] / self.weight.sum()
        axes.stairs(shares, edges, fill=True, color=DATA_FILL)
        describe(axes, f"{self.name}: how certain", "probability of the likeliest value", "share")

    def over_time(self, steps: slice, axes: Axes) -> None:
        chance = self.chance[steps][:MOST_SHOWN_STEPS]
        places = np.arange(1, len(chance) + 1)
        labels = self.names if len(self.names) <= len(CLASS_COLOURS) else ()
        axes.stackplot(places, chance.T, labels=labels, colors=self.colours, step="mid", linewidth=0, alpha=0.85)
        axes.margins(0)
        describe(axes, f"{self.name} over time", step_title(len(self.chance[steps])), "probability")

    def _coloured(self, axes: Axes, x: Array, y: Array, rows: slice = slice(None)) -> None:
        likeliest = self.chance[rows][: len(x)].argmax(1)
        canvas.scatter(axes, x, y, np.array(self.colours)[likeliest], alpha=0.8)
        for name, colour in zip(self.names, self.colours):
            axes.plot([], [], "o", color=colour, markersize=4, label=name)

    def on_series(self, series: Series, steps: slice, axes: Axes) -> None:
        values = series.data[steps][:MOST_SHOWN_STEPS]
        places = np.arange(1, len(values) + 1)
        axes.plot(places, values, color=DATA_FILL, linewidth=0.6, zorder=0)
        self._coloured(axes, places, values, steps)
        describe(axes, f"{series.title} by likeliest {self.name}", step_title(len(series.data[steps])))

    def on_pair(self, x: Series, y: Series, axes: Axes) -> None:
        self._coloured(axes, x.data, y.data)
        describe(axes, f"The data by likeliest {self.name}", x.title, y.title)

    def on_histogram(self, series: Series, axes: Axes) -> None:
        edges, seen = bin_edges(series.data, whole=series.whole), np.isfinite(series.data)
        weights = (self.chance.T * self.weight)[:, seen] / self.weight[seen].sum()
        values = [series.data[seen]] * len(weights)
        axes.hist(values, edges.tolist(), weights=list(weights), stacked=True, color=self.colours, label=self.names)
        describe(axes, f"{series.title}, shared out by {self.name}", series.title, "share")

    def profiles(self, columns: Sequence[Series], axes: Axes) -> None:
        for chance, name, colour in zip(self.chance.T, self.names, self.colours):
            means = [overall_means(each.numbers, self.weight * chance)[0] for each in columns]
            axes.plot(means, "o-", color=colour, markersize=3, linewidth=1.2, label=name)
        canvas.label_ticks(axes, [each.title for each in columns])
        alike = len({each.mean_title for each in columns}) == 1
        describe(axes, f"The columns by {self.name}", y=columns[0].mean_title if alike else "mean")


def _class_panels(replicas: Replicas, latent: Latent, plate: str, chance: Array) -> Iterator[Panel]:
    """`chance` is [plate, other elements, states]."""
    labels, weight = replicas.givens.labels[latent.labels], replicas.weight(plate)
    classes = Classes(latent.name, labels, chance.reshape(-1, len(labels)), np.repeat(weight, chance.shape[1]))
    rows = replicas.spec.plates[0]
    timed = replicas.spec.sequence and plate == rows and chance.shape[1] == 1
    yield partial(classes.over_time, replicas.longest_sequence) if timed else classes.sizes
    yield classes.certainty
    if chance.shape[1] > 1 or len(labels) > len(CLASS_COLOURS):
        return
    owner = ancestor_of(replicas.spec, replicas.block, rows, plate)
    by_row = Classes(latent.name, labels, chance[owner, 0], replicas.weight(rows))
    seen = replicas.observations(simulated=False)
    columns = [each for each in seen if each.plate == rows and each.has_mean and each.variable != latent.name]
    numeric = [each for each in columns if not each.labels]
    given = [each for each in replicas.inputs() if each.plate == rows and not each.labels]
    if timed and numeric:
        yield partial(by_row.on_series, numeric[0], replicas.longest_sequence)
    elif len(numeric) > 1 or (numeric and given and not numeric[0].whole):
        yield partial(by_row.on_pair, *(numeric[:2] if len(numeric) > 1 else (given[0], numeric[0])))
    elif numeric:
        yield partial(by_row.on_histogram, numeric[0])
    if len(columns) > len(numeric) or len(columns) > 2:
        yield partial(by_row.profiles, columns)


def _path(title: str, summary: Array, axes: Axes) -> None:
    """`summary` has the means, and the ends of the intervals."""
    mean, lower, upper = shown = summary[:, :MOST_SHOWN_STEPS]
    steps = np.arange(1, len(mean) + 1)
    axes.fill_between(steps, lower, upper, color=DATA_FILL, linewidth=0)
    axes.plot(steps, mean, color=DATA, linewidth=1.2)
    canvas.log_if_skewed(axes, y=shown)
    describe(axes, f"{title} over time", step_title(summary.shape[1]), "mean and 95% interval")


def _ranked(title: str, plate: str, summary: Array, axes: Axes) -> None:
    ranks = np.unique(np.linspace(0, summary.shape[1] - 1, MOST_INTERVALS).round().astype(int))
    mean, lower, upper = shown = summary[:, np.argsort(summary[0], kind="stable")[ranks]]
    axes.vlines(ranks + 1, lower, upper, color=DATA_FILL)
    axes.plot(ranks + 1, mean, "o", color=DATA, markersize=2.5)
    canvas.log_if_skewed(axes, y=shown)
    canvas.whole_ticks(axes)
    describe(axes, title, f"{plate}, in rising order", "mean and 95% interval")


def _means_together(titles: Sequence[str], mean: Array, axes: Axes) -> None:
    canvas.scatter(axes, mean[:, 0], mean[:, 1], DATA)
    describe(axes, "Posterior means", *titles[:2])


def _summary(replicas: Replicas, name: str, mean: Array, sd: Array) -> tuple[Replicas, list[Array]]:
    """Means and intervals, with the sample that they are of.

    Quantiles by drawing are slow, so a posterior with no closed law has intervals from its moments, within its support.
    """
    predictor = replicas.smaller.predictor
    with canvas.left_out_on_failure(), suppress(NoClosedForm):
        if all(predictor.visit(lambda block: replicas.spec.predictive(*block.state or (), name))):
            found = Prediction(predictor, predictor.targets[name], 0.95)
            return replicas.smaller, [found.mean, found.lower, found.upper]
    support = check_source(replicas.spec.source, "model").variables[name].support
    low, high = (np.full(mean.shape, end) for end in RANGES.get(support, (-np.inf, np.inf)))
    return replicas, [mean, *wald_interval(mean, sd, low, high, 0.95)]


def _number_panels(replicas: Replicas, latent: Latent, plate: str, mean: Array, sd: Array) -> Iterator[Panel]:
    replicas, found = _summary(replicas, latent.name, mean, sd)
    summary = np.moveaxis(np.array(found), 1 + latent.loops.index(plate), -1)
    summary = summary.reshape(3, -1, summary.shape[-1]).swapaxes(0, 1)
    titles = replicas.element_titles(latent.name, [dim for dim in (*latent.loops, *latent.shape) if dim != plate])
    timed = replicas.spec.sequence and plate == replicas.spec.plates[0]
    for title, own in zip(titles[:MOST_ELEMENTS], summary):
        if timed:
            yield partial(_path, title, own[:, replicas.longest_sequence])
        else:
            yield partial(_ranked, title, plate, own)
    if len(titles) > 1 and not timed:
        yield partial(_means_together, titles, summary[:, 0].T)


def posterior_panels(replicas: Replicas) -> Iterator[Panel]:
    observed = {column.name for column in replicas.spec.columns}
    # An observation is a latent only in its empty cells, and is worth showing only as partly known classes.
    latents = [each for each in replicas.spec.latents if each.name not in observed or (each.labels and not each.chain)]
    latents = [each for each in latents if each.name not in observed or replicas.dataset.has_gaps]
    means, spreads = replicas.evaluation.posterior_and_sd() if latents else ({}, {})
    for latent in latents:
        plate = next((dim for dim in latent.loops if dim in replicas.spec.plates), None)
        if plate is None or latent.name not in means:
            continue
        if latent.labels:
            mean = np.moveaxis(means[latent.name], latent.loops.index(plate), 0)
            yield from _class_panels(replicas, latent, plate, mean.reshape(len(mean), -1, mean.shape[-1]))
        else:
            yield from _number_panels(replicas, latent, plate, means[latent.name], spreads[latent.name])
