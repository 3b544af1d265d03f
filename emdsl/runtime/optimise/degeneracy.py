"""Maxima that are no answer: a scale that collapses on a few rows, and a state that rests on a chance alignment."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array, Latent
from emdsl.runtime.objective.constraints import LEAST_POSITIVE, Space, correlation_floor
from emdsl.runtime.objective.function import Objective
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.settings import TUNING


def vanished_scales(space: Space, earlier: Array, later: Array) -> Array:
    """The positive elements that have all but vanished, and the covariances that have become singular."""
    mask = space.mask("positive") & ~(later > TUNING.vanished * earlier)
    for slot in space.slots.values():
        if slot.domain == "covariance":
            gone = np.eye(slot.shape[-1], dtype=bool) & ~(slot.of(later) > TUNING.vanished**2 * slot.of(earlier))
            singular = (correlation_floor(slot.of(later)) < 1e-11) & ~gone.any((-1, -2))
            slot.of(mask)[...] = (gone | singular[..., None, None]) & slot.free
    return mask


def running_off(climb: Climb) -> Array:
    """With `hard`, the slopes that grow without end, so that continuous latents can shrink to their most probable."""
    space, found = climb.objective.space, np.zeros(len(climb.point.x), bool)
    if climb.objective.hard and climb.objective.has_continuous_latents and len(climb.milestones) > 5:
        for slot in (slot for slot in space.slots.values() if slot.domain == "real"):
            slot.of(found)[...] = abs(slot.of(climb.point.x)) > 100 * abs(slot.of(climb.milestones[5][1])).max(
                initial=1
            )
    return found


def _rises_with_logarithm(climb: Climb, chosen: Array, factor: float) -> bool:
    """Whether each factor on some scales gains about as much as the last. At a maximum or a limit it does not."""

    def gain(power: float) -> float:
        x = climb.point.x
        return climb.objective.value(np.where(chosen, x * factor**power, x)) - climb.value

    last = -gain(-1)
    return 0.3 < last < np.inf and -gain(-2) < 4 * last and any(gain(power) > -0.1 for power in (0.5, 1, 1.5))


def _prior_collapses(climb: Climb, vanished: Array) -> bool:
    """Whether a prior has closed in on the values that it spreads, as Normal(0, t) does on effects that shrink to 0."""
    objective, x = climb.objective, climb.point.x
    if not (objective.space.spec.has_prior and vanished.any()):
        return False
    scales = (np.sqrt((x + LEAST_POSITIVE) * climb.start), climb.start)
    halfway, first = (objective.log_prior(objective.space.values(np.where(vanished, at, x))) for at in scales)
    return halfway > first + 1 and objective.log_prior(objective.space.values(x)) > halfway + 1


def collapsed_elements(climb: Climb, thorough: bool = True) -> Array | None:
    """The elements to blame if the objective is growing without bound; None if it is not."""
    space, chart, x = climb.objective.space, climb.chart, climb.point.x
    if (slopes := running_off(climb)).any():
        return slopes
    blamed = vanished_scales(space, climb.start, x if climb.rejected is None else climb.rejected)
    poles = climb.poles
    blamed &= ~poles
    if _prior_collapses(climb, blamed & space.positive):
        return blamed
    if climb.stalled:
        here = climb.slopes()
        pressed = ~chart.share & (chart.edges(here.u) == 0) & (here.gradient * np.tanh(here.u) < -0.2)
        pressed &= ~poles[chart.element]
        if (blamed.any() or climb.rejected is not None) and pressed.any():
            return blamed if blamed.any() else chart.elements(pressed)
    exploded = space.mask("positive") & (x > climb.start / TUNING.vanished)
    ended = climb.stalled or climb.predicted_gain < TUNING.scout_tol
    for chosen, factor in ((exploded, 10.0), (blamed & space.positive, 0.1)):
        if ended and chosen.any() and _rises_with_logarithm(climb, chosen, factor):
            return chosen
    suspect = (blamed | exploded).any() or thorough and space.mask("positive", "covariance").any()
    # Where a density has become a spike, the objective hangs on the parameters' last digits.
    spike = suspect and not climb.objective.noise(x, climb.value, bool(blamed.any())) < 0.15 + 3e-6 * climb.objective.n
    return blamed | exploded if spike else None


def state_counts(objective: Objective, x: Array, latents: list[Latent]) -> dict[str, Array]:
    """For each of some finite latents, the expected number of elements in each state. General form."""
    if not latents:
        return {}
    engine = objective.engine
    blocks = engine.posteriors(objective.space.values(x), engine.spec.marginals, objective.hard, objective.level)
    names = [latent.name for latent in latents]
    return {name: np.hstack([part[name].reshape(len(part[name]), -1) for part in blocks]).sum(1) for name in names}


def fewest_rows(space: Space, x: Array, dim: str) -> Array:
    """For each state, the count below which its own spread could come from a chance alignment."""
    slots = [slot for slot in space.slots.values() if slot.parameter.dims[:1] == (dim,) and slot.all_free]
    fewest = np.zeros(space.givens.size[dim])
    for slot in slots:
        if slot.domain == "covariance" and len(slot.shape) > 2:
            fewest = np.maximum(fewest, slot.shape[-1] + 1.5)
        elif slot.domain == "positive" and any(other.domain == "real" for other in slots):
            narrow = (slot.of(x) < TUNING.narrow * slot.of(x).max(0)).reshape(len(fewest), -1).any(1)
            fewest = np.maximum(fewest, narrow * TUNING.fewest_if_narrow)
    return fewest


def handicap(objective: Objective, x: Array) -> float:
    """The most that is gained by states with a spread of their own and hardly more rows than would make that 0.

    Any few points that nearly coincide, or lie nearly in a plane, give such a maximum by chance. General form.
    """
    spec = objective.engine.spec
    by_row = [one for one in spec.latents if one.labels and not spec.has_prior and spec.plates[0] in one.loops]
    fewest = {one.name: fewest_rows(objective.space, x, str(one.labels)) for one in by_row}
    counts = state_counts(objective, x, [one for one in by_row if fewest[one.name].any()])
    return TUNING.gain_by_chance * float(sum(fewest[name] @ (count < fewest[name]) for name, count in counts.items()))
