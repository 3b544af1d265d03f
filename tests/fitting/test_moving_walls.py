"""The edge of an argument's domain cuts through a latent's range, and moves with the parameters."""

import numpy as np
import pytest
from scipy import optimize, stats

import emdsl

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 1, (3, 25))  # [row, group]
EFFECT = RNG.normal(size=25)
COUNTS = RNG.poisson(np.maximum(1 + X + EFFECT, 0))
SUCCESSES = RNG.binomial(3, np.clip(0.3 + 0.3 * X + 0.25 * EFFECT, 0, 1))
POINTS, WEIGHTS = np.polynomial.legendre.leggauss(50)
MODEL = """dim N, G
input g[N] : G
input x[N] : real
param a, b : real
param s : positive
for j in G:
    latent u[j] ~ Normal(0, s)
for i in N:
"""


def by_pieces(rows, s, *edges):
    """The log-likelihood, by Gauss-Legendre rules between each group's edges."""
    edges = np.sort(np.clip(np.broadcast_arrays(*edges), -9 * s, 9 * s), axis=0)
    half = np.diff(edges, axis=0) / 2
    u = edges[:-1] + half * (1 + POINTS[:, None, None])
    density = stats.norm.pdf(u, 0, s) * rows(u[:, :, None]).prod(2)
    return np.log(np.einsum("q,pg,qpg->g", WEIGHTS, half, density)).sum()


def tied(a, b, s):
    return by_pieces(lambda u: stats.poisson.pmf(COUNTS, (a + u) * np.exp(b * X)), s, np.full(25, -a), np.inf)


def two_sided(a, b, s):
    mean = a + b * X
    return by_pieces(lambda u: stats.binom.pmf(SUCCESSES, 3, mean + u), s, -mean.min(0), 1 - mean.max(0))


def inflated(a, b, s):
    def rows(u):
        return 0.1 * (COUNTS == 0) + 0.9 * np.nan_to_num(stats.poisson.pmf(COUNTS, a + b * X + u))

    return by_pieces(rows, s, -np.inf, *(-a - b * X), np.inf)


DATA = {"g": np.tile(np.arange(25), 3), "x": X.ravel()}
INFLATED = "latent z[i] ~ Bernoulli(0.1)\n    observed y[i] ~ Exactly(0) if z[i] else Poisson(a + b * x[i] + u[g[i]])"


@pytest.mark.parametrize(
    ("statement", "loglik"),
    [("observed y[i] ~ Poisson((a + u[g[i]]) * exp(b * x[i]))", tied), (INFLATED, inflated)],
    ids=["tied rows", "jumps inside the range"],
)
def test_the_maximum_is_a_fixed_point_of_em(statement, loglik):
    found = optimize.minimize(lambda p: -loglik(*p), [1, 0.5, 0.7], bounds=[(0.1, 2)] * 3, tol=1e-12)
    best = dict(zip("abs", found.x))
    model = emdsl.loads(f"{MODEL}    {statement}\n")
    fit = model.fit(DATA | {"y": COUNTS.ravel()}, init=best, accelerate=False, max_iter=1, tol=0)
    assert fit.params == pytest.approx(best, abs=1e-4)
    assert fit.loglik == pytest.approx(loglik(**best), abs=1e-5)


def test_the_fit_between_two_walls_is_the_maximum_and_has_its_errors():
    model, loglik = emdsl.loads(f"{MODEL}    observed y[i] ~ Binomial(3, a + b * x[i] + u[g[i]])\n"), two_sided
    fit = model.fit(DATA | {"y": SUCCESSES.ravel()}, init={"a": 0.5, "b": 0.2, "s": 0.4})
    best, steps = np.array([fit.params[name] for name in "abs"]), 5e-4 * np.eye(3)

    def slopes(at):
        return np.array([loglik(*(at + step)) - loglik(*(at - step)) for step in steps]) / 1e-3

    covariance = np.linalg.inv([slopes(best - step) - slopes(best + step) for step in steps]) * 1e-3
    assert fit.converged
    assert not fit.warnings
    assert fit.loglik == pytest.approx(loglik(*best), abs=1e-5)
    assert slopes(best) @ covariance @ slopes(best) < 1e-5
    assert [fit.stderr()[name] for name in "abs"] == pytest.approx(np.diag(covariance) ** 0.5, rel=5e-3)


@pytest.mark.parametrize("direction", [[1.0], [0.6, 0.8], [1.0, 0.0], [0.48, 0.64, 0.6]], ids=str)
def test_a_wall_through_a_vector(direction):
    text = MODEL.replace("dim N, G", "dim N, G, P\ninput z[N, P] : real\ninput zero[P], eye[P, P] : real")
    text = text.replace("Normal(0, s)", "MvNormal(zero, s^2 * eye)")
    model = emdsl.loads(f"{text}    observed y[i] ~ Poisson((a + z[i] @ u[g[i]]) * exp(b * x[i]))\n")
    best = dict(zip("abs", optimize.minimize(lambda p: -tied(*p), [1, 0.5, 0.7], bounds=[(0.1, 2)] * 3, tol=1e-12).x))
    shapes = {"z": np.tile(direction, (75, 1)), "zero": np.zeros(len(direction)), "eye": np.eye(len(direction))}
    fit = model.fit(DATA | shapes | {"y": COUNTS.ravel()}, init=best, accelerate=False, max_iter=1, tol=0)
    assert fit.params == pytest.approx(best, abs=1e-3)
    assert fit.loglik == pytest.approx(tied(**best), abs=1e-3)


