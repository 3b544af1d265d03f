"""Models and simulated data for the benchmarks. Each maker returns the data, and a start near the truth."""

import numpy as np

MIXTURE = """
dim K = 2
dim N, D
param w[K] : simplex
param mu[K, D] : real
param {spread}
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ MvNormal(mu[z[i]], {cov})
"""
FULL = MIXTURE.format(spread="cov[K, D, D] : covariance", cov="cov[z[i]]")
DIAGONAL = MIXTURE.format(spread="var[K, D] : positive", cov="diag(var[z[i]])")
SCALAR = """
dim K = 2
dim N
param w[K] : simplex
param mu[K] : real
param var[K] : positive
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ Normal(mu[z[i]], sqrt(var[z[i]]))
"""
ITEMS = """
dim K = 2
dim N, Item
param w[K] : simplex
param p[K, Item] : unit
for i in N:
    latent z[i] ~ Categorical(w)
    for j in Item:
        observed y[i, j] ~ Bernoulli(p[z[i], j])
"""
TOPICS = """
dim K = 2
dim N, Doc, Word
input doc[N] : Doc
param theta[Doc, K], phi[K, Word] : simplex
for i in N:
    latent topic[i] ~ Categorical(theta[doc[i]])
    observed word[i] ~ Categorical(phi[topic[i]])
"""
CHAIN = """
dim K = 2
dim T, Sequence
input id[T] : Sequence
param start[K], move[K, K] : simplex
param mu[K] : real
param var[K] : positive
for t in T by id:
    latent z[t] ~ Categorical(move[z[t-1]]) initially Categorical(start)
    observed y[t] ~ Normal(mu[z[t]], sqrt(var[z[t]]))
"""
FACTORS = """
dim K = 2
dim N, D
param mu[D], L[D, K] : real
param psi[D] : positive
for i in N:
    latent f[i] ~ MvNormal(0, eye(K))
    observed y[i] ~ MvNormal(mu + L @ f[i], diag(psi))
"""
INTERCEPTS = """
dim N, G, P
input group[N] : G
input x[N, P] : real
param a, b[P] : real
param tau, sigma : positive
for g in G:
    latent u[g] ~ Normal(a, tau)
for i in N:
    observed y[i] ~ Normal(u[group[i]] + x[i] @ b, sigma)
"""
LEVEL = """
dim T
param tau, sigma : positive
for t in T:
    latent level[t] ~ Normal(level[t-1], tau) initially Normal(0, 1000)
    observed y[t] ~ Normal(level[t], sigma)
"""
LIFETIMES = """
dim N, P
input x[N, P] : real
input time[N] : positive
input event[N] : binary
param a, b[P] : real
param s : positive
for i in N:
    latent t[i] ~ {distribution}
    observed t[i] between time[i] and (time[i] if event[i] else inf)
"""
LOG_NORMAL = LIFETIMES.format(distribution="LogNormal(a + x[i] @ b, s)")
WEIBULL = LIFETIMES.format(distribution="Weibull(s, exp(a + x[i] @ b))")


def clusters(rng, rows, classes, dims, apart=3.0):
    """Correlated clusters whose centres lie about `apart` standard deviations from each other."""
    centres = rng.normal(size=(classes, dims)) * apart / np.sqrt(2 * dims)
    if dims <= 2:
        centres[:, 0] = apart * np.arange(classes)
    z, y = rng.choice(classes, rows, p=rng.dirichlet(np.full(classes, 20))), rng.normal(size=(rows, dims))
    for k in range(classes):
        y[z == k] = y[z == k] @ (np.eye(dims) + 0.3 * rng.normal(size=(dims, dims)) / np.sqrt(dims)) + centres[k]
    return y, centres + 0.3 * rng.normal(size=centres.shape)


def items(rng, rows, classes, count):
    p = rng.uniform(0.15, 0.85, (classes, count))
    y = (rng.random((rows, count)) < p[rng.integers(classes, size=rows)]).astype(np.int64)
    return y, np.clip(p + rng.normal(0, 0.05, p.shape), 0.05, 0.95)


def documents(rng, tokens, docs, words, topics):
    from scipy import sparse

    theta, phi = rng.dirichlet(np.full(topics, 0.5), docs), rng.dirichlet(np.full(words, 0.3), topics)
    doc = rng.integers(docs, size=tokens)
    topic = (rng.random(tokens)[:, None] > theta.cumsum(1)[doc]).sum(1).clip(max=topics - 1)
    word = np.empty(tokens, int)
    for k in range(topics):
        word[topic == k] = rng.choice(words, (topic == k).sum(), p=phi[k])
    counts = sparse.csr_array((np.ones(tokens), (doc, word)), shape=(docs, words))
    return counts[:, counts.sum(0) > 0]


def regimes(rng, sequences, length, states):
    """Sticky chains that jump to a uniformly drawn state, seen through unit normal noise."""
    steps = sequences * length
    jumps = rng.random(steps) < 0.15
    jumps[::length] = True
    z = rng.integers(states, size=steps)[np.maximum.accumulate(np.where(jumps, np.arange(steps), 0))]
    return 2.0 * z + rng.normal(size=steps), 2.0 * np.arange(states) + 0.3 * rng.normal(size=states)


def factors(rng, rows, dims, count):
    loadings = rng.normal(size=(count, dims))
    return 5 + rng.normal(size=(rows, count)) @ loadings + rng.normal(size=(rows, dims)) * rng.uniform(0.5, 1.5, dims)


def grouped(rng, rows, groups, predictors):
    group, x = rng.integers(groups, size=rows), rng.normal(size=(rows, predictors))
    y = 2 + 0.7 * rng.normal(size=groups)[group] + x @ rng.normal(size=predictors) + rng.normal(size=rows)
    return {"group": group, "x": x, "y": y}


def walk(rng, steps):
    return np.cumsum(0.3 * rng.normal(size=steps)) + rng.normal(size=steps)


def lifetimes(rng, rows, predictors, noise):
    x = rng.normal(size=(rows, predictors))
    life, limit = np.exp(1 + x @ rng.normal(0, 0.3, predictors) + 0.7 * noise), rng.exponential(6, rows)
    return {"x": x, "time": np.minimum(life, limit), "event": (life <= limit).astype(float)}
