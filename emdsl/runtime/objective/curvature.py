"""The observed information, by differences of the score or of its local model, and the directions that have none."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.objective.coordinates import Chart
from emdsl.runtime.objective.function import Objective, Point
from emdsl.runtime.objective.louis import LocalScore, local_score
from emdsl.runtime.objective.probing import ABOVE_NOISE, PROBE_SIZE, USABLE_PROBE_SIZES, Probing
from emdsl.runtime.objective.systems import conjugate_axes

_NO_INFORMATION = 1e-14
_CLEAR_OF_EDGES = 1e-2  # nearer than this, a coordinate is far from linear in its parameter
LEAK = 2e-3  # the share of a flat direction that errors of differences may put in an element with no part in it
_MODEL_ERROR = 1e-3 * PROBE_SIZE**0.5
_ON_THE_EDGE = 1e-4  # the objective's change on the way to an edge, if that is to count as no way at all
# Where to try differences to one side only: the data's weight, the cost of a pass, and the relative error allowed.
_ONE_SIDED_ROWS, _ONE_SIDED_COST, _ONE_SIDED_ERROR = 10_000, 10, 1e-3
# Eigenvalues of the information, once it is scaled to a unit diagonal:
_WEAK_CURVATURE = 2e-3
_FLAT_CURVATURE = 1e-11
_LEAST_NEWTON_CURVATURE = 1e-7
_REFINED_DIRECTIONS = 20
_MOST_BY_VALUES = 25  # coordinates, since each pair costs four passes
_RESCALINGS = 3  # of directions that seem flat
_ROUNDED_CURVATURE = 1e-12  # sums of squares that were rounded once can give a steady curvature below this


class Curvature(Probing):
    """Minus the Hessian at a point, over the chart's independent coordinates, scaled to a unit diagonal."""

    def __init__(
        self, objective: Objective, chart: Chart, point: Point, central: bool = False, hasty: bool = False
    ) -> None:
        """`central` asks for the accuracy of central differences, which on large data one side alone may have.

        `hasty` spends no passes on edges or rounding, for a caller that keeps only a regular maximum.
        """
        self.smooth: bool = True
        self.leak = LEAK
        self._exact = False  # the matrix is right to rounding, and no collinearity hides a curvature below that
        if objective.engine.spec.approximation and objective.engine.spec.has_quadrature:
            objective.value(point.x)  # unlike a climb's pass, this one takes the E-step to its end
            point = again if (again := objective.at(point.x, for_m_step=False)).valid else point
        super().__init__(objective, chart, point, central, hasty)
        self._frugal = central and objective.n >= _ONE_SIDED_ROWS and objective.cost >= _ONE_SIDED_COST
        kept = chart.independent(self.u)
        local = local_score(objective, self.point, len(kept))
        if (columns := self._columns_by_model(local, kept) if local else None) is None:
            columns = np.array([self._column(at)[kept] for at in kept]).reshape(len(kept), len(kept))
        del local
        doubtful = self._assemble(kept, columns)
        if self._frugal and doubtful.any():
            for row in np.flatnonzero((doubtful & (self.probes > 0))[kept]):
                change = np.where(np.arange(chart.size) == kept[row], -self.probes, 0.0)
                if (fall := self._difference(change, False)) is not None:
                    columns[row] = (columns[row] + fall[kept] / change[kept[row]]) / 2
            del self.on_edge
            self._assemble(kept, columns)
        if central and self.smooth and not self._lifted.any():
            self.smooth = self._predicts_a_shorter_probe()
        self.by_values = False
        if self._is_spoilt(kept) and (measured := self._columns_by_values(kept)) is not None:
            self.by_values = self._exact = True
            del self.on_edge
            self._assemble(kept, measured)

    def _is_spoilt(self, kept: Array) -> bool:
        """Whether rounding may have spoilt a score, as it does an intercept's beside a latent of a vast spread."""
        if not self._noise.any() or len(kept) > _MOST_BY_VALUES or self.on_edge.any():
            return False
        spoilt = abs(self.diagonal) * self.probes < 3 * ABOVE_NOISE * self._noise
        return bool((spoilt & ~self.chart.unitless).any()) or not self.smooth

    def _columns_by_model(self, local: LocalScore, kept: Array) -> Array | None:
        """Passes are left for what the model lacks, and for edges. None if one probe along all the rest refutes it."""
        chart, origin = self.chart, self.chart.point(self.u)
        inside = ~(abs(self.u - chart.edges(self.u)) < _CLEAR_OF_EDGES)[kept]
        in_system, separated = (mask[chart.element[kept]] & inside for mask in (local.system, local.separated))
        if not (known := in_system | separated).any():
            return None

        def slope(u: Array) -> Array | None:
            x = chart.point(u)
            return chart.pull(u, local.at(x, x - origin)) if np.isfinite(x).all() else None

        columns = np.zeros((len(kept), len(kept)))
        plain = in_system & self.objective.space.mask("real")[chart.element[kept]]  # their coordinates are themselves
        columns[np.ix_(plain, plain)] = local.among(chart.element[kept[plain]])
        plain &= np.diagonal(columns) > 0
        lengths = np.sqrt(PROBE_SIZE / np.diagonal(columns)[plain])
        self.probes[kept[plain]] = np.maximum(lengths, 4 * np.spacing(abs(self.u[kept[plain]])))
        for row in np.flatnonzero(known & ~plain):
            columns[row] = self._column(kept[row], slope)[kept]
        columns[np.ix_(plain, in_system & ~plain)] = columns[np.ix_(in_system & ~plain, plain)].T
        was_frugal, self._frugal = self._frugal, False  # mirror entries will say nothing of the errors
        scale, change = np.sqrt(abs(np.diagonal(columns))), np.zeros(chart.size)
        informed = known & (scale > 0)
        steps = np.minimum(PROBE_SIZE**0.5 / scale[informed], 10 * self.probes[kept[informed]])
        change[kept[informed]] = steps * np.random.default_rng(0).choice([-1, 1], len(steps))
        change = (self.u + change) - self.u
        columns[np.ix_(in_system, separated)] = columns[np.ix_(separated, in_system)].T
        fall = self._difference(change, True)
        if fall is None or not (abs(fall[kept] - change[kept] @ columns) < _MODEL_ERROR * scale)[informed].all():
            self._frugal = was_frugal
            return None
        for row in np.flatnonzero(~known):
            columns[row] = self._column(kept[row])[kept]
        columns[np.ix_(known, ~known)] = columns[np.ix_(~known, known)].T
        self.leak = 1e-6 if plain.all() and self.objective.engine.form.complete else self.leak
        self._exact = bool(plain.all()) and self.objective.engine.dataset.is_plain_regression
        return columns

    @property
    def _sure(self) -> Array:
        """The coordinates whose differences rounding has not spoilt, as a mask."""
        quiet = self._noise**2 * ABOVE_NOISE**2 < USABLE_PROBE_SIZES[1] * abs(self.diagonal)
        return (self.probes**2 * abs(self.diagonal) > USABLE_PROBE_SIZES[0]) & quiet & ~self.on_edge

    @property
    def rounded(self) -> Array:
        """The coordinates off the edges whose differences rounding has spoilt, as a mask."""
        return (self.probes > 0) & (self._noise > 0) & ~(self._sure & self.smooth | self.on_edge)

    def _predicts_a_shorter_probe(self) -> bool:
        """At a kink the gradient falls as far however short the probe, and the matrix may yet be symmetric."""
        sure = self._sure[self.kept]
        step = sure * np.minimum(self.probes[self.kept] / self.scale, PROBE_SIZE**0.5) / 4
        change = (self.u + self._spread(step[:, None])[:, 0]) - self.u
        if not sure.any() or (fall := self._difference(change, False)) is None:
            return True
        surprise = fall[self.kept] * self.scale - self.matrix @ (change[self.kept] / self.scale)
        return not abs(surprise[sure]).max() > 0.3 * step.max()

    def falls_linearly(self) -> bool:
        """As it does from a kink, even where the score is the same on both sides of every probe."""
        way = (self.probes > 0) * ~self.on_edge * self.u * np.random.default_rng(0).uniform(0.5, 1, self.chart.size)
        falls = [self._fall(way, size**2) * size**2 for size in (1e-4, 1e-5, 1e-6)]
        return falls[2] > 100 * self.point.rounding and all(
            5 * less < more < 20 * less for more, less in pairwise(falls)
        )

    def _assemble(self, kept: Array, columns: Array) -> Array:
        """Make the matrix. Returns the coordinates for which a difference to one side would not do, as a mask."""
        self.diagonal = np.zeros(self.chart.size)
        self.diagonal[kept] = np.diagonal(columns)
        informed = abs(self.diagonal * self.probes**2)[kept] > _NO_INFORMATION
        self.kept, self.dead = kept[informed], kept[~informed]
        self.scale = abs(self.diagonal[self.kept]) ** -0.5
        scaled = (columns if informed.all() else columns[np.ix_(informed, informed)]) * self.scale
        scaled *= self.scale[:, None]
        # A kink, as in abs(x), breaks the symmetry. So does rounding near an edge, or where there is little to measure.
        sure = self._sure
        among_sure = np.ix_(sure[self.kept], sure[self.kept])
        gaps = abs(scaled - scaled.T)[among_sure]
        unexplained = asymmetry = gaps.max(initial=0.0)
        if self._noise.any():
            errors = (self._noise[self.kept] * self.scale) / (self.probes[self.kept] / self.scale)[:, None]
            unexplained = (gaps - 30 * (errors + errors.T)[among_sure]).max(initial=0.0)
        self.smooth = bool(self._lifted.any()) or not unexplained > 0.3
        # Of two mirror entries, trust the one whose probe was the longer for its coordinate's curvature.
        noise = np.maximum(self._noise[self.kept] * self.scale * ABOVE_NOISE / PROBE_SIZE**0.5, 1.0)
        trust = np.minimum((self.probes[self.kept] / self.scale)[:, None] / noise, PROBE_SIZE**0.5) ** 2
        scaled *= trust
        self.matrix = (scaled + scaled.T) / (trust + trust.T)
        # The asymmetry is a sample of the errors, which inverting magnifies. Weak directions are probed again anyway.
        if self._frugal and asymmetry < _ONE_SIDED_ERROR:
            roots = np.linalg.eigvalsh(self.matrix[among_sure])
            long = self.chart.unitless & (self.probes > _ONE_SIDED_ERROR)
            return ~sure | long | (asymmetry > _ONE_SIDED_ERROR * roots[roots > _WEAK_CURVATURE].min(initial=1.0))
        return np.ones(self.chart.size, bool)

    def _spread(self, scaled: Array, among: Array | slice = slice(None)) -> Array:
        """Directions given in the scaled coordinates, as columns over all of the chart's."""
        directions = np.zeros((self.chart.size, scaled.shape[1]))
        directions[self.kept[among]] = scaled * self.scale[among, None]
        return directions

    def refine(self, objective: Objective, point: Point) -> None:
        """Measure the weakest directions again on a dearer objective, since their errors are the ones that show."""
        inside, probes = np.flatnonzero(~self.on_edge[self.kept]), self.probes
        self.objective, among = objective, np.ix_(inside, inside)
        self._stand_at(point)
        self.probes, axes = probes, np.linalg.eigh(self.matrix[among])[1][:, :_REFINED_DIRECTIONS]
        change = np.zeros(axes.shape)
        for at, direction in enumerate(self._spread(axes, inside).T):
            if (fall := self._difference(direction * 3e-3, False)) is not None:
                change[:, at] = (fall[self.kept] * self.scale)[inside] / 3e-3 - self.matrix[among] @ axes[:, at]
        half = (change - axes @ (axes.T @ change) / 2) @ axes.T
        self.matrix[among] += half + half.T

    def newton_factor(self) -> Array:
        """R such that R R' times the gradient is an ascent step: Newton's, where the objective is concave."""
        roots, axes = np.linalg.eigh(self.matrix)
        if abs(roots).min(initial=1.0) < _LEAST_NEWTON_CURVATURE and not self.on_edge.any():
            root, *others = self.directions
            if not any(each.size for each in others):  # ill-conditioned, but not singular
                return root
        return self._spread(axes / np.sqrt(np.maximum(abs(roots), _LEAST_NEWTON_CURVATURE)))

    @cached_property
    def on_edge(self) -> Array:
        """The coordinates that have reached an edge, as a mask."""
        away = self.u - self.chart.edges(self.u)
        pressed = (self.gradient * away < 0) | (abs(away) < 1e-4)
        return self._lifted | (self.probes > 0) & pressed & (away**2 * abs(self.diagonal) < _ON_THE_EDGE)

    @cached_property
    def directions(self) -> tuple[Array, Array, Array]:
        """Off the edges, as columns: a square root of the covariance, the flat directions, and those that curve up."""
        inside = np.flatnonzero(~self.on_edge[self.kept])
        matrix = self.matrix if len(inside) == len(self.kept) else self.matrix[np.ix_(inside, inside)]
        roots, axes = conjugate_axes(matrix, _WEAK_CURVATURE)
        basis, weak = self._spread(axes, inside), abs(roots) < _WEAK_CURVATURE
        if (
            weak.any() and not self._exact
        ):  # these drown in the errors of the other entries, so probe along them directly
            rows = roots * (np.flatnonzero(weak)[:, None] == np.arange(len(roots)))
            for row, direction in zip(rows, basis.T[weak]):
                if (fall := self._difference(direction * 3e-3, True)) is not None:
                    row[:] = fall @ basis / 3e-3
            shares = np.where(weak, 0.0, rows / roots)
            complement = rows[:, weak] - shares @ rows.T  # Schur's
            roots[weak], turn = np.linalg.eigh((complement + complement.T) / 2)
            basis[:, weak] = (basis[:, weak] - basis @ shares.T) @ turn
        flat = np.array([self._is_flat(roots, basis, at) for at in range(len(roots))], bool)
        firm = ~flat & (roots > 0)
        root, level = self._resolved(basis.compress(firm, 1) / np.sqrt(roots[firm]), basis[:, flat])
        return root, level, basis[:, ~flat & ~firm]

    def _resolved(self, root: Array, flat: Array) -> tuple[Array, Array]:
        """Move to `root` the straight directions whose curvature is only tiny, as among the powers of a year.

        They are made conjugate to the others and lengthened, so that differences along them rise above rounding.
        """
        if self._exact:
            return root, flat
        basis = flat
        for _ in range(_RESCALINGS if flat.size else 0):
            falls = []
            for direction in basis.T:
                if (fall := self._difference(direction * 0.03, True)) is None:  # a ridge that bends
                    return root, flat
                falls.append(fall / 0.03)
            cross = np.array(falls) @ root
            matrix = np.array(falls) @ basis - cross @ cross.T
            roots, turn = np.linalg.eigh((matrix + matrix.T) / 2)
            basis = (basis - root @ cross.T) @ turn / np.sqrt(np.maximum(abs(roots), 1e-8))
            if (abs(roots - 1) < 0.5).all():
                break
        # A quadratic falls as predicted at any length, which neither a bend nor rounding does.
        firm = np.array([all(abs(self._fall(way, size) - 1) < 0.1 for size in (1e-3, 0.1)) for way in basis.T], bool)
        firm &= self.lengths(basis) ** -2 > _ROUNDED_CURVATURE
        if not firm.any():
            return root, flat
        return np.hstack([root, basis[:, firm]]), basis[:, ~firm] / self.lengths(basis[:, ~firm])

    def lengths(self, directions: Array) -> Array:
        """Of columns, in conditional standard errors."""
        precision = np.bincount(self.kept, self.scale**-2.0, self.chart.size)
        return np.sqrt(np.einsum("i,ij,ij->j", precision, directions, directions))

    def compass(self) -> Array:
        """A step of one conditional standard error each way along each coordinate, as rows."""
        steps = self._spread(np.eye(len(self.kept))).T
        return np.vstack([steps, -steps])

    def _is_flat(self, roots: Array, basis: Array, at: int) -> bool:
        """Along a curved ridge a trace of curvature shows, but it does not predict the fall over a longer way."""
        root, direction = roots[at], basis[:, at]
        # What is left of the slope passes for curvature where the coordinates bend, as a probability's do.
        spurious = 10 * abs(self.gradient) @ (self.chart.unitless * ~self.on_edge * direction**2)
        if root > _WEAK_CURVATURE + min(spurious, 0.1) or abs(root) < _FLAT_CURVATURE:
            return root < _WEAK_CURVATURE
        direction, size = direction / abs(root) ** 0.5, 1e-4 + 1e4 * self.point.rounding
        fall, firmer = self._fall(direction, size), roots > 10 * root
        if root > 0 and 2 <= fall < 1 / size:  # a straight line leaves a ridge that bends, whether or not that is level
            fall = self._fall_along_ridge(direction, size, basis[:, firmer] / np.sqrt(roots[firmer]))
        if root < -0.1 and fall > 0.1 and not self._lifted.any():  # the score curves up where the objective falls
            self.smooth = False
        return not 0.5 < fall * np.sign(root) < 2

    @cached_property
    def undetermined(self) -> Array:
        """The elements that change where the objective does not, as a mask."""
        _, flat, rising = self.directions
        if not (flat.size or rising.size or len(self.dead)):
            return np.zeros(self.objective.space.size, bool)
        unit, jacobian = np.zeros(self.chart.size), self.jacobian()
        unit[self.kept] = np.where(self.on_edge[self.kept], 0.0, self.scale)
        along = np.linalg.norm(jacobian @ np.hstack([flat, rising]), axis=1)
        dead = self.dead[~self.on_edge[self.dead]]
        return (along > self.leak * np.linalg.norm(jacobian * unit, axis=1)) | (jacobian[:, dead] != 0).any(1)

    def jacobian(self, function: Callable[[Array], Array] = np.asarray) -> Array:
        """The derivatives by coordinate of a vector function of `x`, or of `x` itself."""
        here = function(self.point.x)
        rows = np.zeros((self.chart.size, len(here)))
        for at in np.flatnonzero((self.probes > 0) & ~self.on_edge):
            change = np.zeros(self.chart.size)
            change[at] = self.probes[at]
            ahead, behind = (function(self.chart.point(self.u + side * change)) for side in (1, -1))
            rows[at] = np.where(abs(ahead - behind) <= 4e-16 * abs(here) * self.chart.unitless[at], 0.0, ahead - behind)
            rows[at] /= 2 * change[at]
        return rows.T
