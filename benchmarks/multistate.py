"""Time to a converged multi-state model on 100,000 visits at uneven times, beside R's msm. Needs `Rscript` with msm.

msm starts from its own crude rates, with `fnscale` set as its manual advises for large data, and computes no Hessian.
emdsl has its defaults and no hints. Each clock starts with the table in memory and the model compiled.
msm takes five minutes or more for each job; words on the command line choose among them.
"""

from functools import partial

import numpy as np
import pandas as pd
from rscript import in_r
from timing import chosen, heading, row, summarise, timed

import emdsl

VISITS = 100_000
RATES = np.array([[0, 0.13, 0, 0.04], [0.22, 0, 0.34, 0.04], [0, 0.13, 0, 0.3], [0, 0, 0, 0]])
ERRORS = np.array([[0.95, 0.05, 0, 0], [0.1, 0.8, 0.1, 0], [0, 0.1, 0.9, 0], [0, 0, 0, 1]])
HEAD = """dim T, Patient
dim S = 1..4
input id[T] : Patient
input years[T] : real
param Q[S, S] : generator
fix Q = [[free, free, 0, free], [free, free, free, free], [0, free, free, free], [0, 0, 0, 0]]
"""
EFFECTS = """input x[T] : real
param b[S, S] : real
fix b = [[0, free, 0, free], [free, 0, free, free], [0, free, 0, free], [0, 0, 0, 0]]
"""
MISREAD = """param e[S, S] : simplex
fix e = [[free, free, 0, 0], [free, free, free, 0], [0, free, free, 0], [0, 0, 0, 1]]
"""
SEEN = "for t in T by id:\n    observed state[t] ~ Jump({}, state[t-1], years[t] - years[t-1], 4) initially given\n"
HIDDEN = """for t in T by id:
    latent   s[t] ~ Jump(Q, s[t-1], years[t] - years[t-1], 4) initially Categorical([1, 0, 0, 0])
    observed state[t] ~ Categorical(e[s[t]])
"""
WITH_EFFECTS = HEAD + EFFECTS + SEEN.format("generator(Q * exp(b * x[t-1]))")
ERROR_GUESS = "rbind(c(0, .1, 0, 0), c(.1, 0, .1, 0), c(0, .1, 0, 0), 0)"
JOBS = {  # the model, the covariate, whether states are misread, and msm's further arguments
    "seen states": (HEAD + SEEN.format("Q"), lambda rng, n: np.zeros(n), False, ""),
    "a binary covariate": (WITH_EFFECTS, lambda rng, n: rng.integers(0, 2, n), False, "covariates = ~x,"),
    "a continuous covariate": (WITH_EFFECTS, lambda rng, n: rng.normal(size=n), False, "covariates = ~x,"),
    "misclassified states": (HEAD + MISREAD + HIDDEN, lambda rng, n: np.zeros(n), True, f"ematrix = {ERROR_GUESS},"),
}
PEER = """{{
  allowed <- rbind(c(0, 1, 0, 1), c(1, 0, 1, 1), c(0, 1, 0, 1), 0)
  crude <- crudeinits.msm(state ~ years, id, data = d, qmatrix = allowed)
  msm(state ~ years, subject = id, data = d, qmatrix = crude, deathexact = 4, {} hessian = FALSE,
      control = list(fnscale = nrow(d), reltol = 1e-9, maxit = 10000))
}}"""


def draw_rows(rng, probabilities):
    return (rng.random((len(probabilities), 1)) > probabilities.cumsum(1)[:, :-1]).sum(1)


def visits(rng, covariate, misread):
    """Each patient's path is simulated jump by jump, and seen at up to ten visits or at death."""
    patients = VISITS // 4
    x, state, clock = covariate(rng, patients), np.zeros(patients, int), np.zeros(patients)
    alive, tables = np.arange(patients), []
    for _ in range(10):
        read = draw_rows(rng, ERRORS[state[alive]]) if misread else state[alive]
        tables.append(pd.DataFrame({"id": alive, "years": clock[alive], "x": x[alive], "state": read + 1}))
        moving = alive = alive[state[alive] < 3]
        due = clock + rng.gamma(4, 0.3, patients)
        while len(moving):
            rates = RATES[state[moving]] * np.exp(0.3 * x[moving, None] * (np.arange(4) > state[moving, None]))
            clock[moving] = np.minimum(clock[moving] + rng.exponential(1 / rates.sum(1)), due[moving])
            jumps = clock[moving] < due[moving]
            state[moving[jumps]] = draw_rows(rng, rates / rates.sum(1, keepdims=True))[jumps]
            moving = moving[jumps & (state[moving] < 3)]
    table = pd.concat(tables).sort_values(["id", "years"])
    return table[table["id"] < table["id"].iloc[VISITS]]


def main():
    heading("model", "emdsl, s", "msm, s", "ratio", "ratio of CPU times", "ahead")
    ratios = []
    for name, (text, covariate, misread, arguments) in chosen(JOBS, __doc__).items():
        table, model = visits(np.random.default_rng(0), covariate, misread), emdsl.loads(text)
        own, own_cpu, fit = timed(partial(model.fit, table))
        peer, peer_cpu, (loglik,) = in_r("msm", PEER.format(arguments), "-fit$minus2loglik / 2", table)
        ratios.append(peer / own)
        row(name, *[f"{x:.2f}" for x in (own, peer, peer / own, peer_cpu / own_cpu)], f"{fit.loglik - loglik:+.4f}")
    summarise(ratios)


if __name__ == "__main__":
    main()
