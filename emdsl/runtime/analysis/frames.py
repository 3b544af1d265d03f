"""Fitting inputs that lie far from 0 about their means, and almost collinear ones made orthogonal, where exact."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from emdsl.runtime.analysis.framed_priors import prior_precisions, with_framed_priors
from emdsl.runtime.analysis.information import Uncertainty, uncertainty
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Frame, Spec
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.engine import named_values
from emdsl.runtime.optimise.estimate import Estimate, Options, estimate

# Distances of an input's mean from 0, in standard deviations.
_FAR_ORIGIN = 10.0  # nearer than this, moving it gains little
_FAR_PLAIN_ORIGIN = 1e4  # the last resort: for textbook EM, whose iterates it can change, and for observations
_LOST_ORIGIN = 1e5  # from here a slope that is not moved may be lost, and so may a covariance that is
_ROUNDED_ORIGIN = 3e6  # from here it may be lost without a trace in the curvature
_ROUNDING_SPREAD = 1e-14  # of the mean; a column that varies less is constant
_ROWS_FOR_ORIGIN = 2000
_MOST_COLUMNS_IF_DEPENDENT = 500  # with more columns than rows, a prior must tell them apart, and the work is cubic
# What is left of a column beside the earlier ones, as a share of its length:
_ALMOST_COLLINEAR = 2e-3
_COLLINEAR_IF_RANDOM = 0.1
_COLLINEAR = 1e-13


def _small_sample(dataset: Dataset) -> Dataset:
    return dataset.sample(max(_ROWS_FOR_ORIGIN, dataset.width * 5 // 4), np.random.default_rng(0))


def _lies_beyond(distance: float, mean: Array, spread: Array) -> Array:
    """Which columns vary, and have a mean more than `distance` standard deviations from 0."""
    return (np.abs(mean) > distance * spread) & (spread > _ROUNDING_SPREAD * np.abs(mean))


def _pooled(mean: Array, spread: Array) -> tuple[Array, Array]:
    return np.asarray(np.mean(mean)), np.sqrt(np.mean(spread**2) + np.var(mean))


def _orthogonalising(columns: Array) -> tuple[Array, float]:
    """The matrix that takes from each of `columns` its part along the earlier ones, and the least share left of any."""
    columns, basis = np.array(columns, dtype=float), np.eye(len(columns))
    lengths, squares, least = np.linalg.norm(columns, axis=1), np.full(len(columns), np.inf), 1.0
    for at, column in enumerate(columns):
        combination = basis[at].copy()
        for _ in range(2):  # the second round takes out what rounding left
            parts = columns[:at] @ column / squares[:at]
            column -= parts @ columns[:at]
            combination -= parts @ basis[:at]
        if (left := np.linalg.norm(column)) > _COLLINEAR * lengths[at]:
            basis[at], squares[at], least = combination, left**2, min(least, left / lengths[at])
    return basis, least


def _are_far_from_collinear(columns: Array, share: float) -> bool:
    """A quick test by Cholesky's factor, whose diagonal is what is left of each column beside the earlier ones."""
    gram = columns @ columns.T
    try:
        return bool((np.diagonal(np.linalg.cholesky(gram)) ** 2 > share**2 * np.diagonal(gram)).all())
    except np.linalg.LinAlgError:
        return False


