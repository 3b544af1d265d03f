"""Long predictors and lists compile within the budget, and fit as their spellings with arrays do."""

import numpy as np
import pytest
from scipy import stats

import emdsl
from emdsl.algebra import budget
from emdsl.compiler import compile_source

ROWS = 400


def predictor(letter, width, at=""):
    return " + ".join(f"{letter}{j}{at} * x{j}[i]" for j in range(width))


def named(width, letters, body, shape=""):
    inputs = ", ".join(f"x{j}[N]" for j in range(width))
    params = ", ".join(f"{letter}{j}{shape}" for letter in letters for j in range(width))
    return f"dim N\ndim K = 2\ninput {inputs} : real\nparam {params} : real\n{body}"


def with_arrays(letters, body, shape="[J]"):
    return f"dim N, J\ndim K = 2\ninput x[N, J] : real\nparam {', '.join(c + shape for c in letters)} : real\n{body}"


ROW, SCALE = "for i in N:\n    observed y[i] ~ ", "param s : positive\n"
MIXTURE = SCALE + "param w[K] : simplex\nfor i in N:\n    latent z[i] ~ Categorical(w)\n    observed y[i] ~ "
MODELS = {  # the width, the predictors, the model with a place for each, and the number of outcomes
    "least squares": (60, "b", SCALE + ROW + "Normal({}, s)", 9),
    "logistic": (30, "b", ROW + "Bernoulli(sigmoid({}))", 2),
    "with a scale": (8, "b", SCALE + ROW + "NegativeBinomial(exp({}), s)", 9),
    "softmax": (6, "bce", ROW + "Categorical(softmax([0, {}, {}, {}]))", 4),
    "mean and spread": (4, "bc", ROW + "Normal({}, exp({}))", 9),
    "mixture": (8, "b", MIXTURE + "Normal({}, s)", 9),
}


@pytest.mark.parametrize("title", MODELS)
def test_named_coefficients_take_the_steps_of_a_vector(title):
    width, letters, body, outcomes = MODELS[title]
    rng, classes = np.random.default_rng(0), title == "mixture"
    x, y = rng.normal(size=(ROWS, width)), rng.integers(outcomes, size=ROWS)
    start = {c: rng.normal(0, 0.1, size=(2,) * classes + (width,)) for c in letters}
    others = {name: value for name, value in {"s": 2.0, "w": [0.4, 0.6]}.items() if f"param {name}" in body}
    at, options = "[z[i]]" * classes, {"max_iter": 2, "tol": 0, "accelerate": False, "restarts": 1}
    whole = with_arrays(letters, body.format(*[f"x[i] @ {c}{at}" for c in letters]), "[K, J]" if classes else "[J]")
    apart = named(width, letters, body.format(*[predictor(c, width, at) for c in letters]), "[K]" * classes)
    expected = emdsl.loads(whole).fit({"x": x, "y": y}, init=start | others, **options)
    init = {f"{c}{j}": start[c][..., j] for c in letters for j in range(width)} | others
    fit = emdsl.loads(apart).fit({f"x{j}": x[:, j] for j in range(width)} | {"y": y}, init=init, **options)
    assert fit.loglik == pytest.approx(expected.loglik, rel=1e-9)
    for c in letters:
        found = np.stack([fit.params[f"{c}{j}"] for j in range(width)], -1)
        assert found == pytest.approx(expected.params[c], abs=1e-7)


def test_a_list_of_thresholds():
    model = emdsl.loads(
        "dim N\ninput x[N] : real\nparam b, first : real\nparam near, far : positive\n"
        + ROW
        + "OrderedProbit(b * x[i], first + [-near - far, -near, 0, near, near + far])"
    )
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROWS)
    y = np.digitize(x + rng.normal(size=ROWS), [-2, -0.5, 0, 0.5, 2])

    def loglik(b, first, near, far):
        cuts = first + np.array([-np.inf, -near - far, -near, 0, near, near + far, np.inf])
        return np.log(stats.norm.cdf(cuts[y + 1] - b * x) - stats.norm.cdf(cuts[y] - b * x)).sum()

    fit = model.fit({"x": x, "y": y})
    best = np.array([fit.params[name] for name in ("b", "first", "near", "far")])
    assert fit.loglik == pytest.approx(loglik(*best))
    assert all(loglik(*best + step) < fit.loglik for step in np.vstack([np.eye(4), -np.eye(4)]) * 1e-3)


def test_powers_of_powers_are_not_multiplied_out():
    mean, x = "a * x[i]", np.linspace(-1, 1, 7)
    value = 0.2 * x
    for _ in range(8):
        mean, value = f"(({mean})^2 + a)", value**2 + 0.2
    model = emdsl.loads(f"dim N\ninput x[N] : real\nparam a : real\n{ROW}Normal({mean}, 1)")
    fit = model.fit({"x": x, "y": x}, init={"a": 0.2}, max_iter=0)
    assert fit.loglik == pytest.approx(stats.norm.logpdf(x, value).sum())


def test_a_model_beyond_the_budget_is_refused_at_its_longest_line(monkeypatch):
    monkeypatch.setattr(budget, "MOST_NODES", 2000)
    with pytest.raises(ValueError, match=":6:.*too large"):
        compile_source(named(30, "b", f"{ROW}Poisson(exp({predictor('b', 30)}))"), "long.em")
