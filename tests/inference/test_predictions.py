"""Predictions, forecasts, draws and residuals, against lme4, survival, statsmodels, hmmlearn and closed forms."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import emdsl
from emdsl.cli.main import main

ROOT = Path(__file__).parents[2]
FILES = [ROOT / "tests/references" / name for name in ("predictions_lme4.json", "forecasts.json")]
PEERS = {name: np.array(value) for path in FILES for name, value in json.loads(path.read_text()).items()}
NAN = np.nan


@pytest.fixture(autouse=True)
def fewer_draws(monkeypatch):
    monkeypatch.setattr("emdsl.runtime.analysis.prediction._DRAW_COUNTS", (503,))


def at(text, data, **params):
    return emdsl.loads(text).fit(data, init=params, max_iter=0)


def example(name, **params):
    data = pd.read_csv(ROOT / "examples" / name / "data.csv")
    return at((ROOT / "examples" / name / "model.em").read_text(), data, **params), data


def close(got, expected, tolerance=1e-6):
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def test_random_slopes_as_lme4():
    text = """dim N, Person
dim F = 2
input Subject[N] : Person
input Days[N] : real
param b[F] : real
param C[F, F] : covariance
param s : positive
for p in Person:
    latent u[p] ~ MvNormal(b, C)
for i in N:
    let line[i] = u[Subject[i], 0] + u[Subject[i], 1] * Days[i]
    observed Reaction[i] ~ Normal(line[i], s)"""
    data, covariance, s = (
        pd.read_csv(ROOT / "examples/sleep/data.csv"),
        PEERS["slopes_covariance"].reshape(2, 2),
        PEERS["slopes_sigma"][0],
    )
    fit = at(text, data, b=PEERS["slopes_b"], C=covariance, s=s)
    close(fit.predict(data).mean, PEERS["slopes_fitted"])
    close(fit.residuals(data, kind="response"), data["Reaction"] - PEERS["slopes_fitted"], 1e-5)
    later = pd.DataFrame({"Days": [12, 12, 3], "Subject": [308, 335, 1]})
    found, line = (fit.predict(later, name, given=data) for name in ("Reaction", "line"))
    close(found.mean, PEERS["slopes_later"])
    close(found.sd**2, line.sd**2 + s**2)
    close(line.sd[2] ** 2, [1, 3] @ covariance @ [1, 3])
    close(found.upper, found.mean + 1.959964 * found.sd)
    assert found.exact and list(found.to_frame()) == ["row", "mean", "sd", "lower", "upper"]


def test_crossed_effects_as_lme4():
    text = """dim N, Plate, Sample
input plate[N] : Plate
input sample[N] : Sample
param m : real
param a, b, s : positive
for p in Plate:
    latent u[p] ~ Normal(0, a)
for q in Sample:
    latent v[q] ~ Normal(0, b)
for i in N:
    observed diameter[i] ~ Normal(m + u[plate[i]] + v[sample[i]], s)"""
    data = {name: PEERS[name] for name in ("diameter", "plate", "sample")}
    fit = at(text, data, **dict(zip("mabs", PEERS["crossed_params"])))
    found = fit.predict(data)
    close(found.mean, PEERS["crossed_fitted"])
    close(fit.predict({"plate": [99], "sample": [1]}, given=data).mean, PEERS["crossed_new_plate"])
    draws = fit.sample(data, 400)
    sums = draws["u"][:, 0] + draws["v"][:, 0]
    assert sums.var() == pytest.approx(found.sd[0] ** 2 - fit.params["s"] ** 2, rel=0.25)


def test_a_survival_curve_as_survreg():
    text = """dim N
