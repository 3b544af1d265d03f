"""The posterior of a finite latent of the rows, where a pass needs only its sums over them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.chains.lane_products import LaneScales
from emdsl.runtime.kernels.inference import Inference, finite_posterior, product_posterior


@dataclass
class UnformedJoint:
    """An array [state, n] of joint densities, or of their `logs`."""

    form: Callable[[], Array]
    # Given how often each row counts: the posterior, or what gives its totals by feature; and the log-likelihood.
    summed: Callable[[Array | None], tuple[Any, float] | None]
    give_up: Callable[[], None]  # to be told that the sums were not enough
    logs: bool

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self.form()

    def posterior(self, infer: Inference, name: str) -> tuple[Array, Array]:
        return (finite_posterior if self.logs else product_posterior)(infer, name, self.form())

    @cached_property
    def formed_after_all(self) -> tuple[Array, Array]:
        self.give_up()
        return self.posterior(Inference(), "")


@dataclass
class Unformed:
    """One result of `finite_posterior`, of which the `sums` over rows are known, with each counted `copies` times."""

    joint: UnformedJoint
    result: int
    copies: Array | None
    sums: Any

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self.joint.formed_after_all[self.result], copy=copy)


def _by_sums(infer: Inference, name: str, joint: UnformedJoint, copies: Array | None) -> tuple[Any, Any]:
    if infer.hard or infer.invented or infer.in_full or (found := joint.summed(copies)) is None:
        return joint.posterior(infer, name)
    r, loglik = found
    return Unformed(joint, 0, copies, r) if isinstance(r, dict) else r, Unformed(joint, 1, copies, loglik)


def linear_posterior(infer: Inference, name: str, log_joint: Array | UnformedJoint, copies: Array | None) -> Any:
    """`finite_posterior` of `Features.combination`. Its results serve `Features.totals` and `sum_over_rows`."""
    if isinstance(log_joint, UnformedJoint):
        return _by_sums(infer, name, log_joint, copies)
    return finite_posterior(infer, name, log_joint)


def looked_up_posterior(infer: Inference, name: str, joint: Array | UnformedJoint, copies: Array | None) -> Any:
    """Like `linear_posterior`, of `Features.product`."""
    if isinstance(joint, UnformedJoint):
        return _by_sums(infer, name, joint, copies)
    return product_posterior(infer, name, joint)


def sum_over_rows(values: Array | Unformed | LaneScales, copies: Array | None) -> Any:
    if isinstance(values, LaneScales) and copies is None:
        return values.values.sum()
    if isinstance(values, Unformed) and values.copies is copies:
        return values.sums
    return np.asarray(values).sum() if copies is None else np.dot(values, copies)
