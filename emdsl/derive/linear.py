"""The real parameters that enter a normal model linearly, which restricted maximum likelihood integrates out."""

from __future__ import annotations

from emdsl.algebra.calculus import degree
from emdsl.algebra.expr import Symbol
from emdsl.derive.density.joint import Joint


def linear_parameters(joint: Joint) -> set[str]:
    """Those with which the latents are jointly normal, so that the log-likelihood is quadratic in them.

    `joint` allows for gaps. An observation that others depend on is then a latent too, and its coefficient is left out.
    """
    hidden, exprs = list(joint.hidden.values()), [term.expr for term in joint.terms]
    latents = [symbol for latent in hidden for symbol in latent.symbols]

    def order(*symbols: Symbol) -> float:
        return max((degree(expr, [*latents, *symbols]) for expr in exprs), default=0)

    if any(x.finite or x.support != "real" or x.restricted and not x.exact_or_free for x in hidden) or order() > 2:
        return set()
    in_priors = {symbol for term in joint.priors for symbol in term.expr.sources}
    found = [
        symbol
        for name, symbol in joint.translate.symbols.items()
        if symbol.role == "old" and joint.model.variables[name].domain == "real" and symbol not in in_priors
        if order(symbol) == 2 and any(degree(expr, [symbol]) == 2 for expr in exprs)
    ]
    if order(*found) > 2:  # of a product, neither factor is taken
        found = [one for one in found if all(order(one, other) == 2 for other in found)]
    return {symbol.name for symbol in found}
