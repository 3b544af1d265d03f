"""The score near a point, from a few passes in all, by Louis's identity (1982).

The Hessian of the objective is that of Q, plus the posterior covariance of the complete data's score. Q's comes from
the M-step's largest system, and for parameters that no statistic holds, from the score at fixed statistics.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array, Form, Values
from emdsl.runtime.kernels.contraction import contract
from emdsl.runtime.objective.engine import Engine
from emdsl.runtime.objective.function import Objective, Point
from emdsl.runtime.objective.newton import Piece, piece_entries, piece_places

_FEWEST_VALUES = (20, 100)  # for which this is quicker than a pass for each: without latents, and with them
_LEAST_WORK = 200  # of those passes
_SCORES_IN_A_BLOCK = 400_000  # for each value of the latent
_NEGLIGIBLE_PROBABILITY = 1e-13


class _SystemRecorder:
    """The `step` of an M-step that changes nothing."""

    def __init__(self, objective: Objective, point: Point) -> None:
        assert point.expectation
        self.engine, self.sweep = objective.engine, point.expectation.sweep
        self.p, self.attribute = objective.space.values(point.x), objective.engine.spec.attribute
        self.systems: list[tuple[Sequence[str], Sequence[Piece]]] = [((), ())]
        self.engine.form.m_step(self.p, point.expectation.sums, self.engine.givens, self)

    def __getattr__(self, closed_update: str) -> Callable[..., Array]:
        return lambda name, *_, **__: getattr(self.p, self.attribute[name])

    def curvature(self, names: Sequence[str]) -> list[Piece]:
        code = self.engine.form.curvature
        assert code
        pieces = code.pieces(self.p, self.sweep(code.statistics, self.p), self.engine.givens)
        return [piece for piece in pieces if np.ravel(piece[0])[0] in names]

    def solve(self, names: Sequence[str], gradients: Sequence[Array], curvature: Sequence[Piece]) -> list[Array]:
        self.systems.append((names, curvature))
        return [getattr(self.p, self.attribute[name]) for name in names]

    def newton(self, names: Sequence[str], gradients: Sequence[Array], curvature: Sequence[Piece]) -> list[Array]:
        """Newton steps share no term of Q, so together they are one system."""
        self.systems[0] = [*self.systems[0][0], *names], [*self.systems[0][1], *curvature]
        return [getattr(self.p, self.attribute[name]) for name in names]


def _largest_system(objective: Objective, point: Point) -> tuple[Array, Array]:
    """Its elements, and minus the Hessian of Q among them."""
    space = objective.space
    systems = _SystemRecorder(objective, point).systems
    names, pieces = max(systems, key=lambda system: sum(space.slots[name].held.size for name in system[0]))
    chosen = space.join({name: name in names for name in space.slots}) > 0
    place, size = np.cumsum(chosen) - 1, int(chosen.sum())
    matrix = np.zeros((size, size))
    for *sides, subscripts, array in pieces:
        left, right = (
            space.slots[side].of(place) if isinstance(side, str) else np.stack([space.slots[n].of(place) for n in side])
            for side in sides
        )
        rows, columns = piece_places(left, right, subscripts, array)
        entries = np.ravel(piece_entries(subscripts, array, rows.shape))
        for at, to in [(rows, columns), (columns, rows)][: 1 + (sides[0] != sides[1])]:
            np.add.at(matrix.ravel(), (at * size + to).ravel(), entries)
    return np.flatnonzero(chosen), matrix


def _score_covariance(objective: Objective, form: Form, x: Array) -> tuple[Array, Array]:
    """The free elements, with one of each mirror pair, and the sum over units of their score's posterior covariance."""
    space = objective.space
    mirror = np.arange(space.size)
    for slot in (slot for slot in space.slots.values() if slot.domain == "covariance"):
        slot.of(mirror)[...] = slot.of(mirror).mT.copy()
    own = np.flatnonzero(space.free & (mirror <= np.arange(space.size)))
    twice, total = mirror[own] != own, np.zeros((len(own), len(own)))

    def of_block(*state: Values) -> Array:
        assert form.scores
        probability, weight, by_name = form.scores(*state)
        scores = np.concatenate([by_name[name].reshape(-1, *probability.shape) for name in space.slots])
        mean, covariance = np.zeros((len(own), len(weight))), np.zeros_like(total)
        for value, chance in enumerate(probability):
            likely = np.flatnonzero(chance > _NEGLIGIBLE_PROBABILITY)
            given = scores[:, value].take(likely, 1)
            given = given[own] + given[mirror[own]] * twice[:, None] if twice.any() else given[own]
            mean[:, likely] += given * chance[likely]
            used = np.flatnonzero(given.any(1))  # a class has a score only in its own parameters
            given = given[used] * np.sqrt(chance * weight)[likely]
            covariance[np.ix_(used, used) if len(used) < len(own) else ...] += given @ given.T
        mean *= np.sqrt(weight)
        return np.subtract(covariance, mean @ mean.T, out=covariance)

    for part in _by_short_blocks(objective, form, x, of_block):
        total += part
    return own, total


