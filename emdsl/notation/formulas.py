"""The formulas of one update, for the report and for the comments of a generated fitter."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from emdsl.algebra.build import ONE, add, div, mul, neg, ref, replace, total
from emdsl.algebra.collect import TooLarge, collect, common_factor, divided
from emdsl.algebra.expr import Expr, Index, Sum, Symbol, terms_of
from emdsl.algebra.signs import is_nonnegative
from emdsl.derive.derivation import Algorithm, Derivation
from emdsl.derive.m_step.closed import Closed
from emdsl.derive.m_step.maximise import System
from emdsl.derive.m_step.stacks import MOST_APART
from emdsl.notation.arrays import Arrays
from emdsl.notation.expressions import Notation
from emdsl.notation.layout import RELATION, Math, Name, Ratio, Row, Sign, Word, commas, phrase, related
from emdsl.notation.names import Names
from emdsl.notation.text import text_lines
from emdsl.notation.tidy import tidy

COMMENT_WIDTH = 108
WHOLE_MATRICES = {  # updates that are a function of a whole matrix
    "correlation": "the correlation matrix that best fits",
    "procrustes": "the orthogonal polar factor of",
    "eigenvectors": "the eigenvectors of",
    "row_eigenvectors": "the transposed eigenvectors of",
}


def new_symbol(algorithm: Algorithm, name: str) -> Symbol:
    return dataclasses.replace(algorithm.joint.translate.symbols[name], role="new")


def element_of(algorithm: Algorithm, name: str) -> Expr:
    return ref(new_symbol(algorithm, name), *algorithm.m_step.at[name])


def slope_sign(element: Math) -> Math:
    return Ratio(Row((Sign("∂", False), Name("Q"))), Row((Sign("∂", False), element)))


def closed_values(update: Closed, notation: Notation) -> list[Math]:
    """The new value of the element, or the candidates for it."""
    if update.kind == "simplex":
        count, other = update.values[0], Index(update.at[-1].dim)
        return [Ratio(notation(count), notation.total([other], replace(count, {update.at[-1]: other})))]
    if update.kind in WHOLE_MATRICES:
        value = div(*update.values) if update.kind == "correlation" else update.values[0]
        return [phrase(Word(WHOLE_MATRICES[update.kind]), notation(value))]
    return [notation(value) for value in ([div(*update.values)] if update.kind == "covariance" else update.values)]


def assignment(element: Math, update: Closed, *forms: Sequence[Math]) -> Math:
    """Each of `forms` is one way to write the update's values."""
    if update.certain:
        steps = [part for values in forms for part in (Sign("="), values[0])]
        return Row((element, Sign("←"), *steps[1:]), RELATION)
    return related("←", element, phrase(Word("the best of"), commas(forms[-1]), Word("and the domain's edges")))


def _reduced_slope(algorithm: Algorithm, system: System, name: str) -> Expr:
    """The gradient, less a positive factor that all its terms share."""
    unknowns = [new_symbol(algorithm, each) for each in system.names]
    slope = tidy(algorithm.m_step.gradient[name])
    return divided(slope, common_factor([slope], lambda f: is_nonnegative(f) and f.sources.isdisjoint(unknowns)))


def normal_equation(algorithm: Algorithm, system: System, name: str, notation: Notation) -> Math:
    """With the unknowns on the left, unless that is too large to multiply out."""
    unknowns = [new_symbol(algorithm, each) for each in system.names]
    slope, notation = _reduced_slope(algorithm, system, name), dataclasses.replace(notation, unknowns=tuple(unknowns))
    try:
        monomials = collect(slope, lambda node: node.sources.isdisjoint(unknowns))
    except TooLarge:
        return related("=", notation(slope), Word("0"))
    left = [total(m.bound, mul(m.basis, t)) for m in monomials if m.basis != ONE for t in terms_of(m.coefficient)]
    right = [monomial.coefficient for monomial in monomials if monomial.basis == ONE]
    return related("=", notation(add(neg(add(*left)))), notation(add(*right)))


def update_formulas(
    arrays: Arrays, algorithm: Algorithm, update: Closed | System, name_statistics: bool = False
) -> list[Math]:
    base = Notation(arrays, mark_old=True, name_statistics=name_statistics)
    if isinstance(update, Closed):
        notation = base.over(update.at)
        return [assignment(notation(element_of(algorithm, update.name)), update, closed_values(update, notation))]
    step = "One linear solve for" if update.kind == "solve" else "A Newton step in"
    formulas = [phrase(Word(step), commas(map(arrays.names.variable, update.names)))]
    for name in update.names:
        notation = base.over(algorithm.m_step.at[name])
        if update.kind == "newton":
            sign = slope_sign(notation(element_of(algorithm, name)))
            formulas.append(related("=", sign, notation(algorithm.m_step.gradient[name])))
        elif name_statistics:
            formulas.append(normal_equation(algorithm, update, name, notation))
        else:
            formulas.append(related("=", notation(_reduced_slope(algorithm, update, name)), Word("0")))
    return formulas


def numbered_statistics(derivation: Derivation) -> dict[int, tuple[int, Sum]]:
    """The sums that the exact updates are written in, by form. The derivation and the fitter share their numbers."""
    algorithm = derivation.complete
    arrays = Arrays(Names(derivation.model), algorithm)
    for update in algorithm.m_step.updates:
        if isinstance(update, Closed) or (update.kind == "solve" and len(update.names) <= MOST_APART):
            update_formulas(arrays, algorithm, update, name_statistics=True)
    return arrays.statistics


def comment_lines(*formulas: Math) -> list[str]:
    return [line for formula in formulas for line in text_lines(formula, COMMENT_WIDTH)]


def update_lines(derivation: Derivation, algorithm: Algorithm, update: Closed | System) -> list[str]:
    """Plain text in the user's names, free of line breaks and control characters."""
    return comment_lines(*update_formulas(Arrays(Names(derivation.model, greek=False), algorithm), algorithm, update))
