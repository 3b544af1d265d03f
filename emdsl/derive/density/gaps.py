"""Empty cells of real observations, as latents. Each way below is the cheapest that its conditions allow."""

from __future__ import annotations

from abc import ABC, abstractmethod
from fractions import Fraction

from emdsl.algebra.build import ONE, add, apply, div, log, mul, ref, square, sub, total
from emdsl.algebra.calls import invoke
from emdsl.algebra.expr import Expr, Index, Operand, Symbol, factors_of, terms_of
from emdsl.algebra.signs import is_nonnegative
from emdsl.derive.density.densities import LOG_TWO_PI
from emdsl.derive.density.distributions import Value, masked
from emdsl.derive.density.factors import Factors
from emdsl.derive.density.terms import Hidden, Term, is_of_continuous_latents
from emdsl.derive.density.translate import Lag, given
from emdsl.language import model as tree
from emdsl.runtime.base.spec import GAPS


class Gaps(ABC):
    """`read` gives the observation with its empty cells filled, and `add_terms` adds its density to the joint."""

    def __init__(self, joint: Factors, draw: tree.Draw) -> None:
        self.joint, self.draw, self.name = joint, draw, f"{draw.name}#gap"
        self.loops, self.scope = joint.scope(draw.loops)
        self.cells = joint.cells(draw)
        self.axes = joint.model.variables[draw.name].dims[len(self.loops) :]
        self.data, self.seen = joint.translate.readers[draw.name], given(joint.seen_symbol(draw.name))
        self.declare()

    def declare(self) -> None:
        self.latent, self.gap = self.joint.new_hidden(self.name, self.draw)

    def filling(self, at: tuple[Expr, ...], lagged: Lag | None) -> Expr:
        return mul(apply("not", self.seen(at, lagged)), self.gap(at, lagged))

    def read(self, at: tuple[Expr, ...], lagged: Lag | None) -> Expr:
        return add(mul(self.seen(at, lagged), self.data(at, lagged)), self.filling(at, lagged))

    @abstractmethod
    def add_terms(self, density: Term) -> None:
        """`density` is that of the filled observation."""

    def add_padding(self, idle: Expr, at: list[Index], squared: Expr) -> None:
        """Elements of the latent that stand for no empty cell are normals on which nothing depends."""
        # Any variance will do. Sharing the latent factor of the cells' own keeps that latent conjugate.
        variance, normal = ONE, self.draw.distribution
        if isinstance(normal, tree.Named) and normal.name in ("Normal", "MvNormal") and not self.draw.initially:
            spread = self.joint.translate(normal.arguments[1], self.scope, *map(Index, normal.arguments[1].shape))
            factor = mul(
                *filter(is_of_continuous_latents, factors_of(square(spread) if normal.name == "Normal" else spread))
            )
            variance = factor if set(factor.free) <= set(self.cells) and is_nonnegative(factor) else ONE
        # The normaliser cancels an integral. A maximum has none, and it would move that of the latent factor.
        terms = add(div(squared, variance), mul(self.latent.soft, log(variance)), LOG_TWO_PI)
        self.joint.add_constraint(total(at, masked(idle, mul(Fraction(-1, 2), terms))), self.cells, self.draw.name)


class PaddedGaps(Gaps):
    """A latent for each cell, which is idle where the cell is seen. Other statements can read it."""

    def add_terms(self, density: Term) -> None:
        own = [Index(dim) for dim in self.axes[len(self.cells) - len(self.loops) :]]
        self.add_padding(self.seen((*self.cells, *own), None), own, square(self.gap((*self.cells, *own), None)))
        self.joint.terms.append(density)


class IndependentGaps(Gaps):
    """For independent normal cells: a fresh draw of each. It integrates to 1, which leaves the seen cells' terms."""

    def add_terms(self, density: Term) -> None:
        joint, normal, element = self.joint, self.draw.distribution, self.cells[-1]
        assert isinstance(normal, tree.Named)
        known, drawn = (
            joint.densities.log_density(
                normal,
                self.scope,
                Value(lambda d, read=read: read((*self.loops, d), None), self.axes, "real", element=element),
            )
            for read in (self.data, self.gap)
        )
        seen = self.seen(self.cells, None)
        self.latent.counts, self.latent.always_integrated = apply("not", seen), True
        self.latent.prior_mean = lambda: joint.densities.arguments(normal, self.scope)[0](element)
        joint.terms.append(Term(masked(seen, known), self.cells, self.draw.name))
        # The terms that hold the latent stay whole, to give it a distribution; its integral is masked afterwards.
        held = add(*[term for term in terms_of(drawn) if self.latent.symbol in term.sources])
        drawn = add(held, masked(self.latent.counts, sub(drawn, held)))
        joint.terms.append(Term(drawn, self.cells, self.name, mul(density.counts, self.latent.counts)))


class PackedGaps(Gaps):
    """For a vector that nothing else reads: a latent only as long as the most empty cells of a vector in the block."""

    def declare(self) -> None:
        (axis,) = self.axes
        slots = GAPS + axis
        symbol = Symbol(self.name, "latent", (*[index.dim for index in self.loops], slots))
        self.latent = self.joint.hidden[self.name] = Hidden(
            self.name, symbol, self.loops, (slots,), "real", self.draw.span, always_integrated=True
        )
        cell, name = Index(axis), self.draw.name
        self.selects, self.idle, length = invoke(
            "gap_slots",
            [Operand((cell,), self.seen((*self.loops, cell), None))],
            {f"{name}_slots": (axis, slots), f"{name}_idle": (slots, slots), f"{name}_slot_count": ()},
            self.loops[::-1],
        )
        self.latent.length = length(*self.loops[::-1])

    def filling(self, at: tuple[Expr, ...], lagged: Lag | None) -> Expr:
        (*unit, cell), (slot,) = at, self.latent.event_indices()
        return total([slot], mul(self.selects(cell, slot, *unit[::-1]), ref(self.latent.symbol, *unit, slot)))

    def add_terms(self, density: Term) -> None:
        slot, other = self.latent.event_indices() + self.latent.event_indices()
        idle = self.idle(slot, other, *self.loops[::-1])
        self.add_padding(idle, [slot, other], mul(self.latent.at(slot), self.latent.at(other)))
        self.joint.terms.append(density)


def gaps_of(joint: Factors, draw: tree.Draw) -> Gaps:
    if draw.name in joint.parents or joint.plates.joined[draw.name]:
        return PaddedGaps(joint, draw)
    if len(joint.cells(draw)) == len(draw.loops):
        return PackedGaps(joint, draw)
    plain = isinstance(draw.distribution, tree.Named) and not draw.initially
    return IndependentGaps(joint, draw) if plain else PaddedGaps(joint, draw)
