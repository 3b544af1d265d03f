"""Where a fit lacks a state: sets of elements that it explains too poorly to be chance.

Each function gives sets, as memberships from 0 to 1, with about what a state of their own would gain. The model itself
then judges them. `profile` is [feature, element], and `r` is the posterior [state, element].
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from emdsl.runtime.base.spec import Array

Proposal = tuple[float, Array]

_BANDWIDTHS = 2.0 ** -np.arange(0.5, 9)  # in standard deviations of a state
_BINS = np.arange(-44, 14)  # of 2 log2(squared distance); the first also holds ties, and counts for nothing
_MOST_MEMBERS = 30_000
_MOST_FEATURES = 24
_TAIL = 0.05


def _whitened(profile: Array, mass: Array, rng: np.random.Generator) -> Array:
    """In the coordinates that give a state's members a mean of 0 and a unit covariance."""
    if len(profile) > _MOST_FEATURES:
        profile = rng.standard_normal((_MOST_FEATURES, len(profile))) @ profile
    centred = profile - (profile @ mass / mass.sum())[:, None]
    roots, axes = np.linalg.eigh((centred * mass) @ centred.T / mass.sum())
    kept = roots > 1e-9 * roots[-1]
    return (axes[:, kept] / np.sqrt(roots[kept])).T @ centred


def _densest(points: Array, mass: Array) -> Array:
    """Along each of a few axes, the points with the shortest spacings of several orders, beside a standard normal's."""
    found = []
    for line in points[-3:]:
        order = np.argsort(line)
        line, reach = line[order], np.cumsum(mass[order])
        for half in (half for half in (3, 12, 48, 192) if 20 * half < len(line)):
            expected = (line[2 * half :] - line[: -2 * half]) * np.exp(-(line[half:-half] ** 2) / 2)
            expected /= reach[2 * half :] - reach[: -2 * half]
            found.append(order[half + np.argmin(np.where(expected > 0, expected, np.inf))])
    return np.array(found, np.intp)


def clumps(profile: Array, membership: Array, weight: Array, centres: int, rng: np.random.Generator) -> list[Proposal]:
    """For each bandwidth, the place where a state's members lie thickest, beside a normal with their moments.

    This is Lindsay's gradient function, for normal kernels at some of the members. The gain is a Poisson
    deviance, raised by the root of 2 by which a kernel's sum varies less than a count.
    """
    members = np.flatnonzero(membership > _TAIL)
    if len(members) < 10 + 2 * min(len(profile), _MOST_FEATURES):
        return []
    points = _whitened(profile[:, members], membership[members] * weight[members], rng)
    some = rng.permutation(len(members))[:_MOST_MEMBERS]
    mass, near, lengths = (membership * weight)[members[some]], points[:, some], (points**2).sum(0)
    seeds = np.r_[
        some[: centres - centres // 8],
        np.argsort(-lengths)[: centres // 8],
        _densest(points, (membership * weight)[members]),
    ]
    counts = np.empty((len(seeds), len(_BINS)))
    for run in np.array_split(np.arange(len(seeds)), 1 + len(seeds) * len(some) // 100_000):
        squares = lengths[some] + lengths[seeds[run], None] - 2 * points[:, seeds[run]].T @ near
        bins = np.clip(2 * np.log2(np.maximum(squares, 1e-30, dtype=np.float32)) - _BINS[0], 0, len(_BINS) - 1)
        cells = bins.astype(np.intp) + len(_BINS) * np.arange(len(run))[:, None]
        counts[run] = np.bincount(cells.ravel(), np.tile(mass, len(run)), counts[run].size).reshape(len(run), -1)
    square = _BANDWIDTHS**2
    observed = counts[:, 1:] @ np.exp(-(2 ** ((_BINS[1:, None] + 0.5) / 2)) / (2 * square))
    expected = mass.sum() * (square / (1 + square)) ** (len(points) / 2)
    expected = expected * np.exp(-lengths[seeds, None] / (2 * (1 + square))) + 0.01
    gains = np.where(
        observed > np.maximum(expected, 2), observed * np.log(observed / expected) - observed + expected, 0
    )
    proposals = []
    for column, row in enumerate(gains.argmax(0)):
        if gain := gains[row, column]:
            kernel = np.exp(-((points - points[:, seeds[row], None]) ** 2).sum(0) / (4 * square[column]))
            chosen = np.zeros(len(membership))
            chosen[members] = membership[members] * kernel * (1 - expected[row, column] / observed[row, column])
            proposals.append((float(gain) * 2**0.5 * len(members) / len(some), np.where(chosen > 1e-3, chosen, 0.0)))
    return proposals


def worst_predicted(loglik: Array, weight: Array) -> Iterator[Proposal]:
    """The elements whose log-likelihoods lie furthest below an exponential tail."""
    order = np.argsort(loglik)[: int(_TAIL * len(loglik))]
    if len(order) > 4:
        deficit, count = loglik[order[-1]] - loglik[order], np.cumsum(weight[order])
        deficit /= max(np.median(deficit) / np.log(2), 1.0)
        gains = np.cumsum(weight[order] * deficit) - count * (1 + np.log(count[-1] / count))
        size = 3 + int(gains[2:].argmax())
        yield float(gains[size - 1]), np.isin(np.arange(len(loglik)), order[:size]) * 1.0


def runs(lines: Array, r: Array) -> Iterator[Proposal]:
    """For the residuals of each line, and for their squares, the run of steps with the highest scan statistic."""
    totals, steps = r.sum(1) + 1e-9, r.shape[1]
    residuals = lines - (lines @ r.T / totals) @ r
    residuals /= np.sqrt((residuals**2 @ r.T / totals) @ r) + 1e-12
    for line in np.vstack([residuals, np.minimum(residuals**2, 9.0)]):
        sums, best = np.r_[0.0, np.cumsum(np.clip((line - line.mean()) / (line.std() or 1.0), -4, 4))], (0.0, 0, 0)
        for length in np.unique(np.geomspace(3, max(steps // 4, 6), 16).astype(int)) if steps > 24 else ():
            gains = (sums[length:] - sums[:-length]) ** 2 / (2 * length)
            best = max(best, (float(gains.max()), int(gains.argmax()), int(length)))
        gain, start, length = best
        yield gain - np.log(steps) / 2, ((np.arange(steps) >= start) & (np.arange(steps) < start + length)) * 1.0
