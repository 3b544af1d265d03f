"""What must hold of every fitter."""

import re
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose

from emdsl.runtime.objective.engine import Engine, named_values
from emdsl.version import runtime_sources

from .oracle import log_prior
from .trial import repeated


class Mismatch(AssertionError):
    def __init__(self, what, got, expected):
        super().__init__(f"{what}\n{got} where the oracle has {expected}")
        self.what, self.got, self.expected = what, got, expected

    def is_like(self, other):
        """Whether the oracle's answer has moved by much less than it is away."""
        if other is None or other.what != self.what:
            return False
        gap = np.max(np.abs(np.nan_to_num(self.got - self.expected, nan=np.inf)))
        return np.allclose(self.expected, other.expected, rtol=0, atol=min(gap / 10, 0.02))


def agree(trial, got, expected, what, slack=1.0):
    if not np.allclose(got, expected, rtol=slack * trial.tolerance / 10, atol=slack * trial.tolerance):
        raise Mismatch(what, got, expected)


def latent_cells(trial, found):
    """Each hidden cell of the oracle's, with the fitter's value for it."""
    for name, variable in trial.model.variables.items():
        if name in found or variable.role == "latent":
            for place in np.ndindex(trial.model.shape(name)):
                if (name, place) in trial.oracle.moments:
                    yield (name, place), found[name][place]


def likelihood_agrees(trial):
    expected = trial.oracle.loglik
    assert np.isfinite(expected)
    agree(trial, trial.fit.loglik, expected, "loglik")
    agree(trial, trial.fit.objective, expected + log_prior(trial.model, trial.params), "objective")
    agree(trial, trial.fit.score(trial.data, **trial.options), expected, "score")
    agree(trial, trial.fit.score(trial.data, each=True, **trial.options).sum(), expected, "score of each unit")


def posterior_agrees(trial):
    oracle = trial.oracle
    means, sds = trial.fit.posterior(trial.data, **trial.options), trial.fit.posterior_sd(trial.data, **trial.options)
    for key, got in latent_cells(trial, means):
        mean, sd = oracle.moments[key]
        if np.ndim(got) > np.ndim(mean):
            expected = oracle.probabilities[key]
            agree(trial, got, np.pad(expected, (0, len(got) - len(expected))), f"probabilities of {key}")
        else:
            agree(trial, got, mean, f"mean of {key}", 10)
            agree(trial, sds[key[0]][key[1]] ** 2, sd**2, f"variance of {key}", 100)


def decoding_is_most_probable(trial):
    """Where all latents are discrete, or all jointly normal; elsewhere the joint mode need not exist."""
    oracle, model = trial.oracle, trial.model
    cells = dict(latent_cells(trial, trial.fit.decode(trial.data, **trial.options)))
    if oracle.discrete():
        for key, label in cells.items():
            if key[0] in model.label_dims:
                cells[key] = model.labels[model.label_dims[key[0]]].index(label)
        agree(trial, oracle.peak(cells), oracle.peak({}), "log joint of the decoded values")
    elif not oracle.grids:
        for key, got in cells.items():
            agree(trial, got, oracle.moments[key][0], f"mode of {key}")


def q_agrees(trial):
    if trial.oracle.kinked:
        pytest.skip("the oracle's grid is cut for one set of parameters")
    if trial.model.given:
        pytest.skip("Q also holds the units that were never recorded")
    got = [trial.fit.q(params, trial.data, **trial.options) for params in (trial.params, trial.other)]
    expected = [trial.oracle.q(params) for params in (trial.params, trial.other)]
    agree(trial, got[1] - got[0], expected[1] - expected[0], "change in Q", 30)
    agree(trial, got[0], expected[0], "Q", 30)


def bound_touches_and_lies_below(trial):
    agree(trial, trial.fit.lower_bound(trial.params, trial.data, **trial.options), trial.oracle.loglik, "touch")
    near = trial.between(trial.params, 0.1)
    assert trial.fit.lower_bound(near, trial.data, **trial.options) <= trial.oracle_at(near).loglik + trial.tolerance


def plain_steps_never_fall(trial):
    fit = trial.steps(3)
    assert np.diff(fit.trace).min() >= -trial.tolerance, fit.trace
    assert trial.model.twisted or fit.trace[1] > fit.trace[0], fit.trace


def numeric_parameters(trial):
    return {each.name: trial.params[each.name] for each in trial.module.SPEC.parameters if each.update != "closed"}


def expected_updates_are_closed(trial):
    numeric = numeric_parameters(trial)
    missed = [name for name, parameter in trial.model.parameters.items() if parameter.closed and name in numeric]
    assert trial.model.twisted or not missed, f"no closed update for {missed}"


def rising_without_end(trial, height, params, name):
    """The elements that an update left alone since Q has its maximum at infinity, which no formula can give."""
    left = (params[name] == trial.params[name]) & (trial.model.parameters[name].domain == "positive")
    if not left.any():
        return False
    heights = [height(params | {name: np.where(left, times, 1) * params[name]}) for times in (1, 10, 1e3, 1e6)]
    return left & (heights[-1] > heights[0] and min(np.diff(heights)) >= -1e-12)


