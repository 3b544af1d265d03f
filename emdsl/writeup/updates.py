"""The M-step: each update, with the step that gave it."""

from __future__ import annotations

import dataclasses

from emdsl.algebra import proofs
from emdsl.algebra.build import add, total
from emdsl.algebra.expr import terms_of
from emdsl.derive.derivation import Algorithm
from emdsl.derive.m_step.closed import Closed
from emdsl.derive.m_step.maximise import System
from emdsl.notation.arrays import Arrays
from emdsl.notation.definitions import where_list
from emdsl.notation.expressions import Notation
from emdsl.notation.formulas import assignment, closed_values, element_of, normal_equation, slope_sign
from emdsl.notation.layout import (
    Block,
    Heading,
    Math,
    Name,
    Ratio,
    Word,
    call,
    display,
    listed,
    minus,
    noted,
    plus,
    related,
    say,
    summed,
)
from emdsl.notation.wrapping import typeset_width

LONGEST_IN_FULL = 75  # a longer update is given only in terms of the statistics
_OF_SCATTER = "Q holds only the inverse and the determinant of "
_RANKED = (
    "By von Neumann's trace inequality they are the form's eigenvectors, the largest weight with the largest root:"
)
OF_MATRICES = {  # the form of Q, and why the update follows
    "covariance": (
        _OF_SCATTER,
        "Among symmetric matrices, its derivative by the inverse vanishes at the scatter over the count:",
    ),
    "correlation": (_OF_SCATTER, "Fisher scoring on the scatter alone maximises it, with the diagonal held at 1:"),
    "procrustes": (
        "Apart from what orthogonality makes constant, Q is linear in ",
        "This is Procrustes' problem. Its solution is UV', where USV' is the singular value decomposition:",
    ),
    "eigenvectors": ("Q weights one quadratic form in each column of ", _RANKED),
    "row_eigenvectors": ("Q weights one quadratic form in each row of ", _RANKED),
}


def _closed(update: Closed, algorithm: Algorithm, arrays: Arrays) -> list[Block]:
    in_full = Notation(arrays, mark_old=True).over(update.at)
    notation = dataclasses.replace(in_full, name_statistics=True)
    name, element = arrays.names.variable(update.name), notation(element_of(algorithm, update.name))
    local = update.local_objective
    forms = [closed_values(update, notation), closed_values(update, in_full)]
    if forms[0] == forms[1] or sum(map(typeset_width, forms[1])) > LONGEST_IN_FULL:
        del forms[1]
    result = display(assignment(element, update, *forms))
    heading = Heading((name, ": closed form"))
    if update.kind == "simplex":
        multiplier, last = arrays.names.fresh("λ", "ν"), notation.letters[update.at[-1]]
        slope = minus(Ratio(notation(update.values[0]), element), multiplier)
        return [
            heading,
            say(
                "With a Lagrange multiplier ",
                multiplier,
                " for ",
                related("=", summed([last], element), Word("1")),
                ":",
            ),
            display(_part_of_q(notation(local), arrays), related("=", slope, Word("0"))),
            say("The constraint makes ", multiplier, " the total count, so"),
            result,
        ]
    if update.kind in OF_MATRICES:
        form, reason = OF_MATRICES[update.kind]
        outer = dataclasses.replace(notation, letters={i: notation.letters[i] for i in update.at[:-2]})
        whole = add(*[total([i for i in term.free if i not in update.at[:-2]], term) for term in terms_of(local)])
        return [heading, say(form, name, ":"), display(_part_of_q(outer(whole), arrays)), say(reason), result]
    if update.whole_rows:
        intro = say(
            "One inverse covariance multiplies all that holds ",
            name,
            ", and cancels from the derivative. What is left to maximise is",
        )
        return [heading, intro, display(notation(local)), say("Its derivative vanishes at"), result]
    outcome = "Its derivative vanishes at" if update.certain else "Q itself chooses among the roots of its derivative:"
    intro = say("As a function of ", element, ",")
    return [heading, intro, display(_part_of_q(notation(local), arrays)), say(outcome), result]


def _part_of_q(terms: Math, arrays: Arrays) -> Math:
    return related("=", call(Name("Q"), arrays.names.theta), plus(terms, Word("const")))


def _solve(system: System, algorithm: Algorithm, arrays: Arrays) -> list[Block]:
    names = listed(map(arrays.names.variable, system.names))
    equations = []
    for name in system.names:
        notation = Notation(arrays, mark_old=True, name_statistics=True).over(algorithm.m_step.at[name])
        equations.append(noted(normal_equation(algorithm, system, name, notation), f"by {arrays.names.spelling(name)}"))
    return [
        Heading((*names, ": one linear solve")),
        say("Q is quadratic in ", *names, ", so setting its derivatives to 0 gives linear normal equations:"),
        display(*equations),
    ]


def _newton(system: System, algorithm: Algorithm, arrays: Arrays) -> list[Block]:
    step, variable = algorithm.m_step, arrays.names.variable
    blocks: list[Block] = [Heading((*listed(map(variable, system.names)), ": a Newton step"))]
    for name in system.names:
        if name in step.numeric:
            blocks.append(say(variable(name), f" has no closed form: {step.numeric[name]}."))
    if partners := [variable(name) for name in system.names if name not in step.numeric]:
        blocks.append(
            say(
                "The step also moves ",
                *listed(partners),
                ", because taking turns between coupled parameters would zigzag. An exact update follows below.",
            )
        )
    slopes = []
    for name in system.names:
        notation = Notation(arrays, mark_old=True).over(step.at[name])
        slopes.append(related("=", slope_sign(notation(element_of(algorithm, name))), notation(step.gradient[name])))
    rule = "The step is minus the inverse Hessian of Q times this gradient, and is kept only if the objective rises:"
    return [*blocks, say(rule), display(*slopes)]


def proof_of(update: Closed | System) -> str | None:
    """What SymPy proves of an update, if anything. Each claim is of a stationary point, not of a maximum."""
    size = proofs.MATRIX_SIZE
    if update.kind == "solve" and proofs.linear_solve_is_stationary():
        return f"SymPy proved, for a general quadratic in {size} unknowns, that this solve makes the gradient 0."
    if update.kind == "simplex" and proofs.shares_are_stationary():
        return "SymPy proved that this update makes the derivative 0, with the total count as the multiplier."
    if update.kind == "covariance" and proofs.scatter_is_stationary():
        return f"SymPy proved, for general {size} by {size} matrices, that this update makes every derivative 0."
    quadratic = update.kind.endswith("eigenvectors")
    if (quadratic or update.kind == "procrustes") and proofs.axes_are_stationary(quadratic):
        return f"SymPy proved, for general {size} by {size} rotations, that the derivative by the angle is 0 there."
    if not (isinstance(update, Closed) and update.proved):
        return None
    roots = "this update makes" if len(update.values) == 1 else "each root makes"
    case = ", for one sign of what is squared or under an absolute value" if update.one_sign else ""
    return f"SymPy solved this equation, and proved that {roots} the derivative 0 wherever it is a real number{case}."


def update_blocks(update: Closed | System, algorithm: Algorithm, arrays: Arrays) -> list[Block]:
    if isinstance(update, Closed):
        blocks = _closed(update, algorithm, arrays)
    else:
        blocks = (_solve if update.kind == "solve" else _newton)(update, algorithm, arrays)
    blocks += where_list(arrays, mark_old=True)
    return [*blocks, say(proof)] if (proof := proof_of(update)) else blocks
