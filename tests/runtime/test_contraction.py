import numpy as np
import pytest
from numpy.testing import assert_allclose

from emdsl.runtime.kernels.contraction import contract, scatter, scatter_at, take


def check_contract(terms, out, sizes, rng, shrink):
    operands = [rng.normal(size=[1 if rng.random() < shrink else sizes[axis] for axis in term]) for term in terms]
    subscripts = ",".join(terms) + "->" + out
    result, expected = contract(subscripts, *operands), np.einsum(subscripts, *operands)
    assert result.shape == expected.shape
    assert_allclose(result, expected, rtol=1e-9, atol=1e-9, err_msg=subscripts)
    assert result.flags.c_contiguous
    assert not any(np.shares_memory(result, operand) for operand in operands)


def test_random_contractions_agree_with_einsum():
    rng = np.random.default_rng(0)
    for _ in range(400):
        sizes = dict(zip("abcde", rng.permutation([2, 5, 6, 7, 13]).tolist()))
        terms = ["".join(rng.permutation(list(sizes))[: rng.integers(5)]) for _ in range(rng.integers(1, 7))]
        used = sorted(set("".join(terms)))
        check_contract(terms, "".join(rng.permutation(used)[: rng.integers(len(used) + 1)]), sizes, rng, 0.15)


@pytest.mark.parametrize(
    "subscripts", ["kn,dn->kd", "kde,kdn,ken->kn", "kn,kdn,ken->kde", "n,kn,dn,kd->kd", "n,den->de", "dkn,ken->den"]
)
@pytest.mark.parametrize("n", [0, 1, 200])
def test_contractions_over_rows(subscripts, n):
    terms, out = subscripts.split("->")
    check_contract(terms.split(","), out, {"k": 3, "d": 13, "e": 14, "n": n}, np.random.default_rng(1), 0)


def test_contract_takes_floats_and_counts_booleans():
    assert contract(",n,n->", 0.5, np.ones(6, bool), np.ones(6, bool)) == 3


def test_contract_refuses_axes_that_disagree():
    with pytest.raises(ValueError, match="do not fit"):
        contract("n,n->", np.ones(2), np.ones(3))


def test_take_broadcasts_an_axis_of_length_one():
    a, labels = np.arange(6.0).reshape(2, 3), np.array([[2, 0], [1, 1]])
    assert_allclose(take(a, labels, 1), a[:, labels])
    assert_allclose(take(a[:, :1], labels, -1), [[[0.0]], [[3.0]]])


@pytest.mark.parametrize("lead", [(), (2,), (3, 4)])
@pytest.mark.parametrize("size", [3, 40, 900])
@pytest.mark.parametrize("arrangement", ["shuffled", "sorted", "runs"])
def test_scatter_sums_by_label(lead, size, arrangement):
    rng = np.random.default_rng(2)
    labels = rng.integers(size, size=600)
    labels = {"shuffled": labels, "sorted": np.sort(labels), "runs": labels[:30].repeat(20)}[arrangement]
    members = labels[:, None] == np.arange(size)
    values = rng.normal(size=(*lead, 600))
    assert_allclose(scatter(values, labels, size), values @ members, atol=1e-12)
    assert_allclose(scatter(values[..., :1], labels, size), values[..., :1] * members.sum(0), atol=1e-12)


def test_scatter_at_broadcasts_labels_and_values():
    rng = np.random.default_rng(3)
    first, second = rng.integers(3, size=(4, 50)), rng.integers(5, size=(1, 50))
    values = rng.normal(size=(2, 1, 50))
    expected = np.einsum("kjn,jna,jnb->kab", values, np.eye(3)[first], np.eye(5)[second])
    assert_allclose(scatter_at(values, (first, second), (3, 5)), expected)
    assert_allclose(scatter(1.0, first, 3), np.bincount(first.ravel()))
