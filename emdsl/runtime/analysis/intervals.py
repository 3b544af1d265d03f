"""Confidence intervals that stay inside a parameter's domain."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Parameter


def wald_interval(parameter: Parameter | None, value: Array, error: Array, level: float) -> tuple[Array, Array]:
    """Symmetric in the logarithm of a positive value, in the logit of a bounded one, and otherwise in the value."""
    from statistics import NormalDist

    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95; got {level}")
    reach = np.multiply.outer([-1.0, 1.0], NormalDist().inv_cdf((1 + level) / 2) * error)
    domain = parameter.domain if parameter else "real"
    low, high = parameter.bounds if parameter and domain == "between" else (0.0, 1.0)
    ends = value + reach
    with np.errstate(all="ignore"):
        if domain == "positive":
            ends = value * np.exp(reach / value)
        elif domain == "covariance":
            ends = np.where(np.eye(value.shape[-1], dtype=bool), value * np.exp(reach / value), ends)
        elif domain in ("unit", "simplex", "between") and np.isfinite(high - low):
            share = (value - low) / (high - low)
            odds_against = (1 - share) / share * np.exp(-reach / ((high - low) * share * (1 - share)))
            ends = low + (high - low) / (1 + odds_against)
        elif domain == "between":
            ends = np.clip(ends, low, high)
    lower, upper = np.where(error == 0, value, ends)
    return lower, upper
