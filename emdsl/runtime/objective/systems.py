"""Symmetric linear systems given entry by entry, solved in whichever way their pattern allows."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array

Solver = Callable[[Array], Array]

_SINGULAR_CURVATURE = 1e-13  # of a matrix with a unit diagonal
_DENSE_SYSTEM_CELLS = 250_000
_UNDIVIDED_CELLS = 4096  # so small a system is solved whole sooner than SciPy is imported
_WIDE_SYSTEM = 200  # from here a ridge takes the place of the eigenvalues, which cost ten factorisations
_RIDGE = 1e-11  # above the rounding of a wide factorisation
_MOST_DENSE_UNKNOWNS = 4000  # of a Schur complement; more take conjugate gradients
_TRIAL_ITERATIONS = 100  # of conjugate gradients, which cost about as much as an elimination
_SETTLED_SLOPE = 1e-8  # for a standard error in each unknown; about the rounding of a large sum
_FEWEST_FACTORED = 100  # unknowns; for fewer, the eigenvalues take no time
_INVERSE_ITERATIONS = 8
_MOST_FILL = 50_000_000  # products in one round of elimination


def _linked_groups(rows: Array, columns: Array, size: int) -> Array:
    """For each unknown, the number of a set of unknowns that no entry links to any other."""
    if (rows == columns).all():
        return np.arange(size)
    if size**2 <= max(4 * len(rows), _UNDIVIDED_CELLS) or np.bincount(rows).max() >= size:
        return np.zeros(size, np.intp)
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
    return csgraph.connected_components(links.tocsr(), directed=False)[1].astype(np.intp)


def inverse_factor(matrices: Array) -> Array:
    """R with R R' the inverse of each matrix, whose negative curvature is flipped and whose singular part dropped."""
    roots, axes = np.linalg.eigh(matrices)
    roots = abs(roots)
    return axes / np.sqrt(np.where(roots > _SINGULAR_CURVATURE, roots, np.inf))[..., None, :]


def _root_if_firm(matrix: Array, least: float) -> Array | None:
    """R with R R' the inverse, where every eigenvalue is above `least`."""
    from scipy.linalg import lapack

    if lapack.dpotrf(_shifted(matrix, -least), overwrite_a=True)[1]:
        return None
    return lapack.dtrtri(lapack.dpotrf(matrix.T)[0], overwrite_c=True)[0]


def _shifted(matrix: Array, shift: float) -> Array:
    """Of a symmetric matrix, as LAPACK lays it out."""
    shifted = matrix.copy()
    shifted.flat[:: len(matrix) + 1] += shift
    return shifted.T


