"""Scalar expressions in SymPy and back. SymPy sees only symbols of our own naming, never a user's text."""

from __future__ import annotations

from collections.abc import Callable, Collection
from fractions import Fraction

import sympy

from emdsl.algebra import build
from emdsl.algebra.expr import Add, Apply, Const, Expr, Mul, Number, Pow
from emdsl.algebra.signs import is_nonnegative, is_unit


class NoCounterpart(Exception):
    """An expression holds a function that the other side lacks."""


def normal_cdf(x: sympy.Expr) -> sympy.Expr:
    return sympy.erfc(-x / sympy.sqrt(2)) / 2


OPERATIONS: dict[type, Callable[..., sympy.Expr]] = {Add: sympy.Add, Mul: sympy.Mul, Pow: sympy.Pow}
FUNCTIONS: dict[str, Callable[..., sympy.Expr]] = {
    "pi": lambda: sympy.pi,
    "exp": sympy.exp,
    "log": sympy.log,
    "sin": sympy.sin,
    "cos": sympy.cos,
    "atan2": sympy.atan2,
    "abs": sympy.Abs,
    "softplus": lambda x: sympy.log(1 + sympy.exp(x)),
    "sigmoid": lambda x: 1 / (1 + sympy.exp(-x)),
    "log1mexp": lambda x: sympy.log(1 - sympy.exp(-x)),
    "lgamma": sympy.loggamma,
    "polygamma": sympy.polygamma,
    "log_rising": lambda a, d: sympy.loggamma(a + d) - sympy.loggamma(a),
    "log_choose": lambda n, k: sympy.loggamma(n + 1) - sympy.loggamma(k + 1) - sympy.loggamma(n - k + 1),
    "normal_cdf": normal_cdf,
    "log_normal_cdf": lambda x: sympy.log(normal_cdf(x)),
    "log_i0": lambda x: sympy.log(sympy.besseli(0, x)),
    "bessel_ratio": lambda x: sympy.besseli(1, x) / sympy.besseli(0, x),
}


def _gamma(x: Expr) -> Expr:
    return build.exp(build.apply("lgamma", x))


def _erfc(x: Expr) -> Expr:
    return build.mul(2, build.apply("normal_cdf", build.mul(-1, build.sqrt(2), x)))


_BUILDERS: dict[type, Callable[..., Expr]] = {
    sympy.Add: build.add,
    sympy.Mul: build.mul,
    sympy.Pow: build.power,
    sympy.exp: build.exp,
    sympy.log: lambda x: Apply("log", (x,)),  # the signs of the factors are not known, so they stay together
    sympy.sin: lambda x: build.apply("sin", x),
    sympy.cos: lambda x: build.apply("cos", x),
    sympy.atan2: lambda y, x: build.apply("atan2", y, x),
    sympy.Abs: lambda x: build.apply("abs", x),
    sympy.loggamma: lambda x: build.apply("lgamma", x),
    sympy.polygamma: lambda n, x: build.apply("polygamma", n, x),
    sympy.erfc: _erfc,
    sympy.erf: lambda x: build.sub(1, _erfc(x)),
}
_CONSTANTS = {sympy.pi: build.PI, sympy.E: build.exp(1), sympy.oo: build.INFINITY, -sympy.oo: build.MINUS_INFINITY}


def number(value: Number) -> sympy.Expr:
    return sympy.Rational(value.numerator, value.denominator) if isinstance(value, Fraction) else sympy.oo * value


class Bridge:
    """One scalar problem. Its symbols are numbered as they are met, so problems of one form are equal in SymPy."""

    def __init__(self) -> None:
        self.symbols: dict[Expr, sympy.Symbol] = {}
        self.values: dict[sympy.Expr, Expr] = dict(_CONSTANTS)

    def symbol(self, node: Expr, **assumptions: bool) -> sympy.Symbol:
        """The symbol that stands for `node`. What is never negative counts as positive: results hold by continuity."""
        if node not in self.symbols:
            assumptions = assumptions or {"positive" if is_nonnegative(node) else "real": True}
            self.symbols[node] = symbol = sympy.Symbol(f"a{len(self.symbols)}", **assumptions)
            self.values[symbol] = node
        return self.symbols[node]

    def proportions(self) -> frozenset[sympy.Symbol]:
        """The symbols that lie between 0 and 1, which SymPy's assumptions cannot say."""
        return frozenset(symbol for node, symbol in self.symbols.items() if is_unit(node))

    def to_sympy(self, node: Expr, variable: Expr, functions: Collection[str] = FUNCTIONS) -> sympy.Expr:
        """`node` as a function of `variable`. What is neither arithmetic nor one of `functions` becomes a symbol."""
        if isinstance(node, Const):
            return number(node.value)
        operation = (
            FUNCTIONS[node.name] if isinstance(node, Apply) and node.name in functions else OPERATIONS.get(type(node))
        )
        if operation and node not in self.symbols:
            return operation(*[self.to_sympy(arg, variable, functions) for arg in node.args])
        if node != variable and not node.sources.isdisjoint(variable.sources):
            raise NoCounterpart(node.name if isinstance(node, Apply) else "a function of a whole vector or matrix")
        return self.symbol(node)

    def from_sympy(self, node: sympy.Expr) -> Expr:
        if node in self.values:
            return self.values[node]
        if node.is_Rational:
            return build.const(Fraction(node.p, node.q))
        if node.func is sympy.gamma and node.args[0].is_positive:
            return _gamma(self.from_sympy(node.args[0]))
        if node.func is sympy.besseli and node.args[0] == 0:
            return build.exp(build.apply("log_i0", self.from_sympy(node.args[1])))
        if node.func not in _BUILDERS:
            raise NoCounterpart(node.func.__name__)
        return _BUILDERS[node.func](*map(self.from_sympy, node.args))
