"""Take sums over rows apart into what depends on the rows and what depends on the parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from emdsl.algebra.build import ONE, add, delta, delta_sides, mul, opened, ref, replace, sub, total, whole_number
from emdsl.algebra.calls import named, rewriting, substitution
from emdsl.algebra.collect import HIGHEST_POWER, Monomial, Test, TooLarge, collect, product
from emdsl.algebra.expr import (
    Add,
    Apply,
    Expr,
    Index,
    Mul,
    Pow,
    Ref,
    Role,
    Sum,
    Symbol,
    call_of,
    factors_of,
    is_apply,
    symbol_of,
    walk,
)
from emdsl.algebra.signs import is_unit
from emdsl.codegen.text.naming import short_name
from emdsl.derive.density.plates import Plates

FITTED: tuple[Role, ...] = (
    "old",
    "new",
    "soft",
    "nodes",
    "latent",
    "statistic",
)  # whatever is not known before the fit
WIDEST_EXPANDED = 7  # terms in a square; a wider one stays a residual, as its expansion would swamp the code


def _parts_of(node: Sum) -> tuple[tuple[Index, ...], Expr]:
    """`opened`; but an index that is alone in its dimension stays, so that sums keep sharing their subexpressions."""
    dims = [index.dim for index in node.args[0].free]
    return (node.bound, node.args[0]) if len(set(dims)) == len(dims) else opened(node)


class _Inseparable(Exception):
    """A function holds both the rows and what was to be taken out of the sum."""


def is_node_posterior(expr: Expr) -> bool:
    """Whether it is a result of the posterior on the nodes of a quadrature."""
    call = call_of(expr)
    return call is not None and call.function == "finite_posterior" and call.operands[0].core[0].dim == "#nodes"


class Separator:
    """With `expand`, squares are multiplied out, about centres; otherwise they stay squared residuals."""

    def __init__(self, plates: Plates, expand: bool, exprs: Iterable[Expr]) -> None:
        self.plates, self.expand = plates, expand
        self.centres: dict[int, tuple[Symbol, Expr]] = {}  # by the form of the data that each is the centre of
        self.powers: dict[int, int] = {}
        self.roles: dict[tuple[frozenset[Symbol], Role], Callable[[Expr], Expr]] = {}
        self.about_old_residuals = rewriting(self._about_old_residual)
        self.unwrapped = rewriting(lambda part: part.args[0] if is_apply(part, "whole") else part)
        self.regrouped = rewriting(self._regroup)
        nodes = walk(*exprs, into_calls=True) if expand else ()
        self.residuals = [part for node in nodes for part in self._squared_parts(node) if self._may_expand(part)]
        self.uncentred = {part.form for node in walk(*self.residuals) for part in self._beside_logarithms(node)}
        for residual in self.residuals:
            self._find_centres(residual)

    def with_role(self, symbols: Iterable[Symbol], role: Role, expr: Expr) -> Expr:
        """Turns old parameters into new ones, or new into old."""
        key = frozenset(symbols), role
        if key not in self.roles:
            self.roles[key] = substitution({s: partial(ref, dataclasses.replace(s, role=role)) for s in key[0]})
        return self.roles[key](expr)

    def _as_old(self, expr: Expr) -> Expr:
        return self.with_role([symbol for symbol in expr.sources if symbol.role == "new"], "old", expr)

    def in_block(self, symbol: Symbol) -> bool:
        dim = symbol.name if symbol.role == "extent" else symbol.dims[0] if symbol.dims else None
        return symbol.role in ("data", "seen", "weight", "first", "previous", "extent") and dim in self.plates.order

    def reads_block(self, expr: Expr) -> bool:
        return any(map(self.in_block, expr.sources))

    def differs_by_unit(self, expr: Expr) -> bool:
        """Whether it does so even where the units share the nodes of every quadrature."""
        if (call := call_of(expr)) and call.function == "quadrature_nodes":
            return False
        own = isinstance(expr, Ref) and any(each.role == "soft" or self.in_block(each) for each in expr.array.sources)
        return own or any(map(self.differs_by_unit, expr.args))

    def rows_in(self, indices: Iterable[Index]) -> list[Index]:
        return [index for index in indices if index.dim in self.plates.order]

    def is_data(self, expr: Expr) -> bool:
        return not expr.has(*FITTED)

    def is_constant_over_rows(self, expr: Expr) -> bool:
        return not (self.rows_in(expr.free) or self.reads_block(expr) or expr.has("soft", "nodes", "latent"))

    def _squared_parts(self, node: Expr) -> list[Expr]:
        if isinstance(node, Pow) and whole_number(node.args[1]) == 2:
            parts = [node.args[0]] * 2
        else:
            parts = list(node.args) if isinstance(node, Mul) else []
        mixed: list[Expr] = [part for part in parts if isinstance(part, Add) and self._is_mixed(part)]
        return mixed if len(mixed) > 1 else []

    def squares_a_design(self, expr: Expr) -> bool:
        """As (y - x @ b)^2 does. Multiplied out, it would cost each row the square of the number of columns."""
        inside = walk(*[part for node in walk(expr) for part in self._squared_parts(node)])
        sums = [node for node in inside if isinstance(node, Sum) and self._is_mixed(node)]
        return any(self.is_data(f) and set(node.bound) & set(f.free) for node in sums for f in factors_of(node.args[0]))

    def _beside_logarithms(self, node: Expr) -> Iterator[Expr]:
        """What multiplies a logarithm of the data. About a centre, the 0 of 0 log 0 would be a difference."""
        factors = node.args if isinstance(node, Mul) else ()
        for factor in factors:
            if any(is_apply(part, "log") and part.has("data") and self.is_data(part) for part in walk(factor)):
                yield from walk(*[other for other in factors if other is not factor])

    def _find_centres(self, node: Expr) -> None:
        if isinstance(node, Mul) or (isinstance(node, Add | Sum) and not self.is_data(node)):
            for arg in node.args:
                self._find_centres(arg)
        elif (
            self.is_data(node)
            and len(self.rows_in(node.free)) == 1
            and not is_unit(node)
            and node.form not in self.centres
            and node.form not in self.uncentred
        ):
            dims = tuple(index.dim for index in node.free if not self.rows_in([index]))
            self.centres[node.form] = Symbol(f"{short_name(node)}#{len(self.centres)}", "centre", dims), node

    def _data_monomials(self, node: Expr) -> list[Monomial] | None:
        if isinstance(node, Mul):
            return None
        if node.form in self.centres:
            centre = ref(self.centres[node.form][0], *[index for index in node.free if not self.rows_in([index])])
            name = short_name(node)
            return [Monomial((), named(name and f"{name}_centred", sub(node, centre)), ONE), Monomial((), ONE, centre)]
        if isinstance(node, Pow) and whole_number(node.args[1]) == 2 and node.args[0].form in self.centres:
            return product([self._data_monomials(node.args[0]) or []] * 2)
        return [Monomial((), node, ONE)]

    def _by_label(self, node: Expr, is_coefficient: Callable[[Expr], bool]) -> list[Monomial] | None:
        """f(theta[label[i]]) as the sum over l of [label[i] = l] f(theta[l])."""
        labels = {
            subscript: Index(dim)
            for part in walk(node)
            if (symbol := symbol_of(part)) and symbol.role in ("old", "new")
            for subscript, dim in zip(part.args, symbol.dims)
            if not is_coefficient(subscript)
            and self.is_data(subscript)
            and subscript.sources
            and set(subscript.free) <= set(node.free)
        }
        for part in walk(node):
            if isinstance(part, Ref) and not symbol_of(part):  # a matrix function, taken once for each label
                labels |= {
                    s: Index(s.array.labels)
                    for s in part.args
                    if isinstance(s, Ref)
                    and s.array.labels
                    and self.is_data(s)
                    and not is_coefficient(s)
                    and s not in labels
                }
        together = any(set(labels) <= set(part.args) for part in walk(node) if isinstance(part, Ref))
        if not labels or not together or not is_coefficient(lifted := replace(node, labels)):
            return None
        return [Monomial(tuple(labels.values()), mul(*map(delta, labels, labels.values())), lifted)]

    def monomials(
        self, expr: Expr, is_coefficient: Test, is_atom: Test, expand: bool, may_stay: Test = lambda node: True
    ) -> list[Monomial] | None:
        """None where the expression is too large, or would need a table over several unrelated labels.

        Also None, before anything is multiplied out, where it holds a function that does not open and `may_stay` fails.
        """
        widest = 1

        def hook(node: Expr) -> list[Monomial] | None:
            nonlocal widest
            if self.is_data(node):
                return (
                    self._data_monomials(node)
                    if expand
                    else None
                    if isinstance(node, Mul)
                    else [Monomial((), node, ONE)]
                )
            if not isinstance(node, Mul) and (lifted := self._by_label(node, is_coefficient)):
                widest = max(widest, len(lifted[0].bound))
                return lifted
            opens = isinstance(node, Mul | Sum) or (expand and isinstance(node, Add | Pow))
            whole = not opens or (isinstance(node, Pow) and whole_number(node.args[1]) is None)
            if whole and not may_stay(node):
                raise _Inseparable
            return [Monomial((), node, ONE)] if whole or (is_atom(node) and not isinstance(node, Mul)) else None

        try:
            found = collect(expr, is_coefficient, hook)
        except (TooLarge, _Inseparable):
            return None
        crossed = (sum(bool(delta_sides(f, m.bound)) for f in factors_of(m.basis)) for m in found)
        return None if any(count > widest for count in crossed) else found

    def _may_expand(self, expr: Expr) -> bool:
        wide = (node for node in walk(expr) if isinstance(node, Add) and len(node.args) > WIDEST_EXPANDED)
        return self.expand and not any(map(self._is_mixed, wide)) and self._power_in(expr) <= HIGHEST_POWER

    def _is_mixed(self, node: Expr) -> bool:
        return bool(self.rows_in(node.free)) and not self.is_data(node)

    def _power_in(self, node: Expr) -> int:
        """The highest power to which multiplying out would raise a bracket, counting powers of powers."""
        if not (isinstance(node, Add | Mul | Sum | Pow) and node.has("data") and not self.is_data(node)):
            return 1
        if node.form not in self.powers:
            own = whole_number(node.args[1]) if isinstance(node, Pow) and isinstance(node.args[0], Add | Sum) else 1
            self.powers[node.form] = own * max(map(self._power_in, node.args)) if own and own > 0 else 1
        return self.powers[node.form]

    def features(self, expr: Expr, is_coefficient: Callable[[Expr], bool]) -> list[Monomial] | None:
        """`expr` as coefficients times functions of the data alone, if it is so."""
        squared = not self._may_expand(expr) and any(self._squared_parts(node) for node in walk(expr))
        found = None if squared else self.monomials(expr, is_coefficient, lambda node: False, True, self.is_data)
        return found if found is not None and all(self.is_data(monomial.basis) for monomial in found) else None

    def _regroup(self, node: Expr) -> Expr:
        """A sum over rows, as sums of the data alone times what is constant within a group or over all rows."""
        if not isinstance(node, Sum) or len(self.rows_in(node.bound)) != 1 or self.is_data(node):
            return node
        bound, body = _parts_of(node)
        (row,) = self.rows_in(bound)
        belongs, groups = ONE, []
        if row.dim in self.plates.parents:
            label = ref(self.plates.parents[row.dim], row)
            belongs = next((f for f in factors_of(body) if is_apply(f, "delta") and label in f.args), ONE)
            if belongs != ONE:
                group = next(arg for arg in belongs.args if arg != label)
                body = replace(mul(*[factor for factor in factors_of(body) if factor != belongs]), {label: group})
            elif any(label in part.args and not self.is_data(part) and part.has("soft") for part in walk(body)):
                groups = [Index(str(self.plates.parents[row.dim].labels))]
                belongs, body = delta(label, groups[0]), replace(body, {label: groups[0]})
        found = self.features(
            total([index for index in bound if index is not row], body), lambda part: row not in part.free
        )
        if found is None:
            return node
        sums = []
        for m in found:
            pooled = bool(groups) and groups[0] not in (*m.coefficient.free, *m.basis.free)  # no table by group
            inner = total([row], m.basis if pooled else mul(belongs, m.basis))
            sums.append(total([*m.bound, *groups[pooled:]], mul(m.coefficient, inner)))
        return add(*sums)

    def statistics(self, node: Sum) -> list[tuple[tuple[Index, ...], Expr, Expr]]:
        """A sum over rows that holds new parameters, as (indices to sum over, coefficient, statistic)."""
        bound, body = _parts_of(node)
        rows = self.rows_in(bound)
        others = [index for index in bound if index not in rows]

        def attempt(body: Expr, expand: bool) -> list[Monomial] | None:
            return self.monomials(
                total(others, body),
                self.is_constant_over_rows,
                lambda part: part.has("soft") and not part.has("new"),
                expand,
                lambda part: not (expand and part.has("new")),
            )

        found = attempt(self.about_old_residuals(body), True) if self._may_expand(body) else None
        if found is None or any(monomial.basis.has("new") for monomial in found):
            found = attempt(body, False)
        if found is None:
            return [((), ONE, node)]
        parts = []
        for monomial in found:
            shared = tuple(index for index in monomial.bound if index in monomial.coefficient.free)
            own = [index for index in monomial.bound if index not in shared]
            parts.append((shared, monomial.coefficient, total(rows + own, self.unwrapped(monomial.basis))))
        return parts

    def _about_old_residual(self, node: Expr) -> Expr:
        """A residual that holds posterior means has no fixed centre, so it is expanded about its old value."""
        if not (isinstance(node, Add) and node.has("new") and self.rows_in(node.free)):
            return node
        moving = add(*[term for term in node.args if term.has("new")])
        if not sub(node, moving).has("soft") and not moving.has("soft"):
            return node
        return add(Apply("whole", (self._as_old(node),)), moving, mul(-1, self._as_old(moving)))
