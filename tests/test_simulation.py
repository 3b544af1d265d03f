"""Simulated data against scipy.stats, exact moments and refitting."""

import numpy as np
import pytest
from scipy import stats

import emdsl
from emdsl.runtime.analysis.variates import Drawing

ROWS = 20_000
LEAST_P = 1e-4


def assert_follows(values, truth):
    if hasattr(truth.dist, "pmf"):
        assert_counts_follow(values, truth.cdf)
    else:
        assert stats.kstest(values, truth.cdf).pvalue > LEAST_P


def assert_counts_follow(values, cdf):
    spread = cdf(values - 1) + np.random.default_rng(0).random(len(values)) * (cdf(values) - cdf(values - 1))
    assert stats.kstest(spread, "uniform").pvalue > LEAST_P


def draw_each(distributions, preamble="", rows=ROWS):
    lines = "".join(f"    observed y{number}[i] ~ {text}\n" for number, text in enumerate(distributions))
    model = emdsl.loads(f"dim N\nparam a : real\n{preamble}\nfor i in N:\n    observed w[i] ~ Normal(a, 1)\n{lines}")
    drawn = model.simulate({"a": 0.0}, N=rows, seed=1)
    return {text: drawn[f"y{number}"] for number, text in enumerate(distributions)}


SCALARS = {
    "Bernoulli(0.3)": stats.bernoulli(0.3),
    "Binomial(7, 0.3)": stats.binom(7, 0.3),
    "Poisson(2.5)": stats.poisson(2.5),
    "Geometric(0.3)": stats.geom(0.3, loc=-1),
    "NegativeBinomial(2, 6)": stats.nbinom(2, 0.25),
    "Normal(1, 2)": stats.norm(1, 2),
    "LogNormal(1, 0.5)": stats.lognorm(0.5, scale=np.e),
    "Exponential(4)": stats.expon(scale=0.25),
    "Gamma(3, 2)": stats.gamma(3, scale=0.5),
    "InverseGamma(3, 2)": stats.invgamma(3, scale=2),
    "Weibull(1.5, 2)": stats.weibull_min(1.5, scale=2),
    "Beta(2, 5)": stats.beta(2, 5),
    "Uniform(1, 4)": stats.uniform(1, 3),
    "StudentT(4, 1, 2)": stats.t(4, 1, 2),
    "Laplace(1, 2)": stats.laplace(1, 2),
    "VonMises(0, 2)": stats.vonmises(2),
}
INVERTED = {
    "Truncated(Normal(0, 1), -1, 2)": stats.truncnorm(-1, 2),
    "Truncated(Normal(0, 1), 50, inf)": stats.truncnorm(50, np.inf),
    "Truncated(Normal(0, 1), -7.000001, -7)": stats.truncnorm(-7.000001, -7),
    "Truncated(Exponential(2), 400, inf)": stats.expon(400, 0.5),
    "Rayleigh(0.001)": stats.rayleigh(scale=0.001),
    "Cauchy(1000)": stats.cauchy(1000),
    "Pareto(1.5)": stats.pareto(1.5, scale=2),
    "Spike(0.3)": stats.gamma(0.3),
    "Arcsine(0.5)": stats.beta(0.5, 0.5),
    "Events(3)": stats.poisson(3),
    "Events(1000000)": stats.poisson(1e6),
}
OWN = """
distribution Rayleigh(x | s) on positive = log(x) - 2 * log(s) - x^2 / (2 * s^2)
distribution Cauchy(x | m) on real = -log(pi * (1 + (x - m)^2))
distribution Pareto(x | k) on positive = log(k) + k * log(2) - (k + 1) * log(x) if x >= 2 else -inf
distribution Spike(x | k) on positive = (k - 1) * log(x) - x - lgamma(k)
distribution Arcsine(x | h) on unit = -h * log(x) - h * log(1 - x) - log(pi)
distribution Events(x | r) on count = x * log(r) - r - lgamma(x + 1)
"""


@pytest.fixture(scope="module")
def scalars():
    return draw_each(SCALARS) | draw_each(INVERTED, OWN)


