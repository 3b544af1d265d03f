"""Nodes and weights for a short hidden vector: a product rule, in a frame that follows each unit's posterior."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.kernels.functions import whitening
from emdsl.runtime.kernels.inference import Inference
from emdsl.runtime.kernels.quadrature.peaks import (
    AXIS_NODES,
    COVERED_DEPTH,
    MODE_SHARPNESS,
    Integrand,
    LogDensity,
    Peak,
    down_first_axis,
    find_peak,
    find_tails,
    sinh_rule,
)
from emdsl.runtime.kernels.quadrature.scalar import quadrature_nodes

MAX_QUADRATURE_LENGTH = 3
_PLAIN_NEWTON_ROUNDS = 12


def _along_line(integrand: Integrand, centre: Array, direction: Array) -> LogDensity:
    return lambda t: integrand(centre[:, None] + direction[:, None] * t)


def _in_frame(centre: Array, frame: Array, coordinates: Array) -> Array:
    """Points [length, m, *shape], from coordinates [length, m, ...] along the axes frame[:, j, *shape]."""
    points = frame[:, 0, None] * coordinates[0]
    for j in range(1, len(centre)):
        points += frame[:, j, None] * coordinates[j]
    points += centre[:, None]
    return points


@functools.cache
def _difference_stencil(length: int) -> tuple[Array, Array]:
    """Offsets [length, m], and the matrix that turns heights there into the gradient and minus the Hessian."""
    axes, pairs = np.eye(length), list(itertools.combinations(range(length), 2))
    offsets = np.array([*axes, *(axes[i] + axes[j] for i, j in pairs)])
    forward, backward = np.split(np.eye(2 * len(offsets)), 2)
    bends, curvature = -(forward + backward), np.empty((length, length, 2 * len(offsets)))
    curvature[range(length), range(length)] = bends[:length]
    for bend, (i, j) in zip(bends[length:], pairs):
        curvature[i, j] = curvature[j, i] = (bend - bends[i] - bends[j]) / 2
    stencil = np.concatenate([np.zeros((1, length)), offsets, -offsets]).T
    return stencil, np.concatenate([(forward - backward)[:length] / 2, *curvature])


def _local_shape(integrand: Integrand, centre: Array, frame: Array, reach: float) -> tuple[Array, Array, Array]:
    """The height, the gradient [length, ...] and minus the Hessian [length, length, ...], along the frame's axes."""
    length, shape = len(centre), integrand.shape
    stencil, differences = _difference_stencil(length)
    heights = integrand(_in_frame(centre, frame, reach * stencil.reshape(length, -1, *(1,) * len(shape))))
    rises = np.clip(heights[1:] - heights[0], -1e6, 1e6)
    derivatives = (differences @ rises.reshape(len(rises), -1)).reshape(length + 1, length, *shape)
    return heights[0], derivatives[0] / reach, derivatives[1:] / reach**2


def _peak_by_newton(integrand: Integrand, length: int) -> tuple[Array, Array, Array]:
    """Like `_vector_peak`, in few calls, for the units that are concave all the way; and a mask of those units."""
    shape = integrand.shape
    centre, move, frame = np.zeros((length, *shape)), np.zeros((length, *shape)), np.zeros((length, length, *shape))
    frame[range(length), range(length)] = 0.5
    active, found, top, trust = np.ones(shape, bool), np.zeros(shape, bool), np.full(shape, IMPOSSIBLE), np.ones(shape)
    for _ in range(_PLAIN_NEWTON_ROUNDS):
        height, slope, curvature = _local_shape(integrand, centre, frame, 0.7)
        root = whitening(curvature)[0]
        overshot = active & (height < top - 0.1) & (top > IMPOSSIBLE)
        advancing = active & ~overshot & (height > IMPOSSIBLE) & np.isfinite(root).all((0, 1))
        step = np.einsum("ij...,j...->i...", root, slope)
        frame = np.where(advancing, np.einsum("ij...,kj...->ik...", frame, root), frame)
        newton = np.einsum("ij...,j...->i...", frame, step)
        distance = abs(newton).max(0)
        rescaled = abs(np.log(root[range(length), range(length)])).max(0) > 0.5
        done = advancing & ((step * step).sum(0) < 0.1) & ~rescaled
        # `move` is the way from the highest point yet. Where that led downhill, most of it is taken back.
        shortened = np.where(done, 1.0, np.fmin(trust / distance, 1.0)) * newton
        centre = centre + np.where(advancing, shortened, -0.7 * overshot * move)
        move, top = np.where(advancing, shortened, 0.3 * move), np.where(advancing, height, top)
        trust = trust * np.where(overshot, 0.3, np.where(distance > trust, 1.5, 1.0))
        found |= done
        active = (advancing | overshot) & ~done
        if not active.any():
            break
    return centre, frame, found


def _vector_peak(integrand: Integrand, length: int, hard: bool) -> tuple[Array, Array]:
    """The mode [length, *shape], and a frame [length, length, *shape] in which the curvature there is the identity."""
    shape = integrand.shape
    zero, (centre, frame, found) = np.zeros(shape), _peak_by_newton(integrand, length)
    active = found & hard
    if not found.all():
        centre, frame = np.where(found, centre, 0.0), np.where(found, frame, 0.0)
        for j in range(length):
            frame[j, j] = np.where(found, frame[j, j], 1.0)
            peak = find_peak(_along_line(integrand, centre, frame[:, j]), zero, ~found)
            centre[j], frame[j, j] = centre[j] + peak.position, frame[j, j] * peak.spread
        active |= peak.height > IMPOSSIBLE
    reach, tolerance, sharpness = (1e-3, 1e-6, MODE_SHARPNESS) if hard else (0.7, 0.2, 1.0)
    for _ in range(40):
        if not active.any():
            break
        _, slope, curvature = _local_shape(integrand, centre, frame, reach)
        values, vectors = np.linalg.eigh(np.moveaxis(curvature, (0, 1), (-2, -1)))
        scales = np.clip(np.abs(values), 1e-4, 1e4) ** -0.5
        root = (vectors * scales[..., None, :]) @ np.swapaxes(vectors, -1, -2)
        step = np.einsum("...ij,j...->i...", root, slope)
        frame = np.where(active, np.einsum("ij...,...jk->ik...", frame, root), frame)
        size = np.sqrt((step * step).sum(0))
        direction = np.einsum("ij...,j...->i...", frame, step / np.maximum(size, 1e-100))
        searching = active & (size > (tolerance if hard else 1.0))
        distance = size
        if searching.any():
            best = find_peak(_along_line(integrand, centre, direction), zero, searching, sharpness)
            distance = np.where(searching, best.position, size)
        centre = centre + np.where(active, distance, 0.0) * direction
        active = active & ((np.abs(distance) > tolerance) | (np.abs(np.log(scales)).max(-1) > 0.5))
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
    count = AXIS_NODES[length][infer.level]
    if infer.level < 3:  # with few nodes, nothing matches Gauss-Hermite on a posterior that is nearly normal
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
