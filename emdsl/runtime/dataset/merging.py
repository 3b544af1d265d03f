"""Fewer rows with the same likelihood: equal rows as weights, and summaries where the data enter only through them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from emdsl.runtime.base.grouping import hash_rows, number_keys, pack_digits, stable_order
from emdsl.runtime.base.spec import Array, Column, Spec
from emdsl.runtime.base.threads import cached_ranges
from emdsl.runtime.dataset.blocks import Block, cut_block, gather_last, rows_are_units, totals_by_owner

_TRIAL_ROWS = 8192
_GLIMPSED_LINES = 2  # of a wide table; as a rule they alone show that its rows differ
_FEWEST_ROWS_TO_MERGE = 200
_FEWEST_ROWS_TO_SUMMARISE = 2000
_WORTHWHILE_SHARE = 0.7
_WORTHWHILE_SHARE_ONCE = 0.2  # for a single pass
_ROWS_PER_PRODUCT = 8192
_MOST_CACHED_LINES = 32  # with more, a product needs long runs more than it needs the cache


def merge_rows(spec: Spec, whole: Block, has_gaps: bool) -> Block:
    """An equivalent block with fewer rows, or `whole` itself."""
    if not spec.plates or not spec.divisible or spec.sequence or len(whole.weight) < _FEWEST_ROWS_TO_MERGE:
        return whole
    rows = len(whole.weight)
    columns = _row_columns(spec)
    summarised = [c.name for c in columns if c.name in spec.quadratic_in and c.labels is None and not c.only_bound]
    if summarised and not has_gaps and rows >= _FEWEST_ROWS_TO_SUMMARISE:
        points = 1 + sum(whole.data[name].size // rows for name in summarised)
        others = [column for column in columns if column.name not in summarised]
        if strata := _find_strata(spec, whole, others, _WORTHWHILE_SHARE * rows / points):
            return _summarise_strata(spec, whole, summarised, *strata)
    merged = _merge_equal(spec, whole, _WORTHWHILE_SHARE)
    return merged[0] if merged else whole


def equal_rows(spec: Spec, whole: Block) -> tuple[Block, Array] | None:
    """Where rows are units and many repeat: one of each kind, with their total weight; and each row's kind."""
    if not (spec.divisible and rows_are_units(spec)) or len(whole.weight) < _FEWEST_ROWS_TO_MERGE:
        return None
    return _merge_equal(spec, whole, _WORTHWHILE_SHARE_ONCE)


def _row_columns(spec: Spec) -> list[Column]:
    return [column for column in spec.columns if column.dims[:1] == spec.plates[:1]]


def _merge_equal(spec: Spec, whole: Block, share: float) -> tuple[Block, Array] | None:
    strata = _find_strata(spec, whole, _row_columns(spec), share * len(whole.weight))
    if strata is None:
        return None
    codes, example = strata
    return replace(_keep_rows(spec, whole, example), weight=np.bincount(codes, whole.weight)), codes


def _keep_rows(spec: Spec, whole: Block, rows: Array) -> Block:
    groups = {plate: slice(0, whole.size[plate]) for plate in spec.plates[1:]}
    return cut_block(spec, whole, {spec.plates[0]: rows, **groups})


def _row_keys(whole: Block, columns: list[Column], rows: slice | Array, count: int) -> Array:
    arrays = []
    for column in columns:
        values = whole.data[column.name][..., rows]
        whole_numbers = column.labels is not None or column.support in ("count", "binary") and not column.only_bound
        arrays.append(pack_digits(values) if whole_numbers else values)
        if column.observed and whole.seen[column.name].shape[-1] > 1:
            arrays.append(pack_digits(whole.seen[column.name][..., rows] != 0))
    return hash_rows(arrays, count)


def _find_strata(spec: Spec, whole: Block, columns: list[Column], most: float) -> tuple[Array, Array] | None:
    """Sets of rows that agree in the columns: each row's set, and a row of each. None if there are over `most`."""
    rows = len(whole.weight)
    if not columns:
        return (np.zeros(rows, np.intp), np.zeros(1, np.intp)) if most >= 1 else None
    large = rows > 4 * _TRIAL_ROWS
    trial = np.random.default_rng(0).choice(rows, _TRIAL_ROWS, replace=False) if large else np.arange(rows)

    def are_too_many(keys: Array) -> bool:
        counts = np.unique(keys, return_counts=True)[1]
        once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
        # Chao's estimate of the number of sets
        return bool(len(counts) + large * once * (once - 1) / (2 * (twice + 1)) > (1.5 if large else 1) * most)

    for lines in (whole.data[column.name] for column in columns if len(column.dims) == 2):
        if len(lines) > 2 * _GLIMPSED_LINES and are_too_many(hash_rows([lines[-_GLIMPSED_LINES:, trial]], len(trial))):
            return None
    if large and are_too_many(_row_keys(whole, columns, trial, _TRIAL_ROWS)):
        return None
    codes, example = number_keys(_row_keys(whole, columns, slice(None), rows))
    if len(example) > most:
        return None
    if len(spec.plates) == 1:
        return codes, example
    order = stable_order(whole.data[spec.parents[spec.plates[0]]][example])
    return stable_order(order)[codes], example[order]


