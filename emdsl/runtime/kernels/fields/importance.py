"""The posterior itself, by importance sampling from the best normal q. Each connected component is weighted apart."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array, SamplingReport
from emdsl.runtime.kernels.fields.ascent import NormalCandidate

_MOST_CELLS = 1 << 23  # draws times the terms of a site
_FEWEST_DRAWS, _MOST_DRAWS = 64, 8192
_MOST_DRAWS_OF_MANY = 512  # where there are many components, whose errors partly cancel
_FEWEST_EFFECTIVE_PAIRS = 4


def affordable_draws(q: NormalCandidate) -> int:
    """0 where too few could be held to be of use."""
    terms = max(q.terms.pattern.size, *[site.value.size for site in q.sites])
    wanted = max(_MOST_DRAWS // q.terms.pattern.components, _MOST_DRAWS_OF_MANY)
    draws = min(wanted, _MOST_CELLS // terms) // 2 * 2
    return draws if draws >= _FEWEST_DRAWS and q.terms.pattern.is_whole else 0


class WeightedDraws:
    """Antithetic draws about q's mean [element, draw], and their weights [component, draw]."""

    def __init__(self, q: NormalCandidate, count: int) -> None:
        from scipy.sparse import csr_array

        self.q, pattern = q, q.terms.pattern

        def by_component(values: Array, elements: Array) -> Array:
            cells = np.arange(len(values))
            return (
                csr_array((np.ones(len(cells)), (pattern.component[elements], cells)), (pattern.components, len(cells)))
                @ values
            )

        half = np.random.default_rng(pattern.size).standard_normal((pattern.size, count // 2))
        half = q.factor.correlated(half / np.sqrt(np.mean(half**2, 1, keepdims=True)))
        self.offsets = np.concatenate([half, -half], 1)
        log_weights = by_component(q.quadratic_slope[:, None] * self.offsets, np.arange(pattern.size))
        for site, precision in zip(q.terms.sites, q.site_precisions):
            forms = site.forms
            moved = forms.of_draws(self.offsets)
            values = (
                site.at(forms.of(q.mean)[:, None] + moved)
                + forms.product("fd*,fg*,gd*->d*", moved, precision, moved) / 2
            )
            elements = np.broadcast_to(forms.read.numbers[0], values.shape[1:])
            log_weights += by_component(values.reshape(count, -1).T, elements.ravel())
        top = log_weights.max(1, keepdims=True)
        self.weights = np.exp(log_weights - top)
        self.remainder = q.log_volume + top[:, 0] + np.log(self.weights.mean(1))
        self.weights /= self.weights.sum(1, keepdims=True)
        variance = (np.add(*np.split(self.weights, 2, 1)) ** 2).sum(1) - 2 / count
        trusted = variance < 1 / _FEWEST_EFFECTIVE_PAIRS
        self.weights[~trusted], self.remainder = 1 / count, np.where(trusted, self.remainder, q.remainder)
        self.report = SamplingReport(1, np.sum(~trusted), variance[trusted].sum(), log_weights[trusted].var(1).sum())

    def excess(self, elements: Array) -> Array:
        """The weights less their mean [draw, *loops]. Sums with these correct q's own means, as control variates do."""
        pattern, count = self.q.terms.pattern, self.weights.shape[1]
        owners = pattern.component[elements] if pattern.components > 1 else np.zeros((1,) * elements.ndim, np.intp)
        return (self.weights.T - 1 / count)[:, owners]

    def moments(self) -> tuple[Array, Array]:
        """The mean, and the covariance at the entries of the pattern."""
        pattern, offsets = self.q.terms.pattern, self.offsets
        weighted = self.excess(np.arange(pattern.size)).T * offsets
        shift, own = weighted.sum(1), np.arange(pattern.size)
        first, second = np.concatenate([own, pattern.first]), np.concatenate([own, pattern.second])
        runs = np.array_split(np.arange(pattern.entries), 1 + pattern.entries * offsets.shape[1] // (1 << 20))
        products = np.concatenate([np.vecdot(weighted[first[run]], offsets[second[run]]) for run in runs])
        return self.q.mean + shift, self.q.covariance + products - shift[first] * shift[second]
