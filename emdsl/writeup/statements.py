"""The model's statements in mathematical notation, with arrays kept whole as the user wrote them."""

from __future__ import annotations

from collections.abc import Sequence

from emdsl.language import model as tree
from emdsl.notation.functions import applied
from emdsl.notation.layout import (
    CLAUSE,
    DOT,
    GAP,
    OPEN,
    PRODUCT,
    RELATION,
    Block,
    Cases,
    Fenced,
    Math,
    Name,
    Ratio,
    Row,
    Sign,
    Word,
    call,
    commas,
    display,
    given,
    held,
    indexed,
    indicator,
    joined,
    logarithm,
    minus,
    noted,
    number,
    phrase,
    plus,
    printable,
    product,
    raised,
    related,
    say,
    signed_sum,
    summed,
)
from emdsl.notation.names import Names, label
from emdsl.writeup.diagram import loop_range

RELATIONS = {"==": "=", "!=": "≠", "<": "<", "<=": "≤", ">": ">", ">=": "≥"}
LOGIC = ("and", "or", "not")
DOMAINS = {
    "unit": "between 0 and 1",
    "ordered": "rising along the last index",
    "simplex": "probabilities that sum to 1 over the last index",
    "covariance": "a covariance matrix in the last two indices",
    "correlation": "a correlation matrix in the last two indices",
    "orthogonal": "an orthogonal matrix in the last two indices",
    "generator": "rates of jumps in the last two indices, with rows that sum to 0",
}

UNSEEN_UNITS = (
    "So each unit's likelihood is divided by its probability P of that. A copy of the unit, whose names end in "
    "_unseen and for which the condition fails, gives 1 - P; and it stands in Q for (1 - P) / P unrecorded units."
)


def _is_operation(node: tree.Node, *operators: str) -> bool:
    return isinstance(node, tree.Operation) and node.operator in operators


