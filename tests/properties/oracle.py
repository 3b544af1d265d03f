"""The posterior of a small model, with every loop unrolled.

Each cell of each variable is one factor. Hidden cells are summed over grids, one after another; those that are jointly
normal are integrated as one dense vector instead.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import combinations

import numpy as np
from scipy import special

from .expressions import Evaluator
from .grids import Grid, grid_for, mass_grid, sign_changes
from .laws import expected_with_gaps
from .sketch import Variable


@dataclass
class Factor:
    key: tuple  # a variable's name and place
    loops: dict
    text: str
    scope: tuple = ()  # the hidden cells that it depends on
    points: dict | None = None  # their values, with the posterior probability of each
    posterior: np.ndarray | None = None


def aligned(scope, table, target):
    """A table over `scope`, with an axis for each cell of `target`."""
    table = table.transpose([scope.index(key) for key in target if key in scope])
    return np.expand_dims(table, [axis for axis, key in enumerate(target) if key not in scope])


def only_the_condition(model):
    """The model in which nothing is seen of a unit, except that it was recorded."""
    variables = {name: replace(each, bounds=None, preimage=None) for name, each in model.variables.items()}
    variables["recorded"] = Variable("function", "i", model.given.condition, preimage=model.given.preimage)
    return replace(model, variables=variables, observations={"recorded": np.ones(model.sizes["N"])}, given=None)


class Oracle:
    def __init__(self, model, params, fineness=1):
        self.model, self.params, self.fineness = model, params, fineness
        self.kinked = False  # a grid is cut where a term bends or jumps, which may hold for these parameters only
        self.grids, self.normal, self.moments, self.probabilities = {}, {}, {}, {}
        with np.errstate(all="ignore"):
            self.factors = self._unroll()
            self.units = self._connected()
            self.loglik = sum(map(self._integrate, self.units))
        self.selection = Oracle(only_the_condition(model), params, fineness) if model.given else None
        self.loglik -= self.selection.loglik if self.selection else 0.0

    def seen(self, key):
        name, place = key
        return (
            self.model.observations[name][place][..., None] if name in self.model.observations else np.array([np.nan])
        )

    def _evaluate(self, factor, params, points, switches=None):
        def read(*key):
            return points[key] if key in points else self.seen(key)

        return Evaluator(self.model, params, factor.loops, read, switches)(factor.text)

    def _unroll(self):
        factors, parents, samples = [], {}, {}
        for key, loops, text in self.model.cells():
            used = parents[key] = {}

            def read(*other, used=used):
                used[other] = None
                return samples[other]

            found = Evaluator(self.model, self.params, loops, read)(text)
            samples[key] = np.full((found.size, 1), 0.5) if getattr(found, "rank", None) else np.zeros(1)
            factors.append(Factor(key, loops, text))
        hidden = {key for key in parents if np.isnan(self.seen(key)).all()}
        # An empty cell drops out unless something that stays depends on it.
        kept = {key for key in parents if key not in hidden or self.model.variables[key[0]].role == "latent"}
        for key in reversed(parents):
            kept.update(parents[key] if key in kept else ())
        factors = [factor for factor in factors if factor.key in kept and not self.model.is_conditioned_on(factor.key)]
        limits = {}
        for factor in factors:
            factor.scope = tuple(key for key in (*parents[factor.key], factor.key) if key in hidden)
            if preimage := self.model.variables[factor.key[0]].preimage:
                limits.update(dict.fromkeys(factor.scope, preimage(self.seen(factor.key).item())))
        for factor in factors:
            if factor.key in hidden:
                children = [other.key[0] for other in factors if factor.key in parents[other.key]]
                self._place_grid(factor, samples, limits.get(factor.key, ()), whole=children == ["recorded"])
        for factor in factors if self.model.kinks or self.fineness > 1 else ():
            if factor.key in self.grids and (kinks := self._kinks(factor.key, factors)):
                self.kinked = True
                self._place_grid(factor, samples, limits.get(factor.key, ()), kinks)
        return factors

    def _kinks(self, key, factors):
        """The values of a continuous cell at which its children bend or jump, whatever the discrete cells are."""
        found = []
        for child in factors:
            continuous = [other for other in child.scope if other != child.key and not self.grids[other].discrete]
            if continuous == [key] and self.model.variables[child.key[0]].role != "function":
                found += list(sign_changes(partial(self._switches, child, key), self.grids[key].values))
        return found

    def _switches(self, factor, key, values):
        others = [other for other in factor.scope if self.grids[other].discrete]
        count, switches = int(np.prod(self._shape(others))), [0.0]
        points = {other: np.repeat(each, len(values)) for other, each in self._points(others).items()}
        law = self._evaluate(factor, self.params, points | {key: np.tile(values, count)}, switches)
        if factor.key in others or factor.key not in factor.scope:  # an integral over the child smooths its own kinks
            kinks = [*law.kinks, *law.peaks * (self.fineness > 1)]  # a grid's points crowd at each
            switches += [points.get(factor.key, self.seen(factor.key)) - kink for kink in kinks]
        rows = [np.broadcast_to(each, (*np.shape(each)[:-1], count * len(values))) for each in switches]
        return np.concatenate([row.reshape(-1, len(values)) for row in rows])

    def _place_grid(self, factor, samples, limits, kinks=(), whole=False):
        """`whole` says that nothing matters of the cell except whether it is within its limits."""
        key, variable = factor.key, self.model.variables[factor.key[0]]
        if variable.normal:
            self.normal[key] = samples[key].shape[:-1]
            return
        if variable.bounds:
            low, high = (self.model.inputs[bound][key[1]] for bound in variable.bounds)
            limits = ([(low, 1.0)], []) if low == high else ([], [(low, high)])
        discrete = [other for other in factor.scope if other in self.grids and self.grids[other].discrete]
        points = {other: samples[other] for other in factor.scope} | self._points(discrete)
        law = self._evaluate(factor, self.params, points)
        if law.kind == "finite" and not variable.bounds:  # a preimage is that of the other latents of its function
            limits = ()
        if whole and limits and law.kind == "continuous" and not law.atoms:
            self.grids[key] = mass_grid(limits[1])
        else:
            self.grids[key] = grid_for(law, *limits, kinks=kinks, fineness=self.fineness)

    def _shape(self, scope):
        return [len(self.grids[key].weights) for key in scope]

    def _points(self, scope):
        places = np.indices(self._shape(scope))
        return {key: self.grids[key].values[..., place.ravel()] for key, place in zip(scope, places)}

    def _connected(self):
        units = []
        for factor in self.factors:
            joined = [unit for unit in units if unit[0] & set(factor.scope)]
            units = [unit for unit in units if not unit[0] & set(factor.scope)]
            cells = set(factor.scope).union(*(unit[0] for unit in joined))
            units.append((cells, [*(member for unit in joined for member in unit[1]), factor]))
        return [unit[1] for unit in units]

    def logp(self, factor, params, points):
        found, own = self._evaluate(factor, params, points), points.get(factor.key, self.seen(factor.key))
        if self.model.variables[factor.key[0]].role == "function":
            # Two continuous latents are never both exactly at the value seen.
            ties = sum(points[key] == own for key in factor.scope if not self.grids[key].discrete)
            return np.where((abs(found - own) <= 1e-12 * abs(own)) & (ties < 2), 0.0, -np.inf)
        empty = factor.key in points and self.model.variables[factor.key[0]].role == "observed"
        heights = (found.unrecorded if empty and found.unrecorded else found.logp)(own)
        if factor.key in points and found.kind == "continuous":  # a hidden angle goes round once
            heights = np.where((own >= found.support[0]) & (own <= found.support[1]), heights, -np.inf)
        return np.where(np.isfinite(heights), heights, -np.inf)

    def _table(self, factor):
        factor.points, shape = self._points(factor.scope), self._shape(factor.scope)
        table = np.broadcast_to(self.logp(factor, self.params, factor.points), int(np.prod(shape))).reshape(shape)
        if factor.key not in self.grids:
            return table
        grid = self.grids[factor.key]
        table = table + np.log(grid.weights)
        for place, sliver in enumerate(grid.slivers, -len(grid.slivers)):
            masses = self._evaluate(factor, self.params, factor.points).mass(*sliver)
            table[..., place] = np.log(np.broadcast_to(np.nan_to_num(masses), table.size).reshape(shape)[..., place])
        return table

    def _eliminate(self, factors, total):
        """Sum or maximise the cells out. Each step is its cell, its scope, its table, and what it used up."""
        pool, steps = [(factor.scope, self._table(factor), factor) for factor in factors], []
        while scopes := self._neighbourhoods(pool):
            key = min(scopes, key=lambda key: np.prod(self._shape(scopes[key]), dtype=float))
            scope, used = scopes[key], [entry for entry in pool if key in entry[0]]
            table = sum(aligned(own, values, scope) for own, values, _ in used)
            message = total(table, axis=0)
            pool = [entry for entry in pool if key not in entry[0]] + [(scope[1:], message, key)]
            steps.append((key, scope, np.nan_to_num(np.exp(table - message)), used))
        return float(sum(table for _, table, _ in pool)), steps

    @staticmethod
    def _neighbourhoods(pool):
        scopes = {}
        for scope, _, _ in pool:
            for key in scope:
                scopes[key] = tuple(dict.fromkeys((*scopes.get(key, (key,)), *scope)))
        return scopes

    def _integrate(self, factors):
        if any(factor.key in self.normal for factor in factors):
            return self._integrate_dense(factors)
        loglik, steps = self._eliminate(factors, special.logsumexp)
        above = {}
        for key, scope, conditional, used in reversed(steps):
            joint = conditional * above.get(key, 1.0)
            self._summarise(key, self.grids[key].values, joint.reshape(len(joint), -1).sum(1))
            for own, _, source in used:
                marginal = np.einsum(joint, range(len(scope)), [scope.index(other) for other in own])
                if isinstance(source, Factor):
                    source.posterior = marginal.ravel()
                else:
                    above[source] = marginal
        return loglik

    def _summarise(self, key, values, posterior):
        mean = values @ posterior
        self.moments[key] = mean, np.sqrt((values - mean[..., None]) ** 2 @ posterior)
        if key in self.grids and self.grids[key].discrete:
            self.probabilities[key] = np.bincount(values.astype(int), posterior)

    def _integrate_dense(self, factors):
        """For each value of the other cells, read the quadratic log density off a few points."""
        outer = [factor.key for factor in factors if factor.key in self.grids]
        inner = {factor.key: self.normal[factor.key] for factor in factors if factor.key in self.normal}
        ends = np.cumsum([int(np.prod(shape)) for shape in inner.values()])
        weights = reduce(np.multiply.outer, [self.grids[key].weights for key in outer], np.ones(1)).ravel()
        size, count = ends[-1], len(weights)

        def spread(vectors):
            points = {key: np.repeat(values, vectors.shape[1], -1) for key, values in self._points(outer).items()}
            columns = np.split(vectors.reshape(-1, size).T, ends[:-1])
            return points | {key: part.reshape(*inner[key], -1) for key, part in zip(inner, columns)}

        eye, pairs = np.eye(size), list(combinations(range(size), 2))
        probes = np.array([0 * eye[0], *eye, *-eye, *(eye[a] + eye[b] for a, b in pairs)])
        points = spread(np.broadcast_to(probes, (count, *probes.shape)))
        heights = sum(self.logp(factor, self.params, points) for factor in factors).reshape(count, -1)
        centre, up, down, corners = np.split(heights, [1, 1 + size, 1 + 2 * size], axis=1)
        slope, precision = (up - down) / 2, (2 * centre - up - down)[..., None] * eye
        for (a, b), corner in zip(pairs, corners.T):
            precision[:, a, b] = precision[:, b, a] = up[:, a] + up[:, b] - centre[:, 0] - corner
        # Rounding swamps the quadratic only at values of the other cells that are next to impossible.
        usable = np.isfinite(heights).all(1) & (abs(centre[:, 0]) < 1e7)
        usable[usable] = np.linalg.eigvalsh(precision[usable])[:, 0] > 1e-9
        precision[~usable], slope[~usable] = eye, 0.0
        cov = np.linalg.inv(precision)
        mean = (cov @ slope[..., None])[..., 0]
        masses = centre[:, 0] + (slope * mean).sum(1) / 2 + np.linalg.slogdet(2 * np.pi * cov)[1] / 2 + np.log(weights)
        masses[~usable] = -np.inf
        # These points have the normal's mean and covariance, so they give the exact mean of any quadratic.
        offsets = np.sqrt(size) * np.linalg.cholesky(cov).swapaxes(1, 2)
        points = spread(mean[:, None] + np.concatenate([offsets, -offsets], 1))
        posterior = np.repeat(special.softmax(masses), 2 * size) / (2 * size)
        for key, values in points.items():
            self._summarise(key, values, posterior)
        for factor in factors:
            factor.points, factor.posterior = points, posterior
        return float(special.logsumexp(masses))

    def q(self, params):
        total = 0.0
        with np.errstate(all="ignore"):
            for factor in self.factors:
                seen = self.seen(factor.key)
                if factor.key not in factor.scope and np.isnan(seen).any():
                    laws = (self._evaluate(factor, each, factor.points) for each in (self.params, params))
                    heights = expected_with_gaps(*laws, seen)
                else:
                    heights = self.logp(factor, params, factor.points)
                posterior = np.ones(1) if factor.posterior is None else factor.posterior
                # Far out on a grid, a probability may round to 0 where the posterior has not quite done so.
                heights = np.where(np.isinf(heights) & (posterior < 1e-7), 0.0, heights)
                total += np.sum(posterior * heights, where=posterior > 1e-25)
        return float(total)

    def discrete(self):
        own = not self.normal and all(grid.discrete for grid in self.grids.values())
        return own and (not self.selection or self.selection.discrete())

    def peak(self, chosen):
        """The highest log joint probability, with the cells in `chosen` held at their values."""
        grids, points = self.grids, [factor.points for factor in self.factors]
        self.grids = grids | {key: Grid(np.array([value], float), np.ones(1), True) for key, value in chosen.items()}
        with np.errstate(all="ignore"):
            height = sum(self._eliminate(unit, np.max)[0] for unit in self.units)
        self.grids = grids
        for factor, own in zip(self.factors, points):
            factor.points = own
        return height


def log_prior(model, params):
    total = 0.0
    for name, prior in model.priors.items():
        values = np.asarray(params[name])
        parts = [({prior.loop: row}, values[row]) for row in range(len(values))] if prior.loop else [({}, values)]
        for loops, part in parts if prior.only is None else [({}, values[prior.only])]:
            with np.errstate(all="ignore"):
                law = Evaluator(model, params, loops, None)(prior.law)
                if model.parameters[name].domain == "generator":
                    part = part[..., ~np.eye(part.shape[-1], dtype=bool)]
                own = part.shape[part.ndim - (2 if law.kind == "matrix" else bool(law.rank)) :]
                total += np.sum(law.logp(np.moveaxis(part.reshape(-1, *own), 0, -1)))
    return float(total)
