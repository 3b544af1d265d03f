"""Tests of hypotheses. Where a statistic's distribution is not known, there is no p-value, and a note says why."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from emdsl.runtime.analysis.resampling import observed_sums, simulated, with_observations_of, written_out
from emdsl.runtime.api.listing import Listing, Tabular
from emdsl.runtime.api.quantities import Quantities, check_same_restriction, parameters_of, space_of
from emdsl.runtime.api.refitting import Progress, fitted_again, run_all, surviving, whole_number
from emdsl.runtime.base.faults import FitError, InputError, entry_point, option
from emdsl.runtime.base.spec import Array
from emdsl.runtime.dataset.dataset import Dataset

_SAME_LOGLIK = 1e-2
_TOWARDS_AN_EDGE = 1e7  # the factor by which a value is moved, to stand in for its limit


@dataclass(frozen=True, repr=False)
class Hypothesis(Tabular):
    """The outcome of a test. `note` says where `p` comes from, or why it is None."""

    statistic: float
    df: int
    p: float | None
    note: str

    def table(self) -> Listing:
        return Listing([dict(vars(self))], labelled=0)


def _chi_square_tail(statistic: float, *dfs: int) -> float:
    """Of an even mixture. With 0 degrees of freedom the statistic is 0."""
    from scipy.special import chdtrc

    return float(np.mean([chdtrc(df, statistic) if df else statistic < 1e-6 for df in dfs]))


def wald_test(asked: Sequence[Quantities], found: Any) -> Hypothesis:
    """That all the values are 0. Those that are held at 0, or follow from the others, add no degree of freedom."""
    values, roots, inside = list[Array](), list[Array](), True
    for each in asked:
        value, root, (low, high) = each.function(each.x), each.root(found), each.bounds()
        if (held := value == 0).any():  # those that are 0 at any point
            held &= each.function(each.space.settle(1.1 * each.x + 0.1)) == 0
        values.append(value[~held])
        roots.append(root[~held])
        inside &= bool(((low < 0) & (high > 0))[~held].all())
    value, root = np.concatenate(values), np.vstack(roots)
    if not len(value) or np.isnan(root).any():
        note = "a value has no standard error: it is held, on an edge, infinite or not identified"
        return Hypothesis(math.nan, len(value), None, note)
    errors = np.linalg.norm(root, axis=1)
    axes, sizes, _ = np.linalg.svd(root / errors[:, None], full_matrices=False)
    axes, sizes = axes[:, sizes > 1e-7], sizes[sizes > 1e-7]
    statistic, df = float(np.sum((value / errors @ axes / sizes) ** 2)), len(sizes)
    if not inside:
        return Hypothesis(statistic, df, None, "0 is not inside a value's range; compare two fits instead")
    if np.linalg.norm(value / errors - axes @ (value / errors @ axes)) > 1e-3 * np.linalg.norm(value / errors):
        return Hypothesis(
            statistic, df, None, "the values cannot all be 0, or there are too few clusters to test so many"
        )
    return Hypothesis(statistic, df, _chi_square_tail(statistic, df), "Wald test, by chi-square")


def _check_same_data(small: Any, large: Any, data: Any, keywords: dict[str, Any]) -> None:
    if not all(hasattr(each, "loglik") for each in (small, large)):
        raise InputError("compare takes two fits, the smaller model first")
    if small.n != large.n:
        raise InputError(f"the fits are of different data: one has n={small.n:.12g}, and the other n={large.n:.12g}")
    few, many = (max([0, *(x.lag for x in fit.spec.predictables if x.starts_given)]) for fit in (small, large))
    if few != many:
        raise InputError(
            f"the likelihoods are of different steps: 'initially given' leaves out the first {few} in one fit, and "
            f"{many} in the other. For the smaller fit, use the larger model with its further coefficients fixed at 0"
        )
    sums = small.observed_sums, large.observed_sums
    if None not in sums and not np.allclose(*sums, rtol=1e-10, atol=1e-10 * math.sqrt(sums[0][1] * small.n)):
        raise InputError("the fits are of different data: their observations differ")
    for name in small.input_sums if None not in sums else ():
        one, other = small.input_sums[name], large.input_sums.get(name, [math.nan] * 3)
        same_input = np.allclose(one[:2], other[:2], rtol=1e-12, atol=1e-12 * math.sqrt(one[1] * small.n))
        if same_input and abs(one[2] - other[2]) > 1e-9 * math.sqrt(one[1] * sums[0][1]):
            raise InputError(f"the fits are of different data: their observations differ for the same '{name}'")
    for fit in () if data is None else (small, large):
        with closing(dataset := fit.dataset(data, in_parts=True, **keywords)):
            given = observed_sums(dataset)
        differ = given and fit.observed_sums and not np.allclose(given, fit.observed_sums, atol=1e-6)
        if differ or dataset.n - dataset.unseen != fit.n:
            raise InputError("these are not the data that were fitted; give them as they were, with any weights")


def _latent_sizes(fit: Any) -> tuple[list[int], int]:
    """The number of classes of each finite latent, and the number of continuous latent values in a unit."""
    size, observed = space_of(fit).givens.size, {column.name for column in fit.spec.columns}
    hidden = [latent for latent in fit.spec.latents if latent.name not in observed]
    classes = sorted(size.get(each.labels, 0) for each in hidden if each.labels and size.get(each.labels) != 1)
    return classes, sum(math.prod(size.get(dim, 1) for dim in each.shape) for each in hidden if not each.labels)


def _held_on_edges(small: Any, large: Any) -> list[str]:
    """The domain of each element that only the smaller fit holds, where it is held on an edge."""
    space, other, found = space_of(small), space_of(large), []
    for name, slot in space.slots.items():
        if name in other.slots and slot.shape == other.slots[name].shape:
            value, (low, high) = np.ravel(small.params[name]), parameters_of(small, [name]).bounds()
            freed, wider = np.ravel(other.slots[name].free & ~slot.free), np.ravel(large.params[name])
            room = np.minimum(value - low, high - value)
            found += [slot.domain] * int((freed & (room <= 1e-5 * np.maximum(abs(wider - value), 1))).sum())
    return found


def _loses_a_latent(small: Any, large: Any) -> bool:
    """Whether the smaller fit holds at 0 all the slopes that a latent has in the larger."""
    slopes = [latent.slopes for latent in large.spec.latents if latent.slopes]
    return any(all(name in small.params and not small.params[name].any() for name in names) for names in slopes)


def _edge_holds(small: Any, large: Any, name: str, dataset: Dataset) -> bool:
    """Whether the larger model is still as good as the smaller with this parameter at a limit of its domain."""
    value = large.params[name]
    low, high = (each.reshape(value.shape) for each in parameters_of(large, [name]).bounds())
    for end in (low, high):
        with np.errstate(invalid="ignore"):
            limit = np.where(np.isfinite(end), end + (value - end) / _TOWARDS_AN_EDGE, value * _TOWARDS_AN_EDGE)
        with suppress(FitError, InputError):
            if fitted_again(large, dataset, large.params, {name: limit}).loglik > small.loglik - _SAME_LOGLIK:
                return True
    return False


def _null_distribution(small: Any, large: Any, df: int, dataset: Dataset | None) -> tuple[tuple[int, ...], str]:
    """The degrees of freedom of the chi-squares of which the statistic is an even mixture; none if unknown."""
    advice = f"; use {option('bootstrap', 200)}"
    (classes, latents), (more_classes, more_latents) = _latent_sizes(small), _latent_sizes(large)
    if small.spec.has_prior or large.spec.has_prior or small.hard or large.hard:
        return (), "a fit with a prior, or by hard EM, does not maximise the likelihood" + advice
    if small.loglik_error is None or large.loglik_error is None:
        return (), "a log-likelihood is only a lower bound" + advice
    if not all(fit.converged or fit.infinite for fit in (small, large)):
        return (), "a fit has not converged"
    if classes != more_classes:
        return (), "chi-square does not hold between numbers of classes" + advice
    if df < 1:
        raise InputError(
            f"the second fit must have more parameters; it has {large.n_params}, and the first {small.n_params}"
        )
    edges, added = _held_on_edges(small, large), [p for p in large.spec.parameters if p.name not in small.params]
    bounded = [p.name for p in added if p.domain in ("positive", "unit", "between")]
    matrices = [
        len(large.params[p.name]) for p in large.spec.parameters if p.domain == "covariance" and len(p.dims) == 2
    ]
    mixture = (df - 1, df), "one value lies on an edge, so p is from an even mixture of chi-squares"
    unknown = (), "the smaller model lies on an edge of the larger, where chi-square does not hold" + advice
    if more_latents > latents or edges or _loses_a_latent(small, large):
        # Self and Liang (1987) for one variance; Stram and Lee (1994) for one more row of a covariance.
        one_row = df in matrices and (edges == ["covariance"] or not edges and more_latents == latents + 1)
        one_value = df == 1 and (edges or bounded) and edges != ["simplex"]
        return mixture if one_row or one_value else unknown
    if bounded and dataset is None:
        return (), f"{bounded[0]} may lie on an edge in the smaller model; give the data, so that this can be found out"
    if dataset is not None and any(_edge_holds(small, large, name, dataset) for name in bounded):
        return mixture if df == 1 else unknown
    return (df,), "likelihood-ratio test, by chi-square"


def _simulated_statistics(
    fits: Sequence[Any], datasets: Sequence[Dataset], count: int, seed: int, *running: Any
) -> Array:
    """Each data set is drawn from the smaller fit, and gets a full search under both models."""
    if fits[0].spec.outcomes_in_inputs:
        raise InputError("the model does not say how its bounds or times arose, so it has no bootstrap test")
    first, second = map(written_out, datasets)

    def statistic(number: int) -> float | None:
        drawn = simulated(first, fits[0].params, np.random.default_rng([seed, number]))
        pairs = zip(fits, (drawn, with_observations_of(second, drawn)))
        try:
            less, more = (fitted_again(fit, data, seed=number).loglik for fit, data in pairs)
        except FitError:
            return None
        return max(2 * (more - less), 0.0)

    return np.array(surviving(run_all("pairs of refits", statistic, count, *running)))


@entry_point
def compare(
    small: Any,
    large: Any,
    data: Any = None,
    bootstrap: int = 0,
    *,
    seed: int = 0,
    progress: Progress = None,
    **keywords: Any,
) -> Hypothesis:
    """The likelihood-ratio test of a fit against one of a larger model, which must hold the smaller as a special case.

    With `bootstrap`, `p` comes from that many data sets drawn from the smaller fit.
    """
    _check_same_data(small, large, data, keywords)
    check_same_restriction([small, large])
    gain, df = 2 * (large.loglik - small.loglik), large.n_params - small.n_params
    statistic = max(gain, 0.0)
    if df < 0:
        raise InputError(
            f"give the smaller model first: it has {large.n_params} parameters, and the other {small.n_params}"
        )
    if gain < -2 * _SAME_LOGLIK and not bootstrap:
        return Hypothesis(gain, df, None, "the larger model fits worse: it is not at its maximum, or lacks the smaller")
    if whole_number("bootstrap", bootstrap, 0):
        datasets = [fit.dataset(data, **keywords) for fit in (small, large)]
        seed = whole_number("seed", seed, 0)
        drawn = _simulated_statistics((small, large), datasets, bootstrap, seed, keywords.get("threads"), progress)
        p = (1 + int((drawn >= statistic - 1e-6).sum())) / (1 + len(drawn))
        return Hypothesis(statistic, df, p, f"likelihood-ratio test, by a bootstrap of {len(drawn)} data sets")
    dataset = None
    with suppress(InputError):
        dataset = large.dataset(data, **keywords)
    dfs, note = _null_distribution(small, large, df, dataset)
    return Hypothesis(statistic, df, _chi_square_tail(statistic, *dfs) if dfs else None, note)