def updates_maximise_q(trial):
    """With the others held, a closed update is the maximum, and a numeric one is no worse than where it began."""

    def height(params):
        return trial.evaluation.q_and_bound(params)[0] + log_prior(trial.model, params)

    for parameter in trial.module.SPEC.parameters:
        name = parameter.name
        fit = trial.steps(1, fixed={other: value for other, value in trial.params.items() if other != name})
        # The update of a rate of a Jump maximises a bound on Q, in which the path between visits is hidden too.
        in_jump = "Jump(" in trial.text and re.search(rf"(Jump\(|let ).*\b{name}\b", trial.text)
        # Under a prior with a pole, Q may have no maximum.
        pole = name in trial.model.priors and re.search(r"Beta\((?!1 \+|2, 3)", trial.model.priors[name].law)
        if parameter.update != "closed" or in_jump or pole:
            assert fit.trace[-1] >= fit.trace[0] - trial.tolerance, name
            continue
        new = dict(fit.params)
        top, endless = height(new), rising_without_end(trial, height, new, name)
        for share in (1e-3, -1e-3, 0.3):
            try:
                moved = trial.between(new, share, [name])[name]
                rival = height(new | {name: np.where(endless, new[name], moved)})
            except ValueError:  # the maximum is on an edge, and this step leaves the domain
                assert share < 0
                continue
            assert not rival > top + 1e-9 + trial.tolerance / 100, f"Q rises by {rival - top} past the update of {name}"


def forms(trial):
    spec, observations = trial.module.SPEC, trial.model.observations.values()
    complete = not any(np.isnan(values).any() for values in observations)
    return {"general": spec.general} | ({"fast": spec.fast} if complete else {})


def score_is_the_slope(trial):
    spec, level, step = trial.module.SPEC, trial.fit.quadrature_level, 1e-4
    for title, form in forms(trial).items():
        engine = Engine(spec, trial.evaluation.dataset, form)
        values = named_values(spec, trial.params)
        found = engine.expect(values, False, level)
        agree(trial, found.loglik, trial.oracle.loglik, f"loglik of the {title} form")
        with np.errstate(all="ignore"):
            score = form.score(values, found.sums, engine.givens)
        for name in trial.params:
            ends = [trial.between(trial.params, share, [name]) for share in (step, -step)]
            up, down = (
                engine.loglik(named_values(spec, end), level=level) + log_prior(trial.model, end) for end in ends
            )
            direction = (ends[0][name] - ends[1][name]) / (2 * step)
            slope = np.sum(score[name] * direction, where=direction != 0)
            limit = max(1e-5, 10 * trial.tolerance)
            assert_allclose(slope, (up - down) / (2 * step), limit, limit, err_msg=f"{title} score of {name}")


def forms_take_the_same_step(trial):
    """In the closed updates. Their numeric steps may differ, since one form may need fewer hidden values."""
    module, fixed = trial.module, numeric_parameters(trial)
    general = module.Fitter(replace(module.SPEC, fast=module.SPEC.general, quadratic_in=()), module.__name__)
    reached = [trial.steps(1, fitter, fixed=fixed).objective for fitter in (module, general)]
    agree(trial, *reached, "objective after a step", 100)


def repeated_data_add_up(trial):
    """Larger data take other paths: merged rows, summaries, blocks by pattern of gaps, and lanes."""
    model, times = trial.model, 10 if trial.module.SPEC.has_quadrature else 400
    shared = any(not set(each.loops) & set("ight") for each in model.variables.values())
    indexed = any({model.rows, "G", "H"} & set(parameter.dims) for parameter in model.parameters.values())
    if shared or indexed or (model.rows == "T" and not model.by):
        pytest.skip("copies of these data would not be independent")
    options = {"init": trial.params, "max_iter": 1, "tol": 0, "accelerate": False}
    in_priors = {*model.priors, *re.findall(r"\w+", " ".join(prior.law for prior in model.priors.values()))}
    options["fixed"] = numeric_parameters(trial) | {name: trial.params[name] for name in in_priors & set(trial.params)}
    weights = {key: np.tile(value, times) for key, value in trial.options.items()}
    large = trial.module.fit(repeated(model, times).data(), **options, **weights)
    prior = log_prior(model, trial.params)
    agree(trial, (large.trace[0] - prior) / times, trial.oracle.loglik, "loglik of a copy")
    agree(trial, large.loglik / times, trial.steps(1, fixed=options["fixed"]).loglik, "loglik after a step", 100)


AS_IF_LARGE = {
    "_FEWEST_INTERLEAVED_ROWS": 1,
    "_SHORTEST_CUT_LANE": 2,
    "_FEWEST_GUESSED_LANES": 1,
    "_SMALLEST_SHRUNK": 0,
    "_MARKS_WORTH_RELATING": range(1, 400),
    "_COLUMNS_FOR_A_RARE_ONE": 2,
    "_SMALL_FEATURE": 0,
    "_SMALLEST_LEAN": 0,
    "_FEWEST_STEPS_IN_LANES": 0,
    "_PIECE_CELLS": 1,
    "_TILE_LENGTHS": (3, 4),
    "_WIDEST_OUTER": 0,
    "_SPARSEST_INDICATOR": 0,
    "FEWEST_SPARSE": 0,
}


def the_layouts_for_large_data_change_nothing(trial):
    fixed, large = numeric_parameters(trial), copy(trial)
    expected = trial.steps(1, fixed=fixed).objective
    with ExitStack() as patches:
        for name, value in AS_IF_LARGE.items():
            homes = [import_module(module) for module, text in runtime_sources().items() if name in text]
            assert homes, name
            for home in homes:
                patches.enter_context(patch.object(home, name, value))
        large.fit = large.steps(0)
        for check in (likelihood_agrees, posterior_agrees, decoding_is_most_probable, q_agrees):
            check(large)
        agree(trial, large.steps(1, fixed=fixed).objective, expected, "objective after a step", 100)


PROPERTIES = [
    likelihood_agrees,
    posterior_agrees,
    decoding_is_most_probable,
    q_agrees,
    bound_touches_and_lies_below,
    plain_steps_never_fall,
    expected_updates_are_closed,
    updates_maximise_q,
    score_is_the_slope,
    forms_take_the_same_step,
    repeated_data_add_up,
    the_layouts_for_large_data_change_nothing,
]
