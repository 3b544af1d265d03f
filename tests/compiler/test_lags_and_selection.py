"""Longer lags, `initially given`, `Exactly` and `given`, against sums and integrals made by hand."""

import itertools

import numpy as np
import pytest
from scipy import integrate, optimize, stats
from scipy.special import expit

import emdsl

DRAW = np.random.default_rng(0)


def at(text, data, **params):
    model = emdsl.loads(text)
    for kind in ("text", "latex", "html", "json"):
        assert model.derivation().render(kind)
    return model.fit(data, init=params, max_iter=0)


AUTOREGRESSION = """dim T
param c, a, b : real
param s : positive
for t in T:
    observed y[t] ~ Normal(c + a * y[t-1] + b * y[t-3], s) initially %s
"""


def test_an_autoregression_given_its_first_steps_is_least_squares():
    y = DRAW.normal(size=60).cumsum()
    fit = emdsl.loads(AUTOREGRESSION % "given").fit({"y": y})
    slopes, (squares,), *_ = np.linalg.lstsq(np.c_[np.ones(57), y[2:-1], y[:-3]], y[3:])
    assert [fit.params[name] for name in "cab"] == pytest.approx(slopes, abs=1e-6)
    assert fit.loglik == pytest.approx(-57 / 2 * (np.log(2 * np.pi * squares / 57) + 1))


def test_initially_serves_each_step_that_lacks_a_lag():
    y = DRAW.normal(size=9)
    fit = at(AUTOREGRESSION % "Normal(0, 2)", {"y": y}, c=0, a=0.5, b=0.2, s=1)
    later = stats.norm.logpdf(y[3:], 0.5 * y[2:-1] + 0.2 * y[:-3]).sum()
    assert fit.loglik == pytest.approx(stats.norm.logpdf(y[:3], 0, 2).sum() + later)
    drawn = fit.simulate(T=4000)["y"]
    assert np.linalg.lstsq(np.c_[drawn[2:-1], drawn[:-3]], drawn[3:])[0] == pytest.approx([0.5, 0.2], abs=0.05)


def test_a_step_that_is_given_cannot_be_empty():
    text = """dim T, S
param move[S, S] : simplex
for t in T:
    observed s[t] ~ Categorical(move[s[t-1]]) initially given
"""
    fit = emdsl.loads(text).fit({"s": list("aababbbaa")})
    assert fit.params["move"] == pytest.approx(np.array([[0.5, 0.5], [0.5, 0.5]]))
    with pytest.raises(ValueError, match="initially given"):
        fit.score({"s": [None, "a", "b"]})


def test_a_hidden_chain_of_the_second_order():
    text = """dim K = 2
dim T, Run
input run[T] : Run
param start[K], move[K, K, K] : simplex
param mu[K] : real
for t in T by run:
    latent z[t] ~ Categorical(move[z[t-2], z[t-1]]) initially Categorical(start)
    observed y[t] ~ Normal(mu[z[t]], 1)
"""
    y, move, start = DRAW.normal(size=8), DRAW.dirichlet([1, 1], (2, 2)), np.array([0.3, 0.7])
    data = {"y": y, "run": [0] * 5 + [1] + [2] * 2}
    fit = at(text, data, start=start, move=move, mu=[-1, 1])

    def weights(y):
        paths = np.array(list(itertools.product([0, 1], repeat=len(y))))
        moves = move[paths[:, :-2], paths[:, 1:-1], paths[:, 2:]].prod(1)
        return paths, start[paths[:, :2]].prod(1) * moves * stats.norm.pdf(y, 2 * paths - 1).prod(1)

    assert fit.loglik == pytest.approx(sum(np.log(weights(part)[1].sum()) for part in np.split(y, [5, 6])))
    paths, weight = weights(y[:5])
    assert fit.posterior(data)["z"][:5, 1] == pytest.approx(weight @ paths / weight.sum())


RAIN = """dim N
param p : unit
param a, b : positive
for i in N:
    latent dry[i] ~ Bernoulli(p)
    observed y[i] ~ Exactly(0) if dry[i] else %s
"""


