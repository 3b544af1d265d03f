"""What must hold of the questions that are put to a fit about data."""

from contextlib import suppress
from dataclasses import replace
from functools import wraps
from unittest.mock import patch

import numpy as np
import pytest

from emdsl.runtime.api.result import Fit

from .oracle import Oracle
from .properties import Mismatch, agree, latent_cells
from .trial import with_elements

DRAWS = 300
ON_NODES = 3e-3  # the error allowed in a probability
DRAW_COUNTS, FALSE_ALARM = (251, 2003, 8009), 1e-6


def sampling_error(p):
    """Bernstein's bound for the mean of the most draws, where each lies in [0, 1] and has the mean `p`."""
    rate = np.log(2 / FALSE_ALARM) / DRAW_COUNTS[-1]
    return np.sqrt(2 * abs(p * (1 - p)) * rate) + 2 * rate / 3


def with_enough_draws(check):
    """The bound is that of the most draws. Fewer are tried first, since they usually meet it too."""

    @wraps(check)
    def repeated(trial):
        for count in DRAW_COUNTS:
            with (
                patch("emdsl.runtime.analysis.prediction._DRAW_COUNTS", (count,)),
                suppress(*[Mismatch] * (count < DRAW_COUNTS[-1])),
            ):
                return check(trial)

    return repeated


def near(got, expected, allowed, what):
    if not np.all((abs(got - expected) <= allowed) | (got == expected)):
        raise Mismatch(what, got, expected)


def predictable(trial, role):
    variables = trial.model.variables
    specs = trial.module.SPEC.predictables
    return [each for each in specs if each.name in variables and variables[each.name].role == role and not each.refused]


def predicted(trial, name, fit=None):
    return (fit or trial.fit).predict(trial.data, name, **trial.options)


def draws_have_the_posterior(trial):
    if trial.model.text().count("given"):
        pytest.skip("empty cells that a 'given' selects by are not filled")
    draws = trial.fit.sample(trial.data, DRAWS, **trial.options)
    for key, got in latent_cells(trial, {name: np.moveaxis(values, 0, -1) for name, values in draws.items()}):
        mean, sd = trial.oracle.moments[key]
        if key[0] in trial.model.label_dims:
            got = np.array(list(map(trial.model.labels[trial.model.label_dims[key[0]]].index, got)))
        near(got.mean(-1), mean, 5 * (sd + 0.05 * (sd > 0)) / DRAWS**0.5 + 1e-3, f"mean of the draws of {key}")
        near(got.std(-1), sd, 0.6 * sd + 0.15, f"spread of the draws of {key}")


def latents_are_predicted(trial):
    for target in predictable(trial, "latent"):
        found = predicted(trial, target.name)
        values = found.probabilities if found.labels else np.stack([found.mean, found.sd], -1)
        for key, got in (((target.name, place), values[place]) for place in np.ndindex(trial.model.shape(target.name))):
            mean, sd = trial.oracle.moments[key]
            slack = 10 * trial.tolerance + 1e-4 if found.exact else sampling_error(0.5)
            if found.labels:
                expected = trial.oracle.probabilities[key]
                near(got, np.pad(expected, (0, len(got) - len(expected))), slack, f"probabilities of {key}")
            else:
                near(got[..., 0], mean, slack * (1 + sd), f"mean of {key}")
                near(got[..., 1], sd, 10 * slack * (1 + sd), f"sd of {key}")


