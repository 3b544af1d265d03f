"""Each update of the M-step against a general-purpose optimiser or a dense solve."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import optimize, special

import emdsl
from emdsl.runtime.base.spec import Givens, Parameter
from emdsl.runtime.objective.constraints import Space
from emdsl.runtime.objective.coordinates import Chart
from emdsl.runtime.objective.updates import Updater

NAN = np.nan


def space_of(fixed=None, **declared):
    """Each parameter is declared as (domain, *sizes)."""
    parameters = [
        Parameter(name, tuple(map(str, sizes)), domain, (-1.0, 2.0) if domain == "between" else (-np.inf, np.inf))
        for name, (domain, *sizes) in declared.items()
    ]
    sizes = {dim: int(dim) for parameter in parameters for dim in parameter.dims}
    spec = SimpleNamespace(parameters=parameters, attribute={name: name for name in declared})
    return Space(spec, Givens({}, sizes, {}), fixed)


def step_at(space, **values):
    return Updater(space, space.values(space.join(values)), None, {}, reach=1e6)


def random_definite(size, rng):
    factor = rng.normal(size=(size, size + 2))
    return factor @ factor.T


def test_free_elements_of_a_simplex_share_the_remaining_mass_and_an_empty_row_stays():
    space = space_of({"p": [[0.4, NAN, NAN], [NAN] * 3]}, p=("simplex", 2, 3))
    with np.errstate(all="ignore"):
        new = step_at(space, p=[[0.4, 0.3, 0.3], [0.2, 0.3, 0.5]]).simplex("p", np.array([[9.0, 1, 2], [0, 0, 0]]))
    np.testing.assert_allclose(new, [[0.4, 0.2, 0.4], [0.2, 0.3, 0.5]])


def test_best_takes_the_root_inside_the_domain_or_else_an_edge():
    peak = np.array([0.3, 1.4])
    new = step_at(space_of(t=("unit", 2)), t=0.5).best("t", [peak, -peak], lambda t: -((t - peak) ** 2))
    np.testing.assert_array_equal(new, [0.3, 1.0])


def test_a_partly_held_covariance_is_stationary_in_its_free_elements():
    held = np.array([[1, NAN, 0], [NAN, NAN, NAN], [0, NAN, NAN]])
    target = random_definite(3, np.random.default_rng(0))
    new = step_at(space_of({"c": held}, c=("covariance", 3, 3)), c=np.eye(3)).covariance("c", 5 * target, 5.0)
    inverse = np.linalg.inv(new)
    np.testing.assert_allclose((inverse @ target @ inverse - inverse)[np.isnan(held)], 0, atol=1e-6)
    np.testing.assert_array_equal(new[~np.isnan(held)], [1, 0, 0])


@pytest.mark.parametrize("levels", [4, 3000])
def test_levels_and_a_slope_solve_least_squares(levels):
    rng = np.random.default_rng(1)
    group = np.arange(5 * levels) % levels
    x, y = 1e6 * rng.normal(size=len(group)), rng.normal(size=len(group))
    curvature = [("a", "a", "g,g", np.full(1, 5.0)), ("a", "b", "g,", np.bincount(group, x)), ("b", "b", ",", x @ x)]
    step = step_at(space_of(a=("real", levels), b=("real",)))
    a, b = step.solve(("a", "b"), (np.bincount(group, y), x @ y), curvature)
    within = x - (np.bincount(group, x) / 5)[group]
    assert b == pytest.approx(within @ y / (within @ within), rel=1e-8)
    np.testing.assert_allclose(a, np.bincount(group, y - b * x) / 5, atol=1e-9)


def test_a_batched_solve_drops_held_elements_and_leaves_singular_directions():
    rng = np.random.default_rng(2)
    matrices = np.stack([random_definite(3, rng), np.ones((3, 3)), np.zeros((3, 3))])
    gradient = np.stack([rng.normal(size=3), np.full(3, 3.0), np.zeros(3)])
    space = space_of({"b": [[7, NAN, NAN], [NAN] * 3, [NAN] * 3]}, b=("real", 3, 3))
    (b,) = step_at(space, b=7.0).solve(("b",), (gradient,), [("b", "b", "kp,kq", matrices)])
    np.testing.assert_allclose(b - 7, [[0, *np.linalg.solve(matrices[0, 1:, 1:], gradient[0, 1:])], [1] * 3, [0] * 3])


def test_a_solve_that_leaves_its_domain_finds_the_constrained_maximum():
    rng = np.random.default_rng(3)
    design, y = rng.normal(size=(30, 6)), rng.normal(size=30)
    gradient, curvature = design.T @ (y - design.sum(1)), [("b", "b", "p,q", design.T @ design)]
    with np.errstate(all="ignore"):
        (b,) = step_at(space_of(b=("positive", 6)), b=1.0).solve(("b",), (gradient,), curvature)
        step = step_at(space_of(m=("ordered", 30)), m=np.arange(30.0))
        (m,) = step.solve(("m",), (y - np.arange(30),), [("m", "m", "k,k", np.ones(1))])
    np.testing.assert_allclose(b, optimize.nnls(design, y)[0], atol=1e-9)
    np.testing.assert_allclose(m, optimize.isotonic_regression(y).x, atol=1e-9)


def test_newton_steps_reach_the_maximum_in_each_kind_of_domain():
    counts, scatter = np.array([3.0, 1, 6]), random_definite(2, np.random.default_rng(4))
    space = space_of(a=("positive",), p=("simplex", 3), t=("unit",), c=("covariance", 2, 2))
    a, p, t, c = 100.0, np.array([0.98, 0.01, 0.01]), 0.99, 0.1 * np.eye(2)
    for _ in range(40):
        inverse = np.linalg.inv(c)
        inner = inverse @ scatter @ inverse
        gradients = (0.5 - special.digamma(a), counts / p, 2 / t - 6 / (1 - t), inner - inverse)
        curvature = [
            ("a", "a", ",", special.polygamma(1, a)),
            ("p", "p", "k,k", counts / p**2),
            ("t", "t", ",", 2 / t**2 + 6 / (1 - t) ** 2),
            ("c", "c", "ij,kl", np.einsum("ik,jl->ijkl", inverse, 2 * inner - inverse)),
        ]
        with np.errstate(all="ignore"):
            a, p, t, c = step_at(space, a=a, p=p, t=t, c=c).newton(("a", "p", "t", "c"), gradients, curvature)
    np.testing.assert_allclose([special.digamma(a), t, *p, *c.ravel()], [0.5, 0.25, 0.3, 0.1, 0.6, *scatter.ravel()])


@pytest.mark.parametrize("partly_held", [False, True])
def test_coordinates_invert_and_their_gradient_is_the_chain_rule(partly_held):
    rng = np.random.default_rng(5)
    fixed = {"p": [[0.2, NAN, NAN], [NAN] * 3], "o": [NAN, NAN, 0.5, NAN], "c": [[NAN, 0], [0, NAN]]}
    space = space_of(
        fixed if partly_held else None,
        r=("real", 2),
        s=("positive", 2),
        b=("between", 2),
        p=("simplex", 2, 3),
        o=("ordered", 4),
        c=("covariance", 2, 2),
    )
    x = space.settle(rng.uniform(0.1, 0.9, space.size) + space.join({"c": np.eye(2)}))
    chart, slope = Chart(space, x), rng.normal(size=space.size)
    u = chart.coordinates(x)
    np.testing.assert_allclose(chart.point(u), x)
    numeric = optimize.approx_fprime(u, lambda u: slope @ chart.point(u))
    np.testing.assert_allclose(chart.pull(u, slope), numeric, atol=1e-5)


def test_a_quadratic_update_whose_leading_coefficient_is_0_for_some_elements():
    model = emdsl.loads("""dim N
input wide[N] : binary
param rate[N] : positive
distribution Rayleigh(x | s) on positive = log(x) - 2 * log(s) - x^2 / (2 * s^2)
for i in N:
    prior rate[i] ~ Gamma(2, 0.5) if wide[i] else Rayleigh(1)
    observed y[i] ~ Poisson(rate[i])
""")
    y, wide = np.array([0, 3, 7, 4]), np.array([1, 0, 1, 0])
    fit = model.fit({"y": y, "wide": wide})
    assert fit.converged
    assert fit.params["rate"] == pytest.approx(np.where(wide, (y + 1) / 1.5, (np.sqrt(4 * y + 5) - 1) / 2), rel=1e-4)
