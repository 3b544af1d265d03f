"""The score of the complete data, whose posterior covariance is the information that the latents take away."""

from __future__ import annotations

from dataclasses import dataclass

from emdsl.algebra.calculus import derivative
from emdsl.algebra.calls import operand_at
from emdsl.algebra.expr import Expr, Index, Ref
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
    value, unit = probability.free
    if unit.dim not in joint.plates.order[-1:] or all(index.dim == value.dim for own in at.values() for index in own):
        return None
    log_joint = operand_at(probability, 0, (value,))
    scores = {name: derivative(log_joint, joint.translate.symbols[name], own) for name, own in at.items()}
    return ScoresByValue((value, unit), probability, joint.plates.weight((unit,)), scores)
