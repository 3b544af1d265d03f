import csv
import io
import json
import tempfile
import tracemalloc

import numpy as np
import pandas as pd
import psutil
import pytest
from scale_cases import MODELS, ROWS, assert_same_fit, fit_in_memory, frame, model, write_files

import emdsl
from emdsl.cli.main import main
from emdsl.data.excerpts import excerpts
from emdsl.data.layout import Layout
from emdsl.runtime.dataset.tables import FileHints
from emdsl.runtime.objective import engine
from emdsl.scale.budget import parse_memory

LITTLE = "1MB"


def streamed(name, data, **keywords):
    fit = model(name).fit(data, **{"memory": LITTLE, **keywords})
    assert fit._dataset.in_parts
    return fit


@pytest.mark.parametrize(("name", "suffix"), list(zip(MODELS, [".csv", ".csv.gz", ".parquet", ".parquet", ".csv"])))
def test_files_in_parts_give_the_fit_in_memory(name, suffix, tmp_path):
    files, expected = write_files(frame(name), tmp_path, suffix), fit_in_memory(name)
    fit = streamed(name, files)
    assert_same_fit(fit, expected)
    assert expected.score(files, memory=LITTLE) == pytest.approx(expected.loglik, rel=1e-12)
    for parameter, error in expected.stderr().items():
        np.testing.assert_allclose(fit.stderr()[parameter], error, rtol=1e-2)


def test_plain_em_takes_the_same_steps_with_gaps_and_weights(tmp_path):
    data = frame("rows").assign(copies=np.arange(ROWS) % 3)
    data.loc[:1500, "copies"] = 0  # whole parts have no rows left
    data.loc[0, "colour"] = "never counted"
    data.loc[5000::7, "y"] = np.nan  # and only some have gaps
    start = {"w": [0.5, 0.5], "mu": [-1, 2], "sd": [1, 2], "shows": np.full((2, 3), 1 / 3)}
    options = {"init": start, "weights": "copies", "accelerate": False, "max_iter": 4, "tol": 0}
    fit, expected = streamed("rows", write_files(data, tmp_path, ".csv"), **options), model("rows").fit(data, **options)
    np.testing.assert_allclose(fit.trace, expected.trace, rtol=1e-12)
    assert (fit.n, fit.gaps, fit.dims) == (expected.n, expected.gaps, expected.dims)


def test_a_pattern_that_fits_in_memory_is_read_whole(tmp_path):
    data, fit = frame("rows"), fit_in_memory("rows")
    files = write_files(data, tmp_path, ".parquet")
    data.iloc[-2000:, ::-1].to_parquet(tmp_path / "part11.parquet")  # columns are matched by name
    assert model("rows").fit(files).trace == fit.trace
    np.testing.assert_array_equal(fit.posterior(files)["z"], fit.posterior(data)["z"])
    data[["y"]].to_parquet(tmp_path / "part12.parquet")
    with pytest.raises(ValueError, match=r"no column 'colour', which .*part12.parquet must share"):
        fit.score(files)
    with pytest.raises(ValueError, match="no file matches"):
        fit.score(str(tmp_path / "*.tsv"))


@pytest.mark.parametrize(
    ("suffix", "count", "place"),
    [(".csv", 1, r"row 5501 \(line 5502 of .*part9.csv\)"), (".parquet", 3, "row 1501 of .*part11.parquet")],
)
def test_a_bad_cell_is_named_after_the_rows_were_regrouped(suffix, count, place, tmp_path):
    data = frame("groups")
    data.loc[5500, "x"] = np.nan
    files = write_files(data, tmp_path, suffix, count)
    with pytest.raises(ValueError, match=f"{place}, column 'x': the cell is empty"):
        streamed("groups", files)
    data.loc[5600::40, "x"] = np.nan
    fit = streamed("groups", write_files(data, tmp_path, suffix, count), drop_incomplete=True, max_iter=0)
    assert fit.n == ROWS - 11
    assert fit.warnings[0].startswith("left out 11 rows with an empty input (x), from row")


def test_faults_that_no_single_part_shows(tmp_path):
    data = frame("nested")
    data.loc[data.index[data["class"] == 7][:2], "school"] = [150, 151]
    with pytest.raises(ValueError, match=r"school must be constant within each Class, but.* 7 "):
        streamed("nested", write_files(data, tmp_path, ".parquet"))
    data, path = frame("summaries").assign(note=""), tmp_path / "totals.csv"
    pd.concat([data, data.sum().to_frame().T.assign(note="Total")]).to_csv(path, index=False)
    with pytest.raises(ValueError, match=r"line 6002 of totals.csv holds the totals"):
        streamed("summaries", path)
    path.write_text("x;y\n" + "1.5;2\n" * 20_000 + "1,234;2\n")
    with pytest.raises(ValueError, match="Use one decimal mark"):
        streamed("summaries", path)
    path.write_text("x,y\n" + "1.5,2\n" * 20_000 + "1,2,3\n")
    with pytest.raises(ValueError, match=r"totals.csv, line 20002: the header has 2 fields"):
        streamed("summaries", path)


def test_an_impossible_row_is_named(tmp_path):
    start = {**fit_in_memory("rows").params, "shows": [[0, 0.5, 0.5]] * 2}
    with pytest.raises(ValueError, match=r"row 1998 of .*part11.parquet of the data has probability 0"):
        streamed("rows", write_files(frame("rows"), tmp_path, ".parquet"), init=start)


