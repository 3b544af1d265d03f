"""Q in normal form: a list of products, each summed over its indices; and its derivatives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from emdsl.algebra.build import (
    ONE,
    ZERO,
    add,
    apply,
    const,
    delta,
    delta_sides,
    holds_delta,
    mul,
    opened,
    replace,
    split_number,
    total,
)
from emdsl.algebra.calculus import derivative
from emdsl.algebra.collect import Monomial, common_factor, distribute, divided
from emdsl.algebra.expr import (
    Add,
    Apply,
    Expr,
    Index,
    Mul,
    Pow,
    Sum,
    Symbol,
    factors_of,
    is_apply,
    symbol_of,
    terms_of,
    walk,
)
from emdsl.algebra.sides import defined_throughout
from emdsl.algebra.signs import is_condition

MOST_CASES = 64  # for one term; beyond it, conditions stay inside and their parameters may be updated numerically


def normal_form(
    exprs: Iterable[Expr], fixed_size: Callable[[str], int | None], most_cases: int = MOST_CASES
) -> list[Expr]:
    """Open whatever is linear around the parameters, and take each condition on them apart into its cases."""
    products: list[Expr] = []
    for start in (term for expr in exprs for term in terms_of(expr)):
        pending: list[tuple[tuple[Index, ...], Expr]] = [((), start)]
        budget = most_cases
        while pending:
            bound, term = pending.pop()
            holding = [factor for factor in factors_of(term) if factor.has("new")]
            if not holding:
                continue
            rest = [factor for factor in factors_of(term) if factor not in holding]
            if len(holding) == 1 and isinstance(holding[0], Add):
                pending += [(bound, mul(*rest, part)) for part in holding[0].args]
            elif summed := next((factor for factor in holding if isinstance(factor, Sum)), None):
                inner, body = opened(summed)
                pending.append((bound + inner, mul(*[f for f in factors_of(term) if f is not summed], body)))
            elif budget > 0 and (cases := _cases(term, holding, fixed_size)):
                budget -= len(cases)
                pending += [(bound, case) for case in cases]
            else:
                products.append(total(bound, term))
    return list(terms_of(add(*_with_data_cancelled(products)))) if products else []


def _with_data_cancelled(products: Sequence[Expr]) -> list[Expr]:
    """Join the sums that differ only in factors of data which cancel, as y f + (1 - y) f does to f."""
    groups: dict[object, list[tuple[Expr, Monomial]]] = {}
    for product in products:
        number, rest = split_number(product)
        bound, body = opened(rest) if isinstance(rest, Sum) else ((), rest)
        data = [factor for factor in factors_of(body) if not factor.has("old", "new", "soft", "nodes", "latent")]
        basis = mul(*[factor for factor in factors_of(body) if factor not in data])
        others = sorted((index for index in bound if index not in basis.free), key=lambda index: index.dim)
        bound = (*[index for index in basis.free if index in bound], *others)
        key = (basis.form, *[index.dim for index in bound]) if bound and not product.free else product
        groups.setdefault(key, []).append((product, Monomial(bound, basis, mul(const(number), *data))))
    result = []
    for members in groups.values():
        first = members[0][1]
        shares = [replace(each.coefficient, dict(zip(each.bound, first.bound))) for _, each in members]
        common = common_factor(shares, lambda factor: symbol_of(factor) is not None and factor.has("weight", "seen"))
        shares = [add(divided(share, common)) for share in shares]
        if len(terms_of(add(*shares))) < len(members):
            result.append(total(first.bound, mul(first.basis, common, add(*shares))))
        else:
            result += [product for product, _ in members]
    return result


def _cases(term: Expr, holding: Sequence[Expr], fixed_size: Callable[[str], int | None]) -> list[Expr]:
    def by_value(chooser: Expr, size: int) -> list[Expr]:
        return [mul(delta(chooser, value), replace(term, {chooser: const(value)})) for value in range(size)]

    def by_truth(condition: Expr) -> list[Expr]:
        cases = ((condition, ONE), (apply("not", condition), ZERO))
        return [mul(holds, defined_throughout(holds, replace(term, {condition: value}))) for holds, value in cases]

    inseparable = {part for node in walk(*holding) if _binds_to_rows(node) for part in walk(node)}
    for node in walk(*holding):
        if not set(node.free) <= set(term.free) or (is_apply(node, "select") and node in inseparable):
            continue
        symbol = symbol_of(node)
        if symbol and symbol.role == "numbers" and fixed_size(symbol.name) == 2 and isinstance(node.args[0], Index):
            return by_value(node.args[0], 2)
        if is_apply(node, "where", "select") and node.has("new") and not node.args[0].has("new"):
            chooser = node.args[0]
            if is_apply(node, "select"):
                return by_value(chooser, len(node.args) - 1)
            sides = delta_sides(chooser, chooser.free)
            if sides and fixed_size(sides[0].dim) == 2 and not sides[1].free:
                return by_value(sides[0], 2)
            return by_truth(chooser)
    # A condition that mixes two values under a logarithm or a division, as in log(a [c] + b (1 - [c])).
    for node in walk(*holding):
        if node.has("new") and (is_apply(node, "log") or (isinstance(node, Pow) and split_number(node.args[1])[0] < 0)):
            for part in _outside_functions(node.args[0]):
                if not part.has("new") and is_condition(part) and set(part.free) <= set(term.free):
                    return by_truth(part)
    return []


def _binds_to_rows(node: Expr) -> bool:
    """Whether it is a function that never opens, of a sum with a row's own term. No case of a list in it separates."""
    if not isinstance(node, Apply) or node.name in ("log", "exp", "cos", "sin", "where", "select"):
        return False
    branches = [part for arg in node.args for part in (arg.args[1:] if is_apply(arg, "where") else (arg,))]
    terms = [term for branch in branches for term in terms_of(branch) if term.free and term.has("data", "soft")]
    return any(not any(is_apply(part, "where", "select") for part in walk(term)) for term in terms)