@pytest.mark.parametrize(
    "law, peer", [("Gamma(a, b)", stats.gamma(2, scale=1 / 3).logpdf), ("Normal(a, b)", stats.norm(2, 3).logpdf)]
)
def test_a_mass_wins_over_a_density(law, peer):
    fit = at(RAIN % law, {"y": [0, 0, 0.5, 2, np.nan]}, p=0.3, a=2, b=3)
    assert fit.loglik == pytest.approx(2 * np.log(0.3 * 0.7) + peer([0.5, 2]).sum())
    assert np.mean(fit.simulate(N=4000)["y"] == 0) == pytest.approx(0.3, abs=0.03)


def test_a_mass_adds_to_a_count():
    fit = at(RAIN % "Poisson(a * b)", {"y": [0, 3]}, p=0.3, a=2, b=1)
    assert fit.loglik == pytest.approx(np.log((0.3 + 0.7 * np.exp(-2)) * 0.7 * stats.poisson.pmf(3, 2)))


def test_a_life_that_never_ends():
    text = """dim N
input time[N] : positive
input died[N] : binary
param p : unit
param rate : positive
for i in N:
    latent cured[i] ~ Bernoulli(p)
    latent t[i] ~ Exactly(inf) if cured[i] else Exponential(rate)
    observed t[i] between time[i] and (time[i] if died[i] else inf)
"""
    data = {"time": [1.0, 2], "died": [1, 0]}
    fit = at(text, data, p=0.4, rate=0.5)
    assert fit.loglik == pytest.approx(np.log(0.6 * 0.5 * np.exp(-0.5) * (0.4 + 0.6 * np.exp(-1))))
    assert fit.posterior(data)["t"] == pytest.approx([1, np.inf])
    assert np.isinf(fit.simulate(N=4000, inputs={"time": np.ones(4000), "died": np.ones(4000)})["t"]).mean() > 0.35


def test_a_spike_and_a_slab():
    text = """dim N
param p : unit
param tau : positive
for i in N:
    latent null[i] ~ Bernoulli(p)
    latent effect[i] ~ Exactly(0) if null[i] else Normal(0, tau)
    observed y[i] ~ Normal(effect[i], 1)
"""
    y = np.array([0.2, 3, -4])
    fit, slab = at(text, {"y": y}, p=0.6, tau=2), 0.4 * stats.norm.pdf(y, 0, 5**0.5)
    both = 0.6 * stats.norm.pdf(y) + slab
    assert fit.loglik == pytest.approx(np.log(both).sum())
    assert fit.posterior({"y": y})["effect"] == pytest.approx(slab / both * 0.8 * y)


def test_a_chain_that_starts_at_a_point():
    text = """dim T
param s : positive
for t in T:
    latent x[t] ~ Normal(x[t-1], s) initially Exactly(1)
    observed y[t] ~ Normal(x[t], 1)
"""
    y, steps = DRAW.normal(size=6), np.arange(6)
    cov = 0.25 * np.minimum.outer(steps, steps) + np.eye(6)
    assert at(text, {"y": y}, s=0.5).loglik == pytest.approx(stats.multivariate_normal.logpdf(y, np.ones(6), cov))


def best(loglik, start):
    found = optimize.minimize(lambda x: -loglik(*x), start, method="Nelder-Mead", options=dict(xatol=1e-7, fatol=1e-10))
    return -found.fun


def test_capture_histories_with_two_classes():
    text = """dim N, J
param w : unit
param p, q : unit
for i in N:
    latent shy[i] ~ Bernoulli(w)
    for j in J:
        observed y[i, j] ~ Bernoulli(p if shy[i] else q)
    given sum(y[i, j] for j in J) > 0
"""
    model = emdsl.loads(text)
    y = model.simulate(dict(w=0.7, p=0.05, q=0.5), N=400, J=20)["y"]
    caught, fit = y.sum(1), model.fit({"y": y})

    def loglik(w, p, q):
        def chance(k):
            return w * p**k * (1 - p) ** (20 - k) + (1 - w) * q**k * (1 - q) ** (20 - k)

        return np.log(chance(caught) / (1 - chance(0))).sum()

    assert caught.min() > 0 and fit.loglik == pytest.approx(best(loglik, [0.7, 0.05, 0.5]), abs=1e-5)
    assert {each.update for each in model.SPEC.parameters} == {"closed"}
    assert fit.score({"y": np.zeros((1, 20))}) == -np.inf
    assert fit.score({"y": np.full((1, 20), np.nan)}) == pytest.approx(0)
    assert fit.decode({"y": y})["shy"].mean() in [pytest.approx(share, abs=0.1) for share in (0.4, 0.6)]


