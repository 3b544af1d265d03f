"""Questions that are answered by fitting again: profiles, the bootstrap, and some parameters on new data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import cache
from numbers import Integral
from typing import Any, TypeVar
from warnings import warn

import numpy as np

from emdsl.runtime.analysis.evaluation import Evaluation
from emdsl.runtime.analysis.frames import estimate_in_frames
from emdsl.runtime.analysis.intervals import normal_quantile
from emdsl.runtime.analysis.resampling import resampled, simulated, with_own_frames, written_out
from emdsl.runtime.api.command import terminal_progress
from emdsl.runtime.api.keywords import refuse_unknown_name
from emdsl.runtime.api.listing import Listing, Tabular, data_frame, element_title
from emdsl.runtime.api.quantities import Axes, element_places, parameters_of, quantities_of
from emdsl.runtime.base.faults import FitError, InputError, option
from emdsl.runtime.base.processes import map_on_cores
from emdsl.runtime.base.spec import Array
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.restricted import integrated_elements
from emdsl.runtime.optimise.estimate import Estimate, Options
from emdsl.runtime.optimise.presentation import keeps_held, relabelling

_Outcome = TypeVar("_Outcome")

_NEAR_AN_EDGE = 1e-9  # as a share of the way there
_MOST_WIDENINGS = 30
_ROOT_TOLERANCE = 1e-4  # of the signed root of the deviance

Progress = Callable[[str, int, float], None] | None


def whole_number(keyword: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{option(keyword)} takes a whole number of at least {least}, not {value!r}")
    return int(value)


def fitted_again(fit: Any, dataset: Dataset, init: Any = None, fixed: Any = None, seed: int = 0) -> Estimate:
    """As the fit was made, on one thread."""
    options = Options(
        init=init, fixed={**fit.fixed, **(fixed or {})}, seed=seed, hard=fit.hard, reml=fit.reml, threads=1
    )
    found = estimate_in_frames(fit.spec, with_own_frames(dataset), options)
    if found.interrupted:
        raise KeyboardInterrupt
    return found


def run_all(
    stage: str, task: Callable[[int], _Outcome], count: int, threads: int | None, progress: Progress
) -> list[_Outcome]:
    outcomes = []
    with nullcontext(progress) if progress else terminal_progress() as show:
        for outcome in map_on_cores(task, count, None if threads is None else whole_number("threads", threads, 1)):
            outcomes.append(outcome)
            if show:
                show(f"{stage}, of {count}", len(outcomes), math.nan)
    return outcomes


def surviving(outcomes: list[_Outcome | None]) -> list[_Outcome]:
    """Those of a bootstrap's draws that had a valid fit."""
    kept = [each for each in outcomes if each is not None]
    if not kept:
        raise FitError("none of the bootstrap's data sets has a valid fit")
    if lost := len(outcomes) - len(kept):
        warn(f"{lost} of the bootstrap's {len(outcomes)} data sets had no valid fit, and are left out", stacklevel=5)
    return kept


def _profile_end(excess: Callable[[float], float], value: float, guess: float, bound: float) -> float:
    """Where `excess`, which is negative at `value`, crosses 0 on the way to `bound`; or else the bound."""
    from scipy.optimize import brentq

    last = bound + _NEAR_AN_EDGE * (value - bound) if math.isfinite(bound) else bound
    inner, outer = value, guess
    for _ in range(_MOST_WIDENINGS):
        outer = min(outer, last) if bound > value else max(outer, last)
        if excess(outer) >= 0:
            return brentq(
                lambda at: 0.0 if abs(excess(at)) < _ROOT_TOLERANCE else excess(at),
                inner,
                outer,
                xtol=1e-7 * abs(outer - inner),
            )
        if outer == last:
            break
        inner, outer = outer, value + 4 * (outer - value)
    return bound