input karno[N], time[N] : real
input status[N] : binary
param a, b : real
param shape : positive
for i in N:
    latent death[i] ~ Weibull(shape, exp(a + b * karno[i]))
    observed death[i] between time[i] and (time[i] if status[i] else inf)"""
    data = pd.read_csv(ROOT / "examples/lung-cancer/data.csv")
    fit = at(text, data, **dict(zip(("a", "b", "shape"), PEERS["weibull_params"])))
    new = fit.predict({"karno": [60]}, "death")
    close(new.quantile([0.1, 0.5, 0.9])[0], PEERS["weibull_quantiles"])
    alive = fit.predict({"karno": [60, 60], "time": [PEERS["weibull_quantiles"][1], 5], "status": [0, 1]})
    close(alive.cdf([PEERS["weibull_quantiles"][2]]), [[0.8], [1]])
    close([alive.lower[1], alive.sd[1]], [5, 0])
    (band,) = fit.estimate(lambda each: each.predict({"karno": [60]}).cdf([365]))
    assert 0 < band["lower"] < band["estimate"] < band["upper"] < 1


def test_a_local_level_as_statsmodels():
    fit, data = example("nile", drift=40, scatter=120)
    found = fit.forecast(data, "flow", steps=5)
    close(found.mean, PEERS["kalman_mean"])
    close(np.stack([found.lower, found.upper], -1), PEERS["kalman_interval"])
    close(fit.posterior(data, filtered=True)["usual"][::10], PEERS["kalman_filtered"])
    close(fit.posterior_sd(data, filtered=True)["usual"][::10] ** 2, PEERS["kalman_filtered_variance"])
    precision = (
        np.diff(np.eye(100)) @ np.diff(np.eye(100)).T / 40**2 + np.eye(100) / 120**2 + np.diag([1e-6] + [0] * 99)
    )
    whitened = (fit.sample(data, 100)["usual"] - fit.posterior(data)["usual"]) @ np.linalg.cholesky(precision)
    assert stats.kstest(whitened.ravel(), "norm").pvalue > 0.01


def test_a_hidden_markov_chain_as_hmmlearn():
    move = [[0.9, 0.07, 0.03], [0.05, 0.9, 0.05], [0.02, 0.18, 0.8]]
    fit, data = example("earthquakes", first=[0.6, 0.3, 0.1], move=move, rate=[13, 20, 30])
    close(fit.posterior(data, filtered=True)["regime"][::10], PEERS["markov_filtered"])
    close(fit.forecast(data, "regime", steps=4).probabilities, PEERS["markov_states"])
    found = fit.forecast(data, "count", steps=4)
    close(found.cdf(np.arange(45)), PEERS["markov_cdf"])
    close(found.upper, (PEERS["markov_cdf"] < 0.975).sum(1))


TWO_LAGS = "dim T\nparam c, a, b : real\nparam s : positive\nfor t in T:\n    observed flow[t] ~ "
TWO_LAGS += "Normal(c + a * flow[t-1] + b * flow[t-2], s) initially given"


def test_two_lags_as_statsmodels():
    data = pd.read_csv(ROOT / "examples/nile/data.csv")
    fit = at(TWO_LAGS, data, **dict(zip("cabs", PEERS["lagged_params"])))
    found = fit.forecast(data, steps=5)
    close(found.mean, PEERS["lagged_mean"])
    close(found.sd, PEERS["lagged_sd"])
    assert np.isnan(fit.residuals(data)).tolist() == [True] * 2 + [False] * 98
    assert fit.simulate(inputs={"flow": [900, 800, NAN, NAN]})["flow"][:2].tolist() == [900, 800]


def test_counts_that_feed_back_are_forecast_by_simulation():
    text = """dim T, Site
input site[T] : Site
input x[T] : real
param a, b : positive
for g in Site:
    latent u[g] ~ Gamma(2, 2)
