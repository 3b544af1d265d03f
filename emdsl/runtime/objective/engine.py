"""Passes over the data: blocks that fit the cache, mapped on threads and added in a fixed order."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array, Form, Spec, Values
from emdsl.runtime.base.threads import available_cores, map_on_threads, one_blas_thread
from emdsl.runtime.dataset.blocks import Block, cut_for_passes
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.kernels.inference import Inference
from emdsl.runtime.kernels.lineage import Ancestor
from emdsl.runtime.kernels.node_memory import NodeMemory
from emdsl.runtime.objective.block_sizes import block_rows, pass_width
from emdsl.runtime.objective.constraints import LEAST_POSITIVE, fitted_domain

_BlockResult = TypeVar("_BlockResult")

_SMALL_PASS_CELLS = 1 << 17  # below this, threads cost more than they save
_BRIEF_QUADRATURE_SECONDS = 0.012  # likewise; such a pass is mostly small calls, which hold the interpreter's lock
_KEPT_POSTERIOR_CELLS = 1 << 23
# Once glibc has freed an array this large, it keeps smaller ones instead of faulting them in for each block.
_ALLOCATOR_PRIMER_CELLS = 3_000_000
_KEPT_NODE_BYTES = 1 << 28  # between passes, for each level of quadrature


def named_values(spec: Spec, params: Mapping[str, Any], least_positive: float = LEAST_POSITIVE) -> Values:
    """The `p` of generated code, from values by the user's names."""
    least = {one.name: least_positive if fitted_domain(one) == "positive" else -np.inf for one in spec.parameters}
    return Values(**{spec.attribute[name]: np.asarray(np.maximum(params[name], least[name])) for name in least})


def add_statistics(parts: Iterable[Mapping[str, Array]]) -> Values:
    total: dict[str, Array] = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total[name] + value if name in total else value
    return Values(**total)


