"""The law of each observation, latent and `let`, given the variables that it depends on, cell by cell."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from emdsl.algebra.build import INFINITY, MINUS_INFINITY, ONE, ZERO, add, apply, delta, exp, mul, ref, sqrt, sub, total
from emdsl.algebra.calls import invoke
from emdsl.algebra.expr import Expr, Index, Operand, Symbol
from emdsl.derive.density.distributions import Densities, Value
from emdsl.derive.density.plates import Loops, Plates
from emdsl.derive.density.translate import Scope
from emdsl.language import model as tree
from emdsl.runtime.kernels.laws import EXACTLY, FAMILY_LAWS, GIVEN_STEP, LABELS, ON_A_CIRCLE


@dataclass(frozen=True)
class Summand:
    """One summand of a distribution: `weight` times a family, truncated, and summed over the indices `atoms`."""

    weight: Expr
    family: str
    arguments: tuple[Expr, ...]
    low: Expr = MINUS_INFINITY
    high: Expr = INFINITY
    atoms: Loops = ()
    nodes: Loops = ()  # those of the atoms that stand for a continuum
    covariance: Operand | None = None  # of a normal vector's cells

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.weight, self.low, self.high, *self.arguments

    @property
    def is_whole(self) -> bool:
        return (self.low, self.high) == (MINUS_INFINITY, INFINITY)

    def mapped(self, change: Callable[[Expr], Expr]) -> Summand:
        weight, low, high, *arguments = map(change, self.exprs)
        return replace(self, weight=weight, low=low, high=high, arguments=tuple(arguments))

    def times(self, weight: Expr, atoms: Loops = (), smooth: bool = False) -> Summand:
        return replace(
            self, weight=mul(self.weight, weight), atoms=self.atoms + atoms, nodes=self.nodes + atoms * smooth
        )

    def within(self, low: Expr, high: Expr) -> Summand:
        return replace(self, low=apply("max", self.low, low), high=apply("min", self.high, high))


class Target:
    """A variable or a `let`. Its cells have the axes `loops` and `own`, and its probabilities `label` too."""

    def __init__(self, model: tree.Model, plates: Plates, statement: tree.Draw | tree.Equals | tree.Derived) -> None:
        self.name, self.statement, self.plates = statement.name, statement, plates
        if isinstance(statement, tree.Derived):
            loops = tuple(map(tree.Loop, statement.indices))
            shape, self.labels, self.support = statement.value.shape, statement.value.labels, "real"
        else:
            variable, loops = model.variables[statement.name], statement.loops
            shape, self.labels, self.support = variable.dims[len(loops) :], variable.labels, variable.support
        self.loops, self.own = plates.loops(loops), tuple(map(Index, shape))
        self.scope: Scope = {loop.index.name: index for loop, index in zip(loops, self.loops)}
        self.label: Loops = (Index(self.labels),) if self.labels else ()

    @property
    def axes(self) -> Loops:
        return (*self.label, *self.loops, *self.own)

    def exactly(self, value: Expr) -> Summand:
        return Summand(ONE, LABELS, (delta(value, *self.label),)) if self.label else Summand(ONE, EXACTLY, (value,))

    def parts(self, densities: Densities) -> list[Summand]:
        """For each cell, just one of these applies."""
        statement = self.statement
        if not isinstance(statement, tree.Draw):
            value = densities.translate(statement.value, self.scope, *self.own)
            if self.labels and not statement.value.labels:
                numbers = ref(densities.translate.numbers(self.labels), *self.label)
                return [Summand(ONE, LABELS, (apply("eq", value, numbers),))]
            return [self.exactly(value)]
        if not statement.initially:
            return list(self.branches(densities, statement.distribution))
        early = densities.translate.initial_steps(statement, self.scope)
        laws = (statement.initially, early), (statement.distribution, apply("not", early))
        return [part.times(applies) for law, applies in laws for part in self.branches(densities, law)]

    def branches(self, densities: Densities, law: tree.Distribution) -> Iterator[Summand]:
        translate = densities.translate
        if isinstance(law, tree.Either):
            holds = translate(law.condition, self.scope)
            for branch, applies in (law.then, holds), (law.otherwise, apply("not", holds)):
                yield from (part.times(applies) for part in self.branches(densities, branch))
        elif isinstance(law, tree.Named) and law.name == tree.GIVEN:
            part = self.exactly(ref(translate.symbols[self.name], *self.loops, *self.own))
            yield replace(part, family=part.family + GIVEN_STEP)
        elif isinstance(law, tree.Named) and law.name == tree.EXACTLY:
            yield self.exactly(translate(law.arguments[0], self.scope, *self.own))
        elif self.label:
            yield Summand(ONE, LABELS, (self._probability(densities, law),))
        elif self.own:
            assert isinstance(law, tree.Named)
            yield self._element(densities, law)
        else:
            yield from self._scalar(densities, law)

    def _probability(self, densities: Densities, law: tree.Distribution) -> Expr:
        (label,), labels = self.label, str(self.labels)
        if (
            isinstance(law, tree.Named)
            and law.name == "Bernoulli"
            and law.name not in densities.translate.model.distributions
        ):
            p, number = densities.arguments(law, self.scope)[0](), ref(densities.translate.numbers(labels), label)
            return add(mul(apply("eq", number, 1), p), mul(apply("eq", number, 0), sub(1, p)))
        return exp(densities.log_density(law, self.scope, Value(lambda: label, (), self.support, labels, timed=ZERO)))

    def _element(self, densities: Densities, law: tree.Named) -> Summand:
        """The marginal law of one element of a vector, or of the diagonal of a matrix."""
        first, *others = densities.arguments(law, self.scope)
        here, other = self.own[-1], Index(self.own[-1].dim)
        if law.name == "MvNormal":
            spread = Operand((other,), others[0](other, here))
            return Summand(ONE, "MvNormal", (first(here), sqrt(others[0](here, here))), covariance=spread)
        if law.name == "Dirichlet":
            return Summand(ONE, "Dirichlet", (first(here), sub(total([other], first(other)), first(here))))
        if law.name == "Multinomial":
            return Summand(ONE, "Multinomial", (ONE, first(here)))  # the runtime knows each total
        return Summand(ONE, law.name, ())

    def _scalar(self, densities: Densities, law: tree.Distribution, *bounds: Expr) -> Iterator[Summand]:
        low, high = bounds or (MINUS_INFINITY, INFINITY)
        if isinstance(law, tree.Truncated):
            low = apply("max", low, densities.bound(law.low, self.scope, MINUS_INFINITY))
            high = apply("min", high, densities.bound(law.high, self.scope, INFINITY))
            yield from self._scalar(densities, law.inner, low, high)
        elif isinstance(law, tree.Either):
            holds = densities.translate(law.condition, self.scope)
            for branch, applies in (law.then, holds), (law.otherwise, apply("not", holds)):
                yield from (part.times(applies) for part in self._scalar(densities, branch, low, high))
        else:
            arguments = tuple(argument() for argument in densities.arguments(law, self.scope))
            if law.name in FAMILY_LAWS and law.name not in densities.translate.model.distributions:
                yield Summand(ONE, law.name, arguments, low, high)
            else:
                yield self._on_nodes(densities, law, arguments, low, high)

    def _on_nodes(self, densities: Densities, law: tree.Named, arguments: tuple[Expr, ...], *bounds: Expr) -> Summand:
        """A distribution of which only the density is known becomes the nodes of its quadrature."""
        scalar, node = densities.scalar(law.name), Index("#nodes")
        assert scalar
        sign = "any" if scalar.support in ("real", "angle") else "nonnegative"
        value, discrete = Symbol(f"{self.name}_value", "latent", sign=sign), scalar.support in ("count", "binary")  # type: ignore[arg-type]
        start, end = densities.limits(law, self.scope)
        nodes, log_weight = invoke(
            "interval_nodes",
            [
                densities.kernel(law.name, ref(value), *arguments),
                apply("max", bounds[0], start),
                apply("min", bounds[1], end),
            ],
            {f"{self.name}_support": (node.dim,), f"{self.name}_support_log_weight": (node.dim,)},
            integrand=value,
            discrete=discrete,
        )
        logs = Operand((node,), add(densities.kernel(law.name, nodes(node), *arguments), log_weight(node)))
        (log_share,) = invoke("log_softmax", [logs], {f"{self.name}_log_share": (node.dim,)})
        angle = scalar.support == "angle"
        return Summand(ONE, EXACTLY + ON_A_CIRCLE * angle, (nodes(node), *arguments[:angle])).times(
            exp(log_share(node)), (node,), not discrete
        )
