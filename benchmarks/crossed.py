"""Time to a converged answer where latents share one normal q, beside lme4, glmmTMB, mirt and GPBoost.

Needs `Rscript` with the first three, and the Python package gpboost. Everyone has their defaults, but for mirt, whose
manual advises MHRM above three dimensions. Each clock starts with the table in memory, and the model compiled.
"Apart" is the largest difference between the two sides' estimates of the standard deviations.
"""

import argparse
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from rscript import from_r, in_r
from scipy.signal import lfilter
from timing import heading, row, summarise, timed

import emdsl

CROSSED = """dim N, Subject, Item
input s[N] : Subject
input d[N] : Item
input x[N] : real
param a, b : real
param sd_s, sd_d{} : positive
for k in Subject:
    latent u[k] ~ Normal(0, sd_s)
for k in Item:
    latent v[k] ~ Normal(0, sd_d)
for i in N:
    let eta = a + b * x[i] + u[s[i]] + v[d[i]]
    observed y[i] ~ {}
"""
NORMAL, BINARY = CROSSED.format(", sigma", "Normal(eta, sigma)"), CROSSED.format("", "Bernoulli(sigmoid(eta))")
COUNTS = """dim T
input x[T] : real
param a, b : real
param phi : between -1 and 1
param sd_h : positive
for t in T:
    latent h[t] ~ Normal(phi * h[t-1], sd_h * sqrt(1 - phi^2)) initially Normal(0, sd_h)
    observed y[t] ~ Poisson(exp(a + b * x[t] + h[t]))
"""
ITEMS, FACTORS = 30, 5
FREE = [["free" if factor <= item else 0 for factor in range(FACTORS)] for item in range(ITEMS)]
RESPONSES = f"""dim N
dim Item = {ITEMS}
dim Factor = {FACTORS}
param load[Item, Factor], ease[Item] : real
fix load = {str(FREE).replace("'", "")}
for i in N:
    latent f[i] ~ MvNormal(0, eye(Factor))
    for j in Item:
        observed y[i, j] ~ Bernoulli(sigmoid(ease[j] + load[j] @ f[i]))
"""


def crossed(rows, subjects, items, binary=False):
    rng = np.random.default_rng(0)
    s, d, x = rng.integers(0, subjects, rows), rng.integers(0, items, rows), rng.normal(size=rows)
    eta = 0.5 + 0.4 * x + rng.normal(0, 0.8, subjects)[s] + rng.normal(0, 0.5, items)[d]
    y = 1 * (eta + rng.logistic(size=rows) > 0) if binary else eta + rng.normal(size=rows)
    return pd.DataFrame({"s": s, "d": d, "x": x, "y": y})


def evaluations(rows):
    """lme4's InstEval: students by lecturers."""
    return from_r("with(lme4::InstEval, data.frame(s, d, x = service, y))", rows)


def counts(steps):
    rng = np.random.default_rng(0)
    x, h = rng.normal(size=steps), lfilter([0.3], [1, -0.8], rng.normal(size=steps))
    return pd.DataFrame({"x": x, "y": rng.poisson(np.exp(1 + 0.3 * x + h))})


def responses(people):
    rng = np.random.default_rng(0)
    load = np.tril(rng.normal(0, 0.3, (ITEMS, FACTORS)) + 1.2 * np.eye(FACTORS)[np.arange(ITEMS) % FACTORS])
    eta = rng.normal(size=(people, FACTORS)) @ load.T + rng.normal(0, 0.7, ITEMS)
    return pd.DataFrame(1 * (eta + rng.logistic(size=eta.shape) > 0)).add_prefix("y")


def gpboost(likelihood, table):
    from gpboost import GPModel

    def run():
        model = GPModel(group_data=table[["s", "d"]].to_numpy(), likelihood=likelihood)
        model.fit(table["y"].to_numpy(), np.column_stack([np.ones(len(table)), table["x"]]))
        return np.sqrt(model.get_cov_pars(format_pandas=False).ravel()[-2:])

    return timed(run)


def emdsl_fit(model, table):
    params = model.fit(table, bind={"y": list(table)} if "y" not in table else None).params
    if "load" in params:
        return np.linalg.norm(params["load"], axis=1)
    return np.array([value for name, value in params.items() if name.startswith("sd_")])


FORMULA, SPREADS = "y ~ x + (1 | s) + (1 | d), d", "sqrt(unlist({}[c('s', 'd')]))"
LME4 = partial(in_r, "lme4", f"lmer({FORMULA}, REML = FALSE)", SPREADS.format("VarCorr(fit)"))
TMB = partial(in_r, "glmmTMB", f"glmmTMB({FORMULA}, binomial, se = FALSE)", SPREADS.format("VarCorr(fit)$cond"))
TMB_CHAIN = partial(
    in_r,
    "glmmTMB",
    "glmmTMB(y ~ x + ar1(0 + t | g), cbind(d, t = factor(seq(nrow(d))), g = 1), poisson, se = FALSE)",
    "exp(getME(fit, 'theta')[1])",
)
MIRT = partial(
    in_r,
    "mirt",
    f"mirt(d, {FACTORS}, method = 'MHRM', verbose = FALSE)",
    f"sqrt(rowSums(coef(fit, simplify = TRUE)$items[, 1:{FACTORS}]^2))",
)
BOOSTED = {"GPBoost": partial(gpboost, "gaussian")}


@dataclass
class Job:
    model: str
    table: object  # a function of the sizes
    sizes: tuple
    peers: dict


JOBS = {
    "crossed normal effects": Job(NORMAL, crossed, (100_000, 4000, 800), {"lme4": LME4, **BOOSTED}),
    "InstEval": Job(NORMAL, evaluations, (73_421,), {"lme4": LME4, **BOOSTED}),
    "crossed binary outcomes": Job(
        BINARY,
        partial(crossed, binary=True),
        (100_000, 4000, 800),
        {"glmmTMB": TMB, "GPBoost": partial(gpboost, "bernoulli_logit")},
    ),
    "counts over an autoregression": Job(COUNTS, counts, (5000,), {"glmmTMB": TMB_CHAIN}),
    "item response in 5 dimensions": Job(RESPONSES, responses, (3000,), {"mirt": MIRT}),
    "a million rows": Job(NORMAL, crossed, (1_000_000, 50_000, 20_000), BOOSTED),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the jobs whose name holds one of these")
    parser.add_argument("--quick", action="store_true", help="a tenth of the rows and levels")
    args, ratios = parser.parse_args(), {"R": [], "GPBoost": []}
    heading("job", "peer", "emdsl, s", "peer, s", "ratio", "ratio of CPU times", "apart")
    for name, job in JOBS.items():
        if args.words and not any(word in name for word in args.words):
            continue
        table, model = job.table(*(size // (10 if args.quick else 1) for size in job.sizes)), emdsl.loads(job.model)
        own, own_cpu, spreads = timed(partial(emdsl_fit, model, table))
        if name == "a million rows" and sys.platform == "linux":
            import resource

            name += f" (the process has peaked at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB)"
        for peer, run in job.peers.items():
            wall, cpu, theirs = run(table)
            ratios["GPBoost" if peer == "GPBoost" else "R"].append(wall / own)
            times = (f"{x:.2f}" for x in (own, wall, wall / own, cpu / own_cpu))
            row(name, peer, *times, f"{abs(spreads - theirs).max():.4f}")
    for peers, found in ratios.items():
        if found:
            print(f"\nBeside {peers}:", end="")
            summarise(found)


if __name__ == "__main__":
    main()
