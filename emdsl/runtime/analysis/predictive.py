"""The distribution of each cell of a block, as a mixture of named laws. Arrays are [atom, cell], or 1 for either."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.kernels.laws import BLURRED, EXACTLY, NODE_SHRINKAGE, LawPart, ScalarLaw

LEAST_TAIL = 1e-300  # of a residual, which is then finite even where its probability underflows
_TOLERANCE = 1e-11
_FEWEST_SEARCHED_COUNTS = 1000  # SciPy's own quantile of a count is slower from here on
_MOST_WIDENINGS, _MOST_NARROWINGS = 200, 400


def with_infinities(values: Array) -> Array:
    """Generated code keeps them finite, so that a probability of 0 cancels them."""
    huge = abs(values) > -IMPOSSIBLE
    return np.where(huge, np.copysign(np.inf, values), values) if huge.any() else values


@dataclass
class _Atoms:
    """Laws of one family. Points that are nodes of a continuum have a stretch each, from `low` to `high`."""

    family: str
    weight: Array
    low: Array
    high: Array
    arguments: tuple[Array, ...]

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.weight, self.low, self.high, *self.arguments

    def of(self, arrays: Iterable[Array]) -> _Atoms:
        weight, low, high, *arguments = arrays
        return _Atoms(self.family, weight, low, high, tuple(arguments))

    @cached_property
    def law(self) -> ScalarLaw:
        return ScalarLaw(self.family, self.low, self.high, *self.arguments)

    @cached_property
    def is_whole(self) -> bool:
        if self.family != EXACTLY:
            return self.law.discrete
        return bool(((self.low == np.floor(self.high)) | ~(self.weight > 0)).all())

    def moments(self) -> tuple[Array, Array]:
        return (self.arguments[0], np.zeros((1, 1))) if self.family == EXACTLY else self.law.moments()

    def tail(self, x: Array, upper: bool, closed: bool) -> Array:
        if self.family != EXACTLY:
            return self.law.tail(x, upper, closed)
        below = (x >= self.high) if closed else (x > self.high)
        if self.low is not self.high:
            below = np.where(self.low < self.high, np.clip((x - self.low) / (self.high - self.low), 0, 1), below)
        return 1.0 - below if upper else below

    def total(self, values: Array) -> Array:
        """An atom of weight 0 may hold anything."""
        if self.weight.size == 1 == len(values) and self.weight.item() == 1:
            return values[0]
        terms = self.weight * values
        found = terms.sum(0)
        return np.where(self.weight != 0, terms, 0.0).sum(0) if np.isnan(found).any() else found


def _stretches(points: Array, weight: Array) -> list[Array]:
    """Nodes [other atoms, node, cell] in order, their weights, and the points midway to their neighbours."""
    used = weight > 0 if points.shape[2] > 1 else (weight > 0).any(2, keepdims=True)  # shared nodes are sorted once
    order = np.argsort(points := np.where(used, points, np.nan), 1)
    if (order != np.arange(order.shape[1])[:, None]).any():
        points, weight = (np.take_along_axis(each, order, 1) for each in (points, weight))
    middles = (points[:, 1:] + points[:, :-1]) / 2
    ends = np.concatenate([points[:, :1], middles], 1), np.concatenate([middles, points[:, -1:]], 1)
    return [weight, *[np.where(np.isfinite(end), end, points) for end in ends], points]


def _blurred(part: LawPart) -> LawPart:
    """Normals that together have the nodes' mean and variance."""
    points, weight = np.broadcast_arrays(part.arguments[0], part.weight)
    axes = tuple(range(part.atoms - part.nodes, part.atoms))
    share = np.nan_to_num(weight / weight.sum(axes, keepdims=True))
    mean = (share * points).sum(axes, keepdims=True)
    variance = (share * (points - mean) ** 2).sum(axes, keepdims=True) * (1 - NODE_SHRINKAGE**2)
    return part._replace(family="Normal", arguments=(mean + NODE_SHRINKAGE * (points - mean), np.sqrt(variance)))


