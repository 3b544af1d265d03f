"""Quantile residuals, which are independent standard normals if the model is true."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
from matplotlib.axes import Axes
from scipy.special import betaincinv, ndtri

from emdsl.report.figures import canvas
from emdsl.report.figures.canvas import DATA, DATA_FILL, MODEL, REACH_95, Panel, describe, left_out_on_failure
from emdsl.report.figures.checks import MOST_BARS, MOST_LAGS, input_bins
from emdsl.report.figures.replicas import Replicas, Series, means_by
from emdsl.runtime.base.spec import Array

MOST_VARIABLES = 3
MOST_QUANTILES = 300


def _normal_plot(name: str, scores: Array, axes: Axes) -> None:
    """The k-th of n uniform values is Beta(k, n + 1 - k). Ranks lie evenly on the axis, so the tails keep theirs."""
    scores, count = np.sort(scores[np.isfinite(scores)]), np.isfinite(scores).sum()
    expected = ndtri((np.arange(count) + 0.5) / count)
    at = np.unique(np.searchsorted(expected[:-1], np.linspace(expected[0], expected[-1], MOST_QUANTILES)))
    low, high = (ndtri(betaincinv(at + 1, count - at, p)) for p in (0.025, 0.975))
    canvas.band(axes, expected[at], expected[at], low, high)
    axes.plot(expected[at], scores[at], "o", color=DATA, markersize=2.5)
    describe(axes, f"Residuals of {name}", "quantile of the normal", "residual")


def _means_against_zero(axes: Axes, x: Array, means: Array, counts: Array) -> None:
    axes.axhline(0, color=MODEL, linewidth=1)
    axes.vlines(x, -REACH_95 / np.sqrt(counts), REACH_95 / np.sqrt(counts), color=MODEL, alpha=0.45, linewidth=4)
    axes.plot(x, means, "o", color=DATA, markersize=4, zorder=4)


def _by_input(name: str, scores: Array, given: Series, axes: Axes) -> None:
    """Not by the fitted value, which is correlated with the residual wherever it rests on a latent."""
    x, scores = np.broadcast_to(given.data, scores.shape)[np.isfinite(scores)], scores[np.isfinite(scores)]
    bins = np.where(x < MOST_BARS, x, -1).astype(np.intp) if given.labels else input_bins(x)
    means, middles = means_by(np.array([scores, x]), np.ones(len(x)), bins, bins.max() + 1)
    canvas.scatter(axes, x[bins >= 0], scores[bins >= 0], DATA_FILL)
    _means_against_zero(axes, middles, means, np.bincount(bins[bins >= 0]))
    if given.labels:
        canvas.label_ticks(axes, given.labels[:MOST_BARS])
    else:
        canvas.log_if_skewed(axes, x=x)
    describe(axes, f"Residuals of {name} by {given.title}", given.title, "residual, and its mean")


def _autocorrelation(name: str, scores: Array, ages: Array, axes: Axes) -> None:
    lags = np.arange(1, min(MOST_LAGS, ages.max()) + 1)
    products = [(scores[:, lag:] * scores[:, :-lag])[:, ages[lag:] >= lag] for lag in lags]
    counts = np.array([np.isfinite(each).sum() for each in products])
    _means_against_zero(axes, lags, np.array(list(map(np.nansum, products))) / counts, counts)
    canvas.whole_ticks(axes)
    describe(axes, f"Residuals of {name} by lag", "lag", "autocorrelation")


def residual_panels(replicas: Replicas) -> list[Panel]:
    replicas, spec = replicas.smaller, replicas.spec
    inputs = sorted(replicas.explanatory_inputs(), key=lambda each: len(np.unique(each.data)) <= 2)  # indicators last

    def panels_of(target_name: str) -> Iterator[Panel]:
        target = replicas.predictor.targets[target_name]
        plate = next((dim for dim in target.dims if dim in spec.plates), None)
        if plate is None or target.refused or not target.noise:
            return
        scores = np.moveaxis(replicas.predictor.residuals(target), target.dims.index(plate), -1)
        scores = scores.reshape(-1, scores.shape[-1])
        if not np.isfinite(scores).any():
            return
        yield partial(_normal_plot, target_name, scores)
        if spec.sequence and plate == spec.plates[0] and replicas.ages.any():
            yield partial(_autocorrelation, target_name, scores, replicas.ages)
        yield from (partial(_by_input, target_name, scores, each) for each in inputs if each.plate == plate)

    names, found = replicas.outcomes[:MOST_VARIABLES], list[Panel]()
    for name in names:
        with left_out_on_failure():
            found += islice(panels_of(name), max(6 // len(names), 2))
    return found
