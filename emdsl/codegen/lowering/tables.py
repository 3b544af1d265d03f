"""Tables of data-only features, built once: a log joint is then one matrix product, and its statistics are another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from emdsl.algebra.build import ONE, add, base_and_exponent, const, delta, delta_sides, mul, opened, ref, replace, total
from emdsl.algebra.collect import Monomial, merged
from emdsl.algebra.expr import Expr, Index, Ref, Sum, factors_of, free_in, is_apply, symbol_of, terms_of
from emdsl.codegen.lowering.placement import Placement
from emdsl.codegen.text.naming import shape_note
from emdsl.codegen.text.program import Op
from emdsl.codegen.text.values import FORMED, Tensor, slots, tuple_slots
from emdsl.notation.tidy import result_of


def by_label(factors: Sequence[Expr], outputs: Sequence[Index]) -> tuple[dict[Index, Expr], list[Expr]]:
    """The deltas that send each element to the place its label names, and the other factors, in terms of the labels."""
    labels: dict[Index, Expr] = {}
    rest = []
    for factor in factors:
        sides = delta_sides(factor, [index for index in outputs if index not in free_in(labels.values())])
        if (
            sides
            and sides[1].sources
            and sides[1].free
            and sides[0] not in labels
            and not set(sides[1].free) & set(labels)
        ):
            labels[sides[0]] = sides[1]
        else:
            rest.append(factor)
    return labels, [replace(factor, labels) for factor in rest]


@dataclass
class FeatureTable:
    op: Op
    features: dict[int, tuple[str, tuple[int, ...]]] = field(default_factory=dict)  # by form: name, order of axes


class Tables:
    def __init__(self, lower: Placement) -> None:
        self.lower, self.separator = lower, lower.separator
        self.tables: dict[str, FeatureTable] = {}
        self.in_pieces = False  # some table makes a log joint for `linear_posterior`
        self.batches: dict[object, tuple[Op, tuple[int, ...], list[str]]] = {}

    @property
    def available(self) -> bool:
        lower = self.lower
        return lower.hoists and "prepare" in lower.reaches and lower.scope is not lower.stages["prepare"]

    def _feature(self, basis: Expr, row: Index) -> tuple[Op, str, tuple[Index, ...]]:
        """The table, the feature's name in it, and its axes."""
        lower, prepare = self.lower, self.lower.stages["prepare"]
        with lower.inside(prepare, ()):
            if row.dim not in self.tables:
                hint = "features" if row.dim == self.separator.plates.order[0] else f"{row.dim}_features"
                self.tables[row.dim] = FeatureTable(prepare.call("Features", lower.extent(row.dim), hint=hint))
            table = self.tables[row.dim]
            if basis.form not in table.features:
                op, axes = self._built(basis, row)
                name, op = self._named(basis, op)
                op.note = op.note or shape_note((*axes, row)) * bool(basis.free)
                table.features[basis.form] = name, tuple(map(basis.free.index, axes))
                table.op.pass_also(op, name)
                prepare.ops.remove(table.op)
                prepare.ops.append(table.op)
        name, places = table.features[basis.form]
        return table.op, name, tuple(basis.free[place] for place in places)

    def _named(self, basis: Expr, op: Op) -> tuple[str, Op]:
        """Unless its name spells the feature, it is also a variable, so that it stands under its formula."""
        lower = self.lower
        if isinstance(basis, Ref) and basis.array.form in op.stands_for:
            return lower.glossary.christen(op), op
        if op.hint or op.cheap or not op.expr or op.expr.form != basis.form:
            op = lower.scope.add("{0}", op, expr=basis, cheap=True, fresh=False)
        name = lower.glossary.christen(op)
        op.named |= name != lower.glossary.short_name(basis) or isinstance(basis, Sum)
        return name, op

    def _built(self, basis: Expr, row: Index) -> tuple[Op, tuple[Index, ...]]:
        lower, own = self.lower, [index for index in basis.free if index is not row]
        inner, factors, group = row, list(factors_of(basis)), None
        if isinstance(basis, Sum) and len(basis.bound) == 1 and basis.bound[0].dim in self.separator.plates.parents:
            (summed,), body = opened(basis)
            labels, rest = by_label(factors_of(body), [row])
            if labels and by_label(rest, own)[0]:
                inner, factors, group = summed, rest, labels[row]
        labels, rest = by_label(factors, own)
        if labels:
            axes = lower.order([index for index in own if index not in labels])
            operands = [lower.at(label, (*axes, inner)) for label in labels.values()]
            operands += [lower.extent(index.dim) for index in labels]
            template = f"Indicator({tuple_slots(labels)}, {tuple_slots(labels, len(labels))}"
            for keyword, part, at in (("values", mul(*rest), (*axes, inner)), ("group", group, (inner,))):
                if part and part != ONE:
                    template += f", {keyword}={{{len(operands)}}}"
                    operands.append(lower.at(part, at))
            return lower.scope.add(template + ")", *operands, expr=basis), (*axes, *labels)
        sides = [[factor for factor in factors if index in factor.free] for index in own]
        if len(own) == 2 and not set(sides[0]) & set(sides[1]):
            operands = [lower.at(mul(*side), (index, row)) for side, index in zip(sides, own)]
            scale = mul(*[factor for factor in factors if factor not in sides[0] + sides[1]])
            if mul(*sides[0]).form == mul(*sides[1]).form:
                operands[1] = operands[0]
                operands[0].named = True
            operands += [lower.at(scale, (row,))] * (scale != ONE)
            return lower.scope.add(f"Outer({slots(operands)})", *operands, expr=basis), tuple(own)
        if len(own) == 1 and len(sides[0]) == 1 < len(factors) and lower.is_design(sides[0][0]):
            scale = mul(*[factor for factor in factors if factor not in sides[0]])
            operands = [lower.at(sides[0][0], (*own, row)), lower.at(scale, (row,))]
            return lower.scope.add(f"Scaled({slots(operands)})", *operands, expr=basis), tuple(own)
        axes = lower.order(own)
        if (square := base_and_exponent(basis))[1] == const(2):
            return lower.scope.add("Squared({0})", lower.at(square[0], (*axes, row)), expr=basis), axes
        return lower.at(basis, (*axes, row), full_rank=bool(basis.free)), axes

    def combine(self, expr: Expr, state: Index | None = None, chain: bool = False) -> Tensor | None:
        """The terms of `expr` that are coefficients times features, as one product; and the other terms, added.

        Given the `state` of a finite latent of the rows or of a `chain`, it may stay unformed, and has no others.
        """
        rows, separator, lower = self.separator.rows_in(expr.free), self.separator, self.lower
        if not self.available or len(rows) != 1 or separator.is_data(expr):
            return None
        (row,), found, others = rows, [], []
        for term in terms_of(expr):
            whole = term.has("soft", "nodes") or separator.squares_a_design(term)
            parts = None if whole else separator.features(term, separator.is_constant_over_rows)
            if parts is not None and all(
                set(m.basis.free) <= {row, *m.bound} and (row in m.basis.free or m.basis == ONE) for m in parts
            ):
                found += parts
            else:
                others.append(term)
        monomials: list[Monomial] = merged(found)
        varying = [m for m in monomials if m.basis != ONE]
        if all(separator.is_data(m.coefficient) for m in varying) or not (len(varying) > 1 or varying[0].bound):
            return None
        if not set(expr.free) <= {row, *free_in([*others, *[m.coefficient for m in monomials]])}:
            return None
        if state:
            return None if others else self._log_joint(monomials, expr, state, row, chain)
        if others:
            tabled = lower.signed(add(*[term for term in terms_of(expr) if term not in others]))
            return lower.added([tabled, lower.signed(add(*others))], expr.free)
        return self._applied("combine", monomials, expr, row)

    def _log_joint(self, monomials: list[Monomial], expr: Expr, state: Index, row: Index, chain: bool) -> Tensor | None:
        lower, prepare = self.lower, self.lower.stages["prepare"]
        if row.dim != self.separator.plates.order[0] or set(expr.free) != {state, row} or state.dim == "#nodes":
            return None
        if chain:
            return self._applied("by_step", monomials, expr, row)
        joint, table = self._applied("combination", monomials, expr, row), self.tables[row.dim].op
        assert table.keywords is not None
        if not self.in_pieces:
            self.in_pieces = True
            with lower.inside(prepare, ()):
                table.operands.insert(1, lower.extent(state.dim))
            table.keywords.insert(1, None)
            prepare.ops.remove(table)
            prepare.ops.append(table)
        return joint

    def product(self, expr: Expr) -> Tensor | None:
        """A product of parameters, some picked by the labels of a row, as look-ups in the table."""
        rows, separator = self.separator.rows_in(expr.free), self.separator
        if not self.available or len(rows) != 1:
            return None
        found = [
            separator.features(factor, separator.is_constant_over_rows) or self._of_group(factor, rows[0])
            for factor in factors_of(expr)
        ]
        if any(len(parts) != 1 for parts in found):
            return None
        monomials = [parts[0] for parts in found]
        for monomial in monomials:
            labels, rest = by_label(factors_of(monomial.basis), monomial.bound)
            if mul(*rest) != ONE or len(labels) != len(monomial.bound) or set(free_in(labels.values())) - set(rows):
                return None
        distinct = len({monomial.basis.form for monomial in monomials}) == len(monomials)
        return self._applied("product", monomials, expr, rows[0]) if distinct else None

    def _of_group(self, factor: Expr, row: Index) -> list[Monomial]:
        """An array of the rows' groups, as a table that a row's group picks from."""
        if not (parent := self.separator.plates.parents.get(row.dim)):
            return []
        label, group = ref(parent, row), Index(str(parent.labels))
        table = replace(factor, {label: group})
        return [Monomial(coefficient=table, basis=delta(label, group), bound=(group,))] * (
            self.separator.rows_in(table.free) == [group]
        )

    def _applied(self, method: str, monomials: list[Monomial], expr: Expr, row: Index) -> Tensor:
        lower = self.lower
        lead = lower.order([i for i in expr.free if i is not row and i in free_in(m.coefficient for m in monomials)])
        keywords, operands, table = [], [], None
        for monomial in sorted(monomials, key=lambda m: (len(m.bound), len(factors_of(m.basis)), m.basis != ONE)):
            table, name, axes = self._feature(monomial.basis, row)
            home = lower.home(monomial.coefficient.sources | {s for s in expr.sources if s.role == "old"})
            with lower.inside(home):
                op = lower.at(monomial.coefficient, lead + axes)
            if not monomial.coefficient.free and not monomial.coefficient.sources:
                op = lower.shared.setdefault((home, (monomial.coefficient, len(lead + axes))), op)
            operands.append(home.add(f"label_major({{0}}, {len(lead)})", op) if method == "product" and axes else op)
            if operands[-1].expr is None:
                operands[-1].expr, operands[-1].note = monomial.coefficient, shape_note(lead + axes)
            keywords.append(f"{name}={{{len(operands)}}}")
        assert table
        return Tensor(lower.scope.add(f"{{0}}.{method}({', '.join(keywords)})", table, *operands), (*lead, row))

    def copies(self) -> Op:
        return self.lower.once(self.lower.stages["prepare"], "copies", "unless_all_ones(d.weight)", hint="copies")

    def weighted(self, op: Op, expr: Expr) -> Op:
        """An array whose last axis is the rows, times their weights; `expr` is that product."""
        return self.lower.scope.add("weighted({0}, {1})", op, self.copies(), expr=expr, fresh=False)

    def _sums_look_ups(self, factors: Sequence[Expr], row: Index) -> bool:
        """Whether it is the weighted sum in each group of a posterior whose joint was looked up by that group."""
        marks = [
            f
            for f in factors
            if row.dim in self.tables and f.form in self.tables[row.dim].features and len(f.free) == 2
        ]
        shares = [f for f in factors if result_of(f) == ("finite_posterior", "probability") and len(f.free) == 2]
        weighted = any((symbol := symbol_of(factor)) and symbol.role == "weight" for factor in factors)
        if not (len(factors) == 3 and weighted and len(marks) == len(shares) == 1 and is_apply(marks[0], "delta")):
            return False
        return self.lower(shares[0]).op.template == FORMED

    def totals(self, expr: Sum) -> Tensor | None:
        """A sum over rows of one array of weights times a feature."""
        separator, lower = self.separator, self.lower
        rows = separator.rows_in(expr.bound)
        if not self.available or len(rows) != 1 or separator.is_data(expr):
            return None
        (row,), factors = rows, factors_of(expr.args[0])
        if separator.rows_in(expr.free) and not self._sums_look_ups(factors, row):
            return None
        copies = [factor for factor in factors if (symbol := symbol_of(factor)) and symbol.role == "weight"]
        data = [factor for factor in factors if separator.is_data(factor) and factor not in copies]
        rest = [factor for factor in factors if not separator.is_data(factor)]
        lead = [index for index in free_in(rest) if index is not row]
        labels, others = by_label(data, expr.free)
        if len(labels) > 1 and not lead and set(free_in(others)) <= {row}:
            return None  # a cross table, which may be sparse
        if set(lead) & set(free_in(data)) or max(len(factor.free) for factor in rest) <= len(lead):
            return None
        weights = total([index for index in expr.bound if index in lead], mul(*rest))
        basis = total([index for index in expr.bound if index not in lead and index is not row], mul(*data))
        if row not in weights.free or (
            row not in basis.free if basis != ONE else len(rest) > 1 or len(weights.free) == 1
        ):
            return None
        table, name, axes = self._feature(basis, row)
        key = (lower.scope, weights.form, bool(copies))
        if key not in self.batches:
            order = lower.order([index for index in weights.free if index is not row])
            op = lower.at(weights, (*order, row))
            op = op.operands[0] if op.template == FORMED else op
            counts = self.copies() if copies else lower.scope.add("None", cheap=True)
            batch = lower.scope.add("{0}.totals", table, op, counts, keywords=[None, None])
            self.batches[key] = batch, tuple(map(weights.free.index, order)), []
        batch, places, names = self.batches[key]
        if name not in names:
            names.append(name)
            batch.pass_also(lower.scope.constant(name))
            batch.results.append(lower.scope.add("", batch, fresh=False))
        return Tensor(batch.results[names.index(name)], (*[weights.free[place] for place in places], *axes))


class Workspace(Placement):
    """The functions of one form of a fitter while they are written, with their tables."""

    @cached_property
    def tables(self) -> Tables:
        return Tables(self)
