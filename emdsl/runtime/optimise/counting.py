"""The number of parameters: the free values, less the directions in which the objective is flat at every point."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from emdsl.runtime.base.spec import Array, Values
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.coordinates import Chart
from emdsl.runtime.objective.engine import Engine
from emdsl.runtime.objective.function import Objective, Point
from emdsl.runtime.objective.units import logliks_by_unit

_NEGLIGIBLE = 1e-6  # a singular value, of a matrix whose columns have length 1
_OUTLYING_SCORE = 1e3  # times the median
_SPARE_POINTS = 3
_MOST_MIXED_LABELS = 50
_MOST_RANKED_VALUES = 400
_UNITS_PER_VALUE = 20
_UNITS_FOR_SYMMETRIES = 1000
_MOST_CONFIRMING_UNITS = 1_000_000

# A vector field: the velocity of element `to[e]` is the value of element `source[e]`, or 1 where there is no source.
Field = tuple[Array, Array | None]


def count_parameters(
    objective: Objective, sample: Objective, point: Point, dataset: Dataset, flat: int | None, x: Array
) -> int:
    """`flat` bounds the directions that are flat at the maximum, if it was measured. Generic points lie near `x`."""
    count = _count_free(objective, point)
    if flat == 0 or not count:
        return count
    redundant = _count_symmetries(_smaller(sample), objective, x)
    if count > _MOST_RANKED_VALUES or objective.space.spec.has_prior:
        return count - redundant
    if _has_dependent_inputs(sample.engine.dataset) if flat is None else flat > redundant:
        redundant = max(redundant, min(_rank_deficiency(objective, x, dataset), flat or count))
    return count - redundant


def _smaller(sample: Objective) -> Objective:
    """A symmetry shows on few rows, even where the parameters are too many to be fitted to them."""
    engine = sample.engine
    if engine.dataset.units < 4 * _UNITS_FOR_SYMMETRIES:
        return sample
    few = engine.dataset.sample(_UNITS_FOR_SYMMETRIES, np.random.default_rng(0))
    return replace(sample, engine=Engine(engine.spec, few, engine.form, engine.threads))


def _selected(objective: Objective, point: Point) -> Array:
    """The elements whose score depends on the data, as opposed to the prior alone."""
    assert point.expectation is not None
    score = objective.score(point)
    if not objective.engine.spec.has_prior:
        return score != 0
    # With a parameter for each row, the statistics include the rows' labels, which are positions and no sums.
    sums = vars(point.expectation.sums)
    doubled = Values(**{name: value * (2 if np.asarray(value).dtype == float else 1) for name, value in sums.items()})
    return objective.score(point, doubled) != score


def _count_free(objective: Objective, point: Point) -> int:
    """The values that domains and fixing leave free, less the elements of a simplex that no row could select."""
    space, shares = objective.space, objective.space.mask("simplex")
    counted = space.free
    if shares.any() and not (_selected(objective, point) & (point.x > 0))[shares].all():
        finite = {latent.name for latent in space.spec.latents if latent.labels is not None}
        even = replace(objective, invent=lambda _: lambda name, shape: np.ones(shape) if name in finite else None)
        inside = even.at(space.settle(np.where(shares, point.x + 0.1, point.x)))
        if inside.valid:
            counted = counted & (_selected(even, inside) | ~shares)
    count, score = 0, objective.score(point)
    for slot in space.slots.values():
        free = slot.of(counted)
        if slot.domain == "simplex":
            # Where only some elements are read, the others hold the rest of the mass, and nothing presses on them.
            rest = (slot.of(point.x) * (slot.free & ~free)).sum(-1) > 1e-6
            rest &= abs((slot.of(point.x) * slot.of(score)).sum(-1)) < 0.05
            count += np.maximum(free.sum(-1) + rest - 1, 0).sum()
        else:
            count += slot.count(free)
    return int(count)


def _generic_point(space: Space, x: Array, rng: np.random.Generator, reach: Array | float = 0.1) -> Array:
    """A random point near `x`, and off its edges, at which no coincidence is left."""
    moved = {}
    for name, slot in space.slots.items():
        values, noise = slot.of(x), rng.normal(size=slot.shape) * slot.of(np.broadcast_to(reach, x.shape))
        typical = float(np.sqrt(np.mean(values**2))) or 1.0
        if slot.domain == "covariance":
            spread = np.sqrt(np.diagonal(values, 0, -2, -1))[..., None]
            factor = spread * (0.3 * np.eye(slot.shape[-1]) + noise / slot.shape[-1] ** 0.5)
            moved[name] = values + factor @ factor.mT
        elif slot.domain in ("positive", "simplex"):
            moved[name] = (values + 0.1 * np.median(values)) * np.exp(noise) + 1e-3 * (slot.domain == "simplex")
        elif np.isfinite(width := slot.high - slot.low):
            moved[name] = 0.8 * values + 0.2 * (slot.low + width * rng.uniform(0.2, 0.8, slot.shape))
        else:
            moved[name] = values + noise * typical
    return space.settle(space.join(moved))


def _families(space: Space) -> Iterator[list[Field]]:
    """Small sets of fields, in whose spans a linear symmetry would lie.

    Shifts and scalings of whole parameters form a family, and so do those at each label of a dimension. Two labels of
    a dimension that the data do not have can also be mixed, in all classes at once or in each.
    """
    spec, size = space.spec, space.givens.size
    slots = [
        slot
        for slot in space.slots.values()
        if slot.domain not in ("simplex", "unit", "orthogonal") and slot.free.any()
    ]
    numbers = np.arange(space.size)

    def lines(place: dict[str, int]) -> Iterator[tuple[str, list[str], Array]]:
        for slot in slots:
            if all(dim in slot.parameter.dims for dim in place):
                index = tuple(place.get(dim, slice(None)) for dim in slot.parameter.dims)
                yield slot.domain, [dim for dim in slot.parameter.dims if dim not in place], slot.of(numbers)[index]

    dims = list(dict.fromkeys(dim for slot in slots for dim in slot.parameter.dims))
    classes = {latent.labels for latent in spec.latents}
    in_data = {dim for column in spec.columns for dim in (*column.dims, column.labels)}
    mixed = [dim for dim in dims if dim not in classes | in_data and size[dim] <= _MOST_MIXED_LABELS]
    for place in [{}, *({dim: at} for dim in dims if size[dim] <= _MOST_RANKED_VALUES for at in range(size[dim]))]:
        parts = list(lines(place))
        if sum(each.size for *_, each in parts) == 1:  # one element is level only where it has no gradient at all
            continue
        shifts: list[Field] = [(np.ravel(each), None) for domain, _, each in parts if domain in ("real", "ordered")]
        yield [*shifts, *((np.ravel(each), np.ravel(each)) for *_, each in parts)]
        for dim in mixed if place.keys() <= classes else ():
            axes = [np.moveaxis(each, at, 0) for _, own, each in parts for at in range(len(own)) if own[at] == dim]
            for pair in combinations(range(size[dim]), 2) if axes else ():
                yield [(np.ravel(each[a]), np.ravel(each[b])) for each in axes for a, b in (pair, pair[::-1])]


def _count_symmetries(sample: Objective, objective: Objective, x: Array) -> int:
    """The dimension of the fields that are at right angles to the gradient at every one of a few generic points.

    These are shifts, scalings and rotations. The number of passes does not grow with the sizes of the parameters.
    """
    space, rng = objective.space, np.random.default_rng(0)
    families = [family for family in _families(space) if family]
    if not families or max(map(len, families)) > _MOST_MIXED_LABELS:
        return 0
    count, reach = max(map(len, families)) + _SPARE_POINTS, np.full(space.size, 0.1)
    points, gradients = np.zeros((0, space.size)), np.zeros((0, space.size))
    for _ in range(2):
        tried = (sample.at(_generic_point(space, x, rng, reach), for_m_step=False) for _ in range(count))
        found = [(point.x, sample.score(point)) for point in tried if point.valid]
        if len(found) < count - 1 or not np.isfinite(found).all():
            return 0
        points, gradients = (np.vstack([old, *new]) for old, new in zip((points, gradients), zip(*found)))
        level = [[*_level_fields(family, points, gradients)] for family in families]
        if not (families := [family for family, own in zip(families, level) if own]):
            return 0
        fields = np.concatenate([*filter(None, level)])
        # Again with steps of equal effect, since a large step in one parameter can hide the others' effects.
        real = [slot for slot in space.slots.values() if slot.domain == "real"]
        effects = [np.linalg.norm(slot.of(x)) * np.linalg.norm(gradients[:, slot.span]) for slot in real]
        for slot, effect in zip(real, effects):
            reach[slot.span] *= min(filter(None, effects)) / effect if effect else 1.0
    if sample.engine is not objective.engine:  # a sample may lack the rows that break a symmetry
        point = objective.at(points[0], for_m_step=False)
        terms = fields * (objective.score(point) if point.valid else np.nan)
        if not (abs(terms.sum(1)) <= 10 * _NEGLIGIBLE * abs(terms).sum(1)).all():
            return _count_symmetries(objective, objective, x)
    # A field does not count for what has no gradient at all, and must leave the held elements alone.
    fields = fields * (gradients.any(0) | ~space.free) / np.sqrt(np.mean(points**2, 0) + 1e-300)
    for slot in space.slots.values():
        if slot.domain == "covariance":
            matrices = fields[:, slot.span].reshape(-1, *slot.shape)
            fields[:, slot.span] = (matrices + matrices.mT).reshape(len(fields), -1) / 2
    moving = fields.any(0)
    return _rank_beyond_held(fields[:, moving], ~space.free[moving])


def _level_fields(family: list[Field], points: Array, gradients: Array) -> Iterator[Array]:
    """The combinations of a family along which the objective is level at all the points, as velocities at the first."""
    terms = [gradients[:, to] * (1.0 if source is None else points[:, source]) for to, source in family]
    slopes, sizes = (np.array([part(each).sum(1) for each in terms]).T for part in (np.asarray, np.abs))
    units = np.where(sizes.any(0), sizes.mean(0), 1.0)
    slopes = slopes / units / np.maximum((sizes / units).max(1, keepdims=True), 1e-300)
    _, roots, axes = np.linalg.svd(slopes, full_matrices=False)
    for weights in axes[roots < _NEGLIGIBLE]:
        velocity, scale = np.zeros(points.shape[1]), np.zeros(points.shape[1])
        for weight, (to, source) in zip(np.where(abs(weights) > 1e-4, weights, 0.0) / units, family):
            velocity[to] += (change := weight * (1.0 if source is None else points[0, source]))
            scale[to] += abs(change)
        if (abs(velocity) > 1e-4 * scale).any():  # the fields of a family need not be independent
            yield velocity


def _rank_beyond_held(fields: Array, held: Array) -> int:
    fields = fields / np.maximum(np.linalg.norm(fields, axis=1, keepdims=True), 1e-300)
    ranks = [np.linalg.matrix_rank(each, tol=1e-4) if each.size else 0 for each in (fields, fields[:, held])]
    return int(ranks[0] - ranks[1])


def _has_dependent_inputs(sample: Dataset) -> bool:
    """Whether some combination of the rows' numeric inputs is constant, as under the trap of dummy variables."""
    if not (names := sample.row_inputs) or sample.has_distinct_inputs:
        return False
    lines = np.vstack([sample.whole.data[name][..., :2000].reshape(-1, min(sample.rows, 2000)) for name in names])
    lines = lines[np.ptp(lines, axis=1) > 0]
    return 1 < len(lines) <= _MOST_RANKED_VALUES and np.linalg.eigvalsh(np.corrcoef(lines))[0] < 1e-14 * len(lines)


