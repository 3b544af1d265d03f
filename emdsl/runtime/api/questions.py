"""The methods of a fit that concern its parameters: errors, intervals, tests and refits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from emdsl.runtime.analysis.frames import uncertainty_in_frames
from emdsl.runtime.analysis.information import Uncertainty
from emdsl.runtime.analysis.sandwich import CLUSTER, sandwiched, with_clusters
from emdsl.runtime.api.hypotheses import Hypothesis, wald_test
from emdsl.runtime.api.keywords import SCALE_KEYWORDS
from emdsl.runtime.api.listing import Listing
from emdsl.runtime.api.quantities import Asked, derived_of, parameters_of, quantities_of, space_of
from emdsl.runtime.api.refitting import BootstrapDraws, Progress, bootstrap_draws, held_for_refit, profile_rows
from emdsl.runtime.base.faults import InputError, entry_point, option
from emdsl.runtime.base.spec import Array
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import Space


class ParameterQuestions:
    """A part of `Fit`, whose attributes these use."""

    errors: dict[str, Array] | None
    identified: bool | None
    robust: bool | str
    _covariance: Array | None
    _uncertainty: Uncertainty | None

    def uncertainty(
        self: Any, data: Any = None, robust: bool = False, cluster: str | None = None, **keywords: Any
    ) -> Uncertainty:
        """The observed information, which is measured once unless `data` are given; or the sandwich around it."""
        space = space_of(self)
        if self._uncertainty is None or data is not None:
            with closing(self.dataset(data, in_parts=True, **keywords)) as dataset:
                x, infinite = space.join(self.params), space.join(self.infinite) > 0
                own = Space(self.spec, dataset.givens, self.fixed)
                found = uncertainty_in_frames(dataset, own, x, infinite, self.quadrature_level, self.threads, self.reml)
            self._uncertainty, self._covariance, self.identified = found, None, found.identified
            self.errors, self.robust = self._errors(found), False
            self.warnings = list(dict.fromkeys([*self.warnings, *found.warnings]))
        if not robust and cluster is None:
            return self._uncertainty
        keywords = {name: value for name, value in keywords.items() if name not in SCALE_KEYWORDS}
        dataset = self.dataset(data, **keywords) if cluster is None else self._clustered(data, cluster, keywords)
        return sandwiched(self._uncertainty, dataset, space, self.quadrature_level, self.threads)

    def _clustered(self: Any, data: Any, cluster: str, keywords: Mapping[str, Any]) -> Dataset:
        if data is None or not isinstance(cluster, str):
            raise InputError(f"clusters need the data and the name of a column, as in {option('cluster', 'school')}")
        given = self.data_options(keywords)
        given["bind"][CLUSTER] = [cluster]
        return self.fitter.read(data, self.params.settings, given, with_clusters(self.spec), self.params.labels)

    def _errors(self: Any, found: Uncertainty) -> dict[str, Array]:
        parts = parameters_of(self, self.params), derived_of(self, {name: name for name in self.derived})
        errors = [each.split(np.linalg.norm(each.root(found), axis=1)) for each in parts if each.axes]
        return {name: value for each in errors for name, value in each.items()}

    @entry_point
    def stderr(
        self: Any, data: Any = None, *, robust: bool = False, cluster: str | None = None, **keywords: Any
    ) -> dict[str, Array]:
        """Standard errors from the observed information, by name; NaN where none exists.

        `robust` gives the sandwich over units, and `cluster` over the labels of that column of `data`.
        A fit that was loaded or unpickled without them needs its data again.
        """
        if robust or cluster is not None:
            return self._errors(self.uncertainty(data, robust, cluster, **keywords))
        if self.errors is None or data is not None:
            self.uncertainty(data, **keywords)
        return dict(self.errors or {})

    @entry_point
    def vcov(self: Any, data: Any = None, **keywords: Any) -> Array:
        """The covariance of the estimates, in the order of the rows of `table()`. It takes the keywords of `stderr`."""
        if self._covariance is not None and data is None and not keywords:
            return np.array(self._covariance)
        root = self.uncertainty(data, **keywords).root_of()
        return root @ root.T

    @entry_point
    def table(self: Any, data: Any = None, *, level: float = 0.95, derived: bool = False, **keywords: Any) -> Listing:
        """A row for each value: `name`, `labels`, `estimate`, `stderr`, the interval `lower` to `upper`, `z` and `p`.

        `derived` adds the `let`s. A loaded fit that has neither standard errors nor `data` gives NaN for them.
        """
        measurable = data is not None or self._dataset is not None or keywords
        errors, rows = self.stderr(data, **keywords) if measurable else self.errors or {}, Listing(labelled=2)
        lets = [derived_of(self, {name: name for name in self.derived})] if derived and self.derived else []
        for each in [parameters_of(self, self.params), *lets]:
            unknown = each.split(np.full(len(each.function(each.x)), np.nan))
            rows += each.rows(
                np.concatenate([np.ravel(errors.get(name, none)) for name, none in unknown.items()]), level
            )
        return rows

    @entry_point
    def estimate(
        self: Any, asked: Asked | Iterable[Asked], data: Any = None, *, level: float = 0.95, **keywords: Any
    ) -> Listing:
        """Rows like those of `table()`, by the delta method, for an expression or a function of a fit."""
        quantities, found = quantities_of(self, asked), self.uncertainty(data, **keywords)
        rows = (each.rows(np.linalg.norm(each.root(found), axis=1), level) for each in quantities)
        return Listing((row for each in rows for row in each), labelled=2)

    @entry_point
    def test(self: Any, asked: Asked | Iterable[Asked], data: Any = None, **keywords: Any) -> Hypothesis:
        """The joint Wald test that these parameters, expressions or functions of a fit are all 0."""
        return wald_test(quantities_of(self, asked), self.uncertainty(data, **keywords))

    @entry_point
    def profile(
        self: Any,
        asked: str | Iterable[str],
        data: Any = None,
        *,
        level: float = 0.95,
        progress: Progress = None,
        **keywords: Any,
    ) -> Listing:
        """Rows like those of `table()`, with profile-likelihood intervals, for parameters or elements like "b[1]"."""
        if self._uncertainty is None:
            self.uncertainty(data, **keywords)
        return profile_rows(self, asked, self.dataset(data, **keywords), level, keywords.get("threads"), progress)

    @entry_point
    def bootstrap(
        self: Any, data: Any = None, draws: int = 200, *, seed: int = 0, progress: Progress = None, **keywords: Any
    ) -> BootstrapDraws:
        """By name, the parameters of refits to data drawn from this fit, with their classes matched to its own."""
        return bootstrap_draws(self, self.dataset(data, **keywords), draws, seed, keywords.get("threads"), progress)

    @entry_point
    def refit(self: Any, data: Any, free: Iterable[str], unknown: str = "error", **keywords: Any) -> Any:
        """A fit of the parameters in `free` alone, to new data. It takes the options of `fit`.

        With `unknown="drop"`, rows with labels that the other parameters never saw are left out, with a warning.
        """
        return self.fitter.refit(self, data, *held_for_refit(self, free), unknown, keywords)
