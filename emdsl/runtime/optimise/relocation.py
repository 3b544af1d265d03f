"""Moves from a fit's posterior: a state that is hardly needed is freed, and one that holds two groups is split.

With many states, a fresh start seldom gets them all right, while a good fit is often one move from a better one.
"""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.optimise.partitions import PARTITION_LEAK, nearest_centre, running_mean, seeded_partition

_RANKED_MOVES = ((0, 0), (1, 0), (0, 1), (1, 1))  # places among the states to split, and among those to free
_LEAST_MEMBERSHIP = 0.05
_HALVINGS = 2
_MOST_HALVED = 2000
_SPREAD_LEFT_IN_A_NORMAL = 1 - 2 / np.pi  # of its variance, within its halves
_LONGEST_WINDOW = 12


def _weighted_choice(weights: Array, rng: np.random.Generator) -> int:
    reach = np.cumsum(np.nan_to_num(weights))
    return int(np.searchsorted(reach[:-1], rng.random() * reach[-1]))


def _halved(profile: Array, mass: Array, rng: np.random.Generator) -> tuple[float, Array]:
    """About how much more each element gains from two halves than in a normal group, and their centres."""
    masses = seeded_partition(profile, mass, 2, rng, careful=True) * mass
    totals = masses.sum(1)
    centres = profile @ masses.T / totals
    along = (centres[:, 0] - centres[:, 1]) @ profile
    means, shares = masses @ along / totals, totals / totals.sum()
    within = np.vdot(masses, (along - means[:, None]) ** 2) / totals.sum()
    left = within / (within + shares.prod() * (means[0] - means[1]) ** 2) / _SPREAD_LEFT_IN_A_NORMAL
    gain = np.log(2) + shares @ np.log(shares) - np.log(left) / 2
    return (float(gain) if np.isfinite(gain) else -np.inf), centres


class Relocation:
    """`r` is the posterior [state, element]. With `in_time`, the elements are the steps of a chain."""

    def __init__(self, r: Array, profile: Array, weight: Array, in_time: bool, rng: np.random.Generator) -> None:
        if in_time:  # a step alone may say little of its state, but those around it are likely to share that
            leaving = max(1 - float(np.vdot(r[:, 1:], r[:, :-1]) / np.vdot(r, r)), 0.5 / _LONGEST_WINDOW)
            profile = running_mean(profile, max(round(0.5 / leaving), 1))
        self.r, self.profile, self.weight, self.rng, self.made = r, profile, weight, rng, 0
        mass = r * weight
        self.totals = mass.sum(1) + 1e-9
        self.overlap = (mass @ r.T + 1e-6) / self.totals[:, None] * (1 - np.eye(len(r)))
        self.splits = [max((self._split(row) for _ in range(_HALVINGS)), key=lambda split: split[0]) for row in r]
        self.losses = -np.log(np.maximum(1 - r, 1e-8)) @ weight  # roughly, of doing without each state

    def _split(self, membership: Array) -> tuple[float, Array]:
        members = self.rng.permutation(np.flatnonzero(membership > _LEAST_MEMBERSHIP))[:_MOST_HALVED]
        if len(members) < 2:
            return -np.inf, np.zeros((len(self.profile), 2))
        gain, centres = _halved(self.profile[:, members], membership[members] * self.weight[members], self.rng)
        return gain * float(membership @ self.weight), centres

    def next_posterior(self) -> Array:
        """The most promising moves first, and then moves at random."""
        r, ranked = self.r.copy(), self.made < len(_RANKED_MOVES)
        if ranked:
            to_split, to_free = _RANKED_MOVES[self.made]
            freed = int(np.argsort(self.losses)[to_free])
            wide = [state for state in np.argsort([-gain for gain, _ in self.splits]) if state != freed][to_split]
            shares = self.overlap[freed] * (np.arange(len(r)) != wide)
            heir = int(shares.argmax())
        else:
            freed, heir = divmod(_weighted_choice(self.overlap.ravel(), self.rng), len(r))
            wide = _weighted_choice(self.totals * (np.arange(len(r)) != freed), self.rng)
        self.made += 1
        r[heir] += r[freed]
        _, centres = self.splits[wide] if ranked else self._split(r[wide])
        r[[freed, wide]] = r[wide] * nearest_centre(self.profile, centres)
        return r + PARTITION_LEAK**2
