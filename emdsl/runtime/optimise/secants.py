"""The memory of limited-memory BFGS, with the EM step as its preconditioned gradient."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.optimise.settings import TUNING


@dataclass
class LocalSlopes:
    """What is known at a point, in the chart's coordinates."""

    u: Array
    gradient: Array
    target: Array  # the M-step's result
    em: Array  # the way there
    spent: Array  # the coordinates that are to stay where they are

    @property
    def em_gain(self) -> float:
        return float(self.gradient @ self.em)


class Secants:
    """Recent steps, with the falls of the gradient and of the EM step over each. The newest replaces the oldest."""

    def __init__(self, size: int) -> None:
        room = int(np.clip(TUNING.remembered_values // max(size, 1), *TUNING.remembered_steps))
        self._rows = np.empty((3, room, size))
        # Of the matrix of each step times each fall that is no older, which is triangular: its diagonal and inverse.
        self._products, self._inverse = np.empty(room), np.zeros((room, room))
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, len(self._products))

    def clear(self) -> None:
        self._added = 0

    def for_more_data(self, growth: float) -> Secants:
        other = Secants(self._rows.shape[2])
        for number in range(self._added - len(self), self._added):
            step, fall, em_fall = self._rows[:, number % len(self._products)]
            other.add(step, growth * fall, em_fall)
        return other

    def add(self, step: Array, fall: Array, em_fall: Array) -> None:
        place, self._added = self._added % len(self._products), self._added + 1
        self._rows[0, place], self._rows[1, place], self._rows[2, place] = step, fall, em_fall
        count = len(self)
        products, inverse = self._rows[0, :count] @ fall, self._inverse[:count, :count]
        inverse[place] = inverse[:, place] = 0.0  # what is left is the inverse without the oldest
        inverse[:, place] = inverse @ products / -products[place]
        self._products[place], inverse[place, place] = products[place], 1 / products[place]

    def direction(self, slopes: LocalSlopes, factor: Array | None, least_stretch: float) -> Array:
        """The two loops of L-BFGS, as two triangular solves."""
        count, newest = len(self), (self._added - 1) % len(self._products)
        steps, falls, em_falls = self._rows[0, :count], self._rows[1, :count], self._rows[2, :count]
        products, inverse = self._products[:count], self._inverse[:count, :count]
        weights = inverse @ (steps @ slopes.gradient)
        if factor is None:
            first = slopes.em - weights @ em_falls
            first *= min(max(products[newest] / (falls[newest] @ em_falls[newest]), least_stretch), 10.0)
        else:
            first = factor @ ((slopes.gradient - weights @ falls) @ factor)
        return first + ((products * weights - falls @ first) @ inverse) @ steps
