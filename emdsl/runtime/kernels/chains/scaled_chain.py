"""The forward-backward recursion on probabilities: the quick way to smooth a finite chain, where it can be trusted.

`log_local` is [state, batch, rows] and `log_move` [previous, current, batch or 1, rows or 1].
"""

from __future__ import annotations

from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.chains.chain_cuts import ChainCosts, enter_lanes, guess_entering, guesses_hold
from emdsl.runtime.kernels.chains.chain_steps import ChainPosterior, ScaledSteps
from emdsl.runtime.kernels.chains.lane_products import LaneScales, LaneValues, LinearLocal
from emdsl.runtime.kernels.chains.sequences import Lanes, Sequences

_WEAKEST_LINK = 1e-90  # its cube is still far from underflow
_LOWEST_UNSCALED_PEAK = -3.0
# Densities serve as they are, with no peaks taken out, if none is above the second figure and no scale of a period
# is below the third. A message's total then stays above 1e-156, so that what underflows can never matter.
_UNSHIFTED_PERIOD, _HIGHEST_LOG, _LOWEST_LOG = 16, 8.0, -230.0


def scaled_chain(
    sequences: Sequences, log_local: Array | LinearLocal, log_move: Array, totals: bool, weight: Array | None
) -> ChainPosterior | None:
    """With `totals`, `before` and `after` may be empty, and `link` is then the weighted count of each move.

    Links weaker than `_WEAKEST_LINK` are raised to it, after which no path that matters can underflow. The posterior
    probability of taking a raised link is then exactly the error that this makes. If that matters, the result is None.
    """
    linear = isinstance(log_local, LinearLocal)
    size, batch, rows = log_local.shape[0], 1 if linear else log_local.shape[1], sequences.rows
    move_peak = log_move.max(axis=(0, 1))
    rescaled = not _LOWEST_UNSCALED_PEAK < move_peak.min() <= move_peak.max() <= 0
    link = np.exp(log_move - move_peak if rescaled else log_move)
    weakest = float(link.min())
    raised = not weakest >= _WEAKEST_LINK
    safe_link = np.maximum(link, _WEAKEST_LINK) if raised else link
    peaks = np.empty((batch, rows))
    top: float | None = None  # the greatest of `log_local`, if no peaks were taken out of it

    def build(lanes: Lanes, verified: bool = False) -> ScaledSteps:
        nonlocal top
        if isinstance(log_local, LinearLocal):
            shifted = sequences.needs_peaks or rescaled or lanes.has_cuts and not verified
            local, greatest = log_local.exponentials(lanes, peaks if shifted else None)
            top = None if shifted else greatest
        else:
            local = lanes.split(log_local, peaks)
        steps = ScaledSteps(lanes, local, safe_link, _WEAKEST_LINK if raised else weakest)
        steps.period = steps.period if top is None else min(steps.period, _UNSHIFTED_PERIOD)
        return steps

    per_message = 0.5 * size + (0.04 if link.shape[-1] == 1 else 0.6) * size**2
    costs = ChainCosts(3000, per_message, size * per_message, 60 + 20 * size**2)
    guessed = guess_entering(sequences, batch, costs, lambda lanes: build(lanes, True))
    steps, entering = guessed or enter_lanes(sequences, batch, costs, build)
    pairs = _MoveCounts(steps, weight) if totals and link.shape[-1] == 1 else _MoveFactors(steps)
    forward, scales = _filter(steps, entering[0])
    leaving = [forward, _smooth(steps, entering[0], entering[1], pairs)]
    if top is not None and not (top < _HIGHEST_LOG and scales.values.min() > _LOWEST_LOG and entering[1].min() >= 0):
        sequences.needs_peaks = True
        return scaled_chain(sequences, log_local, log_move, totals, weight)
    if guessed and not guesses_hold(steps, entering, leaving):
        sequences.warm_up += sequences.warm_up // 2
        return scaled_chain(sequences, log_local, log_move, totals, weight)
    error = _WEAKEST_LINK * pairs.mass() if raised else 0.0
    if error > 1e-16:
        return None

    log_norm: Any = scales.added_to(peaks) if top is None else scales
    if rescaled:
        at_starts = log_norm[:, sequences.starts]
        log_norm += move_peak
        log_norm[:, sequences.starts] = at_starts
    marginal: Any
    if isinstance(log_local, LinearLocal):
        marginal = steps.lanes.join(steps.local) if raised else LaneValues(steps.lanes, steps.local)
    else:
        marginal = steps.lanes.join(steps.local, log_local if log_local.flags.carray else None)
    if raised:  # a state that only raised links lead to has probability 0, exactly
        marginal *= marginal > error
    return ChainPosterior(marginal, *pairs.result(sequences, link, marginal, error), log_norm)


