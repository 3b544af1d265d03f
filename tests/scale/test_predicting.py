"""`predict` and reports on files that are streamed."""

import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scale_cases import MODELS, ROWS, fit_in_memory, frame, write_files
from scipy.stats import norm

from emdsl.cli import predicting
from emdsl.cli.main import main
from emdsl.cli.sheets import posterior_columns


@pytest.fixture
def predict(tmp_path, monkeypatch):
    """Gives the sheet as text cells, having checked that only `--memory` streams."""
    sheets, original = [], predicting._PartedSheet
    monkeypatch.setattr(predicting, "_PartedSheet", lambda *given: sheets.append(None) or original(*given))

    def predict(name, files, *options, status=0):
        sheets.clear()
        (tmp_path / "model.em").write_text(MODELS[name])
        fit_in_memory(name).save(tmp_path / "fit.json")
        words = [tmp_path / "model.em", tmp_path / "fit.json", files, "-o", tmp_path / "out.txt", *options]
        assert main(["predict", *map(str, words)]) == status
        assert bool(sheets) == ("--memory" in options)
        return None if status else pd.read_csv(tmp_path / "out.txt", dtype=str, skip_blank_lines=False)

    return predict


def assert_same_sheet(found, expected, texts):
    pd.testing.assert_frame_equal(found[texts], expected[texts])
    pd.testing.assert_frame_equal(*(each.drop(columns=texts).astype(float) for each in (found, expected)), atol=1e-10)


def test_rows_keep_their_order_their_text_and_their_places(predict, tmp_path):
    data = frame("rows").assign(id=[f"{at:05}" for at in range(ROWS)], copies=np.arange(ROWS) % 2)
    files = write_files(data, tmp_path, ".csv")
    sheet = predict("rows", files, "--memory", "1MB", "--keep", "id,y", "--weights", "copies")
    assert sheet["id"].tolist() == data["id"].tolist() and sheet["y"].tolist() == list(map(repr, data["y"]))
    fit = fit_in_memory("rows")
    p, colour = fit.params, data["colour"].map(fit.dims["Colour"].index)
    joint = p["w"] * norm.pdf(data[["y"]], p["mu"], p["sd"]) * p["shows"].T[colour]
    np.testing.assert_allclose(sheet["P(z=1)"].astype(float), joint[:, 1] / joint.sum(1), atol=1e-12)


def test_parts_with_no_rows_left_give_empty_cells(predict, tmp_path):
    data = frame("rows").assign(id=np.arange(ROWS), copies=1)
    data.loc[1000:4000, ["copies", "colour"]] = 0, "never counted"
    files, options = write_files(data, tmp_path, ".csv"), ["--keep", "id", "--weights", "copies"]
    sheet = predict("rows", files, "--memory", "1MB", *options)
    assert sheet["z"].isna().tolist() == (data["copies"] == 0).tolist()
    assert_same_sheet(sheet, predict("rows", files, *options), ["id"])


@pytest.mark.parametrize(
    ("name", "suffix", "options", "texts"),
    [
        ("groups", ".csv", ["--keep", "size"], ["group", "size"]),
        ("nested", ".parquet", [], ["class"]),
        ("nested", ".csv", ["--latent", "kind"], ["school"]),
        ("sequences", ".csv", ["--keep", "subject"], ["subject"]),
    ],
)
def test_scattered_units_come_out_as_in_memory(name, suffix, options, texts, predict, tmp_path):
    files = write_files(frame(name), tmp_path, suffix)
    assert_same_sheet(predict(name, files, "--memory", "1MB", *options), predict(name, files, *options), texts)


def test_labels_that_look_like_numbers_stay_text_if_any_is_a_word(predict, tmp_path):
    data = frame("groups")
    data["group"] = data["group"].str[1:].str.zfill(4).replace("0123", "other")
    sheet = predict("groups", write_files(data, tmp_path, ".csv"), "--memory", "1MB")
    assert sheet["group"].tolist() == sorted(set(data["group"]))


def test_a_fault_in_any_part_leaves_no_output(predict, tmp_path, capsys):
    predict("groups", write_files(frame("groups"), tmp_path, ".csv"), "--memory", "1MB", "--keep", "x", status=2)
    assert "'x' varies within one" in capsys.readouterr().err and not (tmp_path / "out.txt").exists()


@pytest.mark.parametrize("name", ["rows", "sequences"])
def test_more_rows_take_no_more_memory(name, tmp_path):
    peaks, fit = [], fit_in_memory(name)
    for copies in (1, 3, 12):
        data = pd.concat([frame(name).assign(copy=at) for at in range(copies)])
        data["subject"] = data.get("subject", 0) + 100 * data["copy"]
        data.to_parquet(tmp_path / "data.parquet", row_group_size=2000)
        tracemalloc.start()
        runs = predicting.predictions(
            fit, tmp_path / "data.parquet", partial(posterior_columns, []), [], fit.data_options({"memory": "4MB"})
        )
        assert sum(run.count(b"\n") for run in runs) == len(data) + 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


@pytest.mark.parametrize("name", ["rows", "nested"])
def test_a_report_is_drawn_from_a_sample_of_the_parts(name, tmp_path, monkeypatch):
    files, fit = write_files(frame(name), tmp_path, ".parquet"), fit_in_memory(name)
    monkeypatch.delattr("emdsl.runtime.dataset.binding.Binding.dataset")  # by which data are read whole
    fit.report(tmp_path / "page.html", files, memory="1MB")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "These plots use a sample of" in page and "id='posteriors'" in page
