"""The posterior of a chain of finite latents.

Below `finite_chain`, `log_local` is [state, batch, rows] and `log_move` [previous, current, batch or 1, rows or 1].
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO, MAX_CHAIN_STATES, Array
from emdsl.runtime.kernels.chains.chain_cuts import ChainCosts, enter_lanes
from emdsl.runtime.kernels.chains.chain_steps import BestSteps, ChainPosterior, LogSteps, moves_into_states
from emdsl.runtime.kernels.chains.lane_products import LinearLocal
from emdsl.runtime.kernels.chains.scaled_chain import scaled_chain
from emdsl.runtime.kernels.chains.sequences import ChainAxes, Lanes, Sequences
from emdsl.runtime.kernels.contraction import contract


def finite_chain(
    infer: Any, name: str, sequences: Sequences | None, log_local: Array, log_move: Array, states: int = 1
) -> ChainPosterior:
    """Smooths a chain whose state spans `states` axes; with `infer.hard`, finds its best path.

    `log_local` [K, *batch, T] holds all terms of one step, and may be overwritten. `log_move` [K, K, *batch, T] goes
    from the previous state to the current one, and is ignored at first steps. Without `sequences`, time comes before
    the batch axes. Factors beyond `marginal` mean something only as a product; `link` may vary along any axis.
    """
    return _chain_posterior(infer, name, sequences, np.asarray(log_local), log_move, states, False, None)


def chain_with_move_totals(
    infer: Any,
    name: str,
    sequences: Sequences,
    log_local: Array | LinearLocal,
    log_move: Array,
    weight: Array | None,
    factors: bool,
    states: int = 1,
) -> tuple[Array, ...]:
    """`finite_chain`, and then the expected count of each move [K, K, *batch], with each row counted `weight` times.

    Unless the `factors` are wanted, they may be left out, which saves most of the work of smoothing.
    """
    plain = not (factors or infer.hard or infer.invented or infer.filtered or sequences.needs_logs)
    if isinstance(log_local, LinearLocal) and plain and log_move.shape == (*[len(log_local.coefficients)] * 2, 1):
        if lanewise := scaled_chain(sequences, log_local, log_move[..., None], True, weight):
            marginal, before, counts, after, log_norm = lanewise
            marginal, log_norm = (at[..., 0, :] if isinstance(at, np.ndarray) else at for at in (marginal, log_norm))
            return marginal, before, counts[..., 0], after, log_norm, counts[..., 0, 0]
        sequences.needs_logs = True
    log_local = np.asarray(log_local)
    found = _chain_posterior(infer, name, sequences, log_local, log_move, states, not factors, weight)
    if not found.before.size:
        return *found, found.link[..., 0]
    size, shape = math.prod(log_local.shape[:states]), found.link.shape[: 2 * states] + found.before.shape[states:-1]
    before, after = (part.reshape(size, -1, sequences.rows) for part in (found.before, found.after))
    link = np.broadcast_to(found.link, (*shape, found.link.shape[-1])).reshape(size, size, -1, found.link.shape[-1])
    totals = contract("jbt,jkbt,kbt->jkb", before if weight is None else before * weight, link, after)
    return *found, totals.reshape(shape)


def _chain_posterior(
    infer: Any,
    name: str,
    sequences: Sequences | None,
    log_local: Array,
    log_move: Array,
    states: int,
    totals: bool,
    weight: Array | None,
) -> ChainPosterior:
    """With `totals`, `before` and `after` may come back empty, and `link` is then the count of each move."""
    core, move_shape = log_local.shape[:states], log_move.shape[2 * states :]
    size, shape = math.prod(core), np.broadcast_shapes(log_local.shape[states:], move_shape)
    if core + shape != log_local.shape:  # only the moves depend on the nodes of an outer latent
        log_local = np.broadcast_to(log_local, core + shape).copy()
    if size > MAX_CHAIN_STATES:
        declared = " and ".join(dict.fromkeys(each.partition("#")[0] for each in name.split(", ")))
        raise InputError(f"the chain of {declared} has {size} joint states, and the limit is {MAX_CHAIN_STATES}")
    axes = ChainAxes(sequences, shape, interleave=True)
    sequences = axes.sequences
    invented = infer.invented(name, (size, *shape)) if infer.invented else None
    if log_move.shape[: 2 * states] != core + core:
        log_move = np.broadcast_to(log_move, core + core + move_shape)
    log_local = axes.flatten(log_local.reshape(size, *shape), 1)
    log_move = axes.flatten(log_move.reshape(size, size, *move_shape), 2)
    if log_move.shape[-1] > 1:
        # What stands at first steps is arbitrary. A copy of a real move leaves the moves' range and pattern alone.
        log_move = log_move.copy()
        longer = np.flatnonzero(sequences.starts != np.arange(len(sequences.starts)))
        real = longer[0] if len(longer) else len(sequences.starts)
        log_move[..., sequences.starts] = log_move[..., real, None] if real < sequences.rows else 0.0

    if invented is not None:
        weights = axes.flatten(np.broadcast_to(np.maximum(invented, 1e-200), (size, *shape)), 1)
        result = _invented_chain(sequences, weights, log_local, log_move)
    elif infer.filtered:
        steps, _, messages, _ = _log_forward(LogSteps, sequences, log_local, log_move)
        forward = np.exp(steps.lanes.join(messages))
        result = _log_chain(sequences, log_local, log_move)._replace(marginal=forward / forward.sum(0))
    elif infer.hard:
        result = _best_chain(sequences, log_local, log_move)
    else:
        scaled = scaled_chain(sequences, log_local, log_move, totals, weight)
        sequences.needs_logs = scaled is None
        result = scaled or _log_chain(sequences, log_local, log_move)
    cores = (core, core, core + core, core, ())
    return ChainPosterior(*[axes.restore(part, own) if part.size else part for part, own in zip(result, cores)])


def _one_step_later(sequences: Sequences, values: Array) -> Array:
    result = values.take(sequences.previous, -1)
    result[..., sequences.starts] = 0.0
    return result


def _through_link(before: Array, link: Array) -> Array:
    """The sum over j of `before[j] * link[j, k]`."""
    if link.shape[-1] > 1:
        return np.einsum("j...,jk...->k...", before, link)
    return np.matmul(np.ascontiguousarray(link[..., 0].T), before.swapaxes(0, 1)).swapaxes(0, 1)


def _invented_chain(sequences: Sequences, weights: Array, log_local: Array, log_move: Array) -> ChainPosterior:
    barred = log_local < IMPOSSIBLE
    marginal = np.where(barred & ~barred.all(axis=0), 0.0, weights)
    marginal /= marginal.sum(axis=0)
    before = _one_step_later(sequences, marginal)
    allowed = log_move >= IMPOSSIBLE
    score = log_local + _through_link(before, np.where(allowed, log_move, 0.0))
    return ChainPosterior(marginal, before, allowed.astype(float), marginal.copy(), (marginal * score).sum(axis=0))


def _log_forward(
    kind: type[BestSteps], sequences: Sequences, log_local: Array, log_move: Array
) -> tuple[BestSteps, list[Array], Array, Array]:
    """The steps, the messages that enter the lanes, the normalised forward messages, and their log scales."""
    size, batch, _ = log_local.shape
    summing = kind is LogSteps
    each = 4 if summing else 1.5
    per_message = each * size * (len(moves_into_states(log_move)[0]) + 2)
    costs = ChainCosts(5000 * each, per_message, size * per_message, 100 + 2 * each * size**3)

    def build(lanes: Lanes) -> BestSteps:
        local = lanes.split(log_local)
        return kind(lanes, np.maximum(local, LOG_ZERO, out=local), log_move)

    log_move = np.maximum(log_move, LOG_ZERO)
    steps, entering = enter_lanes(sequences, batch, costs, build, both_ways=summing)
    filtered, scales = np.empty_like(steps.local), np.empty_like(steps.local[:, :, :1])
    message = entering[0]
    for step, local in enumerate(steps.local):
        message = steps.cross(message, step, False, filtered[step])
        message += local
        scales[step] = steps.normalise(message)
    return steps, entering, filtered, scales


def _log_chain(sequences: Sequences, log_local: Array, log_move: Array) -> ChainPosterior:
    """The forward-backward recursion on logs."""
    steps, (_, backward), filtered, scales = _log_forward(LogSteps, sequences, log_local, log_move)
    smoothed = np.empty_like(filtered)
    for step in range(len(filtered) - 1, -1, -1):
        np.add(filtered[step], backward, out=smoothed[step])
        backward = steps.cross(backward + steps.local[step], step, True)
        steps.normalise(backward)
    steps.normalise(smoothed)
    marginal, filtered, log_norm = (steps.lanes.join(values) for values in (smoothed, filtered, scales))
    np.exp(marginal, out=marginal)
    marginal /= marginal.sum(axis=0)
    log_norm[..., sequences.ends] += steps.total(filtered[..., sequences.ends], 0)

    # The pair's probability is the marginal of the current state, shared among the states that lead to it.
    log_before = _one_step_later(sequences, np.where(marginal > 1e-40, filtered, LOG_ZERO))
    steps.normalise(log_before, 0)
    before, link = np.exp(log_before), np.exp(log_move - log_move.max(axis=(0, 1)))
    reach = _through_link(before, link)
    lost = reach < 1e-200
    lost[..., sequences.starts] = False
    if (marginal[lost] > 1e-30).any():  # no factors within the range of a float exist, so the link takes it all
        link = log_before[:, None] + log_move
        steps.normalise(link, 0)
        np.exp(link, out=link)
        link *= log_move >= IMPOSSIBLE
        before, reach = np.ones_like(before), link.sum(axis=0)
    before[..., sequences.starts] = 0.0
    after = np.divide(marginal, reach, out=np.zeros_like(marginal), where=reach >= 1e-200)
    return ChainPosterior(marginal, before, link, after, log_norm[0])


def _best_path(steps: BestSteps, entering: Array, best: Array) -> Array:
    """Follows the best moves backwards: first from every state that each lane might end in, then from the right one."""
    length, batch, size, count = best.shape
    paths = np.empty(best.shape, np.int16)
    state = np.broadcast_to(np.arange(size)[:, None], best.shape[1:])
    batches, lanes = np.arange(batch)[:, None, None], np.arange(count)
    for step in range(length - 1, -1, -1):
        paths[step] = state
        # At a cut, the neighbour's own last message decides, so that ties break one way.
        message = best[step - 1] if step else np.concatenate([entering[..., :1], best[-1, ..., :-1]], axis=-1)
        sources, scores = steps.candidates(message, step, False)
        state = sources[scores.argmax(axis=1)[batches, state, lanes], state]
        starting = steps.lanes.starting.get(step)
        if starting is not None:
            state[..., starting] = message[..., starting].argmax(axis=1, keepdims=True)

    # `last` maps the final state of a lane `reach` further on to each lane's own. The last lane's map is constant.
    last = np.roll(state, -1, axis=-1)
    last[..., -1] = best[-1, ..., -1].argmax(axis=1, keepdims=True)
    reach = 1
    while reach < count:
        last[..., :-reach] = last[batches, last[..., reach:], lanes[:-reach]]
        reach *= 2
    return steps.lanes.join(np.take_along_axis(paths, last[None, :, :1], axis=2))[0]


def _best_chain(sequences: Sequences, log_local: Array, log_move: Array) -> ChainPosterior:
    """The most probable path, as a posterior that is certain of it."""
    steps, (entering,), best, scales = _log_forward(BestSteps, sequences, log_local, log_move)
    path = _best_path(steps, entering, best)
    batches, rows = np.arange(log_move.shape[2])[:, None], np.arange(log_move.shape[3])
    score = log_move[path.take(sequences.previous, -1), path, batches, rows]
    score[:, sequences.starts] = np.nan if np.isnan(scales).any() else 0.0  # the path may avoid a NaN, but must tell
    score += np.take_along_axis(log_local, path[None], axis=0)[0]
    marginal = (path == np.arange(len(log_local))[:, None, None]).astype(float)
    return ChainPosterior(
        marginal, _one_step_later(sequences, marginal), np.ones(log_move.shape), marginal.copy(), score
    )
