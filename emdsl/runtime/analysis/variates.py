"""Random values of the built-in distributions, for the `draw_sample` of a generated fitter."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from emdsl.runtime.analysis.inversion import inverted_draws
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Givens
from emdsl.runtime.dataset.blocks import Block
from emdsl.runtime.kernels.draws import position_by_weight
from emdsl.runtime.kernels.functions import label_position

FITTED_TOTALS = "#totals"  # after a name in `g.data`: the totals that a fit saw, and how often it saw each
RECORDED = "#recorded"  # among the draws: whether each unit meets the condition of `given`
EARLIER = "#earlier"  # after a name in `d.data`: its draw in the attempt before
_DEFAULT_TRIALS = 100  # of a Multinomial, whose total the model does not state
_LEAST_ACCEPTED_SHARE = 0.01  # below this, inversion is cheaper than drawing again
_TRIES_AT_ONCE = 256

# Each takes the generator and arguments of one length.
_SCALAR_VARIATES: dict[str, Callable[..., Array]] = {
    "Binomial": lambda rng, n, p: rng.binomial(n.astype(np.int64), p),
    "Poisson": lambda rng, rate: rng.poisson(rate),
    "Geometric": lambda rng, p: rng.geometric(p) - 1,
    "NegativeBinomial": lambda rng, size, mean: rng.poisson(rng.gamma(size, mean / size)),
    "Gamma": lambda rng, shape, rate: np.maximum(rng.gamma(shape, 1 / rate), np.finfo(float).tiny),
    "InverseGamma": lambda rng, shape, scale: 1 / np.maximum(rng.gamma(shape, 1 / scale), np.finfo(float).tiny),
    "Weibull": lambda rng, shape, scale: np.maximum(scale * rng.weibull(shape), np.finfo(float).tiny),
    "Beta": lambda rng, a, b: np.clip(rng.beta(a, b), np.finfo(float).tiny, 1 - np.finfo(float).epsneg),
    "Uniform": lambda rng, low, high: rng.uniform(low, high),
    "StudentT": lambda rng, df, loc, scale: loc + scale * rng.standard_t(df),
    "VonMises": lambda rng, mean, kappa: rng.vonmises(mean, kappa),
}
# These are functions of a standard variate, so the random numbers that they take do not depend on their arguments.
# Each has the generator's method, the function, and the test of its last argument.
_TRANSFORMED_VARIATES: dict[str, tuple[str, Callable[..., Array], Callable[[Array], Array]]] = {
    "Bernoulli": ("random", np.less, lambda p: (p >= 0) & (p <= 1)),
    "Normal": ("normal", lambda z, mean, sd: mean + sd * z, lambda sd: sd >= 0),
    "LogNormal": ("normal", lambda z, meanlog, sdlog: np.exp(meanlog + sdlog * z), lambda sdlog: sdlog >= 0),
    "Laplace": ("laplace", lambda z, loc, scale: loc + scale * z, lambda scale: scale >= 0),
    "Exponential": ("exponential", np.divide, lambda rate: rate >= 0),
}
REPLAYABLE_FAMILIES = {*_TRANSFORMED_VARIATES, "Categorical", "OrderedLogistic", "OrderedProbit", "MvNormal"}


def _variates(family: str, rng: np.random.Generator, *arguments: Array, standard: Array | None = None) -> Array:
    if family in _SCALAR_VARIATES:
        return _SCALAR_VARIATES[family](rng, *arguments)
    method, function, is_valid = _TRANSFORMED_VARIATES[family]
    if not is_valid(arguments[-1]).all():
        raise ValueError(family)
    return function(getattr(rng, method)(size=len(arguments[0])) if standard is None else standard, *arguments)


def with_own_data(d: Block, g: Givens) -> tuple[Block, Givens]:
    """Copies to which drawn variables can be added."""
    return replace(d, data=dict(d.data)), replace(g, data=dict(g.data))


def unless_settled(d: Block, name: str, drawn: Array, of_unit: bool) -> Array:
    """Under `given`, units are drawn again until they are recorded. What they share stays as it was first drawn."""
    if RECORDED not in d.data:
        return drawn
    settled = d.data[RECORDED]
    settled = np.expand_dims(settled, tuple(range(settled.ndim - 1, drawn.ndim - 1))) if of_unit else np.ones(())
    return np.where(settled, d.data[name + EARLIER], drawn)


def trials_like(
    rng: np.random.Generator, counts: Array | None, axis: int, shape: tuple[int, ...], fitted: Any
) -> Array:
    """The totals of a Multinomial: those of the data, or else those of the fit, in their proportions and shuffled."""
    if counts is not None:
        return counts.sum(axis)
    totals, rows = ([_DEFAULT_TRIALS], [1]) if fitted is None else fitted
    size, running = math.prod(shape), np.cumsum(rows)
    chosen = np.take(totals, np.searchsorted(running, (np.arange(size) + 0.5) / size * running[-1]))
    return (rng.permutation(chosen) if len(totals) > 1 else chosen).reshape(shape)


def _matrix_root(cov: Array) -> Array:
    """R with R R' = cov, for matrices on the last two axes, which may be singular."""
    try:
        return np.linalg.cholesky(cov)
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(cov)
        return vectors * np.sqrt(np.maximum(values, 0))[..., None, :]


