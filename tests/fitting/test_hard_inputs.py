"""Across kinds of model: how the data are presented does not matter, and awkward data get the right answer."""

import fitting_models as models
import numpy as np
import pandas as pd
import pytest
from fitting_models import compiled
from scipy import special, stats

CENSORED = """
dim N
param mu : real
param sigma : positive
for i in N:
    latent u[i] ~ Normal(mu, sigma)
    observed y[i] = max(u[i], 0)
"""
SEQUENCES = models.SWITCHING.replace("dim T", "dim T, S\ninput id[T] : S").replace("in T:", "in T by id:")
ITEMS = """
dim K = 2
dim N, Item, Answer
param w[K], p[K, Item, Answer] : simplex
for i in N:
    latent z[i] ~ Categorical(w)
    for j in Item:
        observed y[i, j] ~ Categorical(p[z[i], j])
"""
VECTOR = """
dim N, D
param mu[D] : real
param cov[D, D] : covariance
for i in N:
    observed y[i] ~ MvNormal(mu, cov)
"""
TOPICS = """
dim K = 2
dim Doc = 0..3
dim N, Word
input doc[N] : Doc
param theta[Doc, K], phi[K, Word] : simplex
for i in N:
    latent z[i] ~ Categorical(theta[doc[i]])
    observed word[i] ~ Categorical(phi[z[i]])
"""


def sequences():
    y = models.regimes()["y"]
    return {"y": y, "id": np.arange(len(y)) // 20}


def answers(rows=150, items=5):
    rng = np.random.default_rng(0)
    return {"y": 1.0 * (rng.random((rows, items)) < rng.choice([0.2, 0.8], (rows, 1)))}


KINDS = {
    "mixture": (models.MIXTURE, models.two_groups),
    "items": (ITEMS, answers),
    "intercept": (models.INTERCEPT, models.grouped),
    "factor": (models.FACTOR, models.one_factor),
    "student": (models.STUDENT, models.heavy_tails),
    "censored": (CENSORED, lambda: {"y": np.maximum(np.random.default_rng(0).normal(0.5, 2, 200), 0)}),
    "sequences": (SEQUENCES, sequences),
}


@pytest.fixture(params=KINDS)
def job(request):
    text, make = KINDS[request.param]
    data = make()
    return compiled(text), data | {"y": data["y"].astype(np.float32).astype(float)}


def assert_same_fit(first, second):
    assert first.converged and second.converged
    assert second.loglik == pytest.approx(first.loglik, abs=1e-5)
    for name, values in first.params.items():  # the sign of a loading is arbitrary
        np.testing.assert_allclose(np.abs(second.params[name]), np.abs(values), rtol=2e-3, atol=2e-3)


def test_the_order_of_rows_and_sequences(job):
    model, data = job
    rows = len(data["y"])
    order = np.argsort(-data["id"], kind="stable") if "id" in data else np.random.default_rng(1).permutation(rows)
    assert_same_fit(model.fit(data), model.fit({name: values[order] for name, values in data.items()}))


def test_layout_and_precision_and_that_arrays_are_left_alone(job):
    model, data = job
    strided = np.asfortranarray(np.repeat(data["y"], 2, axis=0), np.float32)[::2]
    before = {name: values.copy() for name, values in data.items()}
    assert model.fit(data | {"y": strided}).trace == model.fit(data).trace
    np.testing.assert_array_equal(strided, before["y"])
    np.testing.assert_equal(data, before)


def test_weights_are_repeated_rows(job):
    model, data = job
    copies = 1 + data.get("id", np.arange(len(data["y"]))) % 2
    twice = {name: values[copies == 2] + (1000 if name == "id" else 0) for name, values in data.items()}
    repeated = {name: np.concatenate([values, twice[name]]) for name, values in data.items()}
    assert_same_fit(model.fit(data, weights=copies), model.fit(repeated))


def test_the_order_of_columns():
    frame = pd.DataFrame(models.one_factor()["y"]).add_prefix("c")
    fits = [compiled(models.FACTOR).fit(frame, bind={"y": list(order)}) for order in (frame, frame.columns[::-1])]
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-5)
    np.testing.assert_allclose(fits[0].params["psi"], fits[1].params["psi"][::-1], atol=2e-3)


