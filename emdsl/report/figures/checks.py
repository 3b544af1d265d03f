"""The fitted model against the data: each statistic of the data, beside its spread over simulated data sets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations, groupby, islice, product

import numpy as np
from matplotlib.axes import Axes

from emdsl.report.figures import canvas
from emdsl.report.figures.canvas import DATA, DATA_FILL, MODEL, Panel, describe
from emdsl.report.figures.censoring import censoring_panels
from emdsl.report.figures.replicas import Replicas, Series, means_by, overall_means
from emdsl.runtime.base.spec import Array
from emdsl.runtime.dataset.blocks import ancestor_of

MOST_BARS = 30
MOST_SEPARATE_COLUMNS = 6
MOST_INPUT_PANELS = 4
MOST_SHOWN_STEPS = 200
MOST_LAGS = 15
SHORT_SEQUENCE = 40
INPUT_BINS = 8
MOST_CELLS = 400


def step_title(count: int) -> str:
    """The title of an axis that shows the start of a sequence of `count` steps."""
    return "step" if count <= MOST_SHOWN_STEPS else f"step (the first {MOST_SHOWN_STEPS} of {count:,})"


def bin_edges(data: Array, simulated: Array | None = None, whole: bool = False) -> Array:
    """Bins over the data but for far outliers, and over as much of the model's own range as lies near them."""
    known = data[np.isfinite(data)]
    low, high = np.quantile(known, [0.01, 0.99])
    reach = (high - low) / 3 or np.ptp(known) or abs(low) or 1.0
    ends = [known.min(), known.max()]
    if simulated is not None and np.isfinite(simulated).any():
        ends += list(np.quantile(simulated[np.isfinite(simulated)], [0.003, 0.997]))
    low, high = max(min(ends), low - reach), min(max(ends), high + reach)
    low, high = (low, high) if high > low else (low - reach, high + reach)
    count = int(np.clip(1.5 * len(known) ** 0.5, 8, 45))
    if whole:
        width = np.ceil((high - low + 1) / count)
        return np.arange(np.floor(low), high + width + 1, width) - 0.5
    levels = np.unique(known)
    step = np.median(np.diff(levels)) if 8 < len(levels) < len(known) / 2 else 0.0
    if step > (high - low) / count / 5:  # rounded data: every bin must hold as many of the possible values
        width = step * max(round((high - low) / count / step), 1)
        start = levels[0] - step / 2 + width * np.floor((low - levels[0]) / width)
        return np.arange(start, high + 1.5 * width, width)
    return np.linspace(low, high, count + 1)


def input_bins(x: Array) -> Array:
    """For each value, its bin: one for each level if they are few, and else bins of equal counts."""
    levels = np.unique(x)
    cuts = levels[1:] if len(levels) <= 2 * INPUT_BINS else np.quantile(x, np.arange(1, INPUT_BINS) / INPUT_BINS)
    return np.unique(np.searchsorted(cuts, x, side="right"), return_inverse=True)[1]


def _shares(values: Array, weight: Array, edges: Array) -> Array:
    known = np.isfinite(values)
    return np.array([np.histogram(x[k], edges, weights=weight[k])[0] / weight[k].sum() for x, k in zip(values, known)])


def _bars(series: Series, levels: Array, axes: Axes) -> None:
    shares = _shares(series.values, series.weight, np.append(levels, levels[-1] + 1) - 0.5)
    title, kept = series.title, np.arange(len(levels))
    if len(levels) > MOST_BARS:
        title, kept = f"{title}: the {MOST_BARS} commonest", np.argsort(-shares[0], kind="stable")[:MOST_BARS]
    places = np.arange(len(kept))
    axes.bar(places, shares[0, kept], color=DATA_FILL, label="data")
    canvas.model_marks(axes, places, shares[1:, kept])
    canvas.label_ticks(axes, [(series.labels or levels.tolist())[place] for place in kept.tolist()])
    describe(axes, title, y="share")


def _distribution(series: Series, axes: Axes) -> None:
    if series.labels:
        return _bars(series, np.arange(len(series.labels)), axes)
    integers = series.whole or bool((np.nan_to_num(series.values) % 1 == 0).all())
    edges = bin_edges(series.data, series.values[1:], integers)
    if integers and len(edges) <= MOST_BARS and edges[1] - edges[0] == 1:
        return _bars(series, np.ceil(edges[:-1]).astype(np.int64), axes)
    widths, middles, measure = np.diff(edges), (edges[1:] + edges[:-1]) / 2, "density"
    if canvas.is_skewed(series.data):
        edges = np.exp(bin_edges(np.log(series.data), np.log(series.values[1:])))
        edges = np.unique(np.round(edges).clip(1)) - 0.5 if integers else edges
        widths, middles, measure = np.diff(np.log(edges)), np.sqrt(edges[1:] * edges[:-1]), "density of the logarithm"
    density = _shares(series.values, series.weight, edges) / widths
    axes.stairs(density[0], edges, fill=True, color=DATA_FILL, label="data")
    canvas.model_band(axes, middles, density[1:])
    canvas.log_if_skewed(axes, x=series.data)
    describe(axes, series.title, y=measure)
    second, highest = np.sort(density[0])[-2:]
    if highest > 10 * second > 0:  # a pile of equal values would flatten the rest
        axes.set_yscale("log")
        axes.set_ylim(bottom=density[0][density[0] > 0].min() / 20)