class _Frames:
    """The inputs to move, given the values that are held and those that a start is given."""

    def __init__(
        self, spec: Spec, dataset: Dataset, fixed: Mapping[str, Any] | None, init: Any = None, plain: bool = False
    ) -> None:
        self.spec, self.givens, self.chosen = spec, dataset.givens, dict[str, Frame]()
        self._steps: list[tuple[str, Frame]] = []
        self._with_priors: dict[str, None] = {}
        if not (names := {*spec.movable, *spec.designs, *spec.pinned}):
            return
        if not dataset.in_parts and names <= set(dataset.row_inputs) and dataset.has_distinct_inputs:
            return  # then no mean is far from 0 either
        space, sample = Space(spec, self.givens, fixed), _small_sample(dataset)
        self._held = {each: slot.held for each, slot in space.slots.items()}
        self.given = self._held | {each: space.slots[each].hold(v) for each, v in space.checked(init, "init").items()}
        scales, observed = sample.scales(), [column.name for column in spec.columns if column.observed]
        for name in spec.pinned:
            _refuse_if_lost(name, *scales[name], _ROUNDED_ORIGIN)
        for name, (_, own) in spec.movable.items():
            mean, spread = scales[name] if own else _pooled(*scales[name])
            far = _lies_beyond(_FAR_PLAIN_ORIGIN if plain or name in observed else _FAR_ORIGIN, mean, spread)
            changed = self._adopt(name, Frame(np.where(far, mean, 0.0))) if far.any() else ()
            if any(space.slots[each].domain == "covariance" for each in changed):
                _refuse_if_lost(name, mean, spread)
        for name in spec.designs:
            columns = self.chosen.get(name, Frame()).of(sample.whole.data[name])
            random = any(space.slots[each].domain == "covariance" for each, _ in spec.designs[name])
            enough = _COLLINEAR_IF_RANDOM if random and not plain else _ALMOST_COLLINEAR
            too_wide = len(columns) > max(columns.shape[1], _MOST_COLUMNS_IF_DEPENDENT)
            if too_wide or _are_far_from_collinear(columns, enough):
                continue
            basis, least = _orthogonalising(columns)
            if random and least < 1 / _LOST_ORIGIN:
                raise InputError(
                    f"the columns of the input {name} are too nearly collinear to have random slopes. "
                    "Subtract a constant from any that lies far from 0, before taking its powers."
                )
            if least < enough:
                rows = self._prior_as_rows(space, name) * (sample.n / dataset.n) ** 0.5
                self._adopt(name, Frame(basis=_orthogonalising(np.hstack([columns, rows]))[0] if rows.any() else basis))

    def _prior_as_rows(self, space: Space, name: str) -> Array:
        """A normal prior on the slopes acts as a further row for each, which may itself set the columns apart."""
        precision = np.zeros(self.givens.size[next(c.dims[1] for c in self.spec.columns if c.name == name)])
        for each, axis in self.spec.designs[name] if self.spec.has_prior else ():
            if space.slots[each].domain == "real" and (own := prior_precisions(space, space.slots[each])).any():
                self._with_priors[each] = None
                precision += np.moveaxis(own, axis, 0).reshape(len(precision), -1).mean(1)
        return np.diag(precision**0.5)

    def _adopt(self, name: str, step: Frame) -> Collection[str]:
        """Returns the parameters that change. Held values must stay, and a given one needs all that it depends on."""
        held, given = self._changed(self._held, name, step, 1), self._changed(self.given, name, step, 1)
        for each in held:
            moves = (held[each] != self._held[each]) & ~np.isnan(self._held[each])
            if moves.any() or (np.isnan(given[each]) & ~np.isnan(self.given[each])).any():
                return ()
        self._steps.append((name, step))
        self.chosen[name] = replace(step, origin=self.chosen.get(name, step).origin)
        return held

    @contextmanager
    def in_force(self, dataset: Dataset) -> Iterator[Dataset]:
        """The data in the new frames. Every sample and part of a data set shares its table of frames."""
        if self._with_priors:
            space = Space(self.spec, self.givens)
            dataset, zeros = copy(dataset), space.named(np.zeros(space.size))
            dataset.spec = with_framed_priors(space, [*self._with_priors], lambda own: self.moved({**zeros, **own}, -1))
        self.givens.frames.update(self.chosen)
        try:
            yield dataset
        finally:
            self.givens.frames.clear()

    def restated(self, space: Space, x: Array) -> Array:
        return space.join(self.moved(space.named(x), -1))

    def _changed(self, params: Mapping[str, Array], name: str, step: Frame, sign: int) -> dict[str, Array]:
        if step.origin is not None:
            gains = self.spec.movable[name][0](named_values(self.spec, params), self.givens, sign * step.origin)
            return {each: params[each] + gain for each, gain in gains.items()}
        assert step.basis is not None
        changed: dict[str, Array] = {}
        for each, axis in self.spec.designs[name]:
            slopes = np.array(np.moveaxis(changed.get(each, params[each]), axis, -1), dtype=float)
            if sign < 0:
                slopes = slopes @ step.basis
            else:  # the basis is a triangle with a unit diagonal
                for at in range(slopes.shape[-1] - 2, -1, -1):
                    slopes[..., at] -= slopes[..., at + 1 :] @ step.basis[at + 1 :, at]
            twice = each in changed  # a covariance, which rounding must leave symmetric
            changed[each] = (slopes + slopes.mT) / 2 if twice else np.moveaxis(slopes, -1, axis)
        return changed

    def moved(self, params: Mapping[str, Array], sign: int) -> dict[str, Array]:
        """The parameters in the new frames, or with `sign` -1, back in the user's."""
        params = dict(params)
        for name, step in self._steps[::sign]:
            params |= self._changed(params, name, step, sign)
        return params


def _refuse_if_lost(name: str, mean: Array, spread: Array, distance: float = _LOST_ORIGIN) -> None:
    if _lies_beyond(distance, mean, spread).any():
        raise InputError(
            f"the column {name} varies too little, beside its distance from 0, for its effect to be fitted. "
            f"Subtract a constant, such as {np.ravel(mean)[np.argmax(np.abs(mean))]:.10g}, from it."
        )


def _refuse_lost_slopes(spec: Spec, dataset: Dataset, found: Estimate, moved: Collection[str]) -> Estimate:
    """A column that could not be moved, and is nearly constant, makes a fit that is wrong as well as not identified."""
    if not found.identified:
        scales = _small_sample(dataset).scales()
        for column in spec.columns:
            if not (column.only_bound or column.name in moved) and column.name in scales:
                _refuse_if_lost(column.name, *scales[column.name])
    return found


def estimate_in_frames(spec: Spec, dataset: Dataset, options: Options) -> Estimate:
    frames = (
        _Frames(spec, dataset, options.fixed, options.init, not options.accelerate) if options.max_iter != 0 else None
    )
    if not (frames and frames.chosen):
        return _refuse_lost_slopes(spec, dataset, estimate(spec, dataset, options), ())
    init = options.init and {name: v for name, v in frames.moved(frames.given, 1).items() if name in options.init}
    restated = partial(frames.restated, Space(spec, dataset.givens))
    with frames.in_force(dataset) as moved:
        found = estimate(moved.spec, moved, replace(options, init=init, _restated=restated))
    return replace(_refuse_lost_slopes(spec, dataset, found, frames.chosen), params=frames.moved(found.params, -1))


def uncertainty_in_frames(
    dataset: Dataset, space: Space, x: Array, infinite: Array, level: int, threads: int | None, reml: bool
) -> Uncertainty:
    frames = _Frames(space.spec, dataset, {name: slot.held for name, slot in space.slots.items()})
    if not frames.chosen:
        return uncertainty(dataset, space, x, infinite, level, threads, reml)
    with frames.in_force(dataset) as moved:
        there = space.join(frames.moved(space.named(x), 1))
        found = uncertainty(moved, space, there, infinite, level, threads, reml, partial(frames.restated, space))
        return replace(found, x=x)
