"""The log density of a `DIST` in a statement: named, chosen by a condition, or truncated."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from emdsl.algebra.build import (
    HALF,
    INFINITY,
    MINUS_INFINITY,
    ONE,
    PI,
    ZERO,
    add,
    apply,
    const,
    delta,
    exp,
    log,
    mul,
    neg,
    ref,
    sub,
    where,
    whole_number,
)
from emdsl.algebra.calls import Element, invoke, substitute
from emdsl.algebra.exponentials import jump_probabilities
from emdsl.algebra.expr import Const, Expr, Index, Operand, Sign, Symbol, free_in, is_apply, symbol_of, terms_of
from emdsl.algebra.matrices import diagonal_of
from emdsl.algebra.sides import both_sides
from emdsl.derive.density.densities import (
    ARRAYS,
    RANKS,
    SCALARS,
    Scalar,
    in_support,
    independent_normals,
    support_limits,
)
from emdsl.derive.density.domains import Domains, Margin
from emdsl.derive.density.normalising import Argument, Normalised, normalised
from emdsl.derive.density.points import idle_density
from emdsl.derive.density.translate import Scope, Translator
from emdsl.language import model as tree
from emdsl.language.catalog import FAMILIES
from emdsl.language.errors import ModelError
from emdsl.language.trees import named_parts, uses_in

MOST_CHECKED_VARIANCES = 50
MOST_EXCLUDED_COUNTS = 8  # a truncation that leaves out no more than this is summed term by term


@dataclass(frozen=True)
class Value:
    """What a distribution is evaluated at."""

    at: Element
    dims: tuple[str, ...]  # its own axes
    support: str
    labels: str | None = None
    hidden: bool = False  # a latent is kept inside its limits by the rule that eliminates it, not by its density
    element: Index | None = None  # of a vector of independent elements, the one whose density is wanted
    idle: bool = False  # where a point mass applies, as points.py describes
    seen: Expr = ONE  # 0 at a step of a chain where nothing is recorded
    timed: Expr = ONE  # 0 at the steps after a sequence's last record, where the time of a death is not known


def masked(mask: Expr, expr: Expr) -> Expr:
    return add(*[mul(mask, term) for term in terms_of(add(expr))])


def either(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return add(masked(condition, then), masked(apply("not", condition), otherwise))


def _chosen(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """Of a user's choice, whose other side need not be valid."""
    return either(condition, *both_sides(condition, then, otherwise))


