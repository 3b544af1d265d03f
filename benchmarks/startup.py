"""A whole `emdsl fit` process on a few hundred rows, beside a script that uses pandas and a peer; and compiling.

Give folders of `.em` files to time the compiler on; the default is the gallery.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import workloads
from timing import heading, row, seconds

EMDSL = str(Path(sys.executable).with_name("emdsl"))
READ = "import sys, pandas\ny = pandas.read_csv(sys.argv[1])[{columns}].to_numpy()\n"
SCIKIT = READ.format(columns=["a", "b"]) + "from sklearn.mixture import GaussianMixture as M\nprint(M(2).fit(y).means_)"
HMMLEARN = (
    READ.format(columns=["y"]) + "from hmmlearn.hmm import GaussianHMM as M\nprint(M(2, n_iter=99).fit(y).means_)"
)


def timed(*command, cache, repeats):
    environment = os.environ | {"EMDSL_CACHE": str(cache)}
    return seconds(lambda: subprocess.run(command, check=True, capture_output=True, env=environment), repeats)[0]


def main(folder):
    rng, data = np.random.default_rng(0), folder / "data.csv"
    columns = [workloads.clusters(rng, 300, 2, 2)[0], workloads.regimes(rng, 1, 300, 2)[0], np.zeros(300)]
    np.savetxt(data, np.column_stack(columns), delimiter=",", header="a,b,y,id", comments="")
    heading("job, 300 rows", "emdsl, s", "peer", "its s", "ratio")
    for name, text, options, peer, script in (
        ("normal mixture", workloads.FULL, ["--bind", "y=a,b"], "scikit-learn", SCIKIT),
        ("hidden Markov", workloads.CHAIN, [], "hmmlearn", HMMLEARN),
    ):
        (folder / "model.em").write_text(text, encoding="utf-8")
        ours = timed(EMDSL, "fit", folder / "model.em", data, *options, cache=folder, repeats=6)
        theirs = timed(sys.executable, "-c", script, data, cache=folder, repeats=5)
        row(name, f"{ours:.2f}", peer, f"{theirs:.2f}", f"{theirs / ours:.1f}")

    roots = [Path(name) for name in sys.argv[1:]] or [Path(__file__).parents[1] / "examples"]
    models = sorted(path for root in roots for path in root.rglob("*.em"))
    times = [timed(EMDSL, "compile", m, cache=folder / str(n), repeats=1) for n, m in enumerate(models)]
    print(f"\nCompiling {len(models)} models: median {np.median(times):.2f} s, most {max(times):.2f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
