"""Restricted maximum likelihood against its dense formula."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import emdsl
from emdsl.cli.main import main
from emdsl.runtime.base.faults import InputError

compiled = cache(emdsl.loads)

HEAD = "dim N, G, H, P\ninput g[N] : G\ninput x[N, P] : real\nparam b[P] : real\nparam tau, sigma : positive\n"
GROUPS = "for k in G:\n    latent u[k] ~ Normal(0, tau)\n"
NESTED = HEAD.replace(" H,", "") + GROUPS + "for i in N:\n    observed y[i] ~ Normal(x[i] @ b + u[g[i]], sigma)\n"
CROSSED = f"""{HEAD}input h[N] : H
param omega : positive
{GROUPS}for k in H:
    latent v[k] ~ Normal(0, omega)
for i in N:
    observed y[i] ~ Normal(x[i] @ b + u[g[i]] + v[h[i]], sigma)
"""
CENTRED = """dim N, G
input g[N] : G
param mu : real
param tau, sigma : positive
for k in G:
    latent u[k] ~ Normal(mu, tau)
for i in N:
    observed y[i] ~ Normal(u[g[i]], sigma)
"""
CHAIN = """dim T
param mu, phi : real
param tau, sigma : positive
for t in T:
    latent h[t] ~ Normal(phi * h[t-1], tau) initially Normal(0, 1)
    observed y[t] ~ Normal(mu + h[t], sigma)
