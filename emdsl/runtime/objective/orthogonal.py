"""The geometry of orthogonal matrices, on the last two axes of an array."""

from __future__ import annotations

import numpy as np

from emdsl.runtime.base.spec import Array


def symmetric_part(matrices: Array) -> Array:
    return (matrices + matrices.mT) / 2


def nearest_orthogonal(matrices: Array) -> Array:
    """The polar factor, which is also the O that maximises tr(O' M) (Procrustes). NaN where M is not finite."""
    finite = np.isfinite(matrices).all((-1, -2), keepdims=True)
    left, _, right = np.linalg.svd(np.where(finite, matrices, 0.0))
    return np.where(finite, left @ right, np.nan)


def through_polar_factor(matrices: Array, gradient: Array) -> Array:
    """The gradient by M, from that by `nearest_orthogonal(M)`."""
    left, values, right = np.linalg.svd(matrices)
    inner = left.mT @ gradient @ right.mT
    return left @ ((inner - inner.mT) / (values[..., None] + values[..., None, :])) @ right


def independent_elements(matrix: Array) -> Array:
    """The flat positions of n (n - 1) / 2 elements that determine the others near this matrix, by pivoted QR."""
    from scipy.linalg import qr

    rows, columns = np.tril_indices(len(matrix), -1)
    planes = np.zeros((len(rows), *matrix.shape))
    planes[np.arange(len(rows)), rows, columns] = 1.0
    tangents = (matrix @ (planes - planes.mT)).reshape(len(rows), matrix.size)
    return qr(tangents, mode="r", pivoting=True)[1][: len(rows)] if len(rows) else rows


def matched_eigenvectors(matrices: Array, weights: Array, old: Array) -> Array:
    """The O that maximises the sum of weights[m] o_m' M o_m: eigenvectors, ranked as the weights are (von Neumann).

    Each column's sign is arbitrary. They follow `old` and keep its determinant, so that iterates form a smooth path.
    """
    ranks = np.argsort(np.argsort(weights, kind="stable"))
    axes = np.take_along_axis(np.linalg.eigh(symmetric_part(matrices))[1], ranks[..., None, :], -1)
    agreement = (axes * old).sum(-2)
    axes = axes * np.copysign(1.0, agreement)[..., None, :]
    least = np.arange(old.shape[-1]) == abs(agreement).argmin(-1)[..., None]
    return np.where((least & (np.linalg.det(axes @ old.mT) < 0)[..., None])[..., None, :], -axes, axes)


def tangent_curvature(matrices: Array, gradient: Array, stiffness: Array) -> Array:
    """What the constraint adds to minus the Hessian, for each pair of elements [..., a, m, b, n].

    One part is from the Lagrange multipliers, sym(O' G). The other is a spring on the symmetric part of O' dO.
    """
    eye = np.eye(matrices.shape[-1])
    own = symmetric_part(matrices.mT @ gradient) + stiffness * eye
    return np.einsum("ab,...mn->...ambn", eye, own) + np.einsum("...an,...bm->...ambn", stiffness * matrices, matrices)
