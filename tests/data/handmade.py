"""Specs written by hand, so that binding is tested apart from the compiler."""

import numpy as np

from emdsl.runtime.base.spec import Column, Dim, Parameter, Spec


def observed(name, dims="N", support="real", **options):
    return Column(name, tuple(dims.split()), True, "label" if options.get("labels") else support, **options)


def given(name, dims="N", support="real", **options):
    return Column(name, tuple(dims.split()), False, "label" if options.get("labels") else support, **options)


def make_spec(*columns, dims=(), plates="N", indexed="", **options):
    """Dimensions that are not in `dims` come from the data; one parameter is indexed by those in `indexed`."""
    plates = tuple(plates.split())
    names = [*plates, *indexed.split(), *(name for c in columns for name in (*c.dims, c.labels) if name)]
    parents = {
        inner: next(c.name for c in columns if c.dims == (inner,) and c.labels == outer)
        for inner, outer in zip(plates, plates[1:])
    }
    functions = ["fast", "general", "unit_loglik", "marginals", "variances", "expected_loglik", "log_prior", "derived"]
    functions += ["posterior_draw", "predictive", "predictables"]
    return Spec(
        source="",
        fingerprint="",
        dims=tuple(({name: Dim(name) for name in names} | {dim.name: dim for dim in dims}).values()),
        parameters=(Parameter("theta", tuple(indexed.split()), "real"),),
        columns=columns,
        latents=(),
        attribute={},
        plates=plates,
        parents=parents,
        **{"consts": {}, "divisible": True, **dict.fromkeys(functions), **options},
    )


def restored(dataset, name, rows_per_block=3):
    """A variable after a trip through the blocks, with NaN in its empty cells."""
    blocks = dataset.blocks(rows_per_block)
    plate = next(column.dims[0] for column in dataset.spec.columns if column.name == name)
    arrays = [np.where(block.seen.get(name, 1), block.data[name], np.nan) for block in blocks]
    return dataset.restore(plate, arrays, blocks)