def test_a_unit_past_the_limit_is_refused(tmp_path):
    data = frame("sequences")
    data.loc[::2, "subject"] = 42
    files = write_files(data, tmp_path, ".parquet")
    with pytest.raises(ValueError, match=r"the sequence of Subject 42 must be in memory at once.*limit is [\d,]+ rows"):
        streamed("sequences", files)
    one = emdsl.loads(MODELS["sequences"].replace(" by subject", "").replace("input subject[T] : Subject", ""))
    with pytest.raises(ValueError, match="the data are one sequence, which must be in memory at once"):
        one.fit(files, memory=LITTLE)


def test_a_unit_larger_than_a_part_stays_whole(tmp_path):
    data, fit = frame("sequences"), fit_in_memory("sequences")
    data.loc[::10, "subject"] = 42
    assert fit.score(write_files(data, tmp_path, ".parquet"), memory=LITTLE) == pytest.approx(fit.score(data), 1e-12)


def test_nothing_is_left_on_disk_after_a_fit_or_a_failure(tmp_path, monkeypatch):
    files, spill = write_files(frame("rows"), tmp_path, ".csv", 1), tmp_path / "spill"
    spill.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spill))

    def in_use():
        process = psutil.Process()
        return process.num_fds(), list(spill.iterdir())

    def fail(*_):
        assert in_use() != before
        raise ZeroDivisionError

    before = in_use()
    fit = streamed("rows", files, max_iter=2)
    assert in_use() == before
    with pytest.raises(ZeroDivisionError):
        streamed("rows", files, progress=fail)
    assert in_use() == before
    write_files(frame("rows").iloc[5:], tmp_path, ".csv", 1)
    with pytest.raises(ValueError, match="the data have changed since the fit"):
        fit.stderr()


def test_memory_stays_within_the_budget(tmp_path, monkeypatch):
    fit, path = fit_in_memory("groups"), tmp_path / "large.parquet"
    x, y = np.random.default_rng(0).normal(size=(2, 150_000))
    pd.DataFrame({"group": np.arange(len(x)) % 5000, "x": x, "size": 1.0, "y": y}).to_parquet(path)
    fit.score(write_files(frame("groups"), tmp_path, ".parquet"), memory=LITTLE)  # imports are not data
    monkeypatch.setattr(engine, "_ALLOCATOR_PRIMER_CELLS", 0)  # never touched, so it takes no memory, but is traced
    peaks = {}
    for memory in ("10MB", "30GB"):
        tracemalloc.start()
        fit.score(path, memory=memory)
        peaks[memory] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peaks["10MB"] < 10e6 < peaks["30GB"]


def test_the_command_line_selects_on_streamed_files(tmp_path, capsys):
    (tmp_path / "m.em").write_text(MODELS["rows"])
    arguments = ["select", str(tmp_path / "m.em"), write_files(frame("rows"), tmp_path, ".parquet"), "--over", "K=1..2"]
    assert main([*arguments, "--memory", LITTLE, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["best"] == {"K": 2}
    assert found["fits"][1]["loglik"] == pytest.approx(fit_in_memory("rows").loglik, abs=1e-4)
    assert main([*arguments, "--memory", "plenty"]) == 2
    assert "a size such as 400MB" in capsys.readouterr().err


def test_sizes_of_memory():
    assert [parse_memory(each) for each in ("400MB", "1.5 GiB", "2g", 10**6, 2e9)] == [4e8, 1.5 * 2**30, 2e9, 1e6, 2e9]
    for bad in (-1, 400, "", "GB", True, float("inf")):
        with pytest.raises(ValueError, match="memory must be"):
            parse_memory(bad)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_excerpts_end_where_records_do(ending, tmp_path):
    cells = np.random.default_rng(0).choice(['5" disk', '"a\nb"', '"say ""x,\n"""', "", "plain", '""'], (300, 3))
    text, path = "".join(",".join(row) + ending for row in cells), tmp_path / "quoted.csv"
    path.write_bytes(f"p,q,r{ending}{text}".encode())

    def records(text, first_line=2):
        reader = csv.reader(io.StringIO(text, newline=""))
        return [(reader.line_num + first_line, row) for row in reader]

    for size in (7, 100):
        pieces = list(excerpts(Layout(path, FileHints(("p", "q"))), size))
        assert len(pieces) > 50
        assert [row for each in pieces for row in records(each.content().decode(), each.first_line)] == records(text)


def test_buckets_that_are_too_large_are_dealt_again(tmp_path, monkeypatch):
    monkeypatch.setattr("emdsl.scale.arranging._MOST_BUCKETS", 2)
    fit, files = fit_in_memory("sequences"), write_files(frame("sequences"), tmp_path, ".parquet")
    evaluation = fit.evaluate(files, in_parts=True, memory=LITTLE)
    assert max(each.rows for each in evaluation.dataset.parts.stored) <= evaluation.dataset.budget.part_rows < ROWS / 8
    assert evaluation.loglik() == pytest.approx(fit.loglik, rel=1e-12)


@pytest.mark.parametrize("name", ["summaries", "groups"])
def test_an_input_far_from_zero_keeps_its_slope_and_error(name, tmp_path):
    data, expected = frame(name), fit_in_memory(name)
    fit = streamed(name, write_files(data.assign(x=data["x"] + 1e8), tmp_path, ".parquet", 1))
    assert fit.params["b"] == pytest.approx(expected.params["b"], abs=1e-4)
    assert fit.stderr()["b"] == pytest.approx(expected.stderr()["b"], rel=1e-3)
