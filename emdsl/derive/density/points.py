"""Point masses, `Exactly(value)`, alone or beside another distribution.

An observation's mass wins over a density. A latent that is not finite is read as its point where that applies, and
its own symbol is then idle: it has a distribution on which nothing depends.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from emdsl.algebra.build import ONE, ZERO, add, apply, mul, neg, total, where
from emdsl.algebra.calls import Element
from emdsl.algebra.expr import Expr, Index
from emdsl.derive.density.densities import SCALARS
from emdsl.derive.density.translate import Scope, Translator
from emdsl.language import model as tree


class PointMass(NamedTuple):
    applies: Expr
    value: Expr


def _points(
    translate: Translator, distribution: tree.Distribution, scope: Scope, at: Sequence[Expr], applies: Expr
) -> Iterator[PointMass]:
    if isinstance(distribution, tree.Either):
        condition = translate(distribution.condition, scope)
        yield from _points(translate, distribution.then, scope, at, mul(applies, condition))
        yield from _points(translate, distribution.otherwise, scope, at, mul(applies, apply("not", condition)))
    elif isinstance(distribution, tree.Named) and distribution.name == tree.EXACTLY:
        yield PointMass(applies, translate(distribution.arguments[0], scope, *at))


def point_masses(translate: Translator, draw: tree.Draw, scope: Scope, at: Sequence[Expr] = ()) -> list[PointMass]:
    """No two apply at once. `at` picks an element of a vector."""
    early = translate.initial_steps(draw, scope) if draw.initially else ZERO
    laws = [(draw.distribution, apply("not", early)), (draw.initially, early)]
    having = [(law, applies) for law, applies in laws if law and without_points(law) != law]
    return [point for law, applies in having for point in _points(translate, law, scope, at, applies)]


def has_points(draw: tree.Draw) -> bool:
    return any(law and without_points(law) != law for law in (draw.distribution, draw.initially))


def without_points(distribution: tree.Distribution) -> tree.Distribution | None:
    if isinstance(distribution, tree.Either):
        then, otherwise = without_points(distribution.then), without_points(distribution.otherwise)
        return (
            dataclasses.replace(distribution, then=then, otherwise=otherwise)
            if then and otherwise
            else then or otherwise
        )
    return None if isinstance(distribution, tree.Named) and distribution.name == tree.EXACTLY else distribution


def value_with(points: Sequence[PointMass], otherwise: Expr) -> Expr:
    for point in points:
        otherwise = where(point.applies, point.value, otherwise)
    return otherwise


def none_applies(points: Sequence[PointMass]) -> Expr:
    return mul(*[apply("not", point.applies) for point in points])


def mass_wins(points: Sequence[PointMass], value: Expr, exact: Expr = ONE) -> Expr:
    """0 where a density would be used for a value at which the model has a mass."""
    possible = [mul(ONE if p.applies.has("latent") else p.applies, apply("eq", p.value, value)) for p in points]
    return apply("not", mul(exact, none_applies(points), add(*possible)))


def idle_density(x: Element, dims: tuple[str, ...], support: str) -> Expr:
    """A standard distribution on the support, to which the usual ones are conjugate."""
    at = [Index(dim) for dim in dims]
    if support == "real":
        return total(at, SCALARS["Normal"].log_density(x(*at), ZERO, ONE))
    if support == "count":
        return total(at, SCALARS["Poisson"].log_density(x(*at), ONE))
    return ZERO if support == "open_unit" else total(at, neg(x(*at)))
