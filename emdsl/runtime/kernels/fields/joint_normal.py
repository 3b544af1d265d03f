"""What generated code calls for the `joint normal` rule. It is exact where there is no site and the factor is whole."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from emdsl.runtime.base.spec import Array, SamplingReport
from emdsl.runtime.kernels.fields.ascent import FieldTerms, NormalCandidate, best_normal
from emdsl.runtime.kernels.fields.importance import WeightedDraws, weighted_draws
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


class RepeatedElements(NamedTuple):
    """The weights of rows whose latents are their own. They bear only on the error of importance sampling."""

    elements: Array
    weight: Array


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
        if isinstance(part, LinearTerms | QuadraticTerms):
            accumulate(linear if isinstance(part, LinearTerms) else precision, *part)
    precision[pattern.size :] /= 2
    sites = [part for part in parts if isinstance(part, Site)]
    rough = infer.rough and infer.reports is None  # in sampling, only the draws are fewer
    level, temperature = -1 if rough else infer.level, _COLD if infer.hard else 1.0
    climbing = infer.climbing and not infer.hard and (infer.rough or infer.reports is None)
    q = best_normal(FieldTerms(pattern, precision, linear, sites, level, temperature, rough, climbing))
    mean, covariance, remainder, draws = q.mean, q.covariance * 0 if infer.hard else q.covariance, q.remainder, None
    if infer.reports is not None and (sites or not q.terms.is_whole):
        if q.terms.is_whole and not infer.hard and np.isfinite(remainder).all():
            draws = weighted_draws(q, infer.rough)
        copies = np.ones(pattern.components)
        for part in (part for part in parts if isinstance(part, RepeatedElements)):
            copies[pattern.component[part.elements]] = part.weight
        infer.reports.append(draws.report(copies) if draws else SamplingReport(untrusted=1))
    if draws and not (infer.rough or infer.in_full):  # only the log-likelihood is wanted
        remainder, draws = draws.remainder, None
    if draws:
        mean, covariance = draws.moments()
        along = (mean - q.mean) * (q.quadratic_slope + linear - q.terms.times(mean)) / 2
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
        draws = field.draws.fewer
        moved = forms.of_draws(draws.offsets) if of_forms else draws.offsets.take(read.numbers, 1).swapaxes(0, 1)
        nodes = nodes + (forms.of(draws.recentring) if of_forms else draws.recentring[read.numbers])[:, None]
        sides = (side(centre[:, None], moved) for side in (np.add, np.subtract))
        nodes = np.concatenate([nodes, *(np.broadcast_to(x, x.shape[:2] + nodes.shape[2:]) for x in sides)], 1)
        excess = np.concatenate(draws.excess(read.numbers[0]))
        weights = np.concatenate([np.broadcast_to(weights, (len(weights), *excess.shape[1:])), excess])
    return weights, *([nodes] if of_forms else read.parted(nodes))
