"""The named distributions of scalars, perhaps truncated: their moments, distribution functions and quantiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.conjugate import gamma_posterior, truncated_normal_posterior
from emdsl.runtime.kernels.inference import Inference

# Besides the families below, a summand of a distribution is one of these. The last follows either of the others.
EXACTLY, LABELS, GIVEN_STEP = "Exactly", "labels", ", given"
ON_A_CIRCLE = ", angle"  # after a family: its values are angles, and its second argument is their centre
MEAN_ALONE = "mean"  # in place of a distribution that draws must give: its exact mean
BLURRED = "blurred"  # a linear function of the nodes of a vector, which are too few to give its distribution function
NODE_SHRINKAGE = 0.9  # such nodes move towards their mean, and are normal about that (Liu and West, 2001)
_GRID = np.linspace(-8, 8, 97)  # normal scores. The trapezoid rule on them suits any smooth function of a quantile
_MOST_SUMMED_COUNTS = 512
_MOST_NEWTON_STEPS = 60


class LawPart(NamedTuple):
    """One summand of a distribution. Arrays have some axes of `atoms`, which are summed over, and then the cells'."""

    family: str
    arguments: tuple[Any, ...]
    weight: Any = 1.0
    low: Any = -np.inf
    high: Any = np.inf
    atoms: int = 0
    nodes: int = 0  # the last of those axes, whose atoms stand for a continuum
    covariance: Any = None  # of a normal vector's cells, with the other element first


class NamedFamily(NamedTuple):
    scipy_name: str
    keywords: Callable[..., dict[str, Any]]
    discrete: bool = False


FAMILY_LAWS = {
    **dict.fromkeys(["Normal", "MvNormal"], NamedFamily("norm", lambda mean, sd: dict(loc=mean, scale=sd))),
    **dict.fromkeys(["Beta", "Dirichlet"], NamedFamily("beta", lambda a, b: dict(a=a, b=b))),
    **dict.fromkeys(["Binomial", "Multinomial"], NamedFamily("binom", lambda n, p: dict(n=n, p=p), True)),
    "Bernoulli": NamedFamily("binom", lambda p: dict(n=1, p=p), True),
    "Poisson": NamedFamily("poisson", lambda rate: dict(mu=rate), True),
    "Geometric": NamedFamily("geom", lambda p: dict(p=p, loc=-1), True),
    "NegativeBinomial": NamedFamily("nbinom", lambda size, mean: dict(n=size, p=size / (size + mean)), True),
    "LogNormal": NamedFamily("lognorm", lambda mean, sd: dict(s=np.maximum(sd, 1e-300), scale=np.exp(mean))),
    "Exponential": NamedFamily("expon", lambda rate: dict(scale=1 / rate)),
    "Gamma": NamedFamily("gamma", lambda shape, rate: dict(a=shape, scale=1 / rate)),
    "InverseGamma": NamedFamily("invgamma", lambda shape, scale: dict(a=shape, scale=scale)),
    "Weibull": NamedFamily("weibull_min", lambda shape, scale: dict(c=shape, scale=scale)),
    "Uniform": NamedFamily("uniform", lambda low, high: dict(loc=low, scale=high - low)),
    "StudentT": NamedFamily("t", lambda df, loc, scale: dict(df=df, loc=loc, scale=scale)),
    "Laplace": NamedFamily("laplace", lambda loc, scale: dict(loc=loc, scale=scale)),
}


class _WholeLaw:
    """`tail(x, upper)` is P(X > x) or P(X <= x), and `at_log_tail` inverts its logarithm."""

    def __init__(self, family: NamedFamily, arguments: tuple[Array, ...]) -> None:
        from scipy import stats

        self.law, self.keywords = getattr(stats, family.scipy_name), family.keywords(*arguments)

    def moments(self) -> tuple[Array, Array]:
        return self.law.stats(**self.keywords, moments="mv")

    def tail(self, x: Any, upper: bool) -> Array:
        return (self.law.sf if upper else self.law.cdf)(x, **self.keywords)

    def log_tail(self, x: Any, upper: bool) -> Array:
        return (self.law.logsf if upper else self.law.logcdf)(x, **self.keywords)

    def at_log_tail(self, log_p: Array, upper: bool) -> Array:
        """Rows often differ only in location and scale, and then share the inversion."""
        shapes = {name: value for name, value in self.keywords.items() if name not in ("loc", "scale")}
        standard = (self.law.isf if upper else self.law.ppf)(np.exp(log_p), **shapes)
        return self.keywords.get("loc", 0) + self.keywords.get("scale", 1) * standard


