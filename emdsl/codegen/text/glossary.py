"""The variables of one fitter. Each name has one meaning, and stands under its formula unless it spells that."""

from __future__ import annotations

import builtins
import dataclasses
import keyword
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import partial
from itertools import islice

from emdsl.algebra.build import ref
from emdsl.algebra.calls import substitution
from emdsl.algebra.expr import Add, Apply, Expr, Index, Output, Ref, Sum, symbol_of, walk
from emdsl.codegen.text.naming import given_name, short_name
from emdsl.codegen.text.program import ARGUMENTS, Op, identifier
from emdsl.derive.derivation import Derivation
from emdsl.notation.arrays import Arrays, axes_of
from emdsl.notation.expressions import Notation
from emdsl.notation.formulas import comment_lines
from emdsl.notation.layout import Math, Name, Word, indexed, related
from emdsl.notation.names import Names

MOST_NODES_REPEATED = 7  # a larger part of a formula is shown by its name, if it has one


class CodeArrays(Arrays):
    """Shows each computed array by its name in the code."""

    def __init__(self, derivation: Derivation) -> None:
        super().__init__(Names(derivation.model, greek=False), derivation.complete)
        self.variables: dict[Hashable, str] = {}  # by symbol, or by the form of an expression or of a call's result
        self.orders: dict[int, list[int]] = {}  # by form: where in `free` the subscripts of its variable are

    def subscripted(self, name: str, dims: Sequence[str], at: Sequence[Math]) -> Math:
        """In the derivation's order: groups, then rows, then the rest."""
        axes = dict(zip(map(Index, dims), at))
        return indexed(Name(name), [axes[index] for index in self.in_order(axes)])

    def element(self, expr: Ref, notation: Notation) -> Math:
        assert isinstance(expr.array, Output)
        dims, name = axes_of(expr.array), self.variables.get(expr.array.form, identifier(expr.array.name))
        return self.subscripted(name, dims, list(map(notation.position, expr.args, dims)))


class CodeNotation(Notation):
    """Formulas exactly as they are computed, row weights and all."""

    arrays: CodeArrays

    def variable(self, name: str, at: Sequence[Index]) -> Math:
        return self.arrays.subscripted(name, [index.dim for index in at], [self.letters[index] for index in at])

    def show(self, expr: Expr) -> Math:
        symbol, variables = symbol_of(expr), self.arrays.variables
        if symbol and symbol.role in ("centre", "statistic", "nodes", "weight"):
            name = variables.get(symbol) or given_name(Ref(symbol, ())) or symbol.name.strip("#").partition("#")[0]
            return self.arrays.subscripted(name, symbol.dims, list(map(self.position, expr.args, symbol.dims)))
        known = isinstance(expr, Add | Apply | Sum) and expr.form in variables
        if known and next(islice(walk(expr), MOST_NODES_REPEATED, None), None):
            return self.variable(variables[expr.form], [expr.free[n] for n in self.arrays.orders[expr.form]])
        return super().show(expr)


