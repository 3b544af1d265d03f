"""Adaptive Gauss-Hermite quadrature, for a density on the whole line that the compiler has shown to be log-concave.

It has one peak, so nothing is surveyed. The posterior on the nodes estimates their error, and says where the next
nodes should lie (Naylor and Smith, 1982) and how many they should be.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.kernels.node_memory import GLANCE_LEVEL, ROUGH_LEVEL, NodeMemory, NormalGuess, Rule
from emdsl.runtime.kernels.quadrature.hermite import hermite_rule
from emdsl.runtime.kernels.quadrature.peaks import (
    SEARCH_ROUNDS,
    Integrand,
    Peak,
    down_first_axis,
    find_peak,
    find_tails,
)
from emdsl.runtime.kernels.quadrature.survey import shares_of

# By level: the mean error of a log integral; the fewest nodes; and the most, for one integral and for nested ones,
# where other rules cost far more to place. Higher levels use other rules.
_ACCURACY = {
    GLANCE_LEVEL: (1.0, 3, 3, 3),
    ROUGH_LEVEL: (1e-4, 4, 9, 12),
    0: (1e-8, 6, 17, 28),
    1: (1e-10, 10, 26, 36),
    2: (1e-10, 16, 0, 44),
}
_MOST_BLOCK_ERROR = 1e-2  # so that two starts which reach one optimum agree
_PROBING_NODES = 5
_NEWTON_ROUNDS = 3
_NESTED_ROUNDS = (16, 5)  # of the search with a bracket: as a rule, and at a glance
# In standard deviations, a step with which Newton's method may end: inside another search, for rough nodes, or else.
_INNER_STEP, _LOOSE_STEP, _CLOSE_STEP = 3.0, 2.0, 1.0
_MOST_INTERPOLATED = 44  # outer nodes; more are of some other rule
_MOST_FAILURES, _MOST_RUNS = 4, 12  # in one E-step, on nodes that are a guess
# Drifts of a mean or a variance, in units of the rule's own normal: one that costs little, one that wastes nodes, and
# one beyond which the nodes cannot measure it.
_SLIGHT_DRIFT, _WASTEFUL_DRIFT, _LOST_DRIFT = 0.1, 0.6, 1.2


@dataclass(frozen=True)
class _Demand:
    tolerance: float
    fewest: int
    most: int
    rough: bool  # the most nodes will do, whatever their error
    weights: Array  # of the integrals in the mean error, by their outer nodes

    def mean(self, errors: Array) -> float:
        return float(self.weights @ errors.reshape(len(self.weights), -1).mean(1))


@functools.cache
def _outer_weights(counts: tuple[int, ...]) -> Array:
    shares = [np.exp(log_weight - nodes**2 / 2) for nodes, log_weight in map(hermite_rule, counts)]
    weights = functools.reduce(np.multiply.outer, [each / each.sum() + 1e-4 for each in shares], np.ones(())).ravel()
    return np.asarray(weights / weights.sum())


def _demand(memory: NodeMemory, shape: tuple[int, ...]) -> _Demand:
    tolerance, fewest, *most = _ACCURACY[memory.level]
    outer = tuple(
        len(kept.rule.nodes) if name in memory.guesses and kept.rule.verify else 0
        for name, kept in reversed(memory.kept.items())
    )
    weights = _outer_weights(outer if shape[: len(outer)] == outer and len(outer) < len(shape) else ())
    tolerance = min(tolerance, _MOST_BLOCK_ERROR / shape[-1])
    return _Demand(tolerance, fewest, most[bool(memory.inner)], memory.level <= ROUGH_LEVEL, weights)


@functools.cache
def _probes(count: int) -> Array:
    """At the nodes: the powers 1 to 4, and the two highest orthonormal Hermite polynomials that they can tell apart."""
    nodes = hermite_rule(count)[0]
    norms = [math.sqrt(math.factorial(degree)) for degree in (count - 2, count - 1)]
    highest = np.polynomial.hermite_e.hermevander(nodes, count - 1)[:, -2:] / norms
    return np.concatenate([nodes ** np.arange(1, 5)[:, None], highest.T])


def _rule_at(centre: Array, spread: Array, count: int) -> Rule:
    standard, log_weight = (down_first_axis(part, spread.ndim) for part in hermite_rule(count))
    return Rule(centre + standard * spread, log_weight + np.log(spread))


def _count_by_shape(moments: Array, demand: _Demand) -> int:
    """The fewest nodes that should do if they were well placed, from the third and fourth cumulants."""
    (mean, second, third, fourth), count = moments, demand.fewest
    square = mean * mean
    variance = second - square
    third, fourth = (
        third - mean * (3 * second - 2 * square),
        fourth - 4 * mean * third + square * (6 * second - 3 * square),
    )
    size = np.minimum(third**2 / (6 * variance * variance * variance) + (fourth / variance**2 - 3) ** 2 / 24, 1.0)
    step = np.sqrt(np.sqrt(size))
    error = step ** (count + 2)  # an empirical law, within a factor of 10 for logistic, probit and Poisson terms
    while count <= demand.most and not demand.mean(error) < demand.tolerance / 2:
        count, error = count + 1, error * step
    return count


def _learn(guess: NormalGuess, centre: Array, spread: Array, shares: Array, demand: _Demand) -> tuple[float, float]:
    """Move `guess` to the posterior on a rule's nodes. Returns that rule's mean error and greatest drift."""
    moments = (_probes(len(shares)) @ shares.reshape(len(shares), -1)).reshape(-1, *shares.shape[1:])
    mean, variance = moments[0], np.maximum(moments[1] - moments[0] ** 2, 0.05)
    drift = float(np.max([abs(mean).max(), -np.log(variance.min()), np.log(variance.max())]))
    guess.centre, guess.spread = centre + mean * spread, spread * np.sqrt(variance)
    guess.fresh = drift < _LOST_DRIFT
    guess.count = partial(_count_by_shape, moments[:4], demand) if guess.fresh and demand.most > demand.fewest else None
    # The rule is exact to twice the degree of these coefficients, which fall off a little slower than geometrically.
    return demand.mean((moments[4] ** 2 + moments[5] ** 2) ** 1.4), drift


def _verify(
    memory: NodeMemory, guess: NormalGuess, centre: Array, spread: Array, demand: _Demand, shares: Array
) -> bool:
    (error, drift), count = _learn(guess, centre, spread, shares, demand), len(shares)
    if memory.level == GLANCE_LEVEL:  # three nodes cannot measure their error, so kept ones must still be well placed
        will_do, guess.fresh = memory.moved or drift < _SLIGHT_DRIFT, False  # nor can they measure a long drift
    else:
        has_most = count >= demand.most and (drift < _LOST_DRIFT or guess.failures > 0)
        will_do = demand.rough and (has_most or memory.runs > _MOST_FAILURES)
        will_do |= drift < _WASTEFUL_DRIFT and error < demand.tolerance
    if will_do:
        guess.failures = guess.fewest = 0
        return True
    guess.failures += 1
    if drift < _SLIGHT_DRIFT or guess.failures > 2:
        needed = (count + 2) * math.log(demand.tolerance / 2) / math.log(min(error, 0.1) + 1e-300) - 2
        guess.fewest = max(count + 1, min(math.ceil(needed) if needed > 0 else 0, 2 * count, demand.most))
    return False


@functools.cache
def _interpolation(old: int, new: int, extrapolate: bool) -> Array:
    """The matrix [new, old] of linear interpolation from one Gauss-Hermite rule's nodes to another's."""
    if old == 1 or max(old, new) > _MOST_INTERPOLATED:
        return np.broadcast_to(np.arange(old) == old // 2, (new, old)).astype(float)
    known, wanted = hermite_rule(old)[0], hermite_rule(new)[0]
    wanted = wanted if extrapolate else np.clip(wanted, known[0], known[-1])
    left = np.clip(np.searchsorted(known, wanted) - 1, 0, old - 2)
    share = ((wanted - known[left]) / np.diff(known)[left])[:, None]
    return (1 - share) * np.eye(old)[left] + share * np.eye(old)[left + 1]


def _start(values: Array, shape: tuple[int, ...], extrapolate: bool) -> Array:
    """Values that were for other nodes of an outer latent, as a start for these."""
    for axis, (old, new) in enumerate(zip(values.shape, shape)):
        if old != new:
            before, after = values.shape[:axis], values.shape[axis + 1 :]
            flat = values.reshape(math.prod(before), old, -1)
            values = (_interpolation(old, new, extrapolate) @ flat).reshape(*before, new, *after)
    return values


def _by_newton(integrand: Integrand, centre: Array, spread: Array, tolerance: float) -> tuple[Array, Array] | None:
    """None unless a few steps get there. Differences at three Gauss-Hermite nodes give nearly the mean."""
    stencil = down_first_axis(hermite_rule(3)[0], centre.ndim)
    for _ in range(_NEWTON_ROUNDS):
        left, middle, right = heights = integrand(centre + stencil * spread)
        if not heights.min() > IMPOSSIBLE:
            break
        scale = 1 / np.sqrt(np.maximum((2 * middle - left - right) / 3, 1e-2))
        step = (right - left) * scale / (2 * math.sqrt(3))
        spread = spread * scale
        centre = centre + spread * step
        if max(abs(step).max(), scale.max() - 1, 1 / scale.min() - 1) < tolerance:
            return centre, spread
    return None


def _locate(
    memory: NodeMemory, guess: NormalGuess, integrand: Integrand, tolerance: float
) -> tuple[Array, Array] | None:
    """The centres and spreads, from those of `guess`. None unless every unit has a peak."""
    centre, spread = _start(guess.centre, integrand.shape, True), _start(guess.spread, integrand.shape, False)
    if not guess.skewed and (found := _by_newton(integrand, centre, spread, tolerance)):
        return found
    guess.skewed, integrand.faulty = True, False
    centre, spread = np.clip(np.nan_to_num(centre), -1e9, 1e9), np.fmin(np.fmax(spread, 1e-4), 1e4)
    # Nested searches multiply their rounds, and the error of an inner integral can keep an outer one from ending.
    most = SEARCH_ROUNDS if not memory.inner else _NESTED_ROUNDS[memory.level == GLANCE_LEVEL]
    peak = find_peak(lambda t: integrand(centre + spread * t), np.zeros(integrand.shape), rounds=most)
    sound = (peak.height > IMPOSSIBLE).all() and not integrand.faulty
    return (centre + spread * peak.position, spread * peak.spread) if sound else None


def _laplace_rule(memory: NodeMemory, guess: NormalGuess, integrand: Integrand) -> Rule | None:
    """For an inner integral while the peak of an outer one is sought: one node, or three if it is far from normal."""
    guess.fresh, found = False, _locate(memory, guess, integrand, _INNER_STEP)
    if found and (1 not in integrand.shape[:-1] or guess.centre.size <= found[0].size):
        guess.centre, guess.spread = found  # not those for a single outer node, which say nothing of the others
    return found and _rule_at(*found, 3 if guess.skewed else 1)


def concave_rule(memory: NodeMemory, name: str, integrand: Integrand) -> Rule | None:
    """None where another rule is needed."""
    level, shape = memory.level, integrand.shape
    if level not in _ACCURACY or name in memory.ambiguous or (memory.depth > 1 and not memory.locating):
        return None
    if name not in memory.guesses or memory.guesses[name].centre.ndim != len(shape):
        memory.guesses[name] = NormalGuess(np.zeros(shape), np.ones(shape))
    guess = memory.guesses[name]
    if memory.locating:
        return _laplace_rule(memory, guess, integrand)
    guess.abandoned |= guess.failures > _MOST_FAILURES or memory.runs >= _MOST_RUNS
    if not guess.abandoned and (memory.moved or not guess.fresh):
        memory.locating = True
        found = _locate(memory, guess, integrand, _LOOSE_STEP if level <= ROUGH_LEVEL else _CLOSE_STEP)
        memory.locating = False
        guess.abandoned, (guess.centre, guess.spread) = not found, found or (np.zeros(shape), np.ones(shape))
    if guess.abandoned:
        return None
    demand = _demand(memory, shape)  # the search has shown whether there are inner integrals
    count = guess.count() if guess.count else demand.most + (demand.most != demand.fewest)
    if count > demand.most > 0 and not guess.fresh:
        probe, memory.locating = _rule_at(guess.centre, guess.spread, _PROBING_NODES), True
        _learn(guess, guess.centre, guess.spread, shares_of(integrand(probe.nodes) + probe.log_weight)[0], demand)
        count, memory.locating = guess.count() if guess.count else count, False
    count = max(count, guess.fewest)
    if demand.rough:
        count = demand.most if guess.failures > 2 else min(count, demand.most)
    if count > demand.most:
        guess.abandoned = True
        return None
    rule = _rule_at(guess.centre, guess.spread, count)
    rule.verify = partial(_verify, memory, guess, guess.centre, guess.spread, demand)
    return rule


def unsurveyed_rule(
    memory: NodeMemory, name: str, integrand: Integrand, around: Callable[[Peak, Array], Rule], depth: float
) -> Rule | None:
    """For a posterior too far from normal: nodes `around` its peak and tails, which only their misfit checks."""
    if memory.depth > 1 or memory.inner or memory.rough or memory.ambiguous:
        return None
    peak = find_peak(integrand, np.zeros(integrand.shape))
    if memory.inner:  # as that search has shown
        return None
    rule = around(peak, find_tails(integrand, peak, depth))

    def verify(shares: Array) -> bool:
        assert rule.misfit
        fits = memory.level == GLANCE_LEVEL and memory.moved or bool((rule.misfit(shares) <= 1).all())
        if memory.moved and not fits:
            memory.rough.add(name)
        return fits

    return None if integrand.faulty else replace(rule, misfit=None, verify=verify)
