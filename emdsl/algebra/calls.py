"""Named arrays and whole-array operations, and substitution that reaches inside them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

from emdsl.algebra.build import opened, rebuild, ref, replace, total
from emdsl.algebra.expr import Call, Const, Expr, Index, Operand, Output, Ref, Sum, Symbol
from emdsl.algebra.signs import is_nonnegative, is_unit

Element = Callable[..., Expr]  # from subscripts to the element there


def define(name: str, body: Expr, axes: Sequence[Index] | None = None) -> Element:
    """Name the array `body` over `axes`, so that it is computed once however it is later subscripted."""
    given = tuple(body.free if axes is None else axes)
    if isinstance(body, Const | Ref):
        return lambda *subscripts: replace(body, dict(zip(given, subscripts)))
    output = Output(Call("", (name,), (Operand((), body),), body.free), name)
    if is_nonnegative(body):
        output = dataclasses.replace(output, sign="unit" if is_unit(body) else "nonnegative")
    return lambda *subscripts: replace(ref(output, *body.free), dict(zip(given, subscripts)))


def alias(name: str, body: Expr) -> Ref:
    """`named`, even where the body is a number or has a name already."""
    return Ref(Output(Call("", (name,), (Operand((), body),), body.free), name), body.free)


def named(name: str, body: Expr) -> Expr:
    return define(name, body)(*body.free)


def invoke(
    function: str,
    operands: Sequence[Operand | Expr],
    results: Mapping[str, Sequence[str]],
    unit: Sequence[Index] = (),
    *,
    pinned: bool = False,
    integrand: Symbol | None = None,
    **options: object,
) -> list[Element]:
    """Call one of `KERNELS`, whose `results` are given by name with their core dimensions.

    Each result takes its core subscripts, then those of `unit`. Any other free index of the operands stays free.
    """
    parts = tuple(operand if isinstance(operand, Operand) else Operand((), operand) for operand in operands)
    used = _batch_of(parts)
    kept = tuple(index for index in unit if pinned or index in used)
    batch = tuple(index for index in used if index not in kept) + kept
    call = Call(function, tuple(results), parts, batch, tuple(options.items()), len(kept) if pinned else 0, integrand)

    def element(output: Output) -> Element:
        def at(*subscripts: Expr) -> Expr:
            given = dict(zip(unit, subscripts[len(output.core) :]))
            return ref(output, *subscripts[: len(output.core)], *[given.get(index, index) for index in batch])

        return at

    return [
        element(Output(call, name, tuple(core), place, integrand.sign if integrand and not place else "any"))
        for place, (name, core) in enumerate(results.items())
    ]


def _batch_of(operands: Iterable[Operand]) -> tuple[Index, ...]:
    return tuple(dict.fromkeys(i for operand in operands for i in operand.body.free if i not in operand.core))


def map_call(
    expr: Ref,
    change: Callable[[Expr], Expr],
    extra: tuple[Index, ...],
    done: dict[object, tuple[Call, list[int | Index]]],
    name: str | None = None,
) -> Expr:
    """Apply `change` to the operands of the call behind `expr`. It may bring in the indices `extra`."""
    output = expr.array
    assert isinstance(output, Output)
    core, subscripts = expr.args[: len(output.core)], expr.args[len(output.core) :]
    shared = tuple(subscripts.index(index) if index in subscripts else None for index in extra)
    if (output.call.form, shared) not in done:
        call = output.call
        names = {axis: Index(axis.dim) for axis in call.batch if axis in extra}
        names.update({call.batch[place]: index for index, place in zip(extra, shared) if place is not None})
        axes = [names.get(axis, axis) for axis in call.batch]
        operands = tuple(Operand(operand.core, change(replace(operand.body, names))) for operand in call.operands)
        used = _batch_of(operands)
        kept = [axis for place, axis in enumerate(axes) if axis in used or place >= len(axes) - call.pinned]
        batch = (*[index for index in used if index not in axes], *kept)
        origins: list[int | Index] = [axes.index(axis) if axis in axes else axis for axis in batch]
        done[call.form, shared] = call.with_parts(operands, batch), origins
    call, origins = done[output.call.form, shared]
    actual = [subscripts[origin] if isinstance(origin, int) else origin for origin in origins]
    if not call.function and isinstance(call.operands[0].body, Const):
        return call.operands[0].body
    changed = dataclasses.replace(output, call=call)
    return ref(dataclasses.replace(changed, name=name, sign="any") if name else changed, *core, *actual)


def substitute(expr: Expr, values: Mapping[Symbol, Element], extra: Sequence[Index] = ()) -> Expr:
    """Replace each element of some symbols, inside calls too. The values may use the indices `extra`."""
    return substitution(values, extra)(expr)


def substitution(values: Mapping[Symbol, Element], extra: Sequence[Index] = ()) -> Callable[[Expr], Expr]:
    """`substitute` as a function that remembers its work."""
    done: dict[Expr, Expr] = {}
    calls: dict[object, tuple[Call, list[int | Index]]] = {}

    def visit(node: Expr) -> Expr:
        if node.sources.isdisjoint(values):
            return node
        if node not in done:
            if isinstance(node, Sum) and any(index in extra for index in node.bound):
                bound, body = opened(node)
                done[node] = total(bound, visit(body))
            elif isinstance(node, Ref) and node.array in values and isinstance(node.array, Symbol):
                done[node] = values[node.array](*map(visit, node.args))
            else:
                result = rebuild(node, map(visit, node.args))
                inside = isinstance(result, Ref) and isinstance(result.array, Output)
                if inside and isinstance(result, Ref) and not result.array.sources.isdisjoint(values):
                    result = map_call(result, visit, tuple(extra), calls)
                done[node] = result
        return done[node]

    return visit


def rewriting(change: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A function that applies `change` to every node, operands first, inside calls too. It must keep values."""
    done: dict[Expr, Expr] = {}
    calls: dict[object, tuple[Call, list[int | Index]]] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            result = rebuild(node, map(visit, node.args))
            if isinstance(node, Ref) and isinstance(result, Ref) and isinstance(result.array, Output):
                result = map_call(result, visit, (), calls)
            done[node] = change(result)
        return done[node]

    return visit


def operand_at(expr: Ref, place: int, core: Sequence[Expr]) -> Expr:
    """An element of one operand of the call behind `expr`, in the same batch element as `expr`."""
    assert isinstance(expr.array, Output)
    call, operand = expr.array.call, expr.array.call.operands[place]
    subscripts = expr.args[len(expr.array.core) :]
    return replace(operand.body, dict(zip(operand.core + call.batch, (*core, *subscripts))))


def sibling(expr: Ref, result: str, core: Sequence[Index]) -> Expr:
    """Another result of the call behind `expr`, in the same batch element."""
    assert isinstance(expr.array, Output)
    call, dims = expr.array.call, tuple(index.dim for index in core)
    place = list(call.kernel.results).index(result)
    output = dataclasses.replace(expr.array, name=call.results[place], place=place, core=dims)
    return ref(output, *core, *expr.args[len(expr.array.core) :])
