"""Elements of arrays: reading a symbol or the result of a call, and subscripting it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from emdsl.algebra.build import ref
from emdsl.algebra.expr import (
    SOFT,
    Const,
    Expr,
    Index,
    Output,
    Ref,
    Symbol,
    call_of,
    free_in,
    walk,
)
from emdsl.codegen.lowering.tables import Workspace
from emdsl.codegen.text.naming import shape_note
from emdsl.codegen.text.program import Op, Scope, literal
from emdsl.codegen.text.values import FORMED, Tensor, aligned, slots, view
from emdsl.notation.arrays import axes_of
from emdsl.runtime.base.spec import joint_parts

Stored = tuple[Op, Sequence[int]]  # an array, and for each of its axes the place of its subscript


def lower_ref(lower: Workspace, expr: Ref) -> Tensor:
    op, places = stored(lower, expr.array)
    looked_up = any(each.sources for each in expr.args)
    if looked_up and isinstance(expr.array, Symbol) and expr.array.role in ("old", "numbers") and op.expr is None:
        op.expr = ref(expr.array, *map(Index, expr.array.dims))  # so that it keeps its name in later functions
    return _subscripted(lower, op, expr, places)


def stored(lower: Workspace, array: Symbol | Output) -> Stored:
    return _symbol(lower, array) if isinstance(array, Symbol) else _output(lower, array)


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
            return lower.once(prepare, symbol, "{0}.previous", sequences_in(lower, prepare), fresh=False), places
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


def sequences_in(lower: Workspace, scope: Scope) -> Op:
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


def _needs_nodes(expr: Expr) -> bool:
    return any(call and call.function == "quadrature_nodes" for call in map(call_of, walk(expr, into_calls=True)))


def _subscripted(lower: Workspace, op: Op, expr: Ref, places: Sequence[int]) -> Tensor:
    scope, subscripts = lower.scope, [expr.args[place] for place in places]
    fixed = {axis: int(each.value) for axis, each in enumerate(subscripts) if isinstance(each, Const)}
    if fixed and _needs_nodes(expr):  # units that share their nodes have an axis of length 1
        for axis in reversed(fixed):
            op = scope.add(f"take({{0}}, {fixed[axis]}, {axis})", op)
    elif fixed:
        op = view(op, f"[{', '.join(str(fixed.get(axis, ':')) for axis in range(max(fixed) + 1))}]", scope)
    subscripts = [each for each in subscripts if not isinstance(each, Const)]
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
            op = lower.shared[home, call.form] = lower.call(call, batch)
        lower.call_axes[call.form] = [call.batch.index(index) for index in batch]
        if len(call.results) > 1:
            op.results = [home.add("", op, fresh=False) for _ in call.results]
    places = [*range(len(output.core)), *[len(output.core) + place for place in lower.call_axes[call.form]]]
    return lower.shared[scope, call.form], places
