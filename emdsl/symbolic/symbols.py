"""SymPy's symbols for one model: its variables, its sizes, its indices, and the arrays that the compiler adds."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence

import sympy

from emdsl.algebra.expr import Symbol
from emdsl.derive.density.joint import Joint
from emdsl.language.model import Variable
from emdsl.notation.names import Names
from emdsl.runtime.base.spec import joint_parts
from emdsl.symbolic.zeros import Zeros


def _assumptions(variable: Variable) -> dict[str, bool]:
    if variable.labels:
        return {"integer": True}
    if variable.role == "input":  # a bound may be infinite
        return {"extended_real": True}
    positive = variable.domain == "positive" if variable.role == "param" else variable.support == "positive"
    return {"positive" if positive else "real": True}


def array(name: str, rank: int, **assumptions: bool) -> sympy.Expr:
    """It has no shape, or putting in a size would make it a different array."""
    return (sympy.IndexedBase if rank else sympy.Symbol)(name, **assumptions)


def element(base: sympy.Expr, at: Sequence[sympy.Expr]) -> sympy.Expr:
    return base[tuple(at)] if at else base


class SymbolTable:
    def __init__(self, joint: Joint) -> None:
        self.joint, self.model = joint, joint.model
        self.zeros = Zeros(self.model)
        self.letters = Names(self.model, greek=False)
        self.by_name: dict[str, sympy.Expr] = {
            name: array(name, len(variable.dims), **_assumptions(variable))
            for name, variable in self.model.variables.items()
        }
        for dim in self.model.dimensions:
            if not dim.startswith("#"):
                self.by_name[dim] = sympy.Symbol(dim, integer=True, positive=True)
        self.taken = {*self.by_name, *self.letters.taken}
        self.added: dict[str, sympy.Expr] = {}
        self.functions: dict[int, str] = {}

    def fresh(self, wish: str) -> str:
        """A name that nothing else has, and that `lambdify` can print."""
        stem = re.sub(r"\W+", "_", wish).strip("_")
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self.taken and name not in self.letters.taken)
        self.taken.add(name)
        return name

    def function_name(self, wish: str, form: int) -> str:
        if form not in self.functions:
            self.functions[form] = self.fresh(wish)
        return self.functions[form]

    def add(self, wish: str, rank: int, **assumptions: bool) -> sympy.Expr:
        """Something that the formulas hold and the model does not name. Users find it beside their own."""
        if wish not in self.added:
            name = self.fresh(wish)
            self.added[wish] = self.by_name[name] = array(name, rank, **assumptions)
        return self.added[wish]

    def index(self, dim: str, in_use: Collection[sympy.Symbol], private: bool) -> sympy.Symbol:
        """A `private` index is a Dummy, which no substitution can capture."""
        letter, used = self.letters.letter(dim), {index.name for index in in_use} | self.by_name.keys()
        names = itertools.chain([letter], (f"{letter}{number}" for number in itertools.count(1)))
        name = next(name for name in names if name not in used)
        return (sympy.Dummy if private else sympy.Symbol)(name, integer=True, nonnegative=True)

    def size(self, dim: str) -> sympy.Expr:
        if dim in self.by_name:
            return self.by_name[dim]
        if dim[1:].isdigit():
            return sympy.Integer(dim[1:])
        if labels := self.letters.labels(dim):
            return sympy.Integer(len(labels))
        for rule in self.model.size_rules:
            if rule.dim == dim and rule.other in self.by_name:
                return self.size(rule.other) + rule.offset
            if rule.other == dim and rule.dim in self.by_name:
                return self.size(rule.dim) - rule.offset
        if parts := joint_parts(dim):
            return sympy.Pow(*map(self.size, parts))
        return self.add(f"n_{dim[1:]}", 0, integer=True, positive=True)

    def element(self, symbol: Symbol, at: Sequence[sympy.Expr]) -> sympy.Expr:
        match symbol.role:
            case "weight" | "soft" | "seen":
                return sympy.S.One
            case "size" | "extent":
                return self.size(symbol.name)
            case "numbers":
                return self._number(symbol, at[0])
            case "first":
                return self._first(symbol.name, at[0])
            case "previous":
                return self._previous(symbol.name, at[0])
            case "position":
                return self.add(f"{symbol.labels}_{symbol.name}", 0, integer=True)
            case "latent":
                return self._latent(symbol, list(at))
            case "old" | "new" | "data" | "const" if symbol.name in self.model.variables:
                return element(self.by_name[symbol.name], at)
        return element(self.add(f"{symbol.name}_{symbol.role}", len(at)), at)

    def _number(self, symbol: Symbol, position: sympy.Expr) -> sympy.Expr:
        """The number that a label spells."""
        seen = any(each.labels == symbol.name and each.role != "latent" for each in self.model.variables.values())
        if self.model.dimensions[symbol.name].settable or (
            symbol.name.startswith("#") and not seen and not symbol.values
        ):
            return position
        if symbol.values is None:
            return self.add(f"{symbol.name}_labels", 1, real=True)[position]
        steps = {b - a for a, b in itertools.pairwise(symbol.values)}
        if len(steps) == 1:
            return symbol.values[0] + steps.pop() * position
        return sympy.Add(*[value * sympy.KroneckerDelta(position, at) for at, value in enumerate(symbol.values)])

    def _is_cut(self, dim: str) -> bool:
        return bool(self.joint.plates.sequence_by) and dim == self.joint.plates.order[0]

    def _first(self, dim: str, step: sympy.Expr) -> sympy.Expr:
        return sympy.KroneckerDelta(self._previous(dim, step) if self._is_cut(dim) else 0, step)

    def _previous(self, dim: str, step: sympy.Expr) -> sympy.Expr:
        """A first step is its own previous one."""
        return self.add(f"{dim}_previous", 1, integer=True)[step] if self._is_cut(dim) else sympy.Max(step - 1, 0)

    def _latent(self, symbol: Symbol, at: list[sympy.Expr]) -> sympy.Expr:
        name = symbol.name.removesuffix("#before")
        if name not in self.model.variables:
            return element(self.add(name, len(at), **{"integer" if symbol.labels else "real": True}), at)
        # The compiler puts the axes of a latent's unit first.
        variable, hidden = self.model.variables[name], self.joint.hidden[name]
        unit = [axis for axis in range(len(at)) if axis not in self.joint.plates.joined[name]][: len(hidden.unit)]
        given = dict(zip(unit + [axis for axis in range(len(at)) if axis not in unit], at))
        if name != symbol.name:
            axis = self.joint.plates.lagged[name]
            given[axis] = self._previous(variable.dims[axis], given[axis])
        return element(self.by_name[name], [given[axis] for axis in range(len(at))])
