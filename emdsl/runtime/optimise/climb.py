"""One run uphill from one start. No iteration lowers the objective.

Accelerated, it is limited-memory BFGS in which the EM step stands in for the preconditioned gradient (after Jamshidian
and Jennrich, 1997), so an iteration is still one pass. Where even that crawls, the measured curvature takes EM's place.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.coordinates import Chart
from emdsl.runtime.objective.curvature import Curvature
from emdsl.runtime.objective.function import Objective, Point
from emdsl.runtime.optimise.poles import at_poles, pole_handicap
from emdsl.runtime.optimise.secants import LocalSlopes, Secants
from emdsl.runtime.optimise.settings import TUNING

_LEFT_AT_AN_EDGE = 2e-6
_ROUGHEST_PIVOT = 0.05
_HALVINGS_AT_A_WALL = 20
_NEWTON_STEPS = 30  # under a barrier; if they do not suffice, the M-step is no Newton step on all the parameters


class Climb:
    def __init__(self, objective: Objective, point: Point, accelerate: bool, chart: Chart | None = None) -> None:
        self.chart = chart or Chart(objective.space, point.x)
        self.accelerate = accelerate and objective.is_smooth
        self.secants = Secants(self.chart.size)
        self.factor: Array | None = None  # of the inverse curvature, once that has been measured
        self.reserve: Array | None = None  # such a factor, to be taken up only if it predicts far more than EM does
        self.start = self.chart.origin  # the fresh start that it descends from, beside which a scale has collapsed
        self.handicap = 0.0  # how much of the objective may be due to chance alignments; see `degeneracy.handicap`
        self.misled = False  # a curvature from other data predicted much, in vain
        self._borrowed = False  # it was measured on other data, and may mislead
        self._begin(objective, point)

    def _begin(self, objective: Objective, point: Point) -> None:
        self.objective, self.point = objective, point
        objective.renewal.always |= not self.accelerate and objective.renewal.price < np.inf  # the textbook's steps
        self.trace = [point.value]
        self.milestones = [(point.value, point.x)]
        self.predicted_gain = np.inf  # an estimate of what is left to gain
        self.stalled = False  # no step rises, though the slope says that one should
        self.rejected: Array | None = None  # the M-step's result, where it could not be evaluated
        self._ceiling = np.inf  # the objective plus the predicted gain, when that was last small
        self._slope = np.inf  # along the last direction
        self.sound_at: Point | None = None  # where it was last found not to have collapsed
        self._slopes: LocalSlopes | None = None
        self._curvature: Curvature | None = None
        self._previous: LocalSlopes | None = None
        self._stretch, self._measured_at, self._trusted = 1.0, 0, len(self.secants) > 0

    @property
    def iterations(self) -> int:
        return len(self.trace) - 1

    @property
    def value(self) -> float:
        return self.point.value

    @property
    def merit(self) -> float:
        return self.value - self.handicap - pole_handicap(self.objective, self.point.x, self.start)

    @property
    def poles(self) -> Array:
        """The free elements that have reached a pole of their prior, as a mask."""
        return at_poles(self.objective, self.point.x, self.point.x <= TUNING.vanished * self.start)

    @property
    def may_creep(self) -> bool:
        """EM's steps may be so short as to pass for convergence. Only the curvature can tell, and it is affordable."""
        return self.objective.has_continuous_latents and self.chart.size <= TUNING.most_always_inspected

    @property
    def _has_barrier(self) -> bool:
        return self.objective.engine.form is self.objective.engine.spec.interior

    @property
    def is_swift(self) -> bool:
        """Whether the last gains towards the only maximum fell too fast for that to lie at infinity."""
        steps = max(sum(value > self.value - TUNING.harmless for value in self.trace) - 1, 1)
        if not self.objective.engine.spec.unimodal or not self.iterations or steps > TUNING.patience:
            return False
        return (
            self._slope * TUNING.swift[self.objective.renewal.is_rough] ** steps < self.value - self.trace[-1 - steps]
        )

    def moved(self, objective: Objective, x: Array | None = None) -> Climb:
        """A climb on other data or another form, that starts with what this one has learnt of the curvature."""
        other, growth = copy(self), objective.n / self.objective.n
        other.secants = self.secants.for_more_data(growth)
        other.factor = None if self.factor is None else self.factor / growth**0.5
        other.reserve = None if self.reserve is None else self.reserve / growth**0.5
        objective.renewal.follow(self.objective.renewal)
        other._begin(objective, objective.at(self.point.x if x is None else x))
        other._borrowed = True
        return other

    def restarted(self, objective: Objective, x: Array, chart: Chart | None = None) -> Climb:
        """On another form or space. The iterations so far still count, but not values that rounding had raised."""
        objective.passes = self.objective.passes
        other = Climb(objective, objective.at(x), self.accelerate, chart)
        other.trace[:0] = np.minimum(self.trace[:-1], other.value).tolist()
        other.start, other.handicap = self.start, self.handicap
        return other

    def accept(self, point: Point) -> None:
        self._previous, self._slopes, self.stalled = self._slopes, None, False
        self.point, self._curvature = point, None
        if point.value > self._ceiling + TUNING.negligible_gain:
            self._ceiling = np.inf
        self.trace.append(point.value)
        self.milestones.append((point.value, point.x))
        if len(self.milestones) > 40:
            del self.milestones[1:20:2]

    def jump(self, point: Point) -> None:
        """Accept a point that no smooth step leads to."""
        self.accept(point)
        self.secants.clear()
        self.factor, self._previous, self.predicted_gain = None, None, np.inf

    def curvature(self) -> Curvature:
        """Measured once at each point."""
        self._curvature = self._curvature or Curvature(self.objective, self.chart, self.point)
        return self._curvature

    def use(self, curvature: Curvature) -> None:
        self.secants.clear()
        self.factor, self._previous = curvature.newton_factor(), None
        self._measured_at, self._stretch, self.stalled, self.predicted_gain = self.iterations, 1.0, False, np.inf
        self._borrowed = self.misled = False

    def advance(
        self, tol: float, most: int, newton: bool = False, watch: Callable[[Climb], object] | None = None
    ) -> None:
        """Climb until less than `tol` is left to gain, `most` iterations have been made, or `watch` says to stop."""
        newton = newton and self.accelerate and self.chart.size <= TUNING.most_newton_values
        while self.iterations < most and not self.stalled and not self.predicted_gain < tol:
            if newton and self.iterations - self._measured_at > self.chart.size + (30 if self.factor is None else 10):
                self.use(self.curvature())
            made = self.iterations
            if self.accelerate:
                self._accelerated_iteration(tol)
            else:
                self._plain_iteration(tol)
            if not tol and self.iterations == made and not self.stalled:  # every iteration is wanted, even one in vain
                self.accept(self.point)
            if watch and watch(self):
                break

    def follow_score(self, tol: float, most: int, slack: float) -> None:
        """Quasi-Newton steps to a root of a sampled score. The values, noisy by `slack`, only guard against a fall."""
        while self.iterations < most:
            here = self.slopes()
            direction = here.em if (found := self._direction(here)) is None else self._restrained(here, found)
            if not here.gradient @ direction > tol:
                return
            trials = (self.objective.at(self.chart.point(here.u + length * direction)) for length in (1, 0.3))
            if not (reached := next((point for point in trials if point.value > self.value - slack), None)):
                return
            self.accept(reached)

    def _plain_iteration(self, tol: float) -> None:
        reached = self.objective.em_step(self.point)
        gain = reached.value - self.value
        if gain < -100 * self.point.rounding:
            self.predicted_gain = abs(self.slopes().em_gain) if reached.valid else np.inf
            self._halt(reached)
            return
        before = self.trace[-1] - self.trace[-2] if self.iterations else 0.0
        self.accept(reached)
        # Gains that shrink by a steady factor sum to this. A fast phase can hide a slow one, hence the margin.
        self.predicted_gain = 0.0 if gain <= 0 else 10 * gain * before / (before - gain) if gain < before else np.inf
        if self.predicted_gain < tol and not self.objective.hard and self._is_jammed():
            self.predicted_gain, self.stalled = np.inf, True

    def _halt(self, reached: Point) -> None:
        self.rejected = None if reached.valid else reached.x
        negligible = TUNING.negligible_gain + 1e3 * self.point.rounding
        self.stalled = not min(self.predicted_gain, self._ceiling - self.value) < negligible or self._is_jammed()
        self.predicted_gain = np.inf if self.stalled else 0.0

    def _is_jammed(self) -> bool:
        """Whether the M-step left a scale where it was against a steep slope, as when rounding made its square < 0."""
        slopes = self.slopes()
        return bool((self.chart.half_line & (slopes.em == 0) & (slopes.gradient * np.tanh(slopes.u) < -0.2)).any())

    def slopes(self) -> LocalSlopes:
        if self._slopes is None:
            diagonal = self.objective.renewal.is_diagonal
            chart, target = self.chart, self.objective.m_step(self.point)
            if diagonal != self.objective.renewal.is_diagonal:  # the secants are of another map
                self.secants.clear()
                self._previous, self._trusted = None, False
            u = chart.coordinates(self.point.x)
            gradient = chart.pull(u, self.objective.score(self.point))
            em = chart.between(u, chart.coordinates(target))
            self._slopes = LocalSlopes(u, gradient, target, em, self._spent(u, gradient, em))
            gradient[self._slopes.spent] = 0.0
        return self._slopes

    def _spent(self, u: Array, gradient: Array, em: Array) -> Array:
        """Scales so far on their way to 0 or to infinity that rounding would outweigh any further gain."""
        chart = self.chart
        tiny = chart.shrunken(u)
        if np.count_nonzero(tiny):
            # The score of a covariance's pivot is a difference that is divided by its square.
            rounding = np.where(chart.pivot, np.minimum(1e-15 * self.objective.n / u**2, _ROUGHEST_PIVOT), 0.0)
            tiny &= (gradient * u <= rounding) & (gradient * u > -_LEFT_AT_AN_EDGE - rounding)
        if self.point.x.max(initial=0.0) > TUNING.all_but_infinite:
            x = self.point.x[chart.element]
            huge = chart.half_line & (x > TUNING.all_but_infinite) & (x > 100 * chart.origin[chart.element])
            tiny |= huge & (abs(em) < 1e-5) & (abs(gradient) < 1e-6 * self.objective.n)
        return tiny.nonzero()[0]

    def _direction(self, here: LocalSlopes) -> Array | None:
        """The step to try; None for EM's own."""
        before, self._previous = self._previous, None
        diagonal = self.objective.renewal.is_diagonal  # unlike EM's step, its step can be far too long
        newtons = self.objective.engine.form.complete and not diagonal and self.factor is None
        if newtons and self._has_barrier and self.iterations < _NEWTON_STEPS:
            return here.em.copy()  # a barrier's curvature changes too fast for secants
        if before is not None:
            step, fall = self.chart.between(before.u, here.u), before.gradient - here.gradient
            # EM's first steps are long and far from linear, and while it converges fast nothing beats it.
            quick = 0 <= here.em_gain < 0.05 * before.em_gain
            self._trusted |= diagonal or self.iterations > 1 and not quick
            if not self._trusted:
                self.secants.clear()
            if step @ fall > 1e-3 * abs(step @ before.gradient):
                self.secants.add(step, fall, before.em - here.em)
                self._stretch = 1.0
            else:  # the objective is not concave here, so go further each time
                self._stretch *= 3.0
        direction = here.em if self.factor is None else self.factor @ (here.gradient @ self.factor)
        if self._trusted and len(self.secants):
            corrected = self.secants.direction(here, self.factor, 1e-4 if diagonal else 1.0)
            if corrected @ here.gradient > 0:
                direction = corrected
            else:
                self.secants.clear()
        return None if direction is here.em and self._stretch == 1 else direction * self._stretch

    def _accelerated_iteration(self, tol: float) -> None:
        here = self.slopes()
        if self._reserve_predicts(here, max(tol, TUNING.creeping * abs(here.em_gain))):
            self._take_up_reserve()
        direction, em_gain = self._direction(here), abs(here.em_gain)
        slope = em_gain if direction is None else float(here.gradient @ direction)
        # EM's own prediction says nothing of slow directions, until a few steps have shown them.
        caution = 1.0 if self.factor is not None or len(self.secants) > 2 else 30.0
        if self.factor is None and self.objective.renewal.is_diagonal:
            caution = self.objective.renewal.caution
        self._slope = max(slope, em_gain)
        self.predicted_gain = caution * self._slope if np.isfinite(em_gain) else np.inf
        if self.predicted_gain < TUNING.negligible_gain:
            self._ceiling = self.value + self.predicted_gain
        if self.predicted_gain < tol:
            if not self.is_swift and self._renews_curvature():
                return
            if self._is_jammed():
                self.predicted_gain, self.stalled = np.inf, True
            elif self._reserve_predicts(here, 10 * tol):
                self._take_up_reserve()
            return
        reached = self._search(here, direction, slope) if direction is not None and slope > 0 else None
        if reached is None:
            self._stretch = 1.0
            if direction is not None:
                self.secants.clear()
            if self._borrowed and self.factor is not None:
                self.factor, self.misled = None, slope > 100 * TUNING.negligible_gain
            reached = self.objective.em_step(self.point, here.target)
        if reached.value > self.value and not self._is_idle_leap(reached):
            self.accept(reached)
        elif not self._renews_curvature():
            self.predicted_gain = (
                min(self.predicted_gain, em_gain) if self.factor is None and reached.valid else self.predicted_gain
            )
            self._halt(reached)

    def _is_idle_leap(self, reached: Point) -> bool:
        """On level ground, Newton's step is one rounding error over another."""
        if reached.value > self.value + TUNING.level / 100:
            return False
        real = self.objective.space.mask("real")
        before, after = (abs(point.x).max(where=real, initial=0.0) for point in (self.point, reached))
        return bool(after > TUNING.longest_leap * before > 0)

    def _renews_curvature(self) -> bool:
        """A climb may end only on a curvature that was measured where it stands."""
        if stale := self.objective.renewal.forget(self.point.expectation):
            self._slopes, self._previous, self.predicted_gain = None, None, np.inf
        return stale

    def _reserve_predicts(self, here: LocalSlopes, gain: float) -> bool:
        return self.factor is None and self.reserve is not None and np.sum((here.gradient @ self.reserve) ** 2) > gain

    def _take_up_reserve(self) -> None:
        self.secants.clear()
        self.factor, self.reserve, self._borrowed, self.predicted_gain = self.reserve, None, True, np.inf

    def _restrained(self, here: LocalSlopes, direction: Array) -> Array:
        chart = self.chart
        direction[here.spent] = 0.0
        # Near a scale of 0 the score loses its digits, so the other parameters get time to settle on the way there.
        direction = np.maximum(direction, np.minimum(here.em, -0.8 * here.u), out=direction.copy(), where=chart.scale)
        if self.point.x.max(initial=0.0) > TUNING.all_but_infinite / 7:
            large = chart.half_line & (self.point.x[chart.element] > TUNING.all_but_infinite / 7)
            direction = np.where(large, np.minimum(direction, np.maximum(here.em, 0.2)), direction)
        # Along a level direction nothing else would stop a leap to where the objective is mere rounding.
        leap = TUNING.longest_leap * (abs(here.u) + abs(here.em) + chart.extent)
        return np.minimum(np.maximum(direction, -leap), leap)

    def _search(self, here: LocalSlopes, direction: Array, slope: float) -> Point | None:
        direction = self._restrained(here, direction)
        length = 1 / max(1.0, abs(direction[self.chart.unitless]).max(initial=0.0))
        for _ in range(2 if self.factor is None else 8):
            for _ in range(_HALVINGS_AT_A_WALL if self._has_barrier else 1):
                if (reached := self.objective.at(self.chart.point(here.u + length * direction))).valid:
                    break
                length /= 2 if self._has_barrier else 1
            gain = reached.value - self.value
            if gain > 1e-4 * length * slope:
                return reached
            if length * slope < self.point.rounding:
                break
            length *= max(0.1, 0.5 * length * slope / (length * slope - gain))
            self._stretch = 1.0
        return None
