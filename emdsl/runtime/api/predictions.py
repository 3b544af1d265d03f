"""What `predict`, `forecast`, `sample` and `residuals` give: arrays that know their labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from emdsl.runtime.analysis.evaluation import labels_at
from emdsl.runtime.analysis.prediction import Predictor
from emdsl.runtime.analysis.predictive import CellMixture
from emdsl.runtime.api.listing import Listing, data_frame, element_title
from emdsl.runtime.api.quantities import Axes
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, LabelText, Predictable
from emdsl.runtime.dataset.dimensions import coding_key

_SHOWN_ROWS, _MOST_SHOWN_LABELS, _LARGEST_ENTRIES = 20, 12, 5


class NoSuchSummary(InputError, AttributeError):
    """Labels that are text have no mean, and numbers no list of probabilities."""


def numbers_of(predictor: Predictor, target: Predictable) -> Array | None:
    """What a variable's labels stand for. Of two that are text, the second is 1."""
    labels = predictor.dataset.givens.labels[str(target.labels)]
    if any(isinstance(label, str) for label in labels):
        return np.arange(2.0) if len(labels) == 2 else None
    return np.array(labels, float)


def labels_of(predictor: Predictor, target: Predictable) -> list[LabelText] | None:
    givens = predictor.dataset.givens
    if target.labels is None:
        return None
    return list(givens.codings.get(coding_key(target.name, "order")) or givens.labels[target.labels])


def axes_of(predictor: Predictor, target: Predictable, shape: Sequence[int]) -> Axes:
    """The rows are numbered from 0."""
    labels, rows = predictor.dataset.givens.labels, predictor.spec.plates[:1]
    return [
        ("row" if dim in rows else dim.lstrip("#"), labels[dim] if dim in labels and dim not in rows else range(size))  # type: ignore[misc]
        for dim, size in zip(target.dims, shape)
    ]


def _index_columns(axes: Axes, cells: slice) -> dict[str, Array]:
    shape = [len(labels) for _, labels in axes]
    places = np.unravel_index(np.arange(*cells.indices(math.prod(shape))), shape) if shape else ()
    return {dim: at if isinstance(labels, range) else labels_at(labels, at) for (dim, labels), at in zip(axes, places)}


def _numbers(what: str, values: Any) -> Array:
    try:
        found = np.asarray(values, float)
    except (TypeError, ValueError):
        found = np.array(np.nan)
    if found.ndim > 1 or not found.size or np.isnan(found).any():
        raise InputError(f"{what} takes a number or a list of numbers, not {values!r}")
    return found


