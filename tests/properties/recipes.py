"""The kinds of model that are drawn. Each composes random parts around one structure."""

from dataclasses import replace

import numpy as np

from .formulas import Formulas, Known
from .parts import (
    COUNT_LAWS,
    POSITIVE_LAWS,
    REAL_LAWS,
    Choice,
    Scope,
    emit,
    finite,
    states,
    truncated_law,
)
from .sketch import indexed

INF = np.inf
EVERYWHERE = [], [(-INF, INF)]


def rows(model, count=12):
    model.dim("N", count, "data")
    return Scope(model, "i")


def cells(scope):
    scope.model.dim("J", scope.model.choose(2, 3))
    return replace(scope, loops=scope.loops + "j", optional=(*scope.optional, Choice("j", "J", "J")))


def groups(model, count=4):
    """The scope of a group, and the index of a row's group."""
    model.dim("G", count, "data")
    return Scope(model, "g"), f"[{model.input('group', ['N'], 'G')}[i]]"


def under(choice, index):
    return replace(choice, text=choice.text.split("[")[0] + index)


def perhaps_mixed(scope, probability=0.4):
    return scope.given(finite(scope)) if scope.model.chance(probability) else scope


def latent(scope, law, **details):
    return indexed(scope.model.add("latent", "u", scope.loops, law, **details), scope.loops)


def mixture(model):
    scope = rows(model)
    scope = perhaps_mixed(scope, 0.9)
    for _ in range(model.choose(1, 1, 2)):
        emit(cells(scope) if model.chance(0.3) else scope)


def several_finite(model):
    scope = rows(model)
    first = finite(scope, model.choose("latent", "latent", "observed"))
    second = finite(scope.given(first) if model.chance(0.6) else scope, model.choose("latent", "latent", "observed"))
    emit(scope.given(first, second) if model.chance(0.6) else scope.given(second))
    if model.chance(0.5):
        emit(scope.given(finite(scope.given(second)) if model.chance(0.5) else first))


def finite_cells(model):
    scope = perhaps_mixed(rows(model, 8), 0.7)
    inner = cells(scope)
    own = finite(inner, model.choose("latent", "latent", "observed"))
    emit(inner.lesser().given(own))


def finite_groups(model):
    scope = rows(model, 14)
    group, index = groups(model, 5)
    if model.chance(0.4):
        model.dim("H", 2, "data")
        parent = model.input("parent", ["G"], "H")
        top = finite(Scope(model, "h"))
        group = group.given(under(top, f"[{parent}[g]]"))
        scope = replace(scope, optional=(under(top, f"[{parent}{index}]"),))
    own = finite(group)
    if model.chance(0.3):
        emit(Scope(model, "g").given(own), model.choose("Normal", "Poisson", "Bernoulli"))
    scope = scope.given(under(own, index))
    if model.chance(0.5):
        scope = scope.lesser().given(finite(scope))
    emit(cells(scope) if model.chance(0.25) else scope)


def finite_function(model):
    scope = rows(model)
    dim = model.dim("K", model.choose(3, 4), model.choose("sized", "range"))
    a = indexed(model.add("latent", "z", "i", f"Categorical({scope.shares(dim)})", labels=dim), "i")
    same = model.variables[a[:-3]].text
    law = same if model.chance(0.5) else f"Categorical({scope.given(Choice(a, dim, dim)).shares(dim)})"
    b = indexed(model.add("latent", "z", "i", law, labels=dim), "i")
    form = model.choose(
        "{a} + {b}", "max({a}, {b})", "abs({a} - {b})", "{a} == {b}", "({a} * {b}) % 3", "{a} > 1 or {b} > 2",
        "{a} if {x} else {b}", "min({a} + {x}, {b})", "floor(({a} + {b}) / 2)", "table",
    )  # fmt: skip
    if form == "table":
        form = model.let(str(model.rng.integers(3, size=[model.sizes[dim]] * 2).tolist())) + "[{a}, {b}]"
    model.add("function", "f", "i", form.format(a=a, b=b, x=scope.column("binary") if "{x}" in form else ""))
    if model.chance(0.5):
        emit(scope.given(Choice(b, dim, dim)))


