"""The few linear forms through which a term that is not quadratic depends on the latents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from emdsl.algebra.build import (
    ONE,
    ZERO,
    add,
    apply,
    base_and_exponent,
    extent,
    mul,
    rebuild,
    ref,
    replace,
    split_number,
    sub,
)
from emdsl.algebra.calculus import degree, derivative
from emdsl.algebra.calls import map_call, substitute
from emdsl.algebra.collect import divided
from emdsl.algebra.expr import Add, Call, Expr, Index, Mul, Ref, call_of, factors_of, free_in, is_apply, terms_of
from emdsl.derive.density.plates import Loops
from emdsl.derive.density.terms import Inapplicable
from emdsl.derive.e_step.fields.reads import Read, Reads

FormAt = Callable[[Expr], Expr]  # the value of a form, from its place among them all


@dataclass(frozen=True)
class LinearForm:
    """A number, or a vector along `axes`. Its slopes are over those, the loops, and each read's own indices."""

    axes: Loops
    slopes: tuple[Expr, ...]

    @property
    def length(self) -> Expr:
        return mul(*[extent(index.dim) for index in self.axes])


def _multiple(form: LinearForm, of: LinearForm, loops: Loops) -> Expr | None:
    """The factor between two forms, where that can be had without dividing by anything that may be 0."""
    for a, b in zip(form.slopes, of.slopes) if form.axes == of.axes else ():
        if b == ZERO:
            continue
        scale = divided(a, b)
        divides = any(
            split_number(base_and_exponent(f)[1])[0] < 0 and f not in factors_of(a)
            for t in terms_of(scale)
            for f in factors_of(t)
        )
        same = all(sub(a, mul(scale, b)) == ZERO for a, b in zip(form.slopes, of.slopes))
        if same and not divides and set(scale.free) <= set(loops):
            return scale
    return None


class Forms:
    def __init__(self, reads: Reads, expr: Expr, loops: Loops) -> None:
        self._reads, self._expr, self._loops = reads, expr, loops
        self.reads = reads.among(expr)
        self._symbols = [read.local for read in self.reads]
        self._bare = False  # whether the forms are simply the elements read
        found: list[tuple[bool, Expr]] = []
        self._rewritten(lambda part, beside: found.append((beside, part)) or part, ())  # type: ignore[func-returns-value]
        self.forms = self._distinct([part for _, part in sorted(found, key=lambda each: each[0])])
        scalars = not any(read.own for read in self.reads)
        needless = scalars and (any(form.axes for form in self.forms) or len(self.forms) >= len(self.reads) > 1)
        if needless or len(self.forms) > len(self.reads) == 1 or any(len(form.axes) > 1 for form in self.forms):
            self._bare = True
            self.forms = self._distinct([ref(read.local, *read.loops, *read.fresh()) for read in self.reads])
        if any(len(form.axes) > 1 for form in self.forms):
            raise Inapplicable("one term depends on a whole matrix of its elements")
        used = {*free_in(slope for form in self.forms for slope in form.slopes)}
        self.loops = tuple(index for index in loops if index in used or any(index in read.loops for read in self.reads))

    def _form_of(self, linear: Expr) -> tuple[LinearForm, Loops]:
        """And the indices of `linear` that the form's axes stand for."""
        own = [read.fresh() for read in self.reads]
        slopes = [derivative(linear, read.local, at) for read, at in zip(self.reads, own)]
        axes = tuple(index for index in linear.free if index not in self._loops and index in free_in(slopes))
        # The second of each dimension, so that they differ from the reads' own.
        spelled = self._reads.canonical([*axes, *axes, *axes])[2 * len(axes) :]
        renamed = [replace(s, dict(zip((*axes, *at), (*spelled, *r.own)))) for s, at, r in zip(slopes, own, self.reads)]
        return LinearForm(spelled, tuple(renamed)), axes

    def _distinct(self, linears: Sequence[Expr]) -> list[LinearForm]:
        forms: list[LinearForm] = []
        for form, _ in map(self._form_of, dict.fromkeys(linears)):
            forms += [form] * all(_multiple(form, other, self._loops) is None for other in forms)
        return forms

    def _rewritten(self, change: Callable[[Expr, bool], Expr], extra: Loops) -> Expr:
        """`change` gets each largest linear part, and whether it stands beside terms that are not linear."""
        calls: dict[object, tuple[Call, list[int | Index]]] = {}

        def visit(node: Expr) -> Expr:
            holding = [arg for arg in node.args if not arg.sources.isdisjoint(self._symbols)]
            if node.sources.isdisjoint(self._symbols):
                return node
            if isinstance(node, Ref) and call_of(node):
                return map_call(node, visit, extra, calls)
            passes = isinstance(node, Add | Mul) and len(holding) == 1 or is_apply(node, "select", "where")
            if degree(node, self._symbols) == 1 and not passes:
                return change(node, False)
            linear = [term for term in holding if isinstance(node, Add) and degree(term, self._symbols) == 1]
            if len(linear) > 1:
                return add(change(add(*linear), True), *[visit(term) for term in node.args if term not in linear])
            if linear and len(holding) > 1:
                return add(change(linear[0], True), *[visit(term) for term in node.args if term not in linear])
            return rebuild(node, map(visit, node.args))

        return visit(self._expr)

    def _in_forms(self, linear: Expr, value: FormAt) -> Expr:
        (form, axes), start = self._form_of(linear), ZERO
        for other in self.forms:
            if (scale := _multiple(form, other, self._loops)) is not None:
                offset = substitute(linear, dict.fromkeys(self._symbols, lambda *at: ZERO))
                place = add(start, *axes)
                if isinstance(place, Index) and self.forms[1:]:  # a bare index would run over all the forms
                    place = apply("min", place, other.length)
                return add(offset, mul(scale, value(place)))
            start = add(start, other.length if other.axes else ONE)
        raise AssertionError("every linear part is a multiple of a form")

    def in_terms_of(self, value: FormAt, extra: Loops) -> Expr:
        """The term as a function of the forms, whose values may use the indices `extra`."""
        if not self._bare:
            return self._rewritten(lambda part, _: self._in_forms(part, value), extra)

        def element(read: Read, *at: Expr) -> Expr:
            own = read.fresh()
            here = self._in_forms(ref(read.local, *read.loops, *own), value)
            return replace(here, dict(zip((*read.loops, *own), at)))

        return substitute(self._expr, {read.local: partial(element, read) for read in self.reads}, extra)
