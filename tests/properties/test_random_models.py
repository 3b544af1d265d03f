"""Every property on a model of each structure, and every stage on the first of the numbered random models.

EMDSL_PROPERTY_SEEDS=10:50 draws those seeds of each structure instead. `python -m tests.properties.sweep` runs more of
the numbered models. A failure prints its model.
"""

import os
import re
from functools import lru_cache

import numpy as np
import pytest

from emdsl.language.catalog import COMPARISONS, DOMAINS, FAMILIES, FUNCTIONS, INPUT_KINDS

from . import properties, stages
from .laws import DEFINITIONS
from .outlines import BOUNDED, OUTLINES
from .predictions import PREDICTION_PROPERTIES
from .properties import PROPERTIES
from .recipes import RECIPES
from .trial import Trial
from .verdicts import checks_for, judge, numbered_trial, settle

SEEDS = range(*map(int, os.environ.get("EMDSL_PROPERTY_SEEDS", "0:1").split(":")))
NUMBERED = 60
ONCE_FAILED = [851, 1188, 1261, 1298, 1509, 1865, 2006, 2380, 2531, 2564, 3140, 3578, 3836, 4873, 4875, 4958, 4991]

latest_trial = lru_cache(maxsize=1)(Trial)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EMDSL_CACHE", str(tmp_path_factory.getbasetemp() / "fitters"))


@pytest.mark.parametrize("check", PROPERTIES, ids=lambda check: check.__name__)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("recipe", [name for name in RECIPES | OUTLINES if name not in BOUNDED])
def test_random_model(recipe, seed, check):
    trial = latest_trial(recipe, seed)
    print(trial.text)
    settle(trial, check)


@pytest.mark.parametrize("check", PREDICTION_PROPERTIES, ids=lambda check: check.__name__)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_predictions_of_a_random_model(recipe, seed, check):
    trial = latest_trial(recipe, seed)
    print(trial.text)
    settle(trial, check)


@pytest.mark.parametrize("recipe", BOUNDED)
@pytest.mark.parametrize("seed", range(3))
def test_the_bound_lies_under_the_likelihood_and_never_falls(recipe, seed):
    trial = Trial(recipe, seed)
    gap = trial.oracle.loglik - trial.fit.bound
    assert abs(gap) < 1e-5 if trial.fit.exact else -1e-4 < gap < 0.5 * trial.fit.n
    assert (np.diff(trial.steps(3).trace) > -1e-9).all()


@pytest.mark.parametrize("number", [*range(NUMBERED), *ONCE_FAILED])
def test_numbered_model(number):
    print(numbered_trial(number).text)
    checks = [check for check in checks_for(number) if number % 2 or check is not stages.errors_are_the_curvature]
    assert not [verdict for verdict in judge(number, checks) if verdict.outcome == "failed"]


@pytest.mark.parametrize("number", [122, 307, 397, 451, 773, 1780, 2200, 2573, 4518])
def test_errors_beside_a_tie_a_pole_or_a_ridge(number):
    assert [verdict.outcome for verdict in judge(number, [stages.errors_are_the_curvature])] != ["failed"]


@pytest.mark.parametrize("number", [904, 2885])
def test_nodes_without_mass_leave_the_score_finite(number):
    properties.score_is_the_slope(numbered_trial(number))


def test_a_step_in_a_truncation_is_no_step_in_the_latent():
    """Its fits nest one quadrature in another, and take minutes."""
    assert {verdict.outcome for verdict in judge(1424, checks=checks_for(1424)[:3])} == {"passed"}


@pytest.mark.parametrize("number", [100, 1373, 3620])
def test_the_oracle_bears_out_a_collapse(number):
    assert [verdict.outcome for verdict in judge(number, [stages.a_short_fit_climbs])] == ["refused"]


@pytest.mark.parametrize("claim", ["the likelihood grows without bound", "the probability of the data tends to 1"])
def test_a_false_claim_that_no_maximum_exists_is_a_failure(claim):
    def refusing(trial):
        trial.steps(3)
        raise RuntimeError(f"no maximum exists: {claim}")

    (verdict,) = judge(1, [refusing])
    assert verdict.outcome == "failed" and "does not bear this out" in verdict.cause


def test_the_draws_cover_the_language():
    models = [numbered_trial(number).model for number in range(1200)]
    laws = {
        role: " ".join(each.text for model in models for each in model.variables.values() if each.role == role)
        for role in ("observed", "latent")
    }
    laws["prior"] = " ".join(prior.law for model in models for prior in model.priors.values())
    discrete = {name for name, family in FAMILIES.items() if family.support in ("count", "binary", "label")}
    discrete |= {name for name, text in DEFINITIONS.items() if "on count" in text}
    refused = {"observed": set(), "latent": {"Multinomial", "InverseWishart"}, "prior": discrete}
    for role, text in laws.items():
        assert {*FAMILIES, *DEFINITIONS, "Truncated"} - set(re.findall(r"(\w+)\(", text)) == refused[role], role
        assert re.search(r" else \(?[A-Z]\w+\(", text), f"no choice between distributions as {role}"
    text = "".join(model.text() for model in models)
    words = [
        *(f"{name}(" for name in FUNCTIONS),
        *(f" {sign} " for sign in (*COMPARISONS, *"+-*/%@", "and", "or", "between", "initially", "by")),
        *(f"] : {kind}" for kind in (*DOMAINS, *INPUT_KINDS, "between")),
        *("^", "**", "not ", "pi", "inf", "const ", "let ", "fix ", ":]", "    prior ", "t-1]", "t-2]"),
        *("Exactly(", "    given ", "initially given", "design(", ": Level2 ~", ": Level3 ~"),
    ]
    assert not [word for word in words if word not in text]
    assert {"N", "T", "G"} <= {dim for model in models for name in model.priors for dim in model.parameters[name].dims}
