"""Where the E-step has many optima, each pass starts from the q of the nearest parameters that a climb still holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from emdsl.runtime.base.spec import Array, Values
from emdsl.runtime.kernels.inference import FactorMemory, Inference

_SAME_PARAMETERS = 1e-22  # a squared relative distance


class Ancestor:
    """The factorised q of each block at some parameters."""

    def __init__(self, p: Values, infer: Inference) -> None:
        self.p = {name: np.array(each) for name, each in vars(p).items()}
        self.fine, self.hard = infer.level > 0, infer.hard
        self.invented = False
        self.blocks: dict[int, FactorMemory] = defaultdict(FactorMemory)

    def distance(self, other: Ancestor) -> float:
        def relative(a: Array, b: Array) -> float:
            return np.sum((a - b) ** 2) / (np.sum(a**2) + np.sum(b**2) + 1e-300)

        return np.nan_to_num(sum(relative(values, other.p[name]) for name, values in self.p.items()), nan=np.inf)


class Lineage:
    """An ancestor is forgotten with the last point that holds it, so a rejected step leaves no trace."""

    def __init__(self) -> None:
        self._living: WeakValueDictionary[int, Ancestor] = WeakValueDictionary()
        self._latest: Ancestor | None = None
        self._born = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Lineage, ()

    def next(self, p: Values, infer: Inference, invented: bool, fitted: Sequence[Array]) -> Ancestor:
        """The pass after an invented posterior starts from that, however far the parameters then move.

        `fitted` is the q of a fit, by block, which is tried where no other is at hand.
        """
        new, latest = Ancestor(p, infer), self._latest
        living = [latest] if latest and latest.invented else [x for x in self._living.values() if not x.invented]
        if parent := min(reversed(living), key=new.distance, default=None):
            same = not parent.invented and parent.fine >= new.fine and parent.hard == new.hard
            settled = same and new.distance(parent) < _SAME_PARAMETERS
            new.fine = parent.fine if settled else new.fine
            for number, each in parent.blocks.items():  # where q is first refined, fresh starts compete with it
                finer = new.fine > parent.fine and not parent.invented
                new.blocks[number] = FactorMemory(suggested=each.found) if finer else FactorMemory(each.found, settled)
        else:
            new.blocks.update({n: FactorMemory(suggested=each) for n, each in enumerate(fitted)})
        new.invented, self._born = invented, self._born + 1
        self._latest = new
        self._living[self._born] = new
        return new
