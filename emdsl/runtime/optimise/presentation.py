"""One form for fits that are equally good: the order of classes, and the axes and signs of continuous latents.

A change that the model's structure does not guarantee is only proposed here, and kept if the objective stays the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations, islice

import numpy as np

from emdsl.runtime.base.spec import Array, Latent
from emdsl.runtime.objective.constraints import Slot, Space
from emdsl.runtime.objective.function import Objective
from emdsl.runtime.objective.newton import wrap_angle

_ORDERING_DOMAINS = ("real", "positive", "unit", "between", "ordered", "covariance", "simplex", "orthogonal")
_MOST_ORDERING_KEYS = 50
_MOST_PROPOSALS = 32  # of sets of parameters that might turn with a latent
_M_STEPS = 5

Place = dict[str, int]  # a position in each of some dimensions


def _wrapped_angles(space: Space, x: Array) -> Array:
    angles = space.join({name: slot.free & slot.parameter.angle for name, slot in space.slots.items()}) > 0
    return np.where(angles & space.mask("real"), wrap_angle(x), x)


def _component_order(space: Space, x: Array, dim: str) -> Array:
    """Rising in the first element of the first real parameter; later elements and other domains break ties."""
    slots = [slot for slot in space.slots.values() if slot.parameter.dims.count(dim) == 1]
    keys: list[Array] = []
    for slot in (slot for domain in _ORDERING_DOMAINS for slot in slots if slot.domain == domain):
        lines = np.moveaxis(slot.of(x), slot.parameter.dims.index(dim), -1).reshape(-1, space.givens.size[dim])
        if slot.domain == "simplex":
            keys += list(np.round(-lines[:_MOST_ORDERING_KEYS], 3))
        else:
            keys += [np.round((line - line.min()) / (np.ptp(line) or 1.0), 4) for line in lines[:_MOST_ORDERING_KEYS]]
    return np.lexsort(keys[::-1]) if keys else np.arange(space.givens.size[dim])


def relabelling(space: Space, dim: str, order: Array) -> Array:
    """For each element of `x`, the element that it comes from when a dimension's labels are put in this order."""
    source = np.arange(space.size)
    for slot in space.slots.values():
        for axis in np.flatnonzero(np.array(slot.parameter.dims) == dim):
            slot.of(source)[...] = slot.of(source).take(order, axis)
    return source


def keeps_held(space: Space, source: Array) -> bool:
    held = space.join({name: slot.held for name, slot in space.slots.items()})
    return np.array_equal(held[source], held, equal_nan=True)


def _among_alike(space: Space, dim: str, order: Array) -> Array:
    """The order, applied only within each set of labels that have the same held values."""
    size = len(order)
    slots = [slot for slot in space.slots.values() if slot.parameter.dims.count(dim) == 1]
    held = [np.moveaxis(slot.held, slot.parameter.dims.index(dim), 0).reshape(size, -1) for slot in slots]
    kind = np.unique(np.nan_to_num(np.hstack([np.zeros((size, 1)), *held]), nan=np.inf), axis=0, return_inverse=True)[1]
    result = np.empty_like(order)
    result[np.argsort(kind, kind="stable")] = order[np.argsort(kind[order], kind="stable")]
    return result


def _part(slot: Slot, x: Array, place: Place) -> Array:
    """A view of a parameter at these positions, with all of its axes."""
    index = [slice(place[dim], place[dim] + 1) if dim in place else slice(None) for dim in slot.parameter.dims]
    return slot.of(x)[(*index, ...)]


def _turned(x: Array, slots: Sequence[Slot], place: Place, dim: str | None, matrix: Array) -> Array:
    """These parameters, times a matrix along each axis of `dim`. Those with no such axis are negated."""
    x = x.copy()
    for slot in slots:
        part, axes = _part(slot, x, place), [axis for axis, own in enumerate(slot.parameter.dims) if own == dim]
        for axis in axes:
            part[...] = np.moveaxis(np.moveaxis(part, axis, -1) @ matrix, -1, axis)
        if not axes:
            np.negative(part, out=part)
    return x + 0.0