for t in T by site:
    observed y[t] ~ Poisson(u[site[t]] * (a * x[t] + b * y[t-1])) initially given"""
    data = {"site": list("baabba"), "x": np.ones(6), "y": [2, 1, 0, 5, 3, 4]}
    found = at(text, data, a=1.5, b=0.5).forecast(data, steps=2, inputs={"x": [1, 2]})
    shape, rate, last = np.array([2 + 4, 2 + 8]), np.array([2 + 3.5, 2 + 6.5]), np.array([4, 3])
    first = shape / rate * (1.5 + 0.5 * last)
    second = shape / rate * 3 + 0.5 * first * (shape + 1) / rate
    close(found.mean, np.stack([first, second], -1).ravel(), 0.03)
    assert not found.exact and found.to_frame()[["site", "step"]].to_numpy().tolist()[1] == ["a", 2]


TOBIT = """dim N
input x[N] : real
param b : real
param s : positive
for i in N:
    latent wish[i] ~ Normal(b * x[i], s)
    let keen[i] = wish[i] > 1
    observed y[i] = max(0, wish[i])"""


def test_thresholds_are_exact():
    fit, x = at(TOBIT, {"x": [1, 2], "y": [0, 1]}, b=0.5, s=2), np.array([-1.0, 3])
    found, z = fit.predict({"x": x}, "y"), x / 4
    close(found.mean, 2 * (z * stats.norm.cdf(z) + stats.norm.pdf(z)))
    close(found.cdf([0])[:, 0], stats.norm.cdf(-z))
    assert found.lower.tolist() == [0, 0]
    close(fit.predict({"x": x}, "keen").mean, stats.norm.sf(0.5 - z))


def test_a_mixture_fills_a_vector_from_its_seen_cells():
    text = "dim N, D\ndim K = 2\nparam w[K] : simplex\nparam m[K, D] : real\nparam C[D, D] : covariance\n"
    text += "for i in N:\n    latent z[i] ~ Categorical(w)\n    observed y[i] ~ MvNormal(m[z[i]], C)"
    data = {"y": np.array([[1.0, NAN], [0, 1], [NAN, NAN]])}
    fit = at(text, data, w=[0.6, 0.4], m=[[0, 0], [2, 5]], C=[[1, 0.5], [0.5, 2]])
    found, law = fit.predict(data), stats.norm([0.5, 4.5], 1.75**0.5)
    close(found.cdf([2])[0, 1], law.cdf(2) @ [0.6, 0.4])
    close(law.cdf(found.upper[0, 1]) @ [0.6, 0.4], 0.975)
    close(found.mean[2], [0.8, 2])
    filled = fit.sample(data, 500)["y"]
    assert (filled[:, 1] == [0, 1]).all() and filled[:, 0, 1].mean() == pytest.approx(2.1, abs=0.35)


def test_a_users_density_and_a_count_over_a_normal():
    text = """distribution Rayleigh(x | s) on positive = log(x) - x^2 / (2 * s^2)
dim N
param s : positive
for i in N:
    latent u[i] ~ Normal(0, s)
    observed y[i] ~ Rayleigh(s)
    observed n[i] ~ Poisson(exp(u[i]))"""
    data = {"y": [1.0], "n": [3]}
    fit = at(text, data, s=0.8)
    close(fit.predict(data, "y").cdf([0.2, 1, 2.5])[0], stats.rayleigh(scale=0.8).cdf([0.2, 1, 2.5]), 1e-3)

    def mass(function, end=8):
        return integrate.quad(
            lambda u: function(u) * stats.norm.pdf(u, 0, 0.8) * stats.poisson.pmf(3, np.exp(u)), -8, end
        )[0]

    close(fit.predict(data, "n").cdf(2), mass(lambda u: special.pdtr(2, np.exp(u))) / mass(np.ones_like))
    close(fit.predict(data, "u").cdf(0.3), mass(np.ones_like, 0.3) / mass(np.ones_like), 1e-3)


ROWS = "dim N\ndim K = 2\nparam w[K] : simplex\nparam m[K] : real\nfor i in N:\n    latent z[i] ~ Categorical(w)\n    "


@pytest.mark.parametrize(
    "rest",
    [
        "observed y[i] ~ Exactly(0) if z[i] == 0 else Truncated(Gamma(2, exp(m[z[i]])), 0.5, 3)",
        "observed y[i] ~ Multinomial(softmax([0, 1, m[z[i]]]))",
        "observed y[i] ~ Dirichlet([1, 2, exp(m[z[i]])])",
        "observed y[i] ~ MvNormal([0, 1, m[z[i]]], [[1, 0.8, 0.5], [0.8, 1, 0.5], [0.5, 0.5, 2]])",
        "latent u[i] ~ Normal(m[z[i]], 1)\n    observed y[i] ~ Bernoulli(sigmoid(u[i]))",
        "latent u[i] ~ Normal(m[z[i]], 1)\n    observed y[i] = max(u[i], 0)",
    ],
)
def test_residuals_are_independent_normals_under_the_model_alone(rest):
    model, truth = emdsl.loads(ROWS + rest), {"w": [0.4, 0.6], "m": [-1.0, 1.0]}
    data = {"y": model.simulate(truth, N=1500, seed=1)["y"]}
    right, wrong = (
        model.fit(data, init=truth | {"m": m}, max_iter=0).residuals(data).reshape(1500, -1) for m in ([-1, 1], [1, 2])
    )
    right = right[:, ~np.isnan(right[0])]
    assert (
        stats.kstest(right.ravel(), "norm").pvalue > 0.01
        and abs(right.T @ right / 1500 - np.eye(right.shape[1])).max() < 0.1
    )
    assert stats.kstest(wrong.ravel(), "norm", nan_policy="omit").pvalue < 1e-4


def test_equal_rows_are_predicted_once():
    x = np.tile([1.0, NAN, 2, 3], 1000)
    data = {"x": x, "y": np.where(np.isnan(x), NAN, 0)}
    fit = at(
        "dim N\ninput x[N] : real\nparam a : positive\nfor i in N:\n    observed y[i] ~ Poisson(a * x[i])", data, a=2
    )
    found = fit.predict(data)
    assert found._predictor.dataset.rows < 10
    close(found.upper, stats.poisson.ppf(0.975, 2 * x))


def test_what_cannot_be_predicted():
    text = "dim N\ninput x[N] : real\nparam a : positive\nfor i in N:\n    observed y[i] ~ Poisson(a * x[i])"
    data = {"x": [1, NAN, 2], "y": [1, NAN, 2]}
    fit = at(text, data, a=2)
    close(fit.predict(data).mean, [2, NAN, 4])
    for call, message in [
        (lambda: fit.predict(data, "z"), "unknown observation"),
        (lambda: fit.predict(data, "a"), "estimate gives it"),
        (lambda: fit.predict({"y": [1]}), "no column 'x'"),
        (lambda: fit.predict(data).quantile(2), "probabilities"),
        (lambda: fit.forecast(data), "steps in time"),
        (lambda: fit.posterior(data, filtered=True), "only a chain"),
        (lambda: at(text + "\n    given y[i] > 0", {"x": [1], "y": [1]}, a=1).predict({"x": [1]}), "selects units"),
    ]:
        with pytest.raises(emdsl.InputError, match=message):
            call()


def test_a_standalone_fitter_predicts(tmp_path):
    (tmp_path / "tobit.py").write_text(emdsl.loads(TOBIT).python())
    script = """import sys
