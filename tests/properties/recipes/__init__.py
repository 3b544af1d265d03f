"""The structures that are drawn. Each recipe composes random parts around one of them."""

from .chains import chain_emissions, coupled_chains, finite_chain, normal_chain, timed_deaths
from .conjugate import gamma_latent, gaps_with_children, normal_groups, normal_latents, normal_vector, proportions
from .enumerated import (
    finite_cells,
    finite_function,
    finite_groups,
    free_formulas,
    mixture,
    several_finite,
    shared_parameters,
    unusual_layouts,
)
from .integrated import composition, formulas_of_latents, hierarchy, quadrature, quadrature_in_two
from .restricted import censored, count_sums, far_and_narrow, lossy, switched

FINITE = [mixture, several_finite, finite_cells, finite_groups, finite_function, shared_parameters]
UNUSUAL = [free_formulas, formulas_of_latents, unusual_layouts]
CONJUGATE = [normal_latents, normal_vector, normal_groups, gamma_latent, proportions, gaps_with_children]
RESTRICTED = [censored, far_and_narrow, lossy, switched, count_sums]
INTEGRATED = [quadrature, quadrature_in_two, composition, hierarchy]
CHAINS = [finite_chain, coupled_chains, chain_emissions, normal_chain, timed_deaths]
RECIPES = {recipe.__name__: recipe for recipe in FINITE + UNUSUAL + CONJUGATE + RESTRICTED + INTEGRATED + CHAINS}
