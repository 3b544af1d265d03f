"""Derivatives and polynomial degrees in index notation."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction

from emdsl.algebra.build import (
    ONE,
    PI,
    ZERO,
    add,
    apply,
    delta,
    div,
    exp,
    log,
    mul,
    neg,
    opened,
    power,
    sqrt,
    square,
    sub,
    total,
    whole_number,
)
from emdsl.algebra.calls import map_call, operand_at, sibling
from emdsl.algebra.exponentials import EXPONENTIALS, exponential_partial
from emdsl.algebra.expr import (
    Add,
    Apply,
    Call,
    Const,
    Expr,
    Index,
    Mul,
    Output,
    Pow,
    Ref,
    Sum,
    Symbol,
    factors_of,
    is_apply,
    terms_of,
)
from emdsl.algebra.signs import CONDITIONS, is_nonnegative


def _log_normal_density(x: Expr) -> Expr:
    return sub(mul(Fraction(-1, 2), square(x)), log(sqrt(mul(2, PI))))


def _interval_slope(end: Expr, whole: Expr) -> Expr:
    return exp(sub(_log_normal_density(end), whole))


def _digamma_gap(a: Expr, b: Expr) -> Expr:
    return sub(apply("polygamma", 0, add(a, 1)), apply("polygamma", 0, add(b, 1)))


# For each function, its partial derivatives, from the node itself and its operands.
PARTIALS: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "exp": lambda f, x: (f,),
    "log": lambda f, x: (power(x, -1),),
    "sin": lambda f, x: (apply("cos", x),),
    "cos": lambda f, x: (neg(apply("sin", x)),),
    "abs": lambda f, x: (apply("sign", x),),
    # Not the true 0: with this curvature a Newton step maximises the quadratic that touches -|x| from below.
    "sign": lambda f, x: (apply("kink_curvature", x),),
    "sigmoid": lambda f, x: (sub(f, square(f)),),
    "softplus": lambda f, x: (apply("sigmoid", x),),
    "normal_cdf": lambda f, x: (exp(_log_normal_density(x)),),
    "log_normal_cdf": lambda f, x: (_interval_slope(x, f),),
    "log_normal_interval": lambda f, a, b: (neg(_interval_slope(a, f)), _interval_slope(b, f)),
    "log1mexp": lambda f, x: (exp(sub(neg(x), f)),),
    "lgamma": lambda f, x: (apply("polygamma", 0, x),),
    "log_choose": lambda f, n, k: (_digamma_gap(n, sub(n, k)), _digamma_gap(sub(n, k), k)),
    "log_rising": lambda f, a, d: (
        sub(apply("polygamma", 0, add(a, d)), apply("polygamma", 0, a)),
        apply("polygamma", 0, add(a, d)),
    ),
    "polygamma": lambda f, n, x: (ZERO, apply("polygamma", add(n, 1), x)),
    "log_i0": lambda f, x: (apply("bessel_ratio", x),),
    "bessel_ratio": lambda f, x: (sub(sub(1, div(f, x)), square(f)),),
    "min": lambda f, a, b: (apply("le", a, b), apply("lt", b, a)),
    "max": lambda f, a, b: (apply("le", b, a), apply("lt", a, b)),
    "mod": lambda f, a, b: (ONE, neg(apply("floor", div(a, b)))),
    "whole": lambda f, x: (ONE,),
}
STEPS = (*CONDITIONS, "floor", "round")


def summed_exponents(expr: Expr) -> tuple[Expr, ...]:
    """The a and b of log(e^a + e^b); nothing for any other expression."""
    terms = terms_of(expr.args[0]) if is_apply(expr, "log") else ()
    return tuple(term.args[0] for term in terms) if [is_apply(term, "exp") for term in terms] == [True] * 2 else ()


def derivative(expr: Expr, symbol: Symbol, at: Sequence[Index]) -> Expr:
    """The derivative by the element of `symbol` whose last subscripts are `at`.

    Subscripts before those are taken to match: each term of a model touches one unit of a latent.
    """
    done: dict[Expr, Expr] = {}
    calls: dict[object, tuple[Call, list[int | Index]]] = {}

    def visit(node: Expr) -> Expr:
        if symbol not in node.sources:
            return ZERO
        if node not in done:
            done[node] = differentiate(node)
        return done[node]

    def differentiate(node: Expr) -> Expr:
        if isinstance(node, Add):
            return add(*map(visit, node.args))
        if isinstance(node, Mul):
            slopes = [(place, visit(factor)) for place, factor in enumerate(node.args)]
            return add(*[mul(slope, *node.args[:place], *node.args[place + 1 :]) for place, slope in slopes])
        if isinstance(node, Pow):
            base, exponent = node.args
            # By the logarithm of the factors that vary: the power rule gives 0 times infinity where another one is 0.
            varying = mul(*[factor for factor in factors_of(base) if symbol in factor.sources])
            if not isinstance(exponent, Const) and symbol not in exponent.sources and is_nonnegative(varying):
                return mul(node, exponent, visit(log(varying)))
            if symbol not in exponent.sources:
                return mul(exponent, power(base, sub(exponent, 1)), visit(base))
            return mul(node, visit(mul(exponent, log(base))))
        if isinstance(node, Sum):
            bound, body = opened(node) if set(node.bound) & set(at) else (node.bound, node.args[0])
            return total(bound, visit(body))
        if isinstance(node, Apply):
            if node.name in ("where", "select"):
                return apply(node.name, node.args[0], *map(visit, node.args[1:]))
            if node.name in STEPS or all(visit(arg) == ZERO for arg in node.args):
                return ZERO
            if exponents := summed_exponents(node):  # as shares, since the exponentials may overflow
                return add(*[mul(apply("sigmoid", sub(a, b)), visit(a)) for a, b in (exponents, exponents[::-1])])
            return add(*map(mul, PARTIALS[node.name](node, *node.args), map(visit, node.args)))
        assert isinstance(node, Ref)
        if node.array == symbol:
            return mul(*map(delta, node.args[len(node.args) - len(at) :], at))
        if isinstance(node.array, Symbol) or symbol not in node.array.sources:
            return ZERO
        if node.array.call.integrand:  # an integral does not depend on where its nodes lie
            return ZERO
        if not node.array.call.function:
            return map_call(node, visit, tuple(at), calls, f"{node.array.name}_slope")
        core = [Index(index.dim) for index in node.array.call.operands[0].core]
        return total(core, mul(_call_partial(node, node.array, core), visit(operand_at(node, 0, core))))

    return visit(expr)


def _call_partial(node: Ref, output: Output, core: list[Index]) -> Expr:
    """The derivative of a matrix function by the element of its operand at `core`."""
    if output.call.function == "log_sum_exp":
        return exp(sub(operand_at(node, 0, core), node))
    if output.call.function == "log_softmax":
        return sub(delta(node.args[0], core[0]), exp(Ref(output, (core[0], *node.args[1:]))))
    row, column = core
    if output.call.function in EXPONENTIALS:
        return exponential_partial(node, row, column)
    if output.call.function in ("expm_gradient", "expected_paths"):
        return ZERO
    if not output.core:
        return sibling(node, "inverse", (column, row))
    batch = node.args[2:]
    return neg(mul(Ref(output, (node.args[0], row, *batch)), Ref(output, (column, node.args[1], *batch))))


def degree(expr: Expr, symbols: Collection[Symbol]) -> float:
    """The joint degree of a polynomial in `symbols`; infinite for anything else."""
    done: dict[int, float] = {}

    def visit(node: Expr) -> float:
        if node.sources.isdisjoint(symbols):
            return 0
        if node.form not in done:
            done[node.form] = measure(node)
        return done[node.form]

    def measure(node: Expr) -> float:
        if isinstance(node, Add | Sum):
            return max(map(visit, node.args))
        if isinstance(node, Mul):
            return sum(map(visit, node.args))
        if isinstance(node, Pow):
            whole = whole_number(node.args[1])
            return whole * visit(node.args[0]) if whole is not None and whole > 0 else math.inf
        if isinstance(node, Apply) and node.name in ("where", "select") and not visit(node.args[0]):
            return max(map(visit, node.args[1:]))
        if isinstance(node, Ref) and not any(map(visit, node.args)):
            if isinstance(node.array, Symbol):
                return 1
            if not node.array.call.function:
                return visit(node.array.call.operands[0].body)
        return math.inf

    return visit(expr)
