"""Empty cells scattered over a normal vector, against the formulas for each row alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import emdsl

ROWS, WIDTH = 600, 6
MIXTURE = """
dim N, D
dim K = 2
param w[K] : simplex
param mu[K, D] : real
param {}
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ MvNormal(mu[z[i]], {})
"""


def with_gaps(rng):
    """Complete rows, rows of one frequent pattern, an empty row, and the rest at random."""
    y = rng.normal(size=(ROWS, WIDTH)) + rng.normal(size=(ROWS, 1))
    y[:150, 1:3] = y[150] = np.nan
    y[300:][rng.random((ROWS - 300, WIDTH)) < 0.3] = np.nan
    return y


def given_the_seen(row, mean, cov):
    """The log density of the seen cells, and the whole row's conditional mean and covariance."""
    seen = ~np.isnan(row)
    gain = cov[:, seen] @ np.linalg.inv(cov[seen][:, seen])
    density = stats.multivariate_normal.logpdf(row[seen], mean[seen], cov[seen][:, seen]) if seen.any() else 0.0
    return density, mean + gain @ (row - mean)[seen], cov - gain @ cov[seen]


@pytest.mark.parametrize("full", [True, False])
def test_one_step_and_the_imputations_of_a_mixture(full):
    rng = np.random.default_rng(0)
    y, w, mu, root = with_gaps(rng), np.array([0.4, 0.6]), rng.normal(size=(2, WIDTH)), rng.normal(size=(2, WIDTH, 9))
    own = (lambda cov: cov) if full else (lambda cov: np.diagonal(cov, 0, 1, 2))
    cov = root @ root.mT / 5 * (1 if full else np.eye(WIDTH))
    parts = ("v[K, D, D] : covariance", "v[z[i]]") if full else ("v[K, D] : positive", "diag(v[z[i]])")
    model, start = emdsl.loads(MIXTURE.format(*parts)), {"w": w, "mu": mu, "v": own(cov)}

    each = [[given_the_seen(row, *component) for component in zip(mu, cov)] for row in y]
    density, filled, spread = (np.array([[one[part] for one in row] for row in each]) for part in range(3))
    r = special.softmax(density + np.log(w), 1)
    mean = np.einsum("nk,nkd->nd", r, filled)
    variance = np.einsum("nk,nkd->nd", r, (filled - mean[:, None]) ** 2 + np.diagonal(spread, 0, 2, 3))
    fit = model.fit({"y": y}, init=start, max_iter=0)
    assert_allclose(fit.score({"y": y}, each=True), special.logsumexp(density + np.log(w), 1), atol=1e-10)
    assert_allclose(fit.posterior({"y": y})["y"], mean, atol=1e-10)
    assert_allclose(fit.posterior_sd({"y": y})["y"] ** 2, variance, atol=1e-10)
    assert_allclose(fit.decode({"y": y})["y"], filled[range(ROWS), r.argmax(1)], atol=1e-10)

    r[np.isnan(y).all(1)] = 0
    r /= r.sum(0)
    new_mu = np.einsum("nk,nkd->kd", r, filled)
    new_cov = np.einsum("nk,nkde->kde", r, spread + (filled - new_mu)[..., None] * (filled - new_mu)[..., None, :])
    stepped = model.fit({"y": y}, init=start, max_iter=1, accelerate=False).params
    assert_allclose(stepped["mu"], new_mu, atol=1e-10)
    assert_allclose(stepped["v"], own(new_cov), atol=1e-10)


@pytest.mark.parametrize("spread", ["v / u[i]", "eye(D) / u[i]"])
def test_the_mean_and_the_mode_of_a_weight_on_the_covariance(spread):
    y, cov = with_gaps(np.random.default_rng(1)), np.eye(WIDTH) + ("v" in spread)
    fit = emdsl.loads(f"""
dim N, D
param mu[D] : real
{"param v[D, D] : covariance" * ("v" in spread)}
for i in N:
    latent u[i] ~ Gamma(3, 3)
    observed y[i] ~ MvNormal(mu, {spread})
""").fit({"y": y}, init={"mu": np.zeros(WIDTH)} | ({"v": cov} if "v" in spread else {}), max_iter=0)
    seen = ~np.isnan(y)
    rate = 3 + np.array([row[at] @ np.linalg.solve(cov[at][:, at], row[at]) for row, at in zip(y, seen)]) / 2
    assert_allclose(fit.posterior({"y": y})["u"], (3 + seen.sum(1) / 2) / rate)
    assert_allclose(fit.decode({"y": y})["u"], (2 + seen.sum(1) / 2) / rate)
