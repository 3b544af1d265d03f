import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from handmade import given, make_spec, observed, restored
from numpy.testing import assert_array_equal

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Dim
from emdsl.runtime.dataset.binding import bind_data
from emdsl.runtime.dataset.dimensions import givens_for

NAN = np.nan
ONE = make_spec(observed("y"))
VECTOR = make_spec(observed("y", "N D"), indexed="D")
CATEGORY = make_spec(observed("y", labels="C"), indexed="C")
GROUPED = make_spec(given("g", labels="G"), given("size", "G"), observed("y"), plates="N G")
CHAINS = make_spec(given("id", "T", labels="S"), observed("y", "T"), plates="T S", sequence=True, sequence_by="id")
COLUMNS = {"g": ["b", "a", "b", "c"], "size": [2, 1, 2, 3], "y": [0.5, None, 2.0, 4.0]}


@pytest.mark.parametrize(
    "convert",
    [
        dict,
        pd.DataFrame,
        lambda columns: pd.DataFrame(columns).convert_dtypes(),
        lambda columns: pd.DataFrame(columns).convert_dtypes(dtype_backend="pyarrow"),
        lambda columns: pd.DataFrame(columns).astype({"g": pd.CategoricalDtype([*"zcba"])}).set_index("g"),
        lambda columns: pd.DataFrame(columns).to_records(),
        lambda columns: pd.DataFrame(columns).to_dict("records"),
        lambda columns: columns | {"y": np.ma.masked_equal([0.5, -1, 2, 4], -1)},
        pl.DataFrame,
        lambda columns: pl.LazyFrame(columns).cast({"g": pl.Categorical}),
        pa.table,
        lambda columns: pa.record_batch(columns | {"g": pa.array(columns["g"]).dictionary_encode()}),
    ],
)
def test_every_kind_of_frame_reads_the_same(convert):
    dataset = bind_data(GROUPED, convert(COLUMNS))
    assert dataset.givens.labels["G"] == ["a", "b", "c"]
    assert (dataset.n, dataset.units, dataset.gaps) == (4, 3, {"y": 1})
    assert_array_equal(restored(dataset, "y"), [0.5, NAN, 2, 4])
    assert_array_equal(restored(dataset, "size"), [1, 2, 3])


def test_layout_and_type_do_not_matter_and_the_users_array_is_safe():
    y = np.arange(24.0).reshape(8, 3)
    for form in (y, np.asfortranarray(y), y.astype(np.float32), np.repeat(y, 2, 0)[::2], y.astype(int), y.tolist()):
        (block,) = bind_data(VECTOR, form).blocks(100)
        assert_array_equal(block.data["y"], y.T)
        assert block.data["y"].flags.c_contiguous and block.data["y"].dtype == float
        assert not (np.shares_memory(block.data["y"], form) and block.data["y"].flags.writeable)
    y[0, 0], y[1, 1] = NAN, -99
    before = y.copy()
    assert bind_data(VECTOR, y, missing=-99).gaps == {"y[0]": 1, "y[1]": 1}
    assert_array_equal(y, before)
    assert y.flags.writeable


def test_columns_by_pattern_list_and_label():
    frame = pd.DataFrame({"item2": [1], "id": [2], "Item1 ": [3], "item_n": [4]})
    dataset = bind_data(VECTOR, frame, bind={"y": "ITEM*"}, weights="item_n")
    assert dataset.bind == {"y": ["item2", "Item1 "]} and dataset.givens.labels["D"] == ["item2", "Item1"]
    assert_array_equal(restored(bind_data(VECTOR, frame, bind={"y": "item1,id"}), "y"), [[3, 2]])
    assert_array_equal(restored(bind_data(VECTOR, frame, labels={"D": ["id", "item2"]}), "y"), [[2, 1]])
    later = bind_data(VECTOR, {"y": [[7, 8]]}, bind=dataset.bind, labels=dataset.givens.labels)
    assert_array_equal(restored(later, "y"), [[7, 8]])


