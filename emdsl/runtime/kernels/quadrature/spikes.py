"""Peaks too narrow for a scan to meet. They lie at maxima of the integrand's components, whose slopes reach far."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.kernels.quadrature.peaks import Integrand, LogDensity, down_first_axis, find_peak, first_where
from emdsl.runtime.kernels.quadrature.row_parts import Component, by_unit, for_items
from emdsl.runtime.kernels.quadrature.support import Support
from emdsl.runtime.kernels.quadrature.survey import Scan, scan_points, shares_of, summits

MOST_SPIKES = (48, 96, 192, 384, 768)  # by level, for each unit and component; of more, an even sample
SPIKE_REACH = 6.0  # in widths
_MOST_MAXIMA = 8  # of one component
_FARTHEST_STEPS = 1e3
_LEAST_DROP = 1.0  # nats from a maximum to the next point; with less, the points resolve it


def _climbed(density: LogDensity, start: Array, step: Array, wanted: Array) -> tuple[Array, Array]:
    """Centres and widths [2, *start.shape], and which are real. A wide normal stops a climb that has no end."""

    def height(t: Array) -> Array:
        return density((start + step * t).reshape(-1, *start.shape[1:])).reshape(t.shape) - (t / _FARTHEST_STEPS) ** 2

    peak = find_peak(Integrand(height, start.shape), np.zeros(start.shape), wanted)
    return np.array([start + step * peak.position, step * peak.spread]), wanted & (peak.height > IMPOSSIBLE)


def _unresolved_maxima(density: LogDensity, points: Array) -> tuple[Array, Array]:
    heights = Integrand(density, points.shape[1:])(points)
    found, drop = summits(heights)
    central = -abs(down_first_axis(np.arange(len(points)), points.ndim - 1) - len(points) / 2)
    order, wanted = (part[:_MOST_MAXIMA] for part in first_where(found & (drop > _LEAST_DROP), central))
    if not wanted.any():
        return np.zeros((2, *wanted.shape)), wanted
    before, start, after = (np.take_along_axis(points, np.clip(order + k, 0, len(points) - 1), 0) for k in (-1, 0, 1))
    return _climbed(density, start, np.minimum(start - before, after - start) / 2, wanted)


def spike_table(
    components: Sequence[Component], shape: tuple[int, ...], level: int, points: Array, first: Array | None = None
) -> Array:
    """Centres and widths [2, spike, *batch], or NaN, among rising points [m, *batch].

    The batch is `shape`; or for the second element of a pair, `first.shape`, which has one more axis in front.
    """
    batch, tables = shape if first is None else first.shape, []
    for component in components:
        units = component.units(shape, () if first is None else (2,))
        near = points[len(points) // 2 :: max(len(points) // 16, 1)][:2] if component.one_peak else points
        density, at = component.function, for_items(near, units, shape)
        if first is not None:
            density = given_first(density, for_items(first, units, shape))
            units = np.add.outer(np.arange(len(first)) * math.prod(shape), units)
        found = (
            _climbed(density, at[:1], at[1:] - at[:1], at[1:] > at[:1])
            if component.one_peak
            else _unresolved_maxima(density, at)
        )
        tables.append(by_unit(*found, units, batch, MOST_SPIKES[level]))
    return np.concatenate(tables, 1)


def given_first(log_density: LogDensity, first: Array) -> LogDensity:
    """A log density of pairs [2, m, ...], as one of the second element [m, *first.shape]."""

    def of_second(second: Array) -> Array:
        pairs = np.array(np.broadcast_arrays(first, second))
        return log_density(pairs.reshape(2, -1, *first.shape[1:])).reshape(pairs.shape[1:])

    return of_second


def log_excess(left: Array, middle: Array, right: Array) -> Array:
    """The log of the height by which a spike stands out, from the log density on it and on either side."""
    return middle + np.log(abs(np.expm1(np.minimum((left + right) / 2 - middle, 1.0))))


def has_spikes_between(support: Support, grid: Array, level: int) -> bool:
    """Whether some unit may have a peak that is too narrow for an even grid which all share."""
    assert support.integrand.spikes
    ndim, spacing = len(support.integrand.shape), grid[1] - grid[0]
    left, right = scan_points(np.array(grid.mean()), np.full(2, np.ptp(grid) * 0.55), level)
    points = down_first_axis(np.concatenate([left, grid, right]), ndim)
    centre, width = support.integrand.spikes(support.place(points, jacobian=False)[0])
    return bool((support.position_of(centre + width) - support.position_of(centre - width) < spacing).any())


def spike_edges(support: Support, seen: Scan, tolerance: float, most: int) -> tuple[Array, Array] | None:
    """Edges of panels for the spikes between a scan's points that add over `tolerance` to the integral; and the units
    that have any. None if none has.
    """
    if support.integrand.spikes is None:
        return None
    centre, width = support.integrand.spikes(support.place(seen.points, jacobian=False)[0])
    if not centre.size:
        return None
    u = np.array([support.position_of(centre + side * SPIKE_REACH * width) for side in (-1, 0, 1)])
    width = (u[2] - u[0]) / (2 * SPIKE_REACH)
    after = np.clip((seen.points[:, None] < u[1]).sum(0), 1, len(seen.points) - 1)
    gap = np.take_along_axis(np.diff(seen.points, axis=0), after - 1, 0)
    order, narrow = first_where((width > 0) & (width < gap / 2) & np.isfinite(u).all(0), -width)
    if not narrow.any():
        return None
    u = np.where(narrow, np.take_along_axis(u, order[None], 1), seen.points[seen.inner.start])
    log_total = shares_of(seen.heights + np.log(np.gradient(seen.points, axis=0)))[1]
    excess = log_excess(*map(support.mass_height, u)) + np.log((u[2] - u[0]) / SPIKE_REACH)
    order, found = first_where(narrow & (excess > log_total + math.log(tolerance)), excess)
    edges = np.take_along_axis(u, order[None, :most], 1)
    return (edges.reshape(-1, *gap.shape[1:]), np.asarray(found.any(0))) if found.any() else None