def observations_are_predicted(trial):
    """The probability of a fresh draw's being the value seen, or its density there."""
    oracle = trial.oracle
    for target in predictable(trial, "observed") if not oracle.normal else ():
        found, factors = predicted(trial, target.name), [each for each in oracle.factors if each.key[0] == target.name]
        for factor in [each for each in factors if each.key not in each.scope][:3]:
            law, seen, place = (
                oracle._evaluate(factor, trial.params, factor.points),
                oracle.seen(factor.key),
                factor.key[1],
            )
            if seen.size > 1 or np.isnan(seen).any() or not found.exact or not hasattr(law, "kind"):
                continue
            with np.errstate(all="ignore"):
                chances = np.exp(oracle.logp(factor, trial.params, factor.points))
            weights = np.ones(1) if factor.posterior is None else factor.posterior
            expected, value = np.sum(weights * chances, where=weights > 1e-25), seen.item()
            if found.labels:
                near(found.probabilities[place][int(value)], expected, ON_NODES, f"probability of {factor.key}")
            elif law.kind != "continuous":
                near(
                    np.diff(found.cdf([value - 0.5, value])[place]), expected, ON_NODES, f"probability of {factor.key}"
                )
            elif not any(word in trial.text for word in ("Exactly", "distribution", "VonMises")):
                slope = np.diff(found.cdf([value - 1e-5, value + 1e-5])[place]) / 2e-5
                near(slope, expected, 0.01 * expected + 1e-4, f"density of {factor.key}")


def mixtures_agree_with_draws(trial):
    """The two mechanisms share no code but the laws, and the quantiles invert the distribution function."""
    by_draws = Fit.__new__(Fit)
    vars(by_draws).update(vars(trial.fit), spec=replace(trial.fit.spec, predictive=lambda *_: None))
    for target in trial.module.SPEC.predictables:
        if target.refused:
            continue
        exact, drawn = predicted(trial, target.name), predicted(trial, target.name, by_draws)
        if exact.labels:
            allowed = sampling_error(exact.probabilities) + ON_NODES
            near(drawn.probabilities, exact.probabilities, allowed, f"probabilities of {target.name}")
            continue
        quantiles = exact.quantile([0.3, 0.8]).reshape(-1, 2)
        for cell in 0, len(quantiles) - 1:
            for p, value in zip([0.3, 0.8], quantiles[cell]):
                sides = (
                    [value - 1e-7 * (1 + abs(value)), value + 1e-7 * (1 + abs(value))]
                    if np.isfinite(value)
                    else [-np.inf, np.inf]
                )
                own, other = (each.cdf(sides).reshape(-1, 2)[cell] for each in (exact, drawn))
                near(np.clip(p, *own), p, 1e-6, f"quantile of {target.name}")
                near(np.clip(p, *other), p, sampling_error(p) + ON_NODES, f"distribution of {target.name}")


def residuals_exist_where_cells_are_seen(trial):
    for target in predictable(trial, "observed"):
        if target.noise and not any(word in trial.text for word in ("Multinomial", "Dirichlet", "initially given")):
            found = trial.fit.residuals(trial.data, target.name, **trial.options)
            seen = ~np.isnan(trial.model.observations[target.name])
            near(np.isfinite(found) * 1, seen * 1, 0, f"finite residuals of {target.name}")


def filtering_uses_no_later_step(trial):
    model = trial.model
    if not trial.module.SPEC.sequence or "H" in model.sizes or trial.options or model.rows in trial.fit.dims:
        pytest.skip("the rows are not the steps of independent sequences")
    found = trial.fit.posterior(trial.data, filtered=True)
    row = model.sizes[model.rows] - 2
    earlier = Oracle(with_elements(model, {model.rows: np.arange(row + 1)}), trial.params, trial.fineness)
    for key, (mean, _) in earlier.moments.items():
        if key[0] in found and key[1][0] == row:
            got = found[key[0]][key[1]]
            if np.ndim(got) > np.ndim(mean):
                mean = np.pad(earlier.probabilities[key], (0, len(got) - len(earlier.probabilities[key])))
            agree(trial, got, mean, f"filtered {key}", 10)


PREDICTION_PROPERTIES = (
    draws_have_the_posterior,
    *map(with_enough_draws, [latents_are_predicted, observations_are_predicted, mixtures_agree_with_draws]),
    residuals_exist_where_cells_are_seen,
    filtering_uses_no_later_step,
)
