"""Peers in R, and their data sets. Needs `Rscript` on the PATH."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

TIMED = """suppressMessages(library({}))
d <- read.csv("table.csv")
set.seed(0)
took <- system.time(fit <- {})
cat("\\n", sprintf("%.6f", c(took[["elapsed"]], took[["user.self"]] + took[["sys.self"]], {})))
"""


def in_r(package, call, figures, table):
    """The seconds and CPU seconds of `call` on the data frame `d`, and `figures`, an expression in its result `fit`."""
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "table.csv"), index=False)
        Path(folder, "fit.R").write_text(TIMED.format(package, call, figures))
        done = subprocess.run(["Rscript", "fit.R"], cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
    wall, cpu, *found = map(float, done.stdout.splitlines()[-1].split())
    return wall, cpu, np.array(found)


def from_r(expression, rows):
    """The first rows of a data frame."""
    command = ["Rscript", "-e", f"write.csv({expression}, row.names = FALSE)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        return pd.read_csv(process.stdout).head(rows)
