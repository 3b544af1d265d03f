"""Fitting about the mean of an input that lies far from 0, where `Spec.movable` says that intercepts absorb it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from emdsl.runtime.constraints import Space
from emdsl.runtime.dataset import Dataset
from emdsl.runtime.engine import named_values
from emdsl.runtime.estimate import Estimate, Options, estimate
from emdsl.runtime.information import Uncertainty, uncertainty
from emdsl.runtime.spec import Array, Spec, Values

_FAR_ORIGIN = 1e3  # standard deviations from the mean; nearer than this, too few digits are lost to matter
_ROWS_FOR_ORIGIN = 2000


class _Origins:
    """The inputs to move, given the values that are held and those that a start is given."""

    def __init__(self, spec: Spec, dataset: Dataset, fixed: Mapping[str, Any] | None, init: Any = None) -> None:
        self.spec, self.givens, self.chosen = spec, dataset.givens, dict[str, Array]()
        scales = dataset.sample(_ROWS_FOR_ORIGIN, np.random.default_rng(0)).scales() if spec.movable else {}
        for name in spec.movable:
            mean, spread = scales[name]
            if not (far := (np.abs(mean) > _FAR_ORIGIN * spread) & (spread > 0)).any():
                continue
            space, origin = Space(spec, self.givens, fixed), {name: np.where(far, mean, 0.0)}
            held = {each: slot.held for each, slot in space.slots.items()}
            self.given = held | {each: space.slots[each].hold(v) for each, v in space.checked(init, "init").items()}
            # A held intercept must stay as it is, and a given one needs its slopes given too.
            stays = all((gain[~np.isnan(held[each])] == 0).all() for each, gain in self._gains(held, origin).items())
            gains = self._gains(self.given, origin)
            if stays and not any((np.isnan(gain) & ~np.isnan(self.given[each])).any() for each, gain in gains.items()):
                self.chosen |= origin

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Every sample and part of a data set shares its table of origins."""
        self.givens.origin.update(self.chosen)
        try:
            yield
        finally:
            self.givens.origin.clear()

    def _gains(self, params: Mapping[str, Array], origin: Mapping[str, Array]) -> dict[str, Array]:
        gains: dict[str, Array] = {}
        for name, value in origin.items():
            for each, gain in self.spec.movable[name](named_values(self.spec, params), self.givens, value).items():
                gains[each] = gains.get(each, 0.0) + gain
        return gains

    def moved(self, params: Mapping[str, Array], sign: int) -> dict[str, Array]:
        """The parameters about the new origins, or with `sign` -1, back about 0."""
        gains = self._gains(params, self.chosen)
        return {name: value + sign * gains[name] if name in gains else value for name, value in params.items()}


def estimate_about_origins(spec: Spec, dataset: Dataset, options: Options) -> Estimate:
    origins = _Origins(spec, dataset, options.fixed, options.init) if options.max_iter != 0 else None
    if not (origins and origins.chosen):
        return estimate(spec, dataset, options)
    init = options.init and {name: v for name, v in origins.moved(origins.given, 1).items() if name in options.init}
    with origins.in_force():
        found = estimate(spec, dataset, replace(options, init=init))
    return replace(found, params=origins.moved(found.params, -1))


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
