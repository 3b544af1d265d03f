import csv
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from emdsl.cli import gallery
from emdsl.data.writing import csv_bytes
from emdsl.runtime.api import command


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_fit_prints_tables_or_strict_json(run, folder, mixture_fit):
    printed = run("fit mixture.em data.csv --stderr -o fit.json")
    assert all(word in printed.out for word in ["Converged", "mu[K]", "gap", "Standard errors"]) and not printed.err
    saved = json.loads((folder / "fit.json").read_text(), parse_constant=pytest.fail)
    assert saved["loglik"] == pytest.approx(mixture_fit.loglik, abs=1e-3)
    assert saved["stderr"].keys() == {"w", "mu", "sd", "gap"}
    again = json.loads(run("fit mixture.em data.csv --init fit.json --max-iter 0 --json").out)
    assert_allclose(again["params"]["mu"], saved["params"]["mu"], rtol=1e-14)


def test_a_compiled_fitter_is_the_same_command(run):
    run("compile mixture.em -o fitter.py")
    options = "data.csv --restarts 2 --json"
    done = subprocess.run([sys.executable, "fitter.py", *options.split()], capture_output=True, text=True)
    assert done.stdout == run(f"fit mixture.em {options}").out == run(f"fit fitter.py {options}").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fit absent.em data.csv", "absent.em"),
        ("fit mixture.em absent.csv", "absent.csv"),
        ("fit mixture.em data.csv --set K", "--set K=3"),
        ("fit mixture.em data.csv --set K=many", "'many'"),
        ("fit mixture.em data.csv --set K=2 --set K=3", "twice"),
        ("fit mixture.em data.csv --bind y=height", "height"),
        ("fit mixture.em data.csv --init data.csv", "not valid JSON"),
        ("fit mixture.em data.csv -o nowhere/fit.json", "no folder"),
        ("fit mixture.em data.csv -o ./data.csv", "overwrite"),
        ("fit mixture.em data.csv -o same --report same", "overwrite"),
        ("compile mixture.em -o mixture.em", "overwrite"),
        ("select mixture.em data.csv --over K=3..1", "rising range"),
        ("select mixture.em data.csv --over K=1..1000000000000", "at most"),
        ("examples no-such-example", "no-such-example"),
    ],
)
def test_a_fault_gets_a_message_and_status_2(run, folder, words, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    printed = run(words, status=2)
    assert message in printed.err and not printed.out
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_no_valid_fit_is_status_1(run, folder):
    (folder / "flat.csv").write_text("y\n" + "3\n" * 20)
    assert run("fit mixture.em flat.csv", status=1).err.startswith("error: ")


def test_check_and_derive(run, folder):
    assert "closed updates: w, mu, sd" in run("check mixture.em").out
    run("derive mixture.em -o derived.json")
    assert json.loads((folder / "derived.json").read_text())["params"]["mu"]["update"] == "closed"
    (folder / "bad.em").write_text((folder / "mixture.em").read_text().replace("Normal", "Nromal"))
    assert run("check bad.em", status=2).err.startswith("bad.em:11:21: ")


def test_select(run, folder):
    found = json.loads(run("select mixture.em data.csv --over K=2..3 --restarts 2 --json -o best.json").out)
    assert found["best"] == json.loads((folder / "best.json").read_text())["set"] == {"K": 2}
    assert [fit["set"] for fit in found["fits"]] == [{"K": 2}, {"K": 3}]


def test_predict_keeps_text_as_it_was(run, mixture_fit, heights):
    mixture_fit.save("fit.json")
    rows = rows_of(run("predict mixture.em fit.json data.csv --keep id").out)
    assert list(rows[7]) == ["id", "z", "P(z=0)", "P(z=1)"] and rows[7]["id"] == "007"
    assert_allclose([float(row["P(z=1)"]) for row in rows], mixture_fit.posterior(heights)["z"][:, 1])
    assert "'z'" in run("predict mixture.em fit.json data.csv --latent Z", status=2).err
    assert "another model" in run("predict line.em fit.json data.csv", status=2).err


def test_predict_and_simulate_for_groups(run, folder):
    (folder / "ratings.csv").write_text("case,ward,said\nb,x,no\n=a,y,yes\nb,x,no\n=a,y,no\n")
    (folder / "start.json").write_text('{"w": [0.3, 0.7], "says": [[0.8, 0.2], [0.1, 0.9]]}')
    options = "--bind slide=case --bind rating=said --init start.json --max-iter 0"
    run(f"fit raters.em ratings.csv {options} -o fit.json")
    rows = rows_of(run("predict raters.em fit.json ratings.csv --keep ward").out)
    assert [list(row.values())[:3] for row in rows] == [["'=a", "y", "ill"], ["b", "x", "well"]]
    assert "varies" in run("predict raters.em fit.json ratings.csv --keep said", status=2).err

    rows = rows_of(run("simulate raters.em fit.json --inputs ratings.csv").out)
    assert [row["case"] for row in rows] == ["b", "'=a"] * 2 and rows[0]["truth"] == rows[2]["truth"]
    run("simulate raters.em fit.json --set N=40 --set Slide=10 --seed 3 -o drawn.csv")
    refit = json.loads(run(f"fit raters.em drawn.csv {options} --json").out)
    assert (refit["n"], refit["dims"]["Rating"]) == (40, ["no", "yes"])


def test_formulas_stay_text_and_numbers_stay_numbers():
    cells = ["=1+1", " @a", "-2+3", "\tx", "-2.5e3", "a=b", 'a,"b"\n=c']
    text = b"".join(csv_bytes([("+x", np.array(cells)), ("n", np.array([-1.5, np.nan, 1, 2, 3, 4, 5]))])).decode()
    rows = rows_of(text)
    assert [row["'+x"] for row in rows] == [*(f"'{cell}" for cell in cells[:4]), *cells[4:]]
    assert [row["n"] for row in rows[:2]] == ["-1.5", ""]


def test_progress_shows_on_a_terminal_and_is_erased(run, monkeypatch):
    monkeypatch.setattr(command, "PROGRESS_SECONDS", 0)
    assert run("fit mixture.em data.csv").err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    shown = run("fit mixture.em data.csv").err
    assert "iteration" in shown and shown.endswith(" \r")


def test_an_example_is_copied_once(run, folder, monkeypatch):
    source = folder / "source"
    source.mkdir()
    os.rename("mixture.em", source / "model.em")
    os.rename("data.csv", source / "data.csv")
    (source / "example.json").write_text('{"about": "Two bumps.", "credit": "Simulated.", "args": ["--set", "K=2"]}')
    monkeypatch.setattr(gallery, "example_folders", lambda: {"bumps": source})
    assert "bumps  Two bumps." in run("examples").out
    suggested = run("examples bumps").out.splitlines()[-1]
    assert "Converged" in run(suggested.strip().removeprefix("emdsl")).out
    (folder / "bumps" / "model.em").write_text("edited")
    assert "exists already" in run("examples bumps", status=2).err
    assert (folder / "bumps" / "model.em").read_text() == "edited"


@pytest.mark.parametrize("copies", [1, 3])
def test_numbers_are_written_exactly_and_briefly(copies):
    values = np.concatenate([2.0 ** np.arange(-1074, 1024, 7), np.random.default_rng(0).normal(size=99), [-np.inf, 0]])
    values = np.tile(values, copies)
    whole = np.full(len(values), 2**62 + 1)
    lines = b"".join(csv_bytes([("x", values), ("n", whole)])).decode().splitlines()
    assert lines[1:] == [f"{repr(value).removesuffix('.0')},{2**62 + 1}" for value in values.tolist()]
