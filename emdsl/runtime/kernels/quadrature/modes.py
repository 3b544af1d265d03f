"""Find the modes of a log density of short vectors, for many units at once."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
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
from emdsl.runtime.kernels.quadrature.row_parts import Component, by_unit, for_items
from emdsl.runtime.kernels.quadrature.spikes import MOST_SPIKES, SPIKE_REACH, log_excess
from emdsl.runtime.kernels.quadrature.survey import completed, scan, summits

_PLAIN_NEWTON_ROUNDS = 12
_WIDE_ROUNDS = 4  # then differences are shorter: wide ones that leave a ridge never settle on a frame
_MOST_MODES = 64
_STARTS_ON_A_LINE = 3
_NARROW = 0.35  # of a mode's width; its own nodes resolve a wider peak, at some level
_NORMAL_WITHIN = 0.3  # nats
_SPIKE_DEPTH = (12.0, 16.0, 20.0, 23.0, 25.0)  # by level: the nats by which a spike's mass may lie under a mode's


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


def peak_by_newton(integrand: Integrand, length: int) -> tuple[Array, Array, Array]:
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
    zero, (centre, frame, found) = np.zeros(shape), peak_by_newton(integrand, length)
    active = found & hard
    if not found.all():
        centre, frame = np.where(found, centre, 0.0), np.where(found, frame, 0.0)
        for j in range(length):
            frame[j, j] = np.where(found, frame[j, j], 1.0)
            peak = find_peak(along_line(integrand, centre, frame[:, j]), zero, ~found)
            centre[j], frame[j, j] = centre[j] + peak.position, frame[j, j] * peak.spread
        active |= peak.height > IMPOSSIBLE
    reach, tolerance, sharpness = (1e-3, 1e-6, MODE_SHARPNESS) if hard else (0.7, 0.2, 1.0)
    for number in range(40):
        if not active.any():
            break
        _, slope, curvature = _local_shape(integrand, centre, frame, reach if number < _WIDE_ROUNDS else reach / 10)
        values, vectors = np.linalg.eigh(np.moveaxis(curvature, (0, 1), (-2, -1)))
        scales = np.clip(np.abs(values), 1e-4, 1e4) ** -0.5
        root = (vectors * scales[..., None, :]) @ np.swapaxes(vectors, -1, -2)
        step = np.einsum("...ij,j...->i...", root, slope)
        size = np.sqrt((step * step).sum(0))
        direction = np.einsum("ij...,...jk,k...->i...", frame, root, step / np.maximum(size, 1e-100))
        frame = np.where(active, np.einsum("ij...,...jk->ik...", frame, root), frame)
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

    def is_like(self, other: Mode, distance: float) -> Array:
        """A spike may sit near the top of a wide hill, so each must be near in the other's terms, and of its size."""
        apart = np.maximum(*(a.squared_distance(b.centre[:, None])[0] for a, b in ((self, other), (other, self))))
        return (self.height > -np.inf) & ~(apart > distance**2) & ~(abs(self.log_volume - other.log_volume) > 1)

    @functools.cached_property
    def log_volume(self) -> Array:
        return np.linalg.slogdet(np.moveaxis(self.frame, (0, 1), (-2, -1)))[1]


def _climbed(integrand: Integrand, start: Array, frame: Array) -> Mode:
    moved = Integrand(lambda z: integrand(in_frame(start, frame, z)), integrand.shape)
    centre, own = vector_peak(moved, len(start), False)
    return Mode(
        in_frame(start, frame, centre[:, None])[:, 0],
        np.einsum("ij...,jk...->ik...", frame, own),
        moved(centre[:, None])[0],
    )


def other_hills(integrand: Integrand, mode: Mode, level: int) -> list[Mode]:
    """Local maxima on lines through a mode: along the axes, the diagonals, and to the origin."""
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
                starts.append(Mode(mode.centre + distance * line, mode.frame, np.where(mask, 0.0, -np.inf)))
    return starts


def _narrow_maxima(component: Component, mode: Mode, level: int) -> Array:
    """Of a component times the mode's normal density: a table of their centres, frames and narrowest axes."""
    length, shape = len(mode.centre), mode.height.shape
    units = component.units(shape, (length,))
    centre, frame = for_items(mode.centre, units, shape), for_items(mode.frame, units, shape)
    tilted = Integrand(lambda z: component.function(in_frame(centre, frame, z)) - (z * z).sum(0) / 2, units.shape)
    peak, own = vector_peak(tilted, length, False)
    narrow = (for_items(mode.height, units, shape) > IMPOSSIBLE) & np.isfinite(own).all((0, 1))
    narrow &= (inverse(own) ** 2).sum((0, 1)) > _NARROW**-2
    axes, widths, _ = np.linalg.svd(np.moveaxis(own[:, :, narrow], -1, 0))
    across = np.zeros(peak.shape)
    across[:, narrow] = (axes[:, :, -1] * widths[:, -1:]).T
    vectors = np.einsum("ij...,kj...->ki...", frame, np.array([peak, across, *own.swapaxes(0, 1)]))
    vectors[0] += centre
    table = by_unit(vectors.reshape(-1, *units.shape), narrow, units, shape, MOST_SPIKES[level])
    return table.reshape(length + 2, length, *table.shape[1:])


