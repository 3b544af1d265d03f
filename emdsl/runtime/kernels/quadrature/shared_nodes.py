"""One even grid of nodes for all the units of a block.

Where the data only multiply functions of the latent, those functions are then computed once for each node, and the
units' log densities are a matrix product. That repays several times as many nodes as each unit would need alone.
"""

from __future__ import annotations

import math

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.kernels.quadrature.peaks import COVERED_DEPTH, LogDensity, down_first_axis

FEWEST_SHARING_UNITS = 256
# By level. Halving the spacing squares the error at least, and for a normal density takes its fourth power.
_HALF_GRID_ERROR = (3e-4, 1e-5)
_MOST_SHARED_NODES = (160, 256)
_SURVEY_POINTS = 17
_SURVEY_ROUNDS = 5
_SPACINGS_PER_OCTAVE = 8


def _falls(height: LogDensity, points: Array, ndim: int) -> Array | None:
    """Heights [point, unit], from each unit's highest. None if some unit has no mass there."""
    heights = height(down_first_axis(points, ndim)).reshape(len(points), -1)
    top = heights.max(0)
    return heights - top if top.min() > IMPOSSIBLE else None


def _survey(height: LogDensity, ndim: int, depth: float) -> tuple[float, float, float] | None:
    """Ends that enclose the mass of every unit, and about the least of their standard deviations."""
    low, high = -8.0, 8.0
    for _ in range(_SURVEY_ROUNDS):
        points, spacing = np.linspace(low, high, _SURVEY_POINTS, retstep=True)
        if (falls := _falls(height, points, ndim)) is None:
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


def shared_grid(height: LogDensity, ndim: int, level: int) -> tuple[Array, float] | None:
    """Nodes and their spacing, checked for each unit against every second node. None if too many would be needed."""
    if level >= len(_HALF_GRID_ERROR):
        return None
    depth, allowed = COVERED_DEPTH[level] + 2, _HALF_GRID_ERROR[level]
    if (survey := _survey(height, ndim, depth)) is None:
        return None
    low, high, spread = survey
    if level:  # a square or an absolute value of the latent makes a second peak, in the mirror image of the first
        low, high = min(low, -high), max(high, -low)
    spacing = 0.9 * spread * math.pi / math.sqrt(2 * math.log(2 / allowed))
    while True:
        # Rounded, so that a small change of the parameters seldom moves the nodes.
        spacing = 2 ** (math.floor(math.log2(spacing) * _SPACINGS_PER_OCTAVE) / _SPACINGS_PER_OCTAVE)
        if high - low > _MOST_SHARED_NODES[level] * spacing:
            return None
        points = spacing * np.arange(math.floor(low / spacing), math.ceil(high / spacing) + 1)
        if (falls := _falls(height, points, ndim)) is None:
            return None
        first, last = np.flatnonzero(falls.max(1) > -depth)[[0, -1]]
        if first == 0 or last == len(points) - 1:
            return None
        mass = falls[first : last + 1]
        np.exp(np.maximum(mass, np.full(mass.shape[1], -2 * depth), out=mass), out=mass)
        even, odd = mass[::2].sum(0), mass[1::2].sum(0)
        error = float(np.max(abs(even - odd) / (even + odd)))
        # A peak midway between two nodes gives equal sums however narrow it is, but then they hold all the mass.
        if error < allowed and (even + odd).min() > 3:
            return points[first : last + 1], spacing
        low, high = points[first - 1], points[last + 1]
        spacing *= min(max(math.log(2 / max(error, allowed)) / math.log(2 / allowed), 0.5), 0.85)
