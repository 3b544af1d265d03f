import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from emdsl.runtime.base.spec import LOG_ZERO
from emdsl.runtime.kernels.features.features import Features
from emdsl.runtime.kernels.features.indicators import Indicator, label_major
from emdsl.runtime.kernels.features.lean import Squared
from emdsl.runtime.kernels.features.outers import Outer
from emdsl.runtime.kernels.features.posteriors import Unformed, linear_posterior, looked_up_posterior, sum_over_rows
from emdsl.runtime.kernels.inference import Inference


def features_with_their_arrays(n, rng):
    x, wide, scale = rng.normal(size=(3, n)), rng.normal(size=(37, n)), rng.random(n)
    other, constant = rng.normal(size=(20, n)), rng.normal(size=(2, 3, 1))
    few, many, items = rng.integers(3, size=n), rng.integers(200, size=n), rng.integers(40, size=(3, n))
    group, member = rng.integers(n, size=2 * n), rng.integers(150, size=2 * n)
    eye = np.eye
    return {
        "x": (x, x),
        "two": (2.0, np.full(n, 2.0)),
        "constant": (constant, constant * np.ones(n)),
        "square": (Outer(x, x, scale), x[:, None] * x * scale),
        "cross": (Outer(x, other), x[:, None] * other),
        "wide": (wide, wide),
        "wide_square": (Outer(wide, wide), wide[:, None] * wide),
        "wide_cross": (Outer(wide, other, scale), wide[:, None] * other * scale),
        "few": (Indicator((few,), (3,)), eye(3)[:, few]),
        "many": (Indicator((many,), (200,), scale), eye(200)[:, many] * scale),
        "pairs": (Indicator((few, many), (3, 200)), eye(3)[:, None, few] * eye(200)[:, many]),
        "items": (Indicator((items,), (40,)), eye(40)[items].transpose(0, 2, 1)),
        "slopes": (Indicator((many[None],), (200,), x), x[:, None] * eye(200)[:, many]),
        "grouped": (Indicator((member,), (150,), group=group), eye(150)[:, member] @ eye(n)[group]),
        "grouped_few": (Indicator((member % 2,), (2,), 3.0, group), 3 * eye(2)[:, member % 2] @ eye(n)[group]),
    }


@pytest.mark.parametrize("n", [1, 7, 700])
@pytest.mark.parametrize("lead", [(), (4,), (2, 3)])
def test_combine_and_totals_agree_with_the_full_arrays(n, lead):
    rng = np.random.default_rng(n)
    cases = features_with_their_arrays(n, rng)
    features = pickle.loads(pickle.dumps(Features(n, **{name: feature for name, (feature, _) in cases.items()})))
    for names in [*([name] for name in cases), list(cases), ["few", "many", "two"], ["many", "wide_square"]]:
        arrays = [cases[name][1] for name in names]
        leads = [tuple(size if rng.random() < 0.7 else 1 for size in lead) for _ in names]
        values = [rng.normal(size=own + array.shape[:-1]) for own, array in zip(leads, arrays)]
        combined = features.combine(**dict(zip(names, values)))
        assert combined.flags.carray
        assert_allclose(combined, sum(np.tensordot(v, a, a.ndim - 1) for v, a in zip(values, arrays)), atol=1e-10)
        for length in (1, n):
            weights = rng.normal(size=(*lead, length))
            for total, array in zip(features.totals(weights, None, *names), arrays, strict=True):
                assert_allclose(total, np.tensordot(weights * np.ones(n), array, (-1, -1)), atol=1e-10)


@pytest.mark.parametrize("size", [3, 5000])
def test_an_impossible_category_leaves_the_others_exact(size):
    labels = np.arange(300) % 3
    table = np.full((2, size), -0.25)
    table[0, 1] = LOG_ZERO
    assert (Features(300, y=Indicator((labels,), (size,))).combine(y=table) == table[:, labels]).all()


def test_axes_of_length_one_broadcast_either_way():
    x = np.arange(8.0).reshape(2, 4)
    features = Features(4, n=x, same=x[:1])
    assert_allclose(features.combine(n=np.array([2.0])), 2 * x.sum(0))
    assert_allclose(features.combine(same=np.array([2.0, 3.0])), 5 * x[0])