@pytest.mark.parametrize("text", SCALARS | INVERTED)
def test_scalar_distributions(scalars, text):
    assert_follows(scalars[text], (SCALARS | INVERTED)[text])


def test_truncated_counts():
    drawn = draw_each(["Truncated(Poisson(0.001), 1, inf)", "Truncated(Poisson(2), 30, 33)"])
    for values, rate, low, high in zip(drawn.values(), (0.001, 2), (1, 30), (40, 33)):
        mass = stats.poisson(rate).pmf(np.arange(high + 1)) * (np.arange(high + 1) >= low)
        assert_counts_follow(values, (mass.cumsum() / mass.sum()).take)


def test_each_row_has_its_own_bounds_and_arguments():
    model = emdsl.loads("""
dim N
input entry[N] : real
param m : real
for i in N:
    observed y[i] ~ Truncated(Normal(m + entry[i] / 2, 1), entry[i], inf)
""")
    entry = np.linspace(-5, 60, 5000)
    y = model.simulate({"m": 1.0}, inputs={"entry": entry})["y"]
    mean = 1 + entry / 2
    assert stats.kstest(stats.truncnorm(entry - mean, np.inf, mean).cdf(y), "uniform").pvalue > LEAST_P


def test_vectors_and_ordered_categories():
    model = emdsl.loads("""
dim K = 2
dim D = 3
dim C = ["low", "mid", "high"]
dim N
param w[K] : simplex
param mu[K, D] : real
param cov[K, D, D] : covariance
param p[C] : simplex
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ MvNormal(mu[z[i]], cov[z[i]])
    observed counts[i] ~ Multinomial(p)
    observed shares[i] ~ Dirichlet(10 * p)
    observed c[i] ~ Categorical(p)
""")
    root = np.array([[1, 0, 0], [0.5, 1, 0], [-1, 0.3, 0.5]])
    p, mu, cov = np.array([0.2, 0.3, 0.5]), np.array([[0, 1, 2], [5, 4, 3]]), np.array([root @ root.T, root.T @ root])
    drawn = model.simulate({"w": [0.4, 0.6], "mu": mu, "cov": cov, "p": p}, N=ROWS)
    assert drawn["z"].mean() == pytest.approx(0.6, abs=0.015)
    for k in range(2):
        assert drawn["y"][drawn["z"] == k].mean(0) == pytest.approx(mu[k], abs=0.06)
        assert np.cov(drawn["y"][drawn["z"] == k].T) == pytest.approx(cov[k], abs=0.1)
    assert (drawn["counts"].sum(1) == 100).all()
    assert_follows(drawn["counts"][:, 1], stats.binom(100, 0.3))
    assert_follows(drawn["shares"][:, 0], stats.beta(2, 8))
    assert (drawn["c"] == "high").mean() == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize(("name", "noise"), [("OrderedLogistic", stats.logistic), ("OrderedProbit", stats.norm)])
def test_ordered_categories(name, noise):
    model = emdsl.loads(
        'dim N\ndim C = 2\ndim Level = ["a", "b", "c"]\nparam cuts[C] : ordered\n'
        f"for i in N:\n    observed y[i] : Level ~ {name}(0.5, cuts)"
    )
    fitted = model.fit({"y": ["a", "b", "c"]}, init={"cuts": [-1, 1]}, max_iter=0)
    y = fitted.simulate(N=ROWS)["y"]
    assert [(y == "a").mean(), (y != "c").mean()] == pytest.approx(noise.cdf([-1.5, 0.5]), abs=0.015)


def test_branches_groups_and_lossy_observations_can_be_refitted():
    model = emdsl.loads("""
dim N, G
input group[N] : G
param q : unit
param m : real
param rate, tau : positive
for g in G:
    latent on[g] ~ Bernoulli(q)
for i in N:
    observed count[i] ~ Poisson(rate * (2 * on[group[i]] - 1)^2) if on[group[i]] else Geometric(0.8)
    latent x[i] ~ Normal(m, tau)
    observed y[i] = max(x[i], 0)
""")
    truth = {"q": 0.3, "m": 0.5, "rate": 4.0, "tau": 2.0}
    drawn = model.simulate(truth, N=4000, G=800)
    assert (drawn["y"] == np.maximum(drawn["x"], 0)).all()
    assert_follows(drawn["count"][drawn["on"][drawn["group"]] == 0], stats.geom(0.8, loc=-1))
    assert dict(model.fit({name: drawn[name] for name in ("group", "count", "y")}).params) == pytest.approx(
        truth, abs=0.15
    )


