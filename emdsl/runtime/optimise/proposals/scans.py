"""Profile scans of the parameters that enter nonlinearly: knots, peaks, rates and frequencies.

Each is tried across the range that its input gives it, and the other parameters take an M-step to suit each trial, as
in variable projection.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from emdsl.runtime.base.spec import Array, ColumnTree, Units
from emdsl.runtime.dataset.dataset import Dataset, block_profile
from emdsl.runtime.objective.constraints import Slot
from emdsl.runtime.objective.function import Objective
from emdsl.runtime.objective.glancing import glancing
from emdsl.runtime.optimise.proposals.misfit import runs
from emdsl.runtime.optimise.settings import TUNING

Element = tuple[Slot, int]  # with its place in the flat vector

_LONGEST_TRANSFORM = 1 << 22
_STRONGEST_FREQUENCIES = 8


def input_values(dataset: Dataset, name: str | None) -> Array:
    """As the model sees them. A pure number has the range of an input from 0 to 4."""
    givens = dataset.givens
    if name is None:
        return np.arange(0.0, 5.0)
    if name in givens.labels:
        return givens.numbers(name)
    return givens.moved(name, dataset.whole.data[name] if name in dataset.whole.data else givens.data[name])


def _in_units(lengths: Array | float | np.floating, units: Units) -> Array:
    values = units.factor * np.asarray(lengths) ** (units.power or 1.0)
    return np.log(values) if units.logged else values


def _evaluated(dataset: Dataset, formula: ColumnTree) -> Array | float:
    if isinstance(formula, tuple):
        name, operands = formula[0], [_evaluated(dataset, operand) for operand in formula[1:]]
        if name == "take":  # an empty cell has no label
            return np.take(operands[0], np.asarray(operands[1]).astype(np.intp), mode="clip")
        if name == "label_of":
            order = np.argsort(operands[0])
            return order.take(np.searchsorted(operands[0], operands[1], sorter=order), mode="clip")
        if name == "roll":
            earlier = np.roll(operands[0], steps := int(operands[1]))
            earlier[:steps] = np.nan
            return earlier
        return getattr(np, name)(*operands)
    return 1.0 * input_values(dataset, formula) if isinstance(formula, str) else formula


def _line(dataset: Dataset, units: Units, low: float) -> Array:
    """For each row, the position that lies at it; or else the input. The `k` of `x + k` has the sizes of `x`."""
    if not units.position:
        return input_values(dataset, units.input)
    line = np.asarray(_evaluated(dataset, units.position))
    return line if (line > low).any() else -line


def typical_value(dataset: Dataset, units: Units, low: float = 0.0) -> float:
    line = _line(dataset, units, low)
    line = line[np.isfinite(line)]
    size = np.median(line) if units.position and line.size else np.ptp(line) / 4 if line.size else 1.0
    size = np.float64(size or abs(line).max(initial=0.0) or 1.0)
    return float(size if units.position else np.nan_to_num(_in_units(size, units), nan=1.0))


def strongest_frequencies(time: Array, signal: Array) -> Array:
    """In radians: the highest peak of the periodogram, again and again as each is fitted and removed (prewhitening)."""
    time, gaps = time - time.min(), np.diff(np.unique(time))
    step = np.median(gaps) / 4 if len(gaps) else 1.0
    step = max(step, 6 * time.max() / _LONGEST_TRANSFORM)
    length = 1 << int(np.ceil(np.log2(6 * time.max() / step + 8)))
    cell, basis, found = np.rint(time / step).astype(np.intp), [np.ones(len(time)), time / (time.max() or 1.0)], []
    for _ in range(_STRONGEST_FREQUENCIES):
        design = np.array(basis).T
        residual = signal - design @ np.linalg.lstsq(design, signal)[0]
        power = abs(np.fft.rfft(np.bincount(cell, residual, length)))[: length // 8 + 2]
        peak = 1 + int(power[1:-1].argmax())
        before, top, after = power[peak - 1 : peak + 2]
        shift = np.clip(np.nan_to_num((before - after) / (2 * (before - 2 * top + after))), -0.5, 0.5)
        found.append(2 * np.pi * (peak + shift) / (length * step))
        basis += [np.sin(found[-1] * time), np.cos(found[-1] * time)]
    return np.array(found)


def _unusual_stretches(rows: Dataset, line: Array, inputs: Array, loglik: Array) -> list[tuple[float, float]]:
    """Where on a line the log-likelihood or an observation stands out: each centre, and its width in the inputs."""
    if not line.shape == inputs.shape == loglik.shape or not np.isfinite(loglik).all():
        return []
    order = np.argsort(line)[: np.count_nonzero(line < np.inf)][np.count_nonzero(line == -np.inf) :]
    lines = np.vstack([loglik, block_profile(rows.spec, rows.whole, rows.spec.plates[0])[:1]])[:, order]
    found = [order[members > 0] for gain, members in runs(lines, np.ones((1, len(order)))) if gain > TUNING.significant]
    return list({(float(line[each].mean()), float(np.ptp(inputs[each]))): None for each in found})


class Scans:
    def __init__(self, objective: Objective, x: Array) -> None:
        """`x` gains a typical value for each element that is scanned."""
        space, self.dataset = objective.space, objective.engine.dataset
        slots = [slot for slot in space.slots.values() if slot.free.any() and not slot.parameter.angle]
        slots = [slot for slot in slots if slot.domain not in ("simplex", "covariance")]
        self.units = {slot.name: units for slot in slots if (units := slot.parameter.units) and units.nonlinear}
        if not any(units.input for units in self.units.values()):
            self.units = {}
        self.space, self._grids = space, dict[str, Array]()
        self.mask = space.free & (space.join(dict.fromkeys(self.units, 1.0)) > 0)
        self.elements = [(slot, at) for slot in slots for at in range(slot.span.start, slot.span.stop) if self.mask[at]]
        for name, units in self.units.items():
            slot, grid = space.slots[name], self.grid(space.slots[name])
            slot.of(x)[...] = slot.settle(
                np.full(slot.shape, grid[abs(grid - typical_value(self.dataset, units, slot.low)).argmin()])
            )
        # That of the other parameters. Trials are only ranked, so the fewest nodes will do.
        self.objective = glancing(objective.holding(self.mask, x)) if self.units else objective

    def grid(self, slot: Slot) -> Array:
        """Rising values for a parameter. Those of a position lie in all the gaps between the values of its input."""
        if slot.name not in self._grids:
            units = self.units[slot.name]
            line = np.unique(_line(self.dataset, units, slot.low))
            line = line[np.isfinite(line)] if np.isfinite(line).sum() > 1 else np.arange(2.0)
            span = np.ptp(line)
            if units.position:
                outside = span * np.array([0.1, 1.0])
                # A few doses leave wide gaps. Chebyshev's points crowd at the ends, where level ground may stop.
                shares = (1 + np.polynomial.chebyshev.chebpts1(max(TUNING.scanned_positions // len(line), 1))) / 2
                inside = (line[:-1] + np.outer(shares, np.diff(line))).ravel()
                if any(column.observed and column.name == units.input for column in self.dataset.spec.columns):
                    # A step in a density is best just beside a value, on either side.
                    inside = np.r_[line[:-1] + 1e-9 * np.diff(line), line[1:]]
                values = np.r_[line[0] - outside, inside, line[-1] + outside]
            elif units.angular and (frequencies := self._frequencies(units)).size:
                lengths = frequencies ** (-1 / abs(units.power or 1.0))
                # A higher power may only bend the phase of another term, by less than a turn over the whole range.
                gentle = span * np.array([0.25, 0.35, 0.5, 1.0, 4.0]) if abs(units.power) > 1 else []
                values = _in_units(np.r_[lengths, gentle], units)
                values = np.r_[values, -values[len(lengths) :]]
            else:
                shortest = min(span / 128, line[1 + len(line) // 10] - line[0] if len(line) > 2 else span)
                values = _in_units(np.geomspace(shortest, 8 * span, 16), units)
                values = values if units.logged else np.r_[-values, values]
            values = values[np.isfinite(values) & (values > slot.low) & (values < slot.high)]
            if slot.high - slot.low < np.inf and len(values) < 8:
                values = np.r_[values, np.linspace(slot.low, slot.high, 10)[1:-1]]
            self._grids[slot.name] = np.unique(values) if len(values) else np.clip([1.0], slot.low + 1, slot.high - 1)
        return self._grids[slot.name]

    def _frequencies(self, units: Units) -> Array:
        """Those that the observations show, and the halves and thirds of the strongest, which may be harmonics."""
        spec, time = self.dataset.spec, input_values(self.dataset, units.input)
        if not spec.plates or time.shape != self.dataset.whole.weight.shape or not np.isfinite(time).all():
            return np.zeros(0)
        time = time if abs(units.power) <= 1 else abs(time) ** abs(units.power)
        found = [
            strongest_frequencies(time, line) for line in block_profile(spec, self.dataset.whole, spec.plates[0])[:3]
        ]
        return np.concatenate([np.r_[each, each[:2] / 2, each[:1] / 3] for each in found])

    def is_position(self, slot: Slot) -> bool:
        """Whether the objective may have many narrow peaks along it."""
        return bool(self.units[slot.name].position or self.units[slot.name].angular)

    def profile(self, x: Array) -> tuple[float, Array]:
        """The other parameters after an M-step or a few, and the objective there."""
        for name in self.units:
            self.space.slots[name].of(x)[...] = self.space.slots[name].settle(self.space.slots[name].of(x))
            self.objective.space.slots[name].held[...] = self.space.slots[name].of(x)
        point = self.objective.at(x)
        for _ in range(4 if point.valid else 0):
            value = self.objective.value(moved := np.where(self.mask, x, self.objective.m_step(point)))
            if value < point.value + self.objective.n:  # a greater gain shows that it was still far off
                return (value, moved) if value > point.value else (point.value, point.x)
            point = self.objective.at(moved)
        return point.value, point.x

    def _scan(self, x: Array, at: int, values: Array) -> list[tuple[float, Array]]:
        return [self.profile(np.where(np.arange(len(x)) == at, value, x)) for value in values]

    def _coarse(self, slot: Slot, count: int, rng: np.random.Generator) -> Array:
        grid = self.grid(slot)
        return grid[np.unique(((np.arange(count) + rng.random()) * len(grid) / count).astype(np.intp))]

    def some_elements(self, rng: np.random.Generator) -> list[Element]:
        """Positions first, since a width means little in the wrong place."""
        chosen = [self.elements[at] for at in rng.permutation(len(self.elements))[: TUNING.scanned_elements]]
        return sorted(chosen, key=lambda element: not self.is_position(element[0]))

    def redrawn(self, x: Array, elements: list[Element], rng: np.random.Generator) -> Array:
        """With random values for some elements; for a length, about that of a feature of the data."""
        x = x.copy()
        for slot, at in elements:
            grid, units = self.grid(slot), self.units[slot.name]
            if self.is_position(slot) or not units.input:
                x[at] = rng.choice(grid if units.input else grid[np.argsort(abs(abs(grid) - 1))[:8]])
            else:
                length = np.ptp(np.nan_to_num(input_values(self.dataset, units.input), posinf=0, neginf=0)) or 1.0
                value = _in_units(length * 2 ** rng.uniform(-6.5, 0), units)
                sign = rng.choice([1, -1]) if slot.low < 0 and not units.logged else 1
                x[at] = np.clip(sign * value, grid[0], grid[-1])
        return x

    def greedy(self, x: Array, elements: list[Element], rng: np.random.Generator) -> Array:
        """Each element in turn goes to the best of a coarse scan."""
        best = self.profile(x)
        for slot, at in elements:
            values = self._coarse(slot, TUNING.scanned_positions // 2 if self.is_position(slot) else 8, rng)
            best = max([best, *self._scan(best[1], at, values)], key=lambda trial: trial[0])
        return best[1]

    def start(self, x: Array, thorough: bool, rng: np.random.Generator) -> Array:
        x = self.profile(self.redrawn(x, self.elements, rng))[1]
        return self.greedy(x, [each for each in self.some_elements(rng) if thorough or self.is_position(each[0])], rng)

    def other_peaks(self, x: Array, rng: np.random.Generator) -> Iterator[Array]:
        """For each element, the highest two peaks of its profile apart from the one that it is on."""
        for slot, at in self.some_elements(rng):
            grid, values = self.grid(slot), self._coarse(slot, TUNING.scanned_positions, rng)
            # A threshold has an optimum in every gap, so look closely near by too.
            for stride in {1, len(grid) // (6 * len(values)) or 1} if len(grid) > len(values) else ():
                values = np.r_[values, grid.take(np.searchsorted(grid, x[at]) + stride * np.arange(-6, 6), mode="clip")]
            values = np.unique(np.r_[values, x[at]])
            trials = self._scan(x, at, values)
            profile = np.array([-np.inf, *(value for value, _ in trials), -np.inf])
            peaks = (profile[1:-1] > profile[:-2]) & (profile[1:-1] >= profile[2:]) | bool(
                self.units[slot.name].angular
            )
            places = np.flatnonzero(peaks & (values != x[at]))
            yield from (trials[place][1] for place in places[np.argsort(-profile[1:-1][places])[:2]])

    def through_infinity(self, x: Array, fresh: Array, rng: np.random.Generator) -> Iterator[Array]:
        """A position that has run off one end of its range, as a pole's can, starts afresh from the other end."""
        for slot, at in self.some_elements(rng):
            grid = self.grid(slot)
            if self.units[slot.name].position and not grid[0] <= x[at] <= grid[-1]:
                start = np.where(np.arange(len(x)) == at, grid[0] if x[at] > grid[-1] else grid[-1], fresh)
                yield self.greedy(start, [each for each in self.some_elements(rng) if each[1] != at], rng)

    def _lengths_beside(self, slot: Slot, at: int) -> list[Element]:
        """Those that may belong to an element: in a parameter of its shape, only the one with its labels."""
        lengths = [(other, place) for other, place in self.elements if not self.is_position(other)]
        return [(o, p) for o, p in lengths if o.shape != slot.shape or p - o.span.start == at - slot.span.start]

    def suggested(self, x: Array, rows: Dataset, loglik: Array, rng: np.random.Generator) -> Iterator[Array]:
        """The best two of the trials that the data point to: a frequency of the periodogram, or an unusual stretch."""
        trials, stretches = [], dict[ColumnTree, list[tuple[float, float]]]()
        for slot, at in self.some_elements(rng):
            units = self.units[slot.name]
            if units.angular:
                trials += [each for each in self._scan(x, at, self.grid(slot)) if abs(each[1][at] / x[at] - 1) > 1e-6]
            elif units.position:
                if units.position not in stretches:
                    line, inputs = _line(rows, units, slot.low), input_values(rows, units.input)
                    stretches[units.position] = _unusual_stretches(rows, line, inputs, loglik)
                widths = [each for each in self._lengths_beside(slot, at) if self.units[each[0].name].input]
                for (centre, width), lengths in product(
                    stretches[units.position], [[], *([each] for each in widths[:4])]
                ):
                    moved = x.copy()
                    moved[at] = centre
                    for other, place in lengths:
                        moved[place] = _in_units(width / 3, self.units[other.name])
                    trials.append(self.profile(moved))
        yield from (moved for value, moved in sorted(trials, key=lambda trial: -trial[0])[:2] if value > -np.inf)

    def random_move(self, x: Array, rng: np.random.Generator) -> Array:
        """One element is redrawn, with a length that may belong to it. If it is a position, it is then scanned."""
        slot, at = self.elements[rng.integers(len(self.elements))]
        alike = self._lengths_beside(slot, at)
        chosen = [(slot, at), *(alike[pick] for pick in rng.permutation(len(alike))[:1])]
        return self.greedy(self.redrawn(x, chosen, rng), chosen[:1] * self.is_position(slot), rng)
