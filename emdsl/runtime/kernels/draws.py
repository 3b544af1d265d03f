"""A draw from each rule's posterior. `cells` has the shape of the draws that are wanted, without their own axes."""

from __future__ import annotations

import math
from functools import cache
from typing import Any
from zlib import crc32

import numpy as np

from emdsl.runtime.base.grouping import look_up_keys
from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.laws import NODE_SHRINKAGE, ScalarLaw

_FORGOTTEN = 1e-20


class NoClosedForm(Exception):
    """A distribution that must be found from draws after all."""


@cache
def _inverses(prime: int) -> Array:
    return np.array([0, *(pow(each, -1, prime) for each in range(1, prime))])


class Noise:
    """Random numbers for the draw `number`. With `among`, a prime, that many draws are a Latin hypercube: each cell's
    numbers are evenly spread, in an order of its own. The order is inversive, as two linear ones too often coincide.
    """

    def __init__(self, seed: tuple[int, ...], number: int = 0, among: int = 0) -> None:
        self.seed, self.number, self.among = seed if among else (*seed, number), number, among

    def uniform(self, name: str, shape: tuple[int, ...]) -> Array:
        rng = np.random.default_rng([crc32(name.encode()), *self.seed])
        values = rng.random(shape)
        if self.among:
            steps = _inverses(self.among)[(self.number + rng.integers(self.among, size=shape)) % self.among]
            values = (values + rng.integers(1, self.among, shape) * steps / self.among) % 1
        return np.maximum(values, 1e-17)

    def normal(self, name: str, shape: tuple[int, ...]) -> Array:
        from scipy.special import ndtri

        return ndtri(self.uniform(name, shape))


def position_by_weight(uniform: Array, running: Array) -> Array:
    """A position along the first axis, given uniform variates and the running totals of the weights."""
    return (running[:-1] <= uniform * running[-1]).sum(0)


def _running(weights: Array) -> Array:
    """Totals along a short first axis, which `cumsum` is slow at."""
    totals = np.array(weights, order="C")
    for place in range(1, len(totals)):
        totals[place] += totals[place - 1]
    return totals


def _chosen(values: Array, positions: Array) -> Array:
    return np.take_along_axis(np.broadcast_to(values, (len(values), *positions.shape)), positions[None], 0)[0]


def draw_state(noise: Noise, cells: Array, probability: Array, name: str) -> Array:
    return np.asarray(position_by_weight(noise.uniform(name, np.shape(cells)), _running(probability)))


def draw_law(noise: Noise, cells: Array, low: Any, high: Any, *arguments: Any, name: str, family: str) -> Array:
    return ScalarLaw(family, low, high, *arguments).quantile(noise.uniform(name, np.shape(cells)))


def draw_dirichlet(noise: Noise, cells: Array, alpha: Array, name: str) -> Array:
    """In logarithms, since a gamma of small shape underflows."""
    from scipy.special import gammaincinv

    first, second = noise.uniform(name, (2, len(alpha), *np.shape(cells)))
    logs = np.log(gammaincinv(alpha + 1, first)) + np.log(second) / alpha
    shares = np.maximum(np.exp(logs - logs.max(0)), np.finfo(float).tiny)
    return shares / shares.sum(0)


def draw_shares(uniform: Array, total: Any, rates: Array) -> Array:
    """A multinomial along the first axis, as one binomial after another."""
    counts, left = np.zeros(uniform.shape), np.cumsum(rates[::-1], 0)[::-1]
    for place, share in enumerate(np.where(left > 0, np.minimum(rates / left, 1.0), 0.0)):
        counts[place] = ScalarLaw("Binomial", -np.inf, np.inf, total, share).quantile(uniform[place])
        total = total - counts[place]
    return counts


