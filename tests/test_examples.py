"""Each example of the gallery, copied and fitted as a user would, reaches a log-likelihood found without emdsl."""

import json
import shlex

import pytest

from emdsl.cli.gallery import example_folders
from emdsl.cli.main import main


@pytest.mark.parametrize("name", example_folders())
def test_the_suggested_command_reaches_the_reference(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["examples", name]) == 0
    example = json.loads((tmp_path / name / "example.json").read_text())
    copied = capsys.readouterr().out
    assert example["credit"] in copied

    assert main([*shlex.split(copied.splitlines()[-1])[1:], "--json"]) == 0
    fit = json.loads(capsys.readouterr().out)
    assert fit["converged"]
    assert fit["loglik"] == pytest.approx(example["loglik"], abs=1e-3 + 3 * (fit["loglik_error"] or 0)), example[
        "reference"
    ]


def test_the_gallery_lists_every_example(capsys):
    assert main(["examples"]) == 0
    listed = {line.split(" ")[0] for line in capsys.readouterr().out.splitlines()}
    assert {"faithful", "die", "die-prior", "topics", *example_folders()} <= listed
