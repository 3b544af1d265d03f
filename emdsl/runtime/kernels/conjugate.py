"""Moments and normalisers of the conditional distributions that conjugacy finds, whole or restricted to an interval."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import LOG_ZERO, Array
from emdsl.runtime.kernels.functions import LOG_ROOT_TWO_PI, inverse_and_logdet, lgamma, log, normal_cdf, polygamma
from emdsl.runtime.kernels.inference import Inference

_Moments = tuple[Any, ...]
_LOST_LOG = 42.0  # mass this many nats below the bulk is lost in rounding
_LONGEST_LOG_RANGE = 300.0  # the square of its exponential is still a number


def normal_posterior(infer: Inference, precision: Array, soft: bool = False) -> _Moments:
    """The inverse of precision[a, b, ...], the covariance, and logdet(2 pi covariance) / 2."""
    covariance, logdet = inverse_and_logdet(precision)
    if infer.hard and not soft:
        return covariance, np.zeros(covariance.shape), np.zeros(logdet.shape)
    return covariance, covariance, len(precision) * LOG_ROOT_TWO_PI - 0.5 * logdet


def scalar_normal_posterior(infer: Inference, precision: Any, soft: bool = False) -> _Moments:
    """1 / precision, the variance, and log(2 pi variance) / 2."""
    variance = np.divide(1.0, precision)
    if infer.hard and not soft:
        return variance, np.zeros(variance.shape), np.zeros(variance.shape)
    return variance, variance, LOG_ROOT_TWO_PI + 0.5 * np.log(variance)


@functools.cache
def _legendre_rule(count: int) -> tuple[Array, Array]:
    """Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def _weighted_moments(mass: Array, x: Array) -> _Moments:
    """The mean, the variance and the total mass, over the first axis."""
    total = mass.sum(0)
    mean = np.einsum("q...,q...->...", mass, x) / total
    x = x - mean
    return mean, np.einsum("q...,q...,q...->...", mass, x, x) / total, total


def _restricted_moments(
    on_interval: Callable[..., _Moments], at_point: Callable[..., _Moments], low: Any, high: Any, *parameters: Any
) -> _Moments:
    """Call `on_interval(low, high, *parameters)` only for the rows that need it, and `at_point(x, *parameters)`.

    The last of their results is the log normaliser, which is LOG_ZERO where the interval is empty.
    """
    operands = [np.asarray(operand, dtype=float) for operand in (low, high, *parameters)]
    shape = np.broadcast(*operands).shape
    operands = [operand if operand.ndim else operand[None] for operand in operands]
    low, high = operands[:2]
    wide = low < high
    if wide.all():
        return tuple(_filled_to(part, shape, copy=False) for part in on_interval(*operands))
    empty = None
    if not ((low <= high).all() and low.max() < np.inf and high.min() > -np.inf):
        empty = ~wide & ((low != high) | np.isinf(low))
        low = np.where(np.isfinite(low), low, 1.0)
    results = [_filled_to(part, shape or (1,), copy=True) for part in at_point(low, *operands[2:])]
    if empty is not None:
        np.copyto(results[-1], LOG_ZERO, where=empty)
    mixed = wide.size > wide.shape[-1]  # a row may be an interval in one branch and a point in another
    rows = np.flatnonzero(np.broadcast_to(wide.reshape(-1, wide.shape[-1]).any(0), shape[-1:]) if mixed else wide)
    if len(rows):
        chosen = [operand.take(rows, -1) if operand.shape[-1] > 1 else operand for operand in operands]
        for result, part in zip(results, on_interval(*chosen)):
            result[..., rows] = np.where(chosen[0] < chosen[1], part, result[..., rows]) if mixed else part
    return tuple(result.reshape(shape) for result in results)


def _filled_to(values: Any, shape: tuple[int, ...], copy: bool) -> Array:
    if not copy and np.shape(values) == shape:
        return values
    result = np.empty(shape or 1)
    result[...] = values
    return result.reshape(shape)


# The three functions below describe a standard normal above `start`, from its highest point there, max(start, 0).
# They give the mean's distance from that point, the variance, and the log of the mass over the density at that point.