def test_errors_where_walls_meet_in_corners():
    x, y, slopes = 2 * X[:, :8] - 1, COUNTS[:, :8], np.linspace(-3, 3, 401)[:, None, None]
    model = emdsl.loads("""dim N, G
dim P = 2
input g[N] : G
input x[N] : real
param a : real
for j in G:
    latent u[j] ~ MvNormal([0, 0], [[1, 0], [0, 0.25]])
for i in N:
    observed y[i] ~ Poisson(a + u[g[i], 0] + u[g[i], 1] * x[i])
""")

    def loglik(a):
        low = (-a - slopes * x).max(1)
        u = low + (7 - low) * (1 + POINTS[:, None, None]) / 2
        density = stats.poisson.pmf(y, a + u[:, :, None] + slopes * x).prod(2) * stats.norm.pdf(u) * (7 - low) / 2
        return np.log(np.einsum("q,qsg,s->g", WEIGHTS, density, stats.norm.pdf(slopes.ravel(), 0, 0.5) * 0.015)).sum()

    fit = model.fit({"g": np.tile(np.arange(8), 3), "x": x.ravel(), "y": y.ravel()}, init={"a": 1.5})
    below, top, above = (loglik(fit.params["a"] + step) for step in (-0.02, 0, 0.02))
    assert fit.loglik == pytest.approx(top, abs=2e-4)
    assert above == pytest.approx(below, abs=1e-4)
    assert fit.stderr()["a"] == pytest.approx(0.02 / (2 * top - below - above) ** 0.5, rel=5e-3)


def with_a_pair(statement):
    text = MODEL.replace("Normal(0, s)", "MvNormal([0, 0], [[s^2, 0], [0, s^2]])")
    return emdsl.loads(f"dim P = 2\n{text}    {statement}\n")


def assert_maximum_is_kept(model, loglik, start, data):
    found = optimize.minimize(lambda p: -loglik(*p), start, bounds=[(0.1, 9), (-2, 2), (0.1, 2)], tol=1e-12)
    best = dict(zip("abs", found.x))
    fit = model.fit(DATA | data, init=best, accelerate=False, max_iter=1, tol=0)
    assert fit.params == pytest.approx(best, abs=2e-4)
    assert fit.loglik == pytest.approx(-found.fun, abs=1e-4)


def test_a_wall_that_encloses_a_vector():
    x, y = X[:, :6], COUNTS[:, :6]

    def loglik(a, b, s):
        radius = a**0.5 * (1 + POINTS) / 2
        rows = stats.poisson.pmf(y, (a - radius[:, None, None] ** 2) * np.exp(b * x)).prod(1)
        return np.log(WEIGHTS * a**0.5 / 2 * stats.chi.pdf(radius, 2, scale=s) @ rows).sum()

    model = with_a_pair("observed y[i] ~ Poisson((a - sum(u[g[i], k]^2 for k in P)) * exp(b * x[i]))")
    assert_maximum_is_kept(
        model, loglik, [2, 0.5, 0.5], {"g": np.tile(np.arange(6), 3), "x": x.ravel(), "y": y.ravel()}
    )


def test_walls_that_rule_out_one_state_of_a_row():
    model = with_a_pair(INFLATED.replace("u[g[i]]", "0.6 * u[g[i], 0] + 0.8 * u[g[i], 1]"))
    assert_maximum_is_kept(model, inflated, [1, 0.5, 0.7], {"y": COUNTS.ravel()})


def test_a_wall_on_which_an_inner_latent_has_no_bearing():
    text = MODEL.replace("param s", "input w[N] : real\nparam s") + "    latent e[i] ~ Normal(0, 1)\n"
    model = emdsl.loads(f"{text}    observed y[i] ~ Poisson((a + u[g[i]] + w[i] * e[i]) * exp(b * x[i]))\n")
    assert_maximum_is_kept(model, tied, [1, 0.5, 0.7], {"w": np.zeros(75), "y": COUNTS.ravel()})


def test_a_weakly_known_scale_does_not_pass_for_a_kink():
    y = np.array([[0, 1, 2, 1, 3, 0, 1, 2], [1, 0, 3, 2, 1, 1, 4, 2], [1, 2, 2, 1, 3, 1, 3, 1]])

    def loglik(a, s):
        return by_pieces(lambda u: stats.poisson.pmf(y, a + u), s, np.full(8, -a), np.inf)

    model = emdsl.loads(MODEL.replace("a, b", "a") + "    observed y[i] ~ Poisson(a + u[g[i]])\n")
    fit = model.fit({"g": np.tile(np.arange(8), 3), "x": np.zeros(24), "y": y.ravel()}, init={"a": 1.5, "s": 0.2})
    best, steps = np.array([fit.params["a"], fit.params["s"]]), 1e-3 * np.eye(2)
    bends = [
        [loglik(*best + p - q) + loglik(*best - p + q) - loglik(*best + p + q) - loglik(*best - p - q) for p in steps]
        for q in steps
    ]
    errors = np.diag(np.linalg.inv(bends) * 4e-6) ** 0.5
    assert errors[1] > 1.3 * best[1]
    assert [fit.stderr()[name] for name in "as"] == pytest.approx(errors, rel=5e-3)
