"""The parameters as one flat vector, with their domains and the elements that are held still."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import BARRIER, Array, Givens, Parameter, Spec, Values
from emdsl.runtime.dataset.cells import show_some
from emdsl.runtime.dataset.dimensions import label_positions
from emdsl.runtime.kernels.functions import remembering
from emdsl.runtime.objective.orthogonal import nearest_orthogonal

LEAST_POSITIVE = 1e-100  # stands in for a positive parameter of 0, by which generated code may divide
_LEAST_LATENT_CORRELATION = 1e-8  # of the eigenvalues; nearer to singular, rounding outweighs what is left to gain
_GIVEN_SLACK = 1e-6  # how far a user's sums and symmetries may be off, from rounding
_DOMAIN_BOUNDS = {"positive": (0.0, np.inf), "unit": (0.0, 1.0), "simplex": (0.0, 1.0)}
_MOST_NAMED_ELEMENTS = 6
# Domains that are fitted as another, with the diagonal held at a value. A generator is its rates: generated code does
# not depend on its diagonal, which `Space.named` fills in.
HELD_DIAGONALS = {"generator": ("positive", 0.0), "correlation": ("covariance", 1.0)}


def fitted_domain(parameter: Parameter) -> str:
    return HELD_DIAGONALS[parameter.domain][0] if parameter.domain in HELD_DIAGONALS else parameter.domain


@dataclass
class Slot:
    """One parameter's place in the flat vector. `domain` is the one that it is fitted in."""

    parameter: Parameter
    attribute: str
    span: slice
    held: Array  # in the declared shape; NaN where free

    def __post_init__(self) -> None:
        self.name, self.domain, self.shape = self.parameter.name, fitted_domain(self.parameter), self.held.shape
        self.low, self.high = _DOMAIN_BOUNDS.get(self.domain, self.parameter.bounds)
        if self.parameter.domain in HELD_DIAGONALS:
            self.held = np.where(_on_diagonal(self.held), HELD_DIAGONALS[self.parameter.domain][1], self.held)
        self.free = np.asarray(np.isnan(self.held))
        self.all_free = bool(self.free.all())

    @property
    def estimated(self) -> Array:
        """The free elements, and those that follow from them."""
        follows = self.parameter.domain == "generator"
        return self.free | _on_diagonal(self.held) & self.free.any(-1, keepdims=True) if follows else self.free

    def completed(self, values: Array) -> Array:
        """As the user sees it: a generator gets its diagonal."""
        if self.parameter.domain != "generator" or values.dtype == bool:
            return values.copy()
        rates = np.where(_on_diagonal(values), 0.0, values)
        return np.where(_on_diagonal(values), 0.0 - rates.sum(-1, keepdims=True), rates)

    def count(self, free: Array) -> int:
        """How many independent values these free elements have, in any domain but a simplex."""
        below = {"covariance": 0, "orthogonal": -1}.get(self.domain)
        return int((free if below is None else np.tril(free, below)).sum())

    def of(self, x: Array) -> Array:
        return x[self.span].reshape(self.shape)

    def hold(self, values: Array) -> Array:
        return values if self.all_free else np.where(self.free, values, self.held)

    @cached_property
    def mass(self) -> Array:
        """Of a simplex: what the free elements of each row share."""
        return np.maximum(1 - np.nansum(self.held, axis=-1, keepdims=True), 0)

    def share(self, counts: Array) -> Array:
        """A simplex whose free elements are in proportion to `counts`; NaN in rows that have none."""
        if self.all_free:
            return counts / counts.sum(-1, keepdims=True)
        counts = np.where(self.free, counts, 0.0)
        return self.hold(counts * (self.mass / counts.sum(-1, keepdims=True)))

    def fault(self, values: Array) -> str:
        """Why the values are outside the domain, or nothing. NaN stands for any value."""
        if np.isinf(values).any():
            return "must be finite"
        if self.parameter.domain in _MATRIX_FAULTS:
            return _MATRIX_FAULTS[self.parameter.domain](values)
        if (values < self.low).any() or (values > self.high).any():
            return "must not be negative" if self.high == np.inf else f"must lie between {self.low:g} and {self.high:g}"
        if self.domain == "simplex":
            excess = np.nansum(values, axis=-1) - 1
            if (np.where(np.isnan(values).any(-1), excess, abs(excess)) > _GIVEN_SLACK).any():
                return "must sum to 1 along its last axis"
        if self.domain == "ordered" and (values < np.fmax.accumulate(values, axis=-1)).any():
            return "must rise along its last axis"
        return ""

    def settle(self, values: Array) -> Array:
        """A point of the domain near `values` that has the held elements. Its free elements keep off new edges."""
        if self.domain == "simplex":
            shared = self.share(np.maximum(values, 0.0))
            return np.where(np.isnan(shared), self.share(np.ones(self.shape)), shared)
        if self.domain == "covariance":
            return _complete_covariance(self, (values + values.swapaxes(-1, -2)) / 2)
        if self.domain == "orthogonal":
            return self.hold(nearest_orthogonal(values))
        if self.domain == "ordered":
            return _complete_order(self, np.sort(values, axis=-1))
        return self.hold(np.clip(values, self.low, self.high))