def _normal_half_line(start: Array) -> _Moments:
    near = np.minimum(np.maximum(start, -9.0), 5.0)
    anchor = np.maximum(near, 0.0)
    log_tail = np.log(normal_cdf(-near)) + LOG_ROOT_TWO_PI
    mean = np.exp(-0.5 * near * near - log_tail)
    offset, variance, log_mass = mean - anchor, 1.0 - mean * (mean - near), log_tail + 0.5 * anchor * anchor
    far = start > 5.0
    if far.any():
        # Laplace's continued fraction for Mills' ratio gives the moments without cancellation.
        start = start[far]
        rest = 0.0 * start
        for k in range(28, 1, -1):
            rest = k / (start + rest)
        excess = 1.0 / (start + rest)
        offset[far], variance[far], log_mass[far] = excess, excess * (rest - excess), -np.log(start + excess)
    return offset, variance, log_mass


def _normal_wide_interval(start: Array, width: Array) -> _Moments:
    """One half-line less another."""
    end, anchor = start + width, np.maximum(start, 0.0)
    gap = np.minimum(width, end)
    offset, variance, log_mass = _normal_half_line(start)
    beyond_offset, beyond_variance, beyond_log_mass = _normal_half_line(end)
    cut = np.exp(beyond_log_mass - log_mass - 0.5 * gap * (end + anchor))
    odds, distance = cut / (1 - cut), gap + beyond_offset - offset
    variance += odds * (variance - beyond_variance - distance * distance / (1 - cut))
    return offset - odds * distance, variance, log_mass + np.log1p(-cut)


def _normal_narrow_interval(start: Array, width: Array) -> _Moments:
    nodes, weights = _legendre_rule(8)
    x = np.minimum(start, 0.0) + width * nodes[:, None]
    offset, variance, total = _weighted_moments(weights[:, None] * np.exp(x * (-0.5 * x - np.maximum(start, 0.0))), x)
    return offset, variance, np.log(total * width)


def _normal_interval_moments(low: Array, high: Array, mean: Array, precision: Array) -> _Moments:
    root = np.sqrt(precision)
    below, above = low - mean, mean - high
    start = np.maximum(below, above) * root  # mirrored where need be, so that the end nearer to the mean comes first
    anchor = np.maximum(start, 0.0)
    width = high - low
    if width.min(initial=np.inf) == np.inf:
        offset, variance, log_mass = _normal_half_line(start)
    else:
        width = np.broadcast_to(width * root, start.shape)
        end = start + width
        narrow = width * end < 0.6
        two_sided = np.minimum(width, end) * (end + anchor) < 2 * _LOST_LOG
        offset, variance, log_mass = (np.empty(start.shape) for _ in range(3))
        for rows, moments in (
            (narrow, _normal_narrow_interval),
            (two_sided & ~narrow, _normal_wide_interval),
            (~two_sided, lambda start, _: _normal_half_line(start)),
        ):
            if rows.any():
                offset[rows], variance[rows], log_mass[rows] = moments(start[rows], width[rows])
    direction = np.copysign(1.0 / root, np.fmax(below - above, -1.0))
    centre = np.minimum(np.maximum(mean, low), high) + direction * offset
    return centre, variance / precision, log_mass + offset * (0.5 * offset + anchor) - np.log(root)


def _normal_interval_mode(low: Array, high: Array, mean: Array, precision: Array) -> _Moments:
    return np.minimum(np.maximum(mean, low), high), 0.0, 0.0


def truncated_normal_posterior(infer: Inference, mean: Any, precision: Any, low: Any, high: Any) -> _Moments:
    """The mean m, the variance and the log volume of exp(f) on [low, high], where f(x) = -precision (x - mean)^2 / 2.

    The log of the integral is f(m) plus the log volume. Equal bounds are a point, which has a log volume of 0.
    """
    on_interval = _normal_interval_mode if infer.hard else _normal_interval_moments
    return _restricted_moments(on_interval, lambda x, *_: (x, 0.0, 0.0), low, high, mean, precision)


