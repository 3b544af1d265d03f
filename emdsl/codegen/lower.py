"""From expressions to array operations, each placed in the earliest function that has all it needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction

from emdsl.algebra.build import (
    ONE,
    ZERO,
    add,
    base_and_exponent,
    const,
    log,
    magnitude,
    mul,
    neg,
    power,
    split_number,
    whole_number,
)
from emdsl.algebra.expr import (
    SOFT,
    Add,
    Apply,
    Const,
    Expr,
    Index,
    Mul,
    Number,
    Pow,
    Ref,
    Sum,
    Symbol,
    factors_of,
    free_in,
    symbol_of,
)
from emdsl.algebra.signs import is_nonnegative, is_unit
from emdsl.codegen.contractions import lower_sum
from emdsl.codegen.naming import describe, shape_note
from emdsl.codegen.program import ATOM, POWER, PRODUCT, SUM, Op, Scope, literal
from emdsl.codegen.references import in_full, inference, lower_ref
from emdsl.codegen.separate import Separator
from emdsl.codegen.tables import Tables
from emdsl.codegen.values import Value, aligned, slots

FUNCTIONS = {
    **{name: f"np.{name}({{0}})" for name in ("exp", "sin", "cos", "abs", "sign", "floor", "round")},
    "atan2": "np.arctan2({0}, {1})",
    "min": "np.minimum({0}, {1})",
    "max": "np.maximum({0}, {1})",
    "mod": "np.mod({0}, {1})",
    "place": "indicator({0})",
    "clamp": "np.clip({0} + {1}, 0, {2} - 1)",
    "pi": "np.pi",
}
COMPARISONS = {
    "delta": "{0} == {1}",
    "eq": "{0} == {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "not": "{0} == 0",
    "isnan": "np.isnan({0})",
    "close": "np.isclose({0}, {1}, rtol=1e-12, atol=0)",
}


def number_text(value: Number) -> str:
    if isinstance(value, Fraction) and value.denominator == 1 and abs(value) < 10**9:
        return str(value)
    number = float(value) if magnitude(value) < 10**308 else math.copysign(math.inf, 1 if value > 0 else -1)
    return repr(number).replace("inf", "np.inf")


class Lowering:
    """`stages` are the functions that others can read from: `prepare`, `coefficients` and `e_step`."""

    def __init__(self, separator: Separator, attributes: dict[str, str], dims: Sequence[str], stages: dict[str, Scope]):
        self.separator, self.attributes, self.dims, self.stages = separator, attributes, list(dims), stages
        self.scope = stages["prepare"]
        self.reaches: set[str] = set()  # the stages that the present function can read
        self.hoists = True  # whether it may give them more work
        self.movable: Collection[str] = ()  # the inputs that are read about an origin, or in another basis
        self.exact_division = False  # 0 / 0 must be NaN
        self.holes: dict[Symbol, Op] = {}  # the arguments of the nested functions now open, outermost first
        self.statistics: dict[Symbol, tuple[str, tuple[int, ...]]] = {}  # where each is read, and the order of its axes
        self.centres: dict[Symbol, tuple[str, tuple[int, ...]]] = {}
        self.leading: tuple[Index, ...] = ()
        self.done: dict[Scope, dict[int, tuple[Op, tuple[int, ...], frozenset[Symbol]]]] = {}
        self.shared: dict[tuple[Scope, object], Op] = {}
        self.call_axes: dict[int, list[int]] = {}  # by call, the order in which its batch axes are stored
        self.widths: list[tuple[str, ...]] = []
        self.integrals: set[str] = set()
        self.tables = Tables(self)

    @contextmanager
    def inside(self, scope: Scope, leading: tuple[Index, ...] | None = None) -> Iterator[None]:
        saved = self.scope, self.leading
        self.scope, self.leading = scope, self.leading if leading is None else leading
        yield
        self.scope, self.leading = saved

    def begin(self, scope: Scope, reaches: Sequence[str] = (), hoists: bool = True) -> None:
        self.scope, self.reaches, self.hoists = scope, set(reaches), hoists

    def forget(self, symbol: Symbol) -> None:
        """The symbol has a new value, so what was computed from it is out of date."""
        memory = self.done.get(self.scope, {})
        self.done[self.scope] = {form: entry for form, entry in memory.items() if symbol not in entry[2]}
        self.shared = {key: op for key, op in self.shared.items() if key[0] is not self.scope or key[1] == "old"}

    def once(self, scope: Scope, key: object, template: str, *operands: Op, **traits: object) -> Op:
        if (scope, key) not in self.shared:
            self.shared[scope, key] = scope.add(template, *operands, **traits)
        return self.shared[scope, key]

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

    def _known(self, expr: Expr) -> Value | None:
        stage = self.stage_of(expr.sources)
        for scope in (self.home(expr.sources), *([self.stages[stage]] if stage in self.reaches else [])):
            if entry := self.done.get(scope, {}).get(expr.form):
                return Value(entry[0], tuple(expr.free[place] for place in entry[1]))
        return None

    def __call__(self, expr: Expr) -> Value:
        if isinstance(expr, Const):
            binds = ATOM if expr.value >= 0 else PRODUCT
            return Value(self.scope.add(number_text(expr.value), cheap=True, fresh=False, binds=binds), ())
        if known := self._known(expr):
            return known
        home, stage = self.home(expr.sources), self.stage_of(expr.sources)
        with self.inside(home):
            value = self._lower(expr)
        self.done.setdefault(home, {})[expr.form] = value.op, tuple(map(expr.free.index, value.axes)), expr.sources
        if value.op.hint == "value":
            value.op.hint, value.op.note = describe(expr), shape_note(value.axes)
        if stage in (None, "e_step") and self.hoists and not value.op.cheap and self.separator.rows_in(value.axes):
            self.widths.append(tuple(index.dim for index in value.axes if not self.separator.rows_in([index])))
        return value

    def at(self, expr: Expr, axes: Sequence[Index], full_rank: bool = True) -> Op:
        """`expr` with its axes in this order, and of length 1 where it lacks them."""
        with self.inside(self.scope, tuple(axes)):
            return aligned(self(expr), axes, full_rank, self.scope)

    def extent(self, dim: str) -> Op:
        return self(Ref(Symbol(dim, "extent", sign="nonnegative"), ())).op

    def _lower(self, expr: Expr) -> Value:
        if isinstance(expr, Index):
            return Value(self.scope.add("np.arange({0})", self.extent(expr.dim), hint=expr.dim.lower()), (expr,))
        if isinstance(expr, Ref):
            return lower_ref(self, expr)
        if isinstance(expr, Add | Sum) and (combined := self.tables.combine(expr)):
            return combined
        if isinstance(expr, Sum):
            return lower_sum(self, expr)
        if isinstance(expr, Add):
            return self.added([self.signed(term) for term in self.grouped(expr.args, add)], expr.free)
        if isinstance(expr, Mul):
            return self._product(expr)
        if isinstance(expr, Pow):
            return self._power(*expr.args)
        assert isinstance(expr, Apply)
        return self._apply(expr)

    def elementwise(self, template: str, operands: Sequence[Value], **traits: object) -> Value:
        axes = self.order(list(dict.fromkeys(index for value in operands for index in value.axes)))
        if widest := next((value.axes for value in operands if len(value.axes) == len(axes)), None):
            axes = widest if widest[-1] is axes[-1] and not self.leading else axes
        return Value(self.scope.add(template, *[aligned(v, axes, False, self.scope) for v in operands], **traits), axes)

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

    def signed(self, term: Expr) -> tuple[bool, Value]:
        """Whether to subtract, and what: the term's opposite, where that is simpler or already at hand."""
        opposite = add(neg(term))
        known = isinstance(term, Add) and self._known(opposite) and not self._known(term)
        negative = bool(known) or split_number(term)[0] < 0
        return negative, self(opposite if negative else term)

    def added(self, terms: list[tuple[bool, Value]], free: Sequence[Index]) -> Value:
        if len(terms) == 2 or all(len(value.axes) == len(free) or not value.axes for _, value in terms):
            terms = sorted(terms, key=lambda term: term[0])
        template = "".join(f" {'-' if negative else '+'} {{{n}}}" for n, (negative, _) in enumerate(terms))
        template = template[3:] if not terms[0][0] else "-" + template[3:]
        return self.elementwise(template, [value for _, value in terms], binds=SUM, needs=PRODUCT)

    def _divides(self, factor: Expr) -> bool:
        base, exponent = base_and_exponent(factor)
        safe = self.exact_division or (isinstance(base, Ref) and isinstance(base.array, Symbol) and not is_unit(base))
        return isinstance(exponent, Const) and exponent.value < 0 and safe and bool(base.sources)

    def _product(self, expr: Mul) -> Value:
        number, rest = split_number(expr)
        factors = [const(magnitude(number))] * (abs(number) != 1) + list(factors_of(rest))
        if self.home(frozenset()) is self.scope and len(factors) > 1:
            early = [
                f
                for f in factors
                if f.sources
                and self.home(f.sources) is self.stages["coefficients"]
                and self.scope is not self.stages["coefficients"]
            ]
            if early and abs(number) != 1 and len(early) < len(factors) - 1:
                factors = [mul(factors[0], *early), *[f for f in factors[1:] if f not in early]]
        factors = self.grouped(factors, mul)
        below = [factor for factor in factors if self._divides(factor) and self.home(factor.sources) is self.scope]
        above = [self(factor) for factor in factors if factor not in below] or [self(ONE)]
        template = " * ".join(f"{{{n}}}" for n in range(len(above))) + "".join(
            f" / {{{len(above) + n}}}" for n in range(len(below))
        )
        operands = above + [self(power(factor, -1)) for factor in below]
        return self.elementwise("-" * (number < 0) + template, operands, binds=PRODUCT, needs=PRODUCT)

    def _power(self, base: Expr, exponent: Expr) -> Value:
        whole = whole_number(exponent)
        if base.sources and not isinstance(exponent, Const) and is_nonnegative(base):
            return self.elementwise("np.exp({0})", [self(mul(exponent, log(base)))])
        if not base.sources or not isinstance(exponent, Const):
            return self.elementwise("np.float_power({0}, {1})", [self(base), self(exponent)])
        if exponent.value < 0:
            if self._divides(Pow(base, exponent)):
                return self.elementwise("1 / {0}", [self(power(base, neg(exponent)))], binds=PRODUCT, needs=POWER)
            return self.elementwise("reciprocal({0})", [self(power(base, neg(exponent)))])
        if exponent.value == Fraction(1, 2):
            return self.elementwise("np.sqrt({0})", [self(base)])
        return self.elementwise(
            f"{{0}} ** {whole or number_text(exponent.value)}", [self(base)], binds=POWER, needs=ATOM
        )

    def _apply(self, expr: Apply) -> Value:
        name, args = expr.name, expr.args
        if name == "log" and args[0] == ZERO:
            return Value(self.scope.add("LOG_ZERO", cheap=True, fresh=False), ())
        if name in COMPARISONS:
            test = self.elementwise(COMPARISONS[name], [self(arg) for arg in args], binds=SUM)
            test.op.template = f"indicator({test.op.template})"
            test.op.binds = ATOM
            return test
        if name == "label_of":
            dim = literal(args[0].array.name if isinstance(args[0], Ref) else "")
            return self.elementwise(f"label_position(g.numbers({dim}), {{0}}, {dim})", [self(args[1])])
        if name == "select" and isinstance(args[0], Index) and args[0] not in (others := free_in(args[1:])):
            axes = self.order(others)
            options = [self.at(arg, axes, full_rank=bool(arg.free)) for arg in args[1:]]
            return Value(self.scope.add(f"stack({slots(options)})", *options), (args[0], *axes))
        if name == "where" and symbol_of(args[0]) == SOFT:
            axes = self.order(expr.free)
            soft, hard = (in_full(self, branch, axes) for branch in args[1:])
            return Value(self.scope.add("({2} if {0}.hard else {1})", inference(self), soft, hard, fresh=False), axes)
        if name == "where" and isinstance(args[0], Apply) and args[0].name in COMPARISONS and not self._known(args[0]):
            tested = len(args[0].args)
            template = f"np.where({COMPARISONS[args[0].name]}, {slots(args[1:], tested)})"
            if self.home(args[0].sources) is self.scope:
                return self.elementwise(template, [self(arg) for arg in (*args[0].args, *args[1:])])
        function = {"where": "np.where", "select": "pick"}.get(name, name)
        return self.elementwise(FUNCTIONS.get(name, f"{function}({slots(args)})"), [self(arg) for arg in args])
