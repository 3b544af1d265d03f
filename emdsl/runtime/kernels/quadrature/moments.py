"""Expectations on quadrature nodes."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.contraction import contract
from emdsl.runtime.kernels.quadrature.peaks import MOMENT_DEPTH

_FAR_DEPTH = 0.6  # of the depth that nodes cover, in logs of their shares: beyond it lies the far tail
_DIVERGENT_SHARE = 0.1  # an integral that diverges, even as a logarithm, has about 40% or more of its sum out there
_RARE, _HUGE = 1e-6, 1e6  # a node of a divergent tail has less than this share, and more than this value
_BEYOND_NODES = 1e60  # nodes stop near 1e100, so only a divergent sum comes to this from nodes of little mass


def mean_on_nodes(shares: Array, values: Array) -> Array:
    """Over the first axis. Infinite where the sum diverges in a tail, and NaN where it does so with both signs."""
    terms = np.where(shares > 0, shares * values, 0.0)
    least = np.maximum(shares.min(0, where=shares > 0, initial=1.0), np.exp(-MOMENT_DEPTH))
    far = ((shares < least**_FAR_DEPTH) | (abs(terms) > _BEYOND_NODES)) & (shares < _RARE) & (abs(values) > _HUGE)
    rising, falling = (np.maximum(sign * terms, 0.0).sum(0, where=far) for sign in (1, -1))
    limit = _DIVERGENT_SHARE * abs(terms).sum(0)
    return terms.sum(0) + np.where(rising > limit, np.inf, 0.0) - np.where(falling > limit, np.inf, 0.0)


class NodeWeights:
    """Posteriors on nodes, and data, by which several statistics weight their terms before they sum over the units.

    Where the units share their nodes, the terms are the same for all. The weights are then summed first, and once.
    """

    def __init__(self, *weights: Array) -> None:
        self.weights = weights
        self._summed: dict[tuple[int, ...], Array] = {}  # by the pattern of the weights' subscripts

    def contract(self, subscripts: str, *terms: Array) -> Array:
        """`contract`, of the weights and then `terms`. The first weight's last axis is the units."""
        inputs, out = subscripts.split("->")
        own, others = inputs.split(",")[: len(self.weights)], inputs.split(",")[len(self.weights) :]
        unit, letters = own[0][-1], "".join(own)
        if any(term.shape[axes.index(unit)] > 1 for term, axes in zip(terms, others) if unit in axes):
            return contract(subscripts, *self.weights, *terms)
        kept, pattern = "".join(dict.fromkeys(letters.replace(unit, ""))), tuple(map(letters.index, letters))
        if pattern not in self._summed:
            self._summed[pattern] = contract(f"{','.join(own)}->{kept}", *self.weights)
        return contract(f"{','.join([kept, *others])}->{out}", self._summed[pattern], *terms)
