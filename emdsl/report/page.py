"""A fit on one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import base64
import io
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

import matplotlib

from emdsl.compiler import derive_source
from emdsl.report.figures.canvas import Panel, grid_of
from emdsl.report.figures.checks import check_panels
from emdsl.report.figures.effects import effect_panels
from emdsl.report.figures.estimates import MOST_MEASURED_VALUES, Estimates, estimate_panels, estimates_of, trace_panels
from emdsl.report.figures.forecasts import forecast_panels
from emdsl.report.figures.hidden import posterior_panels
from emdsl.report.figures.replicas import Replicas
from emdsl.report.figures.residuals import residual_panels
from emdsl.runtime.api.listing import cell_text, html_grid, printable
from emdsl.runtime.api.summary import approximation_text, loglik_text, order_lines, settings_text
from emdsl.runtime.base.extras import require_own_runtime
from emdsl.runtime.base.files import FilePath, write_atomically
from emdsl.writeup import print_html
from emdsl.writeup.document import write_up

MOST_TABLE_ROWS = 100
MOST_TYPICAL_VALUES = 20
VISIBLE_TABLE_ROWS = 12
PIXELS_AN_INCH = 96
STYLE = """
body { max-width: 68rem; margin: 2rem auto; padding: 0 1.2rem; font: 1rem/1.5 system-ui, sans-serif;
  color: #1d262e; background: #fff; overflow-wrap: anywhere; }
h1 { margin-bottom: 0.3rem; font-size: 1.7rem; }
main > section > h2 { margin-top: 2.4rem; border-bottom: 2px solid #26323d; font-size: 1.35rem; }
nav a { margin-right: 1.1rem; color: #0b5c94; white-space: nowrap; }
dl { display: flex; flex-wrap: wrap; gap: 0.6rem 2.2rem; margin: 1.4rem 0; }
dt, .note { color: #55626e; font-size: 0.9rem; }
dd { margin: 0; font-size: 1.2rem; font-variant-numeric: tabular-nums; }
pre { padding: 0.9rem 1.1rem; background: #f3f5f7; overflow: auto; font-size: 0.88rem; }
.warning { margin: 0.5rem 0; padding: 0.5rem 0.9rem; border-left: 4px solid #d9600f; background: #fdf1e7; }
.tables { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr)); gap: 1.2rem 2.5rem;
  align-items: start; }
.tables div { max-height: 23.2rem; overflow: auto; }
.tables table { width: 100%; border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums; }
.tables th { position: sticky; top: 0; white-space: nowrap; background: #e8ecf0; }
.tables th, .tables td { padding: 0.15rem 0.6rem; border-bottom: 1px solid #e8ecf0; }
.tables :is(th, td) + :is(th, td) { width: 14%; white-space: nowrap; }
img { display: block; max-width: 100%; margin: 1.2rem 0; }
@media print { nav { display: none; } .tables div { max-height: none; } }
"""
# The browser draws the text, and the same fit gives the same bytes.
SVG_SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "emdsl", "svg.image_inline": True, "text.usetex": False}


def _text(text: object) -> str:
    return escape(printable(text))


def _note(text: str) -> str:
    return f"<p class='note'>{_text(text)}</p>"


def _picture(panels: Iterable[Panel], description: str) -> str:
    drawing = io.BytesIO()
    with matplotlib.rc_context(SVG_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = grid_of(panels)
        figure.savefig(drawing, format="svg", dpi=130, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    source = "data:image/svg+xml;base64," + base64.b64encode(drawing.getvalue()).decode()
    return f"<img alt='{description}' width='{figure.get_figwidth() * PIXELS_AN_INCH:.0f}' src='{source}'>"


def _overview(fit: Any) -> str:
    outcome = "yes" if fit.converged else "interrupted" if fit.interrupted else "no"
    facts = {
        "log-likelihood": loglik_text(fit, 3),
        **({} if fit.exact else {"method": approximation_text(fit)}),
        "with the prior": f"{fit.objective:.3f}" if fit.spec.has_prior else "",
        "AIC": f"{fit.aic:.2f}",
        "BIC": f"{fit.bic:.2f}",
        "n": f"{fit.n:,.12g}",
        "free parameters": fit.n_params,
        "settings": settings_text(fit.set),
        "converged": outcome,
        "starts that reached it": f"{fit.starts_at_best} of {fit.starts}" if fit.starts > 1 else "",
    }
    shown = "".join(f"<div><dt>{name}</dt><dd>{_text(fact)}</dd></div>" for name, fact in facts.items() if fact != "")
    alerts = "".join(f"<p class='warning'><b>Warning:</b> {_text(message)}</p>" for message in fit.warnings)
    gaps = ", ".join(f"{count} in {name}" for name, count in fit.gaps.items())
    alerts += "".join(_note(f"{line}.") for line in order_lines(fit))
    return f"<dl>{shown}</dl>{alerts}{_note(f'Empty cells, integrated out: {gaps}.') if gaps else ''}"


def _numbers(value: float, error: float, lower: float, upper: float) -> list[str]:
    """To the place of the standard error's third digit."""
    if not 0 < error < math.inf:
        return [cell_text(value, 5), *[cell_text(each, 5) for each in (error, lower, upper)]]
    places = 2 - math.floor(math.log10(error))
    if 0 <= places <= 7:
        return [
            f"{each:.{places}f}" if abs(each) < 1e12 else cell_text(each, 3) for each in (value, error, lower, upper)
        ]
    digits = min(max(math.floor(math.log10(abs(value) or error)) + places + 1, 3), 16)
    return [cell_text(value, digits), cell_text(error, 3), cell_text(lower, digits), cell_text(upper, digits)]


def _table(title: str, estimates: Sequence[Estimates]) -> str:
    found = [row for each in estimates for row in each.rows(MOST_TABLE_ROWS)]
    rows = [[printable(label), *_numbers(*numbers)] for label, *numbers in found]
    if hidden := sum(int(each.distinct.sum()) for each in estimates) - len(rows):
        rows.append([f"({hidden:,} more)", "", "", "", ""])
    return f"<div>{html_grid([[printable(title), 'estimate', 'std. error', '2.5%', '97.5%'], *rows])}</div>"


def _estimates(fit: Any, estimates: Sequence[Estimates]) -> str:
    scalars = [each for each in estimates if not each.axes]
    tables = [_table("", scalars)] * bool(scalars) + [_table(each.title, [each]) for each in estimates if each.axes]
    note = "Intervals cover 95%, and come from the observed information. A dash marks an error that does not exist."
    if fit.errors is None:
        note = f"With over {MOST_MEASURED_VALUES} values, standard errors are given only on request (--stderr)."
    if max(each.distinct.sum() for each in estimates) > VISIBLE_TABLE_ROWS:
        note += " Long tables scroll."
    picture = _picture(estimate_panels(estimates), "Estimates with their intervals")
    return f"{_note(note)}<div class='tables'>{''.join(tables)}</div>{picture}"


def _data_sections(replicas: Replicas) -> Iterator[tuple[str, str]]:
    sample, smaller = (f"a sample of {each.dataset.rows:,} rows" for each in (replicas, replicas.smaller))
    sample = f" These plots use {sample}." * replicas.is_sample
    try:
        panels = check_panels(replicas)
    except ValueError as fault:  # some fits cannot be drawn from, such as a count of infinite mean
        yield "Model against data", _note(str(fault))
    else:
        if panels:
            note = (
                f"The model was used to simulate {len(replicas.drawn)} data sets with the same inputs. Bands and bars "
                "hold the middle 90% of them: where the data often lie outside, the model misses something."
            )
            if any("#" in name for name in replicas.drawn[0]):
                note += " A censored variable's band is that of its uncensored values, so its curve may stray further."
            yield "Model against data", _note(note + sample) + _picture(panels, "The data beside simulated data")
    if panels := residual_panels(replicas):
        note = (
            "If the model is true, quantile residuals are independent standard normals. Orange marks where 95% of "
            "the dark points should then lie."
        ) + f" These plots use {smaller}." * replicas.smaller.is_sample
        yield "Residuals", _note(note) + _picture(panels, "Quantile residuals")
    panels, typical = effect_panels(replicas)
    if panels:
        values = [f"{name} = {cell_text(value, 4)}" for name, value in typical.items()]
        others = ", ".join(values[:MOST_TYPICAL_VALUES] + ["…"] * (len(values) > MOST_TYPICAL_VALUES))
        note = "Predictions for a new unit, averaged over its hidden variables, with 95% confidence bands."
        note += f" Inputs that do not vary have their median or commonest value: {others}." * (len(values) > 1)
        yield "Effects" if typical else "Survival", _note(note) + _picture(panels, "Predictions with their bands")
    if panels := forecast_panels(replicas):
        note = (
            "For the longest sequence, at the estimates. A model that needs inputs at each step forecasts the last "
            "steps of the data from those before."
        )
        yield "Forecast", _note(note) + _picture(panels, "Forecasts")
    if panels := list(posterior_panels(replicas)):
        note = "What the data say of the hidden variables, at the estimates."
        note += " These plots use samples of the rows." * replicas.smaller.is_sample
        yield "Posteriors", _note(note) + _picture(panels, "Posteriors of the hidden variables")


def report_html(fit: Any, data: Any, **data_options: Any) -> str:
    replicas = Replicas(fit, data, **data_options)
    estimates = estimates_of(fit, data, **data_options)  # before the warnings are read, since it may add some
    derivation = print_html.html_sections(write_up(derive_source(fit.spec.source, "model")))
    sections = [
        ("Model", f"<pre>{escape(fit.spec.source.strip())}</pre>"),
        *([("Estimates", _estimates(fit, estimates))] if estimates else []),
        *_data_sections(replicas),
        ("Convergence", _picture(trace_panels(fit), "The objective at each iteration")),
        ("Derivation", f"<div class='derivation'>{derivation}</div>"),
    ]
    title = _text(f"Fit to {Path(data).name}" if isinstance(data, str | os.PathLike) else "Fitted model")
    anchors = [name.lower().replace(" ", "-") for name, _ in sections]
    links = " ".join(f"<a href='#{anchor}'>{name}</a>" for anchor, (name, _) in zip(anchors, sections))
    body = "\n".join(
        f"<section id='{anchor}'><h2>{name}</h2>\n{content}</section>"
        for anchor, (name, content) in zip(anchors, sections)
    )
    return (
        "<!DOCTYPE html>\n<html lang='en'>\n<head>\n<meta charset='utf-8'>\n"
        "<meta name='viewport' content='width=device-width, initial-scale=1'>\n"
        f"<title>{title}</title>\n<style>{print_html.STYLE}{STYLE}</style>\n</head>\n<body>\n"
        f"<header><h1>{title}</h1><nav>{links}</nav>{_overview(fit)}</header>\n<main>\n{body}\n</main>\n</body>\n</html>\n"
    )


def write_report(fit: Any, data: Any, path: FilePath, **data_options: Any) -> None:
    require_own_runtime(fit.spec)
    write_atomically(path, report_html(fit, data, **data_options))