def shared_parameters(model):
    scope = rows(model)
    z = finite(scope)
    mean, rate = scope.given(z).table("m", "real", closed=True), scope.table("s", "positive", closed=True)
    form = model.choose("means", "rates", "both", "product", "bounded")
    if form == "means":
        laws = [f"Normal({mean}, {rate})", f"LogNormal(2 * {mean} + {scope.real(True)}, {rate})"]
    elif form == "rates":
        laws = [f"Poisson({rate} * {scope.given(z).positive(True)})", f"Exponential({rate})", f"Normal({mean}, 1)"]
    elif form == "both":
        model.parameters[rate].closed = False
        laws = [f"Normal({mean}, {rate})", f"Gamma({rate} + 1, {scope.given(z).positive(True)})"]
    elif form == "product":
        laws = [f"Normal({mean} * {scope.table('k', 'real', closed=True)}, {rate})", f"Normal({mean}, 1)"]
    else:
        laws = [f"Normal({mean} + {scope.table('r', 'between -1 and 1')} * {scope.column('real')}, {rate})"]
    for law in laws:
        model.add("observed", "y", "i", law)


def free_formulas(model):
    scope = perhaps_mixed(rows(model, 14), 0.7)
    formulas = Formulas(cells(scope) if model.chance(0.2) else scope)
    for _ in range(model.choose(1, 1, 2)):
        model.add("observed", "y", formulas.scope.loops, formulas.law())
    model.add("observed", "y", "i", f"Normal({scope.table('m', 'real', closed=True)}, 1)")


def unusual_layouts(model):
    scope, form = rows(model, 8), model.choose("columns", "deep", "indexed", "sum", "logic", "chosen", "whole")
    if form == "columns":
        model.dim("J", 3)
        inner = Scope(model, "ij", plain=model.chance(0.5)).given(finite(Scope(model, "j", plain=True)))
        emit(inner)
    elif form == "deep":
        inner = cells(perhaps_mixed(scope, 0.7))
        model.dim("B", 2)
        inner = replace(inner.lesser().given(finite(inner)), loops="ijb")
        emit(inner.lesser().given(finite(inner)) if model.chance(0.4) else inner)
    elif form == "indexed":
        _, index = groups(model, 3)
        emit(scope.given(finite(scope.given(Choice(index[1:-1], "G", "G")))))
    elif form in ("sum", "logic"):
        inner = cells(perhaps_mixed(scope))
        on = latent(inner, f"Bernoulli({inner.probability(True)})")
        if form == "sum":
            emit(scope.shifted(f"sum({inner.table('k', 'real')} * {on} for j in J)"))
        else:
            model.add("function", "f", "i", f"sum({on} for j in J)" + model.choose("", " > 0", " % 2", " == J"))
    elif form == "chosen":
        z = finite(scope)
        emit(scope.shifted(scope.column("real", z.dim).replace("]", f", {z.text}]")))
    else:
        emit(scope.given(finite(Scope(model, "", plain=True))))


def normal_latents(model):
    scope = perhaps_mixed(rows(model, 9))
    first = latent(scope, REAL_LAWS[model.choose("Normal", "Normal", "Precise")](scope), normal=True)
    shifts = [first]
    if model.chance(0.5):
        inner = cells(scope.lesser()) if model.chance(0.4) else scope.lesser()
        second = latent(inner, REAL_LAWS["Normal"](inner.shifted(first) if model.chance(0.6) else inner), normal=True)
        scope, shifts = inner, [first, second]
    elif model.chance(0.5):
        scope = cells(scope)
    for _ in range(model.choose(1, 2)):
        emit(scope.lesser().shifted(*shifts), model.choose("Normal", "Normal", "LogNormal", "MvNormal", "Precise"))


