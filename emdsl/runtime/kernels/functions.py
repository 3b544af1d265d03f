"""The functions that generated code applies element by element, or matrix by matrix.

SciPy takes longer to import than a small fit takes to run, so each function imports it when it is called.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO, MAX_CONFIGURATIONS, Array

_Result = TypeVar("_Result")
_POWER_AT_ZERO = 1e120  # it outweighs LOG_ZERO, so that 1 / (1 + 0^h) has no slope in a negative h
_SHORT_ARRAY = 4096
_LARGEST_REMEMBERED = 4096  # elements
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def remembering(function: Callable[[Array], _Result]) -> Callable[[Array], _Result]:
    """For a function of one array, which a pass, its score and its neighbours in a curvature each call anew."""

    @lru_cache(maxsize=8)
    def of_bytes(values: bytes, shape: tuple[int, ...]) -> Any:
        return function(np.frombuffer(values).reshape(shape))

    @wraps(function)
    def remembered(a: Array) -> Any:
        if a.size > _LARGEST_REMEMBERED or a.dtype != float:
            return function(a)
        found = of_bytes(a.tobytes(), a.shape)
        return tuple([part.copy() for part in found]) if isinstance(found, tuple) else found.copy()

    return remembered


def _all_positive(x: Array) -> bool:
    """A reduction is slow to start, and quick on a long array."""
    return bool(x.min() > 0 if x.size > _SHORT_ARRAY else np.count_nonzero(x > 0) == x.size)


def log(x: Any) -> Array:
    """The logarithm, with LOG_ZERO where x <= 0."""
    x = np.asarray(x, dtype=float)
    if _all_positive(x):
        return np.log(x)
    return np.log(x, out=np.full(x.shape, LOG_ZERO), where=~(x <= 0))[()]


def reciprocal(x: Any) -> Array:
    """1 / x, kept finite at 0 so that a count of 0 over a probability of 0 is 0."""
    x = np.asarray(x, dtype=float)
    if _all_positive(x):
        return 1.0 / x
    return np.divide(1.0, x, out=np.full(x.shape, -LOG_ZERO), where=x != 0)[()]


def inverse_power(x: Any, exponent: float) -> Array:
    """1 / x^exponent for x >= 0. Where the power underflows, this must still outweigh the logarithm of x."""
    return np.where(np.equal(x, 0), -LOG_ZERO, 1.0 / np.maximum(np.power(x, exponent), 1e-290))[()]


def finite_power(base: Any, exponent: Any) -> Array:
    """Kept finite at a base of 0, where the power rule multiplies a negative power by a slope of 0."""
    result = np.asarray(np.float_power(base, exponent))
    if not result.max(initial=0.0) < np.inf:
        np.copyto(result, _POWER_AT_ZERO, where=np.isinf(result) & np.equal(base, 0))
    return result[()]


def sigmoid(x: Any) -> Array:
    result = np.negative(x, out=np.empty(np.shape(x)))
    np.exp(result, out=result)
    result += 1.0
    return np.reciprocal(result, out=result)[()]


def softplus(x: Any) -> Array:
    """log(1 + e^x)."""
    x = np.asarray(x, dtype=float)
    result = np.empty(x.shape)
    if x.size and x.max() < 700:
        np.exp(x, out=result)
        return np.log1p(result, out=result)[()]
    np.exp(-np.abs(x), out=result)
    np.log1p(result, out=result)
    result += np.maximum(x, 0.0)
    return result[()]


def log1mexp(x: Any) -> Array:
    """log(1 - e^-x), with LOG_ZERO at 0."""
    x = np.asarray(x, dtype=float)
    return np.where(x > math.log(2), np.log1p(-np.exp(-x)), log(-np.expm1(-x)))[()]


def lgamma(x: Any) -> Array:
    from scipy.special import gammaln

    return gammaln(x, dtype=float)


def log_rising(a: Any, d: Any) -> Array:
    """lgamma(a + d) - lgamma(a). For a large `a` that cancels, so Stirling's series are subtracted term by term."""
    a, d = np.asarray(a, dtype=float), np.asarray(d, dtype=float)
    if not (large := (a > 1e4) & (a + d > 1e4)).any():
        return lgamma(a + d) - lgamma(a)
    series = (a + d - 0.5) * np.log1p(d / a) + d * (np.log(a) - 1) - d / (12 * a * (a + d))
    return series if large.all() else np.where(large, series, lgamma(a + d) - lgamma(a))


