"""What the user may choose, and the numbers that the driver is tuned by."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from emdsl.runtime.base.faults import InputError, option
from emdsl.runtime.base.spec import Array


@dataclass(frozen=True)
class Options:
    """How to fit. `None` asks for the default."""

    init: Mapping[str, Any] | None = None
    fixed: Mapping[str, Any] | None = None  # None or NaN leaves an element free
    restarts: int | None = None
    seed: int | None = None
    max_iter: int | None = None
    tol: float | None = None
    accelerate: bool = True
    hard: bool = False
    reml: bool = False
    threads: int | None = None
    progress: Callable[[str, int, float], None] | None = None  # (stage, iteration, objective)
    _restated: Callable[[Array], Array] = np.asarray  # where inputs were moved: the point as the user will see it

    @property
    def maximises(self) -> bool:
        """Whether a maximum is wanted, rather than a set number of steps or only the objective at a point."""
        return self.max_iter != 0 and self.tol != 0

    @property
    def searches(self) -> bool:
        """Whether that maximum may be reached by other steps than those of textbook EM."""
        return self.accelerate and self.maximises

    def check(self) -> None:
        for name, least in (("restarts", 1), ("seed", 0), ("max_iter", 0), ("threads", 1)):
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least):
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
        if self.hard and self.reml:
            raise InputError(f"{option('reml')} integrates the latents out, so it cannot go with {option('hard')}")
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 <= self.tol < np.inf):
            raise InputError(f"tol must be a number of at least 0, not {self.tol!r}")


@dataclass(frozen=True)
class Tuning:
    """Gains are in units of the objective. Work is in units of `Objective.cost`, about 5,000 to a second."""

    # Defaults of the options
    max_iter: int = 10_000
    small_tol: float = 1e-8  # on small data further digits cost nothing
    large_tol: float = 1e-4  # a hundredth of a standard error, where passes are worth saving
    large_cells: int = 200_000
    many_shares: int = 2000  # free probabilities; more reach 0 a few at a time, over thousands of iterations

    # Samples
    first_sample_rows: int = 2000  # a pass over fewer is mostly the interpreter's overhead
    summarised_cells: int = 500_000  # enough for the orders of magnitude of a start
    fewest_sampled_units: int = 200
    rows_per_value: int = 20  # with fewer for each free value, a sample says little of the whole
    sample_growth: int = 8  # the optimum of one sample is then a few iterations from that of the next
    largest_sample_share: float = 0.25  # a larger sample would save nothing

    # Scouts, which are the short runs that rank starts
    scout_tol: float = 1e-3  # well under `same_optimum`
    same_optimum: float = 0.02  # the greatest difference between two scouts of one optimum
    rough_tol: float = 0.05  # for each value, on a sample with one maximum; chance puts that of the whole 0.5 higher
    scout_iterations: tuple[int, int] = (15, 100)  # the fewest that rank starts, and the most
    scout_work: float = 800  # decides between those two
    catching_up: tuple[float, float] = (20, 6)  # times its recent gain that a scout may lag: on all data, on a sample

    # The search
    search_work: float = 6000  # of the starts and moves that gain nothing
    scanning_work: float = 25_000  # until the best is seen again, where each start and move scans many positions
    sampled_search_work: float = 1500  # once the best has been seen twice, as larger samples will follow
    most_starts: int = 120
    most_failed_starts: int = 30  # before no maximum is said to exist
    most_finalists: int = 3  # optima that go on to more data
    worthwhile_move: float = 1.0  # a smaller gain may only be the leader, climbed a little further
    significant: float = 8.0  # a deviance that chance seldom gives among the thousands of places that are looked at
    spare_state: float = 15.0  # a state that gains less than this, plus its number of parameters, may fit only noise
    weakly_held: float = 10.0  # a scale that loses less when it is halved is also tried from its edges
    swamping: float = 30  # free elements this many times as large as the held ones have escaped them
    leak: float = 1e-3  # of an invented posterior to the other states, since EM never leaves an exact 0
    clump_centres: tuple[int, int] = (32, 300)  # tried in each state: as a rule, and where a state is spare
    scanned_positions: int = 48  # a peak shows if it is about 1% of its input's range wide
    scanned_elements: int = 12  # in one start, or from one leader

    # Climbing
    remembered_steps: tuple[int, int] = (5, 20)  # of L-BFGS: for the largest models, and as a rule
    remembered_values: int = 400_000  # decides between those two
    most_newton_values: int = 400  # a Hessian costs a pass for each
    creeping: float = 100  # Newton's predicted gain over EM's, above which EM is too slow
    # The fall of the gain in an iteration: under the data's curvature, and a rough one. Towards infinity it is about e.
    swift: tuple[float, float] = (8, 3.5)
    hopeless_misfit: float = 1e12  # minus the objective for each row; its rounding then hides any gain
    lasting_misfit: float = 1e6  # what may be left of that where a shape has gone to 0, to make up for the rest
    longest_leap: float = 30  # in multiples of a real parameter's size
    negligible_gain: float = 1e-4  # where no step rises, a predicted gain below this is rounding

    # Convergence
    inspection_work: float = 1000  # what the curvature may cost, if it is only a precaution
    most_always_inspected: int = 40  # free values, where EM may creep
    patience: int = 100  # iterations, after which a slow climb is checked for edges
    highest_level: int = 4  # of quadrature

    # Importance sampling
    uneven_weights: float = 0.3  # a variance of the log weights, above which the bound's maximum is corrected
    sampled_tol: float = 2e-3  # finer than the noise of the draws
    sampled_noise: float = 0.2  # the gain that chance predicts, for each free value, where one draw is effective
    sampled_iterations: int = 12
    # Walls
    first_barrier: float = 1e-2  # its weight for each row; on large data it is 1 for all of them together
    heavy_barrier: float = 0.5  # takes a climb off the walls; at 1 it would outweigh the -log(sd) of a density
    gross_misfit: float = 30  # minus the objective for each row; a greater one is itself the heavy weight
    barrier_shrinkage: float = 30
    least_barrier: float = 1e-6  # the objective ends this far under its supremum, for each wall that it touches
    # Edges
    level: float = 1e-4  # a smaller change on the way to an edge counts as none
    harmless: float = 1e-2  # a loss that a step off an edge may cost
    negligible_count: float = 1e-3  # of rows, for a probability on its edge or a state that is empty
    all_but_infinite: float = 1e7  # beyond this the score is rounding, and only the objective's values can lead
    outgrown: float = 5  # a slope that grows by this factor makes a climb pause, and look back
    widest_scales: float = 1e5  # a ratio; beyond it a joint precision may have lost its digits
    vanished: float = 1e-7  # of its first value: a scale that has collapsed, if the objective still grows
    resolved_scale: float = 1e-2  # of its first value: below it, a prior's pole adds nothing to a climb's rank
    narrow: float = 0.01  # of the widest state's scale; a narrower state on `fewest_if_narrow` rows is chance
    fewest_if_narrow: float = 4.5
    gain_by_chance: float = 25.0  # the most for each row of such a state, as a narrower one has collapsed


TUNING = Tuning()
