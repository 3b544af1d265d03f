"""Fitting about the mean of an input that lies far from 0, where `Spec.movable` says that intercepts absorb it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from emdsl.runtime.constraints import Space
from emdsl.runtime.dataset import Dataset
from emdsl.runtime.engine import named_values
from emdsl.runtime.estimate import Estimate, Options, estimate
from emdsl.runtime.faults import InputError
from emdsl.runtime.information import Uncertainty, uncertainty
from emdsl.runtime.spec import Array, Spec, Values

# Distances of an input's mean from 0, in standard deviations.
_FAR_ORIGIN = 10.0  # nearer than this, moving it gains little
_FAR_PLAIN_ORIGIN = 1e4  # moving it can change the iterates of textbook EM, so there it is the last resort
_LOST_ORIGIN = 1e5  # from here a slope that is not moved may be lost, and so may a covariance that is
_ROUNDING_SPREAD = 1e-14  # of the mean; a column that varies less is constant
_ROWS_FOR_ORIGIN = 2000


def _sampled_scales(dataset: Dataset) -> dict[str, tuple[Array, Array]]:
    return dataset.sample(_ROWS_FOR_ORIGIN, np.random.default_rng(0)).scales()


def _lies_beyond(distance: float, mean: Array, spread: Array) -> Array:
    """Which columns vary, and have a mean more than `distance` standard deviations from 0."""
    return (np.abs(mean) > distance * spread) & (spread > _ROUNDING_SPREAD * np.abs(mean))


class _Origins:
    """The inputs to move, given the values that are held and those that a start is given."""

    def __init__(
        self, spec: Spec, dataset: Dataset, fixed: Mapping[str, Any] | None, init: Any = None, plain: bool = False
    ) -> None:
        self.spec, self.givens, self.chosen = spec, dataset.givens, dict[str, Array]()
        scales = _sampled_scales(dataset) if spec.movable else {}
        for name in spec.movable:
            mean, spread = scales[name]
            far = _lies_beyond(_FAR_PLAIN_ORIGIN if plain else _FAR_ORIGIN, mean, spread)
            if not far.any():
                continue
            space, origin = Space(spec, self.givens, fixed), {name: np.where(far, mean, 0.0)}
            held = {each: slot.held for each, slot in space.slots.items()}
            self.given = held | {each: space.slots[each].hold(v) for each, v in space.checked(init, "init").items()}
            # A held intercept must stay as it is, and a given one needs its slopes given too.
            stays = all(
                (gain[~np.isnan(held[each])] == 0).all() for each, gain in self._gains(held, name, origin[name]).items()
            )
            gains = self._gains(self.given, name, origin[name])
            if stays and not any((np.isnan(gain) & ~np.isnan(self.given[each])).any() for each, gain in gains.items()):
                self.chosen |= origin
                if any(space.slots[each].domain == "covariance" for each in gains):
                    _refuse_if_lost(name, mean, spread)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Every sample and part of a data set shares its table of origins."""
        self.givens.origin.update(self.chosen)
        try:
            yield
        finally:
            self.givens.origin.clear()

    def _gains(self, params: Mapping[str, Array], name: str, origin: Array) -> dict[str, Array]:
        return self.spec.movable[name](named_values(self.spec, params), self.givens, origin)

    def moved(self, params: Mapping[str, Array], sign: int) -> dict[str, Array]:
        """The parameters about the new origins, or with `sign` -1, back about 0."""
        params = dict(params)
        for name, origin in list(self.chosen.items())[::sign]:
            params |= {each: params[each] + gain for each, gain in self._gains(params, name, sign * origin).items()}
        return params


def _refuse_if_lost(name: str, mean: Array, spread: Array) -> None:
    if _lies_beyond(_LOST_ORIGIN, mean, spread).any():
        raise InputError(
            f"the input {name} varies too little, beside its distance from 0, for its effect to be fitted. "
            f"Subtract a constant, such as {np.ravel(mean)[np.argmax(np.abs(mean))]:.10g}, from it."
        )


def _refuse_lost_slopes(spec: Spec, dataset: Dataset, found: Estimate, moved: Collection[str]) -> Estimate:
    """An input that could not be moved, and is nearly constant, makes a fit that is wrong as well as not identified."""
    if any(warning.startswith("not identified") for warning in found.warnings):
        scales = _sampled_scales(dataset)
        for column in spec.columns:
            if not (column.observed or column.only_bound or column.name in moved) and column.name in scales:
                _refuse_if_lost(column.name, *scales[column.name])
    return found


def estimate_about_origins(spec: Spec, dataset: Dataset, options: Options) -> Estimate:
    origins = (
        _Origins(spec, dataset, options.fixed, options.init, not options.accelerate) if options.max_iter != 0 else None
    )
    if not (origins and origins.chosen):
        return _refuse_lost_slopes(spec, dataset, estimate(spec, dataset, options), ())
    init = options.init and {name: v for name, v in origins.moved(origins.given, 1).items() if name in options.init}
    with origins.in_force():
        found = estimate(spec, dataset, replace(options, init=init))
    return replace(_refuse_lost_slopes(spec, dataset, found, origins.chosen), params=origins.moved(found.params, -1))


def uncertainty_about_origins(
    spec: Spec,
    dataset: Dataset,
    params: Mapping[str, Array],
    free: Mapping[str, Array],
    level: int,
    threads: int | None,
) -> Uncertainty:
    origins = _Origins(spec, dataset, {name: np.where(free[name], np.nan, params[name]) for name in free})
    if not origins.chosen:
        return uncertainty(spec, dataset, params, free, level, threads)

    def reported(p: Values) -> dict[str, Array]:
        return origins.moved({name: getattr(p, attribute) for name, attribute in spec.attribute.items()}, -1)

    with origins.in_force():
        return uncertainty(spec, dataset, origins.moved(params, 1), free, level, threads, reported)
