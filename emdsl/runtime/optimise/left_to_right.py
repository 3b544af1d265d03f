"""Chains that cannot return to a state once they have left it. A start must put their states in the order of time."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.optimise.settings import TUNING


def left_to_right_orders(space: Space) -> dict[str, Array]:
    """By latent whose moves are held at 0 in that way: its states, from the earliest to the latest."""
    orders = {}
    for latent in space.spec.latents:
        for slot in space.slots.values() if latent.chain and latent.labels else ():
            if slot.domain == "simplex" and slot.parameter.dims[-2:] == (latent.labels,) * 2:
                size = slot.shape[-1]
                reach = (slot.held != 0).reshape(-1, size, size).any(0) | np.eye(size, dtype=bool)
                for _ in range(size.bit_length()):
                    reach = reach @ reach
                if not reach.all():
                    orders[latent.name] = np.argsort(-reach.sum(1), kind="stable")
    return orders


def progress_in_sequence(first: Array) -> Array:
    """How far through its sequence each step is, from 0 to 1."""
    starts = np.flatnonzero(first)
    lengths = np.diff(starts, append=len(first))
    return (np.arange(len(first)) + 0.5 - starts.repeat(lengths)) / lengths.repeat(lengths)


def stretches_in_turn(progress: Array, states: int, rng: np.random.Generator, even: bool) -> Array:
    """A posterior [state, step] in which each state has one stretch of every sequence."""
    cuts = np.cumsum(np.ones(states) if even else rng.gamma(2.0, size=states))
    return (np.searchsorted(cuts[:-1] / cuts[-1], progress) == np.arange(states)[:, None]) + TUNING.leak


def in_order_of_time(posterior: Array, progress: Array, order: Array) -> Array:
    """The posterior [state, step] with its states renamed, so that they come in this order."""
    return posterior[np.argsort(posterior @ progress / posterior.sum(1))][np.argsort(order)]
