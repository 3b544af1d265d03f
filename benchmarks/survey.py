"""Seconds for each step of each case's model, through Python and through whole `emdsl` processes.

Large data are the case's own, repeated with new groups and sequences, and with 1% noise on columns of measurements.
Python's steps take a data frame, but for `read`, which like the commands takes a CSV file.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from cases import read_cases
from timing import heading, row, seconds

import emdsl

STEPS = ("read", "fit", "errors", "posterior", "decode", "predict", "residuals", "simulate", "report")
STEPS += ("emdsl-fit", "emdsl-predict")
RANKED = 10


def enlarged(case, rows):
    frame, spec, rng = pd.read_csv(case.data), case.model.SPEC, np.random.default_rng(0)
    copy = np.arange(rows) // len(frame)
    large = frame.iloc[np.arange(rows) % len(frame)].reset_index(drop=True)
    for name in spec.parents.values():
        large[name] = pd.factorize(large[name])[0] + len(frame) * copy
    bound = case.model.fit(case.data, restarts=1, max_iter=1, **case.options).bind
    # Noise is shared within a row, so that its bounds keep their order, and within a sequence, so that its times do.
    noise = 1 + 0.01 * rng.normal(size=rows)[copy if spec.sequence else np.arange(rows)]
    summed = "= sum(" in spec.source
    for column in (column for column in spec.columns if column.dims[:1] == spec.plates[:1]):
        for name in frame.columns.intersection(np.atleast_1d(bound.get(column.name, column.name))):
            if column.support in ("real", "positive", "nonnegative") and frame[name].nunique() > 12 and not summed:
                large[name] = large[name] * noise
    return large


def command(*words):
    subprocess.run([sys.executable, "-m", "emdsl", *words], check=True, capture_output=True)


class OverTime(BaseException):
    pass


def stop(*_):
    raise OverTime


def within(limit, job):
    """The seconds, which are infinite past the limit, and the result."""
    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, limit)
    try:
        return seconds(job)
    except OverTime:
        return np.inf, None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def measure(case, rows, steps, folder, limit):
    """The seconds of each step that applies, and the cells of data that the model reads."""
    data, file, saved = enlarged(case, rows) if rows else pd.read_csv(case.data), folder / "data.csv", folder / "fit"
    pl.from_pandas(data).write_csv(file)
    time, fit = within(limit, partial(case.model.fit, data, **case.options))
    if fit is None:
        return {"fit": time}, data.size
    if not fit.converged:
        print(f"{case.name} did not converge", file=sys.stderr)
    fit.save(saved)
    target = next((each.name for each in fit.spec.columns if each.observed), None)
    has_inputs = not all(each.observed for each in fit.spec.columns)
    model, weights = case.data.with_name("model.em"), {"weights": case.options.get("weights")}
    jobs = {
        "read": partial(fit.evaluate, file, **weights),
        "errors": fit.stderr,
        "posterior": partial(fit.posterior, data, **weights),
        "decode": partial(fit.decode, data, **weights),
        "predict": partial(fit.predict, data, target, **weights),
        "residuals": partial(fit.residuals, data, target, **weights),
        "simulate": partial(fit.simulate, **({"inputs": data} if has_inputs else {fit.spec.plates[0]: len(data)})),
        "report": partial(fit.report, folder / "report.html", data, **weights),
        "emdsl-fit": partial(command, "fit", model, file, *case.known.get("args", [])),
    }
    if "latent " in case.model.SPEC.source:
        jobs["emdsl-predict"] = partial(command, "predict", model, saved, file, "-o", folder / "out.csv")
    times = {}
    for step in (step for step in jobs if step in steps):
        try:
            times[step] = within(limit, jobs[step])[0]
        except (emdsl.InputError, subprocess.CalledProcessError) as refusal:
            print(f"{case.name} refused {step}: {refusal}", file=sys.stderr)
    return {"fit": time, **times}, len(data) * sum(len(fit.bind.get(each.name, [each])) for each in fit.spec.columns)


def main(args, folder):
    cases = list(read_cases(args.cases, args.words))
    for rows in args.rows:
        print(f"\n{f'{rows:,} rows' if rows else 'Own size'}:\n")
        heading("case", *args.steps)
        found = []
        for case in cases:
            times, cells = measure(case, rows, args.steps, folder, args.limit)
            row(case.name, *(f"{times[step]:.2f}" if step in times else "" for step in args.steps))
            found += [(1e9 * times[step] / cells, times[step], step, case.name) for step in args.steps if step in times]
        row("median", *(f"{np.median([each[1] for each in found if each[2] == step]):.2f}" for step in args.steps))
        if rows:
            print("\nThe most time for a cell of data:\n")
            heading("case", "step", "seconds", "ns a cell")
            for cost, time, step, name in sorted(found, reverse=True)[:RANKED]:
                row(name, step, f"{time:.2f}", f"{cost:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", help="a folder of reference cases")
    parser.add_argument("words", nargs="*", help="run only the cases whose name holds one of these")
    parser.add_argument("--rows", nargs="+", type=int, default=[0, 10_000, 100_000], help="0 is a case's own size")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--limit", type=float, default=60, help="seconds, after which a step is given up")
    with tempfile.TemporaryDirectory() as name:
        main(parser.parse_args(), Path(name))
