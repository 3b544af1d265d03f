import pickle
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import emdsl


def test_the_estimator_agrees_with_scikit_learn(model, heights):
    X = heights["y"][:, None]
    ours = make_pipeline(StandardScaler(), emdsl.Estimator(model("mixture"), restarts=2))
    theirs = make_pipeline(StandardScaler(), GaussianMixture(2, tol=1e-12, reg_covar=0, random_state=0))
    with pytest.raises(NotFittedError):
        ours[-1].predict(X)
    ours, theirs = pickle.loads(pickle.dumps(clone(ours).fit(X))), theirs.fit(X)
    assert_allclose(ours.score(X), theirs.score(X), atol=1e-5)
    assert_allclose(np.sort(ours.predict_proba(X)), np.sort(theirs.predict_proba(X)), atol=1e-2)
    assert_array_equal(ours.predict(X), ours.classes_[ours.predict_proba(X).argmax(1)])


def test_searches_and_parallel_cross_validation(folder):
    frame = pd.DataFrame(
        np.random.default_rng(0).normal(size=(80, 2)) + 6 * (np.arange(80) % 2)[:, None], columns=[*"ab"]
    )
    estimator = emdsl.Estimator(folder / "vectors.em", restarts=2)
    search = GridSearchCV(estimator, {"set": [{"K": 1}, {"K": 2}]}, cv=2).fit(frame)
    assert search.best_params_ == {"set": {"K": 2}}
    assert_allclose(cross_val_score(estimator, frame.to_numpy(), cv=2, n_jobs=2).mean(), search.best_score_)


def test_a_target_comes_from_y_and_a_group_latent_is_repeated_on_rows(model):
    groups = np.array([2, 0, 1] * 4)
    y = 10.0 * groups + np.random.default_rng(0).normal(size=12)
    estimator = emdsl.Estimator(model("intercepts")).fit(pd.DataFrame({"group": groups, "y": y}))
    assert_allclose(estimator.predict(pd.DataFrame({"group": groups, "y": y})), 10 * groups, atol=2)
    supervised = emdsl.Estimator(model("intercepts"), target="y").fit(groups[:, None], y)
    assert_allclose(supervised.score(groups[:, None], y), estimator.fit_.loglik / 12)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_the_estimator_takes_every_kind_of_matrix(folder):
    X = np.random.default_rng(0).normal(size=(60, 2)) + [9, 6] * (np.arange(60) % 2)[:, None]
    frame, estimator = pd.DataFrame(X, columns=[*"ab"]), emdsl.Estimator(folder / "vectors.em", restarts=2)
    want = estimator.fit(X).score(X)
    for form in (sparse.csr_array(X), pa.table(frame), frame):
        assert_allclose([estimator.fit(form).score(form), estimator.score(X)], want)
    assert estimator.fit(np.ma.masked_greater(X, X.max() - 1e-9)).fit_.gaps == {"y[0]": 1}
    assert list(estimator.set_output(transform="pandas").fit_transform(frame)) == ["z[0]", "z[1]"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "emdsl.estimator", raising=False)
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    with pytest.raises(ImportError, match=r"\.\[sklearn\]"):
        emdsl.Estimator("model.em")


def test_the_cell_magic_gives_a_model_that_displays_itself(folder, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(folder))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell replaces it
    shell, text = InteractiveShell(), (folder / "mixture.em").read_text() + "# <script>\n"
    shell.run_line_magic("load_ext", "emdsl")
    shell.run_cell_magic("em", "bumps", text)
    bumps = shell.user_ns["bumps"]
    for shown in (bumps, bumps.derivation()):
        html = shell.display_formatter.format(shown)[0]["text/html"]
        assert "mu" in html and "<script>" not in html
    with pytest.raises(UsageError, match="Nromal"):
        shell.run_cell_magic("em", "", text.replace("Normal", "Nromal"))
