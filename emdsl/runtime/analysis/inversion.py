"""Draws from a scalar distribution of which only the log density is known, by inverting its integral.

The nodes of adaptive quadrature lie where the mass is, however far out in a tail, so they serve as the edges of cells.
A draw picks a cell by its mass, and then a part of that cell, and so on.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from emdsl.runtime.base.spec import IMPOSSIBLE, Array
from emdsl.runtime.kernels.arrays import interval_nodes
from emdsl.runtime.kernels.draws import position_by_weight

_DRAWS_AT_ONCE = 2048
_PARTS_OF_A_CELL = 16
_NARROWINGS = 2
_MOST_LISTED_COUNTS = 1024
_GAUSS_POINTS = ((0.5 - 0.15**0.5, 5 / 18), (0.5, 8 / 18), (0.5 + 0.15**0.5, 5 / 18))


def _running_mass(log_density: Callable[[Array], Array], edges: Array, discrete: bool) -> Array:
    """The mass up to the end of each cell, up to a factor. The integer k stands for the stretch from k to k + 1."""
    widths = np.diff(edges, axis=0)
    points = np.array([edges[:-1] + share * widths for share, _ in _GAUSS_POINTS])
    logs = log_density((np.floor(points) if discrete else points).reshape(-1, edges.shape[1]))
    logs = np.broadcast_to(logs, (len(points) * len(widths), edges.shape[1])).reshape(points.shape) + np.log(widths)
    logs = np.where((logs > IMPOSSIBLE) & (logs < np.inf), logs, -np.inf)
    heights = np.exp(logs - logs.max((0, 1)))
    return np.cumsum(np.tensordot([weight for _, weight in _GAUSS_POINTS], heights, 1), 0)


def _cell_edges(log_density: Callable[[Array], Array], low: Array, high: Array, discrete: bool) -> Array:
    nodes = np.sort(interval_nodes(log_density, low.shape, low, high, discrete)[0], 0)
    nodes = np.broadcast_to(nodes, (len(nodes), len(low)))
    if not discrete:
        return nodes
    widest = (nodes[-1] - nodes[0]).max()
    if widest < _MOST_LISTED_COUNTS:
        nodes = np.minimum(nodes[0] + np.arange(widest + 1)[:, None], nodes[-1])
    return np.concatenate([nodes, nodes[-1:] + 1])


def _inverted_piece(rng: np.random.Generator, log_density: Callable[..., Array], rows: Array, discrete: bool) -> Array:
    distinct, kind = np.unique(rows, axis=1, return_inverse=True)
    kind, each = kind.ravel(), np.arange(rows.shape[1])

    def of_distinct(x: Array) -> Array:
        return log_density(x, *distinct[2:])

    def of_rows(x: Array) -> Array:
        return log_density(x, *rows[2:])

    edges = _cell_edges(of_distinct, distinct[0], distinct[1], discrete)
    running = _running_mass(of_distinct, edges, discrete)[:, kind]
    cell = position_by_weight(rng.random(len(each)), running)
    start, end = edges[cell, kind], edges[cell + 1, kind]
    for _ in range(_NARROWINGS):
        if discrete and (end - start <= 1).all():
            break
        edges = np.linspace(start, end, _PARTS_OF_A_CELL + 1)
        edges = np.floor(edges) if discrete else edges
        cell = position_by_weight(rng.random(len(each)), _running_mass(of_rows, edges, discrete))
        start, end = edges[cell, each], edges[cell + 1, each]
    values = start + rng.random(len(each)) * (end - start)
    values = np.floor(values) if discrete else values
    # The support may end inside the last cell.
    for edge in (end, start):
        values = np.where(of_rows(values[None])[0] > IMPOSSIBLE, values, edge)
    return np.where((running[-1] > 0) & (rows[0] <= rows[1]), values, np.nan)


def inverted_draws(rng: np.random.Generator, log_density: Callable[..., Array], rows: Array, discrete: bool) -> Array:
    """One draw for each column of `rows`: the two limits, then the arguments. NaN where the limits hold no mass."""
    pieces = (rows[:, low : low + _DRAWS_AT_ONCE] for low in range(0, rows.shape[1], _DRAWS_AT_ONCE))
    return np.concatenate([np.empty(0), *(_inverted_piece(rng, log_density, piece, discrete) for piece in pieces)])
