"""CPU seconds of each step as one axis of a job grows tenfold, beside the growth of the job's own arithmetic.

Each job gives a model, parameters, and the sizes or inputs to simulate from. Its powers say how the arithmetic of a
pass and that of the information grow with the axis: for p values that has p^2 entries, and takes p^3 to invert.
"""

from functools import partial

import numpy as np
from landscapes import compiled, rows
from timing import chosen, heading, row, timed

STEPS = ("fit", "errors", "posterior", "predict", "residuals", "simulate")
SHORTEST = 0.02  # seconds; a shorter time is mostly the interpreter's, and says nothing of growth
JOBS = {}


def job(axis, size, passes=1, errors=1):
    def register(make):
        JOBS[f"{axis}: {make.__doc__}"] = make, size, passes, errors

    return register


def mixture(rng, count, states, columns):
    text = rows(
        "dim K = 2; dim N, D; param w[K] : simplex; param mu[K, D] : real; param s[K, D] : positive",
        "latent z[i] ~ Categorical(w)",
        "for d in D:",
        "    observed y[i, d] ~ Normal(mu[z[i], d], s[z[i], d])",
    )
    mu = rng.normal(0, 3 / (columns / 10) ** 0.5, (states, columns))
    return text, dict(w=np.full(states, 1 / states), mu=mu, s=np.ones(mu.shape)), dict(N=count, K=states)


def chain(rng, steps, states):
    text = rows(
        "dim K = 2; dim T; param start[K], move[K, K] : simplex; param mu[K] : real; param s : positive",
        "latent z[t] ~ Categorical(move[z[t-1]]) initially Categorical(start)",
        "observed y[t] ~ Normal(mu[z[t]], s)",
        loop="t in T",
    )
    truth = dict(start=np.full(states, 1 / states), move=0.8 * np.eye(states) + 0.2 / states, s=1)
    return text, truth | {"mu": 3.0 * np.arange(states)}, dict(T=steps, K=states)