def _atoms_of(part: LawPart, shape: tuple[int, ...]) -> _Atoms:
    part = _blurred(part) if part.family == BLURRED else part
    rank = part.atoms + len(shape)
    arrays = [np.asarray(each, float) for each in (part.weight, part.low, part.high, *part.arguments)]
    arrays = [each.reshape((1,) * (rank - each.ndim) + each.shape) for each in arrays]
    atoms = np.broadcast_shapes(*[each.shape[: part.atoms] for each in arrays])

    def flat(values: Array) -> Array:
        own, cells = (
            whole if math.prod(given) > 1 else given
            for whole, given in ((atoms, values.shape[: part.atoms]), (shape, values.shape[part.atoms :]))
        )
        return np.broadcast_to(values, own + cells).reshape(math.prod(own), -1)

    weight, low, high, *arguments = map(flat, arrays)
    if len(weight) < math.prod(atoms):
        weight = np.broadcast_to(weight, (math.prod(atoms), weight.shape[1]))
    if part.family != EXACTLY:
        return _Atoms(part.family, weight, low, high, tuple(arguments))
    points = with_infinities(arguments[0])
    found = _Atoms(EXACTLY, weight, points, points, (points,))
    if not part.nodes or len(points) == 1 or found.is_whole:
        return found
    nodes = math.prod(atoms[-part.nodes :])
    stretched = _stretches(*[each.reshape(-1, nodes, each.shape[1]) for each in (points, weight)])
    return found.of(each.reshape(len(weight), -1) for each in stretched)


def label_probabilities(parts: Sequence[LawPart], shape: tuple[int, ...]) -> Array:
    """`shape` has the labels first."""
    terms = (np.where(part.weight != 0, part.weight * part.arguments[0], 0.0) for part in parts)
    return np.broadcast_to(sum(terms, np.zeros(())), shape)


