"""Figures as grids of panels, and the marks that panels share."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from emdsl.runtime.api.listing import printable
from emdsl.runtime.base.faults import Fault
from emdsl.runtime.base.spec import Array

Panel = Callable[[Axes], None]

DATA, MODEL, DATA_FILL = "#26323d", "#d9600f", "#b9c4ce"
CLASS_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7f7f7f", "#b8a900")
PANEL_INCHES = (3.7, 2.9)
MOST_PANELS = 12
MOST_POINTS = 1500
MOST_TICKS = 24
LONGEST_TICK = 18
LONGEST_TITLE = 44
REACH_95 = 1.96
LEAST_SKEW = 4  # for a log axis: the upper tail's length over the lower one's


class Plot(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def plain(text: object, longest: int = LONGEST_TITLE) -> str:
    """Text that Matplotlib shows as it stands, shortened in the middle if it is long."""
    shown = printable(text)
    if len(shown) > longest:
        shown = f"{shown[: longest // 2]}…{shown[-((longest - 1) // 2) :]}"
    return shown.replace("$", r"\$")


@contextmanager
def left_out_on_failure() -> Iterator[None]:
    """For panels that rest on a question which some models or data refuse."""
    with suppress(Fault, ValueError, ArithmeticError), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def is_skewed(values: Array) -> bool:
    """Positive, over more than a factor of 10, and with a long upper tail."""
    known = values[np.isfinite(values)]
    if not known.size or known.min() <= 0:
        return False
    low, middle, high = np.quantile(known, [0.025, 0.5, 0.975])
    return bool(high > 10 * low and high - middle > LEAST_SKEW * (middle - low))


def log_if_skewed(axes: Axes, x: Array | None = None, y: Array | None = None) -> None:
    for values, axis, set_scale in ((x, axes.xaxis, axes.set_xscale), (y, axes.yaxis, axes.set_yscale)):
        if values is not None and is_skewed(values):
            set_scale("log")
            axes.autoscale_view()
            low, high = axis.get_view_interval()
            if high < 300 * low:
                axis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axis.set_minor_formatter(NullFormatter())


def grid_of(panels: Iterable[Panel]) -> Figure:
    shown = list(islice(panels, MOST_PANELS))
    across = 2 if len(shown) == 4 else min(max(len(shown), 1), 3)
    down = max(-(-len(shown) // across), 1)
    width, height = PANEL_INCHES
    figure = Plot(figsize=(width * {1: 1.5, 2: 2.6, 3: 3}[across], height * down), layout="constrained")
    for number, panel in enumerate(shown):
        axes = figure.add_subplot(down, across, number + 1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        with np.errstate(all="ignore"):
            panel(axes)
        if axes.get_legend_handles_labels()[0] and not axes.get_legend():
            axes.legend(fontsize=7.5, framealpha=0.7, edgecolor="none", handlelength=1.4)
    return figure


def describe(axes: Axes, title: str, x: str = "", y: str = "") -> None:
    axes.set_title(plain(title), loc="left", fontsize=10, fontweight="bold")
    axes.set_xlabel(plain(x), fontsize=9)
    axes.set_ylabel(plain(y, 34), fontsize=9)


def label_ticks(axes: Axes, labels: Sequence[Any], side: str = "x") -> None:
    places = range(0, len(labels), -(-len(labels) // MOST_TICKS) or 1)
    texts = [plain(labels[place], LONGEST_TICK + 8 * (side == "y")) for place in places]
    if side == "y":
        axes.set_yticks(places, texts)
    elif max(map(len, texts), default=0) * len(texts) > 42:
        axes.set_xticks(places, texts, rotation=50, ha="right", rotation_mode="anchor", fontsize=7)
    else:
        axes.set_xticks(places, texts)


def whole_ticks(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(nbins=7, integer=True, min_n_ticks=1))


def class_colour(number: int) -> str:
    return CLASS_COLOURS[number % len(CLASS_COLOURS)]


def scatter(axes: Axes, x: Array, y: Array, colour: Any, label: str | None = None, alpha: float = 0.55) -> None:
    kept = slice(None, None, -(-len(x) // MOST_POINTS) or 1)
    colour = colour if isinstance(colour, str) else colour[kept]
    size = 12 if len(x) < 400 else 5
    axes.scatter(x[kept], y[kept], size, colour, alpha=alpha, linewidths=0, label=label, rasterized=True)


def spread_of(simulated: Array) -> tuple[Array, Array, Array]:
    """The mean of a statistic over simulated data sets, and the ends of its middle 90%."""
    known = np.where(np.isnan(simulated).all(0), 0, simulated)
    low, high = np.nanquantile(known, [0.05, 0.95], axis=0)
    absent = np.where(np.isnan(simulated).all(0), np.nan, 0)
    return np.nanmean(known, 0) + absent, low + absent, high + absent


def band(axes: Axes, x: Array, *middle_and_ends: Array, colour: str = MODEL, label: str | None = None) -> None:
    middle, low, high = middle_and_ends
    axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0, zorder=2)
    axes.plot(x, middle, color=colour, linewidth=1.5, label=label)


def model_band(axes: Axes, x: Array, simulated: Array, colour: str = MODEL, label: str | None = "model") -> None:
    band(axes, x, *spread_of(simulated), colour=colour, label=label)


def model_marks(axes: Axes, x: Array, simulated: Array) -> None:
    mean, low, high = spread_of(simulated)
    axes.vlines(x, low, high, color=MODEL, alpha=0.45, linewidth=4 if len(x) <= MOST_TICKS else 1.5)
    axes.plot(x, mean, "_", color=MODEL, markersize=9 if len(x) <= MOST_TICKS else 4, mew=1.8, label="model")


def data_dots(axes: Axes, x: Array, y: Array) -> None:
    axes.plot(x, y, "o", color=DATA, markersize=4 if len(x) <= MOST_TICKS else 2, label="data", zorder=4)
