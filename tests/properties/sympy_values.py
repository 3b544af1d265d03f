"""The value of a SymPy expression in floats. `subs` and `doit` give the same, but take far longer."""

import math
import operator
from functools import cache
from itertools import product

import numpy as np
import sympy
from scipy import integrate, special
from sympy.core.function import AppliedUndef

from emdsl.symbolic.conditions import where
from emdsl.symbolic.matrices import det, inverse

FUNCTIONS = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    sympy.Pow: np.float_power,
    sympy.exp: np.exp,
    sympy.log: np.log,
    sympy.erfc: special.erfc,
    sympy.loggamma: special.gammaln,
    sympy.KroneckerDelta: lambda a, b: float(a == b),
    sympy.Min: min,
    sympy.Max: max,
    sympy.Abs: abs,
    sympy.floor: np.floor,
    sympy.Mod: operator.mod,
    sympy.Eq: operator.eq,
    sympy.Ne: operator.ne,
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
    sympy.And: lambda *tests: all(tests),
    sympy.Or: lambda *tests: any(tests),
    sympy.Not: operator.not_,
}


class NoFormula(Exception):
    """The expression holds a recursion, a quadrature or a matrix exponential."""


class Singular(Exception):
    """A linear system has many solutions, and the formula gives none of them."""


class Values:
    """`given` has an array or a number for each name. Definitions are evaluated by `current`, where that is given."""

    def __init__(self, derivation, given, current=None):
        self.given, self.current, self.known = given, current or self, {}
        self.definitions = {
            getattr(key, "base", key).name: (key, value) for key, value in derivation.definitions.items()
        }

    def __call__(self, expr, at=None):
        with np.errstate(all="ignore"):
            return self.value(expr, at or {})

    def element(self, name, place):
        if name in self.given:
            return float(np.asarray(self.given[name])[place])
        if name not in self.definitions:
            raise NoFormula(name)
        key, value = self.definitions[name]
        return self.current.value(value, dict(zip(getattr(key, "indices", ()), place)))

    def value(self, expr, at):
        if not expr.args:
            if expr.is_Symbol:
                return at[expr] if expr in at else self.element(expr.name, ())
            return bool(expr) if expr.is_Boolean else float(expr)
        key = (expr, *map(at.get, symbols_in(expr)))
        if key not in self.known:
            self.known[key] = self.compound(expr, at)
        return self.known[key]

    def compound(self, expr, at):
        def of(part, more=()):
            return self.value(part, at | dict(more) if more else at)

        if isinstance(expr, sympy.Indexed):
            return self.element(expr.base.name, tuple(int(of(index)) for index in expr.indices))
        if isinstance(expr, sympy.Sum):
            ranges = [range(int(of(low)), int(of(high)) + 1) for _, low, high in expr.limits]
            return sum(of(expr.function, zip(expr.variables, place)) for place in product(*ranges))
        if isinstance(expr, sympy.Integral):
            ((x, low, high),) = expr.limits
            return integrate.quad(lambda point: of(expr.function, {x: point}), of(low), of(high))[0]
        if isinstance(expr, where):
            return of(expr.args[1 if of(expr.args[0]) else 2])
        if isinstance(expr, det | inverse):
            (_, element, *place), axes = expr.args, range(int(of(expr.args[0])))
            matrix = [[of(element.expr, zip(element.variables, (a, b))) for b in axes] for a in axes]
            if place and np.linalg.cond(matrix) > 1e9:
                raise Singular
            return np.linalg.inv(matrix)[tuple(int(of(each)) for each in place)] if place else np.linalg.det(matrix)
        if isinstance(expr, AppliedUndef):
            raise NoFormula(expr.func)
        arguments = list(map(of, expr.args))
        return FUNCTIONS[expr.func](*arguments) if expr.func in FUNCTIONS else float(expr.func(*arguments).evalf())


@cache
def symbols_in(expr):
    return (
        (expr,) if isinstance(expr, sympy.Symbol) else tuple({each: 0 for arg in expr.args for each in symbols_in(arg)})
    )
