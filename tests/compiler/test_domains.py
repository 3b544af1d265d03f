"""An argument outside its domain makes the likelihood 0, and a user's density is divided by its integral."""

import numpy as np
import pytest
from scipy import integrate, stats

import emdsl
from emdsl.cli.main import main

X = np.array([0.0, 1, 2, 3])


def regression(law, declarations="param a, b : real", latent=""):
    lines = ["dim N", "input x[N] : real", declarations, "for i in N:", f"    {latent}", f"    observed y[i] ~ {law}"]
    return emdsl.loads("\n".join(lines) + "\n")


def at(model, data, **params):
    return model.fit(data, init=params, max_iter=0)


@pytest.mark.parametrize(
    "law, y, beyond",
    [
        ("Poisson(a + b * x[i])", 0, -9),
        ("Bernoulli(a + b * x[i])", 1, 9),
        ("Bernoulli(a + b * x[i])", 0, -9),
        ("Binomial(3, exp(b * x[i] - a))", 3, 9),
        ("Geometric(a + b * x[i])", 0, 9),
        ("NegativeBinomial(2, a + b * x[i])", 0, -9),
        ("Normal(0, a + b * x[i])", 1, -9),
        ("Normal(0, sqrt(a + b * x[i]))", 1, -9),
        ("Laplace(0, a + b * x[i])", 1, -9),
        ("Gamma(a + b * x[i], 2)", 1, -9),
        ("Weibull(2, a + b * x[i])", 1, -9),
        ("Beta(2, a + b * x[i])", 0.5, -9),
        ("VonMises(0, a + b * x[i])", 1, -9),
        ("Categorical([a / 2, b * x[i], 1 - a / 2 - b * x[i]])", 0, 9),
        ("Truncated(Poisson(a + b * x[i]), 0, 4)", 0, -9),
        ("Poisson(1) if x[i] > 5 else Poisson(a + b * x[i])", 0, -9),
    ],
)
def test_a_row_outside_the_domain_is_impossible(law, y, beyond):
    fit = at(regression(law), {"x": X, "y": [y] * 4}, a=0.5, b=0.1)
    shares = fit.score({"x": [1, beyond], "y": [y, y]}, each=True)
    assert np.isfinite(shares[0]) and shares[1] == -np.inf


def test_a_branch_that_is_not_taken_has_no_say():
    model = regression("Poisson(1) if x[i] < 0 else Poisson(a + b * x[i])")
    assert at(model, {"x": [-9, 1], "y": [1, 1]}, a=1, b=1).loglik == pytest.approx(
        stats.poisson.logpmf(1, [1, 2]).sum()
    )


def test_every_class_must_have_a_valid_rate():
    model = regression("Poisson(a + z[i] * b * x[i])", latent="latent z[i] ~ Bernoulli(0.5)")
    assert at(model, {"x": X, "y": [1, 2, 3, 4]}, a=1, b=1).score({"x": [-3], "y": [1]}) == -np.inf


@pytest.mark.parametrize(
    "declarations, law",
    [
        ("param a, b : real", "Poisson(exp(a + b * x[i]))"),
        ("param a : real\nparam c : unit", "Bernoulli(c + (1 - c) * sigmoid(a * x[i]))"),
        ("param p, s, c : unit", "Bernoulli(p * s + (1 - p) * (1 - c))"),
        ("param a, b : positive", "Bernoulli(a / (a + b))"),
        ("param r : between -1 and 1", "Normal(0, 1 / sqrt(1 - r^2))"),
        ("param p : unit", "Categorical([p^2, 2 * p * (1 - p), (1 - p)^2])"),
        ("dim K = 2\ndim W = 3\nparam w[K], p[K, W] : simplex", "Categorical(w @ p)"),
        ("dim K = 2\nparam w[K] : simplex\nparam p[K] : unit", "Bernoulli(w @ p)"),
    ],
)
def test_an_argument_that_is_surely_valid_is_not_guarded(declarations, law):
    assert regression(law, declarations).SPEC.interior is None


def test_a_rate_of_zero_makes_a_count_impossible():
    model = regression("Poisson(r + s * x[i]^2)", "param r, s : positive")
    fit = at(model, {"x": X, "y": [0, 1, 2, 3]}, r=0, s=1)
    assert fit.score({"x": [0, 0, 1], "y": [0, 1, 1]}, each=True) == pytest.approx([0, -np.inf, -1])


OWN = (
    "distribution Own(x | a, b) on %s = %s\ndim N\nparam a, b : positive\nfor i in N:\n    observed y[i] ~ Own(a, b)\n"
)


