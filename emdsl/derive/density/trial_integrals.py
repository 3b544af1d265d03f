"""Numerical integrals of a user's density at trial values of its arguments, made while compiling."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from emdsl.algebra.expr import Add, Apply, Const, Expr, Mul, Pow
from emdsl.runtime.base.spec import Array
from emdsl.runtime.kernels import arrays, functions

_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "sin", "cos", "abs", "floor", "round", "mod", "where")},
    "min": np.minimum,
    "max": np.maximum,
    "pi": lambda: np.pi,
    "select": arrays.pick,
    "lt": lambda a, b: 1.0 * (a < b),
    "le": lambda a, b: 1.0 * (a <= b),
    "eq": lambda a, b: 1.0 * (a == b),
    "not": lambda a: 1.0 * (a == 0),
}
_SUMMED_COUNTS = 2048  # the rest of a series is taken as an integral
# For each support: x and log dx/dt as functions of t, and the range of t.
_CHANGES: dict[str, tuple[Callable[[Array], tuple[Array, Array]], float, float]] = {
    "real": (lambda t: (np.sinh(t), np.log(np.cosh(t))), -40, 40),
    "positive": (lambda t: (np.exp(t), t), -100, 60),
    "open_unit": (lambda t: (1 / (1 + np.exp(-t)), -np.logaddexp(0, t) - np.logaddexp(0, -t)), -100, 28),
    "count": (lambda t: (np.exp(t), t), math.log(_SUMMED_COUNTS - 0.5), 21),
}
_ORDER = 7
_PANELS = 320
_MOST_HALVINGS = 40
_MOST_OPEN_PANELS = 20_000
_PRECISION = 1e-10


class Unevaluable(Exception):
    """An expression holds more than functions of single numbers."""


def evaluate(expr: Expr, values: Mapping[Expr, Any]) -> Any:
    if expr in values:
        return values[expr]
    if isinstance(expr, Const):
        return np.float64(expr.value)
    args = [evaluate(arg, values) for arg in expr.args]
    if isinstance(expr, Add | Mul):
        return reduce(operator.add if isinstance(expr, Add) else operator.mul, args)
    if isinstance(expr, Pow):
        return np.float_power(*args)
    if isinstance(expr, Apply) and (function := _NUMPY.get(expr.name) or getattr(functions, expr.name, None)):
        return function(*args)
    raise Unevaluable


def integrals(log_density: Expr, x: Expr, support: str, trials: Mapping[Expr, Array], count: int) -> Array:
    """For each trial: infinite where the integral diverges, and NaN where it cannot be told."""
    change, start, end = _CHANGES[support]

    def density(points: Array, trial: Array) -> Array:
        values = {x: points, **{name: each[trial] for name, each in trials.items()}}
        return evaluate(log_density, values) + np.zeros(np.broadcast_shapes(points.shape, trial.shape))

    def integrand(t: Array, trial: Array) -> Array:
        points, log_slope = change(t)
        return np.exp(density(points, trial) + log_slope)

    # Lobatto's rule has nodes at the ends of a panel, so no kink can hide there.
    legendre = np.polynomial.Legendre.basis(_ORDER)
    nodes = np.concatenate([[-1.0], legendre.deriv().roots(), [1.0]])
    weights = 2 / (_ORDER * (_ORDER + 1) * legendre(nodes) ** 2)

    def panels(left: Array, width: float, trial: Array) -> Array:
        # An overflow far out, as in inf - inf, lies where the density has long been 0.
        values = integrand(left[:, None] + width * (nodes + 1) / 2, trial[:, None])
        return np.where(np.isnan(values), 0.0, values) @ weights * width / 2

    each, width = np.arange(count), (end - start) / _PANELS
    with np.errstate(all="ignore"):
        left, trial = np.tile(start + width * np.arange(_PANELS), count), each.repeat(_PANELS)
        coarse = panels(left, width, trial)
        first = coarse.reshape(count, _PANELS)
        total = np.zeros(count)
        if support == "count":
            total += np.nansum(np.exp(density(np.arange(float(_SUMMED_COUNTS)), each[:, None])), 1)
        scale = total + first.sum(1)
        for _ in range(_MOST_HALVINGS):  # adaptive bisection, of all open panels at once
            width /= 2
            halves = np.stack([panels(left, width, trial), panels(left + width, width, trial)])
            settled = ~(abs(halves.sum(0) - coarse) > _PRECISION * scale[trial])
            total += np.bincount(trial[settled], halves.sum(0)[settled], count)
            left, trial = np.concatenate([left[~settled], left[~settled] + width]), np.tile(trial[~settled], 2)
            coarse = halves[:, ~settled].ravel()
            if not 0 < len(left) <= _MOST_OPEN_PANELS:
                break
        total[trial] = np.nan
        for outer, inner in [(-1, -4)] + [(0, 3)] * (support != "count"):
            total[first[:, outer] > 10 * _PRECISION * scale] = np.nan
            scale[(first[:, outer] >= 0.999 * first[:, inner]) & (first[:, outer] > _PRECISION * scale)] = np.inf
    return np.where(np.isinf(scale), np.inf, np.where(total > 0, total, np.nan))
