"""The posterior itself, by importance sampling from the best normal q. Each connected component is weighted apart."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from emdsl.runtime.base.grouping import even_slices
from emdsl.runtime.base.spec import Array, SamplingReport
from emdsl.runtime.kernels.fields.ascent import NormalCandidate

# Pairs of draws, and pairs times terms: for an estimate of the log-likelihood, and for the many scores of a climb.
_MOST_PAIRS, _MOST_CELLS = 4096, 1 << 23
_MOST_ROUGH_PAIRS, _MOST_ROUGH_CELLS = 2048, 1 << 21
_FEWEST_PAIRS = 16
_FEWEST_PAIRS_FOR_A_SCORE = 100  # over all components
_ROUGH_PAIRS_IN_ALL = 65_536  # over many components, each of which is nearly normal
_MOST_NUMBERS = 1 << 21  # pairs times elements
_CACHED_CELLS = 1 << 16
_DIFFERENCE = 1e-4  # of a form's standard deviation
_HOPELESS_VARIANCE = 25.0  # of the log weights among the fewest pairs
_FEWEST_EFFECTIVE_PAIRS = 4
_HARMLESS_SHARE = 0.2  # of the log weights' variance, that may lie in components with fewer effective pairs


def _affordable_pairs(q: NormalCandidate, rough: bool) -> int:
    """0 where too few could be held to be of use."""
    pattern = q.terms.pattern
    terms = max(pattern.size, *[site.value.size for site in q.sites])
    pairs = min(_MOST_PAIRS, _MOST_CELLS // terms, max(_MOST_NUMBERS // pattern.size, _FEWEST_PAIRS))
    if pairs < _FEWEST_PAIRS:
        return 0
    few = min(_MOST_ROUGH_PAIRS, _ROUGH_PAIRS_IN_ALL // pattern.components, _MOST_ROUGH_CELLS // terms)
    return min(pairs, max(few, _FEWEST_PAIRS)) if rough else pairs


def _log_weights(q: NormalCandidate, offsets: Array) -> Array:
    """[side, pair, component], for the draws that lie these offsets [pair, element] to each side of q's mean."""
    pattern = q.terms.pattern
    found = np.multiply.outer([1, -1], pattern.by_draw(offsets * q.quadratic_slope, np.arange(pattern.size)))
    for site, precision in zip(q.terms.sites, q.site_precisions):
        forms, centre = site.forms, site.forms.of(q.mean)[:, None]
        for run in even_slices(len(offsets), max(_CACHED_CELLS // centre.size, 1)):
            moved = np.ascontiguousarray(forms.of_draws(offsets[run]))
            square = np.einsum("fd...,fg...,gd...->d...", moved, precision / 2, moved)
            for side, nodes in enumerate((centre + moved, centre - moved)):
                found[side, run] += pattern.by_draw(site.at(nodes) + square, forms.read.numbers[0])
    return found


class WeightedDraws:
    """Antithetic pairs of draws: `offsets` [pair, element] from q's mean, and `weights` [side, pair, component]."""

    def __init__(self, q: NormalCandidate, offsets: Array, log_weights: Array) -> None:
        self.q, self.offsets, self.log_weights = q, offsets, log_weights
        top = log_weights.max((0, 1))
        self.weights = np.exp(log_weights - top)
        mean = self.weights.mean((0, 1))
        self.weights /= 2 * len(offsets) * mean
        self.variance = (self.weights.sum(0) ** 2).sum(0) - 1 / len(offsets)  # of the logarithm of the mean weight
        self.unevenness = log_weights.var((0, 1))
        self.remainder = q.log_volume + top + np.log(mean) + self.variance / 2  # the last is the logarithm's bias

    @property
    def trusted(self) -> bool:
        doubtful = ~(self.variance < 1 / _FEWEST_EFFECTIVE_PAIRS)
        return bool(self.unevenness[doubtful].sum() <= _HARMLESS_SHARE * self.unevenness.sum())

    def report(self, copies: Array) -> SamplingReport:
        """The copies of a component share its draws, so their errors add up."""
        return SamplingReport(len(copies), 0, copies**2 @ self.variance, copies @ self.unevenness)

    @cached_property
    def fewer(self) -> WeightedDraws:
        """As many as the arrays of a pass can hold for every term."""
        pairs = _affordable_pairs(self.q, rough=True)
        whole = pairs == len(self.offsets)
        return self if whole else WeightedDraws(self.q, self.offsets[:pairs], self.log_weights[:, :pairs])

    def excess(self, elements: Array) -> Array:
        """The weights less their mean [side, pair, *loops]. Sums with these correct q's means: a control variate."""
        pattern = self.q.terms.pattern
        owners = pattern.component[elements] if pattern.components > 1 else np.zeros((1,) * elements.ndim, np.intp)
        return (self.weights - 0.5 / len(self.offsets)).take(owners, -1)

    @cached_property
    def _drawn_shift(self) -> Array:
        return (np.subtract(*self.excess(np.arange(self.q.terms.pattern.size))) * self.offsets).sum(0)

    @cached_property
    def recentring(self) -> Array:
        """The move of q after which the weighted mean of the log density's gradient is 0, as the true mean is.

        This control variate, by Stein's identity, takes out the noise of whatever is linear in the latents.
        """
        q = self.q
        gradient = -q.terms.times(self._drawn_shift)
        for site, means in zip(q.terms.sites, q.sites):
            forms, centre = site.forms, site.forms.of(q.mean)[:, None]
            steps = _DIFFERENCE * np.sqrt(np.moveaxis(means.covariance.diagonal(), -1, 0))
            excess, rises = self.excess(forms.read.numbers[0]), np.zeros(means.gradient.shape)
            for run in even_slices(len(self.offsets), max(_CACHED_CELLS // centre.size, 1)):
                moved = np.ascontiguousarray(forms.of_draws(self.offsets[run]))
                for side, nodes in enumerate((centre + moved, centre - moved)):
                    here = site.at(nodes).copy()
                    for form, step in enumerate(steps):
                        nodes[form] += step
                        rises[form] += np.einsum("d...,d...->...", excess[side, run], site.at(nodes) - here)
                        nodes[form] -= step
            forms.add_gradient(gradient, rises / np.where(steps > 0, steps, 1.0))
        return np.nan_to_num(q.solve(gradient))

    def moments(self) -> tuple[Array, Array]:
        """The mean, and the covariance at the entries of the pattern."""
        pattern, own = self.q.terms.pattern, np.arange(self.q.terms.pattern.size)
        offsets, move = np.ascontiguousarray(self.offsets.T), self.recentring
        shift, weighted = self._drawn_shift + move, np.multiply(self.excess(own).sum(0).T, offsets, order="C")
        first, second = np.concatenate([own, pattern.first]), np.concatenate([own, pattern.second])
        runs = even_slices(pattern.entries, max(_CACHED_CELLS // len(self.offsets), 1))
        products = np.concatenate([np.vecdot(weighted[first[run]], offsets[second[run]]) for run in runs])
        products += move[first] * move[second] - shift[first] * shift[second]
        return self.q.mean + shift, self.q.covariance + products


def weighted_draws(q: NormalCandidate, rough: bool) -> WeightedDraws | None:
    """None where the weights cannot be trusted. The standard draws are the same for every q."""
    pairs = _affordable_pairs(q, rough)
    if not pairs or rough and pairs * q.terms.pattern.components < _FEWEST_PAIRS_FOR_A_SCORE:
        return None
    rng, size = np.random.default_rng(q.terms.pattern.size), q.terms.pattern.size
    offsets, log_weights = np.empty((pairs, size)), np.empty((2, pairs, q.terms.pattern.components))
    for run in (slice(0, _FEWEST_PAIRS), slice(_FEWEST_PAIRS, pairs))[: 1 + (pairs > _FEWEST_PAIRS)]:
        offsets[run] = q.factor.correlated(rng.standard_normal(offsets[run].shape).T).T
        log_weights[:, run] = _log_weights(q, offsets[run])
        uneven = log_weights[:, : run.stop].var((0, 1))
        if not uneven[~(uneven < _HOPELESS_VARIANCE)].sum() <= uneven.sum() / 2:
            return None
    draws = WeightedDraws(q, offsets, log_weights)
    return draws if draws.trusted else None