class Densities:
    def __init__(self, translate: Translator) -> None:
        self.translate, self.domains = translate, Domains(translate)
        self.divided: dict[str, str] = {}  # users' distributions whose integral is not 1, with how it is found

    def rank(self, distribution: tree.Distribution) -> int:
        name = next(named_parts(distribution)).name
        return 0 if name in self.translate.model.distributions else RANKS.get(name, 0)

    def scalar(self, name: str) -> Scalar | None:
        user = self.translate.model.distributions.get(name)
        if user is None:
            return SCALARS.get(name)

        return Scalar(user.support, partial(self._own_density, user))

    def _normalised(self, user: tree.UserDistribution, values: Sequence[Expr]) -> tuple[Normalised, dict[Symbol, Expr]]:
        """The density in terms of stand-ins, and the argument that each stands for."""
        variables, actual, arguments = self.translate.model.variables, {}, []
        scope: dict[str, Expr] = {}
        for name, value in zip(user.parameters, values):
            low, high = self.domains.ranges(value)
            sign: Sign = "any" if low < 0 else "unit" if high <= 1 else "nonnegative"
            formal = Symbol(f"argument {len(scope)}, {sign}", "nodes", sign=sign)
            scope[name] = value if isinstance(value, Const) else ref(formal)
            actual[formal] = value
            arguments.append(Argument(ref(formal), (low, high), _is_count(value, variables)))
        for name in dict.fromkeys(use.name for use in uses_in(user.log_density)):
            if name != user.variable and name not in scope:  # a const, which `--set` can change
                setting = variables[name].value
                span = (0.0, math.inf) if setting >= 0 else (-math.inf, 0.0)
                arguments.append(Argument(ref(self.translate.symbols[name]), span, float(setting).is_integer()))
        x = ref(_stand_in(user.support))
        written = _finite_logs(self.translate(user.log_density, scope | {user.variable: x}))
        found = normalised(written, x, user.support, tuple(arguments))
        draws = [each for each in self.translate.model.statements if isinstance(each, tree.Draw)]
        laws = [law for draw in draws for law in (draw.distribution, draw.initially) if law]
        if found.method == "divergent" and all(part.name != user.name for law in laws for part in named_parts(law)):
            found = Normalised("as written", written, found.positives)  # an improper prior only penalises
        if found.method == "divergent":
            raise ModelError(
                user.span,
                f"the density of '{user.name}' has no finite integral, so it is not that of a distribution",
                "The expression is the logarithm of the density. Check its signs, and its support after 'on'.",
            )
        if found.method != "as written":
            self.divided[user.name] = found.method
        return found, actual

    def _own_density(self, user: tree.UserDistribution, x: Expr, *values: Expr) -> Expr:
        found, actual = self._normalised(user, values)

        def value(expr: Expr, at: Expr) -> Expr:
            return _with_values(expr, {**actual, _stand_in(user.support): at})

        if found.method != "quadrature":
            return value(found.log_density, x)
        mass = _log_integral(partial(value, found.standard), user.support, *support_limits(user.support), user.name)
        return sub(value(found.log_density, x), mass)

    def kernel(self, name: str, x: Expr, *values: Expr) -> Expr:
        """A scalar's log density, up to a term that does not hold `x`."""
        if (user := self.translate.model.distributions.get(name)) is None:
            return SCALARS[name].log_density(x, *values)
        found, actual = self._normalised(user, values)
        return _with_values(found.log_density, {**actual, _stand_in(user.support): x})

    def margins(self, distribution: tree.Distribution, scope: Scope) -> Iterator[Margin]:
        """What must not be negative, for the arguments to lie in their domains."""
        if isinstance(distribution, tree.Either):
            condition = self.translate(distribution.condition, scope)
            for branch, holds in (distribution.then, condition), (distribution.otherwise, apply("not", condition)):
                yield from (margin.only_if(holds) for margin in self.margins(branch, scope))
        elif isinstance(distribution, tree.Truncated):
            yield from self.margins(distribution.inner, scope)
        elif user := self.translate.model.distributions.get(distribution.name):
            found, actual = self._normalised(user, [argument() for argument in self.arguments(distribution, scope)])
            for each in found.positives:
                yield from self.domains.at_least_zero(_with_values(each, actual))
        elif distribution.name in FAMILIES:
            needs = FAMILIES[distribution.name].arguments.values()
            for node, value, need in zip(distribution.arguments, self.arguments(distribution, scope), needs):
                yield from self.domains.of_argument(node, value, need)

    def arguments(self, distribution: tree.Named, scope: Scope) -> list[Element]:
        return [lambda *at, node=node: self.translate(node, scope, *at) for node in distribution.arguments]

    def bound(self, node: tree.Node, scope: Scope, absent: Expr) -> Expr:
        """A bound, which is `absent` where it comes from an empty cell."""
        value = self.translate(node, scope)
        return _where_empty(value, absent)

    def _bounds(self, distribution: tree.Truncated, scope: Scope) -> tuple[Expr, Expr]:
        return self.bound(distribution.low, scope, MINUS_INFINITY), self.bound(distribution.high, scope, INFINITY)

    def limits(self, distribution: tree.Distribution, scope: Scope) -> tuple[Expr, Expr]:
        """The least and greatest value of a scalar that is not a label."""
        if isinstance(distribution, tree.Either):
            condition = self.translate(distribution.condition, scope)
            (a, b), (c, d) = self.limits(distribution.then, scope), self.limits(distribution.otherwise, scope)
            return where(condition, a, c), where(condition, b, d)
        if isinstance(distribution, tree.Truncated):
            (low, high), (start, end) = self._bounds(distribution, scope), self.limits(distribution.inner, scope)
            return apply("max", low, start), apply("min", high, end)
        scalar = self.scalar(distribution.name)
        if scalar and scalar.limits:
            return scalar.limits(*[argument() for argument in self.arguments(distribution, scope)])
        if scalar and scalar.support == "angle":
            return neg(PI), PI
        return support_limits(scalar.support if scalar else "real")

    def is_diagonal(self, normal: tree.Named, scope: Scope, dim: str) -> bool:
        row, column = Index(dim), Index(dim)
        return diagonal_of(self.translate(normal.arguments[1], scope, row, column), row, column) is not None

    def _shielded(self, x: Value, branch: tree.Distribution, holds: Expr) -> Value:
        """Where the other branch holds, a latent may leave this one's support, and 0 times its formula is then NaN."""
        supports = [scalar.support for part in named_parts(branch) if (scalar := self.scalar(part.name))]
        if (
            not x.hidden
            or x.support == "count"
            or all(support_limits(s) == support_limits(x.support) for s in supports)
        ):
            return x
        return dataclasses.replace(x, at=lambda: where(holds, x.at(), HALF))

    def log_density(self, distribution: tree.Distribution, scope: Scope, x: Value) -> Expr:
        if isinstance(distribution, tree.Either):
            condition = self.translate(distribution.condition, scope)
            sides = (distribution.then, condition), (distribution.otherwise, apply("not", condition))
            return _chosen(condition, *(self.log_density(d, scope, self._shielded(x, d, holds)) for d, holds in sides))
        if isinstance(distribution, tree.Truncated):
            low, high = self._bounds(distribution, scope)
            inside = ZERO if x.hidden else _log_between(low, self._number(x), high)
            whole = self.log_density(distribution.inner, scope, x)
            return sub(add(whole, inside), self.log_mass(distribution.inner, scope, low, high))
        arguments = self.arguments(distribution, scope)
        if distribution.name == tree.GIVEN:
            return ZERO
        if distribution.name == tree.EXACTLY:
            if x.idle:
                return idle_density(x.at, x.dims, x.support)
            return log(delta(x.at(), arguments[0]()) if x.labels else apply("eq", x.at(), arguments[0]()))
        scalar = self.scalar(distribution.name)
        if distribution.name == "MvNormal" and not scalar:
            self._require_spread(distribution, arguments[1])
        if scalar is None:
            if distribution.name == "Jump":
                return add(log(self.jump(distribution, scope, x.at(), x.timed)), _no_unseen_death(x, *arguments))
            if x.element:
                return independent_normals(x.at, x.element, *arguments) or ZERO
            return ARRAYS[distribution.name](x.at, x.dims or distribution.arguments[-1].shape, *arguments)
        number, values, inside = self._number(x), [argument() for argument in arguments], ZERO
        if not x.hidden and scalar.limits and scalar.support != "count":
            low, high = scalar.limits(*values)
            inside = _log_between(low, number, high)
        if not x.hidden and not _covers(scalar.support, x.support):
            # Outside this branch's support the formula may not be a number, so it sees a harmless value instead.
            allowed = in_support(number, scalar.support)
            number, inside = (
                where(allowed, number, ZERO if scalar.support in ("count", "binary") else HALF),
                log(allowed),
            )
        return add(scalar.log_density(number, *values), inside)

    def jump(self, named: tree.Named, scope: Scope, end: Expr, timed: Expr) -> Expr:
        """The probability of the state `end`; or where it is `timed`, the density of a death."""
        matrix, start, time, *dead = self.arguments(named, scope)
        row, column = map(Index, named.arguments[0].shape)
        death = (dead[0](), timed) if dead else ()
        return jump_probabilities(matrix(row, column), row, column, time(), *death)(start(), end)

    def _require_spread(self, normal: tree.Named, cov: Element) -> None:
        size = self.translate.fixed_size(normal.arguments[1].shape[0]) or 0
        if any(cov(const(n), const(n)) == ZERO for n in range(min(size, MOST_CHECKED_VARIANCES))):
            raise ModelError(
                normal.arguments[1].span,
                "this covariance has a variance of 0, so the vector has no density",
                "Give every element some noise. An exact copy of an earlier step cannot be part of a state.",
            )

    def _number(self, x: Value) -> Expr:
        return ref(self.translate.numbers(x.labels), x.at()) if x.labels else x.at()

    def closed_log_mass(self, distribution: tree.Distribution, scope: Scope, low: Expr, high: Expr) -> Expr | None:
        if isinstance(distribution, tree.Either):
            a, b = (
                self.closed_log_mass(part, scope, low, high) for part in (distribution.then, distribution.otherwise)
            )
            return a and b and _chosen(self.translate(distribution.condition, scope), a, b)
        if isinstance(distribution, tree.Truncated):
            start, end = self._bounds(distribution, scope)
            part = self.closed_log_mass(distribution.inner, scope, apply("max", low, start), apply("min", high, end))
            whole = self.closed_log_mass(distribution.inner, scope, start, end)
            return part and whole and sub(part, whole)
        if (scalar := self.scalar(distribution.name)) is None:
            return None
        values = [argument() for argument in self.arguments(distribution, scope)]
        if scalar.log_mass:
            if scalar.support == "count":
                low, high = neg(apply("floor", neg(low))), apply("floor", high)
            return scalar.log_mass(low, high, *values)
        least = whole_number(low)
        if scalar.support == "count" and high == INFINITY and least is not None and least <= MOST_EXCLUDED_COUNTS:
            logs = [scalar.log_density(const(count), *values) for count in range(least)]
            if not logs:
                return ZERO
            return apply("log1mexp", neg(logs[0] if len(logs) == 1 else log(add(*map(exp, logs)))))
        return None

    def log_mass(self, distribution: tree.Distribution, scope: Scope, low: Expr, high: Expr) -> Expr:
        """The log probability of the closed interval from `low` to `high`."""
        if isinstance(distribution, tree.Either):
            masses = (self.log_mass(branch, scope, low, high) for branch in (distribution.then, distribution.otherwise))
            return _chosen(self.translate(distribution.condition, scope), *masses)
        if (closed := self.closed_log_mass(distribution, scope, low, high)) is not None:
            return closed
        scalar = self.scalar(next(named_parts(distribution)).name)
        if scalar is None:
            raise ModelError(distribution.span, "only a distribution over numbers can be truncated")
        start, end = self.limits(distribution, scope)

        def density(at: Expr) -> Expr:
            return self.log_density(distribution, scope, Value(lambda: at, (), scalar.support, hidden=True))

        low, high = apply("max", low, start), apply("min", high, end)
        return _log_integral(density, scalar.support, low, high, scalar.support)


