"""Nodes and weights that follow each unit's own posterior, for latents that no exact rule integrates out."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from emdsl.runtime.faults import InputError
from emdsl.runtime.inference import Inference
from emdsl.runtime.peaks import LogDensity, Peak, down_first_axis, find_peak, find_tails, pick_along_first
from emdsl.runtime.spec import IMPOSSIBLE, LOG_ZERO, Array

MAX_QUADRATURE_LENGTH = 3

# By level: the nodes along each axis for a latent of each length, and the fall in nats that they cover.
_AXIS_NODES = {1: (20, 32, 56, 112, 256), 2: (9, 15, 32, 52, 84), 3: (7, 11, 20, 26, 34)}
_COVERED_DEPTH = (19.0, 23.0, 27.0, 31.0, 35.0)
_COUNT_NODES = (256, 512, 1024, 4096, 16384)  # the most integers that are listed one by one
_MODE_SHARPNESS = 1e9
_UNUSABLE_HEIGHT = -1e200


class _Integrand:
    """A log density that never gives NaN or an infinity, and remembers whether it had to replace one."""

    def __init__(self, log_density: LogDensity, shape: tuple[int, ...]) -> None:
        self.log_density, self.shape = log_density, shape
        self.faulty = False

    def __call__(self, x: Array) -> Array:
        heights = self.log_density(x)
        shape = x.shape[x.ndim - len(self.shape) - 1 :]
        if np.shape(heights) != shape:
            heights = np.broadcast_to(heights, shape)
        usable = np.abs(heights) < -_UNUSABLE_HEIGHT
        if usable.all():
            return heights
        self.faulty = True
        return np.where(usable, heights, _UNUSABLE_HEIGHT)

    def without_faults(self, x: Array, log_weight: Array, safe: Array) -> tuple[Array, Array]:
        """Move nodes with no finite density to `safe`. The search went beyond every node, so it would have met one."""
        if not self.faulty:
            return x, log_weight
        usable = self(x) > _UNUSABLE_HEIGHT
        return np.where(usable, x, safe), np.where(usable, log_weight, LOG_ZERO)


class _Support:
    """A smooth map from the real line onto each unit's interval: the identity, an exponential or a logistic curve."""

    def __init__(self, integrand: _Integrand, low: Array, high: Array) -> None:
        self.integrand = integrand
        self.has_low, self.has_high = low > -np.inf, high < np.inf
        self.whole_line = not (self.has_low | self.has_high).any()
        self.bounded = self.has_low & self.has_high
        self.low, self.high = low, high
        self.width = np.where(self.bounded, high - low, 1.0)
        # Nodes keep this far from the ends, where floats run out.
        self.margins = [np.fmax(np.abs(np.spacing(end)), 1e-100) for end in (low, high)]
        self.powers: dict[int, Array] = {}

    def place(self, u: Array, jacobian: bool = True) -> tuple[Array, Any]:
        """The points x, and the log of dx/du."""
        if self.whole_line:
            return u, 0.0
        from_low = self.has_low & ((u <= 0) | ~self.has_high)
        log_gap = np.minimum(np.where(from_low, u, -u), 230.0)  # to the nearer end
        log_slope = log_gap
        if self.bounded.any():
            squeeze = np.log1p(np.exp(-np.abs(u))) * self.bounded
            log_gap = log_gap - squeeze + np.log(self.width)
            log_slope = log_gap - squeeze
        margin = np.where(from_low, *self.margins)
        gap = np.maximum(np.exp(log_gap), np.minimum(margin, self.width / 2))
        end = np.where(from_low, self.low, self.high)
        x = end + np.where(from_low, gap, -gap)
        blurred = gap < 1e4 * margin
        if jacobian and blurred.any():
            # Rounding has moved these nodes, which matters where the density has a pole at the end.
            power = np.where(from_low, self._pole_power(0), self._pole_power(1))
            log_slope = log_slope + np.where(blurred & (power < 0), power * (log_gap - np.log(np.abs(x - end))), 0.0)
        free = ~(self.has_low | self.has_high)
        return (np.where(free, u, x), np.where(free, 0.0, log_slope)) if free.any() else (x, log_slope)

    def _pole_power(self, side: int) -> Array:
        """p, where the density near an end goes as a negative power p of the distance; otherwise 0."""
        if side not in self.powers:
            shape, end = self.integrand.shape, (self.low, self.high)[side]
            roomy = np.isfinite(end) & (self.high - self.low > 1e6 * self.margins[side])
            x = end + (1 - 2 * side) * self.margins[side] * down_first_axis([16, 256], len(shape))
            heights = self.integrand(np.where(roomy, x, self.place(np.zeros((2, *shape)), jacobian=False)[0]))
            power = (heights[1] - heights[0]) / np.log(16)
            self.powers[side] = np.where((power > -1) & (power < -1e-3), power, 0.0)
        return self.powers[side]

    def mass_height(self, u: Array) -> Array:
        x, log_slope = self.place(u)
        return self.integrand(x) if self.whole_line else self.integrand(x) + log_slope

    def density_height(self, u: Array) -> Array:
        return self.integrand(self.place(u, jacobian=False)[0])


