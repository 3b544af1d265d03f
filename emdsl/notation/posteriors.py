"""The E-step: the conditional distribution that each rule found."""

from __future__ import annotations

from collections.abc import Sequence

from emdsl.algebra.build import ONE, const, replace
from emdsl.algebra.calls import operand_at, sibling
from emdsl.algebra.expr import Expr, Index, Output, Ref, free_in, symbol_of
from emdsl.derive.density.terms import Conditional
from emdsl.notation.arrays import Arrays
from emdsl.notation.definitions import TWO_PI, pending_definitions
from emdsl.notation.expressions import Notation
from emdsl.notation.layout import (
    DOT,
    Block,
    Fenced,
    Heading,
    Math,
    Name,
    Ratio,
    Root,
    Word,
    call,
    commas,
    display,
    given,
    indexed,
    listed,
    logarithm,
    minus,
    noted,
    number,
    plus,
    product,
    raised,
    related,
    say,
    summed,
)
from emdsl.notation.tidy import result_of, tidy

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
    "joint normal": "These latents form no small units, so they share one normal distribution q, whose precision is as "
    "sparse as the model. Terms that are quadratic in them give it their own precision and linear part.",
}
EXACTNESS = {
    True: "All the terms are quadratic, so q is the exact posterior.",
    False: "Each other term depends on the latents through a few linear forms, and adds minus its mean second "
    "derivative on those to the precision; the mean of q makes the mean gradient 0. That q maximises Jensen's bound. "
    "It is an approximation, which the fit corrects by importance sampling where the weights can be trusted.",
}
FAMILIES = {
    "Markov chain": "A path's probability is proportional to the exponential of the log weights of all its states and "
    "moves. The forward–backward recursions sum over the paths. No move leads into a first step.",
    "Truncated Normal": "Then that value is its mean, and its variance and log V are 0. Below, φ and Φ are the "
    "standard normal density and distribution function.",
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


class PosteriorFormulas:
    def __init__(self, conditional: Conditional, arrays: Arrays, data: Sequence[Math] = (Word("data"),)) -> None:
        self.conditional, self.arrays, self.names = conditional, arrays, arrays.names
        quantities, results = conditional.quantities.values(), conditional.results.values()
        self.own = free_in(conditional.values)
        self.order = free_in([*self.own, *[tidy(result) for result in reversed(results)], *quantities])
        self.values = list(map(self._as_vector if conditional.rule == "quadrature" else self.show, conditional.values))
        own = {symbol.name for value in conditional.values for symbol in value.sources}
        others = {s.name.removesuffix("#before") for q in quantities for s in q.sources if s.role == "latent"} - own
        outer = [self.names.element(name, []) for name in arrays.latents if name in others]
        self.conditions = [*outer, *data, self.names.theta]
        self.tag = arrays.tag("_".join(conditional.names))
        self.is_normal = conditional.family in ("Normal", "MvNormal", "Truncated Normal")
        self.letters: dict[str, Math] = {}
        self.symbols: dict[str, Math] = {}
        for title in conditional.quantities:
            self._letter(title, next((letters for start, letters in LETTERS.items() if title.startswith(start)), "κ"))

    def notation(self, expr: Expr) -> Notation:
        return Notation(self.arrays).over([*self.own, *self._subscripts(expr)])

    def show(self, expr: Expr) -> Math:
        return self.notation(expr)(expr)

    def _as_vector(self, expr: Expr) -> Math:
        """With a dot for each of the latent's own axes."""
        notation = self.notation(expr)
        notation.letters.update({index: DOT for index in self.own if index.dim not in self.arrays.repeated})
        return notation(expr)

    def _subscripts(self, expr: Expr) -> list[Index]:
        free = [index for index in self.order if index in tidy(expr).free]
        return sorted(free, key=lambda index: index.dim not in self.arrays.repeated)

    def _letter(self, title: str, choices: str) -> Math:
        letter = self.names.fresh(*choices)
        while letter in self.letters.values() and isinstance(letter, Name):
            letter = Name(letter.text + "′")
        self.letters[title] = letter
        return letter

    def quantities(self) -> list[Math]:
        lines = []
        for title, expr in self.conditional.quantities.items():
            at, notation = self._subscripts(expr), self.notation(expr)
            symbol = self.symbols[title] = indexed(self.letters[title], [notation.letters[i] for i in at], self.tag)
            if title.startswith("log density"):
                symbol = call(symbol, *self.values)
            named = isinstance(expr, Ref) and result_of(expr) == ("", "value")
            value = notation(operand_at(expr, 0, ()) if named and isinstance(expr, Ref) else expr)
            lines.append(noted(related("=", symbol, value), title.replace("#", " ")))
            self.arrays.abbreviate(expr, self.letters[title], self.tag, at)
        return lines

    def _whole(self, title: str) -> Math:
        """A vector or matrix parameter, without the subscripts of the latent's own axis."""
        at = [index for index in self._subscripts(self.conditional.quantities[title]) if index in self.own[:-1]]
        return indexed(self.letters[title], map(self.show, at), self.tag)

    def headline(self) -> list[Math]:
        conditional, symbols = self.conditional, self.symbols
        values, family = commas(self.values), conditional.family
        if conditional.rule == "quadrature":
            density = call(Name("p"), given(values, self.conditions))
            return [related("∝", density, call("exp", call(next(iter(symbols.values())), values)))]
        if conditional.rule == "joint normal":
            law = call("MvNormal", self.names.fresh(*"mμ"), raised(self.names.fresh(*"ΛP"), Word("−1")))
            whole = commas(self.names.element(name, []) for name in conditional.names)
            return [related("∼" if conditional.exact else "≈", given(whole, self.conditions), law)]
        if conditional.rule in ("chain", "enumerate"):
            results = [result for title, result in conditional.results.items() if "probability" in title]
            return [related("=", self._event(result), self.show(result)) for result in results]
        bounds = [symbols[title] for title in ("low", "high") if title in symbols]
        arguments = [symbol for title, symbol in symbols.items() if title not in ("low", "high")]
        if self.is_normal:
            arguments = self._normal_arguments()
        elif family == "Dirichlet":
            arguments = list(map(self._whole, symbols))
        law = call(family.removeprefix("Truncated "), *arguments)
        if family in ("MvNormal", "Dirichlet") and (symbol := symbol_of(conditional.values[0])):
            values = self.notation(ONE).latent(symbol, list(map(self.show, conditional.values[0].args[:-1])))
        return [related("∼", given(values, self.conditions), call("Truncated", law, *bounds) if bounds else law)]

    def _event(self, probability: Expr) -> Math:
        """The probability of some states, or of a move between them."""
        values, notation, element = self.conditional.values, self.notation(probability), tidy(probability)
        states = [index for index in element.args if index not in self.own]
        events = []
        for place, state in enumerate(states):
            value = values[place % len(values)]
            symbol = symbol_of(value)
            assert symbol
            shown = notation.latent(symbol, list(map(notation, value.args)), back=place < len(states) - len(values))
            events.append(related("=", shown, notation(state)))
        return call(Name("P"), given(commas(events), self.conditions))

    def _normal_arguments(self) -> list[Math]:
        if self.conditional.family == "MvNormal":
            covariance = raised(self._whole("precision"), Word("−1"))
            return [product(covariance, self._whole("precision × mean")), covariance]
        precision = self.symbols["precision"]
        centre = self.symbols.get("centre") or Ratio(self.symbols["precision × mean"], precision)
        return [centre, raised(precision, Word("−1/2"))]

    def normaliser(self) -> Expr | None:
        """The result of the call behind the others that the log-likelihood holds."""
        last = tidy([ONE, *self.conditional.results.values()][-1])
        if (
            not isinstance(last, Ref)
            or not isinstance(last.array, Output)
            or self.conditional.rule in ("chain", "split")
        ):
            return None
        found = [result for result in ("log_norm", "log_volume") if result in last.array.call.kernel.results]
        return sibling(last, found[0], ()) if found else None

    def results(self) -> list[Math]:
        """What Q needs of the distribution. Whatever has no formula here is defined from the call that computes it."""
        conditional, normaliser = self.conditional, self.normaliser()
        results = [*conditional.results.values(), *[normaliser] * (normaliser is not None)]
        shown = [self.show(result) for result in results if result]
        formulas: list[tuple[Expr | None, Math]] = []
        lines: list[Math] = []
        if conditional.rule == "joint normal":
            lines = [noted(value, title) for value, title in zip(shown, conditional.results)]
        if conditional.rule in ("chain", "joint normal"):
            self.arrays.settle(*conditional.results.values())
        elif conditional.rule == "quadrature":
            formulas = self._quadrature(list(conditional.results.values()), shown[-1], normaliser)
        elif conditional.family == "Truncated Normal":
            lines, values = self._truncated_normal(shown[0])
            formulas = list(zip(results, values))
        elif conditional.family == "Beta":
            formulas = self._beta(tidy(results[0] or ONE), normaliser)
        elif self.is_normal:
            formulas = [(r, self._normal(title, r)) for title, r in conditional.results.items() if isinstance(r, Ref)]
        for result, value in formulas:
            if result:
                lines.append(related("=", self.show(result), value))
                self.arrays.settle(result)
        return lines

    def _normal(self, title: str, result: Expr) -> Math:
        if self.conditional.family == "Normal":
            return Ratio(self.symbols["precision × mean"] if title == "mean" else Word("1"), self.symbols["precision"])
        mean, covariance = self._normal_arguments()
        own = [self.notation(result)(index) for index in self._subscripts(result) if index not in self.own[:-1]]
        return indexed(Fenced(mean if title == "mean" else covariance), own)

    def _truncated_normal(self, mean: Math) -> tuple[list[Math], list[Math]]:
        """The standardised bounds; then the mean, the variance and the log volume."""
        centre, precision, *bounds = self.symbols.values()
        at = list(map(self.show, self.own))
        low, high = ends = [indexed(self._letter(choices, choices), at, self.tag) for choices in ("αA", "βB")]
        lines = [related("=", end, product(minus(b, centre), Root(precision))) for end, b in zip(ends, bounds)]
        mass, half = minus(call("Φ", high), call("Φ", low)), number(0.5)
        offset = raised(minus(mean, centre), Word("2"))
        edges = Ratio(minus(product(low, call("φ", low)), product(high, call("φ", high))), mass)
        volume = plus(
            logarithm(mass), product(half, logarithm(Ratio(TWO_PI, precision))), product(half, precision, offset)
        )
        return lines, [
            plus(centre, Ratio(minus(call("φ", low), call("φ", high)), product(mass, Root(precision)))),
            minus(product(Ratio(Word("1"), precision), plus(Word("1"), edges)), offset),
            volume,
        ]

    def _beta(self, mean_log: Expr, normaliser: Expr | None) -> list[tuple[Expr | None, Math]]:
        both = list(self.symbols.values())
        sides = [replace(mean_log, {mean_log.args[0]: const(side)}) for side in (0, 1)]
        logs = [minus(call("ψ", each), call("ψ", plus(*both))) for each in both]
        return [*zip(sides, logs), (normaliser, product(Word("log"), call("B", *both)))]

    def _quadrature(
        self, results: list[Expr], log_total: Math, normaliser: Expr | None
    ) -> list[tuple[Expr | None, Math]]:
        node, weight = results
        assert isinstance(node, Ref) and isinstance(node.array, Output)
        index = weight.args[0]
        assert isinstance(index, Index)
        log_weight = self.show(sibling(node, "log_weight", [index]))
        height = plus(log_weight, call(next(iter(self.symbols.values())), self._as_vector(node)))
        return [
            (weight, call("exp", minus(height, log_total))),
            (normaliser, logarithm(summed([self.show(index)], call("exp", height)))),
        ]


def conditional_blocks(conditional: Conditional, arrays: Arrays, data: Sequence[Math]) -> list[Block]:
    posterior = PosteriorFormulas(conditional, arrays, data)
    quantities = posterior.quantities()
    lines = [*posterior.headline(), *quantities, *posterior.results(), *pending_definitions(arrays)]
    family = "no named family" if conditional.rule == "quadrature" else conditional.family
    latents = listed(arrays.names.element(name, []) for name in conditional.names)
    sentences = [RULES.get(conditional.rule), FAMILIES.get(conditional.family)]
    sentences += [EXACTNESS[conditional.exact]] * (conditional.rule == "joint normal")
    if conditional.names[0].endswith("#piece"):
        sentences.insert(0, "This says which piece of the observation's preimage holds the hidden value.")
    return [
        Heading((*latents, f": {family}, by the rule “{conditional.rule}”")),
        say(" ".join(filter(None, sentences))),
        display(*lines),
    ]
