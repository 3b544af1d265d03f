"""Scalar expressions in index notation. An expression stands for an array over its free indices.

Nodes are immutable. `form` hashes a node without the names of its indices, so nodes that differ only in their bound
indices are equal, and nodes that differ only in their free ones share a `form`. Build nodes through `build.py`.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Literal

from emdsl.algebra.budget import spend
from emdsl.algebra.kernels import KERNELS, Kernel

Number = Fraction | float  # a float only for the infinities

Sign = Literal["any", "nonnegative", "unit", "binary"]  # what is known of an array's values
Role = Literal[
    "old",  # a parameter at its current value
    "new",  # a parameter as the argument of Q
    "latent",
    "data",
    "seen",  # 1 where an observation's cell is not empty
    "weight",
    "first",  # 1 at the first step of a sequence
    "previous",  # the position of the step before
    "const",
    "size",  # of a dimension, as the user means it
    "extent",  # of a dimension, within a block
    "numbers",  # the numbers that a dimension's labels spell
    "labels",  # names a dimension, as an operand of `label_of`
    "position",  # of a label that only the data can place
    "soft",  # 0 in hard EM and 1 otherwise; every result of inference depends on it
    "centre",
    "statistic",
    "nodes",  # the argument of a function handed to quadrature
]


@lru_cache(maxsize=4096)
def digest(text: str) -> int:
    """A hash of text that, unlike Python's, is the same in every run."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "big")


@dataclass(frozen=True)
class Symbol:
    """An array that is given rather than computed."""

    name: str
    role: Role
    dims: tuple[str, ...] = ()
    sign: Sign = "any"
    values: tuple[int, ...] | None = None  # of a vector that the text fixes
    labels: str | None = None  # the dimension in which its values are positions

    def __hash__(self) -> int:
        return self.form

    @cached_property
    def form(self) -> int:
        return digest(f"{self.role} {self.name} {self.dims}")

    @cached_property
    def sources(self) -> frozenset[Symbol]:
        return frozenset((self,))


SOFT = Symbol("soft", "soft", sign="unit")


_NO_SOURCES: frozenset[Symbol] = frozenset()


