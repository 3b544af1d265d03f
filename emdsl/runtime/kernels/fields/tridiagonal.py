"""The factor of a first-order chain, by LAPACK. It has the methods of `SparseFactor`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from emdsl.runtime.base.spec import Array


class TridiagonalPlan(NamedTuple):
    """Edge k joins the unknown `first[k]` to the next, and follows the diagonal in the vector of entries."""

    size: int
    first: Array

    def factor(self, values: Array) -> TridiagonalFactor:
        return TridiagonalFactor(self, values)


class TridiagonalFactor:
    """All results are NaN unless the matrix is positive definite."""

    def __init__(self, plan: TridiagonalPlan, values: Array) -> None:
        from scipy.linalg.lapack import dpttrf

        self.plan, beside = plan, np.zeros(plan.size - 1)
        beside[plan.first] = values[plan.size :]
        pivots, self._ratios, failed = dpttrf(values[: plan.size], beside)
        self._pivots = pivots * np.nan if failed else pivots
        self.log_pivots = np.log(self._pivots)

    def _backwards(self, slopes: Array, right: Array) -> Array:
        """The recurrence x[t] = right[t] + slopes[t] x[t + 1]."""
        from scipy.linalg.lapack import dtbtrs

        band = np.ones((2, self.plan.size), order="F")
        band[0, 1:] = -slopes
        return dtbtrs(band, right, diag="U", overwrite_b=True)[0]

    def solve(self, right: Array) -> Array:
        from scipy.linalg.lapack import dpttrs

        return dpttrs(self._pivots, self._ratios, right)[0]

    def selected_inverse(self) -> Array:
        diagonal, first = self._backwards(self._ratios**2, 1 / self._pivots), self.plan.first
        return np.concatenate([diagonal, -self._ratios[first] * diagonal[first + 1]])

    def correlated(self, standard: Array) -> Array:
        return self._backwards(-self._ratios, standard / np.sqrt(self._pivots)[:, None])