def normal_vector(model):
    scope = perhaps_mixed(rows(model, 9))
    own, seen, lesser = model.dim("F", 2), model.dim("D", 3), scope.lesser()
    scale = ""
    if model.chance(0.25):
        nu = lesser.shape(span=(3, 5))
        scale = " / " + latent(scope, f"Gamma({nu}, {nu})")
    law = f"{scope.vector(own)}, {scope.covariance(own)}" if model.chance(0.5) else "0, eye(F)"
    f = latent(scope, f"MvNormal({law}{scale})", normal=True)
    if scale or model.chance(0.6):
        loadings = lesser.table("L", "real", [seen, own], closed=True)
        law = f"MvNormal({scope.vector(seen)} + {loadings} @ {f}, {scope.covariance(seen)}{scale})"
        model.add("observed", "y", "i", law)
    else:
        inner = cells(scope)
        loadings = inner.table("L", "real", [own], closed=True)
        model.add("observed", "y", "ij", f"Normal({inner.real(True)} + {loadings} @ {f}, {inner.spread()})")


def normal_groups(model):
    scope = rows(model, 10)
    group, index = groups(model)
    if model.chance(0.3):
        model.dim("H", 2, "data")
        top = latent(Scope(model, "h"), f"Normal(0, {Scope(model, 'h', plain=True).spread()})", normal=True)
        group = group.shifted(top.replace("[h]", f"[{model.input('parent', ['G'], 'H')}[g]]"))
    elif model.chance(0.4):
        own = finite(group)
        group, scope = group.given(own), replace(scope, optional=(under(own, index),))
    if model.chance(0.35):
        u = latent(group, f"MvNormal({group.vector(model.dim('F', 2))}, {group.covariance('F')})", normal=True)
        shifts = [f"({scope.column('real', 'F')} @ {u.replace('[g]', index)})"]
    else:
        shifts = [latent(group, REAL_LAWS["Normal"](group), normal=True).replace("[g]", index)]
        if model.chance(0.3):
            slope = latent(group, f"Normal(0, {group.spread()})", normal=True).replace("[g]", index)
            shifts.append(f"{slope} * {scope.column('real')}")
    if model.chance(0.3):
        shifts = [latent(scope, REAL_LAWS["Normal"](scope.shifted(*shifts)), normal=True)]
    emit(scope.shifted(*shifts), model.choose("Normal", "Normal", "LogNormal", "MvNormal"))


def row_or_group(model, count=9):
    """The scope of a latent, that of its children, and how they refer to it."""
    scope = rows(model, count)
    if model.chance(0.6):
        scope = perhaps_mixed(scope)
        return scope, cells(scope.lesser()) if model.chance(0.3) else scope.lesser(), "[i]"
    group, index = groups(model)
    return perhaps_mixed(group, 0.3), scope, index


def gamma_latent(model):
    outer, scope, index = row_or_group(model)
    name = model.choose("Gamma", "Gamma", "Gamma", "Exponential", "InverseGamma")
    u = latent(outer, POSITIVE_LAWS[name](outer)).split("[")[0] + index
    u = f"(1 / {u})" if name == "InverseGamma" else u
    laws = [
        lambda: f"Poisson({u} * {scope.positive(True)})",
        lambda: f"Exponential({u} * {scope.positive(True)})",
        lambda: f"Gamma({scope.shape()}, {u})",
        lambda: f"Normal({scope.real(True)}, {scope.positive(True)} / sqrt({u}))",
        lambda: f"Precise({scope.real(True)}, {u})",
        lambda: f"Rayleigh(1 / sqrt({u}))",
        lambda: f"MvNormal({scope.vector(model.dim('D', 3))}, {scope.covariance('D')} / {u})",
    ]
    for _ in range(model.choose(1, 1, 2)):
        model.add("observed", "y", scope.loops, model.choose(*laws)())