def _sinh_rule(peak: Peak, tails: Array, count: int) -> tuple[Array, Array]:
    """The midpoint rule in t, where the offset from the peak is a multiple of sinh t: offsets and log weights.

    Its error falls exponentially with the count, for skewed and heavy tails as well as for normal ones.
    """
    scale = np.minimum(3.0 * peak.spread, 0.6 * tails.min(0))
    left, right = np.arcsinh(tails / scale)
    spacing = (left + right) / count
    growth = np.exp(down_first_axis(np.arange(count) + 0.5, scale.ndim) * spacing - left)
    decay = 1.0 / growth
    return (growth - decay) * (0.5 * scale), np.log((growth + decay) * (0.5 * scale * spacing))


def _interval_mode(support: _Support, active: Array) -> Array:
    """The higher of the maxima that are reached from the middle of the mass and from its mirror image."""
    bulk = find_peak(support.mass_height, np.zeros(support.integrand.shape), active).position
    first, second = (find_peak(support.density_height, start, active, _MODE_SHARPNESS) for start in (bulk, -bulk))
    return np.where(second.height > first.height + 1e-9, second.position, first.position)


def _interval_nodes(infer: Inference, support: _Support, active: Array) -> tuple[Array, Array]:
    height, shape = support.mass_height, support.integrand.shape
    if infer.hard:
        return support.place(_interval_mode(support, active)[None], jacobian=False)[0], np.zeros((1, *shape))
    count, depth = _AXIS_NODES[1][infer.level], _COVERED_DEPTH[infer.level]
    peak = find_peak(height, np.zeros(shape), active)
    tails = find_tails(height, peak, depth)
    u, log_weight = _sinh_rule(peak, tails, count)
    u += peak.position
    if infer.level:
        # A square or an absolute value of the latent makes a second peak, which a deep valley may hide.
        first, last = peak.position - tails[0], peak.position + tails[1]
        mirror = -peak.position
        other = find_peak(height, mirror, active & ((mirror < first) | (mirror > last)))
        hidden = ((other.position < first) | (other.position > last)) & (other.height > peak.height - depth)
        if hidden.any():
            other.height = np.where(hidden, other.height, -np.inf)
            offsets, weights = _sinh_rule(other, find_tails(height, other, depth), count)
            extra = other.position + offsets
            new = hidden & ((extra < first) | (extra > last))
            u = np.concatenate([u, np.where(new, extra, peak.position)])
            log_weight = np.concatenate([log_weight, np.where(new, weights, LOG_ZERO)])
    x, log_slope = support.place(u)
    log_weight += log_slope
    return support.integrand.without_faults(x, log_weight, support.place(peak.position, jacobian=False)[0])


def _count_window(integrand: _Integrand, low: Array, high: Array, depth: float) -> tuple[Array, Array, Array]:
    """The first and last integers that are within `depth` nats of the most probable, and that one."""
    shape = integrand.shape
    origin = np.broadcast_to(np.clip(0.0, low, high), shape)
    signs = [-1, 1] if (low < origin).any() else [1]
    for octaves in (8, 16, 32, 52):
        ladder = np.unique(np.outer(signs, [0, *2.0 ** np.arange(octaves + 1)]))
        points = np.clip(origin + down_first_axis(ladder, len(shape)), low, high)
        heights = integrand(points)
        floor = np.maximum(heights.max(0) - depth, IMPOSSIBLE)
        open_ended = ((heights[0] > floor) & (points[0] > low)) | ((heights[-1] > floor) & (points[-1] < high))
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
        if (last - first <= 1.3 * (inner[1] - inner[0]) + (4 if depth else 0)).all():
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


