"""Inverses, determinants and other functions of a whole vector or matrix, simplified where the structure shows."""

from __future__ import annotations

from collections.abc import Mapping

from emdsl.algebra.build import ONE, add, delta, div, exp, extent, log, mul, opened, replace, sub, total
from emdsl.algebra.calls import Element, invoke
from emdsl.algebra.expr import Expr, Index, Operand, Ref, Sum, Symbol, factors_of, free_in, symbol_of, walk


class Orthogonal(Symbol):
    """An array that is orthogonal in its last two axes."""


def diagonal_of(matrix: Expr, row: Index, column: Index) -> Expr | None:
    """The diagonal element at `row`, if the matrix is diagonal by its form."""
    if delta(row, column) in factors_of(matrix):
        return replace(matrix, {column: row})
    return None


def spectrum_of(matrix: Expr, row: Index, column: Index) -> tuple[Index, Expr, Expr] | None:
    """For O diag(v) O' with O orthogonal: an index m, v[m], and O[row, m] O[column, m]."""
    sides = [factor for factor in factors_of(matrix) if row in factor.free or column in factor.free]
    if len(sides) != 1 or not isinstance(sides[0], Sum) or len(sides[0].bound) != 1:
        return None
    (m,), body = opened(sides[0])
    axes = [factor for factor in factors_of(body) if row in factor.free or column in factor.free]
    first = next((axis for axis in axes if isinstance(symbol_of(axis), Orthogonal)), None)
    if (
        first is None
        or {*first.args[-2:]} not in ({row, m}, {column, m})
        or {row, column, m} & {*free_in(first.args[:-2])}
    ):
        return None
    if {*axes} != {first, replace(first, {row: column, column: row})}:
        return None
    return m, div(body, mul(*axes)), mul(*axes)


def shared_call(
    function: str, body: Expr, core: tuple[Index, ...], results: Mapping[str, tuple[str, ...]], *scalars: Expr
) -> list[Element]:
    """Call `function` once for each distinct matrix: `cov[z[i]]` is one matrix for each value of z, not for each i."""
    stand_ins: dict[Expr, Index] = {}
    for node in walk(body):
        if isinstance(node, Ref) and node.array.labels and node.sources and all(i in body.free for i in node.free):
            inner = any(node in walk(*outer.args) for outer in stand_ins)
            if not inner and not any(index in core for index in node.free):
                stand_ins[node] = Index(node.array.labels)
    shared = replace(body, stand_ins)
    if any(index in free_in([shared, *scalars]) for label in stand_ins for index in label.free):
        shared, stand_ins = body, {}
    outputs = invoke(function, [Operand(core, shared), *scalars], results, list(stand_ins.values()))
    return [lambda *at, output=output: output(*at, *stand_ins) for output in outputs]


def _name_of(body: Expr) -> str:
    return body.array.name if isinstance(body, Ref) else "matrix"


def inverse_and_logdet(matrix: Expr, row: Index, column: Index) -> tuple[Expr, Expr]:
    """For a positive definite matrix: the element of its inverse at (row, column), and its log determinant."""
    if (diagonal := diagonal_of(matrix, row, column)) is not None:
        return div(delta(row, column), diagonal), total([row], log(diagonal))
    scale = mul(*[factor for factor in factors_of(matrix) if row not in factor.free and column not in factor.free])
    rest = mul(*[factor for factor in factors_of(matrix) if row in factor.free or column in factor.free])
    if spectrum := spectrum_of(rest, row, column):
        m, value, projection = spectrum
        inverse, logdet = total([m], div(projection, value)), total([m], log(value))
    else:
        name = _name_of(rest)
        results = {f"{name}_inverse": (row.dim, column.dim), f"{name}_logdet": ()}
        outputs = shared_call("inverse_and_logdet", rest, (row, column), results)
        inverse, logdet = outputs[0](row, column), outputs[1]()
    return div(inverse, scale), add(logdet, mul(extent(row.dim), log(scale)))


def stationary(move: Expr, row: Index, column: Index) -> Expr:
    """The stationary probability of the state `column`: the column sums of the inverse of I - move + 1."""
    system = add(sub(delta(row, column), move), ONE)
    (inverse,) = shared_call("inverse", system, (row, column), {"fundamental": (row.dim, column.dim)})
    return total([row], inverse(row, column))


def softmax(vector: Expr, index: Index) -> Expr:
    (log_share,) = shared_call("log_softmax", vector, (index,), {"log_share": (index.dim,)})
    return exp(log_share(index))
