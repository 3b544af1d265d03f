"""`derivation().sympy()` of a random model has the fitter's log-likelihood, Q and updates.

EMDSL_PROPERTY_SEEDS=0:3 tries those seeds of every kind, where the default is one seed of a few.
"""

import os
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_allclose

from .outlines import BOUNDED
from .sympy_values import NoFormula, Singular, Values
from .trial import KINDS, Trial

SEEDS = os.environ.get("EMDSL_PROPERTY_SEEDS")
FEW = ["mixture", "finite_function", "normal_vector", "normal_groups", "gamma_latent", "proportions", "censored"]
FEW += [name for name in KINDS if name.startswith("outline") and name not in BOUNDED][::12]


def complete_trial(recipe, seed):
    """The derivation is for data without weights or empty cells."""
    trials = (Trial(recipe, 100 * seed + attempt, twisted=bool(seed % 2)) for attempt in count())
    trial = next(each for each in trials if not any(np.isnan(y).any() for y in each.model.observations.values()))
    trial.options = {}
    return trial


def known_values(model):
    given = model.sizes | model.consts | model.inputs | model.observations
    given |= {f"{dim}_labels": labels for dim, labels in model.labels.items()}
    earlier = map(model.previous, range(model.sizes[model.rows] if model.by else 0))
    return given | {f"{model.rows}_previous": [row if before is None else before for row, before in enumerate(earlier)]}


@pytest.mark.parametrize("seed", range(*map(int, (SEEDS or "0:1").split(":"))))
@pytest.mark.parametrize("recipe", [name for name in KINDS if name not in BOUNDED] if SEEDS else FEW)
def test_sympy_objects_have_the_values_of_the_fitter(recipe, seed):
    trial = complete_trial(recipe, seed)
    print(trial.text)
    view, given = trial.module.derivation(), known_values(trial.model)
    exported, algorithm = view.sympy(), view.derived.complete
    assert all(update.proved for update in algorithm.m_step.updates if update.kind == "formula")
    assert set(trial.params) <= set(exported.symbols)
    assert not set(exported.updates) & set(algorithm.m_step.numeric)
    exact = all(each.rule not in ("chain", "quadrature", "split") for each in algorithm.e_step.conditionals)
    exact &= not trial.module.SPEC.fast.integrals and "Jump(" not in trial.text and "expm(" not in trial.text
    current = Values(exported, given | trial.params)

    with suppress(*[NoFormula] * (not exact)):
        assert_allclose(current(exported.loglik), trial.fit.loglik, rtol=1e-7, atol=1e-7)
    with suppress(Singular, *[NoFormula] * (not exact)):
        # Where a distribution function replaced a latent, `fit.q` still has that latent.
        latents = {name for name, variable in trial.model.variables.items() if variable.role == "latent"}
        if latents & set(algorithm.joint.hidden) == latents & set(view.derived.general.joint.hidden):
            q = Values(exported, given | trial.other, current)(exported.q)
            assert_allclose(q, trial.fit.q(trial.other, trial.data), rtol=1e-6, atol=1e-6)
        if not algorithm.m_step.numeric:
            assert_updates_agree(trial, exported, given, current)


def assert_updates_agree(trial, exported, given, current):
    assert set(exported.updates) == set(trial.params)
    newest, truth = dict(trial.params), trial.steps(1).params
    for name, update in exported.updates.items():
        values, shape = Values(exported, given | newest, current), np.shape(newest[name])
        at = getattr(update.lhs, "indices", ())
        newest[name] = np.reshape([values(update.rhs, dict(zip(at, place))) for place in np.ndindex(shape)], shape)
        assert_allclose(newest[name], truth[name], rtol=1e-6, atol=1e-6, err_msg=name)