class CellMixture:
    def __init__(self, atoms: list[_Atoms], cells: int) -> None:
        self.atoms, self.cells = [each for each in atoms if each.weight.any()] or atoms, cells
        self.exact_mean: Array | None = None  # where the atoms are draws

    @classmethod
    def of(cls, draws: Sequence[Sequence[LawPart]], shape: tuple[int, ...]) -> CellMixture:
        """The even mixture over some draws, each of which has the same parts."""
        alike: dict[Any, list[_Atoms]] = {}
        for parts in draws:
            for place, part in enumerate(parts):
                atoms = _atoms_of(part._replace(family=part.family.partition(",")[0]), shape)
                alike.setdefault((place, *[each.shape for each in atoms.arrays]), []).append(atoms)

        def joined(group: list[_Atoms]) -> _Atoms:
            count = len(group[0].weight)
            stacks = [
                arrays[0]
                if place and len(arrays[0]) == 1 and all(np.array_equal(arrays[0], each) for each in arrays)
                else np.concatenate([np.broadcast_to(each, (count, each.shape[1])) for each in arrays])
                for place, arrays in enumerate(zip(*[each.arrays for each in group]))
            ]
            return group[0].of([stacks[0] / len(draws), *stacks[1:]])

        return cls([joined(group) if len(draws) > 1 else group[0] for group in alike.values()], math.prod(shape))

    @classmethod
    def on_points(cls, values: Array, probabilities: Array) -> CellMixture:
        points, weight = values[:, None], probabilities.reshape(len(values), -1)
        return cls([_Atoms(EXACTLY, weight, points, points, (points,))], weight.shape[1])

    @property
    def size(self) -> int:
        return sum(np.broadcast(*each.arrays).size for each in self.atoms)

    def _summed(self, values: Iterable[Array]) -> Array:
        first, *others = (atoms.total(each) for atoms, each in zip(self.atoms, values))
        return np.broadcast_to(sum(others, first), self.cells)

    def moments(self) -> tuple[Array, Array]:
        """The mean and the standard deviation."""
        return self._moments

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        found = [each.moments() for each in self.atoms]
        mean = self._summed(first for first, _ in found)
        if self._only is not None:
            return mean, np.broadcast_to(np.sqrt(found[0][1][0]), self.cells)
        variance = self._summed((first - mean) ** 2 + second for first, second in found)
        return mean if self.exact_mean is None else self.exact_mean, np.where(np.isinf(mean), np.inf, np.sqrt(variance))

    def tail(self, x: Any, upper: bool = False, closed: bool = True) -> Array:
        """As `ScalarLaw.tail`."""
        return np.minimum(self._summed(each.tail(np.reshape(x, (1, -1)), upper, closed) for each in self.atoms), 1.0)

    @cached_property
    def _only(self) -> _Atoms | None:
        first, *others = self.atoms
        return None if others or len(first.weight) > 1 or (first.weight != 1).any() else first

    def _among(self, cells: Array) -> CellMixture:
        def cut(atoms: _Atoms) -> _Atoms:
            own = atoms.of(each[:, cells] if each.shape[1] > 1 else each for each in atoms.arrays)
            return replace(own, high=own.low) if atoms.low is atoms.high else own

        return CellMixture(list(map(cut, self.atoms)), len(cells))

    def normal_scores(self, x: Array, uniform: Any) -> Array:
        """Randomised quantile residuals (Dunn and Smyth, 1996). `uniform()` places a value within its own mass."""
        from scipy.special import ndtri

        if (only := self._only) and only.family != EXACTLY and only.law.is_normal and not only.law.is_truncated:
            return (x - only.arguments[0][0]) / only.arguments[1][0]
        smooth = not any(a.family == EXACTLY or a.law.discrete or a.law.is_truncated for a in self.atoms)
        share = None if smooth else uniform()

        def tail(mixture: CellMixture, cells: Any, upper: bool) -> Array:
            closed = mixture.tail(x[cells], upper)
            return closed if share is None else closed + share[cells] * (mixture.tail(x[cells], upper, False) - closed)

        below = tail(self, slice(None), False)
        scores, far = ndtri(np.maximum(below, LEAST_TAIL)), np.flatnonzero(below > 1 - 1e-6)
        if len(far):
            scores[far] = -ndtri(np.maximum(tail(self._among(far), far, True), LEAST_TAIL))
        return scores

    def quantile(self, p: Any) -> Array:
        """The least value whose distribution function reaches p, by regula falsi with bisection."""
        from scipy.special import ndtri

        only = self._only
        if only and (only.family == EXACTLY or not only.law.discrete or self.cells < _FEWEST_SEARCHED_COUNTS):
            found = only.arguments[0] if only.family == EXACTLY else only.law.quantile(np.reshape(p, (1, -1)))
            return np.broadcast_to(found[0], self.cells)
        p, (mean, sd) = np.broadcast_to(p, self.cells) * (1 - 1e-13), self.moments()
        if (certain := np.isfinite(mean) & (sd <= 1e-14 * abs(mean))).any():
            found, others = np.array(mean), np.flatnonzero(~certain)
            found[others] = self._among(others).quantile(p[others]) if len(others) else 0.0
            return np.where(certain & (abs(mean - np.round(mean)) <= 1e-14 * abs(mean)), np.round(mean), found)
        whole, scale = all(each.is_whole for each in self.atoms), np.where((sd > 0) & (sd < np.inf), sd, 1.0)
        guess = np.where(np.isfinite(mean), mean, 0.0) + ndtri(p) * scale
        (low, under), (high, over) = (self._bracket(p, guess, side * scale / 4, whole) for side in (-1, 1))
        cells, mixture = np.arange(self.cells), self
        for number in range(_MOST_NARROWINGS):
            a, b, fa, fb = (each[cells] for each in (low, high, under, over))
            least = 1.0 if whole else _TOLERANCE * np.maximum(np.maximum(abs(a), abs(b)), 1e-6 * scale[cells])
            pending = (b - a > least) & np.isfinite(b - a) & (whole | (fb > _TOLERANCE) | (-fa > 1e3 * _TOLERANCE))
            if not pending.any():
                break
            if 2 * pending.sum() < len(cells):
                cells, mixture = cells[pending], mixture._among(np.flatnonzero(pending))
                continue
            # Overshooting the secant's root a little brings the far end of the bracket in too.
            share = fa / (fa - fb)
            share = (
                0.5
                if number % 4 == 3
                else np.where(share < 0.5, 1.01 * share, 1 - 1.01 * (1 - share))
                if number % 2
                else share
            )
            x = np.where((a < 0) & (b > 0), 0.0, a + (b - a) * np.clip(share, 1e-6, 1 - 1e-6))
            x = np.clip(np.round(x), a + 1, b - 1) if whole else x
            excess = mixture.tail(x) - p[cells]
            for ends, values, moved in (low, under, pending & (excess < 0)), (high, over, pending & (excess >= 0)):
                ends[cells[moved]], values[cells[moved]] = x[moved], excess[moved]
        for each in (each for each in self.atoms if each.family == EXACTLY and not whole):
            inside = (each.weight > 0) & (each.low == each.high) & (each.low > low) & (each.low <= high)
            high = np.minimum(high, np.where(inside & np.isfinite(high), each.low, np.inf).min(0))
        return np.where(np.isinf(low), low, np.where(np.isnan(over), np.nan, high))

    def _bracket(self, p: Array, guess: Array, step: Array, whole: bool) -> tuple[Array, Array]:
        """A point on this side of each quantile, and the distribution function there less p."""
        x, excess, cells = np.empty(self.cells), np.empty(self.cells), np.arange(self.cells)
        for number in range(_MOST_WIDENINGS):
            tried = guess[cells] + step[cells] * 4.0**number
            x[cells] = np.round(tried) if whole else tried
            excess[cells] = (self._among(cells) if number else self).tail(x[cells]) - p[cells]
            if not len(cells := cells[np.where(step[cells] > 0, excess[cells] < 0, excess[cells] >= 0)]):
                break
        x[cells] = np.copysign(np.inf, step[cells])
        return x, excess
