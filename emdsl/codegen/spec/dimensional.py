"""Dimensional analysis: the size that a parameter must have, given the inputs that it meets inside functions.

The argument of `exp` or `sin` is a pure number, and the terms of a sum have the same units. So in
`exp(-(x - m)^2 / w^2)`, `m` is a position among the values of `x`, and `w` is a length of it. Constants count too: in
`exp(-e / (8.3 * x))`, `e` is 8.3 times a length of `x`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from typing import Literal

import numpy as np

from emdsl.codegen.spec.positions import Position, written_position
from emdsl.language import model as tree
from emdsl.language.arguments import compared_with_value
from emdsl.language.constants import constant
from emdsl.language.trees import children, expressions_of, named_parts, uses_in
from emdsl.runtime.base.spec import ColumnTree, Units

# Where an expression stands: as a whole argument, where a function is a link; in a linear predictor; or deeper.
# Among the rates of a Jump, or beside a positive latent, a function is a link even as a factor: all is log-linear.
Depth = Literal["argument", "rates", "linear", "nonlinear"]

PURE = Units()
_MINUS_ONE = tree.Number(-1, span=tree.Span(1, 1, 1, 1))
_ALIKE = ("+", "-", "min", "max", "%", "<", "<=", ">", ">=", "==", "!=")  # their operands have the same units
_OF_PURE_NUMBERS = ("exp", "sigmoid", "normal_cdf", "sin", "cos")
_LINKS = ("exp", "sigmoid", "normal_cdf", "log", "sqrt")


def _factors(node: tree.Node, power: float = 1.0) -> Iterator[tuple[tree.Node, float]]:
    """A product's factors, each with its constant exponent."""
    operator, operands = (node.operator, node.operands) if isinstance(node, tree.Operation) else ("", ())
    if operator in ("*", "@", "/", "neg"):
        for place, operand in enumerate(operands):
            yield from _factors(operand, -power if operator == "/" and place else power)
        if operator == "neg" and power % 2:
            yield _MINUS_ONE, 1.0
    elif operator == "^" and (exponent := constant(operands[1])):
        yield from _factors(operands[0], power * exponent)
    else:
        yield node, power


def _total(terms: Iterable[Position | None]) -> Position:
    return reduce(lambda total, term: total.then("add", term), filter(None, terms), Position(0.0))


def _length_of(formula: ColumnTree) -> Units:
    """Of the first column in a formula."""
    if isinstance(formula, tuple):
        return max(map(_length_of, formula[1:]), key=lambda units: bool(units.input))
    return Units(formula, 1.0) if isinstance(formula, str) else PURE


def _power_of(factor: float, power: float) -> float:
    with np.errstate(all="ignore"):
        value = float(np.float_power(abs(factor), power))
    return value if 0 < value < math.inf else 1.0


