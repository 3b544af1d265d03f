"""The integers over which to sum a latent count that has no upper limit, or a large one."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO, Array
from emdsl.runtime.kernels.inference import Inference
from emdsl.runtime.kernels.node_memory import Rule
from emdsl.runtime.kernels.quadrature.peaks import (
    COVERED_DEPTH,
    MOMENT_DEPTH,
    Integrand,
    down_first_axis,
    first_where,
    pick_along_first,
)
from emdsl.runtime.kernels.quadrature.survey import Scan, completed, missed_peaks, scan_points, summits

_STEEPEST_SPACED = 0.5  # nats from a peak to the next node, where integers between them are left out
_FARTHEST_MOMENT = 2.0**36  # beyond this, differences of log factorials are rounding noise
COUNT_NODES = (256, 512, 1024, 4096, 16384)  # by level: the most integers that are listed one by one


def _count_window(integrand: Integrand, low: Array, high: Array, depth: float) -> tuple[Array, Array, Array]:
    """The first and last integers that are within `depth` nats of the most probable, and that one."""
    shape = integrand.shape
    origin = np.broadcast_to(np.clip(0.0, low, high), shape)
    signs = [-1, 1] if (low < origin).any() else [1]
    for octaves in (8, 16, 32, 52):
        ladder = np.unique(np.outer(signs, [0, *2.0 ** np.arange(octaves + 1)]))
        points = np.clip(origin + down_first_axis(ladder, len(shape)), low, high)
        heights = integrand(points)
        floor = np.maximum(heights.max(0) - depth, IMPOSSIBLE)
        open_ended = ((heights[0] >= floor) & (points[0] > low)) | ((heights[-1] >= floor) & (points[-1] < high))
        if not (open_ended | (floor == IMPOSSIBLE)).any():
            break
    fractions = down_first_axis(np.linspace(0, 1, 13), len(shape))
    while True:
        mode, top = pick_along_first(points, heights.argmax(0)), heights.max(0)
        kept = heights >= top - depth
        inner = np.where(kept, points, np.inf).min(0), np.where(kept, points, -np.inf).max(0)
        before = np.where(points < inner[0], points + 1, points[0]).max(0)
        after = np.where(points > inner[1], points - 1, points[-1]).min(0)
        first, last = (np.where(top > IMPOSSIBLE, end, mode) for end in (before, after))
        if (last - first <= 1.3 * (inner[1] - inner[0]) + 4).all():
            return first, last, mode
        points = np.sort(np.concatenate([np.round(first + fractions * (last - first)), mode[None]]), axis=0)
        heights = integrand(points)


def _spaced_counts(first: Array, last: Array, mode: Array, count: int) -> Array:
    """`count` integers that cover a wider window: evenly for a bell, and otherwise closest together at the mode."""
    index = down_first_axis(np.arange(count), first.ndim)
    even = first + index * np.ceil((last - first + 1) / count)
    left, right = mode - first, last - mode
    on_left = np.minimum(left, np.maximum(count // 2, count - 1 - right))
    steps = np.abs(index - on_left)
    nodes, extent = np.where(index < on_left, on_left, count - 1 - on_left), np.where(index < on_left, left, right)
    stretch = np.round(np.expm1(steps / np.maximum(nodes, 1) * np.log1p(np.maximum(extent - nodes, 0))))
    bell = np.maximum(left, right) < 2 * np.minimum(left, right)
    return np.where(bell | (last - first < count), even, mode + np.sign(index - on_left) * (steps + stretch))


def _trapezoid_weights(x: Array) -> Array:
    """Each node stands for the integers between it and its neighbours. Equal nodes share one weight."""
    gaps = np.diff(x, axis=0, prepend=x[:1] - 1, append=x[-1:] + 1)
    return np.maximum(np.log((gaps[1:] + gaps[:-1]) / 2), LOG_ZERO)


def _distinct(points: Array, heights: Array) -> tuple[Array, Array]:
    """In rising order. A unit with fewer points than others repeats its last."""
    order = np.argsort(points, axis=0, kind="stable")
    points, heights = np.take_along_axis(points, order, 0), np.take_along_axis(heights, order, 0)
    order, wanted = first_where(np.diff(points, axis=0, prepend=-np.inf) > 0, -points)
    order = np.where(wanted, order, len(points) - 1)
    return np.take_along_axis(points, order, 0), np.take_along_axis(heights, order, 0)


def _bisected(integrand: Integrand, points: Array, heights: Array, depth: float) -> tuple[Array, Array]:
    """Halve the gaps beside every point that has mass or may lie near a peak; then keep the points with mass."""
    while True:
        has_mass = heights >= heights.max(0) - depth
        live = has_mass | missed_peaks(heights, slice(0), depth)
        gaps = np.diff(points, axis=0)
        order, wanted = first_where((live[1:] | live[:-1]) & (gaps > 1), gaps)
        if not wanted.any() or len(points) + len(order) > COUNT_NODES[-1]:
            break
        middles = np.take_along_axis(points[:-1] + np.floor(gaps / 2), order, 0)
        points, heights = _distinct(np.concatenate([points, middles]), np.concatenate([heights, integrand(middles)]))
    order, wanted = first_where(has_mass, -points)
    log_weight = np.take_along_axis(_trapezoid_weights(points), order, 0)
    return np.take_along_axis(points, order, 0), np.where(wanted, log_weight, LOG_ZERO)


def count_rule(infer: Inference, integrand: Integrand, low: Array, high: Array) -> Rule:
    """Integers in [low, high] that hold all but a negligible part of each unit's mass, and their log weights."""
    depth = COVERED_DEPTH[infer.level] + 6
    first, last, mode = _count_window(integrand, low, high, depth)
    if infer.moments:
        depth = MOMENT_DEPTH
        low, high = np.clip(-_FARTHEST_MOMENT, low, first), np.clip(_FARTHEST_MOMENT, last, high)
        first, last, mode = _count_window(integrand, low, high, depth)
    # Kept nodes are checked by the mass at their open ends, so those must start with none, however steep the fall.
    first, last = np.maximum(first - 1, low), np.minimum(last + 1, high)
    needed, most = int((last - first).max()) + 1, COUNT_NODES[max(infer.level, 3 * infer.moments)]
    if needed <= most:
        x = np.minimum(first + down_first_axis(np.arange(needed), first.ndim), last)
    else:
        x = np.minimum(_spaced_counts(first, last, mode, most), last)
    log_weight = _trapezoid_weights(x)
    left, right = scan_points(mode, np.array([mode - first, last - mode]) + 1, infer.level, 2)

    def nearest(points: Array) -> Array:
        return np.clip(np.round(points), low, high)

    points = nearest(np.concatenate([left, x, right]))
    seen = Scan(points, integrand(points), slice(len(left), len(left) + len(x)), False)
    if missed_peaks(seen.heights, seen.inner, depth).any():
        seen = completed(lambda each: integrand(nearest(each)), mode, seen, discrete=True)
    points, heights = _distinct(nearest(seen.points), seen.heights)
    gaps = np.diff(points, axis=0, prepend=points[:1], append=points[-1:])
    sharp = (summits(heights)[1] > _STEEPEST_SPACED) & (np.maximum(gaps[1:], gaps[:-1]) > 1)
    missed = missed_peaks(heights, slice(0), depth) & (sharp | (points < first) | (points > last))
    irregular = bool((missed & (heights.max(0) > IMPOSSIBLE)).any())
    if irregular or (infer.hard and needed > most):
        x, log_weight = _bisected(integrand, points, heights, 0.0 if infer.hard else depth)
    if infer.hard:
        return Rule(pick_along_first(x, integrand(x).argmax(0))[None], np.zeros((1, *mode.shape)))
    rule = Rule(*integrand.without_faults(x, log_weight, mode), irregular=irregular)
    if needed <= most and not irregular and not integrand.faulty:  # the sum is exact, if its open ends hold no mass
        at_end = ((x == first) & (first > low)) | ((x == last) & (last < high))
        rule.misfit = lambda shares: shares.sum(0, where=at_end) * np.exp(COVERED_DEPTH[infer.level])
    return rule