"""
LINE = (
    "dim N, P\ninput x[N, P] : real\nparam b[P] : real\nparam sigma : positive\nfor i in N:\n    observed y[i] ~ {}\n"
)


def table(seed=0, tau=1.0, rows=60):
    rng = np.random.default_rng(seed)
    g, h = np.arange(rows) % 6, rng.integers(0, 5, rows)
    x = np.column_stack([np.ones(rows), rng.normal(50, 2, rows), g % 2])
    y = rng.normal(x @ [3, 0.2, 1] + tau * rng.normal(size=6)[g] + rng.normal(size=5)[h] * (tau > 0))
    return {"g": g, "h": h, "x": x, "y": y}


def restricted(y, x, covariance):
    """The log-likelihood, the generalised least-squares values, and their covariance."""
    information = x.T @ np.linalg.solve(covariance, x)
    b = np.linalg.solve(information, x.T @ np.linalg.solve(covariance, y))
    squares = (y - x @ b) @ np.linalg.solve(covariance, y - x @ b) + (len(y) - len(b)) * np.log(2 * np.pi)
    return (
        -(np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(information)[1] + squares) / 2,
        b,
        np.linalg.inv(information),
    )


def best(y, x, covariance_of, start):
    found = optimize.minimize(lambda at: -restricted(y, x, covariance_of(*at))[0], start, method="BFGS", tol=1e-7)
    return found.x, *restricted(y, x, covariance_of(*found.x))


def by_groups(data):
    g, h = (np.equal.outer(data[name], data[name]) for name in "gh")
    return lambda sigma, tau, omega=0: sigma**2 * np.eye(len(g)) + tau**2 * g + omega**2 * h


@pytest.mark.parametrize(
    ("model", "names"), [(NESTED, "sigma tau"), (CROSSED, "sigma tau omega")], ids=["nested", "crossed"]
)
@pytest.mark.parametrize("accelerate", [True, False])
def test_a_mixed_model(model, names, accelerate):
    data = table()
    scales, loglik, b, covariance = best(data["y"], data["x"], by_groups(data), np.ones(len(names.split())))
    fit = compiled(model).fit(data, reml=True, accelerate=accelerate)
    assert fit.converged and fit.reml and fit.exact and fit.n_params == 3 + len(scales)
    assert fit.loglik == pytest.approx(loglik, abs=1e-5) and (np.diff(fit.trace) > -1e-9).all()
    assert [fit.params[name] for name in names.split()] == pytest.approx(abs(scales), rel=3e-3)
    assert fit.params["b"] == pytest.approx(b, rel=1e-3)
    assert fit.stderr()["b"] == pytest.approx(covariance.diagonal() ** 0.5, rel=0.02)


@pytest.mark.parametrize("between", [0.0, 0.5, 1.1, 9.0])
def test_the_mean_of_a_latent_on_and_off_the_edge(between):
    """`between` is the ratio of mean squares. At 1.1 only the ordinary maximum has no variance of groups."""
    data = table(tau=0.0)
    within = data["y"] - (np.bincount(data["g"], data["y"]) / 10)[data["g"]]
    means = np.array([1, -1, 1, -1, 1, -1]) * np.sqrt(between * (within @ within / 54) / 12)
    y = 4 + within + means[data["g"]]
    fit = compiled(CENTRED).fit({"g": data["g"], "y": y}, reml=True)
    assert fit.loglik == pytest.approx(best(y, np.ones((60, 1)), by_groups(data), [1, 1])[1], abs=1e-5)
    assert fit.params["tau"] ** 2 == pytest.approx(max(between - 1, 0) * (within @ within / 54) / 10, abs=1e-4)


def test_a_coefficient_of_a_latent_is_not_integrated():
    def covariance_of(phi, tau, sigma):
        root = np.linalg.inv(np.eye(80) - phi * np.eye(80, k=-1)) * np.r_[1, np.full(79, tau)]
        return root @ root.T + sigma**2 * np.eye(80)

    y = np.random.default_rng(1).multivariate_normal(np.full(80, 2), covariance_of(0.8, 1, 0.7))
    truth = best(y, np.ones((80, 1)), covariance_of, [0.8, 1, 0.7])[1]
    assert compiled(CHAIN).fit({"y": y}, reml=True).loglik == pytest.approx(truth, abs=1e-5)


def test_a_regression_has_the_unbiased_variance_whatever_is_held_or_repeated():
    data, model = table(), compiled(LINE.format("Normal(x[i] @ b, sigma)"))
    x, y = data["x"], data["y"]
    assert model.fit(data, reml=True).params["sigma"] ** 2 == pytest.approx(np.linalg.lstsq(x, y)[1][0] / 57, rel=1e-4)
    doubled = model.fit({"x": np.column_stack([x, 2 * x[:, 2]]), "y": y}, reml=True)
    assert doubled.loglik == pytest.approx(model.fit(data, reml=True).loglik)
    held = model.fit(data, reml=True, fixed={"b": [np.nan, np.nan, 0]})
    assert held.params["sigma"] ** 2 == pytest.approx(np.linalg.lstsq(x[:, :2], y)[1][0] / 58, rel=1e-4)


def test_refusals():
    data = table()
    with pytest.raises(InputError, match="linearly"):
        compiled(LINE.format("Laplace(x[i] @ b, sigma)")).fit(data, reml=True)
    with pytest.raises(InputError, match="linearly"):
        compiled(NESTED).fit(data, reml=True, fixed={"b": [3, 0.2, 1]})
    with pytest.raises(InputError, match="hard"):
        compiled(NESTED).fit(data, reml=True, hard=True)


def test_restricted_fits_compare_only_with_the_same_fixed_part():
    data = table()
    small, large = (compiled(model).fit(data, reml=True) for model in (NESTED, CROSSED))
    assert emdsl.compare(small, large).statistic == pytest.approx(2 * (large.loglik - small.loglik))
    for other in (compiled(NESTED).fit(data), compiled(NESTED).fit(data, reml=True, fixed={"b": [np.nan, np.nan, 0]})):
        with pytest.raises(InputError, match="restricted"):
            emdsl.compare(other, large)
    with pytest.raises(InputError, match="restricted"):
        small.profile("b")
    (interval,) = small.profile("sigma")
    at_the_end = compiled(NESTED).fit(data, reml=True, fixed={"sigma": interval["upper"]})
    assert small.loglik - at_the_end.loglik == pytest.approx(1.92, abs=0.01)


def test_a_saved_fit_stays_restricted(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = {name: table()[name] for name in "gy"}
    pd.DataFrame(data).to_csv("data.csv", index=False)
    (tmp_path / "model.em").write_text(CENTRED)
    assert main(["fit", "model.em", "data.csv", "--reml", "-o", "fit.json"]) == 0
    assert "restricted log-likelihood" in capsys.readouterr().out
    assert json.loads((tmp_path / "fit.json").read_text())["reml"]
    loaded, errors = compiled(CENTRED).load("fit.json"), compiled(CENTRED).fit(data, reml=True).stderr()
    assert loaded.stderr(data)["tau"] == pytest.approx(errors["tau"], rel=1e-3)
