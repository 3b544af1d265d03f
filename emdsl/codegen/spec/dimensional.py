"""Dimensional analysis: the size that a parameter must have, given the inputs that it meets inside functions.

The argument of `exp` or `sin` is a pure number, and the terms of a sum have the same units. So in
`exp(-(x - m)^2 / w^2)`, `m` is a position among the values of `x`, and `w` is a length of it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from emdsl.language import model as tree
from emdsl.language.arguments import compared_with_value
from emdsl.language.constants import constant
from emdsl.language.trees import children, expressions_of, named_parts, uses_in
from emdsl.runtime.base.spec import Units

# Where an expression stands: as a whole argument, where a function is a link; in a linear predictor; or deeper.
# Among the rates of a Jump, or beside a positive latent, a function is a link even as a factor: all is log-linear.
Depth = Literal["argument", "rates", "linear", "nonlinear"]

PURE = Units()
_ALIKE = ("+", "-", "min", "max", "%", "<", "<=", ">", ">=", "==", "!=")  # their operands have the same units
_OF_PURE_NUMBERS = ("exp", "sigmoid", "normal_cdf", "sin", "cos")
_LINKS = ("exp", "sigmoid", "normal_cdf", "log", "sqrt")


def _factors(node: tree.Node, power: float = 1.0) -> Iterator[tuple[tree.Node, float]]:
    """A product's factors, each with its constant exponent."""
    operator, operands = (node.operator, node.operands) if isinstance(node, tree.Operation) else ("", ())
    if operator in ("*", "@", "/", "neg"):
        for place, operand in enumerate(operands):
            yield from _factors(operand, -power if operator == "/" and place else power)
    elif operator == "^" and (exponent := constant(operands[1])):
        yield from _factors(operands[0], power * exponent)
    else:
        yield node, power


class _Analysis:
    def __init__(self, model: tree.Model) -> None:
        self.model = model
        self.uses: dict[str, list[Units | None]] = {}
        self._known: dict[int, Units | None] = {}
        self._visited: set[tuple[int, Units | None, Depth]] = set()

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
            return replace(inner, logged=True) if node.operator == "log" else replace(inner, power=inner.power / 2)
        return inner

    def _common(self, nodes: tuple[tree.Node, ...]) -> Units | None:
        units = [self.known(node) for node in nodes]
        return next((each for each in units if each and each.input), None if None in units else PURE)

    def _product(self, factors: list[tuple[tree.Node, float]]) -> Units:
        """Of those that are known, in terms of one input: a column, where there is one."""
        parts = [(units, power) for node, power in factors if (units := self.known(node)) and not units.logged]
        names = sorted((units.input for units, _ in parts if units.input), key=lambda n: n not in self.model.variables)
        power = sum(units.power * power for units, power in parts if names and units.input == names[0])
        return Units(names[0], power) if power else PURE

    def visit(self, node: tree.Node, needed: Units | None, depth: Depth) -> None:
        """Hand down the units that an expression must have."""
        if (id(node), needed, depth) in self._visited or not self._is_unknown(node):
            return
        self._visited.add((id(node), needed, depth))
        if isinstance(node, tree.Use):
            units = needed and replace(needed, nonlinear=depth == "nonlinear")
            self.uses.setdefault(node.name, []).append(
                None if units and units.position and not units.nonlinear else units
            )
        elif isinstance(node, tree.Choice):
            self.visit(node.condition, None, "nonlinear")
            for branch in (node.then, node.otherwise):
                self.visit(branch, needed, depth)
        elif not isinstance(node, tree.Operation):
            for child in children(node):
                self.visit(child, needed, depth)
        elif (factors := list(_factors(node)))[0][0] is not node:
            self._visit_product(factors, needed, depth)
        elif node.operator in ("generator", "transpose"):
            self.visit(node.operands[0], needed, depth)
        elif node.operator == "expm":  # its elements act together, so they start small rather than being scanned
            self.visit(node.operands[0], PURE, "linear")
        elif node.operator in _ALIKE:
            self._visit_terms(node, needed, depth)
        else:
            link = depth in ("argument", "rates") and node.operator in _LINKS
            for operand in node.operands:
                self.visit(operand, _inside(node.operator, needed), "linear" if link else "nonlinear")

    def _visit_terms(self, node: tree.Operation, needed: Units | None, depth: Depth) -> None:
        if node.operator not in ("+", "-"):
            depth = "nonlinear"
        elif depth == "argument" and sum(map(self._is_unknown, node.operands)) > 1:
            depth = "linear"
        signs = [-1 if getattr(operand, "operator", "") == "neg" else 1 for operand in node.operands]
        data = [(units, sign) for units, sign in zip(map(self.known, node.operands), signs) if units and units.input]
        for operand, sign in zip(node.operands, signs):
            for units, other in data[:1]:
                needed = replace(units, position=sign * other * (-1 if node.operator == "+" else 1))
            self.visit(operand, needed, depth)

    def _visit_product(self, factors: list[tuple[tree.Node, float]], needed: Units | None, depth: Depth) -> None:
        """The first factor of unknown units makes up what the others lack."""
        given = self._product(factors)
        if depth == "argument" and sum(self._is_unknown(node) for node, _ in factors) > 1:
            # A positive latent's logarithm is one more term of the predictor that it multiplies.
            others = [node for node, _ in factors if self._is_unknown(node) and not self._is_positive_latent(node)]
            depth = "rates" if len(others) == 1 else "linear"
        if needed and needed.logged and given.input:  # a slope in the logarithm of a rate, whose natural start is 0
            depth = "linear"
        lacking = needed
        if needed and given.input:
            own = needed.power if needed.input == given.input and not needed.logged else 0.0
            lacking = Units(given.input, own - given.power, radians=needed.radians) if own != given.power else PURE
        if lacking and lacking.radians:
            numbers = [abs(value) ** power for node, power in factors if (value := constant(node))]
            lacking = replace(lacking, radians=lacking.radians * math.prod(numbers))
        for node, power in factors:
            units = None
            if lacking and self.known(node) is None:
                units, lacking = replace(lacking, power=lacking.power / power), PURE
            plain = power == 1 or isinstance(node, tree.Use) or depth == "argument" and power == -1
            self.visit(node, units, depth if plain else "nonlinear")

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
            self.visit(location, replace(units, nonlinear=False), "nonlinear" if units.nonlinear else "linear")
            self.visit(spread, PURE if units.logged else Units(units.input, units.power), "argument")
            parts = tuple(rest)
        known: dict[int, tuple[Units | None, Depth]] = {}  # of the arguments whose law says more of them
        for law in named_parts(draw.distribution):
            if law.name == "Jump" and law.name not in self.model.distributions:
                time = self._product(list(_factors(law.arguments[2])))
                per_time = Units(time.input, -time.power) if time.input else None
                known[id(law.arguments[0])] = per_time, "rates"
            elif variable.role == "observed" and (user := self.model.distributions.get(law.name)):
                for argument, units in zip(law.arguments, _argument_units(self.model, user, draw.name)):
                    # A knot that moves with the inputs is a regression's location, and has no range to be scanned.
                    if units and not (units.position and "input" in map(self._role, uses_in(argument))):
                        known[id(argument)] = units, "nonlinear" if units.position else "argument"
        for part in parts:
            self.visit(part, *known.get(id(part), (None, "argument")))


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
            yield Units(observed, 1.0, position=1)
        elif len({(units.power, units.position) for units in uses}) == 1 and not uses[0].position:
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
        return needed and replace(needed, power=needed.power * (2 if function == "sqrt" else 1))
    if function in ("sin", "cos"):
        return Units(radians=1.0)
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
