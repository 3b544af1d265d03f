"""Small array operations that generated code uses, where NumPy's own would take several lines."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO, Array
from emdsl.runtime.kernels.contraction import flat_labels
from emdsl.runtime.kernels.functions import inverse_and_logdet, lgamma, stack
from emdsl.runtime.kernels.inference import Inference
from emdsl.runtime.kernels.quadrature.peaks import down_first_axis
from emdsl.runtime.kernels.quadrature.scalar import quadrature_nodes

_INTERVAL_LEVEL = 3  # of the quadrature for a truncated distribution's mass, which nothing checks later
_MODERATE_LOG = 16.0  # its rounding costs a logarithm near 0 about one digit
_KINK_WIDTH = 1e-9
_CONSTANT_NODES: dict[int, tuple[Array, Array]] = {}


def indicator(condition: Any) -> Array:
    return np.asarray(condition, dtype=float)


def filled_out(values: Any, shape: tuple[int, ...]) -> Array:
    """`values`, with its axes of length 1 repeated to at least `shape`."""
    full = np.broadcast_shapes(np.shape(values), shape)
    return (
        np.asarray(values, dtype=float)
        if np.shape(values) == full
        else np.broadcast_to(values, full).astype(float, "C")
    )


def unless_all_ones(weight: Array) -> Array | None:
    return None if (weight == 1).all() else weight


def weighted(values: Array, weight: Array | None) -> Array:
    return values if weight is None else values * weight


def elements(array: Array, *positions: Any) -> Array:
    """`array[positions]`, where an axis of length 1 stands for equal elements."""
    return array[tuple(at if length > 1 else at * 0 for at, length in zip(positions, array.shape))]


def elements_along_last(array: Array, *positions: Any) -> Array:
    """`elements`, with all of the axes before those of `positions`."""
    lead, shape = array.shape[: -len(positions)], array.shape[-len(positions) :]
    flat = flat_labels(tuple(at if length > 1 else at * 0 for at, length in zip(positions, shape)), shape)
    return array.reshape(*lead, -1).take(flat, -1)


def pick(choice: Any, *options: Any) -> Array:
    """`options[choice]`, element by element."""
    both = stack(choice, *options)
    return np.take_along_axis(both[1:], both[:1].astype(np.intp), 0)[0]


def any_from_here_on(values: Array, previous: Array) -> Array:
    """1 where this step or a later one of its sequence has a value above 0. Time is the first axis."""
    previous = previous.ravel()
    marked, earlier = np.broadcast_to(values > 0, (len(previous), *values.shape[1:])).copy(), previous
    while (marked > marked[previous]).any():  # each round reaches twice as far back
        steps, *others = np.nonzero(marked)
        marked[(earlier[steps], *others)] = True
        earlier = earlier[earlier]
    return indicator(marked)


def gap_slots(seen: Array) -> tuple[Array, Array, Array]:
    """Give each empty cell of the vectors seen[:, ...] a slot.

    Returns which cell is in which slot [cell, slot, ...], the idle slots as a diagonal matrix, and the number of slots.
    """
    rank = np.cumsum(seen == 0, axis=0)
    slots = down_first_axis(np.arange(rank.max(initial=1)), seen.ndim - 1)
    selects = (seen == 0)[:, None] & (rank[:, None] == slots + 1)
    idle = (slots[:, None] == slots) & (slots >= rank[-1])
    return indicator(selects), indicator(idle), np.full(seen.shape[1:], float(len(slots)))


def log_sum_exp(values: Array) -> Array:
    """A normaliser, over the first axis. It is 0 where there is no mass, so what it divides stays impossible."""
    top = values.max(0)
    return np.where(top < IMPOSSIBLE, 0.0, top + np.log(np.exp(values - top).sum(0)))


def log_softmax(values: Array) -> Array:
    """Over the first axis. The largest comes out near 0 however large the values are."""
    with np.errstate(all="ignore"):
        log_total = np.log(np.exp(values, dtype=float).sum(0))
    if abs(log_total).max(initial=0.0) < _MODERATE_LOG:
        return values - log_total
    below = np.subtract(values, values.max(0), dtype=float)
    below -= np.log(np.exp(below).sum(0))
    return below


def log_choose(n: Any, k: Any) -> Array:
    possible = np.less_equal(k, n)
    return np.where(
        possible, lgamma(n + 1.0) - lgamma(k + 1.0) - lgamma(np.where(possible, n - k + 1.0, 1.0)), LOG_ZERO
    )


def covariance_score(covariance: Array, scatter: Array, count: Any) -> Array:
    """The gradient of `-count/2 logdet C - tr(C^-1 scatter)/2`. Subtracting first keeps digits near a singular C."""
    matrices = covariance.reshape(-1, *covariance.shape[-2:]).transpose(1, 2, 0)
    inverse = inverse_and_logdet(matrices)[0].transpose(2, 0, 1).reshape(covariance.shape)
    return inverse @ (scatter - np.asarray(count)[..., None, None] * covariance) @ inverse / 2


def kink_curvature(x: Any) -> Array:
    """1 / |x|, the curvature of the parabola that touches |x| from above, kept finite at the kink."""
    size = np.abs(x)
    return 1 / np.maximum(size, _KINK_WIDTH * np.mean(size) + 1e-300)


def interval_nodes(
    log_density: Callable[[Array], Array],
    shape: tuple[int, ...],
    low: Any,
    high: Any,
    discrete: bool,
    searching: bool = False,
    constant: int | None = None,
) -> tuple[Array, Array]:
    """`constant` is the hash of an integral that holds only numbers, as a prior's often does. It is searched once."""
    infer = Inference(level=_INTERVAL_LEVEL, searching=searching)
    place = partial(quadrature_nodes, infer, log_density, shape, low, high, discrete)
    if constant is None:
        return place()
    nodes, log_weight = _CONSTANT_NODES[constant] = _CONSTANT_NODES.get(constant) or place()
    return nodes.copy(), log_weight.copy()


def steps_back(previous: Array, steps: int) -> Array:
    """The position that many steps before each, from that of the one before, by repeated squaring."""
    previous = previous.astype(np.intp)
    result = np.arange(len(previous))
    while steps:
        result, previous, steps = previous[result] if steps % 2 else result, previous[previous], steps // 2
    return result


def refuse_where(failure: Any, message: str) -> Array:
    if np.any(failure):
        raise InputError(message)
    return np.zeros(np.shape(failure))
