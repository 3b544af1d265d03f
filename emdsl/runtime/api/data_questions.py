"""The methods of a fit that concern data: predictions, forecasts, draws and residuals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from warnings import warn

import numpy as np

from emdsl.runtime.analysis.evaluation import Evaluation, labels_at
from emdsl.runtime.analysis.forecasting import Forecaster, can_be_simulated
from emdsl.runtime.analysis.intervals import normal_quantile
from emdsl.runtime.analysis.prediction import Predictor
from emdsl.runtime.api.keywords import DATA_KEYWORDS, check_keywords, refuse_unknown_name
from emdsl.runtime.api.predictions import PosteriorDraws, Prediction, Residuals, axes_of, labels_of, numbers_of
from emdsl.runtime.api.refitting import whole_number
from emdsl.runtime.base.faults import InputError, entry_point, option
from emdsl.runtime.base.spec import Predictable, Spec
from emdsl.runtime.dataset.binding import bare_table
from emdsl.runtime.dataset.blocks import rows_are_units
from emdsl.runtime.dataset.matrices import cell_table
from emdsl.runtime.dataset.opening import as_table
from emdsl.runtime.dataset.spellings import missing_codes
from emdsl.runtime.dataset.stacking import Headings, StackedTable, future_rows
from emdsl.runtime.dataset.tables import FileHints, Table


def target_named(spec: Spec, name: str | None) -> Predictable:
    """By default the only observation, or the only censored latent."""
    targets = {each.name: each for each in spec.predictables}
    if name is None:
        if len(names := [each.name for each in spec.columns if each.observed] or list(spec.censored)) != 1:
            raise InputError(f"say which variable is meant: {', '.join(targets)}")
        name = names[0]
    if not isinstance(name, str) or name not in targets:
        if name in spec.derived_dims or name in spec.attribute:
            raise InputError(f"{name} depends on no data, so estimate gives it")
        raise refuse_unknown_name("observation, latent or let", name, targets)
    if targets[name].refused:
        raise InputError(f"{name} cannot be predicted: {targets[name].refused}")
    return targets[name]


def predictor_for(fit: Any, evaluation: Evaluation, seed: int, stream: int = 0) -> Predictor:
    medians = {
        name: totals[int(np.searchsorted(np.cumsum(rows), sum(rows) / 2))]
        for name, (totals, rows) in fit.totals.items()
    }
    return Predictor(evaluation, medians, fit.exact, whole_number("seed", seed, 0), stream)


class LaterData:
    """Reads data as the fit's were, but for new groups and absent columns."""

    def __init__(self, fit: Any, keywords: Mapping[str, Any]) -> None:
        check_keywords(keywords, [*DATA_KEYWORDS, "threads"])
        spec, self.fit, self.options = fit.spec, fit, fit.data_options(keywords)
        groups = {dim for latent in spec.latents for dim in latent.loops} & {each.labels for each in spec.columns}
        groups -= {dim for each in (*spec.parameters, *spec.columns) for dim in each.dims}
        self.new_groups = groups - set(spec.plates)  # which the fit lists, but of which later data may have others
        self.labels = {dim: labels for dim, labels in fit.params.labels.items() if dim not in groups}
        self.headings, self.missing = (
            Headings(spec, self.options["bind"], self.labels),
            missing_codes(self.options.get("missing")),
        )
        self.cells = self.options.pop("cells", None)

    def table(self, data: Any) -> Table:
        names = [heading for each in self.headings.of.values() for heading in each]
        hints = FileHints.of(names, self.options.get("encoding"), self.options.get("columns"))
        if self.cells:
            table = cell_table(data, self.cells, hints)
            self.options["weights"] = table.names[-1]
            return table
        return as_table(data, hints) or bare_table(self.fit.spec, data, {})

    def completed(self, data: Any) -> Table:
        return self.headings.completed(self.table(data))

    def stacked(self, earlier: Table, later: Table) -> StackedTable:
        if not isinstance(self.options.get("weights", ""), str):
            raise InputError(f"with earlier rows, {option('weights')} must name a column that both tables have")
        return StackedTable(earlier, later, self.headings, self.missing)

    def evaluation(self, table: Table, spec: Spec | None = None) -> Evaluation:
        fit = self.fit
        dataset = fit.fitter.read(table, fit.params.settings, self.options, spec, self.labels)
        if "weights" in self.options and rows_are_units(fit.spec) and dataset.places:
            with suppress(InputError):  # a row of weight 0 is predicted too, unless it holds nonsense
                unweighted = {**self.options, "weights": None, "bind": dataset.bind}
                dataset = fit.fitter.read(table, fit.params.settings, unweighted, spec, self.labels)
        for note in dataset.notes:
            if note not in fit.warnings:
                warn(note, stacklevel=6)
        threads = self.options.get("threads", fit.threads)
        return Evaluation(fit.spec, replace(dataset, spec=fit.spec), fit.params, fit.quadrature_level, threads)

    def predictor(self, table: Table, seed: int, spec: Spec | None = None) -> Predictor:
        return predictor_for(self.fit, self.evaluation(table, spec), seed)

    def continuing(self, both: StackedTable, target: Predictable, seed: int) -> Predictor:
        """Steps that no rule can leave empty are simulated, if they follow all that is seen."""
        spec, known = self.fit.spec, both.lengths[0]
        if spec.sequence and spec.plates[0] in target.dims and any(each.gaps_refused for each in spec.columns):
            lenient = replace(spec, columns=tuple(replace(each, gaps_refused="") for each in spec.columns))
            predictor = self.predictor(both, seed, lenient)
            if not target.spans_units and can_be_simulated(predictor.dataset, known):
                return Forecaster(predictor, known)
        return self.predictor(both, seed)


