"""The messages that enter each lane of a finite chain, so that all lanes can then run side by side.

They come from products of the lanes' transfer matrices, at K times the cost of a pass. Most chains forget where they
began, which is cheaper to exploit where K is large; that is verified at every cut, never assumed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.chains.chain_steps import ChainSteps
from emdsl.runtime.kernels.chains.sequences import Lanes, Sequences

_StepsT = TypeVar("_StepsT", bound=ChainSteps)
_LONGEST_WARM_UP = 200
_FEWEST_GUESSED_LANES = 100
_MEMORY_STEPS = 120  # a lane this long outlasts the memory of most chains


@dataclass(frozen=True)
class ChainCosts:
    """Rough nanoseconds, which choose among routes that all give the same answer."""

    calls: float  # the interpreter's share of one step of one pass
    message: float  # one row of one message
    transfer: float  # one row of a transfer matrix
    product: float  # one lane's share of the tree of products


def _chain_stretches(steps: ChainSteps, most: int, backward: bool) -> list[range]:
    order = range(steps.lanes.length)[:: -1 if backward else 1]
    most = min(most, steps.period)
    return [order[low : low + most] for low in range(0, len(order), most)]


def _handed_on(steps: ChainSteps, leaving: Array, backward: bool) -> Array:
    entering = steps.flat_message()
    if backward:
        entering[..., :-1] = leaving[..., 1:]
    else:
        entering[..., 1:] = leaving[..., :-1]
    return entering


def _entering_by_forgetting(steps: ChainSteps, backward: bool, passes: int) -> Array | None:
    """Runs each lane from what its neighbour gave in the last pass, until all lanes rejoin their last tracks."""
    stretches = _chain_stretches(steps, 16, backward)
    entering = steps.flat_message()
    track: dict[int, Array] = {}
    for _ in range(passes):
        message = entering.copy()
        for index, stretch in enumerate(stretches):
            message = steps.advance(message, stretch, backward)
            steps.normalise(message)
            if stretch.start // 16 != stretch.stop // 16 or index == len(stretches) - 1:
                if index in track and steps.agree(message, track[index]):
                    return entering
                track[index] = message.copy()
        entering = _handed_on(steps, message, backward)
    return None


def _lane_transfers(steps: ChainSteps, backward: bool) -> Array:
    """Each lane's transfer matrix, with the lanes in the order in which the messages pass them."""
    _, batch, states, count = steps.local.shape
    transfer = np.full((states, batch, states, count), steps.zero)
    for state in range(states):
        transfer[state, :, state] = steps.one
    for stretch in _chain_stretches(steps, steps.period, backward):
        transfer = steps.advance(transfer, stretch, backward)
        steps.normalise(transfer, (0, 2))
    return transfer[..., ::-1] if backward else transfer


def _leaving_by_products(steps: ChainSteps, transfer: Array, closed: Array | None) -> Array:
    """What leaves each lane [1, batch, state, lane], when a flat message enters the first. Overwrites `transfer`.

    A `closed` lane ignores what enters it, so that an impossible sequence cannot drown the digits of the next.
    """

    def combine(earlier: slice, later: slice) -> tuple[Array, Array | None]:
        product = steps.product(transfer[..., earlier], transfer[..., later])
        if closed is None:
            return product, None
        return np.where(closed[later], transfer[..., later], product), closed[earlier] | closed[later]

    count = transfer.shape[-1]
    if count > 2 and transfer.size * len(transfer) > (8192 if steps.reversible else 2048):
        pairs, closed_pairs = combine(slice(0, count - 1, 2), slice(1, None, 2))
        steps.normalise(pairs, (0, 2))
        leaving = np.empty((1, *transfer.shape[1:]))
        leaving[..., :1] = steps.total(transfer[..., :1], 0)
        leaving[..., 1::2] = _leaving_by_products(steps, pairs, closed_pairs)
        leaving[..., 2::2] = steps.product(leaving[..., 1:-1:2], transfer[..., 2::2])
    else:  # doubling does more arithmetic in fewer calls
        reach = factors = 1
        while reach < count:
            transfer[..., reach:], now_closed = combine(slice(None, -reach), slice(reach, None))
            if closed is not None:
                closed = np.append(closed[:reach], now_closed)  # type: ignore[arg-type]
            reach, factors = 2 * reach, 2 * factors
            if 2 * factors > steps.period:
                steps.normalise(transfer, (0, 2))
                factors = 1
        leaving = steps.total(transfer, 0)
    steps.normalise(leaving)
    return leaving


