"""Matplotlib figures of a fit and of a selection. They follow from the kinds of variable, so any model has them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from emdsl.report.figures import canvas
from emdsl.report.figures.checks import check_panels
from emdsl.report.figures.effects import effect_panels
from emdsl.report.figures.estimates import estimate_panels, estimates_of, trace_panels
from emdsl.report.figures.forecasts import forecast_panels
from emdsl.report.figures.hidden import posterior_panels
from emdsl.report.figures.replicas import Replicas
from emdsl.report.figures.residuals import residual_panels
from emdsl.runtime.api.summary import settings_text
from emdsl.runtime.base.extras import require_own_runtime
from emdsl.runtime.base.faults import InputError

# The plots that need data: their panels, and what a model must have for them.
OF_DATA: dict[str, tuple[Callable[[Replicas], Iterable[canvas.Panel]], str]] = {
    "fit": (check_panels, "observation on its rows or groups"),
    "posterior": (posterior_panels, "latent on its rows or groups"),
    "residuals": (residual_panels, "observation with quantile residuals"),
    "effects": (lambda replicas: effect_panels(replicas)[0], "input or censored latent to predict by, for a new row"),
    "forecast": (forecast_panels, "sequence that can be forecast from these data"),
}
KINDS = (*OF_DATA, "estimates", "trace")
CRITERIA = {"bic": "BIC (lower is better)", "aic": "AIC (lower is better)", "loglik": "Log-likelihood"}


def plot_fit(fit: Any, data: Any = None, kind: str = "fit", **data_options: Any) -> Figure:
    require_own_runtime(fit.spec)
    if kind not in KINDS:
        raise InputError(f"unknown kind of plot {kind!r}. The choices are: {', '.join(KINDS)}")
    if kind == "trace":
        return canvas.grid_of(trace_panels(fit))
    if kind == "estimates":
        return canvas.grid_of(estimate_panels(estimates_of(fit, data, **data_options)))
    if data is None:
        raise ValueError(f"this plot needs the data, as in fit.plot(data, {kind!r})")
    panels_of, needed = OF_DATA[kind]
    if not (panels := list(panels_of(Replicas(fit, data, **data_options)))):
        raise ValueError(f"the model has no {needed}")
    return canvas.grid_of(panels)


def _criterion(selection: Any, key: str, axes: Axes) -> None:
    """Against the first setting, with a line for each choice of the others."""
    across, *others = selection.over
    lines: dict[str, list[tuple[float, float]]] = {}
    for fit in selection.fits:
        label = settings_text({name: fit.set[name] for name in others})
        lines.setdefault(label, []).append((fit.set[across], getattr(fit, key)))
    for number, (label, points) in enumerate(lines.items()):
        shown = f" {canvas.plain(label)}" if label and key == "bic" else None
        axes.plot(*zip(*sorted(points)), "o-", color=canvas.class_colour(number), markersize=4, label=shown)
    best = selection.best
    marked = "best by BIC" if key == "bic" else None
    axes.plot(best.set[across], getattr(best, key), "o", ms=11, mfc="none", mew=1.5, color=canvas.MODEL, label=marked)
    if all(isinstance(fit.set[across], int) for fit in selection.fits):
        canvas.whole_ticks(axes)
    canvas.describe(axes, CRITERIA[key], across)


def plot_selection(selection: Any) -> Figure:
    return canvas.grid_of(partial(_criterion, selection, key) for key in CRITERIA)