def drawn_targets(predictor: Predictor) -> Sequence[Predictable]:
    """The latents and the observations."""
    names = predictor.hidden | {each.name for each in predictor.spec.columns if each.observed}
    targets = [each for each in predictor.spec.predictables if each.name in names]
    for each in targets:
        if each.refused and not np.all(predictor.dataset.whole.seen.get(each.name, True)):
            raise InputError(f"the empty cells of {each.name} cannot be filled: {each.refused}")
    return targets


class DataQuestions:
    """A part of `Fit`, whose attributes these use."""

    has_drawn = False  # some answer rested on draws or an approximation, and so is not smooth in the parameters

    def _prediction(self, *arguments: Any) -> Prediction:
        found = Prediction(*arguments)
        self.has_drawn |= not found.exact
        return found

    @entry_point
    def predict(
        self: Any,
        data: Any,
        target: str | None = None,
        level: float = 0.95,
        *,
        given: Any = None,
        seed: int = 0,
        **keywords: Any,
    ) -> Prediction:
        """The distribution of an observation, a latent or a `let`, given all that is seen in `data` and in `given`.

        An empty cell has its own distribution, and a seen one that of a fresh draw from the same latents.
        """
        asked = target_named(self.spec, target)
        normal_quantile(level)
        reader = LaterData(self, keywords)
        table = reader.completed(data)
        if given is None:
            return self._prediction(reader.predictor(table, seed), asked, level)
        both = reader.stacked(reader.completed(given), table)
        return self._prediction(reader.continuing(both, asked, seed), asked, level, both.lengths[0])

    @entry_point
    def forecast(
        self: Any,
        data: Any,
        target: str | None = None,
        steps: int = 12,
        inputs: Any = None,
        level: float = 0.95,
        *,
        seed: int = 0,
        **keywords: Any,
    ) -> Prediction:
        """`predict`, for the steps after the end of each sequence in turn. `inputs` has a row for each of them."""
        spec: Spec = self.spec  # type: ignore[attr-defined]
        reader, asked = LaterData(self, keywords), target_named(spec, target)
        normal_quantile(level)
        if not spec.sequence or spec.plates[0] not in asked.dims:
            raise InputError(
                f"a forecast needs rows that are steps in time, and {asked.name} does not lie on such rows"
            )
        past, ahead = reader.completed(data), None if inputs is None else reader.table(inputs)
        carried = [each] if isinstance(each := reader.options.get("weights"), str) else []
        future, names = future_rows(
            reader.headings, past, ahead, whole_number("steps", steps, 1), reader.missing, carried
        )
        both = reader.stacked(past, future)
        return self._prediction(reader.continuing(both, asked, seed), asked, level, both.lengths[0], names)

    @entry_point
    def sample(self: Any, data: Any, draws: int = 100, seed: int = 0, **keywords: Any) -> PosteriorDraws:
        """By name, joint draws of the latents, and of the observations with their empty cells filled."""
        reader = LaterData(self, keywords)
        predictor = reader.predictor(reader.completed(data), seed)
        targets, found = drawn_targets(predictor), PosteriorDraws()
        found.axes, self.has_drawn = {}, True
        for target, values in zip(targets, predictor.sample(targets, whole_number("draws", draws, 1))):
            labels = labels_of(predictor, target)
            found[target.name] = values if labels is None else labels_at(labels, values)
            found.axes[target.name] = axes_of(predictor, target, values.shape[1:])
        return found

    @entry_point
    def residuals(
        self: Any, data: Any, target: str | None = None, kind: str = "quantile", *, seed: int = 0, **keywords: Any
    ) -> Residuals:
        """Quantile residuals, which are independent standard normals if the model is true; NaN in empty cells.

        `kind="response"` gives an observation less its predicted mean.
        """
        asked, observed = target_named(self.spec, target), {each.name for each in self.spec.columns if each.observed}
        if kind not in ("quantile", "response"):
            raise refuse_unknown_name("kind", kind, ("quantile", "response"))
        if kind == "response" and asked.name not in observed:
            raise InputError(f"{asked.name} is not an observation, so it has no response residuals")
        if kind == "quantile" and not asked.noise:
            reason = "it is no single draw, or the times of its rows or a 'given' depend on it"
            raise InputError(f"{asked.name} has no quantile residuals: {reason}")
        reader = LaterData(self, keywords)
        predictor = reader.predictor(reader.table(data), seed)
        if kind == "quantile":
            values, self.has_drawn = predictor.residuals(asked), True
        else:
            mean, values = self._prediction(predictor, asked, 0.5).mean, predictor.observed(asked)
            numbers = numbers_of(predictor, asked) if asked.labels else None
            values = (values if numbers is None else labels_at(numbers.tolist(), values)) - mean
        found = np.asarray(values).view(Residuals)
        found.axes = axes_of(predictor, asked, found.shape)
        return found
