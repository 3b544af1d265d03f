"""Forecasts by simulation, for models whose rules cannot integrate out the empty cells of the steps to come."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from emdsl.runtime.analysis.conditioning import Completed
from emdsl.runtime.analysis.evaluation import as_one_block, plate_among
from emdsl.runtime.analysis.prediction import BlockPosterior, Law, Predictor, draws_within, law_over
from emdsl.runtime.analysis.predictive import CellMixture
from emdsl.runtime.base.spec import Array, Predictable, Spec
from emdsl.runtime.dataset.blocks import Block, cut_block
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.kernels.draws import Noise
from emdsl.runtime.kernels.laws import LawPart

_MOST_DRAWN_STEPS = 2_000_000
_ROWS_OF_A_CALL = 100  # that cost as much as its overhead


def _rows_of(spec: Spec, block: Block, rows: Array) -> Block:
    """Some rows of each sequence, with all the groups."""
    origin: dict[str, slice | Array] = {plate: slice(0, size) for plate, size in block.size.items()}
    first = np.diff(np.cumsum(np.asarray(block.first))[rows], prepend=0) != 0
    return replace(cut_block(spec, block, origin | {spec.plates[0]: rows}), first=first.astype(float))


def _places(dataset: Dataset) -> Array:
    """Of the rows, in the user's order."""
    return dataset.places.get(dataset.spec.plates[0], (np.arange(dataset.rows), 0))[0]


def can_be_simulated(dataset: Dataset, known: int) -> bool:
    """Whether the rows after the first `known` are empty, and carry on sequences in which the rules cover all gaps."""
    spec, whole, future = dataset.spec, dataset.whole, _places(dataset) >= known
    bounds = {name for interval in spec.intervals for name in interval}
    for column in (each for each in spec.columns if each.name in whole.seen or each.name in bounds & whole.data.keys()):
        seen = whole.seen[column.name] if column.observed else np.isfinite(whole.data[column.name])
        later = future if column.dims[0] == spec.plates[0] else np.False_
        if np.logical_and(seen, later).any() or (column.gaps_refused and not np.logical_or(seen, later).all()):
            return False
    return bool(future.any()) and not np.logical_and(future, np.asarray(whole.first)).any()


class Forecaster(Predictor):
    """The first `known` rows of the data are the past. Each draw of its latents is carried on, step by step."""

    def __init__(self, whole: Predictor, known: int) -> None:
        vars(self).update(vars(whole), exact=False)
        spec, block, self.rows = self.spec, as_one_block(self.dataset), self.spec.plates[0]
        places = _places(self.dataset)
        starts, sequence = (
            np.flatnonzero(np.asarray(block.first)),
            np.cumsum(np.asarray(block.first), dtype=np.intp) - 1,
        )
        ahead = np.arange(len(places)) - (starts + np.bincount(sequence, places < known))[sequence]
        recent = ahead >= -max(each.lag for each in spec.predictables)
        self.ahead, self.recent_past = ahead[recent], recent[ahead < 0]  # the first step to come is 0 ahead
        self.blocks = [_rows_of(spec, block, np.flatnonzero(recent))]
        self.past = copy(whole)
        self.past.dataset = replace(self.dataset, whole=_rows_of(spec, block, np.flatnonzero(ahead < 0)), places={})
        self._law: Law | None = None

    def _pasts(self, count: int) -> dict[str, Array]:
        """Draws of what is hidden [draw, ..., plate], with the recent rows alone."""
        targets = [each for each in self.spec.predictables if each.name in self.hidden]
        found = {}
        for target, values in zip(targets, self.past.sample(targets, count, count) if targets else ()):
            if plate := plate_among(self.spec, target.dims):
                values = np.moveaxis(values, 1 + target.dims.index(plate), -1)
            found[target.name] = values[..., self.recent_past] if plate == self.rows else values
        return found

    def _paths(self, target: Predictable) -> Iterator[list[LawPart]]:
        random = self.hidden | {each.name for each in self.spec.columns if each.observed}
        stepped = [each for each in self.spec.predictables if each.name in random and self.rows in each.dims]
        steps = int(self.ahead.max()) + 1
        count = draws_within(steps * len(stepped) * (len(self.ahead) + _ROWS_OF_A_CALL), _MOST_DRAWN_STEPS)
        pasts = self._pasts(count)
        for number in range(count):
            path = Completed(self.spec, self.values, self.dataset.givens, self.blocks[0], self.totals)
            for name, drawn in pasts.items():
                values = drawn[number]
                if self.targets[name] in stepped:
                    values = np.ones(path.shape(self.targets[name])) * (self.targets[name].labels is None)
                    values[..., self.ahead < 0] = drawn[number]
                path.set(self.targets[name], values)
            noise = Noise((self.seed, 1), number, count)
            for step in range(steps):
                for each in stepped:
                    path.set(each, np.where(self.ahead == step, path.fresh(each, noise), path.get(each)))
            yield path.parts(target)

    def moments(self, target: Predictable) -> list[Array]:
        return self.ask(target, CellMixture.moments)

    def ask(self, target: Predictable, question: Callable[[Any], Sequence[Array]]) -> list[Array]:
        plain = BlockPosterior(self, 0, None).completed(None)
        with np.errstate(all="ignore"):
            self._law = law_over(plain, target, self._paths(target)) if self._law is None else self._law
            return [self.joined(target, [np.reshape(each, plain.shape(target))]) for each in question(self._law)]
