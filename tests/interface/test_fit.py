import json
import pickle
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

MIXTURE = {"w": [0.4, 0.6], "mu": [0.5, 4.0], "sd": [1.2, 2.0]}
RATERS = {"w": [0.3, 0.7], "says": [[0.8, 0.2], [0.1, 0.9]]}
RATINGS = {"slide": ["b", "a", "b", "c", "a"], "rating": ["no", "yes", "no", "yes", "no"]}
CHAIN = {"start": [0.5, 0.5], "move": [[0.8, 0.2], [0.3, 0.7]], "rate": [1.0, 4.0]}


def log_joint(params, y):
    return np.log(params["w"]) + stats.norm.logpdf(y[:, None], params["mu"], params["sd"])


def test_posterior_score_and_q_follow_bayes_rule(model, heights):
    fit = model("mixture").fit(heights, init=MIXTURE, max_iter=0)
    joint = np.exp(log_joint(MIXTURE, heights["y"]))
    chances = joint / joint.sum(1, keepdims=True)
    assert_allclose(fit.posterior(heights)["z"], chances, atol=1e-12)
    assert_array_equal(fit.decode(heights)["z"], chances.argmax(1))
    assert_allclose(fit.score(heights, each=True), np.log(joint.sum(1)))
    assert_allclose([fit.score(heights), fit.lower_bound(MIXTURE, heights)], fit.loglik)
    assert_allclose([fit.aic, fit.bic], -2 * fit.loglik + 5 * np.array([2, np.log(200)]))

    other = {"w": [0.2, 0.8], "mu": [0.0, 5.0], "sd": [1.0, 1.0]}
    q = (chances * log_joint(other, heights["y"])).sum()
    assert_allclose(fit.q(other, heights), q)
    assert_allclose(fit.lower_bound(other, heights), q - (chances * np.log(chances)).sum())

    weights = np.arange(200) % 3
    assert_allclose(fit.score(heights, each=True, weights=weights), weights * np.log(joint.sum(1)))
    assert_allclose(fit.posterior(heights, weights=weights)["z"], chances, atol=1e-12)


def test_group_latents_come_in_the_order_of_their_labels(model):
    fit = model("raters").fit(RATINGS, init=RATERS, max_iter=0)
    says = np.array(RATERS["says"])
    joint = RATERS["w"] * np.array([says[:, 0] * says[:, 1], says[:, 0] ** 2, says[:, 1]])
    assert fit.evaluate(RATINGS).labels["Slide"] == ["a", "b", "c"]
    assert_allclose(fit.posterior(RATINGS)["truth"], joint / joint.sum(1, keepdims=True))
    assert_allclose(fit.score(RATINGS, each=True), np.log(joint.sum(1)))
    assert fit.decode(RATINGS)["truth"].tolist() == ["ill", "well", "ill"]
    assert_allclose(fit.score({"slide": ["new"], "rating": ["yes"]}), np.log(joint[2].sum()))
    with pytest.raises(ValueError, match="maybe"):
        fit.score({"slide": ["a"], "rating": ["maybe"]})


def test_an_impossible_unit_has_no_posterior(model):
    fit = model("raters").fit(RATINGS, init=RATERS, max_iter=0)
    fit.params["says"] = np.eye(2)
    assert fit.score(RATINGS) == -np.inf
    assert_allclose(fit.score(RATINGS, each=True), [-np.inf, np.log(0.3), np.log(0.7)])
    assert fit.decode(RATINGS)["truth"].tolist() == [None, "well", "ill"]


def test_a_continuous_latent_has_a_mean_and_a_spread(model):
    data = {"group": [7, 3, 7], "y": [1.0, 4.0, 2.0]}
    fit = model("intercepts").fit(data, init={"mu": 0, "tau": 1, "sd": 1}, max_iter=0)
    assert_allclose(fit.posterior(data)["u"], [4 / 2, 3 / 3])
    assert_allclose(fit.posterior_sd(data)["u"], np.sqrt([1 / 2, 1 / 3]))


def test_a_chain_is_decoded_in_the_order_of_the_rows(model):
    data = {"subject": np.array([2, 1, 2, 1, 2, 2]), "y": np.array([0, 5, 3, 2, 2, 6])}
    fit = model("chain").fit(data, init=CHAIN, max_iter=0)
    for at, subject in enumerate([1, 2]):
        y = data["y"][data["subject"] == subject]
        paths = np.array(list(product([0, 1], repeat=len(y))))
        moves = np.array(CHAIN["move"])[paths[:, :-1], paths[:, 1:]].prod(1)
        joint = 0.5 * moves * stats.poisson.pmf(y, np.array(CHAIN["rate"])[paths]).prod(1)
        assert_array_equal(fit.decode(data)["z"][data["subject"] == subject], paths[joint.argmax()])
        assert_allclose(fit.posterior(data)["z"][data["subject"] == subject, 1], joint @ paths / joint.sum())
        assert_allclose(fit.score(data, each=True)[at], np.log(joint.sum()))


