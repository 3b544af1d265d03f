"""What a user does with a model, from its derivation to simulation, each checked against the oracle."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from emdsl.derive.derivation import derive
from emdsl.runtime.objective.engine import Engine, named_values
from emdsl.writeup import render

from .expressions import Evaluator
from .oracle import log_prior
from .properties import Mismatch, agree

SIMULATIONS = 6
LEAST_P_VALUE = 1e-7
SHORT_FIT, LONG_FIT = 3, 200  # iterations
DIRECTIONS, NEARBY = 3, 0.01  # towards other draws of the parameters, and the share of the way
# Beyond these, the oracle's plain formulas lose their digits.
LARGEST_PARAMETER, LEAST_SCALE = 25, 1e-3
HARMLESS = ("the maximum lies on the edge", "the column")  # warnings beside which the errors that are given must hold


def derivation_renders(trial):
    derived = {}

    def derive_once(model):  # the fitter needs it too, and it takes a quarter of the time
        return derived.get(model.source) or derived.setdefault(model.source, derive(model))

    with patch("emdsl.compiler.derive", derive_once):
        derivation = trial.module.derivation()
    document = render.write_up(derivation.derived)
    with patch.object(render, "write_up", return_value=document):
        summary, text, html, latex = map(derivation.render, ("json", "text", "html", "latex"))
    assert set(json.loads(summary)["params"]) == set(trial.params)
    assert next(iter(trial.params)) in text
    assert html.count("<math") > 2
    assert latex.count(r"\begin{") == latex.count(r"\end{") > 0


def is_moderate(trial, params):
    for name, parameter in trial.model.parameters.items():
        value = params[name]
        scales = np.linalg.eigvalsh(value) if parameter.domain == "covariance" else value
        if abs(value).max() > LARGEST_PARAMETER or (
            parameter.domain in ("positive", "covariance") and scales.min() < LEAST_SCALE
        ):
            return False
    return True


def check_fit(trial, fit):
    """Its log-likelihood is the oracle's at its estimates, and all that it reports can be had."""
    params = {name: np.asarray(value) for name, value in fit.params.items()}
    for name, parameter in trial.model.parameters.items():
        for place, value in parameter.held.items():
            assert_allclose(params[name][place], value, atol=1e-12, err_msg="a fixed value moved")
    errors = fit.stderr()
    assert not any((errors[name] < 0).any() for name in params)
    assert fit.summary() and fit.table(derived=True) and fit.to_json()
    if not is_moderate(trial, params):
        pytest.skip("the fit ran beyond the oracle's range")
    expected = trial.oracle_at(params).loglik
    agree(trial, fit.loglik, expected, "loglik at the estimates", 10)
    if (prior := log_prior(trial.model, params)) < np.inf:  # on a pole of the prior, the objective is arbitrary
        agree(trial, fit.objective, expected + prior, "objective at the estimates", 10)
    for name, value in fit.derived.items():
        loops, text = trial.model.lets[name]
        place = (0,) * len(loops)
        expected = Evaluator(trial.model, params, dict(zip(loops, place)), None)(text)[..., 0]
        assert_allclose(np.asarray(value)[place], expected, 1e-7, 1e-9, err_msg="a let")


class Postponed(Exception):
    pass


def afford(trial, passes):
    if trial.pass_seconds * passes > trial.fitting_seconds:
        raise Postponed("so many passes of this model would take too long")


def earlier_passes_leave_no_trace(trial):
    """Nodes are kept from pass to pass, and a search tries parameters that are far off."""
    spec, level = trial.module.SPEC, trial.fit.quadrature_level
    if not spec.general.integrals:
        return
    rng, here = np.random.default_rng(len(trial.text)), named_values(spec, trial.params)
    for _ in range(2):
        far = {name: far_off(each, trial.params[name], rng) for name, each in trial.model.parameters.items()}
        engine = Engine(spec, trial.evaluation.dataset, spec.general)
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
            engine.loglik(named_values(spec, far), level=level)
        agree(trial, engine.loglik(here, level=level), trial.oracle.loglik, "loglik after a pass far off", 10)


def far_off(parameter, value, rng):
    if parameter.domain == "unit":
        return value ** rng.choice([1e-9, 20])
    return value * rng.choice({"positive": [0.01, 100], "real": [-10, 10]}.get(parameter.domain, [1]))


def a_short_fit_climbs(trial):
    fit = trial.module.fit(trial.data, init=trial.params, max_iter=SHORT_FIT, **trial.options)
    assert fit.objective >= trial.fit.objective - 10 * trial.tolerance, "the fit fell"
    check_fit(trial, fit)


def a_default_fit_is_sound(trial):
    afford(trial, passes=1500)
    check_fit(trial, trial.module.fit(trial.data, **trial.options))


def check_no_rise_nearby(trial, fit, names):
    """A fit that stops of itself is at a maximum, whether inside the domain, on its edge or on a ridge."""
    if fit.iterations >= LONG_FIT:
        pytest.skip("the fit is still climbing")
    found, sketch = dict(fit.params), replace(trial.model, rng=np.random.default_rng(0))
    for _ in range(DIRECTIONS):
        target = sketch.draw_params()
        near = found | {name: found[name] + NEARBY * (target[name] - found[name]) for name in names}
        if is_moderate(trial, near):
            height = trial.oracle_at(near).loglik + log_prior(trial.model, near)
            if height > fit.objective + 1e-4 + 10 * trial.tolerance:
                raise Mismatch("the objective, which is higher nearby", fit.objective, height)


