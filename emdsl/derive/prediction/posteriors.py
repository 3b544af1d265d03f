"""Each rule's conditional distribution, read in the two ways that questions need: to average over, and to draw from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

from emdsl.algebra.build import ONE, ZERO, add, apply, const, delta, div, exp, mul, ref, replace, sqrt, sub, total
from emdsl.algebra.calculus import derivative
from emdsl.algebra.calls import Element, invoke, operand_at, sibling, substitute
from emdsl.algebra.expr import Expr, Index, Operand, Ref, Symbol, call_of, symbol_of, walk
from emdsl.derive.density.joint import Joint
from emdsl.derive.density.plates import Loops
from emdsl.derive.density.terms import Conditional, Hidden, Inapplicable
from emdsl.derive.density.translate import first_step, previous_step
from emdsl.derive.e_step.fields.joint_normal import JOINT_NORMAL
from emdsl.derive.e_step.fields.reads import Reads, summands
from emdsl.derive.e_step.finite import finite_values
from emdsl.derive.prediction.laws import Summand

NOISE = Symbol("noise", "nodes")  # the source of random numbers
Values = dict[Symbol, Element]
Places = dict[Index, Expr]
_INVERSES: dict[str, Callable[[Expr], Expr]] = {"log": exp, "logit": partial(apply, "sigmoid")}


def over(expr: Expr, axes: Sequence[Expr]) -> Element:
    return lambda *at: replace(expr, dict(zip(axes, at)))


def _as_ref(expr: Expr) -> Ref:
    assert isinstance(expr, Ref)
    return expr


def _operands(result: Expr) -> list[Expr]:
    """Those of the call that gave this result, which must be scalars."""
    call = call_of(result)
    assert call
    return [operand_at(_as_ref(result), place, ()) for place in range(len(call.operands))]


class LatentPosterior:
    """Of `latents`, given those that are integrated out later. `unit` and `event` are the axes of the first."""

    def __init__(self, joint: Joint, conditional: Conditional) -> None:
        self.joint, self.conditional, self.results = joint, conditional, conditional.results
        self.latents = [conditional.block or joint.hidden[name] for name in conditional.names]
        self.latent, self.name = self.latents[0], "_".join(conditional.names)
        self.axes: Loops = tuple(each for each in conditional.values[0].args if isinstance(each, Index))
        self.unit, self.event = self.axes, self.axes[:0]
        self.symbols = [symbol for latent in self.latents for symbol in latent.symbols]

    def _has_vector(self, vector: bool) -> None:
        self.unit, self.event = (self.axes[:-1], self.axes[-1:]) if vector else (self.axes, ())

    def _drawn(self, kernel: str, operands: Sequence[Operand | Expr], *cores: Loops, **options: Any) -> list[Expr]:
        """The results of a kernel that draws, each with the axes of a core. A chain's time is among them."""
        unit = tuple(index for index in self.unit[::-1] if index not in cores[0])
        cells = Operand(tuple(i for i in self.unit if i not in unit), add(*[apply("place", i) for i in self.unit]))
        shapes = {f"{self.name}_draw" + f"_{n}" * bool(n): [i.dim for i in core] for n, core in enumerate(cores)}
        found = invoke(kernel, [ref(NOISE), cells, *operands], shapes, unit, pinned=True, name=self.name, **options)
        return [result(*core, *unit) for result, core in zip(found, cores)]

    def draw(self, put: Callable[[Expr], Expr]) -> Values:
        """`put` substitutes the draws of the later latents."""
        raise NotImplementedError

    def _with_steps_before(self, values: Values) -> Values:
        for latent in self.latents:
            if latent.before and latent.time:
                axes = (*latent.unit, *latent.event_indices())
                back = replace(values[latent.symbol](*axes), {latent.time: previous_step(latent.time, latent.time.dim)})
                values[latent.before] = over(back, axes)
        return values


