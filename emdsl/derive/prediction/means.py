"""The exact mean of a variable whose distribution has no closed form, where it is linear in each latent in turn."""

from __future__ import annotations

from collections.abc import Sequence

from emdsl.algebra.build import ONE, add, mul
from emdsl.algebra.calculus import degree
from emdsl.algebra.calls import substitute
from emdsl.derive.density.terms import Inapplicable
from emdsl.derive.prediction.laws import Summand
from emdsl.derive.prediction.posteriors import FieldPosterior, LatentPosterior, NormalPosterior
from emdsl.runtime.kernels.laws import EXACTLY, MEAN_ALONE

_FIRST_ARGUMENT_IS_MEAN = (EXACTLY, "Normal", "MvNormal", "Laplace", "Poisson")


def linear_mean(posteriors: Sequence[LatentPosterior], parts: Sequence[Summand]) -> Summand:
    if not all(part.family in _FIRST_ARGUMENT_IS_MEAN and part.is_whole and not part.atoms for part in parts):
        raise Inapplicable("its mean is no argument of its law")
    mean = add(*[mul(part.weight, part.arguments[0]) for part in parts])
    for posterior in posteriors:
        if mean.sources.isdisjoint(posterior.symbols):
            continue
        if not isinstance(posterior, NormalPosterior | FieldPosterior):
            raise Inapplicable("it holds a latent that is not normal")
        mean = substitute(mean, posterior.outer)
        if degree(mean, posterior.inner) > 1:
            raise Inapplicable("it is not linear")
        mean = substitute(mean, posterior.means)
    return Summand(ONE, MEAN_ALONE, (mean,))
