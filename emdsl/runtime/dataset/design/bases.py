"""Orthogonal polynomials and natural cubic splines, as R's `poly` and `ns` make them.

Both depend on all the rows, which may lie in many parts. So each is learned by a generator that yields a question,
(function, arguments), and is sent the list of what `function(values, weights, *arguments)` gave in each part.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array

Learner = Generator[tuple[Callable[..., Any], tuple[Any, ...]], list[Any], list[Any]]

_SKETCH_POINTS = 1000  # of a part, so that a quantile's bracket holds about 2 in 1000 of the rows
_ROUNDING = 1e-12  # relative; a polynomial whose norm falls below this is 0 at every row


def _next_polynomial(x: Array, lines: Sequence[Array], recurrence: Sequence[float]) -> Array:
    """b[k] q[k] = (x - a[k-1]) q[k-1] - b[k-1] q[k-2], where the recurrence is b[0], a[0], b[1], a[1], ..."""
    if not lines:
        return np.ones_like(x)
    norm, centre = recurrence[2 * len(lines) - 2 : 2 * len(lines)]
    return (x - centre) * lines[-1] - (norm * lines[-2] if len(lines) > 1 else 0.0)


def _polynomials(x: Array, recurrence: Sequence[float]) -> list[Array]:
    lines: list[Array] = []
    for norm in recurrence[::2]:
        lines.append(_next_polynomial(x, lines, recurrence) / norm)
    return lines


def polynomial_columns(x: Array, recurrence: Sequence[float]) -> Sequence[Array]:
    return _polynomials(x, recurrence)[1:]


def _next_moments(x: Array, weight: Array, recurrence: Sequence[float]) -> tuple[float, float]:
    squares = weight * _next_polynomial(x, _polynomials(x, recurrence), recurrence) ** 2
    return squares.sum(), squares @ x


def learn_polynomial(label: str, degree: int) -> Learner:
    """The three-term recurrence, by Stieltjes's procedure."""
    recurrence: list[float] = []
    for found in range(degree + 1):
        total, moment = np.sum((yield _next_moments, (tuple(recurrence),)), axis=0).tolist()
        if found and math.sqrt(total) <= _ROUNDING * (abs(recurrence[1]) + sum(recurrence[2:3])):
            raise InputError(f"{label} needs more than {degree} distinct values, and the data have {found}.")
        recurrence += [math.sqrt(total), moment / total]
    return recurrence[:-1]


def spline_columns(x: Array, knots: Sequence[float]) -> Array:
    """B-splines but the first, projected on those with no curvature at the outer knots, beyond which they are lines."""
    from scipy.interpolate import BSpline

    padded, ends = np.pad(np.array(knots, float), 3, mode="edge"), [knots[0], knots[-1]]
    splines = np.eye(len(knots) + 2)[:, 1:]
    natural = np.linalg.qr(BSpline(padded, splines, 3)(ends, 2).T + 0.0, mode="complete")[0][:, 2:]
    basis, inside = BSpline(padded, splines @ natural, 3), np.clip(x, knots[0], knots[-1])
    values, outside = basis(inside), np.flatnonzero(x != inside)
    values[outside] += (x - inside)[outside, None] * basis(inside[outside], 1)
    return np.ascontiguousarray(values.T)


def _distinct(x: Array, weight: Array) -> tuple[Array, Array]:
    """The distinct values, and the weight at or below each."""
    values, codes = np.unique(x, return_inverse=True)
    return values, np.cumsum(np.bincount(codes, weight))


def _sketch(x: Array, weight: Array) -> tuple[Array, Array, int]:
    values, reach = _distinct(x, weight)
    picks = np.unique(np.linspace(0, len(values) - 1, _SKETCH_POINTS).astype(int))
    return values[picks], reach[picks], len(x)


def _bracketed(x: Array, weight: Array, brackets: Sequence[tuple[float, float]]) -> list[tuple[float, Array, Array]]:
    """For each bracket: the weight below it, and the distinct values in it with their weights."""
    found = []
    for low, high in brackets:
        inside = (low <= x) & (x <= high)
        values, reach = _distinct(x[inside], weight[inside])
        found.append((weight[x < low].sum(), values, np.diff(reach, prepend=0.0)))
    return found


def learn_knots(label: str, df: int) -> Learner:
    """The extremes, and between them exact quantiles (R's type 7) of the rows written out by their weights."""
    sketches = yield _sketch, ()
    grid = np.unique(np.concatenate([values for values, _, _ in sketches]))
    # Bounds on the weight at or below each point of the grid.
    least, most = np.zeros((2, len(grid)))
    for values, reach, _ in sketches:
        least += np.append(0.0, reach)[np.searchsorted(values, grid, "right")]
        most += np.append(reach, reach[-1])[np.searchsorted(values, grid)]
    copy = min(1.0, least[-1] / sum(rows for _, _, rows in sketches))  # shares that sum to 1 still count as many rows
    places = (least[-1] / copy - 1) * np.arange(1, df) / df
    ranks = np.floor(places)[:, None] + [0.5, 1.5]  # the middles of the two copies around each quantile
    lows = np.maximum(np.searchsorted(most, ranks[:, 0] * copy) - 1, 0)
    highs = np.minimum(np.searchsorted(least, ranks[:, 1] * copy), len(grid) - 1)
    answers = yield _bracketed, (list(zip(grid[lows], grid[highs])),)
    inner = []
    for place, pair, parts in zip(places, ranks, zip(*answers)):
        below, found, weights = zip(*parts)
        values, reach = _distinct(np.concatenate(found), np.concatenate(weights))
        low, high = values[np.minimum(np.searchsorted(sum(below) + reach, pair * copy), len(values) - 1)]
        inner.append(low + place % 1 * (high - low))
    return [float(grid[0]), *_moved_inside(np.array(inner), grid[0], grid[-1], label), float(grid[-1])]


def _moved_inside(inner: Array, low: float, high: float, label: str) -> list[float]:
    """As in R, a knot that ties with an extreme moves an eighth of the way to the nearest that does not."""
    for end in (low, high):
        if (tied := inner == end).all() and (len(inner) or low == high):
            raise InputError(f"{label} has too few distinct values to place its knots.")
        if tied.any():
            inner[tied] += min(inner[~tied] - end, key=abs) / 8
    return sorted(inner.tolist())
