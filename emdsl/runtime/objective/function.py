"""The objective as a function of the flat parameter vector: its value, its gradient, and the EM map."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import BARRIER, IMPOSSIBLE, Array, Values
from emdsl.runtime.objective.constraints import LEAST_POSITIVE, Space
from emdsl.runtime.objective.engine import Engine, Expectation
from emdsl.runtime.objective.renewal import Renewal
from emdsl.runtime.objective.updates import Updater

_MOST_DIFFERENCED, _RELATIVE_STEP = 40, 1e-5
_DAMPINGS = (1.0, 0.4, 0.1, 0.02, 1e-3, 1e-5, 1e-8, 0.0)
_LEAST_SHARE = 1e-15  # stands in for a probability of 0 in a prior, whose density may be infinite there
_PASS_OVERHEAD_CELLS = 50_000  # the interpreter's share of a pass, in the units of `Engine.cells`


@dataclass
class Point:
    x: Array
    value: float = -np.inf  # minus infinity where it cannot be evaluated
    loglik: float = -np.inf
    expectation: Expectation | None = None

    @property
    def valid(self) -> bool:
        return self.value > -np.inf

    @property
    def rounding(self) -> float:
        """A change of the objective too small to mean anything."""
        return 1e-11 + 1e-14 * abs(self.value)


@dataclass
class Meter:
    """The work done, in the units of `Objective.cost`."""

    work: float = 0.0


@dataclass
class Objective:
    engine: Engine
    space: Space
    hard: bool = False
    level: int = 0
    invent: Any = None  # see `Engine.expect`; the objective is then Q under the invented posterior
    plans: dict[Any, Any] = field(default_factory=dict)
    meter: Meter = field(default_factory=Meter)
    flat_prior: bool = False  # the value heeds only the prior's support
    passes: int = 0
    sweeps: bool = False  # whether the M-step has been seen to need the posterior again
    numeric: bool = False  # whether it has been seen to take a Newton step
    _harmless_zeros: bytes = field(default=b"", init=False)

    @property
    def n(self) -> float:
        return self.engine.dataset.n

    @property
    def has_continuous_latents(self) -> bool:
        """Then the complete data can say vastly more than the data do, so that EM creeps and the score cancels."""
        spec = self.engine.spec
        observed = {column.name for column in spec.columns}
        return any(latent.labels is None and latent.name not in observed for latent in spec.latents)

    @property
    def is_smooth(self) -> bool:
        """Hard assignments make it jagged, but a maximum over continuous latents has a gradient like any other."""
        return not (self.hard and any(latent.labels for latent in self.engine.spec.latents))

    @cached_property
    def cost(self) -> float:
        """The time of a pass, in passes over no data. It is reckoned, never measured, so that fits repeat exactly."""
        spec = self.engine.spec
        factor = (4 if spec.sequence else 1) * (4 if spec.has_quadrature else 1)
        return factor * (1 + (self.engine.cells + 10 * self.space.size) / _PASS_OVERHEAD_CELLS)

    @cached_property
    def renewal(self) -> Renewal:
        return Renewal(self.engine)

    def _evaluate(self, x: Array, with_statistics: bool, for_m_step: bool = False) -> Point:
        if np.count_nonzero(np.isfinite(x)) < len(x):
            return Point(x)
        x = self.space.off_singular(x)
        engine, p, expectation = self.engine, self.space.values(x), None
        self.passes += 1
        self.meter.work += self.cost
        try:
            if with_statistics:
                curved = self.renewal.due if for_m_step else ""
                self.renewal.passes += for_m_step
                expectation = engine.expect(p, self.hard, self.level, self.invent, self.sweeps, curved)
            loglik = expectation.loglik if expectation else engine.loglik(p, self.hard, self.level)
            value = loglik + self.log_prior(p)
        except np.linalg.LinAlgError:
            return Point(x)
        finite = abs(value) < -IMPOSSIBLE and loglik > IMPOSSIBLE and self._has_limit(x, loglik)
        return Point(x, value, loglik, expectation) if finite else Point(x)

    def log_prior(self, p: Values) -> float:
        spec, givens = self.engine.spec, self.engine.givens
        if not spec.has_prior:
            return 0.0
        changed: dict[str, Any] = {} if self.engine.form is spec.interior else {BARRIER: 0.0}
        for slot in self.space.slots.values():
            if slot.domain in ("unit", "simplex"):
                changed[slot.attribute] = np.clip(getattr(p, slot.attribute), _LEAST_SHARE, 1 - _LEAST_SHARE)
        value = spec.log_prior(Values(**vars(p) | changed), givens)
        return 0.0 if self.flat_prior and value > IMPOSSIBLE else value

    def _has_limit(self, x: Array, loglik: float) -> bool:
        """Positive parameters of 0 are evaluated just above it, which is right only if it is no matter how far."""
        zeros = self.space.positive & (x <= LEAST_POSITIVE)
        if not np.count_nonzero(zeros) or zeros.tobytes() == self._harmless_zeros:
            return True
        self.passes += 1
        further = self.engine.loglik(self.space.values(x, 1e10 * LEAST_POSITIVE), self.hard, self.level)
        if self.invent is None and not abs(further - loglik) < 1e-6 * (1 + abs(loglik)):
            return False
        self._harmless_zeros = zeros.tobytes()
        return True

    def at(self, x: Array, for_m_step: bool = True) -> Point:
        return self._evaluate(x, True, for_m_step)

    def value(self, x: Array) -> float:
        return self._evaluate(x, False).value

    def noise(self, x: Array, value: float, coarse: bool = False) -> float:
        """The rounding error of `value`, measured as its change when the parameters move in their last digits.

        With `coarse`, a location moves in the last digits of its parameter's largest element, even if it is 0 itself.
        """
        change = np.zeros(self.space.size)
        for slot in self.space.slots.values():
            values = slot.of(x)
            if slot.domain == "covariance":
                slot.of(change)[...] = 1e-13 * values * np.eye(slot.shape[-1])
            elif slot.domain == "positive":
                slot.of(change)[...] = 1e-13 * values
            elif slot.domain in ("real", "ordered"):
                slot.of(change)[...] = 2e-15 * (abs(values).max(initial=0.0) if coarse else values)
        return float(
            np.nan_to_num(max(abs(self.value(x + times * change) - value) for times in (1, 1.7, 3.3)), nan=np.inf)
        )

    def holding(self, chosen: Array, x: Array) -> Objective:
        return replace(self, space=self.space.holding(chosen, x), plans={})

    def score(self, point: Point, sums: Values | None = None) -> Array:
        assert point.expectation is not None
        try:
            score = self._by_chain_rule(point.x, sums or point.expectation.sums)
            if not sums and (lost := np.isnan(score)).any():
                for at, slope, _ in self._by_differences(point, lost):
                    score[at] = slope
            return score
        except np.linalg.LinAlgError:
            return np.zeros(self.space.size)

    def _by_chain_rule(self, x: Array, sums: Values) -> Array:
        return self.space.join(self.engine.form.score(self.space.values(x), sums, self.engine.givens))

    def _by_differences(self, point: Point, chosen: Array) -> Iterator[tuple[int, float, float]]:
        """Some elements, each with its slope and its curvature.

        A row can be level by way of infinity, as `exp(-k / dose)` is at 0, where the chain rule gives NaN.
        """
        x = point.x
        lost = np.flatnonzero(chosen & self.space.mask("real", "positive") & (x != 0))
        for at in lost if len(lost) <= _MOST_DIFFERENCED and self.invent is None else ():
            step = np.where(np.arange(len(x)) == at, _RELATIVE_STEP * x, 0.0)
            ends = [self.space.values(x + side * step) for side in (1, -1)]
            ahead, behind = (self.engine.loglik(p, self.hard, self.level) + self.log_prior(p) for p in ends)
            self.meter.work += 2 * self.cost
            yield int(at), (ahead - behind) / (2 * step[at]), (2 * point.value - ahead - behind) / step[at] ** 2

    def _step_by_differences(self, point: Point) -> Array:
        """For the elements that the M-step cannot move. Without it, their climb would seem to have converged."""
        assert point.expectation is not None
        change, lost = np.zeros(self.space.size), np.isnan(self._by_chain_rule(point.x, point.expectation.sums))
        for at, slope, curvature in self._by_differences(point, lost & self.space.free):
            # Newton's step, within half of the element's size.
            change[at] = slope / max(abs(curvature), 2 * abs(slope / point.x[at]))
        change = np.nan_to_num(change)
        return change / max(int(np.count_nonzero(change)), 1)  # each was found with the others held

    def m_step(self, point: Point, damping: float = 1.0) -> Array:
        assert point.expectation is not None
        p = self.space.values(point.x)
        dense = partial(self.renewal.pieces, self.space.values(point.x), point.expectation)
        reach = 2 * (abs(point.value) + self.n)
        step = Updater(self.space, p, point.expectation.sweep, self.plans, damping, reach, dense)
        try:
            self.engine.form.m_step(p, point.expectation.sums, self.engine.givens, step)
            further = damping * self._step_by_differences(point) if step.has_undefined_slope else None
        except np.linalg.LinAlgError:
            return np.full(self.space.size, np.nan)
        self.passes += step.sweeps
        self.meter.work += self.cost * (step.sweeps + 2 * step.numeric)
        self.sweeps |= step.sweeps > 0
        self.numeric |= step.numeric
        x = self.space.flatten(p)
        if further is not None:
            x = x + further * np.isclose(x, point.x, rtol=1e-12, atol=0)
        return np.where(self.space.positive & (x <= LEAST_POSITIVE), 0.0, x)

    def em_step(self, point: Point, target: Array | None = None) -> Point:
        """The next point of plain EM, whose undamped M-step may be known. It is lower only if no damping helps."""
        for damping in _DAMPINGS:
            reached = self.at(target if target is not None and damping == 1 else self.m_step(point, damping))
            if reached.value >= point.value - point.rounding or not self.numeric:
                break
        return reached
