"""The keywords of a Python call: options, and the sizes and constants that a model lets its user set."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from emdsl.runtime.base.faults import InputError
from emdsl.runtime.base.spec import Spec
from emdsl.runtime.dataset.cells import suggest_close

READING_KEYWORDS = ("cells", "missing", "drop_incomplete", "encoding", "columns")  # a fit remembers these
DATA_KEYWORDS = ("bind", "weights", *READING_KEYWORDS)
SCALE_KEYWORDS = ("memory", "scheduler")
_MAPPING_EXAMPLES = {"set": '{"K": 3}', "bind": '{"y": ["a", "b"]}'}


def refuse_unknown_name(what: str, name: object, known: Iterable[str]) -> InputError:
    choices = list(known)
    advice = suggest_close(name, choices) or f" The choices are: {', '.join(choices) or 'none'}."
    return InputError(f"unknown {what} '{name}'.{advice}")


def check_keywords(keywords: Mapping[str, Any], known: Collection[str]) -> None:
    for name, value in keywords.items():
        if name not in known:
            raise refuse_unknown_name("keyword", name, known)
        if name in _MAPPING_EXAMPLES and not (value is None or isinstance(value, Mapping)):
            raise InputError(f"{name} takes a mapping, such as {name}={_MAPPING_EXAMPLES[name]}")


def split_keywords(
    spec: Spec, keywords: Mapping[str, Any], option_names: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Settings, from `K=3` and `set={"K": 3}`, and options. An option wins a name that both have."""
    settable = [*(dim.name for dim in spec.dims if not dim.name.startswith("#")), *spec.consts]
    check_keywords(keywords, [*settable, "set", *option_names])
    settings = dict(keywords.get("set") or {})
    for name, value in keywords.items():
        if name != "set" and name not in option_names:
            if name in settings:
                raise InputError(f"'{name}' is given twice: as a keyword and in set")
            settings[name] = value
    return settings, {name: value for name, value in keywords.items() if name in option_names}
