"""The order in which components are reported, and the count of parameters."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from emdsl.runtime.base.spec import Array, Values
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.function import Objective, Point
from emdsl.runtime.objective.newton import wrap_angle

_ORDERING_DOMAINS = ("real", "positive", "unit", "between", "ordered", "covariance", "simplex")
_MOST_ORDERING_KEYS = 50


def wrapped_angles(space: Space, x: Array) -> Array:
    angles = space.join({name: slot.free & slot.parameter.angle for name, slot in space.slots.items()}) > 0
    return np.where(angles & space.mask("real"), wrap_angle(x), x)


def _component_order(space: Space, x: Array, dim: str) -> Array:
    """Rising in the first element of the first real parameter; later elements and other domains break ties."""
    slots = [slot for slot in space.slots.values() if slot.parameter.dims.count(dim) == 1]
    keys: list[Array] = []
    for slot in sorted(slots, key=lambda slot: _ORDERING_DOMAINS.index(slot.domain)):
        lines = np.moveaxis(slot.of(x), slot.parameter.dims.index(dim), -1).reshape(-1, space.givens.size[dim])
        if slot.domain == "simplex":
            keys += list(np.round(-lines[:_MOST_ORDERING_KEYS], 3))
        else:
            keys += [np.round((line - line.min()) / (np.ptp(line) or 1.0), 4) for line in lines[:_MOST_ORDERING_KEYS]]
    return np.lexsort(keys[::-1]) if keys else np.arange(space.givens.size[dim])


def ordered_components(space: Space, x: Array) -> Array:
    """The same fit with its interchangeable labels in a stable order, where no held element tells them apart."""
    x = x.copy()
    for dim in space.spec.dims:
        slots = [slot for slot in space.slots.values() if dim.name in slot.parameter.dims]
        if dim.exchangeable and slots and all(slot.all_free for slot in slots):
            order = _component_order(space, x, dim.name)
            for slot in slots:
                for axis in np.flatnonzero(np.array(slot.parameter.dims) == dim.name):
                    slot.of(x)[...] = slot.of(x).take(order, axis)
    return x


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


def count_parameters(objective: Objective, point: Point) -> int:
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
            count += (np.tril(free) if slot.domain == "covariance" else free).sum()
    return int(count)
