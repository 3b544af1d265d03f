"""What is printed has the value of what was derived: the text is read back and evaluated."""

import math
import random
import re
from fractions import Fraction

import pytest
from scipy import integrate, stats

from emdsl.algebra import build
from emdsl.algebra.expr import Symbol
from emdsl.derive.derivation import derive
from emdsl.language.checker import check_source
from emdsl.notation.arrays import Arrays
from emdsl.notation.expressions import Notation
from emdsl.notation.names import Names
from emdsl.notation.text import text, text_lines
from emdsl.writeup.render import render

SOURCE = """dim N
input low[N], high[N] : real
param a, b : real
param s : positive
for i in N:
    latent   u[i] ~ Normal(a + b, s)
    observed u[i] between low[i] and high[i]
"""
VALUES = {"a": 0.7, "b": -1.3, "s": 2.1, "y": 0.4}
ROLES = {"a": "new", "b": "old", "s": "new", "y": "data"}
FUNCTIONS = {"log": math.log, "exp": math.exp, "sqrt": math.sqrt, "φ": stats.norm.pdf, "Φ": stats.norm.cdf}


def value_of(formula, values):
    """Read a formula as Python would, once products and powers are spelled out."""
    formula = re.sub(
        "[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+", lambda m: f"**({m[0].translate(str.maketrans('⁻⁰¹²³⁴⁵⁶⁷⁸⁹', '-0123456789'))})", formula
    )
    formula = re.sub(r"(log |√)([\w.]+)", r"\1(\2)", formula).replace("log (", "log(").replace("√", "sqrt")
    formula = re.sub(r"(?<=[\w)]) (?=[\w(])", "*", formula.replace("−", "-").replace("^", "**"))
    return eval(formula, {**FUNCTIONS, "π": math.pi, **values})


@pytest.fixture(scope="module")
def derivation():
    return derive(check_source(SOURCE, "interval.em"))


@pytest.fixture(scope="module")
def notation(derivation):
    return Notation(Arrays(Names(derivation.model), derivation.complete))


def symbol(name):
    return build.ref(Symbol(name, ROLES[name], sign="nonnegative" if name == "s" else "any"))


def random_expression(rng, depth):
    """An expression, and its value worked out apart from it."""
    if depth == 0:
        name, number = rng.choice("absy"), Fraction(rng.choice([-27, -3, -1, 1, 2]), rng.choice([1, 2, 3, 20]))
        return (symbol(name), VALUES[name]) if rng.random() < 0.7 else (build.const(number), float(number))
    (p, x), (q, y) = (random_expression(rng, rng.randrange(max(depth - 2, 0), depth)) for _ in range(2))
    positive, size = build.add(build.square(p), symbol("s")), x * x + VALUES["s"]
    choices = [
        (build.add(p, q), x + y),
        (build.sub(p, q), x - y),
        (build.neg(build.add(p, q)), -x - y),
        (build.mul(p, q), x * y),
        (build.square(build.sub(p, q)), (x - y) ** 2),
        (build.mul(q, build.sqrt(positive), build.sqrt(2)), y * math.sqrt(2 * size)),
        (build.mul(q, build.log(positive)), y * math.log(size)),
    ]
    return rng.choice(choices + ([(build.div(p, q), x / y)] * 2 if abs(y) > 1e-3 else []))


def test_printed_expressions_keep_their_value(notation):
    rng = random.Random(0)
    for _ in range(400):
        expr, expected = random_expression(rng, 4)
        formula = notation(expr)
        assert value_of(text(formula), VALUES) == pytest.approx(expected, rel=1e-7, abs=1e-7), text(formula)


def test_wrapped_expressions_keep_their_value(notation):
    rng = random.Random(1)
    for _ in range(200):
        expr, expected = random_expression(rng, 4)
        lines = text_lines(notation(expr), 30)
        assert value_of(" ".join(map(str.strip, lines)), VALUES) == pytest.approx(expected, rel=1e-7, abs=1e-7), lines


def test_signs_and_fractions_read_naturally(notation):
    a, s, y = map(symbol, "asy")
    assert text(notation(build.neg(build.sub(a, y)))) == "y − a"
    assert (
        text(notation(build.mul(Fraction(-1, 2), build.square(build.div(build.sub(y, a), s))))) == "−(y − a)² / (2 s²)"
    )
    assert text(notation(build.mul(build.sqrt(2), build.sqrt(build.div(s, 2))))) == "√s"


def test_the_printed_moments_of_a_truncated_normal_are_right(derivation):
    report = re.sub(r"\n {8}", " ", render(derivation, "text")).replace("[i]", "")
    report = report.replace("E[u]", "mean").replace("Var[u]", "variance").replace("log V", "volume")
    values = {**VALUES, "low": -0.2, "high": 1.9}
    for name in ["c", "Λ", "L", "U", "α", "β", "mean", "variance", "volume"]:
        values[name] = value_of(re.search(rf"^    {name} = (.*?)(   \(.*)?$", report, re.M)[1], values)
    normal = stats.norm(VALUES["a"] + VALUES["b"], VALUES["s"])
    mass, first, second = (integrate.quad(lambda x, n=n: x**n * normal.pdf(x), -0.2, 1.9)[0] for n in range(3))
    assert values["mean"] == pytest.approx(first / mass)
    assert values["variance"] == pytest.approx(second / mass - (first / mass) ** 2)
    loglik = re.search(r"log p\(bounds \| θ\) += ∑_i (.*)", report)[1]
    assert value_of(loglik, values) == pytest.approx(math.log(mass))