def correlation_floor(matrices: Array) -> Array:
    """The least eigenvalue of each matrix, once it is scaled to a unit diagonal."""
    spread = np.sqrt(abs(np.diagonal(matrices, axis1=-2, axis2=-1)))
    spread = np.where(spread > 0, spread, 1.0)
    scaled = matrices / spread[..., None] / spread[..., None, :]
    return np.linalg.eigvalsh(np.where(np.isfinite(scaled), scaled, -1.0))[..., 0]


_remembered_floor = remembering(correlation_floor)


def _covariance_fault(values: Array) -> str:
    variance = np.diagonal(values, axis1=-2, axis2=-1)
    if (variance < 0).any():
        return "must not have a negative variance"
    scale = np.sqrt(variance[..., None] * variance[..., None, :])
    if (abs(values - values.swapaxes(-1, -2)) > _GIVEN_SLACK * np.where(np.isnan(scale), abs(values), scale)).any():
        return "must be symmetric"
    whole = ~np.isnan(values).any((-1, -2))
    return "must be positive definite" if (correlation_floor(values[whole]) < -1e-10).any() else ""


def _on_diagonal(matrices: Array) -> Array:
    return np.eye(matrices.shape[-1], dtype=bool)


def _correlation_fault(values: Array) -> str:
    if (abs(np.diagonal(values, axis1=-2, axis2=-1) - 1) > _GIVEN_SLACK).any():
        return "must have 1 on its diagonal"
    return "must lie between -1 and 1" if (abs(values) > 1 + _GIVEN_SLACK).any() else _covariance_fault(values)


def _generator_fault(values: Array) -> str:
    """A diagonal of 0 stands for whatever the rates make it."""
    rates, diagonal = np.where(_on_diagonal(values), 0.0, values), np.diagonal(values, axis1=-2, axis2=-1)
    if (rates < 0).any():
        return "must not be negative off its diagonal"
    unbalanced = (diagonal != 0) & (abs(diagonal + rates.sum(-1)) > _GIVEN_SLACK * abs(diagonal))
    return "must have rows that sum to 0" if unbalanced.any() else ""


def _orthogonal_fault(values: Array) -> str:
    unknown = np.isnan(values)
    if (unknown.any((-1, -2)) != unknown.all((-1, -2))).any():
        return "is orthogonal, so each of its matrices must be given whole or not at all"
    return "must be orthogonal" if (abs(values.mT @ values - _on_diagonal(values)) > _GIVEN_SLACK).any() else ""


_MATRIX_FAULTS = {
    "covariance": _covariance_fault,
    "correlation": _correlation_fault,
    "generator": _generator_fault,
    "orthogonal": _orthogonal_fault,
}


def _complete_covariance(slot: Slot, values: Array) -> Array:
    if slot.all_free or not slot.free.any():
        return slot.hold(values)
    diagonal = np.eye(slot.shape[-1], dtype=bool)
    ratio = np.sqrt(np.diagonal(slot.hold(values) / values, axis1=-2, axis2=-1))
    values = slot.hold(values * ratio[..., None] * ratio[..., None, :])  # keeps correlations under held variances
    for attempt in range(400):
        bad = (correlation_floor(values) < 1e-6)[..., None, None] & slot.free
        if not bad.any():
            break
        # Free variances grow; free covariances move as the least eigenvalues are raised.
        spread = np.sqrt(np.diagonal(values, axis1=-2, axis2=-1))
        scale = np.nan_to_num(spread[..., None] * spread[..., None, :])
        roots, axes = np.linalg.eigh(np.where(scale > 0, values / scale, diagonal))
        raised = (axes * np.maximum(roots, 0.1 / (1 + attempt))[..., None, :]) @ axes.swapaxes(-1, -2) * scale
        values = np.where(bad, np.where(diagonal, 2 * values, raised), values)
    return values


