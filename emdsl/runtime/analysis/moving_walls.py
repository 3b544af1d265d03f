"""Standard errors where a curved wall cuts through a latent vector's range, as in `Poisson(a + u[i, 0] * u[i, 1])`.

Q has the boundary term of Leibniz's rule only for scalars and for flat walls, so here the score is not the objective's
slope, and the curvature is taken from values of the objective instead.
"""

from __future__ import annotations

from itertools import combinations

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.curvature import Curvature

_STEP = 0.1  # in standard errors, as is the next
_MOST_SCORE_ERROR = 0.02


def root_across_walls(curvature: Curvature, root: Array) -> Array:
    """A square root of the covariance: `root` itself, unless the score is not the objective's slope."""

    def rise(direction: Array) -> float:
        x = curvature.chart.point(curvature.u + _STEP * direction)
        return curvature.objective.value(x) - curvature.point.value

    up, down = (np.array([rise(side * axis) for axis in root.T]) for side in (1, -1))
    errors = abs((up - down) / (2 * _STEP) - curvature.gradient @ root)
    if not np.isfinite(errors).all() or not (errors > _MOST_SCORE_ERROR).any():
        return root
    bends = np.diag(up + down)
    for a, b in combinations(range(len(bends)), 2):
        both = root[:, a] + root[:, b]
        bends[a, b] = bends[b, a] = (rise(both) + rise(-both) - bends[a, a] - bends[b, b]) / 2
    if not np.isfinite(bends).all():
        return root[:, :0]
    roots, axes = np.linalg.eigh(-bends / _STEP**2)
    return root @ axes / np.sqrt(roots) if roots[0] > 0 else root[:, :0]
