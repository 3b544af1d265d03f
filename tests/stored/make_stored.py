"""Writes what a release stores, for `test_stored.py`. Run it once for each release, with that release installed."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd

import emdsl
from emdsl.language.checker import check_source

HERE = Path(__file__).parent
MODEL = """
const shift = 0
dim K = 2
dim N, Site
input site[N] : Site
param w[K] : simplex
param mu[K], effect[Site] : real
param sd : positive
fix effect["north"] = 0
let ratio = exp(mu[1] - mu[0])
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ Normal(shift + mu[z[i]] + effect[site[i]], sd)
"""


def stored_data():
    rows = np.arange(60)
    y = 4.0 * (rows % 3 == 0) + rows % 2 + np.sin(rows**2)
    return {"place": np.array(["north", "south"])[rows % 2], "y": np.where(rows == 7, np.nan, y)}


if __name__ == "__main__":
    folder = HERE / emdsl.__version__
    folder.mkdir()
    prints = {
        path.name: check_source(path.read_text("utf-8"), "").fingerprint for path in sorted(HERE.glob("models/*"))
    }
    (folder / "fingerprints.json").write_text(json.dumps(prints, indent=2) + "\n")
    model, options = emdsl.loads(MODEL), {"bind": {"site": "place"}, "set": {"shift": 1}}
    fit = model.fit(stored_data(), fixed={"sd": 0.7}, **options)
    fit.stderr()
    fit.save(folder / "fit.json")
    estimator = emdsl.Estimator(model, **options).fit(pd.DataFrame(stored_data()))
    selection = model.select(stored_data(), K=[2, 3], **options)
    for name, value in {"fit": fit, "selection": selection, "estimator": estimator}.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
