"""Models that combine two or more rules recover their parameters from data simulated here, without emdsl."""

import json
import textwrap

import numpy as np
import pytest
from scipy.special import expit, softmax

import emdsl

MODELS = {}
MOST_ERRORS = 4.5


def model(text, truth, closed):
    """Register a simulator. `truth` is in emdsl's order of components; `closed` is what one can solve by hand."""

    def register(simulate):
        MODELS[simulate.__name__] = (textwrap.dedent(text), truth, closed.split(), simulate)
        return simulate

    return register


def groups(count, size):
    return np.repeat(np.arange(count), size)


def markov_paths(rng, first, moves, steps):
    """A two-state path for each matrix in `moves`."""
    paths = np.empty((len(moves), steps), int)
    paths[:, 0] = rng.random(len(moves)) < first[1]
    for t in range(1, steps):
        paths[:, t] = rng.random(len(moves)) < moves[np.arange(len(moves)), paths[:, t - 1], 1]
    return paths


@model(
    """
    dim K = 2
    dim N, D
    param w[K] : simplex
    param mu[K, D], L[K, D] : real
    param psi[D] : positive
    let shared[k, d] = L[k, d]^2
    for i in N:
        latent z[i] ~ Categorical(w)
        latent f[i] ~ Normal(0, 1)
        observed y[i] ~ MvNormal(mu[z[i]] + L[z[i]] * f[i], diag(psi))
    """,
    {
        "w": [0.4, 0.6],
        "mu": [[0, 0, 0, 0], [4, 3, -3, 2]],
        "shared": [[1, 2, 1, 0.5], [2, 1, 0.5, 1]],
        "psi": [0.5, 0.3, 0.4, 0.6],
    },
    closed="w mu L psi",
)
def factor_analysers(rng, w, mu, shared, psi):
    z = rng.choice(2, 2000, p=w)
    return {"y": mu[z] + np.sqrt(shared)[z] * rng.normal(size=(2000, 1)) + rng.normal(0, np.sqrt(psi), (2000, 4))}


@model(
    """
    dim N, D
    param mu[D], L[D] : real
    param psi[D], nu : positive
    let shared = L * L
    for i in N:
        latent u[i] ~ Gamma(nu / 2, nu / 2)
        latent f[i] ~ Normal(0, 1 / sqrt(u[i]))
        observed y[i] ~ MvNormal(mu + L * f[i], diag(psi) / u[i])
    """,
    {"mu": [1, 2, 3, 4], "shared": [1, 2, 1.5, 0.8], "psi": [0.5, 0.3, 0.4, 0.6], "nu": 5},
    closed="mu L psi",
)
def heavy_tailed_factor(rng, mu, shared, psi, nu):
    normal = np.sqrt(shared) * rng.normal(size=(2000, 1)) + rng.normal(0, np.sqrt(psi), (2000, 4))
    return {"y": mu + normal / np.sqrt(rng.chisquare(nu, (2000, 1)) / nu)}


@model(
    """
    dim K = 2
    dim N
    param w[K] : simplex
    param mu[K] : real
    param sd[K] : positive
    for i in N:
        latent z[i] ~ Categorical(w)
        latent x[i] ~ Normal(mu[z[i]], sd[z[i]])
        observed y[i] = min(max(x[i], 0), 6)
    """,
    {"w": [0.35, 0.65], "mu": [0.8, 5], "sd": [0.8, 1.2]},
    closed="w mu sd",
)
def clipped_mixture(rng, w, mu, sd):
    z = rng.choice(2, 3000, p=w)
    return {"y": rng.normal(mu[z], sd[z]).clip(0, 6)}


