"""Closed forms for one parameter, found from the functions of it that Q holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from emdsl.algebra.build import (
    ONE,
    ZERO,
    add,
    base_and_exponent,
    const,
    delta,
    exp,
    log,
    mul,
    neg,
    power,
    ref,
    replace,
    split_number,
    sub,
    total,
)
from emdsl.algebra.collect import Monomial, collect, common_factor, divided
from emdsl.algebra.expr import (
    Add,
    Const,
    Expr,
    Index,
    Pow,
    Ref,
    Sum,
    Symbol,
    call_of,
    factors_of,
    free_in,
    is_apply,
    symbol_of,
    terms_of,
    walk,
)
from emdsl.algebra.signs import is_nonnegative
from emdsl.algebra.solving import Unsolved, stationary_points


@dataclass(frozen=True)
class Closed:
    """The update of the element `at` of one parameter.

    `local` is all of Q that holds that element, as basis function -> coefficient. By `kind`, `values` are:
    for `simplex`, the expected count; for `covariance` and `correlation`, the scatter and the count; for `formula`,
    the candidate roots; for `procrustes`, each element's coefficient; for `eigenvectors` (the columns) and
    `row_eigenvectors`, the matrix that they are of, and along the last index the weights that rank them.
    """

    kind: str
    name: str
    at: tuple[Index, ...]
    local: dict[Expr, Expr]
    values: tuple[Expr, ...]
    certain: bool = True  # the one root is the maximum; otherwise Q chooses among roots and edges at run time
    whole_rows: bool = False  # holds only where no row of the parameter is partly fixed
    proved: bool = False  # of a formula: SymPy reduced the derivative at each root to 0
    one_sign: bool = False  # as in `Roots`

    @property
    def local_objective(self) -> Expr:
        return add(*[mul(basis, coefficient) for basis, coefficient in self.local.items()])


def _gathered(monomial: Monomial, subscripts: Sequence[Expr], at: Sequence[Index]) -> tuple[Expr, Expr]:
    """The basis and the total coefficient, over all the places where the parameter's subscripts are `at`."""
    moves = {subscript: index for subscript, index in zip(subscripts, at) if subscript.free}
    matches = [delta(subscript, index) for subscript, index in zip(subscripts, at)]
    parts = [total(monomial.bound, mul(*matches, term)) for term in terms_of(replace(monomial.coefficient, moves))]
    return replace(monomial.basis, moves), add(*parts)


def _monomials(q: Sequence[Expr], parameter: Symbol, split_exponentials: bool = False) -> list[Monomial]:
    def is_coefficient(node: Expr) -> bool:
        return parameter not in node.sources

    def parted(node: Expr) -> list[Monomial] | None:
        if split_exponentials and is_apply(node, "exp"):
            known = add(*filter(is_coefficient, terms_of(node.args[0])))
            return [Monomial((), exp(sub(node.args[0], known)), exp(known))]
        return None

    holding = [term for term in q if parameter in term.sources]
    return [monomial for monomial in collect(add(*holding), is_coefficient, parted) if monomial.basis != ONE]


def _by_element(monomials: Sequence[Monomial], parameter: Symbol, at: tuple[Index, ...]) -> dict[Expr, Expr]:
    local: dict[Expr, Expr] = {}
    for monomial in monomials:
        elements = {node for node in walk(monomial.basis) if symbol_of(node) == parameter}
        if len(elements) != 1 or any(call_of(node) and parameter in node.sources for node in walk(monomial.basis)):
            raise Unsolved("its elements are coupled in Q")
        (element,) = elements
        marked = Monomial(monomial.bound, replace(monomial.basis, {element: ref(parameter, *at)}), monomial.coefficient)
        basis, coefficient = _gathered(marked, element.args, at)
        if not set(basis.free) <= set(at):
            raise Unsolved("it does not separate from the data, so Q is not a function of a few sums")
        local[basis] = add(local.get(basis, ZERO), coefficient)
    return {basis: coefficient for basis, coefficient in local.items() if coefficient != ZERO}


