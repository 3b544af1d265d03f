"""Kinks and steps in a continuous latent. Which side it lies on becomes a finite latent, and each side is smooth."""

from __future__ import annotations

import dataclasses

from emdsl.algebra.build import INFINITY, MINUS_INFINITY, ZERO, add, apply, log, mul, replace, where
from emdsl.algebra.calls import named, rewriting
from emdsl.algebra.expr import Apply, Output, Ref, symbol_of, walk
from emdsl.derive.density.factors import Factors
from emdsl.derive.density.observations import restrict
from emdsl.derive.density.preimage import Interval, Preimage, branches_of
from emdsl.derive.density.terms import Hidden, Inapplicable
from emdsl.language.errors import ModelError

KINKS = ("abs", "min", "max")
STEPS = ("lt", "le", "eq", "floor", "round", "mod")
MOST_SIDES = 4  # for one latent; each doubles its work


def split_at_kinks(joint: Factors) -> None:
    for latent in [x for x in joint.hidden.values() if not x.finite and x.support != "count"]:
        done: list[Apply] = []
        while len(done) < MOST_SIDES:
            forks = (fork for fork in _forks(joint, latent, KINKS + STEPS) if fork not in done)
            if not (fork := next((fork for fork in forks if _split(joint, latent, fork, len(done))), None)):
                break
            done.append(fork)
        if steps := _forks(joint, latent, STEPS):
            cause = (
                "a parameter sets the threshold, and EM cannot move it"
                if steps[0].has("old")
                else "no rule covers that"
            )
            raise ModelError(
                latent.span,
                f"a distribution jumps as '{latent.name.partition('#')[0]}' crosses a threshold; {cause}",
                "Compare one scalar latent with constants or inputs of its own row, and put parameters in its mean.",
            )


def _forks(joint: Factors, latent: Hidden, names: tuple[str, ...]) -> list[Apply]:
    """Innermost first."""
    nodes = reversed(list(walk(*[term.expr for term in joint.terms if term.complete], into_calls=True)))
    return [n for n in nodes if isinstance(n, Apply) and n.name in names and _reads(n, latent)]


def _reads(fork: Apply, latent: Hidden) -> bool:
    """The nodes of an inner integral move with the latent too, but a step at those nodes is no step in the integral."""
    arrays = [node.array for node in walk(fork) if isinstance(node, Ref)]
    sources = (
        each.call.sources if isinstance(each, Output) else {each}
        for each in arrays
        if not (isinstance(each, Output) and each.call.function == "interval_nodes")
    )
    return any(not each.isdisjoint(latent.symbols) for each in sources)


def _split(joint: Factors, latent: Hidden, fork: Apply, count: int) -> bool:
    others = {s for s in fork.sources if s.role == "latent" and s != latent.symbol and not s.labels}
    if fork.has("old") and fork.name not in KINKS:
        return False
    uses = {node.args for node in walk(fork, into_calls=True) if symbol_of(node) == latent.symbol}
    if fork.name not in (*KINKS, "lt", "le") or others or latent.event or latent.before or len(uses) > 1:
        return False
    # A row reads its group's latent as u[group[i]]. The cut is made for each group, and read back in the same way.
    places = dict(zip(latent.unit, *uses))
    own = replace(fork, {place: index for index, place in places.items()})
    if not (isinstance(own, Apply) and set(own.free) <= set(latent.unit)):
        return False
    gap, values = branches_of(own)
    solver = Preimage({latent.symbol: latent})
    try:
        found = [solver.solve(gap, half) for half in (Interval(MINUS_INFINITY, ZERO), Interval(ZERO, INFINITY, True))]
    except Inapplicable:
        return False
    cases = [(box, value) for boxes, value in zip(found, values) for box in boxes]
    side = joint.add_choice(f"{latent.name}#side{count + 1}", latent.unit, len(cases), latent.span)
    whole = Interval(latent.low, latent.high)
    parts = [box.sides.get(latent.symbol, whole) for box, _ in cases]
    low, high = (apply("select", side, *ends) for ends in zip(*[(part.low, part.high) for part in parts]))
    restrict(latent, low, high)
    # An interval that the cut has shrunk to a point has no probability, unlike a value that was seen exactly.
    exact = apply("eq", whole.low, whole.high) if latent.restricted and whole.high != INFINITY else ZERO
    holds = [
        mul(
            box.valid,
            add(mul(exact, part.holds(whole.low)), mul(apply("not", exact), apply("lt", latent.low, latent.high))),
        )
        for (box, _), part in zip(cases, parts)
    ]
    possible = apply("select", side, *holds)
    joint.add_constraint(named(f"{latent.name}_log_possible", log(possible)), latent.unit, latent.name)
    if latent.support != "real" or whole.low == ZERO:  # at the end of a support, such a point may have no density
        latent.high = where(possible, latent.high, MINUS_INFINITY)
    if fork.has("old"):  # the cut lies at the current parameters, so Q must keep the kink itself
        return True
    chosen = replace(apply("select", side, *[value for _, value in cases]), places)
    put = rewriting(lambda node: chosen if node == fork else node)
    joint.terms = [dataclasses.replace(term, expr=put(term.expr)) for term in joint.terms]
    latent.prior_mean = None
    return True