def draw_split(noise: Noise, cells: Array, total: Any, seen: Any, *means: Array, name: str, is_vector: Any) -> Any:
    parts = [mean if vector else np.broadcast_to(mean, (1, *np.shape(cells))) for mean, vector in zip(means, is_vector)]
    rates = np.concatenate([np.broadcast_to(part, (len(part), *np.shape(cells))) for part in parts])
    unseen = draw_law(noise, cells, -np.inf, np.inf, rates.sum(0), name=f"{name} total", family="Poisson")
    counts = draw_shares(noise.uniform(name, rates.shape), np.where(seen, total, unseen), rates)
    pieces = np.split(counts, np.cumsum([len(part) for part in parts])[:-1])
    found = [piece if vector else piece[0] for piece, vector in zip(pieces, is_vector)]
    return found if len(found) > 1 else found[0]


def draw_node(noise: Noise, cells: Array, *rule: Array, name: str, discrete: bool) -> Array:
    """A node by its probability, and then a point of the stretch that it stands for, whose width is its weight."""
    nodes, probability, log_weight, low, high = rule
    uniform, running = noise.uniform(name, np.shape(cells)), _running(probability)
    place = np.asarray(position_by_weight(uniform, running))
    node, within = (
        _chosen(nodes, place),
        (_chosen(running, place) - uniform * running[-1]) / _chosen(probability, place),
    )
    drawn = node + np.exp(_chosen(log_weight, place)) * (0.5 - within)
    drawn = np.round(drawn) if discrete else drawn
    return np.where((low < drawn) & (drawn < high), drawn, node)


def _product(left: Array, right: Array) -> Array:
    return left * right if left.shape[-1] == 1 else left @ right


def _last_two(matrices: Array) -> Array:
    return np.moveaxis(matrices, (0, 1), (-2, -1))


def _eigen(covariance: Array) -> tuple[Array, Array, Array]:
    """Standard deviations, and the eigenvalues and vectors of the correlations, for matrices on the last two axes."""
    sd = np.sqrt(np.maximum(np.nan_to_num(covariance.diagonal(0, -2, -1)), 1e-300))
    if covariance.shape[-1] == 1:
        return sd, np.ones(sd.shape), np.ones(covariance.shape)
    values, vectors = np.linalg.eigh(np.nan_to_num(covariance / sd[..., None] / sd[..., None, :]))
    return sd, np.maximum(values, 0.0), vectors


def _spread(covariance: Array, standard: Array) -> Array:
    """Normals with this covariance, which may be singular. Their own axes are last."""
    if covariance.shape[-1] == 1:
        return np.sqrt(np.maximum(covariance[..., 0], 0.0)) * standard
    sd, values, vectors = _eigen(covariance)
    root = (vectors * np.sqrt(values)[..., None, :]) @ vectors.mT
    return sd * (root @ standard[..., None])[..., 0]


def draw_normal(noise: Noise, cells: Array, mean: Array, covariance: Array, name: str, vector: bool) -> Array:
    if not vector:
        return mean + np.sqrt(covariance) * noise.normal(name, np.shape(cells))
    return mean + np.moveaxis(_spread(_last_two(covariance), noise.normal(name, (*np.shape(cells), len(mean)))), -1, 0)


def draw_vector_node(noise: Noise, cells: Array, nodes: Array, probability: Array, name: str) -> Array:
    """A node, drawn towards the mean and then blurred, which keeps the mean and the covariance."""
    place, mean = draw_state(noise, cells, probability, name), (nodes * probability).sum(1)
    offsets = nodes - mean[:, None]
    covariance = np.einsum("aq...,bq...,q...->ab...", offsets, offsets, probability) * (1 - NODE_SHRINKAGE**2)
    centre = mean + NODE_SHRINKAGE * np.array([_chosen(each, place) for each in offsets])
    return draw_normal(noise, cells, centre, covariance, f"{name} blur", True)


