"""What a generated fitter tells the runtime about its model.

Layout. A *plate* is a dimension whose elements repeat the model: the rows, and each grouping of them that has a latent
or an observation of its own. A *unit* is an element of the outermost plate with everything under it (a row, a group, a
sequence). A *block* is a run of whole units. In a block `d`, for each `Column` whose first dimension is a plate:

    d.data[name]    float64, as a rule C-contiguous, with the plate's axis moved last; labels are `intp` positions
                    (positions in the block, where they are labels of a plate). An empty cell holds a harmless value
                    inside the support, except in a column that is `only_bound`, where it holds NaN
    d.seen[name]    for an observation: 1.0 where seen and 0.0 where empty. The last axis has length 1 where all of the
                    block has one pattern, so that whatever depends on the pattern alone is computed once
    d.size[plate]   the number of elements in the block
    d.weight        float64, one for each row (constant within a sequence)
    d.first         in a model with `sequence`: 1.0 at the first row of each sequence. Rows are in order of time
                    unless `d.lane_length` says otherwise; `Sequences` knows which row follows which

Parameters always have their declared shape. The logarithm of 0 is `LOG_ZERO`, which is finite so that 0 log 0 is 0 even
inside a matrix product; anything below `IMPOSSIBLE` means minus infinity.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from emdsl.runtime.base.formulas import Formula

Array = NDArray[Any]
Values = SimpleNamespace
LabelText = int | float | str

LOG_ZERO = -1e100
IMPOSSIBLE = -1e60
LONGEST_INTEGRATED_VECTOR = 3  # by quadrature, for one unit
MAX_CONFIGURATIONS, MAX_CHAIN_STATES = 4096, 1024  # joint values of finite latents that are summed over exactly
OUTSIDE_DOMAIN = -1e110  # for an argument that is out of its domain; it outweighs any multiple of LOG_ZERO in a density
BARRIER = "barrier_"  # in `p`: the weight of the barriers in `Spec.interior`
GAPS = "#gaps in "  # before a vector's dimension: an axis as long as the most empty cells that one has in the block


def joint_dim(values: str, elements: str) -> str:
    """The dimension of the joint values of a vector of labels, whose size is `values` to the power of `elements`."""
    return f"#{values}^{elements}"


def joint_parts(dim: str) -> tuple[str, ...]:
    """The two arguments of `joint_dim`; nothing for any other dimension."""
    return tuple(dim[1:].split("^")) if "^" in dim else ()


@dataclass(frozen=True)
class Dim:
    name: str  # starts with `#` where the user did not declare it
    labels: tuple[LabelText, ...] | None = None  # None where the data give them
    settable: bool = False
    numeric: bool = False  # the model does arithmetic on the labels, so they must be numbers
    mentioned: tuple[LabelText, ...] = ()  # labels that the model names, which must therefore exist
    exchangeable: bool = False  # values of a latent; permuting them in every parameter leaves the objective alone
    ordered: bool = False  # the order of its labels has a meaning, so text is not sorted to give one
    separable: bool = False  # with the parameters that lack it held, each of its labels is a problem of its own


ColumnTree = float | str | tuple[Any, ...]  # a number, a column, or the name of a NumPy function and its operands


@dataclass(frozen=True)
class Units:
    """The size of a parameter that stands inside a function: a power of the lengths of `input`, or a pure number."""

    input: str | None = None  # a column, or a dimension whose labels are numbers
    power: float = 0.0
    factor: float = 1.0  # multiplies that power, to make up for the constants beside the parameter
    position: ColumnTree | None = None  # of a knot or a peak: its value if it lay at each row
    logged: bool = False  # it is the logarithm of such a value
    angular: bool = False  # it is a frequency or a period, and a length of the input is then one radian
    nonlinear: bool = False  # it is no mere coefficient of a linear predictor, so it may have many optima

    @property
    def is_scanned(self) -> bool:
        """Whether the search tries it across the range that its input gives it."""
        return self.nonlinear and self.input is not None


@dataclass(frozen=True)
class Parameter:
    name: str
    dims: tuple[str, ...]
    domain: str  # real, positive, unit, between, ordered, simplex or covariance
    bounds: tuple[float, float] = (-np.inf, np.inf)  # of `between`
    update: str = "closed"  # or numeric
    angle: bool = False  # the objective has period 2 pi in it
    # Each `fix`: a label or None (all) for each axis, and a number or nested tuples in which None leaves one free.
    fixes: tuple[tuple[tuple[LabelText | None, ...], Any], ...] = ()
    of_latent: bool = False  # a covariance of latents alone, so that the likelihood stays finite as it turns singular
    units: Units | None = None
    linear: bool = False  # it enters a normal model linearly, so that `reml` can integrate it out
    part: int = 0  # parameters of different parts share no term of the objective


@dataclass(frozen=True)
class Column:
    """An input or an observation."""

    name: str
    dims: tuple[str, ...]
    observed: bool
    support: str  # real, positive, nonnegative, unit, open_unit, count, binary, label or simplex
    labels: str | None = None  # the dimension whose labels it holds; `#2` for a Bernoulli, which reads 0 and 1
    only_bound: bool = False  # an input that is only a bound: an empty cell means no bound
    used_by: tuple[str, ...] = ()  # an input may be empty where all of these observations are; () means never
    gaps_refused: str = ""  # of an observation: why its empty cells cannot be integrated out
    all_or_nothing: bool = False  # its last axis may be empty as a whole, but not in part
    formula: Formula = ()  # of a design, which is built from the columns that this names


@dataclass(frozen=True)
class Latent:
    """A latent, or an observation whose empty cells are hidden values."""

    name: str
    loops: tuple[str, ...]  # the dimensions of its loops
    shape: tuple[str, ...] = ()  # its own axes
    labels: str | None = None  # the dimension of its values, if it is finite
    chain: bool = False
    slopes: tuple[str, ...] = ()  # the real parameters that multiply it, where its own sign may be arbitrary


@dataclass(frozen=True)
class Predictable:
    """An observation, a latent or a `let`."""

    name: str
    dims: tuple[str, ...]
    law: Callable[..., list[Any]]  # (p, g, raw block) -> its `LawPart`s, where the block's data hold the latents too
    reads: tuple[str, ...] = ()
    labels: str | None = None
    noise: str = ""  # the variable whose quantile residuals are its own, if there is one
    lag: int = 0  # the most steps that it looks back
    random: bool = True  # its distribution depends on the posterior
    refused: str = ""  # why it cannot be predicted
    starts_given: bool = False
    spans_units: bool = False  # a `let` that needs all the data in one block


@dataclass(frozen=True)
class Frame:
    """An input, measured from another origin (see `Spec.movable`) and then in another basis (see `Spec.designs`)."""

    origin: Array | None = None
    basis: Array | None = None

    def of(self, values: Array) -> Array:
        values = values if self.origin is None else values - self.origin[..., None]
        return values if self.basis is None else self.basis @ values


@dataclass
class Givens:
    """What all blocks share: `g` in generated code."""

    labels: dict[str, list[LabelText]]  # of every dimension but the rows
    size: dict[str, int]
    const: dict[str, float]
    data: dict[str, Array] = field(default_factory=dict)  # inputs on no plate, in their declared shape
    centre: Values = field(default_factory=Values)  # from `Form.centres`
    frames: dict[str, Frame] = field(default_factory=dict)  # of the inputs that are not fitted as they are given
    rows: dict[str, Array] = field(default_factory=dict)  # for the prior: the data of a model that is not divisible
    # By `dimensions.coding_key`: the levels and knots with which variables were made from their columns.
    codings: dict[str, list[LabelText]] = field(default_factory=dict)

    def moved(self, name: str, values: Array) -> Array:
        return self.frames[name].of(values) if name in self.frames else values

    def position(self, dim: str, label: LabelText) -> int:
        return self.labels[dim].index(label)

    def numbers(self, dim: str) -> Array:
        return np.asarray(self.labels[dim], dtype=float)


@dataclass(frozen=True)
class CurvatureCode:
    """Minus the Hessian of Q, or its diagonal, for the Newton steps that link the elements of an array."""

    statistics: Callable[..., dict[str, Array]]  # (d, c, post, g, p): added over the blocks, into `s`
    pieces: Callable[..., list[Any]]  # (p, s, g) -> see `newton.Piece`
    shapes: tuple[tuple[str, ...], ...] = ()  # the dimensions of each piece


@dataclass(frozen=True)
class Form:
    """One lowering of the derivation. `p` has the parameters as attributes, under their `Spec.attribute` names.

    One pass is: `c = coefficients(p, g)`; for each prepared block `post = e_step(d, c, g, infer)` and
    `statistics(d, c, post, g)`; then the blocks' statistics are added, name by name, into `s`.
    """

    centres: Callable[..., Values]  # (any one raw block, g) -> g.centre; once for a data set, before `prepare`
    prepare: Callable[..., Values]  # (raw block, g) -> d: all the work that needs no parameter
    coefficients: Callable[..., Values]  # (p, g) -> c: all the work that needs no data
    e_step: Callable[..., Values]  # (d, c, g, infer) -> post, where post.loglik is the block's weighted total
    statistics: Callable[..., dict[str, Array]]  # (d, c, post, g)
    m_step: Callable[..., None]  # (p, s, g, step): rebinds p's attributes one after another; see updates.py
    score: Callable[..., dict[str, Array]]  # (p, s, g) -> the objective's gradient, by element, ignoring domains
    widths: tuple[tuple[str, ...], ...] = ()  # the other axes of the arrays that a pass makes for each row
    integrals: tuple[str, ...] = ()  # what it takes by quadrature: `#number`, `#count`, or a vector's dimension
    whole_rows: tuple[str, ...] = ()  # updates that hold only where no row of the parameter is partly fixed
    expands_squares: bool = False
    in_pieces: bool = False  # a pass cuts each block further, to fit the cache; see `linear_posterior`
    # For the observed information; see louis.py.
    complete: bool = False  # nothing is hidden, so Q is the objective
    separated: tuple[str, ...] = ()  # the parameters that `score` reads only from `p`, and none of its statistics holds
    # (d, c, post, g) -> of the one latent: probabilities [value, unit], the units' weights, and the score given each
    scores: Callable[..., tuple[Array, Array, dict[str, Array]]] | None = None
    # (d, c, post, g) -> of one statistic of a conjugate latent: its weighted covariance [a, b, unit], and by parameter
    # the slope [..., a, unit] of each score that is affine in it. A number has no a and b.
    score_slopes: Callable[..., tuple[Array, dict[str, Array]]] | None = None
    curvature: CurvatureCode | None = None  # apart from `statistics`, as it can cost hundreds of passes
    diagonal: CurvatureCode | None = None


class SamplingReport(NamedTuple):
    """Of one approximation to a posterior. Those of several blocks add up."""

    approximations: float = 1
    untrusted: float = 0  # units whose bound could not be corrected by importance sampling
    variance: float = 0  # of the estimate of the log-likelihood
    log_weight_variance: float = 0


def with_sampling(form: Form) -> Form:
    """The form, corrected by importance sampling. Its statistics have a `sampling_` report."""

    def e_step(d: Values, c: Values, g: Givens, infer: Any) -> Values:
        reports: list[SamplingReport] = []
        return Values(**vars(form.e_step(d, c, g, replace(infer, reports=reports))), reports_=reports)

    def statistics(d: Values, c: Values, post: Values, g: Givens) -> dict[str, Array]:
        return form.statistics(d, c, post, g) | {"sampling_": np.sum([SamplingReport(0), *post.reports_], 0)}

    return replace(form, e_step=e_step, statistics=statistics)


@dataclass(frozen=True)
class Spec:
    source: str
    fingerprint: str
    dims: tuple[Dim, ...]
    consts: Mapping[str, float]
    parameters: tuple[Parameter, ...]
    columns: tuple[Column, ...]
    latents: tuple[Latent, ...]
    attribute: Mapping[str, str]  # the Python name of each parameter
    plates: tuple[str, ...]  # the rows, then each plate's parent, outwards
    parents: Mapping[str, str]  # for each plate but the outermost, the input that holds its parent's labels
    # False where the data are one block, and plates keep their order (a parameter is indexed by a plate, say).
    divisible: bool
    # `fast` needs data with no empty observation, and expands squares about a centre, which loses digits where tight
    # groups lie far apart. `general` takes empty cells, and keeps squares as squared residuals.
    fast: Form
    general: Form
    # These six take the values of the general form. Their arrays have the plate last, as in a block.
    unit_loglik: Callable[..., list[tuple[str | None, Array]]]  # (d, c, post, g) -> weighted terms, with their plates
    marginals: Callable[..., dict[str, Array]]  # (d, c, post, g) -> by latent: a mean, or probabilities on a first axis
    variances: Callable[..., dict[str, Array]]  # (d, c, post, g) -> by latent that is not finite
    expected_loglik: Callable[..., float]  # (d, c, post, g, p) -> the block's share of Q(p), without the prior
    posterior_draw: Callable[..., dict[str, Array]]  # (d, c, post, g, noise) -> by latent: values, or their positions
    predictive: Callable[..., list[Any] | None]  # (d, c, post, g, name) -> `LawPart`s; None where draws must serve
    predictables: tuple[Predictable, ...]
    log_prior: Callable[..., float]  # (p, g); with the barriers of `interior`, which no other form may give a weight
    derived: Callable[..., dict[str, Array]]  # (p, g) -> the `let`s made of parameters alone
    derived_dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    size_rules: tuple[tuple[str, str, int, str], ...] = ()  # size(a) must be size(b) + offset, and the reason
    # For each `between`: the inputs that are its only bounds. Where all are empty, it sees nothing.
    intervals: tuple[tuple[str, ...], ...] = ()
    sequence: bool = False  # the rows are steps in time; with `by`, plates[1] holds the sequences
    sequence_by: str | None = None
    # Where the parameters can take a distribution's argument out of its domain: the general form, with barriers.
    interior: Form | None = None
    notes: tuple[str, ...] = ()  # for `emdsl check`
    outcomes_in_inputs: bool = False  # bounds or times of death, which `simulate` cannot draw anew
    censored: tuple[str, ...] = ()  # the latents that a `between` bounds
    censoring: tuple[str, ...] = ()  # the inputs, other than bounds, that only a `between` reads
    filtered_by_rule: tuple[str, ...] = ()  # the latents on the steps of a chain whose own recursion filters them
    has_prior: bool = False
    has_quadrature: bool = False
    factorised: bool = False  # the E-step may be a factorised q, which has many optima
    unimodal: bool = False  # every local maximum is the best, so that one start will do
    approximation: str = ""  # how the posterior is approximated, where the data or the settings may call for that
    # Columns in which a row's log-likelihood, statistics and score are jointly of degree 2 at most, in the fast form.
    # Rows that agree in all other columns then enter only through their count, mean and covariance.
    quadratic_in: tuple[str, ...] = ()
    # Columns whose origin is arbitrary: (p, g, origin) -> what each intercept gains when `origin` is taken off, and
    # the dimensions of `origin`.
    movable: Mapping[str, tuple[Callable[..., dict[str, Array]], tuple[str, ...]]] = field(default_factory=dict)
    pinned: tuple[str, ...] = ()  # columns with a slope beside an intercept, whose origin is not arbitrary
    # Vector inputs whose basis is arbitrary: the parameters that each is multiplied by, with the axis that is summed.
    designs: Mapping[str, tuple[tuple[str, int], ...]] = field(default_factory=dict)
    simulate: Callable[..., dict[str, Array]] | None = None

    @cached_property
    def sampled(self) -> Form:
        return with_sampling(self.general) if self.approximation else self.general

    def name_of(self, form: Form) -> str:
        return next(name for name in ("general", "fast", "interior", "sampled") if getattr(self, name) is form)
