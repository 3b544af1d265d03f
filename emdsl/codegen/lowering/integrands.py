"""The operands of a quadrature: its integrand as a function of the nodes, with its components and walls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from emdsl.algebra.build import ONE, ZERO, mul, ref, where, whole_number
from emdsl.algebra.calculus import degree, derivative
from emdsl.algebra.calls import operand_at, substitute
from emdsl.algebra.convexity import Convexity
from emdsl.algebra.expr import (
    Add,
    Call,
    Expr,
    Index,
    Mul,
    Pow,
    Ref,
    Sum,
    Symbol,
    call_of,
    free_in,
    walk,
)
from emdsl.algebra.spikes import RowPart, components_in, walls_in
from emdsl.codegen.lowering.operands import has_known_size, nested_function
from emdsl.codegen.lowering.references import stored
from emdsl.codegen.lowering.separate import is_node_posterior
from emdsl.codegen.lowering.tables import Workspace
from emdsl.codegen.text.program import Op
from emdsl.codegen.text.values import tuple_slots

_SEARCHED = ("log_density_", "component_")  # the functions whose values only place nodes


def _is_separable(lower: Workspace, body: Expr, hole: Symbol, axes: Sequence[Index]) -> bool:
    """Whether the data only multiply functions of `hole`, or meet it in a power that is taken once for each unit."""
    for node in walk(body):
        if hole not in node.sources or isinstance(node, Add | Mul | Sum):
            continue
        if call := call_of(node):  # an inner integral is quicker too, if it can share its nodes in turn
            inner = call.function == "quadrature_nodes" or is_node_posterior(node)
            if not inner or not all(_is_separable(lower, each.body, hole, call.batch) for each in call.operands):
                return False
        square = isinstance(node, Pow) and whole_number(node.args[1]) == 2 and set(node.free) <= set(axes)
        if not (call or square) and lower.separator.differs_by_unit(node):
            return False
    return True


def _node_count(lower: Workspace, exprs: Sequence[Expr], index: Index, latent: Symbol) -> Op:
    """The length of the axis of an outer latent's nodes, from some array that has it."""
    readers = [node for node in walk(*exprs) if isinstance(node, Ref) and index in node.args]
    for node in readers:
        if latent not in node.array.sources and node.array != latent:
            op, places = stored(lower, node.array)
            axis = list(places).index(node.args.index(index))
            return lower.scope.add(f"{{0}}.shape[{axis}]", op, cheap=True, fresh=False)
    inside = [
        operand_at(node, place, [Index(each.dim) for each in operand.core])
        for node in readers
        if (call := call_of(node))
        for place, operand in enumerate(call.operands)
    ]
    return _node_count(lower, inside, index, latent) if inside else lower(ONE).op


def _owners(lower: Workspace, part: RowPart, batch: tuple[Index, ...]) -> tuple[tuple[Index, ...], Op]:
    """The axes of a part of an integrand, and the dictionary of its owners."""
    owners = dict(part.owners)
    own = lower.order([index for index in free_in([*part.values, *owners.values()]) if index not in batch])
    axes = (*own, *[index for index in batch if index not in owners])
    entries = ", ".join(f"{batch.index(index)}: {{{place}}}" for place, index in enumerate(owners))
    return axes, lower.scope.add(
        "{{" + entries + "}}", *[lower.at(owner, axes) for owner in owners.values()], cheap=True
    )


def _item_function(
    lower: Workspace, kind: str, part: RowPart, call: Call, batch: tuple[Index, ...], **traits: bool
) -> Op:
    """`kind` is a class of `row_parts.py`."""
    assert call.integrand
    (axes, owners), latent, node = _owners(lower, part, batch), call.integrand, Index("#nodes")
    dims = (*latent.dims[call.pinned :], node.dim, *[index.dim for index in axes])
    hole = Symbol(f"{latent.name}#{len(lower.holes)}", "nodes", dims, latent.sign)
    body = substitute(part.values[0], {latent: lambda *at: ref(hole, *at[call.pinned :], node, *axes)}, [node, *axes])
    function = nested_function(lower, f"{kind.lower()}_{latent.name}", hole, body, (node, *axes))
    keywords = ", ".join(f"{name}={value}" for name, value in traits.items())
    return lower.scope.add(f"{kind}({{0}}, {len(axes)}, {{1}}, {keywords})", function, owners)


