"""The stationary points of c1 f1(x) + c2 f2(x) + ..., found and proved by SymPy for any coefficients.

SymPy is given only what it solves quickly: a polynomial of degree 2 at most in one function of x. Models share few
such problems, so each is solved once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import sympy

from emdsl.algebra.expr import Const, Expr, walk
from emdsl.algebra.proofs import holds_for_one_sign, is_root
from emdsl.algebra.signs import is_nonnegative
from emdsl.algebra.sympy_bridge import Bridge, NoCounterpart

MOST_BASIS_FUNCTIONS = 5
MOST_OPERATIONS = 60  # in the objective, and in a root
HIGHEST_POWER = 12  # of a sum, which is multiplied out
_NOT_ELEMENTARY = "its stationary equation has no elementary solution"
_ELEMENTARY = ("exp", "log", "softplus", "sigmoid", "log1mexp")


class Unsolved(Exception):
    """There is no formula, for the reason given."""


@dataclass(frozen=True)
class Roots:
    values: tuple[Expr, ...]
    proved: bool  # SymPy reduced the derivative at each of them to 0
    one_sign: bool  # but only for one sign of what is squared, or under an absolute value


def stationary_points(x: Expr, bases: Sequence[Expr], coefficients: Sequence[Expr], positive: bool) -> Roots:
    """The values of `x` at which the sum is level, less those that cannot be positive where `x` must be."""
    if len(bases) > MOST_BASIS_FUNCTIONS:
        raise Unsolved(f"it enters Q through {len(bases)} different functions")
    bridge = Bridge()
    unknown = bridge.symbol(x, positive=True) if positive else bridge.symbol(x, real=True)
    for node in walk(*bases):  # whatever is free of x is one symbol, however long it is
        for arg in node.args if node != x and node.sources & x.sources else ():
            if not (isinstance(arg, Const) or arg.sources & x.sources):
                bridge.symbol(arg, **{"positive" if is_nonnegative(arg) else "nonzero": True})
    weights = sympy.symbols(f"c:{len(bases)}")
    bridge.values.update(zip(weights, coefficients))
    is_wave = sorted(getattr(basis, "name", "") for basis in bases if basis.args == (x,)) == ["cos", "sin"]
    functions = ("cos", "sin") if is_wave and len(bases) == 2 else _ELEMENTARY
    try:
        objective = sympy.Add(*[c * bridge.to_sympy(basis, x, functions) for c, basis in zip(weights, bases)])
    except NoCounterpart as function:
        raise Unsolved(
            f"it enters Q through {function}, and the stationary equation has no elementary solution"
        ) from None
    if isinstance(found := _solved(objective, unknown), str):
        raise Unsolved(found)
    return Roots(tuple(map(bridge.from_sympy, found[0])), found[1], any(map(holds_for_one_sign, found[0])))


@lru_cache(maxsize=1024)
def _solved(objective: sympy.Expr, x: sympy.Symbol) -> tuple[list[sympy.Expr], bool] | str:
    """The roots and whether they are proved, or the reason that there are none."""
    powers = [each.exp for each in objective.atoms(sympy.Pow) if each.base.is_Add and each.exp.is_Rational]
    if sympy.count_ops(objective) > MOST_OPERATIONS or math.prod(max(abs(each), 1) for each in powers) > HIGHEST_POWER:
        return "its stationary equation is too large to multiply out"
    logarithm = sympy.Symbol("log_x", real=True)
    in_logs = objective.xreplace({sympy.log(x): logarithm})
    if x.is_positive and not in_logs.has(x):
        found = _solved(in_logs, logarithm)
        return found if isinstance(found, str) else ([sympy.exp(root, evaluate=False) for root in found[0]], found[1])
    try:
        roots = [_phase(objective, x)] if objective.has(sympy.cos) else _roots(objective, x)
    except Unsolved as reason:
        return str(reason)
    return roots, all(is_root(objective.diff(x), x, root) for root in roots)


def _phase(wave: sympy.Expr, x: sympy.Symbol) -> sympy.Expr:
    """Of the two opposite directions in which a cos x + b sin x is level, the one whose cosine has the sign of a."""
    run, rise = wave.coeff(sympy.cos(x)), sympy.Symbol("rise")
    (rise,) = sympy.solve(wave.diff(x).subs({sympy.cos(x): run, sympy.sin(x): rise}), rise)
    return sympy.atan2(rise, run)


def _roots(objective: sympy.Expr, x: sympy.Symbol) -> list[sympy.Expr]:
    slope = sympy.expand(sympy.numer(sympy.together(sympy.expand(x * objective.diff(x)) / x)))
    terms = [term.as_independent(x) for term in sympy.Add.make_args(sympy.expand(sympy.factor_terms(slope)))]
    bases = {sympy.powsimp(each).as_base_exp()[0] for _, each in terms if each != 1}
    exponents = [sympy.powsimp(each).as_base_exp()[1] if each != 1 else sympy.S.Zero for _, each in terms]
    gaps = sorted({sympy.expand(each - exponents[0]) for each in exponents} - {0}, key=sympy.default_sort_key)
    ratios = [sympy.cancel(gap / gaps[0]) for gap in gaps]
    if len(bases) != 1 or not gaps or not all(ratio.is_Rational for ratio in ratios):
        raise Unsolved(_NOT_ELEMENTARY)
    steps = [sympy.S.Zero, *ratios]
    unit = sympy.Rational(math.gcd(*[step.p for step in steps]), math.lcm(*[step.q for step in steps]))
    if (max(steps) - min(steps)) / unit > 2:
        raise Unsolved(f"its stationary equation is a polynomial of degree {(max(steps) - min(steps)) / unit}")
    u, base, exponent = sympy.Symbol("u"), bases.pop(), gaps[0] * unit
    if exponent.could_extract_minus_sign():
        exponent = -exponent
    orders = [sympy.cancel((each - exponents[0]) / exponent) for each in exponents]
    polynomial = sympy.Add(*[weight * u ** (order - min(orders)) for (weight, _), order in zip(terms, orders)])
    roots = sympy.solve(polynomial, u, simplify=False, check=False)
    if not roots or any(sympy.count_ops(root) > MOST_OPERATIONS or root.has(sympy.I) for root in roots):
        raise Unsolved("its stationary equation has no short solution")
    if base == sympy.E and x not in (rate := sympy.cancel(exponent / x)).free_symbols:
        return [sympy.Mul(sympy.log(root, evaluate=False), 1 / rate, evaluate=False) for root in roots]
    if base != x or x in exponent.free_symbols:
        raise Unsolved(_NOT_ELEMENTARY)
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
