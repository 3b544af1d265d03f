"""`derivation().sympy()`, used as a user would: with `subs`, `doit`, `diff`, `lambdify` and `latex`."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose
from scipy import stats

import emdsl
from emdsl.algebra.build import const
from emdsl.algebra.moments import moments
from emdsl.algebra.sympy_bridge import Bridge

EXAMPLES = Path(__file__).parents[2] / "examples"
CASES = {
    "mixture": (
        """dim K = 2
dim N
param w[K] : simplex
param mu[K] : real
param sd : positive
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ Normal(mu[z[i]], sd)
""",
        {"K": 2, "N": 3},
        {"y": [0.1, 2.0, -1.2]},
        {"w": [0.3, 0.7], "mu": [-1.0, 1.0], "sd": 0.8},
    ),
    "censored regression": (
        """dim N
input x[N] : real
param a : real
param b : real
param sd : positive
for i in N:
    latent u[i] ~ Normal(a + b * x[i], sd)
    observed y[i] = max(u[i], 0)
""",
        {"N": 3},
        {"x": [0.5, -1.0, 2.0], "y": [1.1, 0.0, 1.7]},
        {"a": 0.2, "b": 0.5, "sd": 0.9},
    ),
    "vectors": (
        """dim D = 2
dim N
param mu[D] : real
param cov[D, D] : covariance
fix mu[0] = 0.5
for i in N:
    observed y[i] ~ MvNormal(mu, cov)
""",
        {"D": 2, "N": 3},
        {"y": [[0.1, 2.0], [1.0, -0.5], [0.7, 0.2]]},
        {"mu": [0.5, 0.1], "cov": [[1.0, 0.3], [0.3, 2.0]]},
    ),
    "zero-inflated groups": (
        """dim G
dim N
input group[N] : G
param p : unit
param rate : positive
for g in G:
    latent present[g] ~ Bernoulli(p)
for i in N:
    observed y[i] ~ Poisson(present[group[i]] * rate)
