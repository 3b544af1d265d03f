"""Matrix exponentials and their gradients, against SciPy's."""

import numpy as np
import pytest
from scipy import linalg

from emdsl.runtime.kernels import exponentials
from emdsl.runtime.kernels.exponentials import expm, expm_gradient, jump_probabilities

MATRICES = {
    "repeated roots": [[-1, 1, 0], [0, -1, 1], [0, 0, 0]],
    "complex roots": [[-2, 2, 0], [0, -2, 2], [2, 0, -2]],
    "a rotation": [[0, 1.5], [-1.5, -0.1]],
    "stiff": [[-300, 300, 0], [0.01, -0.03, 0.02], [0, 0, 0]],
    "nothing": [[0, 0], [0, 0]],
    "large": np.random.default_rng(0).normal(size=(10, 10)) / 4,
}


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize("sharing", ["one matrix", "two matrices", "two values", "copies", "none"])
def test_values_and_gradients(name, sharing, monkeypatch):
    monkeypatch.setattr(exponentials, "_FEWEST_SHARING", 4)
    rng, matrix = np.random.default_rng(1), np.array(MATRICES[name], dtype=float)
    times = np.r_[0, 1e-9, 25, rng.exponential(2, 9)]
    scales = {"one matrix": np.ones(1), "two matrices": np.array([[1], [0.5]]), "two values": np.tile([1, 0.5], 6)}
    scales = scales.get(sharing, np.tile(rng.uniform(0.5, 1, 6), 2))
    times = np.tile(times[:3], 4) if sharing == "copies" else times
    matrices = np.multiply.outer(matrix, scales)
    values = expm(matrices, times)
    weights = rng.normal(size=values.shape)
    slopes = np.empty(values.shape)
    for at in np.ndindex(values.shape[2:]):
        scaled = matrix * (scales * times)[at]
        assert values[:, :, *at] == pytest.approx(linalg.expm(scaled), rel=1e-9, abs=1e-11)
        slopes[:, :, *at] = times[at[-1]] * linalg.expm_frechet(scaled.T, weights[:, :, *at])[1]
    assert expm_gradient(matrices, times, weights) == pytest.approx(slopes, rel=1e-8, abs=1e-9)
    if scales.shape[-1] == 1:
        time = times.reshape(-1, *[1] * (scales.ndim - 1))
        total = expm_gradient(matrices[..., 0], time, np.moveaxis(weights, -1, 2), summed=1)
        assert total == pytest.approx(slopes.sum(-1), rel=1e-8, abs=1e-9)


@pytest.mark.parametrize("rows", [1, 200])
def test_tiny_probabilities_keep_their_digits(rows):
    rates = np.eye(14, k=1)[..., None]
    p = jump_probabilities(rates, np.full(rows, 1e-3))[..., 0]
    assert p[0, 12] == pytest.approx(np.exp(-1e-3) * 1e-36 / 479001600, rel=1e-12)
    assert not np.tril(p, -1).any()


def test_rates_far_beyond_the_times_give_the_stationary_distribution():
    p = jump_probabilities(np.array([[0, 3e30], [1e30, 0]]), 1.0)
    assert p == pytest.approx(np.array([[0.25, 0.75], [0.25, 0.75]]))