def _no_unseen_death(x: Value, matrix: Element, start: Element, time: Element, dead: Element | None = None) -> Expr:
    """Where deaths have exact times, a step with no record is not one, and so is as good as left out."""
    dies = mul(delta(x.at(), dead()), apply("not", delta(start(), dead()))) if dead else ZERO
    return mul(apply("not", x.seen), x.timed, log(apply("not", dies)))


def _stand_in(support: str, name: str = "value") -> Symbol:
    sign: Sign = "any" if support in ("real", "angle") else "unit" if support == "open_unit" else "nonnegative"
    return Symbol(name, "latent", sign=sign)


def _log_integral(log_density: Callable[[Expr], Expr], support: str, low: Expr, high: Expr, name: str) -> Expr:
    """By quadrature. Its derivatives by the parameters are those of the weighted sum over the nodes."""
    dummy, node = _stand_in(support, f"{name}_value"), Index("#nodes")
    nodes, log_weight = invoke(
        "interval_nodes",
        [log_density(ref(dummy)), low, high],
        {f"{name}_nodes": ("#nodes",), f"{name}_log_weight": ("#nodes",)},
        integrand=dummy,
        discrete=support in ("count", "binary"),
    )
    weighted = Operand((node,), add(log_density(nodes(node)), log_weight(node)))
    return invoke("log_sum_exp", [weighted], {"log_mass": ()})[0]()


