"""Find the modes of a log density of short vectors, for many units at once."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.kernels.functions import inverse, whitening
from emdsl.runtime.kernels.quadrature.peaks import (
    COVERED_DEPTH,
    MODE_SHARPNESS,
    Integrand,
    LogDensity,
    down_first_axis,
    find_peak,
    first_where,
    pick_along_first,
)
from emdsl.runtime.kernels.quadrature.survey import completed, scan, summits

_PLAIN_NEWTON_ROUNDS = 12
_MOST_MODES = 64
_STARTS_ON_A_LINE = 3


def along_line(integrand: Integrand, centre: Array, direction: Array) -> LogDensity:
    return lambda t: integrand(centre[:, None] + direction[:, None] * t)


def in_frame(centre: Array, frame: Array, coordinates: Array) -> Array:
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
    heights = integrand(in_frame(centre, frame, reach * stencil.reshape(length, -1, *(1,) * len(shape))))
    rises = np.clip(heights[1:] - heights[0], -1e6, 1e6)
    derivatives = (differences @ rises.reshape(len(rises), -1)).reshape(length + 1, length, *shape)
    return heights[0], derivatives[0] / reach, derivatives[1:] / reach**2


def _peak_by_newton(integrand: Integrand, length: int) -> tuple[Array, Array, Array]:
    """Like `vector_peak`, in few calls, for the units that are concave all the way; and a mask of those units."""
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


def vector_peak(integrand: Integrand, length: int, hard: bool) -> tuple[Array, Array]:
    """The mode [length, *shape], and a frame [length, length, *shape] in which the curvature there is the identity."""
    shape = integrand.shape
    zero, (centre, frame, found) = np.zeros(shape), _peak_by_newton(integrand, length)
    active = found & hard
    if not found.all():
        centre, frame = np.where(found, centre, 0.0), np.where(found, frame, 0.0)
        for j in range(length):
            frame[j, j] = np.where(found, frame[j, j], 1.0)
            peak = find_peak(along_line(integrand, centre, frame[:, j]), zero, ~found)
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
            best = find_peak(along_line(integrand, centre, direction), zero, searching, sharpness)
            distance = np.where(searching, best.position, size)
        centre = centre + np.where(active, distance, 0.0) * direction
        active = active & ((np.abs(distance) > tolerance) | (np.abs(np.log(scales)).max(-1) > 0.5))
    return centre, frame


@dataclass
class Mode:
    centre: Array
    frame: Array
    height: Array  # -inf for a unit that has no such mode

    def squared_distance(self, x: Array) -> Array:
        offsets = np.einsum("ij...,j...->i...", inverse(self.frame)[:, :, None], x - self.centre[:, None])
        return (offsets * offsets).sum(0)


def _climbed(integrand: Integrand, start: Array, frame: Array) -> Mode:
    moved = Integrand(lambda z: integrand(in_frame(start, frame, z)), integrand.shape)
    centre, own = vector_peak(moved, len(start), False)
    return Mode(
        in_frame(start, frame, centre[:, None])[:, 0],
        np.einsum("ij...,jk...->ik...", frame, own),
        moved(centre[:, None])[0],
    )


def _other_hills(integrand: Integrand, mode: Mode, level: int) -> list[tuple[Array, Array]]:
    """Local maxima on lines through a mode: along the axes, the diagonals, and to the origin; each with a mask."""
    length, shape = len(mode.centre), integrand.shape
    scales = np.sqrt((mode.frame**2).sum(1))
    signs = [each for each in itertools.product((1, 0, -1), repeat=length) if each > (0,) * length]
    lines = [*(down_first_axis(each, len(shape)) * scales for each in signs), mode.centre + 1e-9 * scales]
    starts = []
    for line in lines:
        line = line / np.sqrt(mode.squared_distance((mode.centre + line)[:, None])[0])
        # The scan reaches beyond the mirror image of the mode.
        origin = np.sqrt((mode.centre**2).sum(0) / (line**2).sum(0))
        height = along_line(integrand, mode.centre - origin * line, line)
        seen = scan(height, origin, np.full((2, *shape), 1.5), origin[None], level)
        if summits(seen.heights)[0].sum(0).max() > 1:
            seen = completed(height, origin, seen)
        found = summits(seen.heights)[0] & (mode.height > IMPOSSIBLE)
        found[seen.inner] = False
        order, wanted = first_where(found, seen.heights)
        for at, mask in zip(order[:_STARTS_ON_A_LINE], wanted):
            if mask.any():
                distance = np.where(mask, pick_along_first(seen.points, at) - origin, 0.0)
                starts.append((mode.centre + distance * line, mask))
    return starts


def all_modes(integrand: Integrand, first: Mode, level: int) -> list[Mode]:
    """Climb from every hill that is in sight of a mode. Each unit's modes come first in the list."""
    modes, top = [first], first.height
    for number in range(_MOST_MODES):
        if number == len(modes):
            break
        for start, new in _other_hills(integrand, modes[number], level):
            found = _climbed(integrand, start, modes[number].frame)
            new = new & (found.height > np.maximum(top - COVERED_DEPTH[level], IMPOSSIBLE))
            for known in modes:
                new &= (known.height == -np.inf) | (known.squared_distance(found.centre[:, None])[0] > 1)
            top = np.where(new, np.maximum(top, found.height), top)
            if len(modes) < _MOST_MODES and (new & (modes[-1].height > -np.inf)).any():
                modes.append(replace(first, height=np.full(top.shape, -np.inf)))
            for place, known in enumerate(modes):
                vacant = new & (known.height == -np.inf)
                modes[place] = Mode(
                    **{key: np.where(vacant, new_value, vars(known)[key]) for key, new_value in vars(found).items()}
                )
                new = new & ~vacant
    return modes
