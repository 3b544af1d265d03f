"""The keywords of a Python call: options, and the sizes and constants that a model lets its user set."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from emdsl.runtime.faults import InputError
from emdsl.runtime.spec import Spec

READING_KEYWORDS = ("cells", "missing", "drop_incomplete")  # a fit remembers these
DATA_KEYWORDS = ("bind", "weights", *READING_KEYWORDS)


def refuse_unknown_name(what: str, name: object, known: Iterable[str]) -> InputError:
    from difflib import get_close_matches

    by_lower = {each.lower(): each for each in known}
    if close := get_close_matches(str(name).lower(), by_lower, n=1):
        return InputError(f"unknown {what} '{name}'. Did you mean '{by_lower[close[0]]}'?")
    return InputError(f"unknown {what} '{name}'. The choices are: {', '.join(by_lower.values()) or 'none'}")


def check_keywords(keywords: Iterable[str], known: Collection[str]) -> None:
    for name in keywords:
        if name not in known:
            raise refuse_unknown_name("keyword", name, known)


def split_keywords(
    spec: Spec, keywords: Mapping[str, Any], option_names: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Settings, from `K=3` and `set={"K": 3}`, and options. An option wins a name that both have."""
    settable = [*(dim.name for dim in spec.dims if not dim.name.startswith("#")), *spec.consts]
    check_keywords(keywords, [*settable, "set", *option_names])
    chosen = {} if keywords.get("set") is None else keywords["set"]
    if not isinstance(chosen, Mapping):
        raise InputError('set takes a mapping, such as set={"K": 3}')
    settings = dict(chosen)
    for name, value in keywords.items():
        if name != "set" and name not in option_names:
            if name in settings:
                raise InputError(f"'{name}' is given twice: as a keyword and in set")
            settings[name] = value
    return settings, {name: value for name, value in keywords.items() if name in option_names}
