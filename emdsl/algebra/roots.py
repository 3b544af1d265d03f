"""Stationary equations solved by SymPy, where they are of degree 2 at most in one function of the unknown."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import sympy

from emdsl.algebra.build import add, apply, const, exp, log, mul, power
from emdsl.algebra.expr import Apply, Const, Expr
from emdsl.algebra.solving import Unsolved

MOST_OPERATIONS = 60

_FUNCTIONS = {
    "exp": sympy.exp,
    "log": sympy.log,
    "softplus": lambda x: sympy.log(1 + sympy.exp(x)),
    "sigmoid": lambda x: 1 / (1 + sympy.exp(-x)),
    "log1mexp": lambda x: sympy.log(1 - sympy.exp(-x)),
}


def roots_by_sympy(x: Expr, bases: Sequence[Expr], coefficients: Sequence[Expr], positive: bool) -> list[Expr]:
    """As `stationary_points`, which has checked that the bases are elementary."""
    unknown = sympy.Symbol("x", positive=True) if positive else sympy.Symbol("x", real=True)
    atoms: dict[Expr, sympy.Expr] = {x: unknown}

    def to_sympy(node: Expr) -> sympy.Expr:
        if isinstance(node, Const) and isinstance(node.value, Fraction):
            return sympy.Rational(node.value.numerator, node.value.denominator)
        if node in atoms or not node.sources & x.sources:
            return atoms.setdefault(node, sympy.Symbol(f"a{len(atoms)}", real=True))
        operation = _FUNCTIONS[node.name] if isinstance(node, Apply) else getattr(sympy, type(node).__name__)
        return operation(*map(to_sympy, node.args))

    unknowns = [sympy.Symbol(f"c{place}") for place in range(len(bases))]
    objective = sympy.Add(*[c * to_sympy(basis) for c, basis in zip(unknowns, bases)])
    logarithm = sympy.Symbol("log_x", real=True)
    in_logs = objective.xreplace({sympy.log(unknown): logarithm})
    if positive and unknown not in in_logs.free_symbols:
        roots = [sympy.exp(root, evaluate=False) for root in _roots(in_logs, logarithm)]
    else:
        roots = _roots(objective, unknown)
    values = {symbol: node for node, symbol in atoms.items()} | dict(zip(unknowns, coefficients))
    return [_from_sympy(root, values) for root in roots]


@lru_cache(maxsize=256)
def _roots(objective: sympy.Expr, x: sympy.Symbol) -> list[sympy.Expr]:
    slope = sympy.expand(sympy.numer(sympy.together(sympy.expand(x * objective.diff(x)) / x)))
    slope = sympy.expand(sympy.factor_terms(slope))
    # SymPy is given only what it solves quickly: a polynomial of degree 2 at most in one function of x.
    powers = [term.as_independent(x)[1] for term in sympy.Add.make_args(slope)]
    bases = {sympy.powsimp(each).as_base_exp()[0] for each in powers if each != 1}
    exponents = [sympy.powsimp(each).as_base_exp()[1] if each != 1 else sympy.S.Zero for each in powers]
    gaps = sorted({sympy.expand(each - exponents[0]) for each in exponents} - {0}, key=sympy.default_sort_key)
    ratios = [sympy.cancel(gap / gaps[0]) for gap in gaps]
    if len(bases) != 1 or not gaps or not all(ratio.is_Rational for ratio in ratios):
        raise Unsolved("its stationary equation has no elementary solution")
    steps = [sympy.S.Zero, *ratios]
    unit = sympy.Rational(math.gcd(*[step.p for step in steps]), math.lcm(*[step.q for step in steps]))
    if (max(steps) - min(steps)) / unit > 2:
        raise Unsolved(f"its stationary equation is a polynomial of degree {(max(steps) - min(steps)) / unit}")
    u, base, exponent = sympy.Symbol("u"), bases.pop(), gaps[0] * unit
    if exponent.could_extract_minus_sign():
        exponent = -exponent
    orders = [sympy.cancel((each - exponents[0]) / exponent) for each in exponents]
    terms = [term.as_independent(x)[0] for term in sympy.Add.make_args(slope)]
    polynomial = sympy.Add(*[term * u ** (order - min(orders)) for term, order in zip(terms, orders)])
    roots = sympy.solve(polynomial, u, simplify=False, check=False)
    if not roots or any(sympy.count_ops(root) > MOST_OPERATIONS for root in roots):
        raise Unsolved("its stationary equation has no short solution")
    if base == sympy.E and x not in (rate := sympy.cancel(exponent / x)).free_symbols:
        return [sympy.log(root, evaluate=False) / rate for root in roots]
    if base != x or x in exponent.free_symbols:
        raise Unsolved("its stationary equation has no elementary solution")
    # A power of x that divides the whole slope has a root of its own.
    zero = [sympy.S.Zero] * (not x.is_positive and all(each.is_positive for each in exponents))
    if exponent == 1:
        return roots + zero
    signs = (1,) if x.is_positive else (1, -1)
    sizes = [
        sympy.Pow(root if x.is_positive else sympy.Abs(root, evaluate=False), 1 / exponent, evaluate=False)
        for root in roots
    ]
    return [size if sign > 0 else sympy.Mul(-1, size, evaluate=False) for size in sizes for sign in signs] + zero


def _from_sympy(node: sympy.Expr, values: dict[sympy.Expr, Expr]) -> Expr:
    if node in values:
        return values[node]
    if node.is_Rational:
        return const(Fraction(node.p, node.q))
    args = [_from_sympy(arg, values) for arg in node.args]
    builders = {sympy.Add: add, sympy.Mul: mul, sympy.Pow: power, sympy.exp: exp, sympy.log: log}
    if node.func is sympy.log:  # the signs of the factors are not known, so they stay together
        return Apply("log", (args[0],))
    if node.func is sympy.Abs:
        return apply("abs", *args)
    if node.func not in builders:
        raise Unsolved("its stationary equation has no elementary solution")
    return builders[node.func](*args)  # type: ignore[operator]
