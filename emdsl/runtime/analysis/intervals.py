"""Confidence intervals that stay inside the range of a parameter, or of any function of the parameters."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from emdsl.runtime.base.faults import Fault, InputError, option
from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.constraints import Slot, Space

_RADII = np.geomspace(3, 3000, 32)  # of the points at which a range is probed, each with its opposite
_AGREEING_POINTS = 3


def normal_quantile(level: float) -> float:
    """The half-width of a central interval of the standard normal."""
    from statistics import NormalDist

    if isinstance(level, str) or not 0 < level < 1:
        raise InputError(f"{option('level')} must lie between 0 and 1, such as 0.95; got {level}")
    return NormalDist().inv_cdf((1 + level) / 2)


def wald_interval(value: Array, error: Array, low: Array, high: Array, level: float) -> tuple[Array, Array]:
    """Symmetric in the logit between two bounds, in the log of the distance from one, or else in the value."""
    reach = np.multiply.outer([-1.0, 1.0], normal_quantile(level) * error)
    with np.errstate(all="ignore"):
        below, above = value - low, high - value
        odds = below / above * np.exp(reach * (1 / below + 1 / above))
        ends = np.select(
            [np.isfinite(high - low), np.isfinite(low), np.isfinite(high)],
            [
                low + (high - low) / (1 + 1 / odds),
                low + below * np.exp(reach / below),
                high - above * np.exp(-reach / above),
            ],
            value + reach,
        )
    lower, upper = np.where(error == 0, value, ends)
    return lower, upper


def domain_range(slot: Slot) -> tuple[Array, Array]:
    low, high, domain = np.full(slot.shape, slot.low), np.full(slot.shape, slot.high), slot.parameter.domain
    if domain in ("correlation", "orthogonal"):
        return np.full(slot.shape, -1.0), np.ones(slot.shape)
    if domain in ("covariance", "generator"):
        diagonal = np.eye(slot.shape[-1], dtype=bool)
        low[..., diagonal], high[..., diagonal] = (0.0, np.inf) if domain == "covariance" else (-np.inf, 0.0)
    return low, high


def _far_point(slot: Slot, values: Array, radius: float, noise: Array) -> Array:
    factor = np.exp(min(radius, 20.0) * noise)
    if slot.domain == "covariance":  # almost of rank 1, with variances of any size
        sizes = np.diagonal(factor, 0, -2, -1) ** 0.25
        root = sizes[..., None] * noise * 0.001 ** np.minimum(np.arange(slot.shape[-1]), 1)
        return root @ root.mT
    if slot.domain in ("positive", "simplex"):
        return np.where(values > 0, values, 1.0) * factor
    if np.isfinite(width := slot.high - slot.low).all():
        return slot.low + width / (1 + factor)
    return values + radius * noise * np.maximum(abs(values), 1.0)


def probed_range(space: Space, x: Array, function: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The bounds of a vector function of `x`: extremes on which several far points of the domain agree."""
    rng, found = np.random.default_rng(0), [value := function(x)]
    with np.errstate(all="ignore"):
        for radius in _RADII:
            noise = rng.normal(size=space.size)
            for side in (noise, -noise):
                far = {name: _far_point(s, s.of(x), radius, s.of(side)) for name, s in space.slots.items()}
                with suppress(Fault, ArithmeticError, ValueError):
                    found.append(function(space.settle(space.join(far))))
        return -_least_upper_bound(-np.array(found), -value), _least_upper_bound(np.array(found), value)


def _least_upper_bound(found: Array, value: Array) -> Array:
    top = np.fmax.reduce(found)
    distance = top - value
    agreed = (found >= top - 1e-4 * distance).sum(0) >= _AGREEING_POINTS
    grid = 10.0 ** np.floor(np.log10(distance) - 2)
    rounded = np.ceil(top / grid - 1e-6) * grid + 0.0  # it is only neared, and is likely to be a round number
    top = np.where(rounded - top < 1e-4 * distance, rounded, top)
    return np.where(agreed & (distance < 1e30), top, np.inf)