def simplex_update(q: Sequence[Expr], parameter: Symbol, at: tuple[Index, ...]) -> Closed:
    element = ref(parameter, *at)
    local = _by_element(_monomials(q, parameter), parameter, at)
    if element in local and at[-1] not in local[element].free:  # the same multiple of each, and they sum to 1
        del local[element]
    if list(local) != [log(element)]:
        raise Unsolved("Q holds more than the logarithms of its elements")
    return Closed("simplex", parameter.name, at, local, (local[log(element)],))


def covariance_update(q: Sequence[Expr], parameter: Symbol, at: tuple[Index, ...], kind: str = "covariance") -> Closed:
    scatter: list[Expr] = []
    count: list[Expr] = []
    local: dict[Expr, Expr] = {}
    for monomial in _monomials(q, parameter):
        basis, call = monomial.basis, call_of(monomial.basis)
        matrix = call.operands[0] if call and call.function == "inverse_and_logdet" else None
        if not (call and matrix and symbol_of(matrix.body) == parameter and matrix.body.args[-2:] == matrix.core):
            raise Unsolved("Q holds more than its inverse and its determinant")
        assert isinstance(basis, Ref)
        core = basis.args[: len(basis.args) - len(call.batch)]
        lead = [
            replace(subscript, dict(zip(call.batch, basis.args[len(core) :]))) for subscript in matrix.body.args[:-2]
        ]
        shown, coefficient = _gathered(monomial, (*lead, *core), at)
        (scatter if core else count).append(mul(-2, coefficient))
        local[shown] = add(local.get(shown, ZERO), coefficient)
    if not scatter or not count:
        raise Unsolved("Q does not hold both its inverse and its determinant")
    return Closed(kind, parameter.name, at, local, (add(*scatter), add(*count)))


def orthogonal_update(q: Sequence[Expr], parameter: Symbol, at: tuple[Index, ...]) -> Closed:
    """Q is linear in the matrix, or is a weighted sum of one quadratic form in each of its columns, or rows."""
    m, parts = Index(at[-1].dim), dict[str, Expr]()
    for monomial in _monomials(q, parameter):
        base, exponent = base_and_exponent(monomial.basis)
        elements = (base, base) if exponent == const(2) else factors_of(monomial.basis)
        if len(elements) > 2 or any(symbol_of(element) != parameter for element in elements):
            raise Unsolved("Q is not quadratic in it")
        a, b = elements[0].args, elements[-1].args
        axes = [axis for axis in (-1, -2) if a[:-2] == b[:-2] and a[axis] == b[axis]]
        if len(elements) == 1:
            kind, coefficient = "procrustes", _gathered(monomial, a, at)[1]
        elif any(_is_plain_total(monomial, a[axis], (*a[:-2], a[-3 - axis], b[-3 - axis])) for axis in axes):
            continue  # an element of O'O, which is constant
        elif axes:
            kind, across = "eigenvectors" if axes[0] == -1 else "row_eigenvectors", -3 - axes[0]
            coefficient = _gathered(monomial, (*a[:-2], a[across], b[across], a[axes[0]]), (*at, m))[1]
        else:
            raise Unsolved("Q links each of its elements with every other")
        parts[kind] = add(parts.get(kind, ZERO), coefficient)
    if len(parts) != 1:
        raise Unsolved("Q is neither linear in it nor one quadratic form")
    ((kind, coefficient),) = parts.items()
    if kind == "procrustes":
        return Closed(kind, parameter.name, at, {ref(parameter, *at): coefficient}, (coefficient,))
    shared = common_factor([coefficient], lambda f: m in f.free and {*at[-2:]}.isdisjoint(f.free))
    matrix = add(*[mul(-2, *[f for f in factors_of(t) if f not in factors_of(shared)]) for t in terms_of(coefficient)])
    if m in matrix.free:
        raise Unsolved("each of its axes meets a different matrix in Q")
    axis = [ref(parameter, *at[:-2], *(end, m)[:: 1 if kind == "eigenvectors" else -1]) for end in at[-2:]]
    return Closed(kind, parameter.name, at, {mul(*axis): coefficient}, (matrix, replace(neg(shared), {m: at[-1]})))


