"""A censored latent: the survival curve that its bounds give by themselves, against the model's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from emdsl.report.figures import canvas
from emdsl.report.figures.canvas import DATA, MODEL, Panel
from emdsl.report.figures.replicas import Replicas, Series
from emdsl.runtime.base.spec import Array

MOST_GRID_POINTS = 150
MOST_SPLITS = 2
MOST_CURVES = 4
MOST_SWEEPS = 2000


def share_above(low: Array, high: Array, weight: Array, grid: Array) -> Array:
    """Turnbull's estimate, which is Kaplan and Meier's where values are exact or have only a lower bound.

    Unequal bounds are excluded. Mass lies on the points of the grid and in the gaps around them.
    """
    start, end = (np.searchsorted(grid, x) + np.searchsorted(grid, x, "right") for x in (low, high))
    cells, inexact = 2 * len(grid) + 1, low < high
    start, end = start + inexact * (start % 2), end - inexact * (end % 2) + 1
    kinds, kind = np.unique(start * (cells + 1) + np.maximum(end, start + 1), return_inverse=True)
    (start, end), share = np.divmod(kinds, cells + 1), np.bincount(kind, weight) / weight.sum()
    mass = np.full(cells, 1 / cells)
    for _ in range(MOST_SWEEPS):
        below = np.append(0, mass.cumsum())
        claim = share / (below[end] - below[start])
        before, mass = (
            mass,
            mass * (np.bincount(start, claim, cells + 1) - np.bincount(end, claim, cells + 1)).cumsum()[:-1],
        )
        if abs(mass - before).max() < 1e-7:
            break
    return 1 - mass.cumsum()[1::2]


@dataclass
class Censored:
    name: str
    low: Array
    high: Array
    weight: Array
    simulated: Array  # [replicas, elements]

    def draw(self, title: str, parts: Sequence[tuple[str, Array]], axes: Axes) -> None:
        for number, (label, rows) in enumerate(parts):
            ends = np.concatenate([self.low[rows], self.high[rows]])
            grid = np.unique(ends[np.isfinite(ends)])
            if not len(grid):
                continue
            # Evenly by rank and evenly by value, so that a long tail keeps its steps.
            by_rank = np.linspace(0, len(grid) - 1, MOST_GRID_POINTS).round().astype(int)
            grid = grid[
                np.union1d(by_rank, np.searchsorted(grid[:-1], np.linspace(grid[0], grid[-1], MOST_GRID_POINTS)))
            ]
            weight, colour = self.weight[rows], canvas.class_colour(number)
            above = share_above(self.low[rows], self.high[rows], weight, grid)
            # Between the ends of wide intervals the data say nothing, so only the ends are marked.
            style = "-" if (self.low[rows] == self.high[rows]).any() else "o"
            shown = canvas.plain(label, 26) if label else "data"
            axes.step(grid, above, style, where="post", color=colour if label else DATA, ms=3, lw=1.1, label=shown)
            places = np.unique(np.concatenate([np.linspace(grid[0], grid[-1], 60), grid[:: -(-len(grid) // 40)]]))
            counts = [np.bincount(np.searchsorted(places, x[rows]), weight, len(places) + 1) for x in self.simulated]
            shares = 1 - np.cumsum(counts, 1)[:, :-1] / weight.sum()
            canvas.model_band(axes, places, shares, colour if label else MODEL, None if label else "model")
        axes.set_ylim(-0.02, 1.02)
        canvas.log_if_skewed(axes, x=np.append(self.low, self.high))
        canvas.describe(axes, title, self.name, "share above")


def _split(given: Series) -> list[tuple[str, Array]]:
    x, levels = given.data, np.unique(given.data)
    if given.labels or len(levels) <= MOST_CURVES:
        names = [given.labels[int(level)] if given.labels else f"{level:g}" for level in levels[:MOST_CURVES]]
        return [(f"= {name}", x == level) for name, level in zip(names, levels)]
    middle = min(np.median(x), levels[-2])
    return [(f"≤ {middle:.4g}", x <= middle), (f"> {middle:.4g}", x > middle)]


def censoring_panels(replicas: Replicas) -> Iterator[Panel]:
    for latent in replicas.spec.latents:
        name, first = latent.name, replicas.drawn[0]
        if f"{name}#low" not in first:
            continue
        shape, plate = first[name].shape, latent.loops[0]
        simulated = np.array([drawn[name].ravel() for drawn in replicas.drawn])
        if latent.labels:
            simulated = replicas.givens.numbers(latent.labels)[simulated]
        given = (first[f"{name}#low"], first[f"{name}#high"], replicas.weight(plate))
        low, high, weight = (np.broadcast_to(each, shape).ravel() for each in given)
        if (simulated % 1 == 0).all():  # a count may equal its bounds
            low, high = (np.where(low < high, end, low) for end in (np.ceil(low) - 1, np.floor(high) + 1))
        censored = Censored(name, low, high, weight, simulated)
        title = f"{name}: {weight[low < high].sum() / weight.sum():.0%} censored"
        yield partial(censored.draw, title, [("", np.ones(len(low), bool))])
        inputs = [each for each in replicas.explanatory_inputs() if each.plate == plate]
        for each in inputs[:MOST_SPLITS]:
            parts = [(label, np.broadcast_to(rows, shape).ravel()) for label, rows in _split(each)]
            yield partial(censored.draw, f"{name} by {each.title}", parts)
