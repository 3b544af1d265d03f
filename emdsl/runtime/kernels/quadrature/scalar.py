"""Nodes and weights that follow each unit's own posterior, for latents that no exact rule integrates out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO, Array
from emdsl.runtime.kernels.inference import Inference
from emdsl.runtime.kernels.node_memory import NodeMemory, Rule
from emdsl.runtime.kernels.quadrature.concave import concave_rule, unsurveyed_rule
from emdsl.runtime.kernels.quadrature.counts import COUNT_NODES, count_rule
from emdsl.runtime.kernels.quadrature.hermite import drift, hermite_rule, nodes_if_nearly_normal
from emdsl.runtime.kernels.quadrature.panels import panel_rule
from emdsl.runtime.kernels.quadrature.peaks import (
    AXIS_NODES,
    COVERED_DEPTH,
    MODE_SHARPNESS,
    MOMENT_DEPTH,
    Integrand,
    LogDensity,
    Peak,
    SpikeFinder,
    covered_depth,
    down_first_axis,
    find_peak,
    find_tails,
    first_where,
    pick_along_first,
    sinh_rule,
)
from emdsl.runtime.kernels.quadrature.row_parts import Component, LinearWall, within_walls
from emdsl.runtime.kernels.quadrature.shared_nodes import FEWEST_SHARING_UNITS, shared_grid
from emdsl.runtime.kernels.quadrature.spikes import has_spikes_between, spike_edges, spike_table
from emdsl.runtime.kernels.quadrature.support import Support
from emdsl.runtime.kernels.quadrature.survey import (
    Scan,
    completed,
    missed_peaks,
    roughness,
    scan,
    shares_of,
    spare_density,
    summits,
    trusted,
)

_MOMENT_NODES = 24  # more, for the longer tails of a moment
_CLEAR_OF_WALLS = 0.02  # of the range of the nodes
_FIRST_PANELS = 16
_MOST_PANELS = (128, 256, 512, 512, 1024)  # by level, for each unit
_SEARCH_PANELS = 24  # in the search for an outer latent's nodes, which tries absurd values too
_MOST_SCANNED_PEAKS = 32  # that get panels of their own at first; bisection finds the others
_FINER_RULE = (3, 3, 2, 1, 1)  # by level: times as many nodes, for a check where the density is not log-concave
_MOST_REFINEMENT = 6  # a rule with more times as many nodes is only a check
_ALLOWED_CHANGE = (1e-4, 1e-6, 1e-8, 1e-9, 1e-10)  # by level, of a log integral in that check


def most_nodes(integral: str, size: Mapping[str, int]) -> int:
    """At the highest level, for one of `Form.integrals`."""
    if integral == "#count":
        return COUNT_NODES[-1]
    length = min(size.get(integral, 1), max(AXIS_NODES))
    return int(AXIS_NODES[length][-1] ** length) if length > 1 else 2 * AXIS_NODES[1][-1]  # for several peaks


def _interval_mode(infer: Inference, support: Support) -> Array:
    """The highest of the maxima that are reached from the node of greatest density, and from the outermost nodes."""
    if support.integrand.concave:
        return find_peak(support.integrand, np.zeros(support.integrand.shape), sharpness=MODE_SHARPNESS).position[None]
    nodes = _interval_rule(Inference(level=infer.level), support, True).nodes
    height, u = support.density_height, support.position_of(nodes)
    starts = [pick_along_first(u, height(u).argmax(0)), *([] if support.whole_line else [u.min(0), u.max(0)])]
    peaks = [find_peak(height, start, sharpness=MODE_SHARPNESS) for start in starts]
    best = np.array([peak.height - 1e-9 * place for place, peak in enumerate(peaks)]).argmax(0)
    return support.place(np.take_along_axis(np.array([peak.position for peak in peaks]), best[None], 0), False)[0]


def _first_edges(points: Array, heights: Array, level: int) -> Array:
    """Edges for panels that span a scan, with one at each missed peak and at the points beside it."""
    peaks = first_where(missed_peaks(heights, slice(0), COVERED_DEPTH[level]), heights)[0][:_MOST_SCANNED_PEAKS]
    regular = np.linspace(0, len(points) - 1, _FIRST_PANELS + 1).round().astype(np.intp)
    beside = np.clip(np.concatenate([peaks - 1, peaks, peaks + 1]), 0, len(points) - 1)
    return np.sort(np.concatenate([points[regular], np.take_along_axis(points, beside, 0)]), axis=0)


def _padded(nodes: Array, log_weight: Array, count: int) -> list[Array]:
    more = [(0, count - len(nodes))] + [(0, 0)] * (nodes.ndim - 1)
    return [np.pad(nodes, more, mode="edge"), np.pad(log_weight, more, constant_values=LOG_ZERO)]


def _tails(support: Support, peak: Peak, infer: Inference) -> Array:
    height = support.mass_height
    if support.integrand.concave:
        return find_tails(height, peak, covered_depth(infer))
    tails = find_tails(height, peak, COVERED_DEPTH[infer.level])
    if infer.moments:
        ladder = np.geomspace(tails, np.maximum(find_tails(height, peak, MOMENT_DEPTH), tails), _MOMENT_NODES)
        for side, sign in enumerate((-1, 1)):
            points = peak.position + sign * ladder[:, side]
            last = trusted(height, points, height(points), peak.height)[0][-1]
            tails[side] = np.maximum(abs(last - peak.position), tails[side])
    return tails


def _sinh_nodes(peak: Peak, tails: Array, count: int, level: int) -> Rule:
    offsets, log_weight = sinh_rule(peak, tails, count)
    return Rule(peak.position + offsets, log_weight, partial(roughness, level=level))


def _surveyed(height: LogDensity, peak: Peak, tails: Array, rule: Rule, level: int) -> tuple[Rule, Scan, Array]:
    """The `sinh_rule`, or a finer one that serves all units; a scan around it; and the units for which it fails."""
    seen, depth = scan(height, peak.position, tails, rule.nodes, level), COVERED_DEPTH[level]
    shares, log_integral = shares_of(seen.heights[seen.inner] + rule.log_weight)
    rough = roughness(shares, level) > 1
    # Nodes lie far apart in a heavy tail, which may hold another peak.
    factor = max(_FINER_RULE[level], spare_density(rough.size, level))
    for times in (factor, 2 * factor) if factor > 1 and (seen.dense or rough.any()) else ():
        finer = _sinh_nodes(peak, tails, len(rule.nodes) * times, min(level + 1, len(_FINER_RULE) - 1))
        seen = seen.with_inner(finer.nodes, height(finer.nodes))
        shares, finer_integral = shares_of(seen.heights[seen.inner] + finer.log_weight)
        rough |= abs(finer_integral - log_integral) > _ALLOWED_CHANGE[level]
        if not rough.any() or times > _MOST_REFINEMENT:
            break
        assert finer.misfit
        if (finer.misfit(shares) <= 1).all() and not missed_peaks(seen.heights, seen.inner, depth).any():
            return replace(finer, irregular=bool(summits(seen.heights)[0].sum(0).max() > 1)), seen, np.zeros_like(rough)
    if rough.any() or missed_peaks(seen.heights, seen.inner, depth).any():
        seen = completed(height, peak.position, seen)
        rough |= missed_peaks(seen.heights, seen.inner, depth).any(0)
    return rule, seen, rough & (seen.heights.max(0) > IMPOSSIBLE)


def _one_peak_rule(peak: Peak, tails: Array, infer: Inference, checked: bool) -> Rule:
    few = not (checked or infer.level or infer.moments) and nodes_if_nearly_normal(peak, tails, COVERED_DEPTH[0])
    if few:
        standard, log_weight = (down_first_axis(part, peak.spread.ndim) for part in hermite_rule(few))
        misfit = partial(drift, coordinates=standard.reshape(1, -1))
        return Rule(peak.position + standard * peak.spread, log_weight + np.log(peak.spread), misfit)
    return _sinh_nodes(peak, tails, AXIS_NODES[1][infer.level] + _MOMENT_NODES * infer.moments, infer.level)


def _interval_rule(infer: Inference, support: Support, survey: bool, narrowed: bool = False) -> Rule:
    """A rule around one peak; and for the units where a survey shows that this will not do, adaptive panels."""
    height, level = support.mass_height, infer.level
    peak = find_peak(height, np.zeros(support.integrand.shape))
    tails = _tails(support, peak, infer)
    rule = _one_peak_rule(peak, tails, infer, survey)
    rule, seen, failed = _surveyed(height, peak, tails, rule, level) if survey else (rule, None, np.False_)
    spikes = seen and spike_edges(support, seen, _ALLOWED_CHANGE[level] / 10, _MOST_PANELS[level] // 6)
    failed = failed | spikes[1] if spikes else failed
    if seen and failed.any():
        near = failed & (seen.points >= peak.position - tails[0]) & (seen.points <= peak.position + tails[1])
        if not narrowed and (within := support.narrowed(seen.points, seen.heights, near)):
            return replace(_interval_rule(infer, within, True, True), misfit=None, irregular=True)
        edges = _first_edges(seen.points, seen.heights, level)
        edges = np.where(failed, np.sort(np.concatenate([edges, spikes[0]]), 0) if spikes else edges, peak.position)
        most = _SEARCH_PANELS if infer.searching or (infer.memory and infer.memory.depth > 1) else _MOST_PANELS[level]
        panels = panel_rule(height, edges, level, covered_depth(infer), most)
        count = max(len(rule.nodes), len(panels[0]))
        u, log_weight = np.where(failed, _padded(*panels, count), _padded(rule.nodes, rule.log_weight, count))
        rule = Rule(u, log_weight, irregular=bool(spikes or (failed & (summits(seen.heights)[0].sum(0) > 1)).any()))
    x, log_slope = support.place(rule.nodes)
    safe = support.place(peak.position, jacobian=False)[0]
    log_weight = np.maximum(rule.log_weight + log_slope, LOG_ZERO)
    rule.nodes, rule.log_weight = support.integrand.without_faults(x, log_weight, safe)
    return rule


def _rule_for_all(
    infer: Inference, integrand: Integrand, low: Array, high: Array, survey: bool, name: str
) -> Rule | None:
    shape = integrand.shape
    if math.prod(shape) < FEWEST_SHARING_UNITS:
        return None
    support = Support(integrand, low, high)
    grids = infer.memory.grids if infer.memory and integrand.concave else {}
    # With no survey, the search for an outer latent's grid ended on that grid, so the inner one was made for it.
    grid = grids.get(name) if infer.memory and infer.memory.depth == 1 else None
    grids[name] = grid = grid or shared_grid(support, infer, survey)
    if grid is None:
        return None
    x, log_slope = support.place(down_first_axis(grid[0], len(shape)))
    if integrand.spikes and has_spikes_between(support, grid[0], infer.level):
        return None
    log_weight = np.broadcast_to(log_slope + math.log(grid[1]), (len(x), *shape))
    return Rule(x, log_weight, grid[2].misfit)


def _open_rule(infer: Inference, integrand: Integrand, low: Array, high: Array, discrete: bool, survey: bool) -> Rule:
    if discrete:
        return count_rule(infer, integrand, low, high)
    support = Support(integrand, low, high)
    if integrand.concave and infer.memory and infer.memory.inner and infer.level < 3:
        survey = False  # it could only find a steep wall, which the check at the next level finds too
    if infer.hard:
        return Rule(_interval_mode(infer, support), np.zeros((1, *integrand.shape)))
    return _interval_rule(infer, support, survey)


def _rule_beside_points(
    infer: Inference, integrand: Integrand, low: Array, high: Array, discrete: bool, survey: bool
) -> Rule:
    """Some units are points or empty. Search among the others only, as one flat list."""
    shape = integrand.shape
    low, high = (np.broadcast_to(end, shape).ravel() for end in (low, high))
    units = np.flatnonzero(low < high)
    exact = (low == high) & np.isfinite(low)
    point = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, 1.0))
    if len(units) + exact.sum() < len(low):
        # The end of an empty interval may lie outside the support, where 1/2 or 1 never does.
        usable = abs(integrand(point.reshape(1, *shape)).ravel()) < -IMPOSSIBLE
        point = np.where(usable | exact, point, 1.0 if discrete else 0.5)

    def among(others: Array, values: Array) -> Array:
        """The searched units' values, beside those of the other units."""
        return np.concatenate([values, np.broadcast_to(others[rest], (len(values), len(rest)))], 1).take(order, 1)

    def searched_density(x: Array) -> Array:
        heights = integrand.log_density(among(point, x).reshape(len(x), *shape))
        return np.broadcast_to(heights, (len(x), *shape)).reshape(len(x), -1).take(units, 1)

    def searched_spikes(x: Array) -> Array:
        assert integrand.spikes
        table = integrand.spikes(among(point, x).reshape(len(x), *shape))
        return table.reshape(*table.shape[:2], len(low)).take(units, 2)

    rest = np.flatnonzero(~(low < high))
    order = np.argsort(np.concatenate([units, rest]), kind="stable")
    rule = Rule(np.zeros((1, 0)), np.zeros((1, 0)), lambda shares: shares[0])
    if len(units):
        part = Integrand(searched_density, units.shape, spikes=integrand.spikes and searched_spikes)
        rule = _open_rule(infer, part, low[units], high[units], discrete, survey)
    x, log_weight = among(point, rule.nodes), among(np.full(len(low), LOG_ZERO), rule.log_weight)
    log_weight[0, exact] = 0.0
    searched = rule.misfit
    misfit = searched and (lambda shares: searched(shares.reshape(len(x), -1).take(units, 1)))
    return Rule(x.reshape(len(x), *shape), log_weight.reshape(len(x), *shape), misfit, rule.irregular)


