"""Poisson counts whose sum is seen: what their posterior needs beyond its means."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.functions import lgamma, log
from emdsl.runtime.kernels.inference import Inference


def most_probable_split(infer: Inference, total: Any, seen: Any, *rates: Array, vectors: tuple[bool, ...]) -> list[Any]:
    """For hard inference: the log of the product of rate^x / x! at the best split, and each count there.

    `vectors` says which rates have an axis of their own. Where the total is not seen, each count is at its own mode.
    """
    if not infer.hard:
        return [np.zeros((1,) * np.ndim(part)) for part in (total, *rates)]
    parts = [rate if vector else np.asarray(rate)[None] for rate, vector in zip(rates, vectors)]
    batch = np.broadcast_shapes(np.shape(total), *[part.shape[1:] for part in parts])
    rate = np.concatenate([np.broadcast_to(part, (len(part), *batch)) for part in parts])
    counts = np.floor(rate * np.where(seen, total / np.maximum(rate.sum(0), 1e-300), 1.0))
    # Each count is at least its mean rounded down, and the few left over go one by one where they gain most.
    while (short := np.logical_and(seen, counts.sum(0) + 0.5 < total)).any():
        best = (rate / (counts + 1)).argmax(0)
        counts += short * np.equal.outer(np.arange(len(rate)), best)
    pieces = np.split(counts, np.cumsum([len(part) for part in parts])[:-1])
    peak = (counts * log(rate) - lgamma(counts + 1)).sum(0)
    return [peak, *[piece if vector else piece[0] for piece, vector in zip(pieces, vectors)]]


def poisson_log_factorial(rate: Any) -> Array:
    """E lgamma(X + 1), where X ~ Poisson(rate)."""
    reach = 8 * np.sqrt(rate) + 12
    first, stride = np.maximum(np.floor(rate - reach), 0), np.ceil(reach / 50)
    total, weighted = np.zeros(np.shape(rate)), np.zeros(np.shape(rate))
    for node in range(math.ceil(np.max(2 * reach / stride)) + 1):
        log_factorial = lgamma(first + node * stride + 1)
        mass = np.exp((first + node * stride) * log(rate) - rate - log_factorial)
        total, weighted = total + mass, weighted + mass * log_factorial
    return weighted / total
