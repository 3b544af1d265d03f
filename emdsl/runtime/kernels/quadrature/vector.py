"""Nodes and weights for a short hidden vector: a product rule, in a frame that follows each unit's posterior."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import LOG_ZERO, Array
from emdsl.runtime.kernels.inference import Inference
from emdsl.runtime.kernels.node_memory import Rule
from emdsl.runtime.kernels.quadrature.hermite import drift, hermite_rule
from emdsl.runtime.kernels.quadrature.lines import (
    is_near_walls,
    mode_beside_walls,
    rule_across_ridge,
    rule_between_walls,
)
from emdsl.runtime.kernels.quadrature.modes import Mode, all_modes, along_line, in_frame, vector_peak
from emdsl.runtime.kernels.quadrature.peaks import (
    AXIS_NODES,
    Integrand,
    LogDensity,
    Peak,
    covered_depth,
    down_first_axis,
    find_tails,
    sinh_rule,
)
from emdsl.runtime.kernels.quadrature.row_parts import Component, Wall
from emdsl.runtime.kernels.quadrature.scalar import quadrature_nodes
from emdsl.runtime.kernels.quadrature.spikes import given_first, spike_table
from emdsl.runtime.kernels.quadrature.survey import shares_of

MAX_QUADRATURE_LENGTH = 3
_MOST_DOUBT = 1e-3  # in the log of a unit's integral

_Part = TypeVar("_Part", Component, Wall)


@functools.cache
def _ball_of_nodes(count: int, length: int) -> Array:
    """Indices [length, q] of a product rule, without the corners, which hold no mass."""
    indices = np.indices((count,) * length).reshape(length, -1)
    return indices[:, (((indices + 0.5) * 2 / count - 1) ** 2).sum(0) <= 1.3]


def _product_rule(integrand: Integrand, mode: Mode, infer: Inference) -> Rule:
    length, shape, level = len(mode.centre), integrand.shape, infer.level
    count = AXIS_NODES[length][level]
    indices, misfit = _ball_of_nodes(count, length), None
    if level < 3:  # with few nodes, nothing matches Gauss-Hermite on a posterior that is nearly normal
        rules: list[Any] = [[down_first_axis(part, len(shape)) for part in hermite_rule(count)]] * length
        misfit = partial(drift, coordinates=hermite_rule(count)[0][indices])
    else:
        peak = Peak(np.zeros(shape), mode.height, np.ones(shape))
        lines = [along_line(integrand, mode.centre, mode.frame[:, j]) for j in range(length)]
        # A long tail may run between the axes, so the nodes go well beyond what was searched, and must be checked.
        tails = [0.7 * level * find_tails(line, peak, covered_depth(infer)) for line in lines]
        rules = [sinh_rule(peak, extent, count) for extent in tails]
        integrand.faulty = True
    x = in_frame(mode.centre, mode.frame, np.array([nodes[index] for (nodes, _), index in zip(rules, indices)]))
    return Rule(x, mode.log_volume + sum(weights[index] for (_, weights), index in zip(rules, indices)), misfit)


def _rule_of_modes(integrand: Integrand, modes: list[Mode], infer: Inference) -> Rule:
    rules = [_product_rule(integrand, mode, infer) for mode in modes]
    rule = rules[0]
    if len(modes) > 1:
        # A partition of unity: each mode's rule takes the share that its normal approximation has in their sum.
        for number, each in enumerate(rules):
            logs = np.array([mode.height - mode.squared_distance(each.nodes) / 2 for mode in modes])
            each.log_weight = np.maximum(each.log_weight + logs[number] - np.logaddexp.reduce(logs), LOG_ZERO)
        nodes = np.concatenate([each.nodes for each in rules], 1)
        rule, integrand.faulty = Rule(nodes, np.concatenate([each.log_weight for each in rules]), irregular=True), True
    rule.nodes, rule.log_weight = integrand.without_faults(rule.nodes, rule.log_weight, modes[0].centre[:, None])
    return rule


def _log_total(integrand: Integrand, rule: Rule) -> Array:
    return shares_of(integrand(rule.nodes) + rule.log_weight)[1]


def _iterated_rule(integrand: Integrand, components: Sequence[Component], modes: list[Mode], infer: Inference) -> Rule:
    """For a pair: the second element is integrated for each node of the first. Slow, but it follows any ridge."""
    shape = integrand.shape

    def given(first: Array) -> tuple[Array, Array, Array]:
        log_density = given_first(integrand, first)
        spikes = partial(spike_table, components, shape, infer.level, first=first) if components else None
        second, log_weight = quadrature_nodes(infer, log_density, first.shape, -np.inf, np.inf, spikes=spikes)
        return second, log_weight, shares_of(log_density(second) + log_weight)[1]

    marginals = [np.where(mode.height > -np.inf, [mode.centre[0], np.hypot(*mode.frame[0])], np.nan) for mode in modes]
    first, outer_weight = quadrature_nodes(
        infer, lambda first: given(first)[2], shape, -np.inf, np.inf, spikes=lambda _: np.stack(marginals, 1)
    )
    second, inner_weight, _ = given(first)
    nodes = np.array(np.broadcast_arrays(first, second)).reshape(2, -1, *shape)
    return Rule(nodes, np.maximum(outer_weight + inner_weight, LOG_ZERO).reshape(-1, *shape), irregular=True)


def _vector_rule(
    infer: Inference,
    integrand: Integrand,
    components: Sequence[Component],
    walls: Sequence[Wall],
    length: int,
    survey: bool,
) -> Rule:
    survey = survey and not integrand.concave
    if walls and not infer.hard and (beside := mode_beside_walls(integrand, walls, length, infer.level)):
        return rule_between_walls(integrand, walls, beside, infer, survey)
    centre, frame = vector_peak(integrand, length, infer.hard)
    if infer.hard:
        return Rule(centre[:, None], np.zeros((1, *integrand.shape)))
    first = Mode(centre, frame, integrand(centre[:, None])[0])
    # Faults far from the nodes are of no concern to them.
    surveyed = Integrand(integrand.log_density, integrand.shape)
    modes = all_modes(surveyed, components, first, infer.level) if survey else [first]
    if walls and any(is_near_walls(integrand, walls, mode, infer.level) for mode in modes[1:]):
        return rule_between_walls(integrand, walls, first, infer, survey)
    if len(modes) > 1 and length == 2 and infer.level >= 3:
        return _iterated_rule(integrand, components, modes, Inference(level=infer.level - 3))
    rule = _rule_of_modes(integrand, modes, infer)
    if infer.level < 3 or integrand.concave:
        return rule
    # Where the two finest product rules disagree, the posterior bends away from every frame.
    other = _rule_of_modes(integrand, modes, replace(infer, level=4 if infer.level == 3 else 3))
    log_total = _log_total(integrand, rule)
    doubt = abs(log_total - _log_total(integrand, other))
    if not (doubt > _MOST_DOUBT).any():
        return rule
    across = rule_across_ridge(integrand, first, infer, survey)
    has_missed_a_peak = _log_total(integrand, across) < log_total - 10 * doubt - _MOST_DOUBT
    return rule if has_missed_a_peak.any() else across


def _of_one(log_density: LogDensity) -> LogDensity:
    return lambda x: log_density(x[None])


def _with_a_unit(log_density: LogDensity) -> LogDensity:
    return lambda x: log_density(x[..., 0])[..., None]


def _in_a_unit(part: _Part) -> _Part:
    return replace(part, function=_with_a_unit(part.function), ndim=part.ndim + 1)


def vector_quadrature_nodes(
    infer: Inference,
    log_density: LogDensity,
    length: int,
    shape: tuple[int, ...],
    name: str = "",
    concave: bool = False,
    polynomial: bool = False,
    components: Sequence[Component] = (),
    walls: Sequence[Wall] = (),
    sides: bool = False,
) -> tuple[Array, ...]:
    """Nodes x[length, q, *shape] and log weights [q, *shape] for integrating exp(log_density) over all vectors.

    With `sides`, also points [length, wall, *shape] just before and just after the `walls`, and weights [wall, *shape]
    for integrating over the gaps between those.
    """
    if length > MAX_QUADRATURE_LENGTH:
        raise InputError(
            f"a hidden vector of length {length} has no exact posterior in this model, "
            f"and numerical integration is limited to length {MAX_QUADRATURE_LENGTH}"
        )
    shape = tuple(shape)
    if length == 1 and not (walls or sides):
        x, log_weight = quadrature_nodes(
            infer,
            _of_one(log_density),
            shape,
            -np.inf,
            np.inf,
            name=name,
            concave=concave,
            polynomial=polynomial,
            components=[replace(each, function=_of_one(each.function)) for each in components],
        )
        return x[None], log_weight
    if not shape:
        components, walls = list(map(_in_a_unit, components)), list(map(_in_a_unit, walls))
        results = vector_quadrature_nodes(
            infer, _with_a_unit(log_density), length, (1,), components=components, walls=walls, sides=sides
        )
        return tuple(each[..., 0] for each in results)
    place = partial(_vector_rule, infer, Integrand(log_density, shape, concave), components, walls, length)
    rule = infer.rule(name, (), place)
    no_gap = rule.nodes[:, :1], rule.nodes[:, :1], np.zeros_like(rule.log_weight[:1])
    return rule.nodes, rule.log_weight, *((rule.sides or no_gap) if sides else ())