class _WholeNormal(_WholeLaw):
    """It reaches any distance into a tail, allows a variance of 0, and spares the import of `scipy.stats`."""

    def __init__(self, family: NamedFamily, arguments: tuple[Array, ...]) -> None:
        self.mean, self.sd = arguments

    def moments(self) -> tuple[Array, Array]:
        return self.mean, self.sd**2

    def _score(self, x: Any, upper: bool) -> Array:
        score = (x - self.mean) / self.sd
        score = score if self.sd.all() else np.where(x == self.mean, np.inf, score)
        return -score if upper else score

    def tail(self, x: Any, upper: bool) -> Array:
        from scipy.special import ndtr

        return ndtr(self._score(x, upper))

    def log_tail(self, x: Any, upper: bool) -> Array:
        from scipy.special import log_ndtr

        return log_ndtr(self._score(x, upper))

    def at_log_tail(self, log_p: Array, upper: bool) -> Array:
        from scipy.special import ndtri_exp

        return self.mean + (-self.sd if upper else self.sd) * ndtri_exp(log_p)


class _BoundedGamma(_WholeLaw):
    """A gamma's formula whose shape or rate is not positive, as a Pareto's, is a density only within its bounds."""

    def __init__(self, low: Any, high: Any, shape: Array, rate: Array) -> None:
        self.low, self.high, self.shape, self.rate = np.maximum(low, 0.0), high, shape, rate
        self.mean, self.mean_log, self.variance, self.log_norm = gamma_posterior(Inference(), shape, rate, low, high)

    def moments(self) -> tuple[Array, Array]:
        return self.mean, self.variance

    def tail(self, x: Any, upper: bool) -> Array:
        return np.exp(self.log_tail(x, upper))

    def log_tail(self, x: Any, upper: bool) -> Array:
        ends = (np.maximum(x, self.low), self.high) if upper else (self.low, np.minimum(x, self.high))
        share = gamma_posterior(Inference(), self.shape, self.rate, *ends)[3] - self.log_norm
        return np.where(ends[0] < ends[1], share, np.where((x >= self.high) != upper, 0.0, -np.inf))

    def at_log_tail(self, log_p: Array, upper: bool) -> Array:
        """By Newton's method in log x, in which the logarithm of a tail is concave."""
        t, ends = self.mean_log, (np.log(self.low), np.log(self.high))
        for _ in range(_MOST_NEWTON_STEPS):
            here = self.log_tail(np.exp(t), upper)
            slope = np.exp(self.shape * t - self.rate * np.exp(t) - self.log_norm - here)
            step = np.nan_to_num((here - log_p) / (slope if upper else -slope), posinf=0, neginf=0)
            t = t + (step := np.clip(step, 0.9 * (ends[0] - t), np.minimum(0.9 * (ends[1] - t), 2 + abs(t) / 2)))
            if not (abs(step) > 1e-12).any():
                break
        return np.exp(t)


def _either(condition: Array, function: Callable[[bool], Array]) -> Array:
    if condition.all() or not condition.any():
        return function(bool(condition.all()))
    return np.where(condition, function(True), function(False))