def _rank_deficiency(objective: Objective, x: Array, dataset: Dataset) -> int:
    """Of the units' scores at a generic point. It finds any redundancy, at two passes over a sample for each value."""
    space, spec, rng = objective.space, objective.space.spec, np.random.default_rng(0)
    if not spec.divisible:
        return 0
    x, units = _generic_point(space, x, rng), max(2000, _UNITS_PER_VALUE * int(space.free.sum()))
    chart = Chart(space, x)
    u = chart.coordinates(x)
    steps = np.diag(1e-4 * np.where(chart.unitless, 1.0, abs(u)))[chart.independent(u)]

    def scores_along(ways: Array, sample: Dataset) -> Array:
        engine = Engine(spec, sample, spec.general)
        ends = ([space.values(chart.point(u + side * way)) for side in (1, -1)] for way in ways)
        return np.array([np.subtract(*(logliks_by_unit(engine, p, objective.level) for p in pair)) for pair in ends])

    scores = scores_along(steps, sample := dataset.sample(units, rng))
    if not (informed := scores.any(1)).any() or not np.isfinite(scores).all():
        return 0
    scores = scores[informed]
    # One unit with huge inputs must not drown the others.
    norms = np.nanmedian(np.where(scores == 0, np.nan, abs(scores)), axis=1, keepdims=True)
    scores = scores / np.maximum(abs(scores / norms).max(0) / _OUTLYING_SCORE, 1.0)
    norms = np.linalg.norm(scores, axis=1, keepdims=True)
    axes, roots, _ = np.linalg.svd(scores / norms, full_matrices=False)
    if (rank := int((roots > _NEGLIGIBLE).sum())) >= sample.units - 1:  # few units bound the rank themselves
        return 0
    level = axes.T[rank:] / norms.T
    if not len(level) or sample.units == dataset.units:
        return len(level)
    # A sample may lack the few rows that tell two columns apart.
    size = abs(level).max(1, keepdims=True)
    scores = scores_along(level / size @ steps[informed], whole := dataset.sample(_MOST_CONFIRMING_UNITS, rng)) * size
    tolerance = _NEGLIGIBLE * (whole.units / sample.units) ** 0.5
    return len(level) - int(np.linalg.matrix_rank(np.nan_to_num(scores), tol=10 * tolerance))