def profile_rows(
    fit: Any, asked: Any, dataset: Dataset, level: float, threads: int | None, progress: Progress
) -> Listing:
    """Each end of an interval is where the best objective, with that value held, has fallen by half of chi-square."""
    space, reach = Space(fit.spec, dataset.givens, fit.fixed), normal_quantile(level)
    x, rows, elements = space.join(fit.params), Listing(labelled=2), []
    for each in quantities_of(fit, asked):
        rows += each.rows(np.linalg.norm(each.root(fit.uncertainty()), axis=1), level)
        elements += element_places(each).tolist()
    if fit.reml and integrated_elements(space)[elements].any():
        raise InputError(f"a restricted likelihood has no profile in its coefficients; fit without {option('reml')}")
    bounds = parameters_of(fit, fit.params).bounds()
    top = fitted_again(fit, dataset, fit.params).objective

    def end(number: int) -> float:
        row, at, side = rows[number // 2], elements[number // 2], number % 2
        value, bound, start = float(x[at]), float(bounds[side][at]), [fit.params]
        slot = next(slot for slot in space.slots.values() if slot.span.start <= at < slot.span.stop)
        if not space.free[at] or value == bound:
            return value if space.free[at] else math.nan

        @cache
        def excess(held: float) -> float:
            if held == value:
                return -reach
            fixed = slot.of(np.where(np.arange(space.size) == at, held, space.join({slot.name: slot.held})))
            try:
                found = fitted_again(fit, dataset, start[0], {slot.name: fixed})
            except (FitError, InputError):  # no point of the domain has this value
                return reach
            if (root := math.sqrt(max(2 * (top - found.objective), 0.0))) < reach:
                start[0] = found.params
            return min(root - reach, reach)

        wald = row["upper" if side else "lower"]
        guess = wald if abs(wald - value) < 1e3 * row["stderr"] else value + (side - 0.5) * max(abs(value), 1e-3)
        return _profile_end(excess, value, guess, bound)

    ends = run_all("ends of profiles", end, 2 * len(rows), threads, progress)
    for row, lower, upper in zip(rows, ends[::2], ends[1::2]):
        row.update(lower=lower, upper=upper)
    return rows


class BootstrapDraws(Tabular, dict[str, Array]):
    """By name, the parameters of each refit. The draws are the first axis, and `axes` labels the others."""

    axes: dict[str, Axes]

    def _columns(self) -> Iterable[tuple[str, tuple[Any, ...], Array]]:
        for name, values in self.items():
            for index in np.ndindex(values.shape[1:]):
                yield name, tuple(labels[at] for at, (_, labels) in zip(index, self.axes[name])), values[(..., *index)]

    def table(self, level: float = 0.95) -> Listing:
        """A row for each value: the mean and the standard deviation of its draws, and their central interval."""
        normal_quantile(level)
        rows = Listing(labelled=2)
        for name, labels, draws in self._columns():
            lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2]).tolist()
            spread = float(draws.std(ddof=1)) if len(draws) > 1 else math.nan
            rows.append(
                dict(name=name, labels=labels, mean=float(draws.mean()), stderr=spread, lower=lower, upper=upper)
            )
        return rows

    def to_frame(self) -> Any:
        """A pandas frame, with a row for each draw."""
        return data_frame({element_title(name, labels): draws for name, labels, draws in self._columns()})


def _matched(fit: Any, dataset: Dataset, found: Estimate) -> dict[str, Array]:
    """A refit with its classes relabelled, so that its posterior overlaps most with that under the fit."""
    from scipy.optimize import linear_sum_assignment

    spec, space = fit.spec, Space(fit.spec, dataset.givens, fit.fixed)
    latents = {
        dim.name: [each.name for each in spec.latents if each.labels == dim.name]
        for dim in spec.dims
        if dim.exchangeable
    }
    x, posteriors = space.join(found.params), []
    for params in (fit.params, found.params) if latents else ():
        evaluation = Evaluation(spec, dataset, params, found.level, 1)
        posteriors.append(evaluation.engine.posteriors(evaluation.values, spec.marginals, level=found.level))
    for dim, names in latents.items():
        size, overlap = dataset.givens.size[dim], np.zeros((dataset.givens.size[dim],) * 2)
        for first, second, block in zip(*posteriors, evaluation.engine.raw):
            for name in first.keys() & names:
                weight = block.weight if first[name].shape[-1] == len(block.weight) else 1.0
                overlap += (first[name] * weight).reshape(size, -1) @ second[name].reshape(size, -1).T
        source = relabelling(space, dim, linear_sum_assignment(np.nan_to_num(overlap), maximize=True)[1])
        x = x[source] if keeps_held(space, source) else x
    return space.named(x)


def bootstrap_draws(
    fit: Any, dataset: Dataset, draws: int, seed: int, threads: int | None, progress: Progress
) -> BootstrapDraws:
    """Each refit starts at the fit, and so keeps its signs."""
    draws, seed, dataset = whole_number("draws", draws, 1), whole_number("seed", seed, 0), written_out(dataset)
    if censored := fit.spec.outcomes_in_inputs:
        warn(
            "the model does not say how its bounds or times arose, so the bootstrap draws units of the data",
            stacklevel=4,
        )

    def refitted(number: int) -> dict[str, Array] | None:
        rng = np.random.default_rng([seed, number])
        data = resampled(dataset, rng) if censored else simulated(dataset, fit.params, rng)
        try:
            return _matched(fit, data, fitted_again(fit, data, fit.params))
        except FitError:
            return None

    kept = surviving(run_all("refits", refitted, draws, threads, progress))
    found = BootstrapDraws({name: np.array([each[name] for each in kept]) for name in fit.params})
    found.axes = {name: fit.axes(name) for name in found}
    return found


def held_for_refit(fit: Any, free: Iterable[str]) -> tuple[dict[str, Array], Mapping[str, Any]]:
    """The values that stay, and the labels that new data must share: all but those that only free parameters have."""
    spec, free = fit.spec, [free] if isinstance(free, str) else list(free)
    for name in free:
        if name not in fit.params:
            raise refuse_unknown_name("parameter", name, fit.params)
    own = {dim.name for dim in spec.dims if dim.labels is None} & {*spec.plates, *(c.labels for c in spec.columns)}
    own -= {dim for each in spec.parameters if each.name not in free for dim in each.dims}
    own &= fit.dims.keys()
    fixed = {name: value for name, value in fit.params.items() if name not in free}
    fixed |= {
        p.name: fit.fixed[p.name]
        for p in spec.parameters
        if p.name in free and p.name in fit.fixed and own.isdisjoint(p.dims)
    }
    return fixed, {dim: labels for dim, labels in fit.params.labels.items() if dim not in own}
