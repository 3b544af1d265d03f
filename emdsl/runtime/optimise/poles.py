"""Poles: edges of a domain at which a prior's density is infinite, as that of Beta(0.5, 2) is at 0.

The objective has no bound there whatever the data say. A climb that reaches one is held at it, and is ranked as if it
had stopped where the data can no longer tell the difference.
"""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.constraints import LEAST_POSITIVE
from emdsl.runtime.objective.function import Objective
from emdsl.runtime.optimise.settings import TUNING

_REACHED_SHARE = 1e-12
_MOST_DECADES = 120.0


def _log_prior(objective: Objective, x: Array) -> float:
    return objective.log_prior(objective.space.values(x))


def _loglik(objective: Objective, x: Array) -> float:
    return objective.value(x) - _log_prior(objective, x)


def rising_towards_edges(objective: Objective, x: Array, near: Array) -> Array:
    """Of some elements, those of each parameter whose prior still rises as they come very near their edges."""
    space, found = objective.space, np.zeros(len(x), bool)
    if not (space.spec.has_prior and near.any()):
        return found
    for name in space.slots:
        if (own := near & (space.join({name: 1.0}) > 0)).any():
            places = (np.where(space.positive, gap**4, abs(x.round() - gap)) for gap in (1e-10, _REACHED_SHARE))
            before, after = (_log_prior(objective, np.where(own, place, x)) for place in places)
            found |= own & (after > before + TUNING.level)
    return found


def _beside_poles(objective: Objective, x: Array, near: Array) -> Array:
    """A scale that collapses on effects of 0 is no pole, so the other elements are moved off any coincidence."""
    apart = 1e-20 * np.arange(1, len(x) + 1) * objective.space.mask("real", "positive")
    return rising_towards_edges(objective, x + apart, near)


def pole_handicap(objective: Objective, x: Array, start: Array) -> float:
    """What poles add to the objective, from probabilities below one row's share and scales far below their `start`.

    A probability of 0 is an answer like any other. A scale of 0 also yields to a maximum inside, as a collapse does.
    """
    space = objective.space
    if not space.spec.has_prior:
        return 0.0
    shares = space.join({name: slot.domain in ("unit", "simplex") for name, slot in space.slots.items()}) > 0
    least, scales = 0.5 / (objective.n + space.size), np.maximum(x, TUNING.resolved_scale * start)
    lifted = np.where(shares, np.clip(x, least, 1 - least), np.where(space.positive, scales, x))
    if not (polar := _beside_poles(objective, x, lifted != x)).any():
        return 0.0
    gain = _log_prior(objective, x) - _log_prior(objective, np.where(polar, lifted, x))
    return gain + TUNING.gain_by_chance * int((polar & space.positive).sum())


def at_poles(objective: Objective, x: Array, small: Array) -> Array:
    """The elements that have reached a pole, as a mask. Of the positive ones, only the `small` are tried."""
    space = objective.space
    if not space.spec.has_prior:
        return np.zeros(len(x), bool)
    near = space.mask("unit", "simplex") & (np.minimum(x, 1 - x) < _REACHED_SHARE) | space.mask("positive") & small
    found = _beside_poles(objective, x, near)
    for at in np.flatnonzero(found & space.positive & (x > LEAST_POSITIVE)):  # the data must no longer care
        nearer = np.where(np.arange(len(x)) == at, x / 100, x)
        found[at] = abs(_loglik(objective, nearer) - _loglik(objective, x)) < TUNING.harmless
    return found


def lifted_off_poles(objective: Objective, x: Array, scales: Array, least: float, most: float = np.inf) -> Array:
    """With some `scales` as large as they can be while the log-likelihood's change stays in a range, by bisection."""
    for at in np.flatnonzero(scales & (x > 0)):
        chosen = np.arange(len(x)) == at
        limit, low, high = _loglik(objective, np.where(chosen, x / 100, x)), -2.0, _MOST_DECADES
        while high - low > 0.2:
            middle = (low + high) / 2
            change = _loglik(objective, np.where(chosen, x * 10**middle, x)) - limit
            low, high = (middle, high) if least < change < most else (low, middle)
        x = np.where(chosen & (high < _MOST_DECADES), x * 10**low, x)
    return x


def resting_place(objective: Objective, x: Array, reached: Array) -> Array:
    """With probabilities on their poles. A scale stays as far off as the data cannot tell, or it would pin a mean."""
    space = objective.space
    on_poles = space.settle(np.where(reached & ~space.positive, x.round(), x))
    x = on_poles if objective.at(on_poles).valid else x  # as Geometric(0) is no distribution
    return lifted_off_poles(objective, x, reached & space.positive, -TUNING.level / 10, TUNING.level / 10)
