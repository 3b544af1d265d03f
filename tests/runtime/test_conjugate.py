import itertools

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from emdsl.runtime.base.spec import IMPOSSIBLE
from emdsl.runtime.kernels.conjugate import (
    binomial_log_factorial,
    dirichlet_posterior,
    gamma_posterior,
    normal_posterior,
    scalar_normal_posterior,
    truncated_normal_posterior,
)
from emdsl.runtime.kernels.inference import Inference
from emdsl.runtime.kernels.laws import ScalarLaw

SOFT, HARD, INF = Inference(), Inference(hard=True), np.inf


@pytest.fixture(autouse=True)
def as_in_a_fit():
    with np.errstate(all="ignore"), mpmath.workdps(90):
        yield


def test_normal_posterior():
    precision = np.array([[2.0, 0.5], [0.5, 1.0]])
    inverse, covariance, log_volume = normal_posterior(SOFT, precision)
    assert_allclose(inverse @ precision, np.eye(2), atol=1e-15)
    assert_allclose(log_volume, -stats.multivariate_normal(cov=covariance).logpdf([0, 0]))
    hard = normal_posterior(HARD, precision)
    assert (hard[0] == inverse).all() and not hard[1].any() and hard[2] == 0
    assert_allclose(scalar_normal_posterior(SOFT, 4.0), [0.25, 0.25, -stats.norm.logpdf(0, scale=0.5)])
    assert scalar_normal_posterior(HARD, 4.0) == (0.25, 0, 0)


def exact_truncated_normal(a, b):
    a, b = mpmath.mpf(max(a, -1e7)), mpmath.mpf(min(b, 1e7))
    mass = mpmath.ncdf(-a) - mpmath.ncdf(-b) if a > 0 else mpmath.ncdf(b) - mpmath.ncdf(a)
    mean = (mpmath.npdf(a) - mpmath.npdf(b)) / mass
    variance = 1 + (a * mpmath.npdf(a) - b * mpmath.npdf(b)) / mass - mean**2
    return [float(value) for value in (mean, variance, mpmath.log(mass / mpmath.npdf(mean)))]


def test_truncated_normal_in_far_tails_and_narrow_intervals():
    starts = [-60, -9.5, -3, -0.6, -0.1, 0, 0.4, 2, 4.9, 5.1, 12, 50, 2000]
    bounds = [(a, a + width) for a in starts for width in (1e-12, 1e-5, 0.02, 0.2, 0.7, 1, 3, 20, INF)]
    bounds += [(-b, -a) for a, b in bounds] + [(-INF, INF)]
    expected = np.array([exact_truncated_normal(*pair) for pair in bounds]).T
    low, high = np.array(bounds).T
    mean, variance, log_volume = truncated_normal_posterior(SOFT, 0.0, 0.25, 2 * low, 2 * high)
    assert_allclose(mean / 2, expected[0], rtol=1e-13, atol=1e-13)
    assert_allclose(variance / 4, expected[1], rtol=1e-9)
    assert_allclose(log_volume - np.log(2), expected[2], atol=1e-11)


@pytest.mark.parametrize("infer", [SOFT, HARD])
@pytest.mark.parametrize("posterior", [truncated_normal_posterior, gamma_posterior])
def test_mixed_bounds_broadcast_like_one_row_at_a_time(posterior, infer):
    low, high = np.array([1.0, 1, -INF, 3, 0.5, INF]), np.array([1.0, INF, 2, 2, 0.7, INF])
    first, second = np.array([[1.5], [4.0]]), np.linspace(1, 2, 6)
    for bounds in [(low, high), (np.array([low, low[::-1]]), high), (low[1:3, None], 1.0), (2.0, 2.0)]:
        results = posterior(infer, first, second, *bounds)
        operands = np.broadcast_arrays(first, second, *bounds)
        assert np.isfinite(results).all()
        for index in np.ndindex(2, 6):
            alone = posterior(infer, *(float(operand[index]) for operand in operands))
            assert_allclose([result[index] for result in results], alone, rtol=1e-12)
    assert ((posterior(infer, 2.0, 1.0, low, high)[-1] < IMPOSSIBLE) == [0, 0, 0, 1, 0, 1]).all()


def test_points_and_modes():
    assert truncated_normal_posterior(SOFT, 0.0, 1.0, 3.0, 3.0) == (3, 0, 0)
    assert truncated_normal_posterior(HARD, 0.0, 1.0, 3.0, 5.0) == (3, 0, 0)
    at_two = [2, np.log(2), 0, 4 * np.log(2) - 4]
    assert_allclose(gamma_posterior(SOFT, 5.0, 2.0, 2.0, 2.0), at_two)
    assert_allclose(gamma_posterior(HARD, 5.0, 2.0), at_two)
    assert gamma_posterior(HARD, 5.0, 2.0, 3.0)[0] == 3
    assert gamma_posterior(SOFT, 1.0, 2.0, 0.0, 0.0)[3] == 0
    assert gamma_posterior(HARD, 0.5, 2.0)[3] == INF


