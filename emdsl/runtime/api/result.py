"""A fitted model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import Any
from warnings import warn

import numpy as np

from emdsl.runtime.analysis.evaluation import Evaluation
from emdsl.runtime.analysis.filtering import filter_steps
from emdsl.runtime.analysis.information import Uncertainty
from emdsl.runtime.analysis.resampling import input_sums, observed_sums
from emdsl.runtime.analysis.simulation import row_totals
from emdsl.runtime.api.data_questions import DataQuestions
from emdsl.runtime.api.keywords import DATA_KEYWORDS, SCALE_KEYWORDS, check_keywords
from emdsl.runtime.api.quantities import Axes, labelled_axes, space_of
from emdsl.runtime.api.questions import ParameterQuestions
from emdsl.runtime.api.record import FIT_FORMAT, FIT_KEYS, OPTIONAL_KEYS, json_ready, json_text
from emdsl.runtime.api.summary import summary_html, summary_text
from emdsl.runtime.base.extras import service
from emdsl.runtime.base.faults import InputError, entry_point, option
from emdsl.runtime.base.files import FilePath, write_atomically
from emdsl.runtime.base.spec import Array, LabelText, Spec
from emdsl.runtime.dataset.blocks import rows_are_units
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.engine import named_values
from emdsl.runtime.optimise.estimate import Estimate, Options


class FittedValues(dict[str, Array]):
    """Parameters by name. They remember their fit's labels, settings and bindings, which `simulate` needs."""

    labels: dict[str, list[LabelText]]
    settings: dict[str, Any]
    reading: dict[str, Any]
    bind: dict[str, list[str]]
    totals: dict[str, list[list[float]]]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def fit_record(spec: Spec, dataset: Dataset, found: Estimate, options: Options) -> dict[str, Any]:
    """What a fit's JSON holds, but for the settings and reading options of the call."""
    givens, n = dataset.givens, float(dataset.n - dataset.unseen)
    with np.errstate(all="ignore"):
        derived = spec.derived(named_values(spec, found.params), givens)
    used = {dim for parameter in spec.parameters for dim in parameter.dims}
    held = {dim for dim in givens.labels if dim not in used and dim not in spec.plates}
    return {
        "format": FIT_FORMAT,
        "model": spec.fingerprint,
        "params": {name: np.array(value, dtype=float) for name, value in found.params.items()},
        "derived": {name: np.array(value, dtype=float) for name, value in derived.items()},
        "dims": {dim: list(labels) for dim, labels in givens.labels.items() if dim in used},
        "labels": {dim: list(labels) for dim, labels in givens.labels.items() if dim in held},
        "codings": dict(givens.codings),
        "bind": {name: list(columns) for name, columns in dataset.bind.items()},
        "fixed": {name: np.where(found.free[name], np.nan, found.params[name]) for name in options.fixed or {}},
        "gaps": dict(dataset.gaps),
        "totals": row_totals(spec, dataset),
        "loglik": float(found.loglik),
        "objective": float(found.objective),
        "exact": found.exact,
        "bound": float(found.bound),
        "loglik_error": found.loglik_error,
        "factors": found.factors,
        "n": int(n) if n.is_integer() else n,
        "aic": float(-2 * found.loglik + 2 * found.n_params),
        "bic": float(-2 * found.loglik + found.n_params * math.log(n if n > 0 else 1)),
        **{key: int(getattr(found, key)) for key in ("iterations", "passes", "n_params", "starts", "starts_at_best")},
        "quadrature_level": int(found.level),
        "converged": bool(found.converged),
        "hard": bool(options.hard),
        "reml": bool(options.reml),
        "interrupted": bool(found.interrupted),
        "stop": found.stop.name.lower(),
        "identified": bool(found.identified),
        "infinite": {name: np.asarray(mask, bool) for name, mask in found.infinite.items() if mask.any()},
        "trace": [float(value) for value in found.trace],
        "warnings": [*dataset.notes, *found.warnings],
    }


