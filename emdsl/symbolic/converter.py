"""Expressions in index notation as SymPy's, with a definition for each quantity of the E-step that they use."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import sympy
from sympy.logic.boolalg import Boolean

from emdsl.algebra import build
from emdsl.algebra.calls import named
from emdsl.algebra.expr import Add, Apply, Const, Expr, Index, Mul, Output, Pow, Ref, Sum, Symbol, call_of, is_apply
from emdsl.algebra.signs import CONDITIONS, is_condition
from emdsl.algebra.sympy_bridge import FUNCTIONS, normal_cdf, number
from emdsl.symbolic.conditions import where
from emdsl.symbolic.kernels import FORMULAS, Result
from emdsl.symbolic.symbols import SymbolTable, array, element
from emdsl.symbolic.zeros import is_infinite

_RELATIONS = {"lt": sympy.Lt, "le": sympy.Le, "eq": sympy.Eq, "close": sympy.Eq, "delta": sympy.Eq}
_FUNCTIONS: dict[str, Callable[..., sympy.Expr]] = FUNCTIONS | {
    "min": partial(sympy.Min, evaluate=False),
    "max": partial(sympy.Max, evaluate=False),
    "floor": sympy.floor,
    "round": lambda x: sympy.floor(x + sympy.S.Half),
    "mod": partial(sympy.Mod, evaluate=False),
    "sign": sympy.sign,
    "place": lambda x: x,
    "whole": lambda x: x,
    "delta": sympy.KroneckerDelta,
    "clamp": lambda x, shift, size: sympy.Max(sympy.Min(x + shift, size - 1), 0),
    "log_normal_interval": lambda low, high: sympy.log(normal_cdf(high) - normal_cdf(low)),
}


@dataclass
class Definitions:
    """The quantities of the E-step that have been met, each after those that it uses."""

    table: SymbolTable
    formulas: dict[sympy.Expr, sympy.Expr] = field(default_factory=dict)
    arrays: dict[int, sympy.Expr] = field(default_factory=dict)  # by the form of what each stands for

    def array_for(self, source: Symbol | Output, name: str, dims: Sequence[str], order: Sequence[int]) -> sympy.Expr:
        if source.form not in self.arrays:
            indices = [Index(dim) for dim in dims]
            inner = Converter(self, private=False).over(indices[axis] for axis in order)
            inner, node = dataclasses.replace(inner, private=True), Ref(source, tuple(indices))
            value = inner.formula(node, source) if isinstance(source, Output) else inner(node)
            self.arrays[source.form] = base = array(self.table.fresh(name), len(dims))
            self.formulas[element(base, [inner.indices[indices[axis]] for axis in order])] = value
        return self.arrays[source.form]


@dataclass(frozen=True)
class Converter:
    definitions: Definitions
    in_q: bool = False  # the parameters' symbols are the argument of Q, so a current value needs a name of its own
    private: bool = False  # bound indices are Dummies
    indices: dict[Index, sympy.Symbol] = field(default_factory=dict)
    in_use: tuple[sympy.Symbol, ...] = ()

    @property
    def table(self) -> SymbolTable:
        return self.definitions.table

    def over(self, indices: Iterable[Index]) -> Converter:
        """With a symbol for each of these, unlike any in scope."""
        named, in_use = dict(self.indices), self.in_use
        for index in indices:
            named[index] = self.table.index(index.dim, in_use, self.private)
            in_use += (named[index],)
        return dataclasses.replace(self, indices=named, in_use=in_use)

    def summed(self, bound: Sequence[Index], body: Callable[[Converter], sympy.Expr]) -> sympy.Expr:
        inner = self.over(bound)
        value = body(inner)
        sizes = {inner.indices[index]: self.table.size(index.dim) for index in bound}
        limits = [(index, 0, size - 1) for index, size in sizes.items() if value.has(index)]
        repeats = [size for index, size in sizes.items() if not value.has(index)]  # as where a row's weight was
        return sympy.Mul(*repeats, sympy.Sum(value, *limits) if limits else value)

    def __call__(self, node: Expr) -> sympy.Expr:
        match node:
            case Const():
                return number(node.value * math.inf if is_infinite(node) else node.value)
            case Index():
                return self.indices[node]
            case Add():
                return sympy.Add(*map(self, node.args))
            case Mul():
                return self._product(node.args)
            case Pow():
                return sympy.Pow(*map(self, node.args))
            case Sum():
                return self.summed(node.bound, lambda inner: inner(node.args[0]))
            case Apply():
                return self._function(node)
        assert isinstance(node, Ref)
        return self._given(node, node.array) if isinstance(node.array, Symbol) else self._computed(node, node.array)

    def truth(self, node: Expr) -> Boolean:
        if isinstance(node, Mul) and all(map(is_condition, node.args)):
            return sympy.And(*map(self.truth, node.args))
        if is_apply(node, "isnan"):  # an absent bound is given as an infinite one
            return sympy.false
        if is_apply(node, "not"):
            return sympy.to_nnf(~self.truth(node.args[0]), simplify=False)
        if isinstance(node, Apply) and node.name in _RELATIONS:
            return _RELATIONS[node.name](*map(self, node.args))
        return sympy.Ne(self(node), 0)

    def _product(self, factors: Sequence[Expr]) -> sympy.Expr:
        """In emdsl 0 times anything is 0, so whatever may be infinite or undefined goes behind its conditions."""
        zeros = self.table.zeros
        tests = [each for each in factors if is_apply(each, *CONDITIONS) and not is_apply(each, "delta")]
        risky = list(filter(zeros.may_be_undefined, factors))
        guards = [each for each in factors if any(other is not each for other in risky) and zeros.may_vanish(each)]
        condition = sympy.And(*map(self.truth, tests + guards))
        if condition is sympy.false:
            return sympy.S.Zero
        return where(condition, sympy.Mul(*[self(each) for each in factors if each not in tests]), sympy.S.Zero)

    def _function(self, node: Apply) -> sympy.Expr:
        name, args = node.name, node.args
        if name in CONDITIONS and name != "delta":
            return where(self.truth(node), sympy.S.One, sympy.S.Zero)
        if name == "where":
            condition = self.truth(args[0])
            if condition in (sympy.true, sympy.false):
                return self(args[1 if condition else 2])
            return where(condition, self(args[1]), self(args[2]))
        if name == "select":
            chooser, value = self(args[0]), self(args[-1])
            for place in reversed(range(len(args) - 2)):
                value = where(sympy.Eq(chooser, place), self(args[1 + place]), value)
            return value
        if name == "log" and self.table.zeros.may_vanish(args[0]):
            value = sympy.S.Zero if is_condition(args[0]) else sympy.log(self(args[0]))
            return where(self.truth(args[0]), value, -sympy.oo)
        if name == "label_of" and isinstance(args[0], Ref):
            label, numbers = Index(args[0].array.name), self.table.joint.translate.numbers(args[0].array.name)
            found = build.mul(label, build.delta(Ref(numbers, (label,)), args[1]))
            return self.summed([label], lambda inner: inner(found))
        return (_FUNCTIONS.get(name) or sympy.Function(name))(*map(self, args))

    def _given(self, node: Ref, symbol: Symbol) -> sympy.Expr:
        at = list(map(self, node.args))
        if symbol.role == "old" and self.in_q:
            return element(self.definitions.array_for(symbol, f"{symbol.name}_old", symbol.dims, range(len(at))), at)
        return self.table.element(symbol, at)

    def _computed(self, node: Ref, output: Output) -> sympy.Expr:
        """A result of inference is defined once. Anything else, and a finite normaliser, is written in place."""
        if output.call.function == "finite_chain" and output.result in ("before", "after"):
            return sympy.S.One  # the messages on either side of a move are part of its probability
        is_normaliser = output.call.function == "finite_posterior" and output.result == "log_norm" and not self.in_q
        return (
            self._defined(node, output)
            if self._is_of_e_step(node, output) and not is_normaliser
            else self.formula(node, output)
        )

    def _is_of_e_step(self, node: Ref, output: Output) -> bool:
        is_opaque = self.in_q and node.has("old") and output.call.function not in FORMULAS
        roles = {symbol.role for symbol in output.sources}
        return ("soft" in roles or is_opaque) and roles.isdisjoint(("new", "latent"))

    def abbreviated(self, name: str, expr: Expr) -> sympy.Expr:
        """Under a name of its own, where it is long and can be defined."""
        node = expr if call_of(expr) or expr.has("new", "latent") else named(name, expr)
        if isinstance(node, Ref) and isinstance(node.array, Output) and not node.has("new", "latent"):
            return self._defined(node, node.array)
        return self(expr)

    def _defined(self, node: Ref, output: Output) -> sympy.Expr:
        dims, core = (*output.core, *[index.dim for index in output.call.batch]), len(output.core)
        order = [*reversed(range(core, len(dims))), *range(core)]  # rows first, as in r[i, k]
        base = self.definitions.array_for(output, self._name(output), dims, order)
        return element(base, [self(node.args[axis]) for axis in order])

    def _name(self, output: Output) -> str:
        """The letters of the printed derivation."""
        name = output.name.replace("link_", "xi_", 1) if output.result == "link" else output.name
        alone = len(self.table.joint.hidden) == 1 and output.call.function in ("finite_posterior", "finite_chain")
        letter = name.partition("_")[0]
        return letter if alone and letter in ("r", "xi") and letter not in self.table.taken else name

    def formula(self, node: Ref, output: Output) -> sympy.Expr:
        if output.call.function in FORMULAS:
            may_vanish = self.table.zeros.may_vanish(node)
            return FORMULAS[output.call.function](
                Result(node, output, may_vanish, self, self.abbreviated, self.as_matrix)
            )
        # It takes the arrays that it depends on, so that no derivative by one of them comes out as 0.
        used = {symbol.name for symbol in output.sources}
        arrays = [self.table.by_name[name] for name in self.table.model.variables if name in used]
        name = self.table.function_name(f"{output.call.function}_{self._name(output)}", output.form)
        return sympy.Function(name)(*map(self, node.args), *arrays)

    def as_matrix(self, body: Expr, row: Index, column: Index) -> tuple[sympy.Expr, sympy.Lambda]:
        inner = self.over([row, column])
        return self.table.size(row.dim), sympy.Lambda((inner.indices[row], inner.indices[column]), inner(body))
