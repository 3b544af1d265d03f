"""The sums over rows that the M-step and the score need, and the pass in which each can be taken."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from emdsl.algebra.build import ONE, ZERO, add, div, mul, opened, rebuild, ref, split_number, total
from emdsl.algebra.calls import alias
from emdsl.algebra.collect import distribute
from emdsl.algebra.expr import Add, Const, Expr, Ref, Sum, Symbol, factors_of, symbol_of, terms_of
from emdsl.codegen.lowering.separate import Separator
from emdsl.codegen.text.commentary import Commentary
from emdsl.runtime.base.spec import GAPS

WIDEST_BRACKET = 3  # a coefficient with more axes is multiplied out, so that it is never formed


@dataclass(eq=False)
class Pass:
    updated: frozenset[str]  # the parameters that have their new values by then
    statistics: dict[int, tuple[Symbol, Expr]] = field(default_factory=dict)  # by form


def _over_gaps_too(expr: Expr) -> Expr:
    """Make one sum of a sum over rows and those inside it over gaps, which alone would give each row a full matrix."""
    if not isinstance(expr, Sum) or not any(isinstance(factor, Sum) for factor in factors_of(expr.args[0])):
        return expr
    bound, body = opened(expr)
    for factor in factors_of(body):
        if isinstance(factor, Sum) and len(factor.bound) > 1 and all(i.dim.startswith(GAPS) for i in factor.bound):
            slots, inner = opened(factor)
            return total(bound + slots, mul(inner, *[other for other in factors_of(body) if other is not factor]))
    return expr


class Statistics:
    """Rewrites formulas in terms of statistics. `passes[0]` is the E-step's own."""

    def __init__(self, separator: Separator, divisible: bool, commentary: Commentary) -> None:
        self.separator, self.divisible = separator, divisible
        self.passes = [Pass(frozenset())]
        self.versions: list[str] = []  # the parameters updated so far, in order
        self.starts = [0]  # for each pass, how many updates came before it
        self.commentary = commentary
        self.entangled: set[str] = set()  # the parameters that stand in a statistic, or at their old values beside one
        self.formulas: dict[int, Sequence[str]] = {}  # by form, of the arrays that are the derivation's statistics

    def advance(self, names: tuple[str, ...]) -> None:
        self.versions += names

    def __call__(self, expr: Expr, as_derived: bool = False) -> Expr:
        """With `as_derived`, each statistic of the derivation becomes an array of its name."""
        done: dict[Expr, Expr] = {}

        def visit(node: Expr) -> Expr:
            if node not in done:
                done[node] = (as_derived and self._as_derived(node)) or rewrite(node)
            return done[node]

        def rewrite(node: Expr) -> Expr:
            if not self._needs_data(node):
                return node
            if isinstance(node, Sum) and self.separator.rows_in(node.bound):
                parts = self.separator.statistics(node)
                return add(
                    *[
                        total(bound, mul(term, self._summed(statistic)))
                        for bound, coefficient, statistic in parts
                        if statistic != ZERO
                        for term in (terms_of(coefficient) if len(coefficient.free) > WIDEST_BRACKET else [coefficient])
                    ]
                )
            if isinstance(node, Ref) and self._needs_data(Ref(node.array, ())):
                if self.divisible and not self.separator.reads_block(node):  # the same in every block
                    row = self.separator.plates.index(self.separator.plates.order[0])
                    count = total([row], self.separator.plates.weight((row,)))
                    return div(self._statistic(mul(node, count)), self._statistic(count))
                return self._statistic(node)
            return rebuild(node, map(visit, node.args))

        result = visit(expr)
        self.entangled |= {symbol.name for symbol in result.sources if symbol.role == "old"}
        unchanged = [symbol for symbol in result.sources if symbol.role == "old" and symbol.name not in self.versions]
        return self.separator.with_role(unchanged, "new", result)

    def _as_derived(self, node: Expr) -> Expr | None:
        if not (found := self.commentary.statistic(node)):
            return self._term_by_term(node) if isinstance(node, Sum) else None
        multiple, statistic = found
        value = div(self(node), Const(multiple))
        summed = [
            expr for each in self.passes for symbol, expr in each.statistics.values() if symbol == symbol_of(value)
        ]
        if summed and self.commentary.statistic(summed[0]) == (1, statistic):
            return mul(Const(multiple), value)  # the blocks add it up as it stands
        array = alias(statistic.name, value)
        self.formulas[array.array.form] = statistic.formula
        return mul(Const(multiple), array)

    def _term_by_term(self, node: Sum) -> Expr | None:
        """Where the derivation has a statistic for each term of a sum."""
        parts = [
            split_number(total(*part)) for part in distribute(node, lambda each: each is node or isinstance(each, Add))
        ]
        if len(parts) < 2 or not all(self.commentary.statistic(part) for _, part in parts):
            return None
        return add(*[mul(Const(number), self._as_derived(part) or part) for number, part in parts])

    def _needs_data(self, node: Expr) -> bool:
        return self.separator.reads_block(node) or node.has("soft")

    def _summed(self, statistic: Expr) -> Expr:
        """Factors that need no data stay outside, so that more statistics are shared."""
        inside = [factor for factor in factors_of(statistic) if self._needs_data(factor)]
        outside = [factor for factor in factors_of(statistic) if factor not in inside]
        return mul(*outside, self._statistic(_over_gaps_too(mul(*inside))) if inside else ONE)

    def _statistic(self, expr: Expr) -> Expr:
        held = {symbol.name for symbol in expr.sources if symbol.role == "new"}
        self.entangled |= held
        place = next((n for n, start in enumerate(self.starts) if held.isdisjoint(self.versions[start:])), None)
        if place is None:
            self.passes.append(Pass(frozenset(self.versions)))
            self.starts.append(len(self.versions))
        chosen = self.passes[-1 if place is None else place]
        waiting = [symbol for symbol in expr.sources if symbol.role == "new" and symbol.name not in chosen.updated]
        expr = self.separator.with_role(waiting, "old", expr)
        if expr.form not in chosen.statistics:
            symbol = Symbol(f"{self.passes.index(chosen)}#{expr.form}", "statistic", tuple(i.dim for i in expr.free))
            chosen.statistics[expr.form] = symbol, expr
        return ref(chosen.statistics[expr.form][0], *expr.free)
