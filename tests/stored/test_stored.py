"""What earlier releases stored still opens. `make_stored.py` wrote each folder."""

import json
import pickle

import pandas as pd
import pytest
from make_stored import HERE, MODEL, stored_data
from numpy.testing import assert_allclose

import emdsl
from emdsl.language.checker import check_source

pytestmark = pytest.mark.parametrize("release", sorted(HERE.glob("[0-9]*")), ids=lambda path: path.name)


def unpickled(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def test_fingerprints_stay(release):
    """A fingerprint hashes the parse tree, so a change to the grammar's rules can orphan every saved fit."""
    pinned = json.loads((release / "fingerprints.json").read_text())
    assert {
        name: check_source((HERE / "models" / name).read_text("utf-8"), "").fingerprint for name in pinned
    } == pinned


@pytest.mark.parametrize("pickled", [False, True])
def test_a_fit_opens_whole(release, pickled):
    fit = unpickled(release, "fit") if pickled else emdsl.loads(MODEL).load(release / "fit.json")
    saved = json.loads((release / "fit.json").read_text())
    assert {key: fit.to_dict()[key] for key in saved} == saved
    assert fit.score(stored_data()) == pytest.approx(saved["loglik"], abs=1e-8)
    assert fit.table(derived=True)[-1]["stderr"] == saved["stderr"]["ratio"]
    assert "south" in fit.summary()
    assert_allclose(fit.stderr(stored_data())["mu"], saved["stderr"]["mu"], rtol=1e-3)


def test_a_selection_opens(release):
    selection = unpickled(release, "selection")
    assert [row["K"] for row in selection.table()] == [2, 3]
    assert "Best by BIC" in selection.summary()
    assert json.loads(selection.to_json())["best"] == {"K": selection.best.set["K"]}


def test_an_estimator_opens(release):
    classes = unpickled(release, "estimator").predict(pd.DataFrame(stored_data()))
    assert classes[:6].tolist() == [1, 0, 0, 1, 0, 0]
