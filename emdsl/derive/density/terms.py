"""The pieces that elimination works on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from emdsl.algebra.build import INFINITY, MINUS_INFINITY, ONE, ZERO, ref
from emdsl.algebra.expr import SOFT, Expr, Index, Symbol
from emdsl.derive.density.densities import support_limits
from emdsl.derive.density.plates import Loops
from emdsl.language.model import Span


@dataclass(frozen=True)
class Term:
    """One summand of a log density, repeated over `loops`."""

    expr: Expr
    loops: Loops
    about: str = ""  # the variable whose statement gave it
    counts: Expr = ONE  # 0 where it is left out of Q, as an empty cell is when nothing seen depends on it
    complete: bool = True  # part of the complete-data log-likelihood, rather than of how the data were reduced


@dataclass(eq=False)
class Hidden:
    """Something to integrate out. Its symbol's subscripts are those of `unit`, then those of `event`."""

    name: str
    symbol: Symbol
    unit: Loops
    event: tuple[str, ...]
    support: str
    span: Span
    low: Expr = MINUS_INFINITY
    high: Expr = INFINITY
    exact_or_unbounded_above: bool = True  # each row has low == high, or no upper bound
    exact_or_free: bool = False  # each row has low == high, or no bounds but those of the support
    before: Symbol | None = None  # its value at the step before
    time: Index | None = None
    prior_mean: Callable[..., Expr] | None = None  # of a normal, by the subscripts of its event
    counts: Expr = ONE  # 0 where it stands for nothing, and its integral is left out
    length: Expr | None = None  # of its event, where that is no fixed dimension
    always_integrated: bool = False  # also where other latents take their most probable values

    @property
    def soft(self) -> Expr:
        """1 where it is integrated out, and 0 where it takes its most probable value."""
        return ONE if self.always_integrated else ref(SOFT)

    @property
    def finite(self) -> bool:
        return self.symbol.labels is not None

    @property
    def restricted(self) -> bool:
        return (self.low, self.high) != support_limits(self.support)

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return (self.symbol, self.before) if self.before else (self.symbol,)

    def at(self, *event: Expr) -> Expr:
        return ref(self.symbol, *self.unit, *event)

    def event_indices(self) -> list[Index]:
        return [Index(dim) for dim in self.event]


@dataclass(frozen=True)
class SeenSum:
    """An observation that is the sum of some count latents."""

    members: tuple[Hidden, ...]
    value: Expr
    seen: Expr
    span: Span


@dataclass(frozen=True)
class Conditional:
    """For the report: what one rule found to be the distribution of some latents, given all that is left."""

    names: tuple[str, ...]
    rule: str  # enumerate, conjugate, restrict, split, chain or quadrature
    family: str
    values: tuple[Expr, ...]  # the latents themselves
    quantities: dict[str, Expr] = field(default_factory=dict)  # its parameters, by what they are called
    results: dict[str, Expr] = field(default_factory=dict)  # the arrays that Q refers to, by what they mean
    log_joint: Expr = ZERO  # the terms that hold the latents, for one unit
    log_normaliser: Expr = ZERO
    exact: bool = True  # false where it is the best of a family, and not the posterior itself
    block: Hidden | None = None  # of a factorised q: the latent, in the units that q keeps apart

    def with_expressions(self, change: Callable[[Expr], Expr]) -> Conditional:
        return replace(
            self,
            quantities={title: change(expr) for title, expr in self.quantities.items()},
            results={title: change(expr) for title, expr in self.results.items()},
            log_joint=change(self.log_joint),
            log_normaliser=change(self.log_normaliser),
        )


class Inapplicable(Exception):
    """A rule does not fit these terms."""


class CrossedColumns(Exception):
    """A term holds all of a latent's elements along these of its loops, so they are no independent units."""

    def __init__(self, name: str, loops: Loops) -> None:
        self.name, self.loops = name, loops


Averaging = Callable[[Expr, dict[Index, Expr]], Expr]  # of an expression, given where it lies; may be `Inapplicable`


@dataclass(frozen=True)
class Step:
    """The elimination of some latents."""

    log_normaliser: Expr  # for each element of their unit
    expect: Averaging
    conditional: Conditional
    moment: Averaging | None = None  # in place of `expect` for what users are shown, where that could hide an infinity
    boundary: Expr = ZERO  # what Q gains, for each element of the unit, from limits that move with the parameters
    # The log normaliser less the prior's, and the prior's. For a huge shape, only the first keeps its digits.
    over_prior: tuple[Expr, Expr] | None = None


def is_of_continuous_latents(expr: Expr) -> bool:
    return bool(expr.sources) and all(symbol.role == "latent" and not symbol.labels for symbol in expr.sources)
