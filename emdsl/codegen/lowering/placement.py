"""Where each array of generated code is computed: once, in the earliest function that has all it needs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction

from emdsl.algebra.build import (
    add,
    magnitude,
    neg,
    split_number,
)
from emdsl.algebra.expr import (
    Add,
    Call,
    Const,
    Expr,
    Index,
    Number,
    Ref,
    Symbol,
    free_in,
    symbol_of,
)
from emdsl.codegen.lowering.separate import Separator
from emdsl.codegen.text.commentary import Commentary
from emdsl.codegen.text.glossary import Glossary
from emdsl.codegen.text.naming import shape_note
from emdsl.codegen.text.program import ATOM, PRODUCT, SUM, Op, Scope
from emdsl.codegen.text.values import Tensor, aligned


def number_text(value: Number) -> str:
    if isinstance(value, Fraction) and value.denominator == 1 and abs(value) < 10**9:
        return str(value)
    number = float(value) if magnitude(value) < 10**308 else math.copysign(math.inf, 1 if value > 0 else -1)
    return repr(number).replace("inf", "np.inf")


class Placement(ABC):
    """`stages` are the functions that others can read from: `prepare`, `coefficients` and `e_step`."""

    def __init__(
        self,
        separator: Separator,
        attributes: dict[str, str],
        dims: Sequence[str],
        stages: dict[str, Scope],
        glossary: Glossary,
        commentary: Commentary,
    ):
        self.glossary, self.commentary = glossary, commentary
        self.separator, self.attributes, self.dims, self.stages = separator, attributes, list(dims), stages
        self.scope = stages["prepare"]
        self.reaches: set[str] = set()  # the stages that the present function can read
        self.hoists = True  # whether it may give them more work
        self.designs: Collection[str] = ()  # the inputs that enter only in products with slopes
        self.exact_division = False  # 0 / 0 must be NaN
        self.holes: dict[Symbol, Op] = {}  # the arguments of the nested functions now open, outermost first
        self.statistics: dict[Symbol, tuple[str, tuple[int, ...]]] = {}  # where each is read, and the order of its axes
        self.centres: dict[Symbol, tuple[str, tuple[int, ...]]] = {}
        self.leading: tuple[Index, ...] = ()
        self.done: dict[Scope, dict[int, tuple[Op, tuple[int, ...], frozenset[Symbol]]]] = {}
        self.shared: dict[tuple[Scope, object], Op] = {}
        self.call_axes: dict[int, list[int]] = {}  # by call, the order in which its batch axes are stored
        self.formulas: dict[int, Sequence[str]] = {}  # by form, of the arrays that the derivation defines
        self.headed: set[tuple[str, ...]] = set()  # calls that stand under their formulas already
        self.aliases: dict[tuple[Op, Scope, Hashable], Op] = {}
        self.variants: dict[Hashable, list[int]] = {}  # the forms of arrays that would share a meaning
        self.widths: list[tuple[str, ...]] = []
        self.integrals: set[str] = set()

    @contextmanager
    def inside(self, scope: Scope, leading: tuple[Index, ...] | None = None) -> Iterator[None]:
        saved = self.scope, self.leading
        self.scope, self.leading = scope, self.leading if leading is None else leading
        yield
        self.scope, self.leading = saved

    def begin(self, scope: Scope, reaches: Sequence[str] = (), hoists: bool = True) -> None:
        self.scope, self.reaches, self.hoists = scope, set(reaches), hoists

    @property
    def has_block(self) -> bool:
        """Whether the present function is given a block of the data. The prior, for one, is not."""
        return "d" in self.scope.top.signature.split(", ")

    def is_design(self, expr: Expr) -> bool:
        """Whether it is all of such an input, which may be too large to copy."""
        whole = isinstance(expr, Ref) and expr.args == expr.free and len(expr.free) == 2
        return whole and (symbol := symbol_of(expr)) is not None and symbol.name in self.designs

    def forget(self, symbol: Symbol) -> None:
        """The symbol has a new value, so what was computed from it is out of date."""
        memory = self.done.get(self.scope, {})
        self.done[self.scope] = {form: entry for form, entry in memory.items() if symbol not in entry[2]}
        self.shared = {key: op for key, op in self.shared.items() if key[0] is not self.scope or key[1] == "old"}

    def once(self, scope: Scope, key: object, template: str, *operands: Op, **traits: object) -> Op:
        if (scope, key) not in self.shared:
            self.shared[scope, key] = scope.add(template, *operands, **traits)
        return self.shared[scope, key]

    def titled(self, op: Op, name: str, meaning: Hashable, **traits: object) -> Op:
        """The operation as a variable of this name. One that has a name already keeps it, and gains another."""
        key = op, self.scope, meaning
        if key not in self.aliases and (op.meaning != meaning or not op.named):
            if op.hint or op.meaning or op.cheap:
                alias = self.scope.add("{0}", op, cheap=True, fresh=False, expr=op.expr, at=op.at, note=op.note)
                op = self.aliases[key] = alias
            vars(op).update(traits, hint=name, meaning=meaning, named=True)
        return self.aliases.get(key, op)

    def variant(self, kind: Hashable, form: int, dims: Iterable[str]) -> Hashable:
        """The meaning of a quantity of the E-step, which is the same in every form of the fitter."""
        kind = kind, *sorted(dims)
        forms = self.variants.setdefault(kind, [])
        forms += [form] * (form not in forms)
        return kind, forms.index(form)

    def order(self, indices: Sequence[Index]) -> tuple[Index, ...]:
        """The order of an array's axes: those that the consumer wants first, and rows last."""

        def rank(index: Index) -> tuple[int, ...]:
            plates = self.separator.plates.order
            if index.dim in plates:
                return 2, -plates.index(index.dim)
            if index in self.leading:
                return 0, self.leading.index(index)
            return 1, self.dims.index(index.dim) if index.dim in self.dims else -1

        return tuple(sorted(indices, key=rank))

    def stage_of(self, sources: frozenset[Symbol]) -> str | None:
        roles = {symbol.role for symbol in sources}
        block = any(map(self.separator.in_block, sources))
        if roles & {"new", "statistic", "nodes"}:
            return None
        if "soft" in roles or (block and "old" in roles):
            return "e_step"
        return "prepare" if block else "coefficients" if "old" in roles else "anywhere"

    def home(self, sources: frozenset[Symbol]) -> Scope:
        for hole, argument in reversed(self.holes.items()):
            if hole in sources:
                return argument.scope
        stage = self.stage_of(sources)
        if stage == "anywhere":
            return self.scope.top
        return (
            self.stages[stage]
            if stage in ("prepare", "coefficients") and stage in self.reaches and self.hoists
            else self.scope.top
        )

    def _known(self, expr: Expr) -> Tensor | None:
        stage = self.stage_of(expr.sources)
        for scope in (self.home(expr.sources), *([self.stages[stage]] if stage in self.reaches else [])):
            if entry := self.done.get(scope, {}).get(expr.form):
                return Tensor(entry[0], tuple(expr.free[place] for place in entry[1]))
        return None

    def __call__(self, expr: Expr) -> Tensor:
        if isinstance(expr, Const):
            binds = ATOM if expr.value >= 0 else PRODUCT
            return Tensor(self.scope.add(number_text(expr.value), cheap=True, fresh=False, binds=binds), ())
        if known := self._known(expr):
            return known
        home, stage = self.home(expr.sources), self.stage_of(expr.sources)
        with self.inside(home):
            value = self._lower(expr)
        self.done.setdefault(home, {})[expr.form] = value.op, tuple(map(expr.free.index, value.axes)), expr.sources
        if value.op.expr is None:
            value.op.expr, value.op.at, value.op.note = expr, value.axes, shape_note(value.axes)
        if stage in (None, "e_step") and self.hoists and not value.op.cheap and self.separator.rows_in(value.axes):
            self.widths.append(tuple(index.dim for index in value.axes if not self.separator.rows_in([index])))
        return value

    def at(self, expr: Expr, axes: Sequence[Index], full_rank: bool = True) -> Op:
        """`expr` with its axes in this order, and of length 1 where it lacks them."""
        with self.inside(self.scope, tuple(axes)):
            return aligned(self(expr), axes, full_rank, self.scope)

    def extent(self, dim: str) -> Op:
        return self(Ref(Symbol(dim, "extent" if self.has_block else "size", sign="nonnegative"), ())).op

    @abstractmethod
    def _lower(self, expr: Expr) -> Tensor:
        """The operations for an expression that is not yet at hand, in the present scope."""

    @abstractmethod
    def call(self, call: Call, batch: tuple[Index, ...]) -> Op:
        """The operation that makes a call in the present scope, with its batch axes in this order."""

    def elementwise(self, template: str, operands: Sequence[Tensor], **traits: object) -> Tensor:
        axes = self.order(list(dict.fromkeys(index for value in operands for index in value.axes)))
        if widest := next((value.axes for value in operands if len(value.axes) == len(axes)), None):
            axes = widest if widest[-1] is axes[-1] and not self.leading else axes
        return Tensor(
            self.scope.add(template, *[aligned(v, axes, False, self.scope) for v in operands], **traits), axes
        )

    def grouped(self, parts: Sequence[Expr], join: Callable[..., Expr]) -> list[Expr]:
        """Join the parts that an earlier function can compute, unless that would store a wider array."""
        groups: dict[Scope, list[Expr]] = {}
        for part in parts:
            groups.setdefault(self.home(part.sources), []).append(part)
        result: list[Expr] = []
        for scope, members in groups.items():
            narrow = max(len(member.free) for member in members) == len(free_in(members))
            hoisted = (
                scope is not self.scope
                and len(members) < len(parts)
                and (narrow or scope is not self.stages["prepare"])
            )
            result += [join(*members)] if hoisted and scope.top is not self.scope.top else members
        return sorted(result, key=lambda part: len(part.free))

    def signed(self, term: Expr) -> tuple[bool, Tensor]:
        """Whether to subtract, and what: the term's opposite, where that is simpler or already at hand."""
        opposite = add(neg(term))
        known = isinstance(term, Add) and self._known(opposite) and not self._known(term)
        negative = bool(known) or split_number(term)[0] < 0
        return negative, self(opposite if negative else term)

    def added(self, terms: list[tuple[bool, Tensor]], free: Sequence[Index]) -> Tensor:
        if len(terms) == 2 or all(len(value.axes) == len(free) or not value.axes for _, value in terms):
            terms = sorted(terms, key=lambda term: term[0])
        template = "".join(f" {'-' if negative else '+'} {{{n}}}" for n, (negative, _) in enumerate(terms))
        template = template[3:] if not terms[0][0] else "-" + template[3:]
        return self.elementwise(template, [value for _, value in terms], binds=SUM, needs=PRODUCT)
