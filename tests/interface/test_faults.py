"""How faults and interruptions reach the user."""

import json
import traceback
from contextlib import ExitStack

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import emdsl
from emdsl.runtime.api.result import Fit
from emdsl.runtime.base.threads import one_blas_thread
from emdsl.version import runtime_version


def test_python_names_keywords_and_the_command_flags(model, run, heights):
    assert "--bind x=COLUMN" in run("fit line.em data.csv", status=2).err
    with pytest.raises(emdsl.InputError, match="bind={'x': 'COLUMN'}") as caught:
        model("line").fit("data.csv")
    assert len(traceback.extract_tb(caught.tb)) == 2


def test_each_kind_of_error_can_be_caught(model):
    with pytest.raises(emdsl.ModelError):
        emdsl.loads("param a : rael")
    with pytest.raises(emdsl.FitError):
        model("mixture").fit({"y": [1.0] * 5})


@pytest.mark.parametrize(("method", "flag"), [("stderr", "--stderr"), ("report", "--report page.html")])
def test_an_interruption_after_the_fit_saves_it(run, folder, monkeypatch, method, flag):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Fit, method, interrupt)
    run(f"fit mixture.em data.csv {flag} -o fit.json", status=130)
    assert json.loads((folder / "fit.json").read_text())["converged"]


def test_overlapping_fits_restore_the_threads_of_blas():
    def threads():
        return max(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas")

    with threadpool_limits(2), ExitStack() as first, ExitStack() as second:
        first.enter_context(one_blas_thread(True))
        second.enter_context(one_blas_thread(True))
        first.close()
        during = sorted(each["num_threads"] for each in threadpool_info())[0]
        second.close()
        assert (during, threads()) == (1, 2)
        assert min(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas") == 2


@pytest.mark.parametrize("slim", [False, True])
def test_a_fitter_of_another_version_gives_its_model(model, run, folder, slim):
    (folder / "old.py").write_text(model("mixture").python(slim).replace(runtime_version(), "0.0.1+0"), "utf-8")
    printed = run("fit old.py data.csv --json")
    assert json.loads(printed.out)["converged"] and "compile it again" in printed.err


def test_a_plot_says_when_it_shows_the_start_of_a_chain(model):
    data = {"subject": [0] * 300, "y": [0, 1, 7, 9, 8] * 60}
    figure = model("chain").fit(data, restarts=1).plot(data)
    assert "step (the first 200 of 300)" in [axes.get_xlabel() for axes in figure.axes]