""",
        {"G": 2, "N": 4},
        {"group": [0, 0, 1, 1], "y": [0, 0, 3, 0]},
        {"p": 0.6, "rate": 1.3},
    ),
}


@cache
def exported(name):
    return emdsl.loads(CASES[name][0]).derivation().sympy()


def sized(name, expr):
    found = exported(name)
    return found.written_out(expr).subs({found.symbols[dim]: size for dim, size in CASES[name][1].items()}).doit()


def substituted(name, expr, **more):
    _, _, data, params = CASES[name]
    symbols, values = exported(name).symbols, data | params | more
    point = {symbols[key]: sympy.Array(value) if np.ndim(value) else value for key, value in values.items()}
    return float(sized(name, expr).subs(point))


def fitted(name, steps=0, **changed):
    text, _, data, params = CASES[name]
    return emdsl.loads(text).fit(data, init=params | changed, max_iter=steps, tol=0, accelerate=False)


@pytest.mark.parametrize("name", CASES)
def test_subs_and_lambdify_give_the_fitters_values(name):
    found, fit, (_, _, data, params) = exported(name), fitted(name), CASES[name]
    values = {key: np.array(value) for key, value in (data | params).items()}
    for expr, truth in (found.loglik, fit.loglik), (found.q, fit.q(params, data)):
        assert substituted(name, expr) == pytest.approx(truth)
        function = sympy.lambdify([found.symbols[key] for key in values], sized(name, expr), ["scipy", "numpy"])
        with np.errstate(all="ignore"):
            assert function(*values.values()) == pytest.approx(truth)


@pytest.mark.parametrize("name", CASES)
def test_the_first_update_is_the_fitters(name):
    parameter, update = next(iter(exported(name).updates.items()))
    truth, at = fitted(name, 1).params[parameter], getattr(update.lhs, "indices", ())
    for place in np.ndindex(np.shape(truth)):
        assert substituted(name, update.rhs.subs(dict(zip(at, place)))) == pytest.approx(np.asarray(truth)[place])


def test_the_derivative_passes_through_an_inverse_and_a_determinant():
    found, cov, step = exported("vectors"), np.array(CASES["vectors"][3]["cov"]), np.diag([1e-6, 0])
    slope = substituted("vectors", found.loglik.diff(found.symbols["cov"][0, 0]))
    above, below = (fitted("vectors", cov=cov + sign * step).loglik for sign in (1, -1))
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-5)


def test_a_users_own_solution_of_q_is_the_update():
    found = exported("mixture")
    mu, sizes, update = found.symbols["mu"], {found.symbols["K"]: 2, found.symbols["N"]: 3}, found.updates["mu"]
    (root,) = sympy.solve(found.q.subs(sizes).doit().diff(mu[1]), mu[1])
    assert sympy.cancel(root - update.rhs.subs(update.lhs.indices[0], 1).subs(sizes).doit()) == 0


@pytest.mark.parametrize(
    "name, latent", [("mixture", {"z": [1, 0, 1]}), ("censored regression", {"u": [1.1, -0.4, 1.7]})]
)
def test_the_joint_is_the_likelihood_times_the_conditionals(name, latent):
    found = exported(name)
    (conditional,) = found.conditionals.values()
    (i,) = {each for each in conditional.free_symbols if each.name == "i"}
    logs = sum(np.log(substituted(name, conditional.subs(i, row), **latent)) for row in range(3))
    assert substituted(name, found.joint, **latent) == pytest.approx(fitted(name).loglik + logs)


def test_q_keeps_the_current_parameters_in_the_definitions():
    found, data = exported("censored regression"), CASES["censored regression"][2]
    other = {"a": -0.3, "b": 1.0, "sd": 1.4}
    q = found.q.subs({found.symbols[key]: value for key, value in other.items()})
    assert substituted("censored regression", q) == pytest.approx(fitted("censored regression").q(other, data))


def test_the_rows_of_a_generators_update_sum_to_zero():
    text = """dim T
dim S = 2
input gap[T] : positive
param rates[S, S] : generator
for t in T:
    observed state[t] ~ Jump(rates, state[t-1], gap[t]) initially given
"""
    found = emdsl.loads(text).derivation().sympy()
    (row, column), value = found.updates["rates"].lhs.indices, found.updates["rates"].rhs.subs(found.symbols["S"], 2)
    stay, leave = (value.subs({row: 0, column: place}).doit() for place in range(2))
    assert leave != 0 and stay + leave == 0
    assert not leave.has(found.symbols["rates"])  # the current rates enter through the definitions


@pytest.mark.parametrize("example", ["earthquakes", "irises", "law-exam", "lung-cancer", "nile"])
def test_recursions_and_quadratures_print(example):
    found = emdsl.load(EXAMPLES / example / "model.em").derivation().sympy()
    known = {*found.symbols, *[getattr(key, "base", key).name for key in found.definitions]}
    for expr in found.joint, found.loglik, found.q:
        assert {each.name for each in expr.free_symbols if isinstance(each, sympy.Symbol)} <= known
    for expr in found.q, *found.conditionals.values(), *found.definitions.values(), *found.updates.values():
        assert (text := sympy.latex(expr)).count("{") == text.count("}")


@pytest.mark.parametrize("family, law", [("gamma", stats.gamma(2.5, scale=1 / 1.5)), ("beta", stats.beta(2.5, 1.5))])
def test_derived_moments_are_scipys(family, law):
    found = [float(Bridge().to_sympy(each, const(0))) for each in moments(family, const(2.5), const(1.5)).values()]
    log_kernel = 1.5 * np.log(0.4) + (-1.5 * 0.4 if family == "gamma" else 0.5 * np.log(0.6))
    assert_allclose(found, [law.mean(), law.expect(np.log), law.var(), log_kernel - law.logpdf(0.4)])
