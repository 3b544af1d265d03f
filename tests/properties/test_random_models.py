"""Every property, on random models of every kind.

EMDSL_PROPERTY_SEEDS=10:50 draws those seeds of each kind instead. A failure prints its model.
"""

import os
from functools import lru_cache

import pytest

from .properties import PROPERTIES
from .recipes import RECIPES
from .trial import Trial

SEEDS = range(*map(int, os.environ.get("EMDSL_PROPERTY_SEEDS", "0:2").split(":")))

latest_trial = lru_cache(maxsize=1)(Trial)


@pytest.mark.parametrize("check", PROPERTIES, ids=lambda check: check.__name__)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_random_model(recipe, seed, check, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EMDSL_CACHE", str(tmp_path_factory.getbasetemp() / "fitters"))
    trial = latest_trial(recipe, seed)
    print(trial.text, trial.params, trial.data, trial.options, sep="\n")
    check(trial)