def _one_hill_rule(infer: Inference, memory: NodeMemory, name: str, support: Support) -> Rule | None:
    """For a density that is log-concave on the scale of its `Support`. None where a survey is needed after all."""
    mass = Integrand(support.mass_height, support.integrand.shape)
    mass = support.integrand if support.whole_line else mass
    rule = None if infer.moments else concave_rule(memory, name, mass)
    rule = rule or unsurveyed_rule(
        memory, name, mass, partial(_one_peak_rule, infer=infer, checked=True), covered_depth(infer)
    )
    if rule is None or support.whole_line:
        return rule
    x, log_slope = support.place(rule.nodes)
    return None if support.integrand.faulty else replace(rule, nodes=x, log_weight=rule.log_weight + log_slope)


def _rule_within_walls(infer: Inference, integrand: Integrand, low: Array, high: Array, survey: bool) -> Rule:
    """Nodes that come near a wall cannot be kept, since it moves with the parameters."""
    if infer.memory:
        infer.memory.sharing = False
    rule = (_open_rule if (low < high).all() else _rule_beside_points)(infer, integrand, low, high, False, survey)
    first, last = rule.nodes.min(0), rule.nodes.max(0)
    clear = (np.minimum(first - low, high - last) >= _CLEAR_OF_WALLS * (last - first)).all()
    return rule if clear else replace(rule, misfit=None)