def test_table_and_vcov_match_least_squares(model):
    rng = np.random.default_rng(1)
    x = rng.normal(3, 1, 50)
    data = {"x": x, "y": 1 + 2 * x + rng.normal(size=50)}
    fit = model("line").fit(data)
    design, sd = np.column_stack([np.ones(50), x]), float(fit.params["sd"])
    assert_allclose(fit.vcov()[:2, :2], sd**2 * np.linalg.inv(design.T @ design), rtol=1e-3)
    table = pd.DataFrame(fit.table()).set_index("name")
    assert_allclose(table["stderr"], np.sqrt(np.diag(fit.vcov())))
    assert_allclose(table.loc["b", "upper"], fit.params["b"] + 1.959964 * fit.stderr()["b"])
    assert_allclose(table.loc["sd", "lower"], sd * np.exp(-1.959964 / 10), rtol=1e-3)


def test_a_saved_fit_is_exact_and_keeps_its_bindings(model, tmp_path):
    rng = np.random.default_rng(2)
    frame = pd.DataFrame(rng.normal(size=(60, 2)) + 6 * (np.arange(60) % 3)[:, None], columns=["<b>a", "$b$"])
    fixed = {"mu": [[0, None], [None, None], [None, None]]}
    fit = model("vectors").fit(frame, K=3, bind={"y": list(frame)}, fixed=fixed, restarts=2)
    fit.save(tmp_path / "fit.json")
    loaded = model("vectors").load(tmp_path / "fit.json")
    assert loaded.to_dict() == fit.to_dict() == json.loads((tmp_path / "fit.json").read_text())
    assert (loaded.set, loaded.dims["D"], loaded.to_dict()["fixed"]) == ({"K": 3}, list(frame), fixed)
    assert loaded.score(frame[["$b$", "<b>a"]]) == fit.score(frame) == loaded.score({"y": frame.to_numpy()})
    with pytest.raises(ValueError, match="pass the data"):
        loaded.stderr()
    assert_allclose(loaded.stderr(frame)["mu"], fit.stderr()["mu"])
    assert "&lt;b&gt;a" in fit._repr_html_() and "<b>a" not in fit._repr_html_() + fit.table()._repr_html_()
    assert [path.name for path in tmp_path.iterdir()] == ["fit.json"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "0"}, "another model"),
        ({"format": 2}, "format 2"),
        ({"format": None}, "not a saved fit"),
        ({"trace": 3}, "'trace'"),
        ({"dims": {"K": 3}}, "'dims'"),
        ({"params": {**MIXTURE, "sd": [1, -1]}}, "'sd'"),
    ],
)
def test_load_refuses(model, mixture_fit, tmp_path, change, message):
    (tmp_path / "fit.json").write_text(json.dumps({**mixture_fit.to_dict(), **change}))
    with pytest.raises(ValueError, match=message):
        model("mixture").load(tmp_path / "fit.json")


def test_later_data_keep_the_reading_options(model):
    data = {"x": [0, 1, 2, 3, np.nan], "y": [1.0, 2.5, -99, 7.5, 3.0]}
    fit = model("line").fit(data, missing=[-99], drop_incomplete=True, init={"a": 1, "b": 2, "sd": 1}, max_iter=0)
    with pytest.warns(UserWarning, match="left out 1 row"):
        each = fit.score({"x": [np.nan, 1, 1], "y": [0, -99, 3]}, each=True)
    assert_allclose(each, [0, 0, stats.norm.logpdf(0)])


def test_an_interrupted_selection_keeps_the_fits_so_far(model, heights):
    def interrupt(*_):
        raise KeyboardInterrupt

    selection = model("mixture").select(heights, K=[2, 3, 4], progress=interrupt)
    assert len(selection.fits) == 1 and selection.best.interrupted and not selection.best.converged


def test_a_pickled_fit_works_in_another_process(mixture_fit, heights):
    script = "import pickle, sys; fit, data = pickle.load(sys.stdin.buffer); print(fit.score(data), fit.derived['gap'])"
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps((mixture_fit, heights)), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    assert_allclose(list(map(float, done.stdout.split())), [mixture_fit.loglik, *np.diff(mixture_fit.params["mu"])])


def test_unknown_keywords_get_a_suggestion(model, mixture_fit, heights):
    for keywords, message in [({"restart": 3}, "'restarts'"), ({"k": 3}, "'K'"), ({"K": 2, "set": {"K": 3}}, "twice")]:
        with pytest.raises(ValueError, match=message):
            model("mixture").fit(heights, **keywords)
    with pytest.raises(ValueError, match="'weights'"):
        mixture_fit.score(heights, weight="n")


