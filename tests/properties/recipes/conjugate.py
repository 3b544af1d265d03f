"""Models with latents whose posterior is of a known family."""

from dataclasses import replace

from ..parts import POSITIVE_LAWS, REAL_LAWS, Scope, emit, finite
from ..sketch import indexed
from .layouts import cells, groups, latent, perhaps_mixed, row_or_group, rows, under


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


def gaps_with_children(model):
    scope = perhaps_mixed(rows(model, 9))
    parent = indexed(emit(scope, model.choose("Normal", "Normal", "Normal", "Bernoulli", "Beta")), "i")
    emit(scope.lesser().shifted(parent), model.choose("Normal", "Normal", "MvNormal", "Bernoulli", "Poisson"))
