"""The domains of distributions' arguments. Outside one the likelihood is 0.

Each argument that is not surely inside has margins, which must not be negative. A guard makes the likelihood 0 where
one is. The interior form of a fitter also adds a logarithmic barrier, by which it finds a maximum on such an edge.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from emdsl.algebra import build
from emdsl.algebra.build import (
    ONE,
    ZERO,
    add,
    apply,
    const,
    delta,
    extent,
    log,
    mul,
    neg,
    ref,
    split_number,
    sub,
    total,
    whole_number,
)
from emdsl.algebra.calls import Element, substitute
from emdsl.algebra.exponentials import off_diagonal
from emdsl.algebra.expr import Const, Expr, Index, Pow, Symbol, factors_of, is_apply, symbol_of, terms_of, walk
from emdsl.algebra.matrices import diagonal_of, spectrum_of
from emdsl.algebra.ranges import Ranges
from emdsl.derive.density.plates import Loops
from emdsl.derive.density.terms import Term
from emdsl.derive.density.translate import Translator
from emdsl.language import model as tree
from emdsl.language.arguments import SUM_TOLERANCE, domain_range
from emdsl.language.catalog import Need
from emdsl.language.errors import ModelError
from emdsl.runtime.base.spec import IMPOSSIBLE, OUTSIDE_DOMAIN

BARRIER_WEIGHT = Symbol("#barrier", "old", sign="nonnegative")
_ROUNDING = Fraction(1, 10**12)  # by which a computed probability may pass 0 or 1
_TINY = Fraction(1, 10**100)  # keeps the barrier finite where a margin is 0 whatever the parameters
_DISTANCE_WEIGHT, _FARTHEST = 10**20, 10**30


@dataclass(frozen=True)
class Margin:
    """`slack` must be 0 or more wherever `applies` is 1, for all values of the indices `over`."""

    slack: Expr
    over: tuple[Index, ...] = ()
    applies: Expr = ONE

    def only_if(self, condition: Expr) -> Margin:
        return replace(self, applies=mul(condition, self.applies))


def ranges_of(model: tree.Model) -> Ranges:
    variables = model.variables.values()
    known = {each.name: domain_range(each) for each in variables if each.role == "param"}
    shares = {each.name for each in variables if "simplex" in (each.domain, each.support)}
    return Ranges(known, shares)


class Domains:
    def __init__(self, translate: Translator) -> None:
        self.translate, self.ranges = translate, ranges_of(translate.model)

    def at_least_zero(self, expr: Expr, over: tuple[Index, ...] = (), leeway: Fraction | int = 0) -> Iterator[Margin]:
        if self.ranges.within(expr, 0):
            return
        if is_apply(expr, "select") and expr.args[0] in over:  # a list, of which few elements may be in doubt
            for option in expr.args[1:]:
                yield from self.at_least_zero(option, over, leeway)
            return
        # A factor that is all but never 0 has no say in the sign.
        factors = [factor for factor in factors_of(expr) if not self.ranges.within(factor, 0) or _is_often_zero(factor)]
        if len(factors) == 1 and isinstance(root := factors[0], Pow) and _is_root(root):
            yield from self.at_least_zero(root.args[0], over)
        else:
            slack = add(expr, leeway) if leeway else mul(*factors)
            yield Margin(slack, tuple(index for index in over if index in slack.free))

    def _probability(self, p: Expr) -> Iterator[Margin]:
        yield from self.at_least_zero(p, (), _ROUNDING)
        if not self.ranges.within(p, -math.inf, 1):
            yield Margin(add(1, neg(p), _ROUNDING))

    def _shares(self, p: Element, k: Index) -> Iterator[Margin]:
        yield from self.at_least_zero(p(k), (k,), _ROUNDING)
        excess = self.ranges.excess_over_one(p(k), k, self.translate.fixed_size(k.dim))
        if excess != ZERO:
            yield from (Margin(add(mul(sign, excess), const(SUM_TOLERANCE))) for sign in (1, -1))

    def _variances(self, cov: Element, row: Index, column: Index) -> Iterator[Margin]:
        """A full matrix that is not positive definite has no inverse, and so no density."""
        matrix = cov(row, column)
        if (diagonal := diagonal_of(matrix, row, column)) is not None:
            yield from self.at_least_zero(diagonal, (row,))
        else:
            yield from self.at_least_zero(mul(*[f for f in factors_of(matrix) if {row, column}.isdisjoint(f.free)]))
        if spectrum := spectrum_of(matrix, row, column):
            yield from self.at_least_zero(spectrum[1], spectrum[:1])

    def _rates(
        self, matrix: Expr, row: Index, column: Index, span: tree.Span, balanced: bool = False
    ) -> Iterator[Margin]:
        """Of a generator: nothing off the diagonal is negative, and each row sums to 0, as is known if `balanced`."""
        balanced = balanced or self.ranges.excess_over_one(add(matrix, delta(row, column)), column, None) == ZERO
        choices = [node for node in walk(matrix) if is_apply(node, "where", "select") and column in node.free]
        if choice := next((each for each in choices if {row, column}.isdisjoint(each.args[0].free)), None):
            for place, option in enumerate(choice.args[1:]):
                holds = delta(choice.args[0], place if is_apply(choice, "select") else 1 - place)
                margins = self._rates(build.replace(matrix, {choice: option}), row, column, span, balanced)
                yield from (margin.only_if(holds) for margin in margins)
            return
        size = self.translate.fixed_size(row.dim) or next(
            (len(c.args) - 1 for c in choices if c.args[0] is column), None
        )
        rates = off_diagonal(matrix, row, column)
        places: list[Expr] = [const(place) for place in range(size)] if size and choices else []
        for a, b in ((a, b) for a in places for b in places if a != b):
            yield from self.at_least_zero(build.replace(rates, {row: a, column: b}))
        if not places and not self.ranges.within(rates, 0):
            yield Margin(mul(apply("not", delta(row, column)), rates), (row, column))
        for start in () if balanced else places or [row]:
            line = build.replace(add(matrix, delta(row, column)), {row: start})
            if (excess := self.ranges.excess_over_one(line, column, size)) == ZERO:
                continue
            if excess.has("old"):
                hint = "Write generator(...) around it: that keeps the rates, and sets the diagonal to match."
                raise ModelError(span, "the rows of this matrix need not sum to 0, so it is no generator", hint)
            leeway = mul(const(SUM_TOLERANCE), apply("abs", build.replace(matrix, {row: start, column: start})))
            yield Margin(sub(leeway, apply("abs", excess)), () if places else (row,))

    def of_argument(self, node: tree.Node, value: Element, need: Need) -> Iterator[Margin]:
        at = tuple(map(Index, node.shape))
        is_parameter = isinstance(node, tree.Use) and self.translate.model.variables[node.name].role == "param"
        if is_parameter and need in ("simplex", "ordered", "covariance"):  # the checker has seen to its domain
            return
        if need in ("positive", "rate", "alpha"):
            yield from self.at_least_zero(value(*at), at)
        elif need == "unit":
            yield from self._probability(value())
        elif need == "simplex" and not (isinstance(node, tree.Operation) and node.operator == "stationary"):
            yield from self._shares(value, at[0])
        elif need == "covariance":
            yield from self._variances(value, *at)
        elif need == "generator":
            yield from self._rates(value(*at), at[0], at[1], node.span)
        elif need == "ordered":
            yield from self._rising(value, at[0])

    def _rising(self, cuts: Element, k: Index) -> Iterator[Margin]:
        if size := self.translate.fixed_size(k.dim):
            for place in range(1, size):
                yield from self.at_least_zero(sub(cuts(const(place)), cuts(const(place - 1))))
        else:
            yield from self.at_least_zero(sub(cuts(apply("clamp", k, 1, extent(k.dim))), cuts(k)), (k,))

    def of_support(self, log_density: Expr) -> Iterator[Margin]:
        """Of a prior: the comparisons of parameters without which its density is 0."""
        for test in [node for node in walk(log_density) if is_apply(node, "lt", "le") and node.has("old")]:
            slack = sub(test.args[1], test.args[0])
            slack = apply("min", slack, _FARTHEST) if slack.has("data") else slack  # an empty cell is no bound
            for factors in map(factors_of, terms_of(build.replace(log_density, {test: ZERO}))):
                applies = mul(*[factor for factor in factors if factor != log(ZERO)])
                if log(ZERO) in factors and not applies.has("old") and not self.ranges.within(slack, 0):
                    yield Margin(slack, applies=applies)

    def terms(self, margin: Margin, loops: Loops, about: str, interior: bool) -> Iterator[Term]:
        """The guard, and in the interior form the barrier."""
        variables, sources = self.translate.model.variables, margin.slack.sources | margin.applies.sources
        latents = [s for s in sources if s.role == "latent" and variables[s.name.partition("#")[0]].role == "latent"]
        movable = margin.slack.has("old") and all(symbol.labels for symbol in latents)
        # Parameters must serve every value of a finite latent, or the model would not be one to draw from.
        states = {s: Index(str(s.labels)) for s in sorted(latents, key=lambda s: s.name) if movable}

        def over_states(expr: Expr) -> Expr:
            values: dict[Symbol, Element] = {s: lambda *at, k=k: k for s, k in states.items()}  # type: ignore[misc]
            return total(list(states.values()), substitute(mul(margin.applies, expr), values, list(states.values())))

        def summed(expr: Expr) -> Expr:
            return total(margin.over, over_states(expr))

        outside = apply("not", apply("le", 0, margin.slack))
        if interior:  # the distance shows a start the way in
            outside = add(outside, mul(_DISTANCE_WEIGHT, apply("max", neg(margin.slack), 0)))
        yield Term(summed(mul(const(OUTSIDE_DOMAIN), outside)), loops, about, complete=False)
        if interior and movable:
            weight, slack = ref(BARRIER_WEIGHT), apply("max", margin.slack, _TINY)
            if by_state := not margin.slack.sources.isdisjoint(states):
                # A state that stays on the wall, as z = 0 does in z * rate, has no barrier to pay.
                margin = margin.only_if(apply("lt", const(2 * _ROUNDING), margin.slack))
            yield Term(summed(mul(weight, log(slack))), loops, about)
            # A state that gives up its rows would gain without end by a growing slack. So the states' slacks count as
            # shares of their sum, and only the state that a row is in has its slack count in full.
            if by_state:
                shared = mul(over_states(ONE), log(apply("max", over_states(slack), _TINY)))
                own = mul(margin.applies, log(slack))
                yield Term(total(margin.over, mul(weight, sub(own, shared))), loops, about)


def without_guards(expr: Expr) -> Expr:
    """As it is wherever the likelihood is not 0."""
    return add(*[term for term in terms_of(expr) if split_number(term)[0] > IMPOSSIBLE])


def _is_often_zero(factor: Expr) -> bool:
    """Data and finite latents often are 0. The parameter that they pick is not, nor is an exponential."""
    if isinstance(factor, Pow):
        return _is_often_zero(factor.args[0])
    if is_apply(factor, "exp", "sigmoid") or (symbol := symbol_of(factor)) and symbol.role == "old":
        return False
    return any(source.role == "data" or source.labels for source in factor.sources)


def _is_root(power: Pow) -> bool:
    return isinstance(power.args[1], Const) and whole_number(power.args[1]) is None