@model(
    """
    dim N, G
    input g[N] : G
    input x[N] : real
    input time[N] : positive
    input event[N] : binary
    param theta, rate : positive
    param b : real
    for h in G:
        latent u[h] ~ Gamma(theta, theta)
    for i in N:
        latent t[i] ~ Exponential(u[g[i]] * rate * exp(b * x[i]))
        observed t[i] between time[i] and (time[i] if event[i] else inf)
    """,
    {"theta": 2, "rate": 0.5, "b": 0.7},
    closed="rate",
)
def shared_frailty(rng, theta, rate, b):
    g, x, end = groups(500, 5), rng.normal(size=2500), rng.uniform(1, 5, 2500)
    t = rng.exponential(1 / (rng.gamma(theta, 1 / theta, 500)[g] * rate * np.exp(b * x)))
    return {"g": g, "x": x, "time": np.minimum(t, end), "event": t < end}


@model(
    """
    dim N, G
    input g[N] : G
    param a : real
    param tau, sd : positive
    for h in G:
        latent u[h] ~ Normal(a, tau)
    for i in N:
        latent x[i] ~ Normal(u[g[i]], sd)
        observed y[i] = max(x[i], 0)
    """,
    {"a": 0.7, "tau": 1, "sd": 1.5},
    closed="a tau sd",
)
def censored_panel(rng, a, tau, sd):
    g = groups(400, 5)
    return {"g": g, "y": np.maximum(rng.normal(rng.normal(a, tau, 400)[g], sd), 0)}


@model(
    """
    dim K = 2
    dim Term = ["level", "slope"]
    dim N, G
    input g[N] : G
    input t[N] : real
    param w[K] : simplex
    param beta[K, Term] : real
    param cov[Term, Term] : covariance
    param sd : positive
    for h in G:
        latent z[h] ~ Categorical(w)
        latent u[h] ~ MvNormal(beta[z[h]], cov)
    for i in N:
        observed y[i] ~ Normal(u[g[i], "level"] + u[g[i], "slope"] * t[i], sd)
    """,
    {"w": [0.3, 0.7], "beta": [[1, 2], [4, -0.5]], "cov": [[1, 0.2], [0.2, 0.3]], "sd": 0.6},
    closed="w beta cov sd",
)
def growth_mixture(rng, w, beta, cov, sd):
    g, t = groups(600, 5), np.tile(np.arange(5.0), 600)
    u = beta[rng.choice(2, 600, p=w)] + rng.multivariate_normal([0, 0], cov, 600)
    return {"g": g, "t": t, "y": rng.normal(u[g, 0] + u[g, 1] * t, sd)}


@model(
    """
    dim N, Class, School
    input class[N] : Class
    input school[Class] : School
    input x[N] : real
    param a, b : real
    param pupils, classes, schools : positive
    for s in School:
        latent v[s] ~ Normal(a, schools)
    for c in Class:
        latent u[c] ~ Normal(v[school[c]], classes)
    for i in N:
        observed y[i] ~ Normal(u[class[i]] + b * x[i], pupils)
    """,
    {"a": 5, "b": -1, "pupils": 1, "classes": 0.7, "schools": 1.3},
    closed="a b pupils classes schools",
)
def three_levels(rng, a, b, pupils, classes, schools):
    room, school, x = groups(600, 5), groups(150, 4), rng.normal(size=3000)
    u = rng.normal(rng.normal(a, schools, 150)[school], classes)
    return {"class": room, "school": school[room], "x": x, "y": rng.normal(u[room] + b * x, pupils)}


@model(
    """
    dim N
    param wet : unit
    param mu : real
    param sd : positive
    for i in N:
        latent on[i] ~ Bernoulli(wet)
        latent x[i] ~ LogNormal(mu, sd)
        observed y[i] = on[i] * x[i]
    """,
    {"wet": 0.4, "mu": 1.2, "sd": 0.8},
    closed="wet mu sd",
)
def rainfall(rng, wet, mu, sd):
    return {"y": (rng.random(2000) < wet) * rng.lognormal(mu, sd, 2000)}