def _outside_functions(expr: Expr) -> list[Expr]:
    return [part for arg in expr.args for part in _outside_functions(arg)] if isinstance(expr, Add | Mul) else [expr]


def _tidied(expr: Expr, at: tuple[Index, ...]) -> Expr:
    """Bring deltas on the indices `at` out of sums and brackets, as far as they will come."""

    def opens(node: Expr) -> bool:
        return holds_delta(node, at) or (isinstance(node, Add | Mul | Sum) and any(map(opens, node.args)))

    parts = []
    for bound, product in distribute(expr, opens):
        factors = list(factors_of(product))
        for place in range(len(factors)):
            if (sides := delta_sides(factors[place], at)) and sides[1] not in at:
                for other, factor in enumerate(factors):
                    if other != place and is_apply(factor, "delta") and sides[1] in factor.args:
                        factors[other] = apply("delta", *[sides[0] if arg == sides[1] else arg for arg in factor.args])
        parts.append(total(bound, mul(*factors)))
    return add(*parts)


def gradient(q: Sequence[Expr], parameter: Symbol, at: tuple[Index, ...]) -> Expr:
    return _tidied(add(*[derivative(term, parameter, at) for term in q]), at)


@dataclass(frozen=True)
class HessianBlock:
    """Part of minus the Hessian of Q. An index that occurs twice in `left` and `right` stands for a diagonal."""

    first: str | tuple[str, ...]  # a parameter, or several along a new first axis
    second: str | tuple[str, ...]
    left: tuple[Index, ...]
    right: tuple[Index, ...]
    value: Expr

    @property
    def is_dense(self) -> bool:
        """Whether each side has an axis that the other lacks, and whose length the model leaves open."""
        sides = set(self.left) - set(self.right), set(self.right) - set(self.left)
        return all(any(not index.dim.startswith("#") for index in side) for side in sides)


def diagonal(pieces: Sequence[HessianBlock]) -> list[HessianBlock]:
    """The entries that have the same element on both sides."""
    values: dict[tuple[str | tuple[str, ...], tuple[Index, ...]], list[Expr]] = {}
    for piece in (piece for piece in pieces if piece.first == piece.second):
        left, right, value = piece.left, piece.right, piece.value
        for place in range(len(left)):
            same = {right[place]: left[place]}
            left, right = (tuple(same.get(index, index) for index in side) for side in (left, right))
            value = replace(value, dict(same))
        values.setdefault((piece.first, left), []).append(value)
    return [HessianBlock(side, side, at, at, add(*terms)) for (side, at), terms in values.items()]


def curvature(slope: Expr, first: Symbol, left: tuple[Index, ...], second: Symbol) -> list[HessianBlock]:
    """From `slope`, the gradient by the element `left` of `first`."""
    right = tuple(Index(dim) for dim in second.dims)
    both = left + right
    by_pattern: dict[tuple[Index, ...], list[Expr]] = {}
    for term in terms_of(_tidied(derivative(slope, second, right), both)):
        pattern = both
        while joins := next(
            (f for f in factors_of(term) if is_apply(f, "delta") and all(arg in pattern for arg in f.args)), None
        ):
            keep, drop = sorted(joins.free, key=both.index)
            term, pattern = replace(term, {drop: keep}), tuple(keep if index is drop else index for index in pattern)
        by_pattern.setdefault(pattern, []).append(mul(-1, term))
    return [
        HessianBlock(first.name, second.name, pattern[: len(left)], pattern[len(left) :], add(*terms))
        for pattern, terms in by_pattern.items()
        if add(*terms) != ZERO
    ]
