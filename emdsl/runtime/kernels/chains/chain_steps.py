"""One step of a finite chain in all lanes at once, in three arithmetics: probabilities, their logs, and best scores.

A message is [..., batch, state, lane]. A stack of messages, one for each state at the lane's other end, is a transfer
matrix [state, batch, state, lane]. Moves are [previous, current, batch or 1, rows or 1].
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO, Array
from emdsl.runtime.kernels.chains.sequences import Lanes


class ChainPosterior(NamedTuple):
    """The probability of state j at step t - 1 and k at t is `before[j, t] * link[j, k, t] * after[k, t]`."""

    marginal: Array
    before: Array
    link: Array
    after: Array
    log_norm: Array  # its sum over a sequence is the sequence's log-likelihood


class ChainSteps(ABC):
    """What is common to the arithmetics. `local` is [step, batch, state, lane]."""

    one: float
    zero: float
    times: np.ufunc
    period = 1  # the steps that a message can take safely without being normalised
    reversible = False  # the transfer matrices of one direction, transposed, serve the other

    def __init__(self, lanes: Lanes, local: Array) -> None:
        self.lanes, self.local = lanes, local

    @abstractmethod
    def move(self, message: Array, step: int, backward: bool, out: Array | None = None) -> Array:
        """Passes a message over the move that leads into `step`."""

    @abstractmethod
    def total(self, values: Array, axis: int | tuple[int, ...]) -> Array:
        """The sum in this arithmetic, with the axes kept."""

    @abstractmethod
    def normalise(self, values: Array, axis: int | tuple[int, ...] = -2) -> Array:
        """Rescales in place, and returns the scale that was taken out."""

    @abstractmethod
    def product(self, earlier: Array, later: Array) -> Array:
        """The product of transfer matrices, lane by lane."""

    @abstractmethod
    def agree(self, message: Array, other: Array) -> bool:
        """Whether two normalised messages differ by rounding alone, in every state however improbable."""

    def cross(self, message: Array, step: int, backward: bool, out: Array | None = None) -> Array:
        """Like `move`, but nothing passes from one sequence to another."""
        moved = self.move(message, step, backward, out)
        starting = self.lanes.starting.get(step)
        if starting is not None:
            separate = message.ndim == 3 or not self.reversible
            moved[..., starting] = self.one if separate else self.total(message[..., starting], -2)
        return moved

    def advance(self, message: Array, steps: range, backward: bool) -> Array:
        """Takes a message through some steps, and overwrites it on the way."""
        spare = np.empty_like(message)
        for step in steps:
            if backward:
                self.times(message, self.local[step], out=message)
            message, spare = self.cross(message, step, backward, spare), message
            if not backward:
                self.times(message, self.local[step], out=message)
        return message

    def flat_message(self) -> Array:
        return np.full(self.local.shape[1:], self.one)


def _moves_by_lane(lanes: Lanes, moves: Array) -> Array:
    """[step, batch, A, B, lane] from [A, B, batch, rows]."""
    split = lanes.split(moves.reshape(-1, *moves.shape[2:]))
    return split.reshape(lanes.length, -1, *moves.shape[:2], lanes.count)


class ScaledSteps(ChainSteps):
    """Probabilities. Each step's largest `local` is 1, and every link lies between `weakest` and 1.

    Then a step shrinks a message by `weakest` at most, and no state's future is more than 1 / `weakest` times as likely
    as another's: what underflows between two normalisations can never matter.
    """

    one, zero, times, reversible = 1.0, 0.0, np.multiply, True

    def __init__(self, lanes: Lanes, local: Array, link: Array, weakest: float) -> None:
        super().__init__(lanes, local)
        self.period = max(int(200 / math.log10((len(link) + 1) / weakest)) - 2, 1)
        self._varies = link.shape[-1] > 1
        if self._varies:
            self._link = _moves_by_lane(lanes, link)
        else:
            self._link = np.ascontiguousarray(link[..., 0].transpose(2, 0, 1))
            self._transposed = np.ascontiguousarray(self._link.transpose(0, 2, 1))

    def move(self, message: Array, step: int, backward: bool, out: Array | None = None) -> Array:
        if self._varies:
            pattern = "...jkm,...km->...jm" if backward else "...jkm,...jm->...km"
            return np.einsum(pattern, self._link[step], message, out=out)
        return np.matmul(self._link if backward else self._transposed, message, out=out)

    def total(self, values: Array, axis: int | tuple[int, ...]) -> Array:
        return np.add.reduce(values, axis, keepdims=True)

    def normalise(self, values: Array, axis: int | tuple[int, ...] = -2) -> Array:
        scale = self.total(values, axis)
        values /= scale
        return scale

    def product(self, earlier: Array, later: Array) -> Array:
        if len(later) < 8:
            return np.einsum("ibjm,jbkm->ibkm", earlier, later)
        left, right = (np.ascontiguousarray(factor.transpose(1, 3, 0, 2)) for factor in (earlier, later))
        return (left @ right).transpose(2, 0, 3, 1)

    def agree(self, message: Array, other: Array) -> bool:
        return not (np.abs(message - other) > 1e-13 * other + 1e-120).any()


def moves_into_states(log_move: Array) -> tuple[Array, Array]:
    """For each state, the states that can lead to it [slot, state], and those moves [slot, state, batch, rows].

    There are only as many slots as the busiest state needs: two, in a chain that runs from left to right.
    """
    barred: Array = log_move.max(axis=(2, 3)) < IMPOSSIBLE
    slots = max(len(barred) - int(barred.sum(axis=0).min()), 1)
    sources = np.argsort(barred, axis=0, kind="stable")[:slots]
    return sources, log_move[sources, np.arange(len(barred))]


class BestSteps(ChainSteps):
    """Log scores, of which a sum keeps the best."""

    one, zero, times = 0.0, LOG_ZERO, np.add

    def __init__(self, lanes: Lanes, local: Array, log_move: Array) -> None:
        super().__init__(lanes, local)
        self._log_move = log_move
        self._tables: dict[bool, tuple[Array, Array]] = {}

    def candidates(self, message: Array, step: int, backward: bool) -> tuple[Array, Array]:
        """The sources [slot, state] of each state, and the score through each [..., slot, state, lane]."""
        if backward not in self._tables:
            sources, moves = moves_into_states(self._log_move.swapaxes(0, 1) if backward else self._log_move)
            varies = moves.shape[-1] > 1
            self._tables[backward] = (
                sources,
                _moves_by_lane(self.lanes, moves) if varies else moves.transpose(2, 0, 1, 3)[None],
            )
        sources, moves = self._tables[backward]
        scores = message.take(sources, axis=-2)
        scores += moves[step % len(moves)]
        return sources, scores

    def move(self, message: Array, step: int, backward: bool, out: Array | None = None) -> Array:
        return self._collapse(self.candidates(message, step, backward)[1], -3, out)

    def _collapse(self, scores: Array, axis: int, out: Array | None = None) -> Array:
        """Sums over an axis, and may overwrite `scores`."""
        return np.maximum.reduce(scores, axis, out=out)

    def total(self, values: Array, axis: int | tuple[int, ...]) -> Array:
        assert isinstance(axis, int)
        return np.expand_dims(self._collapse(values.copy(), axis), axis)

    def normalise(self, values: Array, axis: int | tuple[int, ...] = -2) -> Array:
        scale = np.maximum.reduce(values, axis, keepdims=True)
        values -= scale
        np.maximum(values, LOG_ZERO, out=values)
        return scale

    def product(self, earlier: Array, later: Array) -> Array:
        later = later.swapaxes(0, 1)
        if earlier.size * later.shape[1] < 1 << 16:
            return self._collapse(earlier[..., None, :] + later, -3)
        return np.stack([self._collapse(row[..., None, :] + later, -3) for row in earlier])

    def agree(self, message: Array, other: Array) -> bool:
        return not (np.abs(message - other) > 1e-13 - 4e-15 * other).any()


class LogSteps(BestSteps):
    """Log probabilities: slower than scaled ones, but nothing is ever lost."""

    def _collapse(self, scores: Array, axis: int, out: Array | None = None) -> Array:
        peak = np.maximum.reduce(scores, axis, keepdims=True)
        scores -= peak
        np.maximum(scores, -50.0, out=scores)  # adds nothing to a sum of 1 or more, and spares exp its slow path
        result = np.add.reduce(np.exp(scores, out=scores), axis, out=out)
        np.log(result, out=result)
        result += peak.squeeze(axis)
        return result
