"""Maxima on the edge of an argument's domain, against SciPy's constrained optimiser."""

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import xlogy

import emdsl

REGRESSION = """dim N, P
input x[N, P] : real
param b[P] : real
for i in N:
    observed y[i] ~ %s
"""
# For each law: the log-likelihood in the linear predictor, its slope, and the range of the predictor.
LAWS = {
    "Poisson(x[i] @ b)": (lambda y, m: stats.poisson.logpmf(y, m), lambda y, m: y / m - 1, (0, np.inf)),
    "Bernoulli(x[i] @ b)": (
        lambda y, m: xlogy(y, m) + xlogy(1 - y, 1 - m),
        lambda y, m: y / m - (1 - y) / (1 - m),
        (0, 1),
    ),
    "Bernoulli(exp(x[i] @ b))": (
        lambda y, m: y * m + xlogy(1 - y, -np.expm1(m)),
        lambda y, m: y - (1 - y) / np.expm1(-m),
        (-np.inf, 0),
    ),
}
POISSON, LINEAR, RISK = LAWS


def drawn(law, rows, columns, seed=0):
    """Data that bend, so that the best plane would leave the domain."""
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(rows), rng.uniform(-1, 1, (rows, columns - 1))]
    eta = x[:, 1:] @ rng.uniform(0.5, 1, columns - 1)
    y = rng.poisson(np.exp(2 * eta)) if law == POISSON else rng.random(rows) < stats.norm.cdf(2.5 * eta)
    return {"x": x, "y": y.astype(float)}


def constrained_maximum(law, x, y):
    loglik, slope, (low, high) = LAWS[law]

    def loss(b):
        m = np.clip(x @ b, low + 1e-12, high - 1e-12)
        return -loglik(y, m).mean(), -slope(y, m) @ x / len(y)

    start = np.eye(x.shape[1])[0] * (0.5 if high else -0.7)
    walls = optimize.LinearConstraint(x, low, high)
    found = optimize.minimize(loss, start, jac=True, method="SLSQP", constraints=walls, tol=1e-13)
    assert found.success
    return found.x, -found.fun * len(y)


def is_on_a_wall(fit):
    return any("edge of an argument's domain" in warning for warning in fit.warnings)


def check(law, data, **options):
    fit = emdsl.loads(REGRESSION % law).fit(data, **options)
    b, loglik = constrained_maximum(law, **data)
    assert fit.converged and is_on_a_wall(fit)
    assert fit.loglik == pytest.approx(loglik, abs=1e-4)
    assert fit.params["b"] == pytest.approx(b, abs=1e-3)
    assert fit.score(data) == pytest.approx(fit.loglik) and (np.diff(fit.trace) >= 0).all()
    return fit


@pytest.mark.parametrize("rows, columns", [(100, 2), (300, 5)])
@pytest.mark.parametrize("law", LAWS)
def test_a_maximum_on_a_wall(law, rows, columns):
    check(law, drawn(law, rows, columns))


@pytest.mark.parametrize("law, start", [(POISSON, [-3, 8, 1]), (LINEAR, [4, -9, 2]), (RISK, [2, 0, 5])])
def test_a_start_outside_the_walls(law, start):
    check(law, drawn(law, 100, 3), init={"b": start})


@pytest.mark.parametrize("start", [None, [0.5, 0, 0], [-4, 3, 9]])
@pytest.mark.parametrize("law", LAWS)
def test_plain_em_does_not_stop_where_it_meets_a_wall(law, start):
    check(law, drawn(law, 100, 3), accelerate=False, init=start and {"b": start})


@pytest.mark.parametrize("options", [{}, {"tol": 0}, {"accelerate": False}])
def test_a_fit_that_is_cut_short_is_valid_and_says_so(options):
    data = drawn(LINEAR, 100, 3)
    fit = emdsl.loads(REGRESSION % LINEAR).fit(data, max_iter=2, **options)
    assert fit.iterations == 2 and not fit.converged and fit.score(data) == pytest.approx(fit.loglik)


def test_walls_that_a_sample_lacks():
    data = drawn(LINEAR, 30_000, 3)
    fit = emdsl.loads(REGRESSION % LINEAR).fit(data, max_iter=100)
    assert fit.converged and fit.loglik == pytest.approx(constrained_maximum(LINEAR, **data)[1], abs=1e-4)


def test_large_counts_that_press_on_many_walls():
    x, y = drawn(POISSON, 500, 20, seed=5).values()
    fit = emdsl.loads(REGRESSION % POISSON).fit({"x": x, "y": y}, max_iter=300)
    # SLSQP fails here. The Karush-Kuhn-Tucker conditions hold: the walls that are touched take up the whole gradient.
    rate = x @ fit.params["b"]
    _, unexplained = optimize.nnls(-x[rate < 1e-5].T, (y / rate - 1) @ x)
    assert fit.converged and unexplained < 1e-2


def test_inputs_in_other_units():
    data = drawn(LINEAR, 100, 2)
    years = data["x"] @ [[1, 2000], [0, 30]]
    fit = emdsl.loads(REGRESSION % LINEAR).fit({**data, "x": years})
    assert fit.loglik == pytest.approx(constrained_maximum(LINEAR, **data)[1], abs=1e-4)


def test_a_maximum_inside_the_walls_keeps_its_standard_errors():
    x = drawn(POISSON, 200, 2)["x"]
    y = np.random.default_rng(1).poisson(x @ [5, 2])
    fit = emdsl.loads(REGRESSION % POISSON).fit({"x": x, "y": y})
    b, loglik = constrained_maximum(POISSON, x, y)
    assert fit.loglik == pytest.approx(loglik, abs=1e-7) and not fit.warnings
    assert fit.vcov() == pytest.approx(np.linalg.inv(x.T * y / (x @ b) ** 2 @ x), rel=1e-3)