def _weak_axes(matrix: Array, weak: float) -> tuple[Array, Array] | None:
    """The eigenvalues below `weak` and their vectors, by inverse iteration. None if they are many, or negative."""
    from scipy.linalg import lapack

    factor, failed = lapack.dpotrf(_shifted(matrix, weak / 100), overwrite_a=True)
    count, rng = 16, np.random.default_rng(0)
    while not failed and count < len(matrix) / 4:
        axes = rng.normal(size=(len(matrix), count))
        for _ in range(_INVERSE_ITERATIONS):
            axes = np.linalg.qr(lapack.dpotrs(factor, axes)[0]).Q
        roots, turn = np.linalg.eigh(axes.T @ matrix @ axes)
        if roots[count // 2] > 2 * weak:
            return (roots[roots < weak], axes @ turn[:, roots < weak]) if roots[0] < weak else None
        count *= 4
    return None


def conjugate_axes(matrix: Array, weak: float) -> tuple[Array, Array]:
    """Curvatures and conjugate directions, as columns. Those with a curvature below `weak` are eigenvectors.

    Cholesky's method gives the others in a tenth of the time, once the weak ones are deflated.
    """
    if len(matrix) < _FEWEST_FACTORED:
        return np.linalg.eigh(matrix)
    from scipy.linalg import lapack

    if (root := _root_if_firm(matrix, weak)) is not None:
        return np.ones(len(matrix)), root
    if found := _weak_axes(matrix, weak):
        roots, axes = found
        if (root := _root_if_firm(deflated := matrix + axes @ axes.T, weak)) is not None:
            reflectors, factors, *_ = lapack.dgeqrf(root.T @ (deflated @ axes))
            root = lapack.dormqr("R", "N", reflectors, factors, root, 64 * len(root), overwrite_c=True)[0]
            root[:, : len(roots)] = axes
            return np.append(roots, np.ones(len(matrix) - len(roots))), root
    return np.linalg.eigh(matrix)


def _batch_solver(matrices: Array) -> Solver:
    if matrices.shape[-1] > 8:  # for small ones, the eigenvalues cost no more
        try:
            if np.diagonal(np.linalg.cholesky(matrices), axis1=-2, axis2=-1).min() > 1e-5:
                return lambda right: np.linalg.solve(matrices, right[..., None])[..., 0]
        except np.linalg.LinAlgError:
            pass
    factor = inverse_factor(matrices)
    return lambda right: (factor @ (right[..., None, :] @ factor).swapaxes(-1, -2))[..., 0]


def _cholesky_solver(matrix: Array) -> Solver:
    from scipy.linalg import cho_factor, cho_solve

    try:
        return partial(cho_solve, cho_factor(matrix.T, lower=True, check_finite=False), check_finite=False)
    except np.linalg.LinAlgError:
        return _batch_solver(matrix)


def _unlinked_unknowns(matrix: Any) -> Array:
    """Those with fewer links than any neighbour has, so that no two are linked. Ties are broken at random."""
    links = np.diff(matrix.indptr)
    rank = links + np.random.default_rng(0).random(len(links))
    return np.minimum.reduceat(rank[matrix.indices], matrix.indptr[:-1]) == rank


def _sparse_solver(matrix: Any) -> Solver:
    """Eliminates a diagonal block and solves its Schur complement in turn, until that is dense."""
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import cg

    size, first = matrix.shape[0], _unlinked_unknowns(matrix)
    fill = np.sum(np.diff(matrix.indptr)[first].astype(float) ** 2)
    if size > _WIDE_SYSTEM and size / 10 < first.sum() and fill < _MOST_FILL:
        pivots, cross = np.maximum(abs(matrix.diagonal()[first]), _RIDGE), matrix[first][:, ~first]
        ratios = (diags_array(1 / pivots) @ cross).T.tocsr()
        complement = matrix[~first][:, ~first] - ratios @ cross
        inner = (
            _sparse_solver(complement + _RIDGE * diags_array(np.ones(size - len(pivots)))) if cross.shape[1] else abs
        )

        def solve(right: Array) -> Array:
            step = np.empty(size)
            step[~first] = inner(right[~first] - ratios @ right[first])
            step[first] = (right[first] - cross @ step[~first]) / pivots
            return step

        return solve
    if size <= _MOST_DENSE_UNKNOWNS:
        return _cholesky_solver(matrix.toarray())
    jacobi = diags_array(1 / np.maximum(abs(matrix.diagonal()), _RIDGE))
    return lambda right: cg(matrix, right, rtol=1e-6, maxiter=size, M=jacobi)[0]


def _refined(solver: Solver, ridged: Any) -> Solver:
    """One round of iterative refinement takes the ridge's bias out of all but the singular directions."""

    def solve(right: Array) -> Array:
        step = solver(right)
        better = step + solver(right - ridged @ step + _RIDGE * step)
        return next((each for each in (better, step) if each @ right > 0), right)

    return solve


class Pattern:
    """Where the entries of a system lie. Entries at one place add up. It is planned once and solved many times."""

    def __init__(self, rows: Array, columns: Array, size: int) -> None:
        self.rows, self.columns, self.size = rows, columns, size
        self.on_diagonal = np.flatnonzero(rows == columns)
        group = _linked_groups(rows, columns, size)
        counts = np.bincount(group)
        self.groups, self.width = len(counts), int(counts.max())
        self.batched = self.groups * self.width**2 <= max(8 * len(rows), _DENSE_SYSTEM_CELLS)
        self.batched &= self.width < _WIDE_SYSTEM or self.groups > 8
        self._is_dense = size**2 <= 4 * len(rows)
        self._factored: tuple[Array, Solver] | None = None
        if self.batched:
            within = np.empty(size, np.intp)
            within[np.argsort(group, kind="stable")] = np.arange(size) - np.repeat(np.cumsum(counts) - counts, counts)
            self.place = group * self.width + within
            self.cell = self.place[rows] * self.width + within[columns]

    def diagonal(self, entries: Array) -> Array:
        return np.bincount(self.rows[self.on_diagonal], entries[self.on_diagonal], self.size)

    def _scale(self, entries: Array) -> Array:
        """What gives a unit diagonal; 0 for an unknown with no curvature."""
        diagonal = abs(self.diagonal(entries))
        return np.where(diagonal > 1e-290, diagonal, np.inf) ** -0.5

    def _scaled(self, entries: Array) -> tuple[Array, Array]:
        scale = self._scale(entries)
        entries = entries * scale[self.rows] * scale[self.columns]
        return np.where(np.isfinite(entries), entries, 0.0), scale

    def solver(self, entries: Array) -> Solver:
        """From `right` to the step that maximises `right . step - step' A step / 2`. Singular directions stay put."""
        if self.width == 1:
            scale = self._scale(entries)
            return lambda right: right * scale * scale
        if self.batched or self._is_dense:
            return self._direct(entries)
        direct = cache(lambda: self._direct(entries))

        def solve(right: Array) -> Array:
            step = None if self._factored else self._iterated(entries, right)
            return direct()(right) if step is None else step

        return solve

    @cached_property
    def _sparse(self) -> Any:
        from scipy.sparse import coo_array

        places = self.rows.astype(np.int32), self.columns.astype(np.int32)
        return coo_array((np.empty(len(self.rows)), places), (self.size,) * 2)

    def _iterated(self, entries: Array, right: Array) -> Array | None:
        """By conjugate gradients on the entries as they lie. Where the links are well mixed, few are needed."""
        from scipy.sparse.linalg import LinearOperator, cg

        matrix, scale = self._sparse, self._scale(entries)
        matrix.data = entries
        ridged = LinearOperator(matrix.shape, lambda way: scale * (matrix @ (scale * way)) + _RIDGE * way, dtype=float)
        step, unfinished = cg(ridged, right * scale, rtol=1e-10, atol=_SETTLED_SLOPE, maxiter=_TRIAL_ITERATIONS)
        return step * scale if not unfinished and (step * scale) @ right >= 0 else None

    def _direct(self, entries: Array) -> Solver:
        entries, scale = self._scaled(entries)
        # A regression's matrix changes only by a factor between M-steps, so its factorisation is kept.
        if self.batched or not self._factored or abs(self._factored[0] - entries).max() > 1e-14:
            self._factored = entries, self._factor(entries)
        solve = self._factored[1]
        return lambda right: solve(right * scale) * scale

    def _factor(self, entries: Array) -> Solver:
        if self.batched:
            shape, cells = (self.groups, self.width), self.groups * self.width
            solve = _batch_solver(np.bincount(self.cell, entries, cells * self.width).reshape(*shape, self.width))
            return lambda right: solve(np.bincount(self.place, right, cells).reshape(shape)).ravel()[self.place]
        if self._is_dense:
            matrix = self._dense(entries)
            matrix.flat[:: self.size + 1] += _RIDGE
            return _refined(_cholesky_solver(matrix), matrix)
        from scipy import sparse

        ridged = sparse.csr_array((entries, (self.rows, self.columns)), (self.size,) * 2)
        ridged = ridged + _RIDGE * sparse.eye_array(self.size, format="csr")
        return _refined(_sparse_solver(ridged), ridged)

    def _dense(self, entries: Array) -> Array:
        return np.bincount(self.rows * self.size + self.columns, entries, self.size**2).reshape(self.size, self.size)

    def solve_within(self, entries: Array, right: Array, walls: Array, least: Array) -> Array:
        """As `solver`, subject to `walls @ step >= least`, which a step of 0 meets. Dense."""
        from scipy.optimize import nnls

        entries, scale = self._scaled(entries)
        factor = scale[:, None] * inverse_factor(self._dense(entries))
        # With step = factor @ z this is the point of a polyhedron nearest to `target`, whose dual is least squares.
        target, normals = right @ factor, walls @ factor
        length, lengths = np.linalg.norm(target), np.linalg.norm(normals, axis=1)
        dual = np.vstack([normals.T, (least - normals @ target) / length])[:, lengths > 0] / lengths[lengths > 0]
        if not dual.size or not np.isfinite(dual).all():
            return np.zeros(self.size)
        last = np.eye(len(dual))[-1]
        residual = dual @ nnls(dual, last, maxiter=30 * dual.shape[1])[0] - last
        return factor @ (target - length * residual[:-1] / residual[-1])
