"""A fitter can be checked against its derivation: one meaning for each name, and the same statistics."""

import ast
import re
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from scipy import stats

import emdsl
from emdsl.algebra.build import mul, ref, square, sub, total
from emdsl.algebra.expr import Index, Symbol
from emdsl.codegen.module import module_text
from emdsl.codegen.text.naming import short_name
from emdsl.compiler import derive_source
from emdsl.writeup.render import render

ROOT = Path(__file__).parents[2]
MODELS = [*sorted(ROOT.glob("examples/*/*.em")), *[ROOT / f"tests/report/models/{n}.em" for n in ("folded", "nested")]]
each_model = pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}-{path.stem}")
ROW = Index("N")
NEUTRAL = re.compile(r"(data|coef|term|sum)_\d+")


@cache
def written(path):
    derivation = derive_source(path.read_text(encoding="utf-8"), path.name)
    with patch("emdsl.codegen.text.glossary.MOST_NODES_REPEATED", 10**6):  # so that each formula is given in full
        return module_text(derivation), render(derivation, "text")


def squeezed(text):
    return re.sub(r"[\s#]", "", text)


def bindings(python):
    """For each variable that a function binds: the function, the name, its value, and the formula above it."""
    lines = python.splitlines()
    for function in (node for node in ast.parse(python).body if isinstance(node, ast.FunctionDef)):
        inner = [node for node in ast.walk(function) if isinstance(node, ast.FunctionDef) and node is not function]
        scopes = {statement: f"{function.name} {node.lineno}" for node in inner for statement in ast.walk(node)}
        for statement in (node for node in ast.walk(function) if isinstance(node, ast.Assign)):
            first = statement.lineno - 1
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            comments = "\n".join(line.strip()[2:] for line in lines[first : statement.lineno - 1])
            formulas = [each for each in re.split(r"\n(?! )", comments) if "=" in each]
            for target in ast.walk(statement.targets[0]):
                if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store) and target.id != "_":
                    own = [each for each in formulas if re.match(rf"{target.id}\b", each)]
                    yield scopes.get(statement, function.name), target.id, statement.value, own[-1] if own else None


@each_model
def test_a_function_binds_a_name_once_and_a_neutral_name_has_a_formula(path):
    found = list(bindings(written(path)[0]))
    pairs = [(function, name) for function, name, _, _ in found]
    assert len(pairs) == len(set(pairs))
    own = [each for each in found if not each[0].startswith("draw_sample")]
    assert not [name for _, name, _, formula in own if NEUTRAL.fullmatch(name) and not formula]


@each_model
def test_a_name_has_one_value_throughout(path):
    """Two formulas for one name would be two meanings. The E-step's quantities are defined by their part in it."""
    formulas = defaultdict(set)
    for _, name, _, formula in bindings(written(path)[0]):
        if formula and (NEUTRAL.fullmatch(name) or re.fullmatch(r"S\d+|sum_\w+", name)):
            formulas[name].add("".join(sorted(squeezed(formula).replace("′", ""))))  # factors may come in any order
    assert formulas and not {name for name, found in formulas.items() if len(found) > 1}


@each_model
def test_the_statistics_of_the_derivation_are_in_the_code(path):
    python, derivation = written(path)
    fast = python[: python.index("def general_centres")]
    in_code = set(re.findall(r"# ([STW]\d+)\b[^=\n←]*\s*#?\s*= ", fast))
    defined = set(re.findall(r"^    ([STW]\d+)\b[^=\n]*\s*= ", derivation.partition("The statistics")[2], re.MULTILINE))
    assert defined <= in_code
    variables = {name for _, name, _, _ in bindings(fast)}
    for update in re.findall(r"# [^\n]*←(?:[^\n]*\n\s*#)*[^\n]*", fast):
        assert set(re.findall(r"\b[STW]\d+\b", update)) & defined <= variables, update


def test_variables_hold_what_their_names_and_formulas_say():
    model = emdsl.load(ROOT / "examples/faithful/model.em")
    y = np.random.default_rng(0).normal(70, 10, 50)
    start = {"w": np.array([0.4, 0.6]), "mu": np.array([60.0, 80.0]), "sd": np.array([5.0, 8.0])}
    seen = {}

    def watch(frame, event, _):
        if event == "return" and frame.f_code.co_filename == model.__file__:
            seen.update(
                {
                    name: np.copy(v)
                    for name, v in frame.f_locals.items()
                    if isinstance(v, np.ndarray) and name not in seen
                }
            )

    sys.setprofile(watch)
    try:
        model.fit({"waiting": y}, init=start, max_iter=1, tol=0, accelerate=False, threads=1)
    finally:
        sys.setprofile(None)
    joint = start["w"] * stats.norm.pdf(y[:, None], start["mu"], start["sd"])
    r = joint / joint.sum(1, keepdims=True)
    assert seen["sd_squared"] == pytest.approx(start["sd"] ** 2)
    assert seen["S1"] == pytest.approx(y @ r) and seen["S2"] == pytest.approx(r.sum(0))
    assert seen["S3"] == pytest.approx((r * (y[:, None] - y @ r / r.sum(0)) ** 2).sum(0))


def test_a_users_name_keeps_its_meaning():
    model = emdsl.loads(
        "dim N\ninput log_s[N], coef_1[N], S1[N] : real\nparam b : real\nparam s : positive\nfor i in N:\n"
        "    observed y[i] ~ Normal(b * log_s[i] + coef_1[i] + S1[i], s)\n"
    )
    for _, name, value, _ in bindings(model.python(slim=True)):
        assert name not in ("log_s", "coef_1", "S1") or f"data['{name}']" in ast.unparse(value)


def test_no_name_can_be_read_as_another_formula():
    u, x = (ref(Symbol(name, "data", ("N",)), ROW) for name in ("E_u", "x"))
    whole = ref(Symbol("sum_x", "statistic"))
    assert short_name(total([ROW], square(x)), rows=["N"]) == "sum_x_squared"
    for ambiguous in (square(whole), square(u), total([ROW], mul(x, sub(u, x))), mul(whole, x), mul(2, x)):
        assert short_name(ambiguous, rows=["N"]) == ""
