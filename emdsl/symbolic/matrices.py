"""The determinant and the inverse of a matrix that is given by a size and a formula for its elements.

SymPy's `FunctionMatrix` holds such a matrix, but its determinant never evaluates and its inverse has no derivative by
an element. These two are written out by `doit()` once the size is a number.
"""

from __future__ import annotations

from typing import Any

import sympy


def _explicit(size: sympy.Integer, element: sympy.Lambda) -> sympy.Matrix:
    return sympy.Matrix(size, size, lambda row, column: element(row, column).doit())


def _determinant(matrix: sympy.Matrix) -> sympy.Expr:
    return matrix.det(method="berkowitz")  # which neither divides nor simplifies


def _against_slope(matrix: sympy.Function, variable: sympy.Expr, weight: Any) -> sympy.Expr:
    """The sum over a and b of weight(a, b) times the derivative of the element (a, b)."""
    (size, element, *_), (a, b) = matrix.args, (sympy.Dummy(name, integer=True) for name in "ab")
    slope = element(a, b).diff(variable)
    return slope if slope == 0 else sympy.Sum(weight(a, b) * slope, (a, 0, size - 1), (b, 0, size - 1))


def _latex_of(element: sympy.Lambda, printer: Any) -> str:
    axes = ", ".join(map(printer._print, element.variables))
    return rf"\left[{printer._print(element.expr)}\right]_{{{axes}}}"


class det(sympy.Function):
    """det(size, Lambda((a, b), element))"""

    is_commutative = True

    def doit(self, **hints: Any) -> sympy.Expr:
        return _determinant(_explicit(*self.args)) if self.args[0].is_Integer else self

    def _eval_derivative(self, variable: sympy.Expr) -> sympy.Expr:
        return self * _against_slope(self, variable, lambda a, b: inverse(*self.args, b, a))  # Jacobi's formula

    def _latex(self, printer: Any, exp: str = "") -> str:
        return rf"\det^{{{exp}}}{_latex_of(self.args[1], printer)}".replace("^{}", "", not exp)


class inverse(sympy.Function):
    """inverse(size, Lambda((a, b), element), row, column) is one element of the inverse."""

    is_commutative = True

    def doit(self, **hints: Any) -> sympy.Expr:
        size, element, row, column = self.args
        if not (size.is_Integer and row.is_Integer and column.is_Integer):
            return self
        matrix = _explicit(size, element)
        return (-1) ** (row + column) * _determinant(matrix.minor_submatrix(column, row)) / _determinant(matrix)

    def _eval_derivative(self, variable: sympy.Expr) -> sympy.Expr:
        *matrix, row, column = self.args
        return -_against_slope(self, variable, lambda a, b: inverse(*matrix, row, a) * inverse(*matrix, b, column))

    def _latex(self, printer: Any, exp: str = "") -> str:
        at = ", ".join(map(printer._print, self.args[2:]))
        return rf"\left({_latex_of(self.args[1], printer)}^{{-1}}\right)_{{{at}}}" + f"^{{{exp}}}" * bool(exp)
