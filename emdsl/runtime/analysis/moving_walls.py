"""Standard errors where walls cut through a latent vector's range, as in `Poisson(a + x[i] @ u[g[i]])`.

The boundary term of the score jumps as a corner of two walls passes a line of nodes, so its differences may mislead.
The curvature is then taken from values of the objective instead.
"""

from __future__ import annotations

from itertools import combinations

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.curvature import Curvature

_STEPS = (0.1, 0.05, 0.025, 0.0125)  # in standard errors, as is the next
_MOST_SCORE_ERROR = 0.02
_MOST_BEND_ERROR = 0.01  # relative, as are the next
_SETTLED, _KINKED = 0.03, 0.1  # changes of the second differences, as the step is halved


def root_across_walls(curvature: Curvature, root: Array) -> Array:
    """A square root of the covariance: `root` itself, unless the score is rough or disagrees with the objective."""

    def rise(direction: Array) -> float:
        x = curvature.chart.point(curvature.u + direction)
        return curvature.objective.value(x) - curvature.point.value

    is_sound = False
    bends: list[Array] = []
    changes: list[float] = []
    for step in _STEPS:  # the first is too long where the objective is far from quadratic, as in a weak scale's log
        up, down = (np.array([rise(side * step * axis) for axis in root.T]) for side in (1, -1))
        errors = abs((up - down) / (2 * step) - curvature.gradient @ root)
        is_sound = curvature.smooth and not (np.isfinite(errors).all() and (errors > _MOST_SCORE_ERROR).any())
        bends.append(-(up + down) / step**2)
        if is_sound and not (abs(bends[-1] - 1) > _MOST_BEND_ERROR).any():
            return root
        change = abs(bends[-1] / bends[-2] - 1).max(initial=0.0) if len(bends) > 1 else np.inf
        changes.append(change if np.isfinite(change) else np.inf)
        if change < _SETTLED:
            break
    otherwise, best = root if is_sound else root[:, :0], int(np.argmin(changes))
    if changes[best] > _KINKED:  # the objective itself has a kink
        return otherwise
    step, matrix = _STEPS[best], np.diag(bends[best])
    for a, b in combinations(range(len(matrix)), 2):
        both = step * (root[:, a] + root[:, b])
        matrix[a, b] = matrix[b, a] = (-(rise(both) + rise(-both)) / step**2 - matrix[a, a] - matrix[b, b]) / 2
    if not np.isfinite(matrix).all():
        return otherwise
    roots, axes = np.linalg.eigh(matrix)
    return root @ axes / np.sqrt(roots) if (roots > 0).all() else otherwise
