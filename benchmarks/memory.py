"""Time and peak resident memory of whole `emdsl fit` processes, on Parquet files of two sizes ten times apart.

    python benchmarks/memory.py [--gigabytes 1] [--only rows]

It needs about four times the file's size in the temporary folder. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

BUDGET, MOST_RESIDENT = "400MB", 600e6
MOST_GROWTH = 12  # "about ten times"
COLUMNS, ROW_GROUP, ROWS_PER_GROUP = 8, 1_000_000, 50

MODELS = {
    "rows": """
dim K = 3
dim N, D
param w[K]         : simplex
param mu[K, D]     : real
param cov[K, D, D] : covariance

for i in N:
    latent   z[i] ~ Categorical(w)
    observed v[i] ~ MvNormal(mu[z[i]], cov[z[i]])
""",
    "groups": """
dim N, G, D
input group[N] : G
input v[N, D]  : real
param a, b[D]  : real
param tau, sd  : positive

for g in G:
    latent u[g] ~ Normal(0, tau)
for i in N:
    observed y[i] ~ Normal(a + v[i] @ b + u[group[i]], sd)
""",
}


def write_data(path: Path, model: str, size: float) -> None:
    """At least `size` bytes. The rows of each group are scattered over the whole file."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, rows, writer = np.random.default_rng(1), int(size / (8 * COLUMNS)), None
    effects = rng.normal(size=rows // ROWS_PER_GROUP)
    for start in range(0, rows, ROW_GROUP):
        count = min(ROW_GROUP, rows - start)
        v, columns = rng.normal(size=(COLUMNS - (model == "groups"), count)), {}
        if model == "rows":
            v += 1.5 * rng.choice(3, count, p=[0.5, 0.3, 0.2])
        else:
            group = rng.integers(len(effects), size=count)
            columns = {"group": group, "y": v.sum(0) + effects[group] + rng.normal(size=count)}
        table = pa.table(columns | {f"v{at}": line for at, line in enumerate(v)})
        writer = writer or pq.ParquetWriter(path, table.schema)
        writer.write_table(table)
    if writer:
        writer.close()


@dataclass
class Measure:
    rows: int
    seconds: float
    cpu_seconds: float
    resident: int


def measure(folder: Path, model: str, size: float, memory: str) -> Measure:
    data, source, result = folder / "data.parquet", folder / "model.em", folder / "fit.json"
    # In a process of its own, since a child's peak starts from its parent's.
    writer = multiprocessing.get_context("spawn").Process(target=write_data, args=(data, model, size))
    writer.start()
    writer.join()
    source.write_text(MODELS[model])
    emdsl = [sys.executable, "-m", "emdsl"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    fit = [*emdsl, "fit", str(source), str(data), "--bind", "v=v*", "--memory", memory, "-o", str(result)]
    subprocess.run([*emdsl, "compile", str(source)], stdout=subprocess.DEVNULL, check=True)  # fills the cache
    began = time.perf_counter()
    process = subprocess.Popen(fit, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if status or not (found := json.loads(result.read_text()))["converged"]:
        raise SystemExit(f"the fit of {model} failed")
    resident = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    taken = Measure(found["n"], seconds, usage.ru_utime + usage.ru_stime, resident)
    print(
        f"| {model} | {memory} | {data.stat().st_size / 1e6:.0f} MB | {taken.rows:,} | {found['passes']} "
        f"| {seconds:.1f} | {taken.cpu_seconds:.1f} | {resident / 1e6:.0f} MB |",
        flush=True,
    )
    return taken


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0, help="the size of the largest file")
    parser.add_argument("--only", choices=MODELS)
    args, verdicts = parser.parse_args(), []
    print(
        "| model | `--memory` | file | rows | passes | seconds | CPU seconds | peak resident |\n" + "| --- " * 8 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for model in [args.only] if args.only else MODELS:
            # Streamed, and then in memory at a size that any machine holds.
            for memory, size in ((BUDGET, args.gigabytes * 1e9), ("100GB", args.gigabytes * 2e8)):
                small, large = (measure(Path(folder), model, each, memory) for each in (size / 10, size))
                slower, larger = large.seconds / small.seconds, large.resident / small.resident
                met = max(slower, larger) <= MOST_GROWTH and (memory != BUDGET or large.resident < MOST_RESIDENT)
                ratios = f"ten times the rows took {slower:.1f} times the time and {larger:.1f} times the memory"
                verdicts.append((met, f"{model}, --memory {memory}: {ratios}"))
    for met, verdict in verdicts:
        print(f"{'met' if met else 'MISSED'}: {verdict}")
    return int(not all(met for met, _ in verdicts))


if __name__ == "__main__":
    sys.exit(main())
