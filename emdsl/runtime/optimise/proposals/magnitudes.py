"""A rough point, at which every parameter has the right order of magnitude whatever the data's units.

Nothing here knows what a parameter means. The data's means and spreads suggest values, and the objective chooses.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.constraints import Slot, Space
from emdsl.runtime.objective.function import Objective, Point
from emdsl.runtime.objective.glancing import glancing
from emdsl.runtime.optimise.degeneracy import vanished_scales
from emdsl.runtime.optimise.poles import rising_towards_edges
from emdsl.runtime.optimise.proposals.scans import typical_value
from emdsl.runtime.optimise.settings import TUNING
from emdsl.runtime.optimise.walls import inside_walls

_MOST_GUIDING_COLUMNS = 3
_MOST_DECADES = 24
_NOTICEABLE_PER_UNIT = 0.02  # a change of the objective
_JITTER_COST_PER_UNIT = 0.1


def _neutral_values(slot: Slot) -> Array:
    if slot.domain in ("covariance", "orthogonal"):
        return np.broadcast_to(np.eye(slot.shape[-1]), slot.shape)
    if slot.domain == "ordered":
        ranks = np.arange(1.0, slot.shape[-1] + 1)
        return np.broadcast_to(np.log(ranks / ranks[::-1]), slot.shape)
    if np.isfinite(slot.low) and np.isfinite(slot.high):
        return np.full(slot.shape, (slot.low + slot.high) / 2)
    return np.full(slot.shape, slot.low + 1 if slot.low > -np.inf else slot.high - 1 if slot.high < np.inf else 0.0)


def neutral_point(space: Space) -> Array:
    return space.settle(space.join({name: _neutral_values(slot) for name, slot in space.slots.items()}))


def _aligned(values: Array, dims: tuple[str, ...], slot: Slot) -> Array:
    """A column's summary along the parameter's axis of the same dimension; its median where there is none."""
    own = slot.parameter.dims[: -1 if slot.domain == "covariance" else None]
    if len(dims) != 1 or dims[0] not in own:
        return np.asarray(np.sort(values, axis=None)[np.size(values) // 2])
    return np.reshape(values, (-1, *[1] * own[::-1].index(dims[0])))


class RoughPoint:
    """`x`, and for each real parameter the size of a random change that matters but does no harm."""

    def __init__(self, objective: Objective) -> None:
        self.space = objective.space
        # A prior that has no bound as a scale shrinks would draw the point to where no start can return from.
        unbounded = rising_towards_edges(objective, neutral_point(self.space), self.space.mask("positive")).any()
        self.objective = glancing(replace(objective, flat_prior=True) if unbounded else objective)
        data, spec = objective.engine.dataset, objective.engine.spec
        self.count = data.n if spec.sequence or not spec.plates else data.n * data.units / max(data.rows, 1)
        sample = data.sample(max(TUNING.summarised_cells // max(data.width, 1), 200), np.random.default_rng(0))
        scales = sample.scales(without=data.row_inputs if spec.unimodal else ())
        columns = [c for c in spec.columns if c.name in scales and np.isfinite(scales[c.name]).all()]
        for name, frame in data.givens.frames.items():
            if frame.origin is not None and name in scales:
                scales[name] = scales[name][0] - frame.origin, scales[name][1]
        self.summaries = [(*scales[column.name], column.dims[1:]) for column in columns]
        outcomes = [number for number, column in enumerate(columns) if column.observed or column.only_bound]
        others = () if spec.unimodal else range(len(columns))
        self.guides = [self.summaries[number] for number in outcomes or others][:_MOST_GUIDING_COLUMNS]
        slots = [slot for slot in self.space.slots.values() if slot.free.any()]
        self.reals = [slot for slot in slots if slot.domain in ("real", "ordered") and not slot.parameter.angle]
        self.scales = [slot for slot in slots if slot.domain in ("positive", "covariance")]
        self.x, self.value = neutral_point(self.space), -np.inf
        # A scale inside a function has its size from dimensional analysis, and the outcomes' spread says nothing of it.
        for slot in self.scales:
            if slot.domain == "positive" and slot.parameter.units:
                self.x = self._with({slot.name: np.asarray(typical_value(data, slot.parameter.units))})
        self.scales = [slot for slot in self.scales if not (slot.domain == "positive" and slot.parameter.units)]
        self.spread = np.zeros(self.space.size)

    def _with(self, changes: dict[str, Array]) -> Array:
        x = self.x.copy()
        for name, values in changes.items():
            slot = self.space.slots[name]
            slot.of(x)[...] = slot.settle(np.broadcast_to(values, slot.shape))
        return x

    def _take_best(self, choices: Iterable[dict[str, Array]]) -> bool:
        """Move to the best of some changes. Says whether that made a noticeable difference."""
        before, tried, better = self.value, {self.x.tobytes()}, []
        for x in [self._with(changes) for changes in choices]:
            if x.tobytes() not in tried and (value := self.objective.value(x)) > self.value:
                better.append((value, x))
            tried.add(x.tobytes())
        better.sort(key=lambda pair: -pair[0])
        self.value, self.x = next((pair for pair in better if self._is_smooth(*pair)), (self.value, self.x))
        return self.value > before + _NOTICEABLE_PER_UNIT * self.count

    def _is_smooth(self, value: float, x: Array) -> bool:
        """At an extreme value of a positive parameter, terms may cancel and leave a value that is mere rounding."""
        if value == -np.inf or not (self.space.positive & (x > TUNING.all_but_infinite / 10)).any():
            return True
        return self.objective.noise(x, value) < 1e-4 * self.count + 1e-5 * abs(value)

    def _scale_choices(self, slot: Slot) -> Iterator[Array]:
        for mean, spread, dims in self.guides:
            size = np.where(np.hypot(mean, spread) > 0, np.hypot(mean, spread), 1.0)
            size, spread = _aligned(size, dims, slot), _aligned(np.where(spread > 0, spread, size), dims, slot)
            if slot.domain == "covariance":
                yield from (np.eye(slot.shape[-1]) * scale[..., None] ** 2 for scale in (spread, spread, size, size))
            else:
                yield from (spread, spread**2, size, 1 / size)
        yield _neutral_values(slot)

    def _real_choices(self, slot: Slot) -> Iterator[dict[str, Array]]:
        for mean, spread, dims in self.guides:
            mean, spread = _aligned(mean, dims, slot), _aligned(spread, dims, slot)
            units, sizes = slot.parameter.units, [mean]
            if units is None:
                yield {slot.name: mean + spread * _neutral_values(slot) / 2}
            elif units.input:
                return
            else:  # under exp it may be the logarithm of a rate or of a spread too
                sizes += [1 / mean, spread]
            yield from ({slot.name: np.log(size) + _neutral_values(slot)} for size in sizes if (size > 0).all())

    def _walk(self, slot: Slot) -> None:
        """Scale a parameter by powers of 10 to where it fits best, or to the rim of the plateau on which it does."""
        margin, values = _NOTICEABLE_PER_UNIT * self.count, slot.of(self.x)
        reached = {0: self.value}

        def scaled(power: int) -> Array:
            return self._with({slot.name: values * 10.0**power})

        def value_at(power: int) -> float:
            if power not in reached:
                reached[power] = self.objective.value(scaled(power))
            return reached[power]

        def real(power: int) -> bool:
            return self._is_smooth(value_at(power), scaled(power))

        at = 0
        for side in (1, -1):
            while abs(at) < _MOST_DECADES and value_at(at + side) > value_at(at) + margin and real(at + side):
                at += side
        top = value_at(at)
        # EM hardly moves a variance that is far too small, or a shape that is far too large.
        for side in (-1, 1) if values.max() > 1e6 else (1, -1):
            if value_at(at - side) > top - margin or not real(at - side):
                ahead = range(at + side, at + side * _MOST_DECADES, side)
                rim = next((power for power in ahead if value_at(power) < top - margin), None)
                if rim is not None and real(rim):
                    at = rim - side
                    break
        self.x, self.value = scaled(at), value_at(at)

    def glance(self) -> None:
        """Only the likeliest choices, for where passes are dear."""
        self.x = inside_walls(self.objective, self.x)
        if self.space.spec.unimodal and not self.scales and not any(any(self._real_choices(s)) for s in self.reals):
            return
        self.value = self.objective.value(self.x)
        names = [slot.name for slot in self.scales]
        self._take_best(dict(zip(names, values)) for values in zip(*map(self._scale_choices, self.scales)))
        for _ in self.reals[:3]:
            if not self._take_best(choice for slot in self.reals for choice in self._real_choices(slot)):
                break

    def _solve(self) -> bool:
        """With one maximum and only closed updates, as in least squares, an M-step goes there from anywhere."""
        spec = self.space.spec
        if not spec.unimodal or any(parameter.update != "closed" for parameter in spec.parameters):
            return False
        point = self.objective.at(self._with({slot.name: next(self._scale_choices(slot)) for slot in self.scales}))
        if not point.valid or vanished_scales(self.space, point.x, x := self.objective.m_step(point)).any():
            return False
        if solved := (value := self.objective.value(x)) > point.value:
            self.x, self.value = x, value
        return solved

    def search(self) -> None:
        if self._solve():
            return
        self.glance()
        for _ in range(3):
            if not sum(self._take_best({s.name: value} for value in self._scale_choices(s)) for s in self.scales):
                break
        for _ in range(3 if self.scales or not self.space.spec.unimodal else 0):
            before, point = self.value, self.objective.at(self.x)
            if point.valid and (point := self.objective.em_step(point)).value > self.value:
                self.x, self.value = self._without_idle_changes(point), point.value
            for slot in self.scales:
                self._walk(slot)
            if not self.value > before + self.count:
                break

    def _without_idle_changes(self, point: Point) -> Array:
        """A factor of a product that only rounding took from 0 would send the other to infinity. Edges are avoided."""
        x = point.x
        for slot in self.reals:
            kept = x.copy()
            slot.of(kept)[...] = slot.of(self.x)
            if (
                not slot.of(self.x).any()
                and slot.of(x).any()
                and self.objective.value(kept) > point.value - TUNING.level
            ):
                x = kept
        return np.where(self.space.mask("simplex", "unit", "between") | (point.x == 0), self.x, x)

    def measure_spread(self, rng: np.random.Generator) -> None:
        self.value = self.objective.value(self.x)
        for slot in self.reals:
            shape, noise = self._spread_shape(slot), rng.standard_normal(slot.shape) * slot.free
            noise = noise / np.sqrt(np.sum(noise**2) / slot.free.sum())
            length, units = self._harmless_length(slot, shape * noise), slot.parameter.units
            slot.of(self.spread)[...] = shape * (min(length, 2.0) if units and not units.input else length)

    def _harmless_length(self, slot: Slot, change: Array) -> float:
        """The multiple of a change that alters the objective by a set amount; 1 where none does."""
        target, length = _JITTER_COST_PER_UNIT * self.count, 1.0

        def moved(length: float) -> Array:
            return self._with({slot.name: slot.of(self.x) + length * change})

        def cost(length: float) -> float:
            return abs(self.value - self.objective.value(moved(length)))

        for _ in range(10 if self.value > -np.inf else 0):
            paid = cost(length)
            if not target / 5 < paid < target * 5:
                length *= min(max((target / paid) ** 0.5, 1e-4), 1e4) if paid else 1e4
            elif length > 1e3 and self.objective.noise(x := moved(length), self.objective.value(x)) > paid / 100:
                return 1.0  # the only effect is rounding, as where the other factor of a product is 0
            elif cost(length / 10) < paid / 3:
                return length
            else:  # the effect has saturated
                length /= 100
        return length if 1e-20 < length < 1 else 1.0

    def _spread_shape(self, slot: Slot) -> Array:
        """Along a dimension of the data, a parameter goes with an outcome's spread and against an input's."""
        for summary in self.summaries:
            _, spread, dims = summary
            if len(dims) == 1 and dims[0] in slot.parameter.dims and (spread > 0).all():
                return _aligned(spread, dims, slot) ** (1 if any(summary is guide for guide in self.guides) else -1)
        return np.ones(())

    def draw(self, rng: np.random.Generator, boldness: float, centre: Array | None = None) -> Array:
        """A random point near by, which lies on no symmetry."""
        changes = {}
        for name, slot in self.space.slots.items():
            values, noise = slot.of(self.x if centre is None else centre), boldness * rng.standard_normal(slot.shape)
            if slot.domain in ("real", "ordered"):
                changes[name] = values + noise * (1.0 if slot.parameter.angle else slot.of(self.spread))
            elif slot.domain in ("positive", "simplex"):
                changes[name] = values * np.exp(noise / 2)
            elif slot.domain == "orthogonal":
                changes[name] = values + noise
            elif np.isfinite(slot.high - slot.low):
                changes[name] = slot.low + (slot.high - slot.low) / (1 + np.exp(noise))
        return self._with(changes)
