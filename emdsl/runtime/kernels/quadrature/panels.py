"""Adaptive Gauss-Lobatto quadrature by bisection, for many units at once: for several peaks, kinks and steps."""

from __future__ import annotations

import functools

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO, Array
from emdsl.runtime.kernels.quadrature.peaks import LogDensity, down_first_axis, first_where
from emdsl.runtime.kernels.quadrature.survey import UNRESOLVED_DROP, summits

_PANEL_NODES = 16
# By level: the share of the mass in a panel's last Legendre coefficients. A smooth integral's error is near its square.
_PANEL_TOLERANCE = (1e-4, 1e-6, 1e-8, 1e-9, 1e-10)
_PANELS_AT_ONCE = 8  # bounds the memory of one call
_BISECTIONS = 60
_MOST_NOISE = 1e-5  # as a share of the mass


@functools.cache
def lobatto(count: int = _PANEL_NODES) -> tuple[Array, Array, Array]:
    """Nodes and weights on [0, 1], and the matrix from values to the last two Legendre coefficients."""
    legendre = np.polynomial.legendre
    inner = legendre.Legendre.basis(count - 1).deriv().roots().real
    nodes = np.concatenate([[-1.0], inner, [1.0]])
    to_coefficients = np.linalg.inv(legendre.legvander(nodes, count - 1))
    return (nodes + 1) / 2, to_coefficients[0], to_coefficients[-2:]


def _panel_nodes(low: Array, high: Array) -> Array:
    return low + down_first_axis(lobatto()[0], low.ndim) * (high - low)


def _hidden_height(heights: Array) -> Array:
    """The most that a peak between a panel's nodes could reach, where the nodes do not resolve it."""
    found, drop = summits(heights)
    hidden = np.where(found & (drop > UNRESOLVED_DROP), heights + drop, -np.inf).max(0)
    nodes = lobatto()[0]
    for end, near, far in (heights[:3], heights[:-4:-1]):
        secant = near + (near - far) * nodes[1] / (nodes[2] - nodes[1])
        hidden = np.maximum(hidden, np.where((secant > end + UNRESOLVED_DROP) & (end > IMPOSSIBLE), secant, -np.inf))
    return hidden


def mass_and_error(heights: Array) -> tuple[Array, Array]:
    """From logs at the nodes on [0, 1]: those of the integral, and of the size of the last Legendre coefficients."""
    (_, weights, last_coefficients), top = lobatto(len(heights)), heights.max(0)
    values = np.exp(np.maximum(heights - top, -200.0))
    error = abs(np.tensordot(last_coefficients, values, 1)).sum(0)
    return top + np.log(np.tensordot(weights, values, 1)), top + np.log(error)


def _measured(height: LogDensity, low: Array, high: Array) -> Array:
    """Panels [4, panel, *shape]: their ends, the log of their mass, and the log of its possible error."""
    heights = np.concatenate(
        [
            height(nodes.reshape(-1, *low.shape[1:])).reshape(nodes.shape)
            for nodes in np.array_split(_panel_nodes(low, high), -(-len(low) // _PANELS_AT_ONCE), axis=1)
        ],
        axis=1,
    )
    (mass, error), log_width = mass_and_error(heights), np.log(high - low)
    error = np.maximum(error, _hidden_height(heights))
    divisible = high - low > 1e-13 * np.maximum(abs(low), abs(high))
    return np.array([low, high, mass + log_width, np.where(divisible, error + log_width, -np.inf)])


def panel_rule(height: LogDensity, edges: Array, level: int, depth: float, most: int) -> tuple[Array, Array]:
    """Nodes and log weights [q, *shape], from at most `most` panels that divide those between rising `edges`.

    Panels with `depth` nats less mass than the largest are left out.
    """
    panels = _measured(height, edges[:-1], edges[1:])
    for remaining in range(_BISECTIONS, -1, -1):
        largest = np.maximum(panels[2].max(0), IMPOSSIBLE)
        order, kept = first_where(panels[2:].max(0) > largest - depth, panels[3])
        panels = np.take_along_axis(panels, order[None], 1)
        panels[1], panels[2:] = np.where(kept, panels[1], panels[0]), np.where(kept, panels[2:], -np.inf)
        coarse = panels[3] > largest + np.log(_PANEL_TOLERANCE[level])
        count = min(int(coarse.sum(0).max()), most - len(order))
        if count <= 0 or not remaining:
            break
        low, high = panels[:2, :count]  # the worst come first
        middle = np.where(coarse[:count], (low + high) / 2, high)
        halves = _measured(height, np.concatenate([low, middle]), np.concatenate([middle, high]))
        # Bisection does not lessen rounding noise, which shows as a small error that stays in both halves.
        noisy = (np.minimum(halves[3, :count], halves[3, count:]) > panels[3, :count] - 2) & (
            panels[3, :count] < largest + np.log(_MOST_NOISE)
        )
        halves[3] = np.where(np.concatenate([noisy, noisy]), -np.inf, halves[3])
        panels = np.concatenate([halves, panels[:, count:]], axis=1)
    low, high = panels[:2]
    log_weight = np.maximum(np.log(down_first_axis(lobatto()[1], low.ndim) * (high - low)), LOG_ZERO)
    return _panel_nodes(low, high).reshape(-1, *low.shape[1:]), log_weight.reshape(-1, *low.shape[1:])
