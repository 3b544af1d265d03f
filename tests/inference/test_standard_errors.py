"""Standard errors and intervals against closed forms."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import emdsl

Z = 1.959963984540054
PAIRS = """
dim N, D
param m[D] : real
param S[D, D] : covariance
let ratio = exp(m[0])
let percent = 100 * (exp(m[0]) - 1)
let chance = sigmoid(m[0] + m[1])
let gap = m[1] - m[0]
let rho = S[0, 1] / sqrt(S[0, 0] * S[1, 1])
let share = S[0, 0] / (S[0, 0] + S[1, 1])
let sd = sqrt(S[0, 0])
for i in N:
    observed y[i] ~ MvNormal(m, S)
"""


@pytest.fixture(scope="module")
def pairs():
    y = np.random.default_rng(0).multivariate_normal([0.3, 1], [[1, 2.7], [2.7, 9]], 12)
    return y, emdsl.loads(PAIRS).fit({"y": y})


@pytest.mark.parametrize("saved", [False, True])
def test_derived_intervals_are_images_of_symmetric_ones(pairs, saved, tmp_path):
    (y, fit), sides = pairs, np.array([-Z, Z]) / 12**0.5
    if saved:
        fit.stderr(), fit.save(tmp_path / "fit.json")
        fit = emdsl.loads(PAIRS).load(tmp_path / "fit.json")
    rows, r = {row["name"]: row for row in fit.table(derived=True)}, np.corrcoef(y.T)[0, 1]

    def of_mean(values):
        return values.mean() + sides * values.std()

    expected = {
        "ratio": np.exp(of_mean(y[:, 0])),
        "percent": 100 * np.expm1(of_mean(y[:, 0])),
        "chance": expit(of_mean(y.sum(1))),
        "gap": of_mean(y[:, 1] - y[:, 0]),
        "rho": np.tanh(np.arctanh(r) + sides),
        "share": expit(np.log(y[:, 0].var() / y[:, 1].var()) + sides * 2 * (1 - r * r) ** 0.5),
        "sd": y[:, 0].std() * np.exp(sides / 2**0.5),
    }
    for name, ends in expected.items():
        assert_allclose([rows[name]["lower"], rows[name]["upper"]], ends, rtol=1e-4, err_msg=name)
    assert [name for name in expected if np.isfinite(rows[name]["p"])] == ["percent", "gap", "rho"]


def test_expressions_and_functions(pairs):
    y, fit = pairs
    fit.stderr()
    text, function = pickle.loads(pickle.dumps(fit)).estimate(["m[1] - m[0]", lambda f: np.exp(f.params["m"][0])])
    gaps = y[:, 1] - y[:, 0]
    assert_allclose([text["estimate"], text["z"]], gaps.mean() * np.array([1, 12**0.5 / gaps.std()]), rtol=1e-5)
    assert function["upper"] == pytest.approx(np.exp(y[:, 0].mean() + Z * y[:, 0].std() / 12**0.5), rel=1e-5)
    assert [row["labels"] for row in fit.estimate("2 * m")] == [(0,), (1,)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exp(mm[0])", r"<expression>:1:5: .*'mm'"),
        ("m[0]\nparam x : real", "<expression>"),
        ("__import__('os')", "<expression>"),
        ("m[7]", "7"),
        ("2 + 2", "made of parameters"),
    ],
)
def test_bad_expressions_are_refused(pairs, text, message):
    with pytest.raises((emdsl.ModelError, emdsl.InputError), match=message):
        pairs[1].estimate(text)


@pytest.mark.parametrize("width", [1e7, 1e3, 0.1])
def test_a_prior_on_badly_scaled_coefficients(width):
    rng = np.random.default_rng(1)
    x = rng.integers(1990, 2020, (200, 1)) ** np.arange(4.0)
    y = rng.normal(0.01 * (x[:, 1] - 2005) ** 2)
    text = f"dim N, P\ninput x[N, P] : real\nparam b[P] : real\nprior b ~ Normal(0, {width})\nfor i in N:\n"
    fit = emdsl.loads(text + "    observed y[i] ~ Normal(x[i] @ b, 1)").fit({"x": x, "y": y})
    q, r = np.linalg.qr(np.vstack([x, np.eye(4) / width]))
    errors = np.linalg.norm(np.linalg.inv(r), axis=1)
    assert_allclose(fit.stderr()["b"], errors, rtol=1e-3)
    assert_allclose(fit.params["b"] / errors, np.linalg.solve(r, q[:200].T @ y) / errors, atol=1e-3)


@pytest.mark.parametrize("reference", [0, 2])
def test_an_infinite_coefficient_leaves_the_other_errors(reference):
    """No row of the last group has the outcome, so the slope is that of the other groups alone."""
    text = "dim N, G\ninput g[N] : G\ninput x[N] : real\nparam a, b, d[G] : real\nfor i in N:\n"
    model = emdsl.loads(text + "    observed y[i] ~ Bernoulli(sigmoid(a + d[g[i]] + b * x[i]))")
    rng = np.random.default_rng(0)
    g, x = np.arange(150) % 3, rng.normal(1, 1, 150)
    data = {"g": g, "x": x, "y": (g < 2) * (rng.random(150) < expit(x - 1))}
    fit = model.fit(data, fixed={"d": np.where(np.arange(3) == reference, 0, np.nan)})
    rest = model.fit({name: values[g < 2] for name, values in data.items()}, fixed={"d": [0, None]})
    assert fit.stderr()["b"] == pytest.approx(rest.stderr()["b"], rel=1e-3)
    assert np.isnan(fit.stderr()["d"][2 - reference : 3]).all()
    assert fit.infinite["d"].tolist() == [bool(reference)] * 2 + [not reference] and fit.identified


@pytest.mark.parametrize("name", ["A", "Z"])
def test_many_variances_and_one_of_zero(name):
    text = f"dim {name} = 1\ndim N, D\nparam m[D], L[D, {name}] : real\nparam v[D] : positive\nfor i in N:\n"
    text += f"    latent f[i] ~ MvNormal(0, eye({name}))\n    observed y[i] ~ MvNormal(m + L @ f[i], diag(v))"
    rng = np.random.default_rng(1)
    y = rng.normal(size=(80, 1)) + rng.normal(size=(80, 24))
    y[:, 0] = y[:, 1:].mean(1) + rng.normal(0, 0.15, 80)
    fit = emdsl.loads(text).fit({"y": y}, restarts=1)
    assert_allclose(fit.stderr()["m"], y.std(0) / 80**0.5, rtol=5e-3)
    assert np.isnan(fit.stderr()["v"]).tolist() == [True] + [False] * 23


def test_a_table_of_parameters_that_belong_to_rows():
    text = "dim N, J\nparam m[N] : real\nlet twice = 2 * m\nfor i in N, j in J:\n    observed y[i, j] ~ Normal(m[i], 1)"
    rows = emdsl.loads(text).fit({"y": np.arange(12.0).reshape(3, 4)}).table(derived=True)
    assert_allclose([row["stderr"] for row in rows], [0.5] * 3 + [1] * 3, rtol=1e-5)
