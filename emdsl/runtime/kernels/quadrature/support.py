"""The interval over which a latent is integrated, as the image of the real line."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.kernels.quadrature.peaks import Integrand, down_first_axis, first_where, pick_along_first

_LONGEST_LOG_GAP = 230.0
_EDGE_SECTIONS, _EDGE_ROUNDS = 8, 14  # locate an edge to 13 digits
_BEYOND_NODES, _WALL_MARGIN = 0.2, 1e-9  # as shares of the distance between the quartiles of the nodes


class Support:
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

    def position_of(self, x: Array) -> Array:
        """The inverse of `place`."""
        above = np.where(self.has_low, np.log(np.maximum(x - self.low, self.margins[0])), 0.0)
        below = np.where(self.has_high, np.log(np.maximum(self.high - x, self.margins[1])), 0.0)
        return np.where(self.free, x, above - below)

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

    def narrowed(self, u: Array, heights: Array, wanted: Array) -> Support | None:
        """The interval without its ends where the density is 0, if such an end begins at a `wanted` point of a scan."""
        possible, ends = heights > IMPOSSIBLE, [self.low, self.high]
        for side, step in enumerate((1, -1)):
            first = possible[::step].argmax(0)
            before = np.maximum(first - 1, 0)
            if (cut := (first > 0) & pick_along_first(wanted[::step], first)).any():
                pair = np.array([pick_along_first(u[::step], at) for at in (first, before)])
                edge = _edge(lambda x: self.integrand(x) > IMPOSSIBLE, *self.place(pair, jacobian=False)[0])
                ends[side] = np.where(cut, edge, ends[side])
        return None if ends[0] is self.low and ends[1] is self.high else Support(self.integrand, *ends)


def _edge(holds: Callable[[Array], Array], inside: Array, outside: Array) -> Array:
    """The last point on the way out at which a condition holds, by repeated section."""
    shares = down_first_axis(np.arange(1, _EDGE_SECTIONS), inside.ndim) / _EDGE_SECTIONS
    for _ in range(_EDGE_ROUNDS):
        points = inside + shares * (outside - inside)
        passed = np.logical_and.accumulate(holds(points)).sum(0)
        points = np.concatenate([inside[None], points, outside[None]])
        inside, outside = pick_along_first(points, passed), pick_along_first(points, passed + 1)
    return inside


def wall_sides(broken: Callable[[Array], Array], nodes: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Points [wall, *shape] just below and just above each change in `broken`, the number of arguments that are out of
    their domains, among the nodes or near them. For a unit with fewer walls than others, the two are equal.
    """
    nodes = np.sort(nodes, axis=0)
    nodes = np.broadcast_to(nodes, np.broadcast_shapes(nodes.shape, np.shape(low), np.shape(high)))
    rank = np.cumsum(np.diff(nodes, axis=0, prepend=nodes[:1]) > 0, axis=0)  # some nodes are only repeats
    first, third = (pick_along_first(nodes, (rank >= share * rank[-1]).argmax(0)) for share in (0.25, 0.75))
    inner = third - first
    # Beyond the latent's own range, a wall takes no mass.
    below = nodes[:1] - np.clip((nodes[:1] - low) / 2, 0, _BEYOND_NODES * inner)
    above = nodes[-1:] + np.clip((high - nodes[-1:]) / 2, 0, _BEYOND_NODES * inner)
    points = np.concatenate([below, nodes, above])
    counts = broken(points)
    points = np.broadcast_to(points, counts.shape)
    gaps, found = first_where(counts[1:] != counts[:-1], -points[1:])
    rising = np.take_along_axis(counts[1:] > counts[:-1], gaps, 0)
    inside, outside = (np.take_along_axis(points, gaps + side, 0) for side in (~rising, rising))
    if not found.any():
        return inside, inside
    fewest = broken(inside)
    wall = _edge(lambda x: broken(x.reshape(-1, *counts.shape[1:])).reshape(x.shape) == fewest, inside, outside)
    margin = found * (_WALL_MARGIN * inner + 1e-13 * abs(wall))
    return wall - margin, wall + margin
