"""Tests, profiles, robust errors and refits, against R (see tests/references) and closed forms."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.stats import chi2

import emdsl
from emdsl.cli.main import main

ROOT = Path(__file__).parents[2]
R = json.loads((ROOT / "tests/references/parameters.json").read_text())
SLEEP, ARTICLES = (ROOT / "examples" / name / "data.csv" for name in ("sleep", "articles"))

DAYS = "dim N\ninput Days[N] : real\nparam a, b : real\nparam sd : positive\n"
PLAIN = DAYS + "for i in N:\n    observed Reaction[i] ~ Normal(a + b * Days[i], sd)"
GROUPS = DAYS + "dim G\ninput Subject[N] : G\n{}\nfor g in G:\n    latent u[g] ~ {}\nfor i in N:\n"
GROUPS += "    observed Reaction[i] ~ Normal(a + b * Days[i] + {}, sd)"
INTERCEPTS = GROUPS.format("param tau : positive", "Normal(0, tau)", "u[Subject[i]]")
SLOPES = GROUPS.format(
    "dim R = 2\nparam S[R, R] : covariance", "MvNormal(0, S)", "u[Subject[i], 0] + u[Subject[i], 1] * Days[i]"
)
COUNTS = "dim N\ninput kid5[N], ment[N] : real\nparam a, b, c : real\n{}\nfor i in N:\n"
COUNTS += "    observed art[i] ~ {}exp(a + b * kid5[i] + c * ment[i]))"
POISSON = COUNTS.format("", "Poisson(")
MIXTURE = "dim K = 2\ndim N\nparam w[K] : simplex\nparam mu[K] : real\nfor i in N:\n"
MIXTURE += "    latent z[i] ~ Categorical(w)\n    observed y[i] ~ Normal(mu[z[i]], 1)"
MEANS = "dim N, G\ninput g[N] : G\nparam a, d[G] : real\nfor i in N:\n    observed y[i] ~ Normal(a + d[g[i]], 1)"


def fitted(text, data, **options):
    return emdsl.loads(text).fit(data, **options)


def column(rows, name):
    return [row[name] for row in rows]


def two_groups():
    return {"y": np.random.default_rng(0).normal(np.repeat([0, 5], [30, 50]))}


def three_means():
    g = np.arange(30) % 3
    return {"g": np.array(["I", "II", "III"])[g], "y": np.random.default_rng(0).normal(0.4 * g)}


def test_z_and_p():
    rows = fitted(POISSON, ARTICLES).table()
    assert_allclose(column(rows, "z"), R["poisson_z"], rtol=1e-5)
    assert_allclose(column(rows, "p"), R["poisson_p"], rtol=1e-3)
    assert list(rows.to_frame()["name"]) == ["a", "b", "c"]


def test_the_sandwich():
    fit = fitted(POISSON, ARTICLES)
    assert_allclose(list(fit.stderr(robust=True).values()), R["poisson_robust"], rtol=1e-5)
    assert_allclose(column(fit.table(ARTICLES, cluster="phd"), "stderr"), R["poisson_clustered"], rtol=1e-5)
    assert_allclose(np.diag(fit.vcov(robust=True)) ** 0.5, R["poisson_robust"], rtol=1e-5)
    assert_allclose(column(fit.table(), "z"), R["poisson_z"], rtol=1e-5)
    counted = pd.read_csv(ARTICLES).groupby(["art", "kid5", "ment"]).size().reset_index(name="n")
    assert_allclose(list(fitted(POISSON, counted, weights="n").stderr(robust=True).values()), R["poisson_robust"], 1e-5)


def test_groups_are_the_units_of_the_sandwich():
    """In a balanced design the mixed model's slope is that of least squares."""
    fit = fitted(INTERCEPTS, SLEEP)
    assert_allclose(column(fit.estimate(["a", "b"], robust=True), "stderr"), R["linear_clustered"], rtol=1e-4)
    with pytest.raises(emdsl.InputError, match="within one cluster"):
        fit.stderr(SLEEP, cluster="Days")


def test_profiles():
    rows = fitted(INTERCEPTS, SLEEP).profile(["tau", "sd", "b"])
    assert_allclose([[row["lower"], row["upper"]] for row in rows], [R[f"profile_{row['name']}"] for row in rows], 1e-4)


