"""A block with values for its latents, in which each variable has a plain law: for residuals, and to fill cells."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from emdsl.runtime.analysis.predictive import LEAST_TAIL, CellMixture, label_probabilities, with_infinities
from emdsl.runtime.base.spec import Array, Givens, Predictable, Spec, Values
from emdsl.runtime.dataset.blocks import Block
from emdsl.runtime.kernels.draws import Noise, draw_dirichlet, draw_normal, draw_shares, position_by_weight
from emdsl.runtime.kernels.laws import GIVEN_STEP, ON_A_CIRCLE, LawPart


def stored_dims(spec: Spec, target: Predictable) -> list[str]:
    """Of a variable's cells in a block."""
    return sorted(target.dims, key=lambda dim: dim in spec.plates)


def _in_turn(part: LawPart, values: Array, axis: int) -> tuple[LawPart, Array]:
    """A vector's law as that of each element given those before, and the values to which that applies."""
    first, second = (np.broadcast_to(each, values.shape) for each in part.arguments)

    def from_here_on(each: Array) -> Array:
        return np.flip(np.cumsum(np.flip(each, axis), axis), axis)

    left, last = from_here_on(values), np.moveaxis(np.zeros(values.shape), axis, 0)
    last[-1] = np.nan  # the others determine it
    if part.family == "Multinomial":
        share = np.minimum(np.nan_to_num(second / from_here_on(second)), 1.0)
        return part._replace(arguments=(left, share)), values + np.moveaxis(last, 0, axis)
    return part._replace(arguments=(first, from_here_on(first) - first)), values / left + np.moveaxis(last, 0, axis)


def _whitened(part: LawPart, values: Array, seen: Array, axis: int) -> Array:
    """Each seen element of a normal vector, standardised given the seen ones before it."""
    covariance = np.moveaxis(part.covariance, (0, axis + 1), (-2, -1))
    offsets, seen = np.moveaxis(values - part.arguments[0], axis, -1), np.moveaxis(seen, axis, -1)
    if not seen.all():
        covariance = np.where(seen[..., None] & seen[..., None, :], covariance, np.eye(seen.shape[-1]))
    used = np.moveaxis(
        np.broadcast_to(part.weight, np.broadcast_shapes(np.shape(part.weight), (1,) * values.ndim)), axis, -1
    )
    root = np.linalg.cholesky(np.where(used[..., None] != 0, covariance, np.eye(seen.shape[-1])))
    return np.moveaxis(np.einsum("...ab,...b->...a", np.linalg.inv(root), np.where(seen, offsets, 0.0)), -1, axis)


def _around(law: CellMixture, angles: Array, centre: Array) -> Array:
    """Normal scores on a circle that is cut opposite its centre."""
    from scipy.special import ndtri

    here, cut = (law.tail((x + np.pi + 0 * angles).ravel() % (2 * np.pi) - np.pi) for x in (angles, centre + np.pi))
    return ndtri(np.maximum((here - cut) % 1, LEAST_TAIL)).reshape(angles.shape)