def test_a_branch_that_is_not_taken_may_be_invalid():
    model = emdsl.loads("""
dim N
input x[N] : real
param r : positive
for i in N:
    observed y[i] ~ Poisson(r * x[i]) if x[i] > -2 else Poisson(0)
""")
    y = model.simulate({"r": 50.0}, inputs={"x": [-3.0, 1.0]})["y"]
    assert y[0] == 0 < y[1]
    with pytest.raises(ValueError, match="'y' cannot be simulated.*Poisson"):
        model.simulate({"r": 50.0}, inputs={"x": [-1.0, 1.0]})


def test_sequences_in_any_row_order_with_lagged_observations():
    model = emdsl.loads("""
dim K = 2
dim T, S
input who[T] : S
param move[K, K] : simplex
param mu[K], phi : real
for t in T by who:
    latent z[t] ~ Categorical(move[z[t-1]]) initially Categorical([1, 0])
    observed y[t] ~ Normal(mu[z[t]] + phi * y[t-1], 1) initially Normal(10, 1)
    observed echo[t] ~ Normal(y[t-1], 0.01) initially Normal(0, 0.01)
""")
    move, mu = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([-1.0, 2.0])
    drawn = model.simulate({"move": move, "mu": mu, "phi": 0.5}, inputs={"who": np.tile(np.arange(500), 40)})
    z, y, echo = (drawn[name].reshape(40, 500) for name in ("z", "y", "echo"))
    assert not z[0].any()
    assert [z[1:][z[:-1] == k].mean() for k in range(2)] == pytest.approx(move[:, 1], abs=0.025)
    assert_follows(y[0], stats.norm(10))
    assert_follows((y[1:] - 0.5 * y[:-1] - mu[z[1:]]).ravel(), stats.norm())
    assert echo == pytest.approx(np.vstack([np.zeros(500), y[:-1]]), abs=0.06)


def test_coupled_chains_in_a_wide_table():
    model = emdsl.loads("""
dim N
dim T = 6
dim K = 2
param move[K, K] : simplex
param follow[K, K, K] : simplex
param rate[K] : positive
for i in N, t in T:
    latent a[i, t] ~ Categorical(move[a[i, t-1]]) initially Categorical([0.5, 0.5])
    latent b[i, t] ~ Categorical(follow[a[i, t-1], b[i, t-1]]) initially Categorical([0, 1])
    observed y[i, t] ~ Poisson(rate[b[i, t]])
""")
    ones = np.array([[0.1, 0.4], [0.6, 0.9]])
    params = {"move": [[0.8, 0.2], [0.4, 0.6]], "follow": np.stack([1 - ones, ones], -1), "rate": [1, 5]}
    a, b, y = map(model.simulate(params, N=ROWS).get, "aby")
    assert b[:, 0].all()
    shares = [[b[:, 1:][(a[:, :-1] == j) & (b[:, :-1] == k)].mean() for k in range(2)] for j in range(2)]
    assert np.array(shares) == pytest.approx(ones, abs=0.015)
    assert_follows(y[b == 1], stats.poisson(5))


def test_one_long_vector_chain():
    model = emdsl.loads("""
dim T
dim D = 2
param A[D, D] : real
param Q[D, D] : covariance
for t in T:
    latent x[t] ~ MvNormal(A @ x[t-1], Q) initially MvNormal(0, eye(D))
    observed y[t] ~ MvNormal(x[t], eye(D))
""")
    step, noise = np.array([[0.5, 0.4], [-0.2, 0.7]]), np.array([[1.0, 0.6], [0.6, 2.0]])
    x = model.simulate({"A": step, "Q": noise}, T=4000)["x"]
    assert pytest.approx(step, abs=0.06) == np.linalg.lstsq(x[:-1], x[1:])[0].T
    assert np.cov((x[1:] - x[:-1] @ step.T).T) == pytest.approx(noise, abs=0.15)


