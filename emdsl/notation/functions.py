"""The usual way to write each scalar function."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from emdsl.notation.layout import (
    PRODUCT,
    SUM,
    TIMES,
    Fenced,
    Math,
    Name,
    Ratio,
    Root,
    Row,
    Sign,
    Word,
    bracketed,
    call,
    held,
    logarithm,
    minus,
    raised,
)


def _log_of(value: Math) -> Math:
    return Row((Word("log"), TIMES, value), PRODUCT)


def _bessel(order: int, x: Math) -> Math:
    return call(Name(f"I{order}"), x)


FORMS: dict[str, Callable[..., Math]] = {
    "log": logarithm,
    "sqrt": Root,
    "abs": lambda x: Fenced(x, "|", "|"),
    "floor": lambda x: Fenced(x, "⌊", "⌋"),
    "mod": lambda x, y: Row((held(x, PRODUCT), Sign("mod"), held(y, PRODUCT + 1)), SUM - 1),
    "sigmoid": lambda x: call(raised(Word("logit"), Word("−1")), x),
    "lgamma": lambda x: _log_of(call("Γ", x)),
    "log_rising": lambda a, d: _log_of(Ratio(call("Γ", Row((a, Sign("+"), d), SUM)), call("Γ", a))),
    "normal_cdf": lambda x: call("Φ", x),
    "log_normal_cdf": lambda x: _log_of(call("Φ", x)),
    "log_normal_interval": lambda low, high: logarithm(minus(call("Φ", high), call("Φ", low))),
    "log_i0": lambda x: _log_of(_bessel(0, x)),
    "bessel_ratio": lambda x: Ratio(_bessel(1, x), _bessel(0, x)),
    "log_choose": lambda n, x: _log_of(call("choose", n, x)),
    "kink_curvature": lambda x: Ratio(Word("1"), Fenced(x, "|", "|")),
    "binomial_log_factorial": lambda n, p: bracketed("E", _log_of(Row((call("Binomial", n, p), Sign("!", False))))),
    "poisson_log_factorial": lambda rate: bracketed("E", _log_of(Row((call("Poisson", rate), Sign("!", False))))),
    "whole": Fenced,
    "place": lambda x: call("position", x),
}


def applied(name: str, arguments: Sequence[Math]) -> Math:
    return FORMS[name](*arguments) if name in FORMS else call(name, *arguments)
