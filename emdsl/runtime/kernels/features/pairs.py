"""A joint probability that is the product of two look-ups, as in a topic model. It is seldom worth forming."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy

import numpy as np

from emdsl.runtime.base.grouping import stable_order
from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.contraction import aligned_empty
from emdsl.runtime.kernels.inference import LEAST_PRODUCT

_RUN_LENGTHS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_RUN_OVERHEAD = 12  # what a run's own calls of BLAS cost, in slots
_GATHERED_CELLS = 100_000


def _cheapest_runs(labels: Array) -> tuple[int, int]:
    """The cost and the length of the best runs."""
    counts = np.bincount(labels)
    return min((int((-(-counts // length)).sum()) * (length + _RUN_OVERHEAD), length) for length in _RUN_LENGTHS)


class LabelPairs:
    """Rows with two labels each, in runs of one length that share the major label. Spare slots have weight 0.

    A run's look-ups by the minor label are one small matrix, which gives both its normalisers and its totals.
    """

    def __init__(self, labels: tuple[Array, Array], sizes: tuple[int, int], copies: Array | None) -> None:
        from scipy import sparse

        self.copies, costs = copies, [_cheapest_runs(each) for each in labels]
        self._order = slice(None, None, -1 if costs[0] > costs[1] else 1)
        at, length = int(costs[0] > costs[1]), min(costs)[1]
        major, minor, majors, minors = labels[at], labels[1 - at], sizes[at], sizes[1 - at]
        counts = np.bincount(major, minlength=majors)
        runs, ends = -(-counts // length), np.cumsum(counts)
        self._major = np.repeat(np.arange(majors), runs)
        self._present, first_run = np.flatnonzero(runs), np.cumsum(runs) - runs
        self._first_runs = first_run[self._present]
        starts = (ends - counts - first_run * length)[self._major] + np.arange(len(self._major)) * length
        slots, last = starts[:, None] + np.arange(length), ends[self._major, None] - 1
        rows = stable_order(major)[np.minimum(slots, last)]
        self._minor, self._weight = minor[rows], (slots <= last) * (1.0 if copies is None else copies[rows])
        index = np.int32 if max(rows.size, minors) < 2**31 else np.intp
        pattern = self._minor.ravel().astype(index), np.arange(0, rows.size + 1, length).astype(index)
        self._by_minor = sparse.csc_array((self._weight.ravel(), *pattern), (minors, len(rows)))

    def posterior_totals(self, tables: tuple[Array, Array]) -> tuple[list[Callable[[], Array]], float] | None:
        """For tables [label, state]: what gives the posterior's totals by each label, and the log-likelihood.

        None if a row's probability is near underflow.
        """
        a, b = tables[self._order]
        of_runs = a.take(self._major, 0)
        scale, run_totals, loglik = np.empty(self._minor.shape), np.empty(of_runs.shape), 0.0
        stride = max(_GATHERED_CELLS // (scale.shape[1] * b.shape[1]), 1)
        room = aligned_empty(min(stride, len(scale)), scale.shape[1], b.shape[1])
        for start in range(0, len(scale), stride):
            runs = slice(start, start + stride)
            own, weight = scale[runs], self._weight[runs]
            picked = b.take(self._minor[runs], 0, room[: len(own)], "wrap")  # a mode that needs no buffer
            np.matmul(picked, of_runs[runs, :, None], out=own[..., None])
            if not own.min() > LEAST_PRODUCT:
                return None
            loglik += np.vdot(np.log(own), weight)
            np.matmul(np.divide(weight, own, out=own)[:, None], picked, out=run_totals[runs, None])

        def by_major() -> Array:
            totals = np.zeros(a.shape)
            totals[self._present] = np.add.reduceat(run_totals * of_runs, self._first_runs)
            return totals.T

        def by_minor() -> Array:
            cells = copy(self._by_minor)
            cells.data = scale.ravel()
            totals = cells @ of_runs
            return np.multiply(totals, b, out=totals).T

        return [by_major, by_minor][self._order], loglik
