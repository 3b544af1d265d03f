import itertools

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import LOG_ZERO
from emdsl.runtime.kernels import functions

POSITIVE = np.geomspace(1e-12, 1e12, 700)
REAL = np.linspace(-800, 800, 2001)


@pytest.fixture(autouse=True)
def as_in_a_fit():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize(
    ("function", "peer", "x"),
    [
        (functions.log, np.log, POSITIVE),
        (functions.reciprocal, np.reciprocal, REAL + 0.1),
        (functions.sigmoid, special.expit, REAL),
        (functions.softplus, lambda x: np.logaddexp(0, x), REAL),
        (functions.lgamma, special.gammaln, POSITIVE),
        (functions.lgamma, special.gammaln, np.arange(900.0) % 50 + 1),
        (functions.lgamma, special.gammaln, np.arange(-3, 300, 0.5)),
        (lambda x: functions.polygamma(0, x), special.digamma, POSITIVE),
        (lambda x: functions.polygamma(1, x), lambda x: special.polygamma(1, x), POSITIVE),
        (lambda x: functions.polygamma(2, x), lambda x: special.polygamma(2, x), POSITIVE),
        (functions.normal_cdf, lambda x: special.erfc(-x / np.sqrt(2)) / 2, REAL / 30),
        (functions.log_normal_cdf, lambda x: np.log(special.ndtr(x)), REAL / 30),
        (functions.log_i0, lambda x: np.log(np.i0(x)), REAL / 2),
        (functions.bessel_ratio, lambda x: special.iv(1, x) / special.iv(0, x), REAL / 2),
        (functions.log1mexp, lambda x: np.log(-np.expm1(-x)), POSITIVE),
    ],
)
def test_functions_agree_with_a_peer_at_every_size(function, peer, x):
    for values in (x.copy(), x[::9].copy(), x[::200, None].copy(), float(x[len(x) // 2])):
        expected = peer(values)
        result = function(values)
        assert np.shape(result) == np.shape(values)
        assert_allclose(result, expected, rtol=1e-12, atol=2e-14)
        assert_allclose(peer(values), expected, rtol=0)


def test_zero_has_a_finite_logarithm_and_reciprocal():
    assert_allclose(functions.log(np.array([0, -1, 1, np.nan])), [LOG_ZERO, LOG_ZERO, 0, np.nan])
    assert functions.log(0.0) == functions.log1mexp(0.0) == -functions.reciprocal(0.0) == LOG_ZERO


def test_log_normal_interval():
    bounds = [(a, a + w) for a in (-70, -2, -1e-3, 0, 1, 55) for w in (1e-12, 1e-4, 0.009, 0.03, 1, np.inf)]
    with mpmath.workdps(60):
        masses = [mpmath.ncdf(-a) - mpmath.ncdf(-b) if a > 0 else mpmath.ncdf(b) - mpmath.ncdf(a) for a, b in bounds]
        expected = [float(mpmath.log(mass)) for mass in masses]
    a, b = np.array(bounds).T
    assert_allclose(functions.log_normal_interval(a, b), expected, rtol=1e-12, atol=1e-13)
    assert_allclose(functions.log_normal_interval(-b, -a), expected, rtol=1e-12, atol=1e-13)
    assert functions.log_normal_interval(-np.inf, np.inf) == 0
    assert functions.log_normal_interval(1.0, 1.0) == functions.log_normal_interval(2.0, 1.0) == LOG_ZERO


def test_label_position():
    numbers = np.array([5.0, 1.0, 3.0])
    assert functions.label_position(numbers, np.array([[3, 5, 1]]), "Face").tolist() == [[2, 0, 1]]
    assert functions.label_position(numbers, 1.0, "Face") == 1
    with pytest.raises(InputError, match="7 .* Face"):
        functions.label_position(numbers, np.array([1, 7]), "Face")


def test_configurations():
    assert list(map(tuple, functions.configurations(3, 4).T)) == list(itertools.product(range(3), repeat=4))
    with pytest.raises(InputError, match="4096"):
        functions.configurations(2, 13)


def test_only_data_far_from_zero_are_centred():
    x = np.array([[10, 12, np.nan, np.inf], [-1, 2, 0, 1], [1, 1, 1, 0], [np.nan] * 4])
    assert functions.centre_of(x).tolist() == [11, 0, 0, 0]


def test_stack_broadcasts():
    assert functions.stack(1.5, np.arange(2)).tolist() == [[1.5, 1.5], [0, 1]]


@pytest.mark.parametrize(("size", "batch"), [(1, (3,)), (3, ()), (4, (2, 100)), (20, (3,))])
def test_inverses_do_not_depend_on_units(size, batch):
    rng = np.random.default_rng(0)
    root = rng.normal(size=(*batch, size, size + 3))
    matrices, units = root @ np.swapaxes(root, -1, -2), 10.0 ** rng.integers(-9, 10, size)
    scale = np.outer(units, units)
    result, logdet = functions.inverse_and_logdet(np.moveaxis(matrices * scale, (-2, -1), (0, 1)))
    assert_allclose(np.moveaxis(result, (0, 1), (-2, -1)) * scale, np.linalg.inv(matrices), atol=1e-11)
    assert_allclose(logdet, np.linalg.slogdet(matrices)[1] + 2 * np.log(units).sum())
    square = np.moveaxis(root[..., :size], (-2, -1), (0, 1))
    product = np.einsum("ij...,jk...->...ik", square, functions.inverse(square))
    assert_allclose(product, np.broadcast_to(np.eye(size), product.shape), atol=1e-9)


@pytest.mark.parametrize("count", [2, 200])
def test_one_bad_matrix_spoils_only_itself(count):
    a = np.eye(2)[:, :, None] * np.ones(count)
    a[:, :, 0] = 1.0
    result, logdet = functions.inverse_and_logdet(a)
    assert np.isnan(logdet[0]) and not logdet[1:].any()
    for inverses in (result, functions.inverse(a)):
        assert np.isnan(inverses[..., 0]).all()
        assert_allclose(inverses[..., 1:], a[..., 1:])