def _count_nodes(infer: Inference, integrand: _Integrand, low: Array, high: Array) -> tuple[Array, Array]:
    first, last, mode = _count_window(integrand, low, high, 0.0 if infer.hard else _COVERED_DEPTH[infer.level] + 6)
    if infer.hard:
        return mode[None], np.zeros((1, *mode.shape))
    needed, most = int((last - first).max()) + 1, _COUNT_NODES[infer.level]
    if needed <= most:
        x = first + down_first_axis(np.arange(needed), first.ndim)
        log_weight = np.where(x <= last, 0.0, LOG_ZERO)
    else:
        # Each node stands for the integers between it and its neighbours, as in the trapezoid rule.
        x = np.minimum(_spaced_counts(first, last, mode, most), last)
        gaps = np.diff(x, axis=0, prepend=x[:1] - 1, append=x[-1:] + 1)
        log_weight = np.maximum(np.log((gaps[1:] + gaps[:-1]) / 2), LOG_ZERO)
    return integrand.without_faults(np.minimum(x, last), log_weight, mode)


def quadrature_nodes(
    infer: Inference, log_density: LogDensity, shape: tuple[int, ...], low: Any, high: Any, discrete: bool = False
) -> tuple[Array, Array]:
    """Nodes x and log weights, both [q, *shape], for integrating exp(log_density) over [low, high].

    `log_density` maps [m, *shape] to [m, *shape]. Equal bounds are a point of weight 1, and an empty interval has no
    weight. If `discrete`, the integral is a sum over integers.
    """
    shape = tuple(shape)
    low, high = np.asarray(low, dtype=float), np.asarray(high, dtype=float)
    if not shape:
        x, log_weight = quadrature_nodes(infer, lambda x: log_density(x[:, 0])[:, None], (1,), low, high, discrete)
        return x[:, 0], log_weight[:, 0]
    if discrete:
        low, high = np.ceil(low), np.floor(high)
    wide = low < high
    if not wide.all():
        point = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, 1.0))
        point_weight = np.where((low == high) & np.isfinite(low), 0.0, LOG_ZERO)
        low, high = np.where(wide, low, point), np.where(wide, high, point)
    integrand = _Integrand(log_density, shape)
    if not wide.any() or 0 in shape:
        x, log_weight = np.zeros((1, *shape)), np.zeros((1, *shape))
    elif discrete:
        x, log_weight = _count_nodes(infer, integrand, low, high)
    else:
        x, log_weight = _interval_nodes(infer, _Support(integrand, low, high), wide)
    if wide.all():
        return x, log_weight
    x, log_weight = np.where(wide, x, point), np.where(wide, log_weight, LOG_ZERO)
    log_weight[0] = np.where(wide, log_weight[0], point_weight)
    if (point_weight[~wide] < IMPOSSIBLE).any():
        # The end of an empty interval may lie outside the support, where 1/2 or 1 never does.
        usable = integrand(x[:1]) > _UNUSABLE_HEIGHT
        x = np.where(usable | wide | (point_weight == 0), x, 1.0 if discrete else 0.5)
    return x, log_weight


def _along_line(integrand: _Integrand, centre: Array, direction: Array) -> LogDensity:
    return lambda t: integrand(centre[:, None] + direction[:, None] * t)


def _in_frame(centre: Array, frame: Array, coordinates: Array) -> Array:
    """Points [length, m, *shape], from coordinates [length, m, ...] along the axes frame[:, j, *shape]."""
    return centre[:, None] + sum(frame[:, j, None] * coordinate for j, coordinate in enumerate(coordinates))


def _slope_and_curvature(integrand: _Integrand, centre: Array, frame: Array, reach: float) -> tuple[Array, Array]:
    """The gradient [*shape, length] and minus the Hessian [*shape, length, length], in the frame's coordinates."""
    length, shape = len(centre), integrand.shape
    axes, pairs = np.eye(length), list(itertools.combinations(range(length), 2))
    offsets = reach * np.array([*axes, *(axes[i] + axes[j] for i, j in pairs)])
    stencil = np.concatenate([np.zeros((1, length)), offsets, -offsets]).T
    heights = integrand(_in_frame(centre, frame, stencil.reshape(length, -1, *(1,) * len(shape))))
    forward, backward = np.split(np.clip(heights[1:] - heights[0], -1e6, 1e6), 2)
    bends = -(forward + backward) / reach**2
    curvature = np.empty((*shape, length, length))
    for i in range(length):
        curvature[..., i, i] = bends[i]
    for bend, (i, j) in zip(bends[length:], pairs):
        curvature[..., i, j] = curvature[..., j, i] = (bend - bends[i] - bends[j]) / 2
    return np.moveaxis((forward - backward)[:length] / (2 * reach), 0, -1), curvature


