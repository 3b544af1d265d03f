import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
from handmade import given, make_spec, observed
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import CubicSpline

import emdsl
from emdsl.cli.main import main
from emdsl.language.checker import check_source
from emdsl.language.errors import ModelError
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.dataset.binding import bind_data

LINEAR = """dim N, P
input x[N, P] = design(%s)
param b[P] : real
param s : positive
for i in N:
    observed y[i] ~ Normal(x[i] @ b, s)
"""
RICH = "a * u + factor(k) + spline(v, 4) + poly(log(w), 2)"
GROUPED = """dim N, G, P, Q
input g[N] : G
input x[N, P] = design(0 + u + poly(v, 2))
input z[G, Q] = design(kind + log(size))
param b[P], c[Q] : real
param s, t : positive
for j in G:
    latent level[j] ~ Normal(z[j] @ c, t)
for i in N:
    observed y[i] ~ Normal(level[g[i]] + x[i] @ b, s)
"""


def table(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    labels = {name: rng.choice(list(levels), rows) for name, levels in {"a": "pq", "c": "LMH", "d": "ST"}.items()}
    numbers = {name: rng.normal(size=rows).round(6) for name in "uvy"}
    return pd.DataFrame(labels | numbers | {"k": rng.choice([2, 5, 10], rows), "w": rng.uniform(1, 9, rows).round(6)})


def bound(formula, data, **options):
    column = given("x", "N P", formula=check_source(LINEAR % formula, "m.em").variables["x"].formula)
    return bind_data(make_spec(column, observed("y"), indexed="P"), data, **options)


def matrix(formula, data, **options):
    dataset = bound(formula, data, **options)
    return pd.DataFrame(dataset.whole.data["x"].T, columns=dataset.givens.labels["P"])


def assert_same_span(ours, theirs):
    ranks = [np.linalg.matrix_rank(each, 1e-8) for each in (ours, theirs, np.c_[ours, theirs])]
    assert ranks == [ranks[0]] * 3


@pytest.mark.parametrize(
    ("formula", "labels"),
    [
        ("u + a * c", "Intercept u a[q] c[L] c[M] a[q]:c[L] a[q]:c[M]"),
        ("c:a + a + c", "Intercept a[q] c[L] c[M] c[L]:a[q] c[M]:a[q]"),
        ("0 + u + a + d", "u a[p] a[q] d[T]"),
        ("a:d - 1", "a[p]:d[S] a[q]:d[S] a[p]:d[T] a[q]:d[T]"),
        ("a / u", "Intercept a[q] a[p]:u a[q]:u"),
        ("(u + v + w)^2 - u:w", "Intercept u v w u:v v:w"),
        ('factor(k) + factor(c, "M")', "Intercept k[5] k[10] c[H] c[L]"),
        ("-1 + log( w )+I(u ^2/(v*w))", "log(w)|I(u^2/(v * w))"),
        ('poly(u,2) + I(a=="q")', 'Intercept|poly(u, 2)[1]|poly(u, 2)[2]|I(a == "q")[1]'),
    ],
)
def test_columns_have_the_order_of_model_matrix(formula, labels):
    assert list(matrix(formula, table())) == labels.split("|" if "|" in labels else None)


@pytest.mark.parametrize("seed", range(40))
def test_random_formulas_span_what_patsy_gives(seed):
    rng, data = np.random.default_rng(seed), table(400)
    words = {name: name for name in "acduv"} | {"factor(k)": "C(k)", "log(w)": "np.log(w)", "I(u^3)": "I(u**3)"}
    unused = rng.permutation(list(words)).tolist()

    def grown(size):
        if size == 1:
            word = unused.pop()
            return word, words[word]
        left, operator = rng.integers(1, size), rng.choice(["+", "*"])
        return tuple(f"({one} {operator} {other})" for one, other in zip(grown(left), grown(size - left)))

    ours, theirs = grown(rng.integers(1, 5))
    if rng.random() < 0.5:
        one, other = (pair for pair in (grown(1), grown(1)))
        ours, theirs = (f"{whole} + {a} + {a}:{b}" for whole, a, b in zip((ours, theirs), one, other))
    start = rng.choice(["", "0 + "])
    ours, theirs = (
        matrix(start + ours, data),
        patsy.dmatrix(start + theirs, data, eval_env=patsy.EvalEnvironment([{"np": np}])),
    )
    assert ours.shape == theirs.shape
    assert_same_span(ours, theirs)


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("I(u - v - 2 / w * -u^2)", lambda d: d.u - d.v + 2 / d.w * d.u**2),
        ("I(" + " + ".join(["u"] * 1500) + ")", lambda d: 1500 * d.u),
        ('I(-1 < u <= 0 or not v > 0 and a != "p")', lambda d: d.u.between(-1, 0) | (d.v <= 0) & (d.a == "q")),
        (
            "sin(2 * pi * (u if v > 0 else max(w, 3) % 2))",
            lambda d: np.sin(2 * np.pi * d.u.where(d.v > 0, d.w.clip(3))),
        ),
    ],
    ids=["precedence", "a long sum", "conditions", "functions"],
)
def test_arithmetic(text, function):
    assert_allclose(matrix(text, table()).iloc[:, 1], function(table()), atol=1e-9)