class Glossary:
    def __init__(self, derivation: Derivation, reserved: Iterable[str]) -> None:
        self.arrays, self.declared = CodeArrays(derivation), derivation.model.variables
        self.rows = derivation.plates.order
        self.taken = {*reserved, *keyword.kwlist, *dir(builtins), *ARGUMENTS}
        self.names: dict[Hashable, str] = {}  # by meaning
        self.counts: Counter[str] = Counter()
        self.meanings: dict[Op, Hashable] = {}
        olds = [symbol for symbol in derivation.complete.joint.translate.symbols.values() if symbol.role == "old"]
        self.as_current = substitution({dataclasses.replace(s, role="new"): partial(ref, s) for s in olds})
        for name in sorted(self.declared, key=lambda name: identifier(name) in self.taken):
            self.name(("declared", name), name + "_value" * (identifier(name) in self.taken), "value")

    def name(self, meaning: Hashable, wanted: str, neutral: str) -> str:
        """The name that `meaning` has, or else `wanted` if that is free, or else `neutral` with a serial number."""
        if meaning not in self.names:
            name = identifier(wanted) if wanted else ""
            while not name or name in self.taken:
                self.counts[neutral] += 1
                name = f"{neutral}_{self.counts[neutral]}"
            self.taken.add(name)
            self.names[meaning] = name
        return self.names[meaning]

    def short_name(self, expr: Expr, mark_old: bool = False) -> str:
        def array_name(node: Ref) -> str | None:
            if isinstance(node.array, Output):
                return self.arrays.variables.get(node.array.form)
            name = self.arrays.variables.get(node.array) or given_name(node)
            return name and name + "_old" * (mark_old and node.array.role == "old")

        return short_name(expr, array_name, self.rows)

    def _meaning(self, op: Op) -> Hashable:
        if op not in self.meanings:
            symbol = op.expr and op.expr.args == op.expr.free and not _marks_old(op) and symbol_of(op.expr)
            if op.meaning:
                meaning = op.meaning
            elif op.hint in self.declared and not op.expr:
                meaning = "declared", op.hint
            elif symbol and symbol.role in ("old", "new", "data", "const") and symbol.name in self.declared:
                meaning = "declared", symbol.name
            elif op.expr:
                meaning = ("old", op.expr.form) if _marks_old(op) else self.as_current(op.expr).form
            else:
                meaning = op.hint or hash((op.spelled(), *map(self._meaning, op.operands)))
            self.meanings[op] = meaning
        return self.meanings[op]

    def christen(self, op: Op, in_use: Collection[str] = ()) -> str:
        """Name the operation's result. A function never binds one name twice."""
        wanted = op.hint or (self.short_name(op.expr, _marks_old(op)) if op.expr else "")
        neutral, meaning = "function" if op.body else _neutral_stem(op.expr), self._meaning(op)
        if op.hint and op.expr and meaning not in self.names and identifier(wanted) in self.taken:
            meaning = meaning, op.expr.form  # a neutral name stands for one formula only
        while (name := self.name(meaning, wanted, neutral)) in in_use:
            meaning = meaning, "again"
        return name

    def variable(self, op: Op, in_use: Collection[str]) -> tuple[str, Sequence[str]]:
        name, variables, expr = op.scope.exports.get(op) or self.christen(op, in_use), self.arrays.variables, op.expr
        at = op.at or (expr.free if expr else ())
        lines, explained = list(op.formula), bool(op.formula) and name == identifier(op.hint)
        if (
            expr
            and not explained
            and (op.gloss or isinstance(expr, Sum) or name != self.short_name(expr, _marks_old(op)))
        ):
            notation = CodeNotation(self.arrays, _marks_old(op)).over([*self.arrays.in_order(at), *expr.free])
            assert isinstance(notation, CodeNotation)
            variables.pop(expr.form, None)
            lines += comment_lines(
                related("=", notation.variable(name, at), Word(op.gloss) if op.gloss else notation.show(expr))
            )
        variables.update(dict.fromkeys(op.stands_for, name))
        if expr and set(at) == set(expr.free):
            variables[expr.form], self.arrays.orders[expr.form] = name, list(map(expr.free.index, at))
        return name, lines


def _marks_old(op: Op) -> bool:
    """Whether the parameters of the E-step must be told from newer ones."""
    late = not {"post", "step"}.isdisjoint(op.scope.top.signature.split(", ")) or bool(op.expr and op.expr.has("new"))
    return bool(op.expr and op.expr.has("old")) and (late or op.read_later)


def _neutral_stem(expr: Expr | None) -> str:
    if expr is None or expr.has("soft", "nodes", "statistic") or (expr.has("old", "new") and expr.has("data", "seen")):
        return "term"
    return "data" if expr.has("data", "seen", "weight", "first", "previous") else "coef"
