"""A short vector with walls or a bent ridge: iterated adaptive quadrature, on lines that break at each wall."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO, Array
from emdsl.runtime.kernels.functions import whitening
from emdsl.runtime.kernels.inference import Inference
from emdsl.runtime.kernels.node_memory import Rule
from emdsl.runtime.kernels.quadrature.crossings import (
    WALL_MARGIN,
    Lines,
    crossings,
    places_by_owner,
    stretched,
    unstretched,
)
from emdsl.runtime.kernels.quadrature.hermite import hermite_rule
from emdsl.runtime.kernels.quadrature.modes import Mode, in_frame, other_hills, peak_by_newton
from emdsl.runtime.kernels.quadrature.panels import lobatto, mass_and_error
from emdsl.runtime.kernels.quadrature.peaks import (
    AXIS_NODES,
    COVERED_DEPTH,
    UNUSABLE_HEIGHT,
    Integrand,
    down_first_axis,
)
from emdsl.runtime.kernels.quadrature.row_parts import Wall
from emdsl.runtime.kernels.quadrature.survey import UNRESOLVED_DROP, shares_of

_PIECE_NODES = 10
# By length, then level: the share of the mass in a piece's last Legendre coefficients.
_TOLERANCE = {
    1: (1e-3, 1e-4, 1e-5, 1e-6, 1e-7),
    2: (3e-4, 1e-5, 1e-6, 3e-7, 1e-7),
    3: (3e-3, 1e-3, 1e-3, 3e-4, 1e-4),
}
_RIM_DEPTH = (12.0, 16.0, 18.0, 20.0, 22.0)  # by level, in nats: with more mass at the ends of the lines, they grow
# These are `unstretched`, so each growth is about fourfold.
_INNER_EDGE, _REACH, _GROWTH, _MOST_GROWTHS = 2.7, 7.5, 4.0, 8
_BISECTIONS = 30
_MOST_HALVINGS = (32, 96, 160, 256, 256)  # by level, in one integral
_MATCHING_LINES, _MATCHING_ROUNDS, _MATCHING_HALVINGS = 9, 40, 4
_HILL_DEPTH = 1000.0  # nats; a scan may pass a peak far down its side
_FAR_MEAN = 4.0  # in standard deviations

# The rows of a table of pieces. A wall's crossing is a piece of no width. The coordinates of its start follow.
_PARENT, _WIDTH, _LOG_WEIGHT, _LOG_MASS, _START = range(5)


@functools.cache
def _legendre() -> tuple[Array, Array]:
    """Nodes and log weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(_PIECE_NODES)
    return (nodes + 1) / 2, np.log(weights / 2)


def _piece_nodes(low: Array, width: Array) -> tuple[Array, Array]:
    """Positions [node, n] and the logs of their slopes. The ends stay on their own side of a wall."""
    inset = np.minimum(WALL_MARGIN, width / 2)
    return stretched(low + inset + lobatto(_PIECE_NODES)[0][:, None] * (width - 2 * inset))


def _hidden_height(heights: Array) -> Array:
    """The most that a concave peak between two nodes could reach: the lower of the secants from either side."""
    gaps = np.diff(lobatto(_PIECE_NODES)[0])[:, None]
    heights = np.where(heights > IMPOSSIBLE, heights, np.nan)
    slopes, bound = np.diff(heights, axis=0) / gaps, np.full((len(gaps), heights.shape[1]), np.nan)
    bound[1:] = heights[1:-1] + slopes[:-1] * gaps[1:]
    bound[:-1] = np.fmin(bound[:-1], heights[1:-1] - slopes[1:] * gaps[:-1])
    return np.where(bound > np.maximum(heights[1:], heights[:-1]) + UNRESOLVED_DROP, bound, -np.inf).max(0)


