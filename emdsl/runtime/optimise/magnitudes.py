"""A rough point, at which every parameter has the right order of magnitude whatever the data's units.

Nothing here knows what a parameter means. The data's means and spreads suggest values, and the objective chooses.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.constraints import Slot, Space
from emdsl.runtime.objective.function import Objective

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
        self.objective, self.space = objective, objective.space
        data, spec = objective.engine.dataset, objective.engine.spec
        self.units = data.n if spec.sequence or not spec.plates else data.n * data.units / max(data.rows, 1)
        scales = data.scales()
        columns = [c for c in spec.columns if c.name in scales and np.isfinite(scales[c.name]).all()]
        self.summaries = [(*scales[column.name], column.dims[1:]) for column in columns]
        outcomes = [number for number, column in enumerate(columns) if column.observed or column.only_bound]
        self.guides = [self.summaries[number] for number in outcomes or range(len(columns))][:_MOST_GUIDING_COLUMNS]
        slots = [slot for slot in self.space.slots.values() if slot.free.any()]
        self.reals = [slot for slot in slots if slot.domain in ("real", "ordered") and not slot.parameter.angle]
        self.scales = [slot for slot in slots if slot.domain in ("positive", "covariance")]
        self.x, self.height = neutral_point(self.space), -np.inf
        self.spread = np.zeros(self.space.size)

    def _with(self, changes: dict[str, Array]) -> Array:
        x = self.x.copy()
        for name, values in changes.items():
            slot = self.space.slots[name]
            slot.of(x)[...] = slot.settle(np.broadcast_to(values, slot.shape))
        return x

    def _take_best(self, choices: Iterable[dict[str, Array]]) -> bool:
        """Move to the best of some changes. Says whether that made a noticeable difference."""
        before, tried, better = self.height, {self.x.tobytes()}, []
        for x in [self._with(changes) for changes in choices]:
            if x.tobytes() not in tried and (height := self.objective.value(x)) > self.height:
                better.append((height, x))
            tried.add(x.tobytes())
        better.sort(key=lambda pair: -pair[0])
        self.height, self.x = next((pair for pair in better if self._is_smooth(*pair)), (self.height, self.x))
        return self.height > before + _NOTICEABLE_PER_UNIT * self.units

    def _is_smooth(self, height: float, x: Array) -> bool:
        """At an extreme value of a positive parameter, terms may cancel and leave a height that is mere rounding."""
        extreme = self.space.positive & ((x > 1e6) | (x < 1e-6))
        if not extreme.any() or height == -np.inf:
            return True
        nearby = (self.objective.value(np.where(extreme, x * (1 + change), x)) for change in (1e-7, -3e-7))
        return all(abs(other - height) < 1e-4 * self.units + 1e-5 * abs(height) for other in nearby)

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
            yield {slot.name: mean + spread * _neutral_values(slot) / 2}
            if (mean > 0).all():
                yield {slot.name: np.log(mean) + _neutral_values(slot)}

    def _walk(self, slot: Slot) -> None:
        """Scale a parameter by powers of 10 to where it fits best, or to the rim of the plateau on which it does."""
        margin, values = _NOTICEABLE_PER_UNIT * self.units, slot.of(self.x)
        heights = {0: self.height}

        def scaled(power: int) -> Array:
            return self._with({slot.name: values * 10.0**power})

        def height(power: int) -> float:
            if power not in heights:
                heights[power] = self.objective.value(scaled(power))
            return heights[power]

        def real(power: int) -> bool:
            return self._is_smooth(height(power), scaled(power))

        at = 0
        for side in (1, -1):
            while abs(at) < _MOST_DECADES and height(at + side) > height(at) + margin and real(at + side):
                at += side
        top = height(at)
        # EM hardly moves a variance that is far too small, or a shape that is far too large.
        for side in (-1, 1) if values.max() > 1e6 else (1, -1):
            if height(at - side) > top - margin or not real(at - side):
                ahead = range(at + side, at + side * _MOST_DECADES, side)
                rim = next((power for power in ahead if height(power) < top - margin), None)
                if rim is not None and real(rim):
                    at = rim - side
                    break
        self.x, self.height = scaled(at), height(at)

    def search(self) -> None:
        self.height = self.objective.value(self.x)
        names = [slot.name for slot in self.scales]
        self._take_best(dict(zip(names, values)) for values in zip(*map(self._scale_choices, self.scales)))
        for _ in self.reals[:3]:
            if not self._take_best(choice for slot in self.reals for choice in self._real_choices(slot)):
                break
        for _ in range(3):
            if not sum(self._take_best({s.name: value} for value in self._scale_choices(s)) for s in self.scales):
                break
        for _ in range(3):
            before, point = self.height, self.objective.at(self.x)
            if point.valid and (point := self.objective.em_step(point)).value > self.height:
                self.x, self.height = self._off_edges(point.x), point.value
            for slot in self.scales:
                self._walk(slot)
            if not self.height > before + self.units:
                break

    def _off_edges(self, x: Array) -> Array:
        return np.where(self.space.mask("simplex", "unit", "between") | (x == 0), self.x, x)

    def measure_spread(self, rng: np.random.Generator) -> None:
        self.height = self.objective.value(self.x)
        for slot in self.reals:
            shape = self._spread_shape(slot)
            slot.of(self.spread)[...] = shape * self._harmless_length(slot, shape * rng.standard_normal(slot.shape))

    def _harmless_length(self, slot: Slot, change: Array) -> float:
        """The multiple of a change that alters the objective by a set amount; 1 where none does."""
        target, length = _JITTER_COST_PER_UNIT * self.units, 1.0

        def cost(length: float) -> float:
            return abs(self.height - self.objective.value(self._with({slot.name: slot.of(self.x) + length * change})))

        for _ in range(10 if self.height > -np.inf else 0):
            paid = cost(length)
            if not target / 5 < paid < target * 5:
                length *= min(max((target / paid) ** 0.5, 1e-4), 1e4) if paid else 1e4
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

    def draw(self, rng: np.random.Generator, boldness: float) -> Array:
        """A random point near by, which lies on no symmetry."""
        changes = {}
        for name, slot in self.space.slots.items():
            values, noise = slot.of(self.x), boldness * rng.standard_normal(slot.shape)
            if slot.domain in ("real", "ordered"):
                changes[name] = values + noise * (1.0 if slot.parameter.angle else slot.of(self.spread))
            elif slot.domain in ("positive", "simplex"):
                changes[name] = values * np.exp(noise / 2)
            elif slot.domain == "orthogonal":
                changes[name] = values + noise
            elif np.isfinite(slot.high - slot.low):
                changes[name] = slot.low + (slot.high - slot.low) / (1 + np.exp(noise))
        return self._with(changes)
