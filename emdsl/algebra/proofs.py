"""SymPy's proofs that an update is a stationary point: it is put into the derivative, which must reduce to 0.

Only exact rewrites are used, and no search such as `simplify`, so each proof is short and always ends the same way.
"""

from __future__ import annotations

from functools import cache

import sympy

MATRIX_SIZE = 2  # SymPy's calculus on matrices of any size is not reliable, so the elements are written out


def _is_zero(expr: sympy.Expr) -> bool:
    return bool(sympy.expand(sympy.numer(sympy.together(expr))) == 0)


def holds_for_one_sign(root: sympy.Expr) -> bool:
    """Whether it is a square or holds an absolute value, which hide the sign that the equation needs."""
    return bool(root.has(sympy.Abs) or (root.is_Pow and root.exp.is_Integer and root.exp > 1))


def is_root(slope: sympy.Expr, x: sympy.Symbol, root: sympy.Expr) -> bool:
    """Whether `slope` vanishes at `root` wherever that is real; or see `holds_for_one_sign`."""
    # The root is real where the operand of its outer radical or logarithm is positive, so SymPy is told that it is.
    outer = [
        node.args[0]
        for node in sympy.Mul.make_args(root)
        if isinstance(node, sympy.log) or (node.is_Pow and (not node.exp.is_Integer or (node is root and node.exp > 1)))
    ]
    if not outer:
        return _is_zero(slope.subs(x, root.doit()))
    operand, size = outer[0], sympy.Symbol("size", positive=True)
    at_root = _in_powers_of(size, slope.subs(x, root.xreplace({operand: size}).doit()))
    sizes = (operand.args[0], -operand.args[0]) if isinstance(operand, sympy.Abs) else (operand,)
    return bool(operand.is_negative) or any(_is_zero(at_root.subs(size, value)) for value in sizes)


def _in_powers_of(size: sympy.Symbol, expr: sympy.Expr) -> sympy.Expr:
    """The numerator over its first power of `size`, so that symbolic exponents cancel. Every exponent is real."""

    def denested(base: sympy.Expr, exponent: sympy.Expr) -> sympy.Expr:
        inner, first = base.as_base_exp()
        return size ** (first * exponent) if inner == size else base**exponent

    def exponential(power: sympy.Expr) -> sympy.Expr:
        rest, logarithmic = sympy.expand(power).as_independent(size, as_Add=True)
        return sympy.exp(rest) * size ** sympy.cancel(logarithmic / sympy.log(size))

    top = sympy.numer(sympy.together(expr.replace(sympy.exp, exponential).replace(sympy.Pow, denested)))
    terms = [sympy.powsimp(term).as_coeff_exponent(size) for term in sympy.Add.make_args(sympy.expand(top))]
    return sympy.Add(*[weight * size ** sympy.cancel(order - terms[0][1]) for weight, order in terms])


@cache
def shares_are_stationary() -> bool:
    """For the sum of n log p on a simplex of any size, at p = n / N with the multiplier N, the total count."""
    p, count, others, multiplier = sympy.symbols("p count others multiplier", positive=True)
    lagrangian, whole = count * sympy.log(p) - multiplier * p, count + others
    return is_root(lagrangian.diff(p).subs(multiplier, whole), p, count / whole)


def _matrix(name: str, columns: int = MATRIX_SIZE) -> sympy.Matrix:
    return sympy.Matrix(MATRIX_SIZE, columns, sympy.symbols(f"{name}:{MATRIX_SIZE * columns}", real=True))


def _vanishes_at(objective: sympy.Expr, unknown: sympy.Matrix, value: sympy.Matrix) -> bool:
    point = dict(zip(unknown, value))
    return all(_is_zero(objective.diff(each).xreplace(point)) for each in point)


def _symmetric(name: str) -> sympy.Matrix:
    full = _matrix(name)
    return full.upper_triangular() + full.upper_triangular(1).T


def _inverse(matrix: sympy.Matrix) -> sympy.Matrix:
    return matrix.adjugate() / matrix.det()


@cache
def scatter_is_stationary() -> bool:
    """For -(n log det C + tr(C^-1 S)) / 2 among symmetric matrices C, at S / n."""
    covariance, scatter, count = _symmetric("c"), _symmetric("s"), sympy.Symbol("count", positive=True)
    objective = -(count * sympy.log(covariance.det()) + (_inverse(covariance) * scatter).trace()) / 2
    return _vanishes_at(objective, covariance, scatter / count)


@cache
def linear_solve_is_stationary() -> bool:
    """For any quadratic, one step from any point by minus the inverse Hessian times the gradient."""
    x, start = _matrix("x", 1), _matrix("start", 1)
    objective = (_matrix("b", 1).T * x + x.T * _matrix("a") * x)[0]
    gradient = objective.diff(x).xreplace(dict(zip(x, start)))
    return _vanishes_at(objective, x, start - _inverse(sympy.hessian(objective, list(x))) * gradient)


def _rotation(t: sympy.Symbol) -> sympy.Matrix:
    """By the tangent of half the angle, which keeps it rational."""
    return sympy.Matrix([[1 - t**2, -2 * t], [2 * t, 1 - t**2]]) / (1 + t**2)


@cache
def axes_are_stationary(quadratic: bool) -> bool:
    """No turn raises tr(O' U S V') from O = U V', or tr(W O' U S U' O) from O = U, for diagonal S and W."""
    turn, u, v = sympy.symbols("turn u v", real=True)
    left, right = _rotation(u), _rotation(v)
    values, weights = (sympy.diag(*_matrix(name, 1)) for name in "sw")
    axes = left * _rotation(turn)
    product = (
        weights * axes.T * left * values * left.T * axes if quadratic else right * axes.T * left * values * right.T
    )
    return is_root(product.trace().diff(turn), turn, sympy.S.Zero)
