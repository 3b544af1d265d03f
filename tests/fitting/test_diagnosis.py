"""Edges, missing maxima, constraints and standard errors."""

import fitting_models as models
import numpy as np
import pytest
from fitting_models import compiled
from scipy import stats


def warned(fit, *words):
    return any(all(word in warning for word in words) for warning in fit.warnings)


def test_a_variance_component_of_zero_is_an_answer():
    data = models.grouped(tau=0)
    data["y"] -= 0.8 * (np.bincount(data["group"], data["y"]) / 6)[data["group"]]
    fit, y = compiled(models.INTERCEPT).fit(data), data["y"]
    assert fit.converged and warned(fit, "edge", "tau")
    assert fit.loglik == pytest.approx(stats.norm.logpdf(y, y.mean(), y.std()).sum(), abs=1e-5)
    errors = fit.stderr()
    assert np.isnan(errors["tau"]) and errors["mu"] == pytest.approx(y.std() / np.sqrt(len(y)), rel=1e-3)


def test_tied_values_do_not_win_by_collapsing():
    y = np.round(models.two_groups(gap=5.0)["y"])
    fit = compiled(models.MIXTURE).fit({"y": y})
    assert fit.converged and fit.params["sigma"].min() > 0.5


def test_a_constant_column_is_named():
    with pytest.raises(RuntimeError, match="sigma.*'y' is constant"):
        compiled(models.MIXTURE).fit({"y": np.full(50, 3.7)})


def test_an_exact_fit_has_no_maximum():
    x = np.random.default_rng(0).normal(size=(30, 2))
    with pytest.raises(RuntimeError, match="sigma"):
        compiled(models.REGRESSION).fit({"x": x, "y": 0.3 + x @ [1.1, -2.3]})


def test_separation_names_the_coefficient():
    x = np.linspace(-1, 1, 20)
    with pytest.raises(RuntimeError, match=r"\bb\b"):
        compiled(models.LOGISTIC).fit({"x": x, "y": 1 * (x > 0)})
    partly = compiled(models.LOGISTIC).fit({"x": np.repeat([0, 1], 6), "y": [0, 1, 0, 1, 1, 1] + [1] * 6})
    assert not partly.converged and warned(partly, "no maximum", " b ")


def test_intervals_that_all_overlap_name_the_scale():
    with pytest.raises(RuntimeError, match="sigma"):
        compiled(models.INTERVALS).fit({"low": [0.0, 1, 0.5, -2], "high": [2.0, 3, 4, 1.5]})


def test_light_tails_send_the_degrees_of_freedom_to_infinity():
    y = np.random.default_rng(0).uniform(size=200)
    fit = compiled(models.STUDENT).fit({"y": y})
    assert warned(fit, "nu", "infinity")
    assert fit.loglik == pytest.approx(stats.norm.logpdf(y, y.mean(), y.std()).sum(), abs=1e-3)


def test_a_die_seen_as_odd_or_even_is_not_identified():
    fit = compiled(models.DIE).fit({"y": [0] * 30 + [1] * 70})
    assert fit.converged and warned(fit, "not identified", " p ")
    assert np.isnan(fit.stderr()["p"]).all()


def test_a_redundant_input_leaves_the_other_errors_as_least_squares_gives_them():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(80, 2)) + [2000, 0], rng.normal(size=80)
    fit = compiled(models.REGRESSION).fit({"x": np.c_[x, 3 * x[:, 1]], "y": y})
    design, errors = np.c_[np.ones(80), x], fit.stderr()
    exact = fit.params["sigma"] * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    assert warned(fit, "not identified", "b[")
    np.testing.assert_allclose([errors["a"], *errors["b"]], [*exact[:2], np.nan, np.nan], rtol=1e-4)


def test_errors_of_separate_groups_and_of_their_difference():
    data = models.two_groups(gap=30.0)
    fit = compiled(models.MIXTURE + "let gap = mu[1] - mu[0]\n").fit(data)
    w, errors = fit.params["w"], fit.stderr()
    np.testing.assert_allclose(errors["w"], np.sqrt(w * (1 - w) / 300), rtol=1e-4)
    np.testing.assert_allclose(errors["mu"], fit.params["sigma"] / np.sqrt(300 * w), rtol=1e-4)
    assert errors["gap"] == pytest.approx(np.hypot(*errors["mu"]), rel=1e-4)


def test_held_elements_stay_and_are_not_counted():
    mixture, data = compiled(models.MIXTURE), models.two_groups()
    fit = mixture.fit(data, fixed={"mu": [4.0, None], "w": [0.3, None]})
    assert (fit.params["mu"][0], fit.n_params) == (4.0, 3)
    np.testing.assert_allclose(fit.params["w"], [0.3, 0.7])
    assert np.isnan(fit.stderr()["mu"]).tolist() == [True, False]
    held = mixture.fit(data, fixed=fit.params)
    assert (held.n_params, held.converged) == (0, True) and held.loglik == pytest.approx(fit.loglik)


def test_a_face_that_no_row_could_show_is_not_counted():
    assert compiled(models.DIE).fit({"y": [1] * 10}).n_params == 2


def test_the_first_impossible_row_is_named():
    with pytest.raises(ValueError, match="row 2 .counting from 0"):
        compiled(models.DIE).fit({"y": [0, 0, 1, 0, 1]}, fixed={"p": [0, None, 0, None, 0, None]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": {"mu": [1, 2, 3]}}, "'mu' has shape"),
        ({"init": {"w": [0.5, 0.6]}}, "'w' must sum to 1"),
        ({"init": {"mean": 0}}, "no parameter 'mean'"),
        ({"fixed": {"sigma": [-1, None]}}, "'sigma' must not be negative"),
        ({"fixed": {"mu": "low"}}, "'mu' must be a number"),
        ({"restarts": 0}, "restarts"),
        ({"tol": -1.0}, "tol"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        compiled(models.MIXTURE).fit(models.two_groups(), **options)
