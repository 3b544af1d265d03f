"""The claim that no maximum exists, put to the oracle along the way that the fit's own climbs took."""

from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from unittest.mock import patch

import numpy as np

from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.state import FitState

from .oracle import log_prior

CLAIM = "no maximum exists"
CLIMBS_TRIED, STEPS_ALONE = 3, 20
FAR_RATIO, FAR_SLOPE, FAR_VALUE = 1e5, 8, 18
DECADES = (4, 3, 2, 1)  # short of the end, where the oracle still has its digits
LEAST_GAIN = 0.3  # one density whose variance falls tenfold gains 1.15
CERTAIN = -1e-3
FINEST, SMALL_SCALES = 24, (0.1, 0.04, 0.016)


@contextmanager
def instances_of(kind):
    made, begin = [], kind.__init__

    def recorded(self, *arguments, **keywords):
        begin(self, *arguments, **keywords)
        made.append(self)

    with patch.object(kind, "__init__", recorded):
        yield made


def ends_of_climbs(attempt):
    """Of the last fit's highest climbs: the last point, and the M-step from it if that could not be evaluated."""
    with instances_of(Climb) as climbs, instances_of(FitState) as states, suppress(ValueError, RuntimeError):
        attempt()
    own = [climb for climb in climbs if climb.objective.engine.spec is states[-1].stages.spec]

    def named(x):
        return None if x is None else states[-1].stages.space.named(states[-1].options._restated(x))

    own.sort(key=lambda climb: -np.nan_to_num(climb.value, nan=-np.inf))
    blocked = [climb for climb in own if climb.rejected is not None]
    tried = dict.fromkeys(own[:CLIMBS_TRIED] + blocked[:CLIMBS_TRIED])
    return [(named(climb.point.x), named(climb.rejected)) for climb in tried]


def ends_for_each_parameter(trial):
    """One singular matrix can spoil a whole M-step, so each parameter also climbs alone from the truth."""
    for name in trial.params:
        fixed = {other: value for other, value in trial.params.items() if other != name}
        yield from ends_of_climbs(partial(trial.steps, STEPS_ALONE, fixed=fixed))


def less_collapsed(domain, value, factor):
    if domain == "covariance":
        scales, axes = np.linalg.eigh(value)
        scales = np.where(scales < 1 / FAR_RATIO, abs(scales) * factor, scales)
        return axes * scales[..., None, :] @ axes.swapaxes(-1, -2)
    if domain == "positive":
        return value * np.select([value < 1 / FAR_RATIO, value > FAR_RATIO], [factor, 1 / factor], 1)
    return value


def ways_to(end, rejected, domains):
    """Each is a few points, in equal steps on the scale on which a collapse gains steadily."""
    for last in () if rejected is None else (1e-6, 1e-10):
        yield [{name: rejected[name] + last * 10**k * (end[name] - rejected[name]) for name in end} for k in DECADES]
    yield [{name: less_collapsed(domains[name], end[name], 10.0**k) for name in end} for k in DECADES]
    for name in end:  # it may be the logarithm of a scale
        if domains[name] == "real" and abs(end[name]).max() > FAR_SLOPE:
            yield [end | {name: end[name] * (1.1 - k / 10)} for k in DECADES]


def confirm_no_maximum(trial, attempt, error):
    """`attempt` raised this error. The oracle's objective must rise without bound, or to a probability of 1."""

    def height(params):
        with suppress(np.linalg.LinAlgError):
            return trial.oracle_at(params).loglik + log_prior(trial.model, params)
        return np.nan

    def rises_steadily(way):
        if not np.isfinite(heights := list(map(height, way))).all():
            return False
        gains = np.diff(heights)
        return gains.min() > LEAST_GAIN and gains[-1] > 0.7 * gains[0]

    def rises_on_fine_grids():
        """A scale beside a continuous latent is soon narrower than any grid, so only its first decade is followed."""
        trial.refine(FINEST)
        scales = [name for name in trial.params if domains[name] == "positive" and f"as {name} collapses" in str(error)]
        return any(
            rises_steadily([trial.params | {name: trial.params[name] * 0 + size} for size in SMALL_SCALES])
            for name in scales
        )

    ends, domains = ends_of_climbs(attempt), {name: each.domain for name, each in trial.model.parameters.items()}
    if "the probability of the data tends to 1" in str(error):
        within_range = [{name: np.clip(end[name], -FAR_VALUE, FAR_VALUE) for name in end} for end, _ in ends]
        tops = [trial.oracle_at(end).loglik for end in [*(end for end, _ in ends), *within_range]]
        borne_out = trial.oracle.loglik < CERTAIN and any(CERTAIN < top < -CERTAIN for top in tops)
    else:
        ends = chain(ends, ends_for_each_parameter(trial))
        borne_out = any(rises_steadily(way) for end in ends for way in ways_to(*end, domains))
        borne_out = borne_out or bool(trial.oracle.grids) and rises_on_fine_grids()
    assert borne_out, f"the oracle does not bear this out: {error}"
