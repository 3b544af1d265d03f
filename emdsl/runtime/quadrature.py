"""Nodes and weights that follow each unit's own posterior, for latents that no exact rule integrates out."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from emdsl.runtime.count_quadrature import count_nodes
from emdsl.runtime.faults import InputError
from emdsl.runtime.inference import Inference
from emdsl.runtime.peaks import (
    COVERED_DEPTH,
    MODE_SHARPNESS,
    UNUSABLE_HEIGHT,
    Integrand,
    LogDensity,
    Peak,
    down_first_axis,
    find_peak,
    find_tails,
    sinh_rule,
)
from emdsl.runtime.spec import IMPOSSIBLE, LOG_ZERO, Array

MAX_QUADRATURE_LENGTH = 3
_LONGEST_LOG_GAP = 230.0
_AXIS_NODES = {1: (20, 32, 56, 112, 256), 2: (9, 15, 32, 52, 84), 3: (7, 11, 20, 26, 34)}  # by length, then level


class _Support:
    """A smooth map from the real line onto each unit's interval: the identity, an exponential or a logistic curve."""

    def __init__(self, integrand: Integrand, low: Array, high: Array) -> None:
        self.integrand = integrand
        self.has_low, self.has_high = low > -np.inf, high < np.inf
        self.free, self.bounded = ~(self.has_low | self.has_high), self.has_low & self.has_high
        self.whole_line, self.any_bounded = self.free.all(), self.bounded.any()
        self.low, self.high = low, high
        self.width = np.where(self.bounded, high - low, 1.0)
        # Nodes keep this far from the ends, where floats run out.
        self.margins = [np.fmax(np.abs(np.spacing(end)), 1e-100) for end in (low, high)]
        self.blur = 1e4 * np.maximum(*self.margins)
        self.powers: Array | None = None

    def place(self, u: Array, jacobian: bool = True) -> tuple[Array, Any]:
        """The points x, and the log of dx/du."""
        if self.whole_line:
            return u, 0.0
        from_low = self.has_low & ((u <= 0) | ~self.has_high) if self.any_bounded else self.has_low
        end, sign = np.where(from_low, self.low, self.high), 2.0 * from_low - 1.0
        log_slope = log_gap = np.minimum(sign * u, _LONGEST_LOG_GAP)  # to the nearer end
        # Points stop moving there. Their weight must die away, or a heavy tail would count without end.
        log_slope = log_slope - (sign * u - log_gap)
        if self.any_bounded:
            squeeze = np.log1p(np.exp(log_gap)) * self.bounded
            log_gap, log_slope = (each - squeeze + np.log(self.width) for each in (log_gap, log_slope))
            log_slope = log_slope - squeeze
        gap = np.exp(log_gap)
        x = end + sign * gap
        if (gap < self.blur).any():
            margin = np.where(from_low, *self.margins)
            x = end + sign * np.maximum(gap, np.minimum(margin, (self.high - self.low) / 2))
            if jacobian and self._pole_powers().any():
                # Rounding has moved these nodes, which matters where the density has a pole at the end.
                power = np.where(from_low, self._pole_powers()[0], self._pole_powers()[1])
                log_slope = log_slope + np.where(power < 0, power * (log_gap - np.log(np.abs(x - end))), 0.0)
        return (np.where(self.free, u, x), np.where(self.free, 0.0, log_slope)) if self.free.any() else (x, log_slope)

    def _pole_power(self, end: Array, step: Array) -> Array:
        """p, where the density near an end goes as a negative power p of the distance; otherwise 0."""
        shape = self.integrand.shape
        roomy = np.isfinite(end) & (self.high - self.low > 1e6 * np.abs(step))
        if not roomy.any():
            return np.zeros(shape)
        x = end + step * down_first_axis([16, 256], len(shape))
        heights = self.integrand(np.where(roomy, x, self.place(np.zeros((2, *shape)), jacobian=False)[0]))
        power = (heights[1] - heights[0]) / np.log(16)
        return np.where((power > -1) & (power < -1e-3), power, 0.0)

    def _pole_powers(self) -> Array:
        if self.powers is None:
            below, above = self.margins
            self.powers = np.array([self._pole_power(self.low, below), self._pole_power(self.high, -above)])
        return self.powers

    def mass_height(self, u: Array) -> Array:
        x, log_slope = self.place(u)
        return self.integrand(x) if self.whole_line else self.integrand(x) + log_slope

    def density_height(self, u: Array) -> Array:
        return self.integrand(self.place(u, jacobian=False)[0])


def _interval_mode(support: _Support) -> Array:
    """The higher of the maxima that are reached from the middle of the mass and from its mirror image."""
    bulk = find_peak(support.mass_height, np.zeros(support.integrand.shape)).position
    first, second = (find_peak(support.density_height, start, sharpness=MODE_SHARPNESS) for start in (bulk, -bulk))
    return np.where(second.height > first.height + 1e-9, second.position, first.position)


def _interval_nodes(infer: Inference, support: _Support) -> tuple[Array, Array]:
    height, shape = support.mass_height, support.integrand.shape
    if infer.hard:
        return support.place(_interval_mode(support)[None], jacobian=False)[0], np.zeros((1, *shape))
    count, depth = _AXIS_NODES[1][infer.level], COVERED_DEPTH[infer.level]
    peak = find_peak(height, np.zeros(shape))
    tails = find_tails(height, peak, depth)
    u, log_weight = sinh_rule(peak, tails, count)
    u += peak.position
    if infer.level:
        # A square or an absolute value of the latent makes a second peak, which a deep valley may hide.
        first, last = peak.position - tails[0], peak.position + tails[1]
        mirror = -peak.position
        other = find_peak(height, mirror, (mirror < first) | (mirror > last))
        hidden = ((other.position < first) | (other.position > last)) & (other.height > peak.height - depth)
        if hidden.any():
            other.height = np.where(hidden, other.height, -np.inf)
            offsets, weights = sinh_rule(other, find_tails(height, other, depth), count)
            extra = other.position + offsets
            new = hidden & ((extra < first) | (extra > last))
            u = np.concatenate([u, np.where(new, extra, peak.position)])
            log_weight = np.concatenate([log_weight, np.where(new, weights, LOG_ZERO)])
    x, log_slope = support.place(u)
    log_weight += log_slope
    return support.integrand.without_faults(x, log_weight, support.place(peak.position, jacobian=False)[0])


