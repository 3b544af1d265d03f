"""How often a default fit reaches the fit that starts at the truth, on hard landscapes made at random.

    python benchmarks/landscapes.py [--first SEED] [--seeds COUNT] [FAMILY ...]

A fit has reached it if its objective is at most 0.01 lower. Each family returns a model, data, the truth and sizes.
"""

import argparse
import time
from functools import cache

import numpy as np

import emdsl

SHORTFALL = 0.01
compiled = cache(emdsl.loads)


def rows(declarations, *statements, loop="i in N"):
    """A model from declarations with `;` between them, and the statements of its loop."""
    return "\n".join([*declarations.split("; "), f"for {loop}:", *(f"    {each}" for each in statements), ""])


def curve(declarations, mean):
    return rows(f"dim N; input x[N] : real; param s : positive; {declarations}", f"observed y[i] ~ Normal({mean}, s)")


def unit(rng):
    return 10.0 ** rng.integers(-4, 7)


def rare_rate(rng):
    """Counts, of which under 1% come from a class between two common ones."""
    w, rate = np.array([0.55, 0.444, 0.006]), np.array([20, 400, 150]) * rng.uniform(0.7, 1.5, 3)
    text = rows(
        "dim K = 3; dim N; param w[K] : simplex; param rate[K] : positive; input hours[N] : positive",
        "latent z[i] ~ Categorical(w)",
        "observed y[i] ~ Poisson(rate[z[i]] * hours[i])",
    )
    hours = rng.uniform(0.5, 2, 12_000)
    return text, {"hours": hours, "y": rng.poisson(rate[rng.choice(3, 12_000, p=w)] * hours)}, dict(w=w, rate=rate), {}


CLUSTERS = rows(
    "dim K = 2; dim N, D; param w[K] : simplex; param mu[K, D] : real; param cov[K, D, D] : covariance",
    "latent z[i] ~ Categorical(w)",
    "observed y[i] ~ MvNormal(mu[z[i]], cov[z[i]])",
)


def clusters(rng, w, mu, sd, count):
    z = rng.choice(len(w), count, p=w)
    truth = dict(w=w, mu=mu, cov=sd[:, None, None] ** 2 * np.eye(mu.shape[1]))
    return CLUSTERS, {"y": rng.normal(mu[z], sd[z, None])}, truth, {"K": len(w)}


def hidden_knot(rng):
    """A tight cluster with 1% of the rows, inside one of two wide ones in three dimensions."""
    mu = np.array([np.zeros(3), np.full(3, 3.0), rng.normal(0, 0.7, 3)])
    return clusters(rng, np.array([0.5, 0.49, 0.01]), mu, np.array([1, 1, rng.uniform(0.03, 0.1)]), 4000)


def archipelago(rng):
    """Twenty clusters of unequal size and width, on a jittered grid."""
    mu = 7.0 * np.array(np.divmod(np.arange(20), 5)).T + rng.normal(0, 0.7, (20, 2))
    return clusters(rng, rng.dirichlet(np.full(20, 8)), mu, rng.uniform(0.4, 1.2, 20), 2500)


def rare_line(rng):
    """A mixture of regressions, in which a precise line has 3% of the rows."""
    w, a, b, s = np.array([0.5, 0.47, 0.03]), rng.normal(0, 2, 3), np.array([1.0, -1, rng.uniform(2, 4)]), [1, 1, 0.2]
    z, x = rng.choice(3, 1500, p=w), rng.uniform(-4, 4, 1500)
    text = rows(
        "dim K = 3; dim N; input x[N] : real; param w[K] : simplex; param a[K], b[K] : real; param s[K] : positive",
        "latent z[i] ~ Categorical(w)",
        "observed y[i] ~ Normal(a[z[i]] + b[z[i]] * x[i], s[z[i]])",
    )
    return text, {"x": x, "y": rng.normal(a[z] + b[z] * x, np.take(s, z))}, dict(w=w, a=a, b=b, s=s), {}


