"""The mass of a truncated distribution, where it needs quadrature, is sought with no needless work."""

from unittest.mock import patch

import numpy as np
import pytest
from scipy import integrate, stats

import emdsl
from emdsl.runtime.kernels import arrays


@pytest.mark.parametrize("df", [3, 7])
def test_a_prior_of_numbers_is_normalised_once(df):
    model = emdsl.loads(f"""
dim N
param s : positive
prior s ~ Truncated(StudentT({df}, 0.5, 2.25), 0, inf)
for i in N:
    observed y[i] ~ Normal(0, s)
""")
    with patch.object(arrays, "quadrature_nodes", wraps=arrays.quadrature_nodes) as searches:
        fit = model.fit({"y": np.array([0.3, -1.2, 2.0, 0.7])})
    prior = stats.t(df, 0.5, 2.25)
    assert fit.objective - fit.loglik == pytest.approx(prior.logpdf(fit.params["s"]) - prior.logsf(0), abs=1e-9)
    assert searches.call_count == 1


def test_the_search_for_a_latent_does_not_bisect_the_rounding_noise_of_a_mass():
    model = emdsl.loads("""
dim N
param m : real
for i in N:
    latent u[i] ~ StudentT(5, m, 1)
    observed y[i] ~ Truncated(Gamma(1 + exp(u[i]), 0.8), 0.4, inf)
""")
    counts, search = [], arrays.quadrature_nodes

    def counted(infer, *arguments):
        found = search(infer, *arguments)
        counts.append(len(found[0]) * infer.searching)
        return found

    def joint(u):
        law = stats.gamma(1 + np.exp(u), scale=1 / 0.8)
        return stats.t.pdf(u, 5, 0.2) * law.pdf(1.7) / law.sf(0.4)

    with patch.object(arrays, "quadrature_nodes", counted):
        fit = model.fit({"y": np.array([1.7])}, init={"m": 0.2}, max_iter=0)
    assert fit.loglik == pytest.approx(np.log(integrate.quad(joint, -np.inf, 8)[0]), abs=1e-5)
    assert 0 < max(counts) < 2000
