"""Models with hidden chains."""

from dataclasses import replace

from ..parts import POSITIVE_LAWS, REAL_LAWS, Choice, emit, finite, numerically, states
from ..sketch import indexed
from .layouts import lagged, latent, steps
from .restricted import censor, lose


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


def timed_deaths(model):
    """A chain in continuous time, seen or hidden, whose last state is entered at the very time of a visit."""
    scope, dim = steps(model, 12, above=0.3), states(model, (3,))
    rates = model.param("Q", "generator", [dim, dim])
    model.fix(rates, [2, None], 0)
    rates += f" * {numerically(model, scope.positive)}" if scope.needed or model.chance(0.5) else ""
    own, role = indexed("SELF", scope.loops), model.choose("observed", "observed", "latent")
    law = f"Jump({rates}, {lagged(own)}, {scope.column('unit')}, {model.label(dim, 2)})"
    conditioned = role == "observed" and model.chance(0.5)
    first = "Categorical([0.5, 0.5, 0])" if conditioned else f"Categorical({scope.lesser().shares(dim)})"
    name = model.add(role, "z", scope.loops, law, initially=first, conditioned=conditioned, labels=dim)
    if role == "latent":
        seen = emit(scope.lesser().given(Choice(indexed(name, scope.loops), dim, dim)))
        model.variables[seen].gaps = False