class _Analysis:
    def __init__(self, model: tree.Model) -> None:
        self.model = model
        self.uses: dict[str, list[Units | None]] = {}
        self._known: dict[int, Units | None] = {}
        self._visited: set[tuple[int, Units | None, Depth, Position | None]] = set()

    def _role(self, node: tree.Node) -> str:
        return self.model.variables[node.name].role if isinstance(node, tree.Use) else ""

    def _is_unknown(self, node: tree.Node) -> bool:
        return any(self._role(use) in ("param", "latent") and not use.labels for use in uses_in(node))

    def _is_positive_latent(self, node: tree.Node) -> bool:
        if isinstance(node, tree.Operation) and node.operator == "^":
            return self._is_positive_latent(node.operands[0])
        variable = self.model.variables[node.name] if isinstance(node, tree.Use) else None
        return bool(variable and variable.role == "latent" and variable.support in ("positive", "nonnegative"))

    def known(self, node: tree.Node) -> Units | None:
        """The units that the data in an expression give it."""
        if id(node) not in self._known:
            self._known[id(node)] = self._from_data(node)
        return self._known[id(node)]

    def _from_data(self, node: tree.Node) -> Units | None:
        if isinstance(node, tree.LabelValue):
            hidden = any(self._role(use) == "latent" for use in uses_in(node))
            return PURE if hidden else Units(node.of.labels, 1.0)
        if isinstance(node, tree.Use) and self._role(node) != "const":
            variable = self.model.variables[node.name]
            if variable.role in ("param", "latent"):
                return None
            return PURE if variable.labels or variable.support == "binary" else Units(node.name, 1.0)
        if isinstance(node, tree.Total):
            return self.known(node.body)
        if isinstance(node, tree.Choice):
            return self._common((node.then, node.otherwise))
        if isinstance(node, tree.Operation) and node.operator == "exp" and self._is_unknown(node):
            return None
        if not isinstance(node, tree.Operation) or node.operator in (*_OF_PURE_NUMBERS, *_ALIKE[5:]):
            return PURE
        if (factors := list(_factors(node)))[0][0] is not node:
            return None if any(self.known(each) is None for each, _ in factors) else self._product(factors)
        inner = self._common(node.operands)
        if inner and inner.input and node.operator in ("log", "sqrt"):
            halved = replace(inner, power=inner.power / 2, factor=inner.factor**0.5)
            return replace(inner, logged=True) if node.operator == "log" else halved
        return inner

    def _common(self, nodes: tuple[tree.Node, ...]) -> Units | None:
        units = [self.known(node) for node in nodes]
        return next((each for each in units if each and each.input), None if None in units else PURE)

    def _product(self, factors: list[tuple[tree.Node, float]]) -> Units:
        """Of those that are known, in terms of one input: a column, where there is one."""
        parts = [(units, power) for node, power in factors if (units := self.known(node)) and not units.logged]
        names = sorted((units.input for units, _ in parts if units.input), key=lambda n: n not in self.model.variables)
        power = sum(units.power * power for units, power in parts if names and units.input == names[0])
        sizes = [_power_of(units.factor, power) for units, power in parts if units.input]
        for node, exponent in factors:
            if not self._is_unknown(node) and (written := written_position(self.model, node)) and written.number:
                sizes.append(_power_of(written.number, exponent))
        return Units(names[0] if power else None, power, _power_of(math.prod(sizes), 1))

    def _data_part(self, node: tree.Node) -> Position | None:
        """The terms of an expression that hold no unknown. Those with no plain formula go by their units."""
        if not self._is_unknown(node):
            written, units = written_position(self.model, node), self.known(node)
            if written or not (units and units.input):
                return written
            size = Position(units.input, id(node)).then("float_power", units.power).then("multiply", units.factor)
            return size.then("log") if units.logged else size
        if not isinstance(node, tree.Operation) or node.operator not in ("+", "neg"):
            return None
        total = _total(map(self._data_part, node.operands))
        return total.then("negative") if node.operator == "neg" else total

    def visit(self, node: tree.Node, needed: Units | None, depth: Depth, at: Position | None = None) -> None:
        """Hand down the units that an expression must have, and the value `at` which it cancels the terms beside it."""
        if (id(node), needed, depth, at) in self._visited or not self._is_unknown(node):
            return
        self._visited.add((id(node), needed, depth, at))
        if isinstance(node, tree.Use):
            units = needed and replace(needed, nonlinear=depth == "nonlinear")
            if at and at.place:
                units = replace(units if units and units.input else _length_of(at.formula), position=at.formula)
                units = replace(units, nonlinear=True) if depth == "nonlinear" else None
            self.uses.setdefault(node.name, []).append(units)
        elif isinstance(node, tree.Choice):
            self.visit(node.condition, None, "nonlinear")
            for branch in (node.then, node.otherwise):
                self.visit(branch, needed, depth, at)
        elif not isinstance(node, tree.Operation):
            for child in children(node):
                self.visit(child, needed, depth, at)
        elif (factors := list(_factors(node)))[0][0] is not node:
            self._visit_product(factors, needed, depth, at)
        elif node.operator in ("generator", "transpose"):
            self.visit(node.operands[0], needed, depth)
        elif node.operator == "expm":  # its elements act together, so they start small rather than being scanned
            self.visit(node.operands[0], PURE, "linear")
        elif node.operator in _ALIKE:
            self._visit_terms(node, needed, depth, at)
        else:
            link = depth in ("argument", "rates") and node.operator in _LINKS
            at = Position(0.0) if node.operator == "log" and not (at and at.place) else at
            at = at.inside(node.operator) if at and (at.place or node.operator == "log") else None
            for operand in node.operands:
                self.visit(operand, _inside(node.operator, needed), "linear" if link else "nonlinear", at)

    def _visit_terms(self, node: tree.Operation, needed: Units | None, depth: Depth, at: Position | None) -> None:
        if node.operator not in ("+", "-"):
            depth = "nonlinear"
        elif depth == "argument" and sum(map(self._is_unknown, node.operands)) > 1:
            depth = "linear"
        data = next((units for units in map(self.known, node.operands) if units and units.input), None)
        parts = {place: part for place, each in enumerate(node.operands) if (part := self._data_part(each))}
        if not needed and depth == "nonlinear" and node.operator == "+" and (number := _total(parts.values()).number):
            needed = Units(factor=abs(number))  # as in 1 + b * x
        for place, operand in enumerate(node.operands):
            if not self._is_unknown(operand):
                continue
            others = _total(part for other, part in parts.items() if other != place)
            if node.operator == "+":
                self.visit(operand, data or needed, depth, _total([others.then("negative"), at]))
            elif node.operator == "%" and place and data:
                self.visit(operand, replace(data, factor=2 * math.pi * data.factor, angular=True), depth)
            else:
                self.visit(operand, data or needed, depth, at if at and at.place and not others.place else others)

    def _visit_product(
        self, factors: list[tuple[tree.Node, float]], needed: Units | None, depth: Depth, at: Position | None
    ) -> None:
        """One factor of unknown units makes up what the others lack."""
        given = self._product(factors)
        if depth == "argument" and sum(self._is_unknown(node) for node, _ in factors) > 1:
            # A positive latent's logarithm is one more term of the predictor that it multiplies.
            others = [node for node, _ in factors if self._is_unknown(node) and not self._is_positive_latent(node)]
            depth = "rates" if len(others) == 1 else "linear"
        if needed and needed.logged and given.input:  # a slope in the logarithm of a rate, whose natural start is 0
            depth = "linear"
        lacking = needed
        if needed and given.input:
            alike = needed.input in (given.input, None) and not needed.logged
            power, factor = alike * needed.power - given.power, needed.factor if alike else 1.0
            lacking = Units(given.input, power, factor, angular=needed.angular) if power else PURE
        unknown = [(node, power) for node, power in factors if self._is_unknown(node)]
        at = at and self._solved(factors, unknown[0][1], at)
        # In `a * x / s` the divisor is the length of `x`, and `a` a pure number.
        for node, power in sorted(unknown, key=lambda factor: not (factor[1] < 0 < given.power)):
            units = None
            if lacking and self.known(node) is None:
                factor = _power_of(lacking.factor / given.factor, 1 / power)
                units, lacking = replace(lacking, power=lacking.power / power, factor=factor), PURE
            plain = power == 1 or isinstance(node, tree.Use) or depth == "argument" and power == -1
            self.visit(node, units, depth if plain else "nonlinear", at if node is unknown[0][0] else None)

    def _solved(self, factors: list[tuple[tree.Node, float]], power: float, at: Position) -> Position | None:
        """The value of a product's first unknown factor, of this power, at which the product is `at`.

        A coefficient of a column is no position. Its divisor is, where it is subtracted from a number: `1 - x / k`.
        """
        numbers, columns = Position(1.0), Position(1.0)
        for node, exponent in factors:
            if not self._is_unknown(node) and (part := self._data_part(node)):
                if part.place:
                    columns = columns.then("multiply", part.then("float_power", exponent))
                else:
                    numbers = numbers.then("multiply", part.then("float_power", exponent))
        at = at.then("negative") if numbers.number == -1 else at.then("divide", numbers)
        if not columns.place:
            return at.root(power) if power == 1 or at.place else None
        return columns.then("divide", at) if power == -1 and (at.number or 0) > 0 else None

    def units_of(self, name: str) -> Units | None:
        """A nonlinear use beside an input says the most. Otherwise every use must give units."""
        uses = self.uses.get(name, [None])
        best = max(uses, key=lambda each: (bool(each and each.input), bool(each and each.nonlinear)))
        if best and not best.input:
            best = Units(nonlinear=best.nonlinear)
        return best if all(uses) or best and best.input and best.nonlinear else None

    def visit_draw(self, draw: tree.Draw) -> None:
        """The last argument of a law on the real line is its spread, and the one before that its location."""
        parts, variable = expressions_of(draw.distribution), self.model.variables[draw.name]
        units = self.units_of(draw.name) if variable.role == "latent" and variable.support == "real" else None
        if units and len(parts) > 1 and isinstance(draw.distribution, tree.Named):
            *rest, location, spread = parts
            size, at = replace(units, nonlinear=False, position=None), Position(units.position or 0.0, draw.name)
            self.visit(location, size, "nonlinear" if units.nonlinear else "linear", at if units.position else None)
            self.visit(spread, PURE if units.logged else Units(units.input, units.power, units.factor), "argument")
            parts = tuple(rest)
        known: dict[
            int, tuple[Units | None, Depth, Position | None]
        ] = {}  # of the arguments whose law says more of them
        for law in named_parts(draw.distribution):
            if law.name == "Jump" and law.name not in self.model.distributions:
                time = self._product(list(_factors(law.arguments[2])))
                per_time = Units(time.input, -time.power, 1 / time.factor) if time.input else None
                known[id(law.arguments[0])] = per_time, "rates", None
            elif variable.role == "observed" and (user := self.model.distributions.get(law.name)):
                for argument, units in zip(law.arguments, _argument_units(self.model, user, draw.name)):
                    # A knot that moves with the inputs is a regression's location, and has no range to be scanned.
                    if units and not units.position:
                        known[id(argument)] = units, "argument", None
                    elif units and "input" not in map(self._role, uses_in(argument)):
                        known[id(argument)] = replace(units, position=None), "nonlinear", Position(draw.name, draw.name)
        for part in parts:
            self.visit(part, *known.get(id(part), (None, "argument", None)))