class FinitePosterior(LatentPosterior):
    """`enumerate`, and the chain of finite latents."""

    def __init__(self, joint: Joint, conditional: Conditional) -> None:
        super().__init__(joint, conditional)
        self.single, count = self.results["probability"], len(self.latents)
        self.now: Loops = self.single.args[:count]  # type: ignore[assignment]
        self.pair = self.results.get("probability of a move", ZERO)
        links = [
            node for node in walk(self.pair) if isinstance(node, Ref) and getattr(node.array, "result", "") == "link"
        ]
        self.then: Loops = links[0].args[:count] if links else ()  # type: ignore[assignment]

    def values(self, states: Sequence[Expr], before: bool = False) -> Values:
        def value(latent: Hidden, state: Expr, *at: Expr) -> Expr:
            index, element = finite_values(latent)
            return replace(element(*at), {index: replace(state, dict(zip(latent.unit, at)))})

        return {latent.symbols[before]: partial(value, latent, state) for latent, state in zip(self.latents, states)}

    def atoms(self, looks_back: bool) -> tuple[Loops, Expr, Values]:
        if not looks_back:
            return self.now, self.single, self.values(self.now)
        assert self.latent.time
        starts = mul(ref(first_step(self.latent.time.dim), self.latent.time), *map(delta, self.then, self.now))
        weight = add(self.pair, mul(starts, self.single))
        return self.then + self.now, weight, self.values(self.now) | self.values(self.then, True)

    def draw(self, put: Callable[[Expr], Expr]) -> Values:
        if not (time := self.latent.time):
            return self.values(self._drawn("draw_state", [Operand(self.now, put(self.single))], ()))
        operands = [
            Operand((time,), previous_step(time, time.dim)),
            Operand((*self.now, time), put(self.single)),
            Operand((*self.then, *self.now, time), put(self.pair)),
        ]
        paths = self._drawn("draw_path", operands, *[(time,)] * len(self.now), states=len(self.now))
        return self._with_steps_before(self.values(paths))


class NodePosterior(LatentPosterior):
    """`quadrature`."""

    def __init__(self, joint: Joint, conditional: Conditional) -> None:
        super().__init__(joint, conditional)
        self.nodes, self.weight = _as_ref(self.results["node"]), self.results["weight of a node"]
        self._has_vector(len(getattr(self.nodes.array, "core", ())) > 1)
        self.node: Index = self.nodes.args[len(self.event)]  # type: ignore[assignment]
        self.discrete = self.latent.support == "count"

    def atoms(self, looks_back: bool) -> tuple[Loops, Expr, Values]:
        return (self.node,), self.weight, {self.latent.symbol: over(self.nodes, self.axes)}

    def draw(self, put: Callable[[Expr], Expr]) -> Values:
        node = (self.node,)
        operands = [Operand(self.event + node, put(self.nodes)), Operand(node, put(self.weight))]
        if self.event:
            (drawn,) = self._drawn("draw_vector_node", operands, self.event)
        else:
            width = Operand(node, put(sibling(self.nodes, "log_weight", node)))
            bounds = put(self.latent.low), put(self.latent.high)
            (drawn,) = self._drawn("draw_node", [*operands, width, *bounds], (), discrete=self.discrete)
        return {self.latent.symbol: over(drawn, self.axes)}


class FamilyPosterior(LatentPosterior):
    """A scalar of a named family: `law` is that of `symbol`, of which the latent is the function `value`."""

    def __init__(self, joint: Joint, conditional: Conditional) -> None:
        super().__init__(joint, conditional)
        result, family = next(iter(self.results.values())), conditional.family
        self.value: Callable[[Expr], Expr] = add if symbol_of(conditional.values[0]) == self.latent.symbol else exp
        if family == "Beta":
            self.law = Summand(ONE, family, (conditional.quantities["a"], conditional.quantities["b"]))
        elif family == "Truncated Normal":
            centre, precision, low, high = _operands(result)
            self.law = Summand(ONE, "Normal", (centre, div(1, sqrt(precision))), low, high)
        else:
            shape, rate, *bounds = _operands(result)
            self.law = Summand(ONE, family.removeprefix("Truncated "), (shape, rate), *bounds[:2])  # type: ignore[arg-type]

    def draw(self, put: Callable[[Expr], Expr]) -> Values:
        law = self.law.mapped(put)
        (drawn,) = self._drawn("draw_law", [law.low, law.high, *law.arguments], (), family=law.family)
        return {self.latent.symbol: over(self.value(drawn), self.axes)}


