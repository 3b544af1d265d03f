"""The posterior itself, by importance sampling from the best normal q. Each connected component is weighted apart."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.grouping import even_slices
from emdsl.runtime.base.spec import Array, SamplingReport
from emdsl.runtime.kernels.fields.ascent import NormalCandidate

# Pairs of draws, and pairs times terms: for an estimate of the log-likelihood, and for the many scores of a climb.
_MOST_PAIRS, _MOST_CELLS = 4096, 1 << 23
_MOST_ROUGH_PAIRS, _MOST_ROUGH_CELLS = 2048, 1 << 21
_FEWEST_PAIRS = 16
_ROUGH_PAIRS_OF_MANY = 32  # where there are many components, whose errors partly cancel
_MOST_NUMBERS = 1 << 21  # pairs times elements
_CACHED_CELLS = 1 << 16
_HOPELESS_VARIANCE = 25.0  # of the log weights among the fewest pairs
_FEWEST_EFFECTIVE_PAIRS = 4
_HARMLESS_SHARE = 0.2  # of the log weights' variance, that may lie in components with fewer effective pairs


def _affordable_pairs(q: NormalCandidate, rough: bool) -> int:
    """0 where too few could be held to be of use."""
    pattern = q.terms.pattern
    terms = max(pattern.size, *[site.value.size for site in q.sites])
    pairs = min(_MOST_PAIRS, _MOST_CELLS // terms, max(_MOST_NUMBERS // pattern.size, _ROUGH_PAIRS_OF_MANY))
    if pairs < _FEWEST_PAIRS:
        return 0
    few = min(max(_MOST_ROUGH_PAIRS // pattern.components, _ROUGH_PAIRS_OF_MANY), _MOST_ROUGH_CELLS // terms)
    return min(pairs, max(few, _FEWEST_PAIRS)) if rough else pairs


def _log_weights(q: NormalCandidate, offsets: Array) -> Array:
    """[side, pair, component], for the draws that lie these offsets [pair, element] to each side of q's mean."""
    pattern = q.terms.pattern
    found = np.multiply.outer([1, -1], pattern.by_draw(offsets * q.quadratic_slope, np.arange(pattern.size)))
    for site, precision in zip(q.terms.sites, q.site_precisions):
        forms, centre = site.forms, site.forms.of(q.mean)[:, None]
        for run in even_slices(len(offsets), max(_CACHED_CELLS // centre.size, 1)):
            moved = forms.of_draws(offsets[run])
            square = (moved * forms.product("fg*,gd*->fd*", precision / 2, moved)).sum(0)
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

    def fewer(self) -> WeightedDraws:
        """As many as the arrays of a pass can hold for every term."""
        pairs = _affordable_pairs(self.q, rough=True)
        return WeightedDraws(self.q, self.offsets[:pairs], self.log_weights[:, :pairs])

    def excess(self, elements: Array) -> Array:
        """The weights less their mean [side, pair, *loops]. Sums with these correct q's means: a control variate."""
        pattern = self.q.terms.pattern
        owners = pattern.component[elements] if pattern.components > 1 else np.zeros((1,) * elements.ndim, np.intp)
        return (self.weights - 0.5 / len(self.offsets)).take(owners, -1)

    def moments(self) -> tuple[Array, Array]:
        """The mean, and the covariance at the entries of the pattern."""
        pattern, own = self.q.terms.pattern, np.arange(self.q.terms.pattern.size)
        (ahead, behind), offsets = self.excess(own), np.ascontiguousarray(self.offsets.T)
        shift, weighted = np.vecdot((ahead - behind).T, offsets), np.multiply((ahead + behind).T, offsets, order="C")
        first, second = np.concatenate([own, pattern.first]), np.concatenate([own, pattern.second])
        runs = even_slices(pattern.entries, max(_CACHED_CELLS // len(self.offsets), 1))
        products = np.concatenate([np.vecdot(weighted[first[run]], offsets[second[run]]) for run in runs])
        return self.q.mean + shift, self.q.covariance + products - shift[first] * shift[second]


def weighted_draws(q: NormalCandidate, rough: bool) -> WeightedDraws | None:
    """None where the weights cannot be trusted. The standard draws are the same for every q."""
    if not (pairs := _affordable_pairs(q, rough)):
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
