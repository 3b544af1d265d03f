"""Seconds for each step of each case's model on large data: `python benchmarks/survey.py CASES ROWS [WORD...]`.

The data are the case's own, repeated with new groups and sequences, and with 1% noise on columns of measurements.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from cases import read_cases
from timing import heading, row, seconds


def enlarged(case, rows):
    frame, spec, rng = pd.read_csv(case.data), case.model.SPEC, np.random.default_rng(0)
    copy = np.arange(rows) // len(frame)
    large = frame.iloc[np.arange(rows) % len(frame)].reset_index(drop=True)
    for name in spec.parents.values():
        large[name] = pd.factorize(large[name])[0] + len(frame) * copy
    bound = case.model.fit(case.data, init=case.known["params"], max_iter=0, **case.options).bind
    noise = 1 + 0.01 * rng.normal(size=rows)  # shared within a row, so that its bounds keep their order
    summed = "= sum(" in spec.source
    for column in spec.columns:
        for name in np.atleast_1d(bound.get(column.name, column.name)):
            if column.support in ("real", "positive", "nonnegative") and frame[name].nunique() > 12 and not summed:
                large[name] = large[name] * noise
    return large


def main(root, rows, *words):
    heading("case", "fit", "passes", "errors", "posterior", "decode")
    for case in read_cases(root, words):
        data = enlarged(case, int(rows))
        time, fit = seconds(partial(case.model.fit, data, **case.options))
        steps = [
            partial(step, data, weights=case.options.get("weights")) for step in (fit.stderr, fit.posterior, fit.decode)
        ]
        times = [f"{seconds(step)[0]:.2f}" for step in steps]
        row(case.name, f"{time:.2f}", f"{fit.passes}{'' if fit.converged else ', not converged'}", *times)


if __name__ == "__main__":
    main(*sys.argv[1:])
