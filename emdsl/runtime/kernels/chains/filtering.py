"""The distribution of each step of a normal chain given the steps up to it, by a parallel prefix scan.

An element is the law N(gain w + offset, covariance) of a step given an earlier one w, with the information that the
steps between give of w (Särkkä and García-Fernández, 2021). Matrices are on the last two axes here.
"""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array


def _elements(terms: list[Array]) -> list[Array]:
    own, back, cross, linear, linear_back, *seen = terms
    covariance = np.linalg.inv(own + seen[0] if seen else own)
    gain, offset = -covariance @ cross.mT, covariance @ (linear + seen[1] if seen else linear)
    if not seen:
        return [gain, offset, covariance, back + cross @ gain, linear_back - cross @ offset]
    # The chain's own terms are a law, and cancel. Leaving them out keeps the digits of a chain that barely moves.
    return [
        gain,
        offset,
        covariance,
        gain.mT @ seen[0] @ -np.linalg.solve(own, cross.mT),
        gain.mT @ (seen[1] - seen[0] @ np.linalg.solve(own, linear)),
    ]


def filtered_moments(terms: list[Array], starts: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The terms and the results are laid out as in normal_chain.py, where a mean has this `shape`."""
    size, _, batch, rows = shape
    full = [np.broadcast_to(each, (size, each.shape[1], batch, rows)).transpose(3, 2, 0, 1) for each in terms]
    gain, offset, covariance, information, pull = _elements(full)
    gain[starts] = information[starts] = pull[starts] = 0.0
    age = np.arange(rows) - np.repeat(starts, np.diff(starts, append=rows))
    reach = 1
    while len(late := np.flatnonzero(age >= reach)) and abs(gain[late]).max() > 1e-30:
        early = late - reach
        joined = np.linalg.inv(np.eye(size) + covariance[early] @ information[late])
        forwards, backwards = gain[late] @ joined, (joined @ gain[early]).mT
        gain[late], offset[late], covariance[late], information[late], pull[late] = (
            forwards @ gain[early],
            forwards @ (offset[early] + covariance[early] @ pull[late]) + offset[late],
            forwards @ covariance[early] @ gain[late].mT + covariance[late],
            backwards @ information[late] @ gain[early] + information[early],
            backwards @ (pull[late] - information[late] @ offset[early]) + pull[early],
        )
        reach *= 2
    return offset.transpose(2, 3, 1, 0), covariance.transpose(2, 3, 1, 0)
