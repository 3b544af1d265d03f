"""The `quadrature` rule: a latent that no exact rule fits becomes a finite one, on nodes placed for each unit."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from emdsl.algebra.build import INFINITY, ONE, ZERO, add, exp, extent, mul, ref, sub, total
from emdsl.algebra.calls import Element, invoke, substitute, substitution
from emdsl.algebra.convexity import Convexity
from emdsl.algebra.expr import Expr, Index, Operand, is_apply, walk
from emdsl.derive.density.terms import Conditional, Hidden, Inapplicable, Step
from emdsl.derive.e_step.finite import Places, weighted_sum
from emdsl.derive.e_step.leibniz import Change, boundary_term, outside, over_walls


def _is_log_concave(latent: Hidden, joint: Expr, terms: Iterable[Expr]) -> bool:
    failures = {sub(*node.args).form for node in walk(*terms) if is_apply(node, "log_choose")}  # a binomial's, >= 0
    return latent.support != "count" and Convexity(frozenset([latent.symbol]), failures).is_concave(joint)


def _in_logarithm(latent: Hidden, joint: Expr) -> tuple[Hidden, Expr]:
    """The latent and the terms on the scale of its logarithm. The Jacobian is linear in that, and is left out."""
    symbol = replace(latent.symbol, sign="any")
    return replace(latent, symbol=symbol), substitute(joint, {latent.symbol: lambda *at: exp(ref(symbol, *at))})


def _on_points(latent: Hidden, points: Element, node: Index) -> Change:
    depth = len(latent.unit)
    return substitution({latent.symbol: lambda *at: points(*at[depth:], node, *at[:depth][::-1])}, [node])


def _boundary(latent: Hidden, joint: Expr, log_norm: Expr, sides: Sequence[Element], as_new: Change) -> Expr:
    """`sides` are the points before and after each wall, and for a vector the weights of the gaps between them."""
    wall = Index("#nodes")
    before, after = (_on_points(latent, side, wall) for side in sides[:2])
    weight = sides[2](wall, *latent.unit[::-1]) if latent.event else ONE
    return total([wall], mul(weight, boundary_term(joint, log_norm, latent, before, after, as_new)))


def require_real_elements(latent: Hidden) -> None:
    if latent.event and (latent.support != "real" or len(latent.event) > 1):
        raise Inapplicable("quadrature covers numbers, and vectors of real numbers")


def quadrature(latent: Hidden, joint: Expr, terms: Iterable[Expr], polynomial: bool, as_new: Change) -> Step:
    """`terms` are all the model's. `polynomial` says that the moments which users can ask for are of polynomials."""
    require_real_elements(latent)
    node, name, unit = Index("#nodes"), latent.name, latent.unit[::-1]
    title = f"{name} (nodes)"
    results = {f"{name}_nodes": (*latent.event, node.dim), f"{name}_log_weight": (node.dim,)}
    broken = ZERO if latent.support == "count" else over_walls(joint, latent.symbol, outside)
    beside = {f"{name}_{side}_wall": (*latent.event, node.dim) for side in ("before", "after")}
    if latent.event:
        function, operands, options = "vector_quadrature_nodes", [joint, extent(latent.event[0])], {}
        if broken != ZERO:
            results, options = results | beside | {f"{name}_gap": (node.dim,)}, {"sides": True}
    else:
        function, operands, options = (
            "quadrature_nodes",
            [joint, latent.low, latent.high],
            {"discrete": latent.support == "count"},
        )
    if _is_log_concave(latent, joint, terms):
        options |= {"concave": True} | ({"polynomial": True} if polynomial else {})
    elif (latent.low, latent.high) == (ZERO, INFINITY) and _is_log_concave(*_in_logarithm(latent, joint), terms):
        options["concave_in_log"] = True
    nodes, log_weight, *sides = invoke(
        function, operands, results, unit, pinned=True, integrand=latent.symbol, infer=True, name=title, **options
    )
    put = _on_points(latent, nodes, node)
    r, log_norm = invoke(
        "finite_posterior",
        [Operand((node,), add(put(joint), log_weight(node, *unit)))],
        {f"r_{name}": (node.dim,), f"log_norm_{name}": ()},
        unit,
        pinned=True,
        infer=title,
    )

    def weight(places: Places) -> Expr:
        return r(node, *[places[index] for index in unit])

    def moment(expr: Expr, places: Places) -> Expr:
        operands = [Operand((node,), weight(places)), Operand((node,), put(expr))]
        return invoke("mean_on_nodes", operands, {f"{name}_moment": ()})[0]()

    event = latent.event_indices()
    bounds = {"low": latent.low, "high": latent.high} if latent.restricted else {}
    conditional = Conditional(
        (name,),
        "quadrature",
        "no named family",
        (latent.at(*event),),
        {"log density, up to a constant": joint, **bounds},
        {"node": nodes(*event, node, *unit), "weight of a node": r(node, *unit)},
    )
    if broken != ZERO and not latent.event:
        seen: list[Operand | Expr] = [broken, Operand((node,), nodes(node, *unit)), latent.low, latent.high]
        sides = invoke("wall_sides", seen, beside, unit, pinned=True, integrand=latent.symbol)
    boundary = _boundary(latent, joint, log_norm(*unit), sides, as_new) if sides else ZERO
    return Step(log_norm(*unit), weighted_sum([node], weight, put), conditional, moment, boundary)
