"""The normal q that maximises Jensen's bound, by natural-gradient ascent (Opper and Archambeau, 2009).

Its precision is that of the quadratic terms plus, for each site, a precision on the site's linear forms. A full step
sets that to minus the mean Hessian of the site, and takes a Newton step for the mean. Each connected component has a
step length of its own, which is halved until its bound does not fall.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np

from emdsl.runtime.base.spec import Array, Values
from emdsl.runtime.kernels.fields.pattern import Factor, PrecisionPattern
from emdsl.runtime.kernels.fields.sites import Site, SiteMeans

_GAIN_PER_TERM = 1e-14  # what may be left; the score's relative error is its square root
_LEFT_IN_A_CLIMB = 1e-4  # times the square of the first predicted gain, or of 1, as in an inexact Newton method
_NEARLY_THERE = 1e-4  # below this predicted gain, that is a finer guide than the bound, whose sites are sums on nodes
_NO_SLOPE = 1e-10
_STUCK_GAIN, _FAR_GAIN = 0.1, 1e3  # predicted for each element: at the end of an ascent, and at its start
_MOST_STEPS = 400
_SHORTEST_STEP = 1e-12
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@dataclass
class FieldTerms:
    """linear' x - x' precision x / 2, and the sites. With a `temperature` near 0, q closes in on the mode."""

    pattern: PrecisionPattern
    precision: Array
    linear: Array
    sites: Sequence[Site]
    level: int
    temperature: float
    rough: bool
    climbing: bool

    def __post_init__(self) -> None:
        self.plan, self.is_whole = self.pattern.plan(self.rough)
        self.times = self.pattern.product_with(self.precision)


class NormalCandidate:
    """The q with this mean and these precisions of the sites."""

    def __init__(self, terms: FieldTerms, mean: Array, site_precisions: Sequence[Array]) -> None:
        self.terms, self.mean, self.site_precisions, self.precision = terms, mean, site_precisions, terms.precision
        if terms.sites:
            added = np.zeros(terms.pattern.entries)
            for site, precision in zip(terms.sites, site_precisions):
                site.forms.add_precision(added, precision)
            added[terms.pattern.size :] /= 2
            self.precision = terms.precision + added

    @cached_property
    def factor(self) -> Factor:
        return self.terms.plan.factor(self.precision)

    def solve(self, right: Array, guess: Array | None = None) -> Array:
        if self.terms.is_whole:
            return self.factor.solve(right)
        return self.terms.pattern.iterated_solution(self.precision, self.factor, right, guess)

    @cached_property
    def covariance(self) -> Array:
        return self.factor.selected_inverse()[: self.terms.pattern.entries] * self.terms.temperature

    @cached_property
    def sites(self) -> list[SiteMeans]:
        return [site.means(self.mean, self.covariance, self.terms.level) for site in self.terms.sites]

    def over_sites(self, values: Sequence[Array]) -> Array:
        """Totals by component, of one array over its loops for each site."""
        pattern = self.terms.pattern
        return sum(
            (pattern.by_component(each, site.forms.read.numbers[0]) for site, each in zip(self.terms.sites, values)),
            np.zeros(pattern.components),
        )

    @cached_property
    def log_volume(self) -> Array:
        return self.terms.pattern.by_component(_LOG_ROOT_TWO_PI - self.factor.log_pivots / 2)

    @cached_property
    def remainder(self) -> Array:
        """By component, the bound less the quadratic terms at the mean."""
        pairs = zip(self.sites, self.site_precisions)
        means = [site.value + (precision * site.covariance).sum((0, 1)) / 2 for site, precision in pairs]
        return self.over_sites(means) + self.terms.temperature * self.log_volume

    @cached_property
    def quadratic_slope(self) -> Array:
        return self.terms.linear - self.terms.times(self.mean)

    @cached_property
    def gradient(self) -> Array:
        gradient = self.quadratic_slope.copy()
        for site, means in zip(self.terms.sites, self.sites):
            site.forms.add_gradient(gradient, means.gradient)
        return gradient

    @cached_property
    def predicted_gain(self) -> Array:
        """By component: the squared length of the natural gradient."""
        lengths = []
        for site, means, precision in zip(self.terms.sites, self.sites, self.site_precisions):
            change = site.forms.product("fg*,gh*->fh*", means.precision - precision, means.covariance)
            lengths.append((change * change.swapaxes(0, 1)).sum((0, 1)) / 2)
        by_mean = self.terms.pattern.by_component(self.gradient * self.factor.solve(self.gradient))
        return by_mean + self.over_sites(lengths) / self.terms.temperature

    def stepped(self, length: Array) -> NormalCandidate:
        component, precisions = self.terms.pattern.component, []
        for site, means, precision in zip(self.terms.sites, self.sites, self.site_precisions):
            share = length[component[site.forms.read.numbers[0]]] if len(length) > 1 else length[0]
            precisions.append(precision + share * (means.precision - precision))
        moved = NormalCandidate(self.terms, self.mean, precisions)
        moved.mean = self.mean + length[component] * moved.solve(self.gradient)
        return moved

    def taking(self, other: NormalCandidate, chosen: Array) -> NormalCandidate:
        """With the chosen components of `other`. What both know already is not computed again."""
        component = self.terms.pattern.component
        masks = [chosen[component[site.forms.read.numbers[0]]] for site in self.terms.sites]
        precisions = list(map(np.where, masks, other.site_precisions, self.site_precisions))
        q = NormalCandidate(self.terms, np.where(chosen[component], other.mean, self.mean), precisions)
        q.sites = [SiteMeans(*map(np.where, repeat(mask), a, b)) for mask, a, b in zip(masks, other.sites, self.sites)]
        q.remainder = np.where(chosen, other.remainder, self.remainder)
        q.predicted_gain = np.where(chosen, other.predicted_gain, self.predicted_gain)
        return q

    def rise_to(self, other: NormalCandidate) -> Array:
        """The quadratic terms enter by their change, so that no large numbers cancel."""
        along = (other.mean - self.mean) * (self.quadratic_slope + other.quadratic_slope) / 2
        return self.terms.pattern.by_component(along) + other.remainder - self.remainder


def _resumed(terms: FieldTerms) -> NormalCandidate | None:
    """The last q under the new terms. Where its precision is still the same, so are its factor and its covariance."""
    remembered = terms.pattern.remembered
    if (last := remembered.get(terms.rough) or remembered.get(not terms.rough)) is None:
        return None
    q = NormalCandidate(terms, last.mean, last.site_precisions)
    alike = last.plan is terms.plan and last.temperature == terms.temperature
    if alike and np.array_equal(last.precision, q.precision):
        q.factor, q.covariance = last.factor, last.covariance
    return q


def _fresh(terms: FieldTerms) -> NormalCandidate:
    units = [np.eye(len(site.forms.slopes))[(..., *[None] * len(site.forms.read.loops))] for site in terms.sites]
    shapes = [np.broadcast_shapes(s.forms.slopes.shape[2:], s.forms.read.numbers.shape[1:]) for s in terms.sites]
    precisions = [np.broadcast_to(unit, unit.shape[:2] + shape) for unit, shape in zip(units, shapes)]
    q = NormalCandidate(terms, np.zeros(terms.pattern.size), precisions)
    # In a product of latents, symmetry leaves no slope at 0, though that is seldom the best mean.
    slopes = [slope for site in q.sites if len(site.gradient) > 1 for slope in site.gradient]
    if any((abs(slope) < _NO_SLOPE).all() for slope in slopes):
        return NormalCandidate(terms, np.random.default_rng(0).normal(0, 0.5, terms.pattern.size), precisions)
    return q


def _exact_normal(terms: FieldTerms) -> NormalCandidate:
    q = _resumed(terms) or NormalCandidate(terms, np.zeros(terms.pattern.size), [])
    q.mean = q.solve(terms.linear, q.mean)
    if terms.is_whole:  # one step of iterative refinement
        q.mean = q.mean + q.solve(terms.linear - terms.times(q.mean))
    return q


def _ascended(q: NormalCandidate) -> NormalCandidate:
    terms, length = q.terms, np.ones(q.terms.pattern.components)
    tolerance = _GAIN_PER_TERM * q.over_sites([1 + abs(site.value) for site in q.sites])
    enough = max(tolerance.sum(), terms.climbing * _LEFT_IN_A_CLIMB * min(q.predicted_gain.sum(), 1) ** 2)
    for _ in range(_MOST_STEPS):
        if q.predicted_gain[length > _SHORTEST_STEP].sum() <= enough or not np.isfinite(q.predicted_gain).all():
            break
        moved = q.stepped(length * (length > _SHORTEST_STEP))
        closer = moved.predicted_gain < np.maximum(q.predicted_gain, tolerance)
        rises = (q.rise_to(moved) > 0) & np.isfinite(moved.predicted_gain)
        good = np.where(q.predicted_gain < _NEARLY_THERE, closer, rises)
        q = moved if good.all() else q.taking(moved, good) if good.any() else q
        length = np.where(length > _SHORTEST_STEP, length, 0)
        length = np.where(good, np.minimum(1.5 * length, 1), length / np.where(np.isfinite(moved.predicted_gain), 2, 4))
    return q


def _stuck(q: NormalCandidate) -> Array:
    """By component. Far in an exponential tail the variance can shrink until the curvature is only rounding."""
    return ~(q.predicted_gain < 1 + _STUCK_GAIN * np.bincount(q.terms.pattern.component))


def _best_with_sites(terms: FieldTerms) -> NormalCandidate:
    """A component whose ascent fails has the bound NaN, so that no fit can end there."""
    warm = _resumed(terms)
    near = warm and np.isfinite(warm.remainder).all() and warm.predicted_gain.sum() < _FAR_GAIN * terms.pattern.size
    if not (warm and near) or _stuck(q := _ascended(warm)).any():
        q = _ascended(_fresh(terms))
        q.remainder = np.where(_stuck(q), np.nan, q.remainder)
    return q


def best_normal(terms: FieldTerms) -> NormalCandidate:
    q = _best_with_sites(terms) if terms.sites else _exact_normal(terms)
    if np.isfinite(q.remainder).all() and np.isfinite(q.mean).all():
        kept = {name: getattr(q, name) for name in ("mean", "site_precisions", "precision", "factor", "covariance")}
        terms.pattern.remembered[terms.rough] = Values(**kept, plan=terms.plan, temperature=terms.temperature)
    return q
