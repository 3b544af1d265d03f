"""Sums: as matrix products, or as sums by label."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from emdsl.algebra.build import add, base_and_exponent, const, mul, total
from emdsl.algebra.collect import TooLarge, distribute
from emdsl.algebra.expr import Add, Expr, Index, Output, Ref, Sum, call_of, factors_of, free_in, symbol_of, walk
from emdsl.codegen.lowering.moves import move_totals
from emdsl.codegen.lowering.separate import is_node_posterior
from emdsl.codegen.lowering.tables import Workspace, by_label
from emdsl.codegen.text.program import ATOM, literal
from emdsl.codegen.text.values import FORMED, Tensor, aligned, letters_for, slots, tuple_slots
from emdsl.notation.tidy import result_of

_LOG_NORMS = ("finite_posterior", "log_norm"), ("finite_chain", "log_norm")


def _adds_outer_products(node: Expr, rows: Sequence[Index]) -> bool:
    """Whether it would make a square matrix for each row, out of nothing larger than vectors."""
    dims = [index.dim for index in node.free if index not in rows]
    if not isinstance(node, Add) or set(rows).isdisjoint(node.free) or len(set(dims)) == len(dims):
        return False
    return not any(isinstance(part, Ref) and len(part.free) >= len(node.free) for part in walk(node))


def lower_sum(lower: Workspace, expr: Sum) -> Tensor:
    is_wide = partial(_adds_outer_products, rows=lower.separator.rows_in(expr.bound))
    if not lower.separator.rows_in(expr.free) and any(map(is_wide, factors_of(expr.args[0]))):
        with suppress(TooLarge):  # each product is summed over the rows by itself, as a product of matrices
            parts = [total((*expr.bound, *bound), term) for bound, term in distribute(expr.args[0], is_wide)]
            return lower(add(*parts))
    if totals := move_totals(lower, expr) or lower.tables.totals(expr):
        return totals
    labels, factors = by_label(factors_of(expr.args[0]), expr.free)
    if not labels:
        return _contracted(lower, factors, lower.order(expr.free), expr.bound)
    spread = lower.order(free_in(labels.values()))
    # An index of a label that is not summed keeps its place, as one more label.
    labels |= {index: index for index in spread if index not in expr.bound}
    lead = lower.order([index for index in expr.free if index not in labels])
    kept = [index for index in lead + spread if index in free_in(factors)]
    values = _contracted(lower, factors, tuple(kept), [index for index in expr.bound if index not in spread])
    values.op.expr = values.op.expr or total([index for index in expr.bound if index not in spread], mul(*factors))
    operands = [aligned(values, lead + spread, True, lower.scope)]
    operands += [lower.at(label, spread) for label in labels.values()] + [lower.extent(index.dim) for index in labels]
    count = len(labels)
    function = "scatter_at" if lead or len(spread) > 1 or spread[0] in labels else "cross_table"
    template = (
        "scatter({0}, {1}, {2})"
        if count == 1
        else f"{function}({{0}}, {tuple_slots(labels, 1)}, {tuple_slots(labels, 1 + count)})"
    )
    return Tensor(lower.scope.add(template, *operands), lead + tuple(labels))


def _spans_rows(factor: Expr, row: Index) -> bool:
    """Whether the array surely has an element for each row, rather than one that stands for all."""
    symbol, call = symbol_of(factor), call_of(factor)
    if call and call.function == "finite_chain":
        assert isinstance(factor, Ref) and isinstance(factor.array, Output)
        return row in factor.args and factor.array.result != "link"
    return bool(symbol and symbol.role in ("data", "weight", "first") and row in factor.args)


def _by_node_weights(lower: Workspace, factors: Sequence[Expr], output: tuple[Index, ...]) -> Tensor | None:
    """A sum over units of posteriors on nodes, times data, times functions of nodes that the units may share."""
    posteriors = [f for f in factors if is_node_posterior(f) and result_of(f) == ("finite_posterior", "probability")]
    rows = lower.separator.rows_in(free_in(factors))
    if not posteriors or len(rows) != 1 or rows[0] in output or not all(f.args[-1] is rows[0] for f in posteriors):
        return None
    data = [factor for factor in factors if rows[0] in factor.free and lower.separator.is_data(factor)]
    terms = [factor for factor in factors if factor not in posteriors + data]
    if not any(rows[0] in term.free for term in terms) or any(map(lower.separator.differs_by_unit, terms)):
        return None
    weights = [lower(factor) for factor in (*sorted(posteriors, key=lambda f: len(f.free)), *[mul(*data)] * bool(data))]
    ops = [weight.op for weight in weights]
    shared = lower.once(lower.scope, tuple(ops), f"NodeWeights({slots(ops)})", *ops)
    shared.expr, shared.meaning = mul(*posteriors, *data), ("node weights", mul(*posteriors, *data).form)
    shared.hint = "node_weights"
    values = [lower(term) for term in terms]
    call = f"{{0}}.contract({literal(_subscripts(weights + values, output))}, {slots(values, 1)})"
    return Tensor(lower.scope.add(call, shared, *[value.op for value in values]), output)


def _subscripts(values: Sequence[Tensor], output: Sequence[Index]) -> str:
    letters = letters_for([index for value in values for index in value.axes])
    inputs = ",".join("".join(letters[index] for index in value.axes) for value in values)
    return inputs + "->" + "".join(letters[index] for index in output)


def _contracted(lower: Workspace, factors: Sequence[Expr], output: tuple[Index, ...], bound: Sequence[Index]) -> Tensor:
    if not bound:
        return lower(mul(*factors))
    if weighted := _by_node_weights(lower, factors, output):
        return weighted
    values = []
    weights = [factor for factor in factors if (symbol := symbol_of(factor)) and symbol.role == "weight"]
    norms = [factor for factor in factors if result_of(factor) in _LOG_NORMS]
    over_rows = len(factors) == 2 and len(bound) == 1 and not output
    if over_rows and weights and norms and (norm := lower(norms[0]).op).template == FORMED:
        return Tensor(lower.scope.add("sum_over_rows({0}, {1})", norm.operands[0], lower.tables.copies()), ())
    full = [f for f in factors if weights and call_of(f) and _spans_rows(f, weights[0].free[0])]
    if full and lower.tables.available:  # a product with weights that are all 1 is worth skipping
        carrier = lower(full[0])
        values.append(Tensor(lower.tables.weighted(carrier.op, mul(weights[0], full[0])), carrier.axes))
    for factor in lower.grouped([f for f in factors if not values or f not in (weights[0], full[0])], mul):
        base, exponent = base_and_exponent(factor)
        values += (
            [lower(base)] * 2 if exponent == const(2) and lower.home(base.sources) is lower.scope else [lower(factor)]
        )
    for row in lower.separator.rows_in(bound):
        if not any(_spans_rows(factor, row) for factor in factors):
            values.append(Tensor(lower.scope.add("np.ones({0})", lower.extent(row.dim)), (row,)))
    if len(values) == 1:
        (value,) = values
        axes = tuple(value.axes.index(index) for index in bound)
        which = "" if len(axes) == len(value.axes) else str(axes[0] if len(axes) == 1 else axes)
        return Tensor(
            lower.scope.add(f"{{0}}.sum({which})", value.op, needs=ATOM), tuple(i for i in value.axes if i not in bound)
        )
    subscripts = _subscripts(values, output)
    return Tensor(lower.scope.add(f"contract({literal(subscripts)}, {slots(values)})", *[v.op for v in values]), output)