sys.modules["emdsl"] = None
import tobit
data = {"x": [1, 2], "y": [0, 1]}
fit = tobit.fit(data, init={"b": 0, "s": 1}, max_iter=0)
print(fit.predict({"x": [1]}, "y").mean[0], fit.sample(data)["wish"][:, 0].max() < 0, fit.residuals(data)[1])"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split()[1:] == ["True", "1.0"], done.stderr
    close(float(done.stdout.split()[0]), stats.norm.pdf(0))


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit, data = example("nile", drift=40, scatter=120)
    fit.save("fit.json")
    data.to_csv("whole.csv", index=False)
    data.assign(flow=data["flow"].mask(data.index == 3), note="=1+1").to_csv("gaps.csv", index=False)

    def run(command, source, *options):
        assert main([command, str(ROOT / "examples/nile/model.em"), "fit.json", source, *options, "-o", "out.csv"]) == 0
        return pd.read_csv("out.csv")

    ahead = run("predict", "whole.csv", "--target", "flow", "--steps", "5")
    assert list(ahead) == ["step", "flow", "sd(flow)", "lower(flow)", "upper(flow)"]
    close(ahead.iloc[:, 3:], PEERS["kalman_interval"])
    level = fit.posterior("gaps.csv")["usual"]
    close(run("predict", "gaps.csv", "--target", "flow", "--keep", "year")["flow"], level)
    data[["year"]].to_csv("years.csv", index=False)
    close(run("predict", "years.csv", "--target", "flow")["flow"], 1000)
    filled = run("impute", "gaps.csv")
    close(filled["flow"], data["flow"].mask(data.index == 3, level[3]))
    assert list(filled) == ["year", "flow", "note"] and filled["note"][0] == "'=1+1"
    assert (run("impute", "gaps.csv", "--seed", "1")["flow"] != filled["flow"]).tolist().index(True) == 3


def test_class_shares_that_depend_on_inputs_are_shown_and_saved(tmp_path):
    text = """dim N
input x[N] : real
param b, m : real
for i in N:
    latent ill[i] ~ Bernoulli(sigmoid(b * x[i]))
    observed y[i] ~ Normal(m * ill[i], 1)"""
    fit = at(text, {"x": [0, 1, 2], "y": [0, 100, 100]}, b=1, m=100)
    fit.save(tmp_path / "fit.json")
    assert "share of the data\n  0           0.333333\n  1           0.666667" in str(
        emdsl.loads(text).load(tmp_path / "fit.json")
    )