def test_a_threshold_that_differs_by_row():
    text = """dim N
input limit[N] : real
param mu : real
param s : positive
for i in N:
    observed y[i] ~ Normal(mu, s)
    given y[i] > limit[i]
"""
    model, limit = emdsl.loads(text), DRAW.normal(size=200)
    y = model.simulate(dict(mu=0.5, s=1), inputs={"limit": limit})["y"]
    truth = best(lambda mu, s: (stats.norm.logpdf(y, mu, s) - stats.norm.logsf(limit, mu, s)).sum(), [0.5, 1])
    assert (y > limit).all() and model.fit({"y": y, "limit": limit}).loglik == pytest.approx(truth, abs=1e-5)


def test_at_least_two_captures():
    text = """dim N, J
param mu : real
param tau : positive
for i in N:
    latent u[i] ~ Normal(mu, tau)
    for j in J:
        observed y[i, j] ~ Bernoulli(sigmoid(u[i]))
    given sum(y[i, j] for j in J) >= 2
"""
    y = np.array([[1, 1, 0, 0], [1, 1, 1, 0]])

    def chance(k):
        return integrate.quad(lambda u: expit(u) ** k * expit(-u) ** (4 - k) * stats.norm.pdf(u, -1, 1.5), -20, 20)[0]

    kept = 1 - chance(0) - 4 * chance(1)
    assert at(text, {"y": y}, mu=-1, tau=1.5).loglik == pytest.approx(np.log(chance(2) * chance(3) / kept**2), abs=1e-5)


def test_delayed_entry():
    text = """dim N
input entry[N], time[N] : positive
input died[N] : binary
param k, s : positive
for i in N:
    latent life[i] ~ Weibull(k, s)
    observed life[i] between time[i] and (time[i] if died[i] else inf)
    given life[i] > entry[i]
"""
    law = stats.weibull_min(1.5, scale=3)
    fit = at(text, {"entry": [1, 2, 0], "time": [2, 5, 1], "died": [1, 0, 1]}, k=1.5, s=3)
    assert fit.loglik == pytest.approx(law.logpdf([2, 1]).sum() + law.logsf(5) - law.logsf([1, 2]).sum(), abs=1e-6)


def test_rows_are_selected_given_their_group():
    text = """dim N, G
input g[N] : G
param tau : positive
for h in G:
    latent u[h] ~ Normal(0, tau)
for i in N:
    observed y[i] ~ Poisson(exp(u[g[i]]))
    given y[i] > 0
"""

    def density(u):
        return stats.poisson.pmf([1, 3], np.exp(u)).prod() / np.expm1(-np.exp(u)) ** 2 * stats.norm.pdf(u)

    fit = at(text, {"y": [1, 3], "g": [0, 0]}, tau=1)
    assert fit.loglik == pytest.approx(np.log(integrate.quad(density, -10, 6)[0]), abs=1e-5)


def test_the_new_words_are_still_free_names():
    text = """dim N
input given[N] : real
param Exactly : real
for i in N:
    observed y[i] ~ Normal(Exactly * given[i], 1)
"""
    assert emdsl.loads(text).fit({"given": [1, 2], "y": [2, 4]}).params["Exactly"] == pytest.approx(2)


def test_a_random_effect_may_enter_only_the_moves_of_a_chain():
    y = np.random.default_rng(0).integers(2, size=(7, 4))
    fit = emdsl.loads("""
dim N, T
param b : real
for i in N:
    latent u[i] ~ Normal(0, 1)
    for t in T:
        observed y[i, t] ~ Bernoulli(sigmoid(b * y[i, t-1] + u[i])) initially given
""").fit({"y": y}, init={"b": 0.7}, max_iter=0)
    u, weights = np.polynomial.hermite_e.hermegauss(60)
    given_u = stats.bernoulli.pmf(y[:, 1:, None], stats.logistic.cdf(0.7 * y[:, :-1, None] + u)).prod(1)
    assert fit.score({"y": y}) == pytest.approx(np.log(given_u @ weights / weights.sum()).sum(), abs=1e-5)
