"""A latent whose shape tends to infinity ends at the model without it, whatever the number of rows."""

import numpy as np
import pytest
from scipy import stats

import emdsl

ROWS = 100_000
COUNTS = np.random.default_rng(0).binomial(12, 0.25, ROWS)  # less spread than either limit


@pytest.mark.parametrize(
    ("prior", "law", "limit"),
    [
        ("Gamma(a, a)", "Poisson(b * u[i])", stats.poisson(COUNTS.mean())),
        ("Gamma(a, b)", "Poisson(u[i])", stats.poisson(COUNTS.mean())),
        ("Beta(a, b)", "Binomial(40, u[i])", stats.binom(40, COUNTS.mean() / 40)),
    ],
)
def test_the_limit_is_reached(prior, law, limit):
    text = f"dim N\nparam a, b : positive\nfor i in N:\n    latent u[i] ~ {prior}\n    observed y[i] ~ {law}\n"
    fit = emdsl.loads(text).fit({"y": COUNTS})
    assert fit.loglik == pytest.approx(limit.logpmf(COUNTS).sum(), abs=1e-3)
    assert fit.score({"y": COUNTS}) == pytest.approx(fit.loglik, abs=1e-4)
    assert fit.infinite["a"] and np.isnan(fit.stderr()["a"])
    if "b *" in law:
        assert fit.stderr()["b"] == pytest.approx((COUNTS.mean() / ROWS) ** 0.5, rel=1e-3)