def _entering_by_transfers(steps: ChainSteps, directions: list[bool]) -> list[Array]:
    if steps.reversible:
        transfer = _lane_transfers(steps, False)
        both = np.concatenate([transfer, transfer.swapaxes(0, 2)[..., ::-1]], axis=1)
        leaving = _leaving_by_products(steps, both, None).reshape(2, *transfer.shape[1:])
        return [_handed_on(steps, leaving[1, ..., ::-1] if back else leaving[0], back) for back in directions]
    entering = []
    for backward in directions:
        order = slice(None, None, -1 if backward else 1)
        leaving = _leaving_by_products(steps, _lane_transfers(steps, backward), steps.lanes.has_start[order])
        entering.append(_handed_on(steps, leaving[0, ..., order], backward))
    return entering


def _lane_length(sequences: Sequences, balanced: float) -> int:
    # An odd length keeps the columns of a transposition out of each other's cache lines.
    return sequences.lane_length or min(int(balanced) | 1, sequences.rows)


def guess_entering(
    sequences: Sequences, batch: int, costs: ChainCosts, build: Callable[[Lanes], _StepsT]
) -> tuple[_StepsT, list[Array]] | None:
    """Like `enter_lanes`, from the last few steps of each neighbouring lane alone. `guesses_hold` must confirm them."""
    reach, work = min(sequences.warm_up, sequences.longest), sequences.rows * batch
    length = _lane_length(sequences, max(2 * reach, math.sqrt(work * costs.message * reach / (40 * costs.calls))))
    uncut = sequences.equally_long and sequences.longest < 2 * length
    if sequences.warm_up > _LONGEST_WARM_UP or sequences.rows < _FEWEST_GUESSED_LANES * length or uncut:
        return None
    steps, entering = build(sequences.lanes(length)), []
    for backward in (False, True):
        message, order = steps.flat_message(), range(length)[:: -1 if backward else 1]
        for left in [(reach - 1) % length + 1] + [length] * ((reach - 1) // length):
            for low in range(length - left, length, steps.period):
                message = steps.advance(message, order[low : low + steps.period], backward)
                steps.normalise(message)
            message = _handed_on(steps, message, backward)
        entering.append(message)
    return steps, entering


def guesses_hold(steps: ChainSteps, entering: list[Array], leaving: list[Array]) -> bool:
    """Whether each lane, run in full, hands its neighbour what that assumed. If so, all are as exact as the first."""
    for message in leaving:
        steps.normalise(message)
    return steps.agree(leaving[0][..., :-1], entering[0][..., 1:]) and steps.agree(
        leaving[1][..., 1:], entering[1][..., :-1]
    )


def enter_lanes(
    sequences: Sequences, batch: int, costs: ChainCosts, build: Callable[[Lanes], _StepsT], both_ways: bool = True
) -> tuple[_StepsT, list[Array]]:
    """Lays the rows out in lanes. Gives their steps, and the forward and backward messages that enter them."""
    directions = [False, True] if both_ways else [False]
    work = sequences.rows * batch
    length = _lane_length(sequences, math.sqrt(work * costs.product / (3 * costs.calls)))
    by_transfers = work * (costs.transfer + costs.product / length) + 3 * length * costs.calls
    uncut = sequences.longest if sequences.equally_long else sequences.rows
    by_whole_sequences = 2 * uncut * costs.calls if sequences.lane_length in (0, uncut) else math.inf
    exact = 0 if sequences.lane_length == uncut else min(by_transfers, by_whole_sequences)

    long_length = _lane_length(sequences, max(_MEMORY_STEPS, math.sqrt(work * costs.message / costs.calls)))
    one_pass = len(directions) * (work * costs.message + long_length * costs.calls)
    steps = None
    if 2.5 * one_pass < exact:
        steps = build(sequences.lanes(long_length))
        entering: list[Array] = []
        for backward in directions:
            message = _entering_by_forgetting(steps, backward, min(int(exact / one_pass), 32))
            if message is None:
                break
            entering.append(message)
        else:
            return steps, entering
    if by_whole_sequences <= by_transfers:
        steps = build(sequences.lanes(uncut))
    elif steps is None:
        steps = build(sequences.lanes(length))
    if steps.lanes.has_cuts:
        return steps, _entering_by_transfers(steps, directions)
    return steps, [steps.flat_message() for _ in directions]
