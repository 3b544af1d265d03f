"""The default fit finds the maximum, whatever the data's units, order and size."""

import fitting_models as models
import numpy as np
import pytest
from fitting_models import compiled
from scipy import optimize, stats

KINDS = {
    "mixture": (models.MIXTURE, models.two_groups),
    "intercept": (models.INTERCEPT, models.grouped),
    "factor": (models.FACTOR, models.one_factor),
    "student": (models.STUDENT, models.heavy_tails),
    "switching": (models.SWITCHING, models.regimes),
}
OVERLAPPING_START = {"w": [0.5, 0.5], "mu": [0.0, 1.0], "sigma": [1.0, 1.0]}


def mixture_loglik(y, w, mu, sigma):
    return np.log(stats.norm.pdf(y[:, None], mu, sigma) @ w).sum()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("factor", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e9)])
def test_the_answer_does_not_depend_on_units(kind, factor, offset):
    source, data = compiled(KINDS[kind][0]), KINDS[kind][1]()
    plain, moved = source.fit(data), source.fit({**data, "y": data["y"] * factor + offset})
    assert moved.converged
    assert moved.loglik + data["y"].size * np.log(factor) == pytest.approx(plain.loglik, abs=1e-3)
    assert (np.diff(moved.trace) >= 0).all()


def test_the_answer_does_not_depend_on_the_order_of_rows_or_on_weights():
    mixture, y = compiled(models.MIXTURE), models.two_groups()["y"]
    copies = np.arange(len(y)) % 3 + 1
    weighted, repeated = mixture.fit({"y": y}, weights=copies), mixture.fit({"y": np.repeat(y, copies)[::-1]})
    for name, values in weighted.params.items():
        np.testing.assert_allclose(repeated.params[name], values, atol=1e-4)
    assert weighted.params["mu"][0] < weighted.params["mu"][1]


def test_large_data_reach_the_maximum_in_few_passes_and_on_any_number_of_threads():
    mixture, data = compiled(models.MIXTURE), models.two_groups(100_000, gap=3.0)
    fit = mixture.fit(data, threads=2)
    assert fit.converged and fit.passes < 25
    assert fit.loglik == pytest.approx(mixture_loglik(data["y"], **fit.params), abs=1e-6)
    assert mixture.fit(data, init=fit.params, tol=1e-10).loglik - fit.loglik < 1e-4
    assert mixture.fit(data, threads=1).trace == fit.trace


def test_acceleration_needs_under_a_tenth_of_the_passes():
    mixture, data = compiled(models.MIXTURE), models.two_groups(2000, gap=1.5)
    quick, plain = (mixture.fit(data, init=OVERLAPPING_START, accelerate=flag) for flag in (True, False))
    assert quick.converged and quick.loglik > plain.loglik - 1e-6
    assert quick.passes < plain.passes / 10


def test_a_numeric_update_agrees_with_direct_maximisation():
    data = models.heavy_tails()
    direct = optimize.minimize(lambda v: -stats.t.logpdf(data["y"], *v).sum(), [3, 0, 1], method="Nelder-Mead")
    assert compiled(models.STUDENT).fit(data).loglik == pytest.approx(-direct.fun, abs=1e-5)


def test_tight_groups_far_apart_keep_their_digits():
    data = models.two_groups(gap=1e9)
    fit, far = compiled(models.MIXTURE).fit(data), data["y"] > 100
    np.testing.assert_allclose(fit.params["sigma"], [data["y"][~far].std(), data["y"][far].std()], rtol=1e-5)
    assert fit.loglik == pytest.approx(mixture_loglik(data["y"], **fit.params), abs=1e-4)


def test_a_start_on_an_edge_is_released():
    mixture, data = compiled(models.MIXTURE), models.two_groups()
    start = {"w": [1.0, 0.0], "mu": [0.0, 4.0], "sigma": [1.0, 1.0]}
    assert mixture.fit(data, init=start).loglik == pytest.approx(mixture.fit(data).loglik, abs=1e-5)
    assert not mixture.fit(data, init=start, accelerate=False).converged

    intercept, data = compiled(models.INTERCEPT), models.grouped()
    stuck = intercept.fit(data, init={"mu": 0.0, "tau": 1e-7, "sigma": 1.0})
    assert stuck.loglik == pytest.approx(intercept.fit(data).loglik, abs=1e-5)


def test_iterations_are_counted_as_asked():
    mixture, data = compiled(models.MIXTURE), models.two_groups()
    for accelerate in (True, False):
        fit = mixture.fit(data, init=OVERLAPPING_START, max_iter=150, tol=0, accelerate=accelerate)
        assert (fit.iterations, len(fit.trace)) == (150, 151)
    assert not mixture.fit(data, init=OVERLAPPING_START, max_iter=2).converged
    unmoved = mixture.fit(data, init=OVERLAPPING_START, max_iter=0)
    assert unmoved.trace == [pytest.approx(mixture_loglik(data["y"], **OVERLAPPING_START))]


