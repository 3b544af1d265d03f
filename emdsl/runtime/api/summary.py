"""A fit as labelled tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import Any

import numpy as np

from emdsl.runtime.api.listing import cell_text, html_grid, html_text, printable, text_grid
from emdsl.runtime.api.quantities import labelled_axes
from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.dataset.dimensions import coding_key

_MOST_SUMMARY_ROWS = 40
_MOST_SUMMARY_COLUMNS = 8
_LARGEST_ENTRIES = 6

SummaryGrid = list[list[str]]  # a heading, then rows that begin with a label


def loglik_text(fitted: Any, digits: int) -> str:
    if fitted.loglik_error is None:
        return f"≥ {fitted.loglik:.{digits}f}"
    return f"{fitted.loglik:.{digits}f}" + f" ± {fitted.loglik_error:.2g}" * (not fitted.exact)


def approximation_text(fitted: Any) -> str:
    if fitted.loglik_error is None:
        outcome = "the log-likelihood shown is that bound"
    else:
        outcome = f"the bound is {fitted.bound:.4f}, and the log-likelihood is by importance sampling"
    return f"approximate: {fitted.spec.approximation} maximises Jensen's bound; {outcome}"


def summary_text(fitted: Any, warnings: bool) -> str:
    parts = [
        "\n".join(_summary_heading(fitted)),
        *(text_grid(_aligned_errors(grid)) for grid in _summary_grids(fitted)),
    ]
    if warnings and fitted.warnings:
        parts.append("\n".join(f"warning: {printable(message)}" for message in fitted.warnings))
    return "\n\n".join(parts)


def summary_html(fitted: Any) -> str:
    heading = "<br>".join(map(html_text, _summary_heading(fitted)))
    tables = "".join(html_grid(grid) for grid in _summary_grids(fitted))
    notes = "".join(f"<p><b>Warning:</b> {html_text(message)}</p>" for message in fitted.warnings)
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{heading}</p>{notes}{tables}</div>'


def settings_text(settings: dict[str, Any]) -> str:
    return ", ".join(f"{printable(name)}={cell_text(value)}" for name, value in settings.items())


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def order_lines(fitted: Any) -> Iterator[str]:
    """For each variable that holds ranks, the order in which they were read."""
    ordered, labels = {dim.name for dim in fitted.spec.dims if dim.ordered}, fitted.params.labels
    for column in fitted.spec.columns:
        ranks = labels.get(column.labels if column.labels in ordered else coding_key(column.name, "order"))
        if ranks and column.observed:
            shown = ranks if len(ranks) <= _MOST_SUMMARY_ROWS else [*ranks[:3], "...", ranks[-1]]
            yield printable(f"Order of {column.name}: {' < '.join(map(str, shown))}")


def _summary_heading(fitted: Any) -> Iterator[str]:
    outcome = "Converged" if fitted.converged else "Interrupted" if fitted.interrupted else "Not converged"
    starts = f"; {fitted.starts_at_best} of {fitted.starts} starts reached this fit" if fitted.starts > 1 else ""
    yield f"{outcome} after {_counted(fitted.iterations, 'hard iteration' if fitted.hard else 'iteration')}{starts}."
    prior = f"  with the prior {fitted.objective:.4f}" if fitted.spec.has_prior else ""
    kind = "restricted " * fitted.reml
    yield f"{kind}log-likelihood {loglik_text(fitted, 4)}{prior}  AIC {fitted.aic:.2f}  BIC {fitted.bic:.2f}"
    if not fitted.exact:
        yield approximation_text(fitted)
    counts = [f"n={fitted.n:.12g}", _counted(fitted.n_params, "free parameter"), settings_text(fitted.set)]
    yield ", ".join(filter(None, counts))
    yield from order_lines(fitted)
    if fitted.gaps:
        yield "Empty cells: " + ", ".join(f"{count} in {printable(name)}" for name, count in fitted.gaps.items())
    if fitted.errors is not None:
        clustered = f", clustered by {printable(fitted.robust)}," if isinstance(fitted.robust, str) else ""
        yield f"{'Robust standard' if fitted.robust else 'Standard'} errors{clustered} are in brackets."


def _summary_grids(fitted: Any) -> Iterator[SummaryGrid]:
    """One table of all the scalars, then one for each array."""
    values, errors = {**fitted.params, **fitted.derived}, fitted.errors or {}
    scalars = [name for name, value in values.items() if not np.ndim(value)]
    if scalars:
        rows = [[printable(name), _estimate_cell(values[name], errors.get(name), ())] for name in scalars]
        yield [["", "estimate"], *rows]
    shares = {each.name for each in fitted.spec.parameters if each.domain == "simplex"}
    for name, value in values.items():
        if name in shares and value.shape[-1] > _MOST_SUMMARY_ROWS:
            yield _largest_entries(name, fitted.axes(name), value)
        elif name not in scalars:
            yield _array_grid(name, fitted.axes(name), value, errors.get(name))
    for latent in (each for each in fitted.spec.latents if each.name in fitted.class_shares):
        means = np.array(fitted.class_shares[latent.name], float)
        grid = _array_grid(latent.name, labelled_axes([latent.labels], means.shape, fitted.params.labels), means, None)
        yield [[printable(latent.name), "share of the data"], *grid[1:]]


def _largest_entries(name: str, axes: Sequence[tuple[str, list[LabelText]]], value: Array) -> SummaryGrid:
    """For each row of a wide table of probabilities, its likeliest labels, as the top words of a topic."""
    lines, labels = value.reshape(-1, value.shape[-1]), axes[-1][1]
    rows = [[printable(f"{name}[{', '.join(dim for dim, _ in axes)}]"), "largest", *[""] * (_LARGEST_ENTRIES - 1)]]
    for place, line in zip(product(*(own for _, own in axes[:-1])), lines[:_MOST_SUMMARY_ROWS]):
        top = np.argsort(-line, kind="stable")[:_LARGEST_ENTRIES]
        rows.append([f"  {cell_text(place)}", *(f"{printable(labels[at])} {line[at]:.3f}" for at in top)])
    if hidden := len(lines) - (len(rows) - 1):
        rows.append([f"  ({hidden} more)", *[""] * _LARGEST_ENTRIES])
    return rows


def _aligned_errors(grid: SummaryGrid) -> SummaryGrid:
    """Pad the bracketed errors to one width, so that the estimates before them line up."""
    width = max((len(cell.partition(" ")[2]) for row in grid[1:] for cell in row[1:]), default=0)
    padded = [[row[0], *(cell + " " * (width - len(cell.partition(" ")[2])) for cell in row[1:])] for row in grid[1:]]
    return [grid[0], *padded]


def _estimate_cell(value: Array, error: Array | None, index: tuple[int, ...]) -> str:
    number = float(np.asarray(value)[index])
    if error is None:
        return cell_text(number)
    spread = float(np.asarray(error)[index])
    digits = int(np.clip(np.log10(abs(number) / spread) + 3, 6, 16)) if spread > 0 and 0 < abs(number) < np.inf else 6
    return f"{cell_text(number, digits)} ({cell_text(spread, 3)})"


def _array_grid(
    name: str, axes: Sequence[tuple[str, list[LabelText]]], value: Array, error: Array | None
) -> SummaryGrid:
    """The last axis runs across the page where it is short; failing that, the first."""
    short = [axis for axis in (value.ndim - 1, 0) if value.ndim > 1 and value.shape[axis] <= _MOST_SUMMARY_COLUMNS]
    across = short[0] if short else None
    down = [axis for axis in range(value.ndim) if axis != across]
    title = printable(f"{name}[{', '.join(dim for dim, _ in axes)}]")
    columns = ["estimate"] if across is None else [printable(label) for label in axes[across][1]]
    rows = [[title, *columns]]
    for place in islice(product(*(range(value.shape[axis]) for axis in down)), _MOST_SUMMARY_ROWS):
        indices = [place] if across is None else [(*place[:across], at, *place[across:]) for at in range(len(columns))]
        label = cell_text(tuple(axes[axis][1][at] for axis, at in zip(down, place)))
        rows.append([f"  {label}", *(_estimate_cell(value, error, index) for index in indices)])
    if hidden := value.size // max(len(columns), 1) - (len(rows) - 1):
        rows.append([f"  ({hidden} more)", *[""] * len(columns)])
    return rows