@model(
    """
    dim N
    input x[N] : real
    param a, b : real
    param sd, rate : positive
    for i in N:
        latent waste[i] ~ Exponential(rate)
        latent output[i] ~ Normal(a + b * x[i] - waste[i], sd)
        observed y[i] = max(output[i], -1)
    """,
    {"a": 2, "b": 0.8, "sd": 0.5, "rate": 1},
    closed="a b sd rate",
)
def censored_frontier(rng, a, b, sd, rate):
    x = rng.normal(size=1500)
    return {"x": x, "y": np.maximum(rng.normal(a + b * x - rng.exponential(1 / rate, 1500), sd), -1)}


@model(
    """
    dim N
    input x[N] : real
    param g0, g1, a : real
    param size : positive
    for i in N:
        latent present[i] ~ Bernoulli(sigmoid(g0 + g1 * x[i]))
        latent rate[i] ~ Gamma(size, size)
        observed y[i] ~ Poisson(present[i] * rate[i] * exp(a))
    """,
    {"g0": 0.5, "g1": 1.2, "a": 1.8, "size": 3},
    closed="a",
)
def overdispersed_with_extra_zeros(rng, g0, g1, a, size):
    x = rng.normal(size=3000)
    present = rng.random(3000) < expit(g0 + g1 * x)
    return {"x": x, "y": rng.poisson(present * rng.gamma(size, 1 / size, 3000) * np.exp(a))}


@model(
    """
    dim N, J
    param a[J] : real
    param load[J] : positive
    for i in N:
        latent f[i] ~ Normal(0, 1)
        for j in J:
            latent u[i, j] ~ Normal(a[j] + load[j] * f[i], 1)
            observed y[i, j] = u[i, j] > 0
    """,
    {"a": [-0.5, 0, 0.3, 0.8, -1], "load": [1, 0.8, 1.2, 0.7, 0.9]},
    closed="a load",
)
def probit_factor(rng, a, load):
    return {"y": (rng.normal(a + load * rng.normal(size=(5000, 1))) > 0).astype(int)}


@model(
    """
    dim K = 2
    dim T, S
    input id[T] : S
    param first[K], move[K, K] : simplex
    param mu[K] : real
    param sd : positive
    for t in T by id:
        latent z[t] ~ Categorical(move[z[t-1]]) initially Categorical(first)
        latent x[t] ~ Normal(mu[z[t]], sd)
        observed y[t] = max(x[t], 0)
    """,
    {"first": [0.4, 0.6], "move": [[0.9, 0.1], [0.25, 0.75]], "mu": [0.5, 3], "sd": 1},
    closed="first move mu sd",
)
def censored_chain(rng, first, move, mu, sd):
    z = markov_paths(rng, first, np.tile(move, (300, 1, 1)), 10).ravel()
    return {"id": groups(300, 10), "y": np.maximum(rng.normal(mu[z], sd), 0)}


@model(
    """
    dim K = 2
    dim C = 2
    dim T, S
    input id[T] : S
    param w[C] : simplex
    param first[K], move[C, K, K] : simplex
    param mu[K] : real
    param sd : positive
    let stay[c] = sum(move[c, k, k] for k in K) / K
    let stays = sum(w[c] * stay[c] for c in C)
    let variety = sum(w[c] * (stay[c] - stays)^2 for c in C)
    for s in S:
        latent kind[s] ~ Categorical(w)
    for t in T by id:
        latent z[t] ~ Categorical(move[kind[id[t]], z[t-1]]) initially Categorical(first)
        observed y[t] ~ Normal(mu[z[t]], sd)
    """,
    {"stays": 0.7, "variety": 0.06, "mu": [0, 3], "sd": 1},
    closed="w first move mu sd",
)
def mixture_of_chains(rng, stays, variety, mu, sd):
    gap = np.sqrt(variety / (0.4 * 0.6))
    stay = np.where(rng.random(400) < 0.4, stays - 0.6 * gap, stays + 0.4 * gap)[:, None, None]
    z = markov_paths(rng, [0.5, 0.5], np.where(np.eye(2), stay, 1 - stay), 15).ravel()
    return {"id": groups(400, 15), "y": rng.normal(mu[z], sd)}


