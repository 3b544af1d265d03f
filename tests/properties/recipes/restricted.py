"""Models with latents that are seen between bounds, or through a function."""

from dataclasses import replace

import numpy as np

from ..parts import COUNT_LAWS, POSITIVE_LAWS, REAL_LAWS, Choice, emit, truncated_law
from ..sketch import indexed
from .layouts import cells, latent, perhaps_mixed, rows

INF = np.inf
EVERYWHERE = [], [(-INF, INF)]


def censor(scope, name=None):
    """Add a latent that is seen exactly, or between bounds."""
    model, laws = scope.model, REAL_LAWS | POSITIVE_LAWS | COUNT_LAWS | {"Truncated": truncated_law}
    law = laws[name or model.choose("Normal", "Normal", *laws)](scope)
    name = model.add("latent", "u", scope.loops, law)
    put_between(model, name, whole=any(f"{each}(" in law for each in COUNT_LAWS))
    return indexed(name, scope.loops)


def put_between(model, name, whole):
    kinds = model.choose(("exact", "above"), ("within",), ("exact", "above", "below", "within"))

    def bounds(x):
        reach = model.rng.integers(1, 3, 2) if whole else model.rng.uniform(0.1, 0.8, 2) * min(1, abs(x) + 0.01)
        low, high = x - reach[0], x + reach[1]
        return {"exact": (x, x), "above": (low, INF), "below": (-INF, high), "within": (low, high)}[
            model.choose(*kinds)
        ]

    model.confine(name, bounds)


def censored(model):
    scope = perhaps_mixed(rows(model, 9))
    censor(cells(scope) if model.chance(0.2) else scope)
    if model.chance(0.3):
        emit(scope)


def far_and_narrow(model):
    """Bounds far out in a tail, or a hair apart."""
    scope, laws = perhaps_mixed(rows(model, 8)), REAL_LAWS | POSITIVE_LAWS
    name = model.choose("Normal", "Normal", "Normal", *laws)

    def bounds(x):
        far, hair = model.rng.uniform(15, 50), 10 ** model.rng.uniform(-9, -4)
        low = (-INF, -far) if name in REAL_LAWS and name != "Gumbel" else (-INF, 0.02)
        return model.choose((x, x), (x, x + hair), (far, far + hair), (far, far + 0.5), (far, INF), low)

    model.confine(model.add("latent", "u", "i", laws[name](scope)), bounds)


def at(y, weight=1.0):
    return [(y, weight)], []


def within(*intervals):
    return [], list(intervals)


REAL_LOSSES = {
    "{} > 0.2": lambda y: within((0.2, INF) if y else (-INF, 0.2)),
    "({0} > -0.5) + ({0} > 0.7)": lambda y: within([(-INF, -0.5), (-0.5, 0.7), (0.7, INF)][int(y)]),
    "max({}, 0)": lambda y: at(y) if y else within((-INF, 0)),
    "min(max({}, -0.5), 1)": lambda y: {-0.5: within((-INF, y)), 1: within((y, INF))}.get(y, at(y)),
    "abs({})": lambda y: ([(y, 1.0), (-y, 1.0)], []),
    "{}^2": lambda y: ([(sign * y**0.5, 0.5 / y**0.5) for sign in (1, -1)], []),
    "abs({}) > 0.8": lambda y: within((-INF, -0.8), (0.8, INF)) if y else within((-0.8, 0.8)),
    "exp({})": lambda y: at(np.log(y), 1 / y),
    "{0} if {0} > 0.3 else 0": lambda y: at(y) if y else within((-INF, 0.3)),
    "round(abs({}))": lambda y: within((max(y - 0.5, 0), y + 0.5), (-y - 0.5, min(0.5 - y, 0))),
}
ANY_LOSSES = {
    "floor({})": lambda y: within((y, y + 1)),
    "round({})": lambda y: within((y - 0.5, y + 0.5)),
    "floor(2 * {}) / 2": lambda y: within((y, y + 0.5)),
    "min({}, 1.25)": lambda y: within((y, INF)) if y == 1.25 else at(y),
    "{} < 1": lambda y: within((-INF, 1) if y else (1, INF)),
    "3 * {} + 10": lambda y: at((y - 10) / 3, 1 / 3),
}


def lose(scope, name=None):
    """Add a latent that is seen through a function."""
    model, laws = scope.model, REAL_LAWS | POSITIVE_LAWS
    name = name or model.choose(*["Normal"] * 5, *laws)
    losses = ANY_LOSSES | (REAL_LOSSES if name in REAL_LAWS else {})
    form = model.choose(*losses)
    model.add("function", "f", scope.loops, form.format(latent(scope, laws[name](scope))), preimage=losses[form])


def lossy(model):
    scope = perhaps_mixed(rows(model, 9))
    lose(cells(scope) if model.chance(0.2) else scope)


def switched(model):
    scope, laws = rows(model, 9), REAL_LAWS | POSITIVE_LAWS
    if model.chance(0.5):
        on = latent(scope, f"Bernoulli({scope.probability(True)})")
        x = latent(scope, laws[model.choose(*laws)](scope))
        form, preimage = model.choose(
            ("{on} * {x}", lambda y: at(y) if y else EVERYWHERE),
            ("{x} if {on} == 1 else 0", lambda y: at(y) if y else EVERYWHERE),
            ("{on} * max({x}, 0)", lambda y: at(y) if y else within((-INF, 0), (0, INF))),
            ("{on} and {x} > 1", lambda y: within((-INF, 1), (1, INF))),
        )
        model.add("function", "f", "i", form.format(on=on, x=x), preimage=preimage)
        return
    scope = perhaps_mixed(scope, 0.3)
    family = model.choose(("Exponential", "Weibull", "LogNormal", "Gamma"), ("Normal", "Normal", "Logistic"))
    a, b = (latent(scope, laws[model.choose(*family)](scope)) for _ in range(2))
    form, side = model.choose(("min", INF), ("max", -INF))
    model.add("function", "f", "i", f"{form}({a}, {b})", preimage=lambda y: ([(y, 1.0)], [sorted((y, side))]))


def count_sums(model):
    scope = perhaps_mixed(rows(model, 9))
    if model.chance(0.5):
        model.dim("B", model.choose(2, 3))
        inner = replace(scope, loops="ib").given(Choice("b", "B", "B"))
        total = f"sum({latent(inner, COUNT_LAWS['Poisson'](inner))} for b in B)"
    else:
        names = model.choose(("Poisson",) * 2, ("Poisson",) * 3, ("Poisson", "Binomial"), ("Binomial",) * 2)
        total = " + ".join(latent(scope, COUNT_LAWS[name](replace(scope, plain=True))) for name in names)
    model.add("function", "f", "i", total, preimage=lambda y: within((0, y)))
