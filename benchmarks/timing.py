"""Timing and tables, shared by the benchmarks."""

import argparse
import math
import time
import warnings


def seconds(run, repeats=1):
    """The least time of a few runs, and the last result."""
    best, result = math.inf, None
    for _ in range(repeats):
        began = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = run()
        best = min(best, time.perf_counter() - began)
    return best, result


def timed(run):
    """The seconds and CPU seconds of one run, and its result."""
    began = time.process_time()
    wall, result = seconds(run)
    return wall, time.process_time() - began, result


def chosen(jobs, description, quick=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("words", nargs="*", help="run only the jobs whose name holds one of these")
    if quick:
        parser.add_argument("--quick", action="store_true", help=f"run only {len(quick)} of the jobs")
    given = parser.parse_args()
    names = quick if quick and given.quick else jobs
    return {name: jobs[name] for name in names if not given.words or any(word in name for word in given.words)}


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def summarise(ratios):
    mean = math.exp(sum(map(math.log, ratios)) / len(ratios))
    print(f"\nGeometric mean {mean:.1f}, least {min(ratios):.1f}.")