class DirichletPosterior(LatentPosterior):
    def __init__(self, joint: Joint, conditional: Conditional) -> None:
        super().__init__(joint, conditional)
        self._has_vector(True)
        self.alpha, other = conditional.quantities["alpha"], Index(self.event[0].dim)
        self.whole = total([other], replace(self.alpha, {self.event[0]: other}))

    def draw(self, put: Callable[[Expr], Expr]) -> Values:
        (drawn,) = self._drawn("draw_dirichlet", [Operand(self.event, put(self.alpha))], self.event)
        return {self.latent.symbol: over(drawn, self.axes)}


class SplitPosterior(LatentPosterior):
    """`split`."""

    def __init__(self, joint: Joint, conditional: Conditional) -> None:
        super().__init__(joint, conditional)
        self.unit, self.sum = self.latent.unit, next(each for each in joint.sums if self.latent in each.members)

    def draw(self, put: Callable[[Expr], Expr]) -> Values:
        events: list[Loops] = [value.args[len(self.unit) :] for value in self.conditional.values]  # type: ignore[misc]
        means = [Operand(event, put(mean)) for event, mean in zip(events, self.results.values())]
        operands: list[Operand | Expr] = [put(self.sum.value), self.sum.seen, *means]
        counts = self._drawn("draw_split", operands, *events, is_vector=tuple(map(bool, events)))
        return {
            latent.symbol: over(count, value.args)
            for latent, count, value in zip(self.latents, counts, self.conditional.values)
        }


class NormalPosterior(LatentPosterior):
    """A normal number, vector or chain. `inner` are the normal symbols, and `outer` gives the latents from those."""

    def __init__(self, joint: Joint, conditional: Conditional) -> None:
        super().__init__(joint, conditional)
        self.mean, *spreads = self.results.values()
        self.spread, self.lag = spreads[0], spreads[-1]
        self.other = tuple(index for index in self.spread.free if index not in self.axes)
        self._has_vector(bool(self.other))
        self.now = symbol_of(conditional.values[0]) or self.latent.symbol
        self.time = self.latent.time
        self.inner = [self.now, dataclasses.replace(self.now, name=f"{self.now.name}#before")][: 1 + bool(self.time)]
        self.outer: Values = {}
        for place, latent in enumerate(self.latents):
            for symbol, inner in zip(latent.symbols, self.inner):
                if len(self.latents) > 1:
                    self.outer[symbol] = partial(lambda inner, place, *at: ref(inner, *at, const(place)), inner, place)
                elif symbol != inner:
                    self.outer[symbol] = partial(lambda inner, *at: exp(ref(inner, *at)), inner)

    @property
    def means(self) -> Values:
        return self._values(self.mean)

    def _back(self, expr: Expr) -> Expr:
        return replace(expr, {self.time: previous_step(self.time, self.time.dim)}) if self.time else expr

    def _values(self, now: Expr) -> Values:
        return {symbol: over(value, self.axes) for symbol, value in zip(self.inner, (now, self._back(now)))}

    def moments(self, linear: Expr, places: Places) -> tuple[Expr, Expr]:
        """The mean and the variance of a linear form of the unit at `places`."""
        extra = self.axes[len(self.latent.unit) : len(self.unit)]  # along which the elements are independent
        left = [derivative(linear, symbol, [*extra, *self.event]) for symbol in self.inner]
        right = [derivative(linear, symbol, [*extra, *self.other]) for symbol in self.inner]
        pairs = [(0, 0, self.spread), (1, 1, self._back(self.spread)), (1, 0, mul(2, self.lag))]
        terms = [mul(left[a], right[b], replace(value, places)) for a, b, value in pairs if a < len(self.inner)]
        variance = add(*[total([*extra, *self.event, *self.other], term) for term in terms])
        return substitute(linear, self.means), variance

    def draw(self, put: Callable[[Expr], Expr]) -> Values:
        time, matrix = (self.time,) if self.time else (), self.event + self.other
        operands = [Operand(self.event + time, put(self.mean)), Operand(matrix + time, put(self.spread))]
        if self.time:
            operands += [Operand(matrix + time, put(self.lag)), Operand(time, previous_step(self.time, self.time.dim))]
        kernel = "draw_normal_path" if time else "draw_normal"
        return _in_terms_of(self, self._values(*self._drawn(kernel, operands, self.event + time, vector=bool(matrix))))