def test_hard_assignments_give_each_group_its_own_mean():
    mixture, data = compiled(models.MIXTURE), models.two_groups()
    fit = mixture.fit(data, hard=True)
    z = fit.decode(data)["z"]
    np.testing.assert_allclose(fit.params["mu"], [data["y"][z == k].mean() for k in (0, 1)])
    assert fit.loglik == pytest.approx(mixture_loglik(data["y"], **fit.params))


@pytest.mark.parametrize("rows", [300, 20_000])
def test_an_interrupt_returns_the_best_so_far(rows):
    def interrupt(stage, iteration, objective):
        if iteration == 2:
            raise KeyboardInterrupt

    data = models.two_groups(rows, gap=2.0)
    fit = compiled(models.MIXTURE).fit(data, progress=interrupt)
    assert not fit.converged and "interrupted" in fit.warnings[0]
    assert fit.loglik == pytest.approx(mixture_loglik(data["y"], **fit.params))


def test_many_groups_of_unequal_size_are_all_found():
    rng = np.random.default_rng(0)
    group = rng.choice(10, 800, p=np.arange(3, 13) / 75)
    fit = compiled(models.MIXTURE).fit({"y": 8.0 * group + rng.normal(size=800)}, K=10)
    np.testing.assert_allclose(fit.params["mu"], 8.0 * np.arange(10), atol=0.6)


@pytest.mark.parametrize("seed", range(3))
def test_twenty_groups_in_thirty_dimensions_are_all_found(seed):
    source = """
dim K = 20
dim N, D
param w[K] : simplex
param mu[K, D] : real
param s[K, D] : positive
for i in N:
    latent z[i] ~ Categorical(w)
    for j in D:
        observed y[i, j] ~ Normal(mu[z[i], j], s[z[i], j])
"""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(20, 30))
    fit = compiled(source).fit({"y": centres[rng.integers(20, size=30_000)] + rng.normal(size=(30_000, 30))})
    assert np.linalg.norm(fit.params["mu"][:, None] - centres, axis=-1).min(0).max() < 0.5


def test_a_chain_of_eight_states_over_symbols_reaches_the_optimum_near_the_truth():
    source = """
dim K = 8
dim T, V
param start[K], move[K, K], emit[K, V] : simplex
for t in T:
    latent z[t] ~ Categorical(move[z[t-1]]) initially Categorical(start)
    observed y[t] ~ Categorical(emit[z[t]])
"""
    rng = np.random.default_rng(0)
    emit = rng.dirichlet(np.full(20, 0.4), 8)
    z = rng.integers(8, size=6000).repeat(rng.geometric(0.1, 6000))
    data = {"y": (rng.random((len(z), 1)) > emit.cumsum(1)[z, :-1]).sum(1)}
    truth = {"start": np.full(8, 1 / 8), "move": 0.9 * np.eye(8) + 0.1 / 8, "emit": emit}
    assert compiled(source).fit(data).loglik > compiled(source).fit(data, init=truth, max_iter=0).loglik


@pytest.mark.parametrize("steps", [2000, 40_000])
def test_a_chain_that_never_returns_finds_its_change_points(steps):
    source = """
dim K = 4
dim T
param move[K, K] : simplex
param mu[K] : real
param s[K] : positive
fix move = [[free, 0, free, 0], [0, free, 0, free], [0, free, free, 0], [0, 0, 0, 1]]
for t in T:
    latent z[t] ~ Categorical(move[z[t-1]]) initially Categorical([1, 0, 0, 0])
    observed y[t] ~ Normal(mu[z[t]], s[z[t]])
"""
    y = np.random.default_rng(0).normal(np.repeat([5, 0, 10, -5], np.array([2, 3, 1, 4]) * steps // 10))
    np.testing.assert_allclose(compiled(source).fit({"y": y}).params["mu"], [5, 10, 0, -5], atol=0.2)


def test_a_laplace_location_is_the_median():
    y = np.random.default_rng(0).laplace(size=101)
    source = "dim N\nparam m : real\nparam s : positive\nfor i in N:\n    observed y[i] ~ Laplace(m, s)\n"
    fit = compiled(source).fit({"y": y})
    assert fit.converged and fit.params["m"] == pytest.approx(np.median(y), abs=1e-4)


def test_a_point_of_inflection_is_not_taken_for_the_maximum():
    source = """
dim N
param a, d : real
param s : positive
for i in N:
    latent u[i] ~ Truncated(Normal(0, 1), 0, inf)
    observed y[i] ~ Normal(a + d * u[i], s)
"""
    y = stats.skewnorm.rvs(3, size=400, random_state=0)
    best = stats.skewnorm.logpdf(y, *stats.skewnorm.fit(y, 3)).sum()
    assert compiled(source).fit({"y": y}).loglik == pytest.approx(best, abs=1e-4)