class _Presentation:
    def __init__(self, sample: Objective, x: Array) -> None:
        self.sample, self.space, self.x = sample, sample.space, x
        self.source = np.arange(len(x))
        self._value: float | None = None

    def as_good(self, x: Array) -> bool:
        if self._value is None:
            self._value = self.sample.value(self.x)
        return abs(self.sample.value(x) - self._value) < 1e-8 * (self.sample.n + abs(self._value))

    def _allowed(self, x: Array) -> bool:
        moved = [slot for slot in self.space.slots.values() if (slot.of(x) != slot.of(self.x)).any()]
        return (x == self.x)[~self.space.free].all() and not any(slot.fault(slot.of(x)) for slot in moved)

    def sort(self, dim: str, keys: Array) -> None:
        order = _component_order(self.space, keys, dim)
        source = relabelling(self.space, dim, order)
        if keeps_held(self.space, source):
            self.x = self.x[source]
        elif (x := self._with_new_reference(self.x[source], dim)) is not None:
            self.x = x
        elif keeps_held(self.space, source := relabelling(self.space, dim, _among_alike(self.space, dim, order))):
            self.x = self.x[source]
        else:
            return
        self.source = self.source[source]

    def _with_new_reference(self, permuted: Array, dim: str) -> Array | None:
        """Bring back the held values, such as the 0 of a reference class, with no change to the posterior."""
        x, exact = permuted, True
        for slot in self.space.slots.values():
            if (slot.of(x) != slot.hold(slot.of(x))).any():
                if slot.domain not in ("real", "positive") or not slot.free.any():
                    return None
                proposals = list(self._shifts(x, slot, dim))
                found = next(filter(self.as_good, proposals), None)
                x, exact = proposals[0] if found is None else found, exact and found is not None
        if not exact and (posterior := self.sample.at(permuted)).valid:  # M-steps under the permuted posterior
            for _ in range(_M_STEPS):
                x = self.sample.m_step(replace(posterior, x=x))
        return x if self._allowed(x) and self.as_good(x) else None

    def _shifts(self, x: Array, slot: Slot, dim: str) -> Iterator[Array]:
        """Each line along `dim` is measured from its held element. Another parameter may take up the difference."""
        axis = max(at for at, own in enumerate(slot.parameter.dims) if own == dim)
        take, give, none = (np.subtract, np.add, 0.0) if slot.domain == "real" else (np.divide, np.multiply, 1.0)
        offset = np.nan_to_num(np.fmax.reduce(take(slot.of(x), slot.held), axis, keepdims=True), nan=none)
        x = x.copy()
        slot.of(x)[...] = slot.hold(take(slot.of(x), offset))
        yield x
        rest = slot.parameter.dims[:axis] + slot.parameter.dims[axis + 1 :]
        for other in self.space.slots.values():
            if other is not slot and other.domain in (slot.domain, "ordered") and rest in ((), other.parameter.dims):
                for change in (give, take):
                    y = x.copy()
                    other.of(y)[...] = change(other.of(x), offset.squeeze(axis))
                    yield y

    def align(self, slot: Slot) -> None:
        """Where the fit cannot tell, an orthogonal matrix has its longest axis first, and each axis points up."""
        dims, size = slot.parameter.dims, slot.shape[-1]
        others = [s for s in self.space.slots.values() if s is not slot and s.parameter.dims[-1:] == dims[-1:]]
        for axis, across in ((-1, -2), (-2, -1)):  # its columns, then its rows
            for lengths in others:
                keys, source = lengths.of(self.x), np.arange(self.space.size)
                keys = keys if lengths.parameter.dims[:-1] == dims[:-2] else keys.reshape(-1, size)[0]
                order = np.argsort(-keys, kind="stable")
                for each, places, along in (lengths, order, -1), (slot, np.expand_dims(order, across), axis):
                    each.of(source)[...] = np.take_along_axis(
                        each.of(source), np.broadcast_to(places, each.shape), along
                    )
                if self._allowed(self.x[source]) and self.as_good(self.x[source]):
                    self.x, self.source = self.x[source], self.source[source]
            x = self.x.copy()
            largest = np.take_along_axis(slot.of(x), abs(slot.of(x)).argmax(across, keepdims=True), across)
            slot.of(x)[...] = slot.hold(slot.of(x) * np.sign(largest))
            self.x = x if self.as_good(x) else self.x

    def orient(self, latent: Latent) -> None:
        """For each class where the slopes have classes, and then for all together."""
        space = self.space
        slopes = [space.slots[name] for name in latent.slopes]
        used = {dim for slot in slopes for dim in slot.parameter.dims}
        own = [dim for dim in (*latent.shape, *latent.loops) if dim not in space.spec.plates]
        classes = dict.fromkeys(each.labels for each in space.spec.latents if each.labels in used)
        dim = own[0] if own else None
        for place in [*({each: at} for each in classes if each for at in range(space.givens.size[each])), {}]:
            if dim in used and dim not in place:
                self._to_principal_axes(slopes, place, str(dim))
            for at in range(space.givens.size[dim] if dim else 1):
                self._to_positive_slopes(slopes, place, dim, at)

    def _movable(self, place: Place) -> list[Slot]:
        slots = self.space.slots.values()
        return [each for each in slots if each.high > 0 > each.low and place.keys() <= set(each.parameter.dims)]

    def _to_principal_axes(self, slopes: list[Slot], place: Place, dim: str) -> None:
        """Where any rotation is as good, the slopes' columns are made orthogonal, with the longest first."""
        slots = [slot for slot in self._movable(place) if dim in slot.parameter.dims]
        names = {slot.name for slot in slots}
        columns = [
            np.moveaxis(_part(s, self.x, place), s.parameter.dims.index(dim), -1) for s in slopes if s.name in names
        ]
        if columns and (size := columns[0].shape[-1]) > 1:
            stacked = np.vstack([each.reshape(-1, size) for each in columns])
            x = _turned(self.x, slots, place, dim, np.linalg.eigh(stacked.T @ stacked)[1][:, ::-1])
            if self._allowed(x) and self.as_good(x):
                self.x = x

    def _to_positive_slopes(self, slopes: list[Slot], place: Place, dim: str | None, at: int) -> None:
        """Find the parameters whose signs change with that of one element of a latent."""
        movable, here = self._movable(place), place | ({dim: at} if dim else {})
        totals = {
            slot.name: _part(slot, self.x, here).sum() for slot in slopes if place.keys() <= set(slot.parameter.dims)
        }
        if min(totals.values(), default=0.0) >= 0:
            return
        size = self.space.givens.size[dim] if dim else 1
        mirror = np.diag(np.where(np.arange(size) == at, -1.0, 1.0))
        likeliest = [slot for slot in movable if slot.name in totals or dim in slot.parameter.dims]
        subsets = chain.from_iterable(combinations(movable, count) for count in range(1, len(movable) + 1))
        proposals = (each for each in chain([likeliest], subsets) if any(slot.name in totals for slot in each))
        for slots in islice(proposals, _MOST_PROPOSALS):
            x = _turned(self.x, slots, place, dim, mirror)
            if self._allowed(x) and self.as_good(x):
                self.x = x if sum(totals.get(slot.name, 0.0) for slot in slots) < 0 else self.x
                return


def canonical_form(
    objective: Objective, sample: Objective, x: Array, given: bool, restated: Callable[[Array], Array] = np.asarray
) -> tuple[Array, Array]:
    """The fit as it is reported, and for each element the place that it had. A start that was `given` sets the form.

    `sample` is the objective on little data. `restated` gives the parameters as the user will see them.
    """
    space = objective.space
    x = _wrapped_angles(space, x)
    if given:
        return x, np.arange(len(x))
    for judge in (sample, objective):
        shown = _Presentation(judge, x)
        for latent in space.spec.latents:
            if latent.slopes:
                shown.orient(latent)
        for slot in space.slots.values():
            if slot.domain == "orthogonal":
                shown.align(slot)
        for dim in space.spec.dims:
            if dim.exchangeable:
                shown.sort(dim.name, restated(shown.x))
        # A sample may lack the rows that tell two forms apart.
        unsure = judge.engine is not objective.engine and (shown.x != x[shown.source]).any()
        if not unsure or _Presentation(objective, x).as_good(shown.x):
            break
    return shown.x, shown.source