def _open_nodes(infer: Inference, integrand: Integrand, low: Array, high: Array, discrete: bool) -> tuple[Array, Array]:
    if discrete:
        return count_nodes(infer, integrand, low, high)
    return _interval_nodes(infer, _Support(integrand, low, high))


def _nodes_beside_points(
    infer: Inference, integrand: Integrand, low: Array, high: Array, discrete: bool
) -> tuple[Array, Array]:
    """Some units are points or empty. Search among the others only, as one flat list."""
    shape = integrand.shape
    low, high = (np.broadcast_to(end, shape).ravel() for end in (low, high))
    units = np.flatnonzero(low < high)
    exact = (low == high) & np.isfinite(low)
    point = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, 1.0))
    if len(units) + exact.sum() < len(low):
        # The end of an empty interval may lie outside the support, where 1/2 or 1 never does.
        usable = integrand(point.reshape(1, *shape)).ravel() > UNUSABLE_HEIGHT
        point = np.where(usable | exact, point, 1.0 if discrete else 0.5)

    def among(others: Array, values: Array) -> Array:
        """The searched units' values, beside those of the other units."""
        return np.concatenate([values, np.broadcast_to(others[rest], (len(values), len(rest)))], 1).take(order, 1)

    def searched_density(x: Array) -> Array:
        heights = integrand.log_density(among(point, x).reshape(len(x), *shape))
        return np.broadcast_to(heights, (len(x), *shape)).reshape(len(x), -1).take(units, 1)

    rest = np.flatnonzero(~(low < high))
    order = np.argsort(np.concatenate([units, rest]), kind="stable")
    x = log_weight = np.zeros((1, 0))
    if len(units):
        x, log_weight = _open_nodes(infer, Integrand(searched_density, units.shape), low[units], high[units], discrete)
    x, log_weight = among(point, x), among(np.full(len(low), LOG_ZERO), log_weight)
    log_weight[0, exact] = 0.0
    return x.reshape(len(x), *shape), log_weight.reshape(len(x), *shape)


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
    if (low < high).all() and 0 not in shape:
        return _open_nodes(infer, Integrand(log_density, shape), low, high, discrete)
    return _nodes_beside_points(infer, Integrand(log_density, shape), low, high, discrete)


def _along_line(integrand: Integrand, centre: Array, direction: Array) -> LogDensity:
    return lambda t: integrand(centre[:, None] + direction[:, None] * t)


def _in_frame(centre: Array, frame: Array, coordinates: Array) -> Array:
    """Points [length, m, *shape], from coordinates [length, m, ...] along the axes frame[:, j, *shape]."""
    return centre[:, None] + sum(frame[:, j, None] * coordinate for j, coordinate in enumerate(coordinates))


def _slope_and_curvature(integrand: Integrand, centre: Array, frame: Array, reach: float) -> tuple[Array, Array]:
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


def _vector_peak(integrand: Integrand, length: int, hard: bool) -> tuple[Array, Array]:
    """The mode [length, *shape], and a frame [length, length, *shape] in which the curvature there is the identity."""
    shape = integrand.shape
    zero, centre, frame = np.zeros(shape), np.zeros((length, *shape)), np.zeros((length, length, *shape))
    for j in range(length):
        frame[j, j] = 1.0
        peak = find_peak(_along_line(integrand, centre, frame[:, j]), zero)
        centre[j], frame[j, j] = peak.position, peak.spread
    active = peak.height > IMPOSSIBLE
    reach, tolerance, sharpness = (1e-3, 1e-6, MODE_SHARPNESS) if hard else (0.7, 0.2, 1.0)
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
    integrand = Integrand(log_density, shape)
    centre, frame = _vector_peak(integrand, length, infer.hard)
    if infer.hard:
        return centre[:, None], np.zeros((1, *shape))
    count = _AXIS_NODES[length][infer.level]
    if infer.level < 2:  # with few nodes, nothing matches Gauss-Hermite on a posterior that is nearly normal
        rules: list[Any] = [[down_first_axis(part, len(shape)) for part in _hermite_rule(count)]] * length
    else:
        peak = Peak(np.zeros(shape), integrand(centre[:, None])[0], np.ones(shape))
        lines = [_along_line(integrand, centre, frame[:, j]) for j in range(length)]
        # A long tail may run between the axes, so the nodes go well beyond what was searched, and must be checked.
        tails = [0.7 * infer.level * find_tails(line, peak, COVERED_DEPTH[infer.level]) for line in lines]
        rules = [sinh_rule(peak, extent, count) for extent in tails]
        integrand.faulty = True
    indices = _ball_of_nodes(count, length)
    x = _in_frame(centre, frame, np.array([nodes[index] for (nodes, _), index in zip(rules, indices)]))
    log_volume = np.linalg.slogdet(np.moveaxis(frame, (0, 1), (-2, -1)))[1]
    log_weight = log_volume + sum(weights[index] for (_, weights), index in zip(rules, indices))
    return integrand.without_faults(x, log_weight, centre[:, None])