@model(
    """
    dim K = 2
    dim N
    input x[N] : real
    param a[K], b[K], g0[K], g1[K] : real
    param sd[K] : positive
    let low = min(a)
    let high = max(a)
    let sharpness = abs(g1[1])
    fix g0[0] = 0
    fix g1[0] = 0
    for i in N:
        latent z[i] ~ Categorical(softmax(g0 + g1 * x[i]))
        latent u[i] ~ Normal(a[z[i]] + b[z[i]] * x[i], sd[z[i]])
        observed y[i] = round(u[i])
    """,
    {"low": 1, "high": 7, "sharpness": 1.5},
    closed="a b sd",
)
def rounded_experts(rng, low, high, sharpness):
    x = rng.normal(size=2000)
    z = rng.random(2000) < softmax([0 * x, sharpness * x], axis=0)[1]
    return {"x": x, "y": np.round(rng.normal(np.where(z, high + x, low - x), 1))}


@model(
    """
    dim N
    param busy : unit
    param a, b, c : positive
    for i in N:
        latent z[i] ~ Bernoulli(busy)
        latent u[i] ~ Poisson(a)
        latent v[i] ~ Poisson(b)
        latent both[i] ~ Poisson(c * z[i])
        observed x[i] = u[i] + both[i]
        observed y[i] = v[i] + both[i]
    """,
    {"busy": 0.4, "a": 1.5, "b": 2.5, "c": 4},
    closed="busy a b c",
)
def common_shocks(rng, busy, a, b, c):
    both = rng.poisson(c * (rng.random(3000) < busy))
    return {"x": rng.poisson(a, 3000) + both, "y": rng.poisson(b, 3000) + both}


@model(
    """
    dim K = 2
    dim N, D
    param w[K] : simplex
    param mu[K, D] : real
    param cov[D, D] : covariance
    for i in N:
        latent z[i] ~ Categorical(w)
        observed y[i] ~ MvNormal(mu[z[i]], cov)
    """,
    {"w": [0.45, 0.55], "mu": [[0, 0, 1], [3, -2, 2]], "cov": [[1, 0.5, 0.2], [0.5, 2, -0.4], [0.2, -0.4, 1]]},
    closed="w mu cov",
)
def mixture_with_gaps_that_depend_on_what_is_seen(rng, w, mu, cov):
    y = mu[rng.choice(2, 2500, p=w)] + rng.multivariate_normal([0, 0, 0], cov, 2500)
    y[:, 1:][rng.random((2500, 2)) < 0.6 * expit(y[:, :1] - 2)] = np.nan
    return {"y": y}


@pytest.mark.parametrize("name", MODELS)
def test_the_updates_found_by_hand_are_closed(name):
    text, _, closed, _ = MODELS[name]
    updates = json.loads(emdsl.loads(text).derivation().render("json"))["params"]
    assert {parameter: updates[parameter]["update"] for parameter in closed} == dict.fromkeys(closed, "closed")


@pytest.mark.parametrize("name", MODELS)
def test_the_truth_is_recovered(name):
    text, truth, _, simulate = MODELS[name]
    truth = {key: np.array(value, float) for key, value in truth.items()}
    fit = emdsl.loads(text).fit(simulate(np.random.default_rng(1), **truth))
    assert fit.converged, fit.warnings
    estimates, errors = {**fit.params, **fit.derived}, fit.stderr()
    for key, value in truth.items():
        assert np.all(np.abs(estimates[key] - value) <= MOST_ERRORS * errors[key]), (key, estimates[key], errors[key])
        assert np.all(errors[key] < 0.15 * np.abs(value).max()), f"{key} is too loose for this test to mean much"
