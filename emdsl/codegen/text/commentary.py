"""What a fitter takes over from the written derivation: the names of statistics and posteriors, and their formulas."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from emdsl.algebra.build import split_number
from emdsl.algebra.expr import Call, Expr, Number, Output, Ref, Sum, Symbol, call_of, walk
from emdsl.codegen.text.program import ARGUMENTS
from emdsl.derive.density.terms import Conditional
from emdsl.derive.derivation import Algorithm, Derivation
from emdsl.derive.e_step.factors.mean_field import unsolved
from emdsl.derive.m_step.closed import Closed
from emdsl.derive.m_step.maximise import System
from emdsl.derive.m_step.stacks import MOST_APART
from emdsl.notation.arrays import Arrays
from emdsl.notation.definitions import statistic_definition
from emdsl.notation.formulas import comment_lines, numbered_statistics, update_formulas
from emdsl.notation.layout import Math
from emdsl.notation.names import GREEK, Names
from emdsl.notation.posteriors import PosteriorFormulas
from emdsl.notation.text import text
from emdsl.notation.tidy import tidy

MOST_NODES_SHOWN = 150  # in the gradients above a Newton step; longer ones are left to their variables' formulas
IN_ASCII = str.maketrans({**{g: name for name, g in GREEK.items()}, "ℓ": "ell", "′": "_prime", "∗": "_star"})
MOMENTS = {"_mean_log": "E_log_", "_mean": "E_", "_var": "Var_", "_lag_cov": "lag_Cov_", "_cov": "Cov_"}


@dataclass(frozen=True)
class Quantity:
    name: str
    formula: Sequence[str] = ()
    dims: Sequence[str] = ()  # of the formula, in alphabetical order


def _calls_of(algorithm: Algorithm) -> Iterator[tuple[Conditional, list[Call]]]:
    """Each conditional distribution, with the calls that make it, the innermost first."""
    met: set[tuple[str, ...]] = set()
    for conditional in algorithm.e_step.conditionals:
        calls = map(call_of, walk(*map(unsolved, conditional.results.values()), into_calls=True))
        own = {call.results: call for call in calls if call and "infer" in dict(call.options)}
        yield conditional, [call for results, call in reversed(own.items()) if results not in met]
        met.update(own)


def _same(quantity: Expr, operand: Expr) -> bool:
    quantity = unsolved(quantity)
    return quantity.form == operand.form or tidy(quantity).form == tidy(operand).form


def _parameters(expr: Expr) -> set[Symbol]:
    return {symbol for symbol in expr.sources if symbol.role in ("old", "new")}


class Commentary:
    """For one form of a fitter. The derivation's formulas are those of the form for complete data."""

    def __init__(self, derivation: Derivation, algorithm: Algorithm) -> None:
        self.algorithm, self.is_derived = algorithm, algorithm is derivation.complete
        self.arrays = Arrays(Names(derivation.model, greek=False), algorithm)
        self.arrays.several = len(derivation.complete.e_step.conditionals) > 1
        self.untagged = {"_".join(each.names) for each in derivation.complete.e_step.conditionals[:1]}
        self.headings: dict[tuple[str, ...], list[str]] = {}  # by the names of a call's results
        self.operands: dict[tuple[tuple[str, ...], int], Quantity] = {}  # likewise, and by place
        for conditional, calls in _calls_of(algorithm):
            self._read(conditional, calls)
        if self.is_derived:
            self.arrays.statistics = numbered_statistics(derivation)

    def _tagged(self, letter: Math, latent: str) -> str:
        name = text(letter).translate(IN_ASCII)
        plain = latent in self.untagged and not self.arrays.several and name not in ARGUMENTS
        return name if plain else f"{name}_{latent}"

    def _read(self, conditional: Conditional, calls: Sequence[Call]) -> None:
        posterior = PosteriorFormulas(conditional, self.arrays)
        titles = {
            (call.results, place): title
            for call in calls
            for place, operand in enumerate(call.operands)
            for title, quantity in conditional.quantities.items()
            if quantity.sources and _same(quantity, operand.body)
        }
        formulas = dict(zip(conditional.quantities, posterior.quantities())) if self.is_derived else {}
        latent = "_".join(conditional.names)
        for call in calls:
            for place, (role, operand) in enumerate(zip(call.kernel.operands, call.operands)):
                if title := titles.get((call.results, place)):
                    name, formula = self._tagged(posterior.letters[title], latent), formulas.get(title)
                    dims = sorted(index.dim for index in conditional.quantities[title].free)
                    self.operands[call.results, place] = Quantity(name, comment_lines(formula) if formula else (), dims)
                elif operand.body.sources and not isinstance(operand.body, Ref):
                    self.operands[call.results, place] = Quantity(f"{role}_{latent}")
        if self.is_derived:
            others = [formula for title, formula in formulas.items() if title not in titles.values()]
            lines = comment_lines(*posterior.headline(), *others, *posterior.results())
            self.headings |= {call.results: lines for call in calls[:1]}

    def array_name(self, output: Output) -> str:
        """The derivation's symbol for a computed array, in ASCII."""
        name, fresh = output.name, self.arrays.names.fresh
        if not any(symbol.role == "soft" for symbol in output.sources):
            return name
        if output.result == "log_norm":
            return "log_" + self._tagged(fresh("Z"), name.removeprefix("log_norm_"))
        if output.result == "log_volume":
            return "log_" + self._tagged(fresh("V"), name.removesuffix("_log_volume"))
        if output.result == "probability":
            return self._tagged(fresh(*"rγ"), name.partition("_")[2])
        suffix = next((suffix for suffix in MOMENTS if name.endswith(suffix)), "")
        if output.call.function == "scalar_normal_chain" and output.result == "covariance":
            return "Var_" + name.removesuffix(suffix)
        return MOMENTS[suffix] + name.removesuffix(suffix) if suffix else name

    def statistic(self, expr: Expr) -> tuple[Number, Quantity] | None:
        """The statistic of the derivation that `expr` is a multiple of, with that multiple."""
        shown = self.arrays.statistics.values()
        if not (isinstance(expr, Sum) and any(_parameters(expr) == _parameters(each) for _, each in shown)):
            return None
        multiple, rest = split_number(tidy(expr))
        if rest.form not in self.arrays.statistics:
            return None
        number, tidied = self.arrays.statistics[rest.form]
        name = f"{text(self.arrays.statistic_letter)}{number}"
        return multiple, Quantity(name, comment_lines(statistic_definition(self.arrays, tidied)))

    def _is_long(self, system: System) -> bool:
        nodes = walk(*[self.algorithm.m_step.gradient[name] for name in system.names])
        return system.kind == "newton" and next(islice(nodes, MOST_NODES_SHOWN, None), None) is not None

    def update(self, update: Closed | System) -> list[str]:
        if isinstance(update, System) and (len(update.names) > MOST_APART or self._is_long(update)):
            names = ", ".join(update.names) if len(update.names) <= MOST_APART else f"{len(update.names)} parameters"
            step = "One linear solve for" if update.kind == "solve" else "A Newton step in"
            return [f"{step} {names}; `emdsl derive` shows the equations"]
        if not self.is_derived or (isinstance(update, System) and update.kind != "solve"):
            return comment_lines(*update_formulas(self.arrays, self.algorithm, update))
        self.arrays.shown.clear()
        formulas = update_formulas(self.arrays, self.algorithm, update, name_statistics=True)
        if isinstance(update, Closed):
            return comment_lines(*formulas)
        shown = sorted(self.arrays.statistics[form] for form in self.arrays.shown)
        return [
            *comment_lines(*formulas, *[statistic_definition(self.arrays, expr) for _, expr in shown]),
            "To keep digits, it is solved for the change: curvature × change = gradient, the right side less the left.",
        ]
