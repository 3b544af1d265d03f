"""Orthogonal and correlation matrices, against eigenvectors, singular vectors and direct maximisation."""

import numpy as np
import pytest
from scipy import linalg, optimize, stats

import emdsl

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 3))
TURN = stats.special_ortho_group.rvs(3, random_state=1)
Y = (X * [3, 1, 0.5]) @ TURN.T + 0.3 * RNG.normal(size=X.shape)


def model(law, declarations):
    head = "dim N, D\ninput x[N, D] : real\n" if "x[i" in law else "dim N, D\n"
    return emdsl.loads(f"{head}{declarations}\nfor i in N:\n    observed y[i] ~ {law}\n")


def updates(fitter):
    return {each.name: each.update for each in fitter.SPEC.parameters}


@pytest.mark.parametrize("matrix", ["O @ diag(v) @ transpose(O)", "transpose(O) @ diag(v) @ O"])
@pytest.mark.parametrize("gaps", [False, True])
def test_a_spectral_covariance_is_any_covariance(matrix, gaps):
    data = {"y": np.where(gaps & (np.arange(Y.size).reshape(Y.shape) % 7 == 0), np.nan, Y)}
    spectral = model(f"MvNormal(mu, {matrix})", "param mu[D] : real\nparam O[D, D] : orthogonal\nparam v[D] : positive")
    plain = model("MvNormal(mu, C)", "param mu[D] : real\nparam C[D, D] : covariance").fit(data)
    fit = spectral.fit(data)
    assert updates(spectral)["O"] == "closed" and "eigenvectors" in str(spectral.derivation())
    assert (fit.loglik, fit.n_params) == pytest.approx((plain.loglik, 9))
    roots, axes = np.linalg.eigh(plain.params["C"])
    axes = (axes * np.sign(axes[abs(axes).argmax(0), range(3)]))[:, ::-1]
    assert fit.params["v"] == pytest.approx(roots[::-1], rel=1e-3)
    assert fit.params["O"] == pytest.approx(axes if matrix[0] == "O" else axes.T, abs=1e-3)
    assert fit.stderr()["mu"] == pytest.approx(plain.stderr()["mu"], rel=1e-3)
    if not gaps:
        assert fit.stderr()["v"] == pytest.approx(fit.params["v"] * np.sqrt(2 / len(Y)), rel=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_procrustes(sign):
    turning = model("MvNormal(O @ x[i], s * eye(D))", "param O[D, D] : orthogonal\nparam s : positive")
    fit = turning.fit({"x": X, "y": sign * Y})
    assert updates(turning)["O"] == "closed" and fit.n_params == 4
    assert fit.params["O"] == pytest.approx(linalg.orthogonal_procrustes(X, sign * Y)[0].T)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_newton_step_on_the_manifold(sign):
    weighted = model("MvNormal(O @ x[i], diag([1, 4, 9]))", "param O[D, D] : orthogonal")
    fit = weighted.fit({"x": X, "y": sign * Y})

    def turned(angles, start):
        skew = np.zeros((3, 3))
        skew[np.tril_indices(3, -1)] = angles
        return start @ linalg.expm(skew - skew.T)

    def loss(angles, start):
        return -stats.norm.logpdf(sign * Y, X @ turned(angles, start).T, [1, 2, 3]).sum()

    best = optimize.minimize(loss, np.zeros(3), (sign * TURN,))
    assert updates(weighted)["O"] == "numeric" and fit.loglik == pytest.approx(-best.fun)
    at, steps = fit.params["O"], 1e-4 * np.eye(3)
    assert at.T @ at == pytest.approx(np.eye(3))
    hessian = [[loss(a + b, at) + loss(-a - b, at) - loss(a - b, at) - loss(b - a, at) for a in steps] for b in steps]
    slopes = np.array([(turned(a, at) - turned(-a, at)).ravel() / 2e-4 for a in steps])
    variances = np.diag(slopes.T @ np.linalg.solve(np.array(hessian) / 4e-8, slopes))
    assert fit.stderr()["O"].ravel() == pytest.approx(variances**0.5, rel=2e-3)


def test_an_orthogonal_matrix_is_given_whole():
    turning = model("MvNormal(O @ x[i], s * eye(D))", "param O[D, D] : orthogonal\nparam s : positive")
    assert turning.fit({"x": X, "y": Y}, fixed={"O": TURN}).n_params == 1
    for given, words in ((2 * TURN, "must be orthogonal"), (np.where(np.eye(3), np.nan, TURN), "whole")):
        with pytest.raises(ValueError, match=words):
            turning.fit({"x": X, "y": Y}, fixed={"O": given})


def test_a_correlation_with_its_scales_is_any_covariance():
    scaled = model("MvNormal(0, diag(s) @ R @ diag(s))", "param R[D, D] : correlation\nparam s[D] : positive")
    fit, moments = scaled.fit({"y": Y}), Y.T @ Y / len(Y)
    truth = moments / np.sqrt(np.outer(*[np.diag(moments)] * 2))
    assert fit.n_params == 6 and fit.params["R"] == pytest.approx(truth, abs=1e-5)
    assert fit.stderr()["R"][0, 1] == pytest.approx((1 - truth[0, 1] ** 2) / np.sqrt(len(Y)), rel=1e-3)
    assert all(
        -1 < row["lower"] < row["upper"] < 1
        for row in fit.table(level=0.9999)
        if row["name"] == "R" and row["estimate"] < 1
    )


def test_a_correlation_alone_is_not_the_scaled_scatter():
    y, alone = Y[:, :2] / 2, model("MvNormal(0, R)", "param R[D, D] : correlation")
    best = optimize.minimize_scalar(
        lambda r: -stats.multivariate_normal.logpdf(y, cov=[[1, r], [r, 1]]).sum(), bounds=(-0.999, 0.999)
    )
    assert alone.fit({"y": y}).params["R"][0, 1] == pytest.approx(best.x, abs=1e-4)
    with pytest.raises(ValueError, match="1 on its diagonal"):
        alone.fit({"y": y}, init={"R": 2 * np.eye(2)})