def _overall_moments(parts: list[Array], anchor: Array, weight: Array) -> tuple[Array, Array]:
    """Like `_stratum_moments` for one stratum, of `parts` less `anchor`. The table is read once, a run at a time."""
    totals, means, scatter = [], [], np.zeros((len(anchor), len(anchor)))
    for run in cached_ranges(len(weight), min(len(anchor), _MOST_CACHED_LINES)):
        lines, own = np.concatenate([part[:, run] for part in parts], dtype=float), weight[run]
        lines -= anchor
        totals.append(own.sum())
        means.append(lines @ own / (totals[-1] or 1.0))
        lines -= means[-1][:, None]
        if own.min() != 1 or own.max() != 1:
            lines *= np.sqrt(own)
        scatter += lines @ lines.T
    shares = np.divide(totals, sum(totals))
    between = np.array(means) - (mean := shares @ means)
    return mean[:, None], (scatter / sum(totals) + between.T * shares @ between)[None]


def _stratum_moments(lines: Array, weight: Array, codes: Array, total: Array) -> tuple[Array, Array]:
    """Means [lines, strata] and covariances [strata, lines, lines]. Overwrites `lines`."""
    count = len(total)
    mean = totals_by_owner(lines * weight, codes, count) / total
    lines -= mean.take(codes, axis=1)
    lines *= np.sqrt(weight)
    scatter = np.empty((count, len(lines), len(lines)))
    if count * _ROWS_PER_PRODUCT > lines.size * len(lines):
        for first, second in zip(*np.triu_indices(len(lines))):
            products = np.bincount(codes, lines[first] * lines[second], count)
            scatter[:, first, second] = scatter[:, second, first] = products
    else:
        ordered = gather_last(lines, stable_order(codes))
        for stratum, part in enumerate(np.split(ordered, np.cumsum(np.bincount(codes))[:-1], axis=1)):
            scatter[stratum] = part @ part.T
    return mean, scatter / total[:, None, None]


def _simplex_corners(size: int) -> Array:
    """[size, size + 1]: points whose mean is 0 and whose covariance is the identity."""
    step = np.arange(1, size + 1)[:, None]
    corner = np.arange(size + 1)
    return ((corner < step) - step * (corner == step)) * np.sqrt((size + 1) / (step * (step + 1)))


def _square_roots(correlations: Array) -> Array:
    """R with R R' each matrix. Cholesky's takes a tenth of the time, but only where the matrix is regular."""
    try:
        return np.linalg.cholesky(correlations)
    except np.linalg.LinAlgError:
        variances, axes = np.linalg.eigh(correlations)
        return axes * np.sqrt(np.maximum(variances, 0.0))[:, None, :]


def _summarise_strata(spec: Spec, whole: Block, names: list[str], codes: Array, example: Array) -> Block:
    """Replace each stratum by the corners of a simplex with its weight, mean and covariance in the named columns."""
    parts = [whole.data[name].reshape(-1, len(codes)) for name in names]
    # Measuring from a row of the stratum keeps a constant column exactly constant.
    anchor = np.concatenate([part[:, example] for part in parts], dtype=float)
    if len(example) == 1:
        total, (mean, covariance) = whole.weight.sum(keepdims=True), _overall_moments(parts, anchor, whole.weight)
    else:
        total, lines = np.bincount(codes, whole.weight), np.concatenate(parts, dtype=float)
        lines -= anchor.take(codes, axis=1)
        mean, covariance = _stratum_moments(lines, whole.weight, codes, total)
    spread = np.sqrt(np.einsum("sii->si", covariance))
    unit = np.where(spread > 0, spread, 1.0)
    factor = spread[:, :, None] * _square_roots(covariance / unit[:, :, None] / unit[:, None, :])
    offsets = mean[:, :, None] + (factor @ _simplex_corners(len(anchor))).transpose(1, 0, 2)
    points = (anchor[:, :, None] + offsets).reshape(len(anchor), -1)
    corners = len(anchor) + 1
    block = _keep_rows(spec, whole, np.repeat(example, corners))
    block.weight = np.repeat(total / corners, corners)
    for name, values in zip(names, np.split(points, np.cumsum([len(part) for part in parts])[:-1])):
        block.data[name] = np.ascontiguousarray(values).reshape(block.data[name].shape)
    return block
