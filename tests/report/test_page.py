"""The report page and the plots, for each kind of model."""

import base64
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

import emdsl

pytest.importorskip("matplotlib")

from emdsl.report.figures.censoring import share_above  # noqa: E402

MIXTURE = """
dim K = 2
dim N
param w[K] : simplex
param mu[K] : real
param sd : positive
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ Normal(mu[z[i]], sd)
"""
CENSORED = """
dim N
input time[N] : positive
input died[N] : binary
param rate : positive
for i in N:
    latent t[i] ~ Exponential(rate)
    observed t[i] between time[i] and (time[i] if died[i] else inf)
"""
CHAIN = """
dim K = 2
dim T
param move[K, K] : simplex
param rate[K] : positive
for t in T:
    latent z[t] ~ Categorical(move[z[t-1]]) initially Categorical(stationary(move))
    observed y[t] ~ Poisson(rate[z[t]])
"""
MIXED = """
dim N, G
input school[N] : G
input x[N] : real
param a, b : real
param tau, sd : positive
for g in G:
    latent u[g] ~ Normal(a, tau)
for i in N:
    observed y[i] ~ Normal(u[school[i]] + b * x[i], sd)
"""
LABELLED = """
# </pre><script>document.title = 'ran'</script>
dim N, C
param p[C] : simplex
for i in N:
    observed y[i] ~ Categorical(p)
"""
ODD_LABELS = ["<b id=odd>&amp;", r"$\frac{$", "$x^2$", "_a", r"\$", "日本"]


def examples():
    rng = np.random.default_rng(0)
    life, school, x = rng.exponential(2, 200), np.arange(200) % 20, rng.normal(size=200)
    return {
        "mixture": (MIXTURE, {"y": rng.normal(5 * (rng.random(200) < 0.3))}),
        "censored": (CENSORED, {"time": np.minimum(life, 3), "died": life < 3}),
        "chain": (CHAIN, {"y": rng.poisson(np.tile(np.repeat([1, 9], 20), 5))}),
        "mixed": (MIXED, {"school": school, "x": x, "y": rng.normal(rng.normal(size=20)[school] + x)}),
        "labelled": (LABELLED, {"y": ODD_LABELS * 5}),
    }


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        pictures = [ElementTree.fromstring(base64.b64decode(source.partition(",")[2])) for source in sources]
        self.drawn_texts = {node.text for picture in pictures for node in picture.findall(".//{*}text")}

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    found = {}
    for name, (source, data) in examples().items():
        fit, path = emdsl.loads(source).fit(data), tmp_path_factory.mktemp("reports") / f"{name}.html"
        fit.report(path, data)
        found[name] = fit, data, path
    return found


@pytest.mark.parametrize(
    ("name", "panels"),
    [
        ("mixture", {"y", "y, shared out by z", "z: how certain", "mu[K]", "Residuals of y"}),
        ("censored", {"share above", "t", "Survival of t", "Residuals of t"}),
        ("chain", {"y over time", "Persistence of y", "z over time", "Forecast of y", "Residuals of y by lag"}),
        ("mixed", {"y in each G", "y by x", "u", "Effect of x on y", "Residuals of y by x"}),
    ],
)
def test_a_page_has_its_estimates_plots_and_derivation_and_fetches_nothing(reports, name, panels):
    fit, _, path = reports[name]
    page = Page(path.read_text("utf-8"))
    assert panels <= page.drawn_texts
    assert f"{fit.loglik:.3f}" in page.texts
    numbers = np.array([float(text) for text in page.texts if re.fullmatch(r"-?\d+\.\d+", text)])
    for row in fit.table():
        assert all(abs(numbers - row[key]).min() < row["stderr"] / 100 for key in ("estimate", "lower", "upper"))
    assert "math" in dict(page.tags)
    assert all(each.get(key, "#").startswith(("#", "data:")) for _, each in page.tags for key in ("src", "href"))