def counts_in_time(rng, z, rate, stay):
    text = rows(
        "dim K = 2; dim T; param start[K], move[K, K] : simplex; param rate[K] : positive",
        "latent z[t] ~ Categorical(move[z[t-1]]) initially Categorical(start)",
        "observed y[t] ~ Poisson(rate[z[t]])",
        loop="t in T",
    )
    size = len(rate)
    truth = dict(start=np.full(size, 1 / size), move=stay * np.eye(size) + (1 - stay) / size, rate=rate)
    return text, {"y": rng.poisson(rate[z])}, truth, {"K": size}


def ladder(rng):
    """A chain of counts with ten levels."""
    z = rng.integers(10, size=2000)[np.cumsum(rng.random(2000) < 0.06)]
    return counts_in_time(rng, z, (2 + 2.2 * np.arange(10)) ** 2, 0.94)


def lull(rng):
    """A long chain of counts with two regimes, and one short stretch at a rate between them."""
    z, at = np.cumsum(rng.random(20_000) < 0.01) % 2, rng.integers(19_000)
    z[at : at + 150] = 2
    return counts_in_time(rng, z, np.array([4.0, 16, 8]), 0.99)


def two_tides(rng):
    """Two periods at uneven times, in any unit of time. The second is weak."""
    scale = unit(rng)
    x, period, phase = rng.uniform(0, 100, 250) * scale, rng.uniform([1.5, 5], [4, 20]) * scale, rng.uniform(-3, 3, 2)
    y = rng.normal(2 + np.sin(2 * np.pi * x[:, None] / period + phase) @ [2, 0.5], 0.6)
    declarations = "dim K = 2; param c, a[K], phase[K] : real; param period[K] : positive"
    text = curve(declarations, "c + sum(a[k] * sin(2 * pi * x[i] / period[k] + phase[k]) for k in K)")
    return text, {"x": x, "y": y}, dict(c=2, a=[2, 0.5], phase=phase, period=period, s=0.6), {}


def ringing(rng):
    """A damped oscillation."""
    scale = unit(rng)
    x, omega, decay = np.linspace(0, 10, 300) * scale, rng.uniform(4, 40) / scale, rng.uniform(0.2, 0.8) / scale
    y = rng.normal(np.exp(-decay * x) * (2 * np.cos(omega * x) - np.sin(omega * x)), 0.3)
    mean = "exp(-decay * x[i]) * (a * cos(omega * x[i]) + b * sin(omega * x[i]))"
    text = curve("param a, b : real; param omega, decay : positive", mean)
    return text, {"x": x, "y": y}, dict(a=2, b=-1, omega=omega, decay=decay, s=0.3), {}


def resonances(rng):
    """Three Lorentzian lines of their own widths, on a slope."""
    scale = unit(rng)
    x, a = np.linspace(1000, 1300, 300) * scale, rng.uniform(1.5, 4, 3)
    centre, width = (1020 + 90 * np.arange(3) + rng.uniform(0, 70, 3)) * scale, rng.uniform(2, 8, 3) * scale
    y = rng.normal(x / scale / 300 + (1 / (1 + ((x[:, None] - centre) / width) ** 2)) @ a, 0.3)
    declarations = "dim K = 3; param c, b, a[K], centre[K] : real; param width[K] : positive"
    text = curve(declarations, "c + b * x[i] + sum(a[k] / (1 + ((x[i] - centre[k]) / width[k])^2) for k in K)")
    return text, {"x": x, "y": y}, dict(c=0, b=1 / scale / 300, a=a, centre=centre, width=width, s=0.3), {}


def gompertz(rng):
    """Growth under two exponentials, in any units of time and size."""
    scale, top = unit(rng), 50 * unit(rng)
    x, rate, lag = rng.uniform(0, 30, 80) * scale, rng.uniform(0.15, 0.6) / scale, rng.uniform(1, 4)
    y = rng.normal(top * np.exp(-np.exp(lag - rate * x)), top / 25)
    text = curve("param top, lag, rate : real", "top * exp(-exp(lag - rate * x[i]))")
    return text, {"x": x, "y": y}, dict(top=top, lag=lag, rate=rate, s=top / 25), {}


