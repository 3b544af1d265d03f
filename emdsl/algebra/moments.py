"""Normalisers and moments of the scalar conjugate families, which SymPy derives from their kernels."""

from __future__ import annotations

from functools import cache

import sympy

from emdsl.algebra.expr import Expr
from emdsl.algebra.integrals import integral
from emdsl.algebra.sympy_bridge import Bridge

_X, _A, _B = sympy.symbols("x a b", positive=True)
_KERNELS = {  # each with the upper end of its support
    "gamma": (_X ** (_A - 1) * sympy.exp(-_B * _X), sympy.oo),
    "beta": (_X ** (_A - 1) * (1 - _X) ** (_B - 1), sympy.S.One),
}


@cache
def _formulas(family: str) -> dict[str, sympy.Expr]:
    """With Z(a) the integral of the kernel, E x^k is Z(a + k) / Z(a), and E log x is the derivative of log Z."""
    kernel, high = _KERNELS[family]
    whole = integral(kernel, _X, sympy.S.Zero, high, frozenset())
    assert whole is not None
    mean, square = (sympy.gammasimp(sympy.powsimp(whole.subs(_A, _A + k) / whole)) for k in (1, 2))
    log_whole = sympy.expand_log(sympy.log(whole)).replace(sympy.log, _log)
    return {
        "mean": mean,
        "mean_log": log_whole.diff(_A),
        "variance": sympy.factor(square - mean**2),
        "log_norm": log_whole,
    }


def _log(x: sympy.Expr) -> sympy.Expr:
    return sympy.loggamma(x.args[0]) if isinstance(x, sympy.gamma) else sympy.log(x)


def moments(family: str, a: Expr, b: Expr) -> dict[str, Expr]:
    """Of the `gamma` with this shape and rate, or of the `beta` with these two shapes, by the kernels' names."""
    bridge = Bridge()
    bridge.values |= {_A: a, _B: b}
    return {name: bridge.from_sympy(formula) for name, formula in _formulas(family).items()}
