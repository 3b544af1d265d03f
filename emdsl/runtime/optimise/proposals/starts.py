"""Starting points: M-steps from invented posteriors of the finite latents, and random draws for the rest."""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import copy
from dataclasses import replace

import numpy as np

from emdsl.runtime.base.spec import Array, Latent
from emdsl.runtime.dataset.dataset import block_profile
from emdsl.runtime.objective.engine import Engine
from emdsl.runtime.objective.function import Objective
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.left_to_right import (
    in_order_of_time,
    left_to_right_orders,
    progress_in_sequence,
    stretches_in_turn,
)
from emdsl.runtime.optimise.proposals.links import linked_profile, linked_shares, mixed_memberships, shares_by_group
from emdsl.runtime.optimise.proposals.magnitudes import RoughPoint, neutral_point
from emdsl.runtime.optimise.proposals.partitions import (
    against_background,
    running_mean,
    seeded_partition,
    tightest_partition,
)
from emdsl.runtime.optimise.proposals.scans import Scans
from emdsl.runtime.optimise.settings import TUNING

Inventor = Callable[[int], Callable[[str, tuple[int, ...]], Array | None]]  # by block, latent and shape


class Starts:
    """Numbered starts on one objective. Elements held in its space, given ones included, are the same in all."""

    def __init__(self, objective: Objective, seed: int, given: bool) -> None:
        self.objective, self.seed, self.given = replace(objective, hard=False), seed, given
        spec, data = objective.engine.spec, objective.engine.dataset
        self._observed = {column.name for column in spec.columns if column.observed}
        self.finite = {latent.name: latent for latent in spec.latents if latent.labels is not None}
        self.finite = {name: each for name, each in self.finite.items() if name not in self._observed or data.has_gaps}
        continuous = objective.has_continuous_latents
        numeric = any(parameter.update != "closed" for parameter in spec.parameters)
        self.scans = Scans(self.objective, neutral_point(objective.space))
        self.rugged = bool(self.finite or self.scans.elements)  # many optima are to be expected
        # Where the posterior is all that an M-step depends on, the point that it starts from hardly matters.
        self.direct = bool(self.finite) and not (continuous or numeric or data.has_gaps or given)
        self.m_steps = 4 if numeric or continuous else 2
        self.rough = RoughPoint(self.scans.objective)
        self.orders = left_to_right_orders(objective.space)
        self.rng = np.random.default_rng([seed, 4])  # of moves
        self._profiles: dict[str, tuple[Array, Array]] = {}
        if not self.direct:
            self.look_around()

    def use(self, engine: Engine) -> None:
        self.objective, self._profiles = replace(self.objective, engine=engine), {}

    def on(self, engine: Engine) -> Starts:
        """For moves on other data."""
        other = copy(self)
        other.use(engine)
        other.scans = Scans(other.objective, neutral_point(other.objective.space))
        return other

    def look_around(self) -> None:
        self.direct, self.m_steps = False, max(self.m_steps, 2)
        self.rough.search()
        if not self.objective.engine.spec.unimodal:
            self.rough.measure_spread(np.random.default_rng([self.seed, 1]))

    def make(self, number: int, soften: bool = False, background: bool = False) -> Array:
        """`soften` is for hard assignments, which hardly leave their start: half then climb the likelihood first.

        `background` is for starts that keep collapsing, as they do where each partition sets an outlier apart.
        """
        if self.objective.engine.spec.unimodal and not number:
            return self.rough.x
        # Draws come in opposite pairs, so that both sides of a stationary point are tried.
        rng = np.random.default_rng([self.seed, 2, number // 2])
        x = self.rough.draw(rng, (0.5, 1.0, 2.0)[number // 2 % 3] * (-1) ** number)
        if self.scans.elements:
            x = self.scans.start(x, number % 2 == 0, np.random.default_rng([self.seed, 5, number]))
        if self.finite and not (self.given and number % 2 == 0):
            x = self._from_invented(x, self._inventor(number, background))
        soften &= number % 2 == 0 and not (self.given or self.objective.has_continuous_latents)
        if soften and (point := self.objective.at(x)).valid:
            climb = Climb(self.objective, point, True)
            climb.advance(0.1, TUNING.scout_iterations[0])
            return climb.point.x
        return x

    def plate_of(self, latent: Latent) -> str | None:
        """Under a factorised q, the one dimension of a latent that lies on no plate serves as well."""
        spec = self.objective.engine.spec
        linked = latent.loops[0] if spec.factorised and len(latent.loops) == 1 and not latent.chain else None
        return next((plate for plate in spec.plates if plate in latent.loops), linked)

    def size(self, plate: str) -> int:
        dataset = self.objective.engine.dataset
        return dataset.whole.size[plate] if plate in dataset.whole.size else dataset.givens.size[plate]

    def _cells(self, latent: Latent) -> Array | None:
        """Of a latent for each cell of a table of numbers: those numbers."""
        spec, whole = self.objective.engine.spec, self.objective.engine.dataset.whole
        tables = [c for c in spec.columns if c.observed and c.dims == latent.loops and c.name in whole.data]
        usable = len(latent.loops) == 2 and len(tables) == 1 and tables[0].support not in ("binary", "label")
        return whole.data[tables[0].name] if usable else None

    def movable_latents(self) -> list[Latent]:
        """The finite latents whose elements have a profile."""
        size = self.objective.space.givens.size
        return [
            latent
            for latent in self.finite.values()
            if (plate := self.plate_of(latent)) and latent.name not in self._observed and not latent.shape
            if size.get(str(latent.labels), 2) > 1
            if all(size.get(dim) == 1 for dim in latent.loops if dim != plate) or self._cells(latent) is not None
        ]

    def profile(self, latent: Latent) -> tuple[Array, Array]:
        """The latent's elements as standardised points, and their weights."""
        if latent.name not in self._profiles:
            spec, whole = self.objective.engine.spec, self.objective.engine.dataset.whole
            plate, cells = str(self.plate_of(latent)), self._cells(latent)
            weight = whole.weight if plate == spec.plates[0] else np.ones(self.size(plate))
            if plate not in spec.plates:
                self._profiles[latent.name] = linked_profile(self.objective.engine.dataset, plate), weight
            elif cells is None:
                self._profiles[latent.name] = block_profile(spec, whole, plate), weight
            else:
                line = (cells - cells.mean()).reshape(1, -1)
                self._profiles[latent.name] = line / (line.std() or 1.0), np.tile(weight, len(cells))
        return self._profiles[latent.name]

    def in_order(self, latent: Latent, posterior: Array) -> Array:
        order, first = self.orders.get(latent.name), self.objective.engine.dataset.whole.first
        if order is None or first is None or posterior.shape != (len(order), len(first)):
            return posterior
        return in_order_of_time(posterior, progress_in_sequence(first), order)

    def from_posterior(self, x: Array, latent: Latent, posterior: Array) -> Array:
        """M-steps from `x`, with this posterior [state, element] for one latent."""
        posterior = posterior + TUNING.leak / posterior.shape[1]

        def invented(block: int, name: str, shape: tuple[int, ...]) -> Array | None:
            own = name == latent.name and shape[0] == len(posterior)
            return self._of_block(latent, posterior, block, shape) if own else None

        return self._from_invented(x, lambda block: lambda name, shape: invented(block, name, shape))

    def _of_block(self, latent: Latent, posterior: Array, block: int, shape: tuple[int, ...]) -> Array | None:
        """A block's part of a posterior; None if the block has more elements than that."""
        engine, plate = self.objective.engine, str(self.plate_of(latent))
        part = posterior.reshape(len(posterior), -1, self.size(plate))
        part = part[..., engine.raw[block].origin.get(plate, slice(None))]
        return part.reshape(shape).copy() if part.size == math.prod(shape) else None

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
        if objective.numeric:
            return objective.em_step(point).x
        x = objective.m_step(point)
        if self.direct and len(self.finite) == 1 and self.m_steps > 1 and (abs(x - point.x) <= 1e-9 * abs(x)).all():
            self.m_steps = 1  # one M-step has been seen to reach the maximum of Q
        return x

    def _inventor(self, number: int, background: bool) -> Inventor:
        """One posterior for each latent over all the data, of which each block takes its part."""
        engine, made = self.objective.engine, dict[tuple[str, int], Array]()
        memberships = mixed_memberships(engine.spec)

        def invented(block: int, name: str, shape: tuple[int, ...]) -> Array | None:
            if memberships and number % 2 == 0:  # the finite latents follow from these
                own = np.random.default_rng([self.seed, 3, number])
                return linked_shares(engine.dataset, memberships[name], shape[0], own) if name in memberships else None
            if name not in self.finite:
                return None
            latent, plate = self.finite[name], self.plate_of(self.finite[name])
            rng = np.random.default_rng([self.seed, 3, number, list(self.finite).index(name)])
            if plate is None or len(shape) < 2 or engine.raw[block].size.get(plate, self.size(plate)) != shape[-1]:
                return rng.exponential(size=shape) ** 2
            if len(order := self.orders.get(name, ())) == shape[0] and not engine.spec.sequence:  # steps are columns
                turns = stretches_in_turn((np.arange(shape[1]) + 0.5) / shape[1], len(order), rng, even=number == 0)
                return np.expand_dims(turns[np.argsort(order)], tuple(range(2, len(shape)))) * np.ones(shape)
            if (name, shape[0]) not in made:
                if background:
                    posterior = against_background(*self.profile(latent), shape[0], rng)
                else:
                    posterior = self._posterior(latent, plate, shape[0], number, rng)
                made[name, shape[0]] = self.in_order(latent, posterior)
            if (part := self._of_block(latent, made[name, shape[0]], block, shape)) is not None:
                return part
            part = made[name, shape[0]][:, engine.raw[block].origin.get(plate, slice(None))]
            return (np.expand_dims(part, tuple(range(1, len(shape) - 1))) + 0.1) * rng.exponential(size=shape)

        return lambda block: lambda name, shape: invented(block, name, shape)

    def _posterior(self, latent: Latent, plate: str, states: int, number: int, rng: np.random.Generator) -> Array:
        spec, kind = self.objective.engine.spec, number % 4
        first = self.objective.engine.dataset.whole.first
        in_turn = latent.name in self.orders and self._cells(latent) is None
        if in_turn and first is not None and kind % 2:
            return stretches_in_turn(progress_in_sequence(first), states, rng, even=number == 1)
        if kind == 1:
            return self._random_posterior(latent, plate, states, rng)
        on_rows = plate == spec.plates[0] and not latent.chain and kind != 3
        if on_rows and (shares := shares_by_group(self.objective.engine.dataset, states, rng)) is not None:
            return shares
        profile, weight = self.profile(latent)
        if number and len(profile) > 1 and kind != 2:  # a random emphasis lets weaker structure show
            profile = profile * rng.exponential(size=(len(profile), 1))
        if in_turn and first is not None:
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
        size, inputs = self.size(plate), [c for c in spec.columns if c.name in whole.data and not c.observed]
        groupings = [whole.data[c.name] for c in inputs if c.labels and c.dims == (plate,)]
        if latent.chain:
            groupings.append(np.arange(size) // rng.integers(2, 20))
        posterior = rng.exponential(size=(states, size)) ** 2
        if groupings:
            group = groupings[rng.integers(len(groupings))]
            posterior = posterior**0.25 * (rng.exponential(size=(states, group.max() + 1)) ** 2)[:, group]
        return posterior / posterior.sum(0) + TUNING.leak