def _gamma_point(x: Array, shape: Array, rate: Array) -> _Moments:
    log_x = log(x)
    log_kernel = (shape - 1) * log_x - rate * x
    if shape.min(initial=1.0) < 1:
        log_kernel = np.where((x == 0) & (shape < 1), np.inf, log_kernel)
    return x, log_x, 0.0, log_kernel


def _gamma_interval_mode(low: Array, high: Array, shape: Array, rate: Array) -> _Moments:
    return _gamma_point(np.minimum(np.fmax((shape - 1) / rate, low), high), shape, rate)


def _exponential_interval_moments(low: Array, high: Array, shape: Array, rate: Array) -> _Moments:
    scale = 1.0 / rate
    if high.min(initial=np.inf) == np.inf:
        return low + scale, 0.0, scale * scale, np.log(scale) - rate * low
    t = np.minimum((high - low) * rate, 700.0)
    share, square = t / np.expm1(t), t * t
    # Where the interval is narrow these differences cancel, and their series take over.
    mean = np.where(t < 0.05, t * (1 / 2 - t * (1 / 12 - square * (1 / 720 - square / 30240))), 1 - share)
    variance = np.where(t < 0.05, square * (1 / 12 - square * (1 / 240 - square / 6048)), 1 - share * (share + t))
    return low + scale * mean, 0.0, scale * scale * variance, np.log(-np.expm1(-t) * scale) - rate * low


def _gamma_interval_moments(low: Array, high: Array, shape: Array, rate: Array) -> _Moments:
    found = _peaked_gamma_moments(low, high, shape, rate)
    if (falling := (shape <= 0) & (low > 0)).any():
        return tuple(np.where(falling, *pair) for pair in zip(_power_law_moments(low, high, shape, rate), found))
    return found


def _power_law_moments(low: Array, high: Array, shape: Array, rate: Array) -> _Moments:
    """For a shape of 0 or less, as a Pareto has: by Gauss-Legendre rules in log(x / low), either side of 1 / rate."""
    low, high, shape, pull = np.broadcast_arrays(low, high, shape, np.maximum(rate, 0.0) * low)
    end = np.minimum(np.log1p(np.minimum((high - low) / low, 1.2 * _LOST_LOG / pull)), _LONGEST_LOG_RANGE)
    end = np.minimum(end, _LOST_LOG / np.maximum(-2 - shape, 0.0))
    bend = np.clip(-np.log(pull), 0.0, end)
    nodes, weights = (part.reshape(-1, *(1,) * low.ndim) for part in _legendre_rule(48))
    near = np.expm1(nodes * np.log1p(bend))
    step = np.concatenate([near, bend + nodes * (end - bend)])
    widths = np.concatenate([weights * np.log1p(bend) * (1 + near), weights * (end - bend)])
    mass = widths * np.exp(shape * step - pull * np.expm1(step))
    mean, variance, total = _weighted_moments(mass, np.expm1(step))
    variance = np.where((pull == 0) & (high == np.inf) & (shape >= -2), np.inf, low * low * variance)
    mean_log = np.log(low) + np.einsum("q...,q...->...", mass, step) / total
    return low + low * mean, mean_log, variance, shape * np.log(low) - pull + np.log(total)


def _peaked_gamma_moments(low: Array, high: Array, shape: Array, rate: Array) -> _Moments:
    """By Gauss-Legendre rules in log x, on either side of a pivot near the highest point.

    No incomplete gamma function gives E log x, and their differences lose all digits in tails and narrow intervals.
    """
    pivot = np.minimum(np.maximum(np.maximum(shape, 1.0) / np.maximum(rate, 0.0), low), high)
    pull = rate * pivot
    # How far each side reaches before its mass is lost, from quadratic bounds on the log density.
    slope = pull - shape
    right = 2 * _LOST_LOG / (np.abs(slope) + np.sqrt(slope * slope + 2 * _LOST_LOG * np.abs(pull)))
    right = np.minimum(np.minimum(right, 4.0), np.log1p((high - pivot) / pivot))
    linear = np.minimum(pull, np.maximum(shape, 1.0)) - shape + _LOST_LOG / 2
    left = (linear + np.sqrt(linear * linear + 2 * _LOST_LOG * shape)) / shape
    left = np.fmin(np.where(shape > 0, left, np.inf), np.log1p((pivot - low) / low))
    nodes, weights = (part.reshape(-1, *(1,) * pivot.ndim) for part in _legendre_rule(32))
    steps, widths = [nodes * right], [weights * right]
    if left.any():
        span = np.log1p(left)  # a small shape has a long left tail, so these nodes spread out
        steps.append(-np.expm1(nodes * span))
        widths.append(weights * span * (1 - steps[1]))
    step = np.concatenate(steps)
    growth = np.expm1(step)
    mass = np.concatenate(widths) * np.exp(shape * step - pull * growth)
    mean, variance, total = _weighted_moments(mass, growth)
    log_pivot = np.log(pivot)
    mean_log = log_pivot + np.einsum("q...,q...->...", mass, step) / total
    return pivot + pivot * mean, mean_log, pivot * pivot * variance, shape * log_pivot - pull + np.log(total)


