import ast
import builtins
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from emdsl.codegen.linking import LIBRARIES, PUBLIC_NAME, runtime_names
from emdsl.version import runtime_sources

GENERATED_NAMES = """centres prepare coefficients e_step statistics m_step score marginals variances unit_loglik
expected_loglik log_prior derived fit load select simulate main SPEC p d g c s post step infer"""


def test_names_that_generated_code_may_import_are_unique():
    texts = [text for module, text in runtime_sources().items() if module.startswith(LIBRARIES)]
    counts = Counter(name for text in texts for name in set(PUBLIC_NAME.findall(text)))
    assert [name for name, count in counts.items() if count > 1] == []
    assert runtime_names().keys() & {*GENERATED_NAMES.split(), *dir(builtins)} == set()


def test_the_runtime_can_be_embedded():
    allowed = {"numpy", "scipy", "threadpoolctl", *sys.stdlib_module_names}
    for module, text in runtime_sources().items():
        assert "'''" not in text, module
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                assert {alias.name.partition(".")[0] for alias in node.names} <= allowed, module
            elif isinstance(node, ast.ImportFrom):
                assert node.module.startswith("emdsl.runtime") or node.module.partition(".")[0] in allowed, module


def test_a_fitter_holds_only_the_modules_that_it_needs(run):
    run("compile mixture.em -o mixture.py")
    text = Path("mixture.py").read_text(encoding="utf-8")
    assert text.index("def e_step") < text.index("def draw_sample") < text.index("RUNTIME = {}")
    assert runtime_sources()["emdsl.runtime.api.fitter"] in text
    assert "def finite_chain" not in text and "def normal_chain" not in text


def test_a_slim_fitter_runs_only_on_its_own_runtime(run, heights, mixture_fit):
    run("compile mixture.em --slim -o slim.py")
    text = Path("slim.py").read_text(encoding="utf-8")
    assert "RUNTIME" not in text
    fitter = {"__name__": "slim"}
    exec(text, fitter)
    assert fitter["fit"](heights).loglik == pytest.approx(mixture_fit.loglik)
    with pytest.raises(ImportError, match="compile it again"):
        exec(text.replace('require_runtime("', 'require_runtime("1'), {"__name__": "slim"})


def test_a_fitter_runs_and_pickles_where_emdsl_cannot_be_imported(run, heights, mixture_fit):
    run("compile mixture.em -o mixture.py")
    script = """
import json, pickle, sys
sys.modules.update(dict.fromkeys(["emdsl", "sympy", "lark", "duckdb", "narwhals", "threadpoolctl", "pandas"]))
import mixture
data = json.load(sys.stdin)
open("plain.csv", "w").write("\\n".join(map(str, ["y", *data["y"]])))
assert mixture.fit("plain.csv").loglik == mixture.fit(data).loglik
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
