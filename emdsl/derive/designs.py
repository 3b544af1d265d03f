"""Vector inputs whose basis does not matter, because they enter only through products such as `x[i] @ b`.

Columns such as 1, a year and its square are almost collinear. The runtime fits them made orthogonal, and converts back.
"""

from __future__ import annotations

from collections.abc import Iterator

from emdsl.algebra.build import opened
from emdsl.algebra.calculus import degree
from emdsl.algebra.expr import Expr, Index, Sum, Symbol, call_of, factors_of, symbol_of, terms_of
from emdsl.derive.density.joint import Joint
from emdsl.derive.density.terms import Term
from emdsl.derive.shifts import normal_law_of

Slopes = tuple[tuple[str, int], ...]  # parameters, each with its axis that meets the input


def _paired(factors: list[Expr], column: Index, data: Symbol) -> bool:
    """Whether only two factors have this index: the input's element, and a slope or a sum of slopes."""
    inputs = [factor for factor in factors if symbol_of(factor) == data and factor.args[1] is column]
    others = [factor for factor in factors if column in factor.free and factor not in inputs]
    slopes = list(terms_of(others[0])) if len(inputs) == len(others) == 1 else []
    return bool(slopes) and all(
        (symbol := symbol_of(slope))
        and symbol.role in ("old", "latent")
        and [subscript for subscript in slope.args if column in subscript.free] == [column]
        for slope in slopes
    )


def _uses(node: Expr, data: Symbol, columns: set[Index], met: set[Expr]) -> Iterator[tuple[Symbol, int | None]]:
    """Each use of an array, with its one axis that is summed in a product with the input, or None."""
    if columns.isdisjoint(node.free):
        if node in met:
            return
        met.add(node)
    parts = list(node.args)
    if isinstance(node, Sum):
        bound, body = opened(node)
        parts, columns = [body], columns | {index for index in bound if _paired(list(factors_of(body)), index, data)}
    elif symbol := symbol_of(node):
        axes = [axis for axis, subscript in enumerate(node.args) if subscript in columns]
        yield symbol, axes[0] if len(axes) == 1 else None
    elif call := call_of(node):
        parts += [operand.body for operand in call.operands]
    for part in parts:
        yield from _uses(part, data, columns, met)


def _axes_met(joint: Joint, data: Symbol, ignored: set[str]) -> dict[Symbol, set[int | None]]:
    met: set[Expr] = set()
    axes: dict[Symbol, set[int | None]] = {}
    for symbol, axis in (use for expr in joint.expressions(ignored) for use in _uses(expr, data, set(), met)):
        axes.setdefault(symbol, set()).add(axis)
    return {symbol: found for symbol, found in axes.items() if found != {None}}


def _under_normal_priors(joint: Joint) -> set[str]:
    """Real parameters whose priors are quadratic, and hold no others. The runtime turns such a prior with the basis."""

    def is_plain(term: Term) -> bool:
        own = [symbol for symbol in term.expr.sources if symbol.role == "old"]
        return [symbol.name for symbol in own] == [term.about] and degree(term.expr, own) <= 2

    plain = {term.about for term in joint.priors if joint.model.variables[term.about].domain == "real"}
    return plain - {term.about for term in joint.priors if not is_plain(term)}


def _slopes_of(joint: Joint, data: Symbol) -> Slopes:
    with_priors = _under_normal_priors(joint)
    summed = _axes_met(joint, data, with_priors)
    random = [x for x in joint.hidden.values() if x.symbol in summed]
    axes = _axes_met(joint, data, with_priors | {x.name for x in random})
    plain = [x for x in random if not (x.before or x.restricted) and axes.get(x.symbol) == {len(x.unit)}]
    laws = [normal_law_of(joint, x) if x in plain else None for x in random]
    if axes.pop(data, None) != {1} or None in laws or any(len(found) > 1 for found in axes.values()):
        return ()
    fixed = {symbol.name: axis for symbol, (axis,) in axes.items() if symbol.role == "old" and axis is not None}
    if len(fixed) + len(random) < len(axes) or any(joint.model.variables[name].domain != "real" for name in fixed):
        return ()
    # The mean of a random slope follows it, and so does each side of its covariance.
    following = [(each.name, -1) for law in laws for each in law or ()] + [(law[-1].name, -2) for law in laws if law]
    return tuple(sorted([*fixed.items(), *following]))


def find_designs(joint: Joint) -> dict[str, Slopes]:
    found = {}
    for name, symbol in joint.translate.symbols.items():
        variable = joint.model.variables[name]
        is_vector = variable.role == "input" and not variable.labels and len(symbol.dims) == 2
        if is_vector and symbol.dims[0] in joint.plates.order and (slopes := _slopes_of(joint, symbol)):
            found[name] = slopes
    return found
