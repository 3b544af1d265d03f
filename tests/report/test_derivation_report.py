"""The report in each format. UPDATE_SNAPSHOTS=1 rewrites snapshots/; read the diff."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from html.parser import HTMLParser
from pathlib import Path

import pytest

from emdsl.derive.derivation import derive
from emdsl.language.checker import check_source
from emdsl.notation.formulas import update_lines
from emdsl.writeup.render import render

HERE = Path(__file__).parent
MODELS = sorted(path.stem for path in (HERE / "models").glob("*.em"))
MAIN = ["mixture", "censored", "chain", "mixed"]


@cache
def derived(name):
    return derive(check_source((HERE / "models" / f"{name}.em").read_text(encoding="utf-8"), f"{name}.em"))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("name", MAIN)
def test_text_is_as_recorded(name):
    path, text = HERE / "snapshots" / f"{name}.txt", render(derived(name), "text")
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", [name for name in MODELS if name != "hostile"])
def test_text_fits_the_page_and_shows_no_internal_name(name):
    text = render(derived(name), "text")
    assert max(map(len, text.splitlines())) <= 100
    assert not re.search(r"#|soft\b|\bweight\[|link_|before_|isnan|a result of", text)
    assert all(text.count(left) == text.count(right) for left, right in ("()", "[]", "{}"))


@pytest.mark.parametrize("name", MODELS)
def test_html_has_no_script_and_fetches_nothing(name):
    html = render(derived(name), "html")
    page = Page(html)
    assert {"math", "svg"} <= page.tags
    assert page.tags.isdisjoint({"script", "img", "link", "iframe"})
    assert page.attributes.isdisjoint({"src", "href"})
    assert "://" not in html


@pytest.mark.parametrize("name", MODELS)
def test_update_lines_are_safe_as_comments(name):
    derivation = derived(name)
    for algorithm in (derivation.complete, derivation.general):
        for update in algorithm.m_step.updates:
            lines = update_lines(derivation, algorithm, update)
            assert lines and all(line.isprintable() for line in lines)


def test_update_lines_keep_the_spelling_of_names():
    derivation = derived("mixture")
    lines = update_lines(derivation, derivation.complete, derivation.complete.m_step.updates[0])
    assert lines == ["mu[k,d] ← (∑_i r[i,k] y[i,d]) / (∑_i r[i,k])"]


def test_json_says_which_updates_are_closed():
    report = json.loads(render(derived("chain"), "json"))
    updates = {name: each["update"] for name, each in report["params"].items()}
    assert updates == {"start": "closed", "move": "closed", "shape": "numeric", "rate": "closed"}
    assert report["params"]["shape"]["reason"]
    assert {name for name, each in report["params"].items() if each["proof"]} == {"start", "move", "rate"}
    assert report["conditionals"] == [{"latents": ["z"], "rule": "chain", "family": "Markov chain"}]
    assert json.loads(render(derived("mixed"), "json"))["conditionals"][0]["family"] is None


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="unknown format 'pdf'"):
        render(derived("mixture"), "pdf")


def test_labels_stay_text():
    derivation = derived("hostile")
    assert all(label in Page(render(derivation, "html")).text for label in derivation.model.dimensions["K"].labels)
    latex = render(derivation, "latex")
    assert latex.isascii() and r"\undefined" not in latex


def test_a_spelled_name_stays_apart_from_its_greek_letter():
    assert "y[i] ∼ Normal(μ[z[i]] + mu [" in render(derived("hostile"), "text")


def test_control_characters_are_shown_escaped():
    source = (HERE / "models" / "hostile.em").read_text(encoding="utf-8").replace("naïve", "a\u202eb")
    text = render(derive(check_source(source, "line\nbreak.em")), "text")
    assert text.startswith("EM for line\\nbreak.em\n") and "a\\u202eb" in text


def test_every_run_gives_the_same_bytes():
    program = (
        "import sys; from pathlib import Path; from emdsl.derive.derivation import derive;"
        "from emdsl.language.checker import check_source; from emdsl.writeup.render import render;"
        "print(render(derive(check_source(Path(sys.argv[1]).read_text(), 'factor_mixture.em')), 'json'), end='')"
    )
    command = [sys.executable, "-c", program, HERE / "models" / "factor_mixture.em"]
    run = subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True, text=True, check=True)
    assert run.stdout == render(derived("factor_mixture"), "json")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("name", [*MAIN, "hostile"])
def test_latex_compiles(name, tmp_path):
    (tmp_path / "report.tex").write_text(render(derived(name), "latex"))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "report.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", timeout=120)
    assert run.returncode == 0, run.stdout[-2000:]
    assert name == "hostile" or "Overfull" not in run.stdout


MEASURE = """<script>
const formulas = [...document.querySelectorAll('.formula')];
document.title = JSON.stringify({
  formulas: formulas.length,
  too_wide: formulas.filter(each => each.scrollWidth > each.clientWidth).length,
  unstacked: [...document.querySelectorAll('mfrac')].filter(
    each => each.children[0].getBoundingClientRect().bottom > each.children[1].getBoundingClientRect().top).length,
  diagram: document.querySelector('svg').getBoundingClientRect().height,
  elements: document.querySelectorAll('script, img').length - 1,
});
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize("name", ["mixture", "censored", "chain", "hostile"])
def test_a_browser_lays_out_the_page(name, tmp_path):
    page = tmp_path / "report.html"
    page.write_text(render(derived(name), "html").replace("</body>", MEASURE + "</body>"), encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom window-size=1200,900" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *[f"--{flag}" for flag in flags.split()], f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, timeout=120, check=True).stdout
    found = json.loads(re.search("<title>(.*?)</title>", dom)[1])
    assert found["formulas"] > 10 and found["diagram"] > 50
    assert found["unstacked"] == found["elements"] == 0
    assert name == "hostile" or found["too_wide"] == 0
