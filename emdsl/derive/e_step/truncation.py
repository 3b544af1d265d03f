"""The `truncate` rule: divide each unit's likelihood by its probability of being recorded. See density/unseen.py."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from emdsl.algebra.build import ONE, add, apply, exp, mul, neg, ref, replace, sub
from emdsl.algebra.calls import named, rewriting, substitution
from emdsl.algebra.expr import SOFT, Expr, Output, Ref
from emdsl.derive.density.distributions import masked
from emdsl.derive.density.joint import Joint
from emdsl.derive.density.terms import Term


def is_unseen(joint: Joint, name: str) -> bool:
    return name.partition("#")[0] in joint.model.unseen


def _always_integrated() -> Callable[[Expr], Expr]:
    """A probability is an integral, also where the recorded units' latents take their most probable values."""

    def marked(node: Expr) -> Expr:
        if isinstance(node, Ref) and isinstance(node.array, Output) and "infer" in dict(node.array.call.options):
            call = node.array.call.with_options(integrated=True)
            return ref(dataclasses.replace(node.array, call=call), *node.args)
        return node

    mark, soften = rewriting(marked), substitution({SOFT: lambda: ONE})
    return lambda expr: mark(soften(expr))


def truncate(joint: Joint, loglik: Sequence[Term], expected: Sequence[Term]) -> tuple[Term, list[Term]]:
    """From the log-likelihood and the Q of an unrecorded unit: the term -log P, and what Q gains."""
    assert joint.model.given
    plates, integrated = joint.plates, _always_integrated()
    unit = plates.loops(joint.model.given.loops)
    log_lost = named("log_unrecorded", integrated(add(*[plates.lift(term.expr, term.loops, unit) for term in loglik])))
    log_kept = named("log_recorded", apply("log1mexp", neg(log_lost)))
    odds = mul(joint.recorded, named("unrecorded", exp(sub(log_lost, log_kept))))
    gained = [
        dataclasses.replace(term, expr=masked(replace(odds, plates.places(term.loops)), integrated(term.expr)))
        for term in expected
    ]
    return Term(mul(joint.recorded, neg(log_kept)), unit), gained