@pytest.mark.parametrize(
    ("cells", "labels", "positions"),
    [
        (np.array([10, "9", 9.0, " 10.0"], object), [9, 10], [1, 0, 0, 1]),
        (["10", "1.10", "1.1", "007", "7", "7.0"], ["1.1", "1.10", "007", "7", "10"], [4, 1, 0, 2, 3, 3]),
        (["10", "9", "b", "B"], ["10", "9", "B", "b"], [0, 1, 3, 2]),
        ([True, False], [0, 1], [1, 0]),
        ([2.5, NAN, -1.0], [-1, 2.5], [1, NAN, 0]),
        (np.array([0.1, 2], np.float32), [0.1, 2], [0, 1]),
        ([2**62 + 1, 2**62, -5], [-5, 2**62, 2**62 + 1], [2, 1, 0]),
        (np.array([127, -128], np.int8), [-128, 127], [1, 0]),
        (["NA", "", "x", None], ["x"], [NAN, NAN, 0, NAN]),
        (np.array(["2020-02-01", "2019-01-01"], "M8[D]"), ["2019-01-01", "2020-02-01"], [1, 0]),
    ],
)
def test_labels_from_the_data(cells, labels, positions):
    dataset = bind_data(CATEGORY, {"y": cells})
    assert repr(dataset.givens.labels["C"]) == repr(labels)
    assert_array_equal(restored(dataset, "y"), positions)


def test_many_labels_agree_with_numpy():
    numbers = np.random.default_rng(0).integers(0, 3000, 20_000) * 10**9
    for cells in (numbers, numbers + 0.5, np.char.add("id", numbers.astype(str))):
        labels, positions = np.unique(cells, return_inverse=True)
        dataset = bind_data(CATEGORY, cells)
        assert dataset.givens.labels["C"] == labels.tolist()
        assert_array_equal(dataset.whole.data["y"], positions)


def test_declared_labels_win_over_spellings_of_empty():
    spec = make_spec(observed("y", labels="C"), dims=[Dim("C", ("NA", "EU", "1"))])
    assert_array_equal(restored(bind_data(spec, ["EU", "NA", "NaN", "1.0"]), "y"), [1, 0, NAN, 2])


def test_doubtful_spellings_are_noted():
    assert "'Yes' and 'yes'" in bind_data(CATEGORY, ["Yes", "yes"]).notes[0]


def test_later_data_keep_the_categories_and_may_bring_new_groups():
    assert_array_equal(restored(bind_data(CATEGORY, ["c"], labels={"C": ["a", "c"]}), "y"), [1])
    with pytest.raises(InputError, match="row 1 .*'b' is a new category"):
        bind_data(CATEGORY, ["c", "b"], labels={"C": ["a", "c"]})
    assert bind_data(GROUPED, COLUMNS, labels={"G": ["x"]}).givens.labels["G"] == ["a", "b", "c"]


def test_settings():
    spec = make_spec(observed("y"), dims=[Dim("K", (0, 1), settable=True)], indexed="K", consts={"spread": 1.0})
    givens = givens_for(spec, {"K": "3", "spread": "0.5", "N": 7})
    assert (givens.size, givens.const) == ({"K": 3, "N": 7}, {"spread": 0.5})
    for settings, message in [
        ({"sprad": 1}, "Did you mean 'spread'"),
        ({"K": 0}, "whole"),
        ({"spread": "x"}, "number"),
    ]:
        with pytest.raises(InputError, match=message):
            bind_data(spec, [1.0], settings=settings)


def test_size_rules_give_sizes_and_check_them():
    spec = make_spec(observed("y", labels="#y"), indexed="Cut", size_rules=(("#y", "Cut", 1, "one more than cuts"),))
    assert bind_data(spec, [5, 1, 3]).givens.size["Cut"] == 2
    with pytest.raises(InputError, match="one more than cuts"):
        bind_data(spec, [5, 1, 3], settings={"Cut": 3})


@pytest.mark.parametrize(
    ("support", "value"),
    [("positive", 0), ("nonnegative", -1), ("unit", 1.5), ("open_unit", 1), ("count", 0.5), ("binary", 2)],
)
def test_supports(support, value):
    with pytest.raises(InputError, match=f"row 'b' of the index, column 'v': {value} is not possible"):
        frame = pd.DataFrame({"v": [NAN, value]}, index=["a", "b"])
        bind_data(make_spec(observed("y", support=support)), frame, bind={"y": "v"})