def test_bases_are_those_of_r():
    heights = {"t": np.arange(58, 73), "y": np.zeros(15)}  # R's `women`
    assert_allclose(
        matrix("0 + spline(t, 5)", heights).iloc[1], [0.007592323, 0, -0.08670223, 0.2601067, -0.1734045], atol=1e-7
    )
    five = matrix("0 + poly(t, 2)", {"t": 1e9 + np.arange(5), "y": np.zeros(5)})
    assert_allclose(five.T, [np.arange(-2, 3) / 10**0.5, np.array([2, -1, -2, -1, 2]) / 14**0.5], atol=1e-6)


def test_a_spline_is_natural_with_knots_at_quantiles_and_goes_on_as_a_line():
    data = table(5000)
    givens = bound("spline(v, 5)", data).givens
    knots = np.quantile(data.v, np.linspace(0, 1, 6))
    assert_allclose(givens.codings["x: spline(v, 5)"], knots)
    curve, v = CubicSpline(knots, [1, -2, 0, 3, 1, 2], bc_type="natural"), np.linspace(-9, 9, 50)
    inside = v.clip(knots[0], knots[-1])
    later = matrix("spline(v, 5)", {"v": v, "y": v}, labels=givens.labels | givens.codings)
    assert_same_span(later, np.c_[later, curve(inside) + (v - inside) * curve(inside, 1)])


def test_a_weight_counts_copies():
    data, copies = table(), np.random.default_rng(0).integers(0, 4, 200)
    written_out = matrix(RICH, data.loc[data.index.repeat(copies)])
    assert_allclose(
        matrix(RICH, data, weights=copies).to_numpy().repeat(copies[copies > 0], 0), written_out, atol=1e-12
    )


def test_a_frame_declares_the_reference_and_any_name_can_be_read():
    data = table().rename(columns={"c": "in $(x)"})
    data["flag"], order = data.u > 0, ["M", "L", "unused", "H"]
    for frame in (
        data.astype({"in $(x)": pd.CategoricalDtype(order)}),
        pl.from_pandas(data).cast({"in $(x)": pl.Enum(order)}),
    ):
        assert list(matrix("0 + flag + `in $(x)`", frame)) == ["flag[0]", "flag[1]", "in $(x)[L]", "in $(x)[H]"]


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("uu", {}, "no column 'uu', which the formula of x names"),
        ("u + v", {"v": np.nan}, "row 3 .*column 'v': the cell is empty"),
        ("log(w)", {"w": 0}, r"row 3 .*log\(w\) is -inf, where w is 0"),
        ("log(a)", {}, "column 'a': .* is not a number"),
        ("u", {"u": "?"}, r"holds numbers, but also '\?'"),
        ('factor(a, "z")', {}, "'z' is not a level of a"),
        ("poly(k, 3)", {}, "more than 3 distinct values"),
        ("spline(0 * u, 2)", {}, "too few distinct"),
        ("factor(0 * u)", {}, "two levels"),
    ],
)
def test_faults_in_the_data_are_named(formula, change, message):
    data = table().astype(object)
    for name, value in change.items():
        data.loc[3, name] = value
    with pytest.raises(InputError, match=message):
        bound(formula, data)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("u + 2", "number is no term"),
        ("u^2", r"I\(x\^2\)"),
        ("ns(u, 3)", "Write spline"),
        ("open(u)", "unknown function"),
        ("log(poly(u, 2))", "several columns"),
        ("u + (1 | a)", "fixed effects only"),
        ("prior + u", "backticks"),
        ("Sepal.Length", "backticks"),
        ("1", "reads no column"),
        (" * ".join(f"u{at}" for at in range(40)), "more terms"),
    ],
)
def test_mistakes_in_a_formula_are_named(formula, message):
    with pytest.raises(ModelError, match=message):
        check_source(LINEAR % formula, "m.em")


def test_only_a_column_that_others_span_is_named():
    data = table(9000).assign(year=lambda frame: 2000 + frame.w.round(), rare=np.arange(9000) == 7777)
    assert not bound("year + I(year^2) + I(year^3) + rare", data).notes
    first, second = bound("u + w + v + I(u - 2 * v) + I(0 * w)", data).notes
    assert "'I(u - 2 * v)' of x is a combination of 'u', 'v'," in first and "'I(0 * w)' of x is 0" in second


