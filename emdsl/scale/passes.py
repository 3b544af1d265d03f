"""A pass over data in parts: each part has an ordinary engine, and their results are added in order."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from emdsl.runtime.base.faults import FitError, InputError
from emdsl.runtime.base.spec import IMPOSSIBLE, Array, Form, Frame, Givens, Spec, Values
from emdsl.runtime.base.threads import available_cores, one_blas_thread
from emdsl.runtime.objective.block_sizes import pass_width
from emdsl.runtime.objective.engine import Engine, Expectation, add_statistics
from emdsl.runtime.optimise.diagnosis import impossible_data_error
from emdsl.scale.arranging import RowNames
from emdsl.scale.budget import Budget
from emdsl.scale.parts import Part, Parts
from emdsl.scale.recipe import Recipe
from emdsl.scale.stores import Deferred, DiskStore, Handle, Store

_CENTRE_ROWS = 32_768
_MOST_SPILLED_GROWTH = 1.5


@dataclass
class _Prepared:
    """A part with its engine. If it is moved to another worker, or spilled, the engine is made anew."""

    recipe: Recipe
    givens: Givens
    part: Part
    form_name: str
    frames: dict[str, Frame]
    centre: Values
    row_bytes: int

    @cached_property
    def engine(self) -> Engine:
        spec, givens = self.recipe.spec, replace(self.givens, frames=self.frames)
        return Engine(spec, self.part.dataset(spec, givens), getattr(spec, self.form_name), 1, self.centre)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "engine"}

    def __sizeof__(self) -> int:
        return self.row_bytes * len(self.part.whole.weight)


class _Reloaded:
    """The engine of another part, with prepared blocks that were spilled."""

    def __init__(self, example: _Prepared, blocks: tuple[Values, ...]) -> None:
        self.recipe, self.engine = example.recipe, copy(example.engine)
        self.engine.blocks = list(blocks)


def _prepared_blocks(*job: Any) -> tuple[list[tuple[Values, ...]], None]:
    return [tuple(_Prepared(*job).engine.blocks)], None


def _is_compact(prepared: _Prepared) -> bool:
    """Whether to spill prepared blocks. Wide ones are as quickly made again, and would fill the disk."""
    try:
        return len(pickle.dumps(prepared.engine.blocks)) < _MOST_SPILLED_GROWTH * sys.getsizeof(prepared.part)
    except (pickle.PicklingError, AttributeError):  # something in them has no name to be found by, as under `exec`
        return False


def _held(store: Store, jobs: list[list[Any]], affordable: int) -> list[Handle]:
    """Prepared parts. A cluster keeps them all, and this process the first few."""
    if not isinstance(store, DiskStore):
        return [store.hold(_Prepared, job) for job in jobs]
    kept = [store.hold(_Prepared, job) for job in jobs[:affordable]]
    rest = jobs[len(kept) :]
    if kept and rest and _is_compact(kept[0]):
        return kept + [Deferred(_Reloaded, [kept[0], *blocks]) for blocks, _ in store.make(_prepared_blocks, rest)]
    return kept + [Deferred(_Prepared, job) for job in rest]


def _centre(recipe: Recipe, givens: Givens, part: Part, form_name: str, frames: dict[str, Frame]) -> Values:
    givens = replace(givens, frames=frames)
    with np.errstate(all="ignore"):
        block = part.dataset(recipe.spec, givens).blocks(_CENTRE_ROWS)[0].in_frames(givens)
        return getattr(recipe.spec, form_name).centres(block, givens)


def _loglik(prepared: _Prepared, p: Values, hard: bool, level: int) -> float:
    return prepared.engine.loglik(p, hard, level)


def _expect(prepared: _Prepared, *arguments: Any) -> tuple[float, dict[str, Array]]:
    found = prepared.engine.expect(*arguments)
    return found.loglik, vars(found.sums)


def _sweep(prepared: _Prepared, p: Values, hard: bool, level: int, name: str, newer: Values) -> dict[str, Array]:
    function = prepared.recipe.generated(name)
    return vars(add_statistics(prepared.engine.posteriors(p, lambda *state: function(*state, newer), hard, level)))


def _impossible(prepared: _Prepared, p: Values, given: bool, names: RowNames) -> Exception:
    return impossible_data_error(prepared.engine, p, given, lambda row: names(int(prepared.part.origin[row])))


class InParts(Protocol):
    """What passes need of their data set."""

    spec: Spec
    givens: Givens
    budget: Budget
    rows: int
    width: int

    @property
    def parts(self) -> Parts: ...


class PartedEngine:
    """What the driver needs of an `Engine` once the starts have been made."""

    def __init__(self, dataset: InParts, form: Form, threads: int | None) -> None:
        self.spec, self.form, self.dataset = dataset.spec, form, dataset
        self._parts = parts = dataset.parts
        budget, name = dataset.budget, self.spec.name_of(form)
        self.cells = (pass_width(form, dataset.givens.size) + dataset.width) * dataset.rows
        rows = [each.rows for each in parts.stored]
        self.threads = min(threads or available_cores(), budget.parts_at_once(max(rows)))
        frames = dict(dataset.givens.frames)
        (centre,) = parts.store.ask(_centre, parts.jobs(name, frames)[:1])
        self.givens = replace(dataset.givens, centre=centre)
        self._jobs = parts.jobs(name, frames, centre, budget.row_bytes)
        self._prepared = _held(parts.store, self._jobs, int((np.cumsum(rows) <= budget.kept_rows).sum()))

    def _each(self, function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
        with one_blas_thread(True):
            yield from self._parts.store.ask(function, [[each, *arguments] for each in self._prepared], self.threads)

    def loglik(self, p: Values, hard: bool = False, level: int = 0) -> float:
        return sum(self._each(_loglik, p, hard, level))

    def expect(
        self, p: Values, hard: bool, level: int, invent: Any = None, keep: bool = False, curved: str = ""
    ) -> Expectation:
        logliks, p = [], Values(**vars(p))

        def statistics() -> Iterator[dict[str, Array]]:
            for loglik, sums in self._each(_expect, p, hard, level, invent, False, curved):
                logliks.append(loglik)
                yield sums

        def sweep(function: Callable[..., Any], newer: Values) -> Values:
            return add_statistics(self._each(_sweep, p, hard, level, function.__name__, newer))

        total = add_statistics(statistics())
        return Expectation(sum(logliks), total, sweep, curved)

    def first_impossible(self, p: Values, given: bool) -> InputError | FitError:
        """Of the first part that has probability 0."""
        try:
            first = int(np.argmax(np.array(list(self._each(_loglik, p, False, 0))) < IMPOSSIBLE))
        except np.linalg.LinAlgError:
            first = 0
        prepared = self._parts.store.hold(_Prepared, self._jobs[first])
        return next(self._parts.store.ask(_impossible, [[prepared, p, given, self._parts.names]]))


impossible_data_error.register(PartedEngine, PartedEngine.first_impossible)