def _spikes_near(integrand: Integrand, components: Sequence[Component], mode: Mode, level: int) -> list[Mode]:
    """Narrow peaks and ridges that stand out enough to matter, the heaviest first. Their heights are their masses."""
    if not components:
        return []
    table = np.concatenate([_narrow_maxima(each, mode, level) for each in components], 2)
    if not table.shape[2]:
        return []
    real = np.isfinite(table).all((0, 1))
    table = np.where(real, table, np.array([mode.centre, mode.centre * 0, *mode.frame.swapaxes(0, 1)])[:, :, None])
    every = Mode(table[0], table[2:].swapaxes(0, 1), real)
    mass = log_excess(*(integrand(table[0] + side * SPIKE_REACH * table[1]) for side in (-1, 0, 1))) + every.log_volume
    order, wanted = first_where(real & (mass > mode.height + mode.log_volume - _SPIKE_DEPTH[level]), mass)
    table = np.take_along_axis(table, order[None, None], 2)
    mass = np.where(wanted, np.take_along_axis(mass, order, 0), -np.inf)
    return [
        Mode(table[0, :, k], table[2:, :, k].swapaxes(0, 1), mass[k])
        for k in np.flatnonzero(wanted.reshape(len(wanted), -1).any(1))
    ]


def _shoulders(integrand: Integrand, mode: Mode) -> list[Mode]:
    """Wider hills on which a mode stands, and whose tops it may hide: the normals that fit the density beside it."""
    length, shape, found = len(mode.centre), integrand.shape, []
    axes, widths, _ = np.linalg.svd(np.moveaxis(np.nan_to_num(mode.frame), (0, 1), (-2, -1)))
    frame = np.moveaxis(axes * widths[..., None, :], (-2, -1), (0, 1))
    for point in (mode.centre + side * SPIKE_REACH * frame[:, j] for j in range(length) for side in (-1, 1)):
        height, slope, curvature = _local_shape(integrand, point, frame, 0.1)
        root = whitening(curvature)[0]
        step = np.einsum("ij...,j...->i...", root, slope)
        own = np.einsum("ij...,kj...->ik...", frame, root)
        top, centre = height + (step * step).sum(0) / 2, point + np.einsum("ij...,j...->i...", own, step)
        real = (
            (mode.height > IMPOSSIBLE)
            & (height > IMPOSSIBLE)
            & (np.linalg.det(np.moveaxis(root, (0, 1), (-2, -1))) > 1 / _NARROW)
        )
        centre, own = np.where(real, centre, mode.centre), np.where(real, own, mode.frame)
        # It must be normal far from that point too, as a heavy tail or the side of a wall is not.
        ends = down_first_axis([-2, 2], len(shape)) * np.eye(length).reshape(length, length, 1, *(1,) * len(shape))
        misses = integrand(in_frame(centre, own, ends.reshape(length, 2 * length, *(1,) * len(shape)))) - (top - 2)
        real &= (misses.min(0) > -_NORMAL_WITHIN) & (misses.min(0) < _NORMAL_WITHIN)
        found.append(Mode(centre, own, np.where(real, top, -np.inf)))
    return found


def _with_mode(modes: list[Mode], found: Mode, new: Array) -> None:
    """Put it in the first vacant place of each unit for which it is `new`."""
    if len(modes) < _MOST_MODES and (new & (modes[-1].height > -np.inf)).any():
        modes.append(replace(modes[0], height=np.full(new.shape, -np.inf)))
    for place, known in enumerate(modes):
        if (vacant := new & (known.height == -np.inf)).any():
            pairs = zip((found.centre, found.frame, found.height), (known.centre, known.frame, known.height))
            modes[place], new = Mode(*(np.where(vacant, *pair) for pair in pairs)), new & ~vacant


def all_modes(integrand: Integrand, components: Sequence[Component], first: Mode, level: int) -> list[Mode]:
    """Climb from every hill and spike that is in sight of a mode. Each unit's modes come first in the list."""
    modes = [first]

    def is_new(mode: Mode, log_mass: Array, depth: float, distance: float) -> Array:
        new = log_mass > np.maximum(np.max([each.height + each.log_volume for each in modes], 0) - depth, IMPOSSIBLE)
        return new & ~np.any([known.is_like(mode, distance) for known in modes], 0) if new.any() else new

    def add(found: Mode, wanted: Array | bool = True, distance: float = 1.0) -> None:
        _with_mode(
            modes, found, wanted & is_new(found, found.height + found.log_volume, COVERED_DEPTH[level], distance)
        )

    for mode in modes:  # the list grows
        for spike in _spikes_near(integrand, components, mode, level):
            if (wanted := is_new(spike, spike.height, _SPIKE_DEPTH[level], 2.0)).any():
                add(_climbed(integrand, spike.centre, spike.frame), wanted)
        for start in other_hills(integrand, mode, level):
            add(_climbed(integrand, start.centre, start.frame), start.height > -np.inf)
        for shoulder in _shoulders(integrand, mode) if components else ():
            add(shoulder, distance=2.0)
    return modes
