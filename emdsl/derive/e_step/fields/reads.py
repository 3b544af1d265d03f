"""The elements of the latents that a term reads. Each distinct way of reading one becomes a symbol of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from emdsl.algebra.build import mul, opened, rebuild, ref, replace, total
from emdsl.algebra.calls import operand_at
from emdsl.algebra.expr import Add, Expr, Index, Operand, Output, Ref, Sum, Symbol, call_of, factors_of, free_in, walk
from emdsl.derive.density.plates import Loops
from emdsl.derive.density.terms import Inapplicable


@dataclass(frozen=True)
class Read:
    """`local[*loops, *own]` is `latent[*subscripts]`. The `own` indices are summed inside the term."""

    local: Symbol
    latent: Symbol
    subscripts: tuple[Expr, ...]
    loops: Loops
    own: Loops

    def at(self, *place: Expr) -> tuple[Expr, ...]:
        """The latent's subscripts, from those of the local symbol; or from its own alone."""
        axes = (*self.loops, *self.own)
        return tuple(replace(each, dict(zip(axes[len(axes) - len(place) :], place))) for each in self.subscripts)

    def fresh(self) -> Loops:
        return tuple(Index(index.dim) for index in self.own)


def summands(expr: Expr, symbols: Collection[Symbol], bound: Loops = ()) -> Iterator[tuple[Loops, Expr]]:
    """Parts that add up to `expr`, each with the indices that it is summed over, opened as far as it is linear."""
    holding = [factor for factor in factors_of(expr) if not factor.sources.isdisjoint(symbols)]
    rest = [factor for factor in factors_of(expr) if factor not in holding]
    only = holding[0] if len(holding) == 1 else None
    if isinstance(only, Add):
        for term in only.args:
            yield from summands(mul(*rest, term), symbols, bound)
    elif isinstance(only, Sum) and not _sums_over_states(only, symbols):
        inner, body = opened(only)
        yield from summands(mul(*rest, body), symbols, bound + inner)
    else:
        yield bound, expr


def _sums_over_states(node: Sum, symbols: Collection[Symbol]) -> bool:
    """Whether it runs over the result of one call, which would be made again for each of its terms."""
    calls = [part for part in walk(node) if isinstance(part, Ref) and not part.array.sources.isdisjoint(symbols)]
    cores = [part.args[: len(part.array.core)] for part in calls if isinstance(part.array, Output)]
    return any(index in free_in(core) for core in cores for index in node.bound)


class Reads:
    def __init__(self, latents: Collection[Symbol]) -> None:
        self.latents = latents
        self.by_symbol: dict[Symbol, Read] = {}
        self._known: dict[object, Read] = {}
        self._indices: dict[tuple[str, int], Index] = {}

    def among(self, *exprs: Expr) -> list[Read]:
        return [read for symbol, read in self.by_symbol.items() if any(symbol in expr.sources for expr in exprs)]

    def canonical(self, indices: Sequence[Index]) -> Loops:
        dims = [index.dim for index in indices]
        return tuple(self._indices.setdefault((dim, dims[:n].count(dim)), Index(dim)) for n, dim in enumerate(dims))

    def opened_out(self, expr: Expr) -> Expr:
        """With each named array that holds a latent written out, and each call made for its caller's own indices."""
        if expr.sources.isdisjoint(self.latents):
            return expr
        if isinstance(expr, Sum):
            bound, body = opened(expr)
            return total(bound, self.opened_out(body))
        call = call_of(expr)
        if call is None or call.sources.isdisjoint(self.latents):
            return rebuild(expr, map(self.opened_out, expr.args))
        assert isinstance(expr, Ref) and isinstance(expr.array, Output)
        if not call.function:
            return self.opened_out(operand_at(expr, 0, ()))
        core, given = expr.args[: len(expr.array.core)], expr.args[len(expr.array.core) :]
        pinned = tuple(each for each in given[len(given) - call.pinned :] if isinstance(each, Index))
        if len(pinned) < call.pinned:
            raise Inapplicable("a latent of another group depends on it")
        parts = [
            Operand(each.core, self.opened_out(operand_at(expr, n, each.core))) for n, each in enumerate(call.operands)
        ]
        batch = (*[index for index in free_in(given) if index not in pinned], *pinned)
        return ref(dataclasses.replace(expr.array, call=call.with_parts(tuple(parts), batch)), *core, *batch)

    def local(self, latent: Symbol, loops: Loops, *subscripts: Expr) -> Expr:
        used = free_in(subscripts)
        outer, own = tuple(i for i in used if i in loops), tuple(i for i in used if i not in loops)
        spelled = tuple(replace(each, dict(zip(own, self.canonical(own)))) for each in subscripts)
        if (latent, spelled) not in self._known:
            symbol = Symbol(f"{latent.name}#read{len(self._known)}", "latent", tuple(i.dim for i in outer + own))
            read = Read(symbol, latent, spelled, outer, self.canonical(own))
            self._known[latent, spelled] = self.by_symbol[symbol] = read
        return ref(self._known[latent, spelled].local, *outer, *own)
