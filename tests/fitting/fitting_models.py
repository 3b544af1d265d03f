"""Small models, with simulated data, that the driver's tests share."""

from functools import cache

import numpy as np

import emdsl

compiled = cache(emdsl.loads)

MIXTURE = """
dim K = 2
dim N
param w[K] : simplex
param mu[K] : real
param sigma[K] : positive
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ Normal(mu[z[i]], sigma[z[i]])
"""
INTERCEPT = """
dim N, G
input group[N] : G
param mu : real
param tau, sigma : positive
for g in G:
    latent u[g] ~ Normal(0, tau)
for i in N:
    observed y[i] ~ Normal(mu + u[group[i]], sigma)
"""
FACTOR = """
dim K = 1
dim N, D
param mu[D], L[D, K] : real
param psi[D] : positive
for i in N:
    latent f[i] ~ MvNormal(0, eye(K))
    observed y[i] ~ MvNormal(mu + L @ f[i], diag(psi))
"""
STUDENT = """
dim N
param mu : real
param sigma, nu : positive
for i in N:
    latent w[i] ~ Gamma(nu / 2, nu / 2)
    observed y[i] ~ Normal(mu, sigma / sqrt(w[i]))
"""
SWITCHING = """
dim K = 2
dim T
param start[K], move[K, K] : simplex
param mu[K] : real
param sigma : positive
for t in T:
    latent z[t] ~ Categorical(move[z[t-1]]) initially Categorical(start)
    observed y[t] ~ Normal(mu[z[t]], sigma)
"""
REGRESSION = """
dim N, P
input x[N, P] : real
param a, b[P] : real
param sigma : positive
for i in N:
    observed y[i] ~ Normal(a + x[i] @ b, sigma)
"""
LOGISTIC = """
dim N
input x[N] : real
param a, b : real
for i in N:
    observed y[i] ~ Bernoulli(sigmoid(a + b * x[i]))
"""
INTERVALS = """
dim N
input low[N], high[N] : real
param mu : real
param sigma : positive
for i in N:
    latent t[i] ~ Normal(mu, sigma)
    observed t[i] between low[i] and high[i]
"""
DIE = """
dim Face = 1..6
dim N
param p[Face] : simplex
for i in N:
    latent x[i] ~ Categorical(p)
    observed y[i] = x[i] % 2
"""


def two_groups(rows=300, gap=4.0, seed=0):
    rng = np.random.default_rng(seed)
    return {"y": rng.normal(size=rows) + gap * (rng.random(rows) < 0.35)}


def grouped(tau=1.0):
    rng = np.random.default_rng(1)
    group = np.arange(120) // 6
    return {"group": group, "y": tau * rng.normal(size=20)[group] + rng.normal(size=120)}


def one_factor():
    rng = np.random.default_rng(2)
    return {"y": rng.normal(size=(200, 1)) * [1, 0.8, -0.7, 1.2] + rng.normal(size=(200, 4))}


def heavy_tails():
    return {"y": np.random.default_rng(3).standard_t(3, 300)}


def regimes():
    rng = np.random.default_rng(4)
    return {"y": 2.5 * (np.cumsum(rng.random(200) < 0.1) % 2) + rng.normal(size=200)}