def test_thousands_of_items_a_row():
    data = answers(60, 3000)
    fit = compiled(ITEMS).fit(data)
    joint = (
        np.log(fit.params["w"]) + np.log(fit.params["p"][:, np.arange(3000), data["y"].astype(int)] + 1e-300).sum(-1).T
    )
    assert fit.converged and fit.loglik == pytest.approx(special.logsumexp(joint, axis=1).sum())
    assert len(set(zip(fit.decode(data)["z"], data["y"].mean(1) > 0.5))) == 2


def test_no_complete_row_and_a_row_with_nothing():
    rng = np.random.default_rng(0)
    y = rng.multivariate_normal([1, 2, 3], 0.5 + 0.5 * np.eye(3), 300)
    y[np.arange(300), np.arange(300) % 3] = np.nan
    fit = compiled(VECTOR).fit({"y": y})
    mu, cov = fit.params["mu"], fit.params["cov"]
    laws = [stats.multivariate_normal(mu[seen], cov[np.ix_(seen, seen)]) for seen in ~np.isnan(y)]
    assert fit.loglik == pytest.approx(sum(law.logpdf(row[~np.isnan(row)]) for law, row in zip(laws, y)))
    np.testing.assert_allclose(cov, 0.5 + 0.5 * np.eye(3), atol=0.3)
    assert_same_fit(fit, compiled(VECTOR).fit({"y": np.vstack([y, np.full(3, np.nan)])}))


def test_a_group_with_nothing_in_it():
    model, data = compiled(models.INTERCEPT), models.grouped()
    more = {"group": np.append(data["group"], [999, 999]), "y": np.append(data["y"], [np.nan, np.nan])}
    fit = model.fit(more)
    assert_same_fit(model.fit(data), fit)
    assert fit.posterior_sd(more)["u"][-1] == pytest.approx(fit.params["tau"])


def test_a_document_with_nothing_in_it():
    data = {"doc": [0, 0, 1, 1, 3, 3], "word": ["a", "b", "c", "d", "a", "b"]}
    fit = compiled(TOPICS).fit(data)
    assert fit.loglik == pytest.approx(6 * np.log(0.5), abs=1e-5)
    np.testing.assert_allclose(fit.params["theta"].sum(1), 1)


def test_new_data_that_lack_a_category_or_have_a_new_one():
    fit = compiled(ITEMS).fit(answers())
    assert fit.score({"y": np.ones((1, 5))}) == pytest.approx(np.log(fit.params["w"] @ fit.params["p"][..., 1].prod(1)))
    with pytest.raises(ValueError, match="7"):
        fit.score({"y": np.full((1, 5), 7)})


@pytest.mark.parametrize("weights", [[1, -1, 1], [1, np.nan, 1], [1, np.inf, 1], [0, 0, 0], [1, 1]])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="weight"):
        compiled(CENSORED).fit({"y": [0.0, 1.0, 2.0]}, weights=weights)


def test_a_simplex_used_through_one_element_is_counted_in_full():
    model = compiled(models.MIXTURE.replace("Categorical(w)", "Bernoulli(w[1])"))
    assert model.fit(models.two_groups()).n_params == 5


def test_a_knot_starts_among_the_inputs():
    model = compiled(
        "dim N\ninput x[N] : real\nparam a, b, c, knot : real\nparam s : positive\nfor i in N:\n"
        "    observed y[i] ~ Normal(a + b * x[i] + c * max(x[i] - knot, 0), s)\n"
    )
    rng = np.random.default_rng(0)
    x = rng.uniform(20, 80, 200)
    fit = model.fit({"x": x, "y": rng.normal(100 + 0.2 * x - 2 * np.maximum(x - 55, 0), 3)})
    assert fit.params["knot"] == pytest.approx(55, abs=2)
