"""A checked model: every name resolved, every expression typed, every `let` written out in place.

Dimensions are referred to by name. Those that the user did not declare have names that start with `#`: the values
of a Bernoulli or the axis of a literal list (`#2`, `#5`), and the categories of one variable (`#y`).

A scalar is either a number or a label. A label stands for a position in its dimension (`Node.labels`), and the checker
makes each conversion explicit (`LabelValue`, `LabelOf`). So every index is a label of a dimension with the size of the
axis that it indexes; the operands of arithmetic and the arguments of distributions are numbers; and the two sides of
`==`, `!=` or a `Choice`, like the items of a list, are all numbers or all labels of one dimension.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from emdsl.runtime.base.formulas import Formula

LabelText = int | str
Domain = Literal[
    "real", "positive", "unit", "between", "ordered", "simplex", "covariance", "correlation", "orthogonal", "generator"
]
# `positive` excludes 0 and `nonnegative` includes it; `open_unit` likewise excludes 0 and 1.
Support = Literal["real", "positive", "nonnegative", "unit", "open_unit", "count", "binary", "label", "simplex"]


@dataclass(frozen=True)
class Span:
    """A stretch of the source. Lines and columns count characters from 1; the end is exclusive."""

    line: int
    column: int
    end_line: int
    end_column: int


@dataclass(frozen=True, kw_only=True)
class Node:
    span: Span = field(compare=False)
    shape: tuple[str, ...] = ()
    labels: str | None = None  # the dimension whose labels the elements are; None for numbers


@dataclass(frozen=True)
class Number(Node):
    value: float  # an int where the text has one; may be infinite


@dataclass(frozen=True)
class Size(Node):
    dim: str


@dataclass(frozen=True)
class LoopIndex(Node):
    """The variable of a `for` or of a `sum`, over the dimension `labels`. Names never shadow each other."""

    name: str


@dataclass(frozen=True)
class Previous(Node):
    """`t-1`, `t-2` and so on, as an index of a latent, an observation or an input."""

    of: LoopIndex
    steps: int = 1


@dataclass(frozen=True)
class Label(Node):
    """A literal label of the dimension `labels`."""

    value: LabelText


@dataclass(frozen=True)
class LabelValue(Node):
    """The number that a label spells."""

    of: Node


@dataclass(frozen=True)
class LabelOf(Node):
    """The label, in the dimension `labels`, that spells a computed number."""

    of: Node


@dataclass(frozen=True)
class Use(Node):
    """A const, parameter, input, latent or observation: one entry for each axis, None where the axis is kept."""

    name: str
    indices: tuple[Node | None, ...]


@dataclass(frozen=True)
class Pick(Node):
    """Indexing of any other array, such as a literal table: one entry for each axis, None where the axis is kept."""

    of: Node
    indices: tuple[Node | None, ...]


@dataclass(frozen=True)
class Operation(Node):
    """`+ - * / % @ ^ < <= > >= == != and or not`, `neg`, or a built-in function by its name.

    Operands of element-by-element operations are scalars or have the result's rank. `min` and `max` have two or more
    operands, or one vector. `eye` has none: its shape says it all.
    """

    operator: str
    operands: tuple[Node, ...]


@dataclass(frozen=True)
class Choice(Node):
    condition: Node
    then: Node
    otherwise: Node


@dataclass(frozen=True)
class ListOf(Node):
    """A literal list along `shape[0]`, which is a declared dimension wherever the list meets one."""

    items: tuple[Node, ...]


@dataclass(frozen=True)
class Total(Node):
    index: LoopIndex
    body: Node


EXACTLY = "#Exactly"  # a point mass. Its argument is a label where the variable's values are
GIVEN = "#given"  # after `initially`: those steps are conditioned on


@dataclass(frozen=True)
class Named:
    """A built-in distribution, one in `Model.distributions`, EXACTLY or GIVEN."""

    name: str
    arguments: tuple[Node, ...]
    span: Span


@dataclass(frozen=True)
class Either:
    condition: Node
    then: Distribution
    otherwise: Distribution
    span: Span


@dataclass(frozen=True)
class Truncated:
    inner: Distribution
    low: Node
    high: Node
    span: Span


Distribution = Named | Either | Truncated


@dataclass(frozen=True)
class UserDistribution:
    """`log_density` refers to `variable` and `parameters` (and to consts) as `Use`s without indices."""

    name: str
    variable: str
    parameters: tuple[str, ...]
    support: Support
    log_density: Node
    span: Span


@dataclass(frozen=True)
class Dimension:
    name: str
    labels: tuple[LabelText, ...] | None  # None where the data give them
    settable: bool  # declared as `dim K = 3`
    span: Span
    ordered: bool = False  # a distribution gives the order of its labels a meaning


@dataclass(frozen=True)
class Variable:
    """A const, parameter, input, latent or observation. The last two have the axes of their loops, then their own."""

    name: str
    role: Literal["const", "param", "input", "latent", "observed"]
    dims: tuple[str, ...]
    span: Span
    domain: Domain = "real"  # of a parameter
    bounds: tuple[float, float] = (float("-inf"), float("inf"))  # of a `between` domain
    support: Support = "real"  # of data and latents: the union over the branches. A Bernoulli's is `binary`
    labels: str | None = None  # where the support is `label`; `#2` for a Bernoulli latent or observation
    value: float = 0.0  # of a const
    formula: Formula = ()  # of an input that is a design


@dataclass(frozen=True)
class Loop:
    index: LoopIndex
    by: str | None = None  # the input whose labels name the sequences


@dataclass(frozen=True)
class Draw:
    """`latent` or `observed` NAME[loops] ~ DIST [initially DIST]."""

    name: str
    loops: tuple[Loop, ...]
    distribution: Distribution
    initially: Distribution | None
    span: Span


@dataclass(frozen=True)
class Equals:
    """`observed` NAME[loops] = EXPR."""

    name: str
    loops: tuple[Loop, ...]
    value: Node
    span: Span


@dataclass(frozen=True)
class Between:
    """`observed` NAME[loops] between LOW and HIGH, of a scalar latent."""

    name: str
    loops: tuple[Loop, ...]
    low: Node
    high: Node
    span: Span


@dataclass(frozen=True)
class Given:
    """`given` CONDITION: only the elements of `loops` for which it holds were recorded."""

    loops: tuple[Loop, ...]
    condition: Node
    span: Span


@dataclass(frozen=True)
class Prior:
    """The distribution covers the last axes of `target` (as many as it has), and is repeated over the others."""

    target: Use
    loops: tuple[Loop, ...]
    distribution: Distribution
    span: Span


@dataclass(frozen=True)
class Fix:
    """Elements held still. `indices` has a label or None (all) for each axis; `values` broadcasts; None is `free`."""

    name: str
    indices: tuple[LabelText | None, ...]
    values: object  # a number, or nested tuples of numbers and None
    span: Span


@dataclass(frozen=True)
class Derived:
    """A `let`. Its axes are those of `indices`, then those of `value`."""

    name: str
    indices: tuple[LoopIndex, ...]
    value: Node


@dataclass(frozen=True)
class SizeRule:
    """size(dim) must be size(other) + offset. A dimension with no other source for its size takes it from the rule."""

    dim: str
    other: str
    offset: int
    reason: str  # in the user's words, with the line


@dataclass(frozen=True)
class Model:
    source: str
    filename: str
    dimensions: dict[str, Dimension]
    variables: dict[str, Variable]  # in order of declaration
    distributions: dict[str, UserDistribution]
    statements: tuple[Draw | Equals | Between, ...]
    priors: tuple[Prior, ...]
    fixes: tuple[Fix, ...]
    derived: tuple[Derived, ...]  # the `let`s made of parameters and consts alone
    size_rules: tuple[SizeRule, ...]
    fingerprint: str  # of the meaning: comments, spacing and line ends leave it alone
    given: Given | None = None
    lets: tuple[Derived, ...] = ()  # all of them, whatever they are made of
    unseen: frozenset[str] = frozenset()  # the variables that the compiler adds, for the units that `given` leaves out