def test_wide_features_take_no_more_room_than_their_data():
    x, words = np.ones((64, 1000)), np.arange(1000)
    features = Features(1000, square=Outer(x, x), word=Indicator((words,), (50_000,)))
    assert x.nbytes <= features.nbytes < 2 * (x.nbytes + words.nbytes)


def marks_and_their_features(n, rng):
    y = (rng.random((12, n)) < rng.uniform(0.2, 0.8, (12, 1))).astype(float)
    y[3] = 1.0
    y[4, : n // 2] = y[5, : n // 2]  # equal for a while, and not after
    arrays = {"one": np.ones(n), "no": 1 - y, "yes": y, "x": rng.normal(size=(2, n)), "rare": np.arange(n) % 500 == 0}
    labels = rng.integers(3, size=(2, n))
    features = Features(n, **arrays | {"one": 1}, kind=Indicator((labels,), (3,)))
    return arrays | {"kind": np.eye(3)[labels].transpose(0, 2, 1)}, features


@pytest.mark.parametrize("names", [["one", "no", "yes", "x", "rare", "kind"], ["yes"], ["rare"], ["kind", "x"]])
def test_implied_and_rare_features_are_left_out_without_a_trace(names):
    rng, n = np.random.default_rng(0), 9001
    arrays, features = marks_and_their_features(n, rng)
    assert features.nbytes < 0.6 * sum(8 * array.size for array in arrays.values())
    values = {name: rng.normal(size=(3, *arrays[name].shape[:-1])) for name in names}
    expected = sum(np.tensordot(values[name], arrays[name], arrays[name].ndim - 1) for name in names)
    assert_allclose(features.combine(**values), expected, atol=1e-12)
    weights, copies = rng.random((3, n)), rng.random(n)
    for total, name in zip(features.totals(weights, copies, *names), names, strict=True):
        assert_allclose(total, np.tensordot(weights * copies, arrays[name], (-1, -1)), rtol=1e-11)


def test_an_implied_feature_keeps_its_digits_at_an_edge():
    rng, n = np.random.default_rng(1), 9001
    arrays, features = marks_and_their_features(n, rng)
    no, yes = rng.normal(size=(2, 2, 12))
    no[0, 7] = yes[1, 8] = LOG_ZERO
    assert_allclose(features.combine(no=no, yes=yes), no @ arrays["no"] + yes @ arrays["yes"], atol=1e-12)
    weights = rng.random((2, n)) * np.array([arrays["yes"][7], arrays["no"][8] + 1e-30])
    for total, name in zip(features.totals(weights, None, "no", "yes"), ("no", "yes"), strict=True):
        assert_allclose(total, weights @ arrays[name].T, rtol=1e-10)


@pytest.mark.parametrize(
    ("n", "sizes", "unformed"),
    [
        (9000, (70, 90), True),
        (9000, (300, 900), True),
        (9000, (20_000, 90), True),
        (9000, (2, 90), False),
        (50, (7, 9), False),
    ],
)
def test_a_product_of_look_ups_has_the_posterior_and_totals_of_the_full_array(n, sizes, unformed):
    rng = np.random.default_rng(2)
    i, j, copies = rng.integers(sizes[0], size=n), rng.integers(sizes[1], size=n), rng.random(n)
    w, a, b, x = rng.random(4), rng.random((4, sizes[0])), rng.random((4, sizes[1])), rng.normal(size=n)
    features = Features(n, one=1, i=Indicator((i,), sizes[:1]), j=Indicator((j,), sizes[1:]), x=x)
    product = features.product(one=w, i=label_major(a, 1), j=label_major(b, 1))
    r, log_norm = looked_up_posterior(Inference(), "z", product, copies)
    assert isinstance(r, Unformed) == unformed
    joint = w[:, None] * a[:, i] * b[:, j]
    assert_allclose(sum_over_rows(log_norm, copies), np.log(joint.sum(0)) @ copies)
    assert_allclose(np.asarray(log_norm), np.log(joint.sum(0)), atol=1e-13)
    assert_allclose(np.asarray(r), joint / joint.sum(0))
    mass = joint / joint.sum(0) * copies
    expected = {
        "one": mass.sum(1),
        "i": [np.bincount(i, each, sizes[0]) for each in mass],
        "j": mass @ np.eye(sizes[1])[j],
        "x": mass @ x,
    }
    for names in (["one", "i", "j"], ["j"], ["x", "i"]):
        for total, name in zip(features.totals(r, copies, *names), names, strict=True):
            assert_allclose(total, expected[name])


@pytest.mark.parametrize("spread", [1.0, 1e-7])
def test_totals_of_a_wide_square_under_shares_of_each_row(spread):
    rng, n = np.random.default_rng(3), 3000
    tight = np.arange(n) < 2000
    x = rng.normal(size=(20, n)) * np.where(tight, spread, 1.0)
    shares = np.vstack([~tight * rng.dirichlet([1, 1], n).T, tight])
    (totals,) = Features(n, square=Outer(x, x)).totals(shares, None, "square")
    assert_allclose(totals, np.einsum("kn,in,jn->kij", shares, x, x), rtol=1e-9)


def assert_posterior(features, arrays, values, copies, unformed):
    ell = sum(np.tensordot(values[name], arrays[name], arrays[name].ndim - 1) for name in values)
    r, log_norm = linear_posterior(Inference(), "z", features.combination(**values), copies)
    assert isinstance(log_norm, Unformed) == unformed
    weight = np.ones(features.n) if copies is None else copies
    assert_allclose(sum_over_rows(log_norm, copies), logsumexp(ell, 0) @ weight, rtol=1e-12)
    for total, array in zip(features.totals(r, copies, *arrays), arrays.values(), strict=True):
        assert_allclose(total, np.tensordot(softmax(ell, 0) * weight, array, (-1, -1)), rtol=1e-9, atol=1e-10)
    return ell, r, log_norm


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("outlier", [0.0, 300.0])
@pytest.mark.parametrize(
    ("states", "size", "n"), [(1, 3, 9001), (3, 1, 70_001), (4, 6, 20_011), (3, 7, 9001), (3, 30, 3001)]
)
def test_a_posterior_that_is_only_summed_has_the_sums_of_the_full_array(states, size, n, outlier, weighted):
    rng = np.random.default_rng(size)
    x, other, scale = rng.normal(size=(size, n)), rng.normal(size=(2, n)), rng.random(n)
    x[:, -5] += outlier
    arrays = {"x": x, "one": np.ones(n), "outer": x[:, None] * x, "square": other**2, "other": other, "scale": scale}
    arrays |= {"cross": x[:, None] * other * scale, "scaled": other[:, None] * other * scale}
    products = {"outer": Outer(x, x), "cross": Outer(x, other, scale), "scaled": Outer(other, other, scale)}
    features = Features(n, states, **arrays | products | {"one": 1, "square": Squared(other)})
    assert features.nbytes < 3 * (x.nbytes + other.nbytes) or size == 30
    values = {name: 0.2 * rng.normal(size=(states, *arrays[name].shape[:-1])) for name in arrays if name != "other"}
    unformed = not (outlier and size == 30)
    ell, r, log_norm = assert_posterior(features, arrays, values, rng.random(n) if weighted else None, unformed)
    assert_allclose(np.asarray(r), softmax(ell, 0), atol=1e-11)
    assert_allclose(np.asarray(log_norm), logsumexp(ell, 0), atol=1e-11)
    assert_posterior(features, arrays, values, None, False)


def test_a_summed_posterior_of_marks_keeps_its_digits_at_an_edge():
    rng, n = np.random.default_rng(4), 9001
    y = (rng.random((12, n)) < 0.5).astype(float)
    arrays = {"one": np.ones(n), "no": 1 - y, "yes": y}
    features = Features(n, 3, **arrays | {"one": 1})
    assert features.nbytes < y.nbytes / 2
    values = {name: rng.normal(size=(3, *array.shape[:-1])) for name, array in arrays.items()}
    for log_p, unformed in ((-1.0, True), (-30.0, False), (LOG_ZERO, False), (-1.0, False), (-1.0, True)):
        values["no"][0, 7] = values["yes"][1, 8] = log_p
        assert_posterior(features, arrays, values, None, unformed)