def test_select_compares_by_bic(model, heights):
    selection = model("mixture").select(heights, K=[2, 3], restarts=2)
    assert [fit.set for fit in selection.fits] == [{"K": 2}, {"K": 3}]
    assert selection.best is selection.fits[0]
    chances, row = selection.best.posterior(heights)["z"], selection.table()[0]
    assert_allclose(row["entropy"], 1 - stats.entropy(chances, axis=1).mean() / np.log(2), atol=1e-4)
    assert_allclose(row["smallest"], chances.mean(0).min(), atol=1e-4)
    assert pickle.loads(pickle.dumps(selection)).to_json() == selection.to_json()
    with pytest.raises(ValueError, match="values to try"):
        model("mixture").select(heights, K=2)


def test_simulate_takes_sizes_from_the_parameters(model):
    params = {"w": [0.2, 0.3, 0.5], "mu": [[0, 1], [10, 11], [20, 21]], "sd": 0.1}
    drawn = model("vectors").simulate(params, N=4000, seed=1)
    assert_allclose(np.bincount(drawn["z"]) / 4000, params["w"], atol=0.03)
    assert_allclose(drawn["y"], np.array(params["mu"])[drawn["z"]], atol=0.6)
    assert_array_equal(drawn["y"], model("vectors").simulate(params, N=4000, seed=1)["y"])
    for sizes in [{}, {"N": 0}, {"N": 2.5}]:
        with pytest.raises(ValueError, match="N"):
            model("vectors").simulate(params, **sizes)


def test_simulate_keeps_the_labels_and_settings_of_a_fit(model):
    fit = model("raters").fit(RATINGS, init=RATERS, max_iter=0)
    fit.params["says"] = np.eye(2)
    drawn = model("raters").simulate(fit.params, N=60, Slide=20)
    assert_array_equal(drawn["rating"] == "yes", drawn["truth"][drawn["slide"]] == "ill")
    slides = [f"s{at % 20:02}" for at in range(59, -1, -1)]
    drawn = fit.simulate(inputs={"slide": slides})
    assert drawn["slide"].tolist() == slides
    assert_array_equal(drawn["rating"] == "yes", drawn["truth"][[int(name[1:]) for name in slides]] == "ill")

    inputs = {"x": np.arange(5.0), "y": np.zeros(5)}
    fit = model("line").fit(inputs, scale=10, init={"a": 1, "b": 2, "sd": 1e-3}, max_iter=0)
    assert_allclose(model("line").simulate(fit.params, inputs=inputs)["y"], 1 + 20 * inputs["x"], atol=0.01)
    with pytest.raises(ValueError, match="inputs x"):
        fit.simulate(N=5)


def test_the_manual_runs(capsys):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert "Best by BIC: K=2" in capsys.readouterr().out


def test_rows_that_repeat_get_their_own_answers(model):
    rng = np.random.default_rng(0)
    y, weights = rng.integers(6, size=(500, 2)).astype(float), rng.integers(3, size=500)
    y[::7, 0] = np.nan
    start = {"w": [0.3, 0.7], "mu": [[1, 2], [4, 3]], "sd": 1.5}
    fit = model("vectors").fit({"y": y}, init=start, max_iter=0)
    joint = start["w"] * np.nanprod(stats.norm.pdf(y[:, None], start["mu"], 1.5), axis=2)
    assert fit.evaluate({"y": y}).engine.dataset.rows <= 42
    assert_allclose(fit.posterior({"y": y})["z"], joint / joint.sum(1, keepdims=True))
    assert_allclose(fit.score({"y": y}, each=True, weights=weights), weights * np.log(joint.sum(1)))
    assert fit.score({"y": y}, weights=weights) == pytest.approx(weights @ np.log(joint.sum(1)))
    y[weights == 0, 1] = np.inf  # so that these rows stay out
    decoded = fit.decode({"y": y}, weights=weights)["z"]
    assert_array_equal(decoded, np.where(weights > 0, joint.argmax(1), np.nan))


def test_select_reads_once_unless_a_setting_bears_on_the_data(model, heights, monkeypatch):
    mixture, reads = model("vectors"), []
    alone = [mixture.fit(heights, K=size).loglik for size in (1, 2)]
    read = mixture.FITTER.read
    monkeypatch.setattr(mixture.FITTER, "read", lambda *given, **more: reads.append(None) or read(*given, **more))
    assert [each.loglik for each in mixture.select(heights, K=[1, 2]).fits] == alone and len(reads) == 1
    with pytest.raises(ValueError, match="size 7"):
        mixture.select(heights, N=[200, 7])
    first, second = model("line").select({"x": np.arange(200), **heights}, scale=[1, 2]).fits
    assert first.params["b"] == pytest.approx(2 * second.params["b"])
