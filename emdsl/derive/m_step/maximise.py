"""The M-step: for each parameter a closed form, a share in one linear solve, or a Newton step and the reason for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from emdsl.algebra.calculus import degree
from emdsl.algebra.collect import TooLarge
from emdsl.algebra.expr import Expr, Index, Symbol
from emdsl.algebra.solving import Unsolved
from emdsl.derive.m_step.closed import (
    Closed,
    covariance_update,
    formula_update,
    mean_update,
    orthogonal_update,
    simplex_update,
)
from emdsl.derive.m_step.objective import HessianBlock, gradient
from emdsl.derive.m_step.stacks import Stack, second_derivatives

BY_DOMAIN: dict[str, Callable[..., Closed]] = {
    "simplex": simplex_update,
    "covariance": covariance_update,
    "correlation": partial(covariance_update, kind="correlation"),
    "orthogonal": orthogonal_update,
}


@dataclass(frozen=True)
class System:
    """Parameters that move together: by one linear `solve`, which is exact, or by a `newton` step."""

    kind: str
    names: tuple[str, ...]
    curvature: tuple[HessianBlock, ...]
    stacks: tuple[Stack, ...] = ()


@dataclass(frozen=True)
class MStep:
    updates: tuple[Closed | System, ...]  # in order; each uses the results of those before it
    at: dict[str, tuple[Index, ...]]  # the indices of each parameter's element
    gradient: dict[str, Expr]
    numeric: dict[str, str]  # why each of these has no closed form


def _components(symbols: Iterable[Symbol], linked: Callable[[Symbol, list[Symbol]], bool]) -> list[list[Symbol]]:
    groups: list[list[Symbol]] = []
    for symbol in symbols:
        joined = [symbol]
        for group in [group for group in groups if linked(symbol, group)]:
            groups.remove(group)
            joined = group + joined
        groups.append(joined)
    return groups


class _Maximiser:
    def __init__(
        self, q: Sequence[Expr], uncased: Callable[[], Sequence[Expr]], domains: dict[Symbol, str], cancel: bool
    ) -> None:
        self.q, self.uncased, self.domains, self.cancel = q, uncased, domains, cancel
        self.at = {symbol: tuple(map(Index, symbol.dims)) for symbol in domains}
        self.gradient = {symbol: gradient(q, symbol, self.at[symbol]) for symbol in domains}
        self.numeric: dict[Symbol, str] = {}

    def coupled(self, symbol: Symbol, group: Sequence[Symbol]) -> bool:
        return any(symbol in term.sources and not term.sources.isdisjoint(group) for term in self.q)

    def degree(self, group: Sequence[Symbol]) -> float:
        return max((degree(term, group) for term in self.q), default=0)

    def system(self, kind: str, group: Sequence[Symbol]) -> System:
        group = [symbol for symbol in self.domains if symbol in group]
        pieces, stacks = second_derivatives(self.q, {symbol: self.at[symbol] for symbol in group}, self.gradient)
        return System(kind, tuple(symbol.name for symbol in group), tuple(pieces), tuple(stacks))

    def quadratic_groups(self) -> list[list[Symbol]]:
        groups: list[list[Symbol]] = []
        for symbol, domain in self.domains.items():
            if domain not in BY_DOMAIN and self.degree([symbol]) == 2:
                joined = [symbol]
                for group in list(groups):
                    if self.coupled(symbol, group) and self.degree(group + joined) <= 2:
                        groups.remove(group)
                        joined = group + joined
                groups.append(joined)
        return groups

    def solved(self, group: Sequence[Symbol]) -> Closed | System:
        if len(group) == 1 and self.domains[group[0]] != "ordered":
            for rule in (formula_update, mean_update) if self.cancel else (formula_update,):
                with suppress(Unsolved, TooLarge):
                    return rule(self.q, group[0], self.at[group[0]])
        return self.system("solve", group)

    def closed(self, symbol: Symbol, split_exponentials: bool = False) -> Closed | None:
        try:
            if self.domains[symbol] == "ordered":
                raise Unsolved("its elements must stay in order, and Q is not quadratic in them")
            if self.domains[symbol] in BY_DOMAIN:
                return BY_DOMAIN[self.domains[symbol]](self.q, symbol, self.at[symbol])
            try:
                return formula_update(self.q, symbol, self.at[symbol], split_exponentials)
            except Unsolved:
                if set(self.uncased()) != set(self.q):  # each element may meet just one case of a condition
                    with suppress(Unsolved):
                        return formula_update(self.uncased(), symbol, self.at[symbol], split_exponentials)
                raise
        except (Unsolved, TooLarge) as reason:
            self.numeric.setdefault(symbol, str(reason) or "Q is too large to multiply out in it")
            return None

    def run(self) -> MStep:
        groups = self.quadratic_groups()
        exact: list[Closed | System] = [self.solved(group) for group in groups]
        others = [symbol for symbol in self.domains if not any(symbol in group for group in groups)]
        exact += [update for update in map(self.closed, others) if update]
        newton = []
        for group in _components(list(self.numeric), self.coupled):
            # An intercept under exp has a formula, but it is worth a pass of its own only if no Newton step is left.
            formulas = list(takewhile(bool, (self.closed(symbol, split_exponentials=True) for symbol in group)))
            if len(formulas) == len(group):
                exact += [formula for formula in formulas if formula]
                self.numeric = {symbol: why for symbol, why in self.numeric.items() if symbol not in group}
            else:
                newton += group
        # Closed parameters join the Newton step of those they are coupled with; taking turns would zigzag.
        partners = [
            s
            for s, domain in self.domains.items()
            if domain not in BY_DOMAIN and s not in newton and self.coupled(s, newton)
        ]
        steps = [self.system("newton", group) for group in _components(newton + partners, self.coupled)]
        return MStep(
            (*steps, *exact),
            {symbol.name: at for symbol, at in self.at.items()},
            {symbol.name: slope for symbol, slope in self.gradient.items()},
            {symbol.name: why for symbol, why in self.numeric.items()},
        )


def maximise(
    q: Sequence[Expr], uncased: Callable[[], Sequence[Expr]], domains: dict[Symbol, str], cancel: bool
) -> MStep:
    """`uncased` gives Q with its conditions left whole. With `cancel`, an inverse covariance cancels out of a mean."""
    return _Maximiser(q, uncased, domains, cancel).run()
