"""How often 95% intervals cover the truth, on binary outcomes with crossed effects. They should in 93 to 97%."""

import argparse

import numpy as np
from crossed import BINARY
from timing import heading, row

import emdsl

TRUTH = {"a": 0.5, "b": 0.4, "sd_s": 1.0, "sd_d": 0.6}
SUBJECTS, ITEMS, EACH = 80, 40, 10


def covered(model, seed):
    rng = np.random.default_rng(seed)
    s, d = np.repeat(np.arange(SUBJECTS), EACH), rng.permutation(SUBJECTS * EACH) % ITEMS
    x = rng.normal(size=len(s))
    effects = rng.normal(0, TRUTH["sd_s"], SUBJECTS)[s] + rng.normal(0, TRUTH["sd_d"], ITEMS)[d]
    y = 1 * (TRUTH["a"] + TRUTH["b"] * x + effects > rng.logistic(size=len(s)))
    rows = model.fit({"s": s, "d": d, "x": x, "y": y}).table()
    return [each["lower"] < TRUTH[each["name"]] < each["upper"] for each in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=1000, help="how many data sets to draw")
    sets, model = parser.parse_args().sets, emdsl.loads(BINARY)
    found = np.array([covered(model, seed) for seed in range(sets)])
    heading("data sets", *TRUTH, "all")
    row(sets, *(f"{share:.1%}" for share in (*found.mean(0), found.mean())))


if __name__ == "__main__":
    main()
