"""A short vector whose support is cut by linear walls: parallel lines, each integrated from wall to wall."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO, Array
from emdsl.runtime.kernels.functions import whitening
from emdsl.runtime.kernels.node_memory import Rule
from emdsl.runtime.kernels.quadrature.hermite import hermite_rule
from emdsl.runtime.kernels.quadrature.modes import Mode, in_frame, peak_by_newton
from emdsl.runtime.kernels.quadrature.panels import panel_rule
from emdsl.runtime.kernels.quadrature.peaks import AXIS_NODES, COVERED_DEPTH, Integrand, down_first_axis
from emdsl.runtime.kernels.quadrature.row_parts import LinearWall, ends_of_lines
from emdsl.runtime.kernels.quadrature.survey import shares_of

_LINE_NODES = (36, 44, 52, 64, 80)  # by level, as is the next
_REACH = (10.0, 12.0, 14.0, 16.0, 18.0)  # in standard deviations
_MOST_PANELS, _MATCHING_LINES, _MATCHING_ROUNDS = 48, 9, 40
_RIM = 4.0
_MARGIN = 1e-9  # of a line's length, on either side of a wall


@functools.cache
def _legendre(count: int) -> tuple[Array, Array]:
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, np.log(weights / 2)


def _oblique(length: int) -> Array:
    """A rotation, since a wall that ran along the lines would end none of them."""
    return np.linalg.qr(np.sin(np.arange(1.0, length * length + 1) ** 2).reshape(length, length))[0]


def _on_lines(walls: Sequence[LinearWall], mode: Mode, across: Array, level: int) -> tuple[Array, Array]:
    """Coordinates [length, node, line, *shape] in the mode's frame, and log weights, on lines along its last axis."""
    shape, reach = mode.height.shape, _REACH[level]
    starts = np.concatenate(
        [np.broadcast_to(across, (*across.shape[:2], *shape)), np.zeros((1, across.shape[1], *shape))]
    )
    ends = ends_of_lines(walls, in_frame(mode.centre, mode.frame, starts), mode.frame[:, -1], shape)
    low, high = np.clip(ends, -reach, reach)
    nodes, log_weight = (down_first_axis(part, low.ndim) for part in _legendre(_LINE_NODES[level]))
    along = low + nodes * np.where(low < high, high - low, 1.0)
    coordinates = np.array(np.broadcast_arrays(*starts[:-1], along))
    return coordinates, np.where(low < high, log_weight + np.log(high - low), LOG_ZERO)


def _hermite_lines(length: int, count: int, ndim: int) -> tuple[Array, Array]:
    indices = np.indices((count,) * (length - 1)).reshape(length - 1, count ** (length - 1))
    nodes, log_weight = hermite_rule(count)
    return nodes[indices].reshape(*indices.shape, *(1,) * ndim), down_first_axis(log_weight[indices].sum(0), ndim)


