"""Peaks too narrow for a scan to meet, at the places where the compiler has seen that they may be."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.quadrature.peaks import first_where
from emdsl.runtime.kernels.quadrature.support import Support
from emdsl.runtime.kernels.quadrature.survey import Scan, shares_of

# Centres, widths, and axes of the unit with the position on each that owns them. The unit's axes come last.
SpikeList = tuple[Array, Array, Sequence[tuple[int, Array]]]

_MOST_LOOKED_AT = (48, 96, 192, 384, 768)  # by level, for each unit; of more, an even sample
_REACH = 6.0  # in widths


def _by_unit(spikes: SpikeList, shape: tuple[int, ...], most: int) -> Array:
    owners = dict(spikes[2])
    centre, width, *labels = np.broadcast_arrays(spikes[0], spikes[1], *owners.values(), np.zeros((1,) * len(shape)))
    own = centre.shape[centre.ndim - len(shape) :]
    table = np.array([centre, width], float).reshape(2, -1, *own)
    owner, owned = np.zeros(table.shape[1], np.intp), [1] * len(shape)
    for axis, label in sorted(zip(owners, labels), key=lambda pair: pair[0]):
        owner, owned[axis] = owner * shape[axis] + label.reshape(len(owner), -1)[:, 0].astype(np.intp), shape[axis]
    counts = np.bincount(owner, minlength=math.prod(owned))
    taken = min(counts.max(), most)
    places = np.minimum(np.cumsum(counts) - counts + np.arange(taken)[:, None] * counts // taken, len(owner) - 1)
    rows = np.argsort(owner, kind="stable")[places].reshape(1, taken, *owned)
    return np.broadcast_to(np.take_along_axis(table, rows, 1), (2, taken, *shape))


def spike_table(lists: Sequence[SpikeList], shape: tuple[int, ...], level: int) -> Array | None:
    """Centres and widths, [2, spike, *shape]. A unit with fewer than others repeats some."""
    tables = [_by_unit(each, shape, _MOST_LOOKED_AT[level]) for each in lists if np.size(each[0]) and 0 not in shape]
    return np.concatenate(tables, 1) if tables else None


def spike_edges(support: Support, seen: Scan, tolerance: float, most: int) -> tuple[Array, Array] | None:
    """Edges of panels for the spikes between a scan's points that add over `tolerance` to the integral; and the units
    that have any. None if none has.
    """
    if support.integrand.spikes is None:
        return None
    centre, width = support.integrand.spikes
    u = np.array([support.position_of(centre + side * _REACH * width) for side in (-1, 0, 1)])
    width = (u[2] - u[0]) / (2 * _REACH)
    after = np.clip((seen.points[:, None] < u[1]).sum(0), 1, len(seen.points) - 1)
    gap = np.take_along_axis(np.diff(seen.points, axis=0), after - 1, 0)
    order, narrow = first_where((width > 0) & (width < gap / 2) & np.isfinite(u).all(0), -width)
    if not narrow.any():
        return None
    u = np.where(narrow, np.take_along_axis(u, order[None], 1), seen.points[seen.inner.start])
    left, middle, right = (support.mass_height(points) for points in u)
    log_total = shares_of(seen.heights + np.log(np.gradient(seen.points, axis=0)))[1]
    excess = middle + np.log(abs(np.expm1(np.minimum((left + right) / 2 - middle, 1.0))) * (u[2] - u[0]) / _REACH)
    order, found = first_where(narrow & (excess > log_total + math.log(tolerance)), excess)
    edges = np.take_along_axis(u, order[None, :most], 1)
    return (edges.reshape(-1, *gap.shape[1:]), np.asarray(found.any(0))) if found.any() else None