class ScalarLaw:
    """A family on the closed interval from `low` to `high`, which may be a point. All arrays broadcast."""

    def __init__(self, family: str, low: Any, high: Any, *arguments: Any) -> None:
        named, self.arguments = FAMILY_LAWS[family], tuple(np.asarray(each, float) for each in arguments)
        self.family, self.discrete, self.is_normal = family, named.discrete, named.scipy_name == "norm"
        self.whole = (_WholeNormal if self.is_normal else _WholeLaw)(named, self.arguments)
        if family == "Gamma" and any((each <= 0).any() for each in self.arguments):
            self.whole = _BoundedGamma(low, high, *self.arguments)
        self.low: Array
        self.high: Array
        self.low, self.high = (np.ceil(low), np.floor(high)) if self.discrete else (np.asarray(low), np.asarray(high))

    @cached_property
    def is_truncated(self) -> bool:
        if not (np.isfinite(self.low).any() or np.isfinite(self.high).any() or (self.low >= self.high).any()):
            return False
        ends = self.whole.log_tail(self.low - self.discrete, False), self.whole.log_tail(self.high, True)
        return any((end > -np.inf).any() for end in ends)

    @cached_property
    def _interval(self) -> tuple[Array, Array, Array]:
        """Whether it is measured by upper tails; and the logs of the tails from its nearer and its farther end."""
        start = self.low - self.discrete
        upper = np.asarray(self.whole.tail(start, False) > self.whole.tail(self.high, True))
        near = _either(upper, lambda up: self.whole.log_tail(start if up else self.high, up))
        return upper, near, _either(upper, lambda up: self.whole.log_tail(self.high if up else start, up))

    def tail(self, x: Any, upper: bool = False, closed: bool = True) -> Array:
        """P(X <= x), or P(X < x) unless `closed`; or with `upper`, 1 less that."""
        x = (np.floor(x) if closed else np.ceil(x) - 1) if self.discrete else x
        if not self.is_truncated:
            return self.whole.tail(x, upper)
        from_above, near, far = self._interval
        here = np.clip(_either(from_above, lambda up: self.whole.log_tail(x, up)), far, near)
        nearer, farther = -np.expm1(here - near), np.exp(here - near) - np.exp(far - near)
        share = np.where(from_above != upper, nearer, farther) / -np.expm1(far - near)
        point = (x >= self.low if closed or self.discrete else x > self.low) != upper
        return np.where((self.low < self.high) & (near > far), share, point)

    def quantile(self, p: Any, rest: Any = None) -> Array:
        """`rest` is 1 - p, where that is known to more digits."""
        p, rest = np.asarray(p), np.asarray(1 - p if rest is None else rest)
        if not self.is_truncated:
            return _either(p > 0.5, lambda up: self.whole.at_log_tail(np.log(rest if up else p), up))
        upper, near, far = self._interval
        inner, outer = np.where(upper, rest, p), np.where(upper, p, rest)
        log_tail = np.minimum(np.logaddexp(np.log(inner) + near, np.log(outer) + far), -1e-16)
        x = _either(upper, lambda up: self.whole.at_log_tail(log_tail, up))
        return np.where((self.low < self.high) & (near > far), np.clip(x, self.low, self.high), self._end)

    @property
    def _end(self) -> Array:
        return np.where(np.isfinite(self.low) & (self._interval[0] | (self.low >= self.high)), self.low, self.high)

    def nodes(self) -> tuple[Array, Array]:
        """Values and weights, on a first axis."""
        from scipy.special import ndtr

        axes = (1,) * np.broadcast(self.low, self.high, *self.arguments).ndim
        if self.discrete:
            first, last = self.quantile(1e-13), self.quantile(1 - 1e-13, 1e-13)
            count = int(min(np.nanmax(last - first, initial=0), _MOST_SUMMED_COUNTS)) + 1
            stride = np.ceil((last - first + 1) / count)
            ends = first - 1 + stride * np.arange(count + 1).reshape(-1, *axes)
            return ends[1:] - (stride - 1) / 2, np.diff(self.tail(ends), axis=0)
        scores = _GRID.reshape(-1, *axes)
        weights = np.exp(-0.5 * scores**2) * (_GRID[1] - _GRID[0]) / math.sqrt(2 * math.pi)
        if self.is_normal and not self.is_truncated:
            return self.arguments[0] + self.arguments[1] * scores, weights
        return self.quantile(ndtr(scores), ndtr(-scores)), weights

    def moments(self) -> tuple[Array, Array]:
        """The mean and the variance."""
        if not self.is_truncated:
            return self.whole.moments()
        if self.family in ("Gamma", "Exponential"):
            shape, rate = (1.0, *self.arguments)[-2:]
            mean, _, variance, _ = gamma_posterior(Inference(), shape, rate, self.low, self.high, logs=False)
            return mean, variance
        if self.is_normal and self.arguments[1].all():
            precision = self.arguments[1] ** -2
            mean, variance, _ = truncated_normal_posterior(
                Inference(), self.arguments[0], precision, self.low, self.high
            )
            return mean, variance
        whole, (x, weights) = self.whole.moments(), self.nodes()
        mean = (weights * x).sum(0)
        endless = np.isinf(self.high) | np.isinf(self.low) & (self.whole.tail(-1.0, False) > 0)
        found = mean, (weights * (x - mean) ** 2).sum(0)
        first, second = (np.where(endless & ~np.isfinite(a), a, b) for a, b in zip(whole, found))
        return first, second


def law_nodes(low: Any, high: Any, *arguments: Any, family: str) -> tuple[Array, Array]:
    return ScalarLaw(family, low, high, *arguments).nodes()


def law_shares(at: Any, low: Any, high: Any, *arguments: Any, family: str, closed: bool) -> tuple[Array, Array]:
    """The probabilities of the two sides of `at`, which belongs to the lower if that is `closed`."""
    law = ScalarLaw(family, low, high, *arguments)
    return law.tail(at, False, closed), law.tail(at, True, closed)