def _compared_by_label(axes: Axes, statistics: Array, labels: Sequence[object]) -> None:
    places = np.arange(len(labels))
    canvas.data_dots(axes, places, statistics[0])
    canvas.model_marks(axes, places, statistics[1:])
    canvas.label_ticks(axes, labels)


def _profile(columns: Sequence[Series], axes: Axes) -> None:
    first = columns[0]
    if first.has_mean:
        means = [overall_means(each.numbers, each.weight) for each in columns]
        _compared_by_label(axes, np.transpose(means), [each.title for each in columns])
        return describe(axes, f"{first.variable}, by column", y=first.mean_title)
    edges = np.arange(len(first.labels or ()) + 1) - 0.5
    _agreement(axes, np.hstack([_shares(each.values, each.weight, edges) for each in columns]))
    describe(axes, f"{first.variable}: each label's share, by column", "model", "data")


def _agreement(axes: Axes, statistics: Array) -> None:
    mean, low, high = canvas.spread_of(statistics[1:])
    if len(mean) <= 100:
        axes.hlines(statistics[0], low, high, color=MODEL, alpha=0.4, linewidth=1.5)
    canvas.scatter(axes, mean, statistics[0], DATA, alpha=0.9)
    middle = float(np.nan_to_num(mean).mean())
    axes.axline((middle, middle), slope=1, color=DATA_FILL, linewidth=1, zorder=0)


def _standardised(series: Series) -> Array:
    """With 0 in the empty cells."""
    centred = series.numbers - overall_means(series.numbers, series.weight)[:, None]
    return np.nan_to_num(centred / np.sqrt(overall_means(centred**2, series.weight))[:, None])


def _correlations(columns: Sequence[Series], axes: Axes) -> None:
    scores, weight = np.stack([_standardised(each) for each in columns], 1), columns[0].weight
    seen = np.isfinite([each.data for each in columns]).astype(float)
    matrices = (scores * weight) @ scores.transpose(0, 2, 1) / ((seen * weight) @ seen.T)
    left, right = np.triu_indices(len(columns), 1)
    _agreement(axes, matrices[:, left, right])
    describe(axes, "Correlation of each pair of columns", "model", "data")


def _pair(x: Series, y: Series, axes: Axes) -> None:
    canvas.scatter(axes, x.values[1], y.values[1], MODEL, "simulated", 0.4)
    canvas.scatter(axes, x.data, y.data, DATA, "data")
    canvas.log_if_skewed(axes, x.data, y.data)
    describe(axes, "Together", x.title, y.title)


def _against(series: Series, given: Series, axes: Axes) -> None:
    numbers, x = series.numbers, given.data
    describe(axes, f"{series.title} by {given.title}", given.title, series.mean_title)
    if given.labels:
        bins = np.where(x < MOST_BARS, x, -1).astype(np.intp)
        labels = given.labels[:MOST_BARS]
        return _compared_by_label(axes, means_by(numbers, series.weight, bins, len(labels)), labels)
    bins = input_bins(x)
    means = means_by(numbers, series.weight, bins, bins.max() + 1)
    middles = means_by(x[None], series.weight, bins, bins.max() + 1)[0]
    if not (series.labels or series.whole):
        canvas.scatter(axes, x, series.data, DATA_FILL)
        axes.set_ylabel(canvas.plain(f"{series.title}, and its mean", 34))
    canvas.data_dots(axes, middles, means[0])
    canvas.model_band(axes, middles, means[1:])
    canvas.log_if_skewed(axes, x, None if series.labels else np.append(series.data, canvas.spread_of(means[1:])))


