"""A posterior moment from quadrature nodes, which may be infinite."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.quadrature.peaks import MOMENT_DEPTH

_FAR_TAIL = np.exp(-0.6 * MOMENT_DEPTH)  # the probability of a node in the last 40% of the depth that nodes cover
_DIVERGENT_SHARE = 0.1  # an integral that diverges, even as a logarithm, has about 40% or more of its sum out there
_BEYOND_NODES = 1e60  # nodes stop near 1e100, so only a divergent sum comes to this from nodes of little mass


def mean_on_nodes(shares: Array, values: Array) -> Array:
    """Over the first axis. Infinite where the sum diverges in a tail, and NaN where it does so with both signs."""
    terms = np.where(shares > 0, shares * values, 0.0)
    far = (shares < _FAR_TAIL) | ((abs(terms) > _BEYOND_NODES) & (shares < 1e-6))
    rising, falling = (np.maximum(sign * terms, 0.0).sum(0, where=far) for sign in (1, -1))
    limit = _DIVERGENT_SHARE * abs(terms).sum(0)
    return terms.sum(0) + np.where(rising > limit, np.inf, 0.0) - np.where(falling > limit, np.inf, 0.0)
