"""The data-only features of a block, so that a log joint is one matrix product and its statistics are another.

Each way of storing a feature has its own `axes`. Coefficients and totals reach it as [lead, *axes], with one lead axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.chains.lane_products import LaneValues, LinearLocal
from emdsl.runtime.kernels.features.feature_matrix import FeatureMatrix
from emdsl.runtime.kernels.features.indicators import FEWEST_SPARSE, WideIndicator
from emdsl.runtime.kernels.features.lean import height_of, reference_state
from emdsl.runtime.kernels.features.outers import WideOuter
from emdsl.runtime.kernels.features.pairs import LabelPairs
from emdsl.runtime.kernels.features.posteriors import Unformed, UnformedJoint, sum_over_rows
from emdsl.runtime.kernels.features.storage import (
    ConstantFeature,
    StoredFeature,
    products_and_factors,
    represent_features,
    stacked_rows,
)
from emdsl.runtime.kernels.inference import Inference, finite_posterior

_WIDEST_OUTER = 150  # rows of the matrix; a wider product is quicker to compute than to read from memory
_LEAN_ROWS_FOR_A_STATE, _WIDEST_LEAN_OUTER = 70, 800  # the more states share a product, the more it pays to form it
_SMALLEST_LEAN = 100_000  # elements of a block's matrix and posterior; fewer stay in the cache
_FEWEST_STEPS_IN_LANES = 20_000  # shorter chains are stored in the order of time
_GREATEST_RELATIVE_LOG = 1e3  # beside the reference state's log joint; a greater one would cost digits


def _conform_coefficient(coefficient: Array, lead: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    """Broadcast to [lead, *axes], with the lead axes merged."""
    if coefficient.shape != lead + axes:
        # A feature's axis of length 1 stands for equal elements, so their coefficients add up.
        alike = tuple(k for k in range(-min(len(axes), coefficient.ndim), 0) if axes[k] == 1 != coefficient.shape[k])
        full = np.empty(lead + axes)
        full[...] = coefficient.sum(alike, keepdims=True) if alike else coefficient
        coefficient = full
    return coefficient if len(lead) == 1 else coefficient.reshape(math.prod(lead), *axes)


class _Plan(NamedTuple):
    """What follows from the names and shapes of some coefficients."""

    lead: tuple[int, ...]
    span: slice
    parts: list[Any]
    leads: list[tuple[int, ...]]  # each one's own


class Features:
    """Named features of the n elements of a plate: arrays [*own, n], floats, `Squared`s, `Outer`s and `Indicator`s.

    `states` is given where they make the log joint of a finite latent with that many, for `linear_posterior`.
    """

    def __init__(self, n: int, states: int = 0, /, **features: Any) -> None:
        self.n, self._spans = n, dict[tuple[str, ...], slice]()
        widest = max(_WIDEST_OUTER, min(_LEAN_ROWS_FOR_A_STATE * states, _WIDEST_LEAN_OUTER))
        found = represent_features(features, n, widest)
        is_matrix = all(isinstance(part, StoredFeature) for part, _ in found.values())
        if not is_matrix and widest > _WIDEST_OUTER:  # its products would be stored
            found = represent_features(features, n, _WIDEST_OUTER)
        self._parts = {name: part for name, (part, _) in found.items()}
        sources = {name: source for name, (_, source) in found.items() if source is not None}
        constants = [part for part in self._parts.values() if isinstance(part, ConstantFeature)]
        cells = (states + sum(math.prod(part.axes) for part in self._parts.values())) * n
        large = states > 0 and cells >= _SMALLEST_LEAN
        self._lean = lean = large and is_matrix
        self._wide = large and any(isinstance(part, WideOuter) for part in self._parts.values())
        self._in_lanes = is_matrix and not lean and n >= _FEWEST_STEPS_IN_LANES
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._sums_suffice = True  # until a posterior itself turns out to be needed
        self._plain_totals: tuple[Array | None, dict[str, Array]] | None = None  # with the copies that they count
        self._pairs: dict[tuple[WideIndicator, WideIndicator], LabelPairs] = {}
        made = [name for name in products_and_factors(features) if lean and name in sources]
        stored = [name for name in sources if name not in made]
        height = len(constants[:1])
        for part in constants:
            part.rows = slice(0, 1)
        for name in stored + made:
            self._parts[name].rows = slice(height, height := height + height_of(sources[name]))
        matrix = stacked_rows([np.ones((1, 1))] * len(constants[:1]) + [sources[name] for name in stored], n)
        self._matrix = FeatureMatrix(matrix, [sources[name] for name in made] if lean else None)

    @property
    def nbytes(self) -> int:
        return self._matrix.nbytes + sum(getattr(part, "nbytes", 0) for part in self._parts.values())

    def _span(self, names: tuple[str, ...]) -> slice:
        """The rows of the matrix that cover these features."""
        if names not in self._spans:
            rows = [part.rows for name in names if isinstance(part := self._parts[name], StoredFeature)]
            self._spans[names] = slice(min((r.start for r in rows), default=0), max((r.stop for r in rows), default=0))
        return self._spans[names]

    def _plan(self, names: tuple[str, ...], values: list[Array]) -> _Plan:
        key = (names, *[value.shape for value in values])
        if key not in self._plans:
            parts = [self._parts[name] for name in names]
            leads = [value.shape[: max(value.ndim - len(part.axes), 0)] for part, value in zip(parts, values)]
            self._plans[key] = _Plan(np.broadcast_shapes(*leads), self._span(names), parts, leads)
        return self._plans[key]

    def _packed(self, plan: _Plan, values: list[Array]) -> Array:
        """The coefficients [lead, row] of the stored features."""
        packed = np.zeros((math.prod(plan.lead), self._matrix.height))
        for part, lead, value in zip(plan.parts, plan.leads, values):
            if isinstance(part, StoredFeature):
                own = part.pack(_conform_coefficient(value, lead if len(plan.lead) < 2 else plan.lead, part.axes))
                packed[:, part.rows] = own + packed[:, :1] if isinstance(part, ConstantFeature) else own
        return packed

    def combine(self, /, **coefficients: Any) -> Array:
        """Sum each coefficient [*lead, *axes] times its feature, over features and axes, into a fresh [*lead, n]."""
        values = [np.asarray(value, float) for value in coefficients.values()]
        lead, span, parts, leads = plan = self._plan(tuple(coefficients), values)
        sums = [
            part.combine(_conform_coefficient(value, own, part.axes)).reshape(*own, self.n)
            for part, own, value in zip(parts, leads, values)
            if not isinstance(part, StoredFeature)
        ]
        shape = (*lead, self.n)
        if span.stop > span.start:
            result = self._matrix.combine(self._packed(plan, values)[:, span], span).reshape(shape)
        else:
            result = np.ascontiguousarray(sums.pop()) if sums and sums[-1].shape == shape else np.zeros(shape)
        for term in sums:
            result += term
        return result

    def _unformed(self, form: Callable[[], Array], summed: Callable[..., Any], logs: bool) -> UnformedJoint:
        return UnformedJoint(form, summed, partial(setattr, self, "_sums_suffice", False), logs)

    def by_step(self, /, **coefficients: Any) -> Array | LinearLocal:
        """`combine`, for a finite chain. On a large block it is left unformed."""
        if not self._in_lanes:
            return self.combine(**coefficients)
        values = [np.asarray(value, float) for value in coefficients.values()]
        plan = self._plan(tuple(coefficients), values)
        return self._matrix.linear_terms(self._packed(plan, values)[:, plan.span], plan.span)

    def combination(self, /, **coefficients: Any) -> Array | UnformedJoint:
        """`combine`, for `linear_posterior`. On a large block it is left unformed."""
        if not (self._sums_suffice and (self._lean or self._wide)):
            return self.combine(**coefficients)
        values = [np.asarray(value, float) for value in coefficients.values()]
        plan, form = self._plan(tuple(coefficients), values), partial(self.combine, **coefficients)
        if self._lean:
            return self._unformed(form, partial(self._summed_in_pieces, plan, values), True)
        full = [_conform_coefficient(value, plan.lead, part.axes) for value, part in zip(values, plan.parts)]
        return self._unformed(
            form, partial(self._summed_beside_reference, dict(zip(coefficients, full)), plan.lead[0]), True
        )

    def _summed_in_pieces(self, plan: _Plan, values: list[Array], copies: Array | None) -> Any:
        if (found := self._matrix.posterior_totals(self._packed(plan, values), copies)) is None:
            return None
        return {part: partial(part.unpack, found[0][:, part.rows]) for part in self._parts.values()}, found[1]

    def _summed_beside_reference(self, values: dict[str, Array], states: int, copies: Array | None) -> Any:
        """One state's log joint is only summed over the rows, which takes no product with them."""
        if states < 2:
            return None
        at = reference_state(np.hstack([value.reshape(states, -1) for value in values.values()]))
        relative = self.combine(**{name: np.delete(value, at, 0) - value[at] for name, value in values.items()})
        if not relative.max() < _GREATEST_RELATIVE_LOG:
            self._sums_suffice = False
            return None
        r, log_norm = finite_posterior(Inference(), "", np.insert(relative, at, 0.0, 0))
        if self._plain_totals is None or self._plain_totals[0] is not copies:
            self._plain_totals = copies, dict(zip(self._parts, self.totals(np.ones(self.n), copies, *self._parts)))
        own = sum(np.vdot(value[at], self._plain_totals[1][name]) for name, value in values.items())
        return r, sum_over_rows(log_norm, copies) + own

    def product(self, /, **tables: Array) -> Array | UnformedJoint:
        """Like `combine`, with the terms multiplied, for a constant and indicators of one label each."""
        parts = {name: self._parts[name] for name in tables}
        picked = sorted(name for name, part in parts.items() if part.axes)
        wide = [parts[name] for name in picked if isinstance(parts[name], WideIndicator)]
        leads = {tables[name].shape[: -len(parts[name].axes)] for name in picked}

        def form() -> Array:
            factors = [self.combine(**{n: table}) if n in picked else table[..., None] for n, table in tables.items()]
            return reduce(np.multiply, factors)

        two_way = len(picked) == len(wide) == 2 and [len(lead) for lead in leads] == [1]
        if not (two_way and self._sums_suffice and self.n >= FEWEST_SPARSE):
            return form()
        (lead,) = leads
        a, b = (_conform_coefficient(tables[name], lead, parts[name].axes).reshape(*lead, -1).T for name in picked)
        for name in tables.keys() - picked:
            a = a * tables[name]
        return self._unformed(form, partial(self._summed_by_pairs, wide[0], wide[1], a, b), False)

    def _summed_by_pairs(self, i: WideIndicator, j: WideIndicator, a: Array, b: Array, copies: Array | None) -> Any:
        if (i, j) not in self._pairs or self._pairs[i, j].copies is not copies:
            self._pairs[i, j] = LabelPairs((i.positions[0], j.positions[0]), (len(a), len(b)), copies)
        if (found := self._pairs[i, j].posterior_totals((np.ascontiguousarray(a), np.ascontiguousarray(b)))) is None:
            return None
        by_i, by_j = found[0]
        constants = [part for part in self._parts.values() if isinstance(part, ConstantFeature)]
        sums: dict[Any, Any] = {part: lambda part=part: part.unpack(by_i().sum(1, keepdims=True)) for part in constants}
        return sums | {i: by_i, j: by_j}, found[1]

    def totals(self, weights: Any, copies: Array | None, /, *names: str) -> tuple[Array, ...]:
        """Sum weights [*lead, n] times the rows' `copies` times each named feature, into [*lead, *axes]."""
        parts = [self._parts[name] for name in names]
        if isinstance(weights, Unformed) and weights.copies is copies and all(part in weights.sums for part in parts):
            return tuple(weights.sums[part]().reshape(-1, *part.axes) for part in parts)
        if isinstance(weights, LaneValues) and self._in_lanes and copies is None and self.n > 1:
            lead = weights.shape[:1]
        else:
            weights = np.asarray(weights, float) if copies is None else np.asarray(weights, float) * copies
            lead = weights.shape[:-1]
            weights = (
                weights
                if len(lead) == 1
                else weights.reshape(math.prod(lead), weights.shape[-1] if weights.ndim else 1)
            )
        span = self._span(names)
        sums = self._matrix.totals(weights, span) if span.stop > span.start else np.zeros((len(weights), 0))
        if weights.shape[1] != self.n:
            weights = np.broadcast_to(weights, (len(weights), self.n))
        results = []
        for part in parts:
            if isinstance(part, StoredFeature):
                total = part.unpack(sums[:, part.rows.start - span.start : part.rows.stop - span.start])
            else:
                total = part.totals(weights)
            results.append(total.reshape(lead + part.axes))
        return tuple(results)
