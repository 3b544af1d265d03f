"""The derivation as one document, which every format then prints."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

from emdsl.algebra.build import ZERO
from emdsl.algebra.expr import Expr, Index, terms_of
from emdsl.derive.density.domains import without_guards
from emdsl.derive.density.terms import Term
from emdsl.derive.derivation import Derivation
from emdsl.language import model as tree
from emdsl.notation.arrays import Arrays
from emdsl.notation.definitions import statistic_definition, where_list
from emdsl.notation.expressions import Notation
from emdsl.notation.formulas import numbered_statistics
from emdsl.notation.layout import (
    Block,
    Document,
    Heading,
    Math,
    Name,
    Section,
    Word,
    bracketed,
    call,
    commas,
    display,
    given,
    indexed,
    indicator,
    listed,
    plus,
    printable,
    product,
    related,
    say,
    signed_sum,
)
from emdsl.notation.names import Names
from emdsl.notation.posteriors import conditional_blocks
from emdsl.notation.tidy import signed_body, tidy, under_common_sums
from emdsl.writeup.diagram import diagram_of
from emdsl.writeup.statements import Statements
from emdsl.writeup.updates import update_blocks

HIDDEN_PATHS = (
    "The path that a Jump takes between two steps is hidden. Its log-likelihood is the number of each kind of jump "
    "times the log of its rate, less the time in each state times the rates out of it. The derivative of the matrix "
    "exponential gives the expectations of those numbers and times."
)
FACTORISED = (
    "No exact rule reaches the posterior, so it is approximated by a factorised q: the product of the distributions "
    "below, which maximises Jensen's bound among all such products. Each is found by an exact rule, from the terms "
    "that hold its latent, averaged over the others. The parameters are at their current values."
)
MOVING_WALL = (
    ". But here the edge of an argument's domain cuts the range of a hidden variable, and moves with the parameters. Q "
    "has the jump of the density there times the edge's shift, by Leibniz's rule, so its gradient is the objective's. "
    "A step that would lower the objective is shortened."
)
BELOW = (
    ". Here q stands in for the posterior in both, so the bound lies below the log-likelihood. Any step that raises Q "
    "raises the bound."
)
FIXED_POINT = (
    "The distributions above depend on each other through these natural parameters. Their updates are repeated until "
    "they change nothing, with steps that are shortened wherever the bound would fall."
)


def _log_p(what: Sequence[Math], *conditions: Math) -> Math:
    return product(Word("log"), call(Name("p"), given(commas(what), conditions)))


class _Writer:
    def __init__(self, derivation: Derivation) -> None:
        self.derivation, self.algorithm, self.model = derivation, derivation.complete, derivation.model
        self.names = names = Names(self.model)
        self.arrays = Arrays(names, self.algorithm)
        self.arrays.statistics = numbered_statistics(derivation)
        self.theta, self.old = names.theta, indexed(names.theta, [], Word("old"))
        roles = {
            role: [n for n, v in self.model.variables.items() if v.role == role] for role in ("latent", "observed")
        }
        self.latents, self.observed = ([names.variable(name) for name in each] for each in roles.values())
        bounded = any(isinstance(statement, tree.Between) for statement in self.model.statements)
        self.data = self.observed + [Word("bounds")] * bounded or [Word("data")]
        drawn = {term.about for term in self.algorithm.joint.terms if term.complete}
        self.whole = [names.variable(name) for name in self.model.variables if name in drawn]

    def _sums(self, parts: Sequence[tuple[Sequence[Index], Expr]], mark_old: bool = False) -> Math:
        notation = Notation(self.arrays, mark_old)
        sums = []
        for bound, body in parts:
            negative, size = signed_body(tidy(body)) if bound else (False, body)
            sums += [(negative, notation.total(bound, size))] * (body != ZERO)
        return signed_sum(sums) if sums else Word("0")

    def _terms(self, terms: Sequence[Term]) -> Math:
        return self._sums([(term.loops, term.expr) for term in terms])

    def model_section(self) -> list[Block]:
        return [
            *Statements(self.names).blocks(),
            say(
                "In the diagram, arrows lead from the parameters through the hidden variables (round) to the "
                "observations (square), and inputs enter from the right. A plate repeats what it holds."
            ),
            diagram_of(self.names),
        ]

    def complete_data(self) -> list[Block]:
        joint = self.algorithm.joint
        opening = "If the hidden variables were seen, the log-likelihood would be"
        formula = related("=", _log_p(self.whole, self.theta), self._terms([t for t in joint.terms if t.complete]))
        blocks: list[Block] = [say(opening if self.latents else "Nothing is hidden, so"), display(formula)]
        blocks += map(say, self.derivation.notes)
        if self.derivation.interior:
            blocks.append(say("Where an argument of a distribution is outside its domain, the likelihood is 0."))
        if priors := [term for term in joint.priors if term.complete]:
            blocks += [say("The log prior is"), display(related("=", _log_p([self.theta]), self._terms(priors)))]
        notes: list[str | Math] = [
            "Where rows have weights, each sum or count of rows is weighted by them; the formulas leave the weights "
            "out. ",
            "A condition in square brackets is 1 where it holds and 0 elsewhere.",
        ]
        if self.derivation.plates.lagged:
            first = indicator(related("=", self.names.index(self._time()), Word("1")))
            notes += [" Steps are counted within each sequence, so ", first, " marks the start of each."]
        return [*blocks, *where_list(self.arrays), say(*notes)]

    def _time(self) -> str:
        name, axis = next(iter(self.derivation.plates.lagged.items()))
        return self.model.variables[name].dims[axis]

    def e_step(self) -> list[Block]:
        conditionals = self.algorithm.e_step.conditionals
        if not conditionals:
            return []
        intro = (
            "Here the parameters are at their current values, and every expectation is given the data. "
            "Distributions take their arguments as they do in a model."
        )
        if len(conditionals) > 1:
            intro += (
                " The hidden variables are integrated out in the order below, each given those that come after it. "
                "Where a result depends on a later one, an index after a bar is the value or node that it is given."
            )
        updates = self.algorithm.e_step.updates
        blocks = [b for each in conditionals for b in conditional_blocks(each, self.arrays, self.data)]
        if updates:
            lines = [related("←", *map(Notation(self.arrays).over(each[0].free), each)) for each in updates]
            blocks += [Heading(("The updates of the factorised q",)), say(FIXED_POINT), display(*lines)]
            blocks += where_list(self.arrays)
        return [say(FACTORISED if updates else intro), *blocks]

    def loglik(self) -> list[Block]:
        if not self.algorithm.e_step.conditionals:
            return []
        terms = [Term(without_guards(term.expr), term.loops) for term in self.algorithm.e_step.loglik]
        formula = related("=" if self.algorithm.exact else "≥", _log_p(self.data, self.theta), self._terms(terms))
        bound = "The integral over the hidden variables is out of reach. Jensen's bound under q is"
        return [
            say("With the hidden variables integrated out, what is left is" if self.algorithm.exact else bound),
            display(formula),
            *where_list(self.arrays),
        ]

    def objective(self) -> list[Block]:
        algorithm, theta, old = self.algorithm, self.theta, self.old
        prior = [_log_p([theta])] if algorithm.joint.priors else []
        q = call(Name("Q"), given(theta, [old]))
        terms = [term for expr in algorithm.q for term in terms_of(tidy(expr))]
        written = plus(self._sums(under_common_sums(terms), mark_old=True), Word("const"))
        if not self.latents and not algorithm.paths:
            whole = plus(_log_p(self.data, theta), *prior)
            intro = say("With nothing hidden, Q is the objective itself, and the lower bound is exact:")
            return [intro, display(related("=", Name("Q"), whole, written)), *where_list(self.arrays, True)]
        paths = [Word("paths")] * algorithm.paths
        expected = bracketed("E", given(_log_p([*self.whole, *paths], theta), [*self.data, old]))
        entropy = call(Name("H"), old)
        touches: list[str | Math] = [", and the bound touches the objective at ", related("=", theta, old)]
        touches.append(
            MOVING_WALL if algorithm.has_moving_walls else ". So any step that raises Q raises the objective too."
        )
        posterior = bracketed("E", given(_log_p([*self.latents, *paths], *self.data, old), [*self.data, old]))
        return [
            *[say(HIDDEN_PATHS)] * algorithm.paths,
            say(
                "Q is the expectation of the complete-data log-likelihood under the E-step's distributions, which stay "
                "at the current values ",
                old,
                "; the log prior is counted in it:" if prior else ":",
            ),
            display(related("=", q, plus(expected, *prior), written)),
            *where_list(self.arrays, mark_old=True),
            say("By Jensen's inequality, for every ", theta, ","),
            display(
                related("≥", plus(_log_p(self.data, theta), *prior), plus(q, entropy)),
                related("=", entropy, signed_sum([(True, posterior)])),
            ),
            say("The entropy ", entropy, " does not depend on ", theta, *(touches if algorithm.exact else [BELOW])),
        ]

    def m_step(self) -> tuple[list[Block], list[Block]]:
        """The statistics, and the updates that name them."""
        updates = [
            b for each in self.algorithm.m_step.updates for b in update_blocks(each, self.algorithm, self.arrays)
        ]
        if len(self.algorithm.m_step.updates) > 1:
            updates.insert(0, say("The updates run in this order, and each uses the new values of those before it."))
        lines = [statistic_definition(self.arrays, expr) for _, expr in self.arrays.statistics.values()]
        if not lines:
            return [], updates
        intro = say(
            "The exact updates see the data only through these sums. A parameter inside one is at its newest value."
        )
        return [intro, display(*lines), *where_list(self.arrays, mark_old=True)], updates

    def empty_cells(self) -> list[Block]:
        general, names = self.derivation.general, self.names
        observed = [name for name, variable in self.model.variables.items() if variable.role == "observed"]
        allowed = [name for name in observed if name not in general.joint.refused]
        known = {name for each in self.algorithm.e_step.conditionals for name in each.names}
        blocks: list[Block] = [say("The formulas above are for data in which no observation is empty.")]
        hidden = set()
        for each in general.e_step.conditionals:
            stems = [name.partition("#")[0] for name in each.names if name not in known]
            if stems := [stem for stem in stems if stem in allowed]:
                hidden.update(stems)
                family = "it has no named family" if each.rule == "quadrature" else f"its family is {each.family}"
                outcome = f" is one more hidden variable. The rule “{each.rule}” integrates it out, and {family}."
                blocks.append(say("An empty cell of ", *listed(map(names.variable, stems)), outcome))
        if dropped := [names.variable(name) for name in allowed if name not in hidden]:
            outcome = " integrates to 1, so its terms drop out of every sum."
            blocks.append(say("An empty cell of ", *listed(dropped), outcome))
        for name, reason in general.joint.refused.items():
            blocks.append(say("Data with an empty cell of ", names.variable(name), f" are refused: {reason}."))
        if lost := [names.variable(n) for n in general.m_step.numeric if n not in self.algorithm.m_step.numeric]:
            blocks.append(say("With empty cells, a Newton step updates ", *listed(lost), "."))
        if any(isinstance(statement, tree.Between) for statement in self.model.statements):
            blocks.append(say("An empty cell in an input that is only a bound means that there is no bound."))
        return blocks


def write_up(derivation: Derivation) -> Document:
    writer = _Writer(derivation)
    sections = {
        "The model": writer.model_section(),
        "The complete-data log-likelihood": writer.complete_data(),
        "The E-step": writer.e_step(),
        "The log-likelihood": writer.loglik(),
        "Q and the lower bound": writer.objective(),
        **dict(zip(("The statistics", "The M-step"), writer.m_step())),
        "Empty cells": writer.empty_cells(),
    }
    title = f"EM for {printable(PurePath(derivation.model.filename).name)}"
    return Document(title, tuple(Section(title, tuple(blocks)) for title, blocks in sections.items() if blocks))
