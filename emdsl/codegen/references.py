"""Workspace of array elements: reading a symbol, making a call, and subscripting the result."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from copy import deepcopy

from emdsl.algebra.build import ONE, exp, mul, ref, whole_number
from emdsl.algebra.calls import define, operand_at, substitute
from emdsl.algebra.convexity import Convexity
from emdsl.algebra.expr import (
    SOFT,
    Add,
    Call,
    Const,
    Expr,
    Index,
    Mul,
    Operand,
    Output,
    Pow,
    Ref,
    Sum,
    Symbol,
    call_of,
    free_in,
    is_apply,
    terms_of,
    walk,
)
from emdsl.algebra.spikes import RowPart, components_in, walls_in
from emdsl.codegen.naming import shape_note
from emdsl.codegen.program import ATOM, Op, Scope, literal
from emdsl.codegen.separate import is_node_posterior
from emdsl.codegen.tables import Workspace
from emdsl.codegen.values import FORMED, Tensor, aligned, slots, tuple_slots, view
from emdsl.notation.arrays import axes_of
from emdsl.runtime.base.spec import joint_parts

Stored = tuple[Op, Sequence[int]]  # an array, and for each of its axes the place of its subscript
MOST_PLAIN_FACTORS = 3  # a product of this many probabilities does not underflow, so it needs no logarithms


def lower_ref(lower: Workspace, expr: Ref) -> Tensor:
    op, places = _symbol(lower, expr.array) if isinstance(expr.array, Symbol) else _output(lower, expr.array)
    looked_up = any(each.sources for each in expr.args)
    if looked_up and isinstance(expr.array, Symbol) and expr.array.role in ("old", "numbers") and op.expr is None:
        op.expr = ref(expr.array, *map(Index, expr.array.dims))  # so that it keeps its name in later functions
    subscripts = [expr.args[place] for place in places]
    fixed = [(axis, int(each.value)) for axis, each in enumerate(subscripts) if isinstance(each, Const)]
    if fixed and any(
        call.function == "quadrature_nodes" for call in filter(None, map(call_of, walk(expr, into_calls=True)))
    ):
        for axis, position in reversed(fixed):  # units that share their nodes have an axis of length 1
            op = lower.scope.add(f"take({{0}}, {position}, {axis})", op)
            del subscripts[axis]
    return _subscripted(lower, op, subscripts)


def _symbol(lower: Workspace, symbol: Symbol) -> Stored:
    name, places, scope = literal(symbol.name), list(range(len(symbol.dims))), lower.scope
    if symbol.role == "nodes":
        return lower.holes[symbol], places
    if symbol.role in ("statistic", "centre"):
        text, order = (lower.statistics if symbol.role == "statistic" else lower.centres)[symbol]
        return scope.add(text, cheap=True, fresh=False), order
    if symbol.role == "soft":
        return scope.add("float(not {0}.hard)", inference(lower), cheap=True, fresh=False), places
    if symbol.role in ("old", "new"):
        return _parameter(lower, symbol), places
    if lower.separator.in_block(symbol) and not lower.has_block and symbol.role == "data":
        return scope.add(f"g.rows[{name}]", fresh=False), places[1:] + places[:1]
    if lower.separator.in_block(symbol) and lower.has_block:
        prepare = lower.stages["prepare"] if "prepare" in lower.reaches else scope
        if symbol.role == "previous":
            return lower.once(prepare, symbol, "{0}.previous", _sequences(lower, prepare), fresh=False), places
        texts = {
            "data": f"d.data[{name}]",
            "seen": f"d.seen[{name}]",
            "extent": f"d.size[{name}]",
        }
        op = lower.once(prepare, symbol, texts.get(symbol.role, f"d.{symbol.role}"), fresh=False, cheap=True)
        return op, places[1:] + places[:1]
    size = _size_text(symbol.name)
    texts = {
        "data": f"g.data[{name}]",
        "const": f"np.float64(g.const[{name}])",
        "numbers": f"g.numbers({name})",
        "position": f"g.position({literal(symbol.labels)}, {symbol.name.replace('{', '{{').replace('}', '}}')})",
        "first": f"indicator(np.arange({size}) == 0)",
        "previous": f"np.maximum(np.arange({size}) - 1, 0)",
    }
    cheap = symbol.role in ("size", "extent", "data")
    return lower.once(scope.top, symbol, texts.get(symbol.role, size), fresh=False, cheap=cheap), places


def _size_text(dim: str) -> str:
    """Besides the model's dimensions there are `#3`, of that size, and those of joint values."""
    if parts := joint_parts(dim):
        return f"({' ** '.join(map(_size_text, parts))})"
    return dim[1:] if dim[0] == "#" and dim[1:].isdigit() else f"g.size[{literal(dim)}]"


