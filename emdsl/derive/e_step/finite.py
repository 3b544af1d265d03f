"""The `enumerate` rule, and its form for a chain: a finite latent becomes an index, with a probability for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from emdsl.algebra.build import ONE, ZERO, add, extent, mul, ref, sub, total
from emdsl.algebra.calls import Element, invoke, substitute, substitution
from emdsl.algebra.expr import Expr, Index, Operand, Symbol, terms_of
from emdsl.derive.density.distributions import masked
from emdsl.derive.density.terms import Conditional, Hidden, Inapplicable, Step
from emdsl.derive.density.translate import first_step
from emdsl.runtime.base.spec import joint_dim

Places = dict[Index, Expr]


def finite_values(latent: Hidden) -> tuple[Index, Element]:
    """An index over all that the latent can be, and the latent's elements at that index."""
    labels = str(latent.symbol.labels)
    if not latent.event:
        state = Index(labels)
        return state, lambda *at: state
    if len(latent.event) > 1:
        raise Inapplicable("its elements are coupled along more than one dimension")
    state = Index(joint_dim(labels, latent.event[0]))
    results = {f"{latent.name}_values": (latent.event[0], state.dim)}
    (values,) = invoke("configurations", [extent(labels), extent(latent.event[0])], results)
    return state, lambda *at: values(at[-1], state)


def weighted_sum(
    states: Sequence[Index], weight: Callable[[Places], Expr], put: Callable[[Expr], Expr]
) -> Callable[[Expr, Places], Expr]:
    return lambda expr, places: total(states, masked(weight(places), put(expr)))


def enumerate_values(latent: Hidden, joint: Expr) -> Step:
    state, value = finite_values(latent)
    put = substitution({latent.symbol: value}, [state])
    log_joint = put(joint)
    r, log_norm = invoke(
        "finite_posterior",
        [Operand((state,), log_joint)],
        {f"r_{latent.name}": (state.dim,), f"log_norm_{latent.name}": ()},
        latent.unit[::-1],
        pinned=True,
        infer=latent.name,
    )

    def weight(places: Places) -> Expr:
        return r(state, *[places[index] for index in latent.unit[::-1]])

    probability = r(state, *latent.unit[::-1])
    conditional = Conditional(
        (latent.name,),
        "enumerate",
        "Categorical",
        (latent.at(),),
        {"log weight": log_joint},
        {"probability": probability},
    )
    return Step(log_norm(*latent.unit[::-1]), weighted_sum([state], weight, put), conditional)


class ChainLayout:
    """Time is the last batch axis where the steps are rows, and the last core axis where they are columns."""

    def __init__(self, latent: Hidden, rows_are_steps: bool) -> None:
        assert latent.time
        self.time = latent.time
        others = tuple(index for index in latent.unit[::-1] if index is not self.time)
        self.core = () if rows_are_steps else (self.time,)
        self.dims = tuple(index.dim for index in self.core)
        self.unit = others + ((self.time,) if rows_are_steps else ())
        self.at = (*self.core, *self.unit)
        self.first = first_step(self.time.dim)

    def located(self, places: Places) -> list[Expr]:
        return [places[index] for index in self.at]

    def at_first(self, expr: Expr, befores: Sequence[Symbol]) -> Expr:
        result = substitute(expr, {self.first: lambda *at: ONE})
        if not result.sources.isdisjoint(befores):
            raise Inapplicable("its previous step is used at the first step")
        return result

    def at_later(self, expr: Expr) -> Expr:
        return substitute(expr, {self.first: lambda *at: ZERO})


def _parted(expr: Expr, symbols: Sequence[Symbol]) -> tuple[Expr, Expr]:
    """The terms that hold one of `symbols`, and the others."""
    holding = add(*[term for term in terms_of(expr) if not term.sources.isdisjoint(symbols)])
    return holding, sub(expr, holding)


def finite_chain(latents: Sequence[Hidden], joint: Expr, rows_are_steps: bool) -> Step:
    layout = ChainLayout(latents[0], rows_are_steps)
    befores = [latent.before for latent in latents if latent.before]
    now, now_values = zip(*map(finite_values, latents))
    then, then_values = zip(*map(finite_values, latents))
    values = dict(zip([latent.symbol for latent in latents], now_values)) | dict(zip(befores, then_values))
    put = substitution(values, now + then)
    first = ref(layout.first, layout.time)
    linking, alone = _parted(joint, befores)
    log_local = put(add(alone, masked(first, layout.at_first(linking, befores))))
    log_move = put(layout.at_later(linking))
    name, dims = "_".join(latent.name for latent in latents), tuple(state.dim for state in now)
    one, two = dims + layout.dims, dims + dims + layout.dims
    r, before, link, after, log_norm = invoke(
        "finite_chain",
        [Operand(now + layout.core, log_local), Operand(then + now + layout.core, log_move)],
        {
            f"r_{name}": one,
            f"before_{name}": one,
            f"link_{name}": two,
            f"after_{name}": one,
            f"log_norm_{name}": layout.dims,
        },
        layout.unit,
        pinned=True,
        infer=", ".join(latent.name for latent in latents),
        states=len(now),
        sequences=rows_are_steps,
    )

    def pair(places: Places) -> Expr:
        at = layout.located(places)
        return mul(before(*then, *at), link(*then, *now, *at), after(*now, *at))

    single = weighted_sum(now, lambda places: r(*now, *layout.located(places)), put)

    def expect(expr: Expr, places: Places) -> Expr:
        linked, rest = _parted(expr, befores)
        later = weighted_sum(then + now, pair, put)(layout.at_later(linked), places)
        starting = masked(ref(layout.first, places[layout.time]), layout.at_first(linked, befores))
        return add(later, single(add(rest, starting), places))

    conditional = Conditional(
        tuple(latent.name for latent in latents),
        "chain",
        "Markov chain",
        tuple(latent.at() for latent in latents),
        {"log weight of a state": log_local, "log weight of a move": log_move},
        {"probability": r(*now, *layout.at), "probability of a move": pair({index: index for index in layout.at})},
    )
    return Step(log_norm(*layout.at), expect, conditional)
