"""Samples of units, on which starts are tried.

Units are ranked by a projection of their contents and taken at even steps from a random offset. So a sample depends on
neither the order of rows nor their units of measurement, and it covers the data more evenly than independent draws.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from emdsl.runtime.base.grouping import concatenated_ranges, stable_order
from emdsl.runtime.base.spec import Array, Spec
from emdsl.runtime.base.threads import cached_ranges
from emdsl.runtime.dataset.blocks import Block, count_units, cut_block, rows_are_units, unit_of

_SHORTEST_STRETCH = 200
_STRETCHES_IN_A_SAMPLE = 32
_MOST_PROJECTED_LINES = 8


def content_order(spec: Spec, whole: Block) -> Array:
    """The units, ranked by their contents."""
    units = count_units(spec, whole)
    key, directions = np.zeros(units), np.random.default_rng(0)
    for column in spec.columns if units > 1 else ():
        if column.name not in whole.data or column.labels in spec.plates:
            continue
        plate = column.dims[0]
        lines = whole.data[column.name].reshape(-1, whole.size[plate])
        projection = np.zeros(whole.size[plate])
        if column.labels is not None or column.support == "binary":
            projection += np.einsum("j,ji->i", directions.uniform(0.5, 1.5, len(lines)), lines)
        else:
            lines = lines[:: -(-len(lines) // _MOST_PROJECTED_LINES)]
            lines = np.nan_to_num(lines, posinf=0.0, neginf=0.0) if column.only_bound else lines
            runs = cached_ranges(len(projection), 2 * len(lines))
            parts = [np.array(lines[:, run], order="C") for run in runs]  # a table that lies row by row is read once
            low, high = np.min([part.min(1) for part in parts], 0), np.max([part.max(1) for part in parts], 0)
            factors = directions.uniform(0.5, 1.5, len(lines)) / np.where(high > low, high - low, 1.0)
            for run, part in zip(runs, parts):
                part -= low[:, None]
                np.einsum("j,ji->i", factors, part, out=projection[run])
        key += projection if rows_are_units(spec) else np.bincount(unit_of(spec, whole, plate), projection, units)
    key -= key.min()
    key *= (2.0**30 - 1) / (key.max() or 1.0)
    return stable_order(key)


def _even_picks(total: float, count: int, rng: np.random.Generator) -> Array:
    return (np.arange(count) + rng.random()) * (total / count)


def sample_block(
    spec: Spec, whole: Block, ranked: Array, size: int, rng: np.random.Generator, cut: bool = True
) -> Block:
    """`size` units, or steps in a model of sequences."""
    rows = spec.plates[0]
    if rows_are_units(spec):
        # Chances follow the weights, so that the sample is that of the rows written out in full.
        if (whole.weight == 1).all():
            picks = np.minimum(_even_picks(len(ranked), size, rng).astype(np.intp), len(ranked) - 1)
        else:
            reach = np.cumsum(whole.weight[ranked])
            picks = np.searchsorted(reach[:-1], _even_picks(reach[-1], size, rng), side="right")
        picks, copies = np.unique(picks, return_counts=True)
        return replace(cut_block(spec, whole, {rows: ranked[picks]}), weight=copies.astype(float))
    lengths = {plate: np.bincount(unit_of(spec, whole, plate), minlength=len(ranked)) for plate in spec.plates}
    ranked = ranked[lengths[rows][ranked] > 0]
    if spec.sequence:
        stretch = max(_SHORTEST_STRETCH, size // _STRETCHES_IN_A_SAMPLE)
        if cut and len(spec.plates) <= 2 and lengths[rows].max() > 2 * stretch:
            return _sample_stretches(spec, whole, ranked, lengths[rows], stretch, size, rng)
        size = round(size * len(ranked) / whole.size[rows])
    chosen = ranked[_even_picks(len(ranked), min(max(size, 1), len(ranked)), rng).astype(np.intp)]
    origin: dict[str, slice | Array] = {
        plate: concatenated_ranges((np.cumsum(length) - length)[chosen], length[chosen])
        for plate, length in lengths.items()
    }
    return cut_block(spec, whole, origin)


def _sample_stretches(
    spec: Spec, whole: Block, ranked: Array, lengths: Array, stretch: int, size: int, rng: np.random.Generator
) -> Block:
    """Cut every sequence into stretches, and take some of those as sequences of their own."""
    rows = spec.plates[0]
    pieces = -(-lengths[ranked] // stretch)
    owner = np.repeat(ranked, pieces)
    offset = concatenated_ranges(np.zeros_like(pieces), pieces) * stretch
    count = min(max(1, round(size * len(owner) / whole.size[rows])), len(owner))
    picks = _even_picks(len(owner), count, rng).astype(np.intp)
    owner, offset = owner[picks], offset[picks]
    length = np.minimum(stretch, lengths[owner] - offset)
    steps = concatenated_ranges((np.cumsum(lengths) - lengths)[owner] + offset, length)
    block = cut_block(spec, whole, {rows: steps, **dict.fromkeys(spec.plates[1:], owner)})
    block.first = np.zeros(len(steps))
    block.first[np.cumsum(length) - length] = 1.0
    if len(spec.plates) > 1:
        block.data[spec.parents[rows]] = np.repeat(np.arange(count), length)
    return block