class FieldPosterior(LatentPosterior):
    """`joint normal`."""

    def __init__(self, joint: Joint, conditional: Conditional) -> None:
        super().__init__(joint, conditional)
        self.inner = [symbol_of(value) or latent.symbol for value, latent in zip(conditional.values, self.latents)]
        self.outer: Values = {
            latent.symbol: partial(lambda f, inner, *at: f(ref(inner, *at)), _INVERSES[inner.name.split("_")[0]], inner)
            for latent, inner in zip(self.latents, self.inner)
            if inner != latent.symbol
        }
        means = [self.results[f"mean of {symbol.name}"] for symbol in self.inner]
        looked_up = [_as_ref(operand_at(_as_ref(mean), 0, ())) for mean in means]
        axes = [value.args for value in conditional.values]
        self.means: Values = dict(zip(self.inner, map(over, means, axes)))
        self.numbers: Values = {s: over(each.args[0], at) for s, each, at in zip(self.inner, looked_up, axes)}
        self.field = sibling(looked_up[0], "field", ())
        entry = (Index("#entries"),)
        self.covariances = Operand(entry, sibling(looked_up[0], "covariances", entry))

    def _slopes(self, linear: Expr) -> Iterator[tuple[Loops, Expr, Expr]]:
        """The indices that each read is summed over, its element's number, and its slope."""
        for bound, part in summands(Reads(self.inner).opened_out(linear), self.inner):
            reads = [node for node in walk(part) if symbol_of(node) in self.inner]
            at_zero: dict[Expr, Expr] = dict.fromkeys(reads, ZERO)
            for read in reads:
                if not set(read.free) <= set(part.free):
                    raise Inapplicable("a sum over its elements stands inside a choice")
                slope = sub(replace(part, at_zero | {read: ONE}), replace(part, at_zero))
                yield bound, substitute(read, self.numbers), slope

    def moments(self, linear: Expr, places: Places) -> tuple[Expr, Expr]:
        terms = []
        for (left, first, a), (right, second, b) in product(list(self._slopes(linear)), list(self._slopes(linear))):
            (between,) = invoke(
                "field_covariance", [self.field, self.covariances, first, second], {f"{self.name}_covariance": ()}
            )
            terms.append(total(left + right, mul(a, b, between())))
        return substitute(linear, self.means), add(*terms)

    def draw(self, put: Callable[[Expr], Expr]) -> Values:
        (drawn,) = invoke("draw_field", [ref(NOISE), put(self.field)], {"all_draws": ["#elements"]}, name=self.name)
        values: Values = {s: partial(lambda f, *at: drawn(f(*at)), numbers) for s, numbers in self.numbers.items()}
        return _in_terms_of(self, values)


def _in_terms_of(posterior: NormalPosterior | FieldPosterior, inner: Values) -> Values:
    def outer(value: Element, *at: Expr) -> Expr:
        return substitute(value(*at), inner)

    return inner | {symbol: partial(outer, value) for symbol, value in posterior.outer.items()}


def posterior_of(joint: Joint, conditional: Conditional) -> LatentPosterior:
    by_rule = {"quadrature": NodePosterior, "split": SplitPosterior, JOINT_NORMAL: FieldPosterior}
    by_family = {
        **dict.fromkeys(["Categorical", "Markov chain"], FinitePosterior),
        **dict.fromkeys(["Normal", "MvNormal", "Normal chain"], NormalPosterior),
        "Dirichlet": DirichletPosterior,
    }
    return (by_rule.get(conditional.rule) or by_family.get(conditional.family, FamilyPosterior))(joint, conditional)


def joint_draw(posteriors: Sequence[LatentPosterior]) -> Callable[[Expr], Expr]:
    """The elimination run backwards. Gives the function that puts the draws in an expression."""
    values: Values = {}
    for posterior in reversed(posteriors):
        values = values | posterior.draw(partial(substitute, values=values))
    return partial(substitute, values=values)