def proportions(model):
    outer, scope, index = row_or_group(model)
    if model.chance(0.5):
        u = latent(outer, f"Beta({outer.positive(span=(1.5, 3))}, {outer.shape()})").split("[")[0] + index
        law = model.choose("Bernoulli({})", "Geometric({})", "Binomial(5, {})", "Binomial(3, 1 - {})")
        model.add("observed", "y", scope.loops, law.format(u))
    else:
        alpha = outer.table("s", "positive", [model.dim("W", 3)], span=(1.5, 3))
        u = latent(outer, f"Dirichlet({alpha})").split("[")[0] + index
        model.add("observed", "y", scope.loops, f"{model.choose('Multinomial', 'Categorical')}({u})")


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


def quadrature(model):
    outer, scope, index = row_or_group(model, 8)
    name = model.choose("Normal", "Normal", "Normal", "Normal", "StudentT", "Logistic", "Gamma", "LogNormal", "Beta")
    laws = REAL_LAWS | POSITIVE_LAWS | {"Beta": lambda s: f"Beta({s.positive(span=(1.5, 3))}, {s.shape()})"}
    u = latent(outer, laws[name](outer)).split("[")[0] + index
    emit(scope.shifted(f"log({u})" if name in POSITIVE_LAWS else u))


def quadrature_in_two(model):
    scope = rows(model, 6)
    if model.chance(0.5):
        f = latent(scope, f"MvNormal(0, {scope.covariance(model.dim('F', 2))})")
        shifts = [f.replace("]", f", {place}]") for place in range(2)]
    else:
        first = latent(scope, f"Normal(0, {scope.spread()})")
        shifts = [first, latent(scope, REAL_LAWS["Normal"](scope.shifted(first) if model.chance(0.5) else scope))]
    emit(cells(scope).shifted(*shifts), model.choose("Bernoulli", "Poisson", "Binomial"))


def composition(model):
    outer, scope, index = row_or_group(model, 7)
    form = model.choose("censored", "lossy", "finite", "scale", "frailty", "child")
    if form in ("scale", "frailty"):
        nu = outer.positive(span=(3, 5))
        u = latent(outer, f"Gamma({nu}, {nu})").split("[")[0] + index
        laws = {
            "scale": lambda: f"Normal({scope.real(True)}, {scope.positive(True)} / sqrt({u}))",
            "frailty": lambda: f"Exponential({u} * {scope.positive(True)})",
        }
        name = model.add("latent", "u", scope.loops, laws[form]())
        model.confine(name, lambda x: (x, x) if x < 1 else (1.0, INF))
    elif form == "child":
        u = censor(outer, model.choose("Normal", "Logistic")).split("[")[0] + index
        emit(scope.shifted(u), model.choose("Normal", "Poisson", "Bernoulli"))
    else:
        scope = scope.shifted(latent(outer, REAL_LAWS["Normal"](outer)).split("[")[0] + index)
        if form == "finite":
            emit(scope.lesser().given(finite(scope)))
        else:
            (censor if form == "censored" else lose)(scope, model.choose("Normal", "Normal", "LogNormal", "Weibull"))


def formulas_of_latents(model):
    outer, scope, index = row_or_group(model, 8)
    kind, law = model.choose(
        ("R", "Normal(R, P)"), ("R", "Normal(0, P)"), ("P", "Gamma(2 + P, 2 * P)"), ("U", "Beta(1 + P, 2)")
    )
    u = latent(outer, Formulas(outer).fill(law, 0)).split("[")[0] + index
    conjugate = {
        "R": [f"Normal(R + P * {u}, P)", f"Normal(({u} - R) / P, P)", f"LogNormal(-{u} * R, P)"],
        "P": [f"Poisson(P * {u})", f"Normal(R, sqrt(P / {u}))", f"Gamma(2, {u} / P)", f"Weibull(2, P / sqrt({u}))"],
        "U": [f"Binomial(4, {u} if C else 1 - {u})", f"Bernoulli(U * {u})", f"Poisson(P * {u})"],
    }
    formulas = Formulas(scope)
    law = (
        formulas.fill(model.choose(*conjugate[kind]), 1)
        if model.chance(0.6)
        else Formulas(scope, [Known(u, kind)]).law(1)
    )
    model.add("observed", "y", scope.loops, law)
    if u not in law or not model.parameters:
        model.add("observed", "y", "i", f"Normal({model.param('m', 'real', closed=True)} + {u}, 1)")


