import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO
from emdsl.runtime.kernels.inference import Inference, finite_posterior, product_posterior


@pytest.mark.parametrize("shape", [(3,), (1, 5), (4, 2, 50)])
@pytest.mark.parametrize(("offset", "spread"), [(0, 1), (-450, 5), (-1e4, 1), (800, 1), (0, 2000)])
def test_finite_posterior_is_a_softmax(shape, offset, spread):
    log_joint = offset + spread * np.random.default_rng(0).normal(size=shape)
    r, log_norm = finite_posterior(Inference(), "z", log_joint.copy())
    assert_allclose(r, special.softmax(log_joint, 0), rtol=1e-12, atol=1e-200)
    assert_allclose(log_norm, special.logsumexp(log_joint, 0), rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize("zero", [LOG_ZERO, -np.inf])
@pytest.mark.parametrize("infer", [Inference(), Inference(hard=True), Inference(invented=lambda *_: np.ones((2, 1)))])
def test_impossible_states(infer, zero):
    r, log_norm = finite_posterior(infer, "z", np.array([[zero, zero], [-2.0, zero]]))
    assert r[:, 0].tolist() == [0, 1] and log_norm[0] == -2
    assert r[:, 1].sum() == 1 and log_norm[1] < IMPOSSIBLE


def test_a_read_only_joint_is_left_alone():
    log_joint = np.broadcast_to(np.log([[1.0], [3.0]]), (2, 4))
    assert_allclose(finite_posterior(Inference(), "z", log_joint)[0], [[0.25] * 4, [0.75] * 4])


def test_hard_takes_the_first_of_the_best_states():
    r, best = finite_posterior(Inference(hard=True), "z", np.array([[1.0, 2, 0], [3, 2, -1]]))
    assert r.tolist() == [[0, 1, 1], [1, 0, 0]] and best.tolist() == [3, 2, 0]


def test_an_invented_posterior_replaces_only_its_own_latent():
    infer = Inference(invented=lambda name, shape: np.array([1.0, 3.0]) if name == "z" else None)
    r, expected = finite_posterior(infer, "z", np.array([-4.0, -8.0]))
    assert r.tolist() == [0.25, 0.75] and expected == -7
    assert finite_posterior(infer, "other", np.zeros(2))[0].tolist() == [0.5, 0.5]


def test_product_posterior():
    r, log_norm = product_posterior(Inference(), "z", np.array([[0.1, 0.0], [0.3, 0.2]]))
    assert_allclose(r, [[0.25, 0], [0.75, 1]])
    assert_allclose(log_norm, np.log([0.4, 0.2]))
    r, log_norm = product_posterior(Inference(), "z", np.array([[0.0, 1e-310], [0.0, 3e-310]]))
    assert_allclose(r, [[0.5, 0.25], [0.5, 0.75]])
    assert log_norm[0] < IMPOSSIBLE < log_norm[1]
