"""One normal q for all the continuous latents that are left, whose precision is as sparse as the model.

Quadratic terms give it their own precision and linear part, so without any others q is the exact posterior. Each other
term is a site, a function of a few linear forms, and q then maximises Jensen's bound. See runtime/kernels/fields/.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations_with_replacement

from emdsl.algebra.build import HALF, ONE, ZERO, add, apply, exp, extent, log, mul, neg, ref, replace, total
from emdsl.algebra.calculus import degree, derivative
from emdsl.algebra.calls import Element, alias, invoke, substitute, substitution
from emdsl.algebra.expr import Expr, Index, Operand, Symbol, free_in, terms_of
from emdsl.derive.density.plates import Loops, Plates
from emdsl.derive.density.terms import Conditional, Hidden, Term
from emdsl.derive.e_step.fields.forms import Forms
from emdsl.derive.e_step.fields.reads import Read, Reads, summands

JOINT_NORMAL = "joint normal"
# For each support: the latent from a value on the whole line, and the log of the derivative.
_TRANSFORMS: dict[str, tuple[str, Callable[[Expr], Expr], Callable[[Expr], Expr]]] = {
    "positive": ("log", exp, add),
    "nonnegative": ("log", exp, add),
    "open_unit": (
        "logit",
        partial(apply, "sigmoid"),
        lambda x: log(mul(apply("sigmoid", x), apply("sigmoid", neg(x)))),
    ),
}
_MIXED_WEIGHTS = "rows cannot have weights here, since their own latents and those of their groups share one normal q"


def can_join(latent: Hidden) -> bool:
    return not (latent.finite or latent.restricted) and (latent.support == "real" or latent.support in _TRANSFORMS)


@dataclasses.dataclass(frozen=True)
class _Piece:
    """Part of a term, over `loops`, of which `bound` were sums in it. It reads the latents through local symbols."""

    expr: Expr
    loops: Loops
    bound: Loops
    quadratic: bool


class JointNormal:
    """`wanted` are the terms whose expectations will be asked for, and `as_old` turns their parameters into the old."""

    def __init__(
        self,
        plates: Plates,
        latents: Sequence[Hidden],
        terms: Sequence[Term],
        wanted: Sequence[Term],
        as_old: Callable[[Expr], Expr],
    ) -> None:
        self.plates, self.as_old = plates, as_old
        self.latents, jacobians = self._on_the_whole_line(latents)
        self.name = "_".join(latent.name for latent in self.latents)
        self.reads = Reads([latent.symbol for latent in self.latents])
        self._pieces: dict[tuple[Expr, Loops], list[_Piece]] = {}
        self._number(self.latents)
        weighted = [plates.weight(latent.unit) != ONE for latent in self.latents]
        self._weighs_terms = not all(weighted)  # otherwise a weight repeats its row's latents too
        own = {latent.name for latent in latents}
        terms = sorted([*terms, *jacobians], key=lambda term: term.about not in own)
        laws = self._pairs([term for term in terms if term.about in own])
        self.pattern = self._pattern(laws, self._pairs([*terms, *wanted]))
        self._solve(terms)
        self.left = [*map(self._at_the_mean, terms), *map(self._share, self.latents)]
        if any(weighted) and not all(weighted):
            row = (plates.index(plates.order[0]),)
            unequal = apply("not", apply("eq", plates.weight(row), 1))
            self.left.append(Term(invoke("refuse_where", [unequal], {"refusal": ()}, message=_MIXED_WEIGHTS)[0](), row))

    def _on_the_whole_line(self, latents: Sequence[Hidden]) -> tuple[list[Hidden], list[Term]]:
        moved, jacobians = [], []
        values: dict[Symbol, Element] = {}
        for latent in latents:
            if latent.support in _TRANSFORMS:
                prefix, inverse, log_slope = _TRANSFORMS[latent.support]
                symbol, event = Symbol(f"{prefix}_{latent.name}", "latent", latent.symbol.dims), latent.event_indices()
                values[latent.symbol] = partial(lambda f, symbol, *at: f(ref(symbol, *at)), inverse, symbol)
                jacobian = mul(latent.soft, total(event, log_slope(ref(symbol, *latent.unit, *event))))
                jacobians.append(Term(jacobian, latent.unit, latent.name))
                latent = dataclasses.replace(latent, name=symbol.name, symbol=symbol)
            moved.append(latent)
        self._transformed = substitution(values)
        return moved, jacobians

    def _rows_last(self, indices: Sequence[Index]) -> Loops:
        return tuple(sorted(indices, key=lambda index: index.dim in self.plates.order))

    def _number(self, latents: Sequence[Hidden]) -> None:
        self.size = ZERO
        self.numbers: dict[Symbol, Element] = {}
        for latent in latents:
            axes = [Index(dim) for dim in latent.symbol.dims]
            stored = self._rows_last(axes)
            sizes = [extent(index.dim) for index in stored]
            results = {f"{latent.name}_numbers": [index.dim for index in stored]}
            (numbers,) = invoke("element_numbers", [self.size, *sizes], results)
            self.numbers[latent.symbol] = partial(_element, numbers(*stored), axes)
            self.size = add(self.size, mul(*sizes))

    def pieces(self, term: Term) -> list[_Piece]:
        """The quadratic parts with the same loops are one piece. So are other parts that read the same elements."""
        if (term.expr, term.loops) not in self._pieces:
            groups: dict[tuple[Loops, bool], list[Expr]] = {}
            for bound, part in summands(self.reads.opened_out(self._transformed(term.expr)), self.reads.latents):
                local: dict[Symbol, Element] = {
                    symbol: partial(self.reads.local, symbol, term.loops + bound) for symbol in self.reads.latents
                }
                part = substitute(part, local)
                groups.setdefault((bound, degree(part, self.reads.by_symbol) <= 2), []).append(part)
            self._pieces[term.expr, term.loops] = [
                _Piece(expr, self._rows_last(term.loops + bound), bound, quadratic)
                for (bound, quadratic), parts in groups.items()
                for expr in ([add(*parts)] if quadratic else self._by_reads(parts))
            ]
        return self._pieces[term.expr, term.loops]

    def _by_reads(self, parts: Sequence[Expr]) -> list[Expr]:
        groups: dict[frozenset[Read], list[Expr]] = {}
        for part in sorted(parts, key=lambda part: -len(self.reads.among(part))):
            reads = frozenset(self.reads.among(part))
            groups.setdefault(next((others for others in groups if reads <= others), reads), []).append(part)
        return [add(*group) for group in groups.values()]

    def _curvatures(self, expr: Expr) -> Iterator[tuple[Read, Read, Loops, Expr]]:
        """Half of x' H x is the sum over these of x[a] x[b] times the value, over both reads' own indices."""
        for a, b in combinations_with_replacement(self.reads.among(expr), 2):
            left, right = a.fresh(), b.fresh()
            if (second := derivative(derivative(expr, a.local, left), b.local, right)) != ZERO:
                yield a, b, left + right, mul(HALF if a is b else ONE, second)

    def _ends(self, a: Read, b: Read, own: Loops) -> list[Operand]:
        ends = self.numbers[a.latent](*a.at(*own[: len(a.own)])), self.numbers[b.latent](*b.at(*own[len(a.own) :]))
        axes = own + self._rows_last([index for index in free_in(ends) if index not in own])
        return [Operand(axes, end) for end in ends]

    def _pairs(self, terms: Sequence[Term]) -> dict[object, list[Operand]]:
        """The pairs of elements that share a term, by their form."""
        found: dict[object, list[Operand]] = {}
        for piece in (piece for term in terms for piece in self.pieces(term)):
            if piece.quadratic:
                pairs = [(a, b) for a, b, _, _ in self._curvatures(piece.expr)]
            else:
                pairs = list(combinations_with_replacement(self.reads.among(piece.expr), 2))
            for a, b in pairs:
                if a is not b or a.own:
                    ends = self._ends(a, b, a.fresh() + b.fresh())
                    found[tuple((end.body.form, *map(end.core.index, end.body.free)) for end in ends)] = ends
        return found

    def _pattern(self, laws: Mapping[object, list[Operand]], pairs: Mapping[object, list[Operand]]) -> Expr:
        ends = [end for pair in {**laws, **pairs}.values() for end in pair]
        return invoke("PrecisionPattern", [self.size, *ends], {"pattern": ()}, own=len(laws))[0]()

    def _entries(self, a: Read, b: Read, own: Loops) -> Operand:
        first, second = self._ends(a, b, own)
        if a is b and not own:  # the diagonal is numbered as the elements are
            return first
        results = {f"{a.latent.name}_{b.latent.name}_entries": [index.dim for index in first.core]}
        return Operand(first.core, invoke("pattern_entries", [self.pattern, first, second], results)[0](*first.core))

    def _scattered(self, kind: str, places: Operand, loops: Loops, value: Expr) -> Expr:
        summed = Operand(places.core, total([index for index in loops if index not in places.core], value))
        return invoke(kind, [places, summed], {"linear" if kind == "LinearTerms" else "quadratic": ()})[0]()

    def _quadratic_terms(self, expr: Expr, loops: Loops) -> Iterator[Expr]:
        zeros: dict[Symbol, Element] = dict.fromkeys(self.reads.by_symbol, lambda *at: ZERO)
        for read in self.reads.among(expr):
            own = read.fresh()
            if (slope := substitute(derivative(expr, read.local, own), zeros)) != ZERO:
                numbers = self.numbers[read.latent](*read.at(*own))
                yield self._scattered("LinearTerms", Operand(own + self._rows_last(read.loops), numbers), loops, slope)
        for a, b, own, value in self._curvatures(expr):
            yield self._scattered("QuadraticTerms", self._entries(a, b, own), loops, mul(-2, value))

    def _linear_forms(self, forms: Forms) -> Expr:
        numbers = [Operand(read.own + forms.loops, self.numbers[read.latent](*read.at())) for read in forms.reads]
        ranks = tuple(len(read.own) for read in forms.reads)
        operands: list[Operand | Expr] = [
            invoke("ElementsRead", [self.pattern, *numbers], {"read": ()}, own=ranks)[0]()
        ]
        for form in forms.forms:
            axis = form.axes or (Index("#1"),)
            operands += [
                form.length,
                *[Operand(axis + r.own + forms.loops, s) for r, s in zip(forms.reads, form.slopes)],
            ]
        return invoke("LinearForms", operands, {"forms": ()})[0]()

    def _site(self, expr: Expr, loops: Loops) -> Expr:
        forms, node = Forms(self.reads, expr, loops), Index("#nodes")
        axes = (node, *forms.loops)
        values = Symbol("forms", "latent", ("#forms", *[index.dim for index in axes]))
        density = forms.in_terms_of(lambda place: ref(values, place, *axes), axes)
        density = total([index for index in loops if index not in axes], density)
        return invoke("Site", [Operand(axes, density), self._linear_forms(forms)], {"site": ()}, integrand=values)[0]()

    def _solve(self, terms: Sequence[Term]) -> None:
        groups: dict[tuple[frozenset[Index], bool], list[_Piece]] = {}
        for term in terms:
            weight = self.plates.weight(term.loops) if self._weighs_terms else ONE
            for piece in self.pieces(term):
                weighted = dataclasses.replace(piece, expr=mul(weight, piece.expr))
                groups.setdefault((frozenset(piece.loops), piece.quadratic), []).append(weighted)
        parts: list[Expr] = []
        for (_, quadratic), pieces in groups.items():
            exprs, loops = [piece.expr for piece in pieces], pieces[0].loops
            if quadratic:
                parts += self._quadratic_terms(add(*exprs), loops)
            else:
                parts += [self._site(expr, loops) for expr in self._by_reads(exprs)]
        self.exact = all(quadratic for _, quadratic in groups)
        if not (self.exact or self._weighs_terms):
            parts += map(self._repeats, self.latents)
        axes = {"field": (), "all_means": ["#elements"], "all_covariances": ["#entries"], "log_shares": ["#elements"]}
        field, self._means, self._covariances, self._shares = invoke(
            "joint_normal", [self.pattern, *parts], axes, infer=True
        )
        self.field = field()
        self.mean = {latent.symbol: self._named(f"{latent.name}_mean", self._means, latent) for latent in self.latents}
        self.variance = {x.symbol: self._named(f"{x.name}_var", self._covariances, x) for x in self.latents}

    def _repeats(self, latent: Hidden) -> Expr:
        place = (*latent.unit, *latent.event_indices())
        values = self.numbers[latent.symbol](*place), self.plates.weight(latent.unit)
        return invoke("RepeatedElements", [Operand(self._rows_last(place), x) for x in values], {"repeats": ()})[0]()

    def _named(self, name: str, values: Element, latent: Hidden) -> Element:
        axes = [Index(dim) for dim in latent.symbol.dims]
        return partial(_element, alias(name, values(self.numbers[latent.symbol](*axes))), axes)

    def _with_means(self, expr: Expr) -> Expr:
        def mean(read: Read, *at: Expr) -> Expr:
            return self.mean[read.latent](*read.at(*at))

        return substitute(expr, {read.local: partial(mean, read) for read in self.reads.among(expr)})

    def _at_the_mean(self, term: Term) -> Term:
        parts = [total(piece.bound, self._with_means(piece.expr)) for piece in self.pieces(term) if piece.quadratic]
        return Term(add(*parts), term.loops)

    def _share(self, latent: Hidden) -> Term:
        event = latent.event_indices()
        share = self._named(f"{latent.name}_log_volume", self._shares, latent)
        return Term(total(event, share(*latent.unit, *event)), latent.unit)

    def _covariance(self, a: Read, b: Read, own: Loops) -> Expr:
        if a is b and not own:
            return self.variance[a.latent](*a.at())
        entries, names = self._entries(a, b, own), dict.fromkeys([a.latent.name, b.latent.name])
        return alias(f"{'_'.join(names)}_cov", self._covariances(entries.body))

    def _on_nodes(self, expr: Expr, loops: Loops) -> Expr:
        """Where the forms' slopes hold parameters, Q must see through the forms to the elements."""
        forms, node = Forms(self.reads, expr, loops), Index("#nodes")
        of_forms = not any(slope.has("old", "new") for form in forms.forms for slope in form.slopes)
        forms = forms if of_forms else Forms(self.reads, self.as_old(expr), loops)
        axes = (node, *forms.loops)
        dims = [index.dim for index in axes]
        shapes = {"forms_nodes": ["#forms", *dims]}
        if not of_forms:
            shapes = {f"{r.latent.name}_nodes_{n}": [*[i.dim for i in r.own], *dims] for n, r in enumerate(forms.reads)}
        operands = [self.field, self._linear_forms(forms)]
        weight, *nodes = invoke("field_nodes", operands, {"node_weight": dims, **shapes}, of_forms=of_forms)

        def element(read: Read, values: Element, *at: Expr) -> Expr:
            return values(*at[len(read.loops) :], *axes)

        if of_forms:
            expr = forms.in_terms_of(lambda place: nodes[0](place, *axes), axes)
        else:
            expr = substitute(expr, {r.local: partial(element, r, each) for r, each in zip(forms.reads, nodes)}, axes)
        return add(*[total([node], mul(weight(*axes), part)) for part in terms_of(expr)])

    def expect(self, term: Term) -> Expr:
        parts = []
        for piece in self.pieces(term):
            if piece.quadratic:
                spreads = [
                    total(own, mul(part, self._covariance(a, b, own)))
                    for a, b, own, value in self._curvatures(piece.expr)
                    for part in terms_of(value)
                ]
                parts.append(total(piece.bound, add(self._with_means(piece.expr), *spreads)))
            else:
                parts.append(total(piece.bound, self._on_nodes(piece.expr, piece.loops)))
        return add(*parts)

    def conditional(self, names: Sequence[str]) -> Conditional:
        places = {latent: (*latent.unit, *latent.event_indices()) for latent in self.latents}
        results = {
            f"{moment} of {latent.name}": arrays[latent.symbol](*at)
            for latent, at in places.items()
            for moment, arrays in (("mean", self.mean), ("variance", self.variance))
        }
        values = tuple(ref(latent.symbol, *at) for latent, at in places.items())
        return Conditional(tuple(names), JOINT_NORMAL, "Joint normal", values, {}, results, exact=self.exact)


def _element(expr: Expr, axes: Sequence[Index], *at: Expr) -> Expr:
    return replace(expr, dict(zip(axes, at)))