@pytest.mark.parametrize(("place", "width"), [(30, 1), (30, 0.01), (1.3, 0.002), (-4000, 3)])
def test_every_peak_of_a_density_is_drawn(place, width):
    peaks = f"exp(-x^2 / 2) + exp(-((x - m) / {width})^2 / 2) / {width}"
    drawn = draw_each([f"Two({place})"], f"distribution Two(x | m) on real = log({peaks})", 4000)
    both = stats.kstest(*drawn.values(), lambda x: (stats.norm.cdf(x) + stats.norm.cdf(x, place, width)) / 2)
    assert both.pvalue > LEAST_P


def long_chain(statements, preamble="", steps=40_000, **params):
    lines = "".join(f"    {line}\n" for line in statements)
    model = emdsl.loads(f"dim T\nparam a : real\n{preamble}\nfor t in T:\n{lines}    observed w[t] ~ Normal(a, 1)\n")
    return model.simulate({"a": 0.0, **params}, T=steps, seed=2)


@pytest.fixture
def steps_taken(monkeypatch):
    """The calls of `Drawing`, each of which costs the same for one element as for hundreds."""
    calls, placed = [], Drawing._placed
    monkeypatch.setattr(Drawing, "_placed", lambda *arguments: calls.append(1) or placed(*arguments))
    return calls


@pytest.mark.parametrize(
    ("distribution", "noise"),
    [
        ("Normal(0.9 * x[t-1], 1)", lambda x, before: x - 0.9 * before),
        ("Normal(x[t-1] + 3, 1)", lambda x, before: x - before - 3),
        ("Normal(0, sqrt(1 + 0.5 * x[t-1]^2))", lambda x, before: x / np.sqrt(1 + 0.5 * before**2)),
        ("Normal(x[t-1] / 2, 1) if x[t-1] > 0 else Normal(0, 2)", lambda x, b: np.where(b > 0, x - b / 2, x / 2)),
    ],
)
def test_a_long_normal_chain_is_drawn_in_lanes(distribution, noise, steps_taken):
    x = long_chain([f"observed x[t] ~ {distribution} initially Normal(0, 1)"])["x"]
    innovations = noise(x[1:], x[:-1])
    assert_follows(innovations, stats.norm())
    assert abs(innovations).max() < 5.5 and len(steps_taken) < len(x) / 10


def test_a_long_finite_chain_that_never_forgets_its_start(steps_taken):
    moves = np.roll(np.eye(3), 1, 1)
    z = long_chain(
        ["latent z[t] ~ Categorical(A[z[t-1]]) initially Categorical(A[0])"],
        "dim K = 3\nparam A[K, K] : simplex",
        A=moves,
    )["z"]
    assert (z == (np.arange(len(z)) + 1) % 3).all() and len(steps_taken) < len(z) / 10


def test_a_chaotic_chain_is_drawn_step_by_step():
    x = long_chain(["observed x[t] ~ Normal(9 * sin(x[t-1]), 0.01) initially Normal(0, 1)"], steps=2500)["x"]
    assert abs(x[1:] - 9 * np.sin(x[:-1])).max() < 0.055


def test_a_fit_remembers_the_totals_of_a_multinomial(tmp_path):
    model = emdsl.loads("dim N, D\nparam p[D] : simplex\nfor i in N:\n    observed y[i] ~ Multinomial(p)\n")
    totals = [3, 3, 3, 8, 8, 21]
    fit = model.fit({"y": np.random.default_rng(0).multinomial(totals, [0.4, 0.3, 0.3])})
    fit.save(tmp_path / "fit.json")
    for each in (fit, model.load(tmp_path / "fit.json")):
        assert sorted(each.simulate(N=12)["y"].sum(1)) == sorted(2 * totals)
    assert set(model.simulate({"p": [0.5, 0.5]}, N=3)["y"].sum(1)) == {100}
