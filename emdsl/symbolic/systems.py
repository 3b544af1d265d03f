"""A linear solve as a formula: minus the inverse Hessian of Q times its gradient where every free element is 0."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import sympy

from emdsl.algebra import build
from emdsl.algebra.calculus import derivative
from emdsl.algebra.calls import substitution
from emdsl.algebra.expr import Expr, Index, Symbol
from emdsl.derive.derivation import Algorithm
from emdsl.notation.formulas import new_symbol
from emdsl.symbolic.conditions import where
from emdsl.symbolic.converter import Converter
from emdsl.symbolic.matrices import inverse


def is_free(algorithm: Algorithm, name: str, at: Sequence[Expr]) -> Expr:
    """1 at the elements of a parameter that no `fix` holds."""
    model, label, unheld = algorithm.joint.model, algorithm.joint.translate.label, []
    for fix in (fix for fix in model.fixes if fix.name == name):
        axes = list(zip(at, model.variables[name].dims, fix.indices))
        chosen = [build.delta(index, label(dim, value)) for index, dim, value in axes if value is not None]
        whole = [index for index, _, value in axes if value is None]
        for place, value in np.ndenumerate(np.array(fix.values, object)):
            if value is not None:
                unheld.append(build.sub(1, build.mul(*chosen, *map(build.delta, whole[::-1], place[::-1]))))
    return build.mul(*unheld)


class LinearSystem:
    """The parameters' elements are laid end to end. Their first `batch` axes index separate systems."""

    def __init__(self, algorithm: Algorithm, names: Sequence[str], batch: int, convert: Converter) -> None:
        self.algorithm, self.names, self.batch = algorithm, names, batch
        self.symbols = {name: new_symbol(algorithm, name) for name in names}
        self.sizes = {name: list(map(convert.table.size, self.symbols[name].dims[batch:])) for name in names}
        *starts, self.size = itertools.accumulate(map(math.prod, self.sizes.values()), initial=sympy.S.Zero)
        self.starts = dict(zip(names, starts))
        self.shared = tuple(map(Index, self.symbols[names[0]].dims[:batch]))
        self.convert = convert.over(self.shared)
        self.at_start = substitution({symbol: partial(self._held, symbol) for symbol in self.symbols.values()})

        # The matrix goes under further sums, so its own indices are private.
        axes = Index("#system"), Index("#system")
        inner = dataclasses.replace(self.convert, private=True).over(axes)
        a, b = map(inner, axes)
        rows = [self._by_block(b, [self._block(first, a, second, b, inner) for second in names]) for first in names]
        self.matrix = sympy.Lambda((a, b), self._by_block(a, rows))

    def solution(self, name: str) -> sympy.Expr:
        """In the indices that `Converter.over` gives to the parameter's element."""
        own = self._own_axes(name)
        convert = self.convert.over(own)
        row = self._position(name, list(map(convert, own)))

        def share(other: str, at: list[Index], within: Converter) -> sympy.Expr:
            column = self._position(other, list(map(within, at)))
            return inverse(self.size, self.matrix, row, column) * within(self.at_start(self._slope(other, at)))

        shares = [convert.summed(at := self._own_axes(other), partial(share, other, at)) for other in self.names]
        return sympy.Add(convert(self._held(self.symbols[name], *self.shared, *own)), *shares)

    def _own_axes(self, name: str) -> list[Index]:
        return list(map(Index, self.symbols[name].dims[self.batch :]))

    def _held(self, symbol: Symbol, *at: Expr) -> Expr:
        return build.mul(build.sub(1, is_free(self.algorithm, symbol.name, at)), build.ref(symbol, *at))

    def _slope(self, name: str, own: Sequence[Index]) -> Expr:
        step, at = self.algorithm.m_step, (*self.shared, *own)
        gradient = build.replace(step.gradient[name], dict(zip(step.at[name], at)))
        return build.mul(is_free(self.algorithm, name, at), gradient)

    def _strides(self, name: str) -> list[sympy.Expr]:
        return [math.prod(self.sizes[name][axis + 1 :]) for axis in range(len(self.sizes[name]))]

    def _position(self, name: str, at: Sequence[sympy.Expr]) -> sympy.Expr:
        return self.starts[name] + sum(index * stride for index, stride in zip(at, self._strides(name)))

    def _subscripts(self, name: str, position: sympy.Expr) -> list[sympy.Expr]:
        at = [sympy.floor((position - self.starts[name]) / stride) for stride in self._strides(name)]
        return at[:1] + [sympy.Mod(index, size, evaluate=False) for index, size in zip(at[1:], self.sizes[name][1:])]

    def _block(self, first: str, row: sympy.Expr, second: str, column: sympy.Expr, convert: Converter) -> sympy.Expr:
        left, right, others = self._own_axes(first), self._own_axes(second), [Index(i.dim) for i in self.shared]
        bend = derivative(self._slope(first, left), self.symbols[second], (*others, *right))
        free = is_free(self.algorithm, second, (*self.shared, *right))
        value = build.mul(-1, free, build.replace(bend, dict(zip(others, self.shared))))
        if first == second:  # a fixed element has the equation "no change"
            value = build.add(value, build.mul(build.sub(1, free), *map(build.delta, left, right)))
        places = dict(zip(left + right, self._subscripts(first, row) + self._subscripts(second, column)))
        return dataclasses.replace(convert, indices=convert.indices | places)(value)

    def _by_block(self, position: sympy.Expr, values: Sequence[sympy.Expr]) -> sympy.Expr:
        value = values[-1]
        for earlier, after in zip(values[-2::-1], self.names[:0:-1]):
            value = where(position < self.starts[after], earlier, value)
        return value