def _argument_units(model: tree.Model, user: tree.UserDistribution, observed: str) -> Iterator[Units | None]:
    """Those that a user's density gives each argument, in terms of the observation. Of positions, only a knot's."""
    variables = {name: tree.Variable(name, "param", (), user.span) for name in user.parameters}
    variables[user.variable] = tree.Variable(user.variable, "input", (), user.span)
    body = _Analysis(replace(model, variables={**model.variables, **variables}))
    body.visit(user.log_density, PURE, "nonlinear")
    knots = compared_with_value(user.log_density, user.variable)
    for name in user.parameters:
        uses = [units for units in body.uses.get(name, ()) if units and units.input and not units.logged]
        if name in knots:
            yield Units(observed, 1.0, position=observed)
        elif len({(units.power, bool(units.position)) for units in uses}) == 1 and not uses[0].position:
            yield Units(observed, uses[0].power)
        else:
            yield None


def _inside(function: str, needed: Units | None) -> Units | None:
    """The units of a function's argument, given those of its value."""
    measured = needed if needed and needed.input else None
    if function == "exp" and measured and not measured.logged:
        return replace(measured, logged=True)
    if function == "log":
        return replace(measured, logged=False) if measured and measured.logged else None
    if function in ("sqrt", "abs"):
        power = 2 if function == "sqrt" else 1
        return needed and replace(needed, power=needed.power * power, factor=_power_of(needed.factor, power))
    if function in ("sin", "cos"):
        return Units(angular=True)
    return PURE if function in (*_OF_PURE_NUMBERS, "^") else None


def parameter_units(model: tree.Model) -> dict[str, Units]:
    """For the parameters that stand inside a function."""
    analysis = _Analysis(model)
    for statement in reversed(model.statements):  # a latent's uses give the units of its own arguments
        if isinstance(statement, tree.Draw):
            analysis.visit_draw(statement)
        else:
            for part in (statement.value,) if isinstance(statement, tree.Equals) else (statement.low, statement.high):
                analysis.visit(part, None, "argument")
    names = [name for name, variable in model.variables.items() if variable.role == "param"]
    return {name: units for name in names if (units := analysis.units_of(name))}
