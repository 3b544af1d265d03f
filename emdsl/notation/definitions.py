"""The "where" lists: what each computed array and each statistic is."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from emdsl.algebra.build import ONE, sub
from emdsl.algebra.calls import operand_at, sibling
from emdsl.algebra.expr import Expr, Index, Output, Ref, Sum
from emdsl.algebra.moments import moments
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
    product,
    raised,
    related,
    say,
    signed_sum,
    summed,
)

TWO_PI = product(Word("2"), Name("π"))


class _Definition:
    """Each method is named after a runtime function, and gives the formula of one of its results."""

    def __init__(self, output: Output, arrays: Arrays, mark_old: bool) -> None:
        indices = [Index(dim) for dim in axes_of(output)]
        self.element = Ref(output, tuple(indices))
        self.output, self.result, self.core = output, output.result, indices[: len(output.core)]
        self.meaning = output.call.kernel.results[self.result]
        self.notation, self.arrays = Notation(arrays, mark_old).over(indices), arrays

    def operand(self, name: str, *core: Index) -> Math:
        place = self.output.call.kernel.operands.index(name)
        return self.arrays.operand(operand_at(self.element, place, core), self.notation.over(core))

    def _bound(self) -> tuple[list[Index], list[Math]]:
        """New indices for the first operand's own axes, and their letters."""
        indices = [Index(index.dim) for index in self.output.call.operands[0].core]
        return indices, [self.notation.over(indices).letters[index] for index in indices]

    def _total(self, function: Callable[[Math], Math] = lambda x: x) -> Math:
        indices, letters = self._bound()
        return summed(letters, function(self.operand(self.output.call.kernel.operands[0], *indices)))

    def expm(self) -> Math:
        indices, _ = self._bound()
        matrix = self.arrays.matrix(operand_at(self.element, 0, indices), indices, self.notation)
        timed = operand_at(self.element, 1, ()) != ONE
        whole = call("expm", product(*[self.operand("time")] * timed, matrix))
        return indexed(whole, [self.notation.letters[index] for index in self.core])

    def jump_probabilities(self) -> Math:
        death = "; for a death, the sum over states of this times their rate of death"
        return noted(self.expm(), "with rows of rates that sum to 0" + death * (len(self.output.call.operands) > 2))

    def expected_paths(self) -> Math:
        return Word(f"{self.meaning}, given the data")

    def log_sum_exp(self) -> Math:
        return logarithm(self._total(_exp))

    def log_softmax(self) -> Math:
        return minus(self.operand("values", *self.core), self.log_sum_exp())

    def finite_posterior(self) -> Math:
        if self.result == "log_norm":
            return self.log_sum_exp()
        return Ratio(_exp(self.operand("log_joint", *self.core)), self._total(_exp))

    def place_of_min(self) -> Math:
        indices, letters = self._bound()
        name = Word("arg " + self.output.call.function.removeprefix("place_of_"))
        return call(indexed(name, letters), self.operand("values", *indices))

    place_of_max = place_of_min

    def normal_posterior(self) -> Math:
        indices, _ = self._bound()
        if not indices:
            variance = Ratio(TWO_PI if self.result == "log_volume" else Word("1"), self.operand("precision"))
            return product(number(0.5), logarithm(variance)) if self.result == "log_volume" else variance
        inverse = raised(self.arrays.matrix(operand_at(self.element, 0, indices), indices, self.notation), Word("−1"))
        if self.result == "log_volume":
            return product(number(0.5), logarithm(product(TWO_PI, inverse), "log det"))
        return indexed(Fenced(inverse), [self.notation.letters[index] for index in self.core])

    scalar_normal_posterior = normal_posterior

    def truncated_normal_posterior(self) -> Math:
        centre, precision, low, high = map(self.operand, ("centre", "precision", "low", "high"))
        if self.result != "log_volume":
            normal = call("Normal", centre, raised(precision, Word("−1/2")))
            return phrase(Word(f"{self.meaning} of"), call("Truncated", normal, low, high))
        mean = self.notation(sibling(self.element, "mean", ()))
        x = self.arrays.names.fresh("s", "v", "x")
        squares = [raised(minus(at, centre), Word("2")) for at in (mean, x)]
        height = _exp(product(Ratio(precision, Word("2")), minus(*squares)))
        return noted(logarithm(integral(x, height, low, high)), "0 for an exact value")

    def gamma_posterior(self) -> Math:
        shape, rate, *bounds = map(self.operand, ("shape", "rate", "low", "high")[: len(self.output.call.operands)])
        if not bounds:
            return self._moment(partial(moments, "gamma"), shape, rate)
        if self.result != "log_norm":
            return phrase(Word(f"{self.meaning} of"), call("Truncated", call("Gamma", shape, rate), *bounds))
        x = self.arrays.names.fresh("s", "v", "x")
        height = product(raised(x, minus(shape, Word("1"))), _exp(signed_sum([(True, product(rate, x))])))
        return noted(logarithm(integral(x, height, *bounds)), "for an exact value, the log of the integrand")

    def dirichlet_posterior(self) -> Math:
        whole = self._total()
        if self.result == "log_norm":
            return minus(self._total(lambda x: applied("lgamma", [x])), applied("lgamma", [whole]))
        own = self.operand("alpha", *self.core)  # each share is a beta against the rest
        return self._moment(lambda a, total: moments("beta", a, sub(total, a)), own, whole)

    def _moment(self, formulas: Callable[[Expr, Expr], dict[str, Expr]], *operands: Math) -> Math:
        """SymPy's formula, in two indices that are printed as the operands."""
        slots = Index("#operand"), Index("#operand")
        return Notation(self.arrays, letters=dict(zip(slots, operands)))(formulas(*slots)[self.result])

    def value(self) -> Math:
        function = self.output.call.function
        if not function:
            return self.notation(operand_at(self.element, 0, ()))
        if hasattr(self, function):
            formula: Math = getattr(self, function)()
            return formula
        if "infer" in dict(self.output.call.options) or self.output.call.integrand:
            return Word(self.meaning)  # the rule's own section gives the operands
        operands = []
        for place, operand in enumerate(self.output.call.operands):
            core = [Index(index.dim) for index in operand.core]
            notation = self.notation.over(core)
            element = self.arrays.operand(operand_at(self.element, place, core), notation)
            operands.append(indexed(Fenced(element), [notation.letters[index] for index in core]) if core else element)
        whole = call(Word(function.replace("_", " ")), *operands)
        return noted(indexed(whole, [self.notation.letters[index] for index in self.core]), self.meaning)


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


def statistic_definition(arrays: Arrays, expr: Sum) -> Math:
    notation = Notation(arrays, mark_old=True).over(expr.free)
    return related("=", arrays.statistic(expr, notation), notation.show(expr))
