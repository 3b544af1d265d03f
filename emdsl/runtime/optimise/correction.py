"""Where the E-step only maximises a bound: the log-likelihood by importance sampling, and a step to its maximum."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from emdsl.runtime.base.spec import SamplingReport, with_sampling
from emdsl.runtime.kernels.inference import roughly
from emdsl.runtime.objective.engine import Engine, engine_for
from emdsl.runtime.objective.function import Objective, Point
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.settings import TUNING


@dataclass(frozen=True)
class Corrected:
    point: Point  # of the bound
    loglik: float  # the estimate; or the bound, if there is none
    error: float | None  # the estimate's standard error
    exact: bool = False


def sampled(objective: Objective, rough: bool = False) -> Objective:
    """With `rough`, on fewer draws. Blocks in memory are shared, and so is the q that each of them remembers."""
    engine = objective.engine
    if isinstance(engine, Engine):
        engine = copy(engine)
        engine.blocks, engine.form = objective.engine.blocks, with_sampling(engine.form)
    else:
        engine = engine_for(engine.spec, engine.dataset, engine.spec.sampled, engine.threads)
    return replace(objective, engine=engine, level=roughly(objective.level) if rough else objective.level, plans={})


def report_at(point: Point) -> SamplingReport:
    return SamplingReport(*point.expectation.sums.sampling_) if point.expectation else SamplingReport(untrusted=1)


def is_worth_correcting(report: SamplingReport) -> bool:
    """Where the weights are almost equal, sampling would only add noise."""
    return not report.untrusted and report.log_weight_variance > TUNING.uneven_weights


def corrected(objective: Objective, point: Point, climb: Climb | None) -> Corrected:
    """Given the `climb` that reached `point`, the parameters may move too."""
    if not objective.engine.spec.approximation:
        return Corrected(point, point.loglik, 0.0, True)
    if climb and objective.engine.spec.has_quadrature and not objective.engine.spec.factorised:
        sampling = sampled(objective, rough=True)
        sampling.renewal.borrow(climb.objective.renewal)
        climb = climb.moved(sampling)
        if is_worth_correcting(report := report_at(climb.point)):
            noise = TUNING.sampled_noise * climb.chart.size * report.variance / report.approximations
            climb.follow_score(max(TUNING.sampled_tol, noise), TUNING.sampled_iterations, 2 * report.variance**0.5)
            if climb.iterations and not report_at(climb.point).untrusted:
                point = objective.at(climb.point.x)
    report = report_at(estimated := sampled(objective).at(point.x, for_m_step=False))
    if not report.approximations:
        return Corrected(point, point.loglik, 0.0, True)
    if report.untrusted:
        return Corrected(point, point.loglik, None)
    return Corrected(point, estimated.loglik, float(np.sqrt(report.variance)))