@pytest.mark.parametrize(
    ("spec", "data", "options", "message"),
    [
        (ONE, [1, 2], {"weights": [1, -1]}, "row 1 .*-1 is not possible"),
        (ONE, [1, 2], {"weights": [1, NAN]}, "weight is empty"),
        (ONE, [1, 2], {"weights": [1, np.inf]}, "infinite"),
        (ONE, [1, 2], {"weights": [0, 0]}, "no rows are left"),
        (ONE, [1, 2], {"weights": [1]}, "2 rows"),
        (ONE, [1, 2], {"bind": {"z": "a"}}, "not an input or an observation"),
        (ONE, np.ones((3, 2)), {}, r"shape \(3, 2\)"),
        (ONE, [1j], {}, "not a number"),
        (ONE, [], {}, "no rows"),
        (ONE, None, {}, "not NoneType"),
        (VECTOR, [[1], [1, 2]], {}, "differ in length"),
        (VECTOR, pd.DataFrame({"a": [1]}), {}, "bind={'y': 'item"),
        (GROUPED, [1, 2], {}, "not one array"),
        (GROUPED, COLUMNS | {"y": [1]}, {}, "differ in their number of rows"),
        (
            GROUPED,
            COLUMNS | {"size": [2, 1, 5, 3]},
            {},
            "row 2 .*constant within each G, but 'b' has 5 here and 2 in row 0",
        ),
        (GROUPED, COLUMNS | {"size": [1, 2]}, {}, "size 2 according to the length of size, but 3"),
        (CHAINS, {"id": [1, 2, 1], "y": [1, 2, 3]}, {"weights": [1, 1, 0]}, "from 1 in row 0 .* to 0 in row 2"),
        (CATEGORY, [None], {}, "no labels"),
        (make_spec(observed("y", gaps_refused="x needs it")), [1, NAN], {}, "row 1 .*x needs it"),
        (make_spec(observed("y", "N D", "simplex")), [[0.5, 0.4]], {}, "sum to 0.9"),
        (make_spec(observed("y", labels="C"), dims=[Dim("C", numeric=True)]), ["a"], {}, "arithmetic"),
        (make_spec(observed("y", labels="C"), dims=[Dim("C", mentioned=("male",))]), ["Male"], {}, "mean 'Male'"),
    ],
)
def test_faults_are_named(spec, data, options, message):
    with pytest.raises(InputError, match=message):
        bind_data(spec, data, **options)


def test_rows_of_weight_zero_add_nothing_and_keep_their_place():
    dataset = bind_data(GROUPED, COLUMNS | {"y": [1, "junk", 2, 3], "size": [2, None, 2, 3]}, weights=[1, 0, 0.5, 2])
    assert (dataset.n, dataset.rows, dataset.givens.labels["G"]) == (3.5, 3, ["b", "c"])
    assert_array_equal(restored(dataset, "y"), [1, NAN, 2, 3])
    chains = bind_data(CHAINS, {"id": [1, 2, 1], "y": [np.inf, 2, 3]}, weights=[0, 2, 0])
    assert_array_equal(restored(chains, "y"), [NAN, 2, NAN])


def test_empty_inputs():
    spec = make_spec(given("x", used_by=("y",)), given("top", only_bound=True), observed("y"))
    data = {"x": [1, NAN, 3], "top": [NAN, np.inf, 1], "y": [1, NAN, 3]}
    dataset = bind_data(spec, data)
    assert np.isfinite(dataset.whole.data["x"]).all()
    assert_array_equal(dataset.whole.data["top"], data["top"])
    data["x"][2] = NAN
    with pytest.raises(InputError, match="row 2 .*column 'x'.*drop_incomplete=True"):
        bind_data(spec, data)
    dataset = bind_data(spec, data, drop_incomplete=True)
    assert dataset.n == 2 and "left out 1 row with an empty input (x)" in dataset.notes[0]


def test_a_declared_group_may_have_no_rows():
    spec = make_spec(*GROUPED.columns, plates="N G", dims=[Dim("G", ("z", "a", "b", "c", "d"))])
    assert_array_equal(restored(bind_data(spec, COLUMNS), "size", 1), [NAN, 1, 2, 3, NAN])
    assert_array_equal(restored(bind_data(spec, COLUMNS | {"size": range(5)}), "size", 1), range(5))


def test_variables_on_no_plate():
    spec = make_spec(given("g", labels="G"), given("size", "G"), given("table", "G J"), observed("y"), indexed="G")
    table = np.arange(6.0).reshape(3, 2)
    givens = bind_data(spec, COLUMNS | {"table": table}).givens
    assert_array_equal(givens.data["size"], [1, 2, 3])
    assert_array_equal(givens.data["table"], table)


def test_samples_of_different_lengths():
    spec = make_spec(observed("a", "N"), observed("b", "M"), plates="")
    for data in ({"a": [1, 2, 3], "b": [4]}, pd.DataFrame({"a": [1, 2, 3], "b": [4, NAN, NAN]})):
        dataset = bind_data(spec, data)
        assert (dataset.n, len(dataset.blocks(1)), dataset.givens.size) == (4, 1, {"N": 3, "M": 1})
        assert_array_equal(dataset.givens.data["b"], [4])
