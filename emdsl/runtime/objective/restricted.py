"""Restricted maximum likelihood, for parameters b in which the log-likelihood l is quadratic, with Hessian -H.

The objective is l - logdet(H / 2 pi) / 2. At its maximum over b, which is their generalised least-squares value, that
is the logarithm of the likelihood's integral over b. Its gradient is the mean of the ordinary one over b with
covariance H^-1, and as that is quadratic too, the corners of a simplex give the mean exactly.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.spec import Array, Values
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.coordinates import Chart
from emdsl.runtime.objective.function import Objective, Point

_USABLE_FALLS = (1e-2, 1e3)  # for each row, over the step of a difference; long steps are exact and drown the rounding
_SOUND_SCORE = 1e-9  # its relative disagreement with the values
_DEPENDENT = 1e-10  # the share of a value's information that the earlier ones leave
_KEPT_MEASURES = 4


def integrated_elements(space: Space) -> Array:
    """As a mask over `x`."""
    chosen = space.free & (space.join({name: slot.parameter.linear for name, slot in space.slots.items()}) > 0)
    if not chosen.any():
        raise InputError(
            f"{option('reml')} needs free real parameters with no prior that enter a normal model linearly, as the "
            "coefficients of a mixed model do; this model has none"
        )
    return chosen


def _root_of_inverse(matrix: Array) -> tuple[Array, float]:
    """And the log determinant. Columns that depend on earlier ones are left out of both, as lme4 drops them."""
    lower, kept = np.zeros(matrix.shape), []
    for at in range(len(matrix)):
        column = matrix[at:, at] - lower[at:, :at] @ lower[at, :at]
        if column[0] > _DEPENDENT * abs(matrix[at, at]):
            lower[at:, at] = column / math.sqrt(column[0])
            kept.append(at)
    root, scale = np.zeros((len(matrix), len(kept))), lower[kept, kept]
    root[kept] = np.linalg.inv(lower[np.ix_(kept, kept)] / scale[:, None]).T / scale[:, None]
    return root, 2 * float(np.log(scale).sum())


class _Integral:
    """What depends on the other parameters alone. `plain` is the ordinary objective."""

    def __init__(self, plain: Objective, point: Point, places: Array, steps: Array) -> None:
        self.plain, self.point, self.places, self.score = plain, point, places, plain.score(point)
        self.root, log_determinant = _root_of_inverse(hessian := self._hessian(steps))
        self.log_volume = (self.root.shape[1] * math.log(2 * math.pi) - log_determinant) / 2
        self.log_volume += 0 * hessian.sum()  # NaN where it could not be measured

    def _at(self, change: Array) -> Point:
        x = self.point.x.copy()
        x[self.places] += change
        return self.plain.at(x)

    def _hessian(self, steps: Array) -> Array:
        """By differences. `steps` is adjusted in place, for the next time."""
        plain, slope, units = self.plain, self.score[self.places], np.eye(len(steps))
        hessian, values = np.zeros(units.shape), np.zeros(len(steps))
        for at, unit in enumerate(units):
            for tries_left in range(5, -1, -1):
                values[at] = (point := self._at(steps * unit)).value
                hessian[at] = (slope - plain.score(point)[self.places]) / steps[at] if point.valid else np.nan
                size = 2 * abs(self.point.value + slope[at] * steps[at] - point.value) / plain.n
                if _USABLE_FALLS[0] < size < _USABLE_FALLS[1] or not tries_left or steps[at] > 1e20:
                    break
                steps[at] *= np.clip(np.nan_to_num(size) ** -0.5, 1e-6, 1e6)
        by_values = 2 * (self.point.value + slope * steps - values) / steps**2
        sound = abs(hessian.diagonal() - by_values) <= _SOUND_SCORE * abs(by_values)
        hessian = np.where(sound[:, None], hessian, hessian.T)
        # The score of a latent's mean loses its digits as the latent's variance tends to 0. The values do not.
        for a, b in zip(*np.nonzero(np.triu(np.outer(~sound, ~sound)))):
            both = self._at(steps * (units[a] + units[b])).value
            hessian[a, b] = hessian[b, a] = (values[a] + values[b] - both - self.point.value) / (steps[a] * steps[b])
        return (hessian + hessian.T) / 2

    @cached_property
    def corners(self) -> list[Point]:
        count = self.root.shape[1] + 1
        offsets = np.linalg.qr(np.ones((count, 1)), "complete").Q[:, 1:] @ self.root.T * count**0.5
        return [point for point in map(self._at, offsets) if point.valid]

    @cached_property
    def gradient(self) -> Array:
        """Of `log_volume`."""
        change = np.mean([self.plain.score(point) for point in self.corners or [self.point]], 0) - self.score
        change[self.places] = 0.0
        return change

    @cached_property
    def step_sizes(self) -> tuple[Chart, Array]:
        """How far the M-step takes each of the other parameters' coordinates, for a unit of its gradient."""
        held = np.isin(np.arange(len(self.score)), self.places)
        chart = Chart(self.plain.space, self.point.x)
        u, moves, slopes = chart.coordinates(self.point.x), np.zeros(chart.size), np.zeros(chart.size)
        for point in [self.point, *self.corners[:3]]:
            moves += abs(chart.between(u, chart.coordinates(self.plain.holding(held, point.x).m_step(point))))
            slopes += abs(chart.pull(u, self.plain.score(point)))
        return chart, np.nan_to_num(moves / slopes, posinf=0.0)


@dataclass
class RestrictedObjective(Objective):
    """An evaluation takes a pass for each integrated element, and its gradient as many again."""

    integrated: Any = None  # a mask over `x`
    _integrals: dict[bytes, _Integral] = field(default_factory=dict, init=False)

    @cached_property
    def _plain(self) -> Objective:
        return Objective(self.engine, self.space, self.hard, self.level, plans=self.plans, meter=self.meter)

    @cached_property
    def _steps(self) -> Array:
        return np.ones(self.integrated.sum())

    def _integral(self, point: Point) -> _Integral:
        if (key := point.x[~self.integrated].tobytes()) not in self._integrals:
            if len(self._integrals) == _KEPT_MEASURES:
                del self._integrals[next(iter(self._integrals))]
            plain, places = self._plain, np.flatnonzero(self.integrated)
            self._integrals[key] = _Integral(plain, plain.at(point.x), places, self._steps)
        return self._integrals[key]

    def _evaluate(self, x: Array, *how: bool) -> Point:
        if not (point := super()._evaluate(x, *how)).valid:
            return point
        if not math.isfinite(volume := self._integral(point).log_volume):
            return Point(point.x)
        self.passes, self._plain.passes = self.passes + self._plain.passes, 0
        return replace(point, value=point.value + volume, loglik=point.loglik + volume)

    def score(self, point: Point, sums: Values | None = None) -> Array:
        return super().score(point, sums) + self._integral(point).gradient

    def m_step(self, point: Point, damping: float = 1.0) -> Array:
        """Generalised least squares; and for the rest, a step up the gradient that is as long as EM would make it."""
        integral, score, self.numeric = self._integral(point), self.score(point), True
        chart, sizes = integral.step_sizes
        u = chart.coordinates(point.x)
        x = chart.point(u + damping * sizes * chart.pull(u, score))
        x[integral.places] += damping * integral.root @ (score[integral.places] @ integral.root)
        return np.where(self.space.free, x, point.x)
