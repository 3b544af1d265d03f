"""Starting points: M-steps from invented posteriors of the finite latents, and random draws for the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from itertools import pairwise

import numpy as np

from emdsl.runtime.base.spec import Array, Latent
from emdsl.runtime.dataset.dataset import block_profile
from emdsl.runtime.objective.engine import Engine
from emdsl.runtime.objective.function import Objective
from emdsl.runtime.optimise.left_to_right import (
    in_order_of_time,
    left_to_right_orders,
    progress_in_sequence,
    stretches_in_turn,
)
from emdsl.runtime.optimise.magnitudes import RoughPoint
from emdsl.runtime.optimise.partitions import PARTITION_LEAK, running_mean, seeded_partition, tightest_partition
from emdsl.runtime.optimise.relocation import Relocation

Inventor = Callable[[int], Callable[[str, tuple[int, ...]], Array | None]]  # by block, latent and shape

_INPUT_TRIALS = 48
_INPUT_STARTS = 4


class Starts:
    """Numbered starts on one objective. Elements held in its space, given ones included, are the same in all."""

    def __init__(self, objective: Objective, seed: int, given: bool) -> None:
        self.objective, self.seed, self.given = replace(objective, hard=False), seed, given
        spec, data = objective.engine.spec, objective.engine.dataset
        self.finite = {latent.name: latent for latent in spec.latents if latent.labels is not None}
        observed = {column.name for column in spec.columns if column.observed}
        self.finite = {name: latent for name, latent in self.finite.items() if name not in observed or data.has_gaps}
        continuous = objective.has_continuous_latents
        numeric = any(parameter.update != "closed" for parameter in spec.parameters)
        # Where the posterior is all that an M-step depends on, the point that it starts from hardly matters.
        self.direct = bool(self.finite) and not (continuous or numeric or data.has_gaps or given)
        self.m_steps = 4 if numeric or continuous else 2
        self.rough = RoughPoint(self.objective)
        self._orders = left_to_right_orders(objective.space)
        self.swaps = sum(len(order) - 1 for order in self._orders.values())  # among the `relocations`
        self._relocating = np.random.default_rng([seed, 4])
        self._profiles: dict[str, Array] = {}
        if not self.direct:
            self.look_around()

    def on(self, engine: Engine) -> Starts:
        """For `relocations` on other data."""
        other = copy(self)
        other.objective, other._profiles = replace(self.objective, engine=engine), {}
        return other

    def look_around(self) -> None:
        self.direct = False
        self.rough.search()
        self.rough.measure_spread(np.random.default_rng([self.seed, 1]))

    def make(self, number: int) -> Array:
        # Draws come in opposite pairs, so that both sides of a stationary point are tried.
        rng = np.random.default_rng([self.seed, 2, number // 2])
        x = self.rough.draw(rng, (0.5, 1.0, 2.0)[number // 2 % 3] * (-1) ** number)
        if not self.finite or self.given and number % 2 == 0:
            return x
        return self._from_invented(x, self._inventor(number, {}))

    def among_inputs(self) -> list[Array]:
        """The best few of some starts at which a parameter has a value of an input, as a knot or a threshold must."""
        objective, rough, rng = self.objective, self.rough, np.random.default_rng([self.seed, 5])
        spec, data = objective.engine.spec, objective.engine.dataset.whole.data
        inputs = [c for c in spec.columns if not (c.observed or c.only_bound or c.labels) and c.name in data]
        scalars = [c.name for c in inputs if len(c.dims) == 1 and c.support != "binary"]
        lines = [data[name] for name in scalars if not self._has_only_slopes(name)]
        slots = [s for s in rough.reals + rough.scales if s.parameter.update != "closed" and s.domain != "covariance"]
        if not lines or not slots or self.direct:
            return []
        points = []
        for number in range(_INPUT_TRIALS):
            x, line, place = rough.draw(rng, 0.5), lines[rng.integers(len(lines))], slots[number % len(slots)]
            place.of(x)[...] = rng.choice(line, place.shape)
            if widths := [slot for slot in slots if slot.domain == "positive" and slot is not place]:
                width = widths[rng.integers(len(widths))]
                width.of(x)[...] = line.std() * rng.choice([0.1, 0.3]) if rng.random() < 0.7 else width.of(x)
            point = objective.at(objective.space.settle(x))
            if point.value > rough.height - 2 * rough.units:
                points.append(objective.em_step(point))
        return [point.x for point in sorted(points, key=lambda point: -point.value)[:_INPUT_STARTS]]

    def _has_only_slopes(self, name: str) -> bool:
        """Then, with the slopes at 0, no parameter has to follow a shift of the input, as a knot would."""
        space, gains = self.objective.space, self.objective.engine.spec.movable.get(name)
        level = space.values(np.where(space.mask("real"), 0.0, self.rough.x))
        return gains is not None and not any(gain.any() for gain in gains(level, space.givens, np.ones(())).values())

    def movable_latent(self) -> Latent | None:
        """The model's one finite latent, if it has enough interchangeable states for `relocations`."""
        spec, size = self.objective.engine.spec, self.objective.space.givens.size
        latent = next(iter(self.finite.values())) if len(self.finite) == 1 and not self.given else None
        if latent is None or len(latent.loops) > 1 or size[str(latent.labels)] < 3:
            return None
        exchangeable = any(dim.exchangeable and dim.name == latent.labels for dim in spec.dims)
        return latent if exchangeable or latent.name in self._orders else None

    def relocations(self, x: Array, general: Engine) -> Iterator[Array]:
        """Starts that are one move from `x`."""
        latent = self.movable_latent()
        assert latent is not None
        plate, parts = latent.loops[0], general.posteriors(self.objective.space.values(x), general.spec.marginals)
        r = np.zeros((len(parts[0][latent.name]), general.dataset.whole.size[plate]))
        for part, block in zip(parts, general.raw):
            r[:, block.origin[plate]] = part[latent.name]
        order = self._orders.get(latent.name, ())
        for pair in map(list, pairwise(order)):  # in a left-to-right chain, neighbours may have each other's places
            swapped = r + PARTITION_LEAK**2
            swapped[pair] = swapped[pair[::-1]]
            yield self._from_invented(x, self._inventor(0, {(latent.name, len(r)): swapped}))
        moves = Relocation(r, *self._profile(plate), latent.chain, self._relocating)
        while True:
            posterior = self._in_order(latent, moves.next_posterior())
            yield self._from_invented(x, self._inventor(0, {(latent.name, len(r)): posterior}))

    def _in_order(self, latent: Latent, posterior: Array) -> Array:
        order, first = self._orders.get(latent.name), self.objective.engine.dataset.whole.first
        if order is None or first is None or len(order) != len(posterior):
            return posterior
        return in_order_of_time(posterior, progress_in_sequence(first), order)

    def _profile(self, plate: str) -> tuple[Array, Array]:
        """The plate's elements as standardised points, and their weights."""
        spec, whole = self.objective.engine.spec, self.objective.engine.dataset.whole
        if plate not in self._profiles:
            self._profiles[plate] = block_profile(spec, whole, plate)
        return self._profiles[plate], whole.weight if plate == spec.plates[0] else np.ones(whole.size[plate])

    def _from_invented(self, x: Array, invent: Inventor) -> Array:
        objective = replace(self.objective, invent=invent)
        point = objective.at(x)
        if not point.valid:
            return x
        for _ in range(self.m_steps - 1):
            reached = objective.em_step(point)
            if not reached.valid:
                return reached.x
            point = reached
        return objective.em_step(point).x if objective.numeric else objective.m_step(point)

    def _inventor(self, number: int, made: dict[tuple[str, int], Array]) -> Inventor:
        """One posterior for each latent over all the data, of which each block takes its part."""
        engine = self.objective.engine

        def invented(block: int, name: str, shape: tuple[int, ...]) -> Array | None:
            if name not in self.finite:
                return None
            latent = self.finite[name]
            rng = np.random.default_rng([self.seed, 3, number, list(self.finite).index(name)])
            plate = next((plate for plate in engine.spec.plates if plate in latent.loops), None)
            if plate is None or len(shape) < 2 or engine.raw[block].size[plate] != shape[-1]:
                return rng.exponential(size=shape) ** 2
            if len(order := self._orders.get(name, ())) == shape[0] and not engine.spec.sequence:  # steps are columns
                turns = stretches_in_turn((np.arange(shape[1]) + 0.5) / shape[1], len(order), rng, even=number == 0)
                return np.expand_dims(turns[np.argsort(order)], tuple(range(2, len(shape)))) * np.ones(shape)
            if (name, shape[0]) not in made:
                made[name, shape[0]] = self._in_order(latent, self._posterior(latent, plate, shape[0], number, rng))
            part = made[name, shape[0]][:, engine.raw[block].origin[plate]]
            if len(shape) == 2:
                return part.copy()
            return (np.expand_dims(part, tuple(range(1, len(shape) - 1))) + 0.1) * rng.exponential(size=shape)

        return lambda block: lambda name, shape: invented(block, name, shape)

    def _posterior(self, latent: Latent, plate: str, states: int, number: int, rng: np.random.Generator) -> Array:
        spec, kind = self.objective.engine.spec, number % 4
        first = self.objective.engine.dataset.whole.first
        if latent.name in self._orders and first is not None and kind % 2:
            return stretches_in_turn(progress_in_sequence(first), states, rng, even=number == 1)
        if kind == 1:
            return self._random_posterior(latent, plate, states, rng)
        profile, weight = self._profile(plate)
        if number and len(profile) > 1 and kind != 2:  # a random emphasis lets weaker structure show
            profile = profile * rng.exponential(size=(len(profile), 1))
        if latent.name in self._orders and first is not None:
            lasting = len(first) / np.count_nonzero(first) / states
            profile = running_mean(profile, max(int(lasting / rng.uniform(5, 30)), 1))
            profile = np.vstack([profile, progress_in_sequence(first) * profile.std() * rng.uniform(1, 6)])
        elif latent.chain and spec.sequence and number and rng.random() < 0.5:
            profile = running_mean(profile, int(rng.integers(2, 12)))
        if number == 0 and self.objective.cost > 2:
            partition = tightest_partition(profile, weight, states, rng)
        else:
            partition = seeded_partition(profile, weight, states, rng, careful=kind != 3)
        blur = 0.2 if kind == 3 or not partition.max(1).min() > 1 else 0.01 * (number > 0)
        return partition + blur / states * rng.exponential(size=partition.shape)

    def _random_posterior(self, latent: Latent, plate: str, states: int, rng: np.random.Generator) -> Array:
        """Independent draws average out over many elements, so those with one label, or close in time, share theirs."""
        spec, whole = self.objective.engine.spec, self.objective.engine.dataset.whole
        size = whole.size[plate]
        groupings = [whole.data[c.name] for c in spec.columns if c.labels and c.dims == (plate,) and not c.observed]
        if latent.chain:
            groupings.append(np.arange(size) // rng.integers(2, 20))
        posterior = rng.exponential(size=(states, size)) ** 2
        if groupings:
            group = groupings[rng.integers(len(groupings))]
            posterior = posterior**0.25 * (rng.exponential(size=(states, group.max() + 1)) ** 2)[:, group]
        return posterior / posterior.sum(0) + PARTITION_LEAK
