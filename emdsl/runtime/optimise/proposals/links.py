"""Profiles of elements that are no plate, such as a network's nodes: what is seen of each with each partner."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from emdsl.runtime.base.spec import Array, Spec
from emdsl.runtime.dataset.dataset import Dataset
from emdsl.runtime.optimise.proposals.partitions import seeded_partition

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


def _components(table: Any, count: int) -> Array:
    """[feature, element]: the leading principal components, by a randomised singular value decomposition."""
    basis = np.random.default_rng(0).normal(size=(table.shape[0], count))
    for _ in range(4):
        basis = np.linalg.qr(table @ (table.T @ basis))[0]
    _, lengths, turn = np.linalg.svd(table.T @ basis, full_matrices=False)
    return lengths[:, None] * (turn @ basis.T)


def linked_profile(dataset: Dataset, dim: str) -> Array:
    from scipy.sparse import hstack

    if not (tables := list(_tables(dataset, dim))):
        return np.zeros((1, dataset.givens.size[dim]))
    profile = _components(hstack(tables).tocsr(), _DIRECTIONS)
    profile -= profile.mean(1, keepdims=True)
    return profile / (profile.std(1).max() or 1.0)


def mixed_memberships(spec: Spec) -> dict[str, str]:
    """The latent proportions over a finite latent's states that belong to one end of a link, with their dimensions."""
    ends = [c.labels for c in spec.columns if c.labels and not c.observed and c.dims == spec.plates[:1]]
    states = {(latent.labels,) for latent in spec.latents if latent.labels}
    return {
        latent.name: latent.loops[0]
        for latent in spec.latents
        if spec.factorised and ends[1:] and tuple(latent.shape) in states and len(latent.loops) == 1
        if latent.loops[0] in ends and latent.loops[0] not in spec.plates
    }


def linked_shares(dataset: Dataset, dim: str, states: int, rng: np.random.Generator) -> Array:
    """[state, element]: a partition by the leading components of the profiles."""
    profile = linked_profile(dataset, dim)[: states + rng.integers(3)]
    return seeded_partition(profile, np.ones(profile.shape[1]), states, rng, careful=True) + 0.01


def shares_by_group(dataset: Dataset, states: int, rng: np.random.Generator) -> Array | None:
    """[state, row], where each row is one of many labels, as a word is, so that only its group says much of it.

    In correspondence analysis, groups that mix a few states fill a simplex. Successive projections find its corners.
    """
    spec, whole = dataset.spec, dataset.whole
    columns = [each for each in spec.columns if each.dims == spec.plates[:1] and each.name in whole.data]
    seen, groups = ([whole.data[c.name] for c in columns if c.labels and c.observed == side] for side in (True, False))
    if len(seen) != 1 or len(groups) != 1 or min(seen[0].max(), groups[0].max()) < 3 * states:
        return None
    from scipy.sparse import coo_array  # it takes longer than a small fit, and most models never get here

    (group,), (label,) = groups, seen
    sizes, uses = np.bincount(group, whole.weight), np.bincount(label, whole.weight)
    damped = np.sqrt(sizes[group] * (uses[label] + uses.mean()))  # a rare label is mostly noise
    table = coo_array((whole.weight / damped, (group, label))).tocsr()
    points = _components(table, states + 10)[:states] / np.sqrt(np.maximum(sizes, 1e-300))
    members = seeded_partition(points, sizes, 3 * states, rng, careful=True) * sizes
    centres = points @ members.T / members.sum(1)
    left, corners = centres.copy(), []
    for _ in range(states):
        corners.append(corner := (left**2).sum(0).argmax())
        left -= np.outer(left[:, corner], left[:, corner] @ left) / (left[:, corner] @ left[:, corner] + 1e-300)
    shares = np.linalg.lstsq(centres[:, corners], points, rcond=1e-6)[0].clip(0)
    return (shares + 0.03 / states * rng.exponential(size=shares.shape))[:, group]
