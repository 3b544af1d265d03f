"""The sandwich estimate of a covariance, which holds where the model's own variances are wrong."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from emdsl.runtime.analysis.information import Uncertainty
from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array, Column, Dim, Spec
from emdsl.runtime.dataset.blocks import count_units, rows_are_units, unit_of
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.engine import Engine
from emdsl.runtime.objective.units import logliks_by_unit

CLUSTER = "the cluster"  # the name of an input that no model can have


def with_clusters(spec: Spec) -> Spec:
    """The model, reading one more column of labels."""
    column = Column(CLUSTER, spec.plates[:1], False, "label", "#clusters")
    return replace(spec, columns=(*spec.columns, column), dims=(*spec.dims, Dim("#clusters")))


def _of_units(engine: Engine, name: str | None) -> Array | None:
    """A column, or else the weights, as one value for each unit. None if it varies within one."""
    spec, found = engine.spec, []
    for block in engine.raw:
        values, unit = block.data[name] if name else block.weight, unit_of(spec, block, spec.plates[0])
        found.append(np.zeros(count_units(spec, block), values.dtype))
        found[-1][unit] = values
        if (found[-1][unit] != values).any():
            return None
    return np.concatenate(found)


def sandwiched(found: Uncertainty, dataset: Dataset, space: Space, level: int, threads: int | None) -> Uncertainty:
    """H^-1 (sum of s s') H^-1, over the scores s of the units or their clusters, with no small-sample factor.

    With H^-1 = R R', the scores are only needed along the columns of R. They are differences of the log-likelihoods.
    """
    spec = space.spec
    if not spec.divisible or dataset.units < 2:
        raise InputError("robust errors need independent rows, groups or sequences, and these data are all one unit")
    engine = Engine(spec, dataset, spec.general, threads)
    clusters, copies = None, np.ones(1)
    if CLUSTER in dataset.whole.data:
        if (clusters := _of_units(engine, CLUSTER)) is None:
            raise InputError("each group or sequence of the model must lie within one cluster")
        if not np.ptp(clusters):
            raise InputError("all the rows are in one cluster; robust errors need many")
    elif (rows_are_units(spec) or spec.sequence and len(spec.plates) <= 2) and (
        w := _of_units(engine, None)
    ) is not None:
        copies = np.where(w > 0, w, 1.0)  # a weight counts independent copies of a unit

    def totals(x: Array) -> Array:
        logliks = logliks_by_unit(engine, space.values(x), level)
        return logliks / np.sqrt(copies) if clusters is None else np.bincount(clusters, logliks)

    with np.errstate(all="ignore"):
        scores = replace(found, x=found.inside).slopes(totals, found.root, 1e-3)
    return replace(found, sandwich=np.linalg.qr(scores).R.T)
