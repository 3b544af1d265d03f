"""Gauss-Hermite rules, which need the fewest nodes where a posterior is nearly normal."""

from __future__ import annotations

import functools
import math

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.kernels.quadrature.peaks import Peak

_TOLERATED_DRIFT = 0.2  # of a mean or a variance, in units of the rule's own normal
# Nodes for an error near 1e-9, by how far the log of a tail's length may be from that of a normal.
_NODES_BY_SKEW = ((0.1, 7), (0.25, 10), (0.4, 13))


@functools.cache
def hermite_rule(count: int) -> tuple[Array, Array]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, np.log(weights) + nodes * nodes / 2


def nodes_if_nearly_normal(peak: Peak, tails: Array, depth: float) -> int | None:
    skew = np.max(abs(np.log(tails / peak.spread / math.sqrt(2 * depth))), where=peak.height > IMPOSSIBLE, initial=0.0)
    return next((count for most, count in _NODES_BY_SKEW if skew < most), None)


def drift(shares: Array, coordinates: Array) -> Array:
    """Above 1 where the posterior has left the standard normal for which a Gauss-Hermite rule was placed."""
    means, squares = np.tensordot([coordinates, coordinates**2], shares, 1)
    return np.maximum(abs(means), abs(squares - 1)).max(0) / _TOLERATED_DRIFT
