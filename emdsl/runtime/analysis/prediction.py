"""Questions about data under a fit: predictive distributions, joint draws and residuals."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from emdsl.runtime.analysis.conditioning import Completed
from emdsl.runtime.analysis.evaluation import Evaluation, in_user_layout, plate_among
from emdsl.runtime.analysis.predictive import CellMixture, with_infinities
from emdsl.runtime.base.spec import IMPOSSIBLE, Array, Predictable
from emdsl.runtime.dataset.blocks import Block, unit_of
from emdsl.runtime.kernels.draws import NoClosedForm, Noise
from emdsl.runtime.kernels.laws import EXACTLY, LABELS, MEAN_ALONE, LawPart
from emdsl.runtime.objective.engine import Engine
from emdsl.runtime.objective.units import sums_by_unit

_DRAW_COUNTS = (8009, 2003, 503, 127)  # primes; the most draws that the budget allows are taken
_MOST_KEPT_ATOMS = 1_000_000  # of exact laws, for later questions; more are made again
_MOST_DRAWN_VALUES = 6_000_000
_FINE_LEVEL = 3  # of quadrature, where the nodes of a single scalar must also give its distribution function
Law = CellMixture | Array  # of a block's cells; for labels, the probabilities


def draws_within(size: int, budget: int) -> int:
    return next((count for count in _DRAW_COUNTS if count * size <= budget), _DRAW_COUNTS[-1])


class BlockPosterior:
    """`state` is that of an E-step, or None where none is needed."""

    def __init__(self, owner: Predictor, number: int, state: tuple[Any, ...] | None) -> None:
        self.owner, self.spec, self.number, self.state = owner, owner.spec, number, state
        self.block: Block = owner.blocks[number]

    def noise(self, number: int = 0, among: int = 0) -> Noise:
        return Noise((self.owner.seed, self.owner.stream, self.number), number, among)

    def completed(self, noise: Noise | None) -> Completed:
        """With one draw of the latents, and of the empty cells that others depend on."""
        owner = self.owner
        found = Completed(self.spec, owner.values, owner.dataset.givens, self.block, owner.totals)
        for name, values in self.spec.posterior_draw(*self.state, noise).items() if self.state and noise else ():
            found.set(owner.targets[name], values)
        return found

    def possible(self, target: Predictable, values: Array) -> Array:
        """A unit of probability 0 has no posterior."""
        plate = plate_among(self.spec, target.dims)
        if self.state is None or self.state[2].loglik >= IMPOSSIBLE:
            return values
        if plate is None or not self.spec.divisible:
            return values * np.nan
        totals = sums_by_unit(self.owner.dataset, self.block, self.spec.unit_loglik(*self.state))
        return np.where((totals >= IMPOSSIBLE)[unit_of(self.spec, self.block, plate)], values, np.nan)

    def _given_draw(self, target: Predictable, noise: Noise) -> list[LawPart]:
        """An empty cell that was drawn with the latents is known, and any other has its law."""
        drawn = self.completed(noise)
        for each in self.owner.unfilled(target):
            drawn.fill(each, noise)
        if target.name not in self.owner.hidden:
            return drawn.parts(target)
        values, empty = drawn.get(target), ~drawn.seen(target) | (target.name not in self.block.seen)
        if target.labels:
            values = np.equal.outer(np.arange(drawn.givens.size[target.labels]), values)
        fresh = [] if target.name not in self.block.seen else drawn.parts(target)
        known = LawPart(LABELS if target.labels else EXACTLY, (values,), empty)
        return [known, *[part._replace(weight=part.weight * ~empty) for part in fresh]]

    def law(self, target: Predictable) -> tuple[Law, bool]:
        """And whether it is exact."""
        plain, parts = self.completed(None), None
        with suppress(NoClosedForm):
            if not self.owner.unfilled(target):
                parts = self.spec.predictive(*self.state, target.name) if self.state else plain.parts(target)
        if parts and parts[0].family != MEAN_ALONE:
            return law_over(plain, target, iter([plain.with_totals(target, parts)])), True
        first = self._given_draw(target, self.noise())
        size = sum(np.broadcast(part.weight, *part.arguments).size for part in first)
        work = sum(np.size(values) for values in self.completed(self.noise()).block.data.values())
        count = draws_within(max(size, work), _MOST_DRAWN_VALUES)
        law = law_over(plain, target, (self._given_draw(target, self.noise(n, count)) for n in range(count)))
        if parts and isinstance(law, CellMixture):
            law.exact_mean = np.broadcast_to(parts[0].arguments[0], plain.shape(target)).ravel()
        return law, False


def law_over(block: Completed, target: Predictable, draws: Iterator[list[LawPart]]) -> Law:
    if not target.labels:
        return CellMixture.of(list(draws), block.shape(target))
    total, count = np.zeros(()), 0
    for count, parts in enumerate(draws, 1):  # noqa: B007
        total = total + block.probabilities(target, parts)
    return total / count


class Predictor:
    """`totals` are the usual ones of the Multinomials. Parts of one data set have a `stream` of numbers each."""

    def __init__(
        self, evaluation: Evaluation, totals: Mapping[str, float], exact: bool, seed: int, stream: int
    ) -> None:
        self.spec, self.dataset, self.values = evaluation.spec, evaluation.dataset, evaluation.values
        self.totals, self.seed, self.stream, self.threads = totals, seed, stream, evaluation.threads
        self.evaluation, self.targets = evaluation, {each.name: each for each in self.spec.predictables}
        self.hidden = {latent.name for latent in self.spec.latents}
        form = self.spec.general
        single = set(form.integrals) <= {"#number", "#count"} and all(w.count("#nodes") < 2 for w in form.widths)
        self.level, self.fine = max(evaluation.level, (_FINE_LEVEL if single else 1) * bool(form.integrals)), single
        self.exact = exact  # until draws have had to serve
        self.kinds: Array | None = None  # for each of the user's rows, its place in a `dataset` of distinct ones
        self._laws: dict[tuple[str, int], tuple[BlockPosterior, Law]] = {}

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.spec, self.dataset, self.spec.sampled, self.threads)

    @cached_property
    def blocks(self) -> list[Block]:
        return self.engine.raw

    def suited_to(self, target: Predictable) -> Predictor:
        """Equal rows are predicted once."""
        if not target.spans_units:
            distinct, kinds = self.evaluation.distinct_rows()
            if kinds is None or self.spec.plates[0] not in target.dims:
                return self
            found = Predictor(self.evaluation, self.totals, self.exact, self.seed, self.stream)
            found.dataset, found.kinds = distinct, kinds
            return found
        undivided = replace(self.dataset, spec=replace(self.spec, divisible=False))
        return Predictor(self.evaluation.of(undivided), self.totals, self.exact, self.seed, self.stream)

    def unfilled(self, target: Predictable) -> list[Predictable]:
        """The observations that a `let` reads, whose empty cells are not among the latents."""
        seen = self.dataset.whole.seen
        return [
            self.targets[name] for name in target.reads if name in seen.keys() - self.hidden and not seen[name].all()
        ]

    def visit(self, function: Callable[[BlockPosterior], Any], random: bool = True, bounded: bool = False) -> list[Any]:
        """The function of each block; after an E-step, if its answer is `random`. A `bounded` one has no far tails."""
        numbers = {id(block): number for number, block in enumerate(self.engine.blocks)}
        self.blocks  # noqa: B018  # cut before the threads start
        if not random:
            return self.engine.map(lambda d: function(BlockPosterior(self, numbers[id(d)], None)))

        def visited(*state: Any) -> Any:
            return function(BlockPosterior(self, numbers[id(state[0])], state))

        return self.engine.posteriors(self.values, visited, level=self.level, moments=self.fine and not bounded)

    def joined(self, target: Predictable, parts: Sequence[Array]) -> Array:
        """In the user's layout. Cells whose inputs are empty have no value."""
        values = in_user_layout(self.dataset, target.dims, parts, self.blocks)
        if self.kinds is not None:  # rows that were left out take a last line of NaN
            axis = target.dims.index(self.spec.plates[0])
            values = np.insert(values, values.shape[axis], np.nan, axis).take(self.kinds, axis)
        for name in self.dataset.unknown_inputs.keys() & set(target.reads):
            dims, unknown = self.dataset.unknown_inputs[name]
            if dims != target.dims:
                unknown = unknown.reshape(len(unknown), -1).any(1).reshape(-1, *[1] * (values.ndim - 1))
            values = np.where(unknown, np.nan, values)
        return values

    def ask(self, target: Predictable, question: Callable[[Any], Sequence[Array]]) -> list[Array]:
        """Arrays over the cells, which `question` gives for a block's law."""

        def answered(posterior: BlockPosterior, law: Law) -> list[Array]:
            shape = posterior.completed(None).shape(target)
            with np.errstate(all="ignore"):
                return [posterior.possible(target, np.reshape(each, shape)) for each in question(law)]

        def anew(posterior: BlockPosterior) -> list[Array]:
            with np.errstate(all="ignore"):
                law, exact = posterior.law(target)
            self.exact &= exact
            if law.size * len(self.blocks) <= (_MOST_KEPT_ATOMS if exact else 10 * _MOST_DRAWN_VALUES):
                self._laws[target.name, posterior.number] = posterior, law
            return answered(posterior, law)

        random = target.random or bool(self.unfilled(target))
        supports = [column.support for column in self.spec.columns if column.name == target.name]
        bounded = supports in (["binary"], ["label"])
        kept = [self._laws.get((target.name, number)) for number in range(len(self.blocks))]
        found = [answered(*each) for each in kept if each] if all(kept) else self.visit(anew, random, bounded)
        return [self.joined(target, parts) for parts in zip(*found)]

    def moments(self, target: Predictable) -> list[Array]:
        """The mean and the standard deviation. A latent's own rule gives them better than nodes or draws can."""
        found = self.ask(target, CellMixture.moments)
        is_latent = target.name in self.hidden and all(each.name != target.name for each in self.spec.columns)
        if is_latent and (not self.exact or self.spec.general.integrals):
            return [each[target.name] for each in self.evaluation.posterior_and_sd()]
        return found

    def residuals(self, target: Predictable) -> Array:
        """Given one draw of the latents, which makes them independent whatever the model."""
        source = self.targets[target.noise]

        def of_block(posterior: BlockPosterior) -> Array:
            with np.errstate(all="ignore"):
                drawn = posterior.completed(posterior.noise())
                scores = drawn.residuals(source, posterior.noise())
            return posterior.possible(
                target, scores if source is target else np.where(drawn.seen(target), scores, np.nan)
            )

        # The cells of a vector that nothing else reads are standardised given its seen cells alone.
        random = source.name not in self.dataset.whole.data or not self.hidden.isdisjoint(source.reads)
        return self.joined(target, self.visit(of_block, random))

    def observed(self, target: Predictable) -> Array:
        """The data, with NaN in empty cells and positions for labels."""
        return self.joined(target, self.visit(lambda each: _seen_values(each.completed(None), target), False))

    def sample(self, targets: Sequence[Predictable], draws: int, among: int = 0) -> list[Array]:
        def one(posterior: BlockPosterior, number: int) -> Iterator[Array]:
            drawn = posterior.completed(noise := posterior.noise(number, among))
            for target in targets:
                if target.name not in self.hidden and not drawn.seen(target).all():
                    drawn.fill(target, noise)
                values = drawn.get(target)
                yield posterior.possible(target, with_infinities(np.asarray(values, float)))

        def of_block(posterior: BlockPosterior) -> list[Array]:
            with np.errstate(all="ignore"):
                return [np.array(each) for each in zip(*[one(posterior, number) for number in range(draws)])]

        found = zip(targets, zip(*self.visit(of_block)))
        return [np.array([self.joined(target, each) for each in zip(*parts)]) for target, parts in found]


def _seen_values(block: Completed, target: Predictable) -> Array:
    return np.where(block.seen(target), block.get(target), np.nan)
