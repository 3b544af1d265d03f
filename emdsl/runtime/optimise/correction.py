"""Where the E-step only maximises a bound: the log-likelihood by importance sampling, and a step to its maximum."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from emdsl.runtime.base.spec import SamplingReport
from emdsl.runtime.objective.engine import engine_for
from emdsl.runtime.objective.function import Objective, Point
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.settings import TUNING


@dataclass(frozen=True)
class Corrected:
    point: Point  # of the bound
    loglik: float  # the estimate; or the bound, if there is none
    error: float | None  # the estimate's standard error
    exact: bool = False


def sampled(objective: Objective) -> Objective:
    engine = objective.engine
    return replace(
        objective, engine=engine_for(engine.spec, engine.dataset, engine.spec.sampled, engine.threads), plans={}
    )


def report_at(point: Point) -> SamplingReport:
    return SamplingReport(*point.expectation.sums.sampling_) if point.expectation else SamplingReport(untrusted=1)


def is_worth_correcting(report: SamplingReport) -> bool:
    """Where the weights are almost equal, sampling would only add noise."""
    return not report.untrusted and report.log_weight_variance > TUNING.uneven_weights


def corrected(objective: Objective, point: Point, climb: Climb | None) -> Corrected:
    """Given the `climb` that reached `point`, the parameters may move too."""
    if not objective.engine.spec.approximation:
        return Corrected(point, point.loglik, 0.0, True)
    sampling = sampled(objective)
    climb = climb and climb.moved(sampling)
    report = report_at(estimated := climb.point if climb else sampling.at(point.x))
    if not report.approximations:
        return Corrected(point, point.loglik, 0.0, True)
    if report.untrusted:
        return Corrected(point, point.loglik, None)
    if climb and is_worth_correcting(report):
        climb.advance(TUNING.sampled_tol, TUNING.sampled_iterations)
        if not report_at(climb.point).untrusted:
            estimated, point, report = climb.point, objective.at(climb.point.x), report_at(climb.point)
    return Corrected(point, estimated.loglik, float(np.sqrt(report.variance)))
