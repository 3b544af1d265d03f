"""Split and merge (Ueda et al., 2000): a state that is hardly needed is freed, and put to use elsewhere.

With many states, a fresh start seldom gets them all right, while a good fit is often one move from a better one.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.optimise.proposals.partitions import nearest_centre, running_mean, seeded_partition
from emdsl.runtime.optimise.settings import TUNING

_LEAST_MEMBERSHIP = 0.05
_MOST_HALVED = 2000
_SPREAD_LEFT_IN_A_NORMAL = 1 - 2 / np.pi  # of its variance, within its halves
_LONGEST_WINDOW = 12


def _weighted_choice(weights: Array, rng: np.random.Generator) -> int:
    reach = np.cumsum(np.nan_to_num(weights))
    return int(np.searchsorted(reach[:-1], rng.random() * reach[-1]))


def _gain_of_halves(profile: Array, masses: Array) -> tuple[float, Array]:
    """About how much more each element gains from two halves than in a normal group, and their centres."""
    totals = masses.sum(1)
    centres = profile @ masses.T / totals
    along = (centres[:, 0] - centres[:, 1]) @ profile
    means, shares = masses @ along / totals, totals / totals.sum()
    within = np.vdot(masses, (along - means[:, None]) ** 2) / totals.sum()
    left = within / (within + shares.prod() * (means[0] - means[1]) ** 2) / _SPREAD_LEFT_IN_A_NORMAL
    gain = np.log(2) + shares @ np.log(shares) - np.log(left) / 2
    return (float(gain) if np.isfinite(gain) else -np.inf), centres


class Relocation:
    """`r` is the posterior [state, element]. A state with under `fewest` elements is worth nothing.

    With `in_time`, the elements are the steps of a chain.
    """

    def __init__(
        self, r: Array, profile: Array, weight: Array, fewest: Array | float, in_time: bool, rng: np.random.Generator
    ) -> None:
        self.r, self.profile, self.weight, self.in_time, self.rng = r, profile, weight, in_time, rng
        mass = r * weight
        self.totals = mass.sum(1) + 1e-9
        self.overlap = (mass @ r.T + 1e-6) / self.totals[:, None] * (1 - np.eye(len(r)))
        self.heirs = self.overlap.argmax(1)
        # Two estimates of what each state is worth: if it is dropped, and if it is merged with its heir.
        self.losses = (-np.log(np.maximum(1 - r, 1e-8)) - r) @ weight * (self.totals >= fewest)
        self.merge_costs = np.array([self._merge_cost(state) for state in range(len(r))])
        self.splits = [self._split(row, profile) for row in r]
        self._made = 0

    def _members(self, membership: Array) -> Array:
        return self.rng.permutation(np.flatnonzero(membership > _LEAST_MEMBERSHIP))[:_MOST_HALVED]

    def _merge_cost(self, state: int) -> float:
        pair = self.r[[state, self.heirs[state]]]
        members = self._members(union := pair.sum(0))
        halves = (pair[:, members].argmax(0) == np.arange(2)[:, None]) * (union * self.weight)[members]
        gain, _ = _gain_of_halves(self.profile[:, members], halves)
        return min(max(gain * float(union @ self.weight), 0.0), self.losses[state])

    def _split(self, membership: Array, profile: Array) -> tuple[float, Array]:
        """The gain, and the centres of the halves."""
        members = self._members(membership)
        if len(members) < 2:
            return -np.inf, np.zeros((len(profile), 2))
        points, mass = profile[:, members], (membership * self.weight)[members]
        tries = (_gain_of_halves(points, seeded_partition(points, mass, 2, self.rng, True) * mass) for _ in range(2))
        gain, centres = max(tries, key=lambda each: each[0])
        return gain * float(membership @ self.weight), centres

    def least_needed(self) -> list[int]:
        """A few states, one of which is likely to be the cheapest to do without."""
        states = [*np.argsort(self.losses)[:1], *np.lexsort((self.losses, self.merge_costs))[:3]]
        return list({frozenset((state, self.heirs[state])): int(state) for state in reversed(states)}.values())

    def without(self, *freed: int) -> Array:
        r = self.r.copy()
        for state in freed:
            r[self.heirs[state]] += r[state]
            r[state] = 0.0
        return r

    def groups(self) -> Array:
        """The posterior, with the states united that are no more than parts of one group."""
        owner = np.arange(len(self.r))
        for state in np.flatnonzero(self.merge_costs < TUNING.significant):
            owner[owner == owner[state]] = owner[self.heirs[state]]
        return np.array([self.r[owner == each].sum(0) for each in np.unique(owner)])

    def with_splits(self, pairs: list[tuple[int, int]]) -> Array:
        """For each pair, the first state is freed, and takes half of the second."""
        r = self.without(*(freed for freed, _ in pairs))
        for freed, wide in pairs:
            r[[freed, wide]] = r[wide] * nearest_centre(self.profile, self.splits[wide][1])
        return r

    def promising_splits(self) -> Iterator[Array]:
        """All the disjoint moves that promise a gain at once, then the better half of them, and so on."""
        cheapest, pairs, used = list(np.lexsort((self.losses, self.merge_costs))), [], set[int]()
        for wide in np.argsort([-gain for gain, _ in self.splits]):
            freed = next((s for s in cheapest if not {s, self.heirs[s]} & (used | {wide})), None)
            if freed is None or self.splits[wide][0] < TUNING.significant + self.merge_costs[freed] / 2:
                break
            if wide not in used:
                pairs.append((int(freed), int(wide)))
                used |= {freed, self.heirs[freed], wide}
        if pairs:
            yield from (
                self.with_splits(pairs[: len(pairs) >> halvings]) for halvings in range(len(pairs).bit_length())
            )
            yield from (self.with_splits([pair]) for pair in pairs[1:4])

    def random_split(self) -> Array:
        """States of a high rank are the likelier at first; later, any that overlap or are large."""
        r, states, rng = self.r.copy(), len(self.r), self.rng
        if self._made < 4 or self._made % 2:
            rank = np.minimum(divmod(self._made, 2) if self._made < 4 else rng.geometric(0.3, 2) - 1, states - 2)
            freed = int(np.argsort(self.losses)[rank[0]])
            wide = [state for state in np.argsort([-gain for gain, _ in self.splits]) if state != freed][rank[1]]
            heir = int((self.overlap[freed] * (np.arange(states) != wide)).argmax())
        else:
            freed, heir = divmod(_weighted_choice(self.overlap.ravel(), rng), states)
            wide = _weighted_choice(self.totals * (np.arange(states) != freed), rng)
        self._made += 1
        r[heir] += r[freed] * (heir != freed)
        profile = self.profile
        if self.in_time:  # a step alone may say little of its state, but those around it are likely to share that
            leaving = max(1 - float(np.vdot(r[:, 1:], r[:, :-1]) / np.vdot(r, r)), 0.5 / _LONGEST_WINDOW)
            window = max(round(0.5 / leaving), 1)
            profile = running_mean(profile * r[wide], window) / (running_mean(r[wide, None], window) + 1e-6)
        r[[freed, wide]] = r[wide] * nearest_centre(profile, self._split(r[wide], profile)[1])
        return r