def _matched(integrand: Integrand, walls: Sequence[LinearWall], mode: Mode) -> Mode:
    """With the posterior's own mean and covariance, since the curvature at a mode on a wall says nothing."""
    length, shape = len(mode.centre), integrand.shape
    across, line_weight = _hermite_lines(length, _MATCHING_LINES, len(shape))
    identity = np.eye(length).reshape(length, length, *(1,) * len(shape))
    for number in range(_MATCHING_ROUNDS):
        z, log_weight = _on_lines(walls, mode, across, 0)
        z, log_weight = z.reshape(length, -1, *shape), (log_weight + line_weight).reshape(-1, *shape)
        shares, height = shares_of(integrand(in_frame(mode.centre, mode.frame, z)) + log_weight)
        mean = (shares * z).sum(1)
        covariance = np.einsum("iq...,jq...->ij...", shares * (z - mean[:, None]), z - mean[:, None]) + 0.01 * identity
        # Mass at the rim of the nodes, or none at all, lies beyond them.
        lost = (abs(mean).max(0) > _RIM) | (height < IMPOSSIBLE) & (number < _MATCHING_ROUNDS // 4)
        mean, covariance = mean * (height > IMPOSSIBLE), np.where(lost, 9 * identity, covariance)
        root = np.einsum("ij...,kj...->ik...", covariance, whitening(covariance)[0])
        frame = np.einsum("ij...,jk...->ik...", mode.frame, root)
        mode = Mode(in_frame(mode.centre, mode.frame, mean[:, None])[:, 0], frame, height)
        if (np.maximum(abs(mean), abs(covariance - identity).max(0)) < 0.4).all(where=lost | (height > IMPOSSIBLE)):
            break
    return Mode(mode.centre, np.einsum("ij...,jk->ik...", mode.frame, _oblique(length)), mode.height)


def rule_between_walls(integrand: Integrand, walls: Sequence[LinearWall], length: int, level: int) -> Rule | None:
    """None where no wall comes near the mass of any unit."""
    shape, reach = integrand.shape, _REACH[level]
    centre, frame, found = peak_by_newton(integrand, length)
    ends = (ends_of_lines(walls, centre[:, None], axis, shape) for axis in frame.swapaxes(0, 1))
    if found.all() and all((abs(each) > reach * math.sqrt(length)).all() for each in ends):
        return None
    frame = np.where(found, frame, np.eye(length).reshape(length, length, *(1,) * len(shape)))
    mode = _matched(integrand, walls, Mode(np.nan_to_num(centre), frame, np.zeros(shape)))

    def placed(across: Array) -> tuple[Array, Array]:
        z, log_weight = _on_lines(walls, mode, across, level)
        return in_frame(mode.centre, mode.frame, z.reshape(length, -1, *shape)), log_weight

    def line_height(across: Array) -> Array:
        x, log_weight = placed(across[None])
        return shares_of(integrand(x).reshape(log_weight.shape) + log_weight)[1]

    if length == 2:  # bisection finds the corners, where one wall takes over from another
        edges = down_first_axis([-reach, -2.5, 0, 2.5, reach], len(shape)) + np.zeros(shape)
        across, line_weight = panel_rule(line_height, edges, min(level, 1), COVERED_DEPTH[level], _MOST_PANELS)
        across = across[None]
    else:
        across, line_weight = _hermite_lines(length, AXIS_NODES[2][level], len(shape))
    x, log_weight = placed(across)
    log_weight = np.maximum(log_weight + line_weight + mode.log_volume, LOG_ZERO).reshape(-1, *shape)
    return Rule(*integrand.without_faults(x, log_weight, mode.centre[:, None]), irregular=True)


def line_ends(nodes: Array, log_weight: Array) -> tuple[Array, Array, Array]:
    """Points [length, end, *shape] just before and just after each end of the lines, and the weights of the gaps.

    The nodes of any other rule have no lines, and give one gap of no width.
    """
    for count in (count for count in _LINE_NODES if nodes.shape[1] % count == 0):
        along, own_weight = _legendre(count)
        weights = log_weight.reshape(count, -1, *log_weight.shape[1:])
        used = weights.min(0) > IMPOSSIBLE
        if np.allclose((weights[1] - weights[0])[used], own_weight[1] - own_weight[0]) and used.any():
            first, *_, last = nodes.reshape(len(nodes), *weights.shape).swapaxes(0, 1)
            whole = (last - first) / (along[-1] - along[0])
            ends, step = np.concatenate([first - along[0] * whole, last + along[0] * whole], 1), _MARGIN * whole * used
            step, weight = np.concatenate([step, step], 1), np.exp(weights[0] - own_weight[0] + math.log(2 * _MARGIN))
            return ends - step, ends + step, np.concatenate([weight * used] * 2)
    return nodes[:, :1], nodes[:, :1], np.zeros_like(log_weight[:1])