def hierarchy(model):
    """Two continuous latents of any kind, one under the other."""
    outer, scope, index = row_or_group(model, 6)
    top = model.choose("Normal", "Gamma", "Gamma")
    u = latent(outer, f"Gamma(3, {outer.positive(True, (2, 4))})" if top == "Gamma" else REAL_LAWS[top](outer))
    u = u.split("[")[0] + index
    scope = scope.shifted(u) if top == "Normal" else scope
    if model.chance(0.5):
        spread = f"{scope.lesser().positive(True)} / sqrt({u})" if top == "Gamma" else scope.spread()
        v = latent(scope, f"Normal({scope.real(True)}, {spread})")
        emit(scope.lesser().shifted(v), model.choose("Normal", "Normal", "Bernoulli"))
    else:
        v = latent(scope, f"Gamma({scope.shape(span=(3, 4))}, {u if top == 'Gamma' else scope.positive()})")
        model.add("observed", "y", scope.loops, model.choose("Exponential({})", "Precise(0, {})").format(v))


def gaps_with_children(model):
    scope = perhaps_mixed(rows(model, 9))
    parent = indexed(emit(scope, model.choose("Normal", "Normal", "Normal", "Bernoulli", "Beta")), "i")
    emit(scope.lesser().shifted(parent), model.choose("Normal", "Normal", "MvNormal", "Bernoulli", "Poisson"))


