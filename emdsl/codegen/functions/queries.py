"""The functions that answer questions put to a fit: posteriors, Q, scores, the prior and derived quantities."""

from __future__ import annotations

from collections.abc import Sequence

from emdsl.algebra.build import mul, total
from emdsl.algebra.expr import Expr, Index
from emdsl.codegen.functions.forms import STAGES, FormBuilder
from emdsl.codegen.lowering.operands import in_full
from emdsl.codegen.text.program import Op, Scope, literal
from emdsl.derive.information import score_slopes, scores_by_value


def build_posterior_queries(form: FormBuilder, prefix: str) -> None:
    """What a fit is asked afterwards. None of it adds work to a pass."""
    lower, plates, e_step = form.lower, form.derivation.plates, form.algorithm.e_step

    def stored(axes: Sequence[Index]) -> list[Index]:
        return sorted(axes, key=lambda index: index.dim in plates.order)

    lower.begin(
        form.query(prefix + "unit_loglik", "", "The terms of the log-likelihood, each with its plate."),
        STAGES,
        False,
    )
    pairs: list[str] = []
    operands: list[Op] = []
    for term in e_step.loglik:
        rows = form.separator.rows_in(term.loops)[:1]
        value = total([index for index in term.loops if index not in rows], mul(plates.weight(term.loops), term.expr))
        pairs.append(f"({literal(rows[0].dim if rows else None)}, {{{len(operands)}}})")
        operands.append(in_full(lower, form.separator.regrouped(value), rows, always=True))
    lower.scope.returns = lower.scope.add(f"[{', '.join(pairs)}]", *operands)

    lower.begin(
        form.query(prefix + "marginals", "", "Each latent's posterior probabilities, or its mean."), STAGES, False
    )
    form.return_mapping({name: _moment(form, each.mean, stored(each.axes)) for name, each in e_step.posteriors.items()})
    lower.begin(
        form.query(prefix + "variances", "", "The posterior variance of each latent that is not finite."),
        STAGES,
        False,
    )
    form.return_mapping(
        {
            name: _moment(form, each.variance, stored(each.axes))
            for name, each in e_step.posteriors.items()
            if each.variance
        }
    )

    lower.begin(
        form.query(prefix + "expected_loglik", ", p", "A block's share of Q at `p`, with every constant."),
        STAGES,
        False,
    )
    lower.scope.returns = lower.scope.add("float({0})", lower(form.separator.regrouped(form.algorithm.expected)).op)


def build_scores(form: FormBuilder) -> None:
    """For Louis's identity, where each unit has one latent, on a finite set of values or nodes."""
    if not (found := scores_by_value(form.algorithm)):
        _score_slopes(form)
        return
    lower, axes, form.scores = form.lower, found.axes, "scores"
    doc = "For standard errors: the posterior, the units' weights, and the score given each value of the latent."
    lower.begin(form.function("scores", "d, c, post, g", doc), STAGES, False)
    sides = [_moment(form, found.probability, axes), _moment(form, found.weight, axes[1:])]
    at = form.algorithm.m_step.at
    scores = {name: _moment(form, score, (*at[name], *axes)) for name, score in found.scores.items()}
    form.return_mapping(scores)
    assert lower.scope.returns
    by_name = lower.titled(lower.scope.returns, "score_given_value", ("scores",))
    lower.scope.returns = lower.scope.add("{0}, {1}, {2}", *sides, by_name)


def _score_slopes(form: FormBuilder) -> None:
    if not (found := score_slopes(form.algorithm)):
        return
    lower, at, form.scores = form.lower, form.algorithm.m_step.at, "score_slopes"
    doc = "For standard errors: the weighted covariance of a statistic of the latent, and the scores' slopes in it."
    lower.begin(form.function("score_slopes", "d, c, post, g", doc), STAGES, False)
    covariance = _moment(form, found.covariance, found.covariance_axes)
    form.return_mapping({name: _moment(form, each, (*at[name], *found.axes)) for name, each in found.slopes.items()})
    assert lower.scope.returns
    by_name = lower.titled(lower.scope.returns, "slope_of_score", ("score slopes",))
    lower.scope.returns = lower.scope.add("{0}, {1}", covariance, by_name)


def build_log_prior(form: FormBuilder) -> None:
    lower = form.lower
    form.scopes.append(Scope("log_prior", "p, g"))
    lower.begin(form.scopes[-1])
    lower.scope.returns = lower.scope.add("float({0})", lower(form.algorithm.log_prior).op)


def build_derived(form: FormBuilder) -> None:
    lower = form.lower
    form.scopes.append(Scope("derived", "p, g", "The quantities that the model names with `let`."))
    lower.begin(form.scopes[-1])
    ops = {}
    for each in form.derivation.model.derived:
        scope = {index.name: Index(str(index.labels)) for index in each.indices}
        own = [Index(dim) for dim in each.value.shape]
        ops[each.name] = in_full(
            lower, form.algorithm.joint.translate(each.value, scope, *own), [*scope.values(), *own]
        )
    form.return_mapping(ops)


def build_shifts(form: FormBuilder) -> dict[str, str]:
    """By input, the name of the function that says what its intercepts gain."""
    functions = {}
    for name, shift in form.derivation.shifts.items():
        functions[name] = form.glossary.name(("gains", name), f"gains_from_{name}", "function")
        form.scopes.append(
            Scope(functions[name], "p, g, origin", "What intercepts gain when this input is measured from `origin`.")
        )
        form.lower.begin(form.scopes[-1])
        form.lower.centres[shift.origin] = "origin", tuple(range(len(shift.origin.dims)))
        form.glossary.arrays.variables[shift.origin] = "origin"
        form.return_mapping({each: in_full(form.lower, gain, at) for each, (at, gain) in shift.gains.items()})
    return functions


def _moment(form: FormBuilder, expr: Expr, axes: Sequence[Index]) -> Op:
    return in_full(form.lower, form.separator.regrouped(expr), axes, always=True)
