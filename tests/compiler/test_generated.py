"""The text of a generated fitter: the same on every run, reviewed as a snapshot, and never made of a user's text."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import emdsl
from emdsl.compiler import compile_source

SNAPSHOTS = Path(__file__).parent / "snapshots"
MODELS = sorted(SNAPSHOTS.glob("*.em"))


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.stem)
def test_snapshot(model):
    text = compile_source(model.read_text(encoding="utf-8"), model.name)
    own = text[text.index("def centres") : text.index("# The same algorithm in its general form")].rstrip() + "\n"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        model.with_suffix(".txt").write_text(own, encoding="utf-8")
    assert own == model.with_suffix(".txt").read_text(encoding="utf-8")


def test_same_bytes_whatever_the_hash_seed_or_what_was_compiled_before():
    script = (
        "import hashlib, pathlib, sys; from emdsl.compiler import compile_source\n"
        "texts = {p: compile_source(pathlib.Path(p).read_text('utf-8'), 'm') for p in sys.argv[1:]}\n"
        "print([hashlib.sha1(texts[p].encode()).hexdigest() for p in sorted(texts)])"
    )
    outputs = {
        subprocess.check_output([sys.executable, "-c", script, *order], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed, order in (("1", MODELS), ("2", MODELS[::-1]))
    }
    assert len(outputs) == 1


def test_names_that_python_or_the_runtime_use_stay_the_users():
    model = emdsl.loads(
        "dim np\ninput Values[np], contract[np] : real\nparam lambda, lambda_, class, p, µ, μ : real\n"
        "param step : positive\nfor g in np:\n"
        "    observed d[g] ~ Normal(lambda + lambda_ * Values[g] + class * contract[g] + p * µ * μ, step)\n"
    )
    rng = np.random.default_rng(0)
    data = {name: rng.normal(size=9) for name in ("Values", "contract", "d")}
    init = {"lambda": 1, "lambda_": 2, "class": 3, "p": 4, "µ": 0.5, "μ": 0.25, "step": 2}
    expected = stats.norm.logpdf(data["d"], 1.5 + 2 * data["Values"] + 3 * data["contract"], 2).sum()
    assert model.fit(data, init=init, max_iter=0).loglik == pytest.approx(expected)


def test_labels_and_comments_stay_text(tmp_path):
    marker = tmp_path / "ran"
    label = f"{{0}}'); open('{marker}', 'w'); ('"
    model = emdsl.loads(
        f'# """ \x0c open("{marker}", "w") \\\ndim N, Kind\ninput kind[N] : Kind\nparam a, b : real\n'
        f'for i in N:\n    observed y[i] ~ Normal(a + b * (kind[i] == "{label}"), 1)\n'
    )
    fit = model.fit({"kind": [label, "other", label], "y": [3.0, 1.0, 5.0]})
    assert (fit.params["a"], fit.params["b"]) == pytest.approx((1, 3))
    assert not marker.exists()


@pytest.mark.parametrize("mean", ["a + b * x[i] + u[group[i]]", "u[group[i]] + b * x[i]"])
def test_a_predictor_far_from_zero(mean):
    prior = "a" if mean.startswith("u") else "0"
    model = emdsl.loads(
        "dim N, G\ninput x[N] : real\ninput group[N] : G\nparam a, b : real\nparam s : positive\n"
        f"for g in G:\n    latent u[g] ~ Normal({prior}, 1)\nfor i in N:\n    observed y[i] ~ Normal({mean}, s)\n"
    )
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=200), rng.integers(20, size=200)
    data = {"group": group, "y": 2 * x + rng.normal(size=20)[group] + rng.normal(size=200)}
    near, far = model.fit(data | {"x": x}), model.fit(data | {"x": x + 1e9})
    assert far.loglik == pytest.approx(near.loglik, abs=1e-4)
    assert far.params["a"] + 1e9 * far.params["b"] == pytest.approx(near.params["a"], abs=1e-3)
    assert far.stderr()["b"] == pytest.approx(near.stderr()["b"], rel=1e-4)
    assert far.stderr()["a"] == pytest.approx(1e9 * near.stderr()["b"], rel=1e-4)


def test_a_far_predictor_that_no_intercept_absorbs_is_refused():
    model = emdsl.loads(
        "dim N\ninput x[N] : real\nparam a, b : real\nprior a ~ Normal(0, 1e12)\nfor i in N:\n"
        "    observed y[i] ~ Normal(a + b * x[i], 1)\n"
    )
    x = np.random.default_rng(0).normal(size=100)
    with pytest.raises(ValueError, match="column x varies too little.*Subtract"):
        model.fit({"x": x + 1e9, "y": 2 * x})


@pytest.mark.parametrize(("centre", "fixed"), [("beta", ""), ("0", " + beta[0] + beta[1] * x[i]")])
def test_a_random_slope_on_calendar_years(centre, fixed):
    model = emdsl.loads(
        "dim N, G\ndim R = 2\ninput x[N] : real\ninput group[N] : G\nparam beta[R] : real\nparam s : positive\n"
        f"param cov[R, R] : covariance\nfor g in G:\n    latent u[g] ~ MvNormal({centre}, cov)\nfor i in N:\n"
        f"    observed y[i] ~ Normal(u[group[i], 0] + u[group[i], 1] * x[i]{fixed}, s)\n"
    )
    rng, (group, x) = np.random.default_rng(0), np.divmod(np.arange(300), 10)
    data = {"group": group, "y": rng.normal(rng.normal(5, 2, 30)[group] + rng.normal(1, 0.5, 30)[group] * x)}
    near, far = model.fit(data | {"x": x}), model.fit(data | {"x": x + 2000})
    assert far.converged and far.loglik == pytest.approx(near.loglik, abs=1e-5)
    assert far.score(data | {"x": x + 2000}) == pytest.approx(near.loglik, abs=1e-4)
    assert far.stderr()["beta"][1] == pytest.approx(near.stderr()["beta"][1], rel=1e-3)
    with pytest.raises(ValueError, match="column x varies too little"):
        model.fit(data | {"x": x + 1e9})
