import ast
import builtins
import json
import subprocess
import sys
from collections import Counter, defaultdict

import pytest

from emdsl.codegen.bundle import RUNTIME, bundle, runtime_modules, runtime_names

GENERATED_NAMES = """centres prepare coefficients e_step statistics m_step score marginals variances unit_loglik
expected_loglik log_prior derived fit load select simulate main SPEC p d g c s post step infer"""


def test_top_level_names_are_unique_across_the_runtime():
    homes = defaultdict(set)
    for module in runtime_modules():
        for definition in module.definitions:
            for name in definition.names:
                homes[name].add(module.name)
        for each in module.imports:
            homes[each.name].add(f"import {each.module} {each.item}")
    assert {name: places for name, places in homes.items() if len(places) > 1} == {}


def test_the_scan_of_the_runtime_agrees_with_pythons_parser():
    for module in runtime_modules():
        body = ast.parse((RUNTIME / f"{module.name}.py").read_text(encoding="utf-8")).body[1:]
        statements = [node for node in body if not isinstance(node, ast.Import | ast.ImportFrom)]
        for definition, node in zip(module.definitions, statements, strict=True):
            assert [ast.dump(each) for each in ast.parse(definition.text).body] == [ast.dump(node)]
            assert {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} <= definition.needs
            assert not hasattr(node, "name") or definition.names == (node.name,)


def test_text_and_comments_reach_nothing():
    body = """A = "\\"Dim", 'it\\'s # Form', f"Spec {LOG_ZERO:>{9}}", dict(Latent=1)  # "Column\nB = Givens"""
    text = bundle('"""A note."""', body, "")
    assert [node.name for node in ast.parse(text).body if isinstance(node, ast.ClassDef)] == ["Frame", "Givens"]
    assert "LOG_ZERO = " in text


def test_the_runtime_leaves_generated_and_built_in_names_alone():
    assert runtime_names() & {*GENERATED_NAMES.split(), *dir(builtins)} == set()


def test_runtime_modules_import_each_other_only_in_the_form_that_is_pasted():
    for path in RUNTIME.glob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("emdsl.runtime"):
                assert node in tree.body and not any(alias.asname for alias in node.names), f"{path}:{node.lineno}"
    origins = {(each.module or each.item).split()[0].split(".")[0] for m in runtime_modules() for each in m.imports}
    assert origins - sys.stdlib_module_names == {"numpy"}


def test_only_what_is_reached_is_pasted_after_the_body():
    text = bundle('"""A note."""', "def floor_of():\n    return LOG_ZERO, Givens", "FOUND = floor_of()")
    defined = Counter(node.name for node in ast.parse(text).body if isinstance(node, ast.ClassDef | ast.FunctionDef))
    assert defined == {"floor_of": 1, "Givens": 1, "Frame": 1}
    assert text.index("def floor_of") < text.index("class Givens") < text.index("FOUND =")
    assert "# of every dimension but the rows" in text
    namespace = {"__name__": "not_in_sys_modules"}
    exec(text, namespace)
    assert namespace["FOUND"][0] == -1e100 and namespace["__doc__"] == "A note."
    assert "not_in_sys_modules" not in sys.modules


def test_a_fitter_runs_and_pickles_where_emdsl_cannot_be_imported(run, heights, mixture_fit):
    run("compile mixture.em -o mixture.py")
    script = """
import json, pickle, sys
sys.modules.update(dict.fromkeys(["emdsl", "sympy", "lark", "duckdb", "narwhals", "threadpoolctl", "pandas"]))
import mixture
data = json.load(sys.stdin)
fit = pickle.loads(pickle.dumps(mixture.fit(data)))
fit.stderr(data), fit.summary(), fit.posterior(data), fit.simulate(N=3), fit.save("fit.json")
print(mixture.load("fit.json").score(data))
try:
    fit.report("report.html", data)
except ImportError as fault:
    print(fault)
"""
    data = json.dumps({"y": heights["y"].tolist()})
    done = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loglik, message = done.stdout.splitlines()
    assert float(loglik) == pytest.approx(mixture_fit.loglik, abs=1e-3)
    assert "needs emdsl" in message
