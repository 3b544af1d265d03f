import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO
from emdsl.runtime.kernels.inference import Inference
from emdsl.runtime.kernels.quadrature.scalar import quadrature_nodes
from emdsl.runtime.kernels.quadrature.vector import vector_quadrature_nodes

INF, HARD = np.inf, Inference(hard=True)
LOC, SCALE = np.random.default_rng(0).normal(size=(2, 60))
LOC, SCALE = 2 * LOC, np.exp(SCALE / 2)
normal = stats.norm.logpdf


@pytest.fixture(autouse=True)
def as_in_a_fit():
    with np.errstate(all="ignore"):
        yield


def log_integral(log_density, low=-INF, high=INF, level=0, shape=LOC.shape, discrete=False):
    x, log_weight = quadrature_nodes(Inference(level=level), log_density, shape, low, high, discrete)
    assert x.shape == log_weight.shape and x.shape[1:] == shape
    assert np.isfinite(log_density(x)).all() and np.isfinite(log_weight).all()
    assert ((x >= low) & (x <= high) | (log_weight < IMPOSSIBLE)).all()
    return special.logsumexp(log_density(x) + log_weight, 0)


@pytest.mark.parametrize(
    ("distribution", "coarse", "fine"),
    [
        (stats.norm(LOC, SCALE), 1e-9, 1e-12),
        (stats.norm(LOC * 1e-9, SCALE * 1e-9), 1e-9, 1e-12),
        (stats.norm(LOC * 1e9, SCALE * 1e9), 1e-9, 1e-12),
        (stats.norm(LOC * 1e7, SCALE * 1e9), 1e-9, 1e-12),
        (stats.norm(LOC + 1e9, SCALE), 1e-6, 1e-6),
        (stats.t(2, LOC, SCALE), 1e-6, 1e-11),
        (stats.t(2, LOC * 1e6, SCALE), 1e-6, 1e-9),
        (stats.cauchy(LOC, SCALE * 1e-5), 1e-3, 1e-9),
        (stats.gumbel_l(30 * LOC, SCALE), 1e-4, 1e-11),
        (stats.laplace(LOC, SCALE), 2e-2, 1e-3),
        (stats.gamma(3 * SCALE, scale=np.exp(10 * LOC)), 1e-4, 1e-11),
        (stats.gamma(0.05 * SCALE), 1e-3, 1e-10),
        (stats.beta(3 * SCALE, 2), 1e-7, 1e-11),
        (stats.beta(0.5, 0.1 * SCALE), 1e-3, 1e-6),
        (stats.truncnorm(25 * LOC, INF), 1e-4, 1e-11),
        (stats.truncnorm(-INF, LOC), 1e-4, 1e-11),
        (stats.truncnorm(LOC, LOC + SCALE), 1e-5, 1e-11),
        (stats.truncnorm(-1e6, 1e7, LOC), 1e-7, 1e-8),
    ],
)
def test_densities_integrate_to_one(distribution, coarse, fine):
    for level, tolerance in ((0, coarse), (3, fine)):
        assert_allclose(log_integral(distribution.logpdf, *distribution.support(), level), 0, atol=tolerance)


def test_a_narrow_interval():
    high = LOC + 1e-12
    assert_allclose(log_integral(normal, LOC, high), normal(LOC) + np.log(high - LOC), atol=1e-7)


def test_two_peaks_with_a_shallow_or_a_deep_valley():
    for other, spread in ((LOC + 4, SCALE), (-LOC, 0.05)):

        def mixture(x, other=other, spread=spread):
            return np.logaddexp(normal(x, LOC, spread), normal(x, other, spread))

        assert_allclose(log_integral(mixture, level=4), np.log(2), atol=1e-8)


def test_nodes_avoid_places_where_the_density_is_not_a_number():
    def shifted_gamma(x):
        return 7 * np.log(x - 3 * LOC) - (x - 3 * LOC)

    assert_allclose(log_integral(shifted_gamma, level=3), special.gammaln(8), atol=1e-9)


def test_points_empty_intervals_and_impossible_units_beside_others():
    low, high = np.array([1.0, 2, -INF, -INF, 0, 0.5]), np.array([1.0, 1, 0.3, INF, INF, 2])
    mean, offset = np.array([[0.0], [1.0], [0.0]]), np.array([[0], [0], [LOG_ZERO]])
    result = log_integral(lambda x: normal(x, mean) + offset, low, high, 2, (3, 6))
    expected = np.where(low == high, normal(low, mean), np.log(special.ndtr(high - mean) - special.ndtr(low - mean)))
    assert_allclose(result[:2, low <= high], expected[:2, low <= high], atol=1e-9)
    assert (result[2] < IMPOSSIBLE).all() and (result[:, 1] < IMPOSSIBLE).all()


def test_points_alone_need_one_node():
    x, log_weight = quadrature_nodes(Inference(), normal, LOC.shape, LOC, LOC)
    assert x.tolist() == [LOC.tolist()] and not log_weight.any()


def test_a_unit_does_not_depend_on_the_others():
    def log_density(x, loc):
        return 3 * x - np.exp(x - loc) - x * x / 8

    together = log_integral(lambda x: log_density(x, LOC))
    assert_allclose(log_integral(lambda x: log_density(x, LOC[7]), shape=()), together[7], atol=1e-13, rtol=0)
    assert_allclose(np.exp(together[7]), integrate.quad(lambda x: np.exp(log_density(x, LOC[7])), -30, 30)[0], 1e-6)