def _complete_order(slot: Slot, values: Array) -> Array:
    rows = np.array(slot.hold(values)).reshape(-1, slot.shape[-1])
    places = np.arange(slot.shape[-1])
    for row, free in zip(rows, slot.free.reshape(rows.shape)):
        if not free.all() and (np.diff(row) < 0).any():
            anchors, gap = places[~free], np.ptp(row) / len(row)
            row[:] = np.interp(places, anchors, row[~free]) + gap * (places - np.clip(places, anchors[0], anchors[-1]))
    return rows.reshape(slot.shape)


def _by_labels(where: str, value: Any, labels: list[list[Any]], into: Array) -> None:
    """Write `{"II": 0}`, `{"II": {"age": 0}}` or `{("II", "age"): 0}` into an array."""
    if not isinstance(value, Mapping):
        try:
            into[...] = np.array(value, dtype=float)
        except (TypeError, ValueError):
            raise InputError(f"{where} takes a number there, or values of the shape {into.shape}") from None
        return
    for key, inner in value.items():
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if not labels:
            raise InputError(f"{where} has no further axis for the label {first!r}")
        if (at := label_positions([first.item() if isinstance(first, np.generic) else first], labels[0])[0]) < 0:
            raise InputError(f"{where} has no label {first!r}; it has {show_some(labels[0])}")
        _by_labels(where, {tuple(rest): inner} if rest else inner, labels[1:], into[at, ...])


