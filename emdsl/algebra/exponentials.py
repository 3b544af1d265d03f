"""The matrix exponential, and the transition probabilities of a Markov chain in continuous time.

In both calls the time holds no parameter, so only the matrix is ever differentiated.
"""

from __future__ import annotations

from collections.abc import Sequence

from emdsl.algebra.build import ZERO, apply, delta, div, mul, replace, sub, total
from emdsl.algebra.calls import Element, invoke, operand_at
from emdsl.algebra.expr import Const, Expr, Index, Operand, Ref, call_of, factors_of, free_in
from emdsl.algebra.matrices import shared_call

EXPONENTIALS = ("expm", "jump_probabilities")


def off_diagonal(matrix: Expr, row: Index, column: Index) -> Expr:
    """A simpler matrix that agrees with this one off the diagonal."""
    return replace(matrix, {delta(row, column): ZERO})


def generator(matrix: Expr, row: Index, column: Index) -> Expr:
    """The same rates off the diagonal, and on it what makes each row sum to 0."""
    rates, other = off_diagonal(matrix, row, column), Index(column.dim)
    return sub(rates, mul(delta(row, column), total([other], replace(rates, {column: other}))))


def expm(matrix: Expr, row: Index, column: Index) -> Expr:
    """Factors of data are kept apart as the time, so that all rows share the powers of the rest."""
    scalars = [f for f in factors_of(matrix) if row not in f.free and column not in f.free]
    times = [factor for factor in scalars if not (isinstance(factor, Const) or factor.has("old"))]
    rest = mul(*[factor for factor in factors_of(matrix) if factor not in times])
    return shared_call("expm", rest, (row, column), {"expm": (row.dim, column.dim)}, mul(*times))[0](row, column)


def jump_probabilities(matrix: Expr, row: Index, column: Index, time: Expr, *death: Expr) -> Element:
    """By the two end points. `death` is an absorbing state, and whether entry into it is seen exactly."""
    moving = [factor for factor in factors_of(time) if factor.has("old")]
    known = mul(*[factor for factor in factors_of(time) if factor not in moving])
    rates, results = mul(off_diagonal(matrix, row, column), *moving), {"transition": (row.dim, column.dim)}
    return shared_call("jump_probabilities", rates, (row, column), results, known, *death)[0]


def adjoint(node: Ref, weights: Operand, over: Sequence[Index] = ()) -> list[Element]:
    """The adjoint of the call behind `node`, for `weights` on its elements, summed over the indices `over`."""
    call = call_of(node)
    assert call
    matrix = Operand(weights.core, operand_at(node, 0, weights.core))
    time, *death = (operand_at(node, place, ()) for place in range(1, len(call.operands)))
    rows = tuple(over)
    operands = [matrix, Operand(rows, time), Operand((*weights.core, *rows), weights.body)]
    operands += [Operand(rows if each.free else (), each) for each in death]
    dims = tuple(index.dim for index in weights.core)
    if call.function == "expm":
        return invoke("expm_gradient", operands, {"expm_slope": dims}, summed=len(rows))
    return invoke("expected_paths", operands, {"expected_jumps": dims, "expected_stay": dims[:1]}, summed=len(rows))


def times_of(node: Ref) -> tuple[Index, ...]:
    """The indices along which the call behind `node` has one matrix for many times."""
    call = call_of(node)
    assert call
    matrix = operand_at(node, 0, [Index(index.dim) for index in call.operands[0].core])
    others = free_in(operand_at(node, place, ()) for place in range(1, len(call.operands)))
    return tuple(index for index in others if index not in matrix.free)


def exponential_partial(node: Ref, row: Index, column: Index) -> Expr:
    """The derivative of an element by the operand's element at (row, column).

    It counts as constant in turn, so that a Newton step through an exponential is a Gauss-Newton step.
    """
    a, b = Index(row.dim), Index(column.dim)
    gradient, *stay = adjoint(node, Operand((a, b), mul(delta(a, node.args[0]), delta(b, node.args[1]))))
    if not stay:
        return gradient(row, column)
    slope = sub(div(gradient(row, column), operand_at(node, 0, (row, column))), stay[0](row))
    return mul(apply("not", delta(row, column)), slope)