def draw_path(noise: Noise, cells: Array, previous: Array, single: Array, pair: Array, name: str, states: int) -> Any:
    """The posterior is a Markov chain. Each step draws its state for every state before; these maps are composed."""
    core, size = single.shape[:states], math.prod(single.shape[:states])
    uniform = noise.uniform(name, cells.shape)
    moves = _running(pair.reshape(size, size, *pair.shape[2 * states :]).swapaxes(0, 1))
    alone = position_by_weight(uniform, _running(single.reshape(size, *single.shape[states:])))
    first = previous == np.arange(len(previous)).reshape(previous.shape)
    leads_to = np.where(first | ~(moves[-1] > 0), alone, position_by_weight(uniform, moves))
    earlier, steps, maps = previous.ravel().astype(np.intp), np.arange(len(previous)), leads_to
    # By pointer jumping. A step is settled once its map is constant, which that of a first step is.
    while len(steps := steps[(maps != maps[0]).any(0).reshape(len(steps), -1).any(1)]):
        maps = leads_to[:, steps] = np.take_along_axis(leads_to.take(steps, 1), leads_to.take(earlier[steps], 1), 0)
        earlier[steps] = earlier[earlier[steps]]
    return np.unravel_index(leads_to[0], core) if states > 1 else leads_to[0]


def draw_normal_path(noise: Noise, cells: Array, *moments: Array, name: str, vector: bool) -> Array:
    """Each step's deviation is an affine function of that before, and these maps are composed."""
    mean, covariance, lag, previous = moments
    covariance, lag = (_last_two(each) if vector else each[..., None, None] for each in (covariance, lag))
    shape = (len(cells), *covariance.shape[1:])
    covariance, before = np.broadcast_to(covariance, shape), previous.ravel()
    lag = np.where((before == np.arange(len(before))).reshape(-1, *[1] * (len(shape) - 1)), 0.0, lag)
    sd, values, vectors = _eigen(covariance[before])
    whitening = vectors / sd[..., None] * np.where(values > 1e-13, values, np.inf)[..., None, :] ** -0.5
    gain = _product(_product(lag.mT, whitening), whitening.mT)
    offsets = _spread(covariance - _product(gain, lag), noise.normal(name, (*cells.shape, shape[-1])))
    reach, offsets = 1, offsets[..., None]
    while reach < len(gain) and abs(gain).max() > _FORGOTTEN:  # the gain of a first step is 0
        offsets[reach:] += _product(gain[reach:], offsets[:-reach])
        gain[reach:], reach = _product(gain[reach:], gain[:-reach]), 2 * reach
    offsets = offsets[..., 0]
    return mean + (np.moveaxis(offsets, -1, 0) if vector else offsets[..., 0])


def draw_field(noise: Noise, field: Any, name: str) -> Array:
    """From the joint normal q; or where importance sampling has corrected it, from its weighted draws."""
    q, pattern = field.q, field.q.terms.pattern
    if not field.draws:
        return q.mean + q.factor.correlated(noise.normal(name, (pattern.size, 1)))[:, 0]
    chosen = draw_state(noise, pattern.leader, np.concatenate(field.draws.weights), name)[pattern.component]
    side, pair = np.divmod(chosen, len(field.draws.offsets))
    return q.mean + (1 - 2 * side) * field.draws.offsets[pair, np.arange(pattern.size)]


def field_covariance(field: Any, covariances: Array, first: Array, second: Array) -> Array:
    """Of pairs of elements. The joint normal has it at hand only where they share a term."""
    pattern = field.q.terms.pattern
    first, second = np.broadcast_arrays(first, second)
    entries = first.astype(np.intp)
    if (apart := first != second).any():
        low, high = np.minimum(first, second)[apart], np.maximum(first, second)[apart]
        keys, edges = low * pattern.size + high, pattern.first * pattern.size + pattern.second
        if not np.isin(keys, edges).all():
            raise NoClosedForm
        entries[apart] = pattern.size + look_up_keys(edges, keys)
    return covariances.ravel()[entries]