def washout(rng):
    """A fast and a slow exponential, with their rates under exp."""
    scale = unit(rng)
    x, fast, slow = np.geomspace(0.02, 50, 60) * scale, rng.uniform(1, 5) / scale, rng.uniform(0.03, 0.15) / scale
    y = rng.normal(6 * np.exp(-fast * x) + 2 * np.exp(-slow * x), 0.1)
    text = curve("param a, b, k, m : real", "a * exp(-exp(k) * x[i]) + b * exp(-exp(m) * x[i])")
    return text, {"x": x, "y": y}, dict(a=6, b=2, k=np.log(fast), m=np.log(slow), s=0.1), {}


def two_bends(rng):
    """Counts whose logarithm is a line with two knots, over the years."""
    x, knots = rng.uniform(1950, 2020, 300), rng.uniform([1960, 1990], [1980, 2010])
    y = rng.poisson(np.exp(4 + np.maximum(x[:, None] - knots, 0) @ [0.04, -0.09]))
    text = rows(
        "dim N; input x[N] : real; param a, b, c, first, second : real",
        "observed y[i] ~ Poisson(exp(a + b * max(x[i] - first, 0) + c * max(x[i] - second, 0)))",
    )
    return text, {"x": x, "y": y}, dict(a=4, b=0.04, c=-0.09, first=knots[0], second=knots[1]), {}


def stability(rng):
    """Varieties whose response to each site is a product of three factors, in any unit."""
    scale, (variety, site) = unit(rng), np.divmod(rng.permutation(96)[:70], 8)
    if len(set(variety)) < 12 or len(set(site)) < 8:
        return stability(rng)
    level, gain, quality = rng.normal(5, 1, 12) * scale, rng.normal(1, 0.6, 12), rng.normal(0, 2, 8) * scale
    gain[0] = 1
    text = rows(
        "dim N, V, S; input variety[N] : V; input site[N] : S; param level[V], gain[V], quality[S] : real"
        "; param s : positive; fix gain[0] = 1",
        "observed y[i] ~ Normal(level[variety[i]] + gain[variety[i]] * quality[site[i]], s)",
    )
    y = rng.normal(level[variety] + gain[variety] * quality[site], 0.3 * scale)
    return text, dict(variety=variety, site=site, y=y), dict(level=level, gain=gain, quality=quality, s=scale), {}


def clinics(rng):
    """Twelve groups that share nothing, each with a mixture of three waiting times."""
    group, w = np.arange(1800) % 12, rng.dirichlet([12, 6, 3], 12)
    mu = rng.normal(0, 1, (12, 1)) + np.cumsum(rng.uniform(1.2, 2, (12, 3)), 1)
    z = (rng.random(1800)[:, None] > w.cumsum(1)[group, :2]).sum(1)
    text = rows(
        "dim K = 3; dim N, G; input g[N] : G; param w[G, K] : simplex; param mu[G, K] : real; param s[G] : positive",
        "latent z[i] ~ Categorical(w[g[i]])",
        "observed y[i] ~ LogNormal(mu[g[i], z[i]], s[g[i]])",
    )
    return text, {"g": group, "y": rng.lognormal(mu[group, z], 0.3)}, dict(w=w, mu=mu, s=np.full(12, 0.3)), {}


