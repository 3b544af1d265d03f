"""What is asked about: parameters, `let`s, expressions and functions of a fit, each with its row of a table."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from emdsl.runtime.analysis.intervals import domain_range, probed_range, wald_interval
from emdsl.runtime.api.listing import Listing
from emdsl.runtime.base.extras import service
from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.spec import Array, LabelText, Spec
from emdsl.runtime.dataset.dataframes import offers
from emdsl.runtime.dataset.dimensions import givens_for
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.restricted import integrated_elements

Axes = list[tuple[str, list[LabelText]]]
Asked = str | Callable[[Any], Any]

_STRETCH_OVER_DRAWS = 3000.0  # makes the delta method's step 0.3 standard errors, which moves many discrete draws


@dataclass
class Quantities:
    """Arrays that one function of the flat parameters gives, end to end."""

    space: Space
    x: Array
    axes: dict[str, Axes]
    function: Callable[[Array], Array]
    elements: Array | None = None  # their places in `x`, if they are parameters
    stretch: float = 1.0  # of the step of the differences

    def split(self, values: Array) -> dict[str, Array]:
        shapes = [[len(labels) for _, labels in axes] for axes in self.axes.values()]
        parts = np.split(values, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return {name: part.reshape(shape) for name, shape, part in zip(self.axes, shapes, parts)}

    def root(self, found: Any) -> Array:
        if self.elements is not None:
            return found.root_of()[self.elements]
        stretched = replace(found, root=found.root * self.stretch, lengths=found.lengths * self.stretch)
        with np.errstate(all="ignore"):
            return stretched.root_of(self.function) / self.stretch

    def bounds(self) -> Sequence[Array]:
        if self.elements is None:
            return probed_range(self.space, self.x, self.function)
        ranges = {name: domain_range(slot) for name, slot in self.space.slots.items()}
        return [self.space.join({name: each[end] for name, each in ranges.items()})[self.elements] for end in (0, 1)]

    def rows(self, errors: Array, level: float) -> Listing:
        """`z` and `p` test for 0, and so are NaN unless 0 lies inside a value's range."""
        value, (low, high) = self.function(self.x), self.bounds() if np.isfinite(errors).any() else (errors, errors)
        with np.errstate(all="ignore"):
            z = np.where((low < 0) & (high > 0), value / errors, np.nan)
        p = np.array([math.erfc(abs(each) / 2**0.5) for each in z.tolist()])
        lower, upper = wald_interval(value, errors, low, high, level)
        columns = {"estimate": value, "stderr": errors, "lower": lower, "upper": upper, "z": z, "p": p}
        places = ((name, at) for name, axes in self.axes.items() for at in product(*(labels for _, labels in axes)))
        lines = zip(places, zip(*(each.tolist() for each in columns.values())))
        return Listing(({"name": name, "labels": at, **dict(zip(columns, row))} for (name, at), row in lines), 2)


def labelled_axes(dims: Sequence[str] | None, shape: Sequence[int], labels: Mapping[str, list[LabelText]]) -> Axes:
    return [
        (str(size) if dim.startswith("#") else dim, labels.get(dim, list(range(size))))
        for dim, size in zip(dims or "#" * len(shape), shape)
    ]


def space_of(fit: Any, spec: Spec | None = None) -> Space:
    """A fit's parameters, which needs none of its data."""
    spec = spec or fit.spec
    return Space(spec, givens_for(spec, fit.params.settings, fit.params.labels), fit.fixed)


def check_same_restriction(fits: Sequence[Any]) -> None:
    """A restricted likelihood is that of the data's contrasts, which differ as the integrated parameters do."""
    if len({int(integrated_elements(space_of(fit)).sum()) if fit.reml else 0 for fit in fits}) > 1:
        raise InputError(
            "a restricted likelihood can be compared only with another that has the same coefficients; "
            f"fit all the models without {option('reml')}"
        )


def _joined(arrays: Iterable[Any]) -> Array:
    return np.concatenate([np.zeros(0), *(np.ravel(each) for each in arrays)])


