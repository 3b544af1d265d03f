"""How an E-step is to be taken, and the posterior of a finite latent."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, LOG_ZERO, Array, SamplingReport
from emdsl.runtime.kernels.functions import log
from emdsl.runtime.kernels.node_memory import GLANCE_LEVEL, ROUGH_LEVEL, NodeMemory, Rule

# A state this far below the best has probability 0. Smaller numbers would slow down exp and every later product.
_NEGLIGIBLE_LOG = -500.0
LEAST_PRODUCT = 1e-290  # of probabilities; a smaller one may have underflowed in part


@dataclass
class FactorMemory:
    """The natural parameters of a block's factorised q, from one pass to the next."""

    start: Array | None = None
    settled: bool = False  # they were found at these very parameters
    suggested: Array | None = None  # they may belong to other data
    found: Array | None = None


def roughly(level: int) -> int:
    """The negative level that stands for this one with `Inference.rough`, and the reverse."""
    return -1 - level


@dataclass
class Inference:
    """`infer` in generated code."""

    hard: bool = False  # take the most probable value of each latent instead of its distribution
    level: int = 0  # of quadrature: a higher level has more nodes
    # (name, shape) -> positive weights that replace a finite latent's posterior to make a start, or None to keep it
    invented: Callable[[str, tuple[int, ...]], Array | None] | None = None
    in_full: bool = False  # also make the parts of the posterior that only questions about a fit need
    moments: bool = False  # posterior moments will be asked for, which need nodes farther out in the tails
    only_shown: bool = False  # they are those of the model's own latents and `let`s, which the compiler has seen
    filtered: bool = False  # each step of a chain is given only the steps up to it; for its marginals alone
    memory: NodeMemory | None = None  # the block's quadrature nodes, from earlier passes
    factors: FactorMemory | None = None
    rough: bool = False  # a cheaper approximation will do; a level from `roughly` says the same
    glancing: bool = False  # set by `GLANCE_LEVEL`
    searching: bool = False  # the integral only helps to place the nodes of an outer one
    climbing: bool = False  # after a long step, an iterative rule may stop a little short
    # If given, a rule that approximates corrects itself by importance sampling where it can, and says here how it went.
    reports: list[SamplingReport] | None = None

    def __post_init__(self) -> None:
        if self.level < 0:
            self.glancing = self.level == GLANCE_LEVEL
            self.level, self.rough = 0 if self.glancing else roughly(self.level), True

    @property
    def node_level(self) -> int:
        """That of the `NodeMemory`."""
        return GLANCE_LEVEL if self.glancing else ROUGH_LEVEL if self.rough and not self.level else self.level

    def rule(self, name: str, bounds: tuple[Any, ...], place: Callable[[bool], Rule]) -> Rule:
        """`NodeMemory.rule`. For a start, nodes follow the true posterior, as an invented one is noise among them."""
        invented, self.invented = self.invented, None
        try:
            placed = place if invented is None else lambda survey: place(False)
            return self.memory.rule(name, bounds, placed) if self.memory and name else placed(True)
        finally:
            self.invented = invented

    def integrating(self) -> Inference:
        """For a probability that the model itself needs, which is neither maximised nor invented."""
        return replace(self, hard=False, invented=None)


def _invented_posterior(weights: Array, log_joint: Array) -> tuple[Array, Array]:
    r = np.maximum(weights, 1e-200, out=np.empty(np.broadcast_shapes(weights.shape, log_joint.shape)))
    if not log_joint.min(initial=0.0) >= IMPOSSIBLE:
        possible, log_joint = ~(log_joint < IMPOSSIBLE), np.maximum(log_joint, LOG_ZERO)
        r *= possible | ~possible.any(0)
    r /= r.sum(0)
    return r, np.einsum("k...,k...->...", r, log_joint)


def _most_probable_state(joint: Array) -> tuple[Array, Array]:
    """Ties go to the first state."""
    best = joint.max(0)
    r = (joint == best).astype(float)
    if r.sum() != best.size:
        r = np.equal.outer(np.arange(len(joint)), joint.argmax(0)).astype(float)
    return r, best


def finite_posterior(infer: Inference, name: str, log_joint: Array) -> tuple[Array, Array]:
    """The probabilities of the states, which are on the first axis, and the log normaliser. Overwrites `log_joint`."""
    if infer.invented is not None and (weights := infer.invented(name, log_joint.shape)) is not None:
        return _invented_posterior(weights, log_joint)
    if infer.hard:
        return _most_probable_state(log_joint)
    r = log_joint if log_joint.flags.carray and log_joint.dtype == float else np.array(log_joint, float, order="C")
    least, shift = r.min(initial=0.0), None
    if not least - r.max(initial=0.0) > _NEGLIGIBLE_LOG:  # otherwise all are near enough to 0 for exp
        if least == -np.inf:
            np.maximum(r, LOG_ZERO, out=r)
        shift = r.max(0)
        r -= shift
        least = r.min()
    if least > _NEGLIGIBLE_LOG:
        np.exp(r, out=r)
    else:
        np.maximum(r, np.full(r.shape[1:], _NEGLIGIBLE_LOG), out=r)  # NumPy is quicker with an array than a number
        np.exp(r, out=r)
        r -= np.exp(_NEGLIGIBLE_LOG)
    total = r.sum(0)
    r *= 1.0 / total
    if infer.memory:
        infer.memory.check(name, r)
    return r, np.log(total) if shift is None else np.log(total) + shift


def product_posterior(infer: Inference, name: str, joint: Array) -> tuple[Array, Array]:
    """`finite_posterior`, from probabilities instead of their logarithms. Overwrites `joint`."""
    if infer.invented is None and not infer.hard and (total := joint.sum(0)).min(initial=1.0) > LEAST_PRODUCT:
        reusable = joint.flags.carray and joint.dtype == float
        return np.multiply(joint, 1.0 / total, out=joint if reusable else None), np.log(total)
    return finite_posterior(infer, name, log(joint))