def _affine_score_covariance(objective: Objective, form: Form, x: Array) -> tuple[Array, Array]:
    """The same, for the elements whose score is affine in one statistic of a conjugate latent."""
    slots = objective.space.slots

    def of_block(*state: Values) -> tuple[list[str], Array]:
        assert form.score_slopes
        covariance, by_name = form.score_slopes(*state)
        length, names = len(covariance) if covariance.ndim > 1 else 1, [name for name in slots if name in by_name]
        slopes = np.concatenate([by_name[name].reshape(-1, length, covariance.shape[-1]) for name in names])
        spread = contract("pan,abn->pbn", slopes, covariance.reshape(length, length, -1))
        return names, np.tensordot(spread, slopes, ((1, 2), (1, 2)))

    parts = _by_short_blocks(objective, form, x, of_block)
    names, total = next(parts)
    for _, part in parts:
        total += part
    return np.r_[tuple(slots[name].span for name in names)], total


def _by_short_blocks(objective: Objective, form: Form, x: Array, function: Callable[..., Any]) -> Iterator[Any]:
    space, whole = objective.space, objective.engine
    engine = Engine(whole.spec, whole.dataset, form, whole.threads, rows=max(_SCORES_IN_A_BLOCK // space.size, 200))
    return engine.visit(space.values(x), function, objective.level)


class LocalScore:
    """The score where only a few elements have moved, all in `system` or all in `separated`.

    For the former, it is right only in the system's own elements.
    """

    def __init__(self, objective: Objective, point: Point, scored: Form | None) -> None:
        self.objective, self.point, space = objective, point, objective.space
        self.gradient = objective.score(point)
        self._members, self._curvature = _largest_system(objective, point)
        self.system = np.isin(np.arange(space.size), self._members)
        self.separated = ~self.system & (space.join({n: n in objective.engine.form.separated for n in space.slots}) > 0)
        self._own, self._covariance = np.zeros(0, np.intp), np.zeros((0, 0))
        if scored and (self.system | self.separated).sum() >= _FEWEST_VALUES[1]:
            measure = _score_covariance if scored.scores else _affine_score_covariance
            self._own, self._covariance = measure(objective, scored, point.x)
            if not scored.scores:
                covered = np.isin(np.arange(space.size), self._own) & ~space.mask("covariance")
                self.system, self.separated = self.system & covered, self.separated & covered
        elif scored:
            self.system[:] = self.separated[:] = False

    def among(self, elements: Array) -> Array:
        """Minus the Hessian, for some free elements of `system`."""
        at = np.searchsorted(self._members, elements)
        information = self._curvature[np.ix_(at, at)]
        if len(self._own):
            at = np.searchsorted(self._own, elements)
            information -= self._covariance[np.ix_(at, at)]
        return information

    def at(self, x: Array, change: Array) -> Array:
        if len(moved := np.flatnonzero(change[self._members])):
            score = self.gradient.copy()
            score[self._members] -= change[self._members[moved]] @ self._curvature[moved]
        else:
            score = self.objective.score(replace(self.point, x=x))
        moved = np.flatnonzero(change[self._own])
        score[self._own] += change[self._own[moved]] @ self._covariance[moved]
        return score


def local_score(objective: Objective, point: Point, values: int) -> LocalScore | None:
    """None where the E-step has no code for it, or a pass for each value is quicker."""
    engine: Any = objective.engine
    form, hidden = engine.form, not engine.form.complete
    scored = next((each for each in (form, engine.spec.general) if (each.scores or each.score_slopes) and hidden), None)
    if hidden and (not scored or engine.dataset.in_parts or objective.hard or objective.invent):
        return None
    if values < _FEWEST_VALUES[hidden] or values * objective.cost < _LEAST_WORK:
        return None
    try:
        return LocalScore(objective, point, scored)
    except np.linalg.LinAlgError:
        return None
