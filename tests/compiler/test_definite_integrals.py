"""Closed integrals and series, against SciPy's quadrature and plain sums."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import sympy
from scipy.integrate import quad

from emdsl.algebra.build import (
    INFINITY,
    MINUS_INFINITY,
    ONE,
    ZERO,
    add,
    apply,
    div,
    exp,
    log,
    mul,
    neg,
    power,
    ref,
    square,
    sub,
)
from emdsl.algebra.expr import Symbol
from emdsl.algebra.integrals import DIVERGENT, definite_integral, infinite_sum
from emdsl.algebra.sympy_bridge import Bridge

x, m = ref(Symbol("x", "latent")), ref(Symbol("m", "old"))
a, b = (ref(Symbol(name, "old", sign="nonnegative")) for name in "ab")
p = ref(Symbol("p", "old", sign="unit"))
POINT = {m: -0.7, a: 2.3, b: 1.6, p: 0.35}
LINE, HALF_LINE, UNIT = (MINUS_INFINITY, INFINITY), (ZERO, INFINITY), (ZERO, ONE)

KERNELS = {
    "gamma": (sub(mul(sub(a, 1), log(x)), mul(b, x)), HALF_LINE),
    "inverse gamma": (sub(mul(sub(-1, a), log(x)), div(b, x)), HALF_LINE),
    "beta": (add(mul(sub(a, 1), log(x)), mul(sub(b, 1), log(sub(1, x)))), UNIT),
    "normal": (neg(div(square(sub(x, m)), square(b))), LINE),
    "natural normal": (sub(mul(m, x), mul(b, square(x))), LINE),
    "laplace": (neg(div(apply("abs", sub(x, m)), b)), LINE),
    "cauchy": (neg(log(add(1, square(div(sub(x, m), b))))), LINE),
    "rayleigh": (sub(log(x), div(square(x), b)), HALF_LINE),
    "lomax": (mul(sub(-1, a), log(add(1, div(x, b)))), HALF_LINE),
    "pareto": (mul(sub(-1, a), log(x)), (b, INFINITY)),
    "weibull": (sub(mul(sub(a, 1), log(x)), power(div(x, b), a)), HALF_LINE),
    "quartic": (neg(mul(b, power(x, 4))), LINE),
}
TERMS = {
    "poisson": sub(mul(x, log(a)), apply("lgamma", add(x, 1))),
    "geometric": mul(x, log(p)),
    "exponential": neg(mul(a, x)),
    "negative binomial": add(apply("lgamma", add(x, a)), neg(apply("lgamma", add(x, 1))), mul(x, log(p))),
}


def function_of_x(expr):
    bridge = Bridge()
    formula = bridge.to_sympy(expr, x).subs({bridge.symbol(node): value for node, value in POINT.items()})
    return sympy.lambdify(bridge.symbol(x), formula, "math")


@pytest.mark.parametrize("name", KERNELS)
def test_an_integral_matches_quadrature(name):
    kernel, ends = KERNELS[name]
    truth = quad(function_of_x(exp(kernel)), *[function_of_x(end)(0) for end in ends])[0]
    assert function_of_x(definite_integral(exp(kernel), x, *ends))(0) == pytest.approx(truth, rel=1e-7)


@pytest.mark.parametrize("name", TERMS)
def test_a_series_matches_its_partial_sum(name):
    truth = sum(math.exp(function_of_x(TERMS[name])(count)) for count in range(40))
    assert function_of_x(infinite_sum(exp(TERMS[name]), x))(0) == pytest.approx(truth)


def test_divergence_is_marked():
    assert definite_integral(exp(mul(a, x)), x, *HALF_LINE) is DIVERGENT
    assert definite_integral(exp(neg(mul(a, x))), x, *LINE) is DIVERGENT
    assert definite_integral(div(exp(neg(x)), x), x, *HALF_LINE) is DIVERGENT
    assert definite_integral(div(1, add(1, x)), x, *HALF_LINE) is DIVERGENT
    assert definite_integral(ONE, x, *LINE) is DIVERGENT
    assert infinite_sum(exp(mul(a, x)), x) is DIVERGENT


def test_what_is_hard_or_conditional_has_no_formula():
    assert definite_integral(exp(sub(apply("sin", square(x)), exp(x))), x, *HALF_LINE) is None
    assert definite_integral(exp(mul(m, x)), x, *HALF_LINE) is None
    assert definite_integral(apply("floor", x), x, *UNIT) is None
    assert infinite_sum(power(a, x), x) is None
    assert infinite_sum(exp(neg(mul(a, apply("lgamma", add(x, 1))))), x) is None


def test_it_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(definite_integral, exp(neg(mul(3, a, x))), x, *HALF_LINE).result() == div(1, mul(3, a))