def parameters_of(fit: Any, names: Iterable[str]) -> Quantities:
    space, axes = space_of(fit), {name: fit.axes(name) for name in names}
    elements = _joined(np.arange(space.size)[space.slots[name].span] for name in axes).astype(np.intp)
    return Quantities(space, space.join(fit.params), axes, lambda x: x[elements], elements)


def derived_of(fit: Any, titles: Mapping[str, str], spec: Spec | None = None) -> Quantities:
    """The `let`s that `titles` names, of the fit's model or of one that adds to it."""
    space = space_of(fit, spec)
    spec, x = space.spec, space.join(fit.params)

    def function(at: Array) -> Array:
        try:
            with np.errstate(all="ignore"):
                found = spec.derived(space.values(at), space.givens)
        except np.linalg.LinAlgError:
            return np.full(sum(np.size(here[name]) for name in titles), np.nan)
        return _joined(found[name] for name in titles)

    with np.errstate(all="ignore"):
        here = spec.derived(space.values(x), space.givens)
    axes = {
        title: labelled_axes(spec.derived_dims.get(name), np.shape(here[name]), space.givens.labels)
        for name, title in titles.items()
    }
    return Quantities(space, x, axes, function)


def _axes_of(values: Any) -> Axes:
    if offers(values, "iloc"):
        return [(str(axis.name or len(axis)), axis.tolist()) for axis in values.axes]
    return labelled_axes(None, np.shape(values), {})


def _function_of(fit: Any, asked: Callable[[Any], Any]) -> Quantities:
    """The function may give a number, an array, or a mapping from names to these. Pandas gives labels."""
    space, title = space_of(fit), getattr(asked, "__name__", "value").replace("<lambda>", "value")

    def arrays(of: Any) -> dict[str, Any]:
        found = asked(of)
        named = found if isinstance(found, Mapping) else {title: found}
        if strange := [each for each in named.values() if np.asarray(each).dtype.kind not in "fiub"]:
            raise InputError(f"a function of a fit must give numbers, not {type(strange[0]).__name__}")
        return {str(name): each for name, each in named.items()}

    def function(x: Array) -> Array:
        return _joined(arrays(fit.at(space.named(x))).values())

    first = fit.at(fit.params)
    axes = {name: _axes_of(each) for name, each in arrays(first).items()}
    stretch = _STRETCH_OVER_DRAWS if first.has_drawn else 1.0
    return Quantities(space, space.join(fit.params), axes, function, stretch=stretch)


def quantities_of(fit: Any, asked: Asked | Iterable[Asked]) -> list[Quantities]:
    """One for each name, expression or function. All the expressions are compiled together."""
    items = list(asked) if isinstance(asked, Iterable) and not isinstance(asked, str) else [asked]
    if not items or not all(isinstance(each, str) or callable(each) for each in items):
        raise InputError("give a parameter's name, an expression such as 'b[1] - b[0]', or a function of a fit")
    texts = [each for each in items if isinstance(each, str) and each not in {**fit.params, **fit.derived}]
    spec, names = service("with_expressions", "an expression")(fit.spec, texts) if texts else (None, {})

    def quantities(each: Any) -> Quantities:
        if callable(each):
            return _function_of(fit, each)
        if each in fit.params:
            return parameters_of(fit, [each])
        return derived_of(fit, {names[each]: each}, spec) if each in names else derived_of(fit, {each: each})

    return list(map(quantities, items))


def element_places(quantities: Quantities) -> Array:
    """The places in `x` of values that are simply elements of the parameters, such as `b[1]`."""
    if quantities.elements is not None:
        return quantities.elements
    marks = np.random.default_rng(0).uniform(0.1, 0.9, len(quantities.x))
    matches = quantities.function(marks)[:, None] == marks
    if not matches.any(1).all():
        raise InputError(f"a profile is of a parameter or its elements, and {', '.join(quantities.axes)} is neither")
    return matches.argmax(1)
