from collections import Counter

import numpy as np
import pandas as pd
import pytest
from handmade import given, make_spec, observed, restored
from numpy.testing import assert_allclose, assert_array_equal

from emdsl.runtime.dataset.binding import bind_data
from emdsl.runtime.dataset.dataset import block_profile

VECTOR = make_spec(observed("y", "N D"))
NESTED = (given("cls", labels="Class"), given("school", "Class", labels="School"), observed("y"))
CHAINS = make_spec(given("id", "T", labels="S"), observed("y", "T"), plates="T S", sequence=True, sequence_by="id")


def seeded():
    return np.random.default_rng(1)


def pupils(rows=300):
    rng = seeded()
    cls = rng.integers(0, 20, rows)
    return pd.DataFrame({"cls": cls, "school": cls * 7 % 5, "y": rng.normal(size=rows) + cls})


@pytest.mark.parametrize("divisible", [True, False])
@pytest.mark.parametrize("rows_per_block", [1, 100, 10_000])
def test_nested_blocks_hold_whole_units(divisible, rows_per_block):
    frame = pupils()
    dataset = bind_data(make_spec(*NESTED, plates="N Class School", divisible=divisible), frame)
    blocks = dataset.blocks(rows_per_block)
    assert divisible or len(blocks) == 1
    assert_array_equal(restored(dataset, "y", rows_per_block), frame.y)
    by_school = [dataset.unit_totals(block, "N", block.data["y"]) for block in blocks]
    assert_allclose(dataset.restore("School", by_school, blocks), frame.groupby("school").y.sum())
    by_class = [np.bincount(block.data["cls"], block.data["y"]) for block in blocks]
    assert_allclose(dataset.restore("Class", by_class, blocks), frame.groupby("cls").y.sum())


def test_sequences_keep_their_order_of_time():
    (block,) = bind_data(CHAINS, {"id": [*"babab"], "y": range(5)}).blocks(10)
    assert_array_equal(block.data["y"], [1, 3, 0, 2, 4])
    assert_array_equal(block.first, [1, 0, 1, 0, 0])


def test_frequent_patterns_of_gaps_get_their_own_blocks():
    y = seeded().normal(size=(1000, 3))
    y[::2, 0] = y[1, 1] = y[3] = np.nan
    dataset = bind_data(VECTOR, y)
    shapes = sorted((block.size["N"], block.seen["y"].shape) for block in dataset.blocks(1000))
    assert shapes == [(2, (3, 2)), (498, (3, 1)), (500, (3, 1))]
    assert_array_equal(restored(dataset, "y", 1000), y)
    assert_allclose(dataset.scales()["y"], [np.nanmean(y, 0), np.nanstd(y, 0)])


def test_a_sample_ignores_the_order_of_rows_and_their_units():
    y = seeded().normal(size=(5000, 2))
    first, second = (bind_data(VECTOR, data).sample(100, seeded()) for data in (y, y[::-1] * 1e9))
    assert first.rows == 100
    assert_allclose(first.whole.data["y"] * 1e9, second.whole.data["y"])


def test_a_sample_follows_the_weights():
    dataset = bind_data(make_spec(observed("y")), np.arange(1000), weights=np.r_[999, np.ones(999)])
    sample = dataset.sample(100, seeded())
    assert sample.n == 100 and sample.whole.weight[sample.whole.data["y"] == 0] == 50


def test_a_sample_of_groups_holds_them_whole():
    frame = pupils()
    sample = bind_data(make_spec(*NESTED, plates="N Class School"), frame).sample(2, seeded())
    totals = np.concatenate([sample.unit_totals(block, "N", block.data["y"]) for block in sample.blocks(1)])
    assert np.isclose(totals[:, None], frame.groupby("school").y.sum()).sum() == len(totals) == 2


@pytest.mark.parametrize("spec", [CHAINS, make_spec(observed("y", "T"), plates="T", sequence=True)])
def test_long_sequences_are_sampled_in_stretches(spec):
    sample = bind_data(spec, {"id": np.arange(20_000) // 7001, "y": np.arange(20_000)}).sample(2000, seeded())
    assert 1500 < sample.rows < 2500 and sample.units >= 5
    for block in sample.blocks(500):
        assert block.first[0] == 1 and (np.diff(block.data["y"])[block.first[1:] == 0] == 1).all()


@pytest.mark.parametrize("rows", [1000, 50_000])
def test_equal_rows_merge_into_weights(rows):
    rng = seeded()
    y = rng.choice([0, 1, np.nan], (rows, 2))[:, np.arange(70) // 69]
    x, weight = rng.choice([0.1, 0.2], rows), rng.integers(1, 4, rows)
    dataset = bind_data(make_spec(observed("y", "N D", "binary"), given("x")), {"y": y, "x": x}, weights=weight)
    merged, expected = dataset.merged(), Counter()
    for row, copies in zip(np.nan_to_num(np.c_[y, x], nan=-1).tolist(), weight):
        expected[tuple(row)] += copies
    found = np.nan_to_num(np.c_[restored(merged, "y", 99), restored(merged, "x", 99)], nan=-1)
    assert dict(zip(map(tuple, found.tolist()), merged.whole.weight)) == expected
    assert (merged.n, merged.rows) == (dataset.n, 18)


def test_distinct_rows_are_left_alone():
    dataset = bind_data(VECTOR, seeded().normal(size=(50_000, 2)))
    assert dataset.merged() is dataset


@pytest.mark.parametrize(("groups", "plates"), [(1, "N"), (3, "N"), (100, "N G")])
def test_summaries_keep_each_stratums_count_mean_and_covariance(groups, plates):
    rng = seeded()
    g, weight = rng.integers(0, groups, 5000), rng.uniform(0.5, 2, 5000)
    y = rng.normal(size=(5000, 2)) @ [[1e-9, 1, 0], [0, 1, 0]] + [0, 1e6, 0.1]
    spec = make_spec(given("g", labels="G"), observed("y", "N D"), plates=plates, quadratic_in=("y",))
    merged = bind_data(spec, {"g": g, "y": y}, weights=weight).merged().whole
    assert len(merged.weight) == 4 * groups and (merged.data["y"][2] == 0.1).all()
    for group in range(groups):
        points, copies = merged.data["y"][:2, merged.data["g"] == group], merged.weight[merged.data["g"] == group]
        rows, counts = y[g == group, :2].T, weight[g == group]
        assert_allclose(copies.sum(), counts.sum())
        assert_allclose(np.average(points, 1, copies), np.average(rows, 1, counts))
        assert_allclose(np.cov(points, aweights=copies, ddof=0), np.cov(rows, aweights=counts, ddof=0), rtol=1e-7)


def test_profiles_are_standardised_with_gaps_at_the_mean():
    spec = make_spec(observed("y", "N D"), observed("c", labels="C"))
    (block,) = bind_data(spec, {"y": [[1, 5], [np.nan, 5], [3, 5]], "c": [*"abc"]}).blocks(9)
    assert_allclose(block_profile(spec, block, "N"), np.r_[[[-1, 0, 1]], (3 * np.eye(3) - 1) / np.sqrt(2)])


def test_a_groups_profile_is_the_mean_of_its_rows():
    frame, spec = pupils(), make_spec(*NESTED, plates="N Class School")
    (block,) = bind_data(spec, frame).blocks(1000)
    assert np.corrcoef(block_profile(spec, block, "School")[0], frame.groupby("school").y.mean())[0, 1] > 1 - 1e-12
