"""Profiles of elements that are no plate, such as a network's nodes: what is seen of each with each partner."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.dataset.dataset import Dataset

_DIRECTIONS = 24


def _tables(dataset: Dataset, dim: str) -> Iterator[Any]:
    """Sparse matrices [element, partner] of standardised observations."""
    from scipy.sparse import coo_array

    spec, whole, size = dataset.spec, dataset.whole, dataset.givens.size
    on_rows = [each for each in spec.columns if each.dims[:1] == spec.plates[:1] and each.name in whole.data]
    labels = [each for each in on_rows if each.labels and not each.observed and len(each.dims) == 1]
    for column in (each for each in on_rows if each.observed):
        values = whole.data[column.name]
        seen = np.broadcast_to(whole.seen.get(column.name, 1.0), values.shape) * whole.weight
        values = values * seen / (np.sqrt(np.sum(values**2 * seen) / seen.sum()) or 1.0)
        if dim in column.dims[1:]:
            yield coo_array(np.moveaxis(values, column.dims.index(dim) - 1, 0).reshape(size[dim], -1))
        lines = values.reshape(-1, values.shape[-1]).sum(0)
        by_partner: dict[str | None, Any] = {}  # a pair that is listed once counts for both of its ends
        for own in (each for each in labels if each.labels == dim):
            for other in [each for each in labels if each is not own] or [own]:
                places, shape = (whole.data[own.name], whole.data[other.name]), (size[dim], size[str(other.labels)])
                by_partner[other.labels] = coo_array((lines, places), shape) + by_partner.get(other.labels, 0)
        yield from by_partner.values()


def linked_profile(dataset: Dataset, dim: str) -> Array:
    """[feature, element]: the leading principal components, by a randomised singular value decomposition."""
    from scipy.sparse import hstack

    if not (tables := list(_tables(dataset, dim))):
        return np.zeros((1, dataset.givens.size[dim]))
    table = hstack(tables).tocsr()
    basis = np.random.default_rng(0).normal(size=(table.shape[0], _DIRECTIONS))
    for _ in range(4):
        basis = np.linalg.qr(table @ (table.T @ basis))[0]
    profile = basis.T * np.linalg.norm(table.T @ basis, axis=0)[:, None]
    profile -= profile.mean(1, keepdims=True)
    return profile / (profile.std(1).max() or 1.0)