class Expr:
    __slots__ = ("args", "form", "free", "sources", "key")
    args: tuple[Expr, ...]
    form: int
    free: tuple[Index, ...]  # in order of first appearance
    sources: frozenset[Symbol]
    key: tuple[int, ...]  # identifies the node, and orders the operands of sums and products

    def _seal(self, head: int, args: tuple[Expr, ...], bound: tuple[Index, ...] = ()) -> None:
        spend(1 + len(args) // 8)
        self.args = args
        places: dict[Index, int] = {}
        parts = [head]
        sources = _NO_SOURCES
        for arg in args:
            parts.append(arg.form)
            for index in arg.free:
                parts.append(places.setdefault(index, len(places)))
            if not arg.sources <= sources:
                sources = sources | arg.sources if sources else arg.sources
        if bound:
            parts += sorted([places.pop(index) for index in bound])
        self.form, self.free, self.sources = hash(tuple(parts)), tuple(places), sources
        self.key = (self.form, *[index.number for index in places])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        head = getattr(self, "name", type(self).__name__)
        return f"{head}({', '.join(map(repr, self.args))})"

    def has(self, *roles: Role) -> bool:
        return any(symbol.role in roles for symbol in self.sources)


_serial = itertools.count()


class Index(Expr):
    """A position in a dimension. Each one made is distinct, and only their order of creation affects any output."""

    __slots__ = ("dim", "number")

    def __init__(self, dim: str) -> None:
        self.dim, self.number = dim, next(_serial)
        self.args, self.form, self.free, self.sources = (), digest("index " + dim), (self,), frozenset()
        self.key = (self.form, self.number)

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"{self.dim.lower()}{self.number}"


class Const(Expr):
    __slots__ = ("value",)

    def __init__(self, value: Number) -> None:
        self.value = value
        self.args, self.free, self.sources = (), (), _NO_SOURCES
        self.form = digest(str(value))
        self.key = (self.form,)

    def __repr__(self) -> str:
        return str(self.value)


class Add(Expr):
    __slots__ = ()

    def __init__(self, terms: tuple[Expr, ...]) -> None:
        self._seal(1, terms)


class Mul(Expr):
    """A product; a numeric factor comes first."""

    __slots__ = ("_rest",)

    def __init__(self, factors: tuple[Expr, ...]) -> None:
        self._rest = factors[1] if len(factors) == 2 else None
        self._seal(2, factors)

    @property
    def rest(self) -> Expr:
        """The product without its first factor."""
        self._rest = self._rest or Mul(self.args[1:])
        return self._rest


class Pow(Expr):
    __slots__ = ()

    def __init__(self, base: Expr, exponent: Expr) -> None:
        self._seal(3, (base, exponent))


class Apply(Expr):
    """A scalar function. `delta` compares two positions, and `select` picks among its other operands by its first."""

    __slots__ = ("name",)

    def __init__(self, name: str, args: tuple[Expr, ...]) -> None:
        self.name = name
        self._seal(digest("apply " + name), args)


class Sum(Expr):
    __slots__ = ("bound",)

    def __init__(self, bound: tuple[Index, ...], body: Expr) -> None:
        self.bound = bound
        self._seal(4, (body,), bound)

    def __repr__(self) -> str:
        return f"Sum[{', '.join(map(repr, self.bound))}]({self.args[0]!r})"


@dataclass(frozen=True)
class Operand:
    core: tuple[Index, ...]
    body: Expr


class Call:
    """A named array, or an operation on whole arrays, repeated over `batch`. It has no free indices.

    `function` is one of `KERNELS`, or "" for an array that is simply its one operand, and `results` name the arrays
    that it gives. `options` are passed on as they are.
    The last `pinned` axes of the batch stay, in order, even where no operand has them. Where `integrand`
    is a latent, the first operand is a function of it.
    """

    __slots__ = ("function", "results", "operands", "batch", "options", "pinned", "integrand", "form", "sources")

    def __init__(
        self,
        function: str,
        results: tuple[str, ...],
        operands: tuple[Operand, ...],
        batch: tuple[Index, ...],
        options: tuple[tuple[str, object], ...] = (),
        pinned: int = 0,
        integrand: Symbol | None = None,
    ) -> None:
        self.function, self.results, self.operands, self.batch = function, results, operands, batch
        self.options, self.pinned, self.integrand = options, pinned, integrand
        parts = [
            (operand.body.form, len(operand.core), *[(operand.core + batch).index(i) for i in operand.body.free])
            for operand in operands
        ]
        self.form: int = hash((digest(f"{function} {options} {[index.dim for index in batch]}"), *parts))
        sources = frozenset().union(*[operand.body.sources for operand in operands]) - {integrand}
        self.sources: frozenset[Symbol] = sources | {SOFT} if "infer" in dict(options) else sources

    @property
    def kernel(self) -> Kernel:
        return KERNELS[self.function]

    def with_options(self, **options: object) -> Call:
        joined = tuple((dict(self.options) | options).items())
        return Call(self.function, self.results, self.operands, self.batch, joined, self.pinned, self.integrand)

    def with_parts(self, operands: tuple[Operand, ...], batch: tuple[Index, ...]) -> Call:
        return Call(self.function, self.results, operands, batch, self.options, self.pinned, self.integrand)


@dataclass(frozen=True, eq=False)
class Output:
    """One result of a call. Its axes are `core`, then the call's batch."""

    call: Call
    name: str
    core: tuple[str, ...] = ()
    place: int = 0
    sign: Sign = "any"
    labels: str | None = None

    @property
    def result(self) -> str:
        """Which of the kernel's results it is."""
        return list(self.call.kernel.results)[: self.place + 1][-1]

    @property
    def is_symmetric(self) -> bool:
        return self.result in self.call.kernel.symmetric

    @property
    def form(self) -> int:
        return hash((self.call.form, self.place))

    @property
    def sources(self) -> frozenset[Symbol]:
        return self.call.sources


class Ref(Expr):
    """An element of an array. Each subscript is an index, a constant position, or an expression for a position."""

    __slots__ = ("array",)

    def __init__(self, array: Symbol | Output, subscripts: tuple[Expr, ...]) -> None:
        self.array = array
        self._seal(array.form, subscripts)
        self.sources = self.sources | array.sources

    def __repr__(self) -> str:
        mark = "'" if isinstance(self.array, Symbol) and self.array.role == "new" else ""
        return self.array.name + mark + (f"[{', '.join(map(repr, self.args))}]" if self.args else "")


def is_apply(expr: Expr, *names: str) -> bool:
    return isinstance(expr, Apply) and expr.name in names


def symbol_of(expr: Expr) -> Symbol | None:
    return expr.array if isinstance(expr, Ref) and isinstance(expr.array, Symbol) else None


def call_of(expr: Expr) -> Call | None:
    return expr.array.call if isinstance(expr, Ref) and isinstance(expr.array, Output) else None


def terms_of(expr: Expr) -> tuple[Expr, ...]:
    return expr.args if isinstance(expr, Add) else (expr,)


def factors_of(expr: Expr) -> tuple[Expr, ...]:
    return expr.args if isinstance(expr, Mul) else (expr,)


def free_in(exprs: Iterable[Expr]) -> tuple[Index, ...]:
    return tuple(dict.fromkeys(index for expr in exprs for index in expr.free))


def walk(*roots: Expr, into_calls: bool = False) -> Iterator[Expr]:
    """Each distinct node once, parents first."""
    met: set[Expr] = set()
    stack = list(reversed(roots))
    while stack:
        expr = stack.pop()
        if expr not in met:
            met.add(expr)
            yield expr
            stack.extend(reversed(expr.args))
            if into_calls and (call := call_of(expr)):
                stack.extend(operand.body for operand in reversed(call.operands))