def test_a_residual_of_an_angle_ignores_whole_turns():
    text = "dim N\nparam m : real\nparam k : positive\nfor i in N:\n    observed y[i] ~ VonMises(m, k)"
    data = {"y": [-1.0, 2 * np.pi - 1, 2]}
    expected = stats.norm.ppf(stats.vonmises(2).cdf([2 * np.pi - 4, 2 * np.pi - 4, -1]))
    close(at(text, data, m=3, k=2).residuals(data), expected, 5e-3)


def test_a_sum_over_units_has_its_exact_mean_and_a_spread_from_draws():
    text = """dim N
param m : real
for i in N:
    latent u[i] ~ Normal(m, 1)
    observed y[i] ~ Normal(u[i], 1)
let total = sum(u[j] for j in N)"""
    data = {"y": [1.0, 2, 4, NAN]}
    found = at(text, data, m=0).predict(data, "total")
    close(found.mean, 3.5)
    close([found.sd, found.upper], [2.5**0.5, 3.5 + 1.96 * 2.5**0.5], 0.06)
    assert not found.exact and "total" in repr(found)


def test_a_let_draws_the_empty_cells_that_it_reads_in_all_blocks():
    text = "dim N\nparam a : positive\nfor i in N:\n    observed y[i] ~ Poisson(a)\nlet total = sum(y[j] for j in N)"
    data = {"y": np.where(np.arange(400) < 200, NAN, 1.0)}  # each pattern of gaps has blocks of its own
    found = at(text, data, a=4).predict(data, "total")
    close([found.mean, found.sd], [200 + 800, 800**0.5], 0.1)


def test_steps_that_share_a_latent_are_filtered():
    text = """dim T
param a : real
latent u ~ Normal(0, 1)
for t in T:
    latent x[t] ~ Normal(a * x[t-1], 1) initially Normal(0, 1)
    observed y[t] ~ Normal(x[t] + u, 1)"""
    y = np.array([1.0, -2, 0.5, 3])
    fit = at(text, {"y": y}, a=0.5)
    close(fit.posterior({"y": y}, filtered=True)["x"], [fit.posterior({"y": y[:n]})["x"][-1] for n in range(1, 5)])


def test_a_streamed_file_is_predicted_as_one_in_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """dim N, G
input g[N] : G
input x[N] : real
param b : real
for j in G:
    latent u[j] ~ Normal(0, 1)
for i in N:
    observed y[i] ~ Normal(u[g[i]] + b * x[i], 1)"""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": rng.integers(0, 3000, 30_000), "x": rng.random(30_000), "y": rng.normal(size=30_000)})
    data.loc[::5, "y"] = data.loc[::10, "x"] = NAN
    data.to_csv("data.csv", index=False)
    Path("model.em").write_text(text)
    at(text, data, b=1).save("fit.json")
    for command in ["predict", "--target", "y"], ["impute"]:
        for name, memory in ("whole.csv", "1GB"), ("parts.csv", "3MB"):
            assert main([*command, "model.em", "fit.json", "data.csv", "--memory", memory, "-o", name]) == 0
        whole, parts = pd.read_csv("whole.csv"), pd.read_csv("parts.csv")
        pd.testing.assert_frame_equal(whole, parts)
        assert whole["y"].isna().equals(data["x"].isna())


def test_a_cured_share_has_an_infinite_time():
    text = """dim N
input time[N] : real
param p : unit
param k : positive
for i in N:
    latent cured[i] ~ Bernoulli(p)
    latent t[i] ~ Exactly(inf) if cured[i] else Weibull(k, 2)
    observed t[i] between time[i] and inf"""
    law, found = stats.weibull_min(1.5, scale=2), at(text, {"time": [1.0]}, p=0.3, k=1.5).predict({"time": [1.0]}, "t")
    close(found.cdf(3), 0.7 * (law.sf(1) - law.sf(3)) / (0.3 + 0.7 * law.sf(1)))
    close(found.quantile([found.cdf(3)[0], 0.9])[0], [3, np.inf])
