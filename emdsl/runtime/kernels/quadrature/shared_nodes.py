"""One even grid of nodes for all the units of a block.

Where the data only multiply functions of the latent, those functions are then computed once for each node, and the
units' log densities are a matrix product. That repays several times as many nodes as each unit would need alone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.kernels.inference import Inference
from emdsl.runtime.kernels.node_memory import ROUGH_LEVEL
from emdsl.runtime.kernels.quadrature.peaks import COVERED_DEPTH, LogDensity, covered_depth, down_first_axis
from emdsl.runtime.kernels.quadrature.support import Support
from emdsl.runtime.kernels.quadrature.survey import missed_peaks, scan_points

FEWEST_SHARING_UNITS = 256
# By level. Halving the spacing squares the error at least, and for a normal density takes its fourth power.
_HALF_GRID_ERROR = (3e-4, 1e-5, 1e-6, 1e-8)
_NESTED_ERROR = (
    1e-2,
    2e-3,
    1e-5,
    1e-8,
)  # where the fit's check at the next level, or concavity, stands in for a survey
_MOST_SHARED_NODES = (160, 256, 320, 640)
_WIDEST_SPACING = (np.inf, np.inf, np.inf, 1 / 8)  # in standard deviations; predictions take steeper functions
_DEPTH_MARGIN = 2.0  # with half the allowed error, it lets a grid serve later passes too
_SURVEY_POINTS = 17
_SURVEY_ROUNDS = 5
_SPACINGS_PER_OCTAVE = 8


def _falls(heights: Array) -> Array | None:
    """Heights [point, unit], from each unit's highest. None if some unit has no mass there."""
    heights = heights.reshape(len(heights), -1)
    top = heights.max(0)
    return heights - top if top.min() > IMPOSSIBLE else None


def _bounds(height: LogDensity, ndim: int, depth: float) -> tuple[float, float, float] | None:
    """Ends that enclose the mass of every unit, and about the least of their standard deviations."""
    low, high = -8.0, 8.0
    for _ in range(_SURVEY_ROUNDS):
        points, spacing = np.linspace(low, high, _SURVEY_POINTS, retstep=True)
        if (falls := _falls(height(down_first_axis(points, ndim)))) is None:
            return None
        first, last = np.flatnonzero(falls.max(1) > -depth)[[0, -1]]
        if first == 0 or last == _SURVEY_POINTS - 1:
            low, high = low - (high - low) * (first == 0), high + (high - low) * (last == _SURVEY_POINTS - 1)
            continue
        low, high = points[first - 1], points[last + 1]
        if last - first >= 4:
            bend = -np.min(falls[:-2] + falls[2:], where=falls[1:-1] == 0, initial=-1e-3)
            return low, high, spacing / math.sqrt(bend)
    return None


@dataclass(frozen=True)
class GridAccuracy:
    error: float  # between the sums over even and odd nodes
    depth: float
    fewest_with_mass: float = 2.3  # a unit's total, in multiples of its greatest node

    def misfit(self, shares: Array) -> Array:
        """Above 1 where every second node gives another integral, or the grid's ends hold mass."""
        signs = np.full(len(shares), 1 / self.error)
        signs[1::2] *= -1
        difference = np.dot(signs, shares.reshape(len(shares), -1)).reshape(shares.shape[1:])
        at_ends = (shares[0] + shares[-1]) * math.exp(self.depth)
        # A peak midway between two nodes gives equal sums however narrow it is, but then they hold all the mass.
        return np.maximum(np.maximum(abs(difference), at_ends), self.fewest_with_mass * shares.max(0))


def _accuracy(infer: Inference, survey: bool, concave: bool) -> GridAccuracy:
    memory = infer.memory
    if concave and memory and memory.level <= ROUGH_LEVEL:
        return GridAccuracy(0.2, 9.0, 1.6)
    if concave and memory and memory.inner:
        return GridAccuracy(_NESTED_ERROR[infer.level], covered_depth(infer) - 3)
    return GridAccuracy(_HALF_GRID_ERROR[infer.level] if survey else _NESTED_ERROR[0], covered_depth(infer))


def shared_grid(support: Support, infer: Inference, survey: bool) -> tuple[Array, float, GridAccuracy] | None:
    """Nodes and their spacing, checked for each unit against every second node. None if too many would be needed."""
    height, ndim, level = support.mass_height, len(support.integrand.shape), infer.level
    nested = infer.memory is not None and bool(infer.memory.inner)
    if level >= len(_HALF_GRID_ERROR) - (infer.moments or nested):  # the finest grid would take too much memory
        return None
    concave, was_sharing = support.integrand.concave, infer.memory and infer.memory.sharing
    bounds = _bounds(height, ndim, _accuracy(infer, survey, concave).depth + _DEPTH_MARGIN)
    if bounds is None or (infer.memory and was_sharing and not infer.memory.sharing):  # an inner integral gave up
        return None
    low, high, spread = bounds
    accuracy = _accuracy(infer, survey, concave)  # that search has shown whether there are inner integrals
    depth, allowed = accuracy.depth + _DEPTH_MARGIN, accuracy.error / 2
    spacing = spread * min(0.9 * math.pi / math.sqrt(2 * math.log(2 / allowed)), _WIDEST_SPACING[level])
    while True:
        # Rounded, so that a small change of the parameters seldom moves the nodes.
        spacing = 2 ** (math.floor(math.log2(spacing) * _SPACINGS_PER_OCTAVE) / _SPACINGS_PER_OCTAVE)
        if high - low > _MOST_SHARED_NODES[level] * (1 + infer.moments) * spacing:
            return None
        points = spacing * np.arange(math.floor(low / spacing), math.ceil(high / spacing) + 1)
        heights = height(down_first_axis(points, ndim))
        if (falls := _falls(heights)) is None or support.integrand.faulty:
            return None
        first, last = np.flatnonzero(falls.max(1) > -depth)[[0, -1]]
        if first == 0 or last == len(points) - 1:
            return None
        mass = np.exp(np.maximum(falls[first : last + 1], np.full(falls.shape[1], -2 * depth)))
        even, odd = mass[::2].sum(0), mass[1::2].sum(0)
        error = float(np.max(abs(even - odd) / (even + odd)))
        if error < allowed and (even + odd).min() > accuracy.fewest_with_mass:
            kept = slice(first - 1, last + 2)
            missed = survey and not concave and _misses_peak(height, points[kept], heights[kept], level)
            return None if missed else (points[kept], spacing, accuracy)
        low, high = points[first - 1], points[last + 1]
        spacing *= min(max(math.log(2 / max(error, allowed)) / math.log(2 / allowed), 0.5), 0.85)


def _misses_peak(height: LogDensity, points: Array, heights: Array, level: int) -> bool:
    axes = (1,) * (heights.ndim - 1)
    left, right = scan_points(np.full(axes, points.mean()), np.full((2, *axes), np.ptp(points) * 0.55), level)
    heights = np.concatenate([height(left), heights, height(right)])
    rising = heights[1:] > heights[:-1]
    has_valley = (rising[1:] & ~rising[:-1]).any() or rising[-1].any() or not rising[0].all()
    nodes = slice(len(left), len(left) + len(points))
    return bool(has_valley and missed_peaks(heights, nodes, COVERED_DEPTH[level]).any())