@pytest.mark.parametrize(
    ("distribution", "mode"),
    [
        (stats.t(3, LOC, SCALE), LOC),
        (stats.laplace(LOC, SCALE), LOC),
        (stats.gamma(1 + SCALE), SCALE),
        (stats.beta(1 + SCALE, 3), SCALE / (SCALE + 2)),
        (stats.truncnorm(LOC, INF), np.maximum(LOC, 0)),
        (stats.truncnorm(LOC, LOC + 1), np.clip(0, LOC, LOC + 1)),
        (stats.poisson(1000 * SCALE), np.floor(1000 * SCALE)),
    ],
)
def test_hard_gives_the_mode(distribution, mode):
    discrete = hasattr(distribution.dist, "logpmf")
    log_density = distribution.logpmf if discrete else distribution.logpdf
    x, log_weight = quadrature_nodes(HARD, log_density, LOC.shape, *distribution.support(), discrete)
    assert_allclose(x, mode[None], atol=1e-7)
    assert not log_weight.any()


@pytest.mark.parametrize(
    ("distribution", "low", "high", "level", "tolerance"),
    [
        (stats.poisson(5 * SCALE), 0, INF, 0, 1e-10),
        (stats.poisson(1e6 * SCALE), 0, INF, 0, 1e-7),
        (stats.poisson(SCALE), np.round(8 * SCALE), INF, 0, 1e-10),
        (stats.binom(40, SCALE / 9), np.round(3 * SCALE), 5 * np.ceil(SCALE), 0, 1e-10),
        (stats.geom(SCALE / 1000), 1, INF, 3, 1e-5),
    ],
)
def test_sums_over_counts(distribution, low, high, level, tolerance):
    result = log_integral(distribution.logpmf, low, high, level, discrete=True)
    assert_allclose(result, np.log(distribution.sf(low - 1) - distribution.sf(high)), atol=tolerance)


def skewed_chain(x):
    return stats.loggamma.logpdf(x[0], 4, LOC[:5]) + normal(x[1:], 2 * x[:-1], 0.1).sum(0)


@pytest.mark.parametrize("length", [1, 2, 3])
def test_vectors(length):
    for level, tolerance in ((0, 2e-3), (2, 1e-5), (4, 1e-6)):
        x, log_weight = vector_quadrature_nodes(Inference(level=level), skewed_chain, length, (5,))
        assert_allclose(special.logsumexp(skewed_chain(x) + log_weight, 0), 0, atol=tolerance)
    mode = vector_quadrature_nodes(HARD, skewed_chain, length, (5,))[0][:, 0]
    assert_allclose(mode, np.outer(2.0 ** np.arange(length), LOC[:5] + np.log(4)), atol=1e-5)


def test_a_vector_with_heavy_tails_and_unlike_units():
    def student(x):
        return -3 * np.log1p(((x[0] * 1e-9 - 3) ** 2 + (x[1] * 1e9) ** 2) / 4)

    x, log_weight = vector_quadrature_nodes(Inference(level=3), student, 2, ())
    assert_allclose(special.logsumexp(student(x) + log_weight), np.log(2 * np.pi), atol=1e-6)


def test_a_long_vector_is_refused():
    with pytest.raises(InputError, match="length 4"):
        vector_quadrature_nodes(Inference(), skewed_chain, 4, (5,))


def test_vectors_far_up_an_exponential_wall_beside_ordinary_ones():
    counts = np.array([2, 30, 5000, 1e7, 3])
    offset = np.array([0, -3, 0, 40, 60])

    def log_gammas(x):
        return stats.loggamma.logpdf(x[0] + offset, counts) + stats.loggamma.logpdf(x[1] - x[0], counts[::-1])

    x, log_weight = vector_quadrature_nodes(Inference(level=3), log_gammas, 2, (5,))
    assert_allclose(special.logsumexp(log_gammas(x) + log_weight, 0), 0, atol=1e-6)


MANY = np.linspace(-2, 2, 400)


def steep_item(x):
    """Integrates to 1, by symmetry. The poles of the logistic curve need closer nodes than its curvature shows."""
    return normal(x, MANY) + special.log_expit(4 * (x - MANY)) + np.log(2)


def mirrored_peaks(x):
    return np.logaddexp(normal(x, MANY, 0.3), normal(x, -MANY, 0.3)) - np.log(2)


@pytest.mark.parametrize(
    ("log_density", "low", "high", "shared"),
    [
        (stats.norm(MANY, 0.5 + MANY**2 / 8).logpdf, -INF, INF, True),
        (stats.norm(20 + 4 * MANY, 3).logpdf, -INF, INF, True),
        (stats.norm(MANY / 100, 0.01).logpdf, -INF, INF, True),
        (stats.gamma(8 + MANY).logpdf, 0, INF, True),
        (stats.beta(8 + MANY, 5).logpdf, 0, 1, True),
        (steep_item, -INF, INF, True),
        (mirrored_peaks, -INF, INF, True),
        (stats.norm(MANY, 1e-3).logpdf, -INF, INF, False),
        (stats.norm(MANY, np.where(MANY < 2, 1, 1e-3)).logpdf, -INF, INF, False),
        (stats.t(4, MANY).logpdf, -INF, INF, False),
    ],
)
def test_units_share_nodes_only_where_that_is_accurate(log_density, low, high, shared):
    for level, tolerance in ((0, 1e-7), (1, 1e-9)):
        x, log_weight = quadrature_nodes(Inference(level=level), log_density, MANY.shape, low, high, separable=True)
        assert x.shape[1:] == ((1,) if shared else MANY.shape)
        assert_allclose(special.logsumexp(log_density(x) + log_weight, 0), 0, atol=tolerance if shared else 1e-6)
