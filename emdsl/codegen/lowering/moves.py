"""The expected count of each move of a finite chain, which its recursion can add up far quicker than a later sum."""

from __future__ import annotations

from emdsl.algebra.expr import Index, Output, Ref, Sum, call_of, factors_of, symbol_of
from emdsl.codegen.lowering.references import call_result
from emdsl.codegen.lowering.tables import Workspace
from emdsl.codegen.text.values import Tensor


def move_totals(lower: Workspace, expr: Sum) -> Tensor | None:
    """For the weighted sum over rows of before * link * after, and nothing else."""
    factors = factors_of(expr.args[0])
    parts = {f.array.result: f for f in factors if isinstance(f, Ref) and isinstance(f.array, Output)}
    calls = [call_of(part) for part in parts.values()]
    weighted = any((symbol := symbol_of(factor)) and symbol.role == "weight" for factor in factors)
    if len(factors) != 4 or set(parts) != {"before", "link", "after"} or not (weighted and lower.tables.available):
        return None
    link, call = parts["link"], calls[0]
    if not (call and call.function == "finite_chain" and dict(call.options)["sequences"]):
        return None
    assert isinstance(link.array, Output)
    states = len(link.array.core) // 2
    paired = (parts["before"].args, parts["after"].args) == (
        link.args[:states] + link.args[2 * states :],
        link.args[states:],
    )
    plain = link.args == link.free and link.args[-1:] == expr.bound
    if not (paired and plain and all(other and other.form == call.form for other in calls)):
        return None
    op, places = call_result(lower, link.array)
    if len(op.results) == len(call.results):
        op.template = "chain_with_move_totals"
        op.pass_also(lower.tables.copies(), "weight")
        op.pass_also(lower.once(op.scope, ("factors", call.form), "False", cheap=True), "factors")
        op.results.append(op.scope.add("", op, fresh=False))
    axes = [link.args[place] for place in places[:-1]]
    return Tensor(op.results[-1], tuple(index for index in axes if isinstance(index, Index)))
