"""Keep a block's nodes from one pass to the next, for as long as the posterior on them shows that they still serve."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from emdsl.runtime.base.spec import Array

_Posterior = TypeVar("_Posterior")

_TOLERATED_GROWTH = 1.5  # of a misfit that was above 1 already when the nodes were placed


@dataclass
class Rule:
    """Nodes and log weights. `misfit` maps the posterior on them to a number for each unit, above 1 if they fail."""

    nodes: Array
    log_weight: Array
    misfit: Callable[[Array], Array] | None = None  # None where the posterior cannot tell
    irregular: bool = False  # the survey found several peaks, or an end of the support


@dataclass
class _Kept:
    rule: Rule
    bounds: tuple[Any, ...]
    allowed: Array | None = None


class NodeMemory:
    """The rules of one block at one level, by latent. Inner nodes depend on outer ones, so all are kept, or none."""

    def __init__(self, most_bytes: int, level: int) -> None:
        self.most_bytes, self.level = most_bytes, level
        self.surveys = True
        self.kept: dict[str, _Kept] = {}
        self.depth = 1  # how many placements are under way, one inside another; 1 too between E-steps
        self.reusing = self.failed = False
        self.inner: set[str] = set()  # latents that are integrated for each node of another
        self.sharing = True  # no integral of this E-step has given each unit nodes of its own
        self.irregular: set[str] = set()  # latents that must be surveyed even during such a search

    def e_step(self, run: Callable[[], _Posterior]) -> _Posterior:
        """Run an E-step on the kept nodes, and again on new ones if they fail."""
        while True:
            self.reusing, self.failed, self.depth = bool(self.kept), False, 0
            self.sharing, irregular = True, len(self.irregular)
            try:
                posterior = run()
            except BaseException:
                self.kept = {}
                raise
            finally:
                self.depth = 1
            again = (self.reusing and self.failed) or (len(self.kept) > 1 and len(self.irregular) > irregular)
            arrays = [each for kept in self.kept.values() for each in (kept.rule.nodes, kept.rule.log_weight)]
            size = sum(each.nbytes for each in arrays if each.strides[-1])
            unchecked = any(kept.allowed is None for kept in self.kept.values())
            # A survey multiplies the cost of nested integrals. At level 0, which the fit checks against level 1, only
            # the first E-step has one.
            self.surveys = self.surveys and (again or self.level > 0 or len(self.kept) < 2)
            if again or self.failed or unchecked or size > self.most_bytes:
                self.kept = {}
            if not again:
                return posterior

    def rule(self, name: str, bounds: tuple[Any, ...], place: Callable[[bool], Rule]) -> Rule:
        """The kept rule, or `place(survey)`. While an outer latent is searched, a rough inner integral will do."""
        if self.depth:
            self.inner.add(name)
            return self._placed(place, name in self.irregular)
        if self.reusing:
            if not all(map(np.array_equal, bounds, self.kept[name].bounds)):  # they move with the parameters
                self.failed, self.most_bytes = True, -1
            return self.kept[name].rule
        self.failed |= name in self.kept  # two integrals over one latent cannot be told apart
        rule = self._placed(place, self.surveys or name in self.irregular)
        self.kept[name] = _Kept(rule, bounds)
        if rule.irregular:
            self.irregular.add(name)
        return rule

    def _placed(self, place: Callable[[bool], Rule], survey: bool) -> Rule:
        self.depth += 1
        rule = place(survey)
        self.depth -= 1
        return rule

    def check(self, name: str, posterior: Array) -> None:
        kept = None if self.depth or self.failed else self.kept.get(name)
        if kept is None or kept.rule.misfit is None:
            return
        misfit = kept.rule.misfit(posterior)
        if kept.allowed is None:
            kept.allowed = np.maximum(_TOLERATED_GROWTH * misfit, 1.0)
        self.failed |= not (misfit <= kept.allowed).all()