@pytest.mark.parametrize(
    "support, formula, note",
    [
        ("real", "-(x - a)^2 / b", "SymPy"),
        ("real", "-abs(x - a) / b - log(2 * b)", None),
        ("real", "a * x^2 - b * x^4", "normalised"),
        ("real", "-a * sqrt(1 + (x - b)^2)", "quadrature"),
        ("real", "-log(exp((x - a) / b) + exp((a - x) / b))", "constant factor"),
        ("real", "-(x - a) / b * (0.8 - (x < a))", "SymPy"),
        ("real", "-abs((x - b) / b)^a", "normalised"),
        ("real", "-sqrt(a + (x / b)^2)", "quadrature"),
        ("positive", "a * log(x) - log(exp(x * b) + 1)", "quadrature"),
        ("positive", "(a - 1) * log(x) - b * x", "SymPy"),
        ("positive", "-(x - a)^2 / (2 * b^2) - log(b) - log(2 * pi) / 2", "normalised"),
        ("positive", "log(a) + a * log(b) - (a + 1) * log(x + b)", None),
        ("unit", "a * log(x) + b * log(1 - x)", "normalised"),
        ("unit", "log(a * b) + (a - 1) * log(x) + (b - 1) * log(1 - x^a)", None),
        ("count", "x * log(a) - b * lgamma(x + 1)", "quadrature"),
        ("count", "x * log(a) - lgamma(x + 1) + b", "SymPy"),
    ],
)
def test_a_density_is_divided_by_its_integral(support, formula, note, tmp_path, capsys):
    from scipy.special import gammaln

    def density(x):
        names = dict(x=x, a=1.7, b=0.8, exp=np.exp, log=np.log, sqrt=np.sqrt, pi=np.pi, lgamma=gammaln)
        with np.errstate(over="ignore"):
            return np.exp(eval(formula.replace("^", "**"), names))

    y = np.array([0, 1, 4] if support == "count" else [0.2, 0.5, 0.9])
    ends = {"real": (-np.inf, np.inf), "positive": (0, np.inf), "unit": (0, 1)}
    mass = density(np.arange(200)).sum() if support == "count" else integrate.quad(density, *ends[support])[0]
    (tmp_path / "own.em").write_text(OWN % (support, formula))
    model = emdsl.load(tmp_path / "own.em")
    assert at(model, {"y": y}, a=1.7, b=0.8).loglik == pytest.approx(np.log(density(y) / mass).sum(), abs=1e-6)
    main(["check", str(tmp_path / "own.em")])
    said = capsys.readouterr().out
    assert note in said if note else "note" not in said


def test_a_numerical_normaliser_is_fitted_with_the_rest():
    y = np.random.default_rng(0).binomial(12, 0.3, 300)
    fit = emdsl.loads(OWN % ("count", "x * log(a) - b * lgamma(x + 1)")).fit({"y": y})
    counts = np.arange(100)
    log_factorial = np.cumsum(np.log(np.maximum(counts, 1)))
    p = np.exp(counts * np.log(fit.params["a"]) - fit.params["b"] * log_factorial)
    # At the maximum, an exponential family matches the means of its statistics.
    assert [p @ counts, p @ log_factorial] / p.sum() == pytest.approx([y.mean(), log_factorial[y].mean()], rel=1e-4)


@pytest.mark.parametrize(
    "support, formula", [("real", "a * x + b"), ("positive", "a * x - b"), ("count", "-log(a * x + b)")]
)
def test_a_density_with_no_integral_is_refused(support, formula):
    with pytest.raises(ValueError, match="no finite integral"):
        emdsl.loads(OWN % (support, formula))


def test_a_rate_whose_terms_cancel_in_some_rows_is_inside_its_domain():
    x, y = np.array([0, 0, 1, 2, 3]), np.array([0, 0, 1, 2, 5])
    text = "dim N\ninput x[N] : real\nparam b : real\nfor i in N:\n    observed y[i] ~ Poisson(exp(b * x[i]) - 1)\n"
    best = stats.poisson.logpmf(y, np.expm1(np.linspace(0.3, 0.9, 6001)[:, None] * x)).sum(1).max()
    assert emdsl.loads(text).fit({"x": x, "y": y}).loglik == pytest.approx(best, abs=1e-5)


def test_an_improper_prior_is_taken_as_written():
    source = "distribution J(x) on positive = -log(x)\ndim N\nparam s : positive\nprior s ~ J()\nfor i in N:\n"
    fit = emdsl.loads(source + "    observed y[i] ~ Normal(0, s)").fit({"y": [1.0, -2.0, 2.0]})
    assert fit.params["s"] == pytest.approx(1.5)  # the root of 9 / (3 + 1)


def test_errors_allow_for_a_wall_that_moves_through_a_latent():
    y, (p, weights) = np.repeat(np.arange(5), [3, 4, 5, 4, 2]), np.polynomial.legendre.leggauss(100)
    p = (p + 1) / 2

    def loglik(a):
        return np.log(stats.binom.pmf(y[:, None], 4, p) @ (stats.norm.pdf(p, a, 0.3) * weights / 2)).sum()

    a = 0.42
    model = emdsl.loads("""
dim N
param a : real
for i in N:
    latent u[i] ~ Normal(0, 0.3)
    observed y[i] ~ Binomial(4, a + u[i])
""")
    curvature = (2 * loglik(a) - loglik(a + 1e-3) - loglik(a - 1e-3)) / 1e-6
    assert at(model, {"y": y}, a=a).stderr()["a"] == pytest.approx(curvature**-0.5, rel=2e-3)


def test_a_short_fit_between_walls_ends_no_lower_than_it_began():
    x, y = np.array([1.0, 2, 3, 4]), np.array([2, 4, 6, 8])
    text = "dim N\ninput x[N] : real\nparam b : real\nfor i in N:\n    observed y[i] ~ Poisson(b * x[i])\n"
    fit = emdsl.loads(text).fit({"x": x, "y": y}, init={"b": 2}, max_iter=1)
    assert fit.loglik >= stats.poisson.logpmf(y, y).sum() - 1e-12
