"""When to measure a dense curvature, which can cost hundreds of passes.

Under L-BFGS the curvature is only a preconditioner. So a climb starts with its diagonal, and takes the whole matrix
once its passes have cost as much as that would. This is the rule of ski rental: at worst it doubles the work.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from emdsl.runtime.base.spec import Values
from emdsl.runtime.objective.engine import Engine, Expectation
from emdsl.runtime.objective.newton import Piece

_CELLS_PER_PRODUCT = 0.025  # a multiplication in BLAS, in the units of `Engine.cells`
_CELLS_PER_ENTRY = 100  # to assemble and factor the matrix
_ALWAYS_MEASURED = (2.0, 2_000_000)  # a curvature that costs fewer passes, or fewer cells
_HIGHEST_PRICE = 2000.0  # so that the whole matrix has its turn before `max_iter`
_MOST_ENTRIES = 50_000_000  # about 3 GB while they are assembled
_STALE_RISE = 0.2  # of the objective for each row, after which the diagonal is measured again
_PASSES_NEAR_MAXIMUM = 4  # that one curvature serves, after the maximum of a sample
_CAUTIONS = (30.0, 1e4)  # in a plain regression, and elsewhere
_LAST_GAIN = 1e-4


def _size_of_curvature(engine: Engine) -> tuple[int, int]:
    """Its entries, and the multiplications that make them. A row has a part in just one element of a factor."""
    code, size, rows = engine.form.curvature, engine.givens.size, engine.dataset.rows
    factors = {column.labels for column in engine.spec.columns if not column.observed}
    entries = products = 0
    for dims in code.shapes if code else ():
        whole, own = (math.prod(size.get(dim, 1) for dim in dims if dim not in left) for left in ((), factors))
        entries, products = entries + (min(whole, 4 * rows) if own == 1 else whole), products + own * rows
    return entries, products


class Renewal:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        entries, products = _size_of_curvature(engine)
        cells = entries * _CELLS_PER_ENTRY + products * _CELLS_PER_PRODUCT
        price = cells / max(engine.cells, 1)
        self._is_dear = cells >= _ALWAYS_MEASURED[1]
        self.always = price < _ALWAYS_MEASURED[0] or not self._is_dear  # it is measured in every pass
        self.price = min(price, _HIGHEST_PRICE) if entries <= _MOST_ENTRIES else math.inf  # in passes
        self.whole = False  # the diagonal has been given up
        self.passes = 0  # since the start, or since the whole was measured
        self._pieces: Sequence[Piece] | None = None
        self._source: Expectation | None = None
        self._logliks: list[float] = []  # at the last few M-steps

    @property
    def is_diagonal(self) -> bool:
        return not (self.always or self.whole)

    @property
    def _wanted(self) -> str:
        return "diagonal" if self.is_diagonal else "curvature"

    @property
    def due(self) -> str:
        """What the next pass should measure on its way, if anything."""
        return self._wanted if self.always or self._pieces is None else ""

    @property
    def is_rough(self) -> bool:
        """Whether it is only the diagonal, or was measured on a sample."""
        return self.is_diagonal or self._source is None

    @property
    def caution(self) -> float:
        """By how much the diagonal may underrate the gain, which goes with the least eigenvalue of the correlations."""
        return _CAUTIONS[not self.engine.dataset.is_plain_regression]

    def _ends_soon(self) -> bool:
        """Whether the gains fall so fast that the climb will be over before the whole matrix would have paid."""
        gains = np.diff(self._logliks)
        if len(gains) < 2 or not 0 < gains[-1] < gains[0]:
            return False
        rate = (gains[-1] / gains[0]) ** (1 / (len(gains) - 1))
        return bool(gains[-1] * rate ** (self.price + 2) < _LAST_GAIN)

    def follow(self, other: Renewal) -> None:
        """Go on from a climb on other data."""
        growth = self.engine.dataset.n / other.engine.dataset.n
        if self.always and self._is_dear and growth > 1 and self.engine.spec.unimodal:
            self.always, self.whole, self.price = False, True, _PASSES_NEAR_MAXIMUM
        elif other.whole and other._pieces and not self.always:
            self.whole, self._pieces = True, [(*piece[:3], growth * piece[3]) for piece in other._pieces]

    def borrow(self, other: Renewal) -> None:
        """Keep for good what was measured on the same data, where a pass was far cheaper."""
        if other._pieces:
            self.always, self.whole, self.price, self._pieces = False, not other.is_diagonal, math.inf, other._pieces

    def forget(self, expectation: Expectation | None) -> bool:
        """Ask for a curvature that is measured at this E-step. Says whether the last one was not."""
        if stale := not self.always and self._source is not expectation:
            self._pieces = None
        return stale

    def pieces(self, p: Values, expectation: Expectation) -> Sequence[Piece]:
        source = self._source
        if [expectation.loglik] != self._logliks[-1:]:
            self._logliks = [*self._logliks[-3:], expectation.loglik]
        if self.passes >= self.price and source is not expectation and not self._ends_soon():
            self.whole, self._pieces = True, None
        risen = source and abs(expectation.loglik - source.loglik) > _STALE_RISE * self.engine.dataset.n
        if self._pieces is None or self.always and source is not expectation or risen and self.is_diagonal:
            code = getattr(self.engine.form, self._wanted)
            sums = expectation.sums if expectation.curved == self._wanted else expectation.sweep(code.statistics, p)
            self._pieces, self._source = code.pieces(p, sums, self.engine.givens), expectation
            self.passes *= self.is_diagonal
        return self._pieces