class Engine:
    """A data set in memory, prepared for one form of the model."""

    def __init__(
        self,
        spec: Spec,
        dataset: Dataset,
        form: Form,
        threads: int | None = None,
        centre: Values | None = None,
        rows: int = 0,
    ) -> None:
        self.spec, self.form, self.dataset = spec, form, dataset
        np.empty(_ALLOCATOR_PRIMER_CELLS)
        size = dataset.givens.size
        width = pass_width(form, size)
        self.cells = (width + dataset.width) * dataset.rows  # a measure of the work in one pass
        self.threads = 1 if self.cells < _SMALL_PASS_CELLS else threads or available_cores()

        self._seconds = math.inf  # of the last pass
        self._node_memories: dict[tuple[int, int], NodeMemory] = {}  # by block and level
        axes = {dim for dims in form.widths for dim in dims}
        self._origins = dataset.block_origins(rows or block_rows(spec, dataset, form, width), axes)
        self._prepared: list[Values | None] = [None] * len(self._origins)
        self._sums_of_data: dict[str, Array] = {}  # the statistics that no parameter changes
        self._unprepared = {0: (first := self._cut(0))}
        with np.errstate(all="ignore"):
            centre = centre or form.centres(first, dataset.givens)
        self.givens = replace(dataset.givens, centre=centre, rows={} if spec.divisible else first.data)

    def _block(self, number: int) -> Values:
        """Prepared at its first visit, which then finds it in the cache."""
        if (block := self._prepared[number]) is None:
            raw = self._unprepared.pop(number, None) or self._cut(number)
            block = self._prepared[number] = self.form.prepare(raw, self.givens)
        return block

    @property
    def blocks(self) -> list[Values]:
        return list(self._each(self._block, list(range(len(self._prepared)))))

    @blocks.setter
    def blocks(self, blocks: list[Values]) -> None:
        self._prepared, self._sums_of_data = list(blocks), {}

    @cached_property
    def raw(self) -> list[Block]:
        """The blocks before they were prepared. Cut again on demand, so that a fit does not hold both."""
        return [self._cut(number) for number in range(len(self._origins))]

    def _cut(self, number: int) -> Block:
        data = self.dataset  # its model may read a further column, such as that of clusters
        return cut_for_passes(data.spec, data.whole, self._origins[number]).in_frames(data.givens)

    def _each(self, function: Callable[[Any], _BlockResult], items: list[Any]) -> Iterator[_BlockResult]:
        # The nodes of a quadrature are too various to be reckoned, so the clock decides. No result depends on it.
        began, is_brief = time.perf_counter(), self.form.integrals and self._seconds < _BRIEF_QUADRATURE_SECONDS
        with one_blas_thread(self.cells >= _SMALL_PASS_CELLS):
            yield from map_on_threads(function, items, 1 if is_brief else self.threads)
        self._seconds = time.perf_counter() - began

    def map(self, function: Callable[[Values], _BlockResult]) -> list[_BlockResult]:
        """`function(d)` for each prepared block."""
        return list(self._each(function, self.blocks))

    def _ancestor(self, p: Values, infer: Inference, invent: Any) -> Ancestor | None:
        if not self.spec.factorised:
            return None
        return self.dataset.lineage.next(p, infer, bool(invent), self.dataset.factors)

    def _visit(
        self,
        p: Values,
        function: Callable[..., _BlockResult],
        infer: Inference,
        invent: Any = None,
        ancestor: Ancestor | None = None,
    ) -> Iterator[_BlockResult]:
        form, g, ancestor = self.form, self.givens, ancestor or self._ancestor(p, infer, invent)
        with np.errstate(all="ignore"):
            c = form.coefficients(p, g)

        def visit(number: int) -> _BlockResult:
            d = self._block(number)
            inference = replace(infer, invented=invent(number)) if invent else infer
            inference = replace(inference, factors=ancestor.blocks[number]) if ancestor else inference
            if not form.integrals:
                return function(d, c, form.e_step(d, c, g, inference), g)
            level = infer.node_level
            memory = NodeMemory(_KEPT_NODE_BYTES // len(self._prepared), level)
            if not (invent or infer.hard or infer.moments):
                memory = self._node_memories.setdefault((number, level), memory)
            return function(d, c, memory.e_step(partial(form.e_step, d, c, g, replace(inference, memory=memory))), g)

        return self._each(visit, list(range(len(self._prepared))))

    def posteriors(
        self,
        p: Values,
        function: Callable[..., _BlockResult],
        hard: bool = False,
        level: int = 0,
        moments: bool = False,
        only_shown: bool = False,
    ) -> list[_BlockResult]:
        """`function(d, c, post, g)` for each block, after an E-step at `p`. See `Inference` for the last two."""
        infer = Inference(hard, level, in_full=True, moments=moments, only_shown=only_shown)
        return list(self._visit(p, function, infer))

    def visit(self, p: Values, function: Callable[..., _BlockResult], level: int) -> Iterator[_BlockResult]:
        """Like `posteriors`, one result at a time."""
        return self._visit(p, function, Inference(False, level, in_full=True))

    def loglik(self, p: Values, hard: bool = False, level: int = 0) -> float:
        return sum(self._visit(p, lambda d, c, post, g: float(post.loglik), Inference(hard, level)))

    def expect(
        self, p: Values, hard: bool, level: int, invent: Any = None, keep: bool = False, curved: str = ""
    ) -> Expectation:
        """An E-step. `invent(number)` gives a block's invented posterior; `keep` says that a sweep will follow.

        `curved` names `Form.curvature` or `Form.diagonal`, whose sums are then included.
        """
        keep = self.cells <= (_KEPT_POSTERIOR_CELLS if keep else _SMALL_PASS_CELLS)
        infer = Inference(hard, level, climbing=True)
        ancestor = self._ancestor(p, infer, invent)
        logliks: list[float] = []
        kept: list[tuple[Any, ...]] = []
        of_data: list[str] = []
        code, known = getattr(self.form, curved, None), self._sums_of_data

        def summarise(*state: Any) -> tuple[float, dict[str, Array], Any]:
            if (loglik := float(state[2].loglik)) < IMPOSSIBLE:  # as at a trial beyond a wall
                return loglik, {}, None
            sums = code.statistics(*state, p) if code else {}
            return loglik, sums | self.form.statistics(*state), state if keep else None

        def parts() -> Iterator[dict[str, Array]]:
            for loglik, part, state in self._visit(p, summarise, infer, invent, ancestor):
                logliks.append(loglik)
                kept.append(state)
                if not known and 1 == len(logliks) < len(self._prepared):
                    held = set(map(id, vars(self._block(0)).values()))
                    of_data.extend(name for name, value in part.items() if id(value) in held and np.ndim(value))
                yield {name: value for name, value in part.items() if name not in known} if known else part

        def sweep(function: Callable[..., dict[str, Array]], newer: Values) -> Values:
            if keep:
                return add_statistics(self._each(lambda state: function(*state, newer), kept))
            return add_statistics(self._visit(p, lambda *state: function(*state, newer), infer, invent))

        total = add_statistics(parts())
        vars(total).update(known)
        if min(logliks) < IMPOSSIBLE:
            return Expectation(min(sum(logliks), IMPOSSIBLE), total, sweep)
        self._sums_of_data = known or {name: getattr(total, name) for name in of_data}
        return Expectation(sum(logliks), total, sweep, curved, ancestor)


def engine_for(spec: Spec, dataset: Any, form: Form, threads: int | None) -> Engine:
    """Data in parts have an engine of their own, with `loglik` and `expect` but no blocks."""
    return dataset.engine(form, threads) if dataset.in_parts else Engine(spec, dataset, form, threads)


@dataclass
class Expectation:
    """What an E-step leaves: `sweep(function, p)` sums further statistics under the same posterior."""

    loglik: float
    sums: Values
    sweep: Callable[..., Values]
    curved: str = ""
    q: Ancestor | None = None
