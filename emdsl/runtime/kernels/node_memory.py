"""Keep a block's nodes from one pass to the next, for as long as the posterior on them shows that they still serve."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from emdsl.runtime.base.spec import Array

_Posterior = TypeVar("_Posterior")

ROUGH_LEVEL = -1  # level 0 with `Inference.rough`
GLANCE_LEVEL = -100  # the fewest nodes, and no survey: enough to tell a far worse point from a good one
_TOLERATED_GROWTH = 1.5  # of a misfit that was above 1 already when the nodes were placed
_GROSS_MISFIT = 4.5  # a greater one may be as large as it can get, and would then never grow


@dataclass
class Rule:
    """Nodes and log weights. `misfit` maps the posterior on them to a number for each unit, above 1 if they fail."""

    nodes: Array
    log_weight: Array
    misfit: Callable[[Array], Array] | None = None  # None where the posterior cannot tell
    irregular: bool = False  # the survey found several peaks, or an end of the support
    # In place of `misfit`, for nodes that are only a guess until the posterior on them has passed this test.
    verify: Callable[[Array], bool] | None = None
    sides: tuple[Array, Array, Array] | None = None  # of a vector's walls; see `vector_quadrature_nodes`


@dataclass
class NormalGuess:
    """What has been learnt of a latent's log-concave posteriors, from which the next Gauss-Hermite rule is made."""

    centre: Array
    spread: Array
    count: Callable[[], int] | None = None  # works out the nodes that their shape calls for
    fewest: int = 0  # more than have just failed
    fresh: bool = False  # `centre` and `spread` were measured at these parameters and outer nodes
    failures: int = 0  # since nodes last passed
    skewed: bool = False  # in this E-step, plain Newton steps have failed to find the peaks
    abandoned: bool = False  # the posteriors are too far from normal


@dataclass
class _Kept:
    rule: Rule
    bounds: tuple[Any, ...]
    allowed: Array | None = None
    passed: bool = False  # its `verify`, in this run of the E-step

    @property
    def is_verified(self) -> bool:
        return self.passed or self.rule.verify is None


class NodeMemory:
    """The rules of one block at one level, by latent. Inner nodes depend on outer ones, and are dropped with them."""

    def __init__(self, most_bytes: int, level: int) -> None:
        self.most_bytes, self.level = most_bytes, level
        self.surveys = level != GLANCE_LEVEL
        self.kept: dict[str, _Kept] = {}  # outer latents first
        self.guesses: dict[str, NormalGuess] = {}
        self.grids: dict[str, Any] = {}  # of shared nodes, as this run last found them
        self.depth = 1  # how many placements are under way, one inside another; 1 too between E-steps
        self.locating = False  # the outermost of them only looks for the peak of a log-concave density
        self.moved = False  # this run has placed some nodes anew
        self.runs = 0  # before this one, of this E-step
        self.failed = False
        self.inner: set[str] = set()  # latents that are integrated for each node of another
        self.sharing = True  # no integral of this E-step has given each unit nodes of its own
        self.irregular: set[str] = set()  # latents that must be surveyed even during such a search
        self.rough: set[str] = set()  # log-concave latents whose plain rule has failed its check
        self.ambiguous: set[str] = set()  # latents with two integrals, whose posteriors cannot be told apart
        self._met: set[str] = set()  # in this run

    def e_step(self, run: Callable[[], _Posterior]) -> _Posterior:
        """Run an E-step on the kept nodes, and again on new ones until they pass."""
        for runs in itertools.count():
            reusing, irregular, ambiguous = bool(self.kept), len(self.irregular), len(self.ambiguous)
            self.runs = runs
            posterior = self._run(run)
            sound = list(itertools.takewhile(lambda name: self.kept[name].is_verified, self.kept))
            surprised = len(self.ambiguous) > ambiguous or (len(self.kept) > 1 and len(self.irregular) > irregular)
            stale = (reusing and self.failed) or surprised
            if not stale and len(sound) == len(self.kept):
                break
            self.kept = {} if stale else {name: self.kept[name] for name in sound}
        # A survey multiplies the cost of nested integrals. At level 0, which the fit checks against level 1, only the
        # first E-step has one.
        rules = [kept.rule for kept in self.kept.values()]
        self.surveys = self.surveys and (self.level > 0 or sum(len(rule.nodes) > 1 for rule in rules) < 2)
        size = sum(each.nbytes for rule in rules for each in (rule.nodes, rule.log_weight) if each.strides[-1])
        unchecked = any(kept.allowed is None and not kept.passed for kept in self.kept.values())
        if self.failed or unchecked or size > self.most_bytes:
            self.kept = {}
        for name, guess in list(self.guesses.items()):
            guess.fresh, guess.skewed, guess.failures, guess.fewest = False, False, 0, 0
            if guess.abandoned or 2 * guess.centre.nbytes > self.most_bytes:
                del self.guesses[name]
        return posterior

    def _run(self, run: Callable[[], _Posterior]) -> _Posterior:
        self.sharing = self.sharing or not self.kept
        self.failed, self.moved, self.depth, self._met, self.grids = False, False, 0, set(), {}
        try:
            return run()
        except BaseException:
            self.kept, self.guesses = {}, {}
            raise
        finally:
            self.depth, self.locating = 1, False

    def rule(self, name: str, bounds: tuple[Any, ...], place: Callable[[bool], Rule]) -> Rule:
        """The kept rule, or `place(survey)`. While an outer latent is searched, a rough inner integral will do."""
        if self.depth:
            self.inner.add(name)
            return self._placed(place, name in self.irregular)
        if name in self._met:
            self.ambiguous.add(name)
        self._met.add(name)
        if name not in self.ambiguous and (kept := self.kept.get(name)):
            if not all(map(np.array_equal, bounds, kept.bounds)):  # they move with the parameters
                self.failed, self.most_bytes = True, -1
            kept.passed = False
            return kept.rule
        rule = self._placed(place, self.surveys or name in self.irregular)
        self.kept[name], self.moved = _Kept(rule, bounds), True
        if rule.irregular:
            self.irregular.add(name)
        return rule

    def _placed(self, place: Callable[[bool], Rule], survey: bool) -> Rule:
        self.depth += 1
        rule = place(survey)
        self.depth -= 1
        return rule

    def check(self, name: str, posterior: Array) -> None:
        kept = None if self.depth or self.failed or name in self.ambiguous else self.kept.get(name)
        if kept is not None and kept.rule.verify is not None:
            kept.passed = kept.rule.verify(posterior)
        if kept is None or kept.rule.misfit is None:
            return
        misfit = kept.rule.misfit(posterior)
        if kept.allowed is None:
            kept.allowed = np.clip(_TOLERATED_GROWTH * misfit, 1.0, _GROSS_MISFIT)
        self.failed |= not (misfit <= kept.allowed).all()
