"""The data that a fit works on: all of it and growing samples, each under the fast and the general form."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import dropwhile
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array, Spec
from emdsl.runtime.base.threads import one_blas_thread
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.kernels.inference import roughly
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.engine import Engine, engine_for
from emdsl.runtime.objective.function import Meter, Objective
from emdsl.runtime.objective.restricted import RestrictedObjective
from emdsl.runtime.optimise.left_to_right import left_to_right_orders
from emdsl.runtime.optimise.settings import TUNING

_GLIMPSED_ROWS = 4000
_EVENTS_PER_VALUE = 20
_SMALL_MATRIX = 25  # BLAS starts no threads for one of this order


@contextmanager
def fitting_environment(dataset: Dataset, space: Space) -> Iterator[None]:
    """Trial points overflow as a matter of course, so NumPy's warnings are off."""
    with (
        np.errstate(all="ignore"),
        one_blas_thread(dataset.rows > TUNING.first_sample_rows or space.size > _SMALL_MATRIX),
    ):
        yield


def suits_fast_form(space: Space) -> bool:
    rows = [np.atleast_1d(space.slots[name].free) for name in space.spec.fast.whole_rows]
    return all((free.all(-1) == free.any(-1)).all() for free in rows)


class Stages:
    """Stage 0 is the smallest sample, and stage `last` all of the data. For small data they are the same."""

    def __init__(
        self,
        spec: Spec,
        dataset: Dataset,
        space: Space,
        threads: int | None,
        hard: bool = False,
        seed: int = 0,
        barrier: bool = False,
    ) -> None:
        self.spec, self.dataset, self.space = spec, dataset, space
        self.threads, self.hard, self.seed = threads, hard, seed
        self.level, self.meter = 0, Meter()
        self.integrated: Array | None = None  # if given, objectives are restricted: these elements are integrated out
        self.barrier = barrier and spec.interior is not None  # objectives are in the interior form
        self.has_fast = not (self.barrier or spec.fast is spec.general or dataset.has_gaps) and suits_fast_form(space)
        space.barrier = min(TUNING.first_barrier, 1 / max(dataset.n, 1))
        # A summary of columns that are almost collinear would lose what sets them apart.
        collinear = any(frame.basis is not None for frame in dataset.givens.frames.values())
        summarisable = suits_fast_form(space) and not collinear and not self.barrier
        self.merged = dataset.merged() if summarisable or not spec.quadratic_in else dataset
        self._plans: dict[Any, Any] = {}
        self._engines: dict[tuple[int, str], Engine] = {}
        self._samples: dict[int, Dataset] = {}
        self.left_to_right = bool(
            left_to_right_orders(space)
        )  # then a stretch of a sequence is nothing like a sequence
        # Rows that cannot be sampled are first fitted under a rougher q.
        self.rough_first = bool(spec.approximation) and not (spec.divisible or spec.factorised or hard or self.barrier)
        self.rough_first &= self.merged.rows * TUNING.largest_sample_share >= TUNING.first_sample_rows
        self.sizes = [self.merged.rows] if self.rough_first else self._sample_sizes()
        self.last = len(self.sizes)

    def _sample_sizes(self) -> list[int]:
        spec, data = self.spec, self.merged
        if not spec.plates or not spec.divisible:
            return []
        values = self.space.free.sum() - self.space.mask("covariance").sum() / 2
        outcomes = [column for column in spec.columns if column.observed or column.only_bound]
        cells = sum(math.prod(data.givens.size.get(dim, 1) for dim in column.dims[1:]) for column in outcomes)
        size = max(TUNING.first_sample_rows, TUNING.rows_per_value * values / max(cells**0.5, cells / 3, 1))
        total = data.rows if spec.sequence else data.units
        if spec.sequence:
            whole = self.left_to_right or data.units > 1 and self._owned
            size = max(2 * size, min(data.units, 30) * data.rows / data.units if whole else 0)
        else:
            size = max(TUNING.fewest_sampled_units, size * data.units / max(data.rows, 1))
        sizes = []
        while size <= TUNING.largest_sample_share * total:
            sizes.append(int(size))
            size *= TUNING.sample_growth
        return data.affordable(list(dropwhile(lambda each: self._lacks_events(each, values), sizes)))

    def _lacks_events(self, size: int, values: float) -> bool:
        """Where the outcomes are rare events, a sample is only as large as its number of them."""
        spec, outcomes = self.spec, [column for column in self.spec.columns if column.observed]
        scanned = any(parameter.units and parameter.units.is_scanned for parameter in spec.parameters)
        if not (scanned and outcomes and all(column.support in ("binary", "count") for column in outcomes)):
            return False
        sample = self.merged.sample(size, np.random.default_rng(self.seed))
        scales = sample.scales()
        # The variance of a rare event is its rate, whether it is coded as 1 or as 0.
        events = sample.n * sum(np.sum(scales[each.name][1] ** 2) if each.name in scales else 1 for each in outcomes)
        return bool(events < _EVENTS_PER_VALUE * values)

    @property
    def _owned(self) -> bool:
        """Whether whole sequences have latents of their own, so that a sample needs many sequences."""
        return any(not latent.chain and self.spec.plates[0] not in latent.loops for latent in self.spec.latents)

    def forget_samples(self) -> None:
        self._engines = {(0, form): e for (stage, form), e in self._engines.items() if stage == self.last}
        self.sizes, self.last, self.rough_first = [], 0, False

    def data(self, stage: int, general: bool = False) -> Dataset:
        if stage == self.last or self.rough_first:
            return self.dataset if general and self.spec.quadratic_in else self.merged
        if stage not in self._samples:
            rng = np.random.default_rng([self.seed, stage])
            self._samples[stage] = self.merged.sample(self.sizes[stage], rng, cut=not self.left_to_right)
        return self._samples[stage]

    def takes_starts(self, stage: int) -> bool:
        """Starts and moves invent a posterior for each unit, so they need the stage's data in memory."""
        return isinstance(self.data(stage), Dataset)

    def objective(self, stage: int | None = None, general: bool = False) -> Objective:
        form = "interior" if self.barrier else "fast" if self.has_fast and not general else "general"
        return self._in_form(self.last if stage is None else stage, form)

    def _in_form(self, stage: int, form: str) -> Objective:
        level = roughly(0) if self.rough_first and not stage else self.level
        stage = self.last if self.rough_first else stage
        if (stage, form) not in self._engines:
            data = self.data(stage, self.has_fast and form != "fast")
            self._engines[stage, form] = engine_for(self.spec, data, getattr(self.spec, form), self.threads)
        engine = self._engines[stage, form]
        kind = Objective if self.integrated is None else partial(RestrictedObjective, integrated=self.integrated)
        return kind(engine, self.space, self.hard, level, plans=self._plans, meter=self.meter)

    def interior(self, stage: int) -> Objective:
        return self._in_form(stage, "interior")

    def lower_barrier(self) -> None:
        self.barrier = False

    def in_same_form(self, objective: Objective, stage: int) -> Objective:
        return self.objective(stage, general=not self.is_fast(objective))

    def is_fast(self, objective: Objective) -> bool:
        return self.has_fast and objective.engine.form is self.spec.fast

    def probe(self, stage: int = 0) -> Objective:
        """The general form on a stage's data, or on their summary."""
        if (
            self.last
            or self.dataset.rows <= TUNING.first_sample_rows / TUNING.largest_sample_share
            or not self.spec.quadratic_in
        ):
            return self._in_form(stage, "general")
        if (-1, "general") not in self._engines:  # the data are large, but their summaries are small
            self._engines[-1, "general"] = Engine(self.spec, self.merged, self.spec.general, self.threads)
        return replace(self.objective(0), engine=self._engines[-1, "general"], plans={}, meter=Meter())

    @property
    def _is_unsampled(self) -> bool:
        """Whether the data are large, but their parameters too many to be fitted to a sample."""
        plain = self.spec.fast.complete and self.integrated is None and not self.merged.in_parts
        return plain and not self.last and self.merged.rows > _GLIMPSED_ROWS / TUNING.largest_sample_share

    @cached_property
    def _glimpse(self) -> tuple[Objective, Objective]:
        """Both forms on a sample, with the centres of the whole."""
        sample, whole = self.merged.sample(_GLIMPSED_ROWS, np.random.default_rng(self.seed)), self.objective(0)
        fast = Engine(self.spec, sample, self.spec.fast, self.threads, whole.engine.givens.centre)
        return replace(whole, engine=fast), replace(whole, engine=Engine(self.spec, sample, self.spec.general))

    def fast_is_accurate(self, x: Array, strictness: float = 1.0) -> bool:
        """Whether expanding squares has cost the log-likelihood no digits that matter."""
        if not self.has_fast or not (self.spec.fast.expands_squares or self.spec.latents and not self.rough_first):
            return True
        objective, general = self._glimpse if self._is_unsampled else (self.objective(0), None)
        value, allowed = objective.value(x), strictness * objective.n * (1e-10 + 1e-7 / self.dataset.n)
        if self.spec.has_quadrature:  # the general form has errors of its own, so look for rounding noise directly
            return objective.noise(x, value) < allowed
        return abs((general or self.probe()).value(x) - value) < allowed