@dataclass
class Drawing:
    """The elements of one variable that are to be drawn. Arguments have their own axes first, then those of `shape`.

    Results hold 0 wherever `wanted` is false, so that the branches of a distribution add up.
    """

    rng: np.random.Generator
    name: str
    shape: tuple[int, ...]
    wanted: Array | None = None

    def where(self, condition: Any) -> Drawing:
        wanted = np.broadcast_to(np.not_equal(condition, 0), self.shape)
        return replace(self, wanted=wanted if self.wanted is None else wanted & self.wanted)

    def _chosen(self, values: Any, rank: int = 0) -> Array:
        """The wanted elements, along one last axis."""
        values = np.asarray(values, dtype=float)
        own = values.shape[:rank]
        if values.shape != own + self.shape:
            values = np.broadcast_to(values, own + self.shape)
        return values.reshape(*own, -1) if self.wanted is None else values[..., self.wanted]

    def _standard(self, method: str, *own: int) -> Array:
        """Standard variates for the wanted elements. The others take theirs too, whichever they are."""
        return self._chosen(getattr(self.rng, method)(size=own + self.shape), len(own))

    def _placed(self, values: Array) -> Array:
        if np.isnan(values).any():
            raise self._fault("its distribution has no valid value")
        if self.wanted is None:
            return values.reshape(values.shape[:-1] + self.shape)
        result = np.zeros(values.shape[:-1] + self.shape, values.dtype)
        result[..., self.wanted] = values
        return result

    def _fault(self, reason: str) -> InputError:
        return InputError(f"'{self.name}' cannot be simulated from these parameters and inputs: {reason}")

    def _called(self, family: str, sampler: Callable[..., Array], *arguments: Any) -> Array:
        try:
            return np.asarray(sampler(*arguments), dtype=float)
        except (ValueError, OverflowError):
            raise self._fault(f"an argument of {family} is outside its range") from None

    def certain(self, values: Any, rank: int) -> Array:
        return self._placed(self._chosen(values, rank))

    def scalar(self, family: str, *arguments: Any) -> Array:
        standard = self._standard(_TRANSFORMED_VARIATES[family][0]) if family in _TRANSFORMED_VARIATES else None
        sampler = partial(_variates, family, self.rng, standard=standard)
        return self._placed(self._called(family, sampler, *map(self._chosen, arguments)))

    def limited(self, family: str | None, log_density: Callable[..., Array], discrete: bool, *given: Any) -> Array:
        """A scalar, `given` its two limits and then its arguments. `family` is None for a user's distribution."""
        rows = np.array([self._chosen(each) for each in given])
        values, pending = np.full(rows.shape[1], np.nan), np.arange(rows.shape[1])
        while family and len(pending):
            owner = np.repeat(pending, max(_TRIES_AT_ONCE // len(pending), 1))
            tried = self._called(family, _variates, family, self.rng, *rows[2:, owner])
            inside = (rows[0, owner] <= tried) & (tried <= rows[1, owner])
            values[owner[inside]] = tried[inside]
            pending = pending[np.isnan(values[pending])]
            if inside.mean() < _LEAST_ACCEPTED_SHARE:
                break
        values[pending] = inverted_draws(self.rng, log_density, rows[:, pending], discrete)
        return self._placed(values)

    def positions(self, values: Array, numbers: Array, dim: str) -> Array:
        """Drawn numbers, as the labels of a dimension."""
        return self._placed(label_position(numbers, self._chosen(values), dim))

    def categorical(self, p: Array) -> Array:
        p = self._chosen(p, 1)
        running = p.cumsum(0)
        if not (p.min(initial=0) > -1e-9 and running[-1].all()):
            raise self._fault("the probabilities of Categorical are not valid")
        return self._placed(position_by_weight(self._standard("random"), running))

    def ordered_logistic(self, eta: Any, cuts: Array) -> Array:
        return self._placed((self._chosen(cuts, 1) < self._chosen(eta) + self._standard("logistic")).sum(0))

    def ordered_probit(self, eta: Any, cuts: Array) -> Array:
        return self._placed((self._chosen(cuts, 1) < self._chosen(eta) + self._standard("normal")).sum(0))

    def multinomial(self, p: Array, trials: Any) -> Array:
        p, trials = self._chosen(p, 1), self._chosen(trials).astype(np.int64)
        return self._placed(self._called("Multinomial", self.rng.multinomial, trials, (p / p.sum(0)).T).T)

    def dirichlet(self, alpha: Array) -> Array:
        alpha = self._chosen(alpha, 1)
        # In logarithms, since a gamma of small shape underflows.
        logs = (
            np.log(self._called("Dirichlet", self.rng.gamma, alpha + 1)) + np.log(self.rng.random(alpha.shape)) / alpha
        )
        shares = np.maximum(np.exp(logs - logs.max(0)), np.finfo(float).tiny)
        return self._placed(shares / shares.sum(0))

    def _roots(self, cov: Array) -> Array:
        """Square roots [size, size, wanted elements, or 1 for all]."""
        cov = cov.reshape(*cov.shape[:2], 1) if cov[0, 0].size == 1 else self._chosen(cov, 2)
        return np.moveaxis(self._called("a covariance", _matrix_root, np.moveaxis(cov, -1, 0)), 0, -1)

    def multivariate_normal(self, mean: Array, cov: Array) -> Array:
        mean = self._chosen(mean, 1)
        noise = np.einsum("de...,e...->d...", self._roots(cov), self._standard("normal", len(mean)))
        return self._placed(mean + noise)

    def inverse_wishart(self, df: Any, scale: Array) -> Array:
        """By Bartlett's decomposition."""
        df, size = self._chosen(df), len(scale)
        lower = np.tril(self.rng.normal(size=(len(df), size, size)), -1)
        squares = self._called("InverseWishart", self.rng.chisquare, df[:, None] - np.arange(size))
        lower += np.sqrt(squares)[..., None] * np.eye(size)
        half = np.linalg.solve(lower, np.broadcast_to(self._roots(scale).T, lower.shape))
        return self._placed(np.einsum("nkd,nke->den", half, half))
