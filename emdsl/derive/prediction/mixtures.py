"""A law given the latents, averaged over their posterior by the tower rule. The result is a mixture of named laws.

A finite latent or a quadrature adds an axis of atoms. Normal latents enter through one linear form, whose mean and
variance they add to in turn. A scalar of a named family is absorbed, cut at a threshold, or else replaced by nodes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from emdsl.algebra.build import (
    INFINITY,
    MINUS_INFINITY,
    ONE,
    ZERO,
    add,
    apply,
    const,
    div,
    mul,
    neg,
    ref,
    replace,
    sqrt,
    square,
    sub,
    total,
    where,
)
from emdsl.algebra.calculus import degree, derivative
from emdsl.algebra.calls import invoke, substitute, substitution
from emdsl.algebra.expr import Const, Expr, Index, Sum, Symbol, call_of, free_in, is_apply, symbol_of, walk
from emdsl.derive.density.joint import Joint
from emdsl.derive.density.terms import Inapplicable
from emdsl.derive.prediction.laws import Summand, Target
from emdsl.derive.prediction.means import linear_mean
from emdsl.derive.prediction.posteriors import (
    DirichletPosterior,
    FamilyPosterior,
    FieldPosterior,
    FinitePosterior,
    LatentPosterior,
    NodePosterior,
    NormalPosterior,
    Places,
    SplitPosterior,
    over,
)
from emdsl.language import model as tree
from emdsl.runtime.kernels.laws import BLURRED, EXACTLY, FAMILY_LAWS, LABELS

MOST_PARTS = 12
MOST_AXES_OF_NODES = 2
_FORM = Symbol("#form", "latent")  # the scalar that is being integrated out
_STEPS = ("lt", "le", "eq", "floor", "round", "sign", "mod", "label_of")
_Pending = tuple[Summand, Summand | None]  # and the normal law of the form that it still holds


def _holds(exprs: Sequence[Expr], symbols: Collection[Symbol]) -> bool:
    return any(not expr.sources.isdisjoint(symbols) for expr in exprs)


def _with_form(part: Summand, value: Expr) -> Summand:
    return part.mapped(substitution({_FORM: lambda: value}, value.free))


def _absorbed(part: Summand, law: Summand) -> Summand | None:
    """The mixture in closed form, if it has one."""
    if not part.arguments or _holds([*part.exprs[:3], *part.arguments[1:]], [_FORM]) or not part.is_whole:
        return None
    first, x = part.arguments[0], ref(_FORM)
    if part.family == EXACTLY and first == x:
        return dataclasses.replace(part, family=law.family, arguments=law.arguments, low=law.low, high=law.high)
    if law.family != "Normal":
        return None
    family, spread = ("Normal", ZERO) if part.family == EXACTLY else (part.family, part.arguments[-1])
    if part.family == EXACTLY and is_apply(first, "exp"):
        family, first = "LogNormal", first.args[0]
        if first == x:
            ends = [apply("exp", end) if end != MINUS_INFINITY else ZERO for end in (law.low, law.high)]
            return dataclasses.replace(part, family=family, arguments=law.arguments, low=ends[0], high=ends[1])
    if family not in ("Normal", "MvNormal", "LogNormal") or degree(first, [_FORM]) != 1 or not law.is_whole:
        return None
    variance = add(square(spread), square(mul(derivative(first, _FORM, []), law.arguments[1])))
    return dataclasses.replace(
        part, family=family, arguments=(substitute(first, {_FORM: lambda: law.arguments[0]}), sqrt(variance))
    )


def _cut(part: Summand, law: Summand) -> list[tuple[Summand, Summand]]:
    """The two sides of a threshold in the form, each with its law; or none."""
    for node in walk(*part.exprs):
        if not (is_apply(node, "lt", "le", "min", "max") and degree(gap := sub(*node.args), [_FORM]) == 1):
            continue
        slope = derivative(gap, _FORM, [])
        if isinstance(slope, Const) and slope.value and set(node.free) <= set(free_in(part.exprs)):
            at = neg(div(substitute(gap, {_FORM: lambda: ZERO}), slope))
            operands = [at, law.low, law.high, *law.arguments]
            closed = is_apply(node, "le") == (slope.value > 0)
            below, above = invoke("law_shares", operands, {"below": (), "above": ()}, family=law.family, closed=closed)
            sides = []
            for lower, share in (True, below()), (False, above()):
                less = const(lower == (slope.value > 0))
                value = (
                    less
                    if is_apply(node, "lt", "le")
                    else where(less, *node.args[:: 1 if is_apply(node, "min") else -1])
                )
                narrowed = law.within(MINUS_INFINITY, at) if lower else law.within(at, INFINITY)
                sides.append((part.mapped(partial(replace, changes={node: value})).times(share), narrowed))
            return sides
    return []


def _over_form(part: Summand, law: Summand, depth: int = 0) -> list[Summand]:
    """Integrate the form out, which has this law."""
    if not _holds(part.exprs, [_FORM]):
        return [part]
    if absorbed := _absorbed(part, law):
        return [absorbed]
    if FAMILY_LAWS[law.family].discrete or 2**depth > MOST_PARTS:
        raise Inapplicable("a function of a count, or one with many thresholds, has no nodes")
    if sides := _cut(part, law):
        return [each for side in sides for each in _over_form(*side, depth + 1)]
    _require_smooth(part, [_FORM])
    node = Index("#nodes")
    operands, results = [law.low, law.high, *law.arguments], {"form_nodes": [node.dim], "form_weight": [node.dim]}
    nodes, weight = invoke("law_nodes", operands, results, family=law.family)
    return [_with_form(part, nodes(node)).times(weight(node), (node,), True)]


def _require_smooth(part: Summand, symbols: Collection[Symbol]) -> None:
    if any(is_apply(node, *_STEPS) and _holds([node], symbols) for node in walk(*part.exprs)):
        raise Inapplicable("nodes would miss a step")


def _linear_parts(expr: Expr, symbols: Collection[Symbol]) -> Iterator[Expr]:
    """The largest parts that are linear in `symbols`."""
    if not _holds([expr], symbols):
        return
    if degree(expr, symbols) == 1:
        yield expr
    elif call_of(expr) or isinstance(expr, Sum):
        raise Inapplicable("it enters through several linear forms")
    else:
        for each in expr.args:
            yield from _linear_parts(each, symbols)


class Averager:
    def __init__(self, joint: Joint, posteriors: Sequence[LatentPosterior], target: Target) -> None:
        self.joint, self.posteriors, self.target = joint, posteriors, target
        self.places: dict[LatentPosterior, Places] = {}

    def mixture(self, parts: Sequence[Summand]) -> list[Summand]:
        try:
            return self._mixture(parts)
        except Inapplicable:
            return [linear_mean(self.posteriors, parts)]

    def _mixture(self, parts: Sequence[Summand]) -> list[Summand]:
        self._locate(parts)
        pending: list[_Pending] = [(part, None) for part in parts]
        for posterior in self.posteriors:
            pending = [each for part, law in pending for each in self._step(posterior, part, law)]
            if len(pending) > MOST_PARTS:
                raise Inapplicable("it has too many parts")
        return [_tidied(each) for part, law in pending for each in (_over_form(part, law) if law else [part])]

    def _reads(self, exprs: Sequence[Expr], symbols: Collection[Symbol]) -> set[tuple[Expr, ...]]:
        nodes = walk(*exprs, into_calls=True)
        return {node.args for node in nodes if getattr(node, "array", None) in symbols}

    def _locate(self, parts: Sequence[Summand]) -> None:
        """Find the one unit of each latent that a cell reads, directly or through those that lie under it."""
        exprs = [expr for part in parts for expr in part.exprs]
        above = self.joint.plates.places(self.target.loops)
        for posterior in (each for each in self.posteriors if not isinstance(each, FieldPosterior)):
            unit = posterior.latent.unit
            reads = {read[: len(unit)] for read in self._reads(exprs, posterior.symbols)}
            if not posterior.conditional.block and above.keys() >= set(unit):
                reads.add(tuple(above[index] for index in unit))
            elif not posterior.conditional.block and reads:
                raise Inapplicable("it reads a latent that it does not lie under")
            if len(reads) > 1 or any(
                x.has("latent") or {*x.free} - {*self.target.axes} for read in reads for x in read
            ):
                raise Inapplicable("it reads the latents of several units")
            if reads:
                self.places[posterior] = dict(zip(unit, reads.pop()))

    def _step(self, posterior: LatentPosterior, part: Summand, law: Summand | None) -> list[_Pending]:
        exprs = part.exprs + (law.arguments if law else ())
        if not _holds(exprs, posterior.symbols):
            return [(part, law)]
        if posterior not in self.places and not isinstance(posterior, FieldPosterior):
            raise Inapplicable("it depends on the latents of several units")
        if isinstance(posterior, NormalPosterior | FieldPosterior):
            put = substitution(posterior.outer)
            part, law = part.mapped(put), law and law.mapped(put)
            if (
                law
                and not _holds([*part.exprs, law.arguments[1]], posterior.inner)
                and degree(law.arguments[0], posterior.inner) == 1
            ):
                mean, variance = posterior.moments(law.arguments[0], self.places.get(posterior, {}))
                return [
                    (part, dataclasses.replace(law, arguments=(mean, sqrt(add(square(law.arguments[1]), variance)))))
                ]
        if law:
            return [each for done in _over_form(part, law) for each in self._step_again(posterior, done)]
        if isinstance(posterior, NormalPosterior | FieldPosterior):
            return [self._normal(posterior, part)]
        return [(each, None) for each in self._other(posterior, part)]

    def _step_again(self, posterior: LatentPosterior, part: Summand) -> list[_Pending]:
        if isinstance(posterior, NormalPosterior | FieldPosterior) and _holds(part.exprs, posterior.inner):
            return [self._normal(posterior, part)]
        return self._step(posterior, part, None)

    def _normal(self, posterior: NormalPosterior | FieldPosterior, part: Summand) -> _Pending:
        symbols = posterior.inner
        linears = list(dict.fromkeys(x for expr in part.exprs for x in _linear_parts(expr, symbols)))
        forms: dict[Expr, Expr] = {}
        for linear in linears:
            options = [
                add(sign, offset)
                for sign, offset in ((ref(_FORM), sub(linear, linears[0])), (neg(ref(_FORM)), add(linear, linears[0])))
                if not _holds([offset], symbols)
            ]
            if not options:
                raise Inapplicable("it enters through several linear forms")
            forms[linear] = options[0]
        mean, variance = posterior.moments(linears[0], self.places.get(posterior, {}))
        return part.mapped(partial(replace, changes=forms)), Summand(ONE, "Normal", (mean, sqrt(variance)))

    def _element(self, posterior: LatentPosterior, part: Summand, axes: Sequence[Index]) -> Places:
        """Where the part lies along these axes of the latent, which may go beyond its unit."""
        places, depth = self.places[posterior], len(posterior.latent.unit)
        if len(axes) > depth:
            (read, *others) = {read[depth : len(axes)] for read in self._reads(part.exprs, posterior.symbols)}
            if others or not set(free_in(read)) <= set(self.target.axes + part.atoms):
                raise Inapplicable("it reads several elements")
            return places | dict(zip(axes[depth:], read))
        return places

    def _own_laws(self, posterior: LatentPosterior) -> list[Summand]:
        """Where nothing depends on a latent but its bounds, its posterior is its own law within those."""
        latent, joint = posterior.latent, self.joint
        draw = joint.draw_of(latent.name)
        if not draw or latent.event or _holds(joint.expressions([latent.name]), [latent.symbol]):
            return []
        target = Target(joint.model, joint.plates, draw)
        laws = [law.within(latent.low, latent.high) for law in target.parts(joint.densities)]
        if latent.name == self.target.name:  # whose point masses are parts of their own
            laws = [law for law in laws if law.family != EXACTLY]
        return laws if target.loops == latent.unit and all(law.family in FAMILY_LAWS for law in laws) else []

    def _scalar(self, posterior: LatentPosterior, part: Summand, laws: Sequence[Summand], value: Expr) -> list[Summand]:
        at = partial(replace, changes=self._element(posterior, part, posterior.axes))
        part = part.mapped(substitution({posterior.latent.symbol: lambda *_: value}))
        return [each for law in laws for each in _over_form(part.times(at(law.weight)), law.mapped(at))]

    def _split(self, posterior: SplitPosterior, part: Summand) -> list[Summand]:
        """One of the counts, or their sum."""
        at, (value, *_) = partial(replace, changes=self.places[posterior]), part.arguments
        seen, whole = at(posterior.sum.seen), at(posterior.sum.value)
        means = [at(mean) for mean in posterior.results.values()]
        counts = [at(count) for count in posterior.conditional.values]
        events = [[i for i in count.args[len(posterior.latent.unit) :] if isinstance(i, Index)] for count in counts]
        rate, rest = add(*map(total, events, means)), sub(value, add(*map(total, events, counts)))
        if rest == ZERO:
            given, prior = Summand(seen, EXACTLY, (whole,)), rate
        elif (symbol := symbol_of(value)) in posterior.symbols:
            place = posterior.symbols.index(symbol)
            prior = over(means[place], events[place])(*value.args[len(posterior.latent.unit) :])
            given = Summand(seen, "Binomial", (whole, apply("min", div(prior, apply("max", rate, const(1e-300))), 1)))
        else:
            raise Inapplicable("it is a function of several counts")
        if part.family != EXACTLY or _holds([part.weight], posterior.symbols):
            raise Inapplicable("a count has no nodes")
        laws = given, Summand(apply("not", seen), "Poisson", (prior,))
        return [dataclasses.replace(part.times(x.weight), family=x.family, arguments=x.arguments) for x in laws]

    def _other(self, posterior: LatentPosterior, part: Summand) -> list[Summand]:
        symbol = posterior.latent.symbol
        if isinstance(posterior, FamilyPosterior):
            return self._scalar(posterior, part, [posterior.law], posterior.value(ref(_FORM)))
        if isinstance(posterior, DirichletPosterior):
            alpha, whole = posterior.alpha, posterior.whole
            if part.family == LABELS and degree(mul(part.weight, part.arguments[0]), [symbol]) == 1:
                return [part.mapped(substitution({symbol: over(div(alpha, whole), posterior.axes)}))]
            return self._scalar(posterior, part, [Summand(ONE, "Beta", (alpha, sub(whole, alpha)))], ref(_FORM))
        if isinstance(posterior, SplitPosterior):
            return self._split(posterior, part)
        assert isinstance(posterior, FinitePosterior | NodePosterior)
        smooth = isinstance(posterior, NodePosterior) and not posterior.discrete
        if smooth and (laws := self._own_laws(posterior)):
            return self._scalar(posterior, part, laws, ref(_FORM))
        if smooth and not isinstance(self.target.statement, tree.Draw):
            _require_smooth(part, [symbol])
        if smooth and posterior.event and part.family == EXACTLY and _holds(part.arguments, [symbol]):
            if degree(part.arguments[0], [symbol]) != 1:
                raise Inapplicable("the nodes of a vector are too few")
            part = dataclasses.replace(part, family=BLURRED)
        befores = [latent.before for latent in posterior.latents if latent.before]
        atoms, weight, values = posterior.atoms(_holds(part.exprs, befores))
        weight = replace(weight, self._element(posterior, part, posterior.unit))
        return [part.mapped(substitution(values, atoms)).times(weight, atoms, smooth)]


def _tidied(part: Summand) -> Summand:
    """With the atoms summed out that only the weight tells apart."""
    if part.family.startswith(LABELS):
        return Summand(ONE, part.family, (total(part.atoms, mul(part.weight, part.arguments[0])),))
    used = free_in(part.exprs[1:])
    atoms, nodes = (tuple(index for index in each if index in used) for each in (part.atoms, part.nodes))
    if len(nodes) > MOST_AXES_OF_NODES:
        raise Inapplicable("it has too many nodes")
    weight = total([index for index in part.atoms if index not in atoms], part.weight)
    return dataclasses.replace(part, weight=weight, atoms=atoms, nodes=nodes, covariance=None)