def grouped(rng, groups, members, law):
    text = "dim N, G\ninput g[N] : G\ninput x[N] : real\nparam a, b : real\nparam t : positive\n"
    text += "param s : positive\n" * (", s)" in law) + "for k in G:\n    latent u[k] ~ Normal(0, t)\n"
    text += f"for i in N:\n    observed y[i] ~ {law.format('a + b * x[i] + u[g[i]]')}\n"
    inputs = {"g": np.arange(groups * members) // members, "x": rng.normal(size=groups * members)}
    return text, dict(a=0.2, b=0.5, t=0.8) | ({"s": 1} if ", s)" in law else {}), dict(inputs=inputs)


def regression(rng, count, predictors, *statements):
    text = rows("dim N, P; input x[N, P] : real; param b[P] : real", *statements)
    inputs = {"x": rng.normal(size=(count, predictors))}
    return text, {"b": rng.normal(size=predictors) / predictors**0.5}, dict(inputs=inputs)


def factor(rng, count, columns, law):
    text = rows(
        "dim N, D; param a[D], b[D] : real" + "; param s[D] : positive" * ("s[d]" in law),
        "latent f[i] ~ Normal(0, 1)",
        "for d in D:",
        f"    observed y[i, d] ~ {law.format('a[d] + b[d] * f[i]')}",
    )
    truth = dict(a=rng.normal(size=columns), b=rng.uniform(0.5, 1.5, columns))
    return text, truth | ({"s": np.ones(columns)} if "s[d]" in law else {}), dict(N=count)


LOGISTIC = "observed y[i] ~ Bernoulli(sigmoid(x[i] @ b))"
CENSORED = "latent v[i] ~ Normal(x[i] @ b, 1)", "observed y[i] = max(v[i], 0)"


@job("rows", 50_000)
def _(rng, size):
    """normal mixture"""
    return mixture(rng, size, 4, 5)


@job("rows", 50_000)
def _(rng, size):
    """censored regression"""
    return regression(rng, size, 5, *CENSORED)


@job("rows", 10_000)
def _(rng, size):
    """item response"""
    return factor(rng, size, 20, "Bernoulli(sigmoid({}))")


@job("rows", 200)
def _(rng, size):
    """in each of 100 groups, Poisson mixed model"""
    return grouped(rng, 100, size, "Poisson(exp({}))")


@job("groups", 10_000)
def _(rng, size):
    """linear mixed model"""
    return grouped(rng, size, 5, "Normal({}, s)")


@job("groups", 2000)
def _(rng, size):
    """logistic mixed model"""
    return grouped(rng, size, 5, "Bernoulli(sigmoid({}))")


@job("levels", 200, errors=3)
def _(rng, size):
    """fixed effects, Poisson"""
    text = rows(
        "dim N, G; input g[N] : G; input x[N] : real; param a[G], b : real",
        "observed y[i] ~ Poisson(exp(a[g[i]] + b * x[i]))",
    )
    inputs = {"g": np.arange(100_000) % size, "x": rng.normal(size=100_000)}
    return text, dict(a=rng.normal(1, 0.5, size), b=0.3), dict(inputs=inputs)


@job("levels", 500)
def _(rng, size):
    """crossed normal effects"""
    text = "dim N, G, H\ninput g[N] : G\ninput h[N] : H\nparam a : real\nparam s, t, q : positive\n"
    text += "for k in G:\n    latent u[k] ~ Normal(0, t)\nfor k in H:\n    latent v[k] ~ Normal(0, q)\n"
    text += "for i in N:\n    observed y[i] ~ Normal(a + u[g[i]] + v[h[i]], s)\n"
    inputs = {"g": np.arange(20 * size) % size, "h": rng.integers(100, size=20 * size)}
    return text, dict(a=1, s=1, t=0.7, q=0.5), dict(inputs=inputs)


@job("states", 4, errors=2)
def _(rng, size):
    """normal mixture"""
    return mixture(rng, 50_000, size, 5)


@job("states", 2, passes=2, errors=4)
def _(rng, size):
    """hidden Markov"""
    return chain(rng, 30_000, size)


@job("columns", 10, errors=2)
def _(rng, size):
    """normal mixture"""
    return mixture(rng, 30_000, 4, size)


@job("columns", 20, errors=2)
def _(rng, size):
    """one normal factor"""
    return factor(rng, 10_000, size, "Normal({}, s[d])")


@job("columns", 20, errors=2)
def _(rng, size):
    """item response"""
    return factor(rng, 5000, size, "Bernoulli(sigmoid({}))")


@job("predictors", 50, errors=2)
def _(rng, size):
    """logistic regression"""
    return regression(rng, 30_000, size, LOGISTIC)


@job("predictors", 50, errors=2)
def _(rng, size):
    """censored regression"""
    return regression(rng, 20_000, size, *CENSORED)


@job("steps", 50_000)
def _(rng, size):
    """hidden Markov"""
    return chain(rng, size, 3)


@job("steps", 50_000)
def _(rng, size):
    """autoregression under noise"""
    text = rows(
        "dim T; param a : real; param q, s : positive",
        "latent x[t] ~ Normal(a * x[t-1], q) initially Normal(0, 1)",
        "observed y[t] ~ Normal(x[t], s)",
        loop="t in T",
    )
    return text, dict(a=0.9, q=0.5, s=1), dict(T=size)


def measure(make, size):
    text, truth, sizes = make(np.random.default_rng(0), size)
    model, times = compiled(text), {}
    _, times["simulate"], drawn = timed(partial(model.simulate, truth, seed=1, **sizes))
    data = {name: drawn[name] for name in ["y", *sizes.get("inputs", ())]}
    _, times["fit"], fit = timed(partial(model.fit, data, set={"K": sizes["K"]} if "K" in sizes else {}))
    steps = {"errors": fit.stderr, **{name: partial(getattr(fit, name), data) for name in STEPS[2:5]}}
    return times | {name: timed(step)[1] for name, step in steps.items() if name != "posterior" or "latent" in text}


if __name__ == "__main__":
    heading("axis and model", "size", *STEPS)
    over = []
    for name, (make, size, passes, errors) in chosen(JOBS, __doc__).items():
        measure(make, max(size // 10, 2) if size > 100 else size)  # imports and compiles
        small, large = measure(make, size), measure(make, 10 * size)
        growth = {step: large[step] / max(small[step], SHORTEST) for step in small}
        row(name, f"{10 * size:,}", *(f"{large[s]:.2f} ({growth[s]:.0f})" if s in small else "" for s in STEPS))
        allowed = {step: 10 ** (errors if step == "errors" else passes) for step in small}
        over += [f"{name}, {s}: {growth[s]:.0f} against {allowed[s]}" for s in small if growth[s] > allowed[s]]
    print("\nSeconds at the larger size, and their growth. Beyond that of the arithmetic:", *over or ["none"], sep="\n")
