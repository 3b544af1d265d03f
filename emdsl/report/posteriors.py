"""The E-step: the conditional distribution that each rule found."""

from __future__ import annotations

from collections.abc import Sequence

from emdsl.algebra.expr import Expr, Index, Output, Ref, free_in, symbol_of
from emdsl.derive.terms import Conditional
from emdsl.report.arrays import Arrays, outputs_in
from emdsl.report.definitions import pending_definitions
from emdsl.report.layout import (
    DOT,
    Block,
    Fenced,
    Heading,
    Math,
    Name,
    Ratio,
    Word,
    call,
    commas,
    display,
    given,
    indexed,
    listed,
    noted,
    product,
    raised,
    related,
    say,
)
from emdsl.report.notation import Notation
from emdsl.report.tidy import tidy

RULES = {
    "enumerate": "It takes finitely many values, so Bayes' rule weighs each of them.",
    "conjugate": "The terms that hold it are those of a known family's log density, whose parameters are read off.",
    "restrict": "The data confine it to an interval, which truncates its distribution. Equal bounds mean that its "
    "value is known.",
    "split": "These are Poisson counts of which only the sum is seen, and that sum is shared out in proportion to "
    "their rates.",
    "chain": "The terms link only neighbouring steps, so one pass forwards and one backwards give the exact posterior.",
    "quadrature": "No exact rule fits, and this distribution belongs to no named family. Its expectations are weighted "
    "sums over the nodes of an adaptive quadrature, placed for each unit.",
}
FAMILIES = {
    "Markov chain": "A path's probability is proportional to the exponential of the log weights of all its states and "
    "moves. The forward–backward recursions sum over the paths. No move leads into a first step.",
    "Normal chain": "The whole chain is normal, with a block-tridiagonal precision and a linear term that add up the "
    "pieces below. Kalman smoothing gives its moments.",
}
LETTERS = {  # for a distribution's parameters, by the start of their titles
    "log weight of a move": "mν",
    "log": "ℓ",
    "precision added": "BΩ",
    "precision between": "CΞ",
    "precision ×": "hη",
    "precision": "ΛP",
    "linear term added": "gζ",
    "linear term": "hη",
    "centre": "cm",
    "low": "LA",
    "high": "UB",
    "shape": "αA",
    "share": "ρφ",
    "rate": "βB",
    "scale": "βB",
    "total": "nM",
    "a": "αA",
    "b": "βB",
}


