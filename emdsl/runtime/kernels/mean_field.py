"""What generated code calls for the `factorised` rule: the fixed point of the natural parameters' updates.

The way to the update is the natural gradient, so a short enough step along it raises the bound. Anderson's
extrapolation is tried first. No step that lowers the bound is taken.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emdsl.runtime.base.spec import Array, SamplingReport
from emdsl.runtime.kernels.inference import Inference

# Each pair is for a rough q, as at level 0, and for a fine one.
_MOST_SWEEPS = 12, 2000
_LEAST_GAIN = 1e-7, 1e-10
_WARM, _COLD = (0.03, 1e-4), (1e-3, 1e-5)  # a climb stops when a sweep gains this share of all that it has gained
_REMEMBERED_VALUES, _REMEMBERED_SWEEPS = 2_000_000, (3, 20)
_COLD_TRIES, _COLD_VALUES = 16, 20_000  # random starts for the q of finite latents, as long as it is small
_SAME_BOUND = 1e-3
_NORMAL = "linear", "precision"
_SHARPNESS = np.geomspace(100, 1, 40)


class NaturalShape:
    def __init__(self, *sizes: int, latent: str, kind: str) -> None:
        self.sizes, self.latent, self.kind = tuple(map(int, sizes)), latent, kind

    def start(self, rng: np.random.Generator, rank: int) -> Array:
        """Inside the family, and off any symmetry. `rank` counts the axes of the linear term that goes with it."""
        if self.kind in ("weight", "linear"):
            return rng.normal(size=self.sizes)
        if self.kind == "precision" and rank < len(self.sizes):
            return np.broadcast_to(np.eye(self.sizes[0]).reshape(self.sizes[:2] + (1,) * (rank - 1)), self.sizes)
        if self.kind == "move":
            return np.zeros(self.sizes)
        return rng.gamma(100, 0.01, self.sizes) * (-1 if self.kind.endswith("slope") else 1)


class Sweep:
    def __init__(self, bound: Any, *updates: Any) -> None:
        self.bound, self.updates = float(bound), updates


def natural_parameter(state: Sequence[Array], place: int) -> Array:
    return state[place]


class _Visited(NamedTuple):
    state: Array
    bound: float
    step: Array  # to the update


class _Ascent:
    def __init__(self, sweep: Callable[[list[Array]], Sweep], shapes: Sequence[NaturalShape]) -> None:
        self.sweep, self.shapes = sweep, shapes
        self.ends = np.cumsum([math.prod(shape.sizes) for shape in shapes])
        self.signed = self.joined([shape.kind.endswith(("count", "slope")) for shape in shapes])

    def parts(self, state: Array) -> list[Array]:
        return [part.reshape(shape.sizes) for part, shape in zip(np.split(state, self.ends[:-1]), self.shapes)]

    def joined(self, parts: Sequence[Any]) -> Array:
        return np.concatenate([np.broadcast_to(part, s.sizes).ravel() for part, s in zip(parts, self.shapes)])

    def random(self, seed: int) -> Array:
        rng, ranks = np.random.default_rng(seed), {s.latent: len(s.sizes) for s in self.shapes if s.kind == "linear"}
        return self.joined([shape.start(rng, ranks.get(shape.latent, len(shape.sizes))) for shape in self.shapes])

    def at(self, state: Array) -> _Visited:
        try:
            found = self.sweep(self.parts(state))
        except np.linalg.LinAlgError:
            return _Visited(state, -np.inf, np.zeros(state.size))
        step = self.joined(found.updates) - state
        return _Visited(state, found.bound if np.isfinite(found.bound + step.sum()) else -np.inf, step)

    def annealed(self, state: Array) -> Array:
        """Let the finite latents feel each other little by little."""
        finite = self.joined([shape.kind in ("weight", "move") for shape in self.shapes])
        for strength in np.geomspace(0.1, 1, 12):
            state = (state + np.where(finite, strength, 1) * (state + self.at(state).step)) / 2
        return state

    def sharpened(self, state: Array) -> Array:
        """Damped alternating least squares. The spread of a vague q would pull a product of normals to 0."""
        normal = self.joined([shape.kind in _NORMAL for shape in self.shapes])
        state = np.where(normal, _SHARPNESS[0], 1) * state
        for strength in _SHARPNESS:
            state = (2 * state + np.where(normal, strength, 1) * (state + self.at(state).step)) / 3
        return state

    def has_vanished(self, state: Array) -> bool:
        """Whether all the normal means are 0. For a product of three latents that is a maximum, however poor."""
        largest = [(shape.kind, abs(part).max()) for part, shape in zip(self.parts(state), self.shapes)]
        linear, precision = ([size for kind, size in largest if kind == wanted] for wanted in _NORMAL)
        return len(linear) > 1 and max(linear) ** 2 < 1e-4 * max(precision, default=0)

    def _extrapolated(self, history: Sequence[_Visited]) -> Array:
        here = history[-1]
        scale = self.joined([1 / (part.mean() or 1) for part in self.parts(abs(here.state) + abs(history[0].step))])
        changes = np.array([each.step - here.step for each in history[:-1]])
        gram = (scaled := changes * scale) @ scaled.T
        weights = np.linalg.lstsq(gram, -scaled @ (here.step * scale), rcond=1e-12)[0]
        moves = np.array([each.state - here.state for each in history[:-1]]) + changes
        plain = here.state + here.step
        state = plain + weights @ moves
        return np.where(self.signed & (state * np.sign(plain) <= 0.1 * abs(plain)), 0.1 * plain, state)

    def climb(self, start: Array, left_undone: tuple[float, float], fine: bool) -> _Visited:
        here = self.at(start)
        history, first, length, small, resumes, pause = [here], here.bound, 1.0, 0, 0, 1
        room = int(np.clip(_REMEMBERED_VALUES // max(start.size, 1), *_REMEMBERED_SWEEPS))
        for sweep in range(_MOST_SWEEPS[fine]):
            least = _LEAST_GAIN[fine] + 1e-14 * abs(here.bound)
            reached = self.at(self._extrapolated(history)) if history[1:] and sweep >= resumes else None
            if reached and -np.inf < reached.bound < here.bound - least:  # it may only be off a curved ridge
                reached = self.at(reached.state + length * reached.step)
            if reached is None or not reached.bound >= here.bound - least:
                history = history[-3:]
                if reached:  # near a saddle, extrapolation leads back to it
                    resumes, pause = sweep + pause, min(2 * pause, 16)
                reached = self.at(here.state + length * here.step)
                while not reached.bound >= here.bound - least and length > 1e-3:
                    reached = self.at(here.state + (length := length / 2) * here.step)
                length = min(1.0, 1.2 * length)
            else:
                pause = 1
            if not reached.bound > here.bound - least or reached.bound == -np.inf:
                break
            gain, here, history = reached.bound - here.bound, reached, [*history[-room:], reached]
            small = small + 1 if gain <= least or gain < left_undone[fine] * (here.bound - first) < np.inf else 0
            if small > 3 * fine:
                break
        return here


def mean_field(infer: Inference, sweep: Callable[[list[Array]], Sweep], *shapes: NaturalShape) -> list[Array]:
    ascent, memory = _Ascent(sweep, shapes), infer.factors
    start = memory.start if memory and memory.start is not None and memory.start.size == ascent.ends[-1] else None
    fine = infer.level > 0
    if infer.reports is not None:  # nothing corrects this q, so a joint normal block of it draws no samples either
        infer.reports.append(SamplingReport(untrusted=1))
        infer.reports = None
    if infer.invented:
        state = ascent.random(0)
        for _ in range(2):
            state = state + ascent.at(state).step
        for part, shape in zip(ascent.parts(state), shapes):
            if shape.kind in ("weight", "count") and (shares := infer.invented(shape.latent, shape.sizes)) is not None:
                shares = shares / shares.max(0) + 1e-3
                part[...] = 3 * np.log(shares) if shape.kind == "weight" else 20 * shares
    elif memory and start is not None:
        state = start if memory.settled else ascent.climb(start, _WARM, fine).state
        if not memory.settled and ascent.has_vanished(state):
            fresh = ascent.climb(ascent.sharpened(ascent.random(0)), _COLD, fine)
            state = fresh.state if fresh.bound > ascent.at(state).bound + _SAME_BOUND else state
    else:
        size, kinds = ascent.ends[-1], {shape.kind for shape in shapes}
        finite, normal = "weight" in kinds, "linear" in kinds  # normal factors have many optima only by symmetry
        starts = [memory.suggested] if memory and memory.suggested is not None and memory.suggested.size == size else []
        tries = np.clip(_COLD_VALUES // size, 1, _COLD_TRIES) if finite else int(not (starts and normal))
        reached = [ascent.climb(start, _WARM, fine) for start in starts]
        starts = [ascent.annealed(ascent.random(n)) if n % 2 else ascent.random(n) for n in range(tries)]
        starts += [ascent.sharpened(start) for start in starts[:1] if normal and not finite]
        reached += [ascent.climb(start, _COLD, fine) for start in starts]
        state = next(each.state for each in reached if each.bound >= max(q.bound for q in reached) - _SAME_BOUND)
        for _ in range(3 * (fine and normal)):  # their ridge is long, and rises little
            state = ascent.climb(state, _WARM, fine).state
    if memory:
        memory.found = state
    return ascent.parts(state)