def polygamma(n: int, x: Any) -> Array:
    """The derivative of lgamma of order n + 1."""
    from scipy import special

    return special.polygamma(int(n), x)[()] if n else special.digamma(x, dtype=float)


def normal_cdf(x: Any) -> Array:
    from scipy.special import ndtr

    return ndtr(x, dtype=float)


def log_normal_cdf(x: Any) -> Array:
    from scipy.special import log_ndtr

    return np.maximum(log_ndtr(x, dtype=float), LOG_ZERO)


def log_normal_interval(a: Any, b: Any) -> Array:
    """log(Phi(b) - Phi(a)), with LOG_ZERO where the interval is empty."""
    a, b = np.broadcast_arrays(np.asarray(a, dtype=float), np.asarray(b, dtype=float))
    # By symmetry, work in the left tail, where Phi is small and keeps its digits.
    low, high = np.minimum(a, -b), np.minimum(b, -a)
    upper = normal_cdf(high)
    mass = upper - normal_cdf(low)
    result = np.asarray(np.log(mass))
    # The plain difference loses digits where it is tiny or cancels, and its logarithm does where it is nearly 1.
    delicate = ~((mass > 1e-290) & (mass > 0.01 * upper) & (mass < 0.999))
    if delicate.any():
        result[delicate] = _log_delicate_interval(low[delicate], high[delicate])
    return result[()]


def _log_delicate_interval(low: Array, high: Array) -> Array:
    upper = log_normal_cdf(high)
    result = upper + log1mexp(upper - log_normal_cdf(low))
    half, middle = (high - low) / 2, (low + high) / 2
    narrow = half * (1 + np.abs(middle)) < 0.01
    if narrow.any():
        # The difference cancels, so expand the density about the middle instead.
        half, square = half[narrow], middle[narrow] ** 2
        correction = half**2 * (square - 1) / 6 + half**4 * (square * (square - 6) + 3) / 120
        result[narrow] = log(2 * half) - square / 2 - LOG_ROOT_TWO_PI + np.log1p(correction)
    return np.where(low >= high, LOG_ZERO, result)


def log_i0(x: Any) -> Array:
    """The logarithm of the modified Bessel function I0."""
    from scipy.special import i0e

    return np.log(i0e(x)) + np.abs(x)


def bessel_ratio(x: Any) -> Array:
    """I1(x) / I0(x), the derivative of `log_i0`."""
    from scipy.special import i0e, i1e

    return i1e(x) / i0e(x)


def label_position(numbers: Array, x: Any, dim_name: str) -> Array:
    """Where each x stands among a dimension's numeric labels."""
    numbers, x = np.asarray(numbers), np.asarray(x)
    order = np.argsort(numbers)
    position = order.take(np.searchsorted(numbers, x, sorter=order), mode="clip")
    absent = numbers[position] != x
    if absent.any():
        raise InputError(f"{x[absent].flat[0]:.15g} is used as an index, but is not a label of {dim_name}")
    return position


def configurations(values: int, length: int) -> Array:
    """Every way to give one of `values` values to each of `length` variables: one column for each."""
    if values ** min(length, MAX_CONFIGURATIONS) > MAX_CONFIGURATIONS:
        raise InputError(
            f"{length} hidden variables that depend on each other, with {values} values each, "
            f"have more than the limit of {MAX_CONFIGURATIONS} combinations"
        )
    places = values ** np.arange(length - 1, -1, -1, dtype=np.intp)
    return np.arange(values**length, dtype=np.intp) // places[:, None] % values


def centre_of(x: Any) -> Array:
    """What to subtract along the last axis before squaring. It is exactly 0 where centring would save no digits."""
    x = np.atleast_1d(np.asarray(x, dtype=float))
    finite = abs(x) < -IMPOSSIBLE  # which the logarithm of 0 is not
    count = np.maximum(finite.sum(-1), 1)
    x = np.where(finite, x, 0.0)
    mean = x.sum(-1) / count
    variance = (np.where(finite, x - mean[..., None], 0.0) ** 2).sum(-1) / count
    binary = ((x == 0) | (x == 1)).all(-1)
    return np.where(binary | (mean**2 <= variance), 0.0, mean)


