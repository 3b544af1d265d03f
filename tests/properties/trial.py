"""One random model with its data, its fitter and its oracle."""

import time
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import count

import numpy as np

import emdsl

from .composed import add_any_priors, add_fixes, composed
from .laws import Untamed
from .oracle import Oracle, log_prior
from .outlines import OUTLINES
from .parts import add_priors
from .recipes import RECIPES
from .sketch import LOOP_DIMS, Sketch

KINDS = RECIPES | OUTLINES | {"composed": composed}
FEWEST_ROWS = 3


def with_elements(model, taken):
    """The model whose data are these elements of some dimensions."""
    dims = model.input_dims | {name: [LOOP_DIMS[loop] for loop in each.loops] for name, each in model.variables.items()}

    def chosen(columns):
        return {name: values[taken.get(dims[name][0], slice(None))] for name, values in columns.items()}

    sizes = model.sizes | {dim: len(places) for dim, places in taken.items()}
    inputs, observations = chosen(model.inputs), chosen(model.observations)
    return replace(
        model, sizes=sizes, labels=dict(model.labels), inputs=inputs, observations=observations, origins=taken
    )


def with_copies(model, copies):
    """The model with further copies of rows, or of whole sequences, after the original ones."""
    rows, sizes = np.arange(len(copies)), dict(model.sizes)
    taken = {model.rows: np.concatenate([rows, np.repeat(rows, copies - 1)])}
    if model.by:
        owner = model.inputs[model.by].astype(int)
        doubled = np.unique(owner[copies > 1])
        taken["G"] = np.concatenate([np.arange(sizes["G"]), doubled])
    longer = with_elements(model, taken)
    if model.by:
        longer.inputs[model.by][len(rows) :] = sizes["G"] + np.searchsorted(doubled, owner[copies > 1])
    return longer


def repeated(model, times):
    """The model with all its rows and groups repeated, each time under new labels."""
    plates = [dim for dim in (model.rows, "G", "H") if dim in model.sizes]
    longer = with_elements(model, {dim: np.tile(np.arange(model.sizes[dim]), times) for dim in plates})
    for name, dim in model.label_dims.items():
        if dim in plates:
            longer.inputs[name] += np.repeat(np.arange(times), len(model.inputs[name])) * model.sizes[dim]
            longer.labels[dim] = list(range(longer.sizes[dim]))
    return longer


def fewest_rows(model):
    """The first rows, and those in which each label that only the data name first occurs. A series has no holes."""
    listed = {line.split()[1] for line in model.declarations if line.startswith("dim ") and "=" in line}
    rows = set(range(max(FEWEST_ROWS, *(each.categories for each in model.variables.values()))))
    for name, dim in model.label_dims.items():
        if model.input_dims.get(name) == (model.rows,) and dim not in listed:
            rows.update(np.unique(model.inputs[name], return_index=True)[1])
    if len(rows) == model.sizes.get("G"):  # an array with one value for each group would be read as a column
        rows.add(min(set(range(len(rows) + 1)) - rows))
    return np.array(sorted(rows)) if model.rows == "N" else np.arange(max(*rows, FEWEST_ROWS) + 1)


def with_fewer_rows(model, *sets):
    """The same model and sets of parameters, with only some of the data."""
    rows = fewest_rows(model)
    if len(rows) >= model.sizes[model.rows] or f"dim {model.rows}" not in model.declarations:
        return model, *sets
    fewer = with_elements(model, {model.rows: rows})
    sets = [{name: fewer.for_copies(name, value) for name, value in each.items()} for each in sets]
    return replace(fewer, origins={}), *sets


def tame_model(recipe, seed, twisted):
    """A model with two sets of parameters, and data that the oracle's grids can follow."""
    for attempt in count():
        rng = np.random.default_rng([zlib.crc32(recipe.encode()), seed, *[attempt] * bool(attempt)])
        model = Sketch(rng, twisted=twisted)
        KINDS[recipe](model)
        if model.chance(0.25):
            add_priors(model)
        if model.twisted:
            add_fixes(model)
            add_any_priors(model)
        if model.by and any(model.rows in parameter.dims for parameter in model.parameters.values()):
            model.inputs[model.by].sort()
        params, other = model.draw_params(), model.draw_params()
        with suppress(Untamed), np.errstate(all="ignore"):
            model.draw_data(params, gaps=model.choose(0.0, 0.25))
            if params and np.isfinite(log_prior(model, params) + log_prior(model, other)):
                return model, params, other


class Trial:
    fitting_seconds = 1.0  # a check that is likely to need more is postponed
    further_tries = 0  # at other parameters whose standard errors the oracle can judge

    def __init__(self, recipe, seed, twisted=False, few_rows=False):
        drawn = tame_model(recipe, seed, twisted)
        self.model, self.params, self.other = with_fewer_rows(*drawn) if few_rows else drawn
        self.text, self.fineness, model = self.model.text(), 1, self.model
        self.data, self.options, self.unrolled = model.data(), {}, model
        if model.chance(0.3) and (model.by or model.rows == "N"):
            owner = model.inputs[model.by].astype(int) if model.by else np.arange(model.sizes["N"])
            copies = model.rng.integers(1, 3, owner.max() + 1)[owner]
            self.options, self.unrolled = {"weights": copies.astype(float)}, with_copies(model, copies)

    @cached_property
    def module(self):
        return emdsl.loads(self.text)

    @cached_property
    def oracle(self):
        return self.oracle_at(self.params)

    def oracle_at(self, params):
        return Oracle(self.unrolled, params, self.fineness)

    def refine(self, fineness):
        self.fineness = fineness
        vars(self).pop("oracle", None)

    @cached_property
    def fit(self):
        return self.steps(0)

    @cached_property
    def evaluation(self):
        return self.fit.evaluate(self.data, **self.options)

    @cached_property
    def pass_seconds(self):
        began = time.process_time()
        self.evaluation.q_and_bound(self.params)
        return time.process_time() - began

    @cached_property
    def tolerance(self):
        return 1e-4 if self.module.SPEC.general.integrals else 1e-8 if self.oracle.discrete() else 2e-6

    def steps(self, number, fitter=None, **options):
        """Textbook EM from the trial's parameters."""
        options |= {"init": self.params, "max_iter": number, "tol": 0, "accelerate": False, **self.options}
        return (fitter or self.module).fit(self.data, **options)

    def between(self, start, share, names=None):
        """Part of the way from `start` to the trial's other parameters. Every domain but one is convex."""
        moved = {name: start[name] + share * (self.other[name] - start[name]) for name in names or start}
        for name in moved:
            if self.model.parameters[name].domain == "orthogonal":
                left, _, right = np.linalg.svd(moved[name])
                moved[name] = left @ right
        return start | moved
