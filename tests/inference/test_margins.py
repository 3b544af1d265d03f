"""`estimate` on functions that predict: marginal means and survival bands, against R (see references/margins.R)."""

import json
from pathlib import Path

import numpy as np
import pytest

import emdsl

ROOT = Path(__file__).parents[2]
R = json.loads((ROOT / "tests/references/margins.json").read_text())


def check(rows, **references):
    for key, name in references.items():
        assert [row[key] for row in rows] == pytest.approx(R[name], rel=1e-3), name


def test_marginal_means_and_contrasts_are_those_of_emmeans():
    fit = emdsl.loads("""
dim N, P
input x[N, P] = design(factor(wool) * factor(tension))
param b[P] : real
for i in N:
    observed breaks[i] ~ Poisson(exp(x[i] @ b))
""").fit({name: R[name] for name in ("breaks", "wool", "tension")})

    def cells(of):
        return of.predict({"wool": [1, 1, 1, 2, 2, 2], "tension": [1, 2, 3] * 2}).mean.reshape(2, 3)

    check(fit.estimate(lambda f: cells(f).mean(0)), estimate="means", stderr="means_stderr")
    check(fit.estimate(lambda f: cells(f)[0]), lower="at_a_lower", upper="at_a_upper")
    differences = fit.estimate(lambda f: cells(f).mean(0) @ [[1, 1, 0], [-1, 0, 1], [0, -1, -1]])
    check(differences, estimate="differences", stderr="differences_stderr")
    assert np.log([row["p"] for row in differences]) == pytest.approx(np.log(R["differences_p"]), rel=1e-3)


def test_means_for_a_new_group_are_those_of_emmeans():
    fit = emdsl.loads("""
dim N, Person
input Subject[N] : Person
input Days[N] : real
param a, b : real
param tau, sd : positive
for p in Person:
    latent u[p] ~ Normal(a, tau)
for i in N:
    observed Reaction[i] ~ Normal(u[Subject[i]] + b * Days[i], sd)
""").fit(ROOT / "examples/sleep/data.csv")
    rows = fit.estimate(lambda f: f.predict({"Subject": ["new"] * 3, "Days": [0, 4, 9]}).mean)
    check(rows, estimate="days", stderr="days_stderr", lower="days_lower")


def test_survival_bands_are_those_from_survreg():
    source = (ROOT / "examples/lung-cancer/model.em").read_text().replace("celltype + karno", "karno")
    fit, new = emdsl.loads(source).fit(ROOT / "examples/lung-cancer/data.csv"), {"karno": [60]}
    rows = fit.estimate(lambda f: 1 - f.predict(new).cdf([10, 100, 365]))
    check(rows, estimate="survival", stderr="survival_stderr", lower="survival_lower", upper="survival_upper")
    rows = fit.estimate(lambda f: f.predict(new).quantile([0.1, 0.5, 0.9]))
    check(rows, lower="quantiles_lower", upper="quantiles_upper")


def test_a_function_of_discrete_draws_has_the_error_of_its_expectation():
    fit, data = (
        emdsl.loads("""
dim N
param share : unit
for i in N:
    latent ill[i] ~ Bernoulli(share)
    observed positive[i] ~ Bernoulli(0.9 if ill[i] else 0.2)
""").fit({"positive": [0] * 60 + [1] * 40}),
        {"positive": np.ones(20_000)},
    )
    (drawn,) = fit.estimate(lambda f: f.sample(data, draws=2)["ill"].mean())
    (exact,) = fit.estimate("0.9 * share / (0.9 * share + 0.2 * (1 - share))")
    assert drawn["stderr"] == pytest.approx(exact["stderr"], rel=0.08)


def test_a_function_keeps_the_labels_of_pandas():
    pd = pytest.importorskip("pandas")
    fit = emdsl.load(ROOT / "examples/nile/model.em").fit(ROOT / "examples/nile/data.csv")
    frame = fit.estimate(lambda f: pd.Series({name: float(value) for name, value in f.params.items()})).to_frame()
    assert list(frame["labels"]) == ["drift", "scatter"]
    assert list(frame["stderr"]) == pytest.approx([row["stderr"] for row in fit.table()], rel=1e-4)