def test_incomplete_rows_are_dropped_with_their_levels():
    data = table()
    data.loc[3, ["a", "u"]] = "lone", np.nan
    pd.testing.assert_frame_equal(matrix(RICH, data, drop_incomplete=True), matrix(RICH, data.drop(3)))


def test_a_fit_keeps_its_levels_and_knots(tmp_path):
    data, model = table(), emdsl.loads(LINEAR % RICH)
    fit, x = model.fit(data.rename(columns={"u": "U2"}), bind={"u": "U2"}), matrix(RICH, data).to_numpy()
    assert_allclose(fit.params["b"], np.linalg.lstsq(x, data.y)[0], atol=1e-7)
    fit.save(tmp_path / "fit.json")
    data = data.rename(columns={"u": "U2"})
    few = data[(data.a == "q") & (data.k == 5)]
    for same in (fit, model.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(same.score(few, each=True), fit.score(data, each=True)[few.index])
        assert_allclose(same.simulate(inputs=few.drop(columns="y"))["x"], x[few.index])
    with pytest.raises(InputError, match="column 'a': 'r' is a new level of a"):
        fit.score(few.assign(a="r"))
    assert model.fit(fit.simulate(inputs=data)).dims == fit.dims


def test_the_command_line_simulates_what_it_can_fit_and_reports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.em").write_text(LINEAR % RICH)
    table().to_csv("data.csv", index=False)
    for command in (
        "fit m.em data.csv -o fit.json --report fit.html",
        "simulate m.em fit.json --inputs data.csv -o new.csv",
        "fit m.em new.csv",
    ):
        assert main(command.split()) == 0
    assert "a[q]:u" in (tmp_path / "fit.html").read_text(encoding="utf-8")
    assert_array_equal(pd.read_csv("new.csv").a, table().a)


def test_inputs_of_a_simulation_are_read_as_the_data_were(tmp_path):
    table()[["u", "y"]].to_csv(tmp_path / "data.csv", index=False, header=False, encoding="utf-16")
    fit = emdsl.loads(LINEAR % "u").fit(tmp_path / "data.csv", columns=["u", "y"], encoding="utf-16")
    assert_allclose(fit.simulate(inputs=tmp_path / "data.csv")["u"], table().u)


def test_parts_have_the_columns_of_the_whole(tmp_path):
    data, model = table(6000).sort_values(["a", "v"]).assign(copies=np.arange(6000) % 3), emdsl.loads(LINEAR % RICH)
    data.to_csv(tmp_path / "data.csv", index=False)
    whole = model.fit(data, weights="copies")
    for source in (tmp_path / "data.csv", dd.from_pandas(data, 5)):
        parted = model.fit(source, weights="copies", memory="1MB")
        assert len(parted._dataset.parts.stored) > 3 and parted.dims == whole.dims
        parted._dataset.close()
        assert_allclose(parted.params["b"], whole.params["b"], atol=1e-7)


def test_designs_of_rows_and_of_groups_together(tmp_path):
    data, model = table(3000), emdsl.loads(GROUPED)
    data["g"] = np.arange(3000) % 60
    data = data.assign(kind=np.where(data.g % 3, "town", "city"), size=1 + data.g, y=data.y + np.sin(data.g))
    by_hand = emdsl.loads(
        GROUPED.replace("= design(0 + u + poly(v, 2))", ": real").replace("= design(kind + log(size))", ": real")
    )
    x, z = (
        np.c_[data.u, data.v - data.v.mean(), data.v**2 - (data.v**2).mean()],
        np.c_[np.ones(3000), data.g % 3 > 0, np.log(1 + data.g)],
    )
    want = by_hand.fit({"g": data.g, "y": data.y, "x": x, "z": z})
    data.to_csv(tmp_path / "data.csv", index=False)
    for fit in (model.fit(data), model.fit(tmp_path / "data.csv", memory="500kB")):
        assert fit.dims["Q"] == ["Intercept", "kind[town]", "log(size)"]
        assert_allclose([fit.loglik, *fit.params["c"]], [want.loglik, *want.params["c"]], atol=1e-4)
    with pytest.raises(InputError, match=r"log\(size\).*constant within each G"):
        model.fit(data.assign(size=data.w))


def test_an_estimator_takes_the_columns_of_the_formula():
    data, model = table(), emdsl.loads(LINEAR % "u * v")
    for X in (data[["v", "u"]], data[["u", "v"]].to_numpy()):
        assert_allclose(emdsl.Estimator(model, target="y").fit(X, data.y).params_["b"], model.fit(data).params["b"])