def _vector_peak(integrand: _Integrand, length: int, hard: bool) -> tuple[Array, Array]:
    """The mode [length, *shape], and a frame [length, length, *shape] in which the curvature there is the identity."""
    shape = integrand.shape
    zero, centre, frame = np.zeros(shape), np.zeros((length, *shape)), np.zeros((length, length, *shape))
    for j in range(length):
        frame[j, j] = 1.0
        peak = find_peak(_along_line(integrand, centre, frame[:, j]), zero)
        centre[j], frame[j, j] = peak.position, peak.spread
    active = peak.height > IMPOSSIBLE
    reach, tolerance, sharpness = (1e-3, 1e-6, _MODE_SHARPNESS) if hard else (0.7, 0.2, 1.0)
    for _ in range(40):
        slope, curvature = _slope_and_curvature(integrand, centre, frame, reach)
        values, vectors = np.linalg.eigh(curvature)
        scales = np.clip(np.abs(values), 1e-4, 1e4) ** -0.5
        root = (vectors * scales[..., None, :]) @ np.swapaxes(vectors, -1, -2)
        step = np.einsum("...ij,...j->i...", root, slope)
        frame = np.where(active, np.einsum("ij...,...jk->ik...", frame, root), frame)
        size = np.sqrt((step * step).sum(0))
        direction = np.einsum("ij...,j...->i...", frame, step / np.maximum(size, 1e-100))
        searching = active & (size > (tolerance if hard else 1.0))
        distance = size
        if searching.any():
            found = find_peak(_along_line(integrand, centre, direction), zero, searching, sharpness)
            distance = np.where(searching, found.position, size)
        centre = centre + np.where(active, distance, 0.0) * direction
        active = active & ((np.abs(distance) > tolerance) | (np.abs(np.log(scales)).max(-1) > 0.5))
        if not active.any():
            break
    return centre, frame


@functools.cache
def _ball_of_nodes(count: int, length: int) -> Array:
    """Indices [length, q] of a product rule, without the corners, which hold no mass."""
    indices = np.indices((count,) * length).reshape(length, -1)
    return indices[:, (((indices + 0.5) * 2 / count - 1) ** 2).sum(0) <= 1.3]


@functools.cache
def _hermite_rule(count: int) -> tuple[Array, Array]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, np.log(weights) + nodes * nodes / 2


def vector_quadrature_nodes(
    infer: Inference, log_density: LogDensity, length: int, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Nodes x[length, q, *shape] and log weights [q, *shape] for integrating exp(log_density) over all vectors."""
    if length > MAX_QUADRATURE_LENGTH:
        raise InputError(
            f"a hidden vector of length {length} has no exact posterior in this model, "
            f"and numerical integration is limited to length {MAX_QUADRATURE_LENGTH}"
        )
    shape = tuple(shape)
    if length == 1:
        x, log_weight = quadrature_nodes(infer, lambda x: log_density(x[None]), shape, -np.inf, np.inf)
        return x[None], log_weight
    if not shape:
        x, log_weight = vector_quadrature_nodes(infer, lambda x: log_density(x[..., 0])[:, None], length, (1,))
        return x[..., 0], log_weight[:, 0]
    integrand = _Integrand(log_density, shape)
    centre, frame = _vector_peak(integrand, length, infer.hard)
    if infer.hard:
        return centre[:, None], np.zeros((1, *shape))
    count = _AXIS_NODES[length][infer.level]
    if infer.level < 2:  # with few nodes, nothing matches Gauss-Hermite on a posterior that is nearly normal
        rules: list[Any] = [[down_first_axis(part, len(shape)) for part in _hermite_rule(count)]] * length
    else:
        peak = Peak(np.zeros(shape), integrand(centre[:, None])[0], np.ones(shape))
        lines = [_along_line(integrand, centre, frame[:, j]) for j in range(length)]
        rules = [_sinh_rule(peak, find_tails(line, peak, _COVERED_DEPTH[infer.level]), count) for line in lines]
    indices = _ball_of_nodes(count, length)
    x = _in_frame(centre, frame, np.array([nodes[index] for (nodes, _), index in zip(rules, indices)]))
    log_volume = np.linalg.slogdet(np.moveaxis(frame, (0, 1), (-2, -1)))[1]
    log_weight = log_volume + sum(weights[index] for (_, weights), index in zip(rules, indices))
    return integrand.without_faults(x, log_weight, centre[:, None])
