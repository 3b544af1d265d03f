"""The "where" lists: what each computed array and each statistic is."""

from __future__ import annotations

from collections.abc import Callable

from emdsl.algebra.build import ref
from emdsl.algebra.calls import operand_at
from emdsl.algebra.expr import Index, Output, Ref
from emdsl.notation.arrays import Arrays, axes_of
from emdsl.notation.expressions import Notation
from emdsl.notation.functions import applied
from emdsl.notation.layout import (
    Block,
    Fenced,
    Formulas,
    Math,
    Name,
    Ratio,
    Word,
    call,
    indexed,
    integral,
    logarithm,
    minus,
    noted,
    number,
    phrase,
    plus,
    product,
    raised,
    related,
    say,
    signed_sum,
    summed,
)

TWO_PI = product(Word("2"), Name("π"))
IN_WORDS = {  # for each result of a function, from the last back
    "finite_chain": ["this step's share of the log of the total weight of all paths"],
    "normal_chain": ["this step's share of half the log determinant of 2π times the whole chain's covariance"],
    "quadrature_nodes": ["the log of a node's weight in the quadrature rule", "a node of the quadrature rule"],
    "configurations": ["the value of one element in each joint configuration"],
}
ALIKE = {
    "scalar_normal_chain": "normal_chain",
    "vector_quadrature_nodes": "quadrature_nodes",
    "interval_nodes": "quadrature_nodes",
    "scalar_normal_posterior": "normal_posterior",
}


class _Definition:
    """Each method is named after a runtime function, and gives the value of the result `place`."""

    def __init__(self, output: Output, arrays: Arrays, mark_old: bool) -> None:
        indices = [Index(dim) for dim in axes_of(output)]
        self.element = Ref(output, tuple(indices))
        self.output, self.place, self.core = output, output.place, indices[: len(output.core)]
        self.notation, self.arrays = Notation(arrays, mark_old).over(indices), arrays

    def operand(self, place: int, *core: Index) -> Math:
        return self.arrays.operand(operand_at(self.element, place, core), self.notation.over(core))

    def _bound(self) -> tuple[list[Index], list[Math]]:
        """New indices for the first operand's own axes, and their letters."""
        indices = [Index(index.dim) for index in self.output.call.operands[0].core]
        return indices, [self.notation.over(indices).letters[index] for index in indices]

    def _total(self, function: Callable[[Math], Math] = lambda x: x) -> Math:
        indices, letters = self._bound()
        return summed(letters, function(self.operand(0, *indices)))

    def log_sum_exp(self) -> Math:
        return logarithm(self._total(_exp))

    def log_softmax(self) -> Math:
        return minus(self.operand(0, *self.core), self.log_sum_exp())

    def finite_posterior(self) -> Math:
        return self.log_sum_exp() if self.place else Ratio(_exp(self.operand(0, *self.core)), self._total(_exp))

    def place_of_min(self) -> Math:
        indices, letters = self._bound()
        name = Word("arg " + self.output.call.function.removeprefix("place_of_"))
        return call(indexed(name, letters), self.operand(0, *indices))

    place_of_max = place_of_min

    def normal_posterior(self) -> Math:
        indices, _ = self._bound()
        if not indices:
            variance = Ratio(TWO_PI if self.place == 2 else Word("1"), self.operand(0))
            return product(number(0.5), logarithm(variance)) if self.place == 2 else variance
        inverse = raised(self.arrays.matrix(operand_at(self.element, 0, indices), indices, self.notation), Word("−1"))
        if self.place == 2:
            return product(number(0.5), logarithm(product(TWO_PI, inverse), "log det"))
        return indexed(Fenced(inverse), [self.notation.letters[index] for index in self.core])

    def truncated_normal_posterior(self) -> Math:
        centre, precision, low, high = map(self.operand, range(4))
        if self.place < 2:
            normal = call("Normal", centre, raised(precision, Word("−1/2")))
            return phrase(Word(("the mean of", "the variance of")[self.place]), call("Truncated", normal, low, high))
        mean = Output(self.output.call, self.output.name.replace("_log_volume", "_mean"), (), 0, self.output.siblings)
        x = self.arrays.names.fresh("s", "v", "x")
        squares = [raised(minus(at, centre), Word("2")) for at in (self.notation(ref(mean, *self.element.args)), x)]
        height = _exp(product(Ratio(precision, Word("2")), minus(*squares)))
        return noted(logarithm(integral(x, height, low, high)), "0 for an exact value")

    def gamma_posterior(self) -> Math:
        shape, rate, *bounds = map(self.operand, range(len(self.output.call.operands)))
        if not bounds:
            return [
                Ratio(shape, rate),
                minus(call("ψ", shape), logarithm(rate)),
                Ratio(shape, raised(rate, Word("2"))),
                minus(applied("lgamma", [shape]), product(shape, logarithm(rate))),
            ][self.place]
        if self.place < 3:
            moment = ("the mean of", "the mean log of", "the variance of")[self.place]
            return phrase(Word(moment), call("Truncated", call("Gamma", shape, rate), *bounds))
        x = self.arrays.names.fresh("s", "v", "x")
        height = product(raised(x, minus(shape, Word("1"))), _exp(signed_sum([(True, product(rate, x))])))
        return noted(logarithm(integral(x, height, *bounds)), "for an exact value, the log of the integrand")

    def dirichlet_posterior(self) -> Math:
        whole = self._total()
        if self.place == 3:
            return minus(self._total(lambda x: applied("lgamma", [x])), applied("lgamma", [whole]))
        own = self.operand(0, *self.core)
        variance = Ratio(product(own, minus(whole, own)), product(raised(whole, Word("2")), plus(whole, Word("1"))))
        return [Ratio(own, whole), minus(call("ψ", own), call("ψ", whole)), variance][self.place]

    def value(self) -> Math:
        function = ALIKE.get(self.output.call.function, self.output.call.function)
        if not function:
            return self.notation(operand_at(self.element, 0, ()))
        if hasattr(self, function):
            formula: Math = getattr(self, function)()
            return formula
        words, from_end = IN_WORDS.get(function, []), self.output.siblings - 1 - self.place
        return Word(words[from_end] if from_end < len(words) else f"a result of the {function.replace('_', ' ')} rule")


def _exp(x: Math) -> Math:
    return call("exp", x)


def pending_definitions(arrays: Arrays, mark_old: bool = False) -> list[Math]:
    """Of the arrays that were shown since the last call, and of those that their definitions show."""
    lines = []
    while arrays.pending:
        definition = _Definition(arrays.pending.pop(0), arrays, mark_old)
        lines.append(related("=", definition.notation(definition.element), definition.value()))
    return lines


def where_list(arrays: Arrays, mark_old: bool = False) -> list[Block]:
    lines = pending_definitions(arrays, mark_old)
    return [say("where"), Formulas(tuple(lines))] if lines else []


def statistic_definitions(arrays: Arrays) -> list[Math]:
    lines = []
    for _, expr in arrays.statistics.values():
        notation = Notation(arrays, mark_old=True).over(expr.free)
        lines.append(related("=", arrays.statistic(expr, notation), notation.show(expr)))
    return lines
