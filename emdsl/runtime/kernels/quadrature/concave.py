"""Adaptive Gauss-Hermite quadrature, for a density on the whole line that the compiler has shown to be log-concave.

It has one peak, so nothing is surveyed. The posterior on the nodes estimates their error, and says where the next
nodes should lie (Naylor and Smith, 1982) and how many they should be.
"""

from __future__ import annotations

import functools
import math
from functools import partial

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.kernels.node_memory import ROUGH_LEVEL, NodeMemory, NormalGuess, Rule
from emdsl.runtime.kernels.quadrature.hermite import hermite_rule
from emdsl.runtime.kernels.quadrature.peaks import Integrand, down_first_axis, find_peak
from emdsl.runtime.kernels.quadrature.survey import shares_of

# By level: the mean error of a log integral, and the fewest and the most nodes. Higher levels use other rules.
_ACCURACY = {ROUGH_LEVEL: (1e-4, 4, 9), 0: (1e-8, 6, 17), 1: (1e-10, 10, 26)}
_MOST_BLOCK_ERROR = 1e-2  # so that two starts which reach one optimum agree
_LOCATING_NODES, _PROBING_NODES = 3, 5
_MOST_FAILURES = 4
# Drifts of a mean or a variance, in units of the rule's own normal: one that costs little, one that wastes nodes, and
# one beyond which the nodes cannot measure it.
_SLIGHT_DRIFT, _WASTEFUL_DRIFT, _LOST_DRIFT = 0.1, 0.6, 1.2


@functools.cache
def _probes(count: int) -> Array:
    """At the nodes: the powers 1 to 4, and the two highest orthonormal Hermite polynomials that they can tell apart."""
    nodes = hermite_rule(count)[0]
    norms = [math.sqrt(math.factorial(degree)) for degree in (count - 2, count - 1)]
    highest = np.polynomial.hermite_e.hermevander(nodes, count - 1)[:, -2:] / norms
    return np.concatenate([nodes ** np.arange(1, 5)[:, None], highest.T])


def _accuracy(level: int, units: int) -> tuple[float, int, int]:
    tolerance, fewest, most = _ACCURACY[level]
    return min(tolerance, _MOST_BLOCK_ERROR / units), fewest, most


def _rule_at(centre: Array, spread: Array, count: int) -> Rule:
    standard, log_weight = (down_first_axis(part, spread.ndim) for part in hermite_rule(count))
    return Rule(centre + standard * spread, log_weight + np.log(spread))


def _count_by_shape(moments: list[Array], level: int) -> int:
    """The fewest nodes that should do if they were well placed, from the third and fourth cumulants."""
    (mean, second, third, fourth), (tolerance, count, most) = moments, _accuracy(level, moments[0].shape[-1])
    square = mean * mean
    variance = second - square
    third, fourth = (
        third - mean * (3 * second - 2 * square),
        fourth - 4 * mean * third + square * (6 * second - 3 * square),
    )
    size = np.minimum(third**2 / (6 * variance**3) + (fourth / variance**2 - 3) ** 2 / 24, 1.0)
    step = np.sqrt(np.sqrt(size))
    error = step ** (count + 2)  # an empirical law, within a factor of 10 for logistic, probit and Poisson terms
    while count <= most and not error.mean() < tolerance / 2:
        count, error = count + 1, error * step
    return count


def _learn(guess: NormalGuess, centre: Array, spread: Array, shares: Array, level: int) -> tuple[float, float]:
    """Move `guess` to the posterior on a rule's nodes. Returns that rule's mean error and greatest drift."""
    *moments, second_last, last = np.tensordot(_probes(len(shares)), shares, 1)
    mean, variance = moments[0], np.maximum(moments[1] - moments[0] ** 2, 0.05)
    drift = float(np.maximum(abs(mean), abs(np.log(variance))).max())
    guess.centre, guess.spread = centre + mean * spread, spread * np.sqrt(variance)
    guess.fresh = drift < _LOST_DRIFT
    guess.count = _count_by_shape(moments, level) if guess.fresh else 0
    # The rule is exact to twice the degree of these coefficients, which fall off a little slower than geometrically.
    return float(np.mean((second_last**2 + last**2) ** 1.4)), drift