def _sequences(lower: Workspace, scope: Scope) -> Op:
    return lower.once(scope, "sequences", "Sequences(d.first, d.lane_length)", hint="sequences")


def _parameter(lower: Workspace, symbol: Symbol) -> Op:
    attribute = lower.attributes[symbol.name]
    if symbol.role == "old" and "coefficients" in lower.reaches:
        return lower.once(lower.stages["coefficients"], symbol, f"p.{attribute}", cheap=True, fresh=False)
    if symbol.role == "old" and (lower.scope.top, "old") in lower.shared:
        return view(lower.shared[lower.scope.top, "old"], f".{attribute}", lower.scope)
    return lower.scope.add(f"p.{attribute}", cheap=True, fresh=False)


def inference(lower: Workspace) -> Op:
    return lower.once(lower.stages["e_step"], "infer", "infer", hint="inference", cheap=True, fresh=False)


def _subscripted(lower: Workspace, op: Op, subscripts: list[Expr]) -> Tensor:
    scope = lower.scope
    if any(isinstance(subscript, Const) for subscript in subscripts):
        spelled = [str(int(s.value)) if isinstance(s, Const) else ":" for s in subscripts]
        while spelled[-1] == ":":
            spelled.pop()
        op, subscripts = view(op, f"[{', '.join(spelled)}]", scope), [s for s in subscripts if not isinstance(s, Const)]
    plain = [subscript for subscript in subscripts if isinstance(subscript, Index)]
    computed = [subscript for subscript in subscripts if not isinstance(subscript, Index)]
    if len(set(plain)) == len(plain):
        if not computed:
            return Tensor(op, tuple(plain))
        if len(computed) == 1 and not set(computed[0].free) & set(plain):
            labels, axis = lower(computed[0]), subscripts.index(computed[0])
            if axis < len(plain) and lower.separator.rows_in(labels.axes):  # so that the rows come out last
                op, axis = (
                    op.scope.add(f"np.moveaxis({{0}}, {axis}, -1).copy()", op, expr=op.expr, at=op.at, gloss=op.gloss),
                    len(plain),
                )
            taken = scope.add(f"take({{0}}, {{1}}, {axis})", op, labels.op)
            return Tensor(taken, (*plain[:axis], *labels.axes, *plain[axis:]))
        if subscripts[: len(plain)] == plain and set(plain).isdisjoint(own := lower.order(free_in(computed))):
            positions = [aligned(lower(each), own, False, scope) for each in computed]
            return Tensor(scope.add(f"elements_along_last({slots([op, *positions])})", op, *positions), (*plain, *own))
    axes = lower.order(free_in(subscripts))
    values = [
        Tensor(scope.add(f"np.arange({{0}}.shape[{axis}])", op), (s,)) if isinstance(s, Index) else lower(s)
        for axis, s in enumerate(subscripts)
    ]
    positions = [aligned(value, axes, False, scope) for value in values]
    return Tensor(scope.add(f"elements({slots([op, *positions])})", op, *positions), axes)


def _output(lower: Workspace, output: Output) -> Stored:
    call = output.call
    if not call.function:
        with lower.inside(lower.scope, ()):
            value = lower(call.operands[0].body)
        op = _titled(lower, value.op, output, expr=call.operands[0].body, at=call.batch, note=shape_note(value.axes))
        return op, [call.batch.index(index) for index in value.axes]
    op, places = call_result(lower, output)
    result = op.results[output.place] if op.results else op
    if not result.named:
        at = (*map(Index, output.core), *map(Index, [index.dim for index in call.batch]))
        gloss, note = call.kernel.results[output.result], shape_note(tuple(at[place] for place in places))
        _titled(lower, result, output, expr=ref(output, *at), at=at, gloss=gloss, note=note)
    if call.function == "finite_chain" and output.result in ("before", "link", "after"):
        wanted = lower.once(op.scope, ("factors", call.form), "", cheap=True)
        wanted.template = "True" if lower.hoists or wanted.template == "True" else "infer.in_full"
    may_be_unformed = call.function != "finite_chain" or output.result in ("probability", "log_norm")
    if may_be_unformed and (op.scope, ("unformed", call.form)) in lower.shared:
        result = lower.scope.add(FORMED, result, fresh=False)
    return result, places


