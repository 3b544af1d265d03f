"""Each rewrite of the algebra keeps values, as a slow and obvious evaluator computes them."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import sympy

from emdsl.algebra import proofs
from emdsl.algebra.build import ONE, add, apply, const, delta, exp, log, mul, power, ref, replace, square, sub, total
from emdsl.algebra.calculus import degree, derivative
from emdsl.algebra.calls import define, substitute
from emdsl.algebra.collect import collect
from emdsl.algebra.expr import Add, Apply, Const, Index, Mul, Pow, Sum, Symbol
from emdsl.algebra.matrices import inverse_and_logdet
from emdsl.algebra.solving import Unsolved, stationary_points

SIZE = 3
X = Symbol("x", "data", ("D",))
A = Symbol("a", "new", ("D",), "nonnegative")
M = Symbol("m", "new", ("D", "D"))
FUNCTIONS = {
    "exp": math.exp,
    "log": math.log,
    "sin": math.sin,
    "cos": math.cos,
    "delta": lambda a, b: float(a == b),
    "softplus": lambda x: np.logaddexp(0, x),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
}


def value(expr, arrays, at):
    if isinstance(expr, Index | Const):
        return at[expr] if isinstance(expr, Index) else float(expr.value)
    if isinstance(expr, Sum):
        every = itertools.product(range(SIZE), repeat=len(expr.bound))
        return sum(value(expr.args[0], arrays, at | dict(zip(expr.bound, each))) for each in every)
    args = [value(arg, arrays, at) for arg in expr.args]
    if isinstance(expr, Add | Mul | Pow):
        return sum(args) if isinstance(expr, Add) else math.prod(args) if isinstance(expr, Mul) else args[0] ** args[1]
    if isinstance(expr, Apply):
        return FUNCTIONS[expr.name](*args)
    args = tuple(map(int, args))
    if isinstance(expr.array, Symbol):
        return SIZE if expr.array.role == "extent" else arrays[expr.array][args]
    call, rank = expr.array.call, len(expr.array.core)
    operand, batch = call.operands[0], dict(zip(call.batch, args[rank:]))
    if not call.function:
        return value(operand.body, arrays, batch)
    cells = itertools.product(range(SIZE), repeat=2)
    matrix = np.reshape([value(operand.body, arrays, batch | dict(zip(operand.core, c))) for c in cells], (SIZE, SIZE))
    return np.linalg.inv(matrix)[args[:2]] if rank else np.linalg.slogdet(matrix)[1]


def random_pair(rng, indices, depth):
    """An expression built by the constructors, and a function that computes what was asked for without them."""
    kind = rng.integers(8) if depth else rng.integers(8, 12)
    if kind >= 8:
        i, j = (indices[n] for n in rng.integers(len(indices), size=2))
        number = int(rng.integers(-2, 3))
        return [
            (ref(X, i), lambda arrays, at: arrays[X][at[i]]),
            (ref(A, i), lambda arrays, at: arrays[A][at[i]]),
            (delta(i, j), lambda arrays, at: float(at[i] == at[j])),
            (const(number), lambda arrays, at: number),
        ][kind - 8]
    if kind == 7:
        k = Index("D")
        body, inner = random_pair(rng, [*indices, k], depth - 1)
        return total([k], body), lambda arrays, at: sum(inner(arrays, at | {k: n}) for n in range(SIZE))
    (left, f), (right, g) = (random_pair(rng, indices, depth - 1) for _ in range(2))
    scale = ref(A, indices[0])
    return [
        (add(left, right), lambda *a: f(*a) + g(*a)),
        (sub(left, right), lambda *a: f(*a) - g(*a)),
        (mul(left, right), lambda *a: f(*a) * g(*a)),
        (square(left), lambda *a: f(*a) ** 2),
        (apply("cos", left), lambda *a: math.cos(f(*a))),
        (log(apply("sigmoid", left)), lambda *a: -np.logaddexp(0, -f(*a))),
        (
            log(mul(power(scale, -2), exp(apply("sin", left)))),
            lambda s, at: math.sin(f(s, at)) - 2 * math.log(s[A][at[indices[0]]]),
        ),
    ][kind]


@pytest.mark.parametrize("seed", range(150))
def test_rewrites_keep_values(seed):
    rng, i, e = np.random.default_rng(seed), Index("D"), Index("D")
    arrays = {X: rng.uniform(-1, 1, SIZE), A: rng.uniform(0.5, 1, SIZE)}
    expr, truth = random_pair(rng, [i], 3)
    expected = pytest.approx(truth(arrays, {i: 1}), rel=1e-9, abs=1e-9)
    assert value(expr, arrays, {i: 1}) == expected

    monomials = collect(expr, lambda node: A not in node.sources)
    assert value(add(*[total(m.bound, mul(m.basis, m.coefficient)) for m in monomials]), arrays, {i: 1}) == expected

    named = define("named", expr, [i])(e)
    doubled = substitute(named, {X: lambda at: mul(2, ref(X, at))})
    assert value(doubled, arrays | {X: arrays[X] / 2}, {e: 1}) == expected

    step = 1e-6 * np.eye(SIZE)[2]
    ends = [truth(arrays | {A: arrays[A] + sign * step}, {i: 1}) for sign in (1, -1)]
    slope = pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-5, abs=1e-5)
    assert value(derivative(expr, A, [e]), arrays, {i: 1, e: 2}) == slope


def test_derivatives_of_an_inverse_and_a_determinant():
    d, e, p, q = (Index("D") for _ in range(4))
    inverse, logdet = inverse_and_logdet(ref(M, d, e), d, e)
    expr = add(logdet, total([d, e], mul(ref(X, d), inverse, ref(X, e))))
    root = np.random.default_rng(0).normal(size=(SIZE, SIZE))
    matrix, x = root @ root.T + np.eye(SIZE), np.array([1.0, -2.0, 0.5])
    solved = np.linalg.solve(matrix, x)
    slope = derivative(expr, M, [p, q])
    found = [[value(slope, {M: matrix, X: x}, {p: a, q: b}) for b in range(SIZE)] for a in range(SIZE)]
    np.testing.assert_allclose(found, np.linalg.inv(matrix) - np.outer(solved, solved))


def test_a_sum_does_not_capture_an_index():
    i, k = Index("D"), Index("D")
    moved = replace(total([k], ref(M, i, k)), {i: k})
    assert value(moved, {M: np.arange(9.0).reshape(3, 3)}, {k: 1}) == 3 + 4 + 5


def test_degree():
    i = Index("D")
    assert degree(mul(ref(X, i), square(sub(ref(A, i), 1))), [A]) == 2
    assert degree(log(ref(A, i)), [A]) == math.inf


def test_stationary_points():
    a = ref(A, const(0))
    (root,) = stationary_points(a, [log(a), power(a, -2)], [const(-4), const(-18)], positive=True).values
    assert value(root, {}, {}) == pytest.approx(3)
    with pytest.raises(Unsolved, match="lgamma"):
        stationary_points(a, [apply("lgamma", a), a], [ONE, ONE], positive=True)


@pytest.mark.parametrize("positive", [True, False])
def test_stationary_points_are_level_and_proved(positive):
    x = ref(A if positive else X, const(0))
    shapes = [x, square(x), power(x, 3), exp(x), exp(mul(-2, x)), square(sub(x, 3))]
    if positive:
        shapes += [log(x), power(x, -2), power(x, -1), log(sub(1, x)), log(add(2, mul(3, x)))]
    solved = 0
    for bases in itertools.permutations(shapes, 2):
        slopes = [derivative(basis, x.array, ()) for basis in bases]
        # Coefficients that put a root at 1/4.
        first, second = (value(slope, {x.array: np.full(SIZE, 0.25)}, {}) for slope in slopes)
        coefficients = [const(Fraction(second)), const(Fraction(-first))]
        try:
            roots = stationary_points(x, bases, coefficients, positive)
        except Unsolved:
            continue
        assert min(abs(value(root, {}, {}) - 0.25) for root in roots.values) < 1e-9, bases
        assert roots.proved, bases
        solved += 1
    assert solved >= 18


@pytest.mark.parametrize("sign", [1, -1])
def test_a_root_with_a_symbolic_exponent_is_proved(sign):
    a, exponent = ref(A, const(0)), mul(sign, ref(X, const(1)))
    assert stationary_points(a, [log(a), power(a, exponent)], [ONE, const(-2)], positive=True).proved


def test_a_squared_root_holds_for_one_sign_only():
    a = ref(A, const(0))
    roots = stationary_points(a, [a, power(a, Fraction(1, 2))], [const(-1), const(-4)], positive=True)
    assert roots.proved and roots.one_sign  # -a - 4 sqrt(a) falls throughout, yet the formula gives 4


def test_the_updates_of_whole_arrays_are_proved():
    assert proofs.shares_are_stationary() and proofs.scatter_is_stationary() and proofs.linear_solve_is_stationary()
    assert proofs.axes_are_stationary(quadratic=True) and proofs.axes_are_stationary(quadratic=False)


def test_a_wrong_root_is_not_proved():
    x, k = sympy.symbols("x k", positive=True)
    a, b = sympy.symbols("a b")
    assert proofs.is_root(a / x + b * x ** (k - 1), x, (-a / b) ** (1 / k))
    assert not proofs.is_root(a / x + b * x ** (k - 1), x, (-b / a) ** (1 / k))
    assert not proofs.is_root(a / x + b * x ** (k - 1), x, (-a / b) ** (2 / k))
    assert not proofs.is_root(a + b * sympy.exp(x), x, sympy.log(a / b))
    assert not proofs.is_root(a / x + b, x, a / b)


def test_a_high_power_of_a_sum_is_not_multiplied_out():
    a = ref(A, const(0))
    with pytest.raises(Unsolved, match="too large"):
        stationary_points(a, [power(add(a, 1), 5000), a], [ONE, ONE], positive=True)