def test_labels_stay_text(reports):
    page = Page(reports["labelled"][2].read_text("utf-8"))
    assert set(ODD_LABELS) <= page.drawn_texts
    assert all(label in "".join(page.texts) for label in ODD_LABELS)
    assert not [tag for tag, attributes in page.tags if tag == "script" or attributes.get("id") == "odd"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_pages_in_a_browser(reports, tmp_path):
    probe = """<script>onload = () => { document.title = [
        [...document.images].every(image => image.naturalWidth > 0),
        document.documentElement.scrollWidth <= innerWidth,
        document.querySelector('math').getBoundingClientRect().width > 0,
        performance.getEntriesByType('resource').length].join() }</script>"""
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for name in ("mixture", "censored", "chain"):
        path = tmp_path / f"{name}.html"
        path.write_text(reports[name][2].read_text("utf-8") + probe, "utf-8")
        command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", path.as_uri()]
        dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
        assert "<title>true,true,true,0</title>" in dom


def test_the_model_curve_is_the_fitted_density(reports):
    fit, data, _ = reports["mixture"]
    x, height = fit.plot(data).axes[0].lines[0].get_data()
    assert height == pytest.approx(
        stats.norm.pdf(x[:, None], fit.params["mu"], fit.params["sd"]) @ fit.params["w"], abs=0.02
    )


def test_weighted_rows_count_as_copies(reports):
    data = {"y": ODD_LABELS, "n": [500, 100, 100, 100, 100, 100]}
    axes = reports["labelled"][0].plot(data, weights="n").axes[0]
    assert sorted(bar.get_height() for bar in axes.patches) == pytest.approx([0.1] * 5 + [0.5])
    widths = [np.ptp(segment[:, 1]) for segment in axes.collections[0].get_segments()]
    assert np.mean(widths) == pytest.approx(2 * 1.645 * np.sqrt(5 / 36 / 1000), rel=0.2)


def test_many_rows_make_a_small_page(reports, tmp_path):
    fit = reports["mixture"][0]
    fit.report(tmp_path / "large.html", {"y": fit.simulate(N=300_000)["y"]})
    assert "a sample of 20,000 rows" in (tmp_path / "large.html").read_text("utf-8")
    assert (tmp_path / "large.html").stat().st_size < 400_000


def test_survival_from_bounds_is_kaplan_meier():
    rng = np.random.default_rng(0)
    time, died = np.ceil(rng.exponential(5, 300)), rng.random(300) < 0.7
    truth = stats.ecdf(stats.CensoredData.right_censored(time, ~died)).sf
    found = share_above(time, np.where(died, time, np.inf), np.ones(300), truth.quantiles)
    assert found == pytest.approx(truth.probabilities, abs=1e-4)


def test_survival_from_bins():
    found = share_above(np.array([0.0, 1, 2]), np.array([1.0, 2, 3]), np.array([2.0, 5, 3]), np.arange(4.0))
    assert found == pytest.approx([1, 0.8, 0.3, 0], abs=1e-6)


def test_kinds_of_plot(reports):
    fit, data, _ = reports["mixture"]
    assert fit.plot(kind="trace").axes[0].lines[0].get_ydata().tolist() == fit.trace
    assert fit.plot(kind="estimates").axes[2].lines[0].get_xdata() == pytest.approx(fit.params["mu"])
    assert [bar.get_height() for bar in fit.plot(data, "posterior").axes[0].patches] == pytest.approx(
        fit.params["w"], abs=1e-4
    )
    with pytest.raises(ValueError, match="needs the data"):
        fit.plot()
    with pytest.raises(ValueError, match="choices are: fit, posterior"):
        fit.plot(data, "pie")
    with pytest.raises(ValueError, match="has no sequence"):
        fit.plot(data, "forecast")


def test_a_selection(reports):
    fit, data, _ = reports["mixture"]
    selection = fit.fitter.select(data, K=[1, 2])
    line, best = selection.plot().axes[0].lines
    assert list(line.get_ydata()) == [each.bic for each in selection.fits]
    assert list(best.get_xdata()) == [2]


def ends_of(band, x):
    """The lower and upper edge of a filled band at each x."""
    corners = band.get_paths()[0].vertices
    return np.array([[end(corners[corners[:, 0] == each, 1]) for each in x] for end in (np.min, np.max)])


def test_an_effect_is_that_for_a_new_group_with_its_wald_band(reports, tmp_path):
    fit, data, _ = reports["mixed"]
    fit.save(tmp_path / "fit.json")
    (axes,) = fit.fitter.load(tmp_path / "fit.json").plot(data, "effects").axes
    x, mean = axes.lines[0].get_data()
    error = np.sqrt([np.array([1, each]) @ fit.vcov()[:2, :2] @ [1, each] for each in x])
    assert mean == pytest.approx(fit.params["a"] + fit.params["b"] * x)
    assert ends_of(axes.collections[0], x) == pytest.approx(mean + np.outer([-1.96, 1.96], error), abs=1e-3)


def test_a_survival_band_stays_between_0_and_1(reports):
    fit, data, _ = reports["censored"]
    (axes,) = fit.plot(data, "effects").axes
    times, above = axes.lines[0].get_data()
    lower, upper = ends_of(axes.collections[0], times)
    assert above == pytest.approx(np.exp(-fit.params["rate"] * times))
    assert ((lower > 0) & (lower < above) & (above < upper) & (upper < 1)).all()


def test_a_fan_holds_the_forecast_of_the_longest_sequence():
    model = emdsl.loads("""
dim T, S
input who[T] : S
input x[T] : real
param b, c : real
param sd : positive
for t in T by who:
    observed y[t] ~ Normal(c * y[t-1] + b * x[t], sd) initially Normal(0, 1)
""")
    x, y = np.random.default_rng(0).normal(size=(2, 70))
    data = {"who": ["b"] * 60 + ["a"] * 10, "x": x, "y": y + x}
    fit = model.fit(data)
    (axes,) = fit.plot(data, "forecast").axes
    steps, median = axes.lines[0].get_data()
    first = fit.params["c"] * data["y"][47] + fit.params["b"] * x[48]
    assert list(steps) == list(range(49, 61)) and median[0] == pytest.approx(first, abs=1e-3)
    assert ends_of(axes.collections[0], [49])[:, 0] == pytest.approx(
        first + fit.params["sd"] * np.array([-1.96, 1.96]), abs=1e-2
    )


def test_skewed_values_get_a_log_axis_and_intervals_stay_positive():
    model = emdsl.loads("""
dim N
param shape, rate : positive
for i in N:
    latent pace[i] ~ Gamma(shape, rate)
    observed wait[i] ~ Exponential(pace[i])
""")
    rng = np.random.default_rng(0)
    data = {"wait": rng.exponential(1 / rng.gamma(1.5, size=300))}
    fit = model.fit(data)
    assert fit.plot(data).axes[0].get_xscale() == "log"
    assert np.min(np.array(fit.plot(data, "posterior").axes[0].collections[0].get_segments())[..., 1]) > 0
