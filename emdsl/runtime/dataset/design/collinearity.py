"""Columns of a design that are combinations of earlier ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from emdsl.runtime.base.spec import Array, LabelText
from emdsl.runtime.base.threads import cached_ranges
from emdsl.runtime.dataset.cells import show_some

_TOLERANCE = 1e-11  # of a column's length: above the rounding of QR, and below what the cube of a year keeps
_NEGLIGIBLE_SHARE = 1e-6
_ROWS_AT_ONCE = 2048
_MOST_NAMED = 5
_LEAST_EIGENVALUE = 1e-2  # of a Gram matrix with a unit diagonal; far above the rounding of single precision
_FEWEST_ROWS = 1000
_WIDEST_FOR_NUMPY = 500  # its Cholesky factor is slower than SciPy's, but needs no import


def _relations(factor: Array) -> dict[int, Array]:
    """By column that earlier ones span: weights under which the columns add up to 0. By Gram-Schmidt, done twice."""
    lengths = np.linalg.norm(factor, axis=0)
    lengths[lengths == 0] = 1.0
    unit, basis, kept = factor / lengths, np.zeros(factor.shape[::-1]), list[int]()
    for at, column in enumerate(unit.T):
        for _ in range(2):
            column = column - basis[: len(kept)] @ column @ basis[: len(kept)]
        if (length := np.linalg.norm(column)) > _TOLERANCE:
            basis[len(kept)] = column / length
            kept.append(at)
    spanned = sorted(set(range(len(lengths))) - set(kept))
    if not spanned:
        return {}
    weights = -np.eye(len(lengths))[spanned]
    weights[:, kept] = np.linalg.solve(basis[: len(kept)] @ unit[:, kept], basis[: len(kept)] @ unit[:, spanned]).T
    return dict(zip(spanned, np.where(abs(weights) > _NEGLIGIBLE_SHARE, weights, 0.0) / lengths))


def are_well_conditioned(tables: Sequence[Array], weight: Array) -> bool:
    """Whether the lines of some tables [columns, rows] and one constant are far from collinear, on evenly spaced rows.

    A third more rows than columns give independent columns a least eigenvalue of 0.025 (Marchenko and Pastur).
    """
    width = sum(map(len, tables))
    if width >= len(weight):
        return False
    rows = np.linspace(0, len(weight) - 1, min(max(_FEWEST_ROWS, 100 + width * 4 // 3), len(weight))).astype(np.intp)
    sample = np.ones((len(rows), width + 1), np.float32)
    with np.errstate(all="ignore"):
        for run in cached_ranges(len(rows), width) if width else ():
            np.concatenate([table.T[rows[run]] for table in tables], 1, out=sample[run, 1:])
        alike = [table[np.ix_((table[:, 0] == table[:, -1]) & (table[:, 0] != 0), rows)] for table in tables]
        if any((lines == lines[:, :1]).all(1).any() for lines in alike):  # a constant of their own
            sample = sample[:, 1:]
        if (weight[rows] != 1).any():
            sample *= np.sqrt(weight[rows] / weight[rows].max())[:, None]
        gram = sample.T @ sample
    if not ((gram.diagonal() > 1e-20) & (gram.diagonal() < 1e30)).all():
        return False
    gram.flat[:: len(gram) + 1] *= 1 - _LEAST_EIGENVALUE
    if len(gram) > _WIDEST_FOR_NUMPY:
        from scipy.linalg import lapack

        return not lapack.spotrf(gram.T, lower=True, clean=False, overwrite_a=True)[1]
    try:
        np.linalg.cholesky(gram)
    except np.linalg.LinAlgError:
        return False
    return True


def row_space(lines: Array) -> Array:
    """A few rows that span those of a design [columns, rows].

    Rows that keep the relations found so far add nothing, so only a design that has some is read to its end.
    """
    factor, relations, used = np.zeros((0, len(lines))), np.eye(len(lines)), np.arange(len(lines))
    stride = -(-lines.shape[1] // _ROWS_AT_ONCE)
    runs = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, lines.shape[1], _ROWS_AT_ONCE))
    for run in (slice(None, None, stride), *runs):
        cells = lines[used, run]
        breaking = (abs(relations @ cells) > _TOLERANCE * (abs(relations) @ abs(cells))).any(0)
        if breaking.any():
            factor = np.asarray(np.linalg.qr(np.vstack([factor, lines[:, run].T[breaking]]), mode="r"))
            if not (found := list(_relations(factor).values())):
                break
            used = np.flatnonzero(np.any(found, axis=0))
            relations = np.array(found)[:, used]
    return factor


def collinearity_notes(name: str, labels: Sequence[LabelText], row_spaces: Sequence[Array]) -> list[str]:
    """`row_spaces` are those of the parts of the data."""
    relations, notes = _relations(np.vstack(row_spaces)), []
    for at, weights in list(relations.items())[:_MOST_NAMED]:
        others = [labels[other] for other in np.flatnonzero(weights).tolist() if other != at]
        fault = f"is a combination of {show_some(others)}" if others else "is 0 in every row"
        notes.append(f"the column {labels[at]!r} of {name} {fault}, so the data cannot tell its effect")
    if more := [labels[at] for at in list(relations)[_MOST_NAMED:]]:
        notes.append(f"further columns of {name} are combinations of others: {show_some(more)}")
    return notes
