"""Each exact update as an equation. Elements that the model fixes keep their values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import sympy

from emdsl.algebra import build
from emdsl.algebra.calculus import derivative
from emdsl.algebra.calls import substitution
from emdsl.algebra.expr import Expr, Index, Symbol
from emdsl.algebra.signs import is_nonnegative
from emdsl.derive.derivation import Algorithm
from emdsl.derive.m_step.closed import Closed
from emdsl.derive.m_step.maximise import System
from emdsl.notation.formulas import element_of, new_symbol
from emdsl.symbolic.conditions import where
from emdsl.symbolic.converter import Converter
from emdsl.symbolic.matrices import inverse


def exact_updates(algorithm: Algorithm, convert: Converter) -> dict[str, sympy.Eq]:
    """In the order in which they run."""
    writer, equations = _Updates(algorithm, convert), {}
    for update in algorithm.m_step.updates:
        for name in (update.name,) if isinstance(update, Closed) else update.names:
            inner = convert.over(algorithm.m_step.at[name])
            if (value := writer.value(update, name, inner)) is not None:
                equations[name] = sympy.Eq(inner(element_of(algorithm, name)), value, evaluate=False)
    return equations


class _Updates:
    def __init__(self, algorithm: Algorithm, convert: Converter) -> None:
        self.algorithm, self.model, self.table = algorithm, algorithm.joint.model, convert.table

    def free(self, name: str, *at: Expr) -> Expr:
        """1 at the elements that no `fix` holds."""
        dims, label, unheld = self.model.variables[name].dims, self.algorithm.joint.translate.label, []
        for fix in (fix for fix in self.model.fixes if fix.name == name):
            chosen = [build.delta(i, label(dim, v)) for i, dim, v in zip(at, dims, fix.indices) if v is not None]
            whole = [index for index, value in zip(at, fix.indices) if value is None]
            for place, value in np.ndenumerate(np.array(fix.values, object)):
                if value is not None:
                    unheld.append(build.sub(1, build.mul(*chosen, *map(build.delta, whole[::-1], place[::-1]))))
        return build.mul(*unheld)

    def value(self, update: Closed | System, name: str, convert: Converter) -> sympy.Expr | None:
        at, present = self.algorithm.m_step.at[name], element_of(self.algorithm, name)
        free = self.free(name, *at)
        if isinstance(update, System):
            return self._solved(update.names, self._batch(update), name, convert) if update.kind == "solve" else None
        if update.whole_rows and at[-1] in free.free:
            return self._solved([name], len(at) - 1, name, convert)
        if update.kind == "covariance":
            if not set(at[-2:]).isdisjoint(free.free):  # the fitter iterates for a matrix that is partly fixed
                return None
            scatter, count = update.values
            both = build.add(scatter, build.replace(scatter, dict(zip(at[-2:], at[:-3:-1]))))
            value = convert(both) / (2 * convert(count))
        elif update.kind == "simplex":
            other = Index(at[-1].dim)
            count, held = (build.replace(each, {at[-1]: other}) for each in (update.values[0], build.sub(1, free)))
            left = build.sub(1, build.total([other], build.mul(held, build.replace(present, {at[-1]: other}))))
            whole = convert.summed([other], lambda inner: inner(build.mul(build.sub(1, held), count)))
            value = convert(left) * convert(update.values[0]) / whole
        elif update.kind == "formula":
            value = self._root(update, present, convert)
        else:
            return None
        return value if free == build.ONE else where(convert.truth(free), value, convert(present))

    def _root(self, update: Closed, present: Expr, convert: Converter) -> sympy.Expr:
        variable = self.model.variables[update.name]
        low, high = (sympy.nsimplify(end, rational=True) for end in variable.bounds)
        roots = list(map(convert, update.values))
        if variable.domain == "between":
            roots = [sympy.Max(sympy.Min(root, high, evaluate=False), low, evaluate=False) for root in roots]
        if update.certain:
            return roots[0]
        # Q chooses among the roots in the domain. Absolute values keep it real at those outside.
        x = sympy.Dummy("x", real=True)
        low, high = (0, 1) if variable.domain == "unit" else (0, high) if variable.domain == "positive" else (low, high)
        roots += [end for end in (low, high) if variable.domain == "between" and math.isfinite(end)]
        bases = [convert(basis).xreplace({convert(present): x}) for basis in update.local]
        q = sympy.Add(*[basis * convert(weight) for basis, weight in zip(bases, update.local.values())])
        magnitude = partial(sympy.Abs, evaluate=False)
        q = q.replace(
            lambda node: isinstance(node, sympy.log) and node.has(x), lambda node: sympy.log(magnitude(*node.args))
        )
        heights = [q.xreplace({x: magnitude(root) if is_nonnegative(present) else root}) for root in roots]
        inside = [sympy.And(root >= low, root <= high) for root in roots]
        best = roots[-1]
        for place in reversed(range(len(roots) - 1)):
            beats = [~inside[rival] | (heights[place] >= heights[rival]) for rival in range(place + 1, len(roots))]
            best = where(sympy.to_nnf(sympy.And(inside[place], *beats), simplify=False), roots[place], best)
        return best

    def _batch(self, system: System) -> int:
        """How many leading axes index separate systems."""
        pieces, axes = system.curvature, 0
        while pieces and all(each.left[axes:][:1] == each.right[axes:][:1] != () for each in pieces):
            axes += 1
        dims = {self.model.variables[name].dims[:axes] for name in system.names}
        return axes if len(dims) == 1 else 0

    def _solved(self, names: Sequence[str], batch: int, name: str, convert: Converter) -> sympy.Expr:
        """Minus the inverse Hessian times the gradient, from where every free element is 0."""
        step, shared = self.algorithm.m_step, self.algorithm.m_step.at[name][:batch]
        symbols = {each: new_symbol(self.algorithm, each) for each in names}
        sizes = {each: [self.table.size(dim) for dim in symbols[each].dims[batch:]] for each in names}
        starts = dict(zip(names, np.cumsum([sympy.S.Zero, *[math.prod(sizes[each]) for each in names]])))

        def held(symbol: Symbol, *at: Expr) -> Expr:
            return build.mul(build.sub(1, self.free(symbol.name, *at)), build.ref(symbol, *at))

        def own_axes(each: str) -> list[Index]:
            return [Index(dim) for dim in symbols[each].dims[batch:]]

        def slope(each: str, own: Sequence[Index]) -> Expr:
            at = (*shared, *own)
            gradient = build.replace(step.gradient[each], dict(zip(step.at[each], at)))
            return build.mul(self.free(each, *at), gradient)

        def position(each: str, at: Sequence[sympy.Expr]) -> sympy.Expr:
            return starts[each] + sum(index * math.prod(sizes[each][axis + 1 :]) for axis, index in enumerate(at))

        def subscripts(each: str, flat: sympy.Expr) -> list[sympy.Expr]:
            strides = [math.prod(sizes[each][axis + 1 :]) for axis in range(len(sizes[each]))]
            at = [sympy.floor((flat - starts[each]) / stride) for stride in strides]
            return at[:1] + [sympy.Mod(index, size, evaluate=False) for index, size in zip(at[1:], sizes[each][1:])]

        row, column = Index("#system"), Index("#system")
        inner = dataclasses.replace(convert, private=True).over([row, column])  # it goes under further sums
        a, b = inner.indices[row], inner.indices[column]

        def block(first: str, second: str) -> sympy.Expr:
            left, right, others = own_axes(first), own_axes(second), [Index(index.dim) for index in shared]
            second_slope = derivative(slope(first, left), symbols[second], (*others, *right))
            bend = build.mul(
                -1, self.free(second, *shared, *right), build.replace(second_slope, dict(zip(others, shared)))
            )
            if first == second:  # a fixed element has the equation "no change"
                bend = build.add(
                    bend, build.mul(build.sub(1, self.free(first, *shared, *left)), *map(build.delta, left, right))
                )
            places = dict(zip(left + right, subscripts(first, a) + subscripts(second, b)))
            return dataclasses.replace(inner, indices=inner.indices | places)(bend)

        def by_block(flat: sympy.Expr, values: Sequence[sympy.Expr]) -> sympy.Expr:
            value = values[-1]
            for earlier, after in zip(values[-2::-1], names[:0:-1]):
                value = where(flat < starts[after], earlier, value)
            return value

        entry = by_block(a, [by_block(b, [block(first, second) for second in names]) for first in names])
        size = sum(math.prod(sizes[each]) for each in names)
        here = position(name, list(map(convert, step.at[name][batch:])))
        at_start = substitution({symbol: partial(held, symbol) for symbol in symbols.values()})

        def share(each: str) -> sympy.Expr:
            own = own_axes(each)
            return convert.summed(
                own,
                lambda within: (
                    inverse(size, sympy.Lambda((a, b), entry), here, position(each, list(map(within, own))))
                    * within(at_start(slope(each, own)))
                ),
            )

        return convert(held(symbols[name], *step.at[name])) + sympy.Add(*map(share, names))
