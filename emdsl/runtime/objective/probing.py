"""Differences of the objective and its score about one point, with steps that suit curvature and rounding."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations_with_replacement, takewhile

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.coordinates import Chart
from emdsl.runtime.objective.function import Objective, Point
from emdsl.runtime.objective.glancing import far_below

Slope = Callable[[Array], Array | None]

# A probe of length h along a coordinate of curvature H is sized by h^2 H, which is free of units.
PROBE_SIZE = 1e-6
USABLE_PROBE_SIZES = (1e-9, 1e-4)
_LARGEST_PROBE_SIZE, ABOVE_NOISE = 1e-2, 1e3  # a probe grows until its effect is this many times the rounding
_LONGEST_UNITLESS_PROBE = 1e-2
_HARMLESS_LOSS = 1e-3  # of the objective, in stepping off an edge
_DECADES_LIFTED = (1, 2, 4, 8, 16, 32, 64)
_STEPS_TO_A_RIDGE = 6


class Probing:
    def __init__(self, objective: Objective, chart: Chart, point: Point, central: bool, hasty: bool) -> None:
        self.objective, self.chart, self.central = objective, chart, central
        self._frugal = False  # one side will do for now, though `central` accuracy is wanted
        self._stand_at(point)
        self._lifted = np.zeros(chart.size, bool) if hasty else self._step_off_edges()
        self._noise = np.zeros(chart.size) if hasty else self._rounding_of_gradient()

    def _stand_at(self, point: Point) -> None:
        self.point, self.u = point, self.chart.coordinates(point.x)
        self.gradient = self.chart.pull(self.u, self.objective.score(point))
        self.probes = np.zeros(self.chart.size)

    def _step_off_edges(self) -> Array:
        """A score that divides by a vanishing scale is mostly rounding, so such scales grow while that is harmless.

        Returns their coordinates, as a mask.
        """
        chart, lifted = self.chart, np.zeros(self.chart.size, bool)
        is_far_below = far_below(self.objective, self.point.x, self.point.value)
        for at in np.flatnonzero(chart.scale if self.objective.has_continuous_latents else chart.shrunken(self.u)):
            if (point := self._grown_harmlessly(int(at), is_far_below)) is not None and point.valid:
                self._stand_at(point)
                lifted[at] = True
        return lifted

    def _grown_harmlessly(self, at: int, is_far_below: Callable[[Array], bool]) -> Point | None:
        """By bisection of the exponent. None unless the scale may grow tenfold, and the objective then falls."""

        def grown(decades: float) -> Array:
            chosen = np.arange(self.chart.size) == at
            u = np.where(chosen, np.maximum(abs(self.u), 1e-8), self.u)
            return self.chart.point(self.chart.scaled(u, chosen, 10.0**decades))

        def harms(decades: float) -> bool:
            x = grown(decades)
            return is_far_below(x) or not abs(self.objective.value(x) - self.point.value) < _HARMLESS_LOSS

        def is_weakly_held() -> bool:
            """Then it is not near 0 at all: the objective falls that way too, by more than rounding."""
            loss = self.point.value - (value := self.objective.value(x := grown(-2)))
            return _HARMLESS_LOSS < loss < np.inf and ABOVE_NOISE * self.objective.noise(x, value) < loss

        high: float = next(filter(harms, _DECADES_LIFTED), 1)
        if high == 1 or is_weakly_held():
            return None
        low = high / 2
        while high - low > 0.5:
            low, high = (low, middle) if harms(middle := (low + high) / 2) else (middle, high)
        return None if self.objective.value(grown(high)) > self.point.value else self.objective.at(grown(low))

    def _rounding_of_gradient(self) -> Array:
        """How far it is from straight over a tiny step. Large sums that cancel can leave it few digits."""
        nudge = self.u * np.where(self.chart.unitless, 3e-7, 1e-13)
        sides = [self._slope(self.u + side * nudge) for side in (1, -1) if self.objective.has_continuous_latents]
        slopes = [slope for slope in sides if slope is not None]
        return abs(sum(slopes) / 2 - self.gradient) if len(slopes) == 2 else np.zeros(self.chart.size)

    def _slope(self, u: Array) -> Array | None:
        """The gradient near by; None where that is outside the domain, or not near after all."""
        point = self.objective.at(self.chart.point(u), for_m_step=False)
        near = abs(point.value - self.point.value - self.gradient @ (u - self.u)) < 0.1
        return self.chart.pull(u, self.objective.score(point)) if near else None

    def _difference(self, change: Array, central: bool, slope: Slope | None = None) -> Array | None:
        """The fall of the gradient over a change; from one side only where the other is outside the domain."""
        slope = slope or self._slope
        ahead = slope(self.u + change)
        behind = slope(self.u - change) if central or ahead is None else None
        if ahead is None:
            return None if behind is None else behind - self.gradient
        return self.gradient - ahead if behind is None else (behind - ahead) / 2

    def _column(self, at: int, model: Slope | None = None) -> Array:
        value, unitless = self.u[at], self.chart.unitless[at]
        length = (PROBE_SIZE / max(self.objective.n, 1.0)) ** 0.5 * (1.0 if unitless else abs(value) or 1.0)
        column, change = np.zeros(self.chart.size), np.zeros(self.chart.size)
        for _ in range(9):
            length = max(length, 4 * np.spacing(abs(value)))
            change[at] = length = (value + length) - value
            fall = self._difference(change, bool(model) or self.central and not self._frugal, model)
            if fall is None:
                length *= 1e-2
                continue
            column, self.probes[at], size = fall / length, length, abs(fall[at]) * length
            clear = min(np.nan_to_num(size * (ABOVE_NOISE * self._noise[at] / fall[at]) ** 2), _LARGEST_PROBE_SIZE)
            better = length * min(max((max(PROBE_SIZE, clear) / size) ** 0.5, 1e-5), 1e4)
            better = min(better, _LONGEST_UNITLESS_PROBE) if unitless else max(better, 4 * np.spacing(abs(value)))
            if max(USABLE_PROBE_SIZES[0], clear / 10) < size < USABLE_PROBE_SIZES[1] or 0.5 < better / length < 2:
                break
            length = better
        return column

    def _parabolic_step(self, at: int) -> Array | None:
        """A change of one coordinate over which the objective falls as a parabola, well clear of its rounding."""
        way = np.where(np.arange(self.chart.size) == at, self.probes[at] or 1.0, 0.0)
        for _ in range(12):
            if 0.5 < (fall := self._fall(way, 1.0)) / _LARGEST_PROBE_SIZE < 2:
                return way if abs(self._fall(way, 4.0) / fall - 1) < 0.03 else None
            way = way * np.clip((_LARGEST_PROBE_SIZE / max(fall, 1e-300)) ** 0.5, 1e-3, 1e3)
        return None

    def _columns_by_values(self, kept: Array) -> Array | None:
        """Second differences of the objective itself, for where its score is mostly rounding. The gradient too."""
        ways = list(takewhile(lambda way: way is not None, map(self._parabolic_step, kept)))
        if len(ways) < len(kept):
            return None
        steps, columns = np.array(ways), np.zeros((len(kept), len(kept)))
        for one, other in combinations_with_replacement(range(len(kept)), 2):
            along, across = (self._fall((steps[one] + side * steps[other]) / 2, 1.0) for side in (1, -1))
            columns[one, other] = columns[other, one] = along - across
        self.probes[kept] = lengths = steps.sum(1)
        ahead, behind = (
            np.array([self.objective.value(self.chart.point(self.u + side * step / 2)) for step in steps])
            for side in (1, -1)
        )
        self.gradient[kept], self._noise[kept] = (ahead - behind) / lengths, 0.0
        return columns / np.outer(lengths, lengths)

    def _fall(self, direction: Array, size: float) -> float:
        """The curvature along a direction, from a second difference that is `size` where the curvature is 1."""
        values = [self.objective.value(self.chart.point(self.u + side * direction * size**0.5)) for side in (1, -1)]
        return (2 * self.point.value - sum(values)) / size

    def _fall_along_ridge(self, direction: Array, size: float, firm: Array) -> float:
        """As `_fall`, but of the profile: Newton's steps along the `firm` columns lead back to the ridge. Or NaN."""
        fall = 0.0
        for side in (1, -1):
            u = self.u + side * direction * size**0.5
            for _ in range(_STEPS_TO_A_RIDGE):
                if not (point := self.objective.at(self.chart.point(u), for_m_step=False)).valid:
                    return np.nan
                slope = self.chart.pull(u, self.objective.score(point)) @ firm
                if slope @ slope < 0.01 * size:
                    break
                u = u + firm @ slope
            else:
                return np.nan
            fall += self.point.value - point.value
        return fall / size