def _is_plain_total(monomial: Monomial, subscript: Expr, others: Sequence[Expr]) -> bool:
    """Whether the subscript is summed over, and occurs nowhere else."""
    return subscript in monomial.bound and subscript not in free_in([monomial.coefficient, *others])


def formula_update(
    q: Sequence[Expr], parameter: Symbol, at: tuple[Index, ...], split_exponentials: bool = False
) -> Closed:
    x = ref(parameter, *at)
    local = _by_element(_monomials(q, parameter, split_exponentials), parameter, at)
    if not local:
        raise Unsolved("Q does not depend on it")
    shared = common_factor(local.values(), is_nonnegative)
    coefficients = {basis: divided(coefficient, shared) for basis, coefficient in local.items()}
    bases = sorted(local, key=lambda basis: basis.form)
    roots = stationary_points(x, bases, [coefficients[basis] for basis in bases], is_nonnegative(x))
    values = tuple(_without_halves(_without_double_negatives(root)) for root in roots.values)
    certain = roots.proved and not roots.one_sign and len(values) == 1 and len(bases) == 2
    return Closed("formula", parameter.name, at, local, values, certain, proved=roots.proved, one_sign=roots.one_sign)


def _without_halves(expr: Expr) -> Expr:
    """1 / (2 (a / 2 + b)) reads better as 1 / (a + 2 b)."""
    for factor in factors_of(expr):
        base, exponent = base_and_exponent(factor)
        if exponent == neg(ONE) and isinstance(base, Add) and abs(split_number(expr)[0]) == 0.5:
            return mul(expr, 2, base, power(add(mul(2, base)), exponent))
    return expr


def _without_double_negatives(expr: Expr) -> Expr:
    """(-a) / (-b - c) reads better as a / (b + c)."""
    factors = []
    for factor in factors_of(expr):
        base, exponent = factor.args if isinstance(factor, Pow) else (factor, ONE)
        terms = terms_of(base)
        if len(terms) > 1 and exponent in (ONE, neg(ONE)) and all(split_number(term)[0] < 0 for term in terms):
            factors += [neg(ONE), power(add(neg(base), 0), exponent)]
        elif isinstance(exponent, Const) and exponent != ONE and len(factors_of(base)) > 1:
            factors.append(power(_without_double_negatives(base), exponent))
        else:
            factors.append(factor)
    return mul(*factors)


def mean_update(q: Sequence[Expr], parameter: Symbol, at: tuple[Index, ...]) -> Closed:
    """A parameter that one inverse covariance multiplies throughout, so that the inverse cancels."""
    inverses, plain = set(), []
    for term in (term for term in q if parameter in term.sources):
        found = [
            n
            for n in walk(term)
            if (c := call_of(n)) and c.function == "inverse_and_logdet" and len(n.args) > len(c.batch)
        ]
        elements = [node for node in walk(term) if symbol_of(node) == parameter]
        if len(found) != 1 or not isinstance(found[0], Ref) or len(elements) != 2:
            raise Unsolved("no one matrix multiplies it")
        (row, column, *batch), (a, b) = found[0].args, elements
        aligned = a.args[:-1] == b.args[:-1] and {a.args[-1:], b.args[-1:]} == {(row,), (column,)}
        if not aligned or not set(batch) <= set(a.args[:-1]) or not _is_factor(found[0], term):
            raise Unsolved("no one matrix multiplies it")
        inverses.add((found[0].array.form, tuple(a.args.index(index) for index in batch)))
        plain.append(_inside_sums(term, found[0], delta(row, column)))
    if len(inverses) != 1:
        raise Unsolved("no one matrix multiplies it")
    return dataclasses.replace(formula_update(plain, parameter, at), whole_rows=True)


def _is_factor(node: Expr, term: Expr) -> bool:
    return any(f == node or (isinstance(f, Sum) and _is_factor(node, f.args[0])) for f in factors_of(term))


def _inside_sums(term: Expr, old: Expr, new: Expr) -> Expr:
    """Replace a factor that has bound indices, which `replace` would leave alone."""
    return mul(
        *[
            new if f == old else total(f.bound, _inside_sums(f.args[0], old, new)) if isinstance(f, Sum) else f
            for f in factors_of(term)
        ]
    )