def _with_edges(parent: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """Intervals, cut at the edges that every integral begins with: their parents, starts and widths."""
    outer = np.arange(_REACH, max(-low.min(initial=0), high.max(initial=0)), _GROWTH)
    edges = np.concatenate([[-np.inf], -outer[::-1], [-_INNER_EDGE, 0, _INNER_EDGE], outer, [np.inf]])
    edges = np.clip(edges[:, None], low, high)
    widths = np.diff(edges, axis=0)
    at, interval = np.nonzero(widths > 2 * WALL_MARGIN)
    return parent[interval], edges[at, interval], widths[at, interval]


@dataclass
class _Cubature:
    """Integrals over the last coordinates of a mode's frame, for lists of values of the first."""

    integrand: Integrand
    walls: Sequence[Wall]
    mode: Mode
    level: int
    reach: Array  # of each unit, `unstretched`
    most_halvings: int = 0
    tops: Array = field(init=False)  # [coordinate, unit]: the log mass of the largest piece so far
    rims: Array = field(init=False)  # likewise, the log density at the reach

    def __post_init__(self) -> None:
        self.tops, self.rims = np.full((2, len(self.mode.centre), len(self.reach)), IMPOSSIBLE)

    def lines(self, unit: Array, given: Array) -> Lines:
        length = len(self.mode.centre)
        centre, frame = self.mode.centre.reshape(length, -1), self.mode.frame.reshape(length, length, -1)[..., unit]
        return Lines(self.integrand.shape, unit, centre[:, unit] + (frame[:, :-1] * given).sum(1), frame)

    def _table(self, parent: Array, given: Array, low: Array, width: Array, log_mass: Array) -> Array:
        return np.vstack([parent, width, np.zeros(len(low)), log_mass, given[:, parent], low])

    def _jumps(self, lines: Lines, given: Array, line: Array, t: Array, squareness: Array) -> Array:
        """The pieces for crossings. Their mass is the jump in the density."""
        z = stretched(t)[0]
        real = (abs(t) < self.reach[lines.owner[line]]) & (abs(np.diff(z, prepend=-np.inf)) > WALL_MARGIN)
        low, high = np.sort(lines.values(self.integrand, line[real], z[real] + [[-WALL_MARGIN], [WALL_MARGIN]]), 0)
        table = self._table(line[real], given, t[real], np.zeros(len(low)), high + np.log(-np.expm1(low - high)))
        table[_LOG_WEIGHT] = np.log(squareness[real])
        return table

    def _coarse(self, depth: int, unit: Array, low: Array, width: Array, heights: Array) -> tuple[Array, Array]:
        """The log masses of pieces, and which of them to halve."""
        mass, error = mass_and_error(heights)
        mass, hidden, error = (each + np.log(width) for each in (mass, _hidden_height(heights), error))
        np.maximum.at(self.tops[depth], unit, mass)
        for end, t in ((0, -low), (-1, low + width)):
            at = np.flatnonzero(t > self.reach[unit] - WALL_MARGIN)
            np.maximum.at(self.rims[depth], unit[at], heights[end, at])
        allowed = self.tops[depth, unit] + math.log(_TOLERANCE[len(self.tops)][self.level])
        return mass, (np.maximum(error, hidden) > allowed) & (width > 8 * WALL_MARGIN)

    def integrals(self, unit: Array, given: Array) -> tuple[Array, Array]:
        """For coordinates [depth, n] of these units: the logs of the integrals over the others, and their pieces."""
        depth, count, tables = len(given), len(unit), []
        if innermost := depth == len(self.tops) - 1:
            lines = self.lines(unit, given)
            line, t, squareness, is_open = crossings(self.walls, lines, self.reach[unit], self.level)
            parent, low, width = _with_edges(line[is_open], t[is_open], t[np.roll(is_open, 1)])
            tables.append(self._jumps(lines, given, line, t, squareness))
        else:
            parent, low, width = _with_edges(np.arange(count), -self.reach[unit], self.reach[unit])
        totals, halvings = np.full(count, LOG_ZERO), np.zeros(count, int)
        for remaining in range(_BISECTIONS, -1, -1):
            if not len(parent):
                break
            z, log_slope = _piece_nodes(low, width)
            if innermost:
                heights = lines.values(self.integrand, parent, z)
            else:
                every = np.tile(parent, _PIECE_NODES)
                heights, inner = self.integrals(unit[every], np.vstack([given[:, every], z.ravel()]))
            mass, coarse = self._coarse(depth, unit[parent], low, width, heights.reshape(z.shape) + log_slope)
            halvings += np.bincount(parent[coarse], minlength=count)
            coarse &= (remaining > 0) & (halvings[parent] <= self.most_halvings)
            np.logaddexp.at(totals, parent[~coarse], mass[~coarse])
            if innermost:
                tables.append(self._table(parent[~coarse], given, low[~coarse], width[~coarse], mass[~coarse]))
            else:
                node = inner[_PARENT].astype(np.intp)
                inner[_PARENT] = every[node]
                inner[_LOG_WEIGHT] += (log_slope + np.log(lobatto(_PIECE_NODES)[1][:, None] * width)).ravel()[node]
                tables.append(inner[:, ~coarse[node % len(parent)]])
            parent, low, width = np.tile(parent[coarse], 2), low[coarse], np.tile(width[coarse] / 2, 2)
            low = np.concatenate([low, low + width[: len(low)]])
        table = np.concatenate(tables, 1)
        least = self.tops[depth, unit[table[_PARENT].astype(np.intp)]] - COVERED_DEPTH[self.level]
        return totals, table[:, table[_LOG_MASS] + table[_LOG_WEIGHT] > np.maximum(least, IMPOSSIBLE)]

    def pieces(self, count: int) -> Array:
        """Of each unit. Across the lines, a Gauss-Hermite rule of `count` nodes; or if that is 0, an adaptive one."""
        if not count:
            return self.integrals(np.arange(len(self.reach)), np.zeros((0, len(self.reach))))[1]
        unit, given, log_weight = _hermite_lines(len(self.tops), count, len(self.reach))
        table = self.integrals(unit, given)[1]
        line = table[_PARENT].astype(np.intp)
        table[_PARENT], table[_LOG_WEIGHT] = unit[line], table[_LOG_WEIGHT] + log_weight[line]
        return table

    def _by_unit(self, table: Array) -> Array:
        """[row, slot, *shape], filled out with pieces of no weight."""
        places = places_by_owner(table[_PARENT].astype(np.intp), len(self.reach))[0]
        spare = np.zeros((len(table), 1))
        spare[_LOG_WEIGHT] = LOG_ZERO
        return np.hstack([table, spare])[:, places].reshape(len(table), -1, *self.integrand.shape)

    def nodes(self, table: Array) -> tuple[Array, Array]:
        """Coordinates [length, q, *shape] and log weights [q, *shape]."""
        table, shape = self._by_unit(table[:, table[_WIDTH] > 0]), self.integrand.shape
        # Gauss-Legendre, since at a node on a wall Q would have all but infinite curvature, and EM would creep.
        places, weights = (down_first_axis(part, 1 + len(shape)) for part in _legendre())
        z, log_slope = stretched(table[-1] + places * table[_WIDTH])
        log_weight = np.maximum(weights + log_slope + (np.log(table[_WIDTH]) + table[_LOG_WEIGHT]), LOG_ZERO)
        coordinates = np.array(np.broadcast_arrays(*table[_START:-1], z))
        return coordinates.reshape(len(coordinates), -1, *shape), log_weight.reshape(-1, *shape)

    def sides(self, table: Array) -> tuple[Array, Array, Array]:
        """Points [length, wall, *shape] just before and just after each crossing, and the weights of those gaps."""
        table, mode = self._by_unit(table[:, table[_WIDTH] == 0]), self.mode
        table[-1] = stretched(table[-1])[0]
        x, weight = in_frame(mode.centre, mode.frame, table[_START:]), np.exp(table[_LOG_WEIGHT] + mode.log_volume)
        step = WALL_MARGIN * mode.frame[:, -1:] * (weight > 0)
        return x - step, x + step, 2 * WALL_MARGIN * weight


def _oblique(mode: Mode) -> Mode:
    """Rotated, since a wall that ran along the lines would end none of them."""
    length = len(mode.centre)
    rotation = np.linalg.qr(np.sin(np.arange(1.0, length * length + 1) ** 2).reshape(length, length))[0]
    return Mode(mode.centre, np.einsum("ij...,jk->ik...", mode.frame, rotation), mode.height)


def _turned(mode: Mode, turn: int) -> Mode:
    return Mode(mode.centre, np.roll(mode.frame, turn, 1), mode.height)


def _hermite_lines(length: int, count: int, size: int) -> tuple[Array, Array, Array]:
    """The units, coordinates [length - 1, n] and log weights of lines, for each of `size` units."""
    indices = np.indices((count,) * (length - 1) + (size,)).reshape(length, -1)
    nodes, log_weight = hermite_rule(count)
    return indices[-1], nodes[indices[:-1]], log_weight[indices[:-1]].sum(0)


def is_near_walls(integrand: Integrand, walls: Sequence[Wall], mode: Mode, level: int) -> bool:
    """Whether a line along some axis of the mode's frame meets one, within the range of a Gauss-Hermite rule."""
    length, size = len(mode.centre), mode.height.size
    unit, given, _ = _hermite_lines(length, _MATCHING_LINES, size)
    reach = np.full(len(unit), unstretched(np.sqrt(4 * COVERED_DEPTH[level])))
    for turn in range(length):
        lines = _Cubature(integrand, walls, _turned(mode, turn), level, reach[:size]).lines(unit, given)
        line, t, *_ = crossings(walls, lines, reach, level)
        if (abs(t) < reach[line]).any() or len(line) < 2 * len(unit):
            return True
    return False


def _matched(integrand: Integrand, walls: Sequence[Wall], mode: Mode) -> Mode:
    """With the posterior's own mean and covariance, since the curvature at a mode on a wall says nothing."""
    length, shape = len(mode.centre), integrand.shape
    identity, active = np.eye(length).reshape(length, length, *(1,) * len(shape)), np.ones(shape, bool)
    for number in range(_MATCHING_ROUNDS):
        cubature = _Cubature(integrand, walls, mode, 0, np.full(math.prod(shape), _REACH), _MATCHING_HALVINGS)
        z, log_weight = cubature.nodes(cubature.pieces(_MATCHING_LINES))
        shares, height = shares_of(integrand(in_frame(mode.centre, mode.frame, z)) + log_weight)
        mean = (shares * z).sum(1)
        covariance = np.einsum("iq...,jq...->ij...", shares * (z - mean[:, None]), z - mean[:, None]) + 0.01 * identity
        # Mass at the rim of the nodes, or none at all, lies beyond them.
        lost = (abs(mean).max(0) > _FAR_MEAN) | (height < IMPOSSIBLE) & (number < _MATCHING_ROUNDS // 4)
        active &= lost | (height > IMPOSSIBLE)
        mean = mean * (active & (height > IMPOSSIBLE))
        covariance = np.where(active, np.where(lost, 9 * identity, covariance), identity)
        root = np.einsum("ij...,kj...->ik...", covariance, whitening(covariance)[0])
        frame = np.einsum("ij...,jk...->ik...", mode.frame, root)
        mode = Mode(in_frame(mode.centre, mode.frame, mean[:, None])[:, 0], frame, height)
        active &= np.maximum(abs(mean), abs(covariance - identity).max(0)).max(0) > 0.4 + 0.02 * number
        if not active.any():
            break
    return mode


def _reach_of_hills(integrand: Integrand, mode: Mode, level: int) -> Array:
    """Far enough for the other peaks that may have mass."""
    reach = np.full(integrand.shape, _REACH)
    for start in other_hills(integrand, mode, level):
        wanted = start.height + integrand(start.centre[:, None])[0] > mode.height - _HILL_DEPTH
        distance = np.sqrt(mode.squared_distance(start.centre[:, None])[0])
        reach = np.fmax(reach, np.where(wanted, unstretched(distance + 8), 0))
    return reach.ravel()


def mode_beside_walls(integrand: Integrand, walls: Sequence[Wall], length: int, level: int) -> Mode | None:
    """None where no wall comes near the peak of any unit."""
    shape = integrand.shape
    centre, frame, found = peak_by_newton(integrand, length)
    frame = np.where(found, frame, np.eye(length).reshape(length, length, *(1,) * len(shape)))
    mode = Mode(np.nan_to_num(centre), frame, np.zeros(shape))
    if found.all() and not is_near_walls(integrand, walls, mode, level):
        return None
    mode = _matched(integrand, walls, _oblique(mode))
    return mode if found.all() or is_near_walls(integrand, walls, mode, level) else None


def rule_between_walls(integrand: Integrand, walls: Sequence[Wall], mode: Mode, infer: Inference, survey: bool) -> Rule:
    size, level = mode.height.size, infer.level
    reach = _reach_of_hills(integrand, mode, level) if survey else np.full(size, _REACH)
    # Adaptive rules across the lines of a triple are too dear for the first levels.
    plain = infer.glancing or (len(mode.centre) > 2 and level < 2 and (reach == _REACH).all())
    count = AXIS_NODES[2][level] * plain
    for _ in range(_MOST_GROWTHS):
        cubature = _Cubature(integrand, walls, mode, level, reach, 0 if infer.glancing else _MOST_HALVINGS[level])
        table = cubature.pieces(count)
        short = (cubature.rims > cubature.tops - _RIM_DEPTH[level]).any(0) & (cubature.tops[0] > IMPOSSIBLE)
        if count or not short.any():
            break
        reach = reach + _GROWTH * short
    z, log_weight = cubature.nodes(table)
    x, log_weight = in_frame(mode.centre, mode.frame, z), np.maximum(log_weight + mode.log_volume, LOG_ZERO)
    heights = integrand(x)
    best, usable = np.take_along_axis(x, heights.argmax(0)[None, None], 1), heights > UNUSABLE_HEIGHT
    x, log_weight = np.where(usable, x, best), np.where(usable, log_weight, LOG_ZERO)
    sides = [cubature.sides(table)]
    # Where a line is tangent to a curved wall, their crossing moves at an infinite rate. So lines along all the axes
    # share such a wall, each by its squareness to it.
    for turn in (
        range(1, len(x)) if any(not wall.linear for wall in walls) and (infer.climbing or infer.in_full) else ()
    ):
        other = replace(cubature, mode=_turned(mode, turn))
        sides.append(other.sides(other.pieces(count)))
    before, after, weight = zip(*sides)
    return Rule(x, log_weight, irregular=True, sides=(np.hstack(before), np.hstack(after), np.concatenate(weight)))


def rule_across_ridge(integrand: Integrand, mode: Mode, infer: Inference, survey: bool) -> Rule:
    """For a thin, bent posterior without walls. The lines run the way in which it is thinnest, so they cross it."""
    axes, lengths, _ = np.linalg.svd(np.moveaxis(np.nan_to_num(mode.frame), (0, 1), (-2, -1)))
    mode = replace(mode, frame=np.moveaxis(axes * lengths[..., None, :], (-2, -1), (0, 1)))
    return rule_between_walls(integrand, (), _matched(integrand, (), mode), infer, survey)
