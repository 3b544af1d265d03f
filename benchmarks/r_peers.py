"""Time to a converged answer beside R's mclust, lme4, mirt, flexmix, lavaan and survival. Needs `Rscript` with those.

Both sides have their defaults. The peer is told only which model to fit, by maximum likelihood, and to compute no
standard errors where that can be turned off. Each clock starts with the table in memory, and the model compiled.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
import workloads
from rscript import in_r
from timing import heading, row, summarise, timed

import emdsl

TWO_PARAMETER = """dim N, Item
param a[Item], d[Item] : real
for i in N:
    latent theta[i] ~ Normal(0, 1)
    for j in Item:
        observed y[i, j] ~ Bernoulli(sigmoid(d[j] + a[j] * theta[i]))
"""
REGRESSIONS = """dim K = 3
dim N, P
input x[N, P] : real
param w[K] : simplex
param a[K], b[K, P] : real
param sd[K] : positive
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ Normal(a[z[i]] + x[i] @ b[z[i]], sd[z[i]])
"""
FACTORS, INDICATORS = 4, 5
PATTERN = [["free" if item // INDICATORS == k else 0 for k in range(FACTORS)] for item in range(FACTORS * INDICATORS)]
for k in range(FACTORS):
    PATTERN[k * INDICATORS][k] = 1
CONFIRMATORY = f"""dim K = {FACTORS}
dim N, D
param mu[D], L[D, K] : real
param phi[K, K] : covariance
param psi[D] : positive
fix L = {str(PATTERN).replace("'", "")}
for i in N:
    latent f[i] ~ MvNormal(0, phi)
    observed y[i] ~ MvNormal(mu + L @ f[i], diag(psi))
"""
MEASURED = "; ".join(
    f"f{k} =~ " + " + ".join(f"y{k * INDICATORS + j}" for j in range(INDICATORS)) for k in range(FACTORS)
)


def clusters(rng, rows):
    return {"y": workloads.clusters(rng, rows, 4, 5)[0]}


def grouped(rng, rows):
    return workloads.grouped(rng, rows, rows // 20, 3)


def responses(rng, rows, items=20):
    eta = rng.normal(size=items) + rng.uniform(0.7, 2, items) * rng.normal(size=(rows, 1))
    return {"y": 1 * (eta + rng.logistic(size=eta.shape) > 0)}


def regressions(rng, rows):
    x, z = rng.normal(size=(rows, 3)), rng.choice(3, rows, p=[0.5, 0.3, 0.2])
    return {"x": x, "y": 2.0 * z + (x * rng.normal(size=(3, 3))[z]).sum(1) + (0.7 + 0.2 * z) * rng.normal(size=rows)}


def indicators(rng, rows):
    f = rng.multivariate_normal(np.zeros(FACTORS), 0.6 * np.eye(FACTORS) + 0.4, rows).repeat(INDICATORS, 1)
    return {"y": 3 + f * rng.uniform(0.6, 1.4, f.shape[1]) + rng.normal(size=f.shape)}


def lifetimes(rng, rows):
    return workloads.lifetimes(rng, rows, 3, np.log(rng.exponential(size=rows)))


JOBS = {  # the model, its data, the rows, and the peer's package and call
    "normal mixture, K=4, D=5": (
        workloads.FULL.replace("K = 2", "K = 4"),
        clusters,
        50_000,
        "mclust",
        "Mclust(d, 4, 'VVV', verbose = FALSE)",
    ),
    "random intercept, groups of 20": (
        workloads.INTERCEPTS,
        grouped,
        500_000,
        "lme4",
        "lmer(y ~ x0 + x1 + x2 + (1 | group), d, REML = FALSE, control = lmerControl(calc.derivs = FALSE))",
    ),
    "item response, 20 items": (TWO_PARAMETER, responses, 100_000, "mirt", "mirt(d, 1, verbose = FALSE)"),
    "mixture of 3 regressions": (REGRESSIONS, regressions, 100_000, "flexmix", "flexmix(y ~ x0 + x1 + x2, d, k = 3)"),
    "confirmatory factors, 4 of 5 indicators": (
        CONFIRMATORY,
        indicators,
        200_000,
        "lavaan",
        f"cfa('{MEASURED}', d, meanstructure = TRUE, se = 'none', test = 'none')",
    ),
    "censored Weibull regression": (
        workloads.WEIBULL,
        lifetimes,
        500_000,
        "survival",
        "survreg(Surv(time, event) ~ x0 + x1 + x2, d)",
    ),
}


def as_table(data):
    """The columns of a matrix `x` are x0, x1 and so on."""
    return pd.concat(
        [pd.DataFrame(v).add_prefix(name) if v.ndim > 1 else pd.Series(v, name=name) for name, v in data.items()],
        axis=1,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the jobs whose name or peer holds one of these")
    parser.add_argument("--quick", action="store_true", help="a fiftieth of the rows")
    args, ratios = parser.parse_args(), []
    heading("job", "emdsl, s", "peer", "its s", "ratio", "ratio of CPU times", "log-likelihood", "the peer's")
    for name, (text, make, rows, package, call) in JOBS.items():
        if args.words and not any(word in f"{name} {package}" for word in args.words):
            continue
        rows //= 50 if args.quick else 1
        data, model = make(np.random.default_rng(0), rows), emdsl.loads(text)
        own, own_cpu, fit = timed(partial(model.fit, data))
        wall, cpu, (theirs,) = in_r(package, call, "logLik(fit)", as_table(data))
        ratios.append(wall / own)
        figures = f"{wall:.2f}", f"{wall / own:.1f}", f"{cpu / own_cpu:.1f}", f"{fit.loglik:.3f}", f"{theirs:.3f}"
        row(f"{name}, {rows:,} rows", f"{own:.3f}", package, *figures)
    summarise(ratios)


if __name__ == "__main__":
    main()
