"""A model as a scikit-learn estimator."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np

from emdsl.loading import ModelModule, load
from emdsl.runtime.analysis.evaluation import plate_among, spread_over
from emdsl.runtime.api.keywords import refuse_unknown_name
from emdsl.runtime.base.extras import needing_extras
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Column, Spec
from emdsl.runtime.dataset.dataframes import offers
from emdsl.runtime.dataset.sources import table_variables
from emdsl.runtime.dataset.tables import FrameTable

with needing_extras("emdsl.Estimator"):
    from sklearn.base import BaseEstimator, TransformerMixin
    from sklearn.utils.validation import _check_feature_names_in, check_is_fitted, validate_data

FIT_OPTIONS = (
    "set",
    "bind",
    "init",
    "fixed",
    "restarts",
    "seed",
    "max_iter",
    "tol",
    "accelerate",
    "hard",
    "threads",
    "reml",
)


class Estimator(TransformerMixin, BaseEstimator):
    """`fit`, `predict`, `predict_proba`, `transform` and `score` for a model: a path, or what `emdsl.load` gave.

    A frame's columns are read by name, and after a fit to a frame an array has that frame's columns. Otherwise the
    columns of an array, which may be sparse or masked, go to the model's variables in order of declaration, and a
    variable with two dimensions takes those that the others leave.

    `target` names the observation that `y` supplies; without it, `y` is ignored. `latent` names what is predicted; the
    default is the target, or the first finite latent. The other arguments are those of a model's `fit`, whose result
    is `fit_`.
    """

    def __init__(
        self,
        model: Any,
        *,
        set: Mapping[str, float] | None = None,
        bind: Mapping[str, Any] | None = None,
        latent: str | None = None,
        target: str | None = None,
        init: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
        restarts: int | None = None,
        seed: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        accelerate: bool = True,
        hard: bool = False,
        threads: int | None = None,
        reml: bool = False,
    ) -> None:
        self.model, self.set, self.bind, self.latent, self.target = model, set, bind, latent, target
        self.init, self.fixed, self.restarts, self.seed, self.max_iter = init, fixed, restarts, seed, max_iter
        self.tol, self.accelerate, self.hard, self.threads, self.reml = tol, accelerate, hard, threads, reml

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Estimator:
        model = self.model if isinstance(self.model, ModelModule) else load(self.model)
        observed = [column.name for column in model.SPEC.columns if column.observed]
        if self.target is not None and self.target not in observed:
            raise refuse_unknown_name("observation", self.target, observed)
        if self.target is not None and y is None:
            raise InputError(f"fit needs y, which supplies '{self.target}'")
        options = {name: getattr(self, name) for name in FIT_OPTIONS}
        self.fit_ = model.fit(weights=sample_weight, **{**options, **self._data(model.SPEC, X, y, reset=True)})
        self.params_, self.converged_, self.n_iter_ = self.fit_.params, self.fit_.converged, self.fit_.iterations
        states = self._latent().labels if model.SPEC.latents else None
        if states is not None:
            self.classes_ = np.asarray(self.fit_.params.labels[states])
        return self

    def predict(self, X: Any) -> Array:
        """For each row, the likeliest label of a finite latent, or the posterior mean of another."""
        evaluation, posterior = self._posterior(X)
        return evaluation.most_probable(self._latent().name, posterior)

    def predict_proba(self, X: Any) -> Array:
        """For each row, the probabilities of `classes_`."""
        if self._latent().labels is None:
            raise InputError(f"'{self._latent().name}' is not finite, so it has no probabilities; use predict")
        return self._posterior(X)[1]

    def transform(self, X: Any) -> Array:
        """The posterior as a matrix of features."""
        posterior = self._posterior(X)[1]
        return posterior.reshape(len(posterior), -1)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The columns of `transform`, such as `z[0]`: the latent, with its own labels and then its states."""
        latent, labels, plates = self._latent(), self.fit_.params.labels, self.fit_.spec.plates
        _check_feature_names_in(self, input_features, generate_names=False)
        dims = [dim for dim in (*latent.loops, *latent.shape, latent.labels) if dim and dim not in plates]
        places = (",".join(map(str, place)) for place in product(*(labels[dim] for dim in dims)))
        return np.array([f"{latent.name}[{place}]" if dims else latent.name for place in places], object)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        return self.fit(X, y, sample_weight).predict(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The log-likelihood for each row, on average."""
        evaluation = self._evaluate(X, y, sample_weight)
        return evaluation.loglik() / evaluation.dataset.n

    def score_samples(self, X: Any, y: Any = None) -> Array:
        """The log-likelihood of each unit."""
        return self._evaluate(X, y).unit_logliks()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.input_tags.allow_nan, tags.input_tags.sparse = "density_estimator", True, True
        return tags

    def _latent(self) -> Any:
        check_is_fitted(self)
        spec = self.fit_.spec
        latents, observed = {each.name: each for each in spec.latents}, {column.name for column in spec.columns}
        if self.latent is not None:
            if self.latent not in latents:
                raise refuse_unknown_name("latent", self.latent, latents)
            return latents[self.latent]
        if not latents:
            raise InputError("the model has no latent to predict")
        return min(spec.latents, key=lambda each: (each.name != self.target, each.name in observed, not each.labels))

    def _evaluate(self, X: Any, y: Any = None, weights: Any = None) -> Any:
        check_is_fitted(self)
        return self.fit_.evaluate(weights=weights, **self._data(self.fit_.spec, X, y, reset=False))

    def _posterior(self, X: Any) -> tuple[Any, Array]:
        evaluation, latent = self._evaluate(X), self._latent()
        posterior, plate = evaluation.posterior()[latent.name], plate_among(evaluation.spec, latent.loops)
        return evaluation, spread_over(evaluation.dataset, evaluation.spec.plates[0], plate, latent.loops, posterior)

    def _data(self, spec: Spec, X: Any, y: Any, reset: bool) -> dict[str, Any]:
        """The keywords `data` and `bind` for `X` and `y`."""
        wanted, bind = [column for column in table_variables(spec) if column.name != self.target], self.bind
        if isinstance(X, Mapping):
            if reset and hasattr(self, "feature_names_in_"):
                delattr(self, "feature_names_in_")
            data = dict(X)
        elif offers(X, "columns"):
            table = FrameTable(X)
            validate_data(self, X, reset=reset, skip_check_array=True)
            data = {name: table.series(table.locate(name, "of X")) for name in table.names}
            if reset and offers(X, "column_names"):  # scikit-learn may not know Arrow's names
                self.feature_names_in_ = np.array(table.names, object)
            if not bind and len(wanted) == 1 and len(wanted[0].dims) == 2 and wanted[0].name not in data:
                unnamed = reset and _has_no_named_labels(spec, wanted[0])
                bind = {wanted[0].name: table.names[: table.width]} if unnamed else None
        else:
            matrix = X.toarray() if offers(X, "toarray") else X if np.ma.isMaskedArray(X) else np.asarray(X)
            matrix = matrix[:, None] if matrix.ndim == 1 else matrix
            validate_data(self, matrix, reset=reset, skip_check_array=True)
            if hasattr(self, "feature_names_in_"):
                data = dict(zip(self.feature_names_in_, matrix.T))
            else:
                data, bind = _by_position(wanted, matrix), None
        if self.target is not None:
            data[self.target] = np.full(len(next(iter(data.values()))), np.nan) if y is None else y
        return {"data": data, "bind": bind}


def _has_no_named_labels(spec: Spec, column: Column) -> bool:
    return any(dim.name == column.dims[1] and (dim.labels is None or dim.settable) for dim in spec.dims)


def _by_position(columns: list[Column], matrix: Array) -> dict[str, Array]:
    wide = sum(len(column.dims) > 1 for column in columns)
    spare = matrix.shape[-1] - (len(columns) - wide)
    if matrix.ndim != 2 or wide > 1 or spare < wide or (spare and not wide):
        names = ", ".join(f"{column.name}[{', '.join(column.dims)}]" for column in columns)
        raise InputError(f"an array of shape {matrix.shape} cannot be shared among {names}; pass a frame or a mapping")
    data, at = {}, 0
    for column in columns:
        data[column.name] = matrix[:, at : at + spare] if len(column.dims) > 1 else matrix[:, at]
        at += spare if len(column.dims) > 1 else 1
    return data
