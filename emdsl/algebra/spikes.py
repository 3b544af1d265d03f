"""Where a log density may have a narrow peak: at the centre of a square inside a mixture or a heavy-tailed term."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from emdsl.algebra.build import ZERO, apply, div, mul, neg, opened, power, square, whole_number
from emdsl.algebra.calculus import degree, derivative
from emdsl.algebra.calls import operand_at, substitute
from emdsl.algebra.expr import Apply, Expr, Index, Pow, Ref, Sum, Symbol, call_of, factors_of, is_apply

_MIXTURES = ("finite_posterior", "log_sum_exp")


@dataclass(frozen=True)
class Spike:
    """One for each value of its free indices. `owners` says to which position of an index of the unit each belongs."""

    centre: Expr
    width: Expr
    owners: tuple[tuple[Index, Expr], ...]


def _spike(square_of: Expr, factors: Sequence[Expr], latent: Symbol, owners: Mapping[Index, Expr]) -> Spike:
    slope, level = derivative(square_of, latent, ()), substitute(square_of, {latent: lambda *at: ZERO})
    width = power(mul(2, apply("abs", mul(*factors)), square(slope)), Fraction(-1, 2))
    return Spike(neg(div(level, slope)), width, tuple(owners.items()))


def _spikes(
    expr: Expr, latent: Symbol, unit: Sequence[Index], owners: Mapping[Index, Expr], inside: bool
) -> Iterator[Spike]:
    factors = factors_of(expr)
    varying = [factor for factor in factors if latent in factor.sources]
    for factor in factors:
        if is_apply(factor, "delta", "eq"):
            sides = (factor.args, factor.args[::-1])
            owners = {**owners, **{a: b for a, b in sides if isinstance(a, Index) and a in unit and b not in unit}}
    for factor in varying:
        parts, nonlinear = factor.args, isinstance(factor, Pow) or is_apply(factor, "exp", "log", "softplus")
        if isinstance(factor, Pow) and whole_number(parts[1]) == 2 and degree(parts[0], [latent]) == 1:
            if inside and len(varying) == 1:
                yield _spike(parts[0], [each for each in factors if each is not factor], latent, owners)
            continue
        if isinstance(factor, Sum):
            parts = (opened(factor)[1],)
        elif isinstance(factor, Ref) and (call := call_of(factor)) and call.function in ("", *_MIXTURES):
            core = [Index(index.dim) for index in call.operands[0].core]
            if any(index.dim == "#nodes" for index in core):
                continue
            parts, nonlinear = (operand_at(factor, 0, core),), bool(call.function)
        elif isinstance(factor, Apply) and factor.name in ("where", "select"):
            parts = parts[1:]
        # A square in a sum keeps the factors that stand before that sum.
        scale = [each for each in factors if latent not in each.sources] if inside and not nonlinear else []
        for part in parts:
            if latent in part.sources:
                yield from _spikes(mul(*scale, part), latent, unit, owners, inside or nonlinear)


def spikes_in(log_density: Expr, latent: Symbol, unit: Sequence[Index]) -> list[Spike]:
    """Those that are a table by unit, or a list with an owner for each."""
    found = dict.fromkeys(_spikes(log_density, latent, unit, {}, False))
    return [
        spike
        for spike in found
        if not {index for index, _ in spike.owners} & {*spike.centre.free, *spike.width.free}
        and not any(set(owner.free) & set(unit) for _, owner in spike.owners)
    ]