def gamma_posterior(
    infer: Inference, shape: Any, rate: Any, low: Any = None, high: Any = None, *, logs: bool = True
) -> _Moments:
    """E x, E log x, the variance and the log normaliser of x^(shape - 1) exp(-rate x) on [low, high].

    Equal bounds are a point, which gives the log kernel there. Without `logs`, E log x is given as 0.0.
    """
    shape, rate = np.asarray(shape, dtype=float), np.asarray(rate, dtype=float)
    if low is None and high is None and not infer.hard:
        mean, log_rate = shape / rate, np.log(rate)
        return mean, polygamma(0, shape) - log_rate if logs else 0.0, mean / rate, lgamma(shape) - shape * log_rate
    on_interval = _gamma_interval_moments
    if infer.hard:
        on_interval = _gamma_interval_mode
    elif not logs and (shape == 1).all() and (rate > 0).all():
        on_interval = _exponential_interval_moments
    low, high = 0.0 if low is None else np.maximum(low, 0.0), np.inf if high is None else high
    mean, mean_log, variance, log_norm = _restricted_moments(on_interval, _gamma_point, low, high, shape, rate)
    return mean, mean_log if logs else 0.0, variance, log_norm


def dirichlet_posterior(infer: Inference, alpha: Array) -> _Moments:
    """E x, E log x, the variances and the log normaliser of the product of x[a]^(alpha[a] - 1) on the simplex."""
    if infer.hard:
        excess = np.maximum(alpha - 1.0, 0.0)
        excess = np.where(excess.any(0), excess, alpha == alpha.max(0))
        mode = excess / excess.sum(0)
        _, log_mode, _, log_kernel = _gamma_point(mode, alpha, np.zeros(()))
        return mode, log_mode, np.zeros(mode.shape), log_kernel.sum(0)
    total = alpha.sum(0)
    mean = alpha / total
    mean_log = polygamma(0, alpha) - polygamma(0, total)
    return mean, mean_log, mean * (1 - mean) / (total + 1), lgamma(alpha).sum(0) - lgamma(total)


def binomial_log_factorial(n: Any, p: Any) -> Array:
    """E lgamma(X + 1), where X ~ Binomial(n, p)."""
    n, p = np.asarray(n, dtype=float), np.clip(p, 0.0, 1.0)
    reach = 8 * np.sqrt(n * p * (1 - p)) + 12
    first, last = np.maximum(np.floor(n * p - reach), 0), np.minimum(np.ceil(n * p + reach), n)
    # A wide binomial is smooth enough for every few counts to give the same mean as all of them.
    stride = np.ceil((last - first + 1) / 100)
    log_p, log_q, log_orders = log(p), log(1 - p), lgamma(n + 1)
    total, weighted = np.zeros(first.shape), np.zeros(first.shape)
    for node in range(math.floor(np.max((last - first) / stride, initial=0)) + 1):
        count = first + node * stride
        x = np.minimum(count, n)
        log_factorial = lgamma(x + 1)
        mass = np.exp(log_orders - log_factorial - lgamma(n - x + 1) + x * log_p + (n - x) * log_q) * (count <= n)
        total += mass
        weighted += mass * log_factorial
    return weighted / total