def exact_truncated_gamma(shape, rate, low, high):
    def mass(power):
        ends = [mpmath.mpf(end) * rate for end in (low, high)]
        if ends[1] < shape:
            return (mpmath.gammainc(power, 0, ends[1]) - mpmath.gammainc(power, 0, ends[0])) / rate**power
        return (mpmath.gammainc(power, ends[0]) - mpmath.gammainc(power, ends[1])) / rate**power

    shape, step = mpmath.mpf(shape) + mpmath.mpf("1e-25"), mpmath.mpf("1e-20")
    total = mass(shape)
    mean = mass(shape + 1) / total
    mean_log = (mass(shape + step) / total - 1) / step
    return [float(value) for value in (mean, mean_log, mass(shape + 2) / total - mean**2, mpmath.log(total))]


@pytest.mark.parametrize("shape", [0.05, 0.7, 1.0, 3.5, 200.0])
def test_gamma_on_intervals(shape):
    bounds = [(a, a + w) for a, w in itertools.product([0, 1e-4, 0.6, 45, 400], [1e-10, 0.01, 2, 70, INF])]
    expected = np.array([exact_truncated_gamma(shape, 4, *pair) for pair in bounds]).T
    low, high = np.array(bounds).T
    for logs in (True, False):
        mean, mean_log, variance, log_norm = gamma_posterior(SOFT, shape, 4.0, low, high, logs=logs)
        assert_allclose([mean, variance], expected[[0, 2]], rtol=1e-8)
        assert_allclose(log_norm, expected[3], atol=1e-9)
        assert_allclose(mean_log, expected[1] if logs else 0, atol=1e-8)
    assert_allclose(gamma_posterior(SOFT, shape, 4.0), expected[:, 4])
    assert_allclose(gamma_posterior(SOFT, shape, 4.0, 0.6, logs=False)[::2], expected[::2, 14])


def test_dirichlet():
    alpha = np.array([2.0, 3.0, 1.0])
    mean, mean_log, variance, log_norm = dirichlet_posterior(SOFT, alpha)
    peer = stats.dirichlet(alpha)
    assert_allclose([mean, variance], [peer.mean(), peer.var()])
    assert_allclose(log_norm, (alpha - 1) @ np.log(mean) - peer.logpdf(mean))
    assert_allclose(mean_log[0], stats.beta(2, 4).expect(np.log))
    mode, _, _, log_kernel = dirichlet_posterior(HARD, alpha)
    assert_allclose(mode, [1 / 3, 2 / 3, 0])
    assert_allclose(log_kernel, np.log(4 / 27))


def test_binomial_log_factorial():
    n, p = np.array([0, 1, 7, 90, 130, 400, 20_000]), np.array([0, 1e-4, 0.05, 0.5, 0.97, 1])[:, None]
    x = np.arange(20_001)[:, None, None]
    expected = (stats.binom.pmf(x, n, p) * special.gammaln(x + 1)).sum(0)
    assert_allclose(binomial_log_factorial(n, p), expected, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("shape", [0.0, -0.7, -2.5, -40.0])
@pytest.mark.parametrize(("rate", "high"), [(0.0, 90.0), (1e-6, INF), (0.3, INF), (0.3, 0.6), (50.0, 4.0)])
def test_a_power_law_above_a_bound(shape, rate, high):
    def integral(function):
        def at(t):
            return function(0.5 * np.exp(t)) * np.exp(shape * t - 0.5 * rate * np.expm1(t))

        return integrate.quad(at, 0, min(np.log(2 * high), 20), epsabs=0, epsrel=1e-12, limit=200)[0]

    total = integral(np.ones_like)
    mean = integral(lambda x: x) / total
    log_norm = np.log(total) + shape * np.log(0.5) - 0.5 * rate
    expected = mean, integral(np.log) / total, integral(lambda x: (x - mean) ** 2) / total, log_norm
    assert_allclose(gamma_posterior(SOFT, shape, rate, 0.5, high), expected, rtol=1e-8)


def test_a_pareto_on_which_nothing_depends():
    assert_allclose(gamma_posterior(SOFT, -3.0, 0.0, 2.0), [3, np.log(2) + 1 / 3, 3, -np.log(24)])
    assert gamma_posterior(SOFT, -1.5, 0.0, 2.0)[2] == INF


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((2.0, INF, -3.0, 0.0), stats.pareto(3, scale=2)),
        ((2.0, 10.0, -0.5, 0.0), stats.truncpareto(0.5, 5, scale=2)),
        ((0.0, 0.5, 3.0, 0.0), stats.powerlaw(3, scale=0.5)),
    ],
)
def test_the_quantiles_of_a_power_law(arguments, expected):
    law, p = ScalarLaw("Gamma", *arguments), np.array([1e-6, 0.1, 0.5, 0.9, 1 - 1e-6])
    assert_allclose(law.quantile(p), expected.ppf(p), rtol=1e-7)
    assert_allclose(law.tail(np.r_[-1, expected.ppf(p), INF]), np.r_[0, p, 1], rtol=1e-7)
