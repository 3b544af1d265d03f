"""Symmetric linear systems given entry by entry, solved in whichever way their pattern allows."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array

_SINGULAR_CURVATURE = 1e-13  # of a matrix with a unit diagonal
_DENSE_SYSTEM_CELLS = 250_000
_UNDIVIDED_CELLS = 4096  # so small a system is solved whole sooner than SciPy is imported


def _linked_groups(rows: Array, columns: Array, size: int) -> Array:
    """For each unknown, the number of a set of unknowns that no entry links to any other."""
    if (rows == columns).all():
        return np.arange(size)
    if size**2 <= max(4 * len(rows), _UNDIVIDED_CELLS):
        return np.zeros(size, np.intp)
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
    return csgraph.connected_components(links.tocsr(), directed=False)[1].astype(np.intp)


def inverse_factor(matrices: Array) -> Array:
    """R with R R' the inverse of each matrix, whose negative curvature is flipped and whose singular part dropped."""
    roots, axes = np.linalg.eigh(matrices)
    roots = abs(roots)
    return axes / np.sqrt(np.where(roots > _SINGULAR_CURVATURE, roots, np.inf))[..., None, :]


def _solve_scaled(matrices: Array, right: Array) -> Array:
    if matrices.shape[-1] > 8:  # for small ones, the eigenvalues cost no more
        try:
            if np.diagonal(np.linalg.cholesky(matrices), axis1=-2, axis2=-1).min() > 1e-5:
                return np.linalg.solve(matrices, right[..., None])[..., 0]
        except np.linalg.LinAlgError:
            pass
    factor = inverse_factor(matrices)
    return (factor @ (right[..., None, :] @ factor).swapaxes(-1, -2))[..., 0]


class Pattern:
    """Where the entries of a system lie. Entries at one place add up. It is planned once and solved many times."""

    def __init__(self, rows: Array, columns: Array, size: int) -> None:
        self.rows, self.columns, self.size = rows, columns, size
        self.on_diagonal = np.flatnonzero(rows == columns)
        group = _linked_groups(rows, columns, size)
        counts = np.bincount(group)
        self.groups, self.width = len(counts), int(counts.max())
        self.batched = self.groups * self.width**2 <= max(8 * len(rows), _DENSE_SYSTEM_CELLS)
        if self.batched:
            within = np.empty(size, np.intp)
            within[np.argsort(group, kind="stable")] = np.arange(size) - np.repeat(np.cumsum(counts) - counts, counts)
            self.place = group * self.width + within
            self.cell = self.place[rows] * self.width + within[columns]

    def diagonal(self, entries: Array) -> Array:
        return np.bincount(self.rows[self.on_diagonal], entries[self.on_diagonal], self.size)

    def _scaled(self, entries: Array) -> tuple[Array, Array]:
        """Entries with a unit diagonal, and the scale that gives it; 0 for an unknown with no curvature."""
        diagonal = abs(self.diagonal(entries))
        scale = np.where(diagonal > 1e-290, diagonal, np.inf) ** -0.5
        entries = entries * scale[self.rows] * scale[self.columns]
        return np.where(np.isfinite(entries), entries, 0.0), scale

    def solve(self, entries: Array, right: Array) -> Array:
        """The step that maximises `right . step - step' A step / 2`. Singular directions stay put."""
        entries, scale = self._scaled(entries)
        right = right * scale
        if self.width == 1:
            return right * scale
        if not self.batched:
            return self._solve_sparse(entries, right) * scale
        shape = (self.groups, self.width)
        matrices = np.bincount(self.cell, entries, self.groups * self.width**2).reshape(*shape, self.width)
        padded = np.bincount(self.place, right, self.groups * self.width).reshape(shape)
        return _solve_scaled(matrices, padded).ravel()[self.place] * scale

    def _solve_sparse(self, entries: Array, right: Array) -> Array:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        matrix = sparse.csc_matrix((entries, (self.rows, self.columns)), shape=(self.size, self.size))
        # Unknowns with few links go first, which leaves the Schur complement of the few that are linked to all.
        order = np.argsort(np.diff(matrix.indptr), kind="stable")
        matrix, right = matrix[order][:, order], right[order]
        ridged = (matrix + 1e-9 * sparse.identity(self.size)).tocsc()
        factor = splu(ridged, permc_spec="NATURAL", diag_pivot_thresh=0.0)
        solution = factor.solve(right)
        solution += factor.solve(right - matrix @ solution)
        return (solution if solution @ right > 0 else right)[np.argsort(order)]

    def solve_within(self, entries: Array, right: Array, walls: Array, least: Array) -> Array:
        """As `solve`, subject to `walls @ step >= least`, which a step of 0 meets. Dense."""
        from scipy.optimize import nnls

        entries, scale = self._scaled(entries)
        matrix = np.bincount(self.rows * self.size + self.columns, entries, self.size**2)
        factor = scale[:, None] * inverse_factor(matrix.reshape(self.size, self.size))
        # With step = factor @ z this is the point of a polyhedron nearest to `target`, whose dual is least squares.
        target, normals = right @ factor, walls @ factor
        length, lengths = np.linalg.norm(target), np.linalg.norm(normals, axis=1)
        dual = np.vstack([normals.T, (least - normals @ target) / length])[:, lengths > 0] / lengths[lengths > 0]
        if not dual.size or not np.isfinite(dual).all():
            return np.zeros(self.size)
        last = np.eye(len(dual))[-1]
        residual = dual @ nnls(dual, last, maxiter=30 * dual.shape[1])[0] - last
        return factor @ (target - length * residual[:-1] / residual[-1])