def strata(rng):
    """Nested standard deviations, up to a millionfold apart in any order, so that some are best at 0."""
    a, b, s = rng.permutation([1e-3, 1, 1e3]) * unit(rng)
    g, h = np.arange(360) // 3, np.arange(120) // 4
    y = 7 * s + rng.normal(0, a, 30)[h][g] + rng.normal(0, b, 120)[g] + rng.normal(0, s, 360)
    text = rows("dim N, G, H; input g[N] : G; input h[G] : H; param mu : real; param a, b, s : positive", loop="k in H")
    text += "    latent v[k] ~ Normal(mu, a)\nfor k in G:\n    latent u[k] ~ Normal(v[h[k]], b)\n"
    text += "for i in N:\n    observed y[i] ~ Normal(u[g[i]], s)\n"
    return text, dict(g=g, h=h[g], y=y), dict(mu=7 * s, a=a, b=b, s=s), {}


def calibration(rng):
    """A line that a few precise readings agree on and the rough ones scatter about. The excess variance is 0."""
    x, error = rng.normal(size=14), np.r_[np.full(6, 0.004), np.full(8, 0.4)]
    y = 1 + 2 * x + error * rng.normal(size=14) * np.r_[np.ones(6), np.full(8, 2.5)]
    text = rows(
        "dim N; input x[N] : real; input error[N] : positive; param a, b : real; param excess : positive",
        "observed y[i] ~ Normal(a + b * x[i], sqrt(error[i]^2 + excess))",
    )
    return text, dict(x=x, error=error, y=y), dict(a=1, b=2, excess=1e-8), {}


def early_failures(rng):
    """Censored lifetimes in any unit, of which a tenth fail early."""
    scale, x, weak = unit(rng), rng.normal(size=500), rng.random(500) < 0.1
    level, shape = np.log(scale * np.array([900, 30])), np.array([3, 1.2])
    life = np.exp(level[1 * weak] + 0.3 * x) * rng.weibull(shape[1 * weak])
    end = rng.uniform(400, 2000, 500) * scale
    text = rows(
        "dim K = 2; dim N; input x[N] : real; input time[N] : positive; input died[N] : binary; param w[K] : simplex"
        "; param level[K], b : real; param shape[K] : positive",
        "latent z[i] ~ Categorical(w)",
        "latent t[i] ~ Weibull(shape[z[i]], exp(level[z[i]] + b * x[i]))",
        "observed t[i] between time[i] and (time[i] if died[i] else inf)",
    )
    data = dict(x=x, time=np.minimum(life, end), died=1 * (life < end))
    return text, data, dict(w=[0.9, 0.1], level=level, b=0.3, shape=shape), {}


FAMILIES = {
    family.__name__: family
    for family in (
        *(rare_rate, hidden_knot, archipelago, rare_line, ladder, lull, two_tides, ringing, resonances),
        *(gompertz, washout, two_bends, stability, clinics, strata, calibration, early_failures),
    )
}


def trial(name, seed):
    """How far the default fit falls short of that from the truth, and its warnings or its error."""
    text, data, truth, sizes = FAMILIES[name](np.random.default_rng([seed, *name.encode()]))
    best = compiled(text).fit(data, init=truth, **sizes)
    try:
        fit = compiled(text).fit(data, **sizes)
    except RuntimeError as error:
        return np.inf, [str(error)]
    return best.objective - fit.objective, fit.warnings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), metavar="FAMILY")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=6)
    args, reached, silent = parser.parse_args(), 0, 0
    for name in args.families:
        began = time.process_time()
        results = {seed: trial(name, seed) for seed in range(args.first, args.first + args.seeds)}
        missed = {seed: result for seed, result in results.items() if result[0] > SHORTFALL}
        reached, silent = reached + args.seeds - len(missed), silent + sum(not w for _, w in missed.values())
        warned = sum(bool(warnings) for _, warnings in results.values())
        seconds = time.process_time() - began
        print(f"{name:15} {args.seeds - len(missed)} of {args.seeds}, {warned} with warnings, {seconds:.1f} s")
        for seed, (shortfall, warnings) in missed.items():
            print(f"    seed {seed} is {shortfall:.3g} short: {'; '.join(warnings) or 'no warning'}", flush=True)
    print(f"{reached} of {args.seeds * len(args.families)} reached the truth's fit; {silent} missed it in silence.")


if __name__ == "__main__":
    main()