class Completed:
    """`values` have the plate last, and hold labels as positions."""

    def __init__(self, spec: Spec, p: Values, givens: Givens, block: Block, totals: Mapping[str, float]) -> None:
        self.spec, self.p, self.totals = spec, p, totals
        self.givens, self.block = replace(givens, data=dict(givens.data)), replace(block, data=dict(block.data))

    def _home(self, target: Predictable) -> tuple[dict[str, Array], int]:
        """Where generated code reads a variable, and the axis of the plate there."""
        places = [axis for axis, dim in enumerate(target.dims) if dim in self.spec.plates]
        return (self.block.data, -1) if places[:1] == [0] else (self.givens.data, [*places, -1][0])

    def set(self, target: Predictable, values: Array) -> None:
        home, axis = self._home(target)
        values = np.asarray(np.nan_to_num(values), np.intp) if target.labels else np.asarray(values)
        home[target.name] = np.moveaxis(values, -1, axis) if values.ndim else values

    def get(self, target: Predictable) -> Array:
        home, axis = self._home(target)
        return np.moveaxis(home[target.name], axis, -1) if target.dims else home[target.name]

    def shape(self, target: Predictable) -> tuple[int, ...]:
        size = self.givens.size | self.block.size
        return tuple(size[dim] for dim in stored_dims(self.spec, target))

    def seen(self, target: Predictable) -> Array:
        return np.broadcast_to(np.not_equal(self.block.seen.get(target.name, 1), 0), self.shape(target))

    def _vector_axis(self, target: Predictable) -> int:
        return len(target.dims) - 1 - any(dim in self.spec.plates for dim in target.dims[:-1])

    def with_totals(self, target: Predictable, parts: list[LawPart]) -> list[LawPart]:
        """A Multinomial has its own total where it is seen, and elsewhere the fit's usual one."""
        if all(part.family != "Multinomial" for part in parts):
            return parts
        axis = self._vector_axis(target)
        total = np.where(self.seen(target), self.get(target).sum(axis, keepdims=True), self.totals.get(target.name, 1))
        return [x._replace(arguments=(total, x.arguments[1])) if x.family == "Multinomial" else x for x in parts]

    def parts(self, target: Predictable) -> list[LawPart]:
        return self.with_totals(target, target.law(self.p, self.givens, self.block))

    def probabilities(self, target: Predictable, parts: list[LawPart]) -> Array:
        return label_probabilities(parts, (self.givens.size[str(target.labels)], *self.shape(target)))

    def residuals(self, target: Predictable, noise: Noise) -> Array:
        parts, shape, values, seen = self.parts(target), self.shape(target), self.get(target), self.seen(target)
        uniform = partial(noise.uniform, f"residual {target.name}", (seen.size,))
        if target.labels:
            chances = self.probabilities(target, parts)
            mixture = CellMixture.on_points(np.arange(len(chances), dtype=float), chances)
            scores = mixture.normal_scores(values.ravel(), uniform).reshape(shape)
        elif any(part.covariance is not None or part.family in ("Multinomial", "Dirichlet") for part in parts):
            scores, axis = np.full(shape, np.nan), self._vector_axis(target)
            for part in (part for part in parts if len(part.arguments) == 2):
                if part.covariance is None:
                    law, turned = _in_turn(part._replace(weight=1.0), values, axis)
                    own = CellMixture.of([[law]], shape).normal_scores(turned.ravel(), uniform).reshape(shape)
                else:
                    own = _whitened(part, values, seen, axis)
                scores = np.where(part.weight, own, scores)
        else:
            mixture = CellMixture.of([parts], shape)
            scores = mixture.normal_scores(with_infinities(values).ravel(), uniform).reshape(shape)
            for part in (part for part in parts if part.family.endswith(ON_A_CIRCLE)):
                scores = np.where(np.any(part.weight, 0), _around(mixture, values, part.arguments[1]), scores)
        for part in (part for part in parts if part.family.endswith(GIVEN_STEP)):
            seen = seen & np.broadcast_to(np.equal(part.weight, 0), (1, *shape))[0]
        return scores if seen.all() else np.where(seen, scores, np.nan)

    def fill(self, target: Predictable, noise: Noise) -> None:
        self.set(target, np.where(self.seen(target), self.get(target), self.fresh(target, noise)))

    def fresh(self, target: Predictable, noise: Noise) -> Array:
        """A draw of every cell from its law."""
        parts, shape, name = self.parts(target), self.shape(target), f"fresh {target.name}"
        uniform, values = noise.uniform(name, shape), np.zeros(shape)
        if target.labels:
            return position_by_weight(uniform, np.cumsum(self.probabilities(target, parts), 0))
        for part in (part for part in parts if np.any(part.weight)):
            applies = np.any(part.weight, tuple(range(part.atoms))) if part.atoms else part.weight
            if part.covariance is None and part.family not in ("Multinomial", "Dirichlet"):
                alone = part if part.atoms else part._replace(weight=1.0)
                drawn = CellMixture.of([[alone]], shape).quantile(uniform.ravel()).reshape(shape)
            else:
                axis = self._vector_axis(target)
                first, second = (np.moveaxis(np.broadcast_to(each, shape), axis, 0) for each in part.arguments)
                if part.family == "Multinomial":
                    drawn = draw_shares(np.moveaxis(uniform, axis, 0), first[0], second)
                elif part.family == "Dirichlet":
                    drawn = draw_dirichlet(noise, first[0], first, name)
                else:
                    drawn = draw_normal(noise, first[0], first, np.moveaxis(part.covariance, axis + 1, 1), name, True)
                drawn = np.moveaxis(drawn, 0, axis)
            values = np.where(applies, drawn, values)
        return values
