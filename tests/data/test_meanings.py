"""What a cell means is the same in every form of the data."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from handmade import given, make_spec, observed, restored
from numpy.testing import assert_allclose, assert_array_equal

import emdsl
from emdsl.language.errors import ModelError
from emdsl.runtime.api.record import OPTIONAL_KEYS
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Dim
from emdsl.runtime.dataset.binding import bind_data

NUMBER = make_spec(observed("y"))
CATEGORY = make_spec(observed("y", labels="C"), indexed="C")
RANKS = ["never", "at times", "always"]
RANKED = "dim N, Cut\n%s\nparam cuts[Cut] : ordered\nfor i in N:\n    observed y[i] %s ~ OrderedProbit(0, cuts)\n"
CHANCE = "dim N\n%s\nparam p : unit\nfor i in N:\n    observed y[i] %s ~ Bernoulli(p)\n"


def forms(cells, folder):
    frame = pl.DataFrame({"y": cells, "other": range(len(cells))})
    frame.write_csv(folder / "data.csv")
    frame.write_parquet(folder / "data.parquet")
    pandas = frame.to_pandas(use_pyarrow_extension_array=True)
    return {"y": cells}, frame, frame.to_arrow(), pandas, folder / "data.csv", folder / "data.parquet"


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ([2**60 + 1, 2**60, None], [2**60, 2**60 + 1]),
        ([Decimal(10**20 + 1), Decimal(10**20), None], [10**20, 10**20 + 1]),
        ([datetime.date(2021, 3, 2), datetime.date(1969, 1, 1), None], ["1969-01-01", "2021-03-02"]),
        (
            [datetime.datetime(2021, 3, 2, 6), datetime.datetime(2021, 3, 2), None],
            ["2021-03-02", "2021-03-02 06:00:00"],
        ),
        (["2.50", "2.5", "N/A"], ["2.5", "2.50"]),
        (["10.00", "9.50", "#NULL!"], ["9.50", "10.00"]),
    ],
)
def test_labels(cells, labels, tmp_path):
    for data in forms(cells, tmp_path):
        dataset = bind_data(CATEGORY, data)
        assert dataset.givens.labels["C"] == labels
        assert_array_equal(restored(dataset, "y"), [1, 0, np.nan])


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        ([datetime.date(1970, 1, 31), None], [30, np.nan]),
        ([datetime.datetime(1969, 12, 31, 18), None], [-0.25, np.nan]),
        ([datetime.datetime(1970, 1, 2, 12, tzinfo=datetime.UTC), None], [1.5, np.nan]),
        (["YES", "no", "tRUE", "0", "NULL"], [1, 0, 1, 0, np.nan]),
    ],
)
def test_numbers(cells, numbers, tmp_path):
    for data in forms(cells, tmp_path):
        assert_array_equal(restored(bind_data(NUMBER, data), "y"), numbers)


@pytest.mark.parametrize("cells", [["3.5", "no"], ["7", "2020-01-01"], ["2020-02-30"], ["1", "1_000"]])
def test_text_among_numbers_is_refused(cells, tmp_path):
    for data in forms(cells, tmp_path):
        with pytest.raises(InputError, match=f"'{cells[-1]}' is not a number"):
            bind_data(NUMBER, data)


def test_labels_that_a_fit_saved_match_the_cells_that_they_came_from():
    """Release 0.1.0 saved every spelling of a number as the number, and a date as its library printed it."""
    days = pd.to_datetime(["2020-01-02", "2020-01-01"])
    for cells, saved in [
        (["007", "1.10"], [1.1, 7]),
        (days, ["2020-01-01 00:00:00", "2020-01-02 00:00:00"]),
        (days.to_numpy(), ["2020-01-01T00:00:00.000000000", "2020-01-02T00:00:00.000000000"]),
        (["NULL", "."], [".", "NULL"]),
        ([1.5, 0.5], ["0.50", "1.50"]),
    ]:
        assert_array_equal(
            restored(bind_data(CATEGORY, {"y": cells}, labels={"C": saved} | OPTIONAL_KEYS["codings"]), "y"), [1, 0]
        )


@pytest.mark.parametrize(("fitted", "later"), [("1.10", "1.1"), ("1.1", "1.10"), ("7", "007")])
def test_another_spelling_in_later_data_is_a_new_label(fitted, later):
    with pytest.raises(InputError, match=f"'{later}' is a new category"):
        bind_data(CATEGORY, [later], labels=bind_data(CATEGORY, [fitted, "2"]).givens.labels)


def test_labels_used_in_arithmetic_are_numbers():
    spec = make_spec(given("dose", labels="D"), observed("y"), dims=[Dim("D", numeric=True)])
    assert bind_data(spec, {"dose": ["0.50", "0.5", "02"], "y": [1, 2, 3]}).givens.labels["D"] == [0.5, 2]


def test_ranks_follow_a_declared_order(tmp_path):
    rank = np.repeat([0, 1, 2], [1000, 3000, 2000])
    words, plain = np.take(RANKS, rank), emdsl.loads(RANKED % ("", ""))
    declared = emdsl.loads(RANKED % (f"dim Level = {json.dumps(RANKS)}", ": Level"))
    frame = pd.DataFrame({"y": pd.Categorical(words, RANKS, ordered=True)})
    frame.to_csv(tmp_path / "data.csv", index=False)
    want = plain.fit({"y": rank}).params["cuts"]
    for fit in (plain.fit(frame), plain.fit(pa.table(frame)), declared.fit(tmp_path / "data.csv", memory="200kB")):
        assert_allclose(fit.params["cuts"], want, atol=1e-5)
        assert "Order of y: never < at times < always" in fit.summary()
        assert_allclose(fit.score({"y": words}), fit.loglik)
        assert set(fit.simulate(N=99)["y"]) == set(RANKS)
    for data, options in [({"y": pd.Categorical(words, RANKS)}, {}), (tmp_path / "data.csv", {"memory": "200kB"})]:
        with pytest.raises(InputError, match=r"(?s)no order.*observed y\[i\] : Level ~"):
            plain.fit(data, **options)


def test_the_second_outcome_of_a_bernoulli_is_1():
    words, plain = ["well", "ill", "well", "well"], emdsl.loads(CHANCE % ("", ""))
    declared = emdsl.loads(CHANCE % ('dim State = ["well", "ill"]', ": State"))
    assert declared.SPEC.parameters[0].update == "closed"
    for fit in (declared.fit({"y": words}), plain.fit({"y": pd.Categorical(words, ["well", "ill"], ordered=True)})):
        assert_allclose([fit.params["p"], np.exp(fit.score({"y": ["ill"]}))], 0.25)
        assert "well < ill" in fit.summary()
    with pytest.raises(InputError, match="no order"):
        plain.fit({"y": words})
    with pytest.raises(ModelError, match="two values"):
        emdsl.loads(CHANCE % ("dim State = 3", ": State"))


def test_n_leaves_out_rows_in_which_nothing_is_seen(tmp_path):
    text = "dim N\ninput low[N], high[N] : real\nparam m : real\nfor i in N:\n    observed y[i] ~ Normal(m, 1)\n"
    model = emdsl.loads(text + "    latent x[i] ~ Normal(m, 1)\n    observed x[i] between low[i] and high[i]\n")
    (tmp_path / "data.csv").write_text("y,low,high,w\n" + "1,,,1\n,0,,2\n,,,4\n,-inf,,8\n" * 1000)
    for memory in (None, "200kB"):
        fit = model.fit(tmp_path / "data.csv", weights="w", memory=memory)
        assert fit.n == 3000 and fit.bic == pytest.approx(-2 * fit.loglik + np.log(3000))
    with pytest.raises(InputError, match="nothing to fit"):
        model.fit(dict.fromkeys(["y", "low", "high"], [np.nan] * 3))