def _titled(lower: Workspace, op: Op, output: Output, **traits: object) -> Op:
    """The variable for a computed array, which has the derivation's name for it."""
    name, formula = lower.commentary.array_name(output), lower.formulas.get(output.form, ())
    meaning: Hashable = "array", name, lower.glossary.as_current(ref(output, *map(Index, axes_of(output)))).form
    if (SOFT in output.sources or output.call.function == "natural_parameter") and not formula:
        meaning = lower.variant(output.name, output.form, axes_of(output))
    op = lower.titled(op, name, meaning, formula=formula, **traits)
    op.stands_for.append(output.form)
    lower.glossary.arrays.variables[output.form] = lower.glossary.christen(op)
    return op


def call_result(lower: Workspace, output: Output) -> tuple[Op, list[int]]:
    """The operation that makes a call, and the order of the axes of this result of it."""
    call = output.call
    loose = len(call.batch) - call.pinned
    batch = call.batch if "sequences" in dict(call.options) else lower.order(call.batch[:loose]) + call.batch[loose:]
    batch = tuple(sorted(batch, key=lambda index: index.dim in lower.separator.plates.order))
    home, stage = lower.home(call.sources), lower.stage_of(call.sources)
    scopes = [home, *([lower.stages[stage]] if stage in lower.reaches else [])]
    scope = next((scope for scope in scopes if (scope, call.form) in lower.shared), None)
    if scope is None:
        scope = home
        with lower.inside(home):
            op = lower.shared[home, call.form] = _call(lower, call, batch)
        lower.call_axes[call.form] = [call.batch.index(index) for index in batch]
        if len(call.results) > 1:
            op.results = [home.add("", op, fresh=False) for _ in call.results]
    places = [*range(len(output.core)), *[len(output.core) + place for place in lower.call_axes[call.form]]]
    return lower.shared[scope, call.form], places


def _has_known_size(index: Index) -> bool:
    return index.dim != "#nodes"


def shape_of(lower: Workspace, axes: Sequence[Index]) -> Op:
    sizes = [lower.extent(index.dim) if _has_known_size(index) else lower(ONE).op for index in axes]
    return lower.scope.add(tuple_slots(sizes), *sizes, cheap=True, fresh=False)


def in_full(lower: Workspace, expr: Expr, axes: Sequence[Index], always: bool = False) -> Op:
    op = lower.at(expr, axes)
    if always or set(axes) - set(expr.free):
        return lower.scope.add("filled_out({0}, {1})", op, shape_of(lower, axes), cheap=True, fresh=False)
    return op


def nested_function(lower: Workspace, name: str, hole: Symbol, body: Expr, axes: Sequence[Index]) -> Op:
    """A function of the array `hole`, which `body` refers to."""
    argument = f"value_{len(lower.holes) + 1}" if lower.holes else "value"
    outer, scope = lower.scope, Scope(name, argument, outer=lower.scope)
    lower.holes[hole] = scope.add(argument, cheap=True, fresh=False)
    with lower.inside(scope):
        result = lower.at(body, axes)
    del lower.holes[hole]
    return outer.add("", result, hint=name, body=scope)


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
            op, places = _symbol(lower, node.array) if isinstance(node.array, Symbol) else _output(lower, node.array)
            axis = list(places).index(node.args.index(index))
            return lower.scope.add(f"{{0}}.shape[{axis}]", op, cheap=True, fresh=False)
    inside = [
        operand_at(node, place, [Index(each.dim) for each in operand.core])
        for node in readers
        if (call := call_of(node))
        for place, operand in enumerate(call.operands)
    ]
    return _node_count(lower, inside, index, latent) if inside else lower(ONE).op


def _owners(
    lower: Workspace, part: RowPart, batch: tuple[Index, ...], event: Sequence[Index] = ()
) -> tuple[tuple[Index, ...], Op]:
    """The axes of a part of an integrand, and the dictionary of its owners."""
    owners = dict(part.owners)
    own = lower.order([index for index in free_in([*part.values, *owners.values()]) if index not in (*batch, *event)])
    axes = (*own, *[index for index in batch if index not in owners])
    entries = ", ".join(f"{batch.index(index)}: {{{place}}}" for place, index in enumerate(owners))
    return axes, lower.scope.add(
        "{{" + entries + "}}", *[lower.at(owner, axes) for owner in owners.values()], cheap=True
    )