def _walls(lower: Workspace, call: Call, batch: tuple[Index, ...]) -> Iterator[Op]:
    """All those of a vector. A scalar's survey finds any but the linear ends of its support."""
    latent = call.integrand
    assert latent
    for part, ends_support in walls_in(call.operands[0].body, latent, batch):
        (applies, slack), linear = part.values, degree(part.values[1], [latent]) == 1
        if call.function == "vector_quadrature_nodes":
            part = RowPart((where(applies, slack, 1),), part.owners)
            yield _item_function(lower, "Wall", part, call, batch, linear=linear, ends_support=ends_support)
        elif linear and ends_support:
            line = substitute(slack, {latent: lambda *at: ZERO}), derivative(slack, latent, ())
            part = RowPart(tuple(mul(applies, each) for each in line), part.owners)
            axes, owners = _owners(lower, part, batch)
            yield lower.scope.add("LinearWall({0}, {1}, {2})", *[lower.at(each, axes) for each in part.values], owners)


def integrand_operands(lower: Workspace, call: Call, batch: tuple[Index, ...], options: dict[str, object]) -> list[Op]:
    """The operands of a quadrature. Adds to its `options`."""
    assert call.integrand
    latent, node, depth = call.integrand, Index("#nodes"), call.pinned
    unit, event = call.batch[len(call.batch) - depth :][::-1], latent.dims[depth:]
    hole = Symbol(
        f"{latent.name}#{len(lower.holes)}", "nodes", (*event, node.dim, *[i.dim for i in batch]), latent.sign
    )

    def element(*at: Expr) -> Expr:
        here = dict(zip(unit, at))
        return ref(hole, *at[depth:], node, *[here.get(index, index) for index in batch])

    body = substitute(call.operands[0].body, {latent: element}, [node, *[i for i in batch if i not in unit]])
    if call.function == "wall_sides":
        others = [lower.at(each.body, each.core + batch) for each in call.operands[1:]]
        return [nested_function(lower, f"broken_by_{latent.name}", hole, body, (node, *batch)), *others]
    lower.integrals.add(event[0] if event else "#count" if options["discrete"] else "#number")
    if call.function == "interval_nodes" and not (call.sources or batch):
        options["constant"] = call.form
    elif call.function == "interval_nodes" and lower.scope.name.startswith(_SEARCHED):
        options["searching"] = True
    continuous = call.function == "quadrature_nodes" and not options["discrete"]
    if continuous and _is_separable(lower, body, hole, (node, *batch)):
        options["separable"] = True
    joint, scanned = call.operands[0].body, not options.keys() & {"concave", "concave_in_log"}
    components = components_in(joint, latent, batch) if scanned and (continuous or event) else []
    is_concave = Convexity(frozenset([latent])).is_concave
    found = {
        "components": [
            _item_function(lower, "Component", part, call, batch, one_peak=is_concave(part.values[0]))
            for part in components
        ],
        "walls": list(_walls(lower, call, batch)) if continuous or event else [],
    }
    options |= {key: lower.scope.add(tuple_slots(ops, 0), *ops) for key, ops in found.items() if ops}
    function = nested_function(lower, f"log_density_{latent.name}", hole, body, (node, *batch))
    if quantity := lower.commentary.operands.get((call.results, 0)):
        function.formula = quantity.formula
    rest = [lower.at(operand.body, batch, full_rank=False) for operand in call.operands[1:]]
    parts = [operand.body for operand in call.operands]
    sizes = [lower.extent(i.dim) if has_known_size(i) else _node_count(lower, parts, i, latent) for i in batch]
    shape = lower.scope.add(tuple_slots(sizes), *sizes, cheap=True, fresh=False)
    return [function, *rest, shape] if event else [function, shape, *rest]
