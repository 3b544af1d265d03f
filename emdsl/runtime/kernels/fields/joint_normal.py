"""What generated code calls for the `joint normal` rule. It is exact where there is no site and the factor is whole."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from emdsl.runtime.base.spec import Array, SamplingReport
from emdsl.runtime.kernels.fields.ascent import FieldTerms, NormalCandidate, best_normal
from emdsl.runtime.kernels.fields.importance import WeightedDraws, affordable_draws
from emdsl.runtime.kernels.fields.pattern import PrecisionPattern, accumulate
from emdsl.runtime.kernels.fields.sites import LinearForms, Site, cubature, nodes_around, root_and_inverse
from emdsl.runtime.kernels.inference import Inference

_COLD = 1e-7  # the temperature at which q stands for the mode


class LinearTerms(NamedTuple):
    """The sum of slope * x[elements]."""

    elements: Array
    slope: Array


class QuadraticTerms(NamedTuple):
    """The sum of -precision * x[a] * x[b] / 2, over the pairs a, b that have these entries."""

    entries: Array
    precision: Array


class NormalField(NamedTuple):
    q: NormalCandidate
    draws: WeightedDraws | None
    hard: bool


def joint_normal(infer: Inference, pattern: PrecisionPattern, *parts: Any) -> tuple[NormalField, Array, Array, Array]:
    """The field; the means; the covariances at the pattern's entries; and by element, shares of the log normaliser
    less the quadratic terms at the means.
    """
    precision, linear = np.zeros(pattern.entries), np.zeros(pattern.size)
    for part in parts:
        if not isinstance(part, Site):
            accumulate(linear if isinstance(part, LinearTerms) else precision, *part)
    precision[pattern.size :] /= 2
    sites = [part for part in parts if isinstance(part, Site)]
    q = best_normal(FieldTerms(pattern, precision, linear, sites, infer.level, _COLD if infer.hard else 1.0))
    mean, covariance, remainder, draws = q.mean, q.covariance * (not infer.hard), q.remainder, None
    if infer.reports is not None and (sites or not pattern.is_whole):
        count = affordable_draws(q) if sites and not infer.hard and np.isfinite(remainder).all() else 0
        draws = WeightedDraws(q, count) if count else None
        infer.reports.append(draws.report if draws else SamplingReport(untrusted=pattern.components))
    if draws:
        mean, covariance = draws.moments()
        along = (mean - q.mean) * (q.quadratic_slope + linear - pattern.times(precision, mean)) / 2
        remainder = draws.remainder - pattern.by_component(along)
    shares = np.zeros(pattern.size)
    shares[pattern.leader] = remainder if sites or not infer.hard else 0 * remainder
    return NormalField(q, draws, infer.hard), mean, covariance, shares


def field_nodes(field: NormalField, forms: LinearForms, of_forms: bool) -> tuple[Array, ...]:
    """Weights [node, *loops] for a function of some linear forms. Then the forms at the nodes; or else each of the
    elements read, at its mean given the forms.
    """
    q, read = field.q, forms.read
    rule, (cross, spread) = cubature(len(forms.slopes), q.terms.level), forms.covariances(q.covariance)
    root, inverse = root_and_inverse(spread)
    centre = forms.of(q.mean) if of_forms else q.mean[read.numbers]
    root = root if of_forms else forms.product("fr*,kf*->rk*", cross, inverse)
    standard, weights = (rule.nodes[:, :1] * 0, np.ones(1)) if field.hard else (rule.nodes, rule.projection[0])
    nodes, weights = nodes_around(centre, root, standard), weights.reshape(-1, *[1] * len(read.loops))
    if field.draws:
        offsets = field.draws.offsets
        drawn = centre[:, None] + (forms.of_draws(offsets) if of_forms else np.moveaxis(offsets[read.numbers], -1, 1))
        nodes = np.concatenate([nodes, np.broadcast_to(drawn, drawn.shape[:2] + nodes.shape[2:])], 1)
        excess = field.draws.excess(read.numbers[0])
        weights = np.concatenate([np.broadcast_to(weights, (len(weights), *excess.shape[1:])), excess])
    return weights, *([nodes] if of_forms else read.parted(nodes))