def errors_are_the_curvature(trial):
    """All but two parameters are held, so that these few data have a proper maximum; failing that, all but one."""
    afford(trial, passes=200)
    rng = np.random.default_rng(len(trial.text))
    convex = [name for name, parameter in trial.model.parameters.items() if parameter.domain != "orthogonal"]
    names = sorted(convex, key=lambda name: np.size(trial.params[name]) + 4 * rng.random())
    alone = [[name] for name in names[2:] + names[:2]] if len(names) > 1 else []
    *earlier, last = [names[:2], *alone[: trial.further_tries]]
    for free in earlier:
        with suppress(pytest.skip.Exception):
            return compare_curvature(trial, free, rng)
    compare_curvature(trial, last, rng)


def compare_curvature(trial, names, rng):
    """At a maximum with covariance V, the objective has a slope of 0 and a curvature of -c' V c along V c."""
    model = trial.model
    fixed = {name: value for name, value in trial.params.items() if name not in names}
    fit = trial.module.fit(trial.data, init=trial.params, fixed=fixed, max_iter=LONG_FIT, **trial.options)
    check_no_rise_nearby(trial, fit, names)
    covariance, owners = fit.vcov(), np.array([row["name"] for row in fit.table()])
    free = np.isin(owners, names) & [
        place not in model.parameters[name].held for name in dict.fromkeys(owners)
        for place in np.ndindex(np.shape(trial.params[name]))
    ]  # fmt: skip
    free &= np.isfinite(np.diag(covariance))  # a probability of 0 or 1 has no error, and the others' are given that
    covariance = np.where(np.outer(free, free), covariance, 0.0)
    if doubts := [warning for warning in fit.warnings if not warning.startswith(HARMLESS)]:
        pytest.skip(f"a maximum with a warning: {re.split('[:;]| of ', doubts[0])[0]}")
    assert fit.converged
    if not abs(covariance).max() < LARGEST_PARAMETER**2 or not is_moderate(trial, fit.params):
        pytest.skip("the maximum or its errors are beyond the oracle's range")
    if not covariance.any():
        pytest.skip("each parameter is fixed or at its limit")
    contrast = rng.normal(size=len(owners))
    direction = covariance @ contrast / np.sqrt(contrast @ covariance @ contrast)
    for at in np.flatnonzero(~free & np.isin(owners, names)):  # an ordered value on its edge is tied to the one before
        if model.parameters[owners[at]].domain == "ordered" and np.isnan(fit.vcov()[at, at]):
            direction[at] = direction[at - 1] * (at > 0 and owners[at - 1] == owners[at])

    def height(step):
        params = {
            name: value + step * direction[owners == name].reshape(np.shape(value))
            for name, value in fit.params.items()
        }
        return trial.oracle_at(params).loglik + log_prior(model, params)

    def slope_and_curvature(step):
        down, up = height(-step), height(step)
        return (up - down) / (2 * step), (2 * top - up - down) / step**2

    top, step = height(0), 0.01 / max(1, 3 * abs(direction).max())
    found = slope_and_curvature(step)
    if not np.allclose(found, (0, 1), atol=0.03):
        if not np.allclose(found, slope_and_curvature(step / 3), atol=0.01):
            pytest.skip("the maximum is at a kink or an edge")
        raise Mismatch("slope and curvature, in standard errors", np.array([0, 1]), np.array(found))


def simulation_follows_the_model(trial):
    """Given its parents, each value is possible, and its rank in its distribution is uniform."""
    model, rng = trial.model, np.random.default_rng(0)
    used = {each.name for each in trial.module.SPEC.columns} | set(model.predictors)
    inputs = {name: trial.data[name] for name in model.inputs if name in used and name in trial.data}
    design = {"inputs": inputs} if inputs else {}
    if not any(model.input_dims[name][0] == model.rows for name in inputs):
        design[model.rows] = model.sizes[model.rows]
    try:
        samples = [trial.module.simulate(trial.fit, seed=seed, **design) for seed in range(SIMULATIONS)]
    except ValueError as fault:
        feeds_back = any(each.initially and not each.gaps for each in model.variables.values())
        if feeds_back and "cannot be simulated from these parameters" in str(fault):
            pytest.skip("a series that feeds back into itself has overflowed")
        raise
    drawn = {name: np.stack([sample[name] for sample in samples], -1) for name in model.variables}
    for name, dim in model.label_dims.items():
        if name in drawn:
            drawn[name] = np.vectorize(model.labels[dim].index)(drawn[name])

    def read(name, place):
        return drawn[name][place].astype(float)

    ranks = {name: [] for name, variable in model.variables.items() if variable.role != "function"}
    with np.errstate(all="ignore"):
        for key, loops, text in model.cells():
            found, value = Evaluator(model, trial.params, loops, read)(text), read(*key)
            if key[0] not in ranks:
                assert_allclose(value, np.broadcast_to(found, value.shape), 1e-9, 1e-12, err_msg="a simulated function")
                continue
            if not model.is_conditioned_on(key):
                low, high = found.ranks(value)
                ranks[key[0]] += list(low + (high - low) * rng.random(SIMULATIONS))
    for row in range(model.sizes["N"] if model.given else 0):
        assert Evaluator(model, trial.params, {"i": row}, read)(model.given.condition).all(), "an unrecorded unit"
    for name, values in ranks.items():
        values = np.array(values)
        if not len(values):
            continue
        assert np.mean((values > 0) & (values < 1)) > 0.97, f"simulation gives impossible values of {name}"
        if not model.given:  # selection tilts the ranks
            assert stats.kstest(values, "uniform", method="asymp").pvalue > LEAST_P_VALUE, f"simulation misdraws {name}"
