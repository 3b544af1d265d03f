"""Models with finite latents."""

from dataclasses import replace

from ..formulas import Formulas
from ..parts import Choice, Scope, emit, finite
from ..sketch import indexed
from .layouts import cells, groups, latent, perhaps_mixed, rows, under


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
        model.parameters[rate.partition("[")[0]].closed = False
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