def test_a_profile_from_an_edge():
    """The groups' means are equal, so the deviance depends on the sum of squares within them alone."""
    y = np.tile([-1.0, 0, 1], 6)
    fit = fitted(INTERCEPTS, {"Reaction": y, "Days": y, "Subject": np.arange(18) // 3}, fixed={"b": 0, "sd": 1})
    (row,) = fit.profile("tau", threads=1)
    upper = brentq(lambda tau: 6 * np.log1p(3 * tau**2) - chi2.ppf(0.95, 1), 0, 9)
    assert_allclose([row["lower"], row["upper"]], [0, upper], rtol=1e-3)


def test_values_by_label_and_the_wald_test():
    data = three_means()
    fit, means = fitted(MEANS, data, fixed={"d": {"II": 0}}), data["y"].reshape(10, 3).mean(0)
    assert_allclose(fit.params["d"], means - means[1], atol=1e-7)
    for asked in ("d", ["d['I']", "d['III']", "d['I'] - d['III']"]):
        found = fit.test(asked)
        assert_allclose([found.statistic, found.df, found.p], [30 * means.var(), 2, chi2.sf(30 * means.var(), 2)], 1e-5)
    (row,) = fit.profile("d['III']", threads=1)
    assert row["upper"] == pytest.approx(means[2] - means[1] + (0.2 * chi2.ppf(0.95, 1)) ** 0.5, abs=1e-3)
    with pytest.raises(emdsl.InputError, match="no label 'IV'"):
        fitted(MEANS, data, init={"d": {"IV": 0}})
    with pytest.raises(emdsl.InputError, match="neither"):
        fit.profile("d['I'] - d['III']")


def test_wald_does_not_test_an_edge():
    assert fitted(INTERCEPTS, SLEEP).test("tau").p is None


def test_likelihood_ratios():
    plain, intercepts, slopes = (fitted(text, SLEEP) for text in (PLAIN, INTERCEPTS, SLOPES))
    found = emdsl.compare(fitted(INTERCEPTS, SLEEP, fixed={"b": 0}), intercepts)
    assert_allclose([found.statistic, found.df, found.p], R["anova_days"], rtol=1e-4)
    for small in (plain, fitted(INTERCEPTS, SLEEP, fixed={"tau": 1e-6})):
        assert_allclose(emdsl.compare(small, intercepts).p, chi2.sf(R["anova_intercepts"], 1) / 2, rtol=1e-2)
    assert_allclose(emdsl.compare(intercepts, slopes).p, chi2.sf(R["anova_slopes"], [1, 2]).mean(), rtol=1e-4)
    assert emdsl.compare(plain, slopes).p is None


def test_an_edge_at_infinity_is_found():
    found = emdsl.compare(
        fitted(POISSON, ARTICLES), fitted(COUNTS.format("param k : positive", "NegativeBinomial(k, "), ARTICLES)
    )
    assert_allclose(found.p, chi2.sf(R["overdispersion"], 1) / 2, rtol=1e-3)


def test_a_bounded_value_that_is_inside_its_domain():
    text, data = "dim N\nparam {} : positive\nfor i in N:\n    observed y[i] ~ {}", {"y": np.linspace(0.1, 3, 20)}
    found = emdsl.compare(
        fitted(text.format("r", "Exponential(r)"), data), fitted(text.format("k, r", "Gamma(k, r)"), data)
    )
    assert found.p == pytest.approx(chi2.sf(found.statistic, 1))


def test_other_data_are_refused(tmp_path):
    fitted(MIXTURE, two_groups(), K=1).save(tmp_path / "fit.json")
    with pytest.raises(emdsl.InputError, match="different data"):
        emdsl.compare(emdsl.loads(MIXTURE).load(tmp_path / "fit.json"), fitted(MIXTURE, {"y": two_groups()["y"] + 0.1}))


def test_classes_need_the_bootstrap():
    one, two = (fitted(MIXTURE, two_groups(), K=count) for count in (1, 2))
    assert emdsl.compare(one, two).p is None
    assert emdsl.compare(one, two, bootstrap=9).p == 0.1


def test_the_bootstrap_of_a_ratio_across_layouts():
    """The two models sort their rows differently, and the groups' means agree, so the statistic is 0."""
    data = {"Days": np.repeat([0, 1, 2], 6), "Subject": np.arange(18) % 6}
    data["Reaction"] = np.array([-1.0, 0, 1])[(data["Days"] + data["Subject"]) % 3] + 50 * data["Days"]
    assert emdsl.compare(fitted(PLAIN, data), fitted(INTERCEPTS, data), bootstrap=4, threads=1).p == 1


def test_the_bootstrap_agrees_with_the_information():
    fit, seen = fitted(MIXTURE, {**two_groups(), "n": np.full(80, 3)}, weights="n", init={"mu": [5, 0]}), []
    draws = fit.bootstrap(draws=80, progress=lambda *state: seen.append(state[1]))
    assert draws["mu"].shape == (80, 2) and seen == list(range(1, 81))
    assert_allclose(column(draws.table(), "stderr"), column(fit.table(), "stderr"), rtol=0.25)
    assert_allclose(draws.to_frame()["mu[0]"].mean(), fit.params["mu"][0], atol=0.03)
    assert_allclose(fit.bootstrap(draws=3, threads=1)["mu"], draws["mu"][:3])


def test_censored_groups_are_resampled():
    text = "dim N, G\ninput g[N] : G\ninput low[N], high[N] : real\nparam m : real\nfor j in G:\n"
    text += "    latent c[j] ~ Bernoulli(0.5)\nfor i in N:\n    latent x[i] ~ Normal(m + 0.01 * c[g[i]], 1)\n"
    low = np.repeat(np.linspace(-1, 1, 10), 3)
    fit = fitted(text + "    observed x[i] between low[i] and high[i]", {"g": low, "low": low, "high": low + 0.1})
    with pytest.warns(UserWarning, match="draws units"):
        assert fit.bootstrap(draws=60)["m"].std() == pytest.approx(low.std() / 10**0.5, rel=0.25)


def test_new_documents_are_folded_in():
    model = emdsl.load(ROOT / "examples/topics/model.em")
    words = np.array([f"w{at}" for at in range(50)])
    fit = model.fit(
        {"section": np.repeat(["a", "b"], 25), "word": words}, K=2, init={"blend": [[0.9, 0.1], [0.1, 0.9]]}
    )
    new = {"section": ["x"] * 5, "word": ["w0", "w1", "w2", "w40", "other"]}
    folded = fit.refit(new, free=["blend"], unknown="drop")
    assert_allclose(np.sort(folded.params["blend"]), [[0.25, 0.75]], atol=1e-4)
    assert folded.dims["Section"] == ["x"] and any("1 row" in note for note in folded.warnings)
    assert "largest" in fit.summary() and "0.040" in fit.summary()
    with pytest.raises(emdsl.InputError, match="other"):
        fit.refit(new, free=["blend"])


def test_icl():
    selection = emdsl.loads(MIXTURE).select(two_groups(), K=[1, 2])
    chance = selection.fits[1].posterior(two_groups())["z"]
    expected = [selection.fits[0].bic, selection.fits[1].bic - 2 * (chance * np.log(chance)).sum()]
    assert_allclose(selection.to_frame()["icl"], expected, atol=1e-3)


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("plain.em").write_text(PLAIN), Path("mixed.em").write_text(INTERCEPTS)

    def run(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    assert "clustered by Subject" in run("fit", "plain.em", SLEEP, "--cluster", "Subject", "-o", "plain.json")
    assert json.loads(Path("plain.json").read_text())["stderr"]["b"] == pytest.approx(R["linear_clustered"][1], 1e-5)
    run("fit", "mixed.em", SLEEP, "-o", "mixed.json")
    run("estimate", "mixed.em", "mixed.json", SLEEP, "+2 * b", "--robust", "-o", "rows.csv")
    ((name, error),) = pd.read_csv("rows.csv")[["name", "stderr"]].values
    assert (name, error) == ("'+2 * b", pytest.approx(2 * R["linear_clustered"][1], 1e-4))
    assert json.loads(run("estimate", "mixed.em", "mixed.json", SLEEP, "a", "b", "--test", "--json"))[0]["df"] == 2
    found = json.loads(run("compare", "plain.em", "plain.json", "mixed.em", "mixed.json", "--json"))
    assert_allclose(found["statistic"], R["anova_intercepts"], rtol=1e-6)


def test_compare_refuses_the_same_outcomes_in_other_rows():
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=40), "w": rng.normal(size=40), "y": rng.integers(2, size=40)}
    text = "dim N, P\ninput X[N, P] = design(%s)\nparam b[P] : real\n"
    text += "for i in N:\n    observed y[i] ~ Bernoulli(sigmoid(X[i] @ b))\n"
    small, large = emdsl.loads(text % "x").fit(data), emdsl.loads(text % "x * w")
    assert emdsl.compare(small, large.fit({name: values[::-1] for name, values in data.items()})).statistic > 0
    with pytest.raises(ValueError, match="different data"):
        emdsl.compare(small, large.fit(data | {"y": data["y"][::-1]}))


def test_series_are_compared_on_the_same_steps_only():
    text = "dim T\nparam {} : real\nfor t in T:\n    observed y[t] ~ Normal({}, 1) initially given"
    one, two = emdsl.loads(text.format("a", "a * y[t-1]")), emdsl.loads(text.format("a, b", "a * y[t-1] + b * y[t-2]"))
    y = np.random.default_rng(0).normal(size=40)
    with pytest.raises(emdsl.InputError, match="the first 1 in one fit, and 2 in the other"):
        emdsl.compare(one.fit({"y": y}), two.fit({"y": y}))
    squares = [np.linalg.lstsq(np.c_[y[1:-1], y[:-2]][:, :lags], y[2:])[1].item() for lags in (1, 2)]
    found = emdsl.compare(two.fit({"y": y}, fixed={"b": 0}), two.fit({"y": y}))
    assert found.statistic == pytest.approx(squares[0] - squares[1])


def test_data_with_an_empty_row_are_known_again():
    text, data = "dim N\nparam {} : positive\nfor i in N:\n    observed y[i] ~ {}", {"y": [0.5, np.nan, 1, 2.5, 0.7]}
    fits = fitted(text.format("r", "Exponential(r)"), data), fitted(text.format("k, r", "Gamma(k, r)"), data)
    assert emdsl.compare(*fits, data).statistic == pytest.approx(2 * (fits[1].loglik - fits[0].loglik))
