"""How often a default fit reaches the best known objective, over 20 seeds: `python benchmarks/seeds.py CASES`."""

import sys
import warnings

from cases import read_cases

SEEDS = 20


def main(root):
    warnings.simplefilter("ignore")
    reached = []
    for case in read_cases(root):
        least = case.known.get("objective", case.known["loglik"]) - 1e-3
        fits = [case.model.fit(case.data, seed=seed, **case.options) for seed in range(SEEDS)]
        reached += [fit.converged and fit.objective >= least for fit in fits]
        if not all(reached[-SEEDS:]):
            print(f"{case.name}: {sum(reached[-SEEDS:])} of {SEEDS}", flush=True)
    print(f"{sum(reached)} of {len(reached)} fits reached the reference.")


if __name__ == "__main__":
    main(sys.argv[1])
