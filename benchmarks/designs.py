"""Building 300 columns on a million rows, beside reading its file and beside patsy. In CPU time; needs 12 GB."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import patsy
import polars as pl
from timing import heading, row

import emdsl
from emdsl.runtime.dataset.binding import Binding

MODEL = """dim N, P
input x[N, P] = design({})
param b[P] : real
for i in N:
    observed y[i] ~ Normal(x[i] @ b, 1)
"""


def measures(rng, rows):
    columns = {f"u{at}": rng.normal(size=rows).round(3) for at in range(299)}
    return columns, " + ".join(columns), " + ".join(columns)


def factors(rng, rows):
    sites, arms = [f"site{at}" for at in range(50)], list("ABCDE")
    columns = {"site": rng.choice(sites, rows), "arm": rng.choice(arms, rows)}
    columns |= {f"u{at}": rng.normal(size=rows).round(3) for at in range(12)}
    formula = "site * arm + arm * ({}) + ".format(" + ".join(f"u{at}" for at in range(8)))
    return (
        columns,
        formula + "spline(u8, 6) + poly(u9, 2) + u10 + u11",
        formula + "bs(u8, 6) + u9 + I(u9**2) + u10 + u11",
    )


def seconds(run):
    began, result = time.process_time(), run()
    return time.process_time() - began, result


def main(folder, rows):
    heading("design", "columns", "reading, s", "building, s", "building / reading", "patsy, s")
    for job in (measures, factors):
        rng, file = np.random.default_rng(0), folder / "data.csv"
        columns, ours, theirs = job(rng, rows)
        frame = pd.DataFrame(columns | {"y": rng.normal(size=rows).round(3)})
        pl.from_pandas(frame).write_csv(file)
        peer = seconds(lambda: patsy.dmatrix(theirs, frame).shape)[0]  # noqa: B023
        binding = Binding(emdsl.loads(MODEL.format(ours)).SPEC, file)
        reading = seconds(binding.read)[0]
        building, width = seconds(lambda: binding.assemble().givens.size["P"])  # noqa: B023
        row(job.__name__, width, f"{reading:.2f}", f"{building:.2f}", f"{building / reading:.1f}", f"{peer:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
