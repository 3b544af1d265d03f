"""Time to a converged answer where latents are integrated by quadrature, beside lme4, ordinal and mirt.

Needs `Rscript` with those three. Everyone has their defaults and computes no standard errors, where that can be turned
off. By default lme4 and ordinal maximise Laplace's approximation, so "ahead", emdsl's log-likelihood less the peer's,
is near 0 only for mirt and for `nAGQ`. Each clock starts with the table in memory, and the model compiled.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from rscript import from_r, in_r
from timing import heading, row, summarise, timed

import emdsl

INTERCEPTS = """dim N, G
input g[N] : G
input x[N] : real
param a, b : real
param tau : positive
for j in G:
    latent u[j] ~ Normal(0, tau)
for i in N:
    observed y[i] ~ Bernoulli(sigmoid(a + b * x[i] + u[g[i]]))
"""
LEVELS = """dim N, Pupil, Class, School
input pupil[N] : Pupil
input room[Pupil] : Class
input school[Class] : School
param a : real
param sd_school, sd_class, sd_pupil : positive
for j in School:
    latent u[j] ~ Normal(0, sd_school)
for j in Class:
    latent v[j] ~ Normal(0, sd_class)
for j in Pupil:
    latent w[j] ~ Normal(0, sd_pupil)
for i in N:
    observed y[i] ~ Bernoulli(sigmoid(a + u[school[room[pupil[i]]]] + v[room[pupil[i]]] + w[pupil[i]]))
"""
SOUP = """dim N, G, Product
input RESP[N] : G
input PROD[N] : Product
param b[Product], first : real
param tau, omega, step : positive
fix b["Ref"] = 0
for g in G:
    latent u[g] ~ Normal(0, tau)
    for p in Product:
        latent v[g, p] ~ Normal(0, omega)
for i in N:
    observed y[i] ~ OrderedProbit(b[PROD[i]] + u[RESP[i]] + v[RESP[i], PROD[i]], first + step * [0, 1, 2, 3, 4])
"""
PARTS = [2, 3, 2, 3, 3, 2, 1, 2, 1, 1, 1, 3, 1, 3, 1, 2, 1, 1, 3, 3, 1, 1, 3, 1, 3, 3, 1, 3, 2, 3, 1, 2]
KEY = [1, 4, 5, 2, 3, 1, 2, 1, 3, 1, 2, 4, 2, 1, 5, 3, 4, 4, 1, 4, 3, 3, 4, 1, 3, 5, 1, 3, 1, 5, 4, 5]
BIFACTOR = f"""dim N, J
dim S = 1..3
param a[J], b[J], d[J] : real
let part = {PARTS}
for i in N:
    latent theta[i] ~ Normal(0, 1)
    for s in S:
        latent u[i, s] ~ Normal(0, 1)
    for j in J:
        observed y[i, j] ~ Bernoulli(sigmoid(d[j] + a[j] * theta[i] + b[j] * u[i, part[j]]))
"""


def intercepts(rows):
    rng = np.random.default_rng(0)
    g, x = np.arange(rows) // 10, rng.normal(size=rows)
    return pd.DataFrame({"g": g, "x": x, "y": 1 * (x + rng.normal(size=rows)[g] + rng.logistic(size=rows) > 0.5)})


def levels(rows):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {name: np.arange(rows) // size for name, size in (("pupil", 6), ("room", 30), ("school", 120))}
    )
    eta = sum(rng.normal(0, 0.7, rows)[table[name]] for name in table)
    return table.assign(y=1 * (eta + rng.logistic(size=rows) > 0))


def peer(package, call):
    return package, partial(in_r, package, call, "logLik(fit)")


GLMER = "glmer({}, d, binomial, control = glmerControl(calc.derivs = FALSE){})"
CLMM = "clmm(y ~ PROD + (1 | RESP) + (1 | RESP:PROD), data = data.frame(lapply(d, factor))"
JOBS = {  # the model, a function from rows to a table, the rows, and the peer
    "random intercepts": (INTERCEPTS, intercepts, 100_000, peer("lme4", GLMER.format("y ~ x + (1 | g)", ""))),
    "the same, nAGQ = 11": (
        INTERCEPTS,
        intercepts,
        100_000,
        peer("lme4", GLMER.format("y ~ x + (1 | g)", ", nAGQ = 11")),
    ),
    "three nested levels": (
        LEVELS,
        levels,
        24_000,
        peer("lme4", GLMER.format("y ~ (1 | school) + (1 | room) + (1 | pupil)", "")),
    ),
    "soup, nested ordinal": (
        SOUP,
        partial(from_r, "with(ordinal::soup, data.frame(RESP, PROD, y = SURENESS))"),
        1847,
        peer("ordinal", CLMM + ", link = 'probit', threshold = 'equidistant', Hess = FALSE)"),
    ),
    "SAT12, bifactor": (
        BIFACTOR,
        partial(from_r, f"mirt::key2binary(mirt::SAT12, c{tuple(KEY)})"),
        600,
        peer("mirt", f"bfactor(d, c{tuple(PARTS)}, verbose = FALSE)"),
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the jobs whose name holds one of these")
    parser.add_argument("--quick", action="store_true", help="a tenth of the simulated rows")
    args, ratios = parser.parse_args(), []
    heading("job", "peer", "emdsl, s", "peer, s", "ratio", "ratio of CPU times", "ahead")
    for name, (text, make, rows, (package, run)) in JOBS.items():
        if args.words and not any(word in name for word in args.words):
            continue
        table, model = make(rows // 10 if args.quick and rows > 10_000 else rows), emdsl.loads(text)
        fit = partial(model.fit, table, bind=None if "y" in table else {"y": list(table)})
        (own, own_cpu, loglik), (other, other_cpu, (theirs,)) = timed(lambda fit=fit: fit().loglik), run(table)
        ratios.append(other / own)
        figures = own, other, other / own, other_cpu / own_cpu
        row(name, package, *[f"{figure:.2f}" for figure in figures], f"{loglik - theirs:+.4f}")
    summarise(ratios)


if __name__ == "__main__":
    main()
