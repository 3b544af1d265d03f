"""Models of many shapes under the joint normal q recover the parameters that their data were drawn with."""

import numpy as np
import pytest

import emdsl

HEAD = "dim N, A, B\ninput a[N] : A\ninput b[N] : B\n"
EFFECTS = """param mu : real
param sd_a, sd_b, scale : positive
for k in A:
    latent u[k] ~ Normal(0, sd_a)
for k in B:
    latent v[k] ~ Normal(0, sd_b)
for i in N:
    let eta = mu + u[a[i]] + v[b[i]]
"""
SCALES = {"mu": 1.0, "sd_a": 0.8, "sd_b": 0.5, "scale": 0.6}


def crossed(rng, rows=600):
    a, b = np.arange(rows) % 40, rng.permutation(rows) % 25
    return {"a": a, "b": b}, 1 + rng.normal(0, 0.8, 40)[a] + rng.normal(0, 0.5, 25)[b]


def random_slopes(rng):
    (data, _), x, cov = crossed(rng), rng.normal(size=600), [[0.3, 0.1], [0.1, 0.2]]
    u = rng.multivariate_normal([1, 0.4], cov, 40)[data["a"]]
    y = rng.poisson(np.exp(u[:, 0] + u[:, 1] * x + rng.normal(0, 0.3, 25)[data["b"]]))
    text = """dim P = 2
input x[N] : real
param mean[P] : real
param cov[P, P] : covariance
param sd_b : positive
for k in A:
    latent u[k] ~ MvNormal(mean, cov)
for k in B:
    latent v[k] ~ Normal(0, sd_b)
for i in N:
    observed y[i] ~ Poisson(exp(u[a[i]] @ [1, x[i]] + v[b[i]]))
"""
    return HEAD + text, data | {"x": x, "y": y}, {"mean": [1, 0.4], "cov": cov, "sd_b": 0.3}


def paired_contests(rng):
    (a, b), skill = rng.integers(0, 30, (2, 600)), rng.normal(0, 1, 30)
    text = """dim N, Player
input a[N], b[N] : Player
param first : real
param spread : positive
for k in Player:
    latent skill[k] ~ Normal(0, spread)
for i in N:
    observed y[i] ~ Bernoulli(sigmoid(first + skill[a[i]] - skill[b[i]]))
"""
    y = 1 * (0.4 + skill[a] - skill[b] > rng.logistic(size=600))
    return text, {"a": a, "b": b, "y": y}, {"first": 0.4, "spread": 1.0}


def shared_chain(rng):
    week, walk = np.arange(400) % 80, np.cumsum(rng.normal(0, 0.2, 80))
    text = """dim N
dim Week = 0..79
input week[N] : Week
param step, shape : positive
for t in Week:
    latent level[t] ~ Normal(level[t-1], step) initially Normal(0, 1)
for i in N:
    observed y[i] ~ Gamma(shape, shape * exp(-level[week[i]]))
"""
    return text, {"week": week, "y": rng.gamma(4, np.exp(walk[week]) / 4)}, {"step": 0.2, "shape": 4.0}


def own_distribution(rng):
    data, eta = crossed(rng)
    law = "distribution Extreme(x | m, s) on real = -log(s) - (x - m) / s - exp(-(x - m) / s)\n"
    text = law + HEAD + EFFECTS + "    observed y[i] ~ Extreme(eta, scale)\n"
    return text, data | {"y": rng.gumbel(eta, 0.6)}, SCALES


def censored_readings(rng):
    data, eta = crossed(rng)
    text = HEAD + EFFECTS + "    latent z[i] ~ Normal(eta, scale)\n    observed y[i] = max(z[i], 0)\n"
    return text, data | {"y": np.maximum(rng.normal(eta, 0.6), 0)}, SCALES


def varying_spread(rng):
    (data, _), u, v = crossed(rng), rng.normal(0, 0.8, 40), rng.normal(0, 0.5, 25)
    text = HEAD + EFFECTS.replace("mu + u[a[i]] + v[b[i]]", "mu + u[a[i]]")
    y = rng.normal(1 + u[data["a"]], 0.6 * np.exp(v[data["b"]]))
    return text + "    observed y[i] ~ Normal(eta, scale * exp(v[b[i]]))\n", data | {"y": y}, SCALES


def long_vectors(rng):
    text = """dim N
dim J = 6
param mu : real
param rho : between 0 and 1
for i in N:
    latent h[i] ~ MvNormal(0, rho + (1 - rho) * eye(J))
    for j in J:
        observed y[i, j] ~ Binomial(8, sigmoid(mu + h[i, j]))
"""
    h = rng.multivariate_normal(np.zeros(6), 0.4 + 0.6 * np.eye(6), 60)
    return text, {"y": rng.binomial(8, 1 / (1 + np.exp(0.5 - h)))}, {"mu": -0.5, "rho": 0.4}


@pytest.mark.parametrize(
    "make",
    [random_slopes, paired_contests, shared_chain, own_distribution, censored_readings, varying_spread, long_vectors],
)
def test_the_truth_is_within_three_standard_errors(make):
    text, data, truth = make(np.random.default_rng(0))
    fit = emdsl.loads(text).fit(data, restarts=1)
    assert fit.converged and not fit.warnings and not fit.exact
    assert fit.bound < fit.loglik + 3 * fit.loglik_error and (np.diff(fit.trace) > -1e-9).all()
    for name, value in truth.items():
        assert (abs(fit.params[name] - value) < 3 * fit.stderr()[name]).all(), name
        assert (fit.stderr()[name] < 0.3 + 0.1 * np.abs(value)).all(), name
