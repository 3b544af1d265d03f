"""Calls of kernels, each with its operands in the form that is cheapest for it."""

from __future__ import annotations

from copy import deepcopy

from emdsl.algebra.build import exp, mul, ref
from emdsl.algebra.calls import define, substitute
from emdsl.algebra.expr import (
    Add,
    Call,
    Expr,
    Index,
    Operand,
    Output,
    Ref,
    Sum,
    Symbol,
    is_apply,
    terms_of,
)
from emdsl.codegen.lowering.integrands import integrand_operands
from emdsl.codegen.lowering.operands import in_full, in_full_core, nested_function
from emdsl.codegen.lowering.references import inference, sequences_in
from emdsl.codegen.lowering.tables import Workspace
from emdsl.codegen.text.naming import shape_note
from emdsl.codegen.text.program import ATOM, Op
from emdsl.notation.arrays import axes_of

MOST_PLAIN_FACTORS = 3  # a product of this many probabilities does not underflow, so it needs no logarithms


def _as_it_is(lower: Workspace, call: Call, operand: Operand) -> Op:
    """With no axis filled out. One that holds the call's integrand is a function of that."""
    if not call.integrand or operand is not call.operands[0]:
        return lower.at(operand.body, operand.core)
    hole = Symbol(f"{call.integrand.name}#{len(lower.holes)}", "nodes", call.integrand.dims)
    body = substitute(operand.body, {call.integrand: lambda *at: ref(hole, *at)})
    variants = deepcopy(lower.variants)  # what it computes is computed again at the solution, under the same names
    function = nested_function(lower, call.kernel.operands[0], hole, body, operand.core)
    lower.variants = variants
    return function


def _as_probability(term: Expr) -> Expr | None:
    """exp of the term, if that is an element of an array of probabilities."""
    if is_apply(term, "log"):
        return term.args[0] if isinstance(term.args[0], Ref) and term.args[0].array.sign == "unit" else None
    if isinstance(term, Ref) and isinstance(term.array, Output) and term.array.call.function == "dirichlet_posterior":
        axes, name = list(map(Index, axes_of(term.array))), term.array.name.replace("mean_log", "geometric_mean")
        return define(name, exp(ref(term.array, *axes)), axes)(*term.args) if term.array.result == "mean_log" else None
    return None


def _as_product(lower: Workspace, operand: Operand) -> Expr | None:
    """exp of the operand, where that is a short product of parameters picked by labels, which is cheaper than exp."""
    factors = list(map(_as_probability, terms_of(operand.body)))
    return mul(*filter(None, factors)) if all(factors) and len(factors) <= MOST_PLAIN_FACTORS else None


def _operand(
    lower: Workspace, call: Call, place: int, op: Op, axes: tuple[Index, ...], exp_of: Expr | None = None
) -> Op:
    """An operand that the derivation has a letter for becomes a variable of that name."""
    quantity, body = lower.commentary.operands.get((call.results, place)), call.operands[place].body
    if quantity is None:
        return op
    dims = sorted(index.dim for index in body.free)
    meaning = lower.variant((call.results, place, bool(exp_of)), call.form, dims)
    formula = () if call.results in lower.headed else quantity.formula
    # Where the code has it for each value of another latent, its own formula follows the derivation's.
    traits = {"formula" if dims == quantity.dims and not exp_of else "heading": formula}
    at = tuple(index for index in axes if index in body.free)
    return lower.titled(
        op, "exp_" * bool(exp_of) + quantity.name, meaning, expr=exp_of or body, at=at, note=shape_note(at), **traits
    )


def lower_call(lower: Workspace, call: Call, batch: tuple[Index, ...]) -> Op:
    function, options, scope = call.function, dict(call.options), lower.scope
    lead: list[Op] = []
    if name := options.pop("infer", None):
        infer = inference(lower)
        infer = scope.add("{0}.integrating()", infer, cheap=True) if options.pop("integrated", False) else infer
        lead = [infer] + [scope.constant(name)] * isinstance(name, str)
    if chain := "sequences" in options:
        if options.pop("sequences"):
            lead.append(sequences_in(lower, lower.stages["prepare"]))
        else:
            lead.append(scope.add("None", cheap=True))
    if call.kernel.broadcasts:
        operands = [_as_it_is(lower, call, operand) for operand in call.operands]
    elif call.integrand:
        operands = integrand_operands(lower, call, batch, options)
    elif function in ("finite_posterior", "finite_chain"):
        first, axes = call.operands[0], call.operands[0].core + batch
        plain = _as_product(lower, first) if function == "finite_posterior" else None
        looked_up = lower.tables.product(plain) if plain and set(plain.free) == set(axes) else None
        of_rows = not plain and len(axes) == 2 and isinstance(first.body, Add | Sum)
        linear = lower.tables.combine(first.body, axes[0], chain) if of_rows else None
        if (unformed := looked_up or linear) and unformed.axes == axes:
            joint = lower.shared[scope, ("unformed", call.form)] = unformed.op
        else:
            joint = in_full(lower, plain or first.body, axes, always=function == "finite_chain")
        joint = _operand(lower, call, 0, joint, axes, plain)
        function = "product_posterior" if plain else function
        if summed := not chain and (scope, ("unformed", call.form)) in lower.shared:
            function = "looked_up_posterior" if plain else "linear_posterior"
        operands = [scope.add("{0}", joint, consumes=True, binds=ATOM, cheap=True)]
        if summed:
            counted = axes[-1].dim == lower.separator.plates.order[0]
            operands.append(lower.tables.copies() if counted else scope.add("None", cheap=True))
        operands += [
            _operand(lower, call, n, in_full_core(lower, each, batch), each.core + batch)
            for n, each in enumerate(call.operands)
            if n
        ]
    else:
        operands = [in_full_core(lower, operand, batch, chain or "vectors" in options) for operand in call.operands]
        operands = [_operand(lower, call, n, op, call.operands[n].core + batch) for n, op in enumerate(operands)]
    if function.startswith("place_of_"):
        function, options = "np.arg" + function.removeprefix("place_of_"), {"axis": 0}
    heading = () if call.results in lower.headed else lower.commentary.headings.get(call.results, ())
    lower.headed.add(call.results)
    op = scope.call(function, *lead, *operands, heading=heading)
    for keyword, value in options.items():
        op.pass_also(value if isinstance(value, Op) else scope.constant(value), keyword)
    return op
