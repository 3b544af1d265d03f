"""The manual's code runs: each page's blocks in order, in an empty folder.

A block marked `em` must compile; `sh` and `python` blocks must run. Every line of an `output` block must be printed by
the page's code, where `...` stands for any text. A comment on the line above a block changes that:
`<!-- not run -->` leaves it out (an install, a benchmark, a fragment), and `<!-- file: NAME -->` also saves it.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from emdsl.compiler import compile_source

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")]
BLOCK = re.compile(r"^(?:<!-- (not run|file: \S+) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LANGUAGES = {"", "text", "json", "toml", "output", "em", "sh", "bash", "python"}

every_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))


def blocks_of(page):
    return [block for block in BLOCK.findall(page.read_text(encoding="utf-8")) if block[0] != "not run"]


def script_of(blocks):
    """One program, so that Python blocks share their variables and see the files that shell blocks made."""
    steps = ["import importlib, pathlib, subprocess"]
    for note, language, code in blocks:
        if note:
            steps.append(f"pathlib.Path({note.removeprefix('file: ')!r}).write_text({code!r}, encoding='utf-8')")
        elif language in ("sh", "bash"):
            steps += [f"subprocess.run(['bash', '-ec', {code!r}], check=True)", "importlib.invalidate_caches()"]
        elif language == "python":
            steps.append(code)
    return "\n".join(steps)


def squeezed(text):
    return re.sub(" +", " ", text).strip()


@every_page
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path):
    blocks = blocks_of(page)
    assert {language for _, language, _ in blocks} <= LANGUAGES
    for _, language, code in blocks:
        if language == "em":
            compile(compile_source(code, page.name), page.name, "exec")

    (tmp_path / "page.py").write_text(script_of(blocks), encoding="utf-8")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PYTHONUTF8": "1"}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr

    printed = squeezed(done.stdout + done.stderr)
    for line in "".join(code for _, language, code in blocks if language == "output").splitlines():
        assert re.search(".*".join(map(re.escape, squeezed(line).split("..."))), printed), line


@every_page
def test_links_lead_to_files(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", re.sub("`[^`]*`", "", prose))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@every_page
def test_the_source_files_that_a_page_names_exist(page):
    folders = ("emdsl", "tests", "benchmarks")
    paths = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text(encoding="utf-8"))
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []


def test_the_readme_links_every_page_and_shows_the_model_that_it_fits():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
    assert (ROOT / "examples/faithful/model.em").read_text(encoding="utf-8") in readme