class Prediction:
    """The distribution of each cell of a variable. `axes` labels the arrays; `exact` is false if draws gave them."""

    def __init__(
        self, predictor: Predictor, target: Predictable, level: float, skipped: int = 0, rows: Mapping[str, Array] = {}
    ) -> None:
        """The first rows of the data may be `skipped`; `rows` are columns that name the others."""
        self.dataset, predictor = predictor.dataset, predictor.suited_to(target)
        self._predictor, self._target, self.rows = predictor, target, rows
        self._kept = tuple(slice(skipped * (dim in predictor.spec.plates[:1]), None) for dim in target.dims)
        self.name, self.level, self.labels = target.name, level, labels_of(predictor, target)
        self.dims = target.dims
        if self.labels is None:
            self._moments = [each[self._kept] for each in predictor.moments(target)]
        else:
            self._probabilities = np.stack(self._ask(list), -1)
        shape = self._moments[0].shape if self.labels is None else self._probabilities.shape[:-1]
        self.axes, self.exact = axes_of(predictor, target, shape), predictor.exact

    def _ask(self, question: Callable[[Any], Sequence[Array]]) -> list[Array]:
        return [each[self._kept] for each in self._predictor.ask(self._target, question)]

    def _of_numbers(self, question: Callable[[CellMixture], Sequence[Array]]) -> list[Array]:
        if self.labels is None:
            return self._ask(question)
        chances, numbers = self._probabilities, numbers_of(self._predictor, self._target)
        if numbers is None:
            raise NoSuchSummary(f"the labels of {self.name} are text, so it has .probabilities and no numbers")
        with np.errstate(all="ignore"):
            found = question(CellMixture.on_points(numbers, np.moveaxis(chances, -1, 0)))
        return [np.where(np.isnan(chances[..., 0]), np.nan, each.reshape(chances.shape[:-1])) for each in found]

    @cached_property
    def _moments(self) -> list[Array]:
        return self._of_numbers(CellMixture.moments)

    @cached_property
    def _interval(self) -> Array:
        return self.quantile([(1 - self.level) / 2, (1 + self.level) / 2])

    mean = property(lambda self: self._moments[0])
    sd = property(lambda self: self._moments[1])
    lower = property(lambda self: self._interval[..., 0])
    upper = property(lambda self: self._interval[..., 1])

    @property
    def probabilities(self) -> Array:
        """Of each of `labels`, on a last axis."""
        if self.labels is None:
            raise NoSuchSummary(f"{self.name} holds numbers and no labels; cdf gives its probabilities")
        return self._probabilities

    def _at_each(self, values: Array, function: Callable[[CellMixture, float], Array]) -> Array:
        found = self._of_numbers(lambda law: [function(law, each) for each in values.ravel()])
        return np.stack(found, -1) if values.ndim else found[0]

    def cdf(self, values: Any) -> Array:
        """The probability of each value or less. A list adds a last axis."""
        return self._at_each(_numbers("cdf", values), CellMixture.tail)

    def quantile(self, p: Any) -> Array:
        """The least value at which `cdf` reaches each p. A list adds a last axis."""
        if not (((p := _numbers("quantile", p)) > 0) & (p < 1)).all():
            raise InputError("quantile takes probabilities above 0 and below 1")
        return self._at_each(p, CellMixture.quantile)

    def summaries(self, most_labels: float = math.inf) -> Iterator[tuple[str, Array]]:
        """Arrays over the cells, each with a heading in which {} stands for the cell."""
        if self.labels is None:
            yield from {
                "mean({})": self.mean,
                "sd({})": self.sd,
                "lower({})": self.lower,
                "upper({})": self.upper,
            }.items()
            return
        chances = self.probabilities
        order = (
            np.argsort(-chances, -1, kind="stable") if len(self.labels) > most_labels else chances.argmax(-1)[..., None]
        )
        for rank in range(_LARGEST_ENTRIES if len(self.labels) > most_labels else 1):
            likely = labels_at(self.labels, np.where(np.isnan(chances[..., 0]), np.nan, order[..., rank]))
            yield f"{{}} {rank + 1}" if rank else "{}", likely
            if len(self.labels) > most_labels:
                yield f"P {rank + 1}", np.take_along_axis(chances, order[..., rank, None], -1)[..., 0]
        for at, label in enumerate(self.labels if len(self.labels) <= most_labels else ()):
            yield f"P({{}}={label})", chances[..., at]

    def _columns(self, cells: slice, most_labels: float = math.inf) -> dict[str, Array]:
        index = _index_columns(self.axes, cells)
        if self.rows and "row" in index:
            rows = index.pop("row")
            index = {name: values[rows] for name, values in self.rows.items()} | index
        titles = {
            title: title.removesuffix("({})").replace("{}", self.name, 1) for title, _ in self.summaries(most_labels)
        }
        return index | {titles[title]: np.ravel(values)[cells] for title, values in self.summaries(most_labels)}

    def _listing(self, cells: slice, most_labels: float) -> Listing:
        columns = self._columns(cells, most_labels)
        rows = zip(*[each.tolist() for each in columns.values()])
        return Listing((dict(zip(columns, row)) for row in rows), len(self.axes), 4)

    def table(self) -> Listing:
        """A row for each cell."""
        return self._listing(slice(None), math.inf)

    def to_frame(self) -> Any:
        """The table as a pandas frame."""
        return data_frame(self._columns(slice(None)))

    def _heading(self) -> str:
        cells = math.prod(len(labels) for _, labels in self.axes)
        interval = f", with {100 * self.level:g}% intervals" * (self.labels is None)
        shown = f"; the first {_SHOWN_ROWS} of {cells:,} cells" * (cells > _SHOWN_ROWS)
        return f"Prediction of {self.name}{interval}{shown}"

    def __repr__(self) -> str:
        return f"{self._heading()}\n{self._listing(slice(_SHOWN_ROWS), _MOST_SHOWN_LABELS)!r}"

    def _repr_html_(self) -> str:
        return (
            f"<div><p>{self._heading()}</p>{self._listing(slice(_SHOWN_ROWS), _MOST_SHOWN_LABELS)._repr_html_()}</div>"
        )


class PosteriorDraws(dict[str, Array]):
    """By name, arrays with the draws on a first axis. `axes` labels the others."""

    axes: dict[str, Axes]

    def to_frame(self) -> Any:
        """A pandas frame, with a row for each draw and a column for each cell."""
        columns = {}
        for name, values in self.items():
            for index in np.ndindex(values.shape[1:]):
                labels = [own[at] for at, (_, own) in zip(index, self.axes[name])]
                columns[element_title(name, labels)] = values[(..., *index)]
        return data_frame(columns)

    def table(self) -> Listing:
        """A row for each variable."""
        return Listing(
            {"name": name, "draws": len(self[name]), "axes": tuple(f"{dim} ({len(own)})" for dim, own in axes)}
            for name, axes in self.axes.items()
        )

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


class Residuals(np.ndarray):
    """An array, which as a whole also becomes a frame."""

    axes: Axes

    def to_frame(self) -> Any:
        """A pandas frame, with a row for each cell."""
        axes = getattr(self, "axes", [(f"axis {n}", range(size)) for n, size in enumerate(self.shape)])
        return data_frame(_index_columns(axes, slice(None)) | {"residual": np.asarray(self).ravel()})  # type: ignore[arg-type]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)