class _Posterior:
    def __init__(self, conditional: Conditional, arrays: Arrays, data: Sequence[Math]) -> None:
        self.conditional, self.arrays, self.names = conditional, arrays, arrays.names
        quantities, results = conditional.quantities.values(), conditional.results.values()
        moves = [r for title, r in conditional.results.items() if "move" in title]
        indices = free_in([*conditional.values, *[i for r in moves for i in tidy(r).args], *results, *quantities])
        self.notation = Notation(arrays).over(indices)
        self.order = list(indices)
        self.values = [self.notation(value) for value in conditional.values]
        own = {symbol.name for value in conditional.values for symbol in value.sources}
        others = {s.name.removesuffix("#before") for q in quantities for s in q.sources if s.role == "latent"} - own
        outer = [self.names.element(name, []) for name in arrays.latents if name in others]
        self.conditions = [*outer, *data, self.names.theta]
        self.tag = arrays.tag("_".join(conditional.names))
        self.letters: dict[str, Math] = {}
        self.symbols: dict[str, Math] = {}

    def _subscripts(self, expr: Expr) -> list[Index]:
        free = tidy(expr).free
        return sorted((i for i in self.order if i in free), key=lambda index: index.dim not in self.arrays.repeated)

    def quantities(self) -> list[Math]:
        lines = []
        for title, expr in self.conditional.quantities.items():
            choices = next((letters for start, letters in LETTERS.items() if title.startswith(start)), "κ")
            letter = self.names.fresh(*choices)
            while letter in self.letters.values() and isinstance(letter, Name):
                letter = Name(letter.text + "′")
            at = self._subscripts(expr)
            self.letters[title] = letter
            self.symbols[title] = indexed(letter, [self.notation.letters[index] for index in at], self.tag)
            lines.append(noted(related("=", self.symbols[title], self.notation(expr)), title.replace("#", " ")))
            self.arrays.abbreviate(expr, letter, self.tag, at)
        return lines

    def _whole(self, title: str) -> Math:
        """A vector or matrix parameter, without the subscripts of the latent's own axes."""
        at = [i for i in self._subscripts(self.conditional.quantities[title]) if i.dim in self.arrays.repeated]
        return indexed(self.letters[title], [self.notation.letters[index] for index in at], self.tag)

    def headline(self) -> list[Math]:
        conditional, symbols = self.conditional, self.symbols
        values, family = commas(self.values), conditional.family
        density = call(Name("p"), given(values, self.conditions))
        if conditional.rule == "quadrature":
            return [related("∝", density, call("exp", next(iter(symbols.values()))))]
        if conditional.rule == "chain":
            return []
        if family == "Categorical":
            probability = conditional.results["probability"]
            event = related("=", values, self.notation(probability.args[0]))
            return [related("=", call(Name("P"), given(event, self.conditions)), self.notation(probability))]
        bounds = [symbols[title] for title in ("low", "high") if title in symbols]
        arguments = [symbol for title, symbol in symbols.items() if title not in ("low", "high")]
        if family.endswith("Normal"):
            arguments = self._normal_arguments()
        law = call(family.removeprefix("Truncated "), *arguments)
        if family in ("MvNormal", "Dirichlet") and (symbol := symbol_of(conditional.values[0])):
            values = self.notation.latent(symbol, [*map(self.notation, conditional.values[0].args[:-1]), DOT])
        return [related("∼", given(values, self.conditions), call("Truncated", law, *bounds) if bounds else law)]

    def _normal_arguments(self) -> list[Math]:
        if self.conditional.family == "MvNormal":
            covariance = raised(self._whole("precision"), Word("−1"))
            return [product(covariance, self._whole("precision × mean")), covariance]
        precision = self.symbols["precision"]
        centre = self.symbols.get("centre") or Ratio(self.symbols["precision × mean"], precision)
        return [centre, raised(precision, Word("−1/2"))]

    def _normal_result(self, title: str, result: Expr) -> Math:
        if self.conditional.family == "Normal":
            return Ratio(self.symbols["precision × mean"] if title == "mean" else Word("1"), self.symbols["precision"])
        mean, covariance = self._normal_arguments()
        own = [self.notation.letters[i] for i in self._subscripts(result) if i.dim not in self.arrays.repeated]
        return indexed(Fenced(mean if title == "mean" else covariance), own)

    def results(self) -> list[Math]:
        """What Q needs of the distribution. Most are then defined from the calls that compute them."""
        conditional, lines = self.conditional, []
        for title, result in conditional.results.items():
            shown = self.notation(result)
            whole = isinstance(result, Ref) and isinstance(result.array, Output)
            if conditional.rule == "chain":
                lines.append(noted(related("=", shown, self._event(result)), title) if "probability" in title else None)
            elif whole and conditional.rule == "conjugate" and conditional.family.endswith("Normal"):
                lines.append(related("=", shown, self._normal_result(title, result)))
            else:
                continue
            done = {output.form for output in outputs_in([result])}
            self.arrays.pending = [output for output in self.arrays.pending if output.form not in done]
        return [line for line in lines if line]

    def _event(self, probability: Expr) -> Math:
        """The probability of a chain's states, or of a move between them."""
        values = self.conditional.values
        states = [index for index in tidy(probability).args if index not in free_in(values)]
        events = []
        for place, state in enumerate(states):
            value = values[place % len(values)]
            symbol = symbol_of(value)
            assert symbol
            shown = self.notation.latent(
                symbol, list(map(self.notation, value.args)), place < len(states) - len(values)
            )
            events.append(related("=", shown, self.notation(state)))
        return call(Name("P"), given(commas(events), self.conditions))


def conditional_blocks(conditional: Conditional, arrays: Arrays, data: Sequence[Math]) -> list[Block]:
    posterior = _Posterior(conditional, arrays, data)
    for output in outputs_in(conditional.results.values()):
        arrays.originals.setdefault(output.name, output)
    quantities = posterior.quantities()
    lines = [*posterior.headline(), *quantities, *posterior.results(), *pending_definitions(arrays)]
    family = "no named family" if conditional.rule == "quadrature" else conditional.family
    latents = listed(arrays.names.element(name, []) for name in conditional.names)
    return [
        Heading((*latents, f": {family}, by the rule “{conditional.rule}”")),
        say(" ".join([RULES.get(conditional.rule, ""), FAMILIES.get(conditional.family, "")]).strip()),
        display(*lines),
    ]