def steps(model, count, above=0.0):
    """The scope of a step, in one of the three layouts. With probability `above`, a sequence has a finite latent."""
    layout = model.choose("long", "by", "by", "wide")
    if layout == "wide":
        outer = rows(model, 3)
        model.dim("T", count // 3)
        return replace(perhaps_mixed(outer, above), loops="it")
    model.rows = model.dim("T", count, "data")
    scope = Scope(model, "t")
    if layout == "by":
        model.by = model.input("subject", ["T"], model.dim("G", 3, "data"))
        if model.chance(above):
            scope = scope.given(under(finite(Scope(model, "g")), f"[{model.by}[t]]"))
    return scope


def lagged(text):
    return text.replace("t]", "t-1]")


def markov(scope, role="latent"):
    """Add a finite chain."""
    model, own = scope.model, indexed("SELF", scope.loops)
    form = model.choose("free", "free", "free", "stationary", "zero", "sticky", "coin")
    dim = labels = states(model, (2,) if form == "sticky" else (2, 3))
    start = replace(scope, needed=(), plain=True, optional=tuple(c for c in scope.needed if "-1]" not in c.text))
    if form == "coin":
        dim, labels = model.dim("Two", 2), None
        law = f"Bernoulli({scope.given(Choice(lagged(own), dim, None)).probability(True)})"
        first = f"Bernoulli({start.probability(True)})"
    elif form == "free" or scope.needed:
        law = f"Categorical({scope.given(Choice(lagged(own), dim, dim)).shares(dim)})"
        first = f"Categorical({start.shares(dim)})"
    elif form == "sticky":
        stay = model.param("p", "unit", closed=True)
        law = f"Categorical({model.let(f'[[{stay}, 1 - {stay}], [1 - {stay}, {stay}]]')}[{lagged(own)}])"
        first = f"Categorical({start.table('w', 'simplex', [dim], closed=True)})"
    else:
        move = model.param("move", "simplex", [dim, dim], form == "zero", zero=(1, 0) if form == "zero" else None)
        law = f"Categorical({move}[{lagged(own)}])"
        first = f"Categorical({start.shares(dim) if form == 'zero' else f'stationary({move})'})"
    name = model.add(role, "z", scope.loops, law, initially=first, labels=labels)
    return Choice(indexed(name, scope.loops), dim, labels)


def finite_chain(model):
    scope = steps(model, 12, above=0.4)
    state = markov(scope, model.choose("latent", "latent", "latent", "observed"))
    for _ in range(model.choose(1, 1, 2)):
        emit(scope.lesser().given(state))


def coupled_chains(model):
    scope = steps(model, 12)
    first = markov(scope)
    link = model.choose((), (first,), (replace(first, text=lagged(first.text)),))
    second = markov(scope.given(*link), model.choose("latent", "latent", "observed"))
    emit(scope.given(first, second))


def chain_emissions(model):
    scope = steps(model, 9, above=0.2)
    state = markov(scope)
    scope, form = (
        scope.lesser().given(state),
        model.choose("mixed", "censored", "lossy", "lagged", "pair", "scale", "u"),
    )
    if form == "mixed":
        emit(scope.lesser().given(finite(scope)))
    elif form in ("censored", "lossy"):
        (censor if form == "censored" else lose)(scope)
    elif form == "lagged":
        law = REAL_LAWS["Normal"](scope.shifted(lagged(indexed("SELF", scope.loops))))
        model.add("observed", "y", scope.loops, law, initially="Normal(0, 2)", gaps=False)
    elif form == "pair":
        law = REAL_LAWS["Normal"](scope.given(replace(state, text=lagged(state.text))))
        model.add("observed", "y", scope.loops, law, initially=f"Normal({scope.real(True)}, 1)")
    elif form == "scale":
        u = latent(scope, POSITIVE_LAWS["Gamma"](scope))
        model.add("observed", "y", scope.loops, f"Poisson({u})")
    else:
        u = latent(scope, REAL_LAWS["Normal"](scope))
        emit(scope.lesser().shifted(u), model.choose("Normal", "Poisson"))


def normal_chain(model):
    scope = steps(model, 9, above=0.25)
    before, start = lagged(indexed("SELF", scope.loops)), replace(scope.lesser(), plain=True)

    def scalar(*others):
        law = model.choose(
            lambda: f"Normal({' + '.join([before, *others])}, {scope.spread()})",
            lambda: REAL_LAWS["Normal"](scope.shifted(before, *others)),
        )()
        first = "Normal(0, 2)" if model.chance(0.6) else f"Normal({start.real(True)}, 1.5)"
        return latent(scope, law, initially=first, normal=True)

    form = model.choose("scalar", "scalar", "two", "vector", "vector")
    if form == "vector":
        own = model.dim("F", 2)
        drift = f" + {scope.vector(own)}" if model.chance(0.4) else ""
        law = f"MvNormal({scope.table('A', 'real', [own, own], True)} @ {before}{drift}, {scope.covariance(own)})"
        first = "MvNormal(0, 2 * eye(F))" if model.chance(0.6) else f"MvNormal({start.vector(own)}, eye(F))"
        x = latent(scope, law, initially=first, normal=True)
        if model.chance(0.6):
            loadings = scope.table("L", "real", [model.dim("D", 3), own], True)
            model.add("observed", "y", scope.loops, f"MvNormal({loadings} @ {x}, {scope.covariance('D')})")
            return
        shifts = [x.replace("]", ", 0]")]
    else:
        shifts = [scalar()]
        if form == "two":
            shifts.append(scalar(*model.choose((), (shifts[0],), (lagged(shifts[0]),))))
    for _ in range(model.choose(1, 1, 2)):
        emit(scope.shifted(*shifts), model.choose("Normal", "Normal", "LogNormal", "MvNormal"))


FINITE = [mixture, several_finite, finite_cells, finite_groups, finite_function, shared_parameters]
UNUSUAL = [free_formulas, formulas_of_latents, unusual_layouts]
CONJUGATE = [normal_latents, normal_vector, normal_groups, gamma_latent, proportions, gaps_with_children]
RESTRICTED = [censored, far_and_narrow, lossy, switched, count_sums]
INTEGRATED = [quadrature, quadrature_in_two, composition, hierarchy]
CHAINS = [finite_chain, coupled_chains, chain_emissions, normal_chain]
RECIPES = {recipe.__name__: recipe for recipe in FINITE + UNUSUAL + CONJUGATE + RESTRICTED + INTEGRATED + CHAINS}