def _with_values(expr: Expr, values: Mapping[Symbol, Expr]) -> Expr:
    elements: dict[Symbol, Element] = {symbol: partial(add, value) for symbol, value in values.items()}
    return substitute(expr, elements, free_in(values.values()))


def _is_count(value: Expr, variables: Mapping[str, tree.Variable]) -> bool:
    symbol = symbol_of(value)
    variable = variables.get(symbol.name) if symbol else None
    if variable and variable.role == "const":
        return float(variable.value).is_integer()
    return bool(symbol and symbol.role == "numbers") or bool(variable and variable.support in ("count", "binary"))


def _where_empty(bound: Expr, absent: Expr) -> Expr:
    if is_apply(bound, "where"):
        return where(bound.args[0], *[_where_empty(option, absent) for option in bound.args[1:]])
    return where(apply("isnan", bound), absent, bound) if bound.has("data") else bound


def _covers(wide: str, narrow: str) -> bool:
    """Whether every value in the support `narrow` is in `wide`."""
    wider = {
        "nonnegative": ("positive", "unit", "open_unit", "count", "binary"),
        "positive": ("open_unit",),
        "unit": ("open_unit", "binary"),
        "count": ("binary",),
    }
    return wide in ("real", "angle", narrow) or narrow in wider.get(wide, ())


def _log_between(low: Expr, x: Expr, high: Expr) -> Expr:
    return log(mul(apply("le", low, x), apply("le", x, high)))


def _finite_logs(density: Expr) -> Expr:
    """Write a user's `-inf` as log 0, which stays finite in products."""
    if density == MINUS_INFINITY:
        return log(ZERO)
    if is_apply(density, "where"):
        return where(density.args[0], *map(_finite_logs, density.args[1:]))
    return add(*map(_finite_logs, density.args)) if len(terms_of(density)) > 1 else density
