"""Models that need quadrature, or several rules."""

from ..formulas import Formulas, Known
from ..parts import POSITIVE_LAWS, REAL_LAWS, emit, finite
from .layouts import cells, latent, row_or_group, rows
from .restricted import INF, censor, lose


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