def _given_array(what: str, name: str, value: Any, dims: tuple[str, ...], shape: tuple[int, ...]) -> Array:
    try:
        array = np.array(value, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{what}: '{name}' must be a number or a regular array of numbers") from None
    if array.shape != shape and array.ndim:
        declared = f"[{', '.join(dims)}], which is {shape}" if dims else "a single number"
        raise InputError(f"{what}: '{name}' has shape {array.shape}, but is declared as {declared}")
    return np.array(np.broadcast_to(array, shape))


def _held_by_model(parameter: Parameter, givens: Givens) -> Array:
    held = np.full([givens.size[dim] for dim in parameter.dims], np.nan)
    for labels, value in parameter.fixes:
        for dim, label in zip(parameter.dims, labels):
            if label is not None and label not in givens.labels[dim]:
                raise InputError(f"fix {parameter.name}: dimension {dim} has no label {label!r}")
        index = tuple(
            slice(None) if at is None else givens.position(dim, at) for dim, at in zip(parameter.dims, labels)
        )
        values = np.array(value, dtype=float)
        if values.shape != held[index].shape[held[index].ndim - values.ndim :]:
            raise InputError(f"fix {parameter.name}: {values.shape} values do not fit the shape {held[index].shape}")
        held[index] = np.where(np.isnan(values), held[index], values)
    return held


class Space:
    """All the parameters. A point is a flat vector `x` of their elements, in order of declaration."""

    def __init__(self, spec: Spec, givens: Givens, fixed: Mapping[str, Any] | None = None) -> None:
        self.spec, self.givens = spec, givens
        self.slots: dict[str, Slot] = {}
        self.size = 0
        self.barrier = 0.0  # its weight, in the interior form
        given = self.read(fixed, "fixed")
        for parameter in spec.parameters:
            held = _held_by_model(parameter, givens)
            if parameter.name in given:
                held = np.where(np.isnan(given[parameter.name]), held, given[parameter.name])
            if fitted_domain(parameter) == "covariance":
                held = np.where(np.isnan(held), held.swapaxes(-1, -2), held)
            if parameter.domain == "simplex":  # where the held elements use up a row, the others can only be 0
                held = np.where(np.isnan(held) & (np.nansum(held, -1, keepdims=True) >= 1 - 1e-14), 0.0, held)
            slot = Slot(parameter, spec.attribute[parameter.name], slice(self.size, self.size + held.size), held)
            if not slot.all_free and (fault := slot.fault(held)):
                raise InputError(f"fixed: '{slot.name}' {fault}")
            if (slot.estimated & (abs(held) > 0)).any():
                raise InputError(f"fixed: the diagonal of '{slot.name}' follows from its rates, so fix those instead")
            self.slots[slot.name] = slot
            self.size += held.size
        self.free = self.join({name: slot.free for name, slot in self.slots.items()}) > 0
        self.positive = self.join({name: slot.domain == "positive" for name, slot in self.slots.items()}) > 0
        self._floors = {
            name: _LEAST_LATENT_CORRELATION for name, slot in self.slots.items() if slot.parameter.of_latent
        }
        self._layout = [(slot.attribute, slot.span, slot.shape) for slot in self.slots.values()]

    def read(self, given: Mapping[str, Any] | None, what: str) -> dict[str, Array]:
        """A user's values in their declared shapes, with NaN for those left open."""
        if given is None:
            return {}
        if not isinstance(given, Mapping):
            raise InputError(f"{what} must map names of parameters to values")
        dims = {parameter.name: parameter.dims for parameter in self.spec.parameters}
        for name in given:
            if name not in dims:
                raise InputError(f"{what}: the model has no parameter {name!r}; it has {', '.join(dims)}")
        values = {}
        for name, value in given.items():
            shape = tuple(self.givens.size[dim] for dim in dims[name])
            values[name] = _given_array(what, name, np.nan if isinstance(value, Mapping) else value, dims[name], shape)
            if isinstance(value, Mapping):
                _by_labels(f"{what}: '{name}'", value, [self.givens.labels[dim] for dim in dims[name]], values[name])
        return values

    def checked(self, given: Mapping[str, Any] | None, what: str) -> dict[str, Array]:
        values = self.read(given, what)
        for name, array in values.items():
            if fault := self.slots[name].fault(array):
                raise InputError(f"{what}: '{name}' {fault}")
        return values

    def values(self, x: Array, least_positive: float = LEAST_POSITIVE) -> Values:
        x = np.maximum(x, least_positive, out=np.array(x, float), where=self.positive)
        named = {attribute: x[span].reshape(shape) for attribute, span, shape in self._layout}
        return Values(**named, **{BARRIER: np.float64(self.barrier)})

    def named(self, x: Array) -> dict[str, Array]:
        return {name: slot.completed(slot.of(x)) for name, slot in self.slots.items()}

    def join(self, by_name: Mapping[str, Any]) -> Array:
        """The flat vector of arrays that broadcast to their declared shapes; 0 for a missing one."""
        x = np.zeros(self.size)
        for name, values in by_name.items():
            self.slots[name].of(x)[...] = values
        return x

    def flatten(self, p: Values) -> Array:
        return self.join({name: getattr(p, slot.attribute) for name, slot in self.slots.items()})

    def settle(self, x: Array) -> Array:
        return self.join({name: slot.settle(slot.of(x)) for name, slot in self.slots.items()})

    def holding(self, chosen: Array, x: Array) -> Space:
        """The same space, with some more elements held at their values in `x`."""
        held = np.where(chosen | ~self.free, x, np.nan)
        other = Space(self.spec, self.givens, {name: slot.hold(slot.of(held)) for name, slot in self.slots.items()})
        other.barrier, other._floors = self.barrier, dict(self._floors)
        return other

    def admit(self, x: Array) -> None:
        """Let `off_singular` leave this point as it is."""
        for name, floor in self._floors.items():
            self._floors[name] = min(floor, float(correlation_floor(self.slots[name].of(x)).min()))

    def off_singular(self, x: Array) -> Array:
        """With the free variances of latents raised just enough that their covariances can be inverted accurately."""
        for name, floor in self._floors.items():
            slot = self.slots[name]
            lack = floor - _remembered_floor(slot.of(x))
            if (lack > 0.01 * floor).any() and (lack < _GIVEN_SLACK).all():
                x = x.copy()
                slot.of(x)[...] *= 1 + np.maximum(lack, 0)[..., None, None] * np.eye(slot.shape[-1]) * slot.free
        return x

    def mask(self, *domains: str) -> Array:
        """The free elements of these domains."""
        return self.join({name: slot.free for name, slot in self.slots.items() if slot.domain in domains}) > 0

    def describe(self, chosen: Array) -> str:
        """The elements of a flat mask, in the user's names."""
        words = []
        for name, slot in self.slots.items():
            places = np.argwhere(slot.of(chosen))
            if len(places) == math.prod(slot.shape):
                words.append(name)
            elif len(places) > _MOST_NAMED_ELEMENTS:
                words.append(f"{len(places)} elements of {name}")
            else:
                words += [f"{name}[{', '.join(self._labels(slot, place))}]" for place in places]
        return ", ".join(words)

    def _labels(self, slot: Slot, place: Array) -> list[str]:
        labels = self.givens.labels
        return [str(labels[dim][at] if dim in labels else at) for dim, at in zip(slot.parameter.dims, place)]


def checked_params(spec: Spec, givens: Givens, params: Mapping[str, Any], what: str = "params") -> dict[str, Array]:
    """A value for every element of every parameter, in its shape and domain."""
    values = Space(spec, givens).checked(params, what)
    for parameter in spec.parameters:
        if parameter.name not in values or np.isnan(values[parameter.name]).any():
            raise InputError(f"{what}: a value is needed for every element of '{parameter.name}'")
    return values