class Fit(ParameterQuestions, DataQuestions):
    """Estimates, and what follows from them. The keys of its JSON are attributes.

    Each method that takes data also takes `threads=`, and the keywords of `fit` that say how data are read.
    All but `weights` default to what the fit used.
    """

    format: int
    model: str
    params: FittedValues
    derived: dict[str, Array]
    dims: dict[str, list[LabelText]]
    labels: dict[str, list[LabelText]]  # of the other dimensions that later data must share
    codings: dict[str, list[LabelText]]  # the levels and knots of designs
    set: dict[str, Any]
    bind: dict[str, list[str]]
    fixed: dict[str, Array]
    reading: dict[str, Any]
    gaps: dict[str, int]
    totals: dict[str, list[list[float]]]  # of each Multinomial: its rows' totals, and how many rows had each
    loglik: float
    objective: float
    exact: bool  # false where the posterior was approximated
    bound: float  # Jensen's lower bound on the log-likelihood
    loglik_error: float | None  # of importance sampling; None where `loglik` is only the bound
    factors: list[Array] | None  # the natural parameters of a factorised q, from which later questions start
    n: float
    aic: float
    bic: float
    iterations: int
    passes: int
    n_params: int
    starts: int
    starts_at_best: int
    quadrature_level: int
    converged: bool
    hard: bool
    reml: bool  # `loglik` is the restricted one
    interrupted: bool
    stop: str | None  # why the iteration ended
    identified: bool | None  # false once the objective has been found flat in some direction at the maximum
    infinite: dict[str, Array]  # marks the elements whose best value is at infinity
    trace: list[float]
    warnings: list[str]

    def __init__(
        self, fitter: Any, record: Mapping[str, Any], dataset: Dataset | None = None, threads: int | None = None
    ) -> None:
        record = {**OPTIONAL_KEYS, **record}
        record["bound"] = record["loglik"] if record["exact"] or record["bound"] is None else record["bound"]
        vars(self).update({key: record[key] for key in FIT_KEYS})
        self.fitter, self.threads = fitter, threads
        self.spec: Spec = fitter.spec
        self.params = FittedValues(self.params)
        self.params.labels, self.params.bind = {**self.labels, **self.dims, **self.codings}, self.bind
        self.params.totals = self.totals
        self.params.reading = self.reading
        from_data = {dim.name for dim in self.spec.dims if dim.labels is None}  # later data have their own sizes
        self.params.settings = {name: value for name, value in self.set.items() if name not in from_data}
        self.errors: dict[str, Array] | None = record.get("stderr")  # None until they are asked for
        self.robust: bool | str = record.get("robust", False)  # whether those are; or the column of their clusters
        self._covariance: Array | None = record.get("covariance")
        self._uncertainty = Uncertainty(**record["uncertainty"]) if record.get("uncertainty") else None
        self._dataset, self._sums = dataset, record.get("observed_sums")
        self._input_sums = record.get("input_sums", {})
        self._shares = record.get("class_shares") or {}
        self._suggest_factors(dataset)

    def _suggest_factors(self, dataset: Dataset | None) -> None:
        if dataset is not None and self.factors is not None and not dataset.in_parts:
            dataset.factors = [np.asarray(each, dtype=float) for each in self.factors]

    @entry_point
    def evaluate(
        self,
        data: Any,
        *,
        every_row: bool = False,
        in_parts: bool = False,
        keep: Sequence[str] | None = None,
        **keywords: Any,
    ) -> Evaluation:
        """Read data once for several questions. The result's `labels` name the groups, in the order of its arrays.

        `every_row` is for posteriors: where weights have no bearing on those, it keeps the rows of weight 0.
        `in_parts` is for a caller that need not have all the data in memory; see `Fitter.read` for it and `keep`.
        """
        check_keywords(keywords, [*DATA_KEYWORDS, "threads", *(SCALE_KEYWORDS if in_parts else ())])
        given = self.data_options(keywords)

        def read(options: Mapping[str, Any]) -> Dataset:
            settings, labels = self.params.settings, self.params.labels
            return self.fitter.read(data, settings, options, labels=labels, in_parts=in_parts, keep=keep)

        dataset = read(given)
        if every_row and "weights" in given and rows_are_units(self.spec) and dataset.omits_rows():
            with suppress(InputError):  # a row of weight 0 may hold anything
                weighted, dataset = dataset, read({**given, "weights": None, "bind": dataset.bind})
                weighted.close()
        self._suggest_factors(dataset)
        for note in dataset.notes:
            if note not in self.warnings:
                warn(note, stacklevel=6)
        return Evaluation(self.spec, dataset, self.params, self.quadrature_level, given.get("threads", self.threads))

    def data_options(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """How to read later data: as the fit's were, but for the keywords given."""
        given = {name: value for name, value in keywords.items() if value is not None}
        options = {**self.reading, **given, "bind": {**self.bind, **given.get("bind", {})}}
        if not options.get("cells") or ("weights" in given and "cells" not in given):
            options.pop("cells", None)
        return options

    @entry_point
    def posterior(self, data: Any, filtered: bool = False, **keywords: Any) -> dict[str, Array]:
        """By latent: the probabilities of a finite one, on the last axis, and the mean of any other.

        With `filtered`, each step of a chain is given only the steps up to it.
        """
        evaluation = self.evaluate(data, every_row=True, **keywords)
        return filter_steps(evaluation, Evaluation.posterior) if filtered else evaluation.posterior()

    @entry_point
    def posterior_sd(self, data: Any, filtered: bool = False, **keywords: Any) -> dict[str, Array]:
        """The posterior standard deviation of each latent that is not finite."""
        evaluation = self.evaluate(data, every_row=True, **keywords)
        return filter_steps(evaluation, Evaluation.posterior_sd) if filtered else evaluation.posterior_sd()

    @entry_point
    def decode(self, data: Any, **keywords: Any) -> dict[str, Array]:
        """The jointly most probable values of the latents, as labels; for a chain, the Viterbi path."""
        return self.evaluate(data, every_row=True, **keywords).decode()

    @entry_point
    def score(self, data: Any, *, each: bool = False, **keywords: Any) -> Any:
        """The log-likelihood of the data; with `each`, an array of the shares of its units."""
        evaluation = self.evaluate(data, in_parts=not each, **keywords)
        with closing(evaluation.dataset):
            return evaluation.unit_logliks() if each else evaluation.loglik()

    @entry_point
    def q(self, params: Mapping[str, Any], data: Any, **keywords: Any) -> float:
        """Q(params | self.params): the expected complete-data log-likelihood, without the prior."""
        return self.evaluate(data, **keywords).q_and_bound(params)[0]

    @entry_point
    def lower_bound(self, params: Mapping[str, Any], data: Any, **keywords: Any) -> float:
        """Jensen's bound on the log-likelihood at `params`, which touches it at `self.params`."""
        return self.evaluate(data, **keywords).q_and_bound(params)[1]

    @entry_point
    def simulate(self, **keywords: Any) -> dict[str, Array]:
        """New data from the fitted model; see the module's `simulate`."""
        return self.fitter.simulate(self.params, **keywords)

    def dataset(self, data: Any = None, in_parts: bool = False, **keywords: Any) -> Dataset:
        """The data that are given, or else those that were fitted."""
        if data is not None:
            return self.evaluate(data, in_parts=in_parts, **keywords).dataset
        if given := [name for name, value in keywords.items() if value is not None and name != "threads"]:
            check_keywords(keywords, [*DATA_KEYWORDS, *SCALE_KEYWORDS, "threads"])
            raise InputError(f"{option(given[0])} says how to read data, so give the data too")
        if self._dataset is None or (self._dataset.in_parts and not in_parts):
            raise InputError("a fit that was saved or streamed does not hold its data; pass the data again")
        return self._dataset

    def at(self, params: Mapping[str, Array]) -> Fit:
        """This fit, with other values of the parameters."""
        with np.errstate(all="ignore"):
            derived = self.spec.derived(named_values(self.spec, params), space_of(self).givens) if self.derived else {}
        record = {key: getattr(self, key) for key in FIT_KEYS} | {"params": params, "derived": derived}
        return Fit(self.fitter, record, self._dataset, self.threads)

    def axes(self, name: str) -> Axes:
        """The dimension and labels of each axis of a parameter or a derived quantity."""
        declared = {**self.spec.derived_dims, **{each.name: each.dims for each in self.spec.parameters}}
        return labelled_axes(declared.get(name), np.shape({**self.params, **self.derived}[name]), self.params.labels)

    def summary(self, warnings: bool = True) -> str:
        """The fit as labelled tables, with standard errors once they have been computed."""
        return summary_text(self, warnings)

    @entry_point
    def report(self, path: FilePath, data: Any, **keywords: Any) -> None:
        """Write estimates, plots and the derivation as one page that needs no network."""
        service("write_report", "a report")(self, data, path, **keywords)

    @entry_point
    def plot(self, data: Any = None, kind: str = "fit", **keywords: Any) -> Any:
        """A Matplotlib figure."""
        return service("plot_fit", "a plot")(self, data, kind, **keywords)

    @cached_property
    def observed_sums(self) -> list[float] | None:
        """By which `compare` tells fits of different data apart."""
        return self._sums if self._dataset is None else observed_sums(self._dataset)

    @cached_property
    def input_sums(self) -> dict[str, list[float]]:
        """By which it tells apart the same observed values in other rows."""
        return self._input_sums if self._dataset is None else input_sums(self._dataset)

    @cached_property
    def class_shares(self) -> dict[str, list[float]]:
        """Of each finite latent whose probabilities depend on inputs: its mean posterior in the fitted data."""
        spec, read = self.spec, {column.name for column in self.spec.columns}
        inputs = {column.name for column in spec.columns if not column.observed} - {*spec.parents.values()}
        hidden = {latent.name for latent in spec.latents if latent.labels} - read
        names = [each.name for each in spec.predictables if each.name in hidden and inputs & {*each.reads}]
        if self._dataset is None or not names:
            return self._shares
        evaluation = Evaluation(spec, self._dataset.in_memory(), self.params, self.quadrature_level, self.threads)
        sizes = {name: own for name, (own, _) in evaluation.class_totals().items()}
        return {name: (sizes[name] / sizes[name].sum()).tolist() for name in names}

    def _record(self) -> dict[str, Any]:
        record = {key: getattr(self, key) for key in (*FIT_KEYS, "observed_sums", "input_sums", "class_shares")}
        return record if self.errors is None else {**record, "stderr": self.errors, "robust": self.robust}

    def to_dict(self) -> dict[str, Any]:
        """The fit's JSON, as plain lists and numbers."""
        return json_ready(self._record())

    def to_json(self) -> str:
        return json_text(self.to_dict())

    def save(self, path: FilePath) -> None:
        """Write the fit as JSON, exactly and atomically. The data are not saved."""
        write_atomically(path, self.to_json() + "\n")

    def __reduce__(self) -> tuple[Any, ...]:
        measured = {"covariance": self._covariance, "uncertainty": self._uncertainty and vars(self._uncertainty)}
        return self.fitter.restore, ({**self._record(), **measured},)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return summary_html(self)
