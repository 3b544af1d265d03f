"""The numbered random models, what each goes through, and how the outcome is judged."""

import re
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from . import properties, stages
from .outlines import BOUNDED, OUTLINES
from .recipes import RECIPES
from .trial import Trial
from .unbounded import CLAIM, confirm_no_maximum

STRUCTURES = [*RECIPES, *RECIPES, *(name for name in OUTLINES if name not in BOUNDED)]
DEFAULT_FIT_EVERY = 11
FURTHER = properties.PROPERTIES[2:]
FINER = (3, 6)
# What docs/limits.md and docs/language.md say is refused.
LIMITS = [
    "quadrature covers numbers, and vectors of real numbers",
    "it needs quadrature in",
    "crosses a threshold",
    "this model's derivation is too large",
    CLAIM,  # `settle` puts it to the oracle first
    "it has a point mass, and other statements use its value",
    "it ties several latents together",
]


@dataclass
class Verdict:
    outcome: str  # passed, skipped, postponed, unfinished, refused or failed
    stage: str = ""
    cause: str = ""


def numbered_trial(number, few_rows=False):
    """Two in three are composed freely. The others twist a recipe, which reaches a rule that chance seldom would."""
    recipe = "composed" if number % 3 else STRUCTURES[np.random.default_rng(number).integers(len(STRUCTURES))]
    return Trial(recipe, number, twisted=True, few_rows=few_rows)


def checks_for(number):
    """Every stage, and in turn two of the further properties. Those that need the most passes come last."""
    return [
        stages.derivation_renders,
        properties.likelihood_agrees,
        properties.posterior_agrees,
        stages.simulation_follows_the_model,
        stages.a_short_fit_climbs,
        stages.earlier_passes_leave_no_trace,
        *FURTHER[number // 3 % 5 :: 5],
        stages.errors_are_the_curvature,
        *[stages.a_default_fit_is_sound] * (number // 3 % DEFAULT_FIT_EVERY == 0),
    ]


def settle(trial, check):
    """Run a check. A mismatch counts only if it stays the same on the oracle's finer grids."""
    earlier = None
    try:
        for fineness in (1, *FINER):
            if fineness > 1:
                trial.refine(fineness)
            try:
                return check(trial)
            except properties.Mismatch as mismatch:
                if mismatch.is_like(earlier) or not (trial.oracle.grids or trial.model.given):
                    raise
                earlier = mismatch
            except (ValueError, RuntimeError) as error:
                if CLAIM in str(error):
                    confirm_no_maximum(trial, lambda: check(trial), error)
                raise
        pytest.skip("the oracle's grids do not settle")
    finally:
        if trial.fineness > 1:
            trial.refine(1)


def cause_of(error):
    """One line, the same for all the failures that are likely to have one cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    tolerance = lines[0].startswith("Not equal to tolerance")
    words = re.sub(r"-?\d[\d.e+-]*", "#", lines[tolerance].removeprefix("<model>:"))[:110]
    if isinstance(error, AssertionError):
        return re.sub(r" of \(.*", "", words)
    if type(error).__name__ in ("ModelError", "InputError", "FitError"):
        return f"{type(error).__name__}: {words}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "the fitter" if frame.filename.startswith("<fitter") else Path(frame.filename).name
    return f"{type(error).__name__} in {frame.name} of {place}: {words}"


def is_refusal(error):
    return isinstance(error, ValueError | RuntimeError) and any(limit in str(error) for limit in LIMITS)


def verdict_of(trial, check):
    try:
        if check in FURTHER:
            stages.afford(trial, passes=150)
        settle(trial, check)
    except pytest.skip.Exception as reason:
        return Verdict("skipped", check.__name__, str(reason))
    except stages.Postponed as reason:
        return Verdict("postponed", check.__name__, str(reason))
    except Exception as error:
        return Verdict("refused" if is_refusal(error) else "failed", check.__name__, cause_of(error))
    return Verdict("passed", check.__name__)


def is_final(verdict):
    """A model that is refused, or cannot be evaluated, has no further checks."""
    return verdict.outcome in ("refused", "failed") and verdict.stage in ("derivation_renders", "likelihood_agrees")


def judge(number, checks):
    trial = numbered_trial(number)
    for check in checks:
        yield (verdict := verdict_of(trial, check))
        if is_final(verdict):
            return
