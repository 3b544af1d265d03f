"""Many named coefficients of one linear predictor, differentiated as one vector.

For b0 + b1 x1[i] + ... + bn xn[i] the Hessian has n^2 entries, each as long as the predictor. With the change in the
coefficients written as a vector, the predictor gains sum_j change[j] X[j, i], and the Hessian is X W X'.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from emdsl.algebra.build import ZERO, add, apply, const, mul, ref, total
from emdsl.algebra.calls import Element, rewriting, substitution
from emdsl.algebra.expr import Add, Expr, Index, Symbol, factors_of, symbol_of, walk
from emdsl.derive.m_step.objective import HessianBlock, curvature, gradient

MOST_APART = 6  # parameters in one system whose derivatives are still written out one by one


@dataclass(frozen=True)
class Stack:
    """Parameters of one shape, along a new first axis. `slope` is the gradient of Q by the element `at`."""

    names: tuple[str, ...]
    at: tuple[Index, ...]
    slope: Expr


def _coefficient(term: Expr, members: Collection[Symbol]) -> tuple[Symbol, Expr] | None:
    """The first of `members` that is a factor of the term, and that factor."""
    return next(((s, f) for f in factors_of(term) if (s := symbol_of(f)) and s in members), None)


def _predictors(q: Sequence[Expr], group: Sequence[Symbol]) -> list[list[Symbol]]:
    """Disjoint sets of parameters that are the coefficients of one sum, the longest sums first."""
    sums = [node for node in walk(*q, into_calls=True) if isinstance(node, Add) and node.free]
    left, found = dict.fromkeys(group), []
    for node in sorted(sums, key=lambda node: -len(node.args)):
        held = {pair[0] for term in node.args if (pair := _coefficient(term, left))}
        for dims in sorted({symbol.dims for symbol in held}):
            if len(members := [symbol for symbol in left if symbol in held and symbol.dims == dims]) > 1:
                found.append(members)
                left = {symbol: None for symbol in left if symbol not in members}
    return found


def _moved(q: Sequence[Expr], members: Sequence[Symbol], change: Symbol) -> list[Expr]:
    """Q with `change[k]` added to the k-th member."""
    settled = {symbol: dataclasses.replace(symbol, name=f"{symbol.name}#settled") for symbol in members}

    def gather(node: Expr) -> Expr:
        linear = {term: pair for term in node.args if isinstance(node, Add) and (pair := _coefficient(term, settled))}
        if len(linear) < 2:
            return node
        terms = [term for term in node.args if term not in linear]
        columns: dict[tuple[Expr, ...], dict[Symbol, Expr]] = {}  # by the coefficients' own subscripts
        for term, (symbol, element) in linear.items():
            column = mul(*[factor for factor in factors_of(term) if factor is not element])
            terms.append(mul(column, ref(settled[symbol], *element.args)))
            row = columns.setdefault(element.args, {})
            row[symbol] = add(row.get(symbol, ZERO), column)
        for at, row in columns.items():
            place = Index(change.dims[0])
            shared = [f for f in factors_of(next(iter(row.values()))) if all(f in factors_of(c) for c in row.values())]
            own = {s: mul(*[f for f in factors_of(column) if f not in shared]) for s, column in row.items()}
            design = apply("select", place, *[own.get(symbol, ZERO) for symbol in members])
            terms.append(total([place], mul(ref(change, place, *at), design, *shared)))
        return add(*terms)

    def alone(place: int, *at: Expr) -> Expr:
        return add(ref(members[place], *at), ref(change, const(place), *at))

    values: dict[Symbol, Element] = {symbol: partial(alone, place) for place, symbol in enumerate(members)}
    values |= {stand_in: partial(ref, symbol) for symbol, stand_in in settled.items()}
    return list(map(substitution(values), map(rewriting(gather), q)))


def second_derivatives(
    q: Sequence[Expr], at: dict[Symbol, tuple[Index, ...]], slopes: dict[Symbol, Expr]
) -> tuple[list[HessianBlock], list[Stack]]:
    """Minus the Hessian of Q by the parameters in `at`, whose gradients are `slopes`; and the stacks that it names."""
    at, names = dict(at), dict[str, tuple[str, ...]]()
    q = [term for term in q if not term.sources.isdisjoint(at)]
    for members in _predictors(q, list(at)) if len(at) > MOST_APART else ():
        change = Symbol(f"{members[0].name}#change", "new", (f"#{len(members)}", *members[0].dims))
        q, names[change.name] = _moved(q, members, change), tuple(symbol.name for symbol in members)
        at = {s: own for s, own in at.items() if s not in members} | {change: tuple(map(Index, change.dims))}
    if names:
        slopes = {symbol: gradient(q, symbol, own) for symbol, own in at.items()}
    unmoved = substitution({symbol: lambda *_: ZERO for symbol in at if symbol.name in names})
    order = list(at)
    pieces = [
        dataclasses.replace(
            piece,
            first=names.get(first.name, first.name),
            second=names.get(second.name, second.name),
            value=unmoved(piece.value),
        )
        for place, first in enumerate(order)
        for second in order[place:]
        for piece in curvature(slopes[first], first, at[first], second)
    ]
    return pieces, [Stack(names[s.name], at[s], unmoved(slopes[s])) for s in at if s.name in names]