def test_only_the_parameters_at_a_wall_lose_their_standard_errors():
    data = drawn(POISSON, 100, 2)
    x = np.block([[data["x"], np.zeros((100, 1))], [np.zeros((4, 2)), np.ones((4, 1))]])
    errors = emdsl.loads(REGRESSION % POISSON).fit({"x": x, "y": np.r_[data["y"], 2, 3, 5, 6]}).stderr()["b"]
    assert np.isnan(errors[:2]).all() and errors[2] == pytest.approx(1, rel=1e-3)


def test_a_held_slope():
    data = drawn(POISSON, 60, 2)
    fit = emdsl.loads(REGRESSION % POISSON).fit(data, fixed={"b": [None, 9]})
    assert fit.params["b"][0] == pytest.approx(-9 * data["x"][:, 1].min(), abs=1e-4) and is_on_a_wall(fit)


def test_walls_that_leave_no_room_are_an_error():
    with pytest.raises(emdsl.InputError, match="row"):
        emdsl.loads(REGRESSION % POISSON).fit({"x": [[-1.0], [1]], "y": [1, 2]})


def test_a_wall_in_one_class_of_a_mixture():
    text = """dim N
input x[N] : real
param w : unit
param a, b : real
param high : positive
for i in N:
    latent z[i] ~ Bernoulli(w)
    observed y[i] ~ Poisson(high if z[i] else a + b * x[i])
"""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 300)
    y = rng.poisson(np.where(rng.random(300) < 0.3, 20, 6 * x**3))

    def loss(p):
        line = stats.poisson.pmf(y, np.maximum(p[1] + p[2] * x, 0))
        return -np.log(p[0] * stats.poisson.pmf(y, p[3]) + (1 - p[0]) * line).mean()

    walls = optimize.LinearConstraint([[0, 1, x.min(), 0], [0, 1, x.max(), 0]], 0, np.inf)
    found = optimize.minimize(loss, [0.3, 0.2, 3, 20], method="SLSQP", constraints=walls, tol=1e-13)
    fit = emdsl.loads(text).fit({"x": x, "y": y})
    assert is_on_a_wall(fit) and fit.loglik == pytest.approx(-300 * found.fun, abs=1e-4)
    assert [bool(np.isnan(fit.stderr()[name])) for name in ("w", "a", "high")] == [False, True, False]


@pytest.mark.parametrize("weight", [1e-3, 1e3, 1e6])
def test_a_wall_is_told_from_the_inside_at_any_number_of_rows(weight):
    model, data, weights = emdsl.loads(REGRESSION % POISSON), drawn(POISSON, 100, 2), np.full(100, weight)
    fit = model.fit(data, weights=weights)
    assert is_on_a_wall(fit) and fit.loglik / weight == pytest.approx(constrained_maximum(POISSON, **data)[1], abs=1e-6)
    inside = model.fit({**data, "y": data["y"] + 1}, weights=weights)
    assert inside.converged and not inside.warnings


@pytest.mark.parametrize(
    ("prior", "bound"),
    [
        ("Uniform(-1, 1)", 1),
        ("Uniform(5, 10)", 5),
        ("Uniform(57, 57.01)", 57),
        ("Truncated(Normal(0, 3), 4, inf)", 4),
        ("Above(2) if 1 else Normal(0, 1)", 3),
    ],
)
def test_a_mode_on_the_bound_of_a_prior(prior, bound):
    x, noise = np.random.default_rng(0).normal(size=(2, 50))
    y = 1 + 2 * x + noise
    fit = emdsl.loads(
        "distribution Above(x | r) on real = log(r) - r * (x - 3) if x >= 3 else -inf\n"
        f"dim N\ninput x[N] : real\nparam a, b : real\nprior b ~ {prior}\n"
        "for i in N:\n    observed y[i] ~ Normal(a + b * x[i], 1)"
    ).fit({"x": x, "y": y})
    assert [fit.params["a"], fit.params["b"]] == pytest.approx([np.mean(y - bound * x), bound], abs=1e-5)
    assert fit.converged and "prior's support" in fit.warnings[0]
    assert np.isnan(fit.stderr()["b"]) and fit.stderr()["a"] == pytest.approx(50**-0.5, rel=1e-4)


MIXED_RATES = """dim K = 3
dim N
input x[N] : real
param w[K] : simplex
param a[K], b[K] : %s
for i in N:
    latent z[i] ~ Categorical(w)
    observed y[i] ~ Poisson(%s)
"""


@pytest.mark.parametrize("seed", [1, 3])
def test_a_state_does_not_give_up_its_rows_to_flee_a_wall(seed):
    draw = np.random.default_rng(seed)
    x, z = draw.random(400), draw.integers(0, 2, 400)
    y = draw.poisson((1 + 2 * z) * x + z)
    fit = emdsl.loads(MIXED_RATES % ("real", "a[z[i]] + b[z[i]] * x[i]")).fit({"x": x, "y": y})
    assert fit.loglik > np.log((stats.poisson.pmf(y, x) + stats.poisson.pmf(y, 3 * x + 1)) / 2).sum()
    assert abs(fit.params["a"]).max() < 100


def test_an_exposure_that_is_declared_real_sets_no_wall():
    model = emdsl.loads(MIXED_RATES % ("positive", "a[z[i]] * exp(-b[z[i]] * x[i]) * x[i]"))
    assert "barrier" not in model.python(slim=True)
    with pytest.raises(emdsl.InputError, match="row 1 .*probability 0"):
        model.fit({"x": [1, -1, 2], "y": [1, 0, 3]})
