"""The values at which the oracle tries a hidden variable, with the weights of numerical integration."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import special

LARGEST_COUNT = 90
STEP = 0.04
FURTHEST_KINK = 30
BISECTIONS = 22
SLIVER = 1e-11


@dataclass
class Grid:
    values: np.ndarray  # the points are on the last axis
    weights: np.ndarray
    discrete: bool = False
    slivers: tuple = ()  # the intervals for which the last points stand; each takes the law's mass there


def interval(low, high, step):
    """The trapezoid rule, after a change of variable that makes the integrand die quickly at both ends."""
    further = max(0.35 * np.log(STEP / step), 0)  # a finer grid also reaches further
    if np.isfinite(low) and np.isfinite(high):
        step = step * 3 / max(1, (high - low) / 2)
        t = np.arange(-3 - further, 3 + further, step)
        share = special.expit(np.pi * np.sinh(t))
        values, slopes = low + (high - low) * share, (high - low) * share * (1 - share) * np.pi * np.cosh(t)
    elif np.isfinite(low) or np.isfinite(high):
        t = np.arange(-4.5 - further, 5 + further, step)
        gap = np.exp(t - np.exp(-t - 1) + np.exp(2 * t - 8))
        slopes = gap * (1 + np.exp(-t - 1) + 2 * np.exp(2 * t - 8))
        values = low + gap if np.isfinite(low) else high - gap
    else:
        t = np.arange(-3.6 - further, 3.6 + further, step)
        warped = t + (t / 3) ** 7
        values, slopes = 3 * np.sinh(warped), 3 * np.cosh(warped) * (1 + 7 / 3 * (t / 3) ** 6)
    inside = (values > low) & (values < high)
    return values[inside], slopes[inside] * step


def scalar_grid(law, points, intervals, kinks, step):
    """`points` have the weights of a density's change of variable."""
    pieces = [([point], [weight]) for point, weight in points]
    pieces += [([atom], [1.0]) for atom in law.atoms if any(low <= atom <= high for low, high in intervals)]
    kinks = np.unique(np.concatenate([np.ravel(each) for each in (kinks, *law.kinks, *law.support)]).round(12))
    for low, high in intervals:
        low, high = max(low, np.min(law.support[0])), min(high, np.max(law.support[1]))
        if low < high:
            inner = kinks[(kinks > low + 1e-11) & (kinks < high - 1e-11)]
            pieces += [interval(*ends, step) for ends in pairwise([low, *inner, high])]
    return Grid(*map(np.concatenate, zip(*pieces)))


def unit_grid(law, points, intervals, kinks, step):
    """A density with a pole at 1 has mass that is closer to it than any floating-point number."""
    ends = (0, SLIVER), (1 - SLIVER, 1)
    slivers = tuple(end for end in ends if any(low <= end[0] and end[1] <= high for low, high in intervals))
    inner = scalar_grid(law, points, np.clip(intervals, SLIVER, 1 - SLIVER), kinks, step)
    middles = [sum(end) / 2 for end in slivers]
    return Grid(np.r_[inner.values, middles], np.r_[inner.weights, np.ones(len(slivers))], slivers=slivers)


def mass_grid(intervals):
    """One point for each interval. No grid could follow a density whose spread tends to 0 with another latent."""
    inside = [(max(low, min(high, 0) - 1) + min(high, max(low, 0) + 1)) / 2 for low, high in intervals]
    return Grid(np.array(inside), np.ones(len(inside)), slivers=tuple(intervals))


def product_grid(values, weights, rank):
    return np.reshape(np.meshgrid(*[values] * rank), (rank, -1)), np.prod(np.meshgrid(*[weights] * rank), 0).ravel()


def grid_for(law, points=(), intervals=((-np.inf, np.inf),), kinks=(), fineness=1):
    step = STEP / fineness
    if law.kind in ("finite", "count"):
        values = np.arange(law.size or LARGEST_COUNT * fineness, dtype=float)
        inside = [(values >= low) & (values <= high) for low, high in intervals]
        values = values[np.any([*inside, *(values == point for point, _ in points)], 0)]
        return Grid(values, np.ones(len(values)), discrete=True)
    if law.kind == "normal vector":
        return Grid(*product_grid(*interval(-np.inf, np.inf, 2.25 * step), law.size))
    if law.kind == "simplex":
        shares, weights = product_grid(*interval(0, 1, step), law.size - 1)
        left = np.cumprod(np.vstack([np.ones_like(weights), 1 - shares]), 0)
        return Grid(np.vstack([shares * left[:-1], left[-1]]), weights * left[:-1].prod(0))
    if fineness > 1 and not law.atoms and np.min(law.support[0]) == 0 and np.max(law.support[1]) == 1:
        return unit_grid(law, points, intervals, kinks, step)
    return scalar_grid(law, points, intervals, kinks, step)


def sign_changes(switches, values):
    """Where any of `switches(x)` changes sign between neighbouring `values`, by bisection.

    `switches` gives an array with a row for each function, and a column for each x.
    """
    values = np.unique(values[abs(values) < FURTHEST_KINK])
    signs = np.sign(switches(values))
    rows, places = np.nonzero((signs[:, :-1] != signs[:, 1:]) & np.isfinite(signs[:, :-1] * signs[:, 1:]))
    low, high = values[places], values[places + 1]
    for _ in range(BISECTIONS if len(rows) else 0):
        middle = (low + high) / 2
        same = np.sign(switches(middle)[rows, np.arange(len(rows))]) == signs[rows, places]
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    return np.unique(high.round(7))
