"""Starts that are one move from a fit: those that its misfit suggests, and random ones."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np

from emdsl.runtime.base.spec import Array, Latent
from emdsl.runtime.objective.engine import Engine
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.degeneracy import fewest_rows
from emdsl.runtime.optimise.poles import lifted_off_poles
from emdsl.runtime.optimise.proposals.misfit import Proposal, clumps, runs, worst_predicted
from emdsl.runtime.optimise.proposals.relocation import Relocation
from emdsl.runtime.optimise.proposals.starts import Starts
from emdsl.runtime.optimise.settings import TUNING

_MOST_BIRTHS = 4
_MOST_LINES = 6  # of a profile, in which runs are looked for
_MOST_EDGE_TRIALS = 8


class Moves:
    def __init__(self, starts: Starts, general: Engine, leader: Climb) -> None:
        """`general` holds the data of `starts` in the general form."""
        self.starts, self.general = starts, general
        self.x, self.value, self.merit = leader.point.x, leader.value, leader.merit
        self._collapsed = leader.poles & leader.objective.space.positive
        self.objective, self.rng = starts.objective, starts.rng
        # More data may show a peak or a frequency, or a better use for a state that the directed moves find spare.
        self._positions = any(starts.scans.is_position(slot) for slot, _ in starts.scans.elements)
        self.wants_more_data = self._positions
        same = general.dataset is starts.objective.engine.dataset
        self.latents = [latent for latent in starts.movable_latents() if same]

    @cached_property
    def _posterior(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """The probabilities of each latent [state, element], and by plate the log-likelihood of each element."""
        spec, engine, whole = self.general.spec, self.general, self.general.dataset.whole
        p = self.objective.space.values(self.x)
        parts = engine.posteriors(p, lambda *state: (spec.marginals(*state), spec.unit_loglik(*state)))
        self.objective.meter.work += 10 * self.objective.cost  # about what finding moves takes
        r, loglik = dict[str, Array](), {plate: np.zeros(size) for plate, size in whole.size.items()}
        for (marginals, terms), block in zip(parts, engine.raw):
            for latent in self.latents:
                own, part = str(self.starts.plate_of(latent)), marginals[latent.name]
                r.setdefault(latent.name, np.zeros((*part.shape[:-1], self.starts.size(own))))
                r[latent.name][..., block.origin.get(own, slice(None))] = part
            for plate, term in terms:
                if plate is not None and plate in loglik:
                    loglik[plate][block.origin[plate]] += term
        return {name: each.reshape(len(each), -1) for name, each in r.items()}, loglik

    @cached_property
    def _relocations(self) -> dict[str, Relocation]:
        found = {}
        for latent in self.latents:
            r, dim = self._posterior[0][latent.name], str(latent.labels)
            fewest = fewest_rows(self.objective.space, self.x, dim) if dim in self.objective.space.givens.size else 0.0
            found[latent.name] = Relocation(r, *self.starts.profile(latent), fewest, latent.chain, self.rng)
        return found

    def directed(self, frugal: bool = False, crowded: bool = False) -> Iterator[Array]:
        """In a `crowded` model, with thousands of probabilities, lifting those of 0 is the likeliest move to gain."""
        lifted = self._smoothed(np.ones(len(self.x)))
        if crowded and not frugal:
            yield from lifted
        if self._collapsed.any():  # a maximum inside is reached from above, since from below the pole draws a climb
            yield lifted_off_poles(self.objective, self.x, self._collapsed, -TUNING.weakly_held)
        for latent in self.latents:
            yield from (self.starts.from_posterior(self.x, latent, r) for r in self._posteriors(latent))
        if self._positions and self.general.spec.plates:
            rows = self.general.dataset
            loglik = self._posterior[1][rows.spec.plates[0]] / rows.whole.weight
            yield from self.starts.scans.suggested(self.x, rows, loglik, self.rng)
        yield from self.starts.scans.through_infinity(self.x, self.starts.rough.x, self.rng)
        if not frugal:
            yield from self.starts.scans.other_peaks(self.x, self.rng)
            yield from self._from_edges()
            yield from lifted

    def random(self, or_jitter: bool) -> Array | None:
        kinds = [*self.latents, *([None] if self.starts.scans.elements else [])]
        if not kinds:
            return self.starts.rough.draw(self.rng, 0.5, self.x) if or_jitter else None
        if (latent := kinds[self.rng.integers(len(kinds))]) is None:
            return self.starts.scans.random_move(self.x, self.rng)
        for x in self._smoothed(self.rng.exponential(size=len(self.x))) if self.rng.random() < 0.25 else ():
            return x
        r = self.starts.in_order(latent, self._relocations[latent.name].random_split() + 1e-12)
        return self.starts.from_posterior(self.x, latent, r)

    def _posteriors(self, latent: Latent) -> Iterator[Array]:
        relocation, starts = self._relocations[latent.name], self.starts
        for r in relocation.promising_splits():
            yield starts.in_order(latent, r + 1e-12)
        for pair in map(list, pairwise(starts.orders.get(latent.name, ()))):
            swapped = relocation.r.copy()  # in a left-to-right chain, neighbours may have each other's places
            swapped[pair] = swapped[pair[::-1]]
            yield swapped
        worth, freed = min((self._worth(latent, state), state) for state in relocation.least_needed())
        spare = worth < TUNING.spare_state + self.objective.space.free.sum() / len(relocation.r)
        self.wants_more_data |= bool(spare)
        chosen: list[Array] = []
        for gain, members in sorted(self._misfits(latent, bool(spare)), key=lambda proposal: -proposal[0]):
            if gain < max(TUNING.significant / (1 + spare), worth / 4) or len(chosen) == _MOST_BIRTHS:
                break
            # The same set at another bandwidth is worth one more trial at most.
            if sum(members @ other > 0.5 * np.linalg.norm(members) * np.linalg.norm(other) for other in chosen) < 1:
                chosen.append(members)
                r = relocation.without(freed) * (1 - members)
                r[freed] = members
                yield starts.in_order(latent, r + 1e-12)

    def _worth(self, latent: Latent, state: int) -> float:
        """What the objective loses without a state, once the others have had a step to make up for it."""
        point = self.objective.at(
            self.starts.from_posterior(self.x, latent, self._relocations[latent.name].without(state))
        )
        return self.value - self.objective.em_step(point).value if point.valid else np.inf

    def _misfits(self, latent: Latent, thorough: bool) -> Iterator[Proposal]:
        r, (profile, weight) = self._relocations[latent.name].r, self.starts.profile(latent)
        plate, whole = str(self.starts.plate_of(latent)), self.general.dataset.whole
        groups = self._relocations[latent.name].groups()
        for membership in [*groups, *(r if len(groups) < len(r) <= 2 * _MOST_BIRTHS and thorough else ())]:
            centres = min(TUNING.clump_centres[thorough], max(4000 // len(r), TUNING.clump_centres[0]))
            yield from clumps(profile, membership, weight, centres, self.rng)
        loglik = self._posterior[1].get(plate, np.zeros(0)) / (
            whole.weight if plate == self.general.spec.plates[0] else 1.0
        )
        lines = profile[:_MOST_LINES]
        if len(loglik) == len(weight) and np.isfinite(loglik).all() and loglik.any():
            yield from worst_predicted(loglik, weight)
            lines = np.vstack([lines, loglik])
        if latent.chain:
            yield from runs(lines, r)

    def _smoothed(self, counts: Array) -> Iterator[Array]:
        """Probabilities of 0 hold each other in place, so that none gains alone. All are lifted at once."""
        space = self.objective.space
        shares = space.mask("simplex", "unit")
        if self.latents and (shares & (self.x * self.objective.n < 0.1)).sum() > 1:
            sizes = space.join({name: s.shape[-1] if s.domain == "simplex" else 4 for name, s in space.slots.items()})
            floor = np.minimum(counts / sizes / 4, 0.5)
            yield space.settle(np.where(shares, np.clip(self.x, floor, 1 - floor), self.x))

    def _from_edges(self) -> Iterator[Array]:
        """A variance that the data hold only weakly may have a higher peak at 0, and a shape one at infinity."""
        objective, space = self.objective, self.objective.space
        shapes = space.join({name: slot.parameter.update != "closed" for name, slot in space.slots.items()}) > 0
        scales = space.mask("positive") & ~self.starts.scans.mask & (shapes | objective.has_continuous_latents)
        affordable = int(TUNING.search_work / TUNING.scout_iterations[0] / objective.cost)
        for at in self.rng.permutation(np.flatnonzero(scales))[: min(_MOST_EDGE_TRIALS, affordable)]:
            half, tiny, huge = (np.where(np.arange(space.size) == at, f * self.x, self.x) for f in (0.5, 1e-2, 1e4))
            loss = self.value - objective.value(half)
            if TUNING.harmless < loss < TUNING.weakly_held:
                yield from (tiny, huge) if shapes[at] else (tiny,)
            elif shapes[at] and loss > TUNING.harmless and objective.value(huge) > self.value - TUNING.weakly_held:
                yield huge

    def sign_changes(self, doubtful: bool) -> Iterator[Array]:
        """A factor of a product cannot change its sign by small steps, if a held element tells the signs apart.

        With the wrong sign the free elements grow until they swamp the held ones. So those that have are brought back
        to their size, and the others are tried only if the fit is `doubtful`.
        """
        space = self.objective.space
        for slot in space.slots.values():
            if slot.domain == "real" and slot.free.any() and slot.of(self.x)[~slot.free].any():
                chosen, sizes = space.join({slot.name: slot.free}) > 0, abs(slot.of(self.x))
                growth = np.median(sizes[slot.free]) / sizes[~slot.free].max()
                for factor in (-1 / growth, 1 / growth) if growth > TUNING.swamping else (-1,) * doubtful:
                    others = self.objective.holding(chosen, x := np.where(chosen, factor * self.x, self.x))
                    if (point := others.at(x)).valid:
                        yield others.em_step(point).x
