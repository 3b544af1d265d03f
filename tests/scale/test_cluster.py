import json
import os
import signal

import numpy as np
import pandas as pd
import pytest
from scale_cases import MODELS, assert_same_fit, fit_in_memory, frame, model, write_files

import emdsl
from emdsl.cli.main import main

dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": True, "host": "127.0.0.1", "scheduler_port": 0}
    with (
        distributed.LocalCluster(
            dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def partitioned(data):
    return dd.from_pandas(data, npartitions=4)


def test_a_dask_frame_without_a_cluster_is_streamed():
    data, expected = partitioned(frame("groups")), fit_in_memory("groups")
    assert_same_fit(model("groups").fit(data), expected)
    np.testing.assert_allclose(expected.posterior(data)["u"], expected.posterior(frame("groups"))["u"])


def test_workers_build_the_same_design(client):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"site": np.repeat([*"dcba"], 100), "t": np.arange(400.0) ** 2, "y": rng.normal(size=400)})
    text = "dim N, P\ninput x[N, P] = design(site + spline(t, 3))\nparam b[P] : real\n"
    line = emdsl.loads(text + "for i in N:\n    observed y[i] ~ Normal(x[i] @ b, 1)\n")
    np.testing.assert_allclose(line.fit(partitioned(data)).params["b"], line.fit(data).params["b"], atol=1e-7)


def test_a_cluster_gives_the_fit_in_memory(client):
    data, expected = partitioned(frame("sequences")), fit_in_memory("sequences")
    with distributed.get_task_stream(client) as stream:
        fit = model("sequences").fit(data)
    assert len({task["worker"] for task in stream.data if "expect" in str(task["key"])}) == 2
    assert_same_fit(fit, expected)
    assert expected.score(data) == pytest.approx(expected.loglik, rel=1e-12)


def test_the_command_line_fits_files_on_a_cluster(client, tmp_path, capsys):
    (tmp_path / "m.em").write_text(MODELS["groups"])
    files, expected = write_files(frame("groups"), tmp_path, ".csv"), fit_in_memory("groups")
    assert (
        main(["fit", str(tmp_path / "m.em"), files, "--scheduler", client.scheduler.address, "--stderr", "--json"]) == 0
    )
    found = json.loads(capsys.readouterr().out)
    assert found["loglik"] == pytest.approx(expected.loglik, abs=1e-4)
    assert found["stderr"] == pytest.approx({name: float(each) for name, each in expected.stderr().items()}, rel=1e-2)


def test_a_bad_cell_on_a_worker_is_named(client):
    data = frame("groups")
    data.loc[4507, "y"] = np.inf
    with pytest.raises(ValueError, match=r"row 7 of partition 3 \(counting from 0\), column 'y': inf is infinite"):
        model("groups").fit(partitioned(data))


def test_the_fit_is_the_same_when_a_worker_is_killed(client):
    data = frame("groups")
    data.loc[::50, "y"] = np.nan
    start = {"a": 0, "b": 0, "c": 0, "tau": 2, "sd": 2}
    options = {"init": start, "accelerate": False, "max_iter": 6, "tol": 0}
    processes, killed = client.run(os.getpid), []

    def kill_midway(stage, iteration, objective):
        if iteration == 3 and not killed:
            holders = [who for key, who in client.who_has().items() if "Prepared" in str(key)]
            killed.append(processes[holders[0][0]])
            os.kill(killed[0], signal.SIGKILL)

    fit = model("groups").fit(partitioned(data), progress=kill_midway, **options)
    assert killed and killed[0] not in client.run(os.getpid).values()
    np.testing.assert_allclose(fit.trace, model("groups").fit(data, **options).trace, rtol=1e-12)
