"""Chains in continuous time, against likelihoods written with SciPy's matrix exponential."""

import numpy as np
import pytest
from scipy.linalg import expm
from scipy.stats import norm

import emdsl

HEAD = """dim T, Patient
dim S = ["well", "ill", "dead"]
input id[T] : Patient
input time[T], x[T] : real
param Q[S, S] : generator
fix Q["dead"] = 0
"""
RATES = np.array([[0, 0.5, 0.1], [0.3, 0, 0.4], [0, 0, 0]])
STATES = np.array(["well", "ill", "dead"])
GAP, START = "time[t] - time[t-1]", "initially Categorical([1, 0, 0])"


def generator(rates):
    rates = np.array(rates, dtype=float) * (1 - np.eye(len(rates)))
    return rates - np.diag(rates.sum(1))


def model(law, declarations="", role="observed", more=""):
    return emdsl.loads(f"{HEAD}{declarations}\nfor t in T by id:\n    {role} s[t] ~ {law}\n    {more}\n")


def visits(patients=60, seed=0):
    rng, rows = np.random.default_rng(seed), []
    for patient in range(patients):
        state, time = 0, 0.0
        while state != 2 and time < 6:
            gap = rng.gamma(3, 0.3) if rows and rows[-1][0] == patient else 0.0
            state, time = rng.choice(3, p=expm(generator(RATES) * gap)[state]), time + gap
            rows.append((patient, time, rng.normal(), state))
    columns = dict(zip(("id", "time", "x", "state"), map(np.array, zip(*rows))))
    return columns | {"s": STATES[columns["state"]]}


DATA = visits()


def loglik(matrix_at, dead=False, emission=None, data=DATA):
    """By the forward recursion. `matrix_at(x)` is the generator, and `emission` the likelihood of each state."""
    emission = np.eye(3)[data["state"]] if emission is None else emission
    gaps = np.maximum(np.diff(data["time"], prepend=0), 0)
    matrices = np.array([matrix_at(x) for x in data["x"]])
    moves, total = expm(matrices * gaps[:, None, None]), 0.0
    if dead:
        moves[:, :2, 2] = (moves @ matrices)[:, :2, 2]
    forward = None
    for t, move in enumerate(moves):
        forward = (forward @ move if t and data["id"][t] == data["id"][t - 1] else np.eye(3)[0]) * emission[t]
        total, forward = total + np.log(forward.sum()), forward / forward.sum()
    return total


def assert_is_maximum(fit, function):
    """The value agrees, and the slope along a random relative change of all the parameters is 0."""
    assert fit.converged and fit.loglik == pytest.approx(function(**fit.params), abs=1e-6)
    rng = np.random.default_rng(1)
    change = {name: value * rng.normal(size=np.shape(value)) * 1e-4 for name, value in fit.params.items()}
    up, down = (function(**{name: fit.params[name] + side * change[name] for name in change}) for side in (1, -1))
    assert abs(up - down) / 2e-4 < 5e-3


SEEN = {
    "plain": (f"Jump(Q, s[t-1], {GAP})", "", lambda Q: loglik(lambda x: generator(Q))),
    "exact deaths": (f'Jump(Q, s[t-1], {GAP}, "dead")', "", lambda Q: loglik(lambda x: generator(Q), True)),
    "one effect": (
        f'Jump(Q * exp(b * x[t]), s[t-1], {GAP}, "dead")',
        "param b : real",
        lambda Q, b: loglik(lambda x: generator(Q) * np.exp(b * x), True),
    ),
    "an effect on each rate": (
        f"Jump(generator(Q * exp(b * x[t])), s[t-1], {GAP})",
        "param b[S, S] : real\nfix b = [[0, free, 0], [free, 0, free], [0, 0, 0]]",
        lambda Q, b: loglik(lambda x: generator(Q * np.exp(b * x))),
    ),
    "a faster clock": (
        f"Jump(Q, s[t-1], ({GAP}) * exp(b * x[t]))",
        "param b : real",
        lambda Q, b: loglik(lambda x: generator(Q) * np.exp(b * x)),
    ),
    "a choice": (
        f"Jump(Q if x[t] > 0 else b * Q, s[t-1], {GAP})",
        "param b : positive",
        lambda Q, b: loglik(lambda x: generator(Q) * (1 if x > 0 else b)),
    ),
    "by expm": (f"Categorical(expm(Q * ({GAP}))[s[t-1]])", "", lambda Q: loglik(lambda x: generator(Q))),
}


