"""How often tests at 5% reject a true hypothesis, over data simulated with NumPy alone."""

import warnings

import calibration
import numpy as np
import workloads
from timing import chosen, heading, row

import emdsl

DATA_SETS = 600
COUNTS = """
dim N, P
input x[N, P] : real
param a, b[P] : real
for i in N:
    observed y[i] ~ Poisson(exp(a + x[i] @ b))
"""


def mixture(rng):
    data = calibration.mixture(rng, [0.4, 0.6], np.array([0, 4]), np.ones(2))
    return emdsl.loads(workloads.SCALAR).fit(data, restarts=2).test("log(var[0] / var[1])")


def censored(rng):
    return emdsl.loads(workloads.LOG_NORMAL).fit(calibration.censored(rng, 1, np.zeros(2), 0.8), restarts=1).test("b")


def chain(rng):
    data = calibration.chain(rng, [0.4, 0.6], np.array([[0.8, 0.2], [0.2, 0.8]]), np.array([0, 3]), np.ones(2))
    return emdsl.loads(workloads.CHAIN).fit(data, restarts=2).test("move[0, 1] - move[1, 0]")


def _compared(data, held):
    model = emdsl.loads(workloads.INTERCEPTS)
    return emdsl.compare(model.fit(data, fixed=held, restarts=1), model.fit(data, restarts=1))


def mixed(rng):
    return _compared(calibration.mixed(rng, 2, np.zeros(2), 0.8, 1), {"b": 0})


def variance(rng):
    return _compared(calibration.mixed(rng, 2, np.ones(2), 0, 1), {"tau": 1e-5})


def overdispersed(rng):
    data = {"x": rng.normal(size=(2000, 2)), "y": rng.poisson(rng.gamma(2, 2, 2000))}
    return emdsl.loads(COUNTS).fit(data, restarts=1).test("b", robust=True)


JOBS = {
    "mixture: equal variances, by Wald": mixture,
    "censored: no slopes, by Wald": censored,
    "chain: equal chances of moving, by Wald": chain,
    "mixed: no slopes, by likelihood ratio": mixed,
    "mixed: a variance of 0, by likelihood ratio": variance,
    "overdispersed counts: no slopes, by robust Wald": overdispersed,
}


def main():
    warnings.simplefilter("ignore")
    heading("hypothesis", "data sets", "rejected")
    for name, test in chosen(JOBS, __doc__).items():
        rng = np.random.default_rng(0)
        row(name, DATA_SETS, f"{np.mean([test(rng).p < 0.05 for _ in range(DATA_SETS)]):.1%}")


if __name__ == "__main__":
    main()