def _component(lower: Workspace, part: RowPart, call: Call, batch: tuple[Index, ...]) -> Op:
    assert call.integrand
    (axes, owners), latent, node = _owners(lower, part, batch), call.integrand, Index("#nodes")
    dims = (*latent.dims[call.pinned :], node.dim, *[index.dim for index in axes])
    hole = Symbol(f"{latent.name}#{len(lower.holes)}", "nodes", dims, latent.sign)
    body = substitute(part.values[0], {latent: lambda *at: ref(hole, *at[call.pinned :], node, *axes)}, [node, *axes])
    function = nested_function(lower, f"component_{latent.name}", hole, body, (node, *axes))
    concave = Convexity(frozenset([latent])).is_concave(part.values[0])
    return lower.scope.add(f"Component({{0}}, {len(axes)}, {{1}}, one_peak={concave})", function, owners)


def _wall(lower: Workspace, part: RowPart, batch: tuple[Index, ...], event: Sequence[Index]) -> Op:
    (axes, owners), (level, slope) = _owners(lower, part, batch, event), part.values
    return lower.scope.add("LinearWall({0}, {1}, {2})", lower.at(level, axes), lower.at(slope, (*event, *axes)), owners)


def _integrand(lower: Workspace, call: Call, batch: tuple[Index, ...], options: dict[str, object]) -> list[Op]:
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
    continuous = call.function == "quadrature_nodes" and not options["discrete"]
    if continuous and _is_separable(lower, body, hole, (node, *batch)):
        options["separable"] = True
    joint, scanned = call.operands[0].body, not options.keys() & {"concave", "concave_in_log"}
    components = components_in(joint, latent, batch) if scanned and (continuous or event) else []
    own = [Index(dim) for dim in event]
    found = {
        "components": [_component(lower, part, call, batch) for part in components],
        "walls": [_wall(lower, part, batch, own) for part in walls_in(joint, latent, own, batch)]
        if continuous or event
        else [],
    }
    options |= {key: lower.scope.add(tuple_slots(ops, 0), *ops) for key, ops in found.items() if ops}
    function = nested_function(lower, f"log_density_{latent.name}", hole, body, (node, *batch))
    if quantity := lower.commentary.operands.get((call.results, 0)):
        function.formula = quantity.formula
    rest = [lower.at(operand.body, batch, full_rank=False) for operand in call.operands[1:]]
    parts = [operand.body for operand in call.operands]
    sizes = [lower.extent(i.dim) if _has_known_size(i) else _node_count(lower, parts, i, latent) for i in batch]
    shape = lower.scope.add(tuple_slots(sizes), *sizes, cheap=True, fresh=False)
    return [function, *rest, shape] if event else [function, shape, *rest]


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


def _call(lower: Workspace, call: Call, batch: tuple[Index, ...]) -> Op:
    function, options, scope = call.function, dict(call.options), lower.scope
    lead: list[Op] = []
    if name := options.pop("infer", None):
        infer = inference(lower)
        infer = scope.add("{0}.integrating()", infer, cheap=True) if options.pop("integrated", False) else infer
        lead = [infer] + [scope.constant(name)] * isinstance(name, str)
    if chain := "sequences" in options:
        if options.pop("sequences"):
            lead.append(_sequences(lower, lower.stages["prepare"]))
        else:
            lead.append(scope.add("None", cheap=True))
    if call.kernel.broadcasts:
        operands = [_as_it_is(lower, call, operand) for operand in call.operands]
    elif call.integrand:
        operands = _integrand(lower, call, batch, options)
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


def in_full_core(lower: Workspace, operand: Operand, batch: tuple[Index, ...], full_rank: bool = True) -> Op:
    """An operand whose own axes are complete; its batch axes, and time, may have length 1."""
    op = lower.at(operand.body, operand.core + batch, full_rank=bool(operand.core) or full_rank)
    missing = [index for index in operand.core if index not in operand.body.free and not _is_time(lower, index)]
    if not missing:
        return op
    sizes = [lower.extent(i.dim) if i in missing else lower(ONE).op for i in operand.core + batch]
    return lower.scope.add(f"filled_out({{0}}, {tuple_slots(sizes, 1)})", op, *sizes)


def _is_time(lower: Workspace, index: Index) -> bool:
    return index.dim in lower.separator.plates.times