@pytest.mark.parametrize("name", SEEN)
def test_seen_states(name):
    law, declarations, function = SEEN[name]
    fit = model(f"{law} {START}", declarations).fit(DATA, restarts=1)
    assert_is_maximum(fit, function)
    assert fit.params["Q"].sum(1) == pytest.approx(0, abs=1e-12)


def test_a_list_of_rates_has_closed_updates():
    head = HEAD.partition("param")[0] + "param a, b, c : positive\nfor t in T by id:\n"
    matrix = "[[-a - c, a, c], [b, -b - 2 * c, 2 * c], [0, 0, 0]]"
    listed = emdsl.loads(f"{head}    observed s[t] : S ~ Jump({matrix}, s[t-1], {GAP}) {START}\n")
    assert {each.update for each in listed.SPEC.parameters} == {"closed"}
    assert_is_maximum(
        listed.fit(DATA), lambda a, b, c: loglik(lambda x: generator([[0, a, c], [b, 0, 2 * c], [0, 0, 0]]))
    )


def test_a_list_with_its_diagonal_restored_and_a_choice_inside():
    rates = "generator([[0, exp(a + b * x[t]), c], [c, 0, 2 * c], [0, 0, 0]] if x[t] > -1 else c * eye(3) + c)"
    head = HEAD.partition("param")[0] + "param a, b : real\nparam c : positive\nfor t in T by id:\n"
    listed = emdsl.loads(f'{head}    observed s[t] ~ Jump({rates}, s[t-1], {GAP}, "dead") initially given\n')

    def matrix(x, a, b, c):
        return generator([[0, np.exp(a + b * x), c], [c, 0, 2 * c], [0] * 3] if x > -1 else [[c] * 3] * 2 + [[0] * 3])

    assert_is_maximum(listed.fit(DATA), lambda **params: loglik(lambda x: matrix(x, **params), True))


def test_the_dead_have_no_rates():
    head = HEAD.partition("fix")[0] + "for t in T by id:\n"
    fit = emdsl.loads(f'{head}    observed s[t] ~ Jump(Q, s[t-1], {GAP}, "dead") initially given\n').fit(DATA)
    assert fit.n_params == 4 and not fit.params["Q"][2].any()
    assert fit.stderr()["Q"][1, 1] > 0


def test_hidden_states_in_any_unit_of_time():
    hidden = model(
        f"Jump(Q, s[t-1], {GAP}) {START}", "param mu[S] : real", "latent", "observed y[t] ~ Normal(mu[s[t]], 1)"
    )
    y = np.random.default_rng(2).normal(3.0 * DATA["state"])
    data = {name: DATA[name] for name in ("id", "time")} | {"y": y}
    fit = hidden.fit(data)
    assert_is_maximum(fit, lambda Q, mu: loglik(lambda x: generator(Q), emission=norm.pdf(y[:, None], mu)))
    assert hidden.fit(data | {"time": DATA["time"] * 86400}).loglik == pytest.approx(fit.loglik, abs=1e-5)
    assert (np.diff(hidden.fit(data, accelerate=False, restarts=1, max_iter=10).trace) > 0).all()


@pytest.mark.parametrize("dead", ["", ', "dead"'])
def test_an_empty_state_is_a_visit_left_out(dead):
    jumps = model(f"Jump(Q, s[t-1], {GAP}{dead}) {START}")
    empty = (np.random.default_rng(3).random(len(DATA["s"])) < 0.3) & (DATA["time"] > 0)
    fit = jumps.fit(DATA | {"s": np.where(empty, None, DATA["s"])})
    short = jumps.fit({name: values[~empty] for name, values in DATA.items()})
    assert fit.loglik == pytest.approx(short.loglik, abs=1e-6)


