"""Integrands that a rule around one peak gets wrong. Each integrates to 1."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from emdsl.runtime.base.spec import LOG_ZERO
from emdsl.runtime.kernels.inference import Inference
from emdsl.runtime.kernels.quadrature.scalar import quadrature_nodes
from emdsl.runtime.kernels.quadrature.vector import vector_quadrature_nodes

INF = np.inf
LOC, SCALE = np.random.default_rng(0).normal(size=(2, 12))
LOC, SCALE = 2 * LOC, np.exp(SCALE / 2)
normal = stats.norm.logpdf


@pytest.fixture(autouse=True)
def as_in_a_fit():
    with np.errstate(all="ignore"):
        yield


def mixture(*parts):
    return lambda x: np.logaddexp.reduce([part.logpdf(x) for part in parts]) - np.log(len(parts))


def count_mixture(*parts):
    return lambda x: np.logaddexp.reduce([part.logpmf(x) for part in parts]) - np.log(len(parts))


def cut(distribution):
    return lambda x: np.maximum(distribution.logpdf(x), LOG_ZERO)


def periodic(x):
    """The prior is wide enough that the mean of the periodic factor is that over one period."""
    return normal(x, LOC, 8) + stats.vonmises.logpdf(x, 200) + np.log(2 * np.pi)


CASES = {
    "narrow": (mixture(stats.norm(LOC, 1e-3), stats.norm(LOC + 3 * SCALE, 1e-3)), -INF, INF),
    "far apart": (mixture(stats.norm(LOC, SCALE), stats.norm(LOC + 80, SCALE)), -INF, INF),
    "beyond the scan": (mixture(stats.norm(LOC), stats.norm(LOC + 900)), -INF, INF),
    "unlike widths": (mixture(stats.norm(LOC), stats.norm(LOC + 12, 0.3)), -INF, INF),
    "five": (mixture(*[stats.norm(LOC + 4 * k * SCALE, 0.1) for k in range(-2, 3)]), -INF, INF),
    "heavy tails": (mixture(stats.t(3, LOC, 0.1), stats.t(3, LOC + 9, 0.1)), -INF, INF),
    "periodic": (periodic, -INF, INF),
    "positive": (mixture(stats.gamma(400, scale=SCALE / 400), stats.gamma(400, scale=SCALE)), 0, INF),
    "bounded": (mixture(stats.beta(20, 900 * SCALE), stats.beta(900, 20 * SCALE)), 0, 1),
    "a step": (cut(stats.truncnorm(LOC / 2, INF)), -INF, INF),
    "two steps": (cut(stats.uniform(LOC, SCALE + 1)), -INF, INF),
    "a ramp": (cut(stats.gamma(2, LOC)), -INF, INF),
    "a step in a positive": (cut(stats.expon(SCALE)), 0, INF),
    "a hole": (
        lambda x: np.where(abs(x - LOC) > 0.5, normal(x, LOC) - np.log(2 * special.ndtr(-0.5)), LOG_ZERO),
        -INF,
        INF,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_numbers(case):
    log_density, low, high = CASES[case]
    for level, tolerance in ((0, 3e-4), (3, 1e-8)):
        x, log_weight = quadrature_nodes(Inference(level=level), log_density, LOC.shape, low, high)
        assert_allclose(special.logsumexp(log_density(x) + log_weight, 0), 0, atol=tolerance)


@pytest.mark.parametrize(
    "log_density",
    [
        count_mixture(stats.poisson(3 * SCALE), stats.poisson(700 * SCALE)),
        count_mixture(stats.poisson(3000 * SCALE), stats.poisson(11_000 * SCALE)),
        lambda x: np.logaddexp(normal(x, 45, 2), normal(x, np.round(180 + 9 * LOC), 2)) - np.log(2),
    ],
)
def test_counts(log_density):
    x, log_weight = quadrature_nodes(Inference(), log_density, LOC.shape, 0, INF, True)
    assert_allclose(special.logsumexp(log_density(x) + log_weight, 0), 0, atol=1e-7)


def test_units_that_could_share_nodes():
    log_density = mixture(stats.norm(np.linspace(-1, 1, 300)), stats.norm(np.full(300, 40)))
    x, log_weight = quadrature_nodes(Inference(), log_density, (300,), -INF, INF, separable=True)
    assert_allclose(special.logsumexp(log_density(x) + log_weight, 0), 0, atol=1e-6)


def test_hard_takes_the_highest_peak():
    log_density = mixture(stats.norm(LOC, 0.5), stats.norm(LOC + 9, 0.3))
    assert_allclose(quadrature_nodes(Inference(hard=True), log_density, LOC.shape, -INF, INF)[0][0], LOC + 9, atol=1e-6)


@pytest.mark.parametrize(
    "centres",
    [
        [(2, 3), (-2, 3), (2, -3), (-2, -3)],
        [(0, 0), (4, 4)],
        [(1, 0), (6, 2), (-4, 5)],
        [(1, 2, 3), (-1, -2, -3), (1, 2, -3)],
    ],
)
def test_vectors(centres):
    def log_density(x):
        logs = [sum(normal(each, at + LOC[:3] / 9, 0.2) for each, at in zip(x, centre)) for centre in centres]
        return np.logaddexp.reduce(logs) - np.log(len(centres))

    x, log_weight = vector_quadrature_nodes(Inference(), log_density, len(centres[0]), (3,))
    assert_allclose(special.logsumexp(log_density(x) + log_weight, 0), 0, atol=1e-4)


def test_a_ring():
    def ring(x):
        return normal(x[0] ** 2 + x[1] ** 2, 4, 0.5) - np.log(np.pi)

    x, log_weight = vector_quadrature_nodes(Inference(level=3), ring, 2, ())
    assert_allclose(special.logsumexp(ring(x) + log_weight), 0, atol=1e-6)