def _labels_by_label(series: Series, given: Series, axes: Axes) -> None:
    """For the commonest pairs of labels, the share of the input's rows that have the observed one."""
    count, seen = len(series.labels or ()), np.isfinite(series.data)
    keys, weight = (given.data * count + series.values)[:, seen], series.weight[seen]
    cells, totals = np.unique(keys, return_counts=True)
    cells = np.sort(cells[np.argsort(-totals, kind="stable")[:MOST_CELLS]])
    counts = _shares(keys, weight, np.ravel([cells - 0.25, cells + 0.25], "F"))[:, ::2] * weight.sum()
    _agreement(axes, counts / np.bincount(given.data[seen].astype(np.intp), weight)[(cells // count).astype(np.intp)])
    describe(axes, f"Shares of {series.title} within {given.title}", "model", "data")


def _group_means(series: Series, owner: Array, dim: str, axes: Axes) -> None:
    means = means_by(series.numbers, series.weight, owner, owner.max() + 1)
    means = np.sort(means[:, np.isfinite(means[0])])
    ranks = np.unique(np.linspace(0, means.shape[1] - 1, 100).round().astype(int))
    canvas.data_dots(axes, ranks + 1, means[0, ranks])
    canvas.model_band(axes, ranks + 1, means[1:, ranks])
    canvas.whole_ticks(axes)
    describe(axes, f"{series.title} in each {dim}", f"{dim}, in rising order", series.mean_title)


def _over_time(series: Series, replicas: Replicas, axes: Axes) -> None:
    ages = replicas.ages
    canvas.whole_ticks(axes)
    if ages.max() < SHORT_SEQUENCE and series.has_mean and np.count_nonzero(ages == 0) > 5:
        means = means_by(series.numbers, series.weight, ages, ages.max() + 1)
        canvas.data_dots(axes, np.arange(1, ages.max() + 2), means[0])
        canvas.model_band(axes, np.arange(1, ages.max() + 2), means[1:])
        return describe(axes, f"{series.title} over time", "step", series.mean_title)
    longest = series.values[:2, replicas.longest_sequence]
    data, simulated = longest[:, :MOST_SHOWN_STEPS]
    steps = np.arange(1, len(data) + 1)
    axes.plot(steps, data, color=DATA, linewidth=0.8, label="data", zorder=3)
    axes.plot(steps, simulated, color=MODEL, linewidth=0.8, alpha=0.6, label="one simulation")
    if series.labels:
        canvas.label_ticks(axes, series.labels, "y")
    canvas.log_if_skewed(axes, y=np.append(data, simulated))
    describe(axes, f"{series.title} over time", step_title(longest.shape[1]))


def _persistence(series: Series, ages: Array, axes: Axes) -> None:
    lags = np.arange(1, min(MOST_LAGS, ages.max()) + 1)
    values = series.values
    if series.has_mean:
        values = np.where(np.isnan(values), np.nan, _standardised(series))
    found = []
    for lag in lags:
        now, before = values[:, lag:], values[:, :-lag]
        pairs = now * before if series.has_mean else 1 - np.sign(abs(now - before))
        found.append(overall_means(pairs, series.weight[lag:] * (ages[lag:] >= lag)))
    canvas.data_dots(axes, lags, np.transpose(found)[0])
    canvas.model_band(axes, lags, np.transpose(found)[1:])
    canvas.whole_ticks(axes)
    measure = "autocorrelation" if series.has_mean else "share with the same label"
    describe(axes, f"Persistence of {series.title}", "lag", measure)


def _marginal_panels(observations: Sequence[Series]) -> Iterator[Panel]:
    for _, group in groupby(observations, lambda series: series.variable):
        columns = list(group)
        if len(columns) > (1 if columns[0].labels else MOST_SEPARATE_COLUMNS):
            yield partial(_profile, columns)
            columns = [] if columns[0].labels else columns[:3]
        yield from (partial(_distribution, series) for series in columns)


def _joint_panels(replicas: Replicas, rows: Sequence[Series]) -> Iterator[Panel]:
    numeric = [series for series in rows if series.has_mean]
    continuous = [series for series in numeric if not (series.labels or series.whole)]
    for x, y in islice(combinations(continuous, 2), 3 if len(continuous) == 3 else 1):
        yield partial(_pair, x, y)
    if len(numeric) > 2 or len(numeric) > max(len(continuous), 1):
        yield partial(_correlations, numeric)
    for series in rows[:2] if replicas.spec.sequence and replicas.ages.any() else ():
        yield partial(_over_time, series, replicas)
        yield partial(_persistence, series, replicas.ages)
    for series, dim in product(numeric[:1], replicas.spec.plates[1:]):
        yield partial(_group_means, series, ancestor_of(replicas.spec, replicas.block, series.plate, dim), dim)
    inputs = [each for each in replicas.inputs() if each.plate == replicas.spec.plates[0]]
    for series, given in islice(product(numeric, inputs), MOST_INPUT_PANELS):
        yield partial(_against, series, given)
    unordered = [series for series in rows if not series.has_mean]
    for series, given in islice(product(unordered, [each for each in inputs if each.labels]), MOST_INPUT_PANELS):
        yield partial(_labels_by_label, series, given)


def check_panels(replicas: Replicas) -> list[Panel]:
    observations = replicas.observations()
    rows = [series for series in observations if series.plate == replicas.spec.plates[0]]
    others = [*censoring_panels(replicas), *(_joint_panels(replicas, rows) if rows else ())]
    room = max(canvas.MOST_PANELS - len(others), MOST_SEPARATE_COLUMNS)
    return [*islice(_marginal_panels(observations), room), *others]