def stack(*options: Any) -> Array:
    """The options, broadcast against each other, along a new first axis."""
    shape = np.broadcast_shapes(*(np.shape(option) for option in options))
    result = np.empty((len(options), *shape), np.result_type(*options))
    for position, option in enumerate(options):
        result[position] = option
    return result


def _inverse_or_nan(matrices: Array) -> Array:
    try:
        return np.linalg.inv(matrices)
    except np.linalg.LinAlgError:
        singular = (np.linalg.slogdet(matrices)[0] == 0)[:, None, None]
        return np.where(singular, np.nan, np.linalg.inv(np.where(singular, np.eye(matrices.shape[1]), matrices)))


def inverse(a: Array) -> Array:
    """The inverse of each matrix a[:, :, ...]; NaN for one that is singular."""
    matrices = a.reshape(len(a), len(a), -1).transpose(2, 0, 1)
    return np.ascontiguousarray(_inverse_or_nan(matrices).transpose(1, 2, 0)).reshape(a.shape)


def _invert_by_bordering(a: Array) -> tuple[Array, Array]:
    """Grow all the inverses together, by a row and a column at a time. The batch is the last axis."""
    result, pivots = np.empty(a.shape), np.empty(a.shape[1:])
    pivots[0] = a[0, 0]
    factor = np.zeros(a.shape)  # the inverse of L in a = L diag(pivots) L'
    factor[0, 0] = 1.0
    for k in range(1, len(a)):
        known = factor[:k, :k]
        projection = np.einsum("ijn,jn->in", known, a[k, :k])
        scaled = projection / pivots[:k]
        pivots[k] = a[k, k] - np.einsum("in,in->n", projection, scaled)
        factor[k, :k] = -np.einsum("ijn,in->jn", known, scaled)
        factor[k, k] = 1.0
    if not pivots.min(initial=1.0) > 0:
        pivots[:, ~(pivots > 0).all(0)] = np.nan
    for k in range(len(a)):
        np.einsum("in,ijn->jn", factor[k:, k] / pivots[k:], factor[k:, : k + 1], out=result[k, : k + 1])
        result[:k, k] = result[k, :k]
    return result, np.log(pivots).sum(0)


def whitening(precision: Array) -> tuple[Array, Array]:
    """The inverse of the Cholesky factor of each precision[:, :, ...], and the log of its determinant."""
    size = len(precision)
    if size == 1:
        inverse = 1.0 / np.sqrt(precision)
        return inverse, np.log(inverse[0, 0])
    # Row operations that turn the precision into its transposed factor turn the identity into the factor's inverse.
    rows = np.zeros((size, 2 * size, *precision.shape[2:]))
    rows[:, :size] = precision
    log_determinant = np.zeros(precision.shape[2:])
    for index, row in enumerate(rows):
        row[size + index] = 1.0
        if index:
            above = rows[:index, index : size + index]
            row[index : size + index] -= np.einsum("j...,jk...->k...", above[:, 0], above)
        scale = 1.0 / np.sqrt(row[index])
        row[index : size + index + 1] *= scale
        log_determinant += np.log(scale)
    return rows[:, size:], log_determinant


def _invert_by_cholesky(a: Array) -> tuple[Array, Array]:
    factor = np.linalg.cholesky(a.transpose(2, 0, 1))
    diagonal = factor.diagonal(axis1=1, axis2=2)
    # An upper triangle needs no pivoting, so the variables' units have no effect on accuracy.
    root = np.linalg.inv(factor.transpose(0, 2, 1))
    result = root @ root.transpose(0, 2, 1)
    return np.ascontiguousarray(result.transpose(1, 2, 0)), 2 * np.log(diagonal).sum(1)


@remembering
def inverse_and_logdet(a: Array) -> tuple[Array, Array]:
    """Of each symmetric matrix a[:, :, ...]; both are NaN for one that is not positive definite."""
    size = len(a)
    flat = a.reshape(size, size, -1)
    many_small = size == 1 or (size <= 16 and flat.shape[2] >= 16 * size)
    try:
        result, logdet = _invert_by_bordering(flat) if many_small else _invert_by_cholesky(flat)
    except np.linalg.LinAlgError:
        result, logdet = _invert_by_bordering(flat)
    return result.reshape(a.shape), logdet.reshape(a.shape[2:])
