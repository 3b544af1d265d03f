"""A chain whose terms are linear in its features, smoothed lane by lane, beside the recursion on logs step by step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from emdsl.runtime.kernels.chains.finite_chain import chain_with_move_totals
from emdsl.runtime.kernels.chains.lane_products import LaneScales, LaneValues
from emdsl.runtime.kernels.chains.sequences import Sequences, interleaving
from emdsl.runtime.kernels.features import feature_matrix, features
from emdsl.runtime.kernels.features.posteriors import sum_over_rows
from emdsl.runtime.kernels.inference import Inference


def step_by_step(ell, log_move, first):
    forward, backward, counts = ell.copy(), np.zeros(ell.shape), 0.0
    for t in np.flatnonzero(~first):
        forward[:, t] += np.logaddexp.reduce(forward[:, t - 1, None] + log_move, 0)
    for t in np.flatnonzero(~first)[::-1]:
        ahead = log_move + ell[:, t] + backward[:, t]
        backward[:, t - 1] = np.logaddexp.reduce(ahead, 1)
        counts += softmax(forward[:, t - 1, None] + ahead)
    return softmax(forward + backward, 0), counts, logsumexp(forward[:, np.roll(first, -1)], 0).sum()


@pytest.mark.parametrize(("n", "every", "lane"), [(4003, 4003, 32), (4003, 700, 32), (3000, 30, 30), (1001, 77, 0)])
@pytest.mark.parametrize("trouble", ["", "outlier", "high", "barred"])
def test_lanes_give_the_posterior_of_the_plain_recursion(n, every, lane, trouble, monkeypatch):
    monkeypatch.setattr(features, "_FEWEST_STEPS_IN_LANES", 0)
    monkeypatch.setattr(feature_matrix, "_SMALLEST_SHRUNK", 0)
    rng, first = np.random.default_rng(0), np.arange(n) % every == 0
    first[-2] |= every == 700
    y, mu = rng.normal(size=n) + 3 * rng.integers(3, size=n), np.arange(3) * 3.0
    y[n // 2] += 40 * (trouble == "outlier")
    log_move = np.log(rng.dirichlet(np.full(3, 5), 3))
    log_move[0, 2] = -1e100 if trouble == "barred" else log_move[0, 2]
    values = {"one": 60 * (trouble == "high") - mu**2 / 2, "y": mu, "square": np.full(3, -0.5), "first": -mu}
    arrays = {"one": np.ones(n), "y": y, "square": y**2, "first": 1.0 * first}
    r, counts, loglik = step_by_step(sum(np.outer(values[k], arrays[k]) for k in values), log_move, first)

    order = interleaving(n, lane)
    table = features.Features(n, **{name: array[order] for name, array in arrays.items()} | {"one": 1})
    ell, sequences = table.by_step(**values), Sequences(first[order], lane)
    with np.errstate(all="ignore"):  # as in any pass
        found = chain_with_move_totals(Inference(), "z", sequences, ell, log_move[..., None], None, False)
    assert isinstance(found[0], LaneValues) == (trouble != "barred")
    assert trouble or not lane or isinstance(found[4], LaneScales)
    assert_allclose(np.asarray(found[0]), r[:, order], atol=1e-9)
    assert_allclose([sum_over_rows(found[4], None), np.asarray(found[4]).sum()], loglik, rtol=1e-12)
    assert_allclose(found[5], counts, atol=1e-7)
    for total, array in zip(table.totals(found[0], None, *arrays), arrays.values(), strict=True):
        assert_allclose(total, r @ array, rtol=1e-8, atol=1e-9)
