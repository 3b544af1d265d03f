"""Inverses, determinants and other functions of a whole vector or matrix, simplified where the structure shows."""

from __future__ import annotations

from emdsl.algebra.build import ONE, add, delta, div, exp, extent, log, mul, replace, sub, total
from emdsl.algebra.calls import Element, invoke
from emdsl.algebra.expr import Expr, Index, Operand, Ref, factors_of, walk


def diagonal_of(matrix: Expr, row: Index, column: Index) -> Expr | None:
    """The diagonal element at `row`, if the matrix is diagonal by its form."""
    if delta(row, column) in factors_of(matrix):
        return replace(matrix, {column: row})
    return None


def _shared_call(
    function: str, body: Expr, core: tuple[Index, ...], results: dict[str, tuple[str, ...]]
) -> list[Element]:
    """Call `function` once for each distinct matrix: `cov[z[i]]` is one matrix for each value of z, not for each i."""
    stand_ins: dict[Expr, Index] = {}
    for node in walk(body):
        if isinstance(node, Ref) and node.array.labels and node.sources and all(i in body.free for i in node.free):
            inner = any(node in walk(*outer.args) for outer in stand_ins)
            if not inner and not any(index in core for index in node.free):
                stand_ins[node] = Index(node.array.labels)
    shared = replace(body, stand_ins)
    if any(index in shared.free for label in stand_ins for index in label.free):
        shared, stand_ins = body, {}
    outputs = invoke(function, [Operand(core, shared)], results, list(stand_ins.values()))
    return [lambda *at, output=output: output(*at, *stand_ins) for output in outputs]


def _name_of(body: Expr) -> str:
    return body.array.name if isinstance(body, Ref) else "matrix"


def inverse_and_logdet(matrix: Expr, row: Index, column: Index) -> tuple[Expr, Expr]:
    """For a positive definite matrix: the element of its inverse at (row, column), and its log determinant."""
    if (diagonal := diagonal_of(matrix, row, column)) is not None:
        return div(delta(row, column), diagonal), total([row], log(diagonal))
    scale = mul(*[factor for factor in factors_of(matrix) if row not in factor.free and column not in factor.free])
    rest = mul(*[factor for factor in factors_of(matrix) if row in factor.free or column in factor.free])
    name = _name_of(rest)
    results = {f"{name}_inverse": (row.dim, column.dim), f"{name}_logdet": ()}
    inverse, logdet = _shared_call("inverse_and_logdet", rest, (row, column), results)
    return div(inverse(row, column), scale), add(logdet(), mul(extent(row.dim), log(scale)))


def stationary(move: Expr, row: Index, column: Index) -> Expr:
    """The stationary probability of the state `column`: the column sums of the inverse of I - move + 1."""
    system = add(sub(delta(row, column), move), ONE)
    (inverse,) = _shared_call("inverse", system, (row, column), {"fundamental": (row.dim, column.dim)})
    return total([row], inverse(row, column))


def softmax(vector: Expr, index: Index) -> Expr:
    (log_share,) = _shared_call("log_softmax", vector, (index,), {"log_share": (index.dim,)})
    return exp(log_share(index))