class _MoveCounts:
    """The sum over steps of `before` times `after`."""

    def __init__(self, steps: ScaledSteps, weight: Array | None) -> None:
        length, batch, size, _ = steps.local.shape
        self._sums = np.empty((length, batch, size, size))
        self._weight = None if weight is None else steps.lanes.split(weight[None, None])
        self._least_weight = 1.0 if weight is None else weight.min()

    def add(self, step: int, before: Array, after: Array) -> None:
        if self._weight is not None:
            after *= self._weight[step]
        if len(before) == 1:  # unlike matmul, dot lets other threads run even when its result is small
            np.dot(before[0], after[0].T, out=self._sums[step, 0])
        else:
            np.matmul(before, after.swapaxes(1, 2), out=self._sums[step])

    def mass(self) -> float:
        return float(self._sums.sum() / self._least_weight)

    def result(self, sequences: Sequences, link: Array, marginal: Array, error: float) -> tuple[Array, Array, Array]:
        counts = link * self._sums.sum(0).transpose(1, 2, 0)[..., None]
        if error:
            visited = marginal.max(-1, keepdims=True) > 0
            counts *= visited * visited[:, None]
        return np.empty(0), counts, np.empty(0)


class _MoveFactors:
    """`before` and `after` at every step."""

    def __init__(self, steps: ScaledSteps) -> None:
        self._lanes, self._before, self._after = steps.lanes, np.empty_like(steps.local), np.empty_like(steps.local)

    def add(self, step: int, before: Array, after: Array) -> None:
        self._before[step], self._after[step] = before, after

    def mass(self) -> float:
        """Where links are raised, every step is normalised, so that `before` sums to 1."""
        return float(self._after.sum())

    def result(self, sequences: Sequences, link: Array, marginal: Array, error: float) -> tuple[Array, Array, Array]:
        before, after = self._lanes.join(self._before), self._lanes.join(self._after)
        before[..., sequences.starts] = 0.0
        if error:
            after *= marginal > 0
            before *= (marginal > 0).take(sequences.previous, -1)
        return before, link, after


def _filter(steps: ScaledSteps, message: Array) -> tuple[Array, LaneScales]:
    """Turns `steps.local` into the forward messages. Returns the last of them, and their scales."""
    lanes, reached, logs = steps.lanes, np.empty_like(message), {}
    for step, local in enumerate(steps.local):
        message = np.multiply(local, steps.cross(message, step, False, reached), out=local)
        if (lanes.length - 1 - step) % steps.period == 0:
            logs[step] = np.log(steps.normalise(message))
    end, lane = lanes.inner_ends
    return message.copy(), LaneScales(lanes, logs, np.log(steps.local[end, :, :, lane].sum(axis=-1).T))


def _smooth(steps: ScaledSteps, entering: Array, backward: Array, pairs: _MoveCounts | _MoveFactors) -> Array:
    """Turns the forward messages into marginals in place, and returns the backward message that leaves each lane.

    A step's marginal, over what reached it, is its `after`. So neither `local` nor any scale is needed again.
    """
    lanes, local = steps.lanes, steps.local
    local[-1] *= backward
    steps.normalise(local[-1])
    after, backward = np.empty_like(backward), np.empty_like(backward)
    for step in range(lanes.length - 1, -1, -1):
        before, starting = local[step - 1] if step else entering, lanes.starting.get(step)
        np.divide(local[step], steps.move(before, step, False, after), out=after)
        if starting is not None:
            after[..., starting] = 0.0
        if 0 < lanes.rest <= step:  # the dummy steps that fill up the last lane
            after[..., -1] = 0.0
        steps.move(after, step, True, backward)
        if starting is not None:
            backward[..., starting] = 1.0 / steps.total(before[..., starting], -2)
        pairs.add(step, before, after)
        if step:
            before *= backward
    return backward
