"""Terms that are not quadratic in the normal latents. Each depends on them only through a few linear forms.

Arrays end in the axes of the term's loops, any of which may have length 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.contraction import contract
from emdsl.runtime.kernels.fields.pattern import PrecisionPattern, accumulate

MOST_FORMS = 20
# By the number of forms and the level: Gauss-Hermite nodes along each axis. More forms take random nodes.
_AXIS_NODES = {1: (10, 16, 24, 40, 64), 2: (6, 8, 12, 16), 3: (4, 6, 8), 4: (4, 5), 5: (3, 4)}
_ROUGH_AXIS_NODES = 5  # at most, for the level -1
_RANDOM_NODES_PER_MOMENT = 12
_NO_VARIANCE = 1e-13  # of a form's own, that is left once the forms before it are known


class Cubature(NamedTuple):
    nodes: Array  # [form, node], for a standard normal
    weights: Array
    projection: Array  # from values at the nodes to the means of a function, its gradient and its Hessian


@cache
def cubature(forms: int, level: int) -> Cubature:
    """The derivatives are those of the quadratic that fits best, which by Stein's identity are their means."""
    if forms > MOST_FORMS:
        raise InputError(f"a distribution depends on {forms} sums of latents at once; the limit is {MOST_FORMS}")
    rows, columns = np.triu_indices(forms)
    if forms in _AXIS_NODES:
        counts = (min(_ROUGH_AXIS_NODES, _AXIS_NODES[forms][0]), *_AXIS_NODES[forms])
        axis, weight = np.polynomial.hermite_e.hermegauss(counts[: level + 2][-1])
        grid = np.indices((len(axis),) * forms).reshape(forms, -1)
        nodes, weights = axis[grid], weight[grid].prod(0)
    else:
        half = np.random.default_rng(0).normal(size=(forms, _RANDOM_NODES_PER_MOMENT * len(rows) // 2))
        nodes = np.concatenate([half, -half], 1)
        nodes, weights = np.linalg.solve(np.linalg.cholesky(np.cov(nodes, bias=True)), nodes), np.ones(nodes.shape[1])
    root = np.sqrt(weights / weights.sum())
    squares = np.where((rows == columns)[:, None], (nodes[rows] ** 2 - 1) / 2, nodes[rows] * nodes[columns])
    fit = np.linalg.pinv((np.concatenate([np.ones((1, len(root))), nodes, squares]) * root).T) * root
    hessian = np.zeros((forms, forms, len(root)))
    hessian[rows, columns] = hessian[columns, rows] = fit[1 + forms :]
    return Cubature(nodes, root**2, np.concatenate([fit[: 1 + forms], hessian.reshape(forms**2, -1)]))


class ElementsRead:
    """What a term reads: each operand holds element numbers, with `own` axes of its own before those of the loops."""

    def __init__(self, pattern: PrecisionPattern, *numbers: Array, own: tuple[int, ...]) -> None:
        self.shapes = [each.shape[:rank] for each, rank in zip(numbers, own)]
        self.numbers = self.stacked(numbers, 0).astype(np.intp)  # [slot, *loops]
        self.entries = pattern.entries_of(self.numbers[:, None], self.numbers[None])
        self.loops = "tuvwxyzTUVWXYZ"[: self.numbers.ndim - 1]

    def stacked(self, parts: Any, lead: int) -> Array:
        """One array for each operand, joined along an axis of slots, which follows `lead` others."""
        loops = np.broadcast_shapes(*[part.shape[lead + len(own) :] for part, own in zip(parts, self.shapes)])
        front = np.broadcast_shapes(*[part.shape[:lead] for part in parts])
        full = [np.broadcast_to(part, front + own + loops) for part, own in zip(parts, self.shapes)]
        return np.concatenate([part.reshape(*front, -1, *loops) for part in full], lead)

    def parted(self, slots: Array) -> list[Array]:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        return [part.reshape(own + part.shape[1:]) for part, own in zip(np.split(slots, ends[:-1]), self.shapes)]


class LinearForms:
    """The operands are, for each form: its length, and its slope by each of the elements read [length, own, loops]."""

    def __init__(self, read: ElementsRead, *operands: Any) -> None:
        self.read, width = read, 1 + len(read.shapes)
        parts = [read.stacked(operands[start + 1 : start + width], 1) for start in range(0, len(operands), width)]
        shape = np.broadcast_shapes(*[part.shape[1:] for part in parts])
        lengths = map(int, operands[::width])
        self.slopes = np.concatenate(
            [np.broadcast_to(part, (n, *shape)) for part, n in zip(parts, lengths)], dtype=float
        )

    def product(self, subscripts: str, *operands: Array) -> Array:
        """A contraction in which a star stands for the loops."""
        return contract(subscripts.replace("*", self.read.loops), *operands)

    def of(self, x: Array) -> Array:
        return self.product("fs*,s*->f*", self.slopes, x[self.read.numbers])

    def of_draws(self, draws: Array) -> Array:
        """[form, draw, *loops], from [draw, element]."""
        return self.product("fs*,ds*->fd*", self.slopes, draws.take(self.read.numbers, 1))

    def covariances(self, covariance: Array) -> tuple[Array, Array]:
        """With the elements read, and with each other."""
        cross = self.product("fs*,rs*->fr*", self.slopes, covariance[self.read.entries])
        return cross, self.product("fr*,gr*->fg*", cross, self.slopes)

    def _summed(self, subscripts: str, places: Array, *operands: Array) -> tuple[Array, Array]:
        """The loops along which the places are the same are summed before the values are scattered."""
        lead = places.ndim - len(self.read.loops)
        kept = "".join(letter for letter, length in zip(self.read.loops, places.shape[lead:]) if length > 1)
        return places, self.product(subscripts + kept, *operands).reshape(places.shape)

    def add_gradient(self, totals: Array, by_form: Array) -> None:
        accumulate(totals, *self._summed("fs*,f*->s", self.read.numbers, self.slopes, by_form))

    def add_precision(self, totals: Array, by_form: Array) -> None:
        accumulate(totals, *self._summed("fr*,fg*,gs*->rs", self.read.entries, self.slopes, by_form, self.slopes))


def root_and_inverse(covariance: Array) -> tuple[Array, Array]:
    """Cholesky factors [form, form, *loops], and their inverses. A form that the others determine gets zeros."""
    root, inverse = np.zeros(covariance.shape), np.zeros(covariance.shape)
    for k in range(len(covariance)):
        column = covariance[k:, k] - (root[k:, :k] * root[k, :k]).sum(1) if k else covariance[:, 0]
        scale = np.where(column[0] <= _NO_VARIANCE * covariance[k, k], 0.0, 1 / np.sqrt(column[0]))
        root[k:, k] = column * scale
        inverse[k, k] = scale
        inverse[k, :k] = -scale * (root[k, :k, None] * inverse[:k, :k]).sum(0)
    return root, inverse


def nodes_around(mean: Array, root: Array, standard: Array) -> Array:
    """mean + root @ standard, with the axis of the nodes second."""
    standard = standard.reshape(standard.shape + (1,) * (mean.ndim - 1))
    nodes = root[:, 0, None] * standard[0]
    for k in range(1, len(standard)):
        nodes += root[:, k, None] * standard[k]
    return np.add(nodes, mean[:, None], out=nodes if nodes.shape[2:] == mean.shape[1:] else None)


class SiteMeans(NamedTuple):
    """Under q."""

    value: Array
    gradient: Array  # [form, *loops]
    precision: Array  # minus the Hessian
    covariance: Array  # of the forms


@dataclass
class Site:
    log_density: Callable[[Array], Array]  # from [form, node, *loops] to [node, *loops]
    forms: LinearForms

    def at(self, nodes: Array) -> Array:
        return np.broadcast_to(self.log_density(nodes), nodes.shape[1:])

    def means(self, mean: Array, covariance: Array, level: int) -> SiteMeans:
        forms, count = self.forms, len(self.forms.slopes)
        rule, spread = cubature(count, level), forms.covariances(covariance)[1]
        root, inverse = root_and_inverse(spread)
        values = self.at(nodes_around(forms.of(mean), root, rule.nodes))
        found = (rule.projection @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])
        gradient, hessian = found[1 : 1 + count], found[1 + count :].reshape(count, count, *values.shape[1:])
        gradient = forms.product("kf*,k*->f*", inverse, gradient)
        return SiteMeans(found[0], gradient, -forms.product("kf*,kl*,lg*->fg*", inverse, hessian, inverse), spread)
