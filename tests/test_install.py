"""emdsl works when it is installed outside the checkout, with no extras. These tests need a package index."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
SOURCES = ["emdsl", "examples", "grammar"]


def run(*command, folder, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == status, done.stdout + done.stderr
    return done


def wheel_of(source):
    run(sys.executable, "-m", "build", folder=source)  # by way of the source archive, so that it is tested too
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def git_url_of(source):
    run("git", "init", folder=source)
    run("git", "add", ".", folder=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Test", folder=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module", params=[wheel_of, git_url_of])
def home(request, tmp_path_factory):
    """A folder with a fresh environment and one example. What it was installed from is gone."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("home")
    for name in SOURCES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["pyproject.toml", "README.md"]:
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "venv", "venv", folder=folder)
    run("venv/bin/pip", "install", "--no-compile", request.param(source), folder=folder)
    shutil.rmtree(source)
    run("venv/bin/emdsl", "examples", "faithful", folder=folder)
    return folder


def test_every_module_and_example_is_installed(home):
    (installed,) = home.glob("venv/lib/*/site-packages/emdsl")
    for name in SOURCES:
        target = installed if name == "emdsl" else installed / name
        wanted = [path for path in (ROOT / name).rglob("*.*") if path.suffix not in (".pyc", ".md")]
        assert [path for path in wanted if not (target / path.relative_to(ROOT / name)).exists()] == []


def test_an_example_is_derived_compiled_and_fitted(home):
    reference = json.loads((home / "faithful/example.json").read_text())["loglik"]
    assert "M-step" in run("venv/bin/emdsl", "derive", "faithful/model.em", folder=home).stdout
    run("venv/bin/emdsl", "compile", "faithful/model.em", "-o", "fitter.py", folder=home)
    for command in [("venv/bin/emdsl", "fit", "faithful/model.em"), ("venv/bin/python", "fitter.py")]:
        fit = json.loads(run(*command, "faithful/data.csv", "--json", folder=home).stdout)
        assert fit["loglik"] == pytest.approx(reference, abs=1e-3)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("plot", "faithful/data.csv --report fit.html"),
        ("excel", "book.xlsx"),
        ("dask", "faithful/data.csv --scheduler tcp://127.0.0.1:{port}"),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(home, extra, words):
    openpyxl.Workbook().save(home / "book.xlsx")
    with socket.create_server(("127.0.0.1", 0)) as scheduler:  # a port of our own, should the command ever dial it
        options = words.format(port=scheduler.getsockname()[1]).split()
        message = run("venv/bin/emdsl", "fit", "faithful/model.em", *options, folder=home, status=2).stderr
    assert f".[{extra}]" in message and "Traceback" not in message


def test_the_estimator_names_the_extra_that_it_lacks(home):
    failure = run("venv/bin/python", "-c", "import emdsl; emdsl.Estimator", folder=home, status=1)
    assert ".[sklearn]" in failure.stderr
