"""Standard errors where walls cut through a latent vector's range, as in `Poisson(a + x[i] @ u[g[i]])`.

The boundary term of the score jumps as a corner of two walls passes a line of nodes, so its differences may mislead.
The curvature is then taken from values of the objective instead.
"""

from __future__ import annotations

from itertools import combinations

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.curvature import Curvature

_STEP = 0.1  # in standard errors, as is the next
_MOST_SCORE_ERROR = 0.02
_MOST_BEND_ERROR = 0.01  # relative


def root_across_walls(curvature: Curvature, root: Array) -> Array:
    """A square root of the covariance: `root` itself, unless the score is rough or disagrees with the objective."""

    def rise(direction: Array) -> float:
        x = curvature.chart.point(curvature.u + _STEP * direction)
        return curvature.objective.value(x) - curvature.point.value

    up, down = (np.array([rise(side * axis) for axis in root.T]) for side in (1, -1))
    errors = abs((up - down) / (2 * _STEP) - curvature.gradient @ root)
    is_sound = curvature.smooth and not (np.isfinite(errors).all() and (errors > _MOST_SCORE_ERROR).any())
    if is_sound and not (abs((up + down) / _STEP**2 + 1) > _MOST_BEND_ERROR).any():
        return root
    otherwise = root if is_sound else root[:, :0]
    halves = np.array([rise(axis / 2) + rise(-axis / 2) for axis in root.T])
    if not np.allclose(4 * halves, up + down, rtol=0.1, atol=0.0):  # the objective itself has a kink
        return otherwise
    bends = np.diag(up + down)
    for a, b in combinations(range(len(bends)), 2):
        both = root[:, a] + root[:, b]
        bends[a, b] = bends[b, a] = (rise(both) + rise(-both) - bends[a, a] - bends[b, b]) / 2
    if not np.isfinite(bends).all():
        return otherwise
    roots, axes = np.linalg.eigh(-bends / _STEP**2)
    return root @ axes / np.sqrt(roots) if roots[0] > 0 else otherwise
