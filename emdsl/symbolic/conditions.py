"""A choice between two values that is safe under a sum.

`Sum` moves each `Piecewise` to the top of its summand, even out of an inner sum whose index the condition holds, which
changes the value. So a choice is a function of its own, and becomes a `Piecewise` only to be printed.
"""

from __future__ import annotations

from typing import Any

import sympy
from sympy.logic.boolalg import Boolean


class where(sympy.Function):
    """where(condition, then, otherwise). The value that is not chosen may be undefined."""

    is_commutative = True

    @classmethod
    def eval(cls, condition: Boolean, then: sympy.Expr, otherwise: sympy.Expr) -> sympy.Expr | None:
        if condition is sympy.true or then == otherwise:
            return then
        return otherwise if condition is sympy.false else None

    def _eval_subs(self, old: sympy.Basic, new: sympy.Basic) -> sympy.Expr | None:
        condition = self.args[0]._subs(old, new)
        return self.args[1 if condition else 2]._subs(old, new) if condition in (sympy.true, sympy.false) else None

    def _eval_derivative(self, variable: sympy.Expr) -> sympy.Expr:
        return where(self.args[0], *[value.diff(variable) for value in self.args[1:]])

    def _eval_rewrite_as_Piecewise(self, condition: Boolean, *values: sympy.Expr, **hints: Any) -> sympy.Expr:
        return sympy.Piecewise(*zip(values, (condition, True)), evaluate=False)

    def _latex(self, printer: Any, exp: str = "") -> str:
        cases = printer._print(self._eval_rewrite_as_Piecewise(*self.args))
        return rf"\left({cases}\right)^{{{exp}}}" if exp else cases

    def _pythoncode(self, printer: Any) -> str:
        condition, then, otherwise = map(printer._print, self.args)
        return f"(({then}) if ({condition}) else ({otherwise}))"

    _mpmathcode = _lambdacode = _pythoncode

    def _numpycode(self, printer: Any) -> str:
        return f"{printer._module_format('numpy.where')}({', '.join(map(printer._print, self.args))})"