def test_errors_intervals_and_saving(tmp_path):
    jumps = model(f"Jump(Q, s[t-1], {GAP}) {START}")
    fit = jumps.fit(DATA)
    free = RATES > 0

    def at(change):
        rates = fit.params["Q"].copy()
        rates[free] += 1e-4 * change
        return loglik(lambda x: generator(rates))

    steps = np.eye(4)
    covariance = np.linalg.inv(
        [[(at(a - b) + at(b - a) - at(a + b) - at(-a - b)) / 4e-8 for a in steps] for b in steps]
    )
    assert fit.n_params == 4
    assert fit.stderr()["Q"][free] == pytest.approx(np.diag(covariance) ** 0.5, rel=1e-3)
    assert fit.stderr()["Q"][0, 0] == pytest.approx(covariance[:2, :2].sum() ** 0.5, rel=1e-3)
    stay, move = fit.table()[:2]
    assert stay["lower"] < stay["estimate"] < stay["upper"] < 0 < move["lower"]
    fit.save(tmp_path / "fit.json")
    assert jumps.load(tmp_path / "fit.json").score(DATA) == pytest.approx(fit.loglik)
    assert jumps.fit(DATA, init=fit.params, max_iter=0).loglik == pytest.approx(fit.loglik)
    held = jumps.fit(DATA, fixed={"Q": [[None, 0.5, None], [None] * 3, [None] * 3]})
    assert held.n_params == 3 and held.params["Q"][0, 1] == 0.5 and held.stderr()["Q"][0, 0] > 0


def test_a_prior_is_for_the_rates_that_are_not_fixed_at_0():
    fit = model(f"Jump(Q, s[t-1], {GAP}) {START}", "prior Q ~ Gamma(3, 2)").fit(DATA)
    rates = fit.params["Q"][RATES > 0]
    assert fit.objective - fit.loglik == pytest.approx(np.log(4 * rates**2 * np.exp(-2 * rates)).sum())


def test_simulation_follows_the_exponential():
    inputs = {"id": np.repeat(np.arange(4000), 3), "time": np.tile([0, 0.5, 2], 4000)}
    drawn = model(f"Jump(Q, s[t-1], {GAP}) {START}").simulate({"Q": generator(RATES)}, inputs=inputs, seed=1)["s"]
    assert [np.mean(drawn[2::3] == state) for state in STATES] == pytest.approx(
        expm(2 * generator(RATES))[0], abs=0.025
    )


def test_time_cannot_run_backwards():
    with pytest.raises((ValueError, RuntimeError), match="row"):
        model(f"Jump(Q, s[t-1], {GAP}) {START}").fit(DATA | {"time": -DATA["time"]})


@pytest.mark.parametrize(
    "law, declarations, words",
    [
        (f"Jump(Q * exp(b * x[t]), s[t-1], {GAP})", "param b[S, S] : real", "no generator"),
        (f"Jump(b, s[t-1], {GAP})", "param b[S, S] : real", "must be 'generator'"),
        ('Jump(Q, s[t-1], b * time[t], "dead")', "param b : positive", "cannot hold 'b'"),
        ('Jump(Q, s[t-1], 1, "gone")', "", "not a label"),
        ("Jump(Q, s[t-1], 1)", 'fix Q["ill", "ill"] = -1', "follows from its rates"),
    ],
)
def test_mistakes(law, declarations, words):
    with pytest.raises(ValueError, match=words):
        model(f"{law} {START}", declarations)


def test_an_exponential_of_any_matrix():
    drift = emdsl.loads(
        "dim N\ndim D = 2\ninput time[N] : real\nparam A[D, D] : real\n"
        "for i in N:\n    observed y[i] ~ MvNormal(expm(A * time[i]) @ [1, 0], 0.01 * eye(D))\n"
    )
    time, truth = np.linspace(-0.5, 2, 40), np.array([[-0.2, 1], [-1, -0.3]])
    data = drift.simulate({"A": truth}, inputs={"time": time}, seed=1)
    fit = drift.fit(data, restarts=1)
    assert_is_maximum(fit, lambda A: norm.logpdf(data["y"], expm(A * time[:, None, None])[..., 0], 0.1).sum())
    assert fit.params["A"] == pytest.approx(truth, abs=0.2)


def test_the_new_words_are_free_as_names():
    own = emdsl.loads(
        "distribution Jump(v | m) on real = -(v - m)^2 / 2 - log(2 * pi) / 2\ndim orthogonal\n"
        "param generator, expm, transpose : real\nfix expm = 1\nfix transpose = 2\n"
        "for i in orthogonal:\n    observed correlation[i] ~ Jump(generator + expm * transpose)\n"
    )
    assert own.fit({"correlation": [4.0, 6.0]}).params["generator"] == pytest.approx(3)
