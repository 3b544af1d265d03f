"""What a fitted model says of a data set: posteriors, likelihoods and Q."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array, LabelText, Latent, Spec
from emdsl.runtime.dataset.blocks import Block, ancestor_of, cut_block, unit_of
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import LEAST_POSITIVE, checked_params, fitted_domain
from emdsl.runtime.objective.engine import Engine, engine_for, named_values
from emdsl.runtime.objective.units import sums_by_unit

_LEAST_FALL = 0.1  # a count of 1 at a rate of 0 falls by 115 between the two points
_UNCHECKED_LEVEL = 2


def plate_among(spec: Spec, dims: Sequence[str]) -> str | None:
    return next((plate for plate in spec.plates if plate in dims), None)


def labels_at(labels: Sequence[LabelText], positions: Array) -> Array:
    """The labels at these positions. A position of NaN gives NaN, or None among labels that are text."""
    textual = any(isinstance(label, str) for label in labels)
    mixed = textual and not all(isinstance(label, str) for label in labels)
    known = ~np.isnan(positions)
    chosen = np.array(labels, dtype=object if mixed else None)[np.where(known, positions, 0).astype(np.intp)]
    absent: Any = None if textual else np.nan
    return np.asarray(chosen) if known.all() else np.where(known, chosen, absent)


def in_user_layout(dataset: Dataset, dims: Sequence[str], parts: Sequence[Array], blocks: Sequence[Block]) -> Array:
    """Join the blocks' arrays, which have the plate last, into one with the axes `dims`, in the order of the data."""
    plate = plate_among(dataset.spec, dims)
    axis = -1 if plate is None else dims.index(plate)  # a square table has the plate twice
    others = tuple(dataset.givens.size[dim] for at, dim in enumerate(dims) if at != axis)
    if plate is None:
        return np.reshape(parts[0], others)
    whole = [np.broadcast_to(part, (*others, block.size[plate])) for part, block in zip(parts, blocks)]
    return np.moveaxis(dataset.restore(plate, whole, blocks), 0, axis)


def as_one_block(dataset: Dataset) -> Block:
    """All the data in the order of `dataset.whole`."""
    return cut_block(dataset.spec, dataset.whole, {plate: slice(0, size) for plate, size in dataset.whole.size.items()})


def _in_user_order(dataset: Dataset, plate: str, values: Array, fill: float) -> Array:
    """From the order of `dataset.whole`."""
    return dataset.restore(plate, [values], [replace(dataset.whole, origin={plate: slice(None)})], fill)


def owners_in_user_order(dataset: Dataset, plate: str, outer: str) -> Array:
    """For each element of `plate`, the place of the element of `outer` that it lies under; -1 if it was left out."""
    owner = ancestor_of(dataset.spec, dataset.whole, plate, outer)
    if outer in dataset.places:
        owner = dataset.places[outer][0][owner]
    return _in_user_order(dataset, plate, owner, -1)


def spread_over(dataset: Dataset, plate: str, own: str | None, dims: Sequence[str], values: Array) -> Array:
    """Values whose axes begin with `dims`, among them the plate `own`, repeated for each element of an inner plate."""
    if own is None:
        count = dataset.places[plate][1] if plate in dataset.places else dataset.whole.size[plate]
        return np.broadcast_to(values, (count, *values.shape))
    values = np.moveaxis(values, dims.index(own), 0)
    if own == plate:
        return values
    owner = owners_in_user_order(dataset, plate, own)
    if (owner < 0).any():
        kind = float if values.dtype.kind in "fiub" else object
        values = np.concatenate([values.astype(kind), np.full((1, *values.shape[1:]), None, kind)])
    return values[owner]


def _with_true_zeros(loglik: Any) -> Array:
    """NaN comes of an argument that is outside its domain."""
    return np.where(loglik >= IMPOSSIBLE, loglik, -np.inf)


def _at_the_limit(loglik: Any, further: Any) -> Array:
    """Minus infinity where a log-likelihood keeps falling as a positive parameter goes on to 0."""
    return np.where(further - loglik > _LEAST_FALL, -np.inf, loglik)


