"""The score of the complete data, whose posterior covariance is the information that the latents take away."""

from __future__ import annotations

from dataclasses import dataclass

from emdsl.algebra.build import ONE, div, mul
from emdsl.algebra.calculus import derivative
from emdsl.algebra.calls import operand_at
from emdsl.algebra.expr import Expr, Index, Ref
from emdsl.derive.density.terms import Conditional
from emdsl.derive.derivation import Algorithm

POSTERIORS = {"enumerate": "probability", "quadrature": "weight of a node"}  # by rule, among its results


@dataclass(frozen=True)
class ScoresByValue:
    axes: tuple[Index, Index]  # the latent's values or nodes, and the units
    probability: Expr
    weight: Expr
    scores: dict[str, Expr]  # by parameter, at `MStep.at`


def scores_by_value(algorithm: Algorithm) -> ScoresByValue | None:
    """None unless each unit has just one latent, and the parameters can be many."""
    conditionals, joint, at = algorithm.e_step.conditionals, algorithm.joint, algorithm.m_step.at
    if len(conditionals) != 1 or conditionals[0].rule not in POSTERIORS or algorithm.paths or joint.plates.sequence:
        return None
    probability = conditionals[0].results[POSTERIORS[conditionals[0].rule]]
    if not isinstance(probability, Ref) or len(probability.args) != 2 or probability.free != probability.args:
        return None
    if algorithm.has_moving_walls:
        return None
    value, unit = probability.free
    if unit.dim not in joint.plates.order[-1:] or all(index.dim == value.dim for own in at.values() for index in own):
        return None
    log_joint = operand_at(probability, 0, (value,))
    scores = {name: derivative(log_joint, joint.translate.symbols[name], own) for name, own in at.items()}
    return ScoresByValue((value, unit), probability, joint.plates.weight((unit,)), scores)


@dataclass(frozen=True)
class ScoreSlopes:
    """Of the parameters whose score is affine in one statistic T of the latent. It then has covariance A Cov(T) A'."""

    axes: tuple[Index, ...]  # the elements of T, if it is a vector, and the units
    covariance_axes: tuple[Index, ...]
    covariance: Expr  # of T, times the units' weights
    slopes: dict[str, Expr]  # A by parameter, up to its sign, at `MStep.at`


def _first_statistic(found: Conditional) -> tuple[Expr, Expr, Expr] | None:
    """Its natural parameter, as what varies times a factor; and its covariance."""
    given, results = found.quantities, found.results
    if found.family in ("Normal", "MvNormal"):
        return given["precision × mean"], ONE, results.get("variance") or results["covariance"]
    if found.family == "Truncated Normal":
        return given["centre"], given["precision"], results["variance"]
    if found.family in ("Gamma", "InverseGamma"):
        rate = given.get("rate") or given["scale"]
        return rate, ONE, div(given["shape"], mul(rate, rate))
    return None


def score_slopes(algorithm: Algorithm) -> ScoreSlopes | None:
    """None unless each unit has just one conjugate latent, and such parameters can be many."""
    conditionals, joint, at = algorithm.e_step.conditionals, algorithm.joint, algorithm.m_step.at
    if len(conditionals) != 1 or algorithm.paths or joint.plates.sequence or not algorithm.exact:
        return None
    (found,), latent = conditionals, joint.hidden.get(conditionals[0].names[0])
    if (
        not latent
        or [i.dim for i in latent.unit] != [*joint.plates.order[-1:]]
        or not (first := _first_statistic(found))
    ):
        return None
    natural, factor, covariance = first
    others = [expr for expr in found.quantities.values() if expr is not natural]
    symbols = {name: joint.translate.symbols[name] for name in at}
    affine = [name for name, symbol in symbols.items() if not any(symbol in expr.sources for expr in others)]
    event = tuple(index for index in found.values[0].free if index not in latent.unit)
    other = tuple(index for index in covariance.free if index not in (*event, *latent.unit))
    if not any(at[name] for name in affine) or not len(latent.event) == len(event) == len(other):
        return None
    slopes = {name: mul(factor, derivative(natural, symbols[name], at[name])) for name in affine}
    weighted = mul(covariance, joint.plates.weight(latent.unit))
    return ScoreSlopes((*event, *latent.unit), (*event, *other, *latent.unit), weighted, slopes)