def quadrature_nodes(
    infer: Inference,
    log_density: LogDensity,
    shape: tuple[int, ...],
    low: Any,
    high: Any,
    discrete: bool = False,
    separable: bool = False,
    name: str = "",
    concave: bool = False,
    concave_in_log: bool = False,
    polynomial: bool = False,
    components: Sequence[Component] = (),
    walls: Sequence[LinearWall] = (),
    spikes: SpikeFinder | None = None,
) -> tuple[Array, Array]:
    """Nodes x and log weights, both [q, *shape], for integrating exp(log_density) over [low, high].

    `log_density` maps [m, *shape] to [m, *shape]. Equal bounds are a point of weight 1, and an empty interval has no
    weight. If `discrete`, the integral is a sum over integers. `separable` says that `log_density` is much quicker at
    points [m, 1, ...] that all units share, and allows x to have that shape. Under a `name`, the nodes may be kept for
    later passes. `concave` says that `log_density` is, `concave_in_log` that it is so in the logarithm of a positive
    latent, and `polynomial` that the model shows no other moments.
    Narrow peaks are sought at the maxima of its `components`, or else by `spikes`.
    """
    shape, memory = tuple(shape), infer.memory
    whole_line = bool(np.all(np.isinf(low) & np.isinf(high)))
    searched = memory is not None and memory.depth > 0
    moments = infer.moments and not (concave and whole_line and ((polynomial and infer.only_shown) or searched))
    given, infer = infer, replace(infer, moments=moments)  # the integrand holds the one that was given
    low, high = np.asarray(low, dtype=float), np.asarray(high, dtype=float)
    if not shape:
        alone = components and (lambda x: spike_table(components, (), infer.level, x[:, 0])[..., None])
        ends = within_walls(walls, low, high, ())
        x, log_weight = quadrature_nodes(
            infer, lambda x: log_density(x[:, 0])[:, None], (1,), *ends, discrete=discrete, spikes=alone or None
        )
        return x[:, 0], log_weight[:, 0]
    if discrete:
        low, high = np.ceil(low), np.floor(high)

    def place(survey: bool) -> Rule:
        finder = partial(spike_table, components, shape, infer.level) if components else spikes
        integrand = partial(Integrand, log_density, shape, concave and whole_line, finder if survey else None)
        if walls and 0 not in shape:
            return _rule_within_walls(infer, integrand(), *within_walls(walls, low, high, shape), survey)
        if not (low < high).all() or 0 in shape:
            return _rule_beside_points(infer, integrand(), low, high, discrete, survey)
        # Nested integrals gain from shared nodes only if all of them have such.
        apart = memory is not None and name in memory.inner and not memory.sharing
        sharing = separable and not (infer.hard or apart) and low.size == high.size == 1
        if sharing and (shared := _rule_for_all(infer, integrand(), low, high, survey, name)):
            return shared
        if memory:
            memory.sharing = False
            one_hill = name and not infer.hard and (concave and whole_line or concave_in_log and not moments)
            if one_hill and (rule := _one_hill_rule(infer, memory, name, Support(integrand(), low, high))):
                return rule
        return _open_rule(infer, integrand(), low, high, discrete, survey)

    rule = given.rule(name, (low, high), place)
    return rule.nodes, rule.log_weight