class Evaluation:
    """A data set under fixed parameters. Arrays have the loops' axes first, then a latent's own or its states."""

    def __init__(
        self, spec: Spec, dataset: Dataset, params: Mapping[str, Any], level: int, threads: int | None
    ) -> None:
        self.spec, self.dataset, self.params = spec, dataset, params
        # A fit whose fast form needs no quadrature has not checked that of the general form.
        self.level, self.threads = level if spec.fast.integrals else max(level, _UNCHECKED_LEVEL), threads
        self.labels = dataset.givens.labels
        self.values = named_values(spec, checked_params(spec, dataset.givens, params))
        # A positive parameter of 0 is evaluated just above it. A second point, further off, shows where that matters.
        zeros = any(fitted_domain(each) == "positive" and np.min(params[each.name]) <= 0 for each in spec.parameters)
        self._further = named_values(spec, params, 1e50 * LEAST_POSITIVE) if zeros else None
        self.latents = {latent.name: latent for latent in spec.latents}

    def of(self, dataset: Dataset) -> Evaluation:
        """The same fit on other rows, which were bound with its labels."""
        return Evaluation(self.spec, dataset, self.params, self.level, self.threads)

    @cached_property
    def _distinct(self) -> tuple[Dataset, Array | None]:
        """The data that the E-step sees; and, where that has one row of each kind, the kind of each row."""
        return self.dataset.distinct()

    @cached_property
    def engine(self) -> Engine:
        """Equal rows may be one weighted row in its blocks."""
        return engine_for(self.spec, self._distinct[0], self.spec.sampled, self.threads)

    def _visit(self, function: Callable[..., Any]) -> list[Any]:
        return self.engine.posteriors(self.values, function, level=self.level)

    def loglik(self) -> float:
        loglik = _with_true_zeros(self.engine.loglik(self.values, level=self.level))
        further = self.engine.loglik(self._further, level=self.level) if self._further else loglik
        return float(_at_the_limit(loglik, further) if self._further else loglik)

    def _unit_terms(self) -> list[list[tuple[str | None, Array]]]:
        """For each block, the terms of the log-likelihood with their plates."""
        terms = self._visit(self.spec.unit_loglik)
        if self._further is None:
            return terms
        further = self.engine.posteriors(self._further, self.spec.unit_loglik, level=self.level)
        return [
            [(plate, _at_the_limit(term, other)) for (plate, term), (_, other) in zip(*pair)]
            for pair in zip(terms, further)
        ]

    def unit_logliks(self) -> Array:
        """Weighted, so that they add up to `loglik`. Where some term belongs to no unit, the data are one unit."""
        blocks, terms = self.engine.raw, self._unit_terms()
        if not self.spec.plates or any(plate is None and np.any(term) for plate, term in terms[0]):
            return np.array([self.loglik()])
        totals = [sums_by_unit(self.dataset, block, each) for block, each in zip(blocks, terms)]
        if self.spec.sequence and len(self.spec.plates) == 1:
            return _with_true_zeros(np.concatenate(totals))
        plate, (distinct, kinds) = self.spec.plates[-1], self._distinct
        shares = distinct.restore(plate, totals, blocks, fill=0.0)
        if kinds is not None:
            each = shares / np.where(distinct.whole.weight > 0, distinct.whole.weight, 1.0)
            shares = _in_user_order(self.dataset, plate, each[kinds] * self.dataset.whole.weight, 0.0)
        return _with_true_zeros(shares)

    def q_and_bound(self, params: Mapping[str, Any]) -> tuple[float, float]:
        """Q(params), and the lower bound that it gives on the log-likelihood there."""
        other = named_values(self.spec, checked_params(self.spec, self.dataset.givens, params))

        def shares(*state: Any) -> list[float]:
            return [*(self.spec.expected_loglik(*state, p) for p in (other, self.values)), state[2].loglik]

        engine = self.engine
        if self.spec.approximation:  # Q is under the best q, which sampling has not corrected
            engine = engine_for(self.spec, engine.dataset, self.spec.general, self.threads)
        there, here, loglik = _with_true_zeros(
            np.sum(engine.posteriors(self.values, shares, level=self.level), 0)
        ).tolist()
        return there, there - here + loglik if math.isfinite(loglik) else -math.inf

    def _by_latent(self, *functions: Callable[..., dict[str, Array]], hard: bool = False) -> list[dict[str, Array]]:
        """What each function gives, from one E-step, for the distinct rows."""

        def summarise(*state: Any) -> list[Any]:
            impossible = not state[2].loglik >= IMPOSSIBLE
            return [*(function(*state) for function in functions), self.spec.unit_loglik(*state) if impossible else []]

        blocks = self.engine.posteriors(self.values, summarise, hard, self.level, moments=True, only_shown=True)
        *found, flagged = zip(*blocks)
        terms = self._unit_terms() if self._further else flagged
        return [{name: self._joined(name, [own[name] for own in each], terms) for name in each[0]} for each in found]

    def _joined(self, name: str, arrays: list[Array], terms: Sequence[list[Any]]) -> Array:
        latent, blocks = self.latents[name], self.engine.raw
        parts = [self._where_possible(latent, *each) for each in zip(arrays, blocks, terms)]
        states = [] if latent.labels is None else [latent.labels]
        parts = (
            [np.where(abs(part) > -IMPOSSIBLE, np.copysign(np.inf, part), part) for part in parts]
            if not states
            else parts
        )
        values = in_user_layout(self._distinct[0], [*states, *latent.loops, *latent.shape], parts, blocks)
        return np.array(np.moveaxis(values, 0, -1) if states else values, dtype=float, order="C")

    def distinct_rows(self) -> tuple[Dataset, Array | None]:
        """As `_distinct`, with the kinds in the user's order; -1 for a row that was left out."""
        distinct, kinds = self._distinct
        return distinct, None if kinds is None else _in_user_order(self.dataset, self.spec.plates[0], kinds, -1)

    def _on_every_row(self, found: Mapping[str, Array], labelled: bool = False) -> dict[str, Array]:
        """Values by latent, from the distinct rows to the user's. `labelled` takes the likeliest labels."""
        kinds, result = self.distinct_rows()[1], {}
        for name, values in found.items():
            loops = self.latents[name].loops
            if kinds is None or self.spec.plates[0] not in loops:
                result[name] = self.most_probable(name, values) if labelled else values
                continue
            axis = loops.index(self.spec.plates[0])
            if kinds.min() < 0:  # rows that were left out take a last line of NaN
                values = np.insert(values, values.shape[axis], np.nan, axis)
            result[name] = (self.most_probable(name, values) if labelled else values).take(kinds, axis)
        return result

    def _where_possible(self, latent: Latent, values: Array, block: Block, terms: list[Any]) -> Array:
        """A unit of probability 0 has no posterior."""
        plate = plate_among(self.spec, latent.loops)
        if not terms or plate is None:
            return values
        impossible = ~(sums_by_unit(self.dataset, block, terms) >= IMPOSSIBLE)
        return np.where(impossible[unit_of(self.spec, block, plate)], np.nan, values)

    def posterior(self) -> dict[str, Array]:
        return self._on_every_row(self._by_latent(self.spec.marginals)[0])

    def posterior_sd(self) -> dict[str, Array]:
        return self._on_every_row(self._by_latent(self._deviations)[0])

    def posterior_and_sd(self) -> list[dict[str, Array]]:
        return [self._on_every_row(each) for each in self._by_latent(self.spec.marginals, self._deviations)]

    def _deviations(self, *state: Any) -> dict[str, Array]:
        return {name: np.sqrt(np.maximum(value, 0.0)) for name, value in self.spec.variances(*state).items()}

    def decode(self) -> dict[str, Array]:
        return self._on_every_row(self._by_latent(self.spec.marginals, hard=True)[0], labelled=True)

    def class_totals(self) -> dict[str, tuple[Array, float]]:
        """By finite latent: the expected size of each class, and the entropy of the posteriors."""
        rows, totals = self.spec.plates[:1], dict[str, tuple[Any, float]]()
        for found, block in zip(self._visit(self.spec.marginals), self.engine.raw):
            for name, chance in found.items():
                if self.latents[name].labels is not None:
                    counted = chance * (block.weight if set(rows) & set(self.latents[name].loops) else 1.0)
                    sizes, entropy = totals.get(name, (0.0, 0.0))
                    entropy -= float((counted * np.log(np.maximum(chance, 1e-300))).sum())
                    totals[name] = sizes + counted.reshape(len(chance), -1).sum(1), entropy
        return totals

    def most_probable(self, name: str, posterior: Array) -> Array:
        """The likeliest labels of a finite latent. Any other latent's values pass through."""
        states = self.latents[name].labels
        if states is None:
            return posterior
        return labels_at(self.labels[states], np.where(np.isnan(posterior[..., 0]), np.nan, posterior.argmax(-1)))