class Statements:
    def __init__(self, names: Names) -> None:
        self.names = names

    def show(self, node: tree.Node) -> Math:
        match node:
            case tree.Number():
                return number(node.value)
            case tree.Size():
                return self.names.size(node.dim)
            case tree.LoopIndex():
                return Name(printable(node.name))
            case tree.Previous():
                return minus(self.show(node.of), Word(str(node.steps)))
            case tree.Label():
                return label(node.value)
            case tree.LabelValue() | tree.LabelOf():
                return self.show(node.of)
            case tree.Use():
                return self.names.element(node.name, self._subscripts(node.indices))
            case tree.Pick():
                whole = self.show(node.of)
                return indexed(whole if isinstance(whole, Fenced) else Fenced(whole), self._subscripts(node.indices))
            case tree.Choice():
                return Cases(((self.show(node.then), self._condition(node.condition)),), self.show(node.otherwise))
            case tree.ListOf():
                return Fenced(commas(map(self.show, node.items)))
            case tree.Total():
                return summed([self.show(node.index)], self.show(node.body))
        assert isinstance(node, tree.Operation)
        return indicator(self._condition(node)) if _is_operation(node, *RELATIONS, *LOGIC) else self._operation(node)

    def _subscripts(self, indices: Sequence[tree.Node | None]) -> list[Math]:
        last = max((place for place, index in enumerate(indices) if index is not None), default=-1)
        return [DOT if index is None else self.show(index) for index in indices[: last + 1]]

    def _condition(self, node: tree.Node) -> Math:
        if not isinstance(node, tree.Operation) or not _is_operation(node, *RELATIONS, *LOGIC):
            return related("=", self.show(node), Word("1"))
        if node.operator in RELATIONS:
            return related(RELATIONS[node.operator], *[held(self.show(each), RELATION) for each in node.operands])
        parts = [held(self._condition(each), RELATION) for each in node.operands]
        return (
            phrase(Word("not"), *parts) if node.operator == "not" else joined(parts, Sign(node.operator), level=CLAUSE)
        )

    def _operation(self, node: tree.Operation) -> Math:
        parts = [self.show(operand) for operand in node.operands]
        match node.operator:
            case "+":
                return plus(*parts)
            case "transpose":
                return raised(parts[0], Word("⊤"))
            case "neg":
                return signed_sum([(True, parts[0])])
            case "*" if sum(bool(operand.shape) for operand in node.operands) > 1:
                return joined([held(part, PRODUCT) for part in parts], Sign("⊙"), level=OPEN)
            case "*" if any(isinstance(part, Word) for part in parts[1:]):
                return joined([held(part, PRODUCT) for part in parts], Sign("×"), level=PRODUCT)
            case "@" if len(node.operands[0].shape) == 1:
                return product(raised(parts[0], Word("⊤")), parts[1])
            case "*" | "@":
                return product(*parts)
            case "/":
                return Ratio(*parts)
            case "^":
                return raised(*parts)
            case "eye":
                return indexed(Word("I"), [self.names.size(node.shape[0])])
        return applied("mod" if node.operator == "%" else node.operator, parts)

    def distribution(self, of: tree.Distribution) -> Math:
        if isinstance(of, tree.Either):
            return Cases(
                ((self.distribution(of.then), self._condition(of.condition)),), self.distribution(of.otherwise)
            )
        if isinstance(of, tree.Truncated):
            return call("Truncated", self.distribution(of.inner), self.show(of.low), self.show(of.high))
        if of.name == tree.GIVEN:
            return Word("given")
        return call(printable(of.name.removeprefix("#")), *map(self.show, of.arguments))

    def statement(self, statement: tree.Draw | tree.Equals | tree.Between) -> Math:
        value = self.names.element(statement.name, [self.show(loop.index) for loop in statement.loops])
        if isinstance(statement, tree.Between):
            formula = related("≤", self.show(statement.low), value, self.show(statement.high))
        elif isinstance(statement, tree.Equals):
            formula = related("=", value, self.show(statement.value))
        else:
            formula = related("∼", value, self.distribution(statement.distribution))
            if statement.initially:
                first = phrase(Word("at first"), self.distribution(statement.initially))
                formula = Row((formula, Sign(",", False), GAP, first), CLAUSE)
        hidden = self.names.model.variables[statement.name].role == "latent" and isinstance(statement, tree.Draw)
        return noted(_for_each(formula, statement.loops), "hidden" if hidden else "observed")

    def parameter(self, variable: tree.Variable) -> Math:
        at = self.names.indices(variable.dims)
        domain: Math = Word(DOMAINS.get(variable.domain, variable.domain))
        if variable.domain == "between":
            domain = phrase(domain, number(variable.bounds[0]), Word("and"), number(variable.bounds[1]))
        ranges = [related("∈", letter, Name(printable(dim.lstrip("#")))) for letter, dim in zip(at, variable.dims)]
        return joined([self.names.element(variable.name, at), *[commas(ranges)] * bool(at), domain], GAP, level=CLAUSE)

    def _fixed(self, values: object) -> Math:
        if isinstance(values, tuple):
            return Fenced(commas(map(self._fixed, values)))
        return number(values) if isinstance(values, int | float) else Word("free")

    def blocks(self) -> list[Block]:
        names, model = self.names, self.names.model
        blocks: list[Block] = [display(*map(self.statement, model.statements))]
        if model.given:
            condition = _for_each(self._condition(model.given.condition), model.given.loops)
            blocks += [say("Only those units were recorded for which"), display(condition), say(UNSEEN_UNITS)]
        own = [
            related(
                "=",
                logarithm(call(printable(each.name), given(names.variable(each.variable), at))),
                self.show(each.log_density),
            )
            for each in model.distributions.values()
            for at in [[names.variable(name) for name in each.parameters]]
        ]
        variables = model.variables.values()
        settings = [related("=", names.variable(v.name), number(v.value)) for v in variables if v.role == "const"]
        for fix in model.fixes:
            at = [DOT if index is None else label(index) for index in fix.indices]
            settings.append(related("=", names.element(fix.name, at), self._fixed(fix.values)))
        priors = [
            _for_each(related("∼", self.show(prior.target), self.distribution(prior.distribution)), prior.loops)
            for prior in model.priors
        ]
        parameters = [self.parameter(variable) for variable in variables if variable.role == "param"]
        for intro, lines in (
            (say("The model defines these densities:"), own),
            (say("The parameters ", names.theta, " are:"), parameters),
            (say("Their priors are:"), priors),
            (say("These values are given:"), settings),
        ):
            blocks += [intro, display(*lines)] if lines else []
        return blocks


def _for_each(formula: Math, loops: Sequence[tree.Loop]) -> Math:
    return Row((formula, Sign(",", False), GAP, commas(map(loop_range, loops))), CLAUSE) if loops else formula
