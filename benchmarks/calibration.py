"""How often the 95% intervals of default fits cover the truth, over data simulated with NumPy alone."""

import warnings

import numpy as np
import workloads
from timing import chosen, heading, row

import emdsl

DATA_SETS = 400


def mixture(rng, w, mu, var):
    z = rng.choice(2, 1000, p=w)
    return {"y": rng.normal(mu[z], np.sqrt(var[z]))}


def censored(rng, a, b, s):
    x = rng.normal(size=(500, 2))
    life, limit = np.exp(rng.normal(a + x @ b, s)), rng.exponential(6, 500)
    return {"x": x, "time": np.minimum(life, limit), "event": life <= limit}


def mixed(rng, a, b, tau, sigma):
    group, x = np.repeat(np.arange(150), 5), rng.normal(size=(750, 2))
    return {"group": group, "x": x, "y": rng.normal(rng.normal(a, tau, 150)[group] + x @ b, sigma)}


def chain(rng, start, move, mu, var):
    z = [rng.random(150) < start[1]]
    for _ in range(9):
        z.append(rng.random(150) < move[z[-1].astype(int), 1])
    z = np.transpose(z).ravel().astype(int)
    return {"id": np.repeat(np.arange(150), 10), "y": rng.normal(mu[z], np.sqrt(var[z]))}


JOBS = {
    "mixture": (workloads.SCALAR, mixture, {"w": [0.4, 0.6], "mu": [0, 4], "var": [1, 1.5]}),
    "censored": (workloads.LOG_NORMAL, censored, {"a": 1, "b": [0.5, -0.3], "s": 0.8}),
    "mixed": (workloads.INTERCEPTS, mixed, {"a": 2, "b": [1, -1], "tau": 0.8, "sigma": 1}),
    "chain": (
        workloads.CHAIN,
        chain,
        {"start": [0.4, 0.6], "move": [[0.8, 0.2], [0.3, 0.7]], "mu": [0, 3], "var": [1, 1]},
    ),
}


def main():
    warnings.simplefilter("ignore")
    heading("model", "data sets", "values", "coverage", "least for one value", "greatest")
    for name, (text, simulate, truth) in chosen(JOBS, __doc__).items():
        model, rng, covered = emdsl.loads(text), np.random.default_rng(0), []
        truth = {key: np.asarray(value, float) for key, value in truth.items()}
        for _ in range(DATA_SETS):
            table = model.fit(simulate(rng, **truth)).table()
            values = np.concatenate([truth[key].ravel() for key in dict.fromkeys(each["name"] for each in table)])
            covered.append([each["lower"] <= value <= each["upper"] for each, value in zip(table, values, strict=True)])
        each = np.mean(covered, axis=0)
        row(name, DATA_SETS, len(each), *[f"{share:.1%}" for share in (each.mean(), each.min(), each.max())])


if __name__ == "__main__":
    main()
