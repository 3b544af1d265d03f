"""The path of a chain in continuous time, as one more hidden variable.

Given its end points, the log-likelihood of a path is the sum over moves of jumps * log(rate) - stay * rate. Its
expectation takes the place of log P in Q: it touches log P at the old rates, and lies below it elsewhere.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from emdsl.algebra.build import apply, delta, div, log, mul, ref, sub, total
from emdsl.algebra.calls import operand_at
from emdsl.algebra.collect import distribute
from emdsl.algebra.exponentials import adjoint, times_of
from emdsl.algebra.expr import Expr, Index, Operand, Ref, Sum, call_of, factors_of, free_in, is_apply, walk


def _is_jump(node: Expr) -> bool:
    call = call_of(node)
    return call is not None and call.function == "jump_probabilities"


def has_jumps(q: Iterable[Expr]) -> bool:
    return any(_is_jump(node) and node.has("new") for node in walk(*q))


def _over_paths(bound: tuple[Index, ...], count: Expr, new: Ref, as_old: Callable[[Expr], Expr]) -> Expr:
    """In place of the sum over `bound` of count * log(new)."""
    call, old = call_of(new), as_old(new)
    assert call and isinstance(old, Ref)
    a, b = (Index(index.dim) for index in call.operands[0].core)
    batch, times = free_in(old.args[2:]), times_of(old)
    counts = total([i for i in bound if i not in batch], mul(count, delta(a, new.args[0]), delta(b, new.args[1])))
    jumps, stay = adjoint(old, Operand((a, b), div(counts, ref(old.array, a, b, *old.args[2:]))), times)
    rate = operand_at(new, 0, (a, b))
    element = mul(apply("not", delta(a, b)), sub(mul(jumps(a, b), log(rate)), mul(stay(a), rate)))
    return total([a, b, *[index for index in batch if index not in times]], element)


def with_hidden_paths(q: Iterable[Expr], as_old: Callable[[Expr], Expr]) -> list[Expr]:
    """The terms of Q, which are in normal form, with each log probability of a jump replaced."""
    terms = []
    for term in q:
        if not has_jumps([term]):
            terms.append(term)
            continue
        for bound, product in distribute(term, lambda factor: isinstance(factor, Sum) and factor.has("new")):
            first, *others = (factor for factor in factors_of(product) if factor.has("new"))
            if not others and is_apply(first, "log") and isinstance(node := first.args[0], Ref) and _is_jump(node):
                terms.append(_over_paths(bound, div(product, first), node, as_old))
            else:
                terms.append(total(bound, product))
    return terms
