"""Each exact update as an equation. Elements that the model fixes keep their values."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import sympy

from emdsl.algebra import build
from emdsl.algebra.expr import Index
from emdsl.algebra.signs import is_nonnegative
from emdsl.derive.derivation import Algorithm
from emdsl.derive.m_step.closed import Closed
from emdsl.derive.m_step.maximise import System
from emdsl.notation.formulas import element_of
from emdsl.symbolic.conditions import where
from emdsl.symbolic.converter import Converter
from emdsl.symbolic.systems import LinearSystem, is_free

_LIMITS = {"unit": (0, 1), "positive": (0, math.inf)}
_magnitude = partial(sympy.Abs, evaluate=False)


def exact_updates(algorithm: Algorithm, convert: Converter) -> dict[str, sympy.Eq]:
    """In the order in which they run."""
    values = {}
    for update in algorithm.m_step.updates:
        if isinstance(update, Closed):
            values[update.name] = _closed(update, algorithm, convert)
        elif update.kind == "solve":
            system = LinearSystem(algorithm, update.names, _batch(update, algorithm), convert)
            values |= {name: system.solution(name) for name in update.names}
    return {
        name: sympy.Eq(convert.over(algorithm.m_step.at[name])(element_of(algorithm, name)), value, evaluate=False)
        for name, value in values.items()
        if value is not None
    }


def _batch(system: System, algorithm: Algorithm) -> int:
    """How many leading axes the Hessian is diagonal in."""
    pieces, axes = () if system.stacks else system.curvature, 0
    while pieces and all(each.left[axes:][:1] == each.right[axes:][:1] != () for each in pieces):
        axes += 1
    dims = {algorithm.joint.model.variables[name].dims[:axes] for name in system.names}
    return axes if len(dims) == 1 else 0


def _closed(update: Closed, algorithm: Algorithm, convert: Converter) -> sympy.Expr | None:
    at, free = update.at, is_free(algorithm, update.name, update.at)
    if update.whole_rows and at[-1] in free.free:
        return LinearSystem(algorithm, [update.name], len(at) - 1, convert).solution(update.name)
    if update.kind not in _BY_KIND or (update.kind == "covariance" and not set(at[-2:]).isdisjoint(free.free)):
        return None  # the fitter iterates for a covariance that is partly fixed
    inner = convert.over(at)
    value = _BY_KIND[update.kind](update, algorithm, inner)
    value = where(inner.truth(free), value, inner(element_of(algorithm, update.name)))
    if algorithm.joint.model.variables[update.name].domain != "generator":
        return value
    (row, column), other = map(inner, at[-2:]), sympy.Dummy("other", integer=True)  # each row sums to 0
    rate = where(sympy.Eq(row, other), 0, value.xreplace({column: other}))
    return where(sympy.Eq(row, column), -sympy.Sum(rate, (other, 0, convert.table.size(at[-1].dim) - 1)), value)


def _covariance(update: Closed, algorithm: Algorithm, convert: Converter) -> sympy.Expr:
    (scatter, count), (row, column) = update.values, update.at[-2:]
    return convert(build.add(scatter, build.replace(scatter, {row: column, column: row}))) / (2 * convert(count))


def _shares(update: Closed, algorithm: Algorithm, convert: Converter) -> sympy.Expr:
    """The free elements share what the fixed ones leave."""
    other = Index(update.at[-1].dim)
    free = is_free(algorithm, update.name, (*update.at[:-1], other))
    count, present = (
        build.replace(each, {update.at[-1]: other}) for each in (update.values[0], element_of(algorithm, update.name))
    )
    left = build.sub(1, build.total([other], build.mul(build.sub(1, free), present)))
    whole = convert.summed([other], lambda inner: inner(build.mul(free, count)))
    return convert(left) * convert(update.values[0]) / whole


def _root(update: Closed, algorithm: Algorithm, convert: Converter) -> sympy.Expr:
    variable, present = algorithm.joint.model.variables[update.name], element_of(algorithm, update.name)
    low, high = (convert(build.const(float(end))) for end in _LIMITS.get(variable.domain, variable.bounds))
    roots = list(map(convert, update.values))
    if variable.domain == "between":
        roots = [sympy.Max(sympy.Min(root, high, evaluate=False), low, evaluate=False) for root in roots]
        roots += [end for end in (low, high) if end.is_finite]
    if update.certain:
        return roots[0]

    # Q chooses among the roots in the domain. Absolute values keep it real at those outside.
    x = sympy.Dummy("x", real=True)
    bases = [convert(basis).xreplace({convert(present): x}) for basis in update.local]
    bases = [basis.replace(sympy.log, lambda value: sympy.log(_magnitude(value))) for basis in bases]
    q = sympy.Add(*[basis * convert(weight) for basis, weight in zip(bases, update.local.values())])
    heights = [q.xreplace({x: _magnitude(root) if is_nonnegative(present) else root}) for root in roots]
    inside = [sympy.And(root >= low, root <= high) for root in roots]
    best = roots[-1]
    for place in reversed(range(len(roots) - 1)):
        beats = [~inside[rival] | (heights[place] >= heights[rival]) for rival in range(place + 1, len(roots))]
        best = where(sympy.And(inside[place], *beats), roots[place], best)
    return best


_BY_KIND: dict[str, Callable[[Closed, Algorithm, Converter], sympy.Expr]] = {
    "covariance": _covariance,
    "simplex": _shares,
    "formula": _root,
}
