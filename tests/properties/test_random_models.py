"""Every property, on random models of every kind.

EMDSL_PROPERTY_SEEDS=10:50 draws those seeds of each kind instead. A failure prints its model. The data are so few that
in about one draw in 300 a variance truly collapses within the steps taken, and the fitter rightly reports no maximum.
"""

import os
from functools import lru_cache

import pytest

import emdsl

from .outlines import OUTLINES, REFUSED
from .properties import PROPERTIES
from .recipes import RECIPES
from .trial import Trial

SEEDS = range(*map(int, os.environ.get("EMDSL_PROPERTY_SEEDS", "0:1").split(":")))

latest_trial = lru_cache(maxsize=1)(Trial)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EMDSL_CACHE", str(tmp_path_factory.getbasetemp() / "fitters"))


@pytest.mark.parametrize("check", PROPERTIES, ids=lambda check: check.__name__)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("recipe", [name for name in RECIPES | OUTLINES if name not in REFUSED])
def test_random_model(recipe, seed, check):
    trial = latest_trial(recipe, seed)
    print(trial.text)
    check(trial)


@pytest.mark.parametrize("recipe", REFUSED)
def test_a_model_beyond_the_rules_is_refused_at_a_line(recipe):
    text = Trial(recipe, 0).text
    with pytest.raises(ValueError, match=r"^<model>:\d+:\d+: "):
        emdsl.loads(text)
