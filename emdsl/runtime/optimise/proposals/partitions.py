"""Partitions of elements by their profiles [feature, element], from which posteriors are invented."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.optimise.settings import TUNING

_MOST_PARTITION_ROUNDS = 15
_PARTITION_TRIES = 4
_MOST_PARTITIONED = 4000


def _squared_distances(profile: Array, lengths: Array, centres: Array) -> Array:
    return np.maximum(lengths - 2 * centres.T @ profile + (centres**2).sum(0)[:, None], 0.0)


def nearest_centre(profile: Array, centres: Array) -> Array:
    """The partition [centre, element] by distance."""
    nearest = ((centres**2).sum(0) / 2 - profile.T @ centres).argmin(1)
    return (nearest == np.arange(centres.shape[1])[:, None]) + TUNING.leak / centres.shape[1]


def seeded_partition(profile: Array, weight: Array, states: int, rng: np.random.Generator, careful: bool) -> Array:
    """Each element's nearest seed. Careful seeds are spread out greedily, and then refined as in k-means."""
    if len(weight) > (enough := _MOST_PARTITIONED * max(states // 10, 2)):
        some = rng.permutation(len(weight))[:enough]
        return nearest_centre(profile, _partition_centres(profile[:, some], weight[some], states, rng, careful)[1])
    lengths = (profile**2).sum(0)
    seeds: list[int] = []
    nearest = np.ones(len(weight))
    for number in range(states):
        reach = np.cumsum(weight * (nearest if careful else nearest > 1e-12) + 1e-300)
        picks = np.searchsorted(reach[:-1], rng.random(4 if careful and number else 1) * reach[-1])
        distances = _squared_distances(profile, lengths, profile[:, picks])
        distances = np.minimum(distances, nearest) if number else distances
        best = (distances @ weight).argmin()
        seeds.append(picks[best])
        nearest = distances[best]
    centres = profile[:, seeds]
    # In many dimensions a single element is a poor centre, and it takes more rounds to forget it.
    members = nearest_centre(profile, centres)
    for _ in range(min(4 + len(profile) // 3, _MOST_PARTITION_ROUNDS) if careful else 0):
        mass = (members > 1) * weight
        totals = mass.sum(1)
        before, centres = centres, np.where(totals > 0, profile @ mass.T / totals, centres)
        if (before == centres).all():
            break
        members = nearest_centre(profile, centres)
    return members


def _partition_centres(
    profile: Array, weight: Array, states: int, rng: np.random.Generator, careful: bool
) -> tuple[float, Array]:
    """The scatter that a partition explains, and its centres."""
    mass = seeded_partition(profile, weight, states, rng, careful) * weight
    centres = profile @ mass.T / mass.sum(1)
    return float((centres**2).sum(0) @ mass.sum(1)), centres


def tightest_partition(profile: Array, weight: Array, states: int, rng: np.random.Generator) -> Array:
    """The best of a few careful partitions. It is far cheaper than a bad start."""
    some = rng.permutation(len(weight))[:_MOST_PARTITIONED]
    tries = [_partition_centres(profile[:, some], weight[some], states, rng, True) for _ in range(_PARTITION_TRIES)]
    return nearest_centre(profile, max(tries, key=lambda each: each[0])[1])


def against_background(profile: Array, weight: Array, states: int, rng: np.random.Generator) -> Array:
    """Each state but one takes the neighbours of a random element. That one keeps the rest, and so any outlier."""
    state = np.zeros(len(weight), np.intp)
    for number in range(1, states):
        rest = np.flatnonzero(state == 0)
        order = rest[np.argsort(((profile[:, rest] - profile[:, [rng.choice(rest)]]) ** 2).sum(0))]
        reach = np.cumsum(weight[order])
        state[order[reach < reach[-1] * rng.uniform(0.3, 1) / (states - number + 1)]] = number
    return (state == rng.permutation(states)[:, None]) + TUNING.leak / len(weight)


def running_mean(profile: Array, window: int) -> Array:
    sums = np.cumsum(np.pad(profile, ((0, 0), (window // 2 + 1, (window - 1) // 2))), axis=1)
    return (sums[:, window:] - sums[:, :-window]) / window
