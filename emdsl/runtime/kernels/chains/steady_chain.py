"""Cyclic reduction of an endless normal chain whose precision is the same at every step.

Each level then has one matrix for all its steps, and the ties die away after a few levels. Matrices are [batch, D, D]
and vectors [batch, D, rows].
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from emdsl.runtime.base.spec import Array

_FORGOTTEN_TIE = 1e-17  # a partial correlation
_STEADY_PIECE = 65536  # elements of the vectors that are worked on at a time


def _times_each(matrix: Array, vectors: Array) -> Array:
    return matrix * vectors if matrix.shape[-1] == 1 else matrix @ vectors


@dataclass
class SteadyChain:
    gains: list[Array]  # by level, from an odd step's linear term to its own mean and to its neighbours' terms
    last_inverse: Array  # of the precision of the steps that are left, which are independent
    log_volume: Array  # [batch, 1]: half the log determinant of the covariance, for each step

    @property
    def reach(self) -> int:
        """Steps this far apart do not affect each other."""
        return 1 << len(self.gains)

    def _solve(self, shift: Array) -> Array:
        """For a multiple of `reach` steps, and one more. Right but for `reach` steps at either end."""
        size, eliminated = shift.shape[1], []
        for gain in self.gains:
            passed = _times_each(gain, np.ascontiguousarray(shift[..., 1::2]))
            shift = shift[..., ::2].copy()
            shift[..., :-1] -= passed[:, size : 2 * size]
            shift[..., 1:] -= passed[:, 2 * size :]
            eliminated.append(passed[:, :size])
        mean = _times_each(self.last_inverse, shift)
        for gain, odd in zip(reversed(self.gains), reversed(eliminated)):
            odd -= _times_each(gain[:, size : 2 * size].mT, mean[..., :-1])
            odd -= _times_each(gain[:, 2 * size :].mT, mean[..., 1:])
            even, mean = mean, np.empty((*odd.shape[:2], 2 * odd.shape[2] + 1))
            mean[..., ::2], mean[..., 1::2] = even, odd
        return mean

    def means(self, shift: Array) -> Array:
        """Given the linear terms, which are 0 before and after these."""
        batch, size, rows = shift.shape
        reach, means = self.reach, np.empty(shift.shape)
        length = reach * max(_STEADY_PIECE // (batch * size * reach), 8)
        for low in range(0, rows, length):
            count = min(length, rows - low)
            piece = np.zeros((batch, size, (-(-count // reach) + 2) * reach + 1))
            first = max(low - reach, 0)
            known = shift[..., first : low + count + reach]
            piece[..., first - low + reach :][..., : known.shape[2]] = known
            means[..., low : low + count] = self._solve(piece)[..., reach : reach + count]
        return means


def steady_chain(precision: Array, coupling: Array, most_reach: int) -> SteadyChain | None:
    """None if the precision is not positive definite, or ties reach further than `most_reach` steps."""
    gains: list[Array] = []
    log_volume = np.zeros((len(precision), 1))
    while 1 << len(gains) <= most_reach:
        try:
            root = np.linalg.inv(np.linalg.cholesky(precision).mT)
        except np.linalg.LinAlgError:
            return None
        share = np.log(root.diagonal(0, 1, 2)).sum(1, keepdims=True) / (1 << len(gains))
        left, right = coupling @ root, coupling.mT @ root
        if abs(root.mT @ left).max() < _FORGOTTEN_TIE:
            return SteadyChain(gains, root @ root.mT, log_volume + share)
        log_volume += share / 2
        gains.append(np.concatenate([root, left, right], axis=1) @ root.mT)
        precision, coupling = precision - left @ left.mT - right @ right.mT, -left @ right.mT
    return None
