"""Nodes and weights that follow each unit's own posterior, for latents that no exact rule integrates out."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import LOG_ZERO, Array
from emdsl.runtime.kernels.inference import Inference
from emdsl.runtime.kernels.quadrature.counts import COUNT_NODES, count_nodes
from emdsl.runtime.kernels.quadrature.peaks import (
    AXIS_NODES,
    COVERED_DEPTH,
    MODE_SHARPNESS,
    UNUSABLE_HEIGHT,
    Integrand,
    LogDensity,
    down_first_axis,
    find_peak,
    find_tails,
    sinh_rule,
)
from emdsl.runtime.kernels.quadrature.shared_nodes import FEWEST_SHARING_UNITS, shared_grid

_LONGEST_LOG_GAP = 230.0


def most_nodes(integral: str, size: Mapping[str, int]) -> int:
    """At the highest level, for one of `Form.integrals`."""
    if integral == "#count":
        return COUNT_NODES[-1]
    length = min(size.get(integral, 1), max(AXIS_NODES))
    return int(AXIS_NODES[length][-1] ** length) if length > 1 else 2 * AXIS_NODES[1][-1]  # for two peaks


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
    count, depth = AXIS_NODES[1][infer.level], COVERED_DEPTH[infer.level]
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


def _nodes_for_all(infer: Inference, integrand: Integrand, low: Array, high: Array) -> tuple[Array, Array] | None:
    shape = integrand.shape
    if math.prod(shape) < FEWEST_SHARING_UNITS:
        return None
    support = _Support(integrand, low, high)
    grid = shared_grid(support.mass_height, len(shape), infer.level)
    if grid is None or integrand.faulty:
        return None
    x, log_slope = support.place(down_first_axis(grid[0], len(shape)))
    return x, np.broadcast_to(log_slope + math.log(grid[1]), (len(x), *shape))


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
    infer: Inference,
    log_density: LogDensity,
    shape: tuple[int, ...],
    low: Any,
    high: Any,
    discrete: bool = False,
    separable: bool = False,
) -> tuple[Array, Array]:
    """Nodes x and log weights, both [q, *shape], for integrating exp(log_density) over [low, high].

    `log_density` maps [m, *shape] to [m, *shape]. Equal bounds are a point of weight 1, and an empty interval has no
    weight. If `discrete`, the integral is a sum over integers. `separable` says that `log_density` is much quicker at
    points [m, 1, ...] that all units share, and allows x to have that shape.
    """
    shape = tuple(shape)
    low, high = np.asarray(low, dtype=float), np.asarray(high, dtype=float)
    if not shape:
        x, log_weight = quadrature_nodes(infer, lambda x: log_density(x[:, 0])[:, None], (1,), low, high, discrete)
        return x[:, 0], log_weight[:, 0]
    if discrete:
        low, high = np.ceil(low), np.floor(high)
    if (low < high).all() and 0 not in shape:
        sharing = separable and not infer.hard and low.size == high.size == 1
        if sharing and (shared := _nodes_for_all(infer, Integrand(log_density, shape), low, high)):
            return shared
        return _open_nodes(infer, Integrand(log_density, shape), low, high, discrete)
    return _nodes_beside_points(infer, Integrand(log_density, shape), low, high, discrete)
