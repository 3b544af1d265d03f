"""What the climbs of one fit share: the data, the options, and why any of them failed."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels.inference import roughly
from emdsl.runtime.optimise.climb import Climb
from emdsl.runtime.optimise.degeneracy import collapsed_elements, vanished_scales
from emdsl.runtime.optimise.settings import TUNING, Options
from emdsl.runtime.optimise.stages import Stages
from emdsl.runtime.optimise.walls import centred, inside_walls


class FitState:
    def __init__(self, stages: Stages, options: Options) -> None:
        self.stages, self.options = stages, options
        nested = any(dims.count("#nodes") > 1 for dims in stages.spec.fast.widths)
        if nested and options.searches and not stages.spec.approximation:
            stages.level = roughly(0)  # until `Convergence` takes over
        large = stages.last > 0 or stages.merged.rows * max(stages.merged.width, 1) > TUNING.large_cells
        usual = TUNING.large_tol if large else TUNING.small_tol
        if stages.spec.factorised and stages.space.free.sum() > TUNING.most_newton_values:
            usual = TUNING.large_tol * stages.space.free.sum()  # units keep hopping between optima of q, for tiny gains
        self.tol = usual if options.tol is None else float(options.tol)
        shares = int(stages.space.mask("simplex").sum())
        crowded = shares > TUNING.many_shares and options.searches and not stages.spec.factorised
        self.coarse_tol = TUNING.large_tol * shares if crowded and options.tol is None else 0.0  # for a slow climb
        # Chance alone moves the maximum by the standard deviation of half a chi-square.
        self.worthwhile_move = (shares / 2) ** 0.5 if self.coarse_tol else TUNING.worthwhile_move
        self.max_iter = TUNING.max_iter if options.max_iter is None else int(options.max_iter)
        self.current: Climb | None = None  # the climb to report if the user interrupts
        self.collapse: Array | None = None  # the elements to blame for the failed starts
        self.unusable: list[Array] = []  # the starts at which the objective is not finite

    def report(self, stage: str, climb: Climb) -> None:
        if self.options.progress:
            self.options.progress(stage, climb.iterations, climb.value)

    def blame(self, elements: Array) -> None:
        self.collapse = elements if self.collapse is None else self.collapse | elements

    def begin(self, x: Array, stage: int) -> Climb | None:
        if self.stages.spec.interior and self.max_iter and np.isfinite(x).all():
            may_climb = self.stages.barrier and self.max_iter > TUNING.patience
            x = (centred if may_climb else inside_walls)(self.stages.interior(stage), x)
        for general in (False, True)[: 1 + self.stages.has_fast]:
            objective = self.stages.objective(stage, general)
            if (point := objective.at(x)).valid:
                return Climb(objective, point, self.options.accelerate)
        return None

    def sound(self, climb: Climb, stage: int, go_on: Callable[[Climb], object]) -> Climb | None:
        """The climb, carried on in the general form if the fast one has lost its digits; None if it has collapsed."""
        stages, x = self.stages, climb.point.x
        if climb.sound_at is climb.point and not climb.stalled:
            return climb
        if stages.is_fast(climb.objective) and (climb.stalled or not stages.fast_is_accurate(x)):
            careful = climb.restarted(stages.objective(stage, general=True), x, climb.chart)
            if not careful.point.valid:
                self.blame(vanished_scales(stages.space, climb.chart.origin, x))
                return None
            go_on(climb := careful)
        blamed = collapsed_elements(climb, thorough=stage == 0 or climb.stalled) if self.max_iter else None
        if blamed is not None and not blamed.any() and not climb.objective.at(nearby := x * (1 - 1e-9)).valid:
            self.unusable.append(nearby)  # some row's density is 0 or infinite on either side
        elif blamed is not None:
            self.blame(blamed)
        climb.sound_at = climb.point if blamed is None else None
        return climb if blamed is None else None