def _verify(guess: NormalGuess, centre: Array, spread: Array, level: int, shares: Array) -> bool:
    (tolerance, _, most), count = _accuracy(level, shares.shape[-1]), len(shares)
    error, drift = _learn(guess, centre, spread, shares, level)
    will_do = level == ROUGH_LEVEL and count == most and (drift < _LOST_DRIFT or guess.failures > 0)
    if will_do or (drift < _WASTEFUL_DRIFT and error < tolerance):
        guess.failures = 0
        return True
    guess.failures += 1
    if drift < _SLIGHT_DRIFT or guess.failures > 2:
        needed = (count + 2) * math.log(tolerance / 2) / math.log(min(error, 0.1) + 1e-300) - 2
        guess.count = max(guess.count, count + 1, min(math.ceil(needed), 2 * count) if needed > 0 else 0)
        guess.count = min(guess.count, max(most, count + 1))
    return False


def _start(values: Array, shape: tuple[int, ...]) -> Array:
    """Values that were for other nodes of an outer latent, as a start for these."""
    middle = tuple(
        slice(None) if own == new else slice(own // 2, own // 2 + 1) for own, new in zip(values.shape, shape)
    )
    return np.broadcast_to(values[middle], shape)


def _locate(guess: NormalGuess, integrand: Integrand) -> bool:
    """Move `guess` to the peaks, and say whether every unit has one."""
    centre = np.clip(np.nan_to_num(_start(guess.centre, integrand.shape)), -1e9, 1e9)
    spread = np.fmin(np.fmax(_start(guess.spread, integrand.shape), 1e-4), 1e4)
    peak = find_peak(lambda t: integrand(centre + spread * t), np.zeros(integrand.shape))
    guess.centre, guess.spread = centre + spread * peak.position, spread * peak.spread
    return bool((peak.height > IMPOSSIBLE).all()) and not integrand.faulty


def concave_rule(memory: NodeMemory, name: str, integrand: Integrand) -> Rule | None:
    """None where another rule is needed."""
    level, shape = memory.level, integrand.shape
    if level not in _ACCURACY or name in memory.ambiguous or (memory.depth > 1 and not memory.locating):
        return None
    if name not in memory.guesses or memory.guesses[name].centre.ndim != len(shape):
        memory.guesses[name] = NormalGuess(np.zeros(shape), np.ones(shape))
    guess, most = memory.guesses[name], _ACCURACY[level][2]
    if memory.locating:
        guess.fresh = False
        found = _locate(guess, integrand)
        return _rule_at(guess.centre, guess.spread, _LOCATING_NODES) if found else None
    guess.abandoned |= guess.failures > _MOST_FAILURES or not memory.guessing
    if not guess.abandoned and (memory.moved or not guess.fresh):
        memory.locating = True
        guess.abandoned = not _locate(guess, integrand)
        if not (guess.abandoned or 0 < guess.count <= most):
            probe = _rule_at(guess.centre, guess.spread, _PROBING_NODES)
            shares = shares_of(integrand(probe.nodes) + probe.log_weight)[0]
            _learn(guess, guess.centre, guess.spread, shares, level)
        memory.locating = False
    if level == ROUGH_LEVEL:
        guess.count = most if guess.failures > 2 else min(guess.count or most, most)
    guess.abandoned |= not 0 < guess.count <= most
    if guess.abandoned:
        return None
    rule = _rule_at(guess.centre, guess.spread, guess.count)
    rule.verify = partial(_verify, guess, guess.centre, guess.spread, level)
    return rule
